//! Regions: `apply`, branches and the closures of reductions.
//!
//! The user's closures call back into the tracer, so each function here borrows it only between
//! those calls. After a fault they give no handles, and their callers fill in defaults.

use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::conditions::Axes;
use super::disjoint::Effect;
use super::finish::Finish;
use super::tracer::Program;
use super::{Condition, Handle, Masked, Object, TracedApply, Tracer, Treatment, Viewed, with};
use crate::arrange::Condition::Exists;
use crate::arrange::Requirement;
use crate::element::Operator;
use crate::ir::{Block, Builder, Op, Region, TileType, Value, rewrite};
use crate::symbolic::Expr;
use crate::{Result, ensure, error};

/// Traces one `apply`. `body` gets the views without their outermost level.
#[track_caller]
pub fn apply(views: &[Handle], body: impl FnOnce(Vec<Handle>)) {
    body(with(|tracer| tracer.open_apply(views)));
    with(|tracer| {
        let mut block = tracer.close(Vec::new());
        tracer.finish_checks(&mut block);
        let program = tracer.program.take().unwrap_or_default();
        tracer.check_disjoint(&program)?;
        let finish = Finish { ending_early: &program.ending_early, contracts: tracer.contracts };
        let function = rewrite(&tracer.builder.function(block), &finish);
        // In checked mode, loads alone leave statements behind.
        let writes = program.uses.iter().any(|access| access.effect != Effect::Load);
        let idle = function.body.statements.is_empty() || !(writes || program.logs);
        ensure!(!idle, Kernel, "this `apply` stores nothing, so it does nothing");
        tracer.applies.push(TracedApply { grid: program.grid, function, site: tracer.site });
        Ok(())
    });
}

/// Traces an `if`, and merges what its sides give. A scalar condition is a branch. Under a tile of
/// conditions both sides run, and each writes only the elements that chose it.
#[track_caller]
pub fn branch(condition: Handle, sides: [&dyn Fn() -> Vec<Handle>; 2]) -> Vec<Handle> {
    let Some((whole, scalar)) = with(|tracer| {
        tracer.program("`if` on a tile")?;
        let whole = tracer.tile(condition)?.tested().clone();
        let truth = tracer.truth(&whole);
        let zeros = vec![0.into(); tracer.builder.ty(truth).shape.len()];
        let single =
            tracer.builder.ty(whole.value).is_single() && !tracer.program("`if`")?.combining;
        Ok(Some((whole, single.then(|| tracer.builder.remap(truth, zeros, &[])))))
    }) else {
        return Vec::new();
    };
    let first_statement = with(|tracer| {
        let chooser = tracer.tile(condition)?;
        tracer.program("`if`")?.choosers.push(chooser);
        Ok(tracer.builder.next_statement())
    });
    let mut traced: [(Vec<Handle>, Vec<Masked>, Block); 2] = Default::default();
    for (side, (handles, tiles, block)) in traced.iter_mut().enumerate() {
        if scalar.is_some() {
            with(|tracer| tracer.open(Region::Branch, &[]));
            *handles = sides[side]();
            (*tiles, *block) =
                with(|tracer| Ok((tracer.tiles(handles)?, tracer.close(Vec::new()))));
        } else {
            let mask = with(|tracer| {
                let truth = tracer.truth(&whole);
                let mask =
                    if side == 0 { truth } else { tracer.builder.map(Operator::Not, &[truth]) };
                let frame = tracer.frame(&whole);
                let mask = tracer.masked(mask, &frame, []);
                Ok(tracer.add(Object::Tile(mask)))
            });
            *handles = under_mask(mask, sides[side]);
            *tiles = with(|tracer| tracer.tiles(handles));
        }
    }
    with(|tracer| {
        let [(given, mut then, then_block), (other_given, mut otherwise, otherwise_block)] = traced;
        tracer.program("`if`")?.choosers.pop();
        // The checks inside a side already heed the condition.
        for (a, b) in then.iter().zip(&otherwise).filter(|(a, b)| !a.is_same(b)) {
            tracer.note_treatment_before(a, Treatment::Any, first_statement);
            tracer.note_treatment_before(b, Treatment::Any, first_statement);
        }
        if let Some(condition) = scalar {
            tracer.export(condition, [&mut then, &mut otherwise], [then_block, otherwise_block]);
        }
        let merged = (0..given.len().min(other_given.len())).map(|at| {
            // A variable that neither side assigns keeps its shape, in the `if`s around this one too.
            if given[at] == other_given[at] {
                return Ok(given[at]);
            }
            let tile = match (then[at].is_same(&otherwise[at]), scalar) {
                (true, Some(_)) => {
                    // A size of 1 that the condition has from the data stretches one that the sides do not.
                    let mut frame = tracer.frame(&then[at]);
                    let axes = Axes::such_that(frame.shape.len(), |axis| frame.shape[axis].is(1));
                    frame.substantial = frame.substantial | otherwise[at].substantial;
                    let tile = Masked { substantial: frame.substantial, ..then[at].clone() };
                    frame.substantial = frame.substantial | whole.substantial & axes;
                    let conditions = tracer.conditions_in(&tile, &frame);
                    Masked { conditions, substantial: frame.substantial, ..tile }
                }
                (true, None) => {
                    let frame = tracer.common_frame([&whole, &then[at], &otherwise[at]])?;
                    tracer.stretch(&then[at], frame)
                }
                (false, _) => tracer.select(&whole, &then[at], &otherwise[at])?,
            };
            Ok(tracer.add(Object::Tile(tile)))
        });
        merged.collect()
    })
}

/// Runs `body` so that it writes only the elements where `condition` is true.
#[track_caller]
pub fn under_mask<R>(condition: Handle, body: impl FnOnce() -> R) -> R {
    with(|tracer| {
        let condition = tracer.tile(condition)?;
        let (truth, frame) = (tracer.element_mask(&condition), tracer.frame(&condition));
        let mask = tracer.masked(truth, &frame, []);
        if let Some(program) = &mut tracer.program {
            program.element_masks.push(mask);
        }
        Ok(())
    });
    let result = body();
    with(|tracer| Ok(tracer.program.as_mut().and_then(|program| program.element_masks.pop())));
    result
}

/// Traces the closure of a reduction or scan over these tiles, on two sets of scalars.
#[track_caller]
pub fn combine(inputs: &[Handle], body: impl FnOnce(Vec<Handle>) -> Vec<Handle>) -> Block {
    let yields = body(with(|tracer| {
        let scalar = |tile: &Masked| TileType::new(tracer.builder.dtype(tile.value), &[]);
        let types: Vec<_> = tracer.tiles(inputs)?.iter().map(scalar).collect();
        tracer.program("a reduction")?.combining = true;
        let values = tracer.open(Region::Repeated, &[&types[..], &types].concat())?;
        Ok(tracer.add_tiles(values.into_iter().map(Masked::from)))
    }));
    with(|tracer| {
        let yields = tracer.tiles(&yields)?.iter().map(|tile| tile.value).collect();
        let block = tracer.close(yields);
        tracer.program("a reduction")?.combining = false;
        let plain = block.statements.iter().all(|statement| matches!(statement.op, Op::Map(..)))
            && block.yields.iter().all(|&value| tracer.builder.ty(value).shape.is_empty());
        ensure!(plain, Kernel, "this closure may only do element-wise work on scalars");
        Ok(block)
    })
}

impl Tracer {
    fn open_apply(&mut self, views: &[Handle]) -> Result<Vec<Handle>> {
        ensure!(self.program.is_none(), Kernel, "an `apply` cannot be inside another");
        let views: Vec<_> = views.iter().map(|&view| self.view(view)).collect::<Result<_>>()?;
        let first = views.first().ok_or_else(|| error!(Kernel, "`apply` needs a view"))?;
        let grid = first.arrangement.shape()?;
        let name = |view: &Viewed| self.signature.tensors[view.arrangement.tensor].name.clone();
        let names: Vec<_> = views.iter().map(name).collect();
        self.open(Region::Program, &[])?;
        self.program = Some(Program { grid: grid.clone(), ..Program::default() });
        let indices = (0..grid.len() as i64).map(|axis| self.program_index(axis));
        let indices = indices.collect::<Result<Vec<_>>>()?;
        let mut handles = Vec::new();
        for (root, (Viewed { mut arrangement, ancestry, .. }, name)) in
            views.into_iter().zip(&names).enumerate()
        {
            ensure!(arrangement.depth == 0, Kernel, "`apply` cannot take the view of an `inner`");
            let outermost = arrangement.shape()?;
            let same_rank = Expr::from(if outermost.len() == grid.len() { 0 } else { -1 });
            let holds =
                outermost.iter().zip(&grid).fold(same_rank, |all, (a, b)| all.minimum(a.equals(b)));
            let words = format!("the views of one `apply` need one grid, but `{}` has ", names[0]);
            let requirement = Requirement::new(holds, words).shape(&grid);
            self.require(requirement.words(&format!(" and `{name}` has ")).shape(&outermost))?;
            arrangement.choose(&indices);
            let lookups = arrangement.lookups.clone();
            let mut view_indices = ancestry.indices;
            self.resolve(&mut arrangement, &[], &mut view_indices);
            let mut whole = arrangement.clone();
            whole.lookups = lookups;
            // The grids are equal, so these hold in every program.
            let in_grid: Vec<_> =
                outermost.iter().zip(&indices).map(|(extent, at)| extent - at - 1).collect();
            whole.conditions.retain(|edge| !matches!(edge, Exists(test) if in_grid.contains(test)));
            self.program("`apply`")?.roots.push(whole);
            let mut view = Viewed { root: Some(root), walked: true, ..arrangement.into() };
            view.ancestry.indices = view_indices;
            handles.push(self.add_view(view));
        }
        Ok(handles)
    }

    /// Emits a branch, and renames what its sides made to the branch's results.
    fn export(&mut self, condition: Value, sides: [&mut Vec<Masked>; 2], mut blocks: [Block; 2]) {
        let made: [FxHashSet<Value>; 2] = blocks.each_ref().map(|block| {
            block.statements.iter().flat_map(|statement| statement.results.clone()).collect()
        });
        let mut slots: Vec<Slot> = Vec::new();
        let mut speculative: Vec<Slot> = Vec::new();
        let [then, otherwise] = sides;
        for (a, b) in then.iter_mut().zip(otherwise) {
            let merges = a.value != b.value && self.builder.ty(a.value) == self.builder.ty(b.value);
            let mut values = [None, None];
            let mut one_sided = Vec::new();
            for (side, tile) in [a, b].into_iter().enumerate() {
                let is_made = |value: &Value| made[side].contains(value);
                let alone =
                    |value| if side == 0 { [Some(value), None] } else { [None, Some(value)] };
                tile.as_condition = None;
                for Condition { holds, causes, derived } in &mut tile.conditions {
                    if is_made(holds) {
                        if *derived { &mut speculative } else { &mut one_sided }.push(alone(holds));
                    }
                    for cause in Rc::make_mut(causes) {
                        cause.implied_by.take_if(|values| values.iter().any(is_made));
                        cause.before_reshape.take_if(|old| is_made(&old.cause.holds));
                        if is_made(&cause.holds) {
                            speculative.push(alone(&mut cause.holds));
                        }
                    }
                }
                if merges {
                    values[side] = Some(&mut tile.value);
                } else if is_made(&tile.value) {
                    one_sided.push(alone(&mut tile.value));
                }
            }
            slots.extend(merges.then_some(values));
            slots.append(&mut one_sided);
        }
        let ordinary = slots.len();
        slots.append(&mut speculative);
        let (mut types, mut dependences) = (Vec::new(), Vec::new());
        for (place, slot) in slots.iter().enumerate() {
            let given: Vec<Value> = slot.iter().flatten().map(|value| **value).collect();
            let ty = self.builder.ty(given[0]).clone();
            // A speculative slot has a condition, which must not fail for a side that did not run.
            let is_speculative = place >= ordinary;
            for (block, value) in blocks.iter_mut().zip(slot) {
                let unused = |builder: &mut Builder| {
                    builder.constant(ty.dtype, is_speculative.into(), &ty.shape)
                };
                let value = value.as_deref().copied();
                block.yields.push(
                    value.unwrap_or_else(|| self.builder.speculate_if(is_speculative, unused)),
                );
            }
            types.push(ty);
            let of_condition = self.dependence(condition);
            dependences.push(
                given.iter().fold(of_condition, |all, &value| all.union(&self.dependence(value))),
            );
        }
        let [then, otherwise] = blocks;
        let results = self.builder.push(Op::If { condition, then, otherwise }, &types);
        self.builder.mark_speculative(&results[ordinary..]);
        for ((slot, result), dependence) in slots.into_iter().zip(results).zip(dependences) {
            self.set_dependence(result, dependence);
            slot.into_iter().flatten().for_each(|value| *value = result);
        }
    }
}

/// One result of a branch: for each side that gives it, the value to rename.
type Slot<'a> = [Option<&'a mut Value>; 2];
