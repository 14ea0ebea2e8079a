//! Builds a kernel's instructions, with common subexpression elimination, algebraic simplification
//! and dead code elimination.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Operand::Immediate;
use super::sink::delay_wait;
use super::*;

/// A map with nested scopes: leaving a scope removes the entries that were inserted in it.
pub struct ScopedMap<K, V> {
    entries: FxHashMap<K, V>,
    added: Vec<Vec<K>>,
}

impl<K, V> Default for ScopedMap<K, V> {
    fn default() -> Self {
        ScopedMap { entries: FxHashMap::default(), added: Vec::new() }
    }
}

impl<K: Clone + Eq + Hash, V: Clone> ScopedMap<K, V> {
    pub fn get(&self, key: &K) -> Option<V> {
        self.entries.get(key).cloned()
    }

    pub fn insert(&mut self, key: K, value: V) {
        if let Some(added) = self.added.last_mut() {
            added.push(key.clone());
        }
        self.entries.insert(key, value);
    }

    pub fn enter(&mut self) {
        self.added.push(Vec::new());
    }

    pub fn leave(&mut self) {
        for key in self.added.pop().unwrap_or_default() {
            self.entries.remove(&key);
        }
    }
}

#[derive(Default)]
pub struct Emitter {
    /// The user's line for the instructions that follow.
    pub site: Option<Site>,
    /// The results of the pure instructions that dominate the current position.
    pub known: ScopedMap<(Opcode, Type, Vec<Operand>), Operand>,
    /// Reads of parameters and special registers, which are placed at the start of the kernel.
    prologue: Vec<Instruction>,
    instructions: Vec<Instruction>,
    parameters: Vec<Parameter>,
    maps: Vec<TensorMap>,
    /// For each half that [`split`](Self::split) returned, the value that was split and whether
    /// this is its high half.
    wholes: FxHashMap<Operand, (Operand, bool)>,
    registers: u32,
    labels: u32,
    offers_early_release: bool,
}

impl Emitter {
    pub fn register(&mut self, class: Class) -> Register {
        self.registers += 1;
        Register { class, number: self.registers - 1 }
    }

    pub fn label(&mut self) -> u32 {
        self.labels += 1;
        self.labels - 1
    }

    /// Appends an instruction that runs where `guard` is true.
    pub fn emit(
        &mut self,
        guard: Operand,
        opcode: Opcode,
        ty: Type,
        destinations: &[Register],
        sources: &[Operand],
    ) {
        let guard = match guard {
            ZERO => return,
            Immediate(_) => None,
            Operand::Register(predicate) => Some(predicate),
        };
        let destinations = destinations.to_vec();
        let sources = sources.to_vec();
        self.instructions.push(Instruction {
            guard,
            opcode,
            ty,
            destinations,
            sources,
            site: self.site,
        });
    }

    /// Appends an instruction with no operands.
    pub fn mark(&mut self, opcode: Opcode) {
        self.emit(TRUE, opcode, Type::Predicate, &[], &[]);
    }

    pub fn branch_if(&mut self, condition: Operand, label: u32) {
        self.emit(condition, Opcode::Branch(label), Type::Predicate, &[], &[]);
    }

    pub fn branch_unless(&mut self, condition: Operand, label: u32) {
        let fails = self.not(condition);
        self.branch_if(fails, label);
    }

    /// A new register that starts with a value, and may be written again.
    pub fn variable(&mut self, class: Class, value: Operand) -> Register {
        let register = self.register(class);
        self.assign(register, value);
        register
    }

    pub fn assign(&mut self, register: Register, value: Operand) {
        self.emit(TRUE, Opcode::Move, register.class.ty(), &[register], &[value]);
    }

    pub fn special(&mut self, special: Special) -> Operand {
        self.read_in_prologue(Opcode::Special(special), Class::B32)
    }

    pub fn parameter(&mut self, source: ParameterSource, class: Class) -> Operand {
        let index = self.declare(source, class);
        self.read_in_prologue(Opcode::Parameter(index), class)
    }

    /// Declares a kernel parameter, unless it is already declared, and returns its index.
    pub fn declare(&mut self, source: ParameterSource, class: Class) -> usize {
        index_or_push(&mut self.parameters, Parameter { source, class })
    }

    /// Declares a TMA tensor map as a parameter, and returns its generic address.
    pub fn map(&mut self, map: TensorMap) -> Operand {
        let index = index_or_push(&mut self.maps, map);
        let address = self
            .read_in_prologue(Opcode::Transfer(Transfer::TensorMapParameter(index)), Class::B64);
        self.compute(Opcode::Transfer(Transfer::TensorMapGeneric), Type::Bits(64), &[address])
    }

    pub fn transfer(&mut self, guard: Operand, transfer: Transfer, sources: &[Operand]) {
        self.emit(guard, Opcode::Transfer(transfer), Type::Bits(32), &[], sources);
    }

    /// Hoists invariant address arithmetic out of the loop that has just ended, which starts at
    /// `label`.
    pub fn hoist_out_of(&mut self, label: u32) {
        let is_start = |instruction: &Instruction| instruction.opcode == Opcode::Label(label);
        if let Some(start) = self.instructions.iter().rposition(is_start) {
            super::hoist::hoist(&mut self.instructions[start..]);
        }
    }

    /// The index that the next instruction will have.
    pub fn position(&self) -> usize {
        self.instructions.len()
    }

    /// Sinks the arithmetic that precedes `parts` into the first part that uses each result. The
    /// parts are the last code that was emitted, and are given by their starting positions.
    pub fn sink_into(&mut self, parts: &[usize]) {
        super::sink::sink(&mut self.instructions, parts);
    }

    /// `base + bytes`, in 32 bits.
    pub fn offset(&mut self, base: Operand, bytes: usize) -> Operand {
        self.compute(Opcode::Add, Type::Unsigned(32), &[base, Immediate(bytes as u64)])
    }

    /// `base + index * stride`, in 32 bits.
    pub fn indexed(&mut self, base: Operand, index: Operand, stride: usize) -> Operand {
        self.compute(Opcode::MulAdd, Type::Unsigned(32), &[index, Immediate(stride as u64), base])
    }

    fn read_in_prologue(&mut self, opcode: Opcode, class: Class) -> Operand {
        if let Some(known) = self.prologue.iter().find(|known| known.opcode == opcode) {
            return known.destinations[0].into();
        }
        let register = self.register(class);
        let ty = class.ty();
        let destinations = vec![register];
        let sources = Vec::new();
        self.prologue.push(Instruction {
            guard: None,
            opcode,
            ty,
            destinations,
            sources,
            site: None,
        });
        register.into()
    }

    /// The result of a pure instruction, which is emitted only if it cannot be simplified away and
    /// has not been computed already.
    pub fn compute(&mut self, opcode: Opcode, ty: Type, sources: &[Operand]) -> Operand {
        let key = (opcode, ty, sources.to_vec());
        if let Some(known) = self.simplify(opcode, ty, sources).or_else(|| self.known.get(&key)) {
            return known;
        }
        let destination = self.register(opcode.destination_type(ty).class());
        self.emit(TRUE, opcode, ty, &[destination], sources);
        self.known.insert(key, destination.into());
        destination.into()
    }

    fn simplify(&mut self, opcode: Opcode, ty: Type, sources: &[Operand]) -> Option<Operand> {
        use Opcode::*;
        let is_predicate = ty == Type::Predicate;
        let is_integer = !ty.is_float();
        Some(match (opcode, sources) {
            (Select, &[a, b, Immediate(condition)]) => [b, a][condition as usize],
            (Select, &[a, b, _]) if a == b => a,
            (Select, &[a, b, condition]) if is_predicate => {
                let fails = self.not(condition);
                let then = self.and(condition, a);
                let otherwise = self.and(fails, b);
                self.compute(Or, ty, &[then, otherwise])
            }
            (Not, &[Immediate(a)]) => ty.immediate(!a as i64),
            (And, &[a, TRUE] | &[TRUE, a]) if is_predicate => a,
            (Or, &[_, TRUE] | &[TRUE, _]) if is_predicate => TRUE,
            (Xor, &[a, TRUE] | &[TRUE, a]) if is_predicate => self.not(a),
            (And | Or, &[a, b]) if a == b => a,
            (And | Mul, &[_, ZERO] | &[ZERO, _]) if is_integer => ZERO,
            (Add | Or | Xor, &[a, ZERO] | &[ZERO, a]) | (Shl | Shr, &[a, ZERO]) if is_integer => a,
            (Mul, &[a, Immediate(1)] | &[Immediate(1), a]) if is_integer => a,
            (MulAdd, &[a, b, ZERO]) if is_integer => self.compute(Mul, ty, &[a, b]),
            (MulAdd, &[a, Immediate(1), c] | &[Immediate(1), a, c]) if is_integer => {
                self.compute(Add, ty, &[a, c])
            }
            (MulAddWide, &[ZERO, _, c]) => c,
            _ => return None,
        })
    }

    pub fn and(&mut self, a: Operand, b: Operand) -> Operand {
        self.compute(Opcode::And, Type::Predicate, &[a, b])
    }

    pub fn or(&mut self, a: Operand, b: Operand) -> Operand {
        self.compute(Opcode::Or, Type::Predicate, &[a, b])
    }

    pub fn not(&mut self, a: Operand) -> Operand {
        self.compute(Opcode::Not, Type::Predicate, &[a])
    }

    pub fn compare(&mut self, comparison: Comparison, ty: Type, a: Operand, b: Operand) -> Operand {
        self.compute(Opcode::Compare(comparison), ty, &[a, b])
    }

    pub fn select(
        &mut self,
        class: Class,
        condition: Operand,
        then: Operand,
        otherwise: Operand,
    ) -> Operand {
        self.compute(Opcode::Select, class.ty(), &[then, otherwise, condition])
    }

    pub fn convert(
        &mut self,
        to: Type,
        from: Type,
        rounding: Rounding,
        source: Operand,
    ) -> Operand {
        self.compute(Opcode::Convert(from, rounding), to, &[source])
    }

    /// The low and high halves of a value of `bits` bits.
    pub fn split(&mut self, whole: Operand, bits: u32) -> [Operand; 2] {
        let halves = if bits == 16 {
            [(Opcode::And, Type::Bits(16), 0xff), (Opcode::Shr, Type::Unsigned(16), 8)].map(
                |(opcode, ty, constant)| self.compute(opcode, ty, &[whole, Immediate(constant)]),
            )
        } else {
            let halves = [(); 2].map(|()| self.register(Type::Bits(bits / 2).class()));
            self.emit(TRUE, Opcode::Unpack, Type::Bits(bits), &halves, &[whole]);
            halves.map(Operand::from)
        };
        if let Operand::Register(_) = whole {
            self.wholes.extend([(halves[0], (whole, false)), (halves[1], (whole, true))]);
        }
        halves
    }

    /// The inverse of [`split`](Self::split), which costs nothing for halves that came from it.
    pub fn join(&mut self, [low, high]: [Operand; 2], bits: u32) -> Operand {
        match self.already_joined(&[low, high], bits) {
            Some(whole) => whole,
            None if bits == 16 => {
                self.compute(Opcode::MulAdd, Type::Unsigned(16), &[high, Immediate(256), low])
            }
            None => self.compute(Opcode::Pack, Type::Bits(bits), &[low, high]),
        }
    }

    /// What two halves make, if that takes no instruction.
    pub fn already_joined(&self, halves: &[Operand], bits: u32) -> Option<Operand> {
        let &[low, high] = halves else { return None };
        match (self.whole_of(low), self.whole_of(high), low, high) {
            (Some((a, false)), Some((b, true)), ..) if a == b => Some(a),
            (.., Immediate(low), Immediate(high)) => Some(Immediate(low | high << (bits / 2))),
            _ => None,
        }
    }

    /// The value that this is half of, and whether it is the high half.
    pub fn whole_of(&self, half: Operand) -> Option<(Operand, bool)> {
        self.wholes.get(&half).copied()
    }

    /// Makes the kernel start with `griddepcontrol.launch_dependents`, if its launch asks for that.
    /// The next kernel may then run beside both this one and the previous one, which is safe only
    /// if it touches no memory before its `griddepcontrol.wait`. The launch chooses through a
    /// parameter, so that one compiled kernel serves every stream.
    pub fn offer_early_release(&mut self) {
        self.offers_early_release = true;
    }

    /// The parameter comes last and the instruction first, because that leaves the rest of the
    /// machine code unchanged. In other positions, ptxas schedules attention's loops differently.
    fn prepend_early_release(&mut self) {
        let body = std::mem::take(&mut self.instructions);
        let word = self.parameter(ParameterSource::EarlyRelease, Class::B32);
        let early = self.compare(Comparison::NotEqual, Type::Unsigned(32), word, ZERO);
        self.emit(early, Opcode::LaunchDependents, Type::Predicate, &[], &[]);
        // Releasing twice would hold up the first loads of a short kernel.
        let late = self.compare(Comparison::Equal, Type::Unsigned(32), word, ZERO);
        for instruction in body {
            match instruction.opcode {
                Opcode::LaunchDependents => {
                    self.emit(late, instruction.opcode, instruction.ty, &[], &[])
                }
                _ => self.instructions.push(instruction),
            }
        }
    }

    /// The kernel, without the instructions whose results nothing needs.
    pub fn finish(mut self, threads: usize, shared_bytes: usize) -> Kernel {
        if self.offers_early_release {
            self.prepend_early_release();
        }
        self.prologue.append(&mut self.instructions);
        let mut instructions = self.prologue;
        remove_dead_code(&mut instructions);
        delay_wait(&mut instructions);
        let interface = LaunchInterface {
            threads,
            shared_bytes,
            persistent: false,
            cluster: 1,
            padding_blocks: 0.into(),
            parameters: self.parameters,
            maps: self.maps,
        };
        Kernel { interface, instructions, relies_on_setmaxnreg: false }
    }
}

/// Removes the pure instructions whose results nothing reads.
fn remove_dead_code(instructions: &mut Vec<Instruction>) {
    let mut needed: FxHashSet<Register> = FxHashSet::default();
    let is_live = |instruction: &Instruction, needed: &FxHashSet<Register>| {
        !instruction.opcode.is_pure()
            || instruction.destinations.iter().any(|register| needed.contains(register))
    };
    // A loop carries values backwards, so the sweep repeats until it finds nothing new.
    loop {
        let known = needed.len();
        for instruction in instructions.iter().rev() {
            if is_live(instruction, &needed) {
                needed.extend(instruction.reads());
            }
        }
        if needed.len() == known {
            break;
        }
    }
    instructions.retain(|instruction| is_live(instruction, &needed));
}

/// The index of an item in a list. The item is appended if it is not there.
fn index_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl Instruction {
    /// The registers that it reads, including its guard and the accumulator of a `wgmma`.
    pub fn reads(&self) -> impl Iterator<Item = Register> {
        let sources = self.sources.iter().filter_map(|source| match source {
            Operand::Register(register) => Some(*register),
            Immediate(_) => None,
        });
        let accumulates =
            matches!(self.opcode, Opcode::Matrix(Matrix::Wgmma { accumulates: true, .. }));
        sources
            .chain(self.guard)
            .chain(self.destinations.iter().copied().filter(move |_| accumulates))
    }
}
