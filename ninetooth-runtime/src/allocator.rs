//! The hook by which a framework gives ninetooth its memory.

use std::any::Any;

use ninetooth_core::Result;
use ninetooth_core::element::DType;

/// Where the new tensors and the scratch of a stream come from, in place of ninetooth's own pool. See
/// [`Stream::with_allocator`](crate::Stream::with_allocator).
///
/// # Safety
/// The stream's device can read and write each allocation, and nothing else uses it while its owner lives. Both ends of
/// that time are ordered on the stream, as with `cuMemAllocAsync`: an owner is dropped as soon as the last work on its
/// memory has been *submitted*, on any thread. That holds under a stream capture too.
pub unsafe trait Allocator: Send + Sync {
    /// The address of `length` elements with any contents, and their owner. `length` is not 0. It is called on the thread
    /// that is in the stream's scope.
    fn allocate(&self, dtype: DType, length: usize) -> Result<(u64, Box<dyn Any + Send + Sync>)>;
}
