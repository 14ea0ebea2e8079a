//! Layout conversion. Elements move by renaming registers if they stay in their thread, by shuffles if they stay in
//! their warp, and otherwise through shared memory.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{Fragment, TileEmitter, class_of};
use crate::element::DType;
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::ir::Value;
use crate::layout::{Affine, LANE_BITS, Layout, LinearMap, SharedLayout, Spread, bits};
use crate::symbolic::Expr;

/// The registers of tiles that have one spread, each with its element type.
pub type Columns = Vec<(DType, Vec<Operand>)>;

/// A value on its way through shared memory, from one replica to all.
pub struct HandedOver {
    value: Value,
    layout: Rc<Layout>,
    shared: SharedLayout,
    start: usize,
}

fn temporary_bytes(shared: &SharedLayout, dtype: DType) -> usize {
    (shared.elements * dtype.size()).max(16)
}

impl TileEmitter<'_> {
    pub(super) fn remap(
        &mut self,
        source: Value,
        coordinates: &[Expr],
        layout: &Rc<Layout>,
    ) -> Vec<Operand> {
        let tile = self.points(source);
        if let Some(map) = layout.tile.affine(coordinates, &tile) {
            return self.remap_affine(source, &map, layout);
        }
        // Any other map goes through shared memory, one element at a time.
        let dtype = self.dtype(source);
        let fragment = self.fragment(source);
        let fields = coordinates.iter().zip(tile.extents()).enumerate();
        let point: Expr = fields
            .map(|(axis, (coordinate, &extent))| {
                coordinate.bounded(0, extent as i64 - 1) * (1 << tile.shift(axis))
            })
            .sum();
        let points = self.at_points(&point, layout);
        let shared = SharedLayout::plain(tile.all());
        let start = self.write_temporary(
            &fragment.layout.spread,
            &vec![(dtype, fragment.registers)],
            &[&shared],
            false,
        )[0];
        let base = self.emitter.special(Special::SharedBase);
        let read = |point: &Expr| {
            let index = self.index_as(point, Type::Signed(32));
            let sources = [index, Immediate(dtype.size() as u64), base];
            let address = self.emitter.compute(Opcode::MulAdd, Type::Signed(32), &sources);
            let words = self.read(
                TRUE,
                dtype,
                1,
                address,
                Memory { space: Space::Shared, offset: start as i32 },
            );
            self.unpack(&words, dtype, 1)[0]
        };
        points.iter().map(read).collect()
    }

    /// For each point of a layout, the element of `source` that a map sends it to.
    pub(super) fn remap_affine(
        &mut self,
        source: Value,
        map: &Affine,
        layout: &Rc<Layout>,
    ) -> Vec<Operand> {
        let suited =
            self.rematerialised.get(&source).and_then(|_| layout.through(map, self.points(source)));
        let fragment = match suited.map(Rc::new) {
            Some(layout) => Fragment { registers: self.value(source, &layout), layout },
            None => self.fragment(source),
        };
        self.gather(self.dtype(source), &fragment, &layout.spread.through(map))
    }

    /// The points that `wanted` names. One that is no element of the tile may have any value.
    pub(super) fn gather(
        &mut self,
        dtype: DType,
        from: &Fragment,
        wanted: &Spread,
    ) -> Vec<Operand> {
        let columns = vec![(dtype, from.registers.clone())];
        self.convert_layout(&from.layout.spread, &columns, wanted).remove(0).1
    }

    /// Gives every thread that holds an element the first replica's value of it.
    pub(super) fn broadcast_first(&mut self, dtype: DType, fragment: Fragment) -> Fragment {
        let spread = &fragment.layout.spread;
        let registers =
            self.through_shared(spread, &vec![(dtype, fragment.registers)], spread).remove(0).1;
        Fragment { layout: fragment.layout, registers }
    }

    /// Takes tiles from one spread to another.
    pub(super) fn convert_layout(
        &mut self,
        held: &Spread,
        columns: &Columns,
        wanted: &Spread,
    ) -> Columns {
        let (lanes, warps) = held.threads.columns().split_at(LANE_BITS);
        let (wanted_lanes, wanted_warps) = wanted.threads.columns().split_at(LANE_BITS);
        let lanes = LinearMap::new(lanes.to_vec());
        let of_warps = held.threads.support() & !lanes.support();
        let in_warp = warps == wanted_warps && wanted.register_bits() & of_warps == 0;
        let sources: Option<Vec<_>> =
            wanted_lanes.iter().map(|&lane| lanes.preimage(lane)).collect();
        let Some(sources) = sources.filter(|_| in_warp) else {
            return self.through_shared(held, columns, wanted);
        };
        let places: FxHashMap<_, _> = held.points.iter().copied().zip(0..).collect();
        let (opcode, base) = match lanes.columns() == wanted_lanes {
            true => (Opcode::ShuffleXor, ZERO),
            false => (Opcode::ShuffleIndex, self.of_thread(&LinearMap::new(sources))),
        };
        let mut fetch = |dtype: DType, registers: &[Operand], point: u64| {
            let Some(&place) = places.get(&(point & !lanes.support())) else { return ZERO };
            let flipped = Immediate(lanes.preimage(point & lanes.support()).unwrap_or(0));
            let lane = self.emitter.compute(Opcode::Xor, Type::Bits(32), &[base, flipped]);
            let register: &Operand = &registers[place as usize];
            if (opcode, lane) == (Opcode::ShuffleXor, ZERO) {
                *register
            } else {
                self.shuffle(opcode, class_of(dtype), *register, lane)
            }
        };
        let column = |(dtype, registers): &(DType, Vec<Operand>)| {
            (*dtype, wanted.points.iter().map(|&point| fetch(*dtype, registers, point)).collect())
        };
        columns.iter().map(column).collect()
    }

    pub(super) fn shuffle(
        &mut self,
        opcode: Opcode,
        class: Class,
        value: Operand,
        lane: Operand,
    ) -> Operand {
        match (class, value) {
            (_, Immediate(_)) => value,
            (Class::B32, _) => self.emitter.compute(opcode, Type::Bits(32), &[value, lane]),
            (Class::B64, _) => {
                let halves = self
                    .emitter
                    .split(value, 64)
                    .map(|half| self.shuffle(opcode, Class::B32, half, lane));
                self.emitter.join(halves, 64)
            }
            (Class::B16, _) => {
                let word = self.emitter.join([value, ZERO], 32);
                let word = self.shuffle(opcode, Class::B32, word, lane);
                self.emitter.split(word, 32)[0]
            }
            (Class::Predicate, _) => {
                let byte = self.encoded(DType::Bool, value);
                let byte = self.shuffle(opcode, Class::B16, byte, lane);
                self.decoded(DType::Bool, byte)
            }
        }
    }

    fn through_shared(&mut self, held: &Spread, columns: &Columns, wanted: &Spread) -> Columns {
        let layouts: Vec<_> = columns
            .iter()
            .map(|(dtype, _)| SharedLayout::between(held, wanted, dtype.size()))
            .collect();
        let in_registers = held.register_bits();
        // Whether a thread may read a point beyond an odd repeat.
        let strays = wanted.threads.support() & in_registers != 0
            || wanted.points.iter().any(|point| !held.points.contains(&(point & in_registers)));
        let starts =
            self.write_temporary(held, columns, &layouts.iter().collect::<Vec<_>>(), strays);
        let column = |(((dtype, _), shared), start): ((&(DType, _), &SharedLayout), usize)| {
            (*dtype, self.read_tile(wanted, *dtype, shared, start))
        };
        columns.iter().zip(&layouts).zip(starts).map(column).collect()
    }

    /// Writes values to shared memory, from the first replica of each.
    pub fn hand_over(&mut self, values: &[Value]) -> Vec<HandedOver> {
        let with_layout = |&value: &Value| {
            let (fragment, size) = (self.fragment(value), self.dtype(value).size());
            let spread = &fragment.layout.spread;
            let shared = SharedLayout::between(spread, spread, size);
            (temporary_bytes(&shared, self.dtype(value)), (value, fragment, shared))
        };
        let (sizes, tiles): (Vec<_>, Vec<_>) = values.iter().map(with_layout).unzip();
        let mut handed_over = Vec::new();
        for ((value, fragment, shared), start) in tiles.into_iter().zip(self.temporaries(&sizes)) {
            let Fragment { layout, registers } = fragment;
            self.write_tile(&layout.spread, &(self.dtype(value), registers), &shared, start, false);
            handed_over.push(HandedOver { value, layout, shared, start });
        }
        handed_over
    }

    /// After a barrier, gives those values to every replica.
    pub fn take_over(&mut self, values: Vec<HandedOver>) {
        for HandedOver { value, layout, shared, start } in values {
            let registers = self.read_tile(&layout.spread, self.dtype(value), &shared, start);
            self.define(value, Fragment { layout, registers });
        }
    }

    fn read_tile(
        &mut self,
        wanted: &Spread,
        dtype: DType,
        shared: &SharedLayout,
        start: usize,
    ) -> Vec<Operand> {
        let single = LinearMap::new(Vec::new());
        let is_whole = wanted.threads.support() & shared.vector.support() == 0;
        let vector = if is_whole { &shared.vector } else { &single };
        let count = 1 << vector.columns().len();
        let mut vectors = FxHashMap::default();
        let read = |&point: &u64| {
            let first = point & !vector.support();
            let elements = vectors.entry(first).or_insert_with(|| {
                let (address, memory) = self.shared_address(shared, wanted, first, dtype, start);
                let words = self.read(TRUE, dtype, count, address, memory);
                self.unpack(&words, dtype, count)
            });
            elements[vector.preimage(point ^ first).unwrap_or(0) as usize]
        };
        wanted.points.iter().map(read).collect()
    }

    /// Writes tiles to shared memory for all threads to read, and gives the place of each. With
    /// `padding`, the points beyond an odd repeat are written too.
    fn write_temporary(
        &mut self,
        held: &Spread,
        columns: &Columns,
        layouts: &[&SharedLayout],
        padding: bool,
    ) -> Vec<usize> {
        let sizes =
            columns.iter().zip(layouts).map(|((dtype, _), shared)| temporary_bytes(shared, *dtype));
        let sizes: Vec<_> = sizes.collect();
        let mut start = self.temporary(sizes.iter().sum(), false);
        let mut starts = Vec::new();
        for ((column, shared), size) in columns.iter().zip(layouts).zip(sizes) {
            self.write_tile(held, column, shared, start, padding);
            starts.push(start);
            start += size;
        }
        self.barrier();
        starts
    }

    fn write_tile(
        &mut self,
        held: &Spread,
        (dtype, registers): &(DType, Vec<Operand>),
        shared: &SharedLayout,
        start: usize,
        padding: bool,
    ) {
        let is_writer = self.is_first_replica(held.replica_bits());
        let places: FxHashMap<u64, usize> = held.points.iter().copied().zip(0..).collect();
        let firsts =
            LinearMap::new(bits(held.register_bits() & !shared.vector.support()).collect());
        for first in firsts.image().filter(|first| padding || places.contains_key(first)) {
            let element =
                |within: u64| places.get(&(first | within)).map_or(ZERO, |&place| registers[place]);
            let elements: Vec<_> = shared.vector.image().map(element).collect();
            let (address, memory) = self.shared_address(shared, held, first, *dtype, start);
            self.write(is_writer, *dtype, &elements, address, memory);
        }
    }

    fn shared_address(
        &mut self,
        shared: &SharedLayout,
        spread: &Spread,
        point: u64,
        dtype: DType,
        start: usize,
    ) -> (Operand, Memory) {
        let in_bytes = LinearMap::new(
            shared.offsets.columns().iter().map(|c| c * dtype.size() as u64).collect(),
        );
        let base = self.emitter.special(Special::SharedBase);
        let (address, offset) =
            self.swizzled(base, &spread.threads.then(&in_bytes), in_bytes.apply(point));
        (address, Memory { space: Space::Shared, offset: (start + offset) as i32 })
    }

    /// A register and a constant whose sum is `base + (of_thread(thread) ^ constant)`.
    pub fn swizzled(
        &mut self,
        base: Operand,
        of_thread: &LinearMap,
        constant: u64,
    ) -> (Operand, usize) {
        // Where the two have no bit in common, XOR is the addition that an address has for free.
        let flipped = constant & of_thread.support();
        let offset = self.of_thread(of_thread);
        let offset =
            self.emitter.compute(Opcode::Xor, Type::Bits(32), &[offset, Immediate(flipped)]);
        (
            self.emitter.compute(Opcode::Add, Type::Unsigned(32), &[base, offset]),
            (constant ^ flipped) as usize,
        )
    }
}
