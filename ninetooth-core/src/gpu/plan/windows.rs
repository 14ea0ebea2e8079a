//! Proves that a tile is a block of an im2col matrix, which TMA loads in its im2col mode.
//!
//! The tile's columns are channels of one tap of the filter, and its rows are pixels of the output, in order:
//!
//! ```text
//! x[pixel / across / down, step * (pixel / across % down) + tap, step * (pixel % across) + tap, channel]
//! ```
//!
//! TMA walks the pixels itself, within a bounding box that the tensor map has, and adds the tap to each.

use std::ops::RangeInclusive;

use super::tma::{Dimension, TMA_ALIGNMENT, TmaAccess};
use crate::ir::{Access, IndexWidth, Program, names_element};
use crate::layout::SwizzledLayout;
use crate::symbolic::{Binary, Expr, Node, Var};

/// The limits of `cuTensorMapEncodeIm2col`, and of the instruction, for two spatial dimensions.
const CORNERS: RangeInclusive<i64> = -128..=127;
const MAX_STEP: i64 = 8;
const MAX_TAP: i64 = 255;
const MAX_PIXELS: usize = 1024;

/// Its expressions are those of the tile's first row. They may name the element along the contiguous axis, and are to
/// be taken at the first of each panel.
pub struct Windows {
    /// Channels, width, height and images, each starting where the window of the first pixel does.
    pub access: TmaAccess,
    /// Along the width, and the height.
    pub traversals: [Traversal; 2],
}

pub struct Traversal {
    pub step: i64,
    /// Where the first window starts, and how far past the image's last pixel the last one does.
    pub lower_corner: i64,
    pub upper_corner: Expr,
    /// The offset within a window.
    pub tap: Expr,
}

impl Windows {
    /// TMA can make the load wherever the `conditions` of its `access` hold.
    pub fn of(
        program: &Program,
        access: &Access,
        layout: &SwizzledLayout,
        width: &IndexWidth,
    ) -> Option<Windows> {
        let storage = &program.tensors[access.tensor];
        let is_suitable = storage.shape.len() == 4
            && !program.is_indirect(access)
            && storage.alignment >= TMA_ALIGNMENT
            && layout.row_bytes >= TMA_ALIGNMENT
            && layout.rows().is_multiple_of(8)
            && layout.rows() <= MAX_PIXELS;
        is_suitable.then_some(())?;
        let [column, row] = [layout.inner, 1 - layout.inner].map(Var::Element);
        let dimension = |axis: usize| Dimension {
            start: access.coordinates[axis].clone(),
            size: storage.shape[axis].clone(),
            stride: &storage.strides[axis] * storage.dtype.size() as i64,
        };
        let mut dimensions: Vec<_> = (0..4).rev().map(dimension).collect();
        let channels = dimensions.iter().position(|dimension| {
            dimension.start.mentions(|var| var == column)
                && dimension.stride.is(storage.dtype.size() as i64)
        })?;
        dimensions[..=channels].rotate_right(1);
        let mut tma = TmaAccess {
            tensor: access.tensor,
            dimensions,
            conditions: Vec::new(),
            is_ragged: false,
        };
        keep_to_one_tap(&mut tma, column, layout.columns() as i64)?;

        let (pixel, across) = remainder_in(&tma.dimensions[1].start, row)?;
        pixel.linear_in(row).filter(|(slope, rest)| slope.is(1) && !names_element(rest))?;
        tma.conditions.push(pixel.clone());
        let mut pixels = None;
        for guard in &access.guards {
            if tma.absorb_guard(guard) {
                continue;
            }
            match guard.linear_in(column).filter(|(slope, _)| slope.is(-1)) {
                Some((_, rest)) => tma.conditions.push(-(rest + 1).modulo(layout.columns() as i64)),
                None => pixels.replace(guard + &pixel + 1).is_none().then_some(())?,
            }
            tma.conditions.push(guard.clone());
        }
        let traversals = traversals(&mut tma, row, [pixel, across], pixels)?;

        for dimension in &mut tma.dimensions {
            tma.conditions.push(&dimension.size - 1);
            dimension.size = dimension.size.maximum(1);
            dimension.start = dimension.start.with(row, &0.into());
        }
        tma.conditions.iter_mut().for_each(|condition| *condition = condition.with(row, &0.into()));
        tma.conditions.retain(|condition| !condition.is_non_negative());
        let is_aligned = |Dimension { stride, .. }: &Dimension| {
            stride.is_multiple_of(TMA_ALIGNMENT as i64) && !stride.is(0)
        };
        (tma.dimensions[1..].iter().all(is_aligned) && tma.is_narrow(width))
            .then_some(Windows { access: tma, traversals })
    }
}

/// The numerator and the divisor of a remainder that depends on a variable, among the factors of an expression.
fn remainder_in(expr: &Expr, var: Var) -> Option<(Expr, Expr)> {
    expr.terms().iter().flat_map(|term| &term.factors).find_map(|atom| match atom.node() {
        Node::Binary(Binary::Rem, numerator, divisor)
            if numerator.mentions(|other| other == var) && divisor.is_host() =>
        {
            Some((numerator.clone(), divisor.clone()))
        }
        _ => None,
    })
}

/// Checks that the columns of a panel differ only in their channel, under the conditions that it adds.
fn keep_to_one_tap(tma: &mut TmaAccess, column: Var, columns: i64) -> Option<()> {
    let mut starts: Vec<_> =
        tma.dimensions.iter().map(|dimension| dimension.start.clone()).collect();
    let mut channel = column;
    if let Some((position, channels)) = remainder_in(&starts[0], column) {
        let (_, first) = position
            .linear_in(column)
            .filter(|(slope, first)| slope.is(1) && first.is_multiple_of(columns))?;
        channel = Var::Local(1);
        let in_taps = Expr::index(Var::Local(0), i64::from(i32::MAX)) * &channels
            + Expr::index(channel, &channels)
            - first;
        starts.iter_mut().for_each(|start| *start = start.with(column, &in_taps));
        tma.conditions.push(-channels.modulo(columns));
    }
    let (slope, first) = starts[0].linear_in(channel)?;
    let alignment = TMA_ALIGNMENT as i64 / tma.dimensions[0].stride.offset();
    let is_one_tap = starts[1..].iter().all(|start| !start.mentions(|var| var == channel));
    (slope.is(1) && !names_element(&first) && first.is_multiple_of(alignment) && is_one_tap)
        .then_some(())
}

/// Takes the taps out of the width's and the height's coordinates. A guard may end the rows after so many `pixels`.
fn traversals(
    tma: &mut TmaAccess,
    row: Var,
    [pixel, across]: [Expr; 2],
    pixels: Option<Expr>,
) -> Option<[Traversal; 2]> {
    pixels.iter().all(Expr::is_host).then_some(())?;
    let [_, _, height, images] = &tma.dimensions[..] else { return None };
    let line = pixel.floor_div(&across);
    let (down, y) = match remainder_in(&height.start, row) {
        Some((_, down)) => (down.clone(), line.modulo(down)),
        None if height.start.mentions(|var| var == row) => {
            (pixels.as_ref()?.ceil_div(&across).maximum(1), line.clone())
        }
        None => (1.into(), 0.into()),
    };
    let is_one_image = images.start.is(0) && images.size.is(1) && pixels.is_some();
    (is_one_image || images.start == line.floor_div(&down) && y != line).then_some(())?;
    // TMA ends the rows with the last image.
    tma.conditions.extend(pixels.map(|pixels| pixels.equals(&images.size * &down * &across)));

    let mut along = |place: usize, index: Expr, count: Expr| {
        let Dimension { start, size, .. } = &mut tma.dimensions[place];
        let step =
            (1..=MAX_STEP).find(|&step| !(&*start - &index * step).mentions(|var| var == row))?;
        let offset = &*start - &index * step;
        let lower_corner = Some(offset.range().low).filter(|low| CORNERS.contains(low))?;
        let last = (count - 1) * step + lower_corner - &*size + 1;
        let upper_corner = last.bounded(*CORNERS.start(), *CORNERS.end());
        *start = index * step + lower_corner;
        let tap = offset - lower_corner;
        tma.conditions.extend([last.equals(&upper_corner), -&tap + MAX_TAP]);
        Some(Traversal { step, lower_corner, upper_corner, tap })
    };
    Some([along(1, pixel.modulo(&across), across.maximum(1))?, along(2, y, down.maximum(1))?])
}
