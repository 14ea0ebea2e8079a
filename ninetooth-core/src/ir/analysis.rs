//! Walks over a function, and the questions about it that several passes ask.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Block, Function, Op, Statement, StatementId, TileType, Value};
use crate::element::Operator;
use crate::symbolic::{Expr, Var};

impl Function {
    pub fn ty(&self, value: Value) -> &TileType {
        &self.types[value.0]
    }

    /// Every statement, in pre-order.
    pub fn statements(&self) -> Vec<&Statement> {
        let mut statements = Vec::new();
        self.body.walk(&mut |statement| statements.push(statement));
        statements
    }

    pub fn statements_by_id(&self) -> FxHashMap<StatementId, &Statement> {
        self.statements().into_iter().map(|statement| (statement.id, statement)).collect()
    }

    /// For each value, the operation that has it as its only result.
    pub fn definitions(&self) -> Vec<Option<&Op>> {
        let mut definitions = vec![None; self.types.len()];
        self.body.walk(&mut |statement| {
            if let [result] = statement.results[..] {
                definitions[result.0] = Some(&statement.op);
            }
        });
        definitions
    }

    /// The matrix that a value, which `op` defines, is the transpose of.
    pub fn transposed(&self, value: Value, op: &Op) -> Option<Value> {
        let Op::Remap(source, coordinates) = op else { return None };
        let ([rows, columns], [source_rows, source_columns]) =
            (&self.ty(value).shape[..], &self.ty(*source).shape[..])
        else {
            return None;
        };
        let runs_along = |axis: usize, extent: &Expr| {
            extent.is(1) || coordinates[1 - axis].as_var() == Some(Var::Element(axis))
        };
        let is_transpose = (rows, columns) == (source_columns, source_rows)
            && runs_along(0, rows)
            && runs_along(1, columns);
        is_transpose.then_some(*source)
    }

    /// A new value, for a statement that is made without a builder.
    pub fn declare(&mut self, ty: TileType) -> Value {
        self.types.push(ty);
        Value(self.types.len() - 1)
    }

    /// Whether any statement changes the tensor.
    pub fn writes(&self, tensor: usize) -> bool {
        let writes =
            |op: &Op| op.writes() && op.access().is_some_and(|access| access.tensor == tensor);
        self.statements().iter().any(|statement| writes(&statement.op))
    }

    pub fn has_dot(&self) -> bool {
        self.body.has_dot()
    }

    /// The bodies of the counted loops that have a [chain](Block::chain).
    pub fn chains(&self) -> Vec<&Block> {
        let counted = self
            .statements()
            .into_iter()
            .filter(|statement| matches!(statement.op, Op::For { .. }));
        counted
            .flat_map(|statement| statement.op.blocks())
            .filter(|body| body.chain().is_some())
            .collect()
    }

    /// The elements of its largest tile, once it is specialised.
    pub fn largest_tile(&self) -> usize {
        let tiles = self.statements().into_iter().filter_map(|statement| self.domain(statement));
        tiles.map(TileType::elements).max().unwrap_or(0)
    }

    /// The largest extent of any of its tiles, once it is specialised.
    pub fn longest_axis(&self) -> usize {
        let results = self.statements().into_iter().flat_map(|statement| &statement.results);
        results.flat_map(|&result| self.ty(result).extents()).max().unwrap_or(0)
    }

    /// How often each value is read or yielded.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.types.len()];
        self.body.statements.iter().flat_map(Statement::uses).for_each(|used| counts[used.0] += 1);
        counts
    }

    /// The type of the tile whose elements the statement's index maps range over.
    pub fn domain(&self, statement: &Statement) -> Option<&TileType> {
        match statement.op {
            Op::Store(_, value) => Some(self.ty(value)),
            _ => statement.results.first().map(|&result| self.ty(result)),
        }
    }
}

impl Block {
    pub fn has_dot(&self) -> bool {
        let mut found = false;
        self.walk(&mut |statement| found |= matches!(statement.op, Op::Dot { .. }));
        found
    }

    /// Whether anything inside it stores, or is an atomic.
    pub fn writes(&self) -> bool {
        let mut found = false;
        self.walk(&mut |statement| found |= statement.op.writes());
        found
    }

    /// The block's `dot`s as two groups, if the A operands of the last few depend on the results of those before, as in
    /// attention and its gradients.
    pub fn chain(&self) -> Option<[Vec<&Statement>; 2]> {
        let mut dependents: FxHashSet<Value> = FxHashSet::default();
        let (mut leading, mut trailing) = (Vec::new(), Vec::new());
        for statement in &self.statements {
            let is_dependent = match &statement.op {
                Op::Dot { operands: [left, ..], .. } => {
                    let is_fed = dependents.contains(left);
                    (is_fed || trailing.is_empty()).then_some(())?;
                    if is_fed { &mut trailing } else { &mut leading }.push(statement);
                    true
                }
                op if op.blocks().into_iter().any(Block::has_dot) => return None,
                _ => statement.uses().iter().any(|used| dependents.contains(used)),
            };
            dependents.extend(statement.results.iter().filter(|_| is_dependent));
        }
        (!trailing.is_empty()).then_some([leading, trailing])
    }

    /// For the closure of a reduction or scan, the commutative operator that it applies to each input,
    /// if that is all that it does.
    pub fn separate_operators(&self) -> Option<Vec<Operator>> {
        use Operator::*;
        let (left, right) = self.parameters.split_at(self.yields.len());
        let operator = |input: usize| {
            let yielded = [self.yields[input]];
            let statement =
                self.statements.iter().find(|statement| statement.results == yielded)?;
            let Op::Map(operator @ (Add | Mul | Min | Max | And | Or | Xor), operands) =
                &statement.op
            else {
                return None;
            };
            (operands.contains(&left[input]) && operands.contains(&right[input]))
                .then_some(*operator)
        };
        (0..self.yields.len()).map(operator).collect()
    }

    /// Lets `edit` change every statement, in pre-order.
    pub fn walk_mut(&mut self, edit: &mut impl FnMut(&mut Statement)) {
        for statement in &mut self.statements {
            edit(statement);
            statement.op.blocks_mut().into_iter().for_each(|block| block.walk_mut(edit));
        }
    }

    /// Visits every statement, in pre-order.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Statement)) {
        for statement in &self.statements {
            statement.walk(visit);
        }
    }
}
