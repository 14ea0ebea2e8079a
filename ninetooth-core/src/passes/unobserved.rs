//! Stops masking the rows of an operand that lie past a loaded length, if nothing observes them.
//!
//! In a grouped GEMM, a row of `a` affects only the same row of the result, and the store skips that by the same
//! test. The load may then read the next entry's rows, which TMA does faster than it fills in zeros.
//!
//! The analysis runs backwards. For each value it finds guards outside which none of its elements is observed.

use rustc_hash::FxHashSet;

use crate::ir::{
    Access, Block, Function, Op, Statement, Storage, Value, named_values, names_element,
};
use crate::symbolic::{Expr, Var};

/// `written` says for each tensor whether the program writes it.
pub fn unmask(function: &mut Function, tensors: &[Storage], written: &[bool]) {
    let edges = loaded_edges(function);
    if edges.is_empty() {
        return;
    }
    let mut analysis =
        Analysis { edges, observed: vec![None; function.types.len()], has_changed: true };
    while std::mem::take(&mut analysis.has_changed) {
        analysis.block(&function.body);
    }
    let operands = function.statements().into_iter().flat_map(|statement| match &statement.op {
        Op::Dot { operands, .. } => &operands[..2],
        _ => &[],
    });
    let operands: FxHashSet<_> = operands.copied().collect();
    let Function { types, body } = function;
    let is_direct = |access: &Access| {
        access.coordinates.iter().flat_map(named_values).all(|value| types[value.0].is_single())
    };
    for_each_load(body, &mut |value, access| {
        if operands.contains(&value) && !written[access.tensor] && is_direct(access) {
            widen(access, analysis.of(value), &tensors[access.tensor]);
        }
    });
}

fn for_each_load(block: &mut Block, visit: &mut impl FnMut(Value, &mut Access)) {
    for Statement { results, op, .. } in &mut block.statements {
        match op {
            Op::Load(access) => visit(results[0], access),
            _ => op.blocks_mut().into_iter().for_each(|inner| for_each_load(inner, visit)),
        }
    }
}

/// Puts the tensor's own bounds in the place of some guards.
fn widen(access: &mut Access, needless: &[Expr], storage: &Storage) {
    if access.guards.extract_if(.., |guard| needless.contains(guard)).count() > 0 {
        for (coordinate, size) in access.coordinates.iter().zip(&storage.shape) {
            access.guards.extend([coordinate.clone(), size - coordinate - 1]);
        }
    }
}

/// The guards of writes that differ between elements and depend on loaded scalars, but on nothing in a loop.
fn loaded_edges(function: &Function) -> Vec<Expr> {
    let statements = function.statements();
    let mut in_loops: FxHashSet<Value> = FxHashSet::default();
    for statement in &statements {
        if let Op::For { body, .. } | Op::While { body, .. } = &statement.op {
            in_loops.extend(&body.parameters);
            body.walk(&mut |inner| in_loops.extend(&inner.results));
        }
    }
    let is_edge = |guard: &&Expr| {
        let named = named_values(guard);
        let is_fixed = |value: &Value| function.ty(*value).is_single() && !in_loops.contains(value);
        names_element(guard)
            && !guard.mentions(|var| matches!(var, Var::Counter(_)))
            && !named.is_empty()
            && named.iter().all(is_fixed)
    };
    let writes = statements.iter().filter(|statement| statement.op.writes());
    writes
        .filter_map(|statement| statement.op.access())
        .flat_map(|access| &access.guards)
        .filter(is_edge)
        .cloned()
        .collect()
}

struct Analysis {
    edges: Vec<Expr>,
    /// For each value, guards that hold wherever an element of it is observed. `None` until a use is seen.
    observed: Vec<Option<Vec<Expr>>>,
    has_changed: bool,
}

impl Analysis {
    fn of(&self, value: Value) -> &[Expr] {
        self.observed[value.0].as_deref().unwrap_or_default()
    }

    /// Notes a use that observes a value only where some guards hold.
    fn observe(&mut self, value: Value, guards: Vec<Expr>) {
        let common = match &self.observed[value.0] {
            Some(known) => known.iter().filter(|guard| guards.contains(guard)).cloned().collect(),
            None => guards,
        };
        self.has_changed |= self.observed[value.0].as_ref() != Some(&common);
        self.observed[value.0] = Some(common);
    }

    /// Notes that the elements of `source` are observed through those of `result`, if that is observed at all.
    fn pass(&mut self, result: Value, source: Value, translate: impl Fn(&Expr) -> Option<Expr>) {
        if let Some(guards) = &self.observed[result.0] {
            self.observe(source, guards.iter().filter_map(translate).collect());
        }
    }

    fn pass_each(&mut self, results: &[Value], sources: &[Value]) {
        for (&result, &source) in results.iter().zip(sources) {
            self.pass(result, source, |guard| Some(guard.clone()));
        }
    }

    fn block(&mut self, block: &Block) {
        block.statements.iter().rev().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, Statement { results, op, .. }: &Statement) {
        let across = |axis: usize| {
            move |guard: &Expr| {
                (!guard.mentions(|var| var == Var::Element(axis))).then(|| guard.clone())
            }
        };
        let mut wholly: Vec<_> = op.exprs().into_iter().flat_map(named_values).collect();
        wholly.extend(op.access().and_then(|access| access.mask));
        match op {
            Op::Store(access, value) => self.written(access, &[*value]),
            Op::Atomic(_, access, operands) => self.written(access, operands),
            Op::Map(_, operands) => {
                operands.iter().for_each(|&operand| self.pass_each(results, &[operand]))
            }
            Op::Remap(source, coordinates) => {
                self.pass(results[0], *source, |guard| in_source(guard, coordinates))
            }
            Op::Dot { operands: [left, right, addend], .. } => {
                self.pass(results[0], *left, across(1));
                self.pass(results[0], *right, across(0));
                self.pass_each(results, &[*addend]);
            }
            Op::Reduce { axis, inputs, .. }
            | Op::Scan { axis, inputs, .. }
            | Op::Sort { axis, inputs } => {
                for &result in results {
                    inputs.iter().for_each(|&input| self.pass(result, input, across(*axis)));
                }
                op.blocks().into_iter().for_each(|combine| wholly.extend(&combine.yields));
            }
            Op::For { initial, body, .. } | Op::While { initial, body } => {
                for sources in [initial, &body.yields] {
                    self.pass_each(results, sources);
                    self.pass_each(&body.parameters, sources);
                }
                wholly.extend(body.parameters.first().filter(|_| matches!(op, Op::While { .. })));
            }
            Op::If { condition, then, otherwise } => {
                [then, otherwise]
                    .into_iter()
                    .for_each(|side| self.pass_each(results, &side.yields));
                wholly.push(*condition);
            }
            Op::Constant(_) | Op::Scalar(_) | Op::Index(_) | Op::Test(_) | Op::Load(_) => {}
        }
        wholly.into_iter().for_each(|value| self.observe(value, Vec::new()));
        op.blocks().into_iter().for_each(|block| self.block(block));
    }

    fn written(&mut self, access: &Access, values: &[Value]) {
        let guards: Vec<_> =
            access.guards.iter().filter(|guard| self.edges.contains(guard)).cloned().collect();
        values.iter().for_each(|&value| self.observe(value, guards.clone()));
    }
}

/// A guard on the elements of a remap, as one on those of its source, if each axis that it names is an axis there.
fn in_source(guard: &Expr, coordinates: &[Expr]) -> Option<Expr> {
    let source_axis =
        |var| coordinates.iter().position(|coordinate| coordinate.as_var() == Some(var));
    let is_lost = |var| matches!(var, Var::Element(_)) && source_axis(var).is_none();
    (!guard.mentions(is_lost)).then(|| {
        guard.substitute(&|symbol| match symbol.var {
            Var::Element(_) => Some(Expr::symbol(
                Var::Element(source_axis(symbol.var)?),
                &symbol.lower,
                &symbol.upper,
            )),
            _ => None,
        })
    })
}
