//! Has the driver encode a TMA tensor map, from the parameters of a launch.

use ninetooth_core::Result;
use ninetooth_core::gpu::thread::TensorMap;
use smallvec::SmallVec;

use super::abi::EncodedTensorMap;
use super::{check, driver};

// The values of the `CUtensorMap...` enumerations of `cuda.h`.
const INTERLEAVE_NONE: u32 = 0;
const FILL_WITH_ZEROS: u32 = 0;

pub fn encode(map: &TensorMap, words: &[u64]) -> Result<EncodedTensorMap> {
    let values =
        |indices: &[usize]| indices.iter().map(|&index| words[index]).collect::<SmallVec<[_; 5]>>();
    let sizes = values(&map.sizes);
    let strides = values(&map.strides);
    let element_strides = [1; 5];
    let box_extents = [map.columns as u32, words[map.rows] as u32, 1, 1, 1];
    let promotion = words[map.l2_promotion] as u32;
    // SAFETY: each array is at least as long as the driver needs for this rank.
    unsafe {
        let mut encoded = EncodedTensorMap::default();
        let status = match map.bounding_box {
            Some(ranges) => (driver()?.encode_im2col)(
                &mut encoded,
                map.data_type(),
                sizes.len() as u32,
                words[map.pointer],
                sizes.as_ptr(),
                strides.as_ptr(),
                ranges.map(|range| range.lower_corner).as_ptr(),
                ranges.map(|range| words[range.upper_corner] as i32).as_ptr(),
                box_extents[0],
                box_extents[1],
                [1, ranges[0].step, ranges[1].step, 1].as_ptr(),
                INTERLEAVE_NONE,
                map.swizzle(),
                promotion,
                FILL_WITH_ZEROS,
            ),
            None => (driver()?.encode_tiled)(
                &mut encoded,
                map.data_type(),
                sizes.len() as u32,
                words[map.pointer],
                sizes.as_ptr(),
                strides.as_ptr(),
                box_extents.as_ptr(),
                element_strides.as_ptr(),
                INTERLEAVE_NONE,
                map.swizzle(),
                promotion,
                FILL_WITH_ZEROS,
            ),
        };
        check("encoding a TMA tensor map", status).map(|()| encoded)
    }
}
