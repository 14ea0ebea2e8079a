//! The space of configs: which block sizes and settings a launch's inequalities allow, and in which order a cost
//! model expects them to finish.

mod bound;
mod constants;
mod cost;
mod dot_cost;
mod entrants;
mod inequalities;
mod proposals;
mod rank;
mod runs;
mod sample;
mod search;
mod sketch;

pub use bound::Bound;
pub use constants::Constants;
pub use entrants::{is_cut_down, neighbours, prefer_multicast, shortlist, siblings};
pub use rank::{Predictor, Ranked};
pub use sample::{Sample, Table};
pub use search::Census;

use crate::config::{self, Config, ConfigValues, Setting};
use crate::specialise::Binding;
use crate::symbolic::{Expr, Var};
use crate::target::{Card, H100};
use crate::trace::Trace;
use crate::{Error, Result, Target, commas, error, limits};
use inequalities::Inequality;

/// What the space and the cost model know of a device.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub target: Target,
    /// Multiprocessors, or cores.
    pub processors: usize,
    /// The most elements in a tile, from the probe.
    pub max_tile: i64,
    /// Bytes of shared memory for one block.
    pub shared_limit: usize,
    /// The source of its bandwidth, clock and rates. The CPU's cost model ignores it.
    pub card: Card,
}

impl Machine {
    /// Bytes per microsecond that each multiprocessor gets when all load at once. An H100 gives 23,000.
    fn bus_share(&self) -> f64 {
        let peak = |bandwidth: u64, processors: usize| bandwidth as f64 / processors as f64;
        23e3 * (peak(self.card.memory_bandwidth, self.processors)
            / peak(H100.memory_bandwidth, H100.processors))
    }

    /// Its clock, as a multiple of an H100's.
    fn relative_clock(&self) -> f64 {
        self.card.clock_hz as f64 / H100.clock_hz as f64
    }
}

/// The probe runs this many warps, so its result also bounds each thread's share of a tile.
pub const PROBE_WARPS: i64 = 8;

/// The most programs for each multiprocessor that split-K may make.
const MOST_SPLIT_WAVES: i64 = 8;

/// The configs of one kernel for one launch.
#[derive(Clone)]
pub struct Space<'a> {
    trace: &'a Trace,
    binding: &'a Binding,
    machine: Machine,
    settings: Vec<Setting>,
    /// The values of each tunable, and then of each of `settings`.
    domains: Vec<Vec<i64>>,
    /// The values above 1 that may be proposed for each optional setting. The search does not list them.
    optional: Vec<(Setting, Vec<i64>)>,
    /// For each tunable, the values that only a program that is spread over blocks may have.
    wide: Vec<Vec<i64>>,
    inequalities: Vec<Inequality>,
    /// The number of elements of each tile.
    tiles: Vec<Expr>,
}

impl<'a> Space<'a> {
    /// Fails if `pinned` names something that the kernel lacks, or a value out of bounds.
    pub fn new(
        trace: &'a Trace,
        binding: &'a Binding,
        machine: Machine,
        pinned: &Config,
    ) -> Result<Self> {
        let mut domains: Vec<Vec<_>> =
            trace.tunables.iter().map(|tunable| tunable.values().collect()).collect();
        let settings = Setting::of(trace);
        domains.extend(settings.iter().map(|setting| setting.domain(trace, machine.target)));
        let names = config::names(trace, &settings);
        let mut space = Space {
            trace,
            binding,
            machine,
            settings,
            domains,
            optional: Vec::new(),
            wide: trace.tunables.iter().map(|tunable| tunable.wide_values().collect()).collect(),
            inequalities: Vec::new(),
            tiles: Vec::new(),
        };
        space.derive_inequalities();
        let mut out_of_bounds = None;
        for (name, value) in pinned.iter() {
            let index = names.iter().position(|&known| known == name);
            let index =
                index.ok_or_else(|| error!(Config, "`{name}` is not one of {}", commas(&names)))?;
            // A device takes any value of a setting that it lacks, and so the configs of other devices.
            if index >= trace.tunables.len() && space.domains[index] == [1] {
                continue;
            }
            let value = value.min(limits::SIZE as usize) as i64;
            let mut allowed = std::mem::replace(&mut space.domains[index], vec![value]);
            allowed.extend(space.wide.get_mut(index).map(std::mem::take).unwrap_or_default());
            if !allowed.contains(&value) {
                let first = allowed[0];
                let last = allowed[allowed.len() - 1];
                let rule = match progression(&allowed) {
                    Some(kind) => format!("{kind} in {first}..={last}"),
                    None => format!("one of {}", commas(&allowed)),
                };
                out_of_bounds = Some(error!(Config, "`{name}` is {value}, and must be {rule}"));
            }
        }
        // One who pins all else gets just that code.
        let first_setting = trace.tunables.len();
        let is_tuned = |(index, name): (usize, &&str)| {
            let is_optional =
                index >= first_setting && space.settings[index - first_setting].is_optional();
            !is_optional && pinned.get(name).is_none()
        };
        let has_choices = names.iter().enumerate().any(is_tuned);
        for (&setting, domain) in space.settings.iter().zip(&mut space.domains[first_setting..]) {
            if setting.is_optional() {
                let others = domain.split_off(1);
                space.optional.extend(has_choices.then_some((setting, others)));
            }
        }
        match out_of_bounds {
            // Too large a tile is the better reason, where both apply.
            Some(error) => Err(space.search().err().unwrap_or(error)),
            None => Ok(space),
        }
    }

    /// The same space, less the splits and spreads that are not pinned, since those suit only some sizes.
    #[must_use]
    pub fn unsplit(mut self) -> Self {
        self.optional.retain(|&(setting, _)| {
            !matches!(setting, Setting::Splits | Setting::Wave | Setting::Spread)
        });
        self
    }

    /// The values above 1 that may be proposed for a setting.
    fn proposable(&self, setting: Setting) -> &[i64] {
        self.optional.iter().find(|(known, _)| *known == setting).map_or(&[], |(_, values)| values)
    }

    /// Whether a config, perhaps tuned for other sizes, is in this space.
    pub fn contains(&self, config: &ConfigValues) -> bool {
        let values = config.to_list(&self.settings);
        let is_spread = self.is_spread(config);
        let is_allowed = |(index, value): (usize, &i64)| {
            let setting = index.checked_sub(self.wide.len()).map(|place| self.settings[place]);
            self.domains[index].contains(value)
                || match setting {
                    None => is_spread && self.wide[index].contains(value),
                    Some(Setting::Splits) if self.trace.has_dot() && config.settings.wave == 1 => {
                        self.allows_splits(&config.tunables, *value)
                    }
                    Some(setting) => self.proposable(setting).contains(value),
                }
        };
        values.iter().enumerate().all(is_allowed)
            && match is_spread {
                true => self.contains_spread(config),
                false => self.violated(&values, 0).is_none(),
            }
    }

    /// Split-K is for launches of a few waves, and so its partial sums stay small.
    fn allows_splits(&self, tunables: &[i64], splits: i64) -> bool {
        let mut with_dots = self.trace.applies.iter().filter(|apply| apply.function.has_dot());
        self.proposable(Setting::Splits).contains(&splits)
            && with_dots.all(|apply| {
                let programs = apply
                    .grid
                    .iter()
                    .map(|extent| self.value(extent, tunables))
                    .fold(splits, i64::saturating_mul);
                programs <= MOST_SPLIT_WAVES * self.machine.processors as i64
            })
    }

    /// The first inequality that fails, whatever the values after `chosen` are. Those that name nothing
    /// from place `changed` on are known to hold.
    fn violated(&self, chosen: &[i64], changed: usize) -> Option<usize> {
        let known = |var| match var {
            Var::Argument(index) => Some(self.binding.values[index]),
            Var::Tunable(index) => chosen.get(index).copied(),
            _ => None,
        };
        self.inequalities.iter().position(|inequality| {
            inequality.last >= changed && inequality.requirement.holds.range_given(&known).high < 0
        })
    }

    fn value(&self, expr: &Expr, chosen: &[i64]) -> i64 {
        expr.evaluate(&|var| match var {
            Var::Argument(index) => self.binding.values[index],
            Var::Tunable(index) => chosen.get(index).copied().unwrap_or(self.domains[index][0]),
            _ => 0,
        })
    }

    /// The error for a space that one inequality has emptied, with the numbers of one failure.
    fn exhausted(&self, inequality: usize, chosen: &[i64]) -> Error {
        let Inequality { requirement, text, .. } = &self.inequalities[inequality];
        let message = requirement.message(&|expr| self.value(expr, chosen).to_string());
        let error = match requirement.text {
            Some(_) => error!(Config, "no config is left: {message}"),
            None => error!(Config, "no config satisfies `{text}`: {message}"),
        };
        requirement.site.into_iter().fold(error, Error::at)
    }
}

/// What each of some rising values is, if they are all of that kind from the first to the last.
pub(crate) fn progression(values: &[i64]) -> Option<&'static str> {
    let steps = |next: fn(i64) -> i64| values.windows(2).all(|pair| next(pair[0]) == pair[1]);
    if steps(|value| value + 1) {
        return Some("an integer");
    }
    (values[0].count_ones() == 1 && steps(|value| 2 * value)).then_some("a power of two")
}
