//! A fusion on candle's tensors, with its gradients.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Result, Tensor, bail};
use ninetooth::AnyTensor;
use ninetooth::fusion::{Fusion, Input};

use crate::allocator::Output;
use crate::autograd::{Backward, join, needs_gradient};
use crate::call::to_array;
use crate::launch::launch;

/// A [`Fusion`] that takes candle's tensors and passes their gradients. Keep it between calls. Clones share their plans.
#[derive(Clone, Debug)]
pub struct Fused {
    fusion: Arc<Fusion>,
    passes: Arc<Mutex<HashMap<Training, Passes>>>,
}

/// Whether the forward pass saves, and whether each input is trained.
type Training = (bool, Vec<bool>);

/// The forward and the backward pass.
type Passes = [Arc<Fusion>; 2];

/// An input of a [`Fused`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// A tensor, with any strides.
    Tensor(&'a Tensor),
    /// A number, such as an epsilon.
    Float(f64),
    /// A whole number, such as a seed.
    Integer(i64),
}

/// For each input, its value if it is a number.
type Numbers = Vec<Option<Input<'static>>>;

impl Fused {
    /// Its gradients are those of [`Fusion::passes`], for the inputs that candle tracks.
    pub fn new(fusion: Fusion) -> Fused {
        Fused { fusion: Arc::new(fusion), passes: Arc::default() }
    }

    /// Runs it, and gives its `M` outputs.
    pub fn call<'a, const M: usize>(
        &self,
        arguments: impl IntoIterator<Item = impl Into<Argument<'a>>>,
    ) -> Result<[Tensor; M]> {
        let (tensors, numbers) = split(arguments);
        let trained = trained(&tensors, &numbers);
        let saves = trained.contains(&true) && self.fusion.output_count() == Some(M);
        let forward =
            if saves { self.passes(true, &trained)[0].clone() } else { self.fusion.clone() };
        let results =
            launch(&tensors, &[], |tensors, _| forward.call_variadic(merged(&numbers, tensors)))?;
        if !saves && results.len() != M {
            bail!("{:?} has {} output(s), not {M}", self.fusion, results.len());
        }
        let saved = results.len() - M;
        join(&tensors, results, saved, || self.backward(saves, numbers, trained, M)).map(to_array)
    }

    /// Has its gradients, and leaves its one output to an operator, which gets the tensors.
    pub(crate) fn computed_by<'a>(
        &self,
        arguments: impl IntoIterator<Item = Argument<'a>>,
        operator: impl FnOnce(&[AnyTensor]) -> ninetooth::Result<AnyTensor>,
    ) -> Result<Tensor> {
        let (tensors, numbers) = split(arguments);
        let results = launch(&tensors, &[], |tensors, _| Ok(vec![operator(tensors)?]))?;
        let backward = || {
            let trained = trained(&tensors, &numbers);
            self.backward(false, numbers, trained, 1)
        };
        Ok(join(&tensors, results, 0, backward)?.remove(0))
    }

    fn passes(&self, saves: bool, trained: &[bool]) -> Passes {
        let derive = || match saves {
            true => self.fusion.passes(trained).map(Arc::new),
            false => [self.fusion.clone(), Arc::new(self.fusion.vjp_of(trained))],
        };
        let mut known = self.passes.lock().unwrap_or_else(PoisonError::into_inner);
        known.entry((saves, trained.to_vec())).or_insert_with(derive).clone()
    }

    fn backward(
        &self,
        saves: bool,
        numbers: Numbers,
        trained: Vec<bool>,
        outputs: usize,
    ) -> Backward {
        let [_, backward] = self.passes(saves, &trained);
        let of_tensors = trained.into_iter().zip(&numbers).filter(|(_, number)| number.is_none());
        let trained: Vec<_> = of_tensors.map(|(is_trained, _)| is_trained).collect();
        Box::new(move |all| {
            let (inputs, results) = all.split_at(trained.len());
            let (saved, seeds) = results[outputs..].split_at(results.len() - 2 * outputs);
            let tensors = [inputs, seeds, saved].concat();
            let gradients = launch(&tensors, &[], |tensors, _| {
                backward.call_variadic(merged(&numbers, tensors))
            })?;
            let mut gradients = gradients.into_iter().map(Output::untracked);
            Ok(trained
                .iter()
                .map(|is_trained| is_trained.then(|| gradients.next()).flatten())
                .collect())
        })
    }
}

/// Whether each input needs a gradient.
fn trained(tensors: &[&Tensor], numbers: &Numbers) -> Vec<bool> {
    let mut tensors = tensors.iter().copied();
    numbers
        .iter()
        .map(|number| number.is_none() && tensors.next().is_some_and(needs_gradient))
        .collect()
}

fn split<'a>(
    arguments: impl IntoIterator<Item = impl Into<Argument<'a>>>,
) -> (Vec<&'a Tensor>, Numbers) {
    let mut tensors = Vec::new();
    let number = |argument| match argument {
        Argument::Tensor(tensor) => {
            tensors.push(tensor);
            None
        }
        Argument::Float(value) => Some(Input::Float(value)),
        Argument::Integer(value) => Some(Input::Integer(value)),
    };
    let numbers = arguments.into_iter().map(Into::into).map(number).collect();
    (tensors, numbers)
}

/// The numbers, with the tensors in the gaps and after them.
fn merged<'a>(numbers: &Numbers, tensors: &'a [AnyTensor]) -> Vec<Input<'a>> {
    let mut tensors = tensors.iter().map(Input::Tensor);
    let mut inputs: Vec<_> =
        numbers.iter().filter_map(|number| number.or_else(|| tensors.next())).collect();
    inputs.extend(tensors);
    inputs
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Argument::Tensor(tensor)
    }
}

impl From<f64> for Argument<'_> {
    fn from(value: f64) -> Self {
        Argument::Float(value)
    }
}

impl From<i64> for Argument<'_> {
    fn from(value: i64) -> Self {
        Argument::Integer(value)
    }
}

/// A fusion that is made once, for the whole process.
macro_rules! once {
    ($type:ty, $value:expr) => {{
        static ONCE: std::sync::LazyLock<$type> = std::sync::LazyLock::new(|| $value);
        &*ONCE
    }};
}

pub(crate) use once;
