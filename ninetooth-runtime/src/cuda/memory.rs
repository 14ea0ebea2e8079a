//! Stream-ordered allocation of device memory.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUmemPool_attribute, CUmemoryPool, CUstream};
use ninetooth_core::Result;

use super::{Entered, check};

/// The pool keeps between this and twice this many freed bytes, so that allocating outputs and scratch rarely needs the
/// operating system.
const KEPT: u64 = 1 << 30;

/// A private memory pool, since the settings of the device's default pool belong to the application.
pub struct Pool {
    context: Arc<CudaContext>,
    /// Null if the device does not support pools.
    handle: CUmemoryPool,
    in_use: AtomicU64,
    /// The driver's release threshold. That counts the bytes in use too, and so must follow them.
    threshold: AtomicU64,
}

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

/// `CUmemPoolProps`, whose fields the bindings of each CUDA version name differently.
#[repr(C)]
struct PoolProperties {
    allocation_type: i32,
    handle_types: i32,
    location_type: i32,
    location: i32,
    reserved: [u64; 9],
}

const _: () = assert!(size_of::<PoolProperties>() == size_of::<sys::CUmemPoolProps>());

impl Pool {
    pub fn new(context: &Arc<CudaContext>) -> Result<Pool> {
        let _entered = Entered::new(context)?;
        let mut pool = Pool {
            context: context.clone(),
            handle: ptr::null_mut(),
            in_use: 0.into(),
            threshold: 0.into(),
        };
        if context.has_async_alloc() {
            let properties = PoolProperties {
                allocation_type: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as i32,
                handle_types: 0,
                location_type: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32,
                location: context.cu_device(),
                reserved: [0; 9],
            };
            // SAFETY: the pointers are to locals of the types that the driver reads.
            let status =
                unsafe { sys::cuMemPoolCreate(&mut pool.handle, (&raw const properties).cast()) };
            check("making a memory pool", status)?;
        }
        Ok(pool)
    }

    pub fn allocate(&self, stream: CUstream, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the context is current, and the pool and stream are alive.
        let status = unsafe {
            match self.handle.is_null() {
                true => sys::cuMemAlloc_v2(&mut address, bytes),
                false => sys::cuMemAllocFromPoolAsync(&mut address, bytes, self.handle, stream),
            }
        };
        // The message is formatted only on failure, since warm launches allocate their scratch here.
        if status != sys::CUresult::CUDA_SUCCESS {
            check(&format!("allocating {bytes} bytes"), status)?;
        }
        self.follow(self.in_use.fetch_add(bytes as u64, Relaxed) + bytes as u64);
        Ok(address)
    }

    /// Moves the release threshold, if it is too far from the bytes in use. A failure would only cost speed.
    fn follow(&self, in_use: u64) {
        let is_near = (in_use + KEPT..=in_use + 2 * KEPT).contains(&self.threshold.load(Relaxed));
        if !is_near && !self.handle.is_null() {
            let mut threshold = in_use + KEPT + KEPT / 2;
            self.threshold.store(threshold, Relaxed);
            let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            // SAFETY: the pool is alive, and the pointer is to a local of the type that the driver reads.
            unsafe {
                sys::cuMemPoolSetAttribute(self.handle, attribute, (&raw mut threshold).cast())
            };
        }
    }

    pub fn free(&self, stream: CUstream, address: u64, bytes: usize) {
        self.follow(self.in_use.fetch_sub(bytes as u64, Relaxed).saturating_sub(bytes as u64));
        // SAFETY: the address came from `allocate`, and this stream follows all work on it.
        unsafe {
            if self.handle.is_null() {
                sys::cuStreamSynchronize(stream);
                sys::cuMemFree_v2(address);
            } else {
                sys::cuMemFreeAsync(address, stream);
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.handle.is_null()
            && let Ok(_entered) = Entered::new(&self.context)
        {
            // SAFETY: every storage holds its device, so none is left, and the driver waits for frees.
            unsafe { sys::cuMemPoolDestroy(self.handle) };
        }
    }
}
