//! An entry point of a loaded module, and its launches.

use std::ffi::{CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::{self, CUfunction, CUresult};
use ninetooth_core::gpu::thread::{LaunchInterface, ParameterSource, TensorMap};
use ninetooth_core::target::Feature;
use ninetooth_core::{Result, ensure, error};
use smallvec::SmallVec;

use super::abi::{self, LaunchConfig};
use super::module::Module;
use super::stream::Stream;
use super::{Cuda, check, driver, tensor_map};
use crate::backend::{Executable, Queue, downcast};

#[derive(Clone)]
pub struct Function {
    _module: Arc<Module>,
    pub handle: CUfunction,
    threads: [u32; 3],
    /// The grid's size along y and z, which is 1 except for raw kernels.
    blocks_yz: [u32; 2],
    shared_bytes: u32,
    /// Whether it is launched with programmatic dependent launch.
    pub dependent_launch: bool,
    /// The index of the parameter that says whether it releases its dependents as it starts.
    early_release_word: Option<usize>,
    /// The number of blocks in a cluster.
    cluster: u32,
    /// The largest grid. For a persistent kernel, it is the number of blocks that can be resident at once.
    max_blocks: u32,
    maps: Vec<TensorMap>,
    /// The bytes of shared memory that the code itself declares.
    pub static_shared: usize,
    registers: usize,
    spills: bool,
}

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// Finds an entry of a module. Its blocks have one thread, until [`shaped`](Self::shaped) says otherwise.
    pub fn find(module: &Arc<Module>, entry: &str) -> Result<Function> {
        let name =
            CString::new(entry).map_err(|_| error!(Argument, "the name {entry:?} has a NUL"))?;
        let mut handle = ptr::null_mut();
        // SAFETY: the module is loaded in the current context, and the pointer is to a local.
        let status = unsafe { sys::cuModuleGetFunction(&mut handle, module.handle, name.as_ptr()) };
        ensure!(
            status != CUresult::CUDA_ERROR_NOT_FOUND,
            Argument,
            "the module has no entry {entry:?}"
        );
        check("finding a kernel", status)?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the function is loaded, and the pointer is to a local.
            let status = unsafe { sys::cuFuncGetAttribute(&mut value, attribute, handle) };
            check("asking about a kernel", status).map(|()| value as usize)
        };
        Ok(Function {
            _module: module.clone(),
            handle,
            threads: [1; 3],
            blocks_yz: [1; 2],
            shared_bytes: 0,
            dependent_launch: false,
            early_release_word: None,
            cluster: 1,
            max_blocks: u32::MAX,
            maps: Vec::new(),
            static_shared: attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?,
            registers: attribute(CU_FUNC_ATTRIBUTE_NUM_REGS)?,
            spills: attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? > 0,
        })
    }

    /// Lets its launches ask for this much dynamic shared memory, which needs this call above 48 KiB.
    pub fn allow_shared(&self, bytes: usize) -> Result<()> {
        self.set("reserving shared memory", abi::MAX_DYNAMIC_SHARED_BYTES, bytes as c_int)
    }

    fn set(&self, purpose: &str, attribute: c_int, value: c_int) -> Result<()> {
        // SAFETY: the function is loaded.
        check(purpose, unsafe { (driver()?.set_function_attribute)(self.handle, attribute, value) })
    }

    /// The same entry, with the launch dimensions of a raw kernel.
    pub fn shaped(&self, threads: [u32; 3], blocks_yz: [u32; 2], shared_bytes: u32) -> Function {
        Function { threads, blocks_yz, shared_bytes, ..self.clone() }
    }

    /// Finds an entry that the compiler generated.
    pub fn new(
        cuda: &Cuda,
        module: &Arc<Module>,
        entry: &str,
        interface: &LaunchInterface,
    ) -> Result<Function> {
        let mut function = Function {
            threads: [interface.threads as u32, 1, 1],
            shared_bytes: interface.shared_bytes as u32,
            dependent_launch: cuda.arch.has(Feature::DependentLaunch),
            early_release_word: (interface.parameters.iter())
                .position(|parameter| parameter.source == ParameterSource::EarlyRelease),
            cluster: interface.cluster as u32,
            maps: interface.maps.clone(),
            ..Function::find(module, entry)?
        };
        function.allow_shared(interface.shared_bytes)?;
        let is_large = interface.has_large_cluster();
        if is_large {
            function.set("allowing a large cluster", abi::LARGE_CLUSTERS_ALLOWED, 1)?;
        }
        if interface.persistent || is_large {
            let blocks = function.resident_blocks(cuda.description.properties.processors as u32)?;
            ensure!(blocks > 0, Config, "the GPU has no room for one block of this config");
            if interface.persistent {
                function.max_blocks = blocks;
            }
        }
        Ok(function)
    }

    fn resident_blocks(&self, processors: u32) -> Result<u32> {
        let threads = self.threads[0] as i32;
        let bytes = self.shared_bytes as usize;
        // It counts the blocks on one SM, or else the clusters on the whole GPU.
        let mut count = 0;
        // SAFETY: the function is loaded, and the pointers are to locals.
        let status = unsafe {
            match self.cluster {
                1 => sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &mut count,
                    self.handle,
                    threads,
                    bytes,
                ),
                _ => (driver()?.max_active_clusters)(
                    &mut count,
                    self.handle,
                    &self.config(self.cluster),
                ),
            }
        };
        check("asking about a kernel", status)?;
        Ok(count as u32 * if self.cluster == 1 { processors } else { self.cluster })
    }

    /// The launch dimensions for this many programs, which fill whole clusters. They have no stream or attributes yet.
    pub fn config(&self, programs: u32) -> LaunchConfig {
        let blocks = programs.min(self.max_blocks);
        LaunchConfig {
            blocks: [blocks, self.blocks_yz[0], self.blocks_yz[1]],
            threads: self.threads,
            shared_bytes: self.shared_bytes,
            stream: ptr::null_mut(),
            attributes: ptr::null(),
            attribute_count: 0,
        }
    }

    /// Calls `launch` with a pointer to each parameter. A narrower parameter is the first bytes of its
    /// word, since CUDA's hosts are little-endian.
    pub fn with_parameters<R>(
        &self,
        words: &[u64],
        early_release: bool,
        launch: impl FnOnce(*mut *mut c_void) -> R,
    ) -> Result<R> {
        let mut maps: SmallVec<[_; 8]> = SmallVec::new();
        for map in &self.maps {
            maps.push(tensor_map::encode(map, words)?);
        }
        let words = words.iter().map(|word| ptr::from_ref(word).cast_mut().cast());
        let maps = maps.iter_mut().map(|map| ptr::from_mut(map).cast());
        let mut parameters: SmallVec<[*mut c_void; 64]> = words.chain(maps).collect();
        let mut early_release = u64::from(early_release);
        if let Some(index) = self.early_release_word {
            parameters[index] = (&raw mut early_release).cast();
        }
        Ok(launch(parameters.as_mut_ptr()))
    }
}

impl Executable for Function {
    fn launch(self: Arc<Self>, queue: &dyn Queue, programs: u32, words: &[u64]) -> Result<()> {
        let stream = downcast::<Stream>(queue)?;
        let driver = driver()?;
        let config = LaunchConfig {
            stream: stream.bind()?,
            attributes: &abi::DEPENDENT_LAUNCH,
            attribute_count: self.dependent_launch.into(),
            ..self.config(programs)
        };
        // SAFETY: there is a word for each parameter, and the kernel keeps within the tensors that
        // they describe.
        let launch = |parameters| unsafe {
            (driver.launch)(&config, self.handle, parameters, ptr::null_mut())
        };
        check("launching", self.with_parameters(words, stream.releases_early(), launch)?)
    }

    fn registers(&self) -> Option<usize> {
        Some(self.registers)
    }

    fn spills(&self) -> bool {
        self.spills
    }
}
