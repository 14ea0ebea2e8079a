//! Buffers in shared memory that live for one layout conversion or one `dot`.

use std::mem;

use super::TileEmitter;
use crate::gpu::plan::smem::SMALL_TEMPORARY_BYTES;

/// Small buffers each get a place of their own, and so need no barrier before their first use. Larger ones all
/// share the space after those.
pub(super) struct Allocator {
    start: usize,
    small: usize,
    large: usize,
    /// Whether there has been a buffer since [`TileEmitter::free_temporaries`].
    is_in_use: bool,
}

impl Allocator {
    pub fn at(start: usize) -> Allocator {
        Allocator { start, small: 0, large: 0, is_in_use: false }
    }

    pub fn bytes(&self) -> usize {
        if self.large > 0 { SMALL_TEMPORARY_BYTES + self.large } else { self.small }
    }

    fn own_place(&mut self, bytes: usize) -> Option<usize> {
        let end = Some(self.small + bytes).filter(|&end| end <= SMALL_TEMPORARY_BYTES)?;
        Some(self.start + mem::replace(&mut self.small, end))
    }

    /// The offset of a buffer, and whether its place has been used before.
    fn allocate(&mut self, bytes: usize, swizzled: bool) -> (usize, bool) {
        self.is_in_use = true;
        if !swizzled && let Some(start) = self.own_place(bytes) {
            return (start, false);
        }
        let is_reused = self.large > 0;
        self.large = self.large.max(bytes);
        (self.start + SMALL_TEMPORARY_BYTES, is_reused)
    }
}

impl TileEmitter<'_> {
    /// The offset of a buffer that no thread is still reading. If `swizzled`, it is aligned for a swizzled layout.
    pub fn temporary(&mut self, bytes: usize, swizzled: bool) -> usize {
        let (start, is_reused) = self.temporaries.allocate(bytes, swizzled);
        if is_reused || self.open_loops > 0 {
            self.barrier();
        }
        start
    }

    /// Waits until no thread reads any buffer.
    pub fn free_temporaries(&mut self) {
        self.barrier();
        self.temporaries.is_in_use = false;
    }

    /// The offsets of several buffers that are in use at once. No loop may start between
    /// [`free_temporaries`](Self::free_temporaries) and this.
    pub(super) fn temporaries(&mut self, sizes: &[usize]) -> Vec<usize> {
        if self.temporaries.is_in_use {
            self.barrier();
        }
        let places: Vec<_> =
            sizes.iter().map(|&bytes| (self.temporaries.own_place(bytes), bytes)).collect();
        let large = places.iter().filter(|(own, _)| own.is_none()).map(|(_, bytes)| bytes);
        let (mut next, _) = self.temporaries.allocate(large.sum(), true);
        let place = |(own, bytes): (Option<usize>, usize)| {
            own.unwrap_or_else(|| {
                next += bytes;
                next - bytes
            })
        };
        places.into_iter().map(place).collect()
    }
}
