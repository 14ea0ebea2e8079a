//! Logarithms. In `f32` the natural ones are the GPU's own approximation, except near 1, where that keeps too few digits.

use std::f64::consts::{LN_2, LOG2_E, SQRT_2};

use super::{Formula, by_type, recip};
use crate::element::DType::{F32, I32, I64};
use crate::element::Operator;

/// `(2 atanh(s) / s - 2) / s^2` in `s^2`, for `|s| <= 0.4`.
const ATANH: [f64; 5] = [0.666666712, 0.399985814, 0.286413172, 0.210384727, 0.260406624];

pub fn log<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    match x.dtype() {
        F32 => near_one(x - 1.0, log2_of_any(x) * LN_2),
        _ => by_series(x, |exponent, rest| exponent.fma(LN_2, rest)),
    }
}

/// The GPU's approximation is not exact at powers of two, so this does without it.
pub fn log2<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    by_series(x, |exponent, rest| rest.fma(LOG2_E, exponent))
}

pub fn log1p<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let sum = x + 1.0;
    if x.dtype() == F32 {
        return near_one(x, sum.apply(Operator::RoughLog2, &[]) * LN_2);
    }
    // Corrects for the rounding error of the sum through the logarithm's derivative.
    let lost = x - (sum - 1.0);
    let value = by_series(sum, |exponent, rest| exponent.fma(LN_2, lost.fma(recip(sum), rest)));
    sum.eq(1.0).select(x, value)
}

/// The approximation, for subnormal numbers too.
fn log2_of_any<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let is_tiny = x.lt(f64::from(f32::MIN_POSITIVE));
    let rough = is_tiny.select(x * 2f64.powi(24), x).apply(Operator::RoughLog2, &[]);
    is_tiny.select(rough - 24.0, rough)
}

/// `ln(1 + excess)` from the series where that holds, and else `rough`.
fn near_one<'a, 'b>(excess: Formula<'a, 'b>, rough: Formula<'a, 'b>) -> Formula<'a, 'b> {
    (excess - 0.39).abs().lt(0.94).select(series(excess), rough)
}

/// `ln(1 + f)`, for `f` from -0.57 to 1.33. It is `2 atanh(s)` with `s = f / (f + 2)`. Writing its first term as
/// `f - s f` halves the effect of the quotient's error.
fn series<'a, 'b>(f: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let s = f * recip(f + 2.0);
    s.fma((s * s).fma((s * s).polynomial(&ATANH), -f), f)
}

/// A positive number as `(exponent, rest)`: it is `2^exponent rest`, and `rest` is within a factor
/// of `sqrt 2` of 1.
pub fn split_exponent<'a, 'b>(x: Formula<'a, 'b>) -> (Formula<'a, 'b>, Formula<'a, 'b>) {
    let (integer, fraction_bits) = by_type(x, ((I32, 23), (I64, 52)));
    let tiny = x.lt(by_type(x, (f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE)));
    let bits = tiny.select(x * 2f64.powi(64), x).bitcast(integer);
    let exponent = (bits - x.like(SQRT_2 / 2.0).bitcast(integer)) >> fraction_bits;
    let rest = (bits - (exponent << fraction_bits)).bitcast(x.dtype());
    (tiny.select(exponent - 64, exponent).to(x.dtype()), rest)
}

/// The coefficients of `2 atanh(s) / s` in `s^2`. With `s = (r - 1) / (r + 1)`, `2 atanh(s)` is `ln r`.
pub fn atanh_series(count: u32) -> Vec<f64> {
    (0..count).map(|k| 2.0 / f64::from(2 * k + 1)).collect()
}

/// `finish` gets the exponent, and the natural logarithm of what is left.
fn by_series<'a, 'b>(
    x: Formula<'a, 'b>,
    finish: impl Fn(Formula<'a, 'b>, Formula<'a, 'b>) -> Formula<'a, 'b>,
) -> Formula<'a, 'b> {
    let (exponent, rest) = split_exponent(x);
    let s = (rest - 1.0) / (rest + 1.0);
    or_special_log(x, finish(exponent, s * (s * s).polynomial(&atanh_series(by_type(x, (5, 11))))))
}

/// `value` where `x` is positive and finite, and else the logarithm of `x` to any base.
pub fn or_special_log<'a, 'b>(x: Formula<'a, 'b>, value: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let special = x.eq(0.0).select(f64::NEG_INFINITY, x.lt(0.0).select(f64::NAN, x));
    (x.like(0.0).lt(x) & x.lt(f64::INFINITY)).select(value, special)
}
