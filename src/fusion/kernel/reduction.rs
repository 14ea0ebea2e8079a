//! The schedule for reductions and normalisations. The domain becomes a matrix, whose rows are what is reduced.
//!
//! Reductions that do not need each other share a loop over the tiles of a program's rows, and one more loop writes the element-wise results. Where
//! one tile covers a row, the compiler makes a single pass of them.
//!
//! A sum over the rows leaves a partial sum for each program, and a second `apply` adds those up. With a program for each block
//! of rows, those would be nearly as many bytes as the rows themselves. So each program then takes a run of blocks, and adds to
//! one row of partial sums, which stays in the L2 cache.

use std::collections::HashMap;

use super::evaluate::Evaluator;
use super::typed::{AnyTile, AnyView, Typed, map};
use super::{Leaves, Outputs, Parameters};
use crate::Write;
use crate::any_tensor::typed;
use crate::arrange::{along, column_count, each_row, row_count, rows};
use crate::control::{for_each, range};
use crate::fusion::access::Leaf;
use crate::fusion::graph::{Graph, NodeId, Op, Reduction};
use crate::fusion::segments::{Class, Member, Segment};
use crate::prelude::*;

/// The tile of the second `apply`: so many columns, of so many programs.
const COLUMNS: usize = 32;
const PARTIAL_SUMS: usize = 128;

/// The most reductions of one loop.
const TOGETHER: usize = 6;

pub fn schedule(parameters: &Parameters<'_>) {
    let (graph, segment) = (&parameters.plan.graph, parameters.segment);
    let leaves = |class: Class| {
        let members =
            segment.members.iter().filter(move |member| member.class_of_leaves(graph) == class);
        members.flat_map(|member| &member.leaves[0])
    };
    let extent = as_matrix(parameters.extent(&segment.domain), segment);
    let rows_of_extent = rows(extent);
    let of_elements = parameters
        .arranged(leaves(Class::Element), |view| map!(view, |view| rows(as_matrix(view, segment))));
    let of_rows = parameters.arranged(leaves(Class::Row), |view| map!(view, |view| each_row(view)));
    let body = |block: Sym| Body {
        parameters,
        of_elements: &of_elements,
        of_rows: &of_rows,
        extent: rows_of_extent,
        block,
    };
    let is_partial = |member: &Member| {
        member.class == Class::Column && member.class_of_leaves(graph) == Class::Element
    };
    let blocks = extent.size(0).div_ceil(row_count());
    let run = (segment.members.iter().any(is_partial))
        .then(|| blocks.div_ceil(block_size_in("parts", 128..=1024)).max(1));
    let mut outputs = parameters.outputs(|member, view| {
        let by_block = match member.class {
            Class::Element => map!(view, |view| rows(as_matrix(view, segment))),
            Class::Row => map!(view, |view| each_row(view)),
            Class::Column => return None,
        };
        Some(run.map_or(by_block, |run| map!(by_block, |view| view.tile(run))))
    });
    let Some(run) = run else {
        return apply(outputs, |outputs: Outputs| body(program_id(0)).run(&outputs));
    };
    let mut partial_sums = Vec::new();
    for (output, member) in
        outputs.iter_mut().zip(&segment.members).filter(|(_, member)| is_partial(member))
    {
        *output = Some(typed!(Wide, graph.nodes[member.node].dtype, T => {
            let partial = scratch::<T>((blocks.div_ceil(run), extent.size(1)));
            partial_sums.push((member.node, Typed::new::<T>(partial)));
            let (width, step) = column_count(extent.size(1));
            let tiles = partial.windows(Windows::new((1, width)).steps((1, step)));
            Typed::new::<T>(along(tiles, 1).squeeze(1))
        }));
    }
    apply(outputs, |outputs: Outputs| {
        let first = program_id(0) * run;
        body(first).clear_partial_sums(&outputs);
        for_each(range(0, run.min(blocks - first)), (), |step, ()| {
            let mut own = outputs;
            for (output, member) in own.iter_mut().zip(&segment.members) {
                *output = output.map(|out| if is_partial(member) { out } else { out.at(&[step]) });
            }
            body(first + step).run(&own);
        });
    });
    let of_columns = parameters.arranged(leaves(Class::Column), by_columns);
    finish_columns(parameters, &of_columns, &partial_sums);
}

fn as_matrix<T: Element, A>(view: View<T, A>, segment: &Segment) -> View<T, A> {
    let kept =
        Vec::from_iter((0..segment.domain.len()).filter(|axis| !segment.reduced.contains(axis)));
    let count = kept.len() as isize;
    view.permute([kept, segment.reduced.clone()].concat()).flatten(count..).flatten(..count)
}

/// The work on one block of rows.
struct Body<'a> {
    parameters: &'a Parameters<'a>,
    of_elements: &'a Leaves,
    of_rows: &'a Leaves,
    extent: View<bool>,
    block: Sym,
}

/// The members of the class `Row` so far.
type Known = HashMap<NodeId, AnyTile>;

impl Body<'_> {
    fn clear_partial_sums(&self, outputs: &Outputs) {
        let written = self.parameters.written(outputs);
        for (_, partial) in written.filter(|(member, _)| member.class == Class::Column) {
            typed!(Wide, partial.dtype(), T => {
                for_each(range(0, self.tiles()), (), |i, ()| partial.get::<T>().at(i).store(zeros::<T>(())));
            });
        }
    }

    fn run(&self, outputs: &Outputs) {
        let parameters = self.parameters;
        let known = self.rows(outputs);
        let (of_rows, others): (Vec<_>, Vec<_>) =
            parameters.written(outputs).partition(|(member, _)| member.class == Class::Row);
        of_rows.into_iter().for_each(|(member, out)| out.store(known[&member.node]));
        if others.is_empty() {
            return;
        }
        for_each(range(0, self.tiles()), (), |i, ()| {
            let tile = |&(member, out): &(&Member, AnyView<Write>)| {
                self.at_tile(i, &known, outputs, |evaluator| match member.class {
                    Class::Column => {
                        let terms = evaluator.operand(member, 0).keep(self.exists(i)).or(0.0);
                        typed!(Wide, terms.dtype(), T => {
                            Typed::new::<T>(out.get::<T>().at(i).load() + terms.get::<T>().sum(0))
                        })
                    }
                    _ => evaluator.member(member),
                })
            };
            // An output may be an input too, so all are computed before any is stored.
            let tiles: Vec<_> = others.iter().map(tile).collect();
            others.iter().zip(tiles).for_each(|((_, out), tile)| out.at(&[i]).store(tile));
        });
    }

    fn rows(&self, outputs: &Outputs) -> Known {
        let parameters = self.parameters;
        let nodes = &parameters.plan.graph.nodes;
        let mut members = by_depth(&parameters.plan.graph, parameters.segment);
        members.retain(|(_, member)| member.class == Class::Row);
        let reduction = |member: &Member| match nodes[member.node].op {
            Op::Reduce(reduction, _) => Some(reduction),
            _ => None,
        };
        members.sort_by_key(|&(depth, member)| (depth, reduction(member).is_none()));
        let kind = |&(depth, member): &(usize, &Member)| {
            (depth, reduction(member).map(|_| nodes[member.node].dtype))
        };
        let mut known = Known::new();
        for alike in
            members.chunk_by(|a, b| kind(a) == kind(b)).flat_map(|all| all.chunks(TOGETHER))
        {
            if let (_, Some(dtype)) = kind(&alike[0]) {
                let all =
                    alike.iter().filter_map(|&(_, member)| Some((reduction(member)?, member)));
                typed!(Wide, dtype, T => self.reduce::<T>(&Vec::from_iter(all), &mut known, outputs));
                continue;
            }
            for (_, member) in alike {
                let load = |leaf: &Leaf| {
                    parameters.load(leaf, self.of_rows, |view| view.at(&[self.block]), outputs)
                };
                let tile = Evaluator::new(parameters, &load, &known).member(member);
                known.insert(member.node, tile);
            }
        }
        known
    }

    fn reduce<T: Number<Acc = T>>(
        &self,
        members: &[(Reduction, &Member)],
        known: &mut Known,
        outputs: &Outputs,
    ) {
        let identities: [_; TOGETHER] = std::array::from_fn(|place| {
            scalar(T::from_f64(match members.get(place) {
                Some((Reduction::Max, _)) => f64::NEG_INFINITY,
                Some((Reduction::Min, _)) => f64::INFINITY,
                // Adding this changes nothing, and so is left out. The result gets the usual zero.
                _ => -0.0,
            }))
        });
        let columns = for_each(range(0, self.tiles()), identities, |i, so_far| {
            self.at_tile(i, known, outputs, |evaluator| {
                let mut next = so_far;
                for (place, (reduction, member)) in members.iter().enumerate() {
                    let terms = evaluator.operand(member, 0).get::<T>();
                    let terms = terms.keep(self.exists(i)).or(identities[place]);
                    next[place] = match reduction {
                        Reduction::Sum => so_far[place] + terms,
                        Reduction::Max => so_far[place].max(terms),
                        Reduction::Min => so_far[place].min(terms),
                    };
                }
                next
            })
        });
        for ((reduction, member), columns) in members.iter().zip(columns) {
            let tile = match reduction {
                Reduction::Sum => columns.sum(-1) + 0,
                Reduction::Max => columns.amax(-1),
                Reduction::Min => columns.amin(-1),
            };
            known.insert(member.node, Typed::new::<T>(tile));
        }
    }

    fn at_tile<R>(
        &self,
        i: Sym,
        known: &Known,
        outputs: &Outputs,
        evaluate: impl Fn(&mut Evaluator<'_>) -> R,
    ) -> R {
        let parameters = self.parameters;
        let own = std::array::from_fn(|place| {
            let member = parameters.segment.members.get(place)?;
            let is_read =
                parameters.signature.in_place.values().any(|&written| written == member.node);
            outputs[place].filter(|_| is_read).map(|out| out.at(&[i]))
        });
        let load = |leaf: &Leaf| {
            parameters.load(leaf, self.of_elements, |view| view.at(&[self.block]).at(&[i]), &own)
        };
        evaluate(&mut Evaluator::new(parameters, &load, known))
    }

    fn tiles(&self) -> Sym {
        self.extent.at(self.block).size(0)
    }

    fn exists(&self, i: Sym) -> Tile<bool> {
        self.extent.at(self.block).at(i).load().exists()
    }
}

/// The members in their order, each with the length of the longest chain of reductions that ends in it.
fn by_depth<'a>(graph: &Graph, segment: &'a Segment) -> Vec<(usize, &'a Member)> {
    let mut depths: Vec<(usize, &Member)> = Vec::new();
    for member in &segment.members {
        let is_used = |node| member.leaves.iter().flatten().any(|leaf| leaf.node == node);
        let used = depths.iter().filter(|(_, earlier)| is_used(earlier.node));
        let before = used.map(|&(depth, _)| depth).max().unwrap_or(0);
        let reduces = matches!(graph.nodes[member.node].op, Op::Reduce(..));
        depths.push((before + usize::from(reduces), member));
    }
    depths
}

fn by_columns<A: 'static>(view: AnyView<A>) -> AnyView<A> {
    map!(view, |view| view.flatten(..).tile(COLUMNS))
}

/// The second `apply`.
fn finish_columns(
    parameters: &Parameters<'_>,
    leaves: &Leaves,
    partial_sums: &[(NodeId, AnyView<Write>)],
) {
    fn total<T: Number<Acc = T>>(partial: ViewMut<T>) -> Tile<T> {
        let tiles = partial.tile((PARTIAL_SUMS, COLUMNS));
        let add = |i: Sym, sum: Tile<T>| sum + tiles.at((i, program_id(0))).load().or(0);
        for_each(range(0, tiles.size(0)), zeros::<T>(()), add).sum(0).squeeze(0)
    }

    let outputs = parameters
        .outputs(|member, view| (member.class == Class::Column).then(|| by_columns(view)));
    apply(outputs, |outputs: Outputs| {
        let totals = partial_sums.iter().map(|&(node, partial)| {
            (node, typed!(Wide, partial.dtype(), T => Typed::new::<T>(total(partial.get::<T>()))))
        });
        let load =
            |leaf: &Leaf| parameters.load(leaf, leaves, |view| view.at(&[program_id(0)]), &outputs);
        parameters.store_all(Evaluator::new(parameters, &load, &totals.collect()), &outputs);
    });
}
