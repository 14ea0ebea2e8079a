//! The tile IR: what one program does, in SSA form with structured control flow.
//!
//! Every value is a tile of one element type; a scalar is a tile of rank 0. Masks are explicit,
//! since tracing has already applied the language's edge rules. Addresses, bounds tests and shape
//! operations are all *index maps*: symbolic expressions in the coordinates of an element of the
//! statement's tile, the program's index, loop counters and other values.
//!
//! Extents are symbolic after tracing, and constant after `specialise`.

mod analysis;
mod bounds;
mod builder;
mod contiguity;
mod fold;
mod interleave;
mod positions;
mod print;
mod program;
mod rewrite;
mod speculation;
mod verify;
mod width;

use std::hash::{Hash, Hasher};

pub use builder::{Builder, Region};
pub use contiguity::Contiguity;
pub use interleave::interleave;
pub use positions::{as_position, as_tests, rises_along};
pub use program::{Home, Program, Storage, evaluate};
pub use rewrite::{Pass, Refold, inline, rewrite};
pub use verify::verify;
pub use width::IndexWidth;

use crate::Site;
use crate::element::{DType, Operator};
use crate::symbolic::{Expr, Var};

#[derive(Clone, Debug)]
pub struct Function {
    /// Indexed by [`Value`].
    pub types: Vec<TileType>,
    pub body: Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub usize);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TileType {
    pub dtype: DType,
    pub shape: Vec<Expr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Block {
    pub parameters: Vec<Value>,
    pub statements: Vec<Statement>,
    pub yields: Vec<Value>,
}

/// Statements are equal if their results and operations are.
#[derive(Clone, Debug)]
pub struct Statement {
    pub id: StatementId,
    /// The user's line that it came from. Passes keep it, and the text form leaves it out.
    pub site: Option<Site>,
    pub results: Vec<Value>,
    pub op: Op,
}

/// Names a statement within its function. A pass gives new ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StatementId(pub usize);

impl PartialEq for Statement {
    fn eq(&self, other: &Statement) -> bool {
        self.results == other.results && self.op == other.op
    }
}

impl Eq for Statement {}

impl Hash for Statement {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.results, &self.op).hash(state);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A tile whose every element has these bits.
    Constant(u64),
    /// The scalar argument at this position among the kernel's parameters.
    Scalar(usize),
    /// The expression, as an `i64`.
    Index(Expr),
    /// Whether the expression is at least 0.
    Test(Expr),
    /// An element-wise operator on tiles of one shape.
    Map(Operator, Vec<Value>),
    /// Gathers from a tile: each element is the source's element at these coordinates, and is
    /// undefined where they are out of range. Broadcasts, transposes, reshapes and the steps of
    /// scans and sorts are all remaps.
    Remap(Value, Vec<Expr>),
    /// An element whose guards fail is 0, or is undefined if the program also writes the tensor.
    Load(Access),
    Store(Access, Value),
    /// Returns the old values. Its one operand is the value to combine, except that
    /// compare-and-swap has the expected value and the new one.
    Atomic(AtomicOp, Access, Vec<Value>),
    /// `accumulator + a b`, for `[a, b, accumulator]`. With `reduced_precision`, `f32` operands may be
    /// truncated to tf32, and tensor cores may hold the accumulator of 8-bit floats across `dot`s.
    Dot {
        operands: [Value; 3],
        reduced_precision: bool,
    },
    /// Reduces `axis` to an extent of 1, combining elements in any order. `combine` takes two sets
    /// of scalars, each with one scalar for each input.
    Reduce {
        axis: usize,
        inputs: Vec<Value>,
        combine: Block,
    },
    /// An inclusive scan, which combines elements in order.
    Scan {
        axis: usize,
        inputs: Vec<Value>,
        combine: Block,
    },
    /// Sorts integer tiles together along `axis`, in lexicographic order of the inputs.
    Sort {
        axis: usize,
        inputs: Vec<Value>,
    },
    /// Runs the body for `Var::Counter(counter)` in `start..end`.
    For {
        counter: usize,
        start: Expr,
        end: Expr,
        initial: Vec<Value>,
        body: Block,
    },
    /// Runs the body while the first carried value, a scalar, is true.
    While {
        initial: Vec<Value>,
        body: Block,
    },
    If {
        condition: Value,
        then: Block,
        otherwise: Block,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AtomicOp {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
    Exchange,
    /// Compares bits.
    CompareAndSwap,
}

/// Says which element of a tensor each element of a tile is loaded from or stored to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub tensor: usize,
    pub coordinates: Vec<Expr>,
    /// An element is accessed only if all of these are at least 0. Its coordinates are then in
    /// range.
    pub guards: Vec<Expr>,
    /// For a write, a further condition on each element.
    pub mask: Option<Value>,
    /// Accesses with the same owner reach any one element of the tensor from the same position in
    /// their tiles, and thus from the same thread, so they need no barrier between them.
    pub owner: Option<usize>,
    /// Whether it is a store at loaded indices, which may repeat.
    pub scatters: bool,
}

impl Access {
    /// One that has no guards and no mask.
    pub fn plain(tensor: usize, coordinates: Vec<Expr>) -> Access {
        Access { tensor, coordinates, guards: Vec::new(), mask: None, owner: None, scatters: false }
    }
}

impl AtomicOp {
    /// What combines the old value with the operand. `None` if the operand replaces it.
    pub fn operator(self) -> Option<Operator> {
        match self {
            AtomicOp::Add => Some(Operator::Add),
            AtomicOp::Min => Some(Operator::Min),
            AtomicOp::Max => Some(Operator::Max),
            AtomicOp::And => Some(Operator::And),
            AtomicOp::Or => Some(Operator::Or),
            AtomicOp::Xor => Some(Operator::Xor),
            AtomicOp::Exchange | AtomicOp::CompareAndSwap => None,
        }
    }
}

impl TileType {
    pub fn new(dtype: DType, shape: &[Expr]) -> TileType {
        TileType { dtype, shape: shape.to_vec() }
    }

    /// Whether it has one element, whatever its rank.
    pub fn is_single(&self) -> bool {
        self.shape.iter().all(|extent| extent.is(1))
    }

    /// The shape of a specialised tile.
    pub fn extents(&self) -> Vec<usize> {
        self.shape.iter().map(|extent| extent.offset() as usize).collect()
    }

    /// The number of elements in a specialised tile.
    pub fn elements(&self) -> usize {
        self.extents().into_iter().fold(1, usize::saturating_mul)
    }
}

impl Statement {
    /// Makes a statement without a [`Builder`], and so without an id or a site.
    pub fn detached(results: Vec<Value>, op: Op) -> Statement {
        Statement { id: StatementId::default(), site: None, results, op }
    }

    /// Visits this statement and those inside it.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Statement)) {
        visit(self);
        self.op.blocks().into_iter().for_each(|block| block.walk(visit));
    }

    /// Every value that it or anything inside it reads.
    pub fn uses(&self) -> Vec<Value> {
        let mut uses = Vec::new();
        self.walk(&mut |inner| {
            uses.extend(inner.op.operands());
            uses.extend(inner.op.blocks().into_iter().flat_map(|block| &block.yields));
        });
        uses
    }
}

impl Op {
    /// Whether it depends on its operands alone, and may move or be computed twice.
    pub fn is_pure(&self) -> bool {
        use Op::*;
        matches!(self, Constant(_) | Scalar(_) | Index(_) | Test(_) | Map(..) | Remap(..))
    }

    pub fn writes(&self) -> bool {
        matches!(self, Op::Store(..) | Op::Atomic(..))
    }

    pub fn access(&self) -> Option<&Access> {
        match self {
            Op::Load(access) | Op::Store(access, _) | Op::Atomic(_, access, _) => Some(access),
            _ => None,
        }
    }

    pub fn access_mut(&mut self) -> Option<&mut Access> {
        match self {
            Op::Load(access) | Op::Store(access, _) | Op::Atomic(_, access, _) => Some(access),
            _ => None,
        }
    }

    /// The axis and the inputs of a reduction, scan or sort.
    pub fn across(&self) -> Option<(usize, &[Value])> {
        match self {
            Op::Reduce { axis, inputs, .. }
            | Op::Scan { axis, inputs, .. }
            | Op::Sort { axis, inputs } => Some((*axis, inputs)),
            _ => None,
        }
    }

    pub fn blocks(&self) -> Vec<&Block> {
        match self {
            Op::Reduce { combine, .. } | Op::Scan { combine, .. } => vec![combine],
            Op::For { body, .. } | Op::While { body, .. } => vec![body],
            Op::If { then, otherwise, .. } => vec![then, otherwise],
            _ => Vec::new(),
        }
    }

    pub fn blocks_mut(&mut self) -> Vec<&mut Block> {
        match self {
            Op::Reduce { combine, .. } | Op::Scan { combine, .. } => vec![combine],
            Op::For { body, .. } | Op::While { body, .. } => vec![body],
            Op::If { then, otherwise, .. } => vec![then, otherwise],
            _ => Vec::new(),
        }
    }

    pub fn exprs(&self) -> Vec<&Expr> {
        match (self, self.access()) {
            (_, Some(access)) => access.coordinates.iter().chain(&access.guards).collect(),
            (Op::Index(expr) | Op::Test(expr), _) => vec![expr],
            (Op::Remap(_, coordinates), _) => coordinates.iter().collect(),
            (Op::For { start, end, .. }, _) => vec![start, end],
            _ => Vec::new(),
        }
    }

    pub fn exprs_mut(&mut self) -> Vec<&mut Expr> {
        match self {
            Op::Load(access) | Op::Store(access, _) | Op::Atomic(_, access, _) => {
                access.coordinates.iter_mut().chain(&mut access.guards).collect()
            }
            Op::Index(expr) | Op::Test(expr) => vec![expr],
            Op::Remap(_, coordinates) => coordinates.iter_mut().collect(),
            Op::For { start, end, .. } => vec![start, end],
            _ => Vec::new(),
        }
    }

    /// The values that it reads directly, including those that its index maps name.
    pub fn operands(&self) -> Vec<Value> {
        let mut operands = match self {
            Op::Remap(value, _) | Op::Store(_, value) | Op::If { condition: value, .. } => {
                vec![*value]
            }
            Op::Dot { operands, .. } => operands.to_vec(),
            Op::Map(_, values)
            | Op::Atomic(_, _, values)
            | Op::Reduce { inputs: values, .. }
            | Op::Scan { inputs: values, .. }
            | Op::Sort { inputs: values, .. }
            | Op::For { initial: values, .. }
            | Op::While { initial: values, .. } => values.clone(),
            _ => Vec::new(),
        };
        operands.extend(self.access().and_then(|access| access.mask));
        operands.extend(self.exprs().into_iter().flat_map(named_values));
        operands
    }
}

/// The values that an index map names.
pub fn named_values(expr: &Expr) -> Vec<Value> {
    let mut values = Vec::new();
    expr.for_each_var(&mut |var| {
        if let Var::Value(index) = var {
            values.push(Value(index));
        }
    });
    values
}

/// Whether an index map differs between the elements of its tile, other than through the values that it names.
pub fn names_element(expr: &Expr) -> bool {
    expr.mentions(|var| matches!(var, Var::Element(_)))
}

/// The broadcast shape by NumPy's rules. Extents other than 1 are assumed to agree.
pub fn broadcast_shape<'a>(shapes: impl IntoIterator<Item = &'a [Expr]>) -> Vec<Expr> {
    let mut reversed: Vec<Expr> = Vec::new();
    for shape in shapes {
        for (back, extent) in shape.iter().rev().enumerate() {
            match reversed.get_mut(back) {
                Some(known) if known.is(1) => *known = extent.clone(),
                Some(_) => {}
                None => reversed.push(extent.clone()),
            }
        }
    }
    reversed.reverse();
    reversed
}
