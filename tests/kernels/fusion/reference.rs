//! Programs of whole-tensor operations, with a plain evaluator in `f64` that takes one operation at a time.

use crate::support::{flat_index, positions};

#[derive(Clone, Debug)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

/// Operands are earlier values: first the inputs, and then the result of each step.
#[derive(Clone, Debug)]
pub enum Step {
    Unary(&'static str, usize),
    Binary(&'static str, usize, usize),
    Scale(usize, f64),
    /// Where the first is below [`THRESHOLD`], the second, and else the third.
    Select(usize, usize, usize),
    Reduce(&'static str, usize, Vec<usize>),
    Reshape(usize, Vec<usize>),
    Permute(usize, Vec<usize>),
    Slice(usize, usize, std::ops::Range<usize>),
    Pad(usize, usize, [usize; 2], f64),
    Concat(usize, usize, usize),
    /// At so many indices, which are `2 i - 1` and so not all in range.
    Take(usize, usize, usize),
    Matmul(usize, usize),
}

pub const THRESHOLD: f64 = 0.123_456;
pub const UNARY: [&str; 10] =
    ["neg", "abs", "tanh", "sin", "cos", "sigmoid", "erf", "gauss", "log", "rsqrt"];
pub const BINARY: [&str; 7] = ["add", "sub", "mul", "div", "min", "max", "pow"];
pub const REDUCTIONS: [&str; 4] = ["sum", "mean", "max", "min"];

impl Array {
    fn new(shape: Vec<usize>, value: impl Fn(Vec<usize>) -> f64) -> Array {
        Array { values: positions(&shape).map(value).collect(), shape }
    }

    /// At a position of a shape that it broadcasts to.
    fn at(&self, position: &[usize]) -> f64 {
        let own = &position[position.len() - self.shape.len()..];
        let own: Vec<_> = own.iter().zip(&self.shape).map(|(&index, &size)| index % size).collect();
        self.values[flat_index(&own, &self.shape)]
    }

    fn resized(
        &self,
        axis: usize,
        size: usize,
        value: impl Fn(usize, &dyn Fn(&Array, usize) -> f64) -> f64,
    ) -> Array {
        let mut shape = self.shape.clone();
        shape[axis] = size;
        Array::new(shape, |position| {
            value(position[axis], &|array, index| {
                array.at(&[&position[..axis], &[index], &position[axis + 1..]].concat())
            })
        })
    }
}

pub fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(1, |own| shape[own])
    };
    let common = |axis| match (size(a, axis), size(b, axis)) {
        (1, size) | (size, 1) => Some(size),
        (a, b) => (a == b).then_some(a),
    };
    (0..rank).map(common).collect()
}

/// `None` if the shapes do not suit the step.
pub fn evaluate(step: &Step, values: &[Array]) -> Option<Array> {
    Some(match step {
        &Step::Unary(name, x) => {
            let function = |&x: &f64| match name {
                "neg" => -x,
                "abs" => x.abs(),
                "tanh" => x.tanh(),
                "sin" => x.sin(),
                "cos" => x.cos(),
                "sigmoid" => 1.0 / (1.0 + (-x).exp()),
                "erf" => libm::erf(x),
                "gauss" => (-x * x).exp(),
                "log" => (x * x + 0.5).ln(),
                _ => 1.0 / (x * x + 0.5).sqrt(),
            };
            Array {
                shape: values[x].shape.clone(),
                values: values[x].values.iter().map(function).collect(),
            }
        }
        &Step::Binary(name, a, b) => {
            Array::new(broadcast(&values[a].shape, &values[b].shape)?, |position| {
                let [a, b] = [a, b].map(|side| values[side].at(&position));
                match name {
                    "add" => a + b,
                    "sub" => a - b,
                    "mul" => a * b,
                    "div" => a / (b * b + 1.0),
                    "min" => a.min(b),
                    "max" => a.max(b),
                    _ => (a.sin() + 2.0).powf(b.cos()),
                }
            })
        }
        &Step::Scale(x, factor) => {
            Array::new(values[x].shape.clone(), |position| values[x].at(&position) * factor)
        }
        &Step::Select(condition, a, b) => {
            let shape = broadcast(
                &values[condition].shape,
                &broadcast(&values[a].shape, &values[b].shape)?,
            )?;
            Array::new(shape, |at| {
                values[if values[condition].at(&at) < THRESHOLD { a } else { b }].at(&at)
            })
        }
        Step::Reduce(name, x, axes) => axes.iter().fold(values[*x].clone(), |x, &axis| {
            x.resized(axis, 1, |_, of| {
                let line = (0..x.shape[axis]).map(|index| of(&x, index));
                match *name {
                    "sum" => line.sum(),
                    "mean" => line.sum::<f64>() / x.shape[axis] as f64,
                    "max" => line.fold(f64::NEG_INFINITY, f64::max),
                    _ => line.fold(f64::INFINITY, f64::min),
                }
            })
        }),
        Step::Reshape(x, shape) => {
            Array { shape: shape.clone(), values: values[*x].values.clone() }
        }
        Step::Permute(x, axes) => {
            Array::new(axes.iter().map(|&axis| values[*x].shape[axis]).collect(), |position| {
                let mut source = vec![0; axes.len()];
                axes.iter().zip(position).for_each(|(&axis, index)| source[axis] = index);
                values[*x].at(&source)
            })
        }
        Step::Slice(x, axis, range) => {
            values[*x].resized(*axis, range.len(), |index, of| of(&values[*x], range.start + index))
        }
        &Step::Pad(x, axis, [before, after], fill) => {
            let inside = before..before + values[x].shape[axis];
            let element = |index, of: &dyn Fn(&Array, usize) -> f64| {
                if inside.contains(&index) { of(&values[x], index - before) } else { fill }
            };
            values[x].resized(axis, inside.end + after, element)
        }
        &Step::Concat(a, b, axis) => {
            let [a, b] = [&values[a], &values[b]];
            let mut others = (0..a.shape.len()).filter(|&other| other != axis);
            (a.shape.len() == b.shape.len()
                && others.all(|other| a.shape[other] == b.shape[other]))
            .then_some(())?;
            let first = a.shape[axis];
            a.resized(axis, first + b.shape[axis], |index, of| {
                if index < first { of(a, index) } else { of(b, index - first) }
            })
        }
        &Step::Take(x, axis, count) => values[x].resized(axis, count, |index, of| {
            let named = (2 * index).checked_sub(1).filter(|&named| named < values[x].shape[axis]);
            named.map_or(0.0, |named| of(&values[x], named))
        }),
        &Step::Matmul(a, b) => {
            let [a, b] = [&values[a], &values[b]];
            let ((a_batch, &[m, k]), (b_batch, &[depth, n])) =
                (a.shape.split_last_chunk()?, b.shape.split_last_chunk()?);
            let batch = broadcast(a_batch, b_batch).filter(|_| k == depth)?;
            Array::new([&batch[..], &[m, n]].concat(), |position| {
                let (batch, &[i, j]) = position.split_last_chunk().unwrap();
                (0..k)
                    .map(|d| a.at(&[batch, &[i, d]].concat()) * b.at(&[batch, &[d, j]].concat()))
                    .sum()
            })
        }
    })
}
