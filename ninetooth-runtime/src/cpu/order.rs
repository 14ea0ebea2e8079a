//! The order in which a block's statements become steps.

use ninetooth_core::element::Operator;
use ninetooth_core::ir::{Block, Op, Statement, Value};
use rustc_hash::FxHashMap;

/// Moves the update of a tile down to the `select` that undoes it at an edge. The condition is then known in time for
/// the update to [work in place](super::routine::Step::foresee).
pub fn statements<'a>(block: &'a Block, use_counts: &[usize]) -> Vec<&'a Statement> {
    let mut ordered: Vec<Option<&Statement>> = Vec::new();
    let mut maps: FxHashMap<Value, (usize, &[Value])> = FxHashMap::default();
    for statement in &block.statements {
        if let Op::Map(operator, operands) = &statement.op {
            if let (Operator::Select, &[_, new, old]) = (operator, &operands[..])
                && let Some(&(place, sources)) = maps.get(&new)
                && use_counts[new.0] == 1
                && sources.contains(&old)
            {
                let update = ordered[place].take();
                ordered.push(update);
            }
            maps.insert(statement.results[0], (ordered.len(), operands));
        }
        ordered.push(Some(statement));
    }
    ordered.into_iter().flatten().collect()
}
