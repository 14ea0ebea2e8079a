//! Evaluates a tape over a region of a tile, and shrinks the region until every node is affine on it.
//!
//! Two moves do that. A *cut* shortens a span, and leaves the rest of the region for later. A *fold*
//! splits a span in two, within a period and from one period to the next:
//!
//! ```text
//! i % 3 + 100 (i / 3), for i in 1..12      cut: 1..3      fold: 3 + a + 3 b, with a in 0..3, b in 0..3
//! ```
//!
//! Neither spoils the nodes that are already known, so each piece takes one pass over the tape.

use ninetooth_core::Result;
use ninetooth_core::limits::RANK;
use smallvec::SmallVec;

use super::Context;
use super::scalars::floor_div;
use super::tape::{Node, Tape};
use crate::cpu::transfer::DIMS;

/// The elements at `origin` plus any number of steps along each span.
#[derive(Clone, Copy)]
pub struct Region {
    pub origin: [u32; RANK],
    pub spans: [Span; DIMS],
}

/// A span with a count of 1 is free for a fold.
#[derive(Clone, Copy)]
pub struct Span {
    pub axis: u32,
    pub step: u32,
    pub count: u32,
}

/// A value at a region's origin, and what a step along each span adds to it.
#[derive(Clone, Copy, Default)]
pub struct Affine {
    pub value: i64,
    pub slopes: [i64; DIMS],
}

pub struct Cover {
    pub region: Region,
    /// What has been cut off. The last cut is nearest to the region.
    pending: SmallVec<[Region; 8]>,
    values: SmallVec<[Affine; 32]>,
    may_fold: bool,
}

impl Span {
    pub const FREE: Span = Span { axis: 0, step: 0, count: 1 };
}

impl Affine {
    fn flat(value: i64) -> Affine {
        Affine { value, slopes: [0; DIMS] }
    }

    /// `self + factor other`.
    #[inline(always)]
    fn plus(mut self, factor: i64, other: &Affine) -> Affine {
        self.value = self.value.wrapping_add(factor.wrapping_mul(other.value));
        for dim in 0..DIMS {
            self.slopes[dim] =
                self.slopes[dim].wrapping_add(factor.wrapping_mul(other.slopes[dim]));
        }
        self
    }
}

impl Cover {
    #[inline]
    pub fn new(region: Region, may_fold: bool) -> Cover {
        Cover { region, pending: SmallVec::new(), values: SmallVec::new(), may_fold }
    }

    /// Moves on to a region that was cut off, if there is one.
    #[inline]
    pub fn advance(&mut self) -> bool {
        self.pending.pop().map(|next| self.region = next).is_some()
    }

    /// The position over what is then left of the region, or `None` if a guard fails there.
    #[inline]
    pub fn evaluate(&mut self, tape: &Tape, context: &Context<'_>) -> Result<Option<Affine>> {
        self.values.clear();
        for node in &tape.nodes {
            let value = match *node {
                Node::Element(axis) => {
                    let mut element = Affine::flat(self.region.origin[axis].into());
                    for (slope, span) in element.slopes.iter_mut().zip(&self.region.spans) {
                        *slope = if span.axis as usize == axis { span.step.into() } else { 0 };
                    }
                    element
                }
                Node::Sum(constant, ref terms) => {
                    let mut sum = Affine::flat(context.get(constant));
                    for &(coefficient, term) in terms {
                        sum = sum.plus(context.get(coefficient), &self.values[term]);
                    }
                    sum
                }
                Node::Guard(tested) => match self.keep_sign(self.values[tested]) {
                    true => Affine::default(),
                    false => return Ok(None),
                },
                Node::Named(ref named) => {
                    let stride = |span: Span| named.strides.get(span.axis as usize).copied();
                    self.pin(self.region.spans.map(|span| stride(span).unwrap_or(0) as i64));
                    Affine::flat(context.element(named.slot, named.index(&self.region.origin))?)
                }
                Node::Product([a, b]) => {
                    let [a, b] = if self.is_flat(&self.values[a]) { [b, a] } else { [a, b] };
                    self.pin(self.values[b].slopes);
                    Affine::default().plus(self.values[b].value, &self.values[a])
                }
                Node::Quotient([dividend, divisor]) => self.quotient(dividend, divisor),
                Node::Remainder([dividend, divisor, quotient]) => {
                    let divisor = self.values[divisor].value.max(1);
                    self.values[dividend].plus(-divisor, &self.values[quotient])
                }
                Node::Min([a, b]) | Node::Max([a, b]) => {
                    let is_larger = self.keep_sign(self.values[a].plus(-1, &self.values[b]));
                    self.values[if is_larger == matches!(node, Node::Max(_)) { a } else { b }]
                }
            };
            self.values.push(value);
        }
        Ok(Some(self.values[tape.position]))
    }

    fn quotient(&mut self, dividend: usize, divisor: usize) -> Affine {
        self.pin(self.values[divisor].slopes);
        let divisor = self.values[divisor].value.max(1);
        let mut quotient = Affine::flat(floor_div(self.values[dividend].value, divisor));
        let rest = self.values[dividend].value.wrapping_sub(quotient.value.wrapping_mul(divisor));
        for dim in 0..DIMS {
            self.fold_at_period(dim, self.values[dividend].slopes[dim], divisor, rest);
        }
        // Whole periods in a slope pass to the quotient. What is left must stay within one period.
        let mut slopes = self.values[dividend].slopes;
        for (dim, slope) in slopes.iter_mut().enumerate() {
            if self.region.spans[dim].count > 1 && slope.unsigned_abs() >= divisor as u64 {
                quotient.slopes[dim] = slope.signum() * floor_div(slope.saturating_abs(), divisor);
                *slope -= quotient.slopes[dim] * divisor;
            }
        }
        self.confine(slopes, rest as u64, (divisor - 1 - rest) as u64);
        quotient
    }

    /// Folds a span that starts at the start of a period, and has at least two of them.
    #[inline]
    fn fold_at_period(&mut self, dim: usize, slope: i64, divisor: i64, rest: i64) {
        let span = self.region.spans[dim];
        let is_long = slope.saturating_mul(span.count.into()) / 2 >= divisor;
        if !(self.may_fold && rest < slope && slope < divisor && is_long) {
            return;
        }
        let period = floor_div(divisor, slope);
        let free = self.region.spans.iter().position(|span| span.count == 1);
        let Some(free) = free.filter(|_| period * slope == divisor) else { return };
        let periods = span.count / period as u32;
        self.cut(dim, periods * period as u32);
        self.region.spans[dim].count = period as u32;
        self.region.spans[free] = Span { step: span.step * period as u32, count: periods, ..span };
        for value in &mut self.values {
            value.slopes[free] = value.slopes[dim].wrapping_mul(period);
        }
    }

    /// Cuts the region to where a value stays on one side of 0, and says whether that is at least 0.
    #[inline]
    fn keep_sign(&mut self, Affine { value, slopes }: Affine) -> bool {
        match value >= 0 {
            true => self.confine(slopes, value as u64, u64::MAX),
            false => self.confine(slopes, u64::MAX, !value as u64),
        }
        value >= 0
    }

    /// Cuts the region to where a value with these slopes falls and rises by no more than so much.
    #[inline]
    fn confine(&mut self, slopes: [i64; DIMS], fall: u64, rise: u64) {
        let mut reaches = [0; DIMS];
        let mut totals = [0u64; 2];
        for dim in 0..DIMS {
            let steps = u64::from(self.region.spans[dim].count - 1);
            reaches[dim] = slopes[dim].unsigned_abs().saturating_mul(steps);
            let total = &mut totals[usize::from(slopes[dim] > 0)];
            *total = total.saturating_add(reaches[dim]);
        }
        if totals[0] <= fall && totals[1] <= rise {
            return;
        }
        // The spans that reach least come first, so that as many as possible stay whole.
        let mut room = [fall, rise];
        while let Some(dim) =
            (0..DIMS).filter(|&dim| reaches[dim] > 0).min_by_key(|&dim| reaches[dim])
        {
            let room = &mut room[usize::from(slopes[dim] > 0)];
            let mut reach = std::mem::take(&mut reaches[dim]);
            if reach > *room {
                let steps = *room / slopes[dim].unsigned_abs();
                self.cut(dim, steps as u32 + 1);
                reach = steps * slopes[dim].unsigned_abs();
            }
            *room -= reach;
        }
    }

    /// Cuts the region to where a value with these slopes does not change.
    #[inline]
    fn pin(&mut self, slopes: [i64; DIMS]) {
        for dim in (0..DIMS).rev().filter(|&dim| slopes[dim] != 0) {
            self.cut(dim, 1);
        }
    }

    fn is_flat(&self, value: &Affine) -> bool {
        (0..DIMS).all(|dim| value.slopes[dim] == 0 || self.region.spans[dim].count == 1)
    }

    #[inline]
    fn cut(&mut self, dim: usize, kept: u32) {
        let Span { axis, step, count } = self.region.spans[dim];
        if kept < count {
            let mut rest = self.region;
            rest.origin[axis as usize] += kept * step;
            rest.spans[dim].count = count - kept;
            self.pending.push(rest);
            self.region.spans[dim].count = kept;
        }
    }
}
