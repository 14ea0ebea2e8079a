//! The matrix instructions that the compiler uses.
//!
//! They are specified under "Warp Level Matrix Multiply-Accumulate Instructions" and "Asynchronous Warpgroup
//! Level Matrix Multiply-Accumulate Instructions" in <https://docs.nvidia.com/cuda/parallel-thread-execution>.

use super::{Arch, Feature};
use crate::element::DType::{self, *};

/// The extent along K of every tensor-core instruction in the table, in bytes.
pub const MMA_K_BYTES: usize = 32;

/// The warps of a warpgroup, which issue a `wgmma` or a `setmaxnreg` together.
pub const WARPGROUP: usize = 4;

/// What computes a `dot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MmaKind {
    /// Each thread multiplies and adds by itself, without tensor cores.
    Fma,
    /// A warp issues `mma.sync` on fragments in registers.
    MmaSync,
    /// A warpgroup issues `wgmma`, which reads shared memory and runs asynchronously.
    Wgmma,
}

/// A family of tensor-core instructions.
#[derive(Debug)]
pub struct MmaInstruction {
    pub kind: MmaKind,
    feature: Feature,
    /// The element types of the operands. `F32` is read as tf32.
    pub operands: &'static [DType],
    /// The accumulator's rows and columns must be multiples of these.
    pub rows: usize,
    pub columns: usize,
    /// The warps that issue it together.
    pub warps: usize,
}

/// The fastest come first.
const INSTRUCTIONS: [MmaInstruction; 3] = [
    MmaInstruction {
        kind: MmaKind::Wgmma,
        feature: Feature::Wgmma,
        operands: &[F16, BF16, F32, I8, F8E4M3, F8E5M2],
        rows: 64,
        columns: 16,
        warps: WARPGROUP,
    },
    MmaInstruction {
        kind: MmaKind::MmaSync,
        feature: Feature::Fp8MmaSync,
        operands: &[F8E4M3, F8E5M2],
        rows: 16,
        columns: 8,
        warps: 1,
    },
    MmaInstruction {
        kind: MmaKind::MmaSync,
        feature: Feature::MmaSync,
        operands: &[F16, BF16, F32, F64, I8],
        rows: 16,
        columns: 8,
        warps: 1,
    },
];

impl Arch {
    /// The target's tensor-core instructions, the fastest first.
    pub fn mma_instructions(self) -> impl Iterator<Item = &'static MmaInstruction> {
        INSTRUCTIONS.iter().filter(move |instruction| self.has(instruction.feature))
    }
}
