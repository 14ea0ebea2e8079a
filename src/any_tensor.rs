//! Tensors whose element type is a run-time value.

use std::any::Any;
use std::fmt;

use crate::__private::Argument;
use crate::{DType, Device, Element, Error, ErrorKind, Result, Tensor, ops};

/// Evaluates an expression with a name for the Rust type of a `DType`, which must be of the family.
macro_rules! typed {
    (Float, $($rest:tt)*) => { typed!([F8E4M3 $crate::F8E4M3, F8E5M2 $crate::F8E5M2, F16 $crate::f16,
        BF16 $crate::bf16, F32 f32, F64 f64] $($rest)*) };
    (Wide, $($rest:tt)*) => { typed!([I64 i64, U64 u64, F32 f32, F64 f64] $($rest)*) };
    (Logical, $($rest:tt)*) => { typed!([Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32,
        U64 u64] $($rest)*) };
    (Number, $($rest:tt)*) => { typed!([I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
        F8E4M3 $crate::F8E4M3, F8E5M2 $crate::F8E5M2, F16 $crate::f16, BF16 $crate::bf16, F32 f32, F64 f64] $($rest)*) };
    (Element, $($rest:tt)*) => { typed!([Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32,
        U64 u64, F8E4M3 $crate::F8E4M3, F8E5M2 $crate::F8E5M2, F16 $crate::f16, BF16 $crate::bf16, F32 f32,
        F64 f64] $($rest)*) };
    ([$($variant:ident $type:ty),*] $dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $name = $type;
                $body
            })*
            other => unreachable!("{other} is not of the family"),
        }
    };
}

pub(crate) use typed;

/// A [`Tensor`] of any element type. Like a slice of one, a clone is another handle to the same memory.
///
/// ```
/// use ninetooth::{AnyTensor, DType, Device, Tensor};
///
/// let x = AnyTensor::from(Tensor::from_slice(&Device::best()?, [2], &[1.5f32, -2.0])?);
/// assert_eq!(x.cast(DType::F64)?.get::<f64>()?.to_vec()?, [1.5, -2.0]);
/// assert!(x.get::<i32>().is_err());
/// # Ok::<(), ninetooth::Error>(())
/// ```
pub struct AnyTensor(Box<dyn Erased>);

trait Erased: Any + Send + Sync + fmt::Debug {
    fn parts(&self) -> (DType, &Device, &[usize], &[usize], u64);
    fn argument(&self, writable: bool) -> Argument<'_>;
    fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<AnyTensor>;
    fn into_allocation(self: Box<Self>) -> Result<Box<dyn Any + Send + Sync>, AnyTensor>;
}

impl<T: Element> Erased for Tensor<T> {
    fn parts(&self) -> (DType, &Device, &[usize], &[usize], u64) {
        (T::DTYPE, self.device(), self.shape(), self.strides(), self.address())
    }

    fn argument(&self, writable: bool) -> Argument<'_> {
        Argument::tensor(Some(self), writable)
    }

    fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<AnyTensor> {
        Tensor::as_strided(self, shape, strides, offset).map(AnyTensor::from)
    }

    fn into_allocation(self: Box<Self>) -> Result<Box<dyn Any + Send + Sync>, AnyTensor> {
        Tensor::into_allocation(*self).map_err(AnyTensor::from)
    }
}

impl AnyTensor {
    /// As [`Tensor::empty`].
    pub fn empty(device: &Device, dtype: DType, shape: impl AsRef<[usize]>) -> Result<AnyTensor> {
        let shape = shape.as_ref();
        typed!(Element, dtype, T => Tensor::<T>::empty(device, shape).map(AnyTensor::from))
    }

    /// As [`Tensor::from_raw_parts`].
    ///
    /// # Safety
    /// As there.
    pub unsafe fn from_raw_parts(
        device: &Device,
        dtype: DType,
        address: u64,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        writable: bool,
    ) -> Result<AnyTensor> {
        let (shape, strides) = (shape.as_ref(), strides.as_ref());
        typed!(Element, dtype, T => {
            // SAFETY: as the caller promises.
            unsafe { Tensor::<T>::from_raw_parts(device, address, shape, strides, writable) }.map(AnyTensor::from)
        })
    }

    /// As [`Tensor::as_strided`].
    pub fn as_strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        offset: usize,
    ) -> Result<AnyTensor> {
        self.0.as_strided(shape.as_ref(), strides.as_ref(), offset)
    }

    /// As [`Tensor::into_allocation`].
    pub fn into_allocation(self) -> Result<Box<dyn Any + Send + Sync>, AnyTensor> {
        self.0.into_allocation()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.parts().0
    }

    /// The device that has its memory.
    pub fn device(&self) -> &Device {
        self.0.parts().1
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.0.parts().2
    }

    /// The stride of each dimension, in elements.
    pub fn strides(&self) -> &[usize] {
        self.0.parts().3
    }

    /// The tensor, or an error if its elements are not `T`.
    pub fn get<T: Element>(&self) -> Result<&Tensor<T>> {
        (&*self.0 as &dyn Any).downcast_ref().ok_or_else(|| wrong_type(T::DTYPE, self.dtype()))
    }

    /// Likewise, for writing.
    pub fn get_mut<T: Element>(&mut self) -> Result<&mut Tensor<T>> {
        let dtype = self.dtype();
        (&mut *self.0 as &mut dyn Any).downcast_mut().ok_or_else(|| wrong_type(T::DTYPE, dtype))
    }

    /// A row-major copy, converted as [`ops::copy`] does.
    pub fn cast(&self, dtype: DType) -> Result<AnyTensor> {
        typed!(Element, self.dtype(), T => {
            typed!(Element, dtype, U => ops::alloc::cast::<T, U>(self.get()?).map(AnyTensor::from))
        })
    }

    pub(crate) fn argument(&self, writable: bool) -> Argument<'_> {
        self.0.argument(writable)
    }

    /// The addresses from its first byte to its last.
    pub(crate) fn span(&self) -> std::ops::Range<u64> {
        let (dtype, _, shape, strides, address) = self.0.parts();
        let steps = shape.iter().zip(strides).map(|(size, stride)| size.saturating_sub(1) * stride);
        let elements = if shape.contains(&0) { 0 } else { steps.sum::<usize>() + 1 };
        address..address + (elements * dtype.size()) as u64
    }
}

fn wrong_type(expected: DType, found: DType) -> Error {
    Error::new(ErrorKind::Argument, format!("expected {expected}, not {found}"))
}

impl<T: Element> From<Tensor<T>> for AnyTensor {
    fn from(tensor: Tensor<T>) -> AnyTensor {
        AnyTensor(Box::new(tensor))
    }
}

impl Clone for AnyTensor {
    fn clone(&self) -> AnyTensor {
        self.as_strided(self.shape(), self.strides(), 0).expect("a tensor lies within its memory")
    }
}

impl fmt::Debug for AnyTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
