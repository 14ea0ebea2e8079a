//! Attention for one or a few new tokens of each sequence, whose keys are split among programs.

use super::attention::{Attention, Scores};
use super::online_softmax::{Scale, online_softmax};
use crate::Result;
use crate::arrange::{broadcast, head_width, matrices};
use crate::prelude::*;

/// The keys and values of a batch of sequences.
#[derive(Clone, Copy, Debug)]
pub struct PagedCache<'a, T: Element, I: Element> {
    /// `[pages, page size, heads, dim]`.
    pub keys: &'a Tensor<T>,
    /// `[pages, page size, heads, dim]`, like the keys.
    pub values: &'a Tensor<T>,
    /// `[batch, most pages]`: the pages of each sequence, in order. An entry that is out of range, such
    /// as -1, has no keys.
    pub table: &'a Tensor<I>,
    /// `[batch]`: the number of keys in each sequence. It is read on the device, so one recorded
    /// graph serves every step.
    pub lengths: &'a Tensor<I>,
}

/// As [`attention`](super::attention()), for a `q` and an `out` of `[batch, heads, dim]`. As in
/// Flash-Decoding, each sequence's keys are split among programs, and a second step combines their
/// results.
pub fn decode_attention<T: Float, I: Integer>(
    q: &Tensor<T>,
    cache: &PagedCache<'_, T, I>,
    settings: Attention,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn decode_attention<T: Float, I: Integer>(
        #[shape(batch, heads * group, dim)] q: &Tensor<T>,
        #[shape(pages, const page, heads, dim)] keys: &Tensor<T>,
        #[shape(pages, const page, heads, width)] values: &Tensor<T>,
        #[shape(batch, _)] table: &Tensor<I>,
        #[shape(batch)] lengths: &Tensor<I>,
        scale: f64,
        #[shape(batch, heads * group, width)] out: &mut Tensor<T>,
    ) {
        let bn = block_size_in("bn", 32..=128);
        let splits = block_size_in("splits", 1..=32);
        let parts = Parts::<T>::new([splits, batch, heads, group], width);
        let mean_tiles = parts.mean_tiles(width);
        let q = broadcast(
            matrices(q.unflatten(1, (heads, group)), (ROWS, head_width(dim))),
            mean_tiles.shape(),
        );
        let scale = || Scale::new(scale.to::<T::Acc>(), false);
        let [maxima, totals] = parts.columns();
        apply((q, mean_tiles, maxima, totals), |q, mean, maximum, total| {
            let [k, v] = [keys, values].map(|cache| {
                let head = cache.allow_out_of_range().index(2, program_id(2));
                let pages = head.lookup(0, table.index(0, program_id(1)));
                let sequence = pages.flatten(..2).limit(0, lengths.at(program_id(1)).load());
                sequence.tile((bn, head_width(cache.size(3)))).squeeze(1)
            });
            let part = online_softmax(
                q.load(),
                (k, v),
                own_blocks(k.size(0), splits),
                scale(),
                |scores, _| scores,
            );
            mean.store(part.mean);
            maximum.store(part.maximum);
            total.store(part.total);
        });
        parts.combine(scale, out.flatten(..2));
    }

    let PagedCache { keys, values, table, lengths } = *cache;
    decode_attention(q, keys, values, table, lengths, settings.scale_for(q)?, out)
}

/// [`attention`](super::attention()) in the same two steps, for queries that are too few to keep a GPU busy.
#[kernel]
pub(super) fn short_attention<T: Float>(
    #[shape(batch, heads * group, queries, dim)] q: &Tensor<T>,
    #[shape(batch, heads, keys, dim)] k: &Tensor<T>,
    #[shape(batch, heads, keys, width)] v: &Tensor<T>,
    mask: Option<&Tensor<T>>,
    scale: f64,
    #[constexpr] causal: bool,
    #[shape(batch, heads * group, queries, width)] out: &mut Tensor<T>,
) {
    let bn = block_size_in("bn", 32..=128);
    let splits = block_size_in("splits", 1..=32);
    let parts = Parts::<T>::new([splits, batch, heads, group * queries], width);
    let mean_tiles = parts.mean_tiles(width);
    let by_key_head = |x: View<T>| x.unflatten(1, (heads, group)).flatten(2..4);
    let q = broadcast(matrices(by_key_head(q), (ROWS, head_width(dim))), mean_tiles.shape());
    let mask = mask.map(|mask| by_key_head(broadcast(mask, (batch, heads * group, queries, keys))));
    let scores = || Scores::<T>::new(scale, false, mask.is_some());
    let [maxima, totals] = parts.columns();
    apply((q, mean_tiles, maxima, totals), |q, mean, maximum, total| {
        let [k, v] = [k, v].map(|x| {
            let head = x.index(0, program_id(1)).index(0, program_id(2));
            head.tile((bn, head_width(x.size(3)))).squeeze(1)
        });
        let scores = scores();
        let adjust = |products: Tile<T::Acc>, j: Sym| {
            let place = (program_id(1), program_id(2), program_id(3), j);
            let scores =
                scores.of(products, mask.map(|mask| matrices(mask, (ROWS, bn)).at(place).load()));
            if causal {
                let query = (arange(ROWS).unsqueeze(1) + program_id(3) * ROWS) % queries;
                scores.keep(arange(bn) + j * bn <= query + keys - queries)
            } else {
                scores
            }
        };
        let part =
            online_softmax(q.load(), (k, v), own_blocks(k.size(0), splits), scores.scale, adjust);
        mean.store(part.mean);
        maximum.store(part.maximum);
        total.store(part.total);
    });
    parts.combine(|| scores().scale, out.flatten(..3));
}

/// The queries that share a key head are the rows of one tile, padded to the rows that an MMA needs.
pub(super) const ROWS: usize = 16;

/// The range of the blocks of keys that this program's split takes.
fn own_blocks(blocks: Sym, splits: Sym) -> (Sym, Sym) {
    let blocks_per_split = blocks.div_ceil(splits);
    let first = program_id(0) * blocks_per_split;
    (first, (first + blocks_per_split).min(blocks))
}

/// What each split leaves for the second step, in scratch tensors of `[splits, batch, heads, rows, ..]`.
#[derive(Clone, Copy)]
struct Parts<T: Float> {
    means: ViewMut<T::Acc>,
    maxima: ViewMut<T::Acc>,
    totals: ViewMut<T::Acc>,
}

impl<T: Float> Parts<T> {
    fn new([splits, batch, heads, rows]: [Sym; 4], width: Sym) -> Self {
        let means = scratch((splits, batch, heads, rows, width));
        let [maxima, totals] = [(); 2].map(|()| scratch((splits, batch, heads, rows, 1)));
        Parts { means, maxima, totals }
    }

    fn mean_tiles(self, width: Sym) -> ViewMut<T::Acc> {
        matrices(self.means, (ROWS, head_width(width)))
    }

    /// The tiles of the maxima and of the totals.
    fn columns(self) -> [ViewMut<T::Acc>; 2] {
        [self.maxima, self.totals].map(|parts| matrices(parts, (ROWS, 1)))
    }

    /// The second step. `out` is a matrix with a row for each query.
    fn combine(self, scale: impl Fn() -> Scale<T::Acc>, out: ViewMut<T>) {
        let by_row = |parts: ViewMut<T::Acc>| parts.flatten(1..4).tile((.., 1, ..)).squeeze(0);
        apply(
            (by_row(self.means), by_row(self.maxima), by_row(self.totals), out.tile((1, ..))),
            |means, maxima, totals, out| {
                let maxima = maxima.load();
                // Each total is relative to its split's shift, `maximum * factor`, so these
                // multiplications must round exactly as they did there.
                let factor = scale().factor(maxima.amax(0));
                let weights = totals.load() * (maxima * factor - maxima.amax(0) * factor).exp2();
                let total = weights.sum(0);
                let mean = (means.load() * weights).sum(0) / total;
                out.store(select(total.eq(0.0), 0.0, mean).squeeze(0));
            },
        );
    }
}
