//! Gives each block several programs, which it runs in a loop. A GPU starts less than one block in a nanosecond, so a
//! grid of very short programs, such as one for each row of a sparse matrix, is otherwise bound by that.

use crate::ir::{Block, Op, Program, Refold, Statement, StatementId, rewrite};
use crate::symbolic::{Expr, Var};

/// Joins each `count` neighbours along the first axis of the grid that has several.
pub fn in_series(mut program: Program, count: usize) -> Program {
    let Some(axis) = program.grid.iter().position(|extent| !extent.is(1)).filter(|_| count > 1)
    else {
        return program;
    };
    let count = count as i64;
    let blocks = (&program.grid[axis] + (count - 1)).floor_div(count);
    let first = Expr::index(Var::Program(axis), &blocks) * count;
    let end = (&program.grid[axis] - &first).minimum(count);
    program.grid[axis] = blocks;

    // Rewriting numbers the loops and the statements anew.
    let counter = usize::MAX;
    let own = first + Expr::index(Var::Counter(counter), count);
    let mut body = std::mem::take(&mut program.function.body);
    body.walk_mut(&mut |statement| {
        for expr in statement.op.exprs_mut() {
            *expr = expr.with(Var::Program(axis), &own);
        }
    });
    let op = Op::For { counter, start: 0.into(), end, initial: Vec::new(), body };
    let each = Statement { id: StatementId::default(), site: None, results: Vec::new(), op };
    program.function.body = Block { statements: vec![each], ..Block::default() };
    program.with(rewrite(&program.function, &Refold))
}
