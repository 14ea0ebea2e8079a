//! From element types that are known only at run time to Rust's.

use anyhow::Result;
use ninetooth::{AnyTensor, DType};

/// Evaluates an expression with `T` as the Rust type of a `DType` of one family.
macro_rules! typed {
    (Float, $($rest:tt)*) => { typed!([F16 f16, BF16 bf16, F32 f32, F64 f64] $($rest)*) };
    (Logical, $($rest:tt)*) => {
        typed!([Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64] $($rest)*)
    };
    (Atomic, $($rest:tt)*) => {
        typed!([F16 f16, BF16 bf16, F32 f32, F64 f64, I16 i16, I32 i32, I64 i64, U16 u16, U32 u32,
            U64 u64] $($rest)*)
    };
    (Number, $($rest:tt)*) => {
        typed!([F16 f16, BF16 bf16, F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16,
            U32 u32, U64 u64] $($rest)*)
    };
    (Element, $($rest:tt)*) => {
        typed!([F16 f16, BF16 bf16, F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16,
            U32 u32, U64 u64, Bool bool, F8E4M3 F8E4M3, F8E5M2 F8E5M2] $($rest)*)
    };
    ([$($variant:ident $type:ty),*] $dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            $(ninetooth::DType::$variant => {
                type $name = $type;
                $body
            })*
            other => {
                let family = [$(stringify!($type)),*].join(", ").to_lowercase();
                anyhow::bail!("it takes {family}, not {other}")
            }
        }
    };
}

pub(crate) use typed;

/// Converts a tensor, unless it has that type already.
pub fn converted(array: AnyTensor, dtype: DType) -> Result<AnyTensor> {
    Ok(if array.dtype() == dtype { array } else { array.cast(dtype)? })
}
