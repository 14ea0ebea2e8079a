//! Matrices in fp8 with `f32` scales: their quantisers, and their products.

use super::dims::{as_one_group, shape_error};
use super::experts::by_group;
use crate::Result;
use crate::arrange::{along, each_row, matrices, rows};
use crate::prelude::*;
use crate::traits::Size;

/// The rows and the columns that share a scale, where blocks do.
const BLOCK: usize = 128;

/// The largest `F8E4M3`.
const LARGEST: f64 = 448.0;

/// A block of smaller magnitudes is scaled as if it had this one, so that no scale is 0.
const LEAST_MAGNITUDE: f32 = 1e-30;

/// Matrices whose elements are `values` times `scales`.
///
/// For `values` of `[..., n, k]`, `scales` has the same rank, and its last two sizes say what shares a scale. They are
/// `n`, `ceil(n / 128)` or 1, and `ceil(k / 128)` or 1.
#[derive(Debug)]
pub struct Fp8 {
    /// The elements before they are scaled.
    pub values: Tensor<F8E4M3>,
    /// What they are multiplied by. Checkpoints call it `weight_scale_inv` or `weight_scale`.
    pub scales: Tensor<f32>,
}

/// The elements that share a scale, in what [`alloc::quantise_fp8`](super::alloc::quantise_fp8) makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// A row.
    Row,
    /// 1 by 128, as for the activations of DeepSeek-V3.
    Group,
    /// 128 by 128, as for its weights.
    Block,
}

impl Fp8 {
    /// How to quantise the activations that these weights multiply.
    pub fn scaling_of_inputs(&self) -> Scaling {
        if self.scales.shape().last() == Some(&1) { Scaling::Row } else { Scaling::Group }
    }

    pub(super) fn empty(device: &Device, shape: &[usize], scaling: Scaling) -> Result<Fp8> {
        let (batch, [n, k]) = matrix_sizes(shape)?;
        let [down, across] = [n, k].map(|size| size.div_ceil(BLOCK));
        let scales = |sizes: [usize; 2]| Tensor::empty(device, [batch, &sizes].concat());
        let scales = match scaling {
            Scaling::Row => scales([n, 1])?,
            Scaling::Block => scales([down, across])?,
            // The product loads a column of these at a time, which TMA needs to be aligned.
            Scaling::Group => {
                scales([across, n.next_multiple_of(4)])?.slice(-1, ..n)?.transpose(-2, -1)?
            }
        };
        Ok(Fp8 { values: Tensor::empty(device, shape)?, scales })
    }

    /// Whether 128 rows share a scale, and whether there is one for each 128 columns.
    fn blocks(&self) -> Result<[bool; 2]> {
        let (batch, [n, k]) = matrix_sizes(self.values.shape())?;
        match self.scales.shape().split_last_chunk() {
            Some((same, &[down, across]))
                if same == batch
                    && [n, n.div_ceil(BLOCK), 1].contains(&down)
                    && [k.div_ceil(BLOCK), 1].contains(&across) =>
            {
                Ok([down != n && down == n.div_ceil(BLOCK), across != 1])
            }
            _ => Err(shape_error(format!(
                "fp8 values of {:?} cannot have scales of {:?}: the last two sizes must be {n}, {} or 1, and {} or 1",
                self.values.shape(),
                self.scales.shape(),
                n.div_ceil(BLOCK),
                k.div_ceil(BLOCK)
            ))),
        }
    }

    /// The scales, repeated to one for each `height` rows, in so many columns.
    fn scales_for(&self, height: usize, columns: usize) -> Result<Tensor<f32>> {
        let (batch, [n, _]) = matrix_sizes(self.values.shape())?;
        self.scales.expand([batch, &[n.div_ceil(height), columns]].concat())
    }
}

fn matrix_sizes(shape: &[usize]) -> Result<(&[usize], [usize; 2])> {
    let sizes = shape.split_last_chunk().map(|(batch, &sizes)| (batch, sizes));
    sizes.ok_or_else(|| shape_error(format!("fp8 values must be [..., n, k], not {shape:?}")))
}

/// Quantises `x`, with a scale for each row, 1 by 128 or 128 by 128 elements, as the shape of `out.scales` says. A
/// scale is the largest magnitude of its elements, divided by 448.
pub fn quantise_fp8<T: Float>(x: &Tensor<T>, out: &mut Fp8) -> Result<()> {
    #[kernel]
    fn quantise_rows<T: Float>(
        #[shape(..batch, k)] x: &Tensor<T>,
        #[shape(..batch, k)] values: &mut Tensor<F8E4M3>,
        #[shape(..batch, 1)] scales: &mut Tensor<f32>,
    ) {
        apply((rows(x), rows(values), each_row(scales)), |x, values, scale| {
            let mut largest = scalar(LEAST_MAGNITUDE);
            for i in 0..x.size(0) {
                largest = largest.max(x.at(i).load().to::<f32>().abs().amax(-1));
            }
            scale.store(largest / LARGEST);
            for i in 0..x.size(0) {
                values.at(i).store(x.at(i).load().to::<f32>() * (LARGEST / largest));
            }
        });
    }

    #[kernel]
    fn quantise_blocks<T: Float>(
        #[shape(..batch, n, k)] x: &Tensor<T>,
        #[constexpr] rows_share: bool,
        #[shape(..batch, n, k)] values: &mut Tensor<F8E4M3>,
        #[shape(..batch, _, _)] scales: &mut Tensor<f32>,
    ) {
        let rows = block_size_in("rows", if rows_share { BLOCK } else { 1 }..=BLOCK);
        let (height, count) =
            if rows_share { (rows / BLOCK, n.div_ceil(BLOCK)) } else { (rows, n) };
        require!(scales.size(-2) == count && scales.size(-1) == k.div_ceil(BLOCK));
        let scales = matrices(scales, (height, 1));
        let tiles = (matrices(x, (rows, BLOCK)), matrices(values, (rows, BLOCK)), scales);
        apply(tiles, |x, values, scale| {
            let x = x.load().to::<f32>();
            let largest = if rows_share { x.abs().amax(1).amax(0) } else { x.abs().amax(1) };
            let largest = largest.max(LEAST_MAGNITUDE);
            scale.store(largest / LARGEST);
            values.store(x * (LARGEST / largest));
        });
    }

    match out.blocks()? {
        [false, false] => quantise_rows(x, &mut out.values, &mut out.scales),
        [rows_share, _] => quantise_blocks(x, rows_share, &mut out.values, &mut out.scales),
    }
}

/// `x weight^T`, for an `x` of `[..., m, k]` and a `weight` of `[n, k]`. No two rows of `x` share a scale, unless all do.
///
/// ```
/// use ninetooth::ops::{Scaling, alloc};
/// use ninetooth::prelude::*;
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [1, 2], &[7.0f32, 14.0])?;
/// let weight = Tensor::from_slice(&device, [2, 2], &[448.0f32, 2.0, 0.0, -1.0])?;
/// let x = alloc::quantise_fp8(&x, Scaling::Group)?;
/// let weight = alloc::quantise_fp8(&weight, Scaling::Block)?;
/// assert_eq!(alloc::linear_fp8::<f32>(&x, &weight)?.to_vec()?, [3164.0, -14.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn linear_fp8<T: Float>(x: &Fp8, weight: &Fp8, out: &mut Tensor<T>) -> Result<()> {
    let values = as_one_group("linear_fp8", &weight.values)?;
    weight.blocks()?;
    let weight = Fp8 { values, scales: as_one_group("linear_fp8", &weight.scales)? };
    product::<T, i32>(x, &weight, None, out)
}

/// [`grouped_mm`](super::grouped_mm()) in fp8, with scales as in [`linear_fp8`].
pub fn grouped_mm_fp8<T: Float, I: Integer>(
    x: &Fp8,
    weight: &Fp8,
    offsets: &Tensor<I>,
    out: &mut Tensor<T>,
) -> Result<()> {
    product(x, weight, Some(offsets), out)
}

fn product<T: Float, I: Integer>(
    x: &Fp8,
    weight: &Fp8,
    offsets: Option<&Tensor<I>>,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn mm_fp8<T: Float, I: Integer>(
        #[shape(..rows, k)] x: &Tensor<F8E4M3>,
        #[shape(..rows, columns)] x_scales: &Tensor<f32>,
        #[shape(groups, n, k)] weight: &Tensor<F8E4M3>,
        #[shape(groups, _, columns)] weight_scales: &Tensor<f32>,
        #[shape(groups + 1)] offsets: Option<&Tensor<I>>,
        #[constexpr] rows_share: bool,
        #[constexpr] along_k: bool,
        #[shape(..rows, n)] out: &mut Tensor<T>,
    ) {
        let bm = block_size_in("bm", 1..=256);
        let bn = block_size_in("bn", 16..=if rows_share { BLOCK } else { 256 });
        let out = matrices(by_group(out.flatten(..-1), offsets), (bm, bn));
        let x = matrices(by_group(x.flatten(..-1), offsets), (bm, BLOCK));
        let x = along(x, 2).expand(out.shape());
        let x_scales = matrices(by_group(x_scales.flatten(..-1), offsets), (bm, 1));
        let x_scales = along(x_scales, 2).expand(out.shape());
        let weight = along(matrices(weight.permute((0, 2, 1)), (BLOCK, bn)), 1).expand(out.shape());
        apply((x, x_scales, weight, out), |x, x_scales, weight, out| {
            let own = weight_scales.index(0, program_id(0)).permute((1, 0));
            let scales = |i: Sym| {
                let of_weights = match rows_share {
                    true => own.at((i, program_id(2) * bn / BLOCK)).load(),
                    false => own.tile((1, bn)).at((i, program_id(2))).load(),
                };
                x_scales.at(i).load() * of_weights.or(0.0)
            };
            let mut sum = zeros::<f32>((bm, bn));
            for i in 0..x.size(0) {
                let part = dot(x.at(i).load(), weight.at(i).load());
                sum = if along_k { part.fma(scales(i), sum) } else { sum + part };
            }
            out.store(if along_k { sum } else { sum * scales(0.sym()) });
        });
    }

    let [_, x_along_k] = x.blocks()?;
    let [rows_share, weight_along_k] = weight.blocks()?;
    let along_k = x_along_k || weight_along_k;
    let (_, [_, k]) = matrix_sizes(x.values.shape())?;
    let columns = if along_k { k.div_ceil(BLOCK) } else { 1 };
    let x_scales = x.scales_for(1, columns)?;
    let weight_scales = weight.scales_for(if rows_share { BLOCK } else { 1 }, columns)?;
    let (x, weight) = (&x.values, &weight.values);
    mm_fp8(x, &x_scales, weight, &weight_scales, offsets, rows_share, along_k, out)
}
