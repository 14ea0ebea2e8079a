//! Asynchronous copies (`cp.async` and TMA), the mbarriers that track them, and the other
//! instructions that a warp-specialised pipeline needs.

use super::Type;
use crate::element::DType;

/// An mbarrier is named by its address, which is the first source unless the comment says
/// otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transfer {
    /// Sets the number of arrivals that complete each phase.
    MbarrierInit,
    /// Makes initialised mbarriers visible to the cluster.
    FenceMbarrierInit,
    MbarrierArrive,
    /// Arrives at another block's mbarrier, whose address comes from [`Mapa`](Self::Mapa).
    MbarrierArriveCluster,
    /// Arrives, and makes the phase also wait for TMA to deliver the given number of bytes.
    MbarrierArriveExpectTx,
    /// Makes the phase also wait for this thread's earlier `cp.async` copies.
    CpAsyncMbarrierArrive,
    /// Tests whether the phase of the given parity has completed. With `suspend` it is `try_wait`,
    /// which may block for a while, and otherwise `test_wait`.
    MbarrierWait {
        suspend: bool,
    },
    /// The same test, where no loop repeats it until it passes.
    MbarrierPeek,
    /// Yields to other warps for a moment.
    Nanosleep,
    /// True in one lane of the warp, and always the same one.
    Elect,
    /// `cp.async` of this many bytes. The sources are the shared address, the global address and
    /// the number of bytes to read. The remaining bytes are filled with 0.
    CpAsync(usize),
    CpAsyncWaitAll,
    /// Loads one box. The sources are the shared address, the tensor map, the mbarrier and the
    /// coordinates. With `multicast`, the box is written to both blocks of the cluster.
    TmaLoad {
        multicast: bool,
        /// Whether the destination is named as `.shared::cta`, which a multicast cannot do.
        to_block: bool,
    },
    /// Loads a column of pixels in im2col mode. The four coordinates, of the first pixel's window, are followed by the
    /// offsets within a window along the width and the height, which have 16 bits.
    TmaLoadIm2col {
        to_block: bool,
    },
    /// Asks the L2 cache for one box. The sources are the tensor map and the coordinates.
    TmaPrefetch,
    /// Stores one box. The sources are the shared address, the tensor map and the coordinates.
    TmaStore,
    /// The same, but it adds the box to memory atomically, as elements of the tensor map's type.
    TmaReduceAdd,
    /// Commits the preceding TMA stores as a group.
    BulkCommitGroup,
    /// Waits until at most this many groups of TMA stores are still reading shared memory.
    BulkWaitGroupRead(usize),
    /// The address of a tensor map in the parameter space.
    TensorMapParameter(usize),
    /// Converts that address to a generic one.
    TensorMapGeneric,
    PrefetchTensorMap,
    /// Orders threads' earlier accesses to shared memory before those of the async proxy, which TMA
    /// and `wgmma` use.
    FenceProxyAsync,
    /// Maps a shared address to the same location in the block of the cluster that has the given
    /// rank.
    Mapa,
    /// `st.async`: stores a word in any block of the cluster, and counts its bytes at an mbarrier there. The sources are
    /// the address, the word and the mbarrier. Both addresses come from [`Mapa`](Self::Mapa).
    StoreAsync,
    /// It has release semantics, so this thread's remote arrivals have landed before any block of
    /// the cluster exits.
    ClusterArrive,
    /// It orders no memory, and so needs no fence.
    ClusterArriveRelaxed,
    ClusterWait,
    /// `setmaxnreg`, for a warpgroup.
    SetMaxNRegInc(usize),
    SetMaxNRegDec(usize),
}

impl Transfer {
    pub fn source_type(self, source: usize) -> Type {
        use Transfer::*;
        if matches!((self, source), (TmaLoadIm2col { .. }, 7..)) {
            return Type::Unsigned(16);
        }
        let wide = matches!(
            (self, source),
            (CpAsync(_) | TmaLoad { .. } | TmaLoadIm2col { .. } | TmaStore | TmaReduceAdd, 1)
                | (TensorMapGeneric | PrefetchTensorMap | TmaPrefetch, 0)
        );
        Type::Signed(if wide { 64 } else { 32 })
    }
}

/// A TMA tensor map (`CUtensorMap`), which the host encodes from the parameters of a launch.
/// Parameters are given by index. The first dimension is the contiguous one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMap {
    /// The parameter that holds the tensor's address.
    pub pointer: usize,
    /// The parameters that hold the size of each dimension.
    pub sizes: Vec<usize>,
    /// The parameters that hold the stride, in bytes, of each dimension but the first.
    pub strides: Vec<usize>,
    /// An unsigned integer, unless TMA is to add floats.
    pub dtype: DType,
    /// The width of a box, in elements. Rows of over 16 bytes are swizzled in shared memory.
    pub columns: usize,
    /// The parameter that holds the height of a box. A box's extent in all further dimensions is 1.
    pub rows: usize,
    /// The parameter that holds its `CUtensorMapL2promotion`.
    pub l2_promotion: usize,
    /// Along the width and the height, for im2col mode. The rows of a box are then pixels.
    pub bounding_box: Option<[PixelRange; 2]>,
}

/// Where windows start along one dimension: from `lower_corner`, in steps, to `upper_corner` past its last pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PixelRange {
    pub lower_corner: i32,
    /// The parameter that holds it.
    pub upper_corner: usize,
    pub step: u32,
}

impl TensorMap {
    /// The types that it may have, each with its `CUtensorMapDataType`.
    pub const TYPES: [(DType, u32); 7] = [
        (DType::U8, 0),
        (DType::U16, 1),
        (DType::U32, 2),
        (DType::U64, 4),
        (DType::F16, 6),
        (DType::F32, 7),
        (DType::BF16, 9),
    ];

    /// The type of a map that only moves elements of `dtype`, or that `adds` them too.
    pub fn type_for(dtype: DType, adds: bool) -> DType {
        let suits = |&known: &DType| {
            if adds && dtype.is_float() { known == dtype } else { known.size() == dtype.size() }
        };
        Self::TYPES.into_iter().map(|(known, _)| known).find(suits).unwrap_or(DType::U64)
    }

    pub fn data_type(&self) -> u32 {
        Self::TYPES.into_iter().find(|&(known, _)| known == self.dtype).map_or(0, |(_, code)| code)
    }

    /// Its `CUtensorMapSwizzle`, from 0 for rows of 16 bytes to 3 for rows of 128.
    pub fn swizzle(&self) -> u32 {
        (self.columns * self.dtype.size() / 16).ilog2()
    }
}
