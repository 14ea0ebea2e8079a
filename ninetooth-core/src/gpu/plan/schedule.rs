//! The part of a plan that follows from the program and the target, whatever the launch settings are.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::async_mma::{self, Chain};
use super::flow::Flow;
use super::pipelines::{self, NotPipelined, Pipeline, PipelinedLoad};
use super::tile_scheduler::TileScheduler;
use crate::ir::{Function, IndexWidth, Program, StatementId, Value};
use crate::target::Arch;

pub struct Schedule {
    pub program: Rc<Program>,
    pub arch: Arch,
    pub width: IndexWidth,
    pub pipelines: Vec<Pipeline>,
    pub not_pipelined: Vec<(StatementId, NotPipelined)>,
    /// What the producers run: the pipelined loads, and what they depend on.
    pub producer: Function,
    pub scheduler: TileScheduler,
    /// For the results of some `dot`s, a value that is dead afterwards, and whose registers they may take.
    pub(super) reusable: FxHashMap<Value, Value>,
    /// The loops in which one `dot` feeds another.
    pub(super) chains: Vec<Chain>,
    /// See [`Dot::is_partial_sum`](super::Dot::is_partial_sum).
    pub(super) partial_sums: Vec<StatementId>,
    pub(super) flow: Flow,
    /// How often each value is read.
    pub(super) uses: Vec<usize>,
}

impl Schedule {
    pub fn new(program: Program, arch: Arch, width: IndexWidth) -> Schedule {
        let function = &program.function;
        let pipelines::Found { mut pipelines, refused } = pipelines::find(&program, arch, &width);
        let producer = pipelines::producer_function(function, &pipelines);
        let scheduler = TileScheduler::new(&program, &producer, &mut pipelines);
        let uses = function.use_counts();
        Schedule {
            reusable: async_mma::reusable_registers(function, &uses),
            chains: async_mma::chains(function, &pipelines, &uses),
            partial_sums: async_mma::partial_sums(function, &uses),
            flow: Flow::new(function),
            program: Rc::new(program),
            arch,
            width,
            pipelines,
            not_pipelined: refused,
            producer,
            scheduler,
            uses,
        }
    }

    /// Whether the kernel has producer warps and persistent blocks. Otherwise each block runs one program.
    pub fn is_warp_specialised(&self) -> bool {
        !self.pipelines.is_empty()
    }

    pub fn pipelined_loads(&self) -> impl Iterator<Item = &PipelinedLoad> {
        self.pipelines.iter().flat_map(|pipeline| &pipeline.loads)
    }

    /// The load that brings a value to shared memory, if there is one.
    pub fn pipelined(&self, value: Value) -> Option<&PipelinedLoad> {
        self.pipelined_loads().find(|load| load.value == value)
    }

    /// The numbers of the pipelines that `test` accepts.
    pub(super) fn pipelines_where(&self, test: impl Fn(&Pipeline) -> bool) -> Vec<usize> {
        (0..self.pipelines.len()).filter(|&index| test(&self.pipelines[index])).collect()
    }
}
