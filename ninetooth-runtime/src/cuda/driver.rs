//! Finds and starts the NVIDIA driver.
//!
//! cudarc panics if the driver or one of its symbols is missing, so nothing calls it until the driver
//! has been found here and is new enough to have every symbol that we use.

use std::error::Error as _;
use std::ffi::c_int;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;
use ninetooth_core::{Error, Result, ensure, error};

use super::{abi, check};

/// CUDA 12.0.
const OLDEST: c_int = 12_000;

const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// The driver's version, and the calls that are not made through cudarc.
pub struct Driver {
    /// The CUDA version that it supports, as `1000 * major + 10 * minor`.
    pub version: c_int,
    pub launch: abi::Launch,
    pub set_function_attribute: abi::SetFunctionAttribute,
    pub max_active_clusters: abi::MaxActiveClusters,
    pub encode_tiled: abi::EncodeTiled,
    pub encode_im2col: abi::EncodeIm2col,
    pub add_kernel_node: abi::AddKernelNode,
    /// The newest bindings name a later version of this, which drivers before 12.8 lack.
    pub elapsed_time: abi::ElapsedTime,
    /// Likewise, before 12.3.
    pub capture_info: abi::CaptureInfo,
    /// Adds typed edges to a graph. It exists from CUDA 12.3 on.
    pub add_dependencies: Option<abi::AddDependencies>,
    /// `None` unless the driver loads lazily. Otherwise it would compile a library for every context.
    pub libraries: Option<Libraries>,
}

/// The calls for context-independent modules.
pub struct Libraries {
    pub load: abi::LoadLibrary,
    pub get_module: abi::GetLibraryModule,
    pub unload: abi::UnloadLibrary,
}

// SAFETY: loading the driver runs nothing that has a precondition.
static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| unsafe { open(NAME) });

/// The driver, initialised.
pub fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(start);
    DRIVER.as_ref().map_err(Error::clone)
}

/// Whether a driver is installed, even if it does not work.
pub fn is_installed() -> bool {
    let Err(cause) = &*LIBRARY else { return true };
    // SAFETY: this is the driver or its stub.
    cfg!(target_os = "linux") && (!means_absent(cause) || unsafe { open("libcuda.so") }.is_ok())
}

/// Whether the loader's message is glibc's or musl's for a missing library. The message for a damaged file
/// starts with its full path instead, and that for a missing dependency with the dependency's name.
fn means_absent(cause: &str) -> bool {
    cause.starts_with(&format!("{NAME}: "))
        || cause.starts_with(&format!("Error loading shared library {NAME}: No such file"))
        || cause == "Dynamic loading not supported"
}

/// Loads a library. An error is the loader's message.
///
/// # Safety
/// As for [`Library::new`].
unsafe fn open(name: &str) -> Result<Library, String> {
    // SAFETY: as the caller promises.
    unsafe { Library::new(name) }
        .map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

/// Looks up a function of the driver.
///
/// # Safety
/// The symbol must have this type.
pub unsafe fn symbol<T: Copy>(name: &str) -> Result<T> {
    let library = LIBRARY.as_ref().map_err(|cause| {
        error!(Device, "CUDA needs the NVIDIA driver, and {NAME} cannot be loaded: {cause}")
    })?;
    // SAFETY: as the caller promises, and the library is never unloaded.
    let symbol = unsafe { library.get::<T>(name) };
    symbol.map(|symbol| *symbol).map_err(|_| error!(Device, "{NAME} has no {name}"))
}

fn start() -> Result<Driver> {
    const DOING: &str = "starting the NVIDIA driver";
    let mut version = 0;
    // SAFETY: the symbols have these signatures in `cuda.h`, and the calls have no precondition.
    unsafe {
        let get_version: unsafe extern "C" fn(&mut c_int) -> CUresult =
            symbol("cuDriverGetVersion")?;
        check(DOING, get_version(&mut version))?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(
            version >= OLDEST,
            Device,
            "the NVIDIA driver is for CUDA {major}.{minor}, and ninetooth needs 12.0"
        );
        // cudarc prefers `libcuda.so`, which may be another library than ours.
        check(DOING, sys::cuInit(0))?;
        Ok(Driver {
            version,
            launch: symbol("cuLaunchKernelEx")?,
            set_function_attribute: symbol("cuFuncSetAttribute")?,
            max_active_clusters: symbol("cuOccupancyMaxActiveClusters")?,
            encode_tiled: symbol("cuTensorMapEncodeTiled")?,
            encode_im2col: symbol("cuTensorMapEncodeIm2col")?,
            add_kernel_node: symbol("cuGraphAddKernelNode_v2")?,
            elapsed_time: symbol("cuEventElapsedTime")?,
            capture_info: symbol("cuStreamGetCaptureInfo_v2")?,
            add_dependencies: symbol("cuGraphAddDependencies_v2").ok(),
            libraries: lazy_libraries(),
        })
    }
}

/// The calls for libraries, if the driver loads lazily. The driver must have been initialised.
fn lazy_libraries() -> Option<Libraries> {
    let mut mode = 0;
    // SAFETY: the symbols have these signatures in `cuda.h`, and the pointer is to a local.
    unsafe {
        symbol::<abi::GetLoadingMode>("cuModuleGetLoadingMode").ok()?(&mut mode);
        (mode == abi::LAZY_LOADING).then_some(Libraries {
            load: symbol("cuLibraryLoadData").ok()?,
            get_module: symbol("cuLibraryGetModule").ok()?,
            unload: symbol("cuLibraryUnload").ok()?,
        })
    }
}
