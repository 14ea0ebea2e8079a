//! How each operator gets its arguments from arrays and settings.

use anyhow::{Context, Result, ensure};
use ninetooth::ops::{self, PagedCache, Sequences};
use ninetooth::prelude::*;
use ninetooth::{AnyTensor, Atomic};

use super::models::*;
use super::shapes::*;
use super::{Invocation, Operator};
use crate::array::typed;

/// Runs `ops::alloc::name` the first time, and `ops::name` on its output after that.
macro_rules! call {
    ($name:ident, $call:ident, $($argument:expr),*) => {
        make_or_fill(
            &mut $call.outputs,
            || Ok(ops::alloc::$name($($argument),*)?),
            |out| Ok(ops::$name($($argument,)* out)?),
        )
    };
}

pub(super) use call;

pub(super) fn make_or_fill<T: Element>(
    outputs: &mut Vec<AnyTensor>,
    make: impl FnOnce() -> Result<Tensor<T>>,
    fill: impl FnOnce(&mut Tensor<T>) -> Result<()>,
) -> Result<()> {
    match outputs.first_mut() {
        Some(out) => fill(out.get_mut()?),
        None => make().map(|out| outputs.push(out.into())),
    }
}

/// Each row has the names of some operators, their family, inputs, outputs, settings and shapes. It
/// ends with the arguments that follow the first, or with `custom` or `untyped` if a function
/// below, of the operator's name, makes the call.
macro_rules! operators {
    ($c:ident $type:ident $($($name:ident)+: $family:ident, $inputs:tt -> $outputs:literal,
        $settings:expr, $shapes:ident, $how:tt;)*) => {
        pub static OPERATORS: &[Operator] = &[$($(Operator {
            name: stringify!($name),
            inputs: &$inputs,
            outputs: $outputs,
            settings: &$settings,
            family: stringify!($family),
            shapes: $shapes,
            run: |$c| operators!(@run $c $name $family $type $how),
        },)+)*];
    };
    (@run $c:ident $name:ident $family:ident $type:ident ($($argument:expr),*)) => {
        typed!($family, $c.inputs[0].dtype(), $type => {
            call!($name, $c, $c.inputs[0].get::<$type>()? $(, $argument)*)
        })
    };
    (@run $c:ident $name:ident $family:ident $type:ident custom) => {
        typed!($family, $c.inputs[0].dtype(), $type => $name::<$type>($c))
    };
    (@run $c:ident $name:ident $family:ident $type:ident untyped) => {
        $name($c)
    };
}

const EPS: [(&str, &str); 1] = [("eps", "1e-5")];
const DIM: [(&str, &str); 1] = [("dim", "all")];
const LAST_DIM: (&str, &str) = ("dim", "-1");
const CONV_SETTINGS: [(&str, &str); 4] =
    [("stride", "1"), ("padding", "0"), ("dilation", "1"), ("groups", "1")];
const ALL_BINS: &str = "max+1";
const SCALE: (&str, &str) = ("scale", "1/sqrt(dim)");
const GGUF_TYPE: (&str, &str) = ("type", "Q4_K");
const OUTPUT_TYPE: (&str, &str) = ("dtype", "bf16");
const POOL: [(&str, &str); 5] = [
    ("kernel_size", "2"),
    ("stride", "kernel_size"),
    ("padding", "0"),
    ("dilation", "1"),
    ("ceil_mode", "false"),
];

operators! { c T
    silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul: Float, ["x"] -> 1, [], GATED, ();
    fatrelu_and_mul: Float, ["x"] -> 1, [("threshold", "0")], GATED, (c.settings.get("threshold")?);
    silu_and_mul_fp8: Float, ["x"] -> 2, [], GATED, custom;
    gelu_new gelu_fast gelu_quick softmax log_softmax: Float, ["x"] -> 1, [], SAME, ();
    cross_entropy: Float, ["logits", "targets"] -> 1, [], TARGETS, (c.inputs[1].get::<i64>()?);
    rms_norm: Float, ["x", "weight"] -> 1, EPS, ROWS, (c.inputs[1].get()?, c.settings.get("eps")?);
    fused_add_rms_norm: Float, ["x", "residual", "weight"] -> 2, EPS, RESIDUAL, custom;
    layer_norm: Float, ["x", "weight?", "bias?"] -> 1, EPS, ROWS,
        (optional(&c.inputs, 1)?, optional(&c.inputs, 2)?, c.settings.get("eps")?);
    group_norm: Float, ["x", "weight?", "bias?"] -> 1, [("groups", "1"), EPS[0]], CHANNELS,
        (optional(&c.inputs, 1)?, optional(&c.inputs, 2)?, c.settings.get("groups")?, c.settings.get("eps")?);
    instance_norm: Float, ["x", "weight?", "bias?"] -> 1, EPS, CHANNELS,
        (optional(&c.inputs, 1)?, optional(&c.inputs, 2)?, c.settings.get("eps")?);
    batch_norm: Float, ["x", "weight?", "bias?", "mean?", "variance?"] -> 1, EPS, CHANNELS,
        (optional(&c.inputs, 1)?, optional(&c.inputs, 2)?, statistics(&c.inputs)?, c.settings.get("eps")?);
    rope rope_interleaved: Float, ["x", "sin", "cos"] -> 1, [], ROPE,
        (c.inputs[1].get::<T>()?, c.inputs[2].get()?);
    max_pool2d avg_pool2d: Float, ["x"] -> 1, POOL, SAME, (c.settings.pool()?);
    adaptive_max_pool2d adaptive_avg_pool2d: Float, ["x"] -> 1, [("output_size", "1")], SAME,
        (c.settings.pair("output_size")?.map(usize::from));
    mm mm_split_k: Number, ["a", "b"] -> 1, [], MM, (c.inputs[1].get()?);
    bmm: Number, ["a", "b"] -> 1, [], BMM, (c.inputs[1].get()?);
    addmm: Float, ["input", "a", "b"] -> 1, [("beta", "1"), ("alpha", "1")], ADDMM,
        (c.inputs[1].get()?, c.inputs[2].get()?, c.settings.get("beta")?, c.settings.get("alpha")?);
    linear: Number, ["x", "weight", "bias?"] -> 1, [], LINEAR,
        (c.inputs[1].get()?, optional(&c.inputs, 2)?);
    gated_mlp: Float, ["x", "weight"] -> 1, [], GATED_MLP, (c.inputs[1].get()?);
    linear_int4: Float, ["x", "packed", "scales", "zero_points?"] -> 1, [], INT4,
        (c.inputs[1].get()?, c.inputs[2].get()?, optional(&c.inputs, 3)?);
    conv2d: Float, ["x", "weight", "bias?"] -> 1, CONV_SETTINGS, CONV,
        (c.inputs[1].get()?, optional(&c.inputs, 2)?, c.settings.conv()?);
    conv1d: Float, ["x", "weight", "bias?"] -> 1, CONV_SETTINGS, CONV_1D,
        (c.inputs[1].get()?, optional(&c.inputs, 2)?, c.settings.conv1d()?);
    attention: Float, ["q", "k", "v", "mask?"] -> 1, [SCALE], ATTENTION,
        (c.inputs[1].get()?, c.inputs[2].get()?, optional(&c.inputs, 3)?, c.settings.attention()?);
    causal_attention: Float, ["q", "k", "v", "mask?"] -> 1, [SCALE], ATTENTION, custom;
    jagged_attention: Float, ["q", "k", "v", "query_offsets", "key_offsets"] -> 1, [SCALE, ("causal", "false")], JAGGED,
        (c.inputs[1].get()?, c.inputs[2].get()?, &sequences(&c.inputs)?, c.settings.attention()?.causal(c.settings.get("causal")?));
    decode_attention: Float, ["q", "key_cache", "value_cache", "table", "lengths"] -> 1, [SCALE], DECODE,
        (&paged_cache(&c.inputs)?, c.settings.attention()?);
    paged_attention: Float, ["q", "key_cache", "value_cache", "table", "lengths", "offsets", "sinks?"] -> 1,
        [SCALE, ("window", "none"), ("soft_cap", "none")], PAGED,
        (c.inputs[5].get()?, &paged_cache::<T>(&c.inputs)?, optional(&c.inputs, 6)?, c.settings.paged_attention()?);
    mla_decode: Float, ["q", "cache", "table", "lengths"] -> 1, [SCALE, ("latent", "512")], MLA, custom;
    rope_at rope_interleaved_at: Float, ["x", "positions", "sin", "cos"] -> 1, [], ROPE_AT,
        (c.inputs[1].get::<i64>()?, c.inputs[2].get::<T>()?, c.inputs[3].get()?);
    route: Float, ["logits", "choice_bias?"] -> 2, [("top", "2"), ("sigmoid", "false"), ("renormalise", "false")],
        ALONE, custom;
    grouped_mm: Float, ["x", "weight", "offsets"] -> 1, [], GROUPED, (c.inputs[1].get()?, c.inputs[2].get::<i64>()?);
    moe: Float, ["x", "experts", "shares", "gate_and_up", "down"] -> 1, [], MOE,
        (c.inputs[1].get::<i64>()?, c.inputs[2].get()?, &plain(&c.inputs[3])?, &plain(&c.inputs[4])?);
    quantise_fp8: Float, ["x"] -> 2, [("scaling", "group")], ALONE, custom;
    linear_fp8: Float, ["x_fp8", "x_scales", "weight_fp8", "weight_scales"] -> 1, [OUTPUT_TYPE], LINEAR_FP8, untyped;
    grouped_mm_fp8: Float, ["x_fp8", "x_scales", "weight_fp8", "weight_scales", "offsets"] -> 1, [OUTPUT_TYPE],
        GROUPED_FP8, untyped;
    dequantise: Float, ["blocks"] -> 1, [GGUF_TYPE, ("dtype", "f32")], ALONE, untyped;
    linear_quantised: Float, ["x", "blocks"] -> 1, [GGUF_TYPE], LINEAR, custom;
    grouped_mm_quantised: Float, ["x", "blocks", "offsets"] -> 1, [GGUF_TYPE], GROUPED, custom;
    sample: Float, ["logits", "seeds"] -> 1, [("temperature", "1"), ("top_k", "0"), ("top_p", "1"), ("min_p", "0")],
        TARGETS, (c.inputs[1].get::<i64>()?, c.settings.sampling()?);
    gated_delta_rule: Float, ["q", "k", "v", "log_decay", "beta", "state", "offsets"] -> 2, [], DELTA_RULE, custom;
    gated_delta_step: Float, ["q", "k", "v", "log_decay", "beta", "state"] -> 2, [], DELTA_STEP, custom;
    causal_conv1d: Float, ["x", "weight", "history", "offsets", "bias?"] -> 2, [("silu", "false")], CAUSAL_CONV, custom;
    copy transpose: Element, ["x"] -> 1, [], SAME, ();
    cast: Element, ["x"] -> 1, [("dtype", "f32")], SAME, untyped;
    concat: Element, ["x", "others..."] -> 1, [("dim", "0")], SAME, custom;
    sum prod max min argmax argmin: Number, ["x"] -> 1, DIM, SAME, (c.settings.dim()?);
    mean logsumexp: Float, ["x"] -> 1, DIM, SAME, (c.settings.dim()?);
    var: Float, ["x"] -> 1, [DIM[0], ("correction", "1")], SAME,
        (c.settings.dim()?, c.settings.get("correction")?);
    cumsum: Number, ["x"] -> 1, [LAST_DIM], SAME, (c.settings.get("dim")?);
    sort argsort: Number, ["x"] -> 1, [LAST_DIM, ("descending", "false")], SAME,
        (c.settings.get("dim")?, c.settings.get("descending")?);
    topk: Number, ["x"] -> 2, [("k", "1"), LAST_DIM, ("largest", "true")], SAME, custom;
    gather: Element, ["x", "indices"] -> 1, [LAST_DIM], SAME,
        (c.inputs[1].get::<i64>()?, c.settings.get("dim")?);
    scatter: Element, ["source", "indices", "target"] -> 1, [LAST_DIM], SAME, custom;
    index_add: Atomic, ["source", "indices", "target"] -> 1, [("dim", "0")], SLICES, custom;
    bincount: Atomic, ["ids", "weights?"] -> 1, [("bins", ALL_BINS)], SAME, untyped;
    embedding: Number, ["weight", "ids"] -> 1, [], EMBEDDING, (c.inputs[1].get::<i64>()?);
    kv_cache_append: Float, ["keys", "values", "slots", "key_cache", "value_cache"] -> 2, [], CACHE, custom;
    dropout fast_dropout: Float, ["x"] -> 1, [("p", "0.5"), ("seed", "0")], SAME,
        (c.settings.get("p")?, c.settings.get("seed")?);
    neg abs sign relu: Number, ["x"] -> 1, [], SAME, ();
    floor ceil round recip sqrt rsqrt exp expm1 log log1p erf sigmoid silu gelu is_nan:
        Float, ["x"] -> 1, [], SAME, ();
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh: Float, ["x"] -> 1, [], SAME, ();
    clamp: Number, ["x"] -> 1, [("min", "-inf"), ("max", "inf")], SAME,
        (c.settings.element("min")?, c.settings.element("max")?);
    select: Element, ["condition", "a", "b"] -> 1, [], SAME, untyped;
    add sub mul div rem minimum maximum eq ne lt le gt ge:
        Number, ["a", "b"] -> 1, [], SAME, (c.inputs[1].get()?);
    pow atan2: Float, ["a", "b"] -> 1, [], SAME, (c.inputs[1].get()?);
    bitand bitor bitxor: Logical, ["a", "b"] -> 1, [], SAME, (c.inputs[1].get()?);
}

pub(super) fn optional<T: Element>(
    inputs: &[AnyTensor],
    index: usize,
) -> Result<Option<&Tensor<T>>> {
    Ok(inputs.get(index).map(AnyTensor::get).transpose()?)
}

fn causal_attention<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let inputs = &call.inputs;
    let settings = call.settings.attention()?.causal(true);
    call!(
        attention,
        call,
        inputs[0].get::<T>()?,
        inputs[1].get()?,
        inputs[2].get()?,
        optional(inputs, 3)?,
        settings
    )
}

fn sequences(inputs: &[AnyTensor]) -> Result<Sequences<'_, i64>> {
    let most_queries = inputs[0].shape().first().copied().unwrap_or(0);
    Ok(Sequences { queries: inputs[3].get()?, keys: inputs[4].get()?, most_queries })
}

pub(super) fn paged_cache<T: Float>(inputs: &[AnyTensor]) -> Result<PagedCache<'_, T, i64>> {
    Ok(PagedCache {
        keys: inputs[1].get()?,
        values: inputs[2].get()?,
        table: inputs[3].get()?,
        lengths: inputs[4].get()?,
    })
}

fn silu_and_mul_fp8<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let (values, scales) = ops::alloc::silu_and_mul_fp8(call.inputs[0].get::<T>()?)?;
    call.outputs = vec![values.into(), scales.into()];
    Ok(())
}

fn fused_add_rms_norm<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    call.outputs = call.inputs.drain(..2).collect();
    let [x, residual] = call.outputs.get_disjoint_mut([0, 1])?;
    Ok(ops::fused_add_rms_norm::<T>(
        x.get_mut()?,
        residual.get_mut()?,
        call.inputs[0].get()?,
        call.settings.get("eps")?,
    )?)
}

fn kv_cache_append<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    call.outputs = call.inputs.split_off(3);
    let [keys, values] = call.outputs.get_disjoint_mut([0, 1])?;
    let new = &call.inputs;
    Ok(ops::kv_cache_append::<T, T, i64>(
        new[0].get()?,
        new[1].get()?,
        new[2].get()?,
        keys.get_mut()?,
        values.get_mut()?,
    )?)
}

fn cast(call: &mut Invocation<'_>) -> Result<()> {
    call.outputs = vec![call.inputs[0].cast(call.settings.get("dtype")?)?];
    Ok(())
}

fn statistics<T: Float>(inputs: &[AnyTensor]) -> Result<Option<(&Tensor<T>, &Tensor<T>)>> {
    ensure!(inputs.len() != 4, "`mean` needs a `variance`");
    Ok(optional(inputs, 3)?.zip(optional(inputs, 4)?))
}

fn concat<T: Element>(call: &mut Invocation<'_>) -> Result<()> {
    let parts = call.inputs.iter().map(AnyTensor::get::<T>).collect::<Result<Vec<_>, _>>()?;
    call!(concat, call, &parts, call.settings.get("dim")?)
}

fn select(call: &mut Invocation<'_>) -> Result<()> {
    let inputs = &call.inputs;
    typed!(Element, inputs[1].dtype(), T => {
        call!(select, call, inputs[0].get()?, inputs[1].get::<T>()?, inputs[2].get()?)
    })
}

fn topk<T: Number>(call: &mut Invocation<'_>) -> Result<()> {
    let x = call.inputs[0].get::<T>()?;
    let k = call.settings.get("k")?;
    let dim = call.settings.get("dim")?;
    let largest = call.settings.get("largest")?;
    if let [values, indices] = &mut call.outputs[..] {
        return Ok(ops::topk(x, k, dim, largest, values.get_mut()?, indices.get_mut()?)?);
    }
    let (values, indices) = ops::alloc::topk(x, k, dim, largest)?;
    call.outputs = vec![values.into(), indices.into()];
    Ok(())
}

/// Calls an operator that updates its third input, which becomes the output.
fn update_target<T: Element>(
    call: &mut Invocation<'_>,
    update: impl Fn(&Tensor<T>, &Tensor<i64>, isize, &mut Tensor<T>) -> ninetooth::Result<()>,
) -> Result<()> {
    call.outputs.extend(call.inputs.drain(2..));
    let dim = call.settings.get("dim")?;
    Ok(update(call.inputs[0].get()?, call.inputs[1].get()?, dim, call.outputs[0].get_mut()?)?)
}

fn scatter<T: Element>(call: &mut Invocation<'_>) -> Result<()> {
    update_target::<T>(call, ops::scatter)
}

fn index_add<T: Atomic>(call: &mut Invocation<'_>) -> Result<()> {
    update_target::<T>(call, ops::index_add)
}

fn bincount(call: &mut Invocation<'_>) -> Result<()> {
    let ids = call.inputs[0].get::<i64>()?;
    let bins = || match call.settings.text("bins") {
        ALL_BINS if ids.is_empty() => Ok(0),
        ALL_BINS => {
            let largest = ops::alloc::max(ids, None)?.to_vec().context("set `bins` to a number")?;
            Ok(usize::try_from(largest[0]).map_or(0, |largest| largest + 1))
        }
        _ => call.settings.get("bins"),
    };
    typed!(Atomic, call.inputs.get(1).unwrap_or(&call.inputs[0]).dtype(), T => {
        let weights = optional::<T>(&call.inputs, 1)?;
        make_or_fill(
            &mut call.outputs,
            || Ok(ops::alloc::bincount(ids, weights, bins()?)?),
            |out| Ok(ops::bincount(ids, weights, out)?),
        )
    })
}
