//! The machine code that GPUs other than ours would run. Each ptxas of `NINETOOTH_TEST_PTXAS` stands in for a
//! driver: with `-c` for its linker, and without for loading PTX.

use std::path::Path;

use ninetooth::Result;
use ninetooth::ops::{Attention, Bmm, alloc};
use ninetooth::prelude::*;
use ninetooth_core::gpu::ptx::needs_whole_program;

use crate::support::*;

const TARGETS: [&str; 7] = ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_100a", "sm_120"];

fn spills(log: &str) -> bool {
    assert!(log.contains("bytes spill stores"), "{log}");
    log.lines()
        .any(|line| line.contains("spill stores") && !line.contains(", 0 bytes spill stores"))
}

/// Whether an object calls one of the routines that ptxas has for divisions and warp barriers.
fn calls(object: &[u8]) -> bool {
    object.windows(9).any(|name| name == b"__cuda_sm")
}

/// Follows the runtime: the linker, unless the module rules that out, or spills for lack of `setmaxnreg`.
fn check(ptxas: &Path, module: &str, arch: &str) {
    let has_products = module.contains("mma.");
    if !needs_whole_program(module) {
        let (log, object) = run_ptxas(ptxas, module, arch, &["-v", "-c"]);
        assert!(!(has_products && calls(&object)), "{ptxas:?} makes calls beside products: {log}");
        if !spills(&log) {
            return;
        }
        assert!(module.contains("setmaxnreg"), "{ptxas:?}: {log}");
    }
    let (log, _) = run_ptxas(ptxas, module, arch, &["-v"]);
    assert!(!spills(&log), "{ptxas:?}: {log}");
}

fn on_every_target(launch: impl Fn(&Device) -> Result<Tensor<f16>>) -> Result<()> {
    if skipped_without(!assemblers().is_empty(), "NINETOOTH_TEST_PTXAS") {
        return Ok(());
    }
    for arch in TARGETS {
        let device = Device::offline(arch)?;
        launch(&device)?;
        let [module] = &device.take_ptx()[..] else { panic!("there should be one module") };
        assemblers().iter().for_each(|ptxas| check(ptxas, module, arch));
    }
    Ok(())
}

#[test]
fn a_large_gemm_does_not_spill() -> Result<()> {
    on_every_target(|device| {
        let x = Tensor::empty(device, [4096, 4096])?;
        alloc::mm(&x, &x)
    })
}

#[test]
fn attention_does_not_spill() -> Result<()> {
    on_every_target(|device| {
        let x = Tensor::empty(device, [4, 48, 1024, 64])?;
        alloc::attention(&x, &x, &x, None, Attention::default())
    })
}

#[test]
fn a_row_kernel_does_not_spill() -> Result<()> {
    on_every_target(|device| alloc::softmax(&Tensor::empty(device, [4096, 4096])?))
}

/// The linker compiles in parallel and gives a cubin to cache, so only the kernels that it would
/// slow down bypass it.
#[test]
fn gemms_before_sm_90_are_whole_programs() -> Result<()> {
    for arch in TARGETS {
        let device = Device::offline(arch)?;
        let x = Tensor::<f16>::empty(&device, [256, 256])?;
        alloc::mm(&x, &x).and(alloc::softmax(&x))?;
        let whole: Vec<_> = device.take_ptx().iter().map(|ptx| needs_whole_program(ptx)).collect();
        assert_eq!(whole, [arch.starts_with("sm_8"), false], "{arch}");
    }
    Ok(())
}

#[test]
fn a_kernel_that_holds_a_long_aligned_row_is_a_whole_program() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    for shape in [[256, 128_256], [4099, 4001]] {
        alloc::log_softmax(&Tensor::<bf16>::empty(&device, shape)?)?;
    }
    assert!(device.take_ptx().iter().map(|ptx| needs_whole_program(ptx)).eq([true, false]));
    Ok(())
}

/// Linking such a GEMM, only to see it spill, takes several times as long as compiling it whole.
#[test]
fn a_gemm_that_would_spill_without_setmaxnreg_is_a_whole_program() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let x = Tensor::<f16>::empty(&device, [1, 2560, 2560])?;
    let mut out = Tensor::<f16>::empty(&device, [1, 2560, 2560])?;
    for (columns, is_whole) in [(128, false), (160, true)] {
        let config =
            Config::new().with("bm", 256).with("bn", columns).with("bk", 64).with("warps", 8);
        let module = Bmm::call(&x, &x, &mut out).pin(&config).ptx("sm_90a")?;
        assert_eq!(needs_whole_program(&module), is_whole, "{columns}");
        for ptxas in assemblers().iter() {
            let (log, _) = run_ptxas(ptxas, &module, "sm_90a", &["-v", "-c"]);
            assert_eq!(spills(&log), is_whole, "{ptxas:?}: {log}");
        }
    }
    Ok(())
}
