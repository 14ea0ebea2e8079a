//! Runs ninetooth's launches on candle's tensors. It knows nothing of gradients.

use candle_core::op::BackpropOp;
use candle_core::{Error, Result, Tensor, bail};
use ninetooth::AnyTensor;

use crate::allocator::{CandleAllocator, Output};
use crate::loans::Storages;
use crate::streams::stream_of;

/// `launches` gets the inputs and the targets, which it may write, and gives new tensors.
pub fn launch(
    inputs: &[&Tensor],
    targets: &[&Tensor],
    launches: impl FnOnce(&[AnyTensor], &mut [AnyTensor]) -> ninetooth::Result<Vec<AnyTensor>>,
) -> Result<Vec<Output>> {
    let mut devices = inputs.iter().chain(targets).map(|tensor| tensor.device());
    let Some(device) = devices.next() else {
        bail!("a call of ninetooth needs a tensor, for its device")
    };
    if let Some(other) = devices.find(|other| !other.same_device(device)) {
        bail!("a call of ninetooth has tensors on {device:?} and on {other:?}");
    }
    let (stream, allocator) = (stream_of(device)?, CandleAllocator(device.clone()));
    let storages = Storages::new(inputs, targets);
    let mut outputs = Vec::new();
    storages.locked(|loans| {
        let launched = stream.scope(|scope| {
            let mut views = storages.views(scope, loans)?;
            let (inputs, targets) = views.split_at_mut(inputs.len());
            launches(inputs, targets)?.into_iter().map(|output| allocator.output(output)).collect()
        });
        // The CPU's launches have ended, so their failed assertions can be reported now.
        let checked = if device.is_cpu() { stream.synchronize() } else { Ok(()) };
        outputs = launched.and_then(|outputs| checked.map(|()| outputs)).map_err(Error::wrap)?;
        Ok(())
    })?;
    Ok(outputs)
}

impl Output {
    /// A tensor that is no part of a graph.
    pub fn untracked(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }
}
