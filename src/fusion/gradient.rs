//! Gradients in reverse mode. Each primitive has one rule, which adds ordinary nodes to the same graph.

use std::collections::{HashMap, HashSet};
use std::f64::consts::FRAC_2_SQRT_PI;

use super::graph::{Binary, Node, NodeId, Op, Reduction, Unary, View};
use super::known_sums::{self, KnownSum};
use super::maths::widened;
use super::sizes::ONE;
use super::symbolic::positions;
use super::tracer::{Pick, refuse, with};
use super::{Custom, Symbolic, SymbolicSize, select};
use crate::{AnyTensor, DType, ErrorKind, Float, Result, Tensor, ops};

/// The gradient of `sum(output * seed)`, over all these pairs, with respect to each of `inputs`.
///
/// A seed is the gradient of its output, or a number such as 1 for a loss. An input that is no float, or that no output
/// depends on, gets zeros.
#[track_caller]
pub fn gradients(seeds: &[(Symbolic, Symbolic)], inputs: &[Symbolic]) -> Vec<Symbolic> {
    let path = with(|tracer| {
        let outputs =
            seeds.iter().map(|&(output, _)| tracer.id(output)).collect::<Result<Vec<_>>>()?;
        let mut varying =
            inputs.iter().map(|&input| tracer.id(input)).collect::<Result<HashSet<_>>>()?;
        let mut path = tracer.graph.needed_by(&outputs);
        path.retain(|&id| {
            let Node { op, operands, dtype, .. } = tracer.node(id);
            let passes = *op != Op::Detach && (dtype.is_float() || matches!(op, Op::Custom(_)));
            let varies = passes && operands.iter().any(|operand| varying.contains(operand));
            varying.extend(varies.then_some(id));
            varies
        });
        Ok((
            path.into_iter()
                .map(|id| (tracer.handle(id), tracer.node(id).clone()))
                .collect::<Vec<_>>(),
            varying,
        ))
    });
    let (path, varying) = path.unwrap_or_default();
    let mut sums = Sums(HashMap::new());
    for &(output, seed) in seeds {
        sums.add(output, seed);
    }
    for (result, node) in path.into_iter().rev() {
        let pick = with(|tracer| Ok(tracer.picks.get(&result.node).copied())).flatten();
        if let Some((Pick { from, axis, indices }, &gradient)) = pick.zip(sums.0.get(&result.node))
        {
            let mut line = vec![SymbolicSize::from(1); from.shape().len()];
            line[axis] = from.size(axis as isize);
            let share = select(positions(&line).eq(indices), gradient, 0);
            let sum = select(indices.ge(0) & indices.lt(line[axis]), gradient, 0);
            let known = KnownSum { axes: vec![axis], sum };
            with(|tracer| Ok(tracer.known_sums.insert(tracer.id(share)?, known)));
            sums.add(from, share);
            continue;
        }
        let operands: Vec<_> =
            node.operands.iter().map(|&node| Symbolic { node, ..result }).collect();
        let shares = match (&node.op, sums.0.get(&result.node)) {
            (&Op::Custom(custom), _) => of_custom(custom, result, &operands, &sums),
            (op, Some(&gradient)) => rule(op, &operands, result, gradient),
            (_, None) => Vec::new(),
        };
        for (operand, share) in operands.into_iter().zip(shares) {
            if let Some(share) = share.filter(|_| varying.contains(&operand.node)) {
                sums.add(operand, share);
            }
        }
    }
    inputs.iter().map(|&input| sums.of(input)).collect()
}

/// The gradient of each node so far.
struct Sums(HashMap<NodeId, Symbolic>);

impl Sums {
    #[track_caller]
    fn add(&mut self, to: Symbolic, share: Symbolic) {
        if to.dtype().is_float() {
            let share = share.to(to.dtype()).broadcast(to.shape());
            self.0.entry(to.node).and_modify(|sum| *sum = *sum + share).or_insert(share);
        }
    }

    fn of(&self, x: Symbolic) -> Symbolic {
        self.0
            .get(&x.node)
            .copied()
            .unwrap_or_else(|| Symbolic::from(0).to(x.dtype()).broadcast(x.shape()))
    }
}

fn of_custom(
    custom: usize,
    call: Symbolic,
    inputs: &[Symbolic],
    sums: &Sums,
) -> Vec<Option<Symbolic>> {
    let found = with(|tracer| {
        let outputs: Vec<_> =
            tracer.graph.outputs_of(call.node).map(|node| tracer.handle(node)).collect();
        let custom = &tracer.graph.customs[custom];
        match &custom.gradient {
            _ if !outputs.iter().any(|output| sums.0.contains_key(&output.node)) => Ok(None),
            Some(gradient) => Ok(Some((gradient.clone(), outputs))),
            None => refuse(
                ErrorKind::Kernel,
                format!("`{}` has no gradient: give it one, or detach its inputs", custom.name()),
            ),
        }
    });
    let Some((gradient, outputs)) = found.flatten() else { return Vec::new() };
    gradient(inputs, &outputs, &Vec::from_iter(outputs.iter().map(|&output| sums.of(output))))
}

/// What each operand gets of `dy`, the gradient of the result `y`.
fn rule(op: &Op, operands: &[Symbolic], y: Symbolic, dy: Symbolic) -> Vec<Option<Symbolic>> {
    let x = operands[0];
    let share = match op {
        Op::Cast => dy,
        Op::Unary(unary) => return vec![slope(*unary, x, y).map(|slope| dy * slope)],
        Op::Binary(binary) => return of_binary(*binary, [x, operands[1]], y, dy).map(Some).into(),
        Op::Select => return vec![None, Some(select(x, dy, 0)), Some(select(x, 0, dy))],
        Op::View(view) => of_view(view, operands, dy),
        Op::Reduce(Reduction::Sum, _) => dy,
        Op::Reduce(_, axes) => {
            let is_extreme = x.eq(y);
            select(is_extreme, dy / is_extreme.sum(dims(axes.iter().copied())), 0)
        }
        Op::Matmul => {
            let shares = [dy.matmul(operands[1].transpose(-2, -1)), x.transpose(-2, -1).matmul(dy)];
            return shares.map(Some).into();
        }
        _ => return Vec::new(),
    };
    vec![Some(share)]
}

/// The derivative, unless it is 0.
fn slope(unary: Unary, x: Symbolic, y: Symbolic) -> Option<Symbolic> {
    let [(x, _), (y, _)] = [x, y].map(Symbolic::as_wide_float);
    Some(match unary {
        Unary::Sign | Unary::Not | Unary::Floor | Unary::Ceil | Unary::Round => return None,
        Unary::Neg => Symbolic::from(-1),
        Unary::Abs => x.sign(),
        Unary::Sqrt => 0.5 / y,
        Unary::Rsqrt => y * y * y * -0.5,
        Unary::Exp => y,
        Unary::Expm1 => x.exp(),
        Unary::Log => 1.0 / x,
        Unary::Log1p => 1.0 / (x + 1),
        Unary::Sin => x.cos(),
        Unary::Cos => -x.sin(),
        Unary::Tanh => 1.0 - y * y,
        Unary::Erf => (-x * x).exp() * FRAC_2_SQRT_PI,
        Unary::Sigmoid => y * (1.0 - y),
        Unary::Gelu => x.unary(Unary::GeluSlope),
        Unary::GeluSlope => (x * x * -0.5).exp() * (2.0 - x * x) * (FRAC_2_SQRT_PI / 8f64.sqrt()),
    })
}

fn of_binary(binary: Binary, [a, b]: [Symbolic; 2], y: Symbolic, dy: Symbolic) -> [Symbolic; 2] {
    match binary {
        Binary::Sub => [dy, -dy],
        Binary::Mul => [dy * b, dy * a],
        Binary::Div => {
            // Where `b` is a broadcast number, the compiler divides once for a tile.
            let share = if is_broadcast_number(b) { dy * (1.0 / b) } else { dy / b };
            [share, -share * y]
        }
        Binary::Pow => {
            [select(b.eq(0), 0, dy * b * a.pow(b - 1)), select(y.eq(0), 0, dy * y * a.log())]
        }
        Binary::Min | Binary::Max => {
            let share = select(a.eq(b), dy * 0.5, dy);
            [a, b].map(|side| select(side.eq(y), share, 0))
        }
        _ => [dy, dy],
    }
}

fn is_broadcast_number(x: Symbolic) -> bool {
    let is_number = with(|tracer| {
        let mut node = tracer.node(tracer.id(x)?);
        while let Op::View(View::Broadcast | View::Reshape) | Op::Cast = node.op {
            node = tracer.node(node.operands[0]);
        }
        Ok(node.is_weak)
    });
    is_number == Some(true)
}

fn of_view(view: &View, operands: &[Symbolic], dy: Symbolic) -> Symbolic {
    let x = operands[0];
    let shape = x.shape();
    let size = |id| SymbolicSize { trace: x.trace, id };
    match *view {
        View::Reshape => dy.reshape(shape),
        View::Broadcast => known_sums::sum(
            dy,
            &Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis].id == ONE)),
        ),
        View::Permute(ref axes) => {
            let inverse =
                (0..axes.len()).filter_map(|axis| axes.iter().position(|&from| from == axis));
            let transposes = axes.split_last_chunk().is_some_and(|(batch, &[a, b])| {
                batch.is_sorted() && [a, b] == [batch.len() + 1, batch.len()]
            });
            // The gradient of `w` in `x w^T` is then one product, and no transpose of another.
            match with(|tracer| Ok(tracer.node(tracer.id(dy)?).clone())) {
                Some(Node { op: Op::Matmul, operands, .. }) if transposes => {
                    let [a, b] = [0, 1]
                        .map(|side| Symbolic { node: operands[side], ..dy }.transpose(-2, -1));
                    b.matmul(a)
                }
                _ => dy.permute(dims(inverse)),
            }
        }
        View::Slice { axis, start } => {
            let dim = axis as isize;
            dy.pad(dim, size(start), x.size(dim) - size(start) - dy.size(dim), 0)
        }
        View::Pad { axis, before } => {
            dy.slice(axis as isize, size(before)..size(before) + x.size(axis as isize))
        }
        View::Lookup { axis } => add_at(x, axis, operands[1], dy),
    }
}

fn dims(axes: impl Iterator<Item = usize>) -> Vec<isize> {
    axes.map(|axis| axis as isize).collect()
}

/// Zeros like `x`, to which each slice of `values` is added at its index.
fn add_at(x: Symbolic, axis: usize, indices: Symbolic, values: Symbolic) -> Symbolic {
    fn launch<T: Float + crate::Atomic>(
        inputs: &[&AnyTensor],
        dim: isize,
        out: &mut Tensor<T>,
    ) -> Result<()> {
        ops::copy(&Tensor::<T>::zeros(out.device(), [])?.expand(out.shape())?, out)?;
        ops::index_add(inputs[0].get()?, inputs[1].get::<i64>()?, dim, out)
    }

    let dim = axis as isize;
    let count = indices.shape().into_iter().fold(SymbolicSize::from(1), |count, size| count * size);
    let mut shape = x.shape();
    let Some(length) = shape.get_mut(axis) else { return Symbolic::INVALID };
    *length = count;
    let dtype = widened(x.dtype());
    let custom = Custom::new("index_add", move |inputs, outputs| match dtype {
        DType::F64 => launch::<f64>(inputs, dim, outputs[0].get_mut()?),
        _ => launch::<f32>(inputs, dim, outputs[0].get_mut()?),
    });
    let custom = custom.gradient(move |inputs, _, dy| vec![Some(dy[0].take(dim, inputs[1]))]);
    let inputs = [values.to(dtype).reshape(shape), indices.to(DType::I64).reshape([count])];
    custom.apply(&inputs, &[(dtype, x.shape())])[0]
}
