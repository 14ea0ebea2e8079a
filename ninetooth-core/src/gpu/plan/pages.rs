//! Proves that a gathered tile is a stack of boxes, as the pages of a KV cache are, each of which TMA can load.

use super::tma::TmaAccess;
use crate::ir::{Access, IndexWidth, Op, Program, Statement, Value, named_values};
use crate::layout::{Points, SwizzledLayout};
use crate::symbolic::{Expr, Var};

/// The fewest rows of a box: one period of the swizzle.
const MIN_ROWS: usize = 8;

/// TMA leaves issue slots to consumers that compute. A thinner `dot` is bound by memory, and `cp.async` serves it as well.
const MIN_DOT_ROWS: usize = 64;

/// The number of a box within the tile, while it is analysed.
const BOX: Var = Var::Local(0);

pub struct Pages {
    /// Of each box.
    pub rows: usize,
    /// Of the box that starts at a row of the tile. It names that row as an element.
    pub access: TmaAccess,
    /// Conditions on the whole tile, under which no length ends within it.
    pub is_whole: Vec<Expr>,
}

impl Pages {
    pub fn of(
        program: &Program,
        access: &Access,
        layout: &SwizzledLayout,
        width: &IndexWidth,
    ) -> Option<Pages> {
        let function = &program.function;
        let is_tall = |statement: &Statement| {
            matches!(statement.op, Op::Dot { .. })
                && function.ty(statement.results[0]).extents()[0] >= MIN_DOT_ROWS
        };
        (program.is_indirect(access)
            && layout.tile.rank() == 2
            && function.statements().into_iter().any(is_tall))
        .then_some(())?;
        let definitions = function.definitions();
        let heights =
            (MIN_ROWS.ilog2()..=layout.rows().trailing_zeros().min(8)).rev().map(|bits| 1 << bits);
        let boxes = heights.map(|rows| Boxes {
            program,
            definitions: &definitions,
            rows,
            count: layout.rows() / rows,
        });
        boxes.into_iter().find_map(|boxes| boxes.pages(access, layout, width))
    }
}

/// One way to cut a tile's rows into boxes.
struct Boxes<'a> {
    program: &'a Program,
    definitions: &'a [Option<&'a Op>],
    rows: usize,
    count: usize,
}

impl Boxes<'_> {
    fn pages(&self, access: &Access, layout: &SwizzledLayout, width: &IndexWidth) -> Option<Pages> {
        let axis = 1 - layout.inner;
        let ty = |value: Value| self.program.function.ty(value);
        let mut indices = access.coordinates.iter().chain(&access.guards).flat_map(named_values);
        let is_one_column =
            |value| ty(value).shape.get(layout.inner).is_none_or(|extent| extent.is(1));
        indices
            .all(|value| is_one_column(value) && self.value_is_constant(value, axis))
            .then_some(())?;

        let mut is_whole = Vec::new();
        let mut guards = Vec::new();
        for guard in &access.guards {
            let last_row = guard.with(Var::Element(axis), &(layout.rows() as i64 - 1).into());
            let is_a_length =
                guard.linear_in(Var::Element(axis)).is_some_and(|(slope, _)| slope.is(-1))
                    && !guard.mentions(|var| var == Var::Element(layout.inner))
                    && named_values(guard).into_iter().all(|value| ty(value).is_single());
            match is_a_length {
                true => is_whole.push(last_row),
                false => guards.push(self.within(guard, axis)),
            }
        }
        let coordinates =
            access.coordinates.iter().map(|coordinate| self.within(coordinate, axis)).collect();
        let mut extents = layout.tile.extents().to_vec();
        extents[axis] = self.rows;
        let one_box = SwizzledLayout::new(
            Points::new(extents),
            layout.inner,
            self.program.tensors[access.tensor].dtype.size(),
        );
        let mut tma = TmaAccess::of_box(
            self.program,
            &Access { coordinates, guards, ..*access },
            (&one_box, self.rows),
            width,
        )
        .ok()?;
        let number =
            Expr::index(Var::Element(axis), layout.rows() as i64).floor_div(self.rows as i64);
        for expr in tma
            .dimensions
            .iter_mut()
            .map(|dimension| &mut dimension.start)
            .chain(&mut tma.conditions)
        {
            *expr = expr.with(BOX, &number);
        }
        (!tma.is_ragged).then_some(Pages { rows: self.rows, access: tma, is_whole })
    }

    /// An index map in terms of the box, and the element within that.
    fn within(&self, expr: &Expr, axis: usize) -> Expr {
        let row = Expr::index(BOX, self.count as i64) * self.rows as i64
            + Expr::index(Var::Element(axis), self.rows as i64);
        expr.with(Var::Element(axis), &row)
    }

    /// Whether it is the same throughout each box, along an axis of its own.
    fn value_is_constant(&self, value: Value, axis: usize) -> bool {
        if self.program.function.ty(value).shape.get(axis).is_none_or(|extent| extent.is(1)) {
            return true;
        }
        let is_constant = |expr: &Expr| self.map_is_constant(expr, axis);
        let test_is_constant = |test: &Expr| is_constant(&test.floor_div(self.rows as i64));
        match self.definitions[value.0] {
            Some(Op::Constant(_)) => true,
            Some(Op::Index(expr)) => is_constant(expr),
            Some(Op::Test(test)) => test_is_constant(test),
            Some(Op::Map(_, operands)) => {
                operands.iter().all(|&operand| self.value_is_constant(operand, axis))
            }
            Some(Op::Load(Access { coordinates, guards, mask: None, .. })) => {
                coordinates.iter().all(is_constant) && guards.iter().all(test_is_constant)
            }
            Some(Op::Remap(source, coordinates)) => {
                coordinates.iter().enumerate().all(|(own, coordinate)| {
                    is_constant(coordinate)
                        || coordinate.as_var() == Some(Var::Element(axis))
                            && self.value_is_constant(*source, own)
                })
            }
            _ => false,
        }
    }

    fn map_is_constant(&self, expr: &Expr, axis: usize) -> bool {
        !self.within(expr, axis).mentions(|var| var == Var::Element(axis))
            && named_values(expr).into_iter().all(|value| self.value_is_constant(value, axis))
    }
}
