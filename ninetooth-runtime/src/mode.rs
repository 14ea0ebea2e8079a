//! What a thread's launches do. They normally run, but while the thread records a graph, prepares a plan or
//! explains, they are deferred: they leave what that needs in a thread-local [`Deferral`].

use std::any::TypeId;
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use ninetooth_core::config::Config;
use ninetooth_core::explain::Allocation;
use ninetooth_core::log::Log;
use ninetooth_core::specialise::Binding;
use ninetooth_core::{Result, ensure, error};
use rustc_hash::FxHashSet;

use crate::Device;
use crate::backend::{Command, Queue};
use crate::memos::Variant;
use crate::storage::Storage;

thread_local! {
    /// It has no destructor, so that the destructors of the user's thread-locals can still reach it.
    /// `DeferralGuard` empties it.
    static DEFERRAL: ManuallyDrop<RefCell<Option<Deferral>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

fn replace_deferral(deferral: Option<Deferral>) -> Option<Deferral> {
    DEFERRAL.with(|current| current.replace(deferral))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Run,
    /// A launch adds its commands to a graph.
    Record,
    /// A launch adds its facts to those that one variant must serve.
    Survey,
    /// A launch is tuned and compiled for a plan.
    Plan,
    /// A launch is tuned and compiled, and is kept to be explained or exported.
    Inspect,
}

/// What deferred launches have left.
pub struct Deferral {
    device: Device,
    mode: Mode,
    pub commands: Vec<Command>,
    /// The memory that the commands touch, each with whether they write it.
    pub storages: Vec<(Arc<Storage>, bool)>,
    pub logs: Vec<RecordedLog>,
    /// The largest scratch so far. Recorded launches run in order, so they share it.
    scratch: Option<Arc<Storage>>,
    pub inspected: Vec<Inspected>,
    /// The kernels and signatures that have been surveyed or planned.
    pub seen: FxHashSet<(TypeId, Box<[u64]>)>,
}

/// The log of a recorded launch, which is zeroed before each replay.
pub struct RecordedLog {
    pub log: Arc<Log>,
    pub storage: Arc<Storage>,
}

/// A launch that has been prepared in [`Mode::Inspect`].
pub struct Inspected {
    pub variant: Arc<Variant>,
    pub binding: Binding,
    pub pinned: Config,
    /// The address or the bits of each parameter.
    pub words: Vec<u64>,
    /// What the driver's compiler allocated for each `apply`.
    pub allocations: Vec<Allocation>,
    /// A line for each tensor, with its type, shape and strides.
    pub tensors: String,
    /// Of one launch, on a real GPU.
    pub time: Option<Duration>,
}

/// Ends the deferral, even if its closure panics.
struct DeferralGuard;

impl Drop for DeferralGuard {
    fn drop(&mut self) {
        drop(replace_deferral(None));
    }
}

impl Mode {
    /// This thread's mode for a device.
    pub fn of(device: &Device) -> Mode {
        let mode = defer(|deferral| (deferral.device == *device).then_some(deferral.mode));
        mode.flatten().unwrap_or(Mode::Run)
    }

    /// Fails if this thread is deferring launches, on any device.
    pub fn ensure_free() -> Result<()> {
        let free = DEFERRAL.with(|deferral| deferral.borrow().is_none());
        ensure!(free, Argument, "this thread is already recording or planning");
        Ok(())
    }

    /// Calls `launches` with this thread's launches on `device` in this mode.
    pub fn during(
        self,
        device: &Device,
        launches: impl FnOnce() -> Result<()>,
    ) -> Result<Deferral> {
        Mode::ensure_free()?;
        replace_deferral(Some(Deferral {
            device: device.clone(),
            mode: self,
            commands: Vec::new(),
            storages: Vec::new(),
            logs: Vec::new(),
            scratch: None,
            inspected: Vec::new(),
            seen: FxHashSet::default(),
        }));
        let _guard = DeferralGuard;
        launches()?;
        replace_deferral(None).ok_or_else(|| error!(Internal, "the recording is gone"))
    }
}

/// Calls `add` with this thread's deferral. `None` if there is none.
pub fn defer<R>(add: impl FnOnce(&mut Deferral) -> R) -> Option<R> {
    DEFERRAL.with(|deferral| deferral.borrow_mut().as_mut().map(add))
}

/// At least this many bytes of scratch, in which a launch passes results from one `apply` to the next.
pub fn scratch(device: &Device, bytes: usize) -> Result<Arc<Storage>> {
    if Mode::of(device) != Mode::Record {
        return Storage::for_scratch(device, bytes);
    }
    let known = defer(|recording| recording.scratch.clone()).flatten();
    let known = known.filter(|scratch| scratch.bytes >= bytes);
    let scratch = known.map_or_else(|| Storage::for_scratch(device, bytes), Ok)?;
    defer(|recording| recording.scratch = Some(scratch.clone()));
    Ok(scratch)
}

/// Launches on the current stream by calling `run`, unless the thread is recording. `commands` returns the
/// same launches as data, for a recording or a stream capture to keep. `storages` is the memory that they
/// touch, each with whether they write it.
pub fn issue<'a>(
    device: &Device,
    storages: impl Iterator<Item = (&'a Arc<Storage>, bool)> + Clone,
    commands: impl FnOnce() -> Vec<Command>,
    run: impl FnOnce(&dyn Queue) -> Result<()>,
) -> Result<()> {
    let owned = storages.clone().map(|(storage, writes)| (storage.clone(), writes));
    if Mode::of(device) == Mode::Record {
        defer(|recording| {
            recording.commands.extend(commands());
            recording.storages.extend(owned);
        });
        return Ok(());
    }
    device.current_stream().submit(
        storages.map(|(storage, writes)| storage.access(writes)),
        |queue| {
            if queue.is_captured() {
                let pooled: Vec<_> = owned.filter(|(storage, _)| storage.is_pooled()).collect();
                queue.give_to_capture(Box::new((commands(), pooled)))?;
            }
            run(queue)
        },
    )
}
