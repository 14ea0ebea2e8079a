//! Makes inputs, and checks and times one kernel on them.

use std::cell::RefCell;
use std::time::Instant;

use ninetooth::prelude::*;
use ninetooth::{Call, Result};

/// How long one timed graph should take.
const GRAPH_SECONDS: f64 = 2e-3;
const REPLAYS: usize = 11;

/// What is done with each kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Checks and times it at its full size.
    Time,
    /// Prints what `explain` says of its full size. The device may be offline.
    Explain,
    /// Checks it at a small, ragged size, in so many configs from all over its space.
    #[allow(dead_code, reason = "only the tests make it")]
    Check(usize),
}

pub struct Bench {
    pub device: Device,
    pub mode: Mode,
    /// The kernels whose names start with this are run.
    pub filter: String,
    pub pinned: Config,
}

/// Some elements of a result, each beside the reference's value.
pub type Pairs = Vec<(f64, f64)>;

/// Takes a kernel's call, to launch it or to list its configs.
pub enum Driver<'a> {
    Launch(&'a Config),
    List(&'a Config, &'a RefCell<Vec<Config>>),
}

impl Driver<'_> {
    pub fn take(self, call: Call<'_, impl Fn()>) -> Result<()> {
        match self {
            Driver::Launch(config) => call.pin(config).launch(),
            Driver::List(config, list) => {
                call.pin(config).configs().map(|all| *list.borrow_mut() = all)
            }
        }
    }

    /// For an operator, which has no call to pin.
    pub fn launch(self, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        match self {
            Driver::Launch(_) => launch(),
            Driver::List(_, list) => {
                list.borrow_mut().push(Config::new());
                Ok(())
            }
        }
    }
}

#[kernel]
fn fill_normal<T: Element>(seed: u64, scale: f32, shift: f32, #[shape(_)] out: &mut Tensor<T>) {
    apply(out.tile(1024), |out| out.store(random_normal(seed, out.position()) * scale + shift));
}

#[kernel]
fn fill_bytes(seed: u64, low: f32, high: f32, #[shape(_)] out: &mut Tensor<u8>) {
    apply(out.tile(1024), |out| {
        out.store((random(seed, out.position()) * (high - low) + low).floor());
    });
}

impl Bench {
    pub fn size<T>(&self, small: T, full: T) -> T {
        if matches!(self.mode, Mode::Check(_)) { small } else { full }
    }

    /// Whether the filter may select a kernel whose name starts so.
    pub fn wants(&self, prefix: &str) -> bool {
        prefix.starts_with(&self.filter) || self.filter.starts_with(prefix)
    }

    pub fn zeros<T: Element>(&self, shape: &[usize]) -> Result<Tensor<T>> {
        Tensor::zeros(&self.device, shape)
    }

    pub fn normal<T: Element>(
        &self,
        shape: &[usize],
        seed: u64,
        scale: f32,
        shift: f32,
    ) -> Result<Tensor<T>> {
        let mut flat = Tensor::empty(&self.device, [shape.iter().product::<usize>()])?;
        fill_normal(seed, scale, shift, &mut flat)?;
        flat.reshape(shape)
    }

    pub fn bytes(&self, shape: &[usize], seed: u64, low: f32, high: f32) -> Result<Tensor<u8>> {
        let mut flat = Tensor::empty(&self.device, [shape.iter().product::<usize>()])?;
        fill_bytes(seed, low, high, &mut flat)?;
        flat.reshape(shape)
    }

    pub fn integers(&self, values: &[i32]) -> Result<Tensor<i32>> {
        Tensor::from_slice(&self.device, [values.len()], values)
    }

    /// Runs a kernel whose one checked output is `out`. That is zeroed first, and its error may be `tolerance`
    /// times its largest value.
    pub fn run<T: Number>(
        &self,
        name: &str,
        (out, tolerance): (&mut Tensor<T>, f64),
        mut launch: impl FnMut(Driver<'_>, &mut Tensor<T>) -> Result<()>,
        compare: impl Fn(&Tensor<T>) -> Result<Pairs>,
    ) -> Result<()> {
        if !name.starts_with(&self.filter) {
            return Ok(());
        }
        let mut configs = vec![self.pinned.clone()];
        match self.mode {
            Mode::Explain => {
                let text = self.device.explain(|| launch(Driver::Launch(&self.pinned), out))?;
                println!("== {name}\n{text}");
                return Ok(());
            }
            Mode::Check(count) => {
                let list = RefCell::default();
                launch(Driver::List(&self.pinned, &list), out)?;
                let all = list.into_inner();
                configs = all.iter().step_by(all.len().div_ceil(count)).cloned().collect();
            }
            Mode::Time => {}
        }
        for config in &configs {
            ninetooth::ops::copy(&self.zeros::<T>(out.shape())?, out)?;
            let start = Instant::now();
            match launch(Driver::Launch(config), out) {
                // Ranking only estimates shared memory.
                Err(error)
                    if error.kind() == ninetooth::ErrorKind::Config && *config != self.pinned =>
                {
                    continue;
                }
                outcome => outcome?,
            }
            self.device.synchronize()?;
            let first_call = start.elapsed().as_secs_f64();
            let error = relative_error(&compare(out)?);
            assert!(error <= tolerance, "{name} has an error of {error:e} with ({config})");
            if self.mode == Mode::Time {
                self.print_time(name, first_call, || launch(Driver::Launch(config), out))?;
            }
        }
        Ok(())
    }

    fn print_time(
        &self,
        name: &str,
        first_call: f64,
        mut launch: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let once = self.device.record(&mut launch)?.time()?.as_secs_f64();
        let launches = ((GRAPH_SECONDS / once) as u32).clamp(1, 24);
        let graph = self.device.record(|| (0..launches).try_for_each(|_| launch()))?;
        let mut times = (0..REPLAYS).map(|_| graph.time()).collect::<Result<Vec<_>>>()?;
        times.sort_unstable();
        let micros = times[REPLAYS / 2].as_secs_f64() * 1e6 / f64::from(launches);
        let describe = |report: &ninetooth::report::Launch| {
            let spills = report.applies.iter().any(|apply| apply.spills == Some(true));
            format!("({}){}", report.config, if spills { ", which spills" } else { "" })
        };
        let configs: Vec<_> = self.device.report(launch)?.iter().map(describe).collect();
        println!("{name}: {micros:.1} us, first call {first_call:.1} s, {}", configs.join(" "));
        Ok(())
    }
}

/// The worst error over the largest expected value. It is infinite if there is a NaN, or nothing to compare.
fn relative_error(pairs: &Pairs) -> f64 {
    let largest = pairs.iter().fold(0.0, |largest: f64, (_, expected)| largest.max(expected.abs()));
    let errors = pairs.iter().map(|(got, expected)| (got - expected).abs() / largest);
    errors
        .map(|error| if error.is_nan() { f64::INFINITY } else { error })
        .reduce(f64::max)
        .unwrap_or(f64::INFINITY)
}

/// The values of `x[index[0], index[1], ..]`.
pub fn part<T: Element>(x: &Tensor<T>, index: &[usize]) -> Result<Vec<f64>> {
    let mut x = x.slice(0, ..)?;
    for (dim, &at) in index.iter().enumerate() {
        x = x.slice(dim as isize, at..at + 1)?;
    }
    Ok(x.to_vec()?.into_iter().map(T::to_f64).collect())
}

pub fn inner_product(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The first and the last of `0..length`, and others between them: `count` in all, unless there are fewer.
pub fn sample(length: usize, count: usize) -> impl Iterator<Item = usize> + Clone {
    let count = count.min(length);
    (0..count).map(move |i| (length - 1) * i / (count - 1).max(1))
}

/// `0..length` in an order that is always the same.
pub fn shuffled(length: usize, seed: u64) -> Vec<i32> {
    use rand::SeedableRng;
    use rand::seq::SliceRandom;
    let mut values: Vec<_> = (0..length as i32).collect();
    values.shuffle(&mut rand::rngs::SmallRng::seed_from_u64(seed));
    values
}
