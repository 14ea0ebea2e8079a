//! Reductions, derived from the layout: the bits of the axis that are in registers are combined in
//! place, those in lanes by shuffles, and those in warps are first moved into lanes.

use std::collections::BTreeMap;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::convert::Columns;
use super::{Fragment, TileEmitter, class_of};
use crate::element::{DType, Operator};
use crate::gpu::thread::{Class, Opcode, Operand, Type};
use crate::ir::{Block, Op, Value};
use crate::layout::{LANE_BITS, Layout, LinearMap, Spread, bits};

/// The most terms that are added one after another, and not as a tree.
const LONGEST_CHAIN: usize = 16;

/// The fewest registers among which a search repays its two conversions.
const SHORTEST_SEARCH: usize = 16;

/// The operands of the `select` that filled a register.
#[derive(Clone, Copy)]
struct Fill {
    exists: Operand,
    bare: Operand,
    constant: Operand,
}

type Filled = FxHashMap<Operand, Fill>;

impl TileEmitter<'_> {
    pub(super) fn reduce(
        &mut self,
        results: &[Value],
        axis: usize,
        inputs: &[Value],
        combine: &Block,
    ) {
        let anchor = inputs.iter().find(|&&input| !self.layouts.is_rematerialised(input));
        let layout = self.fragment(*anchor.unwrap_or(&inputs[0])).layout;
        let columns =
            inputs.iter().map(|&input| (self.dtype(input), self.value(input, &layout))).collect();
        let along = layout.tile.axis(axis);
        let filled = self.filled(inputs, combine, &layout);
        let search = self.search((axis, inputs, combine), &layout);
        let in_thread = |tile: &mut Self, columns: &Columns, places: &[usize]| match &search {
            Some(search) if places.len() >= SHORTEST_SEARCH => {
                vec![tile.first_candidate(search, places)]
            }
            _ => tile.combine_all(combine, &filled, &tuples(columns, places)),
        };
        let (mut spread, mut columns) =
            self.reduce_in_warp(&layout.spread, columns, along, combine, in_thread);
        if spread.threads.support() & along != 0 {
            let gathered = into_lanes(&spread, along);
            columns = self.convert_layout(&spread, &columns, &gathered);
            let in_thread = |tile: &mut Self, columns: &Columns, places: &[usize]| {
                tile.combine_all(combine, &Filled::default(), &tuples(columns, places))
            };
            (spread, columns) = self.reduce_in_warp(&gathered, columns, along, combine, in_thread);
        }
        let tile = self.points(results[0]);
        let reduced = layout.through(&layout.tile.projection(&tile), tile).map(Rc::new);
        let reduced = reduced.expect("dropping an axis keeps the other bits distinct");
        debug_assert_eq!(spread.points.len(), reduced.spread.points.len());
        for (&result, (_, registers)) in results.iter().zip(columns) {
            self.define(result, Fragment { layout: reduced.clone(), registers });
        }
    }

    /// Combines over those bits of `along` that a warp holds. The points come out in rising order. `in_thread`
    /// combines the registers at some places.
    fn reduce_in_warp(
        &mut self,
        spread: &Spread,
        columns: Columns,
        along: u64,
        combine: &Block,
        in_thread: impl Fn(&mut Self, &Columns, &[usize]) -> Vec<Operand>,
    ) -> (Spread, Columns) {
        let mut lines: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
        for (place, point) in spread.points.iter().enumerate() {
            lines.entry(point & !along).or_default().push(place);
        }
        let mut totals: Vec<_> =
            lines.values().map(|line| in_thread(self, &columns, line)).collect();
        let mut threads = spread.threads.columns().to_vec();
        if let [(DType::Bool, _)] = columns[..]
            && let Some([operator @ (Operator::And | Operator::Or)]) =
                combine.separate_operators().as_deref()
            && threads[..LANE_BITS].iter().all(|column| column & !along == 0)
        {
            threads[..LANE_BITS].fill(0);
            let vote = Opcode::Vote { all: *operator == Operator::And };
            for total in totals.iter_mut().filter(|total| matches!(total[0], Operand::Register(_)))
            {
                total[0] = self.emitter.compute(vote, Type::Predicate, total);
            }
        }
        for (bit, column) in
            threads[..LANE_BITS].iter_mut().enumerate().filter(|(_, c)| **c & along != 0)
        {
            *column = 0;
            for total in &mut totals {
                let shuffle = |(&partial, (dtype, _)): (&Operand, &(_, _))| {
                    self.shuffle(
                        Opcode::ShuffleXor,
                        class_of(*dtype),
                        partial,
                        Operand::Immediate(1 << bit),
                    )
                };
                let theirs: Vec<_> = total.iter().zip(&columns).map(shuffle).collect();
                *total = self.combine(combine, total, &theirs);
            }
        }
        let column = |(index, (dtype, _))| {
            (dtype, totals.iter().map(|total: &Vec<_>| total[index]).collect())
        };
        let columns = columns.into_iter().enumerate().map(column).collect();
        (Spread { threads: LinearMap::new(threads), points: lines.into_keys().collect() }, columns)
    }

    /// Combines as a tree, which is more accurate than a chain and has more to run at once.
    fn combine_all(
        &mut self,
        combine: &Block,
        filled: &Filled,
        tuples: &[Vec<Operand>],
    ) -> Vec<Operand> {
        if let [only] = tuples {
            return only.clone();
        }
        // The elements of a vector are on one side of the edge, so one `selp` serves them all.
        if let Some(&Fill { exists, .. }) = filled.get(&tuples[0][0])
            && tuples
                .iter()
                .flatten()
                .all(|it| filled.get(it).is_some_and(|it| it.exists == exists))
        {
            let bare = |tuple: &Vec<Operand>| tuple.iter().map(|it| filled[it].bare).collect();
            let bare: Vec<_> = tuples.iter().map(bare).collect();
            let totals = self.combine_all(combine, &Filled::default(), &bare);
            let fill = |(total, first)| {
                self.emitter.select(Class::B32, exists, total, filled[first].constant)
            };
            return totals.into_iter().zip(&tuples[0]).map(fill).collect();
        }
        if let Some(sum) = self.fused_sum(combine, tuples) {
            return vec![sum];
        }
        let (left, right) = tuples.split_at(tuples.len() / 2);
        let (left, right) =
            (self.combine_all(combine, filled, left), self.combine_all(combine, filled, right));
        self.combine(combine, &left, &right)
    }

    /// The inputs that are tiles of `f32` whose missing elements hold a constant that combines with itself to itself.
    /// A `dot` may have overwritten such a tile as it was before that.
    fn filled(&mut self, inputs: &[Value], combine: &Block, layout: &Rc<Layout>) -> Filled {
        let mut filled = Filled::default();
        let operators = combine.separate_operators().filter(|_| !self.has_dot).unwrap_or_default();
        for (&input, operator) in inputs.iter().zip(operators) {
            let is_idempotent = |fill: u64| match operator {
                Operator::Add => DType::F32.decode(fill) == 0.0,
                _ => matches!(operator, Operator::Max | Operator::Min),
            };
            if let Some(Op::Map(Operator::Select, operands)) = self.definitions[input.0]
                && let Some(&Op::Constant(fill)) = self.definitions[operands[2].0]
                && self.dtype(input) == DType::F32
                && is_idempotent(fill)
                && self.layouts.layout(input) == *layout
            {
                let [results, exists, bare] =
                    [input, operands[0], operands[1]].map(|value| self.value(value, layout));
                let choice = |place: usize| Fill {
                    exists: exists[place],
                    bare: bare[place],
                    constant: Operand::Immediate(fill),
                };
                filled.extend(
                    results.into_iter().enumerate().map(|(place, result)| (result, choice(place))),
                );
            }
        }
        // Where the condition is known, the result is a register or a constant that others may have too.
        filled.retain(|_, fill| matches!(fill.exists, Operand::Register(_)));
        filled
    }

    /// A short sum of exact products, as a chain of `fma`s. These round just where the additions would.
    fn fused_sum(&mut self, combine: &Block, tuples: &[Vec<Operand>]) -> Option<Operand> {
        (tuples.len() <= LONGEST_CHAIN && tuples[0].len() == 1).then_some(())?;
        let factors = tuples[1..].iter().map(|tuple| self.exact_products.get(&tuple[0]).copied());
        let factors: Vec<_> = factors.collect::<Option<_>>()?;
        (combine.separate_operators()? == [Operator::Add]).then_some(())?;
        let add = |sum, [a, b]: [Operand; 2]| {
            self.map(Operator::Fma, DType::F32, &[vec![a], vec![b], vec![sum]])[0]
        };
        Some(factors.into_iter().fold(tuples[0][0], add))
    }

    /// Whether it multiplies `f32`s that were narrower floats, whose digits all fit the product.
    pub(super) fn is_exact_product(&self, operator: Operator, operands: &[Value]) -> bool {
        operator == Operator::Mul && operands.iter().all(|&operand| self.is_widened(operand))
    }

    fn is_widened(&self, value: Value) -> bool {
        match self.definitions[value.0] {
            Some(Op::Remap(source, _)) => self.is_widened(*source),
            Some(Op::Map(Operator::Convert(DType::F32), source)) => {
                let dtype = self.dtype(source[0]);
                dtype.is_float() && dtype.size() <= 2
            }
            _ => false,
        }
    }

    fn combine(&mut self, block: &Block, left: &[Operand], right: &[Operand]) -> Vec<Operand> {
        let arguments = left.iter().chain(right).copied();
        let mut known: FxHashMap<_, _> = block.parameters.iter().copied().zip(arguments).collect();
        for statement in &block.statements {
            let Op::Map(operator, operands) = &statement.op else { continue };
            let arguments: Vec<_> =
                operands.iter().map(|&value| vec![self.inner_scalar(&known, value)]).collect();
            let result =
                self.map(*operator, self.dtype(operands[operands.len() - 1]), &arguments)[0];
            known.insert(statement.results[0], result);
        }
        block.yields.iter().map(|&value| self.inner_scalar(&known, value)).collect()
    }

    fn inner_scalar(&mut self, known: &FxHashMap<Value, Operand>, value: Value) -> Operand {
        known.get(&value).copied().unwrap_or_else(|| self.scalar(value))
    }
}

/// For each of some places, its register in each column.
fn tuples(columns: &Columns, places: &[usize]) -> Vec<Vec<Operand>> {
    let tuple = |&place: &usize| columns.iter().map(|(_, registers)| registers[place]).collect();
    places.iter().map(tuple).collect()
}

/// A spread in which every warp has all the partial results: in lanes that only held replicas, and in
/// registers once those run out.
fn into_lanes(spread: &Spread, along: u64) -> Spread {
    let mut pending = bits(spread.threads.support() & along);
    let mut threads: Vec<_> =
        spread.threads.columns().iter().map(|column| column & !along).collect();
    for column in threads[..LANE_BITS].iter_mut().filter(|column| **column == 0) {
        *column = pending.next().unwrap_or(0);
    }
    let rest = LinearMap::new(pending.collect());
    let points =
        spread.points.iter().flat_map(|point| rest.image().map(move |other| point | other));
    Spread { threads: LinearMap::new(threads), points: points.collect() }
}
