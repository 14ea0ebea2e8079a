//! The short depthwise convolution along the tokens that precedes linear attention and state-space layers.

use crate::prelude::*;

/// `out[t][c] = bias[c] + sum(weight[c][j] * x[t + j - (taps - 1)][c])`, and then SiLU if `silu` is set.
///
/// Sequence `b` runs from row `offsets[b]` to `offsets[b + 1]`, and may be a single token. `state` has the tokens before
/// it, oldest first, or zeros. It is updated in place. Rows in no sequence get arbitrary values.
#[kernel]
pub fn causal_conv1d<T: Float, I: Integer>(
    #[shape(rows, channels)] x: &Tensor<T>,
    #[shape(channels, const taps)] weight: &Tensor<T>,
    #[shape(channels)] bias: Option<&Tensor<T>>,
    #[shape(batch + 1)] offsets: &Tensor<I>,
    #[constexpr] silu: bool,
    #[shape(batch, channels, taps - 1)] state: &mut Tensor<T>,
    #[shape(rows, channels)] out: &mut Tensor<T>,
) {
    require!(taps >= 2 && taps <= 64);
    let tokens = block_size_in("tokens", 1..=32);
    let block = block_size_in("block", 32..=1024);
    let history = taps - 1;
    let x = x.allow_out_of_range();

    // First as if all rows were one sequence, which leaves the start of each wrong.
    apply(out.tile((tokens, block)), |out| {
        let earlier = |tap: Sym| {
            let shifted = x.pad(((history, 0), (0, 0))).slice(0, tap..).tile((tokens, block));
            shifted.at((program_id(0), program_id(1))).load().or(0.0)
        };
        out.store(convolve(earlier, weight, bias, block, silu));
    });
    let state = state.permute((0, 2, 1)).tile((1, .., block)).squeeze(1);
    let starts = out.jagged(0, offsets).tile((1, .., block)).squeeze(1);
    apply((state, starts), |state, start| {
        let sequence = x.jagged(0, offsets).index(0, program_id(0));
        let before = state.load().squeeze(0);
        // So many rows of the state followed by the sequence, from one on.
        let window = |first: Sym| {
            let place = (arange(history) + first).unsqueeze(1);
            let channel = arange(block) + program_id(1) * block;
            let own = sequence.at((place - history, channel)).load().or(0.0);
            select(place < history, before.take(0, place.broadcast(before.shape())), own)
        };
        let start = start.squeeze(0).tile((history, ..)).at((0, 0));
        start.store(convolve(window, weight, bias, block, silu));
        state.store(window(sequence.size(0)).unsqueeze(0));
    });
}

/// `rows` gives the tile that a tap multiplies. The program's channels are block `program_id(1)`.
#[application]
fn convolve<T: Float>(
    rows: impl Fn(Sym) -> Tile<T> + Sync,
    weight: View<T>,
    bias: Option<View<T>>,
    block: Sym,
    silu: bool,
) -> Tile<T::Acc> {
    let own = |channels: View<T>| channels.tile(block).at(program_id(1)).load().to::<T::Acc>();
    let mut sum = bias.map_or(zeros(()), own);
    for tap in 0..weight.size(1) {
        sum = rows(tap).to::<T::Acc>().fma(own(weight.index(1, tap)), sum);
    }
    if silu { sum * sum.sigmoid() } else { sum }
}
