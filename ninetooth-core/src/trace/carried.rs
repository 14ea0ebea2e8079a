//! The edge rules of a tile that a loop carries.
//!
//! The loop carries the tile's value. Conditions that the tile has in every iteration need no
//! carrying. For each other kind of cause the loop carries a mask, in a speculative slot. Usually
//! another condition implies the mask wherever it would be tested, and the slot is then removed.

use std::rc::Rc;

use super::conditions::{Axes, Cause, Condition, causes_of, implying_all, tested_by, values_of};
use super::dependence::Dependence;
use super::{Frame, Masked, Tracer};
use crate::Result;
use crate::element::{DType, Operator};
use crate::ir::{TileType, Value};

/// What a trace of the body assumes about one carried tile. The assumptions only weaken when the
/// body is traced again, so the tracing ends.
pub struct Carried {
    /// The tile before the loop, broadcast to the largest shape that the body has given it so far.
    pub initial: Masked,
    /// Whether the body gets `initial` itself, because it returns the tile unchanged.
    pub is_constant: bool,
    /// The initial conditions that every iteration keeps.
    steady: Vec<Condition>,
    masks: Vec<Mask>,
}

/// One kind of cause that varies between iterations.
struct Mask {
    axes: Axes,
    dependence: Dependence,
    /// Values from outside the loop that imply it in every iteration.
    implied_by: Option<Rc<[Value]>>,
    /// The causes of the initial tile that it stands for in the first iteration.
    initial: Vec<Value>,
}

/// The causes that a tile has at the end of an iteration.
pub struct Ending {
    /// The causes that make an element missing in the next iteration.
    pub lasting: Vec<Cause>,
    /// The causes that depend on the loop. An element that fails one keeps its value from the
    /// previous iteration.
    pub reverting: Vec<Cause>,
}

impl Mask {
    fn cause(&self, holds: Value) -> Cause {
        let Mask { axes, dependence, implied_by, .. } = self;
        let dependence = dependence.clone();
        let implied_by = implied_by.clone();
        Cause { holds, axes: *axes, dependence, implied_by, before_reshape: None }
    }

    fn is_for(&self, cause: &Cause, depth: usize) -> bool {
        self.axes == cause.axes && self.dependence == cause.dependence.outside(depth)
    }
}

impl Carried {
    pub fn new(initial: Masked) -> Carried {
        let initial = initial.with_value(initial.value);
        Carried {
            steady: initial.conditions.clone(),
            initial,
            is_constant: false,
            masks: Vec::new(),
        }
    }

    pub fn has_conditions(&self) -> bool {
        !(self.steady.is_empty() && self.masks.is_empty())
    }

    pub fn mask_types(&self, tracer: &Tracer) -> Vec<TileType> {
        let shape = &tracer.builder.ty(self.initial.value).shape;
        self.masks.iter().map(|mask| TileType::new(DType::Bool, &mask.axes.narrow(shape))).collect()
    }

    /// The tile that an iteration starts with, given the loop's parameters for its value and masks.
    pub fn inside(&self, tracer: &mut Tracer, value: Value, masks: &[Value]) -> Masked {
        if self.is_constant {
            return self.initial.clone();
        }
        let masks = self.masks.iter().zip(masks).map(|(mask, &holds)| mask.cause(holds).into());
        tracer.masked(value, &self.frame(tracer), self.steady.iter().cloned().chain(masks))
    }

    /// The frame of a parameter or a result of the loop, whose value says what it depends on.
    pub fn frame(&self, tracer: &Tracer) -> Frame {
        let shape = tracer.builder.shape(self.initial.value);
        Frame { shape, substantial: self.initial.substantial, dependence: Dependence::default() }
    }

    /// Broadcasts the initial tile, and says whether that changed it.
    pub fn widen(&mut self, tracer: &mut Tracer, frame: &Frame) -> bool {
        let value = tracer.builder.broadcast(self.initial.value, &frame.shape);
        if (value, frame.substantial) == (self.initial.value, self.initial.substantial) {
            return false;
        }
        let conditions = tracer.conditions_in(&self.initial, frame);
        let initial =
            Masked { conditions, substantial: frame.substantial, ..self.initial.with_value(value) };
        *self = Carried::new(initial);
        true
    }

    /// Drops the assumptions that an iteration's lasting causes refute, and returns whether there
    /// were any. `saw_conditions` is false if the body got the value without its conditions.
    pub fn revise(&mut self, tracer: &mut Tracer, lasting: &[Cause], saw_conditions: bool) -> bool {
        let mut revised = false;
        if saw_conditions {
            let is_kept = |condition: &Condition| {
                condition.causes.iter().all(|cause| outlives(cause, lasting))
            };
            let (steady, lost): (Vec<_>, Vec<_>) = self.steady.drain(..).partition(is_kept);
            self.steady = steady;
            for cause in causes_of(&lost) {
                self.mask_for(tracer, &cause, true).0.initial.push(cause.holds);
                revised = true;
            }
        }
        for cause in self.unsteady(lasting) {
            revised |= self.mask_for(tracer, cause, !saw_conditions || revised).1;
        }
        revised
    }

    /// Finds or adds the mask for a cause, and returns whether that changed anything. A mask's
    /// `implied_by` may grow only if `may_grow`, since a body that moves the mask's elements could
    /// make it grow for ever.
    fn mask_for(&mut self, tracer: &Tracer, cause: &Cause, may_grow: bool) -> (&mut Mask, bool) {
        let depth = tracer.loops.depth();
        let outer =
            |values: &Rc<[Value]>| !values.iter().any(|&value| tracer.builder.is_local(value));
        let cause = Cause { implied_by: cause.implied_by.clone().filter(outer), ..cause.clone() };
        let Some(index) = self.masks.iter().position(|mask| mask.is_for(&cause, depth)) else {
            let Cause { axes, dependence, implied_by, .. } = cause;
            let dependence = dependence.outside(depth);
            self.masks.push(Mask { axes, dependence, implied_by, initial: Vec::new() });
            let last = self.masks.len() - 1;
            return (&mut self.masks[last], true);
        };
        let mask = &mut self.masks[index];
        let needed = implying_all([&mask.cause(cause.holds), &cause]);
        let changed = needed != mask.implied_by;
        if changed {
            mask.implied_by = needed.filter(|_| may_grow);
        }
        (mask, changed)
    }

    fn steady_causes(&self) -> Vec<Cause> {
        let lost = self.initial.conditions.iter().filter(|it| !self.steady.contains(it));
        tested_by(&self.steady, lost)
    }

    fn unsteady<'a>(&self, lasting: &'a [Cause]) -> Vec<&'a Cause> {
        let steady = self.steady_causes();
        lasting.iter().filter(|cause| !steady.iter().any(|other| is_same(other, cause))).collect()
    }

    /// The values of the masks for the next iteration.
    pub fn next_masks(&self, tracer: &mut Tracer, lasting: &[Cause]) -> Vec<Value> {
        let depth = tracer.loops.depth();
        let causes = self.unsteady(lasting);
        let parts = |mask: &Mask| {
            causes
                .iter()
                .filter(|cause| mask.is_for(cause, depth))
                .map(|cause| cause.holds)
                .collect()
        };
        self.conjunctions(tracer, self.masks.iter().map(parts).collect())
    }

    /// The values of the masks for the first iteration.
    pub fn first_masks(&self, tracer: &mut Tracer) -> Vec<Value> {
        self.conjunctions(tracer, self.masks.iter().map(|mask| mask.initial.clone()).collect())
    }

    fn conjunctions(&self, tracer: &mut Tracer, parts: Vec<Vec<Value>>) -> Vec<Value> {
        let types = self.mask_types(tracer);
        tracer.builder.speculate(|builder| {
            let conjunction = |(parts, ty): (&Vec<Value>, &TileType)| {
                let all = builder.all(parts);
                builder.broadcast(all, &ty.shape)
            };
            parts.iter().zip(&types).map(conjunction).collect()
        })
    }

    /// The tile after the loop at this depth. `last` is the tile at the end of an iteration, `old_masks` the
    /// masks at its start, and `masks` those after the loop.
    pub fn after(
        &self,
        tracer: &mut Tracer,
        (last, lasting): (&Masked, &[Cause]),
        old_masks: &[Value],
        (value, masks): (Value, &[Value]),
        is_outer: &dyn Fn(Value) -> bool,
    ) -> Masked {
        let depth = tracer.loops.depth() + 1;
        let seen_outside = |cause: &Cause| Cause {
            dependence: cause.dependence.outside(depth),
            implied_by: cause
                .implied_by
                .clone()
                .filter(|values| values.iter().copied().all(is_outer)),
            before_reshape: cause.before_reshape.clone().filter(|old| is_outer(old.cause.holds)),
            ..cause.clone()
        };
        // A cause that depends on the loop may have been folded out of it, and does not last even so.
        let outlasts_loop = |condition: &&Condition| {
            is_outer(condition.holds)
                && condition.causes.iter().all(|it| is_outer(it.holds) && lasting.contains(it))
        };
        let (kept, dropped): (Vec<_>, Vec<_>) = last.conditions.iter().partition(outlasts_loop);
        let mut covered = self.steady_causes();
        covered.extend(tested_by(kept.iter().copied(), dropped));
        let mut conditions = self.steady.clone();
        for condition in kept {
            let causes = condition.causes.iter().map(seen_outside).collect();
            conditions.push(Condition { causes, ..condition.clone() });
        }
        let (invariant, varying): (Vec<_>, Vec<_>) = (lasting.iter())
            .filter(|cause| !covered.contains(cause))
            .partition(|cause| is_outer(cause.holds));
        conditions.extend(invariant.into_iter().map(|cause| seen_outside(cause).into()));
        for (index, mask) in self.masks.iter().enumerate() {
            let feeds = |cause: &&Cause| {
                mask.is_for(cause, depth) && old_masks.get(index) != Some(&cause.holds)
            };
            if !mask.initial.is_empty() || varying.iter().any(feeds) {
                conditions.push(mask.cause(masks[index]).into());
            }
        }
        tracer.masked(value, &self.frame(tracer), conditions)
    }
}

impl Tracer {
    /// Classifies the causes of `new`, the tile that an iteration has made from `old`.
    pub(super) fn end_iteration(
        &mut self,
        old: &Masked,
        new: &Masked,
        depends_on_loop: &dyn Fn(&Dependence) -> bool,
    ) -> Result<(Frame, Masked, Ending)> {
        let frame = self.common_frame([old, new])?;
        let new = Masked { conditions: self.conditions_in(new, &frame), ..new.clone() };
        let (reverting, mut lasting): (Vec<_>, Vec<_>) = causes_of(&new.conditions)
            .into_iter()
            .partition(|cause| depends_on_loop(&cause.dependence));
        let mut before = causes_of(&self.conditions_in(old, &frame));
        before.retain(|cause| !outlives(cause, &lasting));
        if !before.is_empty() {
            for kind in self.by_kind(reverting.iter().cloned()) {
                for cause in &before {
                    let holds = self.speculate(Operator::Or, &[cause.holds, kind.holds]);
                    lasting.push(cause.weakened(holds, kind.axes));
                }
            }
        }
        Ok((frame, new, Ending { lasting, reverting }))
    }

    /// The value for the next iteration. The value of a missing element does not matter, so any
    /// condition that was computed in the loop may be used to restore the old value.
    pub(super) fn next_value(&mut self, old: &Masked, new: &Masked, ending: &Ending) -> Value {
        let reverts = |condition: &&Condition| {
            !condition.derived && self.builder.is_local(condition.holds)
                || condition.causes.iter().any(|cause| ending.reverting.contains(cause))
        };
        let tests = values_of(new.conditions.iter().filter(reverts));
        self.fill(new.value, &tests, old.value)
    }
}

fn is_same(a: &Cause, b: &Cause) -> bool {
    a.holds == b.holds && a.axes == b.axes
}

/// Whether an element that fails `cause` also fails one of `lasting`, of the same kind or a
/// narrower one.
fn outlives(cause: &Cause, lasting: &[Cause]) -> bool {
    let is_narrower = |other: &Cause| !other.axes.meets(!cause.axes);
    let lasts = |value| lasting.iter().any(|other| other.holds == value && is_narrower(other));
    lasts(cause.holds) || cause.is_implied(lasts)
}
