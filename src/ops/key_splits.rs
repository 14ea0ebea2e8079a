//! Splits the keys of each query among programs, as Flash-Decoding does, and combines their results.

use super::online_softmax::{Attended, Scale};
use crate::arrange::{head_width, matrices};
use crate::prelude::*;

/// The range of the blocks of keys that this program's split takes.
pub(super) fn own_blocks(blocks: Sym, splits: Sym) -> (Sym, Sym) {
    let blocks_per_split = blocks.div_ceil(splits);
    let first = program_id(0) * blocks_per_split;
    (first, (first + blocks_per_split).min(blocks))
}

/// Both steps, for an `out` of `[batch, heads, rows, width]`. The grid is `[splits, batch, heads, tiles of rows]`, and
/// `attend` gives a program's result.
#[application]
pub(super) fn attend_in_splits<T: Float>(
    splits: Sym,
    tile_rows: Sym,
    scale: impl Fn() -> Scale<T::Acc>,
    attend: impl Fn() -> Attended<T::Acc>,
    out: ViewMut<T>,
) {
    let [batch, heads, rows, width] = [0, 1, 2, 3].map(|dim| out.size(dim));
    let parts = Parts::<T>::new([splits, batch, heads, rows], width);
    let means = matrices(parts.means, (tile_rows, head_width(width)));
    let [maxima, totals] = [parts.maxima, parts.totals].map(|part| matrices(part, (tile_rows, 1)));
    let padding = ((0, splits - 1), (0, 0), (0, 0), (0, 0), (0, 0));
    let whole = matrices(out.unsqueeze(0).pad(padding), (tile_rows, head_width(width)));
    apply((means, maxima, totals, whole), |mean, maximum, total, whole| {
        let part = attend();
        if splits == 1 {
            whole.store(part.mean);
        } else {
            mean.store(part.mean);
            maximum.store(part.maximum);
            total.store(part.total);
        }
    });
    // A single split leaves nothing to combine.
    let unfinished = batch * (splits - 1).min(1);
    let out = out.slice(0, ..unfinished).flatten(..3);
    parts.of_first(unfinished).combine(scale, |whole| whole.mean, out);
}

/// What each split leaves for the second step, in scratch tensors of `[splits, batch, heads, rows, ..]`.
#[derive(Clone, Copy)]
pub(super) struct Parts<T: Float> {
    pub means: ViewMut<T::Acc>,
    pub maxima: ViewMut<T::Acc>,
    pub totals: ViewMut<T::Acc>,
}

impl<T: Float> Parts<T> {
    pub fn new([splits, batch, heads, rows]: [Sym; 4], width: Sym) -> Self {
        let means = scratch((splits, batch, heads, rows, width));
        let [maxima, totals] = [(); 2].map(|()| scratch((splits, batch, heads, rows, 1)));
        Parts { means, maxima, totals }
    }

    /// Those of the first entries of the batch.
    fn of_first(self, entries: Sym) -> Self {
        let [means, maxima, totals] =
            [self.means, self.maxima, self.totals].map(|parts| parts.slice(1, ..entries));
        Parts { means, maxima, totals }
    }

    /// The second step. `out` is a matrix with a row for each query, and `finish` gives the row of a result.
    pub fn combine(
        self,
        scale: impl Fn() -> Scale<T::Acc>,
        finish: impl Fn(Attended<T::Acc>) -> Tile<T::Acc>,
        out: ViewMut<T>,
    ) {
        let by_row = |parts: ViewMut<T::Acc>| parts.flatten(1..4).tile((.., 1, ..)).squeeze(0);
        apply(
            (by_row(self.means), by_row(self.maxima), by_row(self.totals), out.tile((1, ..))),
            |means, maxima, totals, out| {
                let maxima = maxima.load();
                // Each total is relative to its split's shift, `maximum * factor`, so these
                // multiplications must round exactly as they did there.
                let factor = scale().factor(maxima.amax(0));
                let maximum = maxima.amax(0);
                let weights = totals.load() * (maxima * factor - maximum * factor).exp2();
                let total = weights.sum(0);
                let mean = (means.load() * weights).sum(0) / total;
                let mean = select(total.eq(0.0), 0.0, mean);
                out.store(finish(Attended { mean, maximum, total }).squeeze(0));
            },
        );
    }
}
