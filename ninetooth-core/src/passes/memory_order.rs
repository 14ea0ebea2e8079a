//! Lets an element-wise program follow the order of memory, where that is not the row-major order of its positions.
//!
//! Such a program takes `extent` consecutive positions of a shape, and nothing passes from one to another. So which
//! program takes which position is free. If all tensors are contiguous along one dimension, positions are numbered
//! with that dimension last. If the output is contiguous along one and an input along another, the tile is folded
//! into a matrix that runs along both:
//!
//! ```text
//! out[n, c, h, w] row-major, x channels-last       tile [4096]  ->  [64 of c, 64 of (n, h, w)]
//! ```

use super::tile_axis::TileAxis;
use crate::ir::*;
use crate::limits;
use crate::symbolic::{Expr, Var};

/// The largest stride that counts as contiguous. A pooling steps over a few elements.
const NEAR: i64 = 4;

pub struct MemoryOrder<'a> {
    program: &'a Program,
    axis: TileAxis,
    /// Of the positions.
    shape: &'a [Expr],
    /// The dimension along which the output is contiguous.
    written: usize,
    /// Another one, along which some other tensor is.
    other: Option<usize>,
}

impl<'a> MemoryOrder<'a> {
    /// Whether a tensor is contiguous along any dimension but its last. Nothing else here applies otherwise.
    pub fn is_unusual(tensors: &[Storage]) -> bool {
        tensors.iter().any(|Storage { shape, strides, .. }| {
            let stepped = shape.iter().zip(strides).filter(|(size, _)| !size.is(1));
            stepped.rev().skip(1).any(|(_, stride)| stride.is(1))
        })
    }

    /// `None` if the program is not element-wise, or follows memory as it is.
    pub fn of(program: &'a Program) -> Option<MemoryOrder<'a>> {
        let Program { grid, function, tensors, .. } = program;
        (grid.len() == 1 && MemoryOrder::is_unusual(tensors)).then_some(())?;
        let statements = function.statements();
        let store = statements.iter().find(|statement| statement.op.writes())?;
        let shape = &tensors[store.op.access()?.tensor].shape[..];
        let axis = TileAxis { extent: function.domain(store)?.elements() as i64 };
        let is_whole = grid[0] == shape.iter().product::<Expr>().ceil_div(axis.extent);
        let has_room = function.types.iter().all(|ty| ty.shape.len() < limits::RANK);
        let is_empty = shape.iter().any(|size| size.range().low < 1);
        (axis.extent > 1 && is_whole && has_room && !is_empty).then_some(())?;
        axis.crossings(function)?.is_empty().then_some(())?;

        let mut order = MemoryOrder { program, axis, shape, written: 0, other: None };
        let mut contiguous = Vec::new();
        for &statement in &statements {
            order.is_element_wise(statement).then_some(())?;
            contiguous.extend(order.contiguous_dim(statement));
        }
        order.written = order.contiguous_dim(store)?;
        order.other = contiguous.into_iter().find(|&dim| dim != order.written);
        let is_last = shape[order.written + 1..].iter().all(|size| size.is(1));
        (order.other.is_some() || !is_last).then_some(order)
    }

    /// The folds that waste no more than they must for these arguments.
    pub fn folds(&self, arguments: &[i64]) -> Vec<usize> {
        let Some(other) = self.other else { return Vec::new() };
        let room = |size: &Expr| (evaluate(size, arguments) as u64).next_power_of_two() as i64;
        let rest = self.dims_without(Some(other)).into_iter().map(|dim| &self.shape[dim]);
        let most = [room(&self.shape[other]), room(&rest.product())];
        let extent = self.axis.extent;
        let powers = (1..extent.trailing_zeros()).map(|bit| 1 << bit);
        // A side of under 8 elements wastes most of each sector, unless the tensor is that narrow.
        let suits = |side: i64, most: i64| (most.min(8)..=most).contains(&side);
        let folds = powers.filter(|&fold| suits(fold, most[0]) && suits(extent / fold, most[1]));
        folds.map(|fold| fold as usize).collect()
    }

    /// The program in that order. `None` if it needs a fold, and that one does not divide its tile.
    pub fn follow(&self, fold: usize) -> Option<Program> {
        let fold = if self.other.is_some() { fold as i64 } else { 1 };
        let extent = self.axis.extent / fold;
        let is_valid = fold > 1 && extent > 1 && extent * fold == self.axis.extent;
        (self.other.is_none() || is_valid).then_some(())?;
        let dims = self.dims_without(self.other);
        let sizes: Vec<_> = dims.iter().map(|&dim| self.shape[dim].clone()).collect();
        let count: Expr = sizes.iter().product();
        let mut grid = vec![count.ceil_div(extent)];
        grid.extend(self.other.map(|other| self.shape[other].ceil_div(fold)));

        let source = &self.program.function;
        // Every tile gets a new first axis for the fold.
        let added = usize::from(self.other.is_some());
        let across = Expr::index(Var::Element(0), fold);
        let mut function = source.clone();
        function.body.walk_mut(&mut |statement| {
            let place = self.axis.in_domain(source, statement);
            let own = Expr::index(Var::Element(place.unwrap_or(0) + added), extent);
            let along = Expr::index(Var::Program(0), &grid[0]) * extent + &own;
            let mut position = vec![Expr::default(); self.shape.len()];
            dims.iter().zip(along.unravel(&sizes)).for_each(|(&dim, at)| position[dim] = at);
            let mut guards = vec![&count - along - 1];
            if let Some(other) = self.other {
                position[other] = Expr::index(Var::Program(1), &grid[1]) * fold + &across;
                guards.push(&self.shape[other] - &position[other] - 1);
            }
            for expr in statement.op.exprs_mut() {
                *expr = self.by_position(expr, place).substitute(&|symbol| match symbol.var {
                    Var::Local(dim) => Some(position[dim].clone()),
                    Var::Element(axis) => {
                        Some(Expr::symbol(Var::Element(axis + added), &symbol.lower, &symbol.upper))
                    }
                    _ => None,
                });
            }
            match &mut statement.op {
                Op::Remap(tile, coordinates) => {
                    let from = self.axis.in_tile(source.ty(*tile));
                    from.into_iter().for_each(|from| coordinates[from] = own.clone());
                    if added > 0 && !coordinates.is_empty() {
                        coordinates.insert(0, from.map_or(0.into(), |_| across.clone()));
                    }
                }
                Op::Reduce { axis, .. } | Op::Scan { axis, .. } | Op::Sort { axis, .. } => {
                    *axis += added
                }
                Op::Load(access) | Op::Store(access, _) if place.is_some() => {
                    access.guards.extend(guards)
                }
                _ => {}
            }
        });
        for ty in function.types.iter_mut().filter(|ty| added > 0 && !ty.shape.is_empty()) {
            let place = self.axis.in_tile(ty);
            place.into_iter().for_each(|place| ty.shape[place] = extent.into());
            ty.shape.insert(0, place.map_or(1, |_| fold).into());
        }
        Some(Program { grid, ..self.program.with(rewrite(&function, &Refold)) })
    }

    /// The dimensions in row-major order, but with the written one last.
    fn dims_without(&self, skipped: Option<usize>) -> Vec<usize> {
        let outer =
            (0..self.shape.len()).filter(|&dim| dim != self.written && Some(dim) != skipped);
        outer.chain([self.written]).collect()
    }

    /// The coordinates of a position, as `Var::Local`s.
    fn position(&self) -> Vec<Expr> {
        let coordinate = |(dim, size): (usize, &Expr)| Expr::index(Var::Local(dim), size);
        self.shape.iter().enumerate().map(coordinate).collect()
    }

    /// An index map in terms of the position, in place of the program and the element at `place` in its tile.
    fn by_position(&self, expr: &Expr, place: Option<usize>) -> Expr {
        let Some(place) = place else { return expr.clone() };
        let flat = Expr::ravel(&self.position(), self.shape);
        let first = Expr::index(Var::Program(0), &self.program.grid[0]) * self.axis.extent;
        let expr = expr.with(Var::Element(place), &(&flat - first));
        expr.with(Var::Program(0), &flat.floor_div(self.axis.extent))
    }

    /// Whether it does the same whichever program has a position, and touches no other position's results.
    fn is_element_wise(&self, statement: &Statement) -> bool {
        let Program { function, tensors, .. } = self.program;
        let place = self.axis.in_domain(function, statement);
        let names_program = |expr: &&Expr| expr.mentions(|var| matches!(var, Var::Program(_)));
        let is_own = |access: &Access| {
            let coordinates = access.coordinates.iter().map(|at| self.by_position(at, place));
            place.is_some()
                && tensors[access.tensor].shape == self.shape
                && coordinates.eq(self.position())
        };
        let written = statement.op.access().filter(|access| function.writes(access.tensor));
        (place.is_some() || !statement.op.exprs().iter().any(names_program))
            && !matches!(statement.op, Op::Atomic(..))
            && written.is_none_or(is_own)
    }

    /// The dimension along which an access is contiguous. A broadcast tensor has none, since it stays in the cache.
    fn contiguous_dim(&self, statement: &Statement) -> Option<usize> {
        let access = statement.op.access()?;
        let place = self.axis.in_domain(&self.program.function, statement);
        let strides = &self.program.tensors[access.tensor].strides;
        let terms = access.coordinates.iter().zip(strides);
        let offset: Expr = terms.map(|(at, stride)| self.by_position(at, place) * stride).sum();
        let stepped = || (0..self.shape.len()).filter(|&dim| !self.shape[dim].is(1));
        stepped().all(|dim| offset.mentions(|var| var == Var::Local(dim))).then_some(())?;
        let stride = |dim| Some((offset.linear_in(Var::Local(dim))?.0.as_constant()?.abs(), dim));
        stepped().filter_map(stride).min().filter(|&(stride, _)| stride <= NEAR).map(|(_, dim)| dim)
    }
}
