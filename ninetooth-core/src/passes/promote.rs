//! Moves all arithmetic to 32 and 64 bits, and splits conversions into steps that devices have.
//!
//! Afterwards a narrower type is only moved, selected, bit-cast, or converted: an integer to or from
//! another integer, and a float to or from `f32`. Every conversion still rounds just once. Two exceptions
//! give the same results: a GPU adds, subtracts and multiplies 16-bit floats in pairs, and the CPU has the simplest
//! operators on narrow integers.

use super::formula::{Formula, build};
use crate::Target;
use crate::element::DType::{self, *};
use crate::element::{Format, Operator, arithmetic};
use crate::ir::{Builder, Op, Pass, TileType, Value};
use crate::symbolic::Expr;
use crate::target::Feature;

pub struct Promote {
    pub target: Target,
}

impl Pass for Promote {
    fn expand(&self, builder: &mut Builder, op: &Op, shape: &[Expr]) -> Option<Vec<Value>> {
        if let Op::Dot { operands, reduced_precision } = *op {
            return self.dot(builder, operands, reduced_precision, shape);
        }
        let Op::Map(operator, operands) = op else { return None };
        if let Operator::Convert(to) = *operator
            && let Some(converted) = self.small_integer_to_float(builder, operands[0], to)
        {
            return Some(converted);
        }
        build(builder, operands, |operands| {
            let first = operands[0];
            let dtype = operands[0].dtype();
            match *operator {
                Operator::Convert(to) => Some(self.convert(first, to)),
                Operator::Equal if dtype == Bool => Some(!(first ^ operands[1])),
                Operator::Select | Operator::Bitcast(_) => None,
                Operator::Add | Operator::Sub | Operator::Mul if self.computes_in_pairs(dtype) => {
                    None
                }
                _ if dtype == dtype.promoted() => None,
                _ if self.target == Target::Cpu && arithmetic::has_narrow(*operator, dtype) => None,
                operator => {
                    let mut wide: Vec<_> =
                        operands.iter().map(|&x| self.convert(x, dtype.promoted())).collect();
                    if let Operator::Shl | Operator::Shr = operator {
                        wide[1] = wide[1] & i64::from(dtype.bits() - 1);
                    }
                    let result = wide[0].apply(operator, &wide[1..]);
                    Some(if result.dtype() == Bool { result } else { self.convert(result, dtype) })
                }
            }
        })
    }
}

impl Promote {
    fn has_fp8(&self) -> bool {
        matches!(self.target, Target::Gpu(arch) if arch.has(Feature::Fp8Conversion))
    }

    fn computes_in_pairs(&self, dtype: DType) -> bool {
        let Target::Gpu(arch) = self.target else { return false };
        dtype == F16 || dtype == BF16 && arch.has(Feature::Bf16Arithmetic)
    }

    /// Converts an integer of 8 or 16 bits by putting it into the fraction of a power of two, and subtracting that.
    /// A GPU does so four times as fast as it converts.
    fn small_integer_to_float(
        &self,
        builder: &mut Builder,
        value: Value,
        to: DType,
    ) -> Option<Vec<Value>> {
        let from = builder.dtype(value);
        if self.target == Target::Cpu
            || !from.is_integer()
            || from.size() > 2
            || !to.is_float()
            || to == F64
        {
            return None;
        }
        let [least, greatest] = builder.bounds(value).numbers()?;
        // Flipping the sign bit adds this.
        let bias = if least < 0 { 1 << (from.bits() - 1) } else { 0 };
        let (float, word, fraction_bits) = match to {
            F16 if greatest + bias < 1 << 10 => (F16, U16, 10),
            BF16 if greatest + bias < 1 << 7 && self.computes_in_pairs(BF16) => (BF16, U16, 7),
            _ => (F32, U32, 23),
        };
        let power = 2f64.powi(fraction_bits);
        build(builder, &[value], |x| {
            let bits = x[0].bitcast(if from.size() == 1 { U8 } else { U16 }).to(U32);
            let placed = (bits ^ (float.encode(power) as i64 | bias)).to(word).bitcast(float);
            Some(self.convert(placed - (power + bias as f64), to))
        })
    }

    pub fn multiplies_fp8(&self) -> bool {
        self.has_fp8() || matches!(self.target, Target::Gpu(arch) if arch.has(Feature::Fp8MmaSync))
    }

    /// Widens the operands of a `dot` whose type the target cannot multiply.
    fn dot(
        &self,
        builder: &mut Builder,
        [a, b, accumulator]: [Value; 3],
        reduced_precision: bool,
        shape: &[Expr],
    ) -> Option<Vec<Value>> {
        let wide = match builder.dtype(a) {
            dtype if self.target == Target::Cpu => dtype.promoted(),
            F8E4M3 | F8E5M2 if !self.multiplies_fp8() => F16,
            _ => return None,
        };
        let mut widen =
            |operand| Some(build(builder, &[operand], |x| Some(self.convert(x[0], wide)))?[0]);
        let op = Op::Dot { operands: [widen(a)?, widen(b)?, accumulator], reduced_precision };
        Some(builder.push(op, &[TileType::new(wide.promoted(), shape)]))
    }

    fn convert<'a, 'b>(&self, x: Formula<'a, 'b>, to: DType) -> Formula<'a, 'b> {
        let has_fp8 = self.has_fp8();
        match (x.dtype(), to) {
            (from, to) if from == to || from.is_integer() && to.is_integer() => x.to(to),
            (Bool, _) => x.select(1, x.constant(to, 0)),
            (F8E4M3 | F8E5M2, F32) if !has_fp8 => decode_fp8(x),
            (F32, F8E4M3 | F8E5M2) if !has_fp8 => encode_fp8(x, to),
            (from, F32) if from.is_float() => x.to(F32),
            (from, _) if from != from.promoted() => {
                self.convert(self.convert(x, from.promoted()), to)
            }
            (_, Bool) => !x.eq(0),
            (_, I8 | I16 | U8 | U16) => {
                let (least, greatest) = to.integer_range();
                x.to(I32).max(least as i64).min(greatest as i64).to(to)
            }
            (F32, _) => x.to(to),
            _ if to == to.promoted() => x.to(to),
            (F64, _) => self.convert(round_to_odd(x), to),
            (I64 | U64, _) => {
                let exact = x.to(F64).abs().lt(2f64.powi(53)) | (x & 0x7ff).eq(0);
                self.convert(exact.select(x, x & !0x7ff | 0x800).to(F64), to)
            }
            _ => self.convert(x.to(F64), to),
        }
    }
}

/// An `f32` that rounds to any narrower float as the `f64` itself would.
fn round_to_odd<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let nearest = x.to(F32);
    let bits = nearest.bitcast(U32);
    let size = nearest.to(F64).abs();
    let toward_zero = x.abs().lt(size).select(bits - 1, bits);
    size.eq(x.abs()).select(bits, toward_zero | 1).bitcast(F32)
}

fn encode_fp8<'a, 'b>(x: Formula<'a, 'b>, to: DType) -> Formula<'a, 'b> {
    let format = Format::of(to);
    let bias = format.bias();
    let kept = format.fraction_bits;
    let dropped = i64::from(23 - kept);
    let size = x.abs().min(format.decode(format.largest));
    let bits = size.bitcast(U32);
    let rounded = (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    let normal = rounded - i64::from((127 - bias) << kept);
    let subnormal = (size * 2f64.powi(bias - 1 + kept)).to(U32);
    let magnitude = size.lt(2f64.powi(1 - bias)).select(subnormal, normal);
    (!x.eq(x)).select(0x7f, magnitude | x.bitcast(U32) >> 24 & 0x80).to(U8).bitcast(to)
}

fn decode_fp8<'a, 'b>(x: Formula<'a, 'b>) -> Formula<'a, 'b> {
    let format = Format::of(x.dtype());
    let bits = x.bitcast(U8).to(U32);
    let magnitude = bits & 0x7f;
    let moved = (magnitude << i64::from(23 - format.fraction_bits)).bitcast(F32);
    let finite = moved * 2f64.powi(127 - format.bias());
    let beyond = magnitude.eq(format.largest as i64 + 1);
    let special = beyond.select(format.decode(format.largest + 1), finite.like(f64::NAN));
    let size = magnitude.le(format.largest as i64).select(finite, special);
    (size.bitcast(U32) | (bits & 0x80) << 24).bitcast(F32)
}
