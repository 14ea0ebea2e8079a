//! Appends statements to a function, for tracing and for every pass.
//!
//! Pure statements are deduplicated, and each is hoisted out of every loop that it does not depend
//! on.
//!
//! A *speculative* statement is one that the tracer may turn out not to need. Ordinary statements
//! never reuse one, so a function that needs none is the same as if they had never been made.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Access, Block, Function, Op, Statement, StatementId, TileType, Value};
use crate::element::DType;
use crate::symbolic::{Expr, Var};
use crate::{Site, limits};

pub struct Builder {
    /// The user's line for the statements that are made next.
    pub site: Option<Site>,
    statement_count: usize,
    types: Vec<TileType>,
    origins: Vec<Origin>,
    /// The depth of each counter's loop.
    counters: Vec<usize>,
    scopes: Vec<Scope>,
    /// Whether extents are final. Until they are, an element's index may lie in padding, past its
    /// extent.
    specialised: bool,
    /// Whether new statements are speculative.
    speculating: bool,
    speculative: FxHashSet<Value>,
}

struct Origin {
    /// The operation that defines the value, if it is pure or a load.
    definition: Option<Op>,
    depth: usize,
    /// Whether it is made of index maps and constants alone.
    positional: bool,
}

/// The kind of a block, which decides what may be hoisted out of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Region {
    /// The outermost block.
    Program,
    /// A loop's body or a reduction's closure. Every invariant pure statement is hoisted.
    Repeated,
    /// A side of a branch. Only statements made of index maps and constants are hoisted, since the
    /// others may cost more than the branch.
    Branch,
}

struct Scope {
    region: Region,
    block: Block,
    pure: ValueTable,
    speculative: ValueTable,
    /// For each tensor, the loads that no later write has invalidated.
    loads: FxHashMap<usize, ValueTable>,
}

type ValueTable = FxHashMap<(Op, TileType), Value>;

impl Builder {
    pub(super) fn is_specialised(&self) -> bool {
        self.specialised
    }

    pub fn new(specialised: bool) -> Builder {
        let mut builder = Builder {
            site: None,
            statement_count: 0,
            types: Vec::new(),
            origins: Vec::new(),
            counters: Vec::new(),
            scopes: Vec::new(),
            specialised,
            speculating: false,
            speculative: FxHashSet::default(),
        };
        builder.open(Region::Program, &[]);
        builder
    }

    /// The function so far, followed by the statements of `tail`.
    pub fn function(&self, tail: Block) -> Function {
        let mut body = self.scopes[0].block.clone();
        body.statements.extend(tail.statements);
        if !self.speculative.is_empty() {
            super::speculation::remove_unneeded(&mut body, &|value| {
                self.speculative.contains(&value)
            });
        }
        Function { types: self.types.clone(), body }
    }

    pub fn value_count(&self) -> usize {
        self.types.len()
    }

    /// The id that the next statement gets. Ids rise in the order in which statements are made.
    pub fn next_statement(&self) -> StatementId {
        StatementId(self.statement_count)
    }

    pub fn speculative_count(&self) -> usize {
        self.speculative.len()
    }

    /// Runs `make` so that its statements are speculative, if `speculating` says so.
    pub fn speculate_if<R>(
        &mut self,
        speculating: bool,
        make: impl FnOnce(&mut Builder) -> R,
    ) -> R {
        let before = self.speculating;
        self.speculating |= speculating;
        let result = make(self);
        self.speculating = before;
        result
    }

    pub fn speculate<R>(&mut self, make: impl FnOnce(&mut Builder) -> R) -> R {
        self.speculate_if(true, make)
    }

    /// Makes parameters or results of a loop or branch speculative.
    pub fn mark_speculative(&mut self, values: &[Value]) {
        self.speculative.extend(values);
    }

    /// The ordinary value that has since been made with the same definition as this speculative
    /// one. If there is none, the value itself.
    pub fn canonical(&self, value: Value) -> Value {
        let Some(op) = self.definition(value).filter(|_| self.speculative.contains(&value)) else {
            return value;
        };
        let key = (op.clone(), self.ty(value).clone());
        self.scopes.iter().find_map(|scope| scope.pure.get(&key)).copied().unwrap_or(value)
    }

    pub fn ty(&self, value: Value) -> &TileType {
        &self.types[value.0]
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    pub fn shape(&self, value: Value) -> Vec<Expr> {
        self.ty(value).shape.clone()
    }

    pub fn definition(&self, value: Value) -> Option<&Op> {
        self.origins[value.0].definition.as_ref()
    }

    /// Whether it is defined in the innermost open block, or in one that was inside that.
    pub fn is_local(&self, value: Value) -> bool {
        self.origins[value.0].depth >= self.scopes.len() - 1
    }

    pub fn is_in_loop(&self) -> bool {
        self.scopes.iter().any(|scope| scope.region == Region::Repeated)
    }

    /// The symbolic coordinates of an element in a tile of this shape.
    pub fn element_indices(&self, shape: &[Expr]) -> Vec<Expr> {
        let index = |(axis, extent): (usize, &Expr)| match self.specialised || extent.is(1) {
            true => Expr::index(Var::Element(axis), extent),
            false => Expr::index(Var::Element(axis), limits::SIZE),
        };
        shape.iter().enumerate().map(index).collect()
    }

    /// Starts a block, and returns its parameters.
    pub fn open(&mut self, region: Region, parameters: &[TileType]) -> Vec<Value> {
        let depth = self.scopes.len();
        let parameters = self.declare(parameters, depth);
        let block = Block { parameters: parameters.clone(), ..Block::default() };
        self.scopes.push(Scope {
            region,
            block,
            pure: ValueTable::default(),
            speculative: ValueTable::default(),
            loads: FxHashMap::default(),
        });
        parameters
    }

    pub fn close(&mut self, yields: Vec<Value>) -> Block {
        let scope = self.scopes.pop().expect("blocks close as they open");
        Block { yields, ..scope.block }
    }

    /// A new counter for the loop whose body is open.
    pub fn counter(&mut self) -> usize {
        self.counters.push(self.scopes.len() - 1);
        self.counters.len() - 1
    }

    /// Appends a statement without folding, deduplicating or hoisting it.
    pub fn push(&mut self, op: Op, types: &[TileType]) -> Vec<Value> {
        if let Some(access) = op.access().filter(|_| op.writes()) {
            for scope in &mut self.scopes {
                scope.loads.remove(&access.tensor);
            }
        }
        self.append_at(op, types, self.scopes.len() - 1)
    }

    /// Appends a statement that was taken out of the block that has just closed.
    pub fn adopt(&mut self, statement: Statement) {
        let depth = self.scopes.len() - 1;
        statement.results.iter().for_each(|result| self.origins[result.0].depth = depth);
        self.innermost().block.statements.push(statement);
    }

    /// Loads a tile, unless this block has already loaded or stored the same elements.
    pub fn load(&mut self, access: Access, ty: TileType) -> Value {
        let tensor = access.tensor;
        let key = (Op::Load(access.simplified()), ty);
        if let Some(&value) = self.loads_of(tensor).get(&key) {
            return value;
        }
        let value = self.push(key.0.clone(), std::slice::from_ref(&key.1))[0];
        self.origins[value.0].definition = Some(key.0.clone());
        self.loads_of(tensor).insert(key, value);
        value
    }

    pub fn store(&mut self, access: Access, value: Value) {
        let access = access.simplified();
        self.push(Op::Store(access.clone(), value), &[]);
        if access.mask.is_none() && access.owner.is_some() {
            let tensor = access.tensor;
            let key = (Op::Load(Access { scatters: false, ..access }), self.ty(value).clone());
            self.loads_of(tensor).insert(key, value);
        }
    }

    /// Finds or makes the value of a pure statement that folding could not simplify.
    pub(super) fn intern(&mut self, op: Op, ty: TileType) -> Value {
        let key = (op, ty);
        let ordinary = self.scopes.iter().map(|scope| &scope.pure);
        let speculative = self.scopes.iter().map(|scope| &scope.speculative);
        let mut visible = ordinary.chain(speculative.filter(|_| self.speculating));
        if let Some(&value) = visible.find_map(|known| known.get(&key)) {
            return value;
        }
        let mut operand_depth = 0;
        let mut positional = true;
        for operand in key.0.operands() {
            operand_depth = operand_depth.max(self.origins[operand.0].depth);
            positional &= self.origins[operand.0].positional;
        }
        for expr in key.0.exprs() {
            expr.for_each_var(&mut |var| {
                if let Var::Counter(counter) = var {
                    operand_depth = operand_depth.max(self.counters[counter]);
                }
            });
        }
        positional |= matches!(key.0, Op::Index(_) | Op::Test(_));
        let stops_hoisting = |scope: &Scope| match scope.region {
            Region::Program => true,
            Region::Repeated => false,
            Region::Branch => !positional,
        };
        let depth = self.scopes.iter().rposition(stops_hoisting).unwrap_or(0).max(operand_depth);
        let value = self.append_at(key.0.clone(), std::slice::from_ref(&key.1), depth)[0];
        self.origins[value.0] = Origin { definition: Some(key.0.clone()), depth, positional };
        let scope = &mut self.scopes[depth];
        if self.speculating { &mut scope.speculative } else { &mut scope.pure }.insert(key, value);
        value
    }

    fn loads_of(&mut self, tensor: usize) -> &mut ValueTable {
        self.innermost().loads.entry(tensor).or_default()
    }

    fn innermost(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the outermost block never closes")
    }

    fn append_at(&mut self, op: Op, types: &[TileType], depth: usize) -> Vec<Value> {
        let results = self.declare(types, depth);
        let id = StatementId(self.statement_count);
        self.statement_count += 1;
        let statement = Statement { id, site: self.site, results: results.clone(), op };
        self.scopes[depth].block.statements.push(statement);
        results
    }

    fn declare(&mut self, types: &[TileType], depth: usize) -> Vec<Value> {
        let first = self.types.len();
        self.types.extend_from_slice(types);
        self.origins.resize_with(self.types.len(), || Origin {
            definition: None,
            depth,
            positional: false,
        });
        let values: Vec<_> = (first..self.types.len()).map(Value).collect();
        if self.speculating {
            self.mark_speculative(&values);
        }
        values
    }
}

impl Access {
    /// The same access without repeated guards, or those that always hold.
    pub fn simplified(mut self) -> Access {
        self.guards.retain(|guard| !guard.is_non_negative());
        self.guards.sort();
        self.guards.dedup();
        self
    }
}
