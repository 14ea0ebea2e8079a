//! Rewrites `1 + tanh(x)` and `1 + erf(x)`, which lose precision for negative `x`, as single
//! functions that do not.
//!
//! Both occur in the usual definitions of GELU, and the single function is also faster. Subtracting a one-hot tile, as the
//! gradient of a cross-entropy does, becomes one predicated instruction.

use std::f64::consts::LOG2_E;

use super::formula::build;
use crate::element::{DType, Operator};
use crate::ir::{Builder, Op, Pass, Value};
use crate::symbolic::Expr;

pub struct Idioms;

impl Pass for Idioms {
    fn expand(&self, builder: &mut Builder, op: &Op, _: &[Expr]) -> Option<Vec<Value>> {
        if let Op::Map(Operator::Sub, terms) = op {
            return minus_truth(builder, terms);
        }
        let Op::Map(Operator::Add, terms) = op else { return None };
        let dtype = Some(builder.dtype(terms[0]))
            .filter(|dtype| matches!(dtype, DType::F32 | DType::F64))?;
        let one =
            terms.iter().position(|&term| builder.as_constant(term) == Some(dtype.encode(1.0)))?;
        let Op::Map(function, operands) = builder.definition(terms[1 - one])?.clone() else {
            return None;
        };
        match function {
            Operator::Tanh if dtype == DType::F32 => {
                // A constant factor of the argument is folded into the one that this expansion
                // multiplies by.
                let (argument, factor) =
                    split_constant_factor(builder, operands[0]).unwrap_or((operands[0], 1.0));
                build(builder, &[argument], |x| {
                    let decay = (x[0] * (-2.0 * LOG2_E * factor)).apply(Operator::Exp2, &[]);
                    Some(decay.fma(0.5, 0.5).apply(Operator::RoughRecip, &[]))
                })
            }
            Operator::Tanh => build(builder, &operands, |x| {
                Some((x[0] * 2.0).apply(Operator::Sigmoid, &[]) * 2.0)
            }),
            Operator::Erf => {
                build(builder, &operands, |x| Some((-x[0]).apply(Operator::Erfc, &[])))
            }
            _ => None,
        }
    }
}

/// `x - c.to::<f32>()`, for a `bool` tile `c`.
fn minus_truth(builder: &mut Builder, terms: &[Value]) -> Option<Vec<Value>> {
    let Op::Map(Operator::Convert(DType::F32), truth) = builder.definition(terms[1])? else {
        return None;
    };
    let truth = Some(truth[0]).filter(|&truth| builder.dtype(truth) == DType::Bool)?;
    build(builder, &[terms[0], truth], |x| Some(x[1].select(x[0] - 1.0, x[0])))
}

/// Splits an `f32` multiplication by a constant of moderate size into the other operand and the
/// constant.
fn split_constant_factor(builder: &Builder, product: Value) -> Option<(Value, f64)> {
    let Op::Map(Operator::Mul, factors) = builder.definition(product)? else { return None };
    (0..2).find_map(|side| {
        let constant = DType::F32.decode(builder.as_constant(factors[side])?);
        (1e-9..1e9).contains(&constant.abs()).then_some((factors[1 - side], constant))
    })
}
