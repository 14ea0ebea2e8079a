//! Orders the configs of a space by the cost models.

use std::borrow::Cow;
use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::{Bound, Constants, Machine, Sample, Space, cost, dot_cost};
use crate::config::{ConfigValues, LaunchSettings};
use crate::gpu::plan::{Outline, Schedule};
use crate::ir::{IndexWidth, Op, Program};
use crate::passes::legalise_dots;
use crate::{Arch, Error, Hash, Result, Target, compile, error, parallel};

/// Configs whose largest tile is smaller than this are tried only if there are no others.
const MIN_TILE: i64 = 16;

/// A GEMM has thousands of configs. Those expected to take this many times the best are left out.
const HOPELESS: f64 = 3.0;

/// A split program ranks first only if it is expected to be this many times faster: the model is not fitted to it.
const SPLIT_MARGIN: f64 = 1.25;

/// The model does not see that the `dot`s of an unrolled loop overlap its other work.
const UNROLL_SPEEDUP: f64 = 1.1;

/// A program is not spread if it is expected to take at most this many times its bytes at the peak bandwidth, plus
/// this many microseconds.
const NEAR_BOUND: f64 = 1.3;
const LAUNCH: f64 = 2.5;

/// No GEMM gets much over three quarters of the tensor cores' peak rate, so at this share it has little left to gain.
const NEAR_PEAK: f64 = 0.65;

/// Specialising programs of this many values in all takes longer than starting a thread.
const VALUES_FOR_A_THREAD: usize = 500;

/// A config, and the cost model's guess at its time in microseconds.
pub struct Ranked {
    pub config: ConfigValues,
    pub cost: f64,
    pub(super) fills_vectors: bool,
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

    /// Whether the kernel has one `dot`, which runs near the peak rate if a config takes so many microseconds.
    pub fn is_near_peak(&self, config: &ConfigValues, micros: f64) -> bool {
        let statements = self.trace.applies.iter().flat_map(|apply| apply.function.statements());
        statements.filter(|statement| matches!(statement.op, Op::Dot { .. })).count() == 1
            && 1e6 * self.peak_times(config).1 >= NEAR_PEAK * micros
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
