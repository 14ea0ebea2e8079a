//! After the cuts: a segment computes a temporary again, if that moves fewer bytes than writing and reading it.
//!
//! The gradient of a group norm is an example. Its first segment works along the groups, and its second sums over the images.
//! The second needs two `f32` tensors of the first, which cost 16 bytes for each element. It gets them for 4, from the two
//! `bf16` inputs and the statistics of each group.

use std::collections::{HashMap, HashSet};

use super::access::Chain;
use super::graph::{Graph, NodeId, Op, View};
use super::roots::Roots;
use super::segments::{Class, Kind, MAX_READS, MAX_SIZE, Member, Segment};

/// The most views around a leaf, and the most leaves of a member, that recomputing may lead to.
const MOST_VIEWS: usize = 6;
const MOST_LEAVES: usize = 48;

struct Recomputer<'a> {
    graph: &'a Graph,
    roots: &'a Roots,
    homes: &'a HashMap<NodeId, usize>,
    /// How many segments read each node. An output counts once more, since it is written anyway.
    readers: HashMap<NodeId, usize>,
}

/// What a segment would become.
struct Change {
    recomputed: HashSet<NodeId>,
    members: Vec<Member>,
    reads: Vec<NodeId>,
    size: usize,
}

/// `homes` has the segment of each root. The segments' `writes` are not yet known.
pub fn recompute_temporaries(
    graph: &Graph,
    roots: &Roots,
    outputs: &[NodeId],
    homes: &HashMap<NodeId, usize>,
    segments: &mut [Segment],
) {
    let mut recomputer = Recomputer { graph, roots, homes, readers: HashMap::new() };
    for &node in segments.iter().flat_map(|segment| &segment.reads).chain(outputs) {
        *recomputer.readers.entry(node).or_default() += 1;
    }
    for index in 0..segments.len() {
        let (earlier, rest) = segments.split_at_mut(index);
        let segment = &mut rest[0];
        let mut candidates = segment.reads.clone();
        candidates.retain(|&node| {
            recomputer.is_element_wise(earlier, node) && is_read_once(segment, node)
        });
        // Several temporaries often share the inputs that would be read in their place.
        if candidates.len() < 2 || !recomputer.try_to_recompute(earlier, segment, &candidates) {
            for candidate in candidates.chunks(1) {
                recomputer.try_to_recompute(earlier, segment, candidate);
            }
        }
    }
}

/// Whether a segment takes each element of a tensor at most once for each use, so that little work would be repeated.
fn is_read_once(segment: &Segment, node: NodeId) -> bool {
    let leaves = segment.members.iter().flat_map(|member| member.leaves.iter().flatten());
    let mut steps = leaves.filter(|leaf| leaf.node == node).flat_map(|leaf| &leaf.chain.0);
    segment.kind == Kind::Tiles
        && steps.all(|step| !matches!(step.view, View::Broadcast | View::Lookup { .. }))
        && segment.members.iter().flat_map(Member::indices).all(|indices| indices != node)
}

impl Recomputer<'_> {
    /// Whether a node has a value for each element of an earlier segment with no product.
    fn is_element_wise(&self, earlier: &[Segment], node: NodeId) -> bool {
        let home = self.homes.get(&node).and_then(|&home| earlier.get(home));
        let member =
            home.filter(|home| home.kind == Kind::Tiles).and_then(|home| home.member(node));
        member.is_some_and(|member| member.class == Class::Element)
    }

    fn try_to_recompute(
        &mut self,
        earlier: &[Segment],
        segment: &mut Segment,
        temporaries: &[NodeId],
    ) -> bool {
        let Some(change) = self.change(earlier, segment, temporaries) else { return false };
        let dropped = segment.reads.iter().filter(|read| !change.reads.contains(read));
        let added = change.reads.iter().filter(|read| !segment.reads.contains(read));
        let saved: f64 = dropped.clone().map(|&node| self.traffic(node, 1)).sum();
        if added.clone().map(|&node| self.traffic(node, 0)).sum::<f64>() >= saved {
            return false;
        }
        dropped.for_each(|node| *self.readers.entry(*node).or_default() -= 1);
        added.for_each(|node| *self.readers.entry(*node).or_default() += 1);
        Change {
            recomputed: segment.recomputed,
            members: segment.members,
            reads: segment.reads,
            size: segment.size,
        } = change;
        true
    }

    /// The bytes that reading a node costs in the traced call, with those of writing it if only `own` segments read it.
    fn traffic(&self, node: NodeId, own: usize) -> f64 {
        let value = &self.graph.nodes[node];
        let elements: f64 =
            value.shape.iter().map(|&size| self.graph.sizes.hint(size) as f64).product();
        let is_written_for_it = !matches!(value.op, Op::Input(_))
            && self.readers.get(&node).copied().unwrap_or(0) == own;
        elements * value.dtype.size() as f64 * if is_written_for_it { 2.0 } else { 1.0 }
    }

    /// `None` if the segment would pass a limit.
    fn change(
        &self,
        earlier: &[Segment],
        segment: &Segment,
        temporaries: &[NodeId],
    ) -> Option<Change> {
        let is_root = &self.roots.is_root;
        let (mut recomputed, mut size) = (segment.recomputed.clone(), segment.size);
        // The members that they are made from follow, unless those are in memory anyway.
        let mut pending = temporaries.to_vec();
        while let Some(node) = pending.pop() {
            if recomputed.insert(node) {
                size += self.roots.sizes[node];
                let is_unread =
                    |source: &NodeId| self.readers.get(source).is_none_or(|&readers| readers == 0);
                // Its own segment may compute some of those again, and so not list them.
                let is_source = |other: NodeId| is_root[other];
                let member =
                    Member::new(self.graph, &is_source, node, Class::Element, Chain::default());
                let sources = member.sources(is_root).filter(is_unread);
                pending.extend(sources.filter(|&source| self.is_element_wise(earlier, source)));
            }
            if size > MAX_SIZE {
                return None;
            }
        }
        let is_read = |node: NodeId| is_root[node] && !recomputed.contains(&node);
        let member = |old: &Member| {
            Member::new(self.graph, &is_read, old.node, old.class, old.chain.clone())
        };
        let members: Vec<_> = segment.members.iter().map(member).collect();
        let mut reads = Vec::new();
        for source in members.iter().flat_map(|member| member.sources(is_root)) {
            if segment.member(source).is_none() && !reads.contains(&source) {
                reads.push(source);
            }
        }
        let is_small = |member: &Member| {
            let mut leaves = member.leaves.iter().flatten();
            leaves.clone().count() <= MOST_LEAVES
                && leaves.all(|leaf| leaf.chain.0.len() <= MOST_VIEWS)
        };
        (reads.len() <= MAX_READS && members.iter().all(is_small)).then_some(Change {
            recomputed,
            members,
            reads,
            size,
        })
    }
}
