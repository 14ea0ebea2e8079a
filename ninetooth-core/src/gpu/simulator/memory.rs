//! Simulated global memory, which remembers who last wrote and read each byte.
//!
//! Time is a counter that ticks at each launch, block and barrier. Two accesses race if one writes,
//! they are not both marked as contended, and they are in different blocks of one launch, or in
//! different threads with no barrier between them.

use std::collections::BTreeMap;

use crate::{Result, ensure, error};

/// The distance between allocations, so that a stray address lands in none.
const SPACING: u64 = 1 << 40;

#[derive(Default)]
pub struct GlobalMemory {
    allocations: BTreeMap<u64, Allocation>,
    allocated: u64,
    time: u32,
}

pub struct Allocation {
    bytes: Vec<Byte>,
}

#[derive(Clone, Copy, Default)]
struct Byte {
    value: Option<u8>,
    written: Stamp,
    read: Stamp,
}

#[derive(Clone, Copy, Default)]
struct Stamp {
    epoch: u32,
    thread: u16,
    contended: bool,
}

/// Stands for more than one thread.
const SEVERAL: u16 = u16::MAX;

/// Who makes an access, and when. `launch`, `block` and `epoch` are the times at which its launch
/// and its cluster began, and at which it last passed a barrier.
#[derive(Clone, Copy)]
pub struct Accessor {
    launch: u32,
    block: u32,
    pub epoch: u32,
    thread: u16,
    contended: bool,
}

impl Accessor {
    pub fn new(launch: u32, block: u32) -> Accessor {
        Accessor { launch, block, epoch: block, thread: 0, contended: false }
    }

    pub fn of(self, thread: usize, contended: bool) -> Accessor {
        Accessor { thread: thread as u16, contended, ..self }
    }

    fn is_concurrent_with(self, earlier: Stamp) -> bool {
        (self.launch..self.block).contains(&earlier.epoch)
            || earlier.epoch == self.epoch && earlier.thread != self.thread
    }

    fn races_with(self, earlier: Stamp) -> bool {
        self.is_concurrent_with(earlier) && !(self.contended && earlier.contended)
    }

    /// The stamp to record for this access, given that of the previous access of the same kind.
    fn stamp(self, earlier: Stamp) -> Stamp {
        match self.is_concurrent_with(earlier) {
            true => {
                Stamp { thread: SEVERAL, contended: self.contended && earlier.contended, ..earlier }
            }
            false => Stamp { epoch: self.epoch, thread: self.thread, contended: self.contended },
        }
    }
}

impl Allocation {
    pub fn new(bytes: usize) -> Allocation {
        Allocation { bytes: vec![Byte::default(); bytes] }
    }

    fn span(&mut self, start: usize, size: usize) -> Result<&mut [Byte]> {
        let length = self.bytes.len();
        let span = self.bytes.get_mut(start..start.saturating_add(size));
        span.ok_or_else(|| error!(Internal, "byte {start} is out of bounds of {length}"))
    }

    /// Fails if a byte is out of bounds.
    pub fn holds(&mut self, byte: usize) -> Result<()> {
        self.span(byte, 1).map(drop)
    }

    /// Gives bytes that nothing has written all ones, which is NaN in every float.
    pub fn poison_unwritten(&mut self, start: usize, size: usize) -> Result<()> {
        self.span(start, size)?.iter_mut().for_each(|byte| byte.value = byte.value.or(Some(0xff)));
        Ok(())
    }

    pub fn read(&mut self, start: usize, size: usize, by: Accessor) -> Result<u64> {
        self.span(start, size)?.iter_mut().rev().try_fold(0, |bits, byte| {
            ensure!(
                !by.races_with(byte.written),
                Internal,
                "a read of byte {start} races with a write"
            );
            byte.read = by.stamp(byte.read);
            let value = byte
                .value
                .ok_or_else(|| error!(Internal, "byte {start} is read before it is written"))?;
            Ok(bits << 8 | u64::from(value))
        })
    }

    pub fn write(&mut self, start: usize, size: usize, bits: u64, by: Accessor) -> Result<()> {
        for (byte, value) in self.span(start, size)?.iter_mut().zip(bits.to_le_bytes()) {
            let races = by.races_with(byte.written) || by.races_with(byte.read);
            ensure!(!races, Internal, "a write of byte {start} races with another access");
            byte.value = Some(value);
            byte.written = by.stamp(byte.written);
        }
        Ok(())
    }
}

impl GlobalMemory {
    /// Allocates bytes that count as unwritten, and returns their address.
    pub fn allocate(&mut self, bytes: usize) -> u64 {
        self.allocated += 1;
        self.allocations.insert(self.allocated * SPACING, Allocation::new(bytes));
        self.allocated * SPACING
    }

    pub fn free(&mut self, address: u64) {
        self.allocations.remove(&address);
    }

    pub fn upload(&mut self, address: u64, values: &[u8]) -> Result<()> {
        let (allocation, start) = self.find(address)?;
        let bytes = allocation.span(start, values.len())?.iter_mut();
        bytes.zip(values).for_each(|(byte, &value)| byte.value = Some(value));
        Ok(())
    }

    /// Unwritten bytes come back as all ones, which is NaN in every float.
    pub fn download(&mut self, address: u64, values: &mut [u8]) -> Result<()> {
        let (allocation, start) = self.find(address)?;
        let bytes = allocation.span(start, values.len())?.iter();
        values.iter_mut().zip(bytes).for_each(|(value, byte)| *value = byte.value.unwrap_or(0xff));
        Ok(())
    }

    pub(super) fn find(&mut self, address: u64) -> Result<(&mut Allocation, usize)> {
        let allocation = self.allocations.get_mut(&(address / SPACING * SPACING));
        let allocation = allocation
            .ok_or_else(|| error!(Internal, "{address:#x} is out of bounds of all memory"))?;
        Ok((allocation, (address % SPACING) as usize))
    }

    pub(super) fn tick(&mut self) -> u32 {
        self.time += 1;
        self.time
    }
}
