//! Copies values from the host into a tensor, and back.

use ninetooth_core::element::{Element, Float};
use ninetooth_core::{Result, ensure, error};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;

use super::{RawTensor, Tensor, element_count};
use crate::Device;
use crate::mode::Mode;

impl<T: Element> Tensor<T> {
    /// A row-major tensor of these values.
    pub fn from_slice(device: &Device, shape: impl AsRef<[usize]>, values: &[T]) -> Result<Self> {
        ensure_count(shape.as_ref(), values)?;
        let mut tensor = Tensor::pooled(device, shape.as_ref())?;
        tensor.copy_from_slice(values).map(|()| tensor)
    }

    /// Replaces the values of a row-major tensor, such as the input of a [`Graph`](crate::Graph). It waits for
    /// the work that uses the old values, and happens at once even while recording or planning.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        ensure_count(self.shape(), values)?;
        self.reshape([values.len()])?.fill(|bytes| {
            let places = bytes.chunks_exact_mut(T::DTYPE.size());
            places.zip(values).for_each(|(bytes, &value)| encode(value, bytes));
        })
    }

    /// Uploads the bytes that `fill` writes. The tensor must be row-major.
    fn fill(&self, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let mut bytes = host_buffer(self.raw.span_bytes(), 0)?;
        fill(&mut bytes);
        let access = [self.raw.storage.access(true)];
        self.device()
            .uncaptured_stream()
            .submit(access, |queue| queue.upload(self.address(), &bytes))
    }

    /// Waits for the work that writes the tensor, and returns its values in row-major order. Like
    /// [`Device::synchronize`], it reports a failed assertion.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        ensure!(
            Mode::of(self.device()) == Mode::Run,
            Argument,
            "a tensor cannot be read while recording or planning"
        );
        let mut values = host_buffer(self.len(), T::from_raw(0))?;
        if !self.is_empty() {
            self.read_into(&mut values)?;
        }
        self.device().current_stream().logs.report()?;
        Ok(values)
    }

    fn read_into(&self, values: &mut [T]) -> Result<()> {
        if let Some(axis) = self.axis_to_split() {
            let half = self.shape()[axis] / 2;
            let (front, back) = self.split_at(axis as isize, half)?;
            let (front_values, back_values) = values.split_at_mut(front.len());
            front.read_into(front_values)?;
            return back.read_into(back_values);
        }
        let mut bytes = host_buffer(self.raw.span_bytes(), 0)?;
        let access = [self.raw.storage.access(false)];
        let stream = self.device().current_stream();
        stream.submit(access, |queue| queue.download(self.raw.address(), &mut bytes))?;
        self.gather(&bytes, values);
        Ok(())
    }

    /// A download takes everything from a view's first element to its last. A view that spans much memory is
    /// therefore read in halves, if halving its outermost dimension shortens that span.
    fn axis_to_split(&self) -> Option<usize> {
        const MAX_SPAN: usize = 1 << 22;
        let RawTensor { shape, strides, .. } = &self.raw;
        let span = self.raw.span();
        let axis = shape.iter().position(|&size| size > 1)?;
        (span > MAX_SPAN && 2 * strides[axis] * shape[axis] > span).then_some(axis)
    }

    /// Picks its elements, in row-major order, out of the bytes that it spans.
    fn gather(&self, bytes: &[u8], values: &mut [T]) {
        let RawTensor { shape, strides, .. } = &self.raw;
        let row_length = *shape.last().unwrap_or(&1);
        let column_stride = *strides.last().unwrap_or(&1);
        for (row_number, row) in values.chunks_mut(row_length).enumerate() {
            let mut rest = row_number;
            let mut start = 0;
            for (size, stride) in shape.iter().zip(strides).rev().skip(1) {
                start += rest % size * stride;
                rest /= size;
            }
            for (column, value) in row.iter_mut().enumerate() {
                *value = decode(bytes, start + column * column_stride);
            }
        }
    }
}

impl<T: Float> Tensor<T> {
    /// A row-major tensor of standard normal values, the same for one seed on every device.
    pub fn randn(device: &Device, shape: impl AsRef<[usize]>, seed: u64) -> Result<Self> {
        const CHUNK_BYTES: usize = 1 << 16;
        // Each chunk has a generator of its own, so the values do not depend on the number of threads.
        let first_seed = SmallRng::seed_from_u64(seed).random::<u64>();
        let tensor = Tensor::pooled(device, shape.as_ref())?;
        tensor.fill(|bytes| {
            bytes.par_chunks_mut(CHUNK_BYTES).enumerate().for_each(|(index, chunk)| {
                let mut generator = SmallRng::seed_from_u64(first_seed.wrapping_add(index as u64));
                for bytes in chunk.chunks_exact_mut(T::DTYPE.size()) {
                    encode(T::from_f64(generator.sample(StandardNormal)), bytes);
                }
            });
        })?;
        Ok(tensor)
    }
}

fn ensure_count<T>(shape: &[usize], values: &[T]) -> Result<()> {
    let needed = element_count(shape)?;
    let given = values.len();
    ensure!(needed == given, Shape, "the shape {shape:?} needs {needed} values, and has {given}");
    Ok(())
}

/// A zeroed buffer on the host, or an error where `vec!` would abort.
pub fn host_buffer<T: Clone>(length: usize, zero: T) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    buffer
        .try_reserve_exact(length)
        .map_err(|_| error!(OutOfMemory, "the host has no room for {length} values"))?;
    buffer.resize(length, zero);
    Ok(buffer)
}

fn encode<T: Element>(value: T, bytes: &mut [u8]) {
    bytes.copy_from_slice(&value.to_raw().to_le_bytes()[..T::DTYPE.size()]);
}

fn decode<T: Element>(bytes: &[u8], index: usize) -> T {
    let size = T::DTYPE.size();
    let mut raw = [0; 8];
    raw[..size].copy_from_slice(&bytes[index * size..][..size]);
    T::from_raw(u64::from_le_bytes(raw))
}
