//! `ninetooth explain`.

use std::io::Write;

use anyhow::Result;
use ninetooth::Device;

use crate::operators;
use crate::sample::{Sizes, Subject, for_library};

#[derive(clap::Args)]
#[command(after_help = operators::listing())]
pub struct Options {
    #[command(flatten)]
    subject: Subject,
    /// The shape, as in a workload: for a gated activation tokens,d
    #[arg(long)]
    shape: Sizes,
    /// A target, for the cost model's config. By default it tunes on the GPU, or takes sm_90a if there is none
    #[arg(long)]
    arch: Option<String>,
}

pub fn main(
    Options { subject, shape: Sizes(shape), arch }: &Options,
    out: &mut dyn Write,
) -> Result<()> {
    let gpu = arch.is_none().then(Device::best).transpose()?.filter(|device| !device.is_cpu());
    let (inputs, device) = match gpu {
        Some(gpu) => (subject.random_inputs(&gpu, shape)?, gpu),
        None => {
            let device = Device::offline(arch.as_deref().unwrap_or("sm_90a"))?;
            (subject.blank_inputs(&device, shape)?, device)
        }
    };
    Ok(out.write_all(device.explain(|| subject.invoke(inputs).map_err(for_library))?.as_bytes())?)
}
