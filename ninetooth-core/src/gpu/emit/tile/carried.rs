//! The registers that carry values around a loop, or out of a branch.

use rustc_hash::FxHashSet;

use super::{Fragment, TileEmitter, class_of};
use crate::element::DType;
use crate::gpu::thread::{Class, Operand, Register};
use crate::ir::Value;

/// Each result of a loop or branch, with its registers.
pub struct Carried(Vec<(Value, Vec<Register>)>);

impl TileEmitter<'_> {
    /// Gives each result new registers, which a loop's parameter at the same place has too.
    pub fn carry(&mut self, results: &[Value], parameters: &[Value]) -> Carried {
        let mut carried = Vec::new();
        for (index, &result) in results.iter().enumerate() {
            let layout = self.layouts.layout(result);
            let class = class_of(self.dtype(result));
            let registers: Vec<_> =
                layout.spread.points.iter().map(|_| self.emitter.register(class)).collect();
            let fragment = Fragment {
                layout,
                registers: registers.iter().copied().map(Operand::from).collect(),
            };
            parameters
                .get(index)
                .into_iter()
                .for_each(|&parameter| self.define(parameter, fragment.clone()));
            self.define(result, fragment);
            carried.push((result, registers));
        }
        Carried(carried)
    }

    /// As [`carry`](Self::carry), but 16-bit floats stay in pairs, as the instructions around the branch want them.
    /// Those results have a value only after [`unpack_carried`](Self::unpack_carried).
    pub fn carry_out_of_branch(&mut self, results: &[Value]) -> Carried {
        let mut carried = self.carry(results, &[]);
        for (result, registers) in &mut carried.0 {
            if matches!(self.dtype(*result), DType::F16 | DType::BF16)
                && registers.len().is_multiple_of(2)
            {
                *registers =
                    registers.chunks(2).map(|_| self.emitter.register(Class::B32)).collect();
            }
        }
        carried
    }

    pub fn unpack_carried(&mut self, carried: &Carried) {
        for (result, words) in &carried.0 {
            let layout = self.layouts.layout(*result);
            if words.len() < layout.spread.points.len() {
                let registers = self.unpack(words, self.dtype(*result), 2 * words.len());
                self.define(*result, Fragment { layout, registers });
            }
        }
    }

    /// Assigns all the carried registers at once, since one may be another's new value.
    pub fn assign_carried(&mut self, carried: &Carried, values: &[Value]) {
        let mut moves = Vec::new();
        for ((result, registers), &value) in carried.0.iter().zip(values) {
            let mut sources = self.value(value, &self.layouts.layout(*result));
            if registers.len() < sources.len() {
                sources = self.pack(&sources, 16);
            }
            moves.extend(
                registers
                    .iter()
                    .copied()
                    .zip(sources)
                    .filter(|&(register, source)| source != register.into()),
            );
        }
        let overwritten: FxHashSet<Operand> =
            moves.iter().map(|&(register, _)| register.into()).collect();
        for (register, source) in &mut moves {
            if overwritten.contains(source) {
                *source = self.emitter.variable(register.class, *source).into();
            }
        }
        moves.into_iter().for_each(|(register, source)| self.emitter.assign(register, source));
    }
}
