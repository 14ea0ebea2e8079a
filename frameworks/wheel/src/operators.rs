//! The general operators. Those whose parameters Python cannot pass have a wrapper here, under the same name.

#![allow(clippy::too_many_arguments)]

use ninetooth::ops::{self, *};
use ninetooth::{Element, Error, ErrorKind, Float, Integer, Number, Result, Tensor, bf16, f16};
use pyo3::prelude::*;

use crate::add_kernels;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_kernels! { module:
        silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul gelu_new gelu_fast gelu_quick: [x: Float] (x, out);
        fatrelu_and_mul: [x: Float] (x, threshold, out);
        silu_and_mul_fp8: [x: Float] (x, out, scales);

        softmax log_softmax: [x: Float] (x, out);
        cross_entropy: [logits: Float, targets: Index] (logits, targets, out);
        rms_norm: [x: Float] (x, weight, eps, out);
        fused_add_rms_norm: [x: Float] (x, residual, weight, eps);
        layer_norm instance_norm: [x: Float] (x, weight, bias, eps, out);
        group_norm: [x: Float] (x, weight, bias, groups, eps, out);
        batch_norm: [x: Float] (x, weight, bias, mean, variance, eps, out);

        mm mm_split_k bmm: [a: Number] (a, b, out);
        addmm: [a: Float] (input, a, b, beta, alpha, out);
        linear: [x: Number] (x, weight, bias, out);
        gated_mlp: [x: Float] (x, weight, out);
        linear_int4: [x: Float] (x, weight, scales, zero_points, out);
        conv1d conv2d: [x: Float] (x, weight, bias, stride, padding, dilation, groups, out);
        max_pool2d avg_pool2d: [x: Float] (x, size, stride, padding, dilation, ceil_mode, out);
        adaptive_max_pool2d adaptive_avg_pool2d: [x: Float] (x, size, out);

        attention: [q: Float] (q, k, v, mask, causal, scale, out);
        jagged_attention: [q: Float, query_offsets: Index] (q, k, v, query_offsets, key_offsets, most_queries, causal, scale, out);
        rope rope_interleaved: [x: Float, sin: Float] (x, sin, cos, out);

        sum prod max min argmax argmin: [x: Number] (x, dim, out);
        mean logsumexp: [x: Float] (x, dim, out);
        var: [x: Float] (x, dim, correction, out);
        cumsum: [x: Number] (x, dim, out);
        sort argsort: [x: Number] (x, dim, descending, out);
        topk: [x: Number] (x, k, dim, largest, values, indices);

        embedding: [weight: Element, ids: Index] (weight, ids, out);
        gather: [x: Element, indices: Index] (x, indices, dim, out);
        scatter: [source: Element, indices: Index] (source, indices, dim, target);
        index_add: [source: [f16, bf16, f32, f64, i32, i64], indices: Index] (source, indices, dim, target);
        bincount: [ids: Index, out: [f16, bf16, f32, f64, i32, i64]] (ids, weights, out);
        copy: [x: Element, out: Element] (x, out);
        transpose: [x: Element] (x, out);
        concat: [parts: Element] (parts, dim, out);

        neg abs sign relu: [x: Number] (x, out);
        floor ceil round recip sqrt rsqrt exp expm1 log log1p erf sigmoid silu gelu is_nan: [x: Float] (x, out);
        sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh: [x: Float] (x, out);
        clamp: [x: Number] (x, low, high, out);
        dropout fast_dropout: [x: Float] (x, p, seed, out);
        add sub mul div rem minimum maximum lt le gt ge: [a: Number] (a, b, out);
        eq ne: [a: Element] (a, b, out);
        pow atan2: [a: Float] (a, b, out);
        bitand bitor bitxor: [a: [bool, i8, i16, i32, i64, u8, u16, u32, u64]] (a, b, out);
        select: [a: Element] (condition, a, b, out);
    }
    Ok(())
}

/// Defines operators whose output has the type of their input.
macro_rules! of_one_type {
    ($($name:ident<$bound:ident>($x:ident $(, $parameter:ident: $type:ty)*);)*) => {$(
        fn $name<T: $bound>($x: &Tensor<T>, $($parameter: $type,)* out: &mut Tensor<T>) -> Result<()> {
            ops::$name($x, $($parameter,)* out)
        }
    )*};
}

of_one_type! {
    mm<Number>(a, b: &Tensor<T>);
    mm_split_k<Number>(a, b: &Tensor<T>);
    bmm<Number>(a, b: &Tensor<T>);
    sum<Number>(x, dim: Option<isize>);
    prod<Number>(x, dim: Option<isize>);
    mean<Float>(x, dim: Option<isize>);
    cumsum<Number>(x, dim: isize);
    transpose<Element>(x);
}

pub fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Argument, message)
}

pub fn attention_settings(causal: bool, scale: Option<f64>) -> Attention {
    let settings = Attention::default().causal(causal);
    scale.map_or(settings, |scale| settings.scale(scale))
}

fn attention<T: Float>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    mask: Option<&Tensor<T>>,
    causal: bool,
    scale: Option<f64>,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::attention(q, k, v, mask, attention_settings(causal, scale), out)
}

fn jagged_attention<T: Float, I: Integer>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    queries: &Tensor<I>,
    keys: &Tensor<I>,
    most_queries: usize,
    causal: bool,
    scale: Option<f64>,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::jagged_attention(
        q,
        k,
        v,
        &Sequences { queries, keys, most_queries },
        attention_settings(causal, scale),
        out,
    )
}

fn batch_norm<T: Float>(
    x: &Tensor<T>,
    weight: Option<&Tensor<T>>,
    bias: Option<&Tensor<T>>,
    mean: Option<&Tensor<T>>,
    variance: Option<&Tensor<T>>,
    eps: f32,
    out: &mut Tensor<T>,
) -> Result<()> {
    if mean.is_some() != variance.is_some() {
        return Err(refusal("give both `mean` and `variance`, or neither"));
    }
    ops::batch_norm(x, weight, bias, mean.zip(variance), eps, out)
}

fn conv1d<T: Float>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    stride: u16,
    padding: u16,
    dilation: u16,
    groups: usize,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::conv1d(
        x,
        weight,
        bias,
        Conv1d::default().stride(stride).padding(padding).dilation(dilation).groups(groups),
        out,
    )
}

fn conv2d<T: Float>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    stride: [u16; 2],
    padding: [u16; 2],
    dilation: [u16; 2],
    groups: usize,
    out: &mut Tensor<T>,
) -> Result<()> {
    ops::conv2d(
        x,
        weight,
        bias,
        Conv::default().stride(stride).padding(padding).dilation(dilation).groups(groups),
        out,
    )
}

macro_rules! pools {
    ($($name:ident)*) => {$(
        fn $name<T: Float>(
            x: &Tensor<T>,
            size: [u16; 2],
            stride: Option<[u16; 2]>,
            padding: [u16; 2],
            dilation: [u16; 2],
            ceil_mode: bool,
            out: &mut Tensor<T>,
        ) -> Result<()> {
            let windows = Pool::new(size).stride(stride.unwrap_or(size)).padding(padding).dilation(dilation);
            ops::$name(x, windows.ceil_mode(ceil_mode), out)
        }
    )*};
}

pools!(max_pool2d avg_pool2d);

fn concat<T: Element>(parts: Vec<&Tensor<T>>, dim: isize, out: &mut Tensor<T>) -> Result<()> {
    ops::concat(&parts, dim, out)
}

fn clamp<T: Number>(x: &Tensor<T>, low: f64, high: f64, out: &mut Tensor<T>) -> Result<()> {
    ops::clamp(x, T::from_f64(low), T::from_f64(high), out)
}
