//! The cold path of a launch, and what it leaves for the warm one.

use std::sync::Arc;

use ninetooth_core::passes::evaluate;
use ninetooth_core::space::{Binding, Config, Point, Space};
use ninetooth_core::thread::ParameterSource;
use ninetooth_core::trace::{self, Trace};
use ninetooth_core::{Result, ensure, limits};
use smallvec::SmallVec;

use super::call::{Passed, Request};
use super::tuner::Tuner;
use super::variant::Code;
use crate::Device;
use crate::backend::Command;
use crate::tensor::Storage;

/// All of a launch that its signature decides.
pub struct Prepared {
    trace: Arc<Trace>,
    /// `None` if there is nothing to launch.
    point: Option<Point>,
    steps: Vec<Step>,
    /// The bytes of each scratch tensor.
    scratch: Vec<usize>,
}

/// A command, less the words that differ from call to call.
struct Step {
    command: Command,
    holes: Vec<(usize, Hole)>,
}

enum Hole {
    Parameter(usize),
    Scratch(usize),
}

impl Request<'_> {
    pub(super) fn prepare(&self, device: &Device, body: &dyn Fn()) -> Result<Prepared> {
        let (trace, binding) = self.bind(device, body)?;
        let nothing =
            Prepared { trace: trace.clone(), point: None, steps: Vec::new(), scratch: Vec::new() };
        for (parameter, tensor, _) in self.tensors().filter(|&(_, _, writable)| writable) {
            let (name, shape, strides) =
                (nothing.parameter_name(parameter), &tensor.shape, &tensor.strides);
            ensure!(
                !tensor.overlaps_itself(),
                Argument,
                "the output `{name}`, {shape:?} by {strides:?}, overlaps itself"
            );
        }
        if self.tensors().all(|(_, tensor, writable)| !writable || tensor.is_empty()) {
            return Ok(nothing);
        }
        let space = Space::new(&trace, &binding, device.0.machine()?, &self.pinned)?;
        Tuner { device, request: self, trace: &trace, binding: &binding, space }.choose()
    }

    pub(super) fn configs(&self, device: &Device, body: &dyn Fn()) -> Result<Vec<Config>> {
        let (trace, binding) = self.bind(device, body)?;
        let ranked = Space::new(&trace, &binding, device.0.machine()?, &self.pinned)?.ranked()?;
        Ok(ranked.iter().map(|ranked| ranked.point.config(&trace)).collect())
    }

    fn bind(&self, device: &Device, body: &dyn Fn()) -> Result<(Arc<Trace>, Binding)> {
        let ranks: Vec<_> =
            self.arguments.iter().map(|a| a.as_tensor().map(|(t, _)| t.shape.len())).collect();
        let choices = self.arguments.iter().zip(&ranks).map(|(argument, rank)| match argument.0 {
            Passed::Constexpr(key) => key,
            _ => rank.map_or(u64::MAX, |rank| rank as u64),
        });
        let (traces, key) =
            (&device.0.memos.traces, (self.kernel, choices.chain([self.instance]).collect()));
        let trace = match traces.get(&key) {
            Some(trace) => trace,
            None => traces.insert(key, Arc::new(trace::trace(self.name, ranks, body)?)),
        };
        let arguments: Vec<_> =
            self.arguments.iter().map(|argument| argument.described()).collect();
        Binding::new(&trace, &arguments).map(|binding| (trace, binding))
    }
}

impl Prepared {
    /// `arguments` are those of the specialised code.
    pub fn new(
        trace: &Arc<Trace>,
        point: &Point,
        code: &Code<'_>,
        arguments: &[i64],
    ) -> Result<Prepared> {
        let (mut scratch, mut places) = (Vec::new(), Vec::new());
        for (info, storage) in trace.signature.tensors.iter().zip(&code.programs[0].tensors) {
            places.push(scratch.len());
            if info.parameter.is_none() {
                let sizes = storage.shape.iter().map(|size| evaluate(size, arguments));
                let elements = sizes.fold(1, i64::saturating_mul);
                ensure!(
                    elements <= limits::SIZE,
                    Config,
                    "a scratch tensor may have at most 2^48 elements"
                );
                scratch.push(elements as usize * info.dtype.size());
            }
        }
        let mut steps = Vec::new();
        for (program, stage) in code.programs.iter().zip(code.stages.iter()) {
            let words = stage
                .parameters
                .iter()
                .map(|parameter| parameter.value(arguments).unwrap_or(0))
                .collect();
            let holes =
                stage.parameters.iter().enumerate().filter_map(
                    |(place, parameter)| match parameter.source {
                        ParameterSource::Scalar(parameter) => {
                            Some((place, Hole::Parameter(parameter)))
                        }
                        ParameterSource::Pointer(tensor) => {
                            let parameter = trace.signature.tensors[tensor].parameter;
                            Some((
                                place,
                                parameter.map_or(Hole::Scratch(places[tensor]), Hole::Parameter),
                            ))
                        }
                        _ => None,
                    },
                );
            let command = Command {
                executable: stage.executable.clone(),
                programs: program.count(arguments) as u32,
                words,
            };
            steps.extend((command.programs > 0).then(|| Step { command, holes: holes.collect() }));
        }
        Ok(Prepared { trace: trace.clone(), point: Some(point.clone()), steps, scratch })
    }

    pub fn config(&self) -> Config {
        self.point.as_ref().map(|point| point.config(&self.trace)).unwrap_or_default()
    }

    pub fn parameter_name(&self, parameter: usize) -> &str {
        let mut tensors = self.trace.signature.tensors.iter();
        tensors.find(|info| info.parameter == Some(parameter)).map_or("", |info| &info.name)
    }

    pub fn allocate_scratch(&self, device: &Device) -> Result<Vec<Arc<Storage>>> {
        self.scratch.iter().map(|&bytes| Storage::new(device, bytes, false)).collect()
    }

    /// `word_of` gives the address or the bits of each of the kernel's parameters.
    pub fn launch(&self, word_of: impl Fn(usize) -> u64, scratch: &[Arc<Storage>]) -> Result<()> {
        self.steps.iter().try_for_each(|step| {
            let Command { executable, programs, .. } = &step.command;
            executable.clone().launch(*programs, &step.words(&word_of, scratch))
        })
    }

    pub fn commands(
        &self,
        word_of: impl Fn(usize) -> u64,
        scratch: &[Arc<Storage>],
    ) -> Vec<Command> {
        let command = |step: &Step| Command {
            words: step.words(&word_of, scratch).to_vec(),
            ..step.command.clone()
        };
        self.steps.iter().map(command).collect()
    }
}

impl Step {
    fn words(
        &self,
        word_of: &impl Fn(usize) -> u64,
        scratch: &[Arc<Storage>],
    ) -> SmallVec<[u64; 64]> {
        let mut words = SmallVec::from_slice(&self.command.words);
        for (place, hole) in &self.holes {
            words[*place] = match *hole {
                Hole::Parameter(parameter) => word_of(parameter),
                Hole::Scratch(index) => scratch[index].address,
            };
        }
        words
    }
}
