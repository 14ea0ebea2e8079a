//! Tiles and views whose element type is a value.

use std::any::Any;
use std::marker::PhantomData;

use crate::__private::Handle;
use crate::DType;
use crate::any_tensor::typed;
use crate::prelude::*;
use crate::traits::Arranged;

/// A type that has an element type.
pub trait Family: 'static {
    type Of<T: Element>: Copy + 'static;
}

pub struct Tiles;

pub struct Views<A>(PhantomData<A>);

impl Family for Tiles {
    type Of<T: Element> = Tile<T>;
}

impl<A: 'static> Family for Views<A> {
    type Of<T: Element> = View<T, A>;
}

pub type AnyTile = Typed<Tiles>;
pub type AnyView<A> = Typed<Views<A>>;

macro_rules! define {
    ($($variant:ident $type:ty),*) => {
        pub enum Typed<F: Family> {
            $($variant(F::Of<$type>),)*
        }

        impl<F: Family> Typed<F> {
            pub fn new<T: Element>(value: F::Of<T>) -> Self {
                match T::DTYPE {
                    $(DType::$variant => Typed::$variant(same(&value)),)*
                    other => unreachable!("{other} is no element"),
                }
            }

            pub fn dtype(self) -> DType {
                match self {
                    $(Typed::$variant(_) => DType::$variant,)*
                }
            }

            /// `T` must be its type.
            pub fn get<T: Element>(self) -> F::Of<T> {
                match &self {
                    $(Typed::$variant(value) => same(value),)*
                }
            }
        }
    };
}

define!(Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, F8E4M3 F8E4M3, F8E5M2 F8E5M2,
    F16 f16, BF16 bf16, F32 f32, F64 f64);

impl<F: Family> Clone for Typed<F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F: Family> Copy for Typed<F> {}

fn number<T: Element>(value: f64) -> Tile<T> {
    scalar(T::from_f64(value))
}

fn same<V: Copy + 'static>(value: &dyn Any) -> V {
    *value.downcast_ref().expect("the graph gives each node one type")
}

/// Evaluates an expression of a view or a tile, which gives another of the same element type.
macro_rules! map {
    ($any:expr, |$value:ident| $body:expr) => {{
        let any = $any;
        typed!(Element, any.dtype(), T => {
            let $value = any.get::<T>();
            Typed::new::<T>($body)
        })
    }};
}

pub(super) use map;

impl<A: 'static> AnyView<A> {
    pub fn at(self, indices: &[Sym]) -> Self {
        map!(self, |view| view.at(indices.to_vec()))
    }

    pub fn load(self) -> AnyTile {
        map!(self, |view| view.load())
    }
}

impl AnyView<crate::Write> {
    pub fn store(self, tile: AnyTile) {
        typed!(Element, self.dtype(), T => self.get::<T>().store(tile.get::<T>()));
    }
}

impl AnyTile {
    pub fn to(self, dtype: DType) -> AnyTile {
        typed!(Element, self.dtype(), T => typed!(Element, dtype, U => Typed::new::<U>(self.get::<T>().to())))
    }

    /// With a number in place of its missing elements.
    pub fn or(self, value: f64) -> AnyTile {
        map!(self, |tile| tile.or(number::<T>(value)))
    }

    pub fn keep(self, condition: Tile<bool>) -> AnyTile {
        map!(self, |tile| tile.keep(condition))
    }
}

impl<A: 'static> Arranged for AnyView<A> {
    fn view_handles(self) -> Vec<Handle> {
        typed!(Element, self.dtype(), T => self.get::<T>().view_handles())
    }

    fn rebound(self, handles: &mut dyn Iterator<Item = Handle>) -> Self {
        map!(self, |view| view.rebound(handles))
    }
}
