//! Strides, alignment, empty tensors and addresses past 32 bits.

use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;

use crate::support::*;

#[test]
fn alignment_and_row_stride_do_not_change_the_bits() {
    on_each_device(|device| {
        let x = Tensor::<f16>::randn(device, [6, 96], 0)?;
        let expected = alloc::silu_and_mul(&x)?.to_vec()?;
        for (stride, offset) in [(48, 0), (48, 1), (50, 0), (52, 4)] {
            let mut out = Guarded::new(device, &[6, 48], &[stride, 1], offset)?;
            ops::silu_and_mul(&x, &mut out.inner)?;
            assert_eq!(out.inner.to_vec()?, expected);
            out.check();
        }
        Ok(())
    });
}

#[test]
fn strided_inputs_act_as_packed_copies() {
    on_each_device(|device| {
        let buffer = Tensor::<f32>::randn(device, [400], 0)?;
        for (strides, offset) in [([48, 1], 32), ([1, 4], 0), ([0, 1], 0), ([1, 0], 3)] {
            let x = buffer.as_strided([4, 16], strides, offset)?;
            let packed = Tensor::from_slice(device, [4, 16], &x.to_vec()?)?;
            assert_eq!(alloc::silu_and_mul(&x)?.to_vec()?, alloc::silu_and_mul(&packed)?.to_vec()?);
            assert_close(&alloc::softmax(&x)?, values(&alloc::softmax(&packed)?)?);
        }
        Ok(())
    });
}

#[test]
fn any_rank_works() {
    on_each_device(|device| {
        for shape in [&[][..], &[1], &[1001], &[2, 1, 3, 1, 5, 8], &[1; 16]] {
            let (a, b) = (digits::<i16>(device, shape, 1)?, digits::<i16>(device, shape, 2)?);
            assert_same(
                &alloc::add(&a, &b)?,
                values(&a)?.iter().zip(values(&b)?).map(|(a, b)| a + b),
            );
        }
        let x = counting::<f32>(device, &[3, 4, 5, 6])?.permute([2, 0, 3, 1])?.slice(2, 1..5)?;
        assert_same(&alloc::neg(&x)?, values(&x)?.iter().map(|x| -x));
        Ok(())
    });
}

#[test]
fn a_vector_astride_the_end_moves_only_what_exists() {
    on_each_device(|device| {
        for length in [4097, 4103] {
            let (x, mut out) =
                (digits::<f16>(device, &[length], 1)?, Guarded::new(device, &[length], &[1], 0)?);
            let call = ops::GeluQuick::call(&x, &mut out.inner)
                .pin(&Config::new().with("block", 1024).with("warps", 2));
            assert!(call.ptx("sm_80")?.contains("ld.global.v4.b32"));
            call.launch()?;
            drop(call);
            out.check();
        }
        Ok(())
    });
}

#[test]
fn empty_tensors_launch_and_tune_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let device = builder().cache_dir(folder.path()).build().unwrap();
    let weight = Tensor::<f16>::zeros(&device, [512]).unwrap();
    for shape in [&[0, 512][..], &[3, 0, 512]] {
        let x = Tensor::<f16>::empty(&device, shape).unwrap();
        let outputs = [
            alloc::silu_and_mul(&x),
            alloc::add(&x, &x),
            alloc::softmax(&x),
            alloc::rms_norm(&x, &weight, 1e-5),
            alloc::transpose(&x),
        ];
        assert!(outputs.into_iter().all(|out| out.unwrap().to_vec().unwrap().is_empty()));
    }
    assert_eq!(device.counters(), Default::default());
}

#[test]
fn index_width_follows_the_span() {
    if on_gpu() && skipped_without_real_gpu() {
        return;
    }
    let device = hardware();
    let buffer = Tensor::<u8>::zeros(&device, [(1 << 31) + 16]).unwrap();
    let (mut spread, source) = (
        buffer.as_strided([3, 16], [1 << 30, 1], 0).unwrap(),
        counting::<u8>(&device, &[3, 16]).unwrap(),
    );
    ops::copy(&source, &mut spread).unwrap();
    assert_same(&buffer.slice(0, 1 << 31..).unwrap(), (32..48).map(f64::from));
    assert_same(&alloc::copy(&spread).unwrap(), (0..48).map(f64::from));
}

#[test]
fn wide_indices_are_right() {
    #[kernel]
    fn far(#[shape(m, n)] x: &Tensor<i64>, offset: usize, #[shape(m, n)] out: &mut Tensor<i64>) {
        apply((arrange::elements(x), arrange::elements(out)), |x, out| {
            out.store(x.load() + offset / n + x.coordinate(1) + offset)
        });
    }
    on_each_device(|device| {
        let (x, mut out) =
            (counting::<i64>(device, &[9, 40])?.slice(1, ..7)?, Tensor::empty(device, [9, 7])?);
        for (offset, bits) in
            [(1 << 40, 64), (1 << 20, 32)].into_iter().filter(|_| !device.is_cpu())
        {
            assert_eq!(device.report(|| far(&x, offset, &mut out))?[0].applies[0].index_bits, bits);
        }
        far(&x, 1 << 40, &mut out)?;
        assert_same(
            &out,
            (0..63i64).map(|at| (at / 7 * 40 + 2 * (at % 7) + (1 << 40) / 7 + (1 << 40)) as f64),
        );
        Ok(())
    });
}

#[test]
fn offsets_past_32_bits_give_each_row_what_it_gives_alone() {
    if skipped_without_real_gpu() {
        return;
    }
    let (device, rows) = (hardware(), 149_800);
    let pattern = Tensor::<bf16>::randn(&device, [7, 28672], 0).unwrap();
    let x = alloc::copy(&pattern.expand([rows / 7, 7, 28672]).unwrap())
        .unwrap()
        .reshape([rows, 28672])
        .unwrap();
    let out = alloc::silu_and_mul(&x).unwrap();
    for row in [0, 74_898, 74_899, 149_796, 149_797, rows - 1] {
        let alone = alloc::silu_and_mul(&pattern.slice(0, row % 7..=row % 7).unwrap()).unwrap();
        assert_eq!(out.slice(0, row..=row).unwrap().to_vec().unwrap(), alone.to_vec().unwrap());
    }
}

#[test]
fn a_grid_may_pass_65535_in_any_dimension() {
    #[kernel]
    fn number(#[shape(_, _)] out: &mut Tensor<i32>) {
        apply(out.tile((1, 1)), |out| out.store(program_id(0) * 2 + program_id(1)));
    }
    let mut out = Tensor::zeros(&hardware(), [65537, 2]).unwrap();
    number(&mut out).unwrap();
    assert_same(&out, (0..2 * 65537).map(f64::from));
}

#[test]
fn random_views_with_extreme_arguments_stay_within_their_memory() {
    use rand::RngExt;
    use rand::seq::IndexedRandom;
    let (whole, mut made) = (counting::<i32>(&hardware(), &[2, 3, 4]).unwrap(), 0);
    for mut random in (0..cases(5000) as u64).map(generator) {
        let mut view = whole.slice(0, ..).unwrap();
        for _ in 0..4 {
            let (rank, choice, dim) = (
                random.random_range(0..4),
                random.random_range(0..6),
                [-9, -1, 0, 1, 2, isize::MIN],
            );
            let dim = *dim.choose(&mut random).unwrap();
            let mut size = || {
                *[0, 1, 1, 2, 2, 3, 4, 6, 12, 1 << 32, 1 << 48, usize::MAX]
                    .choose(&mut random)
                    .unwrap()
            };
            let [first, second] = [(); 2].map(|()| (0..rank).map(|_| size()).collect::<Vec<_>>());
            let next = match choice {
                0 => view.as_strided(first, second, size()),
                1 => view.slice(dim, size()..=size()),
                2 => view.split_at(dim, size()).map(|(_, back)| back),
                3 => view.transpose(dim, 0),
                4 => view.expand(first),
                _ => view.reshape(first),
            };
            view = next.inspect(|_| made += 1).unwrap_or(view);
        }
        if view.len() < 1000 {
            assert!(view.to_vec().unwrap().iter().all(|value| (0..24).contains(value)), "{view:?}");
        }
    }
    assert!(made > cases(5000) / 2);
}
