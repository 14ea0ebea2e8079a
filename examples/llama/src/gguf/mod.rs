//! A GGUF file, which has a model's settings, its tokenizer and its tensors. Each is put as transformers has it.

mod header;
mod tokenizer;

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gguf_rs_lib::format::{Metadata, MetadataValue};
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, Stored};
use crate::config::{Config, MAX_EXPERTS};

/// The names of tensors in GGUF and in transformers. `*` stands for the number of an expert.
const MODEL_NAMES: [(&str, &str); 4] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("rope_freqs", "rope_freqs"),
];
const LAYER_NAMES: [(&str, &str); 15] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.*.gate_proj"),
    ("ffn_up_exps", "mlp.experts.*.up_proj"),
    ("ffn_down_exps", "mlp.experts.*.down_proj"),
];

pub struct Gguf {
    metadata: Metadata,
    pub checkpoint: Checkpoint,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Gguf> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (metadata, tensors) = header::read(file, path)
            .with_context(|| format!("{} is damaged, or is no GGUF file", path.display()))?;
        let mut checkpoint = Checkpoint::new();
        for stored in tensors {
            match (usual_name(&stored.name), &stored.shape[..]) {
                (Some(name), &[experts @ 1..=MAX_EXPERTS, n, k]) if name.contains('*') => {
                    let bytes = stored.bytes / experts;
                    checkpoint.extend((0..experts).map(|expert| {
                        let start = stored.start + (expert * bytes) as u64;
                        let own = Stored { shape: vec![n, k], start, bytes, ..stored.clone() };
                        (name.replace('*', &expert.to_string()), own)
                    }));
                }
                (name, _) => checkpoint.extend(name.map(|name| (name, stored))),
            }
        }
        Ok(Gguf { metadata, checkpoint })
    }

    pub fn config(&self) -> Result<Config> {
        let architecture = self.required("general.architecture", MetadataValue::as_str)?;
        let model_type = match architecture {
            "llama" | "qwen2" | "qwen3" => architecture,
            "qwen3moe" => "qwen3_moe",
            other => bail!("a `general.architecture` of {other:?} is not supported"),
        };
        let files = self.optional("split.count", MetadataValue::as_u64)?.unwrap_or(1);
        ensure!(files <= 1, "a `split.count` of {files} is not supported: merge the files first");
        let key = |name: &str| format!("{architecture}.{name}");
        let size = |name| self.required(&key(name), MetadataValue::as_u64);
        let optional_size = |name| self.optional(&key(name), MetadataValue::as_u64);
        let number = |name| self.optional(&key(name), MetadataValue::as_f64);
        let embedding = self.checkpoint.get("model.embed_tokens.weight");
        let embedding = embedding.context("the weights lack `token_embd.weight`")?;
        let scaling = self.optional(&key("rope.scaling.type"), MetadataValue::as_str)?;
        let factor = number("rope.scaling.factor")?.unwrap_or(1.0);
        let mut settings = json!({
            "model_type": model_type,
            "vocab_size": embedding.shape[0],
            "hidden_size": size("embedding_length")?,
            "intermediate_size": size("feed_forward_length")?,
            "num_hidden_layers": size("block_count")?,
            "num_attention_heads": size("attention.head_count")?,
            "num_key_value_heads": optional_size("attention.head_count_kv")?,
            "head_dim": optional_size("attention.key_length")?,
            "max_position_embeddings": size("context_length")?,
            "rms_norm_eps": self.required(&key("attention.layer_norm_rms_epsilon"), MetadataValue::as_f64)?,
            "tie_word_embeddings": true,
            "attention_bias": self.checkpoint.contains_key("model.layers.0.self_attn.o_proj.bias"),
            "rope_theta": number("rope.freq_base")?,
            "rope_scaling": { "type": scaling.filter(|&kind| kind != "none"), "factor": factor },
            "eos_token_id": self.end_tokens()?,
        });
        if model_type == "qwen3_moe" {
            settings["num_experts"] = size("expert_count")?.into();
            settings["num_experts_per_tok"] = size("expert_used_count")?.into();
            settings["moe_intermediate_size"] = size("expert_feed_forward_length")?.into();
            settings["norm_topk_prob"] = Value::Bool(true);
        }
        let mut config = Config::from_json(settings)?;
        let rotated = optional_size("rope.dimension_count")?.unwrap_or(config.head_size() as u64);
        ensure!(
            rotated == config.head_size() as u64,
            "a `{}` of {rotated} is not supported: it must be the whole head",
            key("rope.dimension_count")
        );
        // llama.cpp's converter reorders the rows of this architecture's queries and keys.
        config.pairs_neighbours = architecture == "llama";
        Ok(config)
    }

    fn end_tokens(&self) -> Result<Vec<u64>> {
        let id =
            |name| self.optional(&format!("tokenizer.ggml.{name}_token_id"), MetadataValue::as_u64);
        Ok([id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().collect())
    }

    fn optional<'a, V>(
        &'a self,
        key: &str,
        convert: impl Fn(&'a MetadataValue) -> Option<V>,
    ) -> Result<Option<V>> {
        let value = |value| convert(value).with_context(|| format!("`{key}` has the wrong type"));
        self.metadata.get(key).map(value).transpose()
    }

    fn required<'a, V>(
        &'a self,
        key: &str,
        convert: impl Fn(&'a MetadataValue) -> Option<V>,
    ) -> Result<V> {
        self.optional(key, convert)?.with_context(|| format!("the file lacks `{key}`"))
    }
}

fn usual_name(name: &str) -> Option<String> {
    let find = |names: &[(&str, &'static str)], name: &str| {
        names.iter().find(|(known, _)| *known == name).map(|&(_, usual)| usual)
    };
    match name.split('.').collect::<Vec<_>>()[..] {
        [name, part] => Some(format!("{}.{part}", find(&MODEL_NAMES, name)?)),
        ["blk", layer, name, part] => {
            Some(format!("model.layers.{layer}.{}.{part}", find(&LAYER_NAMES, name)?))
        }
        _ => None,
    }
}
