//! Loads the scalars that scale a loop's `dot`s one iteration ahead.
//!
//! A scalar is too small for a pipeline, so the consumers load it themselves. Whenever it misses L1, that takes
//! longer than the `dot` that it scales, and the tensor cores would idle.

use super::idle_iterations;
use crate::ir::*;
use crate::symbolic::{Expr, Symbol, Var};

pub fn load_scalars_ahead(function: &Function) -> Function {
    // An iteration that loads for the next one has an effect.
    let mut function = idle_iterations::remove(function).into_owned();
    let mut body = std::mem::take(&mut function.body);
    visit(&mut function, &mut body);
    function.body = body;
    rewrite(&function, &Refold)
}

fn visit(function: &mut Function, block: &mut Block) {
    for mut statement in std::mem::take(&mut block.statements) {
        statement.op.blocks_mut().into_iter().for_each(|inner| visit(function, inner));
        if let Op::For { counter, start, end, initial, body } = &mut statement.op {
            let counter = Var::Counter(*counter);
            let next = (Expr::symbol(counter, &*start, &*end - 1) + 1).minimum(&*end - 1);
            for load in take_scales(function, body) {
                let [first, ahead, unused] =
                    [(); 3].map(|()| function.declare(function.ty(load.results[0]).clone()));
                let has_iterations = &*end - &*start - 1;
                block.statements.push(moved(&load, first, (counter, start), Some(has_iterations)));
                // Any earlier, ptxas waits for it between the `dot`s, to move it to a uniform register.
                let after_dots =
                    body.statements.iter().rposition(is_dot).map_or(0, |last| last + 1);
                body.statements.insert(after_dots, moved(&load, ahead, (counter, &next), None));
                initial.push(first);
                body.parameters.push(load.results[0]);
                body.yields.push(ahead);
                statement.results.push(unused);
            }
        }
        block.statements.push(statement);
    }
}

fn is_dot(statement: &Statement) -> bool {
    matches!(statement.op, Op::Dot { .. })
}

/// Removes the loads of floats that are first needed after a `dot`, and whose places follow from the counter.
fn take_scales(function: &Function, body: &mut Block) -> Vec<Statement> {
    let Some(first_dot) = body.statements.iter().position(is_dot).filter(|_| !body.writes()) else {
        return Vec::new();
    };
    let needed: Vec<_> = body.statements[..=first_dot].iter().flat_map(Statement::uses).collect();
    let is_scale = |statement: &mut Statement| {
        let (Op::Load(_), &[value]) = (&statement.op, &statement.results[..]) else { return false };
        let ty = function.ty(value);
        ty.is_single()
            && ty.dtype.is_float()
            && statement.uses().is_empty()
            && !needed.contains(&value)
    };
    body.statements.extract_if(.., is_scale).collect()
}

/// The same load for another value of the counter, and perhaps with one more guard.
fn moved(
    load: &Statement,
    result: Value,
    (counter, value): (Var, &Expr),
    guard: Option<Expr>,
) -> Statement {
    let mut op = load.op.clone();
    for expr in op.exprs_mut() {
        *expr = expr.substitute(&|symbol: &Symbol| (symbol.var == counter).then(|| value.clone()));
    }
    op.access_mut().expect("it is a load").guards.extend(guard);
    Statement { site: load.site, ..Statement::detached(vec![result], op) }
}
