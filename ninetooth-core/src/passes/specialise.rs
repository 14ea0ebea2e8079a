//! Puts the facts of a launch and the block sizes of a config into a trace.
//!
//! That is one substitution. Folding does the rest: tests that now always hold go, a loop that now
//! runs once is inlined, and loads that it repeated become one.

use super::{Program, Storage};
use crate::space::Facts;
use crate::symbolic::{Expr, Symbol, Var};
use crate::tile::{Pass, rewrite};
use crate::trace::Trace;

/// One program for each `apply`.
pub fn specialise(trace: &Trace, facts: &Facts, metas: &[i64]) -> Vec<Program> {
    let pass = Specialise { arguments: facts.substitutions(trace), metas };
    let all = |exprs: &[Expr]| exprs.iter().map(|expr| pass.substitute(expr)).collect();
    let tensors =
        trace.signature.tensors.iter().zip(&facts.alignments).map(|(info, &alignment)| Storage {
            dtype: info.dtype,
            shape: all(&info.shape),
            strides: all(&info.strides),
            alignment,
            is_scratch: info.parameter.is_none(),
        });
    let tensors: Vec<_> = tensors.collect();
    let program = |stage: &crate::trace::Stage| Program {
        grid: all(&stage.grid),
        function: rewrite(&stage.function, &pass),
        tensors: tensors.clone(),
    };
    trace.stages.iter().map(program).collect()
}

/// The least extent of at least `size` that is 1, 3, 5 or 7 times a power of two.
pub fn size_class(size: i64) -> i64 {
    let size = size.clamp(1, 1 << 60) as u64;
    size.next_multiple_of(1 << size.ilog2().saturating_sub(2)) as i64
}

struct Specialise<'a> {
    arguments: Vec<Expr>,
    metas: &'a [i64],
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

    fn symbol(&self, symbol: &Symbol) -> Option<Expr> {
        match symbol.var {
            Var::Argument(index) => Some(self.arguments[index].clone()),
            Var::Meta(index) => Some(self.metas[index].into()),
            _ => None,
        }
    }
}
