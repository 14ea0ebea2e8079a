//! Scattered additions to a small table, which a block first gathers in its shared memory.

use ninetooth::prelude::*;
use ninetooth::{Atomic, Result};
use rand::RngExt;

use crate::support::*;

#[kernel]
fn histogram<T: Atomic>(
    #[shape(n)] ids: &Tensor<i32>,
    #[shape(n)] weights: &Tensor<T>,
    #[shape(_)] bins: &mut Tensor<T>,
) {
    apply((arrange::elements(ids), arrange::elements(weights)), |ids, weights| {
        bins.at(ids.load()).atomic_add(weights.load());
    });
}

/// Some are out of range on each side.
fn ids_among(bins: usize, count: usize) -> Vec<i32> {
    let mut generator = generator(bins as u64);
    (0..count).map(|_| generator.random_range(-2..bins as i32 + 2)).collect()
}

fn check_histogram<T: Atomic>(device: &Device, bins: usize, block: usize) -> Result<()> {
    let ids = ids_among(bins, 2500);
    let weights = digits::<T>(device, &[2500], 1)?;
    let mut expected = vec![5.0; bins];
    for (&id, weight) in ids.iter().zip(values(&weights)?) {
        expected.get_mut(id as usize).into_iter().for_each(|sum| *sum += weight);
    }
    let mut out = filled::<T>(device, &[bins], 5.0)?;
    let config = Config::new().with("block", block).with("warps", 4);
    Histogram::call(&vector(device, &ids)?, &weights, &mut out).pin(&config).launch()?;
    assert_same(&out, expected);
    Ok(())
}

#[test]
fn a_histogram_is_right_whether_or_not_its_table_fits() {
    on_each_target(|device| {
        for bins in [1, 7, 256, 300, 512, 513, 3000] {
            check_histogram::<i32>(device, bins, 1024)?;
        }
        check_histogram::<f32>(device, 50, 128)?;
        check_histogram::<f64>(device, 64, 2048)?;
        check_histogram::<i64>(device, 10, 256)
    });
}

#[test]
fn additions_in_a_loop_reach_a_strided_matrix() {
    #[kernel]
    fn confusion(
        #[shape(n)] truth: &Tensor<i32>,
        #[shape(n)] guess: &Tensor<i32>,
        #[shape(_, _)] out: &mut Tensor<f32>,
    ) {
        apply((truth.tile(64).tile(8), guess.tile(64).tile(8)), |truth, guess| {
            for i in 0..truth.size(0) {
                let [truth, guess] = [truth, guess].map(|ids| ids.at(i).load());
                if truth != guess {
                    out.at((truth, guess)).atomic_add(1.0);
                }
            }
        });
    }
    on_each_device(|device| {
        let [truth, guess] = [ids_among(9, 1300), ids_among(11, 1300)];
        let mut out = filled::<f32>(device, &[11, 12], 0.0)?.slice(1, ..9)?.transpose(0, 1)?;
        confusion(&vector(device, &truth)?, &vector(device, &guess)?, &mut out)?;
        let count = |cell: Vec<usize>| {
            let pairs = truth.iter().zip(&guess);
            pairs.filter(|&(&a, &b)| a != b && [a, b] == [cell[0] as i32, cell[1] as i32]).count()
                as f64
        };
        assert_same(&out, positions(&[9, 11]).map(count));
        Ok(())
    });
}

#[test]
fn a_large_histogram_adds_in_shared_memory() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let ids = Tensor::<i32>::empty(&device, [1 << 26])?;
    let mut bins = Tensor::empty(&device, [256])?;
    assert!(Histogram::call(&ids, &ids, &mut bins).config()?.get("block") >= Some(4096));
    assert!(Histogram::call(&ids, &ids, &mut bins).ptx("sm_90a")?.contains("red.shared.add.u32"));
    Ok(())
}
