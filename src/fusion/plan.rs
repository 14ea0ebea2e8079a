//! A graph with its segments, for all calls of one form, and how such a call runs.

use std::collections::{HashMap, HashSet};

use super::Input;
use super::graph::{Graph, NodeId, Op};
use super::kernel::{self, Signature};
use super::roots::Roots;
use super::segments::{Class, Kind, Segment, segment};
use super::sizes::Values;
use crate::__private::Argument;
use crate::any_tensor::typed;
use crate::{AnyTensor, Call, Closure, Constexpr, Device, Result, Tensor, ops};

/// How an output's memory lies to that of the inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Aliasing {
    Apart,
    /// It is exactly one input, and overlaps no other.
    Input(usize),
    Overlaps,
}

pub struct Plan {
    pub graph: Graph,
    pub outputs: Vec<NodeId>,
    pub is_root: Vec<bool>,
    pub segments: Vec<Segment>,
    pub signatures: Vec<Signature>,
    /// Whether each output's segment writes to the caller's tensor. Any other is copied there at the end.
    pub is_direct: Vec<bool>,
    /// For each segment, the temporaries that it is the last to use.
    last_uses: Vec<Vec<NodeId>>,
    /// The name of each segment's kernel, and what its traces are kept under.
    kernels: Vec<(String, Closure<(), ()>)>,
    /// One `true`, which kernels broadcast to any shape.
    truth: Tensor<bool>,
}

impl Plan {
    /// `aliasing` is empty if the outputs are yet to be allocated.
    pub fn new(
        name: &str,
        device: &Device,
        graph: Graph,
        outputs: Vec<NodeId>,
        aliasing: &[Aliasing],
    ) -> Result<Plan> {
        let roots = Roots::choose(&graph, &outputs);
        let segments = segment(&graph, &roots, &outputs);
        let mut last_users = HashMap::new();
        let mut writers = HashMap::new();
        for (index, segment) in segments.iter().enumerate() {
            last_users
                .extend(segment.reads.iter().chain(&segment.writes).map(|&node| (node, index)));
            writers.extend(segment.writes.iter().map(|&node| (node, index)));
        }
        let inputs: HashMap<_, _> = (roots.order.iter())
            .filter_map(|&node| {
                if let Op::Input(place) = graph.nodes[node].op { Some((place, node)) } else { None }
            })
            .collect();
        let mut in_place = vec![HashMap::new(); segments.len()];
        let mut is_direct = Vec::new();
        for (place, &output) in outputs.iter().enumerate() {
            let writer = writers[&output];
            is_direct.push(match aliasing.get(place) {
                None | Some(Aliasing::Apart) => true,
                Some(Aliasing::Overlaps) => false,
                Some(Aliasing::Input(input)) => match inputs
                    .get(input)
                    .map(|input| (*input, last_users[input]))
                {
                    Some((input, reader))
                        if reader == writer
                            && reads_where_it_writes(&graph, &segments[writer], input, output) =>
                    {
                        *in_place[writer].entry(input).or_insert(output) == output
                    }
                    Some((_, reader)) => reader < writer,
                    None => true,
                },
            });
        }
        let mut last_uses = vec![Vec::new(); segments.len()];
        let kept: HashSet<_> = outputs.iter().collect();
        for (node, index) in last_users.into_iter().filter(|(node, _)| !kept.contains(node)) {
            last_uses[index].push(node);
        }
        let signatures = segments
            .iter()
            .zip(in_place)
            .map(|(segment, in_place)| Signature::new(&graph, segment, in_place));
        let kernel = |index| {
            let name =
                if segments.len() == 1 { name.to_owned() } else { format!("{name}_{index}") };
            (name, Closure::new(|()| ()))
        };
        Ok(Plan {
            signatures: signatures.collect(),
            kernels: (0..segments.len()).map(kernel).collect(),
            truth: Tensor::from_slice(device, [], &[true])?,
            is_root: roots.is_root,
            graph,
            outputs,
            segments,
            is_direct,
            last_uses,
        })
    }

    pub fn device(&self) -> &Device {
        self.truth.device()
    }

    /// Whether a segment gets a node from memory or as a member, and not from the node's operands.
    pub fn is_loaded(&self, segment: &Segment, node: NodeId) -> bool {
        self.is_root[node] && !segment.recomputed.contains(&node)
    }

    pub fn allocate(&self, node: NodeId, sizes: &Values) -> Result<AnyTensor> {
        let node = &self.graph.nodes[node];
        AnyTensor::empty(self.device(), node.dtype, sizes.shape(&node.shape))
    }

    /// A temporary is freed after its last use, so that the device's pool gives its memory to a later one.
    pub fn run(
        &self,
        inputs: &[Input<'_>],
        outputs: &mut [&mut AnyTensor],
        sizes: &Values,
    ) -> Result<()> {
        let direct = self
            .outputs
            .iter()
            .zip(&*outputs)
            .zip(&self.is_direct)
            .filter(|(_, is_direct)| **is_direct);
        let mut memory = Memory {
            graph: &self.graph,
            inputs,
            outputs: direct.map(|((&node, output), _)| (node, &**output)).collect(),
            temporaries: HashMap::new(),
        };
        for (index, segment) in self.segments.iter().enumerate() {
            for &node in segment.writes.iter().filter(|node| !memory.outputs.contains_key(node)) {
                memory.temporaries.insert(node, self.allocate(node, sizes)?);
            }
            let first = &self.graph.nodes[segment.members[0].node];
            if let Op::Custom(custom) = first.op {
                let inputs: Vec<_> = first.operands.iter().map(|&node| memory.of(node)).collect();
                let mut outputs: Vec<_> =
                    segment.writes.iter().map(|&node| memory.of(node).clone()).collect();
                (self.graph.customs[custom].launch)(&inputs, &mut outputs)?;
            } else {
                self.launch(index, &memory, sizes)?;
            }
            self.last_uses[index].iter().for_each(|node| drop(memory.temporaries.remove(node)));
        }
        let temporaries = memory.temporaries;
        for (node, output) in self.outputs.iter().zip(outputs) {
            if let Some(result) = temporaries.get(node) {
                typed!(Element, result.dtype(), T => ops::copy(result.get::<T>()?, output.get_mut::<T>()?))?;
            }
        }
        Ok(())
    }

    fn launch(&self, index: usize, memory: &Memory<'_>, sizes: &Values) -> Result<()> {
        let signature = &self.signatures[index];
        let positions = signature
            .positions
            .iter()
            .map(|&node| self.truth.expand(sizes.shape(&self.graph.nodes[node].shape)));
        let positions = positions.collect::<Result<Vec<_>>>()?;
        let scalar = |&node: &NodeId| match memory.input(node) {
            Some(Input::Float(value)) => Argument::scalar(value),
            Some(Input::Integer(value)) => Argument::scalar(value),
            _ => unreachable!("a plan serves calls whose numbers are in the same places"),
        };
        let arguments: Vec<_> =
            (signature.sizes.iter().map(|&size| Argument::size(sizes.of(size))))
                .chain(signature.scalars.iter().map(scalar))
                .chain(
                    positions
                        .iter()
                        .chain([&self.truth])
                        .map(|tensor| Argument::tensor(Some(tensor), false)),
                )
                .chain(signature.reads.iter().map(|&node| memory.of(node).argument(false)))
                .chain(signature.writes.iter().map(|&node| memory.of(node).argument(true)))
                .collect();
        let (name, instance) = &self.kernels[index];
        Call::new((), instance.key(), name, &arguments, || kernel::trace(self, index)).launch()
    }
}

/// Whether a segment reads an input only at the position where it is about to write an output.
fn reads_where_it_writes(graph: &Graph, segment: &Segment, input: NodeId, output: NodeId) -> bool {
    let Some(written) = segment.member(output).filter(|member| member.class == Class::Element)
    else {
        return false;
    };
    segment.kind == Kind::Tiles
        && segment.members.iter().all(|member| {
            member.leaves.iter().flatten().all(|leaf| {
                let is_in_place =
                    leaf.chain == written.chain && member.class_of_leaves(graph) == Class::Element;
                (leaf.node != input || is_in_place)
                    && leaf.chain.0.iter().all(|step| step.indices != Some(input))
            })
        })
}

/// Where the nodes of one call are.
struct Memory<'a> {
    graph: &'a Graph,
    inputs: &'a [Input<'a>],
    outputs: HashMap<NodeId, &'a AnyTensor>,
    temporaries: HashMap<NodeId, AnyTensor>,
}

impl<'a> Memory<'a> {
    fn input(&self, node: NodeId) -> Option<Input<'a>> {
        match self.graph.nodes[node].op {
            Op::Input(place) | Op::Scalar(place) => Some(self.inputs[place]),
            _ => None,
        }
    }

    fn of(&self, node: NodeId) -> &AnyTensor {
        match self.input(node) {
            Some(Input::Tensor(tensor)) => tensor,
            _ => self.outputs.get(&node).copied().unwrap_or_else(|| &self.temporaries[&node]),
        }
    }
}
