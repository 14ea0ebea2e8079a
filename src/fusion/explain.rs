//! A plan for people: as text, and as a picture.

use std::collections::HashMap;
use std::fmt::Write;

use super::graph::{NodeId, Op};
use super::kernel::transposed_axis;
use super::plan::Plan;
use super::segments::{Class, Cut, Kind, Segment};
use super::sizes::Values;

/// The size of a node's box in the picture, and the distance from one to the next.
const BOX: [usize; 2] = [150, 36];
const PITCH: [usize; 2] = [166, 64];

pub struct Explanation<'a> {
    pub plan: &'a Plan,
    pub sizes: &'a Values,
}

impl Explanation<'_> {
    pub fn text(&self, name: &str) -> String {
        let plan = self.plan;
        let mut lines = Vec::new();
        let mut total = 0;
        for (index, segment) in plan.segments.iter().enumerate() {
            let moved: usize =
                segment.reads.iter().chain(&segment.writes).map(|&node| self.bytes(node)).sum();
            let operations = self.operations(segment);
            // By itself, each operation would read its operands and write its result.
            let apart = operations
                .iter()
                .flat_map(|&node| plan.graph.nodes[node].operands.iter().copied().chain([node]));
            let saved = apart
                .map(|node| self.bytes(self.source(node)))
                .sum::<usize>()
                .saturating_sub(moved);
            let labels: Vec<_> = operations.iter().map(|&node| plan.graph.label(node)).collect();
            total += saved;
            lines.push(format!("segment {index}: {}", self.schedule(segment)));
            lines.extend(
                segment
                    .cut
                    .map(|(other, cut)| format!("  cut from segment {other}: {}", reason(cut))),
            );
            lines.push(format!(
                "  computes {}",
                if labels.is_empty() { "a copy".to_owned() } else { labels.join(", ") }
            ));
            lines.push(format!("  moves {moved} bytes, and saves {saved}"));
        }
        for place in (0..plan.outputs.len()).filter(|&place| !plan.is_direct[place]) {
            lines.push(format!(
                "output {place} is copied at the end, since its memory is still to be read"
            ));
        }
        format!(
            "{name}: {} segment(s), which save {total} bytes\n{}\n",
            plan.segments.len(),
            lines.join("\n")
        )
    }

    /// A box for each input and each operation, under those that it uses, in the colour of its segment.
    pub fn svg(&self, name: &str) -> String {
        let graph = &self.plan.graph;
        let mut segments = HashMap::new();
        for (index, segment) in self.plan.segments.iter().enumerate() {
            self.operations(segment)
                .into_iter()
                .for_each(|node| _ = segments.entry(node).or_insert(index));
        }
        let mut places: HashMap<NodeId, [usize; 2]> = HashMap::new();
        let mut widths: Vec<usize> = Vec::new();
        let (mut lines, mut boxes) = (String::new(), String::new());
        for node in graph.needed_by(&self.plan.outputs) {
            if !segments.contains_key(&node) && !matches!(graph.nodes[node].op, Op::Input(_)) {
                continue;
            }
            let sources = graph.nodes[node].operands.iter().map(|&operand| self.source(operand));
            let called = |source: NodeId| {
                if let Op::Output(_) = graph.nodes[source].op {
                    graph.nodes[source].operands[0]
                } else {
                    source
                }
            };
            let above: Vec<_> =
                sources.filter_map(|source| places.get(&called(source)).copied()).collect();
            let row = above.iter().map(|[_, y]| y / PITCH[1] + 1).max().unwrap_or(0);
            widths.resize(widths.len().max(row + 1), 0);
            let [x, y] = [widths[row] * PITCH[0] + 8, row * PITCH[1] + 8];
            widths[row] += 1;
            places.insert(node, [x, y]);
            let middle = BOX[0] / 2;
            for [from_x, from_y] in above {
                _ = writeln!(
                    lines,
                    r#"<path d="M{} {}L{} {y}" stroke="gray"/>"#,
                    from_x + middle,
                    from_y + BOX[1],
                    x + middle
                );
            }
            let (fill, segment) = match segments.get(&node) {
                Some(index) => {
                    (format!("hsl({}, 70%, 85%)", index * 137 % 360), format!("{index}: "))
                }
                None => ("white".to_owned(), String::new()),
            };
            let value = format!(
                "{}{:?}",
                graph.nodes[node].dtype,
                self.sizes.shape(&graph.nodes[node].shape)
            );
            let value = if matches!(graph.nodes[node].op, Op::Custom(_)) { "" } else { &value };
            _ = writeln!(
                boxes,
                r#"<g transform="translate({x} {y})"><rect width="{}" height="{}" rx="5" fill="{fill}" stroke="gray"/><text x="{middle}" y="15">{segment}{}</text><text x="{middle}" y="29">{value}</text></g>"#,
                BOX[0],
                BOX[1],
                escaped(&graph.label(node))
            );
        }
        let [width, height] =
            [widths.iter().max().unwrap_or(&0) * PITCH[0] + 8, widths.len() * PITCH[1] + 8];
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" font-family=\"sans-serif\" \
             font-size=\"11\" text-anchor=\"middle\">\n<title>{}</title>\n{lines}{boxes}</svg>\n",
            escaped(name)
        )
    }

    fn schedule(&self, segment: &Segment) -> String {
        let graph = &self.plan.graph;
        let has = |class| segment.members.iter().any(|member| member.class == class);
        let writes_elements = segment
            .members
            .iter()
            .any(|it| it.class == Class::Element && segment.writes.contains(&it.node));
        let name = match segment.kind {
            Kind::Custom => return "launches of its own".to_owned(),
            Kind::Product => "matrix product",
            _ if has(Class::Column) => "inner and outer reduction",
            _ if has(Class::Row) && writes_elements => "normalisation",
            _ if has(Class::Row) => "reduction",
            _ if transposed_axis(graph, segment).is_some() => "transpose",
            _ => "pointwise",
        };
        let along =
            if has(Class::Row) { format!(", along {:?}", segment.reduced) } else { String::new() };
        format!("{name} over {:?}{along}", self.sizes.shape(&segment.domain))
    }

    /// The operations on tensors that a segment computes, in order. Views are free.
    fn operations(&self, segment: &Segment) -> Vec<NodeId> {
        let graph = &self.plan.graph;
        let mut found = std::collections::BTreeSet::new();
        let mut stack: Vec<_> = segment.members.iter().map(|member| member.node).collect();
        while let Some(node) = stack.pop() {
            if found.insert(node) {
                stack.extend(
                    graph.nodes[node]
                        .operands
                        .iter()
                        .filter(|&&operand| !self.plan.is_loaded(segment, operand)),
                );
            }
        }
        let is_work = |&id: &NodeId| {
            let node = &graph.nodes[id];
            let is_number = node.shape.is_empty() && !self.plan.is_root[id];
            !matches!(node.op, Op::View(_) | Op::Detach) && !node.operands.is_empty() && !is_number
        };
        found.into_iter().filter(is_work).collect()
    }

    /// The node behind some views.
    fn source(&self, mut node: NodeId) -> NodeId {
        while let Op::View(_) | Op::Detach = self.plan.graph.nodes[node].op {
            node = self.plan.graph.nodes[node].operands[0];
        }
        node
    }

    fn bytes(&self, node: NodeId) -> usize {
        let node = &self.plan.graph.nodes[node];
        match node.op {
            Op::Constant(_)
            | Op::Scalar(_)
            | Op::Size(_)
            | Op::Position
            | Op::Present
            | Op::Custom(_) => 0,
            _ => self
                .sizes
                .shape(&node.shape)
                .into_iter()
                .fold(node.dtype.size(), usize::saturating_mul)
                .min(1 << 50),
        }
    }
}

fn reason(cut: Cut) -> &'static str {
    match cut {
        Cut::Custom => "nothing is fused with a custom operator",
        Cut::OperandOfProduct => "a product reads each element of its operands many times",
        Cut::ReducesProduct => "a program of a product has only a part of each row",
        Cut::OtherAxes => "it reduces other dimensions",
        Cut::OtherShape => "it has another shape",
        Cut::OtherPositions => {
            "it uses a result at other positions than those where it is computed"
        }
        Cut::Indices => "indices are read from memory",
        Cut::LongColumns => "it needs a reduction of columns that are too long for a block",
        Cut::TooLarge => "the kernel would be too large",
    }
}

fn escaped(text: &str) -> String {
    let visible = text.replace(|character: char| character.is_control(), " ");
    visible.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
