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

use super::pipelines::{Pipeline, of_right_operand};
use super::require;
use crate::ir::{Block, Function, Op, Statement, StatementId, Value};

/// The rows of one `wgmma`.
const WGMMA_ROWS: usize = 64;

/// The most columns of an accumulator that one warpgroup has registers for.
const WARPGROUP_COLUMNS: usize = 256;

/// A loop whose leading `dot`s feed its trailing ones.
pub struct Chain {
    pub loop_statement: StatementId,
    /// Whether the program allows a skew. The config has to allow it too.
    pub skew: Result<Skew, NotOverlapped>,
    /// The leading `dot`s, if they are for [the first warpgroup alone](super::first_warpgroup).
    pub for_first: Vec<StatementId>,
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
    WideAccumulator,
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

/// The `dot`s that start from a constant, and whose result only goes, element by element, into what their block
/// yields, before any other `dot`.
pub fn partial_sums(function: &Function, uses: &[usize]) -> Vec<StatementId> {
    let definitions = function.definitions();
    let is_partial_sum = |body: &Block, place: usize| {
        let dot = &body.statements[place];
        let Op::Dot { operands: [.., addend], .. } = dot.op else { return false };
        let mut later = body.statements[place + 1..].iter();
        let mut value = dot.results[0];
        while !body.yields.contains(&value) {
            let ends =
                |it: &&Statement| matches!(it.op, Op::Dot { .. }) || it.uses().contains(&value);
            match later.find(ends) {
                Some(Statement { op: Op::Map(..), results, .. }) if uses[value.0] == 1 => {
                    value = results[0]
                }
                _ => return false,
            }
        }
        matches!(definitions[addend.0], Some(Op::Constant(_)))
    };
    let mut found = Vec::new();
    for body in function.statements().iter().flat_map(|statement| statement.op.blocks()) {
        let places = (0..body.statements.len()).filter(|&place| is_partial_sum(body, place));
        found.extend(places.map(|place| body.statements[place].id));
    }
    found
}

pub fn chains(function: &Function, pipelines: &[Pipeline], uses: &[usize]) -> Vec<Chain> {
    let chain = |statement: &Statement| {
        let Op::For { body, .. } = &statement.op else { return None };
        let groups = body.chain()?;
        let for_first = for_first_warpgroup(function, &groups, pipelines);
        let skew = require(for_first.is_empty(), NotOverlapped::WideAccumulator)
            .and_then(|()| skew(body, groups, pipelines, uses));
        Some(Chain { loop_statement: statement.id, skew, for_first })
    };
    function.statements().into_iter().filter_map(chain).collect()
}

/// The leading `dot`s, if warpgroups can divide no rows, and must divide the columns of a trailing one.
fn for_first_warpgroup(
    function: &Function,
    [leading, trailing]: &[Vec<&Statement>; 2],
    pipelines: &[Pipeline],
) -> Vec<StatementId> {
    let extents = |dot: &Statement| function.ty(dot.results[0]).extents();
    let is_wide = |dot: &&Statement| extents(dot)[1] > WARPGROUP_COLUMNS;
    let has_loaded_right =
        |dot: &Statement| of_right_operand(pipelines, dot.op.operands()[1]).is_some();
    let suits = leading.iter().chain(trailing).all(|dot| extents(dot)[0] == WGMMA_ROWS)
        && trailing.iter().any(is_wide)
        && leading.iter().all(|dot| !is_wide(dot) && has_loaded_right(dot));
    leading.iter().filter(|_| suits).map(|dot| dot.id).collect()
}

fn skew(
    body: &Block,
    [leading, trailing]: [Vec<&Statement>; 2],
    pipelines: &[Pipeline],
    uses: &[usize],
) -> Result<Skew, NotOverlapped> {
    let pipeline_of_right = |dot: &Statement| {
        of_right_operand(pipelines, dot.op.operands()[1]).ok_or(NotOverlapped::OperandNotPipelined)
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
            NotOverlapped::WideAccumulator => "the accumulator has 64 rows, and is too wide for one warpgroup",
            NotOverlapped::Stores => "the loop stores",
            NotOverlapped::NoChain => {
                "a `dot` with loaded operands follows one that another feeds: put those that need no other's result first"
            }
        })
    }
}
