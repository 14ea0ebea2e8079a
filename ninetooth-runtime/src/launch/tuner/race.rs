//! Times candidate configs against each other.
//!
//! On a GPU, each candidate is a graph of launches. On the CPU, a candidate runs only its first programs,
//! and its time is scaled up.

use std::iter::repeat_n;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use ninetooth_core::config::ConfigValues;
use ninetooth_core::{Result, parallel};

use super::agreement::{Comparison, Extent};
use super::buffers::{MAX_SETS, TuningBuffers};
use super::{Tuner, unless_too_large};
use crate::backend::{Queue, Sequence};
use crate::cache::Disagreement;
use crate::launch::build::Demand;
use crate::launch::progress::Progress;
use crate::memos::{Prepared, Workspace};
use crate::storage::Storage;
use crate::{Tune, lock};

/// How long one timing should take, in microseconds.
const GPU_TIMING_MICROS: f64 = 400.0;
const CPU_TIMING_MICROS: f64 = 2000.0;

/// A timing rotates over fewer sets than there are if it would otherwise take longer than this. Such a kernel is
/// not bound by memory.
const LONGEST_TIMING_MICROS: f64 = 4000.0;

/// A candidate whose first timing is this long, and this many times the best, gets no other.
const LONG_TIMING_MICROS: f64 = 2000.0;
const HOPELESS: f64 = 2.0;

/// A candidate loses by far if its time in the first round is over this many times the best, plus this many microseconds.
const UPSET: f64 = 1.1;
const UPSET_MICROS: f64 = 1.5;

/// The most instructions of a candidate. The driver takes about a second for these. While fewer than two candidates
/// are so short, the limit grows.
const MAX_INSTRUCTIONS: [usize; 3] = [12_000, 36_000, usize::MAX];

/// No more compiles start after this, once two candidates are ready.
const COMPILE_BUDGET: Duration = Duration::from_millis(1200);

struct Round {
    /// How often each candidate is timed.
    timings: usize,
    /// The most candidates that go on to the next round.
    survivors: usize,
    /// A candidate goes on only if its time is at most this multiple of the best.
    slack: f64,
}

const ROUNDS: [Round; 3] = [
    Round { timings: 2, survivors: 8, slack: 1.25 },
    Round { timings: 2, survivors: 4, slack: 1.05 },
    Round { timings: 4, survivors: 4, slack: 1.05 },
];

pub struct Outcome {
    pub winner: ConfigValues,
    /// The others that reached the last round.
    pub runners_up: Vec<ConfigValues>,
    /// The winner's time in microseconds, unless it had no rival.
    pub micros: Option<f64>,
    /// Whether the first config lost by far, on a GPU.
    pub upset: bool,
    pub disagreement: Option<Disagreement>,
}

type Entrant<'a> = (&'a ConfigValues, Prepared);

struct Candidate<'a> {
    config: &'a ConfigValues,
    sequence: Box<dyn Sequence>,
    /// The factor from the time of the sequence to that of one whole launch.
    scale: f64,
    /// Of the run that warms it up, which does not count among its `times`.
    first_micros: f64,
    /// In microseconds, in rising order.
    times: Vec<f64>,
}

/// What the steps of one race share.
struct Race<'a, 'call> {
    tuner: &'a Tuner<'a, 'call>,
    queue: &'a dyn Queue,
    buffers: TuningBuffers,
    /// The cost model's estimate for its favourite, in microseconds.
    expected_micros: f64,
    /// Whether every other set is used twice in a row.
    repeats_sets: bool,
    progress: Progress,
}

impl Candidate<'_> {
    fn median(&self) -> f64 {
        self.times[(self.times.len() - 1) / 2]
    }

    /// The time by which it is ranked.
    fn standing(&self) -> f64 {
        self.median() * super::throttling::handicap(self.config)
    }
}

impl Round {
    /// Leaves the candidates that go on. The fastest must be first.
    fn eliminate(&self, candidates: &mut Vec<Candidate<'_>>) {
        let best = candidates.first().map_or(0.0, Candidate::standing);
        candidates.retain(|candidate| candidate.standing() <= best * self.slack);
        candidates.truncate(self.survivors);
    }
}

/// The fastest candidate must be first. A config that has already been dropped has lost.
fn has_lost_by_far(candidates: &[Candidate<'_>], config: Option<&ConfigValues>) -> bool {
    let own = candidates.iter().find(|candidate| Some(candidate.config) == config);
    own.is_none_or(|own| own.median() > UPSET * candidates[0].median() + UPSET_MICROS)
}

impl Tuner<'_, '_> {
    /// `None` if there is no room to race in, or no config can run. Candidates never write the caller's
    /// tensors.
    pub(super) fn race(
        &self,
        configs: &[ConfigValues],
        expected_micros: f64,
    ) -> Result<Option<Outcome>> {
        self.with_inputs(|queue| {
            let Some(buffers) = self.buffers(queue, self.sets_to_rotate())? else {
                return Ok(None);
            };
            let steps = 2 * configs.len() + ROUNDS.len();
            let progress = Progress::new(&format!("tuning {}", self.trace.name), steps);
            let repeats_sets = buffers.in_place.is_empty()
                && configs.first().is_some_and(|first| self.also_times_in_l2(first));
            Race { tuner: self, queue, buffers, expected_micros, repeats_sets, progress }
                .run(configs)
        })
    }

    pub(super) fn is_on_real_gpu(&self) -> bool {
        self.device.0.backend.description().real && !self.device.is_cpu()
    }

    /// The time of a config on a real GPU, measured as that of a candidate is. `None` anywhere else, and where
    /// nothing can run.
    pub fn time_on_gpu(&self, config: &ConfigValues) -> Result<Option<Duration>> {
        if !self.is_on_real_gpu() || self.device.current_stream().queue.is_captured() {
            return Ok(None);
        }
        let expected_micros = self.space.ranked()?[0].cost;
        let _alone = lock(&self.device.0.memos.timing);
        let outcome = self.race(slice::from_ref(config), expected_micros)?;
        Ok(outcome.and_then(|outcome| Duration::try_from_secs_f64(outcome.micros? / 1e6).ok()))
    }
}

impl Race<'_, '_> {
    fn run(&self, configs: &[ConfigValues]) -> Result<Option<Outcome>> {
        let entrants = self.entrants(configs)?;
        let scratch_bytes = entrants.iter().map(|(_, prepared)| prepared.scratch_bytes).max();
        let scratch = Storage::new(self.tuner.device, scratch_bytes.unwrap_or(0), false);
        let Some(scratch) = unless_too_large(scratch)? else { return Ok(None) };
        let Some(log) = unless_too_large(self.tuner.trial_log())? else { return Ok(None) };
        let workspace = Workspace { scratch: scratch.address, log: log.address };
        let launches = self.launches_per_timing(entrants.first(), workspace)?;
        let mut candidates = Vec::new();
        for entrant in &entrants {
            candidates.extend(unless_too_large(self.candidate(entrant, launches, workspace))?);
        }
        let disagreement = self.warm_up(&mut candidates)?;
        let favourite = candidates.first().map(|first| first.config);
        let is_on_gpu = self.tuner.is_on_real_gpu();
        // The CPU's first runs meet page faults.
        if is_on_gpu {
            let best = candidates.iter().map(|it| it.first_micros).fold(f64::INFINITY, f64::min);
            candidates.retain(|candidate| {
                candidate.first_micros <= HOPELESS * best
                    || candidate.first_micros / candidate.scale < LONG_TIMING_MICROS
            });
        }
        let mut upset = false;
        for (place, round) in ROUNDS.iter().enumerate() {
            self.time_round(round, &mut candidates)?;
            upset |= place == 0 && is_on_gpu && has_lost_by_far(&candidates, favourite);
            round.eliminate(&mut candidates);
        }
        if is_on_gpu && candidates.len() > 1 {
            // The bits of positive floats order as they do.
            candidates.sort_by_cached_key(|it| {
                self.tuner.time_under_load(it.config, it.standing()).to_bits()
            });
        }
        Ok(candidates.split_first().map(|(winner, others)| Outcome {
            winner: winner.config.clone(),
            runners_up: others.iter().map(|other| other.config.clone()).collect(),
            micros: Some(winner.median()),
            upset,
            disagreement,
        }))
    }

    /// The configs that compile and fit. A full tuning has no budget.
    fn entrants<'c>(&self, configs: &'c [ConfigValues]) -> Result<Vec<Entrant<'c>>> {
        let has_budget = self.tuner.device.0.settings.tune != Tune::Full;
        let mut entrants = Vec::new();
        for most in MAX_INSTRUCTIONS.into_iter().filter(|&most| has_budget || most == usize::MAX) {
            entrants.clear();
            let deadline = has_budget.then(|| Instant::now() + COMPILE_BUDGET);
            let compiled = self.compile_all(configs, most, deadline);
            for (config, prepared) in configs.iter().zip(compiled) {
                let Some(prepared) = prepared else { continue };
                let Some(prepared) = unless_too_large(prepared)? else { continue };
                if prepared.scratch_bytes <= self.buffers.spare_bytes {
                    entrants.push((config, prepared));
                }
            }
            if entrants.len() >= configs.len().min(2) {
                break;
            }
        }
        Ok(entrants)
    }

    /// Compiles each config, unless time has run out by its turn. It does so on new threads, since a thread of a pool
    /// could pick up other work that waits for this race.
    fn compile_all(
        &self,
        configs: &[ConfigValues],
        max_instructions: usize,
        deadline: Option<Instant>,
    ) -> Vec<Option<Result<Prepared>>> {
        let Tuner { device, trace, binding, .. } = *self.tuner;
        let progress = &self.progress;
        let ready = AtomicUsize::new(0);
        // Only the driver's compiler is slow.
        let deadline = deadline.filter(|_| self.tuner.is_on_real_gpu());
        let compile = |config: &ConfigValues| {
            let is_late = deadline.is_some_and(|deadline| Instant::now() > deadline);
            (!is_late || ready.load(Ordering::Relaxed) < 2).then_some(())?;
            let variant = device.0.variant(trace, &binding.facts, config);
            let demand = Demand::Trial(max_instructions);
            let prepared = device.0.prepare(&variant, &binding.values, demand);
            ready.fetch_add(usize::from(prepared.is_ok()), Ordering::Relaxed);
            progress.advance();
            Some(prepared)
        };
        parallel::map(configs, usize::MAX, compile)
    }

    fn candidate<'c>(
        &self,
        (config, prepared): &Entrant<'c>,
        launches: usize,
        workspace: Workspace,
    ) -> Result<Candidate<'c>> {
        let device = self.tuner.device;
        let sets = self.buffers.sets.iter().cycle().enumerate();
        let sets = sets
            .flat_map(|(place, words)| {
                repeat_n(words, if self.repeats_sets { 1 + place % 2 } else { 1 })
            })
            .take(launches);
        let mut commands: Vec<_> =
            sets.flat_map(|words| prepared.commands(|index| words[index], workspace)).collect();
        let mut scale = 1.0 / launches as f64;
        // With several `apply`s, a later one could loop on what a partial run of an earlier one left
        // unwritten.
        if let [only] = &mut commands[..]
            && device.is_cpu()
        {
            let programs = self.programs_per_cpu_timing(only.programs);
            scale = f64::from(only.programs) / f64::from(programs);
            only.programs = programs;
        }
        let sequence = device.0.backend.sequence(commands)?;
        Ok(Candidate { config, sequence, scale, first_micros: 0.0, times: Vec::new() })
    }

    fn launches_per_timing(
        &self,
        first: Option<&Entrant<'_>>,
        workspace: Workspace,
    ) -> Result<usize> {
        let sets = self.buffers.sets.len();
        // A kernel that works in place gets each set just once, since it may not accept its own output.
        let launches = match self.tuner.device.is_cpu() || !self.buffers.in_place.is_empty() {
            true => sets,
            false => ((GPU_TIMING_MICROS / self.expected_micros) as usize).clamp(sets, MAX_SETS),
        };
        // The cost model may be far out, so unless it expects a very short timing, one launch is measured.
        let may_be_long =
            launches > 1 && launches as f64 * self.expected_micros > GPU_TIMING_MICROS;
        let Some(first) = first.filter(|_| may_be_long) else { return Ok(launches) };
        let Some(single) = unless_too_large(self.candidate(first, 1, workspace))? else {
            return Ok(launches);
        };
        let micros = self.time(&single)?.min(self.time(&single)?);
        Ok(((LONGEST_TIMING_MICROS / micros) as usize).clamp(1, launches))
    }

    fn programs_per_cpu_timing(&self, all: u32) -> u32 {
        let enough_for_every_thread = 4 * self.tuner.device.properties().processors as u32;
        let within_time = (f64::from(all) * CPU_TIMING_MICROS / self.expected_micros) as u32;
        within_time.max(enough_for_every_thread).min(all)
    }

    /// Runs a candidate, and returns the time of one whole launch in microseconds.
    fn time(&self, candidate: &Candidate<'_>) -> Result<f64> {
        self.buffers.in_place.iter().try_for_each(|shadow| shadow.fill(self.queue))?;
        Ok(candidate.sequence.time(self.queue)?.as_secs_f64() * 1e6 * candidate.scale)
    }

    /// Runs each candidate once, and compares their outputs. Any disagreement is reported, but only a
    /// majority can rule a candidate out, since a kernel may rightly write what depends on its config.
    fn warm_up(&self, candidates: &mut Vec<Candidate<'_>>) -> Result<Option<Disagreement>> {
        let tuner = self.tuner;
        let all_programs_run = candidates.iter().all(|candidate| candidate.scale <= 1.0);
        let outputs = if all_programs_run { &self.buffers.outputs[..] } else { &[] };
        let comparison = Comparison::new(self.queue, tuner.request, outputs, Extent::Windows)?;
        let mut samples = Vec::new();
        for candidate in candidates.iter_mut() {
            let mut micros = 0.0;
            samples.push(comparison.sample(|| self.time(candidate).map(|time| micros = time))?);
            candidate.first_micros = micros;
            self.progress.advance();
        }
        let verdict = comparison.judge(&samples);
        let mut compared = candidates.iter().zip(&verdict.differences);
        let disagreement = compared.find_map(|(candidate, difference)| {
            let reference = candidates[verdict.reference].config;
            Some(tuner.disagreement(reference, candidate.config, difference.as_ref()?))
        });
        if verdict.has_majority {
            let mut differs = verdict.differences.iter().map(Option::is_some);
            for candidate in candidates.extract_if(.., |_| differs.next() == Some(true)) {
                lock(&tuner.device.0.counters).discarded += 1;
                let config = candidate.config.config(tuner.trace);
                tracing::debug!(kernel = tuner.trace.name, %config, "discarded");
            }
        }
        Ok(disagreement)
    }

    /// Puts the fastest candidate first.
    fn time_round(&self, round: &Round, candidates: &mut [Candidate<'_>]) -> Result<()> {
        let trace = self.tuner.trace;
        for _ in 0..round.timings {
            for candidate in candidates.iter_mut() {
                candidate.times.push(self.time(candidate)?);
                candidate.times.sort_by(f64::total_cmp);
            }
        }
        candidates.sort_by(|a, b| a.standing().total_cmp(&b.standing()));
        for candidate in candidates.iter() {
            let config = candidate.config.config(trace);
            let micros = candidate.median();
            tracing::trace!(kernel = trace.name, %config, micros, timings = round.timings, "timed");
        }
        self.progress.advance();
        Ok(())
    }
}
