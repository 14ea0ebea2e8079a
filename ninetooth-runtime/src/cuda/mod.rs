//! The CUDA backend: one stream of a GPU's primary context, through the driver alone.

mod driver;
mod function;
mod graph;
mod memory;
mod module;
mod tensor_map;

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUstream};
use cudarc::driver::{CudaContext, CudaStream};
use ninetooth_core::{Arch, Result, Target, ensure};

use crate::backend::{Backend, Build, Built, Command, Description, Sequence};
use driver::{check, checked, driver};

pub struct Cuda {
    stream: Stream,
    pool: memory::Pool,
    arch: Arch,
    description: Description,
}

/// A stream, which keeps its context alive.
#[derive(Clone)]
pub struct Stream(Arc<CudaStream>);

impl Stream {
    /// Makes the context this thread's, as every call into the driver needs, and gives the stream.
    fn enter(&self) -> Result<CUstream> {
        checked("entering the CUDA context", self.0.context().bind_to_thread())?;
        Ok(self.0.cu_stream())
    }

    fn synchronize(&self) -> Result<()> {
        checked("waiting for the GPU", self.0.synchronize())
    }
}

/// Whether there is a driver, and a first GPU that ninetooth can use.
pub fn is_available() -> bool {
    let capability = || {
        driver()?;
        let device = checked("finding the GPU", cudarc::driver::result::device::get(0))?;
        // SAFETY: the device has just come from the driver.
        let major = unsafe {
            cudarc::driver::result::device::get_attribute(
                device,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            )
        };
        Arch::best_for(10 * checked("asking about the GPU", major)? as u32)
    };
    capability().inspect_err(|reason| tracing::info!("running on the CPU: {reason}")).is_ok()
}

impl Cuda {
    pub fn open(ordinal: usize, arch: Option<Arch>) -> Result<Cuda> {
        let version = driver()?.version;
        let count = checked("counting GPUs", CudaContext::device_count())?;
        ensure!(
            ordinal < count as usize,
            Device,
            "there is no GPU {ordinal}: the driver has {count}"
        );
        let context = checked("opening the GPU", CudaContext::new(ordinal))?;
        // SAFETY: only `CudaSlice`s rely on event tracking, and we make none with this handle.
        unsafe { context.disable_event_tracking() };
        let attribute = |attribute| {
            checked("asking about the GPU", context.attribute(attribute))
                .map(|value| value as usize)
        };
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let capability =
            (10 * major + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
        let arch = arch.map_or_else(|| Arch::best_for(capability), Ok)?;
        ensure!(
            arch.runs_on(capability),
            Setting,
            "code for {arch} does not run on this GPU, which is sm_{capability}"
        );
        let (name, processors) = (
            checked("asking about the GPU", context.name())?,
            attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        );
        let model = format!("{name}, {processors} multiprocessors, {arch}");
        let description = Description {
            identity: format!(
                "{model}, driver for CUDA {}.{}",
                version / 1000,
                version % 1000 / 10
            ),
            model,
            name,
            target: Target::Gpu(arch),
            processors,
            shared_limit: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            real: true,
        };
        let stream = Stream(checked("making a stream", context.new_stream())?);
        Ok(Cuda { pool: memory::Pool::new(&stream)?, stream, arch, description })
    }
}

impl Backend for Cuda {
    fn description(&self) -> &Description {
        &self.description
    }

    fn allocate(&self, bytes: usize, zeroed: bool) -> Result<u64> {
        let address = self.pool.allocate(bytes)?;
        if zeroed {
            // SAFETY: the bytes have just been allocated on this stream.
            let status =
                unsafe { sys::cuMemsetD8Async(address, 0, bytes, self.stream.0.cu_stream()) };
            check("zeroing memory", status).inspect_err(|_| self.pool.free(address))?;
        }
        Ok(address)
    }

    fn free(&self, address: u64, _: usize) {
        self.pool.free(address);
    }

    fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller owns the destination, and the source outlives the wait below.
        let status = unsafe {
            sys::cuMemcpyHtoDAsync_v2(
                address,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.stream.enter()?,
            )
        };
        check("copying to the GPU", status).and(self.stream.synchronize())
    }

    fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller owns the source, and the destination outlives the wait below.
        let status = unsafe {
            sys::cuMemcpyDtoHAsync_v2(
                bytes.as_mut_ptr().cast(),
                address,
                bytes.len(),
                self.stream.enter()?,
            )
        };
        check("copying from the GPU", status).and(self.stream.synchronize())
    }

    fn copy(&self, destination: u64, source: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller owns both, and frees are ordered after this on the stream.
        check("copying on the GPU", unsafe {
            sys::cuMemcpyDtoDAsync_v2(destination, source, bytes, self.stream.enter()?)
        })
    }

    fn free_memory(&self) -> Result<usize> {
        checked("asking about memory", self.stream.0.context().mem_get_info()).map(|(free, _)| free)
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }

    fn build(&self, build: &Build<'_>) -> Result<Built> {
        module::build(self, build)
    }

    fn sequence(&self, commands: Vec<Command>) -> Result<Box<dyn Sequence>> {
        Ok(Box::new(graph::Graph::new(&self.stream, commands)?))
    }
}
