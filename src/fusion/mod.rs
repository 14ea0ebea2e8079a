//! Whole-tensor maths in, tuned kernels and their gradients out. The manual's page on fusion has the details.
//!
//! ```
//! use ninetooth::fusion::Fusion;
//! use ninetooth::{AnyTensor, Device, Tensor};
//!
//! let centre = Fusion::new("centre", |[x]| [x - x.mean(-1)]);
//! let x = AnyTensor::from(Tensor::from_slice(&Device::best()?, [2], &[1.0f32, 5.0])?);
//! let [y] = centre.call([&x])?; // one kernel
//! assert_eq!(y.get::<f32>()?.to_vec()?, [-2.0, 2.0]);
//! # Ok::<(), ninetooth::Error>(())
//! ```

mod access;
mod custom;
mod explain;
mod gradient;
mod graph;
mod kernel;
mod known_sums;
mod maths;
mod moments;
mod passes;
mod plan;
mod recompute;
mod reductions;
mod roots;
mod segments;
mod shapes;
mod sizes;
mod symbolic;
mod tracer;

use std::collections::HashSet;
use std::ops::{Add, Div, Mul, Sub};
use std::sync::{Arc, Mutex, PoisonError};

pub use custom::Custom;
pub use gradient::gradients;
pub use maths::select;
pub use shapes::concat;
pub use symbolic::{Dims, Symbolic, SymbolicSize, arange};

use self::explain::Explanation;
use self::graph::{Node, Op};
use self::plan::{Aliasing, Plan};
use self::sizes::Values;
use self::tracer::with;
use crate::{AnyTensor, DType, Error, ErrorKind, Result};

/// The forms of calls that a fusion remembers. Past that it forgets the oldest.
const MAX_PLANS: usize = 64;

/// It gets the inputs, and gives the outputs.
type Body = dyn Fn(&[Symbolic]) -> Vec<Symbolic> + Send + Sync;

/// A function of whole tensors, which runs as few kernels.
///
/// Its body runs once for each form of call: the types and the ranks of the inputs, and which of their sizes are 1. Other
/// sizes stay symbolic. Keep it between calls, since a new one is traced anew.
pub struct Fusion {
    name: String,
    body: Arc<Body>,
    /// The numbers of inputs and of outputs, if they are fixed.
    arity: Option<(usize, usize)>,
    plans: Mutex<Vec<(Form, Arc<Plan>)>>,
}

/// An input of a fusion. A number may change from call to call with no new kernel.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Input<'a> {
    /// A tensor, with any strides.
    Tensor(&'a AnyTensor),
    /// A number, such as a learning rate.
    Float(f64),
    /// A whole number, such as a seed.
    Integer(i64),
}

/// The type of each input, with its rank if it is a tensor, and how each output lies to them.
type Form = (Vec<(DType, Option<usize>)>, Vec<Aliasing>);

impl Fusion {
    /// A fusion with so many inputs and outputs. Its kernels are named after it.
    pub fn new<const N: usize, const M: usize>(
        name: &str,
        body: impl Fn([Symbolic; N]) -> [Symbolic; M] + Send + Sync + 'static,
    ) -> Fusion {
        let body =
            move |inputs: &[Symbolic]| body(std::array::from_fn(|place| inputs[place])).into();
        Fusion { arity: Some((N, M)), ..Fusion::variadic(name, body) }
    }

    /// One with any number of either.
    pub fn variadic(
        name: &str,
        body: impl Fn(&[Symbolic]) -> Vec<Symbolic> + Send + Sync + 'static,
    ) -> Fusion {
        Fusion { name: name.to_owned(), body: Arc::new(body), arity: None, plans: Mutex::default() }
    }

    /// Runs it, and gives its `M` outputs as new row-major tensors.
    pub fn call<'a, const M: usize>(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input<'a>>>,
    ) -> Result<[AnyTensor; M]> {
        let wrong =
            |outputs: Vec<_>| self.error(format!("it has {} output(s), not {M}", outputs.len()));
        self.call_variadic(inputs)?.try_into().map_err(wrong)
    }

    /// Likewise, for any number of outputs.
    pub fn call_variadic<'a>(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input<'a>>>,
    ) -> Result<Vec<AnyTensor>> {
        let inputs: Vec<_> = inputs.into_iter().map(Into::into).collect();
        let (plan, sizes) = self.plan(&inputs, Vec::new())?;
        let mut outputs = plan
            .outputs
            .iter()
            .map(|&node| plan.allocate(node, &sizes))
            .collect::<Result<Vec<_>>>()?;
        plan.run(&inputs, &mut Vec::from_iter(&mut outputs), &sizes).map(|()| outputs)
    }

    /// Runs it into tensors of the right types and shapes, with any strides.
    ///
    /// An output may be a clone of an input, which is then updated in place. All outputs are still computed from the
    /// inputs as they were.
    pub fn fill<'a, 'b>(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input<'a>>>,
        outputs: impl IntoIterator<Item = &'b mut AnyTensor>,
    ) -> Result<()> {
        let inputs: Vec<_> = inputs.into_iter().map(Into::into).collect();
        let mut outputs: Vec<_> = outputs.into_iter().collect();
        let (plan, sizes) = self.plan(&inputs, aliasing(&inputs, &outputs))?;
        if outputs.len() != plan.outputs.len() {
            return Err(self.error(format!(
                "it has {} output(s), not {}",
                plan.outputs.len(),
                outputs.len()
            )));
        }
        for (place, (output, &node)) in outputs.iter().zip(&plan.outputs).enumerate() {
            let Node { dtype, shape, .. } = &plan.graph.nodes[node];
            let shape = sizes.shape(shape);
            if (output.dtype(), output.shape(), output.device()) != (*dtype, &shape, plan.device())
            {
                let found =
                    format!("{}{:?} on {}", output.dtype(), output.shape(), output.device());
                return Err(self.error(format!(
                    "output {place} is {found}, and must be {dtype}{shape:?} on {}",
                    plan.device()
                )));
            }
        }
        plan.run(&inputs, &mut outputs, &sizes)
    }

    /// The type and the shape of each output for such inputs, which may be those of an [offline](crate::Device::offline)
    /// device. Nothing runs.
    ///
    /// `size` gives the size of an input along a dimension, as a `usize` or as a framework's symbol. The shapes hold
    /// wherever the comparisons that this makes between those do.
    pub fn outputs<'a, S>(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input<'a>>>,
        size: impl Fn(usize, usize) -> S,
    ) -> Result<Vec<(DType, Vec<S>)>>
    where
        S: Clone
            + PartialEq
            + From<usize>
            + Add<Output = S>
            + Sub<Output = S>
            + Mul<Output = S>
            + Div<Output = S>,
    {
        let (plan, _) =
            self.plan(&Vec::from_iter(inputs.into_iter().map(Into::into)), Vec::new())?;
        let sizes = (plan.graph.sizes.evaluate_in(size)).ok_or_else(|| {
            self.error("the sizes that were given are not those of the inputs".to_owned())
        })?;
        let nodes = plan.outputs.iter().map(|&node| &plan.graph.nodes[node]);
        Ok(nodes.map(|node| (node.dtype, sizes.shape(&node.shape))).collect())
    }

    /// The number of its outputs, unless it is variadic.
    pub fn output_count(&self) -> Option<usize> {
        self.arity.map(|(_, outputs)| outputs)
    }

    /// Describes each segment for such inputs: its schedule, the bytes that it saves, and why the graph is cut before it.
    /// [`Device::explain`](crate::Device::explain) describes the kernels.
    pub fn explain<'a>(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input<'a>>>,
    ) -> Result<String> {
        let (plan, sizes) =
            self.plan(&Vec::from_iter(inputs.into_iter().map(Into::into)), Vec::new())?;
        Ok(Explanation { plan: &plan, sizes: &sizes }.text(&self.name))
    }

    /// Draws the graph for such inputs as SVG, with a colour for each segment.
    pub fn draw<'a>(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input<'a>>>,
    ) -> Result<String> {
        let (plan, sizes) =
            self.plan(&Vec::from_iter(inputs.into_iter().map(Into::into)), Vec::new())?;
        Ok(Explanation { plan: &plan, sizes: &sizes }.svg(&self.name))
    }

    fn plan(
        &self,
        inputs: &[Input<'_>],
        mut aliasing: Vec<Aliasing>,
    ) -> Result<(Arc<Plan>, Values)> {
        if let Some((count, _)) = self.arity.filter(|&(count, _)| count != inputs.len()) {
            return Err(self.error(format!("it takes {count} input(s), not {}", inputs.len())));
        }
        let mut devices = inputs.iter().filter_map(|input| input.tensor().map(AnyTensor::device));
        let device = devices.next().filter(|&first| devices.all(|other| other == first));
        let device = device
            .ok_or_else(|| self.error("it needs a tensor, and all on one device".to_owned()))?;
        if aliasing.iter().all(|&output| output == Aliasing::Apart) {
            aliasing.clear();
        }
        let form = (inputs.iter().map(|input| input.form()).collect(), aliasing);
        let size = |input: usize, dim: usize| {
            inputs[input].tensor().map_or(0, |tensor| tensor.shape()[dim])
        };
        let plans = || self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        let known =
            (plans().iter().filter(|(known, plan)| *known == form && plan.device() == device))
                .find_map(|(_, plan)| Some((plan.clone(), plan.graph.sizes.evaluate(size)?)));
        if let Some(known) = known {
            return Ok(known);
        }
        let traced = tracer::trace(|| {
            let outputs = (self.body)(&Vec::from_iter(inputs.iter().enumerate().map(declare)));
            moments::regroup(&outputs);
            distinct(outputs)
        });
        let (graph, outputs) = traced.map_err(|error| error.in_kernel(&self.name))?;
        let sizes = graph.sizes.evaluate(size).expect("a call passes the guards that it made");
        let plan = Arc::new(Plan::new(&self.name, device, graph, outputs, &form.1)?);
        let mut plans = plans();
        let excess = (plans.len() + 1).saturating_sub(MAX_PLANS);
        plans.drain(..excess);
        plans.push((form, plan.clone()));
        Ok((plan, sizes))
    }

    fn error(&self, message: String) -> Error {
        Error::new(ErrorKind::Argument, message).in_kernel(&self.name)
    }
}

fn declare((place, input): (usize, &Input<'_>)) -> Symbolic {
    tracer::symbolic(|tracer| {
        let Some(tensor) = input.tensor() else {
            return tracer.number(Op::Scalar(place), input.form().0);
        };
        let sizes = tensor.shape().iter().enumerate();
        let shape: Vec<_> =
            sizes.map(|(dim, &size)| tracer.graph.sizes.of_input(place, dim, size)).collect();
        tracer.add(Op::Input(place), &[], tensor.dtype(), &shape)
    })
}

/// Each output needs memory of its own, so one that is an input or another output becomes a copy.
fn distinct(outputs: Vec<Symbolic>) -> Vec<Symbolic> {
    let mut taken = HashSet::new();
    let own = |mut output: Symbolic| {
        let is_free = |tracer: &mut tracer::Tracer, output| {
            Ok(!tracer.node(tracer.id(output)?).operands.is_empty())
        };
        while with(|tracer| is_free(tracer, output))
            .is_some_and(|is_free| !(is_free && taken.insert(output.node)))
        {
            output = output.detach();
        }
        output
    };
    outputs.into_iter().map(own).collect()
}

fn aliasing(inputs: &[Input<'_>], outputs: &[&mut AnyTensor]) -> Vec<Aliasing> {
    let tensors =
        inputs.iter().enumerate().filter_map(|(place, input)| Some((place, input.tensor()?)));
    let spans: Vec<_> = tensors.map(|(place, tensor)| (place, tensor, tensor.span())).collect();
    let of_output = |output: &&mut AnyTensor| {
        let own = output.span();
        let mut overlapped =
            spans.iter().filter(|(.., span)| span.start.max(own.start) < span.end.min(own.end));
        let layout = |tensor: &AnyTensor| {
            (tensor.dtype(), tensor.shape().to_vec(), tensor.strides().to_vec())
        };
        match (overlapped.next(), overlapped.next()) {
            (None, _) => Aliasing::Apart,
            (Some((place, input, span)), None)
                if *span == own && layout(input) == layout(output) =>
            {
                Aliasing::Input(*place)
            }
            _ => Aliasing::Overlaps,
        }
    };
    outputs.iter().map(of_output).collect()
}

impl<'a> Input<'a> {
    fn tensor(self) -> Option<&'a AnyTensor> {
        if let Input::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    fn form(self) -> (DType, Option<usize>) {
        match self {
            Input::Tensor(tensor) => (tensor.dtype(), Some(tensor.shape().len())),
            Input::Float(_) => (DType::F64, None),
            Input::Integer(_) => (DType::I64, None),
        }
    }
}

impl<'a> From<&'a AnyTensor> for Input<'a> {
    fn from(tensor: &'a AnyTensor) -> Self {
        Input::Tensor(tensor)
    }
}

impl From<f64> for Input<'_> {
    fn from(value: f64) -> Self {
        Input::Float(value)
    }
}

impl From<i64> for Input<'_> {
    fn from(value: i64) -> Self {
        Input::Integer(value)
    }
}

impl std::fmt::Debug for Fusion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Fusion({:?})", self.name)
    }
}
