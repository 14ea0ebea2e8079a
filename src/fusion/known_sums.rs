//! Simplifies the sums in gradients, so that they take fewer passes over a tensor.
//!
//! Undoing a broadcast sums a gradient. In a norm, that of the mean has a term in the centred values, whose factor is another
//! sum. Those values add up to 0, so the term is left out, and one pass makes both sums. In a loss, the gradient that a target
//! picks is all of its row's sum.

use super::Symbolic;
use super::graph::{Binary, Node, NodeId, Op, Unary, View};
use super::maths::widened;
use super::sizes::ONE;
use super::tracer::{Tracer, with};

/// How deep in an expression such terms are looked for.
const DEPTH: usize = 6;

/// What a node adds up to over some axes.
#[derive(Clone)]
pub struct KnownSum {
    pub axes: Vec<usize>,
    pub sum: Symbolic,
}

/// An expression as two terms, of which either may be absent.
#[derive(Clone, Copy)]
struct Terms {
    /// The sum of the one whose sum is known, unless that is 0.
    summed: Option<Symbolic>,
    rest: Option<Symbolic>,
}

/// `x.sum(axes)`.
pub fn sum(x: Symbolic, axes: &[usize]) -> Symbolic {
    let Terms { summed, rest } = split(x, axes, DEPTH).unwrap_or(Terms::whole(x));
    let of_rest = rest.map(|rest| {
        // A sum of a narrow type could overflow without its factor.
        let depth = if rest.dtype() == widened(rest.dtype()) { DEPTH } else { 0 };
        let (varying, factor) = factored(rest, axes, depth);
        let sum = varying.sum(Vec::from_iter(axes.iter().map(|&axis| axis as isize)));
        factor.map_or(sum, |factor| sum * factor)
    });
    add(summed, of_rest).unwrap_or(0.into())
}

/// A product as what varies along the axes, and any factor that does not. A sum need not wait for that factor, and sums that
/// differ only in it become one.
fn factored(x: Symbolic, axes: &[usize], depth: usize) -> (Symbolic, Option<Symbolic>) {
    let node = with(|tracer| Ok(tracer.node(tracer.id(x)?).clone())).filter(|_| depth > 0);
    let Some(Node { op, operands, .. }) = node else { return (x, None) };
    let inner = |side: usize| factored(Symbolic { node: operands[side], ..x }, axes, depth - 1);
    let constant = |side: usize| with(|tracer| Ok(tracer.constant_along(operands[side], axes)))?;
    let times = |a: Option<Symbolic>, b| a.into_iter().chain(b).reduce(|a, b| a * b);
    match op {
        Op::Unary(Unary::Neg) => {
            let (varying, factor) = inner(0);
            (varying, times(factor, Some((-1).into())))
        }
        Op::Binary(Binary::Mul) => match (0..2).find(|&side| constant(side).is_some()) {
            Some(side) => {
                let (varying, factor) = inner(1 - side);
                (varying, times(factor, constant(side)))
            }
            None => {
                let [(a, of_a), (b, of_b)] = [0, 1].map(inner);
                times(of_a, of_b).map_or((x, None), |factor| (a * b, Some(factor)))
            }
        },
        _ => (x, None),
    }
}

/// `None` if no term's sum is known.
fn split(x: Symbolic, axes: &[usize], depth: usize) -> Option<Terms> {
    let (Node { op, operands, .. }, known) = with(|tracer| {
        let node = tracer.id(x)?;
        Ok((tracer.node(node).clone(), tracer.known_sum(node, axes)))
    })?;
    if known.is_some() {
        return known;
    }
    let operand = |side: usize| Symbolic { node: operands[side], ..x };
    let inner = |side: usize| split(operand(side), axes, depth.checked_sub(1)?);
    match op {
        Op::Unary(Unary::Neg) => Some(inner(0)?.negated()),
        Op::Binary(binary @ (Binary::Add | Binary::Sub)) => {
            let sides = [0, 1].map(inner);
            sides.iter().find(|side| side.is_some())?;
            let [a, b] = [0, 1].map(|side| sides[side].unwrap_or(Terms::whole(operand(side))));
            let b = if binary == Binary::Sub { b.negated() } else { b };
            Some(Terms { summed: add(a.summed, b.summed), rest: add(a.rest, b.rest) })
        }
        Op::Binary(Binary::Mul) => (0..2).find_map(|side| {
            let factor = with(|tracer| Ok(tracer.constant_along(operands[1 - side], axes)))??;
            let Terms { summed, rest } = inner(side)?;
            let scaled = |term: Option<Symbolic>| term.map(|term| term * factor);
            Some(Terms { summed: scaled(summed), rest: scaled(rest) })
        }),
        _ => None,
    }
}

fn add(a: Option<Symbolic>, b: Option<Symbolic>) -> Option<Symbolic> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

impl Terms {
    fn whole(x: Symbolic) -> Terms {
        Terms { summed: None, rest: Some(x) }
    }

    fn negated(self) -> Terms {
        Terms { summed: self.summed.map(|x| -x), rest: self.rest.map(|x| -x) }
    }
}

impl Tracer {
    fn known_sum(&self, node: NodeId, axes: &[usize]) -> Option<Terms> {
        let Node { op, operands, shape, .. } = self.node(node);
        let long = |axes: &[usize]| {
            Vec::from_iter(axes.iter().copied().filter(|&axis| shape[axis] != ONE))
        };
        if let Some(known) = self.known_sums.get(&node) {
            let terms = Terms { summed: Some(known.sum), rest: None };
            return (long(&known.axes) == long(axes)).then_some(terms);
        }
        (*op == Op::Binary(Binary::Sub)).then_some(())?;
        let (averaged, own_axes) = self.means.get(&self.constant_along(operands[1], axes)?.node)?;
        let is_centred = *averaged == operands[0] && long(own_axes) == long(axes);
        is_centred.then_some(Terms { summed: None, rest: None })
    }

    /// What a node is a broadcast of, if that stretches all these axes.
    pub fn constant_along(&self, node: NodeId, axes: &[usize]) -> Option<Symbolic> {
        let Node { op: Op::View(View::Broadcast), operands, .. } = self.node(node) else {
            return None;
        };
        let shape = &self.node(operands[0]).shape;
        axes.iter().all(|&axis| shape[axis] == ONE).then(|| self.handle(operands[0]))
    }
}
