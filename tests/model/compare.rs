//! Runs a program on the devices, in each config and spelling, and compares it with the model.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use ninetooth::{Device, ErrorKind, Result, Tensor, Tune};
use ninetooth_runtime::simulated_device;

use crate::evaluate::{Cell, Evaluation, Open, evaluate};
use crate::program::*;
use crate::translate::{Spelling, Tensors, Translation};
use crate::walk::hoist_loads;

/// The CPU and the simulator, or one GPU in place of both.
pub struct Devices {
    hardware: Device,
}

impl Devices {
    pub fn open(cache: &Path) -> Devices {
        let on_gpu = std::env::var("NINETOOTH_DEVICE").is_ok_and(|name| name.starts_with("cuda"));
        let builder =
            if on_gpu { Device::builder() } else { Device::builder().device("cpu").threads(1) };
        Devices {
            hardware: builder.tune(Tune::Off).cache_dir(cache).max_modules(16).build().unwrap(),
        }
    }

    /// A simulator keeps all that it has compiled, so each run gets a new one.
    fn get(&self, simulated: Option<&str>) -> Result<Device> {
        simulated
            .filter(|_| self.hardware.is_cpu())
            .map_or(Ok(self.hardware.clone()), simulated_device)
    }
}

/// One way to run a program.
#[derive(Clone, Copy, PartialEq)]
pub struct Run {
    pub config: usize,
    pub variant: Variant,
    /// The simulator's target, or `None` for the CPU.
    pub simulated: Option<&'static str>,
    /// A setting that is pinned to 2, and that deals the work out anew, or prefetches, if the program allows it.
    pub doubled: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    AsGenerated,
    ConstantSizes,
    Unrolled,
    HoistedLoads,
}

impl Variant {
    pub fn name(self) -> &'static str {
        match self {
            Variant::AsGenerated => "as generated",
            Variant::ConstantSizes => "with constant sizes",
            Variant::Unrolled => "with loops unrolled",
            Variant::HoistedLoads => "with invariant loads hoisted",
        }
    }
}

/// Tracing and compiling are most of the cost, so the seed decides which device takes each config
/// and variant, and only every other program runs with constant sizes.
pub fn runs(seed: u64) -> Vec<Run> {
    let simulator = Some(if seed.is_multiple_of(3) { "sm_80" } else { "sm_90a" });
    let run = |config, variant, residue| Run {
        config,
        variant,
        simulated: simulator.filter(|_| seed % 8 == residue),
        doubled: None,
    };
    let plain = Run { config: 0, variant: Variant::AsGenerated, simulated: None, doubled: None };
    let mut runs = vec![
        plain,
        Run { config: 1, simulated: simulator, ..plain },
        Run { doubled: Some("splits"), ..run(0, Variant::Unrolled, 0) },
        Run { doubled: Some("fold"), ..run(1, Variant::HoistedLoads, 2) },
    ];
    runs.extend((seed % 2 == 1).then(|| run(0, Variant::ConstantSizes, 1)));
    runs.extend(match seed % 8 {
        2 | 4 => Some(Run { doubled: Some("splits"), ..plain }),
        6 => Some(Run { simulated: Some("sm_90a"), doubled: Some("spread"), ..plain }),
        3 | 7 => Some(Run { simulated: simulator, doubled: Some("serial"), ..plain }),
        5 => Some(Run { simulated: simulator, doubled: Some("prefetch"), ..plain }),
        _ => None,
    });
    runs
}

pub enum Verdict {
    /// With the features and variants that it exercised.
    Agrees(BTreeSet<&'static str>),
    Open(Open),
    Fails(Run, Failure),
}

pub enum Failure {
    /// The compiler did not accept it, and said why.
    Refused(String),
    Crashed(String),
    Differs(String),
}

impl Failure {
    pub fn is_like(&self, other: &Failure) -> bool {
        let words = |failure: &Failure| {
            failure.to_string().replace(|letter: char| !letter.is_alphabetic(), "")
        };
        matches!((self, other), (Failure::Differs(_), Failure::Differs(_)))
            || words(self) == words(other)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Failure::Refused(message) => write!(f, "refused: {message}"),
            Failure::Crashed(message) => write!(f, "crashed: {message}"),
            Failure::Differs(difference) => f.write_str(difference),
        }
    }
}

pub fn judge(program: &Program, runs: &[Run], devices: &Devices) -> Verdict {
    let mut features = BTreeSet::new();
    let mut evaluations = [None, None];
    let as_generated = Translation::new(program.clone(), Spelling::default());
    let has_dot = program.to_string().contains("dot(");
    for &run in runs {
        let expected = evaluations[run.config]
            .get_or_insert_with(|| evaluate(program, &program.configs[run.config].sizes));
        let expected = match expected {
            Ok(expected) => &*expected,
            Err(open) => return Verdict::Open(open),
        };
        let respelled = respell(program, run, expected);
        if respelled.is_none() && run.variant != Variant::AsGenerated {
            continue;
        }
        let translation = respelled.as_ref().unwrap_or(&as_generated);
        // A kernel with a `dot` has other settings.
        let run = Run { doubled: run.doubled.filter(|_| !has_dot), ..run };
        let attempt = || execute(program, run, translation, expected, devices);
        let failure = match catch_unwind(AssertUnwindSafe(attempt)) {
            Ok(Ok(None)) => {
                features.extend(expected.findings.features.iter().chain([&run.variant.name()]));
                continue;
            }
            Ok(Ok(Some(difference))) => Failure::Differs(difference),
            Ok(Err(error)) => match error.kind() {
                ErrorKind::Shape | ErrorKind::Kernel | ErrorKind::Config => {
                    Failure::Refused(error.to_string())
                }
                _ => Failure::Crashed(error.to_string()),
            },
            Err(panic) => {
                let message = panic.downcast_ref::<String>().map(String::as_str);
                Failure::Crashed(
                    message.or(panic.downcast_ref().copied()).unwrap_or("a panic").to_owned(),
                )
            }
        };
        return Verdict::Fails(run, failure);
    }
    Verdict::Agrees(features)
}

/// A variant of a program, if it has one for which the manual promises the same result.
fn respell(program: &Program, run: Run, expected: &Evaluation) -> Option<Translation> {
    let (mut program, mut spelling) = (program.clone(), Spelling::default());
    let applies = match run.variant {
        Variant::AsGenerated => false,
        Variant::ConstantSizes => {
            spelling.constant_sizes = Some(program.configs[run.config].sizes);
            !expected.findings.depends_on_constness
        }
        Variant::Unrolled => {
            spelling.unrolled =
                &constant_loops(&program.body) - &expected.findings.loops_with_exceptions;
            !spelling.unrolled.is_empty()
        }
        Variant::HoistedLoads => hoist_loads(&mut program.body),
    };
    applies.then(|| Translation::new(program, spelling))
}

/// The counters of the loops whose bounds are constants.
fn constant_loops(statements: &[Statement]) -> BTreeSet<Variable> {
    let mut counters = BTreeSet::new();
    for statement in statements {
        if let Statement::Loop(Loop { header, .. }) = statement
            && let Header::For {
                counter, start: Scalar::Constant(_), end: Scalar::Constant(_), ..
            } = header
        {
            counters.insert(*counter);
        }
        counters.extend(statement.blocks().into_iter().flat_map(|block| constant_loops(block)));
    }
    counters
}

/// Describes the first output that differs from the model's.
fn execute(
    program: &Program,
    run: Run,
    translation: &Translation,
    expected: &Evaluation,
    devices: &Devices,
) -> Result<Option<String>> {
    let device = devices.get(run.simulated)?;
    let mut tensors = upload(program, &expected.grid, &device)?;
    translation.launch(program.configs[run.config], run.doubled, &mut tensors)?;
    let outputs = &expected.outputs;
    for (name, cells, tensor) in [
        ("y", &outputs.y, tensors.y),
        ("sink", &outputs.sink, tensors.sink),
        ("bins", &outputs.bins, tensors.bins),
    ] {
        let got = tensor.to_vec()?;
        if !cells.iter().zip(&got).all(|(cell, value)| cell.contains(value)) {
            return Ok(Some(difference(name, &nearest(cells, &got), &got)));
        }
    }
    let log = tensors.log.to_vec()?;
    let mut slots = outputs.log.chunks(MAX_ELEMENTS).zip(log.chunks(MAX_ELEMENTS)).enumerate();
    Ok(slots.find(|(_, (expected, got))| expected != got).map(|(index, (expected, got))| {
        let name = format!("log[{}] of program {}", index % program.slots, index / program.slots);
        let written = |slot: &[i32]| slot.iter().rposition(|&value| value != UNWRITTEN);
        let last = written(expected).max(written(got)).unwrap_or(0);
        difference(&name, &expected[..=last], &got[..=last])
    }))
}

/// Of the results that the model allows, the one that differs least from another.
fn nearest(cells: &[Cell], got: &[i32]) -> Vec<i32> {
    cells
        .iter()
        .zip(got)
        .map(|(cell, got)| if cell.contains(got) { *got } else { cell[0] })
        .collect()
}

fn difference(name: &str, expected: &[i32], got: &[i32]) -> String {
    format!("{name} differs\n  expected {expected:?}\n  got      {got:?}")
}

fn upload(program: &Program, grid: &[usize], device: &Device) -> Result<Tensors> {
    let inputs = &program.inputs;
    let shape = |root: Root| root.sizes(&program.configs[0].sizes);
    let tensor = |root, values: &[i32]| Tensor::from_slice(device, shape(root), values);
    let filled = |shape: Vec<usize>, value| {
        Tensor::from_slice(device, &shape, &vec![value; shape.iter().product()])
    };
    let x = if inputs.x_is_column_major {
        let [rows, columns] = shape(Root::X)[..] else { unreachable!("`x` is a matrix") };
        let turned: Vec<_> =
            (0..rows * columns).map(|at| inputs.x[at % rows * columns + at / rows]).collect();
        Tensor::from_slice(device, [columns, rows], &turned)?.transpose(0, 1)?
    } else {
        tensor(Root::X, &inputs.x)?
    };
    Ok(Tensors {
        x,
        w: tensor(Root::W, &inputs.w)?,
        table: tensor(Root::Table, &inputs.table)?,
        offsets: Tensor::from_slice(device, [inputs.offsets.len()], &inputs.offsets)?,
        y: tensor(Root::TileOfY, &inputs.y)?,
        sink: filled(shape(Root::Sink), UNWRITTEN)?,
        bins: filled(shape(Root::Bins), 0)?,
        log: filled([grid, &[program.slots.max(1) * MAX_ELEMENTS]].concat(), UNWRITTEN)?,
    })
}
