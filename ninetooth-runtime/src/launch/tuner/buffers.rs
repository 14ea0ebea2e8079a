//! The memory that candidates run on. They write only shadows of the caller's tensors.
//!
//! On a GPU, a race has enough sets of tensors that launches which rotate over them miss the L2 cache, as
//! the launches of a real model do.

use std::sync::Arc;

use ninetooth_core::Result;
use ninetooth_core::config::ConfigValues;
use ninetooth_core::element::DType;

use super::{Tuner, unless_too_large};
use crate::backend::Queue;
use crate::launch::request::Argument;
use crate::storage::Storage;
use crate::tensor::RawTensor;

/// A race rotates over this many bytes, if at most `MAX_SETS` sets have as many. The benchmarks do the same.
const ROTATION_BYTES: usize = 256 << 20;
pub const MAX_SETS: usize = 32;

/// Allocations are aligned to this, and a shadow has the same address modulo this as its original.
const ALIGNMENT: u64 = 256;

pub struct TuningBuffers {
    /// For each set, the address or the bits of each parameter.
    pub sets: Vec<Vec<u64>>,
    /// The shadows that the kernel both reads and writes, which must be filled again before each run.
    pub in_place: Vec<ShadowTensor>,
    /// The outputs of the first set.
    pub outputs: Vec<ShadowTensor>,
    /// The bytes of the budget that are left for scratch.
    pub spare_bytes: usize,
    _storage: Arc<Storage>,
}

/// The tuner's copy of one of the caller's tensors, from its first element to its last.
#[derive(Clone, Copy)]
pub struct ShadowTensor {
    /// The tensor's position among the kernel's parameters.
    pub parameter: usize,
    pub address: u64,
    pub bytes: usize,
    pub dtype: DType,
    /// The address of the caller's tensor.
    original: u64,
}

impl ShadowTensor {
    /// Gives it the values of the caller's tensor.
    pub fn fill(&self, queue: &dyn Queue) -> Result<()> {
        queue.copy(self.address, self.original, self.bytes)
    }

    /// A range of its bytes.
    pub fn part(&self, offset: usize, bytes: usize) -> ShadowTensor {
        let offset = offset as u64;
        ShadowTensor {
            address: self.address + offset,
            original: self.original + offset,
            bytes,
            ..*self
        }
    }
}

impl<'call> Tuner<'_, 'call> {
    /// The number of sets that a race would like to rotate over.
    pub(super) fn sets_to_rotate(&self) -> usize {
        let bytes = self.bytes_of_tensors().max(1);
        if self.device.is_cpu() { 1 } else { ROTATION_BYTES.div_ceil(bytes).min(MAX_SETS) }
    }

    /// Whether a third of the timed launches should find their tensors in L2. GEMMs that are equally bound by memory
    /// can be a fifth apart there, by how often their blocks load each tile.
    pub(super) fn also_times_in_l2(&self, config: &ConfigValues) -> bool {
        let l2_bytes = self.device.properties().l2_bytes;
        self.trace.has_dot()
            && l2_bytes.is_some_and(|most| self.bytes_of_tensors() <= most)
            && self.space.is_bound_by_memory(config)
    }

    fn bytes_of_tensors(&self) -> usize {
        self.request.tensors().map(|(_, tensor, _)| tensor.span_bytes()).sum()
    }

    /// Allocates as many sets as the budget allows, up to `max_sets`. `None` if there is no room for one.
    pub(super) fn buffers(
        &self,
        queue: &dyn Queue,
        max_sets: usize,
    ) -> Result<Option<TuningBuffers>> {
        let device = &self.device.0;
        let budget = device.settings.tuning_limit.min(device.backend.free_memory()? / 2) as u64;
        let Some(sets) = (1..=max_sets).rev().find(|&sets| self.bytes_for(sets) <= budget) else {
            return Ok(None);
        };
        let bytes = self.bytes_for(sets);
        let Some(storage) = unless_too_large(Storage::new(self.device, bytes as usize, false))?
        else {
            return Ok(None);
        };
        let mut next_address = storage.address.next_multiple_of(ALIGNMENT);
        let mut buffers = TuningBuffers {
            sets: Vec::new(),
            in_place: Vec::new(),
            outputs: Vec::new(),
            spare_bytes: (budget - bytes) as usize,
            _storage: storage,
        };
        for _ in 0..sets {
            self.add_set(queue, &mut buffers, &mut next_address)?;
        }
        Ok(Some(buffers))
    }

    fn add_set(
        &self,
        queue: &dyn Queue,
        buffers: &mut TuningBuffers,
        next_address: &mut u64,
    ) -> Result<()> {
        let set = buffers.sets.len();
        let mut words: Vec<_> = self.request.arguments.iter().map(Argument::word).collect();
        for (parameter, tensor, writable) in self.shadowed(set) {
            let shadow = ShadowTensor {
                parameter,
                address: *next_address + tensor.address() % ALIGNMENT,
                bytes: tensor.span_bytes(),
                dtype: tensor.dtype,
                original: tensor.address(),
            };
            *next_address += room_for(tensor);
            words[parameter] = shadow.address;
            if set == 0 {
                buffers.outputs.push(shadow);
            }
            let is_read = shadow.bytes > 0 && self.trace.reads(parameter);
            if is_read && writable {
                buffers.in_place.push(shadow);
            } else if is_read {
                shadow.fill(queue)?;
            }
        }
        buffers.sets.push(words);
        Ok(())
    }

    /// The tensors that have a shadow in a set. The first set reads the caller's inputs where they are.
    fn shadowed(&self, set: usize) -> impl Iterator<Item = (usize, &'call RawTensor, bool)> {
        self.request.tensors().filter(move |&(_, _, writable)| writable || set > 0)
    }

    fn bytes_for(&self, sets: usize) -> u64 {
        let shadowed = (0..sets).flat_map(|set| self.shadowed(set));
        ALIGNMENT + shadowed.map(|(_, tensor, _)| room_for(tensor)).sum::<u64>()
    }
}

fn room_for(tensor: &RawTensor) -> u64 {
    (tensor.span_bytes() as u64).next_multiple_of(ALIGNMENT) + ALIGNMENT
}
