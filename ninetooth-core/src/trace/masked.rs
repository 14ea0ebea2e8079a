//! Element-wise operations on traced tiles. A result has the conditions of all its operands.

use super::conditions::{Axes, Cause, Condition, implying_all, values_of};
use super::dependence::Dependence;
use super::{Masked, Tracer};
use crate::arrange::Requirement;
use crate::element::{DType, Operator};
use crate::ir::{Op, Value, broadcast_shape};
use crate::symbolic::{Expr, Var};
use crate::{Result, ensure, limits};

/// What a result takes from its operands, other than values and conditions.
#[derive(Clone)]
pub struct Frame {
    pub shape: Vec<Expr>,
    /// As [`Masked::substantial`].
    pub substantial: Axes,
    /// As [`Masked::dependence`].
    pub dependence: Dependence,
}

impl Frame {
    /// Whether a shape broadcasts to it, whatever the sizes.
    pub fn holds(&self, shape: &[Expr]) -> bool {
        shape.len() <= self.shape.len()
            && shape.iter().rev().zip(self.shape.iter().rev()).all(|(a, b)| a.is(1) || a == b)
    }
}

impl Tracer {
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
    pub fn check_broadcast(&mut self, source: &[Expr], shape: &[Expr]) -> Result<()> {
        let pairs = source.iter().rev().zip(shape.iter().rev()).filter(|(source, _)| !source.is(1));
        let holds =
            pairs.fold(Expr::from(shape.len() as i64 - source.len() as i64), |holds, (a, b)| {
                // Two different block sizes are a mistake, even though some configs would make them
                // equal.
                let tuned = |extent: &Expr| matches!(extent.as_var(), Some(Var::Tunable(_)));
                holds.minimum(if a != b && tuned(a) && tuned(b) {
                    (-1).into()
                } else {
                    a.equals(b)
                })
            });
        let requirement = Requirement::new(holds, "a tile of shape ").shape(source);
        self.require(requirement.words(" does not broadcast to ").shape(shape))
    }

    /// The shape that values broadcast to together.
    pub fn common_shape(&mut self, values: impl IntoIterator<Item = Value>) -> Result<Vec<Expr>> {
        let shapes: Vec<_> = values.into_iter().map(|value| self.builder.shape(value)).collect();
        let common = broadcast_shape(shapes.iter().map(|shape| &shape[..]));
        shapes.iter().try_for_each(|shape| self.check_broadcast(shape, &common))?;
        Ok(common)
    }

    pub fn frame(&mut self, tile: &Masked) -> Frame {
        let shape = self.builder.shape(tile.value);
        let dependence = self.dependence_of(tile);
        Frame { shape, substantial: tile.substantial, dependence }
    }

    /// The frame that tiles broadcast to together.
    pub fn common_frame<'a>(
        &mut self,
        tiles: impl IntoIterator<Item = &'a Masked>,
    ) -> Result<Frame> {
        let tiles: Vec<_> = tiles.into_iter().collect();
        let shape = self.common_shape(tiles.iter().map(|tile| tile.value))?;
        let substantial: Axes = tiles.iter().map(|tile| tile.substantial).collect();
        let dependence = (tiles.iter())
            .fold(Dependence::default(), |all, tile| all.union(&self.dependence_of(tile)));
        Ok(Frame { substantial: substantial & !Axes::wide(&shape), shape, dependence })
    }

    /// The axes that a tile has, and that broadcasting it to a frame does not stretch.
    pub fn unstretched(&self, tile: &Masked, frame: &Frame) -> Axes {
        let shape = &self.builder.ty(tile.value).shape;
        let data_axes = Axes::wide(shape) | tile.substantial & !Axes::wide(&frame.shape);
        let all = Axes::such_that(shape.len(), |_| true);
        data_axes | all & !(Axes::wide(&frame.shape) | frame.substantial)
    }

    /// The conditions that a tile has once it is broadcast to a frame.
    pub fn conditions_in(&self, tile: &Masked, frame: &Frame) -> Vec<Condition> {
        let kept = self.unstretched(tile, frame);
        let mut conditions = tile.conditions.clone();
        for condition in &mut conditions {
            if condition.causes.iter().any(|cause| cause.axes.meets(!kept)) {
                let narrowed = |cause: &Cause| Cause {
                    axes: cause.axes & kept,
                    before_reshape: None,
                    ..cause.clone()
                };
                condition.causes = condition.causes.iter().map(narrowed).collect();
            }
        }
        conditions
    }

    pub fn broadcast(&mut self, tile: &Masked, shape: &[Expr]) -> Result<Masked> {
        self.check_broadcast(&self.builder.shape(tile.value), shape)?;
        let substantial = tile.substantial & !Axes::wide(shape);
        let frame = Frame { shape: shape.to_vec(), substantial, ..self.frame(tile) };
        Ok(self.stretch(tile, frame))
    }

    /// Broadcasts a tile to a frame that holds it.
    pub(super) fn stretch(&mut self, tile: &Masked, frame: Frame) -> Masked {
        let value = self.builder.broadcast(tile.value, &frame.shape);
        let conditions = self.conditions_in(tile, &frame);
        Masked { conditions, ..self.masked(value, &frame, []) }
    }

    pub fn map(&mut self, operator: Operator, operands: &[Masked]) -> Result<Masked> {
        let frame = self.common_frame(operands)?;
        let values: Vec<_> = operands.iter().map(|operand| operand.value).collect();
        let value = self.builder.map(operator, &values);
        let conditions: Vec<_> =
            operands.iter().flat_map(|operand| self.conditions_in(operand, &frame)).collect();
        Ok(self.masked(value, &frame, conditions))
    }

    /// Drops the elements where `condition` is false or missing.
    pub fn keep(&mut self, tile: &Masked, condition: &Masked) -> Result<Masked> {
        let condition = condition.tested();
        let frame = self.common_frame([tile, condition])?;
        let value = self.builder.broadcast(tile.value, &frame.shape);
        let mut conditions = self.conditions_in(tile, &frame);
        conditions.extend(self.conditions_in(condition, &frame));
        let axes = self.unstretched(condition, &frame);
        conditions.push(self.condition(condition.value, axes, &condition.dependence));
        Ok(self.masked(value, &frame, conditions))
    }

    /// A `bool` tile as a condition: false where it is missing.
    pub fn truth(&mut self, tile: &Masked) -> Value {
        let tile = tile.tested();
        self.builder.all(&[values_of(&tile.conditions), vec![tile.value]].concat())
    }

    /// As [`truth`](Self::truth), for a mask that only a write will read, if there is one.
    ///
    /// Derived conditions then stay speculative. Ordinary statements are made for the conditions
    /// that they were derived from, because existing cache keys count those statements.
    pub(super) fn element_mask(&mut self, tile: &Masked) -> Value {
        let tile = tile.tested();
        let mut plain = Vec::new();
        for condition in &tile.conditions {
            match implying_all(condition.causes.iter()).filter(|_| condition.derived) {
                Some(values) => plain.extend_from_slice(&values),
                None => plain.push(condition.holds),
            }
        }
        plain.sort_unstable();
        plain.dedup();
        self.builder.all(&[plain, vec![tile.value]].concat());
        let tests = [values_of(&tile.conditions), vec![tile.value]].concat();
        self.builder.speculate(|builder| builder.all(&tests))
    }

    /// Whether each element exists, as a value that broadcasts to the tile.
    pub fn existence(&mut self, tile: &Masked) -> Value {
        self.builder.all(&values_of(&tile.conditions))
    }

    /// The value, with `fill` wherever one of `conditions` fails.
    pub fn fill(&mut self, value: Value, conditions: &[Value], fill: Value) -> Value {
        let exists = self.builder.all(conditions);
        self.builder.select(exists, value, fill)
    }

    /// A test over the elements of `shape`, with an extent of 1 along the axes that it does not
    /// depend on.
    pub fn element_test(&mut self, test: &Expr, shape: &[Expr]) -> Value {
        let shape = self.builder.narrowest(shape, [test]);
        self.builder.test(test.clone(), &shape)
    }

    /// An integer tile as an expression for a tile of this rank. Loaded values are limited to
    /// `lower..=upper`, and a missing element is `lower`.
    pub fn symbol_of(&mut self, tile: &Masked, rank: usize, lower: &Expr, upper: &Expr) -> Expr {
        let builder = &mut self.builder;
        let tile_shape = builder.shape(tile.value);
        let shape = [vec![1.into(); rank.saturating_sub(tile_shape.len())], tile_shape].concat();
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
        Expr::symbol(
            Var::Value(self.fill(value, &values_of(&tile.conditions), low).0),
            lower,
            upper,
        )
    }

    /// An expression that is at least 0 exactly where a `bool` tile made of sizes is true.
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
