//! Computes once what is the same for a run of neighbours, such as a function of `position / 4`, and then repeats it.
//!
//! This is for the CPU. On a GPU, a thread that holds the whole run finds the common subexpressions by itself.

use crate::ir::{Builder, Function, Op, Pass, Value, named_values, rewrite};
use crate::limits::RANK;
use crate::symbolic::{Binary, Expr, Node, Var};

/// A shorter line of distinct elements would not fill a vector.
const FEWEST_RUNS: i64 = 16;

pub fn compute_once(mut function: Function) -> Function {
    let mut has_runs = false;
    function.body.walk_mut(&mut |statement| {
        if let Op::Index(map) | Op::Test(map) = &mut statement.op {
            *map = map.without_remainders();
            has_runs |= (0..RANK).any(|axis| run_length(map, axis).is_some());
        }
    });
    if has_runs { rewrite(&function, &Repeats) } else { function }
}

struct Repeats;

impl Pass for Repeats {
    fn expand(&self, builder: &mut Builder, op: &Op, shape: &[Expr]) -> Option<Vec<Value>> {
        let Op::Map(operator, operands) = op else { return None };
        let axis = shape.len().checked_sub(1)?;
        let mut maps = Vec::new();
        for &operand in operands {
            match builder.definition(operand)? {
                op @ (Op::Constant(_) | Op::Index(_) | Op::Remap(..)) => maps.extend(op.exprs()),
                _ => return None,
            }
        }
        maps.retain(|map| {
            map.mentions(|var| var == Var::Element(axis)) || !named_values(map).is_empty()
        });
        let length = run_length(maps.first()?, axis)?;
        let extent = shape[axis].as_constant()?;
        (extent % length == 0 && extent / length >= FEWEST_RUNS).then_some(())?;
        let mut narrow = shape.to_vec();
        narrow[axis] = (extent / length).into();
        let mut firsts = builder.element_indices(&narrow);
        firsts[axis] = &firsts[axis] * length;
        let within_run = &firsts[axis] + Expr::index(Var::Local(0), length);
        let repeats = |map: &&Expr| {
            let map = map.with(Var::Element(axis), &within_run);
            !map.mentions(|var| matches!(var, Var::Local(_) | Var::Value(_)))
        };
        maps.iter().all(repeats).then_some(())?;
        let distinct = |&operand: &Value| builder.remap(operand, firsts.clone(), &narrow);
        let distinct: Vec<_> = operands.iter().map(distinct).collect();
        let result = builder.map(*operator, &distinct);
        let mut runs = builder.element_indices(shape);
        runs[axis] = runs[axis].floor_div(length);
        Some(vec![builder.remap(result, runs, shape)])
    }
}

/// The constant by which a map divides the coordinate along an axis.
fn run_length(map: &Expr, axis: usize) -> Option<i64> {
    map.terms().iter().flat_map(|term| &term.factors).find_map(|atom| match atom.node() {
        Node::Binary(Binary::Div, dividend, divisor)
            if dividend.as_var() == Some(Var::Element(axis)) =>
        {
            divisor.as_constant().filter(|&length| length > 1)
        }
        _ => None,
    })
}
