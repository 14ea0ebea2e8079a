//! The edge rules of a choice between tiles: `select`, `if`, `&&` and `||`.

use std::rc::Rc;

use super::conditions::{Axes, Cause, Condition, causes_of, implying_all, values_of};
use super::{Masked, Tracer};
use crate::Result;
use crate::element::Operator;
use crate::ir::Value;

impl Tracer {
    pub fn select(
        &mut self,
        chooser: &Masked,
        then: &Masked,
        otherwise: &Masked,
    ) -> Result<Masked> {
        let chooser = chooser.tested();
        let frame = self.common_frame([chooser, then, otherwise])?;
        let chosen = self.truth(chooser);
        let value = self.builder.select(chosen, then.value, otherwise.value);
        let axes = self.unstretched(chooser, &frame);
        let [of_chooser, then, otherwise] =
            [chooser, then, otherwise].map(|tile| self.conditions_in(tile, &frame));

        // Where the chooser is missing, `otherwise` is chosen, so the chooser's conditions count as
        // `then`'s.
        let mut pairs =
            self.pairs(causes_of(then.iter().chain(&of_chooser)), causes_of(&otherwise));
        let derived = of_chooser
            .iter()
            .filter(|condition| condition.derived && otherwise.contains(condition));
        let derived: Vec<_> = derived.cloned().collect();
        let (mut shared, mut otherwise) = partition(otherwise, &[then.clone(), derived].concat());
        let (shared_in_then, then) = partition(then, &shared);
        let then = partition(then, &of_chooser).1;
        let mut is_chosen = Vec::new();
        for condition in &mut shared {
            // The same test may have different causes on the two sides.
            match shared_in_then.iter().find(|in_then| {
                in_then.holds == condition.holds && in_then.causes != condition.causes
            }) {
                Some(in_then) => {
                    let [then, otherwise] = [in_then, condition].map(|side| side.causes.to_vec());
                    condition.causes = self.chosen_causes(chosen, axes, then, otherwise).into();
                    is_chosen.push(condition.holds);
                }
                None => pairs.retain(|pair| !condition.causes.contains(pair)),
            }
        }
        // A cause of `otherwise` that is also a pair holds whichever side is chosen, so it need not
        // be chosen between.
        for condition in otherwise.iter_mut().filter(|condition| !condition.derived) {
            condition.causes =
                condition.causes.iter().filter(|cause| !pairs.contains(cause)).cloned().collect();
        }
        // Any of the conditions that are chosen between may be the one that a pair makes fail, and a reduction may
        // consume only some of them. So each takes all pairs.
        for carrier in shared.iter_mut().filter(|condition| is_chosen.contains(&condition.holds)) {
            *carrier = carrier.clone().implying(pairs.iter().cloned());
        }
        for derived in [false, true] {
            let sides = [&then, &otherwise].map(|side| {
                Vec::from_iter(side.iter().filter(|condition| condition.derived == derived))
            });
            shared.extend(self.chosen_condition(chosen, axes, sides, derived, &pairs));
        }
        Ok(self.masked(value, &frame, shared))
    }

    /// Selects between the conjunctions of two sides' conditions, unless both sides have none. If the
    /// result can fail, it also has the causes in `pairs`.
    fn chosen_condition(
        &mut self,
        chosen: Value,
        axes: Axes,
        [then, otherwise]: [Vec<&Condition>; 2],
        derived: bool,
        pairs: &[Cause],
    ) -> Option<Condition> {
        if then.is_empty() && otherwise.is_empty() {
            return None;
        }
        let holds = self.builder.speculate_if(derived, |builder| {
            let then = builder.all(&values_of(then.iter().copied()));
            let otherwise = builder.all(&values_of(otherwise.iter().copied()));
            builder.select(chosen, then, otherwise)
        });
        let mut causes = self.chosen_causes(chosen, axes, causes_of(then), causes_of(otherwise));
        if !self.always_holds(holds) {
            causes.extend_from_slice(pairs);
        }
        Some(Condition { holds, causes: self.by_kind(causes).into(), derived })
    }

    /// The tile, with its missing elements taken from `fill`.
    pub fn or(&mut self, tile: &Masked, fill: &Masked) -> Result<Masked> {
        let frame = self.common_frame([tile, fill])?;
        let exists = self.existence(tile);
        let exists = self.truth(&exists.into());
        let value = self.builder.select(exists, tile.value, fill.value);
        let of_fill = self.conditions_in(fill, &frame);
        if of_fill.is_empty() {
            return Ok(self.masked(value, &frame, []));
        }
        let derived = of_fill.iter().all(|condition| condition.derived);
        let holds = self.builder.speculate_if(derived, |builder| {
            let always = builder.all(&[]);
            let filled = builder.all(&values_of(&of_fill));
            builder.select(exists, always, filled)
        });
        let causes = self.pairs(causes_of(&self.conditions_in(tile, &frame)), causes_of(&of_fill));
        let condition = Condition { holds, causes: self.by_kind(causes).into(), derived };
        Ok(self.masked(value, &frame, [condition]))
    }

    /// `a || b` if `decisive` is true, and else `a && b`.
    pub fn short_circuit(&mut self, decisive: bool, a: &Masked, b: &Masked) -> Result<Masked> {
        let frame = self.common_frame([a, b])?;
        let [mut of_a, of_b] = [a, b].map(|tile| self.conditions_in(tile, &frame));
        let (mut conditions, of_b): (Vec<_>, Vec<_>) =
            of_b.into_iter().partition(|condition| of_a.contains(condition));
        of_a.retain(|condition| !conditions.contains(condition));
        let strict = if decisive {
            self.map(Operator::Or, &[a.clone(), b.clone()])?
        } else {
            self.map(Operator::And, &[a.tested().clone(), b.tested().clone()])?
        };
        let mut causes = Vec::new();
        if decisive {
            causes = self.pairs(causes_of(&of_a), causes_of(&of_b));
            for (lacking, other) in [(&of_a, b), (&of_b, a)] {
                let axes = self.unstretched(other, &frame);
                causes.extend(self.excused(causes_of(lacking), other, true, axes));
            }
        } else {
            conditions.extend(of_a);
            let axes = self.unstretched(a, &frame);
            causes.extend(self.excused(causes_of(&of_b), a, false, axes));
        }
        conditions.extend(self.by_kind(causes).into_iter().map(Condition::from));
        let mut tile = self.masked(strict.value, &frame, conditions);
        tile.as_condition = (!decisive && !tile.is_same(&strict)).then(|| Rc::new(strict));
        Ok(tile)
    }

    /// Weakens the causes so that they also hold where `side` exists and equals `decisive`.
    fn excused(
        &mut self,
        causes: Vec<Cause>,
        side: &Masked,
        decisive: bool,
        axes: Axes,
    ) -> Vec<Cause> {
        let decides = self.builder.speculate(|builder| {
            let value =
                if decisive { side.value } else { builder.map(Operator::Not, &[side.value]) };
            builder.all(&[values_of(&side.conditions), vec![value]].concat())
        });
        let excuse = |cause: Cause| {
            cause.weakened(self.speculate(Operator::Or, &[cause.holds, decides]), axes)
        };
        causes.into_iter().map(excuse).collect()
    }

    /// For each kind of cause, selects the cause of the chosen side. `axes` are the chooser's.
    fn chosen_causes(
        &mut self,
        chosen: Value,
        axes: Axes,
        then: Vec<Cause>,
        otherwise: Vec<Cause>,
    ) -> Vec<Cause> {
        let [then, otherwise] = [then, otherwise].map(|side| {
            self.by_kind(side.into_iter().map(|cause| cause.weakened(cause.holds, axes)))
        });
        let only_otherwise =
            otherwise.iter().filter(|kind| !then.iter().any(|cause| cause.is_like(kind)));
        let choose = |kind: &Cause| {
            let sides =
                [&then, &otherwise].map(|side| side.iter().find(|cause| cause.is_like(kind)));
            let holds = self.builder.speculate(|builder| {
                let [then, otherwise] =
                    sides.map(|side| side.map_or_else(|| builder.all(&[]), |cause| cause.holds));
                builder.select(chosen, then, otherwise)
            });
            Cause {
                implied_by: implying_all(sides.into_iter().flatten()),
                ..kind.with(holds, kind.axes)
            }
        };
        then.iter().chain(only_otherwise).map(choose).collect()
    }

    /// The causes of an element being missing on both sides, which do not depend on the chooser.
    fn pairs(&mut self, first: Vec<Cause>, second: Vec<Cause>) -> Vec<Cause> {
        let (mut pairs, others): (Vec<_>, Vec<_>) =
            second.into_iter().partition(|cause| first.contains(cause));
        if others.is_empty() {
            return pairs;
        }
        let first = self.by_kind(first.into_iter().filter(|cause| !pairs.contains(cause)));
        for b in self.by_kind(others) {
            for a in &first {
                let holds = self.speculate(Operator::Or, &[a.holds, b.holds]);
                let dependence = a.dependence.union(&b.dependence);
                pairs.push(Cause { dependence, ..b.weakened(holds, a.axes) });
            }
        }
        pairs
    }
}

fn has(conditions: &[Condition], wanted: &Condition) -> bool {
    conditions.iter().any(|condition| condition.holds == wanted.holds)
}

/// The conditions that are among `others`, and the rest.
fn partition(conditions: Vec<Condition>, others: &[Condition]) -> (Vec<Condition>, Vec<Condition>) {
    conditions.into_iter().partition(|condition| has(others, condition))
}
