//! The short way through the usual map: one that is affine over the whole tile, and whose guards each bound one axis.
//! The elements that exist are then a box, and at most two pieces for each axis lie around it.

use ninetooth_core::Result;

use super::cover::Span;
use super::scalars::{Register, floor_div};
use super::tape::{Node, NodeId, Tape};
use super::{Axis, Context, Piece, Plane, Whole};
use crate::cpu::transfer::{DIMS, Dim};

pub struct Boxed {
    /// The tile, with no slopes yet.
    dims: [Dim; DIMS],
    position: Linear,
    /// Each has at most one term.
    guards: Vec<Linear>,
}

/// A scalar, plus the coordinates along some dimensions of a piece that each have a scalar slope, or else a slope of 1.
struct Linear {
    constant: Option<Register>,
    terms: Vec<(usize, Option<Register>)>,
}

impl Boxed {
    /// `spans` must cover the tile.
    pub fn new(tape: &Tape, axes: &[Axis], spans: &[Span; DIMS]) -> Option<Boxed> {
        let dim_of = |node: NodeId| {
            let Node::Element(axis) = tape.nodes[node] else { return None };
            spans.iter().position(|span| span.count > 1 && span.axis as usize == axis)
        };
        let linear = |node: NodeId| match &tape.nodes[node] {
            Node::Sum(constant, terms) => {
                let terms = terms.iter().map(|&(slope, term)| Some((dim_of(term)?, Some(slope))));
                Some(Linear { constant: Some(*constant), terms: terms.collect::<Option<_>>()? })
            }
            _ => Some(Linear { constant: None, terms: vec![(dim_of(node)?, None)] }),
        };
        let guards = tape.nodes.iter().filter_map(|node| match node {
            Node::Guard(tested) => Some(linear(*tested).filter(|guard| guard.terms.len() <= 1)),
            _ => None,
        });
        let dim = |span: &Span| match span.count {
            1 => Dim::UNIT,
            count => Dim::new(count as usize, axes[span.axis as usize].stride, 0),
        };
        Some(Boxed {
            dims: spans.each_ref().map(dim),
            position: linear(tape.position)?,
            guards: guards.collect::<Option<_>>()?,
        })
    }

    /// The position of the first element.
    #[inline]
    pub fn origin(&self, context: &Context<'_>) -> i64 {
        self.position.constant.map_or(0, |at| context.get(at))
    }

    /// `None` if only some elements exist, or the map is not affine in rows of so many columns.
    #[inline(always)]
    pub fn whole(&self, context: &Context<'_>, columns: usize) -> Option<Whole> {
        let slope_of = |slope: Option<Register>| slope.map_or(1, |at| context.get(at));
        let mut all_exist = true;
        for Linear { constant, terms } in &self.guards {
            let value = constant.map_or(0, |at| context.get(at));
            let reach = terms.first().map_or(0, |&(dim, slope)| {
                slope_of(slope).saturating_mul(self.dims[dim].count as i64 - 1)
            });
            if value.saturating_add(reach.max(0)) < 0 {
                return Some(Whole::Missing);
            }
            all_exist &= value.saturating_add(reach.min(0)) >= 0;
        }
        let [inner, outer, further, _] = &self.dims;
        (all_exist && inner.to <= 1).then_some(())?;
        let (mut along, mut down) = (0i64, 0i64);
        for &(dim, slope) in &self.position.terms {
            along = along.wrapping_add(if dim == 0 { slope_of(slope) } else { 0 });
            down = down.wrapping_add(if dim == 0 { 0 } else { slope_of(slope) });
        }
        (further.count == 1 || self.position.terms.is_empty()).then_some(())?;
        let outer = Dim { from: down, ..*outer };
        Plane::new(self.origin(context), Dim { from: along, ..*inner }, outer, columns)
            .map(Whole::Present)
    }

    #[inline]
    pub fn for_each_piece(
        &self,
        context: &Context<'_>,
        visit: &mut dyn FnMut(&Piece) -> Result<()>,
    ) -> Result<()> {
        let get =
            |register: Option<Register>, absent| register.map_or(absent, |at| context.get(at));
        let mut piece = Piece { first: 0, start: 0, dims: self.dims, exists: false };
        let mut ranges = self.dims.map(|dim| 0..dim.count as i64);
        for Linear { constant, terms } in &self.guards {
            let value = get(*constant, 0);
            let (dim, slope) = terms.first().map_or((0, 0), |&(dim, slope)| (dim, get(slope, 1)));
            let range = &mut ranges[dim];
            match slope {
                0 if value < 0 => range.end = 0,
                0 => {}
                1.. => range.start = range.start.max(floor_div(value, slope).saturating_neg()),
                _ => range.end = range.end.min(floor_div(value, -slope).saturating_add(1)),
            }
        }
        if ranges.iter().any(|range| range.is_empty()) {
            return visit(&piece);
        }
        for (dim, range) in ranges.iter().enumerate().rev() {
            let Dim { count, to, .. } = piece.dims[dim];
            for outside in [0..range.start, range.end..count as i64] {
                if !outside.is_empty() {
                    let mut missing = Piece { first: piece.first + outside.start * to, ..piece };
                    missing.dims[dim].count = (outside.end - outside.start) as usize;
                    visit(&missing)?;
                }
            }
            piece.first += range.start * to;
            piece.dims[dim].count = (range.end - range.start) as usize;
        }
        piece.exists = true;
        piece.start = self.origin(context);
        for &(dim, slope) in &self.position.terms {
            let slope = get(slope, 1);
            piece.dims[dim].from = piece.dims[dim].from.wrapping_add(slope);
            piece.start = piece.start.wrapping_add(slope.wrapping_mul(ranges[dim].start));
        }
        visit(&piece)
    }
}
