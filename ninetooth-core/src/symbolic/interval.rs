//! Numeric bounds on expressions.

use super::{Atom, Binary, Expr, Node, Var};

/// Inclusive bounds. An end beyond 2^62 stands for no bound at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub low: i64,
    pub high: i64,
}

const FINITE: i128 = 1 << 62;

impl Interval {
    fn new(low: i128, high: i128) -> Interval {
        Interval {
            low: if low < -FINITE { i64::MIN } else { low.min(FINITE) as i64 },
            high: if high > FINITE { i64::MAX } else { high.max(-FINITE) as i64 },
        }
    }

    pub fn point(value: i64) -> Interval {
        Interval::new(value.into(), value.into())
    }

    /// The range of a symbol. If it is empty the symbol has no value, and any answer is right.
    pub(super) fn between(lower: Interval, upper: Interval) -> Interval {
        Interval { low: lower.low, high: upper.high.max(lower.low) }
    }

    pub fn as_point(self) -> Option<i64> {
        (self.low == self.high).then_some(self.low)
    }

    /// Both ends. An unbounded end is so large that no finite sum or quotient makes it look
    /// bounded.
    fn ends(self) -> [i128; 2] {
        [self.low, self.high].map(|end| match end {
            i64::MIN => -(1 << 126),
            i64::MAX => 1 << 126,
            _ => end.into(),
        })
    }

    fn max_abs(self) -> i64 {
        self.low.saturating_abs().max(self.high.saturating_abs())
    }

    fn plus(self, other: Interval) -> Interval {
        let [a, b] = self.ends();
        let [c, d] = other.ends();
        Interval::new(a.saturating_add(c), b.saturating_add(d))
    }

    /// The range of a function that is monotonic in each argument.
    fn corners(self, other: Interval, f: impl Fn(i128, i128) -> i128) -> Interval {
        let [a, b] = self.ends();
        let [c, d] = other.ends();
        let [w, x, y, z] = [f(a, c), f(a, d), f(b, c), f(b, d)];
        Interval::new(w.min(x).min(y).min(z), w.max(x).max(y).max(z))
    }

    pub(super) fn binary(op: Binary, a: Interval, b: Interval) -> Interval {
        let divisor = Interval { low: b.low.max(1), high: b.high.max(1) };
        match (op, a.as_point(), divisor.as_point()) {
            (Binary::Div, ..) => a.corners(divisor, i128::div_euclid),
            (Binary::Rem, Some(a), Some(divisor)) => Interval::point(a.rem_euclid(divisor)),
            (Binary::Rem, ..) => {
                let most = divisor.ends()[1] - 1;
                Interval::new(0, if a.low >= 0 { most.min(a.ends()[1]) } else { most })
            }
            (Binary::Min, ..) => a.corners(b, i128::min),
            (Binary::Max, ..) => a.corners(b, i128::max),
        }
    }
}

impl Expr {
    pub fn range(&self) -> Interval {
        self.fold_ranges(&mut |atom| atom.0.range).0
    }

    /// The range when the variables that `known` has values for take them.
    pub fn range_given(&self, known: &impl Fn(Var) -> Option<i64>) -> Interval {
        self.measure(known, &mut 0)
    }

    /// A bound on every partial sum and operand met while evaluating it, in any order. This is
    /// what decides between 32-bit and 64-bit indices.
    pub fn magnitude(&self, known: &impl Fn(Var) -> Option<i64>) -> i64 {
        let mut magnitude = 0;
        self.measure(known, &mut magnitude);
        magnitude
    }

    /// A bound on the partial sums of its own terms, whatever values its symbols take.
    pub fn outer_magnitude(&self) -> i64 {
        self.fold_ranges(&mut |atom| atom.0.range).1
    }

    fn measure(&self, known: &impl Fn(Var) -> Option<i64>, magnitude: &mut i64) -> Interval {
        let (range, max_abs) = self.fold_ranges(&mut |atom| match atom.node() {
            Node::Symbol(symbol) => known(symbol.var).map(Interval::point).unwrap_or_else(|| {
                Interval::between(symbol.lower.range_given(known), symbol.upper.range_given(known))
            }),
            Node::Binary(op, a, b) => {
                Interval::binary(*op, a.measure(known, magnitude), b.measure(known, magnitude))
            }
        });
        *magnitude = max_abs.max(*magnitude);
        range
    }

    /// The range, and the sum of the terms' largest absolute values.
    fn fold_ranges(&self, range_of: &mut dyn FnMut(&Atom) -> Interval) -> (Interval, i64) {
        let mut sum = Interval::point(self.constant);
        let mut max_abs = sum.max_abs();
        for term in &self.terms {
            let product = term.factors.iter().fold(Interval::point(term.coefficient), |a, atom| {
                a.corners(range_of(atom), i128::saturating_mul)
            });
            sum = sum.plus(product);
            max_abs = max_abs.saturating_add(product.max_abs());
        }
        (sum, max_abs)
    }
}
