//! Makes a broadcast free wherever the facts show that it stretches nothing.
//!
//! A dimension whose size may be 1 is broadcast by clamping its coordinate to `size - 1`. That clamp hides that
//! neighbours are side by side, and so rules out vectors and TMA. If the size is not 1, it equals the new size. The two
//! then get one symbol, and the access's own guards make the clamp needless.

use crate::ir::{Access, Block, Op};
use crate::symbolic::{Expr, Symbol, Var};
use crate::trace::Trace;

/// Gives equal sizes the same expression, among the `arguments` of specialised code. Returns whether there were any.
pub(super) fn equate_sizes(trace: &Trace, arguments: &mut [Expr]) -> bool {
    let mut has_any = false;
    for sizes in trace.requirements.iter().filter_map(|requirement| requirement.broadcast.as_ref())
    {
        let argument = |symbol: &Symbol| match symbol.var {
            Var::Argument(index) => Some(arguments[index].clone()),
            _ => None,
        };
        let [old, new] = sizes.each_ref().map(|size| size.substitute(&argument));
        if old.range().low < 2 || sizes.iter().any(super::names_tunable) {
            continue;
        }
        has_any = true;
        if let Some((var, value)) = solved(&old, &new).or_else(|| solved(&new, &old)) {
            arguments.iter_mut().for_each(|argument| *argument = argument.with(var, &value));
        }
    }
    has_any
}

/// If `size` is a multiple of one symbol, what that symbol is in terms of an `equal` size. `None` if that would lose
/// what is known of its divisibility, or of its bounds as the extent of a tile.
fn solved(size: &Expr, equal: &Expr) -> Option<(Var, Expr)> {
    let [term] = size.terms() else { return None };
    let unit = term.coefficient;
    let var = size.floor_div(unit).as_var().filter(|_| size.offset() == 0)?;
    let is_bounded = size.range().high < crate::limits::SIZE / 2;
    let keeps_bounds = !is_bounded || equal.range().high <= size.range().high;
    (equal.is_multiple_of(unit) && keeps_bounds && !equal.mentions(|other| other == var))
        .then(|| (var, equal.floor_div(unit)))
}

pub(super) fn drop_clamps(block: &mut Block) {
    for statement in &mut block.statements {
        statement.op.blocks_mut().into_iter().for_each(drop_clamps);
        let Op::Load(Access { coordinates, guards, .. }) = &mut statement.op else { continue };
        for coordinate in coordinates {
            let [a, b] = &coordinate.minimands()[..] else { continue };
            if let Some((least, _)) = [(a, b), (b, a)]
                .into_iter()
                .find(|(least, other)| (*other - *least).follows_from(guards))
            {
                *coordinate = least.clone();
            }
        }
    }
}
