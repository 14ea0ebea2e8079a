//! Unpacks narrow integers with whole-word arithmetic.
//!
//! Masks, shifts and conversions of an element that came out of a word only move that word's bits. So each such
//! value is made straight from the word, with one shift and one mask for each distance by which bits move, and the
//! steps between are dead code. Two halves that are 16 bits apart in the word then cost no more than one.

use std::collections::BTreeMap;

use super::{TileEmitter, class_of};
use crate::element::{DType, Operator};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;

/// A value whose bits move by more distances than this is made step by step.
const MAX_DISTANCES: usize = 4;

/// A value as bits of a word.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BitField {
    word: Register,
    /// For each of its bits, that of the word. It is 0 where there is none.
    sources: [Option<u8>; 32],
    /// The bits that are then inverted.
    flips: u32,
}

impl BitField {
    fn whole(word: Register) -> BitField {
        BitField { word, sources: std::array::from_fn(|bit| Some(bit as u8)), flips: 0 }
    }

    fn masked(mut self, mask: u32) -> BitField {
        (0..32).filter(|bit| mask >> bit & 1 == 0).for_each(|bit| self.sources[bit] = None);
        BitField { flips: self.flips & mask, ..self }
    }

    fn flipped(self, bits: u32) -> BitField {
        BitField { flips: self.flips ^ bits, ..self }
    }

    /// Shifted to the left, or by a negative distance to the right.
    fn shifted(self, distance: i32) -> BitField {
        let source =
            |bit: usize| *self.sources.get(usize::try_from(bit as i32 - distance).ok()?)?;
        let flips = if distance < 0 { self.flips >> -distance } else { self.flips << distance };
        BitField { sources: std::array::from_fn(source), flips, ..self }
    }

    /// The bits that may be 1.
    fn support(&self) -> u32 {
        (0..32)
            .filter(|&bit| self.sources[bit].is_some())
            .fold(self.flips, |all, bit| all | 1 << bit)
    }

    /// The bits of both, if they are of one word and do not overlap.
    fn merged(self, other: BitField) -> Option<BitField> {
        let sources = std::array::from_fn(|bit| self.sources[bit].or(other.sources[bit]));
        let are_apart = self.word == other.word && self.support() & other.support() == 0;
        are_apart.then_some(BitField { sources, flips: self.flips | other.flips, ..self })
    }

    /// The same field of the element that is 16 bits higher in the word.
    pub fn partner(self) -> BitField {
        BitField { sources: self.sources.map(|source| source.map(|bit| bit + 16)), ..self }
    }

    /// For each distance by which bits move to the left, where they end.
    fn moves(&self) -> BTreeMap<i32, u32> {
        let mut moves = BTreeMap::new();
        for (bit, source) in (0..).zip(self.sources) {
            source
                .into_iter()
                .for_each(|source| *moves.entry(bit - i32::from(source)).or_default() |= 1 << bit);
        }
        moves
    }
}

impl TileEmitter<'_> {
    /// Notes where the elements that some words were cut into are in those.
    pub(super) fn note_bit_fields(
        &mut self,
        words: &[Register],
        dtype: DType,
        elements: &[Operand],
    ) {
        if dtype.is_integer() && dtype.size() < 4 && words[0].class == Class::B32 {
            for (&word, elements) in words.iter().zip(elements.chunks(4 / dtype.size())) {
                let whole = BitField::whole(word);
                for (place, &element) in (0..).zip(elements) {
                    let field = whole.shifted(-place * dtype.bits() as i32).masked(low_bits(dtype));
                    self.bit_fields.insert(element, field);
                }
            }
        }
    }

    /// The result of an operator, if that only moves the bits of a field. `dtype` is the operands'.
    pub(super) fn map_bit_fields(
        &mut self,
        operator: Operator,
        dtype: DType,
        operands: &[Operand],
    ) -> Option<Operand> {
        let commutes = matches!(operator, Operator::And | Operator::Or | Operator::Xor);
        let (value, other) = match *operands {
            [constant @ Immediate(_), value] if commutes => (value, Some(constant)),
            [value, other] => (value, Some(other)),
            [value] => (value, None),
            _ => return None,
        };
        // A `bitcast` to 16 bits takes the halves of a word in this way.
        let halved = match (operator, dtype, value, other) {
            (Operator::Convert(DType::U16), DType::U32, Operand::Register(word), _)
            | (Operator::Shr, DType::U32, Operand::Register(word), Some(Immediate(16))) => {
                Some(BitField::whole(word))
            }
            _ => None,
        };
        let field = self.bit_fields.get(&value).or(halved).filter(|_| dtype.is_integer())?;
        let is_natural = !dtype.is_signed() || field.support() >> (dtype.bits() - 1) == 0;
        let amount = |constant: u64| (constant % u64::from(dtype.bits())) as i32;
        let (result, to) = match (operator, other) {
            (Operator::And, Some(Immediate(mask))) => (field.masked(mask as u32), dtype),
            (Operator::Or, Some(Immediate(bits))) => {
                (field.masked(!bits as u32).flipped(bits as u32), dtype)
            }
            (Operator::Xor, Some(Immediate(bits))) => (field.flipped(bits as u32), dtype),
            (Operator::Or | Operator::Xor | Operator::Add, Some(other)) => {
                (field.merged(self.bit_fields.get(&other)?)?, dtype)
            }
            (Operator::Shl, Some(Immediate(constant))) => (field.shifted(amount(constant)), dtype),
            (Operator::Shr, Some(Immediate(constant))) if is_natural => {
                (field.shifted(-amount(constant)), dtype)
            }
            (Operator::Convert(to), _)
                if to.is_integer()
                    && to.size() <= 4
                    && (is_natural || to.size() <= dtype.size()) =>
            {
                (field, to)
            }
            _ => return None,
        };
        self.materialise(result.masked(low_bits(to)), class_of(to))
    }

    /// Joins two halves of `bits` bits each.
    pub(super) fn join(&mut self, halves @ [low, high]: [Operand; 2], bits: u32) -> Operand {
        let fields = self.bit_fields.get(&low).zip(self.bit_fields.get(&high));
        let both = fields.and_then(|(low, high)| low.merged(high.shifted(bits as i32)));
        let whole = both.and_then(|both| self.materialise(both, Type::Bits(2 * bits).class()));
        whole.unwrap_or_else(|| self.emitter.join(halves, 2 * bits))
    }

    /// A field of one byte below a constant, as in the mantissa of a float. One shift and one mask then serve all four
    /// bytes of the word, and each takes one `prmt`.
    fn byte_under_constant(
        &mut self,
        field: &BitField,
        moves: &BTreeMap<i32, u32>,
    ) -> Option<Operand> {
        let (&distance, &mask) = moves.first_key_value().filter(|_| moves.len() == 1)?;
        let right = u64::try_from(-distance).ok()?;
        let (byte, shift, mask) = (right / 8, right % 8, u64::from(mask));
        (mask << shift <= 0xff && field.flips & 0xff == 0 && field.flips > 0xffff).then_some(())?;
        let emitter = &mut self.emitter;
        let shifted = emitter.compute(
            Opcode::Shr,
            Type::Unsigned(32),
            &[field.word.into(), Immediate(shift)],
        );
        let bytes =
            emitter.compute(Opcode::And, Type::Bits(32), &[shifted, Immediate(mask * 0x0101_0101)]);
        Some(emitter.compute(
            Opcode::Permute,
            Type::Bits(32),
            &[bytes, Immediate(field.flips.into()), Immediate(0x7650 | byte)],
        ))
    }

    fn materialise(&mut self, field: BitField, class: Class) -> Option<Operand> {
        let moves =
            Some(field.moves()).filter(|moves| (1..=MAX_DISTANCES).contains(&moves.len()))?;
        if let Some(value) = self.byte_under_constant(&field, &moves) {
            self.bit_fields.insert(value, field);
            return Some(value);
        }
        let emitter = &mut self.emitter;
        let bits = Type::Bits(32);
        let mut value = ZERO;
        for (distance, mask) in moves {
            let (opcode, ty, filled) = match distance {
                0.. => (Opcode::Shl, bits, u32::MAX << distance),
                _ => (Opcode::Shr, Type::Unsigned(32), u32::MAX >> -distance),
            };
            let mut part = emitter.compute(
                opcode,
                ty,
                &[field.word.into(), Immediate(distance.unsigned_abs().into())],
            );
            if mask != filled {
                part = emitter.compute(Opcode::And, bits, &[part, Immediate(mask.into())]);
            }
            value = emitter.compute(Opcode::Or, bits, &[value, part]);
        }
        value = emitter.compute(Opcode::Xor, bits, &[value, Immediate(field.flips.into())]);
        if class == Class::B16 {
            value = emitter.convert(Type::Unsigned(16), Type::Unsigned(32), Rounding::Exact, value);
        }
        self.bit_fields.insert(value, field);
        Some(value)
    }
}

fn low_bits(dtype: DType) -> u32 {
    u32::MAX >> (32 - dtype.bits())
}
