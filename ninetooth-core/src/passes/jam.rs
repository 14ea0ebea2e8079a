//! Unroll-and-jam over the grid: one program does the work of two neighbours, and loads once what both need.
//!
//! A larger block size does the same, but in `sum += dot(a, b) * scale` it needs registers for the whole sum and for the
//! whole `dot`. Two jammed programs take turns in the registers of one `dot`. They may also have a scale each.
//!
//! Where the axis is odd, its last program runs twice, and stores nothing the second time.

use rustc_hash::FxHashSet;

use super::scalars_ahead::load_scalars_ahead;
use crate::ir::{Builder, Function, Op, Pass, Program, Statement, Value, interleave};
use crate::symbolic::{Expr, Symbol, Var};

/// Jams along the axis that saves the most loads. `None` if none saves any, or if the program may read what it writes.
pub fn jam(program: &Program) -> Option<Program> {
    let statements = program.function.statements();
    let written = statements.iter().filter(|it| it.op.writes()).filter_map(|it| it.op.access());
    let written: FxHashSet<_> = written.map(|access| access.tensor).collect();
    let reads_written = |it: &&Statement| {
        !it.results.is_empty() && it.op.access().is_some_and(|it| written.contains(&it.tensor))
    };
    (!statements.iter().any(reads_written)).then_some(())?;

    let axes = (0..program.grid.len()).rev().filter(|&axis| !program.grid[axis].is(1));
    let jammed = axes.map(|axis| along(program, axis));
    let mut best = jammed.min_by_key(|jammed| bytes_loaded_in_loops(&jammed.function))?;
    best.function = load_scalars_ahead(&best.function);
    let apart = 2 * bytes_loaded_in_loops(&program.function);
    (bytes_loaded_in_loops(&best.function) < apart).then_some(best)
}

fn along(program: &Program, axis: usize) -> Program {
    let count = &program.grid[axis];
    // Stores name the axis by a variable of their own. It is not clamped, so the algebra can see that they lie apart.
    let in_stores = Var::Program(program.grid.len());
    let mut function = program.function.clone();
    function.body.walk_mut(&mut |statement| {
        if statement.op.writes() {
            for expr in statement.op.exprs_mut() {
                *expr = expr.with(Var::Program(axis), &Expr::index(in_stores, count));
            }
        }
    });
    let pairs = count.ceil_div(2);
    let even = Expr::index(Var::Program(axis), &pairs) * 2;
    let first = Neighbour { axis, in_stores, index: even.clone(), last: None };
    let second = Neighbour { axis, in_stores, index: even + 1, last: Some(count - 1) };
    let mut jammed = program.with(interleave(&function, [&first, &second]));
    jammed.grid[axis] = pairs;
    jammed
}

/// In one iteration of each.
fn bytes_loaded_in_loops(function: &Function) -> usize {
    let statements = function.statements();
    let loops = statements.iter().filter(|it| matches!(it.op, Op::For { .. }));
    let inner = loops.flat_map(|it| it.op.blocks()).flat_map(|body| &body.statements);
    let tiles =
        inner.filter(|it| matches!(it.op, Op::Load(_))).map(|it| function.ty(it.results[0]));
    tiles.map(|tile| tile.elements() * tile.dtype.size()).sum()
}

/// One of the two programs.
struct Neighbour {
    axis: usize,
    in_stores: Var,
    index: Expr,
    /// The last index of the axis, if its own may lie past that.
    last: Option<Expr>,
}

impl Pass for Neighbour {
    fn symbol(&self, symbol: &Symbol) -> Option<Expr> {
        let is_clamped = symbol.var == Var::Program(self.axis);
        match &self.last {
            Some(last) if is_clamped => Some(self.index.minimum(last)),
            _ => (is_clamped || symbol.var == self.in_stores).then(|| self.index.clone()),
        }
    }

    fn expand(&self, builder: &mut Builder, op: &Op, _shape: &[Expr]) -> Option<Vec<Value>> {
        let Op::Store(access, value) = op else { return None };
        let mut access = access.clone();
        access.guards.push(self.last.as_ref()? - &self.index);
        builder.store(access, *value);
        Some(Vec::new())
    }
}
