//! Steps of training that update in place, which a fusion cannot do as well.

use super::dims::shape_error;
use crate::arrange::elements;
use crate::prelude::*;
use crate::{Atomic, Error, ErrorKind, Result};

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
