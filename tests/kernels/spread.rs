//! Programs whose longest axis is spread over the blocks of a cluster, or over the programs of several launches.

use ninetooth::arrange::{each_row, rows};
use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

/// Launches a call in each way to spread it. `check_and_spoil` must leave no right value behind.
fn in_each_way<Outputs>(
    (device, outputs): (&Device, &mut Outputs),
    (pinned, launches_if_split): (Config, usize),
    launch: impl Fn(&Config, &mut Outputs) -> Result<()>,
    check_and_spoil: impl Fn(&mut Outputs) -> Result<()>,
) -> Result<()> {
    let largest = if device.properties().compute_capability == Some((9, 0)) { 16 } else { 4 };
    let spreads = [("spread", 2, 1), ("spread", 8, 2), ("spread", largest, 1)];
    for (setting, parts, warps) in spreads.into_iter().chain([("splits", 4, 2), ("splits", 32, 1)])
    {
        let config = pinned.clone().with(setting, parts).with("warps", warps);
        println!("{config}");
        if !device.is_cpu() {
            let applies = device.report(|| launch(&config, outputs))?.remove(0).applies;
            assert_eq!(applies.len(), if setting == "splits" { launches_if_split } else { 1 });
            assert_eq!(applies[0].programs % parts, 0);
        }
        launch(&config, outputs)?;
        check_and_spoil(outputs)?;
    }
    Ok(())
}

#[track_caller]
fn assert_and_spoil<T: Number>(
    out: &mut Tensor<T>,
    expected: impl IntoIterator<Item = f64>,
) -> Result<()> {
    assert_within(
        &values(out)?,
        &Vec::from_iter(expected),
        (if T::DTYPE.is_float() { 1e-5 } else { 0.0 }, 0.0),
    );
    ops::copy(&filled::<T>(out.device(), out.shape(), 77.0)?, out)
}

fn whole_rows(rows: usize) -> Config {
    Config::new().with("rows", rows).with("block", 1024)
}

fn softmax_of(row: &[f64]) -> Vec<f64> {
    let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = row.iter().map(|x| (x - largest).exp()).sum();
    row.iter().map(|x| (x - largest).exp() / sum).collect()
}

#[test]
fn a_softmax_is_right_in_any_number_of_parts() {
    on_each_device(|device| {
        for (length, rows) in [(1024, 1), (777, 2)] {
            let x = Tensor::<f32>::randn(device, [3, length], 1)?;
            let expected: Vec<_> =
                lines(&x, Some(1))?.iter().flat_map(|row| softmax_of(row)).collect();
            let mut out = Guarded::<f32>::new(device, &[3, length], &[length + 4, 1], 0)?;
            in_each_way(
                (device, &mut out.inner),
                (whole_rows(rows), 3),
                |config, out| ops::Softmax::call(&x, out).pin(config).launch(),
                |out| assert_and_spoil(out, expected.clone()),
            )?;
            out.check();
        }
        Ok(())
    });
}

#[test]
fn reductions_of_pairs_and_of_columns_are_combined() {
    #[kernel]
    fn statistics(
        #[shape(m, _)] x: &Tensor<i32>,
        #[shape(m)] first_largest: &mut Tensor<i64>,
        #[shape(m)] sums: &mut Tensor<i32>,
    ) {
        apply((rows(x), each_row(first_largest), each_row(sums)), |x, first_largest, sums| {
            let x = x.at(0).load();
            first_largest.store(x.argmax(-1));
            sums.store(x.sum(-1));
        });
    }
    on_each_device(|device| {
        let x = digits::<i32>(device, &[900, 5], 2)?.transpose(0, 1)?;
        let all = lines(&x, Some(1))?;
        let first_nine = |row: &Vec<f64>| row.iter().position(|&x| x == 9.0).unwrap() as f64;
        in_each_way(
            (device, &mut (Tensor::empty(device, [5])?, Tensor::empty(device, [5])?)),
            (whole_rows(4), 2),
            |config, (indices, sums)| Statistics::call(&x, indices, sums).pin(config).launch(),
            |(indices, sums)| {
                assert_and_spoil(indices, all.iter().map(first_nine))?;
                assert_and_spoil(sums, all.iter().map(|row| row.iter().sum()))
            },
        )
    });
}

#[test]
fn a_loop_that_carries_a_tile_is_shared_too() {
    #[kernel]
    fn total(#[shape(_)] x: &Tensor<i32>, #[shape(1)] out: &mut Tensor<i32>) {
        apply(out.tile(1), |out| {
            let tiles = x.tile(block_size("block"));
            let mut sum = zeros::<i32>(());
            for i in 0..tiles.size(0) {
                sum += tiles.at(i).load();
            }
            out.atomic_add(sum.sum(0));
        });
    }
    on_each_device(|device| {
        let x = digits::<i32>(device, &[3001], 3)?;
        let sum: f64 = values(&x)?.iter().sum();
        for setting in ["spread", "splits"] {
            let mut out = vector(device, &[100])?;
            let config = Config::new().with("block", 256).with(setting, 4);
            Total::call(&x, &mut out).pin(&config).launch()?;
            assert_same(&out, [100.0 + sum]);
        }
        Ok(())
    });
}

#[test]
fn scans_keep_their_order_across_parts() {
    #[kernel]
    fn recurrences(
        #[shape(m, n)] x: &Tensor<i32>,
        #[shape(m, n)] sums: &mut Tensor<i32>,
        #[shape(m, n)] filtered: &mut Tensor<i32>,
    ) {
        apply((rows(x), rows(sums), rows(filtered)), |x, sums, filtered| {
            let x = x.at(0).load();
            sums.at(0).store(x.cumsum(-1));
            // Each element is the map `h -> 3 h + x`, and maps do not commute.
            let identity = (scalar(1), scalar(0));
            let (_, state) =
                scan((full(x.shape(), 3).keep(x.exists()), x), -1, identity, |(a, b), (c, d)| {
                    (a * c, b * c + d)
                });
            filtered.at(0).store(state);
        });
    }
    on_each_device(|device| {
        let x = digits::<i32>(device, &[3, 1000], 4)?;
        let all = lines(&x, Some(1))?;
        let filter = |h: f64, x: f64| f64::from((h as i32).wrapping_mul(3).wrapping_add(x as i32));
        in_each_way(
            (device, &mut [Tensor::empty(device, [3, 1000])?, Tensor::empty(device, [3, 1000])?]),
            (whole_rows(2), 2),
            |config, [sums, filtered]| Recurrences::call(&x, sums, filtered).pin(config).launch(),
            |[sums, filtered]| {
                assert_and_spoil(sums, all.iter().flat_map(|row| running(row, |a, b| a + b)))?;
                assert_and_spoil(filtered, all.iter().flat_map(|row| running(row, filter)))
            },
        )
    });
}

#[test]
fn an_update_in_place_is_made_once() {
    on_each_device(|device| {
        let weight = digits::<f32>(device, &[1000], 5)?;
        let weights = values(&weight)?;
        for setting in ["spread", "splits"] {
            let mut x = digits::<f32>(device, &[2, 1000], 6)?;
            let mut residual = digits::<f32>(device, &[2, 1000], 7)?;
            let sums: Vec<_> =
                values(&x)?.iter().zip(values(&residual)?).map(|(a, b)| a + b).collect();
            let config = whole_rows(1).with(setting, 4);
            ops::FusedAddRmsNorm::call(&mut x, &mut residual, &weight, 0.0)
                .pin(&config)
                .launch()?;
            assert_same(&residual, sums.iter().copied());
            let normalised = sums.chunks(1000).flat_map(|row| {
                let root = (row.iter().map(|x| x * x).sum::<f64>() / 1000.0).sqrt();
                row.iter().zip(&weights).map(move |(x, weight)| x / root * weight)
            });
            assert_close(&x, normalised);
        }
        Ok(())
    });
}

#[kernel]
fn centred(
    #[shape(m, n)] x: &Tensor<i32>,
    #[constexpr] flips: bool,
    #[shape(m, n)] out: &mut Tensor<i32>,
) {
    apply((x.tile((1, ..)), out.tile((1, ..))), |x, out| {
        let x = if flips { x.load().flip(1) } else { x.load() };
        out.store(x - x.amin(1));
    });
}

#[test]
fn a_tile_too_large_for_a_block_is_spread_if_it_can_be() {
    on_each_device(|device| {
        let length = device.max_tile()? + 1000;
        let x = digits::<i32>(device, &[1, length], 8)?;
        let mut out = Tensor::empty(device, [1, length])?;
        centred(&x, false, &mut out)?;
        assert_same(&out, values(&x)?.into_iter().map(|x| x + 9.0));
        assert_refused(
            centred(&x, true, &mut out),
            ErrorKind::Config,
            &["loop over smaller tiles"],
        );
        Ok(())
    });
}

#[test]
fn elements_that_cross_between_parts_keep_a_program_whole() {
    on_each_device(|device| {
        let x = digits::<i32>(device, &[2, 256], 9)?;
        let expected =
            lines(&x, Some(1))?.into_iter().flat_map(|row| row.into_iter().rev().map(|x| x + 9.0));
        let mut out = Tensor::empty(device, [2, 256])?;
        Centred::call(&x, true, &mut out).pin(&Config::new().with("splits", 4)).launch()?;
        assert_same(&out, expected);
        Ok(())
    });
}

#[test]
fn long_rows_get_clusters_and_few_rows_get_more_programs() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let empty = |shape: &[usize]| Tensor::<f32>::empty(&device, shape);
    let programs = |launch: &dyn Fn() -> Result<()>| -> Result<usize> {
        Ok(device.report(launch)?[0].applies[0].programs)
    };
    let logits = empty(&[256, 128_256])?;
    let mut out = empty(logits.shape())?;
    assert!(ops::Softmax::call(&logits, &mut out).config()?.get("spread").is_some());
    assert!(programs(&|| alloc::cumsum(&empty(&[1 << 24])?, 0).map(drop))? >= 256);
    assert!(programs(&|| alloc::sum(&empty(&[8, 1 << 21])?, Some(1)).map(drop))? >= 256);
    assert!(programs(&|| alloc::sum(&empty(&[1 << 22, 3])?, Some(0)).map(drop))? >= 256);
    assert!(programs(&|| alloc::argmax(&empty(&[1, 128_256])?, Some(1)).map(drop))? >= 8);
    Ok(())
}

#[test]
fn a_block_size_that_a_kernel_bounds_stays_within_its_bound() -> Result<()> {
    #[kernel]
    fn row_sums(#[shape(m, _)] x: &Tensor<f32>, #[shape(m)] out: &mut Tensor<f32>) {
        let _ = block_size_in("block", 16..=32768);
        apply((rows(x), each_row(out)), |x, out| {
            let mut sum = zeros::<f32>(());
            for i in 0..x.size(0) {
                sum += x.at(i).load();
            }
            out.store(sum.sum(-1));
        });
    }
    let device = Device::offline("sm_90a")?;
    let x = Tensor::empty(&device, [2, 1 << 20])?;
    let configs = RowSums::call(&x, &mut Tensor::empty(&device, [2])?).configs()?;
    assert!(configs.iter().all(|config| config.get("block") <= Some(32768)));
    assert!(configs[0].get("splits").or(configs[0].get("spread")).is_some(), "{}", configs[0]);
    Ok(())
}

#[test]
fn narrow_and_wide_results_cross_a_cluster() {
    #[kernel]
    fn extremes(
        #[shape(m, _)] x: &Tensor<i8>,
        #[shape(m)] least: &mut Tensor<i8>,
        #[shape(m)] sums: &mut Tensor<f64>,
    ) {
        apply((rows(x), each_row(least), each_row(sums)), |x, least, sums| {
            let x = x.at(0).load();
            least.store(x.amin(-1));
            sums.store((x.to::<f64>() + 1e-9).sum(-1));
        });
    }
    on_each_device(|device| {
        let x: Vec<_> = (0..3 * 1000).map(|at: i32| (at * 37 % 101 - at / 100) as i8).collect();
        let x = Tensor::from_slice(device, [3, 1000], &x)?;
        let all = lines(&x, Some(1))?;
        in_each_way(
            (device, &mut (Tensor::empty(device, [3])?, Tensor::empty(device, [3])?)),
            (whole_rows(2), 2),
            |config, (least, sums)| Extremes::call(&x, least, sums).pin(config).launch(),
            |(least, sums)| {
                let exact = Vec::from_iter(all.iter().map(|row| row.iter().sum::<f64>() + 1e-6));
                assert_within(&values(sums)?, &exact, (0.0, 1e-8));
                assert_and_spoil(sums, exact)?;
                assert_and_spoil(
                    least,
                    all.iter().map(|row| row.iter().copied().fold(0.0, f64::min)),
                )
            },
        )
    });
}
