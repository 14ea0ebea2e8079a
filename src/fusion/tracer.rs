//! The graph that this thread is tracing, and the first error in it.
//!
//! After an error every operation does nothing, so a body is written without `?`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::Location;
use std::sync::atomic::{AtomicU32, Ordering};

use super::graph::{Graph, MAX_NODES, Node, NodeId, Op};
use super::known_sums::KnownSum;
use super::sizes::{ONE, SizeId};
use super::{Symbolic, SymbolicSize};
use crate::{DType, Error, ErrorKind, Result};

/// The most dimensions. A schedule adds up to two to the 16 that a view may have.
const MAX_RANK: usize = 12;

pub struct Tracer {
    pub graph: Graph,
    /// Handles carry it, so that those of another trace are told apart. It is never 0.
    number: u32,
    error: Option<Error>,
    pub picks: HashMap<NodeId, Pick>,
    /// For each mean, what it averages, and over which axes in rising order.
    pub means: HashMap<NodeId, (NodeId, Vec<usize>)>,
    pub known_sums: HashMap<NodeId, KnownSum>,
}

/// A gather of one element from each line, as of the targets in a loss. Its gradient needs no scatter.
#[derive(Clone, Copy)]
pub struct Pick {
    pub from: Symbolic,
    pub axis: usize,
    pub indices: Symbolic,
}

thread_local! {
    static CURRENT: RefCell<Option<Tracer>> = const { RefCell::new(None) };
}

/// Runs a body on a new graph.
pub fn trace(body: impl FnOnce() -> Vec<Symbolic>) -> Result<(Graph, Vec<NodeId>)> {
    /// Puts back the trace that was interrupted, even if the body panics.
    struct Outer(Option<Tracer>);

    impl Drop for Outer {
        fn drop(&mut self) {
            CURRENT.set(self.0.take());
        }
    }

    static TRACES: AtomicU32 = AtomicU32::new(0);
    let number = TRACES.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1;
    let _outer = Outer(CURRENT.replace(Some(Tracer {
        graph: Graph::new(),
        number,
        error: None,
        picks: HashMap::new(),
        means: HashMap::new(),
        known_sums: HashMap::new(),
    })));
    let outputs = body();
    let mut tracer = CURRENT.take().expect("a trace ends where it began");
    tracer.error.take().map_or(Ok(()), Err)?;
    let outputs = outputs.into_iter().map(|output| tracer.id(output)).collect::<Result<_>>()?;
    tracer.graph.finish();
    Ok((tracer.graph, outputs))
}

/// Takes a step of the trace. It gives `None` if that or an earlier one failed, or if there is no trace.
#[track_caller]
pub fn with<R>(step: impl FnOnce(&mut Tracer) -> Result<R>) -> Option<R> {
    let site = Location::caller();
    CURRENT.with_borrow_mut(|tracer| {
        let tracer = tracer.as_mut().filter(|tracer| tracer.error.is_none())?;
        let located = |error: Error| Error::new(error.kind(), format!("{error} (at {site})"));
        step(tracer).map_err(|error| tracer.error = Some(located(error))).ok()
    })
}

/// A step that makes a node.
#[track_caller]
pub fn symbolic(step: impl FnOnce(&mut Tracer) -> Result<NodeId>) -> Symbolic {
    with(|tracer| step(tracer).map(|node| tracer.handle(node))).unwrap_or(Symbolic::INVALID)
}

/// A step that makes a size.
#[track_caller]
pub fn size(step: impl FnOnce(&mut Tracer) -> Result<SizeId>) -> SymbolicSize {
    with(|tracer| step(tracer).map(|id| tracer.size_handle(id)))
        .unwrap_or(SymbolicSize { trace: 0, id: ONE })
}

pub fn refuse<R>(kind: ErrorKind, message: impl Into<String>) -> Result<R> {
    Err(Error::new(kind, message))
}

impl Tracer {
    pub fn handle(&self, node: NodeId) -> Symbolic {
        Symbolic { trace: self.number, node }
    }

    pub fn size_handle(&self, id: SizeId) -> SymbolicSize {
        SymbolicSize { trace: self.number, id }
    }

    fn check_trace(&self, trace: u32) -> Result<()> {
        match trace == self.number {
            true => Ok(()),
            false => refuse(
                ErrorKind::Kernel,
                "a symbolic tensor or size was made outside this call of the body",
            ),
        }
    }

    pub fn id(&self, tensor: Symbolic) -> Result<NodeId> {
        self.check_trace(tensor.trace).map(|()| tensor.node)
    }

    pub fn size_id(&mut self, size: SymbolicSize) -> Result<SizeId> {
        self.check_trace(size.trace).map(|()| self.graph.sizes.find(size.id))
    }

    pub fn node(&self, node: NodeId) -> &Node {
        &self.graph.nodes[node]
    }

    pub fn shape(&mut self, node: NodeId) -> Vec<SizeId> {
        let Graph { nodes, sizes, .. } = &mut self.graph;
        nodes[node].shape.iter().map(|&size| sizes.find(size)).collect()
    }

    /// A shape in the call that is traced.
    pub fn hints(&self, shape: &[SizeId]) -> Vec<usize> {
        shape.iter().map(|&size| self.graph.sizes.hint(size)).collect()
    }

    /// The index of a dimension among so many, which counts from the end if it is negative.
    pub fn axis(&self, dim: isize, shape: &[SizeId]) -> Result<usize> {
        let rank = shape.len() as isize;
        match (-rank..rank).contains(&dim) {
            true => Ok(dim.rem_euclid(rank) as usize),
            false => refuse(
                ErrorKind::Shape,
                format!("there is no dimension {dim} in the shape {:?}", self.hints(shape)),
            ),
        }
    }

    pub fn add(
        &mut self,
        op: Op,
        operands: &[NodeId],
        dtype: DType,
        shape: &[SizeId],
    ) -> Result<NodeId> {
        self.add_node(Node {
            op,
            operands: operands.to_vec(),
            dtype,
            shape: shape.to_vec(),
            is_weak: false,
        })
    }

    pub fn add_node(&mut self, node: Node) -> Result<NodeId> {
        if self.graph.nodes.len() >= MAX_NODES {
            return refuse(ErrorKind::Kernel, format!("the graph has over {MAX_NODES} nodes"));
        }
        if node.shape.len() > MAX_RANK {
            return refuse(
                ErrorKind::Shape,
                format!("{:?} has over {MAX_RANK} dimensions", self.hints(&node.shape)),
            );
        }
        Ok(self.graph.add(node))
    }

    /// A plain number, of `f64` or `i64`.
    pub fn number(&mut self, op: Op, dtype: DType) -> Result<NodeId> {
        self.add_node(Node { op, operands: Vec::new(), dtype, shape: Vec::new(), is_weak: true })
    }
}
