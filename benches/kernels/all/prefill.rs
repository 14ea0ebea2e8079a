//! Chunked prefill over a paged KV cache.

use ninetooth::Result;
use ninetooth::ops::attend;
use ninetooth::prelude::*;

use super::harness::{Bench, inner_product, part, sample, shuffled};

/// Packed queries at the end of their sequences, causal, with grouped heads.
#[kernel]
fn prefill(
    #[shape(rows, heads, const dim)] q: &Tensor<bf16>,
    #[shape(pages, const page, kv, dim)] k: &Tensor<bf16>,
    #[shape(pages, page, kv, dim)] v: &Tensor<bf16>,
    #[shape(batch, most)] table: &Tensor<i32>,
    #[shape(batch + 1)] offsets: &Tensor<i32>,
    #[shape(batch)] lengths: &Tensor<i32>,
    longest: usize,
    scale: f32,
    #[shape(rows, heads, dim)] out: &mut Tensor<bf16>,
) {
    let (bm, bn) = (block_size_in("bm", 16..=256), block_size_in("bn", 16..=256));
    let q =
        arrange::matrices(q.jagged(0, offsets).limit(1, longest).permute((0, 2, 1, 3)), (bm, ..));
    let out =
        arrange::matrices(out.jagged(0, offsets).limit(1, longest).permute((0, 2, 1, 3)), (bm, ..));
    apply((q, out), |q, out| {
        let (b, head, top) = (program_id(0), program_id(1) / (heads / kv), program_id(2) * bm);
        let (length, own) =
            (lengths.at(b).load().sym(), (offsets.at(b + 1).load() - offsets.at(b).load()).sym());
        let [k, v] = [k, v].map(|x| {
            x.index(2, head)
                .lookup(0, table.index(0, b))
                .flatten(..2)
                .limit(0, length)
                .tile((bn, ..))
                .squeeze(1)
        });
        let end =
            select(top < own, (length - own + top + bm).min(length).div_ceil(bn).to::<i32>(), 0)
                .sym();
        let causal = |scores: Tile<f32>, j: Sym| {
            scores.keep(arange(bn) + j * bn <= arange(bm).unsqueeze(1) + top + length - own)
        };
        out.store(attend(q.load(), (k, v), (0, end), scale, causal).0);
    });
}

const PAGE: usize = 16;
const SCALE: f32 = 0.1;

pub fn run(bench: &Bench) -> Result<()> {
    let mixed = [&[(2048, 4096), (1024, 1024), (500, 3000)], &[(1, 2048); 29][..]].concat();
    batch(bench, "prefill_even", &bench.size(vec![(64, 128); 2], vec![(1024, 4096); 4]))?;
    batch(bench, "prefill_mixed", &bench.size(vec![(70, 150), (0, 9), (1, 33)], mixed))
}

/// Each sequence is given by its numbers of queries and of keys.
fn batch(bench: &Bench, name: &str, sequences: &[(usize, usize)]) -> Result<()> {
    if !bench.wants(name) {
        return Ok(());
    }
    let [heads, kv, dim] = bench.size([2, 1, 64], [32, 4, 128]);
    let batch = sequences.len();
    let longest = sequences.iter().fold(0, |longest, &(queries, _)| queries.max(longest));
    let most = sequences.iter().fold(0, |most, &(_, keys)| keys.div_ceil(PAGE).max(most));
    let start = |b: usize| sequences[..b].iter().map(|&(queries, _)| queries).sum::<usize>();
    let pages = shuffled(batch * most, 0);
    let q = bench.normal::<bf16>(&[start(batch), heads, dim], 1, 1.0, 0.0)?;
    let k = bench.normal::<bf16>(&[batch * most, PAGE, kv, dim], 2, 1.0, 0.0)?;
    let v = bench.normal::<bf16>(k.shape(), 3, 1.0, 0.0)?;
    let table = bench.integers(&pages)?.reshape([batch, most])?;
    let offsets = bench.integers(&Vec::from_iter((0..=batch).map(|b| start(b) as i32)))?;
    let lengths =
        bench.integers(&Vec::from_iter(sequences.iter().map(|&(_, keys)| keys as i32)))?;
    let last_head = |cache: &Tensor<bf16>, b: usize| -> Result<Vec<f64>> {
        let head = cache.slice(2, kv - 1..)?;
        let own = pages[b * most..][..most].iter().map(|&page| part(&head, &[page as usize]));
        Ok(own.collect::<Result<Vec<_>>>()?.concat())
    };
    let compare = |out: &Tensor<bf16>| {
        let mut pairs = Vec::new();
        for b in sample(batch, 3) {
            let (queries, length) = sequences[b];
            let keys = last_head(&k, b)?;
            let values = last_head(&v, b)?;
            for i in sample(queries, 5) {
                let query = part(&q, &[start(b) + i, heads - 1])?;
                let seen = keys.chunks(dim).take(length - queries + i + 1);
                let weights: Vec<_> =
                    seen.map(|key| (inner_product(&query, key) * f64::from(SCALE)).exp()).collect();
                let total: f64 = weights.iter().sum();
                for (d, got) in part(out, &[start(b) + i, heads - 1])?.into_iter().enumerate() {
                    let terms = weights
                        .iter()
                        .zip(values.chunks(dim))
                        .map(|(weight, value)| weight * value[d]);
                    pairs.push((got, terms.sum::<f64>() / total));
                }
            }
        }
        Ok(pairs)
    };
    bench.run(
        name,
        (&mut bench.zeros(q.shape())?, 2e-2),
        |driver, out| {
            driver.take(Prefill::call(&q, &k, &v, &table, &offsets, &lengths, longest, SCALE, out))
        },
        compare,
    )
}
