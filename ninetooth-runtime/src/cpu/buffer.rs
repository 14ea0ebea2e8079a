//! The memory of one tile.

use std::ops::{Deref, DerefMut, Range};

/// Words in a cache line.
const LINE: usize = 8;

/// Words that start on a cache line, since a vector that straddles two costs twice as much.
#[derive(Default)]
pub struct Buffer {
    words: Vec<u64>,
    used: Range<usize>,
}

impl Buffer {
    pub fn new(length: usize) -> Buffer {
        let words = vec![0u64; length + LINE];
        let start = words.as_ptr().align_offset(8 * LINE).min(LINE);
        Buffer { words, used: start..start + length }
    }
}

impl Deref for Buffer {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.words[self.used.clone()]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u64] {
        &mut self.words[self.used.clone()]
    }
}
