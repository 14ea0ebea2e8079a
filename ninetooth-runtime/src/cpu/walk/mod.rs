//! Cuts a tile into pieces over which an index map is affine and its guards do not change.
//!
//! A piece has up to four dimensions, so the tile of a strided matrix is usually one piece, and so is
//! that of a flattened, broadcast or windowed view, apart from its ragged ends.
//!
//! `cover` cuts any map, and `pointwise` evaluates any map element by element. `boxed` and `indexed` are shorter ways
//! for the usual ones, and a `plane` needs no pieces at all.

mod boxed;
mod cover;
mod indexed;
mod plane;
mod pointwise;
mod scalars;
mod tape;
#[cfg(test)]
mod tests;

use std::cell::Cell;

use ninetooth_core::Result;
use ninetooth_core::limits::RANK;
use ninetooth_core::symbolic::{Expr, Var};

use super::frame::{Arena, Frame};
use super::instructions::vectorised;
use super::memory;
use super::transfer::{DIMS, Dim};
use super::view::Slot;
use boxed::Boxed;
use cover::{Cover, Region, Span};
use indexed::Indexed;
pub use plane::{Plane, Whole};
use pointwise::STRIP;
pub use scalars::{Formula, Register, Scalars, floor_div};
use tape::{Node, Tape};

pub struct Walk {
    axes: Vec<Axis>,
    tape: Tape,
    /// The axes that are longer than 1, from the innermost.
    long_axes: Vec<usize>,
    /// The first region, which spans some of those. The others are stepped through.
    region: Region,
    spanned: usize,
    /// Whether the elements that exist are visited in row-major order, for writes of which several may reach one place.
    in_order: bool,
    /// Whether a tile of indices varies along the innermost axis, so that pieces would be single elements.
    is_pointwise: bool,
    /// Its pieces, if they are the same in every program of every launch.
    fixed: Option<Vec<Piece>>,
    boxed: Option<Boxed>,
    indexed: Option<Box<Indexed>>,
}

/// An axis of a tile, with the distance between its neighbours in the tile's buffer.
#[derive(Clone, Copy)]
pub struct Axis {
    pub extent: usize,
    pub stride: usize,
}

/// A packed tile of `i64` that an index map names.
pub struct Named {
    pub slot: usize,
    /// For each axis of the walk; 0 where the tile is broadcast.
    pub strides: Vec<usize>,
}

/// The values of the variables other than the coordinates of an element.
pub struct Context<'a> {
    pub registers: Vec<Cell<i64>>,
    pub frame: Frame<'a>,
}

#[derive(Clone, Copy)]
pub struct Piece {
    /// Its first element's index in the tile's buffer, and that element's position.
    pub first: i64,
    pub start: i64,
    /// As for a copy from the positions to the tile.
    pub dims: [Dim; DIMS],
    /// Whether the guards hold. If they do not, all its positions are 0.
    pub exists: bool,
}

impl Walk {
    /// `named` describes the tile of each `Var::Value`.
    pub fn new(
        axes: Vec<Axis>,
        (position, guards): (&Expr, &[Expr]),
        in_order: bool,
        scalars: &mut Scalars,
        named: &dyn Fn(usize) -> Named,
    ) -> Result<Walk> {
        let tape = Tape::new(position, guards, scalars, named);
        let mut long_axes: Vec<_> =
            (0..axes.len()).rev().filter(|&axis| axes[axis].extent > 1).collect();
        if !in_order {
            long_axes.sort_by_key(|&axis| axes[axis].stride);
        }
        let mut spans = [Span::FREE; DIMS];
        for (span, &axis) in spans.iter_mut().zip(&long_axes) {
            *span = Span { axis: axis as u32, step: 1, count: axes[axis].extent as u32 };
        }
        let boxed = (long_axes.len() <= DIMS).then(|| Boxed::new(&tape, &axes, &spans)).flatten();
        let indexed =
            Indexed::new(&axes, (position, guards), in_order, scalars, named).map(Box::new);
        let spanned = long_axes.len().min(if in_order { 1 } else { DIMS });
        spans[spanned..].fill(Span::FREE);
        let is_pointwise = long_axes.first().is_some_and(|&axis| {
            tape.nodes
                .iter()
                .any(|node| matches!(node, Node::Named(tile) if tile.strides[axis] > 0))
        });
        let region = Region { origin: [0; RANK], spans };
        let mut walk = Walk {
            axes,
            tape,
            long_axes,
            region,
            spanned,
            in_order,
            is_pointwise,
            fixed: None,
            boxed,
            indexed,
        };
        let varies = |expr: &Expr| expr.mentions(|var| !matches!(var, Var::Element(_)));
        if !guards.iter().chain([position]).any(varies) {
            let mut arena = Arena::default();
            let frame = Frame::new(&mut arena, &[]);
            let mut pieces = Vec::new();
            walk.for_each_piece(
                &Context { registers: scalars.registers(&[]), frame },
                &mut |piece| {
                    pieces.push(*piece);
                    Ok(())
                },
            )?;
            walk.fixed = Some(pieces);
        }
        Ok(walk)
    }

    /// Whether [`Walk::for_each_element`] is faster than a copy of each piece.
    pub fn is_pointwise(&self) -> bool {
        self.is_pointwise || self.indexed.is_some()
    }

    pub fn indexed(&self) -> Option<&Indexed> {
        self.indexed.as_deref()
    }

    /// The map over a whole tile, if it is quick to tell that no edge crosses it.
    #[inline(always)]
    pub fn whole(&self, context: &Context<'_>, tile: &Slot) -> Result<Option<Whole>> {
        let Some(boxed) = &self.boxed else { return Ok(None) };
        self.update_scalars(context)?;
        Ok(boxed.whole(context, tile.columns()))
    }

    pub fn for_each_piece(
        &self,
        context: &Context<'_>,
        visit: &mut dyn FnMut(&Piece) -> Result<()>,
    ) -> Result<()> {
        if let Some(pieces) = &self.fixed {
            return pieces.iter().try_for_each(visit);
        }
        self.update_scalars(context)?;
        match &self.boxed {
            Some(boxed) => boxed.for_each_piece(context, visit),
            None => self.cover(context, visit),
        }
    }

    #[inline(never)]
    fn cover(
        &self,
        context: &Context<'_>,
        visit: &mut dyn FnMut(&Piece) -> Result<()>,
    ) -> Result<()> {
        let mut first = self.region;
        let mut cover = Cover::new(first, !self.in_order);
        loop {
            let position = cover.evaluate(&self.tape, context)?;
            let affine = position.unwrap_or_default();
            let mut dims = [Dim::UNIT; DIMS];
            for (dim, span) in cover.region.spans.iter().enumerate() {
                if span.count > 1 {
                    let spacing = span.step as usize * self.axes[span.axis as usize].stride;
                    let count = span.count as usize;
                    dims[dim] = Dim { count, to: spacing as i64, from: affine.slopes[dim] };
                }
            }
            let index = self.index(&cover.region.origin) as i64;
            visit(&Piece { first: index, start: affine.value, dims, exists: position.is_some() })?;
            if !cover.advance() {
                if !self.step(&mut first.origin, self.spanned) {
                    return Ok(());
                }
                cover.region = first;
            }
        }
    }

    /// Visits each element's index in the tile's buffer, with its position if it exists.
    pub fn for_each_element(
        &self,
        context: &Context<'_>,
        mut visit: impl FnMut(i64, Option<i64>) -> Result<()>,
    ) -> Result<()> {
        if let Some(indexed) = &self.indexed {
            return indexed.for_each_line(context, |line| line.for_each(&mut visit));
        }
        if !self.is_pointwise {
            return self.for_each_piece(context, &mut |piece| {
                piece.for_each_element(|index, at| visit(index, piece.exists.then_some(at)))
            });
        }
        self.update_scalars(context)?;
        let axis = self.long_axes[0];
        let Axis { extent, stride } = self.axes[axis];
        let mut values = vec![[0; STRIP]; self.tape.nodes.len()];
        let mut origin = [0; RANK];
        loop {
            for start in (0..extent).step_by(STRIP) {
                origin[axis] = start as u32;
                let count = STRIP.min(extent - start);
                let exists = vectorised(
                    #[inline(always)]
                    || {
                        pointwise::evaluate(
                            &self.tape,
                            context,
                            &origin,
                            (axis, count),
                            &mut values,
                        )
                    },
                )?;
                let first = self.index(&origin);
                for (at, &position) in values[self.tape.position][..count].iter().enumerate() {
                    visit((first + at * stride) as i64, exists[at].then_some(position))?;
                }
            }
            if !self.step(&mut origin, 1) {
                return Ok(());
            }
        }
    }

    /// The position, for a walk of one element and no guards.
    pub fn scalar(&self, context: &Context<'_>) -> Result<i64> {
        if let Some(boxed) = &self.boxed {
            self.update_scalars(context)?;
            return Ok(boxed.origin(context));
        }
        let mut value = 0;
        self.for_each_piece(context, &mut |piece| {
            value = piece.start;
            Ok(())
        })?;
        Ok(value)
    }

    #[inline]
    fn update_scalars(&self, context: &Context<'_>) -> Result<()> {
        for &(register, formula) in &self.tape.updates {
            context.registers[register].set(match formula {
                Formula::Loaded(slot) => context.element(slot, 0)?,
                _ => formula.evaluate(&context.registers),
            });
        }
        Ok(())
    }

    fn index(&self, origin: &[u32]) -> usize {
        self.axes.iter().zip(origin).map(|(axis, &at)| axis.stride * at as usize).sum()
    }

    /// Moves on along the long axes after the first `skipped`, unless they are at their ends.
    fn step(&self, origin: &mut [u32], skipped: usize) -> bool {
        for &axis in &self.long_axes[skipped..] {
            origin[axis] += 1;
            if (origin[axis] as usize) < self.axes[axis].extent {
                return true;
            }
            origin[axis] = 0;
        }
        false
    }
}

impl Piece {
    pub fn elements(&self) -> usize {
        self.dims.iter().map(|dim| dim.count).product()
    }

    /// Visits each element's index in the tile's buffer, and its position.
    #[inline]
    pub fn for_each_element(&self, mut visit: impl FnMut(i64, i64) -> Result<()>) -> Result<()> {
        self.for_each_line(|first, start| {
            self.along(0, (first, start)).try_for_each(|(index, position)| visit(index, position))
        })
    }

    /// The same, for only the first element of each line along its first dimension.
    #[inline]
    pub fn for_each_line(&self, mut visit: impl FnMut(i64, i64) -> Result<()>) -> Result<()> {
        for block in self.along(3, (self.first, self.start)) {
            for plane in self.along(2, block) {
                self.along(1, plane).try_for_each(|(first, start)| visit(first, start))?;
            }
        }
        Ok(())
    }

    #[inline]
    fn along(&self, dim: usize, (index, position): (i64, i64)) -> impl Iterator<Item = (i64, i64)> {
        let Dim { count, to, from } = self.dims[dim];
        (0..count as i64)
            .map(move |step| (index + step * to, position.wrapping_add(step.wrapping_mul(from))))
    }
}

impl Named {
    fn index(&self, origin: &[u32]) -> usize {
        self.strides.iter().zip(origin).map(|(stride, &at)| stride * at as usize).sum()
    }
}

impl Context<'_> {
    #[inline]
    pub fn get(&self, register: Register) -> i64 {
        self.registers[register].get()
    }

    #[inline]
    fn element(&self, slot: usize, index: usize) -> Result<i64> {
        Ok(memory::get(self.frame.view(slot).bytes, 8, index as i64)? as i64)
    }
}
