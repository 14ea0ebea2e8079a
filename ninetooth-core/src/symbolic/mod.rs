//! The integer algebra behind shapes, addresses, masks and the tuner's inequalities.
//!
//! An [`Expr`] is a polynomial in normal form whose variables are atoms: a symbol, or the floor
//! quotient, remainder, minimum or maximum of two expressions. Every symbol carries its bounds, so
//! the constructors simplify without a context. With `t >= 0`, `0 <= v < 8` and `d >= 1`:
//!
//! ```text
//! (8 t + v) / (8 d)  =  t / d
//! (8 t + v) % (8 d)  =  8 (t % d) + v
//! ```
//!
//! which is the proof that eight neighbours in a flattened matrix of width `8 d` are neighbours in
//! memory. Divisibility is a fact of that shape: a size known to be a multiple of 8 is replaced by
//! `8 d`. Divisors must be positive. Coefficients saturate, which the language refuses.

mod display;
mod divide;
mod evaluate;
mod interval;
mod polynomial;
mod prove;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

pub use evaluate::Run;
pub use interval::Interval;

/// A sum of terms and a constant. Equal polynomials are equal values.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Expr {
    /// Sorted by factors, with no two alike and no zero coefficient.
    terms: Vec<Term>,
    constant: i64,
}

/// A coefficient times a sorted, non-empty product of atoms.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub factors: SmallVec<[Atom; 2]>,
    pub coefficient: i64,
}

/// A factor that the polynomial cannot see into.
#[derive(Clone)]
pub struct Atom(Arc<AtomData>);

struct AtomData {
    node: Node,
    range: Interval,
    /// Atoms in the whole tree.
    size: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Node {
    Symbol(Symbol),
    Binary(Binary, Expr, Expr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Binary {
    /// Rounds down.
    Div,
    /// Is never negative.
    Rem,
    Min,
    Max,
}

/// A variable with inclusive bounds. Its identity is the variable alone.
pub struct Symbol {
    pub var: Var,
    pub lower: Expr,
    pub upper: Expr,
}

/// What a symbol stands for, in the order in which values become known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Var {
    /// A size, stride or `usize` argument of the launch.
    Argument(usize),
    /// A block size, chosen by the tuner.
    Meta(usize),
    /// The program's index along one axis of the grid.
    Program(usize),
    /// An `i64` value of the tile IR: a scalar, or a tile that broadcasts to the shape at hand.
    Value(usize),
    /// An entry of a table that an arrangement reads, not yet loaded.
    Lookup(usize),
    /// The counter of a loop.
    Counter(usize),
    /// An index into one dimension of an arrangement, not yet chosen.
    Position(usize),
    /// The coordinate along one axis of the tile at hand.
    Lane(usize),
    /// The thread's index in its block.
    Thread,
    /// A variable local to one proof or one lowering.
    Local(usize),
}

impl Var {
    /// Its value, if it is one of these arguments.
    pub fn among(self, arguments: &[i64]) -> Option<i64> {
        if let Var::Argument(index) = self { Some(arguments[index]) } else { None }
    }

    /// Whether the host knows the value before the launch.
    pub fn is_host(self) -> bool {
        matches!(self, Var::Argument(_) | Var::Meta(_))
    }
}

impl Expr {
    /// A variable between inclusive bounds, or its value if the bounds leave only one.
    pub fn symbol(var: Var, lower: impl Into<Expr>, upper: impl Into<Expr>) -> Expr {
        Atom::new(Node::Symbol(Symbol { var, lower: lower.into(), upper: upper.into() })).into()
    }

    /// A variable in `0..extent`.
    pub fn index(var: Var, extent: impl Into<Expr>) -> Expr {
        Expr::symbol(var, 0, extent.into() - 1)
    }

    pub fn terms(&self) -> &[Term] {
        &self.terms
    }

    /// The constant term.
    pub fn offset(&self) -> i64 {
        self.constant
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn is(&self, constant: i64) -> bool {
        self.as_constant() == Some(constant)
    }

    /// The variable, if the expression is nothing else.
    pub fn as_var(&self) -> Option<Var> {
        match (&self.terms[..], self.constant) {
            ([Term { factors, coefficient: 1 }], 0) if factors.len() == 1 => factors[0].as_var(),
            _ => None,
        }
    }

    /// The number of atoms in the whole tree.
    pub fn size(&self) -> usize {
        self.atoms().fold(0, |sum, atom| sum.saturating_add(atom.0.size))
    }

    /// Whether a coefficient is so large that it may have saturated.
    pub fn may_have_saturated(&self) -> bool {
        let inside = |atom: &Atom| match atom.node() {
            Node::Symbol(_) => false,
            Node::Binary(_, a, b) => a.may_have_saturated() || b.may_have_saturated(),
        };
        self.all_terms().any(|term| term.coefficient.unsigned_abs() >= 1 << 61)
            || self.atoms().any(inside)
    }

    fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.terms.iter().flat_map(|term| &term.factors)
    }

    /// Calls `visit` for each occurrence of a variable. Bounds are not looked into.
    pub fn for_each_var(&self, visit: &mut impl FnMut(Var)) {
        self.atoms().for_each(|atom| atom.for_each_var(visit));
    }

    pub fn mentions(&self, test: impl Fn(Var) -> bool) -> bool {
        let mut found = false;
        self.for_each_var(&mut |var| found |= test(var));
        found
    }

    /// Whether the host can evaluate it.
    pub fn is_host(&self) -> bool {
        !self.mentions(|var| !var.is_host())
    }

    /// Replaces the symbols for which `replace` has a value, in the bounds of the others too, and
    /// simplifies again.
    pub fn substitute(&self, replace: &impl Fn(&Symbol) -> Option<Expr>) -> Expr {
        self.substituted(replace).unwrap_or_else(|| self.clone())
    }

    /// Replaces one variable.
    pub fn with(&self, var: Var, value: &Expr) -> Expr {
        self.substitute(&|symbol| (symbol.var == var).then(|| value.clone()))
    }

    /// `None` if nothing changes.
    fn substituted(&self, replace: &dyn Fn(&Symbol) -> Option<Expr>) -> Option<Expr> {
        let changed: SmallVec<[_; 8]> =
            self.atoms().map(|atom| atom.substituted(replace)).collect();
        if changed.iter().all(Option::is_none) {
            return None;
        }
        let mut changed = changed.into_iter();
        let terms = self.terms.iter().map(|term| {
            term.factors
                .iter()
                .zip(&mut changed)
                .fold(Expr::from(term.coefficient), |product, (old, new)| {
                    product * new.unwrap_or_else(|| old.clone().into())
                })
        });
        Some(terms.sum::<Expr>() + self.constant)
    }

    /// Applies an operation, simplifying.
    pub fn binary(op: Binary, a: &Expr, b: &Expr) -> Expr {
        match op {
            Binary::Div => a.floor_div(b),
            Binary::Rem => a.modulo(b),
            Binary::Min => a.minimum(b),
            Binary::Max => a.maximum(b),
        }
    }
}

impl Atom {
    fn new(node: Node) -> Atom {
        let (range, size) = match &node {
            Node::Symbol(symbol) => {
                (Interval::between(symbol.lower.range(), symbol.upper.range()), 1)
            }
            Node::Binary(op, a, b) => (
                Interval::binary(*op, a.range(), b.range()),
                a.size().saturating_add(b.size()).saturating_add(1),
            ),
        };
        Atom(Arc::new(AtomData { node, range, size }))
    }

    pub fn node(&self) -> &Node {
        &self.0.node
    }

    pub fn as_var(&self) -> Option<Var> {
        match self.node() {
            Node::Symbol(symbol) => Some(symbol.var),
            Node::Binary(..) => None,
        }
    }

    pub fn is_host(&self) -> bool {
        self.latest_var().is_host()
    }

    /// The variable in it that becomes known last.
    fn latest_var(&self) -> Var {
        let mut latest = Var::Argument(0);
        self.for_each_var(&mut |var| latest = latest.max(var));
        latest
    }

    fn for_each_var(&self, visit: &mut impl FnMut(Var)) {
        match self.node() {
            Node::Symbol(symbol) => visit(symbol.var),
            Node::Binary(_, a, b) => {
                a.for_each_var(visit);
                b.for_each_var(visit);
            }
        }
    }

    fn substituted(&self, replace: &dyn Fn(&Symbol) -> Option<Expr>) -> Option<Expr> {
        let both = |a: &Expr, b: &Expr| match (a.substituted(replace), b.substituted(replace)) {
            (None, None) => None,
            (x, y) => Some((x.unwrap_or_else(|| a.clone()), y.unwrap_or_else(|| b.clone()))),
        };
        match self.node() {
            Node::Symbol(symbol) => replace(symbol).or_else(|| {
                let (lower, upper) = both(&symbol.lower, &symbol.upper)?;
                Some(Expr::symbol(symbol.var, lower, upper))
            }),
            Node::Binary(op, a, b) => both(a, b).map(|(a, b)| Expr::binary(*op, &a, &b)),
        }
    }
}

/// Gives a type the equality, order and hash of one of its fields.
macro_rules! identified_by {
    ($type:ty, $($field:tt)+) => {
        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.$($field)+ == other.$($field)+
            }
        }

        impl Eq for $type {}

        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                self.$($field)+.cmp(&other.$($field)+)
            }
        }

        impl Hash for $type {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.$($field)+.hash(state);
            }
        }
    };
}

identified_by!(Symbol, var);
identified_by!(Atom, 0.node);
