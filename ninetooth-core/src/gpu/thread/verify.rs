//! The verifier, which debug builds run on every kernel. It checks that:
//!
//! - each register has the class that its instruction reads or writes, and an immediate fits it;
//! - a guard is a predicate;
//! - a register is written somewhere above each instruction that reads it;
//! - a load or store moves 1, 2 or 4 registers, and at most 16 bytes;
//! - each label is placed once, each branch has its label, and each parameter exists.

use rustc_hash::FxHashSet;

use super::{Class, Instruction, Kernel, Opcode, Operand};
use crate::{Result, ensure};

pub fn verify(kernel: &Kernel) -> Result<()> {
    let mut labels = FxHashSet::default();
    for instruction in &kernel.instructions {
        if let Opcode::Label(label) = instruction.opcode {
            ensure!(labels.insert(label), Internal, "label {label} is placed twice");
        }
    }
    let mut written = FxHashSet::default();
    for instruction in &kernel.instructions {
        ensure!(is_well_typed(instruction), Internal, "ill-typed: {instruction:?}");
        ensure!(
            is_well_formed(instruction, kernel, &labels),
            Internal,
            "malformed: {instruction:?}"
        );
        let defined = instruction.reads().all(|register| written.contains(&register));
        ensure!(defined, Internal, "reads a register that nothing has written: {instruction:?}");
        written.extend(instruction.destinations.iter().copied());
    }
    Ok(())
}

fn is_well_typed(instruction: &Instruction) -> bool {
    let Instruction { guard, opcode, ty, destinations, sources, .. } = instruction;
    let sources_fit = sources.iter().enumerate().all(|(index, source)| {
        let class = instruction.source_type(index).class();
        match source {
            Operand::Register(register) => register.class == class,
            Operand::Immediate(bits) => u64::BITS - bits.leading_zeros() <= class.bits(),
        }
    });
    sources_fit
        && destinations
            .iter()
            .all(|register| register.class == opcode.destination_type(*ty).class())
        && guard.is_none_or(|guard| guard.class == Class::Predicate)
}

fn is_well_formed(instruction: &Instruction, kernel: &Kernel, labels: &FxHashSet<u32>) -> bool {
    let is_vector =
        |count: usize| matches!(count, 1 | 2 | 4) && count as u32 * instruction.ty.bits() <= 128;
    match instruction.opcode {
        Opcode::Load(_) => is_vector(instruction.destinations.len()),
        Opcode::Store(_) | Opcode::ReduceAdd => is_vector(instruction.sources.len() - 1),
        Opcode::Branch(label) => labels.contains(&label),
        Opcode::Parameter(index) => index < kernel.interface.parameters.len(),
        _ => true,
    }
}
