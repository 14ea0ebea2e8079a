//! Layers and gradients as fusions. Where an operator computes the forward pass, only the gradient is used.
//!
//! Each widens 16-bit floats to `f32`, and rounds once.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use ninetooth::DType;
use ninetooth::fusion::{Fusion, Symbolic, SymbolicSize, arange, concat, select};

/// A function of each element, in a wide type.
pub type Activation = fn(Symbolic) -> Symbolic;

fn wide(x: Symbolic) -> Symbolic {
    if x.dtype() == DType::F64 { x } else { x.to(DType::F32) }
}

/// GELU with `tanh`, where `(1 + tanh(z)) / 2` is written as `sigmoid(2 z)`.
pub fn gelu_tanh(x: Symbolic) -> Symbolic {
    const SCALE: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x * (x * (x * x * (SCALE * 0.044715) + SCALE)).sigmoid()
}

/// `x sigmoid(1.702 x)`.
pub fn gelu_quick(x: Symbolic) -> Symbolic {
    x * (x * 1.702).sigmoid()
}

/// `(x) -> y`.
pub fn activation(name: &str, function: Activation) -> Fusion {
    Fusion::new(name, move |[x]| [function(wide(x)).to(x.dtype())])
}

/// `(gate, up) -> function(gate) up`.
pub fn gated(name: &str, function: Activation) -> Fusion {
    Fusion::new(name, move |[gate, up]| [(function(wide(gate)) * wide(up)).to(gate.dtype())])
}

/// `(x, weight, eps) -> y`.
pub fn rms_norm() -> Fusion {
    Fusion::new("rms_norm", |[x, weight, eps]| {
        [(normalised(wide(x), eps) * wide(weight)).to(x.dtype())]
    })
}

/// `(x, weight, bias, eps) -> y`.
pub fn layer_norm() -> Fusion {
    Fusion::new("layer_norm", |[x, weight, bias, eps]| {
        let centred = wide(x) - wide(x).mean(-1);
        [(normalised(centred, eps) * wide(weight) + wide(bias)).to(x.dtype())]
    })
}

fn normalised(x: Symbolic, eps: Symbolic) -> Symbolic {
    x * ((x * x).mean(-1) + eps).rsqrt()
}

/// `(y, dy) -> dx`, for the result `y` of a softmax.
pub fn softmax_backward() -> Fusion {
    Fusion::new("softmax_backward", |[y, dy]| {
        [(wide(y) * (wide(dy) - (wide(y) * wide(dy)).sum(-1))).to(y.dtype())]
    })
}

/// `(x, dy) -> dx`.
pub fn log_softmax_backward() -> Fusion {
    Fusion::new("log_softmax_backward", |[x, dy]| {
        [(wide(dy) - wide(x).softmax(-1) * wide(dy).sum(-1)).to(x.dtype())]
    })
}

/// `(logits, targets, d_losses) -> d_logits`. A row whose target is out of range gets zeros.
pub fn cross_entropy_backward() -> Fusion {
    Fusion::new("cross_entropy_backward", |[logits, targets, d_losses]| {
        let target = targets.to(DType::I64).unsqueeze(-1);
        let shares = wide(logits).softmax(-1);
        let slopes = select(arange(logits.size(-1)).eq(target), shares - 1, shares);
        let counts = target.ge(0) & target.lt(logits.size(-1));
        [select(counts, slopes * wide(d_losses).unsqueeze(-1), 0).to(logits.dtype())]
    })
}

/// `(x, cos, sin) -> y`, as [`rotate`](crate::rotate()). Its gradients include those of the tables.
pub fn rotation(interleaved: bool) -> Fusion {
    Fusion::new("rotation", move |[x, cos, sin]| {
        let (half, two) = (x.size(-1) / 2, SymbolicSize::from(2));
        let (dim, sizes) = if interleaved { (-1, [half, two]) } else { (-2, [two, half]) };
        let mut shape = x.shape();
        shape.pop();
        let pairs = wide(x).reshape(shape.into_iter().chain(sizes));
        let [a, b] = [0, 1].map(|side| pairs.slice(dim, side..side + 1).squeeze(dim));
        let sides = [a * wide(cos) - b * wide(sin), a * wide(sin) + b * wide(cos)];
        [concat(&sides.map(|side| side.unsqueeze(dim)), dim).reshape(x.shape()).to(x.dtype())]
    })
}

/// `(q, k, v, mask, scale, cap) -> y`, as `ops::attention`. If `is_capped`, the scaled scores become `cap tanh(score / cap)`
/// before the mask is added. It stores all its scores.
pub fn attention(causal: bool, is_capped: bool) -> Fusion {
    Fusion::new("attention", move |[q, k, v, mask, scale, cap]| {
        let [batch, heads, queries, keys] = [q.size(0), q.size(1), q.size(2), k.size(2)];
        // The queries of the heads that share their keys are the rows of one matrix.
        let grouped =
            |x: Symbolic| x.reshape([batch, k.size(1), heads / k.size(1) * queries, x.size(3)]);
        let products = grouped(wide(q)).matmul(wide(k).transpose(2, 3));
        let mut scores = products.reshape([batch, heads, queries, keys]) * scale;
        if is_capped {
            scores = (scores / cap).tanh() * cap;
        }
        scores = scores + wide(mask);
        if causal {
            let is_seen = (arange(keys) + queries).le(arange(queries).unsqueeze(1) + keys);
            scores = select(is_seen, scores, f64::NEG_INFINITY);
        }
        let means = grouped(softmax_or_zeros(scores).to(v.dtype())).matmul(v);
        [means.reshape([batch, heads, queries, v.size(3)])]
    })
}

/// A row of all `-inf` gives zeros.
fn softmax_or_zeros(scores: Symbolic) -> Symbolic {
    let largest = scores.detach().amax(-1);
    let is_hidden = largest.eq(f64::NEG_INFINITY);
    let powers = (scores - select(is_hidden, 0, largest)).exp();
    powers * (1.0 / select(is_hidden, 1, powers.sum(-1)))
}
