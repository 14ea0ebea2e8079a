//! The ready functions and their gradients.

use candle_core::{DType, Result, Tensor, Var};
use ninetooth_candle::{loss, ops, rotary_emb};

use crate::cases::{self, Sizes, error, with_gradients};
use crate::{assert_near, assert_refused, device, normal};

/// `view` gives each input its strides. The reference is in `f64`, on the CPU.
fn check_all(
    sizes: Sizes,
    dtype: DType,
    tolerance: f64,
    view: fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let device = device();
    let mut wrong = Vec::new();
    for case in cases::cases(sizes) {
        let variables = case.inputs(dtype, &device)?;
        let inputs = variables.iter().map(|x| view(x)).collect::<Result<Vec<_>>>()?;
        let got = with_gradients((case.ours)(&inputs)?, &variables)?;
        assert!(got.iter().all(|tensor| tensor.dtype() == dtype), "{}", case.name);
        let untracked = (case.ours)(&Vec::from_iter(inputs.iter().map(Tensor::detach)))?;
        assert!(!untracked.track_op());

        let exact = |x: &Var| {
            Var::from_tensor(
                &x.detach().to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F64)?,
            )
        };
        let exact = variables.iter().map(exact).collect::<Result<Vec<_>>>()?;
        let expected =
            (case.unfused)(&Vec::from_iter(exact.iter().map(|x| x.as_tensor().clone())))?;
        let expected = with_gradients(expected, &exact)?;
        for (place, (got, expected)) in
            got.iter().zip(&expected).chain([(&untracked, &expected[0])]).enumerate()
        {
            let error = error(got, expected)?;
            wrong
                .extend((error.is_nan() || error > tolerance).then_some((case.name, place, error)));
        }
    }
    assert_eq!(wrong, []);
    Ok(())
}

#[test]
fn all_agree_with_candle_in_f32() -> Result<()> {
    check_all(Sizes { batch: 2, heads: 4, seq: 19, dim: 12, width: 70 }, DType::F32, 2e-5, |x| {
        Ok(x.clone())
    })
}

#[test]
fn all_take_transposed_and_shifted_views_in_bf16() -> Result<()> {
    check_all(Sizes { batch: 3, heads: 2, seq: 5, dim: 16, width: 34 }, DType::BF16, 2e-2, |x| {
        let last = x.rank() - 1;
        x.transpose(0, last)?
            .pad_with_zeros(0, 1, 2)?
            .contiguous()?
            .narrow(0, 1, x.dim(last)?)?
            .transpose(0, last)
    })
}

#[test]
fn all_take_sizes_of_one() -> Result<()> {
    check_all(Sizes { batch: 1, heads: 2, seq: 1, dim: 2, width: 6 }, DType::F64, 2e-5, |x| {
        Ok(x.clone())
    })
}

#[test]
fn rope_takes_a_table_for_each_sequence() -> Result<()> {
    let device = device();
    let [x, cos, sin] = [
        normal(&[2, 3, 5, 8], 0, &device)?,
        normal(&[2, 5, 4], 1, &device)?,
        normal(&[2, 5, 4], 2, &device)?,
    ];
    assert_near(
        &rotary_emb::rope(&x, &cos, &sin)?,
        &candle_nn::rotary_emb::rope(&x, &cos, &sin)?,
        1e-6,
    );
    assert_near(
        &rotary_emb::rope_i(&x, &cos, &sin)?,
        &candle_nn::rotary_emb::rope_i(&x, &cos, &sin)?,
        1e-6,
    );
    let x = x.transpose(1, 2)?.contiguous()?;
    assert_near(
        &rotary_emb::rope_thd(&x, &cos, &sin)?,
        &candle_nn::rotary_emb::rope_thd(&x, &cos, &sin)?,
        1e-6,
    );
    Ok(())
}

#[test]
fn extreme_inputs_give_finite_gradients() -> Result<()> {
    let device = device();
    let x = Var::new(&[-1e4f32, -100.0, 100.0, 1e4], &device)?;
    for y in [
        ops::mish(&x)?,
        ops::selu(&x, 1.5, 1.0)?,
        ops::silu(&x)?,
        ops::gelu(&x)?,
        ops::gelu_erf(&x)?,
    ] {
        assert_near(
            y.backward()?.get(&x).unwrap(),
            &Tensor::new(&[0f32, 0.0, 1.0, 1.0], &device)?,
            1e-6,
        );
    }
    let q = Var::from_tensor(&normal(&[1, 1, 2, 4], 0, &device)?)?;
    let mask = Tensor::new(&[[f32::NEG_INFINITY; 2], [f32::NEG_INFINITY, 0.0]], &device)?;
    let y = ops::sdpa(&q, &q, &q, Some(&mask), false, 1.0, 1.0)?;
    let second_row = Tensor::new(&[[0f32], [1.0]], &device)?.broadcast_as(q.shape())?;
    assert_near(&y, &(q.as_tensor() * &second_row)?, 1e-6);
    assert_near(y.backward()?.get(&q).unwrap(), &second_row, 1e-6);
    Ok(())
}

#[test]
fn a_target_out_of_range_adds_no_loss_and_no_gradient() -> Result<()> {
    let device = device();
    let logits = Var::zeros((2, 2), DType::F32, &device)?;
    let loss = loss::cross_entropy(&logits, &Tensor::new(&[-100i64, 1], &device)?)?;
    assert_near(&loss, &Tensor::new(2f32.ln() / 2.0, &device)?, 1e-6);
    assert_near(
        loss.backward()?.get(&logits).unwrap(),
        &Tensor::new(&[[0f32, 0.0], [0.25, -0.25]], &device)?,
        1e-6,
    );
    Ok(())
}

#[test]
fn bad_arguments_are_errors() -> Result<()> {
    let device = device();
    let (x, weight) = (normal(&[2, 6], 0, &device)?, normal(&[5], 1, &device)?);
    assert_refused(ops::rms_norm(&x, &weight, 0.0), "`weight`");
    assert_refused(ops::rms_norm(&x, &x.get(0)?.to_dtype(DType::F16)?, 0.0), "f16");
    assert_refused(ops::silu(&x.to_dtype(DType::U8)?), "not of u8");
    assert_refused(ops::softmax(&x, 2), "softmax");
    assert_refused(ops::swiglu(&weight), "`x`");
    assert_refused(ops::sdpa(&x, &x, &x, None, false, 1.0, 1.0), "`q`");
    assert_refused(ops::sdpa(&x, &x, &x, None, false, 1.0, 0.0), "soft cap");
    assert_refused(ops::sdpa(&x, &x, &x, None, false, 1.0, 2.0), "dimension");
    assert_refused(loss::cross_entropy(&weight, &x), "[n, classes]");
    assert_refused(rotary_emb::rope(&x.reshape((1, 1, 2, 6))?, &x, &x), "cannot rotate");
    assert_eq!(ops::silu(&x.narrow(0, 0, 0)?)?.dims(), [0, 6]);
    Ok(())
}
