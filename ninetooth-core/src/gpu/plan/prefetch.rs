//! Which tiles a block asks the L2 cache for before it loads them. All writes go through that cache, so what it holds
//! cannot be stale.
//!
//! The first blocks ask for their own tiles while the launch before may still be running. If the config says so, each
//! block also asks for those of a later block, and each iteration for those of a later one. That keeps memory busy
//! where so few blocks fit a multiprocessor that all may be computing at once.

use super::layouts::{AccessLayout, Layouts};
use super::schedule::Schedule;
use crate::ir::{Block, Home, Op, Program, Statement, StatementId, Storage, named_values};
use crate::symbolic::Var;
use crate::target::Feature;

/// The most bytes that a launch prefetches early. Its later blocks start too late to gain by it, and what the
/// launch before has yet to write is fetched for nothing.
const MAX_EARLY_BYTES: usize = 8 << 20;

/// The most prefetches of one thread for one load: early, and ahead.
const MAX_EARLY_VECTORS: usize = 8;
const MAX_VECTORS_AHEAD: usize = 32;

/// One step ahead among blocks is as many as load this many bytes.
const STEP_BYTES: usize = 5 << 20;

pub struct Prefetch {
    pub loads: Vec<StatementId>,
    pub when: When,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// So many of the first blocks make it for themselves.
    Early { blocks: usize },
    /// Each block makes it for the one so many after it.
    BlocksAhead(usize),
    /// Each iteration of a loop makes it for the one so many after it.
    IterationsAhead(StatementId, usize),
}

/// The prefetches of a program that looks so many steps ahead.
pub(super) fn plan(schedule: &Schedule, layouts: &Layouts, steps: usize) -> Vec<Prefetch> {
    if schedule.is_warp_specialised() {
        return Vec::new();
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
