//! `sort`, `argsort` and `topk`, against Rust's stable sort.

use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

/// The values of a line with their indices, in order. NaN is the largest.
fn ordered(line: &[f64], descending: bool) -> Vec<(f64, f64)> {
    let mut pairs: Vec<_> = line.iter().copied().zip((0..).map(f64::from)).collect();
    pairs.sort_by(|(a, _), (b, _)| {
        let ascending = a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
        if descending { ascending.reverse() } else { ascending }
    });
    pairs
}

#[track_caller]
fn assert_starts<T: Number>(
    (values, indices): (Tensor<T>, Tensor<i64>),
    x: &Tensor<T>,
    (k, dim, descending): (usize, isize, bool),
) -> Result<()> {
    println!("{} {:?}, {k} along {dim}, descending {descending}", T::DTYPE, x.shape());
    let starts = lines(x, Some(dim))?.into_iter();
    let expected: (Vec<_>, Vec<_>) =
        starts.flat_map(|line| ordered(&line, descending).into_iter().take(k)).unzip();
    assert_within(&lines(&values, Some(dim))?.concat(), &expected.0, (0.0, 0.0));
    assert_within(&lines(&indices, Some(dim))?.concat(), &expected.1, (0.0, 0.0));
    Ok(())
}

/// Values with many ties, and for floats both zeros, both infinities and NaN.
fn awkward<T: Number>(device: &Device, shape: &[usize]) -> Result<Tensor<T>> {
    let special = [f64::NAN, -0.0, f64::INFINITY, -f64::NAN, f64::NEG_INFINITY];
    let noise = values(&Tensor::<f32>::randn(device, shape, 1)?)?;
    let value = |(at, x): (usize, f64)| *special.get(at % 211).unwrap_or(&(x * 40.0).round());
    tensor(device, shape, noise.into_iter().enumerate().map(value))
}

fn check_sort<T: Number>(
    device: &Device,
    shape: &[usize],
    dim: isize,
    descending: bool,
) -> Result<()> {
    let x = awkward::<T>(device, shape)?;
    let sorted = (alloc::sort(&x, dim, descending)?, alloc::argsort(&x, dim, descending)?);
    assert_starts(sorted, &x, (usize::MAX, dim, descending))
}

#[test]
fn short_rows_sort_stably_either_way() {
    on_each_device(|device| {
        for descending in [false, true] {
            check_sort::<f32>(device, &[9, 37], -1, descending)?;
            check_sort::<f64>(device, &[2, 20, 3], 1, descending)?;
            check_sort::<i64>(device, &[64, 2], 0, descending)?;
            check_sort::<u8>(device, &[3, 100], 1, descending)?;
        }
        check_sort::<bf16>(device, &[5, 1], 1, true)
    });
}

#[test]
fn long_rows_sort_by_merging() {
    on_each_device(|device| {
        check_sort::<f32>(device, &[2, 2049], 1, true)?;
        check_sort::<f16>(device, &[5200], 0, false)?;
        check_sort::<i32>(device, &[4096, 2], 0, true)
    });
    check_sort::<f32>(&hardware(), &[2, 70_001], -1, false).unwrap();
}

#[test]
fn topk_is_the_start_of_a_sort() {
    fn check(device: &Device, shape: &[usize], settings: (usize, isize, bool)) -> Result<()> {
        let x = awkward::<f32>(device, shape)?;
        let (k, dim, largest) = settings;
        assert_starts(alloc::topk(&x, k, dim, largest)?, &x, settings)
    }
    on_each_device(|device| {
        check(device, &[33, 128], (8, -1, true))?;
        check(device, &[50, 3], (50, 0, false))?;
        check(device, &[2, 2050], (5, 1, true))?;
        check(device, &[3000], (700, 0, false))
    });
    for k in [1, 50, 512, 513, 40_000] {
        check(&hardware(), &[2, 40_000], (k, 1, false)).unwrap();
    }
}

#[test]
fn topk_of_a_long_row_keeps_ties_and_nan_in_order() {
    on_each_device(|device| {
        for largest in [false, true] {
            let settings = (7, 1, largest);
            let bytes = awkward::<u8>(device, &[2, 2101])?;
            assert_starts(alloc::topk(&bytes, 7, 1, largest)?, &bytes, settings)?;
            // Most groups have only the value that comes last, and the ragged one at the end has the best.
            let last = if largest { f64::NEG_INFINITY } else { f64::NAN };
            let value = |at: usize| {
                if at.is_multiple_of(1050) {
                    (at as f64).copysign(f64::from(largest) - 0.5)
                } else {
                    last
                }
            };
            let sparse = tensor::<f32>(device, &[1, 2101], (0..).map(value))?;
            assert_starts(alloc::topk(&sparse, 7, 1, largest)?, &sparse, settings)?;
        }
        Ok(())
    });
}

#[test]
fn sorts_take_nothing_and_refuse_wrong_sizes() -> Result<()> {
    let device = hardware();
    let x = counting::<f32>(&device, &[2, 5])?;
    assert_eq!(alloc::topk(&x, 0, 1, true)?.1.shape(), [2, 0]);
    assert_eq!(alloc::sort(&x.slice(1, ..0)?, 1, false)?.shape(), [2, 0]);
    assert_refused(alloc::topk(&x, 6, 1, true), ErrorKind::Shape, &["`k` is 6", "[2, 5]"]);
    assert_refused(alloc::sort(&x, 2, true), ErrorKind::Shape, &["dimension 2"]);
    let mut short = Tensor::empty(&device, [2, 4])?;
    assert_refused(ops::sort(&x, 1, true, &mut short), ErrorKind::Shape, &["[2, 5]", "[2, 4]"]);
    Ok(())
}
