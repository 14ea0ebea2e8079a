//! Takes out of a loop the masks that keep parts of an accumulator as they were.
//!
//! Where rows of `a` are missing, as gathered ones may be, `sum += dot(a, b)` leaves those rows of `sum` alone.
//! If they are the same rows in every iteration, the loop may add to all of them, and one selection after it
//! restores the initial values. The `dot` then accumulates in place.

use rustc_hash::FxHashSet;

use crate::element::Operator;
use crate::ir::{Block, Function, Op, Statement, Value};

pub fn move_out_of_loops(function: &mut Function) {
    let uses = function.use_counts();
    let mut body = std::mem::take(&mut function.body);
    visit(function, &mut body, &uses);
    function.body = body;
}

fn visit(function: &mut Function, block: &mut Block, uses: &[usize]) {
    for mut statement in std::mem::take(&mut block.statements) {
        statement.op.blocks_mut().into_iter().for_each(|inner| visit(function, inner, uses));
        let mut restoring = Vec::new();
        if let Op::For { initial, body, .. } = &mut statement.op {
            for (place, result) in statement.results.iter_mut().enumerate() {
                let Some([mask, sum]) = masked_sum(body, place, uses) else { continue };
                body.yields[place] = sum;
                let masked =
                    std::mem::replace(result, function.declare(function.ty(*result).clone()));
                let select = Op::Map(Operator::Select, vec![mask, *result, initial[place]]);
                restoring.push(Statement {
                    site: statement.site,
                    ..Statement::detached(vec![masked], select)
                });
            }
        }
        block.statements.push(statement);
        block.statements.extend(restoring);
    }
}

/// The mask and the `dot`, if a loop yields `select(mask, dot(a, b, carried), carried)` for an invariant mask, and
/// reads the carried value and those results nowhere else.
fn masked_sum(body: &Block, place: usize, uses: &[usize]) -> Option<[Value; 2]> {
    let definition = |value| body.statements.iter().find(|statement| statement.results == [value]);
    let carried = body.parameters[place];
    let Op::Map(Operator::Select, operands) = &definition(body.yields[place])?.op else {
        return None;
    };
    let &[mask, sum, otherwise] = &operands[..] else { return None };
    let Op::Dot { operands: [.., addend], .. } = definition(sum)?.op else { return None };
    let mut varying: FxHashSet<_> = body.parameters.iter().collect();
    body.walk(&mut |statement| varying.extend(&statement.results));
    let is_simple = otherwise == carried && addend == carried;
    let is_private = [carried, sum, body.yields[place]].map(|value| uses[value.0]) == [2, 1, 1];
    (is_simple && is_private && !varying.contains(&mask)).then_some([mask, sum])
}
