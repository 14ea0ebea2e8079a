//! What is needed of PyTorch, which is found at run time and never imported.

use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use dlpark::Managed;
use dlpark::ffi::{
    DLDevice, DLDeviceType, DLManagedTensorVersioned, DLPACK_MAJOR_VERSION, DLPackExchangeAPI,
    DLTensor,
};
use ninetooth::{Allocator, DType, Error, ErrorKind};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyType};
use pyo3::{ffi, intern};

use crate::dlpack::dlpack_type;

pub struct Torch {
    pub module: Py<PyAny>,
    tensor_type: Py<PyType>,
    is_grad_enabled: Py<PyAny>,
    increment_version: Py<PyAny>,
    table: Table,
}

/// The functions of DLPack's C exchange table that are used.
#[derive(Clone, Copy)]
struct Table {
    allocate: unsafe extern "C" fn(
        *mut DLTensor,
        *mut *mut DLManagedTensorVersioned,
        *mut c_void,
        Option<SetError>,
    ) -> i32,
    view: unsafe extern "C" fn(*mut c_void, *mut DLTensor) -> i32,
    current_stream: unsafe extern "C" fn(DLDeviceType, i32, *mut *mut c_void) -> i32,
}

type SetError = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char);

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

impl Torch {
    /// PyTorch, if the object is one of its tensors.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Torch>> {
        let py = object.py();
        let torch = match TORCH.get(py) {
            Some(torch) => torch,
            None => match Torch::module_of(object)? {
                Some(module) => TORCH.get_or_try_init(py, || Torch::load(module))?,
                None => return Ok(None),
            },
        };
        // SAFETY: both are alive, and the second is a type.
        let is_tensor =
            unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), torch.tensor_type.as_ptr().cast()) }
                != 0;
        Ok(is_tensor.then_some(torch))
    }

    fn module_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = object.py();
        let Some(module) = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))?
        else {
            return Ok(None);
        };
        let Some(tensor_type) = module.getattr_opt(intern!(py, "Tensor"))? else { return Ok(None) };
        Ok(object.is_instance(&tensor_type)?.then_some(module))
    }

    fn load(module: Bound<'_, PyAny>) -> PyResult<Torch> {
        let tensor_type = module.getattr("Tensor")?.cast_into::<PyType>()?;
        let table = Table::of(&tensor_type).ok_or_else(|| {
            PyBufferError::new_err("this PyTorch lacks version 1 of DLPack's C exchange table, which 2.10 and later have")
        })?;
        Ok(Torch {
            is_grad_enabled: module.getattr("is_grad_enabled")?.unbind(),
            increment_version: module
                .getattr("autograd")?
                .getattr("graph")?
                .getattr("increment_version")?
                .unbind(),
            tensor_type: tensor_type.unbind(),
            module: module.unbind(),
            table,
        })
    }

    /// A tensor's description, whose pointers last until Python code runs again.
    pub fn view(&self, tensor: &Bound<'_, PyAny>) -> PyResult<DLTensor> {
        let py = tensor.py();
        if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            && self.is_grad_enabled.call0(py)?.is_truthy(py)?
        {
            return Err(PyBufferError::new_err(
                "it requires a gradient, which this call would drop. Detach it, or use an operator of `ninetooth.torch` with no `out`",
            ));
        }
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(PyBufferError::new_err(
                "its negation is pending, which DLPack cannot say: call `resolve_neg`",
            ));
        }
        let mut view = DLTensor::default();
        // SAFETY: the object is a tensor of the table's type, and the thread is attached.
        let status = unsafe { (self.table.view)(tensor.as_ptr().cast(), &mut view) };
        if status == 0 { Ok(view) } else { Err(PyErr::fetch(py)) }
    }

    pub fn current_stream(&self, py: Python<'_>, device: DLDevice) -> PyResult<usize> {
        let mut stream = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the thread is attached.
        let status = unsafe {
            (self.table.current_stream)(device.device_type, device.device_id, &mut stream)
        };
        if status == 0 { Ok(stream.expose_provenance()) } else { Err(PyErr::fetch(py)) }
    }

    /// Lets autograd notice that a tensor which it has saved is overwritten.
    pub fn mark_written(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        self.increment_version.call1(tensor.py(), (tensor,)).map(drop)
    }

    pub fn allocator(&self, gpu: Option<usize>) -> TorchAllocator {
        let device_type = if gpu.is_some() { DLDeviceType::CUDA } else { DLDeviceType::CPU };
        TorchAllocator {
            table: self.table,
            device: DLDevice { device_type, device_id: gpu.unwrap_or(0) as i32 },
        }
    }
}

impl Table {
    fn of(tensor_type: &Bound<'_, PyType>) -> Option<Table> {
        let capsule =
            tensor_type.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let table =
            capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?.cast::<DLPackExchangeAPI>();
        // SAFETY: a capsule of that name points to a static table. Its header has the same layout in every version.
        if unsafe { (*table.as_ptr()).header.version.major } != DLPACK_MAJOR_VERSION {
            return None;
        }
        // SAFETY: it is of this version.
        let table = unsafe { table.as_ref() };
        Some(Table {
            allocate: table.managed_tensor_allocator?,
            view: table.dltensor_from_py_object_no_sync?,
            current_stream: table.current_work_stream?,
        })
    }
}

/// PyTorch's caching allocator, on one device. It needs no interpreter.
pub struct TorchAllocator {
    table: Table,
    device: DLDevice,
}

struct Owner(
    #[expect(dead_code, reason = "dropping it frees the memory")] Managed<DLManagedTensorVersioned>,
);

// SAFETY: it is a C++ tensor with no Python object, which any thread may drop.
unsafe impl Send for Owner {}
// SAFETY: nothing reads it.
unsafe impl Sync for Owner {}

// SAFETY: the allocator serves only calls on PyTorch's current stream. PyTorch orders the reuse of a block on the stream that
// was current when it was allocated, and keeps the blocks of a capture for its graph.
unsafe impl Allocator for TorchAllocator {
    fn allocate(
        &self,
        dtype: DType,
        length: usize,
    ) -> ninetooth::Result<(u64, Box<dyn Any + Send + Sync>)> {
        unsafe extern "C" fn set_error(
            cause: *mut c_void,
            _kind: *const c_char,
            message: *const c_char,
        ) {
            // SAFETY: the first is the local below, and the message is a C string.
            unsafe {
                *cause.cast::<String>() = CStr::from_ptr(message).to_string_lossy().into_owned()
            };
        }

        let mut bytes = (length * dtype.size()) as i64;
        let dtype = dlpack_type(DType::U8).expect("DLPack has bytes");
        let mut prototype = DLTensor {
            device: self.device,
            ndim: 1,
            dtype,
            shape: &mut bytes,
            ..DLTensor::default()
        };
        let (mut tensor, mut cause) = (ptr::null_mut(), String::new());
        // SAFETY: the pointers are to locals of the types that DLPack gives.
        let status = unsafe {
            (self.table.allocate)(
                &mut prototype,
                &mut tensor,
                (&raw mut cause).cast(),
                Some(set_error),
            )
        };
        // SAFETY: on success it is a new tensor, which is ours.
        let owner = (status == 0).then(|| unsafe { Managed::from_raw(tensor) }.ok()).flatten();
        let owner = owner.ok_or_else(|| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("PyTorch cannot allocate {bytes} bytes: {cause}"),
            )
        })?;
        // SAFETY: `owner` keeps it alive.
        let DLTensor { data, byte_offset, .. } = unsafe { (*tensor).dl_tensor };
        Ok((data.expose_provenance() as u64 + byte_offset, Box::new(Owner(owner))))
    }
}
