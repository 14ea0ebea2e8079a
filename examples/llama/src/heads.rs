//! All that happens to the heads between their projection and attention, as one kernel. At one token for each step, the
//! separate launches of `rms_norm`, `rope_at` and `kv_cache_append` would cost more than their work.

use ninetooth::prelude::*;

/// Normalises the queries and the keys if they have weights for that, rotates both by their token's angles, and
/// writes the keys and the values to their token's slot of the cache.
#[kernel]
pub fn rotate_and_cache<T: Float>(
    #[shape(tokens, key_heads * (group + 2), 2 * half)] qkv: &Tensor<T>,
    #[shape(2 * half)] q_norm: Option<&Tensor<T>>,
    #[shape(2 * half)] k_norm: Option<&Tensor<T>>,
    eps: f32,
    #[shape(tokens, const half)] sin: &Tensor<f32>,
    #[shape(tokens, half)] cos: &Tensor<f32>,
    #[constexpr] pairs_neighbours: bool,
    #[shape(tokens)] slots: &Tensor<i32>,
    #[shape(tokens, const key_heads, const group, 2 * half)] rotated_q: &mut Tensor<T>,
    #[shape(room, key_heads, 2 * half)] keys: &mut Tensor<T>,
    #[shape(room, key_heads, 2 * half)] values: &mut Tensor<T>,
) {
    let rotated = |heads: [View<T>; 2], norm: Option<View<T>>| {
        let mut pair = heads.map(|heads| heads.load().to::<f32>());
        if let Some(norm) = norm {
            let squares = (pair[0] * pair[0] + pair[1] * pair[1]).sum(-1);
            let factor = (squares / (2 * half) + eps).rsqrt();
            let weights = paired(norm, pairs_neighbours).map(|weights| weights.load().to::<f32>());
            pair = [0, 1].map(|side| pair[side] * factor * weights[side]);
        }
        let [sin, cos] = [sin, cos]
            .map(|x| by_key_head(x.unsqueeze(1).unsqueeze(1)).at((program_id(0), 0)).load());
        [pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos]
    };
    let heads = key_heads * group;
    let q = qkv.slice(1, ..heads).unflatten(1, (key_heads, group));
    let [k, v] = [0, 1].map(|at| qkv.slice(1, heads..).unflatten(1, (2, key_heads)).index(1, at));
    let [keys, values] = [keys, values].map(|cache| cache.lookup(0, slots).unsqueeze(2));
    let [q, k] = [q, k.unsqueeze(2)].map(|x| paired(x, pairs_neighbours).map(by_key_head));
    let [rotated_q, keys] = [rotated_q, keys].map(|x| paired(x, pairs_neighbours).map(by_key_head));
    let (v, values) = (by_key_head(v.unsqueeze(2)), by_key_head(values));
    apply((q, k, v, rotated_q, keys, values), |q, k, v, rotated_q, keys, values| {
        let results = [rotated(q, q_norm), rotated(k, k_norm)];
        let v = v.load();
        for (outputs, results) in [rotated_q, keys].into_iter().zip(results) {
            outputs.into_iter().zip(results).for_each(|(out, result)| out.store(result));
        }
        values.store(v);
    });
}

/// The first and the second members of the pairs that rotate together.
fn paired<T: Element, A>(x: View<T, A>, pairs_neighbours: bool) -> [View<T, A>; 2] {
    let half = x.size(-1) / 2;
    [0, 1].map(|side| match pairs_neighbours {
        true => x.unflatten(-1, (half, 2)).index(-1, side),
        false => x.unflatten(-1, (2, half)).index(-2, side),
    })
}

/// Gives a program the heads that share one key head, for a few tokens.
fn by_key_head<T: Element, A>(x: View<T, A>) -> View<T, A> {
    x.tile((block_size_in("rows", 1..=16), 1, .., ..)).squeeze(3).squeeze(2)
}
