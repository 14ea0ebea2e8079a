//! Explains a launch: reads its plans into a [`report`], whose text leads with what a user can change.

pub mod report;
pub mod space;
mod text;

use std::time::Duration;

pub use report::Prose;

use crate::config::Config;
use crate::gpu::plan::{KernelPlan, Narrowed, accessed};
use crate::ir::{Home, IndexWidth, Op, Statement};
use crate::symbolic::Var;
use crate::target::WARP;
use crate::tune::{Bound, Machine};
use crate::{Compiled, Site, commas};
use report::{Access, Apply, Buffer, Dot, Launch, Refusal};

/// What the driver's compiler made of a kernel: its registers, and whether it spills.
pub type Allocation = Option<(usize, bool)>;

/// A report without code, as the CPU has.
pub fn launch(kernel: &str, config: Config, prose: Prose) -> Launch {
    let (warnings, applies, time, bound) = Default::default();
    Launch { kernel: kernel.to_owned(), config, warnings, applies, time, bound, prose }
}

/// Adds the code for a GPU to a report.
pub fn add_code(
    launch: &mut Launch,
    compiled: &Compiled,
    machine: &Machine,
    allocations: &[Allocation],
) {
    let arguments = compiled.binding.facts.reduce(&compiled.binding.values);
    for (index, (apply, program)) in
        compiled.code.applies.iter().zip(&compiled.programs).enumerate()
    {
        let plan = &apply.plan;
        let reader = Reader { compiled, plan, site: compiled.site(index) };
        let statements = plan.program().function.statements();
        let regions = plan.shared_regions(&|tensor| reader.tensor_name(tensor));
        launch.applies.push(Apply {
            location: reader.site,
            programs: program.count(&arguments) as usize,
            index_bits: if plan.schedule.width == IndexWidth::Narrow { 32 } else { 64 },
            mixes_widths: matches!(plan.schedule.width, IndexWidth::Mixed(_)),
            threads: WARP * plan.outline.block_warps,
            registers: allocations[index].map(|(registers, _)| registers),
            spills: allocations[index].map(|(_, spills)| spills),
            refusals: distinct(reader.refusals()),
            dots: distinct(statements.iter().filter_map(|statement| reader.dot(statement))),
            accesses: distinct(statements.iter().filter_map(|statement| reader.access(statement))),
            shared_bytes: plan.shared_bytes(),
            buffers: regions
                .into_iter()
                .map(|region| Buffer { name: region.name, bytes: region.bytes })
                .collect(),
            roles: plan.roles(),
            estimated_registers: plan.estimated_registers(),
            register_budget: plan.outline.register_budget(),
            work: Bound::of(program, &arguments, machine),
        });
    }
    let seconds = launch
        .applies
        .iter()
        .map(|apply| apply.work.memory_time.max(apply.work.compute_time))
        .sum();
    launch.bound = Duration::try_from_secs_f64(seconds).ok();
}

/// Passes copy statements, as when they peel a loop. The user wrote one.
fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

/// Reads one plan, in the user's names.
struct Reader<'a> {
    compiled: &'a Compiled,
    plan: &'a KernelPlan,
    /// Of the `apply`.
    site: Site,
}

impl Reader<'_> {
    fn location(&self, statement: &Statement) -> Site {
        statement.site.unwrap_or(self.site)
    }

    fn tensor_name(&self, tensor: usize) -> String {
        let declared = self.compiled.trace.signature.tensors.get(tensor);
        let added = match self.plan.program().tensors[tensor].home {
            Home::Block => "the block's copy of a table",
            _ if self.compiled.trace.has_dot() => "the partial sums",
            _ => "the partial results",
        };
        declared.map_or(added, |info| &info.name).to_owned()
    }

    fn refusals(&self) -> Vec<Refusal> {
        let statements = self.plan.program().function.statements_by_id();
        let refusals = self.plan.refusals().into_iter().map(|refusal| {
            let statement = statements[&refusal.statement];
            let subject = match (&statement.op, statement.op.access()) {
                (op, Some(access)) => {
                    format!("the {} of {}", operation(op), self.tensor_name(access.tensor))
                }
                (Op::Dot { .. }, _) => "the dot".to_owned(),
                _ => "the loop".to_owned(),
            };
            Refusal {
                location: self.location(statement),
                subject,
                path: refusal.path,
                reason: refusal.reason,
            }
        });
        refusals.collect()
    }

    fn dot(&self, statement: &Statement) -> Option<Dot> {
        let dot = self.plan.dots.get(statement.id)?;
        Some(Dot {
            location: self.location(statement),
            shape: dot.written_shape(),
            kind: dot.kind,
            instruction: dot.instruction(),
            operands: dot.operand_sources(),
        })
    }

    fn access(&self, statement: &Statement) -> Option<Access> {
        let program = self.plan.program();
        let tensor = statement.op.access()?.tensor;
        let is_global = !program.tensors[tensor].is_in_shared_memory();
        let route = self.plan.route(statement).filter(|_| is_global)?;
        let narrowed = |bytes| {
            let count = bytes / program.tensors[tensor].dtype.size();
            Narrowed::of(program, statement, bytes)
                .map(|narrowed| self.reason(&narrowed, bytes, count))
        };
        Some(Access {
            location: self.location(statement),
            operation: operation(&statement.op),
            tensor: self.tensor_name(tensor),
            shape: program.function.ty(accessed(statement)).extents(),
            route,
            narrowed_because: route.vector_bytes().and_then(narrowed),
        })
    }

    /// Why a vector has only `count` elements, which are `bytes` long together.
    fn reason(&self, narrowed: &Narrowed, bytes: usize, count: usize) -> String {
        match narrowed {
            Narrowed::Atomic => "atomics take one element".to_owned(),
            Narrowed::Strided => "no dimension of the tile has a stride of 1".to_owned(),
            Narrowed::Gathered => "its indices are loaded or computed".to_owned(),
            Narrowed::Alignment => {
                format!("the tensor starts at an address that {} does not divide", 2 * bytes)
            }
            Narrowed::Extent(1) => "it is one element".to_owned(),
            Narrowed::Extent(extent) => format!("the tile is {extent} long in memory's direction"),
            Narrowed::Layout => {
                format!("a thread holds only {count} in a row, to suit the tile's other uses")
            }
            Narrowed::Unproved(offset) => {
                let symbols = &self.compiled.trace.signature.symbols;
                let wider = 2 * count as i64;
                let uneven = (symbols.iter().zip(&self.compiled.binding.values).enumerate())
                    .filter(|&(index, (_, value))| {
                        value % wider != 0 && offset.mentions(|var| var == Var::Argument(index))
                    })
                    .map(|(_, (symbol, value))| format!("{} = {value}", symbol.name));
                match commas(uneven) {
                    none if none.is_empty() => {
                        format!("groups of {wider} may be misaligned, or not side by side")
                    }
                    uneven => format!("{wider} does not divide {uneven}"),
                }
            }
        }
    }
}

fn operation(access: &Op) -> &'static str {
    match access {
        Op::Load(_) => "load",
        Op::Store(..) => "store",
        _ => "atomic",
    }
}
