//! Layouts: where each element of a tile lives, as a linear map over bits.
//!
//! Write an element's coordinates side by side in binary, and call that a point. A layout sends each bit
//! of a register number and of a thread number to a point, and the rest follows by XOR. Take a 4x4
//! tile, whose points are `rrcc`, on 4 threads with 4 registers each:
//!
//! ```text
//! register bit 0 -> 0001      t0r0 t0r1 t1r0 t1r1
//! register bit 1 -> 1000      t2r0 t2r1 t3r0 t3r1
//! thread bit 0   -> 0010      t0r2 t0r3 t1r2 t1r3
//! thread bit 1   -> 0100      t2r2 t2r3 t3r2 t3r3
//! ```
//!
//! A thread bit that goes to 0 makes copies. Reducing, broadcasting and transposing compose the
//! layout with another linear map, and a swizzle in shared memory is one more. An extent such as
//! 5120 is 5 x 1024: its three top bits always go to registers, and those past 5 are left out.

mod linear;
mod mma;
mod points;
mod shared;
mod swizzled;
#[cfg(test)]
mod tests;

pub use linear::{LinearMap, bits};
pub use points::{Affine, Points};
pub use shared::SharedLayout;
pub use swizzled::{SWIZZLE_PERIOD, SwizzledLayout};

use crate::symbolic::{Expr, Var};
use crate::target::WARP;

/// The bits of a thread's number that give its lane in the warp.
pub const LANE_BITS: usize = WARP.ilog2() as usize;

/// Which points each thread holds: `points[register] ^ threads.apply(thread)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub threads: LinearMap,
    pub points: Vec<u64>,
}

/// A spread that holds every element of a tile, and in which each bit of a point comes from exactly one bit of
/// the register number or the thread number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub tile: Points,
    pub spread: Spread,
}

/// What a coalesced layout should favour.
#[derive(Clone, Copy, Debug)]
pub struct Preference {
    /// Neighbouring threads are neighbours along this axis.
    pub axis: usize,
    /// Each thread holds runs of this many elements along it, if the tile has enough for all threads.
    pub width: usize,
    /// Whether warps divide the other axes first, so that a reduction along this one stays in a warp.
    pub reduces: bool,
}

impl Spread {
    /// The bits of a thread's number that go to 0. Threads that differ only in those hold the same elements.
    pub fn replica_bits(&self) -> u64 {
        let zeros = self.threads.columns().iter().enumerate().filter(|(_, column)| **column == 0);
        zeros.fold(0, |mask, (bit, _)| mask | 1 << bit)
    }

    /// The bits in which the points of one thread differ.
    pub fn register_bits(&self) -> u64 {
        self.points.iter().fold(0, |all, point| all | point)
    }

    /// The same threads and registers, with every point sent through a map.
    pub fn through(&self, map: &Affine) -> Spread {
        let points =
            self.points.iter().map(|&point| map.linear.apply(point) ^ map.offset).collect();
        Spread { threads: self.threads.then(&map.linear), points }
    }
}

impl Layout {
    /// Gives every bit that no thread has to registers. `None` unless each thread bit goes to
    /// nothing, or to a bit of its own that is not part of an odd repeat.
    pub fn new(tile: Points, threads: LinearMap) -> Option<Layout> {
        let mut free = tile.all();
        for &column in threads.columns() {
            (column.count_ones() <= 1 && column & (!free | tile.repeats()) == 0).then_some(())?;
            free &= !column;
        }
        let registers = LinearMap::new(bits(free).collect());
        let points = registers.image().filter(|&point| tile.contains(point)).collect();
        Some(Layout { tile, spread: Spread { threads, points } })
    }

    /// The layout in which a warp touches memory in as few pieces as it can.
    pub fn coalesced(tile: Points, warps: usize, preference: Preference) -> Layout {
        let thread_bits = LANE_BITS + warps.ilog2() as usize;
        let usable = tile.all() & !tile.repeats();
        let spare = (usable.count_ones() as usize).saturating_sub(thread_bits);
        let vector = spare.min(preference.width.ilog2() as usize);
        let major = usable & tile.axis(preference.axis);
        let mut order: Vec<_> = bits(major).skip(vector).collect();
        let place = if preference.reduces { order.len().min(LANE_BITS) } else { order.len() };
        order.splice(place..place, bits(usable & !major));
        order.resize(thread_bits, 0);
        Layout::new(tile, LinearMap::new(order)).expect("the bits are distinct, and none repeats")
    }

    /// The same for more warps, of which the new ones have copies.
    pub fn replicated(self, warps: usize) -> Layout {
        let mut threads = self.spread.threads.columns().to_vec();
        threads.resize(LANE_BITS + warps.ilog2() as usize, 0);
        Layout { spread: Spread { threads: LinearMap::new(threads), ..self.spread }, ..self }
    }

    /// The layout of the tile that a map leads into, in which each thread holds what it needs.
    pub fn through(&self, map: &Affine, tile: Points) -> Option<Layout> {
        Layout::new(tile, self.spread.threads.then(&map.linear))
    }

    /// How many neighbours along an axis one thread holds, and how many one warp does.
    pub fn runs(&self, axis: usize) -> (usize, usize) {
        let lanes =
            self.spread.threads.columns()[..LANE_BITS].iter().fold(0, |all, column| all | column);
        let registers = self.spread.register_bits();
        let run =
            |held: u64| 1 << bits(self.tile.axis(axis)).take_while(|bit| held & bit != 0).count();
        (run(registers & !self.tile.repeats()), run(registers | lanes))
    }

    /// The coordinates of the element in a thread's first register, in terms of `Var::Thread`.
    pub fn origin(&self) -> Vec<Expr> {
        let threads = &self.spread.threads;
        let thread = Expr::index(Var::Thread, 1 << threads.columns().len());
        let mut origin = vec![Expr::default(); self.tile.rank()];
        for (axis, coordinate) in origin.iter_mut().enumerate() {
            let along =
                threads.columns().iter().map(|&point| self.tile.coordinate(point, axis) as u64);
            for field in LinearMap::new(along.collect()).fields() {
                let value = thread.floor_div(1 << field.from).modulo(1 << field.length);
                *coordinate = &*coordinate + value * (1 << field.to);
            }
        }
        origin
    }
}
