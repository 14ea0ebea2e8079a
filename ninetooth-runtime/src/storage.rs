//! One block of a device's memory, which any number of tensors may view.

use std::any::Any;
use std::mem;
use std::sync::Arc;

use ninetooth_core::element::DType;
use ninetooth_core::{Result, ensure, ir};

use crate::allocator::Allocator;
use crate::backend::Queue;
use crate::device::Device;
use crate::lock;
use crate::ordering::{Access, StreamState, Uses};

pub struct Storage {
    pub device: Device,
    pub address: u64,
    pub bytes: usize,
    pub uses: Uses,
    owner: Owner,
}

pub enum Owner {
    Ninetooth,
    Caller { writable: bool },
    Allocator(Allocation),
}

/// What an [`Allocator`] gave.
pub struct Allocation {
    dtype: DType,
    owner: Box<dyn Any + Send + Sync>,
    /// The stream on which the allocator may use the memory again.
    home: Arc<StreamState>,
}

impl Storage {
    /// Allocates from ninetooth's pool, at once even under a capture. Unless `zeroed`, the contents are arbitrary.
    pub fn new(device: &Device, bytes: usize, zeroed: bool) -> Result<Arc<Storage>> {
        free_orphans(device);
        let stream = device.uncaptured_stream();
        let address = if bytes == 0 { 0 } else { stream.queue.allocate(bytes, zeroed)? };
        let storage = Storage::over(device, address, bytes, Owner::Ninetooth);
        storage.uses.written_on(&stream);
        Ok(Arc::new(storage))
    }

    /// The memory of a new tensor, from the current stream's allocator if it has one.
    pub fn for_elements(
        device: &Device,
        dtype: DType,
        length: usize,
        zeroed: bool,
    ) -> Result<Arc<Storage>> {
        let bytes = length * dtype.size();
        let Some(allocator) = device.current_allocator().filter(|_| length > 0) else {
            return Storage::new(device, bytes, zeroed);
        };
        let storage = Storage::from_allocator(device, &*allocator, dtype, length)?;
        // Other bytes than 0 and 1 could reach a borrowed slice of `bool`.
        if zeroed || (dtype == DType::Bool && device.is_cpu()) {
            let zero = |queue: &dyn Queue| queue.zero(storage.address, bytes);
            device.current_stream().submit([storage.access(true)], zero)?;
        }
        Ok(Arc::new(storage))
    }

    /// Likewise for the scratch of a launch.
    pub fn for_scratch(device: &Device, bytes: usize) -> Result<Arc<Storage>> {
        const ALIGNMENT: usize = ir::Storage::SCRATCH_ALIGNMENT;
        let Some(allocator) = device.current_allocator() else {
            return Storage::new(device, bytes, false);
        };
        let mut storage =
            Storage::from_allocator(device, &*allocator, DType::U8, bytes + ALIGNMENT)?;
        storage.address = storage.address.next_multiple_of(ALIGNMENT as u64);
        storage.bytes = bytes;
        Ok(Arc::new(storage))
    }

    fn from_allocator(
        device: &Device,
        allocator: &dyn Allocator,
        dtype: DType,
        length: usize,
    ) -> Result<Storage> {
        let (address, owner) = allocator.allocate(dtype, length)?;
        ensure!(
            address > 0 && address.is_multiple_of(dtype.size() as u64),
            Argument,
            "the stream's allocator gave {address:#x}, which is no address of {dtype}s"
        );
        let home = device.current_stream();
        let allocation = Allocation { dtype, owner, home: home.clone() };
        let storage =
            Storage::over(device, address, length * dtype.size(), Owner::Allocator(allocation));
        storage.uses.written_on(&home);
        Ok(storage)
    }

    /// Wraps memory that has already been allocated.
    pub fn over(device: &Device, address: u64, bytes: usize, owner: Owner) -> Storage {
        let uses = Uses::new(!matches!(owner, Owner::Caller { writable: false }));
        Storage { device: device.clone(), address, bytes, uses, owner }
    }

    pub fn access(&self, writes: bool) -> Access<'_> {
        Access { uses: &self.uses, writes }
    }

    /// Whether it is from ninetooth's pool, which knows nothing of the application's graphs.
    pub fn is_pooled(&self) -> bool {
        matches!(self.owner, Owner::Ninetooth)
    }

    /// The type that an allocator was asked for, if it is from one.
    pub fn allocated_as(&self) -> Option<DType> {
        if let Owner::Allocator(allocation) = &self.owner { Some(allocation.dtype) } else { None }
    }

    /// Gives up the memory of an allocator, once its stream follows all work on it. If that cannot be arranged, the
    /// allocation stays with the storage.
    pub fn take_owner(&mut self) -> Option<Box<dyn Any + Send + Sync>> {
        let Owner::Allocator(allocation) = &mut self.owner else { return None };
        self.uses.give_back(&allocation.home).ok()?;
        Some(mem::replace(&mut allocation.owner, Box::new(())))
    }
}

/// Tries again to free the memory that was dropped while a stream was being captured.
fn free_orphans(device: &Device) {
    let orphans = mem::take(&mut *lock(&device.0.orphans));
    for orphan in orphans {
        orphan.free(&device.0.orphans);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        match &mut self.owner {
            Owner::Ninetooth if self.bytes > 0 => {
                self.uses.orphan(self.address, self.bytes).free(&self.device.0.orphans);
            }
            // Another stream may still use it, so it must never be given out again.
            Owner::Allocator(allocation) if self.uses.give_back(&allocation.home).is_err() => {
                mem::forget(mem::replace(&mut allocation.owner, Box::new(())));
            }
            _ => {}
        }
    }
}
