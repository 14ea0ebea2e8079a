//! A program as steps on numbered slots, ready to be interpreted.

use ninetooth_core::element::{DType, Operator};

use super::access::Written;
use super::across::Across;
use super::atomics::Atomic;
use super::loops::Loop;
use super::product::Product;
use super::single;
use super::view::Slot;
use super::walk::{Axis, Context, Register, Scalars, Walk};

/// Its words are the arguments, then the address and span of each tensor, then the scalars.
#[derive(Default)]
pub struct Routine {
    pub arguments: usize,
    pub tensors: Vec<TensorUse>,
    pub grid: Vec<GridAxis>,
    /// The bytes in each slot's buffer.
    pub buffers: Vec<usize>,
    pub scalars: Scalars,
    /// The steps that give the same in every program, and so run once for each thread.
    pub prologue: Vec<Step>,
    pub body: Vec<Step>,
    /// Roughly the work of one program.
    pub work: u64,
}

pub struct TensorUse {
    pub dtype: DType,
    pub contended: bool,
    /// Whether a tile may be a view of it. It must not change, and its bytes must be the tile's.
    pub may_be_borrowed: bool,
}

pub struct GridAxis {
    pub index: Register,
    pub extent: Walk,
}

/// The first slot of a step is its result.
pub enum Step {
    Constant(Slot, u64),
    Word(Slot, usize),
    Index(Slot, Walk),
    Test(Slot, Walk),
    Map(Slot, Map),
    /// A map or a move of one element, with the buffers of its operands.
    Single(Slot, single::Function, [usize; 3]),
    Move(Slot, Move),
    /// Adds the product of two tiles to the result, with the help of a spare buffer.
    Dot(Slot, [Slot; 2], Product, usize),
    /// Each has its input and a spare buffer.
    Reduce(Slot, Slot, Across, usize),
    Scan(Slot, Slot, Across, usize),
    /// What is left of an `argmax` once its extreme is known: see [`least_where_equal`](super::loops::least_where_equal).
    LeastWhereEqual(Slot, [Slot; 4]),
    /// The results and the inputs, along an axis.
    Sort(Vec<Slot>, Vec<Slot>, Axis),
    Remap(Slot, Slot, Walk),
    Load(Slot, Place),
    /// It may hold the step that makes its tile, which then writes straight to the tensor if it can.
    Store(Slot, Place, Option<Box<Step>>),
    Atomic(Slot, Atomic, Place),
    For {
        counter: Register,
        bounds: Box<[Walk; 2]>,
        body: Vec<Step>,
    },
    While(Slot, Vec<Step>),
    If(Slot, [Vec<Step>; 2]),
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub slot: Slot,
    /// Whether nothing reads it after this step, which may therefore take its buffer.
    pub is_last_use: bool,
}

pub struct Map {
    pub operator: Operator,
    /// The type of its last operand.
    pub dtype: DType,
    /// The first is repeated in place of any that the operator lacks.
    pub operands: [Operand; 3],
    pub vector_loop: Loop,
    /// A `bool` tile and a buffer. If the tile is true throughout, nothing reads that buffer's elements again.
    pub last_use_if: Option<(Slot, usize)>,
}

pub struct Move {
    pub source: Operand,
    /// For a source whose view or buffer cannot be taken over.
    pub copy: Loop,
}

pub struct Place {
    pub tensor: usize,
    pub walk: Walk,
    pub mask: Option<Slot>,
}

impl Step {
    /// Lets a map write over an operand, if the next step only wants that where it undoes the map.
    pub fn foresee(&mut self, next: &Step) {
        let (Step::Map(out, map), Step::Map(_, choice)) = (self, next) else { return };
        let [condition, new, old] = choice.operands.map(|operand| operand.slot.index);
        let undoes = choice.operator == Operator::Select
            && new == out.index
            && choice.operands[2].is_last_use
            && ![new, old].contains(&condition);
        map.last_use_if = undoes.then_some((choice.operands[0].slot, old));
    }

    /// If this reduces the contiguous lines of `select(a == b, _, _)`, which the last two steps make for it alone, it takes
    /// those out and gives one step for all three. The caller vouches that it is the minimum of `u32`s.
    pub fn after_choice_of_equals(&self, steps: &mut Vec<Step>) -> Option<Step> {
        let Step::Reduce(out, input, Across { by_line: Some(_), .. }, _) = self else {
            return None;
        };
        let [.., Step::Map(mask, test), Step::Map(chosen, choice)] = &steps[..] else {
            return None;
        };
        let ([a, b, _], [condition, then, otherwise]) = (test.operands, choice.operands);
        let is_chain = (test.operator, test.dtype, choice.operator)
            == (Operator::Equal, DType::F32, Operator::Select)
            && (condition.slot.index, chosen.index) == (mask.index, input.index)
            && condition.is_last_use;
        is_chain.then(|| {
            steps.truncate(steps.len() - 2);
            Step::LeastWhereEqual(*out, [a, b, then, otherwise].map(|operand| operand.slot))
        })
    }
}

impl Place {
    pub fn written<'p, 'a>(&'p self, context: &'p Context<'a>) -> Written<'p, 'a> {
        let mask = self.mask.map(|mask| context.frame.view(mask.index).bytes);
        Written { walk: &self.walk, context, mask }
    }
}
