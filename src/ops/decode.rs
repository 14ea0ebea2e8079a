//! Attention for one or a few new tokens of each sequence, whose keys are split among programs.

use super::attention::{Attention, Scores};
use super::key_splits::{Parts, own_blocks};
use super::online_softmax::{Scale, Sums, online_softmax, online_softmax_with};
use crate::Result;
use crate::arrange::{broadcast, head_width, matrices};
use crate::prelude::*;
use crate::traits::Size;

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
        let mean_tiles = parts.mean_tiles(ROWS, width);
        let q = broadcast(
            matrices(q.unflatten(1, (heads, group)), (ROWS, head_width(dim))),
            mean_tiles.shape(),
        );
        let scale = || Scale::new(scale.to::<T::Acc>(), false);
        let [maxima, totals] = parts.columns(ROWS);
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
        parts.combine(scale, |whole| whole.mean, out.flatten(..2));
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
    let mean_tiles = parts.mean_tiles(ROWS, width);
    let by_key_head = |x: View<T>| x.unflatten(1, (heads, group)).flatten(2..4);
    let q = broadcast(matrices(by_key_head(q), (ROWS, head_width(dim))), mean_tiles.shape());
    let mask = mask.map(|mask| by_key_head(broadcast(mask, (batch, heads * group, queries, keys))));
    let scores = || Scores::<T>::new(scale, false, mask.is_some());
    let [maxima, totals] = parts.columns(ROWS);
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
    parts.combine(|| scores().scale, |whole| whole.mean, out.flatten(..3));
}

/// Multi-head latent attention, as in DeepSeek-V3, for one query of each sequence, whose projections have been absorbed.
///
/// Each entry of `cache`, `[pages, page size, latent + rope]`, is the key of every head, and its first `latent` elements
/// are the value. `q` is `[batch, heads, latent + rope]`, and `out` is `[batch, heads, latent]`. `table` and `lengths`
/// are as in [`PagedCache`]. Set the scale to the model's, since its heads are narrower than these.
pub fn mla_decode<T: Float, I: Integer>(
    q: &Tensor<T>,
    cache: &Tensor<T>,
    table: &Tensor<I>,
    lengths: &Tensor<I>,
    settings: Attention,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn mla_decode<T: Float, I: Integer>(
        #[shape(batch, heads, const dim)] q: &Tensor<T>,
        #[shape(_, const page, dim)] cache: &Tensor<T>,
        #[shape(batch, _)] table: &Tensor<I>,
        #[shape(batch)] lengths: &Tensor<I>,
        scale: f64,
        #[shape(batch, heads, const latent)] out: &mut Tensor<T>,
    ) {
        require!(latent > 0 && latent < dim);
        let bm = block_size_in("bm", ROWS..=64);
        let bn = block_size_in("bn", 16..=64);
        let splits = block_size_in("splits", 1..=32);
        let parts = Parts::<T>::new([splits, batch, 1.sym(), heads], latent);
        let mean_tiles = parts.mean_tiles(bm, latent);
        let [maxima, totals] = parts.columns(bm);
        let scale = || Scale::new(scale.to::<T::Acc>(), false);
        let padding = ((0, splits - 1), (0, 0), (0, 0), (0, 0), (0, 0));
        let whole = matrices(out.unsqueeze(1).unsqueeze(0).pad(padding), (bm, head_width(latent)));
        apply((mean_tiles, maxima, totals, whole), |mean, maximum, total, whole| {
            let entry = program_id(1);
            let pages = cache.allow_out_of_range().lookup(0, table.index(0, entry));
            let sequence = pages.flatten(..2).limit(0, lengths.at(entry).load());
            let halves = |x: View<T>, rows: Sym| {
                [x.slice(1, ..latent), x.slice(1, latent..)]
                    .map(|half| half.tile((rows, head_width(half.size(1)))))
            };
            let [values, rope_keys] = halves(sequence, bn).map(|tiles| tiles.squeeze(1));
            let [q, rope_q] =
                halves(q.index(0, entry), bm).map(|tiles| tiles.at((program_id(3), 0)).load());
            let with_rope = |scores, j: Sym| {
                scores + dot(rope_q.or(0.0), rope_keys.at(j).load().or(0.0).transpose())
            };
            let blocks = own_blocks(values.size(0), splits);
            let part = online_softmax_with(
                Sums::AtTheEnd,
                q,
                (values, values),
                blocks,
                scale(),
                with_rope,
            );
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
        let out = out.slice(0, ..unfinished).flatten(..2);
        parts.of_first(unfinished).combine(scale, |whole| whole.mean, out);
    }

    mla_decode(q, cache, table, lengths, settings.scale_for(q)?, out)
}

/// The queries that share a key head are the rows of one tile, padded to the rows that an MMA needs.
pub(super) const ROWS: usize = 16;
