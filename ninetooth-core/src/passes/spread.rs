//! Spreads a program over several blocks, by cutting the longest axis of its tiles into equal parts.
//!
//! Element-wise work needs nothing more. At a reduction or scan along that axis, each part reduces its own elements
//! and publishes the result, and then combines those of all parts, in a fixed order. For a softmax in four parts:
//!
//! ```text
//! x = load [1, 131072]          x = load [1, 32768] at 32768 part
//! m = max(x)                    maxima[part] = max(x);  m = max(maxima)
//! s = sum(exp(x - m))           sums[part] = sum(exp(x - m));  s = sum(sums)
//! store exp(x - m) / s          store exp(x - m) / s
//! ```
//!
//! No block ever spins on another, so the GPU may run them in any order: see [`Exchange`].

use rustc_hash::FxHashMap;

use super::tile_axis::TileAxis;
use crate::element::Operator;
use crate::ir::*;
use crate::symbolic::{Expr, Symbol, Var};

/// How the parts of a program learn each other's results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exchange {
    /// They are a cluster, and write to each other's shared memory. Their tiles stay in registers meanwhile.
    Cluster,
    /// They write to scratch, and the launch ends. The next launch loads again whatever it needs.
    Launches,
}

/// The programs of a kernel, with those that have its longest axis cut into so many parts. `None` if they cannot be.
pub fn spread(programs: &[Program], parts: usize, exchange: Exchange) -> Option<Vec<Program>> {
    let longest = |program: &Program| program.function.longest_axis();
    let extent = programs.iter().map(longest).max()?;
    (extent.is_multiple_of(parts) && extent > parts).then_some(())?;
    let axis = TileAxis { extent: extent as i64 };
    let mut all: Vec<Program> = Vec::new();
    let mut tensors = programs[0].tensors.clone();
    for program in programs {
        let program = Program { tensors: tensors.clone(), ..program.clone() };
        if longest(&program) < extent {
            all.push(program);
            continue;
        }
        let cut = Cut::new(&program, axis, parts as i64, exchange)?;
        all.extend(cut.launches());
        if exchange == Exchange::Launches {
            tensors = cut.program.tensors;
        }
    }
    // Scratch is laid out for the whole kernel, and shared memory for each program.
    if exchange == Exchange::Launches {
        all.iter_mut().for_each(|program| program.tensors.clone_from(&tensors));
    }
    Some(all)
}

/// A program with the extents and index maps of one part, whose reductions still stop at the part's end.
struct Cut {
    /// Its grid has a new last axis, of the parts, and its tensors include those of the exchanges.
    program: Program,
    parts: i64,
    exchange: Exchange,
    crossings: FxHashMap<StatementId, Crossing>,
    /// Whether any part but the first has something of the user's to write.
    all_parts_write: bool,
}

/// A reduction or scan along the axis.
struct Crossing {
    /// The length of the longest chain of others that it depends on.
    depth: usize,
    /// The tensor for the results of its first input. Those of the other inputs follow.
    first_tensor: usize,
}

impl Cut {
    fn new(whole: &Program, axis: TileAxis, parts: i64, exchange: Exchange) -> Option<Cut> {
        let function = &whole.function;
        let along = axis.crossings(function)?;
        keeps_order_of_accesses(function, axis, exchange).then_some(())?;
        let mut program = whole.with(one_part(whole, axis, parts));
        program.grid.push(parts.into());

        let mut crossings = FxHashMap::default();
        let mut depths: FxHashMap<Value, usize> = FxHashMap::default();
        for statement in &function.body.statements {
            let of_uses = statement.uses().into_iter().filter_map(|used| depths.get(&used));
            let mut depth = of_uses.copied().max().unwrap_or(0);
            if along.iter().any(|crossing| crossing.id == statement.id) {
                let first_tensor = program.tensors.len();
                crossings.insert(statement.id, Crossing { depth, first_tensor });
                for &input in statement.op.across()?.1 {
                    let ty = function.ty(input);
                    let lines = Expr::from(ty.elements() as i64 / axis.extent);
                    program.tensors.push(match exchange {
                        Exchange::Launches => {
                            let shape = vec![program.grid.iter().product(), lines];
                            Storage::packed(ty.dtype, shape, Home::Scratch)
                        }
                        Exchange::Cluster => {
                            let shape = vec![parts.into(), parts.into(), lines];
                            let mut storage = Storage::packed(ty.dtype, shape, Home::Cluster);
                            storage.strides[0] = 0.into();
                            storage
                        }
                    });
                }
                depth += 1;
            }
            depths.extend(statement.results.iter().map(|&result| (result, depth)));
        }
        // One in a loop or a branch would take an exchange for each time that it runs.
        (crossings.len() == along.len()).then_some(())?;
        let writes_along = |statement: &&Statement| {
            statement.op.writes() && axis.in_domain(function, statement).is_some()
        };
        let all_parts_write = function.statements().iter().any(writes_along);
        Some(Cut { program, parts, exchange, crossings, all_parts_write })
    }

    fn launches(&self) -> Vec<Program> {
        let earlier = match self.exchange {
            Exchange::Cluster => 0,
            Exchange::Launches => {
                self.crossings.values().map(|crossing| crossing.depth + 1).max().unwrap_or(0)
            }
        };
        let launch = |publishes: Option<usize>| {
            let is_whole =
                publishes.is_none() && self.exchange == Exchange::Launches && !self.all_parts_write;
            let pass = Launch { cut: self, publishes, is_whole };
            let mut program = self.program.with(rewrite(&self.program.function, &pass));
            program.grid.truncate(program.grid.len() - usize::from(is_whole));
            program
        };
        let launches = (0..earlier).map(Some).chain([None]).map(launch).enumerate();
        let in_its_order = |(place, program): (usize, Program)| match place % 2 {
            1 if self.all_parts_write => {
                program.with(rewrite(&program.function, &Backwards(&program.grid)))
            }
            _ => program,
        };
        launches.map(in_its_order).collect()
    }
}

/// Runs the programs of a grid from the last to the first, so that they begin with what the launch before left in L2.
struct Backwards<'a>(&'a [Expr]);

impl Pass for Backwards<'_> {
    fn symbol(&self, symbol: &Symbol) -> Option<Expr> {
        let Var::Program(axis) = symbol.var else { return None };
        Some(&self.0[axis] - 1 - Expr::index(symbol.var, &self.0[axis]))
    }
}

/// Whether no part could see, or overwrite, what another one writes.
fn keeps_order_of_accesses(function: &Function, axis: TileAxis, exchange: Exchange) -> bool {
    let uses = function.use_counts();
    let mut by_tensor: FxHashMap<usize, Vec<(usize, &Statement)>> = FxHashMap::default();
    for (place, outer) in function.body.statements.iter().enumerate() {
        outer.walk(&mut |statement| {
            if let Some(access) = statement.op.access() {
                by_tensor.entry(access.tensor).or_default().push((place, statement));
            }
        });
    }
    by_tensor.values().all(|accesses| {
        let all = |test: &dyn Fn(&Statement) -> bool| accesses.iter().all(|(_, it)| test(it));
        let is_along = |statement: &Statement| axis.in_domain(function, statement).is_some();
        let owner = |statement: &Statement| statement.op.access().and_then(|access| access.owner);
        let Some(&(first_write, write)) = accesses.iter().find(|(_, it)| it.op.writes()) else {
            return true;
        };
        // An earlier launch makes no writes, so its loads must not count on any.
        let loads_come_first = exchange == Exchange::Cluster
            || accesses.iter().all(|&(place, it)| it.op.writes() || place < first_write);
        let is_only_store = accesses.len() == 1 && function.body.statements[first_write] == *write;
        let is_atomic = |statement: &Statement| matches!(statement.op, Op::Atomic(..));
        let only_adds = |statement: &Statement| {
            matches!(statement.op, Op::Atomic(AtomicOp::Add, ..)) || accesses.len() == 1
        };
        if !all(&|it| !is_atomic(it)) {
            return all(&|it| is_atomic(it) && only_adds(it) && uses[it.results[0].0] == 0);
        }
        is_only_store
            || all(&|it| it.op.writes() && !is_along(it))
            || loads_come_first
                && all(&|it| is_along(it) && owner(it).is_some() && owner(it) == owner(write))
    })
}

/// Gives the axis the extent of one part. What is written without that axis is left to the first part.
fn one_part(whole: &Program, axis: TileAxis, parts: i64) -> Function {
    let source = &whole.function;
    let extent = axis.extent / parts;
    let part = Expr::index(Var::Program(whole.grid.len()), parts);
    let mut function = source.clone();
    function.body.walk_mut(&mut |statement| {
        let Some(place) = axis.in_domain(source, statement) else {
            if statement.op.writes() {
                statement.op.access_mut().into_iter().for_each(|access| access.guards.push(-&part));
            }
            return;
        };
        let own = Expr::index(Var::Element(place), extent);
        let within_whole = &part * extent + &own;
        let within_part = match statement.op {
            Op::Remap(tile, _) => axis.in_tile(source.ty(tile)),
            _ => None,
        };
        for (index, expr) in statement.op.exprs_mut().into_iter().enumerate() {
            let element = if Some(index) == within_part { &own } else { &within_whole };
            *expr = expr.with(Var::Element(place), element);
        }
    });
    for ty in &mut function.types {
        axis.in_tile(ty).into_iter().for_each(|place| ty.shape[place] = extent.into());
    }
    function
}

/// Makes one launch of a [`Cut`].
struct Launch<'a> {
    cut: &'a Cut,
    /// The depth of the crossings whose results are all that it writes. `None` for the last launch.
    publishes: Option<usize>,
    /// Whether it only combines what the parts published, and so needs just one of them.
    is_whole: bool,
}

impl Pass for Launch<'_> {
    fn symbol(&self, symbol: &Symbol) -> Option<Expr> {
        let is_part = symbol.var == Var::Program(self.cut.program.grid.len() - 1);
        (self.is_whole && is_part).then(|| 0.into())
    }

    fn replace(
        &self,
        builder: &mut Builder,
        original: &Statement,
        op: &Op,
        shape: &[Expr],
    ) -> Option<Vec<Value>> {
        if op.writes() && self.publishes.is_some() {
            let unused = |&result: &Value| {
                builder.constant(self.cut.program.function.ty(result).dtype, 0, shape)
            };
            return Some(original.results.iter().map(unused).collect());
        }
        let crossing = self.cut.crossings.get(&original.id)?;
        let (Op::Reduce { axis, inputs, combine } | Op::Scan { axis, inputs, combine }) = op else {
            return None;
        };
        let line = Line { axis: *axis, combine };
        let is_scan = matches!(op, Op::Scan { .. });
        if self.cut.exchange == Exchange::Cluster || self.publishes == Some(crossing.depth) {
            let totals =
                if is_scan { line.totals(builder, inputs) } else { line.reduce(builder, inputs) };
            self.publish(builder, crossing, *axis, &totals);
        }
        let totals = self.gather(builder, crossing, *axis, inputs);
        Some(match is_scan {
            true => line.scan_after(builder, inputs, &totals, &self.part()),
            false => line.reduce(builder, &totals),
        })
    }
}

impl Launch<'_> {
    fn part(&self) -> Expr {
        let part = Expr::index(Var::Program(self.cut.program.grid.len() - 1), self.cut.parts);
        if self.is_whole { 0.into() } else { part }
    }

    fn publish(&self, builder: &mut Builder, crossing: &Crossing, axis: usize, totals: &[Value]) {
        let mut shape = builder.shape(totals[0]);
        if self.cut.exchange == Exchange::Cluster {
            shape[axis] = self.cut.parts.into();
        }
        let (rank, line) = position(builder, &shape, axis);
        for (tensor, &total) in (crossing.first_tensor..).zip(totals) {
            let copies = builder.broadcast(total, &shape);
            builder.store(Access::plain(tensor, self.slot(&rank, &self.part(), &line)), copies);
        }
    }

    /// What all parts have published, along the axis of tiles that are otherwise like `inputs`.
    fn gather(
        &self,
        builder: &mut Builder,
        crossing: &Crossing,
        axis: usize,
        inputs: &[Value],
    ) -> Vec<Value> {
        let mut shape = builder.shape(inputs[0]);
        shape[axis] = self.cut.parts.into();
        let (author, line) = position(builder, &shape, axis);
        let load = |(tensor, &input): (usize, &Value)| {
            let access = Access::plain(tensor, self.slot(&self.part(), &author, &line));
            builder.load(access, TileType::new(builder.dtype(input), &shape))
        };
        (crossing.first_tensor..).zip(inputs).map(load).collect()
    }

    /// The coordinates at which one part reads another's result for a line.
    fn slot(&self, reader: &Expr, author: &Expr, line: &Expr) -> Vec<Expr> {
        if self.cut.exchange == Exchange::Cluster {
            return vec![reader.clone(), author.clone(), line.clone()];
        }
        let grid = &self.cut.program.grid;
        let own = |axis: usize| Expr::index(Var::Program(axis), &grid[axis]);
        let place: Vec<_> = (0..grid.len() - 1).map(own).chain([author.clone()]).collect();
        vec![Expr::ravel(&place, grid), line.clone()]
    }
}

/// An element's index along an axis, and the row-major number of the line that it is on.
fn position(builder: &Builder, shape: &[Expr], axis: usize) -> (Expr, Expr) {
    let mut indices = builder.element_indices(shape);
    let mut others = shape.to_vec();
    others.remove(axis);
    (indices.remove(axis), Expr::ravel(&indices, &others))
}

/// Combines tiles along an axis with one closure.
struct Line<'a> {
    axis: usize,
    combine: &'a Block,
}

impl Line<'_> {
    fn reduce(&self, builder: &mut Builder, inputs: &[Value]) -> Vec<Value> {
        let mut types: Vec<_> = inputs.iter().map(|&input| builder.ty(input).clone()).collect();
        types.iter_mut().for_each(|ty| ty.shape[self.axis] = 1.into());
        let combine = copy(builder, self.combine);
        builder.push(Op::Reduce { axis: self.axis, inputs: inputs.to_vec(), combine }, &types)
    }

    fn scan(&self, builder: &mut Builder, inputs: &[Value]) -> Vec<Value> {
        let types: Vec<_> = inputs.iter().map(|&input| builder.ty(input).clone()).collect();
        let combine = copy(builder, self.combine);
        builder.push(Op::Scan { axis: self.axis, inputs: inputs.to_vec(), combine }, &types)
    }

    /// The end of a scan. A reduction takes elements in any order, and so gives that only for some closures.
    fn totals(&self, builder: &mut Builder, inputs: &[Value]) -> Vec<Value> {
        if self.combine.separate_operators().is_some() {
            return self.reduce(builder, inputs);
        }
        let last = &builder.ty(inputs[0]).shape[self.axis] - 1;
        let scanned = self.scan(builder, inputs);
        self.at(builder, &scanned, &last)
    }

    /// The scan of one part, given the totals of all.
    fn scan_after(
        &self,
        builder: &mut Builder,
        inputs: &[Value],
        totals: &[Value],
        part: &Expr,
    ) -> Vec<Value> {
        let own = self.scan(builder, inputs);
        if self.combine.separate_operators().as_deref() == Some(&[Operator::Add]) {
            let shape = builder.shape(totals[0]);
            let author = builder.element_indices(&shape).swap_remove(self.axis);
            let is_earlier = builder.test(part - author - 1, &shape);
            let nothing = builder.number(builder.dtype(totals[0]), -0.0);
            let earlier = builder.select(is_earlier, totals[0], nothing);
            let before = builder.reduce(Operator::Add, self.axis, earlier);
            return vec![builder.map(Operator::Add, &[before, own[0]])];
        }
        let running = self.scan(builder, totals);
        let before = self.at(builder, &running, &(part - 1).maximum(0));
        let shape = builder.shape(own[0]);
        let before: Vec<_> = before.iter().map(|&tile| builder.broadcast(tile, &shape)).collect();
        let combined = inline(builder, self.combine, &[&before[..], &own].concat());
        let is_later = builder.test(part - 1, &[]);
        combined.iter().zip(own).map(|(&both, own)| builder.select(is_later, both, own)).collect()
    }

    /// The elements at one index along the axis.
    fn at(&self, builder: &mut Builder, tiles: &[Value], index: &Expr) -> Vec<Value> {
        let mut shape = builder.shape(tiles[0]);
        shape[self.axis] = 1.into();
        let mut coordinates = builder.element_indices(&shape);
        coordinates[self.axis] = index.clone();
        tiles.iter().map(|&tile| builder.remap(tile, coordinates.clone(), &shape)).collect()
    }
}

/// The same closure with values of its own.
fn copy(builder: &mut Builder, combine: &Block) -> Block {
    let types: Vec<_> = combine.parameters.iter().map(|&value| builder.ty(value).clone()).collect();
    let parameters = builder.open(Region::Repeated, &types);
    let yields = inline(builder, combine, &parameters);
    builder.close(yields)
}
