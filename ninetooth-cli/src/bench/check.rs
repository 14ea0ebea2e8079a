//! Checks a workload's output before it is timed.

use anyhow::{Result, bail};
use ninetooth::{AnyTensor, DType, Element, bf16, f16};
use rayon::prelude::*;

use super::gemms::{self, Gemm};
use super::rows::{self, Part};
use crate::array::typed;
use crate::operators::Invocation;

/// The most elements of a row that are computed at once.
const CHUNK: usize = 1 << 20;

/// The most multiplications that checking a GEMM may take. Past that, only a sample of its elements
/// is checked.
const MAX_MULTIPLICATIONS: usize = 1 << 27;

/// An input's values, by row-major position.
pub type Values = Box<dyn Fn(usize) -> f64 + Sync>;

pub enum Reference {
    Rows(fn(&Part<'_>) -> Vec<f64>),
    Gemm(Gemm),
}

impl Reference {
    pub fn find(op: &str) -> Option<Reference> {
        rows::find(op).map(Reference::Rows).or_else(|| gemms::find(op).map(Reference::Gemm))
    }

    /// The floating-point operations of a launch that fills this many elements, or 0 if it is
    /// memory-bound.
    pub fn operations(&self, shape: &[usize], elements: usize) -> usize {
        match self {
            Reference::Rows(_) => 0,
            Reference::Gemm(gemm) => 2 * elements * (gemm.terms)(shape),
        }
    }

    /// Each element must be within an ulp of the reference, or 1e-5 of its size, plus a floor.
    pub fn check(&self, op: &str, shape: &[usize], call: &Invocation<'_>) -> Result<()> {
        let inputs = call.inputs.iter().map(values).collect::<Result<Vec<_>>>()?;
        let output = values(&call.outputs[0])?;
        let (dtype, output_shape) = (call.outputs[0].dtype(), call.outputs[0].shape());
        let width = output_shape[output_shape.len() - 1];
        let elements = output_shape.iter().product::<usize>();
        let ulp = match dtype {
            DType::BF16 => 2f64.powi(-7),
            DType::F16 => 2f64.powi(-10),
            _ => 1e-5,
        };
        let floor = match self {
            Reference::Gemm(gemm) => (gemm.tolerance)((gemm.terms)(shape) as f64, ulp),
            // A softmax over a long row is below any fixed bound.
            _ if op == "softmax" => 6e-8,
            _ => 1e-5,
        };
        let is_wrong = |&(at, expected): &(usize, f64)| {
            output(at).is_nan() || (output(at) - expected).abs() > ulp * expected.abs() + floor
        };
        let wrong = match self {
            Reference::Rows(reference) => {
                let chunks = width.div_ceil(CHUNK);
                (0..elements / width * chunks).into_par_iter().find_map_first(|index| {
                    let row = index / chunks;
                    let first = index % chunks * CHUNK;
                    let part = Part {
                        inputs: &inputs,
                        shape,
                        row,
                        width,
                        columns: first..width.min(first + CHUNK),
                    };
                    (row * width + first..).zip(reference(&part)).find(is_wrong)
                })
            }
            Reference::Gemm(gemm) => {
                let step = (elements * (gemm.terms)(shape).max(1))
                    .saturating_mul((gemm.effort)(shape))
                    .div_ceil(MAX_MULTIPLICATIONS);
                // Each sample has a different offset within its step, so that no column is
                // favoured.
                let sample_position = |index: usize| {
                    (index * step + index.wrapping_mul(0x9e37_79b9) % step).min(elements - 1)
                };
                let samples = (0..elements / step + 1).into_par_iter().map(sample_position);
                samples.map(|at| (at, (gemm.element)(&inputs, shape, at))).find_first(is_wrong)
            }
        };
        wrong.map_or(Ok(()), |(at, expected)| {
            bail!("element {at} is {}, and should be {expected}", output(at))
        })
    }
}

fn values(array: &AnyTensor) -> Result<Values> {
    typed!(Number, array.dtype(), T => {
        let values = array.get::<T>()?.to_vec()?;
        Ok(Box::new(move |at| Element::to_f64(values[at])))
    })
}
