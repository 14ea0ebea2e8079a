//! Kernels of today's models, as a new user would write them from the manual. They measure the compiler, so
//! their text does not change for the sake of speed. `rivals.py` beside this file times their rivals.
//!
//! ```sh
//! cargo bench --bench kernels                                  # checks and times all of them on a GPU
//! cargo bench --bench kernels -- moe fp8:bm=128,bn=64          # those whose names start so, perhaps pinned
//! cargo bench --bench kernels -- --explain moe_grouped         # for an H100, with no GPU
//! ```

mod all;

use std::error::Error;

use all::harness::{Bench, Mode};
use ninetooth::prelude::*;

fn main() -> Result<(), Box<dyn Error>> {
    let (flags, mut jobs): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    let (device, mode) = match flags.iter().any(|flag| flag == "--explain") {
        true => (Device::offline("sm_90a")?, Mode::Explain),
        false => (Device::cuda(0)?, Mode::Time),
    };
    if jobs.is_empty() {
        jobs.push(String::new());
    }
    for job in &jobs {
        let (filter, pins) = job.split_once(':').unwrap_or((job, ""));
        let mut pinned = Config::new();
        for pin in pins.split_terminator(',') {
            let (name, value) = pin.split_once('=').ok_or(format!("`{pin}` is not NAME=VALUE"))?;
            pinned = pinned.with(name, value.parse()?);
        }
        let bench = Bench { device: device.clone(), mode, filter: filter.to_owned(), pinned };
        match all::run(&bench) {
            Err(error) if error.kind() == ninetooth::ErrorKind::Config => {
                println!("{job}: {error}")
            }
            outcome => outcome?,
        }
    }
    Ok(())
}
