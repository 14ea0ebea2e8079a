//! Stores through the copy engine. Each warp writes a piece of its own part of the tile to a buffer
//! of its own, and has it stored as a box, so warps wait neither for memory nor for each other.

use std::ptr;
use std::rc::Rc;

use super::Lowering;
use super::panels::Stored;
use crate::layout::{LANE_BITS, Layout, LinearMap, Panels, Points, Spread};
use crate::schedule::Boxes;
use crate::thread::*;
use crate::tile::{Op, Statement, Value};

/// The bytes of a piece.
const PIECE: usize = 2048;

#[derive(Clone)]
pub struct Outlet<'a> {
    statement: &'a Statement,
    layout: Rc<Layout>,
    piece: Rc<Panels>,
    boxes: Rc<Boxes>,
    /// How many each warp takes turns with, and where the first warp's are.
    buffers: usize,
    start: usize,
}

impl<'a> Lowering<'a> {
    /// Gives buffers from `start` on to the stores that can use them, and returns their end.
    pub(super) fn place_outlets(&mut self, mut start: usize, limit: usize) -> usize {
        for statement in &self.program.function.body.statements {
            let Some(mut outlet) = self.eligible(statement, start) else { continue };
            let each = self.mapping.warps * outlet.piece.bytes;
            let pieces = outlet.pieces().len();
            // The turns line up from one program to the next only if the buffers divide the pieces.
            let fits = |&buffers: &usize| pieces % buffers == 0 && start + buffers * each <= limit;
            let Some(buffers) = (1..=pieces.min(4)).rev().find(fits) else { continue };
            (outlet.buffers, start) = (buffers, start + buffers * each);
            self.outlets.push(outlet);
        }
        start
    }

    /// Boxes are not ordered with other accesses, so the store must be the only one of its tensor.
    fn eligible(&self, statement: &'a Statement, start: usize) -> Option<Outlet<'a>> {
        let Op::Store(access, value) = &statement.op else { return None };
        let statements = self.program.function.statements();
        let accesses = statements
            .iter()
            .filter_map(|own| own.op.access())
            .filter(|own| own.tensor == access.tensor);
        let ((layout, contiguity), size) = (self.plan.access(statement), self.dtype(*value).size());
        let plain = access.mask.is_none() && !access.scatters && accesses.count() == 1;
        (self.schedule.boxed && plain && layout.tile.rank() == 2 && layout.spread.copies() == 0)
            .then_some(())?;
        let inner = contiguity.axis;
        let run = |axis: usize| {
            layout.runs(axis).1.min(1 << layout.tile.extents()[axis].trailing_zeros())
        };
        let mut extents = vec![run(inner).min(128 / size); 2];
        extents[1 - inner] = run(1 - inner).min(PIECE / (extents[inner] * size)).min(256);
        let inside =
            |&lane: &u64| (0..2).all(|axis| layout.tile.coordinate(lane, axis) < extents[axis]);
        layout.spread.threads.columns()[..LANE_BITS].iter().all(inside).then_some(())?;
        let piece = Rc::new(Panels::new(Points::new(extents), inner, size));
        let boxes = Rc::new(Boxes::of(self.program, access, &piece)?);
        let ahead = boxes.dimensions.iter().all(|own| own.start.is_non_negative());
        // The copy engine writes 16 bytes at a time, so a row may not end within those.
        let whole = (&boxes.dimensions[0].size * size as i64).is_multiple_of(16);
        (ahead && whole).then_some(Outlet { statement, layout, piece, boxes, buffers: 0, start })
    }

    pub(super) fn outlet(&self, statement: &Statement) -> Option<Outlet<'a>> {
        self.outlets.iter().find(|outlet| ptr::eq(outlet.statement, statement)).cloned()
    }

    pub(super) fn store_boxes(&mut self, outlet: &Outlet<'a>, value: Value) {
        let Outlet { layout, piece, boxes, buffers, start, .. } = outlet;
        let (registers, map) =
            (self.value(value, layout), self.tensor_map(boxes, piece, piece.rows()));
        let (base, thread) = (self.emitter.special(Special::SharedBase), self.warp_start());
        let ((mut corner, exists), axes) = (self.box_start(boxes), [piece.inner, 1 - piece.inner]);
        for (coordinate, axis) in corner.iter_mut().zip(axes) {
            let along = layout
                .spread
                .threads
                .columns()
                .iter()
                .map(|&bit| layout.tile.coordinate(bit, axis) as u64);
            let own = self.linear(&LinearMap::new(along.collect()), thread);
            *coordinate = self.emitter.indexed(*coordinate, own, 1);
        }
        let (leads, stores) = (self.is_elected(), self.emitter.and(exists, self.team.writes));
        let stores = self.emitter.and(leads, stores);
        let base = self.emitter.indexed(base, thread, buffers * piece.bytes / 32);
        let lanes = layout.spread.threads.columns()[..LANE_BITS].iter();
        let threads = LinearMap::new(lanes.map(|&lane| outlet.split(lane).1).collect());
        for (index, first) in outlet.pieces().into_iter().enumerate() {
            let parts =
                layout.spread.points.iter().map(|&point| outlet.split(point)).zip(&registers);
            let (points, lanes): (_, Vec<_>) = parts
                .filter(|((own, _), _)| *own == first)
                .map(|((_, point), &lane)| (point, lane))
                .unzip();
            let base = self.emitter.offset(base, start + index % buffers * piece.bytes);
            self.emitter.transfer(TRUE, Transfer::WaitForStores(buffers - 1), &[]);
            self.emitter.mark(Opcode::WarpBarrier);
            let to = Stored { panels: piece.clone(), dtype: self.dtype(value), base };
            self.write_panels(&to, &Spread { threads: threads.clone(), points }, &lanes);
            self.emitter.transfer(TRUE, Transfer::ProxyFence, &[]);
            self.emitter.mark(Opcode::WarpBarrier);
            let own = [0, 1].map(|place| self.emitter.offset(corner[place], first[axes[place]]));
            self.emitter.transfer(
                stores,
                Transfer::StoreBox,
                &[&[base, map], &own[..], &corner[2..]].concat(),
            );
            self.emitter.transfer(leads, Transfer::CommitStores, &[]);
        }
    }
}

impl Outlet<'_> {
    /// The corner of a point's piece, and the point within that.
    fn split(&self, point: u64) -> ([usize; 2], u64) {
        let whole = [0, 1].map(|axis| self.layout.tile.coordinate(point, axis));
        let within = [0, 1].map(|axis| whole[axis] % self.piece.tile.extents()[axis]);
        ([0, 1].map(|axis| whole[axis] - within[axis]), self.piece.tile.point(&within))
    }

    /// The corners of the first warp's pieces.
    fn pieces(&self) -> Vec<[usize; 2]> {
        let parts = self.layout.spread.points.iter().map(|&point| self.split(point));
        parts.filter(|&(_, within)| within == 0).map(|(corner, _)| corner).collect()
    }
}
