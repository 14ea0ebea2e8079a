//! A `dot` with `wgmma`, issued as one group. It updates the accumulator's registers in the background.

use super::fragments::{Fragments, accumulator_places, k_steps};
use super::operand_point;
use crate::gpu::emit::ptxas::warp_start;
use crate::gpu::emit::tile::{SharedTile, TileEmitter};
use crate::gpu::plan::{Dot, OperandSource};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::ir::Value;
use crate::layout::{LinearMap, SwizzledLayout};
use crate::target::{WARP, WARPGROUP};

/// The bits of a thread's number that give its place in the warpgroup.
const WARPGROUP_BITS: usize = (WARP * WARPGROUP).ilog2() as usize;

/// The bits of an address in shared memory that a descriptor takes. In a cluster, those above name the block.
const ADDRESS_MASK: u64 = 0x3ffff;

pub enum Left {
    Shared(SharedTile),
    /// As [`left_words`] gives them.
    Words(Vec<Operand>),
}

/// Issues a `dot` on the registers of `in_place`, or on new ones, and gives those.
pub(super) fn multiply(
    tile: &mut TileEmitter<'_>,
    dot: &Dot,
    left: Option<SharedTile>,
    right: &SharedTile,
    addend: Vec<Operand>,
    in_place: Option<Value>,
) -> Vec<Operand> {
    let accumulator = match in_place {
        Some(dead) => tile.registers_of(dead),
        None => addend.iter().map(|_| tile.emitter.register(Class::B32)).collect(),
    };
    let starts_at_zero = addend.iter().all(|&element| element == ZERO);
    if !starts_at_zero {
        let moves = accumulator
            .iter()
            .zip(addend)
            .filter(|&(&register, element)| element != register.into());
        moves.for_each(|(&register, element)| tile.emitter.assign(register, element));
    }
    let left = match left {
        Some(left) if dot.left.source != OperandSource::PipelineThroughRegisters => {
            Left::Shared(left)
        }
        _ => Left::Words(left_words(tile, dot, left.as_ref())),
    };
    issue(tile, dot, &left, right, &accumulator, starts_at_zero);
    accumulator.into_iter().map(Operand::from).collect()
}

/// A left operand that is in registers, or is read from `shared` into them: for each step of K, four words for each
/// fragment of rows.
pub fn left_words(
    tile: &mut TileEmitter<'_>,
    dot: &Dot,
    shared: Option<&SharedTile>,
) -> Vec<Operand> {
    let fragments = Fragments::new(dot, 0, shared);
    k_steps(dot).flat_map(|first_k| fragments.words(tile, first_k)).collect()
}

pub fn issue(
    tile: &mut TileEmitter<'_>,
    dot: &Dot,
    left: &Left,
    right: &SharedTile,
    accumulator: &[Register],
    starts_at_zero: bool,
) {
    let [rows, columns] = [0, 1].map(|axis| dot.fragment_corners(axis));
    let transposed = [
        matches!(left, Left::Shared(left) if left.layout.inner == dot.axis(0)),
        right.layout.inner == dot.axis(1),
    ];
    tile.emitter.mark(Opcode::Matrix(Matrix::WgmmaFence));
    for (step, first_k) in k_steps(dot).enumerate() {
        let accumulates = step > 0 || !starts_at_zero;
        let opcode =
            Opcode::Matrix(Matrix::Wgmma { operand_type: dot.dtype, transposed, accumulates });
        for (index, &row) in rows.iter().enumerate() {
            for run in columns.chunks(dot.fragments_per_wgmma()) {
                let mut sources = match left {
                    Left::Shared(left) => vec![describe(tile, dot, 0, left, row, first_k)],
                    Left::Words(words) => words[4 * (step * rows.len() + index)..][..4].to_vec(),
                };
                sources.push(describe(tile, dot, 1, right, run[0], first_k));
                let places = run.iter().flat_map(|&column| accumulator_places(dot, row, column));
                let registers: Vec<_> = places.map(|place| accumulator[place]).collect();
                tile.emitter.emit(TRUE, opcode, Type::Bits(32), &registers, &sources);
            }
        }
    }
    tile.emitter.mark(Opcode::Matrix(Matrix::WgmmaCommit));
}

/// The matrix descriptor of this warpgroup's part of an operand, from row or column `outer` of that part and from `k` on.
fn describe(
    tile: &mut TileEmitter<'_>,
    dot: &Dot,
    side: usize,
    operand: &SharedTile,
    outer: usize,
    k: usize,
) -> Operand {
    let SwizzledLayout { tile: points, offsets, row_bytes, panel_bytes, .. } = &*operand.layout;
    let offset = |outer, k| offsets.apply(operand_point(points, dot.axis(side), outer, k));
    let of_bit = |(bit, &column): (usize, &u64)| match bit < WARPGROUP_BITS {
        true => 0,
        false => offset(dot.layout.tile.coordinate(column, dot.axis(side)), 0),
    };
    let of_warpgroup = LinearMap::new(
        dot.layout.spread.threads.columns().iter().enumerate().map(of_bit).collect(),
    );
    let thread = warp_start(tile);
    let part = tile.linear(&of_warpgroup, thread);
    let emitter = &mut tile.emitter;
    let units = match operand.base_in_descriptor {
        Some(base) => {
            let part = descriptor_address(emitter, part);
            emitter.compute(Opcode::Add, Type::Unsigned(32), &[base, part])
        }
        None => {
            let address = emitter.compute(Opcode::Add, Type::Unsigned(32), &[operand.base, part]);
            descriptor_address(emitter, address)
        }
    };
    let constant = descriptor(*row_bytes, *panel_bytes) + offset(outer, k) / 16;
    let low = emitter.offset(units, constant as u32 as usize);
    emitter.join([low, Immediate(constant >> 32)], 64)
}

/// An address in shared memory as a descriptor has it.
pub fn descriptor_address(emitter: &mut Emitter, address: Operand) -> Operand {
    let address = emitter.compute(Opcode::And, Type::Bits(32), &[address, Immediate(ADDRESS_MASK)]);
    emitter.compute(Opcode::Shr, Type::Unsigned(32), &[address, Immediate(4)])
}
