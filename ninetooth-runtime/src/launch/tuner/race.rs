//! Times candidates against each other, on buffers of the tuner's own.
//!
//! Candidates never write the caller's tensors. On a GPU, each is a graph of launches that rotates
//! over enough copies of the tensors to leave the L2 cache, as launches in a real model do. On the
//! CPU, a candidate runs only its first programs, and the time is scaled.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ninetooth_core::space::Point;
use ninetooth_core::{ErrorKind, Result};

use super::Tuner;
use crate::backend::Sequence;
use crate::launch::prepare::Prepared;
use crate::tensor::Storage;

/// The tuner takes at most this many bytes, and at most half of what is free.
const BUDGET: usize = 8 << 30;

/// Bytes to rotate over, in at most `LAUNCHES` sets.
const ROTATION: usize = 128 << 20;
const LAUNCHES: usize = 32;

/// Microseconds that one timing should take, on a GPU and on the CPU.
const SAMPLE: (f64, f64) = (400.0, 2000.0);

/// In each round: the timings of each runner, then how many go on, and how far behind they may be.
const ROUNDS: [(usize, usize, f64); 3] = [(1, 8, 1.25), (2, 4, 1.05), (4, 1, 1.0)];

/// Allocations are aligned to this, and a copy keeps its original's place within it.
const ALIGNMENT: u64 = 256;

struct Track {
    /// For each set, the word of each parameter.
    sets: Vec<Vec<u64>>,
    /// Copies that put back what a kernel both reads and writes: to, from, and bytes.
    restores: Vec<(u64, u64, usize)>,
    _storage: Arc<Storage>,
}

struct Runner<'a> {
    point: &'a Point,
    sequence: Box<dyn Sequence>,
    /// From the time of the sequence to that of one whole launch.
    scale: f64,
    times: Vec<f64>,
    _scratch: Vec<Arc<Storage>>,
}

impl Runner<'_> {
    fn median(&self) -> f64 {
        self.times[(self.times.len() - 1) / 2]
    }
}

impl Tuner<'_, '_> {
    /// The winner and its time in microseconds, or `None` if there is no room or no runner.
    pub(super) fn race(
        &self,
        points: &[Point],
        expected: f64,
    ) -> Result<Option<(Point, Option<f64>)>> {
        let Some(track) = unless_too_large(self.track())?.flatten() else { return Ok(None) };
        let mut runners = Vec::new();
        for (point, prepared) in points.iter().zip(self.compile_all(points)) {
            runners.extend(unless_too_large(
                prepared.and_then(|p| self.runner(point, &p, &track, expected)),
            )?);
        }
        runners.iter().try_for_each(|runner| self.time(runner, &track).map(drop))?;
        for (timings, most, slack) in ROUNDS {
            for _ in 0..timings {
                for runner in &mut runners {
                    runner.times.push(self.time(runner, &track)?);
                    runner.times.sort_by(f64::total_cmp);
                }
            }
            runners.sort_by(|a, b| a.median().total_cmp(&b.median()));
            let best = runners.first().map_or(0.0, Runner::median);
            runners.retain(|runner| runner.median() <= best * slack);
            runners.truncate(most);
        }
        Ok(runners.first().map(|winner| (winner.point.clone(), Some(winner.median()))))
    }

    /// On threads of its own: a pool's thread could pick up other work that waits for this tuning.
    fn compile_all(&self, points: &[Point]) -> Vec<Result<Prepared>> {
        let (inner, trace, binding, next) =
            (&self.device.0, self.trace, self.binding, AtomicUsize::new(0));
        let work = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let prepare =
                |index: usize| (index, inner.prepare(trace, binding, &points[index], false));
            indices.take_while(|&index| index < points.len()).map(prepare).collect::<Vec<_>>()
        };
        let helpers = thread::available_parallelism().map_or(1, usize::from).min(points.len()) - 1;
        let mut prepared = thread::scope(|scope| {
            let helpers: Vec<_> = (0..helpers)
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            let mut all = work();
            for helper in helpers {
                all.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            all
        });
        prepared.sort_by_key(|(index, _)| *index);
        prepared.into_iter().map(|(_, prepared)| prepared).collect()
    }

    fn track(&self) -> Result<Option<Track>> {
        let backend = &self.device.0.backend;
        let room = |bytes: usize| (bytes as u64).next_multiple_of(ALIGNMENT) + ALIGNMENT;
        let all: usize = self.request.tensors().map(|(_, tensor, _)| tensor.span_bytes()).sum();
        let count =
            if self.device.is_cpu() { 1 } else { ROTATION.div_ceil(all.max(1)).min(LAUNCHES) };
        // The first set reads the caller's inputs where they are.
        let copied = |set: usize| {
            self.request.tensors().filter(move |&(_, _, writable)| writable || set > 0)
        };
        let bytes: u64 =
            (0..count).flat_map(copied).map(|(_, tensor, _)| room(tensor.span_bytes())).sum();
        if bytes > BUDGET.min(backend.free_memory()? / 2) as u64 {
            return Ok(None);
        }
        let storage = Storage::new(self.device, (bytes + ALIGNMENT) as usize, false)?;
        let (mut sets, mut restores, mut free) =
            (Vec::new(), Vec::new(), storage.address.next_multiple_of(ALIGNMENT));
        for set in 0..count {
            let mut words: Vec<_> =
                self.request.arguments.iter().map(|argument| argument.word()).collect();
            for (parameter, tensor, writable) in copied(set) {
                let copy =
                    (free + tensor.address() % ALIGNMENT, tensor.address(), tensor.span_bytes());
                (words[parameter], free) = (copy.0, free + room(copy.2));
                match (copy.2 > 0 && self.trace.reads(parameter), writable) {
                    (true, true) => restores.push(copy),
                    (true, false) => backend.copy(copy.0, copy.1, copy.2)?,
                    (false, _) => {}
                }
            }
            sets.push(words);
        }
        Ok(Some(Track { sets, restores, _storage: storage }))
    }

    fn runner<'p>(
        &self,
        point: &'p Point,
        prepared: &Prepared,
        track: &Track,
        expected: f64,
    ) -> Result<Runner<'p>> {
        let (backend, scratch) = (&self.device.0.backend, prepared.allocate_scratch(self.device)?);
        // A kernel that works in place gets each set just once, since it may not take its own output.
        let repeats = if self.device.is_cpu() || !track.restores.is_empty() {
            1.0
        } else {
            SAMPLE.0 / expected
        };
        let launches = (repeats as usize).clamp(track.sets.len(), LAUNCHES);
        let sets = track.sets.iter().cycle().take(launches);
        let mut commands: Vec<_> =
            sets.flat_map(|words| prepared.commands(|index| words[index], &scratch)).collect();
        let mut scale = 1.0 / launches as f64;
        // A later stage could loop on what a partial run of an earlier one left unwritten.
        if let ([only], true) = (&mut commands[..], self.device.is_cpu()) {
            let least = 4 * backend.description().processors as u32;
            let sample = ((f64::from(only.programs) * SAMPLE.1 / expected) as u32)
                .max(least)
                .min(only.programs);
            scale = f64::from(only.programs) / f64::from(sample);
            only.programs = sample;
        }
        Ok(Runner {
            point,
            sequence: backend.sequence(commands)?,
            scale,
            times: Vec::new(),
            _scratch: scratch,
        })
    }

    fn time(&self, runner: &Runner<'_>, track: &Track) -> Result<f64> {
        track
            .restores
            .iter()
            .try_for_each(|&(to, from, bytes)| self.device.0.backend.copy(to, from, bytes))?;
        Ok(runner.sequence.time()?.as_secs_f64() * 1e6 * runner.scale)
    }
}

/// Turns the errors that only rule out one choice into `None`.
fn unless_too_large<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::Config | ErrorKind::OutOfMemory) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}
