//! The `dim` arguments of operators and their errors about shapes, on the host.

use std::cmp::Reverse;

use crate::prelude::*;
use crate::{Error, ErrorKind, Result};

pub(super) fn shape_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Shape, message.into())
}

/// The index of a dimension, which counts from the end if it is negative.
pub(super) fn axis_of(shape: &[usize], dim: isize) -> Result<usize> {
    let rank = shape.len() as isize;
    match (-rank..rank).contains(&dim) {
        true => Ok(dim.rem_euclid(rank) as usize),
        false => Err(shape_error(format!("there is no dimension {dim} in the shape {shape:?}"))),
    }
}

/// The tensor with its dimensions in the order of memory, for work that does not depend on their order.
pub(super) fn in_memory_order<T: Element>(x: &Tensor<T>) -> Result<Tensor<T>> {
    let stepped = x.shape().iter().zip(x.strides()).filter(|(size, _)| **size > 1);
    let mut dims = Vec::from_iter(0..x.shape().len() as isize);
    if !stepped.map(|(_, stride)| Reverse(stride)).is_sorted() {
        dims.sort_by_key(|&dim| Reverse(x.strides()[dim as usize]));
    }
    x.permute(dims)
}

/// The tensor with one dimension moved to the end.
pub(super) fn move_to_last<T: Element>(x: &Tensor<T>, dim: isize) -> Result<Tensor<T>> {
    let axis = axis_of(x.shape(), dim)? as isize;
    let others = (0..x.shape().len() as isize).filter(|&other| other != axis);
    x.permute(others.chain([axis]).collect::<Vec<_>>())
}

/// The weights of one layer, `[n, k]`, as those of a single group.
pub(super) fn as_one_group<T: Element>(name: &str, weight: &Tensor<T>) -> Result<Tensor<T>> {
    match *weight.shape() {
        [n, k] => weight.expand([1, n, k]),
        ref other => Err(shape_error(format!("{name}: `weight` must be [n, k], not {other:?}"))),
    }
}
