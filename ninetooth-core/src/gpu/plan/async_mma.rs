//! How far a `wgmma` may run beside other work.
//!
//! A `wgmma` runs until something needs its accumulator. Loops can stretch that in two ways:
//!
//! - A loop that only accumulates *lags*: it issues an iteration's MMAs, and then waits for those of the
//!   iteration before. This is a GEMM's main loop.
//! - Where some `dot`s feed others, the tensor cores would idle during the element-wise work between the two groups.
//!   If the trailing ones only add to what the loop carries, they are *skewed*: issued one iteration late, right after
//!   that iteration's leading ones, so that they run beside the element-wise work. For two `dot`s, this is
//!   FlashAttention-3's intra-warpgroup pipelining.

use std::fmt;

use rustc_hash::FxHashMap;

use super::pipelines::Pipeline;
use super::require;
use crate::ir::{Block, Function, Op, Statement, StatementId, Value};

/// A loop whose leading `dot`s feed its trailing ones.
pub struct Chain {
    pub loop_statement: StatementId,
    /// Whether the program allows a skew. The config has to allow it too.
    pub skew: Result<Skew, NotOverlapped>,
}

pub struct Skew {
    pub leading: Vec<StatementId>,
    pub trailing: Vec<SkewedMma>,
}

/// A `dot` that runs one iteration late.
#[derive(Clone, Copy)]
pub struct SkewedMma {
    pub statement: StatementId,
    /// Where its accumulator is among the values that the loop carries.
    pub carried: usize,
    /// The pipeline of its right operand.
    pub pipeline: usize,
    /// Whether the leading `dot`s use that too, so that each stage is held into the next iteration. Otherwise it is acquired there.
    pub holds_stage: bool,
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
    NoChain,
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
    [leading, trailing]: [Vec<&Statement>; 2],
    pipelines: &[Pipeline],
    uses: &[usize],
) -> Result<Skew, NotOverlapped> {
    let pipeline_of_right = |dot: &Statement| {
        let right = dot.op.operands()[1];
        let found = pipelines
            .iter()
            .position(|pipeline| pipeline.loads.iter().any(|load| load.value == right));
        found.ok_or(NotOverlapped::OperandNotPipelined)
    };
    leading.iter().try_for_each(|dot| pipeline_of_right(dot).map(drop))?;
    let is_trailing = |id: &StatementId| trailing.iter().any(|dot| dot.id == *id);
    // Up to the last leading `dot`, a carried accumulator still lacks the previous iteration's part.
    let last_leading = leading[leading.len() - 1].id;
    let early = body.statements.iter().rev().skip_while(|statement| statement.id != last_leading);
    let read_early: Vec<_> = early.clone().flat_map(Statement::uses).collect();
    let skewed = |dot: &&Statement| {
        let result = dot.results[0];
        let carried = body.yields.iter().position(|&yielded| yielded == result);
        let carried = carried.ok_or(NotOverlapped::NotCarried)?;
        let pipeline = pipeline_of_right(dot)?;
        let Pipeline { loads, first_use, last_use, .. } = &pipelines[pipeline];
        let holds_stage = early.clone().any(|statement| statement.id == *first_use);
        let is_alone = is_trailing(first_use) && loads.iter().all(|load| load.read_at.is_none());
        require(is_trailing(last_use) && (holds_stage || is_alone), NotOverlapped::SharedStage)?;
        let is_read_early = read_early.contains(&body.parameters[carried]);
        require(uses[result.0] == 1 && !is_read_early, NotOverlapped::AccumulatorRead)?;
        Ok(SkewedMma { statement: dot.id, carried, pipeline, holds_stage })
    };
    let trailing = trailing.iter().map(skewed).collect::<Result<_, _>>()?;
    require(!body.writes(), NotOverlapped::Stores)?;
    Ok(Skew { leading: leading.iter().map(|dot| dot.id).collect(), trailing })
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
            NotOverlapped::SharedStage => {
                "the right operand of a `dot` that another feeds is loaded outside the loop, or is needed together with a tile of other work"
            }
            NotOverlapped::NotCarried => {
                "a `dot` does not simply add to a tile that the loop carries, as in `sum += dot(a, b)`"
            }
            NotOverlapped::AccumulatorRead => "the loop reads the accumulator while its `dot` would be running",
            NotOverlapped::AccumulatorLayout => "the accumulator is shared with a `dot` of another layout",
            NotOverlapped::InnerBlock => "the loop holds a branch, a reduction or another loop",
            NotOverlapped::Stores => "the loop stores",
            NotOverlapped::NoChain => {
                "a `dot` with loaded operands follows one that another feeds: put those that need no other's result first"
            }
        })
    }
}
