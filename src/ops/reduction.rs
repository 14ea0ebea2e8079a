//! Sums, products and the running sum, along a dimension or over a whole tensor.
//!
//! Along a dimension, `out` has the shape of `x` without it. With `None` for the dimension, `out` has
//! rank 0: programs each reduce a part to `scratch`, and a second `apply` reduces that.

use super::dims::{in_memory_order, move_to_last};
use crate::Result;
use crate::arrange::{along, each_row, elements, rows};
use crate::prelude::*;

/// A sum along a dimension of at most this size, and at least this stride, has too little work in a tile of rows.
const FEW_SLICES: usize = 32;
const LONG_SLICE: usize = 1024;

/// The sum along the last dimension of a level of tiles.
#[application]
pub(super) fn row_sum<T: Element, A: Number<Acc = A>>(x: View<T>) -> Tile<A> {
    let mut sum = zeros::<A>(());
    for i in 0..x.size(0) {
        sum += x.at(i).load().to::<A>();
    }
    sum.sum(-1)
}

/// The sums of two tiles along their last dimension. Doing both in one reduction lets threads
/// exchange values only once.
#[track_caller]
pub(super) fn sum_both<T: Number>(a: Tile<T>, b: Tile<T>) -> (Tile<T>, Tile<T>) {
    reduce((a, b), -1, (zeros(()), zeros(())), |(a, b), (c, d)| (a + c, b + d))
}

/// The product along the last dimension of a level of tiles.
#[application]
fn row_product<T: Element, A: Number<Acc = A>, Access>(x: View<T, Access>) -> Tile<A> {
    let one = scalar(A::from_f64(1.0));
    let mut product = one;
    for i in 0..x.size(0) {
        product *= x.at(i).load().to::<A>();
    }
    reduce(product, -1, one, |a, b| a * b)
}

/// A grid of at most `"parts"` programs, each with a level of tiles.
#[track_caller]
pub(super) fn parts<T: Element>(x: View<T>) -> View<T> {
    let tiles = arrange::elements(x);
    tiles.tile(tiles.size(0).div_ceil(part_count()).max(1))
}

#[track_caller]
fn part_count() -> Sym {
    block_size_in("parts", 128..=1024)
}

/// The partial results of all programs, as a level of one tile.
#[track_caller]
pub(super) fn all_partials<T: Element>(partial: ViewMut<T>) -> ViewMut<T> {
    partial.tile(part_count())
}

/// Reduces all of `x` to `out`: `of_part` reduces a level of tiles, and `of_partials` the
/// [results of that](all_partials).
#[track_caller]
pub(super) fn reduce_all<T: Element, P: Element, R: Element, U: Element>(
    x: View<T>,
    out: ViewMut<U>,
    of_part: impl Fn(View<T>) -> Tile<P>,
    of_partials: impl Fn(ViewMut<P>) -> Tile<R>,
) {
    let partial = scratch::<P>(parts(x).size(0));
    apply((parts(x), partial.tile(1)), |x, partial| partial.store(of_part(x)));
    apply(out.flatten(..).tile(1), |out| out.store(of_partials(all_partials(partial))));
}

#[kernel]
fn sum_rows<T: Element, U: Number>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(..batch)] out: &mut Tensor<U>,
    #[constexpr] mean: bool,
) {
    apply((rows(x), each_row(out)), |x, out| {
        let sum = row_sum::<T, U::Acc>(x);
        out.store(if mean { sum / n } else { sum });
    });
}

/// For a few long slices, which are added element by element.
#[kernel]
fn sum_slices<T: Element, U: Number>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(..batch)] out: &mut Tensor<U>,
    #[constexpr] mean: bool,
) {
    let slices = along(x.flatten(..-1).tile((block_size("block"), 1)), 1).squeeze(1);
    apply((slices, elements(out)), |x, out| {
        let sum = row_sum::<T, U::Acc>(x).squeeze(1);
        out.store(if mean { sum / n } else { sum });
    });
}

#[kernel]
fn sum_all<T: Element, U: Number>(
    #[shape(..dims)] x: &Tensor<T>,
    #[shape()] out: &mut Tensor<U>,
    #[constexpr] mean: bool,
) {
    reduce_all(x, out, row_sum::<T, U::Acc>, |partials| {
        let sum = partials.at(0).load().sum(0).or(0);
        if mean { sum / dims.elements() } else { sum }
    });
}

#[kernel]
fn prod_rows<T: Element, U: Number>(
    #[shape(..batch, _)] x: &Tensor<T>,
    #[shape(..batch)] out: &mut Tensor<U>,
) {
    apply((rows(x), each_row(out)), |x, out| out.store(row_product::<T, U::Acc, _>(x)));
}

#[kernel]
fn prod_all<T: Element, U: Number>(x: &Tensor<T>, #[shape()] out: &mut Tensor<U>) {
    reduce_all(x, out, row_product::<T, U::Acc, _>, row_product::<_, U::Acc, _>);
}

#[kernel]
fn cumsum_rows<T: Element, U: Number>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(..batch, n)] out: &mut Tensor<U>,
) {
    apply((rows(x), rows(out)), |x, out| {
        let mut before = zeros::<U::Acc>(());
        for i in 0..x.size(0) {
            let x = x.at(i).load().to::<U::Acc>();
            out.at(i).store(before + x.cumsum(-1));
            before += x.sum(-1);
        }
    });
}

/// The sum along a dimension, or of all elements, accumulated in `U::Acc`.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [2, 2], &[1i32, 2, 3, 4])?;
/// let mut columns = Tensor::<i64>::empty(&device, [2])?;
/// ops::sum(&x, Some(0), &mut columns)?;
/// assert_eq!(columns.to_vec()?, [4, 6]);
/// assert_eq!(ops::alloc::sum(&x, None)?.to_vec()?, [10]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn sum<T: Element, U: Number>(
    x: &Tensor<T>,
    dim: Option<isize>,
    out: &mut Tensor<U>,
) -> Result<()> {
    sum_or_mean(x, dim, out, false)
}

/// The mean along a dimension, or of all elements. The mean of no elements is NaN.
pub fn mean<T: Element, U: Float>(
    x: &Tensor<T>,
    dim: Option<isize>,
    out: &mut Tensor<U>,
) -> Result<()> {
    sum_or_mean(x, dim, out, true)
}

fn sum_or_mean<T: Element, U: Number>(
    x: &Tensor<T>,
    dim: Option<isize>,
    out: &mut Tensor<U>,
    mean: bool,
) -> Result<()> {
    let Some(dim) = dim else { return sum_all(&in_memory_order(x)?, out, mean) };
    let x = move_to_last(x, dim)?;
    let last = x.shape().len() - 1;
    match x.shape()[last] <= FEW_SLICES && x.strides()[last] >= LONG_SLICE {
        true => sum_slices(&x, out, mean),
        false => sum_rows(&x, out, mean),
    }
}

/// The product along a dimension, or of all elements, accumulated in `U::Acc`.
pub fn prod<T: Element, U: Number>(
    x: &Tensor<T>,
    dim: Option<isize>,
    out: &mut Tensor<U>,
) -> Result<()> {
    match dim {
        Some(dim) => prod_rows(&move_to_last(x, dim)?, out),
        None => prod_all(&in_memory_order(x)?, out),
    }
}

/// The running sum along a dimension, accumulated in `U::Acc`.
pub fn cumsum<T: Element, U: Number>(x: &Tensor<T>, dim: isize, out: &mut Tensor<U>) -> Result<()> {
    cumsum_rows(&move_to_last(x, dim)?, &mut move_to_last(out, dim)?)
}
