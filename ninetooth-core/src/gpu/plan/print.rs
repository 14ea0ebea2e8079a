//! The text form of a plan, for dumps and snapshots. Values have the numbers of the legalised program.

use std::fmt::{self, Display, Formatter};

use rustc_hash::FxHashMap;

use super::registers::RegisterSplit;
use super::{
    Dot, KernelPlan, Loop, OperandSource, Overlap, Prefetch, Refusal, Route, Step, When, accessed,
};
use crate::commas;
use crate::element::DType;
use crate::ir::{Op, Statement, StatementId};
use crate::target::{MMA_K_BYTES, MmaKind};

/// A region of shared memory.
pub struct Region {
    pub name: String,
    pub start: usize,
    pub bytes: usize,
}

impl KernelPlan {
    /// The regions that are not empty, in the order of their addresses.
    pub fn shared_regions(&self, tensor_name: &dyn Fn(usize) -> String) -> Vec<Region> {
        let statements = self.program().function.statements_by_id();
        let tensor = |id: StatementId| {
            statements[&id].op.access().map(|access| tensor_name(access.tensor)).unwrap_or_default()
        };
        let memory = &self.outline.memory;
        let mut regions = Vec::new();
        let mut add = |name: String, start, bytes| {
            regions.extend((bytes > 0).then_some(Region { name, start, bytes }))
        };
        for (tensor, place) in super::smem::tensor_places(self.program()).enumerate() {
            add(tensor_name(tensor), place.start, place.len());
        }
        for (pipeline, stages) in self.schedule.pipelines.iter().zip(&memory.pipelines) {
            let tensors = commas(pipeline.fetched().map(|load| tensor(load.statement)));
            let name = format!("{} of {tensors}", counted(stages.count, "stage"));
            add(name, stages.start, stages.count * pipeline.stage_bytes());
        }
        for buffers in &memory.operands {
            add(
                format!("{} of a computed operand", counted(buffers.count, "buffer")),
                buffers.start,
                buffers.count * buffers.bytes,
            );
        }
        add("mbarriers".to_owned(), memory.mbarriers, memory.end - memory.mbarriers);
        add(
            "producers' layout conversions".to_owned(),
            self.shared.producer_temporaries,
            self.temporaries.producer,
        );
        for sharing in
            Vec::from_iter(self.epilogues()).chunk_by(|(_, a), (_, b)| a.start == b.start)
        {
            let tensors = commas(sharing.iter().map(|(epilogue, _)| tensor(epilogue.statement)));
            add(format!("epilogue buffers of {tensors}"), sharing[0].1.start, sharing[0].1.bytes);
        }
        let name = "layout conversions, reductions and computed operands";
        add(name.to_owned(), self.shared.consumer_temporaries, self.temporaries.consumer);
        let used = self.shared.consumer_temporaries + self.temporaries.consumer;
        add(
            "keeping more blocks off the multiprocessor".to_owned(),
            used,
            self.shared_bytes() - used,
        );
        regions
    }

    /// How the block's warps are used, in words.
    pub fn roles(&self) -> String {
        let outline = &self.outline;
        if !self.schedule.is_warp_specialised() {
            let warps = counted(outline.block_warps, "warp");
            return match outline.cluster {
                1 => format!("{warps}, and a block for each program"),
                blocks => format!("{warps}, in clusters of {blocks} blocks that share a tile"),
            };
        }
        let consumers = counted(outline.settings.warps, "consumer warp");
        let mut text = format!(
            "{consumers} and {} in persistent blocks",
            counted(outline.active_producers, "producer warp")
        );
        if outline.cluster > 1 {
            text += &format!(", in clusters of {}", outline.cluster);
        }
        if outline.overlap == Overlap::PingPong {
            text += ", with ping-pong";
        }
        if self.hands_over {
            text += ", where the first warpgroup computes left operands for all";
        }
        text
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Dot {
    /// Where the instruction reads its operands, in words.
    pub fn operand_sources(&self) -> String {
        let sources = [0, 1].map(|side| self.operands()[self.axis(side)].source);
        let swapped = if self.is_swapped { "transposed, with " } else { "" };
        match sources {
            [left, right] if left == right => format!("{swapped}both operands from {left}"),
            [left, right] => {
                format!("{swapped}the left operand from {left} and the right from {right}")
            }
        }
    }

    /// As PTX names it.
    pub fn instruction(&self) -> String {
        let k = MMA_K_BYTES / self.dtype.size();
        let dtype =
            if self.dtype == DType::F32 { "tf32".to_owned() } else { self.dtype.to_string() };
        match self.kind {
            MmaKind::Fma => format!("fma.{}", self.dtype.promoted()),
            MmaKind::MmaSync => format!("mma.sync.m16n8k{k}.{dtype}"),
            MmaKind::Wgmma => format!("wgmma.m64n{}k{k}.{dtype}", 8 * self.fragments_per_wgmma()),
        }
    }
}

impl Display for OperandSource {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            OperandSource::Pipeline => "a pipeline",
            OperandSource::PipelineThroughRegisters => "a pipeline through registers",
            OperandSource::Registers => "registers",
            OperandSource::Temporary => "a copy in shared memory",
        })
    }
}

impl Display for Route {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Route::Tma { multicast: false } => "TMA",
            Route::Tma { multicast: true } => "TMA with multicast",
            Route::TmaWindows => "TMA in im2col mode",
            Route::TmaPages { rows } => return write!(f, "TMA, in pages of {rows} rows"),
            Route::CpAsync { .. } => "cp.async, ",
            Route::ProducerRegisters { .. } => "through the producers' registers, ",
            Route::EpilogueBuffer { .. } => "through shared memory, ",
            Route::Direct { .. } => "",
        })?;
        self.vector_bytes()
            .map_or(Ok(()), |bytes| write!(f, "{} at a time", counted(bytes, "byte")))
    }
}

impl Display for KernelPlan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let printer =
            Printer { plan: self, statements: self.program().function.statements_by_id() };
        writeln!(f, "plan for {}: {}", self.schedule.arch, self.roles())?;
        if let Some(RegisterSplit { producer, consumer }) = self.outline.register_split {
            writeln!(f, "registers: {consumer} for each consumer, {producer} for each producer")?;
        }
        if self.schedule.is_warp_specialised() {
            printer.scheduler(f)?;
        }
        writeln!(f, "shared memory: {} bytes", self.shared_bytes())?;
        for Region { name, start, bytes } in
            self.shared_regions(&|tensor| format!("tensor{tensor}"))
        {
            writeln!(f, "  {start:6} .. {:6} {name}", start + bytes)?;
        }
        for Refusal { statement, path, reason } in self.refusals() {
            writeln!(f, "no {path} for {}: {reason}", printer.name(statement))?;
        }
        for Prefetch { loads, when } in &self.prefetches {
            let when = match *when {
                When::Early { blocks } => format!("in {blocks} blocks"),
                When::BlocksAhead(blocks) => format!("{} ahead", counted(blocks, "block")),
                When::IterationsAhead(_, iterations) => {
                    format!("{} ahead", counted(iterations, "iteration"))
                }
                When::FirstIterations { .. } => "early, if only one program loads it".to_owned(),
            };
            writeln!(
                f,
                "prefetch {when}: {}",
                commas(loads.iter().map(|&load| printer.name(load)))
            )?;
        }
        if let Some(producers) = &self.producers {
            writeln!(f, "producers")?;
            printer.steps(f, &producers.steps, 1)?;
        }
        writeln!(f, "consumers")?;
        printer.steps(f, &self.consumers.steps, 1)
    }
}

struct Printer<'a> {
    plan: &'a KernelPlan,
    statements: FxHashMap<StatementId, &'a Statement>,
}

impl Printer<'_> {
    fn scheduler(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let scheduler = &self.plan.schedule.scheduler;
        let order =
            scheduler.group_m.map_or("row-major".to_owned(), |rows| format!("group_m = {rows}"));
        let ends = match &scheduler.compaction {
            Some(compaction) => {
                Some(format!("only the tiles that exist along axis {}", compaction.axis))
            }
            None => scheduler.has_uneven_programs.then(|| "from both ends".to_owned()),
        };
        let axis = scheduler.cluster_axis.filter(|_| self.plan.outline.cluster > 1);
        let clusters = axis.map(|axis| format!("clusters along axis {axis}"));
        writeln!(
            f,
            "tile scheduler: {}",
            commas([Some(order), ends, clusters].into_iter().flatten())
        )
    }

    fn name(&self, id: StatementId) -> String {
        let statement = self.statements[&id];
        let access = |verb, tensor| {
            let extents = self.plan.program().function.ty(accessed(statement)).extents();
            format!("{verb} tensor{tensor} {extents:?}")
        };
        match &statement.op {
            Op::Load(loaded) => access("load", loaded.tensor),
            Op::Store(stored, _) => access("store", stored.tensor),
            Op::Atomic(_, updated, _) => access("atomic", updated.tensor),
            Op::Dot { .. } => format!("dot {}", statement.results[0]),
            Op::Reduce { axis, .. } => format!("reduce along {axis}"),
            Op::For { counter, .. } => format!("for counter{counter}"),
            Op::While { .. } => "while".to_owned(),
            Op::If { condition, .. } => format!("if {condition}"),
            _ => "element-wise".to_owned(),
        }
    }

    /// A run of element-wise statements takes one line, and those that are rematerialised none.
    fn steps(&self, f: &mut Formatter<'_>, steps: &[Step], depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        let pure_result = |step: &Step| match step {
            Step::Run(id) if self.statements[id].op.is_pure() => {
                Some(self.statements[id].results[0])
            }
            _ => None,
        };
        let layouts = &self.plan.consumers.layouts;
        let mut steps = steps
            .iter()
            .filter(|step| pure_result(step).is_none_or(|value| !layouts.is_rematerialised(value)))
            .peekable();
        while let Some(step) = steps.next() {
            while pure_result(step).is_some()
                && steps.next_if(|next| pure_result(next).is_some()).is_some()
            {}
            writeln!(f, "{indent}{}", self.line(step))?;
            let mut part = |heading: &str, steps: &[Step]| {
                if !heading.is_empty() && !steps.is_empty() {
                    writeln!(f, "{indent}{heading}")?;
                }
                self.steps(f, steps, depth + 1)
            };
            match step {
                Step::For(Loop { first_iteration, body, drain, .. }) => {
                    part("", first_iteration.as_deref().unwrap_or_default())?;
                    part(if first_iteration.is_some() { "in later iterations" } else { "" }, body)?;
                    part("after the loop", drain)?;
                }
                Step::While { body, .. } | Step::InFirstWarpgroup { steps: body, .. } => {
                    part("", body)?
                }
                Step::If { then, otherwise, .. } => {
                    part("", then).and_then(|()| part("else", otherwise))?
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn line(&self, step: &Step) -> String {
        let with_route = |id: StatementId| match self.plan.route(self.statements[&id]) {
            Some(route) => format!("{}: {route}", self.name(id)),
            None => self.name(id),
        };
        let mma = |id: StatementId| {
            let dot = &self.plan.dots[id];
            format!(
                "{} {:?}: {}, {}",
                self.name(id),
                dot.written_shape(),
                dot.instruction(),
                dot.operand_sources()
            )
        };
        let load_of = |pipeline: usize, load: usize| {
            self.plan.schedule.pipelines[pipeline].loads[load].statement
        };
        let if_so = |condition: bool, text| if condition { text } else { "" };
        match step {
            Step::Run(statement) => with_route(*statement),
            Step::For(Loop { statement, first_iteration, .. }) => {
                self.name(*statement) + if_so(first_iteration.is_some(), ", in the first iteration")
            }
            Step::While { statement, .. } | Step::If { statement, .. } => self.name(*statement),
            Step::InFirstWarpgroup { handed_over, .. } => {
                format!("in the first warpgroup, which hands over {}", commas(handed_over))
            }
            Step::AcquireEmpty { pipeline } => {
                format!("acquire an empty stage of pipeline {pipeline}")
            }
            Step::FillByTma { pipeline, loads } => {
                let loads = loads.iter().map(|&load| with_route(load_of(*pipeline, load)));
                Vec::from_iter(loads).join(", and ")
            }
            Step::Fill { pipeline, load } => with_route(load_of(*pipeline, *load)),
            Step::Commit { pipeline } => format!("commit pipeline {pipeline}"),
            Step::Acquire { pipeline, fence } => {
                format!("acquire pipeline {pipeline}{}", if_so(*fence, ", with a proxy fence"))
            }
            Step::Read { pipeline, load } => {
                format!("read the {}", self.name(load_of(*pipeline, *load)))
            }
            Step::FinishReads { fence } => {
                format!("finish reads{}", if_so(*fence, ", with a proxy fence"))
            }
            Step::Release { pipeline } => format!("release pipeline {pipeline}"),
            Step::ReleasePrevious { pipelines } => {
                format!("release the previous stage of pipeline {}", commas(pipelines))
            }
            Step::ReleaseHeld => "release the last stages".to_owned(),
            Step::Mma { statement, in_place } => {
                mma(*statement) + if_so(in_place.is_some(), ", in place")
            }
            Step::WaitMma { pending: 0, .. } => "wait for all MMA groups".to_owned(),
            Step::WaitMma { pending, .. } => {
                format!("wait for all but {}", counted(*pending, "MMA group"))
            }
            Step::Peek { pipeline } => format!("peek at the next stage of pipeline {pipeline}"),
            Step::SchedulingBarrier { .. } => "scheduling barrier".to_owned(),
            Step::PrepareOperands(statement) => {
                format!("prepare the operands of {}", self.name(*statement))
            }
            Step::KeepLeftOperand(statement) => {
                format!("keep the left operand of {}", self.name(*statement))
            }
            Step::SkewedMma { statement, .. } => {
                format!("the previous iteration's {}", mma(*statement))
            }
            Step::PingPongWait => "ping-pong wait".to_owned(),
            Step::PingPongArrive => "ping-pong arrive".to_owned(),
        }
    }
}
