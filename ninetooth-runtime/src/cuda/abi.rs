//! The structures and signatures of `cuda.h` that cudarc declares only for some versions of CUDA.
//!
//! cudarc takes its version from whatever `nvcc` the build finds, which says nothing about the driver that
//! will run. With these, ninetooth builds against the bindings of any version from 11.4 on.

use std::ffi::{c_int, c_void};

use cudarc::driver::sys::{
    CUevent, CUfunction, CUgraph, CUgraphNode, CUmodule, CUresult, CUstream,
};

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    id: u32,
    value: [u64; 8],
}

/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, set to 1.
pub static DEPENDENT_LAUNCH: LaunchAttribute =
    LaunchAttribute { id: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNode {
    pub function: CUfunction,
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
    pub parameters: *mut *mut c_void,
    /// `extra`, `kern` and `ctx`, which are null.
    pub unused: [usize; 3],
}

/// `CUtensorMap`, whose alignment CUDA 13 raises from 64 to 128.
#[derive(Default)]
#[repr(C, align(128))]
pub struct EncodedTensorMap([u64; 16]);

/// `cuLaunchKernelEx`.
pub type Launch =
    unsafe extern "C" fn(&LaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void) -> CUresult;

/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
pub const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;

/// `CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED`.
pub const LARGE_CLUSTERS_ALLOWED: c_int = 14;

/// `cuFuncSetAttribute`.
pub type SetFunctionAttribute = unsafe extern "C" fn(CUfunction, c_int, c_int) -> CUresult;

/// `cuOccupancyMaxActiveClusters`.
pub type MaxActiveClusters =
    unsafe extern "C" fn(&mut c_int, CUfunction, &LaunchConfig) -> CUresult;

/// `cuTensorMapEncodeTiled`.
pub type EncodeTiled = unsafe extern "C" fn(
    map: &mut EncodedTensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_extents: *const u32,
    element_steps: *const u32,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    out_of_bounds_fill: u32,
) -> CUresult;

/// `cuTensorMapEncodeIm2col`.
pub type EncodeIm2col = unsafe extern "C" fn(
    map: &mut EncodedTensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    lower_corner: *const c_int,
    upper_corner: *const c_int,
    channels_per_pixel: u32,
    pixels_per_column: u32,
    element_steps: *const u32,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    out_of_bounds_fill: u32,
) -> CUresult;

/// `cuGraphAddKernelNode_v2`.
pub type AddKernelNode = unsafe extern "C" fn(
    &mut CUgraphNode,
    CUgraph,
    *const CUgraphNode,
    usize,
    &KernelNode,
) -> CUresult;

/// `cuGraphAddDependencies_v2`, for one edge.
pub type AddDependencies =
    unsafe extern "C" fn(CUgraph, &CUgraphNode, &CUgraphNode, &[u8; 8], usize) -> CUresult;

/// `cuEventElapsedTime`.
pub type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;

/// `cuStreamGetCaptureInfo_v2`.
pub type CaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut c_int,
    *mut u64,
    *mut CUgraph,
    *mut *const CUgraphNode,
    *mut usize,
) -> CUresult;

/// `CUlibrary`.
pub type Library = *mut c_void;

/// `cuModuleGetLoadingMode`.
pub type GetLoadingMode = unsafe extern "C" fn(&mut c_int) -> CUresult;

/// `CU_MODULE_LAZY_LOADING`.
pub const LAZY_LOADING: c_int = 2;

/// `cuLibraryLoadData`.
pub type LoadLibrary = unsafe extern "C" fn(
    library: &mut Library,
    image: *const u8,
    jit_options: *mut c_void,
    jit_values: *mut c_void,
    jit_option_count: u32,
    library_options: *mut c_void,
    library_values: *mut c_void,
    library_option_count: u32,
) -> CUresult;

/// `cuLibraryGetModule`.
pub type GetLibraryModule = unsafe extern "C" fn(&mut CUmodule, Library) -> CUresult;

/// `cuLibraryUnload`.
pub type UnloadLibrary = unsafe extern "C" fn(Library) -> CUresult;
