//! The operators of [`ops`], in a form that allocates and returns row-major outputs.
//! `fused_add_rms_norm`, `kv_cache_append`, `scatter` and `index_add` work in place, and so have no
//! such form. Those with a `state` still update it in place.

use super::adaptive_pool::adaptive_shape;
use super::copy::concat_shape;
use super::dims::{move_to_last, shape_error};
use super::elementwise::{binary_table, unary_table};
use super::sort::sorted_shape;
use crate::ops::{
    self, Attention, Conv, Conv1d, DeltaInputs, Epilogue, Fp8, PagedAttention, PagedCache, Pool,
    Quantised, Routing, Sampling, Scaling, Sequences, Weights,
};
use crate::prelude::*;
use crate::{Atomic, Logical, Result};

/// Allocates a tensor on the device of `like`, and calls `fill` on it.
fn filled<T: Element, U: Element>(
    like: &Tensor<T>,
    shape: impl AsRef<[usize]>,
    fill: impl FnOnce(&mut Tensor<U>) -> Result<()>,
) -> Result<Tensor<U>> {
    let mut out = Tensor::empty(like.device(), shape)?;
    fill(&mut out).map(|()| out)
}

/// Defines operators from their bounds, their parameters, and the type and shape of their output.
macro_rules! allocating {
    ($($name:ident[$($bounds:tt)*]($x:ident $(, $parameter:ident: $type:ty)*) -> $result:ty, $shape:expr;)*) => {$(
        #[doc = concat!("As [`ops::", stringify!($name), "()`].")]
        pub fn $name<$($bounds)*>($x: &Tensor<T> $(, $parameter: $type)*) -> Result<Tensor<$result>> {
            filled($x, $shape, |out| ops::$name($x, $($parameter,)* out))
        }
    )*};
}

allocating! {
    silu_and_mul[T: Float](x) -> T, half_width_shape(x);
    mul_and_silu[T: Float](x) -> T, half_width_shape(x);
    gelu_and_mul[T: Float](x) -> T, half_width_shape(x);
    gelu_tanh_and_mul[T: Float](x) -> T, half_width_shape(x);
    fatrelu_and_mul[T: Float](x, threshold: f32) -> T, half_width_shape(x);
    gelu_new[T: Float](x) -> T, x.shape();
    gelu_fast[T: Float](x) -> T, x.shape();
    gelu_quick[T: Float](x) -> T, x.shape();
    is_nan[T: Float](x) -> bool, x.shape();
    clamp[T: Number](x, low: T, high: T) -> T, x.shape();
    dropout[T: Float](x, p: f32, seed: u64) -> T, x.shape();
    fast_dropout[T: Float](x, p: f32, seed: u64) -> T, x.shape();
    softmax[T: Float](x) -> T, x.shape();
    log_softmax[T: Float](x) -> T, x.shape();
    cross_entropy[T: Float, I: Integer](logits, targets: &Tensor<I>) -> T, targets.shape();
    rms_norm[T: Float](x, weight: &Tensor<T>, eps: f32) -> T, x.shape();
    layer_norm[T: Float](x, weight: Option<&Tensor<T>>, bias: Option<&Tensor<T>>, eps: f32) -> T, x.shape();
    group_norm[T: Float](x, weight: Option<&Tensor<T>>, bias: Option<&Tensor<T>>, groups: usize, eps: f32) -> T,
        x.shape();
    instance_norm[T: Float](x, weight: Option<&Tensor<T>>, bias: Option<&Tensor<T>>, eps: f32) -> T, x.shape();
    batch_norm[T: Float](x, weight: Option<&Tensor<T>>, bias: Option<&Tensor<T>>,
        statistics: Option<(&Tensor<T>, &Tensor<T>)>, eps: f32) -> T, x.shape();
    rope[T: Float, U: Float](x, sin: &Tensor<U>, cos: &Tensor<U>) -> T, x.shape();
    rope_interleaved[T: Float, U: Float](x, sin: &Tensor<U>, cos: &Tensor<U>) -> T, x.shape();
    max_pool2d[T: Float](x, windows: Pool) -> T, windows.output_shape(x.shape())?;
    avg_pool2d[T: Float](x, windows: Pool) -> T, windows.output_shape(x.shape())?;
    adaptive_max_pool2d[T: Float](x, size: [usize; 2]) -> T, adaptive_shape(x.shape(), size)?;
    adaptive_avg_pool2d[T: Float](x, size: [usize; 2]) -> T, adaptive_shape(x.shape(), size)?;
    mm[T: Number](a, b: &Tensor<T>) -> T, with_last_size(a, b.shape().last());
    mm_split_k[T: Number](a, b: &Tensor<T>) -> T, with_last_size(a, b.shape().last());
    bmm[T: Number](a, b: &Tensor<T>) -> T, with_last_size(a, b.shape().last());
    addmm[T: Float](input, a: &Tensor<T>, b: &Tensor<T>, beta: f64, alpha: f64) -> T, with_last_size(a, b.shape().last());
    linear[T: Number](x, weight: &Tensor<T>, bias: Option<&Tensor<T>>) -> T, with_last_size(x, weight.shape().first());
    linear_with[T: Number](x, weight: &Tensor<T>, bias: Option<&Tensor<T>>, epilogue: &Epilogue<T>) -> T,
        with_last_size(x, weight.shape().first());
    linear_int4[T: Float](x, weight: &Tensor<u8>, scales: &Tensor<T>, zero_points: Option<&Tensor<T>>) -> T,
        with_last_size(x, weight.shape().first());
    gated_mlp[T: Float](x, weight: &Tensor<T>) -> T, with_last_size(x, weight.shape().first().map(|rows| rows / 2).as_ref());
    conv2d[T: Float](x, weight: &Tensor<T>, bias: Option<&Tensor<T>>, conv: Conv) -> T,
        conv.output_shape(x.shape(), weight.shape())?;
    conv1d[T: Float](x, weight: &Tensor<T>, bias: Option<&Tensor<T>>, conv: Conv1d) -> T,
        conv.output_shape(x.shape(), weight.shape())?;
    attention[T: Float](q, k: &Tensor<T>, v: &Tensor<T>, mask: Option<&Tensor<T>>, settings: Attention) -> T,
        with_last_size(q, v.shape().last());
    jagged_attention[T: Float, I: Integer](q, k: &Tensor<T>, v: &Tensor<T>, sequences: &Sequences<'_, I>,
        settings: Attention) -> T, with_last_size(q, v.shape().last());
    decode_attention[T: Float, I: Integer](q, cache: &PagedCache<'_, T, I>, settings: Attention) -> T,
        with_last_size(q, cache.values.shape().last());
    paged_attention[T: Float, C: Float, I: Integer](q, offsets: &Tensor<I>, cache: &PagedCache<'_, C, I>,
        sinks: Option<&Tensor<f32>>, settings: PagedAttention) -> T, with_last_size(q, cache.values.shape().last());
    rope_at[T: Float, U: Float, I: Integer](x, positions: &Tensor<I>, sin: &Tensor<U>, cos: &Tensor<U>) -> T, x.shape();
    rope_interleaved_at[T: Float, U: Float, I: Integer](x, positions: &Tensor<I>, sin: &Tensor<U>, cos: &Tensor<U>) -> T,
        x.shape();
    grouped_mm[T: Float, I: Integer](x, weight: &Tensor<T>, offsets: &Tensor<I>) -> T, product_shape(x, weight.shape());
    linear_quantised[T: Float](x, weight: &Quantised) -> T, product_shape(x, weight.shape());
    grouped_mm_quantised[T: Float, I: Integer](x, weight: &Quantised, offsets: &Tensor<I>) -> T,
        product_shape(x, weight.shape());
    moe[T: Float, I: Integer](x, ids: &Tensor<I>, weights: &Tensor<f32>, gate_and_up: &Weights<T>, down: &Weights<T>) -> T,
        x.shape();
    sample[T: Float, I: Integer](logits, seeds: &Tensor<I>, settings: Sampling) -> i64, seeds.shape();
    causal_conv1d[T: Float, I: Integer](x, weight: &Tensor<T>, bias: Option<&Tensor<T>>, offsets: &Tensor<I>, silu: bool,
        state: &mut Tensor<T>) -> T, x.shape();
    copy[T: Element](x) -> T, x.shape();
    transpose[T: Element](x) -> T, x.transpose(-2, -1)?.shape();
    sum[T: Number](x, dim: Option<isize>) -> T, reduced_shape(x, dim)?;
    mean[T: Float](x, dim: Option<isize>) -> T, reduced_shape(x, dim)?;
    max[T: Number](x, dim: Option<isize>) -> T, reduced_shape(x, dim)?;
    argmax[T: Number](x, dim: Option<isize>) -> i64, reduced_shape(x, dim)?;
    min[T: Number](x, dim: Option<isize>) -> T, reduced_shape(x, dim)?;
    argmin[T: Number](x, dim: Option<isize>) -> i64, reduced_shape(x, dim)?;
    prod[T: Number](x, dim: Option<isize>) -> T, reduced_shape(x, dim)?;
    var[T: Float](x, dim: Option<isize>, correction: usize) -> T, reduced_shape(x, dim)?;
    logsumexp[T: Float](x, dim: Option<isize>) -> T, reduced_shape(x, dim)?;
    sort[T: Number](x, dim: isize, descending: bool) -> T, x.shape();
    argsort[T: Number](x, dim: isize, descending: bool) -> i64, x.shape();
    gather[T: Element, I: Integer](x, indices: &Tensor<I>, dim: isize) -> T, indices.shape();
    cumsum[T: Number](x, dim: isize) -> T, x.shape();
    embedding[T: Element, I: Integer](weight, ids: &Tensor<I>) -> T,
        ids.shape().iter().chain(weight.shape().last()).copied().collect::<Vec<_>>();
}

macro_rules! unary {
    ($($name:ident: $bound:ident, $about:literal, $body:expr;)*) => {
        allocating!($($name[T: $bound](x) -> T, x.shape();)*);
    };
}

macro_rules! binary {
    ($($name:ident: $bound:ident => $result:ty, $about:literal, $body:expr;)*) => {
        allocating!($($name[T: $bound](a, b: &Tensor<T>) -> $result, broadcast(a.shape(), b.shape())?;)*);
    };
}

unary_table!(unary);
binary_table!(binary);

/// As [`ops::copy()`], to another element type.
pub fn cast<T: Element, U: Element>(x: &Tensor<T>) -> Result<Tensor<U>> {
    filled(x, x.shape(), |out| ops::copy(x, out))
}

/// As [`ops::silu_and_mul_fp8()`]: the quantised values, and the scales.
pub fn silu_and_mul_fp8<T: Float>(x: &Tensor<T>) -> Result<(Tensor<F8E4M3>, Tensor<f32>)> {
    let mut scales =
        Tensor::empty(x.device(), x.shape().split_last().map_or(&[][..], |(_, rows)| rows))?;
    Ok((filled(x, half_width_shape(x), |out| ops::silu_and_mul_fp8(x, out, &mut scales))?, scales))
}

/// As [`ops::select()`].
pub fn select<T: Element>(
    condition: &Tensor<bool>,
    a: &Tensor<T>,
    b: &Tensor<T>,
) -> Result<Tensor<T>> {
    let shape = broadcast(condition.shape(), &broadcast(a.shape(), b.shape())?)?;
    filled(a, shape, |out| ops::select(condition, a, b, out))
}

/// As [`ops::topk()`]: the values, and their indices.
pub fn topk<T: Number>(
    x: &Tensor<T>,
    k: usize,
    dim: isize,
    largest: bool,
) -> Result<(Tensor<T>, Tensor<i64>)> {
    let shape = sorted_shape(x.shape(), Some(k), dim)?;
    let mut indices = Tensor::empty(x.device(), &shape)?;
    Ok((filled(x, shape, |values| ops::topk(x, k, dim, largest, values, &mut indices))?, indices))
}

/// As [`ops::bincount()`], for the ids below `bins`.
pub fn bincount<I: Integer, T: Atomic>(
    ids: &Tensor<I>,
    weights: Option<&Tensor<T>>,
    bins: usize,
) -> Result<Tensor<T>> {
    filled(ids, [bins], |out| ops::bincount(ids, weights, out))
}

/// As [`ops::concat()`].
pub fn concat<T: Element>(parts: &[&Tensor<T>], dim: isize) -> Result<Tensor<T>> {
    let shape = concat_shape(parts, dim)?;
    filled(parts[0], shape, |out| ops::concat(parts, dim, out))
}

/// As [`ops::route()`]: the `top` ids of each token, and their weights.
pub fn route<T: Float>(
    logits: &Tensor<T>,
    bias: Option<&Tensor<f32>>,
    top: usize,
    routing: Routing,
) -> Result<(Tensor<i32>, Tensor<f32>)> {
    let shape = with_last_size(logits, Some(&top));
    let mut weights = Tensor::empty(logits.device(), &shape)?;
    Ok((
        filled(logits, shape, |ids| ops::route(logits, bias, routing, ids, &mut weights))?,
        weights,
    ))
}

/// As [`ops::quantise_fp8()`]. The scales of [`Scaling::Group`] are column-major, as the products load them fastest.
pub fn quantise_fp8<T: Float>(x: &Tensor<T>, scaling: Scaling) -> Result<Fp8> {
    let mut out = Fp8::empty(x.device(), x.shape(), scaling)?;
    ops::quantise_fp8(x, &mut out).map(|()| out)
}

/// As [`ops::linear_fp8()`].
pub fn linear_fp8<T: Float>(x: &Fp8, weight: &Fp8) -> Result<Tensor<T>> {
    let shape = product_shape(&x.values, weight.values.shape());
    filled(&x.values, shape, |out| ops::linear_fp8(x, weight, out))
}

/// As [`ops::grouped_mm_fp8()`].
pub fn grouped_mm_fp8<T: Float, I: Integer>(
    x: &Fp8,
    weight: &Fp8,
    offsets: &Tensor<I>,
) -> Result<Tensor<T>> {
    let shape = product_shape(&x.values, weight.values.shape());
    filled(&x.values, shape, |out| ops::grouped_mm_fp8(x, weight, offsets, out))
}

/// As [`ops::dequantise()`].
pub fn dequantise<T: Float>(weight: &Quantised) -> Result<Tensor<T>> {
    let mut out = Tensor::empty(weight.device(), weight.shape())?;
    ops::dequantise(weight, &mut out).map(|()| out)
}

/// As [`ops::mla_decode()`], for values of `latent` elements.
pub fn mla_decode<T: Float, I: Integer>(
    q: &Tensor<T>,
    cache: &Tensor<T>,
    table: &Tensor<I>,
    lengths: &Tensor<I>,
    latent: usize,
    settings: Attention,
) -> Result<Tensor<T>> {
    let shape = with_last_size(q, Some(&latent));
    filled(q, shape, |out| ops::mla_decode(q, cache, table, lengths, settings, out))
}

/// As [`ops::gated_delta_rule()`].
pub fn gated_delta_rule<T: Float, I: Integer>(
    inputs: &DeltaInputs<'_, T>,
    offsets: &Tensor<I>,
    state: &mut Tensor<f32>,
) -> Result<Tensor<T>> {
    filled(inputs.v, inputs.v.shape(), |out| ops::gated_delta_rule(inputs, offsets, state, out))
}

/// As [`ops::gated_delta_step()`].
pub fn gated_delta_step<T: Float>(
    inputs: &DeltaInputs<'_, T>,
    state: &mut Tensor<f32>,
) -> Result<Tensor<T>> {
    filled(inputs.v, inputs.v.shape(), |out| ops::gated_delta_step(inputs, state, out))
}

/// The shape of `x weight^T`, for a `weight` of `[..., n, k]`.
fn product_shape<T: Element>(x: &Tensor<T>, weight: &[usize]) -> Vec<usize> {
    with_last_size(x, weight.iter().nth_back(1))
}

/// The output shape of a gated activation. The kernel reports an odd width.
fn half_width_shape<T: Element>(x: &Tensor<T>) -> Vec<usize> {
    let mut shape = x.shape().to_vec();
    if let Some(width) = shape.last_mut() {
        *width /= 2;
    }
    shape
}

/// The shape of `x` with its last size replaced. The kernel reports a wrong rank.
fn with_last_size<T: Element>(x: &Tensor<T>, width: Option<&usize>) -> Vec<usize> {
    let rows = x.shape().split_last().map_or(&[][..], |(_, rows)| rows);
    rows.iter().chain(width).copied().collect()
}

fn reduced_shape<T: Element>(x: &Tensor<T>, dim: Option<isize>) -> Result<Vec<usize>> {
    let mut shape =
        dim.map_or(Ok(Vec::new()), |dim| move_to_last(x, dim).map(|moved| moved.shape().to_vec()))?;
    shape.pop();
    Ok(shape)
}

fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (mut shape, shorter) = if a.len() < b.len() { (b.to_vec(), a) } else { (a.to_vec(), b) };
    for (size, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        match (*size, other) {
            (1, _) => *size = other,
            (size, other) if other == size || other == 1 => {}
            _ => {
                return Err(shape_error(format!(
                    "the shapes {a:?} and {b:?} do not broadcast together"
                )));
            }
        }
    }
    Ok(shape)
}
