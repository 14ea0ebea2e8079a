//! `expf`, `erff` and `tanhf` with the bits that CUDA gives them, which eager PyTorch's results depend on.
//!
//! The language's own functions are as accurate, but round elsewhere. These have the coefficients and the roundings of the PTX
//! that nvcc 13.0 emits. `exp2` is the hardware's `ex2.approx.ftz` there and here, so on the CPU the last bit may differ.

use ninetooth::prelude::*;

fn constant(bits: u32) -> Tile<f32> {
    scalar(f32::from_bits(bits))
}

/// Horner's rule, from the highest coefficient.
fn polynomial(x: Tile<f32>, coefficients: impl IntoIterator<Item = Tile<f32>>) -> Tile<f32> {
    coefficients
        .into_iter()
        .reduce(|sum, coefficient| sum.fma(x, coefficient))
        .expect("there are coefficients")
}

fn with_sign_of(magnitude: Tile<f32>, x: Tile<f32>) -> Tile<f32> {
    select(x.lt(0.0), -magnitude, magnitude)
}

/// `1 + expf(x)`, whose last multiplication nvcc fuses with the addition.
pub fn one_plus_exp(x: Tile<f32>) -> Tile<f32> {
    /// Adding this leaves a small integer, plus 1, in the low bits.
    const ROUNDER: f32 = 12_582_913.0;
    // The exponent is `floor(252 share) - 126`, of the exact product.
    let share = x.fma(constant(0x3bbb_989d), 0.5).max(0.0).min(1.0);
    let nearest = share.fma(252.0, ROUNDER);
    let floor = select(share.fma(252.0, scalar(ROUNDER) - nearest).lt(0.0), nearest - 1.0, nearest);
    let rest =
        x.fma(constant(0x32a5_7060), x.fma(constant(0x3fb8_aa3b), scalar(ROUNDER + 126.0) - floor));
    rest.exp2().fma((floor.bitcast::<u32>() << 23).bitcast::<f32>(), 1.0)
}

pub fn erf(x: Tile<f32>) -> Tile<f32> {
    /// Those for large and for small arguments.
    const COEFFICIENTS: [[u32; 2]; 7] = [
        [0x38eb_4c3a, 0x38b1_e96a],
        [0xbaae_005b, 0xba57_4d20],
        [0x3c09_919f, 0x3baa_d5ea],
        [0xbd24_d99a, 0xbcdc_1be7],
        [0x3e23_5519, 0x3de7_18af],
        [0x3f69_b4f9, 0xbec0_93ac],
        [0x3f21_0a14, 0x3e03_75d3],
    ];
    let is_large = x.abs().ge(constant(0x3f80_60fe));
    let coefficients =
        COEFFICIENTS.map(|[large, small]| select(is_large, constant(large), constant(small)));
    let factor = select(is_large, -x.abs(), x);
    let value = polynomial(select(is_large, x.abs(), x * x), coefficients).fma(factor, factor);
    select(is_large, with_sign_of(1.0 - value.exp2(), x), value)
}

pub fn tanh(x: Tile<f32>) -> Tile<f32> {
    const COEFFICIENTS: [u32; 5] = [0x3c80_f082, 0xbd56_3cae, 0x3e08_5941, 0xbeaa_a9ed, 0];
    // `sigmoid` is `rcp.approx(1 + ex2.approx(-x log2 e))`, and doubling its argument is exact.
    let large = (x.abs() * -2.0).sigmoid().fma(-2.0, 1.0);
    let large = select(x.abs().ge(constant(0x4110_2cb4)), 1.0, large);
    let small = polynomial(x * x, COEFFICIENTS.map(constant)).fma(x, x);
    select(x.abs().ge(constant(0x3f19_999a)), with_sign_of(large, x), small)
}
