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
    /// The place of its `apply` in the kernel. A pass may make several programs of one.
    pub apply: usize,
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
    pub home: Home,
}

/// The memory that holds a tensor. Only passes for a GPU make tensors in shared memory, which have constant shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Argument,
    Scratch,
    /// The shared memory of the program's block.
    Block,
    /// The shared memory of the blocks of a cluster. The first coordinate is the rank of a block, and has a stride
    /// of 0. A block may store to any rank, and loads only from its own.
    Cluster,
}

impl Storage {
    /// A row-major tensor that a pass adds.
    pub fn packed(dtype: DType, shape: Vec<Expr>, home: Home) -> Storage {
        let strides = (1..=shape.len()).map(|next| shape[next..].iter().product()).collect();
        let alignment = if home == Home::Scratch { 16 } else { dtype.size() };
        Storage { dtype, shape, strides, alignment, home }
    }

    pub fn is_in_shared_memory(&self) -> bool {
        matches!(self.home, Home::Block | Home::Cluster)
    }

    /// Scratch tensors share one allocation, in which each starts at a multiple of this many bytes.
    pub const SCRATCH_ALIGNMENT: usize = 256;

    /// The total size of its elements, for the cost model.
    pub fn bytes(&self, arguments: &[i64]) -> f64 {
        let sizes = self.shape.iter().map(|size| evaluate(size, arguments) as f64);
        sizes.product::<f64>() * self.dtype.size() as f64
    }
}

impl Program {
    /// The same program with another body.
    pub fn with(&self, function: Function) -> Program {
        let Program { apply, grid, tensors, .. } = self;
        Program { apply: *apply, grid: grid.clone(), function, tensors: tensors.clone() }
    }

    /// The blocks that exchange values through their shared memory, and so must be a cluster.
    pub fn cluster(&self) -> usize {
        let exchange = self.tensors.iter().find(|storage| storage.home == Home::Cluster);
        exchange.map_or(1, |storage| storage.shape[0].offset() as usize)
    }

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
        contended && !self.tensors[tensor].is_in_shared_memory()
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
