//! The gated delta rule and the causal convolution, against their recurrences a token at a time.

use ninetooth::Result;
use ninetooth::ops::{DeltaInputs, alloc};
use ninetooth::prelude::*;

use crate::support::*;

/// Takes each sequence's tokens at once, or with `None` one token of each.
fn check_delta_rule<T: Float>(
    device: &Device,
    offsets: Option<&[i32]>,
    [key_heads, group, dim, width]: [usize; 4],
    tolerance: f64,
) -> Result<()> {
    let bounds = offsets.unwrap_or(&[0, 1, 2, 3]);
    let (batch, heads) = (bounds.len() - 1, key_heads * group);
    let rows = bounds[batch] as usize;
    let random = |shape: &[usize], seed| values(&normal::<f32>(device, shape, seed)?);
    let q = normal::<T>(device, &[rows, key_heads, dim], 1)?;
    // Keys that share a direction make the chunk's triangular system far from the identity.
    let keys: Vec<_> = random(q.shape(), 2)?.iter().map(|key| key + 1.0).collect();
    let unit =
        keys.chunks(dim).flat_map(|key| key.iter().map(|x| x / inner_product(key, key).sqrt()));
    let k = tensor::<T>(device, q.shape(), unit)?;
    let v = normal::<T>(device, &[rows, heads, width], 3)?;
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let mut decays: Vec<_> =
        random(&[rows, heads], 4)?.iter().map(|x| sigmoid(x + 4.0).ln()).collect();
    decays[rows * heads / 2] = f64::NEG_INFINITY;
    let log_decay = tensor::<f32>(device, &[rows, heads], decays)?;
    let beta =
        tensor::<T>(device, &[rows, heads], random(&[rows, heads], 5)?.into_iter().map(sigmoid))?;
    let mut state = normal::<f32>(device, &[batch, heads, dim, width], 6)?;
    let mut states = values(&state)?;
    let inputs = DeltaInputs { q: &q, k: &k, v: &v, log_decay: &log_decay, beta: &beta };
    let out = match offsets {
        Some(offsets) => alloc::gated_delta_rule(&inputs, &vector(device, offsets)?, &mut state)?,
        None => alloc::gated_delta_step(&inputs, &mut state)?,
    };

    let [q, k, v, decays, beta] =
        [values(&q)?, values(&k)?, values(&v)?, values(&log_decay)?, values(&beta)?];
    let mut expected = vec![0.0; v.len()];
    for (own, state) in states.chunks_mut(dim * width).enumerate() {
        for row in bounds[own / heads]..bounds[own / heads + 1] {
            let at = row as usize * heads + own % heads;
            let [q, k] = [&q, &k].map(|x| &x[at / group * dim..][..dim]);
            state.iter_mut().for_each(|value| *value *= decays[at].exp());
            for column in 0..width {
                let known: f64 = (0..dim).map(|i| k[i] * state[i * width + column]).sum();
                let update = beta[at] * (v[at * width + column] - known);
                (0..dim).for_each(|i| state[i * width + column] += k[i] * update);
                let read: f64 = (0..dim).map(|i| q[i] * state[i * width + column]).sum();
                expected[at * width + column] = read / (dim as f64).sqrt();
            }
        }
    }
    assert_near(&out, &expected, tolerance);
    assert_near(&state, &states, tolerance);
    Ok(())
}

#[test]
fn chunks_give_what_the_recurrence_gives() {
    on_devices(&["sm_80", "sm_90a"], |device| {
        check_delta_rule::<f32>(device, Some(&[0, 150, 150, 151, 215]), [1, 2, 10, 20], 1e-5)?;
        check_delta_rule::<bf16>(device, Some(&[0, 131, 140]), [2, 1, 128, 64], 2e-2)
    });
}

#[test]
fn a_step_gives_what_the_recurrence_gives() {
    on_each_device(|device| {
        check_delta_rule::<f32>(device, None, [2, 2, 10, 20], 1e-5)?;
        check_delta_rule::<bf16>(device, None, [1, 2, 128, 128], 1e-2)
    });
}

#[test]
fn a_convolution_continues_each_sequence_from_its_state() {
    on_each_device(|device| {
        let offsets = [0, 40, 41, 41, 43, 47];
        for (taps, channels, has_extras) in [(4, 70, true), (2, 128, false), (7, 3, false)] {
            let x = digits::<f32>(device, &[47, channels], 1)?;
            let weight = digits::<f32>(device, &[channels, taps], 2)?;
            let bias = digits::<f32>(device, &[channels], 3)?;
            let mut state = digits::<f32>(device, &[5, channels, taps - 1], 4)?;
            let before = values(&state)?;
            let bounds = vector(device, &offsets)?;
            let out = alloc::causal_conv1d(
                &x,
                &weight,
                has_extras.then_some(&bias),
                &bounds,
                has_extras,
                &mut state,
            )?;

            let [x, weight, bias] = [values(&x)?, values(&weight)?, values(&bias)?];
            let (mut expected, mut after) = (vec![0.0; x.len()], Vec::new());
            for (own, history) in before.chunks(taps - 1).enumerate() {
                let (entry, channel) = (own / channels, own % channels);
                let mut line = history.to_vec();
                for at in (offsets[entry]..offsets[entry + 1])
                    .map(|row| row as usize * channels + channel)
                {
                    line.push(x[at]);
                    let sum = inner_product(&line[line.len() - taps..], &weight[channel * taps..]);
                    let biased = sum + bias[channel];
                    expected[at] = if has_extras { biased / (1.0 + (-biased).exp()) } else { sum };
                }
                after.extend(&line[line.len() + 1 - taps..]);
            }
            assert_close(&out, expected);
            assert_same(&state, after);
        }
        Ok(())
    });
}
