//! A kernel and a fusion of one's own, as a Python package.

use ninetooth::DType;
use ninetooth::arrange::elements;
use ninetooth::fusion::Fusion;
use ninetooth::prelude::*;
use ninetooth_python::{add_fusion, add_kernel};
use pyo3::prelude::*;

/// `scale max(x, 0)^2`.
#[kernel]
fn squared_relu<T: Float>(
    #[shape(..dims)] x: &Tensor<T>,
    scale: f32,
    #[shape(..dims)] out: &mut Tensor<T>,
) {
    apply((elements(x), elements(out)), |x, out| {
        let x = x.load().to::<T::Acc>().max(0.0);
        kernel_assert!(!x.is_nan(), "`x` has a NaN");
        out.store(x * x * scale.to::<T::Acc>());
    });
}

/// The sum of `x` and `residual`, and the RMS norm of that.
fn add_norm() -> Fusion {
    Fusion::new("add_norm", |[x, residual, weight, eps]| {
        let sum = x + residual;
        let wide = sum.to(DType::F32);
        [sum, (wide * ((wide * wide).mean(-1) + eps).rsqrt() * weight).to(x.dtype())]
    })
}

#[pymodule]
fn my_kernels(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_kernel!(module, squared_relu<x: Float>(x, scale, out))?;
    add_fusion!(module, add_norm(x, residual, weight, eps: f64))
}
