//! Recorded launches, which a GPU replays as one CUDA graph.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use ninetooth_core::{Result, ensure, error};

use crate::Device;
use crate::backend::{Command, Sequence};
use crate::tensor::Storage;

thread_local! {
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

pub struct Recording {
    device: Device,
    pub commands: Vec<Command>,
    pub storages: Vec<Arc<Storage>>,
}

/// Launches that can be made again at little cost to the host. It keeps their tensors alive.
pub struct Graph {
    sequence: Box<dyn Sequence>,
    _storages: Vec<Arc<Storage>>,
}

/// Whether this thread's launches on a device are being recorded.
pub fn is_recording(device: &Device) -> bool {
    RECORDING.with_borrow(|recording| recording.as_ref().is_some_and(|r| r.device == *device))
}

pub fn record(add: impl FnOnce(&mut Recording)) {
    RECORDING.with_borrow_mut(|recording| recording.as_mut().map(add));
}

/// Ends the recording, even if its closure panics.
struct Stop;

impl Drop for Stop {
    fn drop(&mut self) {
        RECORDING.set(None);
    }
}

impl Device {
    /// Records the launches that `launches` makes on this device from this thread, without running
    /// them.
    ///
    /// Compiling, tuning and making tensors happen at once, as usual, and are not replayed. Reading
    /// a tensor is an error, since it would not see the recorded launches.
    pub fn record(&self, launches: impl FnOnce() -> Result<()>) -> Result<Graph> {
        ensure!(
            RECORDING.with_borrow(Option::is_none),
            Argument,
            "this thread is already recording"
        );
        RECORDING.set(Some(Recording {
            device: self.clone(),
            commands: Vec::new(),
            storages: Vec::new(),
        }));
        let _stop = Stop;
        launches()?;
        let recording =
            RECORDING.take().ok_or_else(|| error!(Internal, "the recording is gone"))?;
        Ok(Graph {
            sequence: self.0.backend.sequence(recording.commands)?,
            _storages: recording.storages,
        })
    }
}

impl Graph {
    /// Makes the launches, on the same tensors and with the same scalars.
    pub fn replay(&self) -> Result<()> {
        self.sequence.run()
    }

    /// Replays, waits, and gives the time that the device took.
    pub fn time(&self) -> Result<Duration> {
        self.sequence.time()
    }
}
