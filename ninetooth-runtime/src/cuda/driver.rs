//! Finds the NVIDIA driver, and turns its status codes into errors.
//!
//! cudarc panics if the driver or one of its symbols is missing, so nothing calls it until the driver
//! has been found here and is new enough to have every symbol that we use.

use std::ffi::c_int;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUevent, CUgraph, CUgraphNode, CUresult, CUstream};
use libloading::Library;
use ninetooth_core::{Error, ErrorKind, Result, ensure, error};

/// CUDA 12.0.
const OLDEST: c_int = 12_000;

type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;

type AddDependencies =
    unsafe extern "C" fn(CUgraph, &CUgraphNode, &CUgraphNode, &[u8; 8], usize) -> CUresult;

type CaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut c_int,
    *mut u64,
    *mut CUgraph,
    *mut *const CUgraphNode,
    *mut usize,
) -> CUresult;

pub struct Driver {
    pub version: c_int,
    /// The newest bindings name a later version of this, which drivers before 12.8 lack.
    pub elapsed_time: ElapsedTime,
    /// Likewise, before 12.3.
    pub capture_info: CaptureInfo,
    /// Edges with a type, from CUDA 12.3 on.
    pub add_dependencies: Option<AddDependencies>,
    _library: Library,
}

/// The driver, initialised.
pub fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(load);
    DRIVER.as_ref().map_err(Error::clone)
}

fn load() -> Result<Driver> {
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    let missing = |error: libloading::Error| {
        error!(Device, "CUDA needs the NVIDIA driver, and {name} cannot be loaded: {error}")
    };
    let mut version = 0;
    // SAFETY: the library is the driver, and the symbols have these signatures in `cuda.h`.
    let driver = unsafe {
        let library = Library::new(name).map_err(missing)?;
        let get_version =
            library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion");
        get_version.map_err(missing)?(&mut version);
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(
            version >= OLDEST,
            Device,
            "the NVIDIA driver is for CUDA {major}.{minor}, and ninetooth needs 12.0"
        );
        Driver {
            version,
            elapsed_time: *library.get("cuEventElapsedTime").map_err(missing)?,
            capture_info: *library.get("cuStreamGetCaptureInfo_v2").map_err(missing)?,
            add_dependencies: library.get("cuGraphAddDependencies_v2").map(|symbol| *symbol).ok(),
            _library: library,
        }
    };
    // SAFETY: the driver is there, and this call has no precondition.
    check("starting the NVIDIA driver", unsafe { sys::cuInit(0) })?;
    Ok(driver)
}

/// `doing` completes "while ...".
pub fn check(doing: &str, status: CUresult) -> Result<()> {
    use CUresult::*;
    let (kind, consequence) = match status {
        CUDA_SUCCESS => return Ok(()),
        CUDA_ERROR_OUT_OF_MEMORY => (ErrorKind::OutOfMemory, ""),
        CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ECC_UNCORRECTABLE => {
            (ErrorKind::Poisoned, ": the GPU is unusable until the process restarts")
        }
        _ => (ErrorKind::Device, ""),
    };
    Err(Error::new(kind, format!("{status:?} while {doing}{consequence}")))
}

/// As [`check`], for cudarc's results.
pub fn checked<T>(doing: &str, result: Result<T, cudarc::driver::DriverError>) -> Result<T> {
    result.map_err(|failure| {
        check(doing, failure.0).err().unwrap_or_else(|| error!(Device, "{doing} failed"))
    })
}
