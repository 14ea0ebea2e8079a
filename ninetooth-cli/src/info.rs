//! `ninetooth info`.

use std::io::Write;

use anyhow::Result;
use ninetooth::Device;

pub fn main(out: &mut dyn Write) -> Result<()> {
    let (best, cpu) = (Device::best()?, Device::cpu()?);
    writeln!(out, "ninetooth {}", env!("CARGO_PKG_VERSION"))?;
    let gpus =
        (0..).map_while(|ordinal| Some((format!("cuda:{ordinal}"), Device::cuda(ordinal).ok()?)));
    for (name, device) in [("cpu".to_owned(), cpu)].into_iter().chain(gpus) {
        let (chosen, tile) = (if device == best { " (in use)" } else { "" }, device.max_tile()?);
        writeln!(out, "{name}{chosen}: {}; tiles of up to {tile} elements", device.identity())?;
    }
    if let Err(reason) = Device::cuda(0) {
        writeln!(out, "no GPU: {reason}")?;
    }
    let summary = crate::cache::summary(best.cache());
    Ok(writeln!(out, "{}", summary.unwrap_or_else(|reason| reason.to_string()))?)
}
