//! Floor division and remainder by a positive divisor.

use super::polynomial::gcd;
use super::{Atom, Binary, Expr, Interval, Node, Term};

/// A numerator as `quotient * divisor + scale * numerator + residue`, where the divisor is
/// `scale * self.divisor` and `0 <= residue < scale`.
struct Reduced {
    quotient: Expr,
    numerator: Expr,
    divisor: Expr,
    scale: i64,
    residue: Expr,
}

impl Expr {
    pub fn floor_div(&self, divisor: impl Into<Expr>) -> Expr {
        let Reduced { quotient, numerator, divisor, .. } = self.reduce(divisor.into());
        match numerator.known_quotient(&divisor) {
            Some(known) => quotient + known,
            None => quotient + Atom::new(Node::Binary(Binary::Div, numerator, divisor)),
        }
    }

    pub fn ceil_div(&self, divisor: impl Into<Expr>) -> Expr {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    pub fn modulo(&self, divisor: impl Into<Expr>) -> Expr {
        let Reduced { numerator, divisor, scale, residue, .. } = self.reduce(divisor.into());
        let remainder = match numerator.known_quotient(&divisor) {
            Some(known) => numerator - divisor * known,
            None => Atom::new(Node::Binary(Binary::Rem, numerator, divisor)).into(),
        };
        remainder * scale + residue
    }

    /// The coordinates of a row-major position in a shape.
    pub fn unravel(&self, shape: &[Expr]) -> Vec<Expr> {
        let mut rest = self.clone();
        let mut coordinates = vec![Expr::default(); shape.len()];
        for (axis, extent) in shape.iter().enumerate().skip(1).rev() {
            // An empty shape has no positions, so its divisor may be anything positive.
            let extent = extent.maximum(1);
            coordinates[axis] = rest.modulo(&extent);
            rest = rest.floor_div(&extent);
        }
        if let Some(first) = coordinates.first_mut() {
            *first = rest;
        }
        coordinates
    }

    /// The row-major position of coordinates in a shape.
    pub fn ravel(coordinates: &[Expr], shape: &[Expr]) -> Expr {
        let pairs = coordinates.iter().zip(shape);
        pairs.fold(Expr::default(), |sum, (index, extent)| sum * extent + index).recombine()
    }

    /// Rewrites `x % d` as `x - d (x / d)` wherever that leaves fewer divisions, so that the
    /// address of a flattened contiguous tensor simplifies to its position.
    pub fn recombine(&self) -> Expr {
        let shorter = self.atoms().find_map(|atom| {
            let Node::Binary(Binary::Rem, numerator, divisor) = atom.node() else { return None };
            let (cofactor, rest) = self.split_off(|other| other == atom);
            let rewritten = rest + cofactor * (numerator - divisor * numerator.floor_div(divisor));
            (rewritten.divisions() < self.divisions()).then_some(rewritten)
        });
        shorter.map_or_else(|| self.clone(), |shorter| shorter.recombine())
    }

    /// Rewrites every `x % d` as `x - d (x / d)`, if the result is shorter. Unlike [`Expr::recombine`], it finds
    /// what cancels only once several have been rewritten.
    pub fn without_remainders(&self) -> Expr {
        /// The rewriting does not share its work among equal atoms.
        const MAX_SIZE: usize = 200;
        let rewritten = (self.size() <= MAX_SIZE).then(|| self.expand_remainders());
        let is_better = |new: &Expr| new.size() < self.size() && !new.may_have_saturated();
        rewritten.filter(is_better).unwrap_or_else(|| self.clone())
    }

    fn expand_remainders(&self) -> Expr {
        let expand = |atom: &Atom| match atom.node() {
            Node::Binary(op, a, b) if !atom.is_host() => match (op, a.expand_remainders()) {
                (Binary::Rem, a) => &a - b * a.floor_div(b),
                (_, a) => Expr::binary(*op, &a, b),
            },
            _ => atom.clone().into(),
        };
        let of_term =
            |term: &Term| term.factors.iter().map(expand).product::<Expr>() * term.coefficient;
        self.terms.iter().map(of_term).sum::<Expr>() + self.constant
    }

    /// An expression of the same sign, divided by the common factor of its coefficients. The
    /// elements of a vector that are in bounds together then share one test.
    pub fn normalise_test(&self) -> Expr {
        if self.content() > 1 { self.floor_div(self.content()) } else { self.clone() }
    }

    fn divisions(&self) -> usize {
        let count = |atom: &Atom| match atom.node() {
            Node::Symbol(_) => 0,
            Node::Binary(_, a, b) => 1 + a.divisions() + b.divisions(),
        };
        self.atoms().map(count).sum()
    }

    fn known_quotient(&self, divisor: &Expr) -> Option<i64> {
        let by_range = Interval::binary(Binary::Div, self.range(), divisor.range()).as_point();
        by_range.or_else(|| (self.is_non_negative() && self.is_below(divisor)).then_some(0))
    }

    fn reduce(&self, divisor: Expr) -> Reduced {
        // A divisor that breaks the precondition belongs to a position that does not exist.
        let divisor = if divisor.range().high < 1 { 1.into() } else { divisor };
        let (quotient, rest) = self.split_multiples(&divisor);
        let content = gcd(divisor.content(), divisor.constant);
        let mut scales: Vec<_> = rest.terms.iter().map(|t| gcd(content, t.coefficient)).collect();
        scales.push(content);
        scales.sort_unstable();
        scales.dedup();
        for scale in scales.into_iter().rev().filter(|&scale| scale > 1) {
            let (numerator, residue) = rest.split_multiples(&scale.into());
            let range = residue.range();
            if range.low >= 0 && range.high < scale {
                let divisor = divisor.split_multiples(&scale.into()).0;
                return Reduced { quotient, numerator, divisor, scale, residue };
            }
        }
        Reduced { quotient, numerator: rest, divisor, scale: 1, residue: 0.into() }
    }

    /// `(q, r)` such that this is `q * divisor + r`, with every evident multiple in `q`.
    fn split_multiples(&self, divisor: &Expr) -> (Expr, Expr) {
        if let Some(divisor) = divisor.as_constant() {
            let (mut multiples, rest): (Vec<_>, _) =
                self.terms.iter().cloned().partition(|term| term.coefficient % divisor == 0);
            multiples.iter_mut().for_each(|term| term.coefficient /= divisor);
            return (
                Expr { terms: multiples, constant: self.constant.div_euclid(divisor) },
                Expr { terms: rest, constant: self.constant.rem_euclid(divisor) },
            );
        }
        let leading = divisor.terms.iter().max_by_key(|term| term.factors.len());
        let multiples = self.terms.iter().filter_map(|term| term.exact_quotient(leading?));
        let quotient = Expr::from_terms(multiples.collect(), 0);
        let rest = self - &quotient * divisor;
        if rest.terms.len() + divisor.terms.len() <= self.terms.len() {
            (quotient, rest)
        } else {
            (0.into(), self.clone())
        }
    }
}

impl Term {
    fn exact_quotient(&self, divisor: &Term) -> Option<Term> {
        let mut factors = self.factors.clone();
        for factor in &divisor.factors {
            factors.remove(factors.iter().position(|other| other == factor)?);
        }
        (self.coefficient.checked_rem(divisor.coefficient)? == 0)
            .then(|| Term { factors, coefficient: self.coefficient / divisor.coefficient })
    }
}
