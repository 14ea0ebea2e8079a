//! Divides many `f32`s by one, as a softmax does by its sum, with the bits of `div.rn` and no branch for each element.
//!
//! With `r = 1 / d` and `q = x r`, `q - (q d - x) r` is the rounded quotient, unless something underflows or overflows:
//! see Brisebarre, Muller and Raina, "Accelerating correctly rounded floating-point division when the divisor is known in
//! advance". A warp checks the range of a group of numerators at once, and falls back on `div.rn` for the whole group.

use rustc_hash::FxHashMap;

use super::TileEmitter;
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;

/// The fewest and the most numerators that share a check.
const FEWEST: usize = 8;
const MOST: usize = 16;

const WORD: Type = Type::Unsigned(32);

impl TileEmitter<'_> {
    pub(super) fn divide_floats(
        &mut self,
        numerators: &[Operand],
        divisors: &[Operand],
    ) -> Vec<Operand> {
        let pairs = Vec::from_iter(numerators.iter().copied().zip(divisors.iter().copied()));
        let mut by_divisor: Vec<(Operand, Vec<Operand>)> = Vec::new();
        for &(numerator, divisor) in pairs.iter().filter(|(_, divisor)| may_gain(*divisor)) {
            match by_divisor.iter_mut().find(|(known, _)| *known == divisor) {
                Some((_, all)) => all.extend((!all.contains(&numerator)).then_some(numerator)),
                None => by_divisor.push((divisor, vec![numerator])),
            }
        }
        let mut quotients = FxHashMap::default();
        for (divisor, all) in by_divisor {
            for group in all.chunks(MOST).filter(|group| group.len() >= FEWEST) {
                let keys = group.iter().map(|&numerator| (numerator, divisor));
                quotients.extend(keys.zip(self.divide_group(group, divisor)));
            }
        }
        let quotient = |pair: &(Operand, Operand)| {
            let alone = || self.emitter.compute(Opcode::Div, Type::F32, &[pair.0, pair.1]);
            quotients.get(pair).copied().unwrap_or_else(alone)
        };
        pairs.iter().map(quotient).collect()
    }

    fn divide_group(&mut self, numerators: &[Operand], divisor: Operand) -> Vec<Operand> {
        let emitter = &mut self.emitter;
        let reciprocal = emitter.compute(Opcode::Div, Type::F32, &[power_of_two(0), divisor]);
        let is_in_range = is_in_range(emitter, numerators, divisor);
        let all_are = emitter.compute(Opcode::Vote { all: true }, Type::Predicate, &[is_in_range]);
        let quotients: Vec<_> = numerators.iter().map(|_| emitter.register(Class::B32)).collect();
        let fill = |tile: &mut Self, divide: &dyn Fn(&mut Emitter, Operand) -> Operand| {
            for (&quotient, &numerator) in quotients.iter().zip(numerators) {
                let value = divide(&mut tile.emitter, numerator);
                tile.emitter.assign(quotient, value);
            }
        };
        let exact =
            |emitter: &mut Emitter, x| emitter.compute(Opcode::Div, Type::F32, &[x, divisor]);
        // With these signs, a zero keeps its own.
        let quick = |emitter: &mut Emitter, x| {
            let mut compute =
                |opcode, sources: &[Operand]| emitter.compute(opcode, Type::F32, sources);
            let rough = compute(Opcode::Mul, &[x, reciprocal]);
            let minus_x = compute(Opcode::Neg, &[x]);
            let excess = compute(Opcode::MulAdd, &[rough, divisor, minus_x]);
            let lack = compute(Opcode::Neg, &[excess]);
            compute(Opcode::MulAdd, &[lack, reciprocal, rough])
        };
        self.either(all_are, |tile| fill(tile, &quick), |tile| fill(tile, &exact));
        quotients.into_iter().map(Operand::from).collect()
    }
}

/// ptxas multiplies in place of dividing by a power of two, and only a positive divisor takes the quick path.
fn may_gain(divisor: Operand) -> bool {
    match divisor {
        Immediate(bits) => bits & 0x007f_ffff != 0 && f32::from_bits(bits as u32) > 0.0,
        Operand::Register(_) => true,
    }
}

fn power_of_two(exponent: i32) -> Operand {
    Immediate(2f32.powi(exponent).to_bits().into())
}

/// Whether the reciprocal is positive and normal, and each numerator is 0, or NaN, or has a normal quotient and a
/// remainder that `f32` holds.
fn is_in_range(emitter: &mut Emitter, numerators: &[Operand], divisor: Operand) -> Operand {
    // Orders magnitudes, with 0 as the largest.
    let rank = |emitter: &mut Emitter, x: Operand| {
        emitter.compute(Opcode::MulAdd, WORD, &[x, Immediate(2), WORD.immediate(-1)])
    };
    let (mut least, mut greatest) = (WORD.immediate(-1), ZERO);
    for &x in numerators {
        let (rank, size) = (rank(emitter, x), emitter.compute(Opcode::Abs, Type::F32, &[x]));
        least = emitter.compute(Opcode::Min, WORD, &[least, rank]);
        greatest = emitter.compute(Opcode::Max, Type::F32, &[greatest, size]);
    }
    let [floor, ceiling] = [-124, 126].map(|exponent| {
        emitter.compute(Opcode::Mul, Type::F32, &[divisor, power_of_two(exponent)])
    });
    let floor = emitter.compute(Opcode::Max, Type::F32, &[floor, power_of_two(-100)]);
    let ordered = [
        (WORD, rank(emitter, floor), least),
        (Type::F32, greatest, ceiling),
        (Type::F32, power_of_two(-125), divisor),
        (Type::F32, divisor, power_of_two(125)),
    ];
    ordered.into_iter().fold(TRUE, |all, (ty, smaller, larger)| {
        let holds = emitter.compare(Comparison::Less, ty, smaller, larger);
        emitter.and(all, holds)
    })
}
