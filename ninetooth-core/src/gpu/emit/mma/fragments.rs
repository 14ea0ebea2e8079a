//! The registers that tensor-core instructions take: fragments of the operands and of the accumulator.

use std::rc::Rc;

use super::operand_point;
use crate::element::DType;
use crate::gpu::emit::tile::{SharedTile, TileEmitter};
use crate::gpu::plan::Dot;
use crate::gpu::thread::*;
use crate::layout::{Layout, Spread};
use crate::target::MMA_K_BYTES;

/// A thread's words in a fragment of the left and of the right operand. Each is given by its distance from the
/// first: in rows or columns, and in bytes along K.
const WORDS: [&[[usize; 2]]; 2] = [&[[0, 0], [8, 0], [0, 16], [8, 16]], &[[0, 0], [0, 16]]];

/// Where along K each instruction starts.
pub fn k_steps(dot: &Dot) -> impl Iterator<Item = usize> + use<> {
    (0..dot.shape[2]).step_by(MMA_K_BYTES / dot.dtype.size())
}

/// The places of a thread's registers for the 16x8 fragment of the accumulator at a corner.
pub fn accumulator_places(dot: &Dot, row: usize, column: usize) -> [usize; 4] {
    let place = |at: [usize; 2]| {
        dot.layout.place(dot.layout.tile.point(&[at[dot.axis(0)], at[dot.axis(1)]]))
    };
    [[0, 0], [0, 1], [8, 0], [8, 1]].map(|[down, across]| place([row + down, column + across]))
}

/// One operand of a `dot`, as a source of fragments.
pub struct Fragments<'a> {
    dot: &'a Dot,
    side: usize,
    layout: Rc<Layout>,
    /// `None` if it is in registers.
    shared: Option<&'a SharedTile>,
}

impl<'a> Fragments<'a> {
    pub fn new(dot: &'a Dot, side: usize, shared: Option<&'a SharedTile>) -> Self {
        Fragments { dot, side, layout: Rc::new(dot.operand_layout(side)), shared }
    }

    /// The words of each of a thread's fragments, for the step that starts at `first_k`.
    pub fn words(&self, tile: &mut TileEmitter<'_>, first_k: usize) -> Vec<Operand> {
        let Fragments { dot, side, ref layout, shared } = *self;
        let value = dot.operands()[side].value;
        let size = dot.dtype.size();
        let mut points = Vec::new();
        for corner in dot.fragment_corners(side) {
            // The lanes of a row have all of K in one register of `f64` each.
            for &[outer, bytes] in WORDS[side].iter().filter(|[_, bytes]| size <= 4 || *bytes == 0)
            {
                let in_word =
                    (0..(4 / size).max(1)).map(|element| first_k + bytes / size + element);
                points.extend(
                    in_word.map(|k| operand_point(&layout.tile, dot.axis(side), corner + outer, k)),
                );
            }
        }
        let elements = match shared {
            Some(shared) => {
                tile.read_shared(shared, &Spread { threads: layout.spread.threads.clone(), points })
            }
            None => {
                let registers = tile.value(value, layout);
                points.into_iter().map(|point| registers[layout.place(point)]).collect()
            }
        };
        match (tile.dtype(value), dot.dtype) {
            (DType::F8E4M3, DType::F16) => widened(&mut tile.emitter, &elements, Type::E4M3x2),
            (DType::F8E5M2, DType::F16) => widened(&mut tile.emitter, &elements, Type::E5M2x2),
            (dtype, _) => tile.words(&elements, dtype),
        }
    }
}

/// Elements of fp8 as words of two `f16`.
fn widened(emitter: &mut Emitter, elements: &[Operand], pair: Type) -> Vec<Operand> {
    let widen = |two: &[Operand]| {
        let both = emitter.join([two[0], two[1]], 16);
        let both = emitter.variable(Class::B16, both).into();
        emitter.convert(Type::F16x2, pair, Rounding::Nearest, both)
    };
    elements.chunks(2).map(widen).collect()
}
