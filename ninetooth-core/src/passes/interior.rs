//! In a loop with `dot`s, fills the missing elements of a tile only in the iterations that have
//! any.
//!
//! Such a loop is not peeled, since each copy of its loads would need a separate pipeline. A branch
//! around the fill has the same effect: a tile that is wholly in bounds pays for one scalar test.
//! That test only has to imply that the mask is true everywhere.

use crate::element::{DType, Operator};
use crate::ir::{Builder, Op, Pass, Region, TileType, Value, named_values};
use crate::symbolic::{Expr, Var};

/// A smaller tile has too few elements in each thread to repay a branch.
const MIN_ELEMENTS: usize = 1024;

/// The most elements of a mask that is reduced to find out, as that of the pages of a tile is.
const MAX_REDUCED: usize = 256;

/// The most statements that make one mask.
const MAX_STATEMENTS: usize = 96;

pub struct Interior;

impl Pass for Interior {
    fn expand(&self, builder: &mut Builder, op: &Op, _: &[Expr]) -> Option<Vec<Value>> {
        let Op::Map(Operator::Select, operands) = op else { return None };
        let &[condition, then, otherwise] = &operands[..] else { return None };
        let ty = builder.ty(then).clone();
        if ty.elements() < MIN_ELEMENTS || ty.dtype == DType::Bool || !builder.is_in_loop() {
            return None;
        }
        let (kept, wanted) = match [then, otherwise].map(|side| builder.as_constant(side).is_some())
        {
            [false, true] => (then, true),
            [true, false] => (otherwise, false),
            _ => return None,
        };
        let mut analysis = Analysis { builder, budget: MAX_STATEMENTS };
        let claim = analysis.is_everywhere(condition, wanted)?;
        let inside = analysis.decide(claim);
        builder.as_constant(inside).is_none().then_some(())?;
        builder.open(Region::Branch, &[]);
        let whole = builder.close(vec![kept]);
        builder.open(Region::Branch, &[]);
        let filled = builder.select(condition, then, otherwise);
        let ragged = builder.close(vec![filled]);
        Some(builder.push(Op::If { condition: inside, then: whole, otherwise: ragged }, &[ty]))
    }
}

/// `bool` scalars and small tiles. A claim holds if all their elements are true.
type Claim = Vec<Value>;

struct Analysis<'a> {
    builder: &'a mut Builder,
    budget: usize,
}

impl Analysis<'_> {
    /// A claim that implies that every element of a mask is `wanted`.
    fn is_everywhere(&mut self, mask: Value, wanted: bool) -> Option<Claim> {
        self.budget = self.budget.checked_sub(1)?;
        let ty = self.builder.ty(mask).clone();
        let by_definition = match self.builder.definition(mask).filter(|_| !ty.is_single()).cloned()
        {
            Some(Op::Constant(bits)) => Some(vec![self.builder.constant(
                DType::Bool,
                u64::from((bits != 0) == wanted),
                &[],
            )]),
            Some(Op::Test(test)) => {
                let minimum =
                    self.minimum_over_tile(if wanted { test } else { -test - 1 }, &ty.shape);
                minimum.map(|minimum| vec![self.builder.test(minimum, &[])])
            }
            Some(Op::Remap(source, _)) => self.is_everywhere(source, wanted),
            Some(Op::Map(operator, operands)) => self.of_logic(operator, &operands, wanted),
            _ => None,
        };
        by_definition.or_else(|| {
            let is_small = ty.elements() <= MAX_REDUCED;
            is_small
                .then(|| vec![if wanted { mask } else { self.builder.map(Operator::Not, &[mask]) }])
        })
    }

    fn of_logic(&mut self, operator: Operator, operands: &[Value], wanted: bool) -> Option<Claim> {
        match (operator, operands) {
            (Operator::Not, &[a]) => self.is_everywhere(a, !wanted),
            (Operator::And | Operator::Or, &[a, b]) => {
                let [a, b] = [a, b].map(|side| self.is_everywhere(side, wanted));
                if (operator == Operator::And) == wanted {
                    Some([a?, b?].concat())
                } else {
                    self.either(a, b)
                }
            }
            (Operator::Select, &[condition, then, otherwise]) => {
                let then = self.is_everywhere(then, wanted)?;
                let never_otherwise = self.is_everywhere(condition, true);
                let otherwise = self.is_everywhere(otherwise, wanted);
                Some([then, self.either(never_otherwise, otherwise)?].concat())
            }
            _ => None,
        }
    }

    fn either(&mut self, a: Option<Claim>, b: Option<Claim>) -> Option<Claim> {
        let sides: Vec<_> = a.into_iter().chain(b).map(|claim| self.decide(claim)).collect();
        Some(vec![sides.into_iter().reduce(|a, b| self.builder.map(Operator::Or, &[a, b]))?])
    }

    /// A scalar that says whether a claim holds. Tiles of one shape share a reduction.
    fn decide(&mut self, mut claim: Claim) -> Value {
        claim.sort_by_cached_key(|&value| (self.builder.shape(value), value));
        claim.dedup();
        let alike: Vec<_> =
            claim.chunk_by(|&a, &b| self.builder.ty(a) == self.builder.ty(b)).collect();
        let scalars: Vec<_> = alike.into_iter().map(|tiles| self.all_elements(tiles)).collect();
        self.builder.all(&scalars)
    }

    fn all_elements(&mut self, tiles: &[Value]) -> Value {
        let builder = &mut *self.builder;
        let mut all = builder.all(tiles);
        let mut shape = builder.shape(all);
        for axis in 0..shape.len() {
            if !std::mem::replace(&mut shape[axis], 1.into()).is(1) {
                let sides = builder
                    .open(Region::Repeated, &[(); 2].map(|()| TileType::new(DType::Bool, &[])));
                let both = builder.map(Operator::And, &sides);
                let reduce =
                    Op::Reduce { axis, inputs: vec![all], combine: builder.close(vec![both]) };
                all = builder.push(reduce, &[TileType::new(DType::Bool, &shape)])[0];
            }
        }
        builder.remap(all, vec![0.into(); shape.len()], &[])
    }

    /// The minimum of an expression over a tile's elements, if it is linear in their coordinates.
    fn minimum_over_tile(&self, mut expr: Expr, shape: &[Expr]) -> Option<Expr> {
        named_values(&expr)
            .into_iter()
            .all(|value| self.builder.ty(value).is_single())
            .then_some(())?;
        for (axis, extent) in shape.iter().enumerate() {
            let (slope, rest) = expr.linear_in(Var::Element(axis))?;
            expr = rest + (extent - 1) * slope.as_constant()?.min(0);
        }
        Some(expr)
    }
}
