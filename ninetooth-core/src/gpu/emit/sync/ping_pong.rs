//! Ping-pong: warpgroups issue their MMAs in rotation, so that one multiplies while the others compute.
//!
//! Each warpgroup has an mbarrier, whose phase ends when all warps of the one before have arrived.

use super::{WORD, arrive_once_for_warp};
use crate::gpu::emit::ptxas::warp_start;
use crate::gpu::emit::tile::TileEmitter;
use crate::gpu::plan::smem::MBARRIER_BYTES;
use crate::gpu::plan::{Outline, Overlap};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::target::{WARP, WARPGROUP};

pub struct PingPong {
    /// The mbarriers of this warpgroup and of the next.
    mbarrier: Operand,
    next: Operand,
    /// Of the phase to wait for.
    parity: Register,
}

impl PingPong {
    pub fn initialise(emitter: &mut Emitter, outline: &Outline, guard: Operand) {
        for warpgroup in 0..warpgroups(outline) {
            let first = first_mbarrier(emitter, outline);
            let mbarrier = emitter.offset(first, warpgroup * MBARRIER_BYTES);
            emitter.transfer(
                guard,
                Transfer::MbarrierInit,
                &[mbarrier, Immediate(WARPGROUP as u64)],
            );
        }
    }

    /// `None` unless the kernel ping-pongs. The first warpgroup starts with parity 1, so that its first wait passes.
    pub fn new(tile: &mut TileEmitter<'_>, outline: &Outline) -> Option<PingPong> {
        let last = warpgroups(outline).checked_sub(1)?;
        let thread = warp_start(tile);
        let emitter = &mut tile.emitter;
        let first = first_mbarrier(emitter, outline);
        let warpgroup = emitter.compute(
            Opcode::Shr,
            WORD,
            &[thread, Immediate((WARP * WARPGROUP).ilog2().into())],
        );
        let following = emitter.offset(warpgroup, 1);
        let following =
            emitter.compute(Opcode::And, Type::Bits(32), &[following, Immediate(last as u64)]);
        let [mbarrier, next] =
            [warpgroup, following].map(|index| emitter.indexed(first, index, MBARRIER_BYTES));
        let is_first = emitter.compare(Comparison::Equal, WORD, warpgroup, ZERO);
        let parity = emitter.select(Class::B32, is_first, Immediate(1), ZERO);
        Some(PingPong { mbarrier, next, parity: emitter.variable(Class::B32, parity) })
    }

    pub fn wait(&self, tile: &mut TileEmitter<'_>) {
        let parity = self.parity;
        tile.wait_for_phase(self.mbarrier, parity.into(), false);
        tile.emitter.emit(
            TRUE,
            Opcode::Xor,
            Type::Bits(32),
            &[parity],
            &[parity.into(), Immediate(1)],
        );
    }

    pub fn arrive(&self, tile: &mut TileEmitter<'_>) {
        arrive_once_for_warp(tile, TRUE, self.next, 1);
    }
}

/// Those that take part.
fn warpgroups(outline: &Outline) -> usize {
    if outline.overlap == Overlap::PingPong { outline.settings.warps / WARPGROUP } else { 0 }
}

fn first_mbarrier(emitter: &mut Emitter, outline: &Outline) -> Operand {
    let base = emitter.special(Special::SharedBase);
    emitter.offset(base, outline.memory.mbarriers)
}
