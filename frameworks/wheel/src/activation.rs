//! The kernels of the drop-in for `kernels-community/activation`.
//!
//! Its users expect the bits of eager PyTorch on a GPU. So each of these rounds to the element type wherever PyTorch's formula
//! has a tensor, where those of `ninetooth::ops` round once.

use std::f32::consts::FRAC_1_SQRT_2;

use ninetooth::arrange::elements;
use ninetooth::prelude::*;
use pyo3::prelude::*;

use crate::add_kernels;
use crate::cuda_maths::{erf, one_plus_exp, tanh};

const SQRT_2_OVER_PI: f32 = 0.797_884_6;
const CUBIC: f32 = 0.044715;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_kernels! { module:
        silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul: [x: [f16, bf16, f32]] (out, x);
        gelu_fast gelu_new gelu_quick gelu_tanh gelu silu: [x: [f16, bf16, f32]] (out, x);
        fatrelu_and_mul: [x: [f16, bf16, f32]] (out, x, threshold);
    }
    Ok(())
}

fn rounded<T: Float>(x: Tile<f32>) -> Tile<f32> {
    x.to::<T>().to()
}

fn silu_of(x: Tile<f32>) -> Tile<f32> {
    x / one_plus_exp(-x)
}

fn gelu_of(x: Tile<f32>) -> Tile<f32> {
    x * 0.5 * (erf(x * FRAC_1_SQRT_2) + 1.0)
}

fn gelu_tanh_of(x: Tile<f32>) -> Tile<f32> {
    x * 0.5 * (tanh((x * x * x).fma(CUBIC, x) * SQRT_2_OVER_PI) + 1.0)
}

#[track_caller]
fn gated<T: Float>(
    out: ViewMut<T>,
    x: View<T>,
    function: impl Fn(Tile<f32>, Tile<f32>) -> Tile<f32>,
) {
    let halves = [x.slice(-1, ..out.size(-1)), x.slice(-1, out.size(-1)..)];
    apply((halves.map(elements), elements(out)), |[gate, up], out| {
        out.store(function(gate.load().to(), up.load().to()))
    });
}

/// Defines kernels from a function of the two halves of a row, or of each element.
macro_rules! kernels {
    ($T:ident $($name:ident($gate:ident, $up:ident) = $value:expr;)*) => {$(
        #[kernel]
        fn $name<$T: Float>(#[shape(..batch, d)] out: &mut Tensor<$T>, #[shape(..batch, 2 * d)] x: &Tensor<$T>) {
            gated(out, x, |$gate, $up| $value);
        }
    )*};
    ($T:ident $($name:ident($element:ident) = $value:expr;)*) => {$(
        #[kernel]
        fn $name<$T: Float>(#[shape(..dims)] out: &mut Tensor<$T>, #[shape(..dims)] x: &Tensor<$T>) {
            let function = |$element: Tile<f32>| $value;
            apply((elements(x), elements(out)), |x, out| out.store(function(x.load().to())));
        }
    )*};
}

kernels! { T
    silu_and_mul(gate, up) = rounded::<T>(silu_of(gate)) * up;
    mul_and_silu(gate, up) = gate * rounded::<T>(silu_of(up));
    gelu_and_mul(gate, up) = rounded::<T>(gelu_of(gate)) * up;
    gelu_tanh_and_mul(gate, up) = rounded::<T>(gelu_tanh_of(gate)) * up;
}

kernels! { T
    silu(x) = silu_of(x);
    gelu(x) = gelu_of(x);
    gelu_tanh(x) = gelu_tanh_of(x);
    gelu_fast(x) = x * 0.5 * (tanh(x * SQRT_2_OVER_PI * (x * CUBIC * x + 1.0)) + 1.0);
    gelu_quick(x) = x * rounded::<T>(one_plus_exp(-rounded::<T>(x * 1.702)).recip());
    gelu_new(x) = {
        let round = rounded::<T>;
        let inner = round(round(x + round(round(round(x * x) * x) * CUBIC)) * SQRT_2_OVER_PI);
        round(x * 0.5) * round(round(tanh(inner)) + 1.0)
    };
}

fn fatrelu_and_mul<T: Float>(
    out: &mut Tensor<T>,
    x: &Tensor<T>,
    threshold: f32,
) -> ninetooth::Result<()> {
    #[kernel]
    fn fatrelu_and_mul<T: Float>(
        #[shape(..batch, d)] out: &mut Tensor<T>,
        #[shape(..batch, 2 * d)] x: &Tensor<T>,
        threshold: f32,
    ) {
        gated(out, x, |gate, up| select(gate.le(threshold), 0.0, gate) * up);
    }

    // PyTorch rounds the threshold to the element type only on a GPU.
    let rounded = T::from_f64(threshold.into()).to_f64() as f32;
    fatrelu_and_mul(out, x, if x.device().is_cpu() { threshold } else { rounded })
}
