//! CUDA's per-thread stream, whose one handle names another stream on each thread.
//!
//! Other threads still have to wait for its work, and to free memory after it. They do so through the legacy stream, since
//! an action there comes after all earlier work of every per-thread stream, and before all later work:
//! <https://docs.nvidia.com/cuda/cuda-driver-api/stream-sync-behavior.html>.

use std::ptr;
use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

/// `CU_STREAM_LEGACY`.
pub const LEGACY: CUstream = ptr::without_provenance_mut(1);
/// `CU_STREAM_PER_THREAD`.
pub const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

thread_local! {
    static ALIVE: Arc<()> = Arc::default();
}

/// One thread. Once its thread-locals are destroyed, it has ended and is nobody's current thread.
pub struct Thread(Weak<()>);

impl Thread {
    pub fn current() -> Thread {
        Thread(ALIVE.try_with(Arc::downgrade).unwrap_or_default())
    }

    pub fn is_current(&self) -> bool {
        ALIVE.try_with(|alive| Arc::as_ptr(alive) == self.0.as_ptr()) == Ok(true)
    }

    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// Tells a stream from all others that are adopted: by its handle, or by the thread if it is the per-thread stream.
pub fn stream_identity(stream: &CudaStream) -> usize {
    if stream.cu_stream() != PER_THREAD {
        return stream.cu_stream().addr();
    }
    ALIVE.try_with(|alive| Arc::as_ptr(alive).addr()).unwrap_or(PER_THREAD.addr())
}
