//! Graphs, stream capture and user objects.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys::CUstreamCaptureMode::{self, *};
use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUresult};

use crate::launches::LaunchShape;
use crate::streams::Work;
use crate::{Driver, Handle, call, infallible_call, valid};

/// A graph, or an instantiated graph. A node's handle is its index, counted from 1.
#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Work>,
    /// Dependencies, as `[from, to]`. A captured graph records none.
    edges: BTreeSet<[Handle; 2]>,
    captured: bool,
    objects: Vec<Arc<UserObject>>,
}

pub struct Capture {
    pub graph: Handle,
    mode: CUstreamCaptureMode,
    thread: usize,
}

pub struct UserObject {
    pointer: usize,
    destroy: extern "C" fn(*mut c_void),
}

/// The driver is locked while this runs, so a destructor that breaks the rule against calling it
/// hangs.
impl Drop for UserObject {
    fn drop(&mut self) {
        (self.destroy)(ptr::with_exposed_provenance_mut(self.pointer));
    }
}

thread_local! {
    static MODE: Cell<CUstreamCaptureMode> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

fn this_thread() -> usize {
    MODE.with(|mode| ptr::from_ref(mode).addr())
}

impl Driver {
    /// Checks a call that the manual says is "potentially unsafe" during a stream capture. The
    /// manual does not list them, so the mock checks every call that waits, allocates, frees, loads
    /// or unloads.
    pub fn assert_may_block(&self) {
        let forbids = |capture: &Capture| match (MODE.get(), capture.mode) {
            (CU_STREAM_CAPTURE_MODE_RELAXED, _) | (_, CU_STREAM_CAPTURE_MODE_RELAXED) => false,
            (CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL) => true,
            _ => capture.thread == this_thread(),
        };
        self.current();
        let mut captures = self.streams.0.values().filter_map(|stream| stream.capture.as_ref());
        assert!(!captures.any(forbids), "the call spoils a capture of another stream");
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut CUstreamCaptureMode) -> CUresult {
    *mode = MODE.replace(*mode);
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: CUstreamCaptureMode) -> CUresult {
    infallible_call(|driver| {
        let stream = driver.stream(stream);
        driver.assert_not_capturing(stream);
        let graph = driver.graphs.add(Graph { captured: true, ..Graph::default() });
        driver.streams[stream].capture = Some(Capture { graph, mode, thread: this_thread() });
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> CUresult {
    infallible_call(|driver| {
        *graph = driver.streams[stream].capture.take().expect("it is captured").graph
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: &mut u32) -> CUresult {
    cuStreamGetCaptureInfo_v2(stream, status, None, None)
}

/// It ignores the outputs after these.
#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    status: &mut u32,
    _id: Option<&mut u64>,
    graph: Option<&mut Handle>,
) -> CUresult {
    infallible_call(|driver| {
        let stream = driver.stream(stream);
        let capture = driver.streams[stream].capture.as_ref();
        *status = capture.is_some().into();
        graph.zip(capture).into_iter().for_each(|(graph, capture)| *graph = capture.graph);
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphCreate(graph: &mut Handle, _flags: u32) -> CUresult {
    infallible_call(|driver| *graph = driver.graphs.add(Graph::default()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddKernelNode_v2(
    node: &mut Handle,
    graph: Handle,
    dependencies: *const Handle,
    count: usize,
    parameters: &CUDA_KERNEL_NODE_PARAMS,
) -> CUresult {
    let shape = LaunchShape {
        blocks: [parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ],
        threads: [parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ],
        shared_bytes: parameters.sharedMemBytes,
    };
    let dependencies = if count == 0 {
        &[]
    } else {
        // SAFETY: the caller gives that many nodes.
        unsafe { slice::from_raw_parts(dependencies, count) }
    };
    call(|driver| {
        // SAFETY: the caller gives the function's parameters.
        let launch =
            unsafe { driver.launch(parameters.func.addr(), shape, parameters.kernelParams) }?;
        let graph = &mut driver.graphs[graph];
        graph.nodes.push(launch);
        *node = graph.nodes.len();
        graph.edges.extend(dependencies.iter().map(|&earlier| [earlier, *node]));
        Ok(())
    })
}

/// Accepts exactly one edge, of the programmatic type and from the programmatic port.
#[unsafe(no_mangle)]
extern "C" fn cuGraphAddDependencies_v2(
    graph: Handle,
    from: &Handle,
    to: &Handle,
    data: &[u8; 8],
    count: usize,
) -> CUresult {
    call(|driver| {
        let known =
            count == 1 && *data == [1, 0, 1, 0, 0, 0, 0, 0] && driver.gpu().capability >= 90;
        valid(known && driver.graphs[graph].edges.insert([*from, *to]))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(made: &mut Handle, graph: Handle, _: u64) -> CUresult {
    infallible_call(|driver| {
        driver.assert_may_block();
        let graph = driver.graphs[graph].clone();
        let chained = (1..graph.nodes.len()).all(|node| graph.edges.contains(&[node, node + 1]));
        assert!(graph.captured || chained, "the graph's nodes are in no order");
        *made = driver.graphs.add(graph);
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> CUresult {
    infallible_call(|driver| {
        let stream = driver.stream(stream);
        driver.assert_not_capturing(stream);
        let graph = Arc::new(driver.graphs[graph].clone());
        driver.enqueue(
            stream,
            Arc::new(move |driver| graph.nodes.iter().try_for_each(|node| node(driver))),
        );
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> CUresult {
    infallible_call(|driver| drop(driver.graphs.remove(graph)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(graph: Handle) -> CUresult {
    infallible_call(|driver| driver.assert_may_block());
    cuGraphDestroy(graph)
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectCreate(
    object: &mut Handle,
    pointer: *mut c_void,
    destroy: extern "C" fn(*mut c_void),
    references: u32,
    flags: u32,
) -> CUresult {
    let new_object = || Arc::new(UserObject { pointer: pointer.expose_provenance(), destroy });
    call(|driver| {
        valid((references, flags) == (1, 1)).map(|()| *object = driver.objects.add(new_object()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphRetainUserObject(
    graph: Handle,
    object: Handle,
    count: u32,
    flags: u32,
) -> CUresult {
    assert_eq!((count, flags), (1, 0));
    infallible_call(|driver| driver.graphs[graph].objects.push(driver.objects[object].clone()))
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRelease(object: Handle, count: u32) -> CUresult {
    assert_eq!(count, 1);
    infallible_call(|driver| drop(driver.objects.remove(object)))
}
