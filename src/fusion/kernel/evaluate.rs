//! Turns the expressions of a segment into operations on tiles.

use std::collections::HashMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::Parameters;
use super::typed::{AnyTile, Typed};
use crate::DType;
use crate::any_tensor::typed;
use crate::fusion::access::{Chain, Leaf};
use crate::fusion::graph::{Binary, NodeId, Op, Unary};
use crate::fusion::segments::Member;
use crate::prelude::*;

/// Evaluates expressions at one tile.
pub struct Evaluator<'a> {
    pub parameters: &'a Parameters<'a>,
    /// The tile of a leaf that is in memory.
    pub load: &'a dyn Fn(&Leaf) -> AnyTile,
    /// The members that have been computed. Any other is computed where it is first used.
    pub members: HashMap<NodeId, AnyTile>,
    known: HashMap<Leaf, AnyTile>,
}

impl<'a> Evaluator<'a> {
    pub fn new(
        parameters: &'a Parameters<'a>,
        load: &'a dyn Fn(&Leaf) -> AnyTile,
        members: &HashMap<NodeId, AnyTile>,
    ) -> Self {
        Evaluator { parameters, load, members: members.clone(), known: HashMap::new() }
    }

    pub fn member(&mut self, member: &Member) -> AnyTile {
        if let Some(&tile) = self.members.get(&member.node) {
            return tile;
        }
        let tile = self.compute(Leaf { node: member.node, chain: member.chain.clone() });
        self.members.insert(member.node, tile);
        tile
    }

    /// An operand of a reduction or of a product.
    pub fn operand(&mut self, member: &Member, place: usize) -> AnyTile {
        let node = self.parameters.plan.graph.nodes[member.node].operands[place];
        self.value(Leaf { node, chain: Chain::default() })
    }

    fn value(&mut self, leaf: Leaf) -> AnyTile {
        let Parameters { plan, segment, .. } = *self.parameters;
        if let Some(member) = segment.member(leaf.node) {
            return self.member(member);
        }
        if let Some(&tile) = self.known.get(&leaf) {
            return tile;
        }
        let tile = if plan.is_loaded(segment, leaf.node) {
            (self.load)(&leaf)
        } else {
            self.compute(leaf.clone())
        };
        self.known.insert(leaf, tile);
        tile
    }

    fn compute(&mut self, leaf: Leaf) -> AnyTile {
        let graph = &self.parameters.plan.graph;
        let node = &graph.nodes[leaf.node];
        match &node.op {
            Op::Position | Op::Present => (self.load)(&leaf),
            Op::Scalar(_) => self.parameters.scalars[&leaf.node],
            Op::Size(size) => Typed::I64(self.parameters.size(*size).to()),
            Op::View(view) => self.value(Leaf {
                node: node.operands[0],
                chain: leaf.chain.through(graph, view, leaf.node),
            }),
            op => {
                let operand = |&node: &NodeId| self.value(Leaf { node, chain: leaf.chain.clone() });
                element_wise(op, node.dtype, &Vec::from_iter(node.operands.iter().map(operand)))
            }
        }
    }
}

fn element_wise(op: &Op, dtype: DType, operands: &[AnyTile]) -> AnyTile {
    match (op, operands) {
        (&Op::Constant(bits), _) if dtype == DType::F64 => Typed::F64(scalar(f64::from_bits(bits))),
        (&Op::Constant(bits), _) => Typed::I64(scalar(bits as i64)),
        (&Op::Unary(op), &[x]) => unary(op, x),
        (&Op::Binary(op), &[a, b]) => binary(op, a, b),
        (Op::Select, &[condition, a, b]) => typed!(Element, dtype, T => {
            Typed::new::<T>(select(condition.get::<bool>(), a.get::<T>(), b.get::<T>()))
        }),
        (Op::Random, &[seed, position]) => {
            Typed::F32(random(seed.get::<i64>().wrap::<u64>(), position.get::<i64>()))
        }
        _ => operands[0].to(dtype),
    }
}

fn unary(op: Unary, x: AnyTile) -> AnyTile {
    macro_rules! of {
        ($family:ident, $method:expr) => {
            typed!($family, x.dtype(), T => Typed::new::<T>($method(x.get::<T>())))
        };
    }
    match op {
        Unary::Not => of!(Logical, std::ops::Not::not),
        Unary::Neg => of!(Number, std::ops::Neg::neg),
        Unary::Abs => of!(Number, Tile::abs),
        Unary::Sign => of!(Number, Tile::sign),
        Unary::Floor => of!(Float, Tile::floor),
        Unary::Ceil => of!(Float, Tile::ceil),
        Unary::Round => of!(Float, Tile::round),
        Unary::Sqrt => of!(Float, Tile::sqrt),
        Unary::Rsqrt => of!(Float, Tile::rsqrt),
        Unary::Exp => of!(Float, Tile::exp),
        Unary::Expm1 => of!(Float, Tile::expm1),
        Unary::Log => of!(Float, Tile::log),
        Unary::Log1p => of!(Float, Tile::log1p),
        Unary::Sin => of!(Float, Tile::sin),
        Unary::Cos => of!(Float, Tile::cos),
        Unary::Tanh => of!(Float, Tile::tanh),
        Unary::Erf => of!(Float, Tile::erf),
        Unary::Sigmoid => of!(Float, Tile::sigmoid),
        Unary::Gelu => of!(Float, gelu),
        Unary::GeluSlope => of!(Float, gelu_slope),
    }
}

fn gelu<T: Float>(x: Tile<T>) -> Tile<T> {
    x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0)
}

/// The exponential is spelled as the one within `1 + erf`, so that they are computed once.
fn gelu_slope<T: Float>(x: Tile<T>) -> Tile<T> {
    let scaled = x * FRAC_1_SQRT_2;
    let size = (-scaled).abs();
    let density = (size * size * -LOG2_E).exp2();
    (scaled * density).fma(FRAC_2_SQRT_PI, scaled.erf() + 1.0) * 0.5
}

fn binary(op: Binary, a: AnyTile, b: AnyTile) -> AnyTile {
    macro_rules! of {
        ($family:ident, $method:expr) => {
            typed!($family, a.dtype(), T => Typed::new::<T>($method(a.get::<T>(), b.get::<T>())))
        };
    }
    macro_rules! compare {
        ($family:ident, $method:ident) => {
            typed!($family, a.dtype(), T => Typed::Bool(a.get::<T>().$method(b.get::<T>())))
        };
    }
    match op {
        Binary::Add => of!(Number, std::ops::Add::add),
        Binary::Sub => of!(Number, std::ops::Sub::sub),
        Binary::Mul => of!(Number, std::ops::Mul::mul),
        Binary::Div => of!(Float, std::ops::Div::div),
        Binary::Pow => of!(Float, Tile::pow),
        Binary::Min => of!(Number, Tile::min),
        Binary::Max => of!(Number, Tile::max),
        Binary::And => of!(Logical, std::ops::BitAnd::bitand),
        Binary::Or => of!(Logical, std::ops::BitOr::bitor),
        Binary::Eq => compare!(Element, eq),
        Binary::Lt => compare!(Number, lt),
        Binary::Le => compare!(Number, le),
    }
}
