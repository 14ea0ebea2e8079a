//! Makes, for each element of a slice of a tile's rows, the elements of other tiles that it depends on.

use rustc_hash::FxHashMap;

use super::{FEW_SPLITS, Split};
use crate::element::Operator;
use crate::ir::*;
use crate::symbolic::{Expr, Symbol, Var};

pub(super) struct Slicer<'a> {
    split: &'a Split<'a>,
    definitions: Vec<Option<&'a Op>>,
    pub builder: Builder,
    shape: Vec<Expr>,
    /// The coordinates in the whole tile of an element of the slice.
    pub place: Vec<Expr>,
    known: FxHashMap<(Value, Vec<Expr>), Value>,
}

impl<'a> Slicer<'a> {
    pub fn new(split: &'a Split<'a>, shape: Vec<Expr>, first_row: Expr) -> Self {
        let builder = Builder::new(true);
        let mut place = builder.element_indices(&shape);
        place[0] = first_row + &place[0];
        let definitions = split.program.function.definitions();
        Slicer { split, definitions, builder, shape, place, known: FxHashMap::default() }
    }

    /// As [`at`](Self::at), in the shape of the slice.
    pub fn whole(&mut self, value: Value, place: &[Expr]) -> Option<Value> {
        let elements = self.at(value, place)?;
        Some(self.builder.broadcast(elements, &self.shape))
    }

    /// The elements of a value at coordinates that depend on those within the slice. Axes of extent 1 broadcast.
    fn at(&mut self, value: Value, place: &[Expr]) -> Option<Value> {
        let function = &self.split.program.function;
        let ty = function.ty(value);
        let coordinate = |(axis, extent): (usize, &Expr)| {
            if extent.is(1) { 0.into() } else { place[axis].clone() }
        };
        let place: Vec<Expr> = ty.shape.iter().enumerate().map(coordinate).collect();
        if let Some(&known) = self.known.get(&(value, place.clone())) {
            return Some(known);
        }
        // A load's guards cover only the elements of its tile.
        place
            .iter()
            .zip(&ty.shape)
            .all(|(at, extent)| at.is_non_negative() && at.is_below(extent))
            .then_some(())?;
        let shape =
            if ty.is_single() { Vec::new() } else { self.builder.narrowest(&self.shape, &place) };
        let main = &function.body.statements[self.split.place];
        let result =
            match (main.results.iter().position(|&sum| sum == value), self.definitions[value.0]) {
                (Some(carried), _) => self.total(carried, &place, &shape)?,
                (_, Some(Op::Constant(bits))) => self.builder.constant(ty.dtype, *bits, &shape),
                (_, Some(Op::Scalar(parameter))) => self.builder.scalar(*parameter, ty.dtype),
                (_, Some(Op::Index(expr))) => {
                    self.expr(expr, &place).map(|expr| self.builder.index(expr, &shape))?
                }
                (_, Some(Op::Test(expr))) => {
                    self.expr(expr, &place).map(|expr| self.builder.test(expr, &shape))?
                }
                (_, Some(Op::Load(access))) => self
                    .access(access, &place)
                    .map(|access| self.builder.load(access, TileType::new(ty.dtype, &shape)))?,
                (_, Some(Op::Remap(source, coordinates))) => {
                    self.exprs(coordinates, &place).and_then(|place| self.at(*source, &place))?
                }
                (_, Some(Op::Map(operator, operands))) => {
                    let operands = operands
                        .iter()
                        .map(|&operand| self.at(operand, &place))
                        .collect::<Option<Vec<_>>>()?;
                    self.builder.map(*operator, &operands)
                }
                _ => return None,
            };
        self.known.insert((value, place), result);
        Some(result)
    }

    /// The result of the whole loop: its initial value, plus the sum over the splits.
    fn total(&mut self, carried: usize, place: &[Expr], shape: &[Expr]) -> Option<Value> {
        let Split { program, splits, .. } = *self.split;
        let initial = self
            .at(program.function.body.statements[self.split.place].op.operands()[carried], place)?;
        let dtype = self.builder.dtype(initial);
        (shape.len() == 2 && place.iter().all(|at| named_values(at).is_empty())).then_some(())?;
        // A row within the edge could need the sums of one that is past it.
        (self.split.edge.is_none() || place[0] == self.place[0]).then_some(())?;
        let total = match splits <= FEW_SPLITS {
            true => self.added_in_turn(carried, place, TileType::new(dtype, shape))?,
            false => self.reduced(carried, place, TileType::new(dtype, shape)),
        };
        Some(match self.builder.as_constant(initial) {
            Some(0) => total,
            _ => self.builder.map(Operator::Add, &[initial, total]),
        })
    }

    fn added_in_turn(&mut self, carried: usize, place: &[Expr], ty: TileType) -> Option<Value> {
        let partial = Vec::from_iter((0..self.split.splits).map(|split| {
            let access = self.split.partial_sum(carried, &split.into(), [&place[0], &place[1]]);
            self.builder.load(access, ty.clone())
        }));
        partial.into_iter().reduce(|sum, next| self.builder.map(Operator::Add, &[sum, next]))
    }

    fn reduced(&mut self, carried: usize, place: &[Expr], ty: TileType) -> Value {
        let TileType { dtype, shape } = ty;
        let stacked = [&[self.split.splits.into()], &shape[..]].concat();
        let elements = self.builder.element_indices(&stacked);
        let shift = |symbol: &Symbol| {
            if let Var::Element(axis) = symbol.var {
                Some(elements[axis + 1].clone())
            } else {
                None
            }
        };
        let [row, column] = [0, 1].map(|axis| place[axis].substitute(&shift));
        let builder = &mut self.builder;
        let partial = builder.load(
            self.split.partial_sum(carried, &elements[0], [&row, &column]),
            TileType::new(dtype, &stacked),
        );
        let total = builder.reduce(Operator::Add, 0, partial);
        builder.remap(total, [vec![0.into()], builder.element_indices(&shape)].concat(), &shape)
    }

    pub fn access(&mut self, access: &Access, place: &[Expr]) -> Option<Access> {
        let mask = match access.mask {
            Some(mask) => Some(self.whole(mask, place)?),
            None => None,
        };
        Some(Access {
            coordinates: self.exprs(&access.coordinates, place)?,
            guards: self.exprs(&access.guards, place)?,
            mask,
            ..*access
        })
    }

    fn exprs(&mut self, exprs: &[Expr], place: &[Expr]) -> Option<Vec<Expr>> {
        exprs.iter().map(|expr| self.expr(expr, place)).collect()
    }

    fn expr(&mut self, expr: &Expr, place: &[Expr]) -> Option<Expr> {
        let mut renamed = FxHashMap::default();
        for value in named_values(expr) {
            renamed.insert(Var::Value(value.0), Var::Value(self.at(value, place)?.0));
        }
        Some(expr.substitute(&|symbol| match symbol.var {
            Var::Element(axis) => Some(place[axis].clone()),
            var => {
                // Its bounds may name values that the slice does not have.
                let range = Expr::symbol(var, &symbol.lower, &symbol.upper).range();
                let [lower, upper] = [(&symbol.lower, range.low), (&symbol.upper, range.high)].map(
                    |(bound, number)| if bound.is_host() { bound.clone() } else { number.into() },
                );
                Some(Expr::symbol(*renamed.get(&var)?, lower, upper))
            }
        }))
    }
}
