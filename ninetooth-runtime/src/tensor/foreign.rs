//! Tensors over another library's memory.

use std::any::Any;
use std::sync::Arc;

use ninetooth_core::element::Element;
use ninetooth_core::{Result, ensure, limits};

use super::{Tensor, element_count, packed_strides, span};
use crate::Device;
use crate::ordering::StreamState;
use crate::storage::{Owner, Storage};

impl<T: Element> Tensor<T> {
    /// A row-major tensor over memory that something else owns, such as another library's tensor.
    /// [`Scope::borrow`](crate::Scope::borrow) is the safe way.
    ///
    /// # Safety
    /// The device can read and write that many valid elements at `address`, for as long as the tensor, its
    /// views or any work on them lasts. The caller orders that work with all other use of the memory.
    pub unsafe fn from_address(
        device: &Device,
        address: u64,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        element_count(shape)?;
        Tensor::foreign(
            device,
            &device.uncaptured_stream(),
            address,
            shape,
            &packed_strides(shape),
            true,
        )
    }

    /// Likewise, with any strides, which count elements. Unless it is `writable`, using it or a view of it as an output is
    /// an error. Its contents are those that the work so far on the current stream gives it.
    ///
    /// # Safety
    /// As for [`from_address`](Self::from_address), for the memory from its first element to its last. That need not be
    /// writable unless `writable` is.
    pub unsafe fn from_raw_parts(
        device: &Device,
        address: u64,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        writable: bool,
    ) -> Result<Self> {
        Tensor::foreign(
            device,
            &device.current_stream(),
            address,
            shape.as_ref(),
            strides.as_ref(),
            writable,
        )
    }

    fn foreign(
        device: &Device,
        stream: &Arc<StreamState>,
        address: u64,
        shape: &[usize],
        strides: &[usize],
        writable: bool,
    ) -> Result<Self> {
        let (size, length) = (T::DTYPE.size(), span(shape, strides));
        ensure!(
            length as u64 <= limits::SIZE as u64,
            Shape,
            "a tensor may span at most 2^48 elements, unlike {shape:?} by {strides:?}"
        );
        let bytes = length * size;
        let usable =
            address.is_multiple_of(size as u64) && address.checked_add(bytes as u64).is_some();
        ensure!(
            usable && (address > 0 || bytes == 0),
            Argument,
            "{address:#x} is no address of {}s",
            T::DTYPE
        );
        let storage = Storage::over(device, address, bytes, Owner::Caller { writable });
        storage.uses.written_on(stream);
        Tensor::within(&Arc::new(storage), shape, strides, 0)
    }

    /// The owner that an [`Allocator`](crate::Allocator) gave with its memory, which makes an output a framework's tensor
    /// with no copy. The allocator's stream follows all work on it.
    ///
    /// It gives the tensor back unless that is all of such an allocation, is row-major, and is the only handle to it.
    pub fn into_allocation(mut self) -> Result<Box<dyn Any + Send + Sync>, Self> {
        let raw = &mut self.raw;
        let is_whole = raw.storage.allocated_as() == Some(T::DTYPE)
            && raw.span_bytes() == raw.storage.bytes
            && raw.is_row_major();
        let storage = Arc::get_mut(&mut raw.storage).filter(|_| is_whole);
        storage.and_then(Storage::take_owner).ok_or(self)
    }
}
