//! Views inside a trace: indexing them, and turning them into loads, stores and atomics.

use super::checks::ViewIndices;
use super::conditions::{Axes, Cause, Condition, causes_of, implying_all, values_of};
use super::dependence::Dependence;
use super::disjoint::{Effect, Use};
use super::{Frame, Masked, Tracer};
use crate::arrange::{self, Arrangement, Lineage};
use crate::element::Operator;
use crate::ir::{Access, AtomicOp, Op, TileType, Value};
use crate::symbolic::{Expr, Var};
use crate::{Result, ensure, error};

#[derive(Clone, Debug)]
pub struct Viewed {
    pub arrangement: Arrangement,
    /// The argument of `apply` that it comes from. A view that the closure captured has none.
    pub root: Option<usize>,
    /// Whether it has only been walked with `at` since, so that no two positions share an element.
    pub walked: bool,
    /// The shape of the index tiles that its last level was taken at.
    pub gathered: Option<Vec<Expr>>,
    /// Whether it was taken at a tile of indices or a loaded scalar, which makes a store skip missing
    /// elements.
    pub indexed: bool,
    /// Whether one of those indices is beyond the algebra, so that programs may name the same element.
    pub may_repeat: bool,
    /// What the indices that it was taken at mean for its conditions.
    pub ancestry: Ancestry,
}

/// How the positions of a view relate to its conditions and to its tensor.
#[derive(Clone, Debug, Default)]
pub struct Ancestry {
    dimensions: Vec<Taken>,
    /// The causes for an index to be missing, each with the place of the condition that then fails.
    missing: Vec<(usize, Cause)>,
    substantial: Axes,
    /// For checked mode.
    pub indices: ViewIndices,
}

/// A dimension of a view that has been taken at an index.
#[derive(Clone, Debug)]
struct Taken {
    lineage: Lineage,
    /// The axes of the tile along which the index runs.
    axes: Axes,
    dependence: Dependence,
}

impl Ancestry {
    /// The axes and the dependence of the indices of the dimensions that pass a test.
    fn among(&self, test: impl Fn(&Lineage) -> bool) -> (Axes, Dependence) {
        let chosen = self.dimensions.iter().filter(|taken| test(&taken.lineage));
        chosen.fold(Default::default(), |(axes, all), taken| {
            (axes | taken.axes, all.union(&taken.dependence))
        })
    }
}

/// A view with no level left: one position for each element of a tile.
pub struct Positions {
    pub arrangement: Arrangement,
    pub shape: Vec<Expr>,
    ancestry: Ancestry,
}

impl Positions {
    pub fn indices(&self) -> &ViewIndices {
        &self.ancestry.indices
    }

    /// The frame of a tile of coordinates along some of the tensor's dimensions.
    pub fn frame_along(&self, is_wanted: impl Fn(&usize) -> bool) -> Frame {
        let (axes, dependence) =
            self.ancestry.among(|lineage| lineage.sources.iter().any(&is_wanted));
        Frame { substantial: self.ancestry.substantial & axes, dependence, ..self.frame() }
    }

    fn frame(&self) -> Frame {
        let dependence = self.ancestry.among(|_| true).1;
        Frame { shape: self.shape.clone(), substantial: self.ancestry.substantial, dependence }
    }
}

impl From<Arrangement> for Viewed {
    fn from(arrangement: Arrangement) -> Viewed {
        let ancestry = Ancestry::default();
        Viewed {
            arrangement,
            root: None,
            walked: false,
            gathered: None,
            indexed: false,
            may_repeat: false,
            ancestry,
        }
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
        for (lineage, index) in std::mem::take(&mut view.arrangement.indexed) {
            let dependence = self.dependence_of_expr(&index);
            view.ancestry.dimensions.push(Taken { lineage, axes: Axes::NONE, dependence });
        }
        view.arrangement.check_limits()?;
        self.resolve(&mut view.arrangement, &[], &mut view.ancestry.indices);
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
        let frame = self.common_frame(indices)?;
        let shape = frame.shape.clone();
        if !shape.is_empty() {
            ensure!(
                arrangement.levels.len() == 1,
                Kernel,
                "only the last level takes tiles of indices"
            );
            (view.gathered, view.walked) = (Some(shape.clone()), false);
            view.ancestry.substantial = frame.substantial;
        }
        let symbols = indices.iter().zip(&extents).map(|(index, extent)| {
            let plain = self.builder.as_index(index.value).filter(|_| index.conditions.is_empty());
            match plain.filter(|_| self.builder.ty(index.value).shape.is_empty()) {
                Some(known) => known,
                None => self.symbol_of(index, shape.len(), &(-1).into(), extent),
            }
        });
        let symbols: Vec<_> = symbols.collect();
        let first_range_test = arrangement.conditions.len();
        let lineages = arrangement.choose(&symbols);
        for ((lineage, index), symbol) in lineages.into_iter().zip(indices).zip(&symbols) {
            if self.checks.is_some() {
                let involved = lineage.conditions.clone();
                let range = involved.iter().copied().filter(|&place| place >= first_range_test);
                view.ancestry.indices.push(index, symbol, range.collect(), involved);
            }
            view.may_repeat |= self.builder.as_index(index.value).is_none();
            view.indexed |= !shape.is_empty() || view.may_repeat;
            // A missing index is -1, which fails the first of the two tests of its range.
            if let Some(&place) = lineage.conditions.iter().rev().take(2).next_back() {
                let causes = causes_of(&self.conditions_in(index, &frame));
                view.ancestry.missing.extend(causes.into_iter().map(|cause| (place, cause)));
            }
            let (axes, dependence) = (self.unstretched(index, &frame), self.dependence_of(index));
            view.ancestry.dimensions.push(Taken { lineage, axes, dependence });
        }
        self.resolve(arrangement, &shape, &mut view.ancestry.indices);
        Ok(view)
    }

    /// The view with its last level taken at every element of the tile.
    pub fn positions_of(&mut self, view: &Viewed, what: &str) -> Result<Positions> {
        self.program(what)?;
        let mut arrangement = view.arrangement.clone();
        let mut ancestry = view.ancestry.clone();
        if arrangement.levels.is_empty() {
            let shape = view.gathered.clone().unwrap_or_default();
            return Ok(Positions { arrangement, shape, ancestry });
        }
        let shape = arrangement.shape()?;
        ensure!(
            arrangement.levels.len() == 1,
            Kernel,
            "{what} needs a tile, and this view has {} levels: walk the outer one, {}, with `at`",
            arrangement.levels.len(),
            self.show_shape(&shape)
        );
        let rank = shape.len();
        let lineages = arrangement.choose(&self.builder.element_indices(&shape));
        ancestry.substantial =
            Axes::such_that(rank, |axis| lineages[axis].substantial) & !Axes::wide(&shape);
        for (axis, lineage) in lineages.into_iter().enumerate() {
            let (axes, dependence) = (Axes::one(axis, rank), Dependence::default());
            ancestry.dimensions.push(Taken { lineage, axes, dependence });
        }
        self.resolve(&mut arrangement, &shape, &mut ancestry.indices);
        Ok(Positions { arrangement, shape, ancestry })
    }

    pub fn load(&mut self, view: &Viewed) -> Result<Masked> {
        let positions = self.positions_of(view, "`load`")?;
        let access = self.access(view, &positions, Effect::Load, &[])?;
        let (mut tile, load) = self.read(&positions, access.clone());
        self.check_load_indices(&positions, load);
        self.check_load_is_written(&positions, &access, load);
        // The value may be one that was just stored, but it is still a load as written.
        tile.dependence =
            tile.dependence.union(&self.dependence_of_load(positions.arrangement.tensor));
        Ok(tile)
    }

    pub fn store(&mut self, view: &Viewed, tile: &Masked) -> Result<()> {
        let positions = self.positions_of(view, "`store`")?;
        let (value, conditions) = self.operand(tile, &positions)?;
        let conditions = values_of(&conditions);
        let is_loaded = |coordinate: &Expr| coordinate.mentions(|var| matches!(var, Var::Value(_)));
        let may_repeat = view.may_repeat || positions.arrangement.coordinates.iter().any(is_loaded);
        let effect = if may_repeat { Effect::Scatter } else { Effect::Store };
        let (skipping, zeroing) = match view.indexed || positions.arrangement.looks_up {
            true => (&conditions[..], &[][..]),
            false => (&[][..], &conditions[..]),
        };
        let access = self.access(view, &positions, effect, skipping)?;
        let zero = self.builder.constant(self.builder.dtype(value), 0, &[]);
        let value = self.fill(value, zeroing, zero);
        self.check_write_indices(&positions, std::slice::from_ref(tile));
        if may_repeat || view.gathered.is_some() {
            self.check_scatter(&positions, &access, value);
        }
        self.mark_written(&positions, &access);
        self.builder.store(access, value);
        Ok(())
    }

    /// Gives the old values, which exist where the operation took place.
    pub fn atomic(&mut self, op: AtomicOp, view: &Viewed, operands: &[Masked]) -> Result<Masked> {
        let positions = self.positions_of(view, "an atomic")?;
        let (mut values, mut tested) = (Vec::new(), Vec::new());
        for operand in operands {
            let (value, conditions) = self.operand(operand, &positions)?;
            values.push(value);
            tested.extend(conditions);
        }
        let access =
            self.access(view, &positions, Effect::Atomic, &values_of(&tested))?.simplified();
        let frame = positions.frame();
        let mut edges = Vec::new();
        for guard in &access.guards {
            let holds = self.element_test(guard, &positions.shape);
            for (place, edge) in positions.arrangement.conditions.iter().enumerate() {
                if edge.tests().contains(guard) {
                    edges.push(self.edge(holds, place, &positions));
                }
            }
        }
        // The guards may imply a condition of an operand, and yet involve other axes. Each keeps its causes, since a
        // reduction may consume any of them.
        let known = causes_of(tested.iter().chain(&edges));
        let mut implied = Vec::new();
        for operand in operands {
            implied.extend(causes_of(&self.conditions_in(operand, &frame)));
        }
        implied
            .retain(|cause| !known.iter().any(|it| it.holds == cause.holds && it.outlasts(cause)));
        let mut conditions = tested;
        conditions.extend(edges.into_iter().map(|edge| edge.implying(implied.clone())));
        for mask in self.program("an atomic")?.element_masks.clone() {
            conditions.push(self.condition(
                mask.value,
                self.unstretched(&mask, &frame),
                &mask.dependence,
            ));
        }
        self.check_write_indices(&positions, operands);
        self.check_atomic_is_written(&positions, &access);
        let ty = self.builder.ty(values[0]).clone();
        let old = self.push(Op::Atomic(op, access, values), &[ty])[0];
        Ok(self.masked(old, &frame, conditions))
    }

    /// A tile to be written, and those of its conditions that the destination's do not imply.
    fn operand(&mut self, tile: &Masked, positions: &Positions) -> Result<(Value, Vec<Condition>)> {
        let value = self.broadcast(tile, &positions.shape)?.value;
        let guards = positions.arrangement.guards();
        let mut is_guarded = |test: Value, speculating| {
            let shape = self.builder.shape(test);
            let aligned = [vec![1.into(); positions.shape.len() - shape.len()], shape].concat();
            let aligned =
                self.builder.speculate_if(speculating, |builder| builder.broadcast(test, &aligned));
            matches!(self.builder.definition(aligned), Some(Op::Test(test)) if test.follows_from(&guards))
        };
        let mut unguarded = Vec::new();
        for condition in &tile.conditions {
            let implying = implying_all(condition.causes.iter()).filter(|_| condition.derived);
            if !is_guarded(condition.holds, condition.derived)
                && !implying.is_some_and(|tests| tests.iter().all(|&test| is_guarded(test, true)))
            {
                unguarded.push(condition.clone());
            }
        }
        let tile = Masked { conditions: unguarded, ..tile.clone() };
        Ok((value, self.conditions_in(&tile, &positions.frame())))
    }

    /// Records a use of the view's elements. A write skips elements where one of `conditions` fails.
    fn access(
        &mut self,
        view: &Viewed,
        positions: &Positions,
        effect: Effect,
        conditions: &[Value],
    ) -> Result<Access> {
        let Positions { arrangement, shape, .. } = positions;
        let site = self.site;
        if effect != Effect::Load {
            self.loops.note_write(arrangement.tensor);
        }
        let program = self.program("an access")?;
        let mut conditions = conditions.to_vec();
        if effect != Effect::Load {
            conditions.extend(program.element_masks.iter().map(|mask| mask.value));
        }
        let unique = |root: &usize| {
            let root = &program.roots[*root];
            view.walked && root.hazards.is_empty() && root.lookups.is_empty()
        };
        let mut access = Access {
            owner: view.root.filter(unique),
            scatters: effect == Effect::Scatter,
            ..arrangement.access()
        };
        let informed =
            Access { guards: [&access.guards[..], &arrangement.known].concat(), ..access.clone() };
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

    /// Gives the tile, and its value as it was loaded, before any padding.
    fn read(&mut self, positions: &Positions, access: Access) -> (Masked, Value) {
        let Positions { arrangement, shape, .. } = positions;
        let dtype = self.signature.tensors[arrangement.tensor].dtype;
        let load = self.builder.load(access, TileType::new(dtype, shape));
        let mut value = load;
        let mut conditions = Vec::new();
        for (place, condition) in arrangement.conditions.iter().enumerate() {
            match condition {
                // What lies past a tile's extent is padding, which the user cannot observe.
                arrange::Condition::Exists(test) if self.is_tile_extent(test, shape) => {}
                arrange::Condition::Exists(test) => {
                    let holds = self.element_test(test, shape);
                    conditions.push(self.edge(holds, place, positions));
                }
                arrange::Condition::Inside { tests, fill } => {
                    let tests: Vec<_> =
                        tests.iter().map(|test| self.element_test(test, shape)).collect();
                    let inside = self.builder.all(&tests);
                    let fill = self.builder.number(dtype, *fill);
                    value = self.builder.select(inside, value, fill);
                    let padding = self.builder.map(Operator::Not, &[inside]);
                    let axes = self.edge(padding, place, positions).causes[0].axes;
                    for earlier in &mut conditions {
                        earlier.holds = self.builder.map(Operator::Or, &[earlier.holds, padding]);
                        let excused = |cause: &Cause| {
                            let holds = self.speculate(Operator::Or, &[cause.holds, padding]);
                            cause.weakened(holds, axes)
                        };
                        earlier.causes = earlier.causes.iter().map(excused).collect();
                    }
                }
            }
        }
        (self.masked(value, &positions.frame(), conditions), load)
    }

    /// The condition at this place in a view's list, as a condition of the tile.
    fn edge(&mut self, holds: Value, place: usize, positions: &Positions) -> Condition {
        let (axes, dependence) = positions.ancestry.among(|lineage| {
            lineage.conditions.contains(&place)
                || lineage
                    .entries
                    .iter()
                    .any(|&lookup| positions.arrangement.names_entry(place, lookup))
        });
        let missing = positions.ancestry.missing.iter().filter(|(failing, _)| *failing == place);
        self.condition(holds, axes, &dependence).implying(missing.map(|(_, cause)| cause.clone()))
    }

    fn is_tile_extent(&self, test: &Expr, shape: &[Expr]) -> bool {
        self.builder
            .element_indices(shape)
            .iter()
            .zip(shape)
            .any(|(index, extent)| extent - index - 1 == *test)
    }

    /// Loads each table entry whose place has become known, for the elements of `shape`. In checked mode,
    /// those that are indices join `indices`.
    pub(super) fn resolve(
        &mut self,
        arrangement: &mut Arrangement,
        shape: &[Expr],
        indices: &mut ViewIndices,
    ) {
        let open = |var| matches!(var, Var::Position(_) | Var::Lookup(_));
        while let Some(ready) = (arrangement.lookups.iter())
            .position(|lookup| self.program.is_some() && !lookup.table.mentions(open))
        {
            let lookup = arrangement.lookups.remove(ready);
            let mut access = lookup.table.access();
            let shape =
                self.builder.narrowest(shape, access.coordinates.iter().chain(&access.guards));
            let elements = self.builder.element_indices(&shape);
            access
                .guards
                .extend(shape.iter().zip(elements).map(|(extent, index)| extent - index - 1));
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
            let rank = shape.len();
            let positions =
                Positions { arrangement: lookup.table, shape, ancestry: Ancestry::default() };
            let (entry, _) = self.read(&positions, access);
            let symbol = self.symbol_of(&entry, rank, &lookup.lower, &lookup.upper);
            if self.checks.is_some() {
                let places = 0..arrangement.conditions.len();
                let involved = places.filter(|&place| arrangement.names_entry(place, lookup.var));
                indices.push(&entry, &symbol, lookup.range, involved.collect());
            }
            arrangement.enter(lookup.var, &symbol);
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
