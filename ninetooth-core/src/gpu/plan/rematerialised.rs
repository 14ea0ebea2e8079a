//! Finds the values that are rematerialised: each use makes them again, in the layout that it needs.
//!
//! They are those that cost nothing to compute, such as edge tests and broadcast scalars. Beside `dot`s, or for pages, a small
//! table of indices is loaded again too, from the L1 cache, since a layout conversion would take a barrier.

use crate::ir::{Function, Op, Value, named_values};

/// A value is rematerialised through at most this many statements.
const MAX_DEPTH: usize = 48;

/// The most elements of a table of indices that is loaded again.
pub const MAX_INDICES: usize = 256;

/// For each value, whether it is rematerialised.
pub fn find(function: &Function, reloads_indices: bool) -> Vec<bool> {
    let is_index =
        if reloads_indices { only_indices(function) } else { vec![false; function.types.len()] };
    let is_single = |value: Value| function.ty(value).is_single();
    // The length of the chain of statements that makes each.
    let mut depths: Vec<Option<usize>> = vec![None; function.types.len()];
    for statement in function.statements() {
        let Some(&result) = statement.results.first() else { continue };
        let depth = |&value: &Value| depths[value.0].or_else(|| is_single(value).then_some(0));
        let deepest = || {
            statement.op.operands().iter().try_fold(0, |most, value| Some(depth(value)?.max(most)))
        };
        let below = match &statement.op {
            Op::Constant(_) | Op::Scalar(_) | Op::Index(_) | Op::Test(_) => Some(0),
            // A scalar is computed once, where it stands.
            Op::Map(..) | Op::Load(_) if is_single(result) => None,
            Op::Load(access) if is_index[result.0] && !function.writes(access.tensor) => deepest(),
            op if op.is_pure() => deepest(),
            _ => None,
        };
        depths[result.0] = below.filter(|&below| below < MAX_DEPTH).map(|below| below + 1);
    }
    depths.iter().map(Option::is_some).collect()
}

/// For each value, whether it is a small tile of integers that leads to nothing but index maps.
fn only_indices(function: &Function) -> Vec<bool> {
    let mut is_index: Vec<_> = function
        .types
        .iter()
        .map(|ty| ty.dtype.is_integer() && ty.elements() <= MAX_INDICES)
        .collect();
    let statements = function.statements();
    for block in statements.iter().flat_map(|statement| statement.op.blocks()) {
        block.yields.iter().for_each(|yielded| is_index[yielded.0] = false);
    }
    for statement in statements.iter().rev() {
        if !statement.op.is_pure() || !is_index[statement.results[0].0] {
            let mut as_data = statement.op.operands();
            as_data.truncate(
                as_data.len() - statement.op.exprs().into_iter().flat_map(named_values).count(),
            );
            as_data.iter().for_each(|value| is_index[value.0] = false);
        }
    }
    is_index
}
