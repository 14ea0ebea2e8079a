//! Computes in 32 bits the `i64`s that are known to fit them. A GPU takes two to four instructions for each operation in
//! 64 bits, and about a hundred for a division.
//!
//! Positions are `i64`s, and so is an index of `i32` on its way to a gather, while it is clamped and masked.

use crate::Target;
use crate::element::DType::{I32, I64};
use crate::element::Operator::{self, *};
use crate::ir::{Builder, Function, IndexWidth, Op, Pass, Value, rewrite};
use crate::symbolic::Expr;

pub fn narrow(function: Function, target: Target, width: &IndexWidth) -> Function {
    let pass = NarrowIntegers { width, keeps_indices: function.has_dot() };
    let is_wide = |op: &Op| match op {
        Op::Map(operator, operands) => {
            pass.takes(*operator) && function.ty(operands[operands.len() - 1]).dtype == I64
        }
        _ => false,
    };
    let applies = target != Target::Cpu
        && function.statements().iter().any(|statement| is_wide(&statement.op));
    if applies { rewrite(&function, &pass) } else { function }
}

struct NarrowIntegers<'a> {
    width: &'a IndexWidth,
    /// Whether what may become an index stays as it is. The plan for `dot`s reads how those were made.
    keeps_indices: bool,
}

impl Pass for NarrowIntegers<'_> {
    fn expand(&self, builder: &mut Builder, op: &Op, shape: &[Expr]) -> Option<Vec<Value>> {
        let Op::Map(operator, operands) = op else { return None };
        let (conditions, numbers) = operands.split_at(usize::from(*operator == Select));
        let is_wide = numbers.iter().all(|&number| builder.dtype(number) == I64);
        (is_wide && self.takes(*operator)).then_some(())?;
        if let Some(index) = as_index_map(builder, *operator, numbers) {
            return Some(vec![builder.index(index, shape)]);
        }
        // The least integer over -1 would overflow.
        if matches!(operator, Div | Rem) && builder.bounds(numbers[1]).numbers()?[0] < 0 {
            return None;
        }
        let narrowed = numbers.iter().map(|&number| self.narrowed(builder, number));
        let operands = [conditions, &narrowed.collect::<Option<Vec<_>>>()?].concat();
        let result = builder.map(*operator, &operands);
        let is_comparison = matches!(operator, Less | LessEqual | Equal);
        Some(vec![if is_comparison { result } else { builder.convert(result, I64) }])
    }
}

impl NarrowIntegers<'_> {
    /// Each of these has a result that fits if its operands do.
    fn takes(&self, operator: Operator) -> bool {
        match operator {
            Min | Max | Select => !self.keeps_indices,
            _ => matches!(operator, Less | LessEqual | Equal | Div | Rem),
        }
    }

    /// The same value as an `i32`, if it fits.
    fn narrowed(&self, builder: &mut Builder, value: Value) -> Option<Value> {
        match builder.definition(value)?.clone() {
            Op::Map(Convert(_), source) if builder.dtype(source[0]) == I32 => Some(source[0]),
            Op::Remap(source, coordinates) => {
                let source = self.narrowed(builder, source)?;
                Some(builder.remap(source, coordinates, &builder.shape(value)))
            }
            Op::Index(expr) => self.width.is_narrow(&expr).then(|| builder.convert(value, I32)),
            _ => {
                let fits =
                    builder.bounds(value).numbers()?.iter().all(|&end| end == (end as i32).into());
                fits.then(|| builder.convert(value, I32))
            }
        }
    }
}

/// The quotient or remainder of an index that is not negative by a positive constant, which the algebra turns into shifts
/// and multiplications.
fn as_index_map(builder: &Builder, operator: Operator, operands: &[Value]) -> Option<Expr> {
    let index = builder.as_index(operands[0]).filter(Expr::is_non_negative)?;
    let divisor = builder.as_constant(*operands.get(1)?)? as i64;
    match operator {
        _ if !(1..=1 << 20).contains(&divisor) => None,
        Div => Some(index.floor_div(divisor)),
        Rem => Some(index.modulo(divisor)),
        _ => None,
    }
}
