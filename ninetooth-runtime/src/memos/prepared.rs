//! What the cold path of a launch leaves for the warm one.

use std::sync::Arc;

use ninetooth_core::config::Config;
use ninetooth_core::gpu::thread::ParameterSource;
use ninetooth_core::ir::{Home, Storage, evaluate};
use ninetooth_core::log::Log;
use ninetooth_core::trace::Trace;
use ninetooth_core::{Result, ensure, limits};
use smallvec::SmallVec;

use super::variant::Variant;
use crate::backend::{BuiltApply, Command, Queue};

/// All of a launch that its signature decides.
pub struct Prepared {
    trace: Arc<Trace>,
    /// `None` if there is nothing to launch.
    pub variant: Option<Arc<Variant>>,
    steps: Vec<Step>,
    pub applies: Arc<[BuiltApply]>,
    /// Of one allocation that holds all its scratch tensors.
    pub scratch_bytes: usize,
    /// The messages of the kernel that was called. Its variant may be shared with a kernel that has other ones.
    pub log: Option<Arc<Log>>,
    /// Whether a later launch should choose again.
    pub provisional: bool,
}

/// The addresses of a launch's hidden tensors. Each may be 0 if the kernel does not need it.
#[derive(Clone, Copy, Default)]
pub struct Workspace {
    pub scratch: u64,
    /// Zeroed, unless nothing will read it.
    pub log: u64,
}

/// A command, less the words that differ from call to call.
struct Step {
    command: Command,
    holes: Vec<(usize, Hole)>,
}

enum Hole {
    Parameter(usize),
    /// By its offset.
    Scratch(usize),
    Log,
}

impl Prepared {
    pub fn nothing(trace: &Arc<Trace>) -> Prepared {
        Prepared {
            trace: trace.clone(),
            variant: None,
            applies: Arc::new([]),
            steps: Vec::new(),
            scratch_bytes: 0,
            log: None,
            provisional: false,
        }
    }

    /// `arguments` are those of the specialised code.
    pub fn new(
        variant: &Arc<Variant>,
        applies: &Arc<[BuiltApply]>,
        arguments: &[i64],
    ) -> Result<Prepared> {
        let (trace, mut scratch_bytes, mut places) = (&variant.trace, 0usize, Vec::new());
        let log_tensor = trace.log.as_ref().map(|log| log.tensor);
        for (tensor, storage) in variant.programs[0].tensors.iter().enumerate() {
            places.push(scratch_bytes.next_multiple_of(Storage::SCRATCH_ALIGNMENT));
            if storage.home == Home::Scratch && log_tensor != Some(tensor) {
                let sizes = storage.shape.iter().map(|size| evaluate(size, arguments));
                let bytes = sizes.fold(storage.dtype.size() as i64, i64::saturating_mul);
                let end = bytes.saturating_add(places[places.len() - 1] as i64);
                ensure!(end <= limits::SIZE, Config, "scratch tensors may have at most 2^48 bytes");
                scratch_bytes = end as usize;
            }
        }
        let mut steps = Vec::new();
        for (program, apply) in variant.programs.iter().zip(applies.iter()) {
            let words = apply
                .parameters
                .iter()
                .map(|parameter| parameter.value(arguments).unwrap_or(0))
                .collect();
            let holes =
                apply.parameters.iter().enumerate().filter_map(
                    |(place, parameter)| match parameter.source {
                        ParameterSource::Scalar(parameter) => {
                            Some((place, Hole::Parameter(parameter)))
                        }
                        ParameterSource::Pointer(tensor) if log_tensor == Some(tensor) => {
                            Some((place, Hole::Log))
                        }
                        ParameterSource::Pointer(tensor) => {
                            let parameter =
                                trace.signature.tensors.get(tensor).and_then(|info| info.parameter);
                            Some((
                                place,
                                parameter.map_or(Hole::Scratch(places[tensor]), Hole::Parameter),
                            ))
                        }
                        _ => None,
                    },
                );
            let command = Command {
                executable: apply.executable.clone(),
                programs: (program.count(arguments) + evaluate(&apply.padding_blocks, arguments))
                    as u32,
                words,
            };
            steps.extend((command.programs > 0).then(|| Step { command, holes: holes.collect() }));
        }
        Ok(Prepared {
            variant: Some(variant.clone()),
            applies: applies.clone(),
            steps,
            scratch_bytes,
            ..Prepared::nothing(trace)
        })
    }

    /// Prepares a launch whose symbols have these values, if the variant has code loaded that serves it.
    pub fn if_loaded(variant: &Arc<Variant>, values: &[i64]) -> Result<Option<Prepared>> {
        let arguments = variant.facts.reduce(values);
        let applies = variant.serving(&variant.widths(&arguments)?);
        applies.map(|applies| Prepared::new(variant, &applies, &arguments)).transpose()
    }

    pub fn provisional(self) -> Prepared {
        Prepared { provisional: true, ..self }
    }

    pub fn config(&self) -> Config {
        self.variant.as_ref().map(|variant| variant.config.config(&self.trace)).unwrap_or_default()
    }

    pub fn parameter_name(&self, parameter: usize) -> &str {
        let mut tensors = self.trace.signature.tensors.iter();
        tensors.find(|info| info.parameter == Some(parameter)).map_or("", |info| &info.name)
    }

    /// `word_of` gives the address or the bits of each of the kernel's parameters.
    pub fn launch(
        &self,
        queue: &dyn Queue,
        word_of: impl Fn(usize) -> u64,
        workspace: Workspace,
    ) -> Result<()> {
        self.steps.iter().try_for_each(|step| {
            let Command { executable, programs, .. } = &step.command;
            executable.clone().launch(queue, *programs, &step.words(&word_of, workspace))
        })
    }

    pub fn commands(&self, word_of: impl Fn(usize) -> u64, workspace: Workspace) -> Vec<Command> {
        let command = |step: &Step| Command {
            words: step.words(&word_of, workspace).to_vec(),
            ..step.command.clone()
        };
        self.steps.iter().map(command).collect()
    }
}

impl Step {
    fn words(&self, word_of: &impl Fn(usize) -> u64, workspace: Workspace) -> SmallVec<[u64; 64]> {
        let mut words = SmallVec::from_slice(&self.command.words);
        for (place, hole) in &self.holes {
            words[*place] = match *hole {
                Hole::Parameter(parameter) => word_of(parameter),
                Hole::Scratch(offset) => workspace.scratch + offset as u64,
                Hole::Log => workspace.log,
            };
        }
        words
    }
}
