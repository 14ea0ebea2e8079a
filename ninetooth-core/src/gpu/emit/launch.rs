//! How a kernel follows the launch before it, which may still be running when its blocks start.

use super::tile::TileEmitter;
use crate::gpu::thread::Opcode;
use crate::target::Feature;

/// Nothing before this may read or write global memory. `meanwhile` may prefetch.
pub fn wait_for_previous<'a>(
    tile: &mut TileEmitter<'a>,
    meanwhile: impl FnOnce(&mut TileEmitter<'a>),
) {
    let may_overlap = tile.arch.has(Feature::DependentLaunch);
    if may_overlap {
        tile.emitter.offer_early_release();
    }
    meanwhile(tile);
    if may_overlap {
        tile.emitter.mark(Opcode::GridDependencyWait);
    }
}

/// Lets the next launch start. After the wait, this one is the only launch that it can run beside, which any kernel
/// that is launched as a dependent must expect. One thread of each block is enough.
pub fn release_next(tile: &mut TileEmitter<'_>) {
    if tile.arch.has(Feature::DependentLaunch) {
        tile.emitter.mark(Opcode::LaunchDependents);
    }
}
