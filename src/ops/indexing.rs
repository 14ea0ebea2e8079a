//! Operators that read or write through a table of indices.

use super::dims::{axis_of, shape_error};
use crate::arrange::{blocks, elements};
use crate::prelude::*;
use crate::{Atomic, Result};

/// The rows of `weight` that `ids` names. An id that is out of range gives zeros.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let weight = Tensor::from_slice(&device, [2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let ids = Tensor::from_slice(&device, [2], &[1i32, -1])?;
/// let mut out = Tensor::empty(&device, [2, 2])?;
/// ops::embedding(&weight, &ids, &mut out)?;
/// assert_eq!(out.to_vec()?, [3.0, 4.0, 0.0, 0.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[kernel]
pub fn embedding<T: Element, I: Integer>(
    #[shape(_, d)] weight: &Tensor<T>,
    #[shape(..batch)] ids: &Tensor<I>,
    #[shape(..batch, d)] out: &mut Tensor<T>,
) {
    let rows = weight.allow_out_of_range().lookup(0, ids);
    apply((blocks(rows), blocks(out)), |rows, out| out.store(rows.load()));
}

/// Writes each token's keys and values to its slot of the caches. A slot that is out of range, such
/// as -1, is skipped. For a paged cache, reshape `[pages, page size]` into one dimension of slots.
#[kernel]
pub fn kv_cache_append<T: Element, U: Element, I: Integer>(
    #[shape(tokens, ..entry)] keys: &Tensor<T>,
    #[shape(tokens, ..entry)] values: &Tensor<T>,
    #[shape(tokens)] slots: &Tensor<I>,
    #[shape(capacity, ..entry)] key_cache: &mut Tensor<U>,
    #[shape(capacity, ..entry)] value_cache: &mut Tensor<U>,
) {
    let [keys, values] = [keys, values].map(|new| blocks(new.flatten(1..)));
    let [key_cache, value_cache] = [key_cache, value_cache]
        .map(|cache| blocks(cache.allow_out_of_range().flatten(1..).lookup(0, slots)));
    apply((keys, values, key_cache, value_cache), |keys, values, key_cache, value_cache| {
        let keys = keys.load();
        let values = values.load();
        key_cache.store(keys);
        value_cache.store(values);
    });
}

/// For each element of a tile of `indices`, the position of `table` that has the element's value as
/// its coordinate along `axis`, and the element's own coordinates along the others.
#[track_caller]
fn named_by<T: Element, I: Integer, A>(
    table: View<T, A>,
    indices: View<I>,
    axis: u8,
) -> View<T, A> {
    let coordinate = |dim: isize| {
        if dim == isize::from(axis) { indices.load().to() } else { indices.coordinate(dim) }
    };
    table.allow_out_of_range().at(Vec::from_iter((0..table.rank() as isize).map(coordinate)))
}

/// The corner of `table` that has the sizes of `indices`, except along `dim`, and that axis.
fn corner_for<T: Element>(
    operator: &str,
    table: &Tensor<T>,
    indices: &[usize],
    dim: isize,
) -> Result<(Tensor<T>, u8)> {
    let whole = table.shape();
    let axis = axis_of(whole, dim)?;
    let fits = |other: usize| other == axis || indices[other] <= whole[other];
    if indices.len() != whole.len() || !(0..whole.len()).all(fits) {
        return Err(shape_error(format!(
            "{operator}: indices of {indices:?} into {whole:?} must have its rank, and be no larger except in dimension {dim}"
        )));
    }
    let mut shape = indices.to_vec();
    shape[axis] = whole[axis];
    Ok((table.as_strided(shape, table.strides(), 0)?, axis as u8))
}

/// Picks elements along a dimension, as PyTorch's `gather` does: for `dim = 1`, `out[i][j]` is
/// `x[i][indices[i][j]]`. An index that is negative or out of range gives 0.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [2, 3], &[1, 2, 3, 4, 5, 6])?;
/// let indices = Tensor::from_slice(&device, [2, 1], &[2i64, 0])?;
/// assert_eq!(ops::alloc::gather(&x, &indices, 1)?.to_vec()?, [3, 4]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn gather<T: Element, I: Integer>(
    x: &Tensor<T>,
    indices: &Tensor<I>,
    dim: isize,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn gather<T: Element, I: Integer>(
        x: &Tensor<T>,
        #[shape(..dims)] indices: &Tensor<I>,
        #[constexpr] axis: u8,
        #[shape(..dims)] out: &mut Tensor<T>,
    ) {
        apply((elements(indices), elements(out)), |indices, out| {
            out.store(named_by(x, indices, axis).load());
        });
    }
    let (x, axis) = corner_for("gather", x, indices.shape(), dim)?;
    gather(&x, indices, axis, out)
}

/// In place, the inverse of [`gather`]: for `dim = 1`, `target[i][indices[i][j]]` becomes
/// `source[i][j]`. An index that is negative or out of range is skipped. Of the values with one
/// index, any one stays.
pub fn scatter<T: Element, I: Integer>(
    source: &Tensor<T>,
    indices: &Tensor<I>,
    dim: isize,
    target: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn scatter<T: Element, I: Integer>(
        #[shape(..dims)] source: &Tensor<T>,
        #[shape(..dims)] indices: &Tensor<I>,
        #[constexpr] axis: u8,
        target: &mut Tensor<T>,
    ) {
        apply((elements(source), elements(indices)), |source, indices| {
            named_by(target, indices, axis).store(source.load());
        });
    }
    let (mut target, axis) = corner_for("scatter", target, indices.shape(), dim)?;
    scatter(source, indices, axis, &mut target)
}

/// In place, adds each slice of `source` along a dimension to the slice of `target` that `indices`
/// names. An index that is negative or out of range is skipped. The additions are atomics in `T`, so
/// the last bits of a float that gets several may differ between runs.
pub fn index_add<T: Atomic, I: Integer>(
    source: &Tensor<T>,
    indices: &Tensor<I>,
    dim: isize,
    target: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn index_add<T: Atomic, I: Integer>(
        source: &Tensor<T>,
        #[shape(_)] indices: &Tensor<I>,
        #[constexpr] axis: u8,
        target: &mut Tensor<T>,
    ) {
        let slices = target.allow_out_of_range().lookup(axis.into(), indices);
        apply((elements(source), elements(slices)), |source, slices| {
            slices.atomic_add(source.load());
        });
    }
    let axis = axis_of(target.shape(), dim)?;
    let mut expected = target.shape().to_vec();
    expected[axis] = indices.len();
    if source.shape() != expected {
        return Err(shape_error(format!(
            "index_add: `source` is {:?}, and {} indices along dimension {dim} of {:?} need {expected:?}",
            source.shape(),
            indices.len(),
            target.shape()
        )));
    }
    index_add(source, indices, axis as u8, target)
}

/// For each element of `out`, how many of `ids` name it, or the sum of their `weights`. An id that
/// is negative or out of range is skipped. It adds as [`index_add`] does, so count in an integer type.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let ids = Tensor::from_slice(&device, [5], &[2u8, 0, 2, 9, 2])?;
/// let mut counts = Tensor::<i32>::empty(&device, [3])?;
/// ops::bincount(&ids, None, &mut counts)?;
/// assert_eq!(counts.to_vec()?, [1, 0, 3]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[kernel]
pub fn bincount<I: Integer, T: Atomic>(
    #[shape(..dims)] ids: &Tensor<I>,
    #[shape(..dims)] weights: Option<&Tensor<T>>,
    #[shape(_)] out: &mut Tensor<T>,
) {
    apply(elements(out), |out| out.store(0));
    apply((elements(ids), weights.map(elements)), |ids, weights| {
        let weights = weights.map_or(scalar(T::from_f64(1.0)), |weights| weights.load());
        out.allow_out_of_range().at(ids.load()).atomic_add(weights);
    });
}
