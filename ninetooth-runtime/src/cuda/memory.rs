//! Device memory, allocated and freed in the order of a stream.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUmemPool_attribute, CUmemoryPool, CUstream};
use ninetooth_core::Result;

use super::{Entered, check};

/// Freed bytes that the pool keeps, so that outputs and scratch cost no call into the system.
const KEPT: u64 = 1 << 30;

/// A pool of our own, since the device's default one has settings that belong to the application.
pub struct Pool {
    context: Arc<CudaContext>,
    /// Null where the device has no pools.
    handle: CUmemoryPool,
}

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

/// `CUmemPoolProps`, whose fields the bindings of each CUDA version name differently.
#[repr(C)]
struct Properties {
    allocation_type: i32,
    handle_types: i32,
    location_type: i32,
    location: i32,
    reserved: [u64; 9],
}

const _: () = assert!(size_of::<Properties>() == size_of::<sys::CUmemPoolProps>());

impl Pool {
    pub fn new(context: &Arc<CudaContext>) -> Result<Pool> {
        let _entered = Entered::new(context)?;
        let mut pool = Pool { context: context.clone(), handle: ptr::null_mut() };
        if context.has_async_alloc() {
            let properties = Properties {
                allocation_type: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as i32,
                handle_types: 0,
                location_type: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32,
                location: context.cu_device(),
                reserved: [0; 9],
            };
            let (threshold, mut kept) =
                (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, KEPT);
            // SAFETY: the pointers are to locals of the types that the driver reads.
            unsafe {
                check(
                    "making a memory pool",
                    sys::cuMemPoolCreate(&mut pool.handle, (&raw const properties).cast()),
                )?;
                check(
                    "making a memory pool",
                    sys::cuMemPoolSetAttribute(pool.handle, threshold, (&raw mut kept).cast()),
                )?;
            }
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
        if status != sys::CUresult::CUDA_SUCCESS {
            check(&format!("allocating {bytes} bytes"), status)?;
        }
        Ok(address)
    }

    pub fn free(&self, stream: CUstream, address: u64) {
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
