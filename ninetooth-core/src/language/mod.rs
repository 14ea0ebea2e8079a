//! The kernel language: `Copy` handles whose methods record tile IR.
//!
//! rustc checks element types and what may be written. Shapes are checked while tracing, and a
//! fault becomes an error at the caller's line, which is why everything here is `#[track_caller]`.

mod across;
mod apply;
mod bitcast;
mod control;
mod debug;
mod dot;
mod evaluate;
pub mod expansion;
mod jumps;
mod literals;
mod logic;
mod maths;
pub mod messages;
mod mixed;
mod operators;
pub mod parameters;
mod picture;
mod random;
mod shaping;
mod sizes;
mod state;
mod sym;
mod tile;
mod trigonometry;
mod view;
mod view_access;

pub use across::{reduce, scan};
pub use apply::{Apply, Arranged, allow_fma_contraction, apply};
pub use control::{Branch, Counted, Repeat, for_each, if_else, range, select, while_loop};
pub use dot::{dot, dot_fast_fp8, dot_tf32};
pub use evaluate::{Evaluation, evaluate};
pub use logic::Logic;
pub use operators::{Compare, Equate, Operand, Unify};
pub use random::{fast_random, philox, random, random_normal};
pub use sizes::{Shape, Sizes, Span};
pub use state::{Merge, State};
pub use sym::{
    Size, Sym, block_size, block_size_among, block_size_from, block_size_in, program_id,
    require_that, tunable,
};
pub use tile::{Tile, arange, full, scalar, zeros};
pub use view::{Read, View, ViewMut, Windows, Writable, Write, scratch};
pub use view_access::{Index, Indices, Storable};

/// Calls a macro for each size of tuple up to 12, with two type names and an index per field.
macro_rules! for_tuples {
    ($each:ident) => {
        for_tuples!($each [] A A2 0, B B2 1, C C2 2, D D2 3, E E2 4, G G2 5, H H2 6, I I2 7,
            J J2 8, K K2 9, L L2 10, M M2 11,);
    };
    ($each:ident [$($done:tt)*]) => {};
    ($each:ident [$($done:tt)*] $a:ident $b:ident $index:tt, $($rest:tt)*) => {
        $each!($($done)* $a $b $index,);
        for_tuples!($each [$($done)* $a $b $index,] $($rest)*);
    };
}

pub(crate) use for_tuples;
