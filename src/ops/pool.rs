//! Pooling over the last two dimensions: a reduction over the positions of a window arrangement.

use super::dims::shape_error;
use super::extremes::{Extreme, row_extreme};
use super::reduction::row_sum;
use super::strips;
use crate::arrange::{each_row, elements, rows, sliding_windows};
use crate::prelude::*;
use crate::{Constexpr, Result};

/// The most positions of a window that are each loaded by a statement of their own.
const SMALL_WINDOW: usize = 16;

/// The windows of a pooling, each setting as `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Pool {
    size: [u16; 2],
    stride: [u16; 2],
    padding: [u16; 2],
    dilation: [u16; 2],
    ceil_mode: bool,
}

impl Pool {
    /// Windows of this size, with a stride equal to the size, no padding and a dilation of 1.
    pub fn new(size: [u16; 2]) -> Pool {
        Pool { size, stride: size, padding: [0; 2], dilation: [1; 2], ceil_mode: false }
    }

    /// The distance from one window to the next.
    pub fn stride(self, stride: [u16; 2]) -> Pool {
        Pool { stride, ..self }
    }

    /// Positions added on both sides: at most half of the size.
    pub fn padding(self, padding: [u16; 2]) -> Pool {
        Pool { padding, ..self }
    }

    /// The distance between the positions of a window.
    pub fn dilation(self, dilation: [u16; 2]) -> Pool {
        Pool { dilation, ..self }
    }

    /// Whether to keep a last window that reaches past the padding, as long as it starts before the
    /// image ends. An average does not count its positions past the padding.
    pub fn ceil_mode(self, ceil_mode: bool) -> Pool {
        Pool { ceil_mode, ..self }
    }

    pub(super) fn output_shape(self, input: &[usize]) -> Result<Vec<usize>> {
        let mut shape = input.to_vec();
        let Pool { size, stride, padding, dilation, ceil_mode } = self;
        let refuse = |why: &str| {
            let message = format!(
                "windows of {size:?}, by {stride:?} and dilated by {dilation:?}, on {input:?} padded by {padding:?}: {why}"
            );
            shape_error(message)
        };
        if u32::from(size[0]) * u32::from(size[1]) > 1 << 24 {
            return Err(refuse("a window may have at most 2^24 positions"));
        }
        let image =
            shape.last_chunk_mut::<2>().ok_or_else(|| refuse("an image has two dimensions"))?;
        for (axis, length) in image.iter_mut().enumerate() {
            let [size, stride, padding, dilation] =
                [size, stride, padding, dilation].map(|pair| usize::from(pair[axis]));
            if [size, stride, dilation].contains(&0) || 2 * padding > size {
                return Err(refuse(
                    "size, stride and dilation must be positive, and padding at most half the size",
                ));
            }
            let overhang = if ceil_mode { stride - 1 } else { 0 };
            let slack = (*length + 2 * padding + overhang)
                .checked_sub((size - 1) * dilation + 1)
                .ok_or_else(|| refuse("no window fits"))?;
            let starts = if ceil_mode { (*length + padding).div_ceil(stride) } else { usize::MAX };
            *length = starts.min(slack / stride + 1);
        }
        Ok(shape)
    }
}

/// Two settings as one `constexpr` value.
#[derive(Clone, Copy)]
pub(super) struct Pair(pub [u16; 2]);

impl Constexpr for Pair {
    fn key(self) -> u64 {
        u64::from(self.0[0]) << 16 | u64::from(self.0[1])
    }
}

#[kernel]
fn pool2d<T: Float>(
    #[shape(..batch, _, _)] x: &Tensor<T>,
    #[shape(..batch, down, across)] out: &mut Tensor<T>,
    #[constexpr] size: Pair,
    #[constexpr] stride: Pair,
    #[constexpr] padding: Pair,
    #[constexpr] average: bool,
    #[constexpr] dilation: Pair,
    #[constexpr] ceil_mode: bool,
) {
    let [size, stride, padding, dilation] =
        [size, stride, padding, dilation].map(|pair| pair.0.map(usize::from));
    let overhang = |axis: usize| if ceil_mode { stride[axis] - 1 } else { 0 };
    let amounts = [0, 1].map(|axis| (padding[axis], padding[axis] + overhang(axis)));
    let fill = if average { 0.0 } else { f64::NEG_INFINITY };
    let padded = x.pad_with((vec![(0, 0); batch.rank()], amounts), fill);
    let mut windows = sliding_windows(padded, size, stride, dilation).flatten(-2..);
    let length = |axis: usize| x.size(axis as isize - 2);
    if ceil_mode {
        let starts = |axis| (length(axis) + padding[axis]).div_ceil(stride[axis]);
        windows = windows.slice(-3, ..starts(0)).slice(-2, ..starts(1));
    }
    require!(down == windows.size(-3) && across == windows.size(-2));
    apply((rows(windows), each_row(out)), |x, out| {
        // The positions of each window, along one axis, that are not past the padding.
        let counted = |axis: usize| {
            let start = out.coordinate(axis as isize - 2) * stride[axis];
            let room = length(axis) + 2 * padding[axis] - start;
            ((room - 1) / dilation[axis] + 1).min(size[axis])
        };
        out.store(match (average, ceil_mode) {
            (true, true) => row_sum::<T, T::Acc>(x) / (counted(0) * counted(1)).to::<T::Acc>(),
            (true, false) => row_sum::<T, T::Acc>(x) / (size[0] * size[1]),
            (false, _) => row_extreme(x, Extreme::Largest).to(),
        });
    });
}

/// For windows of few positions: element-wise work, on one view of the image for each position.
#[kernel]
fn small_pool2d<T: Float>(
    #[shape(..batch, _, _)] x: &Tensor<T>,
    #[shape(..batch, down, across)] out: &mut Tensor<T>,
    #[constexpr] size: Pair,
    #[constexpr] stride: Pair,
    #[constexpr] padding: Pair,
    #[constexpr] average: bool,
    #[constexpr] dilation: Pair,
    #[constexpr] in_strips: bool,
) {
    let [size, stride, padding, dilation] =
        [size, stride, padding, dilation].map(|pair| pair.0.map(usize::from));
    let fill = if average { 0.0 } else { f64::NEG_INFINITY };
    let padded = x.pad_with((vec![(0, 0); batch.rank()], padding.map(|side| (side, side))), fill);
    let windows = sliding_windows(padded, size, stride, dilation);
    require!(down == windows.size(-4) && across == windows.size(-3));
    let taps = size[0] * size[1];
    let pooled = |values: Vec<Tile<T::Acc>>| {
        let total = values.into_iter().reduce(|a, b| if average { a + b } else { a.max(b) });
        total.map_or(
            scalar(T::Acc::from_f64(fill)),
            |total| if average { total / taps } else { total },
        )
    };
    if in_strips {
        return strips::for_each_window(padded, [size, stride, dilation], out, |_, values| {
            pooled(values)
        });
    }
    apply(elements(out), |out| {
        let window: Vec<_> =
            (0..batch.rank() as isize + 2).map(|dim| out.coordinate(dim)).collect();
        let values = (0..taps).map(|tap| {
            let of_all_windows = windows.index(-1, tap % size[1]).index(-1, tap / size[1]);
            of_all_windows.at(window.clone()).load().to::<T::Acc>()
        });
        out.store(pooled(values.collect()));
    });
}

fn pool<T: Float>(x: &Tensor<T>, pool: Pool, average: bool, out: &mut Tensor<T>) -> Result<()> {
    pool.output_shape(x.shape())?;
    let [size, stride, padding, dilation] =
        [pool.size, pool.stride, pool.padding, pool.dilation].map(Pair);
    let positions = usize::from(pool.size[0]) * usize::from(pool.size[1]);
    let in_strips = strips::suit(x, [pool.size, pool.stride, pool.dilation]);
    match (positions <= SMALL_WINDOW || in_strips && out.len() > x.len() / 8) && !pool.ceil_mode {
        true => small_pool2d(x, out, size, stride, padding, average, dilation, in_strips),
        false => pool2d(x, out, size, stride, padding, average, dilation, pool.ceil_mode),
    }
}

/// The largest value of each window.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [2, 4], &[1.0f32, 2.0, 3.0, 4.0, 8.0, 7.0, 6.0, 5.0])?;
/// let mut out = Tensor::empty(&device, [1, 2])?;
/// ops::max_pool2d(&x, ops::Pool::new([2, 2]), &mut out)?;
/// assert_eq!(out.to_vec()?, [8.0, 6.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn max_pool2d<T: Float>(x: &Tensor<T>, windows: Pool, out: &mut Tensor<T>) -> Result<()> {
    pool(x, windows, false, out)
}

/// The mean of each window, in which padding counts as zeros.
pub fn avg_pool2d<T: Float>(x: &Tensor<T>, windows: Pool, out: &mut Tensor<T>) -> Result<()> {
    pool(x, windows, true, out)
}
