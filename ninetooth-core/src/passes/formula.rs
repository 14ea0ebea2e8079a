//! Overloads Rust's operators to build IR, so that expansions read as formulas.

use std::cell::RefCell;
use std::ops::*;

use crate::element::{DType, Operator};
use crate::ir::{Builder, Value};

#[derive(Clone, Copy)]
pub struct Formula<'a, 'b> {
    builder: &'a RefCell<&'b mut Builder>,
    value: Value,
}

/// Builds a formula of `operands`, and returns its value.
pub fn build<'b>(
    builder: &'b mut Builder,
    operands: &[Value],
    formula: impl for<'a> FnOnce(&[Formula<'a, 'b>]) -> Option<Formula<'a, 'b>>,
) -> Option<Vec<Value>> {
    let builder = &RefCell::new(builder);
    let operands: Vec<_> = operands.iter().map(|&value| Formula { builder, value }).collect();
    formula(&operands).map(|result| vec![result.value])
}

/// An operand: a formula, or a constant that takes the type of the other operand.
pub trait Term<F> {
    fn to_formula(self, other: F) -> F;
}

impl Term<Self> for Formula<'_, '_> {
    fn to_formula(self, _: Self) -> Self {
        self
    }
}

impl<'a, 'b> Term<Formula<'a, 'b>> for f64 {
    fn to_formula(self, other: Formula<'a, 'b>) -> Formula<'a, 'b> {
        other.constant(other.dtype(), other.dtype().encode(self))
    }
}

impl<'a, 'b> Term<Formula<'a, 'b>> for i64 {
    fn to_formula(self, other: Formula<'a, 'b>) -> Formula<'a, 'b> {
        other.constant(other.dtype(), other.dtype().encode_integer(self.into()))
    }
}

macro_rules! methods {
    ($($name:ident($($operand:ident),*) => $operator:ident;)*) => {$(
        pub fn $name(self, $($operand: impl Term<Self>),*) -> Self {
            self.apply(Operator::$operator, &[$($operand.to_formula(self)),*])
        }
    )*};
}

impl Formula<'_, '_> {
    pub fn dtype(self) -> DType {
        self.builder.borrow().dtype(self.value)
    }

    pub fn constant(self, dtype: DType, bits: u64) -> Self {
        Formula { value: self.builder.borrow_mut().constant(dtype, bits, &[]), ..self }
    }

    pub fn is(self, constant: f64) -> bool {
        self.builder.borrow().as_constant(self.value) == Some(self.dtype().encode(constant))
    }

    /// A constant of this formula's type.
    pub fn like(self, constant: impl Term<Self>) -> Self {
        constant.to_formula(self)
    }

    pub fn apply(self, operator: Operator, others: &[Self]) -> Self {
        let operands: Vec<_> = [self].iter().chain(others).map(|operand| operand.value).collect();
        Formula { value: self.builder.borrow_mut().map(operator, &operands), ..self }
    }

    pub fn to(self, dtype: DType) -> Self {
        self.apply(Operator::Convert(dtype), &[])
    }

    pub fn bitcast(self, dtype: DType) -> Self {
        self.apply(Operator::Bitcast(dtype), &[])
    }

    /// `then` where this is true, and `otherwise` elsewhere.
    pub fn select(self, then: impl Term<Self>, otherwise: Self) -> Self {
        self.apply(Operator::Select, &[then.to_formula(otherwise), otherwise])
    }

    /// The polynomial with these coefficients, lowest power first.
    pub fn polynomial(self, coefficients: &[f64]) -> Self {
        let (&highest, rest) = coefficients.split_last().unwrap_or((&0.0, &[]));
        rest.iter().rev().fold(self.like(highest), |sum, &coefficient| sum.fma(self, coefficient))
    }

    methods! {
        abs() => Abs;
        round() => Round;
        min(other) => Min;
        max(other) => Max;
        lt(other) => Less;
        le(other) => LessEqual;
        eq(other) => Equal;
        fma(factor, addend) => Fma;
    }
}

macro_rules! operators {
    ($($trait:ident $name:ident => $operator:ident;)*) => {$(
        impl<R: Term<Self>> $trait<R> for Formula<'_, '_> {
            type Output = Self;
            fn $name(self, other: R) -> Self {
                self.apply(Operator::$operator, &[other.to_formula(self)])
            }
        }
    )*};
}

operators! {
    Add add => Add;
    Sub sub => Sub;
    Mul mul => Mul;
    Div div => Div;
    BitAnd bitand => And;
    BitOr bitor => Or;
    BitXor bitxor => Xor;
    Shl shl => Shl;
    Shr shr => Shr;
}

impl Neg for Formula<'_, '_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.apply(Operator::Neg, &[])
    }
}

impl Not for Formula<'_, '_> {
    type Output = Self;
    fn not(self) -> Self {
        self.apply(Operator::Not, &[])
    }
}
