//! Atomics, which the lock of a contended tensor turns into plain updates.

use bytemuck::Pod;
use ninetooth_core::element::{DType, arithmetic};
use ninetooth_core::ir::AtomicOp;
use ninetooth_core::{Result, error};

use super::access::{Tensor, Written, element};
use super::memory::{self, Bytes, typed};
use super::view::Slot;
use super::walk::Context;

pub struct Atomic {
    pub op: AtomicOp,
    pub dtype: DType,
    pub operands: Vec<Slot>,
    /// Whether anything reads the old values.
    pub is_read: bool,
}

impl Atomic {
    pub fn run(
        &self,
        context: &Context<'_>,
        out: &Slot,
        tensor: Tensor<'_>,
        written: Written<'_, '_>,
    ) -> Result<()> {
        let Atomic { op, dtype, ref operands, is_read } = *self;
        let frame = &context.frame;
        let [first, last] = [0, operands.len() - 1].map(|at| frame.view(operands[at].index).bytes);
        if op == AtomicOp::Add && !is_read {
            let memory = [tensor.bytes, first];
            match dtype {
                DType::F32 => return add(written, memory, |a: f32, b| a + b),
                DType::F64 => return add(written, memory, |a: f64, b| a + b),
                DType::I32 | DType::U32 => return add(written, memory, u32::wrapping_add),
                DType::I64 | DType::U64 => return add(written, memory, u64::wrapping_add),
                _ => {}
            }
        }
        let olds = frame.own(out).bytes;
        olds.iter().for_each(|byte| byte.set(0));
        written.for_each(|index, position| {
            let old = tensor.get(position)?;
            memory::set(olds, out.size, index, old)?;
            let operands =
                [memory::get(first, out.size, index)?, memory::get(last, out.size, index)?];
            let new = updated(op, dtype, old, operands)
                .ok_or_else(|| error!(Internal, "no {op:?} on {dtype}"))?;
            tensor.set(position, new)
        })
    }
}

fn add<T: Pod>(
    written: Written<'_, '_>,
    memory: [Bytes<'_>; 2],
    plus: impl Fn(T, T) -> T,
) -> Result<()> {
    let [tensor, terms] = memory.map(typed::<T>);
    written.for_each(|index, position| {
        let sum = element(tensor, position)?;
        sum.set(plus(sum.get(), element(terms, index)?.get()));
        Ok(())
    })
}

/// What an atomic leaves in an element.
fn updated(op: AtomicOp, dtype: DType, old: u64, [first, last]: [u64; 2]) -> Option<u64> {
    match op {
        AtomicOp::CompareAndSwap => Some(if old == first { last } else { old }),
        AtomicOp::Exchange => Some(first),
        AtomicOp::And => Some(old & first),
        AtomicOp::Or => Some(old | first),
        AtomicOp::Xor => Some(old ^ first),
        AtomicOp::Add | AtomicOp::Min | AtomicOp::Max => {
            arithmetic::fold(op.operator()?, dtype, &[old, first])
        }
    }
}
