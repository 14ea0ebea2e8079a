//! The cross-entropy of `candle_nn::loss`, fused.

use candle_core::{Result, Tensor, bail};
use ninetooth::AnyTensor;
use ninetooth::fusion::Fusion;
use ninetooth::ops::alloc;
use ninetooth_frameworks::formulas;

use crate::fused::once;
use crate::{differentiable, with_type};

/// The mean of `-log_softmax(inp)[target]`, for logits of `[n, classes]` and `n` targets. A target that is out of range adds 0,
/// and still counts in the mean.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    if inp.rank() != 2 {
        bail!("cross_entropy takes logits of [n, classes], not {:?}", inp.shape());
    }
    let losses = |[logits, targets]: [&AnyTensor; 2]| {
        with_type!(Float, logits.dtype(), T => with_type!([u8, u32, i32, i64], targets.dtype(), I => {
            alloc::cross_entropy::<T, I>(logits.get()?, targets.get()?).map(AnyTensor::from)
        }))
    };
    let backward = once!(Fusion, formulas::cross_entropy_backward());
    let [losses] = differentiable([inp, target], losses, |[logits, targets], _, [seeds]| {
        backward.call::<1>([logits, targets, seeds])
    })?;
    // A sum of many losses overflows `f16`, and loses its digits in `bf16`.
    match inp.dtype().size_in_bytes() {
        2 => losses.to_dtype(candle_core::DType::F32)?.mean_all()?.to_dtype(inp.dtype()),
        _ => losses.mean_all(),
    }
}
