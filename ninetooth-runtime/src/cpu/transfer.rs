//! Strided copies of up to four dimensions, between tensors and buffers.
//!
//! The innermost loop is the best that the strides allow: `memcpy`, a fill, transposes of 8 by 8 in
//! registers, or one element at a time along a long dimension.

use std::ptr;

use bytemuck::Pod;
use ninetooth_core::Result;

use super::instructions::vectorised;
use super::memory::{Bytes, first_byte, outside};

pub const DIMS: usize = 4;

/// A dimension with fewer elements than this makes a poor innermost loop.
const SHORT: usize = 8;

/// A dimension of a copy, with the stride of each side in elements.
#[derive(Clone, Copy)]
pub struct Dim {
    pub count: usize,
    pub to: i64,
    pub from: i64,
}

/// One side of a copy: its memory, and the index there of its first element.
#[derive(Clone, Copy)]
pub struct Side<'a>(pub Bytes<'a>, pub i64);

impl Dim {
    pub const UNIT: Dim = Dim { count: 1, to: 0, from: 0 };

    pub fn new(count: usize, to: usize, from: usize) -> Dim {
        Dim { count, to: to as i64, from: from as i64 }
    }
}

/// Copies elements of `size` bytes, in no particular order. It fails if any is outside its side.
pub fn transfer(size: usize, to: Side<'_>, from: Side<'_>, dims: [Dim; DIMS]) -> Result<()> {
    if dims.iter().any(|dim| dim.count == 0) {
        return Ok(());
    }
    // Most tiles have one long axis.
    let dims = if dims[1..].iter().all(|dim| dim.count == 1) { dims } else { merged(dims) };
    let to = to.checked(size, &dims, |dim| dim.to)?;
    let from = from.checked(size, &dims, |dim| dim.from)?;
    // SAFETY: both sides have just been checked to hold every element, and their bytes are cells.
    unsafe {
        match size {
            8 => copy::<u64>(to.cast(), from.cast(), dims),
            4 => copy::<u32>(to.cast(), from.cast(), dims),
            2 => copy::<u16>(to.cast(), from.cast(), dims),
            _ => copy::<u8>(to, from, dims),
        }
    }
    Ok(())
}

/// The same elements in the fewest dimensions, by rising stride of the target, and then units.
#[inline]
pub fn merged(dims: [Dim; DIMS]) -> [Dim; DIMS] {
    let mut sorted = [Dim::UNIT; DIMS];
    let mut used = 0;
    for dim in dims.into_iter().filter(|dim| dim.count > 1) {
        let mut place = used;
        while place > 0 && sorted[place - 1].to.unsigned_abs() > dim.to.unsigned_abs() {
            sorted[place] = sorted[place - 1];
            place -= 1;
        }
        sorted[place] = dim;
        used += 1;
    }
    let mut last = 0;
    for next in 1..used {
        let dim = std::mem::replace(&mut sorted[next], Dim::UNIT);
        let Dim { count, to, from } = sorted[last];
        if dim.to == to.wrapping_mul(count as i64) && dim.from == from.wrapping_mul(count as i64) {
            sorted[last].count *= dim.count;
        } else {
            last += 1;
            sorted[last] = dim;
        }
    }
    sorted
}

impl Side<'_> {
    /// The address of its first element, if its lowest and its highest are within its memory.
    #[inline]
    fn checked(self, size: usize, dims: &[Dim], stride: impl Fn(&Dim) -> i64) -> Result<*mut u8> {
        let Side(bytes, first) = self;
        let mut lowest = first;
        let mut highest = first;
        for dim in dims {
            let reach = stride(dim).saturating_mul(dim.count as i64 - 1);
            lowest = lowest.saturating_add(reach.min(0));
            highest = highest.saturating_add(reach.max(0));
        }
        match lowest >= 0 && (highest as u64 + 1).saturating_mul(size as u64) <= bytes.len() as u64
        {
            true => Ok(first_byte(bytes).wrapping_add(first as usize * size)),
            false => Err(outside(bytes.len() / size, lowest, highest)),
        }
    }
}

/// # Safety
/// Every element that the [`merged`] dimensions reach may be read from `from` and written to `to`.
unsafe fn copy<T: Pod>(to: *mut T, from: *const T, mut dims: [Dim; DIMS]) {
    let Dim { count, to: to_stride, from: from_stride } = dims[0];
    if to_stride == 1 && from_stride == 1 && (count >= SHORT || dims[1].count < SHORT) {
        // SAFETY: each row is among those elements.
        return for_each_start(to, from, &dims, |to, from| unsafe {
            ptr::copy(from.cast::<u8>(), to.cast(), count * size_of::<T>())
        });
    }
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as the caller promises.
    if size_of::<T>() == 4 && unsafe { avx::try_transpose(to.cast(), from.cast(), dims) } {
        return;
    }
    if (to_stride, from_stride, dims[1].to, dims[1].from) == (1, 0, count as i64, 1) {
        match count {
            // SAFETY: as the caller promises.
            2 => return unsafe { repeat::<T, 2>(to, from, dims) },
            // SAFETY: likewise.
            4 => return unsafe { repeat::<T, 4>(to, from, dims) },
            _ => {}
        }
    }
    if count < SHORT {
        let longest = (0..DIMS).rev().max_by_key(|&dim| dims[dim].count).unwrap_or(0);
        dims[..=longest].rotate_right(1);
    }
    let Dim { count, to: to_stride, from: from_stride } = dims[0];
    // With constant strides, the loop is vectorised.
    macro_rules! lines {
        ($to_stride:expr, $from_stride:expr) => {
            for_each_start(
                to,
                from,
                &dims,
                #[inline(always)]
                |to, from| {
                    for index in 0..count as isize {
                        // SAFETY: each line is among those elements.
                        unsafe {
                            let value = from.offset(index * $from_stride).read_unaligned();
                            to.offset(index * $to_stride).write_unaligned(value);
                        }
                    }
                },
            )
        };
    }
    match (to_stride, from_stride) {
        (1, 0) => vectorised(
            #[inline(always)]
            || lines!(1, 0),
        ),
        (1, 2) => vectorised(
            #[inline(always)]
            || lines!(1, 2),
        ),
        (1, 3) => vectorised(
            #[inline(always)]
            || lines!(1, 3),
        ),
        _ => lines!(to_stride as isize, from_stride as isize),
    }
}

/// Writes each element of a contiguous second dimension `N` times in a row.
///
/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn repeat<T: Pod, const N: usize>(to: *mut T, from: *const T, mut dims: [Dim; DIMS]) {
    let count = std::mem::replace(&mut dims[1], Dim::UNIT).count;
    for_each_start(to, from, &dims, |to, from| {
        for index in 0..count {
            // SAFETY: each run is among the caller's elements.
            unsafe {
                to.cast::<[T; N]>()
                    .add(index)
                    .write_unaligned([from.add(index).read_unaligned(); N])
            }
        }
    })
}

/// Visits the first element of each line along the first dimension.
#[inline(always)]
fn for_each_start<T>(
    to: *mut T,
    from: *const T,
    [_, inner, middle, outer]: &[Dim; DIMS],
    visit: impl Fn(*mut T, *const T),
) {
    for k in 0..outer.count as i64 {
        for j in 0..middle.count as i64 {
            let mut to = to.wrapping_offset((k * outer.to + j * middle.to) as isize);
            let mut from = from.wrapping_offset((k * outer.from + j * middle.from) as isize);
            for _ in 0..inner.count {
                visit(to, from);
                to = to.wrapping_offset(inner.to as isize);
                from = from.wrapping_offset(inner.from as isize);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    use super::{DIMS, Dim, for_each_start};
    use crate::cpu::instructions::{InstructionSet, instruction_set};

    const BLOCK: usize = 8;

    /// Copies, if the two sides are contiguous along different dimensions that are long enough.
    ///
    /// # Safety
    /// As for [`copy`](super::copy).
    pub unsafe fn try_transpose(to: *mut f32, from: *const f32, mut dims: [Dim; DIMS]) -> bool {
        let written = dims[0];
        let read = (1..DIMS).find(|&dim| dims[dim].from == 1 && dims[dim].count >= BLOCK);
        let is_possible = written.to == 1 && written.from != 0 && written.count >= BLOCK;
        let Some(read) = read.filter(|_| is_possible) else { return false };
        if instruction_set() == InstructionSet::Baseline {
            return false;
        }
        let read = std::mem::replace(&mut dims[read], Dim::UNIT);
        // SAFETY: the CPU has AVX, and each matrix is among the caller's elements.
        for_each_start(to, from, &dims, |to, from| unsafe { transpose(to, from, written, read) });
        true
    }

    /// The last block along each dimension overlaps the one before it.
    #[target_feature(enable = "avx")]
    unsafe fn transpose(to: *mut f32, from: *const f32, written: Dim, read: Dim) {
        let starts = |dim: Dim| {
            (0..dim.count).step_by(BLOCK).map(move |at| at.min(dim.count - BLOCK) as isize)
        };
        let from_pitch = written.from as isize;
        let to_pitch = read.to as isize;
        for i in starts(written) {
            for j in starts(read) {
                // SAFETY: the block lies within both dimensions.
                unsafe {
                    let from = from.offset(i * from_pitch + j);
                    let to = to.offset(j * to_pitch + i);
                    transpose_half(to, to_pitch, from, from_pitch);
                    transpose_half(to.offset(4 * to_pitch), to_pitch, from.add(4), from_pitch);
                }
            }
        }
    }

    /// From 8 rows of 4 to 4 rows of 8.
    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn transpose_half(to: *mut f32, to_pitch: isize, from: *const f32, from_pitch: isize) {
        // SAFETY: the caller's block holds those rows.
        let pair = |row: isize| unsafe {
            _mm256_loadu2_m128(from.offset((row + 4) * from_pitch), from.offset(row * from_pitch))
        };
        let [a, b, c, d] = [pair(0), pair(1), pair(2), pair(3)];
        let [ab_low, ab_high] = [_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)];
        let [cd_low, cd_high] = [_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d)];
        // SAFETY: likewise.
        unsafe {
            _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
            _mm256_storeu_ps(to.offset(to_pitch), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
            _mm256_storeu_ps(to.offset(2 * to_pitch), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
            _mm256_storeu_ps(to.offset(3 * to_pitch), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn any_strides_copy_what_plain_loops_do() {
        let mut random = rand::rngs::SmallRng::seed_from_u64(0);
        for _ in 0..1000 {
            let size = 1 << random.random_range(0..4);
            let counts = [0; DIMS].map(|_| *[1, 1, 2, 3, 4, 8, 11].choose(&mut random).unwrap());
            let mut strides = |may_repeat: bool| {
                let mut order = [0, 1, 2, 3];
                order.shuffle(&mut random);
                let mut strides = [0i64; DIMS];
                let mut reach = 1;
                for dim in order {
                    let factors = [0, 1, 1, 1, 1, 2, -1];
                    strides[dim] =
                        reach * factors[usize::from(!may_repeat)..].choose(&mut random).unwrap();
                    reach = reach.max(strides[dim].abs() * counts[dim]);
                }
                (strides, reach)
            };
            let (to, to_reach) = strides(false);
            let (from, from_reach) = strides(true);
            let source: Vec<_> =
                (0..2 * from_reach as usize * size).map(|_| Cell::new(random.random())).collect();
            let target = vec![Cell::new(0); 2 * to_reach as usize * size];
            let expected = target.clone();
            for mut number in 0..counts.iter().product() {
                let mut to_index = to_reach;
                let mut from_index = from_reach;
                for dim in 0..DIMS {
                    to_index += number % counts[dim] * to[dim];
                    from_index += number % counts[dim] * from[dim];
                    number /= counts[dim];
                }
                for byte in 0..size {
                    let value = source[from_index as usize * size + byte].get();
                    expected[to_index as usize * size + byte].set(value);
                }
            }
            let dims = [0, 1, 2, 3].map(|dim| Dim {
                count: counts[dim] as usize,
                to: to[dim],
                from: from[dim],
            });
            transfer(size, Side(&target, to_reach), Side(&source, from_reach), dims).unwrap();
            assert!(target == expected, "{counts:?} by {from:?} to {to:?}");
        }
    }

    #[test]
    fn a_copy_past_either_end_is_an_error() {
        let memory = vec![Cell::new(0); 40];
        let copy = |first, stride| {
            let dims = [Dim { count: 5, to: 1, from: stride }, Dim::UNIT, Dim::UNIT, Dim::UNIT];
            transfer(4, Side(&memory, 0), Side(&memory, first), dims).is_ok()
        };
        assert!(copy(5, 1) && copy(4, -1));
        assert!(!copy(6, 1) && !copy(3, -1) && !copy(0, i64::MAX) && !copy(i64::MAX, 0));
    }
}
