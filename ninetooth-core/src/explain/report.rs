//! What `explain` knows about a launch, as data. The strings in it are for people, and may change.

use std::panic::Location;
use std::time::Duration;

use crate::config::Config;
use crate::gpu::plan::{FastPath, Route};
use crate::target::MmaKind;

/// One launch of a kernel. `Display` gives the text of `explain`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The kernel's name.
    pub kernel: String,
    /// The config that the launch uses.
    pub config: Config,
    /// Likely mistakes in the kernel.
    pub warnings: Vec<String>,
    /// The code of each `apply`. The CPU has none.
    pub applies: Vec<Apply>,
    /// The time of the launch, measured on copies of its tensors. Only a real GPU gives one.
    pub time: Option<Duration>,
    /// The least time that its bytes and its `dot`s allow, at the GPU's peak rates. The CPU has none.
    pub bound: Option<Duration>,
    pub(super) prose: Prose,
}

/// The parts of an explanation that are only text.
#[derive(Clone, Debug, Default)]
pub struct Prose {
    pub device: String,
    /// A line for each tensor.
    pub tensors: String,
    /// How the config was chosen.
    pub choice: String,
    pub space: String,
}

/// The GPU code of one `apply`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Apply {
    /// Where it is written.
    pub location: &'static Location<'static>,
    /// The size of its grid.
    pub programs: usize,
    /// The width of its index arithmetic: 32 or 64.
    pub index_bits: u32,
    /// The threads of a block, producers included.
    pub threads: usize,
    /// The registers of a thread at launch. Only a real GPU gives the count.
    pub registers: Option<usize>,
    /// Whether registers spill to local memory. Only a real GPU says.
    pub spills: Option<bool>,
    /// The fast paths that it does not take, the most costly kinds first.
    pub refusals: Vec<Refusal>,
    /// Its `dot`s.
    pub dots: Vec<Dot>,
    /// Its loads, stores and atomics.
    pub accesses: Vec<Access>,
    /// The shared memory of a block, in bytes. It includes padding between the buffers.
    pub shared_bytes: usize,
    /// What is in that memory.
    pub buffers: Vec<Buffer>,
    pub(super) roles: String,
    /// Whether only the indices that need them have 64 bits.
    pub(super) mixes_widths: bool,
    pub(super) estimated_registers: usize,
    pub(super) register_budget: usize,
    pub(super) work: crate::tune::Bound,
}

/// A fast path that a statement does not take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// Where the statement is written.
    pub location: &'static Location<'static>,
    /// The statement, in words, such as "the load of a".
    pub subject: String,
    /// What it misses.
    pub path: FastPath,
    /// Why, and what to change if anything helps.
    pub reason: String,
}

/// How a `dot` runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dot {
    /// Where it is written.
    pub location: &'static Location<'static>,
    /// M, N and K.
    pub shape: [usize; 3],
    /// What computes it.
    pub kind: MmaKind,
    /// The instruction, with its shape and its operands' type.
    pub instruction: String,
    pub(super) operands: String,
}

/// How a tile moves to or from global memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// Where it is written.
    pub location: &'static Location<'static>,
    /// "load", "store" or "atomic".
    pub operation: &'static str,
    /// The tensor's name.
    pub tensor: String,
    /// The tile's shape.
    pub shape: Vec<usize>,
    /// The way that it takes, and its width.
    pub route: Route,
    /// If it moves fewer than 16 bytes at a time, why.
    pub narrowed_because: Option<String>,
}

/// A region of shared memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Buffer {
    /// What it holds.
    pub name: String,
    /// Its size.
    pub bytes: usize,
}
