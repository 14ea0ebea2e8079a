//! Moves the elements of a tile, and their conditions with them.

use std::rc::Rc;

use super::conditions::{Axes, Cause, Condition, Unreshaped, causes_of, values_of};
use super::{Frame, Masked, Tracer};
use crate::Result;
use crate::element::{DType, Operator};
use crate::ir::{Builder, Op, Region, TileType, Value};
use crate::symbolic::Expr;

/// The most new axes of one reshape for which a kernel decides at run time whether a cause involves them.
const MAX_UNDECIDED_AXES: usize = 4;

/// Once a kernel has moved this many conditions, a tile with more than [`FEW_CONDITIONS`] has them merged first.
/// Otherwise a chain of movements that each add a condition would take quadratic time.
const MAX_MOVED_UNMERGED: usize = 1024;
const FEW_CONDITIONS: usize = 8;

/// The most causes of one condition that stay apart, so that a second reshape can count as one with the first.
const MAX_RESHAPED_CAUSES: usize = 32;

/// About the most kinds of cause that a sort tells apart.
const MAX_SORTED_KINDS: usize = 8;

/// A new shape, and where its elements come from.
pub struct Movement {
    pub shape: Vec<Expr>,
    /// For each old axis, the coordinate that a new element has along it.
    pub coordinates: Vec<Expr>,
    /// For each old axis, the new ones that it becomes.
    pub targets: Vec<Axes>,
}

impl Movement {
    /// Axis `k` of the old shape becomes axis `places[k]` of the new one, or is taken at 0.
    pub fn of_axes(builder: &Builder, shape: Vec<Expr>, new_axes: &[Option<usize>]) -> Movement {
        let indices = builder.element_indices(&shape);
        let coordinate =
            |new_axis: &Option<usize>| new_axis.map_or(0.into(), |axis| indices[axis].clone());
        let target = |new_axis: &Option<usize>| {
            new_axis.map_or(Axes::NONE, |axis| Axes::one(axis, shape.len()))
        };
        let coordinates = new_axes.iter().map(coordinate).collect();
        let targets = new_axes.iter().map(target).collect();
        Movement { shape, coordinates, targets }
    }

    /// Every element stays where it is.
    pub fn in_place(builder: &Builder, shape: Vec<Expr>) -> Movement {
        let new_axes: Vec<_> = (0..shape.len()).map(Some).collect();
        Movement::of_axes(builder, shape, &new_axes)
    }

    /// Takes one axis of the old shape at an index, and removes it.
    pub fn at_index(builder: &Builder, mut shape: Vec<Expr>, axis: usize, index: Expr) -> Movement {
        shape.remove(axis);
        let mut new_axes: Vec<_> = (0..shape.len()).map(Some).collect();
        new_axes.insert(axis, None);
        let mut movement = Movement::of_axes(builder, shape, &new_axes);
        movement.coordinates[axis] = index;
        movement
    }

    /// Moves a value that broadcasts to the old shape. The result has an extent of 1 along the axes
    /// that it does not vary along.
    fn carry(&self, builder: &mut Builder, value: Value) -> Value {
        let value_shape = builder.shape(value);
        let moved = &self.coordinates[self.coordinates.len() - value_shape.len()..];
        let relevant = moved.iter().zip(&value_shape).filter(|(_, extent)| !extent.is(1));
        let shape = builder.narrowest(&self.shape, relevant.map(|(coordinate, _)| coordinate));
        builder.remap(value, moved.to_vec(), &shape)
    }
}

impl Tracer {
    pub fn remap(&mut self, tile: &Masked, movement: &Movement) -> Result<Masked> {
        self.move_elements(tile, movement, |_, _, moved| vec![moved])
    }

    /// The same elements in row-major order, in a shape of as many.
    pub fn reshape(&mut self, tile: &Masked, shape: Vec<Expr>) -> Result<Masked> {
        let old = self.builder.shape(tile.value);
        let regrouping = Regrouping::new(&old, &shape);
        let movement = Movement {
            coordinates: Expr::ravel(&self.builder.element_indices(&shape), &shape).unravel(&old),
            targets: regrouping.targets(),
            shape: shape.clone(),
        };
        self.move_elements(tile, &movement, |tracer, cause, moved| {
            let earlier = cause.before_reshape.as_ref().filter(|earlier| earlier.to == old);
            if earlier.is_none() && (0..old.len()).all(|axis| cause.axes.has(axis, old.len())) {
                return vec![moved];
            }
            let mut causes = tracer.regroup(cause, &regrouping);
            if let Some(earlier) = earlier {
                causes.extend(
                    tracer.regroup(&earlier.cause, &Regrouping::new(&earlier.from, &shape)),
                );
            }
            let (cause, from) =
                earlier.map_or((cause, &old), |earlier| (&earlier.cause, &earlier.from));
            let cause = cause.clone();
            let from = from.clone();
            let to = shape.clone();
            causes[0].before_reshape = Some(Rc::new(Unreshaped { cause, from, to }));
            causes
        })
    }

    /// Picks elements along an axis. `shape` is the tile's, with the extent of the indices along
    /// that axis.
    pub fn take(
        &mut self,
        tile: &Masked,
        axis: usize,
        indices: &Masked,
        shape: Vec<Expr>,
    ) -> Result<Masked> {
        let rank = shape.len();
        let extent = self.builder.shape(tile.value).swap_remove(axis);
        let taken = Axes::one(axis, rank);
        let frame = Frame {
            substantial: (tile.substantial & !taken | indices.substantial) & !Axes::wide(&shape),
            shape: shape.clone(),
            dependence: self.dependence_of(tile).union(&self.dependence_of(indices)),
        };
        let index = self.symbol_of(indices, rank, &(-1).into(), &extent);
        let inside = self.element_test(&index.minimum(&extent - &index - 1), &shape);
        let mut movement = Movement::in_place(&self.builder, shape);
        movement.coordinates[axis] = index;
        movement.targets[axis] = self.unstretched(indices, &frame);
        let axes = movement.targets[axis];
        let substantial = frame.substantial & !taken | tile.substantial & taken;
        let beside_indices = Frame { substantial, ..self.frame(tile) };
        let tile = Masked { conditions: self.conditions_in(tile, &beside_indices), ..tile.clone() };
        let moved = self.move_elements(&tile, &movement, |tracer, cause, moved| {
            if !cause.axes.meets(taken) {
                return vec![moved];
            }
            // An index that is out of range takes an arbitrary element, whose causes must be
            // ignored.
            let outside = tracer.speculate(Operator::Not, &[inside]);
            vec![moved.weakened(tracer.speculate(Operator::Or, &[moved.holds, outside]), axes)]
        })?;
        let written = self.dependence_of(indices);
        let of_indices = causes_of(&self.conditions_in(indices, &frame));
        let inside = self.condition(inside, axes, &written);
        // A test that has been taken along may fail wherever an index is out of range, so that is among its causes.
        let unmoved = values_of(&tile.conditions);
        let mut conditions = moved.conditions;
        for condition in conditions.iter_mut().filter(|it| !unmoved.contains(&it.holds)) {
            *condition = condition.clone().implying(causes_of([&inside]));
        }
        conditions.push(inside.implying(of_indices));
        Ok(self.masked(moved.value, &frame, conditions))
    }

    /// The condition `holds` of a tile that has been sorted along an axis. For each kind of cause,
    /// as many of the last elements fail it as failed that kind, or a narrower one, before.
    pub fn sorted_condition(&mut self, tile: &Masked, axis: usize, holds: Value) -> Condition {
        let shape = self.builder.shape(tile.value);
        let along = Axes::one(axis, shape.len());
        let ending = tile.conditions.iter().filter(|condition| condition.involves(along, self));
        let (causes, of_whole_lines): (Vec<_>, Vec<_>) =
            causes_of(ending).into_iter().partition(|cause| cause.axes.meets(along));
        let causes = self.by_kind(causes);
        let join = |a: &Cause, b: &Cause| Cause {
            dependence: a.dependence.union(&b.dependence),
            ..a.with(a.holds, a.axes | b.axes)
        };
        let mut kinds: Vec<Cause> = Vec::new();
        for cause in &causes {
            // The join of all kinds is last, and must stay.
            kinds.drain(..kinds.len().saturating_sub(MAX_SORTED_KINDS));
            let joins: Vec<_> = kinds.iter().map(|kind| join(kind, cause)).collect();
            for kind in [cause.clone()].into_iter().chain(joins) {
                kinds.retain(|known| !known.is_like(&kind));
                kinds.push(kind);
            }
        }
        let trailing_elements = |kind: &Cause| {
            let within = causes.iter().filter(|cause| join(kind, cause).is_like(kind));
            let tests: Vec<_> = within.map(|cause| cause.holds).collect();
            let shape = kind.axes.narrow(&shape);
            let holds =
                self.builder.speculate(|builder| leading_mask(builder, &tests, &shape, axis));
            let dependence = tests
                .iter()
                .fold(kind.dependence.clone(), |all, &test| all.union(&self.dependence(test)));
            self.set_dependence(holds, dependence);
            kind.with(holds, kind.axes)
        };
        let causes = kinds.iter().map(trailing_elements).chain(of_whole_lines).collect();
        Condition { holds, causes, derived: false }
    }

    /// `refine` gets each cause as it was and as it has moved, and gives what it becomes.
    fn move_elements(
        &mut self,
        tile: &Masked,
        movement: &Movement,
        mut refine: impl FnMut(&mut Tracer, &Cause, Cause) -> Vec<Cause>,
    ) -> Result<Masked> {
        self.check_shape(&movement.shape)?;
        let mut old = tile.conditions.clone();
        self.conditions_moved += old.len();
        if self.conditions_moved > MAX_MOVED_UNMERGED && old.len() > FEW_CONDITIONS {
            old = self.by_kind(causes_of(&old)).into_iter().map(Condition::from).collect();
        }
        let mut conditions = Vec::new();
        for Condition { holds: before, causes, derived } in &old {
            let holds =
                self.builder.speculate_if(*derived, |builder| movement.carry(builder, *before));
            let mut move_cause = |cause| {
                let moved = self.move_cause(cause, movement, vec![(*before, holds)]);
                refine(self, cause, moved)
            };
            let mut causes: Vec<_> = causes.iter().flat_map(&mut move_cause).collect();
            // Merged causes forget what they were before a reshape.
            let remembers = causes.iter().any(|cause| cause.before_reshape.is_some());
            if causes.len() > if remembers { MAX_RESHAPED_CAUSES } else { 4 * movement.shape.len() }
            {
                causes = self.by_kind(causes);
            }
            conditions.push(Condition { holds, causes: causes.into(), derived: *derived });
        }
        let value = self.builder.remap(tile.value, movement.coordinates.clone(), &movement.shape);
        let substantial = (self.wide_axes(tile.value) | tile.substantial).moved(&movement.targets);
        let frame = Frame { shape: movement.shape.clone(), substantial, ..self.frame(tile) };
        Ok(self.masked(value, &frame, conditions))
    }

    /// `done` has values that have been moved already, each with what it became.
    fn move_cause(
        &mut self,
        cause: &Cause,
        movement: &Movement,
        mut done: Vec<(Value, Value)>,
    ) -> Cause {
        let mut carry = |value| {
            let known = done.iter().find(|(old, _)| *old == value).map(|&(_, new)| new);
            let new = known.unwrap_or_else(|| {
                self.builder.speculate(|builder| movement.carry(builder, value))
            });
            done.push((value, new));
            new
        };
        let holds = carry(cause.holds);
        let implied_by =
            cause.implied_by.as_ref().map(|values| values.iter().copied().map(carry).collect());
        let axes = cause.axes.moved(&movement.targets) | self.wide_axes(holds);
        Cause { implied_by, ..cause.with(holds, axes) }
    }

    /// The causes that a cause becomes in a reshape. The first fails for the same elements. Each of
    /// the others involves fewer axes, and fails for those elements only if the sizes at run time
    /// make it independent of the axes that it leaves out.
    fn regroup(&mut self, cause: &Cause, regrouping: &Regrouping) -> Vec<Cause> {
        let rank = regrouping.new.len();
        let mut axes = cause.axes.moved(&regrouping.targets());
        let mut undecided = Vec::new();
        for axis in regrouping.middle(regrouping.new) {
            let independent = regrouping.is_independent(axis, cause.axes);
            match independent.decide() {
                _ if !axes.has(axis, rank) => {}
                Some(true) => axes = axes & !Axes::one(axis, rank),
                Some(false) => {}
                None => undecided.push((Axes::one(axis, rank), independent)),
            }
        }
        undecided.truncate(MAX_UNDECIDED_AXES);
        let variant = |subset: usize| {
            let chosen = undecided.iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1);
            let (left_out, tests): (Vec<Axes>, Vec<&Expr>) =
                chosen.map(|(_, (axis, independent))| (*axis, independent)).unzip();
            let axes = axes & !left_out.into_iter().collect::<Axes>();
            let movement = regrouping.sampling(&self.builder, axes);
            let moved = self.move_cause(cause, &movement, Vec::new());
            let holds = tests.into_iter().fold(moved.holds, |holds, independent| {
                self.builder.speculate(|builder| {
                    let straddles = builder.test(-independent - 1, &[]);
                    builder.map(Operator::Or, &[holds, straddles])
                })
            });
            Cause { holds, axes, ..moved }
        };
        (0..1 << undecided.len()).map(variant).collect()
    }
}

/// A mask that is true in the first `n` elements along an axis, where `n` elements pass all the
/// tests.
fn leading_mask(builder: &mut Builder, tests: &[Value], shape: &[Expr], axis: usize) -> Value {
    let position = builder.element_indices(shape).swap_remove(axis);
    let unpadded = builder.test(&shape[axis] - &position - 1, shape);
    let passes = builder.all(&[tests, &[unpadded]].concat());
    let inputs = vec![builder.convert(passes, DType::I32)];
    let terms = builder.open(Region::Repeated, &vec![TileType::new(DType::I32, &[]); 2]);
    let sum = builder.map(Operator::Add, &terms);
    let combine = builder.close(vec![sum]);
    let ty = TileType::new(DType::I32, &(!Axes::one(axis, shape.len())).narrow(shape));
    let count = builder.push(Op::Reduce { axis, inputs, combine }, &[ty])[0];
    let position = builder.index(position, shape);
    let position = builder.convert(position, DType::I32);
    builder.map(Operator::Less, &[position, count])
}

/// A reshape, described by the leading and trailing axes that keep their extents, and the axes in
/// the middle, which are regrouped.
struct Regrouping<'a> {
    old: &'a [Expr],
    new: &'a [Expr],
    leading: usize,
    trailing: usize,
}

impl<'a> Regrouping<'a> {
    fn new(old: &'a [Expr], new: &'a [Expr]) -> Regrouping<'a> {
        let leading = old.iter().zip(new).take_while(|(a, b)| a == b).count();
        let rest = old[leading..].iter().rev().zip(new[leading..].iter().rev());
        Regrouping { old, new, leading, trailing: rest.take_while(|(a, b)| a == b).count() }
    }

    fn middle(&self, shape: &[Expr]) -> std::ops::Range<usize> {
        self.leading..shape.len() - self.trailing
    }

    fn targets(&self) -> Vec<Axes> {
        let rank = self.new.len();
        let target = |axis: usize| match axis {
            _ if axis < self.leading => Axes::one(axis, rank),
            _ if self.middle(self.old).contains(&axis) => {
                Axes::such_that(rank, |new| self.middle(self.new).contains(&new))
            }
            _ => Axes::one(axis + rank - self.old.len(), rank),
        };
        (0..self.old.len()).map(target).collect()
    }

    /// The reshape, with every element taken at 0 along the new axes that are not among `axes`.
    fn sampling(&self, builder: &Builder, axes: Axes) -> Movement {
        let old = self.middle(self.old);
        let new = self.middle(self.new);
        let shape = axes.narrow(self.new);
        let indices = builder.element_indices(&shape);
        let middle =
            Expr::ravel(&indices[new.clone()], &self.new[new.clone()]).unravel(&self.old[old]);
        let coordinates = [&indices[..new.start], &middle, &indices[new.end..]].concat();
        Movement { shape, coordinates, targets: self.targets() }
    }

    /// At least 0 if a step along a new axis of the middle changes none of the old axes `involved`. As digits
    /// of the row-major index, the new axis must lie within a run of the other old axes.
    fn is_independent(&self, axis: usize, involved: Axes) -> Expr {
        let old = self.middle(self.old);
        let new = self.middle(self.new);
        let stride: Expr = self.new[axis + 1..new.end].iter().product();
        let reach = &stride * &self.new[axis];
        let divides = |a: &Expr, b: &Expr| match a == b {
            true => Expr::from(0),
            false => -b.modulo(a.maximum(1)),
        };
        let axes: Vec<_> = old.clone().collect();
        let runs =
            axes.split(|&axis| involved.has(axis, self.old.len())).filter(|run| !run.is_empty());
        runs.fold((-1).into(), |independent: Expr, run| {
            let low: Expr = self.old[run[run.len() - 1] + 1..old.end].iter().product();
            let high: Expr = self.old[run[0]..old.end].iter().product();
            // The first axes of both shapes span the whole middle, however their extents are written.
            let below = match (run[0] == old.start, axis == new.start) {
                (true, _) => 0.into(),
                (false, true) => self.old[old.start..run[0]].iter().product::<Expr>().equals(1),
                (false, false) => divides(&reach, &high),
            };
            independent.maximum(divides(&low, &stride).minimum(below))
        })
    }
}
