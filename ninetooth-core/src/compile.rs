//! The only driver of the compiler: from specialised programs to what a device runs.

use std::sync::Arc;

use crate::config::{ConfigValues, LaunchSettings};
use crate::gpu::plan::{KernelPlan, Schedule};
use crate::gpu::thread::{Kernel, verify};
use crate::gpu::{emit, ptx};
use crate::ir::{IndexWidth, Program};
use crate::passes::{legalise, split_k};
use crate::specialise::{Binding, Facts, specialise};
use crate::trace::Trace;
use crate::{Arch, Result, Site, Target, ensure};

/// Bytes of parameters that every driver accepts.
const PARAMETER_BYTES: usize = 4096;

/// What a kernel launches with a config: one program for each `apply`, or two for one that split-K shares out.
pub fn programs(trace: &Trace, facts: &Facts, config: &ConfigValues) -> Vec<Program> {
    let whole = specialise(trace, facts, &config.tunables);
    split_k(&whole, config.settings.splits).unwrap_or(whole)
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
        self.programs.iter().map(|program| legalise(program, Target::Cpu)).collect()
    }

    /// Fails if a block would need over `shared_limit` bytes of shared memory.
    pub fn for_gpu(self, arch: Arch, shared_limit: usize) -> Result<GpuCode> {
        let compile = |(program, width): (_, &IndexWidth)| {
            let program = legalise(&width.bound(program), Target::Gpu(arch));
            let schedule = Schedule::new(program, arch, width.clone());
            CompiledApply::new(KernelPlan::new(schedule, self.settings, shared_limit)?)
        };
        let applies =
            self.programs.iter().zip(self.widths).map(compile).collect::<Result<Vec<_>>>()?;
        let kernels: Vec<_> = applies.iter().map(|apply| &apply.kernel).collect();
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
        let applies = &self.trace.applies;
        let split = applies.iter().position(|apply| apply.function.has_dot());
        let follows_a_split = self.programs.len() > applies.len() && Some(program) > split;
        applies[program - usize::from(follows_a_split)].site
    }

    /// The most shared memory that a block of any of its kernels has.
    pub fn shared_bytes(&self) -> usize {
        self.code.kernels().map(|kernel| kernel.interface.shared_bytes).max().unwrap_or(0)
    }
}
