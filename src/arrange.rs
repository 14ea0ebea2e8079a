//! The usual arrangements, as functions on views. Each is a few lines of the public language.
//!
//! They share block sizes by name, so views that go through the same function get the same grid.

pub use ninetooth_core::language::{Evaluation, evaluate};

use crate::traits::Sizes;
use crate::{
    Element, Shape, Sym, View, ViewMut, Windows, block_size, block_size_among, block_size_from,
    block_size_in,
};

/// For element-wise kernels: each program gets `"block"` elements, in row-major order.
///
/// ```
/// # use ninetooth::prelude::*;
/// #[kernel]
/// fn double(#[shape(..dims)] x: &Tensor<f32>, #[shape(..dims)] out: &mut Tensor<f32>) {
///     apply((arrange::elements(x), arrange::elements(out)), |x, out| out.store(x.load() * 2.0));
/// }
///
/// # let device = Device::best()?;
/// let x = Tensor::from_slice(&device, [2, 2], &[1.0, 2.0, 3.0, 4.0])?;
/// let mut out = Tensor::empty(&device, [2, 2])?;
/// double(&x, &mut out)?;
/// assert_eq!(out.to_vec()?, [2.0, 4.0, 6.0, 8.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[track_caller]
pub fn elements<T: Element, A>(view: View<T, A>) -> View<T, A> {
    view.flatten(..).tile(block_size("block"))
}

/// For kernels that work on rows without reducing along them: a grid of tiles of `"rows"` rows and
/// `"block"` columns. A row is the last dimension, and all the others are flattened.
#[track_caller]
pub fn blocks<T: Element, A>(view: View<T, A>) -> View<T, A> {
    let rows = row_count();
    let (columns, step) = column_count(view.size(-1));
    view.flatten(..-1).windows(Windows::new((rows, columns)).steps((rows, step)))
}

/// For kernels that reduce along rows of any length. Each program gets `"rows"` whole rows, as a
/// level of tiles like those of [`blocks`], and loops over them with `at`.
///
/// If `"block"` covers the row, that level has one tile. The compiler then removes the loops, and
/// loads the row once however many passes the kernel makes over it. The tuner may choose that for a row of any
/// length, and spread its tile over several blocks.
///
/// ```
/// # use ninetooth::prelude::*;
/// #[kernel]
/// fn matvec(
///     #[shape(m, n)] a: &Tensor<f32>,
///     #[shape(n)] x: &Tensor<f32>,
///     #[shape(m)] out: &mut Tensor<f32>,
/// ) {
///     apply((arrange::rows(a), arrange::each_row(out)), |a, out| {
///         let mut sum = zeros::<f32>(());
///         for i in 0..a.size(0) {
///             sum += a.at(i).load() * arrange::columns(x).at(i).load();
///         }
///         out.store(sum.sum(-1));
///     });
/// }
///
/// # let device = Device::best()?;
/// let a = Tensor::from_slice(&device, [2, 2], &[1.0, 2.0, 3.0, 4.0])?;
/// let mut out = Tensor::empty(&device, [2])?;
/// matvec(&a, &Tensor::from_slice(&device, [2], &[10.0, 1.0])?, &mut out)?;
/// assert_eq!(out.to_vec()?, [12.0, 34.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[track_caller]
pub fn rows<T: Element, A>(view: View<T, A>) -> View<T, A> {
    blocks(view).tile((1, ..)).squeeze(1).inner(|row| row.squeeze(0))
}

/// A vector as long as a row, tiled as [`rows`] tiles the row. Capture it in `apply`, and index it
/// with the same counter, as the example there does.
#[track_caller]
pub fn columns<T: Element, A>(view: View<T, A>) -> View<T, A> {
    let (columns, step) = column_count(view.size(-1));
    view.windows(Windows::new(columns).steps(step))
}

/// One value for each row of [`rows`], as a tile of one column.
#[track_caller]
pub fn each_row<T: Element, A>(view: View<T, A>) -> View<T, A> {
    view.flatten(..).tile(row_count()).inner(|rows| rows.unsqueeze(1))
}

#[track_caller]
pub(crate) fn row_count() -> Sym {
    block_size_in("rows", 1..=128)
}

/// The width of a tile of a row, and the step from one to the next.
#[track_caller]
pub(crate) fn column_count(length: Sym) -> (Sym, Sym) {
    let block = block_size_from("block", 16);
    (length.min(block).max(1), block)
}

/// For the GEMM `c = a b`, with a program for each `"bm"` by `"bn"` tile of `c`. The program gets
/// the matching rows of `a` and columns of `b`, each as a level of tiles along K, whose size in K
/// is `"bk"`. Dimensions before the last two are batch dimensions, which all three share.
///
/// ```
/// # use ninetooth::prelude::*;
/// #[kernel]
/// fn gemm(
///     #[shape(m, k)] a: &Tensor<f32>,
///     #[shape(k, n)] b: &Tensor<f32>,
///     #[shape(m, n)] c: &mut Tensor<f32>,
/// ) {
///     apply(arrange::matrix_product(a, b, c), |a, b, c| {
///         let mut accumulator = zeros::<f32>(c.shape());
///         for i in 0..a.size(0) {
///             accumulator += dot(a.at(i).load(), b.at(i).load());
///         }
///         c.store(accumulator);
///     });
/// }
///
/// # let device = Device::best()?;
/// let a = Tensor::from_slice(&device, [2, 2], &[1.0, 2.0, 3.0, 4.0])?;
/// let mut c = Tensor::empty(&device, [2, 2])?;
/// gemm(&a, &a, &mut c)?;
/// assert_eq!(c.to_vec()?, [7.0, 10.0, 15.0, 22.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[track_caller]
pub fn matrix_product<T: Element, U: Element, V: Element, A, B, C>(
    a: View<T, A>,
    b: View<U, B>,
    c: View<V, C>,
) -> (View<T, A>, View<U, B>, View<V, C>) {
    // Closely spaced widths let the tuner find one that fills the last wave of programs, whatever
    // the size.
    let widths = [16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512, 1024, 2048];
    let bm = block_size_in("bm", 1..=8192);
    let bn = block_size_among("bn", &widths);
    let bk = block_size("bk");
    let c = matrices(c, (bm, bn));
    let a = along(matrices(a, (bm, bk)), -1).expand(c.shape());
    let b = along(matrices(b, (bk, bn)), -2).expand(c.shape());
    (a, b, c)
}

/// For attention over `[batch, heads, seq, dim]`, with a program for each `"bm"` queries of a head.
/// The program gets the keys and values of its head, or of its group of heads, as levels of tiles
/// of `"bn"` rows.
#[track_caller]
pub fn attention_blocks<T: Element, U: Element>(
    q: View<T>,
    k: View<T>,
    v: View<T>,
    out: ViewMut<U>,
) -> (View<T>, View<T>, View<T>, ViewMut<U>) {
    let bm = block_size_in("bm", 16..=256);
    let bn = block_size_in("bn", 16..=256);
    let group = q.size(1) / k.size(1).max(1);
    let out = matrices(out, (bm, head_width(out.size(3))));
    let [k, v] = [k, v].map(|x| {
        let shared = x.unsqueeze(2).expand((.., .., group, .., ..)).flatten(1..3);
        along(matrices(shared, (bn, head_width(x.size(3)))), 2).expand(out.shape())
    });
    (matrices(q, (bm, head_width(q.size(3)))), k, v, out)
}

/// The width of a tile that holds a whole head, rounded up to the multiple of 16 that tensor cores
/// need.
#[track_caller]
pub fn head_width(dim: Sym) -> Sym {
    dim.div_ceil(16).max(1) * 16
}

/// Cuts the last two dimensions into two-dimensional tiles. Any earlier dimensions stay in the
/// outer level.
#[track_caller]
pub fn matrices<T: Element, A>(view: View<T, A>, tile: impl Sizes) -> View<T, A> {
    let batch = view.rank().saturating_sub(2);
    view.tile((vec![1; batch], tile)).inner(|tile| tile.squeeze((0..batch).collect::<Vec<_>>()))
}

/// Moves one dimension into a new inner level, to loop over with `at`, and leaves a size of 1 in
/// its place.
#[track_caller]
pub fn along<T: Element, A>(view: View<T, A>, dim: isize) -> View<T, A> {
    let rank = view.rank() as isize;
    let is_other = |axis: &isize| *axis != dim && *axis != dim + rank;
    let sizes: Vec<_> = (0..rank).map(|axis| is_other(&axis).then_some(1)).collect();
    // This reports an error if the view has no such dimension.
    view.size(dim);
    view.tile(sizes).inner(|level| level.squeeze((0..rank).filter(is_other).collect::<Vec<_>>()))
}

/// The windows that convolution and pooling slide over the last two dimensions, as one level:
/// `[..., height, width]` becomes `[..., windows down, windows across, window height, window width]`.
/// Pad the view first, if it needs it.
///
/// ```
/// use ninetooth::arrange::{evaluate, sliding_windows};
///
/// let windows = evaluate(&[2, 3], |image| sliding_windows(image, (2, 2), (1, 1), (1, 1)))?;
/// assert_eq!(windows.levels, [[1, 2, 2, 2]]);
/// assert_eq!(windows.offsets, [0, 1, 3, 4, 1, 2, 4, 5].map(Some));
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[track_caller]
pub fn sliding_windows<T: Element, A>(
    view: View<T, A>,
    size: impl Sizes,
    stride: impl Sizes,
    dilation: impl Sizes,
) -> View<T, A> {
    let ones = || vec![1; view.rank().saturating_sub(2)];
    let windows =
        Windows::new((ones(), size)).steps((ones(), stride)).dilations((ones(), dilation));
    view.windows(windows.floor())
        .inner(|window| window.squeeze((0..ones().len()).collect::<Vec<_>>()))
        .ravel()
}

/// Broadcasts the outermost level to a shape, as in NumPy.
#[track_caller]
pub fn broadcast<T: Element, A>(mut view: View<T, A>, shape: impl Sizes) -> View<T, A> {
    let shape = Shape::new(shape);
    for _ in view.rank()..shape.rank() {
        view = view.unsqueeze(0);
    }
    view.expand(shape)
}

/// Gives every program of a grid all of the view. Capturing it in the closure of `apply` does too.
#[track_caller]
pub fn everywhere<T: Element, A>(view: View<T, A>, grid: Shape) -> View<T, A> {
    let rank = view.rank();
    broadcast(view.tile(vec![..; rank]).squeeze((0..rank).collect::<Vec<_>>()), grid)
}
