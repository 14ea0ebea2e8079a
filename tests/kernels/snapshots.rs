//! What the compiler emits. `UPDATE_EXPECT=1 cargo test` refreshes the texts.

use expect_test::expect_file;
use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{Kernel, Result};

use crate::support::*;

fn config() -> Config {
    Config::new().with("block", 1024).with("warps", 4)
}

fn activation(tokens: usize, d: usize, arch: &str) -> Result<String> {
    let device = Device::offline(arch)?;
    let (x, mut out) =
        (Tensor::<bf16>::empty(&device, [tokens, 2 * d])?, Tensor::empty(&device, [tokens, d])?);
    ops::SiluAndMul::call(&x, &mut out).pin(&config()).ptx(arch)
}

/// The texts are files of the source tree, which a machine with a GPU need not have.
#[test]
fn ir_and_ptx_are_as_recorded() -> Result<()> {
    if on_gpu() {
        return Ok(());
    }
    expect_file!["../data/silu_and_mul.ptx"].assert_eq(&activation(8192, 14336, "sm_90a")?);
    let folder = tempfile::tempdir().unwrap();
    let dump = folder.path().join("dump");
    let device = builder().cache_dir(folder.path()).dump_dir(&dump).build()?;
    let (x, weight) = (Tensor::<f16>::zeros(&device, [64, 1000])?, Tensor::zeros(&device, [1000])?);
    ops::RmsNorm::call(&x, &weight, 1e-5, &mut Tensor::empty(&device, [64, 1000])?)
        .pin(&config().with("rows", 2))
        .launch()?;
    let path = std::fs::read_dir(dump).unwrap().next().unwrap().unwrap().path();
    expect_file!["../data/rms_norm.ir"].assert_eq(&std::fs::read_to_string(path).unwrap());
    Ok(())
}

#[test]
fn accesses_are_as_wide_as_the_sizes_allow() -> Result<()> {
    for (d, load) in [
        (14336, "ld.global.v4.b32"),
        (3420, "ld.global.v2.b32"),
        (1234, "ld.global.b32"),
        (5461, "ld.global.b16"),
    ] {
        let ptx = activation(8192, d, "sm_80")?;
        assert_eq!(ptx.matches("ld.global").count(), ptx.matches(load).count(), "{d}");
    }
    Ok(())
}

#[test]
fn the_cost_models_config_has_whole_vectors_at_any_token_count() -> Result<()> {
    for tokens in [1, 32, 512, 8192] {
        let device = Device::offline("sm_90a")?;
        alloc::silu_and_mul(&Tensor::<bf16>::empty(&device, [tokens, 2 * 14336])?)?;
        assert!(device.take_ptx()[0].contains("ld.global.v4.b32"), "{tokens}");
    }
    Ok(())
}

#[test]
fn code_depends_on_facts_and_its_name_on_the_code() -> Result<()> {
    let entry = |ptx: String| ptx.lines().find(|line| line.contains(".entry")).unwrap().to_owned();
    assert_eq!(activation(8192, 14336, "sm_80")?, activation(77, 4096, "sm_80")?);
    assert_ne!(
        entry(activation(8192, 14336, "sm_80")?),
        entry(activation(149_800, 14336, "sm_80")?)
    );
    assert!(
        activation(1, 16, "sm_90a")?.contains("griddepcontrol.wait")
            && !activation(1, 16, "sm_89")?.contains("griddepcontrol")
    );
    Ok(())
}

#[test]
fn a_row_that_fits_is_loaded_once() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let (x, mut out) =
        (Tensor::<f16>::empty(&device, [512, 1024])?, Tensor::empty(&device, [512, 1024])?);
    let ptx = ops::Softmax::call(&x, &mut out).pin(&config().with("rows", 1)).ptx("sm_90a")?;
    let (_, ptx) = ptx.split_once("griddepcontrol.wait").unwrap();
    assert_eq!(["ld.global", "bra", "bar.sync"].map(|word| ptx.matches(word).count()), [1, 0, 2]);
    alloc::rope_interleaved(
        &Tensor::<f16>::empty(&device, [512, 32, 128])?,
        &x.slice(1, ..64)?,
        &x.slice(1, 64..128)?,
    )?;
    assert!(!device.take_ptx()[0].contains("shared"));
    Ok(())
}

/// The rows that a lookup gathers depend on what the launch before may still write.
#[test]
fn tiles_at_known_places_are_prefetched_before_the_wait() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let prefetches = |ptx: &str| {
        let (before, after) = ptx.split_once("griddepcontrol.wait").unwrap();
        assert!(!before.contains("ld.global") && !after.contains("prefetch"), "{ptx}");
        before.matches("prefetch.global.L2").count()
    };
    assert_eq!(prefetches(&activation(32, 14336, "sm_90a")?), 2);
    alloc::embedding(
        &Tensor::<f16>::empty(&device, [99, 512])?,
        &Tensor::<i32>::empty(&device, [1])?,
    )?;
    assert_eq!(prefetches(&device.take_ptx()[0]), 1);
    assert!(!activation(32, 14336, "sm_89")?.contains("prefetch"));
    Ok(())
}

#[test]
fn a_users_name_stays_a_name() -> Result<()> {
    let kernel = Kernel::new("é\"(){};\n.entry", |x: ViewMut<u8>| apply(x, |x| x.store(1)));
    let ptx = kernel.call((&mut Tensor::empty(&hardware(), [4])?,)).ptx("sm_80")?;
    assert!(ptx.is_ascii() && ptx.matches(".entry").count() == 1);
    assemble(&ptx, "sm_80");
    Ok(())
}
