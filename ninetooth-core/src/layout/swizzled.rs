//! The layout of a matrix in shared memory that TMA writes and that `wgmma` and `ldmatrix` read.
//!
//! The matrix is cut along its contiguous axis into panels at most 128 bytes wide, which follow one
//! another. Within a panel, the 16-byte pieces of each row are permuted by the row's number, so that
//! one piece from each of eight rows covers all the banks. A tile of one dimension is a matrix of one row.

use super::{LinearMap, Points, bits};

/// Bytes after which the swizzle repeats, and so the alignment of a matrix.
pub const SWIZZLE_PERIOD: usize = 1024;

/// The bytes of a row under the widest swizzle.
const WIDEST_PANEL: usize = 128;

#[derive(Clone, Debug)]
pub struct SwizzledLayout {
    pub tile: Points,
    /// The contiguous axis.
    pub inner: usize,
    pub panels: usize,
    /// The elements in a row of one panel, and their bytes.
    pub columns: usize,
    pub row_bytes: usize,
    pub panel_bytes: usize,
    /// From a point to its offset in bytes.
    pub offsets: LinearMap,
    /// Its size, rounded up so that a matrix after it is aligned too.
    pub bytes: usize,
}

impl SwizzledLayout {
    /// Its panels divide the rows.
    pub fn new(tile: Points, inner: usize, size: usize) -> SwizzledLayout {
        let row_bytes = (size << tile.extents()[inner].trailing_zeros()).min(WIDEST_PANEL);
        SwizzledLayout::with_panels_of(row_bytes, tile, inner, size)
    }

    /// The same matrix in the widest panels, if those are not its own and the last leaves at most an eighth of all unused.
    /// TMA moves a row of 128 bytes about as fast as a shorter one.
    pub fn widened(&self) -> Option<SwizzledLayout> {
        let used = self.panels * self.row_bytes;
        let unused = used.next_multiple_of(WIDEST_PANEL) - used;
        let size = self.row_bytes / self.columns;
        (unused > 0 && 7 * unused <= used).then(|| {
            SwizzledLayout::with_panels_of(WIDEST_PANEL, self.tile.clone(), self.inner, size)
        })
    }

    fn with_panels_of(row_bytes: usize, tile: Points, inner: usize, size: usize) -> SwizzledLayout {
        let length = tile.extents()[inner];
        let rows = tile.extents().get(1 - inner).copied().unwrap_or(1);
        let panel_bytes = rows.next_power_of_two() * row_bytes;
        let offset = |bit: u64| {
            let along = tile.coordinate(bit, inner) * size;
            let row = if rows > 1 { tile.coordinate(bit, 1 - inner) } else { 0 };
            let plain = along / row_bytes * panel_bytes + row * row_bytes + along % row_bytes;
            (plain ^ (plain >> 3 & (row_bytes - 1) & 0x70)) as u64
        };
        let offsets = LinearMap::new(bits(tile.all()).map(offset).collect());
        let panels = (length * size).div_ceil(row_bytes);
        let bytes = (panels - 1) * panel_bytes + rows * row_bytes;
        SwizzledLayout {
            tile,
            inner,
            panels,
            columns: row_bytes / size,
            row_bytes,
            panel_bytes,
            offsets,
            bytes: bytes.next_multiple_of(SWIZZLE_PERIOD),
        }
    }

    pub fn rows(&self) -> usize {
        self.tile.extents().get(1 - self.inner).copied().unwrap_or(1)
    }
}
