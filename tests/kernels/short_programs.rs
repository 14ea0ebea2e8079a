//! Programs that share a block, since each is too short to pay for its own.

use ninetooth::Result;
use ninetooth::prelude::*;

use crate::support::*;

#[kernel]
fn sum_rows(
    #[shape(m + 1)] offsets: &Tensor<i32>,
    #[shape(_)] x: &Tensor<f32>,
    #[shape(m)] out: &mut Tensor<f32>,
) {
    let rows = arrange::along(x.jagged(0, offsets).tile((1, 64)), 1).squeeze(1);
    apply((rows, out.tile(1)), |row, out| {
        let mut sum = zeros::<f32>(());
        for i in 0..row.size(0) {
            sum += row.at(i).load();
        }
        out.store(sum.sum(1).squeeze(1) + program_id(0).to::<f32>());
    });
}

#[test]
fn a_block_runs_any_number_of_jagged_rows() {
    on_each_device(|device| {
        let mut ends = vec![0];
        (0..37).for_each(|row| ends.push(ends[row] + row as i32 * 53 % 150));
        let x = digits::<f32>(device, &[ends[37] as usize], 1)?;
        let (offsets, elements) = (vector(device, &ends)?, values(&x)?);
        let sum =
            |row: usize| elements[ends[row] as usize..ends[row + 1] as usize].iter().sum::<f64>();
        for (serial, warps) in [(2, 1), (16, 2), (64, 2)] {
            let config = Config::new().with("serial", serial).with("warps", warps);
            let mut out = Guarded::<f32>::new(device, &[37], &[1], 0)?;
            let mut launch = || SumRows::call(&offsets, &x, &mut out.inner).pin(&config).launch();
            launch()?;
            if !device.is_cpu() {
                assert_eq!(device.report(launch)?[0].applies[0].programs, 37usize.div_ceil(serial));
            }
            assert_same(&out.inner, (0..37).map(|row| sum(row) + row as f64));
            out.check();
        }
        Ok(())
    });
}

#[test]
fn the_cost_model_joins_programs_only_where_there_are_very_many() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let serial = |m: usize| -> Result<_> {
        let [x, mut out] = [Tensor::empty(&device, [8 * m])?, Tensor::empty(&device, [m])?];
        Ok(SumRows::call(&Tensor::empty(&device, [m + 1])?, &x, &mut out).config()?.get("serial"))
    };
    assert_eq!(serial(1000)?, None);
    assert!(serial(1 << 20)? >= Some(4));
    Ok(())
}
