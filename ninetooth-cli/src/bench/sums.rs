//! The operators that multiply matrices, in `f64` on the host, an element of the output at a time.

use super::check::Values;
use super::rows::silu;
use crate::operators::{PAGE, group_length};

pub struct Sums {
    /// For the shape of a workload, the products in one element.
    pub terms: fn(&[usize]) -> usize,
    /// For the shape, how many times as many products (of at least one) the reference makes.
    pub effort: fn(&[usize]) -> usize,
    /// The error that rounding on the way may leave, from the number of terms and an ulp of 1.
    pub slack: fn(f64, f64) -> f64,
    /// From the inputs, the shape and a row-major position.
    pub element: fn(&[Values], &[usize], usize) -> f64,
}

pub fn find(op: &str) -> Option<Sums> {
    let plain = |element| Sums {
        terms: |shape| shape[shape.len() - 1],
        effort: |_| 1,
        slack: |terms, _| 4e-6 * terms,
        element,
    };
    let softmax = |terms, element| Sums {
        terms,
        effort: |shape| shape[shape.len() - 1],
        slack: |_, ulp| 2.0 * ulp,
        element,
    };
    Some(match op {
        "mm" | "mm_split_k" | "bmm" => plain(product),
        "addmm" => plain(|inputs, shape, at| inputs[0](at) + product(&inputs[1..], shape, at)),
        "linear" => plain(|inputs, shape, at| {
            linear(inputs, shape, at, |j| inputs[1](at % shape[1] * shape[2] + j))
        }),
        "linear_int4" => Sums { slack: |terms, _| 2e-5 * terms, ..plain(int4) },
        "gated_mlp" => {
            Sums { terms: |shape| 2 * shape[2], slack: |terms, _| 2e-4 * terms, ..plain(gated) }
        }
        "conv2d" => Sums { terms: |shape| shape[1] * shape[5] * shape[6], ..plain(convolution) },
        "attention" => softmax(
            |shape| 2 * shape[2],
            |inputs, shape, at| attention(inputs, shape, at, shape[2]),
        ),
        "causal_attention" => softmax(
            |shape| shape[2],
            |inputs, shape, at| attention(inputs, shape, at, at / shape[3] % shape[2] + 1),
        ),
        // It counts as bound by memory.
        "decode_attention" => {
            Sums { effort: |shape| shape[3] * shape[4], ..softmax(|_| 0, decode) }
        }
        _ => return None,
    })
}

fn product(inputs: &[Values], shape: &[usize], at: usize) -> f64 {
    let [m, n, k] = [3, 2, 1].map(|back| shape[shape.len() - back]);
    (0..k).map(|j| inputs[0](at / n * k + j) * inputs[1]((at / (m * n) * k + j) * n + at % n)).sum()
}

fn linear(inputs: &[Values], shape: &[usize], at: usize, weight: impl Fn(usize) -> f64) -> f64 {
    (0..shape[2]).map(|j| inputs[0](at / shape[1] * shape[2] + j) * weight(j)).sum()
}

fn gated(inputs: &[Values], shape: &[usize], at: usize) -> f64 {
    let half = |first: usize| {
        linear(inputs, shape, at, |j| inputs[1]((first + at % shape[1]) * shape[2] + j))
    };
    silu(half(0)) * half(shape[1])
}

fn int4(inputs: &[Values], shape: &[usize], at: usize) -> f64 {
    let (k, group) = (shape[2], group_length(shape[2]));
    linear(inputs, shape, at, |j| {
        let place = at % shape[1] * k + j;
        (f64::from(inputs[1](place / 2) as u8 >> (place % 2 * 4) & 15) - 8.0)
            * inputs[2](place / group)
    })
}

fn convolution(inputs: &[Values], shape: &[usize], at: usize) -> f64 {
    let [c, h, w, k, r, s] = [1, 2, 3, 4, 5, 6].map(|axis| shape[axis]);
    let (down, across) = (h - r + 1, w - s + 1);
    let (image, filter) = (at / (k * down * across), at / (down * across) % k);
    let term = |tap: usize| {
        let (y, x) = (at / across % down + tap / s % r, at % across + tap % s);
        inputs[0](((image * c + tap / (r * s)) * h + y) * w + x)
            * inputs[1](filter * c * r * s + tap)
    };
    (0..c * r * s).map(term).sum()
}

fn attention(inputs: &[Values], shape: &[usize], at: usize, keys: usize) -> f64 {
    let (seq, dim) = (shape[2], shape[3]);
    attended(inputs, dim, at, (0..keys).map(|key| at / (seq * dim) * seq + key))
}

fn decode(inputs: &[Values], shape: &[usize], at: usize) -> f64 {
    let [heads, shared, keys, dim] = [1, 2, 3, 4].map(|axis| shape[axis]);
    let (entry, head) = (at / (heads * dim), at / dim % heads / (heads / shared));
    let page = |key: usize| inputs[3](entry * keys.div_ceil(PAGE) + key / PAGE) as usize;
    attended(inputs, dim, at, (0..keys).map(|key| (page(key) * PAGE + key % PAGE) * shared + head))
}

/// One element of attention over these rows of the keys and values.
fn attended(inputs: &[Values], dim: usize, at: usize, rows: impl Iterator<Item = usize>) -> f64 {
    let (sum, total) = rows.fold((0.0, 0.0), |(sum, total), row| {
        let score: f64 =
            (0..dim).map(|j| inputs[0](at / dim * dim + j) * inputs[1](row * dim + j)).sum();
        let weight = (score / (dim as f64).sqrt()).exp();
        (sum + weight * inputs[2](row * dim + at % dim), total + weight)
    });
    sum / total
}
