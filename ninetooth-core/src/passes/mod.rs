//! Rewrites a specialised program into the tile IR that a device runs.
//!
//! [`legalise`] expresses whatever the target lacks in terms of what it has, so that the CPU executor and the
//! GPU back end share one definition of it.

mod absorb;
mod accumulate;
mod arg_extremes;
mod carried_masks;
mod empty_programs;
mod formula;
mod idioms;
mod idle_iterations;
mod interior;
mod jam;
mod maths;
mod memory_order;
mod narrow_integers;
mod networks;
mod order;
mod peel;
mod private_tables;
mod promote;
mod repeated_loads;
mod repeats;
mod scalars_ahead;
mod serial;
mod split_k;
mod spread;
mod tile_axis;
mod unobserved;
mod unroll;
mod words;

use std::borrow::Cow;

pub use jam::jam;
pub use memory_order::MemoryOrder;
pub use private_tables::private_entries;
pub use repeated_loads::narrow_repeated_loads;
pub use serial::in_series;
pub use split_k::{adds_few_large_sums, split_k, splittable};
pub use spread::{Exchange, spread};
pub use unroll::{pair_iterations, waits_for_its_dot};

use crate::Target;
use crate::element::DType;
use crate::ir::{IndexWidth, Op, Program, Statement, rewrite};
use crate::target::Feature;

pub fn legalise(program: &Program, target: Target, width: &IndexWidth) -> Program {
    let bounded = width.bound(program);
    let expanded = arg_extremes::expand(&bounded, target);
    let mut program = simplify_dots(&expanded, target);
    if target != Target::Cpu
        && let Some(privatised) = private_tables::privatise(&program)
    {
        program = Cow::Owned(privatised);
    }
    let mut function = rewrite(&program.function, &peel::Peel);
    // Beside a `dot` on a GPU, the zeroing is part of the load already.
    if target == Target::Cpu || !function.has_dot() {
        let written = &written_tensors(&program);
        function = rewrite(&function, &absorb::DropZeroing(absorb::Absorb { written }));
    }
    let function = words::narrow(function, target, width);
    let mut function = narrow_integers::narrow(function, target, width);
    if target == Target::Cpu {
        function = repeats::compute_once(function);
    }
    let function = rewrite(&function, &networks::Networks { target });
    let function = rewrite(&function, &idioms::Idioms);
    let function = rewrite(&function, &promote::Promote { target });
    program.with(rewrite(&function, &maths::Maths { target }))
}

/// Makes each `dot` take its operands straight from loads, and accumulate in place, where it can. Takes the
/// handling of edges out of the loops around it, and lets a program that has nothing to store end at once.
fn simplify_dots(program: &Program, target: Target) -> Cow<'_, Program> {
    let Program { function, tensors, .. } = program;
    if !function.has_dot() {
        return Cow::Borrowed(program);
    }
    let written = written_tensors(program);
    let function = idle_iterations::remove(function);
    let mut function = rewrite(&function, &absorb::Absorb { written: &written });
    accumulate::accumulate(&mut function);
    carried_masks::move_out_of_loops(&mut function);
    empty_programs::skip(&mut function, &program.grid, &written);
    if matches!(target, Target::Gpu(arch) if arch.has(Feature::Tma)) {
        unobserved::unmask(&mut function, tensors, &written);
    }
    order::issue_dots_early(&mut function, &written);
    Cow::Owned(program.with(rewrite(&function, &interior::Interior)))
}

/// The part of legalising that decides how a program's `dot`s run on a GPU, which is all that ranking can afford.
pub fn legalise_dots(program: &Program, target: Target) -> Cow<'_, Program> {
    let mut program = simplify_dots(program, target);
    let promote = promote::Promote { target };
    let function = &program.function;
    let has_fp8_operands = |statement: &Statement| match statement.op {
        Op::Dot { operands: [left, ..], .. } => {
            matches!(function.ty(left).dtype, DType::F8E4M3 | DType::F8E5M2)
        }
        _ => false,
    };
    let widens = target != Target::Cpu && !promote.multiplies_fp8();
    if widens && function.statements().into_iter().any(has_fp8_operands) {
        let widened = rewrite(function, &promote);
        program.to_mut().function = widened;
    }
    program
}

/// For each tensor, whether the program writes it.
fn written_tensors(program: &Program) -> Vec<bool> {
    (0..program.tensors.len()).map(|tensor| program.function.writes(tensor)).collect()
}
