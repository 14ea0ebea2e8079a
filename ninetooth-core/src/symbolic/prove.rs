//! Proofs of inequalities, and the minimum and maximum that they simplify.
//!
//! Intervals settle most questions. The rest need bounds that are expressions themselves, as in
//! `i < n`: the prover replaces an atom by the bound that can only lower the whole, and tries
//! again. It is sound and incomplete, and gives up after a fixed number of steps.

use std::cmp::Reverse;

use super::{Atom, Binary, Expr, Node};

const STEP_BUDGET: usize = 32;

/// A step costs one more unit of the budget for every this many atoms in its claim, so that long
/// chains of views stay cheap.
const ATOMS_PER_STEP: usize = 128;

impl Expr {
    /// Whether it is provably at least 0.
    pub fn is_non_negative(&self) -> bool {
        self.prove(&mut { STEP_BUDGET })
    }

    /// Whether it is provably less than `bound`.
    pub fn is_below(&self, bound: impl Into<Expr>) -> bool {
        (bound.into() - self - 1).is_non_negative()
    }

    /// Whether it is at least 0, if that is the same for all values of its symbols and provable.
    pub fn decide(&self) -> Option<bool> {
        if self.is_non_negative() { Some(true) } else { self.is_below(0).then_some(false) }
    }

    /// Whether it is provably at least 0 where all of `given` are.
    pub fn follows_from(&self, given: &[Expr]) -> bool {
        self.is_non_negative() || given.iter().any(|fact| (self - fact).is_non_negative())
    }

    /// An expression that is at least 0 exactly where this equals `other`.
    pub fn equals(&self, other: impl Into<Expr>) -> Expr {
        let difference = self - other;
        difference.minimum(-&difference)
    }

    pub fn minimum(&self, other: impl Into<Expr>) -> Expr {
        self.extreme(Binary::Min, other.into())
    }

    pub fn maximum(&self, other: impl Into<Expr>) -> Expr {
        self.extreme(Binary::Max, other.into())
    }

    /// The expressions that it is the minimum of, or else itself.
    pub fn minimands(&self) -> Vec<Expr> {
        match self.atoms().next().filter(|&atom| Expr::from(atom.clone()) == *self).map(Atom::node)
        {
            Some(Node::Binary(Binary::Min, a, b)) => [a.minimands(), b.minimands()].concat(),
            _ => vec![self.clone()],
        }
    }

    /// Limits it to `low..=high`. `low` wins if they cross.
    pub fn bounded(&self, low: impl Into<Expr>, high: impl Into<Expr>) -> Expr {
        self.minimum(high).maximum(low)
    }

    fn extreme(&self, op: Binary, other: Expr) -> Expr {
        let excess = self - &other;
        let is_larger = if excess.is_non_negative() {
            true
        } else if (-excess).is_non_negative() {
            false
        } else {
            let (a, b) = if *self < other { (self.clone(), other) } else { (other, self.clone()) };
            return Atom::new(Node::Binary(op, a, b)).into();
        };
        if is_larger == (op == Binary::Max) { self.clone() } else { other }
    }

    fn prove(&self, steps: &mut usize) -> bool {
        if self.range().low >= 0 {
            return true;
        }
        // The corners are a cheap counterexample to most claims.
        if *steps == 0 || self.at_corner(0) < 0 || self.at_corner(1) < 0 {
            return false;
        }
        *steps = steps.saturating_sub(1 + self.size() / ATOMS_PER_STEP);
        let mut atoms: Vec<_> = self.atoms().collect();
        atoms.sort_by_cached_key(|&atom| Reverse((atom.0.latest_var, atom.0.size, atom)));
        atoms.dedup();
        atoms.into_iter().any(|atom| self.prove_without(atom, steps))
    }

    fn prove_without(&self, atom: &Atom, steps: &mut usize) -> bool {
        let (slope, rest) = self.split_off(|other| other == atom);
        let rises = match slope.range() {
            range if range.low >= 0 => true,
            range if range.high <= 0 => false,
            _ => return false,
        };
        let mut holds_at = |bound: &Expr| (&slope * bound + &rest).prove(steps);
        match (atom.node(), rises) {
            (Node::Symbol(symbol), true) => holds_at(&symbol.lower),
            (Node::Symbol(symbol), false) => holds_at(&symbol.upper),
            (Node::Binary(Binary::Rem, ..), true) => holds_at(&0.into()),
            (Node::Binary(Binary::Rem, _, divisor), false) => holds_at(&(divisor - 1)),
            (Node::Binary(Binary::Min, a, b), true) | (Node::Binary(Binary::Max, a, b), false) => {
                holds_at(a) && holds_at(b)
            }
            (Node::Binary(Binary::Min | Binary::Max, a, b), _) => holds_at(a) || holds_at(b),
            // An integer e is at least 0 if d e > -d, and d (x / d) lies in x - d + 1 ..= x.
            (Node::Binary(Binary::Div, numerator, divisor), _) => {
                let bound = if rises { numerator - divisor + 1 } else { numerator.clone() };
                (slope * bound + (rest + 1) * divisor - 1).prove(steps)
            }
        }
    }
}
