//! Maps that are affine over a whole tile, as vector loops see it. Such a tile can be a view, or a broadcast.

use super::Piece;
use crate::cpu::transfer::{Dim, merged};
use crate::cpu::view::Slot;

/// The position of a tile's first element, and its slopes from row to row and along a row.
#[derive(Clone, Copy)]
pub struct Plane {
    pub start: i64,
    pub down: i64,
    pub along: i64,
}

/// A tile that no edge crosses.
#[derive(Clone, Copy)]
pub enum Whole {
    Missing,
    Present(Plane),
}

impl Plane {
    /// `None` unless the two dimensions make one line, or the inner one is a row of so many columns.
    #[inline(always)]
    pub fn new(start: i64, inner: Dim, outer: Dim, columns: usize) -> Option<Plane> {
        let along = inner.from;
        if outer.count == 1 || outer.from == along.wrapping_mul(inner.count as i64) {
            return Some(Plane { start, down: along.wrapping_mul(columns as i64), along });
        }
        (inner.count == columns).then_some(Plane { start, down: outer.from, along })
    }

    pub fn is_uniform(self) -> bool {
        self.down == 0 && self.along == 0
    }
}

impl Piece {
    /// `None` unless it is the whole tile, and is affine in the tile's rows and columns.
    #[inline]
    pub fn as_plane(&self, tile: &Slot) -> Option<Plane> {
        (self.elements() == tile.elements).then_some(())?;
        let is_line = self.dims[0].count == tile.elements;
        let [inner, outer, further, _] = if is_line { self.dims } else { merged(self.dims) };
        Plane::new(self.start, inner, outer, tile.columns()).filter(|_| further.count == 1)
    }
}
