//! TMA loads, and what TMA stores have in common with them.
//!
//! TMA fills what is out of bounds with zeros, but several times more slowly than it copies. So once a stage has the
//! zeros of a ragged tile, it gets only the panels and the rows that exist: the last rows through a second tensor
//! map, whose boxes are just that high.

use super::ptxas::{elect, warp_start};
use super::tile::TileEmitter;
use crate::gpu::plan::{Outline, PipelinedLoad, TmaAccess};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::layout::SwizzledLayout;
use crate::symbolic::Expr;
use crate::target::Feature;

const WORD: Type = Type::Signed(32);

/// The most rows of a box.
const MAX_BOX_ROWS: usize = 256;

/// A row so far before the first that no box reaches the tensor from it.
pub const NOWHERE: i64 = -(1 << 16);

/// The address of a tensor map whose boxes are `rows` rows of one panel. With `adds`, it is for TMA to add to.
pub fn tensor_map(
    tile: &mut TileEmitter<'_>,
    access: &TmaAccess,
    layout: &SwizzledLayout,
    rows: Expr,
    adds: bool,
) -> Operand {
    let map = described_map(tile, access, layout, rows, adds);
    tile.emitter.map(map)
}

/// That map, before it is declared.
pub fn described_map(
    tile: &mut TileEmitter<'_>,
    access: &TmaAccess,
    layout: &SwizzledLayout,
    rows: Expr,
    adds: bool,
) -> TensorMap {
    let dtype = TensorMap::type_for(tile.program.tensors[access.tensor].dtype, adds);
    let emitter = &mut tile.emitter;
    let pointer = emitter.declare(ParameterSource::Pointer(access.tensor), Class::B64);
    let mut word = |expr: &Expr| emitter.declare(ParameterSource::Index(expr.clone()), Class::B64);
    let sizes = access.dimensions.iter().map(|dimension| word(&dimension.size)).collect();
    let strides = access.dimensions[1..].iter().map(|dimension| word(&dimension.stride)).collect();
    let rows = word(&rows);
    let l2_promotion = word(&access.l2_promotion());
    TensorMap {
        pointer,
        sizes,
        strides,
        dtype,
        columns: layout.columns(),
        rows,
        l2_promotion,
        bounding_box: None,
    }
}

/// The coordinates of a tile's first element, and whether the tile exists at all.
pub fn tile_start(tile: &mut TileEmitter<'_>, access: &TmaAccess) -> (Vec<Operand>, Operand) {
    let start =
        access.dimensions.iter().map(|dimension| tile.uniform(&dimension.start, WORD)).collect();
    let exists = access.conditions.iter().fold(TRUE, |all, condition| {
        let holds = tile.uniform_test(condition);
        tile.emitter.and(all, holds)
    });
    (start, exists)
}

/// Whether this is the one producer thread that issues TMA loads.
pub fn is_issuer(tile: &mut TileEmitter<'_>, outline: &Outline) -> Operand {
    let elected = elect(&mut tile.emitter);
    if outline.active_producers == 1 {
        return elected;
    }
    let start = warp_start(tile);
    let is_first_warp = tile.emitter.compare(Comparison::Equal, WORD, start, ZERO);
    tile.emitter.and(elected, is_first_warp)
}

/// The block's rank in its cluster.
pub fn cluster_rank(emitter: &mut Emitter, cluster: usize) -> Operand {
    let block = emitter.special(Special::BlockIndex);
    emitter.compute(Opcode::And, Type::Bits(32), &[block, Immediate(cluster as u64 - 1)])
}

/// For one load of a pipeline: for how many fills in a row the same part of the tile has existed.
#[derive(Clone, Copy)]
pub struct FillHistory {
    part: Register,
    repeats: Register,
}

impl FillHistory {
    pub fn new(emitter: &mut Emitter) -> FillHistory {
        let [part, repeats] = [(); 2].map(|()| emitter.variable(Class::B32, ZERO));
        FillHistory { part, repeats }
    }

    fn forget(self, emitter: &mut Emitter) {
        emitter.assign(self.repeats, ZERO);
    }

    /// Notes which `part` exists now, and says whether the previous fill of the same stage had that part too.
    fn record(self, emitter: &mut Emitter, part: Operand, stages: usize) -> Operand {
        let stages = Immediate(stages as u64);
        // Copies, since the emitter takes what it has computed from a register to stay valid.
        let [previous, repeats] = [self.part, self.repeats]
            .map(|register| emitter.variable(Class::B32, register.into()).into());
        let is_same = emitter.compare(Comparison::Equal, WORD, previous, part);
        let repeats = emitter.select(Class::B32, is_same, repeats, ZERO);
        let one_more = emitter.offset(repeats, 1);
        let one_more = emitter.compute(Opcode::Min, WORD, &[one_more, stages]);
        emitter.assign(self.part, part);
        emitter.assign(self.repeats, one_more);
        emitter.compare(Comparison::Equal, WORD, repeats, stages)
    }
}

/// The place of a tile in a stage.
#[derive(Clone, Copy)]
pub struct Destination {
    pub address: Operand,
    pub mbarrier: Operand,
    /// Of the pipeline.
    pub stages: usize,
    pub history: FillHistory,
}

/// Starts neighbouring loads of one stage, and gives how many bytes will arrive.
///
/// Usually no tile is ragged, and a cluster shares its tiles. That case takes one branch for all loads. With each
/// load's own branches, a producer of four loads takes almost as long as their `wgmma`s.
pub fn issue_together(tile: &mut TileEmitter<'_>, loads: &[(TmaLoad<'_>, Destination)]) -> Operand {
    let mut is_usual = TRUE;
    for (load, _) in loads {
        let own = load.is_usual(tile);
        is_usual = tile.emitter.and(is_usual, own);
    }
    let all_bytes = loads.iter().map(|(load, _)| load.all_rows() * load.layout.row_bytes);
    let all_bytes = Immediate(all_bytes.sum::<usize>() as u64);
    let usual = |tile: &mut TileEmitter<'_>| {
        let issuer = is_issuer(tile, loads[0].0.outline);
        for (load, to) in loads {
            load.issue_whole(tile, *to, issuer, load.is_multicast());
            to.history.forget(&mut tile.emitter);
        }
    };
    if is_usual == TRUE {
        usual(tile);
        return all_bytes;
    }
    let expected = tile.emitter.variable(Class::B32, all_bytes);
    tile.either(is_usual, usual, |tile| {
        let bytes = issue_apart(tile, loads);
        tile.emitter.assign(expected, bytes);
    });
    expected.into()
}

/// Likewise, with each load's own branches.
pub fn issue_apart(tile: &mut TileEmitter<'_>, loads: &[(TmaLoad<'_>, Destination)]) -> Operand {
    loads.iter().fold(ZERO, |bytes, (load, to)| {
        let rows = load.issue(tile, *to);
        tile.emitter.indexed(bytes, rows, load.layout.row_bytes)
    })
}

pub struct TmaLoad<'a> {
    access: &'a TmaAccess,
    layout: &'a SwizzledLayout,
    outline: &'a Outline,
    /// The rows of the tile that this block loads: with multicast, its share.
    block_rows: usize,
    box_rows: usize,
}

impl<'a> TmaLoad<'a> {
    /// `None` unless TMA makes the load.
    pub fn new(load: &'a PipelinedLoad, outline: &'a Outline) -> Option<Self> {
        let block_rows = load.layout.rows() / if load.multicast { outline.cluster } else { 1 };
        let box_rows = block_rows / block_rows.div_ceil(MAX_BOX_ROWS).next_power_of_two();
        Some(TmaLoad {
            access: load.tma.as_ref().ok()?,
            layout: &load.layout,
            outline,
            block_rows,
            box_rows,
        })
    }

    pub fn prefetch_map(&self, tile: &mut TileEmitter<'_>) {
        let map = self.whole_map(tile);
        let issuer = is_issuer(tile, self.outline);
        tile.emitter.transfer(issuer, Transfer::PrefetchTensorMap, &[map]);
    }

    /// Asks the L2 cache for the whole tile.
    pub fn prefetch(&self, tile: &mut TileEmitter<'_>) {
        let (start, exists) = tile_start(tile, self.access);
        let (map, issuer) = (self.whole_map(tile), is_issuer(tile, self.outline));
        let emitter = &mut tile.emitter;
        let guard = emitter.and(issuer, exists);
        for first_row in (0..self.layout.rows()).step_by(self.box_rows) {
            let row = emitter.offset(start[1], first_row);
            for panel in 0..self.layout.panels {
                let column = emitter.offset(start[0], panel * self.layout.columns());
                let sources = [&[map, column, row][..], &start[2..]].concat();
                emitter.transfer(guard, Transfer::TmaPrefetch, &sources);
            }
        }
    }

    /// Over all panels.
    fn all_rows(&self) -> usize {
        self.layout.panels * self.layout.rows()
    }

    /// Whether the tile has no zeros to skip, and is the same for all that it is multicast to.
    fn is_usual(&self, tile: &mut TileEmitter<'_>) -> Operand {
        let shares = self.is_shared(tile);
        if self.access.rows_of_last_box(self.box_rows).is_none() {
            return shares;
        }
        let in_last_panel = self.rows_present(tile)[self.layout.panels - 1];
        let rows = Immediate(self.layout.rows() as u64);
        let is_whole = tile.emitter.compare(Comparison::Equal, WORD, in_last_panel, rows);
        tile.emitter.and(is_whole, shares)
    }

    fn is_shared(&self, tile: &TileEmitter<'_>) -> Operand {
        if self.is_multicast() { tile.group.shares_tiles } else { TRUE }
    }

    fn issue_whole(
        &self,
        tile: &mut TileEmitter<'_>,
        to: Destination,
        issuer: Operand,
        multicast: bool,
    ) {
        let map = self.whole_map(tile);
        self.issue_boxes(tile, to, multicast, |_, _, _| (issuer, map));
    }

    /// Starts the load in any case, and gives how many rows will arrive, over all panels.
    fn issue(&self, tile: &mut TileEmitter<'_>, to: Destination) -> Operand {
        let all_rows = Immediate(self.all_rows() as u64);
        let shares = self.is_shared(tile);
        let load_all = |tile: &mut TileEmitter<'_>| {
            let whole = |tile: &mut TileEmitter<'_>, multicast| {
                let issuer = is_issuer(tile, self.outline);
                self.issue_whole(tile, to, issuer, multicast)
            };
            if shares == TRUE {
                return whole(tile, self.is_multicast());
            }
            tile.either(shares, |tile| whole(tile, true), |tile| whole(tile, false));
        };
        let Some(last_rows) = self.access.rows_of_last_box(self.box_rows) else {
            load_all(tile);
            return all_rows;
        };

        let present = self.rows_present(tile);
        let emitter = &mut tile.emitter;
        let present_rows = present.iter().fold(ZERO, |sum, &rows| emitter.indexed(sum, rows, 1));
        let part = emitter.indexed(present[0], present_rows, self.layout.rows() + 1);
        let is_ragged = emitter.compare(Comparison::Less, WORD, present_rows, all_rows);
        // Blocks that multicast must agree on what they skip, so both forget what they have loaded apart.
        let part = emitter.select(Class::B32, shares, part, WORD.immediate(-1));
        let is_ragged = emitter.and(is_ragged, shares);
        let has_zeros = to.history.record(emitter, part, to.stages);
        let skips_zeros = emitter.and(is_ragged, has_zeros);
        let load_present = |tile: &mut TileEmitter<'_>| {
            let last_map = tensor_map(tile, self.access, self.layout, last_rows, false);
            let (whole_map, issuer) = (self.whole_map(tile), is_issuer(tile, self.outline));
            self.issue_boxes(tile, to, self.is_multicast(), |emitter, panel, first_row| {
                let end = emitter.offset(first_row, self.box_rows);
                let has_rows = emitter.compare(Comparison::Less, WORD, first_row, present[panel]);
                let is_whole = emitter.compare(Comparison::LessEqual, WORD, end, present[0]);
                (
                    emitter.and(issuer, has_rows),
                    emitter.select(Class::B64, is_whole, whole_map, last_map),
                )
            });
        };
        tile.either(skips_zeros, load_present, load_all);
        tile.emitter.select(Class::B32, skips_zeros, present_rows, all_rows)
    }

    fn is_multicast(&self) -> bool {
        self.block_rows < self.layout.rows()
    }

    fn whole_map(&self, tile: &mut TileEmitter<'_>) -> Operand {
        tensor_map(tile, self.access, self.layout, (self.box_rows as i64).into(), false)
    }

    /// For each panel, the rows that exist. The panels that have any come first, and all have the same.
    fn rows_present(&self, tile: &mut TileEmitter<'_>) -> Vec<Operand> {
        let (start, exists) = tile_start(tile, self.access);
        let [columns, rows] = [0, 1].map(|axis| {
            let size = tile.uniform(&self.access.dimensions[axis].size, WORD);
            tile.emitter.compute(Opcode::Sub, WORD, &[size, start[axis]])
        });
        let emitter = &mut tile.emitter;
        let rows = emitter.compute(Opcode::Max, WORD, &[rows, ZERO]);
        let rows =
            emitter.compute(Opcode::Min, WORD, &[rows, Immediate(self.layout.rows() as u64)]);
        let mut present = vec![emitter.select(Class::B32, exists, rows, ZERO)];
        for panel in 1..self.layout.panels {
            let first_column = Immediate((panel * self.layout.columns()) as u64);
            let has_columns = emitter.compare(Comparison::Less, WORD, first_column, columns);
            present.push(emitter.select(Class::B32, has_columns, present[0], ZERO));
        }
        present
    }

    /// Issues the tile's boxes, or with `multicast` this block's share of them. `choose` gets the panel and the row at
    /// which one starts, and gives whether this thread issues it, and its tensor map.
    fn issue_boxes(
        &self,
        tile: &mut TileEmitter<'_>,
        to: Destination,
        multicast: bool,
        choose: impl Fn(&mut Emitter, usize, Operand) -> (Operand, Operand),
    ) {
        let (mut start, exists) = tile_start(tile, self.access);
        start[1] = tile.emitter.select(Class::B32, exists, start[1], WORD.immediate(NOWHERE));
        let emitter = &mut tile.emitter;
        let rows = if multicast { self.block_rows } else { self.layout.rows() };
        let to_block = !multicast && tile.arch.has(Feature::TmaToBlock);
        let rank = if multicast { cluster_rank(emitter, self.outline.cluster) } else { ZERO };
        for row_in_share in (0..rows).step_by(self.box_rows) {
            let first_row = emitter.indexed(Immediate(row_in_share as u64), rank, self.block_rows);
            let in_first_panel = emitter.indexed(to.address, first_row, self.layout.row_bytes);
            let row = emitter.indexed(start[1], first_row, 1);
            for panel in 0..self.layout.panels {
                let (guard, map) = choose(emitter, panel, first_row);
                let address = emitter.offset(in_first_panel, panel * self.layout.panel_bytes);
                let column = emitter.offset(start[0], panel * self.layout.columns());
                let sources = [&[address, map, to.mbarrier, column, row][..], &start[2..]].concat();
                emitter.transfer(guard, Transfer::TmaLoad { multicast, to_block }, &sources);
            }
        }
    }
}
