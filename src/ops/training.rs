//! Steps of training that a fusion cannot do as well: a loss that never holds all its logits, and updates in place.

use super::dims::shape_error;
use super::matmul::accumulate_dots;
use super::{linear, mm};
use crate::arrange::{each_row, elements, matrix_product, rows};
use crate::prelude::*;
use crate::{Atomic, Error, ErrorKind, Result};

/// Each chunk of tokens reads and writes all of the weight's gradient, so a chunk has at least this many.
const LEAST_CHUNK: usize = 256;

/// The cross-entropy of the logits `x weight^T`, and its gradients. It holds the logits of one chunk of tokens at a time,
/// which take about as much memory as `x`.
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
    // Rows that start at multiples of 16 bytes keep TMA, whatever the vocabulary.
    let logits = Tensor::empty(x.device(), [chunk.min(tokens), vocabulary.next_multiple_of(16)])?;
    let has_tma = x.device().properties().compute_capability >= Some((9, 0));
    for first in (0..tokens).step_by(chunk) {
        let own = first..tokens.min(first + chunk);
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
        add_product(&logits.transpose(0, 1)?, &x, has_tma, d_weight)?;
    }
    Ok(())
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
        let counts = (target >= 0) & (target < vocabulary);
        loss.store(select(counts, total.log() - chosen, 0.0));
        let scale = select(counts, scale.to::<T::Acc>(), 0.0);
        for i in 0..logits.size(0) {
            let share = (logit(i) - largest).exp() * (scale / total);
            logits.at(i).store(select(is_target(i), share - scale, share));
        }
    });
}

/// TMA makes an atomic addition in the background, while the next tile is multiplied. Each element gets only one.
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

/// Adds the gradient of [`embedding`](super::embedding()) to `d_weight`, which may be of a wider type than `d_out`. It uses
/// atomics, so a float's last bits may differ between runs.
#[kernel]
pub fn embedding_backward<T: Float, I: Integer, U: Float + Atomic>(
    #[shape(..batch)] ids: &Tensor<I>,
    #[shape(..batch, d)] d_out: &Tensor<T>,
    #[shape(_, d)] d_weight: &mut Tensor<U>,
) {
    let rows = arrange::blocks(d_weight.allow_out_of_range().lookup(0, ids));
    apply((arrange::blocks(d_out), rows), |d_out, rows| {
        rows.atomic_add(d_out.load());
    });
}

/// The settings of [`adamw`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AdamW {
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
}

impl Default for AdamW {
    fn default() -> AdamW {
        AdamW { betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 }
    }
}

impl AdamW {
    /// The shares of the mean and of the mean square that a step keeps, each from 0 and below 1.
    pub fn betas(self, betas: [f64; 2]) -> AdamW {
        AdamW { betas, ..self }
    }

    /// What is added to the root of the mean square.
    pub fn eps(self, eps: f64) -> AdamW {
        AdamW { eps, ..self }
    }

    /// The share of a parameter that a step removes, for a learning rate of 1.
    pub fn weight_decay(self, weight_decay: f64) -> AdamW {
        AdamW { weight_decay, ..self }
    }
}

/// A parameter, with its gradient and its state in [`adamw`]. All have one shape, and the state starts as zeros.
#[derive(Debug)]
pub struct Trained<'a, T: Element> {
    /// The parameter.
    pub values: &'a mut Tensor<T>,
    /// Its gradient.
    pub gradient: &'a Tensor<T>,
    /// The running mean of its gradients.
    pub mean: &'a mut Tensor<f32>,
    /// That of their squares.
    pub mean_square: &'a mut Tensor<f32>,
}

/// One step of AdamW, in place, with a launch for each parameter. `step` counts from 1.
pub fn adamw<T: Float>(
    parameters: &mut [Trained<'_, T>],
    settings: AdamW,
    rate: f64,
    step: u64,
) -> Result<()> {
    #[kernel]
    fn adamw<T: Float>(
        #[shape(..dims)] gradient: &Tensor<T>,
        first_share: f32,
        second_share: f32,
        kept: f32,
        rate: f32,
        correction: f32,
        eps: f32,
        #[shape(..dims)] values: &mut Tensor<T>,
        #[shape(..dims)] mean: &mut Tensor<f32>,
        #[shape(..dims)] mean_square: &mut Tensor<f32>,
    ) {
        let state = [mean, mean_square].map(elements);
        apply(
            (elements(gradient), elements(values), state),
            |gradient, values, [mean, mean_square]| {
                let gradient = gradient.load().to::<f32>();
                let first = (gradient - mean.load()).fma(first_share, mean.load());
                let second = (gradient * gradient - mean_square.load())
                    .fma(second_share, mean_square.load());
                let change = first * rate / second.sqrt().fma(correction, eps);
                values.store(
                    values.load().to::<T::Acc>() * kept.to::<T::Acc>() - change.to::<T::Acc>(),
                );
                mean.store(first);
                mean_square.store(second);
            },
        );
    }

    let AdamW { betas, eps, weight_decay } = settings;
    if step == 0 || !betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
        let message = format!(
            "adamw: the step must be at least 1, and each beta from 0 and below 1: {step}, {betas:?}"
        );
        return Err(Error::new(ErrorKind::Argument, message));
    }
    // No parameter is updated unless all can be.
    for (place, Trained { values, gradient, mean, mean_square }) in parameters.iter().enumerate() {
        let shapes = [values.shape(), gradient.shape(), mean.shape(), mean_square.shape()];
        if shapes != [values.shape(); 4] {
            return Err(shape_error(format!("adamw: parameter {place} has the shapes {shapes:?}")));
        }
    }
    let [first, second] = betas.map(|beta| 1.0 - beta.powf(step as f64));
    let factors = [
        1.0 - betas[0],
        1.0 - betas[1],
        1.0 - rate * weight_decay,
        rate / first,
        second.sqrt().recip(),
        eps,
    ];
    let [first_share, second_share, kept, rate, correction, eps] =
        factors.map(|factor| factor as f32);
    parameters.iter_mut().try_for_each(|Trained { values, gradient, mean, mean_square }| {
        adamw(
            gradient,
            first_share,
            second_share,
            kept,
            rate,
            correction,
            eps,
            values,
            mean,
            mean_square,
        )
    })
}
