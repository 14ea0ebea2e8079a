//! Normalisations over the last dimension, for rows of any length.

use crate::arrange::{columns, rows};
use crate::prelude::*;

/// Along each row, the mean of the squares of the tiles that `part` gives.
#[application]
fn mean_square<T: Float>(parts: Sym, n: Sym, part: impl Fn(Sym) -> Tile<T> + Sync) -> Tile<T::Acc> {
    let mut squares = zeros::<T::Acc>(());
    for i in 0..parts {
        let x = part(i).to::<T::Acc>();
        squares = x.fma(x, squares);
    }
    squares.sum(-1) / n
}

/// `x / sqrt(mean(x^2) + eps) * weight`.
#[kernel]
pub fn rms_norm<T: Float>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(n)] weight: &Tensor<T>,
    eps: f32,
    #[shape(..batch, n)] out: &mut Tensor<T>,
) {
    apply((rows(x), rows(out)), |x, out| {
        let scale = (mean_square(x.size(0), n, |i| x.at(i).load()) + eps.to()).rsqrt();
        for i in 0..x.size(0) {
            let weight = columns(weight).at(i).load().to::<T::Acc>();
            out.at(i).store(x.at(i).load().to::<T::Acc>() * scale * weight);
        }
    });
}

/// In place: adds `x` to `residual`, then makes `x` the [`rms_norm`] of that.
#[kernel]
pub fn fused_add_rms_norm<T: Float>(
    #[shape(..batch, n)] x: &mut Tensor<T>,
    #[shape(..batch, n)] residual: &mut Tensor<T>,
    #[shape(n)] weight: &Tensor<T>,
    eps: f32,
) {
    apply((rows(x), rows(residual)), |x, residual| {
        let add = |i| {
            let sum = x.at(i).load() + residual.at(i).load();
            residual.at(i).store(sum);
            sum
        };
        let scale = (mean_square(x.size(0), n, add) + eps.to()).rsqrt();
        for i in 0..x.size(0) {
            let weight = columns(weight).at(i).load().to::<T::Acc>();
            x.at(i).store(residual.at(i).load().to::<T::Acc>() * scale * weight);
        }
    });
}

/// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`.
#[kernel]
pub fn layer_norm<T: Float>(
    #[shape(..batch, n)] x: &Tensor<T>,
    #[shape(n)] weight: Option<&Tensor<T>>,
    #[shape(n)] bias: Option<&Tensor<T>>,
    eps: f32,
    #[shape(..batch, n)] out: &mut Tensor<T>,
) {
    apply((rows(x), rows(out)), |x, out| {
        let mean = super::reduction::row_sum::<T, T::Acc>(x) / n;
        let centred = |i| x.at(i).load().to::<T::Acc>() - mean;
        let scale = (mean_square(x.size(0), n, centred) + eps.to()).rsqrt();
        for i in 0..x.size(0) {
            let part = |vector: View<T>| columns(vector).at(i).load().to::<T::Acc>();
            let normal = centred(i) * scale;
            let weighted = weight.map_or(normal, |weight| normal * part(weight));
            out.at(i).store(bias.map_or(weighted, |bias| weighted + part(bias)));
        }
    });
}
