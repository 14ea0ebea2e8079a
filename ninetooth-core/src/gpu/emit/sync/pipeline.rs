//! The protocol of a pipeline.
//!
//! ```text
//! producers:  wait "empty"   start the loads   arrive at "full"       (acquire, fill, commit)
//! consumers:  wait "full"    read the tiles    arrive at "empty"      (acquire, release)
//! ```
//!
//! Both sides go round the stages in order, and flip the parity that they wait for each time they wrap around.

use super::{WORD, arrive_once_for_warp};
use crate::gpu::emit::mma::wgmma::descriptor_address;
use crate::gpu::emit::tile::TileEmitter;
use crate::gpu::plan::smem::{MBARRIER_BYTES, Stages};
use crate::gpu::plan::{KernelPlan, Pipeline};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::target::WARP;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Producer,
    Consumer,
}

/// One side's place in a pipeline.
pub struct PipelineState<'a> {
    pipeline: &'a Pipeline,
    stages: Stages,
    releasers: Releasers,
    side: Side,
    /// The stage to acquire next, and the parity of the phase to wait for there.
    next: Register,
    parity: Register,
    /// If the side peeks.
    peeked: Option<Peeked>,
    current: Stage,
}

/// What a peek leaves for the next acquire, so that little comes between one stage's last `wgmma` and the next one's first.
#[derive(Clone, Copy)]
struct Peeked {
    /// Whether the stage was not full yet.
    must_wait: Register,
    /// As in [`Stage`].
    tiles: Register,
    full: Register,
    in_descriptor: Register,
}

/// A stage that has been acquired.
#[derive(Clone, Copy)]
struct Stage {
    tiles: Operand,
    full: Operand,
    /// `tiles` as a matrix descriptor has it, if a peek has computed that.
    in_descriptor: Option<Operand>,
    /// Of the phase that was waited for.
    parity: Operand,
    /// What the producers have asked TMA for.
    expected_bytes: Operand,
}

impl Stage {
    const NONE: Stage =
        Stage { tiles: ZERO, full: ZERO, in_descriptor: None, parity: ZERO, expected_bytes: ZERO };
}

/// Who arrives at "empty".
#[derive(Clone, Copy)]
struct Releasers {
    /// The blocks in each of which a warp arrives once: with multicast, all that the producers write to.
    blocks: usize,
    /// Whether each lane arrives in its own block.
    has_lanes: bool,
}

impl Releasers {
    fn of(plan: &KernelPlan, pipeline: &Pipeline) -> Releasers {
        let blocks =
            if pipeline.loads.iter().any(|load| load.multicast) { plan.outline.cluster } else { 1 };
        // compute-sanitizer's racecheck does not let one lane arrive for the others where threads fill the stage.
        let has_lanes = !pipeline.is_all_tma();
        Releasers { blocks: if has_lanes && blocks == 1 { 0 } else { blocks }, has_lanes }
    }

    fn arrivals_for_each_warp(self) -> usize {
        self.blocks + if self.has_lanes { WARP } else { 0 }
    }
}

impl<'a> PipelineState<'a> {
    /// Has one thread initialise the mbarriers of all pipelines.
    pub fn initialise_all(emitter: &mut Emitter, plan: &KernelPlan, guard: Operand) {
        let base = emitter.special(Special::SharedBase);
        for (pipeline, stages) in plan.schedule.pipelines.iter().zip(&plan.outline.memory.pipelines)
        {
            let copying_warps =
                if pipeline.is_all_tma() { 0 } else { plan.outline.active_producers };
            let at_full = usize::from(pipeline.has_tma()) + copying_warps;
            let at_empty = plan.outline.settings.warps
                * Releasers::of(plan, pipeline).arrivals_for_each_warp();
            for (index, arrivals) in
                [at_full, at_empty].repeat(stages.count).into_iter().enumerate()
            {
                let address = emitter.offset(base, stages.mbarriers + index * MBARRIER_BYTES);
                emitter.transfer(
                    guard,
                    Transfer::MbarrierInit,
                    &[address, Immediate(arrivals as u64)],
                );
            }
        }
    }

    /// Producers start with parity 1, so that their first wait on each "empty" mbarrier passes.
    pub fn new(emitter: &mut Emitter, plan: &'a KernelPlan, index: usize, side: Side) -> Self {
        let pipeline = &plan.schedule.pipelines[index];
        let mut state = PipelineState {
            pipeline,
            stages: plan.outline.memory.pipelines[index],
            releasers: Releasers::of(plan, pipeline),
            side,
            next: emitter.variable(Class::B32, ZERO),
            parity: emitter.variable(Class::B32, Immediate((side == Side::Producer).into())),
            peeked: None,
            current: Stage::NONE,
        };
        if side == Side::Consumer && plan.dots.peek_at(pipeline) {
            let [_, tiles, full] = state.next_stage(emitter);
            let in_descriptor = descriptor_address(emitter, tiles);
            let [tiles, full, in_descriptor] =
                [tiles, full, in_descriptor].map(|first| emitter.variable(Class::B32, first));
            let must_wait = emitter.variable(Class::Predicate, TRUE);
            state.peeked = Some(Peeked { must_wait, tiles, full, in_descriptor });
        }
        state
    }

    /// The address of the current stage's first tile.
    pub fn tiles(&self) -> Operand {
        self.current.tiles
    }

    /// That as a matrix descriptor has it, if it is known already.
    pub fn tiles_in_descriptor(&self) -> Option<Operand> {
        self.current.in_descriptor
    }

    /// The address of its "full" mbarrier.
    pub fn full(&self) -> Operand {
        self.current.full
    }

    /// Waits until the next stage is this side's, and makes it the current one.
    pub fn acquire(&mut self, tile: &mut TileEmitter<'_>) {
        let count = self.stages.count;
        let is_producer = self.side == Side::Producer;
        let emitter = &mut tile.emitter;
        let [index, mut tiles, mut full] = self.next_stage(emitter);
        let (mut guard, mut in_descriptor) = (TRUE, None);
        if let Some(peeked) = self.peeked {
            // Copies, since the next peek comes while the stage is still in use.
            let mut copy =
                |register: Register| emitter.variable(Class::B32, register.into()).into();
            guard = peeked.must_wait.into();
            (tiles, full) = (copy(peeked.tiles), copy(peeked.full));
            in_descriptor = Some(copy(peeked.in_descriptor));
        }
        let awaited = emitter.offset(full, if is_producer { MBARRIER_BYTES } else { 0 });
        // Producers are usually ahead, and their spinning would take issue slots from the consumers.
        tile.wait_for_phase_if(guard, awaited, self.parity.into(), is_producer);

        let emitter = &mut tile.emitter;
        let parity = emitter.variable(Class::B32, self.parity.into()).into();
        self.current = Stage { tiles, full, in_descriptor, parity, expected_bytes: ZERO };
        let following = emitter.offset(index, 1);
        let wraps = emitter.compare(Comparison::Equal, WORD, following, Immediate(count as u64));
        let following = emitter.select(Class::B32, wraps, ZERO, following);
        emitter.assign(self.next, following);
        emitter.emit(
            wraps,
            Opcode::Xor,
            Type::Bits(32),
            &[self.parity],
            &[self.parity.into(), Immediate(1)],
        );
    }

    /// Finds the next stage, and tests whether it is full already. If the plan peeks, it does so after each acquire.
    pub fn peek(&self, emitter: &mut Emitter) {
        let peeked = self.peeked.expect("the plan peeks at this pipeline");
        let [_, tiles, full] = self.next_stage(emitter);
        let is_full = emitter.register(Class::Predicate);
        let test = Opcode::Transfer(Transfer::MbarrierPeek);
        emitter.emit(TRUE, test, Type::Predicate, &[is_full], &[full, self.parity.into()]);
        let is_not_full = emitter.not(is_full.into());
        let in_descriptor = descriptor_address(emitter, tiles);
        emitter.assign(peeked.must_wait, is_not_full);
        emitter.assign(peeked.tiles, tiles);
        emitter.assign(peeked.full, full);
        emitter.assign(peeked.in_descriptor, in_descriptor);
    }

    /// Its number, and the addresses of its first tile and of its "full" mbarrier.
    fn next_stage(&self, emitter: &mut Emitter) -> [Operand; 3] {
        let Stages { count, start, mbarriers } = self.stages;
        // A copy, since the emitter takes what it has computed from a register to stay valid.
        let index =
            emitter.variable(Class::B32, if count == 1 { ZERO } else { self.next.into() }).into();
        let base = emitter.special(Special::SharedBase);
        let mut address = |start, stride| {
            let first = emitter.offset(base, start);
            emitter.indexed(first, index, stride)
        };
        [index, address(start, self.pipeline.stage_bytes()), address(mbarriers, 2 * MBARRIER_BYTES)]
    }

    /// Notes that TMA will write so many rows to the current stage.
    pub fn expect(&mut self, emitter: &mut Emitter, rows: Operand, row_bytes: usize) {
        self.current.expected_bytes = emitter.indexed(self.current.expected_bytes, rows, row_bytes);
    }

    /// Arrives at "full", whose phase ends once the loads have landed too. `issuer` gives the predicate of the
    /// thread that issued the TMA loads.
    pub fn commit<'t>(
        &self,
        tile: &mut TileEmitter<'t>,
        issuer: impl FnOnce(&mut TileEmitter<'t>) -> Operand,
    ) {
        let Stage { full, expected_bytes, .. } = self.current;
        if self.pipeline.has_tma() {
            let issuer = issuer(tile);
            tile.emitter.transfer(
                issuer,
                Transfer::MbarrierArriveExpectTx,
                &[full, expected_bytes],
            );
        }
        if !self.pipeline.is_all_tma() {
            let first_lane = tile.is_first_replica(WARP as u64 - 1);
            tile.emitter.transfer(TRUE, Transfer::CpAsyncMbarrierArrive, &[full]);
            tile.emitter.mark(Opcode::WarpBarrier);
            tile.emitter.transfer(first_lane, Transfer::MbarrierArrive, &[full]);
        }
    }

    pub fn release(&self, tile: &mut TileEmitter<'_>) {
        self.release_stage(tile, TRUE, self.current.full);
    }

    fn release_stage(&self, tile: &mut TileEmitter<'_>, guard: Operand, full: Operand) {
        let empty = tile.emitter.offset(full, MBARRIER_BYTES);
        let Releasers { blocks, has_lanes } = self.releasers;
        if has_lanes {
            tile.emitter.transfer(guard, Transfer::MbarrierArrive, &[empty]);
        }
        if blocks > 0 {
            arrive_once_for_warp(tile, guard, empty, blocks);
        }
    }

    /// Waits for the current stage again, which passes at once. ptxas lifts the wait for a `wgmma` above all the work
    /// that is meant to run beside it, unless a loop comes between them, and this is the cheapest loop.
    pub fn wait_again(&self, tile: &mut TileEmitter<'_>) {
        tile.wait_for_phase(self.current.full, self.current.parity, false);
    }
}

/// The stages that a loop holds from its previous iteration, whose MMAs may still read them.
pub struct HeldStages {
    stages: Vec<HeldStage>,
    /// Whether there has been an iteration.
    started: Register,
}

/// The addresses of one's "full" mbarrier and of its first tile.
#[derive(Clone, Copy)]
struct HeldStage {
    pipeline: usize,
    full: Register,
    tiles: Register,
}

impl HeldStages {
    pub fn new(emitter: &mut Emitter, pipelines: &[usize]) -> HeldStages {
        HeldStages {
            stages: pipelines
                .iter()
                .map(|&pipeline| {
                    let [full, tiles] = [(); 2].map(|()| emitter.variable(Class::B32, ZERO));
                    HeldStage { pipeline, full, tiles }
                })
                .collect(),
            started: emitter.variable(Class::Predicate, ZERO),
        }
    }

    /// The address of the first tile in the stage that is held of a pipeline.
    pub fn tiles(&self, emitter: &mut Emitter, pipeline: usize) -> Option<Operand> {
        // A copy, since the emitter takes what it has computed from a register to stay valid.
        self.of(pipeline).map(|held| emitter.variable(Class::B32, held.tiles.into()).into())
    }

    fn of(&self, pipeline: usize) -> Option<HeldStage> {
        self.stages.iter().copied().find(|held| held.pipeline == pipeline)
    }

    /// Releases the held stages of some pipelines, and holds their current ones instead.
    pub fn advance(
        &self,
        tile: &mut TileEmitter<'_>,
        states: &[PipelineState<'_>],
        pipelines: &[usize],
    ) {
        for HeldStage { pipeline, full, tiles } in pipelines.iter().filter_map(|&it| self.of(it)) {
            let previous = tile.emitter.variable(Class::B32, full.into());
            states[pipeline].release_stage(tile, self.started.into(), previous.into());
            tile.emitter.assign(full, states[pipeline].full());
            tile.emitter.assign(tiles, states[pipeline].tiles());
        }
        tile.emitter.assign(self.started, TRUE);
    }

    pub fn release(&self, tile: &mut TileEmitter<'_>, states: &[PipelineState<'_>]) {
        for &HeldStage { pipeline, full, .. } in &self.stages {
            states[pipeline].release_stage(tile, TRUE, full.into());
        }
    }
}
