//! The CUDA backend. It works in one context, and needs only the driver.

mod abi;
mod build;
mod capture;
mod describe;
mod driver;
mod function;
mod graph;
mod memory;
mod module;
mod nvrtc;
mod per_thread;
mod status;
mod stream;
mod tensor_map;

use std::sync::{Arc, Mutex, Once};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
use cudarc::driver::{CudaContext, CudaStream};
use ninetooth_core::{Arch, Result, ensure};

use crate::backend::{Backend, Build, Built, Command, Description, Queue, Sequence};
use crate::settings::Settings;
use crate::warning;
use capture::Entered;
use driver::driver;
use status::{check, checked};

pub use function::Function;
pub use per_thread::stream_identity;

pub struct Cuda {
    context: Arc<Context>,
    /// The GPU's compute capability, times ten.
    capability: u32,
    /// The target that code is generated for.
    arch: Arch,
    description: Description,
}

/// What the streams and modules of one device share.
pub struct Context {
    handle: Arc<CudaContext>,
    pool: memory::Pool,
    /// Whether kernels release their dependents as they start. With `None`, they do so only on streams
    /// that ninetooth created.
    early_release: Option<bool>,
    /// Every stream that is in use, or may still have work.
    streams: Mutex<Vec<Arc<stream::Handle>>>,
}

impl Context {
    /// Makes the context current, and allows calls that would otherwise invalidate a stream capture.
    fn enter(&self) -> Result<Entered> {
        Entered::new(&self.handle)
    }
}

/// Whether there is a driver, and a first GPU that ninetooth can use. If there is a driver, the user
/// expects a GPU, so a failure is announced.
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
    let Err(reason) = capability() else { return true };
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        if driver::is_installed() {
            warning::announce(&format!(
                "running on the CPU: {reason}. NINETOOTH_DEVICE=cpu chooses that without a warning"
            ));
        } else {
            tracing::info!("running on the CPU: {reason}");
        }
    });
    false
}

impl Cuda {
    /// Opens a GPU, in its primary context.
    pub fn open(ordinal: usize, settings: &Settings) -> Result<Cuda> {
        driver()?;
        let count = checked("counting GPUs", CudaContext::device_count())?;
        ensure!(
            ordinal < count as usize,
            Device,
            "there is no GPU {ordinal}: the driver has {count}"
        );
        Cuda::within(checked("opening the GPU", CudaContext::new(ordinal))?, settings)
    }

    /// Opens the GPU of a context.
    pub fn within(context: Arc<CudaContext>, settings: &Settings) -> Result<Cuda> {
        driver()?;
        let capability = describe::capability(&context)?;
        let arch = settings.arch.map_or_else(|| Arch::best_for(capability), Ok)?;
        ensure!(
            arch.runs_on(capability),
            Setting,
            "code for {arch} does not run on this GPU, which is sm_{capability}"
        );
        let arch = arch.for_driver(driver()?.version as u32);
        let description = describe::description(&context, arch)?;
        let pool = memory::Pool::new(&context)?;
        let context = Arc::new(Context {
            handle: context,
            pool,
            early_release: settings.early_release,
            streams: Mutex::default(),
        });
        Ok(Cuda { context, capability, arch, description })
    }

    /// Checks that one of the application's streams can be adopted.
    pub fn check_stream(&self, stream: &CudaStream) -> Result<()> {
        ensure!(
            *stream.context() == self.context.handle,
            Argument,
            "the stream is of another CUDA context: give that to `Device::builder().context(..)`"
        );
        Ok(())
    }

    /// Compiles CUDA C for this GPU, to a cubin.
    pub fn compile_cuda_c(&self, source: &str, options: &[&str]) -> Result<Vec<u8>> {
        nvrtc::compile(source, self.capability, options)
    }

    /// Loads a hand-written kernel from a cubin, or from PTX that ends in a NUL. It also returns the most
    /// dynamic shared memory that a launch of the kernel may ask for.
    pub fn load_raw(&self, image: &[u8], entry: &str) -> Result<(Function, usize)> {
        let _entered = self.context.enter()?;
        let function = Function::find(&module::Module::load(&self.context, image)?, entry)?;
        let max_shared_bytes =
            self.description.shared_limit().saturating_sub(function.static_shared);
        function.allow_shared(max_shared_bytes)?;
        Ok((function, max_shared_bytes))
    }

    /// Makes a queue on a stream that has passed [`check_stream`](Self::check_stream).
    pub fn adopt(&self, stream: &Arc<CudaStream>) -> Result<Box<dyn Queue>> {
        Ok(Box::new(stream::Stream::adopt(&self.context, stream)?))
    }
}

impl Backend for Cuda {
    fn description(&self) -> &Description {
        &self.description
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(stream::Stream::new(&self.context)?))
    }

    fn free_memory(&self) -> Result<usize> {
        let _entered = self.context.enter()?;
        checked("asking about memory", self.context.handle.mem_get_info()).map(|(free, _)| free)
    }

    fn build(&self, build: &Build<'_>) -> Result<Built> {
        build::build(self, build)
    }

    fn sequence(&self, commands: Vec<Command>) -> Result<Box<dyn Sequence>> {
        Ok(Box::new(graph::Graph::new(&self.context, commands)?))
    }
}
