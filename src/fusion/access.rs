//! What an expression reads, and through which views.
//!
//! A view of an element-wise result is the same operation on views of its operands. So all views move to the leaves of
//! an expression, where they become arrangements.

use std::collections::HashSet;

use super::graph::{Graph, NodeId, Op, View};
use super::sizes::{ONE, SizeId};

/// Views, in the order in which they apply.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Chain(pub Vec<Step>);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Step {
    pub view: View,
    /// The shape that it gives.
    pub shape: Vec<SizeId>,
    /// Those of a lookup.
    pub indices: Option<NodeId>,
}

/// A node that has no operands to compute, as some expression sees it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Leaf {
    pub node: NodeId,
    pub chain: Chain,
}

impl Chain {
    pub fn then(mut self, view: View, shape: &[SizeId]) -> Chain {
        self.0.push(Step { view, shape: shape.to_vec(), indices: None });
        self
    }

    /// Without the first views, if they would do nothing to a tensor of this shape.
    pub fn from(mut self, shape: &[SizeId]) -> Chain {
        let is_idle = |step: &&Step| {
            matches!(step.view, View::Reshape | View::Broadcast) && step.shape == shape
        };
        self.0.drain(..self.0.iter().take_while(is_idle).count());
        self
    }

    /// The chain for the source of a view, if this is the one for its result.
    pub fn through(mut self, graph: &Graph, view: &View, node: NodeId) -> Chain {
        let node = &graph.nodes[node];
        let is_absorbed = matches!(view, View::Reshape | View::Broadcast)
            && self.0.first().is_some_and(|first| first.view == *view);
        if !is_absorbed {
            let indices = node.operands.get(1).copied();
            self.0.insert(0, Step { view: view.clone(), shape: node.shape.clone(), indices });
        }
        self.from(&graph.nodes[node.operands[0]].shape)
    }

    pub fn looks_up(&self) -> bool {
        self.0.iter().any(|step| step.indices.is_some())
    }

    /// The axis of the result along which a row-major source is contiguous, unless a reshape hides that.
    pub fn innermost_axis(&self, source: &[SizeId]) -> Option<usize> {
        let long_axes =
            |shape: &[SizeId]| Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] != ONE));
        let mut axis = *long_axes(source).last()?;
        let mut shape = source;
        for step in &self.0 {
            axis = match &step.view {
                View::Permute(axes) => axes.iter().position(|&from| from == axis)?,
                View::Reshape if long_axes(shape).last() == Some(&axis) => {
                    *long_axes(&step.shape).last()?
                }
                View::Reshape | View::Lookup { .. } => return None,
                _ => axis,
            };
            shape = &step.shape;
        }
        Some(axis)
    }
}

/// The leaves of the expression for `start`, in a fixed order. With `expands`, it is one even if it is a root.
pub fn leaves(
    graph: &Graph,
    is_root: &dyn Fn(NodeId) -> bool,
    start: Leaf,
    expands: bool,
) -> Vec<Leaf> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    let mut stack = vec![(start, expands)];
    while let Some((leaf, expands)) = stack.pop() {
        let node = &graph.nodes[leaf.node];
        match &node.op {
            _ if !seen.insert(leaf.clone()) => {}
            _ if node.operands.is_empty() || is_root(leaf.node) && !expands => found.push(leaf),
            Op::View(view) => {
                let chain = leaf.chain.through(graph, view, leaf.node);
                stack.push((Leaf { node: node.operands[0], chain }, false));
            }
            _ => stack.extend(
                node.operands
                    .iter()
                    .rev()
                    .map(|&node| (Leaf { node, chain: leaf.chain.clone() }, false)),
            ),
        }
    }
    found
}
