//! fp8 with scales: the quantisers, and the products.

use ninetooth::ops::{Fp8, Scaling, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

/// For each element, the row-major place of its scale.
fn scale_places(x: &Fp8) -> impl Iterator<Item = usize> {
    positions(x.values.shape()).map(|mut position| {
        for ((index, &size), &count) in
            position.iter_mut().zip(x.values.shape()).zip(x.scales.shape())
        {
            *index = if count == size {
                *index
            } else if count == 1 {
                0
            } else {
                *index / 128
            };
        }
        flat_index(&position, x.scales.shape())
    })
}

pub fn scaled_values(x: &Fp8) -> Result<Vec<f64>> {
    let scales = values(&x.scales)?;
    Ok(values(&x.values)?
        .iter()
        .zip(scale_places(x))
        .map(|(value, at)| value * scales[at])
        .collect())
}

pub fn random_fp8(device: &Device, shape: &[usize], scales: &[usize], seed: u64) -> Result<Fp8> {
    let sizes = [0.5, 0.75, 1.25, 2.0, 0.125, 1.0, 3.0].into_iter().cycle().skip(seed as usize);
    Ok(Fp8 { values: normal(device, shape, seed)?, scales: tensor(device, scales, sizes)? })
}

#[test]
fn a_scale_is_the_largest_magnitude_over_448() {
    on_each_device(|device| {
        for (scaling, scales) in [
            (Scaling::Row, [2, 130, 1]),
            (Scaling::Group, [2, 130, 3]),
            (Scaling::Block, [2, 2, 3]),
        ] {
            let mut x = values(&normal::<bf16>(device, &[2, 130, 260], 1)?)?;
            x[..260].fill(0.0);
            let quantised =
                alloc::quantise_fp8(&tensor::<bf16>(device, &[2, 130, 260], x.clone())?, scaling)?;
            assert_eq!(quantised.scales.shape(), scales);
            let mut largest = vec![1e-30; quantised.scales.len()];
            for (value, at) in x.iter().zip(scale_places(&quantised)) {
                largest[at] = value.abs().max(largest[at]);
            }
            let expected: Vec<_> = largest.iter().map(|largest| largest / 448.0).collect();
            assert_within(&values(&quantised.scales)?, &expected, (1e-6, 0.0));
            // Half an ulp of 3 bits, or of the least subnormal.
            assert_within(&scaled_values(&quantised)?, &x, (0.0626, 2e-5));
        }
        Ok(())
    });
}

#[test]
fn products_take_scales_by_block_row_or_tensor() {
    on_devices(&["sm_80", "sm_89", "sm_90a"], |device| {
        let [m, n, k] = [70, 136, 272];
        for (of_x, of_weight) in
            [([m, 3], [2, 3]), ([m, 1], [n, 1]), ([1, 1], [1, 1]), ([m, 1], [n, 3])]
        {
            let x = random_fp8(device, &[m, k], &of_x, 1)?;
            let weight = random_fp8(device, &[n, k], &of_weight, 2)?;
            let expected =
                grouped_product(&scaled_values(&x)?, &scaled_values(&weight)?, &[0, m as i32], k);
            assert_near(&alloc::linear_fp8::<f32>(&x, &weight)?, &expected, 2e-3);
        }
        Ok(())
    });
}

#[test]
fn groups_of_any_size_take_their_own_weights_and_scales() {
    on_each_device(|device| {
        let offsets = [0, 1, 1, 76, 83];
        for (scaling, of_weight) in [(Scaling::Group, [4, 2, 2]), (Scaling::Row, [4, 144, 1])] {
            let x = alloc::quantise_fp8(&normal::<bf16>(device, &[83, 256], 1)?, scaling)?;
            let weight = random_fp8(device, &[4, 144, 256], &of_weight, 2)?;
            assert_eq!(weight.scaling_of_inputs(), scaling);
            let out = alloc::grouped_mm_fp8::<bf16, _>(&x, &weight, &vector(device, &offsets)?)?;
            let expected =
                grouped_product(&scaled_values(&x)?, &scaled_values(&weight)?, &offsets, 256);
            assert_near(&out, &expected, 6e-3);
        }
        Ok(())
    });
}

#[test]
fn products_of_many_waves_are_right_in_both_of_two_jammed_programs() -> Result<()> {
    let device = hardware();
    // The last pair has one program, with only a part of a tile.
    let [m, n, k] = [104 * device.properties().processors + 5, 616, 272];
    let offsets = [0, 77, 77, m as i32];
    for (of_x, of_weight) in [([m, 3], [3, 5, 3]), ([m, 1], [3, n, 1])] {
        let x = random_fp8(&device, &[m, k], &of_x, 1)?;
        let weight = random_fp8(&device, &[3, n, k], &of_weight, 2)?;
        let out = alloc::grouped_mm_fp8::<f32, _>(&x, &weight, &vector(&device, &offsets)?)?;
        let [x, weight, out] = [scaled_values(&x)?, scaled_values(&weight)?, values(&out)?];
        for row in (0..m).rev().step_by(37) {
            let own = &weight[if row < 77 { 0 } else { 2 * n * k }..][..n * k];
            let expected = grouped_product(&x[row * k..][..k], own, &[0, 1], k);
            let largest = expected.iter().fold(0.0, |most, value| value.abs().max(most));
            assert_within(&out[row * n..][..n], &expected, (0.0, 2e-3 * largest));
        }
    }
    Ok(())
}

#[test]
fn scales_that_do_not_fit_are_refused() -> Result<()> {
    let device = hardware();
    let x = random_fp8(&device, &[4, 256], &[4, 2], 1)?;
    for (scales, words) in [(&[300, 4][..], "[300, 4]"), (&[2, 2], "300, 3 or 1"), (&[3], "[3]")] {
        let weight = random_fp8(&device, &[300, 256], scales, 1)?;
        assert_refused(alloc::linear_fp8::<f32>(&x, &weight), ErrorKind::Shape, &[words]);
    }
    let by_blocks = random_fp8(&device, &[300, 256], &[3, 2], 1)?;
    assert_refused(alloc::linear_fp8::<f32>(&by_blocks, &x), ErrorKind::Shape, &["300"]);
    let vector = vector(&device, &[1.0f32])?;
    assert_refused(alloc::quantise_fp8(&vector, Scaling::Row), ErrorKind::Shape, &["[1]"]);
    Ok(())
}
