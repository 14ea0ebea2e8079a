//! Carries a [`KernelPlan`] out, as thread IR.
//!
//! | Module | Emits | Must not know |
//! |---|---|---|
//! | `tile` | Element-wise work, accesses, reductions and layout conversions | Pipelines, roles, MMA |
//! | `sync` | The protocols of pipelines and ping-pong | What is loaded or multiplied |
//! | `mma`, `tma`, `fill`, `epilogue` | One `dot`, load or store | When it runs |
//! | `walk` | A role's steps, through all of those | How anything was decided |
//! | `persistent`, `tile_scheduler`, `launch`, `prefetch` | What surrounds the steps | |
//!
//! Registers and labels are numbered in the order of the calls that make them, so moving a call changes the PTX.

mod epilogue;
mod fill;
mod launch;
mod mma;
mod partial_tma;
mod persistent;
mod prefetch;
mod ptxas;
mod sync;
mod tile;
mod tile_scheduler;
mod tma;
mod walk;

use super::plan::KernelPlan;
use super::plan::smem::Temporaries;
use super::thread::{Emitter, Kernel, Operand, Special};
use crate::symbolic::{Expr, Var};
use crate::target::WARP;
use sync::Side;
use tile::{ThreadGroup, TileEmitter};
use walk::Walker;

pub struct Emitted {
    pub kernel: Kernel,
    /// What the kernel uses. It is right only if the plan has room for these.
    pub temporaries: Temporaries,
}

pub fn emit(plan: &KernelPlan) -> Emitted {
    let KernelPlan { schedule, consumers, shared, .. } = plan;
    let mut emitter = Emitter::default();
    let group = ThreadGroup::whole_block(&mut emitter);
    let tile = TileEmitter::new(
        emitter,
        group,
        &consumers.layouts,
        schedule.arch,
        &schedule.width,
        shared.consumer_temporaries,
    );
    match &plan.producers {
        Some(producers) => persistent::kernel(tile, plan, producers),
        None => one_program_in_each_block(tile, plan),
    }
}

fn one_program_in_each_block<'a>(mut tile: TileEmitter<'a>, plan: &'a KernelPlan) -> Emitted {
    let grid = &plan.program().grid;
    let block = tile.emitter.special(Special::BlockIndex);
    let index = tile_index(&mut tile, block, grid);
    tile.locate(&index.unravel(grid));
    tile.announce_to_cluster();
    launch::wait_for_previous(&mut tile, |tile| prefetch::at_start(tile, &plan.prefetches, &index));
    launch::release_next(&mut tile);
    Walker::new(&mut tile, plan, Side::Consumer, None).steps(&plan.consumers.steps);
    tile.wait_for_cluster();
    let temporaries = Temporaries { producer: 0, consumer: tile.temporary_bytes() };
    let shared_bytes =
        (plan.shared.consumer_temporaries + temporaries.consumer).max(plan.least_shared_bytes);
    let mut kernel = tile.emitter.finish(WARP * plan.outline.block_warps, shared_bytes);
    kernel.interface.cluster = plan.outline.cluster;
    Emitted { kernel, temporaries }
}

/// Gives index maps the thread's number, and returns a symbol for a row-major position in a grid.
fn tile_index(tile: &mut TileEmitter<'_>, position: Operand, grid: &[Expr]) -> Expr {
    tile.bind(Var::Thread, tile.group.thread);
    tile.bind(Var::TileIndex, position);
    Expr::index(Var::TileIndex, grid.iter().product::<Expr>())
}
