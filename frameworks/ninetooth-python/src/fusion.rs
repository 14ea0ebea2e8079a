//! A fusion as a Python object.

use std::sync::LazyLock;

use ninetooth::fusion::Input;
use ninetooth::{AnyTensor, DType, Device};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyList, PyTuple};

use crate::allocation::{empty, name_of};
use crate::arguments::{Signature, named_error, sequence};
use crate::dlpack::TYPES;
use crate::failure::Failure;
use crate::parameter::{Class, Kind, Parameter, Slot, Value};
use crate::symbols::{Algebra, Size};

/// A fusion. It gives a new tensor for each output, or fills those of `out`.
#[pyclass(frozen, module = "ninetooth")]
pub struct Fusion {
    signature: Signature,
    fusion: ninetooth::fusion::Fusion,
}

/// The name of the type, and the shape, of each output.
type Outputs<S> = Vec<(&'static str, Vec<S>)>;

impl Fusion {
    /// `inputs` are the name and the kind of each.
    pub fn new(
        name: &str,
        inputs: Vec<(&'static str, Kind)>,
        fusion: ninetooth::fusion::Fusion,
    ) -> Fusion {
        let signature = Signature { name: name.to_owned(), parameters: inputs };
        Fusion { signature, fusion }
    }

    /// Makes it an attribute of a module.
    pub fn add_to(self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add(self.signature.name.clone(), self)
    }

    fn taking_a_list(&self, suffix: &str, fusion: ninetooth::fusion::Fusion) -> Fusion {
        let parameters =
            [&self.signature.parameters[..], &[("gradients", Kind::of(Class::Tensors))]].concat();
        Fusion::new(&format!("{}_{suffix}", self.signature.name), parameters, fusion)
    }

    fn allocate<'py>(
        &self,
        objects: &[Bound<'py, PyAny>],
        py: Python<'py>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let outputs = self.signature.read(objects)?.run(py, |slots| {
            let inputs = inputs(slots)?;
            self.outputs_for(&inputs, |input, dim| match inputs[input] {
                Input::Tensor(tensor) => tensor.shape()[dim],
                _ => unreachable!("only tensors have sizes"),
            })
        })?;
        let first_tensor =
            self.signature.parameters.iter().position(|(_, kind)| kind.class == Class::Tensor);
        let like = &objects[first_tensor.expect("the call has found a tensor")];
        let new = |(dtype, shape): (&str, Vec<usize>)| {
            empty(
                like,
                PyTuple::new(py, shape)?.as_any(),
                Some(dtype.into_pyobject(py)?.into_any()),
            )
        };
        PyTuple::new(py, outputs.into_iter().map(new).collect::<PyResult<Vec<_>>>()?)
    }

    fn outputs_for<S: Algebra>(
        &self,
        inputs: &[Input<'_>],
        size: impl Fn(usize, usize) -> S,
    ) -> Result<Outputs<S>, Failure> {
        let outputs = self.fusion.outputs(inputs.iter().copied(), size)?;
        Ok(outputs.into_iter().map(|(dtype, shape)| (name_of(dtype), shape)).collect())
    }
}

#[pymethods]
impl Fusion {
    #[pyo3(signature = (*positional, out = None, **named))]
    fn __call__<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        out: Option<&Bound<'py, PyAny>>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = positional.py();
        let objects = self.signature.bind(positional, named)?;
        let outputs = match out {
            Some(out) => sequence(out).or_else(|_| PyTuple::new(py, [out]))?,
            None => self.allocate(&objects, py)?,
        };
        let mut arguments = self.signature.read(&objects)?;
        outputs
            .iter()
            .try_for_each(|output| arguments.add("out", Kind::of(Class::Target), &output))?;
        let count = objects.len();
        arguments.run(py, |slots| {
            let (given, outputs) = slots.split_at_mut(count);
            Ok(self.fusion.fill(inputs(given)?, outputs.iter_mut().map(Slot::tensor))?)
        })?;
        if outputs.len() == 1 { outputs.get_item(0) } else { Ok(outputs.into_any()) }
    }

    /// The fusion that gives the gradients of the inputs that are `trained`, which has a flag for each. It takes the same inputs,
    /// and then a list with the gradient of each output.
    fn vjp(&self, trained: Vec<bool>) -> Fusion {
        self.taking_a_list("vjp", self.fusion.vjp_of(&trained))
    }

    /// The two passes of training. The first gives tensors to save after its outputs, and the second takes those at the end of
    /// its list.
    fn passes(&self, trained: Vec<bool>) -> (Fusion, Fusion) {
        let [forward, backward] = self.fusion.passes(&trained);
        (
            Fusion { signature: self.signature.clone(), fusion: forward },
            self.taking_a_list("backward", backward),
        )
    }

    /// The number of its outputs, or `None` if that depends on the inputs.
    #[getter]
    fn output_count(&self) -> Option<usize> {
        self.fusion.output_count()
    }

    /// The type and the shape of each output, for PyTorch's fake tensors. Nothing runs.
    ///
    /// An input is a number, or a tensor's type, its shape, and its shape in the call that is being traced.
    fn outputs<'py>(&self, described: &Bound<'py, PyList>) -> PyResult<Outputs<Bound<'py, PyAny>>> {
        static OFFLINE: LazyLock<Device> =
            LazyLock::new(|| Device::offline("sm_80").expect("it is a target"));
        let (py, name) = (described.py(), &self.signature.name);
        let raised = |failure: Failure| failure.raised_by(name);
        let slot = |input: Bound<'py, PyAny>| {
            let value = if let Ok((dtype, _, shape)) =
                input.extract::<(String, Bound<'py, PyAny>, Vec<usize>)>()
            {
                let tensor = AnyTensor::empty(
                    &OFFLINE,
                    dtype_named(&dtype).map_err(|error| named_error(py, name, "dtype", error))?,
                    shape,
                );
                Value::Tensor(tensor.map_err(|error| raised(error.into()))?)
            } else if input.is_instance_of::<PyFloat>() {
                Value::Float(input.extract()?)
            } else {
                Value::Integer(input.extract()?)
            };
            Ok(Slot { name: "input", value })
        };
        let mut slots = described.iter().map(slot).collect::<PyResult<Vec<_>>>()?;
        let size = |input: usize, dim: usize| {
            Size::new(described.get_item(input).and_then(|input| input.get_item(1)?.get_item(dim)))
        };
        let outputs = inputs(&mut slots)
            .and_then(|inputs| self.outputs_for(&inputs, size))
            .map_err(raised)?;
        let output = |(dtype, shape): (_, Vec<Size>)| {
            Ok((dtype, shape.iter().map(|size| size.get(py)).collect::<PyResult<_>>()?))
        };
        outputs.into_iter().map(output).collect()
    }

    /// Describes each kernel that such a call would launch.
    #[pyo3(signature = (*positional, **named))]
    fn explain(
        &self,
        positional: &Bound<'_, PyTuple>,
        named: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<String> {
        let objects = self.signature.bind(positional, named)?;
        self.signature
            .read(&objects)?
            .run(positional.py(), |slots| Ok(self.fusion.explain(inputs(slots)?)?))
    }

    #[getter]
    fn __name__(&self) -> &str {
        &self.signature.name
    }

    /// Each input's name, and its type as in PyTorch's schemas.
    #[getter]
    fn parameters(&self) -> Vec<(&'static str, String)> {
        self.signature.described()
    }

    fn __repr__(&self) -> String {
        format!("<fusion {}>", self.signature)
    }
}

fn dtype_named(name: &str) -> PyResult<DType> {
    let known = TYPES.iter().find(|(.., known)| *known == name);
    known
        .map(|&(dtype, ..)| dtype)
        .ok_or_else(|| PyTypeError::new_err(format!("ninetooth has no tensors of {name}")))
}

fn inputs(slots: &mut [Slot]) -> Result<Vec<Input<'_>>, Failure> {
    let mut inputs = Vec::with_capacity(slots.len());
    for slot in slots {
        match slot.value {
            Value::Tensor(ref tensor) => inputs.push(Input::Tensor(tensor)),
            Value::Tensors(ref tensors) => inputs.extend(tensors.iter().map(Input::Tensor)),
            Value::Float(value) => inputs.push(Input::Float(value)),
            Value::Integer(_) => inputs.push(Input::Integer(i64::from_slot(slot)?)),
            _ => {
                return Err(Failure::Type(format!(
                    "`{}` is neither a tensor nor a number",
                    slot.name
                )));
            }
        }
    }
    Ok(inputs)
}
