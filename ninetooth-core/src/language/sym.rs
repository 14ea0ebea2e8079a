//! Symbolic integers.

use std::collections::BTreeSet;
use std::ops::{Add, Div, Mul, Neg, RangeInclusive, Rem, Sub};
use std::ops::{AddAssign, DivAssign, MulAssign, RemAssign, SubAssign};

use super::Tile;
use crate::arrange::Requirement;
use crate::element::{Integer, Number};
use crate::symbolic::{Expr, Var};
use crate::trace::{Among, Handle, Object, Tunable, with};
use crate::{ensure, error, limits};

/// An integer that the compiler reasons about: a size, a block size, a loop's counter, a `usize`
/// argument, or arithmetic on those. `/` and `%` follow Rust, with `x / 0 == 0` and `x % 0 == x`.
///
/// Beside an integer tile whose type cannot hold it, it compares exactly, and arithmetic gives the low bits
/// of the exact result. `for i in 0..size` needs the closure of `apply`, or an `#[application]`.
#[derive(Clone, Copy)]
pub struct Sym(pub(crate) Handle);

/// A [`Sym`] or a Rust integer.
#[diagnostic::on_unimplemented(message = "expected a size or an integer, found `{Self}`")]
pub trait Size: Copy {
    /// Converts it to a symbol.
    fn sym(self) -> Sym;
}

impl Size for Sym {
    fn sym(self) -> Sym {
        self
    }
}

macro_rules! integer_sizes {
    ($($type:ty),*) => {$(
        impl Size for $type {
            #[track_caller]
            fn sym(self) -> Sym {
                let value = i64::try_from(self).map_err(|_| error!(Shape, "{self} is too large a size"));
                Sym(with(|tracer| Ok(tracer.add(Object::Sym(value?.into())))))
            }
        }
    )*};
}

integer_sizes!(i32, i64, isize, u32, u64, usize);

/// A block size for the tuner to choose: a power of two from 16 to 8192. One name is one symbol.
///
/// ```
/// # use ninetooth::prelude::*;
/// #[kernel]
/// fn count_up(#[shape(n)] out: &mut Tensor<i64>) {
///     let block = block_size("block");
///     apply(out.tile(block), |out| out.store(program_id(0) * block + arange(block)));
/// }
///
/// # let device = Device::best()?;
/// let mut out = Tensor::empty(&device, [100])?;
/// count_up(&mut out)?;
/// CountUp::call(&mut out).pin(&Config::new().with("block", 32)).launch()?;
/// assert_eq!(out.to_vec()?, Vec::from_iter(0..100));
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[track_caller]
pub fn block_size(name: &str) -> Sym {
    block_size_in(name, 16..=8192)
}

/// A block size for the tuner to choose among the powers of two within `bounds`.
#[track_caller]
pub fn block_size_in(name: &str, bounds: RangeInclusive<usize>) -> Sym {
    declare(bounded(name, bounds, Among::PowersOfTwo))
}

/// A block size for the tuner to choose among the powers of two from `least` on, which is at most 32,768. It goes past
/// the largest tile of a device where the compiler can spread the program over several blocks. A tile should be
/// `size.min(block)` long, as those of `arrange::rows` are, so that it then covers the whole dimension.
#[track_caller]
pub fn block_size_from(name: &str, least: usize) -> Sym {
    let bounds = least..=Tunable::UPPER_IF_OPEN as usize;
    declare(Tunable { is_open: true, ..bounded(name, bounds, Among::PowersOfTwo) })
}

/// A block size for the tuner to choose among these. Sizes that are 1, 3, 5 or 7 times a power of
/// two need no padding in registers. The best of them may only just fill a wave of programs, so the
/// kernel is tuned for four classes of tensor sizes between two powers of two, instead of one.
#[track_caller]
pub fn block_size_among(name: &str, sizes: &[usize]) -> Sym {
    let sizes: BTreeSet<_> = sizes.iter().copied().collect();
    let bounds = *sizes.first().unwrap_or(&1)..=*sizes.last().unwrap_or(&0);
    let among = Among::Listed(sizes.into_iter().map(|size| size as i64).collect());
    declare(bounded(name, bounds, among))
}

/// A value for the tuner to choose among all integers within `bounds`.
#[track_caller]
pub fn tunable(name: &str, bounds: RangeInclusive<usize>) -> Sym {
    declare(bounded(name, bounds, Among::All))
}

fn bounded(name: &str, bounds: RangeInclusive<usize>, among: Among) -> Tunable {
    let [lower, upper] = [bounds.start(), bounds.end()].map(|&end| end.min(1 << 62) as i64);
    Tunable { name: name.to_owned(), lower, upper, among, is_open: false }
}

#[track_caller]
fn declare(tunable: Tunable) -> Sym {
    Sym(with(|tracer| tracer.tunable(tunable).map(|symbol| tracer.add(Object::Sym(symbol)))))
}

/// This program's index along one dimension of the grid.
#[track_caller]
pub fn program_id(dim: isize) -> Sym {
    Sym(with(|tracer| tracer.program_index(dim as i64).map(|index| tracer.add(Object::Sym(index)))))
}

/// States a relation among sizes, which is checked at launch. One that involves a block size
/// restricts the tuner's search space. `text` names it in errors. `require!` is the usual way to
/// call this.
#[track_caller]
pub fn require_that(condition: impl super::Operand<bool>, text: &str) {
    let condition = condition.tile();
    with(|tracer| {
        let tile = tracer.tile(condition.handle)?;
        let holds = tracer.as_test(tile.value).filter(Expr::is_host);
        let holds = holds.ok_or_else(|| error!(Kernel, "`{text}` must depend on sizes alone"))?;
        let mut vars: Vec<Var> = Vec::new();
        holds.for_each_var(&mut |var| vars.push(var));
        vars.sort_unstable();
        vars.dedup();
        let mut requirement = Requirement::new(holds, format!("`{text}` does not hold"));
        requirement.text = Some(text.to_owned());
        for (place, var) in vars.into_iter().enumerate() {
            let symbol = Expr::index(var, limits::SIZE);
            let lead = if place == 0 { ":" } else { "," };
            requirement =
                requirement.words(&format!("{lead} {} is ", tracer.show(&symbol))).value(&symbol);
        }
        tracer.require(requirement)
    });
}

impl Sym {
    /// The smaller of the two.
    #[track_caller]
    pub fn min(self, other: impl Size) -> Sym {
        self.with(other, |a, b| a.minimum(b))
    }

    /// The larger of the two.
    #[track_caller]
    pub fn max(self, other: impl Size) -> Sym {
        self.with(other, |a, b| a.maximum(b))
    }

    /// The quotient, rounded up. A divisor below 1 counts as 1.
    #[track_caller]
    pub fn div_ceil(self, divisor: impl Size) -> Sym {
        self.with(divisor, |a, b| a.ceil_div(b.maximum(1)))
    }

    /// The value, as a scalar tile. It saturates, as [`Tile::to`] does.
    #[track_caller]
    pub fn to<T: Number>(self) -> Tile<T> {
        Tile::<i64>::make(|tracer| Ok(tracer.builder.index(tracer.sym(self.0)?, &[]).into())).to()
    }

    #[track_caller]
    fn with(self, other: impl Size, combine: impl FnOnce(Expr, Expr) -> Expr) -> Sym {
        let other = other.sym();
        Sym(with(|tracer| {
            let (a, b) = (tracer.sym(self.0)?, tracer.sym(other.0)?);
            let most = limits::EXPRESSION;
            let size = (a.size() + 1).saturating_mul(b.size() + 1);
            ensure!(size <= most, Kernel, "arithmetic on sizes has grown past {most} terms");
            let result = combine(a, b);
            ensure!(!result.may_have_saturated(), Kernel, "arithmetic on sizes has reached 2^61");
            Ok(tracer.add(Object::Sym(result)))
        }))
    }
}

impl<T: Integer> Tile<T> {
    /// A scalar as a symbol, for a bound or a length. It is limited to ±2^48, and 0 if missing.
    #[track_caller]
    pub fn sym(self) -> Sym {
        let ((least, greatest), most) = (T::DTYPE.integer_range(), i128::from(limits::SIZE));
        self.sym_between((least.max(-most) as i64).sym(), (greatest.min(most) as i64).sym())
    }

    #[track_caller]
    pub(super) fn sym_between(self, lower: Sym, upper: Sym) -> Sym {
        let filled = self.filled(super::Operand::tile(0));
        Sym(with(|tracer| {
            let mut tile = tracer.tile(filled.handle)?;
            let shape = tracer.builder.shape(tile.value);
            let single = tracer.builder.ty(tile.value).is_single();
            ensure!(
                single,
                Shape,
                "expected one value, not a tile of {}",
                tracer.show_shape(&shape)
            );
            tile.value = tracer.builder.remap(tile.value, vec![0.into(); shape.len()], &[]);
            let (lower, upper) = (tracer.sym(lower.0)?, tracer.sym(upper.0)?);
            let symbol = tracer.symbol_of(&tile, 0, &lower, &upper);
            Ok(tracer.add(Object::Sym(symbol)))
        }))
    }
}

fn magnitude(x: &Expr) -> Expr {
    x.maximum(-x)
}

/// What to multiply a result on magnitudes by, to give it the sign of `x`.
fn sign(x: &Expr) -> Expr {
    if x.is_non_negative() { 1.into() } else { x.bounded(-1, 1) }
}

fn quotient(a: Expr, b: Expr) -> Expr {
    magnitude(&a).floor_div(magnitude(&b).maximum(1)) * sign(&a) * b.bounded(-1, 1)
}

fn remainder(a: Expr, b: Expr) -> Expr {
    let by_zero = -magnitude(&b).minimum(1) + 1;
    magnitude(&a).modulo(magnitude(&b).maximum(1)) * sign(&a) + a * by_zero
}

macro_rules! arithmetic {
    ($($trait:ident, $name:ident, $assign_trait:ident, $assign:ident, $combine:expr;)*) => {$(
        impl<R: Size> $trait<R> for Sym {
            type Output = Sym;
            #[track_caller]
            fn $name(self, other: R) -> Sym {
                self.with(other, $combine)
            }
        }

        impl<R: Size> $assign_trait<R> for Sym {
            #[track_caller]
            fn $assign(&mut self, other: R) {
                *self = self.$name(other);
            }
        }

        impl $trait<Sym> for i64 {
            type Output = Sym;
            #[track_caller]
            fn $name(self, other: Sym) -> Sym {
                self.sym().$name(other)
            }
        }
    )*};
}

arithmetic! {
    Add, add, AddAssign, add_assign, |a, b| a + b;
    Sub, sub, SubAssign, sub_assign, |a, b| a - b;
    Mul, mul, MulAssign, mul_assign, |a, b| a * b;
    Div, div, DivAssign, div_assign, quotient;
    Rem, rem, RemAssign, rem_assign, remainder;
}

impl Neg for Sym {
    type Output = Sym;
    #[track_caller]
    fn neg(self) -> Sym {
        0 - self
    }
}
