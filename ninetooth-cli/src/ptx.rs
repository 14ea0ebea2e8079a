//! `ninetooth ptx`.

use std::io::Write;

use anyhow::{Context, Result};
use ninetooth::Device;

use crate::operators;
use crate::sample::{Sizes, Subject};

#[derive(clap::Args)]
#[command(after_help = operators::listing())]
pub struct Options {
    #[command(flatten)]
    subject: Subject,
    /// The shape, as in a workload: for a gated activation tokens,d
    #[arg(long)]
    shape: Sizes,
    /// The target, from sm_70 to sm_120
    #[arg(long, default_value = "sm_90a")]
    arch: String,
}

pub fn main(
    Options { subject, shape: Sizes(shape), arch }: &Options,
    out: &mut dyn Write,
) -> Result<()> {
    let device = Device::offline(arch)?;
    subject.invoke(subject.blank_inputs(&device, shape)?)?;
    let module = device
        .take_ptx()
        .pop()
        .with_context(|| format!("the shape {shape:?} is empty, so there is no code"))?;
    Ok(out.write_all(module.as_bytes())?)
}
