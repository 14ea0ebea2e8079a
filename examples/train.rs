//! Trains a small transformer to predict the next byte of a text, and prints its loss. A whole step is one fusion: the
//! forward pass, the gradients, and AdamW's update in place. `benches/train_peer.py` does the same in PyTorch.

use ninetooth::fusion::{Fusion, Input, Symbolic, arange, gradients, select};
use ninetooth::{AnyTensor, Device, Result, Tensor};

const TEXT: &[u8] =
    b"a kernel arranges tensors into tiles, and says what one program does with its tiles. ";
const STEPS: usize = 20;
const VOCABULARY: usize = 128;
const BATCH: usize = 8;
const LENGTH: usize = 32;
const WIDTH: usize = 64;
const HEADS: usize = 4;
const LAYERS: usize = 2;

/// The shapes of the model's parameters. Those of `LAYER` follow, once for each layer.
const MODEL: [&[usize]; 4] =
    [&[VOCABULARY, WIDTH], &[LENGTH, WIDTH], &[WIDTH], &[WIDTH, VOCABULARY]];
const LAYER: [&[usize]; 6] = [
    &[WIDTH],
    &[WIDTH, 3 * WIDTH],
    &[WIDTH, WIDTH],
    &[WIDTH],
    &[WIDTH, 4 * WIDTH],
    &[4 * WIDTH, WIDTH],
];

fn rms_norm(x: Symbolic, weight: Symbolic) -> Symbolic {
    x * ((x * x).mean(-1) + 1e-5).rsqrt() * weight
}

fn attention(qkv: Symbolic) -> Symbolic {
    let [q, k, v] = [0, 1, 2].map(|part| {
        let own = qkv.slice(-1, part * WIDTH..(part + 1) * WIDTH);
        own.reshape([BATCH, LENGTH, HEADS, WIDTH / HEADS]).transpose(1, 2)
    });
    let scores = q.matmul(k.transpose(-2, -1)) * ((WIDTH / HEADS) as f64).powf(-0.5);
    let is_visible = arange(LENGTH).le(arange(LENGTH).unsqueeze(1));
    let weights = select(is_visible, scores, f64::NEG_INFINITY).softmax(-1);
    weights.matmul(v).transpose(1, 2).reshape([BATCH, LENGTH, WIDTH])
}

/// `tokens` has one more than `LENGTH` in each row.
fn loss(tokens: Symbolic, parameters: &[Symbolic]) -> Symbolic {
    let [embedding, positions, last_norm, head] = [0, 1, 2, 3].map(|place| parameters[place]);
    let mut x = embedding.take(0, tokens.slice(1, ..LENGTH)) + positions;
    for &[first_norm, qkv, output, second_norm, up, down] in parameters[MODEL.len()..].as_chunks().0
    {
        x = x + attention(rms_norm(x, first_norm).matmul(qkv)).matmul(output);
        x = x + rms_norm(x, second_norm).matmul(up).gelu().matmul(down);
    }
    let is_next = arange(VOCABULARY).eq(tokens.slice(1, 1..).unsqueeze(-1));
    -select(is_next, rms_norm(x, last_norm).matmul(head).log_softmax(-1), 0).sum(-1).mean(..)
}

/// It takes the tokens, the number of the step, and each parameter with its two moments. It gives the loss, and those anew.
fn step(inputs: &[Symbolic]) -> Vec<Symbolic> {
    let (rate, decay, betas) = (3e-3, 0.01, [0.9, 0.999]);
    let (tokens, number, states) = (inputs[0], inputs[1], inputs[2..].as_chunks::<3>().0);
    let parameters: Vec<_> = states.iter().map(|state| state[0]).collect();
    let loss = loss(tokens, &parameters);
    let corrections = betas.map(|beta| 1.0 / (1.0 - Symbolic::from(beta).pow(number)));
    let update = |(&[parameter, mean, square], gradient): (&[Symbolic; 3], Symbolic)| {
        let mean = betas[0] * mean + (1.0 - betas[0]) * gradient;
        let square = betas[1] * square + (1.0 - betas[1]) * gradient * gradient;
        let direction = mean * corrections[0] / ((square * corrections[1]).sqrt() + 1e-8);
        [parameter * (1.0 - rate * decay) - rate * direction, mean, square]
    };
    let updated = states.iter().zip(gradients(&[(loss, 1.0.into())], &parameters)).flat_map(update);
    [loss].into_iter().chain(updated).collect()
}

fn main() -> Result<()> {
    let device = Device::best()?;
    let mut states = Vec::new();
    let mut seed = 1u32;
    for shape in MODEL.into_iter().chain(LAYER.repeat(LAYERS)) {
        // A generator that the script for PyTorch can repeat.
        let value = |_| {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            if shape.len() == 1 { 1.0 } else { ((seed >> 8) as f32 / (1 << 24) as f32 - 0.5) / 4.0 }
        };
        let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
        let zeros = || Tensor::zeros(&device, shape);
        states.extend(
            [Tensor::from_slice(&device, shape, &values)?, zeros()?, zeros()?].map(AnyTensor::from),
        );
    }

    let step = Fusion::variadic("step", step);
    let mut outputs = vec![AnyTensor::from(Tensor::<f32>::empty(&device, [1, 1, 1])?)];
    outputs.extend(states.clone());
    for number in 1..=STEPS {
        let text = TEXT.iter().cycle().skip(7 * number).take(BATCH * (LENGTH + 1));
        let tokens: Vec<_> = text.map(|&byte| i32::from(byte)).collect();
        let tokens = AnyTensor::from(Tensor::from_slice(&device, [BATCH, LENGTH + 1], &tokens)?);
        let inputs = [Input::from(&tokens), Input::from(number as i64)];
        step.fill(inputs.into_iter().chain(states.iter().map(Input::from)), &mut outputs)?;
        println!("step {number:2}: loss {:.5}", outputs[0].get::<f32>()?.to_vec()?[0]);
    }
    Ok(())
}
