//! Draws a token from each row of logits.
//!
//! Each token gets a key: its logit over the temperature, plus Gumbel noise that depends only on the seed and the token.
//! Among any set of tokens, the one with the largest key is a draw from their softmax. So top-p needs no sort: a winner
//! that turns out to lie outside the nucleus rules out all that are no likelier, and the rest compete again.

use super::{alloc, argmax};
use crate::arrange::{blocks, each_row, rows};
use crate::prelude::*;
use crate::{Error, ErrorKind, Result, philox};

/// The settings of [`sample`]. They apply in this order, as in transformers, and by default none has an effect.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
}

impl Default for Sampling {
    fn default() -> Sampling {
        Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 }
    }
}

impl Sampling {
    /// What the logits are divided by. At 0 the largest always wins.
    pub fn temperature(self, temperature: f32) -> Sampling {
        Sampling { temperature, ..self }
    }

    /// Keeps the `k` likeliest tokens, or with 0 all of them.
    pub fn top_k(self, top_k: usize) -> Sampling {
        Sampling { top_k, ..self }
    }

    /// Keeps a token if those that are likelier have less than this share of the probability.
    pub fn top_p(self, top_p: f32) -> Sampling {
        Sampling { top_p, ..self }
    }

    /// Keeps a token if it has at least this share of the likeliest one's probability.
    pub fn min_p(self, min_p: f32) -> Sampling {
        Sampling { min_p, ..self }
    }
}

/// One token for each row of `logits`, `[..., vocabulary]`. A logit of `-inf` is never drawn, unless the row has no other.
///
/// A row's token depends only on its logits, its seed and the settings, and so not on its batch. Each draw needs a new
/// seed, and consecutive ones will do. They are read on the device, so one graph serves every step.
///
/// ```
/// use ninetooth::ops::{Sampling, alloc};
/// use ninetooth::prelude::*;
///
/// let device = Device::best()?;
/// let logits = Tensor::from_slice(&device, [1, 4], &[0.0f32, 3.0, 3.5, -1.0])?;
/// let seeds = Tensor::from_slice(&device, [1], &[7u64])?;
/// let tokens = alloc::sample(&logits, &seeds, Sampling::default().top_p(0.9))?;
/// assert!([1, 2].contains(&tokens.to_vec()?[0]));
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub fn sample<T: Float, I: Integer>(
    logits: &Tensor<T>,
    seeds: &Tensor<I>,
    settings: Sampling,
    out: &mut Tensor<i64>,
) -> Result<()> {
    let Sampling { temperature, top_k, top_p, min_p } = settings;
    let is_share = |value: f32| (0.0..=1.0).contains(&value);
    if !(0.0..f32::INFINITY).contains(&temperature) || !is_share(top_p) || !is_share(min_p) {
        let message = format!(
            "sample: the temperature must be finite and not negative, and top_p and min_p from 0 to 1: {settings:?}"
        );
        return Err(Error::new(ErrorKind::Argument, message));
    }
    // Any lower temperature could overflow the keys, and would give the same token.
    if temperature < 1e-20 || top_k == 1 || top_p == 0.0 {
        return argmax(logits, Some(-1), out);
    }
    let cuts = top_k > 0 && logits.shape().last().is_some_and(|&tokens| top_k < tokens);
    let best = cuts.then(|| alloc::topk(logits, top_k, -1, true)).transpose()?;
    let (logits, tokens) = best.as_ref().map_or((logits, None), |best| (&best.0, Some(&best.1)));
    draw(logits, tokens, seeds, temperature.recip(), top_p, min_p.ln(), top_p < 1.0, out)
}

/// `tokens` names the token of each logit, if they are not all there in order.
#[kernel]
fn draw<T: Float, I: Integer>(
    #[shape(..batch, n)] logits: &Tensor<T>,
    #[shape(..batch, n)] tokens: Option<&Tensor<i64>>,
    #[shape(..batch)] seeds: &Tensor<I>,
    coldness: f32,
    top_p: f32,
    log_min_p: f32,
    #[constexpr] has_top_p: bool,
    #[shape(..batch)] out: &mut Tensor<i64>,
) {
    require!(n > 0);
    let noise = scratch::<f32>(logits.shape());
    let seeds = arrange::broadcast(seeds.unsqueeze(-1), logits.shape());
    apply((tokens.map(blocks), blocks(seeds), blocks(noise)), |tokens, seeds, noise| {
        let token = tokens.map_or_else(|| noise.coordinate(-1), |tokens| tokens.load());
        noise.store(gumbel(seeds.load().wrap(), token));
    });
    apply((rows(logits), tokens.map(rows), rows(noise), each_row(out)), |x, tokens, noise, out| {
        let logit = |i: Sym| x.at(i).load().to::<f32>().min(f32::MAX);
        let mut largest = scalar(f32::MIN);
        for i in 0..x.size(0) {
            largest = largest.max(logit(i).amax(-1));
        }
        // The logarithm of a token's probability over the likeliest one's.
        let level = |i: Sym| (logit(i) - largest) * coldness;
        let token = |i: Sym| tokens.map_or_else(|| x.at(i).coordinate(-1), |it| it.at(i).load());
        let tiles = x.size(0);
        let keys = |i: Sym| (level(i) + noise.at(i).load()).keep(level(i) >= log_min_p);
        let (mut winner, mut floor) = compete(tiles, keys, level, token);
        if has_top_p {
            let enough = mass_above(tiles, level, scalar(f32::NEG_INFINITY)) * top_p;
            let mut is_outside = mass_above(tiles, level, floor) >= enough.max(f32::MIN_POSITIVE);
            while is_outside.to::<i32>().sum(0).reshape(()) > 0 {
                let above = |i: Sym| keys(i).keep(level(i) > floor);
                let (next, its_level) = compete(tiles, above, level, token);
                winner = select(is_outside, next, winner);
                floor = select(is_outside, its_level, floor);
                is_outside = mass_above(tiles, level, floor) >= enough.max(f32::MIN_POSITIVE);
            }
        }
        out.store(winner);
    });
}

/// `-log(-log(1 - u))` for a uniform `u`. An unlikely token wins only by a `u` near 0, so that has all 64 bits.
fn gumbel(seed: Tile<u64>, token: Tile<i64>) -> Tile<f32> {
    let [high, low, ..] = philox(seed, token).map(|word| word.to::<f32>());
    let uniform = (high + (low + 0.5) * 2f64.powi(-32)) * 2f64.powi(-32);
    -(-(-uniform.min(1.0 - f32::EPSILON / 2.0)).log1p()).log()
}

/// The token with the largest key in each row of some tiles, and its level. With no finite key, token 0 and infinity.
#[application]
fn compete(
    tiles: Sym,
    keys: impl Fn(Sym) -> Tile<f32> + Sync,
    level: impl Fn(Sym) -> Tile<f32> + Sync,
    token: impl Fn(Sym) -> Tile<i64> + Sync,
) -> (Tile<i64>, Tile<f32>) {
    let mut best = scalar(f32::NEG_INFINITY);
    let mut winner = scalar(0i64);
    let mut its_level = scalar(f32::INFINITY);
    for i in 0..tiles {
        let keys = keys(i);
        let largest = keys.amax(-1);
        let is_largest = keys == largest;
        let wins = largest > best;
        let first = token(i).keep(is_largest).amin(-1);
        winner = select(wins, first, winner);
        its_level = select(wins, level(i).keep(token(i) == first).amax(-1), its_level);
        best = select(wins, largest, best);
    }
    (winner, its_level)
}

/// The sum of the relative probabilities of the tokens whose level is above a floor.
#[application]
fn mass_above(tiles: Sym, level: impl Fn(Sym) -> Tile<f32> + Sync, floor: Tile<f32>) -> Tile<f32> {
    let mut mass = zeros::<f32>(());
    for i in 0..tiles {
        mass += level(i).exp().keep(level(i) > floor).sum(-1);
    }
    mass
}
