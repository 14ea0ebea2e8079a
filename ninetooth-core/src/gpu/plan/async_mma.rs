//! How far a `wgmma` may run beside other work.
//!
//! A `wgmma` runs until something needs its accumulator. Loops can stretch that in two ways:
//!
//! - A loop that only accumulates *lags*: it issues an iteration's MMAs, and then waits for those of the
//!   iteration before. This is a GEMM's main loop.
//! - Where one `dot` feeds another, the tensor cores would idle during the element-wise work between the two.
//!   If the second only adds to what the loop carries, it is *skewed*: issued one iteration late, right after
//!   that iteration's first `dot`, so that it runs beside the element-wise work. This is FlashAttention-3's
//!   intra-warpgroup pipelining.

use std::fmt;

use rustc_hash::FxHashMap;

use super::pipelines::Pipeline;
use super::require;
use crate::ir::{Block, Function, Op, Statement, StatementId, Value};

/// A loop with two `dot`s, of which the first feeds the second.
pub struct Chain {
    pub loop_statement: StatementId,
    /// Whether the program allows a skew. The config has to allow it too.
    pub skew: Result<SkewedMma, NotOverlapped>,
}

#[derive(Clone, Copy)]
pub struct SkewedMma {
    pub first: StatementId,
    /// The `dot` that runs one iteration late.
    pub second: StatementId,
    /// Where its accumulator is among the values that the loop carries.
    pub carried: usize,
    /// The pipeline of its right operand.
    pub pipeline: usize,
}

/// Why the MMAs of a loop do not overlap the next iteration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotOverlapped {
    /// The config does not ask for it.
    Setting,
    OneStage,
    NotWgmma,
    OperandNotPipelined,
    SharedStage,
    NotCarried,
    AccumulatorRead,
    AccumulatorLayout,
    InnerBlock,
    Stores,
    TooManyDots,
}

/// For the results of some `dot`s, a value that is dead afterwards, and whose registers they may take.
pub fn reusable_registers(function: &Function, uses: &[usize]) -> FxHashMap<Value, Value> {
    let statements = function.statements();
    let blocks =
        statements.iter().flat_map(|statement| statement.op.blocks()).chain([&function.body]);
    let mut reusable = FxHashMap::default();
    for block in blocks {
        // No other value shares the registers of a carried value or of an accumulator.
        let mut exclusive = block.parameters.clone();
        for statement in &block.statements {
            let Op::Dot { operands: [.., addend], .. } = statement.op else { continue };
            let result = statement.results[0];
            let donor = match exclusive.contains(&addend) {
                true => Some(addend),
                false => rescaled_accumulator(block, addend, result, uses),
            };
            reusable.extend(donor.filter(|_| uses[addend.0] == 1).map(|donor| (result, donor)));
            exclusive.push(result);
        }
    }
    reusable
}

/// The carried value that is scaled to give `addend`, and that `result` replaces. It keeps its registers too,
/// since ptxas would otherwise move it twice in each iteration.
fn rescaled_accumulator(
    block: &Block,
    addend: Value,
    result: Value,
    uses: &[usize],
) -> Option<Value> {
    let place = block.yields.iter().position(|&yielded| yielded == result)?;
    let carried = *block.parameters.get(place)?;
    let scales = |statement: &Statement| {
        statement.results == [addend]
            && matches!(&statement.op, Op::Map(_, operands) if operands.contains(&carried))
    };
    (uses[carried.0] == 1 && uses[result.0] == 1 && block.statements.iter().any(scales))
        .then_some(carried)
}

pub fn chains(function: &Function, pipelines: &[Pipeline], uses: &[usize]) -> Vec<Chain> {
    let chain = |statement: &Statement| {
        let Op::For { body, .. } = &statement.op else { return None };
        Some(Chain {
            loop_statement: statement.id,
            skew: skew(body, body.chain()?, pipelines, uses),
        })
    };
    function.statements().into_iter().filter_map(chain).collect()
}

fn skew(
    body: &Block,
    [first, second]: [&Statement; 2],
    pipelines: &[Pipeline],
    uses: &[usize],
) -> Result<SkewedMma, NotOverlapped> {
    let pipeline_of_right = |dot: &Statement| {
        let right = dot.op.operands()[1];
        let found = pipelines
            .iter()
            .position(|pipeline| pipeline.loads.iter().any(|load| load.value == right));
        found.ok_or(NotOverlapped::OperandNotPipelined)
    };
    let result = second.results[0];
    let carried = body
        .yields
        .iter()
        .position(|&yielded| yielded == result)
        .ok_or(NotOverlapped::NotCarried)?;
    pipeline_of_right(first)?;
    let pipeline = pipeline_of_right(second)?;

    // Its stage is acquired and released one iteration late, so nothing else may use that.
    let Pipeline { loads, first_use, last_use, .. } = &pipelines[pipeline];
    let is_alone = matches!(&loads[..], [load] if load.read_at.is_none());
    require(
        is_alone && *first_use == second.id && *last_use == second.id,
        NotOverlapped::SharedStage,
    )?;

    // Up to the first `dot`, the carried accumulator still lacks the previous iteration's part.
    let mut up_to_first =
        body.statements.iter().rev().skip_while(|statement| statement.id != first.id);
    let is_read_early =
        up_to_first.any(|statement| statement.uses().contains(&body.parameters[carried]));
    require(uses[result.0] == 1 && !is_read_early, NotOverlapped::AccumulatorRead)?;

    require(!body.writes(), NotOverlapped::Stores)?;
    Ok(SkewedMma { first: first.id, second: second.id, carried, pipeline })
}

impl fmt::Display for NotOverlapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            NotOverlapped::Setting => "the config has overlap = 1",
            NotOverlapped::OneStage => "the config has stages = 1",
            NotOverlapped::NotWgmma => "a `dot` of the loop does not use wgmma",
            NotOverlapped::OperandNotPipelined => {
                "an operand is computed, or is used by more than `dot`s: pass loaded tiles to `dot` as they are"
            }
            NotOverlapped::SharedStage => "the second `dot`'s right operand is needed together with another tile",
            NotOverlapped::NotCarried => {
                "a `dot` does not simply add to a tile that the loop carries, as in `sum += dot(a, b)`"
            }
            NotOverlapped::AccumulatorRead => "the loop reads the accumulator while its `dot` would be running",
            NotOverlapped::AccumulatorLayout => "the accumulator is shared with a `dot` of another layout",
            NotOverlapped::InnerBlock => "the loop holds a branch, a reduction or another loop",
            NotOverlapped::Stores => "the loop stores",
            NotOverlapped::TooManyDots => {
                "its `dot`s depend on each other, and only a chain of exactly two can be overlapped"
            }
        })
    }
}
