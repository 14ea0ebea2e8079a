//! Adds, subtracts, multiplies and selects 16-bit floats two at a time.
//!
//! Any two elements of a thread may share an instruction. The best partner of an element is the one that is
//! already in the same word, or that is unpacked from a word by the same shifts.

use rustc_hash::{FxHashMap, FxHashSet};

use super::TileEmitter;
use crate::element::{DType, Operator};
use crate::gpu::thread::*;

impl TileEmitter<'_> {
    pub(super) fn map_in_pairs(
        &mut self,
        operator: Operator,
        dtype: DType,
        operands: [&[Operand]; 2],
    ) -> Vec<Operand> {
        let ty = if dtype == DType::F16 { Type::F16x2 } else { Type::BF16x2 };
        let opcode = match operator {
            Operator::Add => Opcode::Add,
            Operator::Sub => Opcode::Sub,
            _ => Opcode::Mul,
        };
        // A broadcast operand suits any pairs.
        let distinct = |operand: &&[Operand]| FxHashSet::from_iter(*operand).len();
        let leading = operands.into_iter().rev().max_by_key(distinct).unwrap_or_default();
        let mut results = vec![ZERO; leading.len()];
        for pair in self.pairs(leading) {
            let words =
                operands.map(|operand| self.words(&pair.map(|place| operand[place]), dtype)[0]);
            let both = self.emitter.compute(opcode, ty, &words);
            pair.into_iter()
                .zip(self.emitter.split(both, 32))
                .for_each(|(place, half)| results[place] = half);
        }
        results
    }

    /// Selects whole words, where both halves of one have the same condition.
    pub(super) fn select_in_pairs(
        &mut self,
        [conditions, then, otherwise]: [&[Operand]; 3],
    ) -> Vec<Operand> {
        let mut results = Vec::new();
        for ((conditions, then), otherwise) in
            conditions.chunks(2).zip(then.chunks(2)).zip(otherwise.chunks(2))
        {
            let emitter = &mut self.emitter;
            match [then, otherwise].map(|halves| emitter.already_joined(halves, 32)) {
                [Some(then), Some(otherwise)] if conditions[0] == conditions[1] => {
                    let word = emitter.select(Class::B32, conditions[0], then, otherwise);
                    results.extend(emitter.split(word, 32));
                }
                _ => results.extend((0..then.len()).map(|half| {
                    emitter.select(Class::B16, conditions[half], then[half], otherwise[half])
                })),
            }
        }
        results
    }

    /// The places of some elements, in pairs. One that is left over is paired with itself.
    fn pairs(&self, elements: &[Operand]) -> Vec<[usize; 2]> {
        let mut high_halves = FxHashMap::default();
        let mut fields = FxHashMap::default();
        for (place, &element) in elements.iter().enumerate() {
            if let Some(field) = self.bit_fields.get(&element) {
                fields.insert(field, place);
            } else if let Some((word, true)) = self.emitter.whole_of(element) {
                high_halves.insert(word, place);
            }
        }
        let partner = |element: Operand| match (
            self.bit_fields.get(&element),
            self.emitter.whole_of(element),
        ) {
            (Some(field), _) => fields.get(&field.partner()).copied(),
            (_, Some((word, false))) => high_halves.get(&word).copied(),
            _ => None,
        };
        let mut is_paired = vec![false; elements.len()];
        let mut pairs = Vec::new();
        for (low, &element) in elements.iter().enumerate() {
            if let Some(high) =
                partner(element).filter(|&high| high != low && !is_paired[low] && !is_paired[high])
            {
                (is_paired[low], is_paired[high]) = (true, true);
                pairs.push([low, high]);
            }
        }
        let rest: Vec<_> = (0..elements.len()).filter(|&place| !is_paired[place]).collect();
        pairs.extend(rest.chunks(2).map(|pair| [pair[0], pair[pair.len() - 1]]));
        pairs
    }
}
