//! Loads, stores and atomics, and the tensors that they act on.

use std::rc::Rc;

use super::tile::*;
use super::view::{Coordinate, Position, Tiling, View};
use super::{Evaluator, Open};
use crate::program::*;

/// The values that an element may hold. Only a scatter with repeated indices gives it several.
pub type Cell = Vec<i32>;

/// A view's tile: for each of its elements, the element of the tensor that it names.
struct Places {
    shape: Vec<Dim>,
    places: Vec<Place>,
    loops: Loops,
    is_scatter: bool,
}

enum Place {
    Element(usize),
    Padding(i32),
    Missing(Element),
}

impl Evaluator<'_> {
    pub(super) fn view(&mut self, access: &Access) -> View {
        let root = match access.root {
            Root::TileOfX | Root::TileOfY => self.own_tile.clone(),
            root => View::whole(&root.sizes(self.sizes)),
        };
        self.arrange(root, &access.steps)
    }

    pub(super) fn arrange(&mut self, view: View, steps: &[Step]) -> View {
        steps.iter().fold(view, |view, step| self.step(&view, step))
    }

    fn step(&mut self, view: &View, step: &Step) -> View {
        let (inputs, sizes) = (&self.program.inputs, self.sizes);
        self.findings.features.insert(step.name());
        match step {
            Step::Tile(extents) => {
                let tiling = |size| Tiling { size, step: size, dilation: 1 };
                let tilings =
                    extents.iter().map(|&extent| Some(tiling(extent?.value(sizes) as i64)));
                view.windows(tilings.collect(), false)
            }
            Step::Windows { windows, floor } => {
                let tiling = |window: &Window| Tiling {
                    size: window.size.value(sizes) as i64,
                    step: window.step as i64,
                    dilation: window.dilation as i64,
                };
                view.windows(windows.iter().map(tiling).map(Some).collect(), *floor)
            }
            Step::At(indices) => {
                let mut view =
                    view.at(&indices.iter().map(|index| self.index(index)).collect::<Vec<_>>());
                view.is_scatter |= indices.iter().any(|index| matches!(index, Index::Tile(_)));
                view
            }
            Step::Pad { amounts, value } => view.pad(amounts.clone(), *value),
            Step::Slice { dim, start, end, step } => view.slice(*dim, *start, *end, (*step).into()),
            Step::Permute(order) => view.permute(order.clone()),
            Step::Flatten(dim) => view.flatten(*dim),
            Step::Squeeze(dim) => view.squeeze(*dim),
            Step::Ravel => view.ravel(),
            Step::Lookup(dim) => view.lookup(*dim, inputs.table.clone()),
            Step::Jagged => view.jagged(inputs.offsets.clone()),
            Step::JaggedEntry(entry) => {
                let (entry, loops) = self.scalar(entry);
                view.jagged_entry(inputs.offsets.clone(), entry, loops)
            }
            Step::Limit(dim, length) => {
                let tile = self.index(length);
                // The range of a counter may decide the condition, which leaves its dependence
                // open.
                let loops =
                    if let Index::Tile(_) = length { tile.loops } else { tile.loops.doubted() };
                view.limit(*dim, tile.elements[0].value().unwrap_or(0), loops)
            }
        }
    }

    fn index(&mut self, index: &Index) -> Rc<Tile> {
        match index {
            Index::Tile(variable) => self.get(*variable),
            Index::Scalar(scalar) => {
                let (value, loops) = self.scalar(scalar);
                Rc::new(Tile::scalar(value, loops))
            }
        }
    }

    /// The dimensions of a gather are those of its indices. Others are a tensor's.
    fn shape_of(&mut self, access: &Access, view: &View) -> Vec<Dim> {
        if let Some(Step::At(indices)) = access.steps.last() {
            let indices: Vec<_> = indices.iter().map(|index| self.index(index)).collect();
            let shape =
                common_shape(&indices.iter().map(|index| &index.shape[..]).collect::<Vec<_>>());
            if !shape.is_empty() {
                return shape;
            }
        }
        let dims = access.shape.iter().zip(&view.levels[0]);
        dims.map(|(&extent, length)| Dim::new(extent, self.sizes, !length.counts_whole)).collect()
    }

    /// All that the indices and lengths of a view are computed from.
    fn loops_of(&mut self, access: &Access) -> Loops {
        let mut loops = Loops::default();
        for step in &access.steps {
            loops = match step {
                Step::At(indices) => {
                    indices.iter().fold(loops, |loops, index| loops | self.index(index).loops)
                }
                Step::JaggedEntry(entry) => loops | self.scalar(entry).1,
                Step::Limit(_, length) => loops | self.index(length).loops.doubted(),
                _ => loops,
            };
        }
        loops
    }

    fn places(&mut self, access: &Access) -> Places {
        let view = self.view(access);
        let shape = self.shape_of(access, &view);
        let source = access.root.sizes(self.sizes);
        let strides: Vec<_> = (0..shape.len()).map(|dim| stride(&shape, dim)).collect();
        let place = |element: usize| {
            let mut position = Position::default();
            for (dim, stride) in strides.iter().enumerate() {
                let index = Coordinate::constant((element / stride % shape[dim].size) as i64);
                position.coordinates.push(Coordinate { dims: 1 << dim, ..index });
            }
            view.locate(&mut position);
            if !position.reasons.is_empty() {
                return Place::Missing(Element::missing(position.reasons));
            }
            position.padding.map(Place::Padding).unwrap_or_else(|| {
                let indices = position.coordinates.iter().map(|at| at.value.unwrap() as usize);
                Place::Element(indices.zip(&source).fold(0, |at, (index, size)| at * size + index))
            })
        };
        let places = (0..element_count(&shape)).map(place).collect();
        Places { shape, places, loops: self.loops_of(access), is_scatter: view.is_scatter }
    }

    fn read(&self, root: Root, offset: usize) -> Result<i32, Open> {
        let inputs = &self.program.inputs;
        Ok(match root {
            Root::TileOfX | Root::X => inputs.x[offset],
            Root::W => inputs.w[offset],
            Root::Table => inputs.table[offset],
            Root::TileOfY | Root::Sink | Root::Bins => match self.outputs.of(root)[offset][..] {
                [value] => value,
                _ => return Err("a load of what a scatter with repeated indices left"),
            },
        })
    }

    pub(super) fn load(&mut self, access: &Access) -> Result<Tile, Open> {
        let Places { shape, places, loops, .. } = self.places(access);
        let element = |place| match place {
            Place::Element(offset) => self.read(access.root, offset).map(Element::Exists),
            Place::Padding(value) => Ok(Element::Exists(value)),
            Place::Missing(element) => Ok(element),
        };
        let elements = places.into_iter().map(element).collect::<Result<Vec<_>, _>>()?;
        let writers = if access.root == Root::TileOfY { self.loops_that_write_y } else { 0 };
        Ok(Tile::new(shape, elements, loops | Loops::surely(writers)))
    }

    pub(super) fn store(&mut self, access: &Access, value: &Tile) {
        let Places { shape, places, is_scatter, .. } = self.places(access);
        let (value, active) = (value.broadcast(&shape), self.active_elements(&shape));
        let mut written = Vec::new();
        for (element, place) in places.iter().enumerate().filter(|&(element, _)| active[element]) {
            let &Place::Element(offset) = place else { continue };
            let value = value.elements[element].value();
            if value.is_none() {
                self.findings.features.insert(if is_scatter { "scatter" } else { "store" });
            }
            if let Some(value) = value.or((!is_scatter).then_some(0)) {
                let cell = &mut self.outputs.of_mut(access.root)[offset];
                if !written.contains(&offset) {
                    cell.clear();
                    written.push(offset);
                }
                if !cell.contains(&value) {
                    cell.push(value);
                }
            }
        }
    }

    pub(super) fn observe(&mut self, slot: usize, value: &Tile) {
        let first = (self.program_index * self.program.slots + slot) * MAX_ELEMENTS;
        for (element, is_active) in self.active_elements(&value.shape).into_iter().enumerate() {
            if is_active {
                self.outputs.log[first + element] = value.elements[element].value().unwrap_or(0);
            }
        }
    }

    /// The old values mean nothing where indices repeat, or in a branch. No program uses them
    /// there.
    pub(super) fn atomic(
        &mut self,
        operation: Arithmetic,
        access: &Access,
        value: &Tile,
    ) -> Result<Tile, Open> {
        let Places { shape, places, loops, .. } = self.places(access);
        let (value, active) = (value.broadcast(&shape), self.active_elements(&shape));
        let mut elements = Vec::new();
        for ((place, operand), is_active) in places.iter().zip(&value.elements).zip(active) {
            elements.push(match (place, operand) {
                (Place::Missing(element), _) => {
                    Element::missing(element.reasons().chain(operand.reasons()))
                }
                (_, Element::Missing(_)) => operand.clone(),
                (&Place::Padding(value), _) => Element::Exists(value),
                (&Place::Element(offset), &Element::Exists(operand)) => {
                    let old = self.read(access.root, offset)?;
                    if is_active {
                        self.outputs.of_mut(access.root)[offset] = vec![operation.of(old, operand)];
                    }
                    Element::Exists(old)
                }
            });
        }
        Ok(Tile::new(shape, elements, loops | value.loops | Loops::surely(self.enclosing_loops())))
    }

    /// The elements of an access that the enclosing branches let write.
    fn active_elements(&self, shape: &[Dim]) -> Vec<bool> {
        let mut active = vec![true; element_count(shape)];
        for (condition, side) in &self.guards {
            if let [only] = &condition.elements[..] {
                active.iter_mut().for_each(|active| *active &= only.is_true() == *side);
            } else {
                let elements = condition.broadcast(shape).elements;
                active
                    .iter_mut()
                    .zip(elements)
                    .for_each(|(active, element)| *active &= element.is_true() == *side);
            }
        }
        active
    }
}
