//! Chooses a config: from memory, from the disk cache, by a race, or by the cost model alone.

mod agreement;
mod buffers;
mod check;
mod race;
#[cfg(test)]
mod tests;
mod throttling;

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ninetooth_core::config::{Config, ConfigValues};
use ninetooth_core::specialise::Binding;
use ninetooth_core::trace::Trace;
use ninetooth_core::tune::{Ranked, Sample, Space, Table, neighbours, shortlist, siblings};
use ninetooth_core::{COMPILER, ErrorKind, Hash, Result, Target, commas, error};

use super::build::Demand;
use super::request::Request;
use crate::backend::{Description, Queue};
use crate::cache::{Disagreement, Kind, Tuned};
use crate::memos::Prepared;
use crate::storage::Storage;
use crate::{Device, Tune, lock};
use agreement::Difference;
use race::Outcome;

/// The most configs that race, unless the device's settings say otherwise.
const MAX_CONFIGS_ON_GPU: usize = 20;
const MAX_CONFIGS_ON_CPU: usize = 6;

/// No race of a winner against its neighbours starts later than this after the first race did.
const CLIMBING_BUDGET: Duration = Duration::from_millis(500);

/// One launch whose config is to be chosen.
pub struct Tuner<'a, 'call> {
    pub device: &'a Device,
    pub request: &'a Request<'call>,
    pub trace: &'a Arc<Trace>,
    pub binding: &'a Binding,
    pub space: Space<'a>,
}

impl<'a, 'call> Tuner<'a, 'call> {
    pub fn new(
        device: &'a Device,
        request: &'a Request<'call>,
        trace: &'a Arc<Trace>,
        binding: &'a Binding,
    ) -> Result<Self> {
        let space = Space::new(trace, binding, device.0.machine()?, &request.pinned)?;
        let tuner = Tuner { device, request, trace, binding, space };
        Ok(if device.holds_one_config() { tuner.unsplit() } else { tuner })
    }

    /// For a config that must serve every size, which split-K cannot.
    pub fn unsplit(self) -> Self {
        Tuner { space: self.space.unsplit(), ..self }
    }

    /// A tuner for the same launch, with other facts or sizes.
    pub fn with<'b>(&'b self, binding: &'b Binding) -> Result<Tuner<'b, 'call>> {
        Tuner::new(self.device, self.request, self.trace, binding)
    }

    /// A log for runs that the user did not ask for. Nothing in it is printed or reported.
    fn trial_log(&self) -> Result<Arc<Storage>> {
        Storage::new(self.device, self.trace.log.as_ref().map_or(0, |log| log.bytes()), true)
    }

    /// Chooses a config as the device's settings ask, and prepares the launch with it.
    pub fn choose(&self) -> Result<Prepared> {
        if self.device.0.settings.tune == Tune::Off {
            return self.prepare_if_fit(self.guess(), Demand::Fitting);
        }
        let key = self.key();
        let (config, demand) = match self.known_choice(key) {
            Some(known) => known,
            // Nothing runs on a stream that is being captured, so a later launch has to tune.
            None if self.device.current_stream().queue.is_captured() => {
                return self.favourite(Demand::Fitting).map(Prepared::provisional);
            }
            None => self.tune_once(key)?,
        };
        self.prepare_if_fit(Some(config), demand)
    }

    /// Prepares the cost model's first choice among the configs that the device can take.
    pub fn favourite(&self, demand: Demand) -> Result<Prepared> {
        let mut first_refusal = None;
        for ranked in self.space.ranked()? {
            match self.prepare(&ranked.config, demand) {
                Err(error) if error.kind() == ErrorKind::Config => {
                    first_refusal.get_or_insert(error);
                }
                outcome => return outcome,
            }
        }
        Err(first_refusal.unwrap_or_else(|| error!(Config, "the kernel has no config")))
    }

    /// The cost model's first choice for the sizes rounded up to their classes. Ranking takes as long as
    /// thousands of launches, so a class shares it, and the rounding makes it independent of which size of
    /// the class came first.
    fn guess(&self) -> Option<ConfigValues> {
        let rounded = self.binding.rounded(self.trace)?;
        let key = Hash::of(&[self.problem().to_string(), format!("{:?}", rounded.values)]);
        let choices = &self.device.0.memos.choices;
        choices.get(&key).or_else(|| {
            let ranked = self.with(&rounded).ok()?.space.ranked().ok()?;
            Some(choices.insert(key, ranked.into_iter().next()?.config))
        })
    }

    /// A config may have been chosen for other sizes, or by another version of the compiler. If it does not
    /// fit this launch, the cost model's favourite takes its place.
    fn prepare_if_fit(&self, config: Option<ConfigValues>, demand: Demand) -> Result<Prepared> {
        let fit = config.filter(|config| self.space.contains(config));
        match fit.map(|config| self.prepare(&config, demand)) {
            Some(Ok(prepared)) => Ok(prepared),
            Some(Err(error)) if error.kind() != ErrorKind::Config => Err(error),
            _ => self.favourite(Demand::Fitting),
        }
    }

    fn prepare(&self, config: &ConfigValues, demand: Demand) -> Result<Prepared> {
        let variant = self.device.0.variant(self.trace, &self.binding.facts, config);
        self.device.0.prepare(&variant, &self.binding.values, demand)
    }

    fn problem(&self) -> Hash {
        let Description { target, model, .. } = self.device.0.backend.description();
        problem(self.trace, self.binding, &self.request.pinned, *target, model)
    }

    /// Hashes everything that a tuning result depends on, and nothing else.
    fn key(&self) -> Hash {
        Hash::of(&[self.problem().to_string().as_str(), COMPILER, &self.device.identity()])
    }

    /// The config that this device has already chosen, or else the one in the disk cache.
    fn known_choice(&self, key: Hash) -> Option<(ConfigValues, Demand)> {
        let choices = &self.device.0.memos.choices;
        match choices.get(&key) {
            Some(config) => Some((config, Demand::Fitting)),
            None => Some((choices.insert(key, self.recall(key)?), Demand::Remembered)),
        }
    }

    fn recall(&self, key: Hash) -> Option<ConfigValues> {
        let device = &self.device.0;
        let serves = |tuned: &Tuned| match device.settings.tune {
            Tune::Force => false,
            Tune::Full => tuned.full,
            _ => true,
        };
        let read = |kind, key| Tuned::from_json(&device.cache.read_json(kind, key)?).filter(serves);
        let tuned = read(Kind::Tuned, key).or_else(|| read(Kind::Imported, self.problem()))?;
        let config = ConfigValues::of(&tuned.config, self.trace)?;
        lock(&device.counters).from_cache += 1;
        if let Some(disagreement) = &tuned.disagreement {
            device.warn_of_disagreement(self.trace, disagreement);
        }
        Some(config)
    }

    /// Tunes, unless another thread or process does so while this one waits for its turn.
    fn tune_once(&self, key: Hash) -> Result<(ConfigValues, Demand)> {
        let device = &self.device.0;
        let choices = &device.memos.choices;
        let _thread_lock = lock(&device.memos.timing);
        let _process_lock = choices.get(&key).is_none().then(|| device.cache.lock(key));
        match self.known_choice(key) {
            Some(known) => Ok(known),
            None => Ok((choices.insert(key, self.tune(key)?), Demand::Fitting)),
        }
    }

    fn tune(&self, key: Hash) -> Result<ConfigValues> {
        let device = &self.device.0;
        let ranked = self.space.ranked_on(&self.sample()?)?;
        let mut configs = shortlist(&ranked, self.max_configs(&ranked));
        self.start_with_multicast(&ranked, &mut configs);
        // With no room to race in, the cost model decides, and a later process may try again.
        let Some(outcome) = self.find_winner(&ranked, &configs)? else {
            return Ok(ranked[0].config.clone());
        };
        let was_timed = outcome.micros.is_some();
        lock(&device.counters).tuned += u64::from(was_timed);
        if let Some(disagreement) = &outcome.disagreement {
            device.warn_of_disagreement(self.trace, disagreement);
        }
        let tuned = self.record(&outcome, configs.len());
        tracing::debug!(kernel = tuned.kernel, config = %tuned.config, micros = outcome.micros, "tuned");
        // A stored guess would keep a later process from racing.
        if was_timed || ranked.len() == 1 {
            device.cache.write_json(Kind::Tuned, key, &tuned.to_json());
        }
        Ok(outcome.winner)
    }

    /// Reads the inputs that may hold trip counts.
    fn sample(&self) -> Result<Sample> {
        let mut sample = Sample::default();
        for number in Sample::tables(self.trace) {
            let parameter = self.trace.signature.tensors[number].parameter;
            if let Some((tensor, false)) =
                parameter.and_then(|parameter| self.request.arguments[parameter].as_tensor())
                && (1..=Sample::MAX_TABLE_BYTES).contains(&tensor.span_bytes())
            {
                let mut bytes = vec![0; tensor.span_bytes()];
                self.with_inputs(|queue| queue.download(tensor.address(), &mut bytes))?;
                sample.0.insert(number, Table { bytes, strides: tensor.strides.clone() });
            }
        }
        Ok(sample)
    }

    fn max_configs(&self, ranked: &[Ranked]) -> usize {
        let settings = &self.device.0.settings;
        let default = if self.device.is_cpu() { MAX_CONFIGS_ON_CPU } else { MAX_CONFIGS_ON_GPU };
        if settings.tune == Tune::Full {
            ranked.len()
        } else {
            settings.max_configs.unwrap_or(default)
        }
    }

    /// Races the shortlist, and then the winner against those of its neighbours and siblings that the shortlist lacked.
    fn find_winner(&self, ranked: &[Ranked], configs: &[ConfigValues]) -> Result<Option<Outcome>> {
        let (favourite, start) = (&ranked[0], Instant::now());
        if configs.len() <= 1 {
            let winner = favourite.config.clone();
            return Ok(Some(Outcome {
                winner,
                runners_up: Vec::new(),
                micros: None,
                upset: false,
                disagreement: None,
            }));
        }
        let Some(mut best) = self.race(configs, favourite.cost)? else { return Ok(None) };
        let mut raced = configs.to_vec();
        let mut challenge = |best: &mut Outcome, rivals: Vec<ConfigValues>| -> Result<bool> {
            let is_new = rivals.iter().any(|rival| !raced.contains(rival));
            let outcome = if is_new { self.race(&rivals, favourite.cost)? } else { None };
            raced.extend(rivals);
            let Some(outcome) = outcome else { return Ok(false) };
            let has_lost = outcome.winner != best.winner;
            *best = Outcome {
                disagreement: best.disagreement.take().or(outcome.disagreement),
                ..outcome
            };
            Ok(has_lost)
        };
        // A model that is wrong about its favourite may have left the best out, as where the data decide the trip counts.
        let mut may_climb =
            best.upset && !self.trace.has_dot() && self.device.0.settings.max_configs.is_none();
        while may_climb && start.elapsed() < CLIMBING_BUDGET {
            let rivals = neighbours(ranked, &best.winner);
            may_climb = challenge(&mut best, rivals)?;
        }
        let mut rivals = siblings(ranked, &best.winner, &best.runners_up);
        self.drop_cut_down_rivals(&best, &mut rivals);
        challenge(&mut best, rivals)?;
        Ok(Some(best))
    }

    /// What the disk cache keeps of a race.
    fn record(&self, outcome: &Outcome, candidates: usize) -> Tuned {
        let description = self.device.0.backend.description();
        Tuned {
            kernel: self.trace.name.clone(),
            device: description.model.clone(),
            driver: description.driver.clone(),
            tensors: self.request.described_tensors(),
            config: outcome.winner.config(self.trace),
            nanoseconds: outcome.micros.map(|micros| (micros * 1e3) as u64),
            candidates: candidates as u64,
            full: self.device.0.settings.tune == Tune::Full,
            problem: self.problem().to_string(),
            disagreement: outcome.disagreement.clone(),
        }
    }

    /// Does work on the current stream that reads the caller's tensors, after the work that writes them.
    fn with_inputs<R>(&self, work: impl FnOnce(&dyn Queue) -> Result<R>) -> Result<R> {
        let reads = self.request.tensors().map(|(_, tensor, _)| tensor.storage.access(false));
        self.device.current_stream().submit(reads, work)
    }

    /// Puts a difference between the outputs of two configs into the user's terms.
    fn disagreement(
        &self,
        reference: &ConfigValues,
        other: &ConfigValues,
        difference: &Difference,
    ) -> Disagreement {
        let Difference { parameter, offset, values: [expected, found] } = difference;
        let mut declared = self.trace.signature.tensors.iter();
        let name = declared.find(|info| info.parameter == Some(*parameter));
        let name = name.map_or("", |info| &info.name);
        let output = self.request.arguments[*parameter].as_tensor();
        let element = match output.and_then(|(tensor, _)| tensor.index_at(*offset)) {
            Some(index) => format!("`{name}{index:?}`"),
            None => format!("the element at offset {offset} of `{name}`"),
        };
        let config = other.config(self.trace);
        let description = format!(
            "on {}, {element} is {expected} with ({}), but {found} with ({config})",
            commas(self.request.described_tensors()),
            reference.config(self.trace),
        );
        Disagreement { config, description }
    }
}

/// Hashes what is tuned, and on which model of device. Bundles are filed under this hash, so each of these
/// texts is part of their format.
pub fn problem(
    trace: &Trace,
    binding: &Binding,
    pinned: &Config,
    target: Target,
    model: &str,
) -> Hash {
    let buckets = commas(binding.buckets(trace));
    let target = match target {
        Target::Cpu => "cpu",
        Target::Gpu(arch) => arch.name_in_keys(),
    };
    let parts: [&dyn Display; 6] = [&trace.hash, &binding.facts, &buckets, pinned, &target, &model];
    Hash::of(&parts.map(ToString::to_string))
}

/// Turns the errors that only rule out one config into `None`.
fn unless_too_large<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::Config | ErrorKind::OutOfMemory) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}
