//! Chooses each token's experts, and sorts those choices by expert.

use crate::Result;
use crate::prelude::*;

/// How [`route`] turns logits into weights. By default they are the softmax over all experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Routing {
    sigmoid: bool,
    renormalise: bool,
}

impl Routing {
    /// Whether each score is the sigmoid of its logit, in place of the softmax.
    pub fn sigmoid(self, sigmoid: bool) -> Routing {
        Routing { sigmoid, ..self }
    }

    /// Whether the weights of a token's chosen experts are scaled to add up to 1.
    pub fn renormalise(self, renormalise: bool) -> Routing {
        Routing { renormalise, ..self }
    }
}

/// The experts with the best scores for each token, best first, and those scores as their weights.
///
/// `logits` is `[..., experts]`, and `ids` and `weights` are `[..., top]`. `bias` is added to the scores for the
/// choice alone, as in DeepSeek-V3. Of equal scores, the first wins.
pub fn route<T: Float>(
    logits: &Tensor<T>,
    bias: Option<&Tensor<f32>>,
    routing: Routing,
    ids: &mut Tensor<i32>,
    weights: &mut Tensor<f32>,
) -> Result<()> {
    #[kernel]
    fn route<T: Float>(
        #[shape(..tokens, const experts)] logits: &Tensor<T>,
        #[shape(experts)] bias: Option<&Tensor<f32>>,
        #[constexpr] sigmoid: bool,
        #[constexpr] renormalise: bool,
        #[shape(..tokens, const top)] ids: &mut Tensor<i32>,
        #[shape(..tokens, top)] weights: &mut Tensor<f32>,
    ) {
        require!(top > 0 && top <= experts);
        let rows = block_size_in("rows", 1..=16);
        let logits = logits.flatten(..-1).tile((rows, ..));
        let ids = ids.flatten(..-1).tile((rows, ..));
        let weights = weights.flatten(..-1).tile((rows, ..));
        apply((logits, ids, weights), |logits, ids, weights| {
            let logits = logits.load().to::<f32>();
            let scores = if sigmoid {
                logits.sigmoid()
            } else {
                let powers = (logits - logits.amax(-1)).exp();
                powers / powers.sum(-1)
            };
            let ranks = bias.map_or(scores, |bias| scores + bias.load());
            let chosen = ranks.argsort_descending(-1).slice(1, ..top);
            let scores = scores.take(1, chosen);
            ids.store(chosen);
            // Sigmoids may all be 0.
            weights.store(if renormalise { scores / scores.sum(-1).max(1e-30) } else { scores });
        });
    }

    route(logits, bias, routing.sigmoid, routing.renormalise, ids, weights)
}

/// A stable counting sort of all choices by their expert, with a program for each expert. One more takes the ids that
/// are out of range, which come last.
///
/// `tokens` gets the token of each sorted row, and `rows` the sorted row of each choice, or -1 if it names no expert.
#[kernel]
pub(super) fn sort_by_expert<I: Integer>(
    #[shape(count, top)] ids: &Tensor<I>,
    #[shape(experts + 1)] offsets: &mut Tensor<i32>,
    #[shape(count * top)] tokens: &mut Tensor<i32>,
    #[shape(count, top)] rows: &mut Tensor<i32>,
) {
    require!(count * top < 1usize << 31);
    let block = block_size_in("block", 32..=8192);
    let ids = ids.flatten(..).tile(block);
    apply(offsets.tile(1), |offset| {
        let own = program_id(0);
        let experts_of = |i: Sym| {
            let ids = ids.at(i).load();
            select((ids >= 0) & (ids < experts), ids.to::<i32>(), experts.to::<i32>())
                .keep(ids.exists())
        };
        let mut next = zeros::<i32>(1);
        for i in 0..ids.size(0) {
            next += (experts_of(i) < own).to::<i32>().sum(0);
        }
        offset.store(next);
        for i in 0..ids.size(0) {
            let is_own = (experts_of(i) == own).or(false);
            let choice = arange(block) + i * block;
            let row = next + is_own.to::<i32>().cumsum(0) - 1;
            tokens.at(row.keep(is_own)).store(choice / top.max(1));
            // The loaded id makes this a scatter, in which programs may not be proved apart.
            let place = choice.keep(is_own);
            rows.flatten(..).at(place).store(select(own < experts, row, -1));
            next += is_own.to::<i32>().sum(0);
        }
    });
}
