//! Causal attention over a paged cache, for any mix of prefills and decodes.

use super::attention::Attention;
use super::decode::{PagedCache, ROWS};
use super::key_splits::Parts;
use super::online_softmax::{Attended, Scale, is_small, online_softmax};
use crate::arrange::{head_width, matrices};
use crate::prelude::*;
use crate::traits::Size;
use crate::{Error, ErrorKind, Result};

/// The settings of [`paged_attention`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct PagedAttention {
    attention: Attention,
    window: Option<usize>,
    soft_cap: Option<f64>,
    cache_scales: Option<[f64; 2]>,
}

impl PagedAttention {
    /// A positive scale for the scores, in place of `1 / sqrt(dim)`.
    pub fn scale(self, scale: f64) -> PagedAttention {
        PagedAttention { attention: self.attention.scale(scale), ..self }
    }

    /// The most keys that a query sees, its own included.
    pub fn window(self, keys: usize) -> PagedAttention {
        PagedAttention { window: Some(keys), ..self }
    }

    /// Makes each scaled score `cap * tanh(score / cap)`, as Gemma 2 does.
    pub fn soft_cap(self, cap: f64) -> PagedAttention {
        PagedAttention { soft_cap: Some(cap), ..self }
    }

    /// What the cache's keys and its values are multiplied by, as those in fp8 need.
    pub fn cache_scales(self, keys: f64, values: f64) -> PagedAttention {
        PagedAttention { cache_scales: Some([keys, values]), ..self }
    }
}

/// Causal attention for the last few tokens of each sequence, whose keys and values the cache already has.
///
/// `q` and `out` are `[rows, heads, dim]`. Sequence `b` has the rows from `offsets[b]` to `offsets[b + 1]`: a whole prompt, a
/// chunk of one, a single token or none. Rows in no sequence get arbitrary values. The cache may have another type,
/// such as `F8E4M3`. `sinks` has a scaled score for each head, which takes its share of the softmax and has no value.
pub fn paged_attention<T: Float, C: Float, I: Integer>(
    q: &Tensor<T>,
    offsets: &Tensor<I>,
    cache: &PagedCache<'_, C, I>,
    sinks: Option<&Tensor<f32>>,
    settings: PagedAttention,
    out: &mut Tensor<T>,
) -> Result<()> {
    let PagedCache { keys, values, table, lengths } = *cache;
    let [key_scale, value_scale] = settings.cache_scales.unwrap_or([1.0; 2]);
    let scale = settings.attention.scale_for(q)? * key_scale;
    let cap = settings.soft_cap.unwrap_or(1.0);
    if ![scale, value_scale, cap, scale / cap].iter().all(|factor| (1e-30..=1e30).contains(factor))
        || settings.window == Some(0)
    {
        let message = format!(
            "paged_attention: the window must have a key, and the scales and the cap must be from 1e-30 to 1e30: {settings:?}"
        );
        return Err(Error::new(ErrorKind::Argument, message));
    }
    // Decodes alone are too few programs to fill a GPU, and differ in length.
    let splits_keys = !q.device().is_cpu()
        && !q.device().holds_one_config()
        && q.shape().first().is_some_and(|&rows| rows <= lengths.len());
    let form = Form {
        has_window: settings.window.is_some(),
        has_cap: settings.soft_cap.is_some(),
        is_small: is_small(settings.soft_cap.unwrap_or(scale)),
        splits_keys,
    };
    let window = settings.window.unwrap_or(0).min(1 << 30);
    let [inner_scale, scale] = settings.soft_cap.map_or([1.0, scale], |cap| [scale / cap, cap]);
    kernels::paged_attention(
        q,
        offsets,
        keys,
        values,
        table,
        lengths,
        sinks,
        window,
        inner_scale,
        scale,
        value_scale,
        form,
        out,
    )
}

/// What the code of the kernel depends on.
#[derive(Clone, Copy)]
struct Form {
    has_window: bool,
    has_cap: bool,
    is_small: bool,
    splits_keys: bool,
}

impl crate::Constexpr for Form {
    fn key(self) -> u64 {
        let flags = [self.has_window, self.has_cap, self.is_small, self.splits_keys];
        flags.into_iter().fold(0, |key, flag| 2 * key + u64::from(flag))
    }
}

mod kernels {
    use super::*;

    /// The heads that share a key head are neighbouring rows of a tile, so that a decode reads its keys once.
    #[kernel]
    pub(super) fn paged_attention<T: Float, C: Float, I: Integer>(
        #[shape(rows, const query_heads, const dim)] q: &Tensor<T>,
        #[shape(batch + 1)] offsets: &Tensor<I>,
        #[shape(pages, const page, const heads, dim)] keys: &Tensor<C>,
        #[shape(pages, page, heads, const width)] values: &Tensor<C>,
        #[shape(batch, _)] table: &Tensor<I>,
        #[shape(batch)] lengths: &Tensor<I>,
        #[shape(query_heads)] sinks: Option<&Tensor<f32>>,
        window: usize,
        inner_scale: f64,
        scale: f64,
        value_scale: f64,
        #[constexpr] form: Form,
        #[shape(rows, query_heads, width)] out: &mut Tensor<T>,
    ) {
        require!(heads > 0 && query_heads % heads.max(1) == 0);
        let group = query_heads / heads.max(1);
        let bm = block_size_in("bm", ROWS..=if form.splits_keys { 64 } else { 256 });
        let bn = block_size_in("bn", 16..=256);
        let scale = || Scale::new(scale.to::<T::Acc>(), form.is_small);
        let q = by_key_head(q, offsets, heads, (bm, head_width(dim)));
        // For one program's queries, and one of so many shares of their keys.
        let attend = |q: View<T>, [entry, head, block]: [Sym; 3], [split, splits]: [Sym; 2]| {
            let [k, v] = [keys, values].map(|cache| {
                let pages =
                    cache.allow_out_of_range().index(2, head).lookup(0, table.index(0, entry));
                let sequence = pages.flatten(..2).limit(0, lengths.at(entry).load());
                sequence.tile((bn, head_width(cache.size(3)))).squeeze(1)
            });
            let queries = (offsets.at(entry + 1).load() - offsets.at(entry).load()).sym();
            let earlier = lengths.at(entry).load().sym() - queries;
            let position = |row: Sym| earlier + (block * bm + row) / group.max(1);
            let end = (position(bm - 1) + 1).div_ceil(bn).min(k.size(0));
            let first = match form.has_window {
                true => (position(0.sym()) + 1 - window).max(0) / bn,
                false => 0.sym(),
            };
            let share = (end - first).max(0).div_ceil(splits);
            let first = first + split * share;
            let adjust = |scores: Tile<T::Acc>, j: Sym| {
                let scores = if form.has_cap {
                    (scores * inner_scale.to::<T::Acc>()).tanh()
                } else {
                    scores
                };
                let row = arange(bm).unsqueeze(1) + block * bm;
                // The rows of the query at each key's position start here.
                let own_row = (arange(bn) + j * bn - earlier) * group;
                let scores = scores.keep(own_row.le(row));
                if form.has_window { scores.keep(row.lt(own_row + window * group)) } else { scores }
            };
            online_softmax(q.load(), (k, v), (first, (first + share).min(end)), scale(), adjust)
        };
        let finish = |whole: Attended<T::Acc>, head: Tile<i64>| {
            let mean = match sinks {
                Some(sinks) => whole.beside_sink(sinks.at(head).load().to(), scale()),
                None => whole.mean,
            };
            mean * value_scale.to::<T::Acc>()
        };

        if !form.splits_keys {
            let out = by_key_head(out, offsets, heads, (bm, head_width(width)));
            return apply((q, out), |q, out| {
                let whole = attend(q, [0, 1, 2].map(program_id), [0.sym(), 1.sym()]);
                let row = arange(bm).unsqueeze(1) + program_id(2) * bm;
                out.store(finish(whole, row % group + program_id(1) * group));
            });
        }
        let splits = block_size_in("splits", 1..=32);
        let parts = Parts::<T>::new([splits, rows, heads, group], width);
        let tiles = |parts: ViewMut<T::Acc>, width: Sym| {
            let by_split = parts.permute((1, 0, 2, 3, 4)).flatten(1..4);
            by_key_head(by_split, offsets, splits * heads, (bm, width))
        };
        let means = tiles(parts.means, head_width(width));
        let [maxima, totals] = [parts.maxima, parts.totals].map(|parts| tiles(parts, 1.sym()));
        apply((means, maxima, totals), |mean, maximum, total| {
            let place = [program_id(0), program_id(1) % heads.max(1), program_id(2)];
            let q = q.at((place[0], place[1], place[2], 0));
            let part = attend(q, place, [program_id(1) / heads.max(1), splits]);
            mean.store(part.mean);
            maximum.store(part.maximum);
            total.store(part.total);
        });
        let head = || (program_id(0) % query_heads.max(1)).to();
        parts.combine(scale, |whole| finish(whole, head()), out.flatten(..2));
    }
}

/// `[rows, heads * group, dim]` as a grid of `[batch, heads, tiles, 1]`, whose tiles run over queries and their groups.
#[track_caller]
fn by_key_head<T: Element, I: Integer, A>(
    x: View<T, A>,
    offsets: View<I>,
    heads: Sym,
    tile: (Sym, Sym),
) -> View<T, A> {
    let grouped = x.unflatten(1, (heads, x.size(1) / heads.max(1))).jagged(0, offsets);
    matrices(grouped.permute((0, 2, 1, 3, 4)).flatten(2..4), tile)
}
