//! Makes the steps of the warps that run the program.
//!
//! It walks the statements, keeps the list of `wgmma` groups in flight, and waits for each as late as it may. A
//! stage that a group reads is released after the wait for that group.

use std::mem;

use super::async_mma::{NotOverlapped, Skew, SkewedMma};
use super::first_warpgroup::Partition;
use super::layouts::Layouts;
use super::mma::{Dot, Dots, Operand, OperandSource};
use super::outline::{Outline, Overlap, skew_under};
use super::pipelines::{Pipeline, of_right_operand};
use super::require;
use super::schedule::Schedule;
use super::steps::{Loop, Step};
use crate::ir::{Block, Op, Statement, StatementId, Value};
use crate::target::MmaKind;

pub struct ConsumerSteps {
    pub steps: Vec<Step>,
    /// The loops whose `wgmma`s end within their own iteration.
    pub not_overlapped: Vec<(StatementId, NotOverlapped)>,
    /// Whether any is a [`Step::InFirstWarpgroup`].
    pub hands_over: bool,
}

pub fn steps(
    schedule: &Schedule,
    outline: &Outline,
    dots: &Dots,
    layouts: &Layouts,
) -> ConsumerSteps {
    let (steps, in_flight, not_overlapped, hands_over) = Default::default();
    let mut planner =
        Planner { schedule, outline, dots, layouts, steps, in_flight, not_overlapped, hands_over };
    let steps = planner.block(&schedule.program.function.body);
    ConsumerSteps { steps, not_overlapped: planner.not_overlapped, hands_over: planner.hands_over }
}

/// One group of `wgmma`s that nothing has waited for.
struct InFlightMma {
    accumulator: Value,
    operands: [Value; 2],
    /// The pipelines whose stages are released once it has ended.
    releases: Vec<usize>,
    /// See [`Step::WaitMma`].
    pinned_by: Option<usize>,
}

struct Planner<'a> {
    schedule: &'a Schedule,
    outline: &'a Outline,
    dots: &'a Dots,
    layouts: &'a Layouts,
    /// Those of the block that is being planned.
    steps: Vec<Step>,
    /// The oldest first.
    in_flight: Vec<InFlightMma>,
    not_overlapped: Vec<(StatementId, NotOverlapped)>,
    hands_over: bool,
}

impl Planner<'_> {
    /// The steps that `plan` makes.
    fn nested(&mut self, plan: impl FnOnce(&mut Self)) -> Vec<Step> {
        let outer = mem::take(&mut self.steps);
        plan(self);
        mem::replace(&mut self.steps, outer)
    }

    /// No MMA that a block issues is in flight at its end.
    fn block(&mut self, block: &Block) -> Vec<Step> {
        self.nested(|planner| {
            let older = planner.in_flight.len();
            match Partition::of(block, planner.schedule, planner.dots, planner.layouts) {
                Some(partition) => planner.partitioned(partition),
                None => block.statements.iter().for_each(|statement| planner.statement(statement)),
            }
            planner.wait_for_oldest(planner.in_flight.len() - older);
        })
    }

    /// All warpgroups take part in the pipelines, so the first one's part has their steps around it.
    fn partitioned(&mut self, Partition { before, in_first, after, handed_over }: Partition<'_>) {
        before.iter().for_each(|statement| self.statement(statement));
        self.wait_for_all();
        let mut steps = self.nested(|planner| {
            in_first.into_iter().for_each(|statement| planner.statement(statement));
            planner.wait_for_all();
        });
        let opens = |step: &mut Step| matches!(step, Step::Acquire { .. } | Step::Read { .. });
        let closes =
            |step: &mut Step| matches!(step, Step::FinishReads { .. } | Step::Release { .. });
        self.steps.extend(steps.extract_if(.., opens));
        let closing: Vec<_> = steps.extract_if(.., closes).collect();
        self.steps.push(Step::InFirstWarpgroup { steps, handed_over });
        self.steps.extend(closing);
        self.hands_over = true;
        after.into_iter().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, statement: &Statement) {
        self.wait_for_operands(statement);
        self.acquire(statement.id);
        match &statement.op {
            Op::Load(_) if self.schedule.pipelined(statement.results[0]).is_some() => {}
            Op::Dot { .. } => self.issue(&self.dots[statement.id]),
            Op::For { body, .. } => {
                let counted_loop = self.counted_loop(statement.id, body);
                self.steps.push(Step::For(counted_loop));
            }
            Op::While { body, .. } => {
                let body = self.block(body);
                self.steps.push(Step::While { statement: statement.id, body });
            }
            Op::If { then, otherwise, .. } => {
                let [then, otherwise] = [then, otherwise].map(|side| self.block(side));
                self.steps.push(Step::If { statement: statement.id, then, otherwise });
            }
            _ => self.steps.push(Step::Run(statement.id)),
        }
        self.release(statement.id);
    }

    fn issue(&mut self, dot: &Dot) {
        let previous = self.steps.iter().rev().find_map(|step| match step {
            Step::Mma { statement, in_place: None } => Some(&self.dots[*statement]),
            _ => None,
        });
        let takes_turns = |dot: &Dot| dot.kind == MmaKind::Wgmma && dot.is_partial_sum;
        let held = of_right_operand(&self.schedule.pipelines, dot.right.value);
        let barrier = Step::SchedulingBarrier { held };
        // The last one's result must be used up first, so that this one can have its registers.
        if previous.is_some_and(takes_turns) && takes_turns(dot) && self.in_flight.is_empty() {
            self.steps.push(barrier.clone());
        }
        self.steps.push(Step::Mma { statement: dot.statement, in_place: self.in_place(dot) });
        if self.dots.wait_in_series() {
            let ends = |it: &Pipeline| self.dots.peek_at(it) && it.last_use == dot.statement;
            let ending = self.schedule.pipelines_where(ends);
            self.steps.extend(ending.into_iter().map(|pipeline| Step::Peek { pipeline }));
            // The loads of scales that follow would otherwise delay its instructions.
            self.steps.extend(previous.is_none().then_some(barrier));
        }
        if dot.kind == MmaKind::Wgmma {
            self.note_in_flight(dot, dot.result, None);
            // The next layout conversion may overwrite a temporary.
            if dot.has_temporary() && self.outline.memory.buffers_of(dot.statement).is_none() {
                self.wait_for_all();
            }
        }
    }

    fn note_in_flight(&mut self, dot: &Dot, accumulator: Value, pinned_by: Option<usize>) {
        let operands = dot.operands().map(|operand| operand.value);
        self.in_flight.push(InFlightMma { accumulator, operands, releases: Vec::new(), pinned_by });
    }

    /// The dead value whose registers a `wgmma` accumulates in.
    fn in_place(&self, dot: &Dot) -> Option<Value> {
        self.schedule
            .reusable
            .get(&dot.result)
            .copied()
            .filter(|&donor| self.can_accumulate_in(dot, donor))
    }

    /// `value` is carried by a loop, or is the result of another `dot`.
    fn can_accumulate_in(&self, dot: &Dot, value: Value) -> bool {
        let made_by = self.dots.iter().find(|other| other.result == value);
        let layout =
            made_by.map_or_else(|| self.layouts.layout(value), |other| other.layout.clone());
        dot.kind == MmaKind::Wgmma && layout == dot.layout
    }

    /// Waits for the MMAs that a statement depends on.
    fn wait_for_operands(&mut self, statement: &Statement) {
        if self.in_flight.is_empty() {
            return;
        }
        let needed = match (&statement.op, self.dots.get(statement.id)) {
            // MMAs that accumulate in the same registers run in order by themselves.
            (_, Some(dot)) if self.in_place(dot) == Some(dot.addend) => {
                vec![dot.left.value, dot.right.value]
            }
            (Op::For { .. } | Op::While { .. } | Op::If { .. }, _)
                if has_loop_or_dot(statement) =>
            {
                return self.wait_for_all();
            }
            _ => statement.uses(),
        };
        let newest = self.in_flight.iter().rposition(|mma| needed.contains(&mma.accumulator));
        self.wait_for_oldest(newest.map_or(0, |newest| newest + 1));
    }

    fn wait_for_all(&mut self) {
        self.wait_for_oldest(self.in_flight.len());
    }

    fn wait_for_oldest(&mut self, count: usize) {
        let ended: Vec<_> = self.in_flight.drain(..count).collect();
        let Some(newest) = ended.last() else { return };
        self.steps
            .push(Step::WaitMma { pending: self.in_flight.len(), pinned_by: newest.pinned_by });
        let releases = ended.into_iter().flat_map(|mma| mma.releases);
        self.steps.extend(releases.map(|pipeline| Step::Release { pipeline }));
    }

    /// Acquires the stages that a statement is the first to read, and reads the tiles that it needs in registers.
    fn acquire(&mut self, statement: StatementId) {
        for pipeline in self.schedule.pipelines_where(|pipeline| pipeline.first_use == statement) {
            let has_wgmma = self.dots.iter().any(|dot| dot.kind == MmaKind::Wgmma);
            let loads = &self.schedule.pipelines[pipeline].loads;
            let fence = has_wgmma && loads.iter().any(|load| load.needs_consumer_fence());
            self.steps.push(Step::Acquire { pipeline, fence });
        }
        for (pipeline, Pipeline { loads, .. }) in self.schedule.pipelines.iter().enumerate() {
            let due = (0..loads.len()).filter(|&load| loads[load].read_at == Some(statement));
            self.steps.extend(due.map(|load| Step::Read { pipeline, load }));
        }
    }

    /// Releases the stages that a statement was the last to read, now or once no MMA reads them.
    fn release(&mut self, statement: StatementId) {
        for pipeline in self.schedule.pipelines_where(|pipeline| pipeline.last_use == statement) {
            let loads = &self.schedule.pipelines[pipeline].loads;
            let reads_stage =
                |mma: &InFlightMma| loads.iter().any(|load| mma.operands.contains(&load.value));
            let is_being_read = self.in_flight.iter().any(reads_stage);
            self.finish_reads(pipeline, is_being_read);
            match self.in_flight.last_mut().filter(|_| is_being_read) {
                Some(newest) => newest.releases.push(pipeline),
                None => self.steps.push(Step::Release { pipeline }),
            }
        }
    }

    /// The wait for a `wgmma` has the lanes meet anyway, so there may be nothing to do if one comes before the release.
    fn finish_reads(&mut self, pipeline: usize, waits_for_wgmma: bool) {
        let loads = &self.schedule.pipelines[pipeline].loads;
        let threads_read_operands = self.dots.iter().any(|dot| {
            dot.kind != MmaKind::Wgmma || dot.left.source == OperandSource::PipelineThroughRegisters
        });
        let fence = loads
            .iter()
            .any(|load| load.has_tma() && (threads_read_operands || load.read_at.is_some()));
        if fence || !waits_for_wgmma || loads.iter().any(|load| load.read_at.is_some()) {
            self.steps.push(Step::FinishReads { fence });
        }
    }

    fn counted_loop(&mut self, statement: StatementId, body: &Block) -> Loop {
        let overlapped =
            match self.schedule.chains.iter().find(|chain| chain.loop_statement == statement) {
                Some(chain) => skew_under(chain, self.dots, self.outline.settings)
                    .and_then(|skew| self.skewed_loop(statement, body, skew)),
                None => self.check_lag(body).map(|()| self.lagging_loop(statement, body)),
            };
        overlapped.unwrap_or_else(|reason| {
            if body.statements.iter().any(|inner| self.dots.is_wgmma(inner.id)) {
                self.not_overlapped.push((statement, reason));
            }
            Loop::plain(statement, &body.yields, self.block(body))
        })
    }

    /// A loop may lag if its `dot`s only add to what it carries, and read only pipelines.
    fn check_lag(&self, body: &Block) -> Result<(), NotOverlapped> {
        let dots: Vec<_> =
            body.statements.iter().filter_map(|statement| self.dots.get(statement.id)).collect();
        let is_only_in_stage = |operand: Operand| {
            operand.source == OperandSource::Pipeline
                && self.schedule.pipelined(operand.value).is_some_and(|load| load.read_at.is_none())
        };
        let computed = if dots.len() > 2 {
            NotOverlapped::NoChain
        } else {
            NotOverlapped::OperandNotPipelined
        };
        require(
            !dots.is_empty() && dots.iter().all(|dot| dot.kind == MmaKind::Wgmma),
            NotOverlapped::NotWgmma,
        )?;
        require(dots.iter().flat_map(|dot| dot.operands()).all(is_only_in_stage), computed)?;
        for dot in dots {
            let mut carried = body.parameters.iter().zip(&body.yields);
            require(
                carried.any(|pair| pair == (&dot.addend, &dot.result)),
                NotOverlapped::NotCarried,
            )?;
            let is_in_place = self.schedule.reusable.get(&dot.result) == Some(&dot.addend);
            require(
                is_in_place && self.schedule.uses[dot.result.0] == 1,
                NotOverlapped::AccumulatorRead,
            )?;
            require(
                dot.layout == self.layouts.layout(dot.result),
                NotOverlapped::AccumulatorLayout,
            )?;
        }
        require(
            body.statements.iter().all(|statement| statement.op.blocks().is_empty()),
            NotOverlapped::InnerBlock,
        )?;
        require(self.outline.settings.stages > 1, NotOverlapped::OneStage)
    }

    /// Each iteration issues its MMAs, and then waits for those of the iteration before.
    fn lagging_loop(&mut self, statement: StatementId, body: &Block) -> Loop {
        let dots = body.statements.iter().filter(|inner| self.dots.get(inner.id).is_some());
        let held: Vec<_> = dots
            .flat_map(|dot| self.schedule.pipelines_where(|pipeline| pipeline.last_use == dot.id))
            .collect();
        let steps = self.nested(|planner| {
            body.statements.iter().for_each(|statement| planner.statement(statement));
            planner.steps.push(Step::WaitMma { pending: planner.in_flight.len(), pinned_by: None });
            let pipelines = planner.in_flight.drain(..).flat_map(|mma| mma.releases).collect();
            planner.steps.push(Step::ReleasePrevious { pipelines });
        });
        let drain = vec![Step::WaitMma { pending: 0, pinned_by: None }, Step::ReleaseHeld];
        Loop { held: Some(held), drain, ..Loop::plain(statement, &body.yields, steps) }
    }

    /// The first iteration leaves its trailing `dot`s out. Each later one issues those of the iteration before, right
    /// after its own leading ones. The last iteration's follow the loop.
    fn skewed_loop(
        &mut self,
        statement: StatementId,
        body: &Block,
        skew: &Skew,
    ) -> Result<Loop, NotOverlapped> {
        let mut yields = body.yields.clone();
        let mut held = Vec::new();
        for late in &skew.trailing {
            let dot = &self.dots[late.statement];
            let accumulator = body.parameters[late.carried];
            require(self.can_accumulate_in(dot, accumulator), NotOverlapped::AccumulatorLayout)?;
            require(
                dot.left.source == OperandSource::Registers,
                NotOverlapped::OperandNotPipelined,
            )?;
            // What the loop carries still lacks the skewed `dot`.
            yields[late.carried] = dot.addend;
            held.extend(
                (late.holds_stage && !held.contains(&late.pipeline)).then_some(late.pipeline),
            );
        }
        let [first_iteration, steps] = [false, true].map(|has_previous| {
            self.nested(|planner| planner.skewed_iteration(body, skew, &held, has_previous))
        });
        let drain = self.nested(|planner| {
            skew.trailing.iter().for_each(|late| planner.issue_skewed(late, body, None));
            planner.wait_for_all();
            planner.steps.extend((!held.is_empty()).then_some(Step::ReleaseHeld));
        });
        Ok(Loop {
            held: Some(held).filter(|held| !held.is_empty()),
            first_iteration: Some(first_iteration),
            drain,
            ..Loop::plain(statement, &yields, steps)
        })
    }

    fn skewed_iteration(&mut self, body: &Block, skew: &Skew, held: &[usize], has_previous: bool) {
        for statement in &body.statements {
            match skew.trailing.iter().find(|late| late.statement == statement.id) {
                Some(late) if late.holds_stage => self.acquire(statement.id),
                Some(_) => {}
                None if has_previous && skew.leading.last() == Some(&statement.id) => {
                    self.issue_with_trailing(statement, skew, body)
                }
                None => self.statement(statement),
            }
        }
        held.iter().for_each(|&pipeline| self.finish_reads(pipeline, has_previous));
        self.wait_for_all();
        if !held.is_empty() {
            self.steps.push(Step::ReleasePrevious { pipelines: held.to_vec() });
        }
        self.steps.extend(skew.trailing.iter().map(|late| Step::KeepLeftOperand(late.statement)));
    }

    /// Issues this iteration's last leading `dot`, and the trailing ones of the iteration before.
    fn issue_with_trailing(&mut self, leading: &Statement, skew: &Skew, body: &Block) {
        let ping_pongs = self.outline.overlap == Overlap::PingPong;
        self.wait_for_operands(leading);
        self.acquire(leading.id);
        self.steps.push(Step::PrepareOperands(leading.id));
        self.steps.extend(ping_pongs.then_some(Step::PingPongWait));
        self.issue(&self.dots[leading.id]);
        self.release(leading.id);
        skew.trailing.iter().for_each(|late| self.issue_skewed(late, body, Some(late.pipeline)));
        self.steps.extend(ping_pongs.then_some(Step::PingPongArrive));
    }

    fn issue_skewed(&mut self, late: &SkewedMma, body: &Block, pinned_by: Option<usize>) {
        let SkewedMma { statement, carried, pipeline, holds_stage } = *late;
        let accumulator = body.parameters[carried];
        if !holds_stage {
            self.acquire(statement);
        }
        let held = holds_stage.then_some(pipeline);
        self.steps.push(Step::SkewedMma { statement, accumulator, held });
        self.note_in_flight(&self.dots[statement], accumulator, pinned_by);
        if !holds_stage {
            self.release(statement);
        }
    }
}

/// Without either, what is in flight before a branch is still in flight on every path after it.
fn has_loop_or_dot(statement: &Statement) -> bool {
    let mut found = false;
    statement.walk(&mut |inner| {
        found |= matches!(inner.op, Op::For { .. } | Op::While { .. } | Op::Dot { .. })
    });
    found
}
