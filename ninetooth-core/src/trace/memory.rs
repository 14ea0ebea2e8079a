//! Views inside a trace: indexing them, and turning them into loads, stores and atomics.

use super::disjoint::{Effect, Use};
use super::{Masked, Tracer};
use crate::arrange::{Arrangement, Condition};
use crate::element::Operator;
use crate::symbolic::{Expr, Var};
use crate::tile::{Access, AtomicOp, Op, TileType, Value};
use crate::{Result, ensure, error};

#[derive(Clone, Debug)]
pub struct Viewed {
    pub arrangement: Arrangement,
    /// The argument of `apply` that it comes from. A view that the closure captured has none.
    pub root: Option<usize>,
    /// Whether it has only been walked with `at` since, so that each element is in one lane.
    pub walked: bool,
    /// The shape of the index tiles that its last level was taken at.
    pub gathered: Option<Vec<Expr>>,
}

impl From<Arrangement> for Viewed {
    fn from(arrangement: Arrangement) -> Viewed {
        Viewed { arrangement, root: None, walked: false, gathered: None }
    }
}

impl Tracer {
    /// Applies an operation of the arrangement language.
    pub fn arrange(
        &mut self,
        mut view: Viewed,
        operation: impl FnOnce(&mut Arrangement) -> Result<()>,
    ) -> Result<Viewed> {
        let outcome = operation(&mut view.arrangement);
        // A requirement comes first, since its message has the shapes.
        for requirement in std::mem::take(&mut view.arrangement.requirements) {
            self.require(requirement)?;
        }
        outcome?;
        view.arrangement.check_limits()?;
        self.resolve(&mut view.arrangement, &[]);
        Ok(Viewed { walked: false, ..view })
    }

    /// Takes the outermost level at scalar indices, or the last one at tiles of indices.
    pub fn at(&mut self, mut view: Viewed, indices: &[Masked]) -> Result<Viewed> {
        self.program("`at`")?;
        let arrangement = &mut view.arrangement;
        ensure!(arrangement.depth == 0, Kernel, "inside `inner`, use `index` and not `at`");
        let extents = arrangement.shape()?;
        ensure!(
            indices.len() == extents.len(),
            Shape,
            "`at` needs one index for each dimension of {}, and has {}",
            self.show_shape(&extents),
            indices.len()
        );
        let shape = self.common_shape(indices.iter().map(|index| index.value))?;
        if !shape.is_empty() {
            ensure!(
                arrangement.levels.len() == 1,
                Kernel,
                "only the last level takes tiles of indices"
            );
            (view.gathered, view.walked) = (Some(shape.clone()), false);
        }
        let symbols = indices.iter().zip(&extents).map(|(index, extent)| {
            let plain = self.builder.as_index(index.value).filter(|_| index.conditions.is_empty());
            match plain.filter(|_| self.builder.ty(index.value).shape.is_empty()) {
                Some(known) => known,
                None => self.symbol_of(index, shape.len(), &(-1).into(), extent),
            }
        });
        arrangement.choose(&symbols.collect::<Vec<_>>());
        self.resolve(arrangement, &shape);
        Ok(view)
    }

    /// The view with its last level taken at every lane, and the shape of those lanes.
    pub fn lanes_of(&mut self, view: &Viewed, what: &str) -> Result<(Arrangement, Vec<Expr>)> {
        self.program(what)?;
        let mut arrangement = view.arrangement.clone();
        if arrangement.levels.is_empty() {
            return Ok((arrangement, view.gathered.clone().unwrap_or_default()));
        }
        let shape = arrangement.shape()?;
        ensure!(
            arrangement.levels.len() == 1,
            Kernel,
            "{what} needs a tile, and this view has {} levels: walk the outer one, {}, with `at`",
            arrangement.levels.len(),
            self.show_shape(&shape)
        );
        arrangement.choose(&self.builder.lanes(&shape));
        self.resolve(&mut arrangement, &shape);
        Ok((arrangement, shape))
    }

    pub fn load(&mut self, view: &Viewed) -> Result<Masked> {
        let (lanes, shape) = self.lanes_of(view, "`load`")?;
        let access = self.access(view, &lanes, &shape, Effect::Load, &[])?;
        Ok(self.read(&lanes, access, &shape))
    }

    pub fn store(&mut self, view: &Viewed, tile: &Masked) -> Result<()> {
        let (lanes, shape) = self.lanes_of(view, "`store`")?;
        let (value, conditions) = self.operand(tile, &lanes, &shape)?;
        let scatters =
            lanes.coordinates.iter().any(|c| c.mentions(|var| matches!(var, Var::Value(_))));
        let (effect, skipping, zeroing) = match scatters || view.gathered.is_some() {
            true if scatters => (Effect::Scatter, &conditions[..], &[][..]),
            true => (Effect::Store, &conditions[..], &[][..]),
            false => (Effect::Store, &[][..], &conditions[..]),
        };
        let access = self.access(view, &lanes, &shape, effect, skipping)?;
        let zero = self.builder.constant(self.builder.dtype(value), 0, &[]);
        let value = self.fill(value, zeroing, zero);
        self.builder.store(access, value);
        Ok(())
    }

    /// Gives the old values, which exist where the operation took place.
    pub fn atomic(&mut self, op: AtomicOp, view: &Viewed, operands: &[Masked]) -> Result<Masked> {
        let (lanes, shape) = self.lanes_of(view, "an atomic")?;
        let (mut values, mut conditions) = (Vec::new(), Vec::new());
        for operand in operands {
            let (value, own) = self.operand(operand, &lanes, &shape)?;
            values.push(value);
            conditions.extend(own);
        }
        let access = self.access(view, &lanes, &shape, Effect::Atomic, &conditions)?.simplified();
        conditions.extend(access.guards.iter().map(|guard| self.condition(guard, &shape)));
        conditions.extend(&self.program("an atomic")?.lane_masks);
        let ty = self.builder.ty(values[0]).clone();
        let old = self.builder.push(Op::Atomic(op, access, values), &[ty])[0];
        Ok(self.masked(old, conditions))
    }

    /// A tile to be written, and those of its conditions that the destination's do not imply.
    fn operand(
        &mut self,
        tile: &Masked,
        lanes: &Arrangement,
        shape: &[Expr],
    ) -> Result<(Value, Vec<Value>)> {
        let Masked { value, mut conditions } = self.broadcast(tile, shape)?;
        let guards = lanes.guards();
        conditions.retain(|&condition| {
            let own = self.builder.shape(condition);
            let aligned = [vec![1.into(); shape.len() - own.len()], own].concat();
            let aligned = self.builder.broadcast(condition, &aligned);
            !matches!(self.builder.definition(aligned), Some(Op::Test(test)) if test.follows_from(&guards))
        });
        Ok((value, conditions))
    }

    /// Records a use of the view's elements. A write skips lanes where one of `conditions` fails.
    fn access(
        &mut self,
        view: &Viewed,
        lanes: &Arrangement,
        shape: &[Expr],
        effect: Effect,
        conditions: &[Value],
    ) -> Result<Access> {
        let site = self.site;
        let program = self.program("an access")?;
        let mut conditions = conditions.to_vec();
        conditions.extend(program.lane_masks.iter().filter(|_| effect != Effect::Load));
        let unique = |root: &usize| {
            let root = &program.roots[*root];
            view.walked && root.hazards.is_empty() && root.lookups.is_empty()
        };
        let mut access = Access {
            owner: view.root.filter(unique),
            scatters: effect == Effect::Scatter,
            ..lanes.access()
        };
        let informed =
            Access { guards: [&access.guards[..], &lanes.known].concat(), ..access.clone() };
        program.uses.push(Use { effect, root: view.root, access: informed, site });
        if !conditions.is_empty() {
            for &condition in &conditions {
                self.check_broadcast(&self.builder.shape(condition), shape).map_err(|_| {
                    error!(Shape, "the `if` around this write has a condition of another shape")
                })?;
            }
            let mask = self.builder.all(&conditions);
            access.mask = Some(self.builder.broadcast(mask, shape));
        }
        Ok(access)
    }

    fn read(&mut self, lanes: &Arrangement, access: Access, shape: &[Expr]) -> Masked {
        let dtype = self.signature.tensors[lanes.tensor].dtype;
        let mut value = self.builder.load(access, TileType::new(dtype, shape));
        let mut conditions = Vec::new();
        for condition in &lanes.conditions {
            match condition {
                // Lanes past a tile's own extent are no lanes of it, as far as the user can tell.
                Condition::Exists(test) if self.is_own_extent(test, shape) => {}
                Condition::Exists(test) => conditions.push(self.condition(test, shape)),
                Condition::Inside { tests, fill } => {
                    let tests: Vec<_> =
                        tests.iter().map(|test| self.condition(test, shape)).collect();
                    let (inside, fill) =
                        (self.builder.all(&tests), self.builder.number(dtype, *fill));
                    value = self.builder.select(inside, value, fill);
                    let padding = self.builder.map(Operator::Not, &[inside]);
                    for earlier in &mut conditions {
                        *earlier = self.builder.map(Operator::Or, &[*earlier, padding]);
                    }
                }
            }
        }
        self.masked(value, conditions)
    }

    fn is_own_extent(&self, test: &Expr, shape: &[Expr]) -> bool {
        self.builder.lanes(shape).iter().zip(shape).any(|(lane, extent)| extent - lane - 1 == *test)
    }

    /// Loads each table entry whose place has become known, for the lanes of `shape`.
    pub(super) fn resolve(&mut self, arrangement: &mut Arrangement, shape: &[Expr]) {
        let open = |var| matches!(var, Var::Position(_) | Var::Lookup(_));
        while let Some(ready) = (arrangement.lookups.iter())
            .position(|lookup| self.program.is_some() && !lookup.table.mentions(open))
        {
            let lookup = arrangement.lookups.remove(ready);
            let mut access = lookup.table.access();
            let shape =
                self.builder.narrowest(shape, access.coordinates.iter().chain(&access.guards));
            let lanes = self.builder.lanes(&shape);
            access.guards.extend(shape.iter().zip(lanes).map(|(extent, lane)| extent - lane - 1));
            // The position that asks for the entry may not exist, and then the entry need not either.
            for (coordinate, size) in
                access.coordinates.iter().zip(&self.signature.tensors[access.tensor].shape)
            {
                access.guards.extend([coordinate.clone(), size - coordinate - 1]);
            }
            let table =
                Use { effect: Effect::Load, root: None, access: access.clone(), site: self.site };
            self.program
                .iter_mut()
                .zip([table])
                .for_each(|(program, table)| program.uses.push(table));
            let entry = self.read(&lookup.table, access, &shape);
            let symbol = self.symbol_of(&entry, shape.len(), &lookup.lower, &lookup.upper);
            arrangement.substitute(&|old| (old.var == lookup.var).then(|| symbol.clone()));
        }
    }
}

impl Arrangement {
    /// The elements of an arrangement with no level left.
    fn access(&self) -> Access {
        let coordinates = self.coordinates.clone();
        Access {
            tensor: self.tensor,
            coordinates,
            guards: self.guards(),
            mask: None,
            owner: None,
            scatters: false,
        }
    }
}
