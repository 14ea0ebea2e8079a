//! Whether index arithmetic is done in 32 or in 64 bits.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Pass, Program, Storage, rewrite};
use crate::symbolic::{Expr, Symbol, Var};
use crate::{Result, ensure};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum IndexWidth {
    /// Every index has 32 bits. The code serves the launches for which none overflows.
    Narrow,
    /// The code serves the launches whose arguments are at most these. Each expression has 64 bits only if it
    /// could then need them, so an address may, while the coordinates for TMA do not.
    Mixed(Arc<[i64]>),
    /// Every index has 64 bits. The code serves any launch.
    Wide,
}

impl IndexWidth {
    /// The least magnitude that needs 64 bits. It leaves a margin below 2^31, because lowering
    /// simplifies again and may move a constant as large as a tile between terms.
    pub const NARROW: i64 = (1 << 31) - (1 << 20);

    /// The fastest code in which none of these expressions overflows for these arguments.
    pub fn needed(index_maps: &[Expr], arguments: &[i64]) -> Result<IndexWidth> {
        let known = |var: Var| var.among(arguments);
        let magnitude = index_maps.iter().map(|expr| expr.magnitude(&known)).max().unwrap_or(0);
        ensure!(magnitude < 1 << 62, Shape, "the kernel's index arithmetic could overflow 64 bits");
        Ok(match magnitude < Self::NARROW {
            true => IndexWidth::Narrow,
            false => {
                IndexWidth::Mixed(arguments.iter().map(|&argument| ceiling(argument)).collect())
            }
        })
    }

    /// Whether its code is right for a launch that [needs](Self::needed) `other`.
    pub fn serves(&self, other: &IndexWidth) -> bool {
        match (self, other) {
            (IndexWidth::Mixed(own), IndexWidth::Mixed(other)) => {
                own.iter().zip(&other[..]).all(|(own, other)| own >= other)
            }
            _ => self == other || *self == IndexWidth::Wide,
        }
    }

    /// Whether the sum that an expression is can be made in 32 bits, whatever its atoms take. The expression
    /// is one of a [bounded](Self::bound) program.
    pub fn is_narrow(&self, expr: &Expr) -> bool {
        match self {
            IndexWidth::Narrow => true,
            IndexWidth::Mixed(_) => expr.outer_magnitude() < Self::NARROW,
            IndexWidth::Wide => false,
        }
    }

    /// The program, with what this width assumes of its arguments as the bounds of their symbols.
    pub fn bound<'a>(&self, program: &'a Program) -> Cow<'a, Program> {
        let IndexWidth::Mixed(ceilings) = self else { return Cow::Borrowed(program) };
        let pass = Ceilings(ceilings);
        let all = |exprs: &[Expr]| {
            exprs.iter().map(|expr| expr.substitute(&|symbol| pass.symbol(symbol))).collect()
        };
        let storage = |storage: &Storage| Storage {
            shape: all(&storage.shape),
            strides: all(&storage.strides),
            ..*storage
        };
        Cow::Owned(Program {
            apply: program.apply,
            grid: all(&program.grid),
            function: rewrite(&program.function, &pass),
            tensors: program.tensors.iter().map(storage).collect(),
        })
    }
}

/// A power of 16, so that many sizes share their code. Near 2^31, where each bit counts, it is a power of two.
fn ceiling(argument: i64) -> i64 {
    let exponent = (argument.max(2) as u64).next_power_of_two().ilog2();
    1 << if exponent < 24 { exponent.next_multiple_of(4) } else { exponent }
}

struct Ceilings<'a>(&'a [i64]);

impl Pass for Ceilings<'_> {
    fn symbol(&self, symbol: &Symbol) -> Option<Expr> {
        let ceiling = symbol.var.among(self.0)?;
        Some(Expr::symbol(symbol.var, &symbol.lower, symbol.upper.minimum(ceiling)))
    }

    fn tightens_bounds(&self) -> bool {
        true
    }
}
