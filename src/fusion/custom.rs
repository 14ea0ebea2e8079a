//! Operators and users' kernels as nodes of a graph.

use std::sync::Arc;

use super::graph::Op;
use super::tracer::with;
use super::{Symbolic, SymbolicSize};
use crate::{AnyTensor, DType, Result};

type Launch = dyn Fn(&[&AnyTensor], &mut [AnyTensor]) -> Result<()> + Send + Sync;
type Gradient =
    dyn Fn(&[Symbolic], &[Symbolic], &[Symbolic]) -> Vec<Option<Symbolic>> + Send + Sync;

/// Any launches, as one step of a fusion. Nothing is fused into them.
///
/// ```
/// use ninetooth::fusion::{Custom, Fusion};
/// use ninetooth::{AnyTensor, Device, Tensor, ops};
///
/// let cumsum = Custom::new("cumsum", |x, out| ops::cumsum::<f32, f32>(x[0].get()?, 0, out[0].get_mut()?))
///     // Each element counts in its own sum and in all later ones.
///     .gradient(|_, _, dy| {
///         let sums = Custom::new("cumsum", |x, out| ops::cumsum::<f32, f32>(x[0].get()?, 0, out[0].get_mut()?));
///         vec![Some(dy[0].sum(0) - sums.apply(dy, &[dy[0].like()])[0] + dy[0])]
///     });
/// let fusion = Fusion::new("squares", move |[x]| [cumsum.apply(&[x * x], &[x.like()])[0]]);
///
/// let x = AnyTensor::from(Tensor::from_slice(&Device::best()?, [3], &[1.0f32, 2.0, 3.0])?);
/// let [y] = fusion.call([&x])?;
/// assert_eq!(y.get::<f32>()?.to_vec()?, [1.0, 5.0, 14.0]);
/// let [dx] = fusion.vjp().call([&x, &x])?;
/// assert_eq!(dx.get::<f32>()?.to_vec()?, [12.0, 20.0, 18.0]);
/// # Ok::<(), ninetooth::Error>(())
/// ```
#[derive(Clone)]
pub struct Custom {
    name: String,
    pub(super) launch: Arc<Launch>,
    pub(super) gradient: Option<Arc<Gradient>>,
}

impl Custom {
    /// `launch` gets the inputs, and must fill the outputs.
    pub fn new(
        name: &str,
        launch: impl Fn(&[&AnyTensor], &mut [AnyTensor]) -> Result<()> + Send + Sync + 'static,
    ) -> Custom {
        Custom { name: name.to_owned(), launch: Arc::new(launch), gradient: None }
    }

    /// `gradient` gets the inputs, the outputs and the gradients of those. It gives the gradient of each input that has one.
    #[must_use]
    pub fn gradient(
        self,
        gradient: impl Fn(&[Symbolic], &[Symbolic], &[Symbolic]) -> Vec<Option<Symbolic>>
        + Send
        + Sync
        + 'static,
    ) -> Custom {
        Custom { gradient: Some(Arc::new(gradient)), ..self }
    }

    /// Adds it to the graph, with outputs of these types and shapes.
    #[track_caller]
    pub fn apply(
        &self,
        inputs: &[Symbolic],
        outputs: &[(DType, Vec<SymbolicSize>)],
    ) -> Vec<Symbolic> {
        let results = with(|tracer| {
            let inputs =
                inputs.iter().map(|&input| tracer.id(input)).collect::<Result<Vec<_>>>()?;
            tracer.graph.customs.push(self.clone());
            let call = tracer.add(
                Op::Custom(tracer.graph.customs.len() - 1),
                &inputs,
                DType::Bool,
                &[],
            )?;
            let output = |(place, (dtype, shape)): (usize, &(DType, Vec<SymbolicSize>))| {
                let shape =
                    shape.iter().map(|&size| tracer.size_id(size)).collect::<Result<Vec<_>>>()?;
                tracer
                    .add(Op::Output(place), &[call], *dtype, &shape)
                    .map(|node| tracer.handle(node))
            };
            outputs.iter().enumerate().map(output).collect()
        });
        results.unwrap_or_else(|| vec![Symbolic::INVALID; outputs.len()])
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }
}

impl Symbolic {
    /// Its type and its shape, for an output of a [`Custom`].
    #[track_caller]
    pub fn like(self) -> (DType, Vec<SymbolicSize>) {
        (self.dtype(), self.shape())
    }
}
