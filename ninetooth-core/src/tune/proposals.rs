//! Proposes the configs that the search does not list: those that spread a program over blocks, fold its tile, run
//! several programs in a block, unroll, jam or prefetch. They are made only where they may help, since most take another pass
//! to rank.

use super::cost::DISPATCH;
use super::{PROBE_WARPS, Ranked, Space};
use crate::config::{ConfigValues, Setting};
use crate::ir::Program;
use crate::passes::{MemoryOrder, legalise_dots, waits_for_its_dot};
use crate::specialise::{size_class, specialise};
use crate::{Target, compile, limits};

/// A shorter axis is never worth cutting.
const LEAST_AXIS: i64 = 1024;

/// A launch with more programs than this for each multiprocessor is split only if its tiles do not fit otherwise.
const FEW_WAVES: i64 = 2;

/// The most programs for each multiprocessor that a split makes, unless their tiles stay large.
const MOST_WAVES: i64 = 16;
const LARGE_PART: i64 = 8192;

/// The least elements in the tile of a part. A block of a cluster needs more, to pay for its barriers.
const LEAST_PART: i64 = 256;
const LEAST_CLUSTER_PART: i64 = 2048;

/// Programs share a block only if there are so many that starting their blocks takes this many microseconds, and this
/// share of the best time.
const LEAST_DISPATCH: f64 = 5.0;
const DISPATCH_SHARE: f64 = 0.6;

/// How many of the best configs are then tried with each of these counts.
const SERIAL_CANDIDATES: usize = 12;
const SERIAL_COUNTS: [i64; 2] = [4, 16];

/// How many of the best choices of block sizes and warps are tried unrolled, and jammed.
const UNROLLED_CANDIDATES: usize = 3;

impl Space<'_> {
    /// Whether a config cuts the longest axis of the kernel's tiles.
    pub(super) fn is_spread(&self, config: &ConfigValues) -> bool {
        !self.trace.has_dot() && config.settings.splits * config.settings.spread > 1
    }

    /// The same space, with no limit on its tiles.
    fn with_any_tiles(&self) -> Self {
        let mut space = self.clone();
        space.inequalities.retain(|inequality| !inequality.bounds_a_tile);
        space
    }

    /// For a config that is spread, and whose values are each allowed.
    pub(super) fn contains_spread(&self, config: &ConfigValues) -> bool {
        self.with_any_tiles().violated(&config.to_list(&self.settings), 0).is_none()
            && self.may_specialise(&config.tunables)
            && self.holds_parts(&compile::programs(self.trace, &self.binding.facts, config), config)
    }

    /// Whether the tiles are small enough that their sizes cannot overflow.
    fn may_specialise(&self, tunables: &[i64]) -> bool {
        self.tiles.iter().all(|tile| self.value(tile, tunables) <= limits::PROGRAMS)
    }

    /// What the inequalities on tiles and grids say of an ordinary config.
    pub(super) fn holds_parts(&self, programs: &[Program], config: &ConfigValues) -> bool {
        let Target::Gpu(_) = self.machine.target else {
            return self.holds(programs, self.machine.max_tile);
        };
        let of_warps = config.settings.warps as i64 * (self.machine.max_tile / PROBE_WARPS);
        self.holds(programs, of_warps.min(self.machine.max_tile))
    }

    fn holds(&self, programs: &[Program], most: i64) -> bool {
        let arguments = self.binding.facts.reduce(&self.binding.values);
        programs.iter().all(|program| {
            program.function.largest_tile() as i64 <= most
                && program.count(&arguments) <= limits::PROGRAMS
        })
    }

    /// Configs that are spread, in order. With `is_needed`, no other config fits.
    pub(super) fn spread_configs(&self, is_needed: bool) -> Vec<ConfigValues> {
        let mut space = self.with_any_tiles();
        for (index, wide) in self.wide.iter().enumerate().filter(|(_, wide)| !wide.is_empty()) {
            space.domains[index] = vec![self.covering_value(index, wide)];
        }
        let mut proposed = Vec::new();
        let configs = space.search().unwrap_or_default();
        for alike in configs.chunk_by(|a, b| a.tunables == b.tunables) {
            if !self.may_specialise(&alike[0].tunables) {
                continue;
            }
            // Such a config was pinned.
            if self.is_spread(&alike[0]) {
                proposed.extend_from_slice(alike);
                continue;
            }
            for (setting, parts) in self.ways_to_spread(&alike[0].tunables, is_needed) {
                proposed.extend(alike.iter().map(|config| config.with(setting, parts as usize)));
            }
        }
        proposed
    }

    /// The least value of an open tunable past which no tile grows, or else its greatest.
    fn covering_value(&self, index: usize, wide: &[i64]) -> i64 {
        let mut chosen: Vec<_> = self.domains.iter().map(|domain| domain[0]).collect();
        let mut tiles = |value: i64| -> Vec<i64> {
            chosen[index] = value;
            self.tiles.iter().map(|tile| self.value(tile, &chosen)).collect()
        };
        let greatest = wide[wide.len() - 1];
        let largest = tiles(greatest);
        let mut values = self.domains[index].iter().chain(wide).copied();
        values.find(|&value| tiles(value) == largest).unwrap_or(greatest)
    }

    fn ways_to_spread(&self, tunables: &[i64], is_needed: bool) -> Vec<(Setting, i64)> {
        let value = |expr| self.value(expr, tunables);
        let of_applies = self.trace.applies.iter().filter_map(|apply| {
            let tiles = apply.function.types.iter().map(|ty| {
                let extents = ty.shape.iter().map(|extent| size_class(value(extent)));
                (extents.clone().max().unwrap_or(1), extents.fold(1, i64::saturating_mul))
            });
            Some((tiles.max()?, apply.grid.iter().map(value).fold(1, i64::saturating_mul)))
        });
        let Some(((axis, elements), programs)) = of_applies.max() else { return Vec::new() };
        let processors = self.machine.processors as i64;
        let fits = |parts: i64, least: i64| {
            (least..=self.machine.max_tile).contains(&(elements / parts))
                && axis >= LEAST_AXIS.max(2 * parts)
                && axis % parts == 0
        };
        let as_cluster = self.proposable(Setting::Spread).iter();
        // Among many programs, a cluster pays only for a row that nearly fills a block's registers by itself.
        let is_few = is_needed || programs <= FEW_WAVES * processors;
        let is_long = 2 * axis > self.machine.max_tile && elements == axis;
        let as_cluster =
            as_cluster.filter(|&&parts| (is_few || is_long) && fits(parts, LEAST_CLUSTER_PART));
        let as_launches = self.proposable(Setting::Splits).iter().filter(|&&parts| {
            let is_moderate = programs.saturating_mul(parts) <= MOST_WAVES * processors;
            is_few && fits(parts, if is_moderate { LEAST_PART } else { LARGE_PART })
        });
        let as_cluster = as_cluster.map(|&parts| (Setting::Spread, parts));
        as_cluster.chain(as_launches.map(|&parts| (Setting::Splits, parts))).collect()
    }

    /// Configs that fold their tile, made of some that do not, in order.
    pub(super) fn folded_configs(&self, configs: &[ConfigValues]) -> Vec<ConfigValues> {
        let allowed = self.proposable(Setting::Fold);
        let arguments = self.binding.facts.reduce(&self.binding.values);
        let mut proposed = Vec::new();
        for alike in
            configs.chunk_by(|a, b| a.tunables == b.tunables).filter(|_| !allowed.is_empty())
        {
            let programs = specialise(self.trace, &self.binding.facts, &alike[0].tunables);
            if !MemoryOrder::is_unusual(&programs[0].tensors) {
                break;
            }
            let order = programs.iter().find_map(MemoryOrder::of);
            for fold in order.map(|order| order.folds(&arguments)).unwrap_or_default() {
                if allowed.contains(&(fold as i64)) {
                    proposed.extend(alike.iter().map(|config| config.with(Setting::Fold, fold)));
                }
            }
        }
        proposed
    }

    /// Configs that run several programs in a block, made of the best of some that do not, in order.
    pub(super) fn serial_configs(&self, ranked: &[Ranked]) -> Vec<ConfigValues> {
        let mut best: Vec<_> = ranked.iter().collect();
        best.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        best.truncate(SERIAL_CANDIDATES);
        let is_bound_by_dispatch = best.first().is_some_and(|Ranked { config, cost, .. }| {
            let programs = self.trace.applies.iter().map(|apply| {
                let extents = apply.grid.iter().map(|extent| self.value(extent, &config.tunables));
                extents.fold(1, i64::saturating_mul) as f64
            });
            programs.sum::<f64>() * DISPATCH > LEAST_DISPATCH.max(DISPATCH_SHARE * cost)
        });
        let counts = self.proposable(Setting::Serial).iter();
        let counts = counts.filter(|count| is_bound_by_dispatch && SERIAL_COUNTS.contains(count));
        let with = |&count: &i64| {
            best.iter().map(move |it| it.config.with(Setting::Serial, count as usize))
        };
        let mut proposed: Vec<_> = counts.flat_map(with).collect();
        proposed.sort_by_key(|config| (config.tunables.clone(), config.settings.restructuring()));
        proposed
    }

    /// Configs that unroll their loops or jam their programs, made of the best of some that do neither, in order.
    pub(super) fn unrolled_and_jammed_configs(&self, ranked: &[Ranked]) -> Vec<ConfigValues> {
        let mut whole: Vec<_> = ranked.iter().filter(|it| it.config.settings.splits == 1).collect();
        whole.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        let may_gain = |best: &&Ranked| {
            let programs = specialise(self.trace, &self.binding.facts, &best.config.tunables);
            let target = self.machine.target;
            programs
                .iter()
                .any(|program| waits_for_its_dot(&legalise_dots(program, target).function))
        };
        let mut settings = vec![Setting::Unroll, Setting::Jam];
        settings.retain(|&setting| !self.proposable(setting).is_empty());
        if settings.is_empty() || !whole.first().is_some_and(may_gain) {
            return Vec::new();
        }
        let choice = |it: &Ranked| (it.config.tunables.clone(), it.config.settings.warps);
        let mut chosen = Vec::new();
        for candidate in whole.iter().map(|it| choice(it)) {
            if chosen.len() < UNROLLED_CANDIDATES && !chosen.contains(&candidate) {
                chosen.push(candidate);
            }
        }
        let alike = whole.iter().filter(|it| chosen.contains(&choice(it)));
        let mut proposed: Vec<_> = alike
            .flat_map(|it| settings.iter().map(|&setting| it.config.with(setting, 2)))
            .collect();
        proposed.sort_by_key(|config| (config.tunables.clone(), config.settings.restructuring()));
        proposed
    }

    /// The same configs, with each distance of prefetching.
    pub(super) fn prefetching_configs(&self, configs: &[ConfigValues]) -> Vec<ConfigValues> {
        let with =
            |&value: &i64| configs.iter().map(move |it| it.with(Setting::Prefetch, value as usize));
        self.proposable(Setting::Prefetch).iter().flat_map(with).collect()
    }
}
