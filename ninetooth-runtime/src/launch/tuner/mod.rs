//! Chooses a config: from memory, from the disk cache, by a race, or by the cost model alone.

mod race;

use std::sync::Arc;

use ninetooth_core::space::{Binding, Config, Point, Ranked, Space, shortlist, siblings};
use ninetooth_core::trace::Trace;
use ninetooth_core::{COMPILER, ErrorKind, Hash, Result, error};
use serde_json::{Map, Value, json};

use super::call::Request;
use super::prepare::Prepared;
use crate::{Device, Tune, lock};

pub struct Tuner<'a, 'call> {
    pub device: &'a Device,
    pub request: &'a Request<'call>,
    pub trace: &'a Arc<Trace>,
    pub binding: &'a Binding,
    pub space: Space<'a>,
}

impl Tuner<'_, '_> {
    pub fn choose(&self) -> Result<Prepared> {
        let inner = &self.device.0;
        if inner.settings.tune == Tune::Off {
            return self.favourite(self.space.ranked()?).map(|(_, prepared)| prepared);
        }
        let (key, choices) = (self.key(), &inner.memos.choices);
        let mut remembered = false;
        let point = match choices.get(&key) {
            Some(point) => point,
            None => {
                let _alone = lock(&inner.memos.timing);
                let known =
                    choices.get(&key).or_else(|| self.recall(key).inspect(|_| remembered = true));
                choices.insert(key, known.map_or_else(|| self.tune(key), Ok)?)
            }
        };
        // The config was chosen for other sizes of this bucket, which an inequality may tell apart.
        match self.space.contains(&point) {
            true => inner.prepare(self.trace, self.binding, &point, remembered),
            false => self.favourite(self.space.ranked()?).map(|(_, prepared)| prepared),
        }
    }

    /// Names all that a tuning result depends on, and nothing else.
    fn key(&self) -> Hash {
        let (facts, buckets) = (&self.binding.facts, self.binding.buckets(self.trace));
        let problem =
            format!("{} {facts:?} {buckets:?} {:?}", self.trace.hash, self.request.pinned);
        Hash::of(&[&problem, COMPILER, &self.device.0.backend.description().identity])
    }

    fn recall(&self, key: Hash) -> Option<Point> {
        let inner = &self.device.0;
        let entry =
            inner.cache.read_json("tuned", key).filter(|entry| match inner.settings.tune {
                Tune::Force => false,
                Tune::Full => entry["full"] == true,
                _ => true,
            })?;
        let with = |config: Config, (name, value): (&String, &Value)| {
            Some(config.with(name, value.as_u64()? as usize))
        };
        let config = entry["config"].as_object()?.iter().try_fold(Config::new(), with)?;
        Point::of(&config, self.trace).inspect(|_| lock(&inner.counters).from_cache += 1)
    }

    fn tune(&self, key: Hash) -> Result<Point> {
        let inner = &self.device.0;
        let (ranked, full) = (self.space.ranked()?, inner.settings.tune == Tune::Full);
        let usual = if self.device.is_cpu() { 6 } else { 20 };
        let count = if full { ranked.len() } else { inner.settings.max_configs.unwrap_or(usual) };
        let (first, expected) = (ranked[0].point.clone(), ranked[0].cost);
        let points = shortlist(&ranked, count);
        let outcome =
            if points.len() > 1 { self.race(&points, expected)? } else { Some((first, None)) };
        let rivals =
            outcome.as_ref().map(|(winner, _)| siblings(&ranked, winner)).unwrap_or_default();
        let rematch = points.len() > 1 && rivals.iter().any(|rival| !points.contains(rival));
        let outcome = if rematch { self.race(&rivals, expected)?.or(outcome) } else { outcome };
        // With no room to race in, the model decides, and a later process may try again.
        let Some((point, micros)) = outcome else {
            return Ok(self.favourite(self.space.ranked()?)?.0);
        };
        lock(&inner.counters).tuned += u64::from(micros.is_some());
        let config = point.config(self.trace);
        tracing::debug!(kernel = self.trace.name, %config, micros, "tuned");
        let shapes: Vec<_> =
            self.request.tensors().map(|(_, t, _)| format!("{}{:?}", t.dtype, t.shape)).collect();
        let entry = json!({
            "kernel": self.trace.name,
            "device": inner.backend.description().identity,
            "tensors": shapes,
            "config": config.iter().map(|(name, value)| (name.to_owned(), value.into())).collect::<Map<_, _>>(),
            "nanoseconds": micros.map(|micros| (micros * 1e3) as u64),
            "candidates": points.len(),
            "full": full,
        });
        inner.cache.write_json("tuned", key, &entry);
        Ok(point)
    }

    /// The model's first choice among those that the device can take.
    fn favourite(&self, ranked: Vec<Ranked>) -> Result<(Point, Prepared)> {
        let mut refusal = None;
        for Ranked { point, .. } in ranked {
            match self.device.0.prepare(self.trace, self.binding, &point, false) {
                Err(error) if error.kind() == ErrorKind::Config => {
                    refusal = refusal.or(Some(error))
                }
                outcome => return outcome.map(|prepared| (point, prepared)),
            }
        }
        Err(refusal.unwrap_or_else(|| error!(Config, "the kernel has no config")))
    }
}
