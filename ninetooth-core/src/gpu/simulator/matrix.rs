//! Executes tensor-core instructions, with fragments and descriptors as the PTX manual defines
//! them. It shares nothing with the layouts that the compiler derives, so that the two check each
//! other.

use super::shared::{Agent, SEVERAL, swizzle, wgmmas_of};
use super::thread::aligned;
use super::{Cluster, Warp};
use crate::element::DType;
use crate::gpu::thread::*;
use crate::{Result, ensure, error};

/// The `wgmma`s that a warp has issued and not yet waited for. Groups are numbered from 1.
#[derive(Default)]
pub struct InFlightWgmmas {
    committed_groups: u32,
    /// Whether there has been a `wgmma.fence` since the last commit.
    fenced: bool,
    /// The values that accumulator registers get once their group is waited for.
    accumulators: Vec<InFlight<Register>>,
    /// The registers of A operands, which must keep these values until then.
    operands: Vec<InFlight<Operand>>,
}

struct InFlight<R> {
    register: R,
    group: u32,
    /// The value in each lane.
    values: [u64; 32],
}

impl InFlightWgmmas {
    pub fn are_finished(&self) -> bool {
        self.accumulators.is_empty()
    }

    /// The group that the next commit will close.
    fn open_group(&self) -> u32 {
        self.committed_groups + 1
    }
}

/// An operand's values, indexed by M (for A) or N (for B), and then by K.
type OperandValues = Vec<Vec<f64>>;

impl Warp {
    /// Records the registers that hold the A operand of a `wgmma`.
    fn hold_operand(&mut self, registers: &[Operand]) -> Result<()> {
        for &register in registers {
            let mut values = [0; 32];
            for (value, thread) in values.iter_mut().zip(&self.threads) {
                *value = thread.read(register)?;
            }
            let group = self.wgmmas.open_group();
            self.wgmmas.operands.push(InFlight { register, group, values });
        }
        Ok(())
    }

    /// Computes a `wgmma` at once, but leaves its accumulator unreadable until it is waited for.
    fn start_wgmma(
        &mut self,
        accumulator: &[Register],
        operands: [&OperandValues; 2],
        dtype: DType,
        accumulates: bool,
    ) -> Result<()> {
        let group = self.wgmmas.open_group();
        let in_flight = &mut self.wgmmas.accumulators;
        for (index, &register) in accumulator.iter().enumerate() {
            let earlier = in_flight.iter().position(|earlier| earlier.register == register);
            let earlier = earlier.map(|position| in_flight.swap_remove(position).values);
            let mut values = [0; 32];
            for (lane, thread) in self.threads.iter_mut().enumerate() {
                let written = thread.take(register);
                ensure!(
                    written.is_none() || earlier.is_none(),
                    Internal,
                    "{register} is written while a `wgmma` is in flight"
                );
                let old = if accumulates {
                    written.or(earlier.map(|values| values[lane]))
                } else {
                    Some(0)
                };
                let old =
                    old.ok_or_else(|| error!(Internal, "{register} is read before it is written"))?;
                values[lane] = accumulate(old, operands, lane, index, dtype);
            }
            in_flight.push(InFlight { register, group, values });
        }
        Ok(())
    }

    /// Completes the `wgmma`s of all groups up to and including `last_group`.
    fn complete_wgmmas(&mut self, last_group: u32) -> Result<()> {
        for operand in self.wgmmas.operands.extract_if(.., |operand| operand.group <= last_group) {
            let mut lanes = self.threads.iter().zip(operand.values);
            let unchanged = lanes.all(|(thread, bits)| thread.read(operand.register) == Ok(bits));
            ensure!(unchanged, Internal, "an operand is written while its `wgmma` is in flight");
        }
        for result in self.wgmmas.accumulators.extract_if(.., |result| result.group <= last_group) {
            for (thread, bits) in self.threads.iter_mut().zip(result.values) {
                thread.write(result.register, bits);
            }
        }
        Ok(())
    }
}

impl Cluster<'_> {
    pub(super) fn matrix(
        &mut self,
        warp: usize,
        matrix: Matrix,
        instruction: &Instruction,
    ) -> Result<()> {
        let wgmmas = &mut self.warps[warp].wgmmas;
        match matrix {
            Matrix::Ldmatrix { transposed } | Matrix::Stmatrix { transposed } => {
                self.move_matrices(warp, instruction, transposed)?
            }
            Matrix::MmaSync(dtype) => self.mma_sync(warp, instruction, dtype)?,
            Matrix::Wgmma { operand_type, transposed, accumulates } => {
                ensure!(wgmmas.fenced, Internal, "no `wgmma.fence` comes before it");
                let [a, b] = self.wgmma_operands(warp, instruction, operand_type, transposed)?;
                self.warps[warp].start_wgmma(
                    &instruction.destinations,
                    [&a, &b],
                    operand_type,
                    accumulates,
                )?;
            }
            Matrix::WgmmaFence => wgmmas.fenced = true,
            Matrix::WgmmaCommit => {
                wgmmas.committed_groups += 1;
                wgmmas.fenced = false;
            }
            Matrix::WgmmaWait(groups_left) => {
                let last_group = wgmmas.committed_groups.saturating_sub(groups_left as u32);
                self.warps[warp].clock.see(wgmmas_of(warp), last_group);
                self.warps[warp].complete_wgmmas(last_group)?;
            }
        }
        Ok(())
    }

    fn mma_sync(&mut self, warp: usize, instruction: &Instruction, dtype: DType) -> Result<()> {
        let Instruction { destinations, sources, .. } = instruction;
        let (factors, addend) = sources.split_at(sources.len() - destinations.len());
        let (a, b) = factors.split_at(2 * factors.len() / 3);
        let [a, b] = [a, b].map(|words| self.register_operand(warp, words, dtype));
        let operands = [&a?, &b?];
        for (lane, thread) in self.warps[warp].threads.iter_mut().enumerate() {
            for (index, (&new, &old)) in destinations.iter().zip(addend).enumerate() {
                thread.write(new, accumulate(thread.read(old)?, operands, lane, index, dtype));
            }
        }
        Ok(())
    }

    /// Reads this warp's 16 rows of A, and all of B.
    fn wgmma_operands(
        &mut self,
        warp: usize,
        instruction: &Instruction,
        dtype: DType,
        transposed: [bool; 2],
    ) -> Result<[OperandValues; 2]> {
        let (a, b) = instruction.sources.split_at(instruction.sources.len() - 1);
        let a = if let &[descriptor] = a {
            let first_row = self.warps[warp].first_thread % 128 / 2;
            self.shared_operand(warp, descriptor, first_row..first_row + 16, dtype, transposed[0])?
        } else {
            self.warps[warp].hold_operand(a)?;
            self.register_operand(warp, a, dtype)?
        };
        let columns = 0..2 * instruction.destinations.len();
        Ok([a, self.shared_operand(warp, b[0], columns, dtype, transposed[1])?])
    }

    /// Executes `ldmatrix` or `stmatrix`.
    fn move_matrices(
        &mut self,
        warp: usize,
        instruction: &Instruction,
        transposed: bool,
    ) -> Result<()> {
        let Instruction { destinations, sources, .. } = instruction;
        for matrix in 0..destinations.len().max(sources.len() - 1) {
            for lane in 0..32 {
                let mut word = 0;
                for half in 0..2 {
                    let major = lane / 4;
                    let minor = 2 * (lane % 4) + half;
                    let (row, column) = if transposed { (minor, major) } else { (major, minor) };
                    let threads = &self.warps[warp].threads;
                    let address = aligned(threads[8 * matrix + row].read(sources[0])?, 16)?
                        + 2 * column as u64;
                    match sources.get(1 + matrix) {
                        Some(&source) => self.store(
                            warp,
                            lane,
                            Space::Shared,
                            address,
                            2,
                            threads[lane].read(source)? >> (16 * half),
                        )?,
                        None => {
                            word |= self.load(warp, lane, Space::Shared, address, 2)? << (16 * half)
                        }
                    }
                }
                if let Some(&register) = destinations.get(matrix) {
                    self.warps[warp].threads[lane].write(register, word);
                }
            }
        }
        Ok(())
    }

    /// Reads an operand from its fragments: four registers for A, or two for B.
    fn register_operand(
        &self,
        warp: usize,
        words: &[Operand],
        dtype: DType,
    ) -> Result<OperandValues> {
        // Each register of `f64` is one element, and has another 8 rows.
        let halves = if dtype == DType::F64 { words.len() } else { words.len() / 2 };
        let per_word = (4 / dtype.size()).max(1);
        let mut lines = vec![vec![0.0; 32 / dtype.size()]; 8 * halves];
        for (lane, thread) in self.warps[warp].threads.iter().enumerate() {
            for (index, &word) in words.iter().enumerate() {
                let line = &mut lines[lane / 4 + 8 * (index % halves)]
                    [(lane % 4 + 4 * (index / halves)) * per_word..];
                for (element, value) in (0..).zip(&mut line[..per_word]) {
                    *value = decode(thread.read(word)? >> (element * dtype.bits()), dtype);
                }
            }
        }
        Ok(lines)
    }

    /// Reads an operand from shared memory through its descriptor. `lines` are rows of A, or
    /// columns of B.
    fn shared_operand(
        &mut self,
        warp: usize,
        descriptor: Operand,
        lines: std::ops::Range<usize>,
        dtype: DType,
        transposed: bool,
    ) -> Result<OperandValues> {
        let this_warp = &self.warps[warp];
        let size = dtype.size() as u64;
        let bits = this_warp.threads[0].read(descriptor)?;
        let uniform = this_warp.threads.iter().all(|thread| thread.read(descriptor) == Ok(bits));
        let [start, leading, stride] = [0, 16, 32].map(|shift| (bits >> shift & 0x3fff) * 16);
        let row_bytes = 256 >> (bits >> 62);
        ensure!(
            uniform && row_bytes <= 128 && (size == 2 || !transposed),
            Internal,
            "{bits:#x} is not a valid descriptor of this operand"
        );
        let by = Agent {
            number: wgmmas_of(warp),
            time: this_warp.wgmmas.open_group(),
            lane: SEVERAL,
            asynchronous: true,
        };
        let mut element = |line: u64, k: u64| {
            let offset = match transposed {
                false => line / 8 * stride + line % 8 * row_bytes + k * size,
                true => {
                    line * size / row_bytes * leading
                        + line * size % row_bytes
                        + k / 8 * stride
                        + k % 8 * row_bytes
                }
            };
            let bits = self.shared[this_warp.block].read(
                swizzle(start + offset, row_bytes),
                size as usize,
                by,
                &this_warp.clock,
            )?;
            Ok(decode(bits, dtype))
        };
        lines.map(|line| (0..32 / size).map(|k| element(line as u64, k)).collect()).collect()
    }
}

/// The value of the element in the low bits. An `f32` is truncated to tf32.
fn decode(bits: u64, dtype: DType) -> f64 {
    let kept = if dtype == DType::F32 { 0xffff_e000 } else { u64::MAX >> (64 - dtype.bits()) };
    dtype.decode(bits & kept)
}

/// The new value of a lane's accumulator register number `index`.
fn accumulate(
    old: u64,
    [a, b]: [&OperandValues; 2],
    lane: usize,
    index: usize,
    dtype: DType,
) -> u64 {
    let row = lane / 4 + index / 2 % 2 * 8;
    let column = index / 4 * 8 + lane % 4 * 2 + index % 2;
    let product: f64 = a[row].iter().zip(&b[column]).map(|(a, b)| a * b).sum();
    match dtype {
        DType::I8 => (old as i32).wrapping_add(product as i32).cast_unsigned().into(),
        DType::F64 => (f64::from_bits(old) + product).to_bits(),
        _ => DType::F32.encode(DType::F32.decode(old) + product),
    }
}
