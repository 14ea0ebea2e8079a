//! New tensors, from the framework of another.

use ninetooth::DType;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyString};

use crate::dlpack::TYPES;
use crate::torch::Torch;

/// An uninitialised row-major tensor of the framework and on the device of `like`, or `None` if that is no tensor.
///
/// `dtype` is a type of that framework or a name such as `"int64"`, and by default that of `like`.
#[pyfunction]
#[pyo3(signature = (like, shape, dtype = None))]
pub fn empty<'py>(
    like: &Bound<'py, PyAny>,
    shape: &Bound<'py, PyAny>,
    dtype: Option<Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = like.py();
    let resolved = |namespace: &Bound<'py, PyAny>| match &dtype {
        None => like.getattr(intern!(py, "dtype")),
        Some(dtype) => match dtype.cast::<PyString>() {
            Ok(name) => namespace.getattr_opt(name)?.ok_or_else(|| {
                PyTypeError::new_err(format!(
                    "the `dtype` of the output is {name}, which the inputs' framework lacks"
                ))
            }),
            Err(_) => Ok(dtype.clone()),
        },
    };
    if let Some(torch) = Torch::of(like)? {
        let dtype = dtype.as_ref().map(|_| resolved(torch.module.bind(py))).transpose()?;
        let named =
            dtype.map(|dtype| [(intern!(py, "dtype"), dtype)].into_py_dict(py)).transpose()?;
        return like.call_method(intern!(py, "new_empty"), (shape,), named.as_ref()).map(Some);
    }
    if !like.hasattr(intern!(py, "__dlpack__"))? {
        return Ok(None);
    }
    let Some(namespace) = like.getattr_opt(intern!(py, "__array_namespace__"))? else {
        return Err(PyTypeError::new_err(format!(
            "ninetooth cannot allocate a {}: pass `out`",
            like.get_type().name()?
        )));
    };
    let namespace = namespace.call0()?;
    let named = [
        (intern!(py, "dtype"), resolved(&namespace)?),
        (intern!(py, "device"), like.getattr(intern!(py, "device"))?),
    ];
    namespace.call_method(intern!(py, "empty"), (shape,), Some(&named.into_py_dict(py)?)).map(Some)
}

/// The name of a type in PyTorch and NumPy.
pub fn name_of(dtype: DType) -> &'static str {
    TYPES.iter().find(|(known, ..)| *known == dtype).map_or("", |&(.., name)| name)
}
