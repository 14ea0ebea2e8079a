//! Means and variances, in one pass over the data however few and long the rows are.
//!
//! Programs each write the moments of one part of some rows to `scratch`, and a second `apply`
//! merges them in a fixed order. A mean is kept as a pivot that is near it plus a small offset, so
//! that a large mean costs no precision.

use super::dims::{in_memory_order, move_to_last};
use super::reduction::sum_both;
use crate::Result;
use crate::arrange::{along, blocks, row_count};
use crate::prelude::*;
use crate::traits::Size;

/// A row is cut into at most this many parts, each about this long or longer.
const MOST_PARTS: usize = 512;
const LEAST_PART_LENGTH: usize = 1024;

/// The elements of a tile of the second `apply`.
const MERGED_AT_ONCE: usize = 512;

/// The moments of some elements. Their mean is `pivot + offset`.
#[derive(Clone, Copy)]
pub(super) struct Moments<Values> {
    pub count: Values,
    pub pivot: Values,
    pub offset: Values,
    /// The sum of the squared distances from the mean.
    pub squares: Values,
}

impl<Values> Moments<Values> {
    fn map<Others>(self, f: impl Fn(Values) -> Others) -> Moments<Others> {
        let Moments { count, pivot, offset, squares } = self;
        Moments { count: f(count), pivot: f(pivot), offset: f(offset), squares: f(squares) }
    }
}

/// The moments of each part of each row of a matrix, as scratch tensors of `[rows, parts]`.
#[track_caller]
pub(super) fn moments_of_parts<T: Float>(x: View<T>) -> Moments<ViewMut<T::Acc>> {
    let tiles = blocks(x);
    let part_count = x.size(1).div_ceil(LEAST_PART_LENGTH).min(MOST_PARTS);
    let tiles_per_part = tiles.size(1).div_ceil(part_count).max(1);
    let parts = tiles.tile((1, tiles_per_part)).inner(|part| part.squeeze(0));
    let nothing = Moments { count: (), pivot: (), offset: (), squares: () };
    let partial = nothing.map(|()| scratch::<T::Acc>((x.size(0), parts.size(1))));
    let Moments { count, pivot, offset, squares } = partial.map(|view| view.tile((row_count(), 1)));
    apply((parts, count, pivot, offset, squares), |part, count, pivot, offset, squares| {
        let moments = moments_of_part(part, x.size(1));
        count.store(moments.count);
        pivot.store(moments.pivot);
        offset.store(moments.offset);
        squares.store(moments.squares);
    });
    partial
}

/// The pivot is the mean of the first tile, which no single outlier can move far.
#[application]
fn moments_of_part<T: Float>(part: View<T>, row_length: Sym) -> Moments<Tile<T::Acc>> {
    let first = part.at(0);
    let part_length = part.size(0) * first.size(1);
    let count = (row_length - program_id(1) * part_length).min(part_length);
    let pivot = first.load().sum(-1) / count.min(first.size(1));
    let mut sum = zeros::<T::Acc>(());
    let mut squares = zeros::<T::Acc>(());
    for i in 0..part.size(0) {
        let distance = part.at(i).load().to::<T::Acc>() - pivot;
        sum += distance;
        squares = distance.fma(distance, squares);
    }
    let (sum, squares) = sum_both(sum, squares);
    let offset = sum / count;
    Moments { count: count.to(), pivot, offset, squares: (squares - sum * offset).max(0.0) }
}

/// How many sets of parts one program merges.
#[track_caller]
fn set_count() -> Sym {
    block_size_in("sets", 1..=MERGED_AT_ONCE)
}

/// Arranges the second `apply`, whose view has one element for each result of [`merged`].
#[track_caller]
pub(super) fn each_set<T: Element>(view: ViewMut<T>) -> ViewMut<T> {
    view.flatten(..).unsqueeze(1).tile((set_count(), 1))
}

/// In an `apply` over [`each_set`], the moments of this program's rows of `partial`.
#[application]
pub(super) fn merged<A: Float<Acc = A>>(partial: Moments<ViewMut<A>>) -> Moments<Tile<A>> {
    let tile = (set_count(), MERGED_AT_ONCE.sym() / set_count());
    let parts = partial.map(|view| along(view.tile(tile), 1).at((program_id(0), 0)));
    let pivot = partial.pivot.tile((set_count(), 1)).at((program_id(0), 0)).load().or(0.0);
    let mean_of = |i| parts.pivot.at(i).load() - pivot + parts.offset.at(i).load();
    let mut count = zeros::<A>(());
    let mut sum = zeros::<A>(());
    for i in 0..parts.count.size(0) {
        count += parts.count.at(i).load();
        sum += parts.count.at(i).load() * mean_of(i);
    }
    let (count, sum) = sum_both(count, sum);
    let offset = sum / count;
    let mut squares = zeros::<A>(());
    for i in 0..parts.count.size(0) {
        let distance = mean_of(i) - offset;
        squares += parts.squares.at(i).load() + parts.count.at(i).load() * distance * distance;
    }
    Moments { count, pivot, offset, squares: squares.sum(-1) }
}

/// Regroups the parts of `[sets * rows_per_set, parts]`, so that [`merged`] merges whole sets of rows.
#[track_caller]
pub(super) fn in_sets<A: Element>(
    partial: Moments<ViewMut<A>>,
    sets: Sym,
    rows_per_set: Sym,
) -> Moments<ViewMut<A>> {
    partial.map(|view| view.unflatten(0, (sets, rows_per_set)).flatten(1..))
}

/// The variance along a dimension, or of all elements: the sum of the squared distances from the
/// mean, over their number minus `correction`. That is 1 by default in PyTorch, and 0 in NumPy.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [2, 2], &[1.0f32, 3.0, 1e7, 1e7 + 1.0])?;
/// assert_eq!(ops::alloc::var(&x, Some(1), 0)?.to_vec()?, [1.0, 0.25]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn var<T: Float>(
    x: &Tensor<T>,
    dim: Option<isize>,
    correction: usize,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn var_rows<T: Float>(
        #[shape(..batch, _)] x: &Tensor<T>,
        correction: usize,
        #[shape(..batch)] out: &mut Tensor<T>,
    ) {
        variance(x.flatten(..-1), correction, out);
    }

    #[kernel]
    fn var_all<T: Float>(x: &Tensor<T>, correction: usize, #[shape()] out: &mut Tensor<T>) {
        variance(x.flatten(..).unsqueeze(0), correction, out);
    }

    match dim {
        Some(dim) => var_rows(&move_to_last(x, dim)?, correction, out),
        None => var_all(&in_memory_order(x)?, correction, out),
    }
}

#[track_caller]
fn variance<T: Float>(x: View<T>, correction: Sym, out: ViewMut<T>) {
    let partial = moments_of_parts(x);
    apply(each_set(out), |out| {
        out.store(merged(partial).squares / (x.size(1) - correction).max(0))
    });
}
