//! A warp-specialised kernel: the set-up of its mbarriers, the branch into roles, and each role's loop over the
//! programs of a persistent block.

use std::mem;

use super::ptxas::warp_start;
use super::sync::{PingPong, PipelineState, Side};
use super::tile::{ThreadGroup, TileEmitter};
use super::tile_scheduler::Progress;
use super::tma::TmaLoad;
use super::walk::Walker;
use super::{Emitted, launch, prefetch};
use crate::gpu::plan::smem::Temporaries;
use crate::gpu::plan::{KernelPlan, PRODUCER_WARPS, Pipeline, Role, Step};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::target::{Feature, WARP};

const WORD: Type = Type::Unsigned(32);

/// The named barriers of the roles. Barrier 0 is the whole block's.
const CONSUMER_BARRIER: u64 = 1;
const PRODUCER_BARRIER: u64 = 2;
pub const FIRST_WARPGROUP_BARRIER: u64 = 3;

/// `tile` is the consumers' emitter, whose group is still the whole block.
pub fn kernel<'a>(mut tile: TileEmitter<'a>, plan: &'a KernelPlan, producers: &'a Role) -> Emitted {
    let outline = &plan.outline;
    initialise_mbarriers(&mut tile, plan);
    let [consumers, done] = [(); 2].map(|()| tile.emitter.label());
    let first_thread = warp_start(&mut tile);
    let is_consumer =
        tile.emitter.compare(Comparison::Less, WORD, first_thread, threads(outline.settings.warps));
    tile.emitter.branch_if(is_consumer, consumers);
    let producer_temporaries = produce(&mut tile, plan, producers, done);
    tile.emitter.branch_if(TRUE, done);
    tile.emitter.mark(Opcode::Label(consumers));
    consume(&mut tile, plan);
    tile.emitter.mark(Opcode::Label(done));
    // A block's shared memory must outlive its neighbour's arrivals.
    if outline.cluster > 1 {
        cluster_barrier(&mut tile.emitter);
    }

    let temporaries =
        Temporaries { producer: producer_temporaries, consumer: tile.temporary_bytes() };
    let mut kernel = tile.emitter.finish(
        WARP * outline.block_warps,
        plan.shared.consumer_temporaries + temporaries.consumer,
    );
    let count = |cluster| plan.schedule.scheduler.clusters(plan.program(), cluster);
    kernel.relies_on_setmaxnreg = plan.relies_on_setmaxnreg();
    kernel.interface.persistent = true;
    kernel.interface.cluster = outline.cluster;
    kernel.interface.padding_blocks = count(outline.cluster) * outline.cluster as i64 - count(1);
    Emitted { kernel, temporaries }
}

fn initialise_mbarriers(tile: &mut TileEmitter<'_>, plan: &KernelPlan) {
    let is_first_thread = tile.is_first_replica(u32::MAX.into());
    PipelineState::initialise_all(&mut tile.emitter, plan, is_first_thread);
    PingPong::initialise(&mut tile.emitter, &plan.outline, is_first_thread);
    if tile.arch.has(Feature::Tma) {
        tile.emitter.transfer(is_first_thread, Transfer::FenceProxyAsync, &[]);
    }
    if plan.outline.cluster > 1 {
        tile.emitter.transfer(TRUE, Transfer::FenceMbarrierInit, &[]);
        cluster_barrier(&mut tile.emitter);
    } else {
        tile.barrier();
    }
}

/// Emits the producers, and gives the bytes of their temporaries. Those that have no work jump to `done`.
fn produce<'a>(
    block: &mut TileEmitter<'a>,
    plan: &'a KernelPlan,
    role: &'a Role,
    done: u32,
) -> usize {
    let KernelPlan { schedule, outline, shared, .. } = plan;
    block.enter_region();
    let mut emitter = mem::take(&mut block.emitter);
    if let Some(split) = outline.register_split {
        emitter.transfer(TRUE, Transfer::SetMaxNRegDec(split.producer), &[]);
    }
    let active = threads(outline.active_producers);
    let group = ThreadGroup {
        thread: emitter.compute(
            Opcode::Sub,
            WORD,
            &[block.group.thread, threads(outline.settings.warps)],
        ),
        barrier: vec![Immediate(PRODUCER_BARRIER), active],
        may_write: TRUE,
        shares_tiles: TRUE,
        hoists_indices: true,
    };
    let mut tile = TileEmitter::new(
        emitter,
        group,
        &role.layouts,
        schedule.arch,
        &schedule.width,
        shared.producer_temporaries,
    );
    if outline.active_producers < PRODUCER_WARPS {
        let first_thread = warp_start(&mut tile);
        let is_idle = tile.emitter.compare(Comparison::LessEqual, WORD, active, first_thread);
        tile.emitter.branch_if(is_idle, done);
    }
    for load in schedule
        .pipelines
        .iter()
        .flat_map(Pipeline::fetched)
        .filter_map(|load| TmaLoad::new(load, outline))
    {
        load.prefetch_map(&mut tile);
    }
    each_program(&mut tile, plan, Side::Producer, None, &role.steps);
    if !schedule.pipelines.iter().all(Pipeline::is_all_tma) {
        tile.emitter.transfer(TRUE, Transfer::CpAsyncWaitAll, &[]);
    }
    let temporaries = tile.temporary_bytes();
    block.emitter = tile.emitter;
    block.leave_region();
    temporaries
}

fn consume<'a>(tile: &mut TileEmitter<'a>, plan: &'a KernelPlan) {
    if let Some(split) = plan.outline.register_split {
        tile.emitter.transfer(TRUE, Transfer::SetMaxNRegInc(split.consumer), &[]);
    }
    tile.group.barrier = vec![Immediate(CONSUMER_BARRIER), threads(plan.outline.settings.warps)];
    tile.group.hoists_indices = plan.dots.wait_in_series();
    let ping_pong = PingPong::new(tile, &plan.outline);
    tile.region(|tile| each_program(tile, plan, Side::Consumer, ping_pong, &plan.consumers.steps));
    // The epilogue buffers must outlive TMA's reads of them.
    if plan.epilogues().any(|(epilogue, _)| epilogue.is_tma()) {
        tile.emitter.transfer(TRUE, Transfer::BulkWaitGroupRead(0), &[]);
    }
}

/// The loop over programs.
fn each_program<'a>(
    tile: &mut TileEmitter<'a>,
    plan: &'a KernelPlan,
    side: Side,
    ping_pong: Option<PingPong>,
    steps: &[Step],
) {
    let progress = Progress::prepare(&mut tile.emitter, plan);
    let mut walker = Walker::new(tile, plan, side, ping_pong);
    let cursor = progress.start(&mut walker.tile.emitter);
    launch::wait_for_previous(walker.tile, |tile| {
        if side == Side::Producer {
            prefetch::first_iterations(tile, plan, &cursor);
        }
    });
    if side == Side::Producer {
        launch::release_next(walker.tile);
    }
    let again = walker.tile.emitter.label();
    walker.tile.emitter.mark(Opcode::Label(again));
    walker.tile.start_repeating();
    cursor.locate(walker.tile);
    walker.steps(steps);
    cursor.advance(&mut tile.emitter, again);
}

fn threads(warps: usize) -> Operand {
    Immediate((WARP * warps) as u64)
}

fn cluster_barrier(emitter: &mut Emitter) {
    emitter.transfer(TRUE, Transfer::ClusterArrive, &[]);
    emitter.transfer(TRUE, Transfer::ClusterWait, &[]);
}
