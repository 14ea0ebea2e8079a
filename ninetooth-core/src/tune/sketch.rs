//! A first cut of the block sizes of a kernel with `dot`s, made on the trace itself. Specialising each
//! of the hundreds that the inequalities leave would take longer than compiling the best.

use std::collections::BTreeMap;

use super::runs::Runs;
use super::{Sample, Space};
use crate::Target;
use crate::config::{ConfigValues, LaunchSettings, Setting};
use crate::ir::Op;
use crate::symbolic::{Expr, Var};
use crate::target::Feature;
use crate::trace::TracedApply;

/// The choices of block sizes that go on to the cost model.
const KEPT: usize = 80;

/// How many of them may go on a second time, with split-K.
const KEPT_SPLIT: usize = 32;
const KEPT_OF_EACH_SIZE: usize = 4;

/// A split of the last wave goes on only if it may take this share of the best time without one, or less.
const LAST_WAVE_GAIN: f64 = 0.97;

/// Cycles.
const PROGRAM_START: f64 = 200.0;
const SECOND_LAUNCH: f64 = 3000.0;

/// What one processor moves in a cycle.
const LOADED_BYTES: f64 = 48.0;
const STORED_BYTES: f64 = 24.0;

/// One `apply`, for a choice of block sizes.
struct Sketch {
    programs: f64,
    /// The extent of the grid's first axis.
    rows: f64,
    /// Of the `dot`s of one program.
    cycles: f64,
    accumulator_bytes: f64,
}

impl Sketch {
    /// The cycles of one processor.
    fn launch_cycles(&self, splits: i64, processors: usize) -> f64 {
        let splits = if self.accumulator_bytes > 0.0 { splits as f64 } else { 1.0 };
        let load = self.programs * splits / processors as f64;
        let whole = load.ceil() * (PROGRAM_START + self.cycles / splits);
        let partial_sums =
            self.accumulator_bytes * (load.ceil() / STORED_BYTES + load / LOADED_BYTES);
        whole + if splits > 1.0 { SECOND_LAUNCH + partial_sums } else { 0.0 }
    }
}

/// The splits of a choice of block sizes, and its `wave`.
type Splitting = [usize; 2];

impl Space<'_> {
    /// The cycles of a launch of one `apply` whose last wave alone is split, if that leaves a wave to split.
    fn with_last_wave_split(&self, sketch: &Sketch) -> Option<(f64, Splitting)> {
        let processors = self.machine.processors;
        self.proposable(Setting::Wave).contains(&(processors as i64)).then_some(())?;
        let in_row = sketch.programs / sketch.rows;
        let in_waves = (sketch.programs / processors as f64).floor() * processors as f64;
        let whole = (in_waves / in_row).floor() * in_row;
        let [first, last] =
            [whole, sketch.programs - whole].map(|programs| Sketch { programs, ..*sketch });
        (first.programs > 0.0 && last.programs > 0.0).then_some(())?;
        let allowed = self.proposable(Setting::Splits).iter();
        let choices = allowed
            .filter(|&&splits| last.programs * splits as f64 <= processors as f64)
            .map(|&splits| {
                let cycles = first.launch_cycles(1, processors)
                    + SECOND_LAUNCH
                    + last.launch_cycles(splits, processors);
                (cycles, [splits as usize, processors])
            });
        choices.min_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Keeps the configs, which are in order, whose block sizes waste the least. After them come those that
    /// split-K might make faster than any of these.
    pub(super) fn keep_promising(&self, configs: &mut Vec<ConfigValues>, sample: &Sample) {
        let mut whole = Vec::new();
        let mut last_waves = Vec::new();
        let mut split: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for alike in configs.chunk_by(|a, b| a.tunables == b.tunables) {
            let ConfigValues { tunables, settings } = &alike[0];
            let sketches: Vec<_> = self
                .trace
                .applies
                .iter()
                .map(|apply| self.sketch(apply, tunables, sample))
                .collect();
            let choice = |splits: i64| {
                let cycles = sketches
                    .iter()
                    .map(|sketch| sketch.launch_cycles(splits, self.machine.processors));
                (cycles.sum::<f64>(), [splits as usize, settings.wave], alike)
            };
            whole.push(choice(settings.splits as i64));
            if let [sketch] = &sketches[..]
                && let Some((cycles, splitting)) = self.with_last_wave_split(sketch)
            {
                last_waves.push((cycles, splitting, alike));
            }
            let allowed = self
                .proposable(Setting::Splits)
                .iter()
                .take_while(|&&splits| self.allows_splits(tunables, splits));
            let grids: Vec<_> = sketches
                .iter()
                .map(|sketch| [sketch.programs as u64, sketch.accumulator_bytes as u64])
                .collect();
            split
                .entry(grids)
                .or_default()
                .extend(best(allowed.map(|&splits| choice(splits)).collect(), 1));
        }
        let mut whole = best(whole, KEPT);
        // A few of each size of accumulator, since the cost of its partial sums is the least certain.
        let split = split.into_values().flat_map(|alike| best(alike, KEPT_OF_EACH_SIZE));
        let split = split.filter(|(cycles, ..)| *cycles < whole[0].0).collect();
        last_waves.retain(|(cycles, ..)| *cycles < LAST_WAVE_GAIN * whole[0].0);
        whole.sort_by_key(|(_, _, alike)| &alike[0].tunables);
        let mut kept = Vec::new();
        let split = best(split, KEPT_SPLIT).into_iter().chain(best(last_waves, KEPT_OF_EACH_SIZE));
        for (_, [splits, wave], alike) in whole.into_iter().chain(split) {
            kept.extend(alike.iter().map(|config| ConfigValues {
                tunables: config.tunables.clone(),
                settings: LaunchSettings { splits, wave, ..config.settings },
            }));
        }
        *configs = kept;
    }

    /// Each `dot` costs a start, its multiplications and its operands' bytes.
    fn sketch(&self, apply: &TracedApply, tunables: &[i64], sample: &Sample) -> Sketch {
        let known = |var| match var {
            Var::Tunable(index) => Some(tunables[index]),
            other => other.among(&self.binding.values),
        };
        let value = |expr: &Expr| self.value(expr, tunables) as f64;
        let has_tensor_cores =
            matches!(self.machine.target, Target::Gpu(arch) if arch.has(Feature::MmaSync));
        let mut sketch = Sketch {
            programs: apply.grid.iter().map(value).product(),
            rows: apply.grid.first().map_or(1.0, value),
            cycles: 0.0,
            accumulator_bytes: 0.0,
        };
        Runs::new(&apply.function, &apply.grid, &known, sample).for_each(&mut |statement, runs| {
            let Op::Dot { operands: [a, b, _], reduced_precision } = statement.op else {
                return;
            };
            let (a, b) = (apply.function.ty(a), apply.function.ty(b));
            let [m, k, n] = [&a.shape[0], &a.shape[1], &b.shape[1]].map(value);
            let size = a.dtype.size() as f64;
            let rate = if has_tensor_cores && m >= 16.0 && (size <= 2.0 || reduced_precision) {
                2048.0
            } else {
                32.0
            };
            sketch.cycles += runs * (100.0 + m * n * k / rate + (m + n) * k * size / LOADED_BYTES);
            sketch.accumulator_bytes += m * n * size.max(4.0);
        });
        sketch
    }
}

/// Those with the fewest cycles, in order.
fn best<A, B>(mut choices: Vec<(f64, A, B)>, count: usize) -> Vec<(f64, A, B)> {
    choices.sort_by(|a, b| a.0.total_cmp(&b.0));
    choices.truncate(count);
    choices
}
