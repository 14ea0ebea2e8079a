//! Any kernel or operator on candle's tensors.

use std::array;

use candle_core::{Device, Error, Result, Shape, Tensor, bail};
use ninetooth::ops::Fp8;
use ninetooth::{AnyTensor, Element};

use crate::allocator::Output;
use crate::autograd::{Backward, join};
use crate::launch::launch;
use crate::streams::stream_of;

/// What a closure may give as its `M` outputs: nothing, a tensor, a pair or an array of them, or an `Fp8`.
///
/// A tensor of `bool` becomes one of `u8`, as candle's comparisons are.
pub trait Outputs<const M: usize> {
    /// The tensors.
    fn into_tensors(self) -> [AnyTensor; M];
}

/// Runs operators or fusions that allocate their outputs, on tensors with any strides.
///
/// The outputs are in candle's memory, and nothing is copied unless one is a view. They have no gradient, and asking for it
/// is an error: see [`differentiable`].
///
/// ```
/// use candle_core::{Device, Tensor};
/// use ninetooth::ops::alloc;
///
/// let x = Tensor::new(&[3.0f32, 9.0, 5.0], &Device::Cpu)?;
/// let [values, indices] = ninetooth_candle::call([&x], |[x]| alloc::topk::<f32>(x.get()?, 2, 0, true))?;
/// assert_eq!((values.to_vec1::<f32>()?, indices.to_vec1::<i64>()?), (vec![9.0, 5.0], vec![1, 2]));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn call<const N: usize, const M: usize, R: Outputs<M>>(
    inputs: [&Tensor; N],
    launches: impl FnOnce([&AnyTensor; N]) -> ninetooth::Result<R>,
) -> Result<[Tensor; M]> {
    call_mut(inputs, [], |inputs, []| launches(inputs))
}

/// Likewise, and also writes to `targets` in place, such as a cache of keys. As with candle's own operations in place, every
/// view of their storage sees that, and gradients do not.
pub fn call_mut<const N: usize, const K: usize, const M: usize, R: Outputs<M>>(
    inputs: [&Tensor; N],
    targets: [&Tensor; K],
    launches: impl FnOnce([&AnyTensor; N], [&mut AnyTensor; K]) -> ninetooth::Result<R>,
) -> Result<[Tensor; M]> {
    let outputs = inference(&inputs, &targets, |inputs, targets| {
        let targets = to_array(Vec::from_iter(targets));
        Ok(launches(array::from_fn(|place| &inputs[place]), targets)?.into_tensors().into())
    });
    outputs.map(to_array)
}

/// Runs a `#[kernel]` or an operator that fills one output, which has this shape and the type of the first input.
pub fn fill<const N: usize>(
    inputs: [&Tensor; N],
    shape: impl Into<Shape>,
    launches: impl FnOnce([&AnyTensor; N], &mut AnyTensor) -> ninetooth::Result<()>,
) -> Result<Tensor> {
    let [out] = call(inputs, |inputs| {
        let mut out = AnyTensor::empty(inputs[0].device(), inputs[0].dtype(), shape.into().dims())?;
        launches(inputs, &mut out).map(|()| out)
    })?;
    Ok(out)
}

/// As [`call`], with a gradient.
///
/// `backward` gets the inputs, the outputs and the gradients of those. It gives the gradients of the first `G` inputs, and the
/// others get zeros.
///
/// ```
/// use candle_core::{Device, Var};
/// use ninetooth::ops::alloc;
///
/// let x = Var::new(&[0.0f32], &Device::Cpu)?;
/// let [y] = ninetooth_candle::differentiable(
///     [&x],
///     |[x]| alloc::exp::<f32>(x.get()?),
///     |_, [y], [dy]| alloc::mul::<f32>(y.get()?, dy.get()?),
/// )?;
/// assert_eq!((y * 3.0)?.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [3.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn differentiable<
    const N: usize,
    const M: usize,
    const G: usize,
    R: Outputs<M>,
    D: Outputs<G>,
>(
    inputs: [&Tensor; N],
    forward: impl FnOnce([&AnyTensor; N]) -> ninetooth::Result<R>,
    backward: impl Fn([&AnyTensor; N], [&AnyTensor; M], [&AnyTensor; M]) -> ninetooth::Result<D>
    + Send
    + Sync
    + 'static,
) -> Result<[Tensor; M]> {
    const { assert!(G <= N, "there are more gradients than inputs") };
    let results =
        launch(&inputs, &[], |inputs, _| Ok(forward(window(inputs, 0))?.into_tensors().into()))?;
    let backward = || {
        launching(move |all| {
            Ok(backward(window(all, 0), window(all, N), window(all, N + M))?.into_tensors().into())
        })
    };
    join(&inputs, results, 0, backward).map(to_array)
}

/// Waits for this thread's work on a device, and reports a `kernel_assert!` that has failed in it. On the CPU each call does.
pub fn synchronize(device: &Device) -> Result<()> {
    stream_of(device)?.synchronize().map_err(Error::wrap)
}

/// A call whose outputs refuse to give a gradient.
pub(crate) fn inference(
    inputs: &[&Tensor],
    targets: &[&Tensor],
    launches: impl FnOnce(&[AnyTensor], &mut [AnyTensor]) -> ninetooth::Result<Vec<AnyTensor>>,
) -> Result<Vec<Tensor>> {
    let refuse = |_: &[&Tensor]| {
        bail!("a call of ninetooth has no gradient: make it `differentiable`, or detach its inputs")
    };
    join(inputs, launch(inputs, targets, launches)?, 0, || Box::new(refuse))
}

/// A backward step that is one call of ninetooth.
pub(crate) fn launching(
    gradients: impl Fn(&[AnyTensor]) -> ninetooth::Result<Vec<AnyTensor>> + Send + Sync + 'static,
) -> Backward {
    Box::new(move |all| {
        let gradients = launch(all, &[], |all, _| gradients(all))?;
        Ok(gradients.into_iter().map(Output::untracked).map(Some).collect())
    })
}

pub(crate) fn window<T, const N: usize>(items: &[T], start: usize) -> [&T; N] {
    array::from_fn(|place| &items[start + place])
}

pub(crate) fn to_array<T, const N: usize>(items: Vec<T>) -> [T; N] {
    items.try_into().unwrap_or_else(|_| unreachable!("the list was made from such an array"))
}

impl Outputs<0> for () {
    fn into_tensors(self) -> [AnyTensor; 0] {
        []
    }
}

impl Outputs<1> for AnyTensor {
    fn into_tensors(self) -> [AnyTensor; 1] {
        [self]
    }
}

impl<T: Element> Outputs<1> for ninetooth::Tensor<T> {
    fn into_tensors(self) -> [AnyTensor; 1] {
        [self.into()]
    }
}

impl<A: Into<AnyTensor>, B: Into<AnyTensor>> Outputs<2> for (A, B) {
    fn into_tensors(self) -> [AnyTensor; 2] {
        [self.0.into(), self.1.into()]
    }
}

impl<T: Into<AnyTensor>, const M: usize> Outputs<M> for [T; M] {
    fn into_tensors(self) -> [AnyTensor; M] {
        self.map(Into::into)
    }
}

impl Outputs<2> for Fp8 {
    fn into_tensors(self) -> [AnyTensor; 2] {
        (self.values, self.scales).into_tensors()
    }
}
