//! `ninetooth._native`: each operator in the form that fills its outputs. The Python package gives them defaults, allocates
//! those outputs, and registers them with PyTorch.

mod activation;
mod cuda_maths;
mod gradients;
mod models;
mod operators;

use ninetooth::{Device, Result};
use ninetooth_python::__private::{Failure, Fusion, Kernel, empty, ensure_not_forked};
use pyo3::prelude::*;

/// Adds kernels to a module. Those before a colon share the signature after it.
macro_rules! add_kernels {
    ($module:ident: $($($name:ident)+: $types:tt $parameters:tt;)*) => {
        $($(ninetooth_python::add_kernel!(@with $module, $name $types $parameters)?;)+)*
    };
}

use add_kernels;

/// Calls `work` without the GIL, on the CPU or on a GPU.
fn on_device<R: Send>(
    py: Python<'_>,
    name: &str,
    gpu: Option<usize>,
    work: impl FnOnce(&Device) -> Result<R> + Send,
) -> PyResult<R> {
    let open = || ensure_not_forked().and_then(|()| gpu.map_or_else(Device::cpu, Device::cuda));
    py.detach(|| work(&open()?)).map_err(|error| Failure::from(error).raised_by(name))
}

/// How many variants a device has compiled, how many races it has run, and how many entries it has read from the cache.
#[pyfunction]
fn counters(py: Python<'_>, gpu: Option<usize>) -> PyResult<(u64, u64, u64)> {
    let counters = on_device(py, "counters", gpu, |device| Ok(device.counters()))?;
    Ok((counters.compiled, counters.tuned, counters.from_cache))
}

/// The cache's tuned configs, as JSON.
#[pyfunction]
fn export_bundle(py: Python<'_>) -> PyResult<String> {
    on_device(py, "export_bundle", None, |device| device.cache().export())
}

/// Adds the configs of such a text to the cache, and gives their number.
#[pyfunction]
fn import_bundle(py: Python<'_>, bundle: &str) -> PyResult<usize> {
    on_device(py, "import_bundle", None, |device| device.cache().import(bundle))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Kernel>()?;
    module.add_class::<Fusion>()?;
    module.add_function(wrap_pyfunction!(empty, module)?)?;
    module.add_function(wrap_pyfunction!(counters, module)?)?;
    module.add_function(wrap_pyfunction!(export_bundle, module)?)?;
    module.add_function(wrap_pyfunction!(import_bundle, module)?)?;

    let submodule = |name: &str| {
        PyModule::new(module.py(), name).and_then(|own| module.add(name, &own).map(|()| own))
    };
    let kernels = submodule("kernels")?;
    operators::add_to(&kernels)?;
    models::add_to(&kernels)?;
    gradients::add_kernels_to(&kernels)?;
    gradients::add_fusions_to(&submodule("fusions")?)?;
    activation::add_to(&submodule("activation")?)
}
