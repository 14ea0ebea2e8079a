//! One thread's interpreter.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use ninetooth_core::Result;
use ninetooth_core::element::{DType, Operator};
use smallvec::SmallVec;

use super::access::{self, Source, Tensor};
use super::frame::{Arena, Frame};
use super::routine::{Map, Move, Operand, Place, Routine, Step};
use super::view::{Form, LANES, Shape, Slot, View};
use super::walk::{Axis, Context, Plane, Whole, floor_div};
use super::{lines, loops, memory};
use crate::lock;

pub struct Worker<'a> {
    routine: &'a Routine,
    words: &'a [u64],
    contention: &'a Mutex<()>,
    grid: SmallVec<[i64; 4]>,
    context: Context<'a>,
}

impl<'a> Worker<'a> {
    pub fn new(
        routine: &'a Routine,
        words: &'a [u64],
        contention: &'a Mutex<()>,
        arena: &'a mut Arena,
    ) -> Result<Self> {
        let registers = routine.scalars.registers(words);
        let context = Context { registers, frame: Frame::new(arena, &routine.buffers) };
        let grid =
            routine.grid.iter().map(|axis| axis.extent.scalar(&context)).collect::<Result<_>>()?;
        let worker = Worker { routine, words, contention, grid, context };
        worker.run(&routine.prologue).map(|()| worker)
    }

    pub fn run_programs(&self, numbers: Range<u64>) -> Result<()> {
        for number in numbers {
            let mut rest = number as i64;
            for (axis, &extent) in self.routine.grid.iter().zip(&self.grid).rev() {
                let quotient = floor_div(rest, extent);
                self.context.registers[axis.index].set(rest - quotient * extent);
                rest = quotient;
            }
            self.run(&self.routine.body)?;
        }
        Ok(())
    }

    fn run(&self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.step(step))
    }

    fn step(&self, step: &Step) -> Result<()> {
        let context = &self.context;
        let frame = &context.frame;
        match step {
            Step::Constant(out, bits) => access::splat(context, out, *bits)?,
            Step::Word(out, word) => access::splat(context, out, self.words[*word])?,
            Step::Index(out, walk) => access::positions(context, out, walk)?,
            Step::Test(out, walk) => access::existence(context, out, walk)?,
            Step::Map(out, map) => self.map(out, map),
            Step::Single(out, function, [a, b, c]) => {
                frame.own(out);
                function(frame.word(out.index), frame.word(*a), frame.word(*b), frame.word(*c))
            }
            Step::Move(out, Move { source, copy }) => {
                if !self.take_over(out, source) {
                    copy(&frame.own(out), &[frame.view(source.slot.index); 3], out.shape);
                }
            }
            Step::Dot(out, [a, b], product, spare) => {
                let factors = [a, b].map(|factor| (factor, frame.view(factor.index)));
                product.add_to(frame.buffer(out.index), factors, frame.buffer(*spare))?
            }
            Step::Reduce(out, input, across, spare) => {
                let view = frame.view(input.index);
                across.reduce(frame.own(out).bytes, input, view, frame.buffer(*spare))?
            }
            Step::Scan(out, input, across, spare) => {
                let input = frame.view(input.index).bytes;
                across.scan(frame.own(out).bytes, out.size, input, frame.buffer(*spare))?
            }
            Step::LeastWhereEqual(out, operands) => {
                let views = operands.each_ref().map(|operand| frame.view(operand.index));
                let least = memory::typed(frame.own(out).bytes);
                loops::least_where_equal(least, &views, operands[0].shape)
            }
            Step::Sort(results, inputs, Axis { extent, stride }) => {
                let elements = inputs[0].elements;
                let inputs: SmallVec<[_; 2]> =
                    inputs.iter().map(|it| frame.view(it.index).bytes).collect();
                let results: SmallVec<[_; 2]> =
                    results.iter().map(|it| frame.own(it).bytes).collect();
                let blocks = (0..elements).step_by(extent * stride);
                let starts = blocks.flat_map(|block| block..block + stride);
                lines::sort(&results, &inputs, starts, (*extent, *stride));
            }
            Step::Remap(out, source, walk) => {
                access::gather(context, out, Source::Tile(frame.view(source.index).bytes), walk)?
            }
            Step::Load(out, place) => {
                let (tensor, _exclusive) = self.tensor(place);
                access::gather(context, out, Source::Tensor(tensor), &place.walk)?
            }
            Step::Store(value, place, producer) => self.store(value, place, producer.as_deref())?,
            Step::Atomic(out, atomic, place) => {
                let (tensor, _exclusive) = self.tensor(place);
                atomic.run(context, out, tensor, place.written(context))?
            }
            Step::For { counter, bounds, body } => {
                for index in bounds[0].scalar(context)?..bounds[1].scalar(context)? {
                    context.registers[*counter].set(index);
                    self.run(body)?;
                }
            }
            Step::While(condition, body) => {
                while self.is_true(condition) {
                    self.run(body)?;
                }
            }
            Step::If(condition, sides) => {
                self.run(&sides[usize::from(!self.is_true(condition))])?
            }
        }
        Ok(())
    }

    fn map(&self, out: &Slot, map: &Map) {
        let frame = &self.context.frame;
        if map.operator == Operator::Select && frame.view(map.operands[0].slot.index).is_uniform() {
            let chosen = if self.is_true(&map.operands[0].slot) { 1 } else { 2 };
            if self.take_over(out, &map.operands[chosen]) {
                return;
            }
        }
        let views @ [a, b, c] = &self.operand_views(map);
        // Operands that are all broadcast along an axis give a result that is too.
        let has_one_row = out.loosest >= Form::Pitched && a.pitch | b.pitch | c.pitch == 0;
        let has_one_chunk = out.loosest == Form::Broadcast && a.step | b.step | c.step == 0;
        if has_one_row || has_one_chunk {
            let rows = if has_one_row { 1 } else { out.shape.rows };
            let chunks = if has_one_chunk { 1 } else { out.shape.chunks };
            let chunk_bytes = LANES * out.size;
            let view = View {
                bytes: frame.buffer(out.index),
                pitch: if has_one_row { 0 } else { chunks * chunk_bytes },
                step: if has_one_chunk { 0 } else { chunk_bytes },
            };
            frame.set_view(out.index, view);
            return (map.vector_loop)(&view, views, Shape::new(rows, chunks));
        }
        // Writing over an operand keeps fewer lines in the cache.
        let is_all_true = |mask: &Slot| frame.view(mask.index).is_uniform() && self.is_true(mask);
        let spent = map.last_use_if.filter(|(mask, _)| is_all_true(mask)).map(|(_, buffer)| buffer);
        let is_reusable = |operand: &&Operand| {
            (operand.is_last_use || spent == Some(operand.slot.index))
                && operand.slot.size == out.size
                && frame.form(&operand.slot) == Form::Owned
        };
        if let Some(operand) = map.operands.iter().find(is_reusable) {
            frame.swap_buffers(out.index, operand.slot.index);
        }
        (map.vector_loop)(&frame.own(out), views, out.shape);
    }

    #[inline(always)]
    fn operand_views(&self, Map { operands: [a, b, c], .. }: &Map) -> [View<'a>; 3] {
        let frame = &self.context.frame;
        [frame.view(a.slot.index), frame.view(b.slot.index), frame.view(c.slot.index)]
    }

    /// Gives `out` the view of an operand without a copy, if that is allowed.
    fn take_over(&self, out: &Slot, Operand { slot, is_last_use }: &Operand) -> bool {
        let frame = &self.context.frame;
        let is_borrowed = frame.is_borrowed(slot.index);
        let is_allowed = (is_borrowed || *is_last_use) && frame.form(slot) <= out.loosest;
        if is_allowed {
            frame.set_view(out.index, frame.view(slot.index));
            if !is_borrowed {
                frame.swap_buffers(out.index, slot.index);
            }
        }
        is_allowed
    }

    fn store(&self, value: &Slot, place: &Place, mut producer: Option<&Step>) -> Result<()> {
        let context = &self.context;
        let (tensor, _exclusive) = self.tensor(place);
        if place.mask.is_some() || place.walk.is_pointwise() {
            producer.map(|step| self.step(step)).transpose()?;
            let tile = context.frame.view(value.index).bytes;
            return access::scatter(place.written(context), tensor, tile);
        }
        match place.walk.whole(context, value)? {
            Some(Whole::Missing) => return Ok(()),
            Some(Whole::Present(plane)) if value.elements == 1 => {
                let tile = context.frame.buffer(value.index);
                return tensor.set(plane.start, memory::get(tile, value.size, 0)?);
            }
            Some(Whole::Present(plane)) => {
                if let Some(step) = producer
                    && self.produce_in_place(step, value, tensor, plane)?
                {
                    return Ok(());
                }
            }
            None => {}
        }
        place.walk.for_each_piece(context, &mut |piece| {
            if !piece.exists {
                return Ok(());
            }
            if let Some(step) = producer.take() {
                if let Some(plane) = piece.as_plane(value)
                    && self.produce_in_place(step, value, tensor, plane)?
                {
                    return Ok(());
                }
                self.step(step)?;
            }
            tensor.write(piece, context.frame.view(value.index).bytes)
        })
    }

    /// Runs a step with a part of a tensor as its result, if its strides suit the step. No operand can be a view of that
    /// tensor, since it is written.
    fn produce_in_place(
        &self,
        step: &Step,
        out: &Slot,
        tensor: Tensor<'_>,
        plane: Plane,
    ) -> Result<bool> {
        let Some(target) = access::in_place(out, tensor.bytes, plane) else { return Ok(false) };
        let context = &self.context;
        let (source, walk) = match step {
            Step::Map(_, map) => {
                (map.vector_loop)(&target, &self.operand_views(map), out.shape);
                return Ok(true);
            }
            _ if target.pitch != out.columns() * out.size => return Ok(false),
            Step::Load(_, place) => (self.tensor(place).0.bytes, &place.walk),
            Step::Remap(_, source, walk) => (context.frame.view(source.index).bytes, walk),
            _ => return Ok(false),
        };
        access::gather_to(context, target.bytes, out.size, source, walk).map(|()| true)
    }

    /// A tensor's memory, and the lock that goes with it if programs may collide there.
    #[inline(always)]
    fn tensor(&self, place: &Place) -> (Tensor<'a>, Option<MutexGuard<'a, ()>>) {
        let usage = &self.routine.tensors[place.tensor];
        let words = &self.words[self.routine.arguments + 2 * place.tensor..];
        let size = usage.dtype.size();
        // SAFETY: a launch's words describe live tensors, and it holds the device's lock. Tracing has
        // proved that programs store to elements of their own, or the tensor counts as contended.
        let bytes = unsafe { memory::tensor(words[0], words[1] as usize * size) };
        let is_bool = usage.dtype == DType::Bool;
        let tensor = Tensor { bytes, size, is_bool, may_be_borrowed: usage.may_be_borrowed };
        (tensor, usage.contended.then(|| lock(self.contention)))
    }

    /// Whether the first element of a `bool` tile is true.
    fn is_true(&self, slot: &Slot) -> bool {
        self.context.frame.view(slot.index).bytes[0].get() != 0
    }
}
