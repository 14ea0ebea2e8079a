//! The element-wise operators of `ops`, its copies and rope, against plain loops.

use ninetooth::ops::alloc;
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::activations::silu;
use crate::support::*;

#[test]
fn unary_operators() {
    type Case = (fn(&Tensor<f32>) -> Result<Tensor<f32>>, fn(f64) -> f64);
    let cases: [Case; 21] = [
        (alloc::neg, |x| -x),
        (alloc::abs, f64::abs),
        (alloc::sign, f64::signum),
        (alloc::relu, |x| x.max(0.0)),
        (alloc::floor, f64::floor),
        (alloc::ceil, f64::ceil),
        (alloc::round, f64::round_ties_even),
        (alloc::recip, f64::recip),
        (alloc::sqrt, f64::sqrt),
        (alloc::rsqrt, |x| x.sqrt().recip()),
        (alloc::exp, f64::exp),
        (alloc::expm1, f64::exp_m1),
        (alloc::log, f64::ln),
        (alloc::log1p, f64::ln_1p),
        (alloc::sin, f64::sin),
        (alloc::cos, f64::cos),
        (alloc::tanh, f64::tanh),
        (alloc::erf, libm::erf),
        (alloc::sigmoid, |x| silu(x) / x),
        (alloc::silu, silu),
        (alloc::gelu, |x| x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0),
    ];
    on_each_device(|device| {
        let x = Tensor::randn(device, [3, 50], 0)?;
        cases.into_iter().try_for_each(|(op, reference)| {
            values(&x)
                .map(|inputs| assert_close(&op(&x).unwrap(), inputs.into_iter().map(reference)))
        })
    });
}

type Binary<T, U> = (fn(&Tensor<T>, &Tensor<T>) -> Result<Tensor<U>>, fn(f64, f64) -> f64);

fn check_broadcasting<T: Element, U: Element>(
    device: &Device,
    cases: &[Binary<T, U>],
) -> Result<()> {
    let (a, b) = (digits::<T>(device, &[3, 1, 8], 1)?, digits::<T>(device, &[5, 1], 2)?);
    let (left, right) = (values(&a)?, values(&b)?);
    for (op, reference) in cases {
        let out = op(&a, &b)?;
        assert_eq!(out.shape(), [3, 5, 8]);
        assert_same(
            &out,
            (0..120).map(|at| reference(left[at / 40 * 8 + at % 8], right[at / 8 % 5])),
        );
    }
    Ok(())
}

#[test]
fn binary_operators_broadcast() {
    on_each_device(|device| {
        check_broadcasting::<f16, f16>(
            device,
            &[
                (alloc::add, |a, b| a + b),
                (alloc::sub, |a, b| a - b),
                (alloc::mul, |a, b| a * b),
                (alloc::div, |a, b| a / b),
                (alloc::rem, |a, b| a % b),
                (alloc::pow, f64::powf),
                (alloc::minimum, f64::min),
                (alloc::maximum, f64::max),
            ],
        )?;
        check_broadcasting::<i8, bool>(
            device,
            &[
                (alloc::eq, |a, b| (a == b).into()),
                (alloc::ne, |a, b| (a != b).into()),
                (alloc::lt, |a, b| (a < b).into()),
                (alloc::le, |a, b| (a <= b).into()),
                (alloc::gt, |a, b| (a > b).into()),
                (alloc::ge, |a, b| (a >= b).into()),
            ],
        )?;
        check_broadcasting::<i32, i32>(
            device,
            &[
                (alloc::bitand, |a, b| (a as i32 & b as i32).into()),
                (alloc::bitor, |a, b| (a as i32 | b as i32).into()),
                (alloc::bitxor, |a, b| (a as i32 ^ b as i32).into()),
            ],
        )
    });
}

#[test]
fn copies_transpose_and_cast() {
    fn check<T: Element, U: Element>(device: &Device) -> Result<()> {
        for shape in [&[64, 128][..], &[67, 131], &[3, 40, 24], &[1000, 3], &[1, 9]] {
            let x = digits::<T>(device, shape, 1)?;
            let expected = values(&x.transpose(-1, -2)?)?;
            assert_same(&alloc::transpose(&x)?, expected.iter().copied());
            assert_same(&alloc::cast::<T, U>(&x.transpose(-1, -2)?)?, expected);
        }
        let x = digits::<T>(device, &[6, 5, 8], 1)?.permute([2, 0, 1])?;
        assert_same(&alloc::copy(&x)?, values(&x)?);
        Ok(())
    }
    on_each_device(|device| {
        [check::<bf16, f32>, check::<i8, f16>, check::<f64, i32>, check::<bool, u8>]
            .iter()
            .try_for_each(|check| check(device))
    });
}

#[test]
fn rope_in_both_layouts() {
    on_each_device(|device| {
        for [batch, seq, heads, dim] in [[2, 5, 3, 64], [1, 3, 2, 10]] {
            let x = Tensor::<bf16>::randn(device, [batch, seq, heads, dim], 1)?;
            let [sin, cos] =
                [2, 3].map(|seed| Tensor::<f32>::randn(device, [seq, dim / 2], seed).unwrap());
            let (inputs, sines, cosines) = (values(&x)?, values(&sin)?, values(&cos)?);
            let rotated = |columns: &dyn Fn(usize) -> (usize, usize)| {
                let mut out = inputs.clone();
                for (head, row) in out.chunks_mut(dim).enumerate() {
                    for pair in 0..dim / 2 {
                        let ((i, j), angle) = (columns(pair), head / heads % seq * dim / 2 + pair);
                        (row[i], row[j]) = (
                            row[i] * cosines[angle] - row[j] * sines[angle],
                            row[i] * sines[angle] + row[j] * cosines[angle],
                        );
                    }
                }
                out
            };
            assert_close(&alloc::rope(&x, &sin, &cos)?, rotated(&|pair| (pair, pair + dim / 2)));
            assert_close(
                &alloc::rope_interleaved(&x, &sin, &cos)?,
                rotated(&|pair| (2 * pair, 2 * pair + 1)),
            );
        }
        Ok(())
    });
}

#[test]
fn clamp_select_and_is_nan() {
    on_each_device(|device| {
        let x = tensor::<bf16>(device, &[5], [-3.0, f64::NAN, 0.5, f64::INFINITY, 2.0])?;
        let [one, two] = [1.0, 2.0].map(bf16::from_f32);
        assert_same(&alloc::clamp(&x, -one, two)?, [-1.0, f64::NAN, 0.5, 2.0, 2.0]);
        assert_same(&alloc::clamp(&x, two, one)?, [1.0, f64::NAN, 1.0, 1.0, 1.0]);
        let large = vector(device, &[i64::MAX, i64::MIN])?;
        assert_eq!(alloc::clamp(&large, -7, i64::MAX - 1)?.to_vec()?, [i64::MAX - 1, -7]);

        let is_nan = alloc::is_nan(&x)?;
        assert_eq!(is_nan.to_vec()?, [false, true, false, false, false]);
        let chosen = alloc::select(&is_nan, &tensor(device, &[2, 1], [7.0, 8.0])?, &x)?;
        assert_eq!(chosen.shape(), [2, 5]);
        assert_same(&chosen, [7.0, 8.0].map(|fill| [-3.0, fill, 0.5, f64::INFINITY, 2.0]).concat());
        let refused = alloc::select(&is_nan, &x, &x.slice(0, ..4)?);
        assert_refused(refused, ErrorKind::Shape, &["[5]", "[4]"]);
        Ok(())
    });
}

#[test]
fn dropout_follows_its_seed() {
    on_each_device(|device| {
        let x = Tensor::<f32>::randn(device, [30, 7], 1)?.transpose(0, 1)?;
        let kept = (0..)
            .zip(values(&x)?)
            .map(|(at, x)| if crate::across::uniform(42, at) < 0.25 { 0.0 } else { x / 0.75 });
        assert_close(&alloc::dropout(&x, 0.25, 42)?, kept);
        let kept = (0..)
            .zip(values(&x)?)
            .map(|(at, x)| if crate::across::fast_uniform(42, at) < 0.25 { 0.0 } else { x / 0.75 });
        assert_close(&alloc::fast_dropout(&x, 0.25, 42)?, kept);
        assert_same(&alloc::dropout(&x, 0.0, 1)?, values(&x)?);
        assert_same(&alloc::dropout(&x, 1.0, 1)?, [0.0; 210]);
        assert_refused(alloc::dropout(&x, 1.5, 1), ErrorKind::Argument, &["1.5"]);
        Ok(())
    });
}
