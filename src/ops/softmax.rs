//! Softmax and its relatives, for rows of any length.

use std::f64::consts::LOG2_E;

use super::dims::{in_memory_order, move_to_last};
use super::reduction::{reduce_all, sum_both};
use crate::Result;
use crate::arrange::{each_row, rows};
use crate::prelude::*;

/// `exp` in two instructions. Its relative error grows with `|x|`, but so does the error from
/// rounding `x` itself.
fn fast_exp<T: Float>(x: Tile<T>) -> Tile<T> {
    (x * LOG2_E).exp2()
}

/// What to subtract before `exp`: the maximum, or 0 if that is `-inf`.
fn shift_for<T: Float>(maximum: Tile<T>) -> Tile<T> {
    select(maximum.eq(f64::NEG_INFINITY), 0.0, maximum)
}

/// For each row, in one pass, a shift and the sum of `exp(x - shift)`.
#[application]
fn shifted_sum<T: Float>(x: View<T>) -> (Tile<T::Acc>, Tile<T::Acc>) {
    let mut maximum = full((), f64::NEG_INFINITY);
    let mut sum = zeros::<T::Acc>(());
    for i in 0..x.size(0) {
        let x = x.at(i).load().to::<T::Acc>();
        let new_maximum = x.amax(-1).max(maximum);
        let shift = shift_for(new_maximum);
        sum = sum * fast_exp(maximum - shift) + fast_exp(x - shift).sum(-1);
        maximum = new_maximum;
    }
    (shift_for(maximum), sum)
}

/// For each row, in one pass, a shift and the logarithm of the sum of `exp(x - shift)`.
///
/// The maximum's term is 1, which would absorb small terms, so the loop carries the sum minus 1.
#[application]
fn shifted_log_sum<T: Float, A>(x: View<T, A>) -> (Tile<T::Acc>, Tile<T::Acc>) {
    let mut maximum = full((), f64::NEG_INFINITY);
    let mut excess = full::<T::Acc>((), -1.0);
    for i in 0..x.size(0) {
        let x = x.at(i).load().to::<T::Acc>();
        let new_maximum = x.amax(-1).max(maximum);
        let shift = shift_for(new_maximum);
        let is_largest = x.eq(shift).to::<T::Acc>();
        let (ties, rest) = sum_both(is_largest, fast_exp(x - shift) - is_largest);
        let rebased = (excess + 1.0) * fast_exp(maximum - shift) + (ties - 1.0);
        excess = select(new_maximum > maximum, rebased, excess + ties) + rest;
        maximum = new_maximum;
    }
    (shift_for(maximum), excess.log1p())
}

/// `exp(x) / sum(exp(x))`.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [1, 3], &[5.0f32, f32::NEG_INFINITY, 5.0])?;
/// let mut out = Tensor::empty(&device, [1, 3])?;
/// ops::softmax(&x, &mut out)?;
/// assert_eq!(out.to_vec()?, [0.5, 0.0, 0.5]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[kernel]
pub fn softmax<T: Float>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(..batch, n)] out: &mut Tensor<T>,
) {
    apply((rows(x), rows(out)), |x, out| {
        let (shift, sum) = shifted_sum(x);
        // Backwards, since the end of a long row is still in the cache.
        for i in (0..x.size(0)).rev() {
            out.at(i).store(fast_exp(x.at(i).load().to::<T::Acc>() - shift) * sum.recip());
        }
    });
}

/// `x - log(sum(exp(x)))`.
#[kernel]
pub fn log_softmax<T: Float>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(..batch, n)] out: &mut Tensor<T>,
) {
    apply((rows(x), rows(out)), |x, out| {
        let (shift, log_sum) = shifted_log_sum(x);
        for i in (0..x.size(0)).rev() {
            out.at(i).store(x.at(i).load().to::<T::Acc>() - shift - log_sum);
        }
    });
}

/// For each row, `-log_softmax(logits)[target]`. A target that is out of range, such as -100, gives 0.
#[kernel]
pub fn cross_entropy<T: Float, I: Integer>(
    #[shape(..batch, n)] logits: &Tensor<T>,
    #[shape(..batch)] targets: &Tensor<I>,
    #[shape(..batch)] out: &mut Tensor<T>,
) {
    apply((rows(logits), each_row(targets), each_row(out)), |x, targets, out| {
        let (shift, log_sum) = shifted_log_sum(x);
        let logits = logits.allow_out_of_range().flatten(..-1);
        let chosen = logits.at((targets.position(), targets.load())).load();
        out.store(log_sum - (chosen.to::<T::Acc>() - shift));
    });
}

#[track_caller]
fn row_logsumexp<T: Float, A>(x: View<T, A>) -> Tile<T::Acc> {
    let (shift, log_sum) = shifted_log_sum(x);
    select(shift.eq(f64::INFINITY), shift, shift + log_sum)
}

#[kernel]
fn logsumexp_rows<T: Float>(
    #[shape(..batch, _)] x: &Tensor<T>,
    #[shape(..batch)] out: &mut Tensor<T>,
) {
    apply((rows(x), each_row(out)), |x, out| out.store(row_logsumexp(x)));
}

#[kernel]
fn logsumexp_all<T: Float>(x: &Tensor<T>, #[shape()] out: &mut Tensor<T>) {
    reduce_all(x, out, row_logsumexp, row_logsumexp);
}

/// `log(sum(exp(x)))` along a dimension, or of all elements, without overflow. With no elements it
/// is `-inf`.
pub fn logsumexp<T: Float>(x: &Tensor<T>, dim: Option<isize>, out: &mut Tensor<T>) -> Result<()> {
    match dim {
        Some(dim) => logsumexp_rows(&move_to_last(x, dim)?, out),
        None => logsumexp_all(&in_memory_order(x)?, out),
    }
}
