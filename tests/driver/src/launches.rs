//! Launches, the tensor maps that they take, and occupancy.

use std::cell::Cell;
use std::ffi::c_void;
use std::slice;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use ninetooth_core::element::DType;
use ninetooth_core::gpu::simulator::simulate;
use ninetooth_core::gpu::thread::{Kernel, Opcode, PixelRange, Register, TensorMap};

use crate::contexts::SM_COUNT;
use crate::streams::Work;
use crate::{Driver, Handle, call, valid};

/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
const DEPENDENT_LAUNCH: u32 = 6;

thread_local! {
    static EARLY_RELEASES: Cell<usize> = const { Cell::new(0) };
}

/// `CUlaunchConfig`, which the bindings for CUDA 11 lack.
#[repr(C)]
struct LaunchConfig {
    shape: LaunchShape,
    stream: Handle,
    /// Each is its kind, padding, and 64 bytes of value.
    attributes: *const [u32; 18],
    attribute_count: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct LaunchShape {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
}

/// What the mock keeps in a `CUtensorMap`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct EncodedTensorMap {
    address: u64,
    sizes: [u64; 5],
    strides: [u64; 4],
    extents: [u32; 5],
    rank: u32,
    dtype: u32,
    /// In im2col mode, the lower corner, the upper corner and the step, along the width and the height.
    bounding_box: Option<[[i8; 3]; 2]>,
}

/// Of a `CUtensorMapDataType`.
fn element_type(code: u32) -> DType {
    use DType::*;
    [U8, U16, U32, I32, U64, I64, F16, F32, F64, BF16][code as usize]
}

impl EncodedTensorMap {
    /// The simulator reads a tensor map's numbers from parameters, so this appends them to `words`.
    fn decode(&self, words: &mut Vec<u64>) -> TensorMap {
        let rank = self.rank as usize;
        let mut append = |&word: &u64| {
            words.push(word);
            words.len() - 1
        };
        TensorMap {
            pointer: append(&self.address),
            sizes: self.sizes[..rank].iter().map(&mut append).collect(),
            strides: self.strides[..rank - 1].iter().map(&mut append).collect(),
            dtype: element_type(self.dtype),
            columns: self.extents[0] as usize,
            rows: append(&self.extents[1].into()),
            l2_promotion: append(&0),
            bounding_box: self.bounding_box.map(|ranges| {
                ranges.map(|[lower, upper, step]| PixelRange {
                    lower_corner: lower.into(),
                    upper_corner: append(&(upper as u64)),
                    step: step as u32,
                })
            }),
        }
    }
}

impl Driver {
    /// Copies the parameters, and returns the work that runs the kernel. `parameters` must hold a
    /// pointer to each.
    pub unsafe fn launch(
        &self,
        handle: Handle,
        LaunchShape { blocks, threads, shared_bytes }: LaunchShape,
        parameters: *mut *mut c_void,
    ) -> Result<Work, CUresult> {
        let function = self.function(handle);
        let shared_bytes = shared_bytes as usize;
        let kernel = function.kernel.clone();
        let count = function.kernel.interface.parameters.len();
        assert_eq!([blocks[1], blocks[2], threads[1], threads[2]], [1; 4], "the mock has only x");
        valid(
            threads[0] as usize == kernel.interface.threads
                && shared_bytes <= function.shared_limit
                && kernel.interface.cluster <= function.cluster_limit,
        )?;
        valid(
            (1..1 << 31).contains(&blocks[0]) && blocks[0] % kernel.interface.cluster as u32 == 0,
        )?;
        let mut words = Vec::new();
        let mut maps = Vec::new();
        for index in 0..count + function.maps {
            // SAFETY: each points to a value of its parameter's size.
            unsafe {
                let pointer = *parameters.add(index);
                match kernel.interface.parameters.get(index).map(|parameter| parameter.class.bits())
                {
                    Some(16) => words.push(pointer.cast::<u16>().read().into()),
                    Some(32) => words.push(pointer.cast::<u32>().read().into()),
                    Some(_) => words.push(pointer.cast::<u64>().read()),
                    None => maps.push(pointer.cast::<EncodedTensorMap>().read().decode(&mut words)),
                }
            }
        }
        EARLY_RELEASES.set(EARLY_RELEASES.get() + usize::from(releases_early(&kernel, &words)));
        Ok(Arc::new(move |driver| {
            assert!(
                driver.functions.0.contains_key(&handle),
                "a kernel is unloaded before it runs"
            );
            let mut kernel = Kernel::clone(&kernel);
            kernel.interface.shared_bytes = shared_bytes;
            kernel.interface.maps.clone_from(&maps);
            simulate(&kernel, blocks[0], &words, &mut driver.memory.global)
        }))
    }

    fn blocks_per_sm(&self, function: Handle, threads: usize, shared_bytes: usize) -> usize {
        let fitting = (self.gpu().shared_limit + 1024) / (shared_bytes + 1024);
        if shared_bytes > self.function(function).shared_limit {
            0
        } else {
            fitting.min(2048 / threads)
        }
    }
}

/// Whether a launch reaches a `griddepcontrol.launch_dependents` before its wait. A guard tests a parameter against 0.
fn releases_early(kernel: &Kernel, words: &[u64]) -> bool {
    let instructions = || kernel.instructions.iter();
    let writer = |register: Register| {
        instructions().find(|instruction| instruction.destinations == [register]).unwrap()
    };
    let passes = |guard| match writer(writer(guard).reads().next().unwrap()).opcode {
        Opcode::Parameter(index) => words[index] != 0,
        other => panic!("the release depends on {other:?}"),
    };
    let mut before_wait =
        instructions().take_while(|instruction| instruction.opcode != Opcode::GridDependencyWait);
    before_wait.any(|instruction| {
        instruction.opcode == Opcode::LaunchDependents && instruction.guard.is_none_or(passes)
    })
}

/// Not a function of the real driver. Returns how many of this thread's launches and graph nodes,
/// since the last call, release their dependents early.
#[unsafe(no_mangle)]
extern "C" fn mock_take_early_releases() -> usize {
    EARLY_RELEASES.take()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: &LaunchConfig,
    function: Handle,
    parameters: *mut *mut c_void,
    _extra: *mut *mut c_void,
) -> CUresult {
    call(|driver| {
        for index in 0..config.attribute_count as usize {
            // SAFETY: the caller gives that many attributes.
            let [kind, _, value, ..] = unsafe { *config.attributes.add(index) };
            valid(kind == DEPENDENT_LAUNCH && value == 1)?;
            let mut instructions = driver.function(function).kernel.instructions.iter();
            let waits =
                instructions.any(|instruction| instruction.opcode == Opcode::GridDependencyWait);
            assert!(waits, "a dependent launch does not wait for the one before it");
        }
        // SAFETY: the caller gives the function's parameters.
        let launch = unsafe { driver.launch(function, config.shape, parameters) }?;
        driver.enqueue(config.stream, launch);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    count: &mut i32,
    function: Handle,
    threads: i32,
    shared_bytes: usize,
) -> CUresult {
    call(|driver| {
        *count = driver.blocks_per_sm(function, threads as usize, shared_bytes) as i32;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveClusters(
    count: &mut i32,
    function: Handle,
    config: &LaunchConfig,
) -> CUresult {
    call(|driver| {
        let LaunchShape { blocks: [blocks, ..], threads: [threads, ..], shared_bytes } =
            config.shape;
        let threads = threads as usize;
        let bytes = shared_bytes as usize;
        let cluster = driver.function(function).kernel.interface.cluster;
        *count = (driver.blocks_per_sm(function, threads, bytes) * SM_COUNT / cluster) as i32;
        valid(cluster > 1 && blocks > 0 && blocks.is_multiple_of(cluster as u32))
    })
}

/// It ignores the arguments after these.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut EncodedTensorMap,
    dtype: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    extents: *const u32,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
) -> CUresult {
    call(|driver| {
        driver.current();
        valid(map.is_aligned() && (1..=5).contains(&rank) && address.is_multiple_of(16))?;
        let count = rank as usize;
        let element_bytes = element_type(dtype).size() as u32;
        let mut encoded = EncodedTensorMap { address, rank, dtype, ..EncodedTensorMap::default() };
        // SAFETY: the caller gives an entry for each dimension, and no stride for the first.
        unsafe {
            encoded.sizes[..count].copy_from_slice(slice::from_raw_parts(sizes, count));
            encoded.strides[..count - 1].copy_from_slice(slice::from_raw_parts(strides, count - 1));
            encoded.extents[..count].copy_from_slice(slice::from_raw_parts(extents, count));
            valid(interleave == 0 && slice::from_raw_parts(steps, count) == &[1; 5][..count])?;
            map.write(encoded);
        }
        valid(encoded.sizes[..count].iter().all(|size| (1..=1 << 32).contains(size)))?;
        valid(encoded.strides.iter().all(|&stride| stride < 1 << 40 && stride.is_multiple_of(16)))?;
        valid(encoded.extents[..count].iter().all(|extent| (1..=256).contains(extent)))?;
        assert!(
            encoded.extents[2..].iter().all(|&extent| extent <= 1),
            "the mock has only flat boxes"
        );
        // The simulator swizzles by the length of a row.
        valid(encoded.extents[0] * element_bytes == 16 << swizzle)
    })
}

/// It ignores the arguments after these.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeIm2col(
    map: *mut EncodedTensorMap,
    dtype: u32,
    rank: u32,
    address: u64,
    sizes: &[u64; 4],
    strides: &[u64; 3],
    lower: &[i32; 2],
    upper: &[i32; 2],
    channels: u32,
    pixels: u32,
    steps: &[u32; 4],
    interleave: u32,
    swizzle: u32,
) -> CUresult {
    assert_eq!(rank, 4, "the mock has only two spatial dimensions");
    let is_valid = |axis: usize| {
        let fits = |corner: i32| i8::try_from(corner).is_ok();
        let span = sizes[axis + 1] as i64 + i64::from(upper[axis] - lower[axis]);
        fits(lower[axis]) && fits(upper[axis]) && span > 0 && (1..=8).contains(&steps[axis + 1])
    };
    if !(0..2).all(is_valid) || pixels > 1024 {
        return CUresult::CUDA_ERROR_INVALID_VALUE;
    }
    let extents = [channels, 1, 1, 1];
    // SAFETY: each array has the entries of this rank, and the caller gives room for a map.
    unsafe {
        let status = cuTensorMapEncodeTiled(
            map,
            dtype,
            rank,
            address,
            sizes.as_ptr(),
            strides.as_ptr(),
            extents.as_ptr(),
            [1; 4].as_ptr(),
            interleave,
            swizzle,
        );
        (*map).extents[1] = pixels;
        (*map).bounding_box =
            Some([0, 1].map(|axis| [lower[axis] as i8, upper[axis] as i8, steps[axis + 1] as i8]));
        status
    }
}
