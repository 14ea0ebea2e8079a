//! The model's tile: elements that hold a value, or else the reasons why they are missing.

use std::ops::BitOr;
use std::rc::Rc;

use crate::extent::{Extent, GENERIC, Sizes};

/// A set of a tile's dimensions: bit `k` stands for dimension `k`.
pub type Dims = u32;

/// The enclosing loops that something is computed from: bit `k` stands for the loop at depth `k`.
///
/// Where the manual does not say whether something depends on a loop, as for the result of an inner
/// loop whose bound does, that loop is `possible` and not `sure`. A program whose result depends on
/// the difference is not judged.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Loops {
    pub sure: u8,
    pub possible: u8,
}

impl Loops {
    pub fn surely(loops: u8) -> Loops {
        Loops { sure: loops, possible: loops }
    }

    pub fn doubted(self) -> Loops {
        Loops { sure: 0, ..self }
    }

    pub fn without(self, loops: u8) -> Loops {
        Loops { sure: self.sure & !loops, possible: self.possible & !loops }
    }
}

impl BitOr for Loops {
    type Output = Loops;

    fn bitor(self, other: Loops) -> Loops {
        Loops { sure: self.sure | other.sure, possible: self.possible | other.possible }
    }
}

/// A condition that an element fails. It fails all along each dimension that it does not involve.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Reason {
    pub dims: Dims,
    pub loops: Loops,
    /// The loops in which it has been carried, or has passed a choice or an inner loop.
    pub wanders: u8,
    /// Set while nothing but `reshape` has changed its dimensions.
    pub before_reshape: Option<BeforeReshape>,
}

/// The dimensions that a condition involved in an earlier shape, which the evaluator has numbered.
#[derive(Clone, Copy, PartialEq)]
pub struct BeforeReshape {
    pub shape: usize,
    pub dims: Dims,
}

impl Reason {
    pub fn new(dims: Dims, loops: Loops) -> Reason {
        Reason { dims, loops, ..Reason::default() }
    }

    /// The condition that fails where both do.
    pub fn and(self, other: Reason) -> Reason {
        Reason {
            dims: self.dims | other.dims,
            loops: self.loops | other.loops,
            wanders: self.wanders | other.wanders,
            before_reshape: self.before_reshape.filter(|&own| Some(own) == other.before_reshape),
        }
    }

    pub fn with_dims(self, dims: Dims) -> Reason {
        Reason { dims, before_reshape: None, ..self }
    }

    pub fn involving(self, dims: Dims) -> Reason {
        self.with_dims(self.dims | dims)
    }

    pub fn wandering(self, loops: u8) -> Reason {
        Reason { wanders: self.wanders | loops, ..self }
    }

    /// Whether it outlives every reduction and loop that `other` does.
    pub fn is_within(self, other: Reason) -> bool {
        self.and(other).with_dims(self.dims | other.dims) == other.with_dims(other.dims)
            && (other.before_reshape.is_none() || other.before_reshape == self.before_reshape)
    }
}

/// An `Option` whose `None` says why.
#[derive(Clone)]
pub enum Element {
    Exists(i32),
    Missing(Vec<Reason>),
}

impl Element {
    /// There must be a reason. Those that add nothing to another are left out.
    pub fn missing(reasons: impl IntoIterator<Item = Reason>) -> Element {
        let mut kept: Vec<Reason> = Vec::new();
        for reason in reasons {
            if !kept.iter().any(|other| other.is_within(reason)) {
                kept.retain(|&other| !reason.is_within(other));
                kept.push(reason);
            }
        }
        assert!(!kept.is_empty(), "an element is missing for no reason");
        Element::Missing(kept)
    }

    pub fn value(&self) -> Option<i32> {
        match self {
            Element::Exists(value) => Some(*value),
            Element::Missing(_) => None,
        }
    }

    pub fn is_true(&self) -> bool {
        matches!(self, Element::Exists(1))
    }

    pub fn reasons(&self) -> impl Iterator<Item = Reason> + Clone + '_ {
        match self {
            Element::Exists(_) => [].iter().copied(),
            Element::Missing(reasons) => reasons.iter().copied(),
        }
    }

    pub fn map_reasons(&self, change: impl Fn(Reason) -> Reason) -> Element {
        match self {
            Element::Exists(value) => Element::Exists(*value),
            Element::Missing(_) => Element::missing(self.reasons().map(change)),
        }
    }

    pub fn map_dims(&self, change: impl Fn(Dims) -> Dims) -> Element {
        self.map_reasons(|reason| reason.with_dims(change(reason.dims)))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Dim {
    pub size: usize,
    /// Its size at [`GENERIC`], which tells what is known of it while the body is recorded.
    pub generic: usize,
    /// Whether it was loaded or made by `arange`. That matters only for a constant size of 1.
    pub is_real: bool,
}

impl Dim {
    /// What a reduction leaves, or `unsqueeze` adds.
    pub const UNIT: Dim = Dim { size: 1, generic: 1, is_real: false };

    pub fn new(extent: Extent, sizes: &Sizes, is_real: bool) -> Dim {
        Dim { size: extent.value(sizes), generic: extent.value(&GENERIC), is_real }
    }

    fn is_stretched_by(self, other: Dim) -> bool {
        self.generic == 1 && (other.generic != 1 || other.is_real && !self.is_real)
    }
}

pub fn element_count(shape: &[Dim]) -> usize {
    shape.iter().map(|dim| dim.size).product()
}

/// The distance between neighbours along a dimension, in row-major order.
pub fn stride(shape: &[Dim], dim: usize) -> usize {
    element_count(&shape[dim + 1..])
}

/// The shape that several broadcast to.
pub fn common_shape(shapes: &[&[Dim]]) -> Vec<Dim> {
    let mut common = vec![Dim::UNIT; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        for (dim, &other) in common.iter_mut().rev().zip(shape.iter().rev()) {
            if dim.is_stretched_by(other) {
                *dim = other;
            }
        }
    }
    common
}

/// For each element of a shape in row-major order, the sum of its coordinates times these strides.
pub fn offsets(shape: &[Dim], strides: &[usize]) -> Vec<usize> {
    let mut offsets = vec![0];
    for (dim, stride) in shape.iter().zip(strides) {
        let line = |&first: &usize| (0..dim.size).map(move |index| first + index * stride);
        offsets = offsets.iter().flat_map(line).collect();
    }
    offsets
}

/// Booleans are 0 and 1.
#[derive(Clone)]
pub struct Tile {
    pub shape: Vec<Dim>,
    /// In row-major order.
    pub elements: Vec<Element>,
    pub loops: Loops,
    /// If this is `a && b`, then `a & b`, which `keep`, `select` and `if` take in its place.
    pub eager: Option<Rc<Tile>>,
}

impl Tile {
    pub fn new(shape: Vec<Dim>, elements: impl IntoIterator<Item = Element>, loops: Loops) -> Tile {
        let elements: Vec<_> = elements.into_iter().collect();
        assert_eq!(elements.len(), element_count(&shape));
        Tile { shape, elements, loops, eager: None }
    }

    pub fn scalar(value: i32, loops: Loops) -> Tile {
        Tile::new(Vec::new(), [Element::Exists(value)], loops)
    }

    pub fn as_condition(&self) -> &Tile {
        self.eager.as_deref().unwrap_or(self)
    }

    pub fn has_missing_element(&self) -> bool {
        self.elements.iter().any(|element| matches!(element, Element::Missing(_)))
    }

    pub fn map_elements(&self, change: impl FnMut(&Element) -> Element) -> Tile {
        Tile::new(self.shape.clone(), self.elements.iter().map(change), self.loops)
    }

    /// The dimensions of a shape that a broadcast to it neither adds nor stretches.
    pub fn dims_in(&self, shape: &[Dim]) -> Dims {
        let added = shape.len() - self.shape.len();
        let stays = |&dim: &usize| !self.shape[dim - added].is_stretched_by(shape[dim]);
        (added..shape.len()).filter(stays).map(|dim| 1 << dim).sum()
    }

    pub fn broadcast(&self, shape: &[Dim]) -> Tile {
        let added = shape.len() - self.shape.len();
        let kept = self.dims_in(shape);
        if kept.count_ones() as usize == shape.len() {
            return Tile { shape: shape.to_vec(), eager: None, ..self.clone() };
        }
        let step = |dim| if kept >> dim & 1 == 1 { stride(&self.shape, dim - added) } else { 0 };
        let sources = offsets(shape, &(0..shape.len()).map(step).collect::<Vec<_>>());
        self.moved(shape.to_vec(), sources, |dims| dims << added & kept)
    }

    /// A tile of the elements at `sources`, whose conditions involve what `involved` makes of
    /// theirs.
    pub fn moved(
        &self,
        shape: Vec<Dim>,
        sources: impl IntoIterator<Item = usize>,
        involved: impl Fn(Dims) -> Dims,
    ) -> Tile {
        let elements = sources.into_iter().map(|source| self.elements[source].map_dims(&involved));
        Tile::new(shape, elements, self.loops)
    }
}
