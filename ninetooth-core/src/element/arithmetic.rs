//! What each operator computes on the host: one table for constant folding and for the CPU.
//!
//! [`dispatch`] hands a typed closure to an [`Executor`], which may call it once or compile it into
//! a vector loop. It covers what the `promote` pass leaves: arithmetic on 32 and 64 bits, and
//! narrower types only in conversions. A `bool` is a byte that is 0 or 1.

use std::f32::consts::LOG2_E;

use bytemuck::Pod;
use half::{bf16, f16};

use super::DType::{self, *};
use super::Element;
use super::Operator::{self, *};
use super::functions::{self, double, exp, exp2, single};

pub trait Lane: Element + Pod {}

impl<T: Element + Pod> Lane for T {}

pub trait Executor: Sized {
    type Output;

    fn ternary<A: Lane, B: Lane, C: Lane, R: Lane>(
        self,
        f: impl Fn(A, B, C) -> R + Copy + Send + Sync + 'static,
    ) -> Self::Output;

    fn binary<A: Lane, R: Lane>(
        self,
        f: impl Fn(A, A) -> R + Copy + Send + Sync + 'static,
    ) -> Self::Output;

    fn unary<A: Lane, R: Lane>(
        self,
        f: impl Fn(A) -> R + Copy + Send + Sync + 'static,
    ) -> Self::Output;
}

/// The result of an exact operator on constants, given as bits. `dtype` is the last operand's.
pub fn fold(operator: Operator, dtype: DType, operands: &[u64]) -> Option<u64> {
    match operator {
        Convert(to) if dtype.is_float() => Some(to.encode(dtype.decode(operands[0]))),
        Convert(to) => Some(to.encode_integer(dtype.decode_integer(operands[0]))),
        Add | Min | Max if dtype != dtype.promoted() => {
            let wide = dtype.promoted();
            let [a, b] = [operands[0], operands[1]];
            let widened = [fold(Convert(wide), dtype, &[a])?, fold(Convert(wide), dtype, &[b])?];
            fold(Convert(dtype), wide, &[fold(operator, wide, &widened)?])
        }
        _ if operator.is_exact() => dispatch(operator, dtype, ApplyOnce(operands)),
        _ => None,
    }
}

struct ApplyOnce<'a>(&'a [u64]);

impl Executor for ApplyOnce<'_> {
    type Output = u64;

    fn ternary<A: Lane, B: Lane, C: Lane, R: Lane>(self, f: impl Fn(A, B, C) -> R) -> u64 {
        f(A::from_raw(self.0[0]), B::from_raw(self.0[1]), C::from_raw(self.0[2])).to_raw()
    }

    fn binary<A: Lane, R: Lane>(self, f: impl Fn(A, A) -> R) -> u64 {
        f(A::from_raw(self.0[0]), A::from_raw(self.0[1])).to_raw()
    }

    fn unary<A: Lane, R: Lane>(self, f: impl Fn(A) -> R) -> u64 {
        f(A::from_raw(self.0[0])).to_raw()
    }
}

/// The comparisons, which are the same for integers and floats.
macro_rules! ordered {
    ($type:ty, $operator:expr, $executor:expr) => {
        match $operator {
            Less => $executor.binary(|a: $type, b| u8::from(a < b)),
            LessEqual => $executor.binary(|a: $type, b| u8::from(a <= b)),
            Equal => $executor.binary(|a: $type, b| u8::from(a == b)),
            _ => return None,
        }
    };
}

macro_rules! integer {
    ($type:ty, $operator:expr, $executor:expr, $abs:expr) => {
        match $operator {
            Add => $executor.binary(<$type>::wrapping_add),
            Sub => $executor.binary(<$type>::wrapping_sub),
            Mul => $executor.binary(<$type>::wrapping_mul),
            Div => $executor.binary(|a: $type, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
            Rem => $executor.binary(|a: $type, b| if b == 0 { a } else { a.wrapping_rem(b) }),
            Min => $executor.binary(<$type>::min),
            Max => $executor.binary(<$type>::max),
            Neg => $executor.unary(<$type>::wrapping_neg),
            Abs => $executor.unary($abs),
            And => $executor.binary(|a: $type, b| a & b),
            Or => $executor.binary(|a: $type, b| a | b),
            Xor => $executor.binary(|a: $type, b| a ^ b),
            Not => $executor.unary(|a: $type| !a),
            Shl => $executor.binary(|a: $type, b| a.wrapping_shl(b as u32)),
            Shr => $executor.binary(|a: $type, b| a.wrapping_shr(b as u32)),
            Convert(F32) => $executor.unary(|a: $type| a as f32),
            Convert(F64) => $executor.unary(|a: $type| a as f64),
            Convert(to) => return wrap!($type, to, $executor),
            other => ordered!($type, other, $executor),
        }
    };
}

macro_rules! wrap {
    ($type:ty, $to:expr, $executor:expr) => {
        match $to {
            I8 | U8 => Some($executor.unary(|a: $type| a as u8)),
            I16 | U16 => Some($executor.unary(|a: $type| a as u16)),
            I32 | U32 => Some($executor.unary(|a: $type| a as u32)),
            I64 | U64 => Some($executor.unary(|a: $type| a as u64)),
            _ => None,
        }
    };
}

macro_rules! float {
    ($type:ty, $operator:expr, $executor:expr) => {
        match $operator {
            Add => $executor.binary(|a: $type, b| a + b),
            Sub => $executor.binary(|a: $type, b| a - b),
            Mul => $executor.binary(|a: $type, b| a * b),
            Div => $executor.binary(|a: $type, b| a / b),
            Rem => $executor.binary(|a: $type, b| a % b),
            // The two orders differ only for zeros of opposite signs, and for NaN, whose bits survive an `|`.
            Min => $executor.binary(|a: $type, b: $type| {
                let [first, second] = [if a < b { a } else { b }, if b < a { b } else { a }];
                <$type>::from_bits(first.to_bits() | second.to_bits())
            }),
            Max => $executor.binary(|a: $type, b: $type| {
                let [first, second] = [if a > b { a } else { b }, if b > a { b } else { a }];
                let sign = (first.to_bits() ^ second.to_bits()) & <$type>::to_bits(-0.0);
                <$type>::from_bits((first.to_bits() | second.to_bits()) ^ sign)
            }),
            Neg => $executor.unary(|a: $type| -a),
            Abs => $executor.unary(<$type>::abs),
            Fma => $executor.ternary(<$type>::mul_add),
            Floor => $executor.unary(<$type>::floor),
            Ceil => $executor.unary(<$type>::ceil),
            Trunc => $executor.unary(<$type>::trunc),
            Round => $executor.unary(<$type>::round_ties_even),
            Sqrt => $executor.unary(<$type>::sqrt),
            RoughRecip => $executor.unary(<$type>::recip),
            Rsqrt => $executor.unary(|a: $type| a.sqrt().recip()),
            Convert(I32) => $executor.unary(|a: $type| functions::to_i32(a.into())),
            Convert(U32) => $executor.unary(|a: $type| functions::to_u32(a.into())),
            Convert(I64) => $executor.unary(|a: $type| a.round_ties_even() as i64),
            Convert(U64) => $executor.unary(|a: $type| a.round_ties_even() as u64),
            other => ordered!($type, other, $executor),
        }
    };
}

/// A function as a closure that is always inlined into its loop, which could otherwise not be vectorised.
macro_rules! inlined {
    ($function:expr, $($argument:ident),*) => {
        #[inline(always)]
        |$($argument),*| $function($($argument),*)
    };
}

/// As [`dispatch`], for the arithmetic on integers of 8 and 16 bits that the CPU does in their own width. Constant
/// folding leaves it alone, and the keys of kernels depend on that.
pub fn dispatch_narrow<E: Executor>(
    operator: Operator,
    dtype: DType,
    executor: E,
) -> Option<E::Output> {
    macro_rules! narrow {
        ($type:ty, $unsigned:ty) => {
            match operator {
                Add => executor.binary(<$unsigned>::wrapping_add),
                Sub => executor.binary(<$unsigned>::wrapping_sub),
                And => executor.binary(|a: $unsigned, b| a & b),
                Or => executor.binary(|a: $unsigned, b| a | b),
                Xor => executor.binary(|a: $unsigned, b| a ^ b),
                Min => executor.binary(<$type>::min),
                Max => executor.binary(<$type>::max),
                other => ordered!($type, other, executor),
            }
        };
    }
    Some(match dtype {
        I8 => narrow!(i8, u8),
        U8 => narrow!(u8, u8),
        I16 => narrow!(i16, u16),
        U16 => narrow!(u16, u16),
        _ => return None,
    })
}

/// Whether [`dispatch_narrow`] has the operator.
pub fn has_narrow(operator: Operator, dtype: DType) -> bool {
    dispatch_narrow(operator, dtype, ApplyOnce(&[0; 3])).is_some()
}

/// Passes the operator's function to `executor`. `dtype` is the type of the last operand.
pub fn dispatch<E: Executor>(operator: Operator, dtype: DType, executor: E) -> Option<E::Output> {
    fn bitwise<T: Lane, E: Executor>(operator: Operator, executor: E) -> E::Output {
        match operator {
            Select => {
                executor.ternary(|condition: u8, a: T, b: T| if condition != 0 { a } else { b })
            }
            _ => executor.unary(|a: T| a),
        }
    }

    Some(match (operator, dtype) {
        (Select | Bitcast(_), _) => match dtype.size() {
            1 => bitwise::<u8, E>(operator, executor),
            2 => bitwise::<u16, E>(operator, executor),
            4 => bitwise::<u32, E>(operator, executor),
            _ => bitwise::<u64, E>(operator, executor),
        },
        (And, Bool) => executor.binary(|a: u8, b| a & b),
        (Or, Bool) => executor.binary(|a: u8, b| a | b),
        (Xor, Bool) => executor.binary(|a: u8, b| a ^ b),
        (Not, Bool) => executor.unary(|a: u8| u8::from(a == 0)),
        (Convert(to), I8) => return wrap!(i8, to, executor),
        (Convert(to), U8) => return wrap!(u8, to, executor),
        (Convert(to), I16) => return wrap!(i16, to, executor),
        (Convert(to), U16) => return wrap!(u16, to, executor),
        (Convert(F32), F16) => executor.unary(f16::to_f32),
        (Convert(F32), BF16) => executor.unary(|a: u16| u32::from(a) << 16),
        (Convert(F32), F64) => executor.unary(|a: f64| a as f32),
        (Convert(F16), F32) => executor.unary(f16::from_f32),
        (Convert(BF16), F32) => executor.unary(bf16::from_f32),
        (Convert(F64), F32) => executor.unary(|a: f32| f64::from(a)),
        (Exp2, F32) => executor.unary(inlined!(exp2, a)),
        (Exp, F32) => executor.unary(inlined!(exp, a)),
        (Sigmoid, F32) => executor.unary(
            #[inline(always)]
            |a: f32| (1.0 + exp2(a * -LOG2_E)).recip(),
        ),
        (Log, F32) => executor.unary(inlined!(single::log, a)),
        (Log2, F32) => executor.unary(inlined!(single::log2, a)),
        (Log1p, F32) => executor.unary(inlined!(single::log1p, a)),
        (Pow, F32) => executor.binary(inlined!(functions::pow, a, b)),
        (Sin, F32) => executor.unary(inlined!(functions::sine::<0>, a)),
        (Cos, F32) => executor.unary(inlined!(functions::sine::<1>, a)),
        (Tan, F32) => executor.unary(inlined!(functions::tan, a)),
        (Atan2, F32) => executor.binary(inlined!(functions::atan2, a, b)),
        (Tanh, F32) => executor.unary(inlined!(functions::tanh, a)),
        (Sinh, F32) => executor.unary(inlined!(functions::sinh, a)),
        (Asinh, F32) => executor.unary(inlined!(functions::asinh, a)),
        (Expm1, F32) => executor.unary(inlined!(functions::expm1, a)),
        (MulHigh, U32) => executor.binary(|a: u32, b| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        (Sigmoid, F64) => executor.unary(
            #[inline(always)]
            |a: f64| (1.0 + functions::double_exp(-a)).recip(),
        ),
        (Exp, F64) => executor.unary(inlined!(functions::double_exp, a)),
        (Log, F64) => executor.unary(inlined!(double::log, a)),
        (Log2, F64) => executor.unary(inlined!(double::log2, a)),
        (Log1p, F64) => executor.unary(inlined!(double::log1p, a)),
        (Pow, F64) => executor.binary(f64::powf),
        (Sin, F64) => executor.unary(f64::sin),
        (Cos, F64) => executor.unary(f64::cos),
        (Tan, F64) => executor.unary(f64::tan),
        (Exp2, F64) => executor.unary(f64::exp2),
        (Expm1, F64) => executor.unary(f64::exp_m1),
        (Tanh, F64) => executor.unary(f64::tanh),
        (Erf, F64) => executor.unary(libm::erf),
        (Erfc, F64) => executor.unary(libm::erfc),
        (_, I32) => integer!(i32, operator, executor, i32::wrapping_abs),
        (_, I64) => integer!(i64, operator, executor, i64::wrapping_abs),
        (_, U32) => integer!(u32, operator, executor, |a: u32| a),
        (_, U64) => integer!(u64, operator, executor, |a: u64| a),
        (_, F32) => float!(f32, operator, executor),
        (_, F64) => float!(f64, operator, executor),
        _ => return None,
    })
}
