//! Support for streams that the application captures into a CUDA graph.

use std::ffi::c_void;
use std::sync::Mutex;
use std::{mem, ptr};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUresult, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus};
use ninetooth_core::Result;

use super::{check, checked, driver};
use crate::lock;

/// Values that captured graphs no longer need. They are dropped later, since the driver releases them on a
/// thread that may not call into it.
static RELEASED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

/// Puts this thread into the relaxed capture mode until it is dropped, so that it may allocate, free, load,
/// unload and wait. Otherwise each of those would invalidate a capture that this thread has begun, or that
/// any thread has begun in the global mode.
#[must_use]
pub struct Entered(CUstreamCaptureMode);

/// Makes a context current on this thread, which is enough for a call that only adds work to a stream.
pub fn bind(context: &CudaContext) -> Result<()> {
    checked("entering the CUDA context", context.bind_to_thread())
}

impl Entered {
    pub fn new(context: &CudaContext) -> Result<Entered> {
        bind(context)?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Ok(Entered(mode))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

/// Whether a stream is being captured, or is the legacy stream while one that it would wait for is. Any other failure counts as
/// no capture, and is left for the next call to report.
pub fn is_active(stream: CUstream) -> bool {
    let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    // SAFETY: the stream is alive, and the pointer is to a local.
    let asked = unsafe { sys::cuStreamIsCapturing(stream, &mut status) };
    asked == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        || (asked == CUresult::CUDA_SUCCESS && status != none)
}

/// Makes the graph that is being captured an owner of a value, through a CUDA user object. The
/// graph's clones and executables own it too, until their last launch has finished.
pub fn keep(stream: CUstream, kept: Box<dyn Send>) -> Result<()> {
    unsafe extern "C" fn release(kept: *mut c_void) {
        // SAFETY: it is the box that was leaked below, and the driver calls this once.
        lock(&RELEASED).push(*unsafe { Box::from_raw(kept.cast::<Box<dyn Send>>()) });
    }
    const DOING: &str = "adding to a captured graph";
    let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let mut status = 0;
    let mut graph = ptr::null_mut();
    let mut object = ptr::null_mut();
    // These outputs are optional, and not needed.
    let (id, dependencies, count) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the outputs are locals or optional, and our one reference to the object is released.
    unsafe {
        let describe = driver()?.capture_info;
        check(DOING, describe(stream, &mut status, id, &mut graph, dependencies, count))?;
        let kept = Box::into_raw(Box::new(kept));
        check(DOING, sys::cuUserObjectCreate(&mut object, kept.cast(), Some(release), 1, flags))
            .inspect_err(|_| drop(Box::from_raw(kept)))?;
        let retained = sys::cuGraphRetainUserObject(graph, object, 1, 0);
        sys::cuUserObjectRelease(object, 1);
        check(DOING, retained)
    }
}

/// Drops the values that captured graphs have released since the last call.
pub fn drop_released() {
    let released = mem::take(&mut *lock(&RELEASED));
    drop(released);
}
