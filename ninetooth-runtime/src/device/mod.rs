//! A device: a backend, its settings, and everything that has been compiled and tuned for it.

mod current_stream;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use ninetooth_core::{Result, Target};

use crate::backend::Backend;
use crate::cache::Cache;
use crate::memos::Memos;
use crate::ordering::{Orphan, StreamState};
use crate::properties::Properties;
use crate::settings::{Choice, DeviceBuilder, Settings, Tune};
use crate::{cpu, cuda, lock, offline};

/// A GPU or the CPU: where tensors live and kernels run. Clones are the same device.
///
/// Work goes to the device's default stream, or to that of a [scope](crate::Stream::scope), and runs in the
/// order in which it was submitted. On a GPU it is asynchronous: reading a tensor waits for it, as does
/// [`synchronize`](Self::synchronize).
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub memos: Memos,
    pub backend: Box<dyn Backend>,
    pub default_stream: Arc<StreamState>,
    /// The application's streams that have been adopted, by their identities.
    pub adopted: Mutex<Vec<(usize, Weak<StreamState>)>>,
    /// Memory that was dropped during a stream capture, and could not be freed yet.
    pub orphans: Mutex<Vec<Orphan>>,
    pub settings: Settings,
    pub cache: Cache,
    pub counters: Mutex<Counters>,
}

/// What a device has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Variants of kernels compiled. The CPU has no machine code to cache, so it rebuilds the variant of a
    /// cached config in memory, which is not counted.
    pub compiled: u64,
    /// Variants of kernels lowered to PTX. One that the disk cache has is loaded without that.
    pub lowered: u64,
    /// Races between configs.
    pub tuned: u64,
    /// Tuned configs and GPU binaries read from the disk cache.
    pub from_cache: u64,
    /// Configs left out of a race because their output differed from that of most others.
    pub discarded: u64,
    /// Launches with new shapes that no [`Plan`](crate::Plan) covered, on a device that has a plan.
    pub missed: u64,
}

impl Device {
    /// The device that `NINETOOTH_DEVICE` names, else the first GPU, else the CPU. If there is a driver
    /// and the GPU cannot be used, one warning gives the cause.
    ///
    /// This, [`cpu`](Self::cpu) and [`cuda`](Self::cuda) give the whole process one device for each
    /// piece of hardware, with the settings that the environment has at the first call.
    pub fn best() -> Result<Device> {
        Device::shared(Device::builder().resolve()?)
    }

    /// The CPU.
    pub fn cpu() -> Result<Device> {
        Device::shared(Device::builder().device("cpu").resolve()?)
    }

    /// A GPU, by its number.
    pub fn cuda(ordinal: usize) -> Result<Device> {
        Device::shared(Device::builder().device(&format!("cuda:{ordinal}")).resolve()?)
    }

    /// Starts building a device with custom settings.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// A GPU that is not there, such as `"sm_90a"`. Its tensors have shapes and no memory, and its
    /// launches only compile, with the cost model's config. See [`take_ptx`](Self::take_ptx).
    pub fn offline(arch: &str) -> Result<Device> {
        // Nothing runs here, so checks could only end up in exported code.
        let builder = Device::builder().check(false);
        Device::imagined(Box::new(offline::Offline::new(arch.parse()?)), builder)
    }

    /// A device without hardware, which neither tunes nor caches.
    pub(crate) fn imagined(backend: Box<dyn Backend>, builder: DeviceBuilder) -> Result<Device> {
        let settings = builder.device("cpu").tune(Tune::Off).resolve()?;
        Device::new(backend, settings)
    }

    /// The process's one device for the hardware that the settings choose.
    fn shared(settings: Settings) -> Result<Device> {
        static OPEN: Mutex<Vec<(Choice, Device)>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        let choice = resolve_best(settings.choice);
        if let Some((_, device)) = open.iter().find(|(known, _)| *known == choice) {
            return Ok(device.clone());
        }
        let device = Device::open(Settings { choice, ..settings })?;
        open.push((choice, device.clone()));
        Ok(device)
    }

    fn open(settings: Settings) -> Result<Device> {
        let backend: Box<dyn Backend> = match (&settings.context, resolve_best(settings.choice)) {
            (Some(context), _) => Box::new(cuda::Cuda::within(context.clone(), &settings)?),
            (_, Choice::Cuda(ordinal)) => Box::new(cuda::Cuda::open(ordinal, &settings)?),
            _ => Box::new(cpu::Cpu::new(settings.threads)?),
        };
        Device::new(backend, settings)
    }

    pub(crate) fn new(backend: Box<dyn Backend>, settings: Settings) -> Result<Device> {
        let cache = if backend.description().real { Cache::new(&settings) } else { Cache::none() };
        Ok(Device(Arc::new(Inner {
            memos: Memos::default(),
            default_stream: StreamState::new(backend.queue()?),
            adopted: Mutex::default(),
            orphans: Mutex::default(),
            backend,
            settings,
            cache,
            counters: Mutex::default(),
        })))
    }

    /// The GPU's model, or the CPU and its number of threads.
    pub fn name(&self) -> &str {
        &self.0.backend.description().name
    }

    /// Names everything that its timings and machine code depend on: the model, the target and the driver.
    pub fn identity(&self) -> String {
        self.0.backend.description().identity()
    }

    /// Its SM count, memory bandwidth and the like. An [offline](Self::offline) device has those of a
    /// typical GPU of its target, as far as they are known.
    pub fn properties(&self) -> Properties {
        self.0.backend.description().properties
    }

    /// The disk cache, where it keeps what it has probed, compiled and tuned.
    pub fn cache(&self) -> &Cache {
        &self.0.cache
    }

    /// Whether this is the CPU.
    pub fn is_cpu(&self) -> bool {
        self.0.backend.description().target == Target::Cpu
    }

    /// Waits for the work that has been submitted to the current stream, and reports any fault or failed
    /// assertion in it.
    pub fn synchronize(&self) -> Result<()> {
        self.current_stream().synchronize()
    }

    /// What the device has compiled, tuned and found in the cache.
    pub fn counters(&self) -> Counters {
        *lock(&self.0.counters)
    }

    /// The PTX modules that an [`offline`](Self::offline) device has compiled since the last call.
    pub fn take_ptx(&self) -> Vec<String> {
        self.0.backend.take_ptx()
    }
}

impl DeviceBuilder {
    /// Opens the device. It shares no tensors with any other, even on the same hardware.
    pub fn build(self) -> Result<Device> {
        Device::open(self.resolve()?)
    }
}

fn resolve_best(choice: Choice) -> Choice {
    match choice {
        Choice::Best if cuda::is_available() => Choice::Cuda(0),
        Choice::Best => Choice::Cpu,
        chosen => chosen,
    }
}

/// Devices are equal if one kernel can take tensors of both.
impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "compiled {}, tuned {}, from cache {}",
            self.compiled, self.tuned, self.from_cache
        )
    }
}
