//! Turns a legalised program into a [`Routine`].

use ninetooth_core::element::{DType, Operator};
use ninetooth_core::gpu::thread::{Class, Parameter, ParameterSource};
use ninetooth_core::ir::{Access, Block, Op, Program, Statement, TileType, Value};
use ninetooth_core::symbolic::{Expr, Var};
use ninetooth_core::{Result, ensure, error, limits};
use rustc_hash::{FxHashMap, FxHashSet};

use super::across::Across;
use super::atomics::Atomic;
use super::lines;
use super::loops::{self, Loop};
use super::memory::LINE;
use super::order;
use super::placement::Placement;
use super::product::{PANEL_BYTES, Product};
use super::routine::{GridAxis, Map, Move, Operand, Place, Routine, Step, TensorUse};
use super::single;
use super::view::{Form, LANES, Shape, Slot};
use super::walk::{Axis, Formula, Named, Walk};

/// About how many element operations it takes to sort one element.
const SORT_WORK: usize = 200;

/// Lines of at least this many elements are reduced one at a time, and so are up to this few shorter ones.
const LONG_LINE: usize = 64;
const FEW_LINES: usize = 4;

/// The routine, and where each of its words comes from.
pub fn lower(program: &Program) -> Result<(Routine, Vec<Parameter>)> {
    let arguments = argument_count(program);
    let argument = |index| ParameterSource::Index(Expr::index(Var::Argument(index), limits::SIZE));
    let mut sources: Vec<_> = (0..arguments).map(argument).collect();
    let mut tensors = Vec::new();
    for (tensor, storage) in program.tensors.iter().enumerate() {
        let sizes = storage.shape.iter().zip(&storage.strides);
        let reach: Expr = sizes.map(|(size, stride)| (size - 1) * stride).sum();
        let filled: Expr = storage.shape.iter().map(|size| size.minimum(1)).product();
        sources.push(ParameterSource::Pointer(tensor));
        sources.push(ParameterSource::Index((reach + 1) * filled));
        tensors.push(TensorUse {
            dtype: storage.dtype,
            contended: program.is_contended(tensor),
            // A launch refuses an output that overlaps another argument.
            may_be_borrowed: !program.function.writes(tensor) && storage.dtype != DType::Bool,
        });
    }
    let mut lowering = Lowering {
        program,
        placement: Placement::new(program),
        use_counts: program.function.use_counts(),
        routine: Routine { arguments, tensors, ..Routine::default() },
        sources,
        homes: FxHashMap::default(),
        free: Vec::new(),
        invariant: FxHashSet::default(),
        dying: Vec::new(),
        weight: 1,
    };
    for (axis, extent) in program.grid.iter().enumerate() {
        let index = lowering.routine.scalars.add(Formula::Variable(Var::Program(axis)));
        let extent = lowering.walk(Vec::new(), extent, &[], false)?;
        lowering.routine.grid.push(GridAxis { index, extent });
    }
    lowering.routine.body = lowering.block(&program.function.body, &[])?;
    let parameter = |source| Parameter { source, class: Class::B64 };
    Ok((lowering.routine, lowering.sources.into_iter().map(parameter).collect()))
}

fn argument_count(program: &Program) -> usize {
    let mut count = 0;
    let sizes =
        program.tensors.iter().flat_map(|storage| storage.shape.iter().chain(&storage.strides));
    for expr in program.index_maps().iter().chain(sizes) {
        expr.for_each_var(&mut |var| {
            count = count.max(if let Var::Argument(index) = var { index + 1 } else { 0 })
        });
    }
    count
}

struct Lowering<'a> {
    program: &'a Program,
    placement: Placement<'a>,
    use_counts: Vec<usize>,
    routine: Routine,
    sources: Vec<ParameterSource>,
    homes: FxHashMap<Value, Slot>,
    /// Buffers whose values are dead, so that a long program stays within the cache.
    free: Vec<usize>,
    invariant: FxHashSet<Value>,
    /// The values of the block at hand that nothing reads after the statement at hand.
    dying: Vec<Value>,
    /// A guess at how often the statements at hand run.
    weight: u64,
}

impl Lowering<'_> {
    /// The steps of a block, which end by moving its yields to `results`.
    fn block(&mut self, block: &Block, results: &[Value]) -> Result<Vec<Step>> {
        let statements = order::statements(block, &self.use_counts);
        let mut last_use = FxHashMap::default();
        for (place, statement) in statements.iter().enumerate() {
            last_use.extend(statement.uses().into_iter().map(|value| (value, place)));
        }
        last_use.extend(block.yields.iter().map(|&value| (value, usize::MAX)));
        let mut steps = Vec::new();
        let mut live = Vec::new();
        for (place, statement) in statements.into_iter().enumerate() {
            if self.is_invariant(statement) {
                self.hoist(statement)?;
                continue;
            }
            let is_dead = |value: &Value| last_use.get(value).is_none_or(|&last| last <= place);
            self.dying = live.iter().chain(&block.parameters).copied().filter(is_dead).collect();
            self.statement(statement, &mut steps)?;
            live.extend(&statement.results);
            let dead = live.extract_if(.., |value| is_dead(value));
            self.free.extend(dead.map(|value: Value| self.homes[&value].index));
        }
        let is_yielded_once =
            |value: &Value| block.yields.iter().filter(|&other| other == value).count() == 1;
        self.dying =
            live.iter().chain(&block.parameters).copied().filter(is_yielded_once).collect();
        // A result that is another's new value must wait in a spare slot.
        let mut waiting = Vec::new();
        for (&value, &result) in block.yields.iter().zip(results) {
            let mut target = self.homes[&result];
            if block.yields.iter().any(|other| self.homes[other].index == target.index) {
                target = self.slot(result);
                waiting.push((target, result));
            }
            steps.push(self.moved(target, self.operand(value), result)?);
        }
        for &(slot, result) in &waiting {
            let source = Operand { slot, is_last_use: true };
            steps.push(self.moved(self.homes[&result], source, result)?);
        }
        self.free.extend(waiting.iter().map(|(spare, _)| spare.index));
        self.free.extend(live.iter().map(|value| self.homes[value].index));
        Ok(steps)
    }

    fn is_invariant(&self, statement: &Statement) -> bool {
        let varies =
            |expr: &&Expr| expr.mentions(|var| matches!(var, Var::Program(_) | Var::Counter(_)));
        let op = &statement.op;
        op.is_pure()
            && !op.exprs().iter().any(varies)
            && op.operands().iter().all(|value| self.invariant.contains(value))
    }

    /// Puts a statement in the prologue, with a buffer that nothing else uses.
    fn hoist(&mut self, statement: &Statement) -> Result<()> {
        let free = std::mem::take(&mut self.free);
        let mut prologue = std::mem::take(&mut self.routine.prologue);
        self.statement(statement, &mut prologue)?;
        self.routine.prologue = prologue;
        self.free = free;
        self.invariant.insert(statement.results[0]);
        Ok(())
    }

    fn statement(&mut self, statement: &Statement, steps: &mut Vec<Step>) -> Result<()> {
        let results = &statement.results[..];
        for &result in results {
            let slot = self.slot(result);
            self.homes.insert(result, slot);
        }
        let elements = self.program.function.domain(statement).map_or(1, TileType::elements);
        self.count_work(elements);
        let step = match &statement.op {
            Op::Store(access, value) => self.store(access, *value, steps)?,
            Op::Dot { operands, .. } => return self.dot(*operands, results[0], steps),
            Op::Reduce { axis, inputs, combine } | Op::Scan { axis, inputs, combine } => {
                let operators = combine.separate_operators();
                let operators =
                    operators.ok_or_else(|| error!(Internal, "a network is missing"))?;
                for ((&input, &result), operator) in inputs.iter().zip(results).zip(operators) {
                    let step = self.across(&statement.op, operator, *axis, input, result)?;
                    let is_least_index = (operator, self.dtype(input))
                        == (Operator::Min, DType::U32)
                        && inputs.len() == 1
                        && self.dying.contains(&input);
                    let fused = is_least_index.then(|| step.after_choice_of_equals(steps));
                    steps.push(fused.flatten().unwrap_or(step));
                }
                return Ok(());
            }
            Op::Sort { axis, inputs } => {
                let is_known =
                    inputs.len() <= 2 && inputs.iter().all(|&it| self.dtype(it) == DType::U64);
                ensure!(is_known, Internal, "a sort takes one or two words");
                let slots =
                    |values: &[Value]| values.iter().map(|value| self.homes[value]).collect();
                let step = Step::Sort(
                    slots(results),
                    slots(inputs),
                    self.placement.axes(inputs[0])[*axis],
                );
                self.count_work(SORT_WORK * elements);
                step
            }
            Op::For { counter, start, end, initial, body } => Step::For {
                counter: self.routine.scalars.add(Formula::Variable(Var::Counter(*counter))),
                bounds: Box::new([
                    self.walk(Vec::new(), start, &[], false)?,
                    self.walk(Vec::new(), end, &[], false)?,
                ]),
                body: self.repeated(results, initial, body, steps)?,
            },
            Op::While { initial, body } => {
                Step::While(self.homes[&results[0]], self.repeated(results, initial, body, steps)?)
            }
            Op::If { condition, then, otherwise } => Step::If(
                self.homes[condition],
                [self.block(then, results)?, self.block(otherwise, results)?],
            ),
            op => self.simple(op, results[0])?,
        };
        if let Some(last) = steps.last_mut() {
            last.foresee(&step);
        }
        steps.push(step);
        Ok(())
    }

    /// A statement that has one result, and takes one step.
    fn simple(&mut self, op: &Op, result: Value) -> Result<Step> {
        let out = self.homes[&result];
        let axes = self.placement.axes(result);
        Ok(match op {
            Op::Constant(bits) => Step::Constant(out, *bits),
            Op::Scalar(parameter) => {
                self.sources.push(ParameterSource::Scalar(*parameter));
                Step::Word(out, self.sources.len() - 1)
            }
            Op::Index(expr) => Step::Index(out, self.walk(axes, expr, &[], false)?),
            Op::Test(expr) => {
                Step::Test(out, self.walk(axes, &0.into(), std::slice::from_ref(expr), false)?)
            }
            Op::Map(operator, values) if operator.keeps_bits(self.dtype(values[0])) => {
                self.moved(out, self.operand(values[0]), result)?
            }
            Op::Map(operator, values) => {
                let operands =
                    [0, 1, 2].map(|index| self.operand(*values.get(index).unwrap_or(&values[0])));
                let dtype = self.dtype(values[values.len() - 1]);
                if out.elements == 1 {
                    return single_step(out, *operator, dtype, operands);
                }
                let (operator, vector_loop) = (*operator, vector_loop(*operator, dtype)?);
                Step::Map(out, Map { operator, dtype, operands, vector_loop, last_use_if: None })
            }
            Op::Remap(source, coordinates) => {
                Step::Remap(out, self.homes[source], self.remap(axes, *source, coordinates)?)
            }
            Op::Load(access) => Step::Load(out, self.place(result, access, false)?),
            Op::Atomic(op, access, operands) => {
                let operands = operands.iter().map(|value| self.homes[value]).collect();
                let is_read = self.use_counts[result.0] > 0;
                let atomic = Atomic { op: *op, dtype: self.dtype(result), operands, is_read };
                Step::Atomic(out, atomic, self.place(result, access, true)?)
            }
            _ => return Err(error!(Internal, "{op:?} has steps of its own")),
        })
    }

    /// Takes the last step into the store, if that step makes its tile and can do so in the tensor.
    fn store(&mut self, access: &Access, value: Value, steps: &mut Vec<Step>) -> Result<Step> {
        let slot = self.homes[&value];
        let place = self.place(value, access, access.scatters)?;
        let tensors = &self.routine.tensors;
        let is_plain = slot.elements > 1
            && self.use_counts[value.0] == 1
            && self.dying.contains(&value)
            && access.mask.is_none()
            && !tensors[access.tensor].contended;
        // Undefined elements of a `bool` tile may be any byte, which a tensor must never get.
        let is_bool = self.dtype(value) == DType::Bool;
        let can_write_in_place = |step: &mut Step| match step {
            Step::Map(out, Map { operator, .. }) if out.index == slot.index => {
                use Operator::*;
                !is_bool || matches!(operator, Less | LessEqual | Equal | Not)
            }
            Step::Load(out, load) => {
                out.index == slot.index && tensors[load.tensor].may_be_borrowed
            }
            Step::Remap(out, ..) => out.index == slot.index && !is_bool,
            _ => false,
        };
        let producer = steps.pop_if(|step| is_plain && can_write_in_place(step));
        Ok(Step::Store(slot, place, producer.map(Box::new)))
    }

    fn dot(&mut self, [a, b, sum]: [Value; 3], result: Value, steps: &mut Vec<Step>) -> Result<()> {
        let out = self.homes[&result];
        let mut accumulator = self.operand(sum);
        accumulator.is_last_use &= sum != a && sum != b;
        steps.push(self.moved(Slot { loosest: Form::Owned, ..out }, accumulator, result)?);
        let [left, right] = [a, b].map(|factor| self.placement.axes(factor));
        self.count_work(out.elements.saturating_mul(left[1].extent) / 4);
        let product = Product {
            dtype: self.dtype(result),
            extents: [left[0].extent, left[1].extent, right[1].extent],
            strides: [left, right].map(|axes| [axes[0].stride, axes[1].stride]),
        };
        let factors = [a, b].map(|factor| self.homes[&factor]);
        steps.push(Step::Dot(out, factors, product, self.spare(PANEL_BYTES)));
        Ok(())
    }

    fn across(
        &mut self,
        op: &Op,
        operator: Operator,
        axis: usize,
        input: Value,
        result: Value,
    ) -> Result<Step> {
        let source = self.homes[&input];
        let out = self.homes[&result];
        let Axis { extent, stride } = self.placement.axes(input)[axis];
        let dtype = self.dtype(input);
        let outer = source.elements / (extent * stride);
        let by_line = match op {
            Op::Scan { .. } => lines::scan(operator, dtype),
            _ => lines::reduction(operator, dtype).filter(|_| extent.is_multiple_of(LANES)),
        };
        let across = Across {
            combine: vector_loop(operator, dtype)?,
            by_line: by_line.filter(|_| stride == 1 && (extent >= LONG_LINE || outer <= FEW_LINES)),
            outer,
            length: extent,
            inner: stride,
        };
        self.count_work(source.elements);
        Ok(match op {
            Op::Scan { .. } => Step::Scan(out, source, across, self.spare(self.bytes(input))),
            _ => {
                let spare = self.spare(across.spare_elements() * source.size);
                Step::Reduce(out, source, across, spare)
            }
        })
    }

    /// The body of a loop. The steps that start its carried tiles are added to `steps`.
    fn repeated(
        &mut self,
        results: &[Value],
        initial: &[Value],
        body: &Block,
        steps: &mut Vec<Step>,
    ) -> Result<Vec<Step>> {
        for ((&result, initial), &parameter) in results.iter().zip(initial).zip(&body.parameters) {
            // The body may read the initial value too.
            let source = Operand { slot: self.homes[initial], is_last_use: false };
            steps.push(self.moved(self.homes[&result], source, result)?);
            self.homes.insert(parameter, self.homes[&result]);
        }
        let outer = self.weight;
        self.weight = outer.saturating_mul(16);
        let body = self.block(body, results);
        self.weight = outer;
        body
    }

    /// Moves a tile that has the type of `like`.
    fn moved(&self, out: Slot, source: Operand, like: Value) -> Result<Step> {
        let dtype = self.dtype(like);
        if out.elements == 1 {
            return single_step(out, Operator::Bitcast(dtype), dtype, [source; 3]);
        }
        Ok(Step::Move(out, Move { source, copy: vector_loop(Operator::Bitcast(dtype), dtype)? }))
    }

    fn remap(&mut self, axes: Vec<Axis>, source: Value, coordinates: &[Expr]) -> Result<Walk> {
        let mut shape = self.program.function.ty(source).shape.clone();
        let mut coordinates = coordinates.to_vec();
        let bounds = coordinates.iter().zip(&shape);
        let guards = bounds.flat_map(|(index, extent)| [index.clone(), extent - index - 1]);
        let guards: Vec<_> = guards.filter(|guard| !guard.is_non_negative()).collect();
        if self.placement.is_column_major(source) {
            shape.reverse();
            coordinates.reverse();
        }
        self.walk(axes, &Expr::ravel(&coordinates, &shape), &guards, false)
    }

    fn place(&mut self, tile: Value, access: &Access, in_order: bool) -> Result<Place> {
        let position = self.program.offset(access);
        let walk = self.walk(self.placement.axes(tile), &position, &access.guards, in_order)?;
        Ok(Place { tensor: access.tensor, walk, mask: access.mask.map(|mask| self.homes[&mask]) })
    }

    fn walk(
        &mut self,
        axes: Vec<Axis>,
        position: &Expr,
        guards: &[Expr],
        in_order: bool,
    ) -> Result<Walk> {
        let named = |value: usize| {
            let stride = |axis: &Axis| if axis.extent == 1 { 0 } else { axis.stride };
            let strides = self.placement.axes(Value(value)).iter().map(stride).collect();
            Named { slot: self.homes[&Value(value)].index, strides }
        };
        let position = position.without_remainders();
        let guards: Vec<_> = guards.iter().map(Expr::without_remainders).collect();
        Walk::new(axes, (&position, &guards), in_order, &mut self.routine.scalars, &named)
    }

    fn operand(&self, value: Value) -> Operand {
        Operand { slot: self.homes[&value], is_last_use: self.dying.contains(&value) }
    }

    /// A slot for a value.
    fn slot(&mut self, value: Value) -> Slot {
        let elements = self.program.function.ty(value).elements();
        let axes = self.placement.axes(value);
        let innermost = axes.iter().find(|axis| axis.extent > 1 && axis.stride == 1);
        Slot {
            index: self.buffer(self.bytes(value)),
            size: self.dtype(value).size(),
            elements,
            shape: Shape::of_tile(elements, innermost.map_or(1, |axis| axis.extent)),
            loosest: self.placement.loosest(value),
        }
    }

    /// The size of a value's buffer, with room for a last chunk that starts at any element.
    fn bytes(&self, value: Value) -> usize {
        let ty = self.program.function.ty(value);
        (ty.elements() + LANES) * ty.dtype.size()
    }

    /// A buffer that is only used during the step at hand.
    fn spare(&mut self, bytes: usize) -> usize {
        let index = self.buffer(bytes);
        self.free.push(index);
        index
    }

    fn buffer(&mut self, bytes: usize) -> usize {
        let bytes = bytes.next_multiple_of(LINE);
        let buffers = &mut self.routine.buffers;
        match self.free.iter().rposition(|&index| buffers[index] == bytes) {
            Some(place) => self.free.remove(place),
            None => {
                buffers.push(bytes);
                buffers.len() - 1
            }
        }
    }

    fn count_work(&mut self, operations: usize) {
        let work = self.weight.saturating_mul(operations as u64);
        self.routine.work = self.routine.work.saturating_add(work);
    }

    fn dtype(&self, value: Value) -> DType {
        self.program.function.ty(value).dtype
    }
}

fn vector_loop(operator: Operator, dtype: DType) -> Result<Loop> {
    loops::for_operator(operator, dtype)
        .ok_or_else(|| error!(Internal, "no {operator:?} on {dtype}"))
}

fn single_step(
    out: Slot,
    operator: Operator,
    dtype: DType,
    operands: [Operand; 3],
) -> Result<Step> {
    let function = single::for_operator(operator, dtype)
        .ok_or_else(|| error!(Internal, "no {operator:?} on {dtype}"))?;
    Ok(Step::Single(out, function, operands.map(|operand| operand.slot.index)))
}
