//! The space of configs: what a launch's facts are, which block sizes its inequalities allow, and
//! in which order a cost model expects them to finish.

mod config;
mod cost;
mod facts;
mod search;

use rustc_hash::FxHashSet;

pub use config::{Config, Point};
pub use facts::{Binding, Facts};

use crate::arrange::Requirement;
use crate::passes::specialise;
use crate::symbolic::{Expr, Var};
use crate::trace::Trace;
use crate::{Error, Result, Target, commas, ensure, error, limits};

/// What the space and the cost model know of a device.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub target: Target,
    /// Multiprocessors, or cores.
    pub processors: usize,
    /// The most elements in a tile, from the probe.
    pub max_tile: i64,
    /// Bytes of shared memory for one block.
    pub shared_limit: usize,
}

/// The probe runs this many warps, so its result also bounds each thread's share of a tile.
pub const PROBE_WARPS: i64 = 8;

/// Configs whose largest tile is smaller than this are tried only if there are no others.
const MIN_TILE: i64 = 16;

/// The configs of one kernel for one launch.
pub struct Space<'a> {
    trace: &'a Trace,
    binding: &'a Binding,
    machine: Machine,
    /// The values of each meta symbol, and last of the number of warps.
    domains: Vec<Vec<i64>>,
    inequalities: Vec<Inequality>,
    /// The number of elements of each tile.
    tiles: Vec<Expr>,
}

struct Inequality {
    requirement: Requirement,
    /// As it reads when it holds.
    text: String,
}

/// A config, and the cost model's guess at its time in microseconds.
pub struct Ranked {
    pub point: Point,
    pub cost: f64,
    fills_vectors: bool,
}

impl<'a> Space<'a> {
    /// Fails if `pinned` names something that the kernel lacks, or a value out of bounds.
    pub fn new(
        trace: &'a Trace,
        binding: &'a Binding,
        machine: Machine,
        pinned: &Config,
    ) -> Result<Self> {
        let mut domains: Vec<Vec<_>> =
            trace.metas.iter().map(|meta| meta.values().collect()).collect();
        domains.push(if machine.target == Target::Cpu {
            vec![1]
        } else {
            vec![1, 2, 4, 8, 16, 32]
        });
        let mut space =
            Space { trace, binding, machine, domains, inequalities: Vec::new(), tiles: Vec::new() };
        space.derive_inequalities();
        let mut out_of_bounds = None;
        for (name, value) in pinned.iter() {
            let names = || Point::names(trace);
            let index = names().position(|known| known == name);
            let index = index
                .ok_or_else(|| error!(Config, "`{name}` is not one of {}", commas(names())))?;
            // The CPU has no warps, and takes any config of a GPU.
            if name == "warps" && machine.target == Target::Cpu {
                continue;
            }
            let value = value.min(limits::SIZE as usize) as i64;
            let allowed = std::mem::replace(&mut space.domains[index], vec![value]);
            if !allowed.contains(&value) {
                let (first, last) = (allowed[0], allowed[allowed.len() - 1]);
                let kind = if last - first < allowed.len() as i64 {
                    "an integer"
                } else {
                    "a power of two"
                };
                out_of_bounds = Some(error!(
                    Config,
                    "`{name}` is {value}, and must be {kind} in {first}..={last}"
                ));
            }
        }
        match out_of_bounds {
            // Too large a tile is the better reason, where both apply.
            Some(error) => Err(space.search().err().unwrap_or(error)),
            None => Ok(space),
        }
    }

    fn derive_inequalities(&mut self) {
        let (trace, most) = (self.trace, self.machine.max_tile);
        for requirement in trace.requirements.iter().filter(|r| names_meta(&r.holds)) {
            let text = format!("{} >= 0", trace.show(&requirement.holds));
            self.inequalities.push(Inequality { requirement: requirement.clone(), text });
        }
        let warps = Expr::symbol(Var::Meta(trace.metas.len()), 1, 32);
        for stage in &trace.stages {
            let mut bound =
                |size: &Expr, limit: Expr, limit_text: &str, requirement: Requirement| {
                    let requirement = requirement.that(limit - size).at(Some(stage.site));
                    let known = self
                        .inequalities
                        .iter()
                        .any(|known| known.requirement.holds == requirement.holds);
                    if !known && !requirement.holds.is_non_negative() {
                        let text = format!("{} <= {limit_text}", trace.show(size));
                        self.inequalities.push(Inequality { requirement, text });
                    }
                };
            let words = |words: &str| Requirement::new(0.into(), words);
            let mut shapes = Vec::new();
            stage.function.body.walk(&mut |statement| {
                shapes.extend(stage.function.domain(statement).map(|ty| &ty.shape));
            });
            shapes.sort_unstable();
            shapes.dedup();
            for shape in shapes {
                let elements: Expr = shape.iter().product();
                let tile = words("a tile of ").shape(shape).words(" has ").value(&elements);
                let advice =
                    format!(" elements, and this device allows {most}: loop over smaller tiles");
                bound(&elements, most.into(), &most.to_string(), tile.clone().words(&advice));
                if self.machine.target != Target::Cpu {
                    let share = most / PROBE_WARPS;
                    let advice = format!(" elements, and the registers of one warp hold {share}");
                    bound(
                        &elements,
                        &warps * share,
                        &format!("{share} * warps"),
                        tile.words(&advice),
                    );
                }
                self.tiles.push(elements);
            }
            let (programs, limit) = (stage.grid.iter().product(), limits::PROGRAMS);
            let grid = words("a grid of ")
                .shape(&stage.grid)
                .words(&format!(" has over {limit} programs"));
            bound(&programs, limit.into(), &limit.to_string(), grid);
        }
    }

    /// Whether a config, perhaps tuned for other sizes, is in this space.
    pub fn contains(&self, point: &Point) -> bool {
        point.values().iter().zip(&self.domains).all(|(value, domain)| domain.contains(value))
            && self.violated(point.values()).is_none()
    }

    /// The configs that satisfy every inequality, the cost model's favourite first. Those that
    /// would give the same code count once.
    pub fn ranked(&self) -> Result<Vec<Ranked>> {
        let mut points = self.search()?;
        let is_small = |point: &Point| {
            self.tiles.iter().all(|tile| self.value(tile, point.values()) < MIN_TILE)
        };
        if !points.iter().all(is_small) {
            points.retain(|point| !is_small(point));
        }
        let arguments = self.binding.facts.reduce(&self.binding.values);
        let (mut ranked, mut seen) = (Vec::new(), FxHashSet::default());
        for alike in points.chunk_by(|a, b| a.metas() == b.metas()) {
            let programs = specialise(self.trace, &self.binding.facts, alike[0].metas());
            let texts: Vec<_> = programs.iter().map(ToString::to_string).collect();
            let models: Vec<_> =
                programs.iter().map(|program| cost::Model::of(program, &arguments)).collect();
            // Rounding each extent up to its class may not blow a tile up.
            let fits =
                models.iter().all(|model| model.largest_tile <= 4.0 * self.machine.max_tile as f64);
            let hash = crate::Hash::of(&texts);
            for point in alike.iter().filter(|point| fits && seen.insert((hash, point.warps()))) {
                let cost =
                    models.iter().map(|model| model.time(&self.machine, point.warps())).sum();
                let fills_vectors = models.iter().all(|model| model.fills_vectors(point.warps()));
                ranked.push(Ranked { point: point.clone(), cost, fills_vectors });
            }
        }
        ensure!(
            !ranked.is_empty(),
            Config,
            "a tile whose size is a difference of large sizes is too large"
        );
        ranked.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        // On small inputs the model cannot tell narrow accesses from wide ones, which scale better.
        let wide = ranked
            .iter()
            .position(|other| other.fills_vectors && other.cost <= 1.3 * ranked[0].cost);
        ranked[..=wide.unwrap_or(0)].rotate_right(1);
        Ok(ranked)
    }

    /// The first inequality that fails, whatever the values after `chosen` are.
    fn violated(&self, chosen: &[i64]) -> Option<usize> {
        let known = |var| match var {
            Var::Argument(index) => Some(self.binding.values[index]),
            Var::Meta(index) => chosen.get(index).copied(),
            _ => None,
        };
        self.inequalities
            .iter()
            .position(|inequality| inequality.requirement.holds.range_given(&known).high < 0)
    }

    fn value(&self, expr: &Expr, chosen: &[i64]) -> i64 {
        expr.evaluate(&|var| match var {
            Var::Argument(index) => self.binding.values[index],
            Var::Meta(index) => chosen.get(index).copied().unwrap_or(self.domains[index][0]),
            _ => 0,
        })
    }

    /// The error for a space that one inequality has emptied, with the numbers of one failure.
    fn exhausted(&self, inequality: usize, chosen: &[i64]) -> Error {
        let Inequality { requirement, text } = &self.inequalities[inequality];
        let message = requirement.message(&|expr| self.value(expr, chosen).to_string());
        let error = error!(Config, "no config satisfies `{text}`: {message}");
        requirement.site.into_iter().fold(error, Error::at)
    }
}

fn names_meta(expr: &Expr) -> bool {
    expr.mentions(|var| matches!(var, Var::Meta(_)))
}

/// At most `count` configs to race: the model's best, and a seeded sample of those that it thinks
/// are not far behind.
pub fn shortlist(mut ranked: Vec<Ranked>, count: usize) -> Vec<Point> {
    let best = count - count / 4;
    let mut rest = ranked.split_off(best.min(ranked.len()));
    if rest.len() > count - best {
        rest.retain(|other| other.cost <= 2.0 * ranked[0].cost);
        search::shuffle(&mut rest, 0);
    }
    ranked.into_iter().chain(rest).take(count).map(|ranked| ranked.point).collect()
}
