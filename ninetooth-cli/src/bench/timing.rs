//! The two ways to time a launch, in microseconds.

use std::time::{Duration, Instant};

use anyhow::Result;
use ninetooth::Device;

const WARM_UP_REPLAYS: usize = 3;
const TIMED_REPLAYS: usize = 15;

/// How long eager calls go on, and the least length of one batch of them.
const EAGER_TIME: Duration = Duration::from_millis(20);
const BATCH_TIME: Duration = Duration::from_micros(200);
const LEAST_BATCHES: usize = 3;

#[derive(Clone, Copy)]
pub enum Method {
    Eager,
    Replayed { launches: usize },
}

/// The method of `benches/peers.py`: a graph of so many or more launches that rotates over the sets of
/// inputs and outputs, three replays to warm up, and the median of 15 more.
pub fn replayed(
    device: &Device,
    sets: usize,
    launches: usize,
    mut launch: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    let launches = sets * launches.div_ceil(sets);
    let mut outcome = Ok(());
    let graph = device.record(|| {
        outcome = (0..launches).try_for_each(|index| launch(index % sets));
        Ok(())
    })?;
    outcome?;
    let mut times = (0..WARM_UP_REPLAYS + TIMED_REPLAYS)
        .map(|_| graph.time())
        .collect::<ninetooth::Result<Vec<_>>>()?
        .split_off(WARM_UP_REPLAYS);
    times.sort_unstable();
    Ok(times[TIMED_REPLAYS / 2].as_secs_f64() * 1e6 / launches as f64)
}

/// The method of `benches/sweep.py` on the CPU: ordinary calls in short batches, of which the
/// fastest counts, since other processes can only add time.
pub fn eager(device: &Device, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    let mut calls = 1;
    let mut batches = 0;
    let mut least = f64::INFINITY;
    while batches < LEAST_BATCHES || start.elapsed() < EAGER_TIME {
        let batch_start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        device.synchronize()?;
        let time = batch_start.elapsed();
        least = least.min(time.as_secs_f64() * 1e6 / f64::from(calls));
        calls *= if time < BATCH_TIME { 2 } else { 1 };
        batches += 1;
    }
    Ok(least)
}
