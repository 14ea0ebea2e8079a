//! Takes trip counts from the launch that is tuned, where a program loads them.
//!
//! The scalars of some programs from all over the grid are evaluated on the host, from copies of the small tensors
//! of integers that they read.

use rustc_hash::FxHashMap;

use crate::element::arithmetic::fold;
use crate::ir::{Access, Block, Function, Op, Statement, StatementId, Value};
use crate::symbolic::{Expr, Var};
use crate::trace::Trace;

/// The programs that stand for all.
const PROGRAMS: i64 = 101;

/// Steps of this share of a grid fall evenly on every axis.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

/// What some of a launch's inputs hold, by their number among the tensors.
#[derive(Default)]
pub struct Sample(pub FxHashMap<usize, Table>);

/// A tensor, from its first element to its last.
pub struct Table {
    pub bytes: Vec<u8>,
    /// In elements.
    pub strides: Vec<usize>,
}

impl Sample {
    /// A larger tensor is not read.
    pub const MAX_TABLE_BYTES: usize = 1 << 20;

    /// The tensors that are worth reading: those of which a kernel with loops loads single integers.
    pub fn tables(trace: &Trace) -> Vec<usize> {
        let mut tensors = Vec::new();
        for function in trace.applies.iter().map(|apply| &apply.function) {
            let statements = function.statements();
            let has_loop =
                statements.iter().any(|statement| matches!(statement.op, Op::For { .. }));
            for Statement { results, op, .. } in statements.into_iter().filter(|_| has_loop) {
                if let Op::Load(access) = op
                    && function.ty(results[0]).is_single()
                    && function.ty(results[0]).dtype.is_integer()
                    && !tensors.contains(&access.tensor)
                {
                    tensors.push(access.tensor);
                }
            }
        }
        tensors
    }

    /// For the loops and the branches that it decides: the mean trip count, or how often the first side is taken.
    pub(super) fn means(
        &self,
        function: &Function,
        grid: &[Expr],
        known: &dyn Fn(Var) -> Option<i64>,
    ) -> FxHashMap<StatementId, f64> {
        if self.0.is_empty() {
            return FxHashMap::default();
        }
        let mut walk = Walk {
            sample: self,
            function,
            known,
            variables: FxHashMap::default(),
            totals: FxHashMap::default(),
        };
        let extents: Vec<_> =
            grid.iter().map(|extent| walk.index(extent).unwrap_or(1).max(1)).collect();
        let count = extents.iter().copied().fold(1, i64::saturating_mul);
        for number in 0..count.min(PROGRAMS) {
            let mut rest = if count <= PROGRAMS {
                number
            } else {
                ((number as f64 * GOLDEN_RATIO).fract() * count as f64) as i64
            };
            walk.variables.clear();
            for (axis, extent) in extents.iter().enumerate().rev() {
                walk.variables.insert(Var::Program(axis), rest % extent);
                rest /= extent;
            }
            walk.block(&function.body);
        }
        // Work that all these programs skip may still be all there is.
        let seen = walk.totals.into_iter().filter(|(_, (total, _))| *total > 0.0);
        seen.map(|(statement, (total, visits))| (statement, total / visits)).collect()
    }
}

struct Walk<'a> {
    sample: &'a Sample,
    function: &'a Function,
    known: &'a dyn Fn(Var) -> Option<i64>,
    /// Of the current program. A value has its bits here.
    variables: FxHashMap<Var, i64>,
    /// For each loop and branch, the sum of its counts, and how many those were.
    totals: FxHashMap<StatementId, (f64, f64)>,
}

impl Walk<'_> {
    /// The middle iteration of a loop stands for all.
    fn block(&mut self, block: &Block) {
        for Statement { id, results, op, .. } in &block.statements {
            match op {
                Op::For { counter, start, end, body, .. } => {
                    let Some((start, end)) = self.index(start).zip(self.index(end)) else {
                        continue;
                    };
                    self.count(*id, end.saturating_sub(start).max(0));
                    if start < end {
                        self.variables.insert(Var::Counter(*counter), start.midpoint(end - 1));
                        self.block(body);
                    }
                }
                Op::If { condition, then, otherwise } => {
                    let Some(holds) = self.bits(*condition) else { continue };
                    self.count(*id, holds as i64);
                    self.block(if holds == 1 { then } else { otherwise });
                }
                _ => {
                    let result =
                        results.first().filter(|&&result| self.function.ty(result).is_single());
                    if let Some((result, bits)) =
                        result.and_then(|&result| Some((result, self.scalar(op, result)?)))
                    {
                        self.variables.insert(Var::Value(result.0), bits as i64);
                    }
                }
            }
        }
    }

    fn count(&mut self, statement: StatementId, runs: i64) {
        let (total, visits) = self.totals.entry(statement).or_default();
        *total += runs as f64;
        *visits += 1.0;
    }

    fn scalar(&self, op: &Op, result: Value) -> Option<u64> {
        match op {
            Op::Constant(bits) => Some(*bits),
            Op::Index(expr) => Some(self.index(expr)? as u64),
            Op::Test(expr) => Some((self.index(expr)? >= 0).into()),
            Op::Remap(source, _) => self.bits(*source),
            Op::Load(access) => self.load(access, self.function.ty(result).dtype.size()),
            Op::Map(operator, operands) => {
                let bits = operands
                    .iter()
                    .map(|&operand| self.bits(operand))
                    .collect::<Option<Vec<_>>>()?;
                fold(*operator, self.function.ty(*operands.last()?).dtype, &bits)
            }
            _ => None,
        }
    }

    fn load(&self, access: &Access, size: usize) -> Option<u64> {
        let table = self.sample.0.get(&access.tensor)?;
        let mut exists = access.mask.map_or(Some(1), |mask| self.bits(mask))? == 1;
        for guard in &access.guards {
            exists &= self.index(guard)? >= 0;
        }
        let mut word = [0; 8];
        if exists {
            let mut offset = 0usize;
            for (coordinate, &stride) in access.coordinates.iter().zip(&table.strides) {
                offset = offset.checked_add(
                    usize::try_from(self.index(coordinate)?).ok()?.checked_mul(stride)?,
                )?;
            }
            word[..size].copy_from_slice(table.bytes.chunks_exact(size).nth(offset)?);
        }
        Some(u64::from_le_bytes(word))
    }

    fn bits(&self, value: Value) -> Option<u64> {
        self.variables.get(&Var::Value(value.0)).map(|&bits| bits as u64)
    }

    fn index(&self, expr: &Expr) -> Option<i64> {
        expr.range_given(&|var| self.variables.get(&var).copied().or_else(|| (self.known)(var)))
            .as_point()
    }
}
