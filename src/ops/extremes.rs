//! The largest and the smallest values and their indices, arranged as the sums of `reduction` are.

use super::dims::{in_memory_order, move_to_last};
use super::reduction::{all_partials, parts, reduce_all};
use crate::Result;
use crate::arrange::{each_row, rows};
use crate::prelude::*;

/// Which end of the order a reduction looks for.
#[derive(Clone, Copy)]
pub(super) enum Extreme {
    Largest,
    Smallest,
}

use Extreme::{Largest, Smallest};

impl Extreme {
    #[track_caller]
    fn of_pair<T: Number>(self, a: Tile<T>, b: Tile<T>) -> Tile<T> {
        match self {
            Largest => a.max(b),
            Smallest => a.min(b),
        }
    }

    #[track_caller]
    fn value<T: Number>(self, x: Tile<T>) -> Tile<T> {
        match self {
            Largest => x.amax(-1),
            Smallest => x.amin(-1),
        }
    }

    #[track_caller]
    fn index<T: Number>(self, x: Tile<T>) -> Tile<i64> {
        match self {
            Largest => x.argmax(-1),
            Smallest => x.argmin(-1),
        }
    }

    #[track_caller]
    fn beats<T: Number>(self, a: Tile<T>, b: Tile<T>) -> Tile<bool> {
        match self {
            Largest => a.gt(b),
            Smallest => a.lt(b),
        }
    }

    /// The value that any other replaces.
    fn identity(self) -> f64 {
        match self {
            Largest => f64::NEG_INFINITY,
            Smallest => f64::INFINITY,
        }
    }
}

/// The extreme along the last dimension of a level of tiles.
#[application]
pub(super) fn row_extreme<T: Number>(x: View<T>, extreme: Extreme) -> Tile<T> {
    let mut best = scalar(T::Acc::from_f64(extreme.identity()));
    for i in 0..x.size(0) {
        best = extreme.of_pair(best, x.at(i).load().to::<T::Acc>());
    }
    extreme.value(best).to()
}

/// The extreme of each row, and the index of its first occurrence.
#[application]
fn row_extreme_and_index<T: Number>(x: View<T>, extreme: Extreme) -> (Tile<T>, Tile<i64>) {
    let mut best = zeros::<T>(());
    let mut best_index = scalar(-1i64);
    for i in 0..x.size(0) {
        let tile = x.at(i).load();
        let value = extreme.value(tile);
        let index = extreme.index(tile);
        if index >= 0
            && (best_index < 0 || extreme.beats(value, best) || value != value && best == best)
        {
            (best, best_index) = (value, index + i * tile.size(-1));
        }
    }
    (best, best_index)
}

#[track_caller]
fn index_among_all<T: Number>(x: View<T>, out: ViewMut<i64>, extreme: Extreme) {
    let values = scratch::<T>(parts(x).size(0));
    let indices = scratch::<i64>(parts(x).size(0));
    apply((parts(x), values.tile(1), indices.tile(1)), |x, values, indices| {
        let (value, index) = row_extreme_and_index(x, extreme);
        values.store(value);
        indices.store(index + program_id(0) * x.size(0) * block_size("block"));
    });
    apply(out.flatten(..).tile(1), |out| {
        out.store(indices.at(extreme.index(all_partials(values).at(0).load())).load())
    });
}

/// Defines an operator for the value and one for its index, each with a kernel for rows and one for
/// all elements.
macro_rules! operators {
    ($extreme:ident, $word:literal, $value:ident $value_rows:ident $value_all:ident,
        $index:ident $index_rows:ident $index_all:ident) => {
        #[doc = concat!("The ", $word, " value along a dimension, or of all elements. NaN propagates.")]
        /// It is an error if there are no elements to reduce.
        pub fn $value<T: Number>(
            x: &Tensor<T>,
            dim: Option<isize>,
            out: &mut Tensor<T>,
        ) -> Result<()> {
            #[kernel]
            fn $value_rows<T: Number>(
                #[shape(..batch, n)] x: &Tensor<T>,
                #[shape(..batch)] out: &mut Tensor<T>,
            ) {
                require!(n > 0);
                apply((rows(x), each_row(out)), |x, out| out.store(row_extreme(x, $extreme)));
            }

            #[kernel]
            fn $value_all<T: Number>(
                #[shape(..dims)] x: &Tensor<T>,
                #[shape()] out: &mut Tensor<T>,
            ) {
                require!(dims.elements() > 0);
                let of_part = |part| row_extreme(part, $extreme);
                reduce_all(x, out, of_part, |partials| $extreme.value(partials.at(0).load()));
            }

            match dim {
                Some(dim) => $value_rows(&move_to_last(x, dim)?, out),
                None => $value_all(&in_memory_order(x)?, out),
            }
        }

        #[doc = concat!("The index of the first value that [`", stringify!($value), "`] would give.")]
        /// Over all elements, it is row-major.
        pub fn $index<T: Number>(
            x: &Tensor<T>,
            dim: Option<isize>,
            out: &mut Tensor<i64>,
        ) -> Result<()> {
            #[kernel]
            fn $index_rows<T: Number>(
                #[shape(..batch, n)] x: &Tensor<T>,
                #[shape(..batch)] out: &mut Tensor<i64>,
            ) {
                require!(n > 0);
                apply((rows(x), each_row(out)), |x, out| {
                    out.store(row_extreme_and_index(x, $extreme).1)
                });
            }

            #[kernel]
            fn $index_all<T: Number>(
                #[shape(..dims)] x: &Tensor<T>,
                #[shape()] out: &mut Tensor<i64>,
            ) {
                require!(dims.elements() > 0);
                index_among_all(x, out, $extreme);
            }

            match dim {
                Some(dim) => $index_rows(&move_to_last(x, dim)?, out),
                None => $index_all(x, out),
            }
        }
    };
}

operators!(Largest, "largest", max max_rows max_all, argmax argmax_rows argmax_all);
operators!(Smallest, "smallest", min min_rows min_all, argmin argmin_rows argmin_all);
