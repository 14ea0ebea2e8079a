//! Loops in which some `dot`s feed others, under each `overlap`. Their sums are exact.

use ninetooth::arrange::matrices;
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

/// The hidden units that one iteration covers.
const BLOCK: usize = 32;
/// The width of the input and of the output.
const WIDTH: usize = 32;

/// What an iteration does besides `sum += relu(x up^T) down`.
const PLAIN: u32 = 0;
const NEGATES_SUM: u32 = 1;
const COMPUTES_X: u32 = 2;
const MASKS_BY_SUM: u32 = 3;
const STARTS_FROM_SUM: u32 = 4;

#[kernel]
fn layers(
    x: &Tensor<f16>,
    up: &Tensor<f16>,
    down: &Tensor<f16>,
    #[constexpr] twist: u32,
    out: &mut Tensor<f32>,
) {
    let bm = block_size("bm");
    apply((matrices(x, (bm, WIDTH)), matrices(out, (bm, WIDTH))), |x, out| {
        let [up, down] = [up, down].map(|weight| weight.tile((BLOCK, WIDTH)).squeeze(1));
        let (x, mut sum) = (x.load().or(0.0), zeros::<f32>((bm, WIDTH)));
        for j in 0..up.size(0) {
            let left = if twist == COMPUTES_X { -x } else { x };
            let start = if twist == STARTS_FROM_SUM { sum.min(1.0).max(0.0) } else { zeros(()) };
            let mut hidden = (start + dot(left, up.at(j).load().transpose())).or(0.0).max(0.0);
            if twist == MASKS_BY_SUM {
                hidden = select(sum > 0.0, 0.0, hidden);
            }
            if twist == NEGATES_SUM {
                sum = -sum;
            }
            sum += dot(hidden.min(2000.0).to::<f16>(), down.at(j).load().or(0.0));
        }
        out.store(sum);
    });
}

fn reference(x: &[f64], up: &[f64], down: &[f64], twist: u32) -> Vec<f64> {
    let row = |x: &[f64]| {
        let blocks = up.chunks(BLOCK * WIDTH).zip(down.chunks(BLOCK * WIDTH));
        blocks.fold(vec![0.0; WIDTH], |sum, (up, down)| {
            let unit = |(up, &sum): (&[f64], &f64)| {
                let product: f64 = x.iter().zip(up).map(|(a, b)| a * b).sum();
                match twist {
                    COMPUTES_X => -product,
                    MASKS_BY_SUM if sum > 0.0 => 0.0,
                    STARTS_FROM_SUM => product + sum.clamp(0.0, 1.0),
                    _ => product,
                }
            };
            let hidden = up.chunks(WIDTH).zip(&sum).map(|pair| unit(pair).clamp(0.0, 2000.0));
            let added = multiplied(&Vec::from_iter(hidden), down, [1, WIDTH, up.len() / WIDTH]);
            let sign = if twist == NEGATES_SUM { -1.0 } else { 1.0 };
            sum.iter().zip(added).map(|(old, new)| sign * old + new).collect()
        })
    };
    x.chunks(WIDTH).flat_map(row).collect()
}

/// The weights start `offset` elements into rows that are that much longer. Gives the PTX for Hopper.
fn check(
    device: &Device,
    [rows, hidden, offset]: [usize; 3],
    twist: u32,
    [bm, warps, stages, cluster, overlap]: [usize; 5],
) -> Result<String> {
    let config = Config::new().with("bm", bm).with("warps", warps).with("stages", stages);
    let config = config.with("cluster", cluster).with("overlap", overlap);
    println!("{rows} by {hidden} from {offset}, twist {twist}: {config}");
    let weight = |seed| digits(device, &[hidden, offset + WIDTH], seed)?.slice(1, offset..);
    let (x, up, down) = (digits(device, &[rows, WIDTH], 1)?, weight(2)?, weight(3)?);
    let mut out = filled(device, &[rows, WIDTH], f64::NAN)?;
    Layers::call(&x, &up, &down, twist, &mut out).pin(&config).launch()?;
    assert_same(&out, reference(&values(&x)?, &values(&up)?, &values(&down)?, twist));
    Layers::call(&x, &up, &down, twist, &mut out).pin(&config).ptx("sm_90a")
}

/// Whether the code waits for one `wgmma` group while another is still in flight.
fn is_skewed(ptx: &str) -> bool {
    ptx.contains("wgmma.wait_group.sync.aligned 1;")
}

#[test]
fn a_skewed_dot_is_added_after_any_number_of_iterations() {
    on_each_device(|device| {
        for (hidden, overlap) in [(0, 3), (20, 2), (32, 3), (64, 2), (150, 3)] {
            check(device, [400, hidden, 0], NEGATES_SUM, [128, 8, 2, 1, overlap])?;
        }
        Ok(())
    });
}

#[test]
fn ping_pong_works_for_any_number_of_warpgroups_and_any_loads() {
    on_each_device(|device| {
        for (offset, config) in [
            (0, [128, 4, 2, 1, 2]),
            (0, [128, 8, 3, 2, 3]),
            (0, [256, 16, 2, 1, 3]),
            (0, [64, 8, 2, 1, 3]),
            (4, [128, 8, 2, 1, 3]),
            (1, [128, 8, 4, 1, 3]),
        ] {
            assert!(is_skewed(&check(device, [300, 130, offset], PLAIN, config)?));
        }
        Ok(())
    });
}

#[test]
fn a_dot_is_skewed_only_where_nothing_needs_it_sooner() {
    on_each_device(|device| {
        for (twist, [bm, stages, overlap], skewed) in [
            (COMPUTES_X, [128, 2, 3], true),
            (COMPUTES_X, [64, 2, 3], true),
            (MASKS_BY_SUM, [128, 2, 3], true),
            (STARTS_FROM_SUM, [128, 2, 3], false),
            (PLAIN, [128, 1, 3], false),
            (PLAIN, [128, 2, 1], false),
        ] {
            let ptx = check(device, [130, 128, 0], twist, [bm, 8, stages, 1, overlap])?;
            assert_eq!(is_skewed(&ptx), skewed);
        }
        Ok(())
    });
}

/// Two products feed one or two others. Those multiply by `down`, or with `reuses_up` by the first product's operand.
#[kernel]
fn gated_layers(
    x: &Tensor<f16>,
    #[shape(3, _, _)] weights: &Tensor<f16>,
    #[constexpr] reuses_up: bool,
    #[constexpr] has_second_sum: bool,
    out: &mut Tensor<f32>,
) {
    let bm = block_size("bm");
    apply((matrices(x, (bm, WIDTH)), matrices(out, (bm, WIDTH))), |x, out| {
        let [up, gate, down] =
            [0, 1, 2].map(|i| weights.index(0, i).tile((BLOCK, WIDTH)).squeeze(1));
        let x = x.load().or(0.0);
        let (mut sum, mut second) = (zeros::<f32>((bm, WIDTH)), zeros::<f32>((bm, WIDTH)));
        for j in 0..up.size(0) {
            let [hidden, gates] =
                [up, gate].map(|weight| dot(x, weight.at(j).load().transpose()).or(0.0));
            let last = if reuses_up { up } else { down }.at(j).load().or(0.0);
            sum += dot(hidden.max(gates).clamp(0.0, 2000.0).to::<f16>(), last);
            if has_second_sum {
                second += dot(gates.clamp(-9.0, 9.0).to::<f16>(), last);
            }
        }
        out.store(sum - second);
    });
}

#[test]
fn any_number_of_dots_are_skewed_though_they_share_operands() {
    on_each_device(|device| {
        for (hidden, [reuses_up, has_second_sum], [stages, cluster, overlap]) in [
            (150, [false, false], [2, 1, 3]),
            (150, [true, false], [2, 1, 2]),
            (20, [true, false], [3, 2, 3]),
            (0, [true, true], [2, 1, 2]),
            (130, [true, true], [3, 2, 3]),
            (130, [false, true], [2, 1, 3]),
        ] {
            let config = Config::new().with("bm", 128).with("warps", 8).with("stages", stages);
            let config = config.with("cluster", cluster).with("overlap", overlap);
            let (x, weights) =
                (digits(device, &[400, WIDTH], 1)?, digits(device, &[3, hidden, WIDTH], 2)?);
            let mut out = filled(device, x.shape(), f64::NAN)?;
            GatedLayers::call(&x, &weights, reuses_up, has_second_sum, &mut out)
                .pin(&config)
                .launch()?;
            let call = GatedLayers::call(&x, &weights, reuses_up, has_second_sum, &mut out);
            let ptx = call.pin(&config).ptx("sm_90a")?;
            // The first product is waited for while the second and all that are skewed still run.
            let wait = format!("wgmma.wait_group.sync.aligned {};", 2 + u8::from(has_second_sum));
            assert!(hidden <= BLOCK || ptx.contains(&wait));

            let (x, weights) = (values(&x)?, values(&weights)?);
            let row_of =
                |weight: usize, unit: usize| &weights[(weight * hidden + unit) * WIDTH..][..WIDTH];
            let element = |at: Vec<usize>| {
                let term = |unit: usize| {
                    let [up, gate] = [0, 1]
                        .map(|i| inner_product(&x[at[0] * WIDTH..][..WIDTH], row_of(i, unit)));
                    let second = if has_second_sum { gate.clamp(-9.0, 9.0) } else { 0.0 };
                    (up.max(gate).clamp(0.0, 2000.0) - second)
                        * row_of(if reuses_up { 0 } else { 2 }, unit)[at[1]]
                };
                (0..hidden).map(term).sum()
            };
            assert_same(&out, positions(&[400, WIDTH]).map(element));
        }
        Ok(())
    });
}

#[test]
fn a_kernel_with_no_chain_has_no_overlap() -> Result<()> {
    let (a, mut c) =
        (digits::<f16>(&hardware(), &[8, 8], 1)?, counting::<f32>(&hardware(), &[8, 8])?);
    let call = crate::products::Mm::call(&a, &a, &mut c).pin(&Config::new().with("overlap", 2));
    assert_refused(call.launch(), ErrorKind::Config, &["`overlap` is not one of", "cluster"]);
    Ok(())
}

/// The width of the output of `wide_layers`, which no single warpgroup could accumulate.
const WIDE: usize = 512;

/// What an iteration of `wide_layers` does besides `sum += (scores - their maximum) down`, and summing those maxima.
const ADDS_BIAS: u32 = 1;
const STORES_MAXIMA: u32 = 2;
const READS_SUM: u32 = 3;
const REDUCES_COLUMNS: u32 = 4;

#[kernel]
fn wide_layers(
    x: &Tensor<f16>,
    up: &Tensor<f16>,
    down: &Tensor<f16>,
    bias: &Tensor<f32>,
    #[constexpr] twist: u32,
    totals: &mut Tensor<f32>,
    out: &mut Tensor<f32>,
) {
    let tiles = (matrices(x, (64, WIDTH)), matrices(totals, (64, 1)), matrices(out, (64, WIDE)));
    apply(tiles, |x, totals, out| {
        let up = up.tile((BLOCK, WIDTH)).squeeze(1);
        let down = down.tile((BLOCK, WIDE)).squeeze(1);
        let x = x.load().or(0.0);
        let (mut total, mut sum) = (zeros::<f32>((64, 1)), zeros::<f32>((64, WIDE)));
        for j in 0..up.size(0) {
            let mut scores = dot(x, up.at(j).load().transpose());
            if twist == ADDS_BIAS {
                scores += bias.tile(BLOCK).at(j).load();
            }
            let maximum = scores.amax(-1);
            total += maximum;
            if twist == STORES_MAXIMA {
                totals.store(total);
            }
            if twist == READS_SUM {
                scores += sum.amax(-1).clamp(0.0, 1.0);
            }
            if twist == REDUCES_COLUMNS {
                scores += scores.amax(0).min(1.0);
            }
            sum += dot((scores - maximum).or(0.0).to::<f16>(), down.at(j).load().or(0.0));
        }
        totals.store(total);
        out.store(sum);
    });
}

/// One row's total and sum.
fn wide_reference(x: &[f64], [up, down, bias]: [&[f64]; 3], twist: u32) -> (f64, Vec<f64>) {
    let (mut total, mut sum) = (0.0, vec![0.0; WIDE]);
    let largest = |values: &[f64]| values.iter().copied().fold(f64::MIN, f64::max);
    let blocks = up.chunks(BLOCK * WIDTH).zip(down.chunks(BLOCK * WIDE)).zip(bias.chunks(BLOCK));
    for ((up, down), bias) in blocks {
        let score = |(up, &bias): (&[f64], &f64)| {
            inner_product(x, up) + if twist == ADDS_BIAS { bias } else { 0.0 }
        };
        let scores: Vec<_> = up.chunks(WIDTH).zip(bias).map(score).collect();
        let maximum = largest(&scores);
        let extra = match twist {
            READS_SUM => largest(&sum).clamp(0.0, 1.0),
            // Each column of the test's tiles has a positive score.
            REDUCES_COLUMNS => 1.0,
            _ => 0.0,
        };
        let weights: Vec<_> = scores.iter().map(|score| score + extra - maximum).collect();
        let added = multiplied(&weights, down, [1, WIDE, weights.len()]);
        sum.iter_mut().zip(added).for_each(|(sum, added)| *sum += added);
        total += maximum;
    }
    (total, sum)
}

/// Gives whether the first warpgroup hands values over, if the device has `wgmma`.
fn check_wide(device: &Device, twist: u32, [warps, stages]: [usize; 2]) -> Result<Option<bool>> {
    let config = Config::new().with("warps", warps).with("stages", stages);
    println!("twist {twist}: {config}");
    let [rows, hidden] = [100, 90];
    let (x, up) = (digits(device, &[rows, WIDTH], 1)?, digits(device, &[hidden, WIDTH], 2)?);
    let (down, bias) = (digits(device, &[hidden, WIDE], 3)?, digits(device, &[hidden], 4)?);
    let mut totals = filled(device, &[rows, 1], f64::NAN)?;
    let mut out = filled(device, &[rows, WIDE], f64::NAN)?;
    let text = {
        let call = WideLayers::call(&x, &up, &down, &bias, twist, &mut totals, &mut out);
        let call = call.pin(&config);
        call.launch().and_then(|()| call.explain())?
    };
    let weights = [&values(&up)?[..], &values(&down)?, &values(&bias)?];
    let (expected_totals, sums): (Vec<_>, Vec<_>) =
        values(&x)?.chunks(WIDTH).map(|x| wide_reference(x, weights, twist)).unzip();
    assert_same(&totals, expected_totals);
    assert_same(&out, sums.concat());
    Ok(text.contains("wgmma.m64").then(|| text.contains("the first warpgroup")))
}

#[test]
fn the_first_warpgroup_hands_its_weights_to_those_that_share_a_wide_accumulator() {
    on_each_device(|device| {
        for (twist, config) in [(PLAIN, [8, 1]), (PLAIN, [16, 3]), (ADDS_BIAS, [8, 2])] {
            assert_ne!(check_wide(device, twist, config)?, Some(false));
        }
        // The first one's part would end with all the scores still needed, so each computes them.
        for twist in [STORES_MAXIMA, READS_SUM] {
            assert_ne!(check_wide(device, twist, [8, 2])?, Some(true));
        }
        Ok(())
    });
}

#[test]
fn the_first_warpgroup_exchanges_among_its_own_warps() {
    on_each_device(|device| {
        assert_ne!(check_wide(device, REDUCES_COLUMNS, [8, 2])?, Some(false));
        Ok(())
    });
}
