//! Batcher's bitonic sort of `u64`s, in AVX-512's vectors of eight.
//!
//! Keys are numbered down the columns of a matrix whose rows are vectors. So all but six steps compare whole rows, and only
//! those six move keys between lanes. Each merge begins by pairing keys with their mirror images, so that all runs rise.

use std::arch::x86_64::*;
use std::ops::RangeInclusive;

use super::instructions::{InstructionSet, instruction_set};

/// The lengths at which it beats a quicksort. It fills a line to a power of two.
const LENGTHS: RangeInclusive<usize> = 32..=4096;

/// The keys in a row.
const WIDTH: usize = 8;

/// The rows that fit in registers, and so the fewest that can be sorted.
const BLOCK: usize = 8;

type Row = __m512i;

/// Sorts lines of one length.
pub struct Network(Vec<Row>);

impl Network {
    /// `None` unless the CPU has the instructions, and the length suits.
    pub fn new(length: usize) -> Option<Network> {
        let rows = (length.next_power_of_two() / WIDTH).max(BLOCK);
        let suits = instruction_set() == InstructionSet::Avx512 && LENGTHS.contains(&length);
        // SAFETY: any bits are a vector.
        suits.then(|| Network(vec![unsafe { std::mem::zeroed() }; rows]))
    }

    /// Takes a line's keys by their place, and gives them back in order.
    #[inline]
    pub fn sort(&mut self, length: usize, get: impl Fn(usize) -> u64, set: impl Fn(usize, u64)) {
        let (keys, padding) = self.keys().split_at_mut(length);
        keys.iter_mut().enumerate().for_each(|(place, key)| *key = get(place));
        padding.fill(u64::MAX);
        // SAFETY: `new` has found AVX-512.
        unsafe { sort(&mut self.0) };
        let (rows, keys) = (self.0.len(), self.keys());
        for (lane, first) in (0..length).step_by(rows).enumerate() {
            let column = keys[lane..].iter().step_by(WIDTH);
            (first..length).zip(column).for_each(|(place, &key)| set(place, key));
        }
    }

    fn keys(&mut self) -> &mut [u64] {
        // SAFETY: any bits are a value of both types.
        unsafe { self.0.align_to_mut().1 }
    }
}

/// The number of rows must be a power of two. Key `i` of the result is in row `i % rows`, and lane `i / rows`.
#[target_feature(enable = "avx512f")]
fn sort(rows: &mut [Row]) {
    for block in rows.as_chunks_mut::<BLOCK>().0 {
        let mut held = *block;
        merge_runs::<2>(&mut held);
        merge_runs::<4>(&mut held);
        merge_runs::<8>(&mut held);
        *block = held;
    }
    for bit in BLOCK.ilog2()..rows.len().ilog2() {
        for run in rows.chunks_exact_mut(2 << bit) {
            mirror(run);
            run.chunks_exact_mut(1 << bit).for_each(|half| clean(half));
        }
    }
    merge_lanes::<2>(rows);
    merge_lanes::<4>(rows);
    merge_lanes::<8>(rows);
}

#[inline]
#[target_feature(enable = "avx512f")]
fn order(low: &mut Row, high: &mut Row) {
    (*low, *high) = (_mm512_min_epu64(*low, *high), _mm512_max_epu64(*low, *high));
}

/// Orders each row of the first half with its mirror image in the second.
#[inline]
#[target_feature(enable = "avx512f")]
fn mirror(run: &mut [Row]) {
    let (low, high) = run.split_at_mut(run.len() / 2);
    low.iter_mut().zip(high.iter_mut().rev()).for_each(|(low, high)| order(low, high));
}

/// Orders the rows that are `distance` apart.
#[inline]
#[target_feature(enable = "avx512f")]
fn exchange(rows: &mut [Row], distance: usize) {
    for run in rows.chunks_exact_mut(2 * distance) {
        let (low, high) = run.split_at_mut(distance);
        low.iter_mut().zip(high).for_each(|(low, high)| order(low, high));
    }
}

/// Makes sorted runs of `LENGTH` rows from runs of half as many.
#[inline]
#[target_feature(enable = "avx512f")]
fn merge_runs<const LENGTH: usize>(block: &mut [Row; BLOCK]) {
    block.chunks_exact_mut(LENGTH).for_each(|run| mirror(run));
    (0..LENGTH.ilog2() - 1).rev().for_each(|bit| exchange(block, 1 << bit));
}

/// Sorts columns that are bitonic.
#[inline]
#[target_feature(enable = "avx512f")]
fn clean(rows: &mut [Row]) {
    (BLOCK.ilog2()..rows.len().ilog2()).rev().for_each(|bit| exchange(rows, 1 << bit));
    for block in rows.as_chunks_mut::<BLOCK>().0 {
        let mut held = *block;
        exchange(&mut held, 4);
        exchange(&mut held, 2);
        exchange(&mut held, 1);
        *block = held;
    }
}

/// Makes sorted runs of `COLUMNS` columns from runs of half as many.
#[inline]
#[target_feature(enable = "avx512f")]
fn merge_lanes<const COLUMNS: usize>(rows: &mut [Row]) {
    let (low, high) = rows.split_at_mut(rows.len() / 2);
    for (low, high) in low.iter_mut().zip(high.iter_mut().rev()) {
        let merged = |row: Row, mirror_image: Row| {
            let row = pick(row, mirror_image, COLUMNS - 1, COLUMNS / 2);
            let row = if COLUMNS > 4 { pick(row, row, 2, 2) } else { row };
            if COLUMNS > 2 { pick(row, row, 1, 1) } else { row }
        };
        (*low, *high) = (merged(*low, *high), merged(*high, *low));
    }
    clean(rows);
}

/// Compares each key with the one in lane `lane ^ flip` of `other`. Lanes that have the bit `upper` take the larger.
#[inline]
#[target_feature(enable = "avx512f")]
fn pick(row: Row, other: Row, flip: usize, upper: usize) -> Row {
    let lanes = _mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7);
    let partners = _mm512_xor_si512(lanes, _mm512_set1_epi64(flip as i64));
    let partners = _mm512_permutexvar_epi64(partners, other);
    let are_upper = _mm512_test_epi64_mask(lanes, _mm512_set1_epi64(upper as i64));
    _mm512_mask_max_epu64(_mm512_min_epu64(row, partners), are_upper, row, partners)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn lines_of_any_length_come_out_as_the_standard_sort_leaves_them() {
        let mut random = rand::rngs::SmallRng::seed_from_u64(0);
        for length in (32..140).chain([255, 256, 1000, 2049, 4096]) {
            let Some(mut network) = Network::new(length) else {
                return eprintln!("skipped: this CPU lacks AVX-512");
            };
            for mask in [u64::MAX, 3 << 62, 7] {
                let mut keys: Vec<_> = (0..length).map(|_| !(random.next_u64() & mask)).collect();
                let sorted = vec![Cell::new(0); length];
                network.sort(length, |place| keys[place], |place, key| sorted[place].set(key));
                keys.sort_unstable();
                assert!(sorted.iter().map(Cell::get).eq(keys), "{length} keys");
            }
        }
    }
}
