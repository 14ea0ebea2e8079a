//! Reductions and scans by one commutative operator, made of that operator's vector loop.

use ninetooth_core::Result;

use super::lines::LineLoop;
use super::loops::Loop;
use super::memory::Bytes;
use super::transfer::{Dim, Side, transfer};
use super::view::{LANES, Shape, Slot, View};

/// Works along the middle axis of a tile that is `[outer, length, inner]` in memory.
pub struct Across {
    pub combine: Loop,
    /// For lines that are contiguous, and long or few enough to take one at a time.
    pub by_line: Option<LineLoop>,
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
}

/// What a tree reduction combines with each other.
#[derive(Clone, Copy)]
enum Parts {
    /// The rows, each of so many chunks.
    Rows { chunks: usize },
    /// The chunks within each of so many rows.
    Chunks { rows: usize },
}

impl Across {
    /// Whether its lines are rows of several chunks, which are first reduced to one chunk each.
    fn narrows(&self) -> bool {
        self.inner == 1 && self.length > LANES && self.length.is_multiple_of(LANES)
    }

    /// The elements in a row that has one for each line, padding included.
    fn width(&self) -> usize {
        (self.outer * self.inner).next_multiple_of(LANES)
    }

    /// The size of the buffer that [`Across::reduce`] needs.
    pub fn spare_elements(&self) -> usize {
        match self.narrows() {
            true => self.outer * self.length / 2 + LANES * self.width(),
            false => self.length * self.width(),
        }
    }

    /// Lines are made to run down the columns of a matrix, whose rows are then combined.
    pub fn reduce(
        &self,
        out: Bytes<'_>,
        slot: &Slot,
        input: View<'_>,
        spare: Bytes<'_>,
    ) -> Result<()> {
        let size = slot.size;
        let width = self.width();
        let mut length = self.length;
        let mut lines = input.bytes;
        let mut outer_stride = slot.distance(&input, length * self.inner);
        let stride = slot.distance(&input, self.inner);
        if let Some(reduce_line) = self.by_line {
            for line in 0..self.outer {
                reduce_line(
                    &out[line * size..],
                    &lines[line * outer_stride * size..][..length * size],
                );
            }
            return Ok(());
        }
        let mut spare = spare;
        if self.narrows() {
            let chunks = length / LANES;
            let rows = View::pitched(lines, size, outer_stride);
            outer_stride = chunks / 2 * LANES;
            (lines, spare) = spare.split_at(self.outer * outer_stride * size);
            let halves = View::pitched(lines, size, outer_stride);
            self.tree(Parts::Chunks { rows: self.outer }, chunks, rows, halves, halves);
            length = LANES;
        }
        let halves = View::pitched(spare, size, width);
        let matrix = if self.outer == 1 && self.inner == width {
            View::pitched(lines, size, stride)
        } else {
            let dims = [
                Dim::new(self.inner, 1, 1),
                Dim::new(self.outer, self.inner, outer_stride),
                Dim::new(length, width, stride),
                Dim::UNIT,
            ];
            transfer(size, Side(spare, 0), Side(lines, 0), dims)?;
            halves
        };
        let out = View::pitched(out, size, width);
        self.tree(Parts::Rows { chunks: width / LANES }, length, matrix, halves, out);
        Ok(())
    }

    /// Combines two or more parts into `out`, by adding halves. `halves` may be `input` or `out`.
    fn tree<'a>(
        &self,
        parts: Parts,
        mut count: usize,
        mut input: View<'a>,
        halves: View<'a>,
        out: View<'a>,
    ) {
        let shape = |count| match parts {
            Parts::Rows { chunks } => Shape::new(count, chunks),
            Parts::Chunks { rows } => Shape::new(rows, count),
        };
        while count > 1 {
            let half = count / 2;
            let distance = if let Parts::Rows { .. } = parts { input.pitch } else { input.step };
            let target = if half == 1 { out } else { halves };
            (self.combine)(&target, &[input, input.after(half * distance), input], shape(half));
            if count % 2 == 1 {
                (self.combine)(
                    &target,
                    &[target, input.after(2 * half * distance), target],
                    shape(1),
                );
            }
            input = target;
            count = half;
        }
    }

    /// Hillis and Steele's scan: each pass combines every element with the one that is twice as far
    /// before it as in the last pass. All three buffers have a chunk to spare.
    pub fn scan<'a>(
        &self,
        out: Bytes<'a>,
        size: usize,
        mut input: Bytes<'a>,
        spare: Bytes<'a>,
    ) -> Result<()> {
        let block = self.length * self.inner;
        if let Some(scan_line) = self.by_line {
            let lines = out.chunks(block * size).zip(input.chunks(block * size));
            lines.take(self.outer).for_each(|(out, line)| scan_line(out, line));
            return Ok(());
        }
        let passes = self.length.next_power_of_two().ilog2();
        for pass in 0..passes {
            let target = if (passes - pass) % 2 == 1 { out } else { spare };
            let shift = self.inner << pass;
            let earlier = View::pitched(input, size, 0);
            let later = earlier.after(shift * size);
            let shape = Shape::new(1, (self.outer * block - shift).div_ceil(LANES));
            let combined = View::pitched(target, size, 0).after(shift * size);
            (self.combine)(&combined, &[earlier, later, later], shape);
            // The start of each block has nothing before it.
            let starts =
                [Dim::new(shift, 1, 1), Dim::new(self.outer, block, block), Dim::UNIT, Dim::UNIT];
            transfer(size, Side(target, 0), Side(input, 0), starts)?;
            input = target;
        }
        Ok(())
    }
}
