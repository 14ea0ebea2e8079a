//! Chooses a layout for each tile, and for each access.
//!
//! Tiles that meet in element-wise statements or in a loop's state form a group with one layout. `dot`s choose
//! first, and then the largest group, for its loads and stores. Each layout propagates through remaps and
//! reductions to the groups around it, so that those need no layout conversion.
//!
//! Values that are [rematerialised](super::rematerialised) belong to no group.

use std::cmp::Reverse;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::mma::{Dots, OperandSource};
use super::rematerialised;
use crate::element::DType;
use crate::ir::{AtomicOp, Contiguity, Op, Program, Statement, StatementId, Value, named_values};
use crate::layout::{Affine, Layout, LinearMap, Points, Preference, bits};
use crate::target::{Arch, Feature, MmaKind, WARP};

/// A thread unpacks at most 2 to this many elements from one vector.
const MAX_UNPACKED_BITS: usize = 5;

/// Bytes that memory moves at once. A warp that touches fewer in one piece wants another layout.
pub const SECTOR_BYTES: usize = 32;

const WIDEST_VECTOR_BYTES: usize = 16;

/// The layouts of what one group of warps runs.
pub struct Layouts {
    pub program: Rc<Program>,
    warps: usize,
    is_rematerialised: Vec<bool>,
    /// Each value's parent in a union-find forest of groups.
    parents: Vec<Value>,
    /// By the root of each group.
    layouts: Vec<Option<Rc<Layout>>>,
    accesses: FxHashMap<StatementId, AccessLayout>,
}

/// The layout in which a statement touches memory, and the vectors that it allows there.
#[derive(Clone)]
pub struct AccessLayout {
    pub layout: Rc<Layout>,
    pub contiguity: Contiguity,
}

impl AccessLayout {
    /// Whether its vectors of elements of `size` bytes are narrower than the widest.
    pub fn is_narrow(&self, size: usize) -> bool {
        self.contiguity.width * size < WIDEST_VECTOR_BYTES
    }

    /// The bits of a thread's number that choose among neighbours within a sector's length.
    pub fn thread_bits_in_sector(&self, size: usize) -> u64 {
        let along = bits(self.layout.tile.axis(self.contiguity.axis));
        let near: u64 = along.take((SECTOR_BYTES / size).ilog2() as usize).sum();
        let columns = self.layout.spread.threads.columns().iter().enumerate();
        columns.filter(|&(_, column)| column & near != 0).map(|(bit, _)| 1 << bit).sum()
    }
}

/// Lists, by the root of a group.
type ByGroup<T> = FxHashMap<Value, Vec<T>>;

/// The layout of `from`, sent through `map`, suits `to`.
struct Edge {
    from: Value,
    to: Value,
    map: Affine,
}

/// What an access would like its tile's layout to be.
struct Vote {
    tile: Value,
    contiguity: Contiguity,
    /// Of an element, in bytes.
    size: usize,
    /// Whether it is an atomic that has no vectors. It then narrows no other access.
    is_scalar: bool,
}

impl Layouts {
    /// With `reloads_indices`, small tables of indices are rematerialised.
    pub fn new(
        program: &Rc<Program>,
        warps: usize,
        dots: &Dots,
        arch: Arch,
        reloads_indices: bool,
    ) -> Layouts {
        let count = program.function.types.len();
        let mut layouts = Layouts {
            program: program.clone(),
            warps,
            is_rematerialised: rematerialised::find(&program.function, reloads_indices),
            parents: (0..count).map(Value).collect(),
            layouts: vec![None; count],
            accesses: FxHashMap::default(),
        };
        let statements = program.function.statements();
        statements.iter().for_each(|statement| layouts.unite(statement));
        // A parent comes before its children, so one pass makes every parent a root.
        for value in 0..count {
            layouts.parents[value] = layouts.parents[layouts.parents[value].0];
        }
        let mut edges = ByGroup::default();
        for edge in statements.iter().flat_map(|statement| layouts.edges(statement)) {
            edges.entry(layouts.group(edge.from)).or_default().push(edge);
        }
        let uses = program.function.use_counts();
        let votes: Vec<_> =
            statements.iter().map(|statement| layouts.vote(statement, &uses, arch)).collect();
        let has_dots = dots.iter().next().is_some();
        if has_dots {
            layouts.lay_out_dots(dots, &edges);
            statements.iter().for_each(|statement| layouts.lay_out_beside_dots(statement, &edges));
        }
        layouts.lay_out_the_rest(&statements, &votes, &edges);
        for (statement, vote) in
            statements.iter().zip(&votes).filter(|(statement, _)| statement.op.access().is_some())
        {
            let access = layouts.lay_out_access(accessed(statement), vote.as_ref(), has_dots);
            layouts.accesses.insert(statement.id, access);
        }
        layouts
    }

    pub fn is_rematerialised(&self, value: Value) -> bool {
        self.is_rematerialised[value.0]
    }

    pub fn layout(&self, value: Value) -> Rc<Layout> {
        self.layouts[self.group(value).0].clone().unwrap_or_else(|| self.coalesced(value, &[]))
    }

    pub fn scalar_layout(&self) -> Rc<Layout> {
        let preference = Preference { axis: 0, width: 1, reduces: false };
        Rc::new(Layout::coalesced(Points::new(Vec::new()), self.warps, preference))
    }

    pub fn access(&self, statement: &Statement) -> &AccessLayout {
        &self.accesses[&statement.id]
    }

    /// Lays out the accumulators, and then the left operands that tensor cores take from registers.
    fn lay_out_dots(&mut self, dots: &Dots, edges: &ByGroup<Edge>) {
        for dot in dots.iter() {
            self.propagate(dot.result, Layout::clone(&dot.layout), edges);
        }
        for dot in dots
            .iter()
            .filter(|dot| dot.kind != MmaKind::Fma && dot.left.source != OperandSource::Temporary)
        {
            self.propagate(dot.left.value, dot.operand_layout(0), edges);
        }
    }

    /// A barrier would make the warpgroups wait for each other, so a transpose stays in the threads that have its
    /// source, and each warp reduces a small mask by itself.
    fn lay_out_beside_dots(&mut self, statement: &Statement, edges: &ByGroup<Edge>) {
        let program = self.program.clone();
        let Some(&result) = statement.results.first() else { return };
        if let Some(source) = program.function.transposed(result, &statement.op)
            && let Some(layout) = self.layouts[self.group(source).0].clone()
        {
            let flip = |&bit: &u64| {
                self.points(result).point(&[1, 0].map(|axis| layout.tile.coordinate(bit, axis)))
            };
            let threads =
                LinearMap::new(layout.spread.threads.columns().iter().map(flip).collect());
            Layout::new(self.points(result), threads)
                .into_iter()
                .for_each(|flipped| self.propagate(result, flipped, edges));
        }
        if let Op::Reduce { axis, inputs, .. } = &statement.op
            && inputs.iter().all(|&input| self.is_rematerialised(input))
            && program.function.ty(inputs[0]).elements() <= rematerialised::MAX_INDICES
        {
            let in_warp = Layout::coalesced(
                self.points(inputs[0]),
                1,
                Preference { axis: *axis, width: 8, reduces: true },
            );
            self.propagate(inputs[0], in_warp.replicated(self.warps), edges);
        }
    }

    /// Gives the remaining groups, from the largest down, the layouts that suit their accesses.
    fn lay_out_the_rest(
        &mut self,
        statements: &[&Statement],
        votes: &[Option<Vote>],
        edges: &ByGroup<Edge>,
    ) {
        let program = self.program.clone();
        let ty = |value| program.function.ty(value);
        let mut votes_by_group = ByGroup::default();
        for vote in votes.iter().flatten() {
            votes_by_group.entry(self.group(vote.tile)).or_default().push(vote);
        }
        let reduction = |statement: &&Statement| match &statement.op {
            Op::Reduce { axis, inputs, .. } => Some((*axis, ty(inputs[0]).extents())),
            _ => None,
        };
        let reductions: FxHashSet<_> = statements.iter().filter_map(reduction).collect();
        let mut tiles: Vec<_> =
            statements.iter().flat_map(|statement| &statement.results).copied().collect();
        tiles.retain(|&tile| !self.is_rematerialised(tile));
        // Among equals the last goes first, since layouts propagate from results to their sources.
        tiles.sort_by_key(|&tile| Reverse((ty(tile).elements(), tile)));
        for tile in tiles {
            let group = self.group(tile);
            if self.layouts[group.0].is_none() {
                let mut preference =
                    self.preference(tile, votes_by_group.get(&group).map_or(&[], Vec::as_slice));
                let unpacked = self.unpacked_width(tile, preference.axis, edges, &votes_by_group);
                preference.width = preference.width.max(unpacked);
                // A tile that is reduced across its rows too keeps each column in one thread.
                let extents = ty(tile).extents();
                let axes = (0..extents.len())
                    .filter(|&axis| reductions.contains(&(axis, extents.clone())));
                preference.reduces = axes.eq([preference.axis]);
                self.propagate(
                    tile,
                    Layout::coalesced(self.points(tile), self.warps, preference),
                    edges,
                );
            }
        }
    }

    /// If neighbours along an axis are unpacked from one element of a load, how many come from one of its vectors.
    fn unpacked_width(
        &self,
        tile: Value,
        axis: usize,
        edges: &ByGroup<Edge>,
        votes: &ByGroup<&Vote>,
    ) -> usize {
        // For a group that the tile comes from, what the lowest bits along the axis are there.
        let mut pending = vec![(
            self.group(tile),
            Vec::from_iter(bits(self.points(tile).axis(axis)).take(MAX_UNPACKED_BITS)),
        )];
        let mut seen = FxHashSet::default();
        let mut widest = 1;
        while let Some((group, images)) = pending.pop() {
            let shared = images.iter().take_while(|&&image| image == 0).count();
            for vote in votes.get(&group).into_iter().flatten().filter(|_| shared > 0) {
                let vector = bits(self.points(vote.tile).axis(vote.contiguity.axis))
                    .take(vote.contiguity.width.ilog2() as usize);
                let in_vector =
                    vector.zip(&images[shared..]).take_while(|(bit, image)| bit == *image).count();
                widest = widest.max(if in_vector > 0 { 1 << (shared + in_vector) } else { 1 });
            }
            for edge in edges
                .get(&group)
                .into_iter()
                .flatten()
                .filter(|edge| seen.insert(self.group(edge.to)))
            {
                pending.push((
                    self.group(edge.to),
                    images.iter().map(|&image| edge.map.linear.apply(image)).collect(),
                ));
            }
        }
        widest
    }

    /// An access uses its tile's layout, unless that is uncoalesced and a conversion is affordable.
    fn lay_out_access(&self, tile: Value, vote: Option<&Vote>, has_dots: bool) -> AccessLayout {
        let mut layout = self.layout(tile);
        let Some(vote) = vote else {
            return AccessLayout { layout, contiguity: Contiguity { axis: 0, width: 1 } };
        };
        let Contiguity { axis, width } = vote.contiguity;
        let sector = (SECTOR_BYTES / vote.size).min(layout.tile.extents()[axis]);
        let is_uncoalesced = layout.runs(axis).1 < sector && layout.spread.replica_bits() == 0;
        // Beside `dot`s, shared memory has no room for the conversion.
        if is_uncoalesced && !has_dots || self.is_rematerialised(tile) {
            layout = self.coalesced(tile, &[vote]);
        }
        let width = width.min(layout.runs(axis).0);
        AccessLayout { layout, contiguity: Contiguity { axis, width } }
    }

    fn coalesced(&self, tile: Value, votes: &[&Vote]) -> Rc<Layout> {
        Rc::new(Layout::coalesced(self.points(tile), self.warps, self.preference(tile, votes)))
    }

    /// Puts the values that a statement needs in one layout into one group.
    fn unite(&mut self, statement: &Statement) {
        let results = &statement.results;
        match &statement.op {
            Op::Map(_, operands) | Op::Atomic(_, _, operands) => {
                operands.iter().for_each(|&operand| self.join(results[0], operand))
            }
            Op::Dot { operands: [.., addend], .. } => self.join(results[0], *addend),
            Op::Reduce { inputs, .. } => {
                inputs.iter().for_each(|&input| self.join(inputs[0], input))
            }
            Op::For { initial, body, .. } | Op::While { initial, body } => {
                [initial, &body.parameters, &body.yields]
                    .into_iter()
                    .for_each(|set| self.join_all(results, set));
            }
            Op::If { then, otherwise, .. } => {
                [then, otherwise].into_iter().for_each(|side| self.join_all(results, &side.yields));
            }
            _ => {}
        }
    }

    fn join_all(&mut self, a: &[Value], b: &[Value]) {
        a.iter().zip(b).for_each(|(&a, &b)| self.join(a, b));
    }

    fn join(&mut self, a: Value, b: Value) {
        if !self.is_rematerialised(a) && !self.is_rematerialised(b) {
            let roots = [self.group(a), self.group(b)];
            let root = roots[0].min(roots[1]);
            for member in [a, b, roots[0], roots[1]] {
                self.parents[member.0] = root;
            }
        }
    }

    fn group(&self, mut value: Value) -> Value {
        while self.parents[value.0] != value {
            value = self.parents[value.0];
        }
        value
    }

    fn edges(&self, statement: &Statement) -> Vec<Edge> {
        let projected = |from: Value, to: Value| Edge {
            from,
            to,
            map: self.points(from).projection(&self.points(to)),
        };
        let mut edges = Vec::new();
        match &statement.op {
            Op::Reduce { inputs, .. } => {
                edges.extend(statement.results.iter().map(|&to| projected(inputs[0], to)))
            }
            Op::Remap(to, coordinates) => {
                let (from, to) = (statement.results[0], *to);
                edges.extend(
                    self.points(from).affine(coordinates, &self.points(to)).map(|map| Edge {
                        from,
                        to,
                        map,
                    }),
                );
            }
            _ => {}
        }
        if statement.op.access().is_some() || matches!(statement.op, Op::Remap(..)) {
            let named = statement.op.exprs().into_iter().flat_map(named_values);
            edges.extend(named.map(|to| projected(accessed(statement), to)));
        }
        edges
    }

    fn vote(&self, statement: &Statement, uses: &[usize], arch: Arch) -> Option<Vote> {
        let access = statement.op.access()?;
        let tile = accessed(statement);
        let ty = self.program.function.ty(tile);
        let mut contiguity = self.program.contiguity(access, ty)?;
        let mut is_scalar = false;
        if let Op::Atomic(op, ..) = statement.op {
            let has_vectors = arch.has(Feature::VectorReduction)
                && matches!(ty.dtype, DType::F16 | DType::BF16 | DType::F32);
            is_scalar = !has_vectors || op != AtomicOp::Add || uses[tile.0] > 0;
            contiguity.width = if is_scalar { 1 } else { contiguity.width };
        }
        Some(Vote { tile, contiguity, size: ty.dtype.size(), is_scalar })
    }

    fn preference(&self, tile: Value, votes: &[&Vote]) -> Preference {
        let extents = self.program.function.ty(tile).extents();
        let weight = |&axis: &usize| {
            let along = votes.iter().filter(|vote| vote.contiguity.axis == axis);
            (along.map(|vote| vote.size).sum::<usize>(), extents[axis] > 1)
        };
        let axis = (0..extents.len()).max_by_key(weight).unwrap_or(0);
        let along = || votes.iter().filter(|vote| vote.contiguity.axis == axis);
        // Under a wider run, an access that cannot be as wide would leave gaps between the lanes.
        let narrow = along().filter(|vote| {
            vote.contiguity.width * vote.size < WIDEST_VECTOR_BYTES && !vote.is_scalar
        });
        let width = |vote: &&Vote| vote.contiguity.width;
        let width = narrow.map(width).min().or(along().map(width).max()).unwrap_or(4);
        Preference { axis, width, reduces: false }
    }

    /// Gives a group a layout, and its neighbours the layouts that follow from that, unless those would make
    /// threads hold too many copies.
    fn propagate(&mut self, tile: Value, layout: Layout, edges: &ByGroup<Edge>) {
        let mut pending = vec![(tile, layout)];
        while let Some((tile, layout)) = pending.pop() {
            let group = self.group(tile);
            if self.layouts[group.0].is_some() {
                continue;
            }
            for edge in edges.get(&group).into_iter().flatten() {
                let elements = self.program.function.ty(edge.to).elements();
                let affordable =
                    layout.spread.points.len().max(2 * elements.div_ceil(WARP * self.warps));
                let implied = layout.through(&edge.map, self.points(edge.to));
                let implied = implied.filter(|implied| implied.spread.points.len() <= affordable);
                pending.extend(implied.map(|implied| (edge.to, implied)));
            }
            self.layouts[group.0] = Some(Rc::new(layout));
        }
    }

    fn points(&self, value: Value) -> Points {
        Points::new(self.program.function.ty(value).extents())
    }
}

/// The tile that a statement makes or stores.
pub fn accessed(statement: &Statement) -> Value {
    match statement.op {
        Op::Store(_, value) => value,
        _ => statement.results[0],
    }
}
