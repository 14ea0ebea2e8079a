//! Split-K: shares the loop of one program among several, where a launch has too few programs to fill a GPU.
//!
//! It applies to a program whose one loop only adds to what it carries. That becomes two programs. In the first,
//! each takes a range of the iterations, and stores its sums to a scratch tensor. The second adds those up, in a
//! fixed order, and runs all that followed the loop. It works on a few rows of the tile at a time, so that it is
//! spread over the GPU too.
//!
//! A launch of a little over a whole number of waves gains from that in its last wave alone. The first rows of its grid
//! then run as they are, and only the rest are split.

mod slicer;

use rustc_hash::FxHashSet;

use crate::element::Operator;
use crate::ir::*;
use crate::symbolic::{Expr, Symbol, Var};
use slicer::Slicer;

/// About how many elements of the partial sums a program of the second step loads.
const ELEMENTS_TO_ADD: usize = 2048;

/// Up to this many partial sums of an element are added by one thread, and a program adds up about so many elements.
const FEW_SPLITS: i64 = 4;
const ELEMENTS_OF_FEW: usize = 4096;

/// The programs of a kernel, with the one that has `dot`s split so many ways. `None` if it cannot be, or need not.
/// If `wave` is not 1, the rows of the grid that fit whole waves of so many programs are not split.
pub fn split_k(programs: &[Program], splits: usize, wave: usize) -> Option<Vec<Program>> {
    (splits > 1).then_some(())?;
    let place = splittable(programs.iter().map(|program| &program.function))?;
    let mut steps = Vec::new();
    let mut shared = programs[place].clone();
    if let Some((rows, others)) = programs[place].grid.split_first().filter(|_| wave > 1) {
        let in_row = others.iter().product::<Expr>().maximum(1);
        let in_waves = (rows * &in_row).floor_div(wave as i64) * wave as i64;
        let whole = in_waves.floor_div(in_row).minimum(rows);
        steps.push(Rows { first: 0.into(), count: whole.clone() }.of(&shared));
        shared = Rows { count: (rows - &whole).maximum(0), first: whole }.of(&shared);
    }
    let with_rest = |edge| {
        let split = Split::new(&shared, splits, edge)?;
        split.rest().map(|rest| (split, rest))
    };
    let edge = RowEdge::of(&shared);
    let (split, rest) = edge.and_then(|edge| with_rest(Some(edge))).or_else(|| with_rest(None))?;
    steps.extend([split.partial_sums(), rest]);
    let mut all = [&programs[..place], &steps, &programs[place + 1..]].concat();
    all.iter_mut().for_each(|program| program.tensors.clone_from(&split.tensors));
    Some(all)
}

/// Whether one of the programs that [`split_k`] gave is a second step, which adds a few sums of tiles that take several slices.
pub fn adds_few_large_sums(programs: &[Program], place: usize, splits: usize) -> bool {
    let [.., first, second] = &programs[..=place] else { return false };
    (2..=FEW_SPLITS).contains(&(splits as i64))
        && first.apply == second.apply
        && first.function.has_dot()
        && !second.function.has_dot()
        && second.grid.last().is_some_and(|slices| !slices.is(1))
}

/// Which of a kernel's functions may be split, as far as its outline shows: the only one with `dot`s, if they are all
/// in one loop that is its only one, and none feeds another.
pub fn splittable<'a>(functions: impl Iterator<Item = &'a Function>) -> Option<usize> {
    let [(place, function)] =
        Vec::from_iter(functions.enumerate().filter(|(_, function)| function.has_dot()))[..]
    else {
        return None;
    };
    main_loop(function).filter(|_| function.chains().is_empty()).map(|_| place)
}

/// Its place among the outermost statements, if the others only compute, load and then store.
fn main_loop(function: &Function) -> Option<usize> {
    let statements = &function.body.statements;
    let place = statements.iter().position(|statement| matches!(statement.op, Op::For { .. }))?;
    let is_plain =
        |statement: &Statement| statement.op.is_pure() || matches!(statement.op, Op::Load(_));
    let is_simple = statements[..place].iter().all(is_plain)
        && !statements[place].op.blocks()[0].writes()
        && statements[place + 1..]
            .iter()
            .all(|statement| is_plain(statement) || matches!(statement.op, Op::Store(..)));
    is_simple.then_some(place)
}

/// The last row that a program stores, past which it needs no partial sums.
struct RowEdge {
    /// The axis of the grid that goes down the rows.
    axis: usize,
    rows: Expr,
}

impl RowEdge {
    fn of(program: &Program) -> Option<RowEdge> {
        let function = &program.function;
        let statements = function.body.statements.iter();
        let stores = Vec::from_iter(statements.filter_map(|statement| match &statement.op {
            Op::Store(access, value) => Some((access, function.ty(*value))),
            _ => None,
        }));
        let (first, tile) = stores.first()?;
        let height = tile.shape.first()?.as_constant()?;
        let along = |guard: &Expr, axis: usize| {
            let (down, rest) = guard.linear_in(Var::Element(0))?;
            let (step, last) = rest.linear_in(Var::Program(axis))?;
            let rows = last + 1;
            let is_edge = down.is(-1)
                && step.is(-height)
                && rows.is_host()
                && rows.is_non_negative()
                && program.grid[axis] == rows.ceil_div(height)
                && stores.iter().all(|(access, _)| access.guards.contains(guard));
            is_edge.then_some(RowEdge { axis, rows })
        };
        let mut axes = 0..program.grid.len();
        axes.find_map(|axis| first.guards.iter().find_map(|guard| along(guard, axis)))
    }
}

struct Split<'a> {
    program: &'a Program,
    splits: i64,
    /// Of the loop.
    place: usize,
    /// That of each sum, and of each store.
    shape: [Expr; 2],
    edge: Option<RowEdge>,
    /// The program's own, and then the partial sums of each carried value.
    tensors: Vec<Storage>,
}

impl<'a> Split<'a> {
    fn new(program: &'a Program, splits: usize, edge: Option<RowEdge>) -> Option<Self> {
        let function = &program.function;
        let place = main_loop(function)?;
        let Statement { results, op: Op::For { body, .. }, .. } = &function.body.statements[place]
        else {
            return None;
        };
        let shape: [Expr; 2] = function.ty(*results.first()?).shape.clone().try_into().ok()?;
        let uses = function.use_counts();
        let is_a_sum = |place: usize| {
            function.ty(results[place]).shape == shape && only_adds(body, place, &uses)
        };
        (0..results.len()).all(is_a_sum).then_some(())?;
        let mut grid = program.grid.clone();
        let all_partial = match &edge {
            Some(RowEdge { axis, rows }) => {
                grid.remove(*axis);
                vec![grid.iter().product::<Expr>() * splits as i64, rows.clone(), shape[1].clone()]
            }
            None => {
                vec![grid.iter().product::<Expr>() * splits as i64 * &shape[0], shape[1].clone()]
            }
        };
        let partial = |&result: &Value| {
            Storage::packed(function.ty(result).dtype, all_partial.clone(), Home::Scratch)
        };
        let tensors = program.tensors.iter().cloned().chain(results.iter().map(partial)).collect();
        Some(Split { program, splits: splits as i64, place, shape, edge, tensors })
    }

    /// Where a split keeps an element of a carried value. The program has the original's place in the grid.
    fn partial_sum(&self, carried: usize, split: &Expr, [row, column]: [&Expr; 2]) -> Access {
        let tensor = self.program.tensors.len() + carried;
        let mut grid = self.program.grid.clone();
        let index = |(axis, extent)| Expr::index(Var::Program(axis), extent);
        let mut own = Vec::from_iter(grid.iter().enumerate().map(index));
        let Some(RowEdge { axis, rows }) = &self.edge else {
            let tile = Expr::ravel(&own, &grid) * self.splits + split;
            return Access::plain(tensor, vec![tile * &self.shape[0] + row, column.clone()]);
        };
        grid.remove(*axis);
        let row = own.remove(*axis) * &self.shape[0] + row;
        let guards = vec![rows - &row - 1];
        let panel = Expr::ravel(&own, &grid) * self.splits + split;
        Access { guards, ..Access::plain(tensor, vec![panel, row, column.clone()]) }
    }

    /// The first step. Its grid has a new first axis, of the splits.
    fn partial_sums(&self) -> Program {
        let Program { grid, function, .. } = self.program;
        let split = Expr::index(Var::Program(grid.len()), self.splits);
        let mut function = function.clone();
        function.body.statements.truncate(self.place + 1);
        let mut main = function.body.statements.remove(self.place);
        let mut stores = Vec::new();
        if let Op::For { start, end, initial, .. } = &mut main.op {
            let share = (&*end - &*start).maximum(0).ceil_div(self.splits);
            *start = &*start + &split * &share;
            *end = end.minimum(&*start + share);
            let element = [0, 1].map(|axis| Expr::index(Var::Element(axis), &self.shape[axis]));
            for (carried, (initial, &sum)) in initial.iter_mut().zip(&main.results).enumerate() {
                *initial = function.declare(function.ty(sum).clone());
                function.body.statements.push(Statement::detached(vec![*initial], Op::Constant(0)));
                let store = Op::Store(self.partial_sum(carried, &split, element.each_ref()), sum);
                stores
                    .push(Statement { site: main.site, ..Statement::detached(Vec::new(), store) });
            }
        }
        function.body.statements.extend([main].into_iter().chain(stores));
        Program {
            apply: self.program.apply,
            function: rewrite(&function, &LastAxisFirst { rank: grid.len() + 1 }),
            grid: [&[self.splits.into()], &grid[..]].concat(),
            tensors: Vec::new(),
        }
    }

    /// The second step. Its grid has a new last axis, of the slices of a tile's rows.
    fn rest(&self) -> Option<Program> {
        let Program { grid, function, .. } = self.program;
        let [rows, columns] = self.shape.each_ref().map(|extent| extent.offset() as usize);
        let elements = match self.splits <= FEW_SPLITS {
            true => ELEMENTS_OF_FEW,
            false => ELEMENTS_TO_ADD / self.splits as usize,
        };
        let most = (elements / columns).max(1);
        let slice_rows = 1 << most.ilog2().min(rows.trailing_zeros());
        let slices = (rows / slice_rows) as i64;
        let shape = vec![(slice_rows as i64).into(), self.shape[1].clone()];
        let first_row = Expr::index(Var::Program(grid.len()), slices) * slice_rows as i64;
        let mut slicer = Slicer::new(self, shape, first_row);
        let place = slicer.place.clone();

        // A slice may touch only its own elements of what the program writes.
        let accesses =
            function.statements().into_iter().filter_map(|statement| statement.op.access());
        let written: Vec<_> = accesses.filter(|access| function.writes(access.tensor)).collect();
        let tensors: FxHashSet<_> = written.iter().map(|access| access.tensor).collect();
        (tensors.len() == written.len()).then_some(())?;
        for statement in &function.body.statements[self.place + 1..] {
            if let Op::Store(access, value) = &statement.op {
                (function.ty(*value).shape == self.shape).then_some(())?;
                slicer.builder.site = statement.site;
                let value = slicer.whole(*value, &place)?;
                let access = slicer.access(access, &place)?;
                slicer.builder.store(access, value);
            }
        }
        let function = rewrite(&slicer.builder.function(Block::default()), &Refold);
        Some(Program {
            apply: self.program.apply,
            function,
            grid: [&grid[..], &[slices.into()]].concat(),
            tensors: Vec::new(),
        })
    }
}

/// Whether a loop does nothing with a carried value but add to it, perhaps under a mask.
fn only_adds(body: &Block, place: usize, uses: &[usize]) -> bool {
    let definition = |value: Value| {
        let statement = body.statements.iter().find(|statement| statement.results == [value]);
        statement.filter(|_| uses[value.0] == 1).map(|statement| &statement.op)
    };
    let carried = body.parameters[place];
    if body.yields[place] == carried {
        return uses[carried.0] == 1;
    }
    let (sum, reads) = match definition(body.yields[place]) {
        Some(Op::Map(Operator::Select, operands)) if operands[2] == carried => {
            (definition(operands[1]), 2)
        }
        other => (other, 1),
    };
    matches!(sum, Some(Op::Map(Operator::Add, terms)) if terms.contains(&carried))
        && uses[carried.0] == reads
}

/// A range of the first axis of a grid.
struct Rows {
    first: Expr,
    count: Expr,
}

impl Rows {
    fn of(&self, program: &Program) -> Program {
        let mut part = program.with(rewrite(&program.function, self));
        part.grid[0] = self.count.clone();
        part
    }
}

impl Pass for Rows {
    fn symbol(&self, symbol: &Symbol) -> Option<Expr> {
        (symbol.var == Var::Program(0)).then(|| &self.first + Expr::index(symbol.var, &self.count))
    }
}

/// Renumbers the axes of a grid.
struct LastAxisFirst {
    rank: usize,
}

impl Pass for LastAxisFirst {
    fn symbol(&self, symbol: &Symbol) -> Option<Expr> {
        let Var::Program(axis) = symbol.var else { return None };
        Some(Expr::symbol(Var::Program((axis + 1) % self.rank), &symbol.lower, &symbol.upper))
    }
}
