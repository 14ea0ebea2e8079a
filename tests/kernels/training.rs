//! The operators for training, against their definitions in `f64`.

use std::ops::Range;

use ninetooth::ops::{self, AdamW, Attention, AttentionPass, Sequences, Trained};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

const HEADS: usize = 4;
const KEY_HEADS: usize = 2;

/// The result, the log-sum-exp and the three gradients, for inputs of `[rows, heads, size]` and the rows of each sequence.
fn attention_by_hand(
    [q, k, v, d_out]: &[Vec<f64>; 4],
    sequences: &[[Range<usize>; 2]],
    [dim, width]: [usize; 2],
    causal: bool,
) -> [Vec<f64>; 5] {
    let [mut out, mut dq, mut dk, mut dv] = [d_out, q, k, v].map(|like| vec![0.0; like.len()]);
    let mut lse = vec![0.0; q.len() / dim];
    let scale = (dim as f64).sqrt().recip();
    let add = |to: &mut [f64], factor: f64, from: &[f64]| {
        to.iter_mut().zip(from).for_each(|(to, from)| *to += factor * from)
    };
    for [queries, keys] in sequences {
        for at in queries.start * HEADS..queries.end * HEADS {
            let hidden = if causal { queries.end - 1 - at / HEADS } else { 0 };
            let seen = keys.clone().take(keys.len().saturating_sub(hidden));
            let seen: Vec<_> =
                seen.map(|key| key * KEY_HEADS + at % HEADS / (HEADS / KEY_HEADS)).collect();
            let (query, seed) = (&q[at * dim..][..dim], &d_out[at * width..][..width]);
            let power = |key: usize| (inner_product(query, &k[key * dim..]) * scale).exp();
            let total: f64 = seen.iter().map(|&key| power(key)).sum();
            lse[at] = total.ln();
            seen.iter().for_each(|&key| {
                add(&mut out[at * width..][..width], power(key) / total, &v[key * width..])
            });
            for &key in &seen {
                let gain = inner_product(seed, &v[key * width..])
                    - inner_product(seed, &out[at * width..]);
                let d_score = power(key) / total * gain * scale;
                add(&mut dv[key * width..], power(key) / total, seed);
                add(&mut dq[at * dim..][..dim], d_score, &k[key * dim..]);
                add(&mut dk[key * dim..], d_score, query);
            }
        }
    }
    [out, lse, dq, dk, dv]
}

/// Attention on a dense batch, and its gradients.
fn both_passes<T: Float>(
    [q, k, v, d_out]: [&Tensor<T>; 4],
    settings: Attention,
    [out, dq, dk, dv]: [&mut Tensor<T>; 4],
    lse: &mut Tensor<T::Acc>,
) -> Result<()> {
    ops::attention_with_lse(q, k, v, settings, out, lse)?;
    ops::attention_backward(&AttentionPass { q, k, v, settings, out, lse }, d_out, [dq, dk, dv])
}

/// Each sequence is its number of queries, and of keys. If they are all alike, they are a dense batch.
fn check_attention<T: Float>(
    device: &Device,
    lengths: &[[usize; 2]],
    [dim, width]: [usize; 2],
    causal: bool,
) -> Result<()> {
    let start =
        |entry: usize, side: usize| lengths[..entry].iter().map(|pair| pair[side]).sum::<usize>();
    let sequences = Vec::from_iter(
        (0..lengths.len())
            .map(|entry| [0, 1].map(|side| start(entry, side)..start(entry + 1, side))),
    );
    let [rows, key_rows] = [0, 1].map(|side| start(lengths.len(), side));
    let shapes = [
        [rows, HEADS, dim],
        [key_rows, KEY_HEADS, dim],
        [key_rows, KEY_HEADS, width],
        [rows, HEADS, width],
    ];
    let inputs =
        [0, 1, 2, 3].map(|input| normal::<T>(device, &shapes[input], input as u64).unwrap());
    let [mut dq, mut dk, mut dv, mut out] =
        shapes.map(|shape| Tensor::<T>::empty(device, shape).unwrap());
    let mut lse = Tensor::empty(device, [rows, HEADS])?;
    let settings = Attention::default().causal(causal);
    if lengths.iter().all(|pair| *pair == lengths[0]) {
        fn dense<U: Element>(x: &Tensor<U>, batch: usize) -> Tensor<U> {
            x.reshape([&[batch, x.shape()[0] / batch], &x.shape()[1..]].concat())
                .unwrap()
                .transpose(1, 2)
                .unwrap()
        }
        let [q, k, v, d_out] = &inputs.each_ref().map(|x| dense(x, lengths.len()));
        let [out, dq, dk, dv] = &mut [&out, &dq, &dk, &dv].map(|x| dense(x, lengths.len()));
        let lse = &mut dense(&lse, lengths.len());
        both_passes([q, k, v, d_out], settings, [out, dq, dk, dv], lse)?;
    } else {
        let [queries, keys] = &[0, 1].map(|side| {
            vector(
                device,
                &Vec::from_iter((0..=lengths.len()).map(|entry| start(entry, side) as i32)),
            )
            .unwrap()
        });
        let all = &Sequences {
            queries,
            keys,
            most_queries: lengths.iter().map(|pair| pair[0]).max().unwrap(),
        };
        let [q, k, v, d_out] = &inputs;
        ops::jagged_attention_with_lse(q, k, v, all, settings, &mut out, &mut lse)?;
        let pass = AttentionPass { q, k, v, settings, out: &out, lse: &lse };
        ops::jagged_attention_backward(&pass, all, d_out, [&mut dq, &mut dk, &mut dv])?;
    }
    let expected = attention_by_hand(
        &inputs.each_ref().map(|x| values(x).unwrap()),
        &sequences,
        [dim, width],
        causal,
    );
    assert_within(&values(&lse)?, &expected[1], (1e-5, 1e-5));
    for (got, place) in [(&out, 0), (&dq, 2), (&dk, 3), (&dv, 4)] {
        assert_near(got, &expected[place], if T::DTYPE.size() == 2 { 2e-2 } else { 2e-5 });
    }
    Ok(())
}

#[test]
fn attention_has_gradients_when_it_is_causal_grouped_or_jagged() {
    on_devices(&["sm_80", "sm_90a"], |device| {
        check_attention::<bf16>(device, &[[130, 130]; 2], [64, 64], true)?;
        check_attention::<f32>(device, &[[19, 45]], [10, 20], false)?;
        // Some queries see no key, and some keys have no query.
        let jagged = [[40, 70], [0, 5], [33, 20], [3, 0], [1, 1]];
        check_attention::<f32>(device, &jagged, [8, 8], true)?;
        check_attention::<f16>(device, &jagged, [32, 48], false)
    });
}

fn check_linear_cross_entropy<T: Float, U: Float + ninetooth::Atomic>(
    device: &Device,
    [tokens, vocabulary, hidden]: [usize; 3],
    tolerance: f64,
) -> Result<()> {
    let (x, weight) = (
        normal::<T>(device, &[tokens, hidden], 1)?,
        normal::<T>(device, &[vocabulary, hidden], 2)?,
    );
    let targets =
        Vec::from_iter((0..tokens as i32).map(|token| token * 7 % (vocabulary as i32 + 5) - 2));
    let mut losses = Tensor::empty(device, [tokens])?;
    let mut dx = Tensor::empty(device, x.shape())?;
    let mut d_weight = filled::<U>(device, weight.shape(), 1.0)?;
    let on_device = vector(device, &targets)?;
    ops::linear_cross_entropy(&x, &weight, &on_device, 0.5, &mut losses, &mut dx, &mut d_weight)?;

    let (inputs, weights) = (values(&x)?, values(&weight)?);
    let (mut expected, mut of_x, mut of_weight) =
        (vec![0.0; tokens], vec![0.0; x.len()], vec![1.0; weight.len()]);
    for (token, &target) in
        targets.iter().enumerate().filter(|(_, target)| (0..vocabulary as i32).contains(*target))
    {
        let row = &inputs[token * hidden..][..hidden];
        let powers: Vec<_> =
            weights.chunks(hidden).map(|word| inner_product(row, word).exp()).collect();
        let total: f64 = powers.iter().sum();
        expected[token] = (total / powers[target as usize]).ln();
        for at in 0..weights.len() {
            let slope =
                0.5 * (powers[at / hidden] / total - f64::from(at / hidden == target as usize));
            of_x[token * hidden + at % hidden] += slope * weights[at];
            of_weight[at] += slope * row[at % hidden];
        }
    }
    assert_near(&losses, &expected, tolerance);
    assert_near(&dx, &of_x, tolerance);
    assert_near(&d_weight, &of_weight, tolerance);
    let wrong =
        ops::linear_cross_entropy(&x, &x, &on_device, 1.0, &mut losses, &mut dx, &mut d_weight);
    let shapes = [x.shape(), weight.shape()].map(|shape| format!("{shape:?}"));
    assert_refused(wrong, ErrorKind::Shape, &[&shapes[0], &shapes[1]]);
    Ok(())
}

#[test]
fn a_linear_cross_entropy_gives_its_losses_and_gradients_over_several_chunks() {
    on_each_device(|device| check_linear_cross_entropy::<f32, f64>(device, [300, 75, 12], 1e-5));
}

#[test]
fn a_linear_cross_entropy_of_many_words_gives_them_over_ragged_blocks() {
    on_each_device(|device| check_linear_cross_entropy::<f16, f32>(device, [2100, 300, 16], 1e-2));
}

#[test]
fn an_embedding_adds_up_the_gradients_of_repeated_ids() {
    on_each_device(|device| {
        let ids = Tensor::from_slice(device, [2, 3], &[2, 0, 2, -1, 3, 2])?;
        let mut d_weight = filled::<f32>(device, &[3, 2], 100.0)?;
        ops::embedding_backward(&ids, &counting::<bf16>(device, &[2, 3, 2])?, &mut d_weight)?;
        assert_same(&d_weight, [102.0, 103.0, 100.0, 100.0, 114.0, 117.0]);
        Ok(())
    });
}

#[test]
fn adamw_follows_its_definition() {
    on_each_device(|device| {
        let settings = AdamW::default().betas([0.8, 0.95]).weight_decay(0.1).eps(1e-3);
        let all = normal::<f32>(device, &[70], 1)?;
        let mut expected = Vec::from_iter(values(&all)?.into_iter().map(|value| [value, 0.0, 0.0]));
        let zeros = || Tensor::<f32>::zeros(device, [70]);
        let split = |whole: &Tensor<f32>| whole.split_at(0, 64).map(<[_; 2]>::from);
        let [mut parts, mut means, mut squares] =
            [split(&all)?, split(&zeros()?)?, split(&zeros()?)?];
        for step in 1..=3 {
            let gradient = normal::<f32>(device, &[70], 10 + step)?;
            let gradients = split(&gradient)?;
            let states = parts.iter_mut().zip(&gradients).zip(means.iter_mut().zip(&mut squares));
            let mut parameters =
                Vec::from_iter(states.map(|((values, gradient), (mean, mean_square))| Trained {
                    values,
                    gradient,
                    mean,
                    mean_square,
                }));
            assert_refused(
                ops::adamw(&mut parameters, settings, 0.1, 0),
                ErrorKind::Argument,
                &["step"],
            );
            ops::adamw(&mut parameters, settings, 0.1, step)?;
            for ([value, mean, square], gradient) in expected.iter_mut().zip(values(&gradient)?) {
                *mean = 0.8 * *mean + 0.2 * gradient;
                *square = 0.95 * *square + 0.05 * gradient * gradient;
                let root = (*square / (1.0 - 0.95f64.powi(step as i32))).sqrt();
                *value =
                    *value * 0.99 - 0.1 * *mean / (1.0 - 0.8f64.powi(step as i32)) / (root + 1e-3);
            }
        }
        assert_close(&all, expected.iter().map(|state| state[0]));
        Ok(())
    });
}

/// All its tiles are ragged in both directions. Its inputs are column-major, so that the addresses of `k` and `v` are
/// sums with common factors, one form of which ptxas miscompiles.
#[test]
fn tiny_causal_attention_has_gradients() {
    on_each_device(|device| {
        let shapes =
            [[2, 5, HEADS, 8], [2, 7, KEY_HEADS, 8], [2, 7, KEY_HEADS, 6], [2, 5, HEADS, 6]];
        let by_row = shapes.map(|shape| normal::<f32>(device, &shape, shape[1] as u64).unwrap());
        let by_head = |x: &Tensor<f32>| ops::alloc::copy(&x.transpose(1, 2).unwrap()).unwrap();
        let [q, k, v, d_out] = &by_row.each_ref().map(by_head);
        let reversed = |x: &Tensor<f32>| x.permute([3, 2, 1, 0]).unwrap();
        let [q, k, v] = &[q, k, v].map(|x| reversed(&ops::alloc::copy(&reversed(x)).unwrap()));
        let [out, dq, dk, dv] =
            &mut [d_out, q, k, v].map(|x| filled(device, x.shape(), 77.0).unwrap());
        let lse = &mut Tensor::empty(device, [2, HEADS, 5])?;
        let settings = Attention::default().causal(true);
        both_passes([q, k, v, d_out], settings, [out, dq, dk, dv], lse)?;
        let inputs = by_row.each_ref().map(|x| values(x).unwrap());
        let expected = attention_by_hand(&inputs, &[[0..5, 0..7], [5..10, 7..14]], [8, 6], true);
        for (got, place) in [(out, 0), (dq, 2), (dk, 3), (dv, 4)] {
            assert_near(&got.transpose(1, 2)?, &expected[place], 2e-5);
        }
        Ok(())
    });
}
