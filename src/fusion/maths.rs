//! Element-wise operations on symbolic tensors, and the types of their results.

use std::ops;

use super::Symbolic;
use super::graph::{Binary, Node, NodeId, Op, Unary};
use super::symbolic::positions;
use super::tracer::{Tracer, refuse, symbolic};
use crate::DType::{self, *};
use crate::{ErrorKind, Result};

/// The type in which an operation on this one computes.
pub fn widened(dtype: DType) -> DType {
    if dtype.is_float() && dtype != F64 { F32 } else { dtype }
}

/// The least type that holds both, except that any float is taken to hold an integer.
fn promoted(a: DType, b: DType) -> DType {
    let is_unsigned = |dtype| matches!(dtype, U8 | U16 | U32 | U64);
    let kind = |dtype: DType| (dtype.is_float(), dtype != Bool);
    let [low, high] = if (kind(a), a.size()) <= (kind(b), b.size()) { [a, b] } else { [b, a] };
    match () {
        _ if low == high || kind(low) != kind(high) => high,
        _ if high.is_float() => {
            if low.size() < high.size() {
                high
            } else {
                F32
            }
        }
        _ if low.size() < high.size() && (is_unsigned(low) || !is_unsigned(high)) => high,
        _ => I64,
    }
}

impl Tracer {
    pub fn cast(&mut self, x: NodeId, dtype: DType) -> Result<NodeId> {
        let Node { dtype: own, is_weak, .. } = *self.node(x);
        let shape = self.shape(x);
        if own == dtype && !is_weak { Ok(x) } else { self.add(Op::Cast, &[x], dtype, &shape) }
    }

    /// The type that some operands are brought to, and whether all are plain numbers.
    pub fn common_type(&self, operands: &[NodeId]) -> (DType, bool) {
        let of = |is_weak: bool| {
            let nodes = operands.iter().map(|&operand| self.node(operand));
            nodes.filter(|node| node.is_weak == is_weak).map(|node| node.dtype).reduce(promoted)
        };
        match (of(false), of(true)) {
            (Some(tensors), Some(F64)) if !tensors.is_float() => (F32, false),
            (Some(Bool), Some(numbers)) => (numbers, false),
            (Some(tensors), _) => (tensors, false),
            (None, numbers) => (numbers.unwrap_or(F64), true),
        }
    }

    /// `types` has that of each operand, and last that of the result.
    fn map(
        &mut self,
        op: Op,
        operands: &[NodeId],
        types: &[DType],
        is_weak: bool,
    ) -> Result<NodeId> {
        let shapes: Vec<_> = operands.iter().map(|&operand| self.shape(operand)).collect();
        let shape = self.common_shape(&shapes)?;
        let mut prepare = |(&operand, &dtype): (&NodeId, &DType)| {
            let converted = if self.node(operand).dtype == dtype {
                operand
            } else {
                self.cast(operand, dtype)?
            };
            self.broadcast(converted, &shape)
        };
        let operands = operands.iter().zip(types).map(&mut prepare).collect::<Result<_>>()?;
        let dtype = types[types.len() - 1];
        self.add_node(Node { op, operands, dtype, shape, is_weak: is_weak && dtype != Bool })
    }

    fn unary(&mut self, unary: Unary, x: NodeId) -> Result<NodeId> {
        let (dtype, is_weak) = self.common_type(&[x]);
        let dtype = match unary {
            Unary::Not if dtype.is_float() => {
                return refuse(ErrorKind::Argument, format!("`!` does not take {dtype}"));
            }
            Unary::Not => dtype,
            Unary::Neg | Unary::Abs | Unary::Sign => {
                if dtype == Bool {
                    I64
                } else {
                    dtype
                }
            }
            Unary::Floor | Unary::Ceil | Unary::Round if !dtype.is_float() => return Ok(x),
            _ => as_float(dtype, is_weak),
        };
        self.map(Op::Unary(unary), &[x], &[dtype; 2], is_weak)
    }

    fn binary(&mut self, binary: Binary, operands: [NodeId; 2]) -> Result<NodeId> {
        let (common, is_weak) = self.common_type(&operands);
        let dtype = match binary {
            Binary::And | Binary::Or if common.is_float() => {
                return refuse(ErrorKind::Argument, format!("`&` and `|` do not take {common}"));
            }
            Binary::And | Binary::Or | Binary::Eq => common,
            Binary::Div | Binary::Pow => as_float(common, is_weak),
            _ => {
                if common == Bool {
                    I64
                } else {
                    common
                }
            }
        };
        let compares = matches!(binary, Binary::Eq | Binary::Lt | Binary::Le);
        // A number is not rounded to 16 bits before it is used, nor cut to the range of an integer that it is compared with.
        let working = match operands.iter().any(|&operand| self.node(operand).is_weak) {
            true if compares && !dtype.is_float() && dtype != U64 => I64,
            true => widened(dtype),
            false => dtype,
        };
        let types = [working, working, if compares { Bool } else { working }];
        let result = self.map(Op::Binary(binary), &operands, &types, is_weak)?;
        if compares || is_weak { Ok(result) } else { self.cast(result, dtype) }
    }

    pub fn select(&mut self, condition: NodeId, sides: [NodeId; 2]) -> Result<NodeId> {
        let (dtype, are_numbers) = self.common_type(&sides);
        let dtype = if are_numbers && dtype == F64 { F32 } else { dtype };
        self.map(Op::Select, &[condition, sides[0], sides[1]], &[Bool, dtype, dtype, dtype], false)
    }
}

fn as_float(dtype: DType, is_weak: bool) -> DType {
    match () {
        _ if dtype.is_float() => dtype,
        _ if is_weak => F64,
        _ => F32,
    }
}

/// `then` where `condition` is true, and `otherwise` elsewhere. Two float numbers give `f32`.
#[track_caller]
pub fn select(
    condition: Symbolic,
    then: impl Into<Symbolic>,
    otherwise: impl Into<Symbolic>,
) -> Symbolic {
    let (then, otherwise) = (then.into(), otherwise.into());
    symbolic(|tracer| {
        tracer.select(tracer.id(condition)?, [tracer.id(then)?, tracer.id(otherwise)?])
    })
}

macro_rules! methods {
    (unary $($name:ident $op:ident $about:literal,)*) => {$(
        #[doc = $about]
        #[track_caller]
        pub fn $name(self) -> Symbolic {
            self.unary(Unary::$op)
        }
    )*};
    (binary $($name:ident $about:literal |$a:ident, $b:ident| $body:expr,)*) => {$(
        #[doc = $about]
        #[track_caller]
        pub fn $name(self, other: impl Into<Symbolic>) -> Symbolic {
            let ($a, $b) = (self, other.into());
            $body
        }
    )*};
}

impl Symbolic {
    #[track_caller]
    pub(super) fn unary(self, unary: Unary) -> Symbolic {
        symbolic(|tracer| tracer.unary(unary, tracer.id(self)?))
    }

    #[track_caller]
    fn binary(self, binary: Binary, other: Symbolic) -> Symbolic {
        symbolic(|tracer| tracer.binary(binary, [tracer.id(self)?, tracer.id(other)?]))
    }

    methods! { unary
        abs Abs "The magnitude.",
        sign Sign "-1, 0 or 1.",
        floor Floor "Rounded down.",
        ceil Ceil "Rounded up.",
        round Round "Rounded to an integer, ties to even.",
        sqrt Sqrt "The square root.",
        rsqrt Rsqrt "`1 / sqrt(x)`.",
        exp Exp "`e^x`.",
        expm1 Expm1 "`e^x - 1`, accurate near 0.",
        log Log "The natural logarithm.",
        log1p Log1p "`log(1 + x)`, accurate near 0.",
        sin Sin "The sine.",
        cos Cos "The cosine.",
        tanh Tanh "The hyperbolic tangent.",
        erf Erf "The error function.",
        sigmoid Sigmoid "`1 / (1 + e^-x)`.",
    }

    methods! { binary
        pow "`x^other`." |a, b| a.binary(Binary::Pow, b),
        min "The smaller, or NaN if either is." |a, b| a.binary(Binary::Min, b),
        max "The larger, or NaN if either is." |a, b| a.binary(Binary::Max, b),
        eq "`x == other`." |a, b| a.binary(Binary::Eq, b),
        ne "`x != other`." |a, b| !a.binary(Binary::Eq, b),
        lt "`x < other`." |a, b| a.binary(Binary::Lt, b),
        le "`x <= other`." |a, b| a.binary(Binary::Le, b),
        gt "`x > other`." |a, b| b.binary(Binary::Lt, a),
        ge "`x >= other`." |a, b| b.binary(Binary::Le, a),
    }

    /// Converted as [`Tile::to`](crate::Tile::to) does, which rounds to the nearest integer.
    #[track_caller]
    pub fn to(self, dtype: DType) -> Symbolic {
        symbolic(|tracer| tracer.cast(tracer.id(self)?, dtype))
    }

    /// The same values, through which no gradient flows.
    #[track_caller]
    pub fn detach(self) -> Symbolic {
        symbolic(|tracer| {
            let x = tracer.id(self)?;
            tracer.add_node(Node { op: Op::Detach, operands: vec![x], ..tracer.node(x).clone() })
        })
    }

    /// As a float of at least 32 bits, and the type to round the result of a function to.
    #[track_caller]
    pub(super) fn as_wide_float(self) -> (Symbolic, DType) {
        let dtype = as_float(self.dtype(), false);
        (self.to(widened(dtype)), dtype)
    }

    /// `max(x, 0)`, whose gradient at 0 is 0.
    #[track_caller]
    pub fn relu(self) -> Symbolic {
        select(self.le(0), 0, self)
    }

    /// `x sigmoid(x)`, rounded once.
    #[track_caller]
    pub fn silu(self) -> Symbolic {
        let (x, dtype) = self.as_wide_float();
        (x * x.sigmoid()).to(dtype)
    }

    /// `x (1 + erf(x / sqrt 2)) / 2`, rounded once.
    #[track_caller]
    pub fn gelu(self) -> Symbolic {
        let (x, dtype) = self.as_wide_float();
        x.unary(Unary::Gelu).to(dtype)
    }

    /// Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`. For a `seed` that is not negative,
    /// it zeroes those that [`ops::dropout`](crate::ops::dropout()) does. Give each dropout of a graph another.
    #[track_caller]
    pub fn dropout(self, p: impl Into<Symbolic>, seed: impl Into<Symbolic>) -> Symbolic {
        let (p, seed, position) = (p.into(), seed.into(), positions(&self.shape()));
        let uniform = symbolic(|tracer| {
            tracer.map(
                Op::Random,
                &[tracer.id(seed)?, tracer.id(position)?],
                &[I64, I64, F32],
                false,
            )
        });
        // With a `p` of 1 nothing is kept, and the gradient must not be 0 times infinity.
        select(uniform.lt(p), 0, self * (1.0 / (1.0 - p).max(1e-30)))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident,)*) => {$(
        impl<R: Into<Symbolic>> ops::$trait<R> for Symbolic {
            type Output = Symbolic;

            #[track_caller]
            fn $method(self, other: R) -> Symbolic {
                self.binary(Binary::$op, other.into())
            }
        }

        impl ops::$trait<Symbolic> for f64 {
            type Output = Symbolic;

            #[track_caller]
            fn $method(self, other: Symbolic) -> Symbolic {
                Symbolic::from(self).binary(Binary::$op, other)
            }
        }
    )*};
}

operators! {
    Add add Add,
    Sub sub Sub,
    Mul mul Mul,
    Div div Div,
    BitAnd bitand And,
    BitOr bitor Or,
}

impl ops::Neg for Symbolic {
    type Output = Symbolic;

    #[track_caller]
    fn neg(self) -> Symbolic {
        self.unary(Unary::Neg)
    }
}

impl ops::Not for Symbolic {
    type Output = Symbolic;

    #[track_caller]
    fn not(self) -> Symbolic {
        self.unary(Unary::Not)
    }
}
