//! Reads the bytes of a checkpoint, and writes the planes of [`Quantised`](super::Quantised).
//!
//! The planes of codes follow the fragments of an MMA's left operand, in which thread `t` of four holds columns `2 t`
//! and `2 t + 1` of every 8. Each four words of a row hold `128 / bits` columns, and word `t` has those of thread `t`:
//! the even ones in its low half, and the odd ones in its high half. A shift and a mask then give two neighbours at once,
//! in the register where the MMA wants them.

use super::format::GgufType::*;
use super::format::{Format, Plane};
use crate::Result;
use crate::arrange::matrices;
use crate::prelude::*;
use crate::traits::Operand;

/// Rows of codes are padded to a multiple of this many, which four words of any plane divide.
pub const SPAN: usize = 128;

/// One plane of some weights, or `None` if their format lacks it.
pub fn repacked<U: Integer>(
    bytes: &Tensor<u8>,
    format: Format,
    plane: Plane,
    k: usize,
) -> Result<Option<Tensor<U>>> {
    let Some(weights) = format.weights_per_element(plane) else { return Ok(None) };
    let bytes = with_experts(bytes)?;
    let shape = |k: usize| [bytes.shape()[0], bytes.shape()[1], k / weights];
    let mut out = match plane {
        Plane::Low | Plane::High => Tensor::empty(bytes.device(), shape(k.next_multiple_of(SPAN))),
        _ => plane_of_scales(bytes.device(), shape(k)),
    }?;
    // It runs once, and so is not worth tuning.
    Repack::call(&bytes, format, plane, &mut out).pin(&Config::new().with("warps", 8)).launch()?;
    Ok(Some(out))
}

pub fn with_experts<T: Element>(x: &Tensor<T>) -> Result<Tensor<T>> {
    x.expand([&[1][..usize::from(x.shape().len() == 2)], x.shape()].concat())
}

/// A tile has few scales for each row, so the rows are contiguous in memory, and aligned for TMA.
pub fn plane_of_scales<U: Element>(
    device: &Device,
    [experts, n, columns]: [usize; 3],
) -> Result<Tensor<U>> {
    Tensor::empty(device, [experts, columns, n.next_multiple_of(16)])?
        .slice(2, ..n)?
        .transpose(1, 2)
}

#[kernel]
fn repack<U: Integer>(
    #[shape(experts, n, _)] bytes: &Tensor<u8>,
    #[constexpr] format: Format,
    #[constexpr] plane: Plane,
    #[shape(experts, n, _)] out: &mut Tensor<U>,
) {
    let [rows, columns] = [16, 16];
    apply(matrices(out, (rows, columns)), |out| {
        let bytes = bytes.allow_out_of_range().index(0, program_id(0));
        let row = (arange(rows) + program_id(1) * rows).reshape((rows, 1, 1));
        let source = Source { format, bytes, row: row.to() };
        let column = (arange(columns) + program_id(2) * columns).unsqueeze(1).to::<i32>();
        let value = match plane {
            Plane::Low => packed(column, 4, |k| source.code(k) & 15),
            Plane::High => packed(column, format.high_bits() as i32, |k| source.code(k) >> 4),
            _ => source.scale(plane, column),
        };
        out.store(value.squeeze(2).wrap::<U>());
    });
}

/// Some words of a plane with so many bits for each weight. `field` gives those of the weight in a column.
fn packed(word: Tile<i32>, bits: i32, field: impl Fn(Tile<i32>) -> Tile<i32>) -> Tile<i32> {
    let place = arange(32 / bits).to::<i32>();
    let (step, is_odd) = (place >> 1, place & 1);
    let k = (word >> 2) * (SPAN as i32 / bits) + step * 8 + (word & 3) * 2 + is_odd;
    (field(k) << (step * bits + is_odd * 16)).sum(2)
}

/// Some rows of a checkpoint's tensor. Its bytes past a row's end read as 0.
#[derive(Clone, Copy)]
struct Source {
    format: Format,
    bytes: View<u8>,
    row: Tile<i32>,
}

impl Source {
    /// So many bits of a byte, from bit `shift` on.
    fn bits(self, byte: Tile<i32>, shift: impl Operand<i32>, count: i32) -> Tile<i32> {
        let value = self.bytes.at((self.row, byte)).load().or(0).to::<i32>();
        (value >> shift.tile()) & ((1 << count) - 1)
    }

    /// The code of each weight, from 0.
    fn code(self, k: Tile<i32>) -> Tile<i32> {
        let Format::Gguf(kind) = self.format else { return self.bits(k >> 1, (k & 1) * 4, 4) };
        let (weights, bytes) = kind.block();
        let block = (k >> weights.ilog2() as i32) * bytes as i32;
        let i = k & (weights as i32 - 1);
        // Runs of bytes from `start` on, each of which holds the next `run` weights in its low bits, then as many in
        // the bits above those, and so on.
        let striped = |start: i32, run: i32, bits: i32| {
            let stripe = i / run;
            let byte = block + start + stripe / (8 / bits) * run + i % run;
            self.bits(byte, stripe % (8 / bits) * bits, bits)
        };
        match kind {
            Q4_0 => striped(2, 16, 4),
            Q5_0 => striped(6, 16, 4) | (striped(2, 1, 1) << 4),
            Q4_1 => striped(4, 16, 4),
            Q5_1 => striped(8, 16, 4) | (striped(4, 1, 1) << 4),
            Q8_0 => striped(2, 1, 8) ^ 128,
            Q4_K => striped(16, 32, 4),
            Q5_K => striped(48, 32, 4) | (striped(16, 32, 1) << 4),
            Q6_K => striped(0, 64, 4) | (striped(128, 32, 2) << 4),
            MXFP4 => striped(1, 16, 4),
        }
    }

    /// The bits of the elements of a plane of scales or offsets, from GGUF's blocks.
    fn scale(self, plane: Plane, column: Tile<i32>) -> Tile<i32> {
        let Format::Gguf(kind) = self.format else { return column };
        let (weights, bytes) = kind.block();
        let per_block = (weights / self.format.weights_per_element(plane).unwrap_or(1)) as i32;
        let block = column / per_block * bytes as i32;
        let i = column % per_block;
        let half = |at: i32| self.bits(block + at, 0, 8) | (self.bits(block + at + 1, 0, 8) << 8);
        // The first four have a byte each. The others keep their low bits in a third run, and their top two beside those.
        let six_bits = |start: i32, nibble: i32| {
            let own = block + start + (i & 3);
            let later = self.bits(block + 12 + (i & 3), nibble, 4) | (self.bits(own, 6, 2) << 4);
            select(i.lt(4), self.bits(own, 0, 6), later)
        };
        match (plane, kind) {
            (_, MXFP4) => self.bits(block, 0, 8),
            (Plane::Scales, Q6_K) => half(208),
            (Plane::FineScales, Q6_K) => self.bits(block + 192 + i, 0, 8),
            (Plane::FineScales, _) => six_bits(4, 0),
            (Plane::FineOffsets, _) => six_bits(8, 4),
            // These add their offset, and the others subtract it.
            (Plane::Offsets, Q4_1 | Q5_1) => half(2) ^ 0x8000,
            (Plane::Offsets, _) => half(2),
            _ => half(0),
        }
    }
}
