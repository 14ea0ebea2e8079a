//! Operators that compute each element from the elements at its own position.

use super::activation::{gelu_of, silu_of};
use crate::arrange::elements;
use crate::prelude::*;
use crate::{Error, ErrorKind, Logical, Result, fast_random};

/// Calls a macro with the table of unary operators: name, bound, description and body.
macro_rules! unary_table {
    ($define:ident) => {
        $define! {
            neg: Number, "`-x`", |x| -x;
            abs: Number, "`|x|`", |x| x.abs();
            sign: Number, "-1, 0 or 1", |x| x.sign();
            relu: Number, "`max(x, 0)`", |x| x.max(0);
            floor: Float, "`x`, rounded down", |x| x.floor();
            ceil: Float, "`x`, rounded up", |x| x.ceil();
            round: Float, "`x`, rounded to an integer, ties to even", |x| x.round();
            recip: Float, "`1 / x`", |x| x.recip();
            sqrt: Float, "The square root", |x| x.sqrt();
            rsqrt: Float, "`1 / sqrt(x)`", |x| x.rsqrt();
            exp: Float, "`e^x`", |x| x.exp();
            expm1: Float, "`e^x - 1`, accurate near 0", |x| x.expm1();
            log: Float, "The natural logarithm", |x| x.log();
            log1p: Float, "`log(1 + x)`, accurate near 0", |x| x.log1p();
            sin: Float, "The sine", |x| x.sin();
            cos: Float, "The cosine", |x| x.cos();
            tan: Float, "The tangent", |x| x.tan();
            asin: Float, "The arcsine", |x| x.asin();
            acos: Float, "The arccosine", |x| x.acos();
            atan: Float, "The arctangent", |x| x.atan();
            sinh: Float, "The hyperbolic sine", |x| x.sinh();
            cosh: Float, "The hyperbolic cosine", |x| x.cosh();
            tanh: Float, "The hyperbolic tangent", |x| x.tanh();
            asinh: Float, "The inverse hyperbolic sine", |x| x.asinh();
            acosh: Float, "The inverse hyperbolic cosine", |x| x.acosh();
            atanh: Float, "The inverse hyperbolic tangent", |x| x.atanh();
            erf: Float, "The error function", |x| x.erf();
            sigmoid: Float, "`1 / (1 + e^-x)`", |x| x.sigmoid();
            silu: Float, "`x sigmoid(x)`", |x| silu_of(x.to::<T::Acc>()).to();
            gelu: Float, "`x (1 + erf(x / sqrt 2)) / 2`", |x| gelu_of(x.to::<T::Acc>()).to();
        }
    };
}

/// Likewise for binary operators, each with the element type of its result.
macro_rules! binary_table {
    ($define:ident) => {
        $define! {
            add: Number => T, "`a + b`", |a, b| a + b;
            sub: Number => T, "`a - b`", |a, b| a - b;
            mul: Number => T, "`a * b`", |a, b| a * b;
            div: Number => T, "`a / b` as in Rust, with 0 for an integer divided by 0", |a, b| a / b;
            rem: Number => T, "`a % b` as in Rust, with `a` for an integer divided by 0", |a, b| a % b;
            pow: Float => T, "`a^b`", |a, b| a.pow(b);
            atan2: Float => T, "The angle of the point `(b, a)`", |a, b| a.atan2(b);
            minimum: Number => T, "The smaller, or NaN if either is", |a, b| a.min(b);
            maximum: Number => T, "The larger, or NaN if either is", |a, b| a.max(b);
            eq: Element => bool, "`a == b`", |a, b| a.eq(b);
            ne: Element => bool, "`a != b`", |a, b| a.ne(b);
            lt: Number => bool, "`a < b`", |a, b| a.lt(b);
            le: Number => bool, "`a <= b`", |a, b| a.le(b);
            gt: Number => bool, "`a > b`", |a, b| a.gt(b);
            ge: Number => bool, "`a >= b`", |a, b| a.ge(b);
            bitand: Logical => T, "`a & b`", |a, b| a & b;
            bitor: Logical => T, "`a | b`", |a, b| a | b;
            bitxor: Logical => T, "`a ^ b`", |a, b| a ^ b;
        }
    };
}

pub(super) use {binary_table, unary_table};

macro_rules! unary {
    ($($name:ident: $bound:ident, $about:literal, $body:expr;)*) => {$(
        #[doc = concat!($about, ", for each element.")]
        pub fn $name<T: $bound>(x: &Tensor<T>, out: &mut Tensor<T>) -> Result<()> {
            #[kernel]
            fn $name<T: $bound>(#[shape(..dims)] x: &Tensor<T>, #[shape(..dims)] out: &mut Tensor<T>) {
                each(x, out, $body);
            }
            $name(x, out)
        }
    )*};
}

macro_rules! binary {
    ($($name:ident: $bound:ident => $result:ty, $about:literal, $body:expr;)*) => {$(
        #[doc = concat!($about, ", with both broadcast to the shape of `out`.")]
        pub fn $name<T: $bound>(a: &Tensor<T>, b: &Tensor<T>, out: &mut Tensor<$result>) -> Result<()> {
            #[kernel]
            fn $name<T: $bound>(
                #[shape(..dims)] a: &Tensor<T>,
                #[shape(..dims)] b: &Tensor<T>,
                #[shape(..dims)] out: &mut Tensor<$result>,
            ) {
                each_pair(a, b, out, $body);
            }
            let wide_a = broadcast_to(a, out.shape())?;
            let wide_b = broadcast_to(b, out.shape())?;
            $name(wide_a.as_ref().unwrap_or(a), wide_b.as_ref().unwrap_or(b), out)
        }
    )*};
}

unary_table!(unary);
binary_table!(binary);

#[track_caller]
fn each<T: Element, U: Element>(x: View<T>, out: ViewMut<U>, f: impl Fn(Tile<T>) -> Tile<U>) {
    apply((elements(x), elements(out)), |x, out| out.store(f(x.load())));
}

#[track_caller]
fn each_pair<T: Element, U: Element>(
    a: View<T>,
    b: View<T>,
    out: ViewMut<U>,
    f: impl Fn(Tile<T>, Tile<T>) -> Tile<U>,
) {
    apply((elements(a), elements(b), elements(out)), |a, b, out| out.store(f(a.load(), b.load())));
}

/// Broadcasts a tensor to a shape. Returns `None` if it has that shape already, so that the usual
/// call makes no view.
fn broadcast_to<T: Element>(tensor: &Tensor<T>, shape: &[usize]) -> Result<Option<Tensor<T>>> {
    (tensor.shape() != shape).then(|| tensor.expand(shape)).transpose()
}

/// Whether each element is NaN.
#[kernel]
pub fn is_nan<T: Float>(#[shape(..dims)] x: &Tensor<T>, #[shape(..dims)] out: &mut Tensor<bool>) {
    each(x, out, |x| x.is_nan());
}

/// Limits each element to `low..=high`. NaN stays, and `high` wins if it is below `low`.
#[kernel]
pub fn clamp<T: Number>(
    #[shape(..dims)] x: &Tensor<T>,
    low: T,
    high: T,
    #[shape(..dims)] out: &mut Tensor<T>,
) {
    each(x, out, |x| x.clamp(low, high));
}

/// `a` where `condition` is true and `b` elsewhere, with all three broadcast to the shape of `out`.
/// NumPy and PyTorch call it `where`.
pub fn select<T: Element>(
    condition: &Tensor<bool>,
    a: &Tensor<T>,
    b: &Tensor<T>,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn select<T: Element>(
        #[shape(..dims)] condition: &Tensor<bool>,
        #[shape(..dims)] a: &Tensor<T>,
        #[shape(..dims)] b: &Tensor<T>,
        #[shape(..dims)] out: &mut Tensor<T>,
    ) {
        apply(
            (elements(condition), elements(a), elements(b), elements(out)),
            |condition, a, b, out| {
                out.store(crate::select(condition.load(), a.load(), b.load()));
            },
        );
    }
    let shape = out.shape();
    select(&condition.expand(shape)?, &a.expand(shape)?, &b.expand(shape)?, out)
}

/// Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`. Which elements
/// are zeroed depends only on `seed` and their row-major positions.
pub fn dropout<T: Float>(x: &Tensor<T>, p: f32, seed: u64, out: &mut Tensor<T>) -> Result<()> {
    #[kernel]
    fn dropout<T: Float>(
        #[shape(..dims)] x: &Tensor<T>,
        p: f32,
        seed: u64,
        #[shape(..dims)] out: &mut Tensor<T>,
    ) {
        drop_elements(x, p, out, |position| random(seed, position));
    }
    check_probability("dropout", p).and_then(|()| dropout(x, p, seed, out))
}

/// As [`dropout`], with the values of [`fast_random`]. A seed zeroes other elements than it does there.
pub fn fast_dropout<T: Float>(x: &Tensor<T>, p: f32, seed: u64, out: &mut Tensor<T>) -> Result<()> {
    #[kernel]
    fn fast_dropout<T: Float>(
        #[shape(..dims)] x: &Tensor<T>,
        p: f32,
        seed: u64,
        #[shape(..dims)] out: &mut Tensor<T>,
    ) {
        drop_elements(x, p, out, |position| fast_random(seed, position));
    }
    check_probability("fast_dropout", p).and_then(|()| fast_dropout(x, p, seed, out))
}

#[application]
fn drop_elements<T: Float>(
    x: View<T>,
    p: Tile<f32>,
    out: ViewMut<T>,
    uniform: impl Fn(Tile<i64>) -> Tile<f32>,
) {
    apply((elements(x), elements(out)), |x, out| {
        let scaled = x.load().to::<T::Acc>() * (1.0 - p.to::<T::Acc>()).recip();
        out.store(if uniform(x.position()) < p { 0.0 } else { scaled });
    });
}

fn check_probability(operator: &str, p: f32) -> Result<()> {
    match (0.0..=1.0).contains(&p) {
        true => Ok(()),
        false => {
            let message = format!("{operator}: `p` is {p}, and must be in 0..=1");
            Err(Error::new(ErrorKind::Argument, message))
        }
    }
}
