//! Operations across the elements of a tile, under many layouts, and random numbers.

use ninetooth::arrange::elements;
use ninetooth::prelude::*;
use ninetooth::{Closure, Result, fast_random, philox};

use crate::support::*;

type Function<T, U> = Closure<Tile<T>, Tile<U>>;

#[kernel]
fn whole<T: Element, U: Element>(
    x: &Tensor<T>,
    #[constexpr] f: &Function<T, U>,
    out: &mut Tensor<U>,
) {
    apply(out.tile((.., ..)), |out| out.store(f.call(x.load())));
}

const SHAPES: [[usize; 2]; 6] = [[1, 1], [3, 5], [2, 300], [64, 32], [40, 9], [1, 1024]];

/// Compares `f`, on matrices and on their transposes, with a function of each row.
fn check_rows<T: Element, U: Element>(
    device: &Device,
    f: fn(Tile<T>, isize) -> Tile<U>,
    reference: fn(&[f64]) -> Vec<f64>,
) -> Result<()> {
    let (along, down) = (
        Closure::new(move |x| f(x, 1)),
        Closure::new(move |x: Tile<T>| f(x.transpose(), 0).transpose()),
    );
    for (seed, [m, n]) in (0..).zip(SHAPES) {
        let x = digits::<T>(device, &[m, n], seed)?;
        let expected: Vec<_> = values(&x)?.chunks(n).flat_map(reference).collect();
        for (f, warps) in [(&along, 1), (&along, 8), (&down, 2)] {
            let mut out = Tensor::empty(device, [m, expected.len() / m])?;
            Whole::call(&x, f, &mut out).pin(&Config::new().with("warps", warps)).launch()?;
            assert_same(&out, expected.iter().copied());
        }
    }
    Ok(())
}

fn first(row: &[f64], best: fn(f64, f64) -> f64) -> Vec<f64> {
    let best = row.iter().copied().reduce(best).unwrap();
    vec![row.iter().position(|&value| value == best).unwrap() as f64]
}

#[test]
fn reductions() {
    on_each_device(|device| {
        check_rows::<i8, i32>(device, Tile::sum, |row| vec![row.iter().sum()])?;
        check_rows::<bool, i32>(device, Tile::sum, |row| vec![row.iter().sum()])?;
        check_rows::<f64, f64>(device, Tile::amin, |row| {
            vec![row.iter().copied().fold(f64::MAX, f64::min)]
        })?;
        check_rows::<bf16, i64>(device, Tile::argmax, |row| first(row, f64::max))?;
        check_rows::<i64, i64>(device, Tile::argmin, |row| first(row, f64::min))?;
        check_rows::<i16, bool>(
            device,
            |x, dim| reduce(x.gt(8), dim, scalar(false), |a, b| a ^ b),
            |row| vec![(row.iter().filter(|&&value| value > 8.0).count() % 2) as f64],
        )
    });
}

#[test]
fn scans() {
    /// The latest value that is not negative, which depends on the order.
    #[application]
    fn latest(x: Tile<i16>, dim: isize) -> Tile<i16> {
        scan(x, dim, scalar(-1), |earlier, later| if later >= 0 { later } else { earlier }).max(0)
    }

    on_each_device(|device| {
        check_rows::<f16, f32>(device, Tile::cumsum, |row| running(row, |sum, value| sum + value))?;
        check_rows(device, latest, |row| {
            running(row, |last, value| if value >= 0.0 { value } else { last })
        })
    });
}

#[test]
fn sorts() {
    fn order(row: &[f64]) -> Vec<f64> {
        let mut order: Vec<_> = (0..row.len()).collect();
        order.sort_by(|&a, &b| row[a].total_cmp(&row[b]));
        order.into_iter().map(|index| index as f64).collect()
    }
    on_each_device(|device| {
        check_rows::<f16, f16>(device, Tile::sort, |row| {
            order(row).iter().map(|&index| row[index as usize]).collect()
        })?;
        check_rows::<i64, i64>(device, Tile::argsort, order)?;
        let (specials, mut out) = (
            [f64::NAN, 0.0, f64::INFINITY, -0.0, -1e-310, f64::NEG_INFINITY],
            Tensor::empty(device, [1, 6])?,
        );
        whole::<f64, i64>(
            &tensor(device, &[1, 6], specials)?,
            &Closure::new(|x: Tile<f64>| x.argsort(1)),
            &mut out,
        )?;
        assert_eq!(out.to_vec()?, [5, 4, 1, 3, 2, 0]);
        Ok(())
    });
}

#[test]
fn shape_operations() {
    on_each_device(|device| {
        check_rows::<u8, u8>(device, Tile::flip, |row| row.iter().rev().copied().collect())?;
        check_rows::<i64, i64>(
            device,
            |x, dim| x.take(dim, x).or(99),
            |row| {
                row.iter()
                    .map(|&index| row.get(index as isize as usize).copied().unwrap_or(99.0))
                    .collect()
            },
        )?;
        let swap_pairs = Closure::new(|x: Tile<f16>| {
            let (even, odd) = x.reshape((x.size(0), .., 2)).split();
            odd.join(even).reshape(x.shape())
        });
        let rotate = Closure::new(|x: Tile<f16>| {
            x.reshape((x.size(0), 2, ..)).permute((2, 0, 1)).reshape(x.shape())
        });
        for [m, n] in [[3, 6], [16, 64], [5, 22]] {
            let (x, mut out) = (counting::<f16>(device, &[m, n])?, Tensor::empty(device, [m, n])?);
            whole(&x, &swap_pairs, &mut out)?;
            assert_same(&out, (0..m * n).map(|at| (at ^ 1) as f64));
            whole(&x, &rotate, &mut out)?;
            assert_same(&out, values(&x.reshape([m, 2, n / 2])?.permute([2, 0, 1])?)?);
        }
        Ok(())
    });
}

#[test]
fn philox_gives_the_published_words() {
    #[kernel]
    fn words(seed: u64, #[shape(4)] out: &mut Tensor<u32>) {
        apply(out.tile(4), |out| {
            for (index, word) in philox(seed, scalar(0)).into_iter().enumerate() {
                out.at(index).store(word);
            }
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::empty(device, [4])?;
        words(0, &mut out)?;
        // The known answer of Random123 for a counter and key of zeros.
        assert_eq!(out.to_vec()?, [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        Ok(())
    });
}

#[test]
fn fast_random_takes_all_four_words() {
    #[kernel]
    fn draws(seed: u64, #[shape(n)] places: &Tensor<i64>, #[shape(2, n)] out: &mut Tensor<f32>) {
        let [by_position, by_place] = [0, 1].map(|row| out.index(0, row).tile(512));
        apply((places.tile(512), by_position, by_place), |places, by_position, by_place| {
            by_position.store(fast_random(seed, places.position()));
            by_place.store(fast_random(seed, places.load()));
        });
    }
    on_each_device(|device| {
        let places: Vec<_> = (0..600).map(|at| at * 0x1234_5679).collect();
        let mut out = Tensor::empty(device, [2, 600])?;
        draws(7, &vector(device, &places)?, &mut out)?;
        assert_same(&out, (0..600).chain(places).map(|at| fast_uniform(7, at as u64)));
        Ok(())
    });
}

#[test]
fn what_neighbours_share_is_right_for_runs_of_any_length() {
    #[kernel]
    fn runs(#[constexpr] a: usize, #[constexpr] b: usize, shift: usize, out: &mut Tensor<i32>) {
        apply(out.tile((4, 192)), |out| {
            let [first, second] = [a, b].map(|length| (arange(192) / length).wrap::<i32>());
            let shifted = ((arange(192) + shift) / a).wrap::<i32>();
            let row = arange(4).unsqueeze(1).wrap::<i32>();
            out.store(((first * first) ^ row) * 7 + (first ^ second) + (first ^ shifted) * 1000);
        });
    }
    on_each_device(|device| {
        for lengths @ [a, b] in [[2, 2], [4, 8], [4, 2], [3, 4], [5, 5], [64, 4]] {
            let mut out = Tensor::empty(device, [4, 190])?;
            runs(a as usize, b as usize, 1, &mut out)?;
            let expected = (0..4 * 190).map(|at| {
                let (row, column) = (at / 190, at % 190);
                let [first, second, shifted] = [column / a, column / b, (column + 1) / a];
                ((first * first) ^ row) * 7 + (first ^ second) + (first ^ shifted) * 1000
            });
            assert_eq!(out.to_vec()?, Vec::from_iter(expected), "{lengths:?}");
        }
        Ok(())
    });
}

pub fn uniform(seed: u64, position: u64) -> f64 {
    uniform_words(seed, position)[0]
}

pub fn fast_uniform(seed: u64, position: u64) -> f64 {
    uniform_words(seed, position / 4)[position as usize % 4]
}

/// Philox4x32-10, as its paper gives it.
fn uniform_words(seed: u64, position: u64) -> [f64; 4] {
    let (mut key, mut words) =
        ([seed as u32, (seed >> 32) as u32], [position as u32, (position >> 32) as u32, 0, 0]);
    for _ in 0..10 {
        let [a, b] = [(words[0], 0xd251_1f53u64), (words[2], 0xcd9e_8d57)]
            .map(|(word, factor)| u64::from(word) * factor);
        words = [
            (b >> 32) as u32 ^ words[1] ^ key[0],
            b as u32,
            (a >> 32) as u32 ^ words[3] ^ key[1],
            a as u32,
        ];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    words.map(|word| f64::from(word >> 8) / f64::from(1 << 24))
}

#[test]
fn random_numbers_follow_the_logical_position() {
    #[kernel]
    fn draw(seed: u64, #[constexpr] normal: bool, out: &mut Tensor<f32>) {
        apply(elements(out), |out| {
            out.store(if normal {
                random_normal(seed, out.position())
            } else {
                random(seed, out.position())
            })
        });
    }
    on_each_device(|device| {
        let seed = 0x1234_5678_9abc_def0;
        for (block, mut out) in [
            (16, Tensor::empty(device, [9, 11])?),
            (256, Tensor::empty(device, [11, 9])?.transpose(0, 1)?),
        ] {
            Draw::call(seed, false, &mut out).pin(&Config::new().with("block", block)).launch()?;
            assert_same(&out, (0..99).map(|position| uniform(seed, position)));
        }
        let mut out = Tensor::empty(device, [10_000])?;
        draw(seed, true, &mut out)?;
        let moment = |power| values(&out).unwrap().iter().map(|x| x.powi(power)).sum::<f64>() / 1e4;
        assert_within(&[moment(1), moment(2), moment(4) / 3.0], &[0.0, 1.0, 1.0], (0.0, 0.08));
        Ok(())
    });
}
