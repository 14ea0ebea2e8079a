//! Substitutes the facts of a launch and the block sizes of a config into a trace.
//!
//! Folding does the rest: tests that now always hold are removed, a loop that now runs once is
//! inlined, and the loads that it repeated are merged.

mod broadcasts;
mod facts;
mod general;

pub use facts::{Binding, Fact, Facts};
pub use general::Common;

use crate::element::Operator;
use crate::ir::{Builder, Home, Op, Pass, Program, Storage, Value, rewrite};
use crate::symbolic::{Expr, Symbol, Var};
use crate::trace::Trace;

/// One program for each `apply`.
pub fn specialise(trace: &Trace, facts: &Facts, tunables: &[i64]) -> Vec<Program> {
    let mut arguments = facts.substitutions(trace);
    let has_clamps = broadcasts::equate_sizes(trace, &mut arguments);
    let pass = Specialise { arguments, tunables };
    let substitute_all = |exprs: &[Expr]| exprs.iter().map(|expr| pass.substitute(expr)).collect();
    let tensors =
        trace.signature.tensors.iter().zip(&facts.alignments).map(|(info, &alignment)| Storage {
            dtype: info.dtype,
            shape: substitute_all(&info.shape),
            strides: substitute_all(&info.strides),
            alignment,
            home: if info.parameter.is_some() { Home::Argument } else { Home::Scratch },
        });
    let tensors: Vec<_> = tensors.collect();
    let program = |(place, apply): (usize, &crate::trace::TracedApply)| {
        let mut function = rewrite(&apply.function, &pass);
        if has_clamps {
            broadcasts::drop_clamps(&mut function.body);
        }
        Program {
            apply: place,
            grid: substitute_all(&apply.grid),
            function,
            tensors: tensors.clone(),
        }
    };
    trace.applies.iter().enumerate().map(program).collect()
}

/// The least extent of at least `size` that is 1, 3, 5 or 7 times a power of two.
pub fn size_class(size: i64) -> i64 {
    let size = size.clamp(1, 1 << 60) as u64;
    size.next_multiple_of(1 << size.ilog2().saturating_sub(2)) as i64
}

/// Whether an expression depends on the config.
pub(crate) fn names_tunable(expr: &Expr) -> bool {
    expr.mentions(|var| matches!(var, Var::Tunable(_)))
}

struct Specialise<'a> {
    arguments: Vec<Expr>,
    tunables: &'a [i64],
}

impl Specialise<'_> {
    fn substitute(&self, expr: &Expr) -> Expr {
        expr.substitute(&|symbol| self.symbol(symbol))
    }
}

impl Pass for Specialise<'_> {
    fn extent(&self, extent: &Expr) -> Expr {
        size_class(self.substitute(extent).range().high).into()
    }

    fn tightens_bounds(&self) -> bool {
        true
    }

    /// Drops a clamp that the bounds of a scalar make needless.
    fn expand(&self, builder: &mut Builder, op: &Op, shape: &[Expr]) -> Option<Vec<Value>> {
        let Op::Map(operator @ (Operator::Min | Operator::Max), operands) = op else { return None };
        if !shape.is_empty() || !builder.dtype(operands[0]).is_integer() {
            return None;
        }
        let bounds = [0, 1].map(|side| builder.bounds(operands[side]));
        let lesser = (0..2).find(|&side| bounds[side].are_at_most(&bounds[1 - side]))?;
        Some(vec![operands[if *operator == Operator::Min { lesser } else { 1 - lesser }]])
    }

    fn symbol(&self, symbol: &Symbol) -> Option<Expr> {
        match symbol.var {
            Var::Argument(index) => Some(self.arguments[index].clone()),
            Var::Tunable(index) => Some(self.tunables[index].into()),
            _ => None,
        }
    }
}
