//! How a kernel follows the launch before it, which may still be running when its blocks start.

use super::Lowering;
use crate::thread::*;
use crate::tile::{Op, Statement, named_values};

/// The most bytes that a launch prefetches. Its later blocks start too late to gain by it, and what the
/// launch before has yet to write is fetched for nothing.
const PREFETCHED: usize = 8 << 20;

/// The most prefetches of one thread for one load.
const VECTORS: usize = 8;

impl Lowering<'_> {
    pub(super) fn follow_previous_launch(&mut self) {
        if self.arch.has_dependent_launch() {
            self.emitter.mark(Opcode::LaunchDependents);
            if self.schedule.rings.is_empty() {
                self.prefetch();
            }
            self.emitter.mark(Opcode::WaitForPrevious);
        }
    }

    /// Has the L2 cache fetch the tiles whose places depend on nothing that is loaded. All writes go
    /// through that cache, so what it holds cannot be stale.
    fn prefetch(&mut self) {
        let function = &self.program.function;
        let is_known = |statement: &&Statement| {
            let Op::Load(access) = &statement.op else { return false };
            let (layout, contiguity) = self.plan.access(statement);
            // Scratch comes from the launch before.
            !self.program.tensors[access.tensor].is_scratch
                && access.mask.is_none()
                && statement.op.exprs().into_iter().all(|expr| named_values(expr).is_empty())
                && layout.spread.points.len() <= VECTORS * contiguity.width
        };
        let loads: Vec<_> = function.body.statements.iter().filter(is_known).collect();
        let tiles = loads.iter().map(|load| function.ty(load.results[0]));
        let bytes: usize = tiles.map(|tile| tile.elements() * tile.dtype.size()).sum();
        let Some(blocks) = PREFETCHED.checked_div(bytes) else { return };
        let (block, skip) = (self.emitter.special(Special::Block), self.emitter.label());
        let blocks = Operand::Immediate(blocks as u64);
        let late = self.emitter.compare(Comparison::LessEqual, Type::Unsigned(32), blocks, block);
        self.emitter.branch_if(late, skip);
        self.region(|lowering| loads.into_iter().for_each(|load| lowering.prefetch_tile(load)));
        self.emitter.mark(Opcode::Label(skip));
    }
}
