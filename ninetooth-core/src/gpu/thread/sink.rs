//! Moves instructions later: an epilogue's arithmetic to the stores that use it, so that it overlaps with earlier
//! stores, and the wait for the previous launch to the first access.

use rustc_hash::FxHashMap;

use super::{Instruction, Opcode, Register};

/// A thread has seven predicate registers. ptxas moves no comparison past the wait, and so would spill the guards of
/// more accesses than this.
const MOST_PREDICATES: usize = 4;

/// Moves each instruction of the arithmetic that precedes `parts` into the first part that uses its
/// result.
///
/// `parts` holds the starting positions of consecutive pieces of code at the end of `instructions`.
/// Every piece must run, and none may write a register twice.
pub fn sink(instructions: &mut Vec<Instruction>, parts: &[usize]) {
    let Some(&first) = parts.first() else { return };
    let last_immovable =
        instructions[..first].iter().rposition(|instruction| !is_movable(instruction));
    let start = last_immovable.map_or(0, |position| position + 1);
    // For each register, the first part that reads it.
    let mut first_use: FxHashMap<Register, usize> = FxHashMap::default();
    let mut placed = Vec::new();
    for (offset, instruction) in instructions.drain(start..).enumerate().rev() {
        let part = match parts.partition_point(|&part| part <= start + offset) {
            0 => {
                let uses =
                    instruction.destinations.iter().filter_map(|result| first_use.get(result));
                uses.min().copied().unwrap_or(parts.len())
            }
            following => following - 1,
        };
        for register in instruction.reads() {
            first_use.entry(register).and_modify(|first| *first = part.min(*first)).or_insert(part);
        }
        placed.push((part, instruction));
    }
    placed.reverse();
    placed.sort_by_key(|&(part, _)| part);
    instructions.extend(placed.into_iter().map(|(_, instruction)| instruction));
}

/// Moves `griddepcontrol.wait`, and the release after it, past the arithmetic that follows. A short kernel then has
/// its parameters and its first addresses ready when the wait ends.
pub fn delay_wait(instructions: &mut [Instruction]) {
    let is_control = |instruction: &Instruction| {
        matches!(instruction.opcode, Opcode::GridDependencyWait | Opcode::LaunchDependents)
    };
    let Some(wait) = instructions.iter().position(|it| it.opcode == Opcode::GridDependencyWait)
    else {
        return;
    };
    let may_pass = |it: &&Instruction| {
        is_control(it) || it.opcode.is_pure() && !matches!(it.opcode, Opcode::Load(_))
    };
    let count = instructions[wait..].iter().take_while(may_pass).count();
    let passed = &mut instructions[wait..wait + count];
    let predicates = passed.iter().filter(|it| matches!(it.opcode, Opcode::Compare(_))).count();
    if predicates <= MOST_PREDICATES {
        passed.sort_by_key(is_control);
    }
}

fn is_movable(instruction: &Instruction) -> bool {
    let Instruction { guard, opcode, .. } = instruction;
    guard.is_none() && opcode.is_pure() && !matches!(opcode, Opcode::Move | Opcode::Load(_))
}
