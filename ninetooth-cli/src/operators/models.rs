//! The calls of the operators of language models whose arguments are more than arrays and settings.

use anyhow::Result;
use ninetooth::AnyTensor;
use ninetooth::ops::{self, DeltaInputs, Fp8, Quantised, Routing, Scaling, Weights};
use ninetooth::prelude::*;

use super::Invocation;
use super::table::{call, make_or_fill, optional};
use crate::array::typed;
use crate::settings::Settings;

/// Another handle to an array's memory.
fn shared<T: Element>(array: &AnyTensor) -> Result<Tensor<T>> {
    Ok(array.get::<T>()?.expand(array.shape())?)
}

pub fn plain<T: Float>(weights: &AnyTensor) -> Result<Weights<T>> {
    shared(weights).map(Weights::Plain)
}

pub fn mla_decode<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let (q, cache) = (call.inputs[0].get::<T>()?, call.inputs[1].get()?);
    let (table, lengths) = (call.inputs[2].get::<i64>()?, call.inputs[3].get()?);
    let (latent, settings) = (call.settings.get("latent")?, call.settings.attention()?);
    make_or_fill(
        &mut call.outputs,
        || Ok(ops::alloc::mla_decode(q, cache, table, lengths, latent, settings)?),
        |out| Ok(ops::mla_decode(q, cache, table, lengths, settings, out)?),
    )
}

pub fn route<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let (logits, bias) = (call.inputs[0].get::<T>()?, optional(&call.inputs, 1)?);
    let routing = Routing::default().sigmoid(call.settings.get("sigmoid")?);
    let routing = routing.renormalise(call.settings.get("renormalise")?);
    if let [ids, weights] = &mut call.outputs[..] {
        return Ok(ops::route(logits, bias, routing, ids.get_mut()?, weights.get_mut()?)?);
    }
    let (ids, weights) = ops::alloc::route(logits, bias, call.settings.get("top")?, routing)?;
    call.outputs = vec![ids.into(), weights.into()];
    Ok(())
}

fn fp8(arrays: &[AnyTensor]) -> Result<Fp8> {
    Ok(Fp8 { values: shared(&arrays[0])?, scales: shared(&arrays[1])? })
}

pub fn quantise_fp8<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let x = call.inputs[0].get::<T>()?;
    if !call.outputs.is_empty() {
        return Ok(ops::quantise_fp8(x, &mut fp8(&call.outputs)?)?);
    }
    let scaling =
        call.settings.one_of("scaling", &[Scaling::Row, Scaling::Group, Scaling::Block])?;
    let Fp8 { values, scales } = ops::alloc::quantise_fp8(x, scaling)?;
    call.outputs = vec![values.into(), scales.into()];
    Ok(())
}

pub fn linear_fp8(call: &mut Invocation<'_>) -> Result<()> {
    let (x, weight) = (&fp8(&call.inputs)?, &fp8(&call.inputs[2..])?);
    typed!(Float, call.settings.get("dtype")?, T => make_or_fill::<T>(
        &mut call.outputs,
        || Ok(ops::alloc::linear_fp8(x, weight)?),
        |out| Ok(ops::linear_fp8(x, weight, out)?),
    ))
}

pub fn grouped_mm_fp8(call: &mut Invocation<'_>) -> Result<()> {
    let (x, weight) = (&fp8(&call.inputs)?, &fp8(&call.inputs[2..])?);
    let offsets = call.inputs[4].get::<i64>()?;
    typed!(Float, call.settings.get("dtype")?, T => make_or_fill::<T>(
        &mut call.outputs,
        || Ok(ops::alloc::grouped_mm_fp8(x, weight, offsets)?),
        |out| Ok(ops::grouped_mm_fp8(x, weight, offsets, out)?),
    ))
}

/// Only the first call repacks, so that later ones can be timed.
fn repacked<'a>(
    known: &'a mut Option<Quantised>,
    blocks: &AnyTensor,
    settings: &Settings,
) -> Result<&'a Quantised> {
    let weights = match known.take() {
        Some(weights) => weights,
        None => Quantised::from_gguf(blocks.get()?, settings.gguf_type()?)?,
    };
    Ok(known.insert(weights))
}

pub fn dequantise(call: &mut Invocation<'_>) -> Result<()> {
    let weight = repacked(&mut call.repacked, &call.inputs[0], call.settings)?;
    typed!(Float, call.settings.get("dtype")?, T => make_or_fill::<T>(
        &mut call.outputs,
        || Ok(ops::alloc::dequantise(weight)?),
        |out| Ok(ops::dequantise(weight, out)?),
    ))
}

pub fn linear_quantised<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let weight = repacked(&mut call.repacked, &call.inputs[1], call.settings)?;
    call!(linear_quantised, call, call.inputs[0].get::<T>()?, weight)
}

pub fn grouped_mm_quantised<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let weight = repacked(&mut call.repacked, &call.inputs[1], call.settings)?;
    call!(
        grouped_mm_quantised,
        call,
        call.inputs[0].get::<T>()?,
        weight,
        call.inputs[2].get::<i64>()?
    )
}

fn delta_inputs<T: Float>(inputs: &[AnyTensor]) -> Result<DeltaInputs<'_, T>> {
    let [q, k, v, beta] = [0, 1, 2, 4].map(|input| inputs[input].get());
    Ok(DeltaInputs { q: q?, k: k?, v: v?, log_decay: inputs[3].get()?, beta: beta? })
}

/// Makes an input that was updated in place the second output.
fn output_state<T: Element>(call: &mut Invocation<'_>, input: usize) -> Result<()> {
    call.outputs.truncate(1);
    call.outputs.push(shared::<T>(&call.inputs[input])?.into());
    Ok(())
}

pub fn gated_delta_rule<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let inputs = &call.inputs;
    call!(
        gated_delta_rule,
        call,
        &delta_inputs::<T>(inputs)?,
        inputs[6].get::<i64>()?,
        &mut shared(&inputs[5])?
    )?;
    output_state::<f32>(call, 5)
}

pub fn gated_delta_step<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let inputs = &call.inputs;
    call!(gated_delta_step, call, &delta_inputs::<T>(inputs)?, &mut shared(&inputs[5])?)?;
    output_state::<f32>(call, 5)
}

pub fn causal_conv1d<T: Float>(call: &mut Invocation<'_>) -> Result<()> {
    let inputs = &call.inputs;
    let (x, weight, bias) = (inputs[0].get::<T>()?, inputs[1].get()?, optional(inputs, 4)?);
    let (offsets, silu) = (inputs[3].get::<i64>()?, call.settings.get("silu")?);
    call!(causal_conv1d, call, x, weight, bias, offsets, silu, &mut shared(&inputs[2])?)?;
    output_state::<T>(call, 2)
}
