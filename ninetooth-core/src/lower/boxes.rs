//! How producers have the copy engine load a tile.
//!
//! The engine fills what is out of bounds several times more slowly than it copies. So of a ragged
//! tile it gets only the panels and the rows that exist, the last rows through a map whose boxes are just
//! as high. The producers themselves clear the rest.

use super::Lowering;
use crate::element::DType;
use crate::layout::Panels;
use crate::schedule::{Boxes, Staged};
use crate::symbolic::Expr;
use crate::thread::Operand::Immediate;
use crate::thread::*;

const WORD: Type = Type::Signed(32);

/// The most rows of a box.
const BOX_ROWS: usize = 256;

/// A row so far before the first that no box reaches a tensor from it.
const NOWHERE: i64 = -(1 << 16);

/// The bytes that a thread clears at once.
const VECTOR: usize = 16;

/// The latest fills of a tile's place in a ring that all had the same part of it.
#[derive(Clone, Copy)]
pub struct Streak {
    part: Register,
    length: Register,
}

impl Streak {
    pub fn new(emitter: &mut Emitter) -> Streak {
        let [part, length] = [(); 2].map(|()| emitter.variable(Class::B32, ZERO));
        Streak { part, length }
    }
}

impl Lowering<'_> {
    pub(super) fn prefetch_maps(&mut self) {
        for tile in self.schedule.rings.iter().flat_map(|ring| &ring.tiles) {
            let Some(boxes) = &tile.boxes else { continue };
            let rows = self.rows_to_fetch(tile).1 as i64;
            let (map, first) = (self.tensor_map(boxes, &tile.panels, rows.into()), self.is_chief());
            self.emitter.transfer(first, Transfer::PrefetchMap, &[map]);
        }
    }

    /// Whether this is the one producer that asks for boxes.
    pub(super) fn is_chief(&mut self) -> Operand {
        let (elected, leads) = (self.is_elected(), self.is_first_producer_warp());
        self.emitter.and(elected, leads)
    }

    fn is_first_producer_warp(&mut self) -> Operand {
        if self.producer_warps() == 1 {
            return TRUE;
        }
        let start = self.warp_start();
        self.emitter.compare(Comparison::Equal, WORD, start, ZERO)
    }

    /// The rows of a tile that this block asks for, and those of one box.
    fn rows_to_fetch(&self, tile: &Staged) -> (usize, usize) {
        let share = tile.panels.rows() / if tile.common { self.cluster() } else { 1 };
        (share, share / share.div_ceil(BOX_ROWS).next_power_of_two())
    }

    /// Loads a tile to `base`, in the slot of a ring that was taken last. Gives how many rows will arrive,
    /// over all panels.
    pub(super) fn load_boxes(
        &mut self,
        [ring, place]: [usize; 2],
        boxes: &Boxes,
        base: Operand,
    ) -> Operand {
        let tile = &self.schedule.rings[ring].tiles[place];
        let (panels, rows) = (&tile.panels, self.rows_to_fetch(tile).1);
        let (all, (mut start, exists)) =
            (Immediate((panels.count * panels.rows()) as u64), self.box_start(boxes));
        // A spare block needs no tile of its own, and two blocks of a cluster get the same one very slowly.
        let exists = self.emitter.and(exists, if tile.common { TRUE } else { self.team.writes });
        let whole = self.tensor_map(boxes, panels, (rows as i64).into());
        let Some(last) = boxes.last_rows(rows) else {
            start[1] = self.emitter.select(Class::B32, exists, start[1], WORD.immediate(NOWHERE));
            self.ask([ring, place], base, &start, |_, _, _| (TRUE, whole));
            return all;
        };
        let (present, [ragged, done]) =
            (self.present(tile, boxes, &start, exists), [(); 2].map(|()| self.emitter.label()));
        let arriving = present.iter().fold(ZERO, |sum, &rows| self.emitter.indexed(sum, rows, 1));
        let lacks = self.emitter.compare(Comparison::Less, WORD, arriving, all);
        self.emitter.branch_if(lacks, ragged);
        self.region(|lowering| lowering.ask([ring, place], base, &start, |_, _, _| (TRUE, whole)));
        self.emitter.assign(self.cursors[ring].streaks[place].length, ZERO);
        self.emitter.branch_if(TRUE, done);
        self.emitter.mark(Opcode::Label(ragged));
        self.region(|lowering| {
            let partial = lowering.tensor_map(boxes, panels, last);
            lowering.ask([ring, place], base, &start, |emitter, panel, first| {
                let end = emitter.offset(first, rows);
                let begins = emitter.compare(Comparison::Less, WORD, first, present[panel]);
                let ends = emitter.compare(Comparison::LessEqual, WORD, end, present[0]);
                (begins, emitter.select(Class::B64, ends, whole, partial))
            });
            let part = lowering.emitter.indexed(present[0], arriving, panels.rows() + 1);
            let stale = lowering.is_stale([ring, place], part);
            lowering.emitter.branch_unless(stale, done);
            lowering.clear(panels, base, &present);
        });
        self.emitter.mark(Opcode::Label(done));
        arriving
    }

    /// For each panel of a tile, the rows that exist. Those that have any come first, and have the same.
    fn present(
        &mut self,
        tile: &Staged,
        boxes: &Boxes,
        start: &[Operand],
        exists: Operand,
    ) -> Vec<Operand> {
        let [columns, rows] = [0, 1].map(|axis| {
            let size = self.uniform(&boxes.dimensions[axis].size);
            self.emitter.compute(Opcode::Sub, WORD, &[size, start[axis]])
        });
        let (width, emitter) = (self.panel_width(tile), &mut self.emitter);
        let rows = emitter.compute(Opcode::Max, WORD, &[rows, ZERO]);
        let rows =
            emitter.compute(Opcode::Min, WORD, &[rows, Immediate(tile.panels.rows() as u64)]);
        let mut present = vec![emitter.select(Class::B32, exists, rows, ZERO)];
        for panel in 1..tile.panels.count {
            let begins =
                emitter.compare(Comparison::Less, WORD, Immediate((panel * width) as u64), columns);
            present.push(emitter.select(Class::B32, begins, present[0], ZERO));
        }
        present
    }

    fn panel_width(&self, tile: &Staged) -> usize {
        tile.panels.row_bytes / self.dtype(tile.value).size()
    }

    /// Asks for this block's boxes of a tile. `choose` gets the panel and the row at which one starts, and
    /// says whether it is wanted, and from which map.
    fn ask(
        &mut self,
        [ring, place]: [usize; 2],
        base: Operand,
        start: &[Operand],
        choose: impl Fn(&mut Emitter, usize, Operand) -> (Operand, Operand),
    ) {
        let tile = &self.schedule.rings[ring].tiles[place];
        let (panels, (share, rows)) = (&tile.panels, self.rows_to_fetch(tile));
        let (chief, multicast) = (self.is_chief(), share < panels.rows());
        let (rank, width) = (if multicast { self.rank() } else { ZERO }, self.panel_width(tile));
        let (full, emitter) = (self.cursors[ring].slot.full, &mut self.emitter);
        for row in (0..share).step_by(rows) {
            let first = emitter.indexed(Immediate(row as u64), rank, share);
            let (to, row) = (
                emitter.indexed(base, first, panels.row_bytes),
                emitter.indexed(start[1], first, 1),
            );
            for panel in 0..panels.count {
                let (wanted, map) = choose(emitter, panel, first);
                let (guard, to) =
                    (emitter.and(chief, wanted), emitter.offset(to, panel * panels.panel_bytes));
                let column = emitter.offset(start[0], panel * width);
                let sources = [&[to, map, full, column, row][..], &start[2..]].concat();
                emitter.transfer(guard, Transfer::LoadBox { multicast }, &sources);
            }
        }
    }

    /// Whether this warp must clear the slot: not if its last fill had the same `part`, and left zeros.
    fn is_stale(&mut self, [ring, place]: [usize; 2], part: Operand) -> Operand {
        let depth = self.schedule.depth(&self.schedule.rings[ring], self.mapping.stages);
        let (streak, leads) = (self.cursors[ring].streaks[place], self.is_first_producer_warp());
        let emitter = &mut self.emitter;
        // Copies, since what is computed from a register is remembered.
        let [last, length] =
            [streak.part, streak.length].map(|own| emitter.variable(Class::B32, own.into()).into());
        let same = emitter.compare(Comparison::Equal, WORD, last, part);
        let length = emitter.select(Class::B32, same, length, ZERO);
        let stale = emitter.compare(Comparison::Less, WORD, length, Immediate(depth as u64));
        let longer = emitter.offset(length, 1);
        let longer = emitter.select(Class::B32, stale, longer, length);
        emitter.assign(streak.part, part);
        emitter.assign(streak.length, longer);
        emitter.and(stale, leads)
    }

    /// Writes zeros after the rows that are present. The swizzle stays within each row, so in each panel
    /// that is one piece.
    fn clear(&mut self, panels: &Panels, base: Operand, present: &[Operand]) {
        let (end, again) =
            (Immediate((panels.rows() * panels.row_bytes) as u64), self.emitter.label());
        let starts: Vec<_> = present
            .iter()
            .map(|&rows| self.emitter.indexed(ZERO, rows, panels.row_bytes))
            .collect();
        let cursor = self.emitter.variable(Class::B32, starts[panels.count - 1]);
        self.emitter.mark(Opcode::Label(again));
        let own = self.emitter.indexed(cursor.into(), self.team.thread, VECTOR);
        let inside = self.emitter.compare(Comparison::Less, WORD, own, end);
        let address = self.emitter.indexed(base, own, 1);
        for (panel, &start) in starts.iter().enumerate() {
            let missing = self.emitter.compare(Comparison::LessEqual, WORD, start, own);
            let (guard, offset) =
                (self.emitter.and(inside, missing), (panel * panels.panel_bytes) as i32);
            self.write(
                guard,
                DType::U32,
                &[ZERO; VECTOR / 4],
                address,
                Memory { space: Space::Shared, offset },
            );
        }
        let next = self.emitter.offset(cursor.into(), 32 * VECTOR);
        let more = self.emitter.compare(Comparison::Less, WORD, next, end);
        self.emitter.assign(cursor, next);
        self.emitter.branch_if(more, again);
        self.emitter.transfer(TRUE, Transfer::ProxyFence, &[]);
        self.emitter.mark(Opcode::WarpBarrier);
    }

    /// The coordinates of a tile's first lane, and whether the tile exists at all.
    pub(super) fn box_start(&mut self, boxes: &Boxes) -> (Vec<Operand>, Operand) {
        let start = boxes.dimensions.iter().map(|own| self.uniform(&own.start)).collect();
        let exists = boxes.conditions.iter().fold(TRUE, |all, condition| {
            let condition = self.at_points(condition, &self.plan.scalar_layout()).remove(0);
            let holds = self.test(&condition);
            self.emitter.and(all, holds)
        });
        (start, exists)
    }

    /// The address of a map whose boxes are `rows` rows of a panel.
    pub(super) fn tensor_map(&mut self, boxes: &Boxes, panels: &Panels, rows: Expr) -> Operand {
        let element_bytes = self.program.tensors[boxes.tensor].dtype.size();
        let pointer = self.emitter.declare(ParameterSource::Pointer(boxes.tensor), Class::B64);
        let mut word =
            |expr: &Expr| self.emitter.declare(ParameterSource::Index(expr.clone()), Class::B64);
        let sizes: Vec<_> = boxes.dimensions.iter().map(|own| word(&own.size)).collect();
        let strides = boxes.dimensions[1..].iter().map(|own| word(&own.stride)).collect();
        let (columns, rows) = (panels.row_bytes / element_bytes, word(&rows));
        self.emitter.map(TensorMap { pointer, sizes, strides, element_bytes, columns, rows })
    }
}
