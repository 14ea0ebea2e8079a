//! Operations that move the elements of symbolic tensors.

use std::ops::{Bound, RangeBounds};

use super::graph::{NodeId, Op, View};
use super::sizes::{ONE, SizeId};
use super::symbolic::positions;
use super::tracer::{Pick, Tracer, refuse, symbolic, with};
use super::{Dims, Symbolic, SymbolicSize, select};
use crate::{DType, ErrorKind, Result};

impl Tracer {
    fn view(&mut self, view: View, operands: &[NodeId], shape: &[SizeId]) -> Result<NodeId> {
        let source = self.node(operands[0]);
        let dtype = source.dtype;
        let mut operands = operands.to_vec();
        if matches!(view, View::Broadcast | View::Reshape) {
            if source.op == Op::View(view.clone()) {
                operands = source.operands.clone();
            }
            let shape: Vec<_> = shape.iter().map(|&size| self.graph.sizes.find(size)).collect();
            if self.shape(operands[0]) == shape {
                return Ok(operands[0]);
            }
        }
        self.add(Op::View(view), &operands, dtype, shape)
    }

    /// The shape that some others broadcast to.
    pub fn common_shape(&mut self, shapes: &[Vec<SizeId>]) -> Result<Vec<SizeId>> {
        let mut common = vec![ONE; shapes.iter().map(Vec::len).max().unwrap_or(0)];
        for shape in shapes {
            for (common, &size) in common.iter_mut().rev().zip(shape.iter().rev()) {
                if *common == ONE {
                    *common = size;
                } else if size != ONE && !self.graph.sizes.unify(*common, size) {
                    let shapes: Vec<_> = shapes.iter().map(|shape| self.hints(shape)).collect();
                    return refuse(
                        ErrorKind::Shape,
                        format!("the shapes {shapes:?} do not broadcast together"),
                    );
                }
            }
        }
        Ok(common.into_iter().map(|size| self.graph.sizes.find(size)).collect())
    }

    pub fn broadcast(&mut self, x: NodeId, shape: &[SizeId]) -> Result<NodeId> {
        let own = self.shape(x);
        let mut pairs = own.iter().rev().zip(shape.iter().rev());
        if own.len() > shape.len()
            || !pairs.all(|(&own, &size)| own == ONE || self.graph.sizes.unify(own, size))
        {
            let [own, shape] = [&own, shape].map(|shape| self.hints(shape));
            return refuse(
                ErrorKind::Shape,
                format!("the shape {own:?} does not broadcast to {shape:?}"),
            );
        }
        let x =
            self.view(View::Reshape, &[x], &[vec![ONE; shape.len() - own.len()], own].concat())?;
        self.view(View::Broadcast, &[x], shape)
    }

    pub fn reshape(&mut self, x: NodeId, shape: &[SizeId]) -> Result<NodeId> {
        let own = self.shape(x);
        let sizes = &mut self.graph.sizes;
        if !sizes.product(&own).zip(sizes.product(shape)).is_some_and(|(a, b)| sizes.unify(a, b)) {
            let [own, shape] = [&own, shape].map(|shape| self.hints(shape));
            return refuse(
                ErrorKind::Shape,
                format!("the shape {own:?} cannot be reshaped to {shape:?}"),
            );
        }
        self.view(View::Reshape, &[x], shape)
    }

    /// The distinct axes that some dimensions name, in their order.
    pub fn axes(&self, dims: impl Dims, shape: &[SizeId]) -> Result<Vec<usize>> {
        let dims = dims.list(shape.len());
        let axes = dims.iter().map(|&dim| self.axis(dim, shape)).collect::<Result<Vec<_>>>()?;
        match (0..axes.len()).any(|place| axes[..place].contains(&axes[place])) {
            true => refuse(ErrorKind::Shape, format!("the dimensions {dims:?} name one twice")),
            false => Ok(axes),
        }
    }

    fn size_ids(&mut self, sizes: &[SymbolicSize]) -> Result<Vec<SizeId>> {
        sizes.iter().map(|&size| self.size_id(size)).collect()
    }
}

/// Tensors one after another along a dimension. Their other sizes must be equal.
#[track_caller]
pub fn concat(parts: &[Symbolic], dim: isize) -> Symbolic {
    // Halving keeps the depth of the choices logarithmic.
    let (first, second) = match parts {
        [] => return symbolic(|_| refuse(ErrorKind::Shape, "there is nothing to concatenate")),
        [only] => return only.slice(dim, 0..),
        _ => parts.split_at(parts.len() / 2),
    };
    let (first, second) = (concat(first, dim), concat(second, dim));
    with(|tracer| {
        let [a, b] = [tracer.shape(tracer.id(first)?), tracer.shape(tracer.id(second)?)];
        let axis = tracer.axis(dim, &a)?;
        let mut others = (0..a.len()).filter(|&other| other != axis);
        if a.len() == b.len() && others.all(|other| tracer.graph.sizes.unify(a[other], b[other])) {
            return Ok(());
        }
        let [a, b] = [a, b].map(|shape| tracer.hints(&shape));
        refuse(
            ErrorKind::Shape,
            format!("the shapes {a:?} and {b:?} differ outside dimension {dim}"),
        )
    });
    first.pad(dim, 0, second.size(dim), second.moved(dim, first.size(dim), 0.into()))
}

impl Symbolic {
    /// The same elements in row-major order, with another shape.
    #[track_caller]
    pub fn reshape(self, shape: impl IntoIterator<Item = impl Into<SymbolicSize>>) -> Symbolic {
        let shape: Vec<_> = shape.into_iter().map(Into::into).collect();
        symbolic(|tracer| {
            let shape = tracer.size_ids(&shape)?;
            tracer.reshape(tracer.id(self)?, &shape)
        })
    }

    /// Repeated along its dimensions of size 1, and along new ones in front.
    #[track_caller]
    pub fn broadcast(self, shape: impl IntoIterator<Item = impl Into<SymbolicSize>>) -> Symbolic {
        let shape: Vec<_> = shape.into_iter().map(Into::into).collect();
        symbolic(|tracer| {
            let shape = tracer.size_ids(&shape)?;
            tracer.broadcast(tracer.id(self)?, &shape)
        })
    }

    /// With a new dimension of size 1.
    #[track_caller]
    pub fn unsqueeze(self, dim: isize) -> Symbolic {
        symbolic(|tracer| {
            let mut shape = tracer.shape(tracer.id(self)?);
            shape.insert(tracer.axis(dim, &[&shape[..], &[ONE]].concat())?, ONE);
            tracer.reshape(tracer.id(self)?, &shape)
        })
    }

    /// Without some dimensions of size 1.
    #[track_caller]
    pub fn squeeze(self, dims: impl Dims) -> Symbolic {
        symbolic(|tracer| {
            let shape = tracer.shape(tracer.id(self)?);
            let axes = tracer.axes(dims, &shape)?;
            let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
            tracer.reshape(tracer.id(self)?, &Vec::from_iter(kept.map(|axis| shape[axis])))
        })
    }

    /// With its dimensions in another order.
    #[track_caller]
    pub fn permute(self, dims: impl Dims) -> Symbolic {
        symbolic(|tracer| {
            let x = tracer.id(self)?;
            let shape = tracer.shape(x);
            let axes = tracer.axes(dims, &shape)?;
            if axes.len() != shape.len() {
                let message =
                    format!("{axes:?} is no order of the dimensions of {:?}", tracer.hints(&shape));
                return refuse(ErrorKind::Shape, message);
            }
            let permuted: Vec<_> = axes.iter().map(|&axis| shape[axis]).collect();
            let moves_nothing = axes.iter().filter(|&&axis| shape[axis] != ONE).is_sorted();
            tracer.view(
                if moves_nothing { View::Reshape } else { View::Permute(axes) },
                &[x],
                &permuted,
            )
        })
    }

    /// With two dimensions exchanged.
    #[track_caller]
    pub fn transpose(self, first: isize, second: isize) -> Symbolic {
        let dims = with(|tracer| {
            let shape = tracer.shape(tracer.id(self)?);
            let mut dims = Vec::from_iter(0..shape.len() as isize);
            dims.swap(tracer.axis(first, &shape)?, tracer.axis(second, &shape)?);
            Ok(dims)
        });
        self.permute(dims.unwrap_or_default())
    }

    /// A range along a dimension, which must lie within it.
    #[track_caller]
    pub fn slice<S: Into<SymbolicSize> + Copy>(
        self,
        dim: isize,
        range: impl RangeBounds<S>,
    ) -> Symbolic {
        let start = match range.start_bound() {
            Bound::Included(&start) => start.into(),
            Bound::Excluded(&start) => start.into() + 1,
            Bound::Unbounded => 0.into(),
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.into() + 1,
            Bound::Excluded(&end) => end.into(),
            Bound::Unbounded => self.size(dim),
        };
        // That neither of these is negative is what keeps the range within the dimension.
        let (length, _) = (end - start, self.size(dim) - end);
        symbolic(|tracer| {
            let x = tracer.id(self)?;
            let mut shape = tracer.shape(x);
            let axis = tracer.axis(dim, &shape)?;
            let (start, length) = (tracer.size_id(start)?, tracer.size_id(length)?);
            match std::mem::replace(&mut shape[axis], length) == length {
                true => Ok(x),
                false => tracer.view(View::Slice { axis, start }, &[x], &shape),
            }
        })
    }

    /// With so many elements before and after it along a dimension, which come from `fill`.
    #[track_caller]
    pub fn pad(
        self,
        dim: isize,
        before: impl Into<SymbolicSize>,
        after: impl Into<SymbolicSize>,
        fill: impl Into<Symbolic>,
    ) -> Symbolic {
        let (before, after) = (before.into(), after.into());
        select(self.present().moved(dim, before, after), self.moved(dim, before, after), fill)
    }

    /// NumPy's `take`: the slices along a dimension that some integers name, whose shape replaces that dimension. An index
    /// that is negative or out of range gives zeros.
    #[track_caller]
    pub fn take(self, dim: isize, indices: Symbolic) -> Symbolic {
        let zero = Symbolic::from(0).to(self.dtype());
        select(self.present().looked_up(dim, indices), self.looked_up(dim, indices), zero)
    }

    /// As [`ops::gather`](crate::ops::gather()), for `indices` that have its sizes outside the dimension.
    #[track_caller]
    pub fn gather(self, dim: isize, indices: Symbolic) -> Symbolic {
        let shape = self.shape();
        let axis = with(|tracer| tracer.axis(dim, &tracer.node(tracer.id(self)?).shape));
        let Some(axis) = axis else { return Symbolic::INVALID };
        let stride =
            shape[axis + 1..].iter().fold(SymbolicSize::from(1), |product, &size| product * size);
        let count = shape[..=axis].iter().fold(stride, |product, &size| product * size);
        let mut wanted = shape.clone();
        wanted[axis] = indices.size(dim);
        let indices = as_indices(indices).broadcast(wanted).to(DType::I64);
        let flat = positions(&shape).slice(dim, ..1) + indices * stride;
        let result = self
            .reshape([count])
            .take(0, select(indices.ge(0) & indices.lt(shape[axis]), flat, -1));
        with(|tracer| {
            let result = tracer.id(result)?;
            if tracer.shape(result)[axis] == ONE {
                tracer.picks.insert(result, Pick { from: self, axis, indices });
            }
            Ok(())
        });
        result
    }

    #[track_caller]
    fn present(self) -> Symbolic {
        symbolic(|tracer| {
            let shape = tracer.shape(tracer.id(self)?);
            tracer.add(Op::Present, &[], DType::Bool, &shape)
        })
    }

    #[track_caller]
    fn moved(self, dim: isize, before: SymbolicSize, after: SymbolicSize) -> Symbolic {
        let length = before + self.size(dim) + after;
        symbolic(|tracer| {
            let x = tracer.id(self)?;
            let mut shape = tracer.shape(x);
            let axis = tracer.axis(dim, &shape)?;
            shape[axis] = tracer.size_id(length)?;
            let before = tracer.size_id(before)?;
            tracer.view(View::Pad { axis, before }, &[x], &shape)
        })
    }

    #[track_caller]
    fn looked_up(self, dim: isize, indices: Symbolic) -> Symbolic {
        let indices = as_indices(indices);
        symbolic(|tracer| {
            let operands = [tracer.id(self)?, tracer.id(indices)?];
            let mut shape = tracer.shape(operands[0]);
            let axis = tracer.axis(dim, &shape)?;
            shape.splice(axis..=axis, tracer.shape(operands[1]));
            tracer.view(View::Lookup { axis }, &operands, &shape)
        })
    }
}

/// In `i32` or `i64`.
#[track_caller]
fn as_indices(indices: Symbolic) -> Symbolic {
    match indices.dtype() {
        DType::I32 => indices,
        dtype if !dtype.is_float() && dtype != DType::Bool => indices.to(DType::I64),
        other => symbolic(|_| {
            refuse(ErrorKind::Argument, format!("indices must be integers, not {other}"))
        }),
    }
}
