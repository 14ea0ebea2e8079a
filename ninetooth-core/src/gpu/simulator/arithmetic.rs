//! What PTX's arithmetic instructions compute. It shares no table with the CPU executor, so that the
//! two check each other. Approximate instructions give the nearest value.

use crate::element::DType;
use crate::gpu::thread::{AtomicKind, Comparison, Opcode, Rounding, Type};
use crate::{Result, ensure, error};

pub fn compute(opcode: Opcode, ty: Type, [a, b, c]: [u64; 3]) -> Result<u64> {
    match opcode {
        Opcode::Move => Ok(a),
        Opcode::Pack => Ok(a | b << (ty.bits() / 2)),
        Opcode::Select => Ok(if c == 1 { a } else { b }),
        Opcode::Convert(from, rounding) => Ok(convert(ty, from, rounding, a, b)),
        Opcode::AndOr => Ok(a & b | c),
        Opcode::Permute => Ok(permute(a | b << 32, c)),
        _ if matches!(ty, Type::F16x2 | Type::BF16x2) => {
            let half = |shift: u32| {
                float(opcode, element(ty), [a, b, c].map(|word| word >> shift & 0xffff))
            };
            Ok(half(16)? << 16 | half(0)?)
        }
        _ if ty.is_float() => float(opcode, element(ty), [a, b, c]),
        _ => integer(opcode, ty, [a, b, c]).map(|value| value as u64),
    }
}

/// The top bit of each selector asks for the byte's sign in place of the byte.
fn permute(bytes: u64, selectors: u64) -> u64 {
    let chosen = |place: u64| {
        let selector = selectors >> (4 * place) & 15;
        let byte = bytes >> (8 * (selector & 7)) & 0xff;
        (if selector < 8 { byte } else { (byte >> 7) * 0xff }) << (8 * place)
    };
    (0..4).map(chosen).sum()
}

/// What an atomic leaves in memory.
pub fn atomic(kind: AtomicKind, ty: Type, old: u64, operand: u64, new: u64) -> Result<u64> {
    match kind {
        AtomicKind::CompareAndSwap => Ok(if old == operand { new } else { old }),
        AtomicKind::Add => compute(Opcode::Add, ty, [old, operand, 0]),
        AtomicKind::Min => compute(Opcode::Min, ty, [old, operand, 0]),
        AtomicKind::Max => compute(Opcode::Max, ty, [old, operand, 0]),
        AtomicKind::And => Ok(old & operand),
        AtomicKind::Or => Ok(old | operand),
        AtomicKind::Xor => Ok(old ^ operand),
        AtomicKind::Exchange => Ok(operand),
    }
}

/// The float type that `ty` is, or that it is a packed pair of.
fn element(ty: Type) -> DType {
    match ty {
        Type::F16 | Type::F16x2 => DType::F16,
        Type::BF16 | Type::BF16x2 => DType::BF16,
        Type::E4M3x2 => DType::F8E4M3,
        Type::E5M2x2 => DType::F8E5M2,
        Type::F32 => DType::F32,
        _ => DType::F64,
    }
}

fn value_of(ty: Type, bits: u64) -> i128 {
    let unused = 128 - ty.bits();
    let top = u128::from(bits) << unused;
    if matches!(ty, Type::Signed(_)) { top as i128 >> unused } else { (top >> unused) as i128 }
}

fn compare<T: PartialOrd>(comparison: Comparison, a: T, b: T) -> bool {
    match comparison {
        Comparison::Less => a < b,
        Comparison::LessEqual => a <= b,
        Comparison::Equal => a == b,
        Comparison::NotEqual => a != b,
    }
}

fn integer(opcode: Opcode, ty: Type, [a, b, c]: [u64; 3]) -> Result<i128> {
    let amount = b.min(64);
    let a = value_of(ty, a);
    let b = value_of(ty, b);
    let c = i128::from(c);
    ensure!(b != 0 || !matches!(opcode, Opcode::Div | Opcode::Rem), Internal, "division by zero");
    Ok(match opcode {
        Opcode::Add => a + b,
        Opcode::Sub => a - b,
        Opcode::Mul => a.wrapping_mul(b),
        Opcode::MulHigh => a.wrapping_mul(b) >> ty.bits(),
        Opcode::MulAdd | Opcode::MulAddWide => a.wrapping_mul(b).wrapping_add(c),
        Opcode::Div => a / b,
        Opcode::Rem => a % b,
        Opcode::Min => a.min(b),
        Opcode::Max => a.max(b),
        Opcode::Neg => -a,
        Opcode::Abs => a.abs(),
        Opcode::And => a & b,
        Opcode::Or => a | b,
        Opcode::Xor => a ^ b,
        Opcode::Not => !a,
        Opcode::Shl => a << amount,
        Opcode::Shr => a >> amount,
        Opcode::Compare(comparison) => compare(comparison, a, b).into(),
        _ => return Err(error!(Internal, "{opcode:?} takes no integers")),
    })
}

/// Computing in `f64` and then rounding gives the same result as the narrower operation, except for
/// `fma`.
fn float(opcode: Opcode, dtype: DType, operands: [u64; 3]) -> Result<u64> {
    let [a, b, c] = operands.map(|bits| dtype.decode(bits));
    let flush = |x: f64| if x.abs() < f32::MIN_POSITIVE.into() { 0f64.copysign(x) } else { x };
    let (smaller, larger) = if a.total_cmp(&b).is_le() { (a, b) } else { (b, a) };
    Ok(dtype.encode(match opcode {
        Opcode::Compare(comparison) => return Ok(compare(comparison, a, b).into()),
        Opcode::Add => a + b,
        Opcode::Sub => a - b,
        Opcode::Mul => a * b,
        Opcode::Div => a / b,
        Opcode::MulAdd if dtype == DType::F32 => (a as f32).mul_add(b as f32, c as f32).into(),
        Opcode::MulAdd => a.mul_add(b, c),
        Opcode::MinNan | Opcode::MaxNan if a.is_nan() || b.is_nan() => f64::NAN,
        Opcode::Min | Opcode::Max if a.is_nan() || b.is_nan() => a.min(b),
        Opcode::Min | Opcode::MinNan => smaller,
        Opcode::Max | Opcode::MaxNan => larger,
        Opcode::Neg => -a,
        Opcode::Abs => a.abs(),
        Opcode::Sqrt => a.sqrt(),
        Opcode::RsqrtApprox => a.sqrt().recip(),
        Opcode::RecipApprox => flush(flush(a).recip()),
        Opcode::Exp2Approx => flush(a.exp2()),
        Opcode::Log2Approx => flush(a).log2(),
        _ => return Err(error!(Internal, "{opcode:?} takes no floats")),
    }))
}

fn convert(to: Type, from: Type, rounding: Rounding, a: u64, b: u64) -> u64 {
    let source = element(from);
    let result = element(to);
    let pair = |high: f64, low: f64| result.encode(high) << result.bits() | result.encode(low);
    if !from.is_float() {
        let value = value_of(from, a);
        return if to.is_float() { result.encode_integer(value) } else { value as u64 };
    }
    let value = match rounding {
        Rounding::NearestInteger => source.decode(a).round_ties_even(),
        Rounding::Floor => source.decode(a).floor(),
        Rounding::Ceil => source.decode(a).ceil(),
        Rounding::Trunc => source.decode(a).trunc(),
        Rounding::Exact | Rounding::Nearest => source.decode(a),
    };
    let values = 1i128 << to.bits();
    match (to, from) {
        (_, Type::E4M3x2 | Type::E5M2x2) => pair(source.decode(a >> 8), source.decode(a & 0xff)),
        (Type::F16x2 | Type::BF16x2 | Type::E4M3x2 | Type::E5M2x2, _) => {
            pair(value, source.decode(b))
        }
        _ if to.is_float() => result.encode(value),
        _ if value.is_nan() && from.bits().max(to.bits()) == 64 => 1 << (to.bits() - 1),
        (Type::Signed(_), _) => (value as i128).clamp(-values / 2, values / 2 - 1) as u64,
        _ => (value as i128).clamp(0, values - 1) as u64,
    }
}
