//! Reads where a Python tensor is, through DLPack.
//!
//! PyTorch's come through its C exchange table, which is some fifty times as quick as `__dlpack__` and also gives its stream.
//! All others come through `__dlpack__`.

use std::ffi::c_void;
use std::ptr;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLTensor};
use dlpark::python::consumer::stream;
use dlpark::python::{DlpackStream, ImportRequest, ImportedDlpack, StreamArg};
use dlpark::{DlpackFlags, TensorRef};
use ninetooth::{AnyTensor, DType, Device};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::streams::Place;
use crate::torch::Torch;

/// Each element type, with its code in DLPack and its name in PyTorch and NumPy.
pub const TYPES: [(DType, DLDataTypeCode, &str); 15] = [
    (DType::BF16, DLDataTypeCode::BFLOAT, "bfloat16"),
    (DType::F16, DLDataTypeCode::FLOAT, "float16"),
    (DType::F32, DLDataTypeCode::FLOAT, "float32"),
    (DType::F64, DLDataTypeCode::FLOAT, "float64"),
    (DType::F8E4M3, DLDataTypeCode::FLOAT8_E4M3FN, "float8_e4m3fn"),
    (DType::F8E5M2, DLDataTypeCode::FLOAT8_E5M2, "float8_e5m2"),
    (DType::I8, DLDataTypeCode::INT, "int8"),
    (DType::I16, DLDataTypeCode::INT, "int16"),
    (DType::I32, DLDataTypeCode::INT, "int32"),
    (DType::I64, DLDataTypeCode::INT, "int64"),
    (DType::U8, DLDataTypeCode::UINT, "uint8"),
    (DType::U16, DLDataTypeCode::UINT, "uint16"),
    (DType::U32, DLDataTypeCode::UINT, "uint32"),
    (DType::U64, DLDataTypeCode::UINT, "uint64"),
    (DType::Bool, DLDataTypeCode::BOOL, "bool"),
];

/// Most tensors' sizes need no allocation.
type PerDimension = SmallVec<[usize; 4]>;

/// A tensor's memory, which lasts as long as the arguments of the call.
pub struct Described {
    pub dtype: DType,
    pub shape: PerDimension,
    address: u64,
    strides: PerDimension,
    is_written: bool,
}

/// The tensors of one call.
#[derive(Default)]
pub struct Importer {
    /// Where the first is. All others must be there too.
    pub place: Option<Place>,
    /// Whether a tensor on a GPU came through `__dlpack__`. Its owner's streams then know nothing of our work.
    pub must_wait: bool,
    capsules: Vec<ImportedDlpack>,
}

impl Importer {
    /// An error says what is wrong with the tensor, and does not name it.
    pub fn import(&mut self, object: &Bound<'_, PyAny>, is_written: bool) -> PyResult<Described> {
        let Some(torch) = Torch::of(object)? else {
            return self.import_capsule(object, is_written);
        };
        let tensor = torch.view(object)?;
        let gpu = gpu_of(tensor.device)?;
        if self.place.is_none() {
            let stream = gpu.map_or(Ok(0), |_| torch.current_stream(object.py(), tensor.device))?;
            self.place = Some(Place { gpu, stream, torch: Some(torch) });
        }
        match self.ensure_on(gpu)? {
            // An earlier tensor has chosen a stream that PyTorch must order its work with.
            Place { gpu: Some(_), torch: None, .. } => self.import_capsule(object, is_written),
            _ => describe(&tensor, is_written),
        }
    }

    fn import_capsule(
        &mut self,
        object: &Bound<'_, PyAny>,
        is_written: bool,
    ) -> PyResult<Described> {
        if !object.hasattr(intern!(object.py(), "__dlpack__"))? {
            return Err(PyTypeError::new_err(format!(
                "a {} is no DLPack tensor",
                object.get_type().name()?
            )));
        }
        let request = ImportRequest::new(object.as_borrowed())?;
        let gpu = gpu_of(request.device()?)?;
        self.place.get_or_insert(Place { gpu, stream: 0, torch: None });
        let stream = CudaStream(self.ensure_on(gpu)?.stream);
        let capsule = request.import(gpu.map(|_| &stream as &dyn DlpackStream), None)?;
        if is_written && capsule.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED)
        {
            return Err(PyBufferError::new_err("it is read-only"));
        }
        let described = describe_valid(capsule.validate().map_err(invalid)?, is_written);
        self.capsules.push(capsule);
        self.must_wait |= gpu.is_some();
        described
    }

    fn ensure_on(&self, gpu: Option<usize>) -> PyResult<Place> {
        let name = |gpu: Option<usize>| {
            gpu.map_or("the CPU".to_owned(), |ordinal| format!("GPU {ordinal}"))
        };
        match self.place.expect("the first tensor sets it") {
            place if place.gpu == gpu => Ok(place),
            place => Err(invalid(format!(
                "it is on {}, and an earlier tensor on {}",
                name(gpu),
                name(place.gpu)
            ))),
        }
    }
}

fn invalid(cause: impl ToString) -> PyErr {
    PyBufferError::new_err(cause.to_string())
}

fn gpu_of(device: DLDevice) -> PyResult<Option<usize>> {
    match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Ok(None),
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => {
            usize::try_from(device.device_id).map(Some).map_err(invalid)
        }
        DLDeviceType(other) => Err(invalid(format!(
            "it is on DLPack's device {other}, which is neither the CPU nor CUDA"
        ))),
    }
}

pub fn dlpack_type(dtype: DType) -> Option<DLDataType> {
    let &(_, code, _) = TYPES.iter().find(|(known, ..)| *known == dtype)?;
    Some(DLDataType { code, bits: 8 * dtype.size() as u8, lanes: 1 })
}

fn describe(tensor: &DLTensor, is_written: bool) -> PyResult<Described> {
    // SAFETY: PyTorch has just filled it, and its shape and strides last until Python code runs again.
    describe_valid(unsafe { TensorRef::from_raw(tensor) }.map_err(invalid)?, is_written)
}

fn describe_valid(tensor: TensorRef<'_>, is_written: bool) -> PyResult<Described> {
    let DLDataType { code, bits, lanes } = tensor.dtype();
    let known = TYPES
        .iter()
        .find(|&&(dtype, own, _)| (own, 8 * dtype.size(), 1) == (code, bits.into(), lanes));
    let Some(&(dtype, ..)) = known else {
        return Err(PyTypeError::new_err(format!(
            "ninetooth has no element type of {bits} bits with DLPack's code {}",
            code.0
        )));
    };
    let shape: PerDimension = tensor.shape().iter().map(|&size| size as usize).collect();
    let stride = |(&stride, &size): (&i64, &usize)| match usize::try_from(stride) {
        Err(_) if size > 1 && tensor.num_elements() > 0 => {
            Err(invalid("it has a negative stride, so copy it first"))
        }
        stride => Ok(stride.unwrap_or(0)),
    };
    let strides = tensor
        .strides_or_compact()
        .map_err(invalid)?
        .iter()
        .zip(&shape)
        .map(stride)
        .collect::<PyResult<_>>()?;
    let address = (tensor.data_ptr().expose_provenance() as u64).wrapping_add(tensor.byte_offset());
    let address = if tensor.num_elements() == 0 { 0 } else { address };
    if tensor.num_elements() > 0
        && (tensor.data_ptr().is_null() || !address.is_multiple_of(dtype.size() as u64))
    {
        return Err(invalid(format!("its address {address:#x} is null or misaligned")));
    }
    Ok(Described { dtype, shape, address, strides, is_written })
}

impl Described {
    /// The device must be that of the call's place, and the result must not outlive the call.
    pub fn on(&self, device: &Device) -> ninetooth::Result<AnyTensor> {
        let Described { dtype, shape, address, strides, is_written } = self;
        // SAFETY: the caller's arguments and the importer's capsules keep the memory alive during the call. Work that outlasts
        // the call is on PyTorch's current stream, as its own would be.
        unsafe { AnyTensor::from_raw_parts(device, *dtype, *address, shape, strides, *is_written) }
    }
}

/// The stream that `__dlpack__` must order the tensor's contents before.
struct CudaStream(usize);

// SAFETY: it is the legacy stream, or PyTorch's current one on the tensor's device.
unsafe impl DlpackStream for CudaStream {
    fn as_python_arg(&self, _: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(ptr::with_exposed_provenance_mut::<c_void>(self.0)))
    }
}
