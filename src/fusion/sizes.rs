//! The sizes of a graph, as expressions of its inputs' sizes.
//!
//! A graph is traced for one call, whose sizes decide each question about shapes. Every answer that is relied on becomes a
//! guard, and the graph serves all calls that pass its guards.

use std::collections::HashMap;
use std::ops::{Add, Div, Mul, Sub};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SizeId(usize);

/// The only size that broadcasts.
pub const ONE: SizeId = SizeId(0);

/// The largest size, which is the most elements of a tensor.
const LARGEST: usize = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
    /// It must leave no remainder.
    Div,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Definition {
    Constant(usize),
    /// An input, and one of its dimensions.
    Input(usize, usize),
    Computed(Arithmetic, SizeId, SizeId),
}

pub struct Sizes {
    definitions: Vec<Definition>,
    known: HashMap<Definition, SizeId>,
    /// The values in the call that is traced.
    hints: Vec<usize>,
    /// Each size's guard is that it equals this one, which has no parent but itself.
    parents: Vec<SizeId>,
    /// For a size that stands for several, a difference or a quotient among those.
    parts: HashMap<SizeId, Definition>,
    /// Whether a size that is not 1 in the traced call must not be 1 in others.
    guards_against_ones: bool,
}

impl Arithmetic {
    fn apply(self, a: usize, b: usize) -> Option<usize> {
        let value = match self {
            Arithmetic::Add => a.checked_add(b),
            Arithmetic::Sub => a.checked_sub(b),
            Arithmetic::Mul => a.checked_mul(b),
            Arithmetic::Div => a.checked_div(b).filter(|_| a.is_multiple_of(b)),
        };
        value.filter(|&value| value <= LARGEST)
    }
}

impl Sizes {
    pub fn new() -> Sizes {
        let mut sizes = Sizes {
            definitions: Vec::new(),
            known: HashMap::new(),
            hints: Vec::new(),
            parents: Vec::new(),
            parts: HashMap::new(),
            guards_against_ones: false,
        };
        sizes.add(Definition::Constant(1), 1);
        sizes
    }

    fn add(&mut self, definition: Definition, hint: usize) -> SizeId {
        let id = *self.known.entry(definition).or_insert(SizeId(self.definitions.len()));
        if id.0 == self.definitions.len() {
            self.definitions.push(definition);
            self.hints.push(hint);
            if let Definition::Computed(Arithmetic::Sub | Arithmetic::Div, ..) = definition {
                self.parts.insert(id, definition);
            }
            self.parents.push(if hint == 1 { ONE } else { id });
        }
        self.find(id)
    }

    pub fn constant(&mut self, value: usize) -> Option<SizeId> {
        (value <= LARGEST).then(|| self.add(Definition::Constant(value), value))
    }

    pub fn of_input(&mut self, input: usize, dim: usize, hint: usize) -> SizeId {
        self.add(Definition::Input(input, dim), hint)
    }

    /// `None` if the result is negative, too large or not whole. That it is none of these is a guard too.
    pub fn computed(&mut self, arithmetic: Arithmetic, a: SizeId, b: SizeId) -> Option<SizeId> {
        let [a, b] = [a, b].map(|size| self.find(size));
        let hint = arithmetic.apply(self.hint(a), self.hint(b))?;
        match (arithmetic, self.as_constant(a), self.as_constant(b)) {
            (_, Some(_), Some(_)) => self.constant(hint),
            (Arithmetic::Mul, Some(1), _) | (Arithmetic::Add, Some(0), _) => Some(b),
            (Arithmetic::Mul | Arithmetic::Div, _, Some(1)) => Some(a),
            (Arithmetic::Add | Arithmetic::Sub, _, Some(0)) => Some(a),
            (Arithmetic::Sub, ..) if a == b => self.constant(0),
            _ => (self.undone(arithmetic, a, b).or_else(|| self.undone(arithmetic, b, a)))
                .or_else(|| Some(self.add(Definition::Computed(arithmetic, a, b), hint))),
        }
    }

    /// The size that `a` was made from, if this sum or product gives it back. The parts of a tensor that are joined again
    /// then have its shape, and can share its segment.
    fn undone(&mut self, arithmetic: Arithmetic, a: SizeId, b: SizeId) -> Option<SizeId> {
        let &Definition::Computed(inverse, whole, part) = self.parts.get(&a)? else { return None };
        let part = self.find(part);
        let is_undone = match (inverse, arithmetic) {
            (Arithmetic::Sub, Arithmetic::Add) | (Arithmetic::Div, Arithmetic::Mul) => part == b,
            (Arithmetic::Div, Arithmetic::Add) => a == b && self.as_constant(part) == Some(2),
            _ => false,
        };
        is_undone.then(|| self.find(whole))
    }

    pub fn product(&mut self, sizes: &[SizeId]) -> Option<SizeId> {
        sizes.iter().try_fold(ONE, |product, &size| self.computed(Arithmetic::Mul, product, size))
    }

    /// Whether two sizes are equal in this call. If so, they must be in every other.
    pub fn unify(&mut self, a: SizeId, b: SizeId) -> bool {
        let mut pair = [a, b].map(|size| self.find(size));
        pair.sort_by_key(|&size| (self.as_constant(size).is_none(), size));
        let are_equal = self.hint(a) == self.hint(b);
        if are_equal {
            self.parents[pair[1].0] = pair[0];
            self.merge_parts(pair);
        }
        are_equal
    }

    /// Also notes that two sizes are equal if their quotients by one divisor are.
    fn merge_parts(&mut self, [root, other]: [SizeId; 2]) {
        let Some(&new) = self.parts.get(&other).filter(|_| root != other) else { return };
        let known = *self.parts.entry(root).or_insert(new);
        if let [
            Definition::Computed(Arithmetic::Div, a, by),
            Definition::Computed(Arithmetic::Div, b, also_by),
        ] = [known, new]
            && self.find(by) == self.find(also_by)
        {
            self.unify(a, b);
        }
    }

    /// The size that stands for all that are known to equal this one.
    pub fn find(&mut self, size: SizeId) -> SizeId {
        let mut root = size;
        while self.parents[root.0] != root {
            self.parents[root.0] = self.parents[self.parents[root.0].0];
            root = self.parents[root.0];
        }
        root
    }

    pub fn guard_against_ones(&mut self) {
        self.guards_against_ones = true;
    }

    pub fn hint(&self, size: SizeId) -> usize {
        self.hints[size.0]
    }

    pub fn as_constant(&self, size: SizeId) -> Option<usize> {
        match self.definitions[size.0] {
            Definition::Constant(value) => Some(value),
            _ => None,
        }
    }

    /// The sizes in a call whose inputs have the same ranks, or `None` if a guard fails.
    pub fn evaluate(&self, of_input: impl Fn(usize, usize) -> usize) -> Option<Values> {
        let mut values = Vec::with_capacity(self.definitions.len());
        for definition in &self.definitions {
            values.push(match *definition {
                Definition::Constant(value) => value,
                Definition::Input(input, dim) => of_input(input, dim),
                Definition::Computed(arithmetic, a, b) => {
                    arithmetic.apply(values[a.0], values[b.0])?
                }
            });
        }
        self.guarded(values)
    }

    /// The same in another algebra, for a call that is known to pass the guards. It still makes their comparisons, which a
    /// tracer of that algebra may want to keep.
    pub fn evaluate_in<S>(&self, of_input: impl Fn(usize, usize) -> S) -> Option<Values<S>>
    where
        S: Clone
            + PartialEq
            + From<usize>
            + Add<Output = S>
            + Sub<Output = S>
            + Mul<Output = S>
            + Div<Output = S>,
    {
        let mut values: Vec<S> = Vec::with_capacity(self.definitions.len());
        for definition in &self.definitions {
            values.push(match *definition {
                Definition::Constant(value) => value.into(),
                Definition::Input(input, dim) => of_input(input, dim),
                Definition::Computed(arithmetic, a, b) => {
                    let [a, b] = [a, b].map(|size| values[size.0].clone());
                    match arithmetic {
                        Arithmetic::Add => a + b,
                        Arithmetic::Sub => a - b,
                        Arithmetic::Mul => a * b,
                        Arithmetic::Div => a / b,
                    }
                }
            });
        }
        self.guarded(values)
    }

    fn guarded<S: PartialEq>(&self, values: Vec<S>) -> Option<Values<S>> {
        let holds = |(size, &parent): (usize, &SizeId)| match size == parent.0 {
            true => !self.guards_against_ones || parent == ONE || values[size] != values[ONE.0],
            false => values[size] == values[parent.0],
        };
        self.parents.iter().enumerate().all(holds).then_some(Values(values))
    }
}

pub struct Values<S = usize>(Vec<S>);

impl<S: Clone> Values<S> {
    pub fn of(&self, size: SizeId) -> S {
        self.0[size.0].clone()
    }

    pub fn shape(&self, shape: &[SizeId]) -> Vec<S> {
        shape.iter().map(|&size| self.of(size)).collect()
    }
}
