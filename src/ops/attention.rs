//! Attention for many queries in each sequence, as in prefill and training.

use super::decode::{ROWS, short_attention};
use super::online_softmax::{Scale, is_small, online_softmax};
use crate::arrange::{attention_blocks, broadcast, matrices};
use crate::prelude::*;
use crate::{DType, Error, ErrorKind, Result};

/// From this many keys on, it pays to split them among programs if there are few queries.
const MANY_KEYS: usize = 1024;

/// The settings of attention.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Attention {
    pub(super) causal: bool,
    scale: Option<f64>,
}

impl Attention {
    /// Whether a query sees no key after its position. The last query is aligned with the last key,
    /// as it is when earlier keys come from a cache.
    pub fn causal(self, causal: bool) -> Attention {
        Attention { causal, ..self }
    }

    /// A positive scale for the scores, in place of `1 / sqrt(dim)`.
    pub fn scale(self, scale: f64) -> Attention {
        Attention { scale: Some(scale), ..self }
    }

    pub(super) fn scale_for<T: Element>(self, q: &Tensor<T>) -> Result<f64> {
        let dim = q.shape().last().map_or(1, |&dim| dim.max(1));
        match self.scale.unwrap_or(1.0 / (dim as f64).sqrt()) {
            scale if (1e-30..=1e30).contains(&scale) => Ok(scale),
            scale => Err(Error::new(
                ErrorKind::Argument,
                format!("the scale of attention is {scale}, and must be from 1e-30 to 1e30"),
            )),
        }
    }
}

/// `softmax(scale q k^T + mask) v`, over `[batch, heads, seq, dim]`.
///
/// `k` and `v` may have fewer heads than `q`, for grouped-query attention: neighbouring heads of
/// `q` then share one. `mask` broadcasts to `[batch, heads, queries, keys]`. It is added in
/// `T::Acc`, and may hold any finite number or `-inf`. A query that sees no key gives zeros.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let shape = [1, 1, 2, 1];
/// let q = Tensor::zeros(&device, shape)?;
/// let v = Tensor::from_slice(&device, shape, &[2.0f32, 6.0])?;
/// let mut out = Tensor::empty(&device, shape)?;
/// ops::attention(&q, &q, &v, None, ops::Attention::default().causal(true), &mut out)?;
/// // All scores are equal, so each query gets the mean of the values that it sees.
/// let out = out.to_vec()?;
/// assert!((out[0] - 2.0).abs() < 1e-5 && (out[1] - 4.0).abs() < 1e-5);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn attention<T: Float>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    mask: Option<&Tensor<T>>,
    settings: Attention,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn attention<T: Float>(
        #[shape(batch, heads * group, queries, dim)] q: &Tensor<T>,
        #[shape(batch, heads, keys, dim)] k: &Tensor<T>,
        #[shape(batch, heads, keys, width)] v: &Tensor<T>,
        mask: Option<&Tensor<T>>,
        scale: f64,
        #[constexpr] small_scale: bool,
        #[constexpr] causal: bool,
        #[shape(batch, heads * group, queries, width)] out: &mut Tensor<T>,
    ) {
        let mask = mask.map(|mask| broadcast(mask, (batch, heads * group, queries, keys)));
        apply(attention_blocks(q, k, v, out), |q, k, v, out| {
            let bm = q.size(0);
            let bn = k.at(0).size(0);
            let first_query = program_id(2) * bm;
            let earlier_keys = keys - queries;
            let end = if causal {
                (first_query + bm + earlier_keys).div_ceil(bn).min(k.size(0))
            } else {
                k.size(0)
            };
            let scores = Scores::<T>::new(scale, small_scale, mask.is_some());
            let adjust = |products: Tile<T::Acc>, j: Sym| {
                let place = (program_id(0), program_id(1), program_id(2), j);
                let scores =
                    scores.of(products, mask.map(|mask| matrices(mask, (bm, bn)).at(place).load()));
                if causal {
                    causal_mask(scores, first_query + earlier_keys - j * bn)
                } else {
                    scores
                }
            };
            out.store(online_softmax(q.load(), (k, v), (0, end), scores.scale, adjust).mean);
        });
    }

    let scale = settings.scale_for(q)?;
    if let (&[_, heads, queries, _], &[_, key_heads, keys, _]) = (q.shape(), k.shape())
        && heads.saturating_mul(queries) <= key_heads.saturating_mul(ROWS)
        && keys >= MANY_KEYS
        && !q.device().is_cpu()
        && !q.device().holds_one_config()
    {
        return short_attention(q, k, v, mask, scale, settings.causal, out);
    }
    attention(q, k, v, mask, scale, is_small(scale), settings.causal, out)
}

/// How the products of queries and keys become the scores of the softmax.
#[derive(Clone, Copy)]
pub(super) struct Scores<T: Float> {
    /// What the softmax still has to multiply them by.
    pub scale: Scale<T::Acc>,
    /// What a product and the mask are each multiplied by, if there is a mask.
    factors: Option<[Tile<f64>; 2]>,
}

impl<T: Float> Scores<T> {
    /// With a mask, a score is `(scale * product + mask) * power`, for a power of two that leaves each term at
    /// most half as large as its type allows. The sum is then finite.
    pub fn new(scale: Tile<f64>, is_small: bool, has_mask: bool) -> Self {
        if !has_mask {
            return Scores { scale: Scale::new(scale.to(), is_small), factors: None };
        }
        let exponent_bits = f64::INFINITY.to_bits();
        let power =
            (scale.recip().min(1.0).bitcast::<u64>() & exponent_bits).bitcast::<f64>() * 0.5;
        Scores {
            scale: Scale::new(power.recip().to(), false),
            factors: Some([scale * power, power]),
        }
    }

    pub fn of(self, products: Tile<T::Acc>, mask: Option<Tile<T>>) -> Tile<T::Acc> {
        let Some((mask, [scale, power])) = mask.zip(self.factors) else { return products };
        // Only `f16` is too narrow for every such power.
        let mask = if T::DTYPE == DType::F16 {
            mask.to::<T::Acc>() * power.to::<T::Acc>()
        } else {
            (mask * power.to::<T>()).to()
        };
        products.fma(scale.to::<T::Acc>(), mask)
    }
}

/// Keeps the scores on and below a diagonal, which crosses the first row at column `diagonal`.
pub(super) fn causal_mask<T: Float>(scores: Tile<T>, diagonal: Sym) -> Tile<T> {
    scores.keep(arange(scores.size(1)).le(arange(scores.size(0)).unsqueeze(1) + diagonal))
}

/// The sequences of a jagged batch: entry `b` runs from `offsets[b]` to `offsets[b + 1]`.
#[derive(Clone, Copy, Debug)]
pub struct Sequences<'a, I: Element> {
    /// Offsets into the rows of `q` and `out`.
    pub queries: &'a Tensor<I>,
    /// Offsets into the rows of `k` and `v`.
    pub keys: &'a Tensor<I>,
    /// An upper bound on the queries of one sequence. The rows of any further queries are not
    /// written.
    pub most_queries: usize,
}

/// As [`attention`], for sequences of different lengths that are packed into `[rows, heads, dim]`.
pub fn jagged_attention<T: Float, I: Integer>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    sequences: &Sequences<'_, I>,
    settings: Attention,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn jagged_attention<T: Float, I: Integer>(
        #[shape(rows, heads * group, dim)] q: &Tensor<T>,
        #[shape(key_rows, heads, dim)] k: &Tensor<T>,
        #[shape(key_rows, heads, width)] v: &Tensor<T>,
        #[shape(batch + 1)] queries: &Tensor<I>,
        #[shape(batch + 1)] keys: &Tensor<I>,
        most: usize,
        scale: f64,
        #[constexpr] small_scale: bool,
        #[constexpr] causal: bool,
        #[shape(rows, heads * group, width)] out: &mut Tensor<T>,
    ) {
        let all_q = q.jagged(0, queries);
        let all_k = k.jagged(0, keys);
        let [q, k, v] =
            [all_q.limit(1, most), all_k, v.jagged(0, keys)].map(|x| x.permute((0, 2, 1, 3)));
        let out = out.jagged(0, queries).limit(1, most).permute((0, 2, 1, 3));
        apply(attention_blocks(q, k, v, out), |q, k, v, out| {
            let [query_count, key_count] =
                [all_q, all_k].map(|all| all.index(0, program_id(0)).size(0));
            let bm = q.size(0);
            let bn = k.at(0).size(0);
            let first_query = program_id(2) * bm;
            let earlier_keys = key_count - query_count;
            // A block past the sequence's last query has no keys.
            let end = k.size(0).min((query_count - first_query).min(1).max(0) * key_rows);
            let end =
                if causal { (first_query + bm + earlier_keys).div_ceil(bn).min(end) } else { end };
            let adjust = |scores, j: Sym| {
                if causal {
                    causal_mask(scores, first_query + earlier_keys - j * bn)
                } else {
                    scores
                }
            };
            let scale = Scale::new(scale.to(), small_scale);
            out.store(online_softmax(q.load(), (k, v), (0, end), scale, adjust).mean);
        });
    }

    let Sequences { queries, keys, most_queries } = *sequences;
    let scale = settings.scale_for(q)?;
    jagged_attention(
        q,
        k,
        v,
        queries,
        keys,
        most_queries,
        scale,
        is_small(scale),
        settings.causal,
        out,
    )
}
