//! Which tiles a block asks the L2 cache for before it loads them. All writes go through that cache, so what it holds
//! cannot be stale.
//!
//! The first blocks ask for their own tiles while the launch before may still be running. If the config says so, each
//! block also asks for those of a later block, and each iteration for those of a later one. That keeps memory busy
//! where so few blocks fit a multiprocessor that all may be computing at once.
//!
//! Producers ask, through TMA, for the first iterations of the loads that no other program makes. Such a kernel, as a
//! product with few rows, is bound by memory, which would otherwise idle until the launches before it had ended.

use super::layouts::{AccessLayout, Layouts};
use super::pipelines::Pipeline;
use super::schedule::Schedule;
use crate::ir::{Block, Home, Op, Program, Statement, StatementId, Storage, named_values};
use crate::symbolic::{Expr, Var};
use crate::target::Feature;

/// The most bytes that a launch prefetches early. Its later blocks start too late to gain by it, and what the
/// launch before has yet to write is fetched for nothing.
const MAX_EARLY_BYTES: usize = 8 << 20;

/// The same for producers. TMA works in order, so more would hold up their first loads.
const MAX_EARLY_TMA_BYTES: usize = 6 << 20;

/// The most prefetches of one thread for one load: early, and ahead.
const MAX_EARLY_VECTORS: usize = 8;
const MAX_VECTORS_AHEAD: usize = 32;

/// One step ahead among blocks is as many as load this many bytes.
const STEP_BYTES: usize = 5 << 20;

pub struct Prefetch {
    pub loads: Vec<StatementId>,
    pub when: When,
}

pub enum When {
    /// So many of the first blocks make it for themselves.
    Early { blocks: usize },
    /// Each block makes it for the one so many after it.
    BlocksAhead(usize),
    /// Each iteration of a loop makes it for the one so many after it.
    IterationsAhead(StatementId, usize),
    /// Each block's producers make it early, for the first iterations of a loop in its first program, until all blocks
    /// together have asked for `bytes`. They do so only if `readers`, the programs that load each tile, is 1.
    FirstIterations { of_loop: StatementId, readers: Expr, bytes: usize },
}

/// The prefetches of a program that looks so many steps ahead.
pub(super) fn plan(schedule: &Schedule, layouts: &Layouts, steps: usize) -> Vec<Prefetch> {
    if schedule.is_warp_specialised() {
        return first_iterations(schedule).unwrap_or_default();
    }
    let program = &schedule.program;
    let within = |most: usize, mut loads: Vec<&Statement>| {
        loads.retain(|load| {
            let AccessLayout { layout, contiguity } = layouts.access(load);
            layout.spread.points.len() <= most * contiguity.width
        });
        let tiles = loads.iter().map(|load| program.function.ty(load.results[0]));
        let bytes: usize = tiles.map(|tile| tile.elements() * tile.dtype.size()).sum();
        (bytes > 0).then(|| (loads.iter().map(|load| load.id).collect(), bytes))
    };
    let (common, distinct) = foreseeable(program, &program.function.body)
        .into_iter()
        .partition(|load| is_common(program, load));
    let early = [(common, 1), (distinct, usize::MAX)]
        .into_iter()
        .filter(|_| schedule.arch.has(Feature::DependentLaunch))
        .filter_map(|(loads, most_blocks)| {
            let (loads, bytes) = within(MAX_EARLY_VECTORS, loads)?;
            let blocks = (MAX_EARLY_BYTES / bytes).min(most_blocks);
            Some(Prefetch { loads, when: When::Early { blocks } })
        });
    let ahead =
        streams(program).into_iter().filter(|_| steps > 0).filter_map(|(of_loop, loads)| {
            let (loads, bytes) = within(MAX_VECTORS_AHEAD, loads)?;
            let when = match of_loop {
                Some(statement) => When::IterationsAhead(statement, steps),
                None => When::BlocksAhead((steps * STEP_BYTES).div_ceil(bytes).min(1 << 16)),
            };
            Some(Prefetch { loads, when })
        });
    early.chain(ahead).collect()
}

/// The prefetches of producers. Chains are left alone, since the programs of attention nearly always share their keys.
fn first_iterations(schedule: &Schedule) -> Option<Vec<Prefetch>> {
    let Schedule { program, producer, scheduler, arch, chains, .. } = schedule;
    // A compacted grid finds its first program by loads.
    (arch.has(Feature::DependentLaunch) && scheduler.compaction.is_none() && chains.is_empty())
        .then_some(())?;
    let (of_loop, bounds, body) = producer.body.statements.iter().find_map(|it| match &it.op {
        Op::For { start, end, body, .. } => Some((it.id, [start, end], body)),
        _ => None,
    })?;
    bounds.iter().all(|bound| named_values(bound).is_empty()).then_some(())?;

    let mut groups: Vec<(Expr, Vec<StatementId>)> = Vec::new();
    for statement in foreseeable(program, body) {
        let mut fetched = schedule.pipelines.iter().flat_map(Pipeline::fetched);
        let load = fetched.find(|load| load.statement == statement.id);
        let Some(access) = load.and_then(|load| load.tma.as_ref().ok()) else { continue };
        let place = || access.dimensions.iter().map(|it| &it.start).chain([bounds[0]]);
        let ignored = (0..program.grid.len())
            .filter(|&axis| !place().any(|expr| expr.mentions(|var| var == Var::Program(axis))));
        let readers: Expr = ignored.map(|axis| &program.grid[axis]).product();
        match groups.iter_mut().find(|(known, _)| *known == readers) {
            Some((_, loads)) => loads.push(statement.id),
            None => groups.push((readers, vec![statement.id])),
        }
    }
    groups.retain(|(readers, _)| readers.range().low <= 1);
    let when = |readers| When::FirstIterations { of_loop, readers, bytes: MAX_EARLY_TMA_BYTES };
    Some(
        groups
            .into_iter()
            .map(|(readers, loads)| Prefetch { loads, when: when(readers) })
            .collect(),
    )
}

/// Whether many programs may load the same elements. Prefetches of one line wait for each other, so only the first block
/// makes those, and only early.
fn is_common(program: &Program, load: &Statement) -> bool {
    let Some(access) = load.op.access() else { return false };
    let Storage { shape, strides, .. } = &program.tensors[access.tensor];
    let is_broadcast = shape.iter().zip(strides).any(|(size, stride)| stride.is(0) && !size.is(1));
    is_broadcast || !program.offset(access).mentions(|var| matches!(var, Var::Program(_)))
}

/// The loads that could be prefetched ahead: those that move with each loop, and with `None` those that move with the
/// program.
pub fn streams(program: &Program) -> Vec<(Option<StatementId>, Vec<&Statement>)> {
    let moving = |block, moves: &dyn Fn(Var) -> bool| {
        let mut loads = foreseeable(program, block);
        loads.retain(|load| {
            load.op.access().is_some_and(|access| program.offset(access).mentions(moves))
                && !is_common(program, load)
        });
        loads
    };
    let mut streams =
        vec![(None, moving(&program.function.body, &|var| matches!(var, Var::Program(_))))];
    for statement in program.function.statements() {
        if let Op::For { counter, body, .. } = &statement.op {
            streams.push((Some(statement.id), moving(body, &|var| var == Var::Counter(*counter))));
        }
    }
    streams.retain(|(_, loads)| !loads.is_empty());
    streams
}

/// The loads of a block whose addresses depend on nothing that is loaded. Scratch tensors are left out, since they have
/// just been written.
fn foreseeable<'a>(program: &Program, block: &'a Block) -> Vec<&'a Statement> {
    let is_foreseeable = |statement: &&Statement| {
        let Op::Load(access) = &statement.op else { return false };
        program.tensors[access.tensor].home == Home::Argument
            && access.mask.is_none()
            && statement.op.exprs().into_iter().all(|expr| named_values(expr).is_empty())
    };
    block.statements.iter().filter(is_foreseeable).collect()
}
