//! Views: other tensors over the same memory.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use ninetooth_core::arrange::{resolve_axis, resolve_permutation};
use ninetooth_core::element::Element;
use ninetooth_core::{Result, ensure, limits};

use super::{RawTensor, Tensor, element_count, packed_strides};
use crate::storage::Storage;

/// Negative dimensions count from the end.
impl<T: Element> Tensor<T> {
    /// A view with any shape and strides. Its first element is `offset` elements after this tensor's, and all
    /// its elements must lie within the same allocation.
    pub fn as_strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        offset: usize,
    ) -> Result<Self> {
        let offset_bytes =
            self.raw.offset_bytes.saturating_add(offset.saturating_mul(T::DTYPE.size()));
        Tensor::within(&self.raw.storage, shape.as_ref(), strides.as_ref(), offset_bytes)
    }

    /// A view of a storage, whose first element must be aligned.
    pub(super) fn within(
        storage: &Arc<Storage>,
        shape: &[usize],
        strides: &[usize],
        offset_bytes: usize,
    ) -> Result<Self> {
        element_count(shape)?;
        ensure!(
            shape.len() == strides.len(),
            Shape,
            "the shape {shape:?} cannot have the strides {strides:?}"
        );
        ensure!(
            strides.iter().all(|&stride| stride as u64 <= limits::SIZE as u64),
            Shape,
            "a stride may be at most 2^48"
        );
        let size = T::DTYPE.size();
        let first_aligned = storage.address.wrapping_neg() as usize % size;
        let raw = RawTensor {
            storage: storage.clone(),
            dtype: T::DTYPE,
            offset_bytes: if shape.contains(&0) { first_aligned } else { offset_bytes },
            shape: shape.to_vec(),
            strides: strides.to_vec(),
        };
        let end = (raw.offset_bytes / size).saturating_add(raw.span());
        let available = storage.bytes.saturating_sub(first_aligned) / size;
        ensure!(
            end <= available,
            Shape,
            "the view reaches element {end} of an allocation of {available}"
        );
        Ok(Tensor { raw, marker: PhantomData })
    }

    /// A range of one dimension.
    pub fn slice(&self, dim: isize, range: impl RangeBounds<usize>) -> Result<Self> {
        let axis = resolve_axis(dim as i64, self.shape().len())?;
        let mut shape = self.shape().to_vec();
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => shape[axis],
        };
        ensure!(
            start <= end && end <= shape[axis],
            Shape,
            "{start}..{end} is not within dimension {axis} of {shape:?}"
        );
        shape[axis] = end - start;
        self.as_strided(shape, self.strides(), start.saturating_mul(self.strides()[axis]))
    }

    /// The parts of one dimension before `index` and from it on. Both may be outputs of the same call.
    pub fn split_at(&self, dim: isize, index: usize) -> Result<(Self, Self)> {
        Ok((self.slice(dim, ..index)?, self.slice(dim, index..)?))
    }

    /// Reorders dimensions: the new dimension `k` is the old `dims[k]`.
    pub fn permute(&self, dims: impl AsRef<[isize]>) -> Result<Self> {
        let dims: Vec<_> = dims.as_ref().iter().map(|&dim| dim as i64).collect();
        let axes = resolve_permutation(&dims, self.shape().len())?;
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect::<Vec<_>>();
        self.as_strided(pick(self.shape()), pick(self.strides()), 0)
    }

    /// Swaps two dimensions.
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let rank = self.shape().len();
        let mut dims: Vec<_> = (0..rank as isize).collect();
        dims.swap(resolve_axis(first as i64, rank)?, resolve_axis(second as i64, rank)?);
        self.permute(dims)
    }

    /// Broadcasts to a shape, as in NumPy.
    pub fn expand(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let current = self.shape();
        let fits = current.len() <= shape.len()
            && current.iter().rev().zip(shape.iter().rev()).all(|(a, b)| a == b || *a == 1);
        ensure!(fits, Shape, "the shape {current:?} does not broadcast to {shape:?}");
        let mut strides = vec![0; shape.len() - current.len()];
        strides.extend(
            current
                .iter()
                .zip(self.strides())
                .map(|(&size, &stride)| if size == 1 { 0 } else { stride }),
        );
        self.as_strided(shape, strides, 0)
    }

    /// The same elements of a row-major tensor, in another shape.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let RawTensor { shape: current, strides, .. } = &self.raw;
        ensure!(
            element_count(shape)? == self.len(),
            Shape,
            "the shape {current:?} cannot become {shape:?}"
        );
        ensure!(
            self.raw.is_row_major(),
            Shape,
            "{current:?} by {strides:?} is not row-major: copy it first"
        );
        self.as_strided(shape, packed_strides(shape), 0)
    }
}
