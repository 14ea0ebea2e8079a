//! CUDA's per-thread stream, whose one handle names another stream on each thread.
//!
//! Other threads still have to wait for its work, and to free memory after it. They do so through the legacy stream, since
//! an action there comes after all earlier work of every per-thread stream, and before all later work:
//! <https://docs.nvidia.com/cuda/cuda-driver-api/stream-sync-behavior.html>.

use std::cell::RefCell;
use std::ptr;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUstream};
use cudarc::driver::{CudaContext, CudaStream};

use super::{Entered, capture};

/// `CU_STREAM_LEGACY`.
pub const LEGACY: CUstream = ptr::without_provenance_mut(1);
/// `CU_STREAM_PER_THREAD`.
pub const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

thread_local! {
    static ALIVE: Arc<()> = Arc::default();
    static USED: RefCell<Vec<WaitAtExit>> = const { RefCell::new(Vec::new()) };
}

/// A context whose per-thread stream this thread has used.
///
/// Driver 580 hangs in its own destructor if a thread ends while that stream still has an allocation or a free from a pool
/// to run. Rust's thread-locals are destroyed first, so this one can wait for the stream.
struct WaitAtExit(Arc<CudaContext>);

impl Drop for WaitAtExit {
    fn drop(&mut self) {
        if let Ok(_entered) = Entered::new(&self.0)
            && !capture::is_active(PER_THREAD)
        {
            // SAFETY: the context is current. A failure is left for its next call to report.
            unsafe { sys::cuStreamSynchronize(PER_THREAD) };
        }
    }
}

/// One thread. Once its thread-locals are destroyed, it has ended and is nobody's current thread.
pub struct Thread(Weak<()>);

impl Thread {
    /// This thread, which is about to use its stream in a context.
    pub fn current(context: &Arc<CudaContext>) -> Thread {
        let note = |used: &RefCell<Vec<WaitAtExit>>| {
            let mut used = used.borrow_mut();
            if !used.iter().any(|known| known.0.cu_ctx() == context.cu_ctx()) {
                used.push(WaitAtExit(context.clone()));
            }
        };
        // Thread-locals are destroyed in reverse order, so the thread stops being current before it waits.
        Thread(
            USED.try_with(note).and_then(|()| ALIVE.try_with(Arc::downgrade)).unwrap_or_default(),
        )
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
