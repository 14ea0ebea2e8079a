//! Fusions: what they compute, into how many kernels, and what they refuse.

mod random;
mod reference;
mod traffic;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ninetooth::fusion::{self, Custom, Fusion, Input, Symbolic, SymbolicSize};
use ninetooth::ops::alloc;
use ninetooth::prelude::*;
use ninetooth::report::Route;
use ninetooth::{AnyTensor, DType, ErrorKind, Result};

use crate::support::*;

fn any<T: Float>(device: &Device, shape: &[usize], seed: u64) -> Result<AnyTensor> {
    normal::<T>(device, shape, seed).map(AnyTensor::from)
}

fn numbers(tensor: &AnyTensor) -> Result<Vec<f64>> {
    tensor.cast(DType::F64)?.get::<f64>()?.to_vec()
}

fn layer_norm([x, weight, bias]: [Symbolic; 3]) -> [Symbolic; 1] {
    let wide = x.to(DType::F32);
    let centred = wide - wide.mean(-1);
    [(centred * ((centred * centred).mean(-1) + 1e-5).rsqrt() * weight + bias).to(x.dtype())]
}

fn rms_norm(x: Symbolic, weight: Symbolic) -> Symbolic {
    let wide = x.to(DType::F32);
    (wide * ((wide * wide).mean(-1) + 1e-5).rsqrt() * weight).to(x.dtype())
}

fn silu_and_mul([x]: [Symbolic; 1]) -> [Symbolic; 1] {
    let (wide, half) = (x.to(DType::F32), x.size(-1) / 2);
    [(wide.slice(-1, ..half).silu() * wide.slice(-1, half..)).to(x.dtype())]
}

fn group_norm_and_silu([x, weight]: [Symbolic; 2]) -> [Symbolic; 1] {
    let [n, c, h, w] = [0, 1, 2, 3].map(|dim| x.size(dim));
    let groups = x.to(DType::F32).reshape([n, 4.into(), c / 4 * h * w]);
    let centred = groups - groups.mean(-1);
    let normal = centred * ((centred * centred).mean(-1) + 1e-5).rsqrt();
    [(normal.reshape(x.shape()) * weight.reshape([c, 1.into(), 1.into()])).silu().to(x.dtype())]
}

fn cross_entropy([logits, targets]: [Symbolic; 2]) -> [Symbolic; 1] {
    let is_target = fusion::arange(logits.size(-1)).eq(targets.unsqueeze(-1));
    [-fusion::select(is_target, logits.to(DType::F32).log_softmax(-1), 0).sum(-1).squeeze(-1)]
}

#[test]
fn gelu_has_the_first_and_second_derivatives_of_its_formula() {
    fn derivatives(x: Symbolic, y: Symbolic) -> [Symbolic; 3] {
        let slope = |y| fusion::gradients(&[(y, x.eq(x).to(x.dtype()))], &[x])[0];
        [y, slope(y), slope(slope(y))]
    }
    let built_in = Fusion::new("built_in", |[x]| derivatives(x, x.gelu()));
    let formula =
        Fusion::new("formula", |[x]| derivatives(x, x * ((x / 2f64.sqrt()).erf() + 1) / 2));
    on_each_device(|device| {
        let points = Vec::from_iter((-40..=40).map(|step| f64::from(step) / 4.0));
        let wide = AnyTensor::from(vector(device, &points)?);
        let expected: [_; 3] = formula.call([&wide])?;
        for (x, tolerance) in [(&wide.cast(DType::F32)?, 2e-5), (&wide, 1e-12)] {
            let results: [_; 3] = built_in.call([x])?;
            for (result, expected) in results.iter().zip(&expected) {
                assert_within(
                    &numbers(result)?,
                    &numbers(expected)?,
                    (tolerance, tolerance / 100.0),
                );
            }
        }
        Ok(())
    });
}

#[test]
fn the_usual_layers_give_what_the_operators_give() {
    on_each_device(|device| {
        let [x, weight, bias] = [
            any::<bf16>(device, &[3, 5, 264], 1)?,
            any::<bf16>(device, &[264], 2)?,
            any::<bf16>(device, &[264], 3)?,
        ];
        let same = |[got]: [AnyTensor; 1], expected: Tensor<bf16>| {
            assert_eq!(got.shape(), expected.shape());
            assert_within(&numbers(&got)?, &values(&expected)?, (1e-2, 1e-5));
            Result::Ok(())
        };
        let typed = x.get::<bf16>()?;
        same(
            Fusion::new("layer", layer_norm).call([&x, &weight, &bias])?,
            alloc::layer_norm(typed, Some(weight.get()?), Some(bias.get()?), 1e-5)?,
        )?;
        same(
            Fusion::new("rms", |[x, w]| [rms_norm(x, w)]).call([&x, &weight])?,
            alloc::rms_norm(typed, weight.get()?, 1e-5)?,
        )?;
        same(
            Fusion::new("softmax", |[x]| [x.softmax(1)]).call([&x])?,
            alloc::softmax(&typed.transpose(1, 2)?)?.transpose(1, 2)?,
        )?;
        same(Fusion::new("gate", silu_and_mul).call([&x])?, alloc::silu_and_mul(typed)?)?;
        let dropout = Fusion::new("dropout", |[x, p, seed]| [x.dropout(p, seed)]);
        same(
            dropout.call([Input::from(&x), 0.3.into(), 77.into()])?,
            alloc::dropout(typed, 0.3, 77)?,
        )?;
        let indices = AnyTensor::from(digits::<i32>(device, &[3, 2, 264], 4)?);
        same(
            Fusion::new("gather", |[x, at]| [x.gather(1, at)]).call([&x, &indices])?,
            alloc::gather(typed, indices.get::<i32>()?, 1)?,
        )
    });
}

#[test]
fn rows_of_any_length_and_sums_over_both_axes() {
    on_each_device(|device| {
        let fusion = Fusion::new("both", |[x]| [x - x.amax(-1), x.sum(0), x.sum(-1).squeeze(-1)]);
        for shape @ [m, n] in [[2, 40_001], [301, 7], [140_001, 2]] {
            let x = digits::<f32>(device, &shape, 1)?;
            let (rows, columns) = (lines(&x, Some(1))?, lines(&x, Some(0))?);
            let [shifted, down, across] = fusion.call([&x.into()])?;
            assert_eq!([down.shape(), across.shape()], [&[1, n][..], &[m]]);
            assert_same(
                shifted.get::<f32>()?,
                rows.iter().flat_map(|row| {
                    row.iter().map(|x| x - row.iter().copied().fold(-9.0, f64::max))
                }),
            );
            assert_same(down.get::<f32>()?, columns.iter().map(|line| line.iter().sum()));
            assert_same(across.get::<f32>()?, rows.iter().map(|line| line.iter().sum()));
        }
        Ok(())
    });
}

/// The schedule of each segment on an H100, for inputs of `bf16`.
#[track_caller]
fn assert_schedules(
    fusion: &Fusion,
    shapes: &[&[usize]],
    expected: &[&str],
) -> Vec<ninetooth::report::Launch> {
    let device = Device::offline("sm_90a").unwrap();
    let inputs = Vec::from_iter(
        shapes.iter().map(|shape| AnyTensor::empty(&device, DType::BF16, shape).unwrap()),
    );
    let text = fusion.explain(&inputs).unwrap();
    let schedules = text.lines().filter_map(|line| {
        line.strip_prefix("segment ")?.split_once(": ")?.1.split(" over").next()
    });
    assert_eq!(Vec::from_iter(schedules), expected, "{text}");
    device.report(|| fusion.call_variadic(&inputs).map(drop)).unwrap()
}

#[test]
fn the_usual_layers_are_one_kernel_with_wide_accesses() {
    let (x, row) = (&[8192, 4096][..], &[4096][..]);
    let layer = Fusion::new("layer", layer_norm);
    let add_and_norm =
        |[x, residual, weight]: [Symbolic; 3]| [x + residual, rms_norm(x + residual, weight)];
    let adam = |[p, m, v, g]: [Symbolic; 4]| {
        let (m, v) = (0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g);
        [p - 1e-3 * m / (v.sqrt() + 1e-8), m, v]
    };
    let rope = |[x, sin, cos]: [Symbolic; 3]| {
        let half = x.size(-1) / 2;
        [x * cos + fusion::concat(&[-x.slice(-1, half..), x.slice(-1, ..half)], -1) * sin]
    };
    for (fusion, shapes, schedule) in [
        (&layer, &[x, row, row][..], "normalisation"),
        (&layer.vjp(), &[x, row, row, x], "inner and outer reduction"),
        (&Fusion::new("add_norm", add_and_norm), &[x, x, row], "normalisation"),
        (
            &Fusion::new("softmax", |[x, mask]| [(x * 0.125 + mask).softmax(-1)]),
            &[x, row],
            "normalisation",
        ),
        (&Fusion::new("gate", silu_and_mul), &[x], "pointwise"),
        (&Fusion::new("gate", silu_and_mul).vjp(), &[x, &[8192, 2048]], "pointwise"),
        (&Fusion::new("adam", adam), &[x; 4], "pointwise"),
        (
            &Fusion::new("rope", rope),
            &[&[4096, 32, 128], &[4096, 1, 128], &[4096, 1, 128]],
            "pointwise",
        ),
        (
            &Fusion::new("group", group_norm_and_silu),
            &[&[64, 128, 16, 16], &[128]],
            "normalisation",
        ),
        (&Fusion::new("loss", cross_entropy), &[x, &[8192]], "reduction"),
        (&Fusion::new("turn", |[a, b]| [a.transpose(0, 1) + b]), &[x, &[4096, 8192]], "transpose"),
        (
            &Fusion::new("mlp", |[x, w, b]| [(x.matmul(w.transpose(0, 1)) + b).gelu()]),
            &[&[4, 2048, 4096], &[4096, 4096], row],
            "matrix product",
        ),
    ] {
        let launches = assert_schedules(fusion, shapes, &[schedule]);
        let accesses = &launches[0].applies[0].accesses;
        let first = accesses.iter().find(|access| {
            access.tensor.starts_with("in") && access.shape.iter().product::<usize>() > 128
        });
        let route = first.unwrap().route;
        assert!(
            matches!(route, Route::Tma { .. }) || route.vector_bytes() >= Some(8),
            "{fusion:?}: {}",
            launches[0]
        );
    }
}

#[test]
fn the_gradients_of_a_linear_layer_need_no_transposes() {
    let linear = Fusion::new("linear", |[x, w]| [x.matmul(w.transpose(0, 1))]);
    assert_schedules(
        &linear.vjp(),
        &[&[512, 256], &[128, 256], &[512, 128]],
        &["matrix product"; 2],
    );
}

#[test]
fn a_cut_has_its_reason() -> Result<()> {
    let fusion = Fusion::new("a<b", |[x, w]| {
        let y = x.softmax(-1).matmul(w).softmax(-1);
        [(y.transpose(0, 1) * y).slice(0, ..32), y.amax(0)]
    });
    let square = &[64, 64][..];
    assert_schedules(
        &fusion,
        &[square; 2],
        &["normalisation", "matrix product", "reduction", "transpose", "reduction"],
    );
    let x = any::<f32>(&hardware(), square, 1)?;
    let text = fusion.explain([&x, &x])?;
    for words in [
        "many times",
        "a part of each row",
        "other dimensions",
        "other positions",
        "moves 49152 bytes",
    ] {
        assert!(text.contains(words), "{text}");
    }
    let picture = fusion.draw([&x, &x])?;
    assert!(
        picture.starts_with("<svg") && picture.contains("a&lt;b") && picture.contains("1: matmul"),
        "{picture}"
    );
    Ok(())
}

#[test]
fn new_sizes_and_numbers_are_not_traced_again() -> Result<()> {
    let device = hardware();
    let traces = Arc::new(AtomicUsize::new(0));
    let count = traces.clone();
    let fusion = Fusion::new("scaled", move |[x, y, factor]| {
        count.fetch_add(1, Ordering::Relaxed);
        [(x + y).sum(..) * factor / x.size(0)]
    });
    let call = |[m, n]: [usize; 2], factor: f64| {
        let [x, y] =
            [m, n].map(|size| AnyTensor::from(filled::<f32>(&device, &[size], 1.0).unwrap()));
        let [sum] = fusion.call([Input::from(&x), (&y).into(), factor.into()])?;
        Result::Ok((numbers(&sum)?[0], traces.load(Ordering::Relaxed)))
    };
    assert_eq!([call([4, 4], 2.0)?, call([512, 512], 3.0)?], [(4.0, 1), (6.0, 1)]);
    // A size of 1 broadcasts, and so is another form.
    assert_eq!([call([8, 1], 1.0)?, call([2, 1], 1.0)?, call([2, 2], 1.0)?], [(2.0, 2); 3]);
    assert_refused(
        call([4, 5], 1.0),
        ErrorKind::Shape,
        &["scaled", "[[4], [5]]", "fusion/mod.rs:"],
    );
    assert!(call([0, 0], 1.0)?.0.is_nan());
    Ok(())
}

#[test]
fn types_follow_the_tensors_and_not_the_numbers() -> Result<()> {
    use DType::*;
    let device = hardware();
    let of = |dtype| AnyTensor::from(vector(&device, &[3.0, 100.0]).unwrap()).cast(dtype).unwrap();
    let fusion = Fusion::new("types", |[a, b]| {
        [a + b, a * 2, a * 0.5, a / b, a.sum(0), a.lt(300), a.mean(0)]
    });
    for (a, b, expected) in [
        (BF16, F16, [F32, BF16, BF16, F32, BF16, Bool, BF16]),
        (U8, I8, [I64, U8, F32, F32, I64, Bool, F32]),
        (I32, F16, [F16, I32, F32, F16, I64, Bool, F32]),
        (F32, F64, [F64, F32, F32, F64, F32, Bool, F32]),
    ] {
        let outputs: [_; 7] = fusion.call([&of(a), &of(b)])?;
        assert_eq!(outputs.each_ref().map(AnyTensor::dtype), expected);
        let all = outputs.iter().map(numbers).collect::<Result<Vec<_>>>()?.concat();
        assert_eq!(all, [6.0, 200.0, 6.0, 200.0, 1.5, 50.0, 1.0, 1.0, 103.0, 1.0, 1.0, 51.5]);
    }
    Ok(())
}

#[test]
fn an_update_in_place_is_recorded_like_any_launch() {
    on_each_device(|device| {
        let step = Fusion::new("step", |[x, speed]| [x + speed, (speed * x.sum(0)).min(100)]);
        let [x, speed] = [[1.0f32, 2.0], [1.0, 3.0]]
            .map(|values| AnyTensor::from(vector(device, &values).unwrap()));
        let graph = device.record(|| step.fill([&x, &speed], &mut [x.clone(), speed.clone()]))?;
        graph.replay()?;
        graph.replay()?;
        assert_eq!([numbers(&x)?, numbers(&speed)?], [[5.0, 14.0], [21.0, 63.0]]);
        Ok(())
    });
}

#[test]
fn a_graph_of_many_nodes_is_cut_and_one_past_the_limit_is_refused() -> Result<()> {
    let x = AnyTensor::from(vector(&hardware(), &[0.0f64, 1.0])?);
    let chain =
        |length: usize| Fusion::new("chain", move |[x]| [(0..length).fold(x, |y, _| y + x + 1)]);
    let [y] = chain(700).call([&x])?;
    assert_eq!(numbers(&y)?, [700.0, 1401.0]);
    assert!(chain(20_000).explain([&x])?.contains("too large"));
    assert_refused(chain(150_000).call::<1>([&x]), ErrorKind::Kernel, &["200000 nodes"]);
    Ok(())
}

#[test]
fn mistakes_are_errors() -> Result<()> {
    use ErrorKind::{Argument, Kernel, Shape};
    let x = any::<f32>(&hardware(), &[4, 6], 1)?;
    let opaque = |x: Symbolic| Custom::new("opaque", |_, _| Ok(())).apply(&[x], &[x.like()])[0];
    let stray = Symbolic::from(1.0);
    type Body = fn(Symbolic) -> Symbolic;
    let bodies: [(Body, _, &[&str]); 13] = [
        (|x| x.matmul(x), Shape, &["[4, 6] and [4, 6]", "fusion/mod.rs"]),
        (|x| x.reshape([5, 5]), Shape, &["[4, 6]", "[5, 5]"]),
        (|x| x.sum(2), Shape, &["dimension 2"]),
        (|x| x.sum([1, -1]), Shape, &["twice"]),
        (|x| x.permute([0]), Shape, &["no order"]),
        (|x| x.squeeze(0), Shape, &["[6]"]),
        (|x| x.slice(0, ..5), Shape, &["4 - 5"]),
        (|x| x.slice(1, ..x.size(1) / 4), Shape, &["6 / 4"]),
        (|x| x.slice(0, ..0).amax(0), Shape, &["empty"]),
        (|x| fusion::concat(&[x, x.transpose(0, 1)], 0), Shape, &["differ"]),
        (|x| x.broadcast([SymbolicSize::from(usize::MAX)]), Shape, &["2^48"]),
        (|x| x.take(0, x), Argument, &["integers"]),
        (|x| x & x, Argument, &["f32"]),
    ];
    for (body, kind, words) in bodies {
        assert_refused(Fusion::new("wrong", move |[x]| [body(x)]).call::<1>([&x]), kind, words);
    }
    assert_refused(
        Fusion::new("stray", move |[x]| [x + stray]).call::<1>([&x]),
        Kernel,
        &["outside"],
    );
    let fusion = Fusion::new("one", move |[x]| [opaque(x)]);
    assert_refused(fusion.vjp().call::<1>([&x, &x]), Kernel, &["opaque", "no gradient"]);
    assert_refused(fusion.vjp().call::<1>([&x]), Argument, &["2 input(s), not 1"]);
    assert_refused(fusion.call::<1>([&x, &x]), Argument, &["1 input(s), not 2"]);
    assert_refused(fusion.call::<2>([&x]), Argument, &["1 output(s), not 2"]);
    assert_refused(fusion.call::<1>([1.0]), Argument, &["needs a tensor"]);
    assert_refused(
        fusion.fill([&x], [&mut x.cast(DType::F16)?]),
        Argument,
        &["f16[4, 6]", "f32[4, 6]"],
    );
    Ok(())
}
