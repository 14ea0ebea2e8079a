//! The parts of index maps that are the same for a whole tile, as formulas over numbered registers.
//!
//! Those that depend only on the launch are computed once for each thread.

use std::cell::Cell;

use ninetooth_core::symbolic::{Binary, Var};
use rustc_hash::FxHashMap;

pub type Register = usize;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Formula {
    Constant(i64),
    Argument(usize),
    /// A program's index or a loop's counter, which the worker sets.
    Variable(Var),
    /// The first element of the tile in a slot.
    Loaded(usize),
    /// `a b + c`.
    MultiplyAdd([Register; 3]),
    Binary(Binary, [Register; 2]),
    /// The divisor that does the work of two in turn.
    Divisors([Register; 2]),
}

/// The formula of each register. Each reads only registers before its own.
#[derive(Default)]
pub struct Scalars {
    formulas: Vec<Formula>,
    /// Whether each may change during a launch.
    varies: Vec<bool>,
    known: FxHashMap<Formula, Register>,
}

impl Scalars {
    pub fn add(&mut self, formula: Formula) -> Register {
        *self.known.entry(formula).or_insert_with(|| {
            self.varies.push(match formula {
                Formula::Constant(_) | Formula::Argument(_) => false,
                Formula::Variable(_) | Formula::Loaded(_) => true,
                Formula::MultiplyAdd(operands) => operands.iter().any(|&at| self.varies[at]),
                Formula::Binary(_, operands) | Formula::Divisors(operands) => {
                    operands.iter().any(|&at| self.varies[at])
                }
            });
            self.formulas.push(formula);
            self.formulas.len() - 1
        })
    }

    /// Whether a register must be computed again each time that it is used.
    pub fn needs_update(&self, register: Register) -> bool {
        self.varies[register] && !matches!(self.formulas[register], Formula::Variable(_))
    }

    /// The registers for a launch, with 0 in those that vary.
    pub fn registers(&self, arguments: &[u64]) -> Vec<Cell<i64>> {
        let mut registers = Vec::with_capacity(self.formulas.len());
        for (formula, &varies) in self.formulas.iter().zip(&self.varies) {
            registers.push(Cell::new(match *formula {
                _ if varies => 0,
                Formula::Argument(index) => arguments.get(index).map_or(0, |&word| word as i64),
                _ => formula.evaluate(&registers),
            }));
        }
        registers
    }
}

impl Formula {
    /// The value of a formula that reads nothing but registers.
    #[inline(always)]
    pub fn evaluate(self, registers: &[Cell<i64>]) -> i64 {
        let get = |register: Register| registers[register].get();
        match self {
            Formula::Constant(value) => value,
            Formula::MultiplyAdd([a, b, c]) => get(a).wrapping_mul(get(b)).wrapping_add(get(c)),
            Formula::Binary(Binary::Div, [a, b]) => floor_div(get(a), get(b)),
            Formula::Binary(Binary::Rem, [a, b]) => {
                get(a).wrapping_sub(floor_div(get(a), get(b)).wrapping_mul(get(b).max(1)))
            }
            Formula::Binary(Binary::Min, [a, b]) => get(a).min(get(b)),
            Formula::Binary(Binary::Max, [a, b]) => get(a).max(get(b)),
            Formula::Divisors([a, b]) => get(a).max(1).saturating_mul(get(b).max(1)),
            Formula::Argument(_) | Formula::Variable(_) | Formula::Loaded(_) => 0,
        }
    }
}

/// As in the algebra, a divisor below 1 counts as 1. The easy cases avoid a division of 64 bits,
/// which takes up to 90 cycles.
#[inline]
pub fn floor_div(dividend: i64, divisor: i64) -> i64 {
    let divisor = divisor.max(1);
    if divisor & (divisor - 1) == 0 {
        dividend >> divisor.trailing_zeros()
    } else if (0..divisor).contains(&dividend) {
        0
    } else if (dividend | divisor) >> 32 == 0 {
        i64::from(dividend as u32 / divisor as u32)
    } else {
        dividend.div_euclid(divisor)
    }
}
