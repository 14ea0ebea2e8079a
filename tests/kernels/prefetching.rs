//! Prefetches for later blocks and later iterations. The simulator fails on one that leaves its tensor.

use ninetooth::ops;
use ninetooth::prelude::*;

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
