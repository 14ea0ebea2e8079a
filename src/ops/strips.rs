//! Small windows that overlap, over images whose rows are contiguous.
//!
//! Each element of a tile stands for a strip of windows, one below another. The values that those share are loaded once,
//! and their coordinates are computed once.

use crate::prelude::*;

/// The windows of a strip.
const STRIP: usize = 4;

/// The most positions of a window. Each is loaded by a statement of its own.
const MOST_POSITIONS: usize = 49;

/// Whether strips suit windows of this size, stride and dilation. On the CPU each load is a pass that gathers.
pub(super) fn suit<T: Element>(x: &Tensor<T>, [size, stride, dilation]: [[u16; 2]; 3]) -> bool {
    let overlap = stride[0] < size[0] && dilation[0] == 1;
    let is_small = (1..=MOST_POSITIONS).contains(&(usize::from(size[0]) * usize::from(size[1])));
    overlap && is_small && x.strides().last() == Some(&1) && !x.device().is_cpu()
}

/// Stores a function of each window of the last two dimensions of `padded`. It gets the window's other coordinates, and
/// its values in row-major order.
#[track_caller]
pub(super) fn for_each_window<T: Float>(
    padded: View<T>,
    [size, stride, dilation]: [[usize; 2]; 3],
    out: ViewMut<T>,
    result: impl Fn(&[Tile<i64>], Vec<Tile<T::Acc>>) -> Tile<T::Acc>,
) {
    let batch = out.rank() - 2;
    let strips = out.tile((vec![1; batch], STRIP, 1)).inner(|strip| strip.flatten(..));
    let rows =
        strips.ravel().flatten(..-1).tile((block_size_in("block", 32..=1024), ..)).squeeze(1);
    apply(rows, |rows| {
        let coordinate = |dim: usize| rows.index(1, 0).coordinate(dim as isize);
        let image: Vec<_> = (0..batch).map(coordinate).collect();
        let [top, left] = [0, 1].map(|axis| coordinate(batch + axis) * stride[axis] as i64);
        let of_row = |row: usize| {
            let value = |tap: usize| {
                let down = row * stride[0] + tap / size[1] * dilation[0];
                let place = [top + down as i64, left + (tap % size[1] * dilation[1]) as i64];
                padded.allow_out_of_range().at([&image[..], &place].concat()).load().to()
            };
            result(&image, (0..size[0] * size[1]).map(value).collect())
        };
        // Loads are shared only where no store comes between them.
        let results: Vec<_> = (0..STRIP).map(of_row).collect();
        results.into_iter().enumerate().for_each(|(row, value)| rows.index(1, row).store(value));
    });
}
