//! The gated delta rule of Yang, Kautz and Hatamizadeh, as in Qwen3-Next. For each head and token,
//!
//! ```text
//! S = exp(g) S;    u = beta (v - k S);    S = S + k^T u;    out = q S / sqrt(dim)
//! ```
//!
//! Over a chunk of tokens, let `G` be the running sum of `g`, and `D[i, j] = exp(G[i] - G[j])` for `j <= i`. With `S` the
//! state before the chunk, and `A` the part of `beta (K K^T * D)` below the diagonal, that is all products of matrices:
//!
//! ```text
//! U = (I + A)^-1 beta (V - exp(G) K S);    out = exp(G) Q S + (Q K^T * D) U;    S = exp(G[last]) S + (D[last] K)^T U
//! ```

use crate::Result;
use crate::arrange::{head_width, matrices};
use crate::prelude::*;
use crate::traits::Size;

const CHUNK: usize = 64;

/// A decay is at least `exp` of this, which keeps nothing, so that differences of its running sums stay accurate.
const LEAST_LOG_DECAY: f32 = -40.0;

/// The inputs of the gated delta rule, with a row for each token.
#[derive(Clone, Copy, Debug)]
pub struct DeltaInputs<'a, T: Element> {
    /// `[rows, key heads, dim]`. Neighbouring heads share a key head.
    pub q: &'a Tensor<T>,
    /// `[rows, key heads, dim]`, usually of length 1.
    pub k: &'a Tensor<T>,
    /// `[rows, heads, width]`.
    pub v: &'a Tensor<T>,
    /// `[rows, heads]`: the logarithm of the share of the state that each token keeps, which is at most 0.
    pub log_decay: &'a Tensor<f32>,
    /// `[rows, heads]`: how strongly each token writes to the state.
    pub beta: &'a Tensor<T>,
}

/// The gated delta rule over packed sequences, of which entry `b` runs from row `offsets[b]` to `offsets[b + 1]`.
///
/// `state` is `[batch, heads, dim, width]`, and is updated in place: it starts as zeros, or as an earlier call left it.
/// `out` is like `v`. Its rows in no sequence are not written.
pub fn gated_delta_rule<T: Float, I: Integer>(
    inputs: &DeltaInputs<'_, T>,
    offsets: &Tensor<I>,
    state: &mut Tensor<f32>,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn gated_delta_rule<T: Float, I: Integer>(
        #[shape(rows, key_heads, const dim)] q: &Tensor<T>,
        #[shape(rows, key_heads, dim)] k: &Tensor<T>,
        #[shape(rows, key_heads * group, const width)] v: &Tensor<T>,
        #[shape(rows, key_heads * group)] log_decay: &Tensor<f32>,
        #[shape(rows, key_heads * group)] beta: &Tensor<T>,
        #[shape(batch + 1)] offsets: &Tensor<I>,
        #[shape(batch, key_heads * group, dim, width)] state: &mut Tensor<f32>,
        #[shape(rows, key_heads * group, width)] out: &mut Tensor<T>,
    ) {
        let heads = key_heads * group;
        let [solvers, scores] = [(); 2].map(|()| scratch::<T>((rows, heads, CHUNK)));
        let sums = scratch::<f32>((heads, rows, 1)).permute((1, 0, 2));
        let [q, k] = [q, k].map(|x| chunks(x, offsets, head_width(dim)));
        let key_chunk = |x: View<T>, chunk: Sym| {
            x.at((program_id(0), program_id(1) / group.max(1), chunk, 0)).load().or(0.0)
        };
        let log_decay = chunks(log_decay.unsqueeze(2), offsets, 1);
        let beta = chunks(beta.unsqueeze(2), offsets, 1);
        let [solvers, scores] = [solvers, scores].map(|x| chunks(x, offsets, CHUNK));
        let sums = chunks(sums, offsets, 1);

        // All that does not depend on the state, for every chunk at once.
        apply((log_decay, beta, solvers, scores, sums), |log_decay, beta, solver, scores, sums| {
            let [q, k] = [q, k].map(|x| key_chunk(x, program_id(2)));
            let beta = beta.load().or(0.0).to::<f32>();
            let sum = log_decay.load().or(0.0).max(LEAST_LOG_DECAY).cumsum(0);
            let (i, j) = (arange(CHUNK).unsqueeze(1), arange(CHUNK));
            let decay = select(j <= i, (sum - sum.transpose()).exp(), 0.0);
            let overlaps = dot(k, k.transpose()).to::<f32>() * decay * beta;
            solver.store(inverse_of_unit_lower::<T>(overlaps) * beta.transpose());
            scores.store(dot(q, k.transpose()).to::<f32>() * decay);
            sums.store(sum);
        });

        // The state is held transposed, so that every computed operand is a left one, and stays in registers.
        let bv = block_size_in("bv", 16..=128);
        let v = chunks(v, offsets, bv);
        let state = matrices(state.permute((0, 1, 3, 2)), (bv, head_width(dim)));
        let out = matrices(by_head(out, offsets), (.., bv)).permute((0, 1, 3, 2));
        apply((state, out), |state, out| {
            let out = out.tile((CHUNK, ..)).squeeze(1);
            let mut current = state.load().or(0.0);
            for chunk in 0..out.size(0) {
                let place = |across: Sym| (program_id(0), program_id(1), chunk, across);
                let [q, k] = [q, k].map(|x| key_chunk(x, chunk));
                let [solver, scores] =
                    [solvers, scores].map(|x| x.at(place(0.sym())).load().or(0.0).transpose());
                let sum = sums.at(place(0.sym())).load().transpose();
                let last = sum.amin(1).or(0.0);
                let sum = sum.or(last);
                let rounded = current.to::<T>();
                let known = dot(rounded, k.transpose()).to::<f32>() * sum.exp();
                let v = v.at(place(program_id(2))).load().or(0.0).transpose();
                let updates = dot((v.to::<f32>() - known).to::<T>(), solver).to::<f32>();
                let result = dot(rounded, q.transpose()).to::<f32>() * sum.exp()
                    + dot(updates.to::<T>(), scores).to::<f32>();
                out.at(chunk).store((result * dim.to::<f32>().rsqrt()).transpose());
                let kept = (updates * (last - sum).exp()).to::<T>();
                current = current * last.exp() + dot(kept, k).to::<f32>();
            }
            state.store(current);
        });
    }

    let DeltaInputs { q, k, v, log_decay, beta } = *inputs;
    gated_delta_rule(q, k, v, log_decay, beta, offsets, state, out)
}

/// [`gated_delta_rule`] for one token of each sequence.
pub fn gated_delta_step<T: Float>(
    inputs: &DeltaInputs<'_, T>,
    state: &mut Tensor<f32>,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn gated_delta_step<T: Float>(
        #[shape(batch, key_heads, dim)] q: &Tensor<T>,
        #[shape(batch, key_heads, dim)] k: &Tensor<T>,
        #[shape(batch, key_heads * group, width)] v: &Tensor<T>,
        #[shape(batch, key_heads * group)] log_decay: &Tensor<f32>,
        #[shape(batch, key_heads * group)] beta: &Tensor<T>,
        #[shape(batch, key_heads * group, dim, width)] state: &mut Tensor<f32>,
        #[shape(batch, key_heads * group, width)] out: &mut Tensor<T>,
    ) {
        let bv = block_size_in("bv", 8..=128);
        let v = matrices(v.unsqueeze(2), (1, bv));
        let out = matrices(out.unsqueeze(2), (1, bv));
        apply((v, matrices(state, (.., bv)), out), |v, state, out| {
            let (entry, head) = (program_id(0), program_id(1));
            let [q, k] = [q, k].map(|x| {
                x.index(0, entry).index(0, head / group.max(1)).load().to::<f32>().unsqueeze(1)
            });
            let decayed = state.load() * log_decay.at((entry, head)).load().exp();
            let missed = v.load().to::<f32>() - (k * decayed).sum(0);
            let updated = decayed + k * (missed * beta.at((entry, head)).load().to::<f32>());
            state.store(updated);
            out.store((q * updated).sum(0) * dim.to::<f32>().rsqrt());
        });
    }

    let DeltaInputs { q, k, v, log_decay, beta } = *inputs;
    gated_delta_step(q, k, v, log_decay, beta, state, out)
}

/// `[rows, heads, width]` as `[batch, heads, sequence, width]`.
#[track_caller]
fn by_head<T: Element, I: Integer, A>(x: View<T, A>, offsets: View<I>) -> View<T, A> {
    x.jagged(0, offsets).permute((0, 2, 1, 3))
}

#[track_caller]
fn chunks<T: Element, I: Integer, A>(
    x: View<T, A>,
    offsets: View<I>,
    columns: impl Size,
) -> View<T, A> {
    matrices(by_head(x, offsets), (CHUNK, columns))
}

/// The inverse of the identity plus the part of `a` below its diagonal, with a precision that suits `T`.
///
/// If `x` inverts the diagonal blocks of one size, and `c` has the blocks below and between each two of those, then
/// `x - x c x` inverts the blocks of twice the size.
fn inverse_of_unit_lower<T: Float>(a: Tile<f32>) -> Tile<f32> {
    let (i, j) = (arange(CHUNK).unsqueeze(1), arange(CHUNK));
    let corners = |size: usize| select((i / size).eq(j / size + 1) & (j / size % 2).eq(0), a, 0.0);
    let product = |a, b| if T::DTYPE.size() < 4 { dot_tf32(a, b) } else { dot(a, b) };
    let mut x = i.eq(j).to::<f32>() - corners(1);
    for size in (1..CHUNK.ilog2()).map(|bit| 1 << bit) {
        x = x - product(product(x, corners(size)), x);
    }
    x
}
