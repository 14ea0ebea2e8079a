//! `ninetooth bench`: times workloads on random inputs, alone or in turns with another program.

mod check;
mod gemms;
mod rows;
mod timing;
mod trial;
mod workload;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ninetooth::{Device, ops};
use serde_json::{Value, json};

use crate::files::{Output, read_json};
use crate::sample::random_tensor;
use timing::Method;
use trial::{Task, Trial};
use workload::Workload;

/// The least launches in a graph, as in `benches/peers.py`.
const USUAL_LAUNCHES: u16 = 32;

#[derive(clap::Args)]
pub struct Options {
    /// A JSON list of {"op", "dtype", "shape"}, each perhaps with "small", "layouts", "set" and
    /// "domain"
    #[arg(value_name = "WORKLOADS.json")]
    workloads: PathBuf,
    /// Only the workloads of these operators
    #[arg(long, value_delimiter = ',', value_name = "OP,OP")]
    only: Vec<String>,
    /// Also write the rows here, with the time under us.ninetooth
    #[arg(long, value_name = "OUT")]
    json: Option<PathBuf>,
    /// Alternate with another program: read the number of a workload (from 0) on each line of the
    /// standard input, and answer with its time in microseconds
    #[arg(long, conflicts_with = "json")]
    turns: bool,
    /// With --turns, write a workload's inputs and outputs to this folder before its first answer,
    /// as input0.npy, output0.npy and so on
    #[arg(long, requires = "turns", value_name = "FOLDER")]
    save: Option<PathBuf>,
    /// Take the "small" form of each workload that has one
    #[arg(long)]
    small: bool,
    /// Time ordinary calls on one set of tensors, in place of a replayed graph
    #[arg(long)]
    eager: bool,
    /// The least launches in a graph. More of them hide the time that a replay takes to start
    #[arg(long, value_name = "N", default_value_t = USUAL_LAUNCHES, conflicts_with = "eager")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=4096))]
    launches: u16,
    /// The CPU's threads. By default, one for each core
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl Options {
    fn method(&self) -> Method {
        if self.eager { Method::Eager } else { Method::Replayed { launches: self.launches.into() } }
    }
}

pub fn main(options: &Options, out: &mut dyn Write) -> Result<()> {
    let mut workloads: Vec<Workload> = read_json(&options.workloads)?;
    if let Some(op) =
        options.only.iter().find(|op| workloads.iter().all(|workload| workload.op != op.trim()))
    {
        bail!("--only names {op:?}, and {} has no workload of it", options.workloads.display());
    }
    workloads.retain(|workload| {
        options.only.is_empty() || options.only.iter().any(|op| op.trim() == workload.op)
    });
    if options.small {
        workloads.iter_mut().for_each(Workload::shrink);
    }
    let mut tasks = Vec::new();
    let mut missing = Vec::new();
    for workload in &workloads {
        match Task::new(workload).with_context(|| workload.to_string())? {
            Some(task) => tasks.push(task),
            None if !missing.contains(&&workload.op) => missing.push(&workload.op),
            None => {}
        }
    }
    missing.iter().for_each(|op| eprintln!("skipped {op:?}: ninetooth has no such operator"));
    ensure!(!tasks.is_empty(), "there is nothing to time");
    let file = options.json.as_deref().map(Output::new).transpose()?;

    let device = match options.threads {
        Some(threads) => Device::builder().threads(threads).build()?,
        None => Device::best()?,
    };
    if options.turns {
        ensure!(missing.is_empty(), "--turns needs a benchmark of every workload");
        return serve(&tasks, &device, options, out);
    }
    let copy = copy_rate(&device)?;
    writeln!(out, "{device}, ninetooth {}, copy {copy:.3} TB/s", env!("CARGO_PKG_VERSION"))?;
    let mut rows = Vec::new();
    let mut failures = 0;
    for task in tasks {
        match measure(&task, &device, options.method()) {
            Ok((line, row)) => {
                writeln!(out, "{line}")?;
                rows.push(row);
            }
            Err(error) => {
                eprintln!("{}: {error:#}", task.workload);
                failures += 1;
            }
        }
    }
    let report =
        json!({ "device": device.name(), "copy_tb_s": (copy * 1e3).round() / 1e3, "rows": rows });
    file.filter(|_| !rows.is_empty())
        .map(|file| file.write(|file| Ok(writeln!(file, "{report:#}")?)))
        .transpose()?;
    ensure!(failures == 0, "{failures} workload(s) failed");
    Ok(())
}

/// Times a task, and gives its line of the output and its row of the report.
fn measure(task: &Task<'_>, device: &Device, method: Method) -> Result<(String, Value)> {
    let mut trial = task.prepare(device, method, None)?;
    let micros = trial.time(device)?;
    let rate = match trial.flops {
        0 => format!("{:.3} TB/s", trial.bytes as f64 / micros / 1e6),
        flops => format!("{:.3} TFLOP/s", flops as f64 / micros / 1e6),
    };
    let remark = if task.is_checked() { "" } else { " (unchecked)" };
    let mut row = serde_json::to_value(task.workload)?;
    row["bytes"] = trial.bytes.into();
    row["flops"] = trial.flops.into();
    row["checked"] = task.is_checked().into();
    row["us"] = json!({ "ninetooth": (micros * 100.0).round() / 100.0 });
    Ok((format!("{} {micros:.2} us {rate}{remark}", task.workload), row))
}

/// Times the workload that each line of the standard input numbers, and answers with a line.
fn serve(
    tasks: &[Task<'_>],
    device: &Device,
    options: &Options,
    out: &mut dyn Write,
) -> Result<()> {
    let mut last: Option<(usize, Trial<'_>)> = None;
    for line in std::io::stdin().lines() {
        let line = line?;
        let number = line.trim().parse().ok().filter(|&number| number < tasks.len());
        let number =
            number.with_context(|| format!("{line:?} is not a number below {}", tasks.len()))?;
        let task: &Task<'_> = &tasks[number];
        let trial = match last.take().filter(|(known, _)| *known == number) {
            Some((_, trial)) => trial,
            None => task
                .prepare(device, options.method(), options.save.as_deref())
                .with_context(|| task.workload.to_string())?,
        };
        writeln!(out, "{:.2}", last.insert((number, trial)).1.time(device)?)?;
        out.flush()?;
    }
    Ok(())
}

/// The bandwidth of an element-wise pass in TB/s, over a tensor of 1 GiB, or of 16 MiB on the CPU.
fn copy_rate(device: &Device) -> Result<f64> {
    let source =
        random_tensor::<f32>(device, &[if device.is_cpu() { 1 << 22 } else { 1 << 28 }], 0)?;
    let mut target = ops::alloc::neg(&source)?;
    Ok(8.0 * source.len() as f64
        / timing::replayed(device, 1, USUAL_LAUNCHES.into(), |_| {
            Ok(ops::neg(&source, &mut target)?)
        })?
        / 1e6)
}
