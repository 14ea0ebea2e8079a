//! Fills tiles by walking index maps, and moves pieces between tiles and tensors.
//!
//! A tile that is one piece may need no copy, since it can be a view of its tensor, or only a small
//! one, since it repeats a row, a column or an element.

use std::cell::Cell;

use bytemuck::Pod;
use ninetooth_core::Result;

use super::instructions::vectorised;
use super::memory::{self, Bytes};
use super::transfer::{Dim, Side, transfer};
use super::view::{Form, LANES, Slot, View};
use super::walk::{Context, Piece, Plane, Walk, Whole};

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub bytes: Bytes<'a>,
    pub size: usize,
    /// Whether each byte becomes 0 or 1 on its way in or out. Scratch may hold any bytes, and a borrowed
    /// `[bool]` must never get another value.
    pub is_bool: bool,
    pub may_be_borrowed: bool,
}

/// What a load or a remap reads.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Tensor(Tensor<'a>),
    Tile(Bytes<'a>),
}

/// The elements of a store or an atomic that its guards and its mask let through.
#[derive(Clone, Copy)]
pub struct Written<'p, 'a> {
    pub walk: &'p Walk,
    pub context: &'p Context<'a>,
    pub mask: Option<Bytes<'a>>,
}

impl Tensor<'_> {
    pub fn get(&self, position: i64) -> Result<u64> {
        memory::get(self.bytes, self.size, position).map(|bits| self.normalised(bits))
    }

    pub fn set(&self, position: i64, bits: u64) -> Result<()> {
        memory::set(self.bytes, self.size, position, self.normalised(bits))
    }

    fn normalised(&self, bits: u64) -> u64 {
        if self.is_bool { u64::from(bits != 0) } else { bits }
    }

    /// Stores a piece of a packed tile.
    pub fn write(&self, piece: &Piece, tile: Bytes<'_>) -> Result<()> {
        if self.is_bool {
            let reach: i64 = piece.dims.iter().map(|dim| dim.to * (dim.count as i64 - 1)).sum();
            normalise(&tile[piece.first as usize..=(piece.first + reach) as usize]);
        }
        let dims = piece.dims.map(|dim| Dim { to: dim.from, from: dim.to, ..dim });
        transfer(self.size, Side(self.bytes, piece.start), Side(tile, piece.first), dims)
    }
}

impl Written<'_, '_> {
    /// Visits the index and the position of each.
    #[inline]
    pub fn for_each(self, mut visit: impl FnMut(i64, i64) -> Result<()>) -> Result<()> {
        self.walk.for_each_element(self.context, |index, position| {
            let is_chosen = self.mask.is_none_or(|mask| mask[index as usize].get() != 0);
            position.filter(|_| is_chosen).map_or(Ok(()), |position| visit(index, position))
        })
    }
}

/// Calls a function with the unsigned type that has so many bytes as its first generic argument.
macro_rules! by_size {
    ($size:expr, $function:ident($($argument:expr),*)) => {
        match $size {
            8 => $function::<u64>($($argument),*),
            4 => $function::<u32>($($argument),*),
            2 => $function::<u16>($($argument),*),
            _ => $function::<u8>($($argument),*),
        }
    };
}

/// Stores a packed tile whose elements are masked, or have indices of their own.
pub fn scatter(written: Written<'_, '_>, tensor: Tensor<'_>, tile: Bytes<'_>) -> Result<()> {
    fn typed_scatter<T: Pod>(written: Written<'_, '_>, memory: [Bytes<'_>; 2]) -> Result<()> {
        let [tensor, tile] = memory.map(memory::typed::<T>);
        let store = |index, position| {
            element(tensor, position)?.set(element(tile, index)?.get());
            Ok(())
        };
        let Some(indexed) = written.walk.indexed().filter(|_| written.mask.is_none()) else {
            return written.for_each(store);
        };
        indexed.for_each_line(written.context, |line| match line.as_run() {
            Some(None) => Ok(()),
            Some(Some(start)) => copy_run(tensor, start, tile, line.first, line.count),
            None => line.for_each(|index, at| at.map_or(Ok(()), |at| store(index, at))),
        })
    }
    match tensor.is_bool {
        true => {
            written.for_each(|index, position| tensor.set(position, memory::get(tile, 1, index)?))
        }
        false => by_size!(tensor.size, typed_scatter(written, [tensor.bytes, tile])),
    }
}

#[inline(always)]
pub fn element<T>(elements: &[Cell<T>], index: i64) -> Result<&Cell<T>> {
    elements.get(index as usize).ok_or_else(|| memory::outside(elements.len(), index, index))
}

#[inline(always)]
fn run<T>(elements: &[Cell<T>], first: i64, count: usize) -> Result<&[Cell<T>]> {
    let run = elements.get(first as usize..).and_then(|rest| rest.get(..count));
    run.ok_or_else(|| {
        memory::outside(elements.len(), first, first.saturating_add(count as i64 - 1))
    })
}

#[inline(always)]
fn copy_run<T: Pod>(
    to: &[Cell<T>],
    to_first: i64,
    from: &[Cell<T>],
    from_first: i64,
    count: usize,
) -> Result<()> {
    memory::copy_cells(run(to, to_first, count)?, run(from, from_first, count)?);
    Ok(())
}

fn normalise(booleans: Bytes<'_>) {
    booleans.iter().for_each(|byte| byte.set(u8::from(byte.get() != 0)));
}

/// Makes each element the source's at its position, or 0 if it does not exist.
#[inline]
pub fn gather<'a>(
    context: &Context<'a>,
    out: &Slot,
    source: Source<'a>,
    walk: &Walk,
) -> Result<()> {
    let (bytes, may_be_borrowed, is_bool) = match source {
        Source::Tensor(tensor) => (tensor.bytes, tensor.may_be_borrowed, tensor.is_bool),
        Source::Tile(bytes) => (bytes, false, false),
    };
    match walk.whole(context, out)? {
        Some(Whole::Missing) => return splat(context, out, 0),
        Some(Whole::Present(plane)) if plane.is_uniform() => {
            let bits = memory::get(bytes, out.size, plane.start)?;
            return splat(context, out, if is_bool { u64::from(bits != 0) } else { bits });
        }
        Some(Whole::Present(plane)) if may_be_borrowed && borrow(context, out, bytes, plane) => {
            return Ok(());
        }
        _ => {}
    }
    let buffer = context.frame.own(out).bytes;
    if walk.is_pointwise() {
        gather_to(context, buffer, out.size, bytes, walk)?;
    } else {
        walk.for_each_piece(context, &mut |piece| {
            if may_be_borrowed
                && let Some(plane) = piece.as_plane(out)
                && borrow(context, out, bytes, plane)
            {
                return Ok(());
            }
            read(&without_repeats(context, out, piece), buffer, out.size, bytes)
        })?;
    }
    if is_bool {
        normalise(buffer);
    }
    Ok(())
}

/// Makes a tile a view of a tensor, if the tile's readers accept that view.
#[inline(always)]
fn borrow<'a>(context: &Context<'a>, out: &Slot, tensor: Bytes<'a>, plane: Plane) -> bool {
    let Some(view) = in_place(out, tensor, plane) else { return false };
    let is_packed = view.pitch == out.columns() * out.size;
    let is_accepted = out.loosest >= if is_packed { Form::Packed } else { Form::Pitched };
    if is_accepted {
        context.frame.set_view(out.index, view);
    }
    is_accepted
}

/// As [`gather`], into any packed memory.
pub fn gather_to(
    context: &Context<'_>,
    tile: Bytes<'_>,
    size: usize,
    source: Bytes<'_>,
    walk: &Walk,
) -> Result<()> {
    if !walk.is_pointwise() {
        return walk.for_each_piece(context, &mut |piece| read(piece, tile, size, source));
    }
    by_size!(size, gather_elements(context, [tile, source], walk))
}

fn gather_elements<T: Pod>(
    context: &Context<'_>,
    memory: [Bytes<'_>; 2],
    walk: &Walk,
) -> Result<()> {
    let [tile, source] = memory.map(memory::typed::<T>);
    let load = |index, position: Option<i64>| {
        let value = position.map_or(Ok(T::zeroed()), |at| element(source, at).map(Cell::get))?;
        element(tile, index).map(|element| element.set(value))
    };
    let Some(indexed) = walk.indexed() else { return walk.for_each_element(context, load) };
    indexed.for_each_line(
        context,
        #[inline(always)]
        |line| match line.as_run() {
            Some(Some(start)) => copy_run(tile, line.first, source, start, line.count),
            Some(None) => run(tile, line.first, line.count)
                .map(|run| run.iter().for_each(|it| it.set(T::zeroed()))),
            None => match line.as_gather() {
                Some(positions) => {
                    gather_line(run(tile, line.first, line.count)?, source, positions)
                }
                None => line.for_each(load),
            },
        },
    )
}

#[inline(never)]
fn gather_line<T: Pod>(
    line: &[Cell<T>],
    source: &[Cell<T>],
    positions: impl Iterator<Item = Option<i64>>,
) -> Result<()> {
    for (out, position) in line.iter().zip(positions) {
        out.set(position.map_or(Ok(T::zeroed()), |at| element(source, at).map(Cell::get))?);
    }
    Ok(())
}

/// Makes each element of an `i64` tile its position.
pub fn positions(context: &Context<'_>, out: &Slot, walk: &Walk) -> Result<()> {
    if let Some(Whole::Present(plane)) = walk.whole(context, out)?
        && plane.is_uniform()
    {
        return splat(context, out, plane.start as u64);
    }
    let buffer = context.frame.own(out).bytes;
    let set = |index, position: i64| memory::set(buffer, 8, index, position as u64);
    match walk.is_pointwise() {
        true => walk.for_each_element(context, |index, position| set(index, position.unwrap_or(0))),
        false => walk.for_each_piece(context, &mut |piece| {
            let piece = without_repeats(context, out, piece);
            let Dim { count, to, from } = piece.dims[0];
            if to != 1 {
                return piece.for_each_element(set);
            }
            piece.for_each_line(|first, start| {
                let line = run(memory::typed::<i64>(buffer), first, count)?;
                vectorised(
                    #[inline(always)]
                    || {
                        let mut position = start;
                        for element in line {
                            element.set(position);
                            position = position.wrapping_add(from);
                        }
                    },
                );
                Ok(())
            })
        }),
    }
}

/// Makes each element of a `bool` tile say whether it exists.
pub fn existence(context: &Context<'_>, out: &Slot, walk: &Walk) -> Result<()> {
    if let Some(whole) = walk.whole(context, out)? {
        return splat(context, out, matches!(whole, Whole::Present(_)).into());
    }
    // The position of a test is always 0.
    let truth = [Cell::new(1)];
    let buffer = context.frame.own(out).bytes;
    match walk.indexed() {
        Some(indexed) => indexed.for_each_line(context, |line| {
            let Some(positions) = line.as_gather() else {
                return line.for_each(|index, at| {
                    element(buffer, index).map(|it| it.set(at.is_some().into()))
                });
            };
            let tests = run(buffer, line.first, line.count)?.iter().zip(positions);
            vectorised(
                #[inline(always)]
                || tests.for_each(|(test, at)| test.set(at.is_some().into())),
            );
            Ok(())
        }),
        None if walk.is_pointwise() => gather_to(context, buffer, 1, &truth, walk),
        None => walk.for_each_piece(context, &mut |piece| {
            read(&without_repeats(context, out, piece), buffer, 1, &truth)
        }),
    }
}

/// Gives every element the same bits.
pub fn splat(context: &Context<'_>, out: &Slot, bits: u64) -> Result<()> {
    fn repeat_first<T: Pod>(buffer: Bytes<'_>) {
        let chunk = &memory::typed::<T>(buffer)[..LANES];
        let first = chunk[0].get();
        chunk.iter().for_each(|element| element.set(first));
    }
    let buffer = context.frame.own(out).bytes;
    memory::set(buffer, out.size, 0, bits)?;
    if out.elements == 1 {
        return Ok(());
    }
    if out.loosest == Form::Broadcast {
        by_size!(out.size, repeat_first(buffer));
        context.frame.set_view(out.index, View { bytes: buffer, pitch: 0, step: 0 });
        return Ok(());
    }
    let element = [const { Cell::new(0) }; 8];
    memory::set(&element, out.size, 0, bits)?;
    let dims = [Dim::new(out.elements, 1, 0), Dim::UNIT, Dim::UNIT, Dim::UNIT];
    let piece = Piece { first: 0, start: 0, dims, exists: true };
    read(&without_repeats(context, out, &piece), buffer, out.size, &element)
}

/// A part of a tensor as a view, if it has contiguous rows of whole chunks.
#[inline]
pub fn in_place<'a>(slot: &Slot, tensor: Bytes<'a>, plane: Plane) -> Option<View<'a>> {
    let Plane { start, down, along } = plane;
    if along != 1 || down < 0 || !slot.elements.is_multiple_of(LANES) {
        return None;
    }
    let pitch = down as usize;
    let first = usize::try_from(start).ok()?;
    let end = (slot.shape.rows - 1).checked_mul(pitch)?.checked_add(first + slot.columns())?;
    let bytes = tensor.get(first.checked_mul(slot.size)?..end.checked_mul(slot.size)?)?;
    Some(View::pitched(bytes, slot.size, pitch))
}

fn read(piece: &Piece, tile: Bytes<'_>, size: usize, source: Bytes<'_>) -> Result<()> {
    let zero = [const { Cell::new(0) }; 8];
    let source = if piece.exists { source } else { &zero };
    transfer(size, Side(tile, piece.first), Side(source, piece.start), piece.dims)
}

/// If a piece is the whole tile and repeats itself in a way that the tile's readers accept, this gives
/// the slot a broadcast view, and returns the part to fill. Otherwise it returns the piece.
fn without_repeats(context: &Context<'_>, out: &Slot, piece: &Piece) -> Piece {
    let is_worthwhile = out.loosest >= Form::Pitched && out.elements > 1;
    let Some(Plane { down, along, .. }) = is_worthwhile.then(|| piece.as_plane(out)).flatten()
    else {
        return *piece;
    };
    let has_one_row = down == 0;
    let has_one_chunk = along == 0 && out.loosest == Form::Broadcast;
    if !has_one_row && !has_one_chunk {
        return *piece;
    }
    let rows = if has_one_row { 1 } else { out.shape.rows };
    let columns = if has_one_chunk { LANES } else { out.columns().min(out.elements) };
    let view = View {
        bytes: context.frame.buffer(out.index),
        pitch: if has_one_row { 0 } else { columns * out.size },
        step: if has_one_chunk { 0 } else { LANES * out.size },
    };
    context.frame.set_view(out.index, view);
    let dims = [
        Dim { count: columns, to: 1, from: along },
        Dim { count: rows, to: columns as i64, from: down },
        Dim::UNIT,
        Dim::UNIT,
    ];
    Piece { dims, ..*piece }
}
