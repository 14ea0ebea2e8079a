//! Splits the keys of each query among programs, as Flash-Decoding does, and combines their results.

use super::online_softmax::{Attended, Scale};
use crate::arrange::{head_width, matrices};
use crate::prelude::*;
use crate::traits::Size;

/// The range of the blocks of keys that this program's split takes.
pub(super) fn own_blocks(blocks: Sym, splits: Sym) -> (Sym, Sym) {
    let blocks_per_split = blocks.div_ceil(splits);
    let first = program_id(0) * blocks_per_split;
    (first, (first + blocks_per_split).min(blocks))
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
    pub fn of_first(self, entries: Sym) -> Self {
        let [means, maxima, totals] =
            [self.means, self.maxima, self.totals].map(|parts| parts.slice(1, ..entries));
        Parts { means, maxima, totals }
    }

    pub fn mean_tiles(self, rows: impl Size, width: Sym) -> ViewMut<T::Acc> {
        matrices(self.means, (rows, head_width(width)))
    }

    /// The tiles of the maxima and of the totals.
    pub fn columns(self, rows: impl Size) -> [ViewMut<T::Acc>; 2] {
        [self.maxima, self.totals].map(|parts| matrices(parts, (rows, 1)))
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
