//! How producer threads fill a stage without TMA.

use super::tile::{Fragment, SharedTile, TileEmitter};
use crate::gpu::plan::Route;
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::ir::{Access, Statement};

pub fn copy<'a>(tile: &mut TileEmitter<'a>, load: &'a Statement, access: &Access, to: &SharedTile) {
    let threads = tile.layouts.access(load);
    let (vectors, _) = tile.vectors(load, access, threads, false);
    let Route::CpAsync { bytes } = Route::of_producer_threads(tile.program, access, threads) else {
        let Fragment { layout, registers } = tile.load(load, access, threads);
        return tile.write_shared(to, &layout.spread, &registers);
    };
    let spread = &threads.layout.spread;
    let is_writer = tile.is_first_replica(spread.replica_bits());
    let of_thread = spread.threads.then(&to.layout.offsets);
    for vector in vectors {
        let of_vector = to.layout.offsets.apply(spread.points[vector.registers[0]]);
        let (address, offset) = tile.swizzled(to.base, &of_thread, of_vector);
        let destination = tile.emitter.offset(address, offset);
        let source = tile.displaced(vector.address, vector.memory);
        let emitter = &mut tile.emitter;
        // `cp.async` writes zeros for the bytes that it does not read.
        let read = emitter.select(Class::B32, vector.whole, Immediate(bytes as u64), ZERO);
        emitter.transfer(is_writer, Transfer::CpAsync(bytes), &[destination, source, read]);
    }
}
