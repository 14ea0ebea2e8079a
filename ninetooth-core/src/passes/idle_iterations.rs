//! Ends a loop at the last tile that it indexes, if its iterations past that have no effect.
//!
//! A trip count that a program loads may be any integer. With this bound, the algebra proves that each iteration's
//! tiles exist, so the loop needs no test of that, and its indices fit 32 bits.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use crate::element::Operator;
use crate::ir::{
    Block, Function, Op, Pass, Statement, Value, named_values, names_element, rewrite,
};
use crate::symbolic::{Expr, Var};

pub fn remove(function: &Function) -> Cow<'_, Function> {
    let definitions = function.definitions();
    let end = |statement: &Statement| {
        let Op::For { counter, body, .. } = &statement.op else { return None };
        Some((*counter, useful_end(function, &definitions, *counter, body)?))
    };
    let ends: FxHashMap<_, _> = function.statements().into_iter().filter_map(end).collect();
    if ends.is_empty() {
        Cow::Borrowed(function)
    } else {
        Cow::Owned(rewrite(function, &Ends(ends)))
    }
}

/// By the counter of each loop.
struct Ends(FxHashMap<usize, Expr>);

impl Pass for Ends {
    fn useful_end(&self, counted_loop: &Op) -> Option<Expr> {
        let Op::For { counter, .. } = counted_loop else { return None };
        self.0.get(counter).cloned()
    }
}

/// The `end` of a test `counter < end` that all writes of the body, and all changes to what it carries, are under.
fn useful_end(
    function: &Function,
    definitions: &[Option<&Op>],
    counter: usize,
    body: &Block,
) -> Option<Expr> {
    let mut effects = Vec::new();
    let mut defined = body.parameters.clone();
    body.walk(&mut |statement| {
        defined.extend(&statement.results);
        effects.extend(
            statement
                .op
                .access()
                .filter(|_| statement.op.writes())
                .map(|access| access.guards.clone()),
        );
    });
    for (parameter, yielded) in
        body.parameters.iter().zip(&body.yields).filter(|(old, new)| old != new)
    {
        let Op::Map(Operator::Select, operands) = definitions[yielded.0]? else { return None };
        (operands[2] == *parameter).then_some(())?;
        effects.push(uniform_tests(definitions, operands[0]));
    }
    let is_inner_counter = |var| matches!(var, Var::Counter(other) if other > counter);
    let end_of = |test: &Expr| {
        let (slope, rest) = test.linear_in(Var::Counter(counter))?;
        let is_invariant = !names_element(&rest)
            && !rest.mentions(is_inner_counter)
            && named_values(&rest)
                .iter()
                .all(|value| !defined.contains(value) && function.ty(*value).is_single());
        (slope.is(-1) && is_invariant).then(|| rest + 1)
    };
    let common =
        effects.first()?.iter().filter(|test| effects.iter().all(|tests| tests.contains(test)));
    common.into_iter().find_map(end_of)
}

/// Tests that hold wherever a `bool` tile is true, and that name no element.
fn uniform_tests(definitions: &[Option<&Op>], condition: Value) -> Vec<Expr> {
    match definitions[condition.0] {
        Some(Op::Test(test)) if !names_element(test) => vec![test.clone()],
        Some(Op::Remap(source, _)) => uniform_tests(definitions, *source),
        Some(Op::Map(Operator::And, sides)) => {
            sides.iter().flat_map(|&side| uniform_tests(definitions, side)).collect()
        }
        _ => Vec::new(),
    }
}
