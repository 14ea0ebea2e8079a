//! Streams and events.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cudarc::driver::sys::{CUresult, CUstream_flags};

use crate::graphs::Capture;
use crate::{Driver, Handle, call, infallible_call};

/// A stream runs its oldest work once more than this many items are pending.
const BACKLOG: usize = 1024;

pub type Work = Arc<dyn Fn(&mut Driver) -> ninetooth_core::Result<()> + Send + Sync>;

/// A destroyed stream stays in its table, because its pending work still runs.
pub struct Stream {
    pub context: Handle,
    pub capture: Option<Capture>,
    pending: VecDeque<Work>,
    /// How much of its work has begun.
    begun: usize,
    destroyed: bool,
}

/// A point in a stream, after its first `count` items of work.
#[derive(Clone)]
pub struct Position {
    stream: Handle,
    count: usize,
    time: Arc<OnceLock<Instant>>,
}

impl Stream {
    pub fn new(context: Handle) -> Stream {
        Stream { context, capture: None, pending: VecDeque::new(), begun: 0, destroyed: false }
    }

    fn enqueued(&self) -> usize {
        self.begun + self.pending.len()
    }
}

impl Driver {
    /// A caller's stream. The handles 0 and 1 are the legacy stream, and 2 is the per-thread one.
    pub fn stream(&mut self, stream: Handle) -> Handle {
        let current = self.current();
        let context = &mut self.contexts[current];
        let stream = match stream {
            0 | 1 => context.default_stream,
            2 => *(context.per_thread_streams.entry(std::thread::current().id()))
                .or_insert_with(|| self.streams.add(Stream::new(current))),
            _ => stream,
        };
        assert!(!self.streams[stream].destroyed, "the stream has been destroyed");
        assert_eq!(self.streams[stream].context, self.current(), "the stream's context");
        stream
    }

    /// Adds work to a caller's stream, or to the graph that captures it.
    pub fn enqueue(&mut self, stream: Handle, work: Work) {
        let stream = self.stream(stream);
        if self.streams[stream].capture.is_none() {
            self.wait_implicitly(stream);
        }
        let state = &mut self.streams[stream];
        match &state.capture {
            Some(capture) => self.graphs[capture.graph].nodes.push(work),
            None => {
                state.pending.push_back(work);
                let overdue = state.enqueued().saturating_sub(BACKLOG);
                self.run(stream, overdue);
            }
        }
    }

    /// Work on the legacy stream follows that of all per-thread streams, and the other way round.
    fn wait_implicitly(&mut self, stream: Handle) {
        let context = &self.contexts[self.current()];
        let mut others = Vec::from_iter(context.per_thread_streams.values().copied());
        if others.contains(&stream) {
            others = vec![context.default_stream];
        } else if stream != context.default_stream {
            return;
        }
        for other in others {
            self.assert_not_capturing(other);
            let count = self.streams[other].enqueued();
            self.streams[stream].pending.push_back(Arc::new(move |driver: &mut Driver| {
                driver.run(other, count);
                Ok(())
            }));
        }
    }

    pub fn finish(&mut self, stream: Handle) {
        self.assert_not_capturing(stream);
        self.run(stream, self.streams[stream].enqueued());
    }

    pub fn assert_not_capturing(&self, stream: Handle) {
        assert!(self.streams[stream].capture.is_none(), "the call spoils its stream's capture");
    }

    fn run(&mut self, stream: Handle, count: usize) {
        while self.streams[stream].begun < count {
            let state = &mut self.streams[stream];
            state.begun += 1;
            if let Err(error) = state.pending.pop_front().unwrap()(self) {
                eprintln!("mock driver: {error}");
                self.poisoned = true;
            }
        }
    }

    fn reach(&mut self, position: &Position) {
        self.run(position.stream, position.count);
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: &mut Handle, flags: u32) -> CUresult {
    assert_eq!(flags, CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
    infallible_call(|driver| *stream = driver.streams.add(Stream::new(driver.current())))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> CUresult {
    infallible_call(|driver| {
        let stream = driver.stream(stream);
        driver.streams[stream].destroyed = true;
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> CUresult {
    infallible_call(|driver| {
        driver.assert_may_block();
        let stream = driver.stream(stream);
        driver.finish(stream);
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> CUresult {
    call(|driver| {
        let stream = driver.stream(stream);
        driver.assert_may_block();
        driver.assert_not_capturing(stream);
        let idle = driver.streams[stream].pending.is_empty();
        idle.then_some(()).ok_or(CUresult::CUDA_ERROR_NOT_READY)
    })
}

/// The mock does not fork a capture to other streams, and a capture may not wait for work outside it.
#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> CUresult {
    infallible_call(|driver| {
        let Some(position) = driver.events[event].clone() else { return };
        let stream = driver.stream(stream);
        driver.assert_not_capturing(stream);
        let wait = move |driver: &mut Driver| {
            driver.reach(&position);
            Ok(())
        };
        driver.enqueue(stream, Arc::new(wait));
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: &mut Handle, _flags: u32) -> CUresult {
    infallible_call(|driver| *event = driver.events.add(None))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> CUresult {
    infallible_call(|driver| drop(driver.events.remove(event)))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> CUresult {
    infallible_call(|driver| {
        let stream = driver.stream(stream);
        let time = Arc::new(OnceLock::new());
        driver.assert_not_capturing(stream);
        let count = driver.streams[stream].enqueued() + 1;
        driver.events[event] = Some(Position { stream, count, time: time.clone() });
        let note = move |_: &mut Driver| {
            time.get_or_init(Instant::now);
            Ok(())
        };
        driver.enqueue(stream, Arc::new(note));
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> CUresult {
    infallible_call(|driver| {
        driver.assert_may_block();
        driver.events[event].clone().iter().for_each(|position| driver.reach(position));
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> CUresult {
    call(|driver| {
        let is_reached = driver.events[event].iter().all(|position| position.time.get().is_some());
        is_reached.then_some(()).ok_or(CUresult::CUDA_ERROR_NOT_READY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) -> CUresult {
    call(|driver| {
        let [start, end] = [start, end].map(|event| driver.events[event].as_ref()?.time.get());
        let (start, end) = start.zip(end).ok_or(CUresult::CUDA_ERROR_NOT_READY)?;
        *milliseconds = (*end - *start).as_secs_f32() * 1e3;
        Ok(())
    })
}
