//! Expands scans and sorts, and the CPU's reductions, into networks of remaps and element-wise
//! steps. The CPU runs sorts, sums, maxima and the like by itself, so those stay.
//!
//! In each step an element's partner is a linear function of the bits of its index. On a GPU the
//! layout algebra can therefore make the step a renaming of registers, a shuffle or a round trip
//! through shared memory, whichever is cheapest.

use crate::Target;
use crate::element::{DType, Operator};
use crate::ir::{Block, Builder, Op, Pass, Region, Value, inline};
use crate::symbolic::{Expr, Var};

/// A sort of this many elements has 15 steps. Longer ones are loops.
const LONGEST_UNROLLED_SORT: i64 = 32;

pub struct Networks {
    pub target: Target,
}

impl Pass for Networks {
    fn expand(&self, builder: &mut Builder, op: &Op, _: &[Expr]) -> Option<Vec<Value>> {
        let (Op::Reduce { axis, inputs, .. }
        | Op::Scan { axis, inputs, .. }
        | Op::Sort { axis, inputs }) = op
        else {
            return None;
        };
        if let Op::Reduce { combine, .. } | Op::Scan { combine, .. } = op
            && self.target == Target::Cpu
            && combine.separate_operators().is_some()
            && inputs.iter().all(|&input| builder.dtype(input).size() >= 4)
        {
            return None;
        }
        let mut line = Line { shape: builder.shape(inputs[0]), builder, axis: *axis };
        match op {
            Op::Reduce { combine, .. } => {
                (self.target == Target::Cpu).then(|| line.reduce(inputs, combine))
            }
            Op::Scan { combine, .. } => Some(line.scan(inputs, combine)),
            _ => (self.target != Target::Cpu).then(|| line.sort(inputs)),
        }
    }
}

/// Builds tiles of one shape, and moves their elements along one axis.
struct Line<'a> {
    builder: &'a mut Builder,
    shape: Vec<Expr>,
    axis: usize,
}

impl Line<'_> {
    /// A tree reduction: combines the halves of the axis while its length is even, and then all
    /// that remain.
    fn reduce(&mut self, inputs: &[Value], combine: &Block) -> Vec<Value> {
        let mut tiles = inputs.to_vec();
        while self.length() > 1 {
            let parts = if self.length() % 2 == 0 { 2 } else { self.length() };
            self.shape[self.axis] = (self.length() / parts).into();
            let whole = std::mem::take(&mut tiles);
            tiles = self.gather(&whole, self.position());
            for part in 1..parts {
                let next = self.gather(&whole, self.position() + part * self.length());
                tiles = inline(self.builder, combine, &[tiles, next].concat());
            }
        }
        tiles
    }

    /// Sklansky's network: each element in the upper half of a block is combined with the last
    /// element of the lower half.
    fn scan(&mut self, inputs: &[Value], combine: &Block) -> Vec<Value> {
        let mut tiles = inputs.to_vec();
        for half in powers_below(self.length()) {
            let earlier =
                self.gather(&tiles, self.position().floor_div(2 * half) * (2 * half) + half - 1);
            let combined = inline(self.builder, combine, &[&earlier[..], &tiles].concat());
            let upper = self.builder.test(self.bit(half) - 1, &self.shape);
            tiles = self.select(upper, &combined, &tiles);
        }
        tiles
    }

    /// Batcher's bitonic network, on a line padded with the greatest value.
    fn sort(&mut self, inputs: &[Value]) -> Vec<Value> {
        let length = self.length();
        self.shape[self.axis] = ((length as u64).next_power_of_two() as i64).into();
        let inside = self.builder.test(-self.position() + length - 1, &self.shape);
        let greatest =
            |&input: &Value| self.builder.number(self.builder.dtype(input), f64::INFINITY);
        let padding: Vec<_> = inputs.iter().map(greatest).collect();
        let padded = self.gather(inputs, self.position());
        let mut tiles = self.select(inside, &padded, &padding);
        if self.length() > LONGEST_UNROLLED_SORT {
            tiles = self.merge_in_a_loop(tiles);
        } else {
            for half in powers_below(self.length()) {
                let falling = self.builder.test(self.bit(2 * half) - 1, &self.shape);
                for distance in powers_below(2 * half).into_iter().rev() {
                    tiles = self.exchange(&tiles, distance, falling);
                }
            }
        }
        self.shape[self.axis] = length.into();
        self.gather(&tiles, self.position())
    }

    /// The same network with one copy of each distance's step, where it would have up to `log2(length)`. Each
    /// iteration merges runs of twice the length, and branches past the steps that span more than those.
    fn merge_in_a_loop(&mut self, initial: Vec<Value>) -> Vec<Value> {
        let types: Vec<_> = initial.iter().map(|&tile| self.builder.ty(tile).clone()).collect();
        let stages = i64::from(self.length().ilog2());
        let rising = self.builder.number(DType::Bool, 0.0);
        let position = self.builder.index(self.position(), &self.shape);
        let position = self.builder.convert(position, DType::I32);
        let mut tiles = self.builder.open(Region::Repeated, &types);
        let counter = self.builder.counter();
        let stage = Expr::index(Var::Counter(counter), stages);
        // Inverting the bits of every other run makes it fall while all steps sort upwards.
        let shift = self.builder.index(-&stage + 30, &[]);
        let shift = self.builder.convert(shift, DType::I32);
        let sign = self.builder.number(DType::I32, 31.0);
        let falling = self.builder.map(Operator::Shl, &[position, shift]);
        let falling = self.builder.map(Operator::Shr, &[falling, sign]);
        tiles = self.invert(&tiles, falling);
        for bit in (0..stages).rev() {
            let condition = self.builder.test(&stage - bit, &[]);
            self.builder.open(Region::Branch, &[]);
            let exchanged = self.exchange(&tiles, 1 << bit, rising);
            let then = self.builder.close(exchanged);
            let otherwise = Block { yields: tiles, ..Block::default() };
            tiles = self.builder.push(Op::If { condition, then, otherwise }, &types);
        }
        tiles = self.invert(&tiles, falling);
        let body = self.builder.close(tiles);
        let (start, end) = (0.into(), stages.into());
        self.builder.push(Op::For { counter, start, end, initial, body }, &types)
    }

    /// Inverts the elements for which `ones`, an `i32`, is -1.
    fn invert(&mut self, tiles: &[Value], ones: Value) -> Vec<Value> {
        let invert = |&tile: &Value| {
            let ones = self.builder.convert(ones, self.builder.dtype(tile));
            self.builder.map(Operator::Xor, &[tile, ones])
        };
        tiles.iter().map(invert).collect()
    }

    /// Orders each pair of elements that are `distance` apart, with the larger first where `falling` is true.
    fn exchange(&mut self, tiles: &[Value], distance: i64, falling: Value) -> Vec<Value> {
        let partner = self.position() + distance - self.bit(distance) * (2 * distance);
        let partners = self.gather(tiles, partner);
        let smaller = self.precedes(&partners, tiles);
        let upper = self.builder.test(self.bit(distance) - 1, &self.shape);
        let wants_larger = self.builder.map(Operator::Xor, &[upper, falling]);
        let swaps = self.builder.map(Operator::Xor, &[smaller, wants_larger]);
        self.select(swaps, &partners, tiles)
    }

    fn precedes(&mut self, a: &[Value], b: &[Value]) -> Value {
        let never = self.builder.number(DType::Bool, 0.0);
        a.iter().zip(b).rev().fold(never, |later, (&a, &b)| {
            let [less, equal] =
                [Operator::Less, Operator::Equal].map(|op| self.builder.map(op, &[a, b]));
            let tied = self.builder.all(&[equal, later]);
            self.builder.map(Operator::Or, &[less, tied])
        })
    }

    fn length(&self) -> i64 {
        self.shape[self.axis].offset()
    }

    fn position(&self) -> Expr {
        self.builder.element_indices(&self.shape).swap_remove(self.axis)
    }

    /// The bit of an element's index that has this weight.
    fn bit(&self, weight: i64) -> Expr {
        self.position().floor_div(weight).modulo(2)
    }

    fn gather(&mut self, tiles: &[Value], index: Expr) -> Vec<Value> {
        let mut coordinates = self.builder.element_indices(&self.shape);
        coordinates[self.axis] = index;
        tiles
            .iter()
            .map(|&tile| self.builder.remap(tile, coordinates.clone(), &self.shape))
            .collect()
    }

    fn select(&mut self, condition: Value, then: &[Value], otherwise: &[Value]) -> Vec<Value> {
        then.iter().zip(otherwise).map(|(&a, &b)| self.builder.select(condition, a, b)).collect()
    }
}

fn powers_below(limit: i64) -> Vec<i64> {
    (0..62).map(|bit| 1 << bit).take_while(|&power| power < limit).collect()
}
