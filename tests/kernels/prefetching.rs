//! Prefetches for the first tiles, later blocks and later iterations. The simulator fails on one that leaves its tensor.

use ninetooth::ops;
use ninetooth::prelude::*;

use crate::products::{Mm, config};
use crate::support::*;

#[test]
fn iterations_prefetch_within_their_rows() {
    on_each_device(|device| {
        let x = digits::<f32>(device, &[3, 333], 1)?;
        let softmax = |row: &Vec<f64>| {
            let sum: f64 = row.iter().map(|x| x.exp()).sum();
            Vec::from_iter(row.iter().map(|x| x.exp() / sum))
        };
        let expected: Vec<_> = lines(&x, Some(1))?.iter().flat_map(softmax).collect();
        for prefetch in [1, 2, 3] {
            let config = Config::new()
                .with("block", 64)
                .with("rows", 2)
                .with("warps", 2)
                .with("prefetch", prefetch);
            let mut out = Tensor::zeros(device, [3, 333])?;
            ops::Softmax::call(&x, &mut out).pin(&config).launch()?;
            assert_within(&values(&out)?, &expected, (1e-5, 0.0));
            if !device.is_cpu() {
                let ptx = ops::Softmax::call(&x, &mut out).pin(&config).ptx("sm_80")?;
                assert_eq!(ptx.contains("prefetch.global.L2"), prefetch > 1);
            }
        }
        Ok(())
    });
}

/// One step ahead is 5 MiB, so only a large tensor has blocks that prefetch. Its rows are all one in memory.
#[test]
fn blocks_prefetch_within_the_grid() {
    #[kernel]
    fn sums(#[shape(m, n)] x: &Tensor<f64>, #[shape(m, _)] out: &mut Tensor<f64>) {
        apply((x.tile((1, 4096)), out.tile((1, 1))), |x, out| out.store(x.load().sum(1)));
    }
    on_each_device(|device| {
        let row = digits::<f64>(device, &[1, 9000], 1)?;
        let mut out = Tensor::zeros(device, [55, 3])?;
        let config = Config::new().with("warps", 4).with("prefetch", 2);
        Sums::call(&row.expand([55, 9000])?, &mut out).pin(&config).launch()?;
        let of_row: Vec<f64> = values(&row)?.chunks(4096).map(|part| part.iter().sum()).collect();
        assert_same(&out, of_row.repeat(55));
        Ok(())
    });
}

#[test]
fn a_broadcast_element_is_prefetched_once_for_each_thread() -> ninetooth::Result<()> {
    let device = Device::offline("sm_90a")?;
    let x = Tensor::<f32>::empty(&device, [4096, 4096])?;
    ops::alloc::mul(&x, &x).and(ops::alloc::mul(&x, &Tensor::empty(&device, [])?))?;
    let count = |ptx: &String, opcode| ptx.matches(opcode).count();
    let [of_two, of_one] = &device.take_ptx()[..] else { panic!("there should be two modules") };
    assert_eq!(count(of_two, "prefetch.global"), count(of_two, "ld.global"));
    assert_eq!(count(of_one, "prefetch.global"), count(of_one, "ld.global"));
    assert_eq!(count(of_one, "ld.global"), count(of_one, "st.global") + 1);
    Ok(())
}

/// Comparisons that come before the wait must all stay in predicate registers.
#[test]
fn a_kernel_computes_its_first_address_before_it_waits_unless_it_has_many_guards()
-> ninetooth::Result<()> {
    let device = Device::offline("sm_90a")?;
    for (width, is_delayed) in [(14336, true), (5461, false)] {
        let x = Tensor::<bf16>::empty(&device, [8192, 2 * width])?;
        let mut out = Tensor::empty(&device, [8192, width])?;
        let config = Config::new().with("block", 2048).with("warps", 4);
        let ptx = ops::SiluAndMul::call(&x, &mut out).pin(&config).ptx("sm_90a")?;
        let after_wait = ptx.split_once("griddepcontrol.wait").unwrap().1;
        let before_load = after_wait.split_once("ld.global").unwrap().0;
        assert_eq!(!before_load.contains("mad."), is_delayed, "{before_load}");
    }
    Ok(())
}

#[test]
fn a_product_prefetches_ragged_weights_with_and_without_split_k() {
    on_each_device(|device| {
        let shape @ [m, n, k] = [3, 136, 200];
        let (a, b) = (digits::<f16>(device, &[m, k], 1)?, digits::<f16>(device, &[k, n], 2)?);
        let expected = multiplied(&values(&a)?, &values(&b)?, shape);
        for splits in [1, 2] {
            let mut c = Tensor::<f32>::zeros(device, [m, n])?;
            let pinned = config([16, 128, 64, 4, 2, 1]).with("splits", splits);
            Mm::call(&a, &b, &mut c).pin(&pinned).launch()?;
            assert_same(&c, expected.iter().copied());
        }
        Ok(())
    });
}

/// Nothing may be loaded before the wait, so weights that a table chooses cannot be prefetched.
#[test]
fn producers_prefetch_before_they_wait_if_they_need_no_load_for_it() -> ninetooth::Result<()> {
    let device = Device::offline("sm_90a")?;
    let x = Tensor::<bf16>::empty(&device, [1, 4096])?;
    ops::alloc::linear(&x, &Tensor::empty(&device, [14336, 4096])?, None)?;
    let experts = Tensor::empty(&device, [8, 14336, 4096])?;
    ops::alloc::grouped_mm(&x, &experts, &Tensor::<i32>::empty(&device, [9])?)?;
    let [dense, grouped] = &device.take_ptx()[..] else { panic!("there should be two modules") };
    let before_wait = dense.split_once("griddepcontrol.wait").unwrap().0;
    assert!(before_wait.contains("cp.async.bulk.prefetch.tensor"), "{before_wait}");
    assert!(!before_wait.contains("ld.global") && !before_wait.contains("cp.async.bulk.tensor"));
    assert!(!grouped.contains("bulk.prefetch"));
    Ok(())
}
