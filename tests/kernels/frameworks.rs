//! What an adapter for a framework stands on: raw parts, its allocator and the per-thread stream.

use std::any::Any;
use std::sync::{Arc, Mutex};

use ninetooth::cudarc::driver::CudaContext;
use ninetooth::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ninetooth::fusion::Fusion;
use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{Allocator, AnyTensor, DType, Error, ErrorKind, Result, Stream};

use crate::support::*;

const BLOCK_BYTES: usize = 4096;

/// Like PyTorch's allocator, it gives a block out again as soon as it is dropped. Its memory starts as bytes of 0xab.
struct Blocks {
    _memory: Tensor<u8>,
    free: Arc<Mutex<Vec<u64>>>,
    asked: Mutex<Vec<(DType, usize)>>,
}

struct Block {
    address: u64,
    free: Arc<Mutex<Vec<u64>>>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.free.lock().unwrap().push(self.address);
    }
}

// SAFETY: the blocks are distinct parts of a tensor that outlives each test's work.
unsafe impl Allocator for Blocks {
    fn allocate(&self, dtype: DType, length: usize) -> Result<(u64, Box<dyn Any + Send + Sync>)> {
        self.asked.lock().unwrap().push((dtype, length));
        let fits = length * dtype.size() <= BLOCK_BYTES - 16;
        let address = fits.then(|| self.free.lock().unwrap().pop()).flatten();
        let address =
            address.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "no block is left"))?;
        Ok((address, Box::new(Block { address, free: self.free.clone() })))
    }
}

fn with_blocks(stream: Stream, count: usize) -> Result<(Stream, Arc<Blocks>)> {
    let memory = vector(stream.device(), &vec![0xab; count * BLOCK_BYTES])?;
    // They are less aligned than scratch must be.
    let free = (0..count).map(|block| memory.address() + (block * BLOCK_BYTES + 16) as u64);
    let free = Arc::new(Mutex::new(free.collect()));
    let blocks = Arc::new(Blocks { _memory: memory, free, asked: Mutex::default() });
    Ok((stream.with_allocator(blocks.clone()), blocks))
}

#[kernel]
fn negate_twice(#[shape(n)] x: &Tensor<f32>, #[shape(n)] out: &mut Tensor<f32>) {
    let between = scratch::<f32>(n);
    apply((x.tile(64), between.tile(64)), |x, between| between.store(-x.load()));
    apply((between.tile(64), out.tile(64)), |between, out| out.store(-between.load()));
}

#[test]
fn raw_parts_have_any_strides_and_may_be_read_only() {
    on_each_device(|device| {
        let owner = counting::<i32>(device, &[12])?;
        // SAFETY: `owner` outlives these, and all the work is on one stream. Those that reach past it are refused.
        let view = |offset: u64, shape: &[usize], strides: &[usize], writable| unsafe {
            Tensor::<i32>::from_raw_parts(
                device,
                owner.address() + offset,
                shape,
                strides,
                writable,
            )
        };
        let mut input = view(4, &[2, 2], &[1, 3], false)?;
        let mut out = view(24, &[2, 2], &[4, 1], true)?;
        ops::neg(&input, &mut out)?;
        assert_eq!(owner.to_vec()?, [0, 1, 2, 3, 4, 5, -1, -4, 8, 9, -2, -5]);
        assert_refused(ops::neg(&out, &mut input), ErrorKind::Argument, &["read-only"]);
        assert_refused(
            ops::neg(&out, &mut input.transpose(0, 1)?),
            ErrorKind::Argument,
            &["read-only"],
        );
        assert_refused(input.as_strided([6], [1], 0), ErrorKind::Shape, &["allocation of 5"]);
        assert_refused(view(0, &[2, 2], &[1], true), ErrorKind::Shape, &["strides"]);
        assert_refused(view(0, &[3], &[usize::MAX], true), ErrorKind::Shape, &["2^48"]);
        assert_refused(view(2, &[1], &[1], true), ErrorKind::Argument, &["no address"]);
        Ok(())
    });
}

#[test]
fn outputs_temporaries_and_scratch_come_from_the_streams_allocator() {
    on_each_device(|device| {
        let (stream, blocks) = with_blocks(device.new_stream()?, 3)?;
        let x = counting::<f32>(device, &[100])?;
        let (zeros, out) = stream.scope(|_| {
            let mut out = Tensor::empty(device, [100])?;
            negate_twice(&alloc::add(&x, &vector(device, &[1.0])?)?, &mut out)?;
            Ok((Tensor::<i16>::zeros(device, [3])?, out))
        })?;
        assert_same(&out, (1..=100).map(f64::from));
        assert_eq!(zeros.to_vec()?, [0; 3]);
        let asked = blocks.asked.lock().unwrap().clone();
        assert_eq!(
            asked,
            [(DType::F32, 100), (DType::F32, 100), (DType::U8, 400 + 256), (DType::I16, 3)]
        );
        let too_large = stream.scope(|_| Tensor::<f32>::empty(device, [BLOCK_BYTES]));
        assert_refused(too_large, ErrorKind::OutOfMemory, &["no block is left"]);
        drop((zeros, out, Tensor::<f32>::empty(device, [1])?));
        assert_eq!((blocks.free.lock().unwrap().len(), blocks.asked.lock().unwrap().len()), (3, 5));
        Ok(())
    });
}

#[test]
fn only_the_last_handle_to_a_whole_allocation_gives_its_owner() {
    on_each_device(|device| {
        let (stream, _blocks) = with_blocks(device.new_stream()?, 1)?;
        let tensor = stream.scope(|_| Tensor::<i32>::zeros(device, [2, 3]))?;
        let (address, transposed) = (tensor.address(), tensor.transpose(0, 1)?);
        drop(tensor.into_allocation().unwrap_err());
        let transposed = transposed.into_allocation().unwrap_err();
        let part = transposed.as_strided([5], [1], 0)?;
        drop(transposed);
        let part = part.into_allocation().unwrap_err();
        let whole = AnyTensor::from(part.as_strided([6], [1], 0)?);
        drop(part);
        assert_eq!(whole.into_allocation().unwrap().downcast::<Block>().unwrap().address, address);
        assert!(Tensor::<i32>::zeros(device, [2])?.into_allocation().is_err());
        Ok(())
    });
}

#[test]
fn an_allocator_gets_its_memory_back_after_the_work_of_other_streams() {
    on_each_device(|device| {
        let (stream, _blocks) = with_blocks(device.new_stream()?, 1)?;
        let x = counting::<f32>(device, &[4])?;
        let negated = stream.scope(|_| alloc::neg(&x))?;
        let copy = alloc::copy(&negated)?;
        drop(negated);
        stream.scope(|_| Tensor::<f32>::zeros(device, [4]))?;
        stream.synchronize()?;
        assert_eq!(copy.to_vec()?, [0.0, -1.0, -2.0, -3.0]);
        Ok(())
    });
}

#[test]
fn a_capture_leaves_an_allocators_memory_to_it() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let (_alone, device) = (alone_in_context(), hardware());
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let (adopted, blocks) = with_blocks(device.adopt_stream(&stream)?, 2)?;
    let (x, mut out) = (counting::<f32>(&device, &[4])?, Tensor::zeros(&device, [4])?);
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    adopted.scope(|_| {
        drop(alloc::neg(&x)?);
        // These zeros have the memory that each replay has just written.
        let zeros = Tensor::zeros(&device, [4])?;
        ops::add(&alloc::add(&zeros, &x)?, &vector(&device, &[1.0])?, &mut out)
    })?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    assert_eq!(blocks.free.lock().unwrap().len(), 2);
    graph.launch().and_then(|()| graph.launch()).and_then(|()| stream.synchronize()).unwrap();
    assert_eq!(out.to_vec()?, [1.0, 2.0, 3.0, 4.0]);
    Ok(())
}

#[test]
fn the_per_thread_streams_of_many_threads_are_ordered_by_their_tensors() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let (_alone, device) = (alone_in_context(), hardware());
    let stream = device.adopt_stream(&CudaContext::new(0).unwrap().per_thread_stream())?;
    let step = counting::<i32>(&device, &[4])?;
    let mut sum = stream.scope(|_| alloc::neg(&step))?;
    // Each thread ends with its work pending, and the next one reads its result and frees it.
    for _ in 0..40 {
        let (stream, step) = (&stream, &step);
        let add = move || stream.scope(|_| alloc::add(&sum, step));
        sum = std::thread::scope(|threads| threads.spawn(add).join().unwrap())?;
    }
    assert_eq!(stream.scope(|_| sum.to_vec())?, [0, 39, 78, 117]);
    Ok(())
}

#[test]
fn a_fusion_gives_its_shapes_without_running() -> Result<()> {
    let fusion =
        Fusion::new("shapes", |[x, y]| [(x + y).reshape([x.size(0) * x.size(1)]), x.sum(0).gt(0)]);
    let device = Device::offline("sm_80")?;
    let inputs = [
        AnyTensor::empty(&device, DType::F16, [3, 4])?,
        AnyTensor::empty(&device, DType::F32, [4])?,
    ];
    let outputs = fusion.outputs(&inputs, |input, dim| inputs[input].shape()[dim])?;
    assert_eq!(outputs, [(DType::F32, vec![12]), (DType::Bool, vec![1, 4])]);
    let larger: [&[usize]; 2] = [&[5, 7], &[7]];
    assert_eq!(fusion.outputs(&inputs, |input, dim| larger[input][dim])?[0].1, [35]);
    assert_refused(
        fusion.outputs(&inputs, |input, dim| 2 + input + 2 * dim),
        ErrorKind::Argument,
        &["sizes"],
    );
    assert!(device.take_ptx().is_empty());
    Ok(())
}
