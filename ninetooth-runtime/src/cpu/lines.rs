//! Reductions, scans and sorts of one line of a tile, as loops over its elements' own type.

use std::cell::Cell;

use bytemuck::Pod;
use ninetooth_core::element::{DType, Operator};

use super::instructions::vectorised;
use super::memory::{Bytes, typed};
use super::view::LANES;

/// Fills its first argument from a contiguous line.
pub type LineLoop = fn(Bytes<'_>, Bytes<'_>);

/// The independent running results of a reduction: four vectors, to hide the latency of an addition.
const RUNNING: usize = 4 * LANES;

/// It writes one element, and needs a line of whole chunks.
pub fn reduction(operator: Operator, dtype: DType) -> Option<LineLoop> {
    macro_rules! by {
        ($type:ty, $combine:expr) => {
            |out, line| {
                typed::<$type>(out)[0].set(vectorised(
                    #[inline(always)]
                    || fold(typed(line), $combine),
                ))
            }
        };
    }
    // The bits of floats order as signed integers if they are positive, and in reverse if they are negative. So
    // three reductions of integers find either extreme, and any NaN, with no chain of floating-point comparisons.
    macro_rules! extreme {
        ($float:ty, $signed:ty, $unsigned:ty, $is_max:literal) => {
            |out, line| {
                let (signed, most, least) = vectorised(
                    #[inline(always)]
                    || {
                        let start = (<$signed>::MIN, <$unsigned>::MIN, <$unsigned>::MAX);
                        typed::<$unsigned>(line).iter().map(Cell::get).fold(
                            start,
                            |(signed, most, least), bits| {
                                (signed.max(bits as $signed), most.max(bits), least.min(bits))
                            },
                        )
                    },
                );
                let [positive, negative, nearest_zero] =
                    [signed as $unsigned, most, least].map(<$float>::from_bits);
                let outermost = if $is_max { positive } else { negative };
                typed::<$float>(out)[0].set(match outermost.is_sign_positive() == $is_max {
                    _ if positive.is_nan() || negative.is_nan() => <$float>::NAN,
                    true => outermost,
                    false => nearest_zero,
                })
            }
        };
    }
    use {DType::*, Operator::*};
    Some(match (operator, dtype) {
        (Add, F32) => by!(f32, |a, b| a + b),
        (Add, F64) => by!(f64, |a, b| a + b),
        (Add, I32 | U32) => by!(u32, u32::wrapping_add),
        (Add, I64 | U64) => by!(u64, u64::wrapping_add),
        (Max, F32) => extreme!(f32, i32, u32, true),
        (Min, F32) => extreme!(f32, i32, u32, false),
        (Max, F64) => extreme!(f64, i64, u64, true),
        (Min, F64) => extreme!(f64, i64, u64, false),
        (Max, I32) => by!(i32, i32::max),
        (Min, I32) => by!(i32, i32::min),
        (Min, U32) => by!(u32, u32::min),
        _ => return None,
    })
}

#[inline(always)]
fn fold<T: Pod>(line: &[Cell<T>], combine: impl Fn(T, T) -> T) -> T {
    #[inline(always)]
    fn fold_into<T: Pod, const N: usize>(
        totals: &mut [T; N],
        chunks: &[[Cell<T>; N]],
        combine: &impl Fn(T, T) -> T,
    ) {
        for chunk in chunks {
            for lane in 0..N {
                totals[lane] = combine(totals[lane], chunk[lane].get());
            }
        }
    }
    let (wide, rest) = line.as_chunks::<RUNNING>();
    let mut chunks = rest.as_chunks::<LANES>().0;
    let mut totals = [T::zeroed(); LANES];
    if let [first, later @ ..] = wide {
        let mut running = first.each_ref().map(Cell::get);
        fold_into(&mut running, later, &combine);
        for lane in 0..LANES {
            let at = |vector: usize| running[vector * LANES + lane];
            totals[lane] = combine(combine(at(0), at(1)), combine(at(2), at(3)));
        }
    } else if let [first, later @ ..] = chunks {
        totals = first.each_ref().map(Cell::get);
        chunks = later;
    }
    fold_into(&mut totals, chunks, &combine);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            totals[lane] = combine(totals[lane], totals[lane + half]);
        }
    }
    totals[0]
}

/// Only for integers: a float's rounding error would grow with the length, and its additions wait for each other.
pub fn scan(operator: Operator, dtype: DType) -> Option<LineLoop> {
    macro_rules! running_sum {
        ($type:ty) => {
            |out, line| {
                let mut sum: $type = 0;
                for (out, element) in typed::<$type>(out).iter().zip(typed::<$type>(line)) {
                    sum = sum.wrapping_add(element.get());
                    out.set(sum);
                }
            }
        };
    }
    Some(match (operator, dtype) {
        (Operator::Add, DType::I32 | DType::U32) => running_sum!(u32),
        (Operator::Add, DType::I64 | DType::U64) => running_sum!(u64),
        _ => return None,
    })
}

/// Sorts each line of tiles of `u64`, by the first tile and then by any second. `starts` has the index of each line's
/// first element, and `stride` is the distance from one to the next.
pub fn sort(
    outputs: &[Bytes<'_>],
    inputs: &[Bytes<'_>],
    starts: impl Iterator<Item = usize>,
    (length, stride): (usize, usize),
) {
    fn by_words<const N: usize, Key: Ord + Copy>(
        [outputs, inputs]: [&[Bytes<'_>]; 2],
        lines: impl Iterator<Item = impl Iterator<Item = usize> + Clone>,
        pack: impl Fn([u64; N]) -> Key,
        unpack: impl Fn(Key) -> [u64; N],
    ) {
        let [outputs, inputs] =
            [outputs, inputs].map(|tiles| std::array::from_fn(|word| typed::<u64>(tiles[word])));
        let mut keys = Vec::new();
        for line in lines {
            keys.clear();
            keys.extend(line.clone().map(|at| pack(inputs.map(|tile| tile[at].get()))));
            keys.sort_unstable();
            for (at, &key) in line.zip(&keys) {
                outputs.iter().zip(unpack(key)).for_each(|(tile, word)| tile[at].set(word));
            }
        }
    }
    #[cfg(target_arch = "x86_64")]
    if let ([output], [input]) = (outputs, inputs)
        && let Some(mut network) = super::bitonic::Network::new(length)
    {
        let [output, input] = [output, input].map(|tile| typed::<u64>(tile));
        return starts.for_each(|start| {
            let at = |place| start + place * stride;
            network.sort(length, |it| input[at(it)].get(), |it, key| output[at(it)].set(key))
        });
    }
    let lines = starts.map(|start| (0..length).map(move |step| start + step * stride));
    match inputs.len() {
        1 => by_words([outputs, inputs], lines, |[word]| word, |word| [word]),
        _ => by_words(
            [outputs, inputs],
            lines,
            |[high, low]| u128::from(high) << 64 | u128::from(low),
            |key| [(key >> 64) as u64, key as u64],
        ),
    }
}
