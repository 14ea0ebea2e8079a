//! The operators of language models, for inference. Each is that of the same name in [`ninetooth::ops`], which has the shapes.
//!
//! Floats are `f16`, `bf16`, `f32` or `f64`. Indices, offsets and lengths are `i32`, `i64` or `u32`, and all of one type in a
//! call. A tensor that is named `state` or is a cache to append to is updated in place.

use candle_core::{DType, Result, Tensor, bail};
use ninetooth::ops::{self, DeltaInputs, Fp8, PagedCache, Weights, alloc};
pub use ninetooth::ops::{
    Attention, GgufType, PagedAttention, Quantised, Routing, Sampling, Scaling,
};
use ninetooth::{AnyTensor, Element, Float, bf16, f16};

use crate::call::{inference, window};
use crate::{call, call_mut, with_type};

/// Evaluates an operator's one output for the float type `T` of a tensor, and the index type `I` of another.
macro_rules! typed {
    ($floats:expr => $T:ident, $indices:expr => $I:ident, $operator:expr) => {
        with_type!(Float, $floats.dtype(), $T => with_type!(Index, $indices.dtype(), $I => $operator.map(AnyTensor::from)))
    };
}

/// The weights of the experts of [`moe`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Experts<'a> {
    /// `[experts, n, k]`, of the type of the activations.
    Plain(&'a Tensor),
    /// The values in fp8, and their scales.
    Fp8([&'a Tensor; 2]),
    /// Repacked weights.
    Quantised(&'a Quantised),
}

/// A call with an optional last input.
fn with_optional(
    inputs: &[&Tensor],
    optional: Option<&Tensor>,
    targets: &[&Tensor],
    operator: impl FnOnce(
        &[AnyTensor],
        Option<&AnyTensor>,
        &mut [AnyTensor],
    ) -> ninetooth::Result<Vec<AnyTensor>>,
) -> Result<Vec<Tensor>> {
    let all = Vec::from_iter(inputs.iter().copied().chain(optional));
    inference(&all, targets, |all, targets| operator(all, all.get(inputs.len()), targets))
}

fn optional<T: Element>(
    tensor: Option<&AnyTensor>,
) -> ninetooth::Result<Option<&ninetooth::Tensor<T>>> {
    tensor.map(AnyTensor::get).transpose()
}

/// Another handle to the same memory.
fn shared<T: Element>(tensor: &AnyTensor) -> ninetooth::Result<ninetooth::Tensor<T>> {
    tensor.get::<T>()?.as_strided(tensor.shape(), tensor.strides(), 0)
}

fn fp8([values, scales]: [&AnyTensor; 2]) -> ninetooth::Result<Fp8> {
    Ok(Fp8 { values: shared(values)?, scales: shared(scales)? })
}

/// Each token's `top` experts, as `i32`, and their weights.
pub fn route(
    logits: &Tensor,
    bias: Option<&Tensor>,
    top: usize,
    routing: Routing,
) -> Result<(Tensor, Tensor)> {
    let mut outputs = with_optional(&[logits], bias, &[], |x, bias, _| {
        let (ids, weights) = with_type!(Float, x[0].dtype(), T => alloc::route::<T>(x[0].get()?, optional(bias)?, top, routing))?;
        Ok(vec![ids.into(), weights.into()])
    })?;
    Ok((outputs.remove(0), outputs.remove(0)))
}

/// `x weight[g]^T`, for the rows from `offsets[g]` to `offsets[g + 1]`.
pub fn grouped_mm(x: &Tensor, weight: &Tensor, offsets: &Tensor) -> Result<Tensor> {
    let [y] = call(
        [x, weight, offsets],
        |[x, weight, offsets]| typed!(x => T, offsets => I, alloc::grouped_mm::<T, I>(x.get()?, weight.get()?, offsets.get()?)),
    )?;
    Ok(y)
}

/// The routed SwiGLU layer.
pub fn moe(
    x: &Tensor,
    ids: &Tensor,
    weights: &Tensor,
    gate_and_up: Experts<'_>,
    down: Experts<'_>,
) -> Result<Tensor> {
    let inputs = [&[x, ids, weights][..], gate_and_up.tensors(), down.tensors()].concat();
    let mut outputs = inference(&inputs, &[], |all, _| {
        let [x, ids, weights] = window(all, 0);
        let (first, second) = all[3..].split_at(gate_and_up.tensors().len());
        let y = typed!(x => T, ids => I, {
            alloc::moe::<T, I>(x.get()?, ids.get()?, weights.get()?, &gate_and_up.over(first)?, &down.over(second)?)
        });
        Ok(vec![y?])
    })?;
    Ok(outputs.remove(0))
}

impl<'a> Experts<'a> {
    fn tensors(&self) -> &[&'a Tensor] {
        match self {
            Experts::Plain(weight) => std::slice::from_ref(weight),
            Experts::Fp8(parts) => parts,
            Experts::Quantised(_) => &[],
        }
    }

    /// `tensors` are ninetooth's views of its own.
    fn over<T: Float>(self, tensors: &[AnyTensor]) -> ninetooth::Result<Weights<T>> {
        match self {
            Experts::Plain(_) => shared(&tensors[0]).map(Weights::Plain),
            Experts::Fp8(_) => fp8(window(tensors, 0)).map(Weights::Fp8),
            Experts::Quantised(weights) => Ok(Weights::Quantised(weights.clone())),
        }
    }
}

/// The values in fp8, and their scales.
pub fn quantise_fp8(x: &Tensor, scaling: Scaling) -> Result<[Tensor; 2]> {
    // The scales of groups stay column-major, as the products load them fastest.
    let transposes = scaling == Scaling::Group;
    let [values, scales] = call([x], |[x]| {
        let Fp8 { values, scales } =
            with_type!(Float, x.dtype(), T => alloc::quantise_fp8::<T>(x.get()?, scaling))?;
        Ok((values, if transposes { scales.transpose(-2, -1)? } else { scales }))
    })?;
    Ok([values, if transposes { scales.t()? } else { scales }])
}

/// `x weight^T` as `dtype`. Each operand is its values and their scales.
pub fn linear_fp8(x: [&Tensor; 2], weight: [&Tensor; 2], dtype: DType) -> Result<Tensor> {
    let dtype = float_type(dtype)?;
    let [y] = call(
        [x[0], x[1], weight[0], weight[1]],
        |[a, b, c, d]| with_type!(Float, dtype, T => alloc::linear_fp8::<T>(&fp8([a, b])?, &fp8([c, d])?).map(AnyTensor::from)),
    )?;
    Ok(y)
}

/// [`grouped_mm`] in fp8, likewise.
pub fn grouped_mm_fp8(
    x: [&Tensor; 2],
    weight: [&Tensor; 2],
    offsets: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    let dtype = float_type(dtype)?;
    let [y] = call([x[0], x[1], weight[0], weight[1], offsets], |[a, b, c, d, offsets]| {
        with_type!(Float, dtype, T => with_type!(Index, offsets.dtype(), I => {
            alloc::grouped_mm_fp8::<T, I>(&fp8([a, b])?, &fp8([c, d])?, offsets.get()?).map(AnyTensor::from)
        }))
    })?;
    Ok(y)
}

fn float_type(dtype: DType) -> Result<ninetooth::DType> {
    match dtype {
        DType::F16 => Ok(f16::DTYPE),
        DType::BF16 => Ok(bf16::DTYPE),
        DType::F32 => Ok(f32::DTYPE),
        DType::F64 => Ok(f64::DTYPE),
        _ => bail!("a product cannot be of {dtype:?}"),
    }
}

/// Repacks the bytes of a tensor of a GGUF file, which has a row for each row of weights.
pub fn quantised_from_gguf(blocks: &Tensor, kind: GgufType) -> Result<Quantised> {
    repacked(&[blocks], |x| Quantised::from_gguf(x[0].get()?, kind))
}

/// Repacks gpt-oss's blocks and scales.
pub fn quantised_from_mxfp4(codes: &Tensor, scales: &Tensor) -> Result<Quantised> {
    repacked(&[codes, scales], |x| Quantised::from_mxfp4(x[0].get()?, x[1].get()?))
}

/// Repacks int4 codes, two to a byte, with 16-bit scales.
pub fn quantised_from_int4(
    codes: &Tensor,
    scales: &Tensor,
    zero_points: Option<&Tensor>,
) -> Result<Quantised> {
    repacked(
        &Vec::from_iter([codes, scales].into_iter().chain(zero_points)),
        |x| with_type!(Float, x[1].dtype(), S => Quantised::from_int4::<S>(x[0].get()?, x[1].get()?, optional(x.get(2))?)),
    )
}

fn repacked(
    inputs: &[&Tensor],
    repack: impl FnOnce(&[AnyTensor]) -> ninetooth::Result<Quantised>,
) -> Result<Quantised> {
    let mut weights = None;
    inference(inputs, &[], |inputs, _| {
        weights = Some(repack(inputs)?);
        Ok(Vec::new())
    })?;
    Ok(weights.expect("the call succeeded"))
}

/// `x weight^T`.
pub fn linear_quantised(x: &Tensor, weight: &Quantised) -> Result<Tensor> {
    let [y] = call(
        [x],
        |[x]| with_type!(Float, x.dtype(), T => alloc::linear_quantised::<T>(x.get()?, weight).map(AnyTensor::from)),
    )?;
    Ok(y)
}

/// [`grouped_mm`] with quantised weights.
pub fn grouped_mm_quantised(x: &Tensor, weight: &Quantised, offsets: &Tensor) -> Result<Tensor> {
    let [y] = call(
        [x, offsets],
        |[x, offsets]| typed!(x => T, offsets => I, alloc::grouped_mm_quantised::<T, I>(x.get()?, weight, offsets.get()?)),
    )?;
    Ok(y)
}

/// Writes each token's keys and values to its slot of the caches, which are `[slots, ...]` and may be of another float type.
pub fn kv_cache_append(
    keys: &Tensor,
    values: &Tensor,
    slots: &Tensor,
    caches: [&Tensor; 2],
) -> Result<()> {
    let [] = call_mut(
        [keys, values, slots],
        caches,
        |[keys, values, slots], [key_cache, value_cache]| {
            with_type!(Float, keys.dtype(), T => with_type!(AnyFloat, key_cache.dtype(), C => with_type!(Index, slots.dtype(), I => {
                ops::kv_cache_append::<T, C, I>(keys.get()?, values.get()?, slots.get()?, key_cache.get_mut()?, value_cache.get_mut()?)
            })))
        },
    )?;
    Ok(())
}

/// Causal attention for any mix of prompts and decodes. `caches` are the pages of the keys and of the values.
pub fn paged_attention(
    q: &Tensor,
    offsets: &Tensor,
    caches: [&Tensor; 2],
    table: &Tensor,
    lengths: &Tensor,
    sinks: Option<&Tensor>,
    settings: PagedAttention,
) -> Result<Tensor> {
    let mut outputs = with_optional(
        &[q, offsets, caches[0], caches[1], table, lengths],
        sinks,
        &[],
        |all, sinks, _| {
            let [q, offsets, keys, values, table, lengths] = window(all, 0);
            let y = with_type!(AnyFloat, keys.dtype(), C => typed!(q => T, offsets => I, {
                let cache = PagedCache { keys: keys.get()?, values: values.get()?, table: table.get()?, lengths: lengths.get()? };
                alloc::paged_attention::<T, C, I>(q.get()?, offsets.get()?, &cache, optional(sinks)?, settings)
            }));
            Ok(vec![y?])
        },
    )?;
    Ok(outputs.remove(0))
}

/// One step of multi-head latent attention, whose values are the first `latent` elements of the keys.
pub fn mla_decode(
    q: &Tensor,
    cache: &Tensor,
    table: &Tensor,
    lengths: &Tensor,
    latent: usize,
    settings: Attention,
) -> Result<Tensor> {
    let [y] = call(
        [q, cache, table, lengths],
        |[q, cache, table, lengths]| typed!(q => T, table => I, alloc::mla_decode::<T, I>(q.get()?, cache.get()?, table.get()?, lengths.get()?, latent, settings)),
    )?;
    Ok(y)
}

/// Rotates `[tokens, heads, dim]` by the rows of the tables that `positions` names.
pub fn rope_at(
    x: &Tensor,
    positions: &Tensor,
    sin: &Tensor,
    cos: &Tensor,
    interleaved: bool,
) -> Result<Tensor> {
    let [y] = call([x, positions, sin, cos], |[x, positions, sin, cos]| {
        with_type!(Float, sin.dtype(), U => typed!(x => T, positions => I, {
            let rotate = if interleaved { alloc::rope_interleaved_at::<T, U, I> } else { alloc::rope_at::<T, U, I> };
            rotate(x.get()?, positions.get()?, sin.get()?, cos.get()?)
        }))
    })?;
    Ok(y)
}

/// Draws a token for each row, as `i64`.
pub fn sample(logits: &Tensor, seeds: &Tensor, settings: Sampling) -> Result<Tensor> {
    let [y] = call(
        [logits, seeds],
        |[logits, seeds]| typed!(logits => T, seeds => I, alloc::sample::<T, I>(logits.get()?, seeds.get()?, settings)),
    )?;
    Ok(y)
}

/// The gated delta rule on packed sequences. `inputs` are `q`, `k`, `v`, `log_decay` and `beta`.
pub fn gated_delta_rule(inputs: [&Tensor; 5], offsets: &Tensor, state: &Tensor) -> Result<Tensor> {
    let [q, k, v, log_decay, beta] = inputs;
    let [y] = call_mut(
        [q, k, v, log_decay, beta, offsets],
        [state],
        |[inputs @ .., offsets], [state]| typed!(inputs[0] => T, offsets => I, alloc::gated_delta_rule::<T, I>(&delta(inputs)?, offsets.get()?, state.get_mut()?)),
    )?;
    Ok(y)
}

/// The same for one token of each sequence.
pub fn gated_delta_step(inputs: [&Tensor; 5], state: &Tensor) -> Result<Tensor> {
    let [y] = call_mut(
        inputs,
        [state],
        |inputs, [state]| with_type!(Float, inputs[0].dtype(), T => alloc::gated_delta_step::<T>(&delta(inputs)?, state.get_mut()?).map(AnyTensor::from)),
    )?;
    Ok(y)
}

fn delta<T: Float>(
    [q, k, v, log_decay, beta]: [&AnyTensor; 5],
) -> ninetooth::Result<DeltaInputs<'_, T>> {
    Ok(DeltaInputs {
        q: q.get()?,
        k: k.get()?,
        v: v.get()?,
        log_decay: log_decay.get()?,
        beta: beta.get()?,
    })
}

/// A causal convolution of each channel of packed sequences.
pub fn causal_conv1d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    offsets: &Tensor,
    silu: bool,
    state: &Tensor,
) -> Result<Tensor> {
    let mut outputs = with_optional(&[x, weight, offsets], bias, &[state], |all, bias, state| {
        let [x, weight, offsets] = window(all, 0);
        let y = typed!(x => T, offsets => I, {
            alloc::causal_conv1d::<T, I>(x.get()?, weight.get()?, optional(bias)?, offsets.get()?, silu, state[0].get_mut()?)
        });
        Ok(vec![y?])
    })?;
    Ok(outputs.remove(0))
}
