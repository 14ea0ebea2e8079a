//! The kernel of a segment: its parameters, and its leaves as views. A schedule arranges those, and has the body.

mod evaluate;
mod pointwise;
mod product;
mod reduction;
mod typed;

use std::collections::{BTreeSet, HashMap};

use self::evaluate::Evaluator;
use self::typed::{AnyTile, AnyView, Typed, map};
use super::access::{Chain, Leaf};
use super::graph::{Graph, NodeId, Op, View as GraphView};
use super::plan::Plan;
use super::segments::{Kind, MAX_MEMBERS, Member, Segment};
use super::sizes::{ONE, SizeId};
use crate::__private::{self as declare, Bounds, Mode};
use crate::any_tensor::typed;
use crate::prelude::*;
use crate::traits::Size;
use crate::{DType, Read, Write};

pub use pointwise::transposed_axis;

/// What a kernel takes, in this order.
pub struct Signature {
    pub sizes: Vec<SizeId>,
    pub scalars: Vec<NodeId>,
    /// The nodes that are a `Position`. Each is passed as one `true`, broadcast to its shape. So is one more, of rank 0.
    pub positions: Vec<NodeId>,
    pub reads: Vec<NodeId>,
    pub writes: Vec<NodeId>,
    /// For each input that is updated in place, the member that is written to it.
    pub in_place: HashMap<NodeId, NodeId>,
}

impl Signature {
    pub fn new(graph: &Graph, segment: &Segment, in_place: HashMap<NodeId, NodeId>) -> Signature {
        let mut sizes = BTreeSet::new();
        let (mut scalars, mut positions) = (Vec::new(), Vec::new());
        for leaf in segment.members.iter().flat_map(|member| member.leaves.iter().flatten()) {
            let node = &graph.nodes[leaf.node];
            match node.op {
                _ if segment.reads.contains(&leaf.node) => {}
                Op::Size(size) => sizes.extend([size]),
                Op::Scalar(_) if !scalars.contains(&leaf.node) => scalars.push(leaf.node),
                Op::Position if !positions.contains(&leaf.node) => positions.push(leaf.node),
                _ => {}
            }
            sizes.extend(&node.shape);
            for step in &leaf.chain.0 {
                sizes.extend(&step.shape);
                if let GraphView::Slice { start: size, .. } | GraphView::Pad { before: size, .. } =
                    step.view
                {
                    sizes.insert(size);
                }
            }
        }
        let members = segment.members.iter().map(|member| &member.node);
        let operands = members.clone().flat_map(|&member| &graph.nodes[member].operands);
        sizes.extend(
            members
                .chain(operands)
                .chain(&segment.reads)
                .flat_map(|&node| &graph.nodes[node].shape),
        );
        sizes.retain(|&size| graph.sizes.as_constant(size).is_none());
        let reads =
            segment.reads.iter().copied().filter(|read| !in_place.contains_key(read)).collect();
        Signature {
            sizes: sizes.into_iter().collect(),
            scalars,
            positions,
            reads,
            writes: segment.writes.clone(),
            in_place,
        }
    }
}

/// The body of a segment's kernel.
pub fn trace(plan: &Plan, index: usize) {
    let parameters = Parameters::declare(plan, index);
    match parameters.segment {
        Segment { kind: Kind::Product, .. } => product::schedule(&parameters),
        Segment { reduced, .. } if reduced.is_empty() => pointwise::schedule(&parameters),
        _ => reduction::schedule(&parameters),
    }
}

/// The parameters of a kernel that is being traced.
pub struct Parameters<'a> {
    plan: &'a Plan,
    segment: &'a Segment,
    signature: &'a Signature,
    sizes: HashMap<SizeId, Sym>,
    scalars: HashMap<NodeId, AnyTile>,
    reads: HashMap<NodeId, AnyView<Read>>,
    writes: Vec<AnyView<Write>>,
    truth: Option<View<bool>>,
}

/// A view for each member of a segment that is written, as the argument of an `apply`.
type Outputs = [Option<AnyView<Write>>; MAX_MEMBERS];

impl<'a> Parameters<'a> {
    fn declare(plan: &'a Plan, index: usize) -> Self {
        let (segment, signature) = (&plan.segments[index], &plan.signatures[index]);
        let (sizes, scalars, reads, writes, truth) = Default::default();
        let mut all = Parameters { plan, segment, signature, sizes, scalars, reads, writes, truth };
        let mut count = 0;
        let mut next = |prefix: &str| {
            count += 1;
            (count - 1, format!("{prefix}{}", count - 1))
        };
        for &size in &signature.sizes {
            let (place, name) = next("size");
            all.sizes.insert(size, declare::size(place, &name, Bounds::ANY));
        }
        for &node in &signature.scalars {
            let (place, name) = next("scalar");
            let tile = typed!(Wide, plan.graph.nodes[node].dtype, T => Typed::new::<T>(declare::scalar(place, &name)));
            all.scalars.insert(node, tile);
        }
        for &node in &signature.positions {
            all.reads.insert(node, all.tensor(next("positions"), node, DType::Bool));
        }
        let (place, name) = next("true");
        all.truth = Some(declare::tensor(place, &name, &[]));
        for &node in &signature.reads {
            all.reads.insert(node, all.tensor(next("in"), node, plan.graph.nodes[node].dtype));
        }
        for &node in &signature.writes {
            all.writes.push(all.tensor(next("out"), node, plan.graph.nodes[node].dtype));
        }
        all
    }

    fn tensor<A: Mode + 'static>(
        &self,
        (place, name): (usize, String),
        node: NodeId,
        dtype: DType,
    ) -> AnyView<A> {
        let shape: Vec<_> = self
            .shape(&self.plan.graph.nodes[node].shape)
            .into_iter()
            .map(declare::exactly)
            .collect();
        typed!(Element, dtype, T => Typed::new::<T>(declare::tensor::<T, A>(place, &name, &shape)))
    }

    fn size(&self, size: SizeId) -> Sym {
        self.plan.graph.sizes.as_constant(size).map_or_else(|| self.sizes[&size], Size::sym)
    }

    fn shape(&self, shape: &[SizeId]) -> Vec<Sym> {
        shape.iter().map(|&size| self.size(size)).collect()
    }

    /// A view that is `true` all over a shape. Its tiles say which positions exist.
    fn extent(&self, shape: &[SizeId]) -> View<bool> {
        arrange::broadcast(self.truth.expect("it is declared first"), self.shape(shape))
    }

    /// The views of the leaves of an expression that are in memory, each as `arrange` tiles it.
    fn arranged<'b>(
        &self,
        leaves: impl IntoIterator<Item = &'b Leaf>,
        arrange: impl Fn(AnyView<Read>) -> AnyView<Read>,
    ) -> Leaves {
        let arranged = leaves.into_iter().filter_map(|leaf| {
            let node = &self.plan.graph.nodes[leaf.node];
            let whole = match (self.reads.get(&leaf.node), &node.op) {
                (Some(&view), _) => view,
                (None, Op::Present) => Typed::Bool(self.extent(&node.shape)),
                _ => return None,
            };
            Some((leaf.clone(), arrange(self.through(whole, &node.shape, &leaf.chain))))
        });
        Leaves(arranged.collect())
    }

    /// The tile of a leaf, from the view that `place` picks of all its tiles, or from the output that it shares memory with.
    fn load(
        &self,
        leaf: &Leaf,
        leaves: &Leaves,
        place: impl Fn(AnyView<Read>) -> AnyView<Read>,
        outputs: &Outputs,
    ) -> AnyTile {
        if let Some(member) = self.signature.in_place.get(&leaf.node) {
            let mut written = self.written(outputs);
            return written
                .find(|(own, _)| own.node == *member)
                .expect("the member is written")
                .1
                .load();
        }
        let view = place(leaves.0[leaf]);
        match () {
            _ if self.signature.positions.contains(&leaf.node) => {
                Typed::I64(view.get::<bool>().position())
            }
            _ if leaf.chain.looks_up() => view.load().or(0.0),
            _ => view.load(),
        }
    }

    /// The members that are written, each in the shape of its class, as `arrange` tiles it. It may leave some out.
    fn outputs(
        &self,
        arrange: impl Fn(&Member, AnyView<Write>) -> Option<AnyView<Write>>,
    ) -> Outputs {
        std::array::from_fn(|place| {
            let member = self.segment.members.get(place)?;
            let view =
                self.writes[self.signature.writes.iter().position(|&node| node == member.node)?];
            arrange(
                member,
                self.through(view, &self.plan.graph.nodes[member.node].shape, &member.chain),
            )
        })
    }

    fn written(&self, outputs: &Outputs) -> impl Iterator<Item = (&'a Member, AnyView<Write>)> {
        self.segment.members.iter().zip(*outputs).filter_map(|(member, view)| Some((member, view?)))
    }

    /// Evaluates the members that are written at one tile, and stores them.
    fn store_all(&self, mut evaluator: Evaluator<'_>, outputs: &Outputs) {
        // An output may be an input too, so all are computed before any is stored.
        let tiles: Vec<_> =
            self.written(outputs).map(|(member, out)| (out, evaluator.member(member))).collect();
        tiles.into_iter().for_each(|(out, tile)| out.store(tile));
    }

    fn through<A: 'static>(&self, view: AnyView<A>, shape: &[SizeId], chain: &Chain) -> AnyView<A> {
        map!(view, |view| self.viewed(view, shape, chain))
    }

    fn viewed<'b, T: Element, A>(
        &self,
        mut view: View<T, A>,
        mut shape: &'b [SizeId],
        chain: &'b Chain,
    ) -> View<T, A> {
        for step in &chain.0 {
            // Unflattening to one size gives a dimension the symbol that the other tensors have for it.
            let named = |view: View<T, A>, axis: usize| {
                view.unflatten(axis as isize, self.size(step.shape[axis]))
            };
            view = match &step.view {
                GraphView::Broadcast => view.expand(self.shape(&step.shape)),
                GraphView::Reshape => self.reshaped(view, shape, &step.shape),
                GraphView::Permute(axes) => view.permute(axes.clone()),
                &GraphView::Slice { axis, start } => {
                    let start = self.size(start);
                    named(
                        view.slice(axis as isize, start..start + self.size(step.shape[axis])),
                        axis,
                    )
                }
                &GraphView::Pad { axis, before } => {
                    let mut amounts = vec![(0.sym(), 0.sym()); shape.len()];
                    let before = self.size(before);
                    amounts[axis] =
                        (before, self.size(step.shape[axis]) - before - self.size(shape[axis]));
                    named(view.pad(amounts), axis)
                }
                &GraphView::Lookup { axis } => {
                    match step.indices.map(|indices| self.reads[&indices]) {
                        Some(Typed::I32(indices)) => {
                            view.allow_out_of_range().lookup(axis as isize, indices)
                        }
                        Some(indices) => {
                            view.allow_out_of_range().lookup(axis as isize, indices.get::<i64>())
                        }
                        None => view,
                    }
                }
            };
            shape = &step.shape;
        }
        view
    }

    /// Leaves the dimensions that stay as they are, so that their index maps stay simple.
    fn reshaped<T: Element, A>(
        &self,
        view: View<T, A>,
        from: &[SizeId],
        to: &[SizeId],
    ) -> View<T, A> {
        let ones =
            |shape: &[SizeId]| Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] == ONE));
        let [old, new] = [from, to]
            .map(|shape| Vec::from_iter(shape.iter().copied().filter(|&size| size != ONE)));
        let mut view = view.squeeze(ones(from));
        if old != new {
            let spare = old.len().min(new.len()).saturating_sub(1);
            let first = old.iter().zip(&new).take(spare).take_while(|(a, b)| a == b).count();
            let last = old
                .iter()
                .rev()
                .zip(new.iter().rev())
                .take(spare - first)
                .take_while(|(a, b)| a == b)
                .count();
            let middle = view.flatten(first as isize..(old.len() - last) as isize);
            view = middle.unflatten(first as isize, self.shape(&new[first..new.len() - last]));
        }
        ones(to).into_iter().fold(view, |view, axis| view.unsqueeze(axis as isize))
    }
}

/// Arranged views, by their leaves.
struct Leaves(HashMap<Leaf, AnyView<Read>>);

/// The place of this program in a grid of so many axes.
fn program(axes: usize) -> Vec<Sym> {
    (0..axes as isize).map(program_id).collect()
}
