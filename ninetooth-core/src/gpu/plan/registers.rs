//! The one model of registers: how many a thread may have, and about how many a program needs.

use super::async_mma::SkewedMma;
use super::mma::{Dot, Dots, OperandSource};
use super::schedule::Schedule;
use crate::ir::{Block, Function, Op, Statement};
use crate::symbolic::Expr;
use crate::target::{MmaKind, WARP, WARPGROUP};

/// The 32-bit registers of a multiprocessor, and the most that one thread can name.
pub const REGISTER_FILE: usize = 1 << 16;
const MAX_PER_THREAD: usize = 255;

/// The most registers that one thread gives to an accumulator, and the least that any thread needs besides.
const MAX_FOR_ACCUMULATOR: i64 = 192;
const MIN_BESIDES_ACCUMULATOR: i64 = 40;

/// The registers of each thread after `setmaxnreg`.
#[derive(Clone, Copy, Debug)]
pub struct RegisterSplit {
    pub producer: usize,
    pub consumer: usize,
}

/// The registers that each thread of a block starts with, at most. Each quarter of a multiprocessor has a
/// quarter of the file, and runs one warp of each warpgroup.
fn even_share(warps: usize) -> usize {
    REGISTER_FILE / (WARPGROUP * WARP) / warps.div_ceil(WARPGROUP)
}

impl RegisterSplit {
    /// `None` for a single warpgroup of consumers, which has all that it can name anyway.
    pub(super) fn new(consumer_warps: usize, has_one_producer: bool) -> Option<RegisterSplit> {
        let warpgroups = consumer_warps / WARPGROUP;
        if warpgroups < 2 {
            return None;
        }
        // `setmaxnreg` takes multiples of 8.
        let even = even_share(consumer_warps + WARPGROUP) / 8 * 8;
        // Where producers are short of registers, ptxas schedules the consumers to save registers too.
        let producer = match has_one_producer {
            true if warpgroups > 2 => 32,
            true => 40,
            false => even / 16 * 8 + 8,
        };
        Some(RegisterSplit { producer, consumer: (even + (even - producer) / warpgroups) / 8 * 8 })
    }
}

/// The registers that a thread which runs the program may have, in a block of so many warps.
pub fn budget(block_warps: usize, split: Option<RegisterSplit>) -> usize {
    split.map_or(even_share(block_warps), |split| split.consumer).min(MAX_PER_THREAD)
}

/// Two bounds on the registers that an accumulator has over all of so many consumer threads.
pub fn accumulator_limits(threads: &Expr) -> [Expr; 2] {
    let with_producers = threads + (WARP * WARPGROUP) as i64;
    [
        threads * MAX_FOR_ACCUMULATOR,
        -with_producers * MIN_BESIDES_ACCUMULATOR + REGISTER_FILE as i64,
    ]
}

/// About how many registers a consumer needs. Two `dot`s are live at once, since their iterations overlap. Of any
/// more, only the running sums are, with two other results and one computed operand. Results that are added to
/// a sum before the next `dot` take turns in the same registers.
pub fn needed_with_dots(schedule: &Schedule, dots: &Dots, warps: usize) -> f64 {
    let function = &schedule.program.function;
    let definitions = function.definitions();
    let (mut sums, mut results, mut operands) = (0.0, Vec::new(), Vec::new());
    let mut passing: f64 = 0.0;
    for dot in dots.iter() {
        let [accumulator, operand] = needed_for(function, dot);
        match definitions[dot.addend.0] {
            _ if dot.is_partial_sum => passing = passing.max(accumulator),
            Some(Op::Constant(_)) => results.push(accumulator),
            // It goes on in the registers of the `dot` that it adds to.
            Some(Op::Dot { .. }) if schedule.reusable.contains_key(&dot.result) => {}
            _ => sums += accumulator,
        }
        operands.push(operand);
    }
    results.push(passing);
    let largest = |mut counts: Vec<f64>, kept: usize| {
        counts.sort_by(|a, b| b.total_cmp(a));
        counts.iter().take(kept).sum::<f64>()
    };
    let sums = f64::max(sums, carried_registers(function, warps));
    match operands.len() {
        ..=2 => 32.0 + sums + largest(results, 2) + largest(operands, 2),
        _ => 24.0 + sums + largest(results, 2) + largest(operands, 1),
    }
}

/// What a skew adds to that. Among more than two `dot`s, the operands that it keeps are live beside all others.
pub fn kept_by_skew(schedule: &Schedule, dots: &Dots, skewed: &[SkewedMma]) -> f64 {
    let kept =
        skewed.iter().map(|late| needed_for(&schedule.program.function, &dots[late.statement])[1]);
    if dots.iter().count() > 2 { kept.sum() } else { 0.0 }
}

/// One thread's share of the matrices that a loop carries.
fn carried_registers(function: &Function, warps: usize) -> f64 {
    let of_loop = |statement: &Statement| {
        let types = statement.results.iter().map(|&value| function.ty(value));
        let matrices =
            types.filter(|ty| ty.extents().iter().filter(|&&extent| extent > 1).count() > 1);
        matrices
            .map(|ty| ty.elements() * ty.dtype.size().div_ceil(4) / (WARP * warps))
            .sum::<usize>()
    };
    let loops = function
        .statements()
        .into_iter()
        .filter(|statement| matches!(statement.op, Op::For { .. }));
    loops.map(of_loop).max().unwrap_or(0) as f64
}

/// For its accumulator, and for its operands.
fn needed_for(function: &Function, dot: &Dot) -> [f64; 2] {
    let [rows, columns] = dot.thread_extents().map(|extent| extent as f64);
    let accumulator = rows * columns * function.ty(dot.addend).dtype.size() as f64 / 4.0;
    let computed_left = match dot.left.source {
        OperandSource::Pipeline => 0.0,
        OperandSource::Temporary if dot.kind == MmaKind::Wgmma => 0.0,
        _ => rows * (dot.shape[2] * dot.dtype.size()) as f64 / 16.0,
    };
    let fragments = match dot.kind {
        MmaKind::Wgmma => 0.0,
        MmaKind::MmaSync => rows + columns / 8.0,
        MmaKind::Fma => 2.0 * rows + columns / 2.0,
    };
    [accumulator, computed_left + fragments]
}

/// What fills the registers of a program without `dot`s.
#[derive(Clone, Copy, Default)]
pub struct Pressure {
    /// The most bytes that one block of statements loads.
    loaded_bytes: f64,
    /// The elements of the largest tile, if the program has a reduction, across which that stays live.
    kept_elements: Option<f64>,
}

impl Pressure {
    pub fn of(function: &Function) -> Pressure {
        let statements = function.statements();
        let loaded_bytes = |block: &Block| {
            let loads =
                block.statements.iter().filter(|statement| matches!(statement.op, Op::Load(_)));
            let tiles = loads.map(|load| function.ty(load.results[0]));
            tiles.map(|ty| ty.elements() as f64 * ty.dtype.size() as f64).sum::<f64>()
        };
        let blocks =
            statements.iter().flat_map(|statement| statement.op.blocks()).chain([&function.body]);
        let reduces = |op: &Op| matches!(op, Op::Reduce { .. } | Op::Scan { .. } | Op::Sort { .. });
        Pressure {
            loaded_bytes: blocks.map(loaded_bytes).fold(0.0, f64::max),
            kept_elements: statements
                .iter()
                .any(|statement| reduces(&statement.op))
                .then(|| function.largest_tile() as f64),
        }
    }

    /// About how many registers each thread needs.
    pub fn needed(self, warps: usize) -> f64 {
        let threads = (WARP * warps) as f64;
        let kept = self.kept_elements.map_or(0.0, |elements| (elements / threads).max(1.0));
        20.0 + self.loaded_bytes / threads / 3.0 + kept
    }
}
