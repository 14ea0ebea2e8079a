//! The layouts of a `dot`'s accumulator and operands.
//!
//! In every tensor-core fragment, a warp's lanes cover 8 rows by 4 places along a row. Warps take the top
//! bits of the rows and columns, so that each has a part of the accumulator that is about square.

use super::{LANE_BITS, Layout, LinearMap, Points, bits};
use crate::target::MmaKind;

/// Hands the bits of an accumulator's rows and columns out to the bits of the thread number.
struct Dealer {
    /// The bits that no thread has yet, lowest first.
    rows: Vec<u64>,
    columns: Vec<u64>,
    /// For each bit of the thread number so far, the bit of the tile that it stands for.
    threads: Vec<u64>,
    thread_bits: usize,
}

impl Dealer {
    fn new(tile: &Points, row_axis: usize, warps: usize) -> Dealer {
        let usable = |axis| bits(tile.axis(axis) & !tile.repeats()).collect();
        let thread_bits = LANE_BITS + warps.ilog2() as usize;
        Dealer {
            rows: usable(row_axis),
            columns: usable(1 - row_axis),
            threads: Vec::new(),
            thread_bits,
        }
    }

    /// Gives the highest bits to warps, each time from the axis along which a warp's part is longer.
    /// `fragment` is log2 of the rows and columns that the bits which are already dealt cover.
    fn deal_to_warps(mut self, tile: Points, fragment: [usize; 2], rows_first: bool) -> Layout {
        while self.threads.len() < self.thread_bits {
            let is_taller = self.rows.len() + fragment[0] >= self.columns.len() + fragment[1];
            let bit = match is_taller || rows_first {
                true => self.rows.pop().or_else(|| self.columns.pop()),
                false => self.columns.pop().or_else(|| self.rows.pop()),
            };
            self.threads.push(bit.unwrap_or(0));
        }
        Layout::new(tile, LinearMap::new(self.threads))
            .expect("the bits are distinct, and none repeats")
    }
}

impl Layout {
    /// The layout of an accumulator on tensor cores, whose rows run along `row_axis`. With `whole_rows`, warps
    /// divide the columns only once the rows run out.
    pub fn of_mma_accumulator(
        tile: Points,
        row_axis: usize,
        kind: MmaKind,
        warps: usize,
        whole_rows: bool,
    ) -> Layout {
        let mut dealer = Dealer::new(&tile, row_axis, warps);
        // Of a 16x8 fragment, a thread holds two neighbouring columns in each of two rows that are 8 apart.
        dealer.threads.extend(dealer.columns.drain(..3).skip(1));
        dealer.threads.extend(dealer.rows.drain(..4).take(3));
        if kind == MmaKind::Wgmma {
            // The four warps of a warpgroup cover 64 rows, and each instruction has at least 16 columns.
            dealer.threads.extend(dealer.rows.drain(..2));
            dealer.columns.remove(0);
        }
        dealer.deal_to_warps(tile, [4, 3], whole_rows || kind == MmaKind::Wgmma)
    }

    /// The layout of an accumulator without tensor cores. Each thread holds runs of `run` columns.
    pub fn of_fma_accumulator(tile: Points, run: usize, warps: usize) -> Layout {
        let mut dealer = Dealer::new(&tile, 0, warps);
        let Dealer { rows, columns, threads, thread_bits } = &mut dealer;
        let spare = (rows.len() + columns.len()).saturating_sub(*thread_bits);
        let run_bits = (run.ilog2() as usize).min(spare).min(columns.len());
        columns.drain(..run_bits);
        let across = columns.len().min(LANE_BITS - rows.len().min(2));
        threads.extend(columns.drain(..across));
        threads.extend(rows.drain(..rows.len().min(LANE_BITS - across)));
        threads.resize(LANE_BITS, 0);
        dealer.deal_to_warps(tile, [0, run_bits], false)
    }

    /// For the layout of an accumulator, that of the operand on tensor cores which shares the axis `side` with
    /// it. The operand's elements have `size` bytes.
    pub fn of_mma_operand(&self, side: usize, operand: Points, size: usize) -> Layout {
        let along = |axis: usize, coordinate: usize| (coordinate as u64) << operand.shift(axis);
        let lanes = [1, 2].map(|words| along(1 - side, words * (4 / size).max(1))).into_iter();
        let warps = self.spread.threads.columns()[LANE_BITS..].iter();
        let outer = [1, 2, 4].into_iter().chain(warps.map(|&bit| self.tile.coordinate(bit, side)));
        let threads = lanes.chain(outer.map(|coordinate| along(side, coordinate))).collect();
        Layout::new(operand, LinearMap::new(threads))
            .expect("the bits are distinct, and none repeats")
    }

    /// The coordinates along an axis that a thread's registers have, rising.
    pub fn register_coordinates(&self, axis: usize) -> Vec<usize> {
        let on_axis = self.spread.points.iter().filter(|&point| point & !self.tile.axis(axis) == 0);
        on_axis.map(|&point| self.tile.coordinate(point, axis)).collect()
    }

    /// The register that holds a point.
    pub fn place(&self, point: u64) -> usize {
        self.spread.points.partition_point(|&held| held < point)
    }
}
