//! Bad arguments and senseless kernels are errors that name the cause, and touch no output.

use std::sync::Mutex;

use ninetooth::ErrorKind::{
    Argument, Config as NoConfig, Kernel as Senseless, OutOfMemory, Setting, Shape as Mismatch,
};
use ninetooth::control::{for_each, range};
use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Kernel};

use crate::support::*;

#[test]
fn shapes_that_disagree_name_both_tensors_and_numbers() {
    let device = hardware();
    let zeros = |shape: &[usize]| Tensor::<f32>::zeros(&device, shape).unwrap();
    let mut out = filled(&device, &[3, 7], 5.0).unwrap();
    assert_refused(
        ops::silu_and_mul(&zeros(&[3, 16]), &mut out),
        Mismatch,
        &["silu_and_mul", "`out`", "`x`", "has 7", "`d` is 8"],
    );
    assert_refused(
        ops::silu_and_mul(&zeros(&[4, 14]), &mut out),
        Mismatch,
        &["[3, 7]", "[4, 14]", "dimension 0"],
    );
    assert_refused(
        ops::silu_and_mul(&zeros(&[3, 15]), &mut out),
        Mismatch,
        &["`x`", "15", "2 * d"],
    );
    assert_refused(ops::silu_and_mul(&zeros(&[14]), &mut out), Mismatch, &["`out` has rank 2"]);
    assert_refused(ops::silu_and_mul(&zeros(&[]), &mut out), Mismatch, &["`x` has rank 0"]);
    assert_refused(ops::add(&zeros(&[3, 7]), &zeros(&[2]), &mut out), Mismatch, &["[2]", "[3, 7]"]);
    assert_refused(alloc::add(&zeros(&[3]), &zeros(&[2])), Mismatch, &["[3]", "[2]"]);
    assert_refused(alloc::silu_and_mul(&zeros(&[1])), Mismatch, &["2 * d"]);
    assert_same(&out, [5.0; 21]);
}

#[test]
fn tensors_of_two_devices_do_not_mix() {
    let other = Device::builder().device("cpu").build().unwrap();
    let mut out = filled::<f32>(&other, &[4], 5.0).unwrap();
    assert_refused(
        ops::neg(&Tensor::zeros(&hardware(), [4]).unwrap(), &mut out),
        Argument,
        &["different devices"],
    );
    assert_same(&out, [5.0; 4]);
}

#[test]
fn outputs_may_not_overlap() {
    let buffer = counting::<f32>(&hardware(), &[4, 8]).unwrap();
    let columns = |first| buffer.slice(1, first..first + 4).unwrap();
    assert_refused(ops::neg(&columns(0), &mut columns(3)), Argument, &["`out` overlaps `x`"]);
    assert_refused(
        ops::neg(&columns(0), &mut buffer.as_strided([4, 4], [0, 1], 4).unwrap()),
        Argument,
        &["overlaps itself"],
    );
    assert_same(&buffer, (0..32).map(f64::from));
    ops::neg(&columns(0), &mut columns(4)).unwrap();
    assert_same(&buffer.slice(0, 1..2).unwrap(), [8.0, 9.0, 10.0, 11.0, -8.0, -9.0, -10.0, -11.0]);
}

#[test]
fn bounds_and_requirements_are_checked_at_launch() {
    #[kernel]
    fn bounded(
        #[bounds(2..=64, power_of_two)] step: usize,
        #[constexpr] width: usize,
        #[shape(n)] out: &mut Tensor<i32>,
    ) {
        require!(n % step == 0 || n < 3);
        apply(out.tile(width), |out| out.store(step));
    }
    let mut out = Tensor::zeros(&hardware(), [12]).unwrap();
    assert_refused(bounded(128, 4, &mut out), Argument, &["`step` is 128", "2..=64"]);
    assert_refused(bounded(6, 4, &mut out), Argument, &["power of two"]);
    assert_refused(bounded(4, 0, &mut out), Argument, &["`width` is 0", "1..=1048576"]);
    let error = assert_refused(
        bounded(8, 4, &mut out),
        Mismatch,
        &["n % step == 0", "n is 12", "step is 8"],
    );
    assert_eq!(error.location().unwrap().file(), file!());
    bounded(4, 4, &mut out).unwrap();
    assert_same(&out, [4.0; 12]);
}

/// The body is refused, at the line on which the macro stands, on a machine with no GPU too.
macro_rules! refused {
    ($kind:expr, $words:expr, $body:expr) => {
        let body: fn(ViewMut<f32>) = $body;
        for device in [hardware(), Device::offline("sm_80").unwrap()] {
            let launched = Kernel::new("mistake", body)
                .call((&mut Tensor::zeros(&device, [6, 10]).unwrap(),))
                .launch();
            let site = assert_refused(launched, $kind, &$words).location().unwrap();
            assert!(
                site.file() == file!() && (line!()..line!() + 12).contains(&site.line()),
                "{site}"
            );
        }
    };
}

#[test]
fn senseless_arrangements_give_the_line_and_the_shapes() {
    refused!(Mismatch, ["one entry for each", "arg0.size(1)"], |x| apply(x.tile(4), |x| x
        .store(0)));
    refused!(Mismatch, ["squeezed", "[6, 10]"], |x| apply(x.squeeze(0), |x| x.store(0)));
    refused!(Mismatch, ["expands", "[6, 10]", "7"], |x| apply(x.expand((7, ..)), |x| _ =
        x.atomic_add(0)));
    refused!(Mismatch, ["no dimension 2"], |x| apply(x.slice(2, 1..), |x| x.store(0)));
    refused!(Mismatch, ["[0, 0]"], |x| apply(x.permute((0, 0)), |x| x.store(0)));
    refused!(Mismatch, ["10 elements", "[3, 3]"], |x| apply(x.unflatten(1, (3, ..)), |x| x
        .store(0)));
    refused!(Mismatch, ["index 6", "size of 6"], |x| apply(x.index(0, 6), |x| x.store(0)));
    refused!(Mismatch, ["at least 1"], |x| apply(x.tile((0, 1)), |x| x.store(0)));
    refused!(Mismatch, ["no level inside"], |x| apply(x.inner(|x| x), |x| x.store(0)));
    refused!(Mismatch, ["one grid", "[3, 5]", "[2, 5]"], |x| apply(
        (x.tile((2, 2)), x.tile((3, 2))),
        |x, _| x.store(0)
    ));
}

#[test]
fn senseless_bodies_give_the_line_and_the_shapes() {
    refused!(Mismatch, ["[3]", "[2, 4]"], |x| apply(x.tile((2, 4)), |x| x
        .store(x.load() + zeros::<f32>(3))));
    refused!(Mismatch, ["[bn, bm]", "[bm, bn]"], |x| {
        apply(x.tile((block_size("bm"), block_size("bn"))), |x| x.store(x.load().transpose()))
    });
    refused!(Mismatch, ["8 elements", "[3]"], |x| apply(x.tile((2, 4)), |x| x
        .store(x.load().reshape(3))));
    refused!(Senseless, ["2 levels", "`at`"], |x| apply(x.tile((1, 1)).tile((2, 2)), |x| x
        .store(0)));
    refused!(Senseless, ["inside `apply`"], |x| x.store(0));
    refused!(Senseless, ["inside another"], |x| apply(x, |_| apply(x, |x| x.store(0))));
    refused!(Senseless, ["stores nothing"], |x| apply(x, |_| ()));
    refused!(Senseless, ["300", "u8"], |x| apply(x, |x| x.store(x.load().to::<u8>() + 300)));
    refused!(Senseless, ["differ in size"], |x| apply(x, |x| x.store(x.load().bitcast::<u8>())));
    refused!(Senseless, ["outside the `apply`, loop or branch"], |x| {
        apply(x, |x| {
            let smuggled = Mutex::new(scalar(0.0f32));
            for_each(range(0, 2), (), |i, ()| *smuggled.lock().unwrap() = i.to());
            x.store(smuggled.into_inner().unwrap());
        })
    });
}

#[test]
fn limits_are_refused_at_once() {
    refused!(Senseless, ["100000 statements"], |x| apply(x, |x| x
        .store((0..200_000).fold(x.load(), |x, _| x * x))));
    refused!(Senseless, ["4096 values"], |x| apply(
        x.tile((1, tunable("wide", 1..=1 << 40))),
        |x| x.store(0)
    ));
    refused!(Mismatch, ["2^61"], |x| apply(x.pad([(i64::MAX, 0), (0, 0)]), |x| x.store(0)));
    refused!(Senseless, ["2^61"], |x| apply(x, |x| x
        .store(program_id(0) * (1i64 << 40) * (1i64 << 40))));
    let device = hardware();
    assert_refused(Tensor::<f32>::empty(&device, [1; 17]), Mismatch, &["16 dimensions"]);
    assert_refused(Tensor::<f32>::empty(&device, [usize::MAX, 2]), Mismatch, &["2^48"]);
    assert_refused(Tensor::<f64>::empty(&device, [1 << 47]), OutOfMemory, &["bytes"]);
    let small = Tensor::<f32>::zeros(&device, [4]).unwrap();
    assert_refused(small.as_strided([2], [4], 0), Mismatch, &["allocation of 4"]);
    assert_refused(small.as_strided([2], [1], usize::MAX), Mismatch, &["allocation of 4"]);
    assert_refused(small.slice(0, 2..5), Mismatch, &["2..5"]);
    assert_refused(Tensor::from_slice(&device, [3], &[1u8]), Mismatch, &["3 values"]);
}

#[test]
fn a_tile_past_the_devices_limit_is_refused_with_it() {
    #[kernel]
    fn tiled(x: &mut Tensor<f32>) {
        apply(x.tile((block_size("bm"), block_size("bn"))), |x| x.store(1.0));
    }

    #[kernel]
    fn whole_rows(x: &mut Tensor<f32>) {
        // No block can take a part of a row that is reversed.
        apply(x.tile((1, ..)), |x| x.store(x.load().flip(1)));
    }

    let device = Device::offline("sm_90a").unwrap();
    let mut x = Tensor::empty(&device, [4, 1 << 20]).unwrap();
    let mut pinned = |config: Config| Tiled::call(&mut x).pin(&config).launch();
    assert_refused(
        pinned(Config::new().with("bm", 4).with("bn", 65536)),
        NoConfig,
        &["bm * bn <= 32768", "[4, 65536]"],
    );
    assert_refused(
        pinned(Config::new().with("bm", 24)),
        NoConfig,
        &["`bm` is 24", "power of two", "16..=8192"],
    );
    assert_refused(pinned(Config::new().with("bk", 16)), NoConfig, &["`bk`", "bm, bn, warps"]);
    assert_refused(
        pinned(Config::new().with("bm", 128).with("bn", 128).with("warps", 1)),
        NoConfig,
        &["warps", "16384"],
    );
    assert_refused(whole_rows(&mut x), NoConfig, &["1048576", "32768", "loop"]);
    let odd = Kernel::new("odd", |x: ViewMut<f32>| apply(x.tile([7; 5]), |x| x.store(1.0)));
    assert_refused(
        odd.call((&mut Tensor::empty(&device, [7; 5]).unwrap(),)).launch(),
        NoConfig,
        &["odd factors", "512"],
    );
    assert!(device.take_ptx().is_empty());
}

#[test]
fn a_config_that_needs_too_much_shared_memory_is_skipped_or_refused() {
    #[kernel]
    fn transpose(x: &Tensor<f64>, out: &mut Tensor<f64>) {
        let tile = (block_size_in("bm", 64..=128), 128);
        apply((x.tile(tile), out.tile(tile)), |x, out| out.store(x.load()));
    }
    let device = Device::offline("sm_70").unwrap();
    let (x, mut out) = (
        Tensor::empty(&device, [512, 512]).unwrap().transpose(0, 1).unwrap(),
        Tensor::empty(&device, [512, 512]).unwrap(),
    );
    assert_refused(
        Transpose::call(&x, &mut out).pin(&Config::new().with("bm", 128)).launch(),
        NoConfig,
        &["133120", "98304"],
    );
    assert_eq!(Transpose::call(&x, &mut out).config().unwrap().get("bm"), Some(64));
}

#[test]
fn bad_settings_are_named() {
    assert_refused(Device::builder().device("gpu").build(), Setting, &["\"gpu\"", "cuda:N"]);
    assert_refused(builder().max_configs(0).build(), Setting, &["max_configs"]);
    assert_refused(Device::offline("sm_60"), Setting, &["sm_60", "sm_70"]);
    assert_refused(Device::cuda(99), ErrorKind::Device, &[]);
}
