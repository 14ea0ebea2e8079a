//! Orders work across streams by the memory that it touches.
//!
//! Each piece of work takes a ticket of its lane, and leaves it on its storages. Later work on another
//! lane follows the first, if one of the two writes. So one stream, or streams that only read what they
//! share, cost no call into the driver.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ninetooth_core::Result;

use crate::backend::Queue;
use crate::lock;
use crate::tensor::Storage;

/// A queue, and how far it has come.
pub struct Lane {
    pub queue: Box<dyn Queue>,
    /// The last ticket.
    issued: AtomicU64,
    /// The last ticket of other lanes that this one comes after.
    followed: Mutex<Vec<(Weak<Lane>, u64)>>,
}

/// A storage, and whether it is written.
pub type Access<'a> = (&'a Storage, bool);

/// Ends the accesses that have begun, even on an error or a panic.
struct Begun<'l, 'a, I: Iterator<Item = Access<'a>>> {
    lane: &'l Arc<Lane>,
    accesses: I,
    count: usize,
}

impl Lane {
    pub fn new(queue: Box<dyn Queue>) -> Arc<Lane> {
        Arc::new(Lane { queue, issued: AtomicU64::new(0), followed: Mutex::default() })
    }

    /// Stands for all the work that has been asked for so far.
    pub fn ticket(&self) -> u64 {
        self.issued.fetch_add(1, Ordering::AcqRel) + 1
    }

    /// Asks for work that touches these storages, after whatever it depends on.
    pub fn submit<'a, R>(
        self: &Arc<Self>,
        mut accesses: impl Iterator<Item = Access<'a>> + Clone,
        work: impl FnOnce(&dyn Queue) -> Result<R>,
    ) -> Result<R> {
        let mut begun = Begun { lane: self, accesses: accesses.clone(), count: 0 };
        accesses.try_for_each(|(storage, writes)| {
            storage.begin(self, writes).map(|()| begun.count += 1)
        })?;
        work(&*self.queue)
    }

    /// Puts what comes now after the work of another lane, up to a ticket.
    pub fn follow(self: &Arc<Self>, other: &Arc<Lane>, ticket: u64) -> Result<()> {
        if ticket == 0 || Arc::ptr_eq(self, other) {
            return Ok(());
        }
        let mut followed = lock(&self.followed);
        let is_other = |lane: &Weak<Lane>| lane.as_ptr() == Arc::as_ptr(other);
        if !followed.iter().any(|(lane, reached)| is_other(lane) && *reached >= ticket) {
            let issued = other.issued.load(Ordering::Acquire);
            self.queue.follow(&*other.queue)?;
            followed.retain(|(lane, _)| !is_other(lane) && lane.strong_count() > 0);
            followed.push((Arc::downgrade(other), issued));
        }
        Ok(())
    }
}

impl<'a, I: Iterator<Item = Access<'a>>> Drop for Begun<'_, 'a, I> {
    fn drop(&mut self) {
        let ticket = self.lane.ticket();
        for (storage, writes) in self.accesses.by_ref().take(self.count) {
            storage.end(self.lane, ticket, writes);
        }
    }
}
