//! Asks the L2 cache for the tiles of later loads.

use rustc_hash::FxHashSet;

use super::tile::{TileEmitter, Vector};
use crate::gpu::plan::{Prefetch, When};
use crate::gpu::thread::*;
use crate::ir::{Op, Statement, StatementId};
use crate::symbolic::{Expr, Symbol, Var};

/// Those that a block makes first. `index` is its row-major position in the grid.
pub fn at_start(tile: &mut TileEmitter<'_>, prefetches: &[Prefetch], index: &Expr) {
    let grid = &tile.program.grid;
    for Prefetch { loads, when } in prefetches {
        match *when {
            When::Early { blocks } => {
                let block = tile.emitter.special(Special::BlockIndex);
                let skip = tile.emitter.label();
                let blocks = Operand::Immediate(blocks as u64);
                let is_late =
                    tile.emitter.compare(Comparison::LessEqual, Type::Unsigned(32), blocks, block);
                tile.emitter.branch_if(is_late, skip);
                prefetch(tile, loads, &|_| None);
                tile.emitter.mark(Opcode::Label(skip));
            }
            When::BlocksAhead(distance) => {
                let later = index + distance as i64;
                let place = later.unravel(grid);
                let remaining = grid.iter().product::<Expr>() - 1 - later;
                prefetch_if(tile, &remaining, loads, &|symbol| match symbol.var {
                    Var::Program(axis) => Some(place[axis].clone()),
                    _ => None,
                });
            }
            When::IterationsAhead(..) => {}
        }
    }
}

/// Those that an iteration of a loop makes first.
pub fn in_loop(tile: &mut TileEmitter<'_>, prefetches: &[Prefetch], statement: &Statement) {
    let Op::For { counter, start, end, .. } = &statement.op else { return };
    for Prefetch { loads, when } in prefetches {
        if let When::IterationsAhead(of_loop, distance) = *when
            && of_loop == statement.id
        {
            let later = Expr::symbol(Var::Counter(*counter), start, end - 1) + distance as i64;
            prefetch_if(tile, &(end - 1 - &later), loads, &|symbol| {
                (symbol.var == Var::Counter(*counter)).then(|| later.clone())
            });
        }
    }
}

/// Guards were dropped that hold only within the grid or the loop, so it needs `remaining` to be at least 0.
fn prefetch_if(
    tile: &mut TileEmitter<'_>,
    remaining: &Expr,
    loads: &[StatementId],
    moved: &dyn Fn(&Symbol) -> Option<Expr>,
) {
    let skip = tile.emitter.label();
    let exists = tile.uniform_test(remaining);
    tile.emitter.branch_unless(exists, skip);
    prefetch(tile, loads, moved);
    tile.emitter.mark(Opcode::Label(skip));
}

/// Prefetches what some loads would read if some symbols had other values.
fn prefetch(
    tile: &mut TileEmitter<'_>,
    loads: &[StatementId],
    moved: &dyn Fn(&Symbol) -> Option<Expr>,
) {
    let statements = tile.program.function.statements_by_id();
    tile.region(|tile| {
        for load in loads.iter().map(|load| statements[load]) {
            let mut access = load.op.access().expect("it is a load").clone();
            for expr in access.coordinates.iter_mut().chain(&mut access.guards) {
                *expr = expr.substitute(&moved);
            }
            // A prefetch reads nothing that a later store must wait for.
            let hazards = std::mem::take(&mut tile.hazards);
            let layout = tile.layouts.access(load);
            let (mut vectors, _) = tile.vectors(load, &access, layout, true);
            tile.hazards = hazards;
            // Of narrow vectors, one thread asks for each sector.
            let size = tile.program.tensors[access.tensor].dtype.size();
            let sharing =
                if layout.is_narrow(size) { layout.thread_bits_in_sector(size) } else { 0 };
            let asks = tile.is_first_replica(sharing);
            // A broadcast has one address for several vectors.
            let mut seen = FxHashSet::default();
            vectors.retain(|vector| seen.insert((vector.address, vector.memory)));
            for Vector { whole, address, memory, .. } in vectors {
                let guard = tile.emitter.and(whole, asks);
                tile.emitter.emit(
                    guard,
                    Opcode::Prefetch(memory.offset),
                    Type::Bits(64),
                    &[],
                    &[address],
                );
            }
        }
    });
}
