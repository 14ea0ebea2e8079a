//! Follows one axis through all the tiles of a program, for the passes that deal its elements out anew.
//!
//! The axis is known by its extent, so a program in which some tile has that extent twice is left alone.

use crate::ir::{Function, Op, Statement, TileType, Value};
use crate::symbolic::Var;

#[derive(Clone, Copy)]
pub struct TileAxis {
    pub extent: i64,
}

impl TileAxis {
    /// Its place in a tile that has it.
    pub fn in_tile(self, ty: &TileType) -> Option<usize> {
        ty.shape.iter().position(|extent| extent.is(self.extent))
    }

    /// Its place in the tile that a statement's index maps range over.
    pub fn in_domain(self, function: &Function, statement: &Statement) -> Option<usize> {
        let is_loop = matches!(statement.op, Op::For { .. });
        self.in_tile(function.domain(statement).filter(|_| !is_loop)?)
    }

    /// The reductions and scans along it. `None` if elements move along it in any other way.
    pub fn crossings(self, function: &Function) -> Option<Vec<&Statement>> {
        let is_ambiguous = |&value: &Value| {
            function.ty(value).shape.iter().filter(|extent| extent.is(self.extent)).count() > 1
        };
        let mut crossings = Vec::new();
        for statement in function.statements() {
            let is_along = statement
                .op
                .across()
                .is_some_and(|(axis, inputs)| self.in_tile(function.ty(inputs[0])) == Some(axis));
            match &statement.op {
                _ if statement.results.iter().any(is_ambiguous) => return None,
                Op::Dot { .. } => return None,
                Op::Sort { .. } if is_along => return None,
                Op::Remap(source, coordinates) => {
                    if let Some(from) = self.in_tile(function.ty(*source)) {
                        let to = self.in_domain(function, statement)?;
                        (coordinates[from].as_var() == Some(Var::Element(to))).then_some(())?;
                    }
                }
                _ if is_along => crossings.push(statement),
                _ => {}
            }
        }
        Some(crossings)
    }
}
