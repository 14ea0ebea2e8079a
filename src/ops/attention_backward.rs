//! Attention for training: a forward pass that keeps each query's log-sum-exp, and the gradients.
//!
//! The backward pass computes the weights again, once for the keys and values and once for the queries. No two programs
//! then add to one element, so it needs no atomics, and gives the same bits on every run.

use std::f64::consts::{LN_2, LOG2_E};

use super::attention::{Attention, Sequences, causal_mask};
use super::online_softmax::attend;
use crate::Result;
use crate::arrange::{head_width, matrices};
use crate::prelude::*;
use crate::traits::Size;

/// What the forward pass of attention took and gave.
#[derive(Clone, Copy, Debug)]
pub struct AttentionPass<'a, T: Float> {
    /// The queries.
    pub q: &'a Tensor<T>,
    /// The keys, which may have fewer heads.
    pub k: &'a Tensor<T>,
    /// The values.
    pub v: &'a Tensor<T>,
    /// The settings.
    pub settings: Attention,
    /// The result.
    pub out: &'a Tensor<T>,
    /// The log-sum-exp of each query.
    pub lse: &'a Tensor<T::Acc>,
}

/// [`attention`](super::attention()) with no mask. `lse`, `[batch, heads, queries]`, gets the natural logarithm of each
/// query's sum of `exp(score)`.
pub fn attention_with_lse<T: Float>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    settings: Attention,
    out: &mut Tensor<T>,
    lse: &mut Tensor<T::Acc>,
) -> Result<()> {
    attention_forward::<T, i32>(
        q,
        k,
        v,
        None,
        None,
        0,
        settings.scale_for(q)?,
        settings.causal,
        out,
        lse,
    )
}

/// [`jagged_attention`](super::jagged_attention()), with an `lse` of `[rows, heads]` likewise.
pub fn jagged_attention_with_lse<T: Float, I: Integer>(
    q: &Tensor<T>,
    k: &Tensor<T>,
    v: &Tensor<T>,
    sequences: &Sequences<'_, I>,
    settings: Attention,
    out: &mut Tensor<T>,
    lse: &mut Tensor<T::Acc>,
) -> Result<()> {
    let Sequences { queries, keys, most_queries } = *sequences;
    let scale = settings.scale_for(q)?;
    let [q, k, v] = [&as_batch(q)?, &as_batch(k)?, &as_batch(v)?];
    let (out, lse) = (&mut as_batch(out)?, &mut as_batch(lse)?);
    attention_forward(
        q,
        k,
        v,
        Some(queries),
        Some(keys),
        most_queries,
        scale,
        settings.causal,
        out,
        lse,
    )
}

/// The gradients of `q`, `k` and `v`, from that of the result of [`attention_with_lse`].
pub fn attention_backward<T: Float>(
    pass: &AttentionPass<'_, T>,
    d_out: &Tensor<T>,
    gradients: [&mut Tensor<T>; 3],
) -> Result<()> {
    backward::<T, i32>(pass, None, d_out, gradients)
}

/// Likewise for [`jagged_attention_with_lse`]. The rows that it leaves out are not written here either.
pub fn jagged_attention_backward<T: Float, I: Integer>(
    pass: &AttentionPass<'_, T>,
    sequences: &Sequences<'_, I>,
    d_out: &Tensor<T>,
    [dq, dk, dv]: [&mut Tensor<T>; 3],
) -> Result<()> {
    let [q, k, v] = [&as_batch(pass.q)?, &as_batch(pass.k)?, &as_batch(pass.v)?];
    let pass =
        AttentionPass { q, k, v, out: &as_batch(pass.out)?, lse: &as_batch(pass.lse)?, ..*pass };
    let gradients = [&mut as_batch(dq)?, &mut as_batch(dk)?, &mut as_batch(dv)?];
    backward(&pass, Some(sequences), &as_batch(d_out)?, gradients)
}

/// `[rows, heads, ...]` as `[1, heads, rows, ...]`.
fn as_batch<T: Element>(x: &Tensor<T>) -> Result<Tensor<T>> {
    x.expand([&[1], x.shape()].concat())?.transpose(1, 2)
}

fn backward<T: Float, I: Integer>(
    pass: &AttentionPass<'_, T>,
    sequences: Option<&Sequences<'_, I>>,
    d_out: &Tensor<T>,
    [dq, dk, dv]: [&mut Tensor<T>; 3],
) -> Result<()> {
    let AttentionPass { q, k, v, settings, out, lse } = *pass;
    let (scale, causal) = (settings.scale_for(q)?, settings.causal);
    let (queries, keys) = sequences.map(|all| (all.queries, all.keys)).unzip();
    let most = sequences.map_or(0, |all| all.most_queries);
    let delta = &mut Tensor::empty(lse.device(), lse.shape())?;
    attention_dq(q, k, v, out, d_out, lse, queries, keys, most, scale, causal, delta, dq)?;
    attention_dk_dv(q, k, v, d_out, lse, delta, queries, keys, most, scale, causal, dk, dv)
}

/// `[batch, heads, seq, dim]` in tiles of so many rows. With offsets, the batch is their sequences, each of at `most` so
/// many rows.
#[track_caller]
fn tiles<T: Element, I: Integer, A>(
    x: View<T, A>,
    offsets: Option<View<I>>,
    most: Option<Sym>,
    rows: Sym,
) -> View<T, A> {
    let width = if x.rank() == 3 { 1.sym() } else { head_width(x.size(3)) };
    let x = if x.rank() == 3 { x.unsqueeze(3) } else { x };
    let x = offsets.map_or(x, |offsets| {
        let sequences = x.index(0, 0).jagged(1, offsets).permute((1, 0, 2, 3));
        most.map_or(sequences, |most| sequences.limit(2, most))
    });
    matrices(x, (rows, width))
}

/// The tiles of one head of this program's sequence, as a level to loop over.
#[track_caller]
fn of_head<T: Element, A>(tiles: View<T, A>, head: Sym) -> View<T, A> {
    tiles.index(0, program_id(0)).index(0, head).squeeze(1)
}

/// The rows of this program's sequence, of which a tensor has so many in all.
#[track_caller]
fn length<I: Integer>(offsets: Option<View<I>>, all: Sym) -> Sym {
    let at = |offsets: View<I>, entry: Sym| offsets.at(entry).load().sym().min(all).max(0);
    offsets
        .map_or(all, |offsets| (at(offsets, program_id(0) + 1) - at(offsets, program_id(0))).max(0))
}

#[kernel]
fn attention_forward<T: Float, I: Integer>(
    #[shape(batch, heads * group, n, dim)] q: &Tensor<T>,
    #[shape(batch, heads, m, dim)] k: &Tensor<T>,
    #[shape(batch, heads, m, width)] v: &Tensor<T>,
    #[shape(entries + 1)] queries: Option<&Tensor<I>>,
    #[shape(entries + 1)] keys: Option<&Tensor<I>>,
    most: usize,
    scale: f64,
    #[constexpr] causal: bool,
    #[shape(batch, heads * group, n, width)] out: &mut Tensor<T>,
    #[shape(batch, heads * group, n)] lse: &mut Tensor<T::Acc>,
) {
    let [bm, bn] = ["bm", "bn"].map(|name| block_size_in(name, 16..=256));
    let [k, v] = [k, v].map(|x| tiles(x, keys, None, bn));
    let q = tiles(q, queries, Some(most), bm);
    let outputs = (tiles(out, queries, Some(most), bm), tiles(lse, queries, Some(most), bm));
    apply((q, outputs.0, outputs.1), |q, out, lse| {
        let [k, v] = [k, v].map(|x| of_head(x, program_id(1) / group.max(1)));
        let diagonal = program_id(2) * bm + length(keys, m) - length(queries, n);
        let end = if causal { (diagonal + bm).div_ceil(bn).min(k.size(0)) } else { k.size(0) };
        let mask =
            |scores, j: Sym| if causal { causal_mask(scores, diagonal - j * bn) } else { scores };
        let (mean, log_2) = attend(q.load(), (k, v), (0, end), scale.to(), mask);
        out.store(mean);
        lse.store(log_2 * LN_2);
    });
}

/// The weights of a tile of scores, which are 0 where `is_visible` fails.
fn weights<A: Float>(
    products: Tile<A>,
    scale: Tile<f64>,
    lse: Tile<A>,
    is_visible: Option<Tile<bool>>,
) -> Tile<A> {
    let weights = products.fma((scale * LOG2_E).to::<A>(), lse * -LOG2_E).exp2();
    is_visible.map_or(weights, |is_visible| weights.keep(is_visible)).or(0.0)
}

/// Also leaves `delta`, each query's inner product of `out` and `d_out`, which the gradient of its softmax subtracts.
#[kernel]
fn attention_dq<T: Float, I: Integer>(
    #[shape(batch, heads * group, n, dim)] q: &Tensor<T>,
    #[shape(batch, heads, m, dim)] k: &Tensor<T>,
    #[shape(batch, heads, m, width)] v: &Tensor<T>,
    #[shape(batch, heads * group, n, width)] out: &Tensor<T>,
    #[shape(batch, heads * group, n, width)] d_out: &Tensor<T>,
    #[shape(batch, heads * group, n)] lse: &Tensor<T::Acc>,
    #[shape(entries + 1)] queries: Option<&Tensor<I>>,
    #[shape(entries + 1)] keys: Option<&Tensor<I>>,
    most: usize,
    scale: f64,
    #[constexpr] causal: bool,
    #[shape(batch, heads * group, n)] delta: &mut Tensor<T::Acc>,
    #[shape(batch, heads * group, n, dim)] dq: &mut Tensor<T>,
) {
    let [bm, bn] = ["bm", "bn"].map(|name| block_size_in(name, 16..=256));
    let [k, v] = [k, v].map(|x| tiles(x, keys, None, bn));
    let inputs = [q, out, d_out].map(|x| tiles(x, queries, Some(most), bm));
    let lse = tiles(lse, queries, Some(most), bm);
    let outputs = (tiles(delta, queries, Some(most), bm), tiles(dq, queries, Some(most), bm));
    apply((inputs, lse, outputs.0, outputs.1), |inputs, lse, delta, dq| {
        let [q, out, d_out] = inputs.map(|x| x.load().or(0.0));
        let [k, v] = [k, v].map(|x| of_head(x, program_id(1) / group.max(1)));
        let (lse, own_delta) =
            (lse.load().or(0.0), (out.to::<T::Acc>() * d_out.to::<T::Acc>()).sum(1));
        delta.store(own_delta);
        let diagonal = program_id(2) * bm + length(keys, m) - length(queries, n);
        let end = if causal { (diagonal + bm).div_ceil(bn).min(k.size(0)) } else { k.size(0) };
        let mut sum = zeros::<T::Acc>(dq.shape());
        for j in 0..end {
            let k = k.at(j).load();
            let is_visible =
                causal.then(|| (arange(bn) + j * bn).le(arange(bm).unsqueeze(1) + diagonal));
            let weights = weights(dot(q, k.transpose()), scale, lse, is_visible);
            let d_scores = weights * (dot(d_out, v.at(j).load().or(0.0).transpose()) - own_delta);
            sum += dot(d_scores.to::<T>(), k.or(0.0));
        }
        dq.store(sum * scale.to::<T::Acc>());
    });
}

/// A program has some keys, and walks the queries that see them, of each head that shares them.
#[kernel]
fn attention_dk_dv<T: Float, I: Integer>(
    #[shape(batch, heads * group, n, dim)] q: &Tensor<T>,
    #[shape(batch, heads, m, dim)] k: &Tensor<T>,
    #[shape(batch, heads, m, width)] v: &Tensor<T>,
    #[shape(batch, heads * group, n, width)] d_out: &Tensor<T>,
    #[shape(batch, heads * group, n)] lse: &Tensor<T::Acc>,
    #[shape(batch, heads * group, n)] delta: &Tensor<T::Acc>,
    #[shape(entries + 1)] queries: Option<&Tensor<I>>,
    #[shape(entries + 1)] keys: Option<&Tensor<I>>,
    most: usize,
    scale: f64,
    #[constexpr] causal: bool,
    #[shape(batch, heads, m, dim)] dk: &mut Tensor<T>,
    #[shape(batch, heads, m, width)] dv: &mut Tensor<T>,
) {
    let [bm, bn] = ["bm", "bn"].map(|name| block_size_in(name, 16..=256));
    let [q, d_out] = [q, d_out].map(|x| tiles(x, queries, Some(most), bm));
    let [lse, delta] = [lse, delta].map(|x| tiles(x, queries, Some(most), bm));
    let inputs = [k, v].map(|x| tiles(x, keys, None, bn));
    apply((inputs, [dk, dv].map(|x| tiles(x, keys, None, bn))), |inputs, [dk, dv]| {
        let [k, v] = inputs.map(|x| x.load().or(0.0));
        // The first query that sees this program's first key.
        let diagonal = program_id(2) * bn + length(queries, n) - length(keys, m);
        let first = if causal { diagonal.max(0) / bm } else { 0.sym() };
        let mut key_sum = zeros::<T::Acc>(dk.shape());
        let mut value_sum = zeros::<T::Acc>(dv.shape());
        for member in 0..group {
            let head = program_id(1) * group + member;
            let [q, d_out] = [q, d_out].map(|x| of_head(x, head));
            for i in first..q.size(0) {
                let [q, d_out] = [q, d_out].map(|x| x.at(i).load().or(0.0));
                let [lse, delta] = [lse, delta].map(|x| of_head(x, head).at(i).load().transpose());
                let is_visible =
                    causal.then(|| (arange(bn).unsqueeze(1) + diagonal).le(arange(bm) + i * bm));
                let weights = weights(dot(k, q.transpose()), scale, lse, is_visible);
                value_sum += dot(weights.to::<T>(), d_out);
                let d_scores = weights * (dot(v, d_out.transpose()) - delta.or(0.0));
                key_sum += dot(d_scores.to::<T>(), q);
            }
        }
        dk.store(key_sum * scale.to::<T::Acc>());
        dv.store(value_sum);
    });
}
