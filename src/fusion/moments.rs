//! Makes a mean and a variance over long columns, as in a channels-last batch norm, take one pass over their tensor.
//!
//! The second needs the first, and no kernel can hold such columns. But one can hold a group of `n` rows, whose mean is `g`.
//! For any centre `m`, `sum((x - m)^2)` over the group is `sum((x - g)^2) + n (g - m)^2`: see Chan, Golub and LeVeque,
//! "Algorithms for computing the sample variance". No term is negative, so nothing cancels.

use std::collections::HashMap;

use super::Symbolic;
use super::graph::{Binary, NodeId, Op, Reduction};
use super::segments::has_long_columns;
use super::tracer::{Tracer, with};

/// The elements of a group. Fewer would leave too many sums, and more would not fit a tile.
const GROUP: std::ops::RangeInclusive<f64> = 24.0..=1024.0;

/// `sum((x - centre)^2)`, where `centre` is the mean of `x` over the same axes.
struct Moments {
    x: Symbolic,
    centre: Symbolic,
    /// The nodes of the two sums.
    sums: [NodeId; 2],
    /// The axes along which groups follow each other, and those within one.
    across: Vec<usize>,
    within: Vec<usize>,
}

/// It comes after all gradients have been traced, which therefore see the sums as they were written.
pub fn regroup(outputs: &[Symbolic]) {
    for Moments { x, centre, sums, across, within } in
        with(|tracer| tracer.moments(outputs)).unwrap_or_default()
    {
        let dims = Vec::from_iter(within.iter().map(|&axis| axis as isize));
        let count = dims
            .iter()
            .map(|&dim| x.size(dim))
            .reduce(|a, b| a * b)
            .map_or(1.into(), Symbolic::from);
        // An empty group has no mean, so this keeps the plan from calls that have one.
        dims.iter().for_each(|&dim| _ = x.size(dim) - 1);
        let (mean, total) = (x.mean(dims.clone()), x.sum(dims.clone()));
        let (centred, offset) = (x - mean, mean - centre);
        let squares = (centred * centred).sum(dims) + offset * offset * count;
        with(|tracer| {
            for (sum, of_groups) in sums.into_iter().zip([total, squares]) {
                let of_groups = tracer.id(of_groups)?;
                let node = &mut tracer.graph.nodes[sum];
                (node.op, node.operands) =
                    (Op::Reduce(Reduction::Sum, across.clone()), vec![of_groups]);
            }
            Ok(())
        });
    }
}

impl Tracer {
    fn moments(&self, outputs: &[Symbolic]) -> crate::Result<Vec<Moments>> {
        let outputs = outputs.iter().map(|&output| self.id(output));
        let mut sums = HashMap::new();
        let mut found = Vec::new();
        for id in self.graph.needed_by(&outputs.collect::<crate::Result<Vec<_>>>()?) {
            let node = self.node(id);
            if let Op::Reduce(Reduction::Sum, axes) = &node.op
                && node.dtype.is_float()
            {
                sums.insert((node.operands[0], &axes[..]), id);
                found.extend(self.moments_ending_in(id, axes, &sums));
            }
        }
        Ok(found)
    }

    fn moments_ending_in(
        &self,
        sum_of_squares: NodeId,
        axes: &[usize],
        sums: &HashMap<(NodeId, &[usize]), NodeId>,
    ) -> Option<Moments> {
        let square = self.node(self.node(sum_of_squares).operands[0]);
        (square.op == Op::Binary(Binary::Mul) && square.operands[0] == square.operands[1])
            .then_some(())?;
        let centred = self.node(square.operands[0]);
        let is_centred = centred.op == Op::Binary(Binary::Sub);
        (is_centred && has_long_columns(&self.graph, &centred.shape, axes)).then_some(())?;
        let elements = |axes: &[usize]| {
            axes.iter().map(|&axis| self.graph.sizes.hint(centred.shape[axis]) as f64).product()
        };
        let first = (1..axes.len()).rfind(|&first| GROUP.contains(&elements(&axes[first..])))?;
        let (x, centre) = (centred.operands[0], self.constant_along(centred.operands[1], axes)?);
        (self.means.get(&centre.node)?.0 == x).then_some(())?;
        Some(Moments {
            x: self.handle(x),
            centre,
            sums: [*sums.get(&(x, axes))?, sum_of_squares],
            across: axes[..first].to_vec(),
            within: axes[first..].to_vec(),
        })
    }
}
