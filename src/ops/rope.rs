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
    let (a, b, sin, cos) =
        (a.to::<T::Acc>(), b.to::<T::Acc>(), sin.to::<T::Acc>(), cos.to::<T::Acc>());
    ((a * cos - b * sin).to(), (a * sin + b * cos).to())
}

/// Pairs each element of the first half of a head with its like in the second, as Llama does.
#[kernel]
pub fn rope<T: Float, U: Float>(
    #[shape(..batch, seq, heads, 2 * half)] x: &Tensor<T>,
    #[shape(seq, half)] sin: &Tensor<U>,
    #[shape(seq, half)] cos: &Tensor<U>,
    #[shape(..batch, seq, heads, 2 * half)] out: &mut Tensor<T>,
) {
    let (a, b) = (x.slice(-1, ..half), x.slice(-1, half..));
    let (sin, cos) = (per_pair(sin, a.shape()), per_pair(cos, a.shape()));
    let (low, high) = (elements(out.slice(-1, ..half)), elements(out.slice(-1, half..)));
    apply((elements(a), elements(b), sin, cos, low, high), |a, b, sin, cos, low, high| {
        let rotated = rotate((a.load(), b.load()), sin.load(), cos.load());
        low.store(rotated.0);
        high.store(rotated.1);
    });
}

/// Pairs neighbouring elements, as GPT-J does.
#[kernel]
pub fn rope_interleaved<T: Float, U: Float>(
    #[shape(..batch, seq, heads, 2 * half)] x: &Tensor<T>,
    #[shape(seq, half)] sin: &Tensor<U>,
    #[shape(seq, half)] cos: &Tensor<U>,
    #[shape(..batch, seq, heads, 2 * half)] out: &mut Tensor<T>,
) {
    let (pairs, block) = (x.slice(-1, ..half).shape(), block_size("block"));
    let (x, out) = (x.flatten(..).tile(2 * block), out.flatten(..).tile(2 * block));
    apply((x, per_pair(sin, pairs), per_pair(cos, pairs), out), |x, sin, cos, out| {
        let (a, b) = rotate(x.load().reshape((block, 2)).split(), sin.load(), cos.load());
        out.store(a.join(b).reshape(2 * block));
    });
}
