//! The error bounds and special values of the trigonometric and hyperbolic functions and of the logarithms that they
//! use, against `libm`.

use ninetooth::ops::alloc;
use ninetooth::prelude::*;
use ninetooth::{DType, Result};
use rand::RngExt;

use crate::support::*;

const SPECIAL: [f64; 9] =
    [0.0, -0.0, 1.0, -1.0, 0.5, -3.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

/// Values of every magnitude, and many near 1 and near where `sinh` overflows.
fn samples(seed: u64) -> Vec<f64> {
    let mut generator = generator(seed);
    let mut samples = SPECIAL.to_vec();
    for _ in 0..cases(300) {
        let mut random = |scale: f64| generator.random_range(-1.0..1.0) * scale;
        let near_one = 1.0 + random(1.0) * 10f64.powf(-random(16.0).abs());
        let huge = random(1.0) * 10f64.powf(random(308.0));
        let large = random(1.0) * 10f64.powf(random(38.0));
        samples.extend([random(1.0), random(4.0), random(30.0), near_one, -near_one, huge, large]);
        samples.extend([89.0 + random(0.6), 710.0 + random(0.6)]);
    }
    samples
}

/// The error is within `bound` epsilons of the result, and a zero has the right sign.
#[track_caller]
fn assert_accurate<T: Float>(name: &str, got: &Tensor<T>, exact: Vec<f64>, bound: f64) {
    let (tolerance, least) = match T::DTYPE {
        DType::F64 => (bound * f64::EPSILON, f64::MIN_POSITIVE),
        DType::F32 => (bound * f64::from(f32::EPSILON), f32::MIN_POSITIVE.into()),
        // A narrow type is rounded once, from `f32`.
        _ => (0.501 * f16::EPSILON.to_f64(), 1e-8),
    };
    for (at, (got, exact)) in values(got).unwrap().into_iter().zip(exact).enumerate() {
        let rounded = T::from_f64(exact).to_f64();
        let is_near = exact != 0.0 && (got - exact).abs() <= tolerance * exact.abs() + 4.0 * least;
        assert!(
            is_near && rounded.is_finite()
                || got.to_bits() == rounded.to_bits()
                || got.is_nan() && exact.is_nan(),
            "{name} in {} of sample {at} is {got:e}, not {exact:e}",
            T::DTYPE
        );
    }
}

fn check<T: Float>(device: &Device) -> Result<()> {
    type Case<T> = (&'static str, fn(&Tensor<T>) -> Result<Tensor<T>>, fn(f64) -> f64, f64);
    let cases: [Case<T>; 13] = [
        ("log", alloc::log, libm::log, 3.0),
        ("log1p", alloc::log1p, libm::log1p, 3.0),
        ("sin", alloc::sin, libm::sin, 3.0),
        ("cos", alloc::cos, libm::cos, 3.0),
        ("tan", alloc::tan, libm::tan, 6.0),
        ("asin", alloc::asin, libm::asin, 3.0),
        ("acos", alloc::acos, libm::acos, 3.0),
        ("atan", alloc::atan, libm::atan, 3.0),
        ("sinh", alloc::sinh, libm::sinh, 6.0),
        ("cosh", alloc::cosh, libm::cosh, 6.0),
        ("asinh", alloc::asinh, libm::asinh, 4.0),
        ("acosh", alloc::acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }, 4.0),
        ("atanh", alloc::atanh, libm::atanh, 4.0),
    ];
    for (name, function, reference, bound) in cases {
        let mut inputs = samples(1);
        let is_periodic = matches!(name, "sin" | "cos" | "tan");
        inputs.retain(|x| !is_periodic || !x.is_finite() || x.abs() <= 1e9);
        let x = tensor::<T>(device, &[inputs.len()], inputs)?;
        assert_accurate(
            name,
            &function(&x)?,
            values(&x)?.into_iter().map(reference).collect(),
            bound,
        );
    }
    let ys = [SPECIAL.repeat(9), samples(2)].concat();
    let xs = SPECIAL.iter().flat_map(|&x| [x; 9]).chain(samples(3));
    let x = tensor::<T>(device, &[ys.len()], xs)?;
    let y = tensor::<T>(device, &[ys.len()], ys)?;
    let angles = values(&y)?.into_iter().zip(values(&x)?).map(|(y, x)| libm::atan2(y, x));
    assert_accurate("atan2", &alloc::atan2(&y, &x)?, angles.collect(), 3.0);
    Ok(())
}

#[test]
fn trigonometric_and_hyperbolic_functions_keep_their_error_bounds() {
    on_each_device(|device| {
        [check::<f16>, check::<f32>, check::<f64>].iter().try_for_each(|check| check(device))
    });
}

#[test]
fn they_leave_missing_elements_missing() {
    #[kernel]
    fn count_results(#[shape(_)] x: &Tensor<f32>, #[shape(10)] counts: &mut Tensor<i32>) {
        apply((x.tile(16), counts.tile(10)), |x, counts| {
            let x = x.load();
            let results = [
                x.tan(),
                x.asin(),
                x.acos(),
                x.atan(),
                scalar(1.0).atan2(x),
                x.sinh(),
                x.cosh(),
                x.asinh(),
                x.acosh(),
                x.atanh(),
            ];
            for (at, result) in results.into_iter().enumerate() {
                counts.at(at).store(result.count(0).squeeze(0));
            }
        });
    }
    on_each_device(|device| {
        let mut counts = Tensor::empty(device, [10])?;
        count_results(&counting(device, &[5])?, &mut counts)?;
        assert_same(&counts, [5.0; 10]);
        Ok(())
    });
}
