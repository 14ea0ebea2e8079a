//! Proves that TMA can move a tile: that the tile is a box of a tensor map, and that the map's bounds are
//! exactly the edges that the access's guards test.
//!
//! A map's bounds are fixed at launch, but its rows may still end at a loaded length. The map then has 2^30 rows,
//! and a box starts so near their end that they end where the tile must. Two further dimensions move it back to its
//! place in the tensor, since addresses wrap at 2^64. The method is that of Triton's ragged descriptors.
//!
//! ```text
//! offset of row i = (2^30 - present + i) * stride + 2^30 * (2^34 - stride) + (first + present) * stride
//!                   in bounds if i < present        cancels the 2^30 rows
//! ```
//!
//! A map that simply starts before its tensor will not do: an H100 faults if that address is not mapped.
//!
//! The rules are those of `cuTensorMapEncodeTiled`, and [`NoTma`] lists them.

use std::fmt;

use super::require;
use crate::ir::{Access, IndexWidth, Program, Storage, names_element};
use crate::layout::SwizzledLayout;
use crate::symbolic::{Expr, Var};
use crate::target::{Arch, Feature};

/// The most dimensions of a tensor map.
const MAX_RANK: usize = 5;

/// Strides must be below this many bytes.
const MAX_STRIDE: i64 = 1 << 40;

/// The rows of a map that a loaded length ends, and the stride in bytes that takes so many once round the addresses.
const RAGGED_ROWS: i64 = 1 << 30;
const WRAPPING_STRIDE: i64 = 1 << 34;

/// What addresses, strides and the start of a box must be multiples of, in bytes.
pub const TMA_ALIGNMENT: usize = 16;

/// An access as TMA makes it.
pub struct TmaAccess {
    pub tensor: usize,
    /// The tile runs along the first two, and the first is contiguous.
    pub dimensions: Vec<Dimension>,
    /// Guards that are the same for all elements. Where one fails, the whole tile is missing.
    pub conditions: Vec<Expr>,
    /// Whether a loaded length ends its rows.
    pub is_ragged: bool,
}

/// A dimension of a tensor map.
#[derive(Clone)]
pub struct Dimension {
    /// The coordinate of the tile's first element.
    pub start: Expr,
    pub size: Expr,
    /// In bytes.
    pub stride: Expr,
}

/// Why TMA cannot make an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoTma {
    Target,
    WideIndices,
    Indirect,
    /// The tile's rows in shared memory have this many bytes.
    ShortRows(usize),
    /// The tile has this many rows.
    Rows(usize),
    Address,
    /// A guard is neither a bound of one of the tensor's dimensions, nor an end of the tile's rows.
    Edge,
    NotABox,
    NotContiguous,
    Start,
    Stride,
    Rank,
}

impl TmaAccess {
    /// `layout` is that of the tile in shared memory, or of each part of it. The whole tile has `rows` rows.
    pub fn of(
        program: &Program,
        access: &Access,
        (layout, rows): (&SwizzledLayout, usize),
        arch: Arch,
        width: &IndexWidth,
    ) -> Result<TmaAccess, NoTma> {
        require(arch.has(Feature::Tma), NoTma::Target)?;
        require(!program.is_indirect(access), NoTma::Indirect)?;
        TmaAccess::of_box(program, access, (layout, rows), width)
    }

    /// The same, given that each value that the access names is the same for all its elements.
    pub(super) fn of_box(
        program: &Program,
        access: &Access,
        (layout, rows): (&SwizzledLayout, usize),
        width: &IndexWidth,
    ) -> Result<TmaAccess, NoTma> {
        let storage = &program.tensors[access.tensor];
        require(layout.row_bytes >= TMA_ALIGNMENT, NoTma::ShortRows(layout.row_bytes))?;
        // Each panel must start at a multiple of 128 bytes.
        let is_one_row = rows == 1 && (layout.panels == 1 || layout.row_bytes == 128);
        require(layout.rows().is_multiple_of(8) || is_one_row, NoTma::Rows(layout.rows()))?;
        require(storage.alignment >= TMA_ALIGNMENT, NoTma::Address)?;

        let dimensions = merged_dimensions(program, access);
        let mut tma = TmaAccess {
            tensor: access.tensor,
            dimensions,
            conditions: Vec::new(),
            is_ragged: false,
        };
        let others: Vec<_> =
            access.guards.iter().filter(|guard| !tma.absorb_guard(guard)).collect();
        let lengths = others.into_iter().map(|guard| rows_left(guard, 1 - layout.inner));
        let length = lengths
            .collect::<Option<Vec<_>>>()
            .ok_or(NoTma::Edge)?
            .into_iter()
            .reduce(|a, b| a.minimum(b));
        tma.put_tile_axes_first(layout)?;
        length.map_or(Ok(()), |length| tma.end_rows(&length, rows, width))?;
        tma.drop_empty_dimensions();
        tma.check_map(storage.dtype.size() as i64)?;
        require(tma.is_narrow(width), NoTma::WideIndices).map(|()| tma)
    }

    pub(super) fn is_narrow(&self, width: &IndexWidth) -> bool {
        let fits = |Dimension { start, size, stride }: &Dimension| {
            width.is_narrow(start)
                && width.is_narrow(size)
                && width.is_narrow(&stride.floor_div(MAX_STRIDE >> 31))
        };
        self.dimensions.iter().all(fits)
    }

    /// Makes the map's rows end after the first `length` of a tile that has `rows`.
    fn end_rows(&mut self, length: &Expr, rows: usize, width: &IndexWidth) -> Result<(), NoTma> {
        let Dimension { start, size, stride } = self.dimensions[1].clone();
        require(start.is_non_negative(), NoTma::Edge)?;
        let present = length.minimum(&size - &start).bounded(0, rows as i64);
        require(width.is_narrow(&stride.floor_div(WRAPPING_STRIDE >> 31)), NoTma::WideIndices)?;
        self.dimensions[1] = Dimension {
            start: -&present + RAGGED_ROWS,
            size: RAGGED_ROWS.into(),
            stride: stride.clone(),
        };
        self.dimensions.extend([
            Dimension {
                start: RAGGED_ROWS.into(),
                size: (RAGGED_ROWS + 1).into(),
                stride: -&stride + WRAPPING_STRIDE,
            },
            Dimension { start: start + present, size: size + 1, stride },
        ]);
        self.is_ragged = true;
        Ok(())
    }

    /// Makes a guard a condition on the whole tile, or a bound of the map. Gives whether it could.
    pub(super) fn absorb_guard(&mut self, guard: &Expr) -> bool {
        if !names_element(guard) {
            self.conditions.push(guard.clone());
            return true;
        }
        let upper_bound = |dimension: &Dimension| guard + &dimension.start + 1;
        if let Some(bounded) =
            self.dimensions.iter_mut().find(|dimension| upper_bound(dimension).is_host())
        {
            bounded.size = bounded.size.minimum(upper_bound(bounded));
            return true;
        }
        // TMA treats negative coordinates as out of bounds by itself.
        self.dimensions.iter().any(|dimension| dimension.start == *guard)
    }

    /// Finds the dimension along which each axis of the tile runs in steps of 1.
    fn put_tile_axes_first(&mut self, layout: &SwizzledLayout) -> Result<(), NoTma> {
        for (place, axis) in [layout.inner, 1 - layout.inner].into_iter().enumerate() {
            if place == 1 && layout.rows() == 1 {
                let stride = (TMA_ALIGNMENT as i64).into();
                self.dimensions.insert(1, Dimension { start: 0.into(), size: 1.into(), stride });
                break;
            }
            let element = Expr::index(Var::Element(axis), layout.tile.extents()[axis] as i64);
            let follows = |Dimension { start, .. }: &Dimension| {
                names_element(start) && !names_element(&(start - &element))
            };
            let found = self.dimensions.iter().position(follows).ok_or(NoTma::NotABox)?;
            self.dimensions[found].start = &self.dimensions[found].start - element;
            self.dimensions.swap(place, found);
        }
        Ok(())
    }

    /// A map may have no size of 0, and needs no dimension that the tile does not move along.
    fn drop_empty_dimensions(&mut self) {
        for dimension in &mut self.dimensions {
            let is_filled = &dimension.size - 1;
            self.conditions.extend(Some(is_filled).filter(|test| !test.is_non_negative()));
            dimension.size = dimension.size.maximum(1);
        }
        let outer = self.dimensions.split_off(2).into_iter();
        self.dimensions
            .extend(outer.filter(|dimension| !dimension.start.is(0) && !dimension.stride.is(0)));
    }

    fn check_map(&self, element_bytes: i64) -> Result<(), NoTma> {
        let alignment = TMA_ALIGNMENT as i64;
        let (inner, outer) = (&self.dimensions[0], &self.dimensions[1..]);
        let is_aligned = |Dimension { stride, .. }: &Dimension| {
            stride.is_multiple_of(alignment) && !stride.is(0)
        };
        require(
            self.dimensions.iter().all(|dimension| !names_element(&dimension.start)),
            NoTma::NotABox,
        )?;
        require(inner.stride.is(element_bytes), NoTma::NotContiguous)?;
        require(outer.iter().all(is_aligned), NoTma::Stride)?;
        require((&inner.start * element_bytes).is_multiple_of(alignment), NoTma::Start)?;
        require(self.dimensions.len() <= MAX_RANK, NoTma::Rank)
    }

    /// Its `CUtensorMapL2promotion`: 3 for fetches of 256 bytes, unless those would straddle rows, and then 2 for 128.
    pub fn l2_promotion(&self) -> Expr {
        -self.dimensions[1].stride.modulo(256).minimum(1) + 3
    }

    /// The rows of the last box that has any, if boxes of `rows` rows always start a whole number of boxes apart.
    pub fn rows_of_last_box(&self, rows: usize) -> Option<Expr> {
        let Dimension { start, size, .. } = &self.dimensions[1];
        let rows = rows as i64;
        let first = start.substitute(&|symbol| (!symbol.var.is_host()).then(Expr::default));
        (!self.is_ragged
            && rows > 1
            && start.is_non_negative()
            && (start - &first).is_multiple_of(rows))
        .then(|| (size - first - 1).modulo(rows) + 1)
    }
}

/// For a guard that holds for a tile's first so many rows, their number.
fn rows_left(guard: &Expr, axis: usize) -> Option<Expr> {
    let (slope, rest) = guard.linear_in(Var::Element(axis))?;
    (slope.is(-1) && !names_element(&rest)).then(|| rest + 1)
}

/// The tensor's dimensions from the last to the first, each with its coordinate as its start. Neighbours that
/// the kernel flattened, and that are contiguous in memory, become one.
fn merged_dimensions(program: &Program, access: &Access) -> Vec<Dimension> {
    let storage = &program.tensors[access.tensor];
    let Storage { shape, strides, dtype, .. } = storage;
    let mut dimensions = Vec::new();
    let mut end = shape.len();
    while let Some(last) = end.checked_sub(1) {
        let is_packed = |&axis: &usize| strides[axis] == &shape[axis + 1] * &strides[axis + 1];
        let flattened = |first: usize| {
            let next = |outer: Expr, axis: usize| {
                (outer * &shape[axis] + &access.coordinates[axis]).recombine()
            };
            (first, (first + 1..=last).fold(access.coordinates[first].clone(), next))
        };
        let runs = [last].into_iter().chain((0..last).rev().take_while(is_packed));
        let (first, start) =
            runs.map(flattened).min_by_key(|(_, start)| start.size()).unwrap_or_default();
        let size = shape[first..end].iter().product();
        dimensions.push(Dimension { start, size, stride: &strides[last] * dtype.size() as i64 });
        end = first;
    }
    dimensions
}

impl fmt::Display for NoTma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            NoTma::Target => write!(f, "the target has none"),
            NoTma::WideIndices => write!(
                f,
                "a coordinate may need 64 bits: a dimension has over 2^31 elements, or the code must serve any size"
            ),
            NoTma::Indirect => write!(f, "its elements are gathered through a tile of indices"),
            NoTma::ShortRows(bytes) => write!(
                f,
                "the tile's rows come in pieces of {bytes} bytes, and TMA moves multiples of 16: use a wider tile"
            ),
            NoTma::Rows(rows) => {
                write!(
                    f,
                    "the tile's number of rows is {rows}, and the swizzle needs a multiple of 8"
                )
            }
            NoTma::Address => write!(f, "the tensor starts at an address that 16 does not divide"),
            NoTma::Edge => write!(
                f,
                "the tile has an edge that is no bound of the tensor, such as a loaded length along its contiguous dimension"
            ),
            NoTma::NotABox => {
                write!(f, "the tile is not a rectangle of two of the tensor's dimensions")
            }
            NoTma::NotContiguous => write!(f, "neither dimension of the tile has a stride of 1"),
            NoTma::Start => {
                write!(f, "the tile's first column may not be at a multiple of 16 bytes")
            }
            NoTma::Stride => write!(
                f,
                "a stride of the tensor is 0, or is no multiple of 16 bytes: pad its rows, and slice the padding off"
            ),
            NoTma::Rank => {
                write!(f, "the tile moves along over {MAX_RANK} dimensions of the tensor")
            }
        }
    }
}
