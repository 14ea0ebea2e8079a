//! A whole kernel, and what its instructions mean for the way in which it is compiled.

use super::{Instruction, LaunchInterface, Matrix, Opcode, Space, Transfer, Type};
use crate::Arch;
use crate::target::Feature;

#[derive(Clone, Debug)]
pub struct Kernel {
    pub interface: LaunchInterface,
    pub instructions: Vec<Instruction>,
    /// Whether it is expected to spill without the registers that `setmaxnreg` gives it.
    pub relies_on_setmaxnreg: bool,
}

impl Kernel {
    /// Whether it is known to be slower as relocatable code, which is what the driver's linker
    /// makes. There a call follows the ABI: ptxas waits for each `wgmma` in turn, and moves the accumulators
    /// of `mma.sync` to callee-saved registers or to the stack. ptxas also stops saving registers for
    /// the sake of occupancy, so a long row that is held across its reductions takes up to twice as many.
    /// And it ignores `setmaxnreg`.
    pub fn needs_whole_program(&self, arch: Arch) -> bool {
        let has_wgmma = self.has(|opcode| opcode == Opcode::Matrix(Matrix::WgmmaCommit));
        let has_mma = self.has(|opcode| matches!(opcode, Opcode::Matrix(Matrix::MmaSync(_))));
        // Before sm_90 the warp barriers of any pipeline are calls, in its innermost loop.
        let suffers = has_wgmma
            || !arch.has(Feature::InlineWarpSync) && (has_mma || self.interface.persistent);
        suffers && self.makes_calls(arch) || self.holds_long_rows() || self.relies_on_setmaxnreg
    }

    /// A row that is loaded in halves of words is left out: with fewer registers, too few of its loads are in flight.
    fn holds_long_rows(&self) -> bool {
        let count =
            |weight: fn(&Instruction) -> usize| self.instructions.iter().map(weight).sum::<usize>();
        let loaded_words = count(|it| match it.opcode {
            Opcode::Load(memory) if memory.space != Space::Shared && it.ty.bits() >= 32 => {
                it.destinations.len()
            }
            _ => 0,
        });
        let divisions = count(|it| usize::from(it.opcode == Opcode::Div && it.ty.is_float()));
        self.has(|opcode| opcode == Opcode::ShuffleXor)
            && (divisions >= 32 || loaded_words >= 24 && !self.interface.persistent)
    }

    /// Whether its relocatable code may spill where that of a whole program would not.
    pub fn may_spill_when_relocatable(&self, arch: Arch) -> bool {
        self.makes_calls(arch)
            || self.has(|opcode| matches!(opcode, Opcode::Transfer(Transfer::SetMaxNRegInc(_))))
    }

    /// Whether ptxas makes a call of any of its instructions.
    fn makes_calls(&self, arch: Arch) -> bool {
        self.instructions.iter().any(|Instruction { opcode, ty, .. }| match opcode {
            Opcode::Div | Opcode::Rem | Opcode::Sqrt => ty.is_float() || ty.bits() == 64,
            Opcode::RsqrtApprox => *ty == Type::F64,
            Opcode::WarpBarrier
            | Opcode::ShuffleIndex
            | Opcode::ShuffleXor
            | Opcode::Vote { .. } => !arch.has(Feature::InlineWarpSync),
            _ => false,
        })
    }

    /// Whether it multiplies or converts fp8.
    pub fn uses_fp8(&self) -> bool {
        let is_fp8 = |ty| matches!(ty, Type::E4M3x2 | Type::E5M2x2);
        self.instructions.iter().any(|instruction| match instruction.opcode {
            Opcode::Matrix(Matrix::MmaSync(dtype)) => dtype.is_float() && dtype.size() == 1,
            Opcode::Convert(from, _) => is_fp8(from) || is_fp8(instruction.ty),
            _ => false,
        })
    }

    pub fn reduces_vectors(&self) -> bool {
        self.instructions.iter().any(|instruction| {
            instruction.opcode == Opcode::ReduceAdd && instruction.sources.len() > 2
        })
    }

    pub fn stores_in_cluster(&self) -> bool {
        self.has(|opcode| opcode == Opcode::Transfer(Transfer::StoreAsync))
    }

    fn has(&self, test: impl Fn(Opcode) -> bool) -> bool {
        self.instructions.iter().any(|instruction| test(instruction.opcode))
    }
}
