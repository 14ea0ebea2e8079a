//! Asynchronous copies (`cp.async` and TMA), and the mbarriers that track them. A copy moves its
//! bytes at once, but they count as written only for warps that have waited for its phase.

use std::ops::Range;

use super::Cluster;
use super::shared::{Agent, Clock, SEVERAL, stores_of, threads_of};
use super::thread::{RANK_STRIDE, TENSOR_MAP_BASE, aligned};
use crate::element::DType;
use crate::gpu::thread::*;
use crate::{Result, ensure, error};

/// The asynchronous copies that a warp has issued.
#[derive(Default)]
pub struct Transfers {
    /// The bytes that `cp.async` has written and that no mbarrier tracks yet.
    copies: Vec<Range<usize>>,
    /// The phases that track its earlier `cp.async`s. Any later arrival waits for those copies too.
    tracked: Clock,
    /// Groups of TMA stores are numbered from 1. This is the last that contains a store.
    last_store_group: u32,
    committed_groups: u32,
    awaited_groups: u32,
}

impl Transfers {
    pub fn are_finished(&self) -> bool {
        self.copies.is_empty() && self.last_store_group <= self.awaited_groups
    }
}

#[derive(Default)]
pub struct Mbarrier {
    /// The rank of the block whose shared memory holds it.
    block: usize,
    address: u64,
    expected_arrivals: u64,
    completed_phases: u32,
    /// What the current phase still waits for.
    pending_arrivals: u64,
    pending_bytes: i64,
    /// The join of the clocks of all arrivals so far.
    arrived: Clock,
    /// The join of the clocks of the arrivals in completed phases.
    completed: Clock,
}

impl Mbarrier {
    fn complete_phase_if_due(&mut self) {
        if self.pending_arrivals == 0 && self.pending_bytes == 0 {
            self.completed_phases += 1;
            self.pending_arrivals = self.expected_arrivals;
            self.completed = self.arrived.clone();
        }
    }
}

impl Cluster<'_> {
    /// Executes an instruction in each lane whose guard is true. Returns false if the warp has to
    /// wait.
    pub(super) fn transfer(
        &mut self,
        warp: usize,
        transfer: Transfer,
        instruction: &Instruction,
    ) -> Result<bool> {
        for lane in 0..32 {
            let thread = &self.warps[warp].threads[lane];
            if thread.runs(instruction)? {
                let inputs = instruction.sources.iter().map(|&source| thread.read(source));
                let inputs = inputs.collect::<Result<Vec<_>>>()?;
                let has_passed = self.transfer_in_lane(warp, lane, transfer, &inputs)?;
                if !has_passed && transfer != Transfer::MbarrierPeek {
                    return Ok(false);
                }
                for &result in &instruction.destinations {
                    self.warps[warp].threads[lane].write(result, has_passed.into());
                }
            }
        }
        Ok(true)
    }

    fn transfer_in_lane(
        &mut self,
        warp: usize,
        lane: usize,
        transfer: Transfer,
        inputs: &[u64],
    ) -> Result<bool> {
        use Transfer::*;
        let block = self.warps[warp].block;
        match transfer {
            MbarrierInit => {
                self.shared[block].span(aligned(inputs[0], 8)?, 8)?;
                ensure!(
                    self.find_mbarrier(block, inputs[0]).is_err(),
                    Internal,
                    "the mbarrier is initialised twice"
                );
                self.mbarriers.push(Mbarrier {
                    block,
                    address: inputs[0],
                    expected_arrivals: inputs[1],
                    pending_arrivals: inputs[1],
                    ..Mbarrier::default()
                });
            }
            MbarrierArrive | MbarrierArriveExpectTx => {
                self.arrive(warp, block, inputs[0], inputs.get(1).copied().unwrap_or(0))?
            }
            MbarrierArriveCluster => {
                let rank = (inputs[0] / RANK_STRIDE).wrapping_sub(1) as usize;
                let alive = (0..self.warps.len()).any(|other| {
                    self.warps[other].block == rank && self.next_instruction(other).is_some()
                });
                ensure!(alive, Internal, "the cluster has no running block of rank {rank}");
                self.arrive(warp, rank, inputs[0] % RANK_STRIDE, 0)?;
            }
            StoreAsync => self.store_async(warp, inputs)?,
            MbarrierWait { .. } | MbarrierPeek => {
                let index = self.find_mbarrier(block, inputs[0])?;
                let agent = self.tracked_by(index).number;
                let barrier = &self.mbarriers[index];
                if u64::from(barrier.completed_phases % 2) == inputs[1] {
                    return Ok(false);
                }
                self.warps[warp].clock.join(&barrier.completed);
                self.warps[warp].clock.see(agent, barrier.completed_phases);
            }
            CpAsync(bytes) => self.cp_async(warp, lane, bytes, inputs)?,
            CpAsyncMbarrierArrive => {
                let barrier = self.find_mbarrier(block, inputs[0])?;
                let agent = Agent { asynchronous: false, ..self.tracked_by(barrier) };
                let Transfers { copies, tracked, .. } = &mut self.warps[warp].transfers;
                self.mbarriers[barrier].arrived.join(tracked);
                for span in copies.drain(..) {
                    self.shared[block].attribute(span, agent);
                    tracked.see(agent.number, agent.time);
                }
            }
            CpAsyncWaitAll => {
                let number = threads_of(warp);
                let time = self.warps[warp].clock.time_of(number) + 1;
                let agent = Agent { number, time, lane: SEVERAL, asynchronous: false };
                let copies = self.warps[warp].transfers.copies.drain(..);
                copies.for_each(|span| self.shared[block].attribute(span, agent));
            }
            TmaLoad { multicast, .. } => {
                let blocks = if multicast { 0..self.shared.len() } else { block..block + 1 };
                blocks
                    .into_iter()
                    .try_for_each(|block| self.tma_load(warp, lane, block, inputs))?;
            }
            TmaLoadIm2col { .. } => self.tma_load(warp, lane, block, inputs)?,
            // It has no effect, but its box must be one that could be loaded.
            TmaPrefetch => drop(self.box_elements(0, inputs[0], &inputs[1..])?),
            TmaStore | TmaReduceAdd => {
                self.tma_store(warp, lane, inputs, transfer == TmaReduceAdd)?
            }
            BulkCommitGroup => self.warps[warp].transfers.committed_groups += 1,
            BulkWaitGroupRead(groups) => {
                let this_warp = &mut self.warps[warp];
                this_warp.transfers.awaited_groups =
                    this_warp.transfers.committed_groups.saturating_sub(groups as u32);
                this_warp.clock.see(stores_of(warp), this_warp.transfers.awaited_groups);
            }
            FenceProxyAsync => self.warps[warp].clock.fence(threads_of(warp)),
            _ => {}
        }
        Ok(true)
    }

    fn find_mbarrier(&self, block: usize, address: u64) -> Result<usize> {
        let found = self
            .mbarriers
            .iter()
            .position(|barrier| (barrier.block, barrier.address) == (block, address));
        found.ok_or_else(|| error!(Internal, "no mbarrier has been initialised at {address:#x}"))
    }

    /// The agent that stands for the copies that an mbarrier's current phase tracks.
    fn tracked_by(&self, barrier: usize) -> Agent {
        let number = threads_of(self.warps.len()) + barrier;
        let time = self.mbarriers[barrier].completed_phases + 1;
        Agent { number, time, lane: SEVERAL, asynchronous: true }
    }

    fn arrive(&mut self, warp: usize, block: usize, address: u64, bytes: u64) -> Result<()> {
        let index = self.find_mbarrier(block, address)?;
        let barrier = &mut self.mbarriers[index];
        ensure!(
            barrier.pending_arrivals > 0,
            Internal,
            "the phase has more arrivals than it expects"
        );
        barrier.pending_arrivals -= 1;
        barrier.pending_bytes += bytes as i64;
        barrier.arrived.join(&self.warps[warp].clock);
        barrier.complete_phase_if_due();
        Ok(())
    }

    fn store_async(&mut self, warp: usize, inputs: &[u64]) -> Result<()> {
        let rank = (inputs[0] / RANK_STRIDE).wrapping_sub(1) as usize;
        let clock = &self.warps[warp].clock;
        // Only a barrier can have told this warp that the block has started.
        let is_running = (0..self.warps.len()).any(|other| {
            self.warps[other].block == rank
                && clock.time_of(threads_of(other)) > 0
                && self.next_instruction(other).is_some()
        });
        ensure!(is_running, Internal, "the block of rank {rank} may not be running");
        ensure!(
            inputs[2] / RANK_STRIDE == rank as u64 + 1,
            Internal,
            "the mbarrier is in another block"
        );
        let barrier = self.find_mbarrier(rank, inputs[2] % RANK_STRIDE)?;
        let by = Agent { asynchronous: false, ..self.tracked_by(barrier) };
        self.shared[rank].write(aligned(inputs[0] % RANK_STRIDE, 4)?, 4, inputs[1], by, clock)?;
        self.mbarriers[barrier].pending_bytes -= 4;
        self.mbarriers[barrier].complete_phase_if_due();
        Ok(())
    }

    fn cp_async(&mut self, warp: usize, lane: usize, bytes: usize, inputs: &[u64]) -> Result<()> {
        let to = aligned(inputs[0], bytes)?;
        let from = aligned(inputs[1], bytes)?;
        let untracked =
            Agent { number: usize::MAX, time: u32::MAX, lane: SEVERAL, asynchronous: false };
        for byte in 0..bytes as u64 {
            let value = if byte < inputs[2] {
                self.load(warp, lane, Space::Global, from + byte, 1)?
            } else {
                0
            };
            let this_warp = &self.warps[warp];
            self.shared[this_warp.block].write(to + byte, 1, value, untracked, &this_warp.clock)?;
        }
        let this_warp = &mut self.warps[warp];
        this_warp.transfers.copies.push(self.shared[this_warp.block].span(to, bytes)?);
        Ok(())
    }

    fn tma_load(&mut self, warp: usize, lane: usize, block: usize, inputs: &[u64]) -> Result<()> {
        let (size, elements) = self.box_elements(inputs[0], inputs[1], &inputs[3..])?;
        let barrier = self.find_mbarrier(block, inputs[2])?;
        let by = self.tracked_by(barrier);
        for element in &elements {
            let bits = element.global_address.map_or(Ok(0), |address| {
                // A box may cover rows that nothing observes.
                let (allocation, start) = self.global.find(address)?;
                allocation.poison_unwritten(start, size)?;
                self.load(warp, lane, Space::Global, address, size)
            })?;
            self.shared[block].write(
                element.shared_address,
                size,
                bits,
                by,
                &self.warps[warp].clock,
            )?;
        }
        self.mbarriers[barrier].pending_bytes -= (size * elements.len()) as i64;
        self.mbarriers[barrier].complete_phase_if_due();
        Ok(())
    }

    fn tma_store(&mut self, warp: usize, lane: usize, inputs: &[u64], adds: bool) -> Result<()> {
        ensure!(
            inputs[2..].iter().all(|&at| at as i32 >= 0),
            Internal,
            "a TMA store starts before its tensor"
        );
        let (size, elements) = self.box_elements(inputs[0], inputs[1], &inputs[2..])?;
        let map = &self.kernel.interface.maps[(inputs[1] - TENSOR_MAP_BASE) as usize];
        let rows_are_aligned = (self.parameters[map.sizes[0]] * size as u64).is_multiple_of(16);
        ensure!(
            rows_are_aligned,
            Internal,
            "a TMA store would write past the end of a row, to the next 16 bytes"
        );
        let ty = match map.dtype {
            DType::F16 => Type::F16,
            DType::BF16 => Type::BF16,
            DType::F32 => Type::F32,
            other => Type::Unsigned(other.bits()),
        };
        ensure!(!adds || ty.is_float() || size >= 4, Internal, "TMA does not add {}", map.dtype);
        let transfers = &mut self.warps[warp].transfers;
        transfers.last_store_group = transfers.committed_groups + 1;
        let by = Agent {
            number: stores_of(warp),
            time: transfers.last_store_group,
            lane: SEVERAL,
            asynchronous: true,
        };
        for element in elements {
            let this_warp = &self.warps[warp];
            let bits = self.shared[this_warp.block].read(
                element.shared_address,
                size,
                by,
                &this_warp.clock,
            )?;
            match element.global_address {
                Some(address) if adds => self.add_atomically(warp, lane, address, ty, bits)?,
                Some(address) => self.store(warp, lane, Space::Global, address, size, bits)?,
                None => {}
            }
        }
        Ok(())
    }
}
