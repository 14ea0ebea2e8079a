//! Barriers and waits, which keep a program's accesses in order though different threads make them.

use super::TileEmitter;
use crate::gpu::thread::{Class, Opcode, Operand, TRUE, Transfer, Type};
use crate::ir::{Block, Home, Op, Statement};
use crate::target::Feature;

/// Up to this many hazards are simply listed.
const SHORT_LIST: usize = 32;

/// The accesses that may have happened since the last barrier.
#[derive(Clone, Default)]
pub struct Hazards<'a>(Vec<&'a Statement>);

impl<'a> Hazards<'a> {
    /// Adds those of another path to the same place.
    pub fn merge(&mut self, other: Hazards<'a>) {
        self.0.extend(other.0);
        self.0.sort_by_key(|statement| statement.id);
        self.0.dedup_by_key(|statement| statement.id);
    }
}

impl<'a> TileEmitter<'a> {
    /// Puts a barrier before an access if another thread may have touched its elements.
    pub(super) fn order(&mut self, statement: &'a Statement) {
        if self.home(statement) == Some(Home::Cluster) {
            return self.order_in_cluster(statement);
        }
        self.shorten_hazards();
        if self.hazards.0.iter().any(|earlier| self.conflict(earlier, statement)) {
            self.barrier();
        }
        self.hazards.0.push(statement);
    }

    /// A barrier among the group's threads.
    pub fn barrier(&mut self) {
        self.emitter.emit(TRUE, Opcode::Barrier, Type::Bits(32), &[], &self.group.barrier);
        self.hazards.0.clear();
    }

    /// Waits until an mbarrier's phase with this parity has ended. Where a wait spins, it sleeps between tries if `is_long`.
    pub fn wait_for_phase(&mut self, mbarrier: Operand, parity: Operand, is_long: bool) {
        self.wait_for_phase_if(TRUE, mbarrier, parity, is_long);
    }

    pub fn wait_for_phase_if(
        &mut self,
        guard: Operand,
        mbarrier: Operand,
        parity: Operand,
        is_long: bool,
    ) {
        let suspend = self.arch.has(Feature::MbarrierTryWait);
        let emitter = &mut self.emitter;
        let again = emitter.label();
        let ended = match guard {
            TRUE => emitter.register(Class::Predicate),
            _ => emitter.variable(Class::Predicate, TRUE),
        };
        emitter.mark(Opcode::Label(again));
        let test = Opcode::Transfer(Transfer::MbarrierWait { suspend });
        emitter.emit(guard, test, Type::Predicate, &[ended], &[mbarrier, parity]);
        let waits = emitter.not(ended.into());
        if is_long && !suspend {
            emitter.transfer(waits, Transfer::Nanosleep, &[]);
        }
        emitter.branch_if(waits, again);
    }

    /// Notes that any access in a block may have happened.
    pub(super) fn assume_run(&mut self, block: &'a Block) {
        block
            .walk(&mut |statement| self.hazards.0.extend(statement.op.access().map(|_| statement)));
        self.shorten_hazards();
    }

    /// Cuts a long list down to one access of each kind that conflicts differently.
    fn shorten_hazards(&mut self) {
        if self.hazards.0.len() > SHORT_LIST {
            let mut kinds = Vec::new();
            self.hazards.0.retain(|statement| {
                let place = statement.op.access().map(|access| (access.tensor, access.owner));
                let kind = (
                    place,
                    std::mem::discriminant(&statement.op),
                    &self.layouts.access(statement).layout,
                );
                let is_new = !kinds.contains(&kind);
                kinds.extend(is_new.then_some(kind));
                is_new
            });
        }
    }

    fn home(&self, statement: &Statement) -> Option<Home> {
        Some(self.program.tensors[statement.op.access()?.tensor].home)
    }

    fn conflict(&self, earlier: &Statement, later: &Statement) -> bool {
        let (Some(a), Some(b)) = (earlier.op.access(), later.op.access()) else { return false };
        let by_the_same_threads = || {
            let [first, second] =
                [earlier, later].map(|statement| &self.layouts.access(statement).layout);
            // Only the first replica of an element writes it, but all of them read it.
            let both_write = earlier.op.writes() && later.op.writes();
            first == second && (both_write || first.spread.replica_bits() == 0)
        };
        // The atomics on a block's own tensor are additions whose results are unused.
        let commute = self.home(later) == Some(Home::Block)
            && [earlier, later].iter().all(|statement| matches!(statement.op, Op::Atomic(..)));
        a.tensor == b.tensor
            && !commute
            && (earlier.op.writes() || later.op.writes())
            && !(a.owner.is_some() && a.owner == b.owner && by_the_same_threads())
    }
}
