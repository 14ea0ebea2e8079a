//! GEMM with a bias and an epilogue.

use super::copy;
use super::dims::shape_error;
use super::matmul::accumulate_dots;
use crate::arrange::{along, broadcast, matrix_product};
use crate::prelude::*;
use crate::{Closure, Constexpr, Result};

/// What [`linear_with`] applies to each tile of the accumulator before it is stored.
pub type Epilogue<T> = Closure<Tile<<T as Element>::Acc>, Tile<<T as Element>::Acc>>;

/// The matrix product `a b`. `out` may have another type, such as `i32` for operands of `i8`.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let a = Tensor::from_slice(&device, [1, 2], &[100i8, 100])?;
/// let b = Tensor::from_slice(&device, [2, 2], &[1, 2, 3, 4])?;
/// let mut out = Tensor::<i32>::empty(&device, [1, 2])?;
/// ops::mm(&a, &b, &mut out)?;
/// assert_eq!(out.to_vec()?, [400, 600]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn mm<T: Number, U: Number>(a: &Tensor<T>, b: &Tensor<T>, out: &mut Tensor<U>) -> Result<()> {
    // A tile has at least 16 columns but may have one row, and the CPU pays for every one of them.
    if let (&[m, k], &[depth, 1], &[rows, 1]) = (a.shape(), b.shape(), out.shape())
        && (m, k) == (rows, depth)
        && a.device().is_cpu()
    {
        let [a, b] = [a, b].map(|factor| factor.transpose(0, 1));
        return multiply(&b?, &a?, None, OptionalEpilogue(None), &mut out.transpose(0, 1)?);
    }
    multiply(a, b, None, OptionalEpilogue(None), out)
}

/// As [`mm`], by split-K: programs each take a range of K, and a second step adds their partial
/// results. [`mm`] and [`linear`] need no such help: the tuner splits any product where that is faster.
pub fn mm_split_k<T: Number, U: Number>(
    a: &Tensor<T>,
    b: &Tensor<T>,
    out: &mut Tensor<U>,
) -> Result<()> {
    kernels::mm_split_k(a, b, None, OptionalEpilogue(None), out)
}

/// `x weight^T + bias`, for a `weight` of `[n, k]`.
///
/// ```
/// use ninetooth::{ops, prelude::*};
///
/// let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [1, 2], &[1.0f32, 2.0])?;
/// let weight = Tensor::from_slice(&device, [2, 2], &[1.0, 1.0, 0.0, 3.0])?;
/// let bias = Tensor::from_slice(&device, [2], &[10.0, 20.0])?;
/// let mut out = Tensor::empty(&device, [1, 2])?;
/// ops::linear(&x, &weight, Some(&bias), &mut out)?;
/// assert_eq!(out.to_vec()?, [13.0, 26.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn linear<T: Number>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    out: &mut Tensor<T>,
) -> Result<()> {
    multiply(x, &transposed_weight(x, weight)?, bias, OptionalEpilogue(None), out)
}

/// As [`linear`], with an epilogue, such as an activation, applied after the bias.
pub fn linear_with<T: Number, U: Number>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    epilogue: &Epilogue<T>,
    out: &mut Tensor<U>,
) -> Result<()> {
    multiply(x, &transposed_weight(x, weight)?, bias, OptionalEpilogue(Some(epilogue)), out)
}

fn transposed_weight<T: Element>(x: &Tensor<T>, weight: &Tensor<T>) -> Result<Tensor<T>> {
    match (x.shape(), weight.shape()) {
        ([.., k], [_, weight_k]) if k == weight_k => weight.transpose(0, 1),
        (x, weight) => {
            let message = format!(
                "linear: `x` is {x:?} and `weight` is {weight:?}, and they must be [..., k] and [n, k]"
            );
            Err(shape_error(message))
        }
    }
}

fn multiply<T: Number, U: Number>(
    a: &Tensor<T>,
    b: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    epilogue: OptionalEpilogue<'_, T>,
    out: &mut Tensor<U>,
) -> Result<()> {
    let (&[k, n], false) = (b.shape(), a.device().is_cpu()) else {
        return kernels::mm(a, b, bias, epilogue, out);
    };
    let m = a.len() / k.max(1);
    // An operand that many programs read is worth copying to aligned memory.
    let left = realigned(a, n >= 256 && k >= 128)?;
    let right = realigned(b, m >= 256 && k >= 128)?;
    kernels::mm(left.as_ref().unwrap_or(a), right.as_ref().unwrap_or(b), bias, epilogue, out)
}

/// Copies a matrix so that its rows start at multiples of 16 bytes, as TMA and vector loads need.
/// Returns `None` if its rows or its columns already do, or if the copy is not worthwhile.
fn realigned<T: Element>(x: &Tensor<T>, worthwhile: bool) -> Result<Option<Tensor<T>>> {
    let unit = 16 / T::DTYPE.size();
    let mut shape = x.shape().to_vec();
    let uneven =
        x.strides().iter().zip(&shape).filter(|&(stride, &size)| stride % unit != 0 && size > 1);
    let aligned = uneven.map(|(stride, _)| stride).eq([&1]);
    let Some(length) = shape.last_mut().filter(|_| worthwhile && !aligned && x.len() >= 1 << 16)
    else {
        return Ok(None);
    };
    let used = std::mem::replace(length, length.next_multiple_of(8 * unit));
    let mut aligned = Tensor::empty(x.device(), shape)?.slice(-1, ..used)?;
    copy(x, &mut aligned).map(|()| Some(aligned))
}

/// An epilogue, or none.
#[derive(Clone, Copy)]
struct OptionalEpilogue<'a, T: Element>(Option<&'a Epilogue<T>>);

impl<T: Element> Constexpr for OptionalEpilogue<'_, T> {
    fn key(self) -> u64 {
        self.0.map_or(0, Constexpr::key)
    }
}

impl<T: Number> OptionalEpilogue<'_, T> {
    fn apply(self, accumulator: Tile<T::Acc>, bias: Option<Tile<T>>) -> Tile<T::Acc> {
        let biased = bias.map_or(accumulator, |bias| accumulator + bias.to::<T::Acc>());
        self.0.map_or(biased, |epilogue| epilogue.call(biased))
    }
}

mod kernels {
    use super::*;

    #[kernel]
    pub(super) fn mm<T: Number, U: Number>(
        #[shape(..rows, k)] a: &Tensor<T>,
        #[shape(k, n)] b: &Tensor<T>,
        #[shape(n)] bias: Option<&Tensor<T>>,
        #[constexpr] epilogue: OptionalEpilogue<'_, T>,
        #[shape(..rows, n)] out: &mut Tensor<U>,
    ) {
        apply(matrix_product(a.flatten(..-1), b, out.flatten(..-1)), |a, b, out| {
            let bias = bias.map(|bias| bias.tile(out.size(1)).at(program_id(1)).load());
            out.store(epilogue.apply(accumulate_dots(a, b, out.shape()), bias));
        });
    }

    #[kernel]
    pub(super) fn mm_split_k<T: Number, U: Number>(
        #[shape(..rows, k)] a: &Tensor<T>,
        #[shape(k, n)] b: &Tensor<T>,
        #[shape(n)] bias: Option<&Tensor<T>>,
        #[constexpr] epilogue: OptionalEpilogue<'_, T>,
        #[shape(..rows, n)] out: &mut Tensor<U>,
    ) {
        let a = a.flatten(..-1);
        let out = out.flatten(..-1);
        let splits = block_size_among("splits", &[2, 3, 4, 6, 8, 16, 32, 64, 128]);
        let bm = block_size_in("bm", 16..=256);
        let bn = block_size_among("bn", &[32, 64, 128, 160, 192, 256]);
        let bk = block_size_in("bk", 64..=128);
        let partial = scratch::<T::Acc>((splits, out.shape()));
        let partial_tiles = arrange::matrices(partial, (bm, bn));
        let a = broadcast(along(a.tile((bm, bk)), 1), partial_tiles.shape());
        let b = broadcast(along(b.tile((bk, bn)), 0), partial_tiles.shape());
        apply((a, b, partial_tiles), |a, b, partial_tiles| {
            let tiles_per_split = a.size(0).div_ceil(splits);
            let first = program_id(0) * tiles_per_split;
            let mut accumulator = zeros::<T::Acc>(partial_tiles.shape());
            for i in first..(first + tiles_per_split).min(a.size(0)) {
                accumulator += dot(a.at(i).load(), b.at(i).load());
            }
            partial_tiles.store(accumulator);
        });
        let rows = (32 / splits).max(1);
        let columns = 128;
        let partial = partial.tile((.., rows, columns)).squeeze(0);
        apply((partial, out.tile((rows, columns))), |partial, out| {
            let bias = bias.map(|bias| bias.tile(columns).at(program_id(1)).load());
            out.store(epilogue.apply(partial.load().sum(0).squeeze(0), bias));
        });
    }
}
