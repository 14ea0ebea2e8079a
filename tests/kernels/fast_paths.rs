//! Ordinary spellings of a kernel keep its fast paths.

use ninetooth::arrange::{along, head_width, matrices, matrix_product};
use ninetooth::prelude::*;
use ninetooth::report::{Apply, Route};
use ninetooth::{Result, Tune, ops};

use crate::support::*;

fn h100() -> Device {
    Device::offline("sm_90a").unwrap()
}

fn first_apply(device: &Device, launch: impl FnMut() -> Result<()>) -> Result<Apply> {
    Ok(device.report(launch)?.remove(0).applies.remove(0))
}

fn has_tma_for(apply: &Apply, tensor: &str) -> bool {
    let mut accesses = apply.accesses.iter().filter(|access| access.tensor == tensor).peekable();
    accesses.peek().is_some() && accesses.all(|access| matches!(access.route, Route::Tma { .. }))
}

#[kernel]
fn loaded_trip_count(
    #[shape(m, k)] a: &Tensor<bf16>,
    #[shape(k, n)] b: &Tensor<bf16>,
    #[shape(1)] count: &Tensor<i32>,
    #[constexpr] spelling: u8,
    #[shape(m, n)] out: &mut Tensor<bf16>,
) {
    apply(matrix_product(a, b, out), |a, b, out| {
        let count = count.at(0).load();
        let ends = [
            count.sym(),
            count.sym().min(a.size(0)),
            count.clamp(0, 100).sym(),
            count.to::<u8>().sym(),
        ];
        let mut sum = zeros::<f32>(out.shape());
        for i in 0..ends[usize::from(spelling)] {
            sum += dot(a.at(i).load(), b.at(i).load());
        }
        out.store(sum);
    });
}

#[test]
fn a_loaded_trip_count_keeps_tma() -> Result<()> {
    let device = h100();
    let (a, count) = (Tensor::empty(&device, [2048, 2048])?, Tensor::empty(&device, [1])?);
    let mut out = Tensor::empty(&device, a.shape())?;
    for spelling in 0..4 {
        let apply = first_apply(&device, || loaded_trip_count(&a, &a, &count, spelling, &mut out))?;
        assert!(["a", "b", "out"].iter().all(|tensor| has_tma_for(&apply, tensor)), "{apply:?}");
    }
    Ok(())
}

#[kernel]
fn looked_up(
    #[shape(m, 128)] a: &Tensor<bf16>,
    #[shape(_, 128, 128)] b: &Tensor<bf16>,
    #[shape(most)] table: &Tensor<i32>,
    #[shape(m, 128)] out: &mut Tensor<bf16>,
) {
    let b = matrices(b, (.., ..)).squeeze((1, 2));
    apply((a.tile((128, ..)), out.tile((128, ..))), |a, out| {
        let mut sum = zeros::<f32>(out.shape());
        for i in 0..most {
            sum += dot(a.load(), b.at(table.at(i).load()).load());
        }
        out.store(sum);
    });
}

#[test]
fn a_tensor_of_over_two_billion_elements_keeps_tma() -> Result<()> {
    let device = h100();
    let (a, b) =
        (Tensor::empty(&device, [1024, 128])?, Tensor::empty(&device, [200_000, 128, 128])?);
    let (table, mut out) = (Tensor::empty(&device, [32])?, Tensor::empty(&device, a.shape())?);
    assert!(has_tma_for(&first_apply(&device, || looked_up(&a, &b, &table, &mut out))?, "b"));
    Ok(())
}

/// The keys are the values too.
#[kernel]
fn chain(
    #[shape(s, d)] q: &Tensor<bf16>,
    #[shape(s, d)] k: &Tensor<bf16>,
    #[shape(1)] length: Option<&Tensor<i32>>,
    #[constexpr] fills: bool,
    #[shape(s, d)] out: &mut Tensor<bf16>,
) {
    let (bm, bn, width) =
        (block_size_in("bm", 16..=128), block_size_in("bn", 16..=128), head_width(d));
    let k = k.tile((bn, width));
    apply((q.tile((bm, width)), out.tile((bm, width))), |q, out| {
        let fill = |tile: Tile<bf16>| if fills { tile.or(0.0) } else { tile };
        let (q, mut sum) = (fill(q.load()), zeros::<f32>((bm, width)));
        for j in 0..length.map_or(k.size(0), |length| length.at(0).load().sym().div_ceil(bn)) {
            let k = fill(k.at((j, 0)).load());
            sum += dot(dot(q, k.transpose()).to::<bf16>(), k);
        }
        out.store(sum);
    });
}

#[test]
fn a_tile_and_its_transpose_are_fetched_once() -> Result<()> {
    let device = h100();
    let (q, mut out) = (Tensor::empty(&device, [4096, 128])?, Tensor::empty(&device, [4096, 128])?);
    let config = Config::new().with("bm", 128).with("bn", 64).with("stages", 3);
    for fills in [false, true] {
        let apply = first_apply(&device, || {
            Chain::call(&q, &q, None, fills, &mut out).pin(&config).launch()
        })?;
        let of_keys = apply.buffers.iter().filter(|buffer| buffer.name.ends_with("of k"));
        assert_eq!(Vec::from_iter(of_keys.map(|buffer| buffer.bytes)), [3 * 64 * 128 * 2]);
    }
    Ok(())
}

#[test]
fn the_cost_model_takes_trip_counts_from_the_sample() -> Result<()> {
    let tuned_for = |length: i32| {
        let folder = tempfile::tempdir().unwrap();
        // With one candidate there is no race, and the cost model's favourite wins.
        let device = Device::builder()
            .device("cpu")
            .tune(Tune::On)
            .max_configs(1)
            .cache_dir(folder.path())
            .build()?;
        let (q, mut out) = (Tensor::zeros(&device, [256, 32])?, Tensor::zeros(&device, [256, 32])?);
        let length = vector(&device, &[length])?;
        chain(&q, &q, Some(&length), false, &mut out)?;
        Ok::<_, ninetooth::Error>(
            device.report(|| chain(&q, &q, Some(&length), false, &mut out))?[0].config.get("bn"),
        )
    };
    assert_eq!(tuned_for(3)?, Some(16));
    assert!(tuned_for(256)? > Some(16));
    Ok(())
}

#[test]
fn a_broadcast_that_stretches_nothing_keeps_tma() -> Result<()> {
    let device = h100();
    let q = Tensor::<bf16>::empty(&device, [4, 8, 1024, 64])?;
    let (mask, mut out) =
        (Tensor::empty(&device, [4, 1, 1024, 1024])?, Tensor::empty(&device, q.shape())?);
    let apply = first_apply(&device, || {
        ops::attention(&q, &q, &q, Some(&mask), Default::default(), &mut out)
    })?;
    assert!(has_tma_for(&apply, "mask"), "{apply:?}");
    Ok(())
}

#[test]
fn a_product_that_nearly_fills_the_gpu_is_not_split_untimed() -> Result<()> {
    let device = h100();
    let x = Tensor::<bf16>::empty(&device, [16, 4096])?;
    let (weight, scales) =
        (Tensor::empty(&device, [14336, 2048])?, Tensor::empty(&device, [14336, 32])?);
    let mut out = Tensor::empty(&device, [16, 14336])?;
    let launch =
        device.report(|| ops::linear_int4(&x, &weight, &scales, None, &mut out))?.remove(0);
    assert_eq!(launch.config.get("splits"), None);
    Ok(())
}

#[test]
fn only_a_product_with_few_tiles_is_split() -> Result<()> {
    let device = h100();
    for ([m, n, k], steps) in [([64, 64, 65536], 2), ([4096, 4096, 4096], 1)] {
        let (a, b) = (Tensor::<bf16>::empty(&device, [m, k])?, Tensor::empty(&device, [k, n])?);
        let mut out = Tensor::<bf16>::empty(&device, [m, n])?;
        let launch = device.report(|| ops::mm(&a, &b, &mut out))?.remove(0);
        assert_eq!(launch.applies.len(), steps);
        assert_eq!(launch.config.get("splits").is_some(), steps == 2);
    }
    Ok(())
}

#[test]
fn a_few_large_partial_sums_are_added_by_two_blocks_on_each_multiprocessor() -> Result<()> {
    let device = h100();
    let a = Tensor::<bf16>::empty(&device, [1, 300, 8192])?;
    let b = Tensor::empty(&device, [1, 8192, 4096])?;
    let mut out = Tensor::<bf16>::empty(&device, [1, 300, 4096])?;
    for (splits, warps, is_limited) in [(2, 8, true), (2, 4, false), (8, 8, false)] {
        let tiles = Config::new().with("bm", 128).with("bn", 128).with("bk", 64);
        let config = tiles.with("splits", splits).with("warps", warps);
        let launch = device.report(|| ops::Bmm::call(&a, &b, &mut out).pin(&config).launch())?;
        let blocks = 228 * 1024 / (launch[0].applies[1].shared_bytes + 1024);
        assert_eq!(blocks == 2, is_limited, "{config}");
    }
    Ok(())
}

#[kernel]
fn stored_in_halves(
    #[shape(m, k)] a: &Tensor<bf16>,
    #[shape(k, n)] b: &Tensor<bf16>,
    #[shape(m, 2 * n)] out: &mut Tensor<bf16>,
) {
    let out = out.tile((128, 256));
    let a = along(a.tile((128, 64)), 1).expand(out.shape());
    let b = along(b.tile((64, 128)), 0).expand(out.shape());
    apply((a, b, out), |a, b, out| {
        let mut sum = zeros::<f32>((128, 128));
        for i in 0..a.size(0) {
            sum += dot(a.at(i).load(), b.at(i).load());
        }
        let halves = out.tile((128, 128));
        halves.at((0, 0)).store(sum);
        halves.at((0, 1)).store(-sum);
    });
}

#[test]
fn stores_to_separate_parts_of_a_tile_keep_tma() -> Result<()> {
    let device = h100();
    let (a, mut out) =
        (Tensor::empty(&device, [4096, 4096])?, Tensor::empty(&device, [4096, 8192])?);
    let apply = first_apply(&device, || stored_in_halves(&a, &a, &mut out))?;
    assert_eq!(apply.accesses.iter().filter(|access| access.tensor == "out").count(), 2);
    assert!(has_tma_for(&apply, "out"), "{apply:?}");
    Ok(())
}

#[kernel]
fn add_to_rows(
    #[shape(m, n)] x: &Tensor<f32>,
    #[shape(n)] bias: &Tensor<f32>,
    #[shape(m, n)] out: &mut Tensor<f32>,
) {
    let (tile, bias) = ((16, 128), bias.unsqueeze(0).expand((m, n)));
    apply((x.tile(tile), bias.tile(tile), out.tile(tile)), |x, bias, out| {
        out.store(x.load() + bias.load());
    });
}

#[test]
fn a_broadcast_row_is_loaded_once() -> Result<()> {
    let device = h100();
    let (x, bias) = (Tensor::empty(&device, [1000, 1000])?, Tensor::empty(&device, [1000])?);
    let mut out = Tensor::empty(&device, x.shape())?;
    let apply = first_apply(&device, || add_to_rows(&x, &bias, &mut out))?;
    let of_bias = apply.accesses.iter().filter(|access| access.tensor == "bias");
    assert_eq!(Vec::from_iter(of_bias.map(|access| &access.shape)), [&[1, 128]]);
    Ok(())
}
