//! Finds the index maps that tiles of positions, and masks of edges, were made of.

use super::{Op, TileType, Value, named_values};
use crate::element::Operator;
use crate::symbolic::{Expr, Var};

/// Gives a value's definition, if it is pure, and its type.
pub type Lookup<'a, 'f> = &'f dyn Fn(Value) -> Option<(&'a Op, &'a TileType)>;

/// The index map that a tile of integers equals in its low 32 bits, if that names no value.
pub fn as_position(value: Value, lookup: Lookup<'_, '_>) -> Option<Expr> {
    let (op, _) = lookup(value).filter(|(_, ty)| ty.dtype.is_integer() && ty.dtype.size() >= 4)?;
    let position = match op {
        Op::Index(expr) => expr.clone(),
        Op::Map(Operator::Convert(_), source) => as_position(source[0], lookup)?,
        Op::Remap(source, coordinates) => at(&as_position(*source, lookup)?, coordinates),
        _ => return None,
    };
    named_values(&position).is_empty().then_some(position)
}

/// Whether positions rise in steps of 1 along an axis, and all lie in `0..end`.
pub fn rises_along(position: &Expr, axis: usize, end: i64) -> bool {
    let range = position.range();
    position.linear_in(Var::Element(axis)).is_some_and(|(slope, _)| slope.is(1))
        && range.low >= 0
        && range.high < end
}

/// Index maps that are all at least 0 exactly where a mask is true, if they name no value. It looks through at most
/// `depth` statements in a row.
pub fn as_tests(mask: Value, lookup: Lookup<'_, '_>, depth: usize) -> Option<Vec<Expr>> {
    let inner = |mask| as_tests(mask, lookup, depth.checked_sub(1)?);
    let tests = match lookup(mask)?.0 {
        Op::Test(test) => vec![test.clone()],
        Op::Map(Operator::And, sides) => [inner(sides[0])?, inner(sides[1])?].concat(),
        Op::Remap(source, coordinates) => {
            inner(*source)?.iter().map(|test| at(test, coordinates)).collect()
        }
        _ => return None,
    };
    tests.iter().all(|test| named_values(test).is_empty()).then_some(tests)
}

/// An index map of one tile, at the elements that another takes from it.
pub(super) fn at(expr: &Expr, coordinates: &[Expr]) -> Expr {
    expr.substitute(&|symbol| match symbol.var {
        Var::Element(axis) => Some(coordinates[axis].clone()),
        _ => None,
    })
}
