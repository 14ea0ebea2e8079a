//! Weights of 4 to 8 bits, which a product converts to the type of its activations as it loads them.
//!
//! Every format is repacked once into the same few planes, so that one kernel serves them all. A weight is
//! `(code - zero) * scale * fine_scale - offset * fine_offset`, with the factors that its format has.

mod format;
mod products;
mod repack;

pub use format::GgufType;
pub use products::{dequantise, grouped_mm_quantised, linear_quantised};

use self::format::{Format, Plane};
use self::repack::repacked;
use super::copy;
use super::dims::shape_error;
use crate::prelude::*;
use crate::{DType, Error, ErrorKind, Result};

/// Quantised weights of `[n, k]`, or of `[experts, n, k]`. They are a copy of their source, in an order that suits the
/// tensor cores.
///
/// ```
/// use ninetooth::ops::{GgufType, Quantised, alloc};
/// use ninetooth::prelude::*;
///
/// let device = Device::best()?;
/// // One block of Q8_0: a scale of 0.5, and 32 codes.
/// let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[6; 32]].concat();
/// let weight = Quantised::from_gguf(&Tensor::from_slice(&device, [1, 34], &block)?, GgufType::Q8_0)?;
/// let x = Tensor::from_slice(&device, [1, 32], &[1.0f32; 32])?;
/// assert_eq!(alloc::linear_quantised(&x, &weight)?.to_vec()?, [96.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[derive(Debug)]
pub struct Quantised {
    shape: Vec<usize>,
    format: Format,
    /// The low 4 bits of each code. Like the other planes, it is `[experts, n, _]`.
    low: Tensor<u32>,
    /// Its other 1, 2 or 4 bits.
    high: Option<Tensor<u32>>,
    /// The bits of 16-bit floats.
    scales: Option<Tensor<u16>>,
    /// Likewise. Those of int4 are its zero points.
    offsets: Option<Tensor<u16>>,
    fine_scales: Option<Tensor<u8>>,
    fine_offsets: Option<Tensor<u8>>,
}

/// A clone is another handle to the same memory.
impl Clone for Quantised {
    fn clone(&self) -> Quantised {
        fn shared<T: Element>(plane: &Tensor<T>) -> Tensor<T> {
            plane
                .as_strided(plane.shape(), plane.strides(), 0)
                .expect("a tensor lies within its memory")
        }

        Quantised {
            shape: self.shape.clone(),
            format: self.format,
            low: shared(&self.low),
            high: self.high.as_ref().map(shared),
            scales: self.scales.as_ref().map(shared),
            offsets: self.offsets.as_ref().map(shared),
            fine_scales: self.fine_scales.as_ref().map(shared),
            fine_offsets: self.fine_offsets.as_ref().map(shared),
        }
    }
}

impl Quantised {
    /// From a tensor of a GGUF file. Each row of `blocks` has the bytes of one row of weights.
    pub fn from_gguf(blocks: &Tensor<u8>, kind: GgufType) -> Result<Quantised> {
        let (weights, bytes) = kind.block();
        let length = row_length(blocks)?;
        if !length.is_multiple_of(bytes) {
            let message =
                format!("a row of {length} bytes is not whole {kind:?} blocks of {bytes}");
            return Err(shape_error(message));
        }
        let k = length / bytes * weights;
        let format = Format::Gguf(kind);
        Ok(Quantised {
            scales: repacked(blocks, format, Plane::Scales, k)?,
            offsets: repacked(blocks, format, Plane::Offsets, k)?,
            fine_scales: repacked(blocks, format, Plane::FineScales, k)?,
            fine_offsets: repacked(blocks, format, Plane::FineOffsets, k)?,
            ..Quantised::of_codes(blocks, format, k)?
        })
    }

    /// From MXFP4 as gpt-oss stores it. `codes` is `[..., k / 2]`, with the even `k` in the low half of a byte, and
    /// `scales` has an E8M0 for each 32 weights.
    pub fn from_mxfp4(codes: &Tensor<u8>, scales: &Tensor<u8>) -> Result<Quantised> {
        if group_length(codes, scales)? != 32 {
            return Err(wrong_scales(codes, scales, "32 weights"));
        }
        let fine_scales = Some(repeated(scales, 1)?);
        Ok(Quantised {
            fine_scales,
            ..Quantised::of_codes(codes, Format::Mxfp4, 2 * row_length(codes)?)?
        })
    }

    /// From the tensors that [`linear_int4`](super::linear_int4()) takes, with scales in `f16` or `bf16`.
    pub fn from_int4<S: Float>(
        codes: &Tensor<u8>,
        scales: &Tensor<S>,
        zero_points: Option<&Tensor<S>>,
    ) -> Result<Quantised> {
        if S::DTYPE.size() != 2 {
            let message = format!("the scales of int4 must be f16 or bf16, not {}", S::DTYPE);
            return Err(Error::new(ErrorKind::Argument, message));
        }
        let length = group_length(codes, scales)?;
        if let Some(zeros) = zero_points.filter(|zeros| zeros.shape() != scales.shape()) {
            let (zeros, scales) = (zeros.shape(), scales.shape());
            return Err(shape_error(format!(
                "zero points of {zeros:?} do not match scales of {scales:?}"
            )));
        }
        // A tile holds whole groups or lies within one, so other lengths are cut into powers of two.
        let group = 1 << length.trailing_zeros().min(8);
        let format = Format::Int4 { group, is_bf16: S::DTYPE == DType::BF16 };
        let plane = |values: &Tensor<S>| repeated(&values.bitcast()?, length / group);
        Ok(Quantised {
            scales: Some(plane(scales)?),
            offsets: zero_points.map(plane).transpose()?,
            ..Quantised::of_codes(codes, format, 2 * row_length(codes)?)?
        })
    }

    /// The shape of the weights that these stand for.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(super) fn device(&self) -> &Device {
        self.low.device()
    }

    /// Weights that lack their scales so far.
    fn of_codes(bytes: &Tensor<u8>, format: Format, k: usize) -> Result<Quantised> {
        let rows = &bytes.shape()[..bytes.shape().len() - 1];
        Ok(Quantised {
            shape: [rows, &[k]].concat(),
            format,
            low: repacked(bytes, format, Plane::Low, k)?.expect("every format has low bits"),
            high: repacked(bytes, format, Plane::High, k)?,
            scales: None,
            offsets: None,
            fine_scales: None,
            fine_offsets: None,
        })
    }
}

fn row_length(bytes: &Tensor<u8>) -> Result<usize> {
    match *bytes.shape() {
        [_, length] | [_, _, length] => Ok(length),
        ref other => Err(shape_error(format!(
            "quantised weights must be [n, bytes] or [experts, n, bytes], not {other:?}"
        ))),
    }
}

/// The weights that share each of these scales, for codes of 4 bits.
fn group_length<S: Element>(codes: &Tensor<u8>, scales: &Tensor<S>) -> Result<usize> {
    let k = 2 * row_length(codes)?;
    match scales.shape().split_last() {
        Some((&groups, rows))
            if rows == &codes.shape()[..codes.shape().len() - 1]
                && k > 0
                && k.is_multiple_of(groups.saturating_mul(16)) =>
        {
            Ok(k / groups)
        }
        _ => Err(wrong_scales(codes, scales, "group of a multiple of 16 weights")),
    }
}

fn wrong_scales<S: Element>(codes: &Tensor<u8>, scales: &Tensor<S>, share: &str) -> Error {
    let (codes, scales) = (codes.shape(), scales.shape());
    shape_error(format!("scales of {scales:?} are not one for each {share} of codes of {codes:?}"))
}

/// A plane that has each of these scales so many times.
fn repeated<U: Element>(scales: &Tensor<U>, times: usize) -> Result<Tensor<U>> {
    let scales = repack::with_experts(scales)?;
    let [experts, n, groups] = [0, 1, 2].map(|axis| scales.shape()[axis]);
    let plane = repack::plane_of_scales(scales.device(), [experts, n, groups * times])?;
    let copies = scales.expand([times, experts, n, groups])?.permute([1, 2, 3, 0])?;
    let [by_expert, by_row, by_column] = [0, 1, 2].map(|axis| plane.strides()[axis]);
    let strides = [by_expert, by_row, times * by_column, by_column];
    copy(&copies, &mut plane.as_strided(copies.shape(), strides, 0)?)?;
    Ok(plane)
}
