//! The least and the greatest value of an integer that a program loads or computes.
//!
//! They follow from its type, and from the minima, maxima, selections and masks that made it. An index map that
//! names the value gets them as the bounds of its symbol, so that tests of its range can be proved.

use super::{Builder, Op, Value};
use crate::element::{DType, Operator};
use crate::symbolic::{Expr, Var};

/// How many definitions deep the analysis looks.
const DEPTH: usize = 10;

/// Stands for the ends of a 64-bit type. No index comes near it.
const UNBOUNDED: i64 = 1 << 60;

/// Inclusive, and known to the host. A bound of `UNBOUNDED` or beyond says nothing.
#[derive(Clone)]
pub struct Bounds {
    pub lower: Expr,
    pub upper: Expr,
}

impl Bounds {
    fn between(lower: i64, upper: i64) -> Bounds {
        let [lower, upper] = [lower, upper].map(|end| end.clamp(-UNBOUNDED, UNBOUNDED).into());
        Bounds { lower, upper }
    }

    fn of_type(dtype: DType) -> Bounds {
        let (least, greatest) = dtype.integer_range();
        Bounds::between(least as i64, greatest.min(i64::MAX.into()) as i64)
    }

    /// `None` unless both ends are known.
    pub fn numbers(&self) -> Option<[i64; 2]> {
        let ends = [self.lower.range().low, self.upper.range().high];
        ends.iter().all(|end| end.unsigned_abs() < UNBOUNDED as u64).then_some(ends)
    }

    fn fits(&self, dtype: DType) -> bool {
        let (least, greatest) = dtype.integer_range();
        self.numbers().is_some_and(|[low, high]| least <= low.into() && greatest >= high.into())
    }

    /// Whether no value within these is above any within `other`.
    pub fn are_at_most(&self, other: &Bounds) -> bool {
        self.numbers().and(other.numbers()).is_some()
            && (&other.lower - &self.upper).is_non_negative()
    }
}

impl Builder {
    /// For a tile of integers, the bounds of every element.
    pub fn bounds(&self, value: Value) -> Bounds {
        self.bounds_to_depth(value, DEPTH)
    }

    fn bounds_to_depth(&self, value: Value, depth: usize) -> Bounds {
        let dtype = self.dtype(value);
        let definition = self.definition(value).filter(|_| depth > 0);
        let found = definition.and_then(|op| self.bounds_of_result(op, dtype, depth - 1));
        found.unwrap_or_else(|| Bounds::of_type(dtype))
    }

    fn bounds_of_result(&self, op: &Op, dtype: DType, depth: usize) -> Option<Bounds> {
        let bounds = |&value: &Value| self.bounds_to_depth(value, depth);
        let (operator, operands) = match op {
            Op::Constant(bits) => {
                let number = dtype.decode(*bits);
                // Beyond this, the decoded number is not exact.
                return (number.abs() < 2f64.powi(53))
                    .then(|| Bounds::between(number as i64, number as i64));
            }
            Op::Index(expr) if expr.is_host() => {
                let exact = Bounds { lower: expr.clone(), upper: expr.clone() };
                return exact.numbers().map(|_| exact);
            }
            Op::Index(expr) => return Some(Bounds::between(expr.range().low, expr.range().high)),
            // Elsewhere a remap may leave an element undefined.
            Op::Remap(source, _) if self.ty(*source).is_single() => return Some(bounds(source)),
            Op::Map(operator, operands) => (operator, &operands[..]),
            _ => return None,
        };
        match (operator, operands) {
            (Operator::Convert(_), [source]) if self.dtype(*source).is_integer() => {
                Some(bounds(source)).filter(|source| source.fits(dtype))
            }
            (Operator::Min | Operator::Max | Operator::Select, [.., a, b]) => {
                let [a, b] = [a, b].map(bounds);
                Some(Bounds {
                    lower: if *operator == Operator::Max {
                        a.lower.maximum(b.lower)
                    } else {
                        a.lower.minimum(b.lower)
                    },
                    upper: if *operator == Operator::Min {
                        a.upper.minimum(b.upper)
                    } else {
                        a.upper.maximum(b.upper)
                    },
                })
            }
            (Operator::And, [a, b]) => {
                let masks = [a, b].into_iter().filter_map(|side| bounds(side).numbers());
                Some(Bounds::between(
                    0,
                    masks.filter(|&[low, _]| low >= 0).map(|[_, high]| high).min()?,
                ))
            }
            (Operator::Shr, [a, amount]) => {
                let amount = self.as_constant(*amount)? % u64::from(dtype.bits());
                bounds(a)
                    .numbers()
                    .map(|[low, high]| Bounds::between(low >> amount, high >> amount))
            }
            _ => None,
        }
    }

    /// The symbol of an `i64` value that is known to lie in `lower..=upper`, with tighter bounds if it has any.
    pub fn tightest_symbol(&self, value: Value, lower: Expr, upper: Expr) -> Expr {
        let var = Var::Value(value.0);
        let own = Some(self.bounds(value)).filter(|own| own.numbers().is_some());
        let Some(own) = own else { return Expr::symbol(var, lower, upper) };
        let lower = if (&own.lower - &lower).is_non_negative() { own.lower } else { lower };
        let upper = if (&upper - &own.upper).is_non_negative() { own.upper } else { upper };
        Expr::symbol(var, lower, upper)
    }
}
