//! The order in which persistent blocks take programs, chosen from which programs load the same tiles.
//!
//! A block takes tile indices `block`, `block + blocks` and so on, and the scheduler maps each to a place in the
//! grid. Where the device decides how many tiles exist along an axis, the indices count only those: see [`Compaction`].
//!
//! With clusters, both the blocks and the grid are counted in clusters, and an odd axis is padded. A GEMM needs no
//! padding: see [`TileScheduler::pair`].

use super::pipelines::{Pipeline, PipelinedLoad};
use super::slice::slice;
use crate::ir::{Function, Op, Program, Statement, StatementId, named_values};
use crate::symbolic::{Expr, Var};

/// About how many programs run at once.
const CONCURRENT_PROGRAMS: f64 = 128.0;

pub struct TileScheduler {
    /// The axis of the grid along which the blocks of a cluster are neighbours.
    pub cluster_axis: Option<usize>,
    /// The last two axes are walked in groups of this many rows, a column at a time, so that programs which
    /// run together find each other's tiles in the L2 cache.
    pub group_m: Option<usize>,
    /// Whether programs differ in their trip counts. Blocks then take them alternately from the front and the
    /// back of the grid, so that where work grows along an axis, each pair adds up to the same.
    pub has_uneven_programs: bool,
    pub compaction: Option<Compaction>,
    /// Whether any two programs can be a cluster, since all have the same trip counts.
    pairs_freely: bool,
}

/// The program does nothing unless it is among the first `count` along an axis, as over a jagged dimension.
///
/// The axes that the count depends on come first. Each place along them is an *entry*, with a grid of its own.
pub struct Compaction {
    pub entry_axes: usize,
    pub axis: usize,
    pub count: Expr,
    /// The scalars that the count depends on, in order.
    pub statements: Vec<StatementId>,
}

impl TileScheduler {
    /// Also marks the loads that a cluster multicasts.
    pub(super) fn new(
        program: &Program,
        producer: &Function,
        pipelines: &mut [Pipeline],
    ) -> TileScheduler {
        let sharing = Sharing::new(program, producer);
        let mut scheduler = TileScheduler {
            cluster_axis: sharing.cluster_axis(pipelines),
            group_m: sharing.group_m(pipelines),
            has_uneven_programs: sharing.trip_counts_differ(),
            compaction: sharing.compaction(producer),
            pairs_freely: false,
        };
        let rank = program.grid.len();
        scheduler.pairs_freely = scheduler.cluster_axis.is_some_and(|axis| axis + 2 >= rank)
            && scheduler.group_m.is_some()
            && scheduler.compaction.is_none()
            && (0..rank).all(|axis| program.grid[axis].is(1) || sharing.is_in_lockstep(axis));
        let in_loops = pipelines.iter_mut().filter(|pipeline| pipeline.in_loop);
        for load in in_loops.flat_map(|pipeline| &mut pipeline.loads) {
            let is_shared =
                scheduler.cluster_axis.is_some_and(|axis| sharing.is_shared(load, axis));
            load.multicast = load.can_multicast() && is_shared;
        }
        scheduler
    }

    /// Whether the blocks of a cluster get their programs from [`pair`](Self::pair).
    pub fn pairs_freely(&self, cluster: usize) -> bool {
        self.pairs_freely && cluster == 2
    }

    /// How many clusters' worth of programs there are.
    pub fn clusters(&self, program: &Program, cluster: usize) -> Expr {
        match self.pairs_freely(cluster) {
            true => program.grid.iter().product::<Expr>().ceil_div(2),
            false => self.grid(program, cluster).iter().product(),
        }
    }

    /// The program of the block that has a `rank` in the cluster with a tile index, and a test of whether the other
    /// block's is its neighbour along the cluster's axis.
    ///
    /// The two take consecutive programs of a walk that steps along that axis first. Where the axis is odd, a few pairs
    /// thus share no tile, and each block loads its own. Padding would add a row of programs, and often a wave.
    pub fn pair(&self, grid: &[Expr], index: &Expr, rank: &Expr) -> (Vec<Expr>, Expr) {
        let last = grid.iter().product::<Expr>().maximum(1) - 1;
        let is_across = self.cluster_axis == Some(grid.len() - 1);
        let group_m = self.group_m.unwrap_or(2);
        let group = if is_across { CONCURRENT_PROGRAMS as usize / group_m } else { group_m };
        let mut grid = grid.to_vec();
        let rows = grid.len() - 2;
        grid[rows..].rotate_left(is_across.into());
        let own = (index * 2 + rank).minimum(&last);
        let Grouped { mut coordinates, row_in_group, height } = grouped(&grid, group.max(2), &own);
        coordinates[rows..].rotate_left(is_across.into());
        let first = row_in_group - rank;
        (coordinates, first.minimum(height - &first - 2).minimum(last - index * 2 - 1))
    }

    /// The grid, counted in padded clusters.
    pub fn grid(&self, program: &Program, cluster: usize) -> Vec<Expr> {
        let mut grid = program.grid.clone();
        self.cluster_axis.iter().for_each(|&axis| grid[axis] = grid[axis].ceil_div(cluster as i64));
        grid
    }

    /// The place in that grid of a tile index.
    pub fn coordinates(&self, grid: &[Expr], cluster: usize, index: &Expr) -> Vec<Expr> {
        self.along_last_axes(grid, 0, cluster, index)
    }

    /// The place in that grid of a tile of an entry, which has `count` tiles along the compacted axis. If programs
    /// differ in length, the last along that axis are taken to be the longest, and go first.
    pub fn compacted_coordinates(
        &self,
        grid: &[Expr],
        cluster: usize,
        [entry, count, index]: [Expr; 3],
    ) -> Vec<Expr> {
        let Some(Compaction { entry_axes, axis, .. }) = self.compaction else { return Vec::new() };
        let mut own = grid[entry_axes..].to_vec();
        let axis = axis - entry_axes;
        let within = if self.has_uneven_programs {
            own.remove(axis);
            own.insert(0, count.clone());
            let mut coordinates = index.unravel(&own);
            let from_end = coordinates.remove(0);
            coordinates.insert(axis, count - from_end - 1);
            coordinates
        } else {
            own[axis] = count;
            self.along_last_axes(&own, entry_axes, cluster, &index)
        };
        [entry.unravel(&grid[..entry_axes]), within].concat()
    }

    /// `grid` has the axes from `first_axis` on.
    fn along_last_axes(
        &self,
        grid: &[Expr],
        first_axis: usize,
        cluster: usize,
        index: &Expr,
    ) -> Vec<Expr> {
        let (Some(group_m), [outer @ .., _, _]) = (self.group_m, grid) else {
            return index.unravel(grid);
        };
        let is_of_clusters = self.cluster_axis == Some(first_axis + outer.len());
        grouped(grid, if is_of_clusters { group_m / cluster } else { group_m }, index).coordinates
    }
}

/// A place in a grid whose last two axes are walked in groups of rows, a column at a time.
struct Grouped {
    coordinates: Vec<Expr>,
    row_in_group: Expr,
    /// Of the group. The last may have fewer rows than the others.
    height: Expr,
}

fn grouped(grid: &[Expr], group_m: usize, index: &Expr) -> Grouped {
    let (outer, matrix) = grid.split_at(grid.len() - 2);
    let (rows, columns) = (&matrix[0], matrix[1].maximum(1));
    let group_m = rows.bounded(1, group_m as i64);
    let mut coordinates = index.unravel(&[outer, &[rows * &columns]].concat());
    let in_matrix = coordinates.pop().unwrap_or_default();
    let first_row = in_matrix.floor_div(&group_m * &columns) * &group_m;
    let in_group = in_matrix.modulo(&group_m * &columns);
    let height = (rows - &first_row).bounded(1, group_m);
    let row_in_group = in_group.modulo(&height);
    coordinates.extend([first_row + &row_in_group, in_group.floor_div(&height)]);
    Grouped { coordinates, row_in_group, height }
}

/// Finds out what programs that are neighbours in the grid have in common.
struct Sharing<'a> {
    program: &'a Program,
    /// The producers' statements.
    producer: Vec<&'a Statement>,
    /// For each of their values, a bit for each axis along which it may differ.
    axes: Vec<u64>,
}

impl<'a> Sharing<'a> {
    fn new(program: &'a Program, producer: &'a Function) -> Self {
        let mut sharing = Sharing {
            program,
            producer: producer.statements(),
            axes: vec![0; producer.types.len()],
        };
        for statement in producer.statements() {
            let axes = sharing.axes_of(&statement.op);
            statement.results.iter().for_each(|result| sharing.axes[result.0] = axes);
        }
        sharing
    }

    fn axes_of(&self, op: &Op) -> u64 {
        let mut axes = op.operands().iter().fold(0, |axes, operand| axes | self.axes[operand.0]);
        for expr in op.exprs() {
            expr.for_each_var(&mut |var| {
                if let Var::Program(axis) = var {
                    axes |= 1 << axis;
                }
            });
        }
        axes
    }

    /// Whether a statement may differ between programs along an axis.
    fn varies(&self, op: &Op, axis: usize) -> bool {
        self.axes_of(op) >> axis & 1 == 1
    }

    fn compaction(&self, producer: &Function) -> Option<Compaction> {
        let function = &self.program.function;
        let (Statement { op: Op::If { condition, otherwise, .. }, .. }, before) =
            function.body.statements.split_last()?
        else {
            return None;
        };
        let is_inert =
            |statement: &Statement| statement.op.is_pure() || matches!(statement.op, Op::Load(_));
        (otherwise.statements.is_empty() && before.iter().all(is_inert)).then_some(())?;
        let Op::Test(test) = producer.definitions()[condition.0]? else { return None };
        let along = |test: &Expr, axis: usize| {
            let (slope, rest) = test.linear_in(Var::Program(axis))?;
            let count = rest + 1;
            let entry_axes = self.axes_of(&Op::Index(count.clone())).checked_ilog2()? as usize + 1;
            let statements = slice(function, &named_values(&count))?
                .statements
                .iter()
                .map(|statement| statement.id)
                .collect();
            (slope.is(-1) && entry_axes <= axis).then_some(Compaction {
                entry_axes,
                axis,
                count,
                statements,
            })
        };
        test.minimands()
            .iter()
            .find_map(|test| (0..self.program.grid.len()).find_map(|axis| along(test, axis)))
    }

    /// Whether all programs along an axis load the same tile.
    fn is_shared(&self, load: &PipelinedLoad, axis: usize) -> bool {
        let is_the_same = |statement: &&Statement| {
            statement.id == load.statement && !self.varies(&statement.op, axis)
        };
        !self.program.grid[axis].is(1) && self.producer.iter().any(is_the_same)
    }

    /// The bytes of those loads in loops that `count`, and that the programs along an axis share.
    fn shared_bytes(
        &self,
        pipelines: &[Pipeline],
        axis: usize,
        counts: fn(&PipelinedLoad) -> bool,
    ) -> usize {
        let loads =
            pipelines.iter().filter(|pipeline| pipeline.in_loop).flat_map(Pipeline::fetched);
        loads
            .filter(|load| counts(load) && self.is_shared(load, axis))
            .map(|load| load.layout.bytes)
            .sum()
    }

    /// The height that makes the programs which run together load the fewest distinct bytes.
    fn group_m(&self, pipelines: &[Pipeline]) -> Option<usize> {
        let rows = self.program.grid.len().checked_sub(2)?;
        let [down, across] =
            [rows, rows + 1].map(|axis| self.shared_bytes(pipelines, axis, |_| true) as f64);
        (down > 0.0 && across > 0.0).then(|| {
            1 << (CONCURRENT_PROGRAMS * down / across).sqrt().log2().round().max(1.0) as u32
        })
    }

    /// The axis along which multicast saves the most.
    ///
    /// Multicast needs equal trip counts. A padding block also recomputes its
    /// neighbour's tile with its stores masked, so the program may not read what it writes.
    fn cluster_axis(&self, pipelines: &[Pipeline]) -> Option<usize> {
        let function = &self.program.function;
        let reads_its_output = function.statements().iter().any(|statement| {
            let access = statement.op.access().filter(|_| !statement.results.is_empty());
            access.is_some_and(|access| function.writes(access.tensor))
        });
        let saved = |axis| self.shared_bytes(pipelines, axis, PipelinedLoad::can_multicast);
        let axes = (0..self.program.grid.len()).rev();
        axes.filter(|&axis| !reads_its_output && self.is_in_lockstep(axis) && saved(axis) > 0)
            .max_by_key(|&axis| saved(axis))
    }

    /// Whether the producers of all programs along an axis take the same branches, and loop as often.
    fn is_in_lockstep(&self, axis: usize) -> bool {
        let mut ops = self.producer.iter().map(|statement| &statement.op);
        ops.all(|op| op.blocks().is_empty() || !self.varies(op, axis))
    }

    fn trip_counts_differ(&self) -> bool {
        let grid = &self.program.grid;
        let mut loops =
            self.producer.iter().filter(|statement| matches!(statement.op, Op::For { .. }));
        loops.any(|statement| {
            (0..grid.len()).any(|axis| !grid[axis].is(1) && self.varies(&statement.op, axis))
        })
    }
}
