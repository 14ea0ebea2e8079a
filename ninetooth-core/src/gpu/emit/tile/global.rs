//! Loads and stores of global memory, in vectors as wide as the algebra has proved legal.
//!
//! A vector is usually on one side of every edge. Where that cannot be proved, it still moves whole when it lies
//! inside, and a thread that has one which straddles an edge takes a path that moves its elements one by one.

use rustc_hash::FxHashMap;

use super::{Fragment, TileEmitter};
use crate::element::DType;
use crate::gpu::plan::AccessLayout;
use crate::gpu::thread::*;
use crate::ir::{Access, Contiguity, Home, Statement};
use crate::layout::{LinearMap, bits};
use crate::symbolic::Expr;

/// So many narrow stores under one guard are skipped by one branch. Given a guard on each, ptxas may branch around
/// each, which spaces them out.
const SKIPPED_TOGETHER: usize = 4;

/// Elements that move in one instruction.
pub struct Vector {
    /// Their places in the fragment.
    pub registers: Vec<usize>,
    pub address: Operand,
    pub memory: Memory,
    /// Whether all of them are to be moved.
    pub whole: Operand,
    /// Whether only some may be.
    pub straddles: Operand,
}

/// What decides whether each register of a fragment is moved.
pub struct Guards {
    tests: Vec<Vec<Expr>>,
    masks: Vec<Operand>,
}

impl<'a> TileEmitter<'a> {
    pub fn load(
        &mut self,
        statement: &'a Statement,
        access: &Access,
        access_layout: &AccessLayout,
    ) -> Fragment {
        let AccessLayout { layout, contiguity } = access_layout;
        let dtype = self.dtype(statement.results[0]);
        // Replicas of an element must agree, even while another program writes it.
        let first_replica_only =
            self.program.is_contended(access.tensor) && layout.spread.replica_bits() != 0;
        let (vectors, guards) = self.vectors(statement, access, access_layout, first_replica_only);
        // Several of a thread's elements may be one in memory, as the keys of a page have one entry in its table.
        let mut known = FxHashMap::default();
        let read = |(index, vector): (usize, &Vector)| {
            let key = (
                vector.whole,
                vector.address,
                vector.memory,
                (vector.straddles != ZERO).then_some(index),
            );
            let read =
                || self.read(vector.whole, dtype, contiguity.width, vector.address, vector.memory);
            known.entry(key).or_insert_with(read).clone()
        };
        let words: Vec<_> = vectors.iter().enumerate().map(read).collect();
        self.at_edges(&vectors, |tile_emitter, index| {
            let elements = tile_emitter.elements(&vectors[index], &guards, dtype).into_iter();
            let address = vectors[index].address;
            let elements = elements.map(|(guard, memory)| {
                tile_emitter.read(guard, dtype, 1, address, memory)[0].into()
            });
            let elements: Vec<_> = elements.collect();
            for (&word, value) in
                words[index].iter().zip(tile_emitter.pack(&elements, dtype.bits()))
            {
                tile_emitter.emitter.emit(
                    vectors[index].straddles,
                    Opcode::Move,
                    word.class.ty(),
                    &[word],
                    &[value],
                );
            }
        });
        let mut registers = vec![ZERO; layout.spread.points.len()];
        for (vector, words) in vectors.iter().zip(words) {
            for (&register, element) in
                vector.registers.iter().zip(self.unpack(&words, dtype, contiguity.width))
            {
                registers[register] = element;
            }
        }
        let fragment = Fragment { layout: layout.clone(), registers };
        if first_replica_only { self.broadcast_first(dtype, fragment) } else { fragment }
    }

    pub fn store(
        &mut self,
        statement: &'a Statement,
        access: &Access,
        layout: &AccessLayout,
        registers: &[Operand],
    ) {
        let dtype = self.program.tensors[access.tensor].dtype;
        let (vectors, guards) = self.vectors(statement, access, layout, true);
        if self.program.tensors[access.tensor].home == Home::Cluster {
            return self.send(access, &layout.layout, &vectors, registers);
        }
        let elements_of = |vector: &Vector| {
            vector.registers.iter().map(|&register| registers[register]).collect::<Vec<_>>()
        };
        let write_all = |tile_emitter: &mut Self, guard: Operand, run: &[Vector]| {
            for vector in run {
                tile_emitter.write(
                    guard,
                    dtype,
                    &elements_of(vector),
                    vector.address,
                    vector.memory,
                );
            }
        };
        for run in vectors.chunk_by(|a, b| a.whole == b.whole) {
            let guard = run[0].whole;
            if guard == TRUE || run.len() < SKIPPED_TOGETHER || !layout.is_narrow(dtype.size()) {
                write_all(self, guard, run);
            } else {
                let skip = self.emitter.label();
                self.emitter.branch_unless(guard, skip);
                self.region(|tile_emitter| write_all(tile_emitter, TRUE, run));
                self.emitter.mark(Opcode::Label(skip));
            }
        }
        self.at_edges(&vectors, |tile_emitter, index| {
            let vector = &vectors[index];
            for ((guard, memory), element) in
                tile_emitter.elements(vector, &guards, dtype).into_iter().zip(elements_of(vector))
            {
                tile_emitter.write(guard, dtype, &[element], vector.address, memory);
            }
        });
    }

    /// Orders an access after those that it may conflict with, and finds its vectors. With
    /// `first_replica_only`, only the first of the threads that hold an element moves it.
    pub fn vectors(
        &mut self,
        statement: &'a Statement,
        access: &Access,
        AccessLayout { layout, contiguity }: &AccessLayout,
        first_replica_only: bool,
    ) -> (Vec<Vector>, Guards) {
        let Contiguity { axis, width } = *contiguity;
        let points = &layout.spread.points;
        let within =
            LinearMap::new(bits(layout.tile.axis(axis)).take(width.ilog2() as usize).collect());
        let offsets =
            self.at_points_without(within.support(), &self.program.offset(access), layout);
        let active = if first_replica_only {
            self.is_first_replica(layout.spread.replica_bits())
        } else {
            TRUE
        };
        let active = if statement.op.writes() {
            self.emitter.and(active, self.group.may_write)
        } else {
            active
        };
        let masks = access.mask.map_or(vec![TRUE; points.len()], |mask| self.value(mask, layout));
        let is_needed = |guard: &&Expr| {
            let is_stricter =
                |other: &Expr| other.terms() == guard.terms() && other.offset() < guard.offset();
            !access.guards.iter().any(is_stricter)
        };
        let guards = Guards {
            tests: access
                .guards
                .iter()
                .filter(is_needed)
                .map(|guard| self.at_points(guard, layout))
                .collect(),
            masks: masks.into_iter().map(|mask| self.emitter.and(mask, active)).collect(),
        };
        self.order(statement);
        let space = if self.program.is_contended(access.tensor) {
            Space::GlobalRelaxed
        } else {
            Space::Global
        };
        // A tensor in shared memory has no vectors, so there is an offset for each point.
        let in_shared_memory = self.program.tensors[access.tensor]
            .is_in_shared_memory()
            .then(|| self.shared_addresses(access.tensor, &offsets));
        let places: FxHashMap<_, _> = points.iter().zip(0..).collect();
        let mut vectors = Vec::new();
        let firsts = points.iter().filter(|&point| point & within.support() == 0);
        for (&first, offset) in firsts.zip(offsets) {
            let registers: Vec<usize> =
                within.image().map(|element| places[&(first | element)]).collect();
            let (address, memory) = match &in_shared_memory {
                Some(addresses) => {
                    (addresses[vectors.len()], Memory { space: Space::Shared, offset: 0 })
                }
                None => {
                    let (address, offset) = self.address(access.tensor, &offset);
                    (address, Memory { space, offset })
                }
            };
            let (whole, straddles) = self.coverage(&guards, &registers);
            vectors.push(Vector { registers, address, memory, whole, straddles });
        }
        (vectors, guards)
    }

    /// A register and a constant whose sum is the address of an element.
    fn address(&mut self, tensor: usize, offset: &Expr) -> (Operand, i32) {
        let size = self.program.tensors[tensor].dtype.size() as i64;
        let constant = if offset.offset().abs() < (1 << 22) / size { offset.offset() } else { 0 };
        let rest = offset - constant;
        let ty = self.index_type([&rest]);
        let index = self.index(&rest);
        let base = self.emitter.parameter(ParameterSource::Pointer(tensor), Class::B64);
        let opcode = if ty.bits() == 32 { Opcode::MulAddWide } else { Opcode::MulAdd };
        (
            self.emitter.compute(opcode, ty, &[index, ty.immediate(size), base]),
            (constant * size) as i32,
        )
    }

    /// Whether all of some registers are to be moved, and whether only some may be.
    fn coverage(&mut self, guards: &Guards, registers: &[usize]) -> (Operand, Operand) {
        let mut outcomes =
            vec![registers.iter().map(|&register| guards.masks[register]).collect::<Vec<_>>()];
        for tests in &guards.tests {
            let mut tests: Vec<_> = registers.iter().map(|&register| &tests[register]).collect();
            // Of tests that differ by constants, the two outermost decide.
            if tests.iter().all(|test| test.terms() == tests[0].terms()) {
                tests.sort_by_key(|test| test.offset());
                tests = vec![tests[0], tests[tests.len() - 1]];
            }
            outcomes.push(tests.into_iter().map(|test| self.test(test)).collect());
        }
        let (mut all, mut any) = (TRUE, TRUE);
        for mut outcomes in outcomes {
            outcomes.dedup();
            all = outcomes.iter().fold(all, |all, &outcome| self.emitter.and(all, outcome));
            let some = outcomes.iter().fold(ZERO, |some, &outcome| self.emitter.or(some, outcome));
            any = self.emitter.and(any, some);
        }
        let straddles = if any == all {
            ZERO
        } else {
            self.emitter.compute(Opcode::Xor, Type::Predicate, &[any, all])
        };
        (all, straddles)
    }

    /// Emits `each` for the vectors that may straddle an edge, on a path that threads skip when
    /// none of theirs does.
    pub(super) fn at_edges(&mut self, vectors: &[Vector], each: impl Fn(&mut Self, usize)) {
        let needed =
            vectors.iter().fold(ZERO, |needed, vector| self.emitter.or(needed, vector.straddles));
        if needed != ZERO {
            let skip = self.emitter.label();
            self.emitter.branch_unless(needed, skip);
            self.region(|tile_emitter| {
                (0..vectors.len())
                    .filter(|&index| vectors[index].straddles != ZERO)
                    .for_each(|index| each(tile_emitter, index));
            });
            self.emitter.mark(Opcode::Label(skip));
        }
    }

    /// For each element of a vector that straddles an edge, whether to move it, and where it is.
    pub(super) fn elements(
        &mut self,
        vector: &Vector,
        guards: &Guards,
        dtype: DType,
    ) -> Vec<(Operand, Memory)> {
        let element = |(index, &register): (usize, &usize)| {
            let (exists, _) = self.coverage(guards, &[register]);
            let offset = vector.memory.offset + (index * dtype.size()) as i32;
            (self.emitter.and(exists, vector.straddles), Memory { offset, ..vector.memory })
        };
        vector.registers.iter().enumerate().map(element).collect()
    }

    /// Loads `count` elements as words, which are 0 where the guard fails.
    pub(super) fn read(
        &mut self,
        guard: Operand,
        dtype: DType,
        count: usize,
        address: Operand,
        memory: Memory,
    ) -> Vec<Register> {
        let ty = word_type(dtype, count);
        let word = |_| {
            if guard == TRUE {
                self.emitter.register(ty.class())
            } else {
                self.emitter.variable(ty.class(), ZERO)
            }
        };
        let words: Vec<_> = (0..count as u32 * dtype.bits() / ty.bits()).map(word).collect();
        self.emitter.emit(guard, Opcode::Load(memory), ty, &words, &[address]);
        words
    }

    pub(super) fn write(
        &mut self,
        guard: Operand,
        dtype: DType,
        elements: &[Operand],
        address: Operand,
        memory: Memory,
    ) {
        let encoded: Vec<_> =
            elements.iter().map(|&element| self.encoded(dtype, element)).collect();
        let sources = [vec![address], self.pack(&encoded, dtype.bits())].concat();
        self.emitter.emit(
            guard,
            Opcode::Store(memory),
            word_type(dtype, elements.len()),
            &[],
            &sources,
        );
    }

    /// Joins values of `bits` bits until they are words, or only one is left.
    pub(super) fn pack(&mut self, parts: &[Operand], bits: u32) -> Vec<Operand> {
        if bits >= 32 || parts.len() == 1 {
            return parts.to_vec();
        }
        let pairs: Vec<_> =
            parts.chunks(2).map(|pair| self.join([pair[0], pair[1]], bits)).collect();
        self.pack(&pairs, 2 * bits)
    }

    /// The `count` elements in some words.
    pub(super) fn unpack(
        &mut self,
        words: &[Register],
        dtype: DType,
        count: usize,
    ) -> Vec<Operand> {
        let mut parts: Vec<_> = words.iter().map(|&word| word.into()).collect();
        while parts.len() < count {
            let bits = dtype.bits() * (count / parts.len()) as u32;
            parts = parts.into_iter().flat_map(|whole| self.emitter.split(whole, bits)).collect();
        }
        self.note_bit_fields(words, dtype, &parts);
        parts.into_iter().map(|bits| self.decoded(dtype, bits)).collect()
    }
}

fn word_type(dtype: DType, count: usize) -> Type {
    match (dtype.bits() * count as u32).min(32).max(dtype.bits()) {
        8 => Type::Unsigned(8),
        bits => Type::Bits(bits),
    }
}
