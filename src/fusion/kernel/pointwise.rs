//! The schedules for element-wise work: runs of elements, or squares where a leaf is transposed.

use std::collections::HashMap;

use super::evaluate::Evaluator;
use super::typed::{AnyView, Typed, map};
use super::{Outputs, Parameters, program};
use crate::any_tensor::typed;
use crate::fusion::access::Leaf;
use crate::fusion::graph::{Graph, View as GraphView};
use crate::fusion::segments::Segment;
use crate::fusion::sizes::ONE;
use crate::prelude::*;

/// An axis of the domain, other than its last long one, along which a tensor that the segment reads is contiguous. The
/// compiler finds those that differ by their strides alone.
pub fn transposed_axis(graph: &Graph, segment: &Segment) -> Option<[usize; 2]> {
    let last = segment.domain.iter().rposition(|&size| size != ONE)?;
    let leaves = segment.members.iter().flat_map(|member| &member.leaves[0]);
    let mut read = leaves.filter(|leaf| segment.reads.contains(&leaf.node));
    let other = read.find_map(|leaf| {
        let source = &graph.nodes[leaf.node].shape;
        let is_broadcast = source.iter().filter(|&&size| size != ONE).count() < 2;
        // Without that, it is only repeated along the last axis, as the statistics of a row are.
        let is_permuted =
            leaf.chain.0.iter().any(|step| matches!(step.view, GraphView::Permute(_)));
        leaf.chain
            .innermost_axis(source)
            .filter(|&axis| axis < last && is_permuted && !is_broadcast)
    });
    Some([other?, last])
}

pub fn schedule(parameters: &Parameters<'_>) {
    let segment = parameters.segment;
    let pair = transposed_axis(&parameters.plan.graph, segment);
    let rank = segment.domain.len();
    let leaves = segment.members.iter().flat_map(|member| &member.leaves[0]);
    let leaves = parameters.arranged(leaves, |view| tiled(view, pair, rank));
    apply(parameters.outputs(|_, view| Some(tiled(view, pair, rank))), |outputs: Outputs| {
        let place = program(if pair.is_some() { rank } else { 1 });
        let load = |leaf: &Leaf| parameters.load(leaf, &leaves, |view| view.at(&place), &outputs);
        parameters.store_all(Evaluator::new(parameters, &load, &HashMap::new()), &outputs);
    });
}

fn tiled<A: 'static>(view: AnyView<A>, pair: Option<[usize; 2]>, rank: usize) -> AnyView<A> {
    let Some(pair) = pair else { return map!(view, |view| arrange::elements(view)) };
    let order: Vec<_> = (0..rank).filter(|axis| !pair.contains(axis)).chain(pair).collect();
    let tile = ["bm", "bn"].map(|name| block_size_in(name, 16..=128));
    map!(view, |view| arrange::matrices(view.permute(order), tile))
}
