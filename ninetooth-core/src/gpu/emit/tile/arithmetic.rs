//! Element-wise operators as instructions, with the language's answers where PTX has its own.

use super::{TileEmitter, class_of};
use crate::element::{DType, Operator};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::target::Feature;

/// The type that arithmetic on an element has.
pub fn type_of(dtype: DType) -> Type {
    match dtype {
        DType::Bool => Type::Predicate,
        DType::F16 => Type::F16,
        DType::BF16 => Type::BF16,
        DType::F32 => Type::F32,
        DType::F64 => Type::F64,
        _ if dtype.is_signed() => Type::Signed(dtype.bits()),
        _ => Type::Unsigned(dtype.bits()),
    }
}

impl TileEmitter<'_> {
    /// Applies an operator to lists of registers. `dtype` is the last operand's.
    pub(super) fn map(
        &mut self,
        operator: Operator,
        dtype: DType,
        operands: &[Vec<Operand>],
    ) -> Vec<Operand> {
        if let (Operator::Add | Operator::Sub | Operator::Mul, DType::F16 | DType::BF16, [a, b]) =
            (operator, dtype, operands)
        {
            return self.map_in_pairs(operator, dtype, [a, b]);
        }
        if let (Operator::Select, DType::F16 | DType::BF16, [conditions, then, otherwise]) =
            (operator, dtype, operands)
        {
            return self.select_in_pairs([conditions, then, otherwise]);
        }
        // Beside `dot`s, a branch would keep the arithmetic from being sunk between the stores.
        if let (Operator::Div, DType::F32, [a, b]) = (operator, dtype, operands)
            && a.len() > 1
            && !self.has_dot
        {
            return self.divide_floats(a, b);
        }
        let pair = match (operator, dtype) {
            (Operator::Convert(DType::F8E4M3), _) => Some(Type::E4M3x2),
            (Operator::Convert(DType::F8E5M2), _) => Some(Type::E5M2x2),
            (Operator::Convert(DType::F16), _) if self.arch.has(Feature::PackedConversion) => {
                Some(Type::F16x2)
            }
            (Operator::Convert(DType::BF16), _) if self.arch.has(Feature::PackedConversion) => {
                Some(Type::BF16x2)
            }
            _ => None,
        };
        let Some(pair) = pair else {
            let element =
                |index: usize| operands.iter().map(|operand| operand[index]).collect::<Vec<_>>();
            return (0..operands[0].len())
                .map(|index| self.map_one(operator, dtype, &element(index)))
                .collect();
        };
        // Narrow floats are rounded two at a time, into the word that a vector store needs.
        let convert = |elements: &[Operand]| {
            let opcode = Opcode::Convert(Type::F32, Rounding::Nearest);
            let both =
                self.emitter.compute(opcode, pair, &[elements[elements.len() - 1], elements[0]]);
            self.emitter.split(both, pair.bits()).into_iter().take(elements.len())
        };
        operands[0].chunks(2).flat_map(convert).collect()
    }

    /// Applies an operator to one element.
    pub(super) fn map_one(
        &mut self,
        operator: Operator,
        dtype: DType,
        operands: &[Operand],
    ) -> Operand {
        if let Some(result) = self.map_bit_fields(operator, dtype, operands) {
            return result;
        }
        let ty = type_of(dtype);
        let bits = class_of(dtype).ty();
        let rounds = |rounding| Opcode::Convert(ty, rounding);
        let (opcode, ty) = match (operator, operands) {
            (Operator::Bitcast(_), &[value]) => return value,
            (Operator::Abs, &[value]) if matches!(ty, Type::Unsigned(_)) => return value,
            (Operator::Convert(to), &[value]) => return self.convert(value, dtype, to),
            (Operator::Select, &[condition, a, b]) => {
                return self.emitter.select(bits.class(), condition, a, b);
            }
            (Operator::Rem, &[a, b]) if dtype.is_float() => {
                return self.float_remainder(dtype, a, b);
            }
            (Operator::Div | Operator::Rem, &[a, b]) if !dtype.is_float() => {
                return self.divide(operator == Operator::Div, ty, a, b);
            }
            (Operator::Min | Operator::Max, &[a, b]) if dtype.is_float() => {
                return self.float_extreme(operator == Operator::Max, ty, a, b);
            }
            (Operator::Shl | Operator::Shr, &[value, amount]) => {
                let most = u64::from(ty.bits() - 1);
                let amount = match self.resized(amount, ty, Type::Unsigned(32)) {
                    Immediate(amount) => Immediate(amount & most),
                    amount => self.emitter.compute(
                        Opcode::And,
                        Type::Bits(32),
                        &[amount, Immediate(most)],
                    ),
                };
                let (opcode, ty) =
                    if operator == Operator::Shl { (Opcode::Shl, bits) } else { (Opcode::Shr, ty) };
                return self.emitter.compute(opcode, ty, &[value, amount]);
            }
            (Operator::Neg, _) if !dtype.is_float() => (Opcode::Neg, Type::Signed(ty.bits())),
            (Operator::Neg, _) => (Opcode::Neg, ty),
            (Operator::Add, _) => (Opcode::Add, ty),
            (Operator::Sub, _) => (Opcode::Sub, ty),
            (Operator::Mul, _) => (Opcode::Mul, ty),
            (Operator::MulWide, &[a, b]) => {
                return self.emitter.compute(Opcode::MulAddWide, ty, &[a, b, ZERO]);
            }
            (Operator::Div, _) => (Opcode::Div, ty),
            (Operator::Min, _) => (Opcode::Min, ty),
            (Operator::Max, _) => (Opcode::Max, ty),
            (Operator::Abs, _) => (Opcode::Abs, ty),
            (Operator::Fma, _) => (Opcode::MulAdd, ty),
            (Operator::And, &[word, mask @ Immediate(_)]) if dtype.size() == 4 => {
                let masked = self.emitter.compute(Opcode::And, bits, operands);
                self.masked_words.extend((masked != word).then_some((masked, [word, mask])));
                return masked;
            }
            // An instruction has room for one constant, so ptxas would leave these as two.
            (Operator::Or, &[masked @ Operand::Register(_), set @ Immediate(_)])
                if self.masked_words.contains_key(&masked) =>
            {
                let [word, mask] = self.masked_words[&masked];
                return self.emitter.compute(Opcode::AndOr, bits, &[word, mask, set]);
            }
            (Operator::And, _) => (Opcode::And, bits),
            (Operator::Or, _) => (Opcode::Or, bits),
            (Operator::Xor, _) => (Opcode::Xor, bits),
            (Operator::Not, _) => (Opcode::Not, bits),
            (Operator::Less, _) => (Opcode::Compare(Comparison::Less), ty),
            (Operator::LessEqual, _) => (Opcode::Compare(Comparison::LessEqual), ty),
            (Operator::Equal, _) => (Opcode::Compare(Comparison::Equal), ty),
            (Operator::Floor, _) => (rounds(Rounding::Floor), ty),
            (Operator::Ceil, _) => (rounds(Rounding::Ceil), ty),
            (Operator::Trunc, _) => (rounds(Rounding::Trunc), ty),
            (Operator::Round, _) => (rounds(Rounding::NearestInteger), ty),
            (Operator::Sqrt, _) => (Opcode::Sqrt, ty),
            (Operator::Rsqrt, _) => (Opcode::RsqrtApprox, ty),
            (Operator::RoughRecip, _) => (Opcode::RecipApprox, ty),
            (Operator::Exp2, _) => (Opcode::Exp2Approx, ty),
            (Operator::RoughLog2, _) => (Opcode::Log2Approx, ty),
            _ => unreachable!("legalising leaves no {operator:?}"),
        };
        self.emitter.compute(opcode, ty, operands)
    }

    pub fn convert(&mut self, value: Operand, from: DType, to: DType) -> Operand {
        let [source, result] = [from, to].map(type_of);
        let word = Type::Bits(32);
        // `cvt` takes no immediate of 8 or 16 bits.
        let value = match value {
            Immediate(_) => self.emitter.compute(Opcode::Move, source.class().ty(), &[value]),
            register => register,
        };
        match (from, to) {
            (DType::BF16, _) => {
                match self.emitter.whole_of(value).filter(|(whole, _)| is_word(*whole)) {
                    Some((whole, true)) => {
                        self.emitter.compute(Opcode::And, word, &[whole, Immediate(0xffff_0000)])
                    }
                    Some((whole, false)) => {
                        self.emitter.compute(Opcode::Shl, word, &[whole, Immediate(16)])
                    }
                    None => self.emitter.join([ZERO, value], 32),
                }
            }
            (DType::F8E4M3 | DType::F8E5M2, _) => {
                let pair = if from == DType::F8E4M3 { Type::E4M3x2 } else { Type::E5M2x2 };
                let (whole, high) = self
                    .emitter
                    .whole_of(value)
                    .filter(|(w, _)| !is_word(*w))
                    .unwrap_or((value, false));
                let halves = self.emitter.convert(Type::F16x2, pair, Rounding::Nearest, whole);
                let half = self.emitter.split(halves, 32)[usize::from(high)];
                self.convert(half, DType::F16, to)
            }
            (_, DType::BF16) if !self.arch.has(Feature::PackedConversion) => {
                self.round_to_bf16(value)
            }
            _ if from.is_integer() && to.is_integer() => {
                let wrapped = match source.bits() == result.bits() {
                    true => value,
                    false => self.emitter.convert(
                        Type::Unsigned(result.class().bits()),
                        source,
                        Rounding::Exact,
                        value,
                    ),
                };
                let mask = Immediate(0xff);
                if to.size() == 1 {
                    self.emitter.compute(Opcode::And, Type::Bits(16), &[wrapped, mask])
                } else {
                    wrapped
                }
            }
            _ if to.is_integer() => {
                // PTX turns NaN into 0 only between `f32` and 32 bits.
                let integer = self.emitter.convert(result, source, Rounding::NearestInteger, value);
                let nan = match from.size().max(to.size()) {
                    8 => self.emitter.compare(Comparison::NotEqual, source, value, value),
                    _ => ZERO,
                };
                self.emitter.select(result.class(), nan, ZERO, integer)
            }
            _ if from.is_float() && from.size() < to.size() => {
                self.emitter.convert(result, source, Rounding::Exact, value)
            }
            _ => self.emitter.convert(result, source, Rounding::Nearest, value),
        }
    }

    fn round_to_bf16(&mut self, value: Operand) -> Operand {
        let emitter = &mut self.emitter;
        let word = Type::Unsigned(32);
        let kept = emitter.compute(Opcode::Shr, word, &[value, Immediate(16)]);
        let odd = emitter.compute(Opcode::And, Type::Bits(32), &[kept, Immediate(1)]);
        let half = emitter.compute(Opcode::Add, word, &[odd, Immediate(0x7fff)]);
        let rounded = emitter.compute(Opcode::Add, word, &[value, half]);
        let nan = emitter.compare(Comparison::NotEqual, Type::F32, value, value);
        let rounded = emitter.select(Class::B32, nan, Immediate(0x7fff_0000), rounded);
        emitter.split(rounded, 32)[1]
    }

    /// PTX leaves division by 0 unspecified, and the least integer over -1 overflows.
    fn divide(&mut self, quotient: bool, ty: Type, a: Operand, b: Operand) -> Operand {
        let emitter = &mut self.emitter;
        let opcode = if quotient { Opcode::Div } else { Opcode::Rem };
        let mut is = |value: i64| match b {
            Immediate(_) => Immediate((b == ty.immediate(value)).into()),
            _ => emitter.compare(Comparison::Equal, ty, b, ty.immediate(value)),
        };
        let zero = is(0);
        let minus_one = if matches!(ty, Type::Signed(_)) { is(-1) } else { ZERO };
        let special = emitter.or(zero, minus_one);
        let divisor = emitter.select(ty.class(), special, Immediate(1), b);
        let result = emitter.compute(opcode, ty, &[a, divisor]);
        // For both, the quotient is `a * b`, and `a % 1` is right for -1.
        match quotient {
            true => {
                let product = emitter.compute(Opcode::Mul, ty, &[a, b]);
                emitter.select(ty.class(), special, product, result)
            }
            false => emitter.select(ty.class(), zero, a, result),
        }
    }

    fn float_extreme(&mut self, larger: bool, ty: Type, a: Operand, b: Operand) -> Operand {
        let emitter = &mut self.emitter;
        if ty == Type::F32 && self.arch.has(Feature::NanMinMax) {
            return emitter.compute(
                if larger { Opcode::MaxNan } else { Opcode::MinNan },
                ty,
                &[a, b],
            );
        }
        let number = emitter.compute(if larger { Opcode::Max } else { Opcode::Min }, ty, &[a, b]);
        [a, b].into_iter().fold(number, |result, side| {
            let nan = emitter.compare(Comparison::NotEqual, ty, side, side);
            emitter.select(ty.class(), nan, side, result)
        })
    }

    /// Long division, which is exact: double the divisor past the numerator, then halve it back,
    /// subtracting where it fits.
    fn float_remainder(&mut self, dtype: DType, a: Operand, b: Operand) -> Operand {
        let ty = type_of(dtype);
        let class = class_of(dtype);
        let number = |value: f64| Immediate(dtype.encode(value));
        let [size, divisor] = [a, b].map(|x| self.emitter.compute(Opcode::Abs, ty, &[x]));
        let finite = self.emitter.compare(Comparison::Less, ty, size, number(f64::INFINITY));
        let positive = self.emitter.compare(Comparison::Less, ty, ZERO, divisor);
        let defined = self.emitter.and(finite, positive);
        let size = self.emitter.select(class, defined, size, number(f64::NAN));
        let [rest, step] = [size, divisor].map(|value| self.emitter.variable(class, value));
        let [grow, shrink, done] = [(); 3].map(|()| self.emitter.label());
        self.emitter.mark(Opcode::Label(grow));
        self.region(|TileEmitter { emitter, .. }| {
            let doubled = emitter.compute(Opcode::Add, ty, &[step.into(), step.into()]);
            let fits = emitter.compare(Comparison::LessEqual, ty, doubled, rest.into());
            emitter.branch_unless(fits, shrink);
            emitter.assign(step, doubled);
            emitter.branch_if(TRUE, grow);
        });
        self.emitter.mark(Opcode::Label(shrink));
        self.region(|TileEmitter { emitter, .. }| {
            let unfinished = emitter.compare(Comparison::LessEqual, ty, divisor, rest.into());
            emitter.branch_unless(unfinished, done);
            let fits = emitter.compare(Comparison::LessEqual, ty, step.into(), rest.into());
            emitter.emit(fits, Opcode::Sub, ty, &[rest], &[rest.into(), step.into()]);
            emitter.emit(TRUE, Opcode::Mul, ty, &[step], &[step.into(), number(0.5)]);
            emitter.branch_if(TRUE, shrink);
        });
        self.emitter.mark(Opcode::Label(done));
        let sign = self.emitter.compute(Opcode::And, class.ty(), &[a, number(-0.0)]);
        self.emitter.compute(Opcode::Or, class.ty(), &[rest.into(), sign])
    }

    /// An element as memory holds it, which differs only for `bool`.
    pub(super) fn encoded(&mut self, dtype: DType, value: Operand) -> Operand {
        if dtype == DType::Bool {
            self.emitter.select(Class::B16, value, Immediate(1), ZERO)
        } else {
            value
        }
    }

    pub(super) fn decoded(&mut self, dtype: DType, bits: Operand) -> Operand {
        match dtype {
            DType::Bool => {
                self.emitter.compare(Comparison::NotEqual, Type::Unsigned(16), bits, ZERO)
            }
            _ => bits,
        }
    }
}

fn is_word(operand: Operand) -> bool {
    matches!(operand, Operand::Register(Register { class: Class::B32, .. }))
}
