//! Hand-written PTX and CUDA C.

use ninetooth::ops::alloc;
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, RawArgument, RawKernel, Result};

use crate::support::*;

/// `out[i] = x[i] + amount`, by way of the last of 64 KiB of shared memory. It is spelled as ninetooth
/// would spell it, so that the mock of the driver can read it.
const PTX: &str = ".version 6.3
.target sm_70
.address_size 64
.extern .shared .align 4 .b8 shared[];
.visible .entry shift(
    .param .u64 p0,
    .param .s32 p1,
    .param .u64 p2
)
.reqntid 32
{
    .reg .b32 %r<12>;
    .reg .b64 %d<4>;
    ld.param.u64 %d0, [p0];
    ld.param.s32 %r4, [p1];
    ld.param.u64 %d1, [p2];
    mov.u32 %r5, %tid.x;
    mad.wide.s32 %d2, %r5, 4, %d0;
    mad.wide.s32 %d3, %r5, 4, %d1;
    ld.global.b32 %r6, [%d2];
    mov.u32 %r7, shared;
    mad.lo.u32 %r8, %r5, 4, %r7;
    st.shared.b32 [%r8+65408], %r6;
    bar.sync 0;
    ld.shared.b32 %r9, [%r8+65408];
    add.s32 %r10, %r9, %r4;
    st.global.b32 [%d3], %r10;
    ret;
}
";

const SOURCE: &str = r#"extern "C" __global__ void shift(const int *x, int amount, int *out) {
    out[threadIdx.y] = x[threadIdx.y] + amount;
}"#;

fn check(kernel: &RawKernel, device: &Device, threads: [u32; 3]) -> Result<()> {
    let (x, mut out) = (counting(device, &[32])?, Tensor::<i32>::zeros(device, [32])?);
    let mut launch = |x: &Tensor<i32>, shared_bytes| {
        let arguments =
            [RawArgument::input(x), RawArgument::scalar(10), RawArgument::output(&mut out)];
        // SAFETY: these are its parameters, and each thread touches one element.
        unsafe { kernel.launch([1, 1, 1], threads, shared_bytes, &arguments) }
    };
    assert_refused(launch(&x, 1 << 20), ErrorKind::Config, &["1048576 bytes"]);
    let graph = device.record(|| launch(&x, 1 << 16))?;
    device.new_stream()?.scope(|_| launch(&alloc::neg(&x)?, 1 << 16))?;
    assert_eq!(out.to_vec()?, Vec::from_iter((0..32).map(|at| 10 - at)));
    graph.replay()?;
    assert_eq!(out.to_vec()?, Vec::from_iter(10..42));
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
    assert_refused(broken, ErrorKind::Device, &["line 28", "rot"]);
    check(&RawKernel::from_ptx(&device, PTX, "shift")?, &device, [32, 1, 1])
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
    check(&kernel?, &hardware(), [1, 32, 1])
}
