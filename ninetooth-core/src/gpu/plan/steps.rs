//! What each role does, in order: the program's statements, with all synchronisation made explicit.
//!
//! The emitter follows these steps and adds none of its own, apart from barriers around layout conversions and
//! between conflicting accesses. The consumers of a GEMM on `wgmma` have:
//!
//! ```text
//! for
//!   acquire pipeline 0
//!   mma
//!   wait for all but 1 MMA group
//!   release the previous stage of pipeline 0
//! after the loop
//!   wait for all MMA groups
//!   release the last stage of pipeline 0
//! store
//! ```

use super::pipelines::Pipeline;
use crate::ir::{StatementId, Value};

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// A statement that is no `dot`, loop or branch, and no pipelined load.
    Run(StatementId),
    For(Loop),
    While {
        statement: StatementId,
        body: Vec<Step>,
    },
    If {
        statement: StatementId,
        then: Vec<Step>,
        otherwise: Vec<Step>,
    },
    /// The first warpgroup runs the steps, which touch no mbarrier, and then gives some of its values to the others.
    InFirstWarpgroup {
        steps: Vec<Step>,
        handed_over: Vec<Value>,
    },

    /// Producers wait until the next stage of a pipeline is empty.
    AcquireEmpty {
        pipeline: usize,
    },
    /// They start some neighbouring loads of it, which TMA always makes.
    FillByTma {
        pipeline: usize,
        loads: Vec<usize>,
    },
    /// They start any other of its loads.
    Fill {
        pipeline: usize,
        load: usize,
    },
    /// They arrive at its "full" mbarrier, whose phase ends once the loads have landed.
    Commit {
        pipeline: usize,
    },

    /// Consumers wait until the next stage is full. With `fence`, `wgmma` will read what threads wrote there.
    Acquire {
        pipeline: usize,
        fence: bool,
    },
    /// They test whether the next stage is full already, which spares its `Acquire` the latency of a wait.
    Peek {
        pipeline: usize,
    },
    /// They copy one of its tiles to registers.
    Read {
        pipeline: usize,
        load: usize,
    },
    /// The lanes of a warp meet once they have read a stage, so that one can arrive for all. An arrival does not wait
    /// for loads, so with `fence` they keep the next TMA load from overtaking those.
    FinishReads {
        fence: bool,
    },
    /// They arrive at the "empty" mbarrier of the stage that they acquired last.
    Release {
        pipeline: usize,
    },
    /// In a loop that holds stages: they release the stages of the iteration before, if there was one, and hold this one's.
    ReleasePrevious {
        pipelines: Vec<usize>,
    },
    /// After such a loop: they release the stages that they hold.
    ReleaseHeld,

    /// Computes a `dot`, or for `wgmma` issues it as one group. That may accumulate in the registers of a dead value.
    Mma {
        statement: StatementId,
        in_place: Option<Value>,
    },
    /// Waits until at most `pending` groups of `wgmma` are unfinished. With `pinned_by`, other work is meant to run
    /// before the wait, and a stage of that pipeline is still held.
    WaitMma {
        pending: usize,
        pinned_by: Option<usize>,
    },
    /// Keeps ptxas from moving work across this place. That is cheaper if the stage of some pipeline is `held`.
    SchedulingBarrier {
        held: Option<usize>,
    },
    /// Converts what a `dot` takes from registers. That may need a barrier, so it comes before a ping-pong wait.
    PrepareOperands(StatementId),
    /// Keeps the left operand of a skewed `dot` for the next iteration.
    KeepLeftOperand(StatementId),
    /// Issues a skewed `dot`, with the left operand that was kept, on the registers of a carried value. With `held`, its
    /// right operand is in the stage of that pipeline which the iteration before has left held.
    SkewedMma {
        statement: StatementId,
        accumulator: Value,
        held: Option<usize>,
    },
    /// Waits until the warpgroup before has issued its MMAs.
    PingPongWait,
    /// Lets the next warpgroup issue its MMAs.
    PingPongArrive,
}

impl Step {
    /// The statement that it runs, or is a part of. Most steps that only synchronise have none.
    pub fn statement(&self, pipelines: &[Pipeline]) -> Option<StatementId> {
        match *self {
            Step::Run(statement)
            | Step::For(Loop { statement, .. })
            | Step::While { statement, .. }
            | Step::If { statement, .. }
            | Step::Mma { statement, .. }
            | Step::PrepareOperands(statement)
            | Step::KeepLeftOperand(statement)
            | Step::SkewedMma { statement, .. } => Some(statement),
            Step::Fill { pipeline, load } | Step::Read { pipeline, load } => {
                Some(pipelines[pipeline].loads[load].statement)
            }
            Step::FillByTma { pipeline, ref loads } => {
                Some(pipelines[pipeline].loads[loads[0]].statement)
            }
            // Time that is spent waiting for a stage belongs to its load.
            Step::AcquireEmpty { pipeline } | Step::Acquire { pipeline, .. } => {
                Some(pipelines[pipeline].loads[0].statement)
            }
            _ => None,
        }
    }
}

/// A counted loop, after software pipelining.
#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    pub statement: StatementId,
    /// What an iteration hands to the next.
    pub yields: Vec<Value>,
    /// If the loop lags or is skewed, the pipelines whose stages it holds into the next iteration.
    pub held: Option<Vec<usize>>,
    /// The first iteration, if it differs from the others.
    pub first_iteration: Option<Vec<Step>>,
    pub body: Vec<Step>,
    /// What follows the last iteration, if there was one.
    pub drain: Vec<Step>,
}

impl Loop {
    pub(super) fn plain(statement: StatementId, yields: &[Value], body: Vec<Step>) -> Loop {
        Loop {
            statement,
            yields: yields.to_vec(),
            held: None,
            first_iteration: None,
            body,
            drain: Vec::new(),
        }
    }
}
