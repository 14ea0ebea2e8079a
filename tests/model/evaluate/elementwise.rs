//! The operations that work element by element: arithmetic, `keep`, `or`, `select`, `&&` and `||`.

use std::rc::Rc;

use super::Open;
use super::tile::*;
use crate::program::{Arithmetic, Comparison, Connective};

impl Arithmetic {
    pub fn of(self, a: i32, b: i32) -> i32 {
        match self {
            Arithmetic::Add => a.wrapping_add(b),
            Arithmetic::Subtract => a.wrapping_sub(b),
            Arithmetic::Multiply => a.wrapping_mul(b),
            Arithmetic::Remainder if b == 0 => a,
            Arithmetic::Remainder => a.wrapping_rem(b),
            Arithmetic::Xor => a ^ b,
            Arithmetic::Min => a.min(b),
            Arithmetic::Max => a.max(b),
        }
    }
}

impl Comparison {
    pub fn of(self, a: i32, b: i32) -> i32 {
        i32::from(match self {
            Comparison::Less => a < b,
            Comparison::AtLeast => a >= b,
            Comparison::Equal => a == b,
            Comparison::Unequal => a != b,
        })
    }
}

impl Connective {
    pub fn of(self, a: i32, b: i32) -> i32 {
        if self == Connective::And { a & b } else { a | b }
    }
}

/// Broadcasts two tiles together, and combines each pair of elements.
fn zip(a: &Tile, b: &Tile, loops: Loops, combine: impl Fn(&Element, &Element) -> Element) -> Tile {
    let shape = common_shape(&[&a.shape, &b.shape]);
    let (a, b) = (a.broadcast(&shape), b.broadcast(&shape));
    Tile::new(shape, a.elements.iter().zip(&b.elements).map(|(a, b)| combine(a, b)), loops)
}

/// Each way to pair a reason of one element with a reason of another.
fn pairs<'a>(a: &'a Element, b: &'a Element) -> impl Iterator<Item = (Reason, Reason)> + 'a {
    a.reasons().flat_map(|first| b.reasons().map(move |second| (first, second)))
}

pub fn binary(a: &Tile, b: &Tile, combine: impl Fn(i32, i32) -> i32) -> Tile {
    zip(a, b, a.loops | b.loops, |a, b| match (a, b) {
        (Element::Exists(a), Element::Exists(b)) => Element::Exists(combine(*a, *b)),
        _ => Element::missing(a.reasons().chain(b.reasons())),
    })
}

pub fn not(tile: &Tile) -> Tile {
    binary(tile, &Tile::scalar(1, Loops::default()), |a, b| a ^ b)
}

pub fn keep(tile: &Tile, condition: &Tile) -> Tile {
    let condition = condition.as_condition();
    let dims = condition.dims_in(&common_shape(&[&tile.shape, &condition.shape]));
    let itself = Reason::new(dims, condition.loops);
    zip(tile, condition, tile.loops | condition.loops, |element, kept| match kept {
        Element::Exists(1) => element.clone(),
        Element::Exists(_) => Element::missing(element.reasons().chain([itself])),
        Element::Missing(_) => Element::missing(element.reasons().chain(kept.reasons())),
    })
}

/// An element of the result is missing where a condition of each tile fails.
pub fn or(tile: &Tile, fill: &Tile) -> Tile {
    zip(tile, fill, tile.loops | fill.loops, |element, fill| match (element, fill) {
        (Element::Exists(value), _) | (_, Element::Exists(value)) => Element::Exists(*value),
        _ => Element::missing(pairs(element, fill).map(|(reason, fill)| reason.and(fill))),
    })
}

pub fn exists(tile: &Tile) -> Tile {
    tile.map_elements(|element| Element::Exists(element.value().is_some().into()))
}

pub fn select(chooser: &Tile, then: &Tile, otherwise: &Tile) -> Tile {
    let chooser = chooser.as_condition();
    let shape = common_shape(&[&chooser.shape, &then.shape, &otherwise.shape]);
    let dims = chooser.dims_in(&shape);
    let [chooser, then, otherwise] = [chooser, then, otherwise].map(|tile| tile.broadcast(&shape));
    let element = |index: usize| {
        let [choice, then, otherwise] =
            [&chooser, &then, &otherwise].map(|tile| &tile.elements[index]);
        let chosen = if choice.is_true() { then } else { otherwise };
        if let Element::Exists(value) = chosen {
            return Element::Exists(*value);
        }
        let of_chosen = chosen.reasons().map(|reason| reason.involving(dims));
        let either_way = pairs(otherwise, then).chain(pairs(otherwise, choice));
        Element::missing(of_chosen.chain(either_way.map(|(first, second)| first.and(second))))
    };
    let loops = chooser.loops | then.loops | otherwise.loops;
    Tile::new(shape, (0..chooser.elements.len()).map(element), loops)
}

/// The result of an `if`. On a tile of one element it runs one side only, so it cannot pair the
/// two.
pub fn branch(chooser: &Tile, then: &Tile, otherwise: &Tile) -> Result<Tile, Open> {
    let result = select(chooser, then, otherwise);
    let stretches = then.dims_in(&result.shape) != then.dims_in(&then.shape);
    if std::ptr::eq(then, otherwise) {
        // The generator has given the result the condition's shape.
        return if stretches {
            Err("an `if` that gives one tile on both sides, of a smaller shape")
        } else {
            Ok(then.clone())
        };
    }
    let is_scalar = chooser.shape.iter().all(|dim| dim.generic == 1);
    let has_pairs = then.has_missing_element() && otherwise.has_missing_element();
    if is_scalar && has_pairs && chooser.dims_in(&result.shape) != 0 {
        return Err("what two missing sides involve after an `if` on a tile of one element");
    }
    Ok(result)
}

/// `a && b` or `a || b`.
pub fn lazy(connective: Connective, a: &Tile, b: &Tile) -> Tile {
    let shape = common_shape(&[&a.shape, &b.shape]);
    let (a_dims, b_dims) = (a.dims_in(&shape), b.dims_in(&shape));
    // The reasons of a side, given that the other side could have decided and did not.
    let undecided = |side: &Element, other: &Element, dims: Dims| -> Vec<Reason> {
        let both = pairs(side, other).map(|(reason, other)| reason.and(other));
        side.reasons().map(|reason| reason.involving(dims)).chain(both).collect()
    };
    let mut result = zip(a, b, a.loops | b.loops, |left, right| {
        match (connective, left.value(), right.value()) {
            (_, Some(left), Some(right)) => Element::Exists(connective.of(left, right)),
            (Connective::And, Some(0), _) => Element::Exists(0),
            (Connective::Or, Some(1), _) | (Connective::Or, _, Some(1)) => Element::Exists(1),
            (Connective::And, ..) => {
                Element::missing(left.reasons().chain(undecided(right, left, a_dims)))
            }
            (Connective::Or, ..) => {
                let of_left = undecided(left, right, b_dims);
                Element::missing(of_left.into_iter().chain(undecided(right, left, a_dims)))
            }
        }
    });
    if connective == Connective::And {
        result.eager = Some(Rc::new(binary(a.as_condition(), b.as_condition(), |a, b| a & b)));
    }
    result
}
