//! Routing, grouped GEMMs and the routed layer.

use ninetooth::ops::{self, GgufType, Routing, Weights, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};
use rand::RngExt;

use crate::fp8::{random_fp8, scaled_values};
use crate::quantised::gguf_weights;
use crate::support::*;

#[test]
fn routing_takes_the_best_scores_and_a_bias_only_chooses() {
    on_each_device(|device| {
        for (experts, top, sigmoid, renormalise) in [
            (128, 8, false, true),
            (60, 4, false, false),
            (7, 7, true, false),
            (160, 6, true, true),
        ] {
            // Few different logits, so that many are equal.
            let logits = digits::<bf16>(device, &[3, 7, experts], 1)?;
            let bias = normal::<f32>(device, &[experts], 2)?;
            let routing = Routing::default().sigmoid(sigmoid).renormalise(renormalise);
            let (ids, weights) = alloc::route(&logits, sigmoid.then_some(&bias), top, routing)?;
            let bias = if sigmoid { values(&bias)? } else { vec![0.0; experts] };
            let (mut best, mut shares) = (Vec::new(), Vec::new());
            for row in values(&logits)?.chunks(experts) {
                let total: f64 = row.iter().map(|logit| logit.exp()).sum();
                let score =
                    |id: usize| row[id].exp() / if sigmoid { 1.0 + row[id].exp() } else { total };
                let mut order = Vec::from_iter(0..experts);
                order.sort_by(|&a, &b| (score(b) + bias[b]).total_cmp(&(score(a) + bias[a])));
                let chosen = &order[..top];
                let sum = if renormalise { chosen.iter().map(|&id| score(id)).sum() } else { 1.0 };
                best.extend(chosen.iter().map(|&id| id as f64));
                shares.extend(chosen.iter().map(|&id| score(id) / sum));
            }
            assert_same(&ids, best);
            assert_close(&weights, shares);
        }
        Ok(())
    });
}

#[test]
fn groups_may_be_empty_and_rows_outside_them_stay() {
    on_each_target(|device| {
        let offsets = [2, 2, 135, 136, 136, 150];
        let x = digits::<f16>(device, &[153, 40], 1)?;
        let weight = digits::<f16>(device, &[5, 72, 40], 2)?;
        let mut out = filled(device, &[153, 72], -1.0)?;
        ops::grouped_mm(&x, &weight, &vector(device, &offsets)?, &mut out)?;
        let products = grouped_product(&values(&x)?, &values(&weight)?, &offsets, 40);
        assert_same(&out, [vec![-1.0; 2 * 72], products, vec![-1.0; 3 * 72]].concat());
        Ok(())
    });
}

const EXPERTS: usize = 6;
const TOP: usize = 3;

/// A layer, and the values of its weights.
struct Layer {
    weights: [Weights<bf16>; 2],
    values: [Vec<f64>; 2],
}

impl Layer {
    fn new(
        [hidden, inner]: [usize; 2],
        make: impl Fn(&[usize]) -> Result<(Weights<bf16>, Vec<f64>)>,
    ) -> Result<Layer> {
        let (up, up_values) = make(&[EXPERTS, 2 * inner, hidden])?;
        let (down, down_values) = make(&[EXPERTS, hidden, inner])?;
        Ok(Layer { weights: [up, down], values: [up_values, down_values] })
    }

    fn plain(device: &Device) -> Result<Layer> {
        Layer::new([72, 40], |shape| {
            let weights = normal(device, shape, 1)?;
            let values = values(&weights)?;
            Ok((Weights::Plain(weights), values))
        })
    }

    fn expected(&self, x: &[f64], ids: &[i64], shares: &[f64]) -> Vec<f64> {
        let [_, hidden, inner] = self.weights[1].shape().try_into().unwrap();
        let mut out = vec![0.0; x.len()];
        for (choice, &id) in
            ids.iter().enumerate().filter(|(_, id)| (0..EXPERTS as i64).contains(id))
        {
            let times = |x: &[f64], weights: &[f64]| {
                let own = weights.chunks(weights.len() / EXPERTS).nth(id as usize).unwrap();
                grouped_product(x, own, &[0, 1], x.len())
            };
            let both = times(&x[choice / TOP * hidden..][..hidden], &self.values[0]);
            let gated = (0..inner).map(|i| both[i] / (1.0 + (-both[i]).exp()) * both[inner + i]);
            let y = times(&gated.collect::<Vec<_>>(), &self.values[1]);
            let sums = out[choice / TOP * hidden..].iter_mut();
            sums.zip(y).for_each(|(sum, y)| *sum += shares[choice] * y);
        }
        out
    }

    fn check(&self, device: &Device, ids: &[i64], tolerance: f64) -> Result<()> {
        let tokens = ids.len() / TOP;
        let x = normal::<bf16>(device, &[tokens, self.weights[1].shape()[1]], 2)?;
        let shares = normal::<f32>(device, &[tokens, TOP], 3)?;
        let chosen = Tensor::from_slice(device, [tokens, TOP], ids)?;
        let out = alloc::moe(&x, &chosen, &shares, &self.weights[0], &self.weights[1])?;
        assert_near(&out, &self.expected(&values(&x)?, ids, &values(&shares)?), tolerance);
        Ok(())
    }
}

/// Ids that repeat within a token, skip expert 2, and are sometimes out of range.
fn uneven_ids(tokens: usize) -> Vec<i64> {
    let mut random = generator(tokens as u64);
    let choices = [0, 0, 0, 0, 1, 3, 3, 4, 5, -1, 6, 1 << 32];
    (0..tokens * TOP).map(|_| choices[random.random_range(0..choices.len())]).collect()
}

#[test]
fn the_layer_takes_any_spread_of_tokens() {
    on_devices(&["sm_80", "sm_90a"], |device| {
        let layer = Layer::plain(device)?;
        for ids in [uneven_ids(90), vec![5, 0, 3], vec![4; 17 * TOP], vec![-1; 2 * TOP], vec![]] {
            layer.check(device, &ids, 1e-2)?;
        }
        Ok(())
    });
}

#[test]
fn the_layer_takes_quantised_and_fp8_experts() {
    on_each_device(|device| {
        let quantised = Layer::new([96, 64], |shape| {
            let (weights, values) = gguf_weights(device, GgufType::Q4_0, shape)?;
            Ok((Weights::Quantised(weights), values))
        })?;
        // The activation reads the rows of ids that name no expert, and the simulator knows that nothing wrote those.
        let mut ids = uneven_ids(20);
        ids.iter_mut()
            .filter(|_| !device.is_cpu())
            .for_each(|id| *id = id.rem_euclid(EXPERTS as i64));
        quantised.check(device, &ids, 2e-2)?;
        let fp8 = Layer::new([256, 128], |shape| {
            let weights = random_fp8(device, shape, &[EXPERTS, shape[1] / 128, shape[2] / 128], 1)?;
            let values = scaled_values(&weights)?;
            Ok((Weights::Fp8(weights), values))
        })?;
        // The activations are rounded to 4 bits twice.
        fp8.check(device, &ids, 0.1)
    });
}

#[test]
fn one_graph_serves_every_routing() {
    on_each_device(|device| {
        let layer = Layer::plain(device)?;
        let x = normal::<bf16>(device, &[9, 72], 2)?;
        let shares = normal::<f32>(device, &[9, TOP], 3)?;
        let mut ids = Tensor::zeros(device, [9, TOP])?;
        let mut out = Tensor::empty(device, x.shape())?;
        let [up, down] = &layer.weights;
        let graph = device.record(|| ops::moe(&x, &ids, &shares, up, down, &mut out))?;
        for chosen in [uneven_ids(9), vec![2; 9 * TOP]] {
            ids.copy_from_slice(&chosen)?;
            graph.replay()?;
            assert_near(&out, &layer.expected(&values(&x)?, &chosen, &values(&shares)?), 1e-2);
        }
        Ok(())
    });
}

#[test]
fn shapes_that_do_not_fit_are_refused() -> Result<()> {
    let device = hardware();
    let [up, down] = &Layer::plain(&device)?.weights;
    let x = Tensor::<bf16>::zeros(&device, [2, 72])?;
    let (ids, shares) = alloc::route(&x, None, TOP, Routing::default())?;
    assert_refused(
        alloc::moe(&x, &ids, &shares, down, up),
        ErrorKind::Shape,
        &["moe", "[6, 72, 40]"],
    );
    let fewer = shares.slice(1, 1..)?;
    assert_refused(alloc::moe(&x, &ids, &fewer, up, down), ErrorKind::Shape, &["weights"]);
    let too_many = alloc::route(&x, None, 73, Routing::default()).unwrap_err();
    assert!(too_many.to_string().contains("top <= experts"), "{too_many}");
    Ok(())
}
