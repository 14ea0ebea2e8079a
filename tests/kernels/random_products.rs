//! Seeded random programs with `dot`s, in random configs, against sums on the host. Their inputs are small whole
//! numbers, so every order of summation gives the same result. `NINETOOTH_TEST_CASES` sets how many.

use std::cell::RefCell;

use ninetooth::arrange::{along, matrix_product};
use ninetooth::prelude::*;
use ninetooth::report::Route;
use ninetooth::{Call, ErrorKind, Result, ops};
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

use crate::support::*;

/// One seed on one device.
struct Case<'a> {
    device: &'a Device,
    random: SmallRng,
}

impl Case<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    fn digits<T: Element>(&mut self, shape: &[usize]) -> Result<Tensor<T>> {
        digits(self.device, shape, self.random.random())
    }

    /// A matrix that is row-major or column-major.
    fn matrix<T: Element>(&mut self, rows: usize, columns: usize) -> Result<Tensor<T>> {
        match self.random.random() {
            true => self.digits(&[rows, columns]),
            false => self.digits(&[columns, rows])?.transpose(0, 1),
        }
    }

    /// One of the configs that the cost model likes best.
    fn config(&mut self, call: Call<'_, impl Fn()>) -> Result<Config> {
        let configs = call.configs()?;
        let config = configs[..configs.len().min(300)].choose(&mut self.random).unwrap().clone();
        println!("{config}");
        Ok(config)
    }
}

fn for_each_case(count: usize, test: impl Fn(&mut Case<'_>) -> Result<()>) {
    on_devices(&["sm_80", "sm_90a"], |device| {
        for seed in 0..cases(if on_real_gpu() { 3 * count } else { count }) as u64 {
            println!("seed {seed}");
            match test(&mut Case { device, random: generator(seed) }) {
                // Ranking only estimates shared memory.
                Err(error)
                    if error.kind() == ErrorKind::Config
                        && error.to_string().contains("shared memory") => {}
                outcome => outcome?,
            }
        }
        Ok(())
    });
}

/// The routes of all accesses that some launches make.
fn routes(device: &Device, launch: impl FnMut() -> Result<()>) -> Result<Vec<Route>> {
    let applies = device.report(launch)?.into_iter().flat_map(|launch| launch.applies);
    Ok(applies.flat_map(|apply| apply.accesses).map(|access| access.route).collect())
}

#[kernel]
fn with_epilogue<T: Float>(
    #[shape(m, k)] a: &Tensor<T>,
    #[shape(k, n)] b: &Tensor<T>,
    #[shape(n)] bias: &Tensor<T>,
    #[constexpr] starts_from_bias: bool,
    #[constexpr] has_second_sum: bool,
    #[shape(m, n)] out: &mut Tensor<f32>,
) {
    apply(matrix_product(a, b, out), |a, b, out| {
        let bias = bias.tile(out.size(1)).at(program_id(1)).load().to::<T::Acc>();
        let mut sum =
            if starts_from_bias { bias.broadcast(out.shape()) } else { zeros(out.shape()) };
        let mut second = zeros::<T::Acc>(out.shape());
        for i in 0..a.size(0) {
            sum += dot(a.at(i).load(), b.at(i).load());
            if has_second_sum {
                second += dot(a.at(i).load().abs(), b.at(i).load());
            }
        }
        out.store((sum + bias).max(0.0) - second);
    });
}

#[test]
fn split_k_keeps_initial_values_and_epilogues() {
    fn check<T: Float>(case: &mut Case<'_>) -> Result<()> {
        let sizes @ [m, n, k] =
            [case.pick(&[1, 16, 40, 72]), case.pick(&[8, 33, 96]), case.pick(&[0, 24, 200, 333])];
        let [starts_from_bias, has_second_sum] = case.random.random();
        let (a, b) = (case.matrix::<T>(m, k)?, case.matrix::<T>(k, n)?);
        let (bias, mut out) = (case.digits::<T>(&[n])?, case.matrix(m, n)?);
        let splits = Config::new()
            .with("splits", case.pick(&[2, 3, 7, 16]))
            .with("wave", case.pick(&[1, 1, 2, 3, 5]))
            .with("bk", case.pick(&[16, 32]));
        let config = case.config(
            WithEpilogue::call(&a, &b, &bias, starts_from_bias, has_second_sum, &mut out)
                .pin(&splits),
        )?;
        let mut launch = || {
            WithEpilogue::call(&a, &b, &bias, starts_from_bias, has_second_sum, &mut out)
                .pin(&config)
                .launch()
        };
        launch()?;
        if !case.device.is_cpu() && k >= 200 && config.get("wave").is_none() {
            assert_eq!(case.device.report(launch)?[0].applies.len(), 2);
        }
        let [a, b, bias] = [values(&a)?, values(&b)?, values(&bias)?];
        let magnitudes: Vec<_> =
            a.iter().map(|a| if has_second_sum { a.abs() } else { 0.0 }).collect();
        let sums = multiplied(&a, &b, sizes).into_iter().zip(multiplied(&magnitudes, &b, sizes));
        let biases =
            bias.iter().cycle().map(|bias| if starts_from_bias { 2.0 * bias } else { *bias });
        assert_same(
            &out,
            sums.zip(biases).map(|((sum, second), bias)| (sum + bias).max(0.0) - second),
        );
        Ok(())
    }
    for_each_case(14, |case| {
        case.pick(&[check::<f16> as fn(&mut Case<'_>) -> _, check::<bf16>, check::<f64>])(case)
    });
}

/// Each step of K has a scale for each row, and the first few have a factor for all. The loop also carries the largest of its products.
#[kernel]
fn scaled_steps<T: Number<Acc = f32>>(
    #[shape(m, k)] a: &Tensor<T>,
    #[shape(k, n)] b: &Tensor<T>,
    #[shape(m, _)] scales: &Tensor<f32>,
    factors: &Tensor<f32>,
    first: usize,
    #[shape(m, n)] out: &mut Tensor<f32>,
) {
    let [bm, bn] = ["bm", "bn"].map(|name| block_size_in(name, 16..=128));
    apply(out.tile((bm, bn)), |out| {
        let (a, b, scales) = (a.tile((bm, 32)), b.tile((32, bn)), scales.tile((bm, 1)));
        let (mut sum, mut largest) = (zeros::<f32>(out.shape()), zeros::<f32>(out.shape()));
        for i in first..a.size(1) {
            let part = dot(a.at((program_id(0), i)).load(), b.at((i, program_id(1))).load());
            sum += part * scales.at((program_id(0), i)).load() * factors.at(i).load().or(2.0);
            largest = largest.max(part);
        }
        out.store(sum + largest);
    });
}

#[test]
fn unrolled_loops_and_jammed_programs_come_in_any_number() {
    fn check<T: Number<Acc = f32>>(case: &mut Case<'_>) -> Result<()> {
        let [m, n, k] = [
            case.pick(&[16, 70, 128]),
            case.pick(&[24, 64]),
            case.pick(&[0, 32, 64, 80, 160, 200]),
        ];
        let first = case.pick(&[0, 0, 1, 3]);
        let (a, b) = (case.matrix::<T>(m, k)?, case.matrix::<T>(k, n)?);
        let (scales, mut out) = (case.matrix(m, 7)?, case.matrix(m, n)?);
        let with_factor = case.pick(&[2, 4, 7]);
        let factors = case.digits(&[with_factor])?;
        let [unroll, jam] = case.pick(&[[2, 1], [1, 2], [1, 2], [2, 2]]);
        let pinned = Config::new().with("unroll", unroll).with("jam", jam);
        let config = case
            .config(ScaledSteps::call(&a, &b, &scales, &factors, first, &mut out).pin(&pinned))?;
        ScaledSteps::call(&a, &b, &scales, &factors, first, &mut out).pin(&config).launch()?;
        let [a, b, scales, factors] =
            [values(&a)?, values(&b)?, values(&scales)?, values(&factors)?];
        let element = |at: Vec<usize>| {
            let part = |step: usize| -> f64 {
                (32 * step..k.min(32 * step + 32))
                    .map(|i| a[at[0] * k + i] * b[i * n + at[1]])
                    .sum()
            };
            let steps = first..k.div_ceil(32);
            let scale = |step: usize| scales[at[0] * 7 + step] * factors.get(step).unwrap_or(&2.0);
            let sum: f64 = steps.clone().map(|step| part(step) * scale(step)).sum();
            sum + steps.map(part).fold(0.0, f64::max)
        };
        assert_same(&out, positions(&[m, n]).map(element));
        Ok(())
    }
    for_each_case(20, |case| {
        case.pick(&[check::<bf16> as fn(&mut Case<'_>) -> _, check::<F8E4M3>])(case)
    });
}

/// The tiles of row `r` skip `r` steps of K, and each tile is doubled if the flag of its column is set, or the first.
#[kernel]
fn triangular(
    #[shape(m, k)] a: &Tensor<f16>,
    #[shape(k, n)] b: &Tensor<f16>,
    #[shape(_)] flags: &Tensor<bool>,
    #[constexpr] shares_flag: bool,
    #[shape(m, n)] out: &mut Tensor<f32>,
) {
    apply(out.tile((64, 32)), |out| {
        let (a, b) = (a.tile((64, 32)), b.tile((32, 32)));
        let mut sum = zeros::<f32>(out.shape());
        for i in program_id(0)..a.size(1) {
            sum += dot(a.at((program_id(0), i)).load(), b.at((i, program_id(1))).load());
        }
        if flags.at(program_id(1) * usize::from(!shares_flag)).load() {
            sum *= 2.0;
        }
        out.store(sum);
    });
}

#[test]
fn jammed_programs_keep_their_own_trip_counts_and_branches() {
    for_each_case(8, |case| {
        let [m, n, k] = [case.pick(&[40, 130]), case.pick(&[24, 64, 88]), case.pick(&[40, 160])];
        let (a, b) = (case.matrix::<f16>(m, k)?, case.matrix::<f16>(k, n)?);
        let (flags, shares_flag): ([bool; 3], bool) = case.random.random();
        let (on_device, mut out) = (vector(case.device, &flags)?, case.matrix(m, n)?);
        let jammed = Config::new().with("jam", 2);
        let config =
            case.config(Triangular::call(&a, &b, &on_device, shares_flag, &mut out).pin(&jammed))?;
        Triangular::call(&a, &b, &on_device, shares_flag, &mut out).pin(&config).launch()?;
        let [a, b] = [values(&a)?, values(&b)?];
        let element = |at: Vec<usize>| {
            let terms = (at[0] / 64 * 32..k).map(|i| a[at[0] * k + i] * b[i * n + at[1]]);
            let is_doubled = flags[if shares_flag { 0 } else { at[1] / 32 }];
            terms.sum::<f64>() * if is_doubled { 2.0 } else { 1.0 }
        };
        assert_same(&out, positions(&[m, n]).map(element));
        Ok(())
    });
}

/// `a` times the first `length` rows of a sequence whose rows are in pages.
#[kernel]
fn paged(
    #[shape(m, k)] a: &Tensor<f16>,
    #[shape(_, const page, n)] cache: &Tensor<f16>,
    #[shape(_)] table: &Tensor<i32>,
    #[shape(1)] length: &Tensor<i32>,
    #[shape(m, n)] out: &mut Tensor<f32>,
) {
    let [bm, bn, bk] = ["bm", "bn", "bk"].map(|name| block_size_in(name, 16..=128));
    apply(out.tile((bm, bn)), |out| {
        let rows =
            cache.allow_out_of_range().lookup(0, table).flatten(..2).limit(0, length.at(0).load());
        let (a, rows) = (a.tile((bm, bk)), rows.tile((bk, bn)));
        let mut sum = zeros::<f32>(out.shape());
        for i in 0..rows.size(0) {
            sum += dot(a.at((program_id(0), i)).load(), rows.at((i, program_id(1))).load());
        }
        out.store(sum);
    });
}

#[test]
fn pages_end_at_their_length_and_may_be_missing() {
    let seen = RefCell::new(Vec::new());
    for_each_case(14, |case| {
        let [m, n, page] =
            [case.pick(&[16, 70]), case.pick(&[24, 64, 128]), case.pick(&[4, 8, 16, 16, 24, 32])];
        let k = 12 * page;
        let length = case.random.random_range(0..=k);
        let mut table: Vec<i32> = (0..12).map(|_| case.random.random_range(-1..7)).collect();
        let mut cache = values(&case.digits::<f16>(&[7, page, n])?)?;
        // What follows the sequence in its last page must not be read.
        if let Some(last) = table.get_mut(length / page) {
            *last = 7;
        }
        cache.extend((0..page * n).map(|at| if at / n < length % page { 1.0 } else { f64::NAN }));
        let row = |i: usize| match usize::try_from(table[i / page]) {
            Ok(own) if i < length => cache[(own * page + i % page) * n..][..n].to_vec(),
            _ => vec![0.0; n],
        };
        let sequence: Vec<_> = (0..k).flat_map(row).collect();
        let (a, cache) = (case.matrix(m, k)?, tensor(case.device, &[8, page, n], cache.clone())?);
        let [table, length] =
            [vector(case.device, &table)?, vector(case.device, &[length as i32])?];
        let mut out = case.digits(&[m, n])?;
        let rows = Config::new().with("bm", case.pick(&[16, 64, 64, 64]));
        let config = case.config(Paged::call(&a, &cache, &table, &length, &mut out).pin(&rows))?;
        let mut launch =
            || Paged::call(&a, &cache, &table, &length, &mut out).pin(&config).launch();
        launch()?;
        seen.borrow_mut().extend(routes(case.device, launch)?);
        assert_same(&out, multiplied(&values(&a)?, &sequence, [m, n, k]));
        Ok(())
    });
    assert_used_with_tma(&seen.borrow(), |route| matches!(route, Route::TmaPages { .. }));
}

fn assert_used_with_tma(routes: &[Route], is_wanted: impl Fn(&Route) -> bool) {
    let has_tma = routes.iter().any(|route| matches!(route, Route::Tma { .. }));
    assert!(!has_tma || routes.iter().filter(|route| is_wanted(route)).count() >= 3, "{routes:?}");
}

#[test]
fn windows_of_any_geometry() {
    let seen = RefCell::new(Vec::new());
    for_each_case(14, |case| {
        let [n, c, k, groups] = [
            case.pick(&[1, 2, 3]),
            case.pick(&[16, 32, 48, 64]),
            case.pick(&[16, 40]),
            case.pick(&[1, 1, 2]),
        ];
        let mut pair = |choices: &[usize]| [case.pick(choices), case.pick(choices)];
        let [taps, stride, padding, dilation] =
            [pair(&[1, 2, 3]), pair(&[1, 2, 3]), pair(&[0, 1, 2]), pair(&[1, 2])];
        let [h, w] = pair(&[5, 6, 9]);
        let settings = ops::Conv::default()
            .stride(stride.map(|x| x as u16))
            .padding(padding.map(|x| x as u16))
            .dilation(dilation.map(|x| x as u16))
            .groups(groups);
        let x = case.digits::<f16>(&[n, groups * c, h, w])?;
        let weight = tensor::<f16>(
            case.device,
            &[k, c, taps[0], taps[1]],
            (0..).map(|at| f64::from(at * at % 7 % 3 - 1)),
        )?;
        let count = |axis: usize| {
            ([h, w][axis] + 2 * padding[axis] - dilation[axis] * (taps[axis] - 1) - 1)
                / stride[axis]
                + 1
        };
        let shape = [n, k, count(0), count(1)];
        let [pixels, filters] = [values(&x)?, values(&weight)?];
        let expected = positions(&shape).map(|at| {
            let term = |tap: Vec<usize>| {
                let along = |axis: usize| {
                    (at[2 + axis] * stride[axis] + tap[1 + axis] * dilation[axis])
                        .checked_sub(padding[axis])
                        .filter(|&place| place < [h, w][axis])
                };
                let pixel = flat_index(
                    &[at[0], at[1] / (k / groups) * c + tap[0], along(0)?, along(1)?],
                    x.shape(),
                );
                Some(
                    pixels[pixel]
                        * filters[flat_index(&[at[1], tap[0], tap[1], tap[2]], weight.shape())],
                )
            };
            positions(&weight.shape()[1..]).filter_map(term).sum::<f64>()
        });
        let [x, weight] = [channels_last(&x)?, channels_last(&weight)?];
        let mut out = Tensor::empty(case.device, &shape[..])?;
        let mut launch = || ops::conv2d(&x, &weight, None, settings, &mut out);
        launch()?;
        seen.borrow_mut().extend(routes(case.device, launch)?);
        assert_same(&out, expected);
        Ok(())
    });
    assert_used_with_tma(&seen.borrow(), |route| *route == Route::TmaWindows);
}

/// Each group's rows of `x` times its own weights, stored in place or added to the first rows of `totals`.
#[kernel]
fn grouped<T: Float>(
    #[shape(rows, k)] x: &Tensor<T>,
    #[shape(groups, k, n)] weights: &Tensor<T>,
    #[shape(groups + 1)] offsets: &Tensor<i32>,
    #[shape(rows, n)] totals: Option<&mut Tensor<f32>>,
    #[shape(rows, n)] out: &mut Tensor<f32>,
) {
    apply(matrix_product(x.jagged(0, offsets), weights, out.jagged(0, offsets)), |a, b, out| {
        let mut sum = zeros::<T::Acc>(out.shape());
        for i in 0..a.size(0) {
            sum += dot(a.at(i).load(), b.at(i).load());
        }
        out.store(sum);
        if let Some(totals) = totals {
            totals.tile(out.shape()).at((program_id(1), program_id(2))).atomic_add(sum.to::<f32>());
        }
    });
}

#[test]
fn jagged_groups_write_only_their_own_rows() {
    for_each_case(10, |case| {
        let [groups, n, k] =
            [case.pick(&[1, 3, 40]), case.pick(&[16, 72, 100]), case.pick(&[16, 80])];
        let mut offsets = vec![case.pick(&[0, 5])];
        for group in 0..groups {
            offsets.push(
                offsets[group] + if group % 8 < 3 { case.pick(&[0, 1, 7, 64, 70]) } else { 0 },
            );
        }
        let rows = offsets[groups] + 3;
        let is_used = |row: usize| (offsets[0]..offsets[groups]).contains(&row);
        let mut inputs = values(&case.digits::<f16>(&[rows, k])?)?;
        inputs
            .chunks_mut(k)
            .enumerate()
            .filter(|&(row, _)| !is_used(row))
            .for_each(|(_, row)| row.fill(f64::NAN));
        let (x, weights) = (
            tensor::<f16>(case.device, &[rows, k], inputs.clone())?,
            case.digits(&[groups, k, n])?,
        );
        let [mut out, mut totals] =
            [filled(case.device, &[rows, n], 0.5)?, filled(case.device, &[rows, n], 0.5)?];
        let on_device =
            vector(case.device, &Vec::from_iter(offsets.iter().map(|&offset| offset as i32)))?;
        let adds = case.random.random::<bool>();
        let config = case.config(Grouped::call(
            &x,
            &weights,
            &on_device,
            adds.then_some(&mut totals),
            &mut out,
        ))?;
        Grouped::call(&x, &weights, &on_device, adds.then_some(&mut totals), &mut out)
            .pin(&config)
            .launch()?;
        let [mut stored, mut added] = [(); 2].map(|()| vec![0.5; rows * n]);
        for (range, weights) in offsets.windows(2).zip(values(&weights)?.chunks(k * n)) {
            let product = multiplied(
                &inputs[range[0] * k..range[1] * k],
                weights,
                [range[1] - range[0], n, k],
            );
            stored[range[0] * n..range[1] * n].copy_from_slice(&product);
            added.iter_mut().zip(product).filter(|_| adds).for_each(|(total, term)| *total += term);
        }
        assert_same(&out, stored);
        assert_same(&totals, added);
        Ok(())
    });
}

/// `x` times the transpose of weights that are two bit fields of each byte, or the transpose of that.
#[kernel]
fn unpacked<T: Float>(
    #[shape(m, 2 * bytes)] x: &Tensor<T>,
    #[shape(n, bytes)] weights: &Tensor<u8>,
    #[constexpr] shift: i32,
    #[constexpr] mask: i32,
    #[constexpr] is_left: bool,
    #[shape(m, n)] out: &mut Tensor<f32>,
) {
    let [bm, bn, bk] = ["bm", "bn", "bk"].map(|name| block_size_in(name, 16..=128));
    let x = along(x.tile((bm, bk)), 1);
    let weights = weights.tile((bn, bk / 2));
    apply((x.expand(out.tile((bm, bn)).shape()), out.tile((bm, bn))), |x, out| {
        let mut sum = zeros::<T::Acc>(());
        for i in 0..x.size(0) {
            let bytes = weights.at((program_id(1), i)).load();
            let [even, odd] =
                [bytes & mask, (bytes >> shift) & mask].map(|field| field.to::<T>() - 4.0);
            let (x, weights) = (x.at(i).load(), even.join(odd).reshape((bn, bk)));
            sum += if is_left { dot(weights, x.transpose()) } else { dot(x, weights.transpose()) };
        }
        out.store(if is_left { sum.transpose() } else { sum });
    });
}

#[test]
fn bit_fields_are_either_operand() {
    fn check<T: Float>(case: &mut Case<'_>) -> Result<()> {
        let [m, n, bytes] =
            [case.pick(&[3, 16, 80]), case.pick(&[20, 64, 128]), case.pick(&[7, 32, 80])];
        let (shift, mask, is_left) =
            (case.pick(&[1, 4, 5]), case.pick(&[3, 6, 15, 127]), case.random.random());
        let packed: Vec<u8> = (0..n * bytes).map(|_| case.random.random()).collect();
        let (x, weights) = (
            case.digits::<T>(&[m, 2 * bytes])?,
            Tensor::from_slice(case.device, [n, bytes], &packed)?,
        );
        let mut out = case.digits(&[m, n])?;
        let config = case.config(Unpacked::call(&x, &weights, shift, mask, is_left, &mut out))?;
        Unpacked::call(&x, &weights, shift, mask, is_left, &mut out).pin(&config).launch()?;
        let weight = |at: Vec<usize>| {
            f64::from(
                i32::from(packed[at[1] * bytes + at[0] / 2]) >> (at[0] as i32 % 2 * shift) & mask,
            ) - 4.0
        };
        assert_same(
            &out,
            multiplied(
                &values(&x)?,
                &Vec::from_iter(positions(&[2 * bytes, n]).map(weight)),
                [m, n, 2 * bytes],
            ),
        );
        Ok(())
    }
    for_each_case(10, |case| {
        case.pick(&[check::<f16> as fn(&mut Case<'_>) -> _, check::<bf16>])(case)
    });
}
