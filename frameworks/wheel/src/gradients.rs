//! The operators for training, and the fusions that give other operators their gradients.

#![allow(clippy::too_many_arguments)]

use ninetooth::Result;
use ninetooth::arrange::elements;
use ninetooth::fusion::Symbolic;
use ninetooth::ops::{self, AdamW, AttentionPass, Sequences, Trained, embedding_backward};
use ninetooth::prelude::*;
use ninetooth_frameworks::{formulas, rotate};
use ninetooth_python::add_fusion;
use pyo3::prelude::*;

use crate::add_kernels;
use crate::operators::attention_settings;

pub fn add_kernels_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_kernels! { module:
        rotate: [x: Float, cos: Float] (x, cos, sin, interleaved, inverse, out);
        attention_with_lse: [q: Float] (q, k, v, causal, scale, out, lse);
        attention_backward: [q: Float] (q, k, v, result, lse, d_result, causal, scale, dq, dk, dv);
        jagged_attention_with_lse: [q: Float, query_offsets: Index]
            (q, k, v, query_offsets, key_offsets, most_queries, causal, scale, out, lse);
        jagged_attention_backward: [q: Float, query_offsets: Index]
            (q, k, v, result, lse, d_result, query_offsets, key_offsets, most_queries, causal, scale, dq, dk, dv);
        linear_cross_entropy: [x: Float, targets: Index, d_weight: [f16, bf16, f32, f64]]
            (x, weight, targets, scale, d_weight, losses, dx);
        rescale: [x: Float] (factor, x);
        embedding_backward: [d_out: Float, ids: Index, d_weight: [f16, bf16, f32, f64]] (ids, d_out, d_weight);
        adamw: [values: Float] (values, gradient, mean, mean_square, step, rate, beta_1, beta_2, eps, weight_decay);
    }
    Ok(())
}

pub fn add_fusions_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    use formulas::*;

    add_fusion!(module, rms_norm(x, weight, eps: f64))?;
    add_fusion!(module, layer_norm(x, weight, bias, eps: f64))?;
    add_fusion!(module, softmax_backward(y, dy))?;
    add_fusion!(module, log_softmax_backward(x, dy))?;
    add_fusion!(module, cross_entropy_backward(logits, targets, d_losses))?;
    add_fusion!(module, silu(x) = activation("silu", Symbolic::silu))?;
    add_fusion!(module, gelu(x) = activation("gelu", Symbolic::gelu))?;
    add_fusion!(module, gelu_tanh(x) = activation("gelu_tanh", gelu_tanh))?;
    add_fusion!(module, gelu_quick(x) = activation("gelu_quick", gelu_quick))?;
    add_fusion!(module, swiglu(gate, up) = gated("swiglu", Symbolic::silu))?;
    add_fusion!(module, geglu(gate, up) = gated("geglu", Symbolic::gelu))?;
    add_fusion!(module, geglu_tanh(gate, up) = gated("geglu_tanh", gelu_tanh))
}

fn attention_with_lse<T: Float>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    causal: bool,
    scale: Option<f64>,
    out: &mut Tensor<T>,
    lse: &mut Tensor<T::Acc>,
) -> Result<()> {
    ops::attention_with_lse(q, k, v, attention_settings(causal, scale), out, lse)
}

fn attention_backward<T: Float>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    out: &Tensor<T>,
    lse: &Tensor<T::Acc>,
    d_out: &Tensor<T>,
    causal: bool,
    scale: Option<f64>,
    dq: &mut Tensor<T>,
    dk: &mut Tensor<T>,
    dv: &mut Tensor<T>,
) -> Result<()> {
    let pass = AttentionPass { q, k, v, settings: attention_settings(causal, scale), out, lse };
    ops::attention_backward(&pass, d_out, [dq, dk, dv])
}

fn jagged_attention_with_lse<T: Float, I: Integer>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    queries: &Tensor<I>,
    keys: &Tensor<I>,
    most_queries: usize,
    causal: bool,
    scale: Option<f64>,
    out: &mut Tensor<T>,
    lse: &mut Tensor<T::Acc>,
) -> Result<()> {
    let sequences = Sequences { queries, keys, most_queries };
    ops::jagged_attention_with_lse(q, k, v, &sequences, attention_settings(causal, scale), out, lse)
}

fn jagged_attention_backward<T: Float, I: Integer>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    out: &Tensor<T>,
    lse: &Tensor<T::Acc>,
    d_out: &Tensor<T>,
    queries: &Tensor<I>,
    keys: &Tensor<I>,
    most_queries: usize,
    causal: bool,
    scale: Option<f64>,
    dq: &mut Tensor<T>,
    dk: &mut Tensor<T>,
    dv: &mut Tensor<T>,
) -> Result<()> {
    let pass = AttentionPass { q, k, v, settings: attention_settings(causal, scale), out, lse };
    ops::jagged_attention_backward(
        &pass,
        &Sequences { queries, keys, most_queries },
        d_out,
        [dq, dk, dv],
    )
}

/// The outputs that may be allocated come last.
fn linear_cross_entropy<T: Float, I: Integer, U: Float + ninetooth::Atomic>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    targets: &Tensor<I>,
    scale: f32,
    d_weight: &mut Tensor<U>,
    losses: &mut Tensor<T::Acc>,
    dx: &mut Tensor<T>,
) -> Result<()> {
    ops::linear_cross_entropy(x, weight, targets, scale, losses, dx, d_weight)
}

/// Multiplies in place. The gradient of a loss is often 1, and `x` is then not even read.
#[kernel]
fn rescale<T: Float>(#[shape()] factor: &Tensor<T::Acc>, #[shape(..dims)] x: &mut Tensor<T>) {
    apply(elements(x), |x| {
        let factor = factor.load();
        if factor != 1.0 {
            x.store(x.load().to::<T::Acc>() * factor);
        }
    });
}

fn adamw<T: Float>(
    values: &mut Tensor<T>,
    gradient: &Tensor<T>,
    mean: &mut Tensor<f32>,
    mean_square: &mut Tensor<f32>,
    step: u64,
    rate: f64,
    beta_1: f64,
    beta_2: f64,
    eps: f64,
    weight_decay: f64,
) -> Result<()> {
    let settings = AdamW::default().betas([beta_1, beta_2]).eps(eps).weight_decay(weight_decay);
    ops::adamw(&mut [Trained { values, gradient, mean, mean_square }], settings, rate, step)
}
