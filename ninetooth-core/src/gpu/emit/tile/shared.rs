//! Moves elements between registers and swizzled tiles in shared memory. Where the layouts line up as an 8x8
//! matrix of 16-bit elements does, plainly or transposed, that takes `ldmatrix` or `stmatrix`.

use std::rc::Rc;

use super::TileEmitter;
use crate::element::DType;
use crate::gpu::thread::*;
use crate::layout::{LANE_BITS, LinearMap, Spread, SwizzledLayout};
use crate::target::Feature;

/// A tile in shared memory.
#[derive(Clone)]
pub struct SharedTile {
    pub layout: Rc<SwizzledLayout>,
    pub dtype: DType,
    pub base: Operand,
    /// That as a matrix descriptor has it, if it is known already.
    pub base_in_descriptor: Option<Operand>,
}

impl SharedTile {
    pub fn new(layout: Rc<SwizzledLayout>, dtype: DType, base: Operand) -> SharedTile {
        SharedTile { layout, dtype, base, base_in_descriptor: None }
    }
}

/// One instruction's worth of a spread.
struct Move {
    /// Their places among its points.
    places: Vec<usize>,
    address: Operand,
    offset: usize,
    /// For matrices, whether they are transposed.
    transposed: Option<bool>,
}

impl TileEmitter<'_> {
    pub fn read_shared(&mut self, from: &SharedTile, wanted: &Spread) -> Vec<Operand> {
        if let Some(bytes) = self.pick_bytes(from, wanted) {
            return bytes;
        }
        let dtype = from.dtype;
        let mut registers = vec![ZERO; wanted.points.len()];
        for Move { places, address, offset, transposed } in
            self.moves(from, wanted, self.arch.has(Feature::MmaSync))
        {
            let words = match transposed {
                Some(transposed) => {
                    let words: Vec<_> = (0..places.len() * dtype.size() / 4)
                        .map(|_| self.emitter.register(Class::B32))
                        .collect();
                    let opcode = Opcode::Matrix(Matrix::Ldmatrix { transposed });
                    let address = self.emitter.offset(address, offset);
                    self.emitter.emit(TRUE, opcode, Type::Bits(32), &words, &[address]);
                    words
                }
                None => self.read(TRUE, dtype, places.len(), address, shared(offset)),
            };
            let elements = self.unpack(&words, dtype, places.len());
            places
                .into_iter()
                .zip(elements)
                .for_each(|(place, element)| registers[place] = element);
        }
        registers
    }

    /// Where four lanes each want one byte of every word, as they do of packed operands, they all read whole vectors,
    /// and each gathers its bytes from those.
    fn pick_bytes(&mut self, from: &SharedTile, wanted: &Spread) -> Option<Vec<Operand>> {
        let offsets = &from.layout.offsets;
        let threads = wanted.threads.then(offsets);
        let in_vector = |&point: &u64| offsets.apply(point) % 16;
        let has_whole_vectors = wanted.points.len().is_multiple_of(4)
            && wanted.points.chunks(4).all(|four| {
                four.iter().map(|&point| offsets.apply(point ^ four[0])).eq([0, 4, 8, 12])
                    && in_vector(&four[0]) == 0
            });
        (from.dtype.size() == 1
            && from.dtype.is_integer()
            && threads.support() % 16 == 3
            && has_whole_vectors)
            .then_some(())?;
        let masked = |mask: u64| {
            LinearMap::new(threads.columns().iter().map(|column| column & mask).collect())
        };
        let byte = self.of_thread(&masked(3));
        // The same byte of two words, in the low half.
        let selector = self.emitter.indexed(Operand::Immediate(0x40), byte, 0x11);
        let mut bytes = Vec::new();
        for four in wanted.points.chunks(4) {
            let (address, offset) = self.swizzled(from.base, &masked(!3), offsets.apply(four[0]));
            let words = self.read(TRUE, DType::U32, 4, address, shared(offset));
            let mut permute = |a, b, selector| {
                self.emitter.compute(Opcode::Permute, Type::Bits(32), &[a, b, selector])
            };
            let [low, high] =
                [0, 2].map(|first| permute(words[first].into(), words[first + 1].into(), selector));
            let all = permute(low, high, Operand::Immediate(0x5410));
            let word = self.emitter.variable(Class::B32, all);
            bytes.extend(self.unpack(&[word], from.dtype, 4));
        }
        Some(bytes)
    }

    pub fn write_shared(&mut self, to: &SharedTile, held: &Spread, registers: &[Operand]) {
        let first = self.is_first_replica(held.replica_bits());
        let matrices = self.arch.has(Feature::Stmatrix) && held.replica_bits() == 0;
        for Move { places, address, offset, transposed } in self.moves(to, held, matrices) {
            let elements: Vec<_> = places.into_iter().map(|place| registers[place]).collect();
            match transposed {
                Some(transposed) => {
                    let sources = [
                        vec![self.emitter.offset(address, offset)],
                        self.words(&elements, to.dtype),
                    ]
                    .concat();
                    self.emitter.emit(
                        TRUE,
                        Opcode::Matrix(Matrix::Stmatrix { transposed }),
                        Type::Bits(32),
                        &[],
                        &sources,
                    );
                }
                None => self.write(first, to.dtype, &elements, address, shared(offset)),
            }
        }
    }

    /// Elements as registers of at least 32 bits.
    pub fn words(&mut self, elements: &[Operand], dtype: DType) -> Vec<Operand> {
        let words = self.pack(elements, dtype.bits());
        let in_register = |word| match word {
            Operand::Immediate(_) => {
                self.emitter.compute(Opcode::Move, Type::Bits(dtype.bits().max(32)), &[word])
            }
            register => register,
        };
        words.into_iter().map(in_register).collect()
    }

    /// Cuts a spread into instructions: into matrices as far as it has them, if `matrices`, and the rest into vectors.
    fn moves(&mut self, tile: &SharedTile, spread: &Spread, matrices: bool) -> Vec<Move> {
        let size = tile.dtype.size();
        let threads = spread.threads.then(&tile.layout.offsets);
        let offsets: Vec<_> =
            spread.points.iter().map(|&point| tile.layout.offsets.apply(point)).collect();
        let mut moves = Vec::new();
        let mut place = 0;
        let suits = matrices && size <= 4 && tile.dtype != DType::Bool;
        while let Some((count, rows, transposed)) =
            matrix_rows(&threads, &offsets[place..], size).filter(|_| suits)
        {
            let (address, offset) = self.swizzled(tile.base, &rows, offsets[place]);
            moves.push(Move {
                places: (place..place + count).collect(),
                address,
                offset,
                transposed: Some(transposed),
            });
            place += count;
        }
        let mut rest: Vec<_> = (place..offsets.len()).collect();
        rest.sort_by_key(|&place| offsets[place]);
        while let Some(first) = rest.first().map(|&place| offsets[place]) {
            let is_vector = |&count: &usize| {
                (threads.support() | first).is_multiple_of((count * size) as u64)
                    && rest
                        .get(count - 1)
                        .is_some_and(|&last| offsets[last] == first + ((count - 1) * size) as u64)
            };
            let count = [16, 8, 4, 2]
                .into_iter()
                .filter(|count| count * size <= 16)
                .find(is_vector)
                .unwrap_or(1);
            let (address, offset) = self.swizzled(tile.base, &threads, first);
            moves.push(Move {
                places: rest.drain(..count).collect(),
                address,
                offset,
                transposed: None,
            });
        }
        moves
    }
}

/// If the first points are matrices: how many of them are, the offset of the row whose address each
/// thread gives, and whether they are transposed. All offsets are in bytes.
fn matrix_rows(
    threads: &LinearMap,
    offsets: &[u64],
    size: usize,
) -> Option<(usize, LinearMap, bool)> {
    let (lanes, warps) = threads.columns().split_at(LANE_BITS);
    let per_word = 4 / size.min(4);
    let apart = |place: usize| Some(offsets.first()? ^ offsets.get(place)?);
    let within: Vec<_> = (0..per_word.ilog2()).map(|bit| apart(1 << bit)).collect::<Option<_>>()?;
    let transposed = size == 2 && lanes[2..] == [2, 4, 8];
    let packed = within.iter().zip(0..).all(|(&offset, bit)| offset == (size as u64) << bit);
    let rows = match transposed {
        true => [within[0], lanes[0], lanes[1]],
        false => (lanes[..2] == [4, 8] && packed).then_some([lanes[2], lanes[3], lanes[4]])?,
    };
    [2, 1, 0].into_iter().find_map(|bits| {
        let mut matrices: Vec<_> =
            (0..bits).map(|bit| apart(per_word << bit)).collect::<Option<_>>()?;
        let linear = LinearMap::new([&within[..], &matrices].concat());
        let regular =
            linear.image().enumerate().all(|(place, offset)| apart(place) == Some(offset));
        matrices.resize(2, 0);
        let rows = LinearMap::new([&rows[..], &matrices, warps].concat());
        (regular && (rows.support() | offsets[0]).is_multiple_of(16)).then_some((
            per_word << bits,
            rows,
            transposed,
        ))
    })
}

fn shared(offset: usize) -> Memory {
    Memory { space: Space::Shared, offset: offset as i32 }
}
