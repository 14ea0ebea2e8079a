//! Stable sorts and top-k, for rows of any length.
//!
//! Programs first sort runs of a row in their tiles. If a row has several runs, each further launch
//! merges pairs of them, until one is left. A top-k with a small `k` instead keeps the first `k` of
//! each run, and starts again on those. Before that, it narrows a long row to the `k` groups of neighbours that have
//! the best extremes, since all that it looks for are in those.

use super::dims::{axis_of, move_to_last, shape_error};
use crate::Result;
use crate::prelude::*;

/// The longest run that one tile sorts. A GPU's network takes more steps for each element as it grows. The CPU sorts
/// a tile far faster than it merges.
const LONGEST_RUN: usize = 2048;
const LONGEST_RUN_ON_CPU: usize = 32768;

/// The neighbours that a merge stores at once.
const PIECE: usize = 4;

/// The elements of a group, and how many times a row must shrink for groups to be worth their launches.
const GROUP: usize = 32;
const LEAST_SHRINKING: usize = 4;

/// Sorts each run of `run` elements, and writes its first `kept`. `origins` has the index that each
/// element had at first, if it has moved.
#[kernel]
fn sort_runs<T: Number>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(..batch, n)] origins: Option<&Tensor<i64>>,
    #[constexpr] run: usize,
    kept: usize,
    #[constexpr] descending: bool,
    #[shape(..batch, m)] values: Option<&mut Tensor<T>>,
    #[shape(..batch, m)] indices: Option<&mut Tensor<i64>>,
) {
    let rows = block_size_in("rows", 1..=(LONGEST_RUN / run).clamp(1, 128));
    require!(kept > 0 && kept <= run);
    let x = x.flatten(..-1).tile((rows, run));
    let origins = origins.map(|origins| origins.flatten(..-1).tile((rows, run)));
    let values = values.map(|values| start_of_runs(values, rows, kept, run));
    let indices = indices.map(|indices| start_of_runs(indices, rows, kept, run));
    apply((x, origins, values, indices), |x, origins, values, indices| {
        let x = x.load();
        let order = if descending { x.argsort_descending(-1) } else { x.argsort(-1) };
        if let Some(values) = values {
            values.store(x.take(-1, order));
        }
        if let Some(indices) = indices {
            indices.store(match origins {
                Some(origins) => origins.load().take(-1, order),
                None => order + program_id(1) * run,
            });
        }
    });
}

/// Tiles that are `run` wide, of which only the first `kept` columns are stored to.
#[track_caller]
fn start_of_runs<T: Element>(view: ViewMut<T>, rows: Sym, kept: Sym, run: usize) -> ViewMut<T> {
    view.flatten(..-1).tile((rows, kept)).inner(|tile| tile.pad(((0, 0), (0, -kept + run))))
}

/// Whether `a` comes strictly before `b`. NaN is the largest value.
#[track_caller]
fn precedes<T: Number>(a: Tile<T>, b: Tile<T>, descending: bool) -> Tile<bool> {
    let (smaller, larger) = if descending { (b, a) } else { (a, b) };
    smaller.lt(larger) | larger.ne(larger) & smaller.eq(smaller)
}

/// Merges pairs of sorted runs, whose length `run` is a power of two. Places past the end of the outputs are dropped.
/// `I` must hold `2 * run`.
///
/// Each row of a tile makes a stretch of the result. A binary search finds where in the two runs that begins, as in Odeh,
/// Green and others' Merge Path, and it then takes the earlier of their next elements, again and again. Before that, all
/// rows together search for the start of the first, in far fewer steps.
#[kernel]
fn merge_runs<T: Number, I: Integer>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(..batch, n)] origins: Option<&Tensor<i64>>,
    run: usize,
    #[constexpr] descending: bool,
    #[shape(..batch, m)] values: Option<&mut Tensor<T>>,
    #[shape(..batch, m)] indices: Option<&mut Tensor<i64>>,
) {
    let stretches = block_size_in("stretches", 32..=256);
    let pieces = block_size_in("pieces", 1..=4);
    let block = stretches * pieces * PIECE;
    require!(run > 0 && 2 * run % block == 0);
    let values = values.map(|values| in_pieces(values, stretches, pieces));
    let indices = indices.map(|indices| in_pieces(indices, stretches, pieces));
    apply((values, indices), |values, indices| {
        let (row, pair) = (program_id(0), program_id(1) * block / (2 * run));
        let runs = x.allow_out_of_range().flatten(..-1).index(0, row).tile(run);
        let [first, second] = [0, 1].map(|side| runs.at(2 * pair + side));
        let stretch = arange(stretches).unsqueeze(1).wrap::<I>();
        let first_start = (program_id(1) * block - pair * 2 * run).to::<I>();
        let start = first_start + stretch * (pieces * PIECE);

        // Of equal elements, those of the first run come first.
        let first_wins =
            |a: Tile<T>, b: Tile<T>| a.exists() & !precedes(b, a, descending).or(false);
        // Whether so many elements of the first run come before a place in the result.
        let come_before = |count: Tile<I>, place: Tile<I>| {
            count.le(place)
                & first_wins(first.at(count - 1).load(), second.at(place - count).load())
        };
        let mut least = zeros::<I>((1, 1));
        let mut span = run.to::<I>();
        while span > 1 {
            span = (span / stretches).max(1);
            let are_before = come_before(least + (stretch + 1) * span, first_start);
            least += are_before.to::<i32>().sum(0).to::<I>() * span;
        }
        let mut i = least.broadcast(start.shape());
        let mut step = (block / 2).to::<I>();
        while step > 0 {
            i = select(come_before(i + step, start), i + step, i);
            step >>= 1;
        }

        let mut j = start - i;
        for piece in 0..pieces {
            let mut merged = zeros::<T>((stretches, PIECE));
            let mut sources = zeros::<I>((stretches, PIECE));
            for column in Vec::from_iter(0..PIECE) {
                let (a, b) = (first.at(i).load(), second.at(j).load());
                let (takes_first, is_here) = (first_wins(a, b), arange(PIECE).eq(column));
                merged = select(is_here, select(takes_first, a.or(0), b.or(0)), merged);
                sources = select(is_here, select(takes_first, i, j + run.to::<I>()), sources);
                i += takes_first.to::<I>();
                j += (!takes_first).to::<I>();
            }
            if let Some(values) = values {
                values.at(piece).store(merged);
            }
            if let Some((indices, origins)) = indices.zip(origins) {
                let pairs = origins.allow_out_of_range().flatten(..-1).index(0, row).tile(2 * run);
                indices.at(piece).store(pairs.at(pair).at(sources).load());
            }
        }
    });
}

/// Gives a program so many stretches of one row, as a level of tiles that each have one piece of every stretch.
#[track_caller]
fn in_pieces<T: Element>(view: ViewMut<T>, stretches: Sym, pieces: Sym) -> ViewMut<T> {
    view.flatten(..-1).tile((1, stretches * pieces * PIECE)).inner(|block| {
        let matrix = block.squeeze(0).unflatten(0, (stretches, pieces * PIECE));
        matrix.tile((stretches, PIECE)).squeeze(0)
    })
}

/// The value that comes last in a sort.
#[track_caller]
fn last_value<T: Number>(descending: bool) -> Tile<T> {
    scalar(T::from_f64(match (descending, T::DTYPE.is_float()) {
        (true, _) => f64::NEG_INFINITY,
        (false, true) => f64::NAN,
        (false, false) => f64::INFINITY,
    }))
}

/// The value that a sort would put first, for each group of a row.
#[kernel]
fn best_of_groups<T: Number>(
    #[shape(..batch, _)] x: &Tensor<T>,
    #[constexpr] descending: bool,
    #[shape(..batch, groups)] out: &mut Tensor<T>,
) {
    let count = block_size_in("groups", 4..=256);
    let x = x.flatten(..-1).tile((1, count * GROUP));
    apply((x, out.flatten(..-1).tile((1, count))), |x, out| {
        let x = x.load().reshape((1, count, GROUP)).or(last_value::<T>(descending));
        let best = if descending {
            x.amax(-1)
        } else {
            let numbers = x.keep(x.eq(x));
            select(numbers.count(-1) > 0, numbers.amin(-1), x.amin(-1))
        };
        out.store(best.squeeze(-1));
    });
}

/// The elements of the chosen groups, and their indices. A ragged last group is filled with values that come last.
#[kernel]
fn gather_groups<T: Number>(
    #[shape(..batch, _)] x: &Tensor<T>,
    #[shape(..batch, k)] chosen: &Tensor<i64>,
    #[constexpr] descending: bool,
    #[shape(..batch, k * 32)] values: &mut Tensor<T>,
    #[shape(..batch, k * 32)] origins: &mut Tensor<i64>,
) {
    let count = block_size_in("groups", 4..=64);
    let x = x.allow_out_of_range().flatten(..-1);
    let chosen = chosen.flatten(..-1).unsqueeze(2).tile((1, count, 1));
    let values = values.flatten(..-1).unflatten(1, (k, GROUP)).tile((1, count, GROUP));
    let origins = origins.flatten(..-1).unflatten(1, (k, GROUP)).tile((1, count, GROUP));
    apply((chosen, values, origins), |chosen, values, origins| {
        let index = chosen.load() * GROUP + arange(GROUP);
        values.store(x.at((program_id(0), index)).load().or(last_value::<T>(descending)));
        origins.store(index);
    });
}

/// The `k` groups of each row that hold its first `k` elements in sorted order. They keep their own order.
fn best_groups<T: Number>(x: &Tensor<T>, k: usize, descending: bool) -> Result<Runs<T>> {
    let mut best = Runs::new(x, x.shape()[x.shape().len() - 1].div_ceil(GROUP), false)?.values;
    best_of_groups(x, descending, &mut best)?;
    let shape = [&x.shape()[..x.shape().len() - 1], &[k]].concat();
    let mut by_rank = Tensor::empty(x.device(), &shape)?;
    let mut by_place = Tensor::empty(x.device(), &shape)?;
    sort_rows(&best, None, k, descending, None, Some(&mut by_rank))?;
    sort_rows(&by_rank, None, k, false, Some(&mut by_place), None)?;
    let mut values = Runs::new(x, k * GROUP, false)?.values;
    let mut origins = Tensor::empty(x.device(), values.shape())?;
    gather_groups(x, &by_place, descending, &mut values, &mut origins)?;
    Ok(Runs { values, origins: Some(origins) })
}

/// Rows between two launches.
struct Runs<T: Element> {
    values: Tensor<T>,
    origins: Option<Tensor<i64>>,
}

impl<T: Element> Runs<T> {
    /// As many rows as `x` has, of another length.
    fn new(x: &Tensor<T>, length: usize, with_origins: bool) -> Result<Runs<T>> {
        let shape = [&x.shape()[..x.shape().len() - 1], &[length]].concat();
        let origins = with_origins.then(|| Tensor::empty(x.device(), &shape)).transpose()?;
        Ok(Runs { values: Tensor::empty(x.device(), shape)?, origins })
    }
}

/// Writes the first `k` elements of each row in sorted order.
fn sort_rows<T: Number>(
    x: &Tensor<T>,
    origins: Option<&Tensor<i64>>,
    k: usize,
    descending: bool,
    values: Option<&mut Tensor<T>>,
    indices: Option<&mut Tensor<i64>>,
) -> Result<()> {
    let length = x.shape()[x.shape().len() - 1];
    let longest = if x.device().is_cpu() { LONGEST_RUN_ON_CPU } else { LONGEST_RUN };
    if origins.is_none() && length > LONGEST_RUN && length / LEAST_SHRINKING / GROUP >= k {
        let Runs { values: x, origins } = best_groups(x, k, descending)?;
        return sort_rows(&x, origins.as_ref(), k, descending, values, indices);
    }
    if length <= longest {
        return sort_runs(x, origins, length.next_power_of_two(), k, descending, values, indices);
    }
    // Keeping the start of each run is worth a launch if it at least halves the row.
    let kept = if 2 * k <= longest { k } else { longest };
    let new_length = length / longest * kept + (length % longest).min(kept);
    let mut runs = Runs::new(x, new_length, indices.is_some())?;
    sort_runs(
        x,
        origins,
        longest,
        kept,
        descending,
        Some(&mut runs.values),
        runs.origins.as_mut(),
    )?;
    if kept < longest {
        return sort_rows(&runs.values, runs.origins.as_ref(), k, descending, values, indices);
    }
    let merge_runs = if length < 1 << 30 { merge_runs::<T, i32> } else { merge_runs::<T, i64> };
    let mut run = longest;
    let mut spare = None;
    while 2 * run < length {
        let mut merged = spare.map_or_else(|| Runs::new(x, length, indices.is_some()), Ok)?;
        let Runs { values, origins } = &mut merged;
        merge_runs(
            &runs.values,
            runs.origins.as_ref(),
            run,
            descending,
            Some(values),
            origins.as_mut(),
        )?;
        spare = Some(std::mem::replace(&mut runs, merged));
        run *= 2;
    }
    merge_runs(&runs.values, runs.origins.as_ref(), run, descending, values, indices)
}

/// The shape of the first `k` elements along a dimension, or with `None` of all.
pub(super) fn sorted_shape(shape: &[usize], k: Option<usize>, dim: isize) -> Result<Vec<usize>> {
    let axis = axis_of(shape, dim)?;
    let k = k.unwrap_or(shape[axis]);
    if k > shape[axis] {
        let message = format!("topk: `k` is {k}, which is more than dimension {dim} of {shape:?}");
        return Err(shape_error(message));
    }
    Ok([&shape[..axis], &[k], &shape[axis + 1..]].concat())
}

fn sort_along<T: Number>(
    x: &Tensor<T>,
    k: Option<usize>,
    dim: isize,
    descending: bool,
    values: Option<&Tensor<T>>,
    indices: Option<&Tensor<i64>>,
) -> Result<()> {
    let expected = sorted_shape(x.shape(), k, dim)?;
    let mut outputs = values.map(Tensor::shape).into_iter().chain(indices.map(Tensor::shape));
    if let Some(shape) = outputs.find(|&shape| shape != expected) {
        let input = x.shape();
        return Err(shape_error(format!("sorting {input:?} gives {expected:?}, not {shape:?}")));
    }
    if expected.contains(&0) {
        return Ok(());
    }
    let k = expected[axis_of(&expected, dim)?];
    let mut values = values.map(|values| move_to_last(values, dim)).transpose()?;
    let mut indices = indices.map(|indices| move_to_last(indices, dim)).transpose()?;
    sort_rows(&move_to_last(x, dim)?, None, k, descending, values.as_mut(), indices.as_mut())
}

/// Sorts along a dimension. NaN counts as the largest value.
pub fn sort<T: Number>(
    x: &Tensor<T>,
    dim: isize,
    descending: bool,
    out: &mut Tensor<T>,
) -> Result<()> {
    sort_along(x, None, dim, descending, Some(out), None)
}

/// The indices that put `x` in the order of [`sort`]. Equal elements keep their order.
pub fn argsort<T: Number>(
    x: &Tensor<T>,
    dim: isize,
    descending: bool,
    out: &mut Tensor<i64>,
) -> Result<()> {
    sort_along(x, None, dim, descending, None, Some(out))
}

/// The `k` largest or smallest values along a dimension, and their indices: the start of what [`sort`]
/// and [`argsort`] give.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [5], &[3.0f32, 9.0, 1.0, 9.0, 4.0])?;
/// let (values, indices) = ops::alloc::topk(&x, 3, -1, true)?;
/// assert_eq!(values.to_vec()?, [9.0, 9.0, 4.0]);
/// assert_eq!(indices.to_vec()?, [1, 3, 4]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn topk<T: Number>(
    x: &Tensor<T>,
    k: usize,
    dim: isize,
    largest: bool,
    values: &mut Tensor<T>,
    indices: &mut Tensor<i64>,
) -> Result<()> {
    sort_along(x, Some(k), dim, largest, Some(values), Some(indices))
}
