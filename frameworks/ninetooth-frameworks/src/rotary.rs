//! Rotary embeddings in any layout. The frameworks' models disagree on where the heads are, and on whether each sequence has
//! its own table.

use ninetooth::arrange::{broadcast, elements};
use ninetooth::prelude::*;

/// Rotates each pair `(a, b)` of the last dimension into `(a cos - b sin, a sin + b cos)`. The tables broadcast to the pairs.
///
/// A pair is two neighbours if `interleaved`, and else has one element in each half. The `inverse` rotation is also the
/// gradient.
#[kernel]
pub fn rotate<T: Float, U: Float>(
    #[shape(..batch, 2 * half)] x: &Tensor<T>,
    cos: &Tensor<U>,
    sin: &Tensor<U>,
    #[constexpr] interleaved: bool,
    #[constexpr] inverse: bool,
    #[shape(..batch, 2 * half)] out: &mut Tensor<T>,
) {
    let pairs = x.slice(-1, ..half).shape();
    let tables = [cos, sin].map(|table| elements(broadcast(table, pairs)));
    let rotated = move |(a, b): (Tile<T>, Tile<T>), tables: [View<U>; 2]| {
        let [a, b] = [a, b].map(|side| side.to::<T::Acc>());
        let [cos, sin] = tables.map(|table| table.load().to::<T::Acc>());
        let sin = if inverse { -sin } else { sin };
        ((a * cos - b * sin).to::<T>(), (a * sin + b * cos).to::<T>())
    };
    if interleaved {
        let block = block_size("block");
        let x = x.flatten(..).tile(2 * block);
        let out = out.flatten(..).tile(2 * block);
        apply((x, tables, out), |x, tables, out| {
            let (a, b) = rotated(x.load().reshape((block, 2)).split(), tables);
            out.store(a.join(b).reshape(2 * block));
        });
    } else {
        let x = [x.slice(-1, ..half), x.slice(-1, half..)].map(elements);
        let out = [out.slice(-1, ..half), out.slice(-1, half..)].map(elements);
        apply((x, tables, out), |[a, b], tables, [low, high]| {
            let (a, b) = rotated((a.load(), b.load()), tables);
            low.store(a);
            high.store(b);
        });
    }
}
