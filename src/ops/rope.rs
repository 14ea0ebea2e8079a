//! Rotary position embeddings. Each pair `(a, b)` of a head becomes `(a cos - b sin, a sin + b cos)`.

use crate::arrange::{broadcast, elements};
use crate::prelude::*;

/// A table of `[seq, half]`, with one value for each pair.
#[track_caller]
fn per_pair<U: Float>(table: View<U>, pairs: Shape) -> View<U> {
    elements(broadcast(table.unsqueeze(1), pairs))
}

fn rotate<T: Float, U: Float>(
    (a, b): (Tile<T>, Tile<T>),
    sin: Tile<U>,
    cos: Tile<U>,
) -> (Tile<T>, Tile<T>) {
    let a = a.to::<T::Acc>();
    let b = b.to::<T::Acc>();
    let sin = sin.to::<T::Acc>();
    let cos = cos.to::<T::Acc>();
    ((a * cos - b * sin).to(), (a * sin + b * cos).to())
}

/// Rotary embedding that pairs element `i` of a head with element `i + dim / 2`, as Llama does.
#[kernel]
pub fn rope<T: Float, U: Float>(
    #[shape(..batch, seq, heads, 2 * half)] x: &Tensor<T>,
    #[shape(seq, half)] sin: &Tensor<U>,
    #[shape(seq, half)] cos: &Tensor<U>,
    #[shape(..batch, seq, heads, 2 * half)] out: &mut Tensor<T>,
) {
    rotate_halves(x, sin, cos, half, out);
}

/// [`rope`] for tokens at any positions, which name the rows of the tables. One that is out of range gives zeros.
#[kernel]
pub fn rope_at<T: Float, U: Float, I: Integer>(
    #[shape(tokens, heads, 2 * half)] x: &Tensor<T>,
    #[shape(tokens)] positions: &Tensor<I>,
    #[shape(length, half)] sin: &Tensor<U>,
    #[shape(length, half)] cos: &Tensor<U>,
    #[shape(tokens, heads, 2 * half)] out: &mut Tensor<T>,
) {
    rotate_halves(x, sin.lookup(0, positions), cos.lookup(0, positions), half, out);
}

fn rotate_halves<T: Float, U: Float>(
    x: View<T>,
    sin: View<U>,
    cos: View<U>,
    half: Sym,
    out: ViewMut<T>,
) {
    let a = x.slice(-1, ..half);
    let b = x.slice(-1, half..);
    let sin = per_pair(sin, a.shape());
    let cos = per_pair(cos, a.shape());
    let low = elements(out.slice(-1, ..half));
    let high = elements(out.slice(-1, half..));
    apply((elements(a), elements(b), sin, cos, low, high), |a, b, sin, cos, low, high| {
        let rotated = rotate((a.load(), b.load()), sin.load(), cos.load());
        low.store(rotated.0);
        high.store(rotated.1);
    });
}

/// Rotary embedding that pairs neighbouring elements, as GPT-J does.
#[kernel]
pub fn rope_interleaved<T: Float, U: Float>(
    #[shape(..batch, seq, heads, 2 * half)] x: &Tensor<T>,
    #[shape(seq, half)] sin: &Tensor<U>,
    #[shape(seq, half)] cos: &Tensor<U>,
    #[shape(..batch, seq, heads, 2 * half)] out: &mut Tensor<T>,
) {
    rotate_neighbours(x, sin, cos, half, out);
}

/// [`rope_interleaved`] for tokens at any positions, as in [`rope_at`].
#[kernel]
pub fn rope_interleaved_at<T: Float, U: Float, I: Integer>(
    #[shape(tokens, heads, 2 * half)] x: &Tensor<T>,
    #[shape(tokens)] positions: &Tensor<I>,
    #[shape(length, half)] sin: &Tensor<U>,
    #[shape(length, half)] cos: &Tensor<U>,
    #[shape(tokens, heads, 2 * half)] out: &mut Tensor<T>,
) {
    rotate_neighbours(x, sin.lookup(0, positions), cos.lookup(0, positions), half, out);
}

fn rotate_neighbours<T: Float, U: Float>(
    x: View<T>,
    sin: View<U>,
    cos: View<U>,
    half: Sym,
    out: ViewMut<T>,
) {
    let pairs = x.slice(-1, ..half).shape();
    let block = block_size("block");
    let x = x.flatten(..).tile(2 * block);
    let out = out.flatten(..).tile(2 * block);
    apply((x, per_pair(sin, pairs), per_pair(cos, pairs), out), |x, sin, cos, out| {
        let (a, b) = rotate(x.load().reshape((block, 2)).split(), sin.load(), cos.load());
        out.store(a.join(b).reshape(2 * block));
    });
}
