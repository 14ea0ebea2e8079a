//! Turns `argmax` and `argmin` into two plain reductions: the extreme, and the least index that has it.
//!
//! The trace has one reduction of pairs, whose closure takes 14 operations for each element, and the keys of kernels
//! depend on that. These take 3, and the first is shared with an `amax` or `amin` of the same tile.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::formula::build;
use crate::Target;
use crate::element::{DType, Operator};
use crate::ir::*;
use crate::symbolic::{Expr, Var};

/// An edge is a conjunction of a few tests, and so is made in few statements.
const MAX_MASK_DEPTH: usize = 6;

pub fn expand(program: &Program, target: Target) -> Cow<'_, Program> {
    let function = &program.function;
    let is_one = |statement: &&Statement| match &statement.op {
        Op::Reduce { inputs, combine, .. } => {
            inputs.len() == 2 && extreme(combine, function.ty(inputs[1]).dtype).is_some()
        }
        _ => false,
    };
    if !function.statements().iter().any(is_one) {
        return Cow::Borrowed(program);
    }
    let mut function = rewrite(function, &ArgExtremes { target });
    share_reductions(&mut function.body, &function.types);
    Cow::Owned(program.with(function))
}

struct ArgExtremes {
    target: Target,
}

impl Pass for ArgExtremes {
    fn expand(&self, builder: &mut Builder, op: &Op, _: &[Expr]) -> Option<Vec<Value>> {
        let Op::Reduce { axis, inputs, combine } = op else { return None };
        let &[values, indices] = &inputs[..] else { return None };
        let operator = extreme(combine, builder.dtype(indices))?;
        let best = builder.reduce(operator, *axis, values);
        let is_float = builder.dtype(values).is_float();
        let none = builder.constant(DType::U32, u32::MAX.into(), &[]);
        let (indices, has_any) = without_edge(builder, (operator, *axis), [values, indices])
            .unwrap_or_else(|| (indices, builder.all(&[])));
        let first_of = |builder: &mut Builder, is_best: Value| {
            let candidates = builder.select(is_best, indices, none);
            let first = builder.reduce(Operator::Min, *axis, candidates);
            builder.select(has_any, first, none)
        };
        let first_best = |builder: &mut Builder, may_be_nan: bool| {
            let mut is_best = builder.map(Operator::Equal, &[values, best]);
            // If any element is NaN, so is the extreme, which then equals none.
            if may_be_nan {
                let is_nan = is_nan(builder, values);
                is_best = builder.map(Operator::Or, &[is_best, is_nan]);
            }
            first_of(builder, is_best)
        };
        if !is_float {
            return Some(vec![best, first_best(builder, false)]);
        }
        if self.target != Target::Cpu {
            let is_best = reaches(builder, operator, [values, best])?;
            return Some(vec![best, first_of(builder, is_best)]);
        }
        // A branch costs the CPU less than the three passes that it spares.
        let shape = builder.shape(best);
        let mut any = best;
        for axis in (0..shape.len()).filter(|&axis| !shape[axis].is(1)) {
            any = builder.reduce(Operator::Max, axis, any);
        }
        let any = builder.remap(any, vec![0.into(); shape.len()], &[]);
        let condition = is_nan(builder, any);
        let [then, otherwise] = [true, false].map(|may_be_nan| {
            builder.open(Region::Branch, &[]);
            let index = first_best(builder, may_be_nan);
            builder.close(vec![index])
        });
        let ty = TileType::new(DType::U32, &shape);
        Some(vec![best, builder.push(Op::If { condition, then, otherwise }, &[ty])[0]])
    }
}

/// Where the missing elements are the last of each line and hold the worst value, none of them is the first to reach the
/// extreme, unless the line is empty. This gives the indices without their mask, and which lines are not empty.
fn without_edge(
    builder: &mut Builder,
    (operator, axis): (Operator, usize),
    inputs: [Value; 2],
) -> Option<(Value, Value)> {
    let [values, indices] = inputs.map(|input| match builder.definition(input)? {
        Op::Map(Operator::Select, operands) => <[Value; 3]>::try_from(&operands[..]).ok(),
        _ => None,
    });
    let ([mask, _, worst], [same_mask, indices, none]) = (values?, indices?);
    let lookup = |value| Some((builder.definition(value)?, builder.ty(value)));
    let tests = as_tests(mask, &lookup, MAX_MASK_DEPTH)?;
    let at_start = |test: &Expr| {
        let (slope, rest) = test.linear_in(Var::Element(axis))?;
        (slope.as_constant()? <= 0).then_some(rest)
    };
    let at_start = tests.iter().map(at_start).collect::<Option<Vec<_>>>()?;
    let infinity = if operator == Operator::Min { f64::INFINITY } else { f64::NEG_INFINITY };
    let suits = mask == same_mask
        && builder.as_constant(worst)? == builder.dtype(worst).encode(infinity)
        && builder.as_constant(none)? == u64::from(u32::MAX)
        && rises_along(&as_position(indices, &lookup)?, axis, u32::MAX.into());
    suits.then_some(())?;
    let mut shape = builder.shape(mask);
    shape[axis] = 1.into();
    let tests: Vec<_> = at_start.into_iter().map(|test| builder.test(test, &shape)).collect();
    Some((indices, builder.all(&tests)))
}

/// Which floats are NaN, or equal an extreme that is not. It takes one comparison for each: that they are not as far from
/// the extreme as its neighbour is.
fn reaches(builder: &mut Builder, operator: Operator, operands: [Value; 2]) -> Option<Value> {
    let is_best = build(builder, &operands, |operands| {
        let wide = operands[0].dtype().promoted();
        let [values, least] = [0, 1].map(|side| match operator {
            Operator::Min => operands[side].to(wide),
            _ => -operands[side].to(wide),
        });
        // The addition makes -0 positive. The neighbour of infinity is NaN, and so every element passes.
        let bits = (least + 0.0).bitcast(if wide == DType::F32 { DType::I32 } else { DType::I64 });
        let next = bits.lt(0).select(bits - 1, bits + 1).bitcast(wide);
        Some(!least.eq(least).select(next, next.like(f64::NEG_INFINITY)).le(values))
    });
    is_best?.pop()
}

fn is_nan(builder: &mut Builder, value: Value) -> Value {
    let is_number = builder.map(Operator::Equal, &[value, value]);
    builder.map(Operator::Not, &[is_number])
}

/// The operator whose result a closure picks with its index, if it is that of `Tile::argmax` or `Tile::argmin`.
fn extreme(combine: &Block, index_type: DType) -> Option<Operator> {
    (index_type == DType::U32 && combine.statements.len() <= 16).then_some(())?;
    let mut texts: FxHashMap<Value, String> =
        combine.parameters.iter().copied().zip(["a", "i", "b", "j"].map(String::from)).collect();
    for statement in &combine.statements {
        let Op::Map(operator, operands) = &statement.op else { return None };
        let operands = operands.iter().map(|operand| texts.get(operand).cloned());
        let operands = operands.collect::<Option<Vec<_>>>()?.join(",");
        // A closure that reuses its values again and again is some other one.
        (operands.len() < 256).then_some(())?;
        texts.insert(statement.results[0], format!("{operator:?}({operands})"));
    }
    let is_picked_by = |[first_wins, second_wins]: [&str; 2]| {
        let wins = format!("Or(Less({first_wins}),And(Not(Equal(a,a)),Equal(b,b)))");
        let loses = format!("Or(Less({second_wins}),And(Not(Equal(b,b)),Equal(a,a)))");
        let keeps = format!("Or({wins},And(Not({loses}),Less(i,j)))");
        let expected = ["a,b", "i,j"].map(|sides| format!("Select({keeps},{sides})"));
        combine.yields.iter().map(|yielded| texts.get(yielded)).eq(expected.iter().map(Some))
    };
    let closures = [(["b,a", "a,b"], Operator::Max), (["a,b", "b,a"], Operator::Min)];
    closures.into_iter().find(|&(order, _)| is_picked_by(order)).map(|(_, operator)| operator)
}

/// Replaces a reduction that its block has already made with a copy, which the next pass folds away.
fn share_reductions(block: &mut Block, types: &[TileType]) {
    let mut known = FxHashMap::default();
    for statement in &mut block.statements {
        if let Op::Reduce { axis, inputs, combine } = &statement.op
            && let Some([operator]) = combine.separate_operators().as_deref()
        {
            let result = statement.results[0];
            let first = *known.entry((*axis, inputs[0], *operator)).or_insert(result);
            if first != result {
                statement.op = Op::Map(Operator::Bitcast(types[result.0].dtype), vec![first]);
            }
        }
        statement.op.blocks_mut().into_iter().for_each(|inner| share_reductions(inner, types));
    }
}
