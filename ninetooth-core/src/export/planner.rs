//! The C function that decides whether a variant serves a call, and with which parameters.
//!
//! In that function, `v` holds the values of the trace's symbols. `r` holds those of the
//! specialised code's symbols, as `Facts::reduce` gives them.

use super::Variant;
use super::arithmetic::Body;
use crate::compile::CompiledApply;
use crate::gpu::thread::{Parameter, ParameterSource};
use crate::ir::{Home, IndexWidth, Storage};
use crate::specialise::Fact;
use crate::specialise::names_tunable;
use crate::symbolic::{Expr, Var};
use crate::trace::Source;
use crate::{Compiled, limits};

/// More than the tuner splits a launch into, on any GPU.
const MOST_SPLIT_PROGRAMS: usize = 2048;

struct Planner<'a> {
    compiled: &'a Compiled,
    body: Body,
}

pub fn planner(Variant { compiled, general, .. }: &Variant, number: usize) -> String {
    let mut planner = Planner { compiled, body: Body::new("v") };
    let count = compiled.trace.signature.symbols.len().max(1);
    planner.body.line(format!("int64_t v[{count}] = {{0}}, r[{count}] = {{0}};"));
    planner.body.line("(void)v, (void)r, (void)nearby;");
    planner.bind();
    planner.require();
    planner.body.arguments = "r";
    planner.check_facts();
    if !general {
        planner.bound_partial_sums();
    }
    let addresses = planner.lay_out_scratch();
    for (index, apply) in compiled.code.applies.iter().enumerate() {
        planner.fill_parameters(index, apply, &addresses);
    }
    let head =
        format!("static int plan{number}(const struct argument *a, int nearby, struct plan *plan)");
    format!("{head} {{\n{}    return NINETOOTH_OK;\n}}\n", planner.body.text)
}

impl Planner<'_> {
    fn refuse(&mut self, condition: impl AsRef<str>, status: &str) {
        self.body.line(format!("if ({}) return NINETOOTH_{status};", condition.as_ref()));
    }

    fn field(&self, tensor: usize, field: &str) -> String {
        format!(
            "a[{}].{field}",
            self.compiled.trace.signature.tensors[tensor].parameter.unwrap_or(0)
        )
    }

    /// Emits what `Signature::bind` does.
    fn bind(&mut self) {
        let signature = &self.compiled.trace.signature;
        for (index, symbol) in signature.symbols.iter().enumerate() {
            let value = match symbol.source {
                Source::Parameter(parameter) => format!("(int64_t)a[{parameter}].word"),
                Source::Stride { tensor, axis } => self.field(tensor, &format!("strides[{axis}]")),
                _ => continue,
            };
            self.body.line(format!("v[{index}] = {value};"));
        }
        for &index in &signature.solved {
            let Source::Size { tensor, axis } = signature.symbols[index].source else { continue };
            let (slope, rest) = signature.tensors[tensor].shape[axis]
                .linear_in(Var::Argument(index))
                .unwrap_or_default();
            let slope = self.body.value(&slope);
            let rest = self.body.value(&rest);
            self.body.line(format!(
                "v[{index}] = solve({}, {slope}, {rest});",
                self.field(tensor, &format!("shape[{axis}]"))
            ));
        }
        for (tensor, axis, size) in signature.dimensions() {
            let expected = self.body.value(size);
            self.refuse(
                format!("{} != {expected}", self.field(tensor, &format!("shape[{axis}]"))),
                "BAD_SHAPES",
            );
        }
        for (index, symbol) in signature.symbols.iter().enumerate() {
            if symbol.source != Source::Absent && (symbol.lower > 0 || symbol.upper < limits::SIZE)
            {
                self.refuse(
                    format!("v[{index}] < {} || v[{index}] > {}", symbol.lower, symbol.upper),
                    "BAD_SHAPES",
                );
            }
            if symbol.power_of_two {
                self.refuse(format!("!v[{index}] || v[{index}] & (v[{index}] - 1)"), "BAD_SHAPES");
            }
        }
    }

    /// Emits the checks of requirements. If one that names a block size fails, only this variant is
    /// refused. If any other fails, the call is.
    fn require(&mut self) {
        let Compiled { trace, config, binding, .. } = self.compiled;
        let with_tunables = |holds: &Expr| {
            holds.substitute(&|symbol| match symbol.var {
                Var::Tunable(index) => Some(config.tunables[index].into()),
                _ => None,
            })
        };
        let (of_variant, of_call): (Vec<_>, Vec<_>) = trace
            .requirements
            .iter()
            .map(|requirement| &requirement.holds)
            .partition(|holds| names_tunable(holds));
        for holds in of_call {
            let value = self.body.value(holds);
            self.refuse(format!("{value} < 0"), "BAD_SHAPES");
        }
        let outputs =
            trace.signature.tensors.iter().filter(|info| info.writable && info.parameter.is_some());
        let elements = outputs.map(|info| info.shape.iter().product::<Expr>()).sum();
        let elements = self.body.value(&elements);
        self.body.line(format!("if ({elements} == 0) return NOTHING;"));
        let sizes = trace
            .signature
            .symbols
            .iter()
            .enumerate()
            .filter(|(_, symbol)| !matches!(symbol.source, Source::Stride { .. }));
        for ((index, _), bucket) in sizes.zip(binding.buckets(trace)) {
            self.refuse(format!("nearby && v[{index}] > {bucket}"), "NO_VARIANT");
        }
        for holds in of_variant {
            let value = self.body.value(&with_tunables(holds));
            self.refuse(format!("{value} < 0"), "NO_VARIANT");
        }
    }

    /// Emits what `Binding::satisfies` does.
    fn check_facts(&mut self) {
        let trace = &self.compiled.trace;
        let facts = &self.compiled.binding.facts;
        for (index, fact) in facts.symbols.iter().enumerate() {
            if let Fact::Multiple { unit, low, high } = fact {
                self.body.line(format!(
                    "r[{index}] = lesser(greater(v[{index}] / {unit}, {low}), {high});"
                ));
            }
        }
        for (index, (assumed, symbol)) in
            facts.substitutions(trace).iter().zip(&trace.signature.symbols).enumerate()
        {
            let stepped = match symbol.source {
                Source::Stride { tensor, axis } => {
                    format!(" && {} != 1", self.field(tensor, &format!("shape[{axis}]")))
                }
                _ => String::new(),
            };
            let assumed = self.body.value(assumed);
            self.refuse(format!("v[{index}] != {assumed}{stepped}"), "NO_VARIANT");
        }
        for (tensor, alignment) in facts.alignments.iter().enumerate() {
            if trace.signature.tensors[tensor].parameter.is_some() {
                self.refuse(format!("{} % {alignment}", self.field(tensor, "word")), "NO_VARIANT");
            }
        }
    }

    /// Split-K needs scratch for each program, so larger launches are left to the general variant.
    fn bound_partial_sums(&mut self) {
        let Compiled { programs, config, .. } = self.compiled;
        for program in programs.iter().filter(|program| {
            config.settings.splits > 1 && config.settings.wave == 1 && program.function.has_dot()
        }) {
            let count = self.body.value(&program.grid.iter().product());
            self.refuse(format!("{count} > {MOST_SPLIT_PROGRAMS}"), "NO_VARIANT");
        }
    }

    /// Lays out the scratch tensors in one allocation, and returns a C expression for the address
    /// of every tensor.
    fn lay_out_scratch(&mut self) -> Vec<String> {
        let mut addresses = Vec::new();
        let mut end = "0".to_owned();
        for (tensor, storage) in self.compiled.programs[0].tensors.iter().enumerate() {
            if storage.home != Home::Scratch {
                addresses.push(self.field(tensor, "word"));
                continue;
            }
            addresses.push(format!("plan->scratch + {end}"));
            let bytes = storage.shape.iter().product::<Expr>() * storage.dtype.size() as i64;
            let unit = Storage::SCRATCH_ALIGNMENT as i64;
            let bytes = self.body.value(&(bytes.ceil_div(unit) * unit));
            end = self.body.call("plus", &end, &bytes);
        }
        self.body.line(format!("plan->scratch_bytes = {end};"));
        addresses
    }

    fn fill_parameters(&mut self, index: usize, apply: &CompiledApply, addresses: &[String]) {
        let magnitude = self.body.magnitude(&self.compiled.programs[index].index_maps());
        let most = if apply.plan.schedule.width == IndexWidth::Narrow {
            IndexWidth::NARROW
        } else {
            (1 << 62) - 1
        };
        let programs = self.body.value(&self.compiled.programs[index].grid.iter().product());
        self.refuse(
            format!("{magnitude} >= {most} || {programs} > {}", limits::PROGRAMS),
            "NO_VARIANT",
        );
        if let IndexWidth::Mixed(ceilings) = &apply.plan.schedule.width {
            for (symbol, ceiling) in ceilings.iter().enumerate() {
                self.refuse(format!("r[{symbol}] > {ceiling}"), "NO_VARIANT");
            }
        }
        let spare = self.body.value(&apply.kernel.interface.padding_blocks);
        self.body.line(format!("plan->programs[{index}] = {programs} + {spare};"));
        for (word_index, Parameter { source, class }) in
            apply.kernel.interface.parameters.iter().enumerate()
        {
            let word = match source {
                ParameterSource::Pointer(tensor) => addresses[*tensor].clone(),
                ParameterSource::Scalar(parameter) => format!("a[{parameter}].word"),
                ParameterSource::Index(expr) => self.body.value(expr),
                ParameterSource::Multiplier(divisor) => {
                    format!("multiplier({}, {})", self.body.value(divisor), class.bits())
                }
                ParameterSource::Shift(divisor) => format!("shift({})", self.body.value(divisor)),
                ParameterSource::EarlyRelease => "NINETOOTH_EARLY_RELEASE".to_owned(),
            };
            self.body.line(format!("plan->words[{index}][{word_index}] = {word};"));
        }
    }
}
