//! The adapter against candle's own operators. With the feature `cuda` these run on the GPU, and else on the CPU.

mod calls;
#[path = "../../examples/cases/mod.rs"]
mod cases;
mod functions;
mod models;

use candle_core::{DType, Device, Result, Tensor};

fn device() -> Device {
    Device::cuda_if_available(0).unwrap()
}

fn normal(shape: &[usize], seed: usize, device: &Device) -> Result<Tensor> {
    cases::noise(shape, seed, DType::F32, device)
}

#[track_caller]
fn assert_near(got: &Tensor, expected: &Tensor, tolerance: f64) {
    let error = cases::error(got, expected).unwrap();
    assert!(error <= tolerance, "the error is {error}:\n{got}\n{expected}");
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}
