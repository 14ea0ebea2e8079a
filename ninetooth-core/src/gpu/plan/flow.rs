//! How the results of `dot`s flow into the operands of others.

use rustc_hash::FxHashSet;

use crate::ir::{Function, Op, StatementId, Value};

#[derive(Default)]
pub struct Flow {
    /// The `dot`s whose result reaches an operand, or whose operands one reaches.
    linked: FxHashSet<StatementId>,
    /// The transposes of what was computed from a result, and what was computed from those.
    transposed: FxHashSet<Value>,
}

impl Flow {
    pub fn new(function: &Function) -> Flow {
        let statements = function.statements();
        let dots: Vec<_> =
            statements.iter().filter(|statement| matches!(statement.op, Op::Dot { .. })).collect();
        let mut flow = Flow::default();
        for source in dots.iter().filter(|_| dots.len() > 1) {
            let mut reached = FxHashSet::from_iter([source.results[0]]);
            // The second sweep follows what loops carry.
            for statement in statements.iter().chain(&statements) {
                let operands = statement.uses();
                if operands.iter().any(|operand| reached.contains(operand)) {
                    reached.extend(&statement.results);
                    reached.extend(
                        statement.op.blocks().into_iter().flat_map(|block| &block.parameters),
                    );
                    let transposes =
                        |&result: &Value| function.transposed(result, &statement.op).is_some();
                    let keeps = matches!(statement.op, Op::Map(..) | Op::If { .. })
                        && operands.iter().any(|operand| flow.transposed.contains(operand));
                    flow.transposed.extend(
                        statement.results.iter().filter(|result| keeps || transposes(result)),
                    );
                }
            }
            for dot in dots.iter().filter(|dot| {
                dot.op.operands()[..2].iter().any(|operand| reached.contains(operand))
            }) {
                flow.linked.extend([source.id, dot.id]);
            }
        }
        flow
    }

    /// Whether a `dot` is free to choose its accumulator's layout, without a cost to another.
    pub fn is_alone(&self, dot: StatementId) -> bool {
        !self.linked.contains(&dot)
    }

    pub fn is_transposed_result(&self, value: Value) -> bool {
        self.transposed.contains(&value)
    }
}
