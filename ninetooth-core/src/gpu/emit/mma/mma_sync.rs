//! A `dot` with `mma.sync`: one instruction for each 16x8 fragment of a warp's accumulator and each step of K.

use super::fragments::{Fragments, accumulator_places, k_steps};
use crate::element::DType;
use crate::gpu::emit::tile::{SharedTile, TileEmitter};
use crate::gpu::plan::Dot;
use crate::gpu::thread::*;
use crate::target::Feature;

pub fn multiply(
    tile: &mut TileEmitter<'_>,
    dot: &Dot,
    shared: &[Option<SharedTile>; 2],
    accumulator: &mut [Operand],
) {
    let operands = [0, 1].map(|side| Fragments::new(dot, side, shared[side].as_ref()));
    let [rows, columns] = [0, 1].map(|axis| dot.fragment_corners(axis));
    let wide = dot.dtype.promoted();
    let ty = Type::Bits(wide.bits());
    let parts = if wide == DType::F64 && !tile.arch.has(Feature::TallF64Mma) { 2 } else { 1 };
    for first_k in k_steps(dot) {
        let [left, right] = operands.each_ref().map(|operand| operand.words(tile, first_k));
        for (&row, a) in rows.iter().zip(left.chunks(left.len() / rows.len())) {
            for (&column, b) in columns.iter().zip(right.chunks(right.len() / columns.len())) {
                let places = accumulator_places(dot, row, column);
                for (a, places) in a.chunks(a.len() / parts).zip(places.chunks(4 / parts)) {
                    let old = tile.words(
                        &Vec::from_iter(places.iter().map(|&place| accumulator[place])),
                        wide,
                    );
                    let new: Vec<_> =
                        places.iter().map(|_| tile.emitter.register(ty.class())).collect();
                    tile.emitter.emit(
                        TRUE,
                        Opcode::Matrix(Matrix::MmaSync(dot.dtype)),
                        ty,
                        &new,
                        &[a, b, &old].concat(),
                    );
                    places
                        .iter()
                        .zip(new)
                        .for_each(|(&place, new)| accumulator[place] = new.into());
                }
            }
        }
    }
}
