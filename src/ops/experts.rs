//! A mixture of experts: GEMMs on groups of rows whose sizes only the device knows, and the routed SwiGLU layer.

use super::alloc;
use super::dims::shape_error;
use super::fp8::{Fp8, grouped_mm_fp8};
use super::matmul::{accumulate_dots, gated_dots};
use super::quantised::{Quantised, grouped_mm_quantised};
use super::routing::sort_by_expert;
use crate::Result;
use crate::arrange::matrix_product;
use crate::prelude::*;

/// The weights of a layer, `[n, k]`, or of its experts, `[experts, n, k]`, in any form that has a product.
#[derive(Debug)]
#[non_exhaustive]
// A layer has a few, and a box would be in every caller's way.
#[allow(clippy::large_enum_variant)]
pub enum Weights<T: Element> {
    /// In the type of the activations.
    Plain(Tensor<T>),
    /// In fp8. The activations are then quantised too, along K as the weights are.
    Fp8(Fp8),
    /// In 4 to 8 bits, which the product converts to the type of the activations.
    Quantised(Quantised),
}

impl<T: Element> Weights<T> {
    /// The shape of the weights that these stand for.
    pub fn shape(&self) -> &[usize] {
        match self {
            Weights::Plain(weights) => weights.shape(),
            Weights::Fp8(weights) => weights.values.shape(),
            Weights::Quantised(weights) => weights.shape(),
        }
    }
}

/// `[rows, k]` as `[groups, rows, k]`: the rows between each two offsets, or without those, all as one group.
#[track_caller]
pub(super) fn by_group<T: Element, I: Integer, A>(
    x: View<T, A>,
    offsets: Option<View<I>>,
) -> View<T, A> {
    match offsets {
        Some(offsets) => x.jagged(0, offsets),
        None => x.unsqueeze(0),
    }
}

/// `x weight[g]^T` for the rows of each group `g`, which run from `offsets[g]` to `offsets[g + 1]`.
///
/// A group may be empty. A row that is in no group is not written.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [3, 1], &[1.0f32, 2.0, 3.0])?;
/// let weight = Tensor::from_slice(&device, [3, 1, 1], &[10.0, 20.0, 30.0])?;
/// let offsets = Tensor::from_slice(&device, [4], &[0, 2, 2, 3])?;
/// assert_eq!(ops::alloc::grouped_mm(&x, &weight, &offsets)?.to_vec()?, [10.0, 20.0, 90.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[kernel]
pub fn grouped_mm<T: Float, I: Integer>(
    #[shape(rows, k)] x: &Tensor<T>,
    #[shape(groups, n, k)] weight: &Tensor<T>,
    #[shape(groups + 1)] offsets: &Tensor<I>,
    #[shape(rows, n)] out: &mut Tensor<T>,
) {
    let weight = weight.permute((0, 2, 1));
    apply(
        matrix_product(x.jagged(0, offsets), weight, out.jagged(0, offsets)),
        |x, weight, out| {
            out.store(accumulate_dots(x, weight, out.shape()));
        },
    );
}

/// [`gated_mlp`](super::gated_mlp()) for groups of rows, which it gathers from `x`.
#[kernel]
fn grouped_gated_mlp<T: Float>(
    #[shape(_, k)] x: &Tensor<T>,
    #[shape(rows)] tokens: &Tensor<i32>,
    #[shape(groups, 2 * n, k)] weight: &Tensor<T>,
    #[shape(groups + 1)] offsets: &Tensor<i32>,
    #[shape(rows, n)] out: &mut Tensor<T>,
) {
    let x = x.lookup(0, tokens).jagged(0, offsets);
    let out = out.jagged(0, offsets);
    let weight = weight.permute((0, 2, 1));
    let (_, gate, _) = matrix_product(x, weight.slice(2, ..n), out);
    let (x, up, out) = matrix_product(x, weight.slice(2, n..), out);
    apply((x, gate, up, out), |x, gate, up, out| out.store(gated_dots(x, gate, up, out.shape())));
}

/// Adds up each token's rows of `y`, with their weights. A row of -1 adds nothing.
#[kernel]
fn combine<T: Float>(
    #[shape(_, hidden)] y: &Tensor<T>,
    #[shape(tokens, const top)] rows: &Tensor<i32>,
    #[shape(tokens, top)] weights: &Tensor<f32>,
    #[shape(tokens, hidden)] out: &mut Tensor<T>,
) {
    let block = block_size("block");
    let y = y.allow_out_of_range().lookup(0, rows).tile((1, .., block)).squeeze(1);
    apply((y, out.tile((1, block))), |y, out| {
        let weights = weights.index(0, program_id(0)).load().unsqueeze(1).to::<T::Acc>();
        out.store((y.load().to::<T::Acc>() * weights).or(0.0).sum(1).squeeze(1));
    });
}

/// The routed SwiGLU layer: for each token, the weighted sum of `(silu(x g^T) * (x u^T)) d^T` over its experts.
///
/// `x` and `out` are `[tokens, hidden]`. `ids` and `weights` are `[tokens, top]`, as [`route`](super::route()) gives
/// them. An id that is out of range, such as one of another GPU's experts, adds nothing. `gate_and_up` is
/// `[experts, 2 * inner, hidden]` with `g` first, and `down` is `[experts, hidden, inner]`.
pub fn moe<T: Float, I: Integer>(
    x: &Tensor<T>,
    ids: &Tensor<I>,
    weights: &Tensor<f32>,
    gate_and_up: &Weights<T>,
    down: &Weights<T>,
    out: &mut Tensor<T>,
) -> Result<()> {
    let shapes = [x.shape(), ids.shape(), gate_and_up.shape(), down.shape()];
    let (choices, experts, inner) = match shapes {
        [&[tokens, hidden], &[routed, _], up, &[experts, width, inner]]
            if (routed, width) == (tokens, hidden) && up == [experts, 2 * inner, hidden] =>
        {
            (ids.len(), experts, inner)
        }
        _ => {
            return Err(shape_error(format!(
                "moe: `x`, `ids`, `gate_and_up` and `down` are {shapes:?}, and must be [tokens, hidden], \
                 [tokens, top], [experts, 2 * inner, hidden] and [experts, hidden, inner]"
            )));
        }
    };
    let device = x.device();
    let mut offsets = Tensor::empty(device, [experts + 1])?;
    let mut tokens = Tensor::empty(device, [choices])?;
    let mut rows = Tensor::empty(device, ids.shape())?;
    sort_by_expert(ids, &mut offsets, &mut tokens, &mut rows)?;
    let gated = if let Weights::Plain(weight) = gate_and_up {
        let mut gated = Tensor::empty(device, [choices, inner])?;
        grouped_gated_mlp(x, &tokens, weight, &offsets, &mut gated)?;
        gated
    } else {
        alloc::silu_and_mul(&product(&alloc::embedding(x, &tokens)?, gate_and_up, &offsets)?)?
    };
    combine(&product(&gated, down, &offsets)?, &rows, weights, out)
}

fn product<T: Float>(
    x: &Tensor<T>,
    weights: &Weights<T>,
    offsets: &Tensor<i32>,
) -> Result<Tensor<T>> {
    let mut out = Tensor::empty(x.device(), [x.shape()[0], weights.shape()[1]])?;
    match weights {
        Weights::Plain(weight) => grouped_mm(x, weight, offsets, &mut out),
        Weights::Quantised(weight) => grouped_mm_quantised(x, weight, offsets, &mut out),
        Weights::Fp8(weight) => {
            let x = alloc::quantise_fp8(x, weight.scaling_of_inputs())?;
            grouped_mm_fp8(&x, weight, offsets, &mut out)
        }
    }?;
    Ok(out)
}
