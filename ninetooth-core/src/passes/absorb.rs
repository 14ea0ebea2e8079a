//! Folds into a load the transposes and the zeroing of out-of-bounds elements that follow it, so
//! that an operand of a `dot` can go from memory to the tensor cores without passing through
//! registers.

use crate::element::Operator;
use crate::ir::{Access, Builder, Op, Pass, TileType, Value, named_values};
use crate::symbolic::{Expr, Var};

pub struct Absorb<'a> {
    /// For each tensor, whether the program writes it. A load of any other tensor may be repeated
    /// anywhere.
    pub written: &'a [bool],
}

impl Pass for Absorb<'_> {
    fn expand(&self, builder: &mut Builder, op: &Op, shape: &[Expr]) -> Option<Vec<Value>> {
        let (source, access) = match op {
            Op::Map(Operator::Select, operands) if builder.as_constant(operands[2]) == Some(0) => {
                let mut access = self.repeatable_load(builder, operands[1])?;
                access.guards.extend(as_guards(builder, operands[0])?);
                (operands[1], access)
            }
            Op::Remap(source, coordinates) => {
                let access = self.repeatable_load(builder, *source)?;
                if !is_transpose(builder, *source, coordinates, shape) {
                    return None;
                }
                let mut compose_all = |exprs: &[Expr]| {
                    exprs.iter().map(|expr| compose(builder, expr, coordinates, shape)).collect()
                };
                let access = Access {
                    coordinates: compose_all(&access.coordinates),
                    guards: compose_all(&access.guards),
                    ..access
                };
                (*source, access)
            }
            _ => return None,
        };
        Some(vec![builder.load(access, TileType::new(builder.dtype(source), shape))])
    }
}

/// Drops the zeroing of elements for which their load has already given 0.
pub struct DropZeroing<'a>(pub Absorb<'a>);

impl Pass for DropZeroing<'_> {
    fn expand(&self, builder: &mut Builder, op: &Op, _: &[Expr]) -> Option<Vec<Value>> {
        let Op::Map(Operator::Select, operands) = op else { return None };
        (builder.as_constant(operands[2]) == Some(0)).then_some(())?;
        let access = self.0.repeatable_load(builder, operands[1])?;
        let tests = as_guards(builder, operands[0])?;
        tests.iter().all(|test| test.follows_from(&access.guards)).then(|| vec![operands[1]])
    }
}

impl Absorb<'_> {
    fn repeatable_load(&self, builder: &Builder, value: Value) -> Option<Access> {
        let access = builder.definition(value)?.access()?;
        (!self.written[access.tensor]).then(|| access.clone())
    }
}

/// Whether a remap to `shape` only reorders its source's axes, and adds or removes axes of extent 1.
fn is_transpose(builder: &Builder, source: Value, coordinates: &[Expr], shape: &[Expr]) -> bool {
    let indices = builder.element_indices(shape);
    let source_shape = builder.shape(source);
    let runs_along_one_axis = |(index, extent): (&Expr, &Expr)| {
        let axes =
            coordinates.iter().zip(&source_shape).filter(|&(coordinate, _)| coordinate == index);
        extent.is(1) || axes.map(|(_, source_extent)| source_extent).eq([extent])
    };
    coordinates.iter().all(|coordinate| coordinate.is(0) || indices.contains(coordinate))
        && indices.iter().zip(shape).all(runs_along_one_axis)
}

/// Expressions that are all at least 0 exactly where a `bool` tile is true.
fn as_guards(builder: &mut Builder, condition: Value) -> Option<Vec<Expr>> {
    Some(match builder.definition(condition)?.clone() {
        Op::Constant(bits) => vec![(bits as i64 - 1).into()],
        Op::Test(test) => vec![test],
        Op::Map(Operator::And, sides) => {
            [as_guards(builder, sides[0])?, as_guards(builder, sides[1])?].concat()
        }
        Op::Remap(source, coordinates) => {
            let shape = builder.shape(condition);
            let inner = as_guards(builder, source)?;
            inner.iter().map(|test| compose(builder, test, &coordinates, &shape)).collect()
        }
        _ => return None,
    })
}

/// Rewrites an index map of a remap's source in terms of the elements of the remap's `shape`.
fn compose(builder: &mut Builder, expr: &Expr, coordinates: &[Expr], shape: &[Expr]) -> Expr {
    let mut renamed = Vec::new();
    for value in named_values(expr) {
        if !builder.ty(value).is_single() {
            let value_shape = builder.shape(value);
            let varying = coordinates.iter().zip(&value_shape).filter(|(_, extent)| !extent.is(1));
            let narrow = builder.narrowest(shape, varying.map(|(coordinate, _)| coordinate));
            renamed
                .push((Var::Value(value.0), builder.remap(value, coordinates.to_vec(), &narrow)));
        }
    }
    expr.substitute(&|symbol| match symbol.var {
        Var::Element(axis) => Some(coordinates[axis].clone()),
        var => {
            let (_, value) = renamed.iter().find(|(old, _)| *old == var)?;
            Some(Expr::symbol(Var::Value(value.0), &symbol.lower, &symbol.upper))
        }
    })
}
