//! The operators of models, against the same maths in candle's operators.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, IndexOp, Result, Tensor};
use ninetooth_candle::models::{
    self, Attention, Experts, GgufType, PagedAttention, Routing, Sampling, Scaling,
};

use crate::cases::attention;
use crate::{assert_near, device, normal};

/// The weights in Q8_0, and the values that candle gives those.
fn quantised(weight: &Tensor) -> Result<(models::Quantised, Tensor)> {
    let blocks =
        QTensor::quantize(&weight.to_device(&Device::Cpu)?.force_contiguous()?, GgmlDType::Q8_0)?;
    let mut shape = weight.dims().to_vec();
    *shape.last_mut().unwrap() = weight.dims().last().unwrap() / 32 * 34;
    let bytes = Tensor::from_slice(&blocks.data()?, shape, weight.device())?;
    Ok((models::quantised_from_gguf(&bytes, GgufType::Q8_0)?, blocks.dequantize(weight.device())?))
}

fn in_two_groups(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Tensor::cat(
        &[x.i(..2)?.matmul(&weight.get(0)?.t()?)?, x.i(2..)?.matmul(&weight.get(1)?.t()?)?],
        0,
    )
}

#[test]
fn products_in_groups_in_fp8_and_quantised() -> Result<()> {
    let device = device();
    let (x, weight) = (normal(&[5, 256], 0, &device)?, normal(&[2, 6, 256], 1, &device)?);
    let offsets = Tensor::new(&[0u32, 2, 5], &device)?;
    let (dense, grouped) = (x.matmul(&weight.get(0)?.t()?)?, in_two_groups(&x, &weight)?);
    assert_near(&models::grouped_mm(&x, &weight, &offsets)?, &grouped, 1e-5);

    let narrow_x = models::quantise_fp8(&x, Scaling::Group)?;
    assert_eq!(narrow_x[1].stride(), [1, 5]);
    let narrow = models::quantise_fp8(&weight, Scaling::Block)?;
    assert_near(
        &models::grouped_mm_fp8(narrow_x.each_ref(), narrow.each_ref(), &offsets, DType::F32)?,
        &grouped,
        0.1,
    );
    let first = [&narrow[0].get(0)?, &narrow[1].get(0)?];
    assert_near(&models::linear_fp8(narrow_x.each_ref(), first, DType::BF16)?, &dense, 0.1);

    let (repacked, values) = quantised(&weight)?;
    assert_near(
        &models::grouped_mm_quantised(&x, &repacked, &offsets)?,
        &in_two_groups(&x, &values)?,
        1e-5,
    );
    let (repacked, values) = quantised(&weight.get(0)?)?;
    assert_near(&models::linear_quantised(&x, &repacked)?, &x.matmul(&values.t()?)?, 1e-5);
    Ok(())
}

#[test]
fn int4_and_mxfp4() -> Result<()> {
    let device = device();
    let (x, codes) =
        (Tensor::ones((1, 32), DType::F32, &device)?, Tensor::full(0x52u8, (1, 16), &device)?);
    let scales = Tensor::full(0.5f32, (1, 1), &device)?.to_dtype(DType::F16)?;
    let int4 = models::quantised_from_int4(&codes, &scales, None)?;
    assert_eq!(
        models::linear_quantised(&x, &int4)?.to_vec2::<f32>()?,
        [[16.0 * (-6.0 - 3.0) * 0.5]]
    );
    let mxfp4 = models::quantised_from_mxfp4(&codes, &Tensor::full(128u8, (1, 1), &device)?)?;
    assert_eq!(
        models::linear_quantised(&x, &mxfp4)?.to_vec2::<f32>()?,
        [[16.0 * (1.0 + 3.0) * 2.0]]
    );
    Ok(())
}

#[test]
fn routed_experts_and_greedy_sampling() -> Result<()> {
    let device = device();
    let (x, logits) = (normal(&[3, 32], 0, &device)?, normal(&[3, 4], 1, &device)?);
    let gate_and_up = normal(&[4, 64, 32], 2, &device)?;
    let (repacked, down) = quantised(&normal(&[4, 32, 32], 3, &device)?)?;
    let (ids, weights) = models::route(&logits, None, 1, Routing::default())?;
    let y = models::moe(
        &x,
        &ids,
        &weights,
        Experts::Plain(&gate_and_up),
        Experts::Quantised(&repacked),
    )?;

    let best = logits.argmax(1)?;
    let product = |x: Tensor, all: &Tensor| x.matmul(&all.index_select(&best, 0)?.t()?);
    let outputs =
        product(candle_nn::ops::swiglu(&product(x.unsqueeze(1)?, &gate_and_up)?)?, &down)?
            .squeeze(1)?;
    assert_near(
        &y,
        &outputs.broadcast_mul(&candle_nn::ops::softmax(&logits, 1)?.max_keepdim(1)?)?,
        1e-5,
    );
    assert_near(&models::sample(&logits, &best, Sampling::default().top_k(1))?, &best, 0.0);
    Ok(())
}

#[test]
fn paged_attention_over_the_halves_of_one_cache() -> Result<()> {
    let device = device();
    let indices = |values: &[u32]| Tensor::new(values, &device);
    let [q, k, v] = [
        normal(&[5, 2, 16], 0, &device)?,
        normal(&[5, 1, 16], 1, &device)?,
        normal(&[5, 1, 16], 2, &device)?,
    ];
    let cache = Tensor::zeros((2, 2, 16, 1, 16), DType::F32, &device)?;
    let caches = [&cache.get(0)?, &cache.get(1)?];
    models::kv_cache_append(
        &k,
        &v,
        &indices(&[16, 17, 18, 19, 20])?,
        [&caches[0].flatten_to(1)?, &caches[1].flatten_to(1)?],
    )?;
    let (table, lengths) = (indices(&[1])?.unsqueeze(0)?, indices(&[5])?);
    let y = models::paged_attention(
        &q,
        &indices(&[0, 5])?,
        caches,
        &table,
        &lengths,
        None,
        PagedAttention::default(),
    )?;
    let batched =
        |tensors: [&Tensor; 3]| tensors.map(|x| x.transpose(0, 1).unwrap().unsqueeze(0).unwrap());
    let expected = |x| attention(&batched(x), None, true, 0.25, 1.0)?.squeeze(0)?.transpose(0, 1);
    assert_near(&y, &expected([&q, &k, &v])?, 1e-5);

    let last = q.i(4..)?;
    let y = models::mla_decode(
        &last,
        &caches[0].squeeze(2)?,
        &table,
        &lengths,
        8,
        Attention::default(),
    )?;
    let values = k.i((.., .., ..8))?;
    assert_near(&y, &expected([&last, &k, &values])?, 1e-5);

    let (cos, sin) = (normal(&[9, 8], 3, &device)?, normal(&[9, 8], 4, &device)?);
    let y = models::rope_at(&q, &indices(&[2, 3, 4, 5, 6])?, &sin, &cos, false)?;
    assert_near(
        &y,
        &candle_nn::rotary_emb::rope_thd(&q.unsqueeze(0)?, &cos.i(2..7)?, &sin.i(2..7)?)?
            .squeeze(0)?,
        1e-6,
    );
    Ok(())
}

#[test]
fn recurrences_update_their_states() -> Result<()> {
    let device = device();
    let offsets = Tensor::new(&[0i64, 1], &device)?;
    let [q, k, v] = [0, 1, 2].map(|seed| normal(&[1, 1, 16], seed, &device).unwrap());
    let (log_decay, beta) =
        (Tensor::zeros((1, 1), DType::F32, &device)?, Tensor::full(0.5f32, (1, 1), &device)?);
    let states = [(); 2].map(|()| Tensor::zeros((1, 1, 16, 16), DType::F32, &device).unwrap());
    let inputs = [&q, &k, &v, &log_decay, &beta];
    let outputs = [
        models::gated_delta_rule(inputs, &offsets, &states[0])?,
        models::gated_delta_step(inputs, &states[1])?,
    ];
    let expected = (k.t()?.matmul(&v)? * 0.5)?;
    for (state, y) in states.iter().zip(&outputs) {
        assert_near(&state.squeeze(0)?, &expected, 1e-5);
        assert_near(y, &(q.matmul(&expected)? * 0.25)?, 1e-5);
    }

    let (weight, state) =
        (Tensor::new(&[[10f32, 1.0]], &device)?, Tensor::new(&[[[2f32]]], &device)?);
    let y = models::causal_conv1d(
        &Tensor::new(&[[3f32]], &device)?,
        &weight,
        None,
        &offsets,
        false,
        &state,
    )?;
    assert_eq!(
        (y.to_vec2::<f32>()?, state.to_vec3::<f32>()?),
        (vec![vec![23.0]], vec![vec![vec![3.0]]])
    );
    Ok(())
}
