//! The edge rules: a traced tile is a value, and the conditions under which its lanes exist.
//!
//! A condition is a `bool` tile that broadcasts to the value. It stays as narrow as it can, since
//! an extent of 1 is what says that it does not involve an axis.

use super::Tracer;
use crate::arrange::Requirement;
use crate::element::{DType, Operator};
use crate::symbolic::{Expr, Var};
use crate::tile::{Op, Value, broadcast_shape};
use crate::{Result, ensure, limits};

#[derive(Clone, Debug, PartialEq)]
pub struct Masked {
    pub value: Value,
    pub conditions: Vec<Value>,
}

impl From<Value> for Masked {
    fn from(value: Value) -> Masked {
        Masked { value, conditions: Vec::new() }
    }
}

impl Tracer {
    /// A tile with each of the conditions once, less those that always hold.
    pub fn masked(&self, value: Value, conditions: impl IntoIterator<Item = Value>) -> Masked {
        let open = |condition: &Value| self.builder.as_constant(*condition) != Some(1);
        let mut conditions: Vec<_> = conditions.into_iter().filter(open).collect();
        conditions.sort_unstable();
        conditions.dedup();
        Masked { value, conditions }
    }

    /// Checks that a tile can have this shape.
    pub fn check_shape(&mut self, shape: &[Expr]) -> Result<()> {
        let most = limits::RANK;
        ensure!(shape.len() <= most, Shape, "a tile may have at most {most} dimensions");
        for extent in shape {
            ensure!(extent.is_host(), Kernel, "a tile's shape must be known before the launch");
            self.require(
                Requirement::new(extent.clone(), "a tile cannot have the shape ").shape(shape),
            )?;
        }
        Ok(())
    }

    /// Checks that one shape broadcasts to another.
    pub fn check_broadcast(&mut self, own: &[Expr], shape: &[Expr]) -> Result<()> {
        let pairs = own.iter().rev().zip(shape.iter().rev()).filter(|(own, _)| !own.is(1));
        let holds =
            pairs.fold(Expr::from(shape.len() as i64 - own.len() as i64), |holds, (a, b)| {
                // Different block sizes are a slip, even though some configs would make them equal.
                let tuned = |extent: &Expr| matches!(extent.as_var(), Some(Var::Meta(_)));
                holds.minimum(if a != b && tuned(a) && tuned(b) {
                    (-1).into()
                } else {
                    a.equals(b)
                })
            });
        let requirement = Requirement::new(holds, "a tile of shape ").shape(own);
        self.require(requirement.words(" does not broadcast to ").shape(shape))
    }

    /// The shape that values broadcast to together.
    pub fn common_shape(&mut self, values: impl IntoIterator<Item = Value>) -> Result<Vec<Expr>> {
        let shapes: Vec<_> = values.into_iter().map(|value| self.builder.shape(value)).collect();
        let common = broadcast_shape(shapes.iter().map(|shape| &shape[..]));
        shapes.iter().try_for_each(|shape| self.check_broadcast(shape, &common))?;
        Ok(common)
    }

    pub fn broadcast(&mut self, tile: &Masked, shape: &[Expr]) -> Result<Masked> {
        self.check_broadcast(&self.builder.shape(tile.value), shape)?;
        Ok(Masked { value: self.builder.broadcast(tile.value, shape), ..tile.clone() })
    }

    pub fn map(&mut self, operator: Operator, operands: &[Masked]) -> Result<Masked> {
        let values: Vec<_> = operands.iter().map(|operand| operand.value).collect();
        self.common_shape(values.iter().copied())?;
        let value = self.builder.map(operator, &values);
        Ok(self.masked(value, operands.iter().flat_map(|operand| &operand.conditions).copied()))
    }

    /// A `bool` tile as a condition: false where it is missing.
    pub fn truth(&mut self, tile: &Masked) -> Value {
        self.builder.all(&[&tile.conditions[..], &[tile.value]].concat())
    }

    pub fn select(
        &mut self,
        condition: &Masked,
        then: &Masked,
        otherwise: &Masked,
    ) -> Result<Masked> {
        self.common_shape([condition.value, then.value, otherwise.value])?;
        let chosen = self.truth(condition);
        let value = self.builder.select(chosen, then.value, otherwise.value);
        let (mut shared, mut own): (Vec<_>, Vec<_>) =
            then.conditions.iter().partition(|&c| otherwise.conditions.contains(c));
        own.retain(|c| !condition.conditions.contains(c));
        let others: Vec<_> =
            otherwise.conditions.iter().filter(|c| !shared.contains(c)).copied().collect();
        if !(own.is_empty() && others.is_empty()) {
            let (own, others) = (self.builder.all(&own), self.builder.all(&others));
            shared.push(self.builder.select(chosen, own, others));
        }
        Ok(self.masked(value, shared))
    }

    /// The value, with `fill` wherever one of `conditions` fails.
    pub fn fill(&mut self, value: Value, conditions: &[Value], fill: Value) -> Value {
        let exists = self.builder.all(conditions);
        self.builder.select(exists, value, fill)
    }

    /// A test of the lanes of `shape`, as narrow as it can be.
    pub fn condition(&mut self, test: &Expr, shape: &[Expr]) -> Value {
        let shape = self.builder.narrowest(shape, [test]);
        self.builder.test(test.clone(), &shape)
    }

    /// Moves the lanes of a tile, and their conditions with them.
    pub fn remap(&mut self, tile: &Masked, coordinates: &[Expr], shape: &[Expr]) -> Result<Masked> {
        self.check_shape(shape)?;
        let mut conditions = Vec::new();
        for &condition in &tile.conditions {
            let own = self.builder.shape(condition);
            let moved = &coordinates[coordinates.len() - own.len()..];
            let relevant = moved.iter().zip(&own).filter(|(_, extent)| !extent.is(1));
            let shape = self.builder.narrowest(shape, relevant.map(|(coordinate, _)| coordinate));
            conditions.push(self.builder.remap(condition, moved.to_vec(), &shape));
        }
        let value = self.builder.remap(tile.value, coordinates.to_vec(), shape);
        Ok(self.masked(value, conditions))
    }

    /// The conditions that involve an axis, with the one that leaves out padding, and the others.
    pub fn split_conditions(&mut self, tile: &Masked, axis: usize) -> (Vec<Value>, Vec<Value>) {
        let shape = self.builder.shape(tile.value);
        let (mut along, across): (Vec<_>, _) = tile.conditions.iter().partition(|&&condition| {
            let own = &self.builder.ty(condition).shape;
            (axis + own.len()).checked_sub(shape.len()).is_some_and(|axis| !own[axis].is(1))
        });
        let lane = self.builder.lanes(&shape).swap_remove(axis);
        along.push(self.condition(&(&shape[axis] - lane - 1), &shape));
        (along, across)
    }

    /// An integer tile as an expression for a tile of this rank. Loaded values are limited to
    /// `lower..=upper`, and a missing lane is `lower`.
    pub fn symbol_of(&mut self, tile: &Masked, rank: usize, lower: &Expr, upper: &Expr) -> Expr {
        let builder = &mut self.builder;
        let own = builder.shape(tile.value);
        let shape = [vec![1.into(); rank.saturating_sub(own.len())], own].concat();
        let mut value = builder.broadcast(tile.value, &shape);
        if builder.dtype(value) == DType::U64 {
            let largest = builder.constant(DType::U64, i64::MAX as u64, &[]);
            value = builder.map(Operator::Min, &[value, largest]);
        }
        let value = builder.convert(value, DType::I64);
        if let Some(known) = builder.as_index(value).filter(|_| tile.conditions.is_empty()) {
            return if known.is_host() { known.bounded(lower, upper) } else { known };
        }
        let [low, high] = [lower, upper].map(|bound| builder.index(bound.clone(), &[]));
        let value = builder.map(Operator::Min, &[value, high]);
        let value = builder.map(Operator::Max, &[value, low]);
        Expr::symbol(Var::Value(self.fill(value, &tile.conditions, low).0), lower, upper)
    }

    /// An expression that is at least 0 just where a `bool` tile made of sizes is true.
    pub fn as_test(&self, value: Value) -> Option<Expr> {
        let index = |value| self.builder.as_index(value);
        Some(match self.builder.definition(value)? {
            Op::Constant(bits) => (*bits as i64 - 1).into(),
            Op::Test(test) => test.clone(),
            Op::Map(operator, operands) => match (operator, &operands[..]) {
                (Operator::Not, &[a]) => -self.as_test(a)? - 1,
                (Operator::And, &[a, b]) => self.as_test(a)?.minimum(self.as_test(b)?),
                (Operator::Or, &[a, b]) => self.as_test(a)?.maximum(self.as_test(b)?),
                (Operator::Less, &[a, b]) => index(b)? - index(a)? - 1,
                (Operator::LessEqual, &[a, b]) => index(b)? - index(a)?,
                (Operator::Equal, &[a, b]) => index(a)?.equals(index(b)?),
                _ => return None,
            },
            _ => return None,
        })
    }
}
