//! Executes the thread IR on the host, so that tests check GPU lowering where there is no GPU.
//!
//! Blocks run one after another. Within one, each thread runs until it reaches a shuffle or a
//! barrier, and those complete when the whole warp or block has arrived at the same one. A run fails
//! on a race, an access that is misaligned or out of bounds, a read of a register or of memory that
//! nothing wrote, and a barrier or shuffle that not all threads reach.

mod arithmetic;
mod memory;
#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;

pub use memory::GlobalMemory;
use memory::{Accessor, Allocation};

use crate::thread::*;
use crate::{Result, ensure, error};

/// Where shared memory starts, so that code which forgets its base fails.
const SHARED_BASE: u64 = 1024;

/// A thread that runs this many instructions is taken to loop for ever.
const STEPS: u64 = 50_000_000;

/// Runs `blocks` blocks of a kernel, given the bits of its parameters.
pub fn simulate(
    kernel: &Kernel,
    blocks: u32,
    parameters: &[u64],
    global: &mut GlobalMemory,
) -> Result<()> {
    let places = kernel.instructions.iter().enumerate();
    let labels = places.filter_map(|(place, instruction)| match instruction.opcode {
        Opcode::Label(label) => Some((label, place)),
        _ => None,
    });
    let written = kernel.instructions.iter().flat_map(|instruction| &instruction.destinations);
    let registers = written.map(|register| register.number as usize + 1).max().unwrap_or(0);
    let (labels, launch) = (labels.collect(), global.tick());
    for block in 0..blocks {
        let start = global.tick();
        let threads =
            vec![Thread { next: 0, steps: 0, registers: vec![None; registers] }; kernel.threads];
        let (shared, clock) = (Allocation::new(kernel.shared_bytes), Accessor::new(launch, start));
        Block { kernel, labels: &labels, parameters, global, block, shared, clock, threads }
            .run()?;
    }
    Ok(())
}

struct Block<'a> {
    kernel: &'a Kernel,
    labels: &'a FxHashMap<u32, usize>,
    parameters: &'a [u64],
    global: &'a mut GlobalMemory,
    block: u32,
    shared: Allocation,
    clock: Accessor,
    threads: Vec<Thread>,
}

#[derive(Clone)]
struct Thread {
    next: usize,
    steps: u64,
    registers: Vec<Option<u64>>,
}

impl Thread {
    fn read(&self, operand: Operand) -> Result<u64> {
        match operand {
            Operand::Immediate(bits) => Ok(bits),
            Operand::Register(register) => self.registers[register.number as usize]
                .ok_or_else(|| error!(Internal, "{register} is read before it is written")),
        }
    }

    fn write(&mut self, register: Register, bits: u64) {
        self.registers[register.number as usize] =
            Some(bits & u64::MAX >> (64 - register.class.bits()));
    }
}

impl Block<'_> {
    fn run(&mut self) -> Result<()> {
        loop {
            (0..self.threads.len() / 32).try_for_each(|warp| self.run_warp(32 * warp))?;
            let place = self.threads[0].next;
            let together = self.threads.iter().all(|thread| thread.next == place);
            ensure!(together, Internal, "simulator: not all threads reach the same barrier");
            if place == self.kernel.instructions.len() {
                return Ok(());
            }
            self.clock.epoch = self.global.tick();
            self.threads.iter_mut().for_each(|thread| thread.next += 1);
        }
    }

    /// Runs a warp to its next barrier, or to its end.
    fn run_warp(&mut self, first: usize) -> Result<()> {
        loop {
            for thread in first..first + 32 {
                self.run_thread(thread).map_err(|error| {
                    let instruction =
                        self.kernel.instructions[self.threads[thread].next].to_string();
                    let (block, text) = (self.block, instruction.trim());
                    error!(
                        Internal,
                        "simulator: {error}, in thread {thread} of block {block} at `{text}`"
                    )
                })?;
            }
            let warp = &mut self.threads[first..first + 32];
            let place = warp[0].next;
            ensure!(
                warp.iter().all(|thread| thread.next == place),
                Internal,
                "simulator: a warp stays apart"
            );
            let Some(shuffle) =
                self.kernel.instructions.get(place).filter(|i| i.opcode != Opcode::Barrier)
            else {
                return Ok(());
            };
            let fetch = |lane: usize| {
                let own = if shuffle.opcode == Opcode::ShuffleXor { lane } else { 0 };
                warp[(warp[lane].read(shuffle.sources[1])? as usize ^ own) % 32]
                    .read(shuffle.sources[0])
            };
            let values = (0..32).map(fetch).collect::<Result<Vec<_>>>()?;
            for (thread, value) in warp.iter_mut().zip(values) {
                thread.write(shuffle.destinations[0], value);
                thread.next += 1;
            }
        }
    }

    /// Runs a thread until it needs others.
    fn run_thread(&mut self, number: usize) -> Result<()> {
        while let Some(instruction) = self.kernel.instructions.get(self.threads[number].next) {
            let thread = &mut self.threads[number];
            thread.steps += 1;
            ensure!(thread.steps < STEPS, Internal, "the thread does not end");
            if instruction.guard.map_or(Ok(1), |guard| thread.read(guard.into()))? == 1 {
                match instruction.opcode {
                    Opcode::Barrier | Opcode::ShuffleIndex | Opcode::ShuffleXor => return Ok(()),
                    Opcode::Branch(label) => thread.next = self.labels[&label],
                    _ => self.execute(number, instruction)?,
                }
            }
            self.threads[number].next += 1;
        }
        Ok(())
    }

    fn execute(&mut self, number: usize, instruction: &Instruction) -> Result<()> {
        let Instruction { opcode, ty, destinations, sources, .. } = instruction;
        let (mut inputs, mut outputs) = ([0; 5], [0; 4]);
        for (input, &source) in inputs.iter_mut().zip(sources) {
            *input = self.threads[number].read(source)?;
        }
        let size = ty.bits() as usize / 8;
        match *opcode {
            Opcode::Label(_) | Opcode::LaunchDependents | Opcode::WaitForPrevious => {}
            Opcode::Special(Special::Thread) => outputs[0] = number as u64,
            Opcode::Special(Special::Block) => outputs[0] = self.block.into(),
            Opcode::Special(Special::SharedBase) => outputs[0] = SHARED_BASE,
            Opcode::Parameter(index) => outputs[0] = self.parameters[index],
            Opcode::Unpack => {
                outputs[..2].copy_from_slice(&[inputs[0], inputs[0] >> (ty.bits() / 2)])
            }
            Opcode::Load(memory) => {
                let (allocation, start, by) =
                    self.locate(number, memory, inputs[0], size * destinations.len())?;
                for (index, output) in outputs[..destinations.len()].iter_mut().enumerate() {
                    *output = allocation.read(start + index * size, size, by)?;
                }
            }
            Opcode::Store(memory) => {
                let (allocation, start, by) =
                    self.locate(number, memory, inputs[0], size * (sources.len() - 1))?;
                for (index, &value) in inputs[1..sources.len()].iter().enumerate() {
                    allocation.write(start + index * size, size, value, by)?;
                }
            }
            Opcode::Atomic(kind) => {
                let memory = Memory { space: Space::Contended, offset: 0 };
                let (allocation, start, by) = self.locate(number, memory, inputs[0], size)?;
                outputs[0] = allocation.read(start, size, by)?;
                allocation.write(
                    start,
                    size,
                    arithmetic::atomic(kind, *ty, outputs[0], inputs[1], inputs[2])?,
                    by,
                )?;
            }
            opcode => {
                outputs[0] = arithmetic::compute(opcode, *ty, [inputs[0], inputs[1], inputs[2]])?
            }
        }
        destinations
            .iter()
            .zip(outputs)
            .for_each(|(&register, bits)| self.threads[number].write(register, bits));
        Ok(())
    }

    fn locate(
        &mut self,
        thread: usize,
        memory: Memory,
        base: u64,
        bytes: usize,
    ) -> Result<(&mut Allocation, usize, Accessor)> {
        let address = base.wrapping_add_signed(memory.offset.into());
        ensure!(
            address.is_multiple_of(bytes as u64),
            Internal,
            "{bytes} bytes at {address:#x} are misaligned"
        );
        let by = self.clock.of(thread, memory.space == Space::Contended);
        let (allocation, start) = match memory.space {
            Space::Shared => (&mut self.shared, address.wrapping_sub(SHARED_BASE) as usize),
            _ => self.global.find(address)?,
        };
        Ok((allocation, start, by))
    }
}
