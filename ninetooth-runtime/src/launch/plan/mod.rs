//! Plans: all the compiling and tuning that some sizes need, done before the first request.

mod serve;

use std::fmt;
use std::sync::Arc;

use ninetooth_core::space::{Binding, Common, Config, Facts};
use ninetooth_core::trace::Trace;
use ninetooth_core::{Hash, Result, ensure};
use rustc_hash::FxHashMap;

use super::tuner::Progress;
use super::variant::Variant;
use crate::mode::Mode;
use crate::{Device, lock};

const MOST_SIZES: usize = 1 << 20;

/// What a launch does that no plan of its device covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Miss {
    /// It compiles and tunes, as it would without a plan.
    #[default]
    Tune,
    /// It runs the nearest planned variant that is right for it, or else one that the plan compiled for
    /// any sizes, strides and alignment. A kernel that no plan has seen is compiled that way, and not tuned.
    General,
    /// It fails, with [`ErrorKind::Unplanned`](ninetooth_core::ErrorKind::Unplanned).
    Fail,
}

/// The sizes that a device is to be ready for, from [`Device::plan`].
#[must_use = "a plan does nothing until it is prepared"]
pub struct Plan<S> {
    device: Device,
    sizes: Vec<S>,
    miss: Miss,
    one_config: bool,
}

/// A kernel's trace, and what is pinned.
type Subject = (Hash, Config);

/// What all the plans of a device have left. It holds their code loaded.
#[derive(Default)]
pub struct Plans {
    /// `None` until a plan has been prepared.
    miss: Option<Miss>,
    /// The policy and `one_config` of the plan that is being prepared.
    preparing: (Miss, bool),
    holds_one_config: bool,
    tuned: FxHashMap<Subject, Vec<Planned>>,
    /// By the general facts.
    general: FxHashMap<(Subject, Facts), Arc<Variant>>,
    /// By the tiled facts.
    held: FxHashMap<(Subject, Facts), Held>,
}

#[derive(Clone)]
struct Planned {
    buckets: Vec<u64>,
    variant: Arc<Variant>,
}

/// One variant for many sizes.
struct Held {
    common: Common,
    variant: Option<Arc<Variant>>,
}

impl Device {
    /// Starts a plan for some sizes, such as `1..=8192` tokens, or tuples of several. There may be up to
    /// 2^20, and they should rise: sizes that share a config are tuned at the last of them.
    pub fn plan<S: Clone>(&self, sizes: impl IntoIterator<Item = S>) -> Plan<S> {
        let sizes = sizes.into_iter().take(MOST_SIZES + 1).collect();
        Plan { device: self.clone(), sizes, miss: Miss::Tune, one_config: false }
    }

    /// Whether a plan has asked for [one config](Plan::one_config). An operator that picks among kernels by
    /// the size of its batch must then stop doing so.
    pub fn holds_one_config(&self) -> bool {
        lock(&self.0.memos.plans).holds_one_config
    }

    pub(super) fn survey(&self, trace: &Trace, binding: &Binding, pinned: &Config) {
        let key = ((trace.hash, pinned.clone()), binding.tiled(trace));
        let held = &mut lock(&self.0.memos.plans).held;
        let held =
            held.entry(key).or_insert_with(|| Held { common: Common::new(binding), variant: None });
        held.common.add(trace, binding);
    }
}

impl<S: Clone> Plan<S> {
    /// What later launches on the device do if no plan covers them. The last plan to be prepared decides.
    pub fn on_miss(self, miss: Miss) -> Self {
        Plan { miss, ..self }
    }

    /// Gives each kernel one variant and one config for all the sizes, so that the bits of a row's result
    /// do not depend on how many rows there are. That costs speed at most of the sizes.
    pub fn one_config(self) -> Self {
        Plan { one_config: true, ..self }
    }

    /// Calls `launches` for each size. What it launches on the device is compiled and tuned, and does not
    /// run. The values of its inputs are what the tuner times with.
    pub fn prepare(self, mut launches: impl FnMut(S) -> Result<()>) -> Result<()> {
        ensure!(self.sizes.len() <= MOST_SIZES, Argument, "a plan may have at most 2^20 sizes");
        Mode::ensure_free()?;
        let memos = &self.device.0.memos;
        let _alone = lock(&memos.planning);
        let mut plans = lock(&memos.plans);
        plans.preparing = (self.miss, self.one_config);
        plans.holds_one_config |= self.one_config;
        drop(plans);
        let modes = &[Mode::Survey, Mode::Plan][usize::from(!self.one_config)..];
        let progress = Progress::new("planning", modes.len() * self.sizes.len());
        for mode in modes {
            for size in self.sizes.iter().rev() {
                mode.during(&self.device, || launches(size.clone()))?;
                progress.advance();
            }
        }
        lock(&memos.plans).miss = Some(self.miss);
        memos.launches.clear();
        Ok(())
    }
}

impl<S> fmt::Debug for Plan<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} sizes on {})", self.sizes.len(), self.device)
    }
}
