//! Calls of an operator on inputs that the command makes up.

use anyhow::{Context, Result};
use ninetooth::prelude::*;
use ninetooth::{AnyTensor, DType, ops};

use crate::array::typed;
use crate::operators::{self, Invocation, Operator, fixed_type};
use crate::settings::Settings;

/// An operator with its element type and settings, but no shape.
#[derive(clap::Args)]
pub struct Subject {
    /// The operator
    pub op: String,
    /// The element type
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// A value for one of the operator's settings
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

/// Sizes with commas between them.
#[derive(Clone)]
pub struct Sizes(pub Vec<usize>);

impl std::str::FromStr for Sizes {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Sizes, Self::Err> {
        text.split(',').map(|size| size.trim().parse()).collect::<Result<_, _>>().map(Sizes)
    }
}

impl Subject {
    pub fn operator(&self) -> Result<&'static Operator> {
        operators::find(&self.op)
    }

    /// Inputs with no values, for a device that has no memory.
    pub fn blank_inputs(&self, device: &Device, shape: &[usize]) -> Result<Vec<AnyTensor>> {
        let operator = self.operator()?;
        let input = |(shape, name): (Vec<usize>, &&str)| {
            let dtype = fixed_type(name).unwrap_or(self.dtype);
            Ok(typed!(Element, dtype, T => Tensor::<T>::empty(device, shape)?.into()))
        };
        let shapes = operator.input_shapes(shape, &self.settings()?)?;
        shapes.into_iter().zip(operator.inputs).map(input).collect()
    }

    pub fn random_inputs(&self, device: &Device, shape: &[usize]) -> Result<Vec<AnyTensor>> {
        random_inputs(self.operator()?, &self.settings()?, device, self.dtype, shape, 0)
    }

    pub fn invoke(&self, inputs: Vec<AnyTensor>) -> Result<()> {
        let settings = &self.settings()?;
        self.operator()?.invoke(&mut Invocation::new(inputs, settings))
    }

    fn settings(&self) -> Result<Settings> {
        let operator = self.operator()?;
        Settings::new(operator.settings, &self.set).context(operator.name)
    }
}

/// Converts the command's error to the library's, for a closure that the library calls.
pub fn for_library(error: anyhow::Error) -> ninetooth::Error {
    ninetooth::Error::new(ninetooth::ErrorKind::Argument, format!("{error:#}"))
}

pub fn random_inputs(
    operator: &Operator,
    settings: &Settings,
    device: &Device,
    dtype: DType,
    workload: &[usize],
    first_seed: u64,
) -> Result<Vec<AnyTensor>> {
    let input = |((seed, shape), name): ((u64, Vec<usize>), &&str)| {
        let count = shape.iter().copied().fold(1, usize::saturating_mul);
        let indices: Vec<_> = match *name {
            // Pages are dealt to the sequences round-robin, as they are when the sequences grow
            // together.
            "table" => {
                (0..count).map(|at| (at % shape[1] * shape[0] + at / shape[1]) as i64).collect()
            }
            "condition" => {
                let values = random_tensor::<f32>(device, &shape, seed)?;
                return Ok(ops::alloc::cast::<_, bool>(&ops::alloc::relu(&values)?)?.into());
            }
            "lengths" => vec![workload[3] as i64; count],
            "query_offsets" | "key_offsets" => {
                (0..count).map(|at| (at * workload[1] / workload[0].max(1)) as i64).collect()
            }
            "offsets" => operators::offsets(operator.name, workload, count - 1),
            "positions" | "seeds" => (0..count as i64).collect(),
            "experts" => operators::choices(workload, seed),
            "x_fp8" | "weight_fp8" => {
                return Ok(random_tensor::<F8E4M3>(device, &shape, seed)?.into());
            }
            // Small bytes make finite scales.
            "blocks" => {
                let masks = Tensor::from_slice(device, [1], &[0x1fu8])?;
                return Ok(
                    ops::alloc::bitand(&random_tensor(device, &shape, seed)?, &masks)?.into()
                );
            }
            "log_decay" => {
                return Ok(Tensor::from_slice(device, shape, &vec![-0.03f32; count])?.into());
            }
            _ => {
                let dtype = fixed_type(name).unwrap_or(dtype);
                return Ok(
                    typed!(Number, dtype, T => random_tensor::<T>(device, &shape, seed)?.into()),
                );
            }
        };
        Ok(Tensor::from_slice(device, shape, &indices)?.into())
    };
    let shapes = operator.input_shapes(workload, settings)?;
    (first_seed..).zip(shapes).zip(operator.inputs).map(input).collect()
}

/// A tensor of normally distributed floats, or of integers from 0 to 255. It is filled on the
/// device, since the host would take seconds.
pub fn random_tensor<T: Number>(device: &Device, shape: &[usize], seed: u64) -> Result<Tensor<T>> {
    #[kernel]
    fn fill<T: Number>(seed: u64, #[shape(_)] x: &mut Tensor<T>) {
        apply((x.tile(2048),), |x| match T::DTYPE.is_float() {
            true => x.store(random_normal(seed, x.position())),
            false => x.store((random(seed, x.position()) * 256.0).floor()),
        });
    }

    let x = Tensor::empty(device, shape)?;
    Fill::call(seed, &mut x.reshape([x.len()])?).pin(&Config::new().with("warps", 8)).launch()?;
    Ok(x)
}
