//! Translates a program to a kernel, through the public API alone.

mod body;
mod views;

use std::collections::BTreeSet;

use ninetooth::prelude::*;
use ninetooth::traits::Size;
use ninetooth::{Closure, Result};

use crate::extent::{Sizes, Symbol};
use crate::program::{Config, MAX_ELEMENTS, Program, Variable};
use body::Recorder;
use views::{Arranger, Scope};

/// Ways to write one program that must not change its result.
#[derive(Clone, Default)]
pub struct Spelling {
    /// If given, the sizes of tensors are `const`, and literals stand for the tunable ones. A size
    /// of 1 stays tunable, because a literal 1 broadcasts differently.
    pub constant_sizes: Option<Sizes>,
    /// The counters of the loops to write out, whose bounds are constants.
    pub unrolled: BTreeSet<Variable>,
}

pub struct Tensors {
    pub x: Tensor<i32>,
    pub w: Tensor<i32>,
    pub table: Tensor<i32>,
    pub offsets: Tensor<i32>,
    pub y: Tensor<i32>,
    pub sink: Tensor<i32>,
    pub bins: Tensor<i32>,
    /// The grid's dimensions, and then the slots of one program, end to end.
    pub log: Tensor<i32>,
}

#[derive(Clone, Copy)]
struct Views {
    x: View<i32>,
    w: View<i32>,
    table: View<i32>,
    offsets: View<i32>,
    y: ViewMut<i32>,
    sink: ViewMut<i32>,
    bins: ViewMut<i32>,
    log: ViewMut<i32>,
}

#[kernel]
fn run_time_sizes(
    #[shape(m, n)] x: &Tensor<i32>,
    #[shape(n, k)] w: &Tensor<i32>,
    #[shape(k)] table: &Tensor<i32>,
    #[shape(_)] offsets: &Tensor<i32>,
    #[shape(m, n)] y: &mut Tensor<i32>,
    #[shape(m, k)] sink: &mut Tensor<i32>,
    #[shape(n)] bins: &mut Tensor<i32>,
    log: &mut Tensor<i32>,
    #[constexpr] body: &Closure<Views, ()>,
) {
    body.call(Views { x, w, table, offsets, y, sink, bins, log });
}

#[kernel]
fn constant_sizes(
    #[shape(const m, const n)] x: &Tensor<i32>,
    #[shape(n, const k)] w: &Tensor<i32>,
    #[shape(k)] table: &Tensor<i32>,
    #[shape(4)] offsets: &Tensor<i32>,
    #[shape(m, n)] y: &mut Tensor<i32>,
    #[shape(m, k)] sink: &mut Tensor<i32>,
    #[shape(n)] bins: &mut Tensor<i32>,
    log: &mut Tensor<i32>,
    #[constexpr] body: &Closure<Views, ()>,
) {
    body.call(Views { x, w, table, offsets, y, sink, bins, log });
}

/// A program as a kernel, for any of its configs.
pub struct Translation {
    body: Closure<Views, ()>,
    constant_sizes: Option<Sizes>,
}

impl Translation {
    pub fn new(program: Program, spelling: Spelling) -> Translation {
        let constant_sizes = spelling.constant_sizes;
        Translation {
            body: Closure::new(move |views| record(&program, &spelling, views)),
            constant_sizes,
        }
    }

    pub fn launch(
        &self,
        config: Config,
        doubled: Option<&str>,
        tensors: &mut Tensors,
    ) -> Result<()> {
        let Tensors { x, w, table, offsets, y, sink, bins, log } = tensors;
        let mut pinned = ninetooth::Config::new().with("warps", config.warps);
        if let Some(setting) = doubled {
            pinned = pinned.with(setting, 2);
        }
        for symbol in [Symbol::P, Symbol::Q] {
            let size = config.sizes[symbol as usize];
            if self.constant_sizes.is_none() || size == 1 {
                pinned = pinned.with(symbol.name(), size);
            }
        }
        let body = &self.body;
        match self.constant_sizes {
            Some(_) => ConstantSizes::call(x, w, table, offsets, y, sink, bins, log, body)
                .pin(&pinned)
                .launch(),
            None => RunTimeSizes::call(x, w, table, offsets, y, sink, bins, log, body)
                .pin(&pinned)
                .launch(),
        }
    }
}

fn record(program: &Program, spelling: &Spelling, views: Views) {
    let tunable = |symbol: Symbol| {
        // With a second value to choose from, no tunable size is known while the body is recorded.
        let [first, second] = program.configs.map(|config| config.sizes[symbol as usize]);
        let values = [first, if second == first { 2 * first } else { second }];
        match spelling.constant_sizes.map(|sizes| sizes[symbol as usize]) {
            Some(size) if size > 1 => size.sym(),
            _ => block_size_among(symbol.name(), &values),
        }
    };
    let symbols =
        [views.x.size(0), views.x.size(1), views.w.size(1), tunable(Symbol::P), tunable(Symbol::Q)];
    let arranger = Arranger { views, symbols, values: vec![None; program.types.len()] };
    let x = arranger.arrange(views.x, &program.grid);
    let y = program.has_y.then(|| arranger.arrange(views.y, &program.grid));
    let mut slots = vec![1; x.rank()];
    slots.push(program.slots.max(1) * MAX_ELEMENTS);
    let log = views.log.tile(slots).squeeze(-1).inner(|slots| slots.flatten(..));
    apply((x, y, log), |own_x, own_y, own_log| {
        let scope = Scope { arranger, own_x, own_y, own_log };
        Recorder { scope, unrolled: &spelling.unrolled }.statements(&program.body)
    });
}
