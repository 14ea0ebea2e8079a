//! Converts tiles of quantised weights, and multiplies by them.

use super::Quantised;
use super::format::{Format, Plane};
use super::repack::{SPAN, with_experts};
use crate::arrange::{along, matrices};
use crate::mx::decode_e8m0;
use crate::ops::dims::shape_error;
use crate::ops::experts::by_group;
use crate::prelude::*;
use crate::{DType, Result};

/// `x weight^T`, for an `x` of `[..., k]` and a `weight` of `[n, k]`. Each weight is first rounded to `T`.
pub fn linear_quantised<T: Float>(
    x: &Tensor<T>,
    weight: &Quantised,
    out: &mut Tensor<T>,
) -> Result<()> {
    product::<T, i32>(x, weight, None, out)
}

/// [`grouped_mm`](crate::ops::grouped_mm()) with quantised weights of `[groups, n, k]`.
pub fn grouped_mm_quantised<T: Float, I: Integer>(
    x: &Tensor<T>,
    weight: &Quantised,
    offsets: &Tensor<I>,
    out: &mut Tensor<T>,
) -> Result<()> {
    product(x, weight, Some(offsets), out)
}

fn product<T: Float, I: Integer>(
    x: &Tensor<T>,
    weight: &Quantised,
    groups: Option<&Tensor<I>>,
    out: &mut Tensor<T>,
) -> Result<()> {
    #[kernel]
    fn mm_quantised<T: Float, I: Integer>(
        #[shape(..rows, _)] x: &Tensor<T>,
        #[constexpr] format: Format,
        #[shape(experts, n, _)] low: &Tensor<u32>,
        #[shape(experts, n, _)] high: Option<&Tensor<u32>>,
        #[shape(experts, n, _)] scales: Option<&Tensor<u16>>,
        #[shape(experts, n, _)] offsets: Option<&Tensor<u16>>,
        #[shape(experts, n, _)] fine_scales: Option<&Tensor<u8>>,
        #[shape(experts, n, _)] fine_offsets: Option<&Tensor<u8>>,
        #[shape(experts + 1)] groups: Option<&Tensor<I>>,
        #[shape(..rows, n)] out: &mut Tensor<T>,
    ) {
        let planes = Planes { format, low, high, scales, offsets, fine_scales, fine_offsets };
        let bm = block_size_in("bm", 1..=256);
        let bn = block_size_in("bn", 16..=256);
        let bk = planes.block_size();
        let out = matrices(by_group(out.flatten(..-1), groups), (bm, bn));
        let x = along(matrices(by_group(x.flatten(..-1), groups), (bm, bk)), 2).expand(out.shape());
        apply((x, out), |x, out| {
            let mut sum = zeros::<T::Acc>(out.shape());
            for i in 0..x.size(0) {
                let weights = planes.load::<T>([program_id(0), program_id(2), i], [bn, bk]);
                sum += dot(x.at(i).load().or(0.0), weights.transpose());
            }
            out.store(sum);
        });
    }

    let Quantised { shape, format, low, high, scales, offsets, fine_scales, fine_offsets } = weight;
    if shape.len() != 2 + usize::from(groups.is_some()) || shape.last() != x.shape().last() {
        let expected = if groups.is_some() { "[groups, n, k]" } else { "[n, k]" };
        return Err(shape_error(format!(
            "`x` is {:?} and the quantised `weight` is {shape:?}, and they must be [..., k] and {expected}",
            x.shape()
        )));
    }
    let [scales, offsets] = [scales, offsets].map(Option::as_ref);
    let [fine_scales, fine_offsets] = [fine_scales, fine_offsets].map(Option::as_ref);
    let high = high.as_ref();
    mm_quantised(x, *format, low, high, scales, offsets, fine_scales, fine_offsets, groups, out)
}

/// The weights as the products see them. In `f32` those of GGUF have the values that ggml gives them.
pub fn dequantise<T: Float>(weight: &Quantised, out: &mut Tensor<T>) -> Result<()> {
    #[kernel]
    fn dequantise<T: Float>(
        #[constexpr] format: Format,
        #[shape(experts, n, _)] low: &Tensor<u32>,
        #[shape(experts, n, _)] high: Option<&Tensor<u32>>,
        #[shape(experts, n, _)] scales: Option<&Tensor<u16>>,
        #[shape(experts, n, _)] offsets: Option<&Tensor<u16>>,
        #[shape(experts, n, _)] fine_scales: Option<&Tensor<u8>>,
        #[shape(experts, n, _)] fine_offsets: Option<&Tensor<u8>>,
        #[shape(experts, n, _)] out: &mut Tensor<T>,
    ) {
        let planes = Planes { format, low, high, scales, offsets, fine_scales, fine_offsets };
        let tile = [block_size_in("bn", 16..=64), planes.block_size()];
        apply(matrices(out, tile), |out| {
            out.store(planes.load::<T>([0, 1, 2].map(program_id), tile));
        });
    }

    let Quantised { shape, format, low, high, scales, offsets, fine_scales, fine_offsets } = weight;
    if out.shape() != shape {
        let message = format!("dequantise: `out` is {:?}, and must be {shape:?}", out.shape());
        return Err(shape_error(message));
    }
    let [scales, offsets] = [scales, offsets].map(Option::as_ref);
    let [fine_scales, fine_offsets] = [fine_scales, fine_offsets].map(Option::as_ref);
    let out = &mut with_experts(out)?;
    dequantise(*format, low, high.as_ref(), scales, offsets, fine_scales, fine_offsets, out)
}

/// A [`Quantised`] inside a kernel.
#[derive(Clone, Copy)]
struct Planes {
    format: Format,
    low: View<u32>,
    high: Option<View<u32>>,
    scales: Option<View<u16>>,
    offsets: Option<View<u16>>,
    fine_scales: Option<View<u8>>,
    fine_offsets: Option<View<u8>>,
}

impl Planes {
    /// The columns of a tile.
    fn block_size(self) -> Sym {
        block_size_in("bk", if self.high.is_some() { SPAN } else { 64 }..=256)
    }

    /// A tile of `[bn, bk]` weights, by its expert and its place. It has zeros past the edges.
    fn load<T: Float>(self, place: [Sym; 3], [bn, bk]: [Sym; 2]) -> Tile<T> {
        let format = self.format;
        let tile = Part { format, place, bn, bk };
        let low = tile.load(self.low, Plane::Low);
        let high = self.high.map(|high| tile.load(high, Plane::High));
        let values = match T::DTYPE {
            _ if format.is_mxfp4() => e2m1(low).to::<T>(),
            DType::F16 => integers::<f16>(format, low, high).to(),
            _ => integers::<bf16>(format, low, high).to(),
        };
        let coarse = |view: Option<View<u16>>, plane| {
            view.map(|view| match format {
                Format::Int4 { is_bf16: true, .. } => tile.load(view, plane).bitcast::<bf16>().to(),
                _ => tile.load(view, plane).bitcast::<f16>().to::<f32>(),
            })
        };
        let fine = |view: Option<View<u8>>, plane| {
            view.map(|view| match format.is_mxfp4() {
                true => decode_e8m0(tile.load(view, plane)),
                false => tile.load(view, plane).bitcast::<i8>().to(),
            })
        };
        let product = |factors: [Option<Tile<f32>>; 2]| {
            let product = factors.into_iter().flatten().reduce(|a, b| a * b);
            product.map(|product| product.to::<T>().unsqueeze(2))
        };
        let scale = [coarse(self.scales, Plane::Scales), fine(self.fine_scales, Plane::FineScales)];
        let scale = product(scale).expect("every format has scales");
        let offset =
            [coarse(self.offsets, Plane::Offsets), fine(self.fine_offsets, Plane::FineOffsets)];
        let values = values.reshape((bn, scale.size(1), ..));
        let weights = match (product(offset), format) {
            (None, _) => values * scale,
            (Some(zero), Format::Int4 { .. }) => (values + 8.0 - zero) * scale,
            (Some(offset), _) => values * scale - offset,
        };
        weights.reshape((bn, bk))
    }
}

/// Where a tile of weights is.
#[derive(Clone, Copy)]
struct Part {
    format: Format,
    place: [Sym; 3],
    bn: Sym,
    bk: Sym,
}

impl Part {
    /// The elements of a plane that are for its weights. Several tiles may share one column.
    fn load<U: Integer>(self, view: View<U>, plane: Plane) -> Tile<U> {
        let Part { format, place: [expert, down, across], bn, bk } = self;
        let weights = format.weights_per_element(plane).unwrap_or(1);
        let columns = (bk / weights).max(1);
        let tiles = view.index(0, expert).tile((bn, columns));
        tiles.at((down, across / (columns * weights / bk).max(1))).load().or(0)
    }
}

/// Each word once for each pair of fields in it, shifted so that the pair is at bits 0 and 16. The pairs are in the
/// order of their columns.
fn pairs(words: Tile<u32>, bits: usize) -> Tile<u32> {
    let shifts = (arange(16 / bits) * bits).to::<u32>().unsqueeze(1);
    (words.reshape((words.size(0), .., 1, 4)) >> shifts).reshape((words.size(0), ..))
}

/// `code - zero`, which is exact in either 16-bit float.
///
/// A field becomes a float by taking the low bits of a power of two whose last place is 1, or 16 for the high bits.
fn integers<H: Float>(format: Format, low: Tile<u32>, high: Option<Tile<u32>>) -> Tile<H> {
    let added_to = |power: f64, words, bits: usize| {
        let in_both_halves = |half: u64| scalar(half as u32 * 0x1_0001);
        let fields = pairs(words, bits) & in_both_halves((1 << bits) - 1);
        (fields | in_both_halves(H::from_f64(power).to_raw())).bitcast::<H>()
    };
    let power = if H::DTYPE == DType::F16 { 1024.0 } else { 128.0 };
    let excess = power + format.zero() as f64;
    let low = added_to(power, low, 4);
    high.map_or(low - excess, |high| {
        low + (added_to(16.0 * power, high, format.high_bits()) - (16.0 * power + excess))
    })
}

/// As [`decode_e2m1`](crate::mx::decode_e2m1), for codes in the order of a plane.
fn e2m1(words: Tile<u32>) -> Tile<bf16> {
    let codes = pairs(words, 4);
    (((codes & 0x0007_0007) << 6) | ((codes & 0x0008_0008) << 12)).bitcast::<bf16>()
        * 2f64.powi(126)
}
