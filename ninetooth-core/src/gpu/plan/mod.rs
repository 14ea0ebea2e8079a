//! Decides how a program runs on a GPU. The result is a [`KernelPlan`], which can be printed.
//!
//! A program with `dot`s is warp-specialised. The loads that feed the `dot`s leave it, and a second group of warps,
//! the producers, makes them ahead of time, into pipelines in shared memory. The program's own warps, the
//! consumers, acquire a stage once it is full, and release it when they have read it. Blocks are persistent, so
//! the producers load for the next program while the consumers end this one.
//!
//! A plan is made in three layers, so that ranking can share the first and skip the last:
//!
//! | Layer | Depends on | Holds |
//! |---|---|---|
//! | [`Schedule`] | The program, the target and the index width | Pipelines, TMA, the producers' slice, the tile scheduler |
//! | [`Dots`], [`Outline`] | The launch settings too | Instructions, stages, clusters, overlap, registers |
//! | [`KernelPlan`] | | Layouts, routes, epilogues, the map of shared memory, and each role's steps |
//!
//! Each check that refuses a fast path gives its reason, and the plan keeps it. Nothing here knows about numbered
//! registers, instructions or times.

mod accesses;
mod async_mma;
mod consumer;
mod epilogue;
mod first_warpgroup;
mod flow;
mod layouts;
mod mma;
mod outline;
mod pages;
mod pipelines;
mod prefetch;
mod print;
mod producer;
mod refusals;
pub mod registers;
mod rematerialised;
mod schedule;
mod slice;
pub mod smem;
mod steps;
mod tile_scheduler;
mod tma;
mod windows;

use std::rc::Rc;

use rustc_hash::FxHashMap;

pub use accesses::{Narrowed, Route};
pub use epilogue::{Epilogue, Exit};
pub use layouts::{AccessLayout, Layouts, accessed};
pub use mma::{Dot, Dots, OperandSource};
pub use outline::{Outline, Overlap, PRODUCER_WARPS};
pub use pages::Pages;
pub use pipelines::PartialTma;
pub use pipelines::{Pipeline, PipelinedLoad};
pub use prefetch::{Prefetch, When, streams};
pub use print::{Region, counted};
pub use refusals::{FastPath, Refusal};
pub use schedule::Schedule;
pub use steps::{Loop, Step};
pub use tile_scheduler::Compaction;
pub use tma::TmaAccess;
pub use windows::Windows;

use crate::config::LaunchSettings;
use crate::ir::{Op, Program, Statement, StatementId, TileType};
use crate::{Result, error, limits};
use async_mma::NotOverlapped;
use epilogue::Epilogues;
use smem::{EpilogueBuffers, SharedMemoryMap, Temporaries};

/// Every decision about one kernel. The emitter, `explain` and dumps only read it.
pub struct KernelPlan {
    pub schedule: Schedule,
    pub dots: Dots,
    pub outline: Outline,
    pub consumers: Role,
    /// `None` unless the kernel is warp-specialised.
    pub producers: Option<Role>,
    pub prefetches: Vec<Prefetch>,
    pub shared: SharedMemoryMap,
    pub temporaries: Temporaries,
    /// A block asks for at least this many bytes of shared memory, whatever it uses.
    pub least_shared_bytes: usize,
    shared_limit: usize,
    epilogues: Epilogues,
    /// Of the pipelined loads.
    load_routes: FxHashMap<StatementId, Route>,
    not_overlapped: Vec<(StatementId, NotOverlapped)>,
    /// Whether the first warpgroup runs some steps alone.
    hands_over: bool,
}

/// What one group of warps does for each program.
pub struct Role {
    pub layouts: Layouts,
    pub steps: Vec<Step>,
}

impl KernelPlan {
    /// The schedule is that of a legalised program. Until [`reserve`](Self::reserve), it has no temporaries.
    pub fn new(
        schedule: Schedule,
        settings: LaunchSettings,
        shared_limit: usize,
    ) -> Result<KernelPlan> {
        check_odd_factors(&schedule.program)?;
        let dots = Dots::new(&schedule, settings.warps);
        let outline = Outline::new(&schedule, &dots, settings, shared_limit);
        smem::ensure_fits(outline.memory.end, shared_limit)?;
        let layouts = Layouts::new(
            &schedule.program,
            settings.warps,
            &dots,
            schedule.arch,
            schedule.program.function.has_dot(),
        );
        let consumer::ConsumerSteps { steps, not_overlapped, hands_over } =
            consumer::steps(&schedule, &outline, &dots, &layouts);
        let epilogues = Epilogues::new(&schedule, &layouts);
        let producers = schedule.is_warp_specialised().then(|| plan_producers(&schedule, &outline));
        let temporaries = Temporaries::default();
        Ok(KernelPlan {
            shared: SharedMemoryMap::new(
                &outline.memory,
                &epilogues.stores,
                settings.warps,
                temporaries,
                shared_limit,
            ),
            load_routes: producers
                .iter()
                .flat_map(|role| load_routes(&schedule, &outline, &role.layouts))
                .collect(),
            prefetches: prefetch::plan(&schedule, &layouts, settings.prefetch - 1),
            consumers: Role { layouts, steps },
            schedule,
            dots,
            outline,
            producers,
            temporaries,
            least_shared_bytes: 0,
            shared_limit,
            epilogues,
            not_overlapped,
            hands_over,
        })
    }

    /// Makes room for the temporaries that the emitter turned out to need, and says whether that moved anything.
    pub fn reserve(&mut self, temporaries: Temporaries) -> Result<bool> {
        let Outline { memory, settings, .. } = &self.outline;
        let shared = SharedMemoryMap::new(
            memory,
            &self.epilogues.stores,
            settings.warps,
            temporaries,
            self.shared_limit,
        );
        let moved = shared != self.shared;
        self.shared = shared;
        self.temporaries = temporaries;
        smem::ensure_fits(self.shared_bytes(), self.shared_limit).map(|()| moved)
    }

    /// Asks for so much shared memory that a multiprocessor has room for just two blocks.
    pub fn limit_to_two_blocks(&mut self) {
        self.least_shared_bytes = self.shared_limit / 32 * 15;
    }

    pub fn program(&self) -> &Program {
        &self.schedule.program
    }

    /// About how many registers a thread needs. Only ptxas has the count.
    pub fn estimated_registers(&self) -> usize {
        let needed = match self.dots.iter().next() {
            Some(_) => {
                registers::needed_with_dots(&self.schedule, &self.dots, self.outline.settings.warps)
            }
            None => registers::Pressure::of(&self.program().function)
                .needed(self.outline.settings.warps),
        };
        needed.ceil() as usize
    }

    /// Whether the consumers need more registers than they have before `setmaxnreg`.
    pub fn relies_on_setmaxnreg(&self) -> bool {
        self.outline.register_split.is_some()
            && self.estimated_registers() > registers::budget(self.outline.block_warps, None)
    }

    /// Of one block.
    pub fn shared_bytes(&self) -> usize {
        (self.shared.consumer_temporaries + self.temporaries.consumer).max(self.least_shared_bytes)
    }

    /// The stores that go through shared memory, with their buffers.
    pub fn epilogues(&self) -> impl Iterator<Item = (&Epilogue, EpilogueBuffers)> {
        let placed = self.epilogues.stores.iter().zip(&self.shared.epilogues);
        placed.filter_map(|(epilogue, buffers)| Some((epilogue, (*buffers)?)))
    }

    /// `None` unless the statement is an access.
    pub fn route(&self, statement: &Statement) -> Option<Route> {
        let size = self.program().tensors[statement.op.access()?.tensor].dtype.size();
        let epilogue = self.epilogues().find(|(epilogue, _)| epilogue.statement == statement.id);
        Some(match (self.load_routes.get(&statement.id), epilogue) {
            (Some(&route), _) => route,
            (_, Some((epilogue, _))) => Route::of_epilogue(epilogue, size),
            _ => Route::Direct {
                bytes: self.consumers.layouts.access(statement).contiguity.width * size,
            },
        })
    }
}

fn plan_producers(schedule: &Schedule, outline: &Outline) -> Role {
    let has_pages = schedule
        .pipelined_loads()
        .any(|load| matches!(load.partial_tma, Some(PartialTma::Pages(_))));
    let program = schedule.program.with(schedule.producer.clone());
    Role {
        layouts: Layouts::new(
            &Rc::new(program),
            outline.active_producers,
            &Dots::default(),
            schedule.arch,
            has_pages,
        ),
        steps: producer::steps(schedule, &schedule.producer.body),
    }
}

fn load_routes(
    schedule: &Schedule,
    outline: &Outline,
    layouts: &Layouts,
) -> Vec<(StatementId, Route)> {
    let route = |statement: &Statement| {
        let Op::Load(access) = &statement.op else { return None };
        let load = schedule.pipelined(statement.results[0])?;
        let threads = layouts.access(statement);
        Some((
            statement.id,
            Route::of_pipelined_load(&schedule.program, load, access, threads, outline.cluster),
        ))
    };
    let mut routes: Vec<_> = schedule.producer.statements().into_iter().filter_map(route).collect();
    for load in schedule.pipelined_loads() {
        let original = load.transpose_of.and_then(|value| schedule.pipelined(value));
        let shared = routes.iter().find(|(statement, _)| {
            original.is_some_and(|original| original.statement == *statement)
        });
        routes.extend(shared.map(|&(_, route)| (load.statement, route)));
    }
    routes
}

/// One thread holds all the odd factors of a tile's extents, so their product is bounded.
fn check_odd_factors(program: &Program) -> Result<()> {
    let odd_factors = |ty: &TileType| {
        ty.extents().iter().map(|extent| extent >> extent.trailing_zeros()).product::<usize>()
    };
    let most = limits::ODD_REPEATS;
    match program.function.types.iter().find(|ty| odd_factors(ty) > most) {
        Some(ty) => Err(error!(
            Config,
            "the odd factors of a tile of {:?} multiply to over {most}: round some sizes up to powers of two",
            ty.shape
        )),
        None => Ok(()),
    }
}

/// One rule of a legality check.
fn require<Reason>(holds: bool, otherwise: Reason) -> Result<(), Reason> {
    if holds { Ok(()) } else { Err(otherwise) }
}
