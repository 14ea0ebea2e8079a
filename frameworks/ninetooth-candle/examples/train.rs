//! Trains a small transformer twice from the same weights: with ninetooth's functions, and with candle's unfused operators.
//! It fails unless their losses agree and fall.

#[allow(dead_code)]
mod cases;

use candle_core::{DType, Device, Result, Tensor, Var, bail};
use candle_nn::{AdamW, Optimizer};

const TEXT: &[u8] =
    b"a tile is a small tensor, and a program is what one block does with its tiles. ";
const VOCABULARY: usize = 128;
const BATCH: usize = 4;
const SEQ: usize = 32;
const HEADS: usize = 4;
const DIM: usize = 16;
const WIDTH: usize = HEADS * DIM;
const LAYERS: usize = 2;
const STEPS: usize = 20;

/// The functions that differ between the two runs.
struct Functions {
    rms_norm: fn(&Tensor, &Tensor, f32) -> Result<Tensor>,
    rope: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    attention: fn(&[Tensor]) -> Result<Tensor>,
    swiglu: fn(&Tensor) -> Result<Tensor>,
    cross_entropy: fn(&Tensor, &Tensor) -> Result<Tensor>,
}

const FUSED: Functions = Functions {
    rms_norm: ninetooth_candle::ops::rms_norm,
    rope: ninetooth_candle::rotary_emb::rope,
    attention: |x| ninetooth_candle::ops::sdpa(&x[0], &x[1], &x[2], None, true, 0.25, 1.0),
    swiglu: ninetooth_candle::ops::swiglu,
    cross_entropy: ninetooth_candle::loss::cross_entropy,
};

const UNFUSED: Functions = Functions {
    rms_norm: candle_nn::ops::rms_norm_slow,
    rope: candle_nn::rotary_emb::rope_slow,
    attention: |x| cases::attention(x, None, true, 0.25, 1.0),
    swiglu: candle_nn::ops::swiglu,
    cross_entropy: candle_nn::loss::cross_entropy,
};

struct Layer {
    attention_norm: Tensor,
    qkv: Tensor,
    projection: Tensor,
    mlp_norm: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
}

struct Model {
    embedding: Tensor,
    layers: Vec<Layer>,
    last_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
}

impl Model {
    /// The model, and its parameters.
    fn new(device: &Device) -> Result<(Model, Vec<Var>)> {
        let mut parameters = Vec::new();
        // A vector is the weight of a norm, which starts near 1.
        let mut parameter = |shape: &[usize]| {
            let noise = cases::noise(shape, parameters.len(), DType::F32, device)?;
            let values =
                Var::from_tensor(&noise.affine(0.05, if shape.len() == 1 { 1.0 } else { 0.0 })?)?;
            parameters.push(values.clone());
            Ok::<_, candle_core::Error>(values.into_inner())
        };
        let layer = |_| {
            Ok(Layer {
                attention_norm: parameter(&[WIDTH])?,
                qkv: parameter(&[WIDTH, 3 * WIDTH])?,
                projection: parameter(&[WIDTH, WIDTH])?,
                mlp_norm: parameter(&[WIDTH])?,
                gate_and_up: parameter(&[WIDTH, 4 * WIDTH])?,
                down: parameter(&[2 * WIDTH, WIDTH])?,
            })
        };
        let layers = (0..LAYERS).map(layer).collect::<Result<_>>()?;
        let angle =
            |place: usize| (place / (DIM / 2)) as f32 * 0.4f32.powi((place % (DIM / 2)) as i32);
        let angles =
            Tensor::from_iter((0..SEQ * DIM / 2).map(angle), device)?.reshape((SEQ, DIM / 2))?;
        let model = Model {
            embedding: parameter(&[VOCABULARY, WIDTH])?,
            layers,
            last_norm: parameter(&[WIDTH])?,
            cos: angles.cos()?,
            sin: angles.sin()?,
        };
        Ok((model, parameters))
    }

    fn loss(&self, with: &Functions, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let norm = |x: &Tensor, weight| (with.rms_norm)(x, weight, 1e-5);
        let rope = |x: Tensor| (with.rope)(&x, &self.cos, &self.sin);
        let mut x = self.embedding.index_select(tokens, 0)?;
        for layer in &self.layers {
            let qkv = norm(&x, &layer.attention_norm)?.matmul(&layer.qkv)?.reshape((
                BATCH,
                SEQ,
                3 * HEADS,
                DIM,
            ))?;
            let part = |part: usize| qkv.narrow(2, part * HEADS, HEADS)?.transpose(1, 2);
            let heads = (with.attention)(&[rope(part(0)?)?, rope(part(1)?)?, part(2)?])?;
            x = (&x + heads.transpose(1, 2)?.reshape(x.shape())?.matmul(&layer.projection)?)?;
            x = (&x
                + (with.swiglu)(&norm(&x, &layer.mlp_norm)?.matmul(&layer.gate_and_up)?)?
                    .matmul(&layer.down)?)?;
        }
        (with.cross_entropy)(&norm(&x, &self.last_norm)?.matmul(&self.embedding.t()?)?, targets)
    }
}

fn train(with: &Functions, device: &Device) -> Result<Vec<f32>> {
    let (model, parameters) = Model::new(device)?;
    let mut optimiser = AdamW::new_lr(parameters, 3e-3)?;
    let text = |start: usize| {
        Tensor::from_iter(
            TEXT.iter().cycle().skip(start).take(BATCH * SEQ).map(|&byte| u32::from(byte)),
            device,
        )
    };
    let step = |step: usize| {
        let loss = model.loss(with, &text(7 * step)?, &text(7 * step + 1)?)?;
        optimiser.backward_step(&loss)?;
        loss.to_scalar()
    };
    (0..STEPS).map(step).collect()
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let (fused, unfused) = (train(&FUSED, &device)?, train(&UNFUSED, &device)?);
    println!("step  ninetooth    candle");
    for (step, (ours, theirs)) in fused.iter().zip(&unfused).enumerate() {
        println!("{step:4} {ours:10.6} {theirs:9.6}");
    }
    let agree = fused.iter().zip(&unfused).all(|(ours, theirs)| (ours - theirs).abs() < 1e-3);
    if !(agree && fused[STEPS - 1] < 0.7 * fused[0]) {
        bail!("the losses must agree to 1e-3, and fall");
    }
    Ok(())
}
