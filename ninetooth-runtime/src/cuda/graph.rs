//! Commands as a CUDA graph.

use std::ptr;
use std::sync::Mutex;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUgraphExec, CUstreamCaptureMode};
use ninetooth_core::Result;

use super::{Stream, check, checked, driver};
use crate::backend::{Command, Queue, Sequence};
use crate::lock;

pub struct Graph {
    stream: Stream,
    handle: Mutex<Handle>,
    /// They keep their modules loaded.
    _commands: Vec<Command>,
}

struct Handle(CUgraphExec);

// SAFETY: a graph may be used from any thread, by one at a time.
unsafe impl Send for Handle {}

impl Graph {
    /// Captures on a stream of its own, so that other threads may go on using the device's.
    pub fn new(stream: &Stream, commands: Vec<Command>) -> Result<Graph> {
        let capturing = Stream(checked("making a stream", stream.0.context().new_stream())?);
        let (raw, mut graph, mut handle) = (capturing.enter()?, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the capture always ends, and the graph is destroyed only after it has been made.
        unsafe {
            check(
                "capturing a graph",
                sys::cuStreamBeginCapture_v2(
                    raw,
                    CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
                ),
            )?;
            let launched =
                commands.iter().try_for_each(|command| command.launch(Queue(raw as usize)));
            let ended = check("capturing a graph", sys::cuStreamEndCapture(raw, &mut graph));
            let made = launched.and(ended).and_then(|()| {
                check("making a graph", sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0))
            });
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            made?;
        }
        Ok(Graph {
            stream: stream.clone(),
            handle: Mutex::new(Handle(handle)),
            _commands: commands,
        })
    }
}

impl Sequence for Graph {
    fn run(&self) -> Result<()> {
        // SAFETY: the graph's modules are held here, and its memory by whoever holds this.
        check("replaying a graph", unsafe {
            sys::cuGraphLaunch(lock(&self.handle).0, self.stream.enter()?)
        })
    }

    fn time(&self) -> Result<Duration> {
        let event = || {
            checked(
                "making an event",
                self.stream.0.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT)),
            )
        };
        let (start, end, mut milliseconds) = (event()?, event()?, 0.0);
        checked("recording an event", start.record(&self.stream.0))?;
        self.run()?;
        checked(
            "waiting for the GPU",
            end.record(&self.stream.0).and_then(|()| end.synchronize()),
        )?;
        // SAFETY: both events are alive, and have happened.
        check("timing", unsafe {
            (driver()?.elapsed_time)(&mut milliseconds, start.cu_event(), end.cu_event())
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.stream.enter().is_ok() {
            // SAFETY: the driver frees a graph that is still running once it ends.
            unsafe { sys::cuGraphExecDestroy(lock(&self.handle).0) };
        }
    }
}
