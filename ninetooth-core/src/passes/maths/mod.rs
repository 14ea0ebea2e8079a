//! Expands the mathematical functions that a target lacks in terms of those that it has.
//!
//! A GPU has approximate `2^x`, `log2 x` and `1/x` in `f32`, and nothing in `f64`. The CPU has exponentials
//! and a maths library, and uses only those `f32` expansions that vectorise better. Tables are
//! Chebyshev fits (mpmath's `chebyfit`), lowest power first, with errors below the type's
//! precision.

mod double_double;
mod logarithms;
mod powers;
mod trigonometry;

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::formula::{Formula, build};
use crate::Target;
use crate::element::DType::{F32, I32, I64};
use crate::element::Operator;
use crate::element::series::TANH;
use crate::ir::{Builder, Op, Pass, Value};
use crate::symbolic::Expr;

pub struct Maths {
    pub target: Target,
}

impl Pass for Maths {
    fn expand(&self, builder: &mut Builder, op: &Op, _: &[Expr]) -> Option<Vec<Value>> {
        let Op::Map(operator, operands) = op else { return None };
        build(builder, operands, |operands| self.expansion(*operator, operands))
    }
}

impl Maths {
    /// `None` if the target has the function.
    fn expansion<'a, 'b>(
        &self,
        operator: Operator,
        operands: &[Formula<'a, 'b>],
    ) -> Option<Formula<'a, 'b>> {
        let x = operands[0];
        let single = x.dtype() == F32;
        let is_cpu = self.target == Target::Cpu;
        let of = |operator: Operator, operands: &[Formula<'a, 'b>]| {
            let expansion = self.expansion(operator, operands);
            expansion.unwrap_or_else(|| operands[0].apply(operator, &operands[1..]))
        };
        let other_leg = || (-x).fma(x, 1.0).apply(Operator::Sqrt, &[]);
        Some(match operator {
            Operator::Asin if is_cpu || !single => of(Operator::Atan2, &[x, other_leg()]),
            Operator::Acos if is_cpu || !single => of(Operator::Atan2, &[other_leg(), x]),
            Operator::Sinh if !single => trigonometry::sinh(x, |x| of(Operator::Expm1, &[x])),
            Operator::Asinh if !single => trigonometry::asinh(x, |x| of(Operator::Log1p, &[x])),
            Operator::Atan2 if !is_cpu || !single => trigonometry::atan2(x, operands[1]),
            _ if is_cpu && !single => return None,
            Operator::Erf => erf(x),
            Operator::Erfc => x
                .lt(0.0)
                .select(x.like(2.0) - erfc_of_non_negative(x.abs()), erfc_of_non_negative(x.abs())),
            _ if is_cpu => return None,
            Operator::Tanh => tanh(x),
            Operator::Expm1 => expm1(x),
            Operator::Sigmoid if single => recip(exp2(x * -LOG2_E) + 1.0),
            Operator::Sigmoid => recip(exp(-x) + 1.0),
            Operator::Exp => exp(x),
            Operator::Exp2 => exp2(x),
            Operator::Rsqrt if !single => recip(x.apply(Operator::Sqrt, &[])),
            Operator::Log => logarithms::log(x),
            Operator::Log2 => logarithms::log2(x),
            Operator::Log1p => logarithms::log1p(x),
            Operator::Pow => powers::pow(x, operands[1]),
            Operator::Sin => trigonometry::sine(x, 0),
            Operator::Cos => trigonometry::sine(x, 1),
            Operator::Tan => trigonometry::sine(x, 0) / trigonometry::sine(x, 1),
            Operator::Asin => trigonometry::single_asin(x),
            Operator::Acos => trigonometry::single_acos(x),
            Operator::Sinh => trigonometry::single_sinh(x),
            Operator::Asinh => trigonometry::single_asinh(x),
            _ => return None,
        })
    }
}

/// `ln 2` minus its nearest `f32`, and minus its nearest `f64`.
const LN_2_REST: (f64, f64) = (-1.904654299957768e-9, 2.3190468138462996e-17);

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

/// Corrects a finite multiple of `exp2(x * LOG2_E)` for the rounding of that product, to first order.
fn corrected<'a, 'b>(rough: Formula<'a, 'b>, x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    rough.fma(reduce_by_ln_2(x, x * LOG2_E), rough)
}

fn exp<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    if x.dtype() == F32 {
        let rough = exp2(x * LOG2_E);
        return (x * LOG2_E).abs().lt(128.0).select(corrected(rough, x), rough);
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
