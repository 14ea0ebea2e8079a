//! The constructors of pure statements, which fold what they can.

use super::{Builder, Op, Region, TileType, Value, broadcast_shape, named_values};
use crate::element::{DType, Operator, arithmetic};
use crate::symbolic::{Expr, Var};

/// Arithmetic on indices stays symbolic while its constants are below this. Larger ones belong to
/// hashes and the like, which are meant to wrap.
const MAX_INDEX_CONSTANT: i64 = 1 << 20;

/// Two index maps are composed only while the product of their sizes is at most this. Without a
/// limit, a chain of reshapes would grow exponentially.
const MAX_COMPOSED_SIZE: usize = 64;

impl Builder {
    pub fn constant(&mut self, dtype: DType, bits: u64, shape: &[Expr]) -> Value {
        self.intern(Op::Constant(bits), TileType::new(dtype, shape))
    }

    /// A scalar constant: the nearest value of the type.
    pub fn number(&mut self, dtype: DType, value: f64) -> Value {
        self.constant(dtype, dtype.encode(value), &[])
    }

    pub fn scalar(&mut self, parameter: usize, dtype: DType) -> Value {
        self.intern(Op::Scalar(parameter), TileType::new(dtype, &[]))
    }

    pub fn index(&mut self, expr: Expr, shape: &[Expr]) -> Value {
        let op = expr.as_constant().map_or(Op::Index(expr), |value| Op::Constant(value as u64));
        self.intern(op, TileType::new(DType::I64, shape))
    }

    pub fn test(&mut self, expr: Expr, shape: &[Expr]) -> Value {
        let op = expr.decide().map_or(Op::Test(expr), |holds| Op::Constant(holds.into()));
        self.intern(op, TileType::new(DType::Bool, shape))
    }

    pub fn as_constant(&self, value: Value) -> Option<u64> {
        match self.definition(value)? {
            Op::Constant(bits) => Some(*bits),
            _ => None,
        }
    }

    /// The expression that an `i64` tile is known to equal.
    pub fn as_index(&self, value: Value) -> Option<Expr> {
        match self.definition(value)? {
            Op::Index(expr) => Some(expr.clone()),
            Op::Constant(bits) if self.dtype(value) == DType::I64 => Some((*bits as i64).into()),
            _ => None,
        }
    }

    /// `shape`, with an extent of 1 along the axes on which none of `exprs` depends.
    pub fn narrowest<'a>(
        &self,
        shape: &[Expr],
        exprs: impl IntoIterator<Item = &'a Expr>,
    ) -> Vec<Expr> {
        let mut varies = vec![false; shape.len()];
        for expr in exprs {
            for (axis, varies) in varies.iter_mut().enumerate() {
                *varies |= expr.mentions(|var| match var {
                    Var::Element(other) => other == axis,
                    Var::Value(value) => self.varies_along(Value(value), axis),
                    _ => false,
                });
            }
        }
        let extent =
            |(extent, varies): (&Expr, bool)| if varies { extent.clone() } else { 1.into() };
        shape.iter().zip(varies).map(extent).collect()
    }

    fn varies_along(&self, value: Value, axis: usize) -> bool {
        self.ty(value).shape.get(axis).is_some_and(|extent| !extent.is(1))
    }

    /// Broadcasts to a shape of at least the same rank.
    pub fn broadcast(&mut self, value: Value, shape: &[Expr]) -> Value {
        let source_shape = self.shape(value);
        let indices = self.element_indices(shape).split_off(shape.len() - source_shape.len());
        let coordinate =
            |(index, extent): (Expr, &Expr)| if extent.is(1) { 0.into() } else { index };
        self.remap(value, indices.into_iter().zip(&source_shape).map(coordinate).collect(), shape)
    }

    pub fn remap(&mut self, source: Value, mut coordinates: Vec<Expr>, shape: &[Expr]) -> Value {
        for (coordinate, extent) in coordinates.iter_mut().zip(&self.ty(source).shape) {
            if extent.is(1) {
                *coordinate = 0.into();
            }
        }
        if self.ty(source).shape == shape && coordinates == self.element_indices(shape) {
            return source;
        }
        let dtype = self.dtype(source);
        let compose = |expr: &Expr| super::positions::at(expr, &coordinates);
        let largest = coordinates.iter().map(Expr::size).max().unwrap_or(0);
        // A tile that an index map names is aligned with the source's shape only, so such a map
        // cannot be composed.
        let is_composable = |op: &&Op| {
            let mut named = op.exprs().into_iter().flat_map(named_values);
            named.all(|value| self.ty(value).is_single())
                && op.exprs().into_iter().all(|expr| expr.size() * largest <= MAX_COMPOSED_SIZE)
        };
        match self.definition(source).filter(is_composable).cloned() {
            Some(Op::Constant(bits)) => self.constant(dtype, bits, shape),
            Some(Op::Index(expr)) => self.index(compose(&expr), shape),
            Some(Op::Test(expr)) => self.test(compose(&expr), shape),
            Some(Op::Remap(inner, map)) => {
                self.remap(inner, map.iter().map(compose).collect(), shape)
            }
            _ => self.intern(Op::Remap(source, coordinates), TileType::new(dtype, shape)),
        }
    }

    /// Applies an operator to operands whose types suit it, broadcasting them.
    pub fn map(&mut self, operator: Operator, operands: &[Value]) -> Value {
        let shape = broadcast_shape(operands.iter().map(|&value| &self.ty(value).shape[..]));
        let operands: Vec<_> =
            operands.iter().map(|&value| self.broadcast(value, &shape)).collect();
        let dtypes: Vec<_> = operands.iter().map(|&value| self.dtype(value)).collect();
        let dtype = operator.result(&dtypes).expect("the language's traits check element types");
        let constants: Option<Vec<_>> = operands.iter().map(|&v| self.as_constant(v)).collect();
        let last = dtypes[dtypes.len() - 1];
        if let Some(bits) = constants.and_then(|bits| arithmetic::fold(operator, last, &bits)) {
            return self.constant(dtype, bits, &shape);
        }
        self.identity(operator, &operands)
            .or_else(|| self.fold_indices(operator, &operands, &shape))
            .unwrap_or_else(|| self.intern(Op::Map(operator, operands), TileType { dtype, shape }))
    }

    pub fn convert(&mut self, value: Value, dtype: DType) -> Value {
        self.map(Operator::Convert(dtype), &[value])
    }

    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        self.map(Operator::Select, &[condition, then, otherwise])
    }

    /// Reduces an axis by one commutative operator.
    pub fn reduce(&mut self, operator: Operator, axis: usize, input: Value) -> Value {
        let mut ty = self.ty(input).clone();
        ty.shape[axis] = 1.into();
        let terms = self.open(Region::Repeated, &[(); 2].map(|()| TileType::new(ty.dtype, &[])));
        let combined = self.map(operator, &terms);
        let combine = self.close(vec![combined]);
        self.push(Op::Reduce { axis, inputs: vec![input], combine }, &[ty])[0]
    }

    /// The conjunction of `bool` tiles: true if there are none.
    pub fn all(&mut self, conditions: &[Value]) -> Value {
        let truth = self.number(DType::Bool, 1.0);
        conditions.iter().fold(truth, |all, &condition| self.map(Operator::And, &[all, condition]))
    }

    /// The operand that equals the result, if there is one.
    fn identity(&self, operator: Operator, operands: &[Value]) -> Option<Value> {
        match (operator, operands) {
            (Operator::Convert(to) | Operator::Bitcast(to), &[value]) => {
                (self.dtype(value) == to).then_some(value)
            }
            (Operator::Select, &[condition, then, otherwise]) => {
                match self.as_constant(condition) {
                    Some(0) => Some(otherwise),
                    Some(_) => Some(then),
                    None => {
                        // `select(c, select(c, x, y), y)` is the inner select.
                        let is_repeated = matches!(
                            self.definition(then),
                            Some(Op::Map(Operator::Select, inner))
                                if inner[0] == condition && inner[2] == otherwise
                        );
                        (is_repeated || then == otherwise).then_some(then)
                    }
                }
            }
            // A trace keeps these, since its key counts them.
            (Operator::Add, &[a, b]) if self.is_specialised() && self.dtype(a).is_float() => {
                let is_neutral = |term| self.as_constant(term) == Some(self.dtype(a).encode(-0.0));
                is_neutral(a).then_some(b).or(is_neutral(b).then_some(a))
            }
            (Operator::And | Operator::Or, &[a, b]) if self.dtype(a) == DType::Bool => {
                let neutral = u64::from(operator == Operator::And);
                let by_constant =
                    |a: Value, b: Value| Some(if self.as_constant(a)? == neutral { b } else { a });
                by_constant(a, b).or_else(|| by_constant(b, a)).or((a == b).then_some(a))
            }
            _ => None,
        }
    }

    /// Folds an operator on two index maps into one index map, so that the algebra can reason about
    /// it.
    fn fold_indices(
        &mut self,
        operator: Operator,
        values: &[Value],
        shape: &[Expr],
    ) -> Option<Value> {
        let has_small_constants = |expr: &Expr| {
            let coefficients = expr.terms().iter().map(|term| term.coefficient);
            coefficients
                .chain([expr.offset()])
                .all(|c| (-MAX_INDEX_CONSTANT..=MAX_INDEX_CONSTANT).contains(&c))
        };
        let &[a, b] = values else { return None };
        let a = self.as_index(a).filter(has_small_constants)?;
        let b = self.as_index(b).filter(has_small_constants)?;
        let index = match operator {
            Operator::Less => return Some(self.test(b - a - 1, shape)),
            Operator::LessEqual => return Some(self.test(b - a, shape)),
            Operator::Add => a + b,
            Operator::Sub => a - b,
            Operator::Mul if a.is_host() || b.is_host() => Some(a * b)
                .filter(|product| product.terms().iter().all(|term| term.factors.len() <= 2))?,
            Operator::Min => a.minimum(b),
            Operator::Max => a.maximum(b),
            _ => return None,
        };
        (has_small_constants(&index) && index.size() < 64).then(|| self.index(index, shape))
    }
}
