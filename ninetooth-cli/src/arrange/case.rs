//! An arrangement as JSON: a source shape, and the steps to take on it.

use ninetooth::{View, Windows};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Case {
    pub name: Option<String>,
    pub source_shape: Vec<usize>,
    pub steps: Vec<Step>,
}

#[derive(Deserialize)]
pub struct Step {
    #[serde(default)]
    pub level: usize,
    #[serde(flatten)]
    operation: Operation,
}

/// In sizes and strides, -1 stands for `..`.
#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
enum Operation {
    Tile {
        tile_shape: Vec<i64>,
        strides: Option<Vec<i64>>,
        dilation: Option<Vec<i64>>,
        floor_mode: Option<bool>,
    },
    Expand {
        shape: Vec<i64>,
    },
    Squeeze {
        dims: Vec<i64>,
    },
    Unsqueeze {
        dim: isize,
    },
    Permute {
        dims: Vec<i64>,
    },
    Flatten {
        start_dim: Option<isize>,
        end_dim: Option<isize>,
    },
    Unflatten {
        dim: isize,
        shape: Vec<i64>,
    },
    Ravel {},
    Pad {
        pad: Vec<(i64, i64)>,
    },
    Slice {
        dim: isize,
        start: Option<i64>,
        stop: Option<i64>,
        step: Option<isize>,
    },
    Index {
        dim: isize,
        index: i64,
    },
}

pub fn arrange<A>(steps: &[Step], view: View<f32, A>) -> View<f32, A> {
    steps.iter().fold(view, |view, step| step.operation.at(step.level, view))
}

impl Operation {
    fn at<A>(&self, level: usize, view: View<f32, A>) -> View<f32, A> {
        if level > 0 {
            return view.inner(|view| self.at(level - 1, view));
        }
        let sizes = |sizes: &[i64]| {
            sizes.iter().map(|&size| (size != -1).then_some(size)).collect::<Vec<_>>()
        };
        match self {
            Operation::Tile { tile_shape, strides, dilation, floor_mode } => {
                let or_default = |list: &Option<Vec<i64>>| {
                    list.as_deref().map_or(vec![None; tile_shape.len()], sizes)
                };
                let windows = Windows::new(sizes(tile_shape))
                    .steps(or_default(strides))
                    .dilations(or_default(dilation));
                view.windows(if *floor_mode == Some(true) { windows.floor() } else { windows })
            }
            Operation::Expand { shape } => view.expand(sizes(shape)),
            Operation::Squeeze { dims } => view.squeeze(dims.clone()),
            Operation::Unsqueeze { dim } => view.unsqueeze(*dim),
            Operation::Permute { dims } => view.permute(dims.clone()),
            Operation::Flatten { start_dim, end_dim } => {
                view.flatten(start_dim.unwrap_or(0)..end_dim.unwrap_or(view.rank() as isize))
            }
            Operation::Unflatten { dim, shape } => view.unflatten(*dim, sizes(shape)),
            Operation::Ravel {} => view.ravel(),
            Operation::Pad { pad } => view.pad(pad.clone()),
            Operation::Slice { dim, start, stop, step } => {
                view.slice_by(*dim, (*start, *stop), step.unwrap_or(1))
            }
            Operation::Index { dim, index } => view.index(*dim, *index),
        }
    }
}
