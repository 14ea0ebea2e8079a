//! Compiles PTX with the driver, loads the result, and launches its functions.

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;
use std::{mem, ptr, slice};

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::{self, CUfunction, CUjit_option, CUmodule};
use ninetooth_core::thread::Kernel;
use ninetooth_core::{Error, Hash, Result, error};
use smallvec::SmallVec;

use super::{Cuda, Stream, check};
use crate::backend::{Build, Built, Executable, Stage};

struct Module {
    stream: Stream,
    handle: CUmodule,
}

pub struct Function {
    module: Arc<Module>,
    pub handle: CUfunction,
    pub threads: u32,
    pub shared_bytes: u32,
    pub dependent_launch: bool,
    spills: bool,
}

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

pub fn build(cuda: &Cuda, build: &Build<'_>) -> Result<Built> {
    let (kernels, ptx) = build.for_gpu(cuda.arch, cuda.description.shared_limit)?;
    let key = Hash::of(&[&ptx.text, &cuda.description.identity]);
    cuda.stream.enter()?;
    let known =
        build.cache.read_cubin(key).and_then(|cubin| Module::load(&cuda.stream, &cubin).ok());
    let cached = known.is_some();
    let module = known.map_or_else(
        || {
            let cubin = compile(&ptx.text)?;
            Module::load(&cuda.stream, &cubin).inspect(|_| build.cache.write_cubin(key, &cubin))
        },
        Ok,
    )?;
    let stage = |(kernel, entry): (Kernel, &String)| {
        let executable =
            Arc::new(Function::new(&module, entry, &kernel, cuda.arch.has_dependent_launch())?);
        Ok(Stage { parameters: kernel.parameters, executable })
    };
    let stages = kernels.into_iter().zip(&ptx.entries).map(stage).collect::<Result<_>>()?;
    Ok(Built { stages, ptx: Some(ptx.text), cached })
}

/// Through the linker, which unlike `cuModuleLoadData` runs on many threads at once and gives the
/// cubin back.
fn compile(ptx: &str) -> Result<Vec<u8>> {
    let (mut text, mut log) = ([ptx.as_bytes(), b"\0"].concat(), vec![0u8; 4096]);
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values =
        [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(log.len() - 1)];
    let (mut state, mut cubin, mut size) = (ptr::null_mut(), ptr::null_mut(), 0);
    let (kind, name) = (sys::CUjitInputType::CU_JIT_INPUT_PTX, c"kernel".as_ptr());
    // SAFETY: the options and the log outlive the state, and the cubin is copied before that ends.
    let compiled = unsafe {
        check(
            "starting the compiler",
            sys::cuLinkCreate_v2(2, options.as_mut_ptr(), values.as_mut_ptr(), &mut state),
        )?;
        let added = sys::cuLinkAddData_v2(
            state,
            kind,
            text.as_mut_ptr().cast(),
            text.len(),
            name,
            0,
            ptr::null_mut(),
            ptr::null_mut(),
        );
        let compiled = check("compiling PTX", added)
            .and_then(|()| check("linking", sys::cuLinkComplete(state, &mut cubin, &mut size)))
            .map(|()| slice::from_raw_parts(cubin.cast::<u8>(), size).to_vec());
        sys::cuLinkDestroy(state);
        compiled
    };
    compiled.map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        Error::new(error.kind(), format!("{error}\n{log}").trim_end())
    })
}

impl Module {
    fn load(stream: &Stream, cubin: &[u8]) -> Result<Arc<Module>> {
        let mut handle = ptr::null_mut();
        // SAFETY: the bytes are a whole cubin: the driver made them, and a checksum has kept them.
        check("loading a kernel", unsafe {
            sys::cuModuleLoadData(&mut handle, cubin.as_ptr().cast())
        })?;
        Ok(Arc::new(Module { stream: stream.clone(), handle }))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.stream.synchronize().is_ok() {
            // SAFETY: no function of it is left, and none is still running.
            unsafe { sys::cuModuleUnload(self.handle) };
        }
    }
}

impl Function {
    fn new(
        module: &Arc<Module>,
        entry: &str,
        kernel: &Kernel,
        dependent_launch: bool,
    ) -> Result<Function> {
        let entry =
            CString::new(entry).map_err(|_| error!(Internal, "an entry's name has a NUL"))?;
        let (mut handle, mut local_bytes, shared) =
            (ptr::null_mut(), 0, kernel.shared_bytes as i32);
        // SAFETY: the module is loaded in the current context, and the pointers are to locals.
        unsafe {
            check(
                "finding a kernel",
                sys::cuModuleGetFunction(&mut handle, module.handle, entry.as_ptr()),
            )?;
            check(
                "asking about a kernel",
                sys::cuFuncGetAttribute(
                    &mut local_bytes,
                    CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
                    handle,
                ),
            )?;
            check(
                "reserving shared memory",
                sys::cuFuncSetAttribute(
                    handle,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    shared,
                ),
            )?;
        }
        let (module, threads, shared_bytes) =
            (module.clone(), kernel.threads as u32, shared as u32);
        Ok(Function {
            module,
            handle,
            threads,
            shared_bytes,
            dependent_launch,
            spills: local_bytes > 0,
        })
    }
}

/// A narrower parameter is the first bytes of its word, since CUDA's hosts are little-endian.
pub fn pointers(words: &[u64]) -> SmallVec<[*mut c_void; 64]> {
    words.iter().map(|word| ptr::from_ref(word).cast_mut().cast()).collect()
}

impl Executable for Function {
    fn launch(self: Arc<Self>, programs: u32, words: &[u64]) -> Result<()> {
        let (stream, mut parameters) = (self.module.stream.enter()?, pointers(words));
        let value = {
            // SAFETY: it is a union of plain integers and pointers.
            let mut value: sys::CUlaunchAttributeValue = unsafe { mem::zeroed() };
            value.programmaticStreamSerializationAllowed = 1;
            value
        };
        let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut attribute = sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let config = sys::CUlaunchConfig {
            gridDimX: programs,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: &mut attribute,
            numAttrs: self.dependent_launch.into(),
        };
        // SAFETY: there is a word for each parameter, and the kernel keeps within the tensors that
        // they describe.
        check("launching", unsafe {
            sys::cuLaunchKernelEx(&config, self.handle, parameters.as_mut_ptr(), ptr::null_mut())
        })
    }

    fn spills(&self) -> bool {
        self.spills
    }
}
