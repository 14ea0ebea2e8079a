//! From text to tokens, as `tokenizer.json` and `tokenizer_config.json` say.

use anyhow::{Result, anyhow};
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::config::Config;
use crate::files::Files;

/// What `tokenizer_config.json` says of the token that begins a text.
#[derive(Default, Deserialize)]
struct Settings {
    add_bos_token: Option<bool>,
    bos_token: Option<SpecialToken>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum SpecialToken {
    Text(String),
    Described { content: String },
}

pub struct Encoder {
    pub tokenizer: Tokenizer,
    /// A token that begins every text.
    pub first: Option<u32>,
    /// Whether the tokenizer adds the tokens of its own template.
    pub uses_template: bool,
}

impl Encoder {
    /// `add_bos_token`, where it is given, takes the place of the tokenizer's template.
    pub fn read(files: &Files, config: &Config) -> Result<Encoder> {
        let (path, bytes) = files.read_text("tokenizer.json")?;
        let damaged = |error| anyhow!("{} is damaged: {error}", path.display());
        let mut tokenizer = Tokenizer::from_bytes(bytes).map_err(damaged)?;
        // Some files ask for every text to be cut or padded to one length.
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;
        let settings: Settings = files.read_optional_json("tokenizer_config.json")?;
        let named = settings.bos_token.and_then(|token| match token {
            SpecialToken::Text(content) | SpecialToken::Described { content } => {
                tokenizer.token_to_id(&content)
            }
        });
        let numbered = config.bos_token_id.as_u64().and_then(|id| id.try_into().ok());
        let first = named.or(numbered).filter(|_| settings.add_bos_token == Some(true));
        let uses_template = settings.add_bos_token != Some(false) && first.is_none();
        Ok(Encoder { tokenizer, first, uses_template })
    }

    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode(prompt, self.uses_template);
        let encoding = encoding.map_err(|error| anyhow!("cannot encode the prompt: {error}"))?;
        Ok(self.first.into_iter().chain(encoding.get_ids().iter().copied()).collect())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let text = self.tokenizer.decode(tokens, true);
        text.map_err(|error| anyhow!("cannot decode the tokens: {error}"))
    }
}
