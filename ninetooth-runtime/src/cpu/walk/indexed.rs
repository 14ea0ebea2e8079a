//! The short way through a gather or a scatter: a map to which one tile of indices adds a multiple of itself, and
//! which bounds those by scalars. The rest of the map is cut into pieces, and only the indices are read one by one.

use std::cell::Cell;

use ninetooth_core::Result;
use ninetooth_core::ir::{named_values, names_element};
use ninetooth_core::symbolic::{Expr, Var};

use super::{Axis, Context, Named, Scalars, Walk};
use crate::cpu::memory::typed;
use crate::cpu::transfer::{DIMS, Dim};

pub struct Indexed {
    /// The map without the indices, and without their guards.
    rest: Walk,
    indices: Named,
    /// What the position gains for each unit of an index, and the least and the greatest index that exist.
    scalars: [Walk; 3],
}

/// Elements along the innermost dimension of a piece.
pub struct Line<'a> {
    pub count: usize,
    /// The first one's index in the tile's buffer, and the step to the next.
    pub first: i64,
    to: i64,
    /// Likewise for the position, less the share of the indices. `None` if the other guards fail.
    start: Option<i64>,
    from: i64,
    indices: &'a [Cell<i64>],
    index_step: usize,
    scale: i64,
    least: i64,
    greatest: i64,
}

impl Indexed {
    /// The arguments are those of [`Walk::new`].
    pub fn new(
        axes: &[Axis],
        (position, guards): (&Expr, &[Expr]),
        in_order: bool,
        scalars: &mut Scalars,
        named: &dyn Fn(usize) -> Named,
    ) -> Option<Indexed> {
        let mut tiles: Vec<_> = guards.iter().chain([position]).flat_map(named_values).collect();
        tiles.retain(|tile| named(tile.0).strides.iter().any(|&stride| stride > 0));
        tiles.dedup();
        let [tile] = tiles[..] else { return None };
        let var = Var::Value(tile.0);
        let (on_indices, others): (Vec<_>, Vec<_>) = (guards.iter().flat_map(Expr::minimands))
            .partition(|guard| guard.mentions(|other| other == var));
        let mut bounds: [Option<Expr>; 2] = [None, None];
        for guard in on_indices {
            let (sign, rest) = guard.linear_in(var).filter(|(_, rest)| !names_element(rest))?;
            bounds = match (sign.as_constant()?, bounds) {
                (1, [low, high]) => [Some(low.map_or(-&rest, |low| low.maximum(-&rest))), high],
                (-1, [low, high]) => {
                    [low, Some(high.map_or(rest.clone(), |high| high.minimum(&rest)))]
                }
                _ => return None,
            };
        }
        let [low, high] = bounds;
        // Within its guards, an index needs none of the clamps that the map has.
        let position = position.substitute(&|symbol| {
            let [low, high] =
                [low.as_ref().unwrap_or(&symbol.lower), high.as_ref().unwrap_or(&symbol.upper)];
            (symbol.var == var).then(|| Expr::symbol(var, low, high))
        });
        let least = low.unwrap_or(i64::MIN.into());
        let greatest = high.unwrap_or(i64::MAX.into());
        let (scale, rest) = position.linear_in(var).filter(|(scale, _)| !names_element(scale))?;
        let mut scalar =
            |expr: &Expr| Walk::new(Vec::new(), (expr, &[]), false, scalars, named).ok();
        Some(Indexed {
            scalars: [scalar(&scale)?, scalar(&least)?, scalar(&greatest)?],
            rest: Walk::new(axes.to_vec(), (&rest, &others), in_order, scalars, named).ok()?,
            indices: named(tile.0),
        })
    }

    #[inline]
    pub fn for_each_line(
        &self,
        context: &Context<'_>,
        mut visit: impl FnMut(&Line<'_>) -> Result<()>,
    ) -> Result<()> {
        let [scale, least, greatest] = self.scalars.each_ref().map(|walk| walk.scalar(context));
        let (scale, least, greatest) = (scale?, least?, greatest?);
        let all = typed::<i64>(context.frame.view(self.indices.slot).bytes);
        self.rest.for_each_piece(context, &mut |piece| {
            let [inner, outer @ ..] = piece.dims;
            let steps: [usize; DIMS] = piece.dims.map(|dim| self.place_of_index(dim.to));
            let corner = self.place_of_index(piece.first);
            let mut line = Line {
                count: inner.count,
                first: 0,
                to: inner.to,
                start: None,
                from: inner.from,
                indices: all,
                index_step: steps[0],
                scale,
                least,
                greatest,
            };
            for k in 0..outer[2].count {
                for j in 0..outer[1].count {
                    let along = |slope: fn(Dim) -> i64| {
                        let across = slope(outer[1]).wrapping_mul(j as i64);
                        across.wrapping_add(slope(outer[2]).wrapping_mul(k as i64))
                    };
                    line.first = piece.first + along(|dim| dim.to);
                    let mut start = piece.start.wrapping_add(along(|dim| dim.from));
                    let mut place = corner + j * steps[2] + k * steps[3];
                    for _ in 0..outer[0].count {
                        line.start = piece.exists.then_some(start);
                        line.indices = &all[place..];
                        visit(&line)?;
                        line.first += outer[0].to;
                        start = start.wrapping_add(outer[0].from);
                        place += steps[1];
                    }
                }
            }
            Ok(())
        })
    }

    /// Where the tile of indices has the index for an element of the tile. It is linear within a piece.
    #[inline]
    fn place_of_index(&self, element: i64) -> usize {
        let axes =
            self.rest.axes.iter().zip(&self.indices.strides).filter(|(_, stride)| **stride > 0);
        axes.map(|(axis, stride)| element as usize / axis.stride % axis.extent * stride).sum()
    }
}

impl Line<'_> {
    /// If its elements are side by side in the tile, and either do not exist or are side by side in memory too,
    /// the position of the first.
    #[inline(always)]
    pub fn as_run(&self) -> Option<Option<i64>> {
        let is_run = self.start.is_none() || self.index_step == 0 && self.from == 1;
        (self.to == 1 && is_run).then(|| self.position(0))
    }

    /// If it passes the other guards, and its elements and their indices are side by side in their tiles, the position
    /// of each that exists.
    #[inline(always)]
    pub fn as_gather(&self) -> Option<impl Iterator<Item = Option<i64>>> {
        let &Line { from, scale, least, greatest, .. } = self;
        let start = self.start.filter(|_| self.to == 1 && self.index_step == 1)?;
        Some(self.indices[..self.count].iter().map(Cell::get).enumerate().map(
            move |(at, index)| {
                let affine = start.wrapping_add(from.wrapping_mul(at as i64));
                (least <= index && index <= greatest)
                    .then(|| affine.wrapping_add(scale.wrapping_mul(index)))
            },
        ))
    }

    /// Visits each element's index in the tile's buffer, with its position if it exists.
    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(i64, Option<i64>) -> Result<()>) -> Result<()> {
        (0..self.count)
            .try_for_each(|at| visit(self.first + at as i64 * self.to, self.position(at)))
    }

    #[inline(always)]
    fn position(&self, at: usize) -> Option<i64> {
        let affine = self.start?.wrapping_add(self.from.wrapping_mul(at as i64));
        let index = self.indices[at * self.index_step].get();
        (self.least <= index && index <= self.greatest)
            .then(|| affine.wrapping_add(self.scale.wrapping_mul(index)))
    }
}
