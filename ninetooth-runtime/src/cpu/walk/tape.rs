//! Compiles index maps into a list of nodes, in which each atom occurs once.

use ninetooth_core::symbolic::{Atom, Binary, Expr, Node as Tree, Var};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Named;
use super::scalars::{Formula, Register, Scalars};

/// The place of a node on its tape. Each node reads only those before it.
pub type NodeId = usize;

/// A value that may differ between the elements of a tile.
pub enum Node {
    /// The coordinate along an axis.
    Element(usize),
    Named(Named),
    /// A scalar, plus nodes that each have a scalar coefficient.
    Sum(Register, Vec<(Register, NodeId)>),
    Product([NodeId; 2]),
    Quotient([NodeId; 2]),
    /// From a dividend, a divisor and their quotient.
    Remainder([NodeId; 3]),
    Min([NodeId; 2]),
    Max([NodeId; 2]),
    /// The element exists only if this node is at least 0.
    Guard(NodeId),
}

pub struct Tape {
    /// The scalars to compute first, in order.
    pub updates: Vec<(Register, Formula)>,
    pub nodes: Vec<Node>,
    pub position: NodeId,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Operand {
    Scalar(Register),
    Node(NodeId),
}

struct Compiler<'a> {
    merges_divisions: bool,
    scalars: &'a mut Scalars,
    named: &'a dyn Fn(usize) -> Named,
    updates: Vec<(Register, Formula)>,
    updated: FxHashSet<Register>,
    nodes: Vec<Node>,
    atoms: FxHashMap<Atom, Operand>,
    exprs: FxHashMap<Expr, NodeId>,
    quotients: FxHashMap<[NodeId; 2], NodeId>,
}

impl Tape {
    /// `named` describes the tile of each `Var::Value`.
    pub fn new(
        position: &Expr,
        guards: &[Expr],
        scalars: &mut Scalars,
        named: &dyn Fn(usize) -> Named,
    ) -> Tape {
        let plain = Tape::compile((position, guards), false, scalars, named);
        if plain.quotients() < 2 {
            return plain;
        }
        // Merging gains nothing where the inner quotient is needed too.
        let merged = Tape::compile((position, guards), true, scalars, named);
        if merged.quotients() < plain.quotients() { merged } else { plain }
    }

    fn quotients(&self) -> usize {
        self.nodes.iter().filter(|node| matches!(node, Node::Quotient(_))).count()
    }

    fn compile(
        (position, guards): (&Expr, &[Expr]),
        merges_divisions: bool,
        scalars: &mut Scalars,
        named: &dyn Fn(usize) -> Named,
    ) -> Tape {
        let mut compiler = Compiler {
            merges_divisions,
            scalars,
            named,
            updates: Vec::new(),
            updated: FxHashSet::default(),
            nodes: Vec::new(),
            atoms: FxHashMap::default(),
            exprs: FxHashMap::default(),
            quotients: FxHashMap::default(),
        };
        // The simplest first, since they cut off the largest pieces at the least cost.
        let mut guards: Vec<_> = guards.iter().collect();
        guards.sort_by_key(|guard| guard.size());
        for guard in guards {
            let tested = compiler.node(guard);
            compiler.push(Node::Guard(tested));
        }
        let position = compiler.node(position);
        Tape { updates: compiler.updates, nodes: compiler.nodes, position }
    }
}

impl Compiler<'_> {
    fn node(&mut self, expr: &Expr) -> NodeId {
        match self.expr(expr) {
            Operand::Node(node) => node,
            Operand::Scalar(register) => {
                let node = self.push(Node::Sum(register, Vec::new()));
                self.exprs.insert(expr.clone(), node);
                node
            }
        }
    }

    fn expr(&mut self, expr: &Expr) -> Operand {
        if let Some(&node) = self.exprs.get(expr) {
            return Operand::Node(node);
        }
        let mut constant = self.scalar(Formula::Constant(expr.offset()));
        let mut terms = Vec::new();
        for term in expr.terms() {
            let mut scalars = Vec::new();
            let mut nodes = Vec::new();
            for factor in &term.factors {
                match self.atom(factor) {
                    Operand::Scalar(register) => scalars.push(register),
                    Operand::Node(node) => nodes.push(node),
                }
            }
            let product = nodes.into_iter().reduce(|a, b| self.push(Node::Product([a, b])));
            // Arguments sort first, so the product of all factors but the last rarely varies.
            let last = scalars.pop_if(|_| product.is_none());
            let zero = self.scalar(Formula::Constant(0));
            let mut coefficient = self.scalar(Formula::Constant(term.coefficient));
            for factor in scalars {
                coefficient = self.scalar(Formula::MultiplyAdd([coefficient, factor, zero]));
            }
            terms.extend(product.map(|node| (coefficient, node)));
            if let Some(last) = last {
                constant = self.scalar(Formula::MultiplyAdd([coefficient, last, constant]));
            }
        }
        let is_one_atom = expr.offset() == 0
            && matches!(expr.terms(), [term] if term.coefficient == 1 && term.factors.len() == 1);
        let node = match terms[..] {
            [] => return Operand::Scalar(constant),
            [(_, node)] if is_one_atom => node,
            _ => self.push(Node::Sum(constant, terms)),
        };
        self.exprs.insert(expr.clone(), node);
        Operand::Node(node)
    }

    fn atom(&mut self, atom: &Atom) -> Operand {
        if let Some(&known) = self.atoms.get(atom) {
            return known;
        }
        let operand = match atom.node() {
            Tree::Symbol(symbol) => self.variable(symbol.var),
            Tree::Binary(op, a, b) => self.binary(*op, a, b),
        };
        self.atoms.insert(atom.clone(), operand);
        operand
    }

    fn variable(&mut self, var: Var) -> Operand {
        let formula = match var {
            Var::Element(axis) => return Operand::Node(self.push(Node::Element(axis))),
            Var::Value(value) => match (self.named)(value) {
                named if named.strides.iter().all(|&stride| stride == 0) => {
                    Formula::Loaded(named.slot)
                }
                named => return Operand::Node(self.push(Node::Named(named))),
            },
            Var::Argument(index) => Formula::Argument(index),
            _ => Formula::Variable(var),
        };
        Operand::Scalar(self.scalar(formula))
    }

    fn binary(&mut self, op: Binary, a: &Expr, b: &Expr) -> Operand {
        if self.merges_divisions
            && op == Binary::Div
            && let Some(quotient) = self.nested_quotient(a, b)
        {
            return Operand::Node(quotient);
        }
        if let [Operand::Scalar(a), Operand::Scalar(b)] = [self.expr(a), self.expr(b)] {
            return Operand::Scalar(self.scalar(Formula::Binary(op, [a, b])));
        }
        let operands @ [a, b] = [self.node(a), self.node(b)];
        Operand::Node(match op {
            Binary::Min => self.push(Node::Min(operands)),
            Binary::Max => self.push(Node::Max(operands)),
            Binary::Div => self.quotient(operands),
            Binary::Rem => {
                let quotient = self.quotient(operands);
                self.push(Node::Remainder([a, b, quotient]))
            }
        })
    }

    /// Makes `(x / a) / b` one division, for scalar divisors. A piece then need not end with each period of `a`.
    fn nested_quotient(&mut self, mut dividend: &Expr, divisor: &Expr) -> Option<NodeId> {
        let is_scalar =
            |expr: &Expr| !expr.mentions(|var| matches!(var, Var::Element(_) | Var::Value(_)));
        let mut divisors = vec![divisor];
        while let [term] = dividend.terms()
            && let ([atom], 1, 0) = (&term.factors[..], term.coefficient, dividend.offset())
            && let Tree::Binary(Binary::Div, inner, by) = atom.node()
        {
            dividend = inner;
            divisors.push(by);
        }
        (divisors.len() > 1 && !is_scalar(dividend) && divisors.iter().copied().all(is_scalar))
            .then_some(())?;
        let mut product = self.scalar(Formula::Constant(1));
        for divisor in divisors {
            let Operand::Scalar(factor) = self.expr(divisor) else { return None };
            product = self.scalar(Formula::Divisors([product, factor]));
        }
        let operands = [self.node(dividend), self.push(Node::Sum(product, Vec::new()))];
        Some(self.quotient(operands))
    }

    fn quotient(&mut self, operands: [NodeId; 2]) -> NodeId {
        *self.quotients.entry(operands).or_insert_with(|| {
            self.nodes.push(Node::Quotient(operands));
            self.nodes.len() - 1
        })
    }

    fn scalar(&mut self, formula: Formula) -> Register {
        let register = self.scalars.add(formula);
        if self.scalars.needs_update(register) && self.updated.insert(register) {
            self.updates.push((register, formula));
        }
        register
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }
}
