//! `x^y`, in enough precision that a power which the type can hold is exact.

use std::f64::consts::{LN_2, LOG2_E};

use super::double_double::DoubleDouble;
use super::logarithms::{atanh_series, or_special_log, split_exponent};
use super::{Formula, LN_2_REST, by_type, recip, scaled, taylor};
use crate::element::DType::{F32, F64, I32, I64};

/// `x^y`, with the special cases of C's `pow`.
pub fn pow<'a, 'b>(x: Formula<'a, 'b>, y: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let power = if x.dtype() == F32 { power_for_f32 } else { power_for_f64 };
    let size = (y.eq(0.0) | x.abs().eq(1.0) & y.eq(y) | x.eq(1.0)).select(1.0, power(x.abs(), y));
    let whole = y.round().eq(y);
    let odd = whole & !(y * 0.5).round().eq(y * 0.5);
    let signed = (x.bitcast(by_type(x, (I32, I64))).lt(0) & odd).select(-size, size);
    (x.lt(0.0) & x.abs().lt(f64::INFINITY) & !whole).select(f64::NAN, signed)
}

/// `x^y` for an `f32` that is not negative. It keeps 10 digits in `f64`, so a power that `f32` holds is exact. Tests and
/// the split of the exponent stay in `f32`, and conversions are few, since a GPU makes only 16 in a cycle.
fn power_for_f32<'a, 'b>(x: Formula<'a, 'b>, y: Formula<'a, 'b>) -> Formula<'a, 'b> {
    /// Adding this rounds to an integer, and leaves it in the low bits.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    let (exponent, rest) = split_exponent(x);
    let wide = rest.to(F64);
    // `(r - 1) / (r + 1)`, by one step of Newton's method.
    let rough = recip(rest + 1.0).to(F64);
    let quotient = (wide - 1.0) * rough;
    let s = (-(wide + 1.0)).fma(rough, 1.0).fma(quotient, quotient);
    let series: Vec<_> = atanh_series(7).iter().map(|term| term * LOG2_E).collect();
    let doublings = y.to(F64) * s.fma((s * s).polynomial(&series), exponent.to(F64));
    let rounded = doublings + ROUNDER;
    let fraction = ((doublings - (rounded - ROUNDER)) * LN_2).polynomial(&taylor(0, 1, 1.0, 10));
    let power = (fraction.bitcast(I64) + (rounded.bitcast(I64) << 52)).bitcast(F64).to(F32);
    // The first term of the series is within 1% of the logarithm.
    let logarithm = ((rest - 1.0) * recip(rest + 1.0)).fma(2.0 * LOG2_E, exponent);
    let estimate = y * or_special_log(x, logarithm);
    let beyond = estimate.lt(0.0).select(0.0, estimate * f64::INFINITY);
    estimate.abs().lt(200.0).select(power, beyond)
}

/// `x^y` for an `x` that is not negative, to the full precision of `f64`. `y ln x` is computed in
/// double-double, and only the last addition has a significant rounding error, so a power that
/// `f64` can represent is exact.
fn power_for_f64<'a, 'b>(x: Formula<'a, 'b>, y: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let logarithm = extended_log(x);
    let DoubleDouble { high, low } = logarithm * y.into();
    let doublings = (high * LOG2_E).round();
    let rest = DoubleDouble::sum(doublings.fma(-LN_2, high), doublings.fma(-LN_2_REST.1, low));
    let r = rest.high;
    let leading = DoubleDouble::sum(x.like(1.0), rest.high);
    let series = r.polynomial(&taylor(2, 1, 1.0, 13));
    let trailing = (r * r).fma(series, rest.low.fma(leading.high, leading.low));
    let estimate = y * or_special_log(x, logarithm.high);
    let beyond = estimate.lt(0.0).select(0.0, estimate * f64::INFINITY);
    estimate.abs().lt(800.0).select(scaled(leading.high + trailing, doublings), beyond)
}

/// `ln x` for a positive, finite `f64`, to about 65 bits.
fn extended_log<'a, 'b>(x: Formula<'a, 'b>) -> DoubleDouble<'a, 'b> {
    let constant = |high: f64, low: f64| DoubleDouble { high: x.like(high), low: x.like(low) };
    let (exponent, rest) = split_exponent(x);
    let s = DoubleDouble::quotient(rest - 1.0, DoubleDouble::sum(rest, x.like(1.0)));
    let square = s * s;
    // The terms after the first two are small enough for plain doubles.
    let later = square.high * square.high.polynomial(&atanh_series(14)[2..]);
    let two_thirds = constant(2.0 / 3.0, f64::EPSILON / 6.0);
    let series = constant(2.0, 0.0) + square * (two_thirds + later.into());
    constant(LN_2, LN_2_REST.1) * exponent.into() + s * series
}
