//! What training saves between its passes, and what segments store or compute again.

use ninetooth::fusion::{self, Custom, Fusion};
use ninetooth::prelude::*;
use ninetooth::{AnyTensor, DType, ErrorKind, Result, ops};

use super::{any, group_norm_and_silu, layer_norm, numbers, rms_norm};
use crate::support::*;

fn moved_bytes(explanation: &str) -> usize {
    let bytes =
        |line: &str| line.trim().strip_prefix("moves ")?.split(' ').next()?.parse::<usize>().ok();
    explanation.lines().filter_map(bytes).sum()
}

#[test]
fn the_backward_pass_repeats_no_product_and_gives_only_what_is_trained() {
    on_each_device(|device| {
        let layer = Fusion::new("layer", |[x, weight, bias]| [(x.matmul(weight) + bias).tanh()]);
        let [x, weight, bias, dy] =
            [&[5, 7][..], &[7, 3], &[3], &[5, 3]].map(|shape| any::<f32>(device, shape, 1));
        let [x, weight, bias, dy] = [x?, weight?, bias?, dy?];
        let [forward, backward] = layer.passes(&[true, false, false]);
        let [y, product] = forward.call([&x, &weight, &bias])?;
        assert_within(
            &numbers(&product)?,
            &multiplied(&numbers(&x)?, &numbers(&weight)?, [5, 3, 7]),
            (1e-5, 1e-5),
        );
        let inputs = [&x, &weight, &bias, &dy, &product];
        assert_eq!(backward.explain(inputs)?.matches("matmul").count(), 1);

        let slopes: Vec<_> =
            numbers(&y)?.iter().zip(numbers(&dy)?).map(|(y, dy)| dy * (1.0 - y * y)).collect();
        let expected =
            multiplied(&slopes, &values(&weight.get::<f32>()?.transpose(0, 1)?)?, [5, 7, 3]);
        for [dx] in [
            backward.call(inputs)?,
            layer.vjp_of(&[true, false, false]).call([&x, &weight, &bias, &dy])?,
        ] {
            assert_within(&numbers(&dx)?, &expected, (1e-4, 1e-5));
        }
        assert_refused(
            backward.call::<1>([&x, &weight, &bias, &dy]),
            ErrorKind::Argument,
            &["5 input(s), not 4"],
        );
        assert_refused(
            backward.call::<1>([&x, &weight, &bias, &dy, &x]),
            ErrorKind::Shape,
            &["saved", "f32[5, 3]"],
        );
        assert_refused(
            layer.vjp_of(&[true]).call::<1>(inputs),
            ErrorKind::Argument,
            &["3 input(s)", "1 flag(s)"],
        );
        Ok(())
    });
}

#[test]
fn the_two_passes_agree_on_what_is_saved_whichever_shapes_each_has_seen() -> Result<()> {
    let device = hardware();
    let square = Custom::new("square", |x, out| {
        ops::mul::<f64>(x[0].get()?, x[0].get()?, out[0].get_mut()?)
    })
    .gradient(|x, y, dy| vec![Some(dy[0] * 2 * y[0] / x[0])]);
    let fusion =
        Fusion::new("sum_squared", move |[x]| [square.apply(&[x.sum(0)], &[x.sum(0).like()])[0]]);
    let [forward, backward] = fusion.passes(&[true]);
    let tensor = |values: &[f64]| vector(&device, values).map(AnyTensor::from);
    assert_eq!(forward.call_variadic([&tensor(&[1.0, 2.0])?])?.len(), 3);
    for (x, expected) in [(&[3.0][..], &[6.0][..]), (&[1.0, 4.0], &[10.0; 2])] {
        let (x, seed) = (tensor(x)?, tensor(&[1.0])?);
        let results = forward.call_variadic([&x])?;
        let [dx] = backward.call([&x, &seed].into_iter().chain(&results[1..]))?;
        assert_eq!(numbers(&dx)?, expected);
    }
    Ok(())
}

#[test]
fn a_group_norms_gradient_stores_no_wide_temporary() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let [x, weight] =
        [&[8, 16, 32, 32][..], &[16]].map(|shape| AnyTensor::empty(&device, DType::BF16, shape));
    let (x, weight) = (x?, weight?);
    let explanation = Fusion::new("norm", group_norm_and_silu).vjp().explain([&x, &weight, &x])?;
    // Each of two segments reads `x` and its gradient, and one writes the result.
    assert_eq!(moved_bytes(&explanation) / (8 * 16 * 32 * 32 * 2), 5, "{explanation}");
    Ok(())
}

#[test]
fn the_mean_and_the_variance_of_long_columns_take_one_pass() -> Result<()> {
    let device = hardware();
    let moments = Fusion::new("moments", |[x]| {
        let centred = x - x.mean([0, 1]);
        [x.mean([0, 1]), (centred * centred).sum([0, 1])]
    });
    // The plan of the first call serves the second, but not the last.
    for (shape, centre) in [([190, 45, 3], 1e4), ([7, 2, 3], 0.0), ([190, 0, 3], 0.0)] {
        let x = numbers(&any::<f32>(&device, &shape, 1)?)?;
        let x = Vec::from_iter(x.iter().map(|x| (x + centre) as f32));
        let tensor = AnyTensor::from(Tensor::from_slice(&device, shape, &x)?);
        let [means, squares] = moments.call([&tensor])?;
        let column = |first| x.iter().skip(first).step_by(3).map(|&x| f64::from(x));
        let mean = |first| column(first).sum::<f64>() / (x.len() / 3) as f64;
        let expected =
            [0, 1, 2].map(|first| column(first).map(|x| (x - mean(first)).powi(2)).sum());
        assert_within(&numbers(&squares)?, &expected, (1e-3, 0.0));
        assert_within(&numbers(&means)?, &[0, 1, 2].map(mean), (1e-6, 1e-6));
        if centre > 0.0 {
            let explanation = moments.explain([&tensor])?;
            assert_eq!(moved_bytes(&explanation) / (4 * x.len()), 1, "{explanation}");
        }
    }
    Ok(())
}

#[test]
fn a_norm_of_long_columns_is_cut_at_each_reduction_and_stores_no_temporary() -> Result<()> {
    let (device, [rows, columns]) = (hardware(), [9001, 3]);
    let backward = Fusion::new("norm", |[x]| {
        let wide = x.to(DType::F32);
        let centred = wide - wide.mean(0);
        [(centred * (centred * centred).mean(0).rsqrt()).to(x.dtype())]
    })
    .vjp();
    let [x, dy] = [1, 2].map(|seed| any::<f32>(&device, &[rows, columns], seed));
    let (x, dy) = (x?, dy?);
    let narrow = x.cast(DType::BF16)?;
    let explanation = backward.explain([&narrow, &narrow])?;
    assert!(!explanation.contains("normalisation"), "{explanation}");
    // Three segments read `x`, two of them its gradient too, and the last writes the result.
    assert_eq!(moved_bytes(&explanation) / (rows * columns * 2), 6, "{explanation}");

    let [dx] = backward.call([&x, &dy])?;
    let (x, dy) = (numbers(&x)?, numbers(&dy)?);
    let mut expected = vec![0.0; rows * columns];
    for column in 0..columns {
        let places = || (column..rows * columns).step_by(columns);
        let mean = |term: &dyn Fn(usize) -> f64| places().map(term).sum::<f64>() / rows as f64;
        let centre = mean(&|at| x[at]);
        let deviation = mean(&|at| (x[at] - centre).powi(2)).sqrt();
        let y = |at: usize| (x[at] - centre) / deviation;
        let (shift, slope) = (mean(&|at| dy[at]), mean(&|at| dy[at] * y(at)));
        places().for_each(|at| expected[at] = (dy[at] - shift - y(at) * slope) / deviation);
    }
    assert_within(&numbers(&dx)?, &expected, (1e-4, 1e-4));
    Ok(())
}

#[test]
fn with_saved_statistics_a_batch_norms_gradients_take_two_passes_and_cross_entropys_one()
-> Result<()> {
    let (device, [rows, columns]) = (Device::offline("sm_90a")?, [9001, 64]);
    let norm = Fusion::new("norm", |[x, weight]| {
        let wide = x.to(DType::F32);
        let centred = wide - wide.mean(0);
        [(centred * (centred * centred).mean(0).rsqrt() * weight).to(x.dtype())]
    });
    let loss = Fusion::new("loss", |[x, at]| [x.to(DType::F32).log_softmax(1).gather(1, at)]);
    let x = AnyTensor::empty(&device, DType::BF16, [rows, columns])?;
    let weight = AnyTensor::empty(&device, DType::BF16, [columns])?;
    let targets = AnyTensor::empty(&device, DType::I64, [rows, 1])?;
    for (fusion, other, is_trained, tensors) in [(norm, weight, true, 5), (loss, targets, false, 2)]
    {
        let [forward, backward] = fusion.passes(&[true, is_trained]);
        let results = forward.call_variadic([&x, &other])?;
        let explanation = backward.explain([&x, &other].into_iter().chain(&results))?;
        assert_eq!(moved_bytes(&explanation) / (rows * columns * 2), tensors, "{explanation}");
        assert_eq!(
            explanation.matches("sum").count(),
            2 * usize::from(is_trained),
            "{explanation}"
        );
    }
    Ok(())
}

#[test]
fn a_test_of_a_statistic_is_made_again_and_not_saved() -> Result<()> {
    let scaled = Fusion::new("scaled", |[x]| [x * fusion::select(x.sum(-1).gt(0), 2.0, 3.0)]);
    let [forward, backward] = scaled.passes(&[true]);
    let x = AnyTensor::from(Tensor::from_slice(&hardware(), [2, 2], &[1f32, 2.0, -4.0, 1.0])?);
    let results = forward.call_variadic([&x])?;
    assert!(results.iter().all(|saved| saved.dtype() == DType::F32));
    let gradients = backward.call_variadic([&x, &x].into_iter().chain(&results[1..]))?;
    assert_eq!(numbers(&gradients[0])?, [2.0, 4.0, -12.0, 3.0]);
    Ok(())
}

#[test]
fn a_norms_gradient_has_few_partial_sums() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let [x, weight] =
        [&[8192, 4096][..], &[4096]].map(|shape| AnyTensor::empty(&device, DType::BF16, shape));
    let (x, weight, backward) = (x?, weight?, Fusion::new("norm", layer_norm).vjp());
    let report = device.explain(|| backward.call::<3>([&x, &weight, &weight, &x]).map(drop))?;
    let programs =
        report.split("a grid of ").nth(1).and_then(|rest| rest.split(',').next()?.parse().ok());
    assert!(programs.is_some_and(|programs: usize| (128..=1024).contains(&programs)), "{report}");
    Ok(())
}

#[test]
fn a_rows_statistics_follow_its_halves_and_make_no_transpose() {
    on_each_device(|device| {
        let swapped = Fusion::new("swapped", |[x, weight]| {
            let y = rms_norm(x, weight);
            [fusion::concat(&[y.slice(-1, 4..), y.slice(-1, ..4)], -1)]
        });
        let (x, weight) = (any::<f32>(device, &[2, 3, 10], 1)?, any::<f32>(device, &[10], 2)?);
        let mut expected = values(&ops::alloc::rms_norm::<f32>(x.get()?, weight.get()?, 1e-5)?)?;
        expected.chunks_mut(10).for_each(|row| row.rotate_left(4));
        assert_within(&numbers(&swapped.call::<1>([&x, &weight])?[0])?, &expected, (1e-5, 1e-6));
        assert!(swapped.explain([&x, &weight])?.contains("1 segment(s)"));

        let scaled = Fusion::new("scaled", |[x, scales]| [x * scales]);
        assert!(scaled.explain([&x, &any::<f32>(device, &[2, 3, 1], 3)?])?.contains("pointwise"));
        Ok(())
    });
}

#[test]
fn the_gradient_of_one_element_of_each_line_needs_no_scatter() {
    on_each_device(|device| {
        let backward = Fusion::new("picked", |[x, at]| [x.gather(0, at)]).vjp();
        let at = AnyTensor::from(Tensor::from_slice(device, [1, 3], &[1, -1, 0])?);
        let dy = AnyTensor::from(Tensor::from_slice(device, [1, 3], &[5.0f32, f32::NAN, 7.0])?);
        let inputs = [&any::<f32>(device, &[2, 3], 1)?, &at, &dy];
        assert_eq!(numbers(&backward.call::<1>(inputs)?[0])?, [0.0, 0.0, 7.0, 5.0, 0.0, 0.0]);
        assert!(backward.explain(inputs)?.contains("1 segment(s)"));
        Ok(())
    });
}
