//! Chooses the instruction for each `dot`, and the layout of its accumulator.
//!
//! Tensor cores take only their left operand from registers. Where the right one is better there, because it is
//! computed or because `wgmma` cannot read it as it lies, the operands are *swapped*: the instructions make the
//! transpose of the result. Only the accumulator's layout shows that.

use std::fmt;
use std::rc::Rc;

use super::pipelines::Pipeline;
use super::require;
use super::schedule::Schedule;
use crate::element::DType;
use crate::ir::{Op, Statement, StatementId, Value};
use crate::layout::{LANE_BITS, Layout, Points};
use crate::target::{MMA_K_BYTES, MmaInstruction, MmaKind, WARPGROUP};

/// How one `dot` runs. Left and right, rows and columns, and M and N are those of the instruction.
pub struct Dot {
    pub statement: StatementId,
    pub result: Value,
    pub left: Operand,
    pub right: Operand,
    pub addend: Value,
    /// M, N and K.
    pub shape: [usize; 3],
    /// Whether the instruction's left operand is the `dot`'s right one.
    pub is_swapped: bool,
    /// Whether the first warpgroup has all of the result, and the others have copies.
    pub is_for_first: bool,
    /// Whether it starts from a constant, and its result is only worked into a sum, as in `sum += dot(a, b) * scale`.
    pub is_partial_sum: bool,
    pub kind: MmaKind,
    /// The type that the instruction reads the operands as.
    pub dtype: DType,
    /// Of the accumulator.
    pub layout: Rc<Layout>,
    /// The faster instructions that the target has, and why each cannot be used.
    pub refused: Vec<(MmaKind, NoMma)>,
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub value: Value,
    pub source: OperandSource,
}

/// Where the instruction reads an operand from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandSource {
    /// A stage of a pipeline.
    Pipeline,
    /// Registers that threads fill from a stage, for a left operand that `wgmma` cannot transpose.
    PipelineThroughRegisters,
    /// The registers that it was computed in. Only the left operand on tensor cores can stay there.
    Registers,
    /// A temporary buffer in shared memory, which the consumers write before a barrier.
    Temporary,
}

/// Why a tensor-core instruction cannot compute a `dot`.
#[derive(Clone, Copy, Debug)]
pub enum NoMma {
    Type(DType),
    Shape {
        instruction: &'static MmaInstruction,
        shape: [usize; 3],
        size: usize,
    },
    Warps {
        needed: usize,
        given: usize,
    },
    /// The right operand has this type, and is not contiguous along K in memory.
    Transposed(DType),
}

/// The `dot`s of a program for one number of warps, in the program's order.
#[derive(Default)]
pub struct Dots(Vec<Dot>);

impl Dots {
    pub fn new(schedule: &Schedule, warps: usize) -> Dots {
        let statements = schedule.program.function.statements();
        // Rows that stay in one warp are reduced by shuffles, and can be a left operand without moving.
        let whole_rows = statements.iter().any(|statement| match statement.op {
            Op::Dot { operands: [left, ..], .. } => schedule.pipelined(left).is_none(),
            Op::Reduce { axis, .. } => axis == 1,
            _ => false,
        });
        let chooser = Chooser { schedule, warps, whole_rows };
        Dots(statements.into_iter().filter_map(|statement| chooser.dot(statement)).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Dot> {
        self.0.iter()
    }

    pub fn get(&self, statement: StatementId) -> Option<&Dot> {
        self.iter().find(|dot| dot.statement == statement)
    }

    /// Whether all are `wgmma`s that make partial sums of loaded tiles, as with block scales. A warpgroup then issues
    /// one, waits for it and scales it, so any other work between those idles the tensor cores.
    pub fn wait_in_series(&self) -> bool {
        let is_such = |dot: &Dot| {
            dot.kind == MmaKind::Wgmma
                && dot.is_partial_sum
                && dot.operands().iter().all(|operand| operand.source == OperandSource::Pipeline)
        };
        !self.0.is_empty() && self.iter().all(is_such)
    }

    /// Whether consumers look at a pipeline's next stage while the last `dot` of the current one runs.
    pub fn peek_at(&self, pipeline: &Pipeline) -> bool {
        self.wait_in_series()
            && pipeline.in_loop
            && self.iter().any(|dot| dot.statement == pipeline.last_use)
    }

    /// Whether a statement is a `dot` that runs asynchronously.
    pub fn is_wgmma(&self, statement: StatementId) -> bool {
        self.get(statement).is_some_and(|dot| dot.kind == MmaKind::Wgmma)
    }
}

impl std::ops::Index<StatementId> for Dots {
    type Output = Dot;

    fn index(&self, statement: StatementId) -> &Dot {
        self.get(statement).expect("the statement is a `dot`")
    }
}

impl Dot {
    pub fn operands(&self) -> [Operand; 2] {
        [self.left, self.right]
    }

    pub fn has_temporary(&self) -> bool {
        self.operands().iter().any(|operand| operand.source == OperandSource::Temporary)
    }

    /// The axis along which the rows (0) or the columns (1) run, both in the accumulator and in that side's operand.
    pub fn axis(&self, side: usize) -> usize {
        side ^ usize::from(self.is_swapped)
    }

    /// M, N and K as the user has them.
    pub fn written_shape(&self) -> [usize; 3] {
        [self.shape[self.axis(0)], self.shape[self.axis(1)], self.shape[2]]
    }

    /// The layout in which tensor cores take the left (0) or right (1) operand from registers.
    pub fn operand_layout(&self, side: usize) -> Layout {
        let mut extents = vec![self.shape[2]; 2];
        extents[self.axis(side)] = self.shape[side];
        self.layout.of_mma_operand(self.axis(side), Points::new(extents), self.dtype.size())
    }

    /// The row (0) or the column (1) at which each of a thread's 16x8 fragments of the accumulator starts.
    pub fn fragment_corners(&self, side: usize) -> Vec<usize> {
        self.layout.register_coordinates(self.axis(side)).into_iter().step_by(2).collect()
    }

    /// Whether several warps, or warpgroups, need the same rows of the left operand.
    pub fn divides_columns(&self) -> bool {
        let warp_bits = &self.layout.spread.threads.columns()[LANE_BITS..];
        warp_bits.iter().any(|bit| bit & self.layout.tile.axis(self.axis(1)) != 0)
    }

    /// How many fragments side by side one `wgmma` covers: those that are adjacent, up to 256 columns.
    pub fn fragments_per_wgmma(&self) -> usize {
        let corners = self.fragment_corners(1).into_iter();
        let adjacent =
            corners.zip((0..).step_by(8)).take_while(|(corner, next)| corner == next).count();
        adjacent / (8 * adjacent).div_ceil(256).next_power_of_two()
    }

    /// The rows and columns of the accumulator that one thread has elements of.
    pub fn thread_extents(&self) -> [usize; 2] {
        [0, 1].map(|side| self.layout.register_coordinates(self.axis(side)).len())
    }
}

struct Chooser<'a> {
    schedule: &'a Schedule,
    warps: usize,
    whole_rows: bool,
}

/// What decides whether an instruction suits a `dot`.
struct Problem {
    dtype: DType,
    reduced_precision: bool,
    shape: [usize; 3],
    /// Whether the right operand lies in a pipeline with N contiguous.
    is_n_major: bool,
}

impl Chooser<'_> {
    fn dot(&self, statement: &Statement) -> Option<Dot> {
        let as_written = self.oriented(statement, false)?;
        let may_swap = self.schedule.flow.is_alone(as_written.statement)
            && as_written.left.source != OperandSource::Registers;
        let is_hindered = as_written.right.source == OperandSource::Temporary
            || as_written.refused.iter().any(|(_, reason)| matches!(reason, NoMma::Transposed(_)));
        let swapped = (may_swap && is_hindered).then(|| self.oriented(statement, true)).flatten();
        let is_better = |swapped: &Dot| {
            swapped.right.source == OperandSource::Pipeline
                && swapped.kind != MmaKind::Fma
                && (swapped.refused.len(), swapped.has_temporary())
                    < (as_written.refused.len(), as_written.has_temporary())
        };
        Some(swapped.filter(is_better).unwrap_or(as_written))
    }

    fn oriented(&self, statement: &Statement, is_swapped: bool) -> Option<Dot> {
        let Op::Dot { operands: [a, b, addend], reduced_precision } = statement.op else {
            return None;
        };
        let function = &self.schedule.program.function;
        let extents = function.ty(addend).extents();
        let [row_axis, column_axis] = if is_swapped { [1, 0] } else { [0, 1] };
        let [left, right] = if is_swapped { [b, a] } else { [a, b] };
        let contiguous_axis =
            |operand| self.schedule.pipelined(operand).map(|load| load.layout.inner);
        let problem = Problem {
            dtype: function.ty(a).dtype,
            reduced_precision,
            shape: [extents[row_axis], extents[column_axis], function.ty(a).extents()[1]],
            is_n_major: contiguous_axis(right) == Some(column_axis),
        };
        let mut refused = Vec::new();
        let (kind, dtype) =
            self.instruction(&problem, &mut refused).unwrap_or((MmaKind::Fma, problem.dtype));
        let tile = Points::new(extents);
        let is_wgmma = kind == MmaKind::Wgmma;
        let is_for_first = is_wgmma
            && self.warps > WARPGROUP
            && self.schedule.chains.iter().any(|chain| chain.for_first.contains(&statement.id));
        let layout = match kind {
            _ if is_for_first => Layout::of_mma_accumulator(tile, row_axis, kind, WARPGROUP, true)
                .replicated(self.warps),
            MmaKind::Fma => {
                // A thread reads several columns of the right operand at once, if those are neighbours.
                let run =
                    if contiguous_axis(right) == Some(0) { 1 } else { (16 / dtype.size()).min(4) };
                Layout::of_fma_accumulator(tile, run, self.warps)
            }
            _ => Layout::of_mma_accumulator(
                tile,
                row_axis,
                kind,
                self.warps,
                self.whole_rows || is_swapped,
            ),
        };
        let left_source = match contiguous_axis(left) {
            Some(axis) if axis == row_axis && is_wgmma && dtype.size() != 2 => {
                OperandSource::PipelineThroughRegisters
            }
            Some(_) => OperandSource::Pipeline,
            None if kind == MmaKind::Fma => OperandSource::Temporary,
            // It has to change hands through shared memory anyway, where `wgmma` can read it.
            None if is_wgmma
                && dtype.size() == 2
                && self.schedule.flow.is_transposed_result(left) =>
            {
                OperandSource::Temporary
            }
            None => OperandSource::Registers,
        };
        let right_source =
            contiguous_axis(right).map_or(OperandSource::Temporary, |_| OperandSource::Pipeline);
        Some(Dot {
            statement: statement.id,
            result: statement.results[0],
            left: Operand { value: left, source: left_source },
            right: Operand { value: right, source: right_source },
            addend,
            shape: problem.shape,
            is_swapped,
            is_for_first,
            is_partial_sum: self.schedule.partial_sums.contains(&statement.id),
            kind,
            dtype,
            layout: Rc::new(layout),
            refused,
        })
    }

    /// The fastest instruction that suits, and the type that it reads.
    fn instruction(
        &self,
        problem: &Problem,
        refused: &mut Vec<(MmaKind, NoMma)>,
    ) -> Option<(MmaKind, DType)> {
        self.schedule.arch.mma_instructions().find_map(|instruction| {
            match self.check(instruction, problem) {
                Ok(dtype) => Some((instruction.kind, dtype)),
                Err(reason) => {
                    refused.push((instruction.kind, reason));
                    None
                }
            }
        })
    }

    fn check(
        &self,
        instruction: &'static MmaInstruction,
        problem: &Problem,
    ) -> Result<DType, NoMma> {
        let Problem { dtype, reduced_precision, shape, is_n_major } = *problem;
        let read_as = match dtype {
            // Fragments of fp8 are widened in registers where the instruction does not take them.
            DType::F8E4M3 | DType::F8E5M2 if !instruction.operands.contains(&dtype) => DType::F16,
            dtype => dtype,
        };
        let is_allowed = dtype != DType::F32 || reduced_precision;
        require(is_allowed && instruction.operands.contains(&read_as), NoMma::Type(dtype))?;
        let ([m, n, k], size) = (shape, dtype.size());
        let fits = m % instruction.rows == 0
            && n % instruction.columns == 0
            && k * size % MMA_K_BYTES == 0;
        require(fits, NoMma::Shape { instruction, shape, size })?;
        require(
            self.warps >= instruction.warps,
            NoMma::Warps { needed: instruction.warps, given: self.warps },
        )?;
        // `wgmma` transposes only 16-bit elements.
        require(
            instruction.kind != MmaKind::Wgmma || size == 2 || !is_n_major,
            NoMma::Transposed(dtype),
        )?;
        Ok(read_as)
    }
}

impl fmt::Display for NoMma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            NoMma::Type(DType::F32) => {
                write!(
                    f,
                    "tensor cores would round f32 operands to tf32: call `dot_tf32` to allow that"
                )
            }
            NoMma::Type(dtype) => write!(f, "it is not used for operands of {dtype}"),
            NoMma::Shape {
                instruction: MmaInstruction { rows, columns, .. },
                shape: [m, n, k],
                size,
            } => write!(
                f,
                "M, N and K are {m}, {n} and {k}, and must be multiples of {rows}, {columns} and {}",
                MMA_K_BYTES / size
            ),
            NoMma::Warps { needed, given } => {
                write!(f, "it needs {needed} warps, and the config has {given}")
            }
            NoMma::Transposed(dtype) => write!(
                f,
                "it cannot transpose a right operand of {dtype}, and the operands cannot change places: store that one \
                 as [N, K]"
            ),
        }
    }
}
