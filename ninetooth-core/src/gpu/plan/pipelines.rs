//! Chooses the loads that producers make ahead of their use, and groups those that are needed together.
//!
//! A group is a pipeline: a circular buffer of stages in shared memory. Each stage has room for one tile of each
//! load, and two mbarriers, "full" and "empty". A GEMM has one pipeline, with a tile of each operand in a stage.
//! Attention has three: the queries, once for each program, and the keys and the values, in the loop.

use std::fmt;

use super::pages::Pages;
use super::require;
use super::slice::slice;
use super::tma::{NoTma, TmaAccess};
use super::windows::Windows;
use crate::ir::{
    Access, Block, Function, IndexWidth, Op, Program, Statement, StatementId, Value, named_values,
};
use crate::layout::{Points, SwizzledLayout};
use crate::symbolic::{Expr, Symbol, Var};
use crate::target::{Arch, Feature};

/// A load that is no operand of a `dot` is worth a pipeline of its own from this many bytes on.
const LARGE_BYTES: usize = 1024;

/// A side load, such as that of scales, shares the stage of larger tiles. It has at least so many elements, and at
/// most so many bytes.
const MIN_SIDE_ELEMENTS: usize = 16;
const MAX_SIDE_BYTES: usize = 2048;

pub struct Pipeline {
    /// In the program's order.
    pub loads: Vec<PipelinedLoad>,
    /// Consumers acquire a stage before the first statement, and release it after the last.
    pub first_use: StatementId,
    pub last_use: StatementId,
    pub in_loop: bool,
}

/// A tile that producers load into shared memory.
pub struct PipelinedLoad {
    pub statement: StatementId,
    pub value: Value,
    pub layout: SwizzledLayout,
    /// The bytes that a thread can fetch at once.
    pub vector_bytes: usize,
    pub tma: Result<TmaAccess, NoTma>,
    /// Where that is refused, a way in which TMA can still load most tiles.
    pub partial_tma: Option<PartialTma>,
    /// Whether all blocks of a cluster load the same tile, so that each fetches its share for all.
    pub multicast: bool,
    pub is_operand: bool,
    /// If anything but a `dot` reads it, the statement before which consumers copy it to registers.
    pub read_at: Option<StatementId>,
    /// An earlier load of the pipeline whose transpose this is. They then share their place in a stage.
    pub transpose_of: Option<Value>,
}

/// Whether TMA can load a tile is decided at run time. The producers' threads copy those that it cannot.
pub enum PartialTma {
    Windows(Windows),
    Pages(Pages),
}

/// Why the load of a `dot`'s operand is made by the consumers, who then wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotPipelined {
    Yielded,
    Dependent,
    UsedAsAddress,
}

impl PartialTma {
    /// Threads copy only the last tile of a paged sequence, so they can afford to wait for it, and to make the proxy
    /// fence themselves. They may copy every tile of a convolution.
    pub fn needs_consumer_fence(&self) -> bool {
        matches!(self, PartialTma::Windows(_))
    }
}

impl PipelinedLoad {
    /// Whether threads write it in a way that `wgmma` sees only after a proxy fence.
    pub fn needs_consumer_fence(&self) -> bool {
        self.is_operand
            && self.tma.is_err()
            && self.partial_tma.as_ref().is_none_or(PartialTma::needs_consumer_fence)
    }

    fn is_side_load(&self) -> bool {
        !self.is_operand && self.layout.bytes <= MAX_SIDE_BYTES
    }

    /// Whether TMA loads any of its tiles.
    pub fn has_tma(&self) -> bool {
        self.tma.is_ok() || self.partial_tma.is_some()
    }

    /// Whether it has two halves that are each a whole number of swizzle periods.
    pub fn can_multicast(&self) -> bool {
        self.tma.is_ok() && self.layout.rows().is_multiple_of(16)
    }
}

impl Pipeline {
    /// The loads that have a place of their own in a stage.
    pub fn fetched(&self) -> impl Iterator<Item = &PipelinedLoad> {
        self.loads.iter().filter(|load| load.transpose_of.is_none())
    }

    pub fn stage_bytes(&self) -> usize {
        self.fetched().map(|load| load.layout.bytes).sum()
    }

    /// Of a load's tile within a stage.
    pub fn offset(&self, load: &PipelinedLoad) -> usize {
        let value = load.transpose_of.unwrap_or(load.value);
        self.fetched()
            .take_while(|earlier| earlier.value != value)
            .map(|earlier| earlier.layout.bytes)
            .sum()
    }

    /// Whether one warp can fill it: threads copy nothing but side loads.
    pub fn needs_one_warp(&self) -> bool {
        self.loads.iter().all(|load| load.tma.is_ok() || load.is_side_load()) && self.has_tma()
    }

    pub fn is_all_tma(&self) -> bool {
        self.loads.iter().all(|load| load.tma.is_ok())
    }

    pub fn has_tma(&self) -> bool {
        self.loads.iter().any(PipelinedLoad::has_tma)
    }
}

#[derive(Default)]
pub struct Found {
    pub pipelines: Vec<Pipeline>,
    /// The loads that would have been worth pipelining.
    pub refused: Vec<(StatementId, NotPipelined)>,
}

pub fn find(program: &Program, arch: Arch, width: &IndexWidth) -> Found {
    let function = &program.function;
    if !arch.has(Feature::AsyncCopy) || !function.has_dot() {
        return Found::default();
    }
    let mut operand_uses = vec![0; function.types.len()];
    for statement in function.statements() {
        if let Op::Dot { operands: [a, b, _], .. } = statement.op {
            [a, b].iter().for_each(|operand| operand_uses[operand.0] += 1);
        }
    }
    let uses = function.use_counts();
    let definitions = function.definitions();
    let mut finder =
        Finder { program, arch, width, definitions, operand_uses, uses, found: Found::default() };
    finder.visit(&function.body, false);
    finder.found
}

/// The number of the pipeline that loads a `dot`'s right operand, if any does.
pub fn of_right_operand(pipelines: &[Pipeline], right: Value) -> Option<usize> {
    pipelines.iter().position(|pipeline| pipeline.loads.iter().any(|load| load.value == right))
}

/// What the producers run.
pub fn producer_function(function: &Function, pipelines: &[Pipeline]) -> Function {
    let loads: Vec<_> =
        pipelines.iter().flat_map(Pipeline::fetched).map(|load| load.value).collect();
    Function { types: function.types.clone(), body: slice(function, &loads).unwrap_or_default() }
}

struct Finder<'a> {
    program: &'a Program,
    arch: Arch,
    width: &'a IndexWidth,
    definitions: Vec<Option<&'a Op>>,
    /// For each value, its uses as an operand of a `dot`, and all its uses.
    operand_uses: Vec<usize>,
    uses: Vec<usize>,
    found: Found,
}

/// Loads that are live together, from one place among a block's statements to another.
struct Group {
    first: usize,
    last: usize,
    /// Each with its own place.
    loads: Vec<(usize, PipelinedLoad)>,
}

impl Group {
    /// Consumers must not wait for a load that the producers reach only after a loop, or after other loads in a
    /// branch.
    fn can_join(&self, other: &Group, statements: &[Statement]) -> bool {
        let places = || self.loads.iter().chain(&other.loads).map(|&(place, _)| place);
        let last_load = places().max().unwrap_or(0);
        let mut is_straight = true;
        for statement in &statements[self.first.min(other.first).min(last_load)..last_load] {
            for block in statement.op.blocks() {
                is_straight &= !matches!(statement.op, Op::For { .. } | Op::While { .. });
                block.walk(&mut |inner| is_straight &= inner.op.is_pure());
            }
        }
        is_straight
    }

    fn join(&mut self, other: Group) {
        self.first = self.first.min(other.first);
        self.last = self.last.max(other.last);
        self.loads.extend(other.loads);
        self.loads.sort_by_key(|&(place, _)| place);
    }

    fn has_only_side_loads(&self) -> bool {
        self.loads.iter().all(|(_, load)| load.is_side_load())
    }
}

impl Finder<'_> {
    fn visit(&mut self, block: &Block, in_loop: bool) {
        let statements = &block.statements;
        let mut groups: Vec<Group> = Vec::new();
        for (place, statement) in statements.iter().enumerate() {
            for inner in statement.op.blocks() {
                self.visit(inner, in_loop || matches!(statement.op, Op::For { .. }));
            }
            let Some(load) = self.pipelined(statement, block, in_loop) else { continue };
            let reads = |statement: &Statement| statement.uses().contains(&load.value);
            let Some(first) = statements.iter().position(reads) else { continue };
            // Only a `dot` reads the stage itself. Any other tile goes to registers at its first use.
            let last =
                statements.iter().rposition(reads).filter(|_| load.is_operand).unwrap_or(first);
            self.add(Group { first, last, loads: vec![(place, load)] }, &mut groups, statements);
        }
        attach_side_loads(&mut groups, block);
        self.found
            .pipelines
            .extend(groups.into_iter().map(|group| self::pipeline(group, statements, in_loop)));
    }

    /// Puts a group of one load with the load that it is the transpose of, or else with those that are live with it.
    fn add(&self, mut new: Group, groups: &mut Vec<Group>, statements: &[Statement]) {
        let form =
            |(place, load): &(usize, PipelinedLoad)| self.row_major(&statements[*place], load);
        let own = form(&new.loads[0]);
        let original = groups.iter().enumerate().find_map(|(index, group)| {
            let (_, load) = group.loads.iter().find(|load| own.is_some() && form(load) == own)?;
            group.can_join(&new, statements).then_some((index, load.value))
        });
        new.loads[0].1.transpose_of = original.map(|(_, value)| value);
        let overlaps = |group: &Group| {
            new.first <= group.last && group.first <= new.last && group.can_join(&new, statements)
        };
        match original.map(|(index, _)| index).or_else(|| groups.iter().position(overlaps)) {
            Some(index) => groups[index].join(new),
            None => groups.push(new),
        }
    }

    /// A load of a matrix, with its contiguous axis last. A tile and its transpose give the same.
    fn row_major(
        &self,
        statement: &Statement,
        load: &PipelinedLoad,
    ) -> Option<(Access, [usize; 2])> {
        let access = statement.op.access().filter(|_| load.layout.tile.rank() == 2)?;
        let extents = load.layout.tile.extents();
        let inner = load.layout.inner;
        let reorder = |exprs: &[Expr]| {
            let replace = |symbol: &Symbol| {
                let var = match symbol.var {
                    Var::Element(axis) => Var::Element(usize::from(axis == inner)),
                    Var::Value(value) if inner == 0 => {
                        Var::Value(self.transposed_source(Value(value))?.0)
                    }
                    _ => return None,
                };
                Some(Expr::symbol(var, &symbol.lower, &symbol.upper))
            };
            exprs.iter().map(|expr| expr.substitute(&replace)).collect()
        };
        let mut named = access.coordinates.iter().chain(&access.guards).flat_map(named_values);
        let is_known = |value| {
            inner == 1
                || self.program.function.ty(value).is_single()
                || self.transposed_source(value).is_some()
        };
        let reordered = Access {
            coordinates: reorder(&access.coordinates),
            guards: reorder(&access.guards),
            owner: None,
            ..*access
        };
        named.all(is_known).then(|| (reordered.simplified(), [extents[1 - inner], extents[inner]]))
    }

    fn transposed_source(&self, value: Value) -> Option<Value> {
        self.program.function.transposed(value, self.definitions[value.0]?)
    }

    fn pipelined(
        &mut self,
        statement: &Statement,
        block: &Block,
        in_loop: bool,
    ) -> Option<PipelinedLoad> {
        let (Op::Load(access), &[value]) = (&statement.op, &statement.results[..]) else {
            return None;
        };
        let ty = self.program.function.ty(value);
        let size = ty.dtype.size();
        let contiguity = self.program.contiguity(access, ty);
        let vector_bytes = size * contiguity.map_or(1, |along| along.width);
        let is_operand = self.operand_uses[value.0] > 0;
        let is_worthwhile = match ty.elements() * size {
            LARGE_BYTES.. if vector_bytes == 16 => true,
            // `cp.async` moves no less.
            ..=MAX_SIDE_BYTES => {
                vector_bytes >= 4
                    && ty.elements() >= MIN_SIDE_ELEMENTS
                    && !self.program.is_indirect(access)
            }
            _ => false,
        };
        let is_streamed =
            in_loop && block.has_dot() && is_worthwhile && (1..=2).contains(&ty.shape.len());
        if !is_operand && !is_streamed {
            return None;
        }
        if let Err(reason) = self.check(value, block) {
            // A table of indices is as well where it is.
            let is_missed = is_operand || reason != NotPipelined::UsedAsAddress;
            self.found.refused.extend(is_missed.then_some((statement.id, reason)));
            return None;
        }
        let last_long_axis =
            ty.extents().iter().rposition(|&extent| extent > 1).filter(|_| !is_operand);
        let inner = contiguity.map(|along| along.axis).or(last_long_axis).unwrap_or(1);
        let layout = SwizzledLayout::new(Points::new(ty.extents()), inner, size);
        let tma =
            TmaAccess::of(self.program, access, (&layout, layout.rows()), self.arch, self.width);
        let partial_tma = match tma {
            Ok(_) | Err(NoTma::Target) => None,
            _ if !is_operand => None,
            Err(NoTma::Indirect) => {
                Pages::of(self.program, access, &layout, self.width).map(PartialTma::Pages)
            }
            Err(_) => {
                Windows::of(self.program, access, &layout, self.width).map(PartialTma::Windows)
            }
        };
        Some(PipelinedLoad {
            statement: statement.id,
            value,
            tma,
            partial_tma,
            layout,
            vector_bytes,
            multicast: false,
            is_operand,
            // Its place is known once its group is.
            read_at: (self.uses[value.0] > self.operand_uses[value.0]).then_some(statement.id),
            transpose_of: None,
        })
    }

    fn check(&self, value: Value, block: &Block) -> Result<(), NotPipelined> {
        require(!block.yields.contains(&value), NotPipelined::Yielded)?;
        require(slice(&self.program.function, &[value]).is_some(), NotPipelined::Dependent)?;
        require(!self.is_address(value), NotPipelined::UsedAsAddress)
    }

    /// Whether an index map or a branch depends on a value, so that producers may need it themselves.
    fn is_address(&self, value: Value) -> bool {
        let mut derived = vec![value];
        self.program.function.statements().iter().any(|Statement { results, op, .. }| {
            let depends = op.operands().iter().any(|operand| derived.contains(operand));
            derived.extend(results.iter().filter(|_| depends && op.is_pure()));
            let mut named = op.exprs().into_iter().flat_map(named_values);
            named.any(|named| derived.contains(&named)) || depends && matches!(op, Op::If { .. })
        })
    }
}

/// Saves side loads a pipeline of their own, where they can join the group that is live nearest to them. If that
/// one is released before their first use, they are read earlier.
fn attach_side_loads(groups: &mut Vec<Group>, block: &Block) {
    let statements = &block.statements;
    // The stage of a `dot` that may be skewed holds nothing else.
    let is_open = |group: &Group| {
        block.chain().is_none_or(|[_, trailing]| !trailing.contains(&&statements[group.first]))
    };
    for mut side in groups.extract_if(.., |group| group.has_only_side_loads()).collect::<Vec<_>>() {
        let distance = |group: &&mut Group| {
            side.first.saturating_sub(group.last).max(group.first.saturating_sub(side.last))
        };
        match groups
            .iter_mut()
            .filter(|group| is_open(group) && group.can_join(&side, statements))
            .min_by_key(distance)
        {
            Some(group) => {
                side.last = group.last;
                group.join(side);
            }
            None => groups.push(side),
        }
    }
}

fn pipeline(
    Group { first, last, loads }: Group,
    statements: &[Statement],
    in_loop: bool,
) -> Pipeline {
    let with_read = |(_, load): (usize, PipelinedLoad)| {
        let reads = |statement: &&Statement| match &statement.op {
            Op::Dot { operands: [.., addend], .. } => *addend == load.value,
            _ => statement.uses().contains(&load.value),
        };
        let reader = statements[first..last].iter().find(reads).unwrap_or(&statements[last]);
        PipelinedLoad { read_at: load.read_at.map(|_| reader.id), ..load }
    };
    let loads = loads.into_iter().map(with_read).collect();
    Pipeline { loads, first_use: statements[first].id, last_use: statements[last].id, in_loop }
}

impl fmt::Display for NotPipelined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            NotPipelined::Yielded => {
                "the tile is carried to the next iteration or out of a branch: load it where it is used"
            }
            NotPipelined::Dependent => {
                "producers cannot run ahead to it: it is in a `while` loop, the kernel writes its tensor, or its \
                 place depends on a reduction, a `dot` or a value that a loop carries"
            }
            NotPipelined::UsedAsAddress => "an index or a branch depends on the tile",
        })
    }
}
