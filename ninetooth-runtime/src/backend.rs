//! The traits that each kind of device implements.
//!
//! A [`Backend`] builds code and makes [`Queue`]s, which are its streams. Backends know neither tensors nor
//! the tuner: memory is an address, and a launch is a list of words, with the bits of each parameter.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ninetooth_core::compile::Source;
use ninetooth_core::gpu::thread::{LaunchInterface, Parameter};
use ninetooth_core::symbolic::Expr;
use ninetooth_core::target::{Card, H100};
use ninetooth_core::{Arch, Hash, Result, Target, error};

use crate::cache::Cache;
use crate::properties::Properties;

pub trait Backend: Any + Send + Sync {
    fn description(&self) -> &Description;

    /// Makes a queue, whose work is not ordered with that of any other.
    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// The bytes that could still be allocated, as far as the device can tell.
    fn free_memory(&self) -> Result<usize> {
        Ok(usize::MAX)
    }

    /// Whether launches compute anything.
    fn runs_kernels(&self) -> bool {
        true
    }

    /// Compiles a variant, or finds it in the cache, and loads it.
    fn build(&self, build: &Build<'_>) -> Result<Built>;

    /// Prepares commands to be run repeatedly. Their memory must outlive the result.
    fn sequence(&self, commands: Vec<Command>) -> Result<Box<dyn Sequence>> {
        Ok(Box::new(InOrder(commands)))
    }

    /// Takes the PTX modules that have been built since the last call, if the backend keeps them.
    fn take_ptx(&self) -> Vec<String> {
        Vec::new()
    }
}

/// A stream: its work takes effect in the order in which it is submitted.
///
/// Callers must pass only ranges that lie within live allocations.
pub trait Queue: Any + Send + Sync {
    /// `bytes` must not be 0. Unless `zeroed`, the contents are arbitrary.
    fn allocate(&self, bytes: usize, zeroed: bool) -> Result<u64>;

    /// Frees memory that this or any other queue of the backend allocated.
    fn free(&self, address: u64, bytes: usize);

    fn upload(&self, address: u64, bytes: &[u8]) -> Result<()>;

    fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    fn copy(&self, destination: u64, source: u64, bytes: usize) -> Result<()> {
        let mut staged = vec![0; bytes];
        self.download(source, &mut staged)?;
        self.upload(destination, &staged)
    }

    fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        self.upload(address, &vec![0; bytes])
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// Makes all later work wait for the work that has been submitted to `other` so far.
    fn follow(&self, other: &dyn Queue) -> Result<()> {
        other.synchronize()
    }

    /// Whether all its work is known to have finished.
    fn is_idle(&self) -> bool {
        true
    }

    /// Whether the application is capturing it into a CUDA graph, in which case its work does not run.
    fn is_captured(&self) -> bool {
        false
    }

    /// Keeps a value alive for as long as the graph that is being captured.
    fn give_to_capture(&self, _kept: Box<dyn Send>) -> Result<()> {
        Ok(())
    }
}

/// Recovers the concrete type of a backend, a queue or an executable.
pub fn downcast<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(|| error!(Internal, "two kinds of device are mixed"))
}

/// What is fixed about a device.
pub struct Description {
    pub name: String,
    /// Names the hardware and the target. Tuned configs are filed under it.
    pub model: String,
    /// The version of CUDA that the driver supports.
    pub driver: Option<String>,
    pub target: Target,
    pub properties: Properties,
    /// Whether it is real hardware, which can be probed and timed, and has a disk cache.
    pub real: bool,
}

/// A request for the code of one variant of a kernel.
pub struct Build<'a> {
    pub source: Source<'a>,
    pub cache: &'a Cache,
    /// A hash of everything that the code depends on, under which the backend may cache it. With `None`, it
    /// must lower the source.
    pub key: Option<Hash>,
}

/// The loaded code of one variant.
pub struct Built {
    pub applies: Vec<BuiltApply>,
    /// The PTX, if the source was lowered for a GPU.
    pub ptx: Option<String>,
    /// Whether the machine code came from the cache.
    pub cached: bool,
}

/// The code of one `apply`.
pub struct BuiltApply {
    pub parameters: Vec<Parameter>,
    /// The number of padding programs that a launch adds, to fill its clusters.
    pub padding_blocks: Expr,
    pub executable: Arc<dyn Executable>,
}

impl BuiltApply {
    pub fn new(interface: &LaunchInterface, executable: Arc<dyn Executable>) -> BuiltApply {
        BuiltApply {
            parameters: interface.parameters.clone(),
            padding_blocks: interface.padding_blocks.clone(),
            executable,
        }
    }
}

/// Code that can be launched.
pub trait Executable: Any + Send + Sync {
    /// Runs the first `programs` programs. `words` has the bits of each parameter. They must
    /// describe live tensors for which the facts of the variant hold.
    fn launch(self: Arc<Self>, queue: &dyn Queue, programs: u32, words: &[u64]) -> Result<()>;

    /// The registers of each thread, if there is machine code.
    fn registers(&self) -> Option<usize> {
        None
    }

    /// Whether the code spills registers to local memory.
    fn spills(&self) -> bool {
        false
    }
}

/// One launch of an executable, with all its parameters.
#[derive(Clone)]
pub struct Command {
    pub executable: Arc<dyn Executable>,
    pub programs: u32,
    pub words: Vec<u64>,
}

impl Command {
    pub fn run(&self, queue: &dyn Queue) -> Result<()> {
        self.executable.clone().launch(queue, self.programs, &self.words)
    }
}

/// Commands that run in order. On a GPU it is a CUDA graph.
pub trait Sequence: Send + Sync {
    fn run(&self, queue: &dyn Queue) -> Result<()>;

    /// Runs, waits, and returns the time that the device took.
    fn time(&self, queue: &dyn Queue) -> Result<Duration> {
        let start = Instant::now();
        self.run(queue)?;
        queue.synchronize()?;
        Ok(start.elapsed())
    }
}

struct InOrder(Vec<Command>);

impl Sequence for InOrder {
    fn run(&self, queue: &dyn Queue) -> Result<()> {
        self.0.iter().try_for_each(|command| command.run(queue))
    }
}

impl Description {
    /// Names everything that timings and machine code depend on.
    pub fn identity(&self) -> String {
        match &self.driver {
            Some(version) => format!("{}, driver for CUDA {version}", self.model),
            None => self.model.clone(),
        }
    }

    /// The most shared memory that a block can have, in bytes. It is 0 on the CPU.
    pub fn shared_limit(&self) -> usize {
        self.properties.shared_bytes_per_block.unwrap_or(0)
    }

    /// The profile of a typical card for its target, with what the device itself reports in place of that.
    pub fn card(&self) -> Card {
        let typical = match self.target {
            Target::Gpu(arch) => arch.card(),
            Target::Cpu => H100,
        };
        Card {
            memory_bandwidth: self.properties.memory_bandwidth.unwrap_or(typical.memory_bandwidth),
            clock_hz: self.properties.clock_hz.unwrap_or(typical.clock_hz),
            ..typical
        }
    }

    /// A GPU that is not there: the typical card for a target.
    pub fn imagined(kind: &str, arch: Arch) -> Description {
        let name = format!("{kind} {arch}");
        let card = arch.card();
        let properties = Properties {
            compute_capability: Some((arch.capability / 10, arch.capability % 10)),
            shared_bytes_per_block: Some(arch.shared_limit()),
            memory_bandwidth: Some(card.memory_bandwidth),
            clock_hz: Some(card.clock_hz),
            ..Properties::with_processors(card.processors)
        };
        Description {
            model: name.clone(),
            name,
            driver: None,
            target: Target::Gpu(arch),
            properties,
            real: false,
        }
    }
}
