//! Gathers the scattered additions to a small table, as of a histogram, in the shared memory of each block.
//!
//! The block clears a private copy, adds to that, and at its end adds the entries that are not 0 to the table. The
//! size of the table is not a fact, so the code tests whether it fits, and otherwise adds to it directly.

use std::collections::BTreeMap;

use crate::element::Operator;
use crate::ir::*;
use crate::symbolic::{Expr, Var};

/// The most bytes of one private copy, and the most copies. They leave room for several blocks on an SM.
const MOST_BYTES: usize = 16 << 10;
const MOST_TABLES: usize = 2;

/// A copy pays only if it has at most half as many entries as there are additions, and there are this many.
const LEAST_ADDITIONS: usize = 128;

/// The entries that are cleared, or added to the table, at once.
const CHUNK: usize = 256;

/// For each tensor that gets a private copy, the most entries that fit it.
pub fn private_entries(program: &Program) -> BTreeMap<usize, usize> {
    let function = &program.function;
    let statements = function.statements();
    let mut entries = BTreeMap::new();
    if function.has_dot() || !statements.iter().any(|it| matches!(it.op, Op::Atomic(..))) {
        return entries;
    }
    let uses = function.use_counts();
    for (tensor, storage) in program.tensors.iter().enumerate() {
        let most = MOST_BYTES / storage.dtype.size();
        let additions = |statement: &Statement| {
            let Op::Atomic(AtomicOp::Add, access, _) = &statement.op else { return None };
            let result = statement.results[0];
            let is_outermost = function.body.statements.iter().any(|it| it.id == statement.id);
            let count = if is_outermost { function.ty(result).elements() } else { 2 * most };
            (uses[result.0] == 0 && program.is_indirect(access)).then_some(count)
        };
        let accesses = statements
            .iter()
            .filter(|statement| statement.op.access().is_some_and(|it| it.tensor == tensor));
        let count: Option<usize> = accesses.map(|statement| additions(statement)).sum();
        // Shared memory has no atomic addition of narrower types.
        if let Some(count) = count.filter(|&count| count >= LEAST_ADDITIONS)
            && storage.dtype.size() >= 4
            && entries.len() < MOST_TABLES
        {
            entries.insert(tensor, most.min(1 << (count / 2).ilog2()));
        }
    }
    entries
}

/// `None` if no table gets a private copy.
pub fn privatise(program: &Program) -> Option<Program> {
    let mut tensors = program.tensors.clone();
    let table = |(tensor, entries): (usize, usize)| {
        let original = &program.tensors[tensor];
        tensors.push(Storage::packed(original.dtype, vec![(entries as i64).into()], Home::Block));
        (tensor, Table { original, tensor, copy: tensors.len() - 1, entries })
    };
    let tables: BTreeMap<_, _> = private_entries(program).into_iter().map(table).collect();
    (!tables.is_empty()).then_some(())?;
    let mut function = program.function.clone();
    // Two statements that do nothing mark the start and the end, for the pass to replace.
    for (place, id) in [(function.body.statements.len(), END), (0, START)] {
        let result = function.declare(TileType::new(crate::element::DType::Bool, &[]));
        let marker = Statement { id, ..Statement::detached(vec![result], Op::Constant(0)) };
        function.body.statements.insert(place, marker);
    }
    let function = rewrite(&function, &Privatise { tables });
    Some(Program { tensors, ..program.with(function) })
}

const START: StatementId = StatementId(usize::MAX - 1);
const END: StatementId = StatementId(usize::MAX);

struct Privatise<'a> {
    /// By the tensor of the original.
    tables: BTreeMap<usize, Table<'a>>,
}

struct Table<'a> {
    original: &'a Storage,
    tensor: usize,
    copy: usize,
    entries: usize,
}

impl Pass for Privatise<'_> {
    fn replace(
        &self,
        builder: &mut Builder,
        original: &Statement,
        op: &Op,
        _: &[Expr],
    ) -> Option<Vec<Value>> {
        match (original.id, op) {
            (START, _) => self.tables.values().for_each(|table| table.clear(builder)),
            (END, _) => self.tables.values().for_each(|table| table.flush(builder)),
            (_, Op::Atomic(_, access, operands)) => {
                self.tables.get(&access.tensor)?.add(builder, access, operands[0]);
                // Nothing reads the result.
                return Some(operands.clone());
            }
            _ => {}
        }
        None
    }
}

impl Table<'_> {
    fn size(&self) -> Expr {
        self.original.shape.iter().product()
    }

    /// At least 0 if the table fits its copy.
    fn fits(&self) -> Expr {
        -self.size() + self.entries as i64
    }

    fn add(&self, builder: &mut Builder, access: &Access, terms: Value) {
        let fits = builder.test(self.fits(), &[]);
        let entry = Expr::ravel(&access.coordinates, &self.original.shape);
        let private = Access { tensor: self.copy, coordinates: vec![entry], ..access.clone() };
        let [then, otherwise] = [private, access.clone()].map(|access| {
            builder.open(Region::Branch, &[]);
            add(builder, access, terms);
            builder.close(Vec::new())
        });
        builder.push(Op::If { condition: fits, then, otherwise }, &[]);
    }

    fn clear(&self, builder: &mut Builder) {
        self.for_each_chunk(builder, |builder, chunk, ty| {
            let zeros = builder.constant(ty.dtype, 0, &ty.shape);
            builder.store(chunk, zeros);
        });
    }

    fn flush(&self, builder: &mut Builder) {
        self.for_each_chunk(builder, |builder, chunk, ty| {
            let coordinates = chunk.coordinates[0].unravel(&self.original.shape);
            let guards = chunk.guards.clone();
            let sums = builder.load(chunk, ty.clone());
            let zero = builder.number(ty.dtype, 0.0);
            let is_zero = builder.map(Operator::Equal, &[sums, zero]);
            let mask = Some(builder.map(Operator::Not, &[is_zero]));
            add(builder, Access { guards, mask, ..Access::plain(self.tensor, coordinates) }, sums);
        });
    }

    /// A loop over the copy, which has no iterations if the table does not fit.
    fn for_each_chunk(&self, builder: &mut Builder, body: impl Fn(&mut Builder, Access, TileType)) {
        let length = CHUNK.min(self.entries) as i64;
        let size = self.size().minimum(self.entries as i64);
        let end = size.ceil_div(length) * (self.fits() + 1).bounded(0, 1);
        builder.open(Region::Repeated, &[]);
        let counter = builder.counter();
        let chunk = Expr::index(Var::Counter(counter), self.entries as i64 / length);
        let entry = chunk * length + Expr::index(Var::Element(0), length);
        let access = Access {
            guards: vec![size - &entry - 1],
            owner: Some(0),
            ..Access::plain(self.copy, vec![entry])
        };
        body(builder, access, TileType::new(self.original.dtype, &[length.into()]));
        let body = builder.close(Vec::new());
        builder.push(Op::For { counter, start: 0.into(), end, initial: Vec::new(), body }, &[]);
    }
}

fn add(builder: &mut Builder, access: Access, terms: Value) {
    let ty = builder.ty(terms).clone();
    builder.push(Op::Atomic(AtomicOp::Add, access, vec![terms]), &[ty]);
}
