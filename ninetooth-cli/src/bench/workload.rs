//! A workload as its file gives it, and the inputs that it describes.

use anyhow::{Context, Result, bail, ensure};
use ninetooth::prelude::*;
use ninetooth::{AnyTensor, DType, ops};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::array::typed;
use crate::operators::Operator;
use crate::sample::random_inputs;
use crate::settings::Settings;

#[derive(Deserialize, Serialize)]
pub struct Workload {
    pub op: String,
    pub dtype: String,
    pub shape: Vec<usize>,
    /// What `--small` puts in place of the type and the shape.
    #[serde(skip_serializing)]
    small: Option<Small>,
    /// The layouts of the first inputs. The others are row-major.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    layouts: Vec<Layout>,
    /// Values for the operator's settings.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub set: Map<String, Value>,
    /// Where its floats lie, for functions such as `log` that do not take them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    domain: Option<Domain>,
    /// Any other fields, which are copied to its row of the report.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
struct Small {
    dtype: Option<String>,
    shape: Vec<usize>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Domain {
    Positive,
    /// From -1 to 1.
    Unit,
    OneOrMore,
}

/// How an input lies in memory. Its shape is the same in all of them.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Layout {
    RowMajor,
    /// The last two dimensions are swapped in memory.
    Transposed,
    /// Dimension 1 is the innermost in memory.
    ChannelsLast,
    /// Broadcast along all dimensions but the last.
    OneRow,
    /// Broadcast along the last dimension.
    OneColumn,
    /// Broadcast along all dimensions but dimension 1.
    PerChannel,
    /// Broadcast along all dimensions.
    OneElement,
}

impl Workload {
    /// Takes its small form, if it has one.
    pub fn shrink(&mut self) {
        if let Some(Small { dtype, shape }) = self.small.take() {
            self.dtype = dtype.unwrap_or_else(|| self.dtype.clone());
            self.shape = shape;
        }
    }

    /// Its settings, each as `name=value`.
    pub fn settings(&self) -> impl Iterator<Item = String> {
        self.set.iter().map(|(name, value)| match value {
            Value::String(text) => format!("{name}={text}"),
            other => format!("{name}={other}"),
        })
    }

    /// Fails unless its shape and its layouts suit the operator.
    pub fn validate(&self, operator: &Operator, settings: &Settings) -> Result<()> {
        ensure!(!self.shape.is_empty(), "the shape is empty");
        let shapes = operator.input_shapes(&self.shape, settings)?;
        // A batch may lack prefills, or decodes.
        let sizes =
            if operator.name == "paged_attention" { shapes.concat() } else { self.shape.clone() };
        ensure!(!sizes.contains(&0), "the shape is empty");
        ensure!(
            self.layouts.len() <= shapes.len(),
            "it has {} layouts for {} input(s)",
            self.layouts.len(),
            shapes.len()
        );
        self.layouts.iter().zip(&shapes).try_for_each(|(layout, shape)| {
            layout.strides(shape)?;
            Ok(())
        })
    }

    pub fn inputs(
        &self,
        operator: &Operator,
        settings: &Settings,
        device: &Device,
        dtype: DType,
        first_seed: u64,
    ) -> Result<Vec<AnyTensor>> {
        let mut inputs = random_inputs(operator, settings, device, dtype, &self.shape, first_seed)?;
        for (index, (input, name)) in inputs.iter_mut().zip(operator.inputs).enumerate() {
            if let Some(limit) = self.index_limit(name, settings) {
                *input = spread_indices(device, input.shape(), limit)?;
            }
            if let Some(domain) = self.domain.filter(|_| input.dtype().is_float()) {
                *input = typed!(Float, input.dtype(), T => domain.map(input.get::<T>()?)?.into());
            }
            if let Some(layout) = self.layouts.get(index) {
                *input = with_strides(input, &layout.strides(input.shape())?)?;
            }
        }
        Ok(inputs)
    }

    /// The size of the dimension that an input indexes, if it is a list of indices.
    fn index_limit(&self, input: &str, settings: &Settings) -> Option<usize> {
        match input {
            "ids" => self.shape.iter().nth_back(1).copied(),
            "indices" => {
                let dim: isize = settings.get("dim").ok()?;
                self.shape.get(dim.rem_euclid(self.shape.len() as isize) as usize).copied()
            }
            "targets" => self.shape.last().copied(),
            "slots" => self.shape.get(1).copied(),
            _ => None,
        }
    }
}

impl Domain {
    fn map<T: Float>(self, values: &Tensor<T>) -> ninetooth::Result<Tensor<T>> {
        match self {
            Domain::Positive => ops::alloc::abs(values),
            Domain::Unit => ops::alloc::tanh(values),
            Domain::OneOrMore => ops::alloc::cosh(values),
        }
    }
}

impl Layout {
    fn strides(self, shape: &[usize]) -> Result<Vec<usize>> {
        let rank = shape.len();
        // The dimensions that memory steps along, from the outermost.
        let order: Vec<_> = match self {
            Layout::Transposed | Layout::ChannelsLast | Layout::PerChannel if rank < 2 => {
                bail!("the layout {self:?} needs two dimensions, and the input is {shape:?}")
            }
            Layout::RowMajor => (0..rank).collect(),
            Layout::Transposed => (0..rank - 2).chain([rank - 1, rank - 2]).collect(),
            Layout::ChannelsLast => [0].into_iter().chain(2..rank).chain([1]).collect(),
            Layout::OneRow => (rank.saturating_sub(1)..rank).collect(),
            Layout::OneColumn => (0..rank.saturating_sub(1)).collect(),
            Layout::PerChannel => vec![1],
            Layout::OneElement => Vec::new(),
        };
        let mut strides = vec![0; rank];
        let mut stride = 1usize;
        for &dim in order.iter().rev() {
            strides[dim] = stride;
            stride = stride.checked_mul(shape[dim]).context("the shape is too large")?;
        }
        Ok(strides)
    }
}

/// Indices from all over `0..limit`, which repeat only if there are more than `limit` of them.
fn spread_indices(device: &Device, shape: &[usize], limit: usize) -> Result<AnyTensor> {
    /// Multiplying by a prime that does not divide `limit` permutes the range.
    const PRIME: u128 = (1 << 61) - 1;
    let count = shape.iter().product::<usize>() as u128;
    let indices: Vec<_> = (0..count).map(|at| (at * PRIME % limit as u128) as i64).collect();
    Ok(Tensor::from_slice(device, shape, &indices)?.into())
}

/// A view of the same memory. Since its values are random, no copy is needed.
fn with_strides(array: &AnyTensor, strides: &[usize]) -> Result<AnyTensor> {
    typed!(Element, array.dtype(), T => {
        Ok(array.get::<T>()?.as_strided(array.shape(), strides, 0)?.into())
    })
}

/// The size of an array, with the elements that a broadcast repeats counted once.
pub fn distinct_bytes(array: &AnyTensor) -> usize {
    let sizes = array.shape().iter().zip(array.strides()).filter(|(_, stride)| **stride != 0);
    sizes.map(|(size, _)| size).product::<usize>() * array.dtype().size()
}

impl std::fmt::Display for Workload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} {:?}", self.op.escape_debug(), self.dtype.escape_debug(), self.shape)?;
        self.layouts.iter().try_for_each(|layout| write!(f, " {layout:?}"))?;
        self.settings().try_for_each(|setting| write!(f, " {}", setting.escape_debug()))
    }
}
