//! Attention for one or a few new tokens of each sequence, whose keys are split among programs.

use super::attention::{Attention, Scores};
use super::key_splits::{attend_in_splits, own_blocks};
use super::online_softmax::{Scale, online_softmax};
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
        let q = matrices(q.unflatten(1, (heads, group)), (ROWS, head_width(dim)));
        let scale = || Scale::new(scale.to::<T::Acc>(), false);
        let attend = || {
            let [entry, head, block] = [1, 2, 3].map(program_id);
            let [k, v] = [keys, values].map(|cache| {
                let head = cache.allow_out_of_range().index(2, head);
                let pages = head.lookup(0, table.index(0, entry));
                let sequence = pages.flatten(..2).limit(0, lengths.at(entry).load());
                sequence.tile((bn, head_width(cache.size(3)))).squeeze(1)
            });
            let q = q.at((entry, head, block, 0)).load();
            online_softmax(q, (k, v), own_blocks(k.size(0), splits), scale(), |scores, _| scores)
        };
        attend_in_splits(splits, ROWS.sym(), scale, attend, out.unflatten(1, (heads, group)));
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
    let by_key_head = |x: View<T>| x.unflatten(1, (heads, group)).flatten(2..4);
    let q = matrices(by_key_head(q), (ROWS, head_width(dim)));
    let mask = mask.map(|mask| by_key_head(broadcast(mask, (batch, heads * group, queries, keys))));
    let scores = || Scores::<T>::new(scale, false, mask.is_some());
    let attend = || {
        let [entry, head, block] = [1, 2, 3].map(program_id);
        let [k, v] = [k, v]
            .map(|x| x.index(0, entry).index(0, head).tile((bn, head_width(x.size(3)))).squeeze(1));
        let scores = scores();
        let adjust = |products: Tile<T::Acc>, j: Sym| {
            let place = (entry, head, block, j);
            let scores =
                scores.of(products, mask.map(|mask| matrices(mask, (ROWS, bn)).at(place).load()));
            if causal {
                let query = (arange(ROWS).unsqueeze(1) + block * ROWS) % queries;
                scores.keep((arange(bn) + j * bn).le(query + keys - queries))
            } else {
                scores
            }
        };
        let q = q.at((entry, head, block, 0)).load();
        online_softmax(q, (k, v), own_blocks(k.size(0), splits), scores.scale, adjust)
    };
    let out = out.unflatten(1, (heads, group)).flatten(2..4);
    attend_in_splits(splits, ROWS.sym(), || scores().scale, attend, out);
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
        let scale = || Scale::new(scale.to::<T::Acc>(), false);
        let attend = || {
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
            online_softmax(q, (values, values), blocks, scale(), with_rope)
        };
        attend_in_splits(splits, bm, scale, attend, out.unsqueeze(1));
    }

    mla_decode(q, cache, table, lengths, settings.scale_for(q)?, out)
}

/// The queries that share a key head are the rows of one tile, padded to the rows that an MMA needs.
pub(super) const ROWS: usize = 16;
