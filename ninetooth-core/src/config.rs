//! Configs: by name for users and the cache, and by position for the compiler.

use std::collections::BTreeMap;
use std::fmt;

use crate::passes::splittable;
use crate::target::Feature;
use crate::trace::Trace;
use crate::{Target, commas};

/// Values for a kernel's block sizes, by name, and for `"warps"`: the warps that run one program on
/// a GPU, a power of two up to 32. A kernel with a `dot` also has `"stages"`, the tiles that are loaded
/// ahead, up to 8, and `"cluster"`, the programs that share their loads, 1 or 2. If one `dot` of a loop feeds
/// another, it has `"overlap"` too: how far products run beside other work, from 1 to 3. If its one loop only
/// accumulates, it may have `"splits"`: the programs that share that loop, by split-K. With `"wave"`, only the
/// programs that do not fill a wave of that many are split. With `"unroll"` at 2, a loop that works on the result of its
/// one `dot` does two iterations at a time, so that the second's `dot` runs beside that work. With `"jam"` at 2, one block runs two
/// neighbouring programs in the same loop, and loads once what both need.
///
/// A kernel without a `dot` may have `"spread"` or `"splits"`: the blocks of a cluster, or the programs of several
/// launches, that share the longest axis of its tiles. It may also have `"fold"`: the rows of the matrix that an
/// element-wise tile becomes, where tensors lie in memory in different orders. `"serial"` is the programs that one block
/// runs in turn, and `"prefetch"` says how far ahead loads are asked for, from 1 to 3. These eight are left out where they are 1.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Config(BTreeMap<String, usize>);

impl Config {
    /// A config with no values.
    pub fn new() -> Config {
        Config::default()
    }

    /// Sets one value.
    #[must_use]
    pub fn with(mut self, name: &str, value: usize) -> Config {
        self.0.insert(name.to_owned(), value);
        self
    }

    /// One value, if it is set.
    pub fn get(&self, name: &str) -> Option<usize> {
        self.0.get(name).copied()
    }

    /// All values, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|(name, &value)| (name.as_str(), value))
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&commas(self.iter().map(|(name, value)| format!("{name} = {value}"))))
    }
}

/// How a program is run on a GPU: the part of a config that is no block size. A setting that a kernel does
/// not have is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaunchSettings {
    /// The warps that run the program itself. Producer warps come on top.
    pub warps: usize,
    /// The stages of each pipeline in a loop.
    pub stages: usize,
    /// The blocks of a cluster, which share their loads by multicast.
    pub cluster: usize,
    /// From 2, the `dot`s that others in their loop feed are skewed by one iteration. At 3, warpgroups also ping-pong.
    pub overlap: usize,
    /// The programs that share each program's loop, by split-K. Without a `dot`, they share its longest axis.
    pub splits: usize,
    /// The programs that a GPU runs at once, if split-K is only for those after the last full wave.
    pub wave: usize,
    /// The iterations that a loop with one `dot` does at a time.
    pub unroll: usize,
    /// The neighbouring programs that run in the same loop, and share their common loads.
    pub jam: usize,
    /// The blocks of a cluster that share a program's longest axis.
    pub spread: usize,
    /// The rows into which an element-wise program's tile is folded.
    pub fold: usize,
    /// The programs that one block runs, one after another.
    pub serial: usize,
    /// Loads are prefetched into L2 this many steps ahead, less one.
    pub prefetch: usize,
}

impl Default for LaunchSettings {
    fn default() -> LaunchSettings {
        LaunchSettings {
            warps: 1,
            stages: 1,
            cluster: 1,
            overlap: 1,
            splits: 1,
            wave: 1,
            unroll: 1,
            jam: 1,
            spread: 1,
            fold: 1,
            serial: 1,
            prefetch: 1,
        }
    }
}

impl LaunchSettings {
    /// Those that change the tile IR, and not only its plan.
    pub fn restructuring(self) -> [usize; 7] {
        [self.splits, self.wave, self.unroll, self.jam, self.spread, self.fold, self.serial]
    }
}

/// A field of [`LaunchSettings`], as configs and the tuner see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Warps,
    Stages,
    Cluster,
    Overlap,
    Splits,
    Wave,
    Unroll,
    Jam,
    Spread,
    Fold,
    Serial,
    Prefetch,
}

impl Setting {
    const ALL: [Setting; 12] = {
        use Setting::*;
        [Warps, Stages, Cluster, Overlap, Splits, Wave, Unroll, Jam, Spread, Fold, Serial, Prefetch]
    };

    /// Whether few launches gain by it. The search then does not list its values, and a config names it only
    /// where it is not 1.
    pub fn is_optional(self) -> bool {
        !matches!(self, Setting::Warps | Setting::Stages | Setting::Cluster | Setting::Overlap)
    }

    /// Its key in a [`Config`]. Stored configs have it, so it never changes.
    pub fn name(self) -> &'static str {
        match self {
            Setting::Warps => "warps",
            Setting::Stages => "stages",
            Setting::Cluster => "cluster",
            Setting::Overlap => "overlap",
            Setting::Splits => "splits",
            Setting::Wave => "wave",
            Setting::Unroll => "unroll",
            Setting::Jam => "jam",
            Setting::Spread => "spread",
            Setting::Fold => "fold",
            Setting::Serial => "serial",
            Setting::Prefetch => "prefetch",
        }
    }

    /// The settings that a kernel's configs have. A block size keeps its name, so a kernel never has a
    /// setting of the same one.
    pub fn of(trace: &Trace) -> Vec<Setting> {
        let is_taken = |name: &str| trace.tunables.iter().any(|tunable| tunable.name == name);
        let settings = Setting::ALL.into_iter();
        settings.filter(|setting| setting.applies_to(trace) && !is_taken(setting.name())).collect()
    }

    fn applies_to(self, trace: &Trace) -> bool {
        match self {
            Setting::Warps => true,
            Setting::Stages | Setting::Cluster | Setting::Unroll | Setting::Jam => trace.has_dot(),
            Setting::Splits | Setting::Wave if trace.has_dot() => {
                splittable(trace.applies.iter().map(|apply| &apply.function)).is_some()
            }
            Setting::Wave => false,
            Setting::Splits
            | Setting::Spread
            | Setting::Fold
            | Setting::Serial
            | Setting::Prefetch => !trace.has_dot(),
            Setting::Overlap => {
                trace.applies.iter().any(|apply| !apply.function.chains().is_empty())
            }
        }
    }

    /// The values that it may have for a kernel on a target, in rising order.
    pub fn domain(self, trace: &Trace, target: Target) -> Vec<i64> {
        let powers_of_two = |most: u32| (0..=most).map(|bit| 1 << bit).collect();
        let arch = match (self, target) {
            (Setting::Splits, _) if !trace.has_dot() => return powers_of_two(14),
            (Setting::Fold, _) => return powers_of_two(12),
            (_, Target::Cpu) => return vec![1],
            (_, Target::Gpu(arch)) => arch,
        };
        match self {
            Setting::Wave => (1..=256).collect(),
            Setting::Serial => powers_of_two(6),
            Setting::Prefetch => vec![1, 2, 3],
            Setting::Spread if arch.has(Feature::LargeClusters) => vec![1, 2, 4, 8, 16],
            Setting::Spread if arch.has(Feature::Clusters) => vec![1, 2, 4, 8],
            // A block has at most 32 warps, and producers are some of them.
            Setting::Warps if trace.has_dot() => vec![1, 2, 4, 8, 16],
            Setting::Warps => vec![1, 2, 4, 8, 16, 32],
            Setting::Stages if arch.has(Feature::AsyncCopy) => (1..=8).collect(),
            Setting::Cluster if arch.has(Feature::Multicast) => vec![1, 2],
            Setting::Unroll | Setting::Jam if arch.has(Feature::Wgmma) => vec![1, 2],
            Setting::Overlap if arch.has(Feature::Wgmma) => vec![1, 2, 3],
            Setting::Splits => {
                vec![1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128]
            }
            _ => vec![1],
        }
    }

    fn field(self, settings: &mut LaunchSettings) -> &mut usize {
        match self {
            Setting::Warps => &mut settings.warps,
            Setting::Stages => &mut settings.stages,
            Setting::Cluster => &mut settings.cluster,
            Setting::Overlap => &mut settings.overlap,
            Setting::Splits => &mut settings.splits,
            Setting::Wave => &mut settings.wave,
            Setting::Unroll => &mut settings.unroll,
            Setting::Jam => &mut settings.jam,
            Setting::Spread => &mut settings.spread,
            Setting::Fold => &mut settings.fold,
            Setting::Serial => &mut settings.serial,
            Setting::Prefetch => &mut settings.prefetch,
        }
    }

    pub fn value(self, mut settings: LaunchSettings) -> usize {
        *self.field(&mut settings)
    }
}

/// A config as the compiler takes it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConfigValues {
    /// Indexed by `Var::Tunable`.
    pub tunables: Vec<i64>,
    pub settings: LaunchSettings,
}

impl ConfigValues {
    /// From the value of each tunable, followed by that of each of `settings`.
    pub fn from_list(values: &[i64], settings: &[Setting]) -> ConfigValues {
        let (tunables, setting_values) = values.split_at(values.len() - settings.len());
        let mut config =
            ConfigValues { tunables: tunables.to_vec(), settings: LaunchSettings::default() };
        for (setting, &value) in settings.iter().zip(setting_values) {
            *setting.field(&mut config.settings) = value as usize;
        }
        config
    }

    /// The inverse of [`from_list`](Self::from_list).
    pub fn to_list(&self, settings: &[Setting]) -> Vec<i64> {
        let setting_values = settings.iter().map(|setting| setting.value(self.settings) as i64);
        self.tunables.iter().copied().chain(setting_values).collect()
    }

    /// `None` unless the config has every block size. A setting that is newer than the config is 1.
    pub fn of(config: &Config, trace: &Trace) -> Option<ConfigValues> {
        let settings = Setting::of(trace);
        let tunable_values = trace.tunables.iter().map(|tunable| config.get(&tunable.name));
        let setting_values = settings.iter().map(|setting| config.get(setting.name()).or(Some(1)));
        let values = tunable_values.chain(setting_values).map(|value| i64::try_from(value?).ok());
        Some(ConfigValues::from_list(&values.collect::<Option<Vec<_>>>()?, &settings))
    }

    pub fn config(&self, trace: &Trace) -> Config {
        let mut settings = Setting::of(trace);
        settings.retain(|&setting| !setting.is_optional() || setting.value(self.settings) > 1);
        let pairs = names(trace, &settings).into_iter().zip(self.to_list(&settings));
        pairs.fold(Config::new(), |config, (name, value)| config.with(name, value as usize))
    }

    /// The same config with one setting changed.
    pub fn with(&self, setting: Setting, value: usize) -> ConfigValues {
        let mut config = self.clone();
        *setting.field(&mut config.settings) = value;
        config
    }

    /// In how many settings two configs differ.
    pub fn settings_changed(&self, other: &ConfigValues) -> usize {
        let differs =
            |setting: &&Setting| setting.value(self.settings) != setting.value(other.settings);
        Setting::ALL.iter().filter(differs).count()
    }
}

/// The name of each value in [`ConfigValues::to_list`].
pub fn names<'a>(trace: &'a Trace, settings: &[Setting]) -> Vec<&'a str> {
    let tunables = trace.tunables.iter().map(|tunable| tunable.name.as_str());
    tunables.chain(settings.iter().map(|setting| setting.name())).collect()
}
