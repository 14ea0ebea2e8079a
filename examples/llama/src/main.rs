//! Continues prompts with a Llama or Qwen model. Every tensor operation is a ninetooth kernel, and each token after the
//! first is one replay of a graph.

mod checkpoint;
mod config;
mod decoder;
mod files;
mod gguf;
mod heads;
mod hub;
mod load;
mod model;
mod options;
mod prompt;
mod weights;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use ninetooth::prelude::*;

use config::Config;
use decoder::{Decoder, prefill};
use files::Files;
use gguf::Gguf;
use load::{Loader, Source};
use model::Model;
use options::{Options, Precision};
use prompt::Encoder;
use weights::Parameters;

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) =>
        {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(options: &Options) -> Result<()> {
    let device = Device::best()?;
    match options.dtype.unwrap_or(if device.is_cpu() { Precision::F32 } else { Precision::Bf16 }) {
        Precision::F16 => generate::<f16>(options, &device),
        Precision::Bf16 => generate::<bf16>(options, &device),
        Precision::F32 => generate::<f32>(options, &device),
    }
}

fn generate<T: Float>(options: &Options, device: &Device) -> Result<()> {
    let origin = Origin::open(options.model.as_deref())?;
    let config = origin.config()?;
    let encoder = (!options.random_weights).then(|| origin.encoder(&config)).transpose()?;
    let encode = |prompt: &String| tokens_of(prompt, encoder.as_ref(), &config, options.tokens);
    let mut texts = options.prompt.iter().map(encode).collect::<Result<Vec<_>>>()?;
    let given: usize = texts.iter().map(Vec::len).sum();
    let source = match options.random_weights {
        true => Source::Random(options.random_type()),
        false => origin.source()?,
    };
    let parameters = Parameters::<T>::load(&config, &Loader::new(&source, device)?)?;
    let weights = parameters.used_per_token();
    device.synchronize()?;
    eprintln!("{device}, in {}", T::DTYPE);

    let start = Instant::now();
    let capacities: Vec<_> = texts.iter().map(|text| text.len() + options.tokens.max(1)).collect();
    let model = Model::new(&config, parameters, &capacities)?;
    let logits = prefill(&model, &texts, options.chunk.get())?;
    device.synchronize()?;
    let reading = start.elapsed().as_secs_f64();
    let mut decoder = Decoder::new(&model, &texts, &logits, options.sampling(), options.seed)?;
    eprintln!(
        "read {given} tokens in {reading:.3} s, and had the first new one after {:.3} s, with any compiling and tuning",
        start.elapsed().as_secs_f64()
    );
    options.logits.as_deref().map(|path| save(&logits, path)).transpose()?;

    // The first text is printed as it grows, and the others after it.
    let mut first = Printer { encoder: encoder.as_ref(), shown: 0 };
    let mut have_ended = vec![false; texts.len()];
    let start = Instant::now();
    for left in (0..options.tokens).rev() {
        let tokens = decoder.next(left == 0)?;
        for ((text, has_ended), token) in texts.iter_mut().zip(&mut have_ended).zip(tokens) {
            *has_ended |= encoder.is_some() && config.eos_token_id.contains(token);
            text.extend((!*has_ended).then_some(token));
        }
        if !have_ended.contains(&false) {
            break;
        }
        first.show(&texts[0], false)?;
    }
    device.synchronize()?;
    let steps_per_second = decoder.steps as f64 / start.elapsed().as_secs_f64();
    first.show(&texts[0], true)?;
    texts[1..].iter().try_for_each(|text| Printer { shown: 0, ..first }.show(text, true))?;
    eprintln!(
        "{} tokens, {:.1} tokens/s, {:.1} billion weights/s",
        texts.iter().map(Vec::len).sum::<usize>() - given,
        steps_per_second * texts.len() as f64,
        steps_per_second * weights as f64 / 1e9
    );
    Ok(())
}

/// Where a model comes from.
enum Origin {
    Files(Files),
    Gguf(Gguf),
}

impl Origin {
    fn open(path: Option<&Path>) -> Result<Origin> {
        match path.filter(|path| path.is_file()) {
            Some(path) => Gguf::open(path).map(Origin::Gguf),
            None => Files::new(path).map(Origin::Files),
        }
    }

    fn config(&self) -> Result<Config> {
        match self {
            Origin::Files(files) => Config::read(files),
            Origin::Gguf(file) => file.config(),
        }
    }

    fn encoder(&self, config: &Config) -> Result<Encoder> {
        match self {
            Origin::Files(files) => Encoder::read(files, config),
            Origin::Gguf(file) => file.encoder(),
        }
    }

    fn source(self) -> Result<Source> {
        match self {
            Origin::Files(files) => checkpoint::of_safetensors(&files).map(Source::Files),
            Origin::Gguf(file) => Ok(Source::Files(file.checkpoint)),
        }
    }
}

/// The tokens of a prompt, if the model can add so many more to them.
fn tokens_of(
    prompt: &str,
    encoder: Option<&Encoder>,
    config: &Config,
    more: usize,
) -> Result<Vec<u32>> {
    let tokens = match encoder {
        Some(encoder) => encoder.encode(prompt)?,
        // Different tokens go to different experts.
        None => (0..)
            .zip(prompt.split_whitespace())
            .map(|(id, _)| id % config.vocab_size as u32)
            .collect(),
    };
    let given = tokens.len();
    let context_length = config.max_position_embeddings;
    ensure!(given > 0, "the prompt has no tokens");
    ensure!(
        given.saturating_add(more) <= context_length,
        "{given} tokens of the prompt and {more} more are past the model's context length of {context_length}"
    );
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= config.vocab_size) {
        bail!("the tokenizer gives token {token}, and the model has only {}", config.vocab_size);
    }
    Ok(tokens)
}

fn save<T: Float>(logits: &Tensor<T>, path: &Path) -> Result<()> {
    let values: Vec<_> = logits.to_vec()?.into_iter().map(|logit| logit.to_f64() as f32).collect();
    let json = serde_json::to_vec(&Vec::from_iter(values.chunks(logits.shape()[1])))?;
    std::fs::write(path, json).with_context(|| format!("cannot write {}", path.display()))
}

/// Prints a text as its tokens come.
struct Printer<'a> {
    encoder: Option<&'a Encoder>,
    /// How many bytes of the text have been printed.
    shown: usize,
}

impl Printer<'_> {
    /// A character may span tokens, so an unfinished one waits unless this is the `last` time.
    fn show(&mut self, tokens: &[u32], last: bool) -> Result<()> {
        let Some(encoder) = self.encoder else { return Ok(()) };
        let text = encoder.decode(tokens)?;
        let whole = if last { &text } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER) };
        let mut out = io::stdout().lock();
        write!(
            out,
            "{}{}",
            whole.get(self.shown..).unwrap_or_default(),
            if last { "\n" } else { "" }
        )?;
        self.shown = self.shown.max(whole.len());
        Ok(out.flush()?)
    }
}
