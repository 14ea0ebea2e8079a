//! Element-wise kernels on tensors that are not row-major, whose programs follow the order of memory.

use ninetooth::Result;
use ninetooth::arrange::elements;
use ninetooth::ops::{self, Pool, alloc};
use ninetooth::prelude::*;

use crate::support::*;

/// Its result shows each element's position, both as a view and as the grid give it.
#[kernel]
fn labelled(
    #[shape(..dims)] a: &Tensor<f32>,
    #[shape(..dims)] b: &Tensor<f32>,
    #[shape(..dims)] out: &mut Tensor<f32>,
) {
    apply((elements(a), elements(b), elements(out)), |a, b, out| {
        let place = program_id(0) * block_size("block") + arange(block_size("block"));
        out.store(a.load() + 20.0 * b.load() + (400 * out.position() + 400 * place).to::<f32>());
    });
}

/// The strides of a packed tensor whose dimensions lie in this order, from the outermost.
fn strides_in(order: &[usize], shape: &[usize]) -> Vec<usize> {
    let stride = |dim: usize| {
        order.iter().rev().take_while(|&&inner| inner != dim).map(|&it| shape[it]).product()
    };
    (0..shape.len()).map(stride).collect()
}

#[test]
fn any_orders_give_the_same_result_in_every_config() {
    let layouts: [(&[usize], [&[usize]; 3]); 6] = [
        (&[37, 21], [&[1, 0], &[0, 1], &[0, 1]]),
        (&[32, 48], [&[1, 0], &[1, 0], &[1, 0]]),
        (&[200, 3], [&[0, 1], &[0, 1], &[1, 0]]),
        (&[2, 16, 5, 8], [&[0, 2, 3, 1], &[0, 2, 3, 1], &[0, 1, 2, 3]]),
        (&[3, 5, 1, 7], [&[0, 2, 3, 1], &[3, 2, 1, 0], &[0, 2, 3, 1]]),
        (&[6, 9, 10], [&[2, 1, 0], &[2, 0, 1], &[1, 0, 2]]),
    ];
    on_each_device(|device| {
        let mut folded = 0;
        for (shape, orders) in layouts {
            let [a, b, out] = orders.map(|order| strides_in(order, shape));
            let count = [shape.iter().product()];
            let a = digits::<f32>(device, &count, 1)?.as_strided(shape, &a, 0)?;
            let b = digits::<f32>(device, &count, 2)?.as_strided(shape, &b, 0)?;
            let terms = values(&a)?.into_iter().zip(values(&b)?).zip(0..);
            let expected: Vec<_> =
                terms.map(|((a, b), at)| a + 20.0 * b + 800.0 * f64::from(at)).collect();
            let fresh = || Guarded::<f32>::new(device, shape, &out, 0);
            for config in some_configs(Labelled::call(&a, &b, &mut fresh()?.inner), cases(5))? {
                println!("{shape:?} in {orders:?} with {config}");
                folded += usize::from(config.get("fold").is_some());
                let mut out = fresh()?;
                Labelled::call(&a, &b, &mut out.inner).pin(&config).launch()?;
                assert_same(&out.inner, expected.clone());
                out.check();
            }
        }
        assert!(folded >= 5, "only {folded} configs were folded");
        Ok(())
    });
}

#[test]
fn a_program_that_looks_along_its_tile_keeps_its_positions() {
    #[kernel]
    fn running_sums(#[shape(m, n)] x: &Tensor<i32>, #[shape(m, n)] out: &mut Tensor<i32>) {
        apply((elements(x), elements(out)), |x, out| out.store(x.load().cumsum(0)));
    }
    on_each_device(|device| {
        let x = digits::<i32>(device, &[20, 30], 3)?.transpose(0, 1)?;
        let mut out = Tensor::empty(device, [30, 20])?;
        RunningSums::call(&x, &mut out)
            .pin(&Config::new().with("block", 64).with("fold", 8))
            .launch()?;
        assert_same(&out, values(&x)?.chunks(64).flat_map(|tile| running(tile, |a, b| a + b)));
        Ok(())
    });
}

#[test]
fn both_sides_of_a_channels_last_operator_move_whole_vectors() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let image = || Tensor::<bf16>::empty(&device, [32, 112, 112, 64])?.permute([0, 3, 1, 2]);
    let launches: [&dyn Fn() -> Result<()>; 3] = [
        &|| alloc::relu(&image()?).map(drop),
        &|| ops::add(&image()?, &image()?, &mut image()?),
        &|| alloc::max_pool2d(&image()?, Pool::new([2, 2])).map(drop),
    ];
    for launch in launches {
        let report = device.report(launch)?.remove(0);
        let widths = report.applies[0].accesses.iter().map(|access| access.route.vector_bytes());
        assert!(widths.into_iter().all(|bytes| bytes >= Some(8)), "{report}");
    }
    Ok(())
}
