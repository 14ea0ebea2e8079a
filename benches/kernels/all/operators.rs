//! Operators in forms that `workloads.json` cannot describe.

use ninetooth::prelude::*;
use ninetooth::{Result, ops};

use super::harness::{Bench, inner_product, part, sample};

pub fn run(bench: &Bench) -> Result<()> {
    attention(
        bench,
        "attention_masked_128",
        bench.size([1, 2, 70, 90, 32], [4, 16, 2048, 2048, 128]),
        true,
    )?;
    attention(
        bench,
        "attention_masked_64",
        bench.size([2, 1, 64, 64, 16], [4, 32, 2048, 2048, 64]),
        true,
    )?;
    attention(
        bench,
        "attention_one_query",
        bench.size([1, 2, 1, 2100, 32], [1, 32, 1, 32768, 128]),
        false,
    )?;
    // The 3x3 convolutions of ResNet-50.
    let layers = [
        [64, 56, 1],
        [128, 56, 2],
        [128, 28, 1],
        [256, 28, 2],
        [256, 14, 1],
        [512, 14, 2],
        [512, 7, 1],
    ];
    for [channels, side, stride] in bench.size(vec![[64, 7, 1], [32, 9, 2]], layers.to_vec()) {
        convolution(bench, [bench.size(2, 64), channels, side], stride)?;
    }
    Ok(())
}

/// A mask is shared by the heads.
fn attention(
    bench: &Bench,
    name: &str,
    [b, h, queries, keys, dim]: [usize; 5],
    is_masked: bool,
) -> Result<()> {
    if !bench.wants(name) {
        return Ok(());
    }
    let q = bench.normal::<bf16>(&[b, h, queries, dim], 1, 1.0, 0.0)?;
    let k = bench.normal::<bf16>(&[b, h, keys, dim], 2, 1.0, 0.0)?;
    let v = bench.normal::<bf16>(k.shape(), 3, 1.0, 0.0)?;
    let mask =
        is_masked.then(|| bench.normal::<bf16>(&[b, 1, queries, keys], 4, 1.0, 0.0)).transpose()?;
    let compare = |out: &Tensor<bf16>| {
        let [own_keys, values] = [part(&k, &[b - 1, h - 1])?, part(&v, &[b - 1, h - 1])?];
        let mut pairs = Vec::new();
        for i in sample(queries, 5) {
            let query = part(&q, &[b - 1, h - 1, i])?;
            let added =
                mask.as_ref().map_or(Ok(vec![0.0; keys]), |mask| part(mask, &[b - 1, 0, i]))?;
            let weight = |(key, added): (&[f64], f64)| {
                (inner_product(&query, key) / (dim as f64).sqrt() + added).exp()
            };
            let weights: Vec<_> = own_keys.chunks(dim).zip(added).map(weight).collect();
            let total: f64 = weights.iter().sum();
            for (d, got) in part(out, &[b - 1, h - 1, i])?.into_iter().enumerate() {
                let terms =
                    weights.iter().zip(values.chunks(dim)).map(|(weight, value)| weight * value[d]);
                pairs.push((got, terms.sum::<f64>() / total));
            }
        }
        Ok(pairs)
    };
    bench.run(
        name,
        (&mut bench.zeros(q.shape())?, 2e-2),
        |driver, out| {
            driver.launch(|| {
                ops::attention(&q, &k, &v, mask.as_ref(), ops::Attention::default(), out)
            })
        },
        compare,
    )
}

/// Channels-last, with as many filters as channels, and a padding of 1.
fn convolution(bench: &Bench, [n, c, side]: [usize; 3], stride: usize) -> Result<()> {
    let name = format!("conv_{c}x{side}x{side}_stride_{stride}");
    if !bench.wants(&name) {
        return Ok(());
    }
    let out_side = (side - 1) / stride + 1;
    let x = bench.normal::<f16>(&[n, side, side, c], 1, 1.0, 0.0)?;
    let weight = bench.normal::<f16>(&[c, 3, 3, c], 2, 0.1, 0.0)?;
    let compare = |out: &Tensor<f16>| {
        let mut pairs = Vec::new();
        for (image, filter) in sample(n, 2).zip(sample(c, 2)) {
            let [pixels, taps] = [part(&x, &[image])?, part(&weight, &[filter])?];
            for (at, got) in
                part(&out.slice(3, filter..filter + 1)?, &[image])?.into_iter().enumerate()
            {
                let term = |(tap, weights): (usize, &[f64])| {
                    let row = (at / out_side * stride + tap / 3)
                        .checked_sub(1)
                        .filter(|&row| row < side)?;
                    let column = (at % out_side * stride + tap % 3)
                        .checked_sub(1)
                        .filter(|&column| column < side)?;
                    Some(inner_product(weights, &pixels[(row * side + column) * c..]))
                };
                pairs.push((got, taps.chunks(c).enumerate().filter_map(term).sum()));
            }
        }
        Ok(pairs)
    };
    let channels_first = |x: &Tensor<f16>| x.permute([0, 3, 1, 2]);
    let [images, filters] = [channels_first(&x)?, channels_first(&weight)?];
    let settings = ops::Conv::default().stride([stride as u16; 2]).padding([1; 2]);
    bench.run(
        &name,
        (&mut bench.zeros(&[n, out_side, out_side, c])?, 2e-3),
        |driver, out| {
            driver.launch(|| {
                ops::conv2d(&images, &filters, None, settings, &mut channels_first(out)?)
            })
        },
        compare,
    )
}
