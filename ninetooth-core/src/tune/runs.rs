//! How often one program runs each of its statements, as far as the host can tell.

use rustc_hash::FxHashMap;

use super::Sample;
use crate::ir::{Block, Function, Op, Statement, StatementId};
use crate::symbolic::{Expr, Var};

const MOST_TRIPS: i64 = 1 << 24;

pub struct Runs<'a> {
    function: &'a Function,
    known: &'a dyn Fn(Var) -> Option<i64>,
    /// Among how many programs the data of a loop with a loaded trip count is taken to be divided.
    sharers: i64,
    /// What the sample shows. The rest is guessed.
    sampled: FxHashMap<StatementId, f64>,
}

impl<'a> Runs<'a> {
    /// `known` has the arguments, and the block sizes if the function still names them.
    pub fn new(
        function: &'a Function,
        grid: &[Expr],
        known: &'a dyn Fn(Var) -> Option<i64>,
        sample: &Sample,
    ) -> Self {
        // Without `dot`s, each program usually has a part of its own, such as a jagged row.
        let programs = grid.iter().map(|extent| extent.range_given(&known).high);
        let sharers =
            if function.has_dot() { 1 } else { programs.fold(1, i64::saturating_mul).max(1) };
        Runs { function, known, sharers, sampled: sample.means(function, grid, known) }
    }

    /// Visits each statement that is no loop or branch, with how often it runs.
    pub fn for_each(&self, visit: &mut impl FnMut(&'a Statement, f64)) {
        self.visit(&self.function.body, 1.0, visit);
    }

    fn visit(&self, block: &'a Block, runs: f64, visit: &mut impl FnMut(&'a Statement, f64)) {
        for statement in &block.statements {
            match &self.inner(statement, runs)[..] {
                [] => visit(statement, runs),
                inner => inner.iter().for_each(|&(block, runs)| self.visit(block, runs, visit)),
            }
        }
    }

    /// The blocks of a loop or branch that runs so often, each with how often it does.
    pub fn inner(&self, statement: &'a Statement, runs: f64) -> Vec<(&'a Block, f64)> {
        let sampled = self.sampled.get(&statement.id).copied();
        match &statement.op {
            Op::For { counter, start, end, body, .. } => {
                let trips =
                    sampled.unwrap_or_else(|| self.guess(&(end - start), *counter, body) as f64);
                vec![(body, runs * trips.clamp(0.0, MOST_TRIPS as f64))]
            }
            Op::While { body, .. } => vec![(body, runs * 8.0)],
            Op::If { then, otherwise, .. } => {
                let share = sampled.unwrap_or(0.5);
                vec![(then, runs * share), (otherwise, runs * (1.0 - share))]
            }
            _ => Vec::new(),
        }
    }

    /// The program in the middle of the grid stands for all, with loaded values at their greatest.
    fn guess(&self, trips: &Expr, counter: usize, body: &Block) -> i64 {
        let greatest = |expr: &Expr| expr.range_given(&self.known).high;
        let typical = trips.substitute(&|symbol| match symbol.var {
            Var::Program(_) => Some((greatest(&symbol.upper) / 2).into()),
            Var::Value(_) => Some(greatest(&symbol.upper).into()),
            _ => None,
        });
        let guess = match greatest(&typical) {
            ..1 => greatest(trips),
            typical => typical,
        };
        match trips.mentions(|var| matches!(var, Var::Value(_))) {
            true => guess.min((self.iterations_with_data(counter, body) / self.sharers).max(1)),
            false => guess,
        }
    }

    /// A loaded trip count may be anything, but a loop hardly goes on once one of its loads has left its tensor.
    /// This is the first value of the counter at which that is certain.
    fn iterations_with_data(&self, counter: usize, body: &Block) -> i64 {
        let accesses = body.statements.iter().filter_map(|statement| statement.op.access());
        let guards: Vec<_> = accesses.flat_map(|access| &access.guards).collect();
        let (mut low, mut high) = (0, MOST_TRIPS);
        while high - low > 1 {
            let middle = (low + high) / 2;
            let at_middle =
                |var| if var == Var::Counter(counter) { Some(middle) } else { (self.known)(var) };
            match guards.iter().any(|guard| guard.range_given(&at_middle).high < 0) {
                true => high = middle,
                false => low = middle,
            }
        }
        high
    }
}
