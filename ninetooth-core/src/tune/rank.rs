//! Orders the configs of a space by the cost models, and picks those that are worth a race.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::{Bound, Constants, Machine, Sample, Space, cost, dot_cost, search};
use crate::config::{ConfigValues, LaunchSettings, Setting};
use crate::gpu::plan::{Outline, Schedule};
use crate::ir::{IndexWidth, Program};
use crate::passes::legalise_dots;
use crate::{Arch, Error, Hash, Result, Target, compile, error, parallel};

/// Configs whose largest tile is smaller than this are tried only if there are no others.
const MIN_TILE: i64 = 16;

/// A GEMM has thousands of configs. Those expected to take this many times the best are left out.
const HOPELESS: f64 = 3.0;

/// A split program ranks first only if it is expected to be this many times faster: the model is not fitted to it.
const SPLIT_MARGIN: f64 = 1.25;

/// With that margin, one is near the lead at up to this many times the best.
const NEAR_SPLIT: f64 = 1.4;

/// The model cannot tell configs apart that it expects to take up to this many times the best.
const TIE: f64 = 1.06;

/// The model does not see that the `dot`s of an unrolled loop overlap its other work.
const UNROLL_SPEEDUP: f64 = 1.1;

/// A program is not spread if it is expected to take at most this many times its bytes at the peak bandwidth, plus
/// this many microseconds.
const NEAR_BOUND: f64 = 1.3;
const LAUNCH: f64 = 2.5;

/// Specialising programs of this many values in all takes longer than starting a thread.
const VALUES_FOR_A_THREAD: usize = 500;

/// A config, and the cost model's guess at its time in microseconds.
pub struct Ranked {
    pub config: ConfigValues,
    pub cost: f64,
    fills_vectors: bool,
}

#[derive(Default)]
struct Ranking {
    ranked: Vec<Ranked>,
    /// The programs that have been ranked.
    seen: FxHashSet<Hash>,
    /// Why the last config that did not fit was refused.
    refusal: Option<Error>,
}

impl Space<'_> {
    /// The configs that satisfy every inequality, the cost model's favourite first. Those that
    /// would give the same code count once.
    pub fn ranked(&self) -> Result<Vec<Ranked>> {
        self.ranked_on(&Sample::default())
    }

    /// The same, with the trip counts that a sample of the launch's inputs gives.
    pub fn ranked_on(&self, sample: &Sample) -> Result<Vec<Ranked>> {
        let mut ranking = Ranking::default();
        let mut is_pinned_spread = false;
        match self.candidates(sample) {
            Ok(configs) => {
                is_pinned_spread = self.is_spread(&configs[0]);
                self.rank_all(&configs, sample, &mut ranking);
                self.rank_all(&self.folded_configs(&configs), sample, &mut ranking);
                self.rank_all(&self.serial_configs(&ranking.ranked), sample, &mut ranking);
                self.rank_all(
                    &self.unrolled_and_jammed_configs(&ranking.ranked),
                    sample,
                    &mut ranking,
                );
            }
            Err(error) => ranking.refusal = Some(error),
        }
        if !self.trace.has_dot() && (is_pinned_spread || self.may_gain_by_spreading(&ranking)) {
            self.rank_all(&self.spread_configs(ranking.ranked.is_empty()), sample, &mut ranking);
        }
        let Ranking { mut ranked, refusal, .. } = ranking;
        if ranked.is_empty() {
            return Err(refusal.unwrap_or_else(|| {
                error!(Config, "a tile whose size is a difference of large sizes is too large")
            }));
        }
        ranked.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        let best = ranked[0].cost;
        if self.trace.has_dot() {
            ranked.retain(|config| config.cost <= HOPELESS * best);
            return Ok(ranked);
        }
        // On small inputs the model cannot tell narrow accesses from wide ones, which scale better.
        let wide =
            ranked.iter().position(|config| config.fills_vectors && config.cost <= 1.3 * best);
        ranked[..=wide.unwrap_or(0)].rotate_right(1);
        Ok(ranked)
    }

    /// Adds configs, among which those with the same programs are side by side.
    fn rank_all(&self, configs: &[ConfigValues], sample: &Sample, ranking: &mut Ranking) {
        let groups = Vec::from_iter(configs.chunk_by(|a, b| {
            a.tunables == b.tunables && a.settings.restructuring() == b.settings.restructuring()
        }));
        let values: usize = self.trace.applies.iter().map(|it| it.function.types.len()).sum();
        let threads = groups.len() * values / VALUES_FOR_A_THREAD;
        let mut specialised = parallel::map(&groups, threads, |alike| {
            let programs = compile::programs(self.trace, &self.binding.facts, &alike[0]);
            let mut alike = alike.to_vec();
            alike.retain(|config| !self.is_spread(config) || self.holds_parts(&programs, config));
            let text: Vec<_> = programs.iter().map(ToString::to_string).collect();
            (Hash::of(&text), programs, alike)
        });
        specialised.retain(|(hash, _, alike)| !alike.is_empty() && ranking.seen.insert(*hash));
        let rank =
            |(_, programs, alike): &(_, Vec<_>, Vec<_>)| self.rank_alike(programs, alike, sample);
        for outcome in parallel::map(&specialised, threads, rank).into_iter().flatten() {
            match outcome {
                Ok(ranked) => ranking.ranked.push(ranked),
                Err(error) => ranking.refusal = Some(error),
            }
        }
    }

    /// Whether no config fits, or the kernel reduces on a GPU and its best config is far from what the launch's bytes allow.
    fn may_gain_by_spreading(&self, ranking: &Ranking) -> bool {
        let Some(best) = ranking.ranked.iter().min_by(|a, b| a.cost.total_cmp(&b.cost)) else {
            return true;
        };
        let arguments = self.binding.facts.reduce(&self.binding.values);
        let mut statements =
            self.trace.applies.iter().flat_map(|apply| apply.function.statements());
        let reduces = statements.any(|statement| statement.op.across().is_some());
        let micros = |program: &Program| {
            NEAR_BOUND * 1e6 * Bound::of(program, &arguments, &self.machine).memory_time + LAUNCH
        };
        reduces && self.machine.target != Target::Cpu && {
            let programs = compile::programs(self.trace, &self.binding.facts, &best.config);
            best.cost > programs.iter().map(micros).sum()
        }
    }

    /// Whether a config's bytes take over twice as long as its `dot`s, at the peak rates.
    pub fn is_bound_by_memory(&self, config: &ConfigValues) -> bool {
        let (memory_time, compute_time) = self.peak_times(config);
        memory_time > 2.0 * compute_time
    }

    /// Whether a config's `dot`s take longer than its bytes, at the peak rates.
    pub fn is_bound_by_dots(&self, config: &ConfigValues) -> bool {
        self.trace.has_dot() && {
            let (memory_time, compute_time) = self.peak_times(config);
            compute_time > memory_time
        }
    }

    /// The seconds of a config's bytes, and of its `dot`s.
    fn peak_times(&self, config: &ConfigValues) -> (f64, f64) {
        let arguments = self.binding.facts.reduce(&self.binding.values);
        let programs = compile::programs(self.trace, &self.binding.facts, config);
        let bounds = programs.iter().map(|program| Bound::of(program, &arguments, &self.machine));
        bounds.fold((0.0, 0.0), |(memory, compute), it| {
            (memory + it.memory_time, compute + it.compute_time)
        })
    }

    /// The configs that are worth specialising, in order.
    fn candidates(&self, sample: &Sample) -> Result<Vec<ConfigValues>> {
        let mut configs = self.search()?;
        let is_small = |config: &ConfigValues| {
            self.tiles.iter().all(|tile| self.value(tile, &config.tunables) < MIN_TILE)
        };
        if !configs.iter().all(is_small) {
            configs.retain(|config| !is_small(config));
        }
        if self.trace.has_dot() {
            self.keep_promising(&mut configs, sample);
        }
        Ok(configs)
    }

    /// The cost of each config with one choice of block sizes, or why it does not fit.
    fn rank_alike(
        &self,
        programs: &[Program],
        configs: &[ConfigValues],
        sample: &Sample,
    ) -> Vec<Result<Ranked>> {
        let arguments = self.binding.facts.reduce(&self.binding.values);
        let machine = &self.machine;
        let legalised: Vec<_> =
            programs.iter().map(|program| self.legalised(program, &arguments)).collect();
        // Rounding each extent up to its class may not blow a tile up.
        if legalised.iter().any(|(program, _)| {
            program.function.largest_tile() as f64 > 4.0 * machine.max_tile as f64
        }) {
            return Vec::new();
        }
        let mut dot_models = Vec::new();
        let mut other_models = Vec::new();
        for (place, (program, width)) in legalised.into_iter().enumerate() {
            match self.gpu_with_dots(&program) {
                Some(arch) => {
                    let schedule = Rc::new(Schedule::new(program.into_owned(), arch, width));
                    dot_models.push(dot_cost::Model::new(
                        schedule,
                        &Constants::FITTED,
                        machine,
                        &arguments,
                        sample,
                    ));
                }
                None => other_models.push((place, cost::Model::of(&program, &arguments, sample))),
            }
        }
        let may_prefetch = other_models.iter().any(|(_, model)| model.may_prefetch);
        let prefetching = if may_prefetch { self.prefetching_configs(configs) } else { Vec::new() };
        let mut seen = FxHashSet::default();
        let rank = |config: &ConfigValues| {
            let LaunchSettings { warps, prefetch, .. } = config.settings;
            let outlines: Vec<_> =
                dot_models.iter_mut().map(|model| model.outline(config.settings)).collect();
            let effective = Vec::from_iter(outlines.iter().map(Outline::effective_settings));
            seen.insert((warps, prefetch, effective)).then_some(())?;
            let with_dots =
                dot_models.iter().zip(&outlines).map(|(model, outline)| model.time(outline));
            let own = if programs.len() > 1 {
                compile::warps_of_each(programs, config.settings)
            } else {
                vec![warps]
            };
            let others = other_models
                .iter()
                .map(|(place, model)| Ok(model.time(machine, own[*place], prefetch)));
            let fills_vectors =
                other_models.iter().all(|(place, model)| model.fills_vectors(own[*place]));
            // A split of the last wave alone has few partial sums to be wrong about.
            let is_split = programs.len() > self.trace.applies.len() && config.settings.wave == 1;
            let margin = if is_split { SPLIT_MARGIN } else { 1.0 };
            let margin = if config.settings.unroll > 1 { margin / UNROLL_SPEEDUP } else { margin };
            let cost = with_dots.chain(others).sum::<Result<f64>>().map(|cost| cost * margin);
            Some(cost.map(|cost| Ranked { config: config.clone(), cost, fills_vectors }))
        };
        configs.iter().chain(&prefetching).filter_map(rank).collect()
    }

    /// As far as ranking legalises a program, and the width of its indices. That matters only to `dot`s on a GPU.
    fn legalised<'p>(
        &self,
        program: &'p Program,
        arguments: &[i64],
    ) -> (Cow<'p, Program>, IndexWidth) {
        let target = self.machine.target;
        // A launch whose indices overflow 64 bits is refused when it is compiled.
        let width = self
            .gpu_with_dots(program)
            .and_then(|_| IndexWidth::needed(&program.index_maps(), arguments).ok());
        match width {
            Some(width) => {
                (Cow::Owned(legalise_dots(&width.bound(program), target).into_owned()), width)
            }
            None => (legalise_dots(program, target), IndexWidth::Wide),
        }
    }

    /// The target, if it is a GPU and the program has `dot`s.
    fn gpu_with_dots(&self, program: &Program) -> Option<Arch> {
        match self.machine.target {
            Target::Gpu(arch) if program.function.has_dot() => Some(arch),
            _ => None,
        }
    }

    /// `None` unless the kernel has one `apply`, which has `dot`s and runs on a GPU.
    pub fn predictor(&self, config: &ConfigValues) -> Option<Predictor> {
        let [program] = &compile::programs(self.trace, &self.binding.facts, config)[..] else {
            return None;
        };
        let arguments = self.binding.facts.reduce(&self.binding.values);
        let arch = self.gpu_with_dots(program)?;
        let (program, width) = self.legalised(program, &arguments);
        let schedule = Rc::new(Schedule::new(program.into_owned(), arch, width));
        Some(Predictor { schedule, machine: self.machine, arguments, settings: config.settings })
    }
}

/// The cost of one config as a function of the model's constants, for fitting those.
pub struct Predictor {
    schedule: Rc<Schedule>,
    machine: Machine,
    arguments: Vec<i64>,
    settings: LaunchSettings,
}

impl Predictor {
    pub fn micros(&self, constants: &Constants) -> Result<f64> {
        let mut model = self.model(constants);
        let outline = model.outline(self.settings);
        model.time(&outline)
    }

    pub fn bytes_saved_by_multicast(&self) -> f64 {
        let mut model = self.model(&Constants::FITTED);
        let outline = model.outline(self.settings);
        model.bytes_saved_by_multicast(&outline)
    }

    fn model<'a>(&'a self, constants: &'a Constants) -> dot_cost::Model<'a> {
        let Predictor { schedule, machine, arguments, .. } = self;
        dot_cost::Model::new(schedule.clone(), constants, machine, arguments, &Sample::default())
    }
}

/// At most `count` configs to race: the model's best, and a seeded sample of those that it thinks
/// are not far behind, unless a few more that tie with its favourite need those places. The favourite of each family stands for all of it, but one that prefetches
/// only for those that do too.
pub fn shortlist(ranked: &[Ranked], count: usize) -> Vec<ConfigValues> {
    let mut ranked: Vec<_> = ranked.iter().collect();
    if ranked.len() > count {
        let prefetches = |ranked: &Ranked| ranked.config.settings.prefetch > 1;
        let mut seen = FxHashSet::default();
        ranked.retain(|ranked| seen.insert((family(&ranked.config), prefetches(ranked))));
        // The model favours prefetching even where its instructions cost more than it saves.
        if !ranked.iter().all(|ranked| prefetches(ranked)) {
            let mut places = 0..count.div_ceil(5);
            ranked.retain(|ranked| !prefetches(ranked) || places.next().is_some());
        }
    }
    mix_in_splits(&mut ranked);
    let least = count - count / 4;
    let ties = ranked.iter().take_while(|other| other.cost <= TIE * ranked[0].cost).count();
    // Among hundreds of ties, a sample finds more than the next few do.
    let best = if ties <= 2 * count { ties.clamp(least, count) } else { least };
    let mut rest = ranked.split_off(best.min(ranked.len()));
    if rest.len() > count - best {
        rest.retain(|other| other.cost <= 2.0 * ranked[0].cost);
        search::shuffle(&mut rest, 0);
    }
    ranked.into_iter().chain(rest).take(count).map(|ranked| ranked.config.clone()).collect()
}

/// The model compares configs with and without split-K least well. So if a split one leads, they take turns, and if one
/// is near the lead, they get every fourth place.
fn mix_in_splits(ranked: &mut [&Ranked]) {
    let is_split = |ranked: &Ranked| ranked.config.settings.splits > 1;
    let (mut split, mut whole): (VecDeque<&Ranked>, VecDeque<_>) =
        ranked.iter().partition(|ranked| is_split(ranked));
    let (first, period) = match (ranked.first(), split.front()) {
        (Some(best), _) if is_split(best) => (0, 2),
        (Some(best), Some(rival)) if rival.cost <= NEAR_SPLIT * best.cost => (3, 4),
        _ => return,
    };
    for (place, config) in ranked.iter_mut().enumerate() {
        let [own, other] = match place % period == first {
            true => [&mut split, &mut whole],
            false => [&mut whole, &mut split],
        };
        *config = own.pop_front().or_else(|| other.pop_front()).unwrap_or(config);
    }
}

/// The winner, and those of its family that differ from it in one setting. A runner-up may have raced without
/// multicast or, if it is split, with only one number of warps. It comes back with those changed.
pub fn siblings(
    ranked: &[Ranked],
    winner: &ConfigValues,
    runners_up: &[ConfigValues],
) -> Vec<ConfigValues> {
    let is_near = |other: &ConfigValues, own: &ConfigValues| {
        family(other) == family(own) && other.settings_changed(own) <= 1
    };
    let is_sibling = |other: &&ConfigValues| {
        let may_beat = |own: &ConfigValues| {
            other.settings.warps != own.settings.warps
                || other.settings.cluster > own.settings.cluster
        };
        is_near(other, winner) || runners_up.iter().any(|own| is_near(other, own) && may_beat(own))
    };
    ranked.iter().map(|ranked| &ranked.config).filter(is_sibling).cloned().collect()
}

/// A config, and those that differ from it by doubling, or else by halving, one block size, its warps, or both.
pub fn neighbours(ranked: &[Ranked], config: &ConfigValues) -> Vec<ConfigValues> {
    let is_next = |other: &&ConfigValues| {
        let (own, others) = (&config.tunables, &other.tunables);
        let mut changed: Vec<_> =
            own.iter().zip(others).filter(|(a, b)| a != b).map(|(&a, &b)| [a, b]).collect();
        let warps = [config, other].map(|it| it.settings.warps as i64);
        let is_near = changed.len() <= 1
            && other.with(Setting::Warps, config.settings.warps).settings == config.settings;
        changed.extend((warps[0] != warps[1]).then_some(warps));
        is_near
            && (changed.iter().all(|[a, b]| 2 * a == *b)
                || changed.iter().all(|[a, b]| *a == 2 * b))
    };
    ranked.iter().map(|ranked| &ranked.config).filter(is_next).cloned().collect()
}

/// A split program is bound by its loads, so its warps matter too little to take places in the first race.
fn family(config: &ConfigValues) -> (&[i64], [usize; 7], Option<usize>) {
    let LaunchSettings { warps, splits, .. } = config.settings;
    (&config.tunables, config.settings.restructuring(), (splits == 1).then_some(warps))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_one_step_up_or_down() {
        let config = |rows: i64, lanes: i64, warps: usize, prefetch: usize| {
            let settings = LaunchSettings { warps, prefetch, ..LaunchSettings::default() };
            ConfigValues { tunables: vec![rows, lanes], settings }
        };
        let near =
            [config(16, 4, 2, 1), config(32, 4, 2, 1), config(16, 4, 1, 1), config(16, 8, 4, 1)];
        let far =
            [config(32, 8, 2, 1), config(64, 4, 2, 1), config(32, 4, 1, 1), config(32, 4, 2, 2)];
        let ranked = |config: &ConfigValues| Ranked {
            config: config.clone(),
            cost: 1.0,
            fills_vectors: true,
        };
        assert_eq!(
            neighbours(&Vec::from_iter(near.iter().chain(&far).map(ranked)), &near[0]),
            near
        );
    }

    #[test]
    fn runners_up_come_back_only_with_multicast_or_if_split_with_other_warps() {
        let config = |block: i64, splits: usize, warps: usize, stages: usize| {
            let settings = LaunchSettings { splits, warps, stages, ..LaunchSettings::default() };
            ConfigValues { tunables: vec![block], settings }
        };
        let (winner, runners_up) =
            (config(16, 8, 8, 2), [config(32, 8, 8, 4), config(64, 1, 8, 4)]);
        let mut multicast = runners_up[1].clone();
        multicast.settings.cluster = 2;
        let back = [
            winner.clone(),
            config(16, 8, 8, 3),
            config(16, 8, 4, 2),
            config(32, 8, 4, 4),
            multicast,
        ];
        let out =
            [config(16, 8, 4, 3), config(32, 8, 8, 3), config(32, 8, 4, 3), config(64, 1, 4, 4)];
        let ranked = |config: &ConfigValues| Ranked {
            config: config.clone(),
            cost: 1.0,
            fills_vectors: true,
        };
        let all = Vec::from_iter(back.iter().chain(&out).chain(&runners_up).map(ranked));
        assert_eq!(siblings(&all, &winner, &runners_up), back);
    }

    fn with_costs(costs: impl Iterator<Item = (f64, usize)>) -> Vec<Ranked> {
        let ranked = |((cost, splits), block)| {
            let settings = LaunchSettings { splits, ..LaunchSettings::default() };
            Ranked {
                config: ConfigValues { tunables: vec![block], settings },
                cost,
                fills_vectors: true,
            }
        };
        costs.zip(0..).map(ranked).collect()
    }

    #[test]
    fn a_split_config_near_the_lead_races() {
        let raced = |cost_of_split: f64| {
            let whole = (0..30).map(|place| (1.0 + 0.01 * f64::from(place), 1));
            let all = with_costs(whole.chain([(cost_of_split, 2)]));
            shortlist(&all, 8).iter().position(|config| config.settings.splits > 1)
        };
        assert_eq!([raced(1.35), raced(2.5)], [Some(3), None]);
    }

    #[test]
    fn a_few_ties_take_the_places_of_the_sample() {
        let costs = (0..60).map(|place| (if place < 19 { 1.0 } else { 1.5 }, 1));
        let raced = shortlist(&with_costs(costs), 20);
        assert!(raced[..19].iter().map(|config| config.tunables[0]).eq(0..19));
    }

    #[test]
    fn configs_that_prefetch_do_not_crowd_out_those_that_do_not() {
        let ranked = |block: i64, prefetch: usize| {
            let settings = LaunchSettings { prefetch, ..LaunchSettings::default() };
            let config = ConfigValues { tunables: vec![block], settings };
            Ranked { config, cost: 1.0, fills_vectors: true }
        };
        let all: Vec<_> =
            (0..30).flat_map(|block| [2, 3, 1].map(|ahead| ranked(block, ahead))).collect();
        let raced = shortlist(&all, 10);
        let first = raced[..6].iter().map(|it| (it.tunables[0], it.settings.prefetch));
        assert!(first.eq([(0, 2), (0, 1), (1, 2), (1, 1), (2, 1), (3, 1)]));
        assert_eq!(raced.iter().filter(|it| it.settings.prefetch > 1).count(), 2);

        let pinned: Vec<_> = (0..30).map(|block| ranked(block, 2)).collect();
        assert_eq!(shortlist(&pinned, 10).len(), 10);
    }
}
