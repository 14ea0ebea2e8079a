//! Orders the `dot`s of a block by their dependences, and not by where the user wrote them.
//!
//! A `dot` whose result is then worked on element by element would leave the tensor cores idle meanwhile. So the
//! next such `dot` is issued right after it, if it needs nothing of that work. Only two go together, since each
//! holds an accumulator in registers, and none where those are full. The gradient of attention has such a pair: the scores, and those of `dO`.

use rustc_hash::FxHashSet;

use crate::ir::{Block, Function, Op, Statement, TileType, Value};

/// What is left of a multiprocessor's 65,536 registers for accumulators.
const MOST_ACCUMULATED: usize = 56 << 10;

/// `written` says for each tensor whether the program writes it.
pub fn issue_dots_early(function: &mut Function, written: &[bool]) {
    let zeros =
        function.statements().into_iter().filter(|statement| statement.op == Op::Constant(0));
    let zeros = zeros.map(|statement| statement.results[0]).collect();
    Orderer { zeros, written, types: &function.types }.block(&mut function.body);
}

struct Orderer<'a> {
    zeros: FxHashSet<Value>,
    written: &'a [bool],
    types: &'a [TileType],
}

impl Orderer<'_> {
    fn block(&self, block: &mut Block) {
        for statement in &mut block.statements {
            statement.op.blocks_mut().into_iter().for_each(|inner| self.block(inner));
        }
        let starts_at_zero = |statement: &Statement| matches!(statement.op, Op::Dot { operands: [.., addend], .. } if self.zeros.contains(&addend));
        let places: Vec<_> = (0..block.statements.len())
            .filter(|&place| starts_at_zero(&block.statements[place]))
            .collect();
        let mut rest = &places[..];
        while let &[first, second, ..] = rest {
            let results = [first, second].map(|place| block.statements[place].results[0]);
            let held =
                block.parameters.iter().chain(&results).map(|it| self.types[it.0].elements());
            let is_paired = held.sum::<usize>() <= MOST_ACCUMULATED
                && self.move_last_to_front(&mut block.statements[first..=second]);
            rest = &rest[if is_paired { 2 } else { 1 }..];
        }
    }

    /// Moves the last statement, with what it needs, to just after the first. Gives whether it could.
    fn move_last_to_front(&self, statements: &mut [Statement]) -> bool {
        let [first, between @ .., last] = &*statements else { return false };
        let mut needed: FxHashSet<_> =
            last.op.operands().into_iter().chain([last.results[0]]).collect();
        for statement in between.iter().rev() {
            if statement.results.iter().any(|result| needed.contains(result)) {
                let may_move = statement.op.is_pure()
                    || matches!(&statement.op, Op::Load(access) if !self.written[access.tensor]);
                if !may_move {
                    return false;
                }
                needed.extend(statement.op.operands());
            } else if statement.op.blocks().into_iter().any(Block::has_dot) {
                return false;
            }
        }
        if needed.contains(&first.results[0]) {
            return false;
        }
        statements[1..].sort_by_key(|statement| {
            !statement.results.iter().any(|result| needed.contains(result))
        });
        true
    }
}
