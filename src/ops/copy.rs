//! Copies between any strides and element types.

use super::dims::{axis_of, shape_error};
use crate::Result;
use crate::arrange::elements;
use crate::prelude::*;

/// A GPU copies this many elements in a few microseconds.
const SMALL_TENSOR: usize = 1 << 22;

/// Copies `x` to `out`, converting as [`Tile::to`] does. If the two are contiguous along different
/// dimensions, it moves two-dimensional tiles, so that both the loads and the stores are coalesced.
pub fn copy<T: Element, U: Element>(x: &Tensor<T>, out: &mut Tensor<U>) -> Result<()> {
    #[kernel]
    fn copy<T: Element, U: Element>(
        #[shape(..dims)] x: &Tensor<T>,
        #[shape(..dims)] out: &mut Tensor<U>,
    ) {
        apply((elements(x), elements(out)), |x, out| out.store(x.load()));
    }

    #[kernel]
    fn transpose<T: Element, U: Element>(
        #[shape(..batch, m, n)] x: &Tensor<T>,
        #[shape(..batch, m, n)] out: &mut Tensor<U>,
    ) {
        let tile = (1, block_size_in("rows", 2..=256), block_size_in("columns", 2..=256));
        apply((x.flatten(..-2).tile(tile), out.flatten(..-2).tile(tile)), |x, out| {
            out.store(x.load())
        });
    }

    // Beside a short dimension `transpose` has only small tiles, which suit only a small tensor on a GPU.
    let is_small = !x.device().is_cpu() && x.len() <= SMALL_TENSOR;
    let is_long = |dim: &isize| x.shape()[*dim as usize] >= 16;
    match (innermost_dim(x), innermost_dim(out)) {
        (Some(read), Some(written))
            if read != written
                && x.shape() == out.shape()
                && (is_small || [read, written].iter().all(is_long)) =>
        {
            let others = (0..x.shape().len() as isize).filter(|dim| ![read, written].contains(dim));
            let order: Vec<_> = others.chain([read, written]).collect();
            transpose(&x.permute(&order)?, &mut out.permute(&order)?)
        }
        _ => copy(x, out),
    }
}

/// Copies `x` to `out` with its last two dimensions swapped.
pub fn transpose<T: Element, U: Element>(x: &Tensor<T>, out: &mut Tensor<U>) -> Result<()> {
    copy(&x.transpose(-2, -1)?, out)
}

/// Copies the parts to `out` in order, end to end along a dimension. Their other sizes must agree.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let left = Tensor::from_slice(&device, [2, 1], &[1, 4])?;
/// let right = Tensor::from_slice(&device, [2, 2], &[2, 3, 5, 6])?;
/// assert_eq!(ops::alloc::concat(&[&left, &right], 1)?.to_vec()?, [1, 2, 3, 4, 5, 6]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn concat<T: Element>(parts: &[&Tensor<T>], dim: isize, out: &mut Tensor<T>) -> Result<()> {
    let shape = concat_shape(parts, dim)?;
    if out.shape() != shape {
        let got = out.shape();
        return Err(shape_error(format!("concat: `out` is {got:?}, and the parts make {shape:?}")));
    }
    let axis = axis_of(&shape, dim)?;
    let mut start = 0;
    for part in parts {
        let end = start + part.shape()[axis];
        copy(part, &mut out.slice(dim, start..end)?)?;
        start = end;
    }
    Ok(())
}

pub(super) fn concat_shape<T: Element>(parts: &[&Tensor<T>], dim: isize) -> Result<Vec<usize>> {
    let first = parts.first().ok_or_else(|| shape_error("concat: there are no parts"))?.shape();
    let axis = axis_of(first, dim)?;
    let mut shape = first.to_vec();
    for (index, part) in parts.iter().map(|part| part.shape()).enumerate().skip(1) {
        let agrees = |other: usize| other == axis || part[other] == first[other];
        if part.len() != first.len() || !(0..first.len()).all(agrees) {
            return Err(shape_error(format!(
                "concat: part 0 is {first:?} and part {index} is {part:?}, which may differ only in dimension {dim}"
            )));
        }
        shape[axis] = shape[axis].saturating_add(part[axis]);
    }
    Ok(shape)
}

/// The dimension with the smallest stride, among those that are stepped along.
fn innermost_dim<T: Element>(tensor: &Tensor<T>) -> Option<isize> {
    let moving = (0..)
        .zip(tensor.shape().iter().zip(tensor.strides()))
        .filter(|(_, (size, stride))| **size > 1 && **stride > 0);
    moving.min_by_key(|(_, (_, stride))| **stride).map(|(dim, _)| dim)
}
