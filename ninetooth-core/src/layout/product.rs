//! The layouts of a product's sum and factors.
//!
//! In every fragment of a tensor core, a warp's lanes are 8 rows by 4 places along a row. Warps take
//! the top bits of the rows and columns, so that each has a block that is about square.

use super::{LANE_BITS, Layout, LinearMap, Points, bits};

/// What multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Each thread on its own, holding runs of so many columns.
    Thread { run: usize },
    /// `mma.sync`.
    Warp,
    /// `wgmma`.
    Warpgroup,
}

impl Layout {
    /// The layout of a sum. With `whole_rows`, warps divide the columns only once the rows run out.
    pub fn of_sum(tile: Points, unit: Unit, warps: usize, whole_rows: bool) -> Layout {
        let usable = |axis| bits(tile.axis(axis) & !tile.repeats()).collect::<Vec<_>>();
        let [mut rows, mut columns] = [0, 1].map(usable);
        let thread_bits = LANE_BITS + warps.ilog2() as usize;
        let mut threads = Vec::new();
        // The bits of a thread's own block that the ones taken away stand for.
        let mut held = [0; 2];
        if let Unit::Thread { run } = unit {
            let spare = (rows.len() + columns.len()).saturating_sub(thread_bits);
            held[1] = columns.drain(..(run.ilog2() as usize).min(spare).min(columns.len())).count();
            let across = columns.len().min(LANE_BITS - rows.len().min(2));
            threads.extend(columns.drain(..across));
            threads.extend(rows.drain(..rows.len().min(LANE_BITS - across)));
            threads.resize(LANE_BITS, 0);
        } else {
            threads.extend(columns.drain(..3).skip(1).chain(rows.drain(..4).take(3)));
            held = [4, 3];
        }
        if unit == Unit::Warpgroup {
            threads.extend(rows.drain(..2));
            columns.remove(0);
        }
        while threads.len() < thread_bits {
            let taller = rows.len() + held[0] >= columns.len() + held[1];
            let by_rows = taller || whole_rows || unit == Unit::Warpgroup;
            let [first, second] =
                if by_rows { [&mut rows, &mut columns] } else { [&mut columns, &mut rows] };
            threads.push(first.pop().or_else(|| second.pop()).unwrap_or(0));
        }
        Layout::new(tile, LinearMap::new(threads)).expect("the bits are distinct, and none repeats")
    }

    /// For the layout of a sum, that of its left (0) or right (1) factor on a tensor core.
    pub fn of_factor(&self, side: usize, factor: Points, size: usize) -> Layout {
        let along = |axis: usize, coordinate: usize| (coordinate as u64) << factor.shift(axis);
        let lanes = [4, 8].map(|bytes| along(1 - side, bytes / size)).into_iter();
        let warps = self.spread.threads.columns()[LANE_BITS..].iter();
        let outer = [1, 2, 4].into_iter().chain(warps.map(|&bit| self.tile.coordinate(bit, side)));
        let threads = lanes.chain(outer.map(|coordinate| along(side, coordinate))).collect();
        Layout::new(factor, LinearMap::new(threads))
            .expect("the bits are distinct, and none repeats")
    }

    /// The coordinates along an axis that a thread's registers have, rising.
    pub fn register_coordinates(&self, axis: usize) -> Vec<usize> {
        let on_axis = self.spread.points.iter().filter(|&point| point & !self.tile.axis(axis) == 0);
        on_axis.map(|&point| self.tile.coordinate(point, axis)).collect()
    }

    /// The register that holds a point.
    pub fn place(&self, point: u64) -> usize {
        self.spread.points.partition_point(|&own| own < point)
    }
}
