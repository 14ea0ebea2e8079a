//! Lets a program end at once if none of the tiles that it writes exists.
//!
//! Over a jagged dimension, the grid has room for the longest entry, so most programs may be empty. Their work goes
//! behind a branch, which the tile scheduler can then see through.

use rustc_hash::FxHashSet;

use crate::element::DType;
use crate::ir::{Block, Function, Op, Statement, TileType, Value, named_values, names_element};
use crate::symbolic::{Binary, Expr, Node, Var};

/// `written` says for each tensor whether the program writes it.
pub fn skip(function: &mut Function, grid: &[Expr], written: &[bool]) {
    let early = early_scalars(function, written);
    let is_decisive = |guard: &&Expr| {
        let named = named_values(guard);
        let is_uniform =
            !names_element(guard) && !guard.mentions(|var| matches!(var, Var::Counter(_)));
        is_uniform && !named.is_empty() && named.iter().all(|value| early.contains(value))
    };
    let writes = function.statements().into_iter().filter(|statement| statement.op.writes());
    let guards = writes.filter_map(|statement| statement.op.access()).map(|access| &access.guards);
    let decide =
        |guards: &[Expr]| guards.iter().filter(is_decisive).cloned().reduce(|a, b| a.minimum(b));
    let of_each = guards.map(|guards| {
        let of_tiles = || guards.iter().filter_map(|guard| of_flattened_tile(guard, grid));
        decide(guards).or_else(|| decide(&Vec::from_iter(of_tiles())))
    });
    let Some(of_each) = of_each.collect::<Option<Vec<_>>>() else { return };
    let Some(any) = of_each.into_iter().reduce(|a, b| a.maximum(b)) else { return };

    let mut needed: FxHashSet<_> = named_values(&any).into_iter().collect();
    for statement in function.body.statements.iter().rev() {
        if statement.results.iter().any(|result| needed.contains(result)) {
            needed.extend(statement.op.operands());
        }
    }
    let is_needed =
        |statement: &Statement| statement.results.iter().any(|result| needed.contains(result));
    let (mut before, rest): (Vec<_>, _) = function.body.statements.drain(..).partition(is_needed);
    let site = before.last().and_then(|statement| statement.site);
    let condition = function.declare(TileType::new(DType::Bool, &[]));
    let branch = Op::If {
        condition,
        then: Block { statements: rest, ..Block::default() },
        otherwise: Block::default(),
    };
    for (results, op) in [(vec![condition], Op::Test(any)), (Vec::new(), branch)] {
        before.push(Statement { site, ..Statement::detached(results, op) });
    }
    function.body.statements = before;
}

/// A jagged dimension that was flattened with the next one has a guard for each element, `last - row / group >= 0`, and
/// none for its tiles. This is that of a tile's first row, as a bound on the program's place along one axis.
fn of_flattened_tile(guard: &Expr, grid: &[Expr]) -> Option<Expr> {
    let (row, group) =
        guard.terms().iter().find_map(|term| match (&term.factors[..], term.coefficient) {
            ([quotient], -1) => match quotient.node() {
                Node::Binary(Binary::Div, row, group) if names_element(row) => {
                    Some((row, group.as_constant()?))
                }
                _ => None,
            },
            _ => None,
        })?;
    let last = guard + row.floor_div(group);
    let first_row =
        row.substitute(&|symbol| matches!(symbol.var, Var::Element(_)).then(|| 0.into()));
    (row - &first_row).is_non_negative().then_some(())?;
    grid.iter().enumerate().find_map(|(axis, programs)| {
        // The algebra takes whole groups out of the quotient.
        let (groups, last) = last.linear_in(Var::Program(axis))?;
        let (rows, start) = first_row.linear_in(Var::Program(axis))?;
        let rows = (rows - groups * group).as_constant().filter(|&rows| rows > 0 && start.is(0))?;
        // Within these bounds, the product is no larger than the rows of the grid.
        let length = (last + 1).bounded(0, (programs * rows).ceil_div(group));
        Some((length * group).ceil_div(rows) - Expr::index(Var::Program(axis), programs) - 1)
    })
}

/// The scalars that can be had before anything else runs.
fn early_scalars(function: &Function, written: &[bool]) -> FxHashSet<Value> {
    let mut early = FxHashSet::default();
    for Statement { results, op, .. } in &function.body.statements {
        let may_move = op.is_pure() || matches!(op, Op::Load(access) if !written[access.tensor]);
        if may_move
            && function.ty(results[0]).is_single()
            && op.operands().iter().all(|operand| early.contains(operand))
        {
            early.insert(results[0]);
        }
    }
    early
}
