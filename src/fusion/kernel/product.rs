//! The schedule for a matrix product, with what computes its operands as a prologue and what uses it as an epilogue.

use std::collections::HashMap;

use super::evaluate::Evaluator;
use super::typed::{Typed, map};
use super::{Leaves, Outputs, Parameters, program};
use crate::any_tensor::typed;
use crate::arrange::matrix_product;
use crate::control::{for_each, range};
use crate::fusion::access::Leaf;
use crate::prelude::*;

pub fn schedule(parameters: &Parameters<'_>) {
    let (graph, segment) = (&parameters.plan.graph, parameters.segment);
    let product = &segment.members[0];
    let node = &graph.nodes[product.node];
    let [a, b] = [0, 1].map(|place| parameters.extent(&graph.nodes[node.operands[place]].shape));
    let c = parameters.extent(&segment.domain);
    let operands = [
        parameters
            .arranged(&product.leaves[0], |view| map!(view, |view| matrix_product(view, b, c).0)),
        parameters
            .arranged(&product.leaves[1], |view| map!(view, |view| matrix_product(a, view, c).1)),
    ];
    let epilogue = segment.members[1..].iter().flat_map(|member| &member.leaves[0]);
    let epilogue =
        parameters.arranged(epilogue, |view| map!(view, |view| matrix_product(a, b, view).2));
    let outputs =
        parameters.outputs(|_, view| Some(map!(view, |view| matrix_product(a, b, view).2)));
    let (a, b, c) = matrix_product(a, b, c);
    apply((outputs, [a, b], c), |outputs: Outputs, extents, c| {
        let place = program(segment.domain.len());
        let result = typed!(Float, node.dtype, T => {
            Typed::new::<T>(accumulate::<T>(parameters, &operands, extents, c.shape(), &outputs).to())
        });
        let load = |leaf: &Leaf| parameters.load(leaf, &epilogue, |view| view.at(&place), &outputs);
        let known = HashMap::from([(product.node, result)]);
        parameters.store_all(Evaluator::new(parameters, &load, &known), &outputs);
    });
}

fn accumulate<T: Float>(
    parameters: &Parameters<'_>,
    operands: &[Leaves; 2],
    extents: [View<bool>; 2],
    shape: Shape,
    outputs: &Outputs,
) -> Tile<T::Acc> {
    let product = &parameters.segment.members[0];
    let place = program(parameters.segment.domain.len());
    for_each(range(0, extents[0].size(0)), zeros::<T::Acc>(shape), |i, sum| {
        let [a, b] = [0, 1].map(|side| {
            let load = |leaf: &Leaf| {
                parameters.load(leaf, &operands[side], |view| view.at(&place).at(&[i]), outputs)
            };
            let tile = Evaluator::new(parameters, &load, &HashMap::new())
                .operand(product, side)
                .get::<T>();
            // A loaded tile has the edges of K itself, unless they were filled for a lookup.
            let has_edges = |leaf: &Leaf| {
                parameters.signature.reads.contains(&leaf.node) && !leaf.chain.looks_up()
            };
            match &product.leaves[side][..] {
                [only] if has_edges(only) => tile,
                _ => tile.keep(extents[side].at(i).load().exists()).or(0.0),
            }
        });
        sum + dot(a, b)
    })
}
