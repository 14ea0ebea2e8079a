//! Element types, and what arithmetic on them means.

pub mod arithmetic;
mod functions;
mod narrow;
mod operator;
pub(crate) mod series;
mod traits;

use std::fmt;
use std::str::FromStr;

pub use operator::Operator;
pub use traits::{Atomic, Element, Float, Integer, Logical, Number};

use crate::{Error, commas, error};

/// The type of a tensor's elements, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `bool`, stored as a byte.
    Bool,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// 8-bit float with 4 exponent bits, no infinity and a largest value of 448.
    F8E4M3,
    /// 8-bit float with 5 exponent bits and a largest finite value of 57344.
    F8E5M2,
    /// IEEE half precision.
    F16,
    /// The top half of an `f32`.
    BF16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
}

use DType::*;

impl DType {
    pub(crate) const ALL: [DType; 15] =
        [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Bool | I8 | U8 | F8E4M3 | F8E5M2 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
        }
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, F8E4M3 | F8E5M2 | F16 | BF16 | F32 | F64)
    }

    pub(crate) fn is_signed(self) -> bool {
        matches!(self, I8 | I16 | I32 | I64)
    }

    pub(crate) fn is_integer(self) -> bool {
        !self.is_float() && self != Bool
    }

    pub(crate) fn bits(self) -> u32 {
        8 * self.size() as u32
    }

    /// The type that arithmetic on this one is done in.
    pub(crate) fn promoted(self) -> DType {
        match self {
            I8 | I16 => I32,
            U8 | U16 => U32,
            F8E4M3 | F8E5M2 | F16 | BF16 => F32,
            _ => self,
        }
    }

    /// The least and greatest value of an integer type.
    pub(crate) fn integer_range(self) -> (i128, i128) {
        let values = 1i128 << self.bits();
        if self.is_signed() { (-values / 2, values / 2 - 1) } else { (0, values - 1) }
    }

    /// The bits of an integer: wrapped into an integer type, or rounded into a float.
    pub(crate) fn encode_integer(self, value: i128) -> u64 {
        match self {
            Bool => u64::from(value != 0),
            F32 => (value as f32).to_bits().into(),
            F64 => (value as f64).to_bits(),
            _ if self.is_float() => self.encode(narrow::round_to_odd(value)),
            _ => value as u64 & (u64::MAX >> (64 - self.bits())),
        }
    }

    /// The bits of the nearest value, ties to even. Integers and 8-bit floats saturate.
    pub(crate) fn encode(self, value: f64) -> u64 {
        match self {
            Bool => u64::from(value != 0.0),
            F64 => value.to_bits(),
            F32 => (value as f32).to_bits().into(),
            _ if self.is_float() => narrow::Format::of(self).encode(value),
            _ => {
                let (least, greatest) = self.integer_range();
                self.encode_integer((value.round_ties_even() as i128).clamp(least, greatest))
            }
        }
    }

    /// The value of an integer's bits.
    pub(crate) fn decode_integer(self, bits: u64) -> i128 {
        let unused = 64 - self.bits();
        if self.is_signed() { ((bits << unused) as i64 >> unused).into() } else { bits.into() }
    }

    pub(crate) fn decode(self, bits: u64) -> f64 {
        match self {
            F64 => f64::from_bits(bits),
            F32 => f32::from_bits(bits as u32).into(),
            _ if self.is_float() => narrow::Format::of(self).decode(bits),
            _ => self.decode_integer(bits) as f64,
        }
    }
}

pub(crate) use narrow::Format;

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Cache keys hash these names, so they must not change.
        f.pad(match self {
            Bool => "bool",
            I8 => "i8",
            I16 => "i16",
            I32 => "i32",
            I64 => "i64",
            U8 => "u8",
            U16 => "u16",
            U32 => "u32",
            U64 => "u64",
            F8E4M3 => "f8e4m3",
            F8E5M2 => "f8e5m2",
            F16 => "f16",
            BF16 => "bf16",
            F32 => "f32",
            F64 => "f64",
        })
    }
}

/// Reads the name that `Display` writes.
impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<DType, Error> {
        let found = DType::ALL.into_iter().find(|dtype| dtype.to_string() == name);
        found.ok_or_else(|| error!(Argument, "{name:?} is not one of {}", commas(DType::ALL)))
    }
}
