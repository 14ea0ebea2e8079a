//! Tensors on the host side: strided views of a device's memory.

mod bitcast;
mod foreign;
mod overlap;
mod values;
mod views;

use std::cmp::Reverse;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use ninetooth_core::element::{DType, Element};
use ninetooth_core::{Result, ensure, limits};

pub use values::host_buffer;

use crate::Device;
use crate::storage::Storage;

/// A strided view of a device's memory.
///
/// [`slice`](Self::slice), [`permute`](Self::permute) and the like copy nothing: as in PyTorch, they
/// give another tensor over the same memory, which lives until the last of them is dropped. A kernel
/// writes only its `&mut` arguments, and refuses one that overlaps itself or another argument.
pub struct Tensor<T> {
    pub(crate) raw: RawTensor,
    marker: PhantomData<T>,
}

/// Names the element type of a parameter, for `#[kernel]`.
#[diagnostic::on_unimplemented(
    message = "a kernel takes references to tensors, not to `{Self}`",
    note = "pass a scalar by value, and mark any other value `#[constexpr]`"
)]
pub trait TensorOf {
    type Element: Element;

    fn as_tensor(&self) -> &Tensor<Self::Element>;
}

impl<T: Element> TensorOf for Tensor<T> {
    type Element = T;

    fn as_tensor(&self) -> &Tensor<T> {
        self
    }
}

/// A tensor whose element type is a value. All its elements lie within its storage.
#[derive(Clone)]
pub struct RawTensor {
    pub storage: Arc<Storage>,
    pub dtype: DType,
    /// The offset of its first element in the storage. That element is aligned, but the storage may be
    /// aligned only for a narrower type.
    pub offset_bytes: usize,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
}

impl RawTensor {
    pub fn address(&self) -> u64 {
        self.storage.address + self.offset_bytes as u64
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The distance, in elements, from its first element to just past its last.
    pub fn span(&self) -> usize {
        span(&self.shape, &self.strides)
    }

    pub fn is_row_major(&self) -> bool {
        let expected = packed_strides(&self.shape);
        let is_packed = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == expected[axis];
        self.is_empty() || (0..self.shape.len()).all(is_packed)
    }

    pub fn span_bytes(&self) -> usize {
        self.span() * self.dtype.size()
    }

    /// The index of the element at an offset from the first. `None` if there is none, or if the strides
    /// interleave so that dividing by them does not find it.
    pub fn index_at(&self, offset: usize) -> Option<Vec<usize>> {
        let mut axes: Vec<_> = (0..self.shape.len()).filter(|&axis| self.shape[axis] > 1).collect();
        axes.sort_by_key(|&axis| Reverse(self.strides[axis]));
        let mut index = vec![0; self.shape.len()];
        let mut rest = offset;
        for axis in axes {
            index[axis] = rest.checked_div(self.strides[axis])?.min(self.shape[axis] - 1);
            rest -= index[axis] * self.strides[axis];
        }
        (rest == 0).then_some(index)
    }
}

fn span(shape: &[usize], strides: &[usize]) -> usize {
    let reach = |(&size, &stride): (&usize, &usize)| (size - 1).saturating_mul(stride);
    if shape.contains(&0) {
        0
    } else {
        shape.iter().zip(strides).map(reach).fold(1, usize::saturating_add)
    }
}

/// The number of elements of a shape. Fails if the shape is beyond the limits.
fn element_count(shape: &[usize]) -> Result<usize> {
    ensure!(
        shape.len() <= limits::RANK,
        Shape,
        "a tensor may have at most {} dimensions",
        limits::RANK
    );
    let bound = shape.iter().fold(1, |product: usize, &size| product.saturating_mul(size.max(1)));
    ensure!(
        bound as u64 <= limits::SIZE as u64,
        Shape,
        "a tensor may have at most 2^48 elements, unlike {shape:?}"
    );
    Ok(shape.iter().product())
}

/// The strides of a row-major tensor.
fn packed_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

impl<T: Element> Tensor<T> {
    fn allocate(device: &Device, shape: &[usize], zeroed: bool) -> Result<Self> {
        Tensor::over(Storage::for_elements(device, T::DTYPE, element_count(shape)?, zeroed)?, shape)
    }

    /// A tensor for values of the host. They are uploaded at once, when the memory of an allocator might still be in use by
    /// a graph that is being captured.
    fn pooled(device: &Device, shape: &[usize]) -> Result<Self> {
        Tensor::over(Storage::new(device, element_count(shape)? * T::DTYPE.size(), false)?, shape)
    }

    pub(crate) fn over(storage: Arc<Storage>, shape: &[usize]) -> Result<Self> {
        let needed = element_count(shape)?;
        let given = storage.bytes / T::DTYPE.size();
        ensure!(
            needed <= given,
            Shape,
            "the shape {shape:?} needs {needed} elements, and the memory has {given}"
        );
        let strides = packed_strides(shape);
        let shape = shape.to_vec();
        Ok(Tensor {
            raw: RawTensor { storage, dtype: T::DTYPE, offset_bytes: 0, shape, strides },
            marker: PhantomData,
        })
    }

    /// A row-major tensor of arbitrary values, for a kernel to fill.
    pub fn empty(device: &Device, shape: impl AsRef<[usize]>) -> Result<Self> {
        Tensor::allocate(device, shape.as_ref(), false)
    }

    /// A row-major tensor of zeros.
    pub fn zeros(device: &Device, shape: impl AsRef<[usize]>) -> Result<Self> {
        Tensor::allocate(device, shape.as_ref(), true)
    }

    /// The device whose memory it views.
    pub fn device(&self) -> &Device {
        &self.raw.storage.device
    }

    /// The address of its first element on its device, for other libraries. Their work on it must go to
    /// the stream on which ninetooth last used it, or must wait for that stream.
    pub fn address(&self) -> u64 {
        self.raw.address()
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.raw.shape
    }

    /// For each dimension, the distance between neighbours, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.raw.strides
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.raw.shape.iter().product()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.raw.is_empty()
    }
}

impl<T> fmt::Debug for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RawTensor { storage, dtype, shape, strides, .. } = &self.raw;
        write!(f, "Tensor<{dtype}>({shape:?} by {strides:?} on {})", storage.device)
    }
}
