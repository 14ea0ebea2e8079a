//! Parts of real models as fusions, written the obvious way. `benches/graphs.py` has the same in PyTorch.

use ninetooth::DType;
use ninetooth::fusion::{Dims, Fusion, Symbolic, arange, concat, select};
use ninetooth_python::add_fusion;
use pyo3::prelude::*;

fn wide(x: Symbolic) -> Symbolic {
    x.to(DType::F32)
}

fn rms(x: Symbolic) -> Symbolic {
    x * ((x * x).mean(-1) + 1e-5).rsqrt()
}

fn standardised(x: Symbolic, dims: impl Dims + Copy) -> Symbolic {
    let centred = x - x.mean(dims);
    centred * ((centred * centred).mean(dims) + 1e-5).rsqrt()
}

fn halves(x: Symbolic) -> [Symbolic; 2] {
    let half = x.size(-1) / 2;
    [x.slice(-1, ..half), x.slice(-1, half..)]
}

fn rotated(x: Symbolic, cos: Symbolic, sin: Symbolic) -> Symbolic {
    let [a, b] = halves(x);
    concat(&[a * cos - b * sin, a * sin + b * cos], -1)
}

/// Adds graphs that compute in `f32`, and give outputs of the type of their first input.
macro_rules! add_graphs {
    ($module:ident: $($name:ident($first:ident $(, $input:ident $(: $number:ty)?)*) $body:block)*) => {$(
        let fusion = Fusion::new(stringify!($name), |[$first $(, $input)*]| {
            let outputs = $body;
            outputs.map(|output: Symbolic| output.to($first.dtype()))
        });
        add_fusion!($module, $name($first $(, $input $(: $number)?)*) = fusion)?;
    )*};
}

#[pymodule]
fn model_graphs(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_graphs! { module:
        rms_norm(x, weight) { [rms(wide(x)) * weight] }
        layer_norm(x, weight, bias) { [standardised(wide(x), -1) * weight + bias] }
        softmax(x) { [x.softmax(-1)] }
        silu_and_mul(x) {
            let [gate, up] = halves(wide(x));
            [gate.silu() * up]
        }
        swiglu(gate, up) { [wide(gate).silu() * up] }
        add_rms_norm(x, residual, weight) { [x + residual, rms(wide(x + residual)) * weight] }
        sandwich_norm(x, residual, first, second) {
            let sum = rms(wide(x)) * (wide(first) + 1) + residual;
            [sum, rms(sum) * (wide(second) + 1)]
        }
        gated_rms_norm(x, gate, weight) { [rms(wide(x) * wide(gate).silu()) * weight] }
        dropout_add_layer_norm(x, x_bias, residual, weight, bias, p: f64) {
            [standardised((wide(x) + x_bias).dropout(p, 7) + residual, -1) * weight + bias]
        }
        bias_gelu(x, bias) { [(wide(x) + bias).gelu()] }
        linear_gelu(x, weight, bias) { [(x.matmul(weight.transpose(0, 1)) + bias).gelu()] }
        masked_softmax(scores, mask) { [(wide(scores) * 0.125 + mask).softmax(-1)] }
        capped_causal_softmax(scores) {
            let is_seen = arange(scores.size(-1)).le(arange(scores.size(-2)).unsqueeze(1));
            [select(is_seen, (wide(scores) / 50).tanh() * 50, f64::NEG_INFINITY).softmax(-1)]
        }
        rope(x, cos, sin) { [rotated(wide(x), cos, sin)] }
        qk_norm_rope(q, k, q_weight, k_weight, cos, sin) {
            [(q, q_weight), (k, k_weight)].map(|(x, weight)| rotated(rms(wide(x)) * weight, cos, sin))
        }
        group_norm_silu(x, weight, bias) {
            let groups = wide(x).reshape([x.size(0), 32.into(), x.size(1) / 32 * x.size(2) * x.size(3)]);
            [(standardised(groups, -1).reshape(x.shape()) * weight + bias).silu()]
        }
        batch_norm_channels_first(x, weight, bias) { [(standardised(wide(x), [0, 2, 3]) * weight + bias).relu()] }
        batch_norm_channels_last(x, weight, bias) { [(standardised(wide(x), [0, 1, 2]) * weight + bias).relu()] }
        adaptive_layer_norm(x, scale, shift) { [standardised(wide(x), -1) * (wide(scale) + 1) + shift] }
        gated_residual(x, branch, gate) { [wide(branch) * gate + x] }
        squeeze_and_excite(x, weight) { [wide(x) * (wide(x).mean([2, 3]) * weight).sigmoid()] }
        cross_entropy(logits, targets) { [-wide(logits).log_softmax(-1).gather(-1, targets).mean(..)] }
        kl_loss(student, teacher) {
            let [student, teacher] = [student, teacher].map(|logits| wide(logits).log_softmax(-1));
            [(teacher.exp() * (teacher - student)).sum(-1).mean(0)]
        }
        cosine_similarity(a, b) {
            let [a, b] = [a, b].map(wide);
            [(a * b).sum(-1) * ((a * a).sum(-1) * (b * b).sum(-1)).rsqrt()]
        }
        adam_step(values, gradient, mean, mean_square) {
            let mean = wide(mean) * 0.9 + wide(gradient) * 0.1;
            let mean_square = wide(mean_square).abs() * 0.99 + wide(gradient) * gradient * 0.01;
            [wide(values) * 0.999 - mean / (mean_square.sqrt() + 1e-8) * 1e-3, mean, mean_square]
        }
    }
    Ok(())
}
