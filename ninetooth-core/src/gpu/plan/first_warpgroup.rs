//! Finds the part of a loop's body that the first warpgroup runs alone.
//!
//! In attention with 64 queries and very wide values, such as MLA, warpgroups divide the columns of the accumulator, so
//! each needs all the weights. If they divided the scores too, each would read all the queries from shared memory for
//! half as much work, and they would have to exchange their maxima. So the first computes the scores and the weights,
//! and hands those to the others, as in FlashMLA. Their layouts are replicated over the warpgroups: the others could
//! compute the same values, and do so for any statement that cannot be in the part.

use rustc_hash::FxHashSet;

use super::layouts::Layouts;
use super::mma::Dots;
use super::schedule::Schedule;
use crate::ir::{Block, Op, Statement, Value};
use crate::layout::LANE_BITS;
use crate::target::WARPGROUP;

/// Of a value that is handed over, and is no operand of a `dot`.
const MAX_SMALL_ELEMENTS: usize = 64;

/// A block's statements, in the order in which they run.
pub struct Partition<'a> {
    pub before: &'a [Statement],
    pub in_first: Vec<&'a Statement>,
    pub after: Vec<&'a Statement>,
    /// What `in_first` makes, and the rest needs.
    pub handed_over: Vec<Value>,
}

impl<'a> Partition<'a> {
    /// `None` unless the block has a `dot` for the first warpgroup.
    pub fn of(
        block: &'a Block,
        schedule: &Schedule,
        dots: &Dots,
        layouts: &Layouts,
    ) -> Option<Partition<'a>> {
        let is_for_first = |it: &Statement| dots.get(it.id).is_some_and(|dot| dot.is_for_first);
        let (before, rest) =
            block.statements.split_at(block.statements.iter().position(is_for_first)?);
        let values =
            Values { schedule, layouts, definitions: schedule.program.function.definitions() };
        let (mut in_first, mut after) = (Vec::new(), Vec::new());
        let mut postponed = FxHashSet::<Value>::default();
        let mut has_ended = false;
        for statement in rest {
            let is_ready =
                !has_ended && !statement.uses().iter().any(|used| postponed.contains(used));
            if is_ready && values.stays_in_warpgroup(statement, is_for_first) {
                in_first.push(statement);
            } else {
                has_ended |= !values.may_be_postponed(statement);
                postponed.extend(&statement.results);
                after.push(statement);
            }
        }
        let later_uses = after.iter().flat_map(|it| it.uses()).chain(block.yields.iter().copied());
        let needed = values.in_registers(later_uses.collect());
        let made = in_first.iter().flat_map(|statement| &statement.results).copied();
        let handed_over: Vec<_> = made
            .filter(|&value| needed.contains(&value) && schedule.pipelined(value).is_none())
            .collect();
        // Shared memory is budgeted for the left operands, and has room for a few columns.
        let has_room = |&value: &Value| {
            schedule.program.function.ty(value).elements() <= MAX_SMALL_ELEMENTS
                || dots.iter().any(|dot| dot.left.value == value)
        };
        let is_possible = !in_first.is_empty() && handed_over.iter().all(has_room);
        is_possible.then_some(Partition { before, in_first, after, handed_over })
    }
}

struct Values<'a> {
    schedule: &'a Schedule,
    layouts: &'a Layouts,
    definitions: Vec<Option<&'a Op>>,
}

impl Values<'_> {
    /// Whether a statement writes nothing, and one warpgroup has all that it reads and makes.
    fn stays_in_warpgroup(
        &self,
        statement: &Statement,
        is_for_first: impl Fn(&Statement) -> bool,
    ) -> bool {
        let mut touched = statement.uses();
        let mut is_allowed = true;
        statement.walk(&mut |inner| {
            touched.extend(&inner.results);
            is_allowed &= inner.op.is_pure()
                || is_for_first(inner)
                || matches!(inner.op, Op::Load(_) | Op::Reduce { .. } | Op::If { .. });
        });
        is_allowed && self.in_registers(touched).into_iter().all(|it| self.is_replicated(it))
    }

    /// Whether it may run after later statements. A read of a stage may not, since the last one releases that.
    fn may_be_postponed(&self, statement: &Statement) -> bool {
        statement.op.is_pure()
            && statement.uses().iter().all(|&used| self.schedule.pipelined(used).is_none())
    }

    /// The values that threads must hold in order to have these.
    fn in_registers(&self, mut pending: Vec<Value>) -> FxHashSet<Value> {
        let mut seen = FxHashSet::default();
        while let Some(value) = pending.pop() {
            if seen.insert(value) && self.layouts.is_rematerialised(value) {
                pending.extend(self.definitions[value.0].into_iter().flat_map(Op::operands));
            }
        }
        seen.retain(|&value| {
            !self.layouts.is_rematerialised(value)
                && self.schedule.pipelined(value).is_none_or(|load| load.read_at.is_some())
        });
        seen
    }

    fn is_replicated(&self, value: Value) -> bool {
        let layout = self.layouts.layout(value);
        let warpgroup_bits =
            &layout.spread.threads.columns()[LANE_BITS + WARPGROUP.ilog2() as usize..];
        warpgroup_bits.iter().all(|&column| column == 0)
    }
}
