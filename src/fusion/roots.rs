//! Chooses the *roots*: the nodes that are computed once, in one segment. Every other node is computed again in each
//! expression that uses it, which is how gradients come to recompute what is cheap.

use super::graph::{Binary, Graph, Node, NodeId, Op, Unary, View};

/// The most work that is done again for each use of a value, for each element that it is broadcast to, and for each tile
/// of a product that it is an operand of.
const WORK_TO_REPEAT: usize = 2;
const WORK_TO_BROADCAST: usize = 8;
const WORK_OF_PROLOGUE: usize = 3;

/// The same for each use of a value that a view then moves. As a root, it would go through memory.
const WORK_TO_REPEAT_MOVED: usize = 16;

/// An expression ends at this size, or under this many views. That bounds its code, and the terms of its index maps.
const LARGEST_EXPRESSION: usize = 96;
const DEEPEST_VIEWS: usize = 5;

#[derive(Clone, Copy, Default)]
struct Expression {
    /// About how many operations an element takes.
    work: usize,
    /// Its work, that on plain numbers, and its views.
    size: usize,
    /// The most views around one tensor.
    views: usize,
    /// Whether it depends on any tensor, and not only on numbers.
    has_tensor: bool,
}

/// What the users of a node do with it.
#[derive(Clone, Copy)]
struct Demand {
    uses: usize,
    /// The most work that they may each repeat for it.
    most_work: usize,
    /// Whether an element-wise expression takes it to other positions.
    is_moved: bool,
}

pub struct Roots {
    /// All nodes that the outputs need, each after its operands.
    pub order: Vec<NodeId>,
    pub is_root: Vec<bool>,
    /// The size of each root's expression.
    pub sizes: Vec<usize>,
}

impl Roots {
    pub fn choose(graph: &Graph, outputs: &[NodeId]) -> Roots {
        let order = graph.needed_by(outputs);
        let mut is_root = vec![false; graph.nodes.len()];
        outputs.iter().for_each(|&output| is_root[output] = true);
        let demands = demands(graph, &order, &mut is_root);
        let mut expressions = vec![Expression::default(); graph.nodes.len()];
        let mut sizes = vec![0; graph.nodes.len()];
        for &id in &order {
            let node = &graph.nodes[id];
            let has_tensor = matches!(node.op, Op::Position | Op::Present);
            let mut own =
                Expression { work: work(&node.op), size: work(&node.op), views: 0, has_tensor };
            for operand in distinct_operands(node).map(|operand| expressions[operand]) {
                // Arithmetic on numbers is done once for a whole tile.
                own.work += if operand.has_tensor { operand.work } else { 0 };
                own.size += operand.size;
                own.views = own.views.max(operand.views);
                own.has_tensor |= operand.has_tensor;
            }
            let Demand { uses, most_work, is_moved } = demands[id];
            let to_repeat = if is_moved { WORK_TO_REPEAT_MOVED } else { WORK_TO_REPEAT };
            let limit = most_work.min(if uses > 1 { to_repeat } else { usize::MAX });
            is_root[id] |= match &node.op {
                Op::View(View::Broadcast) => false,
                Op::View(_) => {
                    own.size += 1;
                    own.views += usize::from(own.has_tensor);
                    own.views >= DEEPEST_VIEWS || own.size > LARGEST_EXPRESSION
                }
                _ => own.has_tensor && own.work > limit || own.size > LARGEST_EXPRESSION,
            };
            sizes[id] = own.size;
            expressions[id] = if is_root[id] {
                Expression { has_tensor: true, ..Expression::default() }
            } else {
                own
            };
        }
        Roots { order, is_root, sizes }
    }
}

/// Also marks the nodes that must be roots, whatever they cost.
fn demands(graph: &Graph, order: &[NodeId], is_root: &mut [bool]) -> Vec<Demand> {
    let mut demands =
        vec![Demand { uses: 0, most_work: usize::MAX, is_moved: false }; graph.nodes.len()];
    for &id in order.iter().rev() {
        let node = &graph.nodes[id];
        is_root[id] |= matches!(
            node.op,
            Op::Input(_) | Op::Reduce(..) | Op::Matmul | Op::Custom(_) | Op::Output(_)
        );
        let own = demands[id];
        let is_moved =
            matches!(node.op, Op::View(View::Permute(_) | View::Slice { .. } | View::Pad { .. }))
                || own.is_moved && !is_root[id];
        let most_work = match node.op {
            Op::Matmul => WORK_OF_PROLOGUE,
            Op::View(View::Broadcast | View::Lookup { .. }) => WORK_TO_BROADCAST,
            _ => usize::MAX,
        };
        // A view is not worth keeping, so its uses and its limit are those of its source.
        let (uses, most_work) = match node.op {
            Op::View(_) if !is_root[id] => (own.uses, own.most_work.min(most_work)),
            _ => (1, most_work),
        };
        for operand in distinct_operands(node) {
            let demand = &mut demands[operand];
            demand.uses = demand.uses.saturating_add(uses);
            demand.most_work = demand.most_work.min(most_work);
            demand.is_moved |= is_moved;
        }
        let in_memory = match node.op {
            Op::Custom(_) => &node.operands[..],
            Op::View(_) => &node.operands[1..],
            _ => &[],
        };
        in_memory.iter().for_each(|&operand| is_root[operand] = true);
    }
    demands
}

fn distinct_operands(node: &Node) -> impl Iterator<Item = NodeId> {
    let is_new = |&(place, operand): &(usize, &NodeId)| !node.operands[..place].contains(operand);
    node.operands.iter().enumerate().filter(is_new).map(|(_, &operand)| operand)
}

fn work(op: &Op) -> usize {
    use Unary::*;
    match op {
        Op::Random | Op::Unary(Gelu | GeluSlope) => 12,
        Op::Unary(Neg | Abs | Sign | Not | Floor | Ceil | Round) => 1,
        Op::Unary(_) | Op::Binary(Binary::Div | Binary::Pow) => 4,
        Op::Binary(_) | Op::Select | Op::Cast | Op::Detach | Op::Reduce(..) => 1,
        _ => 0,
    }
}
