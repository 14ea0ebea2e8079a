//! Batched, fused and quantised GEMMs. Each accumulates in `T::Acc`, and rounds once.

use crate::arrange::{along, broadcast, matrix_product};
use crate::prelude::*;

/// The main loop of a GEMM: the sum of the `dot`s of two levels of tiles along K.
#[application]
pub(super) fn accumulate_dots<T: Number>(a: View<T>, b: View<T>, shape: Shape) -> Tile<T::Acc> {
    let mut accumulator = zeros::<T::Acc>(shape);
    for i in 0..a.size(0) {
        accumulator += dot(a.at(i).load(), b.at(i).load());
    }
    accumulator
}

/// `a b`, for each matrix of a batch.
#[kernel]
pub fn bmm<T: Number, U: Number>(
    #[shape(..batch, m, k)] a: &Tensor<T>,
    #[shape(..batch, k, n)] b: &Tensor<T>,
    #[shape(..batch, m, n)] out: &mut Tensor<U>,
) {
    apply(matrix_product(a, b, out), |a, b, out| out.store(accumulate_dots(a, b, out.shape())));
}

/// `beta input + alpha a b`. `input` broadcasts, and counts as 0 if `beta` is 0.
#[kernel]
pub fn addmm<T: Float>(
    input: &Tensor<T>,
    #[shape(m, k)] a: &Tensor<T>,
    #[shape(k, n)] b: &Tensor<T>,
    beta: f64,
    alpha: f64,
    #[shape(m, n)] out: &mut Tensor<T>,
) {
    let (_, _, input) = matrix_product(a, b, broadcast(input, out.shape()));
    let (a, b, out) = matrix_product(a, b, out);
    apply((input, a, b, out), |input, a, b, out| {
        let accumulator = accumulate_dots(a, b, out.shape()) * alpha.to::<T::Acc>();
        out.store(
            accumulator
                + select(beta.eq(0.0), 0.0, input.load().to::<T::Acc>() * beta.to::<T::Acc>()),
        );
    });
}

/// `silu(x g^T) * (x u^T)`, where `g` is the first half of the rows of `weight` and `u` the second.
#[kernel]
pub fn gated_mlp<T: Float>(
    #[shape(..rows, k)] x: &Tensor<T>,
    #[shape(2 * n, k)] weight: &Tensor<T>,
    #[shape(..rows, n)] out: &mut Tensor<T>,
) {
    let x = x.flatten(..-1);
    let out = out.flatten(..-1);
    let weight = weight.permute((1, 0));
    let (_, gate, _) = matrix_product(x, weight.slice(1, ..n), out);
    let (x, up, out) = matrix_product(x, weight.slice(1, n..), out);
    apply((x, gate, up, out), |x, gate, up, out| out.store(gated_dots(x, gate, up, out.shape())));
}

/// The main loop and the epilogue of [`gated_mlp`].
#[application]
pub(super) fn gated_dots<T: Float>(
    x: View<T>,
    gate: View<T>,
    up: View<T>,
    shape: Shape,
) -> Tile<T::Acc> {
    let mut g = zeros::<T::Acc>(shape);
    let mut u = zeros::<T::Acc>(shape);
    for i in 0..x.size(0) {
        g += dot(x.at(i).load(), gate.at(i).load());
        u += dot(x.at(i).load(), up.at(i).load());
    }
    g * g.sigmoid() * u
}

/// `x w^T`, where `w[i, j]` is `(q - zero) * scale` for a `q` of 4 bits.
///
/// Each byte of `weight` holds an even `j` in its low half and the next in its high half. A row is
/// cut into equal groups, whose length is a multiple of 16. Each group has a scale and a zero
/// point, which is 8 if `zero_points` is `None`.
#[kernel]
pub fn linear_int4<T: Float>(
    #[shape(..rows, 2 * bytes)] x: &Tensor<T>,
    #[shape(n, bytes)] weight: &Tensor<u8>,
    #[shape(n, groups)] scales: &Tensor<T>,
    #[shape(n, groups)] zero_points: Option<&Tensor<T>>,
    #[shape(..rows, n)] out: &mut Tensor<T>,
) {
    // The weights are the A operand, which tensor cores can take from registers after dequantising.
    let bn = block_size("bn");
    let bm = block_size_in("bm", 8..=256);
    let bk = block_size_in("bk", 16..=256);
    let group = 2 * bytes / groups.max(1);
    require!(group * groups == 2 * bytes && group % 16 == 0);
    require!(group % bk == 0);
    let tiles_per_group = (group / bk).max(1);
    let out = out.flatten(..-1).permute((1, 0)).tile((bn, bm));
    let x = along(x.flatten(..-1).permute((1, 0)).tile((bk, bm)), 0).expand(out.shape());
    let weight = along(weight.tile((bn, bk / 2)), 1).expand(out.shape());
    let by_group = |view: View<T>, i: Sym| {
        view.tile((bn, 1)).at((program_id(0), i / tiles_per_group)).load().or(0.0).to::<T::Acc>()
    };
    apply((weight, x, out), |weight, x, out| {
        let mut accumulator = zeros::<T::Acc>(out.shape());
        for i in 0..x.size(0) {
            let scale = by_group(scales, i);
            let zero = zero_points.map(|zeros| by_group(zeros, i));
            let pairs = weight.at(i).load().or(0).wrap::<u32>();
            let [even, odd] = [pairs & 15, pairs >> 4].map(|q| match zero {
                Some(zero) => to_f32_minus(q, 0.0).to::<T::Acc>() - zero,
                None => to_f32_minus(q, 8.0).to(),
            });
            accumulator +=
                dot(even.join(odd).reshape((bn, bk)).to::<T>(), x.at(i).load().or(0.0)) * scale;
        }
        out.store(accumulator);
    });
}

/// `x - whole`, as a float. Putting a small integer in the mantissa of 2^23 is faster than
/// converting it.
fn to_f32_minus(x: Tile<u32>, whole: f64) -> Tile<f32> {
    (x | 0x4b00_0000).bitcast::<f32>() - (8_388_608.0 + whole)
}
