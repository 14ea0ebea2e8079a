//! A kernel specialised for one set of facts and one config, with its code for each index width.

use std::sync::{Arc, Mutex};

use ninetooth_core::config::ConfigValues;
use ninetooth_core::ir::{IndexWidth, Program};
use ninetooth_core::specialise::Facts;
use ninetooth_core::symbolic::Expr;
use ninetooth_core::trace::Trace;
use ninetooth_core::{Result, compile};
use rustc_hash::FxHashMap;

use crate::backend::BuiltApply;
use crate::lock;

pub struct Variant {
    pub trace: Arc<Trace>,
    pub facts: Facts,
    pub config: ConfigValues,
    /// As from [`compile::programs`].
    pub programs: Vec<Program>,
    index_maps: Vec<Vec<Expr>>,
    /// The loaded code, by the index width of each `apply`.
    built: Mutex<FxHashMap<Vec<IndexWidth>, Arc<[BuiltApply]>>>,
    /// Held while code is built, so that threads which need the same code wait for one compile.
    building: Mutex<()>,
}

impl Variant {
    pub fn new(trace: &Arc<Trace>, facts: &Facts, config: &ConfigValues) -> Arc<Variant> {
        let programs = compile::programs(trace, facts, config);
        Arc::new(Variant {
            trace: trace.clone(),
            facts: facts.clone(),
            config: config.clone(),
            index_maps: programs.iter().map(Program::index_maps).collect(),
            programs,
            built: Mutex::default(),
            building: Mutex::default(),
        })
    }

    /// For each `apply`, the narrowest indices that serve these arguments of the specialised code.
    pub fn widths(&self, arguments: &[i64]) -> Result<Vec<IndexWidth>> {
        self.index_maps.iter().map(|maps| IndexWidth::needed(maps, arguments)).collect()
    }

    pub fn loaded(&self, widths: &[IndexWidth]) -> Option<Arc<[BuiltApply]>> {
        lock(&self.built).get(widths).cloned()
    }

    /// The code for these widths, or else other code that is right for them. That with 64-bit indices comes last.
    pub fn serving(&self, widths: &[IndexWidth]) -> Option<Arc<[BuiltApply]>> {
        self.loaded(widths).or_else(|| {
            let built = lock(&self.built);
            let serves =
                |own: &[IndexWidth]| own.iter().zip(widths).all(|(own, needed)| own.serves(needed));
            let serving = built.iter().filter(|(own, _)| serves(own));
            serving
                .min_by_key(|(own, _)| own.contains(&IndexWidth::Wide))
                .map(|(_, applies)| applies.clone())
        })
    }

    /// The code for these widths, which `build` makes if it is not loaded yet.
    pub fn load(
        &self,
        widths: &[IndexWidth],
        build: impl FnOnce() -> Result<Arc<[BuiltApply]>>,
    ) -> Result<Arc<[BuiltApply]>> {
        if let Some(applies) = self.loaded(widths) {
            return Ok(applies);
        }
        let _building = lock(&self.building);
        if let Some(applies) = self.loaded(widths) {
            return Ok(applies);
        }
        let applies = build()?;
        lock(&self.built).insert(widths.to_vec(), applies.clone());
        Ok(applies)
    }

    /// Whether a launch with these values has only the code with 64-bit indices to run.
    pub fn is_widened(&self, values: &[i64]) -> Result<bool> {
        let widths = self.widths(&self.facts.reduce(values))?;
        let widest = self.loaded(&vec![IndexWidth::Wide; widths.len()]);
        Ok(self
            .serving(&widths)
            .zip(widest)
            .is_some_and(|(used, widest)| Arc::ptr_eq(&used, &widest)))
    }
}
