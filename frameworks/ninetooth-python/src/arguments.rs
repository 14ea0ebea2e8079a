//! From the arguments of a Python call to slots on a stream.

use std::fmt;

use ninetooth::{Device, Result};
use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::dlpack::{Described, Importer};
use crate::failure::Failure;
use crate::parameter::{Class, Kind, Slot, Value};
use crate::torch::Torch;

/// The name of a function, and the name and kind of each parameter.
#[derive(Clone)]
pub struct Signature {
    pub name: String,
    pub parameters: Vec<(&'static str, Kind)>,
}

/// The arguments of one call.
pub struct Arguments<'a, 'py> {
    function: &'a str,
    importer: Importer,
    values: Vec<(&'static str, Value<Described>)>,
    written: Vec<Bound<'py, PyAny>>,
    /// The tensors of lists, which another thread could change.
    listed: Vec<Bound<'py, PyTuple>>,
}

impl Signature {
    /// The argument of each parameter, where an optional one that is left out is `None`.
    pub fn bind<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let refuse = |message: String| Err(Failure::Type(message).raised_by(&self.name));
        let Some(rest) = self.parameters.get(positional.len()..) else {
            return refuse(format!(
                "it takes {} argument(s), not {}",
                self.parameters.len(),
                positional.len()
            ));
        };
        for key in named.iter().flat_map(|named| named.keys()) {
            if !rest.iter().any(|&(name, _)| key.eq(name).unwrap_or(false)) {
                return refuse(format!("`{key}` is no parameter, or is given twice"));
            }
        }
        let mut objects = Vec::from_iter(positional);
        for &(name, kind) in rest {
            match named.map_or(Ok(None), |named| named.get_item(name))? {
                Some(object) => objects.push(object),
                None if kind.is_optional => {
                    objects.push(positional.py().None().into_bound(positional.py()))
                }
                None => return refuse(format!("`{name}` is missing")),
            }
        }
        Ok(objects)
    }

    /// Reads the argument of each parameter. The objects must outlive the result.
    pub fn read<'py>(&self, objects: &[Bound<'py, PyAny>]) -> PyResult<Arguments<'_, 'py>> {
        let mut arguments = Arguments {
            function: &self.name,
            importer: Importer::default(),
            values: Vec::with_capacity(objects.len()),
            written: Vec::new(),
            listed: Vec::new(),
        };
        for (&(name, kind), object) in self.parameters.iter().zip(objects) {
            arguments.add(name, kind, object)?;
        }
        Ok(arguments)
    }

    /// Each parameter's name, and its type as in PyTorch's schemas.
    pub fn described(&self) -> Vec<(&'static str, String)> {
        self.parameters.iter().map(|&(name, kind)| (name, kind.schema())).collect()
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters = self.described().into_iter().map(|(name, kind)| format!("{kind} {name}"));
        write!(f, "{}({})", self.name, Vec::from_iter(parameters).join(", "))
    }
}

impl<'py> Arguments<'_, 'py> {
    pub fn add(
        &mut self,
        name: &'static str,
        kind: Kind,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        let value = self
            .value(kind, object)
            .map_err(|cause| named_error(object.py(), self.function, name, cause))?;
        self.values.push((name, value));
        Ok(())
    }

    fn value(&mut self, kind: Kind, object: &Bound<'py, PyAny>) -> PyResult<Value<Described>> {
        Ok(match kind.class {
            _ if kind.is_optional && object.is_none() => Value::None,
            Class::Tensor => Value::Tensor(self.importer.import(object, false)?),
            Class::Target => {
                self.written.push(object.clone());
                Value::Tensor(self.importer.import(object, true)?)
            }
            Class::Tensors => {
                let tensors = sequence(object)?;
                self.listed.push(tensors.clone());
                Value::Tensors(
                    tensors
                        .iter()
                        .map(|tensor| self.importer.import(&tensor, false))
                        .collect::<PyResult<_>>()?,
                )
            }
            Class::Bool => Value::Bool(object.extract()?),
            Class::Integer => Value::Integer(
                object.extract::<i64>().map(i128::from).or_else(|_| object.extract())?,
            ),
            Class::Pair => {
                Value::Pair(object.extract().map(|both| [both; 2]).or_else(|_| object.extract())?)
            }
            Class::Float => Value::Float(object.extract()?),
            Class::Text => Value::Text(object.extract()?),
            Class::Quantised => Value::Quantised(object.extract()?),
        })
    }

    /// Calls `launches` on the tensors' stream, without the GIL.
    pub fn run<R: Send>(
        self,
        py: Python<'py>,
        launches: impl FnOnce(&mut [Slot]) -> Result<R, Failure> + Send,
    ) -> PyResult<R> {
        let Arguments { function, importer, values, written, listed: _listed } = self;
        let place = importer
            .place
            .ok_or_else(|| Failure::Type("it needs a tensor".to_owned()).raised_by(function))?;
        let must_wait = importer.must_wait;
        let outcome =
            py.detach(|| place.run(must_wait, |device| launches(&mut slots(values, device)?)));
        let outcome = outcome.map_err(|failure| failure.raised_by(function))?;
        for tensor in &written {
            Torch::of(tensor)?.map_or(Ok(()), |torch| torch.mark_written(tensor))?;
        }
        Ok(outcome)
    }
}

/// The items of a list or a tuple.
pub fn sequence<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyTuple>> {
    object
        .cast::<PyList>()
        .map(|list| list.to_tuple())
        .or_else(|_| Ok(object.cast::<PyTuple>()?.clone()))
}

/// An exception that names the argument which caused another.
pub fn named_error(py: Python<'_>, function: &str, name: &str, cause: PyErr) -> PyErr {
    if !cause.is_instance_of::<PyException>(py) {
        return cause;
    }
    // PyTorch's messages go on with a C++ stack.
    let message = cause.value(py).to_string();
    let message = format!(
        "{function}: `{name}` cannot be used: {}",
        message.lines().next().unwrap_or_default()
    );
    if cause.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(message)
    } else {
        PyValueError::new_err(message)
    }
}

fn slots(values: Vec<(&'static str, Value<Described>)>, device: &Device) -> Result<Vec<Slot>> {
    let slot = |(name, value): (_, Value<Described>)| {
        let on_device = |tensor: &Described| {
            tensor
                .on(device)
                .map_err(|error| ninetooth::Error::new(error.kind(), format!("`{name}`: {error}")))
        };
        let value = match value {
            Value::Tensor(tensor) => Value::Tensor(on_device(&tensor)?),
            Value::Tensors(tensors) => {
                Value::Tensors(tensors.iter().map(on_device).collect::<Result<_>>()?)
            }
            Value::None => Value::None,
            Value::Bool(value) => Value::Bool(value),
            Value::Integer(value) => Value::Integer(value),
            Value::Pair(values) => Value::Pair(values),
            Value::Float(value) => Value::Float(value),
            Value::Text(value) => Value::Text(value),
            Value::Quantised(value) => Value::Quantised(value),
        };
        Ok(Slot { name, value })
    };
    values.into_iter().map(slot).collect()
}
