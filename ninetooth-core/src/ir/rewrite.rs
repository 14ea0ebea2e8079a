//! The one traversal behind all passes: it copies a function through a [`Builder`], so that folding
//! runs again, drops control flow that has become constant, and removes what nothing uses.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Access, Block, Builder, Function, Op, Region, Statement, TileType, Value};
use crate::element::Operator;
use crate::symbolic::{Expr, Substitution, Symbol, Var};

/// The hooks through which a pass changes a function. By default each changes nothing.
pub trait Pass {
    /// Whether the extents of the result are constant and final.
    fn is_specialised(&self) -> bool {
        true
    }

    fn extent(&self, extent: &Expr) -> Expr {
        extent.clone()
    }

    fn symbol(&self, _symbol: &Symbol) -> Option<Expr> {
        None
    }

    /// Whether the symbols of values get the bounds that their definitions imply.
    fn tightens_bounds(&self) -> bool {
        false
    }

    /// An earlier end for a `for`, from which on its iterations have no effect.
    fn useful_end(&self, _counted_loop: &Op) -> Option<Expr> {
        None
    }

    /// The values of a `for`'s counter at which to split the loop. They must be increasing and
    /// within its bounds.
    fn cuts(&self, _counted_loop: &Op) -> Vec<Expr> {
        Vec::new()
    }

    /// Whether the `for` with this counter also ends once its first carried value, a scalar that starts as
    /// true, is false. It then becomes a `while`.
    fn ends_early(&self, _counter: usize) -> bool {
        false
    }

    /// Builds a replacement for a statement whose operands have already been copied. Its index maps
    /// range over the elements of `shape`.
    fn expand(&self, _builder: &mut Builder, _op: &Op, _shape: &[Expr]) -> Option<Vec<Value>> {
        None
    }

    /// As [`expand`](Self::expand), for a pass that has chosen its statements beforehand.
    fn replace(
        &self,
        builder: &mut Builder,
        _original: &Statement,
        op: &Op,
        shape: &[Expr],
    ) -> Option<Vec<Value>> {
        self.expand(builder, op, shape)
    }
}

/// Changes nothing by itself. It puts a function that was edited in place back into normal form.
pub struct Refold;

impl Pass for Refold {}

pub fn rewrite(function: &Function, pass: &dyn Pass) -> Function {
    let mut rewriter = Rewriter::new(function, pass);
    rewriter.inline(&function.body, &[]);
    rewriter.finish()
}

/// Applies the closure of a reduction or scan to whole tiles.
pub fn inline(builder: &mut Builder, combine: &Block, arguments: &[Value]) -> Vec<Value> {
    let mut values: FxHashMap<_, _> =
        combine.parameters.iter().copied().zip(arguments.iter().copied()).collect();
    let mapped = |values: &FxHashMap<Value, Value>, old: &[Value]| -> Vec<Value> {
        old.iter().map(|value| *values.get(value).unwrap_or(value)).collect()
    };
    for statement in &combine.statements {
        if let Op::Map(operator, operands) = &statement.op {
            values.insert(statement.results[0], builder.map(*operator, &mapped(&values, operands)));
        }
    }
    let shape = builder.shape(arguments[0]);
    mapped(&values, &combine.yields).into_iter().map(|v| builder.broadcast(v, &shape)).collect()
}

pub(super) struct Rewriter<'a> {
    source: &'a Function,
    pass: &'a dyn Pass,
    pub builder: Builder,
    /// What each value and each counter of the source has become.
    values: FxHashMap<Value, Value>,
    pub counters: FxHashMap<usize, Expr>,
}

impl<'a> Rewriter<'a> {
    pub fn new(source: &'a Function, pass: &'a dyn Pass) -> Self {
        let builder = Builder::new(pass.is_specialised());
        Rewriter { source, pass, builder, values: Default::default(), counters: Default::default() }
    }

    pub fn finish(&self) -> Function {
        let mut result = self.builder.function(Block::default());
        remove_dead(&mut result.body, &mut FxHashSet::default());
        debug_assert_eq!(super::verify(&result), Ok(()), "{result}");
        result
    }

    /// Copies statements into the open block.
    pub fn copy(&mut self, statements: &[Statement]) {
        let enclosing_site = self.builder.site;
        for statement in statements {
            self.builder.site = statement.site;
            let results = self.statement(statement);
            self.define(&statement.results, &results);
        }
        self.builder.site = enclosing_site;
    }

    pub fn define(&mut self, old: &[Value], new: &[Value]) {
        self.values.extend(old.iter().copied().zip(new.iter().copied()));
    }

    /// Copies a block's statements into the open block, and returns what it yields.
    fn inline(&mut self, block: &Block, arguments: &[Value]) -> Vec<Value> {
        self.define(&block.parameters, arguments);
        self.copy(&block.statements);
        self.values(&block.yields)
    }

    fn block(&mut self, block: &Block, region: Region) -> Block {
        let parameters = self.builder.open(region, &self.types(&block.parameters));
        let yields = self.inline(block, &parameters);
        self.builder.close(yields)
    }

    fn statement(&mut self, statement: &Statement) -> Vec<Value> {
        let types = self.types(&statement.results);
        let shape = self.source.domain(statement).map(|ty| self.ty(ty).shape).unwrap_or_default();
        let indices = self.builder.element_indices(&shape);
        let op = match &statement.op {
            Op::Constant(_) | Op::Scalar(_) => statement.op.clone(),
            Op::Index(expr) => Op::Index(self.expr(expr, &indices)),
            Op::Test(expr) => Op::Test(self.expr(expr, &indices)),
            Op::Map(operator, operands) => Op::Map(*operator, self.values(operands)),
            Op::Remap(source, map) => Op::Remap(self.values[source], self.exprs(map, &indices)),
            Op::Load(access) => Op::Load(self.access(access, &indices)),
            Op::Store(access, value) => {
                Op::Store(self.write_access(access, statement, &shape), self.values[value])
            }
            Op::Atomic(op, access, operands) => {
                let access = self.write_access(access, statement, &shape).simplified();
                Op::Atomic(*op, access, self.values(operands))
            }
            Op::Dot { operands, reduced_precision } => Op::Dot {
                operands: operands.map(|operand| self.values[&operand]),
                reduced_precision: *reduced_precision,
            },
            Op::Reduce { axis, inputs, .. }
            | Op::Scan { axis, inputs, .. }
            | Op::Sort { axis, inputs }
                if self.builder.ty(self.values[&inputs[0]]).shape[*axis].is(1) =>
            {
                return self.values(inputs);
            }
            Op::Reduce { axis, inputs, combine } => {
                let combine = self.block(combine, Region::Repeated);
                Op::Reduce { axis: *axis, inputs: self.values(inputs), combine }
            }
            Op::Scan { axis, inputs, combine } => {
                let combine = self.block(combine, Region::Repeated);
                Op::Scan { axis: *axis, inputs: self.values(inputs), combine }
            }
            Op::Sort { axis, inputs } => Op::Sort { axis: *axis, inputs: self.values(inputs) },
            Op::For { counter, start, end, initial, body } => {
                let start = self.expr(start, &[]);
                let mut end = self.expr(end, &[]);
                if let Some(earlier) = self.pass.useful_end(&statement.op) {
                    end = end.minimum(self.expr(&earlier, &[]));
                }
                let bounds =
                    [vec![start], self.exprs(&self.pass.cuts(&statement.op), &[]), vec![end]]
                        .concat();
                let initial = self.values(initial);
                let part = |carried, part: &[Expr]| {
                    self.counted_loop(*counter, &part[0], &part[1], carried, body)
                };
                return bounds.windows(2).fold(initial, part);
            }
            Op::While { initial, body } => Op::While {
                initial: self.values(initial),
                body: self.block(body, Region::Repeated),
            },
            Op::If { condition, then, otherwise } => {
                let condition = self.values[condition];
                if let Some(bits) = self.builder.as_constant(condition) {
                    return self.inline(if bits == 0 { otherwise } else { then }, &[]);
                }
                let then = self.block(then, Region::Branch);
                Op::If { condition, then, otherwise: self.block(otherwise, Region::Branch) }
            }
        };
        self.pass
            .replace(&mut self.builder, statement, &op, &shape)
            .unwrap_or_else(|| self.emit(op, &types, &shape))
    }

    fn counted_loop(
        &mut self,
        counter: usize,
        start: &Expr,
        end: &Expr,
        initial: Vec<Value>,
        body: &Block,
    ) -> Vec<Value> {
        if (start - end).is_non_negative() {
            return initial;
        }
        if (end - start).is(1) {
            self.counters.insert(counter, start.clone());
            return self.inline(body, &initial);
        }
        if self.pass.ends_early(counter) {
            return self.counting_while(counter, start, end, initial, body);
        }
        let types = self.types(&body.parameters);
        let parameters = self.builder.open(Region::Repeated, &types);
        let renamed = self.builder.counter();
        self.counters.insert(counter, Expr::symbol(Var::Counter(renamed), start, end - 1));
        let yields = self.inline(body, &parameters);
        let start = start.clone();
        let end = end.clone();
        let body = self.builder.close(yields);
        self.builder.push(Op::For { counter: renamed, start, end, initial, body }, &types)
    }

    /// A `for` that ends early, as a `while` that carries the counter. It carries the end too: the counter's
    /// bounds may name loaded values, which only that keeps alive if the body always breaks.
    fn counting_while(
        &mut self,
        counter: usize,
        start: &Expr,
        end: &Expr,
        mut initial: Vec<Value>,
        body: &Block,
    ) -> Vec<Value> {
        let carried = initial.len();
        let bounds = [start, end].map(|bound| self.builder.index(bound.clone(), &[]));
        initial[0] = self.builder.map(Operator::Less, &bounds);
        initial.extend(bounds);
        let types: Vec<_> = initial.iter().map(|&value| self.builder.ty(value).clone()).collect();
        let parameters = self.builder.open(Region::Repeated, &types);
        let current = parameters[carried];
        let limit = parameters[carried + 1];
        self.counters.insert(counter, Expr::symbol(Var::Value(current.0), start, end - 1));
        let mut yields = self.inline(body, &parameters[..carried]);
        let one = self.builder.index(1.into(), &[]);
        let next = self.builder.map(Operator::Add, &[current, one]);
        let is_in_range = self.builder.map(Operator::Less, &[next, limit]);
        yields[0] = self.builder.all(&[yields[0], is_in_range]);
        yields.extend([next, limit]);
        let body = self.builder.close(yields);
        let mut results = self.builder.push(Op::While { initial, body }, &types);
        results.truncate(carried);
        results
    }

    fn emit(&mut self, op: Op, types: &[TileType], shape: &[Expr]) -> Vec<Value> {
        let builder = &mut self.builder;
        vec![match op {
            Op::Constant(bits) => builder.constant(types[0].dtype, bits, shape),
            Op::Scalar(parameter) => builder.scalar(parameter, types[0].dtype),
            Op::Index(expr) => builder.index(expr, shape),
            Op::Test(expr) => builder.test(expr, shape),
            Op::Map(operator, operands) => builder.map(operator, &operands),
            Op::Remap(source, coordinates) => builder.remap(source, coordinates, shape),
            Op::Load(access) => builder.load(access, types[0].clone()),
            Op::Store(access, value) => {
                builder.store(access, value);
                return Vec::new();
            }
            other => return builder.push(other, types),
        }]
    }

    fn access(&self, access: &Access, indices: &[Expr]) -> Access {
        let mask = access.mask.map(|mask| self.values[&mask]);
        let mut coordinates =
            self.exprs(&[&access.coordinates[..], &access.guards].concat(), indices);
        Access {
            guards: coordinates.split_off(access.coordinates.len()),
            coordinates,
            mask: mask.filter(|&mask| self.builder.as_constant(mask) != Some(1)),
            ..*access
        }
    }

    /// Copies the access of a store or an atomic, and adds guards that exclude the elements with
    /// which the pass has padded its tile.
    fn write_access(&self, access: &Access, statement: &Statement, shape: &[Expr]) -> Access {
        let indices = self.builder.element_indices(shape);
        let mut access = self.access(access, &indices);
        let extents = self.source.domain(statement).map_or(&[][..], |ty| &ty.shape);
        for ((extent, padded), index) in extents.iter().zip(shape).zip(&indices) {
            if extent != padded {
                let unpadded = self.expr(extent, &[]) - index - 1;
                if !unpadded.follows_from(&access.guards) {
                    access.guards.push(unpadded);
                }
            }
        }
        access
    }

    pub fn expr(&self, expr: &Expr, indices: &[Expr]) -> Expr {
        expr.substitute(&|symbol| self.symbol(symbol, indices))
    }

    fn exprs(&self, exprs: &[Expr], indices: &[Expr]) -> Vec<Expr> {
        let replace = |symbol: &Symbol| self.symbol(symbol, indices);
        let mut substitution = Substitution::new(&replace);
        exprs.iter().map(|expr| substitution.apply(expr)).collect()
    }

    fn symbol(&self, symbol: &Symbol, indices: &[Expr]) -> Option<Expr> {
        match symbol.var {
            Var::Element(axis) => Some(indices[axis].clone()),
            Var::Counter(counter) => Some(self.counters[&counter].clone()),
            Var::Value(old) => {
                let value = self.values[&Value(old)];
                let lower = self.expr(&symbol.lower, &[]);
                let upper = self.expr(&symbol.upper, &[]);
                Some(match self.builder.as_constant(value) {
                    Some(bits) => (bits as i64).into(),
                    None if self.pass.tightens_bounds() => {
                        self.builder.tightest_symbol(value, lower, upper)
                    }
                    None => Expr::symbol(Var::Value(value.0), lower, upper),
                })
            }
            _ => self.pass.symbol(symbol),
        }
    }

    fn ty(&self, ty: &TileType) -> TileType {
        TileType { dtype: ty.dtype, shape: ty.shape.iter().map(|e| self.pass.extent(e)).collect() }
    }

    pub fn types(&self, values: &[Value]) -> Vec<TileType> {
        values.iter().map(|&value| self.ty(self.source.ty(value))).collect()
    }

    pub fn values(&self, values: &[Value]) -> Vec<Value> {
        values.iter().map(|value| self.values[value]).collect()
    }
}

fn remove_dead(block: &mut Block, live: &mut FxHashSet<Value>) {
    live.extend(&block.yields);
    block.statements.reverse();
    block.statements.retain_mut(|statement| {
        let mut needed = statement.results.iter().any(|result| live.contains(result));
        statement.walk(&mut |inner| needed |= inner.op.writes());
        if needed {
            statement.op.blocks_mut().into_iter().for_each(|inner| remove_dead(inner, live));
            live.extend(statement.op.operands());
        }
        needed
    });
    block.statements.reverse();
}
