//! From the shape of a workload to the shapes of an operator's inputs.

use std::iter::repeat_n;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, index};

/// A description of the workload's shape, and the function from that shape to the shapes of the
/// inputs.
pub type Shapes = (&'static str, fn(&[usize]) -> Option<Vec<Vec<usize>>>);

pub const SAME: Shapes = ("that of each input", |shape| Some(vec![shape.to_vec(); 3]));

pub const GATED: Shapes = ("[tokens, d]", |shape| {
    shape.split_last().map(|(d, rows)| vec![[rows, &[d.saturating_mul(2)]].concat()])
});

pub const ROWS: Shapes =
    ("[rows, n]", |shape| shape.last().map(|&n| vec![shape.to_vec(), vec![n], vec![n]]));

pub const CHANNELS: Shapes = ("[n, c, ...]", |shape| {
    shape.get(1).map(|&c| [vec![shape.to_vec()], vec![vec![c]; 4]].concat())
});

pub const SLICES: Shapes = ("[slices, ...]", |shape| {
    shape.first().map(|&slices| vec![shape.to_vec(), vec![slices], shape.to_vec()])
});

pub const RESIDUAL: Shapes =
    ("[rows, n]", |shape| shape.last().map(|&n| vec![shape.to_vec(), shape.to_vec(), vec![n]]));

pub const TARGETS: Shapes = ("[rows, classes]", |shape| {
    shape.split_last().map(|(_, rows)| vec![shape.to_vec(), rows.to_vec()])
});

pub const ROPE: Shapes = ("[batch, seq, heads, dim]", |shape| {
    shape
        .last_chunk()
        .map(|&[seq, _, dim]| vec![shape.to_vec(), vec![seq, dim / 2], vec![seq, dim / 2]])
});

pub const EMBEDDING: Shapes = ("[tokens, vocabulary, d]", |shape| {
    shape.split_last_chunk::<2>().map(|(tokens, table)| vec![table.to_vec(), tokens.to_vec()])
});

pub const CACHE: Shapes = ("[tokens, slots, heads, dim]", |shape| {
    let (&[tokens, slots], entry) = shape.split_first_chunk()?;
    let new = [&[tokens], entry].concat();
    let cache = [&[slots], entry].concat();
    Some(vec![new.clone(), new, vec![tokens], cache.clone(), cache])
});

pub const MM: Shapes = ("[m, n, k]", |shape| {
    let &[m, n, k] = shape else { return None };
    Some(vec![vec![m, k], vec![k, n]])
});

pub const ADDMM: Shapes =
    ("[m, n, k]", |shape| Some([vec![shape.get(..2)?.to_vec()], MM.1(shape)?].concat()));

pub const BMM: Shapes = ("[b, m, n, k]", |shape| {
    let (batch, &[m, n, k]) = shape.split_last_chunk()?;
    Some(vec![[batch, &[m, k]].concat(), [batch, &[k, n]].concat()])
});

pub const LINEAR: Shapes = ("[m, n, k]", |shape| {
    let &[m, n, k] = shape else { return None };
    Some(vec![vec![m, k], vec![n, k]])
});

pub const GATED_MLP: Shapes = ("[m, n, k]", |shape| {
    let &[m, n, k] = shape else { return None };
    Some(vec![vec![m, k], vec![n.saturating_mul(2), k]])
});

/// The number of weights that share a scale, in a workload of `linear_int4`.
pub fn group_length(k: usize) -> usize {
    if k.is_multiple_of(128) { 128 } else { k }
}

pub const INT4: Shapes = ("[m, n, k]", |shape| {
    let &[m, n, k] = shape else { return None };
    Some(vec![vec![m, k], vec![n, k / 2], vec![n, k / group_length(k)]])
});

pub const CONV: Shapes = ("[n, c, h, w, k, r, s]", |shape| {
    let &[n, c, h, w, k, r, s] = shape else { return None };
    Some(vec![vec![n, c, h, w], vec![k, c, r, s]])
});

pub const CONV_1D: Shapes = ("[n, c, length, k, s]", |shape| {
    let &[n, c, length, k, s] = shape else { return None };
    Some(vec![vec![n, c, length], vec![k, c, s]])
});

pub const ATTENTION: Shapes =
    ("[batch, heads, seq, dim]", |shape| (shape.len() == 4).then(|| vec![shape.to_vec(); 3]));

/// The keys in a page, in a workload of `decode_attention`.
pub const PAGE: usize = 16;

pub const DECODE: Shapes = ("[batch, heads, key heads, keys, dim]", |shape| {
    let &[batch, heads, key_heads, keys, dim] = shape else { return None };
    let pages = keys.div_ceil(PAGE);
    let cache = vec![batch.saturating_mul(pages), PAGE, key_heads, dim];
    Some(vec![vec![batch, heads, dim], cache.clone(), cache, vec![batch, pages], vec![batch]])
});

pub const JAGGED: Shapes = ("[batch, rows, heads, dim]", |shape| {
    let (&batch, packed) = shape.split_first().filter(|(_, packed)| packed.len() == 3)?;
    Some([vec![packed.to_vec(); 3], vec![vec![batch.saturating_add(1)]; 2]].concat())
});

pub const ROPE_AT: Shapes = ("[tokens, heads, dim]", |shape| {
    let &[tokens, _, dim] = shape else { return None };
    Some(vec![shape.to_vec(), vec![tokens], vec![tokens, dim / 2], vec![tokens, dim / 2]])
});

/// For an operator whose other inputs are left out.
pub const ALONE: Shapes = ("that of the first input", |shape| Some(vec![shape.to_vec()]));

pub const GROUPED: Shapes = ("[groups, rows, n, k]", |shape| {
    let &[groups, rows, n, k] = shape else { return None };
    Some(vec![vec![rows, k], vec![groups, n, k], vec![groups.saturating_add(1)]])
});

pub const LINEAR_FP8: Shapes = (LINEAR.0, |shape| Some(with_scales(LINEAR.1(shape)?)));
pub const GROUPED_FP8: Shapes = (GROUPED.0, |shape| Some(with_scales(GROUPED.1(shape)?)));

/// Puts scales by 1 x 128 after the first input, and by 128 x 128 after the second.
fn with_scales(mut shapes: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    for (input, blocked) in [(1, 2), (0, 1)] {
        let mut scales = shapes[input].clone();
        scales.iter_mut().rev().take(blocked).for_each(|size| *size = size.div_ceil(128));
        shapes.insert(input + 1, scales);
    }
    shapes
}

pub const MOE: Shapes = ("[tokens, experts, top, hidden, inner]", |shape| {
    let &[tokens, experts, top, hidden, inner] = shape else { return None };
    let weights = [vec![experts, inner.saturating_mul(2), hidden], vec![experts, hidden, inner]];
    (top <= experts)
        .then(|| [vec![vec![tokens, hidden]], vec![vec![tokens, top]; 2], weights.into()].concat())
});

pub const PAGED: Shapes = ("[prefills, decodes, queries, keys, heads, key heads, dim]", |shape| {
    let &[prefills, decodes, queries, keys, heads, key_heads, dim] = shape else { return None };
    let batch = prefills.saturating_add(decodes);
    let mut shapes = DECODE.1(&[batch, heads, key_heads, keys, dim])?;
    shapes[0][0] = prefills.saturating_mul(queries).saturating_add(decodes);
    shapes.push(vec![batch.saturating_add(1)]);
    Some(shapes)
});

pub const MLA: Shapes = ("[batch, heads, dim, keys, page size]", |shape| {
    let &[batch, heads, dim, keys, page @ 1..=usize::MAX] = shape else { return None };
    let pages = keys.div_ceil(page);
    Some(vec![
        vec![batch, heads, dim],
        vec![batch.saturating_mul(pages), page, dim],
        vec![batch, pages],
        vec![batch],
    ])
});

pub const DELTA_STEP: Shapes = ("[batch, heads, dim]", |shape| {
    let &[batch, heads, dim] = shape else { return None };
    Some(
        [vec![shape.to_vec(); 3], vec![vec![batch, heads]; 2], vec![vec![batch, heads, dim, dim]]]
            .concat(),
    )
});

pub const DELTA_RULE: Shapes = ("[batch, seq, heads, dim]", |shape| {
    let &[batch, seq, heads, dim] = shape else { return None };
    let mut shapes = DELTA_STEP.1(&[batch.saturating_mul(seq), heads, dim])?;
    shapes[5][0] = batch;
    shapes.push(vec![batch.saturating_add(1)]);
    Some(shapes)
});

pub const CAUSAL_CONV: Shapes = ("[batch, seq, channels, taps]", |shape| {
    let &[batch, seq, channels, taps @ 1..=usize::MAX] = shape else { return None };
    let x = vec![batch.saturating_mul(seq), channels];
    Some(vec![
        x,
        vec![channels, taps],
        vec![batch, channels, taps - 1],
        vec![batch.saturating_add(1)],
    ])
});

/// Where each of so many groups of rows starts in a workload, and where the last ends.
pub fn offsets(operator: &str, shape: &[usize], groups: usize) -> Vec<i64> {
    let start: &dyn Fn(usize) -> usize = match operator {
        "paged_attention" => {
            &|group| group.min(shape[0]) * shape[2] + group.saturating_sub(shape[0])
        }
        "gated_delta_rule" | "causal_conv1d" => &|group| group * shape[1],
        _ => return offsets_of_experts(shape[1], groups),
    };
    (0..=groups).map(|group| start(group) as i64).collect()
}

/// Each row draws an expert. Experts differ in their popularity by up to 8 times.
fn offsets_of_experts(rows: usize, experts: usize) -> Vec<i64> {
    let tickets = Vec::from_iter((0..experts).flat_map(|expert| repeat_n(expert, 1 + expert % 8)));
    let mut random = SmallRng::seed_from_u64(0);
    let mut offsets = vec![0; experts + 1];
    for expert in (0..rows).filter_map(|_| tickets.choose(&mut random)) {
        offsets[expert + 1] += 1;
    }
    (0..experts).for_each(|expert| offsets[expert + 1] += offsets[expert]);
    offsets
}

/// The different experts of each token, at random, in a workload of `moe`.
pub fn choices(shape: &[usize], seed: u64) -> Vec<i64> {
    let mut random = SmallRng::seed_from_u64(seed);
    let of_tokens = (0..shape[0]).flat_map(|_| index::sample(&mut random, shape[1], shape[2]));
    of_tokens.map(|expert| expert as i64).collect()
}
