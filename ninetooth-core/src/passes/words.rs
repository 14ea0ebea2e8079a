//! Multiplies in 32 bits the `u64`s that are known to fit them, as in Philox and other hashes.

use crate::Target;
use crate::element::{DType, Operator};
use crate::ir::{Builder, Function, IndexWidth, Op, Pass, Statement, Value, rewrite};
use crate::symbolic::Expr;

pub fn narrow(function: Function, target: Target, width: &IndexWidth) -> Function {
    let is_wide_product = |statement: &&Statement| {
        matches!(statement.op, Op::Map(Operator::Mul, _))
            && function.ty(statement.results[0]).dtype == DType::U64
    };
    match function.statements().iter().any(is_wide_product) {
        true => rewrite(&function, &Words { target, width }),
        false => function,
    }
}

struct Words<'a> {
    target: Target,
    width: &'a IndexWidth,
}

impl Pass for Words<'_> {
    fn expand(&self, builder: &mut Builder, op: &Op, shape: &[Expr]) -> Option<Vec<Value>> {
        let Op::Map(operator, operands) = op else { return None };
        let is_zero = |value| builder.as_constant(value) == Some(0);
        Some(vec![match (operator, &operands[..]) {
            (Operator::Xor, &[zero, other] | &[other, zero]) if is_zero(zero) => other,
            (Operator::Shr, &[wide, amount])
                if builder.as_constant(amount) == Some(32)
                    && self.is_small_index(builder, wide) =>
            {
                builder.constant(DType::U64, 0, shape)
            }
            (Operator::Convert(DType::U32), &[wide]) if self.target == Target::Cpu => {
                half_of_product(builder, wide)?
            }
            (Operator::Mul, _) if self.target != Target::Cpu => {
                let factors = narrowed(builder, operands)?;
                builder.map(Operator::MulWide, &factors)
            }
            _ => return None,
        }])
    }
}

impl Words<'_> {
    /// Whether it is an index, as a `u64`, that is known to be below 2^31.
    fn is_small_index(&self, builder: &Builder, value: Value) -> bool {
        let Some(Op::Map(Operator::Convert(DType::U64), source)) = builder.definition(value) else {
            return false;
        };
        builder
            .as_index(source[0])
            .is_some_and(|index| index.is_non_negative() && self.width.is_narrow(&index))
    }
}

/// The low word of a `u64`, if that is a product of two `u32`s or its high half.
fn half_of_product(builder: &mut Builder, wide: Value) -> Option<Value> {
    let (operator, product) = match builder.definition(wide)? {
        Op::Map(Operator::Shr, sides) if builder.as_constant(sides[1]) == Some(32) => {
            (Operator::MulHigh, sides[0])
        }
        _ => (Operator::Mul, wide),
    };
    let Op::Map(Operator::Mul, factors) = builder.definition(product)?.clone() else { return None };
    let factors = narrowed(builder, &factors)?;
    Some(builder.map(operator, &factors))
}

/// Two `u64`s as `u32`s, if they are known to fit.
fn narrowed(builder: &mut Builder, factors: &[Value]) -> Option<[Value; 2]> {
    (builder.dtype(factors[0]) == DType::U64).then_some(())?;
    let mut narrow = |factor: Value| match builder.definition(factor)?.clone() {
        Op::Constant(bits) if bits >> 32 == 0 => {
            Some(builder.constant(DType::U32, bits, &builder.shape(factor)))
        }
        Op::Map(Operator::Convert(_), source) => {
            (builder.dtype(source[0]) == DType::U32).then_some(source[0])
        }
        _ => None,
    };
    Some([narrow(factors[0])?, narrow(factors[1])?])
}
