//! The segmenter: it puts each root, in order, into the segment of a root that it reads or shares an operand with, or
//! into the last. Where none can take it, the graph is cut, and a new segment begins.
//!
//! A segment has a *domain*, the shape that its kernel runs over, and may reduce some axes of it. A root can use another
//! of its segment only at its own position, or at that of its row. It takes time in proportion to the graph.

use std::collections::{HashMap, HashSet};

use super::access::{Chain, Leaf, leaves};
use super::graph::{Graph, NodeId, Op, Reduction, View};
use super::recompute::recompute_temporaries;
use super::roots::Roots;
use super::sizes::{ONE, SizeId};

/// The most roots of a segment, the most tensors that it reads, and the most that their expressions' sizes add up to.
pub const MAX_MEMBERS: usize = 24;
pub const MAX_READS: usize = 24;
pub const MAX_SIZE: usize = 400;

/// The most elements of a column, in the traced call, that one segment both reduces and goes over again.
const LONGEST_COLUMN: f64 = 8192.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Element-wise work, and reductions.
    Tiles,
    /// A matrix product, which is the first member, and its epilogue.
    Product,
    Custom,
}

/// How many values a member has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    /// One for each element of the domain.
    Element,
    /// One for each row: a place along the axes that are not reduced.
    Row,
    /// One for each column: a sum over all rows, or a function of those. It is known only once every row is done.
    Column,
}

pub struct Member {
    pub node: NodeId,
    pub class: Class,
    /// What gives it the shape of its class.
    pub chain: Chain,
    /// The leaves of its expression, or of each operand's if it is a reduction or a product.
    pub leaves: Vec<Vec<Leaf>>,
}

pub struct Segment {
    pub kind: Kind,
    pub domain: Vec<SizeId>,
    pub reduced: Vec<usize>,
    pub members: Vec<Member>,
    /// The roots of earlier segments, and the inputs, that it reads.
    pub reads: Vec<NodeId>,
    /// The members that are outputs, or that later segments read.
    pub writes: Vec<NodeId>,
    /// The segment that its first root could not join, and why.
    pub cut: Option<(usize, Cut)>,
    /// The roots of earlier segments that it computes again, and does not read.
    pub recomputed: HashSet<NodeId>,
    /// The sum of the sizes of its expressions.
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    Custom,
    OperandOfProduct,
    ReducesProduct,
    OtherAxes,
    OtherShape,
    OtherPositions,
    Indices,
    LongColumns,
    TooLarge,
}

struct Segmenter<'a> {
    graph: &'a Graph,
    roots: &'a Roots,
    segments: Vec<Segment>,
    /// The segment of each root but the inputs.
    homes: HashMap<NodeId, usize>,
    last_readers: HashMap<NodeId, usize>,
}

/// The segments, in an order in which they can run.
pub fn segment(graph: &Graph, roots: &Roots, outputs: &[NodeId]) -> Vec<Segment> {
    let mut segmenter = Segmenter {
        graph,
        roots,
        segments: Vec::new(),
        homes: HashMap::new(),
        last_readers: HashMap::new(),
    };
    for &node in roots.order.iter().filter(|&&node| roots.is_root[node]) {
        if !matches!(graph.nodes[node].op, Op::Input(_) | Op::Output(_)) {
            segmenter.place(node);
        }
    }
    let mut segments = segmenter.segments;
    recompute_temporaries(graph, roots, outputs, &segmenter.homes, &mut segments);
    let mut kept: HashSet<_> = outputs.iter().copied().collect();
    for segment in segments.iter_mut().rev() {
        let members = segment.members.iter().map(|member| member.node);
        segment.writes = match segment.kind {
            Kind::Custom => members.flat_map(|call| graph.outputs_of(call)).collect(),
            _ => members.filter(|node| kept.contains(node)).collect(),
        };
        kept.extend(segment.reads.iter().filter(|_| !segment.writes.is_empty()));
    }
    without_idle(segments)
}

/// Whether a reduction keeps the innermost axis and reduces many elements, as a channels-last batch norm does. No cluster
/// can hold enough such columns to coalesce its loads, so each pass over them is better as a kernel of its own.
pub fn has_long_columns(graph: &Graph, shape: &[SizeId], reduced: &[usize]) -> bool {
    let innermost = (0..shape.len()).rfind(|&axis| shape[axis] != ONE);
    let sizes = reduced.iter().map(|&axis| graph.sizes.hint(shape[axis]) as f64);
    innermost.is_some_and(|axis| !reduced.contains(&axis))
        && sizes.product::<f64>() > LONGEST_COLUMN
}

/// Leaves out the segments whose results are all computed again elsewhere.
fn without_idle(segments: Vec<Segment>) -> Vec<Segment> {
    let mut places = Vec::new();
    let mut busy = Vec::new();
    for mut segment in segments {
        segment.cut = segment.cut.and_then(|(other, cut)| Option::zip(places[other], Some(cut)));
        places.push((!segment.writes.is_empty()).then_some(busy.len()));
        busy.extend((!segment.writes.is_empty()).then_some(segment));
    }
    busy
}

impl Segment {
    pub fn shape_of(&self, class: Class) -> Vec<SizeId> {
        let is_kept = |axis| match class {
            Class::Element => true,
            Class::Row => !self.reduced.contains(&axis),
            Class::Column => self.reduced.contains(&axis),
        };
        self.domain
            .iter()
            .enumerate()
            .map(|(axis, &size)| if is_kept(axis) { size } else { ONE })
            .collect()
    }

    pub fn member(&self, node: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.node == node)
    }

    /// Whether a leaf that is evaluated for a class is a member, at the position where that has been computed.
    fn is_aligned(&self, graph: &Graph, member: &Member, leaf: &Leaf, class: Class) -> bool {
        let own = member.chain.clone().from(&graph.nodes[member.node].shape);
        match (member.class, class) {
            // A row has one value, so it does not matter where in the row it is taken from.
            (Class::Row, Class::Element) => {
                leaf.chain.0.strip_prefix(&own.0[..]).is_some_and(|steps| {
                    steps.iter().all(|step| match step.view {
                        View::Broadcast => true,
                        View::Slice { axis, .. } | View::Pad { axis, .. } => {
                            self.reduced.contains(&axis)
                        }
                        _ => false,
                    })
                })
            }
            _ => member.class == class && leaf.chain == own,
        }
    }
}

impl Member {
    pub fn new(
        graph: &Graph,
        is_root: &dyn Fn(NodeId) -> bool,
        node: NodeId,
        class: Class,
        chain: Chain,
    ) -> Member {
        let root = &graph.nodes[node];
        let of_operand =
            |&node: &NodeId| leaves(graph, is_root, Leaf { node, chain: Chain::default() }, false);
        let leaves = match root.op {
            Op::Reduce(..) | Op::Matmul | Op::Custom(_) => {
                root.operands.iter().map(of_operand).collect()
            }
            _ => vec![leaves(graph, is_root, Leaf { node, chain: chain.clone() }, true)],
        };
        Member { node, class, chain, leaves }
    }

    /// The class that its leaves are evaluated for.
    pub fn class_of_leaves(&self, graph: &Graph) -> Class {
        if matches!(graph.nodes[self.node].op, Op::Reduce(..)) {
            Class::Element
        } else {
            self.class
        }
    }

    /// The nodes in memory that it reads.
    pub fn sources<'a>(&'a self, is_root: &'a [bool]) -> impl Iterator<Item = NodeId> + 'a {
        let leaves = self.leaves.iter().flatten().map(|leaf| leaf.node);
        leaves.filter(|&node| is_root[node] && node != self.node).chain(self.indices())
    }

    pub fn indices(&self) -> impl Iterator<Item = NodeId> {
        self.leaves.iter().flatten().flat_map(|leaf| &leaf.chain.0).filter_map(|step| step.indices)
    }
}

impl Segmenter<'_> {
    fn place(&mut self, node: NodeId) {
        let own = self.member(node, Class::Element, Chain::default());
        let sources: Vec<_> = own.sources(&self.roots.is_root).collect();
        let latest = sources.iter().filter_map(|source| self.homes.get(source)).max().copied();
        // The last segment is of the same expression, so something may be about to use both.
        let siblings = sources.iter().filter_map(|source| self.last_readers.get(source)).copied();
        let siblings = siblings.chain(self.segments.len().checked_sub(1));
        let siblings = siblings
            .filter(|&other| Some(other) > latest && self.segments[other].kind == Kind::Tiles);
        let mut cut = None;
        for index in latest.into_iter().chain(siblings).collect::<Vec<_>>() {
            match self.join(index, node) {
                Ok(member) => return self.add(index, member),
                Err(reason) => {
                    cut = cut.or(Some((index, reason)).filter(|_| Some(index) == latest))
                }
            }
        }
        let root = &self.graph.nodes[node];
        let (kind, domain, class) = match root.op {
            Op::Custom(_) => (Kind::Custom, &root.shape, Class::Element),
            Op::Matmul => (Kind::Product, &root.shape, Class::Element),
            Op::Reduce(..) => (Kind::Tiles, &self.graph.nodes[root.operands[0]].shape, Class::Row),
            _ => (Kind::Tiles, &root.shape, Class::Element),
        };
        let (reduced, members, reads, writes, recomputed) = Default::default();
        self.segments.push(Segment {
            kind,
            domain: domain.clone(),
            reduced,
            members,
            reads,
            writes,
            cut,
            recomputed,
            size: 0,
        });
        self.add(self.segments.len() - 1, Member { class, ..own });
    }

    fn member(&self, node: NodeId, class: Class, chain: Chain) -> Member {
        Member::new(self.graph, &|node| self.roots.is_root[node], node, class, chain)
    }

    fn add(&mut self, index: usize, member: Member) {
        let segment = &mut self.segments[index];
        for source in member.sources(&self.roots.is_root) {
            if self.homes.get(&source) != Some(&index) && !segment.reads.contains(&source) {
                segment.reads.push(source);
            }
            self.last_readers.insert(source, index);
        }
        if let (Op::Reduce(_, axes), Class::Row) = (&self.graph.nodes[member.node].op, member.class)
        {
            segment.reduced.clone_from(axes);
        }
        segment.size += self.roots.sizes[member.node];
        let outputs = self.graph.outputs_of(member.node);
        self.homes.extend(outputs.chain([member.node]).map(|node| (node, index)));
        segment.members.push(member);
    }

    /// A root as a member of a segment.
    fn join(&self, index: usize, node: NodeId) -> Result<Member, Cut> {
        let segment = &self.segments[index];
        let root = &self.graph.nodes[node];
        match (&root.op, segment.kind) {
            (Op::Custom(_), _) | (_, Kind::Custom) => Err(Cut::Custom),
            (Op::Matmul, _) => Err(Cut::OperandOfProduct),
            (Op::Reduce(..), Kind::Product) => Err(Cut::ReducesProduct),
            (Op::Reduce(..), _) if self.graph.nodes[root.operands[0]].shape != segment.domain => {
                Err(Cut::OtherShape)
            }
            (Op::Reduce(reduction, axes), _) => {
                let long_axes =
                    (0..segment.domain.len()).filter(|&axis| segment.domain[axis] != ONE);
                let others = long_axes.filter(|axis| !segment.reduced.contains(axis));
                let sums_rows = *reduction == Reduction::Sum && others.eq(axes.iter().copied());
                let class = match () {
                    _ if segment.reduced.is_empty() || segment.reduced == *axes => Class::Row,
                    _ if sums_rows && axes.last() < segment.reduced.last() => Class::Column,
                    _ => return Err(Cut::OtherAxes),
                };
                self.check(segment, self.member(node, class, Chain::default()), true)
            }
            _ => {
                let as_class = |class: Class| {
                    let shape = segment.shape_of(class);
                    let chain = Chain::default().then(View::Reshape, &shape).from(&root.shape);
                    let long = |shape: &[SizeId]| {
                        Vec::from_iter(shape.iter().copied().filter(|&size| size != ONE))
                    };
                    self.check(
                        segment,
                        self.member(node, class, chain),
                        class != Class::Column && long(&shape) == long(&root.shape),
                    )
                };
                let others = || as_class(Class::Row).or_else(|_| as_class(Class::Column));
                as_class(Class::Element).or_else(|cut| others().map_err(|_| cut))
            }
        }
    }

    /// Unless it `has_its_shape`, only reading a member at the same position shows that it has as many elements.
    fn check(&self, segment: &Segment, new: Member, has_its_shape: bool) -> Result<Member, Cut> {
        let class = new.class_of_leaves(self.graph);
        let used =
            new.leaves.iter().flatten().filter_map(|leaf| Some((segment.member(leaf.node)?, leaf)));
        let sources: HashSet<_> =
            new.sources(&self.roots.is_root).chain(segment.reads.iter().copied()).collect();
        let reads = sources.iter().filter(|&&source| segment.member(source).is_none()).count();
        if new.indices().any(|indices| segment.member(indices).is_some()) {
            Err(Cut::Indices)
        } else if !used
            .clone()
            .all(|(member, leaf)| segment.is_aligned(self.graph, member, leaf, class))
        {
            Err(Cut::OtherPositions)
        } else if class == Class::Element
            && has_long_columns(self.graph, &segment.domain, &segment.reduced)
            && used.clone().any(|(member, _)| member.class == Class::Row)
        {
            Err(Cut::LongColumns)
        } else if !has_its_shape && used.count() == 0 {
            Err(Cut::OtherShape)
        } else if segment.members.len() == MAX_MEMBERS
            || reads > MAX_READS
            || segment.size + self.roots.sizes[new.node] > MAX_SIZE
        {
            Err(Cut::TooLarge)
        } else {
            Ok(new)
        }
    }
}
