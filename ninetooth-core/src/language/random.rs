//! Counter-based random numbers, written in the language itself.

use std::f32::consts::TAU;

use super::maths::choose;
use super::{Operand, Tile, scalar};
use crate::symbolic::Expr;
use crate::trace::with;

/// The Philox4x32-10 generator of Salmon, Moraes, Dror and Shaw: four random words for each element
/// of `position`, which is the low half of the counter.
///
/// With [`View::position`](super::View::position), the words are the same for any tile size,
/// strides and device.
#[track_caller]
pub fn philox(seed: impl Operand<u64>, position: Tile<i64>) -> [Tile<u32>; 4] {
    let halves = |word: Tile<u64>| (word.wrap::<u32>(), (word >> 32).wrap::<u32>());
    let mut key = halves(seed.tile());
    let counter = halves(position.wrap());
    let mut words = [counter.0, counter.1, scalar(0), scalar(0)];
    for _ in 0..10 {
        let first = halves(words[0].wrap::<u64>() * 0xd251_1f53_u64);
        let second = halves(words[2].wrap::<u64>() * 0xcd9e_8d57_u64);
        words = [second.1 ^ words[1] ^ key.0, second.0, first.1 ^ words[3] ^ key.1, first.0];
        key = (key.0 + 0x9e37_79b9_u32, key.1 + 0xbb67_ae85_u32);
    }
    words
}

/// A uniform value in `[0, 1)` for each element, from the first word of [`philox`].
#[track_caller]
pub fn random(seed: impl Operand<u64>, position: Tile<i64>) -> Tile<f32> {
    unit(philox(seed, position)[0])
}

/// As [`random`], with other values, and up to four times as fast on a GPU: four consecutive positions take the four
/// words of one [`philox`]. That pays where a thread holds them all, as it does of a contiguous tensor's positions.
#[track_caller]
pub fn fast_random(seed: impl Operand<u64>, position: Tile<i64>) -> Tile<f32> {
    let counter =
        as_index_map(position, |index| index.floor_div(4)).unwrap_or_else(|| position >> 2);
    let word = as_index_map(position, |index| index.modulo(4)).unwrap_or_else(|| position & 3);
    let words = philox(seed, counter);
    let pick = |first: usize| choose(word.lt(first as i64 + 1), words[first], words[first + 1]);
    unit(choose(word.lt(2), pick(0), pick(2)))
}

/// A standard normal value for each element, from the first two words of [`philox`].
#[track_caller]
pub fn random_normal(seed: impl Operand<u64>, position: Tile<i64>) -> Tile<f32> {
    let [radius, angle, ..] = philox(seed, position);
    ((1.0 - unit(radius)).log() * -2.0).sqrt() * (unit(angle) * TAU).cos()
}

#[track_caller]
fn unit(word: Tile<u32>) -> Tile<f32> {
    (word >> 8).to::<f32>() * 2f64.powi(-24)
}

/// A function of a tile that is an index map, as another one. The algebra then sees what neighbours have in common.
#[track_caller]
fn as_index_map(tile: Tile<i64>, function: fn(Expr) -> Expr) -> Option<Tile<i64>> {
    let index: Option<_> =
        with(|tracer| Ok(tracer.builder.as_index(tracer.tile(tile.handle)?.value)));
    let index = function(index?);
    Some(Tile::make(|tracer| {
        let tile = tracer.tile(tile.handle)?;
        let shape = tracer.builder.shape(tile.value);
        Ok(tile.with_value(tracer.builder.index(index, &shape)))
    }))
}
