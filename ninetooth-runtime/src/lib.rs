//! Devices, tensors, launches, the tuner and the cache. Internal to `ninetooth`, which is the crate
//! to depend on.
//!
//! Each module uses only those on the lines before its own:
//!
//! 1. `allocator`, `warning`, `settings`, `properties`, then `cache`, then `backend`, the trait that each kind of device implements.
//! 2. The backends `cpu`, `cuda` and `offline`; `logs`, then `ordering`, between streams; `memos`, what a
//!    device remembers.
//! 3. `device`, then `storage`, then `mode`, then `tensor`.
//! 4. `stream`, `graph`, `launch`, `raw` and `simulated`.

mod allocator;
mod backend;
mod cache;
mod cpu;
mod cuda;
mod device;
mod graph;
mod launch;
mod logs;
mod memos;
mod mode;
mod offline;
mod ordering;
mod properties;
mod raw;
mod settings;
#[cfg(feature = "simulator")]
mod simulated;
mod storage;
mod stream;
mod tensor;
mod warning;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use allocator::Allocator;
pub use cache::{Cache, Tuned, Usage};
pub use device::{Counters, Device};
pub use graph::Graph;
pub use launch::{
    Argument, Body, Call, Closure, Constexpr, Export, Exported, Kernel, Parameter, Parameters,
    Plan, predictor,
};
#[cfg(feature = "simulator")]
pub use logs::capture_prints;
pub use memos::Miss;
pub use properties::Properties;
pub use raw::{RawArgument, RawKernel};
pub use settings::{DeviceBuilder, Tune};
#[cfg(feature = "simulator")]
pub use simulated::{checked_simulated_device, simulate_entry, simulated_device};
pub use stream::{Memory, Scope, Stream};
pub use tensor::{Tensor, TensorOf};

/// Locks a mutex even if another thread panicked while holding it. Every lock in this crate guards state
/// that is consistent wherever a panic can occur.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
