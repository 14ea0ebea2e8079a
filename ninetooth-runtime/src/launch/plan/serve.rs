//! Finds the variant for a new signature among the plans, or adds it to the one being prepared.

use std::sync::{Arc, MutexGuard};

use ninetooth_core::specialise::{Binding, Facts};
use ninetooth_core::{Result, commas, ensure, error};

use crate::launch::build::Demand;
use crate::launch::tuner::Tuner;
use crate::lock;
use crate::memos::{Miss, PlanOptions, Planned, Plans, Prepared, Subject, Variant};
use crate::mode::Mode;

impl Tuner<'_, '_> {
    /// Prepares a launch with a new signature, as the device's plans allow.
    pub fn serve(&self) -> Result<Prepared> {
        if Mode::of(self.device) == Mode::Plan {
            return self.add_to_plan();
        }
        let Some(miss) = self.plans().coverage.miss else { return self.choose() };
        let planned = self.held_variant().into_iter().chain(self.tuned_variants());
        if let Some(prepared) = self.first_loaded(planned)? {
            return Ok(prepared);
        }
        lock(&self.device.0.counters).missed += 1;
        let tensors = commas(self.request.described_tensors());
        tracing::info!(kernel = self.trace.name, tensors, "no plan covers a launch");
        match miss {
            Miss::Tune => self.choose(),
            Miss::General => match self.first_loaded(self.nearest_variants())? {
                Some(prepared) => Ok(prepared),
                None => self.prepare_general(),
            },
            Miss::Fail => Err(error!(
                Unplanned,
                "no plan covers a launch on {tensors}, with these strides and alignments"
            )),
        }
    }

    /// Makes the plan that is being prepared cover this launch.
    fn add_to_plan(&self) -> Result<Prepared> {
        let PlanOptions { miss, one_config } = self.plans().preparing;
        let known = if one_config {
            Some(self.hold_one_variant()?)
        } else {
            self.held_variant().or_else(|| self.tuned_variants().into_iter().next())
        };
        let prepared = match known {
            Some(variant) => {
                self.device.0.prepare(&variant, &self.binding.values, Demand::Fitting)?
            }
            None => {
                let prepared = self.choose()?;
                let buckets = self.binding.buckets(self.trace);
                let planned = Planned { buckets, variant: variant_of(&prepared)? };
                self.plans().coverage.tuned.entry(self.subject()).or_default().push(planned);
                prepared
            }
        };
        let lacks_general = || !self.plans().coverage.general.contains_key(&self.general_key());
        if miss == Miss::General && lacks_general() {
            self.prepare_general()?;
        }
        Ok(prepared)
    }

    /// The one variant of a `one_config` plan. It assumes only the facts that all surveyed launches share, and
    /// is tuned on the first launch that asks for it.
    fn hold_one_variant(&self) -> Result<Arc<Variant>> {
        let key = self.held_key();
        let surveyed = self.plans().surveyed.get(&key).map(|common| common.facts.clone());
        let Some(facts) = surveyed.filter(|facts| self.binding.satisfies(self.trace, facts)) else {
            return Err(error!(
                Argument,
                "a plan's closure must launch the same whenever it gets the same size"
            ));
        };
        let known = self.plans().coverage.held.get(&key).cloned();
        let variant = match known.filter(|variant| variant.facts == facts) {
            Some(variant) => variant,
            None => {
                let binding = Binding { values: self.binding.values.clone(), facts };
                let variant = variant_of(&self.with(&binding)?.choose()?)?;
                self.plans().coverage.held.insert(key, variant.clone());
                variant
            }
        };
        ensure!(
            self.space.contains(&variant.config),
            Config,
            "{} suits the last size of the plan, but not {}: pin a config that suits all",
            variant.config.config(self.trace),
            commas(self.request.described_tensors())
        );
        Ok(variant)
    }

    /// Prepares the variant that assumes the fewest facts, compiling it if need be.
    fn prepare_general(&self) -> Result<Prepared> {
        let key = self.general_key();
        let known = self.plans().coverage.general.get(&key).cloned();
        let known = known.filter(|variant| self.space.contains(&variant.config));
        if let Some(prepared) = self.first_loaded(known)? {
            return Ok(prepared);
        }
        let (_, facts) = &key;
        let binding = Binding { values: self.binding.values.clone(), facts: facts.clone() };
        let prepared = self.with(&binding)?.unsplit().favourite(Demand::Widest)?;
        let variant = variant_of(&prepared)?;
        self.plans().coverage.general.insert(key, variant);
        Ok(prepared)
    }

    /// The variant of a `one_config` plan, if there is one that is right for this launch.
    fn held_variant(&self) -> Option<Arc<Variant>> {
        let key = self.device.holds_one_config().then(|| self.held_key())?;
        let variant = self.plans().coverage.held.get(&key).cloned();
        variant.filter(|variant| self.suits(variant))
    }

    /// The variants that were tuned for exactly these facts and buckets.
    fn tuned_variants(&self) -> Vec<Arc<Variant>> {
        let buckets = self.binding.buckets(self.trace);
        let is_exact = |planned: &&Planned| {
            planned.buckets == buckets
                && planned.variant.facts == self.binding.facts
                && self.space.contains(&planned.variant.config)
        };
        let plans = self.plans();
        let planned = plans.coverage.tuned.get(&self.subject()).into_iter().flatten();
        planned.filter(is_exact).map(|planned| planned.variant.clone()).collect()
    }

    /// All tuned variants that are right for this launch, those for the most similar sizes first.
    fn nearest_variants(&self) -> impl Iterator<Item = Arc<Variant>> {
        let buckets = self.binding.buckets(self.trace);
        let distance = |planned: &Planned| -> f64 {
            let ratios = planned.buckets.iter().zip(&buckets).map(|(&a, &b)| a as f64 / b as f64);
            ratios.map(|ratio| ratio.ln().abs()).sum()
        };
        let mut planned =
            self.plans().coverage.tuned.get(&self.subject()).cloned().unwrap_or_default();
        planned.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
        planned.into_iter().map(|planned| planned.variant).filter(|variant| self.suits(variant))
    }

    /// Whether a variant gives the right result for this launch.
    fn suits(&self, variant: &Variant) -> bool {
        self.binding.satisfies(self.trace, &variant.facts) && self.space.contains(&variant.config)
    }

    /// Prepares the launch with the first of the variants that needs no compile.
    fn first_loaded(
        &self,
        variants: impl IntoIterator<Item = Arc<Variant>>,
    ) -> Result<Option<Prepared>> {
        variants
            .into_iter()
            .find_map(|variant| Prepared::if_loaded(&variant, &self.binding.values).transpose())
            .transpose()
    }

    fn plans(&self) -> MutexGuard<'_, Plans> {
        lock(&self.device.0.memos.plans)
    }

    fn subject(&self) -> Subject {
        Subject { trace: self.trace.hash, pinned: self.request.pinned.clone() }
    }

    fn held_key(&self) -> (Subject, Facts) {
        (self.subject(), self.binding.tiled(self.trace))
    }

    fn general_key(&self) -> (Subject, Facts) {
        (self.subject(), self.binding.general(self.trace))
    }
}

fn variant_of(prepared: &Prepared) -> Result<Arc<Variant>> {
    prepared.variant.clone().ok_or_else(|| error!(Internal, "the tuner chose nothing"))
}
