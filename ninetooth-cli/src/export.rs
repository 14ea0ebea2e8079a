//! `ninetooth export`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use ninetooth::prelude::*;
use ninetooth::{AnyTensor, Export};

use crate::array::typed;
use crate::operators;
use crate::sample::{Sizes, Subject, for_library};

#[derive(clap::Args)]
#[command(after_help = operators::listing())]
pub struct Options {
    #[command(flatten)]
    subject: Subject,
    /// A shape to be fast at, as in a workload. Repeat it for more. Other shapes of that rank work too
    #[arg(long, required = true)]
    shape: Vec<Sizes>,
    /// The targets, from sm_70 to sm_120. The default serves every GPU from sm_80 on
    #[arg(long, value_delimiter = ',', default_value = "sm_80,sm_90a")]
    arch: Vec<String>,
    /// The name of the files, and of the function after nt_. By default the operator's
    #[arg(long)]
    name: Option<String>,
    /// The folder for the files
    #[arg(long, default_value = ".", value_name = "FOLDER")]
    out: PathBuf,
}

pub fn main(options: &Options, out: &mut dyn Write) -> Result<()> {
    let subject = &options.subject;
    let operator = subject.operator()?.name;
    let mut export = Export::new(options.name.as_deref().unwrap_or(operator), &options.arch)?;
    for Sizes(shape) in &options.shape {
        let launch = |device: &Device| {
            let inputs = subject.blank_inputs(device, shape)?.into_iter();
            let inputs = inputs
                .map(|input| if operator == "conv2d" { channels_last(&input) } else { Ok(input) });
            subject.invoke(inputs.collect::<Result<_>>()?)
        };
        export = export.sample(|device| launch(device).map_err(for_library))?;
    }
    let exported = export.finish()?;
    exported.write(&options.out)?;
    writeln!(out, "{}", exported.symbol())?;
    exported
        .files()
        .try_for_each(|(name, _)| Ok(writeln!(out, "{}", options.out.join(name).display())?))
}

/// The layout that `conv2d` takes without launching a copy first.
fn channels_last(array: &AnyTensor) -> Result<AnyTensor> {
    let [n, c, h, w] = [0, 1, 2, 3].map(|axis| array.shape()[axis]);
    typed!(Element, array.dtype(), T => Ok(array.get::<T>()?.reshape([n, h, w, c])?.permute([0, 3, 1, 2])?.into()))
}
