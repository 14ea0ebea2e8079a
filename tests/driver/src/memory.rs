//! Device memory, pools and copies.

use std::collections::BTreeMap;
use std::slice;
use std::sync::Arc;

use cudarc::driver::sys::{CUmemPool_attribute, CUresult};
use ninetooth_core::gpu::simulator::GlobalMemory;

use crate::{Driver, Handle, Status, call, infallible_call, valid};

/// The device's memory in bytes. The simulator needs 20 bytes of host memory for each.
const CAPACITY: usize = 64 << 20;

#[derive(Default)]
pub struct Memory {
    pub global: GlobalMemory,
    /// The size of each allocation that the caller has not yet asked to free.
    sizes: BTreeMap<u64, usize>,
}

impl Memory {
    fn free_bytes(&self) -> usize {
        CAPACITY - self.sizes.values().sum::<usize>()
    }
}

impl Driver {
    fn allocate(&mut self, address: &mut u64, bytes: usize) -> Status {
        self.assert_may_block();
        if bytes > self.memory.free_bytes() {
            return Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        }
        *address = self.memory.global.allocate(bytes);
        self.memory.sizes.insert(*address, bytes);
        // The tuner may read what nothing has written. This is NaN in every float.
        valid(self.memory.global.upload(*address, &vec![0xff; bytes]).is_ok())
    }

    fn forget(&mut self, address: u64) {
        self.assert_may_block();
        self.memory.sizes.remove(&address).expect("what is freed is allocated");
    }

    fn fill(&mut self, stream: Handle, address: u64, bytes: Vec<u8>) {
        self.enqueue(stream, Arc::new(move |driver| driver.memory.global.upload(address, &bytes)));
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(total: &mut usize, _device: i32) -> CUresult {
    *total = CAPACITY;
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> CUresult {
    infallible_call(|driver| {
        driver.current();
        (*free, *total) = (driver.memory.free_bytes(), CAPACITY);
    })
}

/// The first words of a `CUmemPoolProps` must ask for pinned memory on a device.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(pool: &mut Handle, properties: &[i32; 3]) -> CUresult {
    call(|driver| {
        driver.assert_may_block();
        valid(*properties == [1, 0, 1]).map(|()| *pool = driver.pools.add(()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAttribute(pool: Handle, _: CUmemPool_attribute, _: &u64) -> CUresult {
    infallible_call(|driver| driver.pools[pool])
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolDestroy(pool: Handle) -> CUresult {
    infallible_call(|driver| {
        driver.assert_may_block();
        driver.pools.remove(pool);
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut u64, bytes: usize) -> CUresult {
    call(|driver| driver.allocate(address, bytes))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: &mut u64, bytes: usize, stream: Handle) -> CUresult {
    call(|driver| {
        let stream = driver.stream(stream);
        driver.assert_not_capturing(stream);
        driver.allocate(address, bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(
    address: &mut u64,
    bytes: usize,
    pool: Handle,
    stream: Handle,
) -> CUresult {
    infallible_call(|driver| driver.pools[pool]);
    cuMemAllocAsync(address, bytes, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> CUresult {
    infallible_call(|driver| {
        driver.forget(address);
        driver.memory.global.free(address);
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> CUresult {
    let free = move |driver: &mut Driver| {
        driver.memory.global.free(address);
        Ok(())
    };
    infallible_call(|driver| {
        let stream = driver.stream(stream);
        driver.assert_not_capturing(stream);
        driver.forget(address);
        driver.enqueue(stream, Arc::new(free));
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle) -> CUresult {
    infallible_call(|driver| driver.fill(stream, address, vec![value; bytes]))
}

/// As for pageable memory, the source is read before the call returns.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    bytes: usize,
    stream: Handle,
) -> CUresult {
    // SAFETY: the caller gives that many bytes.
    let source = unsafe { slice::from_raw_parts(from, bytes) };
    infallible_call(|driver| driver.fill(stream, to, source.to_vec()))
}

/// As for pageable memory, it returns once the copy has ended.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    bytes: usize,
    stream: Handle,
) -> CUresult {
    let mut staged = vec![0; bytes];
    let status = call(|driver| {
        let stream = driver.stream(stream);
        driver.finish(stream);
        valid(driver.memory.global.download(from, &mut staged).is_ok())
    });
    // SAFETY: the caller gives room for that many bytes.
    unsafe { to.copy_from(staged.as_ptr(), bytes) };
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) -> CUresult {
    // SAFETY: as the caller promises.
    unsafe { cuMemcpyHtoDAsync_v2(to, from, bytes, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> CUresult {
    // SAFETY: as the caller promises.
    unsafe { cuMemcpyDtoHAsync_v2(to, from, bytes, 0) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) -> CUresult {
    let copy = move |driver: &mut Driver| {
        let global = &mut driver.memory.global;
        let mut staged = vec![0; bytes];
        global.download(from, &mut staged).and_then(|()| global.upload(to, &staged))
    };
    infallible_call(|driver| driver.enqueue(stream, Arc::new(copy)))
}
