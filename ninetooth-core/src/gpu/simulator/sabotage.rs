//! A pipelined GEMM must fail in the simulator once any of its synchronisation is removed.

use super::{GlobalMemory, simulate};
use crate::compile::Source;
use crate::config::LaunchSettings;
use crate::gpu::thread::*;
use crate::ir::IndexWidth;
use crate::language::parameters::{exactly, named_size, tensor};
use crate::language::{Tile, View, ViewMut, apply, dot, for_each, range, zeros};
use crate::specialise::{Binding, specialise};
use crate::trace::{Argument, trace};
use crate::{Arch, Result};

/// Multiplies `[384, 64]` by `[64, 16]`, with tensors of this alignment, after changing the instructions.
fn run(arch: &str, alignment: usize, change: impl Fn(&mut Vec<Instruction>)) -> Result<()> {
    run_on(|left| left, (arch, alignment), change)
}

/// Like `run`, but applies `left` to each tile of A before the `dot`.
fn run_on(
    left: fn(Tile<half::f16>) -> Tile<half::f16>,
    (arch, alignment): (&str, usize),
    change: impl Fn(&mut Vec<Instruction>),
) -> Result<()> {
    let body = || {
        let [m, n, k] = ["m", "n", "k"].map(|name| named_size(name, false));
        let (a, b): (View<half::f16>, View<half::f16>) =
            (tensor(0, "a", &[m, k].map(exactly)), tensor(1, "b", &[k, n].map(exactly)));
        let c: ViewMut<f32> = tensor(2, "c", &[m, n].map(exactly));
        apply((a.tile((64, 16)).tile((1, ..)), c.tile((64, 16)).tile((1, ..))), |a, c| {
            let iteration = |i, accumulator| {
                accumulator + dot(left(a.at((0, i)).load()), b.tile((16, 16)).at((i, 0)).load())
            };
            c.at((0, 0)).store(for_each(range(0, a.size(1)), zeros::<f32>((64, 16)), iteration));
        });
    };
    let trace = trace("product", vec![Some(2); 3], &body)?;
    let arch = arch.parse::<Arch>()?;
    let shapes = [[384, 64], [64, 16], [384, 16]];
    let strides = shapes.map(|shape| [shape[1], 1]);
    let binding = Binding::new(
        &trace,
        &[0, 1, 2].map(|index| Argument::Tensor {
            shape: &shapes[index],
            strides: &strides[index],
            alignment,
        }),
    )?;
    let source = Source {
        name: &trace.name,
        programs: &specialise(&trace, &binding.facts, &[]),
        widths: &[IndexWidth::Narrow],
        line_info: false,
        max_instructions: None,
        settings: LaunchSettings { warps: 4, stages: 2, cluster: 2, ..LaunchSettings::default() },
    };
    let mut kernel = source.for_gpu(arch, arch.shared_limit())?.applies.remove(0).kernel;
    change(&mut kernel.instructions);
    let mut global = GlobalMemory::default();
    let arguments = binding.facts.reduce(&binding.values);
    let mut word = |parameter: &Parameter| {
        let bytes = vec![0; 384 * 64 * 2];
        let address = global.allocate(bytes.len());
        global.upload(address, &bytes).map(|()| parameter.value(&arguments).unwrap_or(address))
    };
    let words = kernel.interface.parameters.iter().map(&mut word).collect::<Result<Vec<_>>>()?;
    simulate(&kernel, 6, &words, &mut global)
}

#[track_caller]
fn assert_needed(arch: &str, alignment: usize, is_removed: impl Fn(Opcode) -> bool, fault: &str) {
    let message = run(arch, alignment, |instructions| {
        instructions.retain(|instruction| !is_removed(instruction.opcode))
    })
    .unwrap_err()
    .to_string();
    assert!(message.contains(fault), "{message}");
}

#[test]
fn every_wait_fence_and_arrival_is_needed() {
    use Transfer::*;
    for (arch, alignment) in [("sm_90a", 16), ("sm_90a", 8), ("sm_80", 16)] {
        assert_eq!(run(arch, alignment, |_| {}), Ok(()));
    }
    for (alignment, removed, fault) in [
        (16, MbarrierInit, "no mbarrier"),
        (16, MbarrierArriveExpectTx, "deadlock"),
        (16, MbarrierArriveCluster, "deadlock"),
        (16, TmaLoad { multicast: true, to_block: false }, "deadlock"),
        (16, FenceProxyAsync, "proxy fence"),
        (16, BulkWaitGroupRead(0), "races"),
        (8, CpAsyncMbarrierArrive, "races"),
        (8, FenceProxyAsync, "proxy fence"),
    ] {
        assert_needed(
            "sm_90a",
            alignment,
            |instruction| instruction == Opcode::Transfer(removed),
            fault,
        );
    }
    for (removed, fault) in [
        (Matrix::WgmmaFence, "wgmma.fence"),
        (Matrix::WgmmaWait(1), "races"),
        (Matrix::WgmmaWait(0), "before it is written"),
    ] {
        assert_needed("sm_90a", 16, |instruction| instruction == Opcode::Matrix(removed), fault);
    }
    assert_needed("sm_80", 16, |instruction| instruction == Opcode::WarpBarrier, "races");
}

#[test]
fn a_block_may_not_end_before_its_stores() {
    let sabotage = |instructions: &mut Vec<Instruction>| {
        let wait = Opcode::Transfer(Transfer::BulkWaitGroupRead(0));
        instructions.remove(
            instructions.iter().rposition(|instruction| instruction.opcode == wait).unwrap(),
        );
    };
    let message = run("sm_90a", 16, sabotage).unwrap_err().to_string();
    assert!(message.contains("ends before"), "{message}");
}

#[test]
fn a_wait_for_the_wrong_phase_fails() {
    let stuck = |instructions: &mut Vec<Instruction>| {
        let tests = instructions.iter_mut().filter(|instruction| {
            matches!(instruction.opcode, Opcode::Transfer(Transfer::MbarrierWait { .. }))
        });
        tests.last().into_iter().for_each(|consumers| consumers.sources[1] = ZERO);
    };
    let message = run("sm_90a", 16, stuck).unwrap_err().to_string();
    assert!(message.contains("races") || message.contains("deadlock"), "{message}");
}

#[test]
fn a_tma_load_may_not_overtake_the_loads_of_threads() {
    let sabotage = |instructions: &mut Vec<Instruction>| {
        let is = |opcode| move |instruction: &Instruction| instruction.opcode == opcode;
        let load = instructions
            .iter()
            .position(is(Opcode::Matrix(Matrix::Ldmatrix { transposed: false })))
            .unwrap();
        let fence = instructions[load..]
            .iter()
            .position(is(Opcode::Transfer(Transfer::FenceProxyAsync)))
            .unwrap();
        instructions.remove(load + fence);
    };
    let message = run_on(|left| -left, ("sm_90a", 16), sabotage).unwrap_err().to_string();
    assert!(message.contains("lacks a proxy fence after a read"), "{message}");
}

#[test]
fn an_operand_may_not_change_while_its_wgmma_is_in_flight() {
    let overwrite = |instructions: &mut Vec<Instruction>| {
        let commit = instructions
            .iter()
            .position(|instruction| instruction.opcode == Opcode::Matrix(Matrix::WgmmaCommit))
            .unwrap();
        let Operand::Register(word) = instructions[commit - 1].sources[0] else {
            panic!("it is computed")
        };
        let destinations = vec![word];
        let sources = vec![Operand::Immediate(1)];
        let write = Instruction {
            site: None,
            guard: None,
            opcode: Opcode::Move,
            ty: Type::Bits(32),
            destinations,
            sources,
        };
        instructions.insert(commit + 1, write);
    };
    assert_eq!(run_on(|left| -left, ("sm_90a", 16), |_| {}), Ok(()));
    let message = run_on(|left| -left, ("sm_90a", 16), overwrite).unwrap_err().to_string();
    assert!(message.contains("an operand is written"), "{message}");
}
