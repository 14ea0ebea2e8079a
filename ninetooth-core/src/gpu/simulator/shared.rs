//! Simulated shared memory, with race detection by vector clocks.
//!
//! An *agent* is something that accesses shared memory and has an entry in the vector clocks. A
//! warp has three: its threads, whose time advances at each barrier, and its `wgmma`s and its TMA
//! stores, whose times are their group numbers. The copies that an mbarrier tracks are an agent
//! too, whose time is the phase. An access is safe if its warp's clock has seen the time of every
//! access that it conflicts with.

use rustc_hash::FxHashMap;

use super::SHARED_BASE;
use crate::{Result, ensure, error};

/// The number of the agent for a warp's threads. The agents of mbarriers come after the last
/// warp's.
pub fn threads_of(warp: usize) -> usize {
    3 * warp
}

pub fn wgmmas_of(warp: usize) -> usize {
    3 * warp + 1
}

pub fn stores_of(warp: usize) -> usize {
    3 * warp + 2
}

/// Stands for more than one lane.
pub const SEVERAL: u8 = u8::MAX;

#[derive(Clone, Copy, Default)]
pub struct Agent {
    pub number: usize,
    pub time: u32,
    pub lane: u8,
    /// Whether it uses the async proxy, so that only a proxy fence orders it after threads'
    /// accesses.
    pub asynchronous: bool,
}

/// A vector clock, indexed by the numbers of agents.
#[derive(Clone, Default)]
pub struct Clock(Vec<Times>);

#[derive(Clone, Copy, Default)]
struct Times {
    /// The agent's latest time that is known to have passed.
    seen: u32,
    /// Its latest time that is known to precede a proxy fence.
    fenced: u32,
}

impl Clock {
    pub fn time_of(&self, agent: usize) -> u32 {
        self.0.get(agent).map_or(0, |times| times.seen)
    }

    pub fn see(&mut self, agent: usize, time: u32) {
        self.0.resize(self.0.len().max(agent + 1), Times::default());
        self.0[agent].seen = self.0[agent].seen.max(time);
    }

    pub fn tick(&mut self, agent: usize) {
        self.see(agent, self.time_of(agent) + 1);
    }

    /// Records a proxy fence by the threads of `agent`.
    pub fn fence(&mut self, agent: usize) {
        self.see(agent, 0);
        self.0.iter_mut().for_each(|times| times.fenced = times.fenced.max(times.seen));
        self.0[agent].fenced = self.0[agent].seen + 1;
    }

    pub fn join(&mut self, other: &Clock) {
        self.0.resize(self.0.len().max(other.0.len()), Times::default());
        for (times, other) in self.0.iter_mut().zip(&other.0) {
            times.seen = times.seen.max(other.seen);
            times.fenced = times.fenced.max(other.fenced);
        }
    }

    /// Whether two accesses need no proxy fence between them, or have one.
    fn is_fenced(&self, earlier: Agent, later: Agent) -> bool {
        let fenced = self.0.get(earlier.number).is_some_and(|times| earlier.time <= times.fenced);
        !later.asynchronous || earlier.asynchronous || fenced
    }

    fn happens_before(&self, earlier: Agent, later: Agent) -> bool {
        let same_thread =
            (earlier.number, earlier.lane) == (later.number, later.lane) && later.lane != SEVERAL;
        same_thread || earlier.time <= self.time_of(earlier.number)
    }
}

pub struct Shared {
    /// Each byte's value and last writer, or `None` if nothing has written it.
    bytes: Vec<Option<(u8, Agent)>>,
    /// For each word, each agent's last read.
    readers: Vec<Vec<Agent>>,
    /// For the first byte of each element that has had atomics, each agent's last one.
    updaters: FxHashMap<usize, Vec<Agent>>,
}

impl Shared {
    pub fn new(bytes: usize) -> Shared {
        let readers = vec![Vec::new(); bytes.div_ceil(4)];
        Shared { bytes: vec![None; bytes], readers, updaters: FxHashMap::default() }
    }

    pub fn span(&self, address: u64, size: usize) -> Result<std::ops::Range<usize>> {
        let start = address.wrapping_sub(SHARED_BASE) as usize;
        let length = self.bytes.len();
        ensure!(
            start.saturating_add(size) <= length,
            Internal,
            "byte {start} is out of bounds of {length}"
        );
        Ok(start..start + size)
    }

    pub fn read(&mut self, address: u64, size: usize, by: Agent, clock: &Clock) -> Result<u64> {
        let start = self.span(address, size)?.start;
        let mut updaters = self.updaters.get(&start).into_iter().flatten();
        let safe = updaters.all(|&updater| clock.happens_before(updater, by));
        ensure!(safe, Internal, "a read of byte {start} races with an atomic");
        self.read_among_atomics(address, size, by, clock)
    }

    /// An atomic, which races with anything but other atomics. Later writes see it as a read.
    pub fn update(
        &mut self,
        address: u64,
        size: usize,
        new: impl FnOnce(u64) -> Result<u64>,
        by: Agent,
        clock: &Clock,
    ) -> Result<()> {
        let bits = new(self.read_among_atomics(address, size, by, clock)?)?;
        let span = self.span(address, size)?;
        let updaters = self.updaters.entry(span.start).or_default();
        updaters.retain(|updater| updater.number != by.number);
        updaters.push(Agent { lane: SEVERAL, ..by });
        for ((byte, _), value) in self.bytes[span].iter_mut().flatten().zip(bits.to_le_bytes()) {
            *byte = value;
        }
        Ok(())
    }

    fn read_among_atomics(
        &mut self,
        address: u64,
        size: usize,
        by: Agent,
        clock: &Clock,
    ) -> Result<u64> {
        let span = self.span(address, size)?;
        for readers in &mut self.readers[span.start / 4..span.end.div_ceil(4)] {
            match readers.iter_mut().find(|reader| reader.number == by.number) {
                Some(reader) if reader.time == by.time && reader.lane != by.lane => {
                    reader.lane = SEVERAL
                }
                Some(reader) => *reader = by,
                None => readers.push(by),
            }
        }
        let start = span.start;
        self.bytes[span].iter().rev().try_fold(0, |bits, byte| {
            let (value, writer) =
                byte.ok_or_else(|| error!(Internal, "byte {start} is read before it is written"))?;
            ensure!(
                clock.happens_before(writer, by),
                Internal,
                "a read of byte {start} races with a write"
            );
            ensure!(
                clock.is_fenced(writer, by),
                Internal,
                "a read of byte {start} lacks a proxy fence"
            );
            Ok(bits << 8 | u64::from(value))
        })
    }

    pub fn write(
        &mut self,
        address: u64,
        size: usize,
        bits: u64,
        by: Agent,
        clock: &Clock,
    ) -> Result<()> {
        let span = self.span(address, size)?;
        let readers = &self.readers[span.start / 4..span.end.div_ceil(4)];
        let writers = self.bytes[span.clone()].iter().flatten().map(|(_, writer)| writer);
        let safe = readers
            .iter()
            .flatten()
            .chain(writers)
            .all(|&earlier| clock.happens_before(earlier, by));
        ensure!(safe, Internal, "a write of byte {} races with another access", span.start);
        let fenced = readers.iter().flatten().all(|&reader| clock.is_fenced(reader, by));
        ensure!(
            fenced,
            Internal,
            "a write of byte {} lacks a proxy fence after a read",
            span.start
        );
        self.bytes[span]
            .iter_mut()
            .zip(bits.to_le_bytes())
            .for_each(|(byte, value)| *byte = Some((value, by)));
        Ok(())
    }

    /// Makes some bytes count as written by another agent.
    pub fn attribute(&mut self, span: std::ops::Range<usize>, to: Agent) {
        self.bytes[span].iter_mut().flatten().for_each(|(_, writer)| *writer = to);
    }
}

/// The swizzled address at which TMA and `wgmma` access a byte, in a matrix whose rows have
/// `row_bytes`.
pub fn swizzle(address: u64, row_bytes: u64) -> u64 {
    address ^ (address / 128 % (row_bytes / 16) * 16)
}
