//! The vector loop of each element-wise operator, compiled for the best instructions at hand.
//!
//! A loop reads a chunk of each operand before it writes that chunk of the result, so the result may
//! be in an operand's memory.

use std::cell::Cell;

use bytemuck::Pod;
use ninetooth_core::element::arithmetic::{Executor, Lane, dispatch, dispatch_narrow};
use ninetooth_core::element::{DType, Operator};

use super::instructions::vectorised;
use super::memory::first_byte;
use super::view::{LANES, Shape, View};

/// Fills a tile from as many of three others as its operator takes.
pub type Loop = Box<dyn Fn(&View<'_>, &[View<'_>; 3], Shape) + Send + Sync>;

/// `dtype` is the last operand's.
pub fn for_operator(operator: Operator, dtype: DType) -> Option<Loop> {
    #[cfg(target_arch = "x86_64")]
    if let Some(conversion) = f16c::for_operator(operator, dtype) {
        return Some(conversion);
    }
    dispatch_narrow(operator, dtype, Loops).or_else(|| dispatch(operator, dtype, Loops))
}

/// A view whose chunks of `T` have been checked to lie within its slice.
#[derive(Clone, Copy)]
struct Cursor {
    first: *mut u8,
    pitch: usize,
    step: usize,
}

impl Cursor {
    #[inline]
    fn new(view: &View<'_>, size: usize, shape: Shape) -> Cursor {
        if size == 0 {
            return Cursor { first: first_byte(&[]), pitch: 0, step: 0 };
        }
        let last_row = shape.rows.saturating_sub(1).saturating_mul(view.pitch);
        let last_chunk = shape.chunks.saturating_sub(1).saturating_mul(view.step);
        let end = last_row.saturating_add(last_chunk).saturating_add(LANES * size);
        Cursor { first: first_byte(&view.bytes[..end]), pitch: view.pitch, step: view.step }
    }

    #[inline(always)]
    fn at<T, const N: usize>(self, row: usize, chunk: usize) -> *mut [T; N] {
        self.first.wrapping_add(row * self.pitch + chunk * self.step).cast()
    }
}

/// Checks the views, and merges their rows into one if each follows the last without a gap. `sizes`
/// are those of the elements, with 0 for an operand that is not used.
#[inline(never)]
fn cursors(
    out: &View<'_>,
    [a, b, c]: &[View<'_>; 3],
    sizes: [usize; 4],
    shape: Shape,
) -> ([Cursor; 4], Shape) {
    let cursors = [
        Cursor::new(out, sizes[0], shape),
        Cursor::new(a, sizes[1], shape),
        Cursor::new(b, sizes[2], shape),
        Cursor::new(c, sizes[3], shape),
    ];
    let is_gapless = |cursor: &Cursor| cursor.pitch == cursor.step.wrapping_mul(shape.chunks);
    match shape.rows > 1 && cursors.iter().all(is_gapless) {
        true => (cursors, Shape::new(1, shape.rows * shape.chunks)),
        false => (cursors, shape),
    }
}

/// Applies `f` to each chunk. An operand that is not used has the type `()`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn map_chunks<A: Pod, B: Pod, C: Pod, R: Pod>(
    out: &View<'_>,
    operands: &[View<'_>; 3],
    shape: Shape,
    f: impl Fn([A; LANES], [B; LANES], [C; LANES]) -> [R; LANES],
) {
    let sizes = [size_of::<R>(), size_of::<A>(), size_of::<B>(), size_of::<C>()];
    let (cursors, shape) = cursors(out, operands, sizes, shape);
    // SAFETY: the cursors were checked for this shape and these types.
    unsafe { run_chunks(cursors, shape, f) }
}

/// Applies `f` to `N` elements at a time.
///
/// # Safety
/// The cursors were checked for the shape and the types. If `N` is several chunks, those are side by side, and a
/// row has a multiple of that many.
#[inline(always)]
unsafe fn run_chunks<A: Pod, B: Pod, C: Pod, R: Pod, const N: usize>(
    [out, a, b, c]: [Cursor; 4],
    shape: Shape,
    f: impl Fn([A; N], [B; N], [C; N]) -> [R; N],
) {
    for row in 0..shape.rows {
        for chunk in (0..shape.chunks / (N / LANES)).map(|group| group * (N / LANES)) {
            // SAFETY: as the caller promises. Any bytes are a value of these types, and the bytes are cells.
            unsafe {
                let result = f(
                    a.at::<A, N>(row, chunk).read_unaligned(),
                    b.at::<B, N>(row, chunk).read_unaligned(),
                    c.at::<C, N>(row, chunk).read_unaligned(),
                );
                out.at::<R, N>(row, chunk).write_unaligned(result);
            }
        }
    }
}

/// Applies `f` to each element. A chunk of bytes fills only a quarter of a vector, so those go four at a time.
#[inline(always)]
fn map_elements<A: Pod, B: Pod, C: Pod, R: Pod>(
    out: &View<'_>,
    operands: &[View<'_>; 3],
    shape: Shape,
    f: impl Fn(A, B, C) -> R + Copy,
) {
    #[inline(always)]
    fn lanewise<A: Pod, B: Pod, C: Pod, R: Pod, const N: usize>(
        f: impl Fn(A, B, C) -> R,
    ) -> impl Fn([A; N], [B; N], [C; N]) -> [R; N] {
        #[inline(always)]
        move |a, b, c| {
            let mut result = [R::zeroed(); N];
            for lane in 0..N {
                result[lane] = f(a[lane], b[lane], c[lane]);
            }
            result
        }
    }
    let sizes = [size_of::<R>(), size_of::<A>(), size_of::<B>(), size_of::<C>()];
    let (cursors, shape) = cursors(out, operands, sizes, shape);
    let are_bytes =
        const { size_of::<R>() | size_of::<A>() | size_of::<B>() | size_of::<C>() == 1 };
    let is_dense = || cursors.iter().zip(sizes).all(|(cursor, size)| cursor.step == size * LANES);
    // SAFETY: the cursors were checked for this shape and these types, and the test is what four chunks need.
    unsafe {
        if are_bytes && shape.chunks.is_multiple_of(4) && is_dense() {
            run_chunks::<_, _, _, _, { 4 * LANES }>(cursors, shape, lanewise(f))
        } else {
            run_chunks::<_, _, _, _, LANES>(cursors, shape, lanewise(f))
        }
    }
}

fn element_wise<A: Pod, B: Pod, C: Pod, R: Pod>(
    f: impl Fn(A, B, C) -> R + Copy + Send + Sync + 'static,
) -> Loop {
    Box::new(move |out, operands, shape| {
        vectorised(
            #[inline(always)]
            || map_elements(out, operands, shape, f),
        );
    })
}

/// For each row, the least `u32` that `select(a == b, then, otherwise)` would give, where `a` and `b` are `f32`s.
pub fn least_where_equal(out: &[Cell<u32>], operands: &[View<'_>; 4], shape: Shape) {
    /// The chunks that are skipped at once, if none has an element that is equal.
    const GROUP: usize = 8;
    let [a, b, then, otherwise] = operands.each_ref().map(|view| Cursor::new(view, 4, shape));
    let can_skip = (a.step, b.step, otherwise.step) == (4 * LANES, 0, 0);
    vectorised(
        #[inline(always)]
        move || {
            for (row, out) in out[..shape.rows].iter().enumerate() {
                let mut least = [u32::MAX; LANES];
                let mut first = 0;
                while first < shape.chunks {
                    for chunk in first..shape.chunks.min(first + GROUP) {
                        // SAFETY: the cursors were checked for this shape, and any four bytes are a value of both types.
                        let ([a, b], [then, otherwise]) = unsafe {
                            (
                                [a, b].map(|it| it.at::<f32, LANES>(row, chunk).read_unaligned()),
                                [then, otherwise]
                                    .map(|it| it.at::<u32, LANES>(row, chunk).read_unaligned()),
                            )
                        };
                        for lane in 0..LANES {
                            let chosen =
                                if a[lane] == b[lane] { then[lane] } else { otherwise[lane] };
                            least[lane] = least[lane].min(chosen);
                        }
                    }
                    first += GROUP;
                    while can_skip && first + GROUP <= shape.chunks {
                        // SAFETY: likewise, for chunks that are side by side.
                        let (values, [wanted]) = unsafe {
                            (
                                a.at::<f32, { GROUP * LANES }>(row, first).read_unaligned(),
                                b.at::<f32, 1>(row, 0).read_unaligned(),
                            )
                        };
                        if values.iter().fold(false, |any, &value| any | (value == wanted)) {
                            break;
                        }
                        first += GROUP;
                    }
                }
                out.set(least.into_iter().fold(u32::MAX, u32::min));
            }
        },
    )
}

struct Loops;

impl Executor for Loops {
    type Output = Loop;

    fn ternary<A: Lane, B: Lane, C: Lane, R: Lane>(
        self,
        f: impl Fn(A, B, C) -> R + Copy + Send + Sync + 'static,
    ) -> Loop {
        element_wise(f)
    }

    fn binary<A: Lane, R: Lane>(
        self,
        f: impl Fn(A, A) -> R + Copy + Send + Sync + 'static,
    ) -> Loop {
        element_wise(
            #[inline(always)]
            move |a, b, ()| f(a, b),
        )
    }

    fn unary<A: Lane, R: Lane>(self, f: impl Fn(A) -> R + Copy + Send + Sync + 'static) -> Loop {
        element_wise(
            #[inline(always)]
            move |a, (), ()| f(a),
        )
    }
}

/// The hardware's conversions of `f16`, which the compiler does not find by itself.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::*;
    use crate::cpu::instructions::{InstructionSet, instruction_set};

    pub fn for_operator(operator: Operator, dtype: DType) -> Option<Loop> {
        let convert = match (operator, dtype) {
            _ if instruction_set() == InstructionSet::Baseline => return None,
            (Operator::Convert(DType::F32), DType::F16) => widen,
            (Operator::Convert(DType::F16), DType::F32) => narrow,
            _ => return None,
        };
        // SAFETY: every instruction set but the baseline has F16C.
        Some(Box::new(move |out, operands, shape| unsafe { convert(out, operands, shape) }))
    }

    #[target_feature(enable = "f16c")]
    fn widen(out: &View<'_>, operands: &[View<'_>; 3], shape: Shape) {
        map_chunks::<u16, (), (), f32>(out, operands, shape, |halves, _, _| {
            let [low, high]: [__m128i; 2] = cast(halves);
            cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        });
    }

    #[target_feature(enable = "f16c")]
    fn narrow(out: &View<'_>, operands: &[View<'_>; 3], shape: Shape) {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        map_chunks::<f32, (), (), u16>(out, operands, shape, |singles, _, _| {
            let [low, high]: [__m256; 2] = cast(singles);
            cast([_mm256_cvtps_ph::<NEAREST>(low), _mm256_cvtps_ph::<NEAREST>(high)])
        });
    }
}
