//! How producers fill a slot: with boxes, with `cp.async`, or through their registers.

use std::rc::Rc;

use super::panels::Stored;
use super::{Fragment, Lowering};
use crate::layout::Panels;
use crate::schedule::{Boxes, Staged};
use crate::symbolic::Expr;
use crate::thread::Operand::Immediate;
use crate::thread::*;
use crate::tile::{Access, Statement};

/// The most rows of a box.
const BOX_ROWS: usize = 256;

/// A row so far before the first that no box reaches a tensor from it.
const NOWHERE: i64 = -(1 << 16);

impl<'a> Lowering<'a> {
    /// A staged load, which is nothing to the consumers.
    pub(super) fn fetch_ahead(&mut self, statement: &'a Statement, access: &Access) {
        for (index, ring) in self.schedule.rings.iter().enumerate() {
            let place = ring.tiles.iter().position(|tile| tile.value == statement.results[0]);
            let Some(place) = place.filter(|_| self.team.produces) else { continue };
            let boxed = ring.tiles.iter().filter(|tile| tile.boxes.is_some());
            let bytes: usize = boxed
                .map(|tile| {
                    self.program.function.ty(tile.value).elements() * self.dtype(tile.value).size()
                })
                .sum();
            let slot = if place == 0 { self.take_slot(index) } else { self.cursors[index].slot };
            if place == 0 && bytes > 0 {
                let first = self.is_chief();
                self.emitter.transfer(
                    first,
                    Transfer::Expect,
                    &[slot.full, Immediate(bytes as u64)],
                );
            }
            let (tile, before) =
                (&ring.tiles[place], ring.tiles[..place].iter().map(|own| own.panels.bytes));
            let base = self.emitter.offset(slot.tiles, before.sum());
            match &tile.boxes {
                Some(boxes) => self.load_boxes(tile, boxes, base, slot.full),
                None => self.copy(
                    statement,
                    access,
                    Stored {
                        panels: Rc::new(tile.panels.clone()),
                        dtype: self.dtype(tile.value),
                        base,
                    },
                ),
            }
            if place + 1 == ring.tiles.len() && !ring.is_boxed() {
                let first = self.is_first(31);
                self.emitter.transfer(TRUE, Transfer::ExpectCopies, &[slot.full]);
                self.emitter.mark(Opcode::WarpBarrier);
                self.emitter.transfer(first, Transfer::Arrive, &[slot.full]);
            }
        }
    }

    pub(super) fn prefetch_maps(&mut self) {
        for tile in self.schedule.rings.iter().flat_map(|ring| &ring.tiles) {
            if let Some(boxes) = &tile.boxes {
                let map = self.tensor_map(boxes, &tile.panels, self.rows_to_fetch(tile).1);
                let first = self.is_chief();
                self.emitter.transfer(first, Transfer::PrefetchMap, &[map]);
            }
        }
    }

    /// Whether this is the one producer that asks for boxes.
    fn is_chief(&mut self) -> Operand {
        let elected = self.is_elected();
        if self.producer_warps() == 1 {
            return elected;
        }
        let start = self.warp_start();
        let first = self.emitter.compare(Comparison::Equal, Type::Unsigned(32), start, ZERO);
        self.emitter.and(elected, first)
    }

    /// The rows of a tile that this block asks for, and those of one box.
    fn rows_to_fetch(&self, tile: &Staged) -> (usize, usize) {
        let share = tile.panels.rows() / if tile.common { self.cluster() } else { 1 };
        (share, share / share.div_ceil(BOX_ROWS).next_power_of_two())
    }

    fn load_boxes(&mut self, tile: &Staged, boxes: &Boxes, base: Operand, full: Operand) {
        let (panels, (share, rows)) = (&tile.panels, self.rows_to_fetch(tile));
        let (map, first) = (self.tensor_map(boxes, panels, rows), self.is_chief());
        let multicast = share < panels.rows();
        let rank = if multicast { self.rank() } else { ZERO };
        let (mut start, exists) = self.box_start(boxes);
        let row = self.emitter.indexed(start[1], rank, share);
        start[1] =
            self.emitter.select(Class::B32, exists, row, Type::Signed(32).immediate(NOWHERE));
        let base = self.emitter.indexed(base, rank, share * panels.row_bytes);
        let width = panels.row_bytes / self.dtype(tile.value).size();
        for panel in 0..panels.tile.extents()[panels.inner] / width {
            for row in (0..share).step_by(rows) {
                let to =
                    self.emitter.offset(base, panel * panels.panel_bytes + row * panels.row_bytes);
                let corner = [
                    self.emitter.offset(start[0], panel * width),
                    self.emitter.offset(start[1], row),
                ];
                let sources = [&[to, map, full], &corner[..], &start[2..]].concat();
                self.emitter.transfer(first, Transfer::LoadBox { multicast }, &sources);
            }
        }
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
    pub(super) fn tensor_map(&mut self, boxes: &Boxes, panels: &Panels, rows: usize) -> Operand {
        let element_bytes = self.program.tensors[boxes.tensor].dtype.size();
        let pointer = self.emitter.declare(ParameterSource::Pointer(boxes.tensor), Class::B64);
        let mut word =
            |expr: &Expr| self.emitter.declare(ParameterSource::Index(expr.clone()), Class::B64);
        let sizes: Vec<_> = boxes.dimensions.iter().map(|own| word(&own.size)).collect();
        let strides = boxes.dimensions[1..].iter().map(|own| word(&own.stride)).collect();
        let mut extents = vec![panels.row_bytes / element_bytes, rows];
        extents.resize(sizes.len(), 1);
        self.emitter.map(TensorMap { pointer, sizes, strides, element_bytes, extents })
    }

    /// `cp.async` moves 4 bytes or more, and all or none of them exist.
    fn copy(&mut self, statement: &'a Statement, access: &Access, to: Stored) {
        let (layout, contiguity) = self.plan.access(statement);
        let (vectors, _) = self.vectors(statement, access, &layout, contiguity, false);
        let bytes = contiguity.width * to.dtype.size();
        if bytes < 4 || vectors.iter().any(|vector| vector.astride != ZERO) {
            self.load(statement, access);
            let Fragment { layout, registers } = self.fragment(statement.results[0]);
            return self.write_panels(&to, &layout.spread, &registers);
        }
        let (first, offsets) = (self.is_first(layout.spread.copies()), &to.panels.offsets);
        for vector in vectors {
            let constant = offsets.apply(layout.spread.points[vector.registers[0]]);
            let (address, offset) =
                self.swizzled(to.base, &layout.spread.threads.then(offsets), constant);
            let (address, wide) = (self.emitter.offset(address, offset), Type::Signed(64));
            let from = self.emitter.compute(
                Opcode::Add,
                wide,
                &[vector.address, wide.immediate(vector.memory.offset.into())],
            );
            let read = self.emitter.select(Class::B32, vector.whole, Immediate(bytes as u64), ZERO);
            self.emitter.transfer(first, Transfer::Copy(bytes), &[address, from, read]);
        }
    }
}
