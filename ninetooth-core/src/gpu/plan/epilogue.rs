//! Which stores of a warp-specialised kernel go through shared memory.
//!
//! The lanes of a warp hold an accumulator in eight rows, so storing it as it stands is uncoalesced. Each warp
//! can instead write its part, one subtile after another, to buffers that it has to itself. From there a subtile
//! goes to memory by TMA, or else the warp reads it back along its rows. Warps never wait for each other.
//!
//! An atomic addition whose result is unused counts as a store here, since TMA can add a subtile to memory.

use std::fmt;
use std::rc::Rc;

use super::layouts::{AccessLayout, Layouts, SECTOR_BYTES};
use super::require;
use super::schedule::Schedule;
use super::tma::{NoTma, TMA_ALIGNMENT, TmaAccess};
use crate::element::DType;
use crate::ir::{Access, AtomicOp, Block, Contiguity, Op, Statement, StatementId, Value};
use crate::layout::{LANE_BITS, Layout, LinearMap, Points, Spread, SwizzledLayout, bits};
use crate::symbolic::{Expr, Symbol, Var};

/// The most bytes of a subtile.
pub const SUBTILE_BYTES: usize = 2048;

/// A store that goes through shared memory, if there is room.
pub struct Epilogue {
    pub statement: StatementId,
    pub value: Value,
    /// Of the tile that is stored.
    pub layout: Rc<Layout>,
    pub subtile: Rc<SwizzledLayout>,
    pub exit: Exit,
}

/// How a subtile gets from its buffer to global memory.
pub enum Exit {
    Tma(TmaAccess),
    /// The warp reads it back in a layout whose lanes are neighbours in memory, and stores that.
    Threads(AccessLayout),
}

/// Why a store does not use TMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoTmaStore {
    InLoop,
    Masked,
    Scatters,
    OtherAccess,
    Type(DType),
    Layout,
    RaggedRows,
    NegativeStart,
    NoRoom,
    Tma(NoTma),
}

#[derive(Default)]
pub struct Epilogues {
    pub stores: Vec<Epilogue>,
    /// The stores of matrices that do not use TMA.
    pub refused: Vec<(StatementId, NoTmaStore)>,
}

impl Epilogues {
    pub fn new(schedule: &Schedule, layouts: &Layouts) -> Epilogues {
        let mut epilogues = Epilogues::default();
        if !schedule.is_warp_specialised() {
            return epilogues;
        }
        epilogues.visit(schedule, layouts, &schedule.program.function.body, false);
        epilogues
    }

    fn visit(&mut self, schedule: &Schedule, layouts: &Layouts, block: &Block, in_loop: bool) {
        let function = &schedule.program.function;
        for statement in &block.statements {
            let repeats = matches!(statement.op, Op::For { .. } | Op::While { .. });
            for inner in statement.op.blocks() {
                self.visit(schedule, layouts, inner, in_loop || repeats);
            }
            let (access, value, is_ordered) = match &statement.op {
                Op::Store(access, value) => (access, *value, in_loop),
                Op::Atomic(AtomicOp::Add, access, operands)
                    if schedule.uses[statement.results[0].0] == 0 =>
                {
                    (access, operands[0], false)
                }
                _ => continue,
            };
            if function.ty(value).shape.len() == 2 {
                let outcome =
                    self.add(Candidate { schedule, layouts, statement, access, value, is_ordered });
                self.refused.extend(outcome.err().map(|reason| (statement.id, reason)));
            }
        }
    }

    /// Gives a store the best epilogue that it can have. An error says why that is not TMA.
    fn add(&mut self, store: Candidate<'_>) -> Result<(), NoTmaStore> {
        let Candidate { schedule, layouts, statement, access, value, .. } = store;
        let program = &schedule.program;
        // The mask is made again in the layout of the store.
        require(
            access.mask.is_none_or(|mask| layouts.is_rematerialised(mask)),
            NoTmaStore::Masked,
        )?;
        // TMA stores are not ordered with the accesses of threads.
        let may_meet = |other: &&Statement| match (&other.op, other.op.access()) {
            (_, Some(own)) if other.id == statement.id || own.tensor != access.tensor => false,
            (Op::Store(own, _), _) => !are_apart(access, own),
            (_, own) => own.is_some(),
        };
        require(!program.function.statements().iter().any(may_meet), NoTmaStore::OtherAccess)?;

        let ty = program.function.ty(value);
        let size = ty.dtype.size();
        let direct = layouts.access(statement);
        let subtile = Rc::new(
            subtile(&direct.layout, direct.contiguity.axis, size).ok_or(NoTmaStore::Layout)?,
        );
        let (exit, outcome) = match store.by_tma(&subtile) {
            Ok(tma) => (Some(Exit::Tma(tma)), Ok(())),
            Err(reason) => {
                let is_worthwhile =
                    matches!(statement.op, Op::Store(..)) && is_uncoalesced(direct, size);
                let legal = program.contiguity(access, ty).filter(|_| is_worthwhile);
                (
                    legal
                        .and_then(|legal| along_rows(&direct.layout, &subtile, legal))
                        .map(Exit::Threads),
                    Err(reason),
                )
            }
        };
        let layout = direct.layout.clone();
        self.stores.extend(exit.map(|exit| Epilogue {
            statement: statement.id,
            value,
            layout,
            subtile,
            exit,
        }));
        outcome
    }
}

/// Whether all the elements of one access come before all those of another, along some dimension of their tensor.
fn are_apart(a: &Access, b: &Access) -> bool {
    let renamed = |symbol: &Symbol| match symbol.var {
        Var::Element(axis) => Some(Expr::symbol(Var::Local(axis), &symbol.lower, &symbol.upper)),
        _ => None,
    };
    let varies = |expr: &Expr| expr.mentions(|var| matches!(var, Var::Counter(_) | Var::Value(_)));
    a.coordinates.iter().zip(&b.coordinates).any(|(a, b)| {
        let distance = b.substitute(&renamed) - a;
        !varies(&distance)
            && [&distance - 1, -&distance - 1].iter().any(Expr::is_non_negative)
            && !a.mentions(|var| matches!(var, Var::Counter(_)))
    })
}

/// A store of a matrix.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    schedule: &'a Schedule,
    layouts: &'a Layouts,
    statement: &'a Statement,
    access: &'a Access,
    value: Value,
    /// Whether it repeats, and must happen in order.
    is_ordered: bool,
}

impl Candidate<'_> {
    fn by_tma(self, subtile: &SwizzledLayout) -> Result<TmaAccess, NoTmaStore> {
        let Candidate { schedule: Schedule { program, arch, width, .. }, access, .. } = self;
        let ty = program.function.ty(self.value);
        require(!program.is_indirect(access), NoTmaStore::Scatters)?;
        require(access.mask.is_none(), NoTmaStore::Masked)?;
        require(!self.is_ordered, NoTmaStore::InLoop)?;
        let can_add = matches!(ty.dtype, DType::F16 | DType::BF16 | DType::F32)
            || ty.dtype.is_integer() && ty.dtype.size() >= 4;
        require(can_add || matches!(self.statement.op, Op::Store(..)), NoTmaStore::Type(ty.dtype))?;
        let rows = ty.extents()[1 - subtile.inner];
        let tma = TmaAccess::of(program, access, (subtile, rows), *arch, width)
            .map_err(NoTmaStore::Tma)?;
        // TMA writes 16 bytes at a time, so a row may not end within those.
        let row_bytes = &tma.dimensions[0].size * ty.dtype.size() as i64;
        require(row_bytes.is_multiple_of(TMA_ALIGNMENT as i64), NoTmaStore::RaggedRows)?;
        require(
            tma.dimensions.iter().all(|dimension| dimension.start.is_non_negative()),
            NoTmaStore::NegativeStart,
        )?;
        Ok(tma)
    }
}

impl Epilogue {
    pub fn is_tma(&self) -> bool {
        matches!(self.exit, Exit::Tma(_))
    }

    /// The corners of the first warp's subtiles.
    pub fn corners(&self) -> Vec<[usize; 2]> {
        let points = self.layout.spread.points.iter().map(|&point| self.split(point));
        points.filter(|&(_, within)| within == 0).map(|(corner, _)| corner).collect()
    }

    /// What a warp holds of one subtile, under a layout of the whole tile: the places of those registers, and
    /// their spread within the subtile.
    pub fn part(&self, layout: &Layout, corner: [usize; 2]) -> (Vec<usize>, Spread) {
        let lanes = layout.spread.threads.columns()[..LANE_BITS].iter();
        let threads = LinearMap::new(lanes.map(|&lane| self.split(lane).1).collect());
        let all = layout.spread.points.iter().map(|&point| self.split(point)).enumerate();
        let inside = all.filter(|(_, (its_corner, _))| *its_corner == corner);
        let (places, points) = inside.map(|(place, (_, point))| (place, point)).unzip();
        (places, Spread { threads, points })
    }

    /// The corner of a point's subtile, and the point within that.
    fn split(&self, point: u64) -> ([usize; 2], u64) {
        let whole = [0, 1].map(|axis| self.layout.tile.coordinate(point, axis));
        let within = [0, 1].map(|axis| whole[axis] % self.subtile.tile.extents()[axis]);
        ([0, 1].map(|axis| whole[axis] - within[axis]), self.subtile.tile.point(&within))
    }
}

/// The largest rectangle that one warp holds whole and that fits a buffer, if all lanes have a part of it.
fn subtile(layout: &Layout, inner: usize, size: usize) -> Option<SwizzledLayout> {
    let held =
        |axis: usize| layout.runs(axis).1.min(1 << layout.tile.extents()[axis].trailing_zeros());
    let mut extents = vec![held(inner).min(128 / size); 2];
    extents[1 - inner] = held(1 - inner).min(SUBTILE_BYTES / (extents[inner] * size)).min(256);
    let is_inside =
        |&lane: &u64| (0..2).all(|axis| layout.tile.coordinate(lane, axis) < extents[axis]);
    let suits = layout.spread.replica_bits() == 0
        && layout.spread.threads.columns()[..LANE_BITS].iter().all(is_inside);
    suits.then(|| SwizzledLayout::new(Points::new(extents), inner, size))
}

/// Whether one store instruction of a warp would fill no sector.
fn is_uncoalesced(AccessLayout { layout, contiguity }: &AccessLayout, size: usize) -> bool {
    let lanes = &layout.spread.threads.columns()[..LANE_BITS];
    let beyond_vector =
        bits(layout.tile.axis(contiguity.axis)).skip(contiguity.width.ilog2() as usize);
    let neighbouring_lanes = 1 << beyond_vector.take_while(|bit| lanes.contains(bit)).count();
    neighbouring_lanes * contiguity.width * size < SECTOR_BYTES
}

/// The layout in which each warp keeps its part, and its lanes run along the rows of a subtile.
fn along_rows(
    layout: &Layout,
    subtile: &SwizzledLayout,
    Contiguity { axis, width }: Contiguity,
) -> Option<AccessLayout> {
    let extents = subtile.tile.extents();
    let width = width.min(extents[axis]).min((extents[0] * extents[1]) >> LANE_BITS);
    let within = |axis: usize| bits(layout.tile.axis(axis)).take(extents[axis].ilog2() as usize);
    let lanes = within(axis).chain(within(1 - axis)).skip(width.ilog2() as usize).take(LANE_BITS);
    let warps = layout.spread.threads.columns()[LANE_BITS..].iter().copied();
    let layout = Layout::new(layout.tile.clone(), LinearMap::new(lanes.chain(warps).collect()))?;
    Some(AccessLayout { layout: Rc::new(layout), contiguity: Contiguity { axis, width } })
}

impl fmt::Display for NoTmaStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            NoTmaStore::InLoop => "the store is inside a loop, and TMA would not keep those of its iterations in order",
            NoTmaStore::Masked => {
                "which elements are stored depends on more than the tensor's edges"
            }
            NoTmaStore::Scatters => "it stores through a tile of indices",
            NoTmaStore::OtherAccess => "the `apply` loads from the tensor too, or another of its stores may overlap this one",
            NoTmaStore::Layout => {
                "the tile is too small for each warp to hold a rectangle of its own"
            }
            NoTmaStore::RaggedRows => "the tensor's rows are no multiple of 16 bytes long",
            NoTmaStore::NegativeStart => "the tile may start before the tensor does",
            NoTmaStore::NoRoom => "the pipelines leave no shared memory for its buffers",
            NoTmaStore::Type(dtype) => return write!(f, "TMA does not add elements of {dtype}"),
            NoTmaStore::Tma(reason) => return reason.fmt(f),
        })
    }
}
