//! The loop that all attention kernels share: a softmax that is computed a block of keys at a time.

use std::f64::consts::LOG2_E;

use crate::DType;
use crate::prelude::*;
use crate::traits::Size;

/// The core of every attention kernel, for a tile of queries and the blocks `first..end` of keys and values.
///
/// `adjust` gets each block's unscaled scores and its number, and may change them or `keep` only some.
/// They may be any finite numbers, or `-inf`. The result is the weighted mean of the values (0 for a
/// query that has no key), and the base-2 logarithm of the sum of the weights.
///
/// ```
/// # use ninetooth::prelude::*;
/// #[kernel]
/// fn attention(
///     #[shape(batch, heads, seq, dim)] q: &Tensor<f32>,
///     #[shape(batch, heads, seq, dim)] k: &Tensor<f32>,
///     #[shape(batch, heads, seq, dim)] v: &Tensor<f32>,
///     scale: f32,
///     #[shape(batch, heads, seq, dim)] out: &mut Tensor<f32>,
/// ) {
///     apply(arrange::attention_blocks(q, k, v, out), |q, k, v, out| {
///         let blocks = (0, k.size(0));
///         let (mean, _) = ninetooth::ops::attend(q.load(), (k, v), blocks, scale, |scores, _| scores);
///         out.store(mean);
///     });
/// }
///
/// # let device = Device::best()?;
/// let q = Tensor::zeros(&device, [1, 1, 2, 1])?;
/// let v = Tensor::from_slice(&device, [1, 1, 2, 1], &[2.0, 6.0])?;
/// let mut out = Tensor::empty(&device, [1, 1, 2, 1])?;
/// attention(&q, &q, &v, 1.0, &mut out)?;
/// assert!(out.to_vec()?.iter().all(|mean| (mean - 4.0).abs() < 1e-5));
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[track_caller]
pub fn attend<T: Float>(
    q: Tile<T>,
    (k, v): (View<T>, View<T>),
    (first, end): (impl Size, impl Size),
    scale: Tile<T::Acc>,
    adjust: impl Fn(Tile<T::Acc>, Sym) -> Tile<T::Acc> + Sync,
) -> (Tile<T::Acc>, Tile<T::Acc>) {
    let scale = Scale::new(scale, false);
    let Attended { mean, maximum, total } = online_softmax(q, (k, v), (first, end), scale, adjust);
    (mean, maximum * scale.base_2 + total.log2())
}

/// Each query's result over a range of keys.
pub(super) struct Attended<T: Element> {
    /// The weighted mean of the values.
    pub mean: Tile<T>,
    /// The largest unscaled score. It is finite even if there was no key.
    pub maximum: Tile<T>,
    /// The sum of the weights. It is kept apart from the maximum, because a log-sum-exp would lose
    /// it where the maximum is large.
    pub total: Tile<T>,
}

impl<T: Float> Attended<T> {
    /// The mean if one more key had this scaled score, and a value of zeros.
    pub fn beside_sink(self, sink: Tile<T>, scale: Scale<T>) -> Tile<T> {
        let weight = (sink * LOG2_E - self.maximum * scale.factor(self.maximum)).exp2();
        self.mean * select(self.total.eq(0.0), 0.0, self.total / (self.total + weight))
    }
}

/// As [`attend`], for keys and values of any type. A key's weight is `exp2(score * factor - shift)`, where `shift` is the rounded product
/// of the factor and the largest score so far. Subtracting that score first would take one more
/// instruction for each key, and 5 to 8% more time.
#[application]
pub(super) fn online_softmax<T: Float, C: Number>(
    q: Tile<T>,
    (k, v): (View<C>, View<C>),
    (first, end): (impl Size, impl Size),
    scale: Scale<T::Acc>,
    adjust: impl Fn(Tile<T::Acc>, Sym) -> Tile<T::Acc> + Sync,
) -> Attended<T::Acc> {
    let q = q.or(0.0);
    // The initial maximum is finite, so that subtracting it from scores of `-inf` gives no NaN.
    let lowest = if T::DTYPE == DType::F64 { f64::MIN } else { f32::MIN.into() };
    let mut maximum = full((), lowest);
    let mut last_shift = full((), lowest);
    let mut accumulator = zeros::<T::Acc>(());
    let mut total = zeros::<T::Acc>(());
    for j in first..end {
        let scores = adjust(dot(q, k.at(j).load().to::<T>().transpose()), j).or(f64::NEG_INFINITY);
        let new_maximum = scores.amax(-1).max(maximum);
        let factor = scale.factor(new_maximum);
        let shift = new_maximum * factor;
        // Under a small scale the shift rises with the maximum, even where the factor changes.
        let before = if scale.is_small { last_shift } else { maximum * factor };
        let weights = scores.fma(factor, -shift).exp2();
        let correction = (before - shift).exp2();
        total = total.fma(correction, weights.sum(-1));
        accumulator = accumulator * correction + dot(weights.to::<T>(), v.at(j).load().or(0).to());
        maximum = new_maximum;
        last_shift = shift;
    }
    // A division would make the kernel slow to compile.
    let root = select(total == 0.0, 0.0, total.rsqrt());
    Attended { mean: accumulator * (root * root), maximum, total }
}

/// Whether a scale stays well below 1 in base 2, as the default for heads of 4 or more does.
pub(super) fn is_small(scale: f64) -> bool {
    scale <= 0.5
}

/// The scale of the scores.
#[derive(Clone, Copy)]
pub(super) struct Scale<T: Element> {
    base_2: Tile<T>,
    /// Whether it is known to be [small](is_small), which saves a few instructions for each row.
    is_small: bool,
}

impl<T: Float> Scale<T> {
    pub fn new(scale: Tile<T>, is_small: bool) -> Self {
        Scale { base_2: scale * LOG2_E, is_small }
    }

    /// The factor that turns scores into base-2 exponents, in rows whose largest score is
    /// `maximum`.
    ///
    /// That is usually the scale. The rounding error of the shift then multiplies all of a row's
    /// weights by the same number, which cancels. For a shift below `bound` that number is within a
    /// factor of 2^8 of 1 (2^32 in `f64`), but for a larger shift it could overflow. Scores that
    /// large are either equal or so far apart that only the largest count. Any large enough factor
    /// then gives the same result, and a power of two makes the shift exact.
    pub fn factor(self, maximum: Tile<T>) -> Tile<T> {
        // A little under 2^59 and 2^28.
        let bound = if T::DTYPE == DType::F64 { 5.7e17 } else { 2.6e8 };
        let size = maximum.abs();
        if self.is_small {
            let root = self.base_2.rsqrt();
            return select(size.lt(root * root * bound), self.base_2, 1.0);
        }
        let power_of_two = select(size.lt(bound), full::<T>((), 2f64.powi(100)), 1.0);
        select((size * self.base_2).lt(bound), self.base_2, power_of_two)
    }
}
