//! Follows a role's steps, and hands each to the part of the emitter that knows it.
//!
//! The conditions of loops and branches are scalars, so all threads of a role go the same way, and may meet at
//! barriers inside.

use std::mem;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::mma::{self, OperandBufferState, wgmma};
use super::partial_tma;
use super::persistent::FIRST_WARPGROUP_BARRIER;
use super::sync::{HeldStages, PingPong, PipelineState, Side};
use super::tile::{Carried, Fragment, Hazards, SharedTile, TileEmitter};
use super::tma::{self, Destination, FillHistory, TmaLoad};
use super::{epilogue, fill, prefetch, ptxas};
use crate::gpu::plan::{Dot, KernelPlan, Loop, PipelinedLoad, Step};
use crate::gpu::thread::*;
use crate::ir::{Block, Op, Statement, StatementId, Value};
use crate::symbolic::Var;
use crate::target::{WARP, WARPGROUP};

pub struct Walker<'a, 't> {
    pub tile: &'t mut TileEmitter<'a>,
    plan: &'a KernelPlan,
    statements: FxHashMap<StatementId, &'a Statement>,
    pipelines: Vec<PipelineState<'a>>,
    /// For each load of each pipeline.
    histories: Vec<Vec<FillHistory>>,
    ping_pong: Option<PingPong>,
    /// The tiles of the stages that consumers have acquired.
    acquired: FxHashMap<Value, SharedTile>,
    /// Of the innermost open loop, if it holds any. It has no other loop inside.
    held: Option<HeldStages>,
    /// The left operand of each skewed `dot`, from the iteration before.
    kept: FxHashMap<StatementId, Vec<Register>>,
    operand_buffers: FxHashMap<StatementId, OperandBufferState>,
}

impl<'a, 't> Walker<'a, 't> {
    /// Emits the state that the role keeps from one program to the next.
    pub fn new(
        tile: &'t mut TileEmitter<'a>,
        plan: &'a KernelPlan,
        side: Side,
        ping_pong: Option<PingPong>,
    ) -> Self {
        let emitter = &mut tile.emitter;
        let states = plan.schedule.pipelines.iter().enumerate().map(|(index, pipeline)| {
            let state = PipelineState::new(emitter, plan, index, side);
            (state, pipeline.loads.iter().map(|_| FillHistory::new(emitter)).collect())
        });
        let (pipelines, histories) = states.unzip();
        let buffers = plan.outline.memory.operands.iter();
        let operand_buffers = buffers
            .map(|&buffers| (buffers.dot, OperandBufferState::new(emitter, buffers)))
            .collect();
        let statements = tile.program.function.statements_by_id();
        let (acquired, held, kept) = Default::default();
        Walker {
            tile,
            plan,
            statements,
            pipelines,
            histories,
            ping_pong,
            acquired,
            held,
            kept,
            operand_buffers,
        }
    }

    pub fn steps(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.step(step));
    }

    fn step(&mut self, step: &Step) {
        let plan = self.plan;
        let tile = &mut *self.tile;
        if let Some(statement) = step.statement(&plan.schedule.pipelines) {
            tile.emitter.site = self.statements[&statement].site;
        }
        match *step {
            Step::Run(statement) => self.run(self.statements[&statement]),
            Step::For(ref counted_loop) => self.counted_loop(counted_loop),
            Step::While { statement, ref body } => {
                self.while_loop(self.statements[&statement], body)
            }
            Step::If { statement, ref then, ref otherwise } => {
                self.branch(self.statements[&statement], [then, otherwise])
            }
            Step::InFirstWarpgroup { ref steps, ref handed_over } => {
                self.in_first_warpgroup(steps, handed_over)
            }

            Step::AcquireEmpty { pipeline } => self.pipelines[pipeline].acquire(tile),
            Step::FillByTma { pipeline, ref loads } => self.fill_by_tma(pipeline, loads),
            Step::Fill { pipeline, load } => self.fill(pipeline, load),
            Step::Commit { pipeline } => {
                self.pipelines[pipeline].commit(tile, |tile| tma::is_issuer(tile, &plan.outline))
            }

            Step::Acquire { pipeline, fence } => self.acquire(pipeline, fence),
            Step::Read { pipeline, load } => {
                let value = plan.schedule.pipelines[pipeline].loads[load].value;
                let layout = tile.layouts.layout(value);
                let registers = tile.read_shared(&self.acquired[&value], &layout.spread);
                tile.define(value, Fragment { layout, registers });
            }
            Step::FinishReads { fence } => {
                tile.emitter.transfer(
                    Operand::Immediate(fence.into()),
                    Transfer::FenceProxyAsync,
                    &[],
                );
                tile.emitter.mark(Opcode::WarpBarrier);
            }
            Step::Release { pipeline } => self.pipelines[pipeline].release(tile),
            Step::ReleasePrevious { ref pipelines } => {
                self.held.iter().for_each(|held| held.advance(tile, &self.pipelines, pipelines));
            }
            Step::ReleaseHeld => {
                self.held.iter().for_each(|held| held.release(tile, &self.pipelines))
            }

            Step::Mma { statement, in_place } => {
                let buffers = self.operand_buffers.get(&statement);
                mma::dot(tile, &plan.dots[statement], &self.acquired, buffers, in_place)
            }
            Step::WaitMma { pending, pinned_by } => {
                pinned_by
                    .into_iter()
                    .for_each(|pipeline| self.pipelines[pipeline].wait_again(tile));
                tile.emitter.mark(Opcode::Matrix(Matrix::WgmmaWait(pending)));
            }
            Step::SchedulingBarrier { held: None } => ptxas::scheduling_barrier(tile),
            Step::SchedulingBarrier { held: Some(pipeline) } => {
                self.pipelines[pipeline].wait_again(tile)
            }
            Step::Peek { pipeline } => self.pipelines[pipeline].peek(&mut tile.emitter),
            Step::PrepareOperands(statement) => {
                drop(mma::prepare_operands(tile, &plan.dots[statement]))
            }
            Step::KeepLeftOperand(statement) => {
                let words = wgmma::left_words(tile, &plan.dots[statement], None);
                let kept = self.kept.entry(statement).or_default();
                kept.resize_with(words.len(), || tile.emitter.register(Class::B32));
                kept.iter()
                    .zip(words)
                    .for_each(|(&register, word)| tile.emitter.assign(register, word));
            }
            Step::SkewedMma { statement, accumulator, held } => {
                self.skewed_mma(&plan.dots[statement], accumulator, held)
            }
            Step::PingPongWait => self.ping_pong.iter().for_each(|ping_pong| ping_pong.wait(tile)),
            Step::PingPongArrive => {
                self.ping_pong.iter().for_each(|ping_pong| ping_pong.arrive(tile))
            }
        }
    }

    fn run(&mut self, statement: &'a Statement) {
        let buffered =
            self.plan.epilogues().find(|(epilogue, _)| epilogue.statement == statement.id);
        match buffered.zip(statement.op.access()) {
            Some(((plan, buffers), access)) => {
                epilogue::store(self.tile, statement, access, plan, buffers)
            }
            None => self.tile.run(statement),
        }
    }

    fn skewed_mma(&mut self, dot: &Dot, accumulator: Value, held: Option<usize>) {
        let kept = self.kept[&dot.statement].iter().copied().map(Operand::from);
        let left = wgmma::Left::Words(kept.collect());
        let mut right = self.acquired[&dot.right.value].clone();
        if let Some((pipeline, stages)) = held.zip(self.held.as_ref()) {
            let planned = &self.plan.schedule.pipelines[pipeline];
            let load = planned.loads.iter().find(|load| load.value == dot.right.value);
            let tiles = stages.tiles(&mut self.tile.emitter, pipeline);
            let (tiles, load) = tiles.zip(load).expect("the loop holds the operand's stage");
            let base = self.tile.emitter.offset(tiles, planned.offset(load));
            right = self.in_stage(load, base);
        }
        let accumulator = self.tile.registers_of(accumulator);
        wgmma::issue(self.tile, dot, &left, &right, &accumulator, false);
    }

    fn in_stage(&self, load: &PipelinedLoad, base: Operand) -> SharedTile {
        SharedTile::new(Rc::new(load.layout.clone()), self.tile.dtype(load.value), base)
    }

    fn fill_by_tma(&mut self, pipeline: usize, indices: &[usize]) {
        let KernelPlan { schedule, outline, .. } = self.plan;
        let (planned, state) = (&schedule.pipelines[pipeline], &mut self.pipelines[pipeline]);
        let with_destination = |&index: &usize| {
            let load = &planned.loads[index];
            let to = Destination {
                address: self.tile.emitter.offset(state.tiles(), planned.offset(load)),
                mbarrier: state.full(),
                stages: outline.memory.pipelines[pipeline].count,
                history: self.histories[pipeline][index],
            };
            (TmaLoad::new(load, outline).expect("TMA makes the load"), to)
        };
        let loads: Vec<_> = indices.iter().map(with_destination).collect();
        let bytes = match outline.loads_share_a_branch {
            true => tma::issue_together(self.tile, &loads),
            false => tma::issue_apart(self.tile, &loads),
        };
        state.expect(&mut self.tile.emitter, bytes, 1);
    }

    fn fill(&mut self, pipeline: usize, index: usize) {
        let planned = &self.plan.schedule.pipelines[pipeline];
        let load = &planned.loads[index];
        let state = &self.pipelines[pipeline];
        let address = self.tile.emitter.offset(state.tiles(), planned.offset(load));
        let statement = self.statements[&load.statement];
        let access = statement.op.access().expect("it is a load");
        let mbarrier = state.full();
        let to = self.in_stage(load, address);
        let by_threads = |tile: &mut TileEmitter<'a>| fill::copy(tile, statement, access, &to);
        let Some(partial) = &load.partial_tma else { return by_threads(self.tile) };
        let rows =
            partial_tma::load(self.tile, partial, &self.plan.outline, (&to, mbarrier), by_threads);
        self.pipelines[pipeline].expect(&mut self.tile.emitter, rows, load.layout.row_bytes);
    }

    fn acquire(&mut self, pipeline: usize, fence: bool) {
        self.pipelines[pipeline].acquire(self.tile);
        self.tile.emitter.transfer(
            Operand::Immediate(fence.into()),
            Transfer::FenceProxyAsync,
            &[],
        );
        let planned = &self.plan.schedule.pipelines[pipeline];
        for load in &planned.loads {
            let (state, offset) = (&self.pipelines[pipeline], planned.offset(load));
            let emitter = &mut self.tile.emitter;
            let base = emitter.offset(state.tiles(), offset);
            let base_in_descriptor =
                state.tiles_in_descriptor().map(|tiles| emitter.offset(tiles, offset / 16));
            let acquired = SharedTile { base_in_descriptor, ..self.in_stage(load, base) };
            self.acquired.insert(load.value, acquired);
        }
    }

    fn counted_loop(&mut self, plan: &Loop) {
        let statement = self.statements[&plan.statement];
        let Op::For { counter, start, end, initial, body } = &statement.op else {
            unreachable!("it is a loop")
        };
        let tile = &mut *self.tile;
        let carried = tile.carry(&statement.results, &body.parameters);
        tile.assign_carried(&carried, initial);
        let ty = tile.index_type([start, end]);
        let [first, limit] = [start, end].map(|bound| tile.uniform(bound, ty));
        let index = tile.emitter.variable(ty.class(), first);
        tile.bind_index(Var::Counter(*counter), index.into(), ty);
        let [again, done] = [(); 2].map(|()| tile.emitter.label());
        if !start.is_below(end) {
            let is_empty = tile.emitter.compare(Comparison::LessEqual, ty, limit, first);
            tile.emitter.branch_if(is_empty, done);
        }
        let held =
            plan.held.as_ref().map(|pipelines| HeldStages::new(&mut tile.emitter, pipelines));
        let held_outside = mem::replace(&mut self.held, held);
        let peeled = plan.first_iteration.as_ref().map(|steps| (steps, tile.emitter.label()));

        let latch = Latch { statement, carried: &carried, yields: &plan.yields, index, limit };
        if let Some((steps, drain)) = peeled {
            self.iteration(body, steps, &latch, |emitter, more| emitter.branch_unless(more, drain));
        }
        self.tile.emitter.mark(Opcode::Label(again));
        self.iteration(body, &plan.body, &latch, |emitter, more| emitter.branch_if(more, again));
        if self.tile.group.hoists_indices {
            self.tile.emitter.hoist_out_of(again);
        }
        if let Some((_, drain)) = peeled {
            self.tile.emitter.mark(Opcode::Label(drain));
        }
        self.tile.enter_region();
        self.steps(&plan.drain);
        self.tile.leave_region();
        self.held = held_outside;
        self.tile.emitter.mark(Opcode::Label(done));
    }

    /// `jump` gets whether there are more iterations.
    fn iteration(
        &mut self,
        body: &'a Block,
        steps: &[Step],
        latch: &Latch<'_>,
        jump: impl FnOnce(&mut Emitter, Operand),
    ) {
        let at_entry = self.tile.enter_loop(body);
        prefetch::in_loop(self.tile, &self.plan.prefetches, latch.statement);
        self.steps(steps);
        self.tile.assign_carried(latch.carried, latch.yields);
        let ty = Type::Signed(latch.index.class.bits());
        let emitter = &mut self.tile.emitter;
        let next = emitter.compute(Opcode::Add, ty, &[latch.index.into(), Operand::Immediate(1)]);
        let more = emitter.compare(Comparison::Less, ty, next, latch.limit);
        emitter.assign(latch.index, next);
        jump(emitter, more);
        self.tile.leave_loop(at_entry);
    }

    fn while_loop(&mut self, statement: &'a Statement, steps: &[Step]) {
        let Op::While { initial, body } = &statement.op else { unreachable!("it is a loop") };
        let carried = self.tile.carry(&statement.results, &body.parameters);
        self.tile.assign_carried(&carried, initial);
        let [again, done] = [(); 2].map(|()| self.tile.emitter.label());
        self.tile.emitter.mark(Opcode::Label(again));
        let at_entry = self.tile.enter_loop(body);
        let condition = self.tile.scalar(body.parameters[0]);
        self.tile.emitter.branch_unless(condition, done);
        self.steps(steps);
        self.tile.assign_carried(&carried, &body.yields);
        self.tile.emitter.branch_if(TRUE, again);
        self.tile.leave_loop(at_entry);
        self.tile.emitter.mark(Opcode::Label(done));
    }

    fn branch(&mut self, statement: &'a Statement, steps: [&[Step]; 2]) {
        let Op::If { condition, then, otherwise } = &statement.op else {
            unreachable!("it is a branch")
        };
        let carried = self.tile.carry_out_of_branch(&statement.results);
        let condition = self.tile.scalar(*condition);
        let [other_side, done] = [(); 2].map(|()| self.tile.emitter.label());
        self.tile.emitter.branch_unless(condition, other_side);
        let after_then = self.side(then, steps[0], &carried);
        self.tile.emitter.branch_if(TRUE, done);
        self.tile.emitter.mark(Opcode::Label(other_side));
        self.tile.hazards = self.side(otherwise, steps[1], &carried);
        self.tile.hazards.merge(after_then);
        self.tile.emitter.mark(Opcode::Label(done));
        self.tile.unpack_carried(&carried);
    }

    fn in_first_warpgroup(&mut self, steps: &[Step], handed_over: &[Value]) {
        let tile = &mut *self.tile;
        // The first warpgroup's own barriers would not keep it from overwriting what another still reads.
        tile.free_temporaries();
        let [barrier, threads] =
            [FIRST_WARPGROUP_BARRIER, (WARP * WARPGROUP) as u64].map(Operand::Immediate);
        let start = ptxas::warp_start(tile);
        let is_first = tile.emitter.compare(Comparison::Less, Type::Unsigned(32), start, threads);
        let done = tile.emitter.label();
        tile.emitter.branch_unless(is_first, done);
        let of_all = mem::replace(&mut tile.group.barrier, vec![barrier, threads]);
        tile.enter_region();
        self.steps(steps);
        let tile = &mut *self.tile;
        let written = tile.hand_over(handed_over);
        tile.leave_region();
        tile.group.barrier = of_all;
        tile.emitter.mark(Opcode::Label(done));
        tile.barrier();
        tile.take_over(written);
    }

    /// Gives the hazards at its end, and leaves those that there were before it.
    fn side(&mut self, block: &Block, steps: &[Step], carried: &Carried) -> Hazards<'a> {
        let before = self.tile.hazards.clone();
        self.tile.enter_region();
        self.steps(steps);
        self.tile.assign_carried(carried, &block.yields);
        self.tile.leave_region();
        mem::replace(&mut self.tile.hazards, before)
    }
}

/// What ends an iteration of a counted loop.
struct Latch<'a> {
    statement: &'a Statement,
    carried: &'a Carried,
    yields: &'a [Value],
    index: Register,
    limit: Operand,
}
