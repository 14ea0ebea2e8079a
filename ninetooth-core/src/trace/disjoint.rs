//! Proves that no program stores to an element that another one touches.
//!
//! A view that is plainly stored to must have no `expand` and no overlapping windows, which makes
//! it one-to-one. Any other view of that tensor must then lie apart from it, or give each program
//! the same slab. Scatters and atomics are exempt: they say that they may collide.

use super::Tracer;
use super::tracer::Program;
use crate::arrange::{Arrangement, Hazard, Requirement};
use crate::symbolic::{Expr, Symbol, Var};
use crate::tile::Access;
use crate::{Result, Site, error};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Load,
    Store,
    Scatter,
    Atomic,
}

pub struct Use {
    pub effect: Effect,
    pub root: Option<usize>,
    pub access: Access,
    pub site: Site,
}

const ADVICE: &str = "use an atomic, or arrange it so that each element has one program";

impl Tracer {
    pub(super) fn check_disjoint(&mut self, program: &Program) -> Result<()> {
        if program.grid.iter().all(|extent| extent.is(1)) {
            return Ok(());
        }
        for store in program.uses.iter().filter(|store| store.effect == Effect::Store) {
            let name = self.signature.tensors[store.access.tensor].name.clone();
            let refuse = |cause: &str| {
                error!(Kernel, "programs may collide in `{name}`, {cause}: {ADVICE}").at(store.site)
            };
            let root = store.root.ok_or_else(|| refuse("which is not an argument of `apply`"))?;
            for hazard in &program.roots[root].hazards {
                let Hazard::Windows(apart) = hazard else {
                    return Err(refuse("which is expanded"));
                };
                let words =
                    format!("programs collide in `{name}`, whose windows overlap: {ADVICE}");
                let requirement = Requirement::new(apart.clone(), words).at(Some(store.site));
                self.require(requirement).map_err(|_| refuse("whose windows overlap"))?;
            }
            let rivals = program.uses.iter().filter(|other| {
                other.access.tensor == store.access.tensor && other.root != store.root
            });
            for other in rivals {
                let slab = |own: usize| same_slab(&program.roots[root], &program.roots[own]);
                if !(other.root.is_some_and(slab) || lie_apart(&store.access, &other.access)) {
                    let line = other.site.line();
                    return Err(refuse(&format!("which line {line} uses through another view")));
                }
            }
        }
        Ok(())
    }
}

/// Whether two views agree on the source dimensions that tell programs apart, and range over the
/// others freely.
fn same_slab(a: &Arrangement, b: &Arrangement) -> bool {
    let (a, b) = (canonical(a), canonical(b));
    let of_program =
        |expr: &Expr| expr.mentions(|var| matches!(var, Var::Program(_) | Var::Value(_)));
    let (owned, free): (Vec<_>, Vec<_>) =
        a.0.iter().zip(&b.0).partition(|(a, b)| of_program(a) || of_program(b));
    let in_slab =
        |var: Var| !var.is_host() && owned.iter().any(|(a, _)| a.mentions(|own| own == var));
    let same_extents =
        a.1.iter().zip(&b.1).enumerate().all(|(n, (a, b))| a == b || !in_slab(Var::Local(n)));
    (a == b)
        || same_extents
            && owned.iter().all(|(a, b)| a == b)
            && free.iter().all(|(a, b)| !a.mentions(in_slab) && !b.mentions(in_slab))
}

/// The coordinates with positions numbered by their place, and the extents in that order.
fn canonical(view: &Arrangement) -> (Vec<Expr>, Vec<Expr>) {
    let dimensions: Vec<_> = view.levels.iter().flatten().collect();
    let renamed = |symbol: &Symbol| {
        let place = dimensions.iter().position(|dimension| dimension.var() == symbol.var)?;
        Some(Expr::symbol(Var::Local(place), &symbol.lower, &symbol.upper))
    };
    let coordinates = view.coordinates.iter().map(|coordinate| coordinate.substitute(&renamed));
    (coordinates.collect(), dimensions.iter().map(|dimension| dimension.extent.clone()).collect())
}

/// Whether in some source dimension two accesses have different ranges or residues.
fn lie_apart(a: &Access, b: &Access) -> bool {
    let theirs = |expr: &Expr| expr.substitute(&of_another_program);
    let guards: Vec<_> = a.guards.iter().cloned().chain(b.guards.iter().map(theirs)).collect();
    a.coordinates.iter().zip(&b.coordinates).any(|(a, b)| {
        let gap = theirs(b) - a;
        let interleaved = gap.content() > 1 && gap.offset() % gap.content() != 0;
        interleaved || (&gap - 1).follows_from(&guards) || (-gap - 1).follows_from(&guards)
    })
}

fn of_another_program(symbol: &Symbol) -> Option<Expr> {
    let (kind, index) = match symbol.var {
        Var::Program(index) => (0, index),
        Var::Value(index) => (1, index),
        Var::Counter(index) => (2, index),
        Var::Lane(index) => (3, index),
        _ => return None,
    };
    Some(Expr::symbol(Var::Local(4 * index + kind), &symbol.lower, &symbol.upper))
}
