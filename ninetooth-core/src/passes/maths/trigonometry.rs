//! Trigonometric and hyperbolic functions. Those named `single` are for `f32` on a GPU, and avoid its exact division
//! and square root, each of which takes ten instructions and a branch.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E, PI};

use super::{Formula, by_type, corrected, exp2, recip, taylor};
use crate::element::DType::{F64, I32, I64};
use crate::element::Operator;
use crate::element::series::ATAN;

/// `pi / 2` as a sum of three doubles.
const HALF_PI: [f64; 3] = [FRAC_PI_2, 6.123233995736766e-17, -1.4973849048591698e-33];

/// `(asin(x) / x - 1) / x^2` in `x^2`, for `x <= 0.57`.
const ASIN: [f64; 6] =
    [0.166666647, 0.0750044313, 0.0444869173, 0.0323467111, 0.0115885709, 0.0422996844];

/// The same for `asinh`, for `x <= 1`.
#[rustfmt::skip]
const ASINH: [f64; 8] = [
    -0.166666645, 0.0749972327, -0.0445828239, 0.0298702461, -0.0201326529, 0.0116181784,
    -0.00460146639, 0.000871529981,
];

/// Past this, `x^2 + 1` rounds to `x^2` even in `f64`.
const LARGE: f64 = 1e9;

/// `sin(x + quarters pi / 2)`, with the argument reduced in `f64`.
pub fn sine<'a, 'b>(x: Formula<'a, 'b>, quarters: i64) -> Formula<'a, 'b> {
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

/// From the arctangent of the smaller magnitude over the larger.
pub fn atan2<'a, 'b>(y: Formula<'a, 'b>, x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let is_steep = x.abs().lt(y.abs());
    let ratio = if x.is(1.0) {
        is_steep.select(recip(y.abs()), y.abs())
    } else {
        let smaller = y.abs().min(x.abs());
        let larger = y.abs().max(x.abs());
        // Two zeros, or two infinities, have no quotient.
        smaller.eq(larger).select(larger.eq(0.0).select(0.0, x.like(1.0)), smaller / larger)
    };
    let in_octant = odd_series(ratio, ratio * ratio, by_type(x, ATAN));
    let in_quadrant = is_steep.select(x.like(FRAC_PI_2) - in_octant, in_octant);
    let is_left = x.bitcast(by_type(x, (I32, I64))).lt(0);
    with_sign_of(y, is_left.select(x.like(PI) - in_quadrant, in_quadrant))
}

pub fn single_asin<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let (is_halved, angle) = small_angle(x);
    with_sign_of(x, is_halved.select(angle.fma(-2.0, FRAC_PI_2), angle))
}

pub fn single_acos<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let (is_halved, angle) = small_angle(x);
    let near_an_end = x.lt(0.0).select(angle.fma(-2.0, PI), angle + angle);
    is_halved.select(near_an_end, x.like(FRAC_PI_2) - with_sign_of(x, angle))
}

/// `asin |x|`, or where the first result is true, `acos |x| / 2`, which is the arcsine of `sqrt((1 - |x|) / 2)`.
fn small_angle<'a, 'b>(x: Formula<'a, 'b>) -> (Formula<'a, 'b>, Formula<'a, 'b>) {
    let is_halved = x.like(0.57).lt(x.abs());
    let square = x.abs().fma(-0.5, 0.5);
    // The addition changes only a 0, whose root would be NaN. One step of Newton's method follows.
    let inverse = (square + 1e-30).apply(Operator::Rsqrt, &[]);
    let rough = square * inverse;
    let root = (-rough).fma(rough, square).fma(inverse * 0.5, rough);
    let sine = is_halved.select(root, x.abs());
    (is_halved, odd_series(sine, is_halved.select(square, x * x), &ASIN))
}

/// `2 sinh(x / 2) cosh(x / 2)`, because `e^x` overflows before the result does.
pub fn sinh<'a, 'b>(
    x: Formula<'a, 'b>,
    expm1: impl Fn(Formula<'a, 'b>) -> Formula<'a, 'b>,
) -> Formula<'a, 'b> {
    let excess = expm1(x.abs() * 0.5);
    let growth = excess + 1.0;
    let decay = x.like(1.0) / growth;
    let difference = decay.eq(0.0).select(excess, excess.fma(decay, excess));
    with_sign_of(x, difference * 0.5 * (growth + decay))
}

pub fn single_sinh<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let size = x.abs().min(90.0);
    let doublings = size * LOG2_E;
    let quarter = corrected(exp2(doublings - 2.0), size);
    let large = recip(quarter).fma(-0.125, quarter + quarter);
    with_sign_of(x, size.lt(1.0).select(odd_series(size, x * x, &taylor(3, 2, 1.0, 4)), large))
}

pub fn asinh<'a, 'b>(
    x: Formula<'a, 'b>,
    log1p: impl Fn(Formula<'a, 'b>) -> Formula<'a, 'b>,
) -> Formula<'a, 'b> {
    let square = x * x;
    let excess = x.abs() + square / ((square + 1.0).apply(Operator::Sqrt, &[]) + 1.0);
    // `1 + excess` tends to `2 x`, but may have overflowed on the way.
    let is_large = x.like(LARGE).lt(x.abs());
    let logarithm = log1p(is_large.select(x.abs() - 1.0, excess));
    with_sign_of(x, is_large.select(logarithm + LN_2, logarithm))
}

/// From 1 on, it is `ln 2` plus the logarithm of the mean of `x` and `sqrt(x^2 + 1)`, which cannot overflow.
pub fn single_asinh<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let size = x.abs();
    let square = x.fma(x, 1.0);
    let sum = square.fma(square.apply(Operator::Rsqrt, &[]), size);
    let mean = size.lt(LARGE).select(sum * 0.5, size);
    let large = mean.apply(Operator::RoughLog2, &[]).fma(LN_2, LN_2);
    with_sign_of(x, size.lt(1.0).select(odd_series(size, x * x, &ASINH), large))
}

/// `x + x^3 p(x^2)`.
fn odd_series<'a, 'b>(x: Formula<'a, 'b>, square: Formula<'a, 'b>, p: &[f64]) -> Formula<'a, 'b> {
    (square.polynomial(p) * square).fma(x, x)
}

/// Gives the sign bit of `x` to a number that has none.
fn with_sign_of<'a, 'b>(x: Formula<'a, 'b>, magnitude: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let bits = |float: Formula<'a, 'b>| float.bitcast(by_type(x, (I32, I64)));
    (bits(magnitude) | bits(x) & bits(x.like(-0.0))).bitcast(x.dtype())
}
