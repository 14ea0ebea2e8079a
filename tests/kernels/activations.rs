//! The eight activations, against their definitions in `f64`.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{DType, Result};

use crate::support::*;

type Gated<T> = (fn(&Tensor<T>) -> Result<Tensor<T>>, fn(f64, f64) -> f64);
type Plain<T> = (fn(&Tensor<T>) -> Result<Tensor<T>>, fn(f64) -> f64);

pub fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

fn tanh_gelu(x: f64, scale: f64) -> f64 {
    x * (1.0 + (scale * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
}

fn gated<T: Float>() -> [Gated<T>; 5] {
    [
        (alloc::silu_and_mul, |g, u| silu(g) * u),
        (alloc::mul_and_silu, |g, u| g * silu(u)),
        (alloc::gelu_and_mul, |g, u| g * (1.0 + libm::erf(g * FRAC_1_SQRT_2)) / 2.0 * u),
        (alloc::gelu_tanh_and_mul, |g, u| tanh_gelu(g, (2.0 / PI).sqrt()) * u),
        (|x| alloc::fatrelu_and_mul(x, 0.5), |g, u| if g > 0.5 { g } else { 0.0 } * u),
    ]
}

fn plain<T: Float>() -> [Plain<T>; 3] {
    [
        (alloc::gelu_new, |x| tanh_gelu(x, (2.0 / PI).sqrt())),
        (alloc::gelu_fast, |x| tanh_gelu(x, 0.7978845608)),
        (alloc::gelu_quick, |x| x / (1.0 + (-1.702 * x).exp())),
    ]
}

pub fn gated_reference(x: &[f64], d: usize, f: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    x.chunks(2 * d).flat_map(|row| (0..d).map(|column| f(row[column], row[d + column]))).collect()
}

fn check_all<T: Float>(device: &Device, rows: usize, d: usize) -> Result<()> {
    let x = tensor::<T>(
        device,
        &[rows, 2 * d],
        values(&Tensor::<f64>::randn(device, [rows, 2 * d], 1)?)?.iter().map(|x| 3.0 * x),
    )?;
    let inputs = values(&x)?;
    for (op, reference) in gated::<T>() {
        assert_close(&op(&x)?, gated_reference(&inputs, d, reference));
    }
    for (op, reference) in plain::<T>() {
        assert_close(&op(&x)?, inputs.iter().copied().map(reference));
    }
    Ok(())
}

#[test]
fn match_their_definitions() {
    on_each_target(|device| {
        check_all::<f16>(device, 5, 264)?;
        check_all::<bf16>(device, 5, 264)?;
        check_all::<f32>(device, 5, 264)?;
        check_all::<f64>(device, 5, 264)
    });
}

#[test]
fn take_a_misaligned_second_half() {
    on_each_device(|device| {
        [1, 4, 7, 1234, 3420].into_iter().try_for_each(|d| check_all::<f16>(device, 3, d))
    });
}

/// Within 1 ulp or 1e-6 of the reference, and never NaN for a finite input.
fn check_every_value<T: Float>(device: &Device) -> Result<()> {
    let all: Vec<_> = (0..1 << 16).map(T::from_raw).collect();
    let fraction_bits = if T::DTYPE == DType::F16 { 10.0 } else { 7.0 };
    let check = |got: Tensor<T>, expected: Vec<f64>| {
        for ((x, got), expected) in all.iter().zip(values(&got).unwrap()).zip(expected) {
            let ulp = (expected.abs().log2().floor() - fraction_bits).exp2();
            let near =
                got == T::from_f64(expected).to_f64() || (got - expected).abs() <= ulp.max(1e-6);
            assert!(
                near || got.is_nan() && expected.is_nan() && !x.to_f64().is_finite(),
                "{x:?} gives {got}, not {expected}"
            );
        }
    };
    let other = vec![T::from_f64(-1.5); all.len()];
    for halves in [[&all[..], &other], [&other, &all[..]]] {
        let x = vector(device, &halves.concat())?;
        for (op, reference) in gated::<T>() {
            check(op(&x)?, gated_reference(&values(&x)?, all.len(), reference));
        }
    }
    for (op, reference) in plain::<T>() {
        check(op(&vector(device, &all)?)?, all.iter().map(|x| reference(x.to_f64())).collect());
    }
    Ok(())
}

#[test]
fn are_right_on_all_65536_inputs() {
    on_each_device(|device| {
        check_every_value::<f16>(device).and(check_every_value::<bf16>(device))
    });
}

#[test]
fn every_config_gives_the_same_bits() {
    on_each_device(|device| {
        let (x, mut out) =
            (Tensor::<bf16>::randn(device, [7, 400], 2)?, Tensor::empty(device, [7, 200])?);
        let expected = alloc::silu_and_mul(&x)?.to_vec()?;
        for config in ops::SiluAndMul::call(&x, &mut out).configs()? {
            let mut out = Guarded::new(device, &[7, 200], &[200, 1], 0)?;
            ops::SiluAndMul::call(&x, &mut out.inner).pin(&config).launch()?;
            assert_eq!(out.inner.to_vec()?, expected, "{config}");
            out.check();
        }
        Ok(())
    });
}

#[test]
fn quantise_each_row_to_fp8() {
    on_each_target(|device| {
        for (rows, d) in [(5, 96), (2, 37), (1, 33_000)] {
            let x = Tensor::<bf16>::randn(device, [rows, 2 * d], 3)?;
            let (quantised, scales) = alloc::silu_and_mul_fp8(&x)?;
            let exact = gated_reference(&values(&x)?, d, |g, u| silu(g) * u);
            let expected: Vec<_> = exact
                .chunks(d)
                .map(|row| row.iter().fold(0f64, |m, x| m.max(x.abs())) / 448.0)
                .collect();
            assert_within(&values(&scales)?, &expected, (2e-6, 0.0));
            let scaled: Vec<_> =
                exact.iter().enumerate().map(|(at, x)| x / expected[at / d]).collect();
            assert_within(&values(&quantised)?, &scaled, (1.0 / 16.0, 1.0 / 1000.0));
        }
        let (zeros, scales) = alloc::silu_and_mul_fp8(&Tensor::<f16>::zeros(device, [1, 8])?)?;
        assert_same(&zeros, [0.0; 4]);
        assert_same(&scales, [1.0 / 448.0 / 512.0]);
        Ok(())
    });
}
