//! Which tiles a block asks the L2 cache for while the launch before it may still be running.
//!
//! All writes go through that cache, so what it holds cannot be stale.

use super::layouts::{AccessLayout, Layouts};
use super::schedule::Schedule;
use crate::ir::{Home, Op, Statement, StatementId, named_values};
use crate::target::Feature;

/// The most bytes that a launch prefetches. Its later blocks start too late to gain by it, and what the
/// launch before has yet to write is fetched for nothing.
const MAX_BYTES: usize = 8 << 20;

/// The most prefetches of one thread for one load.
const MAX_VECTORS: usize = 8;

pub struct Prefetch {
    pub loads: Vec<StatementId>,
    /// How many of the first blocks make it.
    pub blocks: usize,
}

impl Prefetch {
    pub(super) fn new(schedule: &Schedule, layouts: &Layouts) -> Option<Prefetch> {
        if !schedule.arch.has(Feature::DependentLaunch) || schedule.is_warp_specialised() {
            return None;
        }
        let function = &schedule.program.function;
        let loads: Vec<_> = function
            .body
            .statements
            .iter()
            .filter(|statement| is_known_early(layouts, statement))
            .collect();
        let tiles = loads.iter().map(|load| function.ty(load.results[0]));
        let bytes = tiles.map(|tile| tile.elements() * tile.dtype.size()).sum();
        Some(Prefetch {
            blocks: MAX_BYTES.checked_div(bytes)?,
            loads: loads.iter().map(|load| load.id).collect(),
        })
    }
}

/// Whether it is a load of few vectors, whose addresses depend on nothing that is loaded. Scratch tensors are
/// left out, since the launch before writes them.
fn is_known_early(layouts: &Layouts, statement: &Statement) -> bool {
    let Op::Load(access) = &statement.op else { return false };
    let AccessLayout { layout, contiguity } = layouts.access(statement);
    layouts.program.tensors[access.tensor].home == Home::Argument
        && access.mask.is_none()
        && statement.op.exprs().into_iter().all(|expr| named_values(expr).is_empty())
        && layout.spread.points.len() <= MAX_VECTORS * contiguity.width
}
