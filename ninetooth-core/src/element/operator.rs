//! The element-wise operations of the tile IR.

use std::fmt;

use super::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    Add,
    Sub,
    Mul,
    /// Integers truncate, and `x / 0` is 0.
    Div,
    /// Has the sign of the numerator. For integers, `x % 0` is `x`.
    Rem,
    /// `Min` and `Max` propagate NaN, and treat -0 as less than 0.
    Min,
    Max,
    Neg,
    Abs,
    Fma,
    And,
    Or,
    Xor,
    Not,
    /// The amount wraps at the type's width.
    Shl,
    Shr,
    Less,
    LessEqual,
    Equal,
    /// The second operand where the first is true, else the third.
    Select,
    /// Rounds to nearest even. A float saturates into an integer, NaN as 0; an integer wraps.
    Convert(DType),
    Bitcast(DType),
    Floor,
    Ceil,
    Trunc,
    /// Ties to even.
    Round,
    Sqrt,
    /// `1 / x` to 1 ulp, flushing subnormal numbers. Only expansions of other functions use it.
    RoughRecip,
    /// `log2(x)` to 2 ulps, or from 1/2 to 2 to within 2^-22. It takes subnormal numbers as 0. Only a GPU has it.
    RoughLog2,
    Rsqrt,
    Exp,
    Exp2,
    Log,
    Log2,
    Pow,
    Sin,
    Cos,
    Tanh,
    Erf,
    Erfc,
    Sigmoid,
    Expm1,
    Log1p,
    Tan,
    Asin,
    Acos,
    Sinh,
    Asinh,
    /// The angle of the point `(second, first)`.
    Atan2,
    /// The high half of the product of two `u32`s, and all of it. Passes make the first for the CPU, and the second
    /// for a GPU.
    MulHigh,
    MulWide,
}

use Operator::*;

impl Operator {
    /// The type of the result, or `None` if the operands do not suit the operator.
    pub fn result(self, operands: &[DType]) -> Option<DType> {
        let (&last, others) = operands.split_last()?;
        let (arity, suits) = match self {
            Select => return (others == [DType::Bool, last]).then_some(last),
            Convert(to) => return others.is_empty().then_some(to),
            Bitcast(to) => {
                let numbers = to != DType::Bool && last != DType::Bool;
                return (others.is_empty() && numbers && to.size() == last.size()).then_some(to);
            }
            MulWide => return (operands == [DType::U32; 2]).then_some(DType::U64),
            Equal => (2, true),
            Add | Sub | Mul | Div | Rem | Min | Max | Less | LessEqual => (2, last != DType::Bool),
            Neg | Abs => (1, last != DType::Bool),
            And | Or | Xor => (2, !last.is_float()),
            Not => (1, !last.is_float()),
            Shl | Shr => (2, last.is_integer()),
            Fma => (3, last.is_float()),
            Pow | Atan2 => (2, last.is_float()),
            MulHigh => (2, last == DType::U32),
            _ => (1, last.is_float()),
        };
        let result = if matches!(self, Less | LessEqual | Equal) { DType::Bool } else { last };
        let alike = others.iter().all(|&other| other == last);
        (suits && alike && operands.len() == arity).then_some(result)
    }

    /// Whether its result has the bits of its operand, which has this type.
    pub fn keeps_bits(self, from: DType) -> bool {
        match self {
            Convert(to) => to.is_integer() && from.is_integer() && to.size() == from.size(),
            _ => matches!(self, Bitcast(_)),
        }
    }

    /// Whether every device gives the same bits, NaN payloads aside.
    pub fn is_exact(self) -> bool {
        !matches!(
            self,
            RoughRecip
                | RoughLog2
                | Rsqrt
                | Exp
                | Exp2
                | Log
                | Log2
                | Pow
                | Sin
                | Cos
                | Tanh
                | Erf
                | Erfc
                | Sigmoid
                | Expm1
                | Log1p
                | Tan
                | Asin
                | Acos
                | Sinh
                | Asinh
                | Atan2
        )
    }
}

/// The name in the text form of the IR. Cache keys hash these names, so they must not change.
impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Convert(to) => return write!(f, "convert({to})"),
            Bitcast(to) => return write!(f, "bitcast({to})"),
            Add => "add",
            Sub => "sub",
            Mul => "mul",
            Div => "div",
            Rem => "rem",
            Min => "min",
            Max => "max",
            Neg => "neg",
            Abs => "abs",
            Fma => "fma",
            And => "and",
            Or => "or",
            Xor => "xor",
            Not => "not",
            Shl => "shl",
            Shr => "shr",
            Less => "less",
            LessEqual => "lessequal",
            Equal => "equal",
            Select => "select",
            Floor => "floor",
            Ceil => "ceil",
            Trunc => "trunc",
            Round => "round",
            Sqrt => "sqrt",
            RoughRecip => "roughrecip",
            RoughLog2 => "roughlog2",
            Rsqrt => "rsqrt",
            Exp => "exp",
            Exp2 => "exp2",
            Log => "log",
            Log2 => "log2",
            Pow => "pow",
            Sin => "sin",
            Cos => "cos",
            Tanh => "tanh",
            Erf => "erf",
            Erfc => "erfc",
            Sigmoid => "sigmoid",
            Expm1 => "expm1",
            Log1p => "log1p",
            Tan => "tan",
            Asin => "asin",
            Acos => "acos",
            Sinh => "sinh",
            Asinh => "asinh",
            Atan2 => "atan2",
            MulHigh => "mulhigh",
            MulWide => "mulwide",
        })
    }
}
