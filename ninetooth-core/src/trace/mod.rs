//! Runs a kernel's body once, and records it as tile IR with symbolic sizes.
//!
//! The language's handles index into a thread-local [`Tracer`]. The first fault is kept with the
//! user's line; every later operation does nothing, and the trace ends as that error.

mod carried;
mod checks;
mod choice;
mod conditions;
mod control;
mod dependence;
mod disjoint;
mod finish;
mod literals;
mod logging;
mod loops;
mod masked;
mod memory;
mod movement;
mod signature;
mod tracer;

use std::fmt;
use std::sync::Arc;

pub use checks::Treatment;
pub use conditions::{Axes, Condition, Masked, values_of};
pub use control::{apply, branch, combine, under_mask};
pub(crate) use literals::{LiteralChoice, LiteralOrigin};
pub use loops::{Header, repeat, settle};
pub use masked::Frame;
pub use memory::Viewed;
pub use movement::Movement;
pub use signature::{Argument, ArgumentSymbol, Pattern, Signature, Source, TensorInfo};
pub use tracer::{Handle, Object, Tracer, inspect, is_tracing, with};

use crate::arrange::Requirement;
use crate::ir::Function;
use crate::log::Log;
use crate::symbolic::{Expr, Var};
use crate::{Hash, Result, Site, commas, ensure};

/// A kernel, for one choice of types, ranks and `constexpr` values.
#[derive(Debug)]
pub struct Trace {
    pub name: String,
    pub signature: Signature,
    pub tunables: Vec<Tunable>,
    pub requirements: Vec<Requirement>,
    pub applies: Vec<TracedApply>,
    /// `None` unless the kernel prints, asserts or has checks. Traces with one hash may differ in this.
    pub log: Option<Arc<Log>>,
    /// Of the text form, which holds everything but source locations and the text of messages.
    pub hash: Hash,
}

/// A value that the tuner chooses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunable {
    pub name: String,
    pub lower: i64,
    pub upper: i64,
    pub among: Among,
    /// Whether it may exceed `upper`, up to [`Tunable::MOST_IF_OPEN`], in a program that is spread over blocks.
    pub is_open: bool,
}

/// Which of the integers within its bounds a tunable value may be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Among {
    All,
    PowersOfTwo,
    /// In rising order.
    Listed(Vec<i64>),
}

/// One `apply`.
#[derive(Debug)]
pub struct TracedApply {
    pub grid: Vec<Expr>,
    pub function: Function,
    pub site: Site,
}

/// Traces `body`, which declares its parameters. `ranks` has an entry for each parameter, which is
/// `None` unless that is a tensor that is present.
pub fn trace(name: &str, ranks: Vec<Option<usize>>, body: &dyn Fn()) -> Result<Trace> {
    let finish = |tracer: Tracer| {
        let clearing_apply = tracer.clearing_apply();
        let Tracer { mut signature, tunables, requirements, mut applies, log, .. } = tracer;
        ensure!(!applies.is_empty(), Kernel, "the kernel has no `apply`, so it does nothing");
        applies.splice(..0, clearing_apply);
        signature.solve()?;
        let log = log.map(|log| {
            signature.tensors[log.tensor].shape = vec![(log.words() as i64).into()];
            Arc::new(Log { kernel: name.to_owned(), ..log })
        });
        let (name, hash) = (name.to_owned(), Hash::default());
        let trace = Trace { name, signature, tunables, requirements, applies, log, hash };
        Ok(Trace { hash: Hash::of(&[&trace.to_string()]), ..trace })
    };
    Tracer::run(ranks, body).and_then(finish).map_err(|error| error.in_kernel(name))
}

/// As [`trace`], with the checks of checked mode. They are statements like any others, so a kernel that has
/// one gets a different key.
pub fn trace_checked(name: &str, ranks: Vec<Option<usize>>, body: &dyn Fn()) -> Result<Trace> {
    trace(name, ranks, &|| {
        with(|tracer| Ok(tracer.checks.replace(Default::default())));
        body();
    })
}

impl Trace {
    /// Whether any `apply` loads from the tensor that is this parameter, or updates it atomically.
    pub fn reads(&self, parameter: usize) -> bool {
        let mut reads = false;
        for apply in &self.applies {
            apply.function.body.walk(&mut |statement| {
                let tensor =
                    statement.op.access().map(|access| &self.signature.tensors[access.tensor]);
                reads |= !statement.results.is_empty()
                    && tensor.is_some_and(|info| info.parameter == Some(parameter));
            });
        }
        reads
    }

    pub fn has_dot(&self) -> bool {
        self.applies.iter().any(|apply| apply.function.has_dot())
    }

    /// An expression in the names that the user gave.
    pub fn show(&self, expr: &Expr) -> String {
        show(expr, &self.signature, &self.tunables)
    }
}

fn show(expr: &Expr, signature: &Signature, tunables: &[Tunable]) -> String {
    expr.text(&|var| match var {
        Var::Argument(index) => signature.symbols[index].name.clone(),
        Var::Tunable(index) => tunables[index].name.clone(),
        Var::Program(axis) => format!("program_id({axis})"),
        other => other.to_string(),
    })
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel {:?}", self.name)?;
        write!(f, "{}", self.signature)?;
        for (index, Tunable { name, lower, upper, among, .. }) in self.tunables.iter().enumerate() {
            let kind = match among {
                Among::All => String::new(),
                Among::PowersOfTwo => "a power of two ".to_owned(),
                Among::Listed(values) => format!("one of {} ", commas(values)),
            };
            writeln!(f, "meta{index} {name:?} is {kind}in {lower}..={upper}")?;
        }
        for requirement in &self.requirements {
            writeln!(f, "require {} >= 0", requirement.holds)?;
        }
        for apply in &self.applies {
            write!(f, "apply over [{}]\n{}", commas(&apply.grid), apply.function)?;
        }
        Ok(())
    }
}
