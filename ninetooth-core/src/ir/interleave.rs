//! Makes one function of two rewritten copies of another, which must not depend on each other.
//!
//! Where both copies have a loop with the same bounds, or a branch on the same condition, they share it. The builder
//! then merges the loads and the arithmetic that they have in common. Between such statements, all of the first copy
//! comes before the second.

use std::{mem, slice};

use super::rewrite::Rewriter;
use super::{Block, Builder, Function, Op, Pass, Region, Statement, Value};
use crate::symbolic::{Expr, Var};

/// The passes may only replace symbols and statements that have no blocks.
pub fn interleave(function: &Function, passes: [&dyn Pass; 2]) -> Function {
    let mut interleaver = Interleaver(passes.map(|pass| Rewriter::new(function, pass)));
    interleaver.inline(&function.body, &[]);
    interleaver.0[0].finish()
}

/// The first rewriter has the builder, and lends it to the second.
struct Interleaver<'a>([Rewriter<'a>; 2]);

impl Interleaver<'_> {
    fn builder(&mut self) -> &mut Builder {
        &mut self.0[0].builder
    }

    fn each<R>(&mut self, mut work: impl FnMut(&mut Rewriter<'_>) -> R) -> [R; 2] {
        let [first, second] = &mut self.0;
        let of_first = work(first);
        mem::swap(&mut first.builder, &mut second.builder);
        let of_second = work(second);
        mem::swap(&mut first.builder, &mut second.builder);
        [of_first, of_second]
    }

    /// What both copies make of something, if that is the same.
    fn common<R: PartialEq>(&mut self, make: impl FnMut(&mut Rewriter<'_>) -> R) -> Option<R> {
        let [first, second] = self.each(make);
        (first == second).then_some(first)
    }

    /// `new` has the first copy's values, and then the second's.
    fn define(&mut self, old: &[Value], new: &[Value]) {
        let (first, second) = new.split_at(old.len());
        self.0[0].define(old, first);
        self.0[1].define(old, second);
    }

    /// Copies a block twice into the open one, and returns what both copies yield.
    fn inline(&mut self, block: &Block, arguments: &[Value]) -> Vec<Value> {
        self.define(&block.parameters, arguments);
        let may_share = |it: &Statement| matches!(it.op, Op::For { .. } | Op::If { .. });
        for run in block.statements.split_inclusive(may_share) {
            let last = run.last().filter(|last| may_share(last));
            self.each(|copy| copy.copy(&run[..run.len() - last.iter().len()]));
            let Some(last) = last else { continue };
            match self.share(last) {
                Some(results) => self.define(&last.results, &results),
                None => _ = self.each(|copy| copy.copy(slice::from_ref(last))),
            }
        }
        self.each(|copy| copy.values(&block.yields)).concat()
    }

    /// Builds one loop or branch for both copies, if they agree on when it runs.
    fn share(&mut self, statement: &Statement) -> Option<Vec<Value>> {
        let types = self.each(|copy| copy.types(&statement.results)).concat();
        let op = match &statement.op {
            Op::For { counter, start, end, initial, body } => {
                let [start, end] = self.common(|copy| [start, end].map(|it| copy.expr(it, &[])))?;
                let initial = self.each(|copy| copy.values(initial)).concat();
                let parameters = self.builder().open(Region::Repeated, &types);
                let renamed = self.builder().counter();
                let index = Expr::symbol(Var::Counter(renamed), &start, &end - 1);
                self.each(|copy| copy.counters.insert(*counter, index.clone()));
                let yields = self.inline(body, &parameters);
                let body = self.builder().close(yields);
                Op::For { counter: renamed, start, end, initial, body }
            }
            Op::If { condition, then, otherwise } => {
                let condition = self.common(|copy| copy.values(&[*condition])[0])?;
                let [then, otherwise] = [then, otherwise].map(|side| {
                    self.builder().open(Region::Branch, &[]);
                    let yields = self.inline(side, &[]);
                    self.builder().close(yields)
                });
                Op::If { condition, then, otherwise }
            }
            _ => return None,
        };
        self.builder().site = statement.site;
        Some(self.builder().push(op, &types))
    }
}
