//! Decides, for each tile, the order of its axes in memory and which views of it are allowed.
//!
//! A matrix is kept column-major if its accesses run down its columns, or if its rows are too short
//! for vector loops. Tiles that meet element by element form a group, which has one order.

use ninetooth_core::ir::{Op, Program, Statement, Value, named_values};

use super::view::{Form, LANES};
use super::walk::Axis;

/// Columns that are shorter than this are never worth running along.
const SHORT_COLUMN: usize = 8;

pub struct Placement<'a> {
    program: &'a Program,
    /// For each value.
    column_major: Vec<bool>,
    loosest: Vec<Form>,
}

/// What is known about one group.
#[derive(Clone, Copy, Default)]
struct Evidence {
    /// Its accesses that run down the columns, and those that run along the rows.
    down: usize,
    along: usize,
    /// Whether it is reduced, scanned or remapped, which is done a row at a time.
    works_by_rows: bool,
    /// Whether it is the result of a `dot` or a reduction, which are always row-major.
    is_fixed: bool,
}

/// A union-find forest over values.
struct Groups(Vec<usize>);

impl<'a> Placement<'a> {
    pub fn new(program: &'a Program) -> Placement<'a> {
        Placement { program, column_major: column_major(program), loosest: loosest_forms(program) }
    }

    pub fn is_column_major(&self, value: Value) -> bool {
        self.column_major[value.0]
    }

    pub fn loosest(&self, value: Value) -> Form {
        self.loosest[value.0]
    }

    /// The axes of a tile, with their strides when it is packed.
    pub fn axes(&self, value: Value) -> Vec<Axis> {
        let extents = self.program.function.ty(value).extents();
        let axis = |axis: usize| {
            let inner = match self.is_column_major(value) {
                true => &extents[..axis],
                false => &extents[axis + 1..],
            };
            Axis { extent: extents[axis], stride: inner.iter().product() }
        };
        (0..extents.len()).map(axis).collect()
    }
}

/// The axes of a tile that are longer than 1, each with its extent.
fn long_axes(program: &Program, value: Value) -> Vec<(usize, usize)> {
    let extents = program.function.ty(value).extents();
    extents.into_iter().enumerate().filter(|&(_, extent)| extent > 1).collect()
}

fn column_major(program: &Program) -> Vec<bool> {
    let statements = program.function.statements();
    let values = program.function.types.len();
    let mut groups = Groups((0..values).collect());
    statements.iter().for_each(|statement| groups.join_operands(statement));
    let mut evidence = vec![Evidence::default(); values];
    for statement in &statements {
        gather_evidence(program, statement, &mut groups, &mut evidence);
    }
    let mut chosen = vec![false; values];
    for statement in &statements {
        for &result in &statement.results {
            let [(_, rows), (_, columns)] = long_axes(program, result)[..] else { continue };
            let group = groups.find(result);
            let Evidence { down, along, works_by_rows, is_fixed } = evidence[group];
            let has_short_rows = !columns.is_multiple_of(LANES) && rows.is_multiple_of(LANES);
            // The steps of a network keep the order of their input.
            let follows_source = matches!(statement.op, Op::Remap(source, _)
                if along == 0 && chosen[groups.find(source)] && long_axes(program, source)[0].1 == rows);
            chosen[group] |= !is_fixed
                && (down > along && rows >= SHORT_COLUMN
                    || has_short_rows && works_by_rows
                    || follows_source);
        }
    }
    (0..values).map(|value| chosen[groups.find(Value(value))]).collect()
}

fn gather_evidence(
    program: &Program,
    statement: &Statement,
    groups: &mut Groups,
    evidence: &mut [Evidence],
) {
    let (access, tile) = match &statement.op {
        Op::Load(access) => (access, statement.results[0]),
        Op::Store(access, value) => (access, *value),
        Op::Dot { .. } => return evidence[groups.find(statement.results[0])].is_fixed = true,
        Op::Remap(..) | Op::Reduce { .. } | Op::Scan { .. } => {
            for &value in statement.op.operands().iter().chain(&statement.results) {
                evidence[groups.find(value)].works_by_rows = true;
            }
            for &result in &statement.results {
                evidence[groups.find(result)].is_fixed |= matches!(statement.op, Op::Reduce { .. });
            }
            return;
        }
        _ => return,
    };
    if let [(first, _), _] = long_axes(program, tile)[..]
        && let Some(contiguity) = program.contiguity(access, program.function.ty(tile))
    {
        let evidence = &mut evidence[groups.find(tile)];
        *if contiguity.axis == first { &mut evidence.down } else { &mut evidence.along } += 1;
    }
}

impl Groups {
    fn find(&mut self, Value(mut at): Value) -> usize {
        while self.0[at] != at {
            self.0[at] = self.0[self.0[at]];
            at = self.0[at];
        }
        at
    }

    fn join(&mut self, a: Value, b: Value) {
        let root = self.find(a);
        self.0[root] = self.find(b);
    }

    fn join_pairs(&mut self, a: &[Value], b: &[Value]) {
        a.iter().zip(b).for_each(|(&a, &b)| self.join(a, b));
    }

    /// Joins the tiles that a statement takes element by element.
    fn join_operands(&mut self, statement: &Statement) {
        let results = &statement.results[..];
        match &statement.op {
            Op::Map(_, operands) => operands.iter().for_each(|&tile| self.join(tile, results[0])),
            Op::Atomic(_, access, operands) => {
                operands.iter().chain(&access.mask).for_each(|&tile| self.join(tile, results[0]))
            }
            Op::Store(access, value) => {
                access.mask.iter().for_each(|&mask| self.join(mask, *value))
            }
            Op::Dot { operands: [.., accumulator], .. } => self.join(*accumulator, results[0]),
            Op::Scan { inputs, .. } => self.join_pairs(inputs, results),
            Op::Sort { inputs, .. } => {
                inputs.iter().chain(results).for_each(|&tile| self.join(tile, results[0]))
            }
            Op::For { initial, body, .. } | Op::While { initial, body } => {
                for carried in [initial, &body.parameters, &body.yields] {
                    self.join_pairs(carried, results);
                }
            }
            Op::If { then, otherwise, .. } => {
                self.join_pairs(&then.yields, results);
                self.join_pairs(&otherwise.yields, results);
            }
            _ => {}
        }
    }
}

/// For each value, the last form that all its readers accept.
fn loosest_forms(program: &Program) -> Vec<Form> {
    let function = &program.function;
    let mut loosest = vec![Form::Broadcast; function.types.len()];
    let mut limit = |value: Value, form: Form| loosest[value.0] = loosest[value.0].min(form);
    for statement in function.statements() {
        let op = &statement.op;
        let named = op.exprs().into_iter().flat_map(named_values);
        named.for_each(|value| limit(value, Form::Packed));
        match op {
            Op::Dot { operands: [a, b, _], .. } => {
                limit(*a, Form::Pitched);
                limit(*b, Form::Pitched);
            }
            Op::Reduce { inputs, .. } if long_axes(program, inputs[0]).len() <= 2 => {
                inputs.iter().for_each(|&input| limit(input, Form::Pitched))
            }
            // A scan reads past the end of its tile.
            Op::Scan { inputs, .. } => inputs.iter().for_each(|&input| limit(input, Form::Owned)),
            Op::Remap(..)
            | Op::Store(..)
            | Op::Atomic(..)
            | Op::Reduce { .. }
            | Op::Sort { .. } => {
                op.operands().into_iter().for_each(|value| limit(value, Form::Packed))
            }
            // A carried tile outlives the statement that made it, and has readers under two names.
            Op::For { .. } | Op::While { .. } => {
                statement.results.iter().for_each(|&result| limit(result, Form::Owned))
            }
            _ => {}
        }
    }
    loosest
}
