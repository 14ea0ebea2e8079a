//! Matrix products. Each sums in `T::Acc`, and rounds once.

use crate::arrange::{along, broadcast, matrix_product};
use crate::prelude::*;

/// The sum of the products of two levels of tiles.
#[application]
pub(super) fn product<T: Number>(a: View<T>, b: View<T>, shape: Shape) -> Tile<T::Acc> {
    let mut sum = zeros::<T::Acc>(shape);
    for i in 0..a.size(0) {
        sum += dot(a.at(i).load(), b.at(i).load());
    }
    sum
}

/// `a b`, for each matrix of a batch.
#[kernel]
pub fn bmm<T: Number, U: Number>(
    #[shape(..batch, m, k)] a: &Tensor<T>,
    #[shape(..batch, k, n)] b: &Tensor<T>,
    #[shape(..batch, m, n)] out: &mut Tensor<U>,
) {
    apply(matrix_product(a, b, out), |a, b, out| out.store(product(a, b, out.shape())));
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
        let sum = product(a, b, out.shape()) * alpha.to::<T::Acc>();
        out.store(
            sum + select(beta.eq(0.0), 0.0, input.load().to::<T::Acc>() * beta.to::<T::Acc>()),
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
    let (x, out, weight) = (x.flatten(..-1), out.flatten(..-1), weight.permute((1, 0)));
    let (_, gate, _) = matrix_product(x, weight.slice(1, ..n), out);
    let (x, up, out) = matrix_product(x, weight.slice(1, n..), out);
    apply((x, gate, up, out), |x, gate, up, out| {
        let (mut g, mut u) = (zeros::<T::Acc>(out.shape()), zeros::<T::Acc>(out.shape()));
        for i in 0..x.size(0) {
            g += dot(x.at(i).load(), gate.at(i).load());
            u += dot(x.at(i).load(), up.at(i).load());
        }
        out.store(g * g.sigmoid() * u);
    });
}

/// `x w^T`, where `w[i, j]` is `(q - zero) * scale` for a `q` of 4 bits.
///
/// Each byte of `weight` holds an even `j` in its low half and the next in its high half. A row is cut
/// into equal groups, a multiple of 16 long, which each have a scale and a zero: 8, if there are none.
#[kernel]
pub fn linear_int4<T: Float>(
    #[shape(..rows, 2 * bytes)] x: &Tensor<T>,
    #[shape(n, bytes)] weight: &Tensor<u8>,
    #[shape(n, groups)] scales: &Tensor<T>,
    #[shape(n, groups)] zero_points: Option<&Tensor<T>>,
    #[shape(..rows, n)] out: &mut Tensor<T>,
) {
    // The weights are the left factor, which tensor cores take from registers.
    let (bn, bm, bk) =
        (block_size("bn"), block_size_in("bm", 8..=256), block_size_in("bk", 16..=256));
    let group = 2 * bytes / groups.max(1);
    require!(group * groups == 2 * bytes && group % 16 == 0);
    require!(group % bk == 0);
    let steps = (group / bk).max(1);
    let out = out.flatten(..-1).permute((1, 0)).tile((bn, bm));
    let x = along(x.flatten(..-1).permute((1, 0)).tile((bk, bm)), 0).expand(out.shape());
    let weight = along(weight.tile((bn, bk / 2)), 1).expand(out.shape());
    let by_group = |view: View<T>, i: Sym| {
        view.tile((bn, 1)).at((program_id(0), i / steps)).load().or(0.0).to::<T::Acc>()
    };
    apply((weight, x, out), |weight, x, out| {
        let mut sum = zeros::<T::Acc>(out.shape());
        for i in 0..x.size(0) {
            let (scale, zero) = (by_group(scales, i), zero_points.map(|zeros| by_group(zeros, i)));
            let pairs = weight.at(i).load().or(0).wrap::<u32>();
            let [even, odd] = [pairs & 15, pairs >> 4].map(|q| match zero {
                Some(zero) => less(q, 0.0).to::<T::Acc>() - zero,
                None => less(q, 8.0).to(),
            });
            sum += dot(even.join(odd).reshape((bn, bk)).to::<T>(), x.at(i).load().or(0.0)) * scale;
        }
        out.store(sum);
    });
}

/// `x - whole`. Putting a small integer in the fraction of 2^23 is quicker than converting it.
fn less(x: Tile<u32>, whole: f64) -> Tile<f32> {
    (x | 0x4b00_0000).bitcast::<f32>() - (8_388_608.0 + whole)
}
