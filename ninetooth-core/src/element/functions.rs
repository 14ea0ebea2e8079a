//! Mathematical functions for the host, without branches or calls, so that loops of them vectorise.
//!
//! They keep the error bounds of `docs/language.md`, by the same series as `passes::maths`.

use std::f32::consts::{FRAC_PI_2, LN_2, LOG2_E, PI};
use std::f64::consts as wide;

use super::series::{ATAN, TANH};

/// `ln 2` minus its nearest `f32`.
const LN_2_REST: f32 = -1.9046542e-9;

#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    let x = x.clamp(-128.0, 129.0);
    let whole = x + ROUNDER - ROUNDER;
    scaled_exp2(x - whole, whole)
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = x.clamp(-88.5, 89.0);
    let whole = x.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    scaled_exp2(whole.mul_add(-LN_2_REST, whole.mul_add(-LN_2, x)) * LOG2_E, whole)
}

/// Adding this rounds to an integer, and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// `2^rest 2^whole`, for `rest` in `[-1/2, 1/2]`. Subnormal results flush, as on the GPU.
#[inline(always)]
fn scaled_exp2(rest: f32, whole: f32) -> f32 {
    /// A Chebyshev fit of `(2^r - 1) / r`, highest power first.
    const FIT: [f32; 6] = [1.5453163e-4, 1.3390863e-3, 9.618083e-3, 5.550357e-2, 0.2402265, LN_2];
    let slope = FIT[1..].iter().fold(FIT[0], |sum, &coefficient| sum.mul_add(rest, coefficient));
    // Uses half the power and twice the fraction, because 2^128 overflows `f32` where its product
    // with the fraction may not.
    let half_power =
        f32::from_bits(((whole - 1.0).max(-127.0) + (ROUNDER + 127.0)).to_bits() << 23);
    slope.mul_add(rest + rest, 2.0) * half_power
}

/// As [`ROUNDER`], for `f64`.
const DOUBLE_ROUNDER: f64 = (3u64 << 51) as f64;

/// The nearest integer, saturating, with 0 for NaN. Rust's own conversion is not vectorised.
#[inline(always)]
pub fn to_i32(x: f64) -> i32 {
    low_bits(x.clamp(i32::MIN.into(), i32::MAX.into())) as i32
}

#[inline(always)]
pub fn to_u32(x: f64) -> u32 {
    low_bits(x.clamp(0.0, u32::MAX.into()))
}

#[inline(always)]
fn low_bits(x: f64) -> u32 {
    ((if x.is_nan() { 0.0 } else { x }) + DOUBLE_ROUNDER).to_bits() as u32
}

/// `1 / k!`, for each `k`.
const INVERSE_FACTORIALS: [f64; 14] = {
    let mut table = [1.0; 14];
    let mut factorial = 1.0;
    let mut k = 1;
    while k < table.len() {
        factorial *= k as f64;
        table[k] = 1.0 / factorial;
        k += 1;
    }
    table
};

/// Horner's rule, with the coefficient of each power from a closure.
macro_rules! polynomial {
    ($x:expr, $terms:expr, $coefficient:expr) => {{
        let x = $x;
        let mut sum = $coefficient($terms - 1);
        let mut power = $terms - 1;
        while power > 0 {
            power -= 1;
            sum = x.mul_add(sum, $coefficient(power));
        }
        sum
    }};
}

#[inline(always)]
pub fn double_exp(x: f64) -> f64 {
    /// `ln 2` minus its nearest `f64`.
    const LN_2_REST: f64 = 2.3190468138462996e-17;
    let x = x.clamp(-800.0, 800.0);
    let whole = x.mul_add(wide::LOG2_E, DOUBLE_ROUNDER) - DOUBLE_ROUNDER;
    let rest = whole.mul_add(-LN_2_REST, whole.mul_add(-wide::LN_2, x));
    // In two steps, so that it overflows and underflows correctly.
    let half = whole.mul_add(0.5, DOUBLE_ROUNDER) - DOUBLE_ROUNDER;
    polynomial!(rest, 14, |k: usize| INVERSE_FACTORIALS[k])
        * power_of_two(half)
        * power_of_two(whole - half)
}

/// For a whole exponent that gives a normal number.
#[inline(always)]
fn power_of_two(exponent: f64) -> f64 {
    f64::from_bits((exponent + (DOUBLE_ROUNDER + 1023.0)).to_bits() << 52)
}

macro_rules! logarithms {
    ($module:ident, $float:ident, $signed:ty, $terms:literal) => {
        pub mod $module {
            use std::$float::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

            const FRACTION_BITS: u32 = $float::MANTISSA_DIGITS - 1;

            /// A positive normal number as `2^exponent rest`, with `rest` within a factor of `sqrt 2` of 1.
            /// It gives the exponent, and `ln rest` from so many terms.
            #[inline(always)]
            pub fn split_normal<const TERMS: usize>(x: $float) -> ($float, $float) {
                let bits = x.to_bits() as $signed;
                let exponent =
                    bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as $signed) >> FRACTION_BITS;
                let rest = $float::from_bits(bits.wrapping_sub(exponent << FRACTION_BITS) as _);
                // `ln r` is `2 atanh(s)`.
                let s = (rest - 1.0) / (rest + 1.0);
                let series = polynomial!(s * s, TERMS, |k: usize| 2.0 / (2 * k + 1) as $float);
                (exponent as i32 as $float, s * series)
            }

            #[inline(always)]
            fn split(x: $float) -> ($float, $float) {
                let is_tiny = x < $float::MIN_POSITIVE;
                let scale = if is_tiny { (1u128 << 64) as $float } else { 1.0 };
                let (exponent, rest) = split_normal::<$terms>(x * scale);
                (exponent - if is_tiny { 64.0 } else { 0.0 }, rest)
            }

            /// `value` where `x` is positive and finite, and else the logarithm of `x` to any base.
            #[inline(always)]
            pub fn or_special(x: $float, value: $float) -> $float {
                let special = if x < 0.0 { $float::NAN } else { x };
                let special = if x == 0.0 { $float::NEG_INFINITY } else { special };
                // One comparison of integers, where LLVM would make five of two comparisons of floats.
                if x.to_bits().wrapping_sub(1) < $float::MAX.to_bits() { value } else { special }
            }

            #[inline(always)]
            pub fn log(x: $float) -> $float {
                let (exponent, rest) = split(x);
                or_special(x, exponent.mul_add(LN_2, rest))
            }

            #[inline(always)]
            pub fn log2(x: $float) -> $float {
                let (exponent, rest) = split(x);
                or_special(x, rest.mul_add(LOG2_E, exponent))
            }

            /// Corrects for the rounding error of `1 + x` through the logarithm's derivative.
            #[inline(always)]
            pub fn log1p(x: $float) -> $float {
                let sum = x + 1.0;
                let (exponent, rest) = split_normal::<$terms>(sum);
                let value = or_special(sum, exponent.mul_add(LN_2, (x - (sum - 1.0)) / sum + rest));
                if sum == 1.0 { x } else { value }
            }
        }
    };
}

logarithms!(single, f32, i32, 5);
logarithms!(double, f64, i64, 11);

/// `x^y`, with the special cases of C's `pow`. It keeps 10 digits, so a power that `f32` holds is exact.
#[inline(always)]
pub fn pow(x: f32, y: f32) -> f32 {
    let base = f64::from(x.abs());
    let (exponent, rest) = double::split_normal::<7>(base);
    let logarithm = double::or_special(base, rest.mul_add(wide::LOG2_E, exponent));
    let doublings = (f64::from(y) * logarithm).clamp(-200.0, 200.0);
    let whole = doublings + DOUBLE_ROUNDER - DOUBLE_ROUNDER;
    let rest = (doublings - whole) * wide::LN_2;
    let power = polynomial!(rest, 10, |k: usize| INVERSE_FACTORIALS[k]) * power_of_two(whole);
    let is_one = (y == 0.0) | (x == 1.0) | ((x == -1.0) & !y.is_nan());
    let size = if is_one { 1.0 } else { power as f32 };
    let is_whole = y.trunc() == y;
    let is_odd = is_whole & ((y * 0.5).trunc() != y * 0.5);
    let signed = if x.is_sign_negative() & is_odd { -size } else { size };
    if (x < 0.0) & (x > f32::NEG_INFINITY) & !is_whole { f32::NAN } else { signed }
}

/// `x` as a number of quarter turns and a rest, of which it gives the sine and the cosine. It reduces in `f64`.
#[inline(always)]
fn quadrant_sine_cosine(x: f32) -> (u32, f32, f32) {
    /// `pi / 2` minus its nearest `f64`.
    const HALF_PI_REST: f64 = 6.123233995736766e-17;
    let rounded = f64::from(x).mul_add(wide::FRAC_2_PI, DOUBLE_ROUNDER);
    let quadrants = rounded - DOUBLE_ROUNDER;
    let rest = quadrants.mul_add(-HALF_PI_REST, quadrants.mul_add(-wide::FRAC_PI_2, x.into()));
    let rest = (rest as f32).clamp(-1.0, 1.0);
    let odd = rest * polynomial!(-rest * rest, 5, |k: usize| INVERSE_FACTORIALS[2 * k + 1] as f32);
    let even = polynomial!(-rest * rest, 6, |k: usize| INVERSE_FACTORIALS[2 * k] as f32);
    (rounded.to_bits() as u32, odd, even)
}

/// `sin(x + QUARTERS pi / 2)`.
#[inline(always)]
pub fn sine<const QUARTERS: u32>(x: f32) -> f32 {
    let (quadrant, odd, even) = quadrant_sine_cosine(x);
    let quadrant = quadrant.wrapping_add(QUARTERS);
    let value = if quadrant & 1 == 0 { odd } else { even };
    f32::from_bits(value.to_bits() ^ (quadrant & 2) << 30)
}

#[inline(always)]
pub fn tan(x: f32) -> f32 {
    let (quadrant, odd, even) = quadrant_sine_cosine(x);
    let (rise, run) = if quadrant & 1 == 0 { (odd, even) } else { (-even, odd) };
    rise / run
}

#[inline(always)]
pub fn atan2(y: f32, x: f32) -> f32 {
    let is_steep = x.abs() < y.abs();
    let (smaller, larger) = if is_steep { (x.abs(), y.abs()) } else { (y.abs(), x.abs()) };
    // Two zeros, or two infinities, have no quotient.
    let of_equals = if larger == 0.0 { 0.0 } else { 1.0 };
    let ratio = if smaller == larger { of_equals } else { smaller / larger };
    let square = ratio * ratio;
    let series = polynomial!(square, ATAN.0.len(), |k: usize| ATAN.0[k] as f32);
    let in_octant = (series * square).mul_add(ratio, ratio);
    let in_quadrant = if is_steep { FRAC_PI_2 - in_octant } else { in_octant };
    (if x.is_sign_negative() { PI - in_quadrant } else { in_quadrant }).copysign(y)
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let series = polynomial!(x * x, TANH.0.len(), |k: usize| TANH.0[k] as f32);
    let small = (x * x * series).mul_add(x, x);
    let large = 1.0 - 2.0 / (exp2(x.abs() * (2.0 * LOG2_E)) + 1.0);
    (if x.abs() < 0.62 { small } else { large }).copysign(x)
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    // Past these bounds the result is -1, or infinite.
    let bounded = x.clamp(-40.0, 89.0);
    let whole = bounded.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    let rest = whole.mul_add(-LN_2_REST, whole.mul_add(-LN_2, bounded));
    let series = polynomial!(rest, 7, |k: usize| INVERSE_FACTORIALS[k + 2] as f32);
    let small = (rest * series).mul_add(rest, rest);
    // `2^whole` itself may overflow where the result does not.
    let half = f32::from_bits((whole + (ROUNDER + 126.0)).to_bits() << 23);
    (if whole == 0.0 { small } else { half.mul_add(small, half - 0.5) * 2.0 }).copysign(x)
}

#[inline(always)]
pub fn sinh(x: f32) -> f32 {
    let series = polynomial!(x * x, 4, |k: usize| INVERSE_FACTORIALS[2 * k + 3] as f32);
    let small = (x * x * series).mul_add(x, x);
    // A quarter of `e^x`, because that overflows before the result does.
    let size = x.abs().clamp(1.0, 90.0);
    let whole = size.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    let rest = whole.mul_add(-LN_2_REST, whole.mul_add(-LN_2, size));
    let quarter = scaled_exp2(rest * LOG2_E, whole - 2.0);
    (if x.abs() < 1.0 { small } else { quarter + quarter - 0.125 / quarter }).copysign(x)
}

#[inline(always)]
pub fn asinh(x: f32) -> f32 {
    let excess = x.abs() + x * x / (x.mul_add(x, 1.0).sqrt() + 1.0);
    // `1 + excess` tends to `2 x`, but may have overflowed on the way.
    let is_large = x.abs() > 1e9;
    let logarithm = single::log1p(if is_large { x.abs() - 1.0 } else { excess });
    (if is_large { logarithm + LN_2 } else { logarithm }).copysign(x)
}
