//! What a program does with a view: index it, read it and write it.

use super::{Operand, Size, Sym, Tile, View, Writable, for_tuples};
use crate::arrange::{Arrangement, resolve_axis};
use crate::element::{Atomic, Element, Float, Integer, Number};
use crate::ir::AtomicOp;
use crate::symbolic::Expr;
use crate::trace::{Handle, with};

/// An integer, a [`Sym`], or a tile of integers.
#[diagnostic::on_unimplemented(
    message = "expected an index, found `{Self}`",
    note = "an index is an integer, a size, or a tile of integers"
)]
pub trait Index: Copy {
    #[doc(hidden)]
    fn lanes(self) -> Handle;

    #[doc(hidden)]
    fn bound(self) -> Sym;

    /// The index as a symbol, which only has to be correct for values from 0 to `most`.
    #[doc(hidden)]
    #[track_caller]
    fn length(self, _most: Sym) -> Sym {
        self.bound()
    }
}

impl<S: Size> Index for S {
    #[track_caller]
    fn lanes(self) -> Handle {
        self.sym().to::<i64>().handle
    }

    #[track_caller]
    fn bound(self) -> Sym {
        self.sym()
    }
}

impl<T: Integer> Index for Tile<T> {
    fn lanes(self) -> Handle {
        self.handle
    }

    #[track_caller]
    fn bound(self) -> Sym {
        self.sym()
    }

    /// Tight bounds keep the index arithmetic in 32 bits.
    #[track_caller]
    fn length(self, most: Sym) -> Sym {
        self.sym_between(0.sym(), most)
    }
}

/// One [`Index`], or a tuple with one for each dimension.
#[diagnostic::on_unimplemented(
    message = "expected an index or a tuple of indices, found `{Self}`",
    note = "an index is an integer, a size, or a tile of integers"
)]
pub trait Indices {
    #[doc(hidden)]
    fn all_lanes(self) -> Vec<Handle>;
}

#[diagnostic::do_not_recommend]
impl<I: Index> Indices for I {
    #[track_caller]
    fn all_lanes(self) -> Vec<Handle> {
        vec![self.lanes()]
    }
}

impl<I: Index> Indices for Vec<I> {
    #[track_caller]
    fn all_lanes(self) -> Vec<Handle> {
        let mut lanes = Vec::new();
        for index in self {
            lanes.push(index.lanes());
        }
        lanes
    }
}

macro_rules! tuple {
    ($($type:ident $_other:ident $index:tt,)*) => {
        impl<$($type: Index),*> Indices for ($($type,)*) {
            #[track_caller]
            fn all_lanes(self) -> Vec<Handle> {
                vec![$(self.$index.lanes()),*]
            }
        }
    };
}

for_tuples!(tuple);

/// What can be written to a view of `T`: a tile of any type, which is converted, or a number.
#[diagnostic::on_unimplemented(
    message = "expected a tile or a number to write, found `{Self}`",
    note = "a view becomes a tile through `.load()`"
)]
pub trait Storable<T> {
    #[doc(hidden)]
    fn converted(self) -> Tile<T>;
}

impl<T: Element, U: Element> Storable<T> for Tile<U> {
    #[track_caller]
    fn converted(self) -> Tile<T> {
        self.to()
    }
}

macro_rules! storable {
    ($([$($generics:tt)*] $type:ty => $element:ty;)*) => {$(
        impl<$($generics)*> Storable<$element> for $type {
            #[track_caller]
            fn converted(self) -> Tile<$element> {
                self.tile()
            }
        }
    )*};
}

storable! {
    [T: Float] f32 => T;
    [T: Float] f64 => T;
    [T: Number] i32 => T;
    [T: Number] i64 => T;
    [T: Number] usize => T;
    [T: Number] Sym => T;
    [] bool => bool;
}

impl<T: Element, A> View<T, A> {
    /// Indexes the outermost level, and removes it. An index that is out of range or negative gives
    /// positions that do not exist.
    ///
    /// On the last level the indices may be tiles, which broadcast together: a `load` of the result
    /// is a gather, and a `store` a scatter.
    ///
    /// ```
    /// # use ninetooth::prelude::*;
    /// #[kernel]
    /// fn gather(
    ///     #[shape(_)] table: &Tensor<f32>,
    ///     #[shape(n)] ids: &Tensor<i32>,
    ///     #[shape(n)] out: &mut Tensor<f32>,
    /// ) {
    ///     apply((arrange::elements(ids), arrange::elements(out)), |ids, out| {
    ///         out.store(table.at(ids.load()).load().or(-1.0));
    ///     });
    /// }
    ///
    /// # let device = Device::best()?;
    /// let table = Tensor::from_slice(&device, [2], &[10.0, 20.0])?;
    /// let mut out = Tensor::empty(&device, [3])?;
    /// gather(&table, &Tensor::from_slice(&device, [3], &[1, 5, 0])?, &mut out)?;
    /// assert_eq!(out.to_vec()?, [20.0, -1.0, 10.0]);
    /// # Ok::<(), ninetooth::Error>(())
    /// ```
    #[track_caller]
    pub fn at(self, indices: impl Indices) -> Self {
        let indices = indices.all_lanes();
        View::new(with(|tracer| {
            let view = tracer.at(tracer.view(self.handle)?, &tracer.tiles(&indices)?)?;
            Ok(tracer.add_view(view))
        }))
    }

    /// Reads the tile. It carries the conditions under which its elements exist.
    #[track_caller]
    pub fn load(self) -> Tile<T> {
        Tile::make(|tracer| tracer.load(&tracer.view(self.handle)?))
    }

    /// Writes the positions of the tile that exist. A missing element of `value` stores 0. A
    /// scatter skips it: that is a store through `lookup`, or through `at` with a tile of indices
    /// or a loaded scalar tile.
    #[track_caller]
    pub fn store(self, value: impl Storable<T>)
    where
        A: Writable,
    {
        let value = value.converted();
        with(|tracer| tracer.store(&tracer.view(self.handle)?, &tracer.tile(value.handle)?));
    }

    /// For each element, its coordinate along one dimension of the tensor behind the view.
    #[track_caller]
    pub fn coordinate(self, dim: isize) -> Tile<i64> {
        self.coordinate_or_position(Some(dim))
    }

    /// For each element, its row-major position in the tensor behind the view, whatever the
    /// strides.
    #[track_caller]
    pub fn position(self) -> Tile<i64> {
        self.coordinate_or_position(None)
    }

    /// The coordinate along one dimension, or the position among all.
    #[track_caller]
    fn coordinate_or_position(self, dim: Option<isize>) -> Tile<i64> {
        Tile::make(|tracer| {
            let elements = tracer.positions_of(&tracer.view(self.handle)?, "a coordinate")?;
            let Arrangement { coordinates, tensor, .. } = &elements.arrangement;
            let axis = dim.map(|dim| resolve_axis(dim as i64, coordinates.len())).transpose()?;
            let index = match axis {
                Some(axis) => coordinates[axis].clone(),
                None => Expr::ravel(coordinates, &tracer.signature.tensors[*tensor].shape),
            };
            let shape = tracer.builder.narrowest(&elements.shape, [&index]);
            let frame = elements.frame_along(|&source| axis.is_none_or(|axis| axis == source));
            let value = tracer.builder.index(index, &shape);
            Ok(tracer.masked(value, &frame, []))
        })
    }

    #[track_caller]
    fn atomic(self, op: AtomicOp, operands: &[Handle]) -> Tile<T> {
        Tile::make(|tracer| tracer.atomic(op, &tracer.view(self.handle)?, &tracer.tiles(operands)?))
    }
}

macro_rules! atomics {
    ($($(#[$doc:meta])* $name:ident($($operand:ident),*) => $op:ident;)*) => {
        /// Atomics skip missing elements, give the old values, and order no other access.
        impl<T: Atomic, A> View<T, A> {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(self, $($operand: impl Storable<T>),*) -> Tile<T>
            where
                A: Writable,
            {
                self.atomic(AtomicOp::$op, &[$($operand.converted().handle),*])
            }
        )*}
    };
}

atomics! {
    /// Adds to each element. On a GPU, `f32` sums flush subnormal numbers.
    ///
    /// ```
    /// # use ninetooth::prelude::*;
    /// #[kernel]
    /// fn total(#[shape(_)] x: &Tensor<i32>, #[shape(1)] out: &mut Tensor<i32>) {
    ///     apply(x.tile(256), |x| {
    ///         out.atomic_add(x.load().sum(0));
    ///     });
    /// }
    ///
    /// # let device = Device::best()?;
    /// let mut out = Tensor::zeros(&device, [1])?;
    /// total(&Tensor::from_slice(&device, [1000], &[2; 1000])?, &mut out)?;
    /// assert_eq!(out.to_vec()?, [2000]);
    /// # Ok::<(), ninetooth::Error>(())
    /// ```
    atomic_add(value) => Add;
    /// Keeps the smaller of each element and the value. NaN propagates.
    atomic_min(value) => Min;
    /// Keeps the larger of each element and the value. NaN propagates.
    atomic_max(value) => Max;
    /// Replaces each element with the value. Where indices repeat, each old value is given out once.
    atomic_exchange(value) => Exchange;
    /// Writes `new` to each element whose bits are those of `expected`.
    compare_and_swap(expected, new) => CompareAndSwap;
}

macro_rules! bitwise_atomics {
    ($($(#[$doc:meta])* $name:ident => $op:ident;)*) => {
        /// The bitwise atomics take what `&` does. A tile of another type is not converted, since
        /// saturation would change its bits.
        impl<T: Atomic + Integer, A> View<T, A> {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(self, bits: impl Operand<T>) -> Tile<T>
            where
                A: Writable,
            {
                self.atomic(AtomicOp::$op, &[bits.tile().handle])
            }
        )*}
    };
}

bitwise_atomics! {
    /// Clears in each element the bits that are clear in `bits`.
    atomic_and => And;
    /// Sets these bits of each element.
    ///
    /// ```
    /// # use ninetooth::prelude::*;
    /// #[kernel]
    /// fn mark(#[shape(_)] ids: &Tensor<u32>, #[shape(_)] bitmap: &mut Tensor<u32>) {
    ///     apply(ids.tile(256), |ids| {
    ///         let ids = ids.load();
    ///         bitmap.at(ids / 32).atomic_or(scalar(1u32) << (ids % 32));
    ///     });
    /// }
    ///
    /// # let device = Device::best()?;
    /// let mut bitmap = Tensor::zeros(&device, [2])?;
    /// mark(&Tensor::from_slice(&device, [4], &[0, 2, 33, 2])?, &mut bitmap)?;
    /// assert_eq!(bitmap.to_vec()?, [0b101, 0b10]);
    /// # Ok::<(), ninetooth::Error>(())
    /// ```
    atomic_or => Or;
    /// Flips these bits of each element.
    atomic_xor => Xor;
}
