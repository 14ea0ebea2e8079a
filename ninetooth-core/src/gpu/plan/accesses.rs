//! The route by which each access reaches global memory, and why its vectors are no wider.

use super::epilogue::{Epilogue, Exit};
use super::layouts::{AccessLayout, accessed};
use super::pipelines::{PartialTma, PipelinedLoad};
use crate::ir::{Access, Contiguity, Op, Program, Statement, named_values};
use crate::symbolic::{Expr, Var};

/// The most bytes that one instruction of a thread moves.
pub const WIDEST_VECTOR: usize = 16;

/// The way by which a tile moves to or from global memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// The Tensor Memory Accelerator moves it, between global and shared memory.
    #[non_exhaustive]
    Tma {
        /// Whether the blocks of a cluster share the load.
        multicast: bool,
    },
    /// TMA loads it as the windows of a convolution, in its im2col mode. Producer warps copy the tiles that are past the
    /// limits of that, such as one that has channels of two taps.
    TmaWindows,
    /// TMA loads it a page at a time. Producer warps copy a tile within which a length ends.
    #[non_exhaustive]
    TmaPages {
        /// What one instruction loads.
        rows: usize,
    },
    /// Producer warps copy it to a pipeline with `cp.async`.
    #[non_exhaustive]
    CpAsync {
        /// What one instruction of a thread moves.
        bytes: usize,
    },
    /// Producer warps load it into their registers, and write it to a pipeline.
    #[non_exhaustive]
    ProducerRegisters {
        /// What one instruction of a thread moves.
        bytes: usize,
    },
    /// Each warp rearranges its part in shared memory, and then stores it.
    #[non_exhaustive]
    EpilogueBuffer {
        /// What one instruction of a thread moves.
        bytes: usize,
    },
    /// The threads that run the program make the access where it stands.
    #[non_exhaustive]
    Direct {
        /// What one instruction of a thread moves.
        bytes: usize,
    },
}

/// Why a vector is not wider.
#[derive(Clone, Debug, PartialEq)]
pub enum Narrowed {
    Atomic,
    /// No axis of the tile is contiguous in memory.
    Strided,
    Gathered,
    /// The tensor's first element is aligned to only as many bytes.
    Alignment,
    /// The tile has this extent along the contiguous axis.
    Extent(usize),
    /// At this offset, wider groups are not provably contiguous and aligned.
    Unproved(Expr),
    /// A thread holds no more neighbours than that.
    Layout,
}

impl Route {
    /// `threads` is the layout in which the producers would make the load without TMA.
    pub(super) fn of_pipelined_load(
        program: &Program,
        load: &PipelinedLoad,
        access: &Access,
        threads: &AccessLayout,
        cluster: usize,
    ) -> Route {
        match (&load.tma, &load.partial_tma) {
            (Ok(_), _) => Route::Tma { multicast: load.multicast && cluster > 1 },
            (_, Some(PartialTma::Windows(_))) => Route::TmaWindows,
            (_, Some(PartialTma::Pages(pages))) => Route::TmaPages { rows: pages.rows },
            (Err(_), None) => Route::of_producer_threads(program, access, threads),
        }
    }

    /// How they copy a tile that TMA does not load.
    pub(crate) fn of_producer_threads(
        program: &Program,
        access: &Access,
        threads: &AccessLayout,
    ) -> Route {
        let bytes = threads.contiguity.width * program.tensors[access.tensor].dtype.size();
        // `cp.async` moves 4 bytes or more, of which all or none must exist.
        match bytes >= 4 && !may_straddle_an_edge(program, access, threads) {
            true => Route::CpAsync { bytes },
            false => Route::ProducerRegisters { bytes },
        }
    }

    pub(super) fn of_epilogue(epilogue: &Epilogue, size: usize) -> Route {
        match &epilogue.exit {
            Exit::Tma(_) => Route::Tma { multicast: false },
            Exit::Threads(threads) => {
                Route::EpilogueBuffer { bytes: threads.contiguity.width * size }
            }
        }
    }

    /// What one instruction of a thread moves, or `None` for TMA.
    pub fn vector_bytes(self) -> Option<usize> {
        match self {
            Route::Tma { .. } | Route::TmaWindows | Route::TmaPages { .. } => None,
            Route::CpAsync { bytes }
            | Route::ProducerRegisters { bytes }
            | Route::EpilogueBuffer { bytes }
            | Route::Direct { bytes } => Some(bytes),
        }
    }
}

/// Whether a guard may hold for only some elements of a vector.
fn may_straddle_an_edge(
    program: &Program,
    access: &Access,
    AccessLayout { layout, contiguity }: &AccessLayout,
) -> bool {
    let Contiguity { axis, width } = *contiguity;
    let vector =
        Expr::index(Var::Local(0), (layout.tile.extents()[axis] / width) as i64) * width as i64;
    let differs = |guard: &Expr| {
        let at = |element: usize| {
            guard.with(Var::Element(axis), &(&vector + element as i64)).normalise_test()
        };
        let first = at(0);
        let is_loaded = width > 1 && depends_on_tile(program, guard, axis);
        is_loaded
            || guard.mentions(|var| var == Var::Element(axis))
                && (1..width).any(|element| at(element) != first)
    };
    access.guards.iter().any(differs)
}

/// Whether an index map names a tile that varies along an axis.
fn depends_on_tile(program: &Program, expr: &Expr, axis: usize) -> bool {
    let varies =
        |value| program.function.ty(value).shape.get(axis).is_some_and(|extent| !extent.is(1));
    named_values(expr).into_iter().any(varies)
}

impl Narrowed {
    /// For an access that moves `bytes` at a time. `None` if no vector is wider.
    pub fn of(program: &Program, statement: &Statement, bytes: usize) -> Option<Narrowed> {
        let access = statement.op.access().filter(|_| bytes < WIDEST_VECTOR)?;
        let ty = program.function.ty(accessed(statement));
        let storage = &program.tensors[access.tensor];
        let count = bytes / storage.dtype.size();
        let offset = program.offset(access);
        let gathers = |axis: usize| depends_on_tile(program, &offset, axis);
        Some(match program.contiguity(access, ty) {
            _ if matches!(statement.op, Op::Atomic(..)) && count == 1 => Narrowed::Atomic,
            _ if ty.is_single() => Narrowed::Extent(1),
            None if (0..ty.shape.len()).any(gathers) => Narrowed::Gathered,
            None => Narrowed::Strided,
            Some(legal) if legal.width > count => Narrowed::Layout,
            Some(legal) if gathers(legal.axis) => Narrowed::Gathered,
            Some(_) if storage.alignment <= bytes => Narrowed::Alignment,
            Some(legal) if !ty.extents()[legal.axis].is_multiple_of(2 * count) => {
                Narrowed::Extent(ty.extents()[legal.axis])
            }
            Some(_) => Narrowed::Unproved(offset),
        })
    }
}
