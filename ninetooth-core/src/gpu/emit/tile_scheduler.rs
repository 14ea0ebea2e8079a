//! How the clusters of a persistent kernel go from one program to the next.
//!
//! Each role finds its programs by itself, and they agree since they compute the same.

use super::tile::TileEmitter;
use super::tile_index;
use super::tma::cluster_rank;
use crate::gpu::plan::{Compaction, KernelPlan};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::layout::LANE_BITS;
use crate::symbolic::{Expr, Var};
use crate::target::WARP;

const WORD: Type = Type::Signed(32);

/// What does not change from one program to the next.
pub struct Progress<'a> {
    plan: &'a KernelPlan,
    /// Counted in clusters, as the rest is.
    grid: Vec<Expr>,
    first: Operand,
    stride: Operand,
    count: Operand,
}

pub struct Cursor<'a> {
    progress: Progress<'a>,
    /// The index that the cluster would be at if it took them in order.
    in_order: Register,
    /// Whether it has had an odd number of programs.
    is_odd: Register,
    order: Order<'a>,
}

enum Order<'a> {
    /// Over the whole grid. For taking programs from both ends, it keeps the distance from either.
    Whole {
        from_end: Register,
    },
    Compacted(&'a Compaction, Window),
}

/// The 32 entries that a warp looks at, one in each lane.
struct Window {
    first_entry: Register,
    /// The number of tiles in all earlier entries.
    first_tile: Register,
    /// The label after the last program.
    done: u32,
}

impl<'a> Progress<'a> {
    pub fn prepare(emitter: &mut Emitter, plan: &'a KernelPlan) -> Self {
        let cluster = plan.outline.cluster;
        let grid = plan.schedule.scheduler.grid(plan.program(), cluster);
        let [first, stride] = [Special::BlockIndex, Special::BlockCount].map(|special| {
            let blocks = emitter.special(special);
            emitter.compute(
                Opcode::Shr,
                Type::Unsigned(32),
                &[blocks, Immediate(cluster.ilog2().into())],
            )
        });
        let count = plan.schedule.scheduler.clusters(plan.program(), cluster);
        let count = emitter.parameter(ParameterSource::Index(count), Class::B32);
        Progress { plan, grid, first, stride, count }
    }

    pub fn start(self, emitter: &mut Emitter) -> Cursor<'a> {
        let in_order = emitter.variable(Class::B32, self.first);
        let order = match &self.plan.schedule.scheduler.compaction {
            Some(compaction) => {
                let [first_entry, first_tile] =
                    [(); 2].map(|()| emitter.variable(Class::B32, ZERO));
                Order::Compacted(
                    compaction,
                    Window { first_entry, first_tile, done: emitter.label() },
                )
            }
            None => Order::Whole { from_end: emitter.variable(Class::B32, self.first) },
        };
        Cursor { progress: self, in_order, is_odd: emitter.variable(Class::Predicate, ZERO), order }
    }
}

impl Cursor<'_> {
    /// Finds the block's program. A block past the end of the grid repeats the last program, for the sake of the loads
    /// that it multicasts, and writes nothing.
    pub fn locate(&self, tile: &mut TileEmitter<'_>) {
        let plan = self.progress.plan;
        let (scheduler, grid, cluster) =
            (&plan.schedule.scheduler, &plan.program().grid, plan.outline.cluster);
        let rank = |tile: &mut TileEmitter<'_>| {
            let rank = cluster_rank(&mut tile.emitter, cluster);
            tile.bind(Var::ClusterRank, rank);
            Expr::index(Var::ClusterRank, cluster as i64)
        };
        if scheduler.pairs_freely(cluster) {
            let clusters = scheduler.clusters(plan.program(), cluster);
            let (index, rank) = (tile_index(tile, self.in_order.into(), &[clusters]), rank(tile));
            let (coordinates, are_neighbours) = scheduler.pair(grid, &index, &rank);
            tile.group.may_write =
                tile.test(&(grid.iter().product::<Expr>() - index * 2 - rank - 1));
            tile.group.shares_tiles = tile.test(&are_neighbours);
            return tile.locate(&coordinates);
        }
        let mut coordinates = self.coordinates(tile);
        if let Some(axis) = scheduler.cluster_axis.filter(|_| cluster > 1) {
            let last = &grid[axis] - 1;
            let coordinate = &coordinates[axis] * cluster as i64 + rank(tile);
            tile.group.may_write = tile.test(&(&last - &coordinate));
            coordinates[axis] = coordinate.minimum(last);
        }
        tile.locate(&coordinates);
    }

    /// The cluster's place in the grid. A launch has no more clusters than the whole grid has places, so without
    /// compaction each has a first one.
    fn coordinates(&self, tile: &mut TileEmitter<'_>) -> Vec<Expr> {
        let Progress { plan, ref grid, first, stride, count } = self.progress;
        let scheduler = &plan.schedule.scheduler;
        let emitter = &mut tile.emitter;
        let mut index = self.in_order.into();
        match &self.order {
            Order::Whole { from_end } => {
                if scheduler.has_uneven_programs {
                    let taken = emitter.offset((*from_end).into(), 1);
                    let back = emitter.compute(Opcode::Sub, Type::Unsigned(32), &[count, taken]);
                    index =
                        emitter.select(Class::B32, self.is_odd.into(), back, (*from_end).into());
                }
                scheduler.coordinates(grid, plan.outline.cluster, &tile_index(tile, index, grid))
            }
            Order::Compacted(compaction, window) => {
                // Every other wave goes backwards, so that the cluster with the longest program of one wave
                // has the shortest of the next.
                let last = emitter.compute(Opcode::Sub, WORD, &[stride, Immediate(1)]);
                let shift =
                    emitter.compute(Opcode::MulAdd, WORD, &[first, WORD.immediate(-2), last]);
                let shift = emitter.select(Class::B32, self.is_odd.into(), shift, ZERO);
                index = emitter.compute(Opcode::Add, WORD, &[index, shift]);
                tile.bind(Var::Thread, tile.group.thread);
                let [entry, count, within] = self.search(tile, compaction, window, index);
                let (entries, rest) = grid.split_at(compaction.entry_axes);
                let place = [
                    tile.variable(entry, 0, entries.iter().product::<Expr>() - 1),
                    tile.variable(count, 1, &grid[compaction.axis]),
                    tile.variable(within, 0, rest.iter().product::<Expr>() - 1),
                ];
                scheduler.compacted_coordinates(grid, plan.outline.cluster, place)
            }
        }
    }

    /// Moves the window on until it holds a tile index, or leaves the loop over programs if none does. Gives the
    /// index's entry, that entry's count, and the index within it.
    fn search(
        &self,
        tile: &mut TileEmitter<'_>,
        compaction: &Compaction,
        window: &Window,
        index: Operand,
    ) -> [Operand; 3] {
        let grid = &self.progress.grid;
        let others = (compaction.entry_axes..grid.len()).filter(|&axis| axis != compaction.axis);
        let [entries, tiles_of_each] = [
            grid[..compaction.entry_axes].iter().product(),
            others.map(|axis| &grid[axis]).product(),
        ]
        .map(|number| tile.emitter.parameter(ParameterSource::Index(number), Class::B32));
        let [again, found] = [(); 2].map(|()| tile.emitter.label());
        tile.emitter.mark(Opcode::Label(again));
        tile.region(|tile| {
            let emitter = &mut tile.emitter;
            let lane = emitter.compute(
                Opcode::And,
                Type::Bits(32),
                &[tile.group.thread, Immediate(WARP as u64 - 1)],
            );
            let entry = emitter.compute(Opcode::Add, WORD, &[window.first_entry.into(), lane]);
            let count = self.count_of(tile, compaction, entry, entries);
            let emitter = &mut tile.emitter;
            let tiles = emitter.compute(Opcode::Mul, WORD, &[count, tiles_of_each]);
            let ends = running_sum(emitter, tiles, lane);
            let total = from_lane(emitter, ends, Immediate(WARP as u64 - 1));
            let in_window = emitter.compute(Opcode::Sub, WORD, &[index, window.first_tile.into()]);
            let is_here = emitter.compare(Comparison::Less, Type::Unsigned(32), in_window, total);
            emitter.branch_if(is_here, found);
            for (register, step) in
                [(window.first_tile, total), (window.first_entry, Immediate(WARP as u64))]
            {
                emitter.emit(TRUE, Opcode::Add, WORD, &[register], &[register.into(), step]);
            }
            let has_more = emitter.compare(
                Comparison::Less,
                Type::Unsigned(32),
                window.first_entry.into(),
                entries,
            );
            emitter.branch_if(has_more, again);
            emitter.branch_if(TRUE, window.done);

            emitter.mark(Opcode::Label(found));
            let owner = first_lane_above(emitter, ends, in_window);
            let start = emitter.compute(Opcode::Sub, WORD, &[ends, tiles]);
            let within = emitter.compute(Opcode::Sub, WORD, &[in_window, start]);
            // After the second shuffle, ptxas knows that all lanes have the same value.
            [entry, count, within].map(|value| {
                let value = from_lane(emitter, value, owner);
                from_lane(emitter, value, ZERO)
            })
        })
    }

    /// How many tiles an entry has along the compacted axis. Each lane has its own entry, which may not exist.
    fn count_of(
        &self,
        tile: &mut TileEmitter<'_>,
        compaction: &Compaction,
        entry: Operand,
        entries: Operand,
    ) -> Operand {
        let grid = &self.progress.grid;
        let exists = tile.emitter.compare(Comparison::Less, Type::Unsigned(32), entry, entries);
        let entry = tile.emitter.select(Class::B32, exists, entry, ZERO);
        let extents = &grid[..compaction.entry_axes];
        let coordinates = tile_index(tile, entry, extents).unravel(extents);
        tile.locate(&coordinates);
        let statements = tile.program.function.statements_by_id();
        compaction.statements.iter().for_each(|statement| tile.run(statements[statement]));
        let count = tile.uniform(&compaction.count.bounded(0, &grid[compaction.axis]), WORD);
        tile.emitter.select(Class::B32, exists, count, ZERO)
    }

    /// Moves on, and jumps to `again` if there may be another program.
    pub fn advance(&self, emitter: &mut Emitter, again: u32) {
        let Progress { stride, count, .. } = self.progress;
        let unsigned = Type::Unsigned(32);
        let next = emitter.compute(Opcode::Add, unsigned, &[self.in_order.into(), stride]);
        let was_odd = self.is_odd.into();
        let more = match self.order {
            Order::Whole { from_end } => {
                let more = emitter.compare(Comparison::Less, unsigned, next, count);
                let further = emitter.compute(Opcode::Add, unsigned, &[from_end.into(), stride]);
                let further = emitter.select(Class::B32, was_odd, further, from_end.into());
                emitter.assign(from_end, further);
                more
            }
            Order::Compacted(..) => TRUE,
        };
        let is_odd = emitter.not(was_odd);
        emitter.assign(self.in_order, next);
        emitter.assign(self.is_odd, is_odd);
        emitter.branch_if(more, again);
        if let Order::Compacted(_, window) = &self.order {
            emitter.mark(Opcode::Label(window.done));
        }
    }
}

fn from_lane(emitter: &mut Emitter, value: Operand, lane: Operand) -> Operand {
    emitter.compute(Opcode::ShuffleIndex, Type::Bits(32), &[value, lane])
}

/// For each lane, the sum of its value and those of the lanes before it.
fn running_sum(emitter: &mut Emitter, value: Operand, lane: Operand) -> Operand {
    (0..LANE_BITS).fold(value, |sum, bit| {
        let distance = Immediate(1 << bit);
        let source = emitter.compute(Opcode::Sub, WORD, &[lane, distance]);
        let earlier = from_lane(emitter, sum, source);
        let exists = emitter.compare(Comparison::LessEqual, WORD, distance, lane);
        let earlier = emitter.select(Class::B32, exists, earlier, ZERO);
        emitter.compute(Opcode::Add, WORD, &[sum, earlier])
    })
}

/// The first lane whose value is above `limit`, by bisection. The values rise, and the last is above it.
fn first_lane_above(emitter: &mut Emitter, values: Operand, limit: Operand) -> Operand {
    (0..LANE_BITS).rev().fold(ZERO, |passed, bit| {
        let probe = emitter.offset(passed, (1 << bit) - 1);
        let value = from_lane(emitter, values, probe);
        let is_passed = emitter.compare(Comparison::LessEqual, WORD, value, limit);
        let further = emitter.offset(passed, 1 << bit);
        emitter.select(Class::B32, is_passed, further, passed)
    })
}
