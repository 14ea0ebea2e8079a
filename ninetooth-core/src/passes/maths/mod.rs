//! Expands the mathematical functions that a target lacks in terms of those that it has.
//!
//! A GPU has approximate `2^x` and `1/x` in `f32`, and nothing in `f64`. The CPU has exponentials
//! and a maths library, and uses only those `f32` expansions that vectorise better. Tables are
//! Chebyshev fits (mpmath's `chebyfit`), lowest power first, with errors below the type's
//! precision.

mod double_double;

use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, LOG2_E, PI, SQRT_2};

use super::formula::{Formula, build};
use crate::Target;
use crate::element::DType::{F32, F64, I32, I64};
use crate::element::Operator;
use crate::element::series::{ATAN, TANH};
use crate::ir::{Builder, Op, Pass, Value};
use crate::symbolic::Expr;
use double_double::DoubleDouble;

pub struct Maths {
    pub target: Target,
}

impl Pass for Maths {
    fn expand(&self, builder: &mut Builder, op: &Op, _: &[Expr]) -> Option<Vec<Value>> {
        let Op::Map(operator, operands) = op else { return None };
        build(builder, operands, |operands| {
            let x = operands[0];
            let single = operands[0].dtype() == F32;
            Some(match operator {
                Operator::Atan2 if self.target != Target::Cpu || !single => atan2(x, operands[1]),
                _ if self.target == Target::Cpu && !single => return None,
                Operator::Erf => erf(x),
                Operator::Erfc => x.lt(0.0).select(
                    x.like(2.0) - erfc_of_non_negative(x.abs()),
                    erfc_of_non_negative(x.abs()),
                ),
                _ if self.target == Target::Cpu => return None,
                Operator::Tanh => tanh(x),
                Operator::Expm1 => expm1(x),
                Operator::Sigmoid if single => recip(exp2(x * -LOG2_E) + 1.0),
                Operator::Sigmoid => recip(exp(-x) + 1.0),
                Operator::Exp => exp(x),
                Operator::Exp2 => exp2(x),
                Operator::Rsqrt if !single => recip(x.apply(Operator::Sqrt, &[])),
                Operator::Log => log(x, |exponent, rest| exponent.fma(LN_2, rest)),
                Operator::Log2 => log2(x),
                Operator::Log1p => log1p(x),
                Operator::Pow if single => pow(x, operands[1], power_for_f32),
                Operator::Pow => pow(x, operands[1], power_for_f64),
                Operator::Sin => sine(x, 0),
                Operator::Cos => sine(x, 1),
                Operator::Tan => sine(x, 0) / sine(x, 1),
                _ => return None,
            })
        })
    }
}

/// `ln 2` minus its nearest `f32`, and minus its nearest `f64`.
const LN_2_REST: (f64, f64) = (-1.904654299957768e-9, 2.3190468138462996e-17);

/// `pi / 2` as a sum of three doubles.
const HALF_PI: [f64; 3] = [FRAC_PI_2, 6.123233995736766e-17, -1.4973849048591698e-33];

/// `erf(x) / x` in `x^2`, for `x^2 <= 1`.
#[rustfmt::skip]
const ERF: (&[f64], &[f64]) = (
    &[
        FRAC_2_SQRT_PI, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686429,
        7.87587506e-05,
    ],
    &[
        FRAC_2_SQRT_PI, -0.3761263890318375, 0.11283791670954879, -0.026866170645076792,
        0.0052239776248180145, -0.000854832698083379, 0.0001205533111164271, -1.4925595266831182e-05,
        1.6461000484121368e-06, -1.6350312701054695e-07, 1.4659775274047436e-08,
        -1.1372848856791674e-09, 5.957176147748911e-11,
    ],
);

/// `erfc(x) e^(x^2) / t` in `2 t - 1`, where `t = 1 / (1 + x / 2)`, for `x` up to 11 and 31.
#[rustfmt::skip]
const ERFC: (&[f64], &[f64]) = (
    &[
        0.51079135, 0.34358051, 0.139736162, 0.0182170562, -0.0107547016, -0.00321267002,
        0.00152960618, 0.000352876404, -0.000270366002, 3.01687981e-05,
    ],
    &[
        0.5107913526210115, 0.3435803422069053, 0.13973604627802333, 0.018221115753436115,
        -0.010755330944506881, -0.003239592533714877, 0.0015453060241779903, 0.00041864802823847355,
        -0.0003315366880144571, -1.718568699278971e-05, 7.223491313752218e-05, -1.707463880428579e-05,
        -1.084597576497166e-05, 8.061179099268756e-06, -5.695201919531442e-07,
        -1.8235626655010977e-06, 1.015845321443753e-06, 1.1284203744337992e-09,
        -3.08596836621211e-07, 1.6133264291034663e-07, 2.25666029341849e-08, -5.673492628154457e-08,
        1.2404949083469025e-08, 7.641598176927699e-09, -3.0411458257171924e-09,
    ],
);

/// The first of a pair for `f32`, and the second for `f64`.
fn by_type<T>(x: Formula<'_, '_>, (single, double): (T, T)) -> T {
    if x.dtype() == F32 { single } else { double }
}

/// The coefficients `sign^k / (first + step k)!` of a Taylor series.
fn taylor(first: u32, step: u32, sign: f64, count: u32) -> Vec<f64> {
    let factorial = |n: u32| (1..=n).map(f64::from).product::<f64>();
    (0..count).map(|k| sign.powi(k as i32) / factorial(first + step * k)).collect()
}

fn recip<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    if x.dtype() == F32 { x.apply(Operator::RoughRecip, &[]) } else { x.like(1.0) / x }
}

fn exp2<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    if x.dtype() == F32 {
        return x.apply(Operator::Exp2, &[]);
    }
    let x = x.max(-1100.0).min(1100.0);
    scaled_exp((x - x.round()) * LN_2, x.round())
}

/// `x - doublings ln 2`.
fn reduce_by_ln_2<'a, 'b>(x: Formula<'a, 'b>, doublings: Formula<'a, 'b>) -> Formula<'a, 'b> {
    doublings.fma(-by_type(x, LN_2_REST), doublings.fma(-LN_2, x))
}

fn exp<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    if x.dtype() == F32 {
        // Corrects for the rounding error of the multiplication, to first order.
        let lost = reduce_by_ln_2(x, x * LOG2_E);
        return exp2(x * LOG2_E) * x.abs().lt(128.0).select(lost + 1.0, x.like(1.0));
    }
    let x = x.max(-800.0).min(800.0);
    let doublings = (x * LOG2_E).round();
    scaled_exp(reduce_by_ln_2(x, doublings), doublings)
}

/// `e^rest 2^doublings` in `f64`.
fn scaled_exp<'a, 'b>(rest: Formula<'a, 'b>, doublings: Formula<'a, 'b>) -> Formula<'a, 'b> {
    scaled(rest.polynomial(&taylor(0, 1, 1.0, 14)), doublings)
}

/// `x 2^doublings`, in two steps so that it overflows and underflows correctly.
fn scaled<'a, 'b>(x: Formula<'a, 'b>, doublings: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let whole = doublings.to(I32);
    x * power_of_two(x, whole >> 1) * power_of_two(x, whole - (whole >> 1))
}

/// `2^exponent` in the type of `like`, for an `i32` that makes it a normal number.
fn power_of_two<'a, 'b>(like: Formula<'a, 'b>, exponent: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let (integer, bias, fraction_bits) = by_type(like, ((I32, 127, 23), (I64, 1023, 52)));
    ((exponent + bias).to(integer) << fraction_bits).bitcast(like.dtype())
}

/// `2^k (e^r - 1) + (2^k - 1)`, where `x = k ln 2 + r`.
fn expm1<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    // Past these bounds the result is -1, or infinite.
    let bounded = x.max(-40.0).min(by_type(x, (89.0, 710.0)));
    let doublings = (bounded * LOG2_E).round();
    let rest = reduce_by_ln_2(bounded, doublings);
    let series = rest.polynomial(&taylor(2, 1, 1.0, by_type(x, (7, 13))));
    let small = (rest * series).fma(rest, rest);
    // `2^k` itself may overflow where the result does not.
    let half = power_of_two(x, doublings.to(I32) - 1);
    let value = doublings.eq(0.0).select(small, half.fma(small, half - 0.5) * 2.0);
    x.eq(0.0).select(x, value)
}

fn tanh<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let small = (x * x * (x * x).polynomial(by_type(x, TANH))).fma(x, x);
    let large = recip(exp2(x.abs() * (2.0 * LOG2_E)) + 1.0).fma(-2.0, 1.0);
    x.abs().lt(0.62).select(small, x.lt(0.0).select(-large, large))
}

/// From the arctangent of the smaller magnitude over the larger.
fn atan2<'a, 'b>(y: Formula<'a, 'b>, x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let has_sign_bit = |side: Formula<'a, 'b>| side.bitcast(by_type(x, (I32, I64))).lt(0);
    let smaller = y.abs().min(x.abs());
    let larger = y.abs().max(x.abs());
    // Two zeros, or two infinities, have no quotient.
    let ratio =
        smaller.eq(larger).select(larger.eq(0.0).select(0.0, x.like(1.0)), smaller / larger);
    let square = ratio * ratio;
    let in_octant = (square.polynomial(by_type(x, ATAN)) * square).fma(ratio, ratio);
    let in_quadrant = x.abs().lt(y.abs()).select(x.like(FRAC_PI_2) - in_octant, in_octant);
    let magnitude = has_sign_bit(x).select(x.like(PI) - in_quadrant, in_quadrant);
    has_sign_bit(y).select(-magnitude, magnitude)
}

fn erf<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let large = x.like(1.0) - erfc_of_non_negative(x.abs());
    x.abs().lt(1.0).select(x * (x * x).polynomial(by_type(x, ERF)), x.lt(0.0).select(-large, large))
}

/// `erfc` of a number that is not negative.
fn erfc_of_non_negative<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    if x.dtype() == F32 {
        let t = recip(x.fma(0.5, 1.0));
        return t * t.fma(2.0, -1.0).polynomial(ERFC.0) * exp2(x * x * -LOG2_E);
    }
    let x = x.min(28.0);
    let t = recip(x.fma(0.5, 1.0));
    let square = x * x;
    t * t.fma(2.0, -1.0).polynomial(ERFC.1) * ((-x).fma(x, square) + 1.0) * exp(-square)
}

/// A positive number as `(exponent, rest)`: it is `2^exponent rest`, and `rest` is within a factor
/// of `sqrt 2` of 1.
fn split_exponent<'a, 'b>(x: Formula<'a, 'b>) -> (Formula<'a, 'b>, Formula<'a, 'b>) {
    let (integer, fraction_bits) = by_type(x, ((I32, 23), (I64, 52)));
    let tiny = x.lt(by_type(x, (f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE)));
    let bits = tiny.select(x * 2f64.powi(64), x).bitcast(integer);
    let exponent = (bits - x.like(SQRT_2 / 2.0).bitcast(integer)) >> fraction_bits;
    let rest = (bits - (exponent << fraction_bits)).bitcast(x.dtype());
    (tiny.select(exponent - 64, exponent).to(x.dtype()), rest)
}

/// The coefficients of `2 atanh(s) / s` in `s^2`. With `s = (r - 1) / (r + 1)`, `2 atanh(s)` is `ln r`.
fn atanh_series(count: u32) -> Vec<f64> {
    (0..count).map(|k| 2.0 / f64::from(2 * k + 1)).collect()
}

/// `finish` gets the exponent of `x`, and the natural logarithm of what is left.
fn log<'a, 'b>(
    x: Formula<'a, 'b>,
    finish: impl Fn(Formula<'a, 'b>, Formula<'a, 'b>) -> Formula<'a, 'b>,
) -> Formula<'a, 'b> {
    let (exponent, rest) = split_exponent(x);
    let s = (rest - 1.0) / (rest + 1.0);
    or_special_log(x, finish(exponent, s * (s * s).polynomial(&atanh_series(by_type(x, (5, 11))))))
}

/// `value` where `x` is positive and finite, and else the logarithm of `x` to any base.
fn or_special_log<'a, 'b>(x: Formula<'a, 'b>, value: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let special = x.eq(0.0).select(f64::NEG_INFINITY, x.lt(0.0).select(f64::NAN, x));
    (x.like(0.0).lt(x) & x.lt(f64::INFINITY)).select(value, special)
}

fn log2<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    log(x, |exponent, rest| rest.fma(LOG2_E, exponent))
}

/// Corrects for the rounding error of `1 + x` through the logarithm's derivative.
fn log1p<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let sum = x + 1.0;
    let lost = x - (sum - 1.0);
    sum.eq(1.0).select(x, log(sum, |exponent, rest| exponent.fma(LN_2, lost.fma(recip(sum), rest))))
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

/// `x^y`, with the special cases of C's `pow`. `power` gets `|x|` and `y`.
fn pow<'a, 'b>(
    x: Formula<'a, 'b>,
    y: Formula<'a, 'b>,
    power: impl Fn(Formula<'a, 'b>, Formula<'a, 'b>) -> Formula<'a, 'b>,
) -> Formula<'a, 'b> {
    let size = (y.eq(0.0) | x.abs().eq(1.0) & y.eq(y) | x.eq(1.0)).select(1.0, power(x.abs(), y));
    let whole = y.round().eq(y);
    let odd = whole & !(y * 0.5).round().eq(y * 0.5);
    let signed = (x.bitcast(by_type(x, (I32, I64))).lt(0) & odd).select(-size, size);
    (x.lt(0.0) & x.abs().lt(f64::INFINITY) & !whole).select(f64::NAN, signed)
}

/// `sin(x + quarters pi / 2)`, with the argument reduced in `f64`.
fn sine<'a, 'b>(x: Formula<'a, 'b>, quarters: i64) -> Formula<'a, 'b> {
    let quadrants = (x.to(F64) * FRAC_2_PI).round();
    let rest = HALF_PI.iter().fold(x.to(F64), |rest, &part| quadrants.fma(-part, rest));
    let rest = rest.to(x.dtype()).max(-1.0).min(1.0);
    let square = rest * rest;
    let terms = by_type(x, (6, 10));
    let quadrant = quadrants.to(I64).to(I32) + quarters;
    let odd = rest * square.polynomial(&taylor(1, 2, -1.0, terms));
    let value = (quadrant & 1).eq(0).select(odd, square.polynomial(&taylor(0, 2, -1.0, terms)));
    let value = (quadrant & 2).eq(0).select(value, -value);
    // The reduction loses the sign of a zero.
    if quarters == 0 { x.eq(0.0).select(x, value) } else { value }
}
