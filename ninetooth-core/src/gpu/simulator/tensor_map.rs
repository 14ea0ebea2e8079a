//! Which elements a TMA instruction moves, and whether the driver would encode its tensor map.

use super::Cluster;
use super::shared::swizzle;
use super::thread::{TENSOR_MAP_BASE, aligned};
use crate::gpu::thread::{PixelRange, TensorMap};
use crate::{Result, error};

/// One element of a TMA box.
pub struct BoxElement {
    pub shared_address: u64,
    /// `None` if the element is out of the tensor's bounds.
    pub global_address: Option<u64>,
}

impl Cluster<'_> {
    /// The size of an element in bytes, and the elements of the box whose first coordinates are `corner`. In im2col
    /// mode the offsets follow those.
    pub(super) fn box_elements(
        &self,
        start: u64,
        map: u64,
        corner: &[u64],
    ) -> Result<(usize, Vec<BoxElement>)> {
        let map = self.kernel.interface.maps.get(map.wrapping_sub(TENSOR_MAP_BASE) as usize);
        let map = map.ok_or_else(|| error!(Internal, "the operand is not a tensor map"))?;
        let parameter = |&index: &usize| self.parameters[index];
        let size = map.dtype.size() as u64;
        let pointer = parameter(&map.pointer);
        let row_bytes = map.columns * map.dtype.size();
        let sizes: Vec<_> = map.sizes.iter().map(parameter).collect();
        let strides: Vec<_> = [size].into_iter().chain(map.strides.iter().map(parameter)).collect();
        let is_valid = [16, 32, 64, 128].contains(&row_bytes)
            && sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && strides[1..]
                .iter()
                .chain([&pointer, &(corner[0] * size)])
                .all(|bytes| bytes % 16 == 0);
        let signed: Vec<_> = corner.iter().map(|&at| i64::from(at as i32)).collect();
        let rows = match map.bounding_box {
            Some(ranges) => self.pixels(map, ranges, &signed),
            None => rows(&signed, parameter(&map.rows)).filter(|_| corner.len() == sizes.len()),
        };
        let rows = rows.filter(|_| is_valid).ok_or_else(|| {
            error!(Internal, "TMA would refuse {map:?}, of {sizes:?} by {strides:?} at {corner:?}")
        })?;
        // The swizzle follows the address, so only a box of several rows must start where its pattern does.
        aligned(start, if rows.len() == 1 { 128 } else { 8 * row_bytes })?;
        let element = |index: usize| {
            let mut coordinates = rows[index / map.columns].clone();
            coordinates[0] += (index % map.columns) as i64;
            let mut axes = coordinates.iter().zip(sizes.iter().zip(&strides));
            let global_address = axes.try_fold(pointer, |address, (&at, (&size, stride))| {
                Some(address.wrapping_add(
                    u64::try_from(at).ok().filter(|&at| at < size)?.wrapping_mul(*stride),
                ))
            });
            BoxElement {
                shared_address: swizzle(start + index as u64 * size, row_bytes as u64),
                global_address,
            }
        };
        Ok((map.dtype.size(), (0..rows.len() * map.columns).map(element).collect()))
    }

    /// The coordinates of each row of a box in im2col mode.
    fn pixels(
        &self,
        map: &TensorMap,
        ranges: [PixelRange; 2],
        corner: &[i64],
    ) -> Option<Vec<Vec<i64>>> {
        let &[channel, x, y, image, x_offset, y_offset] = corner else { return None };
        let word = |index: usize| self.parameters[index] as i64;
        let last = |axis: usize| word(map.sizes[axis + 1]) - 1 + word(ranges[axis].upper_corner);
        let mut place = [x, y, image];
        for (axis, range) in ranges.iter().enumerate() {
            i8::try_from(range.lower_corner)
                .and(i8::try_from(word(range.upper_corner)))
                .and(u8::try_from(corner[4 + axis]))
                .ok()?;
            ((1..=8).contains(&range.step)
                && (range.lower_corner.into()..=last(axis)).contains(&place[axis]))
            .then_some(())?;
        }
        let mut rows = Vec::new();
        for _ in 0..Some(word(map.rows)).filter(|rows| (1..=1024).contains(rows))? {
            rows.push(vec![channel, place[0] + x_offset, place[1] + y_offset, place[2]]);
            for axis in 0..3 {
                place[axis] += ranges.get(axis).map_or(1, |range| range.step.into());
                if axis == 2 || place[axis] <= last(axis) {
                    break;
                }
                place[axis] = ranges[axis].lower_corner.into();
            }
        }
        Some(rows)
    }
}

/// The coordinates of each row of a box in tiled mode.
fn rows(corner: &[i64], count: u64) -> Option<Vec<Vec<i64>>> {
    let row = |row| [&[corner[0], corner[1] + row], &corner[2..]].concat();
    (1..=256).contains(&count).then(|| (0..count as i64).map(row).collect())
}
