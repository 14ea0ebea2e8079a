//! ninetooth's new tensors as candle's storages, so that an output becomes candle's with no copy.

use std::any::Any;

use candle_core::{CpuStorage, Device, Shape, Storage, WithDType};
use ninetooth::{Allocator, AnyTensor, DType, Error, ErrorKind, F8E4M3, Result, bf16, f16};

pub struct CandleAllocator(pub Device);

/// An output, before it is a tensor.
pub struct Output {
    pub storage: Storage,
    pub shape: Shape,
}

// SAFETY: each allocation is a new storage, which only its owner refers to. cudarc allocates and frees it on the stream of the
// device, which is the one that has this allocator.
unsafe impl Allocator for CandleAllocator {
    fn allocate(&self, dtype: DType, length: usize) -> Result<(u64, Box<dyn Any + Send + Sync>)> {
        let (address, storage) = self.storage(dtype, length)?;
        Ok((address, Box::new(storage)))
    }
}

impl CandleAllocator {
    /// A type that candle lacks gets another of its size, which does for a temporary.
    fn storage(&self, dtype: DType, length: usize) -> Result<(u64, Storage)> {
        match (dtype, dtype.size()) {
            (DType::F8E4M3, _) => self.storage_of::<F8E4M3>(length),
            (DType::F16, _) => self.storage_of::<f16>(length),
            (DType::BF16, _) => self.storage_of::<bf16>(length),
            (DType::F32, _) => self.storage_of::<f32>(length),
            (DType::F64, _) => self.storage_of::<f64>(length),
            (DType::I32, _) => self.storage_of::<i32>(length),
            (_, 1) => self.storage_of::<u8>(length),
            (_, 2) => self.storage_of::<i16>(length),
            (_, 4) => self.storage_of::<u32>(length),
            _ => self.storage_of::<i64>(length),
        }
    }

    fn storage_of<T: Stored>(&self, length: usize) -> Result<(u64, Storage)> {
        let refused = |cause: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("candle cannot allocate {length} elements: {cause}"),
            )
        };
        #[cfg(feature = "cuda")]
        if let Device::Cuda(cuda) = &self.0 {
            use ninetooth::cudarc::driver::DevicePtrMut;

            // SAFETY: all bits are valid values of these types.
            let mut slice = unsafe { cuda.alloc::<T>(length) }.map_err(|error| refused(&error))?;
            let address = slice.device_ptr_mut(&cuda.cuda_stream()).0;
            return Ok((address, Storage::Cuda(T::wrap_cuda_slice(slice, cuda.clone()))));
        }
        debug_assert!(self.0.is_cpu(), "only the CPU and CUDA devices have streams");
        let mut values = Vec::new();
        values.try_reserve_exact(length).map_err(|error| refused(&error))?;
        values.resize(length, T::zero());
        let address = values.as_mut_ptr().expose_provenance() as u64;
        let storage: CpuStorage = T::to_cpu_storage_owned(values);
        Ok((address, Storage::Cpu(storage)))
    }

    /// Hands a tensor over to candle. It is copied if it is a view, or if something else still refers to its memory.
    pub fn output(&self, tensor: AnyTensor) -> Result<Output> {
        let (dtype, shape) = (tensor.dtype(), Shape::from_dims(tensor.shape()));
        if matches!(dtype, DType::I8 | DType::U16 | DType::U64 | DType::F8E5M2) {
            return Err(Error::new(
                ErrorKind::Argument,
                format!("candle has no tensors of {dtype}: cast the output"),
            ));
        }
        if shape.elem_count() == 0 {
            return Ok(Output { storage: self.storage(dtype, 0)?.1, shape });
        }
        let owner = tensor.into_allocation().or_else(|tensor| {
            let foreign = |_| {
                Error::new(ErrorKind::Argument, "an output is on another device than the inputs")
            };
            tensor.cast(dtype)?.into_allocation().map_err(foreign)
        })?;
        let storage = owner
            .downcast::<Storage>()
            .ok()
            .filter(|storage| storage.device().same_device(&self.0));
        let storage = storage.ok_or_else(|| {
            Error::new(ErrorKind::Argument, "an output is from another allocator")
        })?;
        #[cfg(feature = "cuda")]
        let storage = Box::new(recorded_as_written(*storage));
        Ok(Output { storage: *storage, shape })
    }
}

/// Tells cudarc, and so candle's other streams, that the work so far writes a storage.
#[cfg(feature = "cuda")]
fn recorded_as_written(mut storage: Storage) -> Storage {
    use candle_core::cuda::CudaStorageSlice;
    use ninetooth::cudarc::driver::DevicePtrMut;

    if let Storage::Cuda(cuda) = &mut storage {
        let stream = cuda.device.cuda_stream();
        crate::loans::each_type!(CudaStorageSlice, &mut cuda.slice, slice => drop(slice.device_ptr_mut(&stream)), ());
    }
    storage
}

#[cfg(feature = "cuda")]
trait Stored: WithDType + candle_core::cuda::CudaDType + ninetooth::cudarc::driver::DeviceRepr {}
#[cfg(feature = "cuda")]
impl<T: WithDType + candle_core::cuda::CudaDType + ninetooth::cudarc::driver::DeviceRepr> Stored
    for T
{
}

#[cfg(not(feature = "cuda"))]
use WithDType as Stored;
