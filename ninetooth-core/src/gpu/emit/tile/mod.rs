//! Emits the statements of the tile IR that need no pipelines, roles or tensor cores.
//!
//! A [`TileEmitter`] works for one group of threads, and keeps for each value the registers that one thread has of
//! it. It converts a value to another layout when a statement needs that, and remembers the result.

mod arithmetic;
mod atomic;
mod bit_fields;
mod carried;
mod convert;
mod division;
mod global;
mod hazards;
mod index;
mod pairs;
mod positions;
mod reduce;
mod shared;
mod shared_tensors;
mod temporaries;

use std::rc::Rc;

use rustc_hash::FxHashMap;

pub use arithmetic::type_of;
pub use carried::Carried;
pub use global::Vector;
pub use hazards::Hazards;
pub use shared::SharedTile;

use crate::element::{DType, Operator};
use crate::gpu::plan::{AccessLayout, Layouts};
use crate::gpu::thread::{
    Class, Emitter, Opcode, Operand, ParameterSource, Register, ScopedMap, Special, TRUE, Type,
};
use crate::ir::{Block, Contiguity, IndexWidth, Op, Program, Statement, Value};
use crate::layout::{Layout, Points};
use crate::symbolic::{Expr, Var};
use crate::target::Arch;
use bit_fields::BitField;
use shared_tensors::ClusterState;
use temporaries::Allocator;

pub struct TileEmitter<'a> {
    pub emitter: Emitter,
    pub group: ThreadGroup,
    pub program: &'a Program,
    pub layouts: &'a Layouts,
    pub arch: Arch,
    width: &'a IndexWidth,
    has_dot: bool,
    pub hazards: Hazards<'a>,
    /// The statement of each value that is rematerialised.
    rematerialised: FxHashMap<Value, &'a Statement>,
    /// Each other value, as its statement made it.
    values: FxHashMap<Value, Fragment>,
    /// Values in other layouts.
    converted: ScopedMap<(Value, Rc<Layout>), Vec<Operand>>,
    indices: ScopedMap<Expr, Operand>,
    /// For the narrow integers that were unpacked from words, and what was made of them, where their bits are there.
    bit_fields: ScopedMap<Operand, BitField>,
    /// The factors of each `f32` product that needs no rounding.
    exact_products: FxHashMap<Operand, [Operand; 2]>,
    /// The word and the constant of each `and` with one.
    masked_words: FxHashMap<Operand, [Operand; 2]>,
    definitions: Vec<Option<&'a Op>>,
    /// How often each value is read.
    uses: Vec<usize>,
    /// The register of each variable that the host does not know, and its type.
    variables: FxHashMap<Var, (Operand, Type)>,
    /// The `Var::Local` that stands for a register in index maps.
    locals: FxHashMap<Operand, Var>,
    temporaries: Allocator,
    open_loops: usize,
    cluster: ClusterState,
}

/// The threads that run a program together.
pub struct ThreadGroup {
    /// The thread's number among them.
    pub thread: Operand,
    /// The operands of their `bar.sync`: none for the whole block.
    pub barrier: Vec<Operand>,
    /// A predicate on all their stores and atomics.
    pub may_write: Operand,
    /// Whether the other block of the cluster needs the same tiles of the loads that are multicast.
    pub shares_tiles: Operand,
    /// Whether the terms of an index that stay the same in a loop are summed apart, so that they can be hoisted.
    /// That costs registers, and pays where the threads do little but compute addresses, or where `wgmma`s wait for that.
    pub hoists_indices: bool,
}

/// One thread's part of a tile: an operand for each point of the layout.
#[derive(Clone)]
pub struct Fragment {
    pub layout: Rc<Layout>,
    pub registers: Vec<Operand>,
}

impl ThreadGroup {
    pub fn whole_block(emitter: &mut Emitter) -> ThreadGroup {
        let thread = emitter.special(Special::ThreadIndex);
        ThreadGroup {
            thread,
            barrier: Vec::new(),
            may_write: TRUE,
            shares_tiles: TRUE,
            hoists_indices: false,
        }
    }
}

impl<'a> TileEmitter<'a> {
    /// Its temporaries in shared memory begin at the offset `temporaries`.
    pub fn new(
        emitter: Emitter,
        group: ThreadGroup,
        layouts: &'a Layouts,
        arch: Arch,
        width: &'a IndexWidth,
        temporaries: usize,
    ) -> Self {
        let rematerialised = |statement: &'a Statement| {
            let result =
                statement.results.first().filter(|&&result| layouts.is_rematerialised(result))?;
            Some((*result, statement))
        };
        TileEmitter {
            emitter,
            group,
            program: &layouts.program,
            layouts,
            arch,
            width,
            has_dot: layouts.program.function.has_dot(),
            hazards: Hazards::default(),
            rematerialised: layouts
                .program
                .function
                .statements()
                .into_iter()
                .filter_map(rematerialised)
                .collect(),
            values: FxHashMap::default(),
            converted: ScopedMap::default(),
            indices: ScopedMap::default(),
            bit_fields: ScopedMap::default(),
            exact_products: FxHashMap::default(),
            masked_words: FxHashMap::default(),
            definitions: layouts.program.function.definitions(),
            uses: layouts.program.function.use_counts(),
            variables: FxHashMap::default(),
            locals: FxHashMap::default(),
            temporaries: Allocator::at(temporaries),
            open_loops: 0,
            cluster: ClusterState::default(),
        }
    }

    /// The bytes of temporaries that it has needed so far.
    pub fn temporary_bytes(&self) -> usize {
        self.temporaries.bytes()
    }

    /// Any statement but a `dot`, a loop or a branch.
    pub fn run(&mut self, statement: &'a Statement) {
        let results = &statement.results;
        match &statement.op {
            _ if results.first().is_some_and(|&result| self.layouts.is_rematerialised(result)) => {}
            op if op.is_pure() => {
                let layout = self.layouts.layout(results[0]);
                let registers = self.compute(statement, &layout);
                self.define(results[0], Fragment { layout, registers });
            }
            Op::Load(access) => {
                let fragment = self.load(statement, access, self.layouts.access(statement));
                self.define(results[0], fragment);
            }
            Op::Store(access, value) => {
                let direct = self.layouts.access(statement);
                let registers = self.value(*value, &direct.layout);
                self.store(statement, access, direct, &registers);
            }
            Op::Atomic(op, access, operands) => self.atomic(statement, *op, access, operands),
            Op::Reduce { axis, inputs, combine } => self.reduce(results, *axis, inputs, combine),
            _ => unreachable!(
                "the rest have steps of their own, and legalising leaves no scan or sort"
            ),
        }
    }

    pub fn define(&mut self, value: Value, fragment: Fragment) {
        self.values.insert(value, fragment);
    }

    /// A value's registers in a layout.
    pub fn value(&mut self, value: Value, layout: &Rc<Layout>) -> Vec<Operand> {
        let defined = self.values.get(&value).cloned();
        if let Some(defined) = defined.as_ref().filter(|defined| defined.layout == *layout) {
            return defined.registers.clone();
        }
        let key = (value, layout.clone());
        if let Some(known) = self.converted.get(&key) {
            return known;
        }
        let registers = match defined {
            Some(defined) => self.gather(self.dtype(value), &defined, &layout.spread),
            None => self.compute(self.rematerialised[&value], layout),
        };
        self.converted.insert(key, registers.clone());
        registers
    }

    /// A value in the layout that it has, or that it would choose.
    pub fn fragment(&mut self, value: Value) -> Fragment {
        self.values.get(&value).cloned().unwrap_or_else(|| {
            let layout = self.layouts.layout(value);
            Fragment { registers: self.value(value, &layout), layout }
        })
    }

    /// The registers of a carried value or an accumulator, none of which is a constant.
    pub fn registers_of(&self, value: Value) -> Vec<Register> {
        let register = |operand: &Operand| match operand {
            Operand::Register(register) => *register,
            Operand::Immediate(_) => unreachable!("{value} has registers of its own"),
        };
        self.values[&value].registers.iter().map(register).collect()
    }

    /// The one element of a scalar, which every thread has.
    pub fn scalar(&mut self, value: Value) -> Operand {
        self.fragment(value).registers[0]
    }

    /// The result of a statement that is pure or rematerialised, in any layout.
    fn compute(&mut self, statement: &'a Statement, layout: &Rc<Layout>) -> Vec<Operand> {
        let dtype = self.dtype(statement.results[0]);
        match &statement.op {
            Op::Load(access) => {
                let contiguity = Contiguity { axis: 0, width: 1 };
                self.load(statement, access, &AccessLayout { layout: layout.clone(), contiguity })
                    .registers
            }
            Op::Constant(bits) => vec![Operand::Immediate(*bits); layout.spread.points.len()],
            Op::Scalar(parameter) => {
                let class = if dtype == DType::Bool { Class::B16 } else { class_of(dtype) };
                let bits = self.emitter.parameter(ParameterSource::Scalar(*parameter), class);
                vec![self.decoded(dtype, bits)]
            }
            Op::Index(expr) => self
                .at_points(expr, layout)
                .iter()
                .map(|expr| self.index_as(expr, Type::Signed(64)))
                .collect(),
            Op::Test(expr) => {
                self.at_points(expr, layout).iter().map(|expr| self.test(expr)).collect()
            }
            Op::Map(operator, operands) => {
                if *operator == Operator::Equal
                    && let Some(results) = self.equals_position(operands, layout)
                {
                    return results;
                }
                let last = self.dtype(operands[operands.len() - 1]);
                let columns: Vec<_> =
                    operands.iter().map(|&operand| self.value(operand, layout)).collect();
                let results = self.map(*operator, last, &columns);
                if self.is_exact_product(*operator, operands) {
                    let factors = columns[0].iter().zip(&columns[1]).map(|(&a, &b)| [a, b]);
                    self.exact_products.extend(results.iter().copied().zip(factors));
                }
                results
            }
            Op::Remap(source, coordinates) => self.remap(*source, coordinates, layout),
            _ => unreachable!("the other statements are not pure"),
        }
    }

    /// Emits code that not every path runs. What is computed there is forgotten afterwards.
    pub fn region<R>(&mut self, body: impl FnOnce(&mut Self) -> R) -> R {
        self.enter_region();
        let result = body(self);
        self.leave_region();
        result
    }

    /// Emits a branch on a predicate, with a region for each side.
    pub fn either(
        &mut self,
        condition: Operand,
        then: impl FnOnce(&mut Self),
        otherwise: impl FnOnce(&mut Self),
    ) {
        let [holds, done] = [(); 2].map(|()| self.emitter.label());
        self.emitter.branch_if(condition, holds);
        self.region(otherwise);
        self.emitter.branch_if(TRUE, done);
        self.emitter.mark(Opcode::Label(holds));
        self.region(then);
        self.emitter.mark(Opcode::Label(done));
    }

    pub fn enter_region(&mut self) {
        self.emitter.known.enter();
        self.converted.enter();
        self.indices.enter();
        self.bit_fields.enter();
    }

    pub fn leave_region(&mut self) {
        self.emitter.known.leave();
        self.converted.leave();
        self.indices.leave();
        self.bit_fields.leave();
    }

    /// Starts the body of a loop, which may follow itself or not run at all. Gives what `leave_loop` needs.
    pub fn enter_loop(&mut self, body: &'a Block) -> Hazards<'a> {
        self.assume_run(body);
        self.open_loops += 1;
        self.enter_region();
        self.hazards.clone()
    }

    pub fn leave_loop(&mut self, at_entry: Hazards<'a>) {
        self.leave_region();
        self.open_loops -= 1;
        self.hazards = at_entry;
    }

    /// Notes that all further code repeats, for one program after another. Programs never conflict in global
    /// memory, but they reuse the temporaries.
    pub fn start_repeating(&mut self) {
        self.open_loops += 1;
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.program.function.ty(value).dtype
    }

    pub fn points(&self, value: Value) -> Points {
        Points::new(self.program.function.ty(value).extents())
    }
}

/// The registers that hold an element.
fn class_of(dtype: DType) -> Class {
    if dtype == DType::Bool { Class::Predicate } else { Type::Bits(dtype.bits()).class() }
}
