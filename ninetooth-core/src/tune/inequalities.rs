//! The inequalities that cut the space: the user's, and those that each tile and `dot` implies.

use super::{PROBE_WARPS, Space};
use crate::arrange::Requirement;
use crate::config::{self, Setting};
use crate::element::Operator;
use crate::gpu::plan::registers;
use crate::ir::{Block, Function, Op, Value};
use crate::specialise::names_tunable;
use crate::symbolic::{Expr, Var};
use crate::target::{Feature, WARP};
use crate::trace::TracedApply;
use crate::{Target, limits};

/// The multiplications of one `dot` that a thread's code may spell out.
const UNROLLED: i64 = 1 << 15;

#[derive(Clone)]
pub struct Inequality {
    pub requirement: Requirement,
    /// As it reads when it holds.
    pub text: String,
    /// The place of the last value of a config that it names.
    pub last: usize,
    /// Whether it limits the size of a tile, and so says nothing of a program that is spread over blocks.
    pub bounds_a_tile: bool,
}

impl Space<'_> {
    pub(super) fn derive_inequalities(&mut self) {
        let trace = self.trace;
        for requirement in
            trace.requirements.iter().filter(|requirement| names_tunable(&requirement.holds))
        {
            let derived = || format!("{} >= 0", trace.show(&requirement.holds));
            self.add(requirement.clone(), requirement.text.clone().unwrap_or_else(derived));
        }
        for apply in &trace.applies {
            let first = self.inequalities.len();
            self.bound_tiles(apply);
            self.inequalities[first..].iter_mut().for_each(|bound| bound.bounds_a_tile = true);
            if self.machine.target != Target::Cpu {
                self.bound_dots(apply);
                self.bound_stages(apply);
            }
            let programs = apply.grid.iter().product();
            let limit = limits::PROGRAMS;
            let grid = words("a grid of ")
                .shape(&apply.grid)
                .words(&format!(" has over {limit} programs"));
            self.bound(apply, &programs, &limit.into(), grid);
        }
    }

    fn bound_tiles(&mut self, apply: &TracedApply) {
        let function = &apply.function;
        let has_wgmma =
            matches!(self.machine.target, Target::Gpu(arch) if arch.has(Feature::Wgmma));
        let is_accumulator = |shape: &Vec<Expr>| {
            function.statements().into_iter().any(|statement| {
                matches!(statement.op, Op::Dot { .. })
                    && function.ty(statement.results[0]).shape == *shape
            })
        };
        let domains =
            function.statements().into_iter().filter_map(|statement| function.domain(statement));
        let mut shapes: Vec<_> = domains.map(|ty| &ty.shape).collect();
        shapes.sort_unstable();
        shapes.dedup();
        for shape in shapes {
            // A `wgmma` needs few registers beside its accumulator, and a larger one may save a GEMM its last wave.
            let is_roomy = has_wgmma && is_accumulator(shape);
            let most = self.machine.max_tile + if is_roomy { self.machine.max_tile / 4 } else { 0 };
            let elements: Expr = shape.iter().product();
            let tile = words("a tile of ").shape(shape).words(" has ").value(&elements);
            let advice =
                format!(" elements, and this device allows {most}: loop over smaller tiles");
            self.bound(apply, &elements, &most.into(), tile.clone().words(&advice));
            if self.machine.target != Target::Cpu {
                let share = most / PROBE_WARPS;
                let advice = format!(" elements, and the registers of one warp hold {share}");
                self.bound(
                    apply,
                    &elements,
                    &(self.setting(Setting::Warps) * share),
                    tile.words(&advice),
                );
            }
            self.tiles.push(elements);
        }
    }

    fn bound_dots(&mut self, apply: &TracedApply) {
        let function = &apply.function;
        let threads = self.setting(Setting::Warps) * WARP as i64;
        for statement in function.statements() {
            let Op::Dot { operands: [left, _, accumulator], .. } = statement.op else { continue };
            let shape = &function.ty(accumulator).shape;
            let needed = bytes(function, accumulator).floor_div(4);
            let failure = words("an accumulator of ")
                .shape(shape)
                .words(" needs ")
                .value(&needed)
                .words(" registers, and ");
            for limit in registers::accumulator_limits(&threads) {
                self.bound(
                    apply,
                    &needed,
                    &limit,
                    failure.clone().value(&limit).words(" are free"),
                );
            }
            let work = &shape[0] * &shape[1] * &function.ty(left).shape[1];
            let advice =
                format!(" multiplications, and a thread makes at most {UNROLLED}: loop over K");
            self.bound(
                apply,
                &work,
                &(&threads * UNROLLED),
                words("a `dot` has ").value(&work).words(&advice),
            );
        }
    }

    /// A necessary condition on the pipelines, which needs no plan. The plan has the last word.
    fn bound_stages(&mut self, apply: &TracedApply) {
        let function = &apply.function;
        let loops = function
            .statements()
            .into_iter()
            .filter(|statement| matches!(statement.op, Op::For { .. }));
        let mut loads: Vec<_> =
            loops.flat_map(|statement| statement.op.blocks()).flat_map(loaded_operands).collect();
        loads.sort_unstable();
        loads.dedup();
        let needed = loads.into_iter().map(|load| bytes(function, load)).sum::<Expr>()
            * self.setting(Setting::Stages);
        let limit = self.machine.shared_limit as i64;
        let advice = format!(" bytes of shared memory, and the device has {limit}");
        self.bound(
            apply,
            &needed,
            &limit.into(),
            words("the config needs ").value(&needed).words(&advice),
        );
    }

    /// The symbol of a setting, or 1 if the kernel does not have it.
    fn setting(&self, setting: Setting) -> Expr {
        let symbol = |index| Expr::symbol(Var::Tunable(self.trace.tunables.len() + index), 1, 32);
        self.settings.iter().position(|&known| known == setting).map_or(1.into(), symbol)
    }

    /// An expression in the names that the user gave, and those of the settings.
    fn show(&self, expr: &Expr) -> String {
        let names = config::names(self.trace, &self.settings);
        expr.text(&|var| match var {
            Var::Argument(index) => self.trace.signature.symbols[index].name.clone(),
            Var::Tunable(index) => names[index].to_owned(),
            other => other.to_string(),
        })
    }

    fn bound(&mut self, apply: &TracedApply, size: &Expr, limit: &Expr, failure: Requirement) {
        let requirement = failure.that(limit - size).at(Some(apply.site));
        let known =
            self.inequalities.iter().any(|known| known.requirement.holds == requirement.holds);
        if !known && !requirement.holds.is_non_negative() {
            self.add(requirement, format!("{} <= {}", self.show(size), self.show(limit)));
        }
    }

    fn add(&mut self, requirement: Requirement, text: String) {
        let mut last = 0;
        requirement.holds.for_each_var(&mut |var| {
            last = if let Var::Tunable(index) = var { last.max(index) } else { last }
        });
        self.inequalities.push(Inequality { requirement, text, last, bounds_a_tile: false });
    }
}

fn words(words: &str) -> Requirement {
    Requirement::new(0.into(), words)
}

fn bytes(function: &Function, value: Value) -> Expr {
    function.ty(value).shape.iter().product::<Expr>() * function.ty(value).dtype.size() as i64
}

/// The loads of a block that are operands of its `dot`s, but for their edges and orientation.
fn loaded_operands(block: &Block) -> Vec<Value> {
    let source = |mut value: Value| loop {
        match &block.statements.iter().find(|statement| statement.results == [value])?.op {
            Op::Load(_) => return Some(value),
            Op::Map(Operator::Select, operands) => value = operands[1],
            Op::Remap(source, _) => value = *source,
            _ => return None,
        }
    };
    let operands = block.statements.iter().flat_map(|statement| match &statement.op {
        Op::Dot { operands, .. } => &operands[..2],
        _ => &[],
    });
    operands.copied().filter_map(source).collect()
}
