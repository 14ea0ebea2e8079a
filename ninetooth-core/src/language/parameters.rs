//! What `#[kernel]` calls at the start of a trace, to give the body its parameters.

use super::{Read, Shape, Size, Sym, Tile, View, Write};
use crate::arrange::Arrangement;
use crate::element::Element;
use crate::limits;
use crate::trace::{self, ArgumentSymbol, Object, Source, with};

/// An entry of `#[shape(...)]`.
#[derive(Clone, Copy)]
pub enum Pattern {
    Size(Sym),
    Any,
    Group(Option<&'static str>),
}

/// What `#[bounds(...)]` says.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub lower: usize,
    pub upper: usize,
    pub power_of_two: bool,
}

impl Bounds {
    pub const ANY: Bounds = Bounds { lower: 0, upper: usize::MAX, power_of_two: false };
    pub const CONSTEXPR: Bounds = Bounds { lower: 1, upper: 1 << 20, power_of_two: false };

    fn symbol(self, name: &str, source: Source) -> ArgumentSymbol {
        let [lower, upper] =
            [self.lower, self.upper].map(|end| (end as u64).min(limits::SIZE as u64) as i64);
        ArgumentSymbol {
            lower,
            upper,
            power_of_two: self.power_of_two,
            ..ArgumentSymbol::new(name, source)
        }
    }
}

/// [`Read`] or [`Write`].
pub trait Mode {
    const WRITABLE: bool;
}

impl Mode for Read {
    const WRITABLE: bool = false;
}

impl Mode for Write {
    const WRITABLE: bool = true;
}

#[track_caller]
pub fn exactly(size: impl Size) -> Pattern {
    Pattern::Size(size.sym())
}

/// A name in a `#[shape]`.
#[track_caller]
pub fn named_size(name: &str, constexpr: bool) -> Sym {
    // A `const` size may be 0, since every kernel takes empty tensors.
    let bounds = if constexpr { Bounds { lower: 0, ..Bounds::CONSTEXPR } } else { Bounds::ANY };
    symbol(ArgumentSymbol { constexpr, ..bounds.symbol(name, Source::Open) })
}

/// A `usize` parameter.
#[track_caller]
pub fn size(parameter: usize, name: &str, bounds: Bounds) -> Sym {
    symbol(bounds.symbol(name, Source::Parameter(parameter)))
}

#[track_caller]
fn symbol(symbol: ArgumentSymbol) -> Sym {
    Sym(with(|tracer| {
        let symbol = tracer.signature.symbol(symbol);
        Ok(tracer.add(Object::Sym(symbol)))
    }))
}

/// Checks a `constexpr` parameter of type `usize`.
#[track_caller]
pub fn check_constexpr(name: &str, value: usize, bounds: Bounds) {
    with(|_| bounds.symbol(name, Source::Open).admit(i64::try_from(value).unwrap_or(i64::MAX)));
}

#[track_caller]
pub fn scalar<T: Element>(parameter: usize, name: &str) -> Tile<T> {
    Tile::make(|tracer| {
        tracer.signature.scalars.push((parameter, name.to_owned(), T::DTYPE));
        Ok(tracer.builder.scalar(parameter, T::DTYPE).into())
    })
}

/// The sizes behind a `..name`.
#[track_caller]
pub fn group(name: &str) -> Shape {
    Shape(with(|tracer| {
        let sizes = tracer.signature.group(name).unwrap_or_default().to_vec();
        Ok(tracer.add(Object::Shape(sizes)))
    }))
}

#[track_caller]
pub fn tensor<T: Element, A: Mode>(parameter: usize, name: &str, shape: &[Pattern]) -> View<T, A> {
    optional_tensor(parameter, name, shape).unwrap_or(View::new(Default::default()))
}

#[track_caller]
pub fn optional_tensor<T: Element, A: Mode>(
    parameter: usize,
    name: &str,
    shape: &[Pattern],
) -> Option<View<T, A>> {
    let handle = with(|tracer| {
        let patterns = shape.iter().map(|pattern| match *pattern {
            Pattern::Size(size) => tracer.sym(size.0).map(trace::Pattern::Size),
            Pattern::Any => Ok(trace::Pattern::Any),
            Pattern::Group(name) => Ok(trace::Pattern::Group(name)),
        });
        let patterns = patterns.collect::<crate::Result<Vec<_>>>()?;
        let tensor =
            tracer.signature.tensor(parameter, name, (T::DTYPE, A::WRITABLE), &patterns)?;
        let whole =
            tensor.map(|tensor| Arrangement::new(tensor, &tracer.signature.tensors[tensor].shape));
        Ok(whole.map(|whole| tracer.add_view(whole)))
    });
    handle.map(View::new)
}
