//! The functions of `candle_nn::ops`, fused and with gradients. All take any strides.

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};
use ninetooth::AnyTensor;
use ninetooth::fusion::{Fusion, Symbolic, select};
use ninetooth::ops::alloc;
use ninetooth_frameworks::formulas;

pub use crate::attention::sdpa;
use crate::fused::once;
use crate::{Argument, Fused, differentiable, with_type};

/// Calls an operator of `alloc` for the float type of its first argument.
macro_rules! for_floats {
    ($operator:ident($x:expr $(, $argument:expr)*)) => {
        with_type!(Float, $x.dtype(), T => alloc::$operator::<T>($x.get()? $(, $argument)*).map(AnyTensor::from))
    };
}

/// The softmax along a dimension.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    along(xs, dim.to_index(xs.shape(), "softmax")?, softmax_last_dim)
}

/// The softmax along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    let backward = once!(Fusion, formulas::softmax_backward());
    let [y] = differentiable(
        [xs],
        |[x]| for_floats!(softmax(x)),
        |_, [y], [dy]| backward.call::<1>([y, dy]),
    )?;
    Ok(y)
}

/// The logarithm of the softmax along a dimension.
pub fn log_softmax<D: Dim>(xs: &Tensor, d: D) -> Result<Tensor> {
    let backward = once!(Fusion, formulas::log_softmax_backward());
    along(xs, d.to_index(xs.shape(), "log-softmax")?, |xs| {
        let [y] = differentiable(
            [xs],
            |[x]| for_floats!(log_softmax(x)),
            |[x], _, [dy]| backward.call::<1>([x, dy]),
        )?;
        Ok(y)
    })
}

fn along(
    xs: &Tensor,
    dim: usize,
    of_rows: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    of_rows(&xs.transpose(dim, D::Minus1)?)?.transpose(dim, D::Minus1)?.contiguous()
}

/// `xs / sqrt(mean(xs^2) + eps) * alpha`, along the last dimension.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    let arguments = [xs.into(), alpha.into(), f64::from(eps).into()];
    once!(Fused, Fused::new(formulas::rms_norm()))
        .computed_by(arguments, |x| for_floats!(rms_norm(x[0], x[1].get()?, eps)))
}

/// `(xs - mean(xs)) / sqrt(variance(xs) + eps) * alpha + beta`, along the last dimension.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    let arguments = [xs.into(), alpha.into(), beta.into(), f64::from(eps).into()];
    once!(Fused, Fused::new(formulas::layer_norm())).computed_by(arguments, |x| {
        for_floats!(layer_norm(x[0], Some(x[1].get()?), Some(x[2].get()?), eps))
    })
}

/// Defines activations from an operator, and from the formula that gives its gradient.
macro_rules! activations {
    ($($name:ident, $about:literal: $operator:ident, $formula:expr;)*) => {$(
        #[doc = $about]
        pub fn $name(xs: &Tensor) -> Result<Tensor> {
            once!(Fused, Fused::new(formulas::activation(stringify!($name), $formula)))
                .computed_by([xs.into()], |x| for_floats!($operator(x[0])))
        }
    )*};
}

activations! {
    silu, "`xs sigmoid(xs)`.": silu, Symbolic::silu;
    sigmoid, "`1 / (1 + exp(-xs))`.": sigmoid, Symbolic::sigmoid;
    gelu, "GELU with `tanh`, as `Tensor::gelu`.": gelu_new, formulas::gelu_tanh;
    gelu_erf, "GELU with `erf`, as `Tensor::gelu_erf`.": gelu, Symbolic::gelu;
}

/// `silu(gate) up`, for the two halves of the last dimension.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    let backward = once!(Fusion, formulas::gated("swiglu", Symbolic::silu).vjp());
    let gradient = |[x]: [&AnyTensor; 1], _: [&AnyTensor; 1], [dy]: [&AnyTensor; 1]| {
        let halves = |x: &AnyTensor| {
            let second =
                dy.shape().last().zip(x.strides().last()).map_or(0, |(size, stride)| size * stride);
            Ok::<_, ninetooth::Error>([
                x.as_strided(dy.shape(), x.strides(), 0)?,
                x.as_strided(dy.shape(), x.strides(), second)?,
            ])
        };
        let dx = AnyTensor::empty(x.device(), x.dtype(), x.shape())?;
        let [gate, up] = halves(x)?;
        backward.fill([&gate, &up, dy], &mut halves(&dx)?)?;
        Ok(dx)
    };
    let [y] = differentiable([xs], |[x]| for_floats!(silu_and_mul(x)), gradient)?;
    Ok(y)
}

/// `clamp((xs + 3) / 6, 0, 1)`.
pub fn hard_sigmoid(xs: &Tensor) -> Result<Tensor> {
    const FORMULA: fn() -> Fusion =
        || formulas::activation("hard_sigmoid", |x| ((x + 3) / 6).max(0).min(1));
    once!(Fused, Fused::new(FORMULA())).call([xs]).map(|[y]| y)
}

/// `xs tanh(log(1 + exp(xs)))`.
pub fn mish(xs: &Tensor) -> Result<Tensor> {
    // From 20 on the `tanh` is 1, and a larger `exp` would overflow in the gradient.
    const FORMULA: fn() -> Fusion =
        || formulas::activation("mish", |x| x * x.min(20).exp().log1p().tanh());
    once!(Fused, Fused::new(FORMULA())).call([xs]).map(|[y]| y)
}

/// `xs` where it is positive, and else `xs negative_slope`.
pub fn leaky_relu(xs: &Tensor, negative_slope: f64) -> Result<Tensor> {
    const FORMULA: fn() -> Fusion =
        || Fusion::new("leaky_relu", |[x, slope]| [select(x.gt(0), x, x * slope)]);
    once!(Fused, Fused::new(FORMULA()))
        .call([Argument::from(xs), negative_slope.into()])
        .map(|[y]| y)
}

/// `gamma xs` where it is positive, and else `gamma alpha (exp(xs) - 1)`.
pub fn selu(xs: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    // The side that is not chosen must stay finite, or the gradient would be NaN.
    const FORMULA: fn() -> Fusion = || {
        Fusion::new("selu", |[x, alpha, gamma]| {
            [select(x.gt(0), x, select(x.gt(0), 0, x).expm1() * alpha) * gamma]
        })
    };
    let arguments = [Argument::from(xs), f64::from(alpha).into(), f64::from(gamma).into()];
    once!(Fused, Fused::new(FORMULA())).call(arguments).map(|[y]| y)
}
