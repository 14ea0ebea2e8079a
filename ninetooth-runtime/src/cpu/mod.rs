//! The CPU backend: it interprets the tile IR a tile at a time, with a vector loop for each
//! statement, and shares the programs out among the cores.
//!
//! | Modules | What they do |
//! |---|---|
//! | `placement`, `order`, `lower` | Decide how each tile lies in memory, and turn a program into a `routine` of steps |
//! | `walk` | Cuts a tile into pieces over which an index map is affine |
//! | `worker`, `access`, `atomics`, `frame` | Run the steps on one thread. A tile is a `view` of a buffer, or of a tensor |
//! | `across`, `lines`, `product` | Reductions, scans and sorts; `dot` |
//! | `loops`, `single`, `transfer`, `microkernel`, `bitonic` | The inner loops, which check their slices and then use pointers |
//! | `memory`, `instructions` | Allocation; the choice of vector instructions |
//!
//! Outside the last two rows, `unsafe` only vouches for the addresses that the runtime passes in.

mod access;
mod across;
mod atomics;
#[cfg(target_arch = "x86_64")]
mod bitonic;
mod frame;
mod instructions;
mod lines;
mod loops;
mod lower;
mod memory;
mod microkernel;
mod order;
mod placement;
mod product;
mod routine;
mod single;
mod transfer;
mod view;
mod walk;
mod worker;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use ninetooth_core::{Result, Target, error};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::backend::{Backend, Build, Built, BuiltApply, Description, Executable, Queue};
use crate::lock;
use crate::properties::Properties;
use frame::Arena;
use routine::Routine;
use worker::Worker;

/// The number of element operations that is worth waking a thread for.
const GRAIN: u64 = 1 << 19;

pub struct Cpu {
    cores: Arc<Cores>,
    description: Description,
}

struct Cores {
    /// The threads that help the caller's.
    pool: Option<ThreadPool>,
    /// Held for each launch and copy. Tensors may share memory, so this is what keeps two threads
    /// from touching it at once.
    exclusive: Mutex<()>,
    /// The memory of workers that have finished, so that a launch need not allocate or clear any.
    arenas: Mutex<Vec<Arena>>,
}

struct Interpreted {
    routine: Routine,
    cores: Arc<Cores>,
}

/// A launch that several threads share.
struct Job {
    code: Arc<Interpreted>,
    words: Vec<u64>,
    programs: u64,
    next: AtomicU64,
    /// Held for each access to a tensor that programs may collide in.
    contention: Mutex<()>,
}

impl Cpu {
    pub fn new(threads: Option<usize>) -> Result<Cpu> {
        let threads =
            threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        let pool = (threads > 1)
            .then(|| ThreadPoolBuilder::new().num_threads(threads - 1).build())
            .transpose();
        let pool =
            pool.map_err(|error| error!(Device, "cannot start {threads} threads: {error}"))?;
        let name = format!("CPU, {threads} thread{}", if threads == 1 { "" } else { "s" });
        let description = Description {
            model: format!(
                "{name}, {}, {}",
                std::env::consts::ARCH,
                instructions::instruction_set().name()
            ),
            name,
            driver: None,
            target: Target::Cpu,
            properties: Properties::with_processors(threads),
            real: true,
        };
        let cores = Cores { pool, exclusive: Mutex::default(), arenas: Mutex::default() };
        Ok(Cpu { cores: Arc::new(cores), description })
    }
}

impl Backend for Cpu {
    fn description(&self) -> &Description {
        &self.description
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.cores.clone()))
    }

    fn build(&self, build: &Build<'_>) -> Result<Built> {
        let apply = |program| {
            let (routine, parameters) = lower::lower(program)?;
            Ok(BuiltApply {
                parameters,
                padding_blocks: 0.into(),
                executable: Arc::new(Interpreted { routine, cores: self.cores.clone() }),
            })
        };
        Ok(Built {
            applies: build.source.for_cpu().iter().map(apply).collect::<Result<_>>()?,
            ptx: None,
            cached: false,
        })
    }
}

/// Work ends before the call that asks for it returns, so all queues are one.
impl Queue for Arc<Cores> {
    fn allocate(&self, bytes: usize, _: bool) -> Result<u64> {
        memory::allocate(bytes)
    }

    fn free(&self, address: u64, bytes: usize) {
        // SAFETY: the caller allocated it, and launches end before they return.
        unsafe { memory::free(address, bytes) };
    }

    fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.copy(address, bytes.as_ptr().expose_provenance() as u64, bytes.len())
    }

    fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.copy(bytes.as_mut_ptr().expose_provenance() as u64, address, bytes.len())
    }

    fn copy(&self, destination: u64, source: u64, bytes: usize) -> Result<()> {
        let _exclusive = lock(&self.exclusive);
        // SAFETY: the caller owns both, and the lock keeps launches away.
        unsafe { memory::copy(destination, source, bytes) };
        Ok(())
    }
}

impl Executable for Interpreted {
    fn launch(self: Arc<Self>, _: &dyn Queue, programs: u32, words: &[u64]) -> Result<()> {
        let _exclusive = lock(&self.cores.exclusive);
        let (programs, helpers) = (
            u64::from(programs),
            self.cores.pool.as_ref().map_or(0, ThreadPool::current_num_threads),
        );
        let threads = (programs.saturating_mul(self.routine.work) / GRAIN)
            .clamp(1, programs.clamp(1, helpers as u64 + 1));
        if threads == 1 {
            return self.run(words, &Mutex::default(), std::iter::once(0..programs));
        }
        let chunk = (programs / (8 * threads)).max(1);
        let job = Arc::new(Job {
            code: self.clone(),
            words: words.to_vec(),
            programs,
            next: AtomicU64::new(0),
            contention: Mutex::default(),
        });
        // A channel, because waiting in a pool runs its other work, which may want the same lock.
        let (sender, outcomes) = mpsc::channel();
        for pool in self.cores.pool.iter().cycle().take(threads as usize - 1) {
            let (job, sender) = (job.clone(), sender.clone());
            pool.spawn(move || drop(sender.send(job.work(chunk))));
        }
        drop(sender);
        let mut outcome = job.work(chunk);
        for helped in outcomes {
            outcome = outcome.and(helped);
        }
        outcome
    }
}

impl Interpreted {
    /// Runs some ranges of programs on this thread.
    fn run(
        &self,
        words: &[u64],
        contention: &Mutex<()>,
        mut ranges: impl Iterator<Item = Range<u64>>,
    ) -> Result<()> {
        let mut arena = lock(&self.cores.arenas).pop().unwrap_or_default();
        let outcome = Worker::new(&self.routine, words, contention, &mut arena)
            .and_then(|worker| ranges.try_for_each(|programs| worker.run_programs(programs)));
        lock(&self.cores.arenas).push(arena);
        outcome
    }
}

impl Job {
    fn work(&self, chunk: u64) -> Result<()> {
        let ranges = std::iter::from_fn(|| {
            let first = self.next.fetch_add(chunk, Ordering::Relaxed);
            (first < self.programs).then(|| first..self.programs.min(first + chunk))
        });
        self.code.run(&self.words, &self.contention, ranges)
    }
}
