//! Attention over paged caches, with every setting, and the rope that goes with it.

use ninetooth::ops::{Attention, PagedAttention, PagedCache, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

const PAGE: usize = 16;

/// The pages of some sequences, dealt out backwards, in a cache whose unused slots hold NaN.
struct Pages {
    lengths: Vec<usize>,
    most: usize,
}

impl Pages {
    fn new(lengths: impl IntoIterator<Item = usize>) -> Pages {
        let lengths = Vec::from_iter(lengths);
        Pages { most: lengths.iter().max().unwrap().div_ceil(PAGE) + 1, lengths }
    }

    fn page(&self, entry: usize, page: usize) -> usize {
        (self.most - 1 - page) * self.lengths.len() + entry
    }

    fn slot(&self, entry: usize, key: usize) -> usize {
        self.page(entry, key / PAGE) * PAGE + key % PAGE
    }

    fn cache<C: Float>(&self, device: &Device, entry: &[usize], seed: u64) -> Result<Tensor<C>> {
        let shape = [&[self.most * self.lengths.len(), PAGE], entry].concat();
        let random = values(&normal::<C>(device, &shape, seed)?)?;
        let mut cache = vec![f64::NAN; random.len()];
        let size: usize = entry.iter().product();
        for (entry, &length) in self.lengths.iter().enumerate() {
            for first in (0..length).map(|key| self.slot(entry, key) * size) {
                cache[first..][..size].copy_from_slice(&random[first..][..size]);
            }
        }
        tensor(device, &shape, cache)
    }

    fn table_and_lengths(&self, device: &Device) -> Result<[Tensor<i32>; 2]> {
        let shape = [self.lengths.len(), self.most];
        let table = positions(&shape).map(|at| self.page(at[0], at[1]) as f64);
        let lengths = self.lengths.iter().map(|&length| length as f64);
        Ok([tensor(device, &shape, table)?, tensor(device, &shape[..1], lengths)?])
    }
}

/// The mean of some values by the softmax of their scores, beside a sink.
fn attended(scored: &[(f64, &[f64])], sink: f64, width: usize) -> Vec<f64> {
    let total = scored.iter().map(|(score, _)| score.exp()).sum::<f64>() + sink.exp();
    let mean =
        |at: usize| scored.iter().map(|(score, value)| score.exp() / total * value[at]).sum();
    (0..width).map(mean).collect()
}

#[derive(Clone, Copy, Default)]
struct Extras {
    window: Option<usize>,
    cap: Option<f64>,
    has_sinks: bool,
    cache_scales: Option<[f64; 2]>,
}

/// Each sequence is its number of queries, and of keys.
fn check<T: Float, C: Float>(
    device: &Device,
    sequences: &[(usize, usize)],
    [key_heads, group, dim]: [usize; 3],
    extras: Extras,
) -> Result<()> {
    let heads = key_heads * group;
    let pages = Pages::new(sequences.iter().map(|&(_, keys)| keys));
    let keys = pages.cache::<C>(device, &[key_heads, dim], 1)?;
    let cached = pages.cache::<C>(device, &[key_heads, dim], 2)?;
    let [table, lengths] = pages.table_and_lengths(device)?;
    let counts: Vec<_> = sequences.iter().map(|&(queries, _)| queries as f64).collect();
    let starts = [vec![0.0], running(&counts, |a, b| a + b)].concat();
    let offsets = tensor::<i32>(device, &[starts.len()], starts.clone())?;
    let q = normal::<T>(device, &[starts[counts.len()] as usize, heads, dim], 3)?;
    let sinks = digits::<f32>(device, &[heads], 4)?;
    let [key_scale, value_scale] = extras.cache_scales.unwrap_or([1.0; 2]);
    let mut settings = PagedAttention::default().cache_scales(key_scale, value_scale);
    settings = extras.window.map_or(settings, |keys| settings.window(keys));
    settings = extras.cap.map_or(settings, |cap| settings.soft_cap(cap));
    let cache = PagedCache { keys: &keys, values: &cached, table: &table, lengths: &lengths };
    let out =
        alloc::paged_attention(&q, &offsets, &cache, extras.has_sinks.then_some(&sinks), settings)?;

    let [q, keys, cached, sinks] = [values(&q)?, values(&keys)?, values(&cached)?, values(&sinks)?];
    let mut queries = q.chunks(dim);
    let mut expected = Vec::new();
    for (entry, &(count, length)) in sequences.iter().enumerate() {
        for (position, head) in
            (length - count..length).flat_map(|at| (0..heads).map(move |head| (at, head)))
        {
            let query = queries.next().unwrap();
            let seen = (position + 1).saturating_sub(extras.window.unwrap_or(length))..=position;
            let scored = seen.map(|key| {
                let first = (pages.slot(entry, key) * key_heads + head / group) * dim;
                let score = inner_product(query, &keys[first..]) * key_scale / (dim as f64).sqrt();
                (extras.cap.map_or(score, |cap| cap * (score / cap).tanh()), &cached[first..])
            });
            let sink = if extras.has_sinks { sinks[head] } else { f64::NEG_INFINITY };
            let mean = attended(&scored.collect::<Vec<_>>(), sink, dim);
            expected.extend(mean.iter().map(|mean| mean * value_scale));
        }
    }
    assert_near(&out, &expected, if T::DTYPE.size() == 2 { 1e-2 } else { 1e-5 });
    Ok(())
}

const MIXED: [(usize, usize); 5] = [(70, 150), (0, 9), (1, 33), (19, 19), (1, 1)];
const DECODES: [(usize, usize); 4] = [(1, 300), (0, 0), (2, 17), (1, 64)];

#[test]
fn prefills_and_decodes_mix_in_one_batch() {
    on_devices(&["sm_80", "sm_90a"], |device| {
        check::<bf16, bf16>(device, &MIXED, [2, 4, 64], Extras::default())?;
        check::<f16, f16>(device, &MIXED, [1, 3, 40], Extras::default())?;
        check::<f32, f32>(device, &MIXED[1..], [2, 1, 8], Extras::default())?;
        check::<bf16, bf16>(device, &DECODES, [2, 7, 64], Extras::default())
    });
}

#[test]
fn a_window_a_cap_sinks_and_an_fp8_cache_each_hold() {
    let none = Extras::default();
    let all = Extras {
        window: Some(40),
        cap: Some(1.5),
        has_sinks: true,
        cache_scales: Some([0.5, 3.0]),
    };
    on_each_device(|device| {
        for sequences in [&MIXED[..], &DECODES] {
            check::<f32, f32>(device, sequences, [1, 2, 16], Extras { window: Some(1), ..none })?;
            check::<f16, f16>(device, sequences, [2, 2, 32], Extras { has_sinks: true, ..none })?;
            check::<bf16, F8E4M3>(device, sequences, [2, 4, 64], all)?;
        }
        Ok(())
    });
}

#[test]
fn settings_that_make_no_sense_are_refused() -> Result<()> {
    let device = hardware();
    let pages = Pages::new([3]);
    let keys = pages.cache::<f32>(&device, &[1, 4], 1)?;
    let [table, lengths] = pages.table_and_lengths(&device)?;
    let cache = PagedCache { keys: &keys, values: &keys, table: &table, lengths: &lengths };
    let (q, offsets) = (Tensor::<f32>::zeros(&device, [1, 1, 4])?, vector(&device, &[0, 1])?);
    let usual = PagedAttention::default();
    for settings in
        [usual.window(0), usual.soft_cap(0.0), usual.cache_scales(1.0, f64::NAN), usual.scale(-1.0)]
    {
        let out = alloc::paged_attention(&q, &offsets, &cache, None, settings);
        assert_refused(out, ErrorKind::Argument, &["1e-30"]);
    }
    Ok(())
}

#[test]
fn latent_attention_takes_its_values_from_its_keys() {
    on_devices(&["sm_80", "sm_90a"], |device| {
        for [heads, latent, rope] in [[16, 512, 64], [70, 40, 8]] {
            let dim = latent + rope;
            let pages = Pages::new([90, 0, 17]);
            let cache = pages.cache::<bf16>(device, &[dim], 1)?;
            let [table, lengths] = pages.table_and_lengths(device)?;
            let q = normal::<bf16>(device, &[3, heads, dim], 2)?;
            let settings = Attention::default().scale(0.07);
            let out = alloc::mla_decode(&q, &cache, &table, &lengths, latent, settings)?;
            let cache = values(&cache)?;
            let mut expected = Vec::new();
            for (row, query) in values(&q)?.chunks(dim).enumerate() {
                let keys = (0..pages.lengths[row / heads])
                    .map(|key| &cache[pages.slot(row / heads, key) * dim..]);
                let scored: Vec<_> =
                    keys.map(|key| (inner_product(query, key) * 0.07, key)).collect();
                expected.extend(attended(&scored, f64::NEG_INFINITY, latent));
            }
            assert_near(&out, &expected, 1e-2);
        }
        Ok(())
    });
}

#[test]
fn rope_turns_each_token_by_its_own_position() {
    on_each_device(|device| {
        let places = [4, 0, 4, 9, 2];
        let x = digits::<f32>(device, &[5, 3, 12], 1)?;
        let [sin, cos] = [digits::<f32>(device, &[10, 6], 2)?, digits(device, &[10, 6], 3)?];
        let at = vector(device, &places)?;
        let halves = alloc::rope_at(&x, &at, &sin, &cos)?;
        let neighbours = alloc::rope_interleaved_at(&x, &at, &sin, &cos)?;
        let [x, sin, cos] = [values(&x)?, values(&sin)?, values(&cos)?];
        // `pairing` gives the pair of a column, and the column of its partner.
        let turned = |pairing: fn(usize) -> (usize, usize)| {
            let element = |flat: usize| {
                let (pair, partner) = pairing(flat % 12);
                let angle = places[flat / 36] as usize * 6 + pair;
                let sign = if partner > flat % 12 { -1.0 } else { 1.0 };
                x[flat] * cos[angle] + sign * x[flat / 12 * 12 + partner] * sin[angle]
            };
            (0..x.len()).map(element).collect::<Vec<_>>()
        };
        assert_same(&halves, turned(|column| (column % 6, (column + 6) % 12)));
        assert_same(&neighbours, turned(|column| (column / 2, column ^ 1)));
        Ok(())
    });
}
