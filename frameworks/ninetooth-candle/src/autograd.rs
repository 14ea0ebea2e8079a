//! Joins a call to candle's graph of gradients.
//!
//! A node of that graph has one output and at most three inputs. Any other call becomes several nodes, which are tied by
//! *links*: scalars that only carry the order of the backward pass, while the gradients wait in a `Pending`.
//!
//! ```text
//! a, b, c -> link
//! link, d, e -> link, whose backward step computes all gradients
//! link -> first output
//! link -> second output
//! ```

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::backend::BackendDevice;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Device, Layout, Result, Shape,
    Storage, Tensor, bail,
};

use crate::allocator::Output;

/// It gets the inputs, the outputs, the tensors that were kept for it, and the gradient of each output, in one list. It gives the
/// gradients of the first inputs, and `None` for one that has none.
pub type Backward = Box<dyn Fn(&[&Tensor]) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// What the nodes of one call share.
struct Call {
    inputs: Vec<Tensor>,
    /// The places of the inputs that need a gradient.
    tracked: Vec<usize>,
    /// The outputs and then the kept tensors. They are detached, so they do not refer back to this.
    results: OnceLock<Vec<Tensor>>,
    output_count: usize,
    backward: Backward,
    pending: Mutex<Pending>,
}

/// Gradients on their way between the nodes of a call. Several threads may walk one graph at once.
type Pending = HashMap<(ThreadId, Port), Tensor>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Port {
    Input(usize),
    Output(usize),
}

/// A node, whose forward step only hands over a result that has been computed.
struct Node {
    call: Arc<Call>,
    result: Mutex<Option<Output>>,
    /// The call's output that it is, unless it is a link.
    output: Option<usize>,
    /// The call's input that each of its operands is, unless that is a link.
    operands: Vec<Option<usize>>,
    /// Whether its backward step computes the gradients of the inputs.
    computes: bool,
}

/// Makes tensors of the results of a call. The last `kept` are only for `backward`, and are left out.
pub fn join(
    inputs: &[&Tensor],
    mut results: Vec<Output>,
    kept: usize,
    backward: impl FnOnce() -> Backward,
) -> Result<Vec<Tensor>> {
    let kept = results.split_off(results.len() - kept);
    let is_float = |output: &Output| output.storage.dtype().is_float();
    let tracked = inputs.iter().enumerate().filter(|(_, input)| needs_gradient(input));
    let mut operands: Vec<_> =
        tracked.map(|(place, &input)| (Some(place), input.clone())).collect();
    let float_outputs = results.iter().filter(|output| is_float(output)).count();
    if operands.is_empty() || float_outputs == 0 {
        return Ok(results.into_iter().map(Output::untracked).collect());
    }
    let call = Arc::new(Call {
        inputs: inputs.iter().map(|input| input.detach()).collect(),
        tracked: operands.iter().filter_map(|&(place, _)| place).collect(),
        results: OnceLock::new(),
        output_count: results.len(),
        backward: backward(),
        pending: Mutex::default(),
    });
    let link =
        |operands: &[_], computes| call.node(operands, scalar(inputs[0].device())?, None, computes);
    while operands.len() > 3 {
        let last_three = operands.split_off(operands.len() - 3);
        operands.push((None, link(&last_three, false)?));
    }
    if float_outputs > 1 {
        operands = vec![(None, link(&operands, true)?)];
    }
    let tensor = |(place, output)| match is_float(&output) {
        true => call.node(&operands, output, Some(place), float_outputs == 1),
        false => Ok(output.untracked()),
    };
    let outputs = results.into_iter().enumerate().map(tensor).collect::<Result<Vec<_>>>()?;
    call.results.get_or_init(|| {
        outputs.iter().map(Tensor::detach).chain(kept.into_iter().map(Output::untracked)).collect()
    });
    Ok(outputs)
}

pub fn needs_gradient(input: &Tensor) -> bool {
    input.track_op() && input.dtype().is_float()
}

fn scalar(device: &Device) -> Result<Output> {
    let shape = Shape::from(());
    let storage = match device {
        Device::Cuda(cuda) => Storage::Cuda(cuda.zeros_impl(&shape, DType::F32)?),
        _ => Storage::Cpu(CpuStorage::F32(vec![0.0])),
    };
    Ok(Output { storage, shape })
}

impl Call {
    fn node(
        self: &Arc<Self>,
        operands: &[(Option<usize>, Tensor)],
        result: Output,
        output: Option<usize>,
        computes: bool,
    ) -> Result<Tensor> {
        let node = Node {
            call: self.clone(),
            result: Mutex::new(Some(result)),
            output,
            operands: operands.iter().map(|&(place, _)| place).collect(),
            computes,
        };
        match operands {
            [(_, a)] => a.apply_op1(node),
            [(_, a), (_, b)] => a.apply_op2(b, node),
            [(_, a), (_, b), (_, c)] => a.apply_op3(b, c, node),
            _ => unreachable!("a node has one to three operands"),
        }
    }

    fn put(&self, port: Port, gradient: Tensor) {
        self.pending
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert((thread::current().id(), port), gradient);
    }

    /// The gradient that is pending at a port, or else zeros. candle panics if a tracked operand gets none.
    fn take(&self, port: Option<Port>, like: &Tensor) -> Result<Tensor> {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        port.and_then(|port| pending.remove(&(thread::current().id(), port)))
            .map_or_else(|| like.zeros_like(), Ok)
    }

    fn compute(&self) -> Result<()> {
        let results = self.results.get().expect("they are set before any output is given out");
        let of_output = |place| self.take(Some(Port::Output(place)), &results[place]);
        let seeds = (0..self.output_count).map(of_output).collect::<Result<Vec<_>>>()?;
        let gradients =
            (self.backward)(&Vec::from_iter(self.inputs.iter().chain(results).chain(&seeds)))?;
        for (place, (input, gradient)) in self.inputs.iter().zip(gradients).enumerate() {
            let Some(gradient) = gradient else { continue };
            if (gradient.dtype(), gradient.shape()) != (input.dtype(), input.shape()) {
                bail!("the gradient of input {place}, {input:?}, is {gradient:?}");
            }
            if self.tracked.contains(&place) {
                self.put(Port::Input(place), gradient);
            }
        }
        Ok(())
    }
}

impl Node {
    fn on_cpu(&self) -> Result<(CpuStorage, Shape)> {
        match self.result.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(Output { storage: Storage::Cpu(storage), shape }) => Ok((storage, shape)),
            _ => unreachable!("a node runs once, on the device of its result"),
        }
    }

    fn on_cuda(&self) -> Result<(CudaStorage, Shape)> {
        match self.result.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(Output { storage: Storage::Cuda(storage), shape }) => Ok((storage, shape)),
            _ => unreachable!("a node runs once, on the device of its result"),
        }
    }

    fn backward<const N: usize>(
        &self,
        operands: [&Tensor; N],
        gradient: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        if let Some(place) = self.output {
            self.call.put(Port::Output(place), gradient.clone());
        }
        if self.computes {
            self.call.compute()?;
        }
        let mut gradients = [const { None }; N];
        for ((gradient, operand), place) in gradients.iter_mut().zip(operands).zip(&self.operands) {
            *gradient = Some(self.call.take(place.map(Port::Input), operand)?);
        }
        Ok(gradients)
    }
}

/// Implements candle's trait for a number of operands.
macro_rules! custom_op {
    ($trait:ident, $gradients:ty, $($operand:ident)+) => {
        impl $trait for Node {
            fn name(&self) -> &'static str {
                "ninetooth"
            }

            #[allow(unused_variables)]
            fn cpu_fwd(&self, $($operand: &CpuStorage, _: &Layout),+) -> Result<(CpuStorage, Shape)> {
                self.on_cpu()
            }

            #[allow(unused_variables)]
            fn cuda_fwd(&self, $($operand: &CudaStorage, _: &Layout),+) -> Result<(CudaStorage, Shape)> {
                self.on_cuda()
            }

            fn bwd(&self, $($operand: &Tensor,)+ _: &Tensor, gradient: &Tensor) -> Result<$gradients> {
                self.backward([$($operand),+], gradient).map(|[$($operand),+]| ($($operand),+))
            }
        }
    };
}

custom_op!(CustomOp1, Option<Tensor>, a);
custom_op!(CustomOp2, (Option<Tensor>, Option<Tensor>), a b);
custom_op!(CustomOp3, (Option<Tensor>, Option<Tensor>, Option<Tensor>), a b c);
