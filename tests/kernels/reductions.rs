//! The reductions of `ops`, against plain loops.

use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

fn check_reductions<T: Number>(device: &Device, shape: &[usize], dim: Option<isize>) -> Result<()> {
    println!("{} {shape:?} {dim:?}", T::DTYPE);
    let x = digits::<T>(device, shape, 3)?;
    let rows = lines(&x, dim)?;
    let each = |f: &dyn Fn(&[f64]) -> f64| rows.iter().map(|row| f(row)).collect::<Vec<_>>();
    let largest = |row: &[f64]| row.iter().copied().fold(f64::MIN, f64::max);
    let smallest = |row: &[f64]| row.iter().copied().fold(f64::MAX, f64::min);
    let first = |row: &[f64], value: f64| row.iter().position(|&x| x == value).unwrap() as f64;
    let maxima = alloc::max(&x, dim)?;
    assert_same(&maxima, each(&largest));
    assert_same(&alloc::min(&x, dim)?, each(&smallest));
    assert_same(&alloc::sum(&x, dim)?, each(&|row| row.iter().sum()));
    assert_same(&alloc::argmax(&x, dim)?, each(&|row| first(row, largest(row))));
    assert_same(&alloc::argmin(&x, dim)?, each(&|row| first(row, smallest(row))));
    let mut means = Tensor::<f32>::empty(device, maxima.shape())?;
    ops::mean(&x, dim, &mut means)?;
    assert_close(&means, each(&|row| mean_and_squares(row).0));
    if let Some(dim) = dim {
        let sums = rows.iter().flat_map(|row| running(row, |sum, x| sum + x));
        let expected: Vec<_> = sums.map(|sum| T::from_f64(sum).to_f64()).collect();
        assert_eq!(lines(&alloc::cumsum(&x, dim)?, Some(dim))?.concat(), expected);
    }
    Ok(())
}

#[test]
fn reductions_along_a_dimension_and_over_all() {
    on_each_device(|device| {
        for dim in [None, Some(0), Some(1), Some(-1)] {
            check_reductions::<f16>(device, &[5, 70, 12], dim)?;
            check_reductions::<i64>(device, &[3, 1, 33], dim)?;
        }
        check_reductions::<f32>(device, &[2, 40_001], None)?;
        check_reductions::<f32>(device, &[2, 40_001], Some(1))?;

        let late = tensor::<f32>(
            device,
            &[70_000],
            (0..70_000).map(|at| f64::from(at == 66_000 || at == 69_000)),
        )?;
        assert_same(&alloc::argmax(&late, None)?, [66_000.0]);
        assert_same(&alloc::argmax(&late, Some(0))?, [66_000.0]);

        let nothing = Tensor::<f32>::empty(device, [2, 0])?;
        assert_same(&alloc::sum(&nothing, Some(1))?, [0.0; 2]);
        assert_same(&alloc::sum(&nothing, None)?, [0.0]);
        assert_same(&alloc::mean(&nothing, None)?, [f64::NAN]);
        assert_refused(alloc::max(&nothing, Some(1)), ErrorKind::Shape, &["n > 0"]);
        Ok(())
    });
}

/// Small and long rows, along each dimension and over all.
const CASES: [(&[usize], Option<isize>); 7] = [
    (&[5, 70, 12], None),
    (&[5, 70, 12], Some(0)),
    (&[5, 70, 12], Some(1)),
    (&[3, 1, 33], Some(-1)),
    (&[2, 40_001], Some(1)),
    (&[2, 40_001], None),
    (&[5003, 3], Some(0)),
];

#[test]
fn products_wrap_in_the_outputs_type() {
    on_each_device(|device| {
        for (shape, dim) in CASES {
            // A product of odd numbers never becomes 0, so every factor shows in it.
            let odd = values(&digits::<i8>(device, shape, 1)?)?.into_iter().map(|x| 2.0 * x + 1.0);
            let x = tensor::<i8>(device, shape, odd)?;
            let product =
                |row: &Vec<f64>| row.iter().fold(1i64, |all, &x| all.wrapping_mul(x as i64));
            let mut out = Tensor::<i64>::empty(device, alloc::sum(&x, dim)?.shape())?;
            ops::prod(&x, dim, &mut out)?;
            assert_eq!(out.to_vec()?, lines(&x, dim)?.iter().map(product).collect::<Vec<_>>());
        }
        // The partial product is too large for `f16`, but not for its accumulator.
        let x = tensor::<f16>(device, &[3], [1024.0, 1024.0, 1.0 / 64.0])?;
        assert_same(&alloc::prod(&x, Some(0))?, [16384.0]);
        Ok(())
    });
}

#[test]
fn variances_and_logsumexp() {
    fn check<T: Float>(device: &Device, shape: &[usize], dim: Option<isize>) -> Result<()> {
        println!("{} {shape:?} {dim:?}", T::DTYPE);
        let x = Tensor::<T>::randn(device, shape, 2)?;
        let rows = lines(&x, dim)?;
        let variances = rows.iter().map(|row| mean_and_squares(row).1 / (row.len() - 1) as f64);
        assert_close(&alloc::var(&x, dim, 1)?, variances);
        let sums = rows.iter().map(|row| row.iter().map(|x| x.exp()).sum::<f64>());
        assert_close(&alloc::logsumexp(&x, dim)?, sums.map(f64::ln));
        Ok(())
    }
    on_each_device(|device| {
        CASES.iter().try_for_each(|&(shape, dim)| check::<f32>(device, shape, dim))?;
        check::<bf16>(device, &[7, 300], Some(1))?;
        check::<f64>(device, &[7, 300], None)
    });
}

#[test]
fn a_variance_keeps_its_digits_beside_a_large_mean_or_an_outlier() {
    on_each_device(|device| {
        let n = 30_011;
        let noise = values(&Tensor::<f32>::randn(device, [n], 4)?)?;
        let rows: [&dyn Fn(usize) -> f64; 4] = [
            &|at| 3e6 + noise[at],
            &|_| 123_456.7,
            &|at| if at == 0 { 1e4 } else { noise[at] },
            &|at| if at < 100 { 1e3 } else { noise[at] },
        ];
        let x = tensor::<f32>(device, &[4, n], (0..4 * n).map(|at| rows[at / n](at % n)))?;
        let expected: Vec<_> =
            lines(&x, Some(1))?.iter().map(|row| mean_and_squares(row).1 / n as f64).collect();
        assert_within(&values(&alloc::var(&x, Some(1), 0)?)?, &expected, (2e-5, 1e-12));
        Ok(())
    });
}

#[test]
fn argmax_and_argmin_tell_neighbours_apart_and_find_the_first_nan() {
    fn check<T: Float>(device: &Device, tiny: f64) -> Result<()> {
        let special =
            [0.0, -0.0, tiny, -tiny, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
        let rows = Vec::from_iter(positions(&[9; 3]).map(|at| [0, 1, 2].map(|i| special[at[i]])));
        let first = |row: &[f64; 3], sign: f64| {
            let beats = |i: usize, best: usize| {
                !row[best].is_nan() && (row[i].is_nan() || sign * row[i] > sign * row[best])
            };
            (1..3).fold(0, |best, i| if beats(i, best) { i } else { best }) as f64
        };
        let x = tensor::<T>(device, &[rows.len(), 3], rows.concat())?;
        assert_same(&alloc::argmax(&x, Some(1))?, rows.iter().map(|row| first(row, 1.0)));
        assert_same(&alloc::argmin(&x, Some(1))?, rows.iter().map(|row| first(row, -1.0)));
        Ok(())
    }
    on_each_device(|device| {
        check::<f16>(device, 2f64.powi(-24))?;
        check::<f32>(device, f32::from_bits(1).into())?;
        check::<f64>(device, f64::from_bits(1))
    });
}

/// For the elements from `start` to `end` of each row: the index of the first largest, and them less 1 at `target`.
#[kernel]
fn search_rows(
    #[shape(m, n)] x: &Tensor<f32>,
    start: usize,
    end: usize,
    #[shape(m, 1)] target: &Tensor<i32>,
    #[shape(m, 1)] index: &mut Tensor<i64>,
    #[shape(m, n)] lowered: &mut Tensor<bf16>,
) {
    let tiles = (x.tile((2, ..)), target.tile((2, 1)), index.tile((2, 1)), lowered.tile((2, ..)));
    apply(tiles, |x, target, index, lowered| {
        let column = x.coordinate(1);
        let x = x.load().keep(column.lt(end));
        index.store(if start > 0 { x.keep(column.ge(start)).argmax(1) } else { x.argmax(1) });
        lowered.store(x - column.eq(target.load().to::<i64>()).to::<f32>());
    });
}

#[test]
fn positions_are_found_and_matched_among_many_registers() {
    on_each_device(|device| {
        let n = 1496;
        let least = f64::NEG_INFINITY;
        let peaks = |at: &[usize], peak| {
            (0..n).map(|i| if at.contains(&i) { peak } else { least }).collect()
        };
        let rows: [Vec<f64>; 5] = [
            peaks(&[], 1.0),
            peaks(&[n - 1], 1.0),
            peaks(&[1291, 1035, 1036], 2.0),
            peaks(&[900, 2, 644], f64::NAN),
            values(&digits::<f32>(device, &[n], 1)?)?,
        ];
        let targets = [-1, n as i32 - 1, 1036, i32::MIN, 777];
        let x = tensor(device, &[5, n], rows.concat())?;
        let target = vector(device, &targets)?.reshape([5, 1])?;
        let (mut index, mut lowered) =
            (filled(device, &[5, 1], 9.0)?, filled(device, &[5, n], 9.0)?);
        for (warps, start, end) in [(1, 0, n), (2, 0, 1040), (1, 0, 0), (1, 3, 1200)] {
            let config = Config::new().with("warps", warps);
            SearchRows::call(&x, start, end, &target, &mut index, &mut lowered)
                .pin(&config)
                .launch()?;
            let first = |row: &Vec<f64>| {
                let beats = |i: usize, best: usize| {
                    !row[best].is_nan() && (row[i].is_nan() || row[i] > row[best])
                };
                let best = (start..end).reduce(|best, i| if beats(i, best) { i } else { best });
                best.map_or(-1.0, |best| best as f64)
            };
            assert_same(&index, rows.iter().map(first));
            let element = |at: Vec<usize>| match at[1] < end {
                true => rows[at[0]][at[1]] - f64::from(at[1] as i32 == targets[at[0]]),
                false => 0.0,
            };
            assert_same(&lowered, positions(&[5, n]).map(element));
        }
        Ok(())
    });
}

#[test]
fn reductions_of_special_values_and_of_nothing() {
    on_each_device(|device| {
        let (inf, nan) = (f64::INFINITY, f64::NAN);
        let x = tensor::<f32>(device, &[4, 2], [-inf, -inf, inf, 1.0, 2.0, nan, 1e30, -inf])?;
        assert_same(&alloc::logsumexp(&x, Some(1))?, [-inf, inf, nan, 1e30]);
        assert_same(&alloc::min(&x, Some(1))?, [-inf, 1.0, nan, -inf]);
        assert_same(&alloc::argmin(&x, Some(1))?, [0.0, 1.0, 1.0, 1.0]);
        assert_same(&alloc::var(&x, Some(1), 0)?, [nan; 4]);
        let two = counting::<f32>(device, &[2])?;
        assert_same(&alloc::var(&two, None, 2)?, [inf]);
        assert_same(&alloc::var(&two, None, 9)?, [inf]);

        let nothing = Tensor::<f32>::empty(device, [2, 0])?;
        for (dim, count) in [(Some(1), 2), (None, 1)] {
            assert_same(&alloc::prod(&nothing, dim)?, vec![1.0; count]);
            assert_same(&alloc::logsumexp(&nothing, dim)?, vec![-inf; count]);
            assert_same(&alloc::var(&nothing, dim, 0)?, vec![nan; count]);
            assert_refused(alloc::argmin(&nothing, dim), ErrorKind::Shape, &["> 0"]);
        }
        assert!(alloc::var(&nothing, Some(0), 0)?.is_empty());
        assert_refused(alloc::var(&two, Some(1), 0), ErrorKind::Shape, &["dimension 1", "[2]"]);
        Ok(())
    });
}
