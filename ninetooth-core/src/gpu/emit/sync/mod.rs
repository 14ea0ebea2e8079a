//! The protocols by which warps wait for each other. All are built on mbarriers.
//!
//! An mbarrier counts arrivals, and bytes that are on their way. When it has them all, its phase ends and the next
//! begins. A wait names the parity of a phase. A wait for parity 1 on a new mbarrier passes at once.

mod ping_pong;
mod pipeline;

pub use ping_pong::PingPong;
pub use pipeline::{HeldStages, PipelineState, Side};

use super::tile::TileEmitter;
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::target::WARP;

const WORD: Type = Type::Unsigned(32);

/// Each warp arrives once at an mbarrier, in each of so many blocks of the cluster. Lane `i` goes to block `i`.
fn arrive_once_for_warp(
    tile: &mut TileEmitter<'_>,
    guard: Operand,
    mbarrier: Operand,
    blocks: usize,
) {
    let emitter = &mut tile.emitter;
    let lane = emitter.compute(
        Opcode::And,
        Type::Bits(32),
        &[tile.group.thread, Immediate(WARP as u64 - 1)],
    );
    let arrives = emitter.compare(Comparison::Less, WORD, lane, Immediate(blocks as u64));
    let guard = emitter.and(arrives, guard);
    if blocks == 1 {
        return emitter.transfer(guard, Transfer::MbarrierArrive, &[mbarrier]);
    }
    let rank = emitter.compute(Opcode::And, Type::Bits(32), &[lane, Immediate(blocks as u64 - 1)]);
    let remote =
        emitter.compute(Opcode::Transfer(Transfer::Mapa), Type::Bits(32), &[mbarrier, rank]);
    emitter.transfer(guard, Transfer::MbarrierArriveCluster, &[remote]);
}
