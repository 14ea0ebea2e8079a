//! `ninetooth bench`, with the method of `benches/peers.py`: random normal inputs; a graph of 32 or
//! more launches that rotates over sets of inputs and outputs (enough for 256 MB, from 2 to 32); three
//! replays to warm up; and the median of 15 more, for each launch.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ninetooth::prelude::*;
use ninetooth::{DType, ops};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::array::{Array, typed};
use crate::files::{Output, read_json};
use crate::operators::{self, Invocation, Operator};
use crate::reference::{self, Part, Values};
use crate::settings::Settings;

const ROTATION_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// A JSON list of {"op", "dtype", "shape"}
    #[arg(value_name = "WORKLOADS.json")]
    workloads: PathBuf,
    /// Only the workloads of these operators
    #[arg(long, value_delimiter = ',', value_name = "OP,OP")]
    only: Vec<String>,
    /// Also write the rows here, with the time under us.ninetooth
    #[arg(long, value_name = "OUT")]
    json: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Workload {
    op: String,
    dtype: String,
    shape: Vec<usize>,
    /// Passed on to its row.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// A workload that has been found to make sense.
struct Task<'a> {
    workload: &'a Workload,
    operator: &'static Operator,
    reference: fn(&Part<'_>) -> Vec<f64>,
    dtype: DType,
    input_shapes: Vec<Vec<usize>>,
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
    let (mut tasks, mut missing) = (Vec::new(), Vec::new());
    for workload in &workloads {
        match Task::new(workload).with_context(|| workload.to_string())? {
            Some(task) => tasks.push(task),
            None if !missing.contains(&&workload.op) => missing.push(&workload.op),
            None => {}
        }
    }
    missing
        .iter()
        .for_each(|op| eprintln!("skipped {op:?}: ninetooth has no benchmark of this operator"));
    ensure!(!tasks.is_empty(), "there is nothing to time");
    let file = options.json.as_deref().map(Output::new).transpose()?;

    let device = Device::best()?;
    let copy = copy_rate(&device)?;
    writeln!(out, "{device}, ninetooth {}, copy {copy:.3} TB/s", env!("CARGO_PKG_VERSION"))?;
    let (mut rows, mut failures) = (Vec::new(), 0);
    for task in tasks {
        let Workload { op, dtype, shape, rest } = task.workload;
        match task.measure(&device) {
            Ok((bytes, micros)) => {
                writeln!(
                    out,
                    "{} {micros:.2} us {:.3} TB/s",
                    task.workload,
                    bytes as f64 / micros / 1e6
                )?;
                let us = json!({ "ninetooth": (micros * 100.0).round() / 100.0 });
                let measured = json!({
                    "op": op, "dtype": dtype, "shape": shape, "bytes": bytes, "flops": 0, "us": us,
                });
                rows.push(
                    rest.clone()
                        .into_iter()
                        .chain(measured.as_object().cloned().unwrap_or_default())
                        .collect::<Map<_, _>>(),
                );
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

impl<'a> Task<'a> {
    /// `None` if there is no benchmark of its operator.
    fn new(workload: &'a Workload) -> Result<Option<Task<'a>>> {
        let Some(reference) = reference::find(&workload.op) else { return Ok(None) };
        let (operator, dtype) = (operators::find(&workload.op)?, workload.dtype.parse::<DType>()?);
        ensure!(dtype.is_float() && dtype.size() > 1, "a workload is in f16, bf16, f32 or f64");
        ensure!(!workload.shape.is_empty() && !workload.shape.contains(&0), "the shape is empty");
        Ok(Some(Task {
            workload,
            operator,
            reference,
            dtype,
            input_shapes: operator.input_shapes(&workload.shape)?,
        }))
    }

    /// The bytes that one launch moves, and its time.
    fn measure(&self, device: &Device) -> Result<(usize, f64)> {
        let threshold = self.operator.settings.iter().filter(|(name, _)| *name == "threshold");
        let given: Vec<_> =
            threshold.map(|(name, _)| format!("{name}={}", reference::THRESHOLD)).collect();
        let settings = Settings::new(self.operator.settings, &given)?;
        let fresh = |set: usize| -> Result<Invocation<'_>> {
            let input = |(seed, shape): (u64, &Vec<usize>)| {
                Ok(typed!(Float, self.dtype, T => Tensor::<T>::randn(device, shape, seed)?.into()))
            };
            let inputs =
                (8 * set as u64..).zip(&self.input_shapes).map(input).collect::<Result<_>>()?;
            let mut call = Invocation { inputs, outputs: Vec::new(), settings: &settings };
            self.operator.invoke(&mut call).map(|()| call)
        };
        let first = fresh(0)?;
        self.check(&first)?;
        let bytes = first.inputs.iter().chain(&first.outputs).map(Array::bytes).sum();
        let others = (1..ROTATION_BYTES.div_ceil(bytes).clamp(2, 32)).map(fresh);
        let mut sets = [Ok(first)].into_iter().chain(others).collect::<Result<Vec<_>>>()?;
        Ok((bytes, microseconds(device, sets.len(), |set| self.operator.invoke(&mut sets[set]))?))
    }

    /// Every element must be within an ulp of the reference, or 1e-5 of its size or of 1.
    fn check(&self, call: &Invocation<'_>) -> Result<()> {
        const CHUNK: usize = 1 << 20;
        let inputs = call.inputs.iter().map(values).collect::<Result<Vec<_>>>()?;
        let (output, shape) = (values(&call.outputs[0])?, &call.outputs[0].shape);
        let (width, elements) = (shape[shape.len() - 1], shape.iter().product::<usize>());
        let ulp = match self.dtype {
            DType::BF16 => 2f64.powi(-7),
            DType::F16 => 2f64.powi(-10),
            _ => 1e-5,
        };
        // A softmax over a long row is below any fixed bound.
        let floor = if self.operator.name == "softmax" { 6e-8 } else { 1e-5 };
        let (chunks, reference, shape) =
            (width.div_ceil(CHUNK), self.reference, &self.workload.shape);
        let wrong = (0..elements / width * chunks).into_par_iter().find_map_first(|index| {
            let (row, first) = (index / chunks, index % chunks * CHUNK);
            let expected = reference(&Part {
                inputs: &inputs,
                shape,
                row,
                width,
                columns: first..width.min(first + CHUNK),
            });
            let mut pairs = (row * width + first..)
                .zip(expected)
                .map(|(at, expected)| (at, output(at), expected));
            pairs.find(|(_, got, expected)| {
                got.is_nan() || (got - expected).abs() > ulp * expected.abs() + floor
            })
        });
        wrong.map_or(Ok(()), |(at, got, expected)| {
            bail!("element {at} is {got}, and should be {expected}")
        })
    }
}

fn values(array: &Array) -> Result<Values> {
    typed!(Float, array.dtype, T => {
        let values = array.get::<T>()?.to_vec()?;
        Ok(Box::new(move |at| Element::to_f64(values[at])))
    })
}

/// In TB/s, for a tensor of 1 GiB, or of 16 MiB on the CPU.
fn copy_rate(device: &Device) -> Result<f64> {
    let source =
        Tensor::<f32>::randn(device, [if device.is_cpu() { 1 << 22 } else { 1 << 28 }], 0)?;
    let mut target = ops::alloc::neg(&source)?;
    Ok(8.0 * source.len() as f64
        / microseconds(device, 1, |_| Ok(ops::neg(&source, &mut target)?))?
        / 1e6)
}

fn microseconds(
    device: &Device,
    sets: usize,
    mut launch: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    let (launches, mut outcome) = (sets * 32usize.div_ceil(sets), Ok(()));
    let graph = device.record(|| {
        outcome = (0..launches).try_for_each(|index| launch(index % sets));
        Ok(())
    })?;
    outcome?;
    let mut times =
        (0..18).map(|_| graph.time()).collect::<ninetooth::Result<Vec<_>>>()?.split_off(3);
    times.sort_unstable();
    Ok(times[7].as_secs_f64() * 1e6 / launches as f64)
}

impl std::fmt::Display for Workload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} {:?}", self.op.escape_debug(), self.dtype.escape_debug(), self.shape)
    }
}
