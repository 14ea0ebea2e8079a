//! Compiles PTX with the driver, and loads the result.

use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys::{self, CUjit_option, CUmodule};
use ninetooth_core::thread::Kernel;
use ninetooth_core::{Error, Hash, Result};

use super::function::Function;
use super::{Cuda, Stream, check};
use crate::backend::{Build, Built, Stage};

pub struct Module {
    pub stream: Stream,
    pub handle: CUmodule,
}

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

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
        let executable = Arc::new(Function::new(cuda, &module, entry, &kernel)?);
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
