//! What only Ada and Blackwell have, on the simulator, and how each target is ranked.

use ninetooth::ops::{Attention, Bmm, alloc};
use ninetooth::prelude::*;
use ninetooth::report::{FastPath, MmaKind};
use ninetooth::{Result, ops};
use ninetooth_runtime::simulated_device;

use crate::support::*;

fn config([bm, bn, bk, warps, stages, cluster]: [usize; 6]) -> Config {
    let blocks = Config::new().with("bm", bm).with("bn", bn).with("bk", bk);
    blocks.with("warps", warps).with("stages", stages).with("cluster", cluster)
}

/// Checks a ragged GEMM on the simulator, assembles it, and gives its PTX.
fn gemm<T: Number>(target: &str, transposed: bool, settings: [usize; 6]) -> Result<String> {
    let [m, n, k] = [150, 96, 144];
    let device = simulated_device(target)?;
    let a = digits::<T>(&device, &[m, k], 1)?;
    let b = if transposed {
        digits(&device, &[n, k], 2)?.transpose(0, 1)?
    } else {
        digits(&device, &[k, n], 2)?
    };
    let mut out = filled::<f32>(&device, &[m, n], f64::NAN)?;
    Bmm::call(&a, &b, &mut out).pin(&config(settings)).launch()?;
    assert_same(&out, multiplied(&values(&a)?, &values(&b)?, [m, n, k]));
    let module = device.take_ptx().pop().unwrap();
    assemble(&module, target);
    Ok(module)
}

#[test]
fn blackwell_loads_and_stores_with_tma() -> Result<()> {
    for target in ["sm_100", "sm_100a", "sm_120"] {
        for (transposed, settings) in
            [(false, [64, 64, 32, 4, 3, 1]), (true, [128, 32, 64, 8, 2, 1])]
        {
            let module = gemm::<bf16>(target, transposed, settings)?;
            assert!(
                module.contains("tensor.2d.shared::cta.global")
                    && module.contains("tensor.2d.global.shared::cta")
            );
            // On sm_120, ptxas makes a call of any load that names the cluster.
            assert!(
                !module.contains("shared::cluster") && !module.contains("cp.async.cg"),
                "{target}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_b200_multicasts_in_clusters() -> Result<()> {
    for settings in [[64, 64, 32, 4, 3, 2], [32, 96, 64, 8, 2, 2]] {
        let module = gemm::<f16>("sm_100a", false, settings)?;
        assert!(module.contains("multicast::cluster") && module.contains(".reqnctapercluster 2"));
    }
    Ok(())
}

#[test]
fn attention_on_blackwell_agrees_with_the_cpu() -> Result<()> {
    let attend = |device: &Device| {
        let [q, k, v] =
            [1, 2, 3].map(|seed| Tensor::<f16>::randn(device, [1, 2, 90, 32], seed).unwrap());
        values(&alloc::attention(&q, &k, &v, None, Attention::default().causal(true))?)
    };
    let expected = attend(&Device::cpu()?)?;
    for target in ["sm_100a", "sm_120"] {
        let device = simulated_device(target)?;
        assert_within(&attend(&device)?, &expected, (4e-3, 4e-3));
        device.take_ptx().iter().for_each(|module| assemble(module, target));
    }
    Ok(())
}

#[test]
fn fp8_has_an_mma_of_its_own_from_ada_on() -> Result<()> {
    for target in ["sm_89", "sm_100a", "sm_120"] {
        for transposed in [true, false] {
            let settings = [64, 32, 64, 4, 2, 1];
            assert!(
                gemm::<F8E4M3>(target, transposed, settings)?
                    .contains("m16n8k32.row.col.f32.e4m3.e4m3.f32")
            );
            assert!(
                gemm::<F8E5M2>(target, transposed, settings)?
                    .contains("m16n8k32.row.col.f32.e5m2.e5m2.f32")
            );
        }
        // K is too short for the instruction.
        assert!(!gemm::<F8E4M3>(target, true, [16, 32, 16, 4, 2, 1])?.contains("mma."));
    }
    assert!(
        gemm::<F8E4M3>("sm_86", true, [64, 32, 64, 4, 2, 1])?
            .contains("m16n8k16.row.col.f32.f16.f16.f32")
    );
    assert!(gemm::<f16>("sm_89", true, [64, 32, 64, 4, 2, 1])?.starts_with(".version 7.8"));
    Ok(())
}

#[test]
fn a_target_is_ranked_as_its_own_card() -> Result<()> {
    let bound = |target: &str| -> Result<_> {
        let device = Device::offline(target)?;
        let x = Tensor::<f32>::empty(&device, [1 << 28])?;
        let report = device.report(|| alloc::neg(&x).map(drop))?;
        Ok((device.properties().processors, report[0].bound.unwrap().as_micros()))
    };
    // 2 GiB at 2039, 1008, 3352 and 8000 GB/s.
    let expected = [(108, 1053), (128, 2130), (132, 640), (148, 268)];
    assert_eq!(
        ["sm_80", "sm_89", "sm_90a", "sm_100a"].map(|target| bound(target).unwrap()),
        expected
    );
    Ok(())
}

/// Below sm_89, fp8 operands are widened into a temporary. With 64-bit indices there is no TMA, and so no cluster.
#[test]
fn the_program_that_is_ranked_is_the_one_that_is_compiled() -> Result<()> {
    let device = Device::offline("sm_80")?;
    let a = Tensor::<F8E4M3>::empty(&device, [2048, 2048])?;
    let (b, mut out) = (a.transpose(0, 1)?, Tensor::<bf16>::empty(&device, [2048, 2048])?);
    let call = Bmm::call(&a, &b, &mut out);
    let favourite = call.configs()?.remove(0);
    assert_eq!(call.config()?, favourite);

    let device = Device::offline("sm_90a")?;
    let a = Tensor::<bf16>::empty(&device, [1 << 32, 256])?;
    let (b, mut out) = (a.slice(0, ..128)?, Tensor::<bf16>::empty(&device, [1 << 32, 128])?);
    let b = b.transpose(0, 1)?;
    let favourite = Bmm::call(&a, &b, &mut out).configs()?.remove(0);
    assert_eq!(Bmm::call(&a, &b, &mut out).config()?, favourite);
    let report = device.report(|| ops::bmm(&a, &b, &mut out))?;
    let apply = &report[0].applies[0];
    assert_eq!((apply.index_bits, apply.dots[0].kind), (64, MmaKind::Wgmma));
    assert!(
        apply
            .refusals
            .iter()
            .any(|refusal| refusal.path == FastPath::Tma && refusal.reason.contains("64 bits"))
    );
    Ok(())
}
