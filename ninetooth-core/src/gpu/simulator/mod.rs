//! Executes the thread IR on the host, so that tests check GPU lowering where there is no GPU.
//!
//! Clusters run one after another. Within one, each thread runs until it needs the rest of its warp,
//! and each warp until it has to wait for others. A run fails on a race, an access that is misaligned
//! or out of bounds, a read of a register or of memory that nothing wrote, a barrier or shuffle that
//! not all threads reach, a deadlock, and a use of what an asynchronous operation has not finished.

mod arithmetic;
mod matrix;
mod memory;
#[cfg(test)]
mod sabotage;
mod shared;
mod tensor_map;
#[cfg(test)]
mod tests;
mod thread;
mod transfer;

use rustc_hash::FxHashMap;

use memory::Accessor;
pub use memory::GlobalMemory;
use shared::{Clock, Shared};
use thread::Thread;

use crate::gpu::thread::*;
use crate::{Result, ensure, error};

/// Where shared memory starts, so that code which forgets its base fails.
const SHARED_BASE: u64 = 1024;

/// The number of clusters that run a persistent kernel. It is small, so that each runs several
/// programs.
const RESIDENT_CLUSTERS: u32 = 2;

/// Runs the programs of a kernel, given the bits of its parameters.
pub fn simulate(
    kernel: &Kernel,
    programs: u32,
    parameters: &[u64],
    global: &mut GlobalMemory,
) -> Result<()> {
    let instructions = kernel.instructions.iter().enumerate();
    let labels = instructions.filter_map(|(position, instruction)| match instruction.opcode {
        Opcode::Label(label) => Some((label, position)),
        _ => None,
    });
    let labels = labels.collect();
    let written = kernel.instructions.iter().flat_map(|instruction| &instruction.destinations);
    let registers = written.map(|register| register.number as usize + 1).max().unwrap_or(0);
    let launch_time = global.tick();
    let cluster_size = kernel.interface.cluster as u32;
    ensure!(
        programs.is_multiple_of(cluster_size),
        Internal,
        "{programs} blocks do not fill their clusters"
    );
    let blocks = if kernel.interface.persistent {
        programs.min(RESIDENT_CLUSTERS * cluster_size)
    } else {
        programs
    };
    let warps_per_block = kernel.interface.threads / 32;
    for first_block in (0..blocks).step_by(kernel.interface.cluster) {
        let accessor = Accessor::new(launch_time, global.tick());
        let warp = |index| Warp {
            block: index / warps_per_block,
            first_thread: index % warps_per_block * 32,
            threads: vec![Thread::new(registers); 32],
            accessor,
            clock: Clock::default(),
            wgmmas: matrix::InFlightWgmmas::default(),
            transfers: transfer::Transfers::default(),
        };
        let mut cluster = Cluster {
            kernel,
            labels: &labels,
            parameters,
            global,
            first_block,
            blocks,
            shared: (0..cluster_size).map(|_| Shared::new(kernel.interface.shared_bytes)).collect(),
            mbarriers: Vec::new(),
            warps: (0..kernel.interface.cluster * warps_per_block).map(warp).collect(),
        };
        cluster.run()?;
    }
    Ok(())
}

struct Cluster<'a> {
    kernel: &'a Kernel,
    labels: &'a FxHashMap<u32, usize>,
    parameters: &'a [u64],
    global: &'a mut GlobalMemory,
    /// The index of the cluster's first block in the grid.
    first_block: u32,
    /// The number of blocks in the grid.
    blocks: u32,
    /// The shared memory of each block.
    shared: Vec<Shared>,
    mbarriers: Vec<transfer::Mbarrier>,
    warps: Vec<Warp>,
}

struct Warp {
    /// The rank of the warp's block in the cluster.
    block: usize,
    /// The index of its first thread in that block.
    first_thread: usize,
    threads: Vec<Thread>,
    accessor: Accessor,
    clock: Clock,
    wgmmas: matrix::InFlightWgmmas,
    transfers: transfer::Transfers,
}

impl<'a> Cluster<'a> {
    fn run(&mut self) -> Result<()> {
        let steps = |warps: &[Warp]| warps.iter().map(|warp| warp.threads[0].steps).sum::<u64>();
        while (0..self.warps.len()).any(|warp| self.next_instruction(warp).is_some()) {
            let before = steps(&self.warps);
            (0..self.warps.len()).try_for_each(|warp| self.run_warp(warp))?;
            if steps(&self.warps) == before {
                let mut stuck =
                    (0..self.warps.len()).filter_map(|warp| self.next_instruction(warp));
                let waits_on_mbarrier = stuck.any(|instruction| {
                    matches!(instruction.opcode, Opcode::Transfer(Transfer::MbarrierWait { .. }))
                });
                let cause = if waits_on_mbarrier {
                    "a deadlock: warps wait for a phase that never completes"
                } else {
                    "not all threads reach the same barrier"
                };
                return Err(error!(Internal, "simulator: {cause}"));
            }
        }
        let finished = self
            .warps
            .iter()
            .all(|warp| warp.wgmmas.are_finished() && warp.transfers.are_finished());
        ensure!(finished, Internal, "simulator: a warp ends before its asynchronous operations");
        Ok(())
    }

    fn next_instruction(&self, warp: usize) -> Option<&'a Instruction> {
        self.kernel.instructions.get(self.warps[warp].threads[0].next)
    }

    /// Runs a warp until it has to wait, or to its end.
    fn run_warp(&mut self, warp: usize) -> Result<()> {
        loop {
            for lane in 0..32 {
                self.run_thread(warp, lane)
                    .map_err(|error| self.locate_error(error, warp, lane))?;
            }
            let threads = &self.warps[warp].threads;
            let converged = threads.iter().all(|thread| thread.next == threads[0].next);
            ensure!(converged, Internal, "simulator: a warp does not reconverge");
            let Some(instruction) = self.next_instruction(warp) else { return Ok(()) };
            if !self
                .execute_collective(warp, instruction)
                .map_err(|error| self.locate_error(error, warp, 0))?
            {
                return Ok(());
            }
            self.warps[warp].threads.iter_mut().for_each(Thread::advance);
        }
    }

    fn locate_error(&self, error: crate::Error, warp: usize, lane: usize) -> crate::Error {
        let warp = &self.warps[warp];
        let text = self.kernel.instructions[warp.threads[lane].next].to_string();
        let thread = warp.first_thread + lane;
        let block = self.first_block as usize + warp.block;
        error!(
            Internal,
            "simulator: {error}, in thread {thread} of block {block} at `{}`",
            text.trim()
        )
    }

    /// Executes an instruction that all lanes of a warp have reached. Returns false if the warp has
    /// to wait.
    fn execute_collective(&mut self, warp: usize, instruction: &Instruction) -> Result<bool> {
        let threads = &mut self.warps[warp].threads;
        match instruction.opcode {
            Opcode::WarpBarrier => self.warps[warp].clock.tick(shared::threads_of(warp)),
            Opcode::Barrier | Opcode::Transfer(Transfer::ClusterWait) => {
                return self.try_barrier(warp, instruction);
            }
            Opcode::Matrix(matrix) => self.matrix(warp, matrix, instruction)?,
            Opcode::Transfer(transfer) => return self.transfer(warp, transfer, instruction),
            Opcode::Vote { all } => {
                let votes = threads.iter().map(|thread| thread.read(instruction.sources[0]));
                let ayes: u64 = votes.sum::<Result<_>>()?;
                let outcome = if all { ayes == 32 } else { ayes > 0 };
                threads
                    .iter_mut()
                    .for_each(|thread| thread.write(instruction.destinations[0], outcome.into()));
            }
            shuffle => {
                let fetch = |lane: usize| {
                    let flip = if shuffle == Opcode::ShuffleXor { lane } else { 0 };
                    let source_lane =
                        (threads[lane].read(instruction.sources[1])? as usize ^ flip) % 32;
                    threads[source_lane].read(instruction.sources[0])
                };
                let values = (0..32).map(fetch).collect::<Result<Vec<_>>>()?;
                for (thread, value) in threads.iter_mut().zip(values) {
                    thread.write(instruction.destinations[0], value);
                }
            }
        }
        Ok(true)
    }

    /// Returns whether every warp that takes part in a barrier has reached it. If so, moves the
    /// other warps past it.
    fn try_barrier(&mut self, warp: usize, barrier: &Instruction) -> Result<bool> {
        let this_warp = &self.warps[warp];
        let is_cluster_wide = barrier.opcode != Opcode::Barrier;
        let threads =
            barrier.sources.get(1).map_or(Ok(self.kernel.interface.threads as u64), |&count| {
                this_warp.threads[0].read(count)
            })?;
        let has_arrived = |other: &Warp| {
            (is_cluster_wide || other.block == this_warp.block)
                && other.threads.iter().all(|thread| thread.next == this_warp.threads[0].next)
        };
        let arrived: Vec<_> =
            (0..self.warps.len()).filter(|&other| has_arrived(&self.warps[other])).collect();
        let expected = if is_cluster_wide { self.warps.len() } else { threads as usize / 32 };
        if arrived.len() < expected {
            return Ok(false);
        }
        let mut clock = Clock::default();
        let epoch = self.global.tick();
        for &other in &arrived {
            self.warps[other].clock.tick(shared::threads_of(other));
            clock.join(&self.warps[other].clock);
        }
        for other in arrived {
            let Warp { threads, accessor, clock: warp_clock, .. } = &mut self.warps[other];
            accessor.epoch = epoch;
            *warp_clock = clock.clone();
            threads.iter_mut().filter(|_| other != warp).for_each(Thread::advance);
        }
        Ok(true)
    }
}
