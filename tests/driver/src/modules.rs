//! The linker, libraries, modules and their functions. The mock's cubin is PTX after ELF's magic
//! number.

use std::ffi::{CStr, CString, c_char, c_void};
use std::slice;
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::{self, *};
use cudarc::driver::sys::{CUjit_option, CUresult};
use ninetooth_core::gpu::ptx::needs_whole_program;
use ninetooth_core::gpu::thread::Kernel;

use crate::registers::live_registers;
use crate::{Driver, Handle, call, infallible_call, ptx, valid};

const ELF_MAGIC: &str = "\x7fELF";

pub struct Link {
    log: Log,
    cubin: Vec<u8>,
}

pub struct Library {
    image: CString,
    /// The mock loads a library into one context only.
    module: Option<Handle>,
}

pub struct Module {
    functions: Vec<(String, Handle)>,
}

pub struct Function {
    pub context: Handle,
    pub kernel: Arc<Kernel>,
    /// The number of tensor maps that follow its parameters.
    pub maps: usize,
    pub shared_limit: usize,
    pub cluster_limit: usize,
}

/// The caller's buffer for error messages.
#[derive(Clone, Copy, Default)]
struct Log {
    address: usize,
    capacity: usize,
}

impl Log {
    unsafe fn of(count: u32, options: *const CUjit_option, values: *const usize) -> Log {
        use CUjit_option::*;
        let known = [
            CU_JIT_ERROR_LOG_BUFFER,
            CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
            CU_JIT_GENERATE_LINE_INFO,
        ];
        // SAFETY: the caller gives that many options and values.
        unsafe {
            assert_eq!(
                slice::from_raw_parts(options, count as usize),
                &known[..count.max(2) as usize]
            );
            Log { address: values.read(), capacity: values.add(1).read() }
        }
    }

    fn write(self, text: &str) {
        let Log { address, capacity } = self;
        let start = std::ptr::with_exposed_provenance_mut::<u8>(address);
        // SAFETY: the caller keeps the buffer for as long as it compiles.
        unsafe { start.copy_from(text.as_ptr(), text.len().min(capacity)) };
    }
}

impl Driver {
    fn read(&self, text: &str, log: Log) -> Result<Vec<ptx::Entry>, CUresult> {
        self.assert_may_block();
        let (arch, entries) = ptx::read(text).map_err(|message| {
            log.write(&message);
            CUresult::CUDA_ERROR_INVALID_PTX
        })?;
        let runs = arch.runs_on(self.gpu().capability);
        runs.then_some(entries).ok_or(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU)
    }

    pub fn function(&self, function: Handle) -> &Function {
        assert_eq!(self.functions[function].context, self.current(), "the function's context");
        &self.functions[function]
    }
}

unsafe fn text<'a>(start: *const c_char) -> &'a str {
    // SAFETY: the caller ends it with a NUL.
    unsafe { CStr::from_ptr(start) }.to_str().unwrap()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLinkCreate_v2(
    count: u32,
    options: *const CUjit_option,
    values: *const usize,
    link: &mut Handle,
) -> CUresult {
    // SAFETY: as the caller promises.
    let log = unsafe { Log::of(count, options, values) };
    infallible_call(|driver| *link = driver.links.add(Link { log, cubin: Vec::new() }))
}

/// It ignores the arguments after these.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuLinkAddData_v2(link: Handle, _kind: u32, ptx: *const c_char) -> CUresult {
    // SAFETY: PTX ends in a NUL.
    let ptx = unsafe { text(ptx) };
    assert!(!needs_whole_program(ptx), "the linker makes relocatable code");
    call(|driver| {
        driver.links[link].cubin = format!("{ELF_MAGIC}{ptx}\0").into();
        driver.read(ptx, driver.links[link].log).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuLinkComplete(link: Handle, cubin: &mut *const u8, size: &mut usize) -> CUresult {
    infallible_call(|driver| {
        let linked = &driver.links[link].cubin;
        (*cubin, *size) = (linked.as_ptr(), linked.len());
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuLinkDestroy(link: Handle) -> CUresult {
    infallible_call(|driver| drop(driver.links.remove(link)))
}

unsafe fn load(module: &mut Handle, image: *const c_void, log: Log) -> CUresult {
    // SAFETY: PTX and the mock's cubins end in a NUL.
    let image = unsafe { text(image.cast()) }.trim_start_matches(ELF_MAGIC);
    call(|driver| {
        let entries = driver.read(image, log)?;
        let context = driver.current();
        let add = |ptx::Entry { name, kernel, maps }| {
            let function = Function {
                context,
                kernel: Arc::new(kernel),
                maps,
                shared_limit: 48 << 10,
                cluster_limit: 8,
            };
            (name, driver.functions.add(function))
        };
        let functions = entries.into_iter().map(add).collect();
        *module = driver.modules.add(Module { functions });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: &mut Handle, image: *const c_void) -> CUresult {
    // SAFETY: as the caller promises.
    unsafe { load(module, image, Log::default()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    module: &mut Handle,
    image: *const c_void,
    count: u32,
    options: *const CUjit_option,
    values: *const usize,
) -> CUresult {
    // SAFETY: as the caller promises.
    unsafe { load(module, image, Log::of(count, options, values)) }
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> CUresult {
    infallible_call(|driver| {
        let owned = driver.libraries.0.values().any(|library| library.module == Some(module));
        assert!(!owned, "a library's module is unloaded without it");
        driver.assert_may_block();
        for (_, function) in driver.modules.remove(module).functions {
            driver.function(function);
            driver.functions.remove(function);
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetLoadingMode(mode: &mut i32) -> CUresult {
    const LAZY: i32 = 2;
    infallible_call(|_| *mode = LAZY)
}

/// It ignores the options.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuLibraryLoadData(library: &mut Handle, image: *const c_char) -> CUresult {
    // SAFETY: PTX and the mock's cubins end in a NUL.
    let image = unsafe { CStr::from_ptr(image) }.to_owned();
    infallible_call(|driver| *library = driver.libraries.add(Library { image, module: None }))
}

#[unsafe(no_mangle)]
extern "C" fn cuLibraryGetModule(module: &mut Handle, library: Handle) -> CUresult {
    let mut image = CString::default();
    infallible_call(|driver| image = driver.libraries[library].image.clone());
    // SAFETY: the image ends in a NUL.
    match unsafe { load(module, image.as_ptr().cast(), Log::default()) } {
        CUresult::CUDA_SUCCESS => infallible_call(|driver| {
            assert_eq!(driver.libraries[library].module.replace(*module), None)
        }),
        failure => failure,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuLibraryUnload(library: Handle) -> CUresult {
    let mut module = None;
    let status = infallible_call(|driver| module = driver.libraries.remove(library).module);
    module.map_or(status, |module| cuModuleUnload(module))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: &mut Handle,
    module: Handle,
    name: *const c_char,
) -> CUresult {
    // SAFETY: a name ends in a NUL.
    let name = unsafe { text(name) };
    call(|driver| {
        let found = driver.modules[module].functions.iter().find(|(entry, _)| entry == name);
        found.map(|&(_, handle)| *function = handle).ok_or(CUresult::CUDA_ERROR_NOT_FOUND)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(
    value: &mut i32,
    attribute: CUfunction_attribute,
    function: Handle,
) -> CUresult {
    infallible_call(|driver| {
        let live = || live_registers(&driver.function(function).kernel) as i32;
        *value = match attribute {
            CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => 0,
            CU_FUNC_ATTRIBUTE_NUM_REGS => live().min(255),
            CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES => 4 * (live() - 255).max(0),
            other => panic!("the mock has no {other:?}"),
        };
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: i32, value: i32) -> CUresult {
    const MAX_DYNAMIC_SHARED_SIZE_BYTES: i32 = 8;
    const NON_PORTABLE_CLUSTER_SIZE_ALLOWED: i32 = 14;
    call(|driver| {
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                valid(value as usize <= driver.gpu().shared_limit)?;
                driver.functions[function].shared_limit = value as usize;
            }
            NON_PORTABLE_CLUSTER_SIZE_ALLOWED => {
                driver.functions[function].cluster_limit = 8 << value
            }
            _ => panic!("the mock has no attribute {attribute}"),
        }
        Ok(())
    })
}
