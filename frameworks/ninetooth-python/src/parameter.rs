//! The Rust types that a parameter may have, and how each gets its value from an argument.

use std::any::type_name;
use std::marker::PhantomData;

use ninetooth::ops::Quantised;
use ninetooth::{AnyTensor, DType, Element, F8E4M3, F8E5M2, Tensor, bf16, f16};
use pyo3::prelude::*;

use crate::failure::Failure;

/// What a parameter takes from Python.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub(crate) class: Class,
    pub(crate) is_optional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Tensor,
    /// A tensor that is written.
    Target,
    Tensors,
    Bool,
    Integer,
    /// Two integers, or one for both.
    Pair,
    Float,
    Text,
    Quantised,
}

/// An argument. A tensor is first only described, and becomes an `AnyTensor` once the call is on its stream.
pub enum Value<T = AnyTensor> {
    None,
    Tensor(T),
    Tensors(Vec<T>),
    Bool(bool),
    Integer(i128),
    Pair([i128; 2]),
    Float(f64),
    Text(String),
    Quantised(Py<Repacked>),
}

/// An argument, with the name of its parameter.
pub struct Slot {
    pub(crate) name: &'static str,
    pub(crate) value: Value,
}

/// Quantised weights, as a Python object.
#[pyclass(frozen, module = "ninetooth")]
pub struct Repacked(pub Quantised);

#[pymethods]
impl Repacked {
    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }
}

/// A type that a function's parameter may have.
#[diagnostic::on_unimplemented(
    message = "Python cannot pass a `{Self}`",
    note = "wrap the kernel in a function of tensors, numbers and `bool`s"
)]
pub trait Parameter<'a>: Sized {
    /// What it takes.
    const KIND: Kind;

    /// The slot holds a value of that kind.
    fn from_slot(slot: &'a mut Slot) -> Result<Self, Failure>;
}

/// What a function may give.
pub trait Outcome {
    /// `None` stands for Python's.
    fn into_result(self) -> Result<Option<Repacked>, Failure>;
}

/// Lets the compiler infer a parameter's type, from a call that is never made.
pub struct Probe<P>(PhantomData<fn() -> P>);

impl<'a, P: Parameter<'a>> Probe<P> {
    /// One whose type is still open.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Probe(PhantomData)
    }

    /// The argument of that call.
    pub fn value(&self) -> P {
        unreachable!("a probe's call is never made")
    }

    /// The kind that has been inferred.
    pub fn kind(&self) -> Kind {
        P::KIND
    }
}

impl Kind {
    /// A tensor that is only read.
    pub const TENSOR: Kind = Kind::of(Class::Tensor);

    pub(crate) const fn of(class: Class) -> Kind {
        Kind { class, is_optional: false }
    }

    /// Its name in PyTorch's schemas, with a `!` if it is written.
    pub(crate) fn schema(self) -> String {
        let name = match self.class {
            Class::Tensor => "Tensor",
            Class::Target => "Tensor!",
            Class::Tensors => "Tensor[]",
            Class::Bool => "bool",
            Class::Integer => "int",
            Class::Pair => "int[2]",
            Class::Float => "float",
            Class::Text => "str",
            Class::Quantised => "Quantised",
        };
        format!("{name}{}", if self.is_optional { "?" } else { "" })
    }
}

impl Slot {
    /// The element type of its tensor, or of the first of them.
    pub fn dtype(&self) -> Result<DType, Failure> {
        match &self.value {
            Value::Tensor(tensor) => Ok(tensor.dtype()),
            Value::Tensors(tensors) if !tensors.is_empty() => Ok(tensors[0].dtype()),
            _ => Err(Failure::Type(format!(
                "`{}` must have a tensor, which decides the element type",
                self.name
            ))),
        }
    }

    pub(crate) fn tensor(&mut self) -> &mut AnyTensor {
        let Value::Tensor(tensor) = &mut self.value else { unreachable!("its kind is a tensor") };
        tensor
    }
}

fn ensure_type<T: Element>(name: &str, tensor: &AnyTensor) -> Result<(), Failure> {
    match tensor.dtype() {
        found if found == T::DTYPE => Ok(()),
        found => Err(Failure::Type(format!("`{name}` must be of {}, not of {found}", T::DTYPE))),
    }
}

impl<'a, T: Element> Parameter<'a> for &'a Tensor<T> {
    const KIND: Kind = Kind::TENSOR;

    fn from_slot(slot: &'a mut Slot) -> Result<Self, Failure> {
        <&mut Tensor<T>>::from_slot(slot).map(|tensor| &*tensor)
    }
}

impl<'a, T: Element> Parameter<'a> for &'a mut Tensor<T> {
    const KIND: Kind = Kind::of(Class::Target);

    fn from_slot(slot: &'a mut Slot) -> Result<Self, Failure> {
        ensure_type::<T>(slot.name, slot.tensor())?;
        Ok(slot.tensor().get_mut()?)
    }
}

impl<'a> Parameter<'a> for &'a AnyTensor {
    const KIND: Kind = Kind::TENSOR;

    fn from_slot(slot: &'a mut Slot) -> Result<Self, Failure> {
        Ok(slot.tensor())
    }
}

impl<'a, T: Element> Parameter<'a> for Vec<&'a Tensor<T>> {
    const KIND: Kind = Kind::of(Class::Tensors);

    fn from_slot(slot: &'a mut Slot) -> Result<Self, Failure> {
        let Value::Tensors(tensors) = &slot.value else { unreachable!("its kind is a list") };
        tensors
            .iter()
            .map(|tensor| ensure_type::<T>(slot.name, tensor).and_then(|()| Ok(tensor.get()?)))
            .collect()
    }
}

impl<'a, P: Parameter<'a>> Parameter<'a> for Option<P> {
    const KIND: Kind = Kind { is_optional: true, ..P::KIND };

    fn from_slot(slot: &'a mut Slot) -> Result<Self, Failure> {
        if matches!(slot.value, Value::None) { Ok(None) } else { P::from_slot(slot).map(Some) }
    }
}

/// Implements `Parameter` for types whose values come from one variant.
macro_rules! parameters {
    ($($variant:ident($value:ident, $name:pat) => $($type:ty),+: $convert:expr;)*) => {$($(
        impl<'a> Parameter<'a> for $type {
            const KIND: Kind = Kind::of(Class::$variant);

            fn from_slot(slot: &'a mut Slot) -> Result<Self, Failure> {
                let Slot { name: $name, value: Value::$variant($value) } = &*slot else {
                    unreachable!("the slot is of its kind")
                };
                $convert
            }
        }
    )+)*};
}

parameters! {
    Bool(value, _) => bool: Ok(*value);
    Float(value, _) => f16, bf16, f32, f64, F8E4M3, F8E5M2: Ok(Element::from_f64(*value));
    Text(value, _) => &'a str: Ok(value);
    Quantised(value, _) => &'a Quantised: Ok(&value.get().0);
    Integer(value, name) => i8, i16, i32, i64, isize, u8, u16, u32, u64, usize: narrowed(name, *value);
    Pair(values, name) => [u16; 2], [usize; 2]: Ok([narrowed(name, values[0])?, narrowed(name, values[1])?]);
}

fn narrowed<I: TryFrom<i128>>(name: &str, value: i128) -> Result<I, Failure> {
    I::try_from(value).map_err(|_| {
        Failure::value(format!("`{name}` is {value}, which is no {}", type_name::<I>()))
    })
}

impl Outcome for () {
    fn into_result(self) -> Result<Option<Repacked>, Failure> {
        Ok(None)
    }
}

impl Outcome for Quantised {
    fn into_result(self) -> Result<Option<Repacked>, Failure> {
        Ok(Some(Repacked(self)))
    }
}
