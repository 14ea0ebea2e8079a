//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use ninetooth::ops::{GgufType, Sampling};

/// Continues prompts with a Llama or Qwen model. NINETOOTH_DEVICE (cpu, cuda or cuda:N) chooses the device.
#[derive(Parser)]
#[command(name = "llama", allow_negative_numbers = true)]
pub struct Options {
    /// The text to continue. Repeat it to continue several at once
    #[arg(long, allow_hyphen_values = true, default_value = "The capital of France is")]
    pub prompt: Vec<String>,
    /// The most tokens to add. The model may end its text sooner
    #[arg(long, default_value_t = 32)]
    pub tokens: usize,
    /// A GGUF file, or a folder with config.json, tokenizer.json and .safetensors weights. By default,
    /// HuggingFaceTB/SmolLM2-135M-Instruct from the Hugging Face hub
    #[arg(long, value_name = "PATH")]
    pub model: Option<PathBuf>,
    /// The type to compute in. By default, bf16 on a GPU and f32 on the CPU
    #[arg(long)]
    pub dtype: Option<Precision>,
    /// What the logits are divided by. At 0 the likeliest token is always taken
    #[arg(long, default_value_t = 0.0, value_parser = up_to(f32::MAX))]
    temperature: f32,
    /// Draws among this many of the likeliest tokens, or with 0 among all
    #[arg(long, default_value_t = 0, value_name = "K")]
    top_k: usize,
    /// Draws among the likeliest tokens that have this share of the probability
    #[arg(long, default_value_t = 1.0, value_name = "P", value_parser = up_to(1.0))]
    top_p: f32,
    /// Draws among the tokens that have this share of the likeliest one's probability
    #[arg(long, default_value_t = 0.0, value_name = "P", value_parser = up_to(1.0))]
    min_p: f32,
    /// The seed of the draws
    #[arg(long, default_value_t = 0)]
    pub seed: u32,
    /// The most tokens of the prompts that one pass reads
    #[arg(long, default_value = "4096", value_name = "TOKENS")]
    pub chunk: NonZeroUsize,
    /// Writes the logits that follow each prompt, as JSON
    #[arg(long, value_name = "FILE")]
    pub logits: Option<PathBuf>,
    /// To time a model from its settings alone: random weights, and a token for each word
    #[arg(long)]
    pub random_weights: bool,
    /// The type of the random matrices, in place of the one that is computed in
    #[arg(long, requires = "random_weights", value_name = "TYPE", ignore_case = true)]
    quantised: Option<Quantisation>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    F16,
    Bf16,
    F32,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Quantisation {
    Q4_0,
    #[value(name = "q4_k")]
    Q4K,
    #[value(name = "q6_k")]
    Q6K,
    Q8_0,
}

impl Options {
    pub fn sampling(&self) -> Sampling {
        let sampling = Sampling::default().temperature(self.temperature);
        sampling.top_k(self.top_k).top_p(self.top_p).min_p(self.min_p)
    }

    pub fn random_type(&self) -> Option<GgufType> {
        self.quantised.map(|quantisation| match quantisation {
            Quantisation::Q4_0 => GgufType::Q4_0,
            Quantisation::Q4K => GgufType::Q4_K,
            Quantisation::Q6K => GgufType::Q6_K,
            Quantisation::Q8_0 => GgufType::Q8_0,
        })
    }
}

fn up_to(most: f32) -> impl Clone + Fn(&str) -> Result<f32, String> {
    move |text| {
        let number = text.parse().ok().filter(|number| (0.0..=most).contains(number));
        number.ok_or_else(|| format!("it must be a number from 0 to {most:?}"))
    }
}
