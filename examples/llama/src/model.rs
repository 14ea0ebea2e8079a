//! The forward pass over some tokens of several sequences, whose keys and values go to a paged cache.

use ninetooth::Result;
use ninetooth::ops::{self, Attention, PagedAttention, PagedCache, alloc};
use ninetooth::prelude::*;

use crate::config::Config;
use crate::heads::rotate_and_cache;
use crate::weights::{Layer, Parameters};

/// The keys in a page of the cache.
const PAGE: usize = 16;

pub struct Model<'a, T: Float> {
    config: &'a Config,
    parameters: Parameters<T>,
    /// The keys and the values of each layer, each `[slots, heads, dim]`.
    caches: Vec<[Tensor<T>; 2]>,
    table: Tensor<i32>,
    /// Where each sequence starts in the cache. Its pages follow each other.
    pub first_slots: Vec<usize>,
}

/// The tokens of one pass, in the order of their sequences. All of it is on the device, so one graph serves every step.
pub struct Batch {
    pub tokens: Tensor<i64>,
    pub positions: Tensor<i32>,
    pub slots: Tensor<i32>,
    /// The tokens of each sequence so far, with these.
    pub lengths: Tensor<i32>,
    /// Where each sequence's tokens start among these. `None` if each has one.
    pub offsets: Option<Tensor<i32>>,
}

/// The rotations of rope for each token, which all layers share.
#[kernel]
fn angles(
    #[shape(n)] positions: &Tensor<i32>,
    #[shape(pairs)] frequencies: &Tensor<f32>,
    #[shape(n, pairs)] sin: &mut Tensor<f32>,
    #[shape(n, pairs)] cos: &mut Tensor<f32>,
) {
    apply((sin.tile((1, ..)), cos.tile((1, ..))), |sin, cos| {
        let angle = positions.at(program_id(0)).load().to::<f32>() * frequencies.load();
        sin.store(angle.sin());
        cos.store(angle.cos());
    });
}

impl<'a, T: Float> Model<'a, T> {
    /// Makes a model whose cache has room for sequences of so many tokens.
    pub fn new(
        config: &'a Config,
        parameters: Parameters<T>,
        capacities: &[usize],
    ) -> Result<Self> {
        let device = parameters.embedding.device();
        let mut first_slots = Vec::new();
        let mut slots = 0usize;
        for capacity in capacities {
            first_slots.push(slots);
            slots = slots.saturating_add(capacity.div_ceil(PAGE).saturating_mul(PAGE));
        }
        let cache = || Tensor::empty(device, [slots, config.key_heads(), config.head_size()]);
        let caches =
            parameters.layers.iter().map(|_| Ok([cache()?, cache()?])).collect::<Result<_>>()?;
        let longest = capacities.iter().copied().max().unwrap_or(0);
        let most_pages = longest.div_ceil(PAGE);
        let pages = first_slots.iter().flat_map(|first| (first / PAGE..).take(most_pages));
        let pages: Vec<_> = pages.map(|page| page as i32).collect();
        let table = Tensor::from_slice(device, [capacities.len(), most_pages], &pages)?;
        Ok(Model { config, parameters, caches, table, first_slots })
    }

    pub fn device(&self) -> &Device {
        self.table.device()
    }

    /// The last hidden state of each token, normalised.
    pub fn forward(&self, batch: &Batch) -> Result<Tensor<T>> {
        let Parameters { embedding, frequencies, layers, last_norm, .. } = &self.parameters;
        let eps = self.config.rms_norm_eps;
        let mut sin = Tensor::empty(self.device(), [batch.tokens.len(), frequencies.len()])?;
        let mut cos = Tensor::empty(self.device(), sin.shape())?;
        angles(&batch.positions, frequencies, &mut sin, &mut cos)?;
        let mut residual = alloc::embedding(embedding, &batch.tokens)?;
        let mut x = alloc::rms_norm(&residual, &layers[0].attention_norm, eps)?;
        let next_norms = layers[1..].iter().map(|next| &next.attention_norm).chain([last_norm]);
        for ((layer, cache), next_norm) in layers.iter().zip(&self.caches).zip(next_norms) {
            x = self.attend(&x, layer, cache, [&sin, &cos], batch)?;
            ops::fused_add_rms_norm(&mut x, &mut residual, &layer.mlp_norm, eps)?;
            x = layer.mlp.apply(&x)?;
            ops::fused_add_rms_norm(&mut x, &mut residual, next_norm, eps)?;
        }
        Ok(x)
    }

    pub fn logits(&self, hidden: &Tensor<T>) -> Result<Tensor<T>> {
        self.parameters.head.apply(hidden)
    }

    fn attend(
        &self,
        x: &Tensor<T>,
        layer: &Layer<T>,
        [keys, values]: &[Tensor<T>; 2],
        [sin, cos]: [&Tensor<f32>; 2],
        batch: &Batch,
    ) -> Result<Tensor<T>> {
        let config = self.config;
        let [count, heads, key_heads, dim] = [
            batch.tokens.len(),
            config.num_attention_heads,
            config.key_heads(),
            config.head_size(),
        ];
        let qkv = layer.qkv.apply(x)?.reshape([count, heads + 2 * key_heads, dim])?;
        let mut rotated_q = Tensor::empty(x.device(), [count, key_heads, heads / key_heads, dim])?;
        let norm = |which: usize| layer.head_norms.as_ref().map(|norms| &norms[which]);
        rotate_and_cache(
            &qkv,
            norm(0),
            norm(1),
            config.rms_norm_eps,
            sin,
            cos,
            config.pairs_neighbours,
            &batch.slots,
            &mut rotated_q,
            &mut keys.slice(0, ..)?,
            &mut values.slice(0, ..)?,
        )?;
        let q = rotated_q.reshape([count, heads, dim])?;
        let pages = [keys.shape()[0] / PAGE, PAGE, key_heads, dim];
        let cache = PagedCache {
            keys: &keys.reshape(pages)?,
            values: &values.reshape(pages)?,
            table: &self.table,
            lengths: &batch.lengths,
        };
        let attended = match &batch.offsets {
            Some(offsets) => {
                alloc::paged_attention(&q, offsets, &cache, None, PagedAttention::default())?
            }
            None => alloc::decode_attention(&q, &cache, Attention::default())?,
        };
        layer.output.apply(&attended.reshape([count, heads * dim])?)
    }
}
