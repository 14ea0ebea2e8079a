//! Devices and their contexts.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::thread::ThreadId;

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::CUresult;

use crate::streams::Stream;
use crate::{Driver, Handle, call, infallible_call};

pub struct Gpu {
    pub capability: u32,
    pub shared_limit: usize,
}

const GPUS: [Gpu; 2] = [
    Gpu { capability: 90, shared_limit: 227 << 10 },
    Gpu { capability: 80, shared_limit: 163 << 10 },
];

/// It is small, so that each block of a persistent kernel runs several programs.
pub const SM_COUNT: usize = 4;

pub struct Context {
    device: i32,
    primary: bool,
    pub default_stream: Handle,
    pub per_thread_streams: HashMap<ThreadId, Handle>,
}

thread_local! {
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

impl Driver {
    pub fn current(&self) -> Handle {
        assert!(self.contexts.0.contains_key(&CURRENT.get()), "the thread has no context");
        CURRENT.get()
    }

    pub fn gpu(&self) -> &'static Gpu {
        &GPUS[self.contexts[self.current()].device as usize]
    }

    fn new_context(&mut self, device: i32, primary: bool) -> Handle {
        let context = self.contexts.add(Context {
            device,
            primary,
            default_stream: 0,
            per_thread_streams: HashMap::new(),
        });
        self.contexts[context].default_stream = self.streams.add(Stream::new(context));
        context
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> CUresult {
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut i32) -> CUresult {
    infallible_call(|_| *version = 12_040)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_status: CUresult, text: &mut *const c_char) -> CUresult {
    *text = c"an error of the mock driver".as_ptr();
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: CUresult, name: &mut *const c_char) -> CUresult {
    // The driver's names are static, so this one is leaked.
    *name = CString::new(format!("{status:?}")).unwrap().into_raw();
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut i32) -> CUresult {
    infallible_call(|_| *count = GPUS.len() as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut i32, ordinal: i32) -> CUresult {
    *device = ordinal;
    call(|_| GPUS.get(ordinal as usize).map(drop).ok_or(CUresult::CUDA_ERROR_INVALID_DEVICE))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: &mut [u8; 9], _room: i32, _device: i32) -> CUresult {
    infallible_call(|_| *name = *b"Mock GPU\0")
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(
    value: &mut i32,
    attribute: CUdevice_attribute,
    device: i32,
) -> CUresult {
    let gpu = &GPUS[device as usize];
    *value = match attribute {
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => gpu.capability as i32 / 10,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => gpu.capability as i32 % 10,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => SM_COUNT as i32,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => gpu.shared_limit as i32,
        // The second GPU has no memory pools, like some virtual GPUs.
        CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => (device == 0).into(),
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => 50 << 20,
        CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH => 5120,
        // The second GPU reports its clocks in the two ways in which a driver could decline to.
        CU_DEVICE_ATTRIBUTE_CLOCK_RATE if device == 1 => 0,
        CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE if device == 1 => {
            return CUresult::CUDA_ERROR_INVALID_VALUE;
        }
        CU_DEVICE_ATTRIBUTE_CLOCK_RATE => 1_980_000,
        CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE => 2_619_000,
        other => panic!("the mock has no {other:?}"),
    };
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32) -> CUresult {
    infallible_call(|driver| {
        let known =
            driver.contexts.0.iter().find(|(_, known)| known.primary && known.device == device);
        *context =
            known.map(|(&handle, _)| handle).unwrap_or_else(|| driver.new_context(device, true));
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(_device: i32) -> CUresult {
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: &mut Handle, _flags: u32, device: i32) -> CUresult {
    infallible_call(|driver| {
        *context = driver.new_context(device, false);
        CURRENT.set(*context);
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle) -> CUresult {
    infallible_call(|driver| assert!(!driver.contexts.remove(context).primary))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: &mut Handle) -> CUresult {
    *context = CURRENT.get();
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> CUresult {
    CURRENT.set(context);
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetId(_current: Handle, id: &mut u64) -> CUresult {
    infallible_call(|driver| *id = driver.current() as u64)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: &mut i32) -> CUresult {
    infallible_call(|driver| *device = driver.contexts[driver.current()].device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> CUresult {
    infallible_call(|driver| {
        let streams =
            driver.streams.0.iter().filter(|(_, stream)| stream.context == driver.current());
        let streams: Vec<_> = streams.map(|(&stream, _)| stream).collect();
        streams.into_iter().for_each(|stream| driver.finish(stream));
    })
}
