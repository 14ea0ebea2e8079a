//! The operators that multiply matrices.

use ninetooth::ops::{self, Conv, alloc};
use ninetooth::prelude::*;
use ninetooth::{Closure, ErrorKind, Result};

use crate::support::*;

/// `x w^T`, for row-major values.
fn linear<T: Element>(x: &Tensor<T>, weight: &Tensor<T>) -> Result<Vec<f64>> {
    let (n, k) = (weight.shape()[0], weight.shape()[1]);
    Ok(multiplied(&values(x)?, &values(&weight.transpose(0, 1)?)?, [x.len() / k, n, k]))
}

#[test]
fn mm_splits_and_realigns_by_itself() {
    on_each_device(|device| {
        let large = if on_real_gpu() || device.is_cpu() { [257, 259, 301] } else { [2, 2, 2] };
        let deep = if on_real_gpu() { [300, 701, 8200] } else { [35, 130, 200] };
        let small = [[40, 24, 72], [1, 33, 5], [3, 40, 2100], [4, 4, 0], [0, 4, 4]];
        for [m, n, k] in small.into_iter().chain([large, deep]) {
            let (a, b) = (digits::<bf16>(device, &[m, k], 1)?, digits(device, &[k, n], 2)?);
            let expected = multiplied(&values(&a)?, &values(&b)?, [m, n, k]);
            for mm in [ops::mm, ops::mm_split_k] {
                let mut out = filled::<f32>(device, &[m, n], f64::NAN)?;
                mm(&a, &b, &mut out)?;
                assert_same(&out, expected.iter().copied());
            }
        }
        Ok(())
    });
}

#[test]
fn a_split_of_the_last_wave_covers_every_tile_once() {
    on_each_device(|device| {
        let tiles = Config::new().with("bm", 64).with("bn", 32).with("bk", 32).with("splits", 3);
        for (batch, wave) in [(7, 8), (7, 14), (3, 100), (5, 3)] {
            let [m, n, k] = [50, 40, 104];
            let a = digits::<f16>(device, &[batch, m, k], 1)?;
            let b = digits::<f16>(device, &[batch, k, n], 2)?;
            let mut out = filled::<f32>(device, &[batch, m, n], f64::NAN)?;
            ops::Bmm::call(&a, &b, &mut out).pin(&tiles.clone().with("wave", wave)).launch()?;
            let (left, right) = (values(&a)?, values(&b)?);
            let pairs = left.chunks(m * k).zip(right.chunks(k * n));
            assert_same(&out, pairs.flat_map(|(a, b)| multiplied(a, b, [m, n, k])));
        }
        Ok(())
    });
}

#[test]
fn split_k_keeps_the_sums_past_the_last_row_if_the_epilogue_reads_them() {
    #[kernel]
    fn upside_down(
        #[shape(m, k)] a: &Tensor<f16>,
        #[shape(k, n)] b: &Tensor<f16>,
        #[shape(m, n)] out: &mut Tensor<f32>,
    ) {
        apply(ninetooth::arrange::matrix_product(a, b, out), |a, b, out| {
            let mut sum = zeros::<f32>(out.shape());
            for i in 0..a.size(0) {
                sum += dot(a.at(i).load().or(1.0), b.at(i).load());
            }
            out.store(sum.flip(0));
        });
    }
    on_each_device(|device| {
        let [m, n, k] = [10, 32, 256];
        let (a, b) = (digits::<f16>(device, &[m, k], 1)?, digits(device, &[k, n], 2)?);
        let mut padded = values(&a)?;
        padded.resize(16 * k, 1.0);
        let sums = multiplied(&padded, &values(&b)?, [16, n, k]);
        for splits in [2, 8] {
            let tiles =
                Config::new().with("bm", 16).with("bn", 32).with("bk", 32).with("splits", splits);
            let mut out = filled::<f32>(device, &[m, n], f64::NAN)?;
            let mut launch = || UpsideDown::call(&a, &b, &mut out).pin(&tiles).launch();
            launch()?;
            assert!(device.is_cpu() || device.report(launch)?[0].applies.len() == 2);
            assert_same(&out, sums.chunks(n).rev().take(m).flatten().copied());
        }
        Ok(())
    });
}

#[test]
fn clusters_cover_odd_grids_whose_pairs_do_not_all_share_a_tile() {
    on_each_device(|device| {
        // The wider operand is the one that is multicast.
        for (bm, bn) in [(64, 128), (64, 32)] {
            let tiles = Config::new().with("bm", bm).with("bn", bn).with("bk", 32);
            let config = tiles.with("warps", 4).with("stages", 2).with("cluster", 2);
            for [batch, rows, columns] in [[1, 3, 3], [3, 1, 3], [2, 3, 1], [1, 2, 5], [2, 3, 3]] {
                let [m, n, k] = [rows * bm - 9, columns * bn - 8, 136];
                let a = digits::<f16>(device, &[batch, m, k], 1)?;
                let b = digits::<f16>(device, &[batch, k, n], 2)?;
                let mut out = filled::<f32>(device, &[batch, m, n], f64::NAN)?;
                ops::Bmm::call(&a, &b, &mut out).pin(&config).launch()?;
                let (left, right) = (values(&a)?, values(&b)?);
                let pairs = left.chunks(m * k).zip(right.chunks(k * n));
                assert_same(&out, pairs.flat_map(|(a, b)| multiplied(a, b, [m, n, k])));
            }
        }
        Ok(())
    });
}

#[test]
fn bmm_writes_every_batch() {
    on_each_device(|device| {
        let many = if on_real_gpu() || device.is_cpu() { 65537 } else { 5 };
        for [batch, m, n, k] in [[3, 20, 24, 40], [many, 2, 2, 2]] {
            let (a, b) =
                (digits::<f16>(device, &[batch, m, k], 1)?, digits(device, &[batch, k, n], 2)?);
            let (left, right) = (values(&a)?, values(&b)?);
            let pairs = left.chunks(m * k).zip(right.chunks(k * n));
            assert_same(&alloc::bmm(&a, &b)?, pairs.flat_map(|(a, b)| multiplied(a, b, [m, n, k])));
        }
        Ok(())
    });
}

#[test]
fn addmm_broadcasts_and_ignores_its_input_at_a_beta_of_0() {
    on_each_device(|device| {
        let (a, b) = (digits::<f32>(device, &[20, 12], 1)?, digits(device, &[12, 24], 2)?);
        let product = multiplied(&values(&a)?, &values(&b)?, [20, 24, 12]);
        for shape in [&[20, 24][..], &[24]] {
            let input = digits(device, shape, 3)?;
            let expected =
                values(&input)?.into_iter().cycle().zip(&product).map(|(x, p)| 0.5 * x - 2.0 * p);
            assert_same(&alloc::addmm(&input, &a, &b, 0.5, -2.0)?, expected);
        }
        assert_same(&alloc::addmm(&filled(device, &[], f64::NAN)?, &a, &b, 0.0, 1.0)?, product);
        Ok(())
    });
}

#[test]
fn linear_takes_batches_a_bias_and_an_epilogue() {
    on_each_device(|device| {
        let relu = Closure::new(|x: Tile<f32>| x.max(0.0));
        for k in [48, 2048] {
            let (x, weight) =
                (digits::<bf16>(device, &[2, 9, k], 1)?, digits(device, &[40, k], 2)?);
            let (bias, product) = (digits(device, &[40], 3)?, linear(&x, &weight)?);
            let biased =
                values(&bias)?.into_iter().cycle().zip(&product).map(|(bias, sum)| bias + sum);
            assert_same(
                &alloc::linear_with(&x, &weight, Some(&bias), &relu)?,
                biased.map(|x| x.max(0.0)),
            );
            assert_same(&alloc::linear(&x, &weight, None)?, product);
        }
        Ok(())
    });
}

#[test]
fn gated_mlp_gates_one_half_by_the_other() {
    on_each_target(|device| {
        let (x, weight) =
            (Tensor::<bf16>::randn(device, [70, 48], 1)?, Tensor::randn(device, [80, 48], 2)?);
        let halves = linear(&x, &weight)?;
        let expected = halves
            .chunks(80)
            .flat_map(|row| (0..40).map(|at| row[at] / (1.0 + (-row[at]).exp()) * row[40 + at]));
        let expected: Vec<_> = expected.collect();
        for (bm, warps) in [(64, 4), (32, 2)] {
            let (mut out, config) =
                (Tensor::zeros(device, [70, 40])?, Config::new().with("bk", 16).with("bn", 32));
            ops::GatedMlp::call(&x, &weight, &mut out)
                .pin(&config.with("bm", bm).with("warps", warps).with("stages", 2))
                .launch()?;
            assert_within(&values(&out)?, &expected, (2f64.powi(-7), 1e-3));
        }
        Ok(())
    });
}

#[test]
fn linear_int4_scales_each_group() {
    on_each_target(|device| {
        let ([m, n, k], group) = ([5, 72, 192], 64);
        let x = digits::<f16>(device, &[m, k], 1)?;
        let bytes: Vec<_> = (0..n * k / 2).map(|at| (at * 37 + at / 7) as u8).collect();
        let weight = Tensor::from_slice(device, [n, k / 2], &bytes)?;
        let (scales, zeros) = (
            digits::<f16>(device, &[n, k / group], 2)?,
            digits::<f16>(device, &[n, k / group], 3)?,
        );
        for (zeros, bn) in [(None, 64), (Some(&zeros), 16)] {
            let (scale, zero) =
                (values(&scales)?, zeros.map_or(Ok(vec![8.0; n * k / group]), values)?);
            let full = (0..n * k).map(|at| {
                (f64::from(bytes[at / 2] >> (at % 2 * 4) & 15) - zero[at / group])
                    * scale[at / group]
            });
            let mut out = Tensor::zeros(device, [m, n])?;
            ops::LinearInt4::call(&x, &weight, &scales, zeros, &mut out)
                .pin(&Config::new().with("bn", bn))
                .launch()?;
            assert_same(&out, linear(&x, &tensor(device, &[n, k], full)?)?);
        }
        assert_refused(
            alloc::linear_int4(&x, &weight, &digits(device, &[n, 5], 2)?, None),
            ErrorKind::Shape,
            &["group % 16 == 0"],
        );
        let (x, weight) = (Tensor::<f16>::zeros(device, [2, 0])?, Tensor::zeros(device, [3, 0])?);
        assert_same(
            &alloc::linear_int4(&x, &weight, &Tensor::zeros(device, [3, 0])?, None)?,
            [0.0; 6],
        );
        Ok(())
    });
}

#[test]
fn shapes_that_do_not_multiply_are_refused() {
    let device = hardware();
    let of = |shape: &[usize]| Tensor::<f32>::zeros(&device, shape).unwrap();
    assert_refused(
        alloc::mm(&of(&[3, 4]), &of(&[5, 6])),
        ErrorKind::Shape,
        &["`a`", "`b`", "4", "5"],
    );
    assert_refused(alloc::mm(&of(&[3, 4]), &of(&[4])), ErrorKind::Shape, &["`b`"]);
    assert_refused(
        alloc::linear(&of(&[3, 4]), &of(&[4, 6]), None),
        ErrorKind::Shape,
        &["[3, 4]", "[4, 6]"],
    );
    assert_refused(
        alloc::linear(&of(&[3, 4]), &of(&[6, 4]), Some(&of(&[5]))),
        ErrorKind::Shape,
        &["`bias`"],
    );
    assert_refused(
        alloc::gated_mlp(&of(&[3, 4]), &of(&[5, 4])),
        ErrorKind::Shape,
        &["`weight`", "5"],
    );
    let (image, filter) = (of(&[1, 1, 4, 4]), of(&[1, 1, 3, 3]));
    let sparse = Conv::default().dilation([2, 2]).stride([2, 2]);
    assert_refused(
        alloc::conv2d(&image, &filter, None, sparse),
        ErrorKind::Shape,
        &["no window fits"],
    );
    assert_refused(
        alloc::conv2d(&image, &of(&[1, 2, 3, 3]), None, Conv::default()),
        ErrorKind::Shape,
        &["channels"],
    );
    assert_refused(
        ops::conv2d(&image, &filter, None, Conv::default(), &mut of(&[1, 1, 3, 3])),
        ErrorKind::Shape,
        &["down"],
    );
}
