//! Index maps as code.
//!
//! For each register, the element's coordinates become the thread's origin plus a constant, and the algebra
//! simplifies again. What is left mostly differs by a constant from one register to the next, so it
//! is computed once. The host computes whatever depends on the arguments alone.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::TileEmitter;
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::ir::{IndexWidth, named_values};
use crate::layout::{Layout, LinearMap};
use crate::symbolic::{Atom, Binary, Expr, Node, Term, Var};

const NARROW: Type = Type::Signed(32);
const WIDE: Type = Type::Signed(64);

/// A 64-bit value that is only compared with constants below this is clamped to it, and compared in 32 bits.
const CLAMP: i64 = 1 << 30;

impl TileEmitter<'_> {
    /// The type that is wide enough for each of some expressions.
    pub fn index_type<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Type {
        if exprs.into_iter().all(|expr| self.width.is_narrow(expr)) { NARROW } else { WIDE }
    }

    /// Makes a variable of index maps stand for a 32-bit value that is not negative.
    pub fn bind(&mut self, var: Var, value: Operand) {
        let ty = self.index_type([&Expr::default()]);
        let index = self.resized(value, Type::Unsigned(32), ty);
        self.bind_index(var, index, ty);
    }

    pub fn bind_index(&mut self, var: Var, index: Operand, ty: Type) {
        self.variables.insert(var, (index, ty));
    }

    /// Says where in the grid the program is.
    pub fn locate(&mut self, coordinates: &[Expr]) {
        for (axis, coordinate) in coordinates.iter().enumerate() {
            let index = self.index(coordinate);
            self.bind_index(Var::Program(axis), index, self.index_type([coordinate]));
        }
    }

    /// A map at each point of a layout, in terms of the thread's number and registers.
    pub(super) fn at_points(&mut self, expr: &Expr, layout: &Rc<Layout>) -> Vec<Expr> {
        self.at_points_without(0, expr, layout)
    }

    /// The same, at only those points that have none of some bits.
    pub fn at_points_without(&mut self, bits: u64, expr: &Expr, layout: &Rc<Layout>) -> Vec<Expr> {
        let tile = &layout.tile;
        let origin = layout.origin();
        let axes = (0..tile.rank()).filter(|&axis| expr.mentions(|var| var == Var::Element(axis)));
        let mut relevant = axes.fold(0, |all, axis| all | tile.axis(axis));
        let mut named = FxHashMap::default();
        for value in named_values(expr) {
            let projection = tile.projection(&self.points(value));
            let columns = projection.linear.columns().iter().enumerate();
            relevant |= columns.fold(0, |all, (bit, &column)| all | u64::from(column != 0) << bit);
            let registers = self.remap_affine(value, &projection, layout);
            let locals: Vec<_> =
                registers.into_iter().map(|register| self.local(register)).collect();
            named.insert(Var::Value(value.0), locals);
        }
        let mut known = FxHashMap::default();
        let at = |(register, &point): (usize, &u64)| {
            let substituted = known.entry(point & relevant).or_insert_with(|| {
                expr.substitute(&|symbol| match symbol.var {
                    Var::Element(axis) => Some(&origin[axis] + tile.coordinate(point, axis) as i64),
                    var => {
                        Some(Expr::symbol(named.get(&var)?[register], &symbol.lower, &symbol.upper))
                    }
                })
            });
            substituted.clone()
        };
        layout
            .spread
            .points
            .iter()
            .enumerate()
            .filter(|&(_, point)| point & bits == 0)
            .map(at)
            .collect()
    }

    /// The value of a map that is the same for all elements.
    pub fn uniform(&mut self, expr: &Expr, ty: Type) -> Operand {
        let expr = self.at_points(expr, &self.layouts.scalar_layout()).remove(0);
        self.index_as(&expr, ty)
    }

    /// Whether such a map is at least 0.
    pub fn uniform_test(&mut self, expr: &Expr) -> Operand {
        let expr = self.at_points(expr, &self.layouts.scalar_layout()).remove(0);
        self.test(&expr)
    }

    /// A variable for an `i64` register.
    fn local(&mut self, register: Operand) -> Var {
        let ty = if *self.width == IndexWidth::Narrow { NARROW } else { WIDE };
        let index = self.resized(register, WIDE, ty);
        self.name(index, ty)
    }

    /// A symbol for a 32-bit value that is not negative.
    pub fn variable(
        &mut self,
        value: Operand,
        lower: impl Into<Expr>,
        upper: impl Into<Expr>,
    ) -> Expr {
        let ty = self.index_type([&Expr::default()]);
        let index = self.resized(value, Type::Unsigned(32), ty);
        Expr::symbol(self.name(index, ty), lower, upper)
    }

    fn name(&mut self, index: Operand, ty: Type) -> Var {
        let count = self.locals.len();
        let var = *self.locals.entry(index).or_insert(Var::Local(count));
        self.bind_index(var, index, ty);
        var
    }

    /// `ty` must be wide enough for the value.
    pub fn index_as(&mut self, expr: &Expr, ty: Type) -> Operand {
        let index = self.index(expr);
        self.resized(index, self.index_type([expr]), ty)
    }

    /// Converts between integers of 32 and 64 bits, or from those to 16.
    pub(super) fn resized(&mut self, value: Operand, from: Type, to: Type) -> Operand {
        match value {
            _ if from.bits() == to.bits() => value,
            Immediate(bits) if from == Type::Signed(32) => to.immediate((bits as i32).into()),
            Immediate(bits) => to.immediate(bits as i64),
            _ => self.emitter.convert(to, from, Rounding::Exact, value),
        }
    }

    /// Whether an expression is at least 0.
    pub fn test(&mut self, expr: &Expr) -> Operand {
        let expr = expr.normalise_test();
        if let Some(holds) = expr.decide() {
            return Immediate(holds.into());
        }
        let terms = &expr - expr.offset();
        let mut ty = self.index_type([&expr]);
        let mut value = self.index_as(&terms, ty);
        // The tests of a thread's elements differ only in their constants, and so share the clamp.
        if ty == WIDE && *self.width != IndexWidth::Wide && expr.offset().abs() < CLAMP {
            value = self.emitter.compute(Opcode::Min, WIDE, &[value, WIDE.immediate(CLAMP)]);
            value = self.emitter.compute(Opcode::Max, WIDE, &[value, WIDE.immediate(-CLAMP)]);
            value = self.resized(value, WIDE, NARROW);
            ty = NARROW;
        }
        self.emitter.compare(Comparison::LessEqual, ty, ty.immediate(-expr.offset()), value)
    }

    /// The value of an expression, in its own [type](Self::index_type).
    pub(super) fn index(&mut self, expr: &Expr) -> Operand {
        if let Some(known) = self.indices.get(expr) {
            return known;
        }
        let ty = self.index_type([expr]);
        let value = match (expr.as_constant(), expr.offset()) {
            (Some(constant), _) => ty.immediate(constant),
            (None, 0) => {
                // Terms of the host come last, so that sums which differ only in them share the rest.
                let mut terms: Vec<_> = expr.terms().iter().collect();
                terms.sort_by_key(|term| term.factors.iter().all(Atom::is_host));
                if let Some(parts) = self.split_sum(&terms, ty) {
                    let parts = parts.map(|part| self.index_as(&part, ty));
                    return self.emitter.compute(Opcode::Add, ty, &parts);
                }
                terms.into_iter().fold(ZERO, |sum, term| self.add_term(sum, term, ty))
            }
            (None, offset) => {
                let rest = self.index_as(&(expr - offset), ty);
                self.emitter.compute(Opcode::Add, ty, &[rest, ty.immediate(offset)])
            }
        };
        self.indices.insert(expr.clone(), value);
        value
    }

    /// Two parts of a sum that are better made apart: the terms that no loop changes and the others, or the
    /// terms that fit 32 bits and the others.
    fn split_sum(&self, terms: &[&Term], ty: Type) -> Option<[Expr; 2]> {
        let split = |goes_first: &dyn Fn(&Term) -> bool| {
            let (first, second) = terms.iter().copied().cloned().partition(goes_first);
            let sums = [first, second].map(|terms| Expr::from_terms(terms, 0));
            sums.iter().all(|sum| !sum.is(0)).then_some(sums)
        };
        let changes = |var| matches!(var, Var::Counter(_) | Var::Local(_));
        let is_invariant = |term: &Term| {
            term.factors.iter().all(|atom| !Expr::from(atom.clone()).mentions(changes))
        };
        let is_small = |term: &Term| {
            self.width.is_narrow(&(Expr::from_terms(vec![term.clone()], 0) * terms.len() as i64))
        };
        let by_loop = self.group.hoists_indices.then(|| split(&is_invariant)).flatten();
        by_loop.or_else(|| (ty == WIDE).then(|| split(&is_small)).flatten())
    }

    /// The coefficient multiplies one factor, and never a product. Given `x * stride * 4` in several sums, ptxas 12.9 and
    /// 13.0 can both take a common factor out of one sum and share `x * 4` with the others, and so count that factor twice.
    fn add_term(&mut self, sum: Operand, term: &Term, ty: Type) -> Operand {
        let (host, device): (Vec<_>, Vec<_>) = term.factors.iter().partition(|atom| atom.is_host());
        let mut factors = Vec::new();
        for atom in device {
            let (factor, own) = self.atom(atom);
            factors.push(self.resized(factor, own, ty));
        }
        if !host.is_empty() {
            let source = ParameterSource::Index(host.into_iter().cloned().product());
            factors.push(self.emitter.parameter(source, ty.class()));
        }
        factors.insert(1, ty.immediate(term.coefficient));
        let last = factors.remove(factors.len() - 1);
        let product = factors
            .into_iter()
            .fold(Immediate(1), |a, b| self.emitter.compute(Opcode::Mul, ty, &[a, b]));
        self.emitter.compute(Opcode::MulAdd, ty, &[product, last, sum])
    }

    /// Its value, and the type that it has.
    fn atom(&mut self, atom: &Atom) -> (Operand, Type) {
        let (op, a, b) = match atom.node() {
            Node::Symbol(symbol) => return self.variables[&symbol.var],
            Node::Binary(op, a, b) => (op, a, b),
        };
        let ty = self.index_type([a, b]);
        let value = self.index_as(a, ty);
        let power = b.as_constant().filter(|divisor| divisor.count_ones() == 1);
        let (opcode, operand_type, operand) = match (op, power) {
            (Binary::Min, _) => (Opcode::Min, ty, self.index_as(b, ty)),
            (Binary::Max, _) => (Opcode::Max, ty, self.index_as(b, ty)),
            (Binary::Div, Some(power)) => (Opcode::Shr, ty, Immediate(power.ilog2().into())),
            (Binary::Rem, Some(power)) => {
                (Opcode::And, Type::Bits(ty.bits()), ty.immediate(power - 1))
            }
            (Binary::Div, None) => return (self.quotient(a, b, ty), ty),
            (Binary::Rem, None) => {
                let quotient = self.quotient(a, b, ty);
                let divisor = self.index_as(b, ty);
                (Opcode::Sub, ty, self.emitter.compute(Opcode::Mul, ty, &[quotient, divisor]))
            }
        };
        (self.emitter.compute(opcode, operand_type, &[value, operand]), ty)
    }

    /// Rounds down, by a multiplication if the host knows the divisor.
    fn quotient(&mut self, numerator: &Expr, divisor: &Expr, ty: Type) -> Operand {
        let width = ty.bits();
        let (bits, unsigned) = (Type::Bits(width), Type::Unsigned(width));
        let value = self.index_as(numerator, ty);
        // For a negative n, n / d is !(!n / d).
        let sign = match numerator.is_non_negative() {
            true => ZERO,
            false => self.emitter.compute(Opcode::Shr, ty, &[value, Immediate((width - 1).into())]),
        };
        let value = self.emitter.compute(Opcode::Xor, bits, &[value, sign]);
        let quotient = if divisor.is_host() {
            let (multiplier, shift) =
                match divisor.as_constant().map(|d| division_constants(d, width)) {
                    Some((multiplier, shift)) => (Immediate(multiplier), Immediate(shift)),
                    None => (
                        self.emitter
                            .parameter(ParameterSource::Multiplier(divisor.clone()), ty.class()),
                        self.emitter.parameter(ParameterSource::Shift(divisor.clone()), Class::B32),
                    ),
                };
            let doubled = self.emitter.compute(Opcode::Shl, bits, &[value, Immediate(1)]);
            let high = self.emitter.compute(Opcode::MulHigh, unsigned, &[doubled, multiplier]);
            self.emitter.compute(Opcode::Shr, unsigned, &[high, shift])
        } else {
            let divisor = self.index_as(divisor, ty);
            self.emitter.compute(Opcode::Div, unsigned, &[value, divisor])
        };
        self.emitter.compute(Opcode::Xor, bits, &[quotient, sign])
    }

    /// A linear map of the thread's number, in 32 bits.
    pub(super) fn of_thread(&mut self, map: &LinearMap) -> Operand {
        self.linear(map, self.group.thread)
    }

    pub fn linear(&mut self, map: &LinearMap, input: Operand) -> Operand {
        let bits = Type::Bits(32);
        map.fields().into_iter().fold(ZERO, |sum, field| {
            let mask = Immediate(((1 << field.length) - 1) << field.from);
            let kept = self.emitter.compute(Opcode::And, bits, &[input, mask]);
            let (opcode, ty) = if field.to > field.from {
                (Opcode::Shl, bits)
            } else {
                (Opcode::Shr, Type::Unsigned(32))
            };
            let moved = self.emitter.compute(
                opcode,
                ty,
                &[kept, Immediate(field.to.abs_diff(field.from).into())],
            );
            self.emitter.compute(Opcode::Xor, bits, &[sum, moved])
        })
    }

    /// Whether this thread is the first of those whose numbers differ only in `replica_bits`.
    pub fn is_first_replica(&mut self, replica_bits: u64) -> Operand {
        let thread = self.group.thread;
        match self.emitter.compute(Opcode::And, Type::Bits(32), &[thread, Immediate(replica_bits)])
        {
            ZERO => TRUE,
            replica => self.emitter.compare(Comparison::Equal, Type::Unsigned(32), replica, ZERO),
        }
    }
}
