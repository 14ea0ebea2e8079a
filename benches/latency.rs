//! Measures the host's costs: a warm launch against a bare driver call, the first call on a cold
//! and on a warm cache, those of fusions, and one CPU thread against a plain loop. Set
//! `CUDA_CACHE_DISABLE=1`, or the driver's JIT cache warms the cold call.

use std::error::Error;
use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, result};
use cudarc::nvrtc::Ptx;
use ninetooth::fusion::Fusion;
use ninetooth::prelude::*;
use ninetooth::{AnyTensor, ops};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const D: usize = 14336;

/// The calls that are timed together.
const BURST: u32 = 200;

fn timed<T>(work: impl FnOnce() -> ninetooth::Result<T>) -> Result<Duration> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

/// Times the first call of a process, until its result is ready.
fn first_call(cache: &Path, probe_first: bool) -> Result<()> {
    let device = Device::builder().cache_dir(cache).build()?;
    let tokens = if device.is_cpu() { 128 } else { 8192 };
    let x = Tensor::<bf16>::randn(&device, [tokens, 2 * D], 0)?;
    let mut out = Tensor::zeros(&device, [tokens, D])?;
    device.synchronize()?;
    if probe_first {
        println!(
            "probe: {:.1?}, for a largest tile of {}",
            timed(|| device.max_tile())?,
            device.max_tile()?
        );
    }
    let time = timed(|| ops::silu_and_mul(&x, &mut out).and(device.synchronize()))?;
    println!(
        "first call on a {} cache: {time:.1?} ({})",
        if probe_first { "cold" } else { "warm" },
        device.counters()
    );
    Ok(())
}

/// Times bursts of ninetooth's launches, and of the same PTX launched by hand. The bursts are short
/// enough to fit the driver's queue.
fn warm_launch(device: &Device) -> Result<()> {
    let x = Tensor::<bf16>::zeros(device, [1, 2 * D])?;
    let mut out = Tensor::zeros(device, [1, D])?;
    let ptx = ops::SiluAndMul::call(&x, &mut out)
        .pin(&Config::new().with("block", 1024).with("warps", 4))
        .ptx("sm_70")?;
    let entry =
        ptx.split([' ', '(']).find(|word| word.starts_with("nt_")).ok_or("no entry")?.to_owned();
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let function = context.load_module(Ptx::from_src(ptx))?.load_function(&entry)?;
    // With all its sizes at 0, the kernel touches no memory.
    let mut zero = 0u64;
    let mut parameters = [(&raw mut zero).cast(); 16];
    let mut ours = Vec::new();
    let mut bare = Vec::new();
    for _ in 0..101 {
        ours.push(timed(|| (0..BURST).try_for_each(|_| ops::silu_and_mul(&x, &mut out)))? / BURST);
        device.synchronize()?;
        let start = Instant::now();
        for _ in 0..BURST {
            // SAFETY: there are more parameters than the kernel has, and it does nothing with them.
            unsafe {
                result::launch_kernel(
                    function.cu_function(),
                    (14, 1, 1),
                    (128, 1, 1),
                    0,
                    stream.cu_stream(),
                    &mut parameters,
                )?
            };
        }
        bare.push(start.elapsed() / BURST);
        stream.synchronize()?;
    }
    println!(
        "host time of a warm launch: {:.2?}, and of a bare cuLaunchKernel: {:.2?}",
        median(ours),
        median(bare)
    );
    Ok(())
}

/// Times the planning of large graphs, and the warm call of a small fusion beside that of an operator.
fn fusions(device: &Device) -> Result<()> {
    let small = || Tensor::<f32>::zeros(device, [2, 8]);
    let (x, mut out) = (small()?, small()?);
    let (any_x, mut any_out) = (AnyTensor::from(small()?), AnyTensor::from(small()?));
    for operations in [1_000, 10_000] {
        let chain = Fusion::new("chain", move |[x]| {
            [(0..operations / 5).fold(x, |y, layer| (y.tanh() * x + y).amax(layer % 2) - y)]
        });
        let time = timed(|| chain.explain([&any_x]))?;
        println!("tracing, segmenting and explaining {operations} operations: {time:.1?}");
    }
    let exp = Fusion::new("exp", |[x]| [x.exp()]);
    let (mut fused, mut plain) = (Vec::new(), Vec::new());
    for _ in 0..101 {
        fused.push(
            timed(|| (0..BURST).try_for_each(|_| exp.fill([&any_x], [&mut any_out])))? / BURST,
        );
        plain.push(timed(|| (0..BURST).try_for_each(|_| ops::exp(&x, &mut out)))? / BURST);
        device.synchronize()?;
    }
    println!(
        "host time of a warm fusion: {:.2?}, and of an operator: {:.2?}",
        median(fused),
        median(plain)
    );
    Ok(())
}

fn one_thread(cache: &Path) -> Result<()> {
    let device = Device::builder().device("cpu").threads(1).cache_dir(cache).build()?;
    let rows = 4096;
    let d = 4096;
    let x = Tensor::<f32>::randn(&device, [rows, 2 * d], 0)?;
    let mut out = Tensor::zeros(&device, [rows, d])?;
    let input = x.to_vec()?;
    let mut output = vec![0f32; rows * d];
    let mut ours = Vec::new();
    let mut plain = Vec::new();
    for _ in 0..9 {
        ours.push(timed(|| ops::silu_and_mul(&x, &mut out))?);
        let start = Instant::now();
        for (row, out) in input.chunks(2 * d).zip(output.chunks_mut(d)) {
            for ((out, gate), up) in out.iter_mut().zip(row).zip(&row[d..]) {
                *out = gate / (1.0 + (-gate).exp()) * up;
            }
        }
        black_box(&mut output);
        plain.push(start.elapsed());
    }
    let ours = median(ours);
    let plain = median(plain);
    println!(
        "f32 silu_and_mul, 16M outputs, one thread: {ours:.1?}, and a plain loop: {plain:.1?} ({:.2}x)",
        plain.div_duration_f64(ours)
    );
    Ok(())
}

fn main() -> Result<()> {
    if let [_, mode, cache] = &std::env::args().collect::<Vec<_>>()[..] {
        return first_call(Path::new(cache), mode == "cold");
    }
    let cache = tempfile::tempdir()?;
    let device = Device::best()?;
    println!("{device}");
    for mode in ["cold", "warm", "warm"] {
        Command::new(std::env::current_exe()?).arg(mode).arg(cache.path()).status()?;
    }
    if !device.is_cpu() {
        warm_launch(&device)?;
    }
    fusions(&device)?;
    one_thread(cache.path())
}
