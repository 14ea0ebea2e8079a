//! The graph of a fusion: primitives on whole tensors. It knows no tiles.

use std::collections::HashMap;

use super::custom::Custom;
use super::sizes::{SizeId, Sizes};
use crate::DType;

/// The most nodes of a graph, with those of its gradients.
pub const MAX_NODES: usize = 200_000;

pub type NodeId = usize;

pub struct Graph {
    /// Each comes after its operands.
    pub nodes: Vec<Node>,
    pub sizes: Sizes,
    pub customs: Vec<Custom>,
    known: HashMap<Node, NodeId>,
}

/// The operands of an element-wise node have its shape. Those of arithmetic have one type.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<NodeId>,
    pub dtype: DType,
    pub shape: Vec<SizeId>,
    /// Whether it is a plain number, which takes the type of the tensor that it meets.
    pub is_weak: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A tensor among the inputs, by its place.
    Input(usize),
    /// A number among them.
    Scalar(usize),
    /// The bits of an `f64` or an `i64`.
    Constant(u64),
    Size(SizeId),
    /// Each element's row-major position.
    Position,
    /// `true`, which a view that pads or looks up turns into `false` where it has no element.
    Present,
    Cast,
    /// The operand, with no gradient.
    Detach,
    Unary(Unary),
    Binary(Binary),
    Select,
    /// Uniform in `0..1`, from a seed and a position.
    Random,
    View(View),
    /// Over some axes, in rising order, which keep a size of 1.
    Reduce(Reduction, Vec<usize>),
    /// Both operands have the result's batch dimensions.
    Matmul,
    /// A call of one of the graph's `customs`, which has no value itself.
    Custom(usize),
    /// One output of the call that is its operand.
    Output(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum View {
    /// It keeps the rank.
    Broadcast,
    Reshape,
    Permute(Vec<usize>),
    Slice {
        axis: usize,
        start: SizeId,
    },
    /// The new elements are arbitrary.
    Pad {
        axis: usize,
        before: SizeId,
    },
    /// The second operand has the indices. Those out of range give arbitrary elements.
    Lookup {
        axis: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Sign,
    Not,
    Floor,
    Ceil,
    Round,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    Sigmoid,
    Gelu,
    /// The derivative of `Gelu`, in half the operations that differentiating its parts would give.
    GeluSlope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Min,
    Max,
    Eq,
    Lt,
    Le,
    And,
    Or,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}

impl Graph {
    pub fn new() -> Graph {
        Graph { nodes: Vec::new(), sizes: Sizes::new(), customs: Vec::new(), known: HashMap::new() }
    }

    /// Equal nodes are one.
    pub fn add(&mut self, node: Node) -> NodeId {
        *self.known.entry(node).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        })
    }

    /// Gives sizes that are known to be equal one id.
    pub fn finish(&mut self) {
        self.known = HashMap::new();
        for node in &mut self.nodes {
            let own = match &mut node.op {
                Op::Size(size)
                | Op::View(View::Slice { start: size, .. } | View::Pad { before: size, .. }) => {
                    Some(size)
                }
                _ => None,
            };
            node.shape.iter_mut().chain(own).for_each(|size| *size = self.sizes.find(*size));
        }
    }

    /// The nodes that some outputs need, each after its operands, and one output's before the next one's.
    pub fn needed_by(&self, outputs: &[NodeId]) -> Vec<NodeId> {
        let mut is_seen = vec![false; self.nodes.len()];
        let mut order = Vec::new();
        let mut stack: Vec<_> = outputs.iter().rev().map(|&output| (output, false)).collect();
        while let Some((node, has_operands)) = stack.pop() {
            if has_operands {
                order.push(node);
            } else if !std::mem::replace(&mut is_seen[node], true) {
                stack.push((node, true));
                stack.extend(
                    self.nodes[node].operands.iter().rev().map(|&operand| (operand, false)),
                );
            }
        }
        order
    }

    /// The outputs of a call of a custom operator, which follow it.
    pub fn outputs_of(&self, call: NodeId) -> std::ops::Range<NodeId> {
        let is_own = |node: &&Node| matches!(node.op, Op::Output(_)) && node.operands == [call];
        call + 1..call + 1 + self.nodes[call + 1..].iter().take_while(is_own).count()
    }

    /// A node's operation, for people.
    pub fn label(&self, node: NodeId) -> String {
        let name = match &self.nodes[node].op {
            Op::Custom(custom) => return self.customs[*custom].name().to_owned(),
            Op::Input(place) | Op::Scalar(place) => return format!("input {place}"),
            Op::Unary(unary) => format!("{unary:?}"),
            Op::Binary(binary) => format!("{binary:?}"),
            Op::Reduce(reduction, _) => format!("{reduction:?}"),
            Op::View(view) => format!("{view:?}"),
            other => format!("{other:?}"),
        };
        name.split(['(', ' ']).next().unwrap_or_default().to_lowercase()
    }
}
