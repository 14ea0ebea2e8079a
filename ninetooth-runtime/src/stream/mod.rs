//! Streams, as users see them.

mod loan;

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use ninetooth_core::{Result, error};

pub use loan::{Memory, Scope};

use crate::allocator::Allocator;
use crate::backend::downcast;
use crate::cuda::{self, Cuda};
use crate::ordering::StreamState;
use crate::{Device, lock};

/// A queue of work on a device, which may run beside that of other streams. Clones are the same stream.
///
/// Tensors may move freely between streams: work that reads or writes an allocation waits for the work
/// of other streams that it conflicts with. On the CPU, each launch ends before it returns.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    state: Arc<StreamState>,
    /// The application's stream, and its identity on the thread that adopted it.
    adopted: Option<(Arc<CudaStream>, usize)>,
    allocator: Option<Arc<dyn Allocator>>,
}

impl Stream {
    /// Runs `work`, with this thread's launches, copies and allocations on the device going to this
    /// stream. It does not wait for them. The [`Scope`] lends the caller's own memory to kernels.
    pub fn scope<'env, R>(&'env self, work: impl FnOnce(&Scope<'env>) -> Result<R>) -> Result<R> {
        let state = self.state_on_this_thread()?;
        let _entered = self.device.enter_stream(&state, self.allocator.clone());
        let scope = Scope::new(self, state);
        let outcome = work(&scope);
        let returned = scope.end();
        outcome.and_then(|value| returned.map(|()| value))
    }

    /// Waits for the work that has been asked of this stream, and reports any fault or failed assertion in it.
    pub fn synchronize(&self) -> Result<()> {
        self.state_on_this_thread()?.synchronize()
    }

    /// The same stream, in whose scopes [`Tensor::empty`](crate::Tensor::empty), [`Tensor::zeros`](crate::Tensor::zeros) and
    /// scratch come from `allocator`. So do the outputs and temporaries of operators and fusions.
    #[must_use]
    pub fn with_allocator(self, allocator: Arc<dyn Allocator>) -> Stream {
        Stream { allocator: Some(allocator), ..self }
    }

    /// CUDA's per-thread stream is another one on each thread.
    fn state_on_this_thread(&self) -> Result<Arc<StreamState>> {
        match &self.adopted {
            Some((stream, identity)) if cuda::stream_identity(stream) != *identity => {
                self.device.adopt_stream(stream).map(|here| here.state)
            }
            _ => Ok(self.state.clone()),
        }
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl Device {
    /// A new stream.
    pub fn new_stream(&self) -> Result<Stream> {
        let state = StreamState::new(self.0.backend.queue()?);
        Ok(Stream { device: self.clone(), state, adopted: None, allocator: None })
    }

    /// One of the application's streams, which must be of this device's CUDA context: the GPU's primary
    /// one, unless [`DeviceBuilder::context`](crate::DeviceBuilder::context) gave another. The per-thread stream stands for
    /// that of whichever thread uses it, as in cudarc.
    pub fn adopt_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        let cuda = downcast::<Cuda>(&*self.0.backend)
            .map_err(|_| error!(Argument, "{self} is no GPU, and cannot run on a CUDA stream"))?;
        cuda.check_stream(stream)?;
        let identity = cuda::stream_identity(stream);
        let mut known = lock(&self.0.adopted);
        known.retain(|(_, state)| state.strong_count() > 0);
        let state = known
            .iter()
            .filter(|(other, _)| *other == identity)
            .find_map(|(_, state)| state.upgrade());
        let state = match state {
            Some(state) => state,
            None => {
                let state = StreamState::new(cuda.adopt(stream)?);
                known.push((identity, Arc::downgrade(&state)));
                state
            }
        };
        Ok(Stream {
            device: self.clone(),
            state,
            adopted: Some((stream.clone(), identity)),
            allocator: None,
        })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.device).finish()
    }
}
