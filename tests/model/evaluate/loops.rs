//! Loops: the body written out, with the two exceptions under "In a loop".

use std::rc::Rc;

use super::tile::*;
use super::{Evaluator, Open};
use crate::program::*;

/// More than any generated loop makes.
const MAX_ITERATIONS: usize = 64;

impl Evaluator<'_> {
    pub(super) fn run_loop(&mut self, looped: &Loop) -> Result<(), Open> {
        let this_loop = 1 << self.depth;
        let writes_y = |statement: &Statement| statement.target() == Some(Root::TileOfY);
        if looped.body.iter().any(|statement| statement.any(&writes_y)) {
            self.loops_that_write_y |= this_loop;
        }
        self.depth += 1;
        if self.depth > 1 {
            self.findings.features.insert("nested loops");
        }
        for carried in &looped.carried {
            let initial = Tile::clone(&self.get(carried.initial));
            self.carry(carried.variable, initial, this_loop);
        }

        let bounds = self.iterate(looped, this_loop)?;

        self.depth -= 1;
        self.loops_that_write_y &= !this_loop;
        // More iterations might pass a dependence from one carried tile to another.
        let all = looped
            .carried
            .iter()
            .fold(bounds, |all, carried| all | self.get(carried.variable).loops);
        for carried in &looped.carried {
            let mut last = Tile::clone(&self.get(carried.variable));
            if seems_unchanged(looped, carried, &self.get(carried.initial), &last) {
                last.loops = last.loops.doubted();
            }
            let settle = |reason: Reason| Reason {
                loops: reason.loops.without(this_loop),
                wanders: self.enclosing_loops(),
                ..reason
            };
            let result = last.map_elements(|element| element.map_reasons(settle));
            self.set(
                carried.variable,
                Tile { loops: (last.loops | all.doubted()).without(this_loop), ..result },
            );
        }
        Ok(())
    }

    pub(super) fn enclosing_loops(&self) -> u8 {
        (1 << self.depth) - 1
    }

    /// Runs all iterations, and gives what their number is computed from.
    fn iterate(&mut self, looped: &Loop, this_loop: u8) -> Result<Loops, Open> {
        match &looped.header {
            Header::For { counter, start, end, step, reversed } => {
                self.findings.features.insert("for");
                let (start, start_loops) = self.scalar(start);
                let (end, end_loops) = self.scalar(end);
                let bounds = start_loops | end_loops;
                let mut values: Vec<_> = (start..end).step_by(*step).take(MAX_ITERATIONS).collect();
                if values.len() == MAX_ITERATIONS {
                    return Err("a loop that is too long");
                }
                if *reversed {
                    values.reverse();
                }
                let loops = Loops::surely(this_loop) | bounds.doubted();
                for &value in &values {
                    self.set(*counter, Tile::scalar(value, loops));
                    if self.run_iteration(looped, this_loop)? {
                        self.findings.loops_with_exceptions.insert(*counter);
                    }
                }
                if values.is_empty() {
                    self.set(*counter, Tile::scalar(start, loops));
                    self.run_no_iteration(looped, this_loop)?;
                    self.findings.loops_with_exceptions.insert(*counter);
                }
                Ok(bounds)
            }
            Header::While(test) => {
                self.findings.features.insert("while");
                for iteration in 0..MAX_ITERATIONS {
                    let condition = self.block(test)?;
                    if !condition.elements[0].is_true() {
                        if iteration == 0 {
                            self.run_no_iteration(looped, this_loop)?;
                        }
                        return Ok(condition.loops);
                    }
                    self.run_iteration(looped, this_loop)?;
                }
                Err("a loop that is too long")
            }
        }
    }

    /// What is computed from a carried tile depends on the loop. Its conditions stay as they are.
    fn carry(&mut self, variable: Variable, tile: Tile, this_loop: u8) {
        let settled = self.settled_shapes.get(&variable).map(|shape| tile.broadcast(shape));
        let tile = settled.unwrap_or(tile);
        let carried =
            tile.map_elements(|element| element.map_reasons(|reason| reason.wandering(this_loop)));
        self.set(variable, Tile { loops: tile.loops | Loops::surely(this_loop), ..carried });
    }

    /// Runs the body, and then merges the old and the new value of each carried element.
    fn advance(
        &mut self,
        looped: &Loop,
        this_loop: u8,
        mut merge: impl FnMut(&Element, &Element) -> Result<Element, Open>,
    ) -> Result<(), Open> {
        self.statements(&looped.body)?;
        let mut merged = Vec::new();
        for carried in &looped.carried {
            let (old, new) = (self.get(carried.variable), self.get(carried.next));
            let changes = |(old, new): (&Dim, &Dim)| old.generic == 1 && old != new;
            if old.shape.len() == new.shape.len() && old.shape.iter().zip(&new.shape).any(changes) {
                self.findings
                    .settled_shapes
                    .insert(carried.variable, common_shape(&[&old.shape, &new.shape]));
            }
            let shape = common_shape(&[&old.shape, &new.shape]);
            let (old, new) = (old.broadcast(&shape), new.broadcast(&shape));
            let elements = old.elements.iter().zip(&new.elements).map(|(old, new)| merge(old, new));
            let elements = elements.collect::<Result<Vec<_>, _>>()?;
            merged.push(Tile::new(shape, elements, new.loops | old.loops.doubted()));
        }
        looped
            .carried
            .iter()
            .zip(merged)
            .for_each(|(carried, tile)| self.carry(carried.variable, tile, this_loop));
        Ok(())
    }

    /// Runs one iteration, and returns whether the body alone might give something else: a condition that may depend on
    /// the loop failed, or one was stretched to the shape of a carried tile.
    fn run_iteration(&mut self, looped: &Loop, this_loop: u8) -> Result<bool, Open> {
        let (mut went_back, mut stayed_missing, mut is_exception) = (false, false, false);
        let before: Vec<_> =
            looped.carried.iter().map(|carried| self.get(carried.variable)).collect();
        self.advance(looped, this_loop, |old, new| {
            if let Element::Exists(_) = new {
                return Ok(new.clone());
            }
            let lasting = lasting_reasons(new, this_loop)?;
            let ending = new.reasons().filter(|reason| reason.loops.sure & this_loop != 0);
            is_exception |= new.reasons().any(|reason| reason.loops.possible & this_loop != 0);
            went_back |= lasting.is_empty();
            stayed_missing |= !lasting.is_empty();
            if lasting.is_empty() && old.value().is_some() {
                return Ok(old.clone());
            }
            // The reasons of an element leave out those that add nothing to another, so this one may fail a
            // condition of this loop too.
            let outlasts = |earlier: Reason| {
                lasting.iter().all(|reason| {
                    reason.loops.possible & !earlier.loops.possible != 0
                        || reason.dims & !earlier.dims != 0
                })
            };
            let is_in_doubt = lasting.iter().any(|reason| reason.loops.possible != 0);
            if is_in_doubt && old.reasons().any(outlasts) {
                return Err("whether an element that stays missing keeps its earlier conditions");
            }
            // Going back is a choice, which the failed condition makes.
            let returning = ending
                .flat_map(|failed| old.reasons().map(move |reason| reason.involving(failed.dims)));
            Ok(Element::missing(lasting.into_iter().chain(returning)))
        })?;
        if went_back && self.has_doubtful_change(looped, &before) {
            return Err("a condition that may only seem to depend on its loop");
        }
        if went_back {
            self.findings.features.insert("a carried element that goes back");
        }
        if stayed_missing {
            self.findings.features.insert("a carried element that stays missing");
        }
        let was_stretched = |carried: &Carried| {
            let next = self.get(carried.next);
            next.shape != self.get(carried.variable).shape && next.has_missing_element()
        };
        Ok(is_exception || looped.carried.iter().any(was_stretched))
    }

    /// Whether one of several carried tiles may not have been changed by the iteration that has just run.
    fn has_doubtful_change(&self, looped: &Loop, before: &[Rc<Tile>]) -> bool {
        let is_doubtful = |(carried, before): (&Carried, &Rc<Tile>)| {
            seems_unchanged(looped, carried, before, &self.get(carried.next))
        };
        before.len() > 1 && looped.carried.iter().zip(before).any(is_doubtful)
    }

    /// Runs the body with no effect, to find the elements that every iteration would drop.
    fn run_no_iteration(&mut self, looped: &Loop, this_loop: u8) -> Result<(), Open> {
        self.findings.features.insert("a loop of no iterations");
        if let Header::For { reversed: true, .. } = looped.header {
            return Err("a reversed empty range, whose counter may be one that nothing passes");
        }
        let is_loop = |statement: &Statement| matches!(statement, Statement::Loop(_));
        let has_inner_loop = looped.body.iter().any(|statement| statement.any(&is_loop));
        self.guards.push((Rc::new(Tile::scalar(0, Loops::default())), true));
        let initial: Vec<_> =
            looped.carried.iter().map(|carried| self.get(carried.variable)).collect();
        let mut would_go_back = false;
        self.advance(looped, this_loop, |old, new| {
            would_go_back |= new.reasons().any(|reason| reason.loops.sure & this_loop != 0);
            let (wandering, mut reasons): (Vec<_>, Vec<_>) = lasting_reasons(new, this_loop)?
                .into_iter()
                .partition(|reason| reason.wanders & this_loop != 0);
            let is_new = |&reason: &Reason| !old.reasons().any(|known| known.is_within(reason));
            if has_inner_loop && reasons.iter().any(is_new) {
                return Err("a condition of an empty loop that an inner loop may have computed");
            }
            reasons.extend(old.reasons());
            if !wandering.iter().all(|&reason| reasons.iter().any(|other| other.is_within(reason)))
            {
                return Err("an element that only some iterations of an empty loop might drop");
            }
            Ok(if reasons.is_empty() { old.clone() } else { Element::missing(reasons) })
        })?;
        if would_go_back && self.has_doubtful_change(looped, &initial) {
            return Err("a condition that may only seem to depend on its loop");
        }
        for (carried, initial) in looped.carried.iter().zip(initial) {
            let tile = Tile::clone(&self.get(carried.variable));
            self.set(
                carried.variable,
                Tile { loops: initial.loops | tile.loops.doubted(), ..tile },
            );
        }
        self.guards.pop();
        Ok(())
    }
}

/// A `select` with a constant chooser may only seem to change a tile.
fn seems_unchanged(looped: &Loop, carried: &Carried, before: &Tile, after: &Tile) -> bool {
    let selects = |statement: &Statement| match statement {
        Statement::Let(next, Operation::Select(..)) => *next == carried.next,
        _ => false,
    };
    let values = |tile: &Tile| tile.elements.iter().map(Element::value).collect::<Vec<_>>();
    looped.body.iter().any(selects) && values(before) == values(after)
}

/// The failed conditions of an element that do not depend on a loop.
fn lasting_reasons(element: &Element, this_loop: u8) -> Result<Vec<Reason>, Open> {
    let lasting: Vec<_> =
        element.reasons().filter(|reason| reason.loops.possible & this_loop == 0).collect();
    let is_doubtful =
        |reason: &Reason| (reason.loops.possible ^ reason.loops.sure) & this_loop != 0;
    let matters = |reason: Reason| !lasting.iter().any(|other| other.dims & !reason.dims == 0);
    if element.reasons().filter(is_doubtful).any(matters) {
        return Err("a condition that may only seem to depend on its loop");
    }
    Ok(lasting)
}
