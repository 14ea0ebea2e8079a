//! Has the driver encode what the copy engine needs to know of a tensor.

use std::{mem, ptr};

use cudarc::driver::sys::CUtensorMapDataType::*;
use cudarc::driver::sys::CUtensorMapL2promotion::*;
use cudarc::driver::sys::CUtensorMapSwizzle::*;
use cudarc::driver::sys::{self, CUtensorMap};
use ninetooth_core::Result;
use ninetooth_core::thread::TensorMap;
use smallvec::SmallVec;

use super::check;

pub fn encode(map: &TensorMap, words: &[u64]) -> Result<CUtensorMap> {
    let values =
        |places: &[usize]| places.iter().map(|&place| words[place]).collect::<SmallVec<[_; 5]>>();
    let (sizes, strides, steps) = (values(&map.sizes), values(&map.strides), [1; 5]);
    let extents = [map.columns as u32, words[map.rows] as u32, 1, 1, 1];
    let dtype = match map.element_bytes {
        1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT64,
    };
    let swizzle = match map.columns * map.element_bytes {
        128 => CU_TENSOR_MAP_SWIZZLE_128B,
        64 => CU_TENSOR_MAP_SWIZZLE_64B,
        32 => CU_TENSOR_MAP_SWIZZLE_32B,
        _ => CU_TENSOR_MAP_SWIZZLE_NONE,
    };
    // Wider fetches from memory help only where they do not straddle rows.
    let promotion = if strides[0] % 256 == 0 {
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B
    } else {
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B
    };
    // SAFETY: the map is plain bytes, and each array has an entry for each dimension that it is for.
    unsafe {
        let mut encoded = mem::zeroed();
        let status = sys::cuTensorMapEncodeTiled(
            &mut encoded,
            dtype,
            sizes.len() as u32,
            ptr::without_provenance_mut(words[map.pointer] as usize),
            sizes.as_ptr(),
            strides.as_ptr(),
            extents.as_ptr(),
            steps.as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            promotion,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        );
        check("describing a tensor to the copy engine", status).map(|()| encoded)
    }
}
