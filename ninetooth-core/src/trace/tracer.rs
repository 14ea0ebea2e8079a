//! The state of the trace in progress, and the handles that name its objects.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::atomic::{AtomicU32, Ordering};

use rustc_hash::{FxHashMap, FxHashSet};

use super::checks::Checks;
use super::dependence::Dependence;
use super::disjoint::Use;
use super::literals::Literals;
use super::loops::Nest;
use super::{Among, Masked, Signature, TracedApply, Tunable, Viewed};
use crate::arrange::{Arrangement, Requirement};
use crate::ir::{Block, Builder, Region, TileType, Value};
use crate::log::Log;
use crate::symbolic::{Expr, Var};
use crate::{Error, Result, Site, ensure, error, limits};

/// Names that no block size may have. The list is closed, since any other name may be in use.
const RESERVED_NAMES: [&str; 4] = ["warps", "stages", "cluster", "overlap"];

thread_local! {
    /// It has no destructor, so those of the user's thread-locals can still reach it. `Restore` empties it.
    static CURRENT: ManuallyDrop<RefCell<Option<Tracer>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

fn replace_current(tracer: Option<Tracer>) -> Option<Tracer> {
    CURRENT.with(|current| current.replace(tracer))
}

/// Names an object of one trace. The default names nothing, and stands in after a fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Handle {
    trace: u32,
    index: u32,
}

pub enum Object {
    Sym(Expr),
    Shape(Vec<Expr>),
    Tile(Masked),
    View(Box<Viewed>),
}

pub struct Tracer {
    pub builder: Builder,
    pub signature: Signature,
    pub(super) tunables: Vec<Tunable>,
    /// The symbol of each.
    tunable_symbols: Vec<Expr>,
    pub(super) requirements: Vec<Requirement>,
    pub(super) applies: Vec<TracedApply>,
    /// The `apply` that is open.
    pub(super) program: Option<Program>,
    /// The user's line for the operation in progress.
    pub(super) site: Site,
    pub(crate) literals: Literals,
    /// For the counter of each `for`, its number of iterations.
    pub(crate) trip_counts: FxHashMap<usize, Expr>,
    pub(super) loops: Nest,
    /// Indexed by value.
    pub(super) dependences: Vec<Dependence>,
    /// What went into traces of loops' bodies that were then traced again.
    pub(super) discarded: Size,
    pub(super) conditions_moved: usize,
    /// Made by the first print, assertion or check.
    pub(super) log: Option<Log>,
    /// `None` outside checked mode.
    pub(super) checks: Option<Checks>,
    /// Whether the kernel has allowed contraction into `fma`.
    pub(super) contracts: bool,
    id: u32,
    error: Option<Error>,
    /// Each with the region that it was made in.
    objects: Vec<(Object, usize)>,
    open_regions: Vec<usize>,
    regions: usize,
}

/// How much of a kernel there is.
#[derive(Clone, Copy, Default)]
pub struct Size {
    /// Speculative ones do not count.
    pub values: usize,
    objects: usize,
}

#[derive(Default)]
pub struct Program {
    pub grid: Vec<Expr>,
    /// The arguments of `apply`, as this program sees them.
    pub roots: Vec<Arrangement>,
    pub uses: Vec<Use>,
    /// The conditions of the open branches that are taken element by element.
    pub element_masks: Vec<Masked>,
    /// Whether the closure of a reduction is open. It will run on whole tiles, so cannot branch.
    pub combining: bool,
    /// The conditions of all the open `if`s on tiles, scalars included, as the user wrote them.
    pub choosers: Vec<Masked>,
    /// Whether it has a print or an assertion.
    pub logs: bool,
    /// The counters of the `for` loops that a `break` may end.
    pub ending_early: FxHashSet<usize>,
}

/// Runs one operation of the language. Gives the default after a fault, and outside a kernel.
#[track_caller]
pub fn with<R: Default>(operation: impl FnOnce(&mut Tracer) -> Result<R>) -> R {
    let (mut operation, mut result) = (Some(operation), R::default());
    enter(&mut |tracer| {
        if let Some(operation) = operation.take() {
            result = operation(tracer)?;
        }
        Ok(())
    });
    result
}

/// Not generic, so that users' crates do not compile it again for every operation and type.
#[track_caller]
fn enter(operation: &mut dyn FnMut(&mut Tracer) -> Result<()>) {
    let site = Location::caller();
    CURRENT.with(|current| {
        let mut current = current.borrow_mut();
        if let Some(tracer) = current.as_mut().filter(|tracer| tracer.error.is_none()) {
            tracer.site = site;
            tracer.builder.site = Some(site);
            let outcome = tracer.check_size().and_then(|()| operation(tracer));
            tracer.error = outcome.err().map(|error| error.at(site));
        }
    });
}

/// Reads the object that a handle names, and changes nothing. Gives `None` outside the handle's trace.
pub fn inspect<R>(handle: Handle, read: impl FnOnce(&Tracer, &Object) -> R) -> Option<R> {
    CURRENT.with(|current| {
        let current = current.try_borrow().ok()?;
        let tracer = current.as_ref().filter(|tracer| tracer.id == handle.trace)?;
        let (object, _) = tracer.objects.get(handle.index as usize)?;
        Some(read(tracer, object))
    })
}

/// Whether this thread is running a kernel's body.
pub fn is_tracing() -> bool {
    CURRENT.with(|current| current.borrow().is_some())
}

/// Puts the previous tracer back, even if the body panics.
struct Restore(Option<Tracer>);

impl Drop for Restore {
    fn drop(&mut self) {
        replace_current(self.0.take());
    }
}

macro_rules! getter {
    ($name:ident, $variant:ident, $type:ty) => {
        pub fn $name(&self, handle: Handle) -> Result<$type> {
            match self.object(handle)? {
                Object::$variant(object) => Ok(<$type>::clone(object)),
                _ => Err(error!(Internal, "a handle names an object of another kind")),
            }
        }
    };
}

impl Tracer {
    pub fn run(ranks: Vec<Option<usize>>, body: &dyn Fn()) -> Result<Tracer> {
        static TRACES: AtomicU32 = AtomicU32::new(1);
        let _previous = Restore(replace_current(Some(Tracer {
            builder: Builder::new(false),
            signature: Signature::new(ranks),
            tunables: Vec::new(),
            tunable_symbols: Vec::new(),
            requirements: Vec::new(),
            applies: Vec::new(),
            program: None,
            site: Location::caller(),
            literals: Literals::default(),
            trip_counts: FxHashMap::default(),
            loops: Nest::default(),
            dependences: Vec::new(),
            discarded: Size::default(),
            conditions_moved: 0,
            log: None,
            checks: None,
            contracts: false,
            id: TRACES.fetch_add(1, Ordering::Relaxed),
            error: None,
            objects: Vec::new(),
            open_regions: vec![0],
            regions: 1,
        })));
        body();
        let mut tracer =
            replace_current(None).ok_or_else(|| error!(Internal, "the tracer is gone"))?;
        tracer.error.take().map_or(Ok(tracer), Err)
    }

    pub fn add(&mut self, object: Object) -> Handle {
        self.objects.push((object, self.open_regions[self.open_regions.len() - 1]));
        Handle { trace: self.id, index: self.objects.len() as u32 - 1 }
    }

    getter!(sym, Sym, Expr);
    getter!(shape, Shape, Vec<Expr>);
    getter!(tile, Tile, Masked);
    getter!(view, View, Viewed);

    pub fn tiles(&self, handles: &[Handle]) -> Result<Vec<Masked>> {
        handles.iter().map(|&handle| self.tile(handle)).collect()
    }

    pub fn add_view(&mut self, view: impl Into<Viewed>) -> Handle {
        self.add(Object::View(Box::new(view.into())))
    }

    pub fn add_tiles(&mut self, tiles: impl IntoIterator<Item = Masked>) -> Vec<Handle> {
        tiles.into_iter().map(|tile| self.add(Object::Tile(tile))).collect()
    }

    fn object(&self, handle: Handle) -> Result<&Object> {
        ensure!(handle.trace == self.id, Kernel, "this value was made outside the kernel");
        let (object, region) = &self.objects[handle.index as usize];
        ensure!(
            self.open_regions.contains(region),
            Kernel,
            "this value is used outside the `apply`, loop or branch that made it"
        );
        Ok(object)
    }

    /// The symbol of a tunable value. One name is one symbol.
    pub fn tunable(&mut self, tunable: Tunable) -> Result<Expr> {
        let Tunable { name, lower, upper, .. } = &tunable;
        ensure!(
            !RESERVED_NAMES.contains(&name.as_str()),
            Kernel,
            "`{name}` is the name of a setting of configs"
        );
        ensure!(*upper <= limits::SIZE, Kernel, "`{name}` may be at most {}", limits::SIZE);
        let count = tunable.values().take(limits::TUNABLE_VALUES + 1).count();
        ensure!(count > 0, Kernel, "`{name}` has no value in {lower}..={upper}");
        let most = limits::TUNABLE_VALUES;
        ensure!(count <= most, Kernel, "`{name}` may range over at most {most} values");
        let known = self.tunables.iter().position(|known| known.name == *name);
        let index = known.unwrap_or_else(|| {
            let most = if tunable.is_open { Tunable::MOST_IF_OPEN } else { *upper };
            let symbol = Expr::symbol(Var::Tunable(self.tunables.len()), *lower, most);
            self.tunable_symbols.push(symbol);
            self.tunables.push(tunable.clone());
            self.tunables.len() - 1
        });
        let known = &mut self.tunables[index];
        // Whoever states an upper bound may count on it.
        known.is_open &= tunable.is_open;
        let is_same = *known == Tunable { is_open: known.is_open, ..tunable.clone() };
        ensure!(is_same, Kernel, "`{name}` was given other bounds before");
        Ok(self.tunable_symbols[index].clone())
    }

    pub fn require(&mut self, requirement: Requirement) -> Result<()> {
        let message = || requirement.message(&|expr| self.show(expr));
        match requirement.holds.decide() {
            Some(true) => return Ok(()),
            Some(false) => return Err(error!(Shape, "{}", message())),
            None if requirement.holds.is_host() => {}
            None => return Err(error!(Kernel, "cannot rule out before the launch: {}", message())),
        }
        match self.requirements.iter_mut().find(|known| known.holds == requirement.holds) {
            // A `require!` that repeats what a shape implies shows that the condition is intended.
            Some(known) => known.text = known.text.take().or(requirement.text),
            None => {
                let site = requirement.site.or(Some(self.site));
                self.requirements.push(requirement.at(site));
            }
        }
        Ok(())
    }

    pub fn show(&self, expr: &Expr) -> String {
        super::show(expr, &self.signature, &self.tunables)
    }

    pub fn show_shape(&self, shape: &[Expr]) -> String {
        format!("[{}]", crate::commas(shape.iter().map(|extent| self.show(extent))))
    }

    /// The program's index along an axis of the grid.
    pub fn program_index(&mut self, dim: i64) -> Result<Expr> {
        let grid = &self.program("`program_id`")?.grid;
        let axis = crate::arrange::resolve_axis(dim, grid.len())?;
        Ok(Expr::index(Var::Program(axis), &grid[axis]))
    }

    pub(super) fn program(&mut self, what: &str) -> Result<&mut Program> {
        self.program.as_mut().ok_or_else(|| error!(Kernel, "{what} belongs inside `apply`"))
    }

    pub(super) fn open(&mut self, region: Region, parameters: &[TileType]) -> Result<Vec<Value>> {
        let most = limits::NESTING;
        ensure!(
            self.open_regions.len() < most + 2,
            Kernel,
            "over {most} nested loops and branches"
        );
        self.open_regions.push(self.regions);
        self.regions += 1;
        Ok(self.builder.open(region, parameters))
    }

    pub(super) fn close(&mut self, yields: Vec<Value>) -> Block {
        self.open_regions.pop();
        self.builder.close(yields)
    }

    pub(super) fn size(&self) -> Size {
        let values = self.builder.value_count() - self.builder.speculative_count();
        Size {
            values: values - self.discarded.values,
            objects: self.objects.len() - self.discarded.objects,
        }
    }

    /// Stops counting what has been traced since the kernel had this size.
    pub(super) fn discard_since(&mut self, before: Size) {
        let now = self.size();
        self.discarded.values += now.values - before.values;
        self.discarded.objects += now.objects - before.objects;
    }

    fn check_size(&self) -> Result<()> {
        let (Size { values, objects }, most) = (self.size(), limits::STATEMENTS);
        let size = values.max(objects / 8);
        ensure!(size <= most, Kernel, "a kernel may have at most {most} statements: use a loop");
        let (traced, most) = (self.builder.value_count(), limits::TRACED_STATEMENTS);
        ensure!(
            traced.max(self.objects.len() / 8) <= most,
            Kernel,
            "tracing this kernel takes over {most} statements: give carried tiles their final shapes"
        );
        Ok(())
    }
}

impl Tunable {
    /// The `upper` of one that is open, which is the most that one block holds.
    pub const UPPER_IF_OPEN: i64 = 1 << 15;
    pub const MOST_IF_OPEN: i64 = 1 << 28;

    /// The values past `upper` that it may have, in rising order.
    pub fn wide_values(&self) -> impl Iterator<Item = i64> {
        let bits = self.upper.ilog2() + 1..=Tunable::MOST_IF_OPEN.ilog2();
        bits.filter(|_| self.is_open).map(|bit| 1 << bit)
    }

    /// In rising order.
    pub fn values(&self) -> Box<dyn Iterator<Item = i64> + '_> {
        let bounds = self.lower..=self.upper;
        match &self.among {
            Among::All => Box::new(bounds),
            Among::PowersOfTwo => {
                Box::new((0..63).map(|bit| 1 << bit).filter(move |power| bounds.contains(power)))
            }
            Among::Listed(values) => Box::new(values.iter().copied()),
        }
    }
}
