//! The thread IR: what one thread does, with one instruction for each PTX instruction.
//!
//! Registers are untyped bit containers, as in PTX, and may be written more than once. Each
//! instruction carries the type that it reads them as.

mod emitter;
mod hoist;
mod interface;
mod kernel;
mod matrix;
mod parameter;
mod sink;
mod transfer;
mod verify;

pub use emitter::{Emitter, ScopedMap};
pub use interface::LaunchInterface;
pub use kernel::Kernel;
pub use matrix::{Matrix, descriptor};
pub use parameter::{Parameter, ParameterSource, division_constants};
pub use transfer::{PixelRange, TensorMap, Transfer};
pub use verify::verify;

use crate::Site;

/// The kind of a register, which is its width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Class {
    Predicate,
    /// Also holds bytes, zero-extended.
    B16,
    B32,
    B64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register {
    pub class: Class,
    /// Unique in the kernel.
    pub number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Register(Register),
    Immediate(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Predicate,
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    F16,
    BF16,
    F32,
    F64,
    F16x2,
    BF16x2,
    E4M3x2,
    E5M2x2,
}

#[derive(Clone, Debug)]
pub struct Instruction {
    /// Runs only where this predicate is true.
    pub guard: Option<Register>,
    pub opcode: Opcode,
    pub ty: Type,
    pub destinations: Vec<Register>,
    pub sources: Vec<Operand>,
    /// The user's line that it comes from.
    pub site: Option<Site>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Opcode {
    Move,
    /// Packs two halves into one register, the low half first.
    Pack,
    Unpack,
    Special(Special),
    Parameter(usize),
    /// Float arithmetic rounds to nearest, and is never fused.
    Add,
    Sub,
    Mul,
    MulHigh,
    MulAdd,
    /// Multiplies two 32-bit operands, and adds a 64-bit one.
    MulAddWide,
    Div,
    Rem,
    /// For floats, `Min` and `Max` return the operand that is not NaN. `MinNan` and `MaxNan`
    /// propagate NaN.
    Min,
    Max,
    MinNan,
    MaxNan,
    Neg,
    Abs,
    And,
    Or,
    Xor,
    Not,
    Shl,
    Shr,
    /// `lop3`, as `first & second | third`.
    AndOr,
    /// `prmt`: four bytes from the eight of the first two sources, each chosen by 4 bits of the third.
    Permute,
    Compare(Comparison),
    /// The first source if the third is true, else the second.
    Select,
    Sqrt,
    RsqrtApprox,
    RecipApprox,
    Exp2Approx,
    Log2Approx,
    /// Converts from the given type to the instruction's. A packed pair takes its high half first.
    Convert(Type, Rounding),
    /// The first source is the address, here and for stores and atomics.
    Load(Memory),
    Store(Memory),
    Atomic(AtomicKind),
    /// `red.add`: an atomic addition of a vector, with no result.
    ReduceAdd,
    /// `red.shared.add`, of one element.
    SharedAdd,
    /// Prefetches into L2. The payload is an offset in bytes from the source, a global address.
    Prefetch(i32),
    /// `shfl.sync.idx`: reads the first source from the lane that the second source names.
    ShuffleIndex,
    /// `shfl.sync.bfly`: reads the first source from lane `this lane ^ second source`.
    ShuffleXor,
    /// `vote.sync`: whether a predicate holds in all lanes, or else in any.
    Vote {
        all: bool,
    },
    /// `bar.sync`. With no sources it synchronises the whole block. Otherwise the sources are the
    /// number of a named barrier and its thread count.
    Barrier,
    WarpBarrier,
    Matrix(Matrix),
    Transfer(Transfer),
    Label(u32),
    Branch(u32),
    /// `griddepcontrol.launch_dependents`: lets the next launch on the stream begin.
    LaunchDependents,
    /// `griddepcontrol.wait`: waits until the previous launch's writes are visible.
    GridDependencyWait,
}

/// `%tid.x`, `%ctaid.x`, `%nctaid.x`, and the address of dynamic shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Special {
    ThreadIndex,
    BlockIndex,
    BlockCount,
    SharedBase,
}

/// A comparison with NaN is false, except for `NotEqual`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    Less,
    LessEqual,
    Equal,
    NotEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    /// The value fits, or is an integer that wraps.
    Exact,
    Nearest,
    NearestInteger,
    Floor,
    Ceil,
    Trunc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Memory {
    pub space: Space,
    /// Added to the address, in bytes.
    pub offset: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    Global,
    /// Global memory that other threads may be writing.
    GlobalRelaxed,
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AtomicKind {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
    Exchange,
    CompareAndSwap,
}

pub const TRUE: Operand = Operand::Immediate(1);
pub const ZERO: Operand = Operand::Immediate(0);

impl From<Register> for Operand {
    fn from(register: Register) -> Operand {
        Operand::Register(register)
    }
}

impl Class {
    pub fn bits(self) -> u32 {
        match self {
            Class::Predicate => 1,
            Class::B16 => 16,
            Class::B32 => 32,
            Class::B64 => 64,
        }
    }

    /// The type of a `mov` between registers of this class.
    pub fn ty(self) -> Type {
        if self == Class::Predicate { Type::Predicate } else { Type::Bits(self.bits()) }
    }
}

impl Type {
    pub fn bits(self) -> u32 {
        match self {
            Type::Predicate => 1,
            Type::Bits(bits) | Type::Unsigned(bits) | Type::Signed(bits) => bits,
            Type::F16 | Type::BF16 | Type::E4M3x2 | Type::E5M2x2 => 16,
            Type::F32 | Type::F16x2 | Type::BF16x2 => 32,
            Type::F64 => 64,
        }
    }

    pub fn class(self) -> Class {
        match self.bits() {
            1 => Class::Predicate,
            8 | 16 => Class::B16,
            32 => Class::B32,
            _ => Class::B64,
        }
    }

    pub fn is_float(self) -> bool {
        !matches!(self, Type::Predicate | Type::Bits(_) | Type::Unsigned(_) | Type::Signed(_))
    }

    /// An integer constant, truncated to this type's width.
    pub fn immediate(self, value: i64) -> Operand {
        Operand::Immediate(value as u64 & u64::MAX >> (64 - self.bits()))
    }
}

impl Opcode {
    /// Whether it does nothing but set its destinations.
    pub fn is_pure(self) -> bool {
        use Opcode::*;
        !matches!(
            self,
            Store(_)
                | Atomic(_)
                | ReduceAdd
                | SharedAdd
                | Prefetch(_)
                | Barrier
                | WarpBarrier
                | Matrix(_)
                | Transfer(_)
                | Label(_)
                | Branch(_)
                | LaunchDependents
                | GridDependencyWait
        )
    }

    /// The type of the destinations of an instruction of type `ty`.
    pub fn destination_type(self, ty: Type) -> Type {
        match self {
            Opcode::Compare(_) => Type::Predicate,
            Opcode::MulAddWide => Type::Signed(64),
            Opcode::Unpack => Type::Bits(ty.bits() / 2),
            _ => ty,
        }
    }
}

impl Instruction {
    pub fn source_type(&self, source: usize) -> Type {
        let ty = self.ty;
        match (self.opcode, source) {
            (Opcode::Matrix(matrix), _) => matrix.source_type(source, self.sources.len()),
            (Opcode::Transfer(transfer), _) => transfer.source_type(source),
            (Opcode::Pack, _) => Type::Bits(ty.bits() / 2),
            (Opcode::Convert(from, _), _) => from,
            (Opcode::MulAddWide, 2) => Type::Signed(64),
            (Opcode::Shl | Opcode::Shr, 1) => Type::Unsigned(32),
            (Opcode::Select, 2) => Type::Predicate,
            (Opcode::Load(memory) | Opcode::Store(memory), 0) if memory.space == Space::Shared => {
                Type::Bits(32)
            }
            (Opcode::SharedAdd, 0) => Type::Bits(32),
            (Opcode::Load(_) | Opcode::Store(_) | Opcode::Atomic(_) | Opcode::ReduceAdd, 0) => {
                Type::Bits(64)
            }
            _ => ty,
        }
    }
}
