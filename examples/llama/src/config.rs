//! What `config.json` and `generation_config.json` say of a model.

use std::f64::consts::TAU;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::files::Files;

const ARCHITECTURES: [&str; 4] = ["llama", "qwen2", "qwen3", "qwen3_moe"];

/// Limits on the numbers of layers and of experts, and on every other size.
const MAX_LAYERS: usize = 1024;
pub const MAX_EXPERTS: usize = 1024;
const MAX_SIZE: usize = 1 << 24;

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub bos_token_id: Value,
    #[serde(default)]
    pub eos_token_id: Tokens,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    /// Newer files have both of those settings here.
    rope_parameters: Option<Rope>,
    /// Whether rope pairs the neighbouring elements of a head, and not its halves.
    #[serde(skip)]
    pub pairs_neighbours: bool,
    #[serde(skip)]
    experts: Option<Experts>,
}

#[derive(Deserialize)]
pub struct Experts {
    #[serde(alias = "num_local_experts")]
    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    #[serde(default)]
    pub norm_topk_prob: bool,
    /// Of each so many layers, the last has experts, unless it is among `mlp_only_layers`.
    decoder_sparse_step: Option<NonZeroUsize>,
    mlp_only_layers: Option<Vec<usize>>,
}

#[derive(Default, Deserialize)]
struct Generation {
    eos_token_id: Option<Tokens>,
}

#[derive(Default, Deserialize)]
#[serde(untagged)]
pub enum Tokens {
    One(u32),
    Several(Vec<u32>),
    #[default]
    None,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Config {
    pub fn read(files: &Files) -> Result<Config> {
        let mut config =
            Config::from_json(files.read_json("config.json")?).context("config.json")?;
        let generation: Generation = files.read_optional_json("generation_config.json")?;
        config.eos_token_id = generation.eos_token_id.unwrap_or(config.eos_token_id);
        Ok(config)
    }

    pub fn from_json(json: Value) -> Result<Config> {
        let architecture = &json["model_type"];
        ensure!(
            ARCHITECTURES.iter().any(|known| architecture == known),
            "the `model_type` is {architecture}, and only {ARCHITECTURES:?} are supported"
        );
        let quantisation = &json["quantization_config"];
        for (name, value, supported) in [
            ("hidden_act", &json["hidden_act"], Value::from("silu")),
            ("mlp_bias", &json["mlp_bias"], false.into()),
            ("use_sliding_window", &json["use_sliding_window"], false.into()),
            (
                "quantization_config",
                quantisation.get("quant_method").unwrap_or(quantisation),
                "fp8".into(),
            ),
        ] {
            ensure!(
                value.is_null() || *value == supported,
                "a `{name}` of {value} is not supported"
            );
        }
        let mut config: Config = deserialise(&json)?;
        config.experts = (architecture == "qwen3_moe").then(|| deserialise(&json)).transpose()?;
        let heads = config.num_attention_heads;
        let key_heads = config.key_heads();
        let dim = config.head_size();
        let mut sizes = vec![
            ("vocab_size", config.vocab_size, MAX_SIZE),
            ("hidden_size", config.hidden_size, MAX_SIZE),
            ("intermediate_size", config.intermediate_size, MAX_SIZE),
            ("num_hidden_layers", config.num_hidden_layers, MAX_LAYERS),
            ("num_attention_heads", heads, MAX_SIZE),
            ("num_key_value_heads", key_heads, MAX_SIZE),
            ("head_dim", dim, MAX_SIZE),
        ];
        sizes.extend(config.experts.iter().flat_map(|experts| {
            [
                ("num_experts", experts.num_experts, MAX_EXPERTS),
                ("num_experts_per_tok", experts.num_experts_per_tok, experts.num_experts),
                ("moe_intermediate_size", experts.moe_intermediate_size, MAX_SIZE),
            ]
        }));
        for (name, size, most) in sizes {
            ensure!(
                (1..=most).contains(&size),
                "`{name}` is {size}, and only sizes from 1 to {most} are supported"
            );
        }
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} heads cannot share {key_heads} key heads"
        );
        ensure!(
            dim.is_multiple_of(2) && dim <= 256,
            "a head of {dim} is not supported: it must be even, and at most 256"
        );
        ensure!(
            config.frequencies()?.iter().all(|frequency| frequency.is_finite()),
            "the rope settings make no sense"
        );
        Ok(config)
    }

    pub fn has_qkv_bias(&self) -> bool {
        self.attention_bias || self.model_type == "qwen2"
    }

    /// Whether each head's query and key are normalised before they are rotated.
    pub fn has_head_norms(&self) -> bool {
        self.model_type.starts_with("qwen3")
    }

    pub fn experts_of(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| {
            (layer + 1).is_multiple_of(experts.decoder_sparse_step.map_or(1, usize::from))
                && !experts.mlp_only_layers.iter().flatten().any(|&dense| dense == layer)
        })
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    /// The angle by which each pair of a head rotates from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f32>> {
        let rope = self.rope_parameters.clone().or(self.rope_scaling.clone()).unwrap_or_default();
        let theta = rope.rope_theta.or(self.rope_theta).unwrap_or(1e4);
        let pairs = self.head_size() / 2;
        let frequency = |pair: usize| {
            let plain = theta.powf(-(pair as f64) / pairs as f64);
            // How much of the plain frequency is kept, against the one that is slowed by the factor.
            let kept = match rope.rope_type.as_deref().or(rope.r#type.as_deref()) {
                None | Some("default") => return Ok(plain as f32),
                Some("linear") => 0.0,
                Some("llama3") => {
                    let rotations = rope.original_max_position_embeddings * plain / TAU;
                    ((rotations - rope.low_freq_factor)
                        / (rope.high_freq_factor - rope.low_freq_factor))
                        .clamp(0.0, 1.0)
                }
                Some(other) => bail!("a rope scaling of {other:?} is not supported"),
            };
            Ok((plain * (kept + (1.0 - kept) / rope.factor)) as f32)
        };
        (0..pairs).map(frequency).collect()
    }
}

/// An error names the field that is wrong.
fn deserialise<T: DeserializeOwned>(json: &Value) -> Result<T> {
    Ok(serde_path_to_error::deserialize(json)?)
}

impl Tokens {
    pub fn contains(&self, token: u32) -> bool {
        match self {
            Tokens::One(id) => *id == token,
            Tokens::Several(ids) => ids.contains(&token),
            Tokens::None => false,
        }
    }
}
