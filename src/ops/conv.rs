//! Convolution as an implicit GEMM: a window arrangement, followed by the arrangement of a GEMM. A
//! depthwise one has no sum over channels, and so is element-wise work on the same windows.

use super::conv_settings::{Conv, Conv1d};
use super::copy;
use super::dims::shape_error;
use super::matmul::accumulate_dots;
use super::pool::Pair;
use super::strips;
use crate::Result;
use crate::arrange::{along, broadcast, matrices, matrix_product, sliding_windows};
use crate::prelude::*;

/// Smaller images would leave much of a tile empty, if each were a GEMM of its own.
const LEAST_PIXELS: usize = 256;

/// The im2col tensor of `[n, h, w, c]` images, `[r, s, c, n down across]`, which is never stored.
#[track_caller]
fn im2col<T: Element>(
    x: View<T>,
    (r, s): (Sym, Sym),
    (down, across): (Sym, Sym),
    settings: [Pair; 3],
) -> View<T> {
    let [stride, padding, dilation] = settings.map(|pair| pair.0.map(usize::from));
    let padded = x.permute((0, 3, 1, 2)).pad(([(0, 0); 2], padding.map(|amount| (amount, amount))));
    let windows = sliding_windows(padded, (r, s), stride, dilation);
    require!(down == windows.size(2) && across == windows.size(3));
    windows.slice(2, ..down).slice(3, ..across).permute((4, 5, 1, 0, 2, 3)).flatten(3..)
}

/// `[n, k, down, across]` as a matrix with a row for each filter.
#[track_caller]
fn by_filter<T: Element>(out: ViewMut<T>) -> ViewMut<T> {
    out.permute((1, 0, 2, 3)).flatten(1..)
}

#[track_caller]
fn biased<T: Float>(accumulator: Tile<T::Acc>, bias: Option<Tile<T>>) -> Tile<T::Acc> {
    bias.map_or(accumulator, |bias| accumulator + bias.to::<T::Acc>())
}

mod kernels {
    use super::*;

    #[kernel]
    pub(super) fn conv2d<T: Float>(
        #[shape(n, _, _, c)] x: &Tensor<T>,
        #[shape(k, r, s, c)] weight: &Tensor<T>,
        #[shape(k)] bias: Option<&Tensor<T>>,
        #[shape(n, k, down, across)] out: &mut Tensor<T>,
        #[constexpr] stride: Pair,
        #[constexpr] padding: Pair,
        #[constexpr] dilation: Pair,
    ) {
        let windows = im2col(x, (r, s), (down, across), [stride, padding, dilation]).flatten(..3);
        let out = by_filter(out);
        apply(matrix_product(weight.flatten(1..), windows, out), |weight, windows, out| {
            let bias =
                bias.map(|bias| bias.tile(out.size(0)).at(program_id(0)).load().unsqueeze(1));
            out.store(biased(accumulate_dots(weight, windows, out.shape()), bias));
        });
    }

    /// Filters of one pixel, over images whose pixels are contiguous: a GEMM for each image.
    #[kernel]
    pub(super) fn pointwise_conv2d<T: Float>(
        #[shape(n, c, h, w)] x: &Tensor<T>,
        #[shape(k, c, 1, 1)] weight: &Tensor<T>,
        #[shape(k)] bias: Option<&Tensor<T>>,
        #[shape(n, k, h, w)] out: &mut Tensor<T>,
    ) {
        let weight = broadcast(weight.squeeze((2, 3)), (n, k, c));
        apply(matrix_product(weight, x.flatten(2..), out.flatten(2..)), |weight, x, out| {
            let bias =
                bias.map(|bias| bias.tile(out.size(0)).at(program_id(1)).load().unsqueeze(1));
            out.store(biased(accumulate_dots(weight, x, out.shape()), bias));
        });
    }

    /// A batch of GEMMs, with one for each group.
    #[kernel]
    pub(super) fn grouped_conv2d<T: Float>(
        #[shape(n, _, _, groups * c)] x: &Tensor<T>,
        #[shape(k, r, s, c)] weight: &Tensor<T>,
        #[shape(k)] bias: Option<&Tensor<T>>,
        #[shape(n, k, down, across)] out: &mut Tensor<T>,
        #[constexpr] stride: Pair,
        #[constexpr] padding: Pair,
        #[constexpr] dilation: Pair,
    ) {
        let windows = im2col(x, (r, s), (down, across), [stride, padding, dilation]);
        let windows = windows.unflatten(2, (groups, c)).permute((2, 0, 1, 3, 4)).flatten(1..4);
        let weight = weight.flatten(1..).unflatten(0, (groups, ..));
        let out = by_filter(out).unflatten(0, (groups, ..));
        apply(matrix_product(weight, windows, out), |weight, windows, out| {
            let bias = bias.map(|bias| {
                let tiles = bias.unflatten(0, (groups, ..)).tile((1, out.size(0)));
                tiles.at((program_id(0), program_id(1))).load().transpose()
            });
            out.store(biased(accumulate_dots(weight, windows, out.shape()), bias));
        });
    }

    /// A depthwise one with a small filter for each channel.
    #[kernel]
    pub(super) fn depthwise_strips<T: Float>(
        #[shape(n, c, _, _)] x: &Tensor<T>,
        #[shape(c, 1, r, s)] weight: &Tensor<T>,
        #[shape(c)] bias: Option<&Tensor<T>>,
        #[shape(n, c, down, across)] out: &mut Tensor<T>,
        #[constexpr] size: Pair,
        #[constexpr] stride: Pair,
        #[constexpr] padding: Pair,
        #[constexpr] dilation: Pair,
    ) {
        let [size, stride, padding, dilation] =
            [size, stride, padding, dilation].map(|pair| pair.0.map(usize::from));
        let padded = x.pad_with(([(0, 0); 2], padding.map(|amount| (amount, amount))), 0.0);
        let windows = sliding_windows(padded, size, stride, dilation);
        require!(
            r == size[0] && s == size[1] && down == windows.size(2) && across == windows.size(3)
        );
        strips::for_each_window(padded, [size, stride, dilation], out, |image, values| {
            let weight = |tap: usize| weight.at((image[1], 0, tap / size[1], tap % size[1])).load();
            let terms = values.into_iter().enumerate();
            let sum = terms.fold(zeros(()), |sum, (tap, value)| value.fma(weight(tap).to(), sum));
            biased(sum, bias.map(|bias| bias.at(image[1]).load()))
        });
    }

    /// Tiles have filters along one side and pixels along the other, so either may be contiguous.
    #[kernel]
    pub(super) fn depthwise_conv2d<T: Float>(
        #[shape(n, _, _, c)] x: &Tensor<T>,
        #[shape(k, const r, const s, 1)] weight: &Tensor<T>,
        #[shape(k)] bias: Option<&Tensor<T>>,
        #[shape(n, k, down, across)] out: &mut Tensor<T>,
        #[constexpr] stride: Pair,
        #[constexpr] padding: Pair,
        #[constexpr] dilation: Pair,
        #[constexpr] filters_per_channel: usize,
    ) {
        let filters = block_size_in("filters", 1..=256);
        let pixels = block_size_in("pixels", 1..=2048);
        require!(k == c * filters_per_channel);
        let windows = im2col(x, (r, s), (down, across), [stride, padding, dilation]).flatten(..2);
        let windows = windows.unsqueeze(2).expand((.., .., filters_per_channel, ..)).flatten(1..3);
        let taps = along(matrices(windows, (filters, pixels)), 0).squeeze(0);
        apply((taps, by_filter(out).tile((filters, pixels))), |taps, out| {
            let weights = weight.flatten(1..).tile((filters, 1));
            let mut sum = zeros::<T::Acc>(out.shape());
            for tap in 0..r * s {
                let weight = weights.at((program_id(0), tap)).load().to::<T::Acc>();
                sum = taps.at(tap).load().to::<T::Acc>().fma(weight, sum);
            }
            let bias = bias.map(|bias| bias.tile(filters).at(program_id(0)).load().unsqueeze(1));
            out.store(biased(sum, bias));
        });
    }
}

/// The cross-correlation of `[n, c, h, w]` images with `[k, c / groups, r, s]` filters, as in PyTorch.
///
/// It is fastest if both are channels-last in memory. Other layouts are copied to that one first,
/// except for a depthwise convolution, and for most with filters of one pixel.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [1, 1, 2, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// let weight = Tensor::from_slice(&device, [1, 1, 2, 2], &[1.0; 4])?;
/// let mut out = Tensor::empty(&device, [1, 1, 1, 2])?;
/// ops::conv2d(&x, &weight, None, ops::Conv::default(), &mut out)?;
/// assert_eq!(out.to_vec()?, [12.0, 16.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn conv2d<T: Float>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    conv: Conv,
    out: &mut Tensor<T>,
) -> Result<()> {
    conv.output_shape(x.shape(), weight.shape())?;
    let [stride, padding, dilation] = [conv.stride, conv.padding, conv.dilation].map(Pair);
    let filters_per_group = weight.shape()[0] / conv.groups;
    let channels_per_group = weight.shape()[1];
    let is_grouped = conv.groups > 1 && channels_per_group > 0;
    if is_grouped && channels_per_group == 1 && filters_per_group > 0 {
        let size = [2, 3].map(|dim| u16::try_from(weight.shape()[dim]).unwrap_or(u16::MAX));
        if filters_per_group == 1 && strips::suit(x, [size, conv.stride, conv.dilation]) {
            return kernels::depthwise_strips(
                x,
                weight,
                bias,
                out,
                Pair(size),
                stride,
                padding,
                dilation,
            );
        }
        let x = x.permute([0, 2, 3, 1])?;
        let weight = weight.permute([0, 2, 3, 1])?;
        return kernels::depthwise_conv2d(
            &x,
            &weight,
            bias,
            out,
            stride,
            padding,
            dilation,
            filters_per_group,
        );
    }
    let is_pointwise =
        weight.shape()[2..] == [1, 1] && conv.stride == [1, 1] && conv.padding == [0, 0];
    let pixels = x.shape()[2] * x.shape()[3];
    if is_pointwise
        && !is_grouped
        && x.strides()[1] == pixels
        && pixels >= LEAST_PIXELS
        && pixels.is_multiple_of(8)
    {
        return kernels::pointwise_conv2d(x, weight, bias, out);
    }
    let kernel = if is_grouped { kernels::grouped_conv2d } else { kernels::conv2d };
    kernel(&channels_last(x)?, &channels_last(weight)?, bias, out, stride, padding, dilation)
}

/// As [`conv2d`], for `[n, c, length]` sequences and `[k, c / groups, s]` filters.
pub fn conv1d<T: Float>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    conv: Conv1d,
    out: &mut Tensor<T>,
) -> Result<()> {
    let expected = conv.output_shape(x.shape(), weight.shape())?;
    if out.shape() != expected {
        let got = out.shape();
        return Err(shape_error(format!("conv1d: `out` is {got:?}, and must be {expected:?}")));
    }
    conv2d(&as_images(x)?, &as_images(weight)?, bias, conv.0, &mut as_images(out)?)
}

/// Sequences as images of one row.
fn as_images<T: Element>(x: &Tensor<T>) -> Result<Tensor<T>> {
    x.expand([&[1], x.shape()].concat())?.permute([1, 2, 0, 3])
}

fn channels_last<T: Element>(x: &Tensor<T>) -> Result<Tensor<T>> {
    let view = x.permute([0, 2, 3, 1])?;
    if view.strides()[3] == 1 || view.shape()[3] % 2 == 1 {
        return Ok(view);
    }
    let mut packed = Tensor::empty(x.device(), view.shape())?;
    copy(&view, &mut packed).map(|()| packed)
}
