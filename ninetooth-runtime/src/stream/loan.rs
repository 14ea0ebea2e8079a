//! The caller's own memory as tensors, for the length of a scope.
//!
//! A tensor has no lifetime, and its views can outlive any borrow. So the end of the scope takes the
//! memory back from all of them, and using one after that is an error.

use std::cell::RefCell;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop,
};
use ninetooth_core::element::Element;
use ninetooth_core::{Result, ensure, error};

use super::Stream;
use crate::Tensor;
use crate::ordering::StreamState;
use crate::storage::{Owner, Storage};

/// What [`Stream::scope`] gives its closure.
pub struct Scope<'env> {
    stream: &'env Stream,
    state: Arc<StreamState>,
    /// Each with what tells cudarc about the work on it.
    loans: RefCell<Vec<(Arc<Storage>, Option<SyncOnDrop<'env>>)>>,
}

/// Memory that a [`Scope`] can borrow: on a GPU, a `&` or `&mut` of a cudarc `CudaSlice`, `CudaView` or
/// `CudaViewMut`, and on the CPU one of a slice.
pub trait Memory<'env, T> {
    #[doc(hidden)]
    fn lend(self, stream: &'env Stream) -> Result<Loan<'env>>;
}

/// Only this module can make one, so only it can implement [`Memory`].
pub struct Loan<'env> {
    address: u64,
    length: usize,
    writable: bool,
    record: Option<SyncOnDrop<'env>>,
}

impl<'env> Scope<'env> {
    pub(super) fn new(stream: &'env Stream, state: Arc<StreamState>) -> Self {
        Scope { stream, state, loans: RefCell::default() }
    }

    /// A row-major tensor over the start of some memory, with no copy. It can be an output only if the
    /// memory is `&mut`. cudarc's memory needs a stream from [`adopt_stream`](crate::Device::adopt_stream),
    /// and is ordered with its other uses as in cudarc's own launches.
    pub fn borrow<T: Element>(
        &self,
        memory: impl Memory<'env, T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Tensor<T>> {
        let Loan { address, length, writable, record } = memory.lend(self.stream)?;
        let (bytes, owner) = (length.saturating_mul(T::DTYPE.size()), Owner::Caller { writable });
        let storage = Arc::new(Storage::over(&self.stream.device, address, bytes, owner));
        self.loans.borrow_mut().push((storage.clone(), record));
        // Another stream must come after whatever the caller has asked of this one.
        storage.uses.written_on(&self.state);
        Tensor::over(storage, shape.as_ref())
    }

    pub(super) fn end(&self) -> Result<()> {
        let loans = self.loans.take();
        loans
            .iter()
            .map(|(storage, _)| storage.uses.give_back(&self.state))
            .fold(Ok(()), Result::and)
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        self.end().ok();
    }
}

impl Stream {
    fn on_host<'env>(&self, address: usize, length: usize, writable: bool) -> Result<Loan<'env>> {
        ensure!(self.device.is_cpu(), Argument, "{} cannot borrow the host's memory", self.device);
        Ok(Loan { address: address as u64, length, writable, record: None })
    }

    /// The cudarc stream that memory of `home`'s context can be lent to.
    fn beside(&self, home: &CudaStream) -> Result<&CudaStream> {
        let (stream, _) = self.adopted.as_ref().ok_or_else(|| {
            error!(Argument, "cudarc's memory can be borrowed only on a stream from `adopt_stream`")
        })?;
        ensure!(
            stream.context() == home.context(),
            Argument,
            "the memory is of another CUDA context than the stream"
        );
        Ok(stream)
    }
}

impl<'env, T> Memory<'env, T> for &'env [T] {
    fn lend(self, stream: &'env Stream) -> Result<Loan<'env>> {
        stream.on_host(self.as_ptr().expose_provenance(), self.len(), false)
    }
}

impl<'env, T> Memory<'env, T> for &'env mut [T] {
    fn lend(self, stream: &'env Stream) -> Result<Loan<'env>> {
        stream.on_host(self.as_mut_ptr().expose_provenance(), self.len(), true)
    }
}

macro_rules! cudarc_memory {
    ($($type:ty: $pointer:ident, $writable:literal;)*) => {$(
        impl<'env, T> Memory<'env, T> for $type {
            fn lend(self, stream: &'env Stream) -> Result<Loan<'env>> {
                let length = self.len();
                let stream = stream.beside(cudarc::driver::DeviceSlice::stream(self))?;
                let (address, record) = self.$pointer(stream);
                Ok(Loan { address, length, writable: $writable, record: Some(record) })
            }
        }
    )*};
}

cudarc_memory! {
    &'env CudaSlice<T>: device_ptr, false;
    &'env CudaView<'_, T>: device_ptr, false;
    &'env CudaViewMut<'_, T>: device_ptr, false;
    &'env mut CudaSlice<T>: device_ptr_mut, true;
    &'env mut CudaViewMut<'_, T>: device_ptr_mut, true;
}
