//! Executes the instructions that involve only one thread.

use super::shared::{self, Agent};
use super::{Cluster, SHARED_BASE, arithmetic};
use crate::gpu::thread::*;
use crate::{Result, ensure, error};

/// A thread that runs this many instructions is taken to loop for ever.
const MAX_STEPS: u64 = 50_000_000;

/// The generic address of a tensor map is its index plus this.
pub const TENSOR_MAP_BASE: u64 = 1 << 32;
/// `mapa` adds `(rank + 1) * RANK_STRIDE` to a shared address.
pub const RANK_STRIDE: u64 = 1 << 24;

#[derive(Clone)]
pub struct Thread {
    /// The position of the next instruction.
    pub next: usize,
    pub steps: u64,
    registers: Vec<Option<u64>>,
}

impl Thread {
    pub fn new(registers: usize) -> Thread {
        Thread { next: 0, steps: 0, registers: vec![None; registers] }
    }

    pub fn advance(&mut self) {
        self.next += 1;
        self.steps += 1;
    }

    pub fn read(&self, operand: Operand) -> Result<u64> {
        match operand {
            Operand::Immediate(bits) => Ok(bits),
            Operand::Register(register) => self.registers[register.number as usize]
                .ok_or_else(|| error!(Internal, "{register} is read before it is written")),
        }
    }

    pub fn write(&mut self, register: Register, bits: u64) {
        self.registers[register.number as usize] =
            Some(bits & u64::MAX >> (64 - register.class.bits()));
    }

    /// Returns a register's value and leaves it unwritten, so that a later read fails.
    pub fn take(&mut self, register: Register) -> Option<u64> {
        self.registers[register.number as usize].take()
    }

    pub fn runs(&self, instruction: &Instruction) -> Result<bool> {
        Ok(instruction.guard.map_or(Ok(1), |guard| self.read(guard.into()))? == 1)
    }
}

impl Cluster<'_> {
    /// Runs a thread until it needs the rest of its warp.
    pub(super) fn run_thread(&mut self, warp: usize, lane: usize) -> Result<()> {
        while let Some(instruction) =
            self.kernel.instructions.get(self.warps[warp].threads[lane].next)
        {
            let thread = &mut self.warps[warp].threads[lane];
            ensure!(thread.steps < MAX_STEPS, Internal, "the thread does not end");
            match instruction.opcode {
                Opcode::Transfer(
                    Transfer::TensorMapParameter(_)
                    | Transfer::TensorMapGeneric
                    | Transfer::Mapa
                    | Transfer::Elect,
                ) => self.execute(warp, lane, instruction)?,
                Opcode::Transfer(_) => return Ok(()),
                _ if !thread.runs(instruction)? => {}
                Opcode::Barrier
                | Opcode::WarpBarrier
                | Opcode::ShuffleIndex
                | Opcode::ShuffleXor
                | Opcode::Vote { .. }
                | Opcode::Matrix(_) => return Ok(()),
                Opcode::Branch(label) => thread.next = self.labels[&label],
                _ => self.execute(warp, lane, instruction)?,
            }
            self.warps[warp].threads[lane].advance();
        }
        Ok(())
    }

    fn execute(&mut self, warp: usize, lane: usize, instruction: &Instruction) -> Result<()> {
        let Instruction { opcode, ty, destinations, sources, .. } = instruction;
        let mut inputs = [0; 5];
        let mut outputs = [0; 4];
        let this_warp = &self.warps[warp];
        for (input, &source) in inputs.iter_mut().zip(sources) {
            *input = this_warp.threads[lane].read(source)?;
        }
        let size = ty.bits() as usize / 8;
        let address_of = |memory: Memory, words: usize| {
            aligned(inputs[0].wrapping_add_signed(memory.offset.into()), size * words)
        };
        match *opcode {
            Opcode::Label(_) | Opcode::LaunchDependents | Opcode::GridDependencyWait => {}
            Opcode::Special(Special::ThreadIndex) => {
                outputs[0] = (this_warp.first_thread + lane) as u64
            }
            Opcode::Special(Special::BlockIndex) => {
                outputs[0] = u64::from(self.first_block) + this_warp.block as u64
            }
            Opcode::Special(Special::BlockCount) => outputs[0] = self.blocks.into(),
            Opcode::Special(Special::SharedBase) => outputs[0] = SHARED_BASE,
            Opcode::Parameter(index) => outputs[0] = self.parameters[index],
            Opcode::Transfer(Transfer::TensorMapParameter(index)) => outputs[0] = index as u64,
            Opcode::Transfer(Transfer::TensorMapGeneric) => {
                outputs[0] = TENSOR_MAP_BASE + inputs[0]
            }
            // Lane 0 is not elected, so that code which assumes that it is fails.
            Opcode::Transfer(Transfer::Elect) => outputs[0] = u64::from(lane == 7),
            Opcode::Transfer(_) => outputs[0] = inputs[0] + (inputs[1] + 1) * RANK_STRIDE,
            Opcode::Unpack => {
                outputs[..2].copy_from_slice(&[inputs[0], inputs[0] >> (ty.bits() / 2)])
            }
            Opcode::Load(memory) => {
                let addresses = (address_of(memory, destinations.len())?..).step_by(size);
                for (output, address) in outputs[..destinations.len()].iter_mut().zip(addresses) {
                    *output = self.load(warp, lane, memory.space, address, size)?;
                }
            }
            Opcode::Store(memory) => {
                let addresses = (address_of(memory, sources.len() - 1)?..).step_by(size);
                for (&value, address) in inputs[1..sources.len()].iter().zip(addresses) {
                    self.store(warp, lane, memory.space, address, size, value)?;
                }
            }
            Opcode::Prefetch(offset) => {
                let (allocation, start) =
                    self.global.find(inputs[0].wrapping_add_signed(offset.into()))?;
                allocation.holds(start)?;
            }
            Opcode::Atomic(kind) => {
                let address = aligned(inputs[0], size)?;
                outputs[0] = self.load(warp, lane, Space::GlobalRelaxed, address, size)?;
                let new = arithmetic::atomic(kind, *ty, outputs[0], inputs[1], inputs[2])?;
                self.store(warp, lane, Space::GlobalRelaxed, address, size, new)?;
            }
            Opcode::ReduceAdd => {
                let addresses = (aligned(inputs[0], size * (sources.len() - 1))?..).step_by(size);
                for (&value, address) in inputs[1..sources.len()].iter().zip(addresses) {
                    self.add_atomically(warp, lane, address, *ty, value)?;
                }
            }
            Opcode::SharedAdd => {
                let agent = self.agent(warp, lane);
                let this_warp = &self.warps[warp];
                let add = |old| arithmetic::atomic(AtomicKind::Add, *ty, old, inputs[1], 0);
                let address = aligned(inputs[0], size)?;
                self.shared[this_warp.block].update(address, size, add, agent, &this_warp.clock)?;
            }
            opcode => {
                outputs[0] = arithmetic::compute(opcode, *ty, [inputs[0], inputs[1], inputs[2]])?
            }
        }
        let thread = &mut self.warps[warp].threads[lane];
        destinations.iter().zip(outputs).for_each(|(&register, bits)| thread.write(register, bits));
        Ok(())
    }

    pub(super) fn add_atomically(
        &mut self,
        warp: usize,
        lane: usize,
        address: u64,
        ty: Type,
        value: u64,
    ) -> Result<()> {
        let size = ty.bits() as usize / 8;
        let old = self.load(warp, lane, Space::GlobalRelaxed, address, size)?;
        let new = arithmetic::atomic(AtomicKind::Add, ty, old, value, 0)?;
        self.store(warp, lane, Space::GlobalRelaxed, address, size, new)
    }

    /// The agent that stands for a thread in the race detection of shared memory.
    pub(super) fn agent(&self, warp: usize, lane: usize) -> Agent {
        let number = shared::threads_of(warp);
        Agent {
            number,
            time: self.warps[warp].clock.time_of(number) + 1,
            lane: lane as u8,
            asynchronous: false,
        }
    }

    pub(super) fn load(
        &mut self,
        warp: usize,
        lane: usize,
        space: Space,
        address: u64,
        size: usize,
    ) -> Result<u64> {
        let agent = self.agent(warp, lane);
        let this_warp = &self.warps[warp];
        if space == Space::Shared {
            return self.shared[this_warp.block].read(address, size, agent, &this_warp.clock);
        }
        let (allocation, start) = self.global.find(address)?;
        allocation.read(
            start,
            size,
            this_warp.accessor.of(32 * warp + lane, space == Space::GlobalRelaxed),
        )
    }

    pub(super) fn store(
        &mut self,
        warp: usize,
        lane: usize,
        space: Space,
        address: u64,
        size: usize,
        bits: u64,
    ) -> Result<()> {
        let agent = self.agent(warp, lane);
        let this_warp = &self.warps[warp];
        if space == Space::Shared {
            let shared = &mut self.shared[this_warp.block];
            return shared.write(address, size, bits, agent, &this_warp.clock);
        }
        let (allocation, start) = self.global.find(address)?;
        allocation.write(
            start,
            size,
            bits,
            this_warp.accessor.of(32 * warp + lane, space == Space::GlobalRelaxed),
        )
    }
}

pub fn aligned(address: u64, bytes: usize) -> Result<u64> {
    ensure!(
        address.is_multiple_of(bytes as u64),
        Internal,
        "{bytes} bytes at {address:#x} are misaligned"
    );
    Ok(address)
}
