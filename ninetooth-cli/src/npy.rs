//! NumPy's `.npy` files, in either order and either byte order.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ninetooth::prelude::*;
use ninetooth::{AnyTensor, DType, ops};
use npyz::{NpyFile, Order, WriterBuilder};

use crate::array::typed;

/// NumPy's limit on a header.
const MAX_HEADER_BYTES: usize = 10_000;

/// Far more brackets than the header of a plain array has.
const MAX_HEADER_BRACKETS: usize = 8;

/// Each type that both ninetooth and NumPy have, with NumPy's name for it.
const TYPES: [(DType, &str); 12] = [
    (DType::Bool, "b1"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

macro_rules! numpy_typed {
    ($($rest:tt)*) => {
        typed!([Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F16 f16, F32 f32, F64 f64] $($rest)*)
    };
}

pub fn read(path: &Path, device: &Device) -> Result<AnyTensor> {
    let read = || {
        let mut file = File::open(path)?;
        let mut bytes = Vec::new();
        (&mut file).take((MAX_HEADER_BYTES + 12) as u64).read_to_end(&mut bytes)?;
        let start = check_header(&bytes)?;
        file.read_to_end(&mut bytes)?;
        parse(&bytes, start, device)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Refuses a header that would make the parser allocate, recurse or overflow without bound, and
/// returns the offset of the data.
fn check_header(bytes: &[u8]) -> Result<usize> {
    let (length, rest) = match bytes.strip_prefix(b"\x93NUMPY") {
        Some([1, _, a, b, rest @ ..]) => (u16::from_le_bytes([*a, *b]) as usize, rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => {
            (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest)
        }
        _ if bytes.starts_with(b"PK") => {
            bail!("it is a zip archive, such as .npz: save one array with numpy.save")
        }
        _ => bail!("it is not a .npy file of version 1, 2 or 3"),
    };
    ensure!(length <= MAX_HEADER_BYTES, "its header is over {} bytes", MAX_HEADER_BYTES);
    let header = String::from_utf8_lossy(rest.get(..length).context("it ends within its header")?);
    ensure!(
        header.matches(['(', '[', '{']).count() <= MAX_HEADER_BRACKETS,
        "it holds records, and not plain numbers"
    );
    let shape =
        header.split_once("shape").and_then(|(_, rest)| rest.split(')').next()).unwrap_or_default();
    let sizes =
        shape.split(|c: char| !c.is_ascii_digit()).filter_map(|size| size.parse::<f64>().ok());
    ensure!(
        sizes.map(|size| size.max(1.0)).product::<f64>() <= 2f64.powi(48),
        "its shape has over 2^48 elements"
    );
    Ok(bytes.len() - rest.len() + length)
}

fn parse(bytes: &[u8], start: usize, device: &Device) -> Result<AnyTensor> {
    let file = NpyFile::new(bytes).map_err(|error| anyhow!("its header is damaged: {error}"))?;
    let spelling = file.dtype().descr();
    let known = TYPES.iter().find(
        |(_, name)| matches!(file.dtype(), npyz::DType::Plain(ty) if ty.to_string()[1..] == **name),
    );
    let &(dtype, _) = known.with_context(|| {
        format!("it holds {spelling}, and not bool, integers or floats of up to 64 bits")
    })?;
    let needed = file.len() * dtype.size() as u64;
    let given = (bytes.len() - start) as u64;
    ensure!(
        needed <= given,
        "its shape {:?} needs {needed} bytes of data, and it has {given}",
        file.shape()
    );
    let sizes = |sizes: &[u64]| sizes.iter().map(|&size| size as usize).collect::<Vec<_>>();
    let shape = sizes(file.shape());
    let strides = sizes(file.strides());
    let order = file.order();
    numpy_typed!(dtype, T => {
        let tensor = Tensor::<T>::from_slice(device, &shape, &file.into_vec()?)?;
        match order {
            Order::C => Ok(tensor.into()),
            Order::Fortran => Ok(ops::alloc::copy(&tensor.as_strided(shape, strides, 0)?)?.into()),
        }
    })
}

/// A float that NumPy lacks is written as `f32`, which holds it exactly.
pub fn storable(array: AnyTensor) -> Result<AnyTensor> {
    if TYPES.iter().any(|&(dtype, _)| dtype == array.dtype()) {
        Ok(array)
    } else {
        crate::array::converted(array, DType::F32)
    }
}

pub fn write(array: &AnyTensor, out: &mut dyn Write) -> Result<()> {
    let shape: Vec<_> = array.shape().iter().map(|&size| size as u64).collect();
    numpy_typed!(array.dtype(), T => {
        let mut writer = npyz::WriteOptions::<T>::new().default_dtype().shape(&shape).writer(out).begin_nd()?;
        writer.extend(array.get::<T>()?.to_vec()?)?;
        Ok(writer.finish()?)
    })
}
