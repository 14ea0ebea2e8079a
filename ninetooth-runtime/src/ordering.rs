//! Orders work across streams by the memory that it touches.
//!
//! Each piece of work takes a ticket, which is the next number of its stream, and records it on the
//! allocations that it touches. Later work on another stream waits for that ticket if either of the two
//! writes. So a single stream, or streams that only read what they share, cost no call into the driver.
//! Threads submit conflicting work one at a time, so a launch of several kernels, or a graph, takes effect
//! as a whole.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};
use std::{mem, ptr};

use ninetooth_core::{Result, ensure};
use smallvec::SmallVec;

use crate::backend::Queue;
use crate::lock;
use crate::logs::StreamLogs;

/// An allocation that more streams than this have used forgets those that are idle.
const MAX_MARKS: usize = 16;

/// A stream's queue, and how far it is known to be ordered after other streams.
pub struct StreamState {
    pub queue: Arc<dyn Queue>,
    pub logs: StreamLogs,
    last_ticket: AtomicU64,
    /// For each other stream, the last of its tickets that this one has waited for.
    followed: Mutex<Vec<(Weak<StreamState>, u64)>>,
}

/// Which streams have used one allocation, and how it may still be used.
pub struct Uses {
    writable: bool,
    state: Mutex<UseState>,
    /// Held from when work is ordered after the marks until it has left its mark. Otherwise two threads
    /// could each miss the other's work, and on the CPU the kernels of their launches would interleave.
    submitting: RwLock<()>,
}

#[derive(Default)]
struct UseState {
    marks: Marks,
    /// Whether the memory was borrowed, and the caller has taken it back.
    returned: bool,
}

/// One mark for each stream that has used an allocation.
#[derive(Default)]
struct Marks(SmallVec<[Mark; 1]>);

/// The tickets of a stream's last use and last write, or 0 for none.
struct Mark {
    stream: Arc<StreamState>,
    used: u64,
    written: u64,
}

/// A read or a write of an allocation.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub uses: &'a Uses,
    pub writes: bool,
}

/// Keeps other threads from submitting work that conflicts with an access.
enum Claim<'a> {
    Read { _guard: RwLockReadGuard<'a, ()> },
    Write { _guard: RwLockWriteGuard<'a, ()> },
}

/// Has room for the arguments that a call holds without allocating, and for its scratch.
type PerAccess<T> = SmallVec<[T; 17]>;

/// Marks the allocations that have been claimed when it is dropped, even on an error or a panic.
struct Submission<'s, 'a> {
    stream: &'s Arc<StreamState>,
    claims: PerAccess<(Access<'a>, Claim<'a>)>,
}

/// Memory that no tensor refers to any more, but that queued work may still use.
pub struct Orphan {
    address: u64,
    bytes: usize,
    marks: Marks,
}

impl StreamState {
    pub fn new(queue: Box<dyn Queue>) -> Arc<StreamState> {
        let queue: Arc<dyn Queue> = queue.into();
        let logs = StreamLogs::new(queue.clone());
        Arc::new(StreamState {
            queue,
            logs,
            last_ticket: AtomicU64::new(0),
            followed: Mutex::default(),
        })
    }

    /// Waits for the work so far, and reports its first fault or failed assertion.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()?;
        self.logs.report()
    }

    /// Takes a ticket, which stands for all the work that has been submitted so far.
    fn ticket(&self) -> u64 {
        self.last_ticket.fetch_add(1, Ordering::AcqRel) + 1
    }

    /// Submits work that makes these accesses, after the work of other streams that it conflicts with.
    pub fn submit<'a, R>(
        self: &Arc<Self>,
        accesses: impl IntoIterator<Item = Access<'a>>,
        work: impl FnOnce(&dyn Queue) -> Result<R>,
    ) -> Result<R> {
        let mut accesses: PerAccess<_> = accesses.into_iter().collect();
        // All threads claim in one order, which rules out deadlock. Each allocation is claimed once, for
        // writing if any of its accesses writes.
        accesses.sort_unstable_by_key(|access| (ptr::from_ref(access.uses), !access.writes));
        accesses.dedup_by_key(|access| ptr::from_ref(access.uses));
        let mut submission = Submission { stream: self, claims: PerAccess::new() };
        for &access in &accesses {
            submission.claims.push((access, access.uses.begin(self, access.writes)?));
        }
        work(&*self.queue)
    }

    /// Makes later work wait for the work of another stream, up to a ticket.
    fn follow(self: &Arc<Self>, other: &Arc<StreamState>, ticket: u64) -> Result<()> {
        if ticket == 0 || Arc::ptr_eq(self, other) {
            return Ok(());
        }
        let mut followed = lock(&self.followed);
        let is_other = |stream: &Weak<StreamState>| stream.as_ptr() == Arc::as_ptr(other);
        if !followed.iter().any(|(stream, reached)| is_other(stream) && *reached >= ticket) {
            let reached = other.last_ticket.load(Ordering::Acquire);
            self.queue.follow(&*other.queue)?;
            self.logs.inherit(&other.logs);
            followed.retain(|(stream, _)| !is_other(stream) && stream.strong_count() > 0);
            followed.push((Arc::downgrade(other), reached));
        }
        Ok(())
    }
}

impl Drop for Submission<'_, '_> {
    fn drop(&mut self) {
        let ticket = self.stream.ticket();
        for (access, _) in &self.claims {
            let written = if access.writes { ticket } else { 0 };
            lock(&access.uses.state).marks.record(self.stream, ticket, written);
        }
    }
}

impl Uses {
    pub fn new(writable: bool) -> Uses {
        Uses { writable, state: Mutex::default(), submitting: RwLock::default() }
    }

    /// Records that the work so far on a stream gives the memory its contents.
    pub fn written_on(&self, stream: &Arc<StreamState>) {
        let ticket = stream.ticket();
        lock(&self.state).marks.record(stream, ticket, ticket);
    }

    /// Refuses all later use, and makes a stream wait for all earlier use.
    pub fn give_back(&self, stream: &Arc<StreamState>) -> Result<()> {
        let _claim = self.claim(true);
        let mut state = lock(&self.state);
        state.returned = true;
        state.marks.order_before(stream, true)
    }

    /// Hands the marks over to what will free the memory.
    pub fn orphan(&mut self, address: u64, bytes: usize) -> Orphan {
        Orphan { address, bytes, marks: mem::take(&mut lock(&self.state).marks) }
    }

    fn claim(&self, writes: bool) -> Claim<'_> {
        if writes {
            Claim::Write { _guard: self.submitting.write().unwrap_or_else(PoisonError::into_inner) }
        } else {
            Claim::Read { _guard: self.submitting.read().unwrap_or_else(PoisonError::into_inner) }
        }
    }

    /// Makes a stream wait for the work that an access conflicts with.
    fn begin(&self, stream: &Arc<StreamState>, writes: bool) -> Result<Claim<'_>> {
        let claim = self.claim(writes);
        let state = lock(&self.state);
        ensure!(!state.returned, Argument, "a borrowed tensor is used after the end of its scope");
        ensure!(
            self.writable || !writes,
            Argument,
            "an output is read-only, or is borrowed without `&mut`"
        );
        state.marks.order_before(stream, writes)?;
        Ok(claim)
    }
}

impl Marks {
    /// Makes a stream wait for the marked work that conflicts with a read, or with a write.
    fn order_before(&self, stream: &Arc<StreamState>, writes: bool) -> Result<()> {
        let conflict = |mark: &Mark| if writes { mark.used } else { mark.written };
        self.0.iter().try_for_each(|mark| stream.follow(&mark.stream, conflict(mark)))
    }

    fn record(&mut self, stream: &Arc<StreamState>, used: u64, written: u64) {
        match self.0.iter_mut().find(|mark| Arc::ptr_eq(&mark.stream, stream)) {
            Some(mark) => {
                mark.used = mark.used.max(used);
                mark.written = mark.written.max(written);
            }
            None => {
                if self.0.len() >= MAX_MARKS {
                    self.0.retain(|mark| !mark.stream.queue.is_idle());
                }
                self.0.push(Mark { stream: stream.clone(), used, written });
            }
        }
    }
}

impl Orphan {
    /// Frees the memory after all the work that used it. While one of those streams is being captured
    /// that is not possible, and the orphan joins `waiting`.
    pub fn free(self, waiting: &Mutex<Vec<Orphan>>) {
        let Some(Mark { stream, .. }) = self.marks.0.last() else { return };
        if self.marks.0.iter().any(|mark| mark.stream.queue.is_captured()) {
            lock(waiting).push(self);
        } else if self.marks.order_before(stream, true).is_ok() {
            stream.queue.free(self.address, self.bytes);
        }
    }
}
