//! A CUDA stream as a queue. ninetooth either creates the stream, or adopts one of the application's.

use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream, CUstream_flags};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use ninetooth_core::{Result, ensure};

use super::per_thread::{LEGACY, PER_THREAD, Thread};
use super::{Context, Entered, capture, check, checked};
use crate::backend::{Queue, downcast};
use crate::lock;

pub struct Stream {
    context: Arc<Context>,
    handle: Arc<Handle>,
}

pub struct Handle {
    raw: CUstream,
    context: Arc<CudaContext>,
    /// The application's stream, if this one is adopted. ninetooth does not create its streams through cudarc,
    /// which would then turn on its event tracking, at a cost to the application.
    adopted: Option<Arc<CudaStream>>,
    /// Whose stream it is, if it is the per-thread one.
    thread: Option<Thread>,
    /// Follows all the work of that thread, once it has ended.
    last_event: OnceLock<CudaEvent>,
}

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Stream> {
        let _entered = context.enter()?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let mut raw = ptr::null_mut();
        // SAFETY: the context is current, and the pointer is to a local.
        check("making a stream", unsafe { sys::cuStreamCreate(&mut raw, flags) })?;
        Ok(Stream::register(context, raw, None))
    }

    pub fn adopt(context: &Arc<Context>, stream: &Arc<CudaStream>) -> Result<Stream> {
        let _entered = context.enter()?;
        Ok(Stream::register(context, stream.cu_stream(), Some(stream.clone())))
    }

    /// Adds a stream to the context's list, and drops those from it that are unused and idle.
    fn register(context: &Arc<Context>, raw: CUstream, adopted: Option<Arc<CudaStream>>) -> Stream {
        let handle = Arc::new(Handle {
            raw,
            context: context.handle.clone(),
            adopted,
            thread: (raw == PER_THREAD).then(|| Thread::current(&context.handle)),
            last_event: OnceLock::new(),
        });
        let mut streams = lock(&context.streams);
        streams.retain(|other| Arc::strong_count(other) > 1 || !other.is_idle());
        streams.push(handle.clone());
        Stream { context: context.clone(), handle }
    }

    /// Makes the context current and returns the stream, for a call that only adds work to it.
    pub fn bind(&self) -> Result<CUstream> {
        capture::bind(&self.context.handle).map(|()| self.handle.raw())
    }

    /// Early release is the default only on a stream that ninetooth created. There the next kernel is also
    /// ninetooth's, and touches no memory before its `griddepcontrol.wait`.
    pub fn releases_early(&self) -> bool {
        self.context.early_release.unwrap_or(self.handle.adopted.is_none())
    }

    /// Enters the context and returns the stream, for any call.
    fn enter(&self) -> Result<(CUstream, Entered)> {
        Ok((self.handle.raw(), self.context.enter()?))
    }

    /// Records an event, which completes once the work so far has finished.
    pub fn event(&self, flags: CUevent_flags) -> Result<CudaEvent> {
        self.handle.event(flags)
    }
}

impl Context {
    /// Waits for the work on every stream that ninetooth has used.
    pub fn drain(&self) -> Result<Entered> {
        let entered = self.enter()?;
        let streams = lock(&self.streams).clone();
        streams.iter().try_for_each(|stream| stream.synchronize())?;
        Ok(entered)
    }
}

/// The caller of each of these must have entered the context.
impl Handle {
    fn is_of_another_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_current())
    }

    /// The handle by which this thread orders work with the stream's.
    fn raw(&self) -> CUstream {
        if self.is_of_another_thread() { LEGACY } else { self.raw }
    }

    fn event(&self, flags: CUevent_flags) -> Result<CudaEvent> {
        let event = checked("making an event", self.context.new_event(Some(flags)))?;
        // SAFETY: both are alive, and of the context that making the event entered.
        let status = unsafe { sys::cuEventRecord(event.cu_event(), self.raw()) };
        check("recording an event", status).map(|()| event)
    }

    fn is_captured(&self) -> bool {
        self.adopted.is_some() && capture::is_active(self.raw())
    }

    /// Waiting for a stream under capture, or asking about its work, would invalidate the capture.
    fn ensure_not_captured(&self) -> Result<()> {
        ensure!(
            !self.is_captured(),
            Argument,
            "a stream cannot be waited for while it is captured"
        );
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        self.ensure_not_captured()?;
        if self.is_of_another_thread() {
            // The manual orders only what is queued on the legacy stream, and not a wait for that stream.
            let event = self.event(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            return checked("waiting for the GPU", event.synchronize());
        }
        // SAFETY: the stream is alive.
        check("waiting for the GPU", unsafe { sys::cuStreamSynchronize(self.raw) })
    }

    fn is_idle(&self) -> bool {
        match &self.thread {
            _ if self.is_captured() => false,
            Some(thread) if !thread.is_current() => thread.has_ended() && self.has_finished(),
            // SAFETY: the stream is alive.
            _ => unsafe { sys::cuStreamQuery(self.raw) == CUresult::CUDA_SUCCESS },
        }
    }

    /// Whether the work of a thread that has ended is done.
    fn has_finished(&self) -> bool {
        if self.last_event.get().is_none()
            && let Ok(event) = self.event(CUevent_flags::CU_EVENT_DISABLE_TIMING)
        {
            self.last_event.set(event).ok();
        }
        self.last_event.get().is_some_and(CudaEvent::is_complete)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.adopted.is_none()
            && let Ok(_entered) = Entered::new(&self.context)
        {
            // SAFETY: ninetooth created it, and the driver lets its work finish.
            unsafe { sys::cuStreamDestroy_v2(self.raw) };
        }
    }
}

impl Queue for Stream {
    fn allocate(&self, bytes: usize, zeroed: bool) -> Result<u64> {
        capture::drop_released();
        let (stream, _entered) = self.enter()?;
        let address = self.context.pool.allocate(stream, bytes)?;
        if zeroed {
            self.zero(address, bytes).inspect_err(|_| self.free(address, bytes))?;
        }
        Ok(address)
    }

    /// A failure here means that the context is lost, which the next call reports.
    fn free(&self, address: u64, bytes: usize) {
        if let Ok((stream, _entered)) = self.enter() {
            self.context.pool.free(stream, address, bytes);
        }
    }

    fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (stream, _entered) = self.enter()?;
        let source = bytes.as_ptr().cast();
        self.handle.ensure_not_captured()?;
        // SAFETY: the caller owns the destination, and the source outlives the wait below.
        let status = unsafe { sys::cuMemcpyHtoDAsync_v2(address, source, bytes.len(), stream) };
        check("copying to the GPU", status).and(self.handle.synchronize())
    }

    fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (stream, _entered) = self.enter()?;
        let target = bytes.as_mut_ptr().cast();
        self.handle.ensure_not_captured()?;
        // SAFETY: the caller owns the source, and the destination outlives the wait below.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2(target, address, bytes.len(), stream) };
        check("copying from the GPU", status).and(self.handle.synchronize())
    }

    fn copy(&self, destination: u64, source: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller owns both, and frees are ordered after this.
        check("copying on the GPU", unsafe {
            sys::cuMemcpyDtoDAsync_v2(destination, source, bytes, self.bind()?)
        })
    }

    fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller owns the bytes, and frees are ordered after this.
        check("zeroing memory", unsafe { sys::cuMemsetD8Async(address, 0, bytes, self.bind()?) })
    }

    fn synchronize(&self) -> Result<()> {
        capture::drop_released();
        let _entered = self.context.enter()?;
        self.handle.synchronize()
    }

    fn follow(&self, other: &dyn Queue) -> Result<()> {
        let other = downcast::<Stream>(other)?;
        let (stream, _entered) = self.enter()?;
        // A capture cannot depend on work outside it.
        if self.handle.is_captured() {
            return other.handle.synchronize();
        }
        other.handle.ensure_not_captured()?;
        let event = other.event(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        // SAFETY: both are alive, and the event may be destroyed once the wait has been submitted.
        check("ordering streams", unsafe { sys::cuStreamWaitEvent(stream, event.cu_event(), 0) })
    }

    fn is_idle(&self) -> bool {
        self.enter().is_ok_and(|_entered| self.handle.is_idle())
    }

    fn is_captured(&self) -> bool {
        self.handle.adopted.is_some() && self.bind().is_ok() && self.handle.is_captured()
    }

    fn give_to_capture(&self, kept: Box<dyn Send>) -> Result<()> {
        capture::keep(self.bind()?, kept)
    }
}
