//! Asks the L2 cache for the tiles of later loads.

use rustc_hash::FxHashSet;

use super::tile::{TileEmitter, Vector};
use super::tile_scheduler::Cursor;
use super::tma::TmaLoad;
use crate::gpu::plan::{KernelPlan, Prefetch, When};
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
            When::IterationsAhead(..) | When::FirstIterations { .. } => {}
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

/// Those that the producers make first.
pub fn first_iterations(tile: &mut TileEmitter<'_>, plan: &KernelPlan, cursor: &Cursor<'_>) {
    const WORD: Type = Type::Unsigned(32);
    let statements = tile.program.function.statements_by_id();
    for Prefetch { loads, when } in &plan.prefetches {
        let When::FirstIterations { of_loop, readers, bytes } = when else { continue };
        let Op::For { counter, start, end, .. } = &statements[of_loop].op else { continue };
        let loads: Vec<_> =
            plan.schedule.pipelined_loads().filter(|it| loads.contains(&it.statement)).collect();
        let [again, done] = [(); 2].map(|()| tile.emitter.label());
        let is_unshared = tile.test(&(-readers + 1));
        tile.emitter.branch_unless(is_unshared, done);
        tile.region(|tile| {
            cursor.locate(tile);
            let ty = tile.index_type([start, end]);
            let [first, limit] = [start, end].map(|bound| tile.uniform(bound, ty));
            let emitter = &mut tile.emitter;
            let blocks = emitter.special(Special::BlockCount);
            let step = emitter.indexed(ZERO, blocks, loads.iter().map(|it| it.layout.bytes).sum());
            let (index, asked) =
                (emitter.variable(ty.class(), first), emitter.variable(Class::B32, step));
            emitter.mark(Opcode::Label(again));
            let is_over = emitter.compare(Comparison::LessEqual, ty, limit, index.into());
            emitter.branch_if(is_over, done);
            let bytes = Operand::Immediate(*bytes as u64);
            let is_enough = emitter.compare(Comparison::Less, WORD, bytes, asked.into());
            emitter.branch_if(is_enough, done);
            tile.bind_index(Var::Counter(*counter), index.into(), ty);
            for load in loads.iter().filter_map(|load| TmaLoad::new(load, &plan.outline)) {
                load.prefetch(tile);
            }
            let emitter = &mut tile.emitter;
            emitter.emit(TRUE, Opcode::Add, ty, &[index], &[index.into(), Operand::Immediate(1)]);
            emitter.emit(TRUE, Opcode::Add, WORD, &[asked], &[asked.into(), step]);
            emitter.branch_if(TRUE, again);
        });
        tile.emitter.mark(Opcode::Label(done));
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
