//! The byte-level BPE tokenizer of a GGUF file, described as `tokenizer.json` would.

use anyhow::{Context, Result, anyhow, bail, ensure};
use gguf_rs_lib::format::MetadataValue;
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use super::Gguf;
use crate::prompt::Encoder;

/// The types of the tokens that are matched whole in a text. The first are left out of decoded text.
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

impl Gguf {
    pub fn encoder(&self) -> Result<Encoder> {
        let model = self.required("tokenizer.ggml.model", MetadataValue::as_str)?;
        ensure!(model == "gpt2", "a `tokenizer.ggml.model` of {model:?} is not supported");
        let tokens = self.list("tokenizer.ggml.tokens", MetadataValue::as_str)?;
        let types = self.list("tokenizer.ggml.token_type", MetadataValue::as_i64)?;
        let merges = self.list("tokenizer.ggml.merges", |merge| merge.as_str()?.split_once(' '))?;
        let style = self.optional("tokenizer.ggml.pre", MetadataValue::as_str)?.unwrap_or("gpt-2");
        let is_llama_3 = ["llama-bpe", "llama3", "llama-v3"].contains(&style);
        let bytes = |splits_words: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits_words });
        let steps = match style {
            "gpt-2" => json!([bytes(true)]),
            "smollm" => json!([{ "type": "Digits", "individual_digits": true }, bytes(true)]),
            "qwen2" | "deepseek-r1-qwen" => json!([words(1), bytes(false)]),
            _ if is_llama_3 => json!([words(3), bytes(false)]),
            other => bail!("a `tokenizer.ggml.pre` of {other:?} is not supported"),
        };
        let vocabulary: Map<_, _> =
            (0u32..).zip(&tokens).map(|(id, &token)| (token.to_owned(), id.into())).collect();
        let all = (0u32..).zip(tokens.iter().zip(types));
        let whole = all.filter(|(_, (_, kind))| [CONTROL, USER_DEFINED].contains(kind));
        let whole = whole.map(|(id, (token, kind))| {
            json!({
                "id": id, "content": token, "special": kind == CONTROL,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
        let description = json!({
            "added_tokens": whole.collect::<Vec<_>>(),
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
            "model": { "type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": is_llama_3 },
            "decoder": bytes(false),
        });
        let tokenizer = Tokenizer::from_bytes(description.to_string())
            .map_err(|error| anyhow!("`tokenizer.ggml.merges` is damaged: {error}"))?;
        let adds_first = self.optional("tokenizer.ggml.add_bos_token", MetadataValue::as_bool)?;
        let first = adds_first.unwrap_or(is_llama_3).then(|| {
            self.required("tokenizer.ggml.bos_token_id", |id| id.as_u64()?.try_into().ok())
        });
        Ok(Encoder { tokenizer, first: first.transpose()?, uses_template: false })
    }

    fn list<'a, V>(
        &'a self,
        key: &str,
        convert: impl Fn(&'a MetadataValue) -> Option<V>,
    ) -> Result<Vec<V>> {
        let array = self.required(key, |value| match value {
            MetadataValue::Array(array) => Some(array),
            _ => None,
        })?;
        let values: Option<_> = array.values.iter().map(convert).collect();
        values.with_context(|| format!("an entry of `{key}` is damaged"))
    }
}

/// The split into words of Qwen and of Llama 3, which differ in the most digits that stay together.
fn words(digits: usize) -> Value {
    let pattern = [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        &format!(r"\p{{N}}{{1,{digits}}}"),
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ];
    json!({ "type": "Split", "pattern": { "Regex": pattern.join("|") }, "behavior": "Isolated", "invert": false })
}
