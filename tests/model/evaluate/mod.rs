//! The model: runs a program as `docs/language.md` says, and uses nothing of ninetooth.
//!
//! Both sides of every branch run, since the conditions of the result can depend on both. The
//! enclosing branches only decide which elements write.

mod across;
mod elementwise;
mod loops;
mod memory;
mod reshape;
mod shaping;
mod tile;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::extent::{Extent, Sizes};
use crate::program::*;
pub use memory::Cell;

use tile::{Dim, Element, Loops, Tile};
use view::View;

/// Something that the manual leaves unspecified about a program, which therefore has no expected
/// result.
pub type Open = &'static str;

pub struct Evaluation {
    pub grid: Vec<usize>,
    pub outputs: Outputs,
    pub findings: Findings,
}

#[derive(PartialEq)]
pub struct Outputs {
    pub y: Vec<Cell>,
    pub sink: Vec<Cell>,
    pub bins: Vec<Cell>,
    pub log: Vec<i32>,
}

impl Outputs {
    fn of(&self, root: Root) -> &[Cell] {
        match root {
            Root::TileOfY => &self.y,
            Root::Sink => &self.sink,
            _ => &self.bins,
        }
    }

    fn of_mut(&mut self, root: Root) -> &mut [Cell] {
        match root {
            Root::TileOfY => &mut self.y,
            Root::Sink => &mut self.sink,
            _ => &mut self.bins,
        }
    }
}

/// What a run exercised.
#[derive(Default)]
pub struct Findings {
    /// An operation on tiles counts only if it met a missing element.
    pub features: BTreeSet<&'static str>,
    /// The counters of the loops that need not give what their bodies give when written out.
    pub loops_with_exceptions: BTreeSet<Variable>,
    /// Whether a `reshape` has sizes that are equal only by value, which literals would show.
    pub depends_on_constness: bool,
    settled_shapes: SettledShapes,
}

/// For each carried tile in which an iteration changes which sizes of 1 stretch others, the shape
/// that its old and new values broadcast to.
type SettledShapes = BTreeMap<Variable, Vec<Dim>>;

struct Evaluator<'a> {
    program: &'a Program,
    sizes: &'a Sizes,
    /// The shapes that these carried tiles have in every iteration.
    settled_shapes: &'a SettledShapes,
    outputs: Outputs,
    findings: Findings,
    /// The running program's row-major place in the grid, its coordinates, and its tile.
    program_index: usize,
    program_ids: Vec<i32>,
    own_tile: View,
    variables: Vec<Option<Rc<Tile>>>,
    /// The condition of each enclosing branch, and the side that is running.
    guards: Vec<(Rc<Tile>, bool)>,
    /// The number of enclosing loops.
    depth: u8,
    loops_that_write_y: u8,
    /// The shapes that tiles had before a `reshape`.
    earlier_shapes: Vec<Vec<Dim>>,
}

pub fn evaluate(program: &Program, sizes: &Sizes) -> Result<Evaluation, Open> {
    let written_out = run(program, sizes, &SettledShapes::new())?;
    // A tile that has grown may make another one grow, in an iteration that never runs.
    let (mut settled, mut grown) =
        (SettledShapes::new(), written_out.findings.settled_shapes.clone());
    while grown.iter().any(|(variable, shape)| settled.get(variable) != Some(shape)) {
        settled.extend(grown);
        let again = run(program, sizes, &settled)?;
        if again.outputs != written_out.outputs {
            return Err("which shape the first iteration sees of a carried tile that grows");
        }
        grown = again.findings.settled_shapes;
    }
    Ok(written_out)
}

fn run(
    program: &Program,
    sizes: &Sizes,
    settled_shapes: &SettledShapes,
) -> Result<Evaluation, Open> {
    let length = |root: Root| root.sizes(sizes).iter().product();
    let x = View::whole(&Root::X.sizes(sizes));
    let mut evaluator = Evaluator {
        program,
        sizes,
        settled_shapes,
        outputs: Outputs {
            y: program.inputs.y.iter().map(|&value| vec![value]).collect(),
            sink: Vec::new(),
            bins: vec![vec![0]; length(Root::Bins)],
            log: Vec::new(),
        },
        findings: Findings::default(),
        program_index: 0,
        program_ids: Vec::new(),
        own_tile: x.clone(),
        variables: vec![None; program.types.len()],
        guards: Vec::new(),
        depth: 0,
        loops_that_write_y: 0,
        earlier_shapes: Vec::new(),
    };
    let arranged = evaluator.arrange(x, &program.grid);
    let grid: Vec<_> = arranged.levels[0].iter().map(|length| length.value as usize).collect();
    let programs = grid.iter().product::<usize>();
    evaluator.outputs.log = vec![UNWRITTEN; programs * program.slots * MAX_ELEMENTS];

    // Programs run in any order, so an element of the sink may keep the last value of any of them.
    let mut sink = vec![Cell::new(); length(Root::Sink)];
    for index in 0..programs {
        evaluator.outputs.sink = vec![Cell::new(); sink.len()];
        evaluator.run_program(&arranged, &grid, index)?;
        sink.iter_mut().zip(&evaluator.outputs.sink).for_each(|(all, values)| all.extend(values));
    }
    sink.iter_mut().filter(|cell| cell.is_empty()).for_each(|cell| cell.push(UNWRITTEN));
    Ok(Evaluation {
        grid,
        outputs: Outputs { sink, ..evaluator.outputs },
        findings: evaluator.findings,
    })
}

fn is_choice(operation: &Operation) -> bool {
    use crate::program::Along::{Argsort, Sort};
    use Operation::*;
    matches!(
        operation,
        Select(..) | If(..) | Or(..) | Lazy(..) | Take(..) | Along(Sort | Argsort, ..)
    )
}

impl Evaluator<'_> {
    fn run_program(&mut self, arranged: &View, grid: &[usize], index: usize) -> Result<(), Open> {
        let id =
            |dim: usize| (index / grid[dim + 1..].iter().product::<usize>() % grid[dim]) as i32;
        self.program_index = index;
        self.program_ids = (0..grid.len()).map(id).collect();
        let ids = self.program_ids.iter().map(|&id| Rc::new(Tile::scalar(id, Loops::default())));
        self.own_tile = arranged.at(&ids.collect::<Vec<_>>());
        self.statements(&self.program.body)
    }

    fn get(&self, variable: Variable) -> Rc<Tile> {
        self.variables[variable.0].clone().expect("a variable is read before it is defined")
    }

    fn set(&mut self, variable: Variable, tile: Tile) {
        self.variables[variable.0] = Some(Rc::new(tile));
    }

    fn dims(&self, shape: &[Extent], is_real: bool) -> Vec<Dim> {
        shape.iter().map(|&extent| Dim::new(extent, self.sizes, is_real)).collect()
    }

    fn statements(&mut self, statements: &[Statement]) -> Result<(), Open> {
        for statement in statements {
            match statement {
                Statement::Let(variable, operation) => {
                    let mut tile = self.operation(operation)?;
                    if is_choice(operation) {
                        let loops = self.enclosing_loops();
                        tile.elements.iter_mut().for_each(|element| {
                            *element = element.map_reasons(|reason| reason.wandering(loops))
                        });
                    }
                    self.note(operation, &tile);
                    self.set(*variable, tile);
                }
                Statement::Store(access, value) => self.store(access, &self.get(*value)),
                Statement::Observe(slot, value) => self.observe(*slot, &self.get(*value)),
                Statement::Loop(looped) => self.run_loop(looped)?,
            }
        }
        Ok(())
    }

    fn block(&mut self, block: &Block) -> Result<Rc<Tile>, Open> {
        self.statements(&block.statements)?;
        Ok(self.get(block.result))
    }

    /// Runs a block that writes only where a condition has this truth. A missing element is false.
    fn guarded(
        &mut self,
        condition: Rc<Tile>,
        side: bool,
        block: &Block,
    ) -> Result<Rc<Tile>, Open> {
        self.guards.push((condition, side));
        let result = self.block(block);
        self.guards.pop();
        result
    }

    fn scalar(&mut self, scalar: &Scalar) -> (i32, Loops) {
        let of =
            |tile: Rc<Tile>, offset| (tile.elements[0].value().unwrap_or(0) + offset, tile.loops);
        match scalar {
            Scalar::Constant(value) => (*value, Loops::default()),
            Scalar::ProgramId(dim) => (self.program_ids[*dim], Loops::default()),
            Scalar::Counter(counter, offset) => of(self.get(*counter), *offset),
            Scalar::Loaded(variable) => of(self.get(*variable), 0),
            Scalar::ViewSize(access, dim) => {
                let length = self.view(access).levels[0][*dim];
                (length.value as i32, length.loops)
            }
        }
    }

    fn operation(&mut self, operation: &Operation) -> Result<Tile, Open> {
        use Operation::*;
        use elementwise::binary;
        Ok(match operation {
            Copy(a) => Tile::clone(&self.get(*a)),
            Scalar(scalar) => {
                let (value, loops) = self.scalar(scalar);
                Tile::scalar(value, loops)
            }
            Full(shape, value) => {
                Tile::scalar(*value, Loops::default()).broadcast(&self.dims(shape, false))
            }
            Arange(extent) => {
                let elements = (0..extent.value(self.sizes) as i32).map(Element::Exists);
                Tile::new(self.dims(&[*extent], true), elements, Loops::default())
            }
            Load(access) => self.load(access)?,
            Atomic(kind, access, value) => self.atomic(*kind, access, &self.get(*value))?,
            Arithmetic(kind, a, b) => binary(&self.get(*a), &self.get(*b), |a, b| kind.of(a, b)),
            Compare(kind, a, b) => binary(&self.get(*a), &self.get(*b), |a, b| kind.of(a, b)),
            Eager(kind, a, b) => binary(&self.get(*a), &self.get(*b), |a, b| kind.of(a, b)),
            Not(a) => elementwise::not(&self.get(*a)),
            Lazy(kind, left, right) => {
                // The right side writes only where the left exists and does not decide.
                let undecided = match kind {
                    Connective::And => self.get(*left),
                    Connective::Or => Rc::new(elementwise::not(&self.get(*left))),
                };
                let right = self.guarded(undecided, true, right)?;
                elementwise::lazy(*kind, &self.get(*left), &right)
            }
            ToInteger(a) => self.get(*a).map_elements(Element::clone),
            Keep(a, condition) => elementwise::keep(&self.get(*a), &self.get(*condition)),
            Or(a, fill) => elementwise::or(&self.get(*a), &self.get(*fill)),
            Exists(a) => elementwise::exists(&self.get(*a)),
            Select(chooser, a, b) => {
                elementwise::select(&self.get(*chooser), &self.get(*a), &self.get(*b))
            }
            If(chooser, then, otherwise) => {
                let then = self.guarded(self.get(*chooser), true, then)?;
                let otherwise = self.guarded(self.get(*chooser), false, otherwise)?;
                elementwise::branch(&self.get(*chooser), &then, &otherwise)?
            }
            Broadcast(a, shape) => {
                let (tile, shape) = (self.get(*a), self.dims(shape, false));
                tile.broadcast(&tile::common_shape(&[&tile.shape, &shape]))
            }
            Unsqueeze(a, dim) => shaping::unsqueeze(&self.get(*a), *dim),
            Squeeze(a, dim) => shaping::part(&self.get(*a), *dim, 0),
            Reshape(a, shape) => self.reshape(&self.get(*a), shape)?,
            Permute(a, order) => shaping::permute(&self.get(*a), order),
            Flip(a, dim) => shaping::flip(&self.get(*a), *dim),
            Split(a, half) => shaping::part(&self.get(*a), self.get(*a).shape.len() - 1, *half),
            Join(a, b) => shaping::join(&self.get(*a), &self.get(*b)),
            Take(a, dim, indices) => shaping::take(&self.get(*a), *dim, &self.get(*indices)),
            Along(kind, a, dim) => across::along(*kind, &self.get(*a), *dim),
            Dot(a, b) => across::dot(&self.get(*a), &self.get(*b)),
        })
    }

    fn note(&mut self, operation: &Operation, result: &Tile) {
        let operands: Vec<_> = operation.reads().into_iter().map(|read| self.get(read)).collect();
        if !result.has_missing_element() && !operands.iter().any(|tile| tile.has_missing_element())
        {
            return;
        }
        let features = &mut self.findings.features;
        features.insert(match operation {
            Operation::If(..) if operands[0].shape.iter().all(|dim| dim.generic == 1) => {
                "scalar if"
            }
            Operation::Load(_) if operands.iter().any(|index| !index.shape.is_empty()) => "gather",
            _ => operation.name(),
        });
        if let Operation::Along(_, _, dim) = operation {
            let Dim { size, generic, .. } = operands[0].shape[*dim];
            features.extend((generic == 1).then_some("a line of a constant size of 1"));
            features.extend((generic != size).then_some("a line of a symbolic size"));
            features
                .extend((size >> size.trailing_zeros() > 7).then_some("a line of a padded size"));
        }
    }
}
