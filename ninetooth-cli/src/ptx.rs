//! `ninetooth ptx`.

use std::io::Write;

use anyhow::{Context, Result};
use ninetooth::DType;
use ninetooth::prelude::*;

use crate::array::{Array, typed};
use crate::operators::{self, Invocation, fixed_type};
use crate::settings::Settings;

#[derive(clap::Args)]
#[command(after_help = operators::listing())]
pub struct Options {
    /// The operator
    op: String,
    /// The element type
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// The shape, as in a workload: for a gated activation tokens,d
    #[arg(long, required = true, value_delimiter = ',')]
    shape: Vec<usize>,
    /// The target, from sm_70 to sm_120
    #[arg(long, default_value = "sm_90a")]
    arch: String,
    /// A value for one of the operator's settings
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

pub fn main(options: &Options, out: &mut dyn Write) -> Result<()> {
    let (operator, device) = (operators::find(&options.op)?, Device::offline(&options.arch)?);
    let input = |(shape, name): (Vec<usize>, &&str)| -> Result<Array> {
        let dtype = fixed_type(name).unwrap_or(options.dtype);
        Ok(typed!(Element, dtype, T => Tensor::<T>::empty(&device, shape)?.into()))
    };
    let inputs = operator
        .input_shapes(&options.shape)?
        .into_iter()
        .zip(operator.inputs)
        .map(input)
        .collect::<Result<_>>()?;
    let settings = Settings::new(operator.settings, &options.set).context(operator.name)?;
    operator.invoke(&mut Invocation { inputs, outputs: Vec::new(), settings: &settings })?;
    let module = device
        .take_ptx()
        .pop()
        .with_context(|| format!("the shape {:?} is empty, so there is no code", options.shape))?;
    Ok(out.write_all(module.as_bytes())?)
}
