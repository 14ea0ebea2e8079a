//! One thread's buffers, and the view that each slot has at present.
//!
//! A view is of its slot's own buffer, or of a tensor that the `apply` does not write. So it stays
//! valid until its slot is assigned again.

use std::cell::Cell;

use super::memory::{Bytes, LINE};
use super::single::Word;
use super::view::{Form, Slot, View};

/// The memory of all buffers. It keeps what earlier launches left in it.
#[derive(Default)]
pub struct Arena(Vec<u8>);

pub struct Frame<'a>(Vec<Entry<'a>>);

/// A view's parts have cells of their own. One copy of all would have to wait for the stores that had just made them.
#[derive(Default)]
struct Entry<'a> {
    buffer: Cell<Bytes<'a>>,
    bytes: Cell<Bytes<'a>>,
    pitch: Cell<usize>,
    step: Cell<usize>,
}

impl<'a> Frame<'a> {
    /// `sizes` are the bytes in each buffer, which are whole cache lines.
    pub fn new(arena: &'a mut Arena, sizes: &[usize]) -> Frame<'a> {
        let needed = sizes.iter().sum::<usize>() + LINE;
        if arena.0.len() < needed {
            arena.0 = vec![0; needed];
        }
        let skipped = arena.0.as_ptr().align_offset(LINE).min(LINE);
        let mut rest = Cell::from_mut(&mut arena.0[skipped..]).as_slice_of_cells();
        let entry = |&size: &usize| {
            let buffer;
            (buffer, rest) = rest.split_at(size);
            Entry { buffer: Cell::new(buffer), ..Entry::default() }
        };
        Frame(sizes.iter().map(entry).collect())
    }

    #[inline]
    pub fn buffer(&self, index: usize) -> Bytes<'a> {
        self.0[index].buffer.get()
    }

    #[inline]
    pub fn view(&self, index: usize) -> View<'a> {
        let Entry { bytes, pitch, step, .. } = &self.0[index];
        View { bytes: bytes.get(), pitch: pitch.get(), step: step.get() }
    }

    #[inline]
    pub fn set_view(&self, index: usize, view: View<'a>) {
        let Entry { bytes, pitch, step, .. } = &self.0[index];
        bytes.set(view.bytes);
        pitch.set(view.pitch);
        step.set(view.step);
    }

    /// A tile of one element, which is always in its own buffer.
    #[inline]
    pub fn word(&self, index: usize) -> &'a Word {
        &self.buffer(index).as_chunks().0[0]
    }

    /// Makes a slot's view that of its whole buffer, which the caller then fills.
    #[inline]
    pub fn own(&self, slot: &Slot) -> View<'a> {
        let view = slot.packed(self.buffer(slot.index));
        self.set_view(slot.index, view);
        view
    }

    /// Exchanges two buffers of one size. Views go on pointing where they did.
    pub fn swap_buffers(&self, a: usize, b: usize) {
        self.0[a].buffer.swap(&self.0[b].buffer);
    }

    /// Whether a slot's view is of a tensor.
    pub fn is_borrowed(&self, index: usize) -> bool {
        self.view(index).bytes.as_ptr() != self.buffer(index).as_ptr()
    }

    pub fn form(&self, slot: &Slot) -> Form {
        let view = self.view(slot.index);
        if view.step == 0 {
            Form::Broadcast
        } else if view.pitch != slot.columns() * slot.size {
            Form::Pitched
        } else if self.is_borrowed(slot.index) {
            Form::Packed
        } else {
            Form::Owned
        }
    }
}
