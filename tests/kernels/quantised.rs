//! Quantised weights. `tests/data/gguf` has blocks of each type, with the values that the `gguf` package gives them.

use ninetooth::ops::{GgufType, Quantised, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};
use rand::RngExt;

use crate::support::*;

const TYPES: [GgufType; 9] = {
    use GgufType::*;
    [Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4, Q4_1, Q5_1]
};

/// Weights that are made of recorded blocks in a random order, and their values.
pub fn gguf_weights(
    device: &Device,
    kind: GgufType,
    shape: &[usize],
) -> Result<(Quantised, Vec<f64>)> {
    let file = match kind {
        GgufType::Q4_0 => &include_bytes!("../data/gguf/Q4_0.bin")[..],
        GgufType::Q5_0 => include_bytes!("../data/gguf/Q5_0.bin"),
        GgufType::Q8_0 => include_bytes!("../data/gguf/Q8_0.bin"),
        GgufType::Q4_K => include_bytes!("../data/gguf/Q4_K.bin"),
        GgufType::Q5_K => include_bytes!("../data/gguf/Q5_K.bin"),
        GgufType::Q6_K => include_bytes!("../data/gguf/Q6_K.bin"),
        GgufType::Q4_1 => include_bytes!("../data/gguf/Q4_1.bin"),
        GgufType::Q5_1 => include_bytes!("../data/gguf/Q5_1.bin"),
        _ => include_bytes!("../data/gguf/MXFP4.bin"),
    };
    let (weights, size) = kind.block();
    let recorded = file.len() / (size + 4 * weights);
    let (blocks, floats) = file.split_at(recorded * size);
    let mut random = generator(shape[0] as u64);
    let (mut bytes, mut values) = (Vec::new(), Vec::new());
    for _ in 0..shape.iter().product::<usize>() / weights {
        let block = random.random_range(0..recorded);
        bytes.extend(&blocks[block * size..][..size]);
        let floats = &floats.as_chunks().0[block * weights..][..weights];
        values.extend(floats.iter().map(|&bytes| f64::from(f32::from_le_bytes(bytes))));
    }
    let (k, rows) = shape.split_last().unwrap();
    let bytes = Tensor::from_slice(device, [rows, &[k / weights * size]].concat(), &bytes)?;
    Ok((Quantised::from_gguf(&bytes, kind)?, values))
}

/// A row length of whole blocks, which where it can is no multiple of a tile's.
fn ragged_length(kind: GgufType) -> usize {
    if kind.block().0 == 32 { 288 } else { 768 }
}

#[test]
fn gguf_types_dequantise_as_the_gguf_package_does() {
    on_each_device(|device| {
        for kind in TYPES {
            let (weight, expected) = gguf_weights(device, kind, &[2, 19, ragged_length(kind)])?;
            assert_same(&alloc::dequantise::<f32>(&weight)?, expected.clone());
            assert_near(&alloc::dequantise::<f16>(&weight)?, &expected, 2f64.powi(-10));
        }
        Ok(())
    });
}

#[test]
fn gguf_types_multiply_one_token_or_many() {
    on_devices(&["sm_80", "sm_90a"], |device| {
        for (kind, rows) in TYPES.into_iter().zip([1, 70, 16, 3, 33, 1, 130, 2, 9]) {
            let k = ragged_length(kind);
            let (weight, weights) = gguf_weights(device, kind, &[77, k])?;
            let x = normal::<bf16>(device, &[rows, k], 1)?;
            let expected = grouped_product(&values(&x)?, &weights, &[0, rows as i32], k);
            assert_near(&alloc::linear_quantised(&x, &weight)?, &expected, 1e-2);
        }
        Ok(())
    });
}

#[test]
fn groups_of_any_size_take_their_own_weights() {
    on_each_device(|device| {
        let offsets = [0, 0, 70, 71, 71, 90];
        for kind in [GgufType::Q4_K, GgufType::Q5_0] {
            let k = ragged_length(kind);
            let (weight, weights) = gguf_weights(device, kind, &[5, 40, k])?;
            let x = normal::<f16>(device, &[90, k], 2)?;
            let out = alloc::grouped_mm_quantised(&x, &weight, &vector(device, &offsets)?)?;
            assert_near(&out, &grouped_product(&values(&x)?, &weights, &offsets, k), 2e-3);
        }
        Ok(())
    });
}

fn random_codes(device: &Device, shape: &[usize]) -> Result<(Tensor<u8>, Vec<u8>)> {
    let mut random = generator(3);
    let bytes: Vec<u8> = (0..shape.iter().product()).map(|_| random.random()).collect();
    let codes = bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect();
    Ok((Tensor::from_slice(device, shape, &bytes)?, codes))
}

#[test]
fn int4_has_groups_of_any_multiple_of_16_and_zero_points() {
    fn check<S: Float>(device: &Device, [k, group]: [usize; 2], has_zeros: bool) -> Result<()> {
        let (bytes, codes) = random_codes(device, &[21, k / 2])?;
        let scales = normal::<S>(device, &[21, k / group], 4)?;
        let zeros = tensor::<S>(device, scales.shape(), (0..16).cycle().map(f64::from))?;
        let weight = Quantised::from_int4(&bytes, &scales, has_zeros.then_some(&zeros))?;
        let (scales, zeros) = (values(&scales)?, values(&zeros)?);
        let value = |(at, &code): (usize, &u8)| {
            (f64::from(code) - if has_zeros { zeros[at / group] } else { 8.0 }) * scales[at / group]
        };
        let expected: Vec<_> = codes.iter().enumerate().map(value).collect();
        assert_same(&alloc::dequantise::<f32>(&weight)?, expected.clone());
        let x = normal::<S>(device, &[5, k], 5)?;
        let product = grouped_product(&values(&x)?, &expected, &[0, 5], k);
        assert_near(&alloc::linear_quantised(&x, &weight)?, &product, 1e-2);
        Ok(())
    }
    on_each_device(|device| {
        check::<bf16>(device, [384, 128], false)?;
        check::<f16>(device, [144, 48], true)?;
        check::<bf16>(device, [1024, 1024], true)
    });
}

#[test]
fn mxfp4_is_read_as_gpt_oss_stores_it() {
    on_each_device(|device| {
        let (bytes, codes) = random_codes(device, &[3, 10, 48])?;
        let scales = tensor::<u8>(device, &[3, 10, 3], (100..150).cycle().map(f64::from))?;
        let weight = Quantised::from_mxfp4(&bytes, &scales)?;
        let scales = values(&scales)?;
        let value = |(at, &code): (usize, &u8)| {
            let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
            (if code > 7 { -size } else { size }) * (scales[at / 32] - 127.0).exp2()
        };
        assert_same(&alloc::dequantise::<bf16>(&weight)?, codes.iter().enumerate().map(value));
        Ok(())
    });
}

#[test]
fn shapes_that_do_not_fit_are_refused() -> Result<()> {
    use ErrorKind::{Argument, Shape};
    let device = hardware();
    let bytes = |shape: &[usize]| Tensor::<u8>::zeros(&device, shape).unwrap();
    let halves = |shape: &[usize]| Tensor::<f16>::zeros(&device, shape).unwrap();
    assert_refused(Quantised::from_gguf(&bytes(&[2, 20]), GgufType::Q4_0), Shape, &["20", "18"]);
    assert_refused(Quantised::from_gguf(&bytes(&[18]), GgufType::Q4_0), Shape, &["[18]"]);
    assert_refused(
        Quantised::from_mxfp4(&bytes(&[2, 32]), &bytes(&[2, 1])),
        Shape,
        &["32 weights"],
    );
    for groups in [&[2, 0][..], &[2, 3], &[2, 8], &[3, 1], &[]] {
        assert_refused(
            Quantised::from_int4(&bytes(&[2, 32]), &halves(groups), None),
            Shape,
            &["16"],
        );
    }
    let zeros = Some(&halves(&[2, 2]));
    assert_refused(
        Quantised::from_int4(&bytes(&[2, 32]), &halves(&[2, 1]), zeros),
        Shape,
        &["zero"],
    );
    let wide = Tensor::<f32>::zeros(&device, [2, 1])?;
    assert_refused(Quantised::from_int4(&bytes(&[2, 32]), &wide, None), Argument, &["f32"]);
    let weight = Quantised::from_gguf(&bytes(&[2, 18]), GgufType::Q4_0)?;
    assert_refused(
        alloc::linear_quantised(&halves(&[1, 64]), &weight),
        Shape,
        &["[1, 64]", "[2, 32]"],
    );
    let offsets = vector(&device, &[0, 1])?;
    let grouped = alloc::grouped_mm_quantised(&halves(&[1, 32]), &weight, &offsets);
    assert_refused(grouped, Shape, &["[groups, n, k]"]);
    assert!(alloc::linear_quantised(&halves(&[0, 32]), &weight)?.is_empty());
    Ok(())
}
