#![doc = include_str!("../README.md")]

// `ops` is written with the macros, which name this crate as its users do.
extern crate self as ninetooth;

mod any_tensor;
pub mod arrange;
pub mod fusion;
pub mod mx;
pub mod ops;

pub use any_tensor::AnyTensor;
pub use cudarc;
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use ninetooth_core::config::Config;
pub use ninetooth_core::element::{Atomic, DType, Element, Float, Integer, Logical, Number};
pub use ninetooth_core::language::{
    Read, Shape, Sym, Tile, View, ViewMut, Windows, Write, allow_fma_contraction, apply, arange,
    block_size, block_size_among, block_size_from, block_size_in, dot, dot_fast_fp8, dot_tf32,
    fast_random, full, philox, program_id, random, random_normal, reduce, scalar, scan, scratch,
    select, tunable, zeros,
};
pub use ninetooth_core::{Error, ErrorKind, Result};
pub use ninetooth_macros::{application, kernel, kernel_assert, kernel_print, require};
pub use ninetooth_runtime::{
    Allocator, Cache, Call, Closure, Constexpr, Counters, Device, DeviceBuilder, Export, Exported,
    Graph, Kernel, Miss, Plan, Properties, RawArgument, RawKernel, Scope, Stream, Tensor, Tune,
    Tuned, Usage,
};

/// All that a kernel and its caller usually need.
pub mod prelude {
    pub use crate::{
        Config, Device, Element, F8E4M3, F8E5M2, Float, Integer, Number, Shape, Sym, Tensor, Tile,
        View, ViewMut, Windows, application, apply, arange, arrange, bf16, block_size,
        block_size_among, block_size_in, dot, dot_tf32, f16, full, host, kernel, kernel_assert,
        kernel_print, program_id, random, random_normal, reduce, require, scalar, scan, scratch,
        select, tunable, zeros,
    };
}

/// What [`Device::explain`] says about a launch, as data. [`Device::report`] gives it.
pub mod report {
    pub use ninetooth_core::explain::report::{Access, Apply, Buffer, Dot, Launch, Refusal};
    pub use ninetooth_core::gpu::plan::{FastPath, Route};
    pub use ninetooth_core::target::MmaKind;
}

/// What `for`, `while` and `if` become inside `apply`, for closures that no macro rewrites.
/// Comparisons are methods of [`Tile`], such as [`Tile::lt`].
pub mod control {
    pub use ninetooth_core::language::{Counted, for_each, if_else, range, while_loop};

    /// Not part of the API. It is here because rustc's messages about loops and branches show its
    /// path.
    #[doc(hidden)]
    pub use ninetooth_core::language::expansion;
}

/// The traits that say which Rust values the language's functions take. They are exported so that
/// helpers can name them in bounds, and you should not need to implement them.
pub mod traits {
    pub use ninetooth_core::language::{
        Apply, Arranged, Branch, Compare, Equate, Index, Indices, Logic, Merge, Operand, Repeat,
        Size, Sizes, Span, State, Storable, Writable,
    };
    pub use ninetooth_runtime::{Body, Memory, Parameter, Parameters};
}

/// Inside `apply`, runs plain Rust while tracing: its `for`, `while` and `if` are not rewritten.
#[macro_export]
macro_rules! host {
    ($($code:tt)*) => {{ $($code)* }};
}

/// What the macros expand to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use ninetooth_core::language::messages::{HostArgument, Message, MessageArgument};
    pub use ninetooth_core::language::parameters::*;
    pub use ninetooth_core::language::{Read, Write, require_that};
    pub use ninetooth_core::trace::Handle;
    pub use ninetooth_runtime::{Argument, TensorOf};
}

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/recipes.md")]
#[doc = include_str!("../docs/language.md")]
#[doc = include_str!("../docs/operators.md")]
#[doc = include_str!("../docs/models.md")]
#[doc = include_str!("../docs/fusion.md")]
#[doc = include_str!("../docs/debugging.md")]
#[doc = include_str!("../docs/fast.md")]
#[doc = include_str!("../docs/serving.md")]
#[doc = include_str!("../docs/export.md")]
struct Manual;
