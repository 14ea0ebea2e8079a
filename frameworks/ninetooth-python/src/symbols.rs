//! The sizes of PyTorch's fake tensors, which may be symbols.

use std::ops::{Add, Div, Mul, Sub};
use std::sync::Arc;

use pyo3::prelude::*;

/// What the sizes of a fusion can be computed in.
pub trait Algebra:
    Clone
    + PartialEq
    + From<usize>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
}

impl Algebra for usize {}
impl Algebra for Size {}

/// An `int` or a `SymInt`, or the exception that computing it raised.
#[derive(Clone)]
pub struct Size(Arc<PyResult<Py<PyAny>>>);

impl Size {
    pub fn new(size: PyResult<Bound<'_, PyAny>>) -> Size {
        Size(Arc::new(size.map(Bound::unbind)))
    }

    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        (*self.0).as_ref().map(|size| size.bind(py).clone()).map_err(|error| error.clone_ref(py))
    }
}

impl From<usize> for Size {
    fn from(value: usize) -> Size {
        Python::attach(|py| {
            Size::new(Ok(value.into_pyobject(py).unwrap_or_else(|never| match never {}).into_any()))
        })
    }
}

/// Comparing two symbols makes `torch.compile` guard on the answer.
impl PartialEq for Size {
    fn eq(&self, other: &Size) -> bool {
        Python::attach(|py| self.get(py)?.eq(other.get(py)?)).unwrap_or(false)
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $python:ident,)*) => {$(
        impl $trait for Size {
            type Output = Size;

            fn $method(self, other: Size) -> Size {
                Python::attach(|py| Size::new(self.get(py).and_then(|size| size.$python(other.get(py)?))))
            }
        }
    )*};
}

arithmetic! {
    Add add add,
    Sub sub sub,
    Mul mul mul,
    Div div floor_div,
}
