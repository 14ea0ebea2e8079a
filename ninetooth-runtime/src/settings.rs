//! A device's settings. Each comes from the builder, or else from the environment, or else is a default.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use ninetooth_core::{Arch, Result, ensure, error};

/// How a kernel's config is chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tune {
    /// Times the cost model's favourites, unless the cache has a result.
    #[default]
    On,
    /// Takes the cost model's choice: no timing, and the same bits on every run.
    Off,
    /// Times every config, unless the cache has the result of doing so.
    Full,
    /// As `On`, but ignores cached results, the probe's too, and replaces them.
    Force,
}

/// Makes a [`Device`](crate::Device) with custom settings, each of which overrides its environment variable.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    device: Option<String>,
    context: Option<Arc<CudaContext>>,
    cache_dir: Option<PathBuf>,
    cache_mib: Option<u64>,
    tune: Option<Tune>,
    dump_dir: Option<PathBuf>,
    arch: Option<String>,
    early_release: Option<bool>,
    max_configs: Option<usize>,
    tuning_mib: Option<u64>,
    max_modules: Option<usize>,
    threads: Option<usize>,
    check: Option<bool>,
    warnings: Option<bool>,
    line_info: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// The first GPU, or the CPU if there is none.
    Best,
    Cpu,
    Cuda(usize),
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub choice: Choice,
    pub context: Option<Arc<CudaContext>>,
    /// `None` if the user has no cache folder.
    pub cache_dir: Option<PathBuf>,
    /// The most bytes that the disk cache may hold.
    pub cache_limit: u64,
    pub tune: Tune,
    pub dump_dir: Option<PathBuf>,
    pub arch: Option<Arch>,
    pub early_release: Option<bool>,
    pub max_configs: Option<usize>,
    /// The most bytes that one tuning may allocate.
    pub tuning_limit: usize,
    pub max_modules: usize,
    pub threads: Option<usize>,
    /// Whether checked mode is on.
    pub check: bool,
    /// Whether likely mistakes in kernels are announced.
    pub warnings: bool,
    pub line_info: bool,
}

impl DeviceBuilder {
    /// `"cpu"`, `"cuda"` or `"cuda:N"`, as `NINETOOTH_DEVICE`. By default the first GPU, else the CPU.
    pub fn device(self, name: &str) -> Self {
        Self { device: Some(name.to_owned()), context: None, ..self }
    }

    /// Runs in one of the application's CUDA contexts. Without this, the GPU's primary context is used.
    pub fn context(self, context: &Arc<CudaContext>) -> Self {
        Self {
            context: Some(context.clone()),
            ..self.device(&format!("cuda:{}", context.ordinal()))
        }
    }

    /// The cache's folder, as `NINETOOTH_CACHE_DIR`.
    pub fn cache_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(path.into()), ..self }
    }

    /// The size that the cache is kept within, as `NINETOOTH_CACHE_MIB`: by default 1,024 MiB.
    pub fn cache_mib(self, mebibytes: u64) -> Self {
        Self { cache_mib: Some(mebibytes), ..self }
    }

    /// How configs are chosen, as `NINETOOTH_TUNE`.
    pub fn tune(self, tune: Tune) -> Self {
        Self { tune: Some(tune), ..self }
    }

    /// A folder that receives each compiled kernel's IR, plan and PTX, as `NINETOOTH_DUMP`.
    pub fn dump_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { dump_dir: Some(path.into()), ..self }
    }

    /// Generates code for an older target than the GPU's, such as `"sm_80"`, as
    /// `NINETOOTH_ARCH`.
    pub fn arch(self, name: &str) -> Self {
        Self { arch: Some(name.to_owned()), ..self }
    }

    /// Whether, from sm_90 on, a kernel lets the next one on its stream start before the one before it has ended, as
    /// `NINETOOTH_EARLY_RELEASE`. By default it does on ninetooth's own streams, and not on
    /// [adopted](crate::Device::adopt_stream) ones, where a foreign kernel that uses programmatic dependent launch
    /// may read before its `griddepcontrol.wait`.
    pub fn early_release(self, enabled: bool) -> Self {
        Self { early_release: Some(enabled), ..self }
    }

    /// The most configs that one tuning times: by default 20 on a GPU, and 6 on the CPU.
    pub fn max_configs(self, count: usize) -> Self {
        Self { max_configs: Some(count), ..self }
    }

    /// The most memory that a tuning may take: by default 8,192 MiB. It never takes more than half of
    /// the free memory. If that is too little, the cost model's choice runs.
    pub fn tuning_mib(self, mebibytes: u64) -> Self {
        Self { tuning_mib: Some(mebibytes), ..self }
    }

    /// The most compiled variants that stay loaded, beside those of plans and graphs: by default 2,048.
    pub fn max_modules(self, count: usize) -> Self {
        Self { max_modules: Some(count), ..self }
    }

    /// The threads that the CPU device runs on: by default, one for each core.
    pub fn threads(self, count: usize) -> Self {
        Self { threads: Some(count), ..self }
    }

    /// Turns checked mode on or off, as `NINETOOTH_CHECK`. In checked mode, launches are much slower, and
    /// report mistakes in a kernel that would otherwise only give wrong results. It is off by default.
    pub fn check(self, enabled: bool) -> Self {
        Self { check: Some(enabled), ..self }
    }

    /// Whether to warn of likely mistakes in a kernel, as `NINETOOTH_WARNINGS`: configs whose results
    /// disagree, and shapes that fit only if a block size equals a size. It is on by default. Each warning is
    /// given once, through `tracing`, or on the standard error if there is no subscriber.
    /// [`Device::explain`](crate::Device::explain) shows them in any case.
    pub fn warnings(self, enabled: bool) -> Self {
        Self { warnings: Some(enabled), ..self }
    }

    /// Whether GPU code names the lines of the kernel's source, for Nsight Compute and compute-sanitizer, as
    /// `NINETOOTH_LINE_INFO`. It is off by default. Tuned configs are shared with code that has none.
    pub fn line_info(self, enabled: bool) -> Self {
        Self { line_info: Some(enabled), ..self }
    }

    /// Fills in what the builder was not given, from the environment or with defaults.
    pub(crate) fn resolve(self) -> Result<Settings> {
        ensure!(self.max_configs != Some(0), Setting, "`max_configs` must be at least 1");
        ensure!(self.max_modules != Some(0), Setting, "`max_modules` must be at least 1");
        let threads = self.threads.unwrap_or(1);
        ensure!(
            (1..=4096).contains(&threads),
            Setting,
            "`threads` is {threads}, and must be in 1..=4096"
        );
        let choice = text_setting(self.device, "NINETOOTH_DEVICE", parse_choice)?;
        let cache_dir = path_setting(self.cache_dir, "NINETOOTH_CACHE_DIR");
        let cache_mib = self.cache_mib.map(|size| size.to_string());
        let cache_limit = text_setting(cache_mib, "NINETOOTH_CACHE_MIB", parse_mebibytes)?;
        let tuning_limit = self.tuning_mib.unwrap_or(8192).saturating_mul(1 << 20);
        Ok(Settings {
            choice: choice.unwrap_or(Choice::Best),
            context: self.context,
            cache_dir: cache_dir.or_else(|| Some(dirs::cache_dir()?.join("ninetooth"))),
            cache_limit: cache_limit.unwrap_or(1 << 30),
            tune: setting(self.tune, "NINETOOTH_TUNE", parse_tune)?.unwrap_or_default(),
            dump_dir: path_setting(self.dump_dir, "NINETOOTH_DUMP"),
            arch: text_setting(self.arch, "NINETOOTH_ARCH", str::parse)?,
            early_release: setting(self.early_release, "NINETOOTH_EARLY_RELEASE", parse_switch)?,
            max_configs: self.max_configs,
            tuning_limit: usize::try_from(tuning_limit).unwrap_or(usize::MAX),
            max_modules: self.max_modules.unwrap_or(2048),
            threads: self.threads,
            check: setting(self.check, "NINETOOTH_CHECK", parse_switch)?.unwrap_or(false),
            warnings: setting(self.warnings, "NINETOOTH_WARNINGS", parse_switch)?.unwrap_or(true),
            line_info: setting(self.line_info, "NINETOOTH_LINE_INFO", parse_switch)?
                .unwrap_or(false),
        })
    }
}

/// The builder's value, or else that of the environment variable. An empty variable counts as not set.
fn setting<T>(
    given: Option<T>,
    variable: &str,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Option<T>> {
    if given.is_some() {
        return Ok(given);
    }
    let text = env::var_os(variable).unwrap_or_default().to_string_lossy().trim().to_lowercase();
    let parsed = (!text.is_empty()).then(|| parse(&text)).transpose();
    parsed.map_err(|error| error!(Setting, "{variable}: {error}"))
}

/// As [`setting`], where the builder's value is a text that must be parsed too.
fn text_setting<T>(
    given: Option<String>,
    variable: &str,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Option<T>> {
    setting(given.as_deref().map(&parse).transpose()?, variable, parse)
}

fn path_setting(given: Option<PathBuf>, variable: &str) -> Option<PathBuf> {
    given.or_else(|| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from))
}

fn parse_choice(name: &str) -> Result<Choice> {
    let ordinal = || name.strip_prefix("cuda:")?.parse().ok();
    match name {
        "cpu" => Ok(Choice::Cpu),
        "cuda" => Ok(Choice::Cuda(0)),
        _ => ordinal()
            .map(Choice::Cuda)
            .ok_or_else(|| error!(Setting, "the device {name:?} is not cpu, cuda or cuda:N")),
    }
}

/// Parses the size of the cache, and converts it to bytes.
fn parse_mebibytes(text: &str) -> Result<u64> {
    let size = text.parse::<u64>().ok().filter(|&size| size > 0);
    size.map(|size| size.saturating_mul(1 << 20))
        .ok_or_else(|| error!(Setting, "the cache's size {text:?} is not a positive number of MiB"))
}

fn parse_switch(name: &str) -> Result<bool> {
    match name {
        "on" | "1" => Ok(true),
        "off" | "0" => Ok(false),
        _ => Err(error!(Setting, "{name:?} is not on or off")),
    }
}

fn parse_tune(name: &str) -> Result<Tune> {
    match name {
        "on" => Ok(Tune::On),
        "off" => Ok(Tune::Off),
        "full" => Ok(Tune::Full),
        "force" => Ok(Tune::Force),
        _ => Err(error!(Setting, "{name:?} is not on, off, full or force")),
    }
}
