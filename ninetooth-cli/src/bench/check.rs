//! Checks a workload's output before it is timed.

use anyhow::{Result, bail};
use ninetooth::{DType, Element, bf16, f16};
use rayon::prelude::*;

use super::rows::{self, Part};
use super::sums::{self, Sums};
use crate::array::{Array, typed};
use crate::operators::Invocation;

/// The most elements of a row that are computed at once.
const CHUNK: usize = 1 << 20;

/// The products that checking a matrix may take. Past that, elements from all over it stand for the rest.
const BUDGET: usize = 1 << 27;

/// An input's values, by row-major position.
pub type Values = Box<dyn Fn(usize) -> f64 + Sync>;

pub enum Reference {
    Rows(fn(&Part<'_>) -> Vec<f64>),
    Sums(Sums),
}

impl Reference {
    pub fn find(op: &str) -> Option<Reference> {
        rows::find(op).map(Reference::Rows).or_else(|| sums::find(op).map(Reference::Sums))
    }

    /// Those of a launch that fills this many elements: none, if it is memory-bound.
    pub fn operations(&self, shape: &[usize], elements: usize) -> usize {
        match self {
            Reference::Rows(_) => 0,
            Reference::Sums(sums) => 2 * elements * (sums.terms)(shape),
        }
    }

    /// Each element must be within an ulp of the reference, or 1e-5 of its size, plus a floor.
    pub fn check(&self, op: &str, shape: &[usize], call: &Invocation<'_>) -> Result<()> {
        let inputs = call.inputs.iter().map(values).collect::<Result<Vec<_>>>()?;
        let (output, Array { dtype, shape: own, .. }) =
            (values(&call.outputs[0])?, &call.outputs[0]);
        let (width, elements) = (own[own.len() - 1], own.iter().product::<usize>());
        let ulp = match dtype {
            DType::BF16 => 2f64.powi(-7),
            DType::F16 => 2f64.powi(-10),
            _ => 1e-5,
        };
        let floor = match self {
            Reference::Sums(sums) => (sums.slack)((sums.terms)(shape) as f64, ulp),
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
                    let (row, first) = (index / chunks, index % chunks * CHUNK);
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
            Reference::Sums(sums) => {
                let step = (elements * (sums.terms)(shape).max(1))
                    .saturating_mul((sums.effort)(shape))
                    .div_ceil(BUDGET);
                // Each sample has a place of its own within its step, so that no column is favoured.
                let place = |index: usize| {
                    (index * step + index.wrapping_mul(0x9e37_79b9) % step).min(elements - 1)
                };
                let samples = (0..elements / step + 1).into_par_iter().map(place);
                samples.map(|at| (at, (sums.element)(&inputs, shape, at))).find_first(is_wrong)
            }
        };
        wrong.map_or(Ok(()), |(at, expected)| {
            bail!("element {at} is {}, and should be {expected}", output(at))
        })
    }
}

fn values(array: &Array) -> Result<Values> {
    typed!(Number, array.dtype, T => {
        let values = array.get::<T>()?.to_vec()?;
        Ok(Box::new(move |at| Element::to_f64(values[at])))
    })
}
