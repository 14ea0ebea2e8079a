//! The devices under test, and ways to make and compare values.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use ninetooth::prelude::*;
use ninetooth::{Call, DeviceBuilder, ErrorKind, Result, Tune};
use ninetooth_core::gpu::ptx::needs_whole_program;
use ninetooth_runtime::simulated_device;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub fn on_gpu() -> bool {
    std::env::var("NINETOOTH_DEVICE").is_ok_and(|name| name.starts_with("cuda"))
}

/// Not the mock of the driver, which is slow and has little memory.
pub fn on_real_gpu() -> bool {
    on_gpu() && hardware().name() != "Mock GPU"
}

/// Says so, past the test harness's capture, if a test that needs a GPU cannot run.
pub fn skipped_without_gpu() -> bool {
    skipped_without(on_gpu(), "NINETOOTH_DEVICE=cuda")
}

pub fn skipped_without_real_gpu() -> bool {
    skipped_without(on_real_gpu(), "a GPU, and NINETOOTH_DEVICE=cuda")
}

pub fn skipped_without(present: bool, what: &str) -> bool {
    if !present {
        let name = std::thread::current().name().unwrap_or_default().to_owned();
        let note = format!("skipped {name}: it needs {what}\n");
        std::io::stderr().write_all(note.as_bytes()).unwrap();
    }
    !present
}

/// Synchronising a whole context invalidates any capture in it, so tests that do either hold this
/// lock. cudarc synchronises when it makes a context's first stream.
pub fn alone_in_context() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For the hardware under test.
pub fn builder() -> DeviceBuilder {
    if on_gpu() { Device::builder() } else { Device::builder().device("cpu") }
}

/// The hardware under test, which takes the cost model's configs unless `NINETOOTH_TUNE` is set.
pub fn hardware() -> Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| {
        let builder = builder().cache_dir(env!("CARGO_TARGET_TMPDIR"));
        let tuned = std::env::var_os("NINETOOTH_TUNE").is_some();
        if tuned { builder } else { builder.tune(Tune::Off) }.build().unwrap()
    });
    DEVICE.clone()
}

/// Runs a test on the hardware and, where that is the CPU, on the simulator too.
pub fn on_each_device(test: impl Fn(&Device) -> Result<()>) {
    on_devices(&["sm_90a"], test);
}

/// As [`on_each_device`], with the code for older GPUs too.
pub fn on_each_target(test: impl Fn(&Device) -> Result<()>) {
    on_devices(&["sm_70", "sm_80", "sm_90a"], test);
}

/// On the hardware and, where that is the CPU, on the simulator for each of some targets.
pub fn on_devices(targets: &[&str], test: impl Fn(&Device) -> Result<()>) {
    let simulated =
        targets.iter().filter(|_| !on_gpu()).map(|&arch| (simulated_device(arch).unwrap(), arch));
    for (device, arch) in [(hardware(), "")].into_iter().chain(simulated) {
        println!("on {device}");
        test(&device).unwrap();
        device.take_ptx().iter().for_each(|module| assemble(module, arch));
    }
}

/// Each ptxas that `NINETOOTH_TEST_PTXAS` lists, as `PATH` lists folders. The first must take every target.
pub fn assemblers() -> Vec<PathBuf> {
    let listed = std::env::var_os("NINETOOTH_TEST_PTXAS").filter(|list| !list.is_empty());
    listed.iter().flat_map(std::env::split_paths).collect()
}

/// What a ptxas prints, and the object that it makes.
pub fn run_ptxas(ptxas: &Path, module: &str, arch: &str, flags: &[&str]) -> (String, Vec<u8>) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("module.ptx"), module).unwrap();
    let arguments = ["--warning-as-error", "-arch", arch, "-o", "module.o", "module.ptx"];
    let output =
        Command::new(ptxas).args(flags).args(arguments).current_dir(&folder).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{log}\n{module}");
    (log, std::fs::read(folder.path().join("module.o")).unwrap())
}

/// Has the first ptxas check a module, as relocatable code if the runtime would give it to the driver's linker.
pub fn assemble(module: &str, arch: &str) {
    let flags: &[_] = if needs_whole_program(module) { &["-O0"] } else { &["-O0", "-c"] };
    if let Some(ptxas) = assemblers().first() {
        run_ptxas(ptxas, module, arch, flags);
    }
}

/// Configs from all over a call's space, the cost model's favourite first.
pub fn some_configs(call: Call<'_, impl Fn()>, count: usize) -> Result<Vec<Config>> {
    let configs = call.configs()?;
    Ok(configs.iter().step_by(configs.len().div_ceil(count)).cloned().collect())
}

pub fn generator(seed: u64) -> SmallRng {
    SmallRng::seed_from_u64(seed)
}

pub fn vector<T: Element>(device: &Device, values: &[T]) -> Result<Tensor<T>> {
    Tensor::from_slice(device, [values.len()], values)
}

pub fn tensor<T: Element>(
    device: &Device,
    shape: &[usize],
    values: impl IntoIterator<Item = f64>,
) -> Result<Tensor<T>> {
    let values: Vec<_> = values.into_iter().take(shape.iter().product()).map(T::from_f64).collect();
    Tensor::from_slice(device, shape, &values)
}

pub fn filled<T: Element>(device: &Device, shape: &[usize], value: f64) -> Result<Tensor<T>> {
    tensor(device, shape, std::iter::repeat(value))
}

pub fn counting<T: Element>(device: &Device, shape: &[usize]) -> Result<Tensor<T>> {
    tensor(device, shape, (0..).map(f64::from))
}

/// Whole numbers in `-9..=9`, whose sums are exact in any order.
pub fn digits<T: Element>(device: &Device, shape: &[usize], seed: u64) -> Result<Tensor<T>> {
    let mut generator = generator(seed);
    tensor(device, shape, std::iter::repeat_with(|| generator.random_range(-9..=9).into()))
}

pub fn values<T: Element>(tensor: &Tensor<T>) -> Result<Vec<f64>> {
    Ok(tensor.to_vec()?.into_iter().map(T::to_f64).collect())
}

/// Equal, or both NaN, or within `relative` of the expected value plus `absolute`.
#[track_caller]
pub fn assert_within(got: &[f64], expected: &[f64], (relative, absolute): (f64, f64)) {
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        let near =
            expected.is_finite() && (got - expected).abs() <= relative * expected.abs() + absolute;
        assert!(
            near || got == expected || got.is_nan() && expected.is_nan(),
            "element {index} is {got:e}, not {expected:e}"
        );
    }
}

#[track_caller]
pub fn assert_same<T: Element>(got: &Tensor<T>, expected: impl IntoIterator<Item = f64>) {
    let expected: Vec<_> = expected.into_iter().map(|value| T::from_f64(value).to_f64()).collect();
    assert_within(&values(got).unwrap(), &expected, (0.0, 0.0));
}

/// Within an ulp of a narrow float, or PyTorch's default tolerance for `f32`.
#[track_caller]
pub fn assert_close<T: Float>(got: &Tensor<T>, expected: impl IntoIterator<Item = f64>) {
    let tolerance = match T::DTYPE {
        ninetooth::DType::BF16 => (2f64.powi(-7), 1e-5),
        ninetooth::DType::F16 => (2f64.powi(-10), 1e-5),
        ninetooth::DType::F32 => (1.3e-6, 1e-5),
        _ => (1e-13, 1e-14),
    };
    assert_within(&values(got).unwrap(), &expected.into_iter().collect::<Vec<_>>(), tolerance);
}

/// The result is an error of this kind, whose message has all these words.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> ninetooth::Error {
    let Err(error) = result else { panic!("it was not refused") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{words:?} are not all in: {error}"
    );
    error
}

/// A strided tensor inside a larger buffer of NaN, which must stay as it is.
pub struct Guarded<T> {
    pub inner: Tensor<T>,
    whole: Tensor<T>,
}

impl<T: Float> Guarded<T> {
    pub fn new(device: &Device, shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        let reach: usize = shape.iter().zip(strides).map(|(size, stride)| size * stride).sum();
        let whole = filled(device, &[offset + reach + 128], f64::NAN)?;
        Ok(Guarded { inner: whole.as_strided(shape, strides, 64 + offset)?, whole })
    }

    /// Every element inside has been written, and none outside.
    #[track_caller]
    pub fn check(&self) {
        let numbers =
            |tensor| values(tensor).unwrap().iter().filter(|value| !value.is_nan()).count();
        assert_eq!(
            (numbers(&self.inner), numbers(&self.whole)),
            (self.inner.len(), self.inner.len())
        );
    }
}

/// The running combination of some values, from 0.
pub fn running(values: &[f64], f: fn(f64, f64) -> f64) -> Vec<f64> {
    let step = |state: &mut f64, &value| {
        *state = f(*state, value);
        Some(*state)
    };
    values.iter().scan(0.0, step).collect()
}

/// The product of row-major matrices of `[m, k]` and `[k, n]`.
pub fn multiplied(a: &[f64], b: &[f64], [m, n, k]: [usize; 3]) -> Vec<f64> {
    let mut sums = vec![0.0; m * n];
    for (at, a) in a.iter().enumerate() {
        let row = sums[at / k * n..][..n].iter_mut();
        row.zip(&b[at % k * n..]).for_each(|(sum, b)| *sum += a * b);
    }
    sums
}

/// How many cases a sampling test takes.
pub fn cases(usual: usize) -> usize {
    std::env::var("NINETOOTH_TEST_CASES").map_or(usual, |count| count.parse().unwrap())
}

/// On a GPU, compiling is what takes time, and each core can do its share.
pub fn in_parallel<T: Sync>(items: &[T], test: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let threads =
        if on_gpu() { std::thread::available_parallelism().map_or(1, usize::from) } else { 1 };
    let share = |first| items.iter().skip(first).step_by(threads).try_for_each(&test);
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Every position of a shape, in row-major order.
pub fn positions(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |flat: usize| {
        let coordinate =
            |axis: usize| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis];
        (0..shape.len()).map(coordinate).collect()
    })
}

/// The row-major number of a position.
pub fn flat_index(position: &[usize], shape: &[usize]) -> usize {
    position.iter().zip(shape).fold(0, |flat, (index, size)| flat * size + index)
}

/// The lines of a tensor along a dimension, or with `None` one line of all its elements.
pub fn lines<T: Element>(x: &Tensor<T>, dim: Option<isize>) -> Result<Vec<Vec<f64>>> {
    let Some(dim) = dim else { return Ok(vec![values(x)?]) };
    let axis = dim.rem_euclid(x.shape().len() as isize) as usize;
    let length = x.shape()[axis];
    let inner: usize = x.shape()[axis + 1..].iter().product();
    let outer: usize = x.shape()[..axis].iter().product();
    let all = values(x)?;
    let line = |line: usize| {
        (0..length).map(|at| all[(line / inner * length + at) * inner + line % inner]).collect()
    };
    Ok((0..outer * inner).map(line).collect())
}

/// The same `[n, c, ...]` values, with the channels contiguous in memory.
pub fn channels_last<T: Element>(x: &Tensor<T>) -> Result<Tensor<T>> {
    let rank = x.shape().len() as isize;
    let moved = x.permute([vec![0], (2..rank).collect(), vec![1]].concat())?;
    let packed = Tensor::from_slice(x.device(), moved.shape(), &moved.to_vec()?)?;
    packed.permute([vec![0, rank - 1], (1..rank - 1).collect()].concat())
}

/// The mean of some values, and the sum of their squared distances from it.
pub fn mean_and_squares(values: &[f64]) -> (f64, f64) {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (mean, values.iter().map(|value| (value - mean).powi(2)).sum())
}

/// Normally distributed values.
pub fn normal<T: Float>(device: &Device, shape: &[usize], seed: u64) -> Result<Tensor<T>> {
    tensor(device, shape, values(&Tensor::<f32>::randn(&hardware(), shape, seed)?)?)
}

/// Each value is within this share of the largest that is expected.
#[track_caller]
pub fn assert_near<T: Element>(got: &Tensor<T>, expected: &[f64], share: f64) {
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert_within(&values(got).unwrap(), expected, (0.0, share * largest));
}

pub fn inner_product(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `x weight[g]^T` for the rows of each group, from row-major values with rows of `k`.
pub fn grouped_product(x: &[f64], weight: &[f64], offsets: &[i32], k: usize) -> Vec<f64> {
    let experts = weight.chunks(weight.len() / (offsets.len() - 1));
    let mut out = Vec::new();
    for (expert, bounds) in experts.zip(offsets.windows(2)) {
        for row in x[bounds[0] as usize * k..bounds[1] as usize * k].chunks(k) {
            out.extend(expert.chunks(k).map(|weights| inner_product(row, weights)));
        }
    }
    out
}
