//! A kernel for one set of facts and one config, and its code for each index width.

use std::fs;
use std::sync::{Arc, Mutex};

use ninetooth_core::passes::{IndexWidth, Program, specialise};
use ninetooth_core::space::{Binding, Point};
use ninetooth_core::symbolic::Expr;
use ninetooth_core::trace::Trace;
use ninetooth_core::{Hash, Result, Target, error};

use rustc_hash::FxHashMap;

use super::prepare::Prepared;
use crate::backend::{Build, Stage};
use crate::device::Inner;
use crate::lock;

pub struct Variant {
    programs: Vec<Program>,
    index_maps: Vec<Vec<Expr>>,
    /// Locked while it is built, so that threads which need the same code wait for one compile.
    built: Mutex<FxHashMap<Vec<IndexWidth>, Arc<[Stage]>>>,
}

pub struct Code<'a> {
    pub programs: &'a [Program],
    pub stages: Arc<[Stage]>,
}

impl Inner {
    /// Prepares a launch with one config, compiling if need be. `remembered` says that the config
    /// came from the disk cache.
    pub(super) fn prepare(
        &self,
        trace: &Arc<Trace>,
        binding: &Binding,
        point: &Point,
        remembered: bool,
    ) -> Result<Prepared> {
        let (variants, key) =
            (&self.memos.variants, (trace.hash, binding.facts.clone(), point.clone()));
        let variant = variants.get(&key).unwrap_or_else(|| {
            let programs = specialise(trace, &binding.facts, &point.metas);
            let index_maps = programs.iter().map(Program::index_maps).collect();
            variants
                .insert(key, Arc::new(Variant { programs, index_maps, built: Mutex::default() }))
        });
        let arguments = binding.facts.reduce(&binding.values);
        let widths = variant.index_maps.iter().map(|maps| IndexWidth::needed(maps, &arguments));
        let widths = widths.collect::<Result<Vec<_>>>()?;
        let mut built = lock(&variant.built);
        let stages = match built.get(&widths) {
            Some(stages) => stages.clone(),
            None => {
                let stages = self.build(trace, &variant.programs, point, &widths, remembered)?;
                built.insert(widths, stages.clone());
                stages
            }
        };
        Prepared::new(trace, point, &Code { programs: &variant.programs, stages }, &arguments)
    }

    fn build(
        &self,
        trace: &Trace,
        programs: &[Program],
        point: &Point,
        widths: &[IndexWidth],
        remembered: bool,
    ) -> Result<Arc<[Stage]>> {
        let target = self.backend.description().target;
        let legalised = programs.iter().map(|program| program.legalised(target)).collect();
        let build = Build {
            name: &trace.name,
            programs: legalised,
            widths,
            mapping: point.mapping,
            cache: &self.cache,
        };
        let built = self.backend.build(&build)?;
        let mut counters = lock(&self.counters);
        counters.from_cache += u64::from(built.cached);
        counters.compiled += u64::from(!(built.cached || remembered && target == Target::Cpu));
        drop(counters);
        if let Some(folder) = &self.settings.dump_dir {
            let specialised: String = programs.iter().map(ToString::to_string).collect();
            let ir = format!(
                "{trace}\nfor {}, with {widths:?} indices\n{specialised}",
                point.config(trace)
            );
            let name: String = trace
                .name
                .chars()
                .filter(|c| c.is_ascii_alphanumeric() || *c == '_')
                .take(64)
                .collect();
            let path = folder
                .join(format!("{name}-{}", Hash::of(&[&ir, &self.backend.description().identity])));
            fs::create_dir_all(folder)
                .and_then(|()| fs::write(path.with_extension("ir"), ir))
                .and_then(|()| {
                    built.ptx.map_or(Ok(()), |ptx| fs::write(path.with_extension("ptx"), ptx))
                })
                .map_err(|error| {
                    error!(Setting, "NINETOOTH_DUMP: cannot write to {}: {error}", folder.display())
                })?;
        }
        Ok(built.stages.into())
    }
}
