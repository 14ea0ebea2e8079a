//! The operations on a level that need nothing but sizes.

use std::ops::Range;

use super::{Arrangement, Condition, Dimension, Hazard, Lineage, Requirement};
use super::{resolve_axis, resolve_permutation};
use crate::symbolic::Expr;
use crate::{Result, ensure};

/// How many of its slices' bounds an arrangement remembers.
const MAX_KNOWN_BOUNDS: usize = 64;

/// How `tile` cuts one dimension.
#[derive(Clone, Debug)]
pub struct Tiling {
    /// `None` is all of it.
    pub size: Option<Expr>,
    /// By default the size.
    pub step: Option<Expr>,
    /// By default 1.
    pub dilation: Option<Expr>,
}

/// The two dimensions that `tile` makes of one.
struct Cut {
    /// In the outer level.
    tiles: Dimension,
    /// In the inner level.
    elements: Dimension,
    /// The old position, in terms of those two.
    index: Expr,
    /// Whether a tile may reach past the end of the old dimension.
    may_overhang: bool,
}

impl Arrangement {
    pub fn tile(&mut self, tilings: &[Tiling], floor: bool) -> Result<()> {
        self.check_count(tilings.len(), "tile")?;
        let old = self.level()?.clone();
        let mut outer = Vec::new();
        let mut inner = Vec::new();
        let mut indices = Vec::new();
        for (dimension, tiling) in old.iter().zip(tilings) {
            self.check_tiling(tiling)?;
            let mut cut = self.cut(dimension, tiling, floor);
            let mut lineage = dimension.lineage.clone();
            if cut.may_overhang {
                lineage.conditions.extend(self.exists_if(&dimension.extent - &cut.index - 1));
            }
            cut.elements.lineage.absorb(&lineage);
            if tiling.size.is_some() {
                cut.tiles.lineage.absorb(&lineage);
            }
            outer.push(cut.tiles);
            inner.push(cut.elements);
            indices.push(cut.index);
        }
        self.levels.splice(self.depth..=self.depth, [outer, inner]);
        self.replace(&old, &indices);
        Ok(())
    }

    fn check_tiling(&mut self, tiling: &Tiling) -> Result<()> {
        for value in [&tiling.size, &tiling.step, &tiling.dilation].into_iter().flatten() {
            let words = "a tile's size, step and dilation must be at least 1, not ";
            self.requirements.push(Requirement::new(value - 1, words).value(value));
            ensure!(value.is_host(), Kernel, "a tile's size must be known before the launch");
        }
        Ok(())
    }

    fn cut(&mut self, dimension: &Dimension, tiling: &Tiling, floor: bool) -> Cut {
        let dilation = tiling.dilation.clone().unwrap_or(1.into());
        let Some(size) = &tiling.size else {
            let elements = self.dimension(dimension.extent.clone(), dimension.capacity.clone());
            let index = elements.position() * &dilation;
            let tiles = self.static_dimension(1.into());
            return Cut { tiles, elements, index, may_overhang: !dilation.is(1) };
        };
        let step = tiling.step.as_ref().unwrap_or(size).maximum(1);
        let span = &dilation * (size - 1) + 1;
        let count = |extent| count_tiles(extent, &span, &step, floor);
        let tiles = self.dimension(count(&dimension.extent), count(&dimension.capacity));
        let elements = self.static_dimension(size.clone());
        let within = if size.is(1) { 0.into() } else { elements.position() * &dilation };
        let index = tiles.position() * &step + within;
        if !(&step - &span).is_non_negative() {
            self.hazards.push(Hazard::Windows(&step - &span));
        }
        Cut { tiles, elements, index, may_overhang: !(floor || size.is(1) && step.is(1)) }
    }

    /// `None` keeps a dimension.
    pub fn expand(&mut self, sizes: &[Option<Expr>]) -> Result<()> {
        self.check_count(sizes.len(), "expand")?;
        let shape = self.shape()?;
        for (axis, (old, size)) in shape.iter().zip(sizes).enumerate() {
            let Some(size) = size.as_ref().filter(|&size| size != old) else { continue };
            ensure!(size.is_host(), Kernel, "`expand` needs a size known before the launch");
            let holds = old.equals(1).maximum(old.equals(size)).minimum(size);
            let words = format!("only a size of 1 expands, so dimension {axis} of ");
            let mut requirement = Requirement::new(holds, words).shape(&shape);
            requirement.broadcast = Some([old.clone(), size.clone()]);
            self.requirements.push(requirement.words(" cannot become ").value(size));
            self.widen_to_capacity(axis);
            let new = self.static_dimension(size.clone());
            let index = new.position().minimum(old - 1);
            if old.is(1) {
                self.levels[self.depth][axis].lineage = Lineage::default();
            }
            self.splice(axis, vec![new], index);
            self.hazards.push(Hazard::Expanded);
        }
        Ok(())
    }

    pub fn squeeze(&mut self, dims: &[i64]) -> Result<()> {
        let shape = self.shape()?;
        let mut axes: Vec<_> = dims.iter().map(|&dim| self.axis(dim)).collect::<Result<_>>()?;
        axes.sort_unstable();
        axes.dedup();
        for &axis in axes.iter().rev() {
            let words = format!("only a size of 1 can be squeezed, not dimension {axis} of ");
            self.requirements.push(Requirement::new(shape[axis].equals(1), words).shape(&shape));
            self.widen_to_capacity(axis);
            self.splice(axis, Vec::new(), 0.into());
        }
        Ok(())
    }

    pub fn unsqueeze(&mut self, dim: i64) -> Result<()> {
        let axis = resolve_axis(dim, self.level()?.len() + 1)?;
        let new = self.static_dimension(1.into());
        self.levels[self.depth].insert(axis, new);
        Ok(())
    }

    pub fn permute(&mut self, dims: &[i64]) -> Result<()> {
        let level = self.level()?;
        let axes = resolve_permutation(dims, level.len())?;
        self.levels[self.depth] = axes.into_iter().map(|axis| level[axis].clone()).collect();
        Ok(())
    }

    /// Merges a range of dimensions. An empty range adds one of size 1.
    pub fn flatten(&mut self, axes: Range<usize>) -> Result<()> {
        let shape = self.shape()?[axes.clone()].to_vec();
        if shape.len() == 1 {
            return Ok(());
        }
        axes.clone().for_each(|axis| self.widen_to_capacity(axis));
        let mut new = self.static_dimension(shape.iter().product());
        self.level()?[axes.clone()].iter().for_each(|old| new.lineage.absorb(&old.lineage));
        let indices = new.position().unravel(&shape);
        let old: Vec<_> = self.levels[self.depth].splice(axes, [new]).collect();
        self.replace(&old, &indices);
        Ok(())
    }

    /// Splits a dimension. One size may be `None`, for what is left.
    pub fn unflatten(&mut self, dim: i64, sizes: &[Option<Expr>]) -> Result<()> {
        let axis = self.axis(dim)?;
        let whole = self.shape()?.swap_remove(axis);
        let (shape, requirement) = complete_shape(sizes, &whole)?;
        self.requirements.push(requirement);
        self.widen_to_capacity(axis);
        let new: Vec<_> = shape.iter().map(|size| self.static_dimension(size.clone())).collect();
        let positions: Vec<_> = new.iter().map(Dimension::position).collect();
        self.splice(axis, new, Expr::ravel(&positions, &shape));
        Ok(())
    }

    pub fn ravel(&mut self) -> Result<()> {
        self.level()?;
        let merged = self.levels.drain(self.depth..).flatten().collect();
        self.levels.push(merged);
        Ok(())
    }

    pub fn pad(&mut self, amounts: &[(Expr, Expr)], fill: f64) -> Result<()> {
        self.check_count(amounts.len(), "pad")?;
        let mut tests = Vec::new();
        for (axis, (low, high)) in amounts.iter().enumerate() {
            ensure!(
                low.is_host() && high.is_host(),
                Kernel,
                "padding must be known before the launch"
            );
            let old = self.level()?[axis].clone();
            let mut new = self.dimension(&old.extent + low + high, &old.capacity + low + high);
            let requirement = Requirement::new(new.capacity.clone(), "cropping leaves a size of ");
            self.requirements.push(requirement.value(&new.capacity));
            let index = new.position() - low;
            tests.extend((!low.is_below(1)).then(|| index.clone()));
            tests.extend((!high.is_below(1)).then(|| &old.extent - &index - 1));
            if !(low.is_below(1) && high.is_below(1)) {
                new.lineage.conditions.push(self.conditions.len());
            }
            self.splice(axis, vec![new], index);
        }
        if !tests.is_empty() {
            self.conditions.push(Condition::Inside { tests, fill });
        }
        Ok(())
    }

    /// Slices a dimension, like NumPy's `start:stop:step`.
    pub fn slice(
        &mut self,
        dim: i64,
        start: Option<Expr>,
        stop: Option<Expr>,
        step: i64,
    ) -> Result<()> {
        ensure!(step != 0 && step != i64::MIN, Kernel, "a slice's step cannot be {step}");
        let axis = self.axis(dim)?;
        let Dimension { extent, mut capacity, .. } = self.level()?[axis].clone();
        let forward = step > 0;
        let (low, high) =
            if forward { (0.into(), extent.clone()) } else { ((-1).into(), &extent - 1) };
        let resolve = |bound: &Expr| from_the_end(bound, &extent).bounded(&low, &high);
        let first =
            start.as_ref().map_or_else(|| if forward { &low } else { &high }.clone(), resolve);
        let end = stop.as_ref().map_or_else(|| if forward { &high } else { &low }.clone(), resolve);
        let count = |span: Expr| (span * step.signum()).maximum(0).ceil_div(step.abs());
        let length = count(end - &first);
        // A start beyond the far end leaves no position, so the index need not allow for it.
        let origin =
            start.as_ref().map(|start| from_the_end(start, &extent)).map_or(first, |start| {
                if forward { start.maximum(&low) } else { start.minimum(&high) }
            });
        if length.is_host() {
            capacity = length.clone();
        } else if let (Some(start), Some(stop)) = (start, stop) {
            // A window of fixed length at a run-time offset still fits a tile of that length.
            let window = count(stop - start);
            if window.is_host() && window.range().low > 0 {
                capacity = window;
            }
        }
        let new = self.dimension(length, capacity);
        let index = origin + new.position() * step;
        // Dropping old bounds is safe, and keeps the cost of a long chain of slices linear.
        self.known.drain(..self.known.len().saturating_sub(MAX_KNOWN_BOUNDS));
        self.known.push(&new.extent - new.position() - 1);
        self.splice(axis, vec![new], index);
        Ok(())
    }

    /// Indexes a dimension, as NumPy does. If a run-time index is out of range, the elements are
    /// missing.
    pub fn index(&mut self, dim: i64, index: Expr) -> Result<()> {
        let axis = self.axis(dim)?;
        let Dimension { extent, capacity, .. } = self.level()?[axis].clone();
        let position = if index.is_host() { from_the_end(&index, &extent) } else { index.clone() };
        let inside = position.minimum(&extent - &position - 1);
        if inside.is_host() {
            let requirement = Requirement::new(inside, "the index ").value(&index);
            self.requirements.push(requirement.words(" is outside a size of ").value(&extent));
            self.splice(axis, Vec::new(), position);
        } else {
            self.add_edge(axis, inside);
            self.indexed.push((self.levels[self.depth][axis].lineage.clone(), index));
            self.splice(axis, Vec::new(), position.bounded(0, capacity - 1));
        }
        Ok(())
    }

    /// Makes a dimension as long as its capacity, with a condition for its true end.
    pub(super) fn widen_to_capacity(&mut self, axis: usize) {
        let dimension = &mut self.levels[self.depth][axis];
        let extent = std::mem::replace(&mut dimension.extent, dimension.capacity.clone());
        if extent != dimension.capacity {
            let test = extent - dimension.position() - 1;
            self.add_edge(axis, test);
        }
    }

    fn check_count(&mut self, count: usize, operation: &str) -> Result<()> {
        let shape = self.shape()?;
        if count != shape.len() {
            let words = format!("`{operation}` needs one entry for each dimension of ");
            let requirement = Requirement::new((-1).into(), words).shape(&shape);
            self.requirements.push(requirement.words(&format!(", and has {count}")));
        }
        ensure!(count == shape.len(), Shape, "`{operation}` has {count} entries");
        Ok(())
    }
}

/// Fills in the one size that may be missing from a shape of `total` elements.
pub fn complete_shape(sizes: &[Option<Expr>], total: &Expr) -> Result<(Vec<Expr>, Requirement)> {
    ensure!(
        sizes.iter().filter(|size| size.is_none()).count() <= 1,
        Kernel,
        "only one size may be `..`"
    );
    let known: Expr = sizes.iter().flatten().product();
    ensure!(known.is_host(), Kernel, "the new sizes must be known before the launch");
    let rest = total.floor_div(known.maximum(1));
    let shape: Vec<_> = sizes.iter().map(|size| size.as_ref().unwrap_or(&rest).clone()).collect();
    let same = total.equals(shape.iter().product::<Expr>());
    let holds = shape.iter().fold(same, |holds, size| holds.minimum(size));
    let requirement = Requirement::new(holds, "").value(total);
    let requirement = requirement.words(" elements cannot take the shape ").shape(&shape);
    Ok((shape, requirement))
}

fn count_tiles(extent: &Expr, span: &Expr, step: &Expr, floor: bool) -> Expr {
    match (floor, span == step) {
        (true, _) => ((extent - span).floor_div(step) + 1).maximum(0),
        (false, true) => extent.ceil_div(step),
        (false, false) => ((extent - span).ceil_div(step) + 1).maximum(1).minimum(extent),
    }
}

/// Adds the extent to a negative index.
pub fn from_the_end(index: &Expr, extent: &Expr) -> Expr {
    index + extent * (-index).bounded(0, 1)
}
