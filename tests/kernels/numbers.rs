//! Arithmetic, conversions and the error bounds of functions, against Rust's.

use ninetooth::arrange::elements;
use ninetooth::ops::alloc;
use ninetooth::prelude::*;
use ninetooth::{Closure, DType, Result};
use rand::RngExt;

use crate::support::*;

type Function<T, U> = Closure<(Tile<T>, Tile<T>), Tile<U>>;

#[kernel]
fn pairwise<T: Element, U: Element>(
    a: &Tensor<T>,
    b: &Tensor<T>,
    #[constexpr] f: &Function<T, U>,
    out: &mut Tensor<U>,
) {
    apply((elements(a), elements(b), elements(out)), |a, b, out| {
        out.store(f.call((a.load(), b.load())))
    });
}

fn run<T: Element, U: Element>(
    device: &Device,
    pairs: &[(T, T)],
    f: impl Fn(Tile<T>, Tile<T>) -> Tile<U> + Send + Sync + 'static,
) -> Result<Tensor<U>> {
    let ((a, b), mut out): ((Vec<_>, Vec<_>), _) =
        (pairs.iter().copied().unzip(), Tensor::empty(device, [pairs.len()])?);
    pairwise(
        &vector(device, &a)?,
        &vector(device, &b)?,
        &Closure::new(move |(a, b)| f(a, b)),
        &mut out,
    )
    .map(|()| out)
}

fn all_pairs<T: Copy>(values: &[T]) -> Vec<(T, T)> {
    values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).collect()
}

macro_rules! integers {
    ($($name:ident: $type:ty),*) => {$(
        #[test]
        fn $name() {
            type Case = (fn(Tile<$type>, Tile<$type>) -> Tile<$type>, fn($type, $type) -> $type);
            let cases: [Case; 9] = [
                (|a, b| a * b + a - b, |a, b| a.wrapping_mul(b).wrapping_add(a).wrapping_sub(b)),
                (|a, b| a / b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
                (|a, b| a % b, |a, b| if b == 0 { a } else { a.wrapping_rem(b) }),
                (|a, b| a << b, |a, b| a.wrapping_shl(b as u32)),
                (|a, b| a >> b, |a, b| a.wrapping_shr(b as u32)),
                (|a, b| (a & b) ^ (!a | -b), |a, b| (a & b) ^ (!a | b.wrapping_neg())),
                (|a, b| a.min(b) ^ a.max(7), |a, b| a.min(b) ^ a.max(7)),
                (|a, b| a.abs() + b.sign(), |a, b| (i128::from(a).abs() + i128::from(b).signum()) as $type),
                (|a, b| select(a.lt(b), a / 3, a.eq(b).to()), |a, b| if a < b { a / 3 } else { (a == b).into() }),
            ];
            let pairs = all_pairs(&[0, 1, 2, 3, 37, 100, -1i8 as $type, -5i8 as $type, <$type>::MIN, <$type>::MAX]);
            on_each_device(|device| {
                for (index, (f, reference)) in cases.into_iter().enumerate() {
                    let expected: Vec<_> = pairs.iter().map(|&(a, b)| reference(a, b)).collect();
                    assert_eq!(run(device, &pairs, f)?.to_vec()?, expected, "case {index}");
                }
                Ok(())
            });
        }
    )*};
}

integers!(i8_follows_rust: i8, u8_follows_rust: u8, i16_follows_rust: i16, u16_follows_rust: u16);
integers!(i32_follows_rust: i32, u32_follows_rust: u32, i64_follows_rust: i64, u64_follows_rust: u64);

const SPECIAL: [f64; 14] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.5,
    -3.5,
    3.0,
    -5.0,
    1e-40,
    6e4,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

fn check_floats<T: Float>(device: &Device) -> Result<()> {
    type Case<T> = (fn(Tile<T>, Tile<T>) -> Tile<T>, fn(f64, f64) -> f64);
    let cases: [Case<T>; 13] = [
        (|a, b| a + b, |a, b| a + b),
        (|a, b| a * -b, |a, b| a * -b),
        (|a, b| a / b, |a, b| a / b),
        (|a, b| a % b, |a, b| a % b),
        (|a, b| a.fma(b, a), |a, b| a.mul_add(b, a)),
        (|a, b| a.min(b), |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.min(b) }),
        (
            |a, b| a.clamp(b, 2.0),
            |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.max(b).min(2.0) },
        ),
        (|a, b| a.floor() * b.sign(), |a, b| a.floor() * if b == 0.0 { 0.0 } else { b.signum() }),
        (|a, _| a.ceil(), |a, _| a.ceil()),
        (|a, _| a.trunc().abs(), |a, _| a.trunc().abs()),
        (|a, _| a.round(), |a, _| a.round_ties_even()),
        (|a, _| a.sqrt(), |a, _| a.sqrt()),
        (
            |a, b| (a.is_nan() ^ b.is_finite() ^ a.le(b)).to(),
            |a, b| (a.is_nan() ^ b.is_finite() ^ (a <= b)).into(),
        ),
    ];
    let pairs = all_pairs(&SPECIAL.map(T::from_f64));
    for (index, (f, reference)) in cases.into_iter().enumerate() {
        println!("{} case {index}", T::DTYPE);
        assert_same(
            &run(device, &pairs, f)?,
            pairs.iter().map(|(a, b)| reference(a.to_f64(), b.to_f64())),
        );
    }
    Ok(())
}

#[test]
fn floats_round_as_ieee_says() {
    let checks =
        [check_floats::<f16>, check_floats::<bf16>, check_floats::<f32>, check_floats::<f64>];
    on_each_target(|device| checks.iter().try_for_each(|check| check(device)));
}

#[test]
fn division_is_the_same_for_literals_constexpr_sizes_and_loaded_values() {
    #[kernel]
    fn divide(
        loaded: &Tensor<i32>,
        #[constexpr] constant: i32,
        five: usize,
        #[shape(4, 3)] out: &mut Tensor<f32>,
    ) {
        apply(out.tile((4, 3)), |out| {
            for (row, x) in
                [scalar(-5), scalar(constant), loaded.at(0).load()].into_iter().enumerate()
            {
                out.at((row, 0)).store(x / 3);
                out.at((row, 1)).store(x % 3);
                out.at((row, 2)).store(x.to::<f32>() % 3.0);
            }
            out.at((3, 0)).store(-five / 3 + five / (five - 5));
            out.at((3, 1)).store(-five % 3);
            out.at((3, 2)).store(five % (five - 5) + five / -3 - 6);
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::empty(device, [4, 3])?;
        divide(&vector(device, &[-5])?, -5, 5, &mut out)?;
        assert_same(&out, [[-1.0, -2.0, -2.0]; 4].concat());
        Ok(())
    });
}

#[test]
fn dividing_a_row_by_one_number_rounds_as_ieee_says() {
    #[kernel]
    fn divide(
        #[shape(m, 512)] x: &Tensor<f32>,
        #[shape(m)] divisors: &Tensor<f32>,
        #[shape(m, 512)] out: &mut Tensor<f32>,
    ) {
        apply(
            (x.tile((1, 512)).squeeze(1), divisors, out.tile((1, 512)).squeeze(1)),
            |x, by, out| {
                out.store(x.load() / by.load());
            },
        );
    }
    let mut random = generator(7);
    let mut near = |exponent: i32| (random.random_range(1.0..2.0) * 2f64.powi(exponent)) as f32;
    let mut divisors = vec![0.0, -3.0, f32::INFINITY, f32::NAN, f32::MAX, 2f32.next_down()];
    divisors.extend([-140, -126, -125, -30, 0, 30, 124, 125].map(&mut near));
    // A warp decides for a whole row, so each row keeps to one magnitude.
    let exponents = [-149, -127, -110, -101, -100, -95, -3, 0, 2, 100, 126, 127];
    let (mut numerators, mut by) = (Vec::new(), Vec::new());
    for (&divisor, exponent) in divisors.iter().flat_map(|it| exponents.map(|own| (it, own))) {
        numerators.extend((0..508).map(|at| near(exponent) * [1.0, -1.0][at % 2]));
        numerators.extend([0.0, -0.0, f32::NAN, if exponent == 2 { f32::INFINITY } else { 0.0 }]);
        by.push(divisor);
    }
    on_each_device(|device| {
        let x = Tensor::from_slice(device, [by.len(), 512], &numerators)?;
        let mut out = Tensor::empty(device, x.shape())?;
        let divisors = Tensor::from_slice(device, [by.len()], &by)?;
        Divide::call(&x, &divisors, &mut out).pin(&Config::new().with("warps", 1)).launch()?;
        for (at, got) in out.to_vec()?.into_iter().enumerate() {
            let (x, by) = (numerators[at], by[at / 512]);
            let is_same = got.to_bits() == (x / by).to_bits() || got.is_nan() && (x / by).is_nan();
            assert!(is_same, "{x:e} / {by:e} gave {got:e}");
        }
        Ok(())
    });
}

#[test]
fn nan_wins_every_min_and_max() {
    on_each_target(|device| {
        for place in 0..5 {
            let x = tensor::<f32>(
                device,
                &[5],
                (0..5).map(|at| if at == place { f64::NAN } else { at.into() }),
            )?;
            assert_same(&alloc::max(&x, Some(0))?, [f64::NAN]);
            assert_same(&alloc::argmax(&x, None)?, [place.into()]);
            let pairs: Vec<_> = x.to_vec()?.into_iter().map(|x| (x, 1.0)).collect();
            assert_same(&run(device, &pairs, |a, _| a.amin(0))?, [f64::NAN; 5]);
        }
        for fold in [Tile::min, Tile::max] {
            assert_same(
                &run(device, &[(0f32, 0.0)], move |_, _| fold(scalar(f32::NAN), scalar(1.0)))?,
                [f64::NAN],
            );
            assert_same(
                &run(device, &[(0f32, 0.0)], move |_, _| fold(scalar(1.0), scalar(f32::NAN)))?,
                [f64::NAN],
            );
        }
        Ok(())
    });
}

/// Calls a macro with every element type.
macro_rules! each_type {
    ($each:ident) => {
        $each!(bool, i8, i16, i32, i64, u8, u16, u32, u64, F8E4M3, F8E5M2, f16, bf16, f32, f64)
    };
}

/// The value of `U` that is nearest, found by trying all of them where there are few.
fn nearest<U: Element>(value: f64) -> f64 {
    let (dtype, saturates) = (U::DTYPE, U::DTYPE.size() == 1);
    if !dtype.is_float()
        || dtype.size() > 2
        || value.is_nan()
        || dtype.size() == 2 && value.abs() >= 65504.0
    {
        return U::from_f64(value).to_f64();
    }
    let distance =
        |bits: &u64| (U::from_raw(*bits).to_f64() - value.clamp(-65504.0, 65504.0)).abs();
    let finite =
        (0..if saturates { 1 << 8 } else { 1 << 16 }).filter(|bits| distance(bits).is_finite());
    U::from_raw(
        finite
            .min_by(|a, b| distance(a).total_cmp(&distance(b)).then((a & 1).cmp(&(b & 1))))
            .unwrap(),
    )
    .to_f64()
}

#[test]
fn conversions_round_once_and_saturate() {
    fn check<T: Element, U: Element>(device: &Device) -> Result<()> {
        let ties = [
            1.0 + 2f64.powi(-11) + 2f64.powi(-40),
            1.0625,
            2049.0,
            257.0,
            16_842_753.0,
            0.003,
            -2e-5,
        ];
        let large = [200.0, -200.0, 464.0, 65520.0, 3e9, -3e9, 1e19, -1e19, 1e300];
        let inputs: Vec<_> =
            SPECIAL.into_iter().chain(ties).chain(large).map(T::from_f64).collect();
        let expected = inputs.iter().map(|x| U::from_f64(x.to_f64()).to_f64());
        println!("{} to {}", T::DTYPE, U::DTYPE);
        assert_same(
            &run::<T, U>(device, &all_pairs(&inputs)[..inputs.len()], |_, b| b.to())?,
            expected,
        );
        Ok(())
    }

    fn from<T: Element>(device: &Device) -> Result<()> {
        macro_rules! to {
            ($($type:ty),*) => { [$(check::<T, $type>),*].iter().try_for_each(|check| check(device)) };
        }
        each_type!(to)
    }

    macro_rules! all {
        ($($type:ty),*) => { on_each_target(|device| [$(from::<$type>),*].iter().try_for_each(|check| check(device))) };
    }
    each_type!(all);
}

#[test]
fn the_hosts_conversions_are_the_nearest_values() {
    for value in [
        1.0 + 2f64.powi(-11) + 2f64.powi(-40),
        1.0625,
        1.1875,
        2049.0,
        257.0,
        0.003,
        -2e-5,
        464.0,
        6e4,
    ] {
        let got = [
            <f16 as Element>::from_f64(value).to_f64(),
            <bf16 as Element>::from_f64(value).to_f64(),
        ];
        assert_eq!(got, [nearest::<f16>(value), nearest::<bf16>(value)]);
        let got = [
            <F8E4M3 as Element>::from_f64(value).to_f64(),
            <F8E5M2 as Element>::from_f64(value).to_f64(),
        ];
        assert_eq!(got, [nearest::<F8E4M3>(value), nearest::<F8E5M2>(value)]);
    }
    assert_eq!([2.5, 3.5, -2.7, 1e9, f64::NAN].map(i8::from_f64), [2, 4, -3, 127, 0]);
    assert_eq!([-1.0, 1e30].map(u64::from_f64), [0, u64::MAX]);
}

#[test]
fn every_fp8_value_survives_f32() {
    fn check<T: Float>(device: &Device) -> Result<()> {
        let all: Vec<_> = (0..256).map(T::from_raw).collect();
        let wide = alloc::cast::<T, f32>(&vector(device, &all)?)?;
        assert_same(&wide, all.iter().map(|value| value.to_f64()));
        assert_same(&alloc::cast::<f32, T>(&wide)?, all.iter().map(|value| value.to_f64()));
        Ok(())
    }
    on_each_target(|device| check::<F8E4M3>(device).and(check::<F8E5M2>(device)));
}

#[test]
fn bit_casts_and_wrapping_keep_bits() {
    on_each_device(|device| {
        assert_eq!(
            run(device, &[(1f32, -2.0)], |a, b| a.bitcast::<u32>() ^ b.bitcast())?.to_vec()?,
            [0xff80_0000]
        );
        assert_eq!(
            run(device, &[(300i32, -1)], |a, b| a.wrap::<u8>() ^ b.wrap())?.to_vec()?,
            [!44]
        );
        let above_a_tie = (1i64 << 62) + (1 << 54) + 1;
        assert_eq!(
            run(device, &[(above_a_tie, 0)], |a, _| a.to::<bf16>().bitcast::<u16>())?.to_vec()?,
            [0x5e81]
        );
        Ok(())
    });
}

/// The bounds of `docs/language.md`, in units of the type's epsilon times the result.
fn check_functions<T: Float>(device: &Device) -> Result<()> {
    type Case<T> = (fn(Tile<T>, Tile<T>) -> Tile<T>, fn(f64, f64) -> f64, fn(f64, f64) -> f64);
    let cases: [Case<T>; 16] = [
        (|x, _| x.rsqrt(), |x, _| x.sqrt().recip(), |_, _| 3.0),
        (|x, _| x.exp2(), |x, _| x.exp2(), |_, _| 3.0),
        (|x, _| x.exp(), |x, _| x.exp(), |_, _| 3.0),
        (|x, _| x.log(), |x, _| x.ln(), |_, _| 3.0),
        (|x, _| x.expm1(), |x, _| libm::expm1(x), |_, _| 3.0),
        (|x, _| x.log1p(), |x, _| libm::log1p(x), |_, _| 3.0),
        (|x, _| x.log2(), |x, _| x.log2(), |_, _| 3.0),
        (|x, _| x.sin(), |x, _| x.sin(), |_, _| 3.0),
        (|x, _| x.cos(), |x, _| x.cos(), |_, _| 3.0),
        (|x, _| x.tanh(), |x, _| x.tanh(), |_, _| 3.0),
        (|x, _| x.erf(), |x, _| libm::erf(x), |_, _| 3.0),
        (|x, _| x.erfc(), |x, _| libm::erfc(x), |x, _| 6.0 + 2.0 * x.clamp(0.0, 28.0).powi(2)),
        (|x, _| x.sigmoid(), |x, _| 1.0 / (1.0 + (-x).exp()), |x, _| 4.0 - x.clamp(-800.0, 0.0)),
        // The tails of these two keep their full precision.
        (
            |x, _| (x * 0.75).tanh() + 1.0,
            |x, _| 2.0 / (1.0 + (-1.5 * x).exp()),
            |x, _| 4.0 - 2.0 * x.clamp(-800.0, 0.0),
        ),
        (
            |x, _| 1.0 + x.erf(),
            |x, _| libm::erfc(-x),
            |x, _| 6.0 + 2.0 * x.clamp(-28.0, 0.0).powi(2),
        ),
        (|x, y| x.pow(y), f64::powf, |_, _| 1.0),
    ];
    let (epsilon, least) = if T::DTYPE == DType::F32 {
        (f32::EPSILON.into(), f32::MIN_POSITIVE.into())
    } else {
        (f64::EPSILON, f64::MIN_POSITIVE)
    };
    let mut generator = generator(7);
    let mut random = |scale: f64| generator.random_range(-1.0..1.0) * scale;
    let mut pairs = all_pairs(&SPECIAL.map(T::from_f64));
    for scale in [1e-30, 1e-15, 3e-7, 1e-3, 1.0, 2.0, 6.0, 30.0, 130.0, 1100.0, 1e9] {
        pairs.extend((0..400).map(|_| {
            (
                T::from_f64(random(scale)),
                T::from_f64(random(4.0).round() + random(0.6).round() / 4.0),
            )
        }));
    }
    for (index, (f, reference, bound)) in cases.into_iter().enumerate() {
        for (got, (x, y)) in values(&run(device, &pairs, f)?)?.into_iter().zip(&pairs) {
            let (x, y) = (x.to_f64(), y.to_f64());
            let (exact, rounded) = (reference(x, y), T::from_f64(reference(x, y)).to_f64());
            let near = rounded.is_finite()
                && (got - exact).abs() <= bound(x, y) * epsilon * exact.abs() + 4.0 * least;
            assert!(
                near || got == rounded || got.is_nan() && exact.is_nan(),
                "{} case {index} of {x:e}, {y}: {got:e}, not {exact:e}",
                T::DTYPE
            );
        }
    }
    Ok(())
}

#[test]
fn functions_keep_their_error_bounds() {
    on_each_device(|device| check_functions::<f32>(device).and(check_functions::<f64>(device)));
}

#[test]
fn log1p_and_expm1_keep_zeros_and_tiny_values_and_treat_constants_alike() {
    fn check<T: Float>(device: &Device, tiny: f64, largest_exponent: f64) -> Result<()> {
        let functions: [fn(Tile<T>) -> Tile<T>; 2] = [Tile::log1p, Tile::expm1];
        // ptxas folds a constant's approximate logarithm with another rounding than the GPU's.
        let is_folded_otherwise = [on_real_gpu() && T::DTYPE == ninetooth::DType::F32, false];
        for (f, is_folded_otherwise) in functions.into_iter().zip(is_folded_otherwise) {
            let inputs = [0.0, -0.0, tiny, -tiny].map(T::from_f64);
            let out = run(device, &inputs.map(|x| (x, x)), move |x, _| f(x))?;
            assert!(out.to_vec()?.into_iter().map(T::to_raw).eq(inputs.map(T::to_raw)));
            for x in [-0.75, 1e-3, 9.0].map(T::from_f64) {
                let loaded = run(device, &[(x, x)], move |x, _| f(x))?;
                let constant = run(device, &[(x, x)], move |_, _| f(scalar(x)))?;
                match is_folded_otherwise {
                    true => assert_close(&constant, values(&loaded)?),
                    false => assert_same(&constant, values(&loaded)?),
                }
            }
        }
        let x = tensor::<T>(device, &[3], [-0.5, largest_exponent, 1000.0])?;
        assert_close(&alloc::expm1(&x)?, values(&x)?.into_iter().map(libm::expm1));
        assert_close(&alloc::log1p(&x)?, values(&x)?.into_iter().map(libm::log1p));
        Ok(())
    }
    on_each_device(|device| {
        check::<f16>(device, 1e-7, 11.0)?;
        check::<bf16>(device, 1e-39, 88.5)?;
        check::<f32>(device, 1e-42, 88.7)?;
        check::<f64>(device, 1e-320, 709.7)
    });
}

/// Bases, exponents and their powers, from integer arithmetic and exact doublings.
fn exact_powers() -> Vec<[f64; 3]> {
    let mut powers = Vec::new();
    for base in (2..200u64).chain([1001, 4095, 65_537, 94_906_265]) {
        let exact = |exponent: u32| {
            let power = u128::from(base).checked_pow(exponent)?;
            (power >> power.trailing_zeros() < 1 << 53).then_some((exponent, power as f64))
        };
        for (exponent, power) in (0..).map_while(exact) {
            let (x, y) = (base as f64, f64::from(exponent));
            powers.push([x, y, power]);
            powers.push([-x, y, if exponent % 2 == 0 { power } else { -power }]);
            powers.push([x * x, y / 2.0, power]);
            powers.push([x / 256.0, y, libm::scalbn(power, -8 * exponent as i32)]);
        }
    }
    powers.extend((-1074..1024).map(|y| [2.0, y.into(), libm::scalbn(1.0, y)]));
    powers.extend((-30..30).map(|y| [libm::scalbn(3.0, 5 * y), 5.0, libm::scalbn(243.0, 25 * y)]));
    powers
}

#[test]
fn a_power_that_the_type_can_hold_is_exact() {
    fn check<T: Float>(device: &Device) -> Result<()> {
        let mut powers = exact_powers();
        powers.retain(|numbers| numbers.iter().all(|&x| T::from_f64(x).to_f64() == x));
        assert!(powers.len() > 1000);
        let pairs: Vec<_> =
            powers.iter().map(|&[x, y, _]| (T::from_f64(x), T::from_f64(y))).collect();
        assert_same(
            &run(device, &pairs, |x, y| x.pow(y))?,
            powers.iter().map(|[.., power]| *power),
        );
        Ok(())
    }
    let checks = [check::<f16>, check::<bf16>, check::<f32>, check::<f64>];
    on_each_device(|device| checks.iter().try_for_each(|check| check(device)));
}

#[test]
fn powers_of_two_and_their_logarithms_are_exact() {
    fn check<T: Float>(device: &Device, most: i32) -> Result<()> {
        let pair = |y: i32| (T::from_f64(y.into()), T::from_f64(libm::scalbn(1.0, y)));
        let pairs: Vec<_> = (-most..=most).map(pair).collect();
        assert_same(&run(device, &pairs, |y, _| y.exp2())?, pairs.iter().map(|(_, x)| x.to_f64()));
        assert_same(&run(device, &pairs, |_, x| x.log2())?, pairs.iter().map(|(y, _)| y.to_f64()));
        Ok(())
    }
    on_each_device(|device| check::<f32>(device, 123).and(check::<f64>(device, 1019)));
}

#[test]
fn pow_keeps_its_digits_at_large_exponents() {
    let mut generator = generator(11);
    let mut pairs = vec![(1.5, 1e300), (1.5, -1e300), (10.0, 309.0), (10.0, -330.0), (1e308, 1.0)];
    for spread in [1e-12, 1e-4, 0.4, 600.0] {
        pairs.extend((0..500).map(|_| {
            let logarithm: f64 = generator.random_range(-spread..spread);
            (logarithm.exp(), generator.random_range(-700.0..700.0) / logarithm)
        }));
    }
    on_each_device(|device| {
        let expected: Vec<_> = pairs.iter().map(|&(x, y)| libm::pow(x, y)).collect();
        let got = values(&run(device, &pairs, |x, y| x.pow(y))?)?;
        assert_within(&got, &expected, (f64::EPSILON, 0.0));
        Ok(())
    });
}
