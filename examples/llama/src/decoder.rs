//! Reads prompts in chunks, and then gives a token of each sequence at a time.

use ninetooth::ops::{self, Sampling, alloc};
use ninetooth::prelude::*;
use ninetooth::{Graph, Result, Stream};

use crate::model::{Batch, Model};

pub struct Decoder {
    step: Graph,
    tokens: Tensor<i64>,
    /// The host reads a copy of the tokens on this stream, while the next step runs on the other.
    reader: Stream,
    copy: Tensor<i64>,
    pub steps: usize,
}

/// Moves each sequence on to its next token.
#[kernel]
fn advance(
    #[shape(n)] positions: &mut Tensor<i32>,
    #[shape(n)] slots: &mut Tensor<i32>,
    #[shape(n)] lengths: &mut Tensor<i32>,
    #[shape(n)] seeds: &mut Tensor<u64>,
) {
    apply(([positions, slots, lengths].map(|x| x.tile(32)), seeds.tile(32)), |counters, seeds| {
        counters.into_iter().for_each(|counter| counter.store(counter.load() + 1));
        seeds.store(seeds.load() + 1);
    });
}

/// The logits that follow each prompt, which must have a token. A pass takes up to `chunk` tokens, of any prompts.
pub fn prefill<T: Float>(
    model: &Model<'_, T>,
    prompts: &[Vec<u32>],
    chunk: usize,
) -> Result<Tensor<T>> {
    let device = model.device();
    let places = prompts
        .iter()
        .enumerate()
        .flat_map(|(entry, prompt)| (0..prompt.len()).map(move |at| (entry, at)));
    let mut lengths = vec![0; prompts.len()];
    let mut last_states = Vec::new();
    for places in places.collect::<Vec<_>>().chunks(chunk) {
        places.iter().for_each(|&(entry, at)| lengths[entry] = at + 1);
        let tokens: Vec<_> =
            places.iter().map(|&(entry, at)| i64::from(prompts[entry][at])).collect();
        let start = |entry| places.partition_point(|place| place.0 < entry);
        let hidden = model.forward(&Batch {
            tokens: Tensor::from_slice(device, [tokens.len()], &tokens)?,
            positions: integers(device, places.iter().map(|&(_, at)| at))?,
            slots: integers(
                device,
                places.iter().map(|&(entry, at)| model.first_slots[entry] + at),
            )?,
            lengths: integers(device, lengths.iter().copied())?,
            offsets: Some(integers(device, (0..=prompts.len()).map(start))?),
        })?;
        let ends =
            (0..places.len()).filter(|&row| places[row].1 + 1 == prompts[places[row].0].len());
        last_states.push(alloc::embedding(&hidden, &integers(device, ends)?)?);
    }
    model.logits(&alloc::concat(&Vec::from_iter(&last_states), 0)?)
}

impl Decoder {
    /// Draws the first tokens from the logits that follow the prompts, and records the step that gives the others.
    pub fn new<T: Float>(
        model: &Model<'_, T>,
        prompts: &[Vec<u32>],
        logits: &Tensor<T>,
        sampling: Sampling,
        seed: u32,
    ) -> Result<Decoder> {
        let device = model.device();
        // Each sequence counts up from a seed of its own, far from the others.
        let seeds = (0..prompts.len() as u64)
            .map(|entry| (u64::from(seed) << 32) ^ entry.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mut seeds = Tensor::from_slice(device, [prompts.len()], &Vec::from_iter(seeds))?;
        let lengths = || prompts.iter().map(Vec::len);
        let slots = lengths().zip(&model.first_slots).map(|(length, first)| first + length - 1);
        let mut batch = Batch {
            tokens: alloc::sample(logits, &seeds, sampling)?,
            positions: integers(device, lengths().map(|length| length - 1))?,
            slots: integers(device, slots)?,
            lengths: integers(device, lengths())?,
            offsets: None,
        };
        // The tuner reads the sizes of the experts' groups, and nothing computes those while a graph is recorded. So the
        // first step's forward pass runs once beforehand.
        advance(&mut batch.positions, &mut batch.slots, &mut batch.lengths, &mut seeds)?;
        model.forward(&batch)?;
        let step = device.record(|| {
            let logits = model.logits(&model.forward(&batch)?)?;
            ops::sample(&logits, &seeds, sampling, &mut batch.tokens)?;
            advance(&mut batch.positions, &mut batch.slots, &mut batch.lengths, &mut seeds)
        })?;
        let mut copy = Tensor::empty(device, [prompts.len()])?;
        ops::copy(&batch.tokens, &mut copy)?;
        device.synchronize()?;
        Ok(Decoder { step, tokens: batch.tokens, reader: device.new_stream()?, copy, steps: 0 })
    }

    /// The next token of each sequence. Unless that is the `last`, the step after it has begun by then.
    pub fn next(&mut self, last: bool) -> Result<Vec<u32>> {
        self.reader.scope(|_| ops::copy(&self.tokens, &mut self.copy))?;
        if !last {
            self.step.replay()?;
            self.steps += 1;
        }
        let tokens = self.reader.scope(|_| self.copy.to_vec())?;
        Ok(tokens.into_iter().map(|token| token as u32).collect())
    }
}

fn integers(device: &Device, values: impl Iterator<Item = usize>) -> Result<Tensor<i32>> {
    let values: Vec<_> = values.map(|value| value as i32).collect();
    Tensor::from_slice(device, [values.len()], &values)
}
