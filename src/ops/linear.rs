//! The product of one pair of matrices, with a bias and an epilogue, by the kernel that suits its shape.

use super::copy;
use super::matmul::product;
use crate::arrange::{along, broadcast, matrix_product};
use crate::prelude::*;
use crate::{Closure, Constexpr, Error, ErrorKind, Result};

/// What [`linear_with`] does to each tile of sums before it is stored.
pub type Epilogue<T> = Closure<Tile<<T as Element>::Acc>, Tile<<T as Element>::Acc>>;

/// `a b`. `out` may have another type, such as `i32` for factors of `i8`.
pub fn mm<T: Number, U: Number>(a: &Tensor<T>, b: &Tensor<T>, out: &mut Tensor<U>) -> Result<()> {
    multiply(a, b, None, Finish(None), out)
}

/// As [`mm`], with the depth shared out among programs, whose sums a second step adds. [`mm`] and
/// [`linear`] do this by themselves where the depth is large, and the output too small to keep a GPU busy.
pub fn mm_split_k<T: Number, U: Number>(
    a: &Tensor<T>,
    b: &Tensor<T>,
    out: &mut Tensor<U>,
) -> Result<()> {
    kernels::mm_split_k(a, b, None, Finish(None), out)
}

/// `x weight^T + bias`, for a `weight` of `[n, k]`.
pub fn linear<T: Number>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    out: &mut Tensor<T>,
) -> Result<()> {
    multiply(x, &turned(x, weight)?, bias, Finish(None), out)
}

/// As [`linear`], with an epilogue, such as an activation, applied after the bias.
pub fn linear_with<T: Number, U: Number>(
    x: &Tensor<T>,
    weight: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    epilogue: &Epilogue<T>,
    out: &mut Tensor<U>,
) -> Result<()> {
    multiply(x, &turned(x, weight)?, bias, Finish(Some(epilogue)), out)
}

fn turned<T: Element>(x: &Tensor<T>, weight: &Tensor<T>) -> Result<Tensor<T>> {
    match (x.shape(), weight.shape()) {
        ([.., k], [_, depth]) if k == depth => weight.transpose(0, 1),
        (x, weight) => {
            let message = format!(
                "linear: `x` is {x:?} and `weight` is {weight:?}, and they must be [..., k] and [n, k]"
            );
            Err(Error::new(ErrorKind::Shape, message))
        }
    }
}

fn multiply<T: Number, U: Number>(
    a: &Tensor<T>,
    b: &Tensor<T>,
    bias: Option<&Tensor<T>>,
    finish: Finish<'_, T>,
    out: &mut Tensor<U>,
) -> Result<()> {
    let (&[k, n], false) = (b.shape(), a.device().is_cpu()) else {
        return kernels::mm(a, b, bias, finish, out);
    };
    let m = a.len() / k.max(1);
    let kernel = match gains_by_splitting([m, n, k]) && !a.device().holds_one_config() {
        true => kernels::mm_split_k,
        false => kernels::mm,
    };
    // A factor that many programs read repays a copy.
    let (left, right) = (realigned(a, n >= 256 && k >= 128)?, realigned(b, m >= 256 && k >= 128)?);
    kernel(left.as_ref().unwrap_or(a), right.as_ref().unwrap_or(b), bias, finish, out)
}

/// Whether a product is deep, and has too few tiles for a GPU: of the smallest, or else of those that are
/// large enough for tensor cores not to wait for their factors. A thin one waits for memory anyway.
fn gains_by_splitting([m, n, k]: [usize; 3]) -> bool {
    let tiles = |rows, columns| m.div_ceil(rows).saturating_mul(n.div_ceil(columns));
    k >= 2048 && tiles(64, 32) <= 48 || k >= 8192 && m.min(n) > 128 && tiles(128, 128) <= 96
}

/// A copy of a matrix whose rows start at multiples of 16 bytes, if neither its rows nor its columns do.
fn realigned<T: Element>(x: &Tensor<T>, worthwhile: bool) -> Result<Option<Tensor<T>>> {
    let (unit, mut shape) = (16 / T::DTYPE.size(), x.shape().to_vec());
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
struct Finish<'a, T: Element>(Option<&'a Epilogue<T>>);

impl<T: Element> Constexpr for Finish<'_, T> {
    fn key(self) -> u64 {
        self.0.map_or(0, Constexpr::key)
    }
}

impl<T: Number> Finish<'_, T> {
    fn apply(self, sum: Tile<T::Acc>, bias: Option<Tile<T>>) -> Tile<T::Acc> {
        let sum = bias.map_or(sum, |bias| sum + bias.to::<T::Acc>());
        self.0.map_or(sum, |epilogue| epilogue.call(sum))
    }
}

mod kernels {
    use super::*;

    #[kernel]
    pub(super) fn mm<T: Number, U: Number>(
        #[shape(..rows, k)] a: &Tensor<T>,
        #[shape(k, n)] b: &Tensor<T>,
        #[shape(n)] bias: Option<&Tensor<T>>,
        #[constexpr] finish: Finish<'_, T>,
        #[shape(..rows, n)] out: &mut Tensor<U>,
    ) {
        apply(matrix_product(a.flatten(..-1), b, out.flatten(..-1)), |a, b, out| {
            let bias = bias.map(|bias| bias.tile(out.size(1)).at(program_id(1)).load());
            out.store(finish.apply(product(a, b, out.shape()), bias));
        });
    }

    #[kernel]
    pub(super) fn mm_split_k<T: Number, U: Number>(
        #[shape(..rows, k)] a: &Tensor<T>,
        #[shape(k, n)] b: &Tensor<T>,
        #[shape(n)] bias: Option<&Tensor<T>>,
        #[constexpr] finish: Finish<'_, T>,
        #[shape(..rows, n)] out: &mut Tensor<U>,
    ) {
        let (a, out) = (a.flatten(..-1), out.flatten(..-1));
        let splits = block_size_among("splits", &[2, 3, 4, 6, 8, 16, 32, 64, 128]);
        let (bm, bn, bk) = (
            block_size_in("bm", 16..=256),
            block_size_among("bn", &[32, 64, 128, 160, 192, 256]),
            block_size_in("bk", 64..=128),
        );
        let partial = scratch::<T::Acc>((splits, out.shape()));
        let sums = arrange::matrices(partial, (bm, bn));
        let a = broadcast(along(a.tile((bm, bk)), 1), sums.shape());
        let b = broadcast(along(b.tile((bk, bn)), 0), sums.shape());
        apply((a, b, sums), |a, b, sums| {
            let share = a.size(0).div_ceil(splits);
            let (first, mut sum) = (program_id(0) * share, zeros::<T::Acc>(sums.shape()));
            for i in first..(first + share).min(a.size(0)) {
                sum += dot(a.at(i).load(), b.at(i).load());
            }
            sums.store(sum);
        });
        let (rows, columns) = ((32 / splits).max(1), 128);
        let partial = partial.tile((.., rows, columns)).squeeze(0);
        apply((partial, out.tile((rows, columns))), |partial, out| {
            let bias = bias.map(|bias| bias.tile(columns).at(program_id(1)).load());
            out.store(finish.apply(partial.load().sum(0).squeeze(0), bias));
        });
    }
}
