//! Comparisons and searches among the positions of a tile's elements.
//!
//! A thread's positions are one number plus a constant for each register. Instructions take those constants as
//! immediates, so no position needs a register or an addition of its own.

use std::rc::Rc;

use super::TileEmitter;
use crate::element::{DType, Operator};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::ir::{Block, Op, Value, as_position, rises_along};
use crate::layout::Layout;
use crate::symbolic::Expr;

const WORD: Type = Type::Signed(32);

/// `f32` holds every integer below this.
const EXACT_IN_F32: i64 = 1 << 24;

/// Which elements of a tile are candidates, and their positions, which rise along one axis in steps of 1.
pub(super) struct Search {
    is_candidate: Vec<Operand>,
    positions: Vec<Expr>,
}

impl TileEmitter<'_> {
    fn as_position(&self, value: Value) -> Option<Expr> {
        let lookup =
            |value: Value| Some((self.definitions[value.0]?, self.program.function.ty(value)));
        as_position(value, &lookup).filter(|position| self.width.is_narrow(position))
    }

    /// Compares 32-bit positions with a broadcast tile, as in `column == target`. `None` for any other comparison.
    pub(super) fn equals_position(
        &mut self,
        operands: &[Value],
        layout: &Rc<Layout>,
    ) -> Option<Vec<Operand>> {
        let is_broadcast = |value: Value| match self.definitions[value.0] {
            Some(Op::Remap(source, _)) => self.points(*source).all() < layout.tile.all(),
            _ => false,
        };
        let (position, other) = (0..2).find_map(|side| {
            let other = operands[1 - side];
            let suits = self.dtype(other).size() == 4 && is_broadcast(other);
            Some((self.as_position(operands[side]).filter(|_| suits)?, other))
        })?;
        let others = self.value(other, layout);
        let positions = self.at_points(&position, layout);
        let compare = |(position, other): (&Expr, Operand)| {
            let origin = self.index_as(&(position - position.offset()), WORD);
            let distance = self.emitter.compute(Opcode::Sub, WORD, &[other, origin]);
            self.emitter.compare(
                Comparison::Equal,
                WORD,
                distance,
                WORD.immediate(position.offset()),
            )
        };
        Some(positions.iter().zip(others).map(compare).collect())
    }

    /// Recognises the least of `select(is_candidate, position, u32::MAX)`, which is how `argmax` ends.
    pub(super) fn search(
        &mut self,
        (axis, inputs, combine): (usize, &[Value], &Block),
        layout: &Rc<Layout>,
    ) -> Option<Search> {
        let Some(Op::Map(Operator::Select, operands)) = self.definitions[inputs[0].0] else {
            return None;
        };
        let is_least = combine.separate_operators()? == [Operator::Min]
            && self.dtype(inputs[0]) == DType::U32
            && self.definitions[operands[2].0] == Some(&Op::Constant(u32::MAX.into()));
        let position = self.as_position(operands[1]).filter(|_| is_least)?;
        rises_along(&position, axis, EXACT_IN_F32).then(|| Search {
            is_candidate: self.value(operands[0], layout),
            positions: self.at_points(&position, layout),
        })
    }

    /// The first candidate's position among the registers at some places of one line, or `u32::MAX`.
    ///
    /// Each candidate overwrites those after it, by `first * 0 + distance` in `f32`. An SM issues that beside the comparisons,
    /// and at twice the rate of the selection that ptxas would make of a move.
    pub(super) fn first_candidate(&mut self, search: &Search, places: &[usize]) -> Operand {
        let start = &search.positions[places[0]];
        let float = |value: f32| Immediate(value.to_bits().into());
        let first = self.emitter.variable(Class::B32, float(f32::MAX));
        for &place in places.iter().rev() {
            let distance = float((&search.positions[place] - start).offset() as f32);
            let sources = [first.into(), ZERO, distance];
            let is_candidate = search.is_candidate[place];
            self.emitter.emit(is_candidate, Opcode::MulAdd, Type::F32, &[first], &sources);
        }
        let origin = self.index_as(start, WORD);
        let origin = self.emitter.convert(Type::F32, WORD, Rounding::Nearest, origin);
        let position = self.emitter.compute(Opcode::Add, Type::F32, &[origin, first.into()]);
        // The conversion saturates.
        self.emitter.convert(Type::Unsigned(32), Type::F32, Rounding::Trunc, position)
    }
}
