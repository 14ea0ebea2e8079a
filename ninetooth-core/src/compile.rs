//! The only driver of the compiler: from specialised programs to what a device runs.

use std::sync::Arc;

use crate::config::{ConfigValues, LaunchSettings};
use crate::gpu::plan::{KernelPlan, Schedule};
use crate::gpu::thread::{Kernel, verify};
use crate::gpu::{emit, ptx};
use crate::ir::{IndexWidth, Program};
use crate::passes::{
    Exchange, MemoryOrder, adds_few_large_sums, in_series, jam, legalise, narrow_repeated_loads,
    pair_iterations, split_k, spread,
};
use crate::specialise::{Binding, Facts, specialise};
use crate::target::{Feature, WARP};
use crate::trace::Trace;
use crate::{Arch, Result, Site, Target, ensure};

/// Bytes of parameters that every driver accepts.
const PARAMETER_BYTES: usize = 4096;

/// A thread of an `apply` that does not set the warps has at most this many elements of a tile, if more warps help.
const MOST_ELEMENTS_PER_THREAD: usize = 64;

/// So many consumer warps leave no registers for a block of the next launch.
const FILLING_WARPS: usize = 8;

/// The warps of a step that is [throttled](is_throttled).
const THROTTLED_WARPS: usize = 16;

/// What a kernel launches with a config: one program for each `apply`, or several for one that is split. A setting
/// that the programs do not allow is ignored.
pub fn programs(trace: &Trace, facts: &Facts, config: &ConfigValues) -> Vec<Program> {
    let LaunchSettings { splits, wave, unroll, jam: jammed, spread: blocks, fold, serial, .. } =
        config.settings;
    let whole = specialise(trace, facts, &config.tunables);
    let shared_out = match (blocks, splits) {
        (1, 1) => None,
        (1, _) if trace.has_dot() => split_k(&whole, splits, wave),
        (1, _) => spread(&whole, splits, Exchange::Launches),
        _ => spread(&whole, blocks, Exchange::Cluster),
    };
    let restructure = |program: Program| {
        let ordered = MemoryOrder::of(&program).and_then(|order| order.follow(fold));
        let program = in_series(ordered.unwrap_or(program), serial);
        let program = (jammed > 1).then(|| jam(&program)).flatten().unwrap_or(program);
        if unroll > 1 { pair_iterations(&program) } else { program }
    };
    let programs = shared_out.unwrap_or_else(|| whole.into_iter().map(restructure).collect());
    programs.into_iter().map(narrow_repeated_loads).collect()
}

/// The warps of each program. Those with `dot`s, or else the largest tile, have the config's. Any other has as near to
/// that as leaves no thread idle or overfull.
pub fn warps_of_each(programs: &[Program], settings: LaunchSettings) -> Vec<usize> {
    let warps = settings.warps;
    let weight = |program: &Program| match program.function.has_dot() {
        true => usize::MAX,
        false => program.function.largest_tile(),
    };
    let weights: Vec<_> = programs.iter().map(weight).collect();
    let own = |(place, &tile): (usize, &usize)| {
        let filled_by = |elements: usize| (tile / WARP / elements).clamp(1, 32).next_power_of_two();
        match Some(&tile) == weights.iter().max() {
            true => warps,
            false if is_throttled(programs, place, settings) => THROTTLED_WARPS.min(filled_by(1)),
            false => warps.clamp(filled_by(MOST_ELEMENTS_PER_THREAD), filled_by(1)),
        }
    };
    weights.iter().enumerate().map(own).collect()
}

/// Whether a multiprocessor should take only two blocks of a program. The blocks of the second step of split-K start
/// wherever the first ends, and would otherwise all gather on the multiprocessors that finish first.
fn is_throttled(programs: &[Program], place: usize, settings: LaunchSettings) -> bool {
    settings.warps >= FILLING_WARPS && adds_few_large_sums(programs, place, settings.splits)
}

/// One variant of a kernel, to be compiled.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub name: &'a str,
    /// As from [`programs`].
    pub programs: &'a [Program],
    pub widths: &'a [IndexWidth],
    pub settings: LaunchSettings,
    /// Whether the PTX names the user's lines.
    pub line_info: bool,
    /// GPU code that is longer is refused, before the driver spends seconds on it.
    pub max_instructions: Option<usize>,
}

/// The code of a variant for a GPU.
pub struct GpuCode {
    pub applies: Vec<CompiledApply>,
    pub module: ptx::Module,
}

pub struct CompiledApply {
    pub plan: KernelPlan,
    pub kernel: Kernel,
}

impl Source<'_> {
    /// The programs that the CPU executor interprets.
    pub fn for_cpu(self) -> Vec<Program> {
        self.programs
            .iter()
            .map(|program| legalise(program, Target::Cpu, &IndexWidth::Wide))
            .collect()
    }

    /// Fails if a block would need over `shared_limit` bytes of shared memory.
    pub fn for_gpu(self, arch: Arch, shared_limit: usize) -> Result<GpuCode> {
        let compile = |(place, warps): (usize, usize)| {
            let (program, width) = (&self.programs[place], &self.widths[place]);
            let program = legalise(program, Target::Gpu(arch), width);
            let schedule = Schedule::new(program, arch, width.clone());
            let settings = LaunchSettings { warps, ..self.settings };
            let mut plan = KernelPlan::new(schedule, settings, shared_limit)?;
            if arch.has(Feature::DependentLaunch)
                && is_throttled(self.programs, place, self.settings)
            {
                plan.limit_to_two_blocks();
            }
            CompiledApply::new(plan)
        };
        let warps = warps_of_each(self.programs, self.settings);
        let applies = warps.into_iter().enumerate().map(compile);
        let applies = applies.collect::<Result<Vec<_>>>()?;
        let kernels: Vec<_> = applies.iter().map(|apply| &apply.kernel).collect();
        let instructions: usize = kernels.iter().map(|kernel| kernel.instructions.len()).sum();
        let most = self.max_instructions.unwrap_or(usize::MAX);
        ensure!(instructions <= most, Config, "the config has over {most} instructions");
        let module = ptx::print(self.name, &kernels, arch, self.line_info);
        Ok(GpuCode { applies, module })
    }
}

impl CompiledApply {
    fn new(mut plan: KernelPlan) -> Result<CompiledApply> {
        let mut emitted = emit::emit(&plan);
        // Temporaries may displace epilogue buffers. Their own size does not depend on those.
        if plan.reserve(emitted.temporaries)? {
            emitted = emit::emit(&plan);
        }
        ensure!(
            emitted.temporaries == plan.temporaries,
            Internal,
            "the temporaries depend on the map of shared memory"
        );
        let kernel = emitted.kernel;
        debug_assert_eq!(verify(&kernel), Ok(()));
        let parameter_bytes =
            8 * kernel.interface.parameters.len() + 128 * kernel.interface.maps.len();
        ensure!(
            parameter_bytes <= PARAMETER_BYTES,
            Config,
            "the kernel needs over {PARAMETER_BYTES} bytes of parameters"
        );
        Ok(CompiledApply { plan, kernel })
    }
}

impl GpuCode {
    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.applies.iter().map(|apply| &apply.kernel)
    }
}

/// One launch, compiled for a GPU, with all that led to its code: what is explained and exported.
pub struct Compiled {
    pub trace: Arc<Trace>,
    /// With the facts that the code assumes.
    pub binding: Binding,
    pub config: ConfigValues,
    pub arch: Arch,
    /// Specialised, and not yet legalised.
    pub programs: Vec<Program>,
    pub code: GpuCode,
}

impl Compiled {
    /// `width` is by default the least that the launch needs.
    pub fn new(
        trace: &Arc<Trace>,
        binding: &Binding,
        config: &ConfigValues,
        (arch, shared_limit): (Arch, usize),
        width: Option<IndexWidth>,
    ) -> Result<Compiled> {
        let arguments = binding.facts.reduce(&binding.values);
        let programs = programs(trace, &binding.facts, config);
        let width_of = |program: &Program| {
            let needed = IndexWidth::needed(&program.index_maps(), &arguments)?;
            Ok(width.clone().unwrap_or(needed))
        };
        let widths = programs.iter().map(width_of).collect::<Result<Vec<_>>>()?;
        let source = Source {
            name: &trace.name,
            programs: &programs,
            widths: &widths,
            settings: config.settings,
            line_info: false,
            max_instructions: None,
        };
        let code = source.for_gpu(arch, shared_limit)?;
        Ok(Compiled {
            trace: trace.clone(),
            binding: binding.clone(),
            config: config.clone(),
            arch,
            programs,
            code,
        })
    }

    /// Where the user wrote the `apply` that one of its programs comes from.
    pub fn site(&self, program: usize) -> Site {
        self.trace.applies[self.programs[program].apply].site
    }

    /// The most shared memory that a block of any of its kernels has.
    pub fn shared_bytes(&self) -> usize {
        self.code.kernels().map(|kernel| kernel.interface.shared_bytes).max().unwrap_or(0)
    }
}
