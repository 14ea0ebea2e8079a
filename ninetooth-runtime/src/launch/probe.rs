//! Finds the largest tile that a device handles well, by doubling the tile of a small kernel.
//!
//! On a GPU, a tile is too large once the compiler spills registers. The time that a compile takes is no
//! guide, since a busy host or the start of the driver can stretch it. On the CPU, a tile is too large once
//! each element takes 1.5 times as long as in the first tile.

use std::sync::Arc;
use std::time::Duration;

use ninetooth_core::compile::Source;
use ninetooth_core::config::{ConfigValues, Setting};
use ninetooth_core::ir::IndexWidth;
use ninetooth_core::language::{View, ViewMut, apply, parameters};
use ninetooth_core::specialise::Binding;
use ninetooth_core::trace::{Argument, trace};
use ninetooth_core::tune::{Machine, PROBE_WARPS};
use ninetooth_core::{COMPILER, Hash, Result, Target};
use serde_json::json;

use crate::backend::Build;
use crate::cache::{Cache, Kind};
use crate::device::{Device, Inner};
use crate::memos::{Prepared, Variant};
use crate::{Tune, lock};

/// The result on GPUs from sm_70 on. The CPU and offline devices never get less, so that they accept any
/// kernel that a GPU does.
const USUAL: i64 = 1 << 15;

/// The range of sizes that the probe tries.
const SMALLEST: i64 = USUAL / 4;
const LARGEST: i64 = 1 << 18;

impl Device {
    /// The most elements that a tile may have. The first use of a device model probes it.
    pub fn max_tile(&self) -> Result<usize> {
        Ok(self.0.machine()?.max_tile as usize)
    }
}

impl Inner {
    pub fn machine(&self) -> Result<Machine> {
        let description = self.backend.description();
        let max_tile = match self.memos.max_tile.get() {
            Some(&known) => known,
            None if !description.real => USUAL,
            None => self.recall_or_probe()?,
        };
        Ok(Machine {
            target: description.target,
            processors: description.properties.processors,
            max_tile,
            card: description.card(),
            shared_limit: description.shared_limit(),
        })
    }

    /// Probes, unless another thread or process has done so, or does while this one waits for its turn.
    fn recall_or_probe(&self) -> Result<i64> {
        let _thread_lock = lock(&self.memos.timing);
        let identity = self.backend.description().identity();
        let key = Hash::of(&[COMPILER, &identity]);
        let known = self.memos.max_tile.get().copied().or_else(|| self.recall_probe(key));
        let _process_lock = known.is_none().then(|| self.cache.lock(key));
        let max_tile = match known.or_else(|| self.recall_probe(key)) {
            Some(known) => known,
            None => {
                let max_tile = self.probe()?;
                let entry = json!({ "device": identity, "max_tile": max_tile });
                self.cache.write_json(Kind::Probe, key, &entry);
                max_tile
            }
        };
        Ok(*self.memos.max_tile.get_or_init(|| max_tile))
    }

    fn recall_probe(&self, key: Hash) -> Option<i64> {
        if self.settings.tune == Tune::Force {
            return None;
        }
        let size = self.cache.read_json(Kind::Probe, key)?["max_tile"].as_i64()?;
        ((SMALLEST..=LARGEST).contains(&size) && size.count_ones() == 1).then_some(size)
    }

    fn probe(&self) -> Result<i64> {
        if self.backend.description().target == Target::Cpu {
            let limit = self.time_on_cpu(USUAL)?.mul_f64(1.5);
            return double_until(USUAL, |size| Ok(self.time_on_cpu(size)? > limit));
        }
        double_until(SMALLEST, |size| Ok(self.probe_kernel(size)?.applies[0].executable.spills()))
    }

    /// The time that `LARGEST` elements take in tiles of this size, from the best of three runs of one tile.
    fn time_on_cpu(&self, size: i64) -> Result<Duration> {
        let prepared = self.probe_kernel(size)?;
        let tensor_bytes = LARGEST as usize * size_of::<i32>();
        let queue = &*self.default_stream.queue;
        let memory = queue.allocate(2 * tensor_bytes, true)?;
        let time_one_tile = || {
            let address_of = |parameter| memory + (parameter * tensor_bytes) as u64;
            let mut commands = prepared.commands(address_of, Default::default());
            commands.iter_mut().for_each(|command| command.programs = 1);
            let sequence = self.backend.sequence(commands)?;
            (0..3)
                .try_fold(Duration::MAX, |best, _| sequence.time(queue).map(|time| time.min(best)))
        };
        let time = time_one_tile();
        queue.free(memory, 2 * tensor_bytes);
        Ok(time? * (LARGEST / size) as u32)
    }

    /// Compiles a kernel on 32-bit tiles of this size. For all that the driver's compiler knows, the output
    /// aliases the input, so the code must hold a whole tile at once.
    fn probe_kernel(&self, size: i64) -> Result<Prepared> {
        let body = || {
            let shape = [parameters::exactly(parameters::named_size("n", false))];
            let x: View<i32> = parameters::tensor(0, "x", &shape);
            let y: ViewMut<i32> = parameters::tensor(1, "y", &shape);
            apply((x.tile(size), y.tile(size)), |x, y| y.store(x.load() * x.load() + 1));
        };
        let trace = Arc::new(trace("probe", vec![Some(1); 2], &body)?);
        let vector = Argument::Tensor { shape: &[LARGEST as usize], strides: &[1], alignment: 16 };
        let binding = Binding::new(&trace, &[vector; 2])?;
        let config = ConfigValues::from_list(&[PROBE_WARPS], &[Setting::Warps]);
        let variant = Variant::new(&trace, &binding.facts, &config);
        let source = Source {
            line_info: false,
            max_instructions: None,
            name: &trace.name,
            programs: &variant.programs,
            widths: &[IndexWidth::Narrow],
            settings: config.settings,
        };
        let built = self.backend.build(&Build { source, cache: &Cache::none(), key: None })?;
        Prepared::new(&variant, &built.applies.into(), &binding.facts.reduce(&binding.values))
    }
}

/// Doubles a size, up to `LARGEST`, for as long as the result is not too large.
fn double_until(mut size: i64, is_too_large: impl Fn(i64) -> Result<bool>) -> Result<i64> {
    while size < LARGEST && !is_too_large(2 * size)? {
        size *= 2;
    }
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn force_probes_again_and_replaces_the_cached_result() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let open =
            |tune| Device::builder().device("cpu").cache_dir(folder.path()).tune(tune).build();
        let device = open(Tune::On)?;
        let key = Hash::of(&[COMPILER, &device.identity()]);
        device.cache().write_json(Kind::Probe, key, &json!({ "max_tile": 8192 }));
        assert_eq!(device.max_tile()?, 8192);
        let probed = open(Tune::Force)?.max_tile()?;
        assert!(probed >= USUAL as usize, "{probed}");
        assert_eq!(open(Tune::On)?.max_tile()?, probed);
        Ok(())
    }
}
