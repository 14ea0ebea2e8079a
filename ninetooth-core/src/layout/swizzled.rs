//! The layout of a matrix in shared memory that TMA writes and that `wgmma` and `ldmatrix` read.
//!
//! The matrix is cut along its contiguous axis into panels at most 128 bytes wide, which follow one
//! another. Within a panel, the 16-byte pieces of each row are permuted by the row's number, so that
//! one piece from each of eight rows covers all the banks. A tile of one dimension is a matrix of one row.

use super::{LinearMap, Points, bits};

/// Bytes after which the swizzle repeats, and so the alignment of a matrix.
pub const SWIZZLE_PERIOD: usize = 1024;

#[derive(Clone, Debug)]
pub struct SwizzledLayout {
    pub tile: Points,
    /// The contiguous axis.
    pub inner: usize,
    pub panels: usize,
    pub row_bytes: usize,
    pub panel_bytes: usize,
    /// From a point to its offset in bytes.
    pub offsets: LinearMap,
    /// Its size, rounded up so that a matrix after it is aligned too.
    pub bytes: usize,
}

impl SwizzledLayout {
    pub fn new(tile: Points, inner: usize, size: usize) -> SwizzledLayout {
        let length = tile.extents()[inner];
        let rows = tile.extents().get(1 - inner).copied().unwrap_or(1);
        let row_bytes = (size << length.trailing_zeros()).min(128);
        let panel_bytes = rows.next_power_of_two() * row_bytes;
        let offset = |bit: u64| {
            let along = tile.coordinate(bit, inner) * size;
            let row = if rows > 1 { tile.coordinate(bit, 1 - inner) } else { 0 };
            let plain = along / row_bytes * panel_bytes + row * row_bytes + along % row_bytes;
            (plain ^ (plain >> 3 & (row_bytes - 1) & 0x70)) as u64
        };
        let offsets = LinearMap::new(bits(tile.all()).map(offset).collect());
        let panels = length * size / row_bytes;
        let bytes = (panels - 1) * panel_bytes + rows * row_bytes;
        SwizzledLayout {
            tile,
            inner,
            panels,
            row_bytes,
            panel_bytes,
            offsets,
            bytes: bytes.next_multiple_of(SWIZZLE_PERIOD),
        }
    }

    /// The elements in a row of one panel.
    pub fn columns(&self) -> usize {
        self.tile.extents()[self.inner] / self.panels
    }

    pub fn rows(&self) -> usize {
        self.tile.extents().get(1 - self.inner).copied().unwrap_or(1)
    }
}
