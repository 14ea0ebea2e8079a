//! What the targets differ in. Code asks for a feature by name, and never compares compute capabilities.

/// A group of instructions, or a behaviour of ptxas, that some targets have and the compiler uses there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// `cp.async` and mbarriers, which pipelines are built from.
    AsyncCopy,
    /// `mma.sync` on fragments of 16 rows, and `ldmatrix`.
    MmaSync,
    /// `cvt` to `bf16`, and to pairs of `f16` or `bf16`.
    PackedConversion,
    /// `min.NaN` and `max.NaN`.
    NanMinMax,
    /// `mma.sync` on fp8. Hopper has fp8 only in `wgmma`.
    Fp8MmaSync,
    /// `cvt` to and from pairs of fp8.
    Fp8Conversion,
    Bf16AtomicAdd,
    /// `add`, `sub` and `mul` of `bf16`, alone and in pairs.
    Bf16Arithmetic,
    /// `red` on vectors of floats.
    VectorReduction,
    /// `mma.sync` on `f64` with 16 rows. Earlier targets have it with 8.
    TallF64Mma,
    /// `mbarrier.try_wait`, which suspends the thread instead of spinning.
    MbarrierTryWait,
    /// `griddepcontrol`: a launch may begin while the one before it ends.
    DependentLaunch,
    /// ptxas inlines warp barriers and shuffles. Otherwise it makes calls of them wherever it cannot prove
    /// that the warp is converged.
    InlineWarpSync,
    /// Loads and stores by the Tensor Memory Accelerator, with `elect.sync` and proxy fences.
    Tma,
    /// A TMA load can name its destination as `.shared::cta`. With `.shared::cluster`, sm_120 makes a call into
    /// the driver's runtime for each load.
    TmaToBlock,
    /// Clusters of blocks, which store to each other's shared memory with `st.async`.
    Clusters,
    /// Clusters of 16 blocks. A kernel must opt in to over 8, and a part of a GPU may have no room for them.
    LargeClusters,
    /// Clusters of blocks that share TMA loads by multicast.
    Multicast,
    Stmatrix,
    Wgmma,
    /// `setmaxnreg`, by which producers give their registers to consumers.
    SetMaxNReg,
}

/// A set of features.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Features(u32);

impl Features {
    const fn and(mut self, mut more: &[Feature]) -> Features {
        while let [feature, rest @ ..] = more {
            self.0 |= 1 << *feature as u32;
            more = rest;
        }
        self
    }

    pub fn without(self, feature: Feature) -> Features {
        Features(self.0 & !(1 << feature as u32))
    }

    pub fn contains(self, feature: Feature) -> bool {
        self.0 & 1 << feature as u32 != 0
    }
}

use Feature::*;

pub(super) const VOLTA: Features = Features(0);
pub(super) const AMPERE: Features = VOLTA.and(&[AsyncCopy, MmaSync, PackedConversion, NanMinMax]);
pub(super) const ADA: Features = AMPERE.and(&[Fp8MmaSync]);
pub(super) const SM_90: Features = AMPERE.and(&[
    Fp8Conversion,
    Bf16AtomicAdd,
    Bf16Arithmetic,
    VectorReduction,
    TallF64Mma,
    MbarrierTryWait,
    DependentLaunch,
    InlineWarpSync,
    Clusters,
]);
pub(super) const HOPPER: Features =
    SM_90.and(&[LargeClusters, Tma, Multicast, Stmatrix, Wgmma, SetMaxNReg]);
/// ptxas advises against multicast in code that may run on other GPUs than those of the data centre.
pub(super) const BLACKWELL: Features = SM_90.and(&[Fp8MmaSync, Tma, TmaToBlock, Stmatrix]);
pub(super) const SM_100A: Features = BLACKWELL.and(&[Multicast, SetMaxNReg]);
