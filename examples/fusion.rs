//! Runs a few fusions and their gradients on the best device. It checks each against separate operators in `f64` and
//! their finite differences, and times it.

use std::process::ExitCode;

use ninetooth::fusion::Fusion;
use ninetooth::ops::alloc;
use ninetooth::prelude::*;
use ninetooth::{AnyTensor, DType, Result};

/// The same function by operators.
type Reference = fn(&[Tensor<f64>]) -> Result<Tensor<f64>>;

fn layers(tokens: usize, width: usize) -> [(Fusion, Vec<Vec<usize>>, Reference); 4] {
    let (rows, row) = (vec![tokens, width], vec![width]);
    let add_and_norm = Fusion::new("add_and_norm", |[x, residual, weight]| {
        let sum = x.to(DType::F32) + residual;
        [(sum * ((sum * sum).mean(-1) + 1e-5).rsqrt() * weight).to(x.dtype())]
    });
    let swiglu = Fusion::new("swiglu", |[x]| {
        let (wide, half) = (x.to(DType::F32), x.size(-1) / 2);
        [(wide.slice(-1, ..half).silu() * wide.slice(-1, half..)).to(x.dtype())]
    });
    let softmax = Fusion::new("masked_softmax", |[x, mask]| {
        [(x.to(DType::F32) + mask).softmax(-1).to(x.dtype())]
    });
    let linear = Fusion::new("linear_and_gelu", |[x, weight, bias]| {
        [(x.matmul(weight.transpose(0, 1)) + bias).gelu()]
    });
    [
        (add_and_norm, vec![rows.clone(), rows.clone(), row.clone()], |x| {
            alloc::rms_norm(&alloc::add(&x[0], &x[1])?, &x[2], 1e-5)
        }),
        (swiglu, vec![rows.clone()], |x| alloc::silu_and_mul(&x[0])),
        (softmax, vec![rows.clone(), row.clone()], |x| alloc::softmax(&alloc::add(&x[0], &x[1])?)),
        (linear, vec![rows, vec![width, width], row], |x| {
            alloc::gelu(&alloc::linear(&x[0], &x[1], Some(&x[2]))?)
        }),
    ]
}

fn in_f64(tensor: &AnyTensor) -> Result<Tensor<f64>> {
    alloc::cast(tensor.get::<bf16>()?)
}

fn inner_product(a: &Tensor<f64>, b: &Tensor<f64>) -> Result<f64> {
    Ok(alloc::sum(&alloc::mul(a, b)?, None)?.to_vec()?[0])
}

/// `x + factor * y`.
fn moved(x: &Tensor<f64>, factor: f64, y: &Tensor<f64>) -> Result<Tensor<f64>> {
    alloc::add(x, &alloc::mul(y, &Tensor::from_slice(x.device(), [], &[factor])?)?)
}

/// Runs a fusion, prints its best time, and gives its outputs.
fn timed(name: &str, fusion: &Fusion, inputs: &[AnyTensor]) -> Result<Vec<AnyTensor>> {
    const CALLS: u32 = 4;
    let device = inputs[0].device();
    let mut outputs = fusion.call_variadic(inputs)?;
    let graph = device.record(|| (0..CALLS).try_for_each(|_| fusion.fill(inputs, &mut outputs)))?;
    let least = (0..3)
        .try_fold(f64::MAX, |least, _| graph.time().map(|time| time.as_secs_f64().min(least)))?;
    let segments = fusion.explain(inputs)?.matches("\nsegment ").count();
    print!("  {name:8} {segments} segment(s) {:9.1} us", least / f64::from(CALLS) * 1e6);
    Ok(outputs)
}

fn verdict(relative_error: f64) -> bool {
    let is_right = relative_error.abs() < 1e-2;
    println!("  {}", if is_right { "ok" } else { "WRONG" });
    is_right
}

fn main() -> Result<ExitCode> {
    let device = Device::best()?;
    let [tokens, width] = if device.is_cpu() { [128, 512] } else { [8192, 4096] };
    println!("{device}: bf16, {tokens} tokens of {width}");
    let random =
        |shape: &[usize], seed| Tensor::<bf16>::randn(&device, shape, seed).map(AnyTensor::from);
    let mut all_are_right = true;
    for (fusion, shapes, reference) in layers(tokens, width) {
        println!("{fusion:?}");
        let mut inputs = (0..)
            .zip(&shapes)
            .map(|(seed, shape)| random(shape, seed))
            .collect::<Result<Vec<_>>>()?;
        let exact = inputs.iter().map(in_f64).collect::<Result<Vec<_>>>()?;
        let expected = reference(&exact)?;
        let error = moved(&in_f64(&timed("forward", &fusion, &inputs)?[0])?, -1.0, &expected)?;
        all_are_right &=
            verdict((inner_product(&error, &error)? / inner_product(&expected, &expected)?).sqrt());

        // Along its gradient, a function rises by the square of that gradient's length.
        inputs.push(random(expected.shape(), 9)?);
        let seed = in_f64(&inputs[shapes.len()])?;
        let gradients = timed("backward", &fusion.vjp(), &inputs)?
            .iter()
            .map(in_f64)
            .collect::<Result<Vec<_>>>()?;
        let square = gradients
            .iter()
            .map(|gradient| inner_product(gradient, gradient))
            .sum::<Result<f64>>()?;
        let step = 1e-4 / square.sqrt();
        let nearby = exact.iter().zip(&gradients).map(|(x, gradient)| moved(x, step, gradient));
        let rise = moved(&reference(&nearby.collect::<Result<Vec<_>>>()?)?, -1.0, &expected)?;
        all_are_right &= verdict(inner_product(&rise, &seed)? / (step * square) - 1.0);
    }
    Ok(if all_are_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
