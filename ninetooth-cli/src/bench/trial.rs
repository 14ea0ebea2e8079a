//! From a workload to tensors whose result has been checked, and which can be timed.

use std::path::Path;

use anyhow::{Result, ensure};
use ninetooth::{AnyTensor, DType, Device};

use super::check::Reference;
use super::rows;
use super::timing::{self, Method};
use super::workload::{Workload, distinct_bytes};
use crate::files::Output;
use crate::npy;
use crate::operators::{self, Invocation, Operator};
use crate::settings::Settings;

/// A replayed graph rotates over enough sets of tensors for this many bytes, from 2 to 32.
const ROTATION_BYTES: usize = 256 << 20;

/// A workload that has been validated.
pub struct Task<'a> {
    pub workload: &'a Workload,
    operator: &'static Operator,
    /// The references know only floats, and the operators' usual settings.
    reference: Option<Reference>,
    dtype: DType,
    settings: Settings,
}

/// The tensors to time a task on.
pub struct Trial<'a> {
    sets: Vec<Set<'a>>,
    method: Method,
    /// The memory traffic and the arithmetic of one launch.
    pub bytes: usize,
    pub flops: usize,
}

/// The inputs and outputs of one call, which can be repeated.
struct Set<'a> {
    operator: &'static Operator,
    call: Invocation<'a>,
    /// An operator that works in place moves some of the call's inputs to its outputs.
    inputs: Vec<AnyTensor>,
}

impl<'a> Task<'a> {
    /// `None` if there is no such operator.
    pub fn new(workload: &'a Workload) -> Result<Option<Task<'a>>> {
        let Ok(operator) = operators::find(&workload.op) else { return Ok(None) };
        let dtype = workload.dtype.parse::<DType>()?;
        ensure!(
            !matches!(dtype, DType::Bool | DType::F8E4M3 | DType::F8E5M2),
            "a workload is in f16, bf16, f32, f64 or an integer type"
        );
        let threshold = operator.settings.iter().filter(|(name, _)| *name == "threshold");
        let usual = threshold.map(|(name, _)| format!("{name}={}", rows::THRESHOLD));
        let given: Vec<_> = usual.chain(workload.settings()).collect();
        let settings = Settings::new(operator.settings, &given)?;
        workload.validate(operator, &settings)?;
        let reference =
            Reference::find(&workload.op).filter(|_| dtype.is_float() && workload.set.is_empty());
        Ok(Some(Task { workload, operator, reference, dtype, settings }))
    }

    pub fn is_checked(&self) -> bool {
        self.reference.is_some()
    }

    /// Makes the first call and checks it. Its inputs and outputs are saved in `folder`, if there is one.
    pub fn prepare(
        &self,
        device: &Device,
        method: Method,
        folder: Option<&Path>,
    ) -> Result<Trial<'_>> {
        let mut first = self.set(device, 0)?;
        folder.map(|folder| save(folder, "input", &first.inputs)).transpose()?;
        first.run()?;
        folder.map(|folder| save(folder, "output", &first.call.outputs)).transpose()?;
        let Workload { op, shape, .. } = self.workload;
        let mut flops = 0;
        if let Some(reference) = &self.reference {
            reference.check(op, shape, &first.call)?;
            flops = reference.operations(shape, first.call.outputs[0].shape().iter().product());
        }
        let arrays = first.inputs.iter().chain(&first.call.outputs);
        let bytes = arrays.map(distinct_bytes).sum::<usize>();
        let count = match method {
            Method::Eager => 1,
            Method::Replayed { .. } => ROTATION_BYTES.div_ceil(bytes.max(1)).clamp(2, 32),
        };
        let mut sets = vec![first];
        for number in 1..count {
            sets.push(self.set(device, number)?);
            sets[number].run()?;
        }
        Ok(Trial { sets, method, bytes, flops })
    }

    fn set(&self, device: &Device, number: usize) -> Result<Set<'_>> {
        let seed = 8 * number as u64;
        let inputs =
            self.workload.inputs(self.operator, &self.settings, device, self.dtype, seed)?;
        let call = Invocation::new(Vec::new(), &self.settings);
        Ok(Set { operator: self.operator, call, inputs })
    }
}

impl Trial<'_> {
    /// The time of one launch, in microseconds.
    pub fn time(&mut self, device: &Device) -> Result<f64> {
        match self.method {
            Method::Eager => timing::eager(device, || self.sets[0].run()),
            Method::Replayed { launches } => {
                timing::replayed(device, self.sets.len(), launches, |set| self.sets[set].run())
            }
        }
    }
}

impl Set<'_> {
    fn run(&mut self) -> Result<()> {
        if self.call.inputs.len() < self.inputs.len() {
            self.call.inputs = self.inputs.clone();
        }
        self.operator.invoke(&mut self.call)
    }
}

/// Writes the arrays as `NAME0.npy`, `NAME1.npy` and so on.
fn save(folder: &Path, name: &str, arrays: &[AnyTensor]) -> Result<()> {
    arrays.iter().enumerate().try_for_each(|(index, array)| {
        let numpy_lacks_it = matches!(array.dtype(), DType::BF16 | DType::F8E4M3 | DType::F8E5M2);
        let widened = numpy_lacks_it.then(|| array.cast(DType::F32)).transpose()?;
        Output::new(&folder.join(format!("{name}{index}.npy")))?
            .write(|file| npy::write(widened.as_ref().unwrap_or(array), file))
    })
}
