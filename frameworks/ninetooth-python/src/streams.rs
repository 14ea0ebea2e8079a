//! Runs a call's launches on its device and stream, without the GIL.

use std::cell::RefCell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ninetooth::cudarc::driver::result::ctx;
use ninetooth::cudarc::driver::sys::{CUcontext, is_culib_present};
use ninetooth::cudarc::driver::{CudaContext, DriverError};
use ninetooth::{Device, Error, ErrorKind, Result, Stream};

use crate::failure::Failure;
use crate::torch::Torch;

/// Where a call runs.
#[derive(Clone, Copy)]
pub struct Place {
    pub gpu: Option<usize>,
    /// A `CUstream`. It is PyTorch's current one, which PyTorch never destroys, or else 0 for the legacy stream.
    pub stream: usize,
    /// Whose allocator to use, if not ninetooth's own.
    pub torch: Option<&'static Torch>,
}

/// A place's GPU, its stream, and whether it uses PyTorch's allocator.
type Key = (Option<usize>, usize, bool);

thread_local! {
    /// The streams that this thread has used. PyTorch takes its own from a small pool.
    static STREAMS: RefCell<Vec<(Key, Stream)>> = RefCell::default();
}

/// Makes the thread's CUDA context current again, since that is also PyTorch's current device.
struct ContextGuard(CUcontext);

impl Place {
    /// Calls `launches` in the stream's scope. On the CPU, or if it `must_wait`, their work has ended when it returns.
    pub fn run<R>(
        self,
        must_wait: bool,
        launches: impl FnOnce(&Device) -> Result<R, Failure>,
    ) -> Result<R, Failure> {
        ensure_not_forked()?;
        let stream = self.stream()?;
        let _context = self.gpu.map(|_| ContextGuard::new());
        let outcome = stream.scope(|_| Ok(launches(stream.device())))?;
        let waited = if must_wait || self.gpu.is_none() { stream.synchronize() } else { Ok(()) };
        outcome.and_then(|value| Ok(waited.map(|()| value)?))
    }

    fn stream(self) -> Result<Stream> {
        let key = (self.gpu, self.stream, self.torch.is_some());
        STREAMS.with_borrow_mut(|streams| {
            if let Some((_, stream)) = streams.iter().find(|(known, _)| *known == key) {
                return Ok(stream.clone());
            }
            let stream = self.open()?;
            streams.push((key, stream.clone()));
            Ok(stream)
        })
    }

    fn open(self) -> Result<Stream> {
        let stream = match self.gpu {
            None => Device::cpu()?.new_stream()?,
            Some(ordinal) => {
                // SAFETY: it only tries to load the driver. Without one cudarc would panic, and `Device::cuda` says why.
                let _context = unsafe { is_culib_present() }.then(ContextGuard::new);
                let device = Device::cuda(ordinal)?;
                let context = CudaContext::new(ordinal).map_err(driver_error)?;
                // SAFETY: PyTorch's streams and the legacy one are of the primary context, and last as long as it does.
                device.adopt_stream(&unsafe {
                    context.wrap_borrowed_stream(ptr::with_exposed_provenance_mut(self.stream))
                })?
            }
        };
        Ok(match self.torch {
            Some(torch) => stream.with_allocator(Arc::new(torch.allocator(self.gpu))),
            None => stream,
        })
    }
}

/// Waits for the work of this thread's calls, and reports the first failed assertion in it.
pub fn synchronize() -> Result<()> {
    ensure_not_forked()?;
    STREAMS.with_borrow(|streams| {
        let _context = streams.iter().any(|((gpu, ..), _)| gpu.is_some()).then(ContextGuard::new);
        streams.iter().try_for_each(|(_, stream)| stream.synchronize())
    })
}

/// A child of `fork` has neither the CPU's worker threads nor a usable CUDA context, and a lock may be held for good.
pub fn ensure_not_forked() -> Result<()> {
    static IS_FORKED: AtomicBool = AtomicBool::new(false);
    // Comparing process ids would take a system call at each launch.
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            IS_FORKED.store(true, Ordering::Relaxed);
        }
        static FIRST_USE: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only stores to an atomic, and Python never unloads an extension.
        FIRST_USE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
    if !IS_FORKED.load(Ordering::Relaxed) {
        return Ok(());
    }
    let message = "ninetooth cannot run in a process that was forked after its first use: start that with `spawn` or `forkserver`";
    Err(Error::new(ErrorKind::Device, message))
}

fn driver_error(error: DriverError) -> Error {
    Error::new(ErrorKind::Device, format!("opening the GPU: {error}"))
}

impl ContextGuard {
    /// The driver must have been loaded.
    fn new() -> ContextGuard {
        ContextGuard(ctx::get_current().ok().flatten().unwrap_or(ptr::null_mut()))
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: it was current at the start of the call.
            unsafe { ctx::set_current(self.0) }.ok();
        }
    }
}
