//! From an element type that is a value to one that is a type.

use std::fmt;

use ninetooth::{DType, Error, ErrorKind};

/// Evaluates a `Result` with a name for the Rust type of a `DType`. It is an error if that is not of the family.
///
/// | Family | Types |
/// |---|---|
/// | `Float` | `f16`, `bf16`, `f32`, `f64` |
/// | `AnyFloat` | Those, `F8E4M3` and `F8E5M2` |
/// | `Index` | `i32`, `i64`, `u32` |
/// | `Integer` | All eight |
/// | `Number` | `Integer` and `Float` |
/// | `Element` | All types |
/// | `[f32, i32]` | Those that are listed |
#[macro_export]
macro_rules! with_type {
    ($family:tt, $dtype:expr, $name:ident => $body:expr) => {
        $crate::with_types_of!($family, choose_type, $dtype, $name => $body)
    };
}

/// Calls a macro with the list of a family's types, and then its other arguments.
#[doc(hidden)]
#[macro_export]
macro_rules! with_types_of {
    (Float, $($rest:tt)*) => {
        $crate::with_types_of!([$crate::ninetooth::f16, $crate::ninetooth::bf16, f32, f64], $($rest)*)
    };
    (AnyFloat, $($rest:tt)*) => {
        $crate::with_types_of!([$crate::ninetooth::f16, $crate::ninetooth::bf16, f32, f64,
            $crate::ninetooth::F8E4M3, $crate::ninetooth::F8E5M2], $($rest)*)
    };
    (Index, $($rest:tt)*) => { $crate::with_types_of!([i32, i64, u32], $($rest)*) };
    (Integer, $($rest:tt)*) => { $crate::with_types_of!([i8, i16, i32, i64, u8, u16, u32, u64], $($rest)*) };
    (Number, $($rest:tt)*) => {
        $crate::with_types_of!([$crate::ninetooth::f16, $crate::ninetooth::bf16, f32, f64,
            i8, i16, i32, i64, u8, u16, u32, u64], $($rest)*)
    };
    (Element, $($rest:tt)*) => {
        $crate::with_types_of!([$crate::ninetooth::f16, $crate::ninetooth::bf16, f32, f64,
            $crate::ninetooth::F8E4M3, $crate::ninetooth::F8E5M2, i8, i16, i32, i64, u8, u16, u32, u64, bool], $($rest)*)
    };
    ([$($type:ty),+], $callback:ident $(, $($rest:tt)*)?) => { $crate::$callback!([$($type),+] $(, $($rest)*)?) };
}

#[doc(hidden)]
#[macro_export]
macro_rules! choose_type {
    ([$($type:ty),+], $dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            $(<$type as $crate::ninetooth::Element>::DTYPE => {
                #[allow(non_camel_case_types)]
                type $name = $type;
                $body
            })+
            found => {
                let expected = &[$(<$type as $crate::ninetooth::Element>::DTYPE),+];
                Err($crate::WrongType { name: stringify!($name), found, expected }.into())
            }
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! first_type {
    ([$first:ty $(, $other:ty)*]) => {
        $first
    };
}

/// An element type that is not of the family that was asked for.
pub struct WrongType {
    /// The name that the type would have had.
    pub name: &'static str,
    /// The type.
    pub found: DType,
    /// The family.
    pub expected: &'static [DType],
}

impl fmt::Display for WrongType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let expected = Vec::from_iter(self.expected.iter().map(DType::to_string)).join(" or ");
        write!(f, "must be of {expected}, not of {}", self.found)
    }
}

impl From<WrongType> for Error {
    fn from(wrong: WrongType) -> Error {
        Error::new(ErrorKind::Argument, format!("a tensor {wrong}"))
    }
}
