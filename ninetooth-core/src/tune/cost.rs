//! The cost model of programs without `dot`s, and of all programs on the CPU: a guess at a config's time, from
//! counts of bytes, instructions and waits.
//!
//! It has to rank configs, not to predict them. Its constants are those of an H100 and of a desktop CPU. Other
//! GPUs bring their own multiprocessors, bandwidth and clock.

use super::Machine;
use super::Sample;
use super::runs::Runs;
use crate::Target;
use crate::gpu::plan::registers::{self, Pressure, REGISTER_FILE};
use crate::gpu::plan::streams;
use crate::ir::{Access, Home, Op, Program, Statement, TileType};
use crate::passes::private_entries;
use crate::symbolic::{Expr, Var};
use crate::target::WARP;

/// The most bytes per microsecond that one multiprocessor can load.
const PULL: f64 = 60e3;
/// Microseconds to fetch from memory and from L2, to meet at a barrier, and for the GPU to start one block.
const FETCH: f64 = 0.7;
const CACHED_FETCH: f64 = 0.35;
const BARRIER: f64 = 0.08;
pub(super) const DISPATCH: f64 = 0.0012;
/// The share of a program's time that each step of prefetching adds.
const PREFETCHING: f64 = 0.015;
/// Microseconds for the blocks of a cluster to exchange their results.
const EXCHANGE: f64 = 0.6;
/// Atomics per microsecond that a table takes at scattered indices, and side by side.
const SCATTERED_ATOMICS: f64 = 4e3;
const DENSE_ATOMICS: f64 = 3e4;
/// Instructions per microsecond that one multiprocessor issues, counted by warp, and that one warp
/// does alone.
const ISSUE: f64 = 5000.0;
const ISSUE_ALONE: f64 = 600.0;
/// Instructions for each further line of a reduction that a thread has a part of: its guard, its address, and the work on
/// its result, which every lane repeats.
const FURTHER_LINE: f64 = 30.0;
/// Code of more instructions than this outgrows its cache, and takes seconds to compile.
const LONG_CODE: f64 = 6000.0;
/// A tensor smaller than this is read from the cache the second time.
const CACHED: f64 = 16e6;
/// The atomics to a table of up to this many bytes wait for each other.
const SMALL_TABLE: f64 = 16384.0;

/// What one `apply` does, before warps are chosen.
#[derive(Default)]
pub struct Model {
    largest_tile: f64,
    programs: f64,
    work: Vec<Work>,
    /// Bytes that all programs move, weighted by how well the memory system takes them.
    traffic: f64,
    /// Times that one program waits for memory.
    fetches: f64,
    /// Times that it waits for the rest of its cluster.
    exchanges: f64,
    /// Microseconds that the additions of all programs to small tables take.
    contention: f64,
    reductions: Vec<Reduction>,
    /// The axis along which the first vectors lie, and so the lanes of a warp.
    contiguous_axis: Option<usize>,
    pressure: Pressure,
    /// Contiguous pieces that one program moves.
    pieces: f64,
    /// Microseconds that the `dot`s of one program take on the CPU.
    multiplying: f64,
    /// Whether it is worth trying to prefetch ahead.
    pub may_prefetch: bool,
}

/// One statement.
struct Work {
    elements: f64,
    runs: f64,
    /// The instructions that spell it out for one element.
    code: f64,
    /// For an access, its widest vector in elements.
    width: Option<f64>,
}

/// A statement that works along `lines` lines of `length` elements.
struct Reduction {
    runs: f64,
    lines: f64,
    length: f64,
    is_contiguous: bool,
}

impl Reduction {
    /// How many of a block's threads can share a line. Warps divide contiguous lines among them first.
    fn threads_per_line(&self, threads: f64) -> f64 {
        if self.is_contiguous { (threads / self.lines).max(WARP as f64) } else { threads }
    }
}

impl Model {
    pub fn of(program: &Program, arguments: &[i64], sample: &Sample) -> Model {
        let function = &program.function;
        let programs = program.count(arguments) as f64;
        let mut model = Model { programs, pressure: Pressure::of(function), ..Model::default() };
        let mut moved = vec![0.0; program.tensors.len()];
        let mut blocks = vec![(&function.body, 1.0)];
        let known = |var: Var| var.among(arguments);
        let counts = Runs::new(function, &program.grid, &known, sample);
        let mut touched = vec![0.0; program.tensors.len()];
        counts.for_each(&mut |statement, runs| {
            let bytes = model.count(program, arguments, statement, runs);
            let Some((access, tile)) = statement.op.access().zip(function.domain(statement)) else {
                return;
            };
            touched[access.tensor] += runs * tile.elements() as f64;
            match program.tensors[access.tensor].home {
                Home::Cluster => model.exchanges += f64::from(statement.op.writes()),
                _ => moved[access.tensor] += bytes,
            }
        });
        for (tensor, entries) in private_entries(program) {
            let storage = &program.tensors[tensor];
            let size = storage.bytes(arguments) / storage.dtype.size() as f64;
            if size <= entries as f64 {
                model.contention += programs * size / DENSE_ATOMICS;
            } else if storage.bytes(arguments) <= SMALL_TABLE {
                model.contention += programs * touched[tensor] / SCATTERED_ATOMICS;
            }
        }
        while let Some((block, runs)) = blocks.pop() {
            let loads =
                block.statements.iter().any(|statement| matches!(statement.op, Op::Load(_)));
            model.fetches += if loads { runs } else { 0.0 };
            blocks.extend(
                block.statements.iter().flat_map(|statement| counts.inner(statement, runs)),
            );
        }
        for (storage, moved) in program.tensors.iter().zip(moved) {
            let size = storage.bytes(arguments);
            let moved = moved * programs;
            model.traffic +=
                moved.min(size) + (moved - size).max(0.0) * if size < CACHED { 0.02 } else { 0.8 };
        }
        // Without a loop or a reduction, a block ends as soon as its loads have come.
        let stays = |of_loop: Option<_>| of_loop.is_some() || !model.reductions.is_empty();
        model.may_prefetch =
            model.traffic > CACHED && streams(program).iter().any(|&(of_loop, _)| stays(of_loop));
        model
    }

    /// Counts a statement that one program runs so many times, and gives the bytes that it moves.
    fn count(
        &mut self,
        program: &Program,
        arguments: &[i64],
        statement: &Statement,
        runs: f64,
    ) -> f64 {
        let op = &statement.op;
        let function = &program.function;
        let mut moved = 0.0;
        let along = op.across().map(|(axis, inputs)| (axis, function.ty(inputs[0])));
        let Some(tile) = along.map(|(_, tile)| tile).or(function.domain(statement)) else {
            return moved;
        };
        let elements = tile.elements() as f64;
        let size = tile.dtype.size() as f64;
        self.largest_tile = self.largest_tile.max(elements);
        if let Some((axis, _)) = along {
            let length = tile.extents()[axis] as f64;
            let is_contiguous =
                matches!(op, Op::Reduce { .. }) && self.contiguous_axis == Some(axis);
            self.reductions.push(Reduction {
                runs,
                lines: elements / length,
                length,
                is_contiguous,
            });
        }
        let width = op.access().map(|access| {
            let piece = contiguous_elements(program, arguments, access, tile);
            let waste = (32.0 / (piece * size)).max(1.0) * (1.0 + 8.0 / (piece * size).max(32.0));
            moved = runs * elements * size * if piece < elements { waste } else { 1.0 };
            self.pieces += runs * elements / piece;
            let contiguity = program.contiguity(access, tile);
            self.contiguous_axis = self.contiguous_axis.or(contiguity.map(|it| it.axis));
            contiguity.map_or(1.0, |contiguity| contiguity.width as f64)
        });
        let steps = match op {
            Op::Constant(_) | Op::Scalar(_) | Op::Remap(..) => return moved,
            Op::Scan { .. } | Op::Sort { .. } => elements.log2(),
            // Only the CPU's `dot`s are counted here. All but the flattest pack their operands.
            Op::Dot { operands: [a, ..], .. } => {
                let k = function.ty(*a).extents()[1] as f64;
                let sides = tile.extents().iter().sum::<usize>() as f64;
                let packed = if tile.extents()[0] > 4 { sides * k } else { elements * k / 4.0 };
                self.multiplying += runs * (0.3 + 4e-4 * (packed + elements) + 3e-5 * elements * k);
                1.0
            }
            _ => 1.0,
        };
        let is_function = matches!(op, Op::Map(operator, _) if !operator.is_exact());
        let code = if is_function { 12.0 } else { steps };
        self.work.push(Work { elements, runs: runs * steps, code, width });
        moved
    }

    /// Whether each thread has enough of the largest tiles to fill the widest vectors.
    pub fn fills_vectors(&self, warps: usize) -> bool {
        let largest = self.work.iter().filter(|work| work.elements == self.largest_tile);
        largest
            .filter_map(|work| work.width)
            .all(|width| 32.0 * warps as f64 * width <= self.largest_tile)
    }

    /// In microseconds.
    pub fn time(&self, machine: &Machine, warps: usize, prefetch: usize) -> f64 {
        let waves = (self.programs / machine.processors as f64).ceil();
        match machine.target {
            Target::Cpu => waves * self.program_time_on_cpu(),
            Target::Gpu(_) => self.time_on_gpu(machine, warps, waves, prefetch - 1),
        }
    }

    fn program_time_on_cpu(&self) -> f64 {
        // Tiles that leave the first-level cache are slower for each element.
        let each = 3e-5 * (1.0 + self.largest_tile / 32768.0);
        let statements: f64 =
            self.work.iter().map(|work| work.runs * (0.06 + work.elements * each)).sum();
        statements + self.pieces * 0.05 + self.multiplying
    }

    fn time_on_gpu(&self, machine: &Machine, warps: usize, waves: f64, steps_ahead: usize) -> f64 {
        let threads = (WARP * warps) as f64;
        let instructions = self.instructions(threads) / machine.relative_clock();
        let registers = self.pressure.needed(warps);
        let resident = (REGISTER_FILE as f64 / (registers * threads))
            .min(2048.0 / threads)
            .clamp(1.0, 32.0)
            .floor();
        let reductions: f64 = self.reductions.iter().map(|reduction| reduction.runs).sum();
        let across_warps =
            self.reductions.iter().filter(|it| it.threads_per_line(threads) > WARP as f64);
        let barriers: f64 = across_warps.map(|reduction| reduction.runs * BARRIER).sum();
        let fetch = if steps_ahead > 0 && self.may_prefetch { CACHED_FETCH } else { FETCH };
        let waits = self.fetches * fetch + self.exchanges * EXCHANGE + barriers;
        let lifetime = waits + instructions / ISSUE_ALONE;
        let bytes_of_each = self.traffic / self.programs.max(1.0);
        let limits = [
            // The last blocks run on a bus that is no longer full.
            (self.traffic / machine.processors as f64 + bytes_of_each * resident.min(waves) / 4.0)
                / machine.bus_share(),
            waves * bytes_of_each / PULL,
            waves * warps as f64 * instructions / ISSUE,
            (waves / resident).ceil() * lifetime,
            self.contention,
        ];
        // A large block idles as a whole at its barriers and its end, with few others to fill in.
        let idling =
            1.0 + if waves > 1.0 { (0.03 + 0.2 * reductions.min(1.0)) / resident } else { 0.0 };
        let spills = (registers / registers::budget(warps, None) as f64).max(1.0).powi(2);
        let code: f64 =
            self.work.iter().map(|work| work.code * share(work.elements, threads)).sum();
        let prefetching = 1.0 + PREFETCHING * steps_ahead as f64;
        let slowdown = idling * spills * prefetching * (code / LONG_CODE).max(1.0).powi(2);
        let running = soft_max(&limits, 3);
        // Blocks are started beside the work of others, which that hardly slows.
        slowdown * soft_max(&[running, self.programs * DISPATCH], 8)
    }

    /// Those that one of so many threads runs.
    fn instructions(&self, threads: f64) -> f64 {
        let of_statement = |work: &Work| {
            let elements = share(work.elements, threads);
            work.runs
                * work.width.map_or(1.5 * elements, |width| 8.0 * elements / width.min(elements))
        };
        let width = self.work.iter().filter_map(|work| work.width).fold(1.0, f64::max);
        let shuffles = |reduction: &Reduction| {
            let Reduction { runs, lines, length, .. } = *reduction;
            let across = (length / width.min(share(lines * length, threads)))
                .clamp(1.0, reduction.threads_per_line(threads));
            let held = share(lines * across, threads);
            let further_lines = if reduction.is_contiguous { held - 1.0 } else { 0.0 };
            runs * (8.0 + 4.0 * across.log2() * held + FURTHER_LINE * further_lines)
        };
        20.0 + self.reductions.iter().map(shuffles).sum::<f64>()
            + self.work.iter().map(of_statement).sum::<f64>()
    }
}

/// Limits that are close to each other overlap badly, and the less so the higher the `power`.
pub(super) fn soft_max(limits: &[f64], power: i32) -> f64 {
    limits.iter().map(|limit| limit.powi(power)).sum::<f64>().powf(1.0 / f64::from(power))
}

/// The elements of a tile that one thread holds.
fn share(elements: f64, threads: f64) -> f64 {
    (elements / threads).max(1.0)
}

/// How many elements of the first program's tile are next to each other in memory.
fn contiguous_elements(
    program: &Program,
    arguments: &[i64],
    access: &Access,
    tile: &TileType,
) -> f64 {
    let offset: Expr = program.offset(access);
    let at = |axis: usize| {
        offset.evaluate(&|var| match var {
            Var::Argument(index) => arguments[index],
            _ => i64::from(var == Var::Element(axis)),
        })
    };
    let extents = tile.extents();
    let step = |axis: usize| {
        (at(axis).saturating_sub(at(usize::MAX)).unsigned_abs() as f64, extents[axis] as f64)
    };
    let mut axes: Vec<_> = (0..extents.len()).map(step).collect();
    axes.sort_by(|a, b| a.0.total_cmp(&b.0));
    axes.into_iter()
        .fold(1.0, |piece, (step, extent)| if step <= piece { piece * extent } else { piece })
}
