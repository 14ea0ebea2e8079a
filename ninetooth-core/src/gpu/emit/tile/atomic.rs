//! Atomics: one instruction where the target has it, else a loop around compare-and-swap. Additions of floats whose
//! results are unused may be vectors.

use super::arithmetic::type_of;
use super::global::{Guards, Vector};
use super::{Fragment, TileEmitter, class_of};
use crate::element::DType;
use crate::gpu::thread::*;
use crate::ir::{Access, AtomicOp, Statement, Value};
use crate::target::Feature;

impl<'a> TileEmitter<'a> {
    pub(super) fn atomic(
        &mut self,
        statement: &'a Statement,
        op: AtomicOp,
        access: &Access,
        operands: &[Value],
    ) {
        let result = statement.results[0];
        let access_layout = self.layouts.access(statement);
        let layout = access_layout.layout.clone();
        let dtype = self.dtype(result);
        let operands: Vec<_> =
            operands.iter().map(|&operand| self.value(operand, &layout)).collect();
        let (vectors, guards) = self.vectors(statement, access, access_layout, true);
        if self.program.tensors[access.tensor].is_in_shared_memory() {
            let ty = if dtype.is_float() { type_of(dtype) } else { Type::Unsigned(dtype.bits()) };
            for Vector { whole, address, registers, .. } in vectors {
                let sources = [address, operands[0][registers[0]]];
                self.emitter.emit(whole, Opcode::SharedAdd, ty, &[], &sources);
            }
            return;
        }
        if access_layout.contiguity.width > 1 {
            return self.add_vectors(&vectors, &guards, dtype, &operands[0]);
        }
        let mut registers = Vec::new();
        for vector in vectors {
            let mut sources = vec![self.displaced(vector.address, vector.memory)];
            for operand in &operands {
                sources.push(
                    self.emitter.variable(class_of(dtype), operand[vector.registers[0]]).into(),
                );
            }
            let old = self.emitter.variable(class_of(dtype), ZERO);
            match self.native(op, dtype) {
                Some((kind, ty)) => {
                    self.emitter.emit(vector.whole, Opcode::Atomic(kind), ty, &[old], &sources)
                }
                None => self.retry(vector.whole, op, dtype, old, [sources[0], sources[1]]),
            }
            registers.push(old.into());
        }
        let fragment = Fragment { layout, registers };
        // Only the first replica of an element has made the update, and has its old value.
        let is_needed_elsewhere =
            fragment.layout.spread.replica_bits() != 0 && self.uses[result.0] > 0;
        let fragment =
            if is_needed_elsewhere { self.broadcast_first(dtype, fragment) } else { fragment };
        self.define(result, fragment);
    }

    fn add_vectors(
        &mut self,
        vectors: &[Vector],
        guards: &Guards,
        dtype: DType,
        values: &[Operand],
    ) {
        let ty = match dtype {
            DType::F16 => Type::F16x2,
            DType::BF16 => Type::BF16x2,
            _ => Type::F32,
        };
        for vector in vectors {
            let elements: Vec<_> = vector.registers.iter().map(|&place| values[place]).collect();
            let sources =
                [vec![self.displaced(vector.address, vector.memory)], self.words(&elements, dtype)]
                    .concat();
            self.emitter.emit(vector.whole, Opcode::ReduceAdd, ty, &[], &sources);
        }
        self.at_edges(vectors, |tile, index| {
            let vector = &vectors[index];
            for ((guard, memory), &place) in
                tile.elements(vector, guards, dtype).into_iter().zip(&vector.registers)
            {
                let sources = [
                    tile.displaced(vector.address, memory),
                    tile.emitter.variable(class_of(dtype), values[place]).into(),
                ];
                tile.emitter.emit(guard, Opcode::ReduceAdd, type_of(dtype), &[], &sources);
            }
        });
    }

    /// An address with its constant offset added.
    pub fn displaced(&mut self, address: Operand, memory: Memory) -> Operand {
        let wide = Type::Signed(64);
        self.emitter.compute(Opcode::Add, wide, &[address, wide.immediate(memory.offset.into())])
    }

    fn native(&self, op: AtomicOp, dtype: DType) -> Option<(AtomicKind, Type)> {
        let whole_integer = dtype.is_integer() && dtype.size() >= 4;
        let on_bits = |kind| (dtype.size() >= 4).then_some((kind, Type::Bits(dtype.bits())));
        match op {
            AtomicOp::CompareAndSwap => Some((AtomicKind::CompareAndSwap, class_of(dtype).ty())),
            AtomicOp::Add if whole_integer => Some((AtomicKind::Add, Type::Unsigned(dtype.bits()))),
            AtomicOp::Add if dtype == DType::BF16 && !self.arch.has(Feature::Bf16AtomicAdd) => None,
            AtomicOp::Add => dtype.is_float().then_some((AtomicKind::Add, type_of(dtype))),
            AtomicOp::Min => whole_integer.then_some((AtomicKind::Min, type_of(dtype))),
            AtomicOp::Max => whole_integer.then_some((AtomicKind::Max, type_of(dtype))),
            AtomicOp::And => on_bits(AtomicKind::And),
            AtomicOp::Or => on_bits(AtomicKind::Or),
            AtomicOp::Xor => on_bits(AtomicKind::Xor),
            AtomicOp::Exchange => on_bits(AtomicKind::Exchange),
        }
    }

    /// Swaps in the combination of `old` and the operand, until `old` is what was there.
    fn retry(
        &mut self,
        guard: Operand,
        op: AtomicOp,
        dtype: DType,
        old: Register,
        [address, operand]: [Operand; 2],
    ) {
        let bits = old.class.ty();
        let wide = dtype.promoted();
        let [again, done] = [(); 2].map(|()| self.emitter.label());
        self.emitter.branch_unless(guard, done);
        let memory = Memory { space: Space::GlobalRelaxed, offset: 0 };
        self.emitter.emit(TRUE, Opcode::Load(memory), bits, &[old], &[address]);
        self.emitter.mark(Opcode::Label(again));
        self.region(|tile_emitter| {
            let expected = tile_emitter.emitter.variable(old.class, old.into()).into();
            let change = |tile_emitter: &mut Self, value, from, to| {
                if from == to { value } else { tile_emitter.convert(value, from, to) }
            };
            let new = op.operator().map_or(operand, |operator| {
                let operands =
                    [expected, operand].map(|value| change(tile_emitter, value, dtype, wide));
                let combined = tile_emitter.map_one(operator, wide, &operands);
                change(tile_emitter, combined, wide, dtype)
            });
            let swap = Opcode::Atomic(AtomicKind::CompareAndSwap);
            tile_emitter.emitter.emit(TRUE, swap, bits, &[old], &[address, expected, new]);
            let lost =
                tile_emitter.emitter.compare(Comparison::NotEqual, bits, old.into(), expected);
            tile_emitter.emitter.branch_if(lost, again);
        });
        self.emitter.mark(Opcode::Label(done));
    }
}
