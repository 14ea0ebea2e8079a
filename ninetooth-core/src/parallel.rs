//! Shares independent pieces of the compiler's work among the host's cores.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{iter, panic, thread};

/// The results of `work` for each item, in order. Items are begun in order too, on the calling thread and on up to
/// `most_threads - 1` others.
pub fn map<T: Sync, R: Send>(
    items: &[T],
    most_threads: usize,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let most_threads = most_threads.min(items.len());
    if most_threads < 2 {
        return items.iter().map(work).collect();
    }
    let next = AtomicUsize::new(0);
    let take = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        Some((index, work(items.get(index)?)))
    };
    let take_all = || Vec::from_iter(iter::from_fn(take));
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = threads_for(items.len(), cores).min(most_threads);
    let mut results = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, take_all).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        let mut results = take_all();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        }
        results
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Enough threads that each has the same number of items. With one for each core, 20 items on 16 cores would take as
/// long as 32.
fn threads_for(items: usize, cores: usize) -> usize {
    items.div_ceil((items / cores).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_last_round_is_spread_over_the_others() {
        assert_eq!([1, 2, 8, 16, 64].map(|cores| threads_for(20, cores)), [1, 2, 10, 20, 20]);
    }
}
