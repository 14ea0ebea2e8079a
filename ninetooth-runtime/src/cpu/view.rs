//! Where the elements of a tile are.
//!
//! Vector loops see a tile as rows of whole chunks of [`LANES`] elements. If its innermost extent is no
//! multiple of that, it counts as one long row, whose last chunk is padded with undefined elements.
//!
//! ```text
//!                                  pitch           step
//! a buffer, or a packed tensor     one row         one chunk
//! part of a wider tensor           its stride      one chunk
//! a row, broadcast                 0               one chunk
//! a column, broadcast              one chunk       0
//! a scalar, broadcast              0               0
//! ```

use super::memory::Bytes;

/// The elements in a chunk.
pub const LANES: usize = 16;

#[derive(Clone, Copy, Default)]
pub struct View<'a> {
    /// From its first element on.
    pub bytes: Bytes<'a>,
    /// The bytes from one row to the next, and from one chunk of a row to the next.
    pub pitch: usize,
    pub step: usize,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub rows: usize,
    /// In each row.
    pub chunks: usize,
}

/// Kinds of view. Whatever can read one kind can read those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// Packed, in the tile's own buffer.
    Owned,
    /// Packed, perhaps in a tensor.
    Packed,
    /// With any pitch.
    Pitched,
    /// With any pitch and step.
    Broadcast,
}

/// A tile's numbered buffer, and what is known of the tile before it runs.
#[derive(Clone, Copy)]
pub struct Slot {
    pub index: usize,
    /// The bytes in an element.
    pub size: usize,
    pub elements: usize,
    pub shape: Shape,
    /// The last form that all its readers accept.
    pub loosest: Form,
}

impl<'a> View<'a> {
    /// Rows that are `pitch` elements apart.
    pub fn pitched(bytes: Bytes<'a>, size: usize, pitch: usize) -> View<'a> {
        View { bytes, pitch: pitch * size, step: LANES * size }
    }

    /// The same view from so many bytes further on.
    pub fn after(self, bytes: usize) -> View<'a> {
        View { bytes: &self.bytes[bytes..], ..self }
    }

    pub fn is_uniform(&self) -> bool {
        self.pitch == 0 && self.step == 0
    }
}

impl Shape {
    pub fn new(rows: usize, chunks: usize) -> Shape {
        Shape { rows, chunks }
    }

    /// `innermost` is the extent along which neighbours are next to each other.
    pub fn of_tile(elements: usize, innermost: usize) -> Shape {
        match innermost.is_multiple_of(LANES) {
            true => Shape::new(elements / innermost, innermost / LANES),
            false => Shape::new(1, elements.div_ceil(LANES)),
        }
    }
}

impl Slot {
    /// The elements in a row, padding included.
    pub fn columns(&self) -> usize {
        self.shape.chunks * LANES
    }

    pub fn packed<'a>(&self, bytes: Bytes<'a>) -> View<'a> {
        View::pitched(bytes, self.size, self.columns())
    }

    /// How many elements of memory a view has between two elements of the tile that are `elements`
    /// apart, which is either less than a row or a number of whole rows.
    pub fn distance(&self, view: &View<'_>, elements: usize) -> usize {
        match self.shape.rows > 1 && elements >= self.columns() {
            true => elements / self.columns() * (view.pitch / self.size),
            false => elements,
        }
    }
}
