//! What the tracer knows about the missing elements of a tile.
//!
//! A [`Condition`] is a `bool` tile that the kernel tests. One condition may merge several
//! [`Cause`]s, as a `select` between two partial tiles does. Reductions and loops treat each cause
//! according to its *kind*: the axes that it involves, and the loop inputs that it depends on. So
//! the causes are kept beside the condition, as speculative values that reach the kernel only if a
//! reduction or a loop needs them.
//!
//! A condition lists every cause that can make it fail. It may list others too, which another condition of the
//! tile tests. So whatever drops a condition and keeps its causes must pass on all of those: see [`tested_by`].

use std::ops::{BitAnd, BitOr, Not};
use std::rc::Rc;

use super::dependence::Dependence;
use super::{Frame, Tracer};
use crate::element::Operator;
use crate::ir::Value;
use crate::symbolic::Expr;

/// Beyond this many, a tile's conditions are merged, so that a long chain of operations takes linear time.
const MAX_CONDITIONS: usize = 256;

/// The most values that [`Cause::implied_by`] lists.
const MAX_IMPLYING: usize = 16;

/// A traced tile: a value, and the conditions under which its elements exist.
#[derive(Clone, Debug, PartialEq)]
pub struct Masked {
    pub value: Value,
    /// Sorted by their values, each of which broadcasts to the tile.
    pub conditions: Vec<Condition>,
    /// Its axes of constant size 1 that stand for a dimension of the data. The others are there to be
    /// broadcast.
    pub substantial: Axes,
    /// What it was computed from as written, which folding may have erased from `value`.
    pub dependence: Dependence,
    /// For `a && b`, the cheaper `a & b`, which is true in the same elements.
    pub as_condition: Option<Rc<Masked>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub holds: Value,
    /// An element of the tile is missing exactly where one of the causes of its conditions fails.
    pub causes: Rc<[Cause]>,
    /// Whether it was a cause, or is carried by a loop. Work on it stays speculative until it is tested, and
    /// it is dropped beside conditions that imply it.
    pub derived: bool,
}

/// One reason for elements to be missing.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    /// A `bool` tile whose extent is 1 along every axis outside `axes`.
    pub holds: Value,
    /// The axes that it involves.
    pub axes: Axes,
    /// The dependence of the test that it originally was. Selecting or moving its elements later
    /// does not change this.
    pub dependence: Dependence,
    /// If known, values whose conjunction implies it.
    pub implied_by: Option<Rc<[Value]>>,
    pub before_reshape: Option<Rc<Unreshaped>>,
}

/// A cause as it was before the tile took its present shape, so that a second reshape can undo the first.
#[derive(Debug, PartialEq)]
pub struct Unreshaped {
    pub cause: Cause,
    pub from: Vec<Expr>,
    pub to: Vec<Expr>,
}

/// A set of axes. They count from the last, so that broadcasting does not renumber them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Axes(u32);

impl Axes {
    pub const NONE: Axes = Axes(0);

    pub fn one(axis: usize, rank: usize) -> Axes {
        Axes(1 << (rank - 1 - axis))
    }

    /// The axes of a tile of this rank that pass a test.
    pub fn such_that(rank: usize, test: impl Fn(usize) -> bool) -> Axes {
        (0..rank).filter(|&axis| test(axis)).map(|axis| Axes::one(axis, rank)).collect()
    }

    /// The axes whose extent is not the constant 1.
    pub fn wide(shape: &[Expr]) -> Axes {
        Axes::such_that(shape.len(), |axis| !shape[axis].is(1))
    }

    pub fn meets(self, other: Axes) -> bool {
        self & other != Axes::NONE
    }

    pub fn has(self, axis: usize, rank: usize) -> bool {
        self.meets(Axes::one(axis, rank))
    }

    /// The axes that these become when a tile is moved. `targets` has the new axes for each old
    /// one.
    pub fn moved(self, targets: &[Axes]) -> Axes {
        let rank = targets.len();
        (0..rank).filter(|&axis| self.has(axis, rank)).map(|axis| targets[axis]).collect()
    }

    /// `shape`, with an extent of 1 along the other axes.
    pub fn narrow(self, shape: &[Expr]) -> Vec<Expr> {
        let extent =
            |axis| if self.has(axis, shape.len()) { shape[axis].clone() } else { 1.into() };
        (0..shape.len()).map(extent).collect()
    }
}

impl BitOr for Axes {
    type Output = Axes;

    fn bitor(self, other: Axes) -> Axes {
        Axes(self.0 | other.0)
    }
}

impl BitAnd for Axes {
    type Output = Axes;

    fn bitand(self, other: Axes) -> Axes {
        Axes(self.0 & other.0)
    }
}

impl Not for Axes {
    type Output = Axes;

    fn not(self) -> Axes {
        Axes(!self.0)
    }
}

impl FromIterator<Axes> for Axes {
    fn from_iter<I: IntoIterator<Item = Axes>>(sets: I) -> Axes {
        sets.into_iter().fold(Axes::NONE, BitOr::bitor)
    }
}

impl From<Value> for Masked {
    fn from(value: Value) -> Masked {
        Masked {
            value,
            conditions: Vec::new(),
            substantial: Axes::NONE,
            dependence: Dependence::default(),
            as_condition: None,
        }
    }
}

impl Masked {
    /// A tile with another value and the same conditions.
    pub fn with_value(&self, value: Value) -> Masked {
        Masked { value, as_condition: None, ..self.clone() }
    }

    /// Whether it has the same value and conditions.
    pub fn is_same(&self, other: &Masked) -> bool {
        self.value == other.value && self.conditions == other.conditions
    }

    /// The tile to test in its place, where only its true elements matter.
    pub fn tested(&self) -> &Masked {
        self.as_condition.as_deref().unwrap_or(self)
    }
}

impl Condition {
    /// Whether its elements may differ along an axis, or could if that were longer.
    pub fn involves(&self, axis: Axes, tracer: &Tracer) -> bool {
        self.causes.iter().any(|cause| cause.axes.meets(axis))
            || tracer.wide_axes(self.holds).meets(axis)
    }

    /// The same condition, with further causes that may make it fail.
    pub fn implying(mut self, causes: impl IntoIterator<Item = Cause>) -> Condition {
        self.causes = self.causes.iter().cloned().chain(causes).collect();
        self
    }
}

impl From<Cause> for Condition {
    fn from(cause: Cause) -> Condition {
        Condition { holds: cause.holds, causes: [cause].into(), derived: true }
    }
}

impl Cause {
    /// A cause with the same dependence, about which nothing more is known.
    pub fn with(&self, holds: Value, axes: Axes) -> Cause {
        let dependence = self.dependence.clone();
        Cause { holds, axes, dependence, implied_by: None, before_reshape: None }
    }

    /// A cause of the same kind that holds wherever this one does, and may involve more axes.
    pub fn weakened(&self, holds: Value, axes: Axes) -> Cause {
        Cause { implied_by: self.implied_by.clone(), ..self.with(holds, self.axes | axes) }
    }

    /// Whether reductions and loops treat the two alike.
    pub fn is_like(&self, other: &Cause) -> bool {
        self.axes == other.axes && self.dependence == other.dependence
    }

    /// Whether it survives every reduction and loop that the other survives.
    pub fn outlasts(&self, other: &Cause) -> bool {
        !self.axes.meets(!other.axes)
            && other.dependence.union(&self.dependence) == other.dependence
    }

    pub fn is_implied(&self, is_given: impl Fn(Value) -> bool) -> bool {
        self.implied_by.as_ref().is_some_and(|values| values.iter().copied().all(is_given))
    }
}

/// The values of some conditions.
pub fn values_of<'a>(conditions: impl IntoIterator<Item = &'a Condition>) -> Vec<Value> {
    conditions.into_iter().map(|condition| condition.holds).collect()
}

/// The causes of some conditions.
pub fn causes_of<'a>(conditions: impl IntoIterator<Item = &'a Condition>) -> Vec<Cause> {
    conditions.into_iter().flat_map(|condition| condition.causes.iter().cloned()).collect()
}

/// The causes that are sure to be still tested, if a tile keeps some of its conditions and drops the others.
pub fn tested_by<'a>(
    kept: impl IntoIterator<Item = &'a Condition>,
    dropped: impl IntoIterator<Item = &'a Condition>,
) -> Vec<Cause> {
    let dropped = causes_of(dropped);
    let mut causes = causes_of(kept);
    causes.retain(|cause| !dropped.contains(cause));
    causes
}

/// Values whose conjunction implies all of the causes, if each cause has such values.
pub fn implying_all<'a>(causes: impl IntoIterator<Item = &'a Cause>) -> Option<Rc<[Value]>> {
    let mut values = Vec::new();
    for cause in causes {
        values.extend_from_slice(cause.implied_by.as_ref()?);
    }
    values.sort_unstable();
    values.dedup();
    (values.len() <= MAX_IMPLYING).then(|| values.into())
}

impl Tracer {
    /// A new condition. It involves `axes` and has the dependence `written`, in addition to the
    /// axes and the dependence of its value.
    pub fn condition(&mut self, holds: Value, axes: Axes, written: &Dependence) -> Condition {
        let cause = Cause {
            holds,
            axes: axes | self.wide_axes(holds),
            dependence: self.dependence(holds).union(written),
            implied_by: Some([holds].into()),
            before_reshape: None,
        };
        Condition { derived: false, ..cause.into() }
    }

    /// Makes a tile from a value and conditions. It drops the conditions that are repeated, that
    /// always hold, or that the others imply.
    pub fn masked(
        &mut self,
        value: Value,
        frame: &Frame,
        conditions: impl IntoIterator<Item = Condition>,
    ) -> Masked {
        let mut conditions: Vec<_> = conditions.into_iter().collect();
        conditions.retain(|condition| !self.always_holds(condition.holds));
        for condition in conditions.iter_mut().filter(|condition| condition.derived) {
            condition.holds = self.builder.canonical(condition.holds);
        }
        conditions.sort_by_key(|condition| (condition.holds, condition.derived));
        conditions.dedup_by(|later, first| {
            let same = later.holds == first.holds;
            if same && later.causes != first.causes {
                let more = later.causes.iter().filter(|cause| !first.causes.contains(cause));
                *first = first.clone().implying(more.cloned().collect::<Vec<_>>());
            }
            same
        });
        let mut index = 0;
        while index < conditions.len() {
            if self.is_redundant(&conditions[index], &conditions) {
                conditions.remove(index);
            } else {
                index += 1;
            }
        }
        if conditions.len() > MAX_CONDITIONS {
            let kinds = self.by_kind(causes_of(&conditions));
            conditions = kinds.into_iter().map(Condition::from).collect();
            conditions.sort_by_key(|condition| condition.holds);
        }
        let substantial = frame.substantial & !self.wide_axes(value);
        Masked {
            value,
            conditions,
            substantial,
            dependence: frame.dependence.clone(),
            as_condition: None,
        }
    }

    /// Whether a condition is derived, and other conditions of the sorted list `all` fail wherever
    /// it does, for causes that [outlast](Cause::outlasts) its causes.
    fn is_redundant(&self, condition: &Condition, all: &[Condition]) -> bool {
        let is_covered = |cause: &Cause| {
            cause.is_implied(|value| {
                let value = self.builder.canonical(value);
                let found = all.binary_search_by_key(&value, |other| other.holds);
                value != condition.holds
                    && found.is_ok_and(|index| {
                        all[index].causes.iter().any(|other| {
                            self.builder.canonical(other.holds) == value && other.outlasts(cause)
                        })
                    })
            })
        };
        condition.derived && condition.causes.iter().all(is_covered)
    }

    /// The conjunction of the causes of each kind.
    pub fn by_kind(&mut self, causes: impl IntoIterator<Item = Cause>) -> Vec<Cause> {
        let mut kinds: Vec<Cause> = Vec::new();
        for cause in causes {
            match kinds.iter_mut().find(|kind| kind.is_like(&cause)) {
                _ if self.always_holds(cause.holds) => {}
                Some(kind) if kind.holds == cause.holds => {}
                Some(kind) => {
                    let holds = self.speculate(Operator::And, &[kind.holds, cause.holds]);
                    let implied_by = implying_all([&*kind, &cause]);
                    *kind = Cause { implied_by, ..cause.with(holds, cause.axes) };
                }
                None => kinds.push(cause),
            }
        }
        kinds
    }

    /// Splits a tile's conditions for a reduction along `axis`. The first part holds the tests that
    /// the reduction consumes: the conditions that involve the axis, and then a test that excludes
    /// padding. The second holds the conditions of the result.
    pub fn split_conditions(&mut self, tile: &Masked, axis: usize) -> (Vec<Value>, Vec<Condition>) {
        let shape = self.builder.shape(tile.value);
        let reduced = Axes::one(axis, shape.len());
        let (ending, mut passing): (Vec<_>, Vec<_>) = tile
            .conditions
            .iter()
            .cloned()
            .partition(|condition| condition.involves(reduced, self));
        let outlasting = causes_of(&ending).into_iter().filter(|cause| !cause.axes.meets(reduced));
        passing.extend(outlasting.map(Condition::from));
        let mut tests = values_of(&ending);
        let position = self.builder.element_indices(&shape).swap_remove(axis);
        tests.push(self.element_test(&(&shape[axis] - position - 1), &shape));
        (tests, passing)
    }

    /// Applies an operator speculatively.
    pub(super) fn speculate(&mut self, operator: Operator, operands: &[Value]) -> Value {
        self.builder.speculate(|builder| builder.map(operator, operands))
    }

    pub(super) fn wide_axes(&self, value: Value) -> Axes {
        Axes::wide(&self.builder.ty(value).shape)
    }

    pub(super) fn always_holds(&self, value: Value) -> bool {
        self.builder.as_constant(value) == Some(1)
    }
}
