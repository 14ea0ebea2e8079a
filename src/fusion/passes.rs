//! A fusion's gradients as fusions: one that computes the forward pass again, or a pair in which the first saves for the second.

use std::collections::HashSet;

use super::graph::{Graph, Node, NodeId, Op};
use super::tracer::{Tracer, refuse, symbolic, with};
use super::{Body, Fusion, Symbolic, gradients};
use crate::{DType, ErrorKind, Result};

impl Fusion {
    /// The fusion that gives its gradients. It takes the same inputs, and then the gradient of each output. It gives
    /// that of each input that is a tensor of floats, and computes again what it needs of this one.
    ///
    /// It needs a fixed number of inputs. [`vjp_of`](Self::vjp_of) does not.
    pub fn vjp(&self) -> Fusion {
        match self.arity {
            Some((inputs, _)) => self.vjp_of(&vec![true; inputs]),
            None => Fusion::variadic(&format!("{}_vjp", self.name), |_| {
                fail("it needs a fixed number of inputs")
            }),
        }
    }

    /// Likewise, for only some inputs. `trained` says for each input whether its gradient is wanted.
    pub fn vjp_of(&self, trained: &[bool]) -> Fusion {
        self.derived("vjp", trained, |pass, seeds| match pass.outputs.len() == seeds.len() {
            true => pass.gradients(seeds),
            false => pass.wrong_count(pass.outputs.len(), seeds),
        })
    }

    /// The forward and the backward pass of training, for the inputs that are `trained`.
    ///
    /// The first gives the outputs, and then what the second needs of its products, its [`Custom`](super::Custom)s and
    /// its statistics, such as a norm's mean and scale. That takes the inputs, the gradient of each output, and those saved tensors. It gives what
    /// [`vjp_of`](Self::vjp_of) does, and computes the rest again, from inputs that it has to read anyway.
    pub fn passes(&self, trained: &[bool]) -> [Fusion; 2] {
        let forward = self.derived("forward", trained, |pass, rest| {
            if !rest.is_empty() {
                return pass.wrong_count(0, rest);
            }
            // Nothing that is kept depends on these.
            let stand_in = |(place, &output): (usize, &Symbolic)| {
                symbolic(|tracer| {
                    let node = tracer.id(output)?;
                    let shape = tracer.shape(node);
                    tracer.add(
                        Op::Input(pass.inputs.len() + place),
                        &[],
                        tracer.node(node).dtype,
                        &shape,
                    )
                })
            };
            let seeds = Vec::from_iter(pass.outputs.iter().enumerate().map(stand_in));
            let saved = pass.saved_for(&pass.gradients(&seeds));
            [pass.outputs, saved].concat()
        });
        let backward = self.derived("backward", trained, |pass, rest| {
            let Some((seeds, given)) = rest.split_at_checked(pass.outputs.len()) else {
                return pass.wrong_count(pass.outputs.len(), rest);
            };
            let gradients = pass.gradients(seeds);
            let saved = pass.saved_for(&gradients);
            if saved.len() != given.len() {
                return pass.wrong_count(seeds.len() + saved.len(), rest);
            }
            with(|tracer| {
                saved
                    .iter()
                    .zip(given)
                    .try_for_each(|(&value, &given)| tracer.replace(value, given))
            });
            gradients
        });
        [forward, backward]
    }

    /// `finish` gets the traced body, and the inputs that follow its own.
    fn derived(
        &self,
        suffix: &str,
        trained: &[bool],
        finish: fn(Pass<'_>, &[Symbolic]) -> Vec<Symbolic>,
    ) -> Fusion {
        let (body, arity, trained) = (self.body.clone(), self.arity, trained.to_vec());
        Fusion::variadic(&format!("{}_{suffix}", self.name), move |all| {
            let count = arity.map_or(trained.len(), |(inputs, _)| inputs);
            match all.split_at_checked(count) {
                _ if count != trained.len() => {
                    fail(format!("it has {count} input(s), and {} flag(s) for them", trained.len()))
                }
                Some((inputs, rest)) => finish(Pass::trace(&*body, inputs, &trained), rest),
                None => fail(format!("it takes at least {count} input(s), not {}", all.len())),
            }
        })
    }
}

/// A forward pass that has been traced.
struct Pass<'a> {
    inputs: &'a [Symbolic],
    trained: &'a [bool],
    outputs: Vec<Symbolic>,
}

impl<'a> Pass<'a> {
    fn trace(body: &Body, inputs: &'a [Symbolic], trained: &'a [bool]) -> Pass<'a> {
        Pass { inputs, trained, outputs: body(inputs) }
    }

    fn gradients(&self, seeds: &[Symbolic]) -> Vec<Symbolic> {
        let is_float_tensor = |input: &Symbolic| {
            with(|tracer| Ok(!tracer.node(input.node).is_weak)) == Some(true)
                && input.dtype().is_float()
        };
        let trained = self.inputs.iter().zip(self.trained).filter(|(_, is_trained)| **is_trained);
        let trained: Vec<_> = trained.map(|(&input, _)| input).filter(is_float_tensor).collect();
        gradients(
            &Vec::from_iter(self.outputs.iter().copied().zip(seeds.iter().copied())),
            &trained,
        )
    }

    /// The costly values of this pass that the gradients use.
    ///
    /// The two passes are traced apart, and must find the same. A size of 1 changes the graph, so neither plan
    /// may serve a call in which other sizes are 1.
    fn saved_for(&self, gradients: &[Symbolic]) -> Vec<Symbolic> {
        let saved = with(|tracer| {
            tracer.graph.sizes.guard_against_ones();
            let ids = |all: &[Symbolic]| {
                all.iter().map(|&tensor| tracer.id(tensor)).collect::<Result<Vec<_>>>()
            };
            let saved = costly_sources(&tracer.graph, &ids(&self.outputs)?, ids(gradients)?);
            Ok(saved.into_iter().map(|node| tracer.handle(node)).collect())
        });
        saved.unwrap_or_default()
    }

    fn wrong_count(&self, expected: usize, rest: &[Symbolic]) -> Vec<Symbolic> {
        let [expected, given] = [expected, rest.len()].map(|count| self.inputs.len() + count);
        fail(format!("it takes {expected} input(s), not {given}"))
    }
}

/// The products, custom results and statistics of `outputs` that `users` reach through other nodes, in the order of the
/// former. A statistic is a reduction, or an element-wise function of one before any broadcast.
fn costly_sources(graph: &Graph, outputs: &[NodeId], mut users: Vec<NodeId>) -> Vec<NodeId> {
    let mut costly = graph.needed_by(outputs);
    let mut statistics = HashSet::new();
    costly.retain(|&id| {
        let Node { op, operands, dtype, .. } = &graph.nodes[id];
        let is_statistic = match op {
            Op::Reduce(..) => true,
            Op::Cast | Op::Detach | Op::Unary(_) | Op::Binary(_) | Op::Select => {
                operands.iter().any(|operand| statistics.contains(operand))
            }
            _ => false,
        };
        statistics.extend(is_statistic.then_some(id));
        // A framework holds what is saved, and may lack the other types: candle has no `bool`.
        let is_common =
            matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64 | DType::I64);
        is_statistic && is_common || matches!(op, Op::Matmul | Op::Output(_))
    });
    let is_costly: HashSet<_> = costly.iter().copied().collect();
    let mut reached = HashSet::new();
    while let Some(node) = users.pop() {
        if reached.insert(node) && !is_costly.contains(&node) {
            users.extend(&graph.nodes[node].operands);
        }
    }
    costly.retain(|node| reached.contains(node));
    costly
}

impl Tracer {
    /// Makes the users of a value read an input instead.
    fn replace(&mut self, value: Symbolic, input: Symbolic) -> Result<()> {
        let [value, input] = [self.id(value)?, self.id(input)?];
        let [expected, given] =
            [value, input].map(|node| (self.node(node).dtype, self.shape(node)));
        let mut sizes = expected.1.iter().zip(&given.1);
        let fits =
            (expected.0, expected.1.len()) == (given.0, given.1.len()) && !self.node(input).is_weak;
        if !(fits && sizes.all(|(&a, &b)| self.graph.sizes.unify(a, b))) {
            let [expected, given] =
                [expected, given].map(|(dtype, shape)| format!("{dtype}{:?}", self.hints(&shape)));
            return refuse(
                ErrorKind::Shape,
                format!("a saved tensor is {given}, and the forward pass gives {expected}"),
            );
        }
        let node = &mut self.graph.nodes[value];
        (node.op, node.operands) = (Op::Detach, vec![input]);
        Ok(())
    }
}

fn fail(message: impl Into<String>) -> Vec<Symbolic> {
    with(|_| refuse::<()>(ErrorKind::Argument, message));
    Vec::new()
}
