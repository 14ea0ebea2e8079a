//! Finds or makes a variant of a kernel, and has the backend build its code.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use ninetooth_core::compile::{GpuCode, Source};
use ninetooth_core::config::ConfigValues;
use ninetooth_core::ir::IndexWidth;
use ninetooth_core::specialise::Facts;
use ninetooth_core::trace::Trace;
use ninetooth_core::{COMPILER, Hash, Result, Target, error};

use crate::backend::{Build, Built, BuiltApply};
use crate::device::Inner;
use crate::lock;
use crate::memos::{Prepared, Variant};

/// Which code of a variant a launch asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    /// The code with the narrowest indices that serve the launch.
    Fitting,
    /// The same, for a config that came from the disk cache.
    Remembered,
    /// The code with 64-bit indices, which serves any size.
    Widest,
    /// As `Fitting`, for a candidate that is not worth compiling if it has more instructions than this.
    Trial(usize),
}

impl Inner {
    /// Prepares a launch whose symbols have these values, compiling if need be.
    pub(super) fn prepare(
        &self,
        variant: &Arc<Variant>,
        values: &[i64],
        demand: Demand,
    ) -> Result<Prepared> {
        let arguments = variant.facts.reduce(values);
        let mut widths = variant.widths(&arguments)?;
        if demand == Demand::Widest {
            widths.fill(IndexWidth::Wide);
        }
        let build = || self.build(variant, &widths, demand);
        Prepared::new(variant, &variant.load(&widths, build)?, &arguments)
    }

    pub(super) fn variant(
        &self,
        trace: &Arc<Trace>,
        facts: &Facts,
        config: &ConfigValues,
    ) -> Arc<Variant> {
        let key = (trace.hash, facts.clone(), config.clone());
        self.memos.variants.get(&key).unwrap_or_else(|| {
            self.make_room();
            self.memos.variants.insert(key, Variant::new(trace, facts, config))
        })
    }

    /// At the limit on modules, unloads the variants that no launch has chosen, and if that frees too
    /// little, all of them. Plans and graphs keep theirs loaded.
    fn make_room(&self) {
        let variants = &self.memos.variants;
        let limit = self.settings.max_modules;
        if variants.count() >= limit {
            variants.remove_if(|variant| Arc::strong_count(variant) == 1);
            if variants.count() >= limit - limit / 4 {
                tracing::debug!(limit, "unloading every variant");
                self.memos.launches.clear();
                variants.clear();
            }
        }
    }

    fn build(
        &self,
        variant: &Variant,
        widths: &[IndexWidth],
        demand: Demand,
    ) -> Result<Arc<[BuiltApply]>> {
        let Variant { trace, programs, config, .. } = variant;
        let line_info = self.settings.line_info;
        let source = Source {
            name: &trace.name,
            programs,
            widths,
            settings: config.settings,
            line_info,
            max_instructions: if let Demand::Trial(most) = demand { Some(most) } else { None },
        };
        // Lines can move without changing the trace's hash.
        let key = (!line_info).then(|| self.code_key(variant, source));
        let built = self.backend.build(&Build { source, cache: &self.cache, key })?;
        self.count(&built, demand);
        tracing::debug!(kernel = trace.name, config = %config.config(trace), built.cached, "built");
        if let Some(folder) = &self.settings.dump_dir {
            self.dump(folder, variant, widths, self.gpu_code(source)?).map_err(|cause| {
                error!(Setting, "NINETOOTH_DUMP: cannot write to {}: {cause}", folder.display())
            })?;
        }
        Ok(built.applies.into())
    }

    /// Hashes everything that the code of a variant depends on.
    fn code_key(&self, variant: &Variant, source: Source<'_>) -> Hash {
        // Every field is named, so that a new input of the compiler cannot be left out by accident. The name
        // and the programs follow from the trace, the facts and the block sizes.
        let Source { name: _, programs: _, widths, settings, line_info: _, max_instructions: _ } =
            source;
        let description = self.backend.description();
        Hash::of(&[
            COMPILER.to_owned(),
            variant.trace.hash.to_string(),
            variant.facts.to_string(),
            format!("{:?} {settings:?} {widths:?}", variant.config.tunables),
            format!("{} {}", description.target, description.shared_limit()),
            description.identity(),
            format!("checked: {}", self.settings.check),
        ])
    }

    fn count(&self, built: &Built, demand: Demand) {
        // The CPU has no machine code to cache, so rebuilding a cached winner is not counted as a compile.
        let is_cpu = self.backend.description().target == Target::Cpu;
        let rebuilt = is_cpu && demand == Demand::Remembered;
        let mut counters = lock(&self.counters);
        counters.from_cache += u64::from(built.cached);
        counters.compiled += u64::from(!built.cached && !rebuilt);
        counters.lowered += u64::from(built.ptx.is_some());
    }

    /// Writes a variant's IR, plans and PTX into the folder that `NINETOOTH_DUMP` names.
    fn dump(
        &self,
        folder: &Path,
        variant: &Variant,
        widths: &[IndexWidth],
        code: Option<GpuCode>,
    ) -> io::Result<()> {
        let trace = &variant.trace;
        let config = variant.config.config(trace);
        let specialised: String = variant.programs.iter().map(ToString::to_string).collect();
        let ir = format!("{trace}\nfor {config}, with {widths:?} indices\n{specialised}");
        let is_safe = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
        let name: String = trace.name.chars().filter(is_safe).take(64).collect();
        let hash = Hash::of(&[&ir, &self.backend.description().identity()]);
        let path = folder.join(format!("{name}-{hash}"));
        fs::create_dir_all(folder)?;
        fs::write(path.with_extension("ir"), ir)?;
        let Some(GpuCode { applies, module }) = code else { return Ok(()) };
        let plans = applies.iter().map(|apply| format!("{}\n{}", apply.plan, apply.plan.program()));
        fs::write(path.with_extension("plan"), plans.collect::<Vec<_>>().join("\n"))?;
        fs::write(path.with_extension("ptx"), module.text)
    }

    /// Compiles a variant again, for the plans that a backend does not keep. `None` on the CPU.
    fn gpu_code(&self, source: Source<'_>) -> Result<Option<GpuCode>> {
        let description = self.backend.description();
        let Target::Gpu(arch) = description.target else { return Ok(None) };
        source.for_gpu(arch, description.shared_limit()).map(Some)
    }
}
