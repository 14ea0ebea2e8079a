//! A linear layer and its cross-entropy, with their gradients, which never hold all the logits.
//!
//! Where the logits of enough tokens fit, each chunk of tokens takes three GEMMs. But each also reads and writes all of the
//! weight's gradient, and with a large vocabulary a chunk is so short that this takes longer than a fourth GEMM would. So a
//! first pass then keeps only each token's log-sum-exp, and the second computes the logits again, in blocks of many tokens
//! by some of the words.

use std::ops::Range;

use super::dims::shape_error;
use super::matmul::accumulate_dots;
use super::{alloc, copy, linear, mm};
use crate::arrange::{along, each_row, matrices, matrix_product, rows};
use crate::prelude::*;
use crate::{Atomic, Result};

/// A chunk of tokens is a multiple of this many.
const LEAST_CHUNK: usize = 256;

/// The tokens that a block needs in order to gain, and the most that it has.
const LEAST_BLOCK: usize = 1024;
const LARGEST_BLOCK: usize = 2048;

/// The usual tile of a large GEMM, in tokens and words.
const TILE: [usize; 2] = [128, 256];

/// The cross-entropy of the logits `x weight^T`, and its gradients. The logits that it holds at a time take about as much
/// memory as `x`, or as those of 256 tokens.
///
/// `x` is `[tokens, hidden]`, and `weight` is `[vocabulary, hidden]`. `losses` gets one for each token, which is 0 if its
/// target is out of range. The gradients are those of their sum times `scale`. That of `x` is written, and that of `weight`
/// is **added** to `d_weight`, which may be of a wider type.
pub fn linear_cross_entropy<T: Float, I: Integer, U: Float + Atomic>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    targets: &Tensor<I>,
    scale: f32,
    losses: &mut Tensor<T::Acc>,
    dx: &mut Tensor<T>,
    d_weight: &mut Tensor<U>,
) -> Result<()> {
    let shapes =
        [x.shape(), weight.shape(), targets.shape(), losses.shape(), dx.shape(), d_weight.shape()];
    let (tokens, vocabulary) = (targets.len(), weight.shape().first().copied().unwrap_or(0));
    let hidden = x.shape().last().copied().unwrap_or(0);
    let [by_token, by_word] = [[tokens, hidden], [vocabulary, hidden]];
    if shapes != [&by_token[..], &by_word, &[tokens], &[tokens], &by_token, &by_word] {
        return Err(shape_error(format!(
            "linear_cross_entropy: the shapes are {shapes:?}, and must be [tokens, hidden] for `x` and `dx`, \
             [vocabulary, hidden] for `weight` and `d_weight`, and [tokens] for the others"
        )));
    }
    let chunk = (x.len() / vocabulary.max(1) / LEAST_CHUNK).max(1) * LEAST_CHUNK;
    let inputs = Inputs { x, weight, targets, scale };
    let is_bound_by_memory = chunk == LEAST_CHUNK && T::DTYPE.size() == 2 && !x.device().is_cpu();
    // The sums for `dx`, which are twice as wide as logits, may take three fifths of the room.
    let room = chunk * vocabulary;
    let most_tokens = (room / 10 * 3 / hidden.max(1)).min(LARGEST_BLOCK).min(tokens);
    match is_bound_by_memory && most_tokens >= LEAST_BLOCK {
        true => inputs.in_blocks(room, most_tokens, losses, dx, d_weight),
        false => inputs.in_chunks(chunk, losses, dx, d_weight),
    }
}

struct Inputs<'a, T: Float, I: Integer> {
    x: &'a Tensor<T>,
    weight: &'a Tensor<T>,
    targets: &'a Tensor<I>,
    scale: f32,
}

impl<T: Float, I: Integer> Inputs<'_, T, I> {
    fn in_chunks<U: Float + Atomic>(
        self,
        chunk: usize,
        losses: &mut Tensor<T::Acc>,
        dx: &mut Tensor<T>,
        d_weight: &mut Tensor<U>,
    ) -> Result<()> {
        let Inputs { x, weight, targets, scale } = self;
        let (tokens, vocabulary) = (targets.len(), weight.shape()[0]);
        // Rows that start at multiples of 16 bytes keep TMA, whatever the vocabulary.
        let logits =
            Tensor::empty(x.device(), [chunk.min(tokens), vocabulary.next_multiple_of(16)])?;
        for own in pieces(tokens, chunk) {
            let x = x.slice(0, own.clone())?;
            let mut logits = logits.slice(0, ..own.len())?.slice(1, ..vocabulary)?;
            linear(&x, weight, None, &mut logits)?;
            into_gradient(
                &targets.slice(0, own.clone())?,
                scale,
                &mut logits,
                &mut losses.slice(0, own.clone())?,
            )?;
            mm(&logits, weight, &mut dx.slice(0, own)?)?;
            add_product(&logits.transpose(0, 1)?, &x, d_weight)?;
        }
        Ok(())
    }

    /// A block's logits and its sums for `dx` share the room of so many elements.
    fn in_blocks<U: Float + Atomic>(
        self,
        room: usize,
        most_tokens: usize,
        losses: &mut Tensor<T::Acc>,
        dx: &mut Tensor<T>,
        d_weight: &mut Tensor<U>,
    ) -> Result<()> {
        let Inputs { x, weight, targets, scale } = self;
        let (device, [tokens, vocabulary, hidden]) =
            (x.device(), [targets.len(), weight.shape()[0], x.shape()[1]]);
        let mut log_sums = {
            let mut parts = Tensor::empty(device, [vocabulary.div_ceil(TILE[1]), tokens])?;
            log_sums_of_tiles(x, weight, &mut parts)?;
            alloc::logsumexp(&parts, Some(0))?
        };
        losses_from(x, weight, targets, &mut log_sums, losses)?;

        let height = tokens.div_ceil(tokens.div_ceil(most_tokens)).next_multiple_of(TILE[0]);
        let width =
            words_of_block(room.saturating_sub(2 * height * hidden) / height, height, device);
        let d_logits = Tensor::<T>::empty(device, [height, width])?;
        for own in pieces(tokens, height) {
            let x = x.slice(0, own.clone())?;
            let (targets, log_sums) =
                (targets.slice(0, own.clone())?, log_sums.slice(0, own.clone())?);
            let mut sums = Tensor::<f32>::zeros(device, x.shape())?;
            for words in pieces(vocabulary, width) {
                let weight = weight.slice(0, words.clone())?;
                let mut d_logits = d_logits.slice(0, ..own.len())?.slice(1, ..words.len())?;
                let first = words.start as i64;
                gradient_of_logits(&x, &weight, &targets, first, &log_sums, scale, &mut d_logits)?;
                add_product(&d_logits, &weight, &mut sums)?;
                add_product(&d_logits.transpose(0, 1)?, &x, &mut d_weight.slice(0, words)?)?;
            }
            copy(&sums, &mut dx.slice(0, own)?)?;
        }
        Ok(())
    }
}

fn pieces(length: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(piece).map(move |first| first..length.min(first + piece))
}

/// Up to `most` words, or one tile's, whose tiles for so many tokens fill whole waves if they can.
fn words_of_block(most: usize, tokens: usize, device: &Device) -> usize {
    let (down, across) = (tokens / TILE[0], most / TILE[1]);
    let wave = device.properties().processors;
    let in_whole_waves = down * across / wave * wave / down;
    TILE[1] * if in_whole_waves > 0 { in_whole_waves } else { across.max(1) }
}

/// The log-sum-exp of each token's logits, for each tile of words.
#[kernel]
fn log_sums_of_tiles<T: Float>(
    #[shape(tokens, hidden)] x: &Tensor<T>,
    #[shape(_, hidden)] weight: &Tensor<T>,
    #[shape(_, tokens)] parts: &mut Tensor<f32>,
) {
    let (bm, bk) = (block_size_in("bm", 16..=256), block_size("bk"));
    let parts = matrices(parts.permute((1, 0)), (bm, 1));
    let x = along(matrices(x, (bm, bk)), -1).expand(parts.shape());
    let weight = along(matrices(weight.permute((1, 0)), (bk, TILE[1])), -2).expand(parts.shape());
    apply((x, weight, parts), |x, weight, part| {
        let logits = accumulate_dots(x, weight, Shape::new((bm, TILE[1]))).to::<f32>();
        let largest = logits.amax(1).max(f32::MIN);
        part.store((logits - largest).exp().sum(1).log() + largest);
    });
}

/// A token whose target is out of range gets a log-sum-exp of infinity, and so gradients of 0.
#[kernel]
fn losses_from<T: Float, I: Integer>(
    #[shape(tokens, hidden)] x: &Tensor<T>,
    #[shape(vocabulary, hidden)] weight: &Tensor<T>,
    #[shape(tokens)] targets: &Tensor<I>,
    #[shape(tokens)] log_sums: &mut Tensor<f32>,
    #[shape(tokens)] losses: &mut Tensor<T::Acc>,
) {
    let chosen = rows(weight.allow_out_of_range().lookup(0, targets));
    let views = (rows(x), chosen, each_row(targets), each_row(log_sums), each_row(losses));
    apply(views, |x, chosen, target, log_sum, loss| {
        let mut products = zeros::<f32>(());
        for i in 0..x.size(0) {
            products += x.at(i).load().to::<f32>() * chosen.at(i).load().to::<f32>();
        }
        let counts = names_a_word(target.load().to(), vocabulary);
        let own = log_sum.load();
        loss.store(select(counts, (own - products.sum(-1)).max(0.0), 0.0));
        log_sum.store(select(counts, own, full::<f32>((), f32::INFINITY)));
    });
}

/// For the rows of the weight from word `first` on.
#[kernel]
fn gradient_of_logits<T: Float, I: Integer>(
    #[shape(tokens, hidden)] x: &Tensor<T>,
    #[shape(words, hidden)] weight: &Tensor<T>,
    #[shape(tokens)] targets: &Tensor<I>,
    first: i64,
    #[shape(tokens)] log_sums: &Tensor<f32>,
    scale: f32,
    #[shape(tokens, words)] out: &mut Tensor<T>,
) {
    apply(matrix_product(x, weight.permute((1, 0)), out), |x, weight, out| {
        let target = targets.tile(out.size(0)).at(program_id(0)).load().unsqueeze(1);
        let log_sum = log_sums.tile(out.size(0)).at(program_id(0)).load().unsqueeze(1);
        let logits = accumulate_dots(x, weight, out.shape()).to::<f32>();
        let share = (logits - log_sum).exp() * scale;
        // The comparison for each element is then one of 32 bits.
        let is_target = out.coordinate(1) == (target.to::<i64>() - first).to::<i32>().to::<i64>();
        out.store(select(is_target, share - scale, share));
    });
}

fn names_a_word(target: Tile<i64>, vocabulary: Sym) -> Tile<bool> {
    target.ge(0) & target.lt(vocabulary)
}

/// Turns logits into the gradient of their loss.
#[kernel]
fn into_gradient<T: Float, I: Integer>(
    #[shape(tokens)] targets: &Tensor<I>,
    scale: f32,
    #[shape(tokens, vocabulary)] logits: &mut Tensor<T>,
    #[shape(tokens)] losses: &mut Tensor<T::Acc>,
) {
    apply((each_row(targets), rows(logits), each_row(losses)), |target, logits, loss| {
        let target = target.load().to::<i64>();
        let logit = |i: Sym| logits.at(i).load().to::<T::Acc>();
        let is_target = |i: Sym| logits.at(i).coordinate(1) == target;
        let mut largest = full::<T::Acc>((), f32::MIN);
        for i in 0..logits.size(0) {
            largest = largest.max(logit(i).amax(-1));
        }
        let mut total = zeros::<T::Acc>(());
        let mut chosen = zeros::<T::Acc>(());
        for i in 0..logits.size(0) {
            total += (logit(i) - largest).exp().sum(-1);
            chosen += (logit(i) - largest).keep(is_target(i)).sum(-1);
        }
        let counts = names_a_word(target, vocabulary);
        loss.store(select(counts, total.log() - chosen, 0.0));
        let scale = select(counts, scale.to::<T::Acc>(), 0.0);
        for i in 0..logits.size(0) {
            let share = (logit(i) - largest).exp() * (scale / total);
            logits.at(i).store(select(is_target(i), share - scale, share));
        }
    });
}

/// TMA makes an atomic addition in the background, while the next tile is multiplied. Each element gets only one.
fn add_product<T: Float, U: Float + Atomic>(
    a: &Tensor<T>,
    b: &Tensor<T>,
    sums: &mut Tensor<U>,
) -> Result<()> {
    #[kernel]
    fn add_product<T: Float, U: Float + Atomic>(
        #[shape(m, k)] a: &Tensor<T>,
        #[shape(k, n)] b: &Tensor<T>,
        #[constexpr] has_tma: bool,
        #[shape(m, n)] sums: &mut Tensor<U>,
    ) {
        apply(matrix_product(a, b, sums), |a, b, sums| {
            let product = accumulate_dots(a, b, sums.shape());
            if has_tma {
                sums.atomic_add(product);
            } else {
                sums.store(product.to::<U::Acc>() + sums.load().to::<U::Acc>());
            }
        });
    }

    add_product(a, b, a.device().properties().compute_capability >= Some((9, 0)), sums)
}
