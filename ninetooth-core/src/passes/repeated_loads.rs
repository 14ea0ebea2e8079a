//! Makes a load that repeats its elements along an axis, as that of a broadcast view does, a smaller load and a broadcast.
//!
//! Otherwise it would count as a whole tile of traffic and registers, and its other axis would have a vote on the layout.
//! An element whose guards fail may then not be 0, so this comes before the passes that rely on that.

use crate::ir::{Access, Builder, Op, Pass, Program, TileType, Value, rewrite};
use crate::symbolic::{Expr, Var};

/// Beside a `dot`, whole tiles are what TMA and the tensor cores need.
pub fn narrow_repeated_loads(program: Program) -> Program {
    let function = &program.function;
    if function.has_dot() {
        return program;
    }
    let pass = RepeatedLoads { program: &program, written: super::written_tensors(&program) };
    let has_any = function.statements().iter().any(|statement| {
        let Op::Load(access) = &statement.op else { return false };
        let is_single = |value| function.ty(value).is_single();
        pass.narrowed(access, &function.ty(statement.results[0]).shape, &is_single).is_some()
    });
    if has_any { program.with(rewrite(function, &pass)) } else { program }
}

struct RepeatedLoads<'a> {
    program: &'a Program,
    written: Vec<bool>,
}

impl RepeatedLoads<'_> {
    /// The access and the shape of the first element along each axis that repeats it.
    fn narrowed(
        &self,
        access: &Access,
        shape: &[Expr],
        is_single: &dyn Fn(Value) -> bool,
    ) -> Option<(Access, Vec<Expr>)> {
        let names_tile = |expr: &Expr| {
            expr.mentions(|var| matches!(var, Var::Value(value) if !is_single(Value(value))))
        };
        let is_gather = access.coordinates.iter().chain(&access.guards).any(names_tile);
        (shape.len() > 1 && !is_gather && !self.written[access.tensor]).then_some(())?;
        let offset = self.program.offset(access);
        let (mut access, mut narrow) = (access.clone(), shape.to_vec());
        for (axis, extent) in narrow.iter_mut().enumerate() {
            let first = |expr: &Expr| expr.with(Var::Element(axis), &0.into());
            let is_weaker = |guard: &Expr| (first(guard) - guard).is_non_negative();
            if !offset.mentions(|var| var == Var::Element(axis))
                && access.guards.iter().all(is_weaker)
            {
                access.coordinates = access.coordinates.iter().map(first).collect();
                access.guards = access.guards.iter().map(first).collect();
                *extent = 1.into();
            }
        }
        (narrow != shape).then_some((access, narrow))
    }
}

impl Pass for RepeatedLoads<'_> {
    fn expand(&self, builder: &mut Builder, op: &Op, shape: &[Expr]) -> Option<Vec<Value>> {
        let Op::Load(access) = op else { return None };
        let (access, narrow) =
            self.narrowed(access, shape, &|value| builder.ty(value).is_single())?;
        let dtype = self.program.tensors[access.tensor].dtype;
        let once = builder.load(access, TileType::new(dtype, &narrow));
        Some(vec![builder.broadcast(once, shape)])
    }
}
