//! Gathers the fast paths that a plan does not take, each with its reason.
//!
//! A path that the target lacks altogether is not listed, since no change to the kernel would bring it.

use std::fmt;

use super::KernelPlan;
use super::epilogue::NoTmaStore;
use super::mma::{Dot, NoMma, OperandSource};
use super::tma::NoTma;
use crate::ir::{Op, Statement, StatementId};
use crate::target::{Feature, MmaKind};

/// A way to make a statement faster, which the compiler takes wherever it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FastPath {
    /// A `dot` runs on tensor cores.
    TensorCores,
    /// Producer warps load an operand of a `dot` ahead of its use.
    Pipelining,
    /// A `dot` uses `wgmma`, and not `mma.sync`.
    Wgmma,
    /// A `dot` reads its right operand where it was loaded, and not from a copy that threads make first.
    DirectOperand,
    /// The Tensor Memory Accelerator makes a load or a store.
    Tma,
    /// The `wgmma`s of one iteration of a loop go on during the next.
    Overlap,
}

pub struct Refusal {
    pub statement: StatementId,
    pub path: FastPath,
    pub reason: String,
}

impl KernelPlan {
    /// The most costly kinds come first.
    pub fn refusals(&self) -> Vec<Refusal> {
        let mut refusals = Vec::new();
        let mut refuse = |statement, path, reason: &dyn fmt::Display| {
            refusals.push(Refusal { statement, path, reason: reason.to_string() });
        };
        for dot in self.dots.iter() {
            if let Some((path, reason)) = refused_instruction(dot) {
                refuse(dot.statement, path, reason);
            }
            if self.has_computed_right_operand(dot) {
                let reason = "the right operand is computed or masked, so threads write it to shared memory and meet \
                              at a barrier: pass a loaded tile as it is, on either side";
                refuse(dot.statement, FastPath::DirectOperand, &reason);
            }
        }
        for (statement, reason) in &self.schedule.not_pipelined {
            refuse(*statement, FastPath::Pipelining, reason);
        }
        for (statement, reason) in &self.not_overlapped {
            refuse(*statement, FastPath::Overlap, reason);
        }
        if self.schedule.arch.has(Feature::Tma) {
            for load in self.schedule.pipelined_loads().filter(|load| !load.has_tma()) {
                load.tma
                    .as_ref()
                    .err()
                    .into_iter()
                    .for_each(|reason: &NoTma| refuse(load.statement, FastPath::Tma, reason));
            }
            for (statement, reason) in &self.epilogues.refused {
                refuse(*statement, FastPath::Tma, reason);
            }
            for (epilogue, buffers) in self.epilogues.stores.iter().zip(&self.shared.epilogues) {
                if epilogue.is_tma() && buffers.is_none() {
                    refuse(epilogue.statement, FastPath::Tma, &NoTmaStore::NoRoom);
                }
            }
        }
        refusals.sort_by_key(|refusal| refusal.path);
        refusals
    }

    /// A right operand that is loaded, and yet not pipelined, has a refusal of its own.
    fn has_computed_right_operand(&self, dot: &Dot) -> bool {
        let loads_it = |statement: &&Statement| {
            statement.results == [dot.right.value] && matches!(statement.op, Op::Load(_))
        };
        self.schedule.arch.has(Feature::AsyncCopy)
            && dot.right.source == OperandSource::Temporary
            && !self.program().function.statements().iter().any(loads_it)
    }
}

/// The next faster instruction than the one that a `dot` has, and why it was refused.
fn refused_instruction(dot: &Dot) -> Option<(FastPath, &NoMma)> {
    let (_, reason) = dot.refused.iter().rfind(|(kind, _)| *kind != dot.kind)?;
    Some((if dot.kind == MmaKind::Fma { FastPath::TensorCores } else { FastPath::Wgmma }, reason))
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            FastPath::TensorCores => "tensor cores",
            FastPath::Pipelining => "pipelining",
            FastPath::Wgmma => "wgmma",
            FastPath::DirectOperand => "direct operand",
            FastPath::Tma => "TMA",
            FastPath::Overlap => "overlap of iterations",
        })
    }
}
