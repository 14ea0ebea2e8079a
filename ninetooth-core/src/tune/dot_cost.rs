//! The cost model of a program with `dot`s on a GPU, in cycles of one multiprocessor.
//!
//! A program takes as long as the slowest of its tensor cores, its shared memory and its producers, plus the
//! element-wise work that nothing overlaps. A launch takes whole waves of programs, and no less than its tensors
//! take to cross the memory bus. The model reads the plan's schedule and outline, and decides nothing itself.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::cost::soft_max;
use super::runs::Runs;
use super::{Constants, Machine, Sample};
use crate::Result;
use crate::config::LaunchSettings;
use crate::gpu::plan::registers::{self, REGISTER_FILE};
use crate::gpu::plan::smem::{self, SharedMemoryEstimate};
use crate::gpu::plan::{Dot, Dots, OperandSource, Outline, Overlap, PipelinedLoad, Schedule};
use crate::ir::{Op, Statement, StatementId, evaluate};
use crate::symbolic::Var;
use crate::target::{MmaKind, WARP, WARPGROUP};

/// The clock that an H100 sustains under load.
const CYCLES_PER_MICROSECOND: f64 = 1650.0;

/// How many element-wise operations a function such as `exp` counts for.
const FUNCTION_WEIGHT: f64 = 6.0;

pub struct Model<'a> {
    schedule: Rc<Schedule>,
    constants: &'a Constants,
    machine: &'a Machine,
    arguments: &'a [i64],
    counts: Counts,
    by_warps: FxHashMap<usize, (Dots, DotCost)>,
}

/// What one program does, whatever the settings are.
#[derive(Default)]
struct Counts {
    /// How often it runs each `dot`, and fills each pipeline.
    dots: FxHashMap<StatementId, f64>,
    fills: Vec<f64>,
    /// Over all threads.
    elementwise: f64,
    /// What the consumers load and store themselves, and how often they wait for such a load.
    direct_bytes: f64,
    stalls: f64,
    /// The size of all tensors that the launch touches.
    tensor_bytes: f64,
}

/// What the `dot`s of one program cost, for a number of warps.
#[derive(Default)]
struct DotCost {
    cycles: f64,
    /// How often tensor cores start from idle, weighted by the operands that they must wait for.
    starts: f64,
    /// Of one thread.
    registers: f64,
    /// The most that any `dot` moves through a temporary.
    operand_bytes: usize,
}

impl Counts {
    fn of(schedule: &Schedule, arguments: &[i64], sample: &Sample) -> Counts {
        let program = &schedule.program;
        let mut counts = Counts { fills: vec![0.0; schedule.pipelines.len()], ..Counts::default() };
        let mut is_touched = vec![false; program.tensors.len()];
        let known = |var: Var| var.among(arguments);
        Runs::new(&program.function, &program.grid, &known, sample).for_each(
            &mut |statement, runs| {
                statement
                    .op
                    .access()
                    .into_iter()
                    .for_each(|access| is_touched[access.tensor] = true);
                counts.add(schedule, statement, runs);
            },
        );
        let touched = program.tensors.iter().zip(is_touched).filter(|(_, is_touched)| *is_touched);
        counts.tensor_bytes = touched.map(|(storage, _)| storage.bytes(arguments)).sum();
        counts
    }

    fn add(&mut self, schedule: &Schedule, statement: &Statement, runs: f64) {
        let function = &schedule.program.function;
        let Some(tile) = function.domain(statement) else { return };
        let elements = tile.elements() as f64;
        let is_this = |load: &PipelinedLoad| load.statement == statement.id;
        if let Some(pipeline) =
            schedule.pipelines.iter().position(|pipeline| pipeline.loads.iter().any(is_this))
        {
            self.fills[pipeline] = runs;
            return;
        }
        match &statement.op {
            Op::Dot { .. } => drop(self.dots.insert(statement.id, runs)),
            Op::Load(_) | Op::Store(..) | Op::Atomic(..) => {
                self.direct_bytes += runs * elements * tile.dtype.size() as f64;
                self.stalls += if statement.op.writes() || tile.is_single() { 0.0 } else { runs };
            }
            Op::Map(operator, _) => {
                self.elementwise +=
                    runs * elements * if operator.is_exact() { 1.0 } else { FUNCTION_WEIGHT };
            }
            Op::Reduce { inputs, .. } => {
                self.elementwise += runs * function.ty(inputs[0]).elements() as f64
            }
            _ => {}
        }
    }
}

impl<'a> Model<'a> {
    pub fn new(
        schedule: Rc<Schedule>,
        constants: &'a Constants,
        machine: &'a Machine,
        arguments: &'a [i64],
        sample: &Sample,
    ) -> Model<'a> {
        let counts = Counts::of(&schedule, arguments, sample);
        Model { schedule, constants, machine, arguments, counts, by_warps: FxHashMap::default() }
    }

    pub fn outline(&mut self, settings: LaunchSettings) -> Outline {
        let warps = settings.warps;
        if !self.by_warps.contains_key(&warps) {
            let dots = Dots::new(&self.schedule, warps);
            let cost = self.dot_cost(&dots, warps);
            self.by_warps.insert(warps, (dots, cost));
        }
        Outline::new(&self.schedule, &self.by_warps[&warps].0, settings, self.machine.shared_limit)
    }

    /// The microseconds of a launch with one of its [outlines](Self::outline). Fails if shared memory does not fit.
    pub fn time(&self, outline: &Outline) -> Result<f64> {
        let Machine { processors, shared_limit, .. } = *self.machine;
        let (instructions, dots) = &self.by_warps[&outline.settings.warps];
        let shared = SharedMemoryEstimate::new(
            &outline.memory,
            dots.operand_bytes,
            outline.settings.warps,
            shared_limit,
        )?;
        let clusters = self.schedule.scheduler.clusters(&self.schedule.program, outline.cluster);
        let clusters = evaluate(&clusters, self.arguments) as f64;
        let programs_for_each = clusters * outline.cluster as f64 / processors as f64;
        let whole_waves = programs_for_each.ceil();
        let concurrent = self.resident_blocks(outline, dots, &shared).min(whole_waves).max(1.0);
        let program = self.program_cycles(outline, dots, &shared, concurrent);
        let kept = registers::kept_by_skew(&self.schedule, instructions, &outline.skewed);
        let spills = ((dots.registers + kept) / outline.register_budget() as f64).max(1.0).powi(10);

        // A last wave that is not full runs at a higher clock, and too few programs cannot fill the bus.
        let waves = 0.7 * whole_waves + 0.3 * programs_for_each;
        let clock = CYCLES_PER_MICROSECOND * self.machine.relative_clock();
        let bus = self.counts.tensor_bytes / processors as f64 / self.machine.bus_share() * clock;
        let limits = [waves * program * spills, bus / programs_for_each.clamp(1e-3, 1.0).powf(0.2)];
        let start = self.constants.launch
            + if outline.cluster > 1 { self.constants.cluster_launch } else { 0.0 };
        Ok((start + soft_max(&limits, 6)) / clock)
    }

    /// The bytes that a launch does not fetch from L2, because its clusters multicast them.
    pub fn bytes_saved_by_multicast(&self, outline: &Outline) -> f64 {
        let program = &self.schedule.program;
        let mut shared = 0.0;
        for (pipeline, fills) in self.schedule.pipelines.iter().zip(&self.counts.fills) {
            for load in pipeline.fetched().filter(|load| load.multicast) {
                let ty = program.function.ty(load.value);
                shared += fills * (ty.elements() * ty.dtype.size()) as f64;
            }
        }
        shared * program.count(self.arguments) as f64 * (1.0 - 1.0 / outline.cluster as f64)
    }

    /// The blocks that one multiprocessor has room for. The driver takes 1 KiB of shared memory for each.
    fn resident_blocks(
        &self,
        outline: &Outline,
        dots: &DotCost,
        shared: &SharedMemoryEstimate,
    ) -> f64 {
        let by_registers = match outline.register_split {
            Some(_) => 1.0,
            None => {
                (REGISTER_FILE / WARP) as f64
                    / (outline.block_warps as f64 * (dots.registers + 16.0))
            }
        };
        by_registers
            .min((self.machine.shared_limit / (shared.total + 1024)) as f64)
            .floor()
            .max(1.0)
    }

    /// The multiprocessor's cycles for each program, if it runs `concurrent` at once.
    fn program_cycles(
        &self,
        outline: &Outline,
        dots: &DotCost,
        shared: &SharedMemoryEstimate,
        concurrent: f64,
    ) -> f64 {
        let Counts { elementwise, direct_bytes, stalls, .. } = self.counts;
        let warps = outline.settings.warps as f64;
        // What one warp leaves idle, others on its quarter of the multiprocessor fill.
        let warps_for_each_quarter = concurrent * warps / WARPGROUP as f64;
        let busy_share = warps_for_each_quarter.min(1.0);
        let multiplying = dots.cycles / busy_share
            + dots.starts * self.constants.mma_start / warps_for_each_quarter.max(1.0).powi(2);
        let loading = self.load_cycles(outline);
        let waiting = self.stage_cycles(outline, loading + multiplying) / concurrent.sqrt();
        let store_rate = match shared.epilogue_buffers {
            0 => self.constants.direct_store_rate,
            buffers => {
                self.constants.buffered_store_rate
                    + self.constants.rate_of_each_buffer * buffers as f64
            }
        };
        let besides = (elementwise / self.constants.elementwise_rate + direct_bytes / store_rate)
            / busy_share
            + stalls * self.constants.memory_latency / 2.0 / concurrent;
        let overlap_speedup = match outline.overlap {
            Overlap::None => 1.0,
            Overlap::Skewed => self.constants.skew_speedup,
            Overlap::PingPong => self.constants.ping_pong_speedup,
        };
        let mut cycles = soft_max(&[multiplying, loading, waiting], 16) + besides / overlap_speedup;

        // With a single stage outside the loop, the next program's loads wait for this one to end.
        let mut pipelines = self.schedule.pipelines.iter().zip(&outline.memory.pipelines);
        if pipelines.any(|(pipeline, stages)| !pipeline.in_loop && stages.count == 1) {
            cycles += 2.0 * self.constants.memory_latency / concurrent;
        }
        cycles
            * (1.0
                + self.constants.cost_of_each_warp * warps
                + 0.01 / outline.settings.stages as f64)
    }

    /// The cycles that one program's pipelined loads take to flow.
    fn load_cycles(&self, outline: &Outline) -> f64 {
        let mut cycles = 0.0;
        for (pipeline, fills) in self.schedule.pipelines.iter().zip(&self.counts.fills) {
            for load in pipeline.fetched() {
                let ty = self.schedule.program.function.ty(load.value);
                let bytes = (ty.elements() * ty.dtype.size()) as f64;
                let short_rows =
                    (128.0 / load.layout.row_bytes as f64).powf(self.constants.short_row_exponent);
                cycles += fills
                    * (bytes / self.load_rate(load, outline) * short_rows
                        + self.constants.load_start);
            }
        }
        cycles
    }

    fn load_rate(&self, load: &PipelinedLoad, outline: &Outline) -> f64 {
        let Ok(tma) = &load.tma else {
            if load.has_tma() {
                return self.constants.tma_rate;
            }
            return self.constants.cp_async_rate * load.vector_bytes as f64 / 16.0;
        };
        let pitch = &tma.dimensions[1].stride;
        let is_aligned = pitch.is_multiple_of(32) && evaluate(pitch, self.arguments) % 128 == 0;
        let sharing = if load.multicast { (outline.cluster as f64).sqrt() } else { 1.0 };
        self.constants.tma_rate * sharing
            / if is_aligned { 1.0 } else { self.constants.straddling_slowdown }
    }

    /// The cycles that a program needs for its stages to come round, given those of its loads and MMAs.
    fn stage_cycles(&self, outline: &Outline, work: f64) -> f64 {
        let in_loops = self.schedule.pipelines.iter().filter(|pipeline| pipeline.in_loop).count();
        let fills = self.counts.fills.iter().copied().fold(0.0, f64::max);
        let held = usize::from(outline.skewed.iter().any(|late| late.holds_stage));
        (fills * self.constants.stage_latency
            + self.constants.stage_busy * work / in_loops.max(1) as f64)
            / (outline.settings.stages - held) as f64
    }

    fn dot_cost(&self, dots: &Dots, warps: usize) -> DotCost {
        let mut total = DotCost {
            registers: registers::needed_with_dots(&self.schedule, dots, warps),
            ..DotCost::default()
        };
        for dot in dots.iter() {
            let runs = self.counts.dots[&dot.statement];
            let computed = dot
                .operands()
                .iter()
                .filter(|operand| operand.source != OperandSource::Pipeline)
                .count();
            let moved = smem::moved_operand_bytes(&self.schedule, dot);
            let issuers = if dot.is_for_first { WARPGROUP } else { warps };
            total.cycles += runs * self.mma_cycles(dot, issuers as f64);
            if moved > 0 {
                total.cycles += runs
                    * (self.constants.temporary_barriers
                        + moved as f64 / self.constants.temporary_rate);
            }
            total.starts += runs * (1.0 + computed as f64).powi(2);
            total.operand_bytes = total.operand_bytes.max(moved);
        }
        total
    }

    /// The slower of a `dot`'s multiplications and its reads of shared memory.
    fn mma_cycles(&self, dot: &Dot, warps: f64) -> f64 {
        let [rows, columns] = dot.thread_extents().map(|extent| extent as f64);
        let k_bytes = (dot.shape[2] * dot.dtype.size()) as f64;
        let reads_left = f64::from(u8::from(dot.left.source == OperandSource::Pipeline));
        let card = &self.machine.card;
        // `read` is what one warp reads for each byte of K.
        let (rate, read) = match dot.kind {
            MmaKind::Wgmma => {
                (self.constants.wgmma_rate, rows / 2.0 * (16.0 * reads_left + columns))
            }
            MmaKind::MmaSync => (
                self.constants.mma_sync_rate.min(card.tensor_flops as f64),
                8.0 * rows * reads_left + 4.0 * columns,
            ),
            MmaKind::Fma => {
                let fma_share = rows * columns / (rows * columns + rows + columns);
                let rate = self.constants.fma_rate * (card.fma_flops as f64 / 256.0);
                (rate * fma_share * dot.dtype.size().min(4) as f64, 24.0 * (rows + columns))
            }
        };
        // A loop that outgrows the instruction cache slows down, and takes long to compile.
        let unrolled =
            if dot.kind == MmaKind::Fma { rows * columns * dot.shape[2] as f64 } else { 0.0 };
        let multiplying =
            WARP as f64 * warps * rows * columns * k_bytes / rate * (1.0 + unrolled / 2e4);
        soft_max(&[multiplying, warps * read * k_bytes / self.constants.shared_read_rate], 16)
    }
}
