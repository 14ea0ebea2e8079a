//! A model's weights on the device.

use anyhow::{Context, Result};
use ninetooth::ops::{self, Routing, Weights, alloc};
use ninetooth::prelude::*;

use crate::config::Config;
use crate::load::{Loader, Part, plain};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// What GGUF keeps of Llama 3's rope scaling: a divisor for each frequency.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

pub struct Parameters<T: Float> {
    pub embedding: Tensor<T>,
    pub frequencies: Tensor<f32>,
    pub layers: Vec<Layer<T>>,
    pub last_norm: Tensor<T>,
    pub head: Linear<T>,
}

pub struct Layer<T: Float> {
    pub attention_norm: Tensor<T>,
    pub qkv: Linear<T>,
    /// Those of the queries and of the keys.
    pub head_norms: Option<[Tensor<T>; 2]>,
    pub output: Linear<T>,
    pub mlp_norm: Tensor<T>,
    pub mlp: Mlp<T>,
}

/// A matrix as runs of rows, each of one type.
pub struct Linear<T: Float> {
    parts: Vec<Weights<T>>,
    bias: Option<Tensor<T>>,
}

pub enum Mlp<T: Float> {
    Dense { gate_and_up: Linear<T>, down: Linear<T> },
    Routed(Box<Routed<T>>),
}

pub struct Routed<T: Float> {
    router: Linear<T>,
    top: usize,
    routing: Routing,
    gate_and_up: Weights<T>,
    down: Weights<T>,
}

impl<T: Float> Parameters<T> {
    pub fn load(config: &Config, loader: &Loader<'_>) -> Result<Self> {
        let layers = (0..config.num_hidden_layers).map(|layer| Layer::load(config, loader, layer));
        let layers = layers.collect::<Result<_>>()?;
        let table = |name: &str| {
            loader.matrices(&[(name.to_owned(), config.vocab_size)], config.hidden_size)
        };
        // As in transformers, a stored head is used even if the config ties it. Tied weights may be under either name.
        let is_tied = config.tie_word_embeddings && !(loader.has(HEAD) && loader.has(EMBEDDING));
        let first = table(if is_tied && loader.has(HEAD) { HEAD } else { EMBEDDING })?;
        let embedding = plain(&first[0]).context(EMBEDDING)?;
        let head = Linear { parts: if is_tied { first } else { table(HEAD)? }, bias: None };
        let last_norm = loader.vector(&[("model.norm.weight".to_owned(), config.hidden_size)])?;
        let pairs = config.head_size() / 2;
        let mut frequencies =
            Tensor::from_slice(embedding.device(), [pairs], &config.frequencies()?)?;
        if loader.has(ROPE_DIVISORS) {
            frequencies =
                alloc::div(&frequencies, &loader.vector(&[(ROPE_DIVISORS.to_owned(), pairs)])?)?;
        }
        Ok(Parameters { embedding, frequencies, layers, last_norm, head })
    }

    /// The weights of the matrices that a token passes through.
    pub fn used_per_token(&self) -> usize {
        let of_layer =
            |layer: &Layer<T>| layer.qkv.len() + layer.output.len() + layer.mlp.used_per_token();
        self.layers.iter().map(of_layer).sum::<usize>() + self.head.len()
    }
}

impl<T: Float> Layer<T> {
    fn load(config: &Config, loader: &Loader<'_>, layer: usize) -> Result<Self> {
        let parts = |members: &[(&str, usize)], suffix: &str| -> Vec<Part> {
            let part = |&(name, rows): &(&str, usize)| {
                (format!("model.layers.{layer}.{name}.{suffix}"), rows)
            };
            members.iter().map(part).collect()
        };
        let norm = |name, length| loader.vector(&parts(&[(name, length)], "weight"));
        let linear = |members: &[(&str, usize)], k: usize, has_bias: bool| -> Result<_> {
            let bias = has_bias.then(|| loader.vector(&parts(members, "bias"))).transpose()?;
            Ok(Linear { parts: loader.matrices(&parts(members, "weight"), k)?, bias })
        };
        let (hidden, dim) = (config.hidden_size, config.head_size());
        let [queries, keys] =
            [config.num_attention_heads, config.key_heads()].map(|heads| heads * dim);
        let qkv =
            [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let mlp = if let Some(experts) = config.experts_of(layer) {
            let (count, inner) = (experts.num_experts, experts.moe_intermediate_size);
            let of_all = |names: &[&str], n: usize, k: usize| {
                let of_one =
                    |expert| names.iter().map(move |name| format!("mlp.experts.{expert}.{name}"));
                let all =
                    (0..count).flat_map(of_one).flat_map(|name| parts(&[(&name, n)], "weight"));
                loader.experts(count, &all.collect::<Vec<_>>(), k)
            };
            Mlp::Routed(Box::new(Routed {
                router: linear(&[("mlp.gate", count)], hidden, false)?,
                top: experts.num_experts_per_tok,
                routing: Routing::default().renormalise(experts.norm_topk_prob),
                gate_and_up: of_all(&["gate_proj", "up_proj"], inner, hidden)?,
                down: of_all(&["down_proj"], hidden, inner)?,
            }))
        } else {
            let inner = config.intermediate_size;
            Mlp::Dense {
                gate_and_up: linear(
                    &[("mlp.gate_proj", inner), ("mlp.up_proj", inner)],
                    hidden,
                    false,
                )?,
                down: linear(&[("mlp.down_proj", hidden)], inner, false)?,
            }
        };
        let head_norms =
            || anyhow::Ok([norm("self_attn.q_norm", dim)?, norm("self_attn.k_norm", dim)?]);
        Ok(Layer {
            attention_norm: norm("input_layernorm", hidden)?,
            qkv: linear(&qkv, hidden, config.has_qkv_bias())?,
            head_norms: config.has_head_norms().then(head_norms).transpose()?,
            output: linear(&[("self_attn.o_proj", hidden)], queries, config.attention_bias)?,
            mlp_norm: norm("post_attention_layernorm", hidden)?,
            mlp,
        })
    }
}

impl<T: Float> Linear<T> {
    pub fn apply(&self, x: &Tensor<T>) -> ninetooth::Result<Tensor<T>> {
        if let [Weights::Plain(weight)] = &self.parts[..] {
            return alloc::linear(x, weight, self.bias.as_ref());
        }
        let width = self.parts.iter().map(|part| part.shape()[0]).sum();
        let out = Tensor::empty(x.device(), [x.shape()[0], width])?;
        let mut first = 0;
        for part in &self.parts {
            let columns = &mut out.slice(1, first..first + part.shape()[0])?;
            first += part.shape()[0];
            match part {
                Weights::Plain(weight) => ops::linear(x, weight, None, columns),
                Weights::Quantised(weight) => ops::linear_quantised(x, weight, columns),
                Weights::Fp8(weight) => ops::linear_fp8(
                    &alloc::quantise_fp8(x, weight.scaling_of_inputs())?,
                    weight,
                    columns,
                ),
                _ => unreachable!("the loader makes no other weights"),
            }?;
        }
        match &self.bias {
            Some(bias) => alloc::add(&out, bias),
            None => Ok(out),
        }
    }

    fn len(&self) -> usize {
        self.parts.iter().map(|part| part.shape().iter().product::<usize>()).sum()
    }
}

impl<T: Float> Mlp<T> {
    pub fn apply(&self, x: &Tensor<T>) -> ninetooth::Result<Tensor<T>> {
        match self {
            Mlp::Dense { gate_and_up, down } => down.apply(&match &gate_and_up.parts[..] {
                [Weights::Plain(weight)] => alloc::gated_mlp(x, weight)?,
                _ => alloc::silu_and_mul(&gate_and_up.apply(x)?)?,
            }),
            Mlp::Routed(layer) => {
                let (ids, weights) =
                    alloc::route(&layer.router.apply(x)?, None, layer.top, layer.routing)?;
                alloc::moe(x, &ids, &weights, &layer.gate_and_up, &layer.down)
            }
        }
    }

    fn used_per_token(&self) -> usize {
        match self {
            Mlp::Dense { gate_and_up, down } => gate_and_up.len() + down.len(),
            Mlp::Routed(layer) => {
                layer.router.len()
                    + 3 * layer.top * layer.down.shape()[1..].iter().product::<usize>()
            }
        }
    }
}
