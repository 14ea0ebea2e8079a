//! Ahead-of-time export: chooses and compiles the variants that `ninetooth_core::export` writes as C.

use std::cmp::Reverse;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use ninetooth_core::config::ConfigValues;
use ninetooth_core::export::{self, Files};
use ninetooth_core::ir::IndexWidth;
use ninetooth_core::specialise::Binding;
use ninetooth_core::tune::{Machine, Space};
use ninetooth_core::{Arch, Compiled, ErrorKind, Result, commas, ensure, error};

use super::tuner::problem;
use crate::mode::{Inspected, Mode};
use crate::{Cache, Device, Tuned};

/// A kernel on its way to becoming a C function, which needs only the NVIDIA driver. No GPU is needed to
/// make one, and the same samples and cache give the same bytes.
pub struct Export {
    name: String,
    targets: Vec<Arch>,
    configs: Vec<Tuned>,
    samples: Vec<Sample>,
}

/// One launch on one target.
struct Sample {
    arch: Arch,
    machine: Machine,
    launch: Inspected,
}

/// A variant that a sample asks for.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    binding: &'a Binding,
    /// Whether it is the fallback for any sizes, strides and alignment.
    general: bool,
    /// The most shared memory that it may use.
    shared_limit: usize,
}

/// The files of an [`Export`]: `NAME.h`, `NAME.c`, which holds all the code, and each PTX module.
pub struct Exported(Files);

impl Export {
    /// Starts an export for targets such as `"sm_80"` and `"sm_90a"`. The function is called `nt_NAME`. It
    /// takes its tuned configs from [`Cache::from_env`].
    pub fn new(name: &str, targets: &[impl AsRef<str>]) -> Result<Export> {
        export::check_name(name)?;
        ensure!(!targets.is_empty(), Argument, "an export needs a target, such as sm_90a");
        let targets =
            targets.iter().map(|target| target.as_ref().parse()).collect::<Result<_>>()?;
        let configs = Cache::from_env()?.configs().unwrap_or_default();
        Ok(Export { name: name.to_owned(), targets, configs, samples: Vec::new() })
    }

    /// Replaces the tuned configs that it chooses from, for example with another cache's, or with none.
    #[must_use]
    pub fn configs(self, configs: Vec<Tuned>) -> Export {
        Export { configs, ..self }
    }

    /// Adds variants for calls that are like a sample. `launch` must make one launch, on tensors of the
    /// [offline](Device::offline) device that it is given. That gives one variant for the sample's facts and
    /// sizes, and one for any. If some GPUs that would run a target's code have too little shared memory for
    /// a variant, a smaller one is added for them.
    pub fn sample(mut self, mut launch: impl FnMut(&Device) -> Result<()>) -> Result<Export> {
        for &arch in &self.targets {
            let device = Device::offline(&arch.to_string())?;
            let launches = Mode::Inspect.during(&device, || launch(&device))?.inspected;
            let [launch] = <[_; 1]>::try_from(launches).map_err(|launches| {
                let names = commas(launches.iter().map(|launch| &launch.variant.trace.name));
                error!(
                    Argument,
                    "a sample must launch one kernel, with outputs that are not empty, \
                     and this launches [{names}]"
                )
            })?;
            let trace = &launch.variant.trace;
            ensure!(
                trace.log.is_none(),
                Argument,
                "`{}` has a `kernel_print!` or a `kernel_assert!`, which an exported function has no \
                 way to report: remove it, or put it behind a `#[constexpr]` flag",
                trace.name
            );
            self.samples.push(Sample { arch, machine: device.0.machine()?, launch });
        }
        Ok(self)
    }

    /// Writes the C. All samples must have the same parameters, element types and ranks.
    pub fn finish(mut self) -> Result<Exported> {
        ensure!(!self.samples.is_empty(), Argument, "an export needs a sample");
        self.configs.sort_by(|a, b| a.device.cmp(&b.device));
        // Samples that share a variant get the config of the largest.
        self.samples.sort_by_cached_key(|Sample { launch, .. }| {
            Reverse((launch.binding.scale(&launch.variant.trace), launch.binding.values.clone()))
        });
        let mut variants = Vec::new();
        for sample in &self.samples {
            let exact = &sample.launch.binding;
            let general =
                Binding { facts: exact.general(&sample.launch.variant.trace), ..exact.clone() };
            for (binding, general) in [(exact, false), (&general, true)] {
                let wanted = Wanted { binding, general, shared_limit: sample.machine.shared_limit };
                self.add_variant(&mut variants, sample, wanted)?;
                // The target may also be the best for GPUs with less shared memory. If no config fits
                // those, as a pinned one may not, the launcher says so there.
                let shared_limit = sample.arch.least_shared_limit_among(&self.targets);
                match self.add_variant(&mut variants, sample, Wanted { shared_limit, ..wanted }) {
                    Err(error) if error.kind() == ErrorKind::Config => {}
                    outcome => outcome?,
                }
            }
        }
        export::files(&self.name, variants).map(Exported)
    }

    /// Compiles a variant, unless one of `variants` already serves.
    fn add_variant(
        &self,
        variants: &mut Vec<export::Variant>,
        sample: &Sample,
        wanted: Wanted<'_>,
    ) -> Result<()> {
        if !sample.is_served(wanted, variants)? {
            variants.push(sample.compile(wanted, &self.configs)?);
        }
        Ok(())
    }
}

impl Sample {
    fn is_served(&self, wanted: Wanted<'_>, variants: &[export::Variant]) -> Result<bool> {
        let Wanted { binding, general, shared_limit } = wanted;
        let trace = &self.launch.variant.trace;
        let space = Space::new(trace, binding, self.machine, &self.launch.pinned)?;
        let serves = |variant: &export::Variant| {
            let compiled = &variant.compiled;
            compiled.arch == self.arch
                && compiled.trace.hash == trace.hash
                && compiled.binding.facts == binding.facts
                && variant.general == general
                && (general || compiled.binding.buckets(trace) == binding.buckets(trace))
                && space.contains(&compiled.config)
                && compiled.shared_bytes() <= shared_limit
        };
        Ok(variants.iter().any(serves))
    }

    /// Compiles the first config that fits: a tuned one if there is any, or else the cost model's.
    fn compile(&self, wanted: Wanted<'_>, tuned: &[Tuned]) -> Result<export::Variant> {
        let Wanted { binding, general, shared_limit } = wanted;
        let trace = &self.launch.variant.trace;
        let machine = Machine { shared_limit, ..self.machine };
        let space = Space::new(trace, binding, machine, &self.launch.pinned)?;
        let space = if general { space.unsplit() } else { space };
        let mut timed = self.tuned_configs(binding, tuned);
        timed.retain(|config| space.contains(config));
        let guessed = if general || shared_limit < self.machine.shared_limit {
            space.ranked()?.into_iter().map(|ranked| ranked.config).collect()
        } else {
            vec![self.launch.variant.config.clone()]
        };
        let width = general.then_some(IndexWidth::Wide);
        let mut refusal = error!(Config, "the kernel has no config");
        for (index, config) in timed.iter().chain(&guessed).enumerate() {
            match Compiled::new(trace, binding, config, (self.arch, shared_limit), width.clone()) {
                Ok(compiled) => {
                    let tuned = index < timed.len();
                    let scalars = self.launch.words.clone();
                    return Ok(export::Variant { compiled, general, tuned, scalars });
                }
                Err(error) if error.kind() == ErrorKind::Config => refusal = error,
                Err(error) => return Err(error),
            }
        }
        Err(refusal)
    }

    /// The configs that were tuned for this problem, on any model of GPU that has this target.
    fn tuned_configs(&self, binding: &Binding, tuned: &[Tuned]) -> Vec<ConfigValues> {
        let Inspected { variant, pinned, .. } = &self.launch;
        let is_for_problem = |tuned: &&Tuned| {
            let hash = problem(&variant.trace, binding, pinned, self.machine.target, &tuned.device);
            tuned.problem == hash.to_string()
        };
        let matching = tuned.iter().filter(is_for_problem);
        matching.filter_map(|tuned| ConfigValues::of(&tuned.config, &variant.trace)).collect()
    }
}

impl Exported {
    /// The function's full name, which ends in a hash of its code. The header also calls it `nt_NAME`.
    pub fn symbol(&self) -> &str {
        &self.0.symbol
    }

    /// The name and the text of each file.
    pub fn files(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.files.iter().map(|(name, text)| (name.as_str(), text.as_str()))
    }

    /// Writes the files into a folder, which is made if need be. No file is replaced until all have been
    /// written.
    pub fn write(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let write_temporary = |(name, text): (&str, &str)| -> io::Result<_> {
            let mut file =
                tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
            file.write_all(text.as_bytes()).map(|()| (file.into_temp_path(), folder.join(name)))
        };
        let write = || -> io::Result<()> {
            fs::create_dir_all(folder)?;
            let temporaries = self.files().map(write_temporary).collect::<io::Result<Vec<_>>>()?;
            temporaries.into_iter().try_for_each(|(file, path)| Ok(file.persist(path)?))
        };
        write().map_err(|cause| error!(Argument, "cannot write to {}: {cause}", folder.display()))
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Export").field(&self.name).finish()
    }
}

impl fmt::Debug for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exported").field(&self.symbol()).finish()
    }
}
