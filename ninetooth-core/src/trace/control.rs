//! Regions: `apply`, loops, branches and the closures of reductions.
//!
//! The user's closures call back into the tracer, so each function here borrows it only between
//! those calls. After a fault they give no handles, and their callers fill in defaults.

use super::tracer::Program;
use super::{Handle, Masked, Object, Stage, Tracer, Viewed, with};
use crate::arrange::Requirement;
use crate::element::{DType, Operator};
use crate::symbolic::{Expr, Var};
use crate::tile::{Block, Op, Pass, Region, TileType, Value, rewrite};
use crate::{Result, ensure, error, limits};

/// Traces one `apply`. `body` gets the views without their outermost level.
#[track_caller]
pub fn stage(views: &[Handle], body: impl FnOnce(Vec<Handle>)) {
    struct Compact;

    impl Pass for Compact {
        fn is_specialised(&self) -> bool {
            false
        }
    }

    body(with(|tracer| tracer.open_stage(views)));
    with(|tracer| {
        let block = tracer.close(Vec::new());
        let program = tracer.program.take().unwrap_or_default();
        tracer.check_disjoint(&program)?;
        let function = rewrite(&tracer.builder.function(block), &Compact);
        let idle = function.body.statements.is_empty();
        ensure!(!idle, Kernel, "this `apply` stores nothing, so it does nothing");
        tracer.stages.push(Stage { grid: program.grid, function, site: tracer.site });
        Ok(())
    });
}

/// What decides how often a loop runs.
#[derive(Clone, Copy)]
pub enum Header {
    /// This symbol.
    Count(Handle),
    /// The first carried tile.
    While,
}

/// Traces a loop. `body` gets the counter and the carried tiles, and gives their next values.
///
/// It is traced again until the carried tiles have from the start the shapes and conditions that
/// they come back with. At first they have no conditions, which shows those that do not depend on the
/// loop: one that the body makes from a carried tile's own, as `flip` does, would look the same.
#[track_caller]
pub fn repeat(
    header: Header,
    initial: &[Handle],
    body: impl Fn(Handle, Vec<Handle>) -> Vec<Handle>,
) -> Vec<Handle> {
    let given = with(|tracer| tracer.program("a loop").map(drop).and(tracer.tiles(initial)));
    let mut carried: Vec<_> = given.iter().map(|tile| Masked::from(tile.value)).collect();
    let mut lasting = None;
    loop {
        let (counter, index, parameters) = with(|tracer| {
            let types: Vec<_> =
                carried.iter().map(|tile| tracer.builder.ty(tile.value).clone()).collect();
            let values = tracer.open(Region::Repeated, &types)?;
            let counter = tracer.builder.counter();
            // Loosely bounded, so that constant and run-time bounds give the same conditions.
            let index = Expr::index(Var::Counter(counter), 4 * limits::SIZE);
            let tiles =
                carried.iter().zip(values).map(|(tile, value)| Masked { value, ..tile.clone() });
            Ok((counter, tracer.add(Object::Sym(index)), tracer.add_tiles(tiles)))
        });
        let next = body(index, parameters.clone());
        let (again, results) = with(|tracer| {
            let (old, new) = (tracer.tiles(&parameters)?, tracer.tiles(&next)?);
            let (body, next) = tracer.close_loop(&carried, &old, &new, lasting.as_deref())?;
            let widened = next.iter().zip(&carried).any(|(next, tile)| next.value != tile.value);
            let before = std::mem::replace(&mut carried, next);
            for (tile, given) in carried.iter_mut().zip(&given) {
                let conditions = tile.conditions.iter().chain(&given.conditions).copied();
                *tile =
                    tracer.masked(tile.value, conditions.filter(|_| !widened || lasting.is_some()));
            }
            if !widened && lasting.is_none() {
                lasting = Some(
                    carried.iter().flat_map(|tile| tile.conditions.clone()).collect::<Vec<_>>(),
                );
            }
            if carried != before {
                return Ok((true, Vec::new()));
            }
            let initial: Vec<_> = carried.iter().map(|tile| tile.value).collect();
            let types: Vec<_> =
                initial.iter().map(|&value| tracer.builder.ty(value).clone()).collect();
            let op = match header {
                Header::Count(count) => {
                    Op::For { counter, start: 0.into(), end: tracer.sym(count)?, initial, body }
                }
                Header::While => Op::While { initial, body },
            };
            let values = tracer.builder.push(op, &types);
            let tiles =
                carried.iter().zip(values).map(|(tile, value)| Masked { value, ..tile.clone() });
            Ok((false, tracer.add_tiles(tiles)))
        });
        if !again {
            return results;
        }
    }
}

/// Traces an `if`, and merges what its sides give. A scalar condition is a branch. Under a tile of
/// conditions both sides run, and each writes only its own lanes.
#[track_caller]
pub fn branch(condition: Handle, sides: [&dyn Fn() -> Vec<Handle>; 2]) -> Vec<Handle> {
    let Some((whole, scalar)) = with(|tracer| {
        tracer.program("`if` on a tile")?;
        let whole = tracer.tile(condition)?;
        let truth = tracer.truth(&whole);
        let zeros = vec![0.into(); tracer.builder.ty(truth).shape.len()];
        let single =
            tracer.builder.ty(whole.value).is_single() && !tracer.program("`if`")?.combining;
        Ok(Some((whole, single.then(|| tracer.builder.remap(truth, zeros, &[])))))
    }) else {
        return Vec::new();
    };
    let mut traced: [(Vec<Masked>, Block); 2] = Default::default();
    for (side, (tiles, block)) in traced.iter_mut().enumerate() {
        if scalar.is_some() {
            with(|tracer| tracer.open(Region::Branch, &[]));
            let handles = sides[side]();
            (*tiles, *block) =
                with(|tracer| Ok((tracer.tiles(&handles)?, tracer.close(Vec::new()))));
        } else {
            let mask = with(|tracer| {
                let truth = tracer.truth(&whole);
                let mask =
                    if side == 0 { truth } else { tracer.builder.map(Operator::Not, &[truth]) };
                Ok(tracer.add(Object::Tile(mask.into())))
            });
            let handles = under_mask(mask, sides[side]);
            *tiles = with(|tracer| tracer.tiles(&handles));
        }
    }
    with(|tracer| {
        let [(mut then, then_block), (mut otherwise, otherwise_block)] = traced;
        if let Some(condition) = scalar {
            tracer.export(condition, [&mut then, &mut otherwise], [then_block, otherwise_block]);
        }
        let merged = then.iter().zip(&otherwise).map(|(a, b)| match a.value == b.value {
            true if a.conditions == b.conditions => Ok(a.clone()),
            _ => tracer.select(&whole, a, b),
        });
        let merged = merged.collect::<Result<Vec<_>>>()?;
        Ok(tracer.add_tiles(merged))
    })
}

/// Runs `body` so that it writes only the lanes where `condition` is true.
#[track_caller]
pub fn under_mask<R>(condition: Handle, body: impl FnOnce() -> R) -> R {
    with(|tracer| {
        let mask = tracer.truth(&tracer.tile(condition)?);
        tracer.program.iter_mut().for_each(|program| program.lane_masks.push(mask));
        Ok(())
    });
    let result = body();
    with(|tracer| Ok(tracer.program.as_mut().and_then(|program| program.lane_masks.pop())));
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
    fn open_stage(&mut self, views: &[Handle]) -> Result<Vec<Handle>> {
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
        for (root, (Viewed { mut arrangement, .. }, name)) in
            views.into_iter().zip(&names).enumerate()
        {
            ensure!(arrangement.depth == 0, Kernel, "`apply` cannot take the view of an `inner`");
            let own = arrangement.shape()?;
            let same_rank = Expr::from(if own.len() == grid.len() { 0 } else { -1 });
            let holds =
                own.iter().zip(&grid).fold(same_rank, |all, (a, b)| all.minimum(a.equals(b)));
            let words = format!("the views of one `apply` need one grid, but `{}` has ", names[0]);
            let requirement = Requirement::new(holds, words).shape(&grid);
            self.require(requirement.words(&format!(" and `{name}` has ")).shape(&own))?;
            arrangement.choose(&indices);
            let lookups = arrangement.lookups.clone();
            self.resolve(&mut arrangement, &[]);
            let mut whole = arrangement.clone();
            whole.lookups = lookups;
            self.program("`apply`")?.roots.push(whole);
            let view = Viewed { arrangement, root: Some(root), walked: true, gathered: None };
            handles.push(self.add_view(view));
        }
        Ok(handles)
    }

    /// Closes a loop's body, and gives the initial tiles with the shapes and conditions that it needs.
    /// `lasting`, once known, has all the conditions that do not depend on the loop.
    fn close_loop(
        &mut self,
        initial: &[Masked],
        old: &[Masked],
        new: &[Masked],
        lasting: Option<&[Value]>,
    ) -> Result<(Block, Vec<Masked>)> {
        let (mut yields, mut needs) = (Vec::new(), Vec::new());
        for (old, new) in old.iter().zip(new) {
            let shape = self.common_shape([old.value, new.value])?;
            let (passing, local): (Vec<_>, Vec<_>) =
                new.conditions.iter().partition(|&condition| {
                    lasting.map_or(!self.builder.is_local(*condition), |lasting| {
                        lasting.contains(condition)
                    })
                });
            let value = self.fill(new.value, &local, old.value);
            yields.push(self.builder.broadcast(value, &shape));
            needs.push((shape, [passing, old.conditions.clone()].concat()));
        }
        let body = self.close(yields);
        let suited = |(tile, (shape, conditions)): (&Masked, (Vec<Expr>, _))| Masked {
            value: self.builder.broadcast(tile.value, &shape),
            conditions,
        };
        Ok((body, initial.iter().zip(needs).map(suited).collect()))
    }

    /// Emits a branch, and renames what its sides made to the branch's results.
    fn export(&mut self, condition: Value, tiles: [&mut Vec<Masked>; 2], mut blocks: [Block; 2]) {
        let mut slots: Vec<[Option<&mut Value>; 2]> = Vec::new();
        let made_in = |side: usize, value: Value| {
            blocks[side].statements.iter().any(|statement| statement.results.contains(&value))
        };
        let [then, otherwise] = tiles;
        for (a, b) in then.iter_mut().zip(otherwise) {
            let mut own =
                [a.conditions.iter_mut().collect::<Vec<_>>(), b.conditions.iter_mut().collect()];
            if a.value != b.value && self.builder.ty(a.value) == self.builder.ty(b.value) {
                slots.push([Some(&mut a.value), Some(&mut b.value)]);
            } else {
                own[0].push(&mut a.value);
                own[1].push(&mut b.value);
            }
            let [a, b] = own;
            slots
                .extend(a.into_iter().filter(|value| made_in(0, **value)).map(|a| [Some(a), None]));
            slots
                .extend(b.into_iter().filter(|value| made_in(1, **value)).map(|b| [None, Some(b)]));
        }
        let mut types = Vec::new();
        for slot in &slots {
            let given = slot.iter().flatten().map(|value| self.builder.ty(**value).clone()).next();
            let ty = given.unwrap_or(TileType::new(DType::Bool, &[]));
            for (block, value) in blocks.iter_mut().zip(slot) {
                let unused = || self.builder.constant(ty.dtype, 0, &ty.shape);
                block.yields.push(value.as_deref().copied().unwrap_or_else(unused));
            }
            types.push(ty);
        }
        let [then, otherwise] = blocks;
        let results = self.builder.push(Op::If { condition, then, otherwise }, &types);
        for (slot, result) in slots.into_iter().zip(results) {
            slot.into_iter().flatten().for_each(|value| *value = result);
        }
    }
}
