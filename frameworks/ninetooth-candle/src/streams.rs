//! The stream of ninetooth that stands for a device of candle.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{Device, Error, Result, bail};
use ninetooth::Stream;

use crate::allocator::CandleAllocator;

/// A thread remembers the streams of this many devices.
const MAX_DEVICES: usize = 16;

thread_local! {
    /// Each thread has its own, since candle's CUDA devices use the per-thread stream.
    static STREAMS: RefCell<Vec<(Device, Stream)>> = RefCell::default();
}

pub fn stream_of(device: &Device) -> Result<Stream> {
    let remembered = STREAMS.try_with(|streams| {
        let mut streams = streams.borrow_mut();
        if let Some((_, stream)) = streams.iter().find(|(known, _)| known.same_device(device)) {
            return Ok(stream.clone());
        }
        let stream = open(device)?;
        streams.truncate(MAX_DEVICES - 1);
        streams.insert(0, (device.clone(), stream.clone()));
        Ok(stream)
    });
    remembered.unwrap_or_else(|_| open(device))
}

fn open(device: &Device) -> Result<Stream> {
    let stream = match device {
        Device::Cpu => ninetooth::Device::cpu().and_then(|cpu| cpu.new_stream()),
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => {
            let stream = cuda.cuda_stream();
            ninetooth::Device::cuda(stream.context().ordinal())
                .and_then(|gpu| gpu.adopt_stream(&stream))
        }
        #[cfg(not(feature = "cuda"))]
        Device::Cuda(_) => bail!("ninetooth-candle needs its `cuda` feature for {device:?}"),
        Device::Metal(_) => bail!("ninetooth runs on the CPU and on CUDA, and not on {device:?}"),
    };
    Ok(stream.map_err(Error::wrap)?.with_allocator(Arc::new(CandleAllocator(device.clone()))))
}
