//! The handles that the body of a fusion computes with.

use std::ops::{Add, Div, Mul, RangeFull, Sub};

use super::graph::{NodeId, Op};
use super::sizes::{Arithmetic, SizeId};
use super::tracer::{self, refuse, symbolic, with};
use crate::{DType, ErrorKind};

/// A whole tensor inside a [`Fusion`](super::Fusion), or a number.
///
/// Operands broadcast as in NumPy. A number takes the type of the tensor beside it, and tensors of two types get the
/// wider. Each operation rounds to its type, fused or not, so cast to `f32` for a long computation in 16 bits.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Symbolic {
    pub(super) trace: u32,
    pub(super) node: NodeId,
}

/// The size of a dimension, which may differ from call to call. It has `+`, `-`, `*` and an exact `/`.
#[derive(Clone, Copy, Debug)]
pub struct SymbolicSize {
    pub(super) trace: u32,
    pub(super) id: SizeId,
}

/// One dimension, an array or a `Vec` of them, or `..` for all. A negative one counts from the end.
pub trait Dims {
    #[doc(hidden)]
    fn list(self, rank: usize) -> Vec<isize>;
}

impl Dims for isize {
    fn list(self, _: usize) -> Vec<isize> {
        vec![self]
    }
}

impl<const N: usize> Dims for [isize; N] {
    fn list(self, _: usize) -> Vec<isize> {
        self.into()
    }
}

impl Dims for Vec<isize> {
    fn list(self, _: usize) -> Vec<isize> {
        self
    }
}

impl Dims for RangeFull {
    fn list(self, rank: usize) -> Vec<isize> {
        (0..rank as isize).collect()
    }
}

impl Symbolic {
    /// What an operation gives after an error.
    pub(super) const INVALID: Symbolic = Symbolic { trace: 0, node: 0 };

    /// The type of its elements.
    #[track_caller]
    pub fn dtype(self) -> DType {
        with(|tracer| Ok(tracer.node(tracer.id(self)?).dtype)).unwrap_or(DType::F32)
    }

    /// The size of each dimension.
    #[track_caller]
    pub fn shape(self) -> Vec<SymbolicSize> {
        let shape = with(|tracer| {
            let shape = tracer.shape(tracer.id(self)?);
            Ok(shape.into_iter().map(|id| tracer.size_handle(id)).collect())
        });
        shape.unwrap_or_default()
    }

    /// The size of one dimension.
    #[track_caller]
    pub fn size(self, dim: isize) -> SymbolicSize {
        tracer::size(|tracer| {
            let shape = tracer.shape(tracer.id(self)?);
            Ok(shape[tracer.axis(dim, &shape)?])
        })
    }
}

/// The numbers from 0 up to `length`, in `i64`.
#[track_caller]
pub fn arange(length: impl Into<SymbolicSize>) -> Symbolic {
    positions(&[length.into()])
}

#[track_caller]
pub(super) fn positions(shape: &[SymbolicSize]) -> Symbolic {
    symbolic(|tracer| {
        let shape =
            shape.iter().map(|&size| tracer.size_id(size)).collect::<Result<Vec<_>, _>>()?;
        tracer.add(Op::Position, &[], DType::I64, &shape)
    })
}

impl From<f64> for Symbolic {
    #[track_caller]
    fn from(value: f64) -> Symbolic {
        symbolic(|tracer| tracer.number(Op::Constant(value.to_bits()), DType::F64))
    }
}

impl From<i64> for Symbolic {
    #[track_caller]
    fn from(value: i64) -> Symbolic {
        symbolic(|tracer| tracer.number(Op::Constant(value as u64), DType::I64))
    }
}

impl From<SymbolicSize> for Symbolic {
    #[track_caller]
    fn from(size: SymbolicSize) -> Symbolic {
        symbolic(|tracer| {
            let size = tracer.size_id(size)?;
            tracer.number(Op::Size(size), DType::I64)
        })
    }
}

impl From<usize> for SymbolicSize {
    #[track_caller]
    fn from(value: usize) -> SymbolicSize {
        tracer::size(|tracer| match tracer.graph.sizes.constant(value) {
            Some(size) => Ok(size),
            None => refuse(ErrorKind::Shape, format!("a size of {value} is over 2^48")),
        })
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $sign:literal,)*) => {$(
        impl<R: Into<SymbolicSize>> $trait<R> for SymbolicSize {
            type Output = SymbolicSize;

            #[track_caller]
            fn $method(self, other: R) -> SymbolicSize {
                let other = other.into();
                tracer::size(|tracer| {
                    let pair = [tracer.size_id(self)?, tracer.size_id(other)?];
                    let hints = tracer.hints(&pair);
                    match tracer.graph.sizes.computed(Arithmetic::$trait, pair[0], pair[1]) {
                        Some(size) => Ok(size),
                        None => refuse(
                            ErrorKind::Shape,
                            format!("the size {} {} {} is not a whole number from 0 to 2^48", hints[0], $sign, hints[1]),
                        ),
                    }
                })
            }
        }
    )*};
}

arithmetic! {
    Add add "+",
    Sub sub "-",
    Mul mul "*",
    Div div "/",
}
