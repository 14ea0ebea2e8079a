//! The tool that fits the cost model, on times that known constants give.

#[path = "../../benches/fit/solve.rs"]
mod solve;
#[path = "../../benches/fit/workloads.rs"]
mod workloads;

use ninetooth::Result;
use ninetooth::prelude::*;
use ninetooth_core::tune::Constants;

use solve::{Sample, errors, fit, root_mean_square};
use workloads::{Launch, Problem};

#[test]
fn fitting_recovers_the_constants_behind_some_times() -> Result<()> {
    let truth = Constants {
        tma_rate: 45.0,
        wgmma_rate: 3300.0,
        elementwise_rate: 100.0,
        ..Constants::FITTED
    };
    let device = Device::offline("sm_90a")?;
    let mut samples = Vec::new();
    for workload in workloads::all().into_iter().skip(1).step_by(3) {
        let problem = Problem::new(workload, |shape| Tensor::empty(&device, shape))?;
        for config in problem.sample(8)? {
            let predictor =
                ninetooth_runtime::predictor(&device, || problem.run(Launch(&config)))?.unwrap();
            samples.push(Sample { micros: predictor.micros(&truth)?, predictor });
        }
    }
    let fitted = fit(&samples, &Constants::FITTED)?;
    let [before, after] = [&Constants::FITTED, &fitted]
        .map(|constants| root_mean_square(&errors(&samples, constants).unwrap()));
    assert!(before > 0.1 && after < 0.01, "{before} {after}");
    assert!((fitted.wgmma_rate / truth.wgmma_rate - 1.0).abs() < 0.05, "{fitted:?}");
    // No sample multiplies without tensor cores.
    assert!((fitted.fma_rate - truth.fma_rate).abs() < 1e-6);
    Ok(())
}

#[test]
fn a_cluster_of_two_saves_half_of_the_wider_operand() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let [a, b, mut out] = [(); 3].map(|()| Tensor::<bf16>::empty(&device, [4096, 4096]).unwrap());
    let tile = Config::new().with("bm", 128).with("bn", 256).with("bk", 64);
    for (cluster, expected) in [(1, 0), (2, 32 * 16 * 256 * 4096)] {
        let config = tile.clone().with("cluster", cluster);
        let launch = || ninetooth::ops::Bmm::call(&a, &b, &mut out).pin(&config).launch();
        let predictor = ninetooth_runtime::predictor(&device, launch)?.unwrap();
        assert_eq!(predictor.bytes_saved_by_multicast(), f64::from(expected));
    }
    Ok(())
}
