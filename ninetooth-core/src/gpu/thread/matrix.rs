//! The tensor-core (MMA) instructions, and those that load and store their fragments.

use super::Type;
use crate::element::DType;

/// The K extent of every MMA is 32 bytes. `F32` operands are read as tf32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Matrix {
    /// `ldmatrix`: an 8x8 matrix of 16-bit elements for each destination. Lane `8 i + j` gives the
    /// address of row `j` of matrix `i`.
    Ldmatrix { transposed: bool },
    /// `stmatrix`: the address, then the matrices.
    Stmatrix { transposed: bool },
    /// `mma.sync` with M = 16 and N = 8. The sources are four registers of A, two of B and four of
    /// the accumulator. For `f64` they are two, one and four, or with M = 8 one, one and two.
    MmaSync(DType),
    /// `wgmma.mma_async` with M = 64. The sources are a descriptor or four registers of A, then a
    /// descriptor of B. `operand_type` is the type of both operands. An operand is `transposed` if it is
    /// not K-major in shared memory.
    Wgmma { operand_type: DType, transposed: [bool; 2], accumulates: bool },
    /// `wgmma.fence`, which must come between writes to registers and a `wgmma` that uses them.
    WgmmaFence,
    /// `wgmma.commit_group`.
    WgmmaCommit,
    /// `wgmma.wait_group`: waits until at most this many groups are in flight.
    WgmmaWait(usize),
}

impl Matrix {
    /// The type of source number `source`, in an instruction that has `count` sources.
    pub fn source_type(self, source: usize, count: usize) -> Type {
        let is_descriptor = matches!(self, Matrix::Wgmma { .. }) && (count == 2 || source == 4);
        Type::Bits(if is_descriptor || self == Matrix::MmaSync(DType::F64) { 64 } else { 32 })
    }
}

/// A `wgmma` matrix descriptor without its start address, which the caller adds in units of 16
/// bytes. The matrix is stored as panels of swizzled rows. A row has `row_bytes`, and panels are
/// `panel_bytes` apart.
pub fn descriptor(row_bytes: usize, panel_bytes: usize) -> u64 {
    let swizzle = u64::from(8 - row_bytes.ilog2());
    let stride_offset = 8 * row_bytes as u64 / 16;
    let leading_offset = panel_bytes as u64 / 16;
    swizzle << 62 | stride_offset << 32 | leading_offset << 16
}
