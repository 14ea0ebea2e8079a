//! A kernel as a Python object.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arguments::Signature;
use crate::failure::Failure;
use crate::parameter::{Kind, Repacked, Slot};
use crate::streams;

type Launch = fn(&mut [Slot]) -> Result<Option<Repacked>, Failure>;

/// A kernel. It takes the tensors that it fills as arguments, as it does in Rust.
#[pyclass(frozen, module = "ninetooth")]
pub struct Kernel {
    signature: Signature,
    launch: Launch,
}

impl Kernel {
    /// `launch` gets a slot for each parameter.
    pub fn new(name: &str, parameters: Vec<(&'static str, Kind)>, launch: Launch) -> Kernel {
        Kernel { signature: Signature { name: name.to_owned(), parameters }, launch }
    }

    /// Makes it an attribute of a module.
    pub fn add_to(self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add(self.signature.name.clone(), self)
    }
}

#[pymethods]
impl Kernel {
    #[pyo3(signature = (*positional, **named))]
    fn __call__(
        &self,
        positional: &Bound<'_, PyTuple>,
        named: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Option<Repacked>> {
        let objects = self.signature.bind(positional, named)?;
        self.signature.read(&objects)?.run(positional.py(), self.launch)
    }

    /// Waits for this thread's calls of all kernels of the module, and raises a `kernel_assert!` that has failed on a GPU.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(streams::synchronize)
            .map_err(|error| Failure::from(error).raised_by("synchronize"))
    }

    #[getter]
    fn __name__(&self) -> &str {
        &self.signature.name
    }

    /// Each parameter's name, and its type as in PyTorch's schemas.
    #[getter]
    fn parameters(&self) -> Vec<(&'static str, String)> {
        self.signature.described()
    }

    fn __repr__(&self) -> String {
        format!("<kernel {}>", self.signature)
    }
}
