//! The operators of language models, with their structs spread into parameters.

#![allow(clippy::too_many_arguments)]

use ninetooth::ops::{self, *};
use ninetooth::{AnyTensor, Element, F8E4M3, Float, Integer, Result, Tensor};
use pyo3::prelude::*;

use crate::add_kernels;
use crate::operators::{attention_settings, refusal};

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_kernels! { module:
        route: [logits: Float] (logits, bias, sigmoid, renormalise, ids, weights);
        grouped_mm: [x: Float, offsets: Index] (x, weight, offsets, out);
        moe: [x: Float, ids: Index] (x, ids, weights, gate_and_up, down, gate_and_up_scales, down_scales, out);
        moe_quantised: [x: Float, ids: Index] (x, ids, weights, gate_and_up, down, out);

        quantise_fp8: [x: Float] (x, values, scales);
        linear_fp8: [out: Float] (x, x_scales, weight, weight_scales, out);
        grouped_mm_fp8: [out: Float, offsets: Index] (x, x_scales, weight, weight_scales, offsets, out);

        from_gguf: [] (blocks, kind);
        from_mxfp4: [] (codes, scales);
        from_int4: [scales: Float] (codes, scales, zero_points);
        dequantise: [out: Float] (weight, out);
        linear_quantised: [x: Float] (x, weight, out);
        grouped_mm_quantised: [x: Float, offsets: Index] (x, weight, offsets, out);

        kv_cache_append: [keys: Float, key_cache: AnyFloat, slots: Index] (keys, values, slots, key_cache, value_cache);
        decode_attention: [q: Float, table: Index] (q, key_cache, value_cache, table, lengths, scale, out);
        paged_attention: [q: Float, key_cache: AnyFloat, offsets: Index]
            (q, offsets, key_cache, value_cache, table, lengths, sinks, scale, window, soft_cap, key_scale, value_scale, out);
        mla_decode: [q: Float, table: Index] (q, cache, table, lengths, scale, out);
        rope_at rope_interleaved_at: [x: Float, sin: Float, positions: Index] (x, positions, sin, cos, out);

        sample: [logits: Float, seeds: Index] (logits, seeds, temperature, top_k, top_p, min_p, out);
        gated_delta_rule: [q: Float, offsets: Index] (q, k, v, log_decay, beta, offsets, state, out);
        gated_delta_step: [q: Float] (q, k, v, log_decay, beta, state, out);
        causal_conv1d: [x: Float, offsets: Index] (x, weight, bias, offsets, silu, state, out);
    }
    Ok(())
}

/// Another handle to the same memory.
fn shared<T: Element>(tensor: &Tensor<T>) -> Result<Tensor<T>> {
    tensor.as_strided(tensor.shape(), tensor.strides(), 0)
}

fn fp8(values: &Tensor<F8E4M3>, scales: &Tensor<f32>) -> Result<Fp8> {
    Ok(Fp8 { values: shared(values)?, scales: shared(scales)? })
}

fn route<T: Float>(
    logits: &Tensor<T>,
    bias: Option<&Tensor<f32>>,
    sigmoid: bool,
    renormalise: bool,
    ids: &mut Tensor<i32>,
    weights: &mut Tensor<f32>,
) -> Result<()> {
    ops::route(
        logits,
        bias,
        Routing::default().sigmoid(sigmoid).renormalise(renormalise),
        ids,
        weights,
    )
}

fn moe<T: Float, I: Integer>(
    x: &Tensor<T>,
    ids: &Tensor<I>,
    weights: &Tensor<f32>,
    gate_and_up: &AnyTensor,
    down: &AnyTensor,
    gate_and_up_scales: Option<&Tensor<f32>>,
    down_scales: Option<&Tensor<f32>>,
    out: &mut Tensor<T>,
) -> Result<()> {
    let experts = |name: &str, values: &AnyTensor, scales| {
        let weights = match scales {
            Some(scales) => values.get().and_then(|values| fp8(values, scales)).map(Weights::Fp8),
            None => values.get().and_then(shared).map(Weights::Plain),
        };
        weights.map_err(|error| refusal(format!("`{name}`: {error}")))
    };
    let gate_and_up = experts("gate_and_up", gate_and_up, gate_and_up_scales)?;
    ops::moe(x, ids, weights, &gate_and_up, &experts("down", down, down_scales)?, out)
}

fn moe_quantised<T: Float, I: Integer>(
    x: &Tensor<T>,
    ids: &Tensor<I>,
    weights: &Tensor<f32>,
    gate_and_up: &Quantised,
    down: &Quantised,
    out: &mut Tensor<T>,
) -> Result<()> {
    let [gate_and_up, down] =
        [gate_and_up, down].map(|weights| Weights::Quantised(weights.clone()));
    ops::moe(x, ids, weights, &gate_and_up, &down, out)
}

fn quantise_fp8<T: Float>(
    x: &Tensor<T>,
    values: &mut Tensor<F8E4M3>,
    scales: &mut Tensor<f32>,
) -> Result<()> {
    ops::quantise_fp8(x, &mut fp8(values, scales)?)
}

fn linear_fp8<T: Float>(
    x: &Tensor<F8E4M3>,
    x_scales: &Tensor<f32>,
    weight: &Tensor<F8E4M3>,
    weight_scales: &Tensor<f32>,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::linear_fp8(&fp8(x, x_scales)?, &fp8(weight, weight_scales)?, out)
}

fn grouped_mm_fp8<T: Float, I: Integer>(
    x: &Tensor<F8E4M3>,
    x_scales: &Tensor<f32>,
    weight: &Tensor<F8E4M3>,
    weight_scales: &Tensor<f32>,
    offsets: &Tensor<I>,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::grouped_mm_fp8(&fp8(x, x_scales)?, &fp8(weight, weight_scales)?, offsets, out)
}

fn from_gguf(blocks: &Tensor<u8>, kind: &str) -> Result<Quantised> {
    use GgufType::*;

    let kinds = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4];
    let known = kinds.into_iter().find(|known| format!("{known:?}") == kind);
    Quantised::from_gguf(
        blocks,
        known
            .ok_or_else(|| refusal(format!("`kind` is {kind:?}, and must be one of {kinds:?}")))?,
    )
}

fn from_mxfp4(codes: &Tensor<u8>, scales: &Tensor<u8>) -> Result<Quantised> {
    Quantised::from_mxfp4(codes, scales)
}

fn from_int4<S: Float>(
    codes: &Tensor<u8>,
    scales: &Tensor<S>,
    zero_points: Option<&Tensor<S>>,
) -> Result<Quantised> {
    Quantised::from_int4(codes, scales, zero_points)
}

fn decode_attention<T: Float, I: Integer>(
    q: &Tensor<T>,
    keys: &Tensor<T>,
    values: &Tensor<T>,
    table: &Tensor<I>,
    lengths: &Tensor<I>,
    scale: Option<f64>,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::decode_attention(
        q,
        &PagedCache { keys, values, table, lengths },
        attention_settings(false, scale),
        out,
    )
}

fn paged_attention<T: Float, C: Float, I: Integer>(
    q: &Tensor<T>,
    offsets: &Tensor<I>,
    keys: &Tensor<C>,
    values: &Tensor<C>,
    table: &Tensor<I>,
    lengths: &Tensor<I>,
    sinks: Option<&Tensor<f32>>,
    scale: Option<f64>,
    window: Option<usize>,
    soft_cap: Option<f64>,
    key_scale: f64,
    value_scale: f64,
    out: &mut Tensor<T>,
) -> Result<()> {
    let mut settings = PagedAttention::default();
    settings = scale.map_or(settings, |scale| settings.scale(scale));
    settings = window.map_or(settings, |window| settings.window(window));
    settings = soft_cap.map_or(settings, |cap| settings.soft_cap(cap));
    if [key_scale, value_scale] != [1.0; 2] {
        settings = settings.cache_scales(key_scale, value_scale);
    }
    ops::paged_attention(
        q,
        offsets,
        &PagedCache { keys, values, table, lengths },
        sinks,
        settings,
        out,
    )
}

fn mla_decode<T: Float, I: Integer>(
    q: &Tensor<T>,
    cache: &Tensor<T>,
    table: &Tensor<I>,
    lengths: &Tensor<I>,
    scale: Option<f64>,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::mla_decode(q, cache, table, lengths, attention_settings(false, scale), out)
}

fn sample<T: Float, I: Integer>(
    logits: &Tensor<T>,
    seeds: &Tensor<I>,
    temperature: f32,
    top_k: Option<usize>,
    top_p: f32,
    min_p: f32,
    out: &mut Tensor<i64>,
) -> Result<()> {
    let settings = Sampling::default().temperature(temperature).top_p(top_p).min_p(min_p);
    ops::sample(logits, seeds, top_k.map_or(settings, |top_k| settings.top_k(top_k)), out)
}

fn gated_delta_rule<T: Float, I: Integer>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    log_decay: &Tensor<f32>,
    beta: &Tensor<T>,
    offsets: &Tensor<I>,
    state: &mut Tensor<f32>,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::gated_delta_rule(&DeltaInputs { q, k, v, log_decay, beta }, offsets, state, out)
}

fn gated_delta_step<T: Float>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    log_decay: &Tensor<f32>,
    beta: &Tensor<T>,
    state: &mut Tensor<f32>,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::gated_delta_step(&DeltaInputs { q, k, v, log_decay, beta }, state, out)
}
