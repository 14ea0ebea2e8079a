//! Which stream a thread's work goes to.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Device;
use crate::allocator::Allocator;
use crate::ordering::StreamState;

thread_local! {
    /// The scopes that this thread is in, the innermost last. It has no destructor, so that the
    /// destructors of the user's thread-locals can still reach it. `StreamGuard` frees what it holds.
    static ENTERED: ManuallyDrop<RefCell<SmallVec<[Entered; 4]>>> = ManuallyDrop::default();
}

struct Entered {
    device: Device,
    stream: Arc<StreamState>,
    allocator: Option<Arc<dyn Allocator>>,
}

/// Leaves a stream's scope when it is dropped, even in a panic.
pub struct StreamGuard(());

impl Drop for StreamGuard {
    fn drop(&mut self) {
        let left = ENTERED.with(|entered| {
            let mut entered = entered.borrow_mut();
            let left = entered.pop();
            entered.shrink_to_fit();
            left
        });
        drop(left);
    }
}

impl Device {
    /// Makes `stream` this thread's current stream on the device, until the guard is dropped.
    pub(crate) fn enter_stream(
        &self,
        stream: &Arc<StreamState>,
        allocator: Option<Arc<dyn Allocator>>,
    ) -> StreamGuard {
        let scope = Entered { device: self.clone(), stream: stream.clone(), allocator };
        ENTERED.with(|entered| entered.borrow_mut().push(scope));
        StreamGuard(())
    }

    /// The stream of this thread's innermost scope on the device, or else the device's default stream.
    pub(crate) fn current_stream(&self) -> Arc<StreamState> {
        ENTERED.with(|entered| {
            let entered = entered.borrow();
            let scope = entered.iter().rfind(|scope| scope.device == *self);
            scope.map_or(&self.0.default_stream, |scope| &scope.stream).clone()
        })
    }

    /// The allocator of this thread's innermost scope on the device, if it has one.
    pub(crate) fn current_allocator(&self) -> Option<Arc<dyn Allocator>> {
        ENTERED.with(|entered| {
            entered.borrow().iter().rfind(|scope| scope.device == *self)?.allocator.clone()
        })
    }

    /// A stream for work that must happen now: the current one, unless the application is capturing that
    /// into a graph.
    pub(crate) fn uncaptured_stream(&self) -> Arc<StreamState> {
        let current = self.current_stream();
        if current.queue.is_captured() { self.0.default_stream.clone() } else { current }
    }
}
