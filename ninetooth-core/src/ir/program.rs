//! A specialised `apply`: its function, its grid, and how its tensors lie in memory.

use std::fmt;

use super::{Access, Function, Op, named_values};
use crate::commas;
use crate::element::DType;
use crate::symbolic::Expr;

/// One `apply`, for one set of facts and block sizes. Its tiles have constant extents, and
/// `Var::Argument` stands for the values that `Facts::reduce` gives.
#[derive(Clone, Debug)]
pub struct Program {
    pub grid: Vec<Expr>,
    pub function: Function,
    pub tensors: Vec<Storage>,
}

/// A tensor's type and its layout in memory.
#[derive(Clone, Debug)]
pub struct Storage {
    pub dtype: DType,
    pub shape: Vec<Expr>,
    pub strides: Vec<Expr>,
    /// The alignment of its first element, in bytes, up to 16.
    pub alignment: usize,
    pub is_scratch: bool,
}

impl Storage {
    /// Scratch tensors share one allocation, in which each starts at a multiple of this many bytes.
    pub const SCRATCH_ALIGNMENT: usize = 256;

    /// The total size of its elements, for the cost model.
    pub fn bytes(&self, arguments: &[i64]) -> f64 {
        let sizes = self.shape.iter().map(|size| evaluate(size, arguments) as f64);
        sizes.product::<f64>() * self.dtype.size() as f64
    }
}

impl Program {
    /// Each accessed element's offset from the start of the tensor, in elements.
    pub fn offset(&self, access: &Access) -> Expr {
        let strides = &self.tensors[access.tensor].strides;
        access
            .coordinates
            .iter()
            .zip(strides)
            .map(|(index, stride)| index * stride)
            .sum::<Expr>()
            .recombine()
    }

    /// Whether the addresses or guards of an access depend on a tile, and not only on scalars.
    pub fn is_indirect(&self, access: &Access) -> bool {
        let mut named = access.coordinates.iter().chain(&access.guards).flat_map(named_values);
        named.any(|value| !self.function.ty(value).is_single())
    }

    /// The number of programs for these arguments.
    pub fn count(&self, arguments: &[i64]) -> i64 {
        self.grid.iter().fold(1, |count, extent| count.saturating_mul(evaluate(extent, arguments)))
    }

    /// Whether programs may collide in a tensor, through atomics or scatters.
    pub fn is_contended(&self, tensor: usize) -> bool {
        let mut contended = false;
        self.function.body.walk(&mut |statement| {
            let collides =
                |access: &Access| access.scatters || matches!(statement.op, Op::Atomic(..));
            contended |= statement
                .op
                .access()
                .is_some_and(|access| access.tensor == tensor && collides(access));
        });
        contended
    }

    /// Every expression that a program computes.
    pub fn index_maps(&self) -> Vec<Expr> {
        let mut maps = self.grid.clone();
        self.function.body.walk(&mut |statement| {
            maps.extend(statement.op.exprs().into_iter().cloned());
            maps.extend(statement.op.access().map(|access| self.offset(access)));
        });
        maps.sort_unstable();
        maps.dedup();
        maps
    }
}

/// The value of a specialised expression, with anything but the arguments at 0.
pub fn evaluate(expr: &Expr, arguments: &[i64]) -> i64 {
    expr.evaluate(&|var| var.among(arguments).unwrap_or(0))
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Storage { dtype, shape, strides, alignment, .. }) in
            self.tensors.iter().enumerate()
        {
            writeln!(
                f,
                "tensor{index} is {dtype}{shape:?} by {strides:?}, aligned to {alignment}"
            )?;
        }
        write!(f, "apply over [{}]\n{}", commas(&self.grid), self.function)
    }
}
