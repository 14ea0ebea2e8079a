//! Emits a `dot`, with FMAs, `mma.sync` or `wgmma`.
//!
//! Tensor cores take a left operand that was computed from its registers. Every other operand is read from a
//! swizzled tile in shared memory.

mod fma;
mod fragments;
mod mma_sync;
pub mod wgmma;

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::tile::{Fragment, SharedTile, TileEmitter};
use crate::gpu::plan::smem::OperandBuffers;
use crate::gpu::plan::{Dot, OperandSource};
use crate::gpu::thread::*;
use crate::ir::Value;
use crate::layout::{Points, SwizzledLayout};
use crate::target::MmaKind;

/// The buffers of a `dot`'s computed operands, and which of them is next.
pub struct OperandBufferState {
    buffers: OperandBuffers,
    next: Register,
}

impl OperandBufferState {
    pub fn new(emitter: &mut Emitter, buffers: OperandBuffers) -> Self {
        OperandBufferState { buffers, next: emitter.variable(Class::B32, ZERO) }
    }

    /// The address of a buffer that no `wgmma` reads any more. Of two, the older is free, because every warp waited
    /// for the `wgmma` that read it before it came to the barrier of the newer.
    fn acquire(&self, tile: &mut TileEmitter<'_>) -> Operand {
        let OperandBuffers { start, count, bytes, .. } = self.buffers;
        if count == 1 {
            tile.barrier();
        }
        let emitter = &mut tile.emitter;
        // A copy, since the emitter takes what it has computed from a register to stay valid.
        let index = emitter.variable(Class::B32, self.next.into()).into();
        let following = emitter.compute(
            Opcode::Xor,
            Type::Bits(32),
            &[index, Operand::Immediate(count as u64 - 1)],
        );
        emitter.assign(self.next, following);
        let base = emitter.special(Special::SharedBase);
        let first = emitter.offset(base, start);
        emitter.indexed(first, index, bytes)
    }
}

/// `stages` has the tiles of the stages that have been acquired. A `wgmma` is left in flight.
pub fn dot(
    tile: &mut TileEmitter<'_>,
    dot: &Dot,
    stages: &FxHashMap<Value, SharedTile>,
    buffers: Option<&OperandBufferState>,
    in_place: Option<Value>,
) {
    // A layout conversion overwrites the temporaries, so it comes before an operand goes there.
    let mut accumulator = prepare_operands(tile, dot);
    let mut operands = dot.operands().map(|operand| stages.get(&operand.value).cloned());
    write_computed_operands(tile, dot, buffers, &mut operands);
    match (dot.kind, operands) {
        (MmaKind::Fma, [Some(left), Some(right)]) => {
            fma::multiply(tile, dot, [&left, &right], &mut accumulator)
        }
        (MmaKind::MmaSync, operands) => mma_sync::multiply(tile, dot, &operands, &mut accumulator),
        (MmaKind::Wgmma, [left, Some(right)]) => {
            accumulator = wgmma::multiply(tile, dot, left, &right, accumulator, in_place)
        }
        _ => unreachable!("only the left operand on tensor cores stays in registers"),
    }
    tile.define(dot.result, Fragment { layout: dot.layout.clone(), registers: accumulator });
}

/// Converts what a `dot` takes from registers to the layouts that it needs, and gives the addend.
pub fn prepare_operands(tile: &mut TileEmitter<'_>, dot: &Dot) -> Vec<Operand> {
    let addend = tile.value(dot.addend, &dot.layout);
    if dot.left.source == OperandSource::Registers {
        tile.value(dot.left.value, &Rc::new(dot.operand_layout(0)));
    }
    addend
}

/// Writes the operands that need it to their buffer or to a temporary, and puts them among `in_shared`.
fn write_computed_operands(
    tile: &mut TileEmitter<'_>,
    dot: &Dot,
    buffers: Option<&OperandBufferState>,
    in_shared: &mut [Option<SharedTile>; 2],
) {
    let mut computed = Vec::new();
    for (side, operand) in dot.operands().into_iter().enumerate() {
        if operand.source == OperandSource::Temporary {
            let dtype = tile.dtype(operand.value);
            let fragment = tile.fragment(operand.value);
            // K is the contiguous axis, unless threads hold longer runs along the other and the reader can transpose.
            let outer = dot.axis(side);
            let runs_across_k = fragment.layout.runs(outer).0 > fragment.layout.runs(1 - outer).0;
            let can_transpose = dtype.size() == 2 || dot.kind == MmaKind::Fma;
            let inner = if runs_across_k && can_transpose { outer } else { 1 - outer };
            computed.push((
                side,
                dtype,
                SwizzledLayout::new(tile.points(operand.value), inner, dtype.size()),
                fragment,
            ));
        }
    }
    if computed.is_empty() {
        return;
    }
    let (base, mut start) = match buffers {
        Some(buffers) => (buffers.acquire(tile), 0),
        None => {
            let start =
                tile.temporary(computed.iter().map(|(_, _, layout, _)| layout.bytes).sum(), true);
            (tile.emitter.special(Special::SharedBase), start)
        }
    };
    for (side, dtype, layout, fragment) in computed {
        let to = SharedTile::new(Rc::new(layout), dtype, tile.emitter.offset(base, start));
        tile.write_shared(&to, &fragment.layout.spread, &fragment.registers);
        start += to.layout.bytes;
        in_shared[side] = Some(to);
    }
    if dot.kind == MmaKind::Wgmma {
        tile.emitter.transfer(TRUE, Transfer::FenceProxyAsync, &[]);
    }
    tile.barrier();
}

/// A point of an operand, from its place along K, and along the other axis, which is `axis`.
fn operand_point(operand: &Points, axis: usize, outer: usize, k: usize) -> u64 {
    operand.point(&if axis == 0 { [outer, k] } else { [k, outer] })
}
