//! The formats of quantised weights: which planes each has, and how many weights share an element of each.

use crate::Constexpr;

/// The types of GGUF's tensors that [`Quantised`](super::Quantised) takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(non_camel_case_types)]
pub enum GgufType {
    /// Blocks of 32 weights in 18 bytes.
    Q4_0,
    /// Blocks of 32 weights in 20 bytes.
    Q4_1,
    /// Blocks of 32 weights in 22 bytes.
    Q5_0,
    /// Blocks of 32 weights in 24 bytes.
    Q5_1,
    /// Blocks of 32 weights in 34 bytes.
    Q8_0,
    /// Blocks of 256 weights in 144 bytes.
    Q4_K,
    /// Blocks of 256 weights in 176 bytes.
    Q5_K,
    /// Blocks of 256 weights in 210 bytes.
    Q6_K,
    /// Blocks of 32 weights in 17 bytes.
    MXFP4,
}

use GgufType::*;

impl GgufType {
    /// The weights and the bytes of a block.
    pub fn block(self) -> (usize, usize) {
        match self {
            Q4_0 => (32, 18),
            Q4_1 => (32, 20),
            Q5_0 => (32, 22),
            Q5_1 => (32, 24),
            Q8_0 => (32, 34),
            Q4_K => (256, 144),
            Q5_K => (256, 176),
            Q6_K => (256, 210),
            MXFP4 => (32, 17),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Gguf(GgufType),
    Mxfp4,
    /// `group` is a power of two from 16 to 256.
    Int4 {
        group: usize,
        is_bf16: bool,
    },
}

/// The fields of [`Quantised`](super::Quantised).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plane {
    Low,
    High,
    Scales,
    Offsets,
    FineScales,
    FineOffsets,
}

impl Format {
    /// Whether its codes are E2M1 floats, and its fine scales E8M0.
    pub fn is_mxfp4(self) -> bool {
        matches!(self, Format::Mxfp4 | Format::Gguf(MXFP4))
    }

    /// The bits of a code above the low 4.
    pub fn high_bits(self) -> usize {
        match self {
            Format::Gguf(Q5_0 | Q5_1 | Q5_K) => 1,
            Format::Gguf(Q6_K) => 2,
            Format::Gguf(Q8_0) => 4,
            _ => 0,
        }
    }

    /// The code that stands for 0, unless there are zero points.
    pub fn zero(self) -> usize {
        match self {
            Format::Gguf(Q4_1 | Q5_1 | Q4_K | Q5_K) => 0,
            _ => 8 << self.high_bits(),
        }
    }

    /// The weights that an element of a plane is for. `None` if the format lacks the plane.
    pub fn weights_per_element(self, plane: Plane) -> Option<usize> {
        match (plane, self) {
            (Plane::Low, _) => Some(8),
            (Plane::High, _) => 32usize.checked_div(self.high_bits()),
            (Plane::FineScales, _) if self.is_mxfp4() => Some(32),
            (_, _) if self.is_mxfp4() => None,
            (Plane::Scales | Plane::Offsets, Format::Int4 { group, .. }) => Some(group),
            (Plane::Scales, Format::Gguf(kind)) => Some(kind.block().0),
            (Plane::Offsets, Format::Gguf(kind @ (Q4_1 | Q5_1 | Q4_K | Q5_K))) => {
                Some(kind.block().0)
            }
            (Plane::FineScales | Plane::FineOffsets, Format::Gguf(Q4_K | Q5_K)) => Some(32),
            (Plane::FineScales, Format::Gguf(Q6_K)) => Some(16),
            _ => None,
        }
    }
}

impl Constexpr for Format {
    fn key(self) -> u64 {
        match self {
            Format::Mxfp4 => 0,
            Format::Gguf(kind) => 1 + kind as u64,
            Format::Int4 { group, is_bf16 } => (group as u64) << 8 | u64::from(is_bf16),
        }
    }
}

impl Constexpr for Plane {
    fn key(self) -> u64 {
        self as u64
    }
}
