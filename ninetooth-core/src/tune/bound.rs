//! The least time that a program's bytes and operations allow.

use super::runs::Runs;
use super::{Machine, Sample};
use crate::element::DType;
use crate::ir::{Op, Program};
use crate::symbolic::Var;

#[derive(Clone, Copy, Debug, Default)]
pub struct Bound {
    /// What all programs move, with no tensor counted more than once for loads and once for writes.
    pub bytes: f64,
    /// Those of the `dot`s, whole tiles included.
    pub flops: f64,
    /// What each of the two takes at the card's peak, in seconds.
    pub memory_time: f64,
    pub compute_time: f64,
}

impl Bound {
    /// Trip counts that only the device knows are guessed.
    pub fn of(program: &Program, arguments: &[i64], machine: &Machine) -> Bound {
        let function = &program.function;
        let card = &machine.card;
        let cycles_in_a_second = machine.processors as f64 * card.clock_hz as f64;
        let mut bound = Bound::default();
        // For each tensor, the bytes that are read and those that are written.
        let mut moved = vec![[0.0; 2]; program.tensors.len()];
        let programs = program.count(arguments) as f64;
        let known = |var: Var| var.among(arguments);
        Runs::new(function, &program.grid, &known, &Sample::default()).for_each(
            &mut |statement, runs| {
                let runs = runs * programs;
                let Some(tile) = function.domain(statement) else { return };
                if let Some(access) = statement.op.access() {
                    moved[access.tensor][usize::from(statement.op.writes())] +=
                        runs * (tile.elements() * tile.dtype.size()) as f64;
                }
                if let Op::Dot { operands: [left, ..], reduced_precision } = statement.op {
                    let left = function.ty(left);
                    let flops = 2.0 * runs * tile.elements() as f64 * left.extents()[1] as f64;
                    let peak = match left.dtype {
                        DType::F32 if reduced_precision => card.tensor_flops / 2,
                        dtype if dtype.size() <= 2 => card.tensor_flops * 2 / dtype.size(),
                        _ => card.fma_flops,
                    };
                    bound.flops += flops;
                    bound.compute_time += flops / peak as f64 / cycles_in_a_second;
                }
            },
        );
        for (storage, moved) in program.tensors.iter().zip(moved) {
            let size = if storage.is_in_shared_memory() { 0.0 } else { storage.bytes(arguments) };
            bound.bytes += moved.iter().map(|bytes| bytes.min(size)).sum::<f64>();
        }
        Bound { memory_time: bound.bytes / card.memory_bandwidth as f64, ..bound }
    }
}
