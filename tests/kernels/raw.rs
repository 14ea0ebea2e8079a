//! Hand-written PTX and CUDA C.

use ninetooth::ops::alloc;
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, RawArgument, RawKernel, Result};

use crate::support::*;

/// `out[i] = x[i] + amount` for the thread's `y`, by way of the last of 64 KiB of shared memory.
const PTX: &str = ".version 6.3
.target sm_70
.address_size 64
.extern .shared .align 4 .b8 room[];
.visible .entry shift(.param .u64 x, .param .s32 amount, .param .u64 out) {
    .reg .b32 %r<5>;
    .reg .b64 %a<3>;
    ld.param.u64 %a0, [x];
    ld.param.s32 %r0, [amount];
    ld.param.u64 %a1, [out];
    mov.u32 %r1, %tid.y;
    mul.wide.u32 %a2, %r1, 4;
    add.u64 %a0, %a0, %a2;
    add.u64 %a1, %a1, %a2;
    ld.global.s32 %r2, [%a0];
    mov.u32 %r3, room;
    mad.lo.u32 %r3, %r1, 4, %r3;
    st.volatile.shared.s32 [%r3+65520], %r2;
    ld.volatile.shared.s32 %r4, [%r3+65520];
    add.s32 %r4, %r4, %r0;
    st.global.s32 [%a1], %r4;
    ret;
}
";

const SOURCE: &str = r#"extern "C" __global__ void shift(const int *x, int amount, int *out) {
    out[threadIdx.y] = x[threadIdx.y] + amount;
}"#;

fn check(kernel: &RawKernel, device: &Device) -> Result<()> {
    let (x, mut out) = (vector(device, &[1, 2, 3, 4])?, Tensor::<i32>::zeros(device, [4])?);
    let mut launch = |x: &Tensor<i32>, shared_bytes| {
        let arguments =
            [RawArgument::input(x), RawArgument::scalar(10), RawArgument::output(&mut out)];
        // SAFETY: these are its parameters, and four threads touch four elements.
        unsafe { kernel.launch([1, 1, 1], [1, 4, 1], shared_bytes, &arguments) }
    };
    assert_refused(launch(&x, 1 << 20), ErrorKind::Config, &["1048576 bytes"]);
    let graph = device.record(|| launch(&x, 1 << 16))?;
    device.new_stream()?.scope(|_| launch(&alloc::neg(&x)?, 1 << 16))?;
    assert_eq!(out.to_vec()?, [9, 8, 7, 6]);
    graph.replay()?;
    assert_eq!(out.to_vec()?, [11, 12, 13, 14]);
    Ok(())
}

#[test]
fn a_device_that_is_no_gpu_says_so() -> Result<()> {
    assemble(PTX, "sm_70");
    let device = Device::offline("sm_80")?;
    assert_refused(RawKernel::from_ptx(&device, PTX, "shift"), ErrorKind::Device, &["need a GPU"]);
    assert_refused(
        RawKernel::from_cuda_c(&device, SOURCE, "shift", &[]),
        ErrorKind::Device,
        &["need a GPU"],
    );
    Ok(())
}

#[test]
fn ptx_runs_on_streams_and_in_graphs() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let device = hardware();
    assert_refused(
        RawKernel::from_ptx(&device, PTX, "other"),
        ErrorKind::Argument,
        &["no entry", "other"],
    );
    let broken = RawKernel::from_ptx(&device, &PTX.replace("ret;", "rot;"), "shift");
    assert_refused(broken, ErrorKind::Device, &["line 22", "rot"]);
    check(&RawKernel::from_ptx(&device, PTX, "shift")?, &device)
}

#[test]
fn cuda_c_runs_where_nvrtc_is_installed() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let kernel = RawKernel::from_cuda_c(&hardware(), SOURCE, "shift", &[]);
    if skipped_without(
        !kernel.as_ref().is_err_and(|error| error.to_string().contains("needs NVRTC")),
        "NVRTC",
    ) {
        return Ok(());
    }
    check(&kernel?, &hardware())
}
