//! Stores through epilogue buffers. Each warp has its own, so warps do not wait for each other, and with TMA they
//! do not wait for memory either.

use super::ptxas::{elect, scheduling_barrier, warp_start};
use super::tile::{SharedTile, TileEmitter};
use super::tma::{tensor_map, tile_start};
use crate::gpu::plan::smem::EpilogueBuffers;
use crate::gpu::plan::{AccessLayout, Epilogue, Exit, TmaAccess};
use crate::gpu::thread::*;
use crate::ir::{Access, Op, Statement};
use crate::layout::LinearMap;
use crate::target::Feature;

pub fn store<'a>(
    tile: &mut TileEmitter<'a>,
    statement: &'a Statement,
    access: &Access,
    epilogue: &Epilogue,
    buffers: EpilogueBuffers,
) {
    let store =
        Store { epilogue, buffers, registers: tile.value(epilogue.value, &epilogue.layout) };
    if buffers.is_shared && tile.arch.has(Feature::Tma) {
        tile.emitter.transfer(TRUE, Transfer::BulkWaitGroupRead(0), &[]);
    }
    match &epilogue.exit {
        Exit::Tma(tma) => store.by_tma(tile, tma, matches!(statement.op, Op::Atomic(..))),
        Exit::Threads(along_rows) => {
            let registers = store.rearranged(tile, along_rows);
            tile.store(statement, access, along_rows, &registers);
        }
    }
}

struct Store<'a> {
    epilogue: &'a Epilogue,
    buffers: EpilogueBuffers,
    /// The thread's part of the tile.
    registers: Vec<Operand>,
}

impl Store<'_> {
    /// The registers in another layout that leaves each warp its part.
    fn rearranged(&self, tile: &mut TileEmitter<'_>, wanted: &AccessLayout) -> Vec<Operand> {
        let mut registers = self.registers.clone();
        for corner in self.epilogue.corners() {
            let buffer = self.write_subtile(tile, 0, corner);
            tile.emitter.mark(Opcode::WarpBarrier);
            let (places, spread) = self.epilogue.part(&wanted.layout, corner);
            let elements = tile.read_shared(&buffer, &spread);
            places
                .into_iter()
                .zip(elements)
                .for_each(|(place, element)| registers[place] = element);
        }
        registers
    }

    /// The arithmetic that makes each subtile is sunk between the stores, so that it runs while earlier ones drain.
    fn by_tma(&self, tile: &mut TileEmitter<'_>, access: &TmaAccess, adds: bool) {
        let Epilogue { layout, subtile, .. } = self.epilogue;
        let mut parts = vec![tile.emitter.position()];
        let map = tensor_map(tile, access, subtile, (subtile.rows() as i64).into(), adds);
        let thread = warp_start(tile);
        let (mut start, exists) = tile_start(tile, access);
        let axes = [subtile.inner, 1 - subtile.inner];
        for (coordinate, axis) in start.iter_mut().zip(axes) {
            let along = layout
                .spread
                .threads
                .columns()
                .iter()
                .map(|&bit| layout.tile.coordinate(bit, axis) as u64);
            let of_warp = tile.linear(&LinearMap::new(along.collect()), thread);
            *coordinate = tile.emitter.indexed(*coordinate, of_warp, 1);
        }
        let elected = elect(&mut tile.emitter);
        let is_wanted = tile.emitter.and(exists, tile.group.may_write);
        let stores = tile.emitter.and(elected, is_wanted);
        for (index, corner) in self.epilogue.corners().into_iter().enumerate() {
            if index > 0 {
                scheduling_barrier(tile);
                parts.push(tile.emitter.position());
            }
            tile.emitter.transfer(TRUE, Transfer::BulkWaitGroupRead(self.buffers.count - 1), &[]);
            let buffer = self.write_subtile(tile, index % self.buffers.count, corner);
            let emitter = &mut tile.emitter;
            emitter.transfer(TRUE, Transfer::FenceProxyAsync, &[]);
            emitter.mark(Opcode::WarpBarrier);
            let coordinates = [0, 1].map(|place| emitter.offset(start[place], corner[axes[place]]));
            let sources = [&[buffer.base, map], &coordinates[..], &start[2..]].concat();
            emitter.transfer(
                stores,
                if adds { Transfer::TmaReduceAdd } else { Transfer::TmaStore },
                &sources,
            );
            emitter.transfer(elected, Transfer::BulkCommitGroup, &[]);
        }
        tile.emitter.sink_into(&parts);
    }

    /// Writes the subtile at a corner to one of the warp's buffers, once all lanes are done with that.
    fn write_subtile(
        &self,
        tile: &mut TileEmitter<'_>,
        buffer: usize,
        corner: [usize; 2],
    ) -> SharedTile {
        let Epilogue { value, layout, subtile, .. } = self.epilogue;
        let thread = warp_start(tile);
        let base = tile.emitter.special(Special::SharedBase);
        let threads = 1 << layout.spread.threads.columns().len();
        let base = tile.emitter.indexed(base, thread, self.buffers.bytes / threads);
        let base = tile.emitter.offset(base, self.buffers.start + buffer * subtile.bytes);
        let to = SharedTile::new(subtile.clone(), tile.dtype(*value), base);
        let (places, spread) = self.epilogue.part(layout, corner);
        let elements: Vec<_> = places.into_iter().map(|place| self.registers[place]).collect();
        tile.emitter.mark(Opcode::WarpBarrier);
        tile.write_shared(&to, &spread, &elements);
        to
    }
}
