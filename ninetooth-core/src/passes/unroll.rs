//! Makes a loop with one `dot` do two iterations at a time.
//!
//! In `sum += dot(a, b) * scale`, each iteration must wait for its `dot` before it can scale the result. With two in the
//! body, [the second is issued early](super::order), and the tensor cores run it while the first is scaled. If the number
//! of iterations is odd, the last one runs twice, and its second results are dropped.

use super::idle_iterations;
use super::scalars_ahead::load_scalars_ahead;
use crate::element::{DType, Operator};
use crate::ir::*;
use crate::symbolic::{Expr, Var};

pub fn pair_iterations(program: &Program) -> Program {
    // Which iterations have no effect can be seen only while they are apart.
    let mut function = idle_iterations::remove(&program.function).into_owned();
    let Function { types, body } = &mut function;
    body.walk_mut(&mut |statement| {
        // Rewriting inlines the two loops that this makes, each of one iteration, and numbers all anew.
        if let Op::For { counter, start, end, initial, body } = &statement.op
            && only_dot(statement).is_some()
            && !(end - start).is(1)
        {
            let pairs = (end - start + 1).floor_div(2);
            let outer = usize::MAX - counter;
            let first = start + Expr::index(Var::Counter(outer), &pairs) * 2;
            let mut new = |like: &[Value]| -> Vec<Value> {
                let made = (types.len()..).map(Value).take(like.len()).collect();
                types.extend(Vec::from_iter(like.iter().map(|value| types[value.0].clone())));
                made
            };
            let [parameters, once, twice, yields] = [(); 4].map(|()| new(initial));
            let has_second = Value(types.len());
            types.push(TileType::new(DType::Bool, &[]));

            let made = |results: &[Value], op| Statement {
                results: results.to_vec(),
                op,
                ..statement.clone()
            };
            let iteration = |index: Expr, initial: &[Value]| Op::For {
                counter: *counter,
                end: &index + 1,
                start: index,
                initial: initial.to_vec(),
                body: body.clone(),
            };
            let mut statements = vec![
                made(&once, iteration(first.clone(), &parameters)),
                made(&twice, iteration((&first + 1).minimum(end - 1), &once)),
                made(&[has_second], Op::Test(end - first - 2)),
            ];
            for ((&result, &once), &twice) in yields.iter().zip(&once).zip(&twice) {
                statements.push(made(
                    &[result],
                    Op::Map(Operator::Select, vec![has_second, twice, once]),
                ));
            }
            let body = Block { parameters, statements, yields };
            statement.op = Op::For {
                counter: outer,
                start: 0.into(),
                end: pairs,
                initial: initial.clone(),
                body,
            };
        }
    });
    program.with(load_scalars_ahead(&rewrite(&function, &Refold)))
}

/// Whether a function whose `dot`s are legalised has a loop that would gain. Computed operands and reductions take so
/// many registers that two iterations of them spill.
pub fn waits_for_its_dot(function: &Function) -> bool {
    let definitions = function.definitions();
    let is_loaded = |operand: Value| matches!(definitions[operand.0], Some(Op::Load(_)));
    function.statements().into_iter().any(|statement| {
        let (Op::For { body, .. }, Some([a, b, addend])) = (&statement.op, only_dot(statement))
        else {
            return false;
        };
        definitions[addend.0] == Some(&Op::Constant(0))
            && is_loaded(a)
            && is_loaded(b)
            && !body.statements.iter().any(|inner| matches!(inner.op, Op::Reduce { .. }))
    })
}

/// The operands of the `dot`, if this is an innermost loop with just one, and writes nothing.
fn only_dot(statement: &Statement) -> Option<[Value; 3]> {
    let Op::For { body, .. } = &statement.op else { return None };
    let is_control =
        |inner: &Statement| matches!(inner.op, Op::For { .. } | Op::While { .. } | Op::If { .. });
    let mut dots = body.statements.iter().filter_map(|inner| match inner.op {
        Op::Dot { operands, .. } => Some(operands),
        _ => None,
    });
    let first = dots.next()?;
    (dots.next().is_none() && !body.writes() && !body.statements.iter().any(is_control))
        .then_some(first)
}
