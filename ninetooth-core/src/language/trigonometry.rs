//! The trigonometric and hyperbolic functions. Some are written in terms of others, so that no back end needs to
//! know them. Each is computed in `T::Acc`, and rounded once.

use std::f64::consts::LN_2;

use super::maths::choose;
use super::{Operand, Tile};
use crate::element::{DType, Float, Operator};

/// Past this, `x^2 - 1` rounds to `x^2` even in `f64`.
const LARGE: f64 = 1e9;

impl<T: Float> Tile<T> {
    /// The tangent.
    #[track_caller]
    pub fn tan(self) -> Self {
        Tile::map(Operator::Tan, &[self.handle])
    }

    /// The arcsine, which is NaN outside `-1..=1`.
    #[track_caller]
    pub fn asin(self) -> Self {
        Tile::map(Operator::Asin, &[self.handle])
    }

    /// The arccosine, which is NaN outside `-1..=1`.
    #[track_caller]
    pub fn acos(self) -> Self {
        Tile::map(Operator::Acos, &[self.handle])
    }

    /// The arctangent.
    #[track_caller]
    pub fn atan(self) -> Self {
        self.atan2(1.0)
    }

    /// The angle of the point `(x, self)`, from `-pi` to `pi`. Zeros and infinities follow C's `atan2`.
    #[track_caller]
    pub fn atan2(self, x: impl Operand<T>) -> Self {
        Tile::map(Operator::Atan2, &[self.handle, x.tile().handle])
    }

    /// The hyperbolic sine.
    #[track_caller]
    pub fn sinh(self) -> Self {
        Tile::map(Operator::Sinh, &[self.handle])
    }

    /// The hyperbolic cosine.
    #[track_caller]
    pub fn cosh(self) -> Self {
        // `1 + 2 sinh(x / 2)^2`, because `e^x` overflows before the result does.
        let growth = (self.to::<T::Acc>().abs() * 0.5).exp();
        let difference = growth - growth.recip();
        (difference * 0.5).fma(difference, 1.0).to()
    }

    /// The inverse hyperbolic sine.
    #[track_caller]
    pub fn asinh(self) -> Self {
        Tile::map(Operator::Asinh, &[self.handle])
    }

    /// The inverse hyperbolic cosine, which is NaN below 1.
    #[track_caller]
    pub fn acosh(self) -> Self {
        let x = self.to::<T::Acc>();
        let excess = (x - 1.0).sqrt().fma((x + 1.0).sqrt(), x - 1.0);
        // `1 + excess` tends to `2 x`, but may have overflowed on the way.
        let is_large = x.gt(LARGE);
        let logarithm = choose(is_large, x - 1.0, excess).log1p();
        choose(is_large, logarithm + LN_2, logarithm).to()
    }

    /// The inverse hyperbolic tangent, which is NaN outside `-1..=1`.
    #[track_caller]
    pub fn atanh(self) -> Self {
        let x = self.to::<T::Acc>();
        let size = x.abs();
        let value = (size * 2.0 / (1.0 - size)).log1p() * 0.5;
        choose(has_sign_bit(x), -value, value).to()
    }
}

#[track_caller]
fn has_sign_bit<T: Float>(x: Tile<T>) -> Tile<bool> {
    match T::DTYPE {
        DType::F64 => x.bitcast::<i64>().lt(0),
        _ => x.bitcast::<i32>().lt(0),
    }
}
