//! Reductions and matrix products of symbolic tensors.

use super::graph::{NodeId, Op, Reduction};
use super::maths::widened;
use super::sizes::{Arithmetic, ONE};
use super::tracer::{Tracer, refuse, symbolic, with};
use super::{Dims, Symbolic, SymbolicSize};
use crate::{DType, ErrorKind, Result};

impl Tracer {
    /// The result has at least 32 bits.
    fn reduce(&mut self, reduction: Reduction, x: NodeId, dims: impl Dims) -> Result<NodeId> {
        let dtype = match self.node(x).dtype {
            dtype if dtype.is_float() || dtype == DType::U64 => widened(dtype),
            _ => DType::I64,
        };
        let x = self.cast(x, dtype)?;
        let mut shape = self.shape(x);
        let mut axes = self.axes(dims, &shape)?;
        axes.retain(|&axis| shape[axis] != ONE);
        axes.sort_unstable();
        let sizes = &mut self.graph.sizes;
        let mut has_elements =
            |&axis: &usize| sizes.computed(Arithmetic::Sub, shape[axis], ONE).is_some();
        if reduction != Reduction::Sum && !axes.iter().all(&mut has_elements) {
            return refuse(
                ErrorKind::Shape,
                format!("{:?} has no extreme along an empty dimension", self.hints(&shape)),
            );
        }
        axes.iter().for_each(|&axis| shape[axis] = ONE);
        if axes.is_empty() {
            Ok(x)
        } else {
            self.add(Op::Reduce(reduction, axes), &[x], dtype, &shape)
        }
    }

    fn matmul(&mut self, a: NodeId, b: NodeId) -> Result<NodeId> {
        let (dtype, _) = self.common_type(&[a, b]);
        if !dtype.is_float() {
            return refuse(
                ErrorKind::Argument,
                format!("a matrix product takes floats, not {dtype}"),
            );
        }
        let [a, b] = [self.cast(a, dtype)?, self.cast(b, dtype)?];
        let shapes = [self.shape(a), self.shape(b)];
        let (a_batch, b_batch, [m, k, n]) = match shapes
            .each_ref()
            .map(|shape| shape.split_last_chunk())
        {
            [Some((a_batch, &[m, k])), Some((b_batch, &[depth, n]))]
                if self.graph.sizes.unify(k, depth) =>
            {
                (a_batch, b_batch, [m, k, n])
            }
            _ => {
                let [a, b] = shapes.map(|shape| self.hints(&shape));
                return refuse(
                    ErrorKind::Shape,
                    format!(
                        "a matrix product takes [..., m, k] and [..., k, n], not {a:?} and {b:?}"
                    ),
                );
            }
        };
        // All rows meet the same matrix, so they are one product, and so is that matrix's gradient.
        if let (false, true, Some(rows)) = (
            a_batch.is_empty(),
            b_batch.is_empty(),
            self.graph.sizes.product(&[a_batch, &[m]].concat()),
        ) {
            let a = self.reshape(a, &[rows, k])?;
            let product = self.matmul(a, b)?;
            return self.reshape(product, &[a_batch, &[m, n]].concat());
        }
        let batch = self.common_shape(&[a_batch.to_vec(), b_batch.to_vec()])?;
        let whole = |sizes: [_; 2]| [&batch[..], &sizes].concat();
        let operands = [self.broadcast(a, &whole([m, k]))?, self.broadcast(b, &whole([k, n]))?];
        self.add(Op::Matmul, &operands, dtype, &whole([m, n]))
    }
}

impl Symbolic {
    #[track_caller]
    fn reduced(self, reduction: Reduction, dims: impl Dims) -> Symbolic {
        symbolic(|tracer| tracer.reduce(reduction, tracer.id(self)?, dims))
    }

    /// The sum over some dimensions, which keep a size of 1, as in all reductions. Floats are added in at least 32 bits
    /// and rounded once. Integers and `bool`s give 64 bits.
    #[track_caller]
    pub fn sum(self, dims: impl Dims) -> Symbolic {
        let (sum, dtype) = (self.reduced(Reduction::Sum, dims), self.dtype());
        if dtype.is_float() { sum.to(dtype) } else { sum }
    }

    /// The mean, which of no elements is NaN.
    #[track_caller]
    pub fn mean(self, dims: impl Dims) -> Symbolic {
        let shape = self.shape();
        let dims = dims.list(shape.len());
        let axes = with(|tracer| tracer.axes(dims.clone(), &tracer.node(tracer.id(self)?).shape));
        let mut axes = axes.unwrap_or_default();
        axes.sort_unstable();
        let count = axes.iter().fold(SymbolicSize::from(1), |count, &axis| count * shape[axis]);
        let (x, dtype) = self.as_wide_float();
        let mean = (x.sum(dims) * (1.0 / Symbolic::from(count))).to(dtype);
        with(|tracer| Ok(tracer.means.insert(tracer.id(mean)?, (tracer.id(self)?, axes))));
        mean
    }

    /// The largest element, or NaN if there is one. Equal ones share the gradient.
    #[track_caller]
    pub fn amax(self, dims: impl Dims) -> Symbolic {
        self.reduced(Reduction::Max, dims).to(self.dtype())
    }

    /// Likewise the smallest.
    #[track_caller]
    pub fn amin(self, dims: impl Dims) -> Symbolic {
        self.reduced(Reduction::Min, dims).to(self.dtype())
    }

    /// The softmax along a dimension, rounded once.
    #[track_caller]
    pub fn softmax(self, dim: isize) -> Symbolic {
        let (x, dtype) = self.as_wide_float();
        let powers = (x - x.detach().amax(dim)).exp();
        (powers * (1.0 / powers.sum(dim))).to(dtype)
    }

    /// Its logarithm.
    #[track_caller]
    pub fn log_softmax(self, dim: isize) -> Symbolic {
        let (x, dtype) = self.as_wide_float();
        let shifted = x - x.detach().amax(dim);
        (shifted - shifted.exp().sum(dim).log()).to(dtype)
    }

    /// The product of `[..., m, k]` and `[..., k, n]`, whose batch dimensions broadcast.
    #[track_caller]
    pub fn matmul(self, other: Symbolic) -> Symbolic {
        symbolic(|tracer| tracer.matmul(tracer.id(self)?, tracer.id(other)?))
    }
}
