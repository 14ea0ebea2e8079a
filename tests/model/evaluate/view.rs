//! Views, as the table under "Arrangements" defines them.
//!
//! A position is followed back through each operation to the source. Every coordinate on the way
//! knows which dimensions of the tile were made from it, and those are what its edge involves.

use std::rc::Rc;

use super::tile::*;

#[derive(Clone, Copy, Default)]
pub struct Coordinate {
    /// `None` once it has been out of range, or in padding.
    pub value: Option<i64>,
    pub dims: Dims,
    pub loops: Loops,
}

impl Coordinate {
    pub fn constant(value: i64) -> Coordinate {
        Coordinate { value: Some(value), ..Coordinate::default() }
    }

    fn map(self, change: impl Fn(i64) -> i64) -> Coordinate {
        Coordinate { value: self.value.map(change), ..self }
    }

    fn with(self, other: Coordinate, combine: impl Fn(i64, i64) -> i64) -> Coordinate {
        Coordinate {
            value: self.value.zip(other.value).map(|(a, b)| combine(a, b)),
            dims: self.dims | other.dims,
            loops: self.loops | other.loops,
        }
    }
}

/// A position on its way back to the source.
#[derive(Default)]
pub struct Position {
    /// Those of all levels, the outermost first.
    pub coordinates: Vec<Coordinate>,
    pub reasons: Vec<Reason>,
    /// What it holds, if `pad` made it.
    pub padding: Option<i32>,
    /// What decides whether it is padding. An edge that arose before a `pad` does not hold on the
    /// padding, and so involves the padded dimensions too.
    padded: Coordinate,
}

impl Position {
    fn check(&mut self, dim: usize, size: Coordinate) {
        let coordinate = &mut self.coordinates[dim];
        if let (Some(index), Some(end)) = (coordinate.value, size.value)
            && (index < 0 || index >= end)
        {
            let edge = Reason::new(
                coordinate.dims | size.dims,
                coordinate.loops | size.loops | self.padded.loops.doubted(),
            );
            if self.padding.is_none() {
                self.reasons.push(edge.involving(self.padded.dims));
            }
            coordinate.value = None;
        }
    }
}

/// The size of a dimension of a view, which a program may have computed.
#[derive(Clone, Copy)]
pub struct Length {
    pub value: i64,
    /// What it would be if no loaded length cut it short.
    pub most: i64,
    pub loops: Loops,
    /// Whether it is made only from the one tile of a `..`, and so not from a tensor's dimension.
    pub counts_whole: bool,
}

impl Length {
    pub fn fixed(value: usize) -> Length {
        Length {
            value: value as i64,
            most: value as i64,
            loops: Loops::default(),
            counts_whole: false,
        }
    }

    fn map(self, change: impl Fn(i64) -> i64) -> Length {
        Length { value: change(self.value), most: change(self.most), ..self }
    }

    /// As the end of a range. An index that no length could reach may only seem to depend on it.
    fn end_for(self, index: Coordinate) -> Coordinate {
        let could_reach = index.value.is_some_and(|index| (0..self.most).contains(&index));
        Coordinate {
            value: Some(self.value),
            dims: 0,
            loops: if could_reach { self.loops } else { self.loops.doubted() },
        }
    }
}

/// One dimension of `windows`.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub size: i64,
    pub step: i64,
    pub dilation: i64,
}

impl Tiling {
    fn count(self, length: i64, floor: bool) -> i64 {
        let room = length - self.dilation * (self.size - 1) - 1;
        match length {
            0 => 0,
            _ if floor => (room.div_euclid(self.step) + 1).max(0),
            _ => ((room + self.step - 1).div_euclid(self.step) + 1).max(1),
        }
    }
}

#[derive(Clone)]
pub struct View {
    /// The outermost first.
    pub levels: Vec<Vec<Length>>,
    /// Whether a store through it skips missing elements.
    pub is_scatter: bool,
    /// Right after `jagged`, the size of the second dimension for each entry of the first.
    entry_lengths: Option<Vec<i64>>,
    /// Takes a position in this view to the source, given that it is in range here.
    to_source: Rc<dyn Fn(&mut Position)>,
}

impl View {
    pub fn whole(shape: &[usize]) -> View {
        let level = shape.iter().map(|&size| Length::fixed(size)).collect();
        View {
            levels: vec![level],
            is_scatter: false,
            entry_lengths: None,
            to_source: Rc::new(|_| ()),
        }
    }

    pub fn locate(&self, position: &mut Position) {
        for (dim, length) in self.levels[0].iter().enumerate() {
            let size = match &self.entry_lengths {
                Some(lengths) if dim == 1 => {
                    position.coordinates[0].map(|entry| lengths[entry as usize])
                }
                _ => length.end_for(position.coordinates[dim]),
            };
            let index = position.coordinates[dim];
            position.check(dim, size);
            // Past a length that a loop chooses, a position may be past an earlier edge too.
            if size.loops.sure != 0 && index.value.is_some_and(|at| (0..length.most).contains(&at))
            {
                position.coordinates[dim] = index;
            }
        }
        (self.to_source)(position);
    }

    /// The view whose positions `to_old` takes to this one's.
    fn derive(
        &self,
        reshape: impl FnOnce(&mut Vec<Vec<Length>>),
        to_old: impl Fn(&mut Position) + 'static,
    ) -> View {
        let (old, mut levels) = (self.clone(), self.levels.clone());
        reshape(&mut levels);
        let to_source = Rc::new(move |position: &mut Position| {
            to_old(position);
            old.locate(position);
        });
        View { levels, is_scatter: self.is_scatter, entry_lengths: None, to_source }
    }

    /// `None` takes a dimension whole.
    pub fn windows(&self, tilings: Vec<Option<Tiling>>, floor: bool) -> View {
        // A tile that a loaded length leaves out may also have elements that no length could reach.
        let sizes = |(&old, tiling): (&Length, &Option<Tiling>)| match *tiling {
            None => (Length { counts_whole: true, ..Length::fixed(1) }, old),
            Some(tiling) => (
                Length {
                    loops: old.loops.doubted(),
                    ..old.map(|length| tiling.count(length, floor))
                },
                Length { counts_whole: old.counts_whole, ..Length::fixed(tiling.size as usize) },
            ),
        };
        let (outer, inner) = self.levels[0].iter().zip(&tilings).map(sizes).unzip();
        let entry_lengths = self.entry_lengths.clone();
        self.derive(
            |levels| drop(levels.splice(..1, [outer, inner])),
            move |position| {
                for (dim, tiling) in tilings.iter().enumerate() {
                    let inner = position.coordinates.remove(tilings.len());
                    let Some(tiling) = tiling else {
                        position.coordinates[dim] = inner;
                        continue;
                    };
                    // Each entry of a jagged dimension may have a different number of tiles.
                    if let (1, Some(lengths)) = (dim, &entry_lengths) {
                        let entry = position.coordinates[0];
                        let length = entry.value.and_then(|entry| lengths.get(entry as usize));
                        position.check(
                            1,
                            Coordinate {
                                value: length.map(|&length| tiling.count(length, floor)),
                                ..entry
                            },
                        );
                    }
                    let index = &mut position.coordinates[dim];
                    *index = index
                        .with(inner, |outer, inner| outer * tiling.step + inner * tiling.dilation);
                }
            },
        )
    }

    /// Tiles of indices, which only the last level takes, broadcast together.
    pub fn at(&self, indices: &[Rc<Tile>]) -> View {
        let shape = common_shape(&indices.iter().map(|index| &index.shape[..]).collect::<Vec<_>>());
        let spread = |index: &Rc<Tile>| (index.broadcast(&shape), index.dims_in(&shape));
        let indices: Vec<_> = indices.iter().map(spread).collect();
        let gathered = shape.iter().map(|dim| Length::fixed(dim.size)).collect();
        self.derive(
            |levels| if levels.len() == 1 { levels[0] = gathered } else { drop(levels.remove(0)) },
            move |position| {
                let element = position.coordinates.drain(..shape.len()).zip(&shape).fold(
                    0,
                    |element, (at, dim)| {
                        element * dim.size
                            + at.value.expect("a gather is not arranged further") as usize
                    },
                );
                for (dim, (index, dims)) in indices.iter().enumerate() {
                    let value = index.elements[element].value().map(i64::from);
                    position.reasons.extend(index.elements[element].reasons());
                    position
                        .coordinates
                        .insert(dim, Coordinate { value, dims: *dims, loops: index.loops });
                }
            },
        )
    }

    pub fn pad(&self, amounts: Vec<(i32, i32)>, value: i32) -> View {
        let old = self.levels[0].clone();
        let padded = |(&old, &(before, after)): (&Length, &(i32, i32))| {
            old.map(|length| (length + i64::from(before + after)).max(0))
        };
        let level = old.iter().zip(&amounts).map(padded).collect();
        self.derive(
            |levels| levels[0] = level,
            move |position| {
                for (dim, &(before, after)) in amounts.iter().enumerate() {
                    let coordinate = &mut position.coordinates[dim];
                    if before > 0 || after > 0 {
                        position.padded = position.padded.with(*coordinate, |_, index| index);
                    }
                    *coordinate = coordinate.map(|index| index - i64::from(before));
                    if coordinate
                        .value
                        .take_if(|index| *index < 0 || *index >= old[dim].value)
                        .is_some()
                    {
                        position.padding.get_or_insert(value);
                    }
                }
            },
        )
    }

    pub fn slice(&self, dim: usize, start: Option<i32>, end: Option<i32>, step: i64) -> View {
        let size = self.levels[0][dim].value;
        let (least, most) = if step > 0 { (0, size) } else { (-1, size - 1) };
        let bound =
            |given: i32| (i64::from(given) + if given < 0 { size } else { 0 }).clamp(least, most);
        let start = start.map_or(if step > 0 { least } else { most }, bound);
        let end = end.map_or(if step > 0 { most } else { least }, bound);
        let count = (((end - start) * step.signum()).max(0) + step.abs() - 1) / step.abs();
        self.derive(
            |levels| levels[0][dim] = Length::fixed(count as usize),
            move |Position { coordinates, .. }| {
                coordinates[dim] = coordinates[dim].map(|index| start + index * step)
            },
        )
    }

    pub fn permute(&self, order: Vec<usize>) -> View {
        let level = order.iter().map(|&old| self.levels[0][old]).collect();
        self.derive(
            |levels| levels[0] = level,
            move |Position { coordinates, .. }| {
                let new = coordinates.clone();
                order.iter().zip(new).for_each(|(&old, coordinate)| coordinates[old] = coordinate);
            },
        )
    }

    /// Merges a dimension and the next.
    pub fn flatten(&self, dim: usize) -> View {
        let minor = self.levels[0][dim + 1].value;
        let mut merged = self.levels[0][dim].map(|major| major * minor);
        merged.counts_whole &= self.levels[0][dim + 1].counts_whole;
        self.derive(
            |levels| drop(levels[0].splice(dim..dim + 2, [merged])),
            move |Position { coordinates, .. }| {
                let merged = coordinates[dim];
                coordinates[dim] = merged.map(|index| index / minor);
                coordinates.insert(dim + 1, merged.map(|index| index % minor));
            },
        )
    }

    pub fn squeeze(&self, dim: usize) -> View {
        self.derive(
            |levels| _ = levels[0].remove(dim),
            move |position| position.coordinates.insert(dim, Coordinate::constant(0)),
        )
    }

    pub fn ravel(&self) -> View {
        self.derive(|levels| *levels = vec![levels.concat()], |_| ())
    }

    pub fn lookup(&self, dim: usize, table: Vec<i32>) -> View {
        let length = Length::fixed(table.len());
        let view = self.derive(
            |levels| levels[0][dim] = length,
            move |Position { coordinates, .. }| {
                coordinates[dim] = coordinates[dim].map(|index| table[index as usize].into())
            },
        );
        View { is_scatter: true, ..view }
    }

    /// Of the first dimension. A grid over the new second one covers all of the packed one.
    pub fn jagged(&self, offsets: Vec<i32>) -> View {
        let lengths: Vec<_> = offsets.windows(2).map(|pair| i64::from(pair[1] - pair[0])).collect();
        let view = self.derive(
            |levels| levels[0].insert(0, Length::fixed(lengths.len())),
            move |Position { coordinates, .. }| {
                let entry = coordinates.remove(0);
                coordinates[0] = entry.with(coordinates[0], |entry, index| {
                    i64::from(offsets[entry as usize]) + index
                });
            },
        );
        View { entry_lengths: Some(lengths), ..view }
    }

    /// One entry of [`View::jagged`], with the length of that entry, or of the nearest one.
    pub fn jagged_entry(&self, offsets: Vec<i32>, entry: i32, loops: Loops) -> View {
        let nearest = entry.clamp(0, offsets.len() as i32 - 2) as usize;
        let length = (offsets[nearest + 1] - offsets[nearest]).into();
        let entry = Coordinate { value: Some(entry.into()), dims: 0, loops };
        self.jagged(offsets).derive(
            |levels| {
                drop(levels[0].splice(
                    ..2,
                    [Length {
                        value: length,
                        loops,
                        ..Length::fixed(self.levels[0][0].value as usize)
                    }],
                ))
            },
            move |position| position.coordinates.insert(0, entry),
        )
    }

    pub fn limit(&self, dim: usize, length: i32, loops: Loops) -> View {
        let old = self.levels[0][dim];
        let new = Length {
            value: i64::from(length).clamp(0, old.value),
            loops: old.loops | loops,
            ..old
        };
        self.derive(|levels| levels[0][dim] = new, |_| ())
    }
}
