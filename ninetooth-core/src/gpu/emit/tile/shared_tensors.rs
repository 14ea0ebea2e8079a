//! Accesses to the tensors that passes put in shared memory: a block's own, and those of a cluster.
//!
//! A cluster's tensors are stored to and then loaded once each, outside all loops and branches:
//!
//! ```text
//! barrier.cluster.arrive.relaxed                       at the start
//! barrier.cluster.wait                                 a block must be running before another writes to it
//! st.shared::cluster                                   to each block
//! barrier.cluster.arrive; barrier.cluster.wait
//! ld.shared
//! ```
//!
//! No block reads another's memory, so each may end as soon as it has passed its last barrier.

use std::rc::Rc;

use super::TileEmitter;
use crate::gpu::plan::smem::tensor_places;
use crate::gpu::thread::*;
use crate::ir::{Access, Home, Statement};
use crate::layout::Layout;
use crate::symbolic::Expr;

/// What the blocks of a cluster have yet to wait for.
#[derive(Clone, Copy, PartialEq)]
pub enum ClusterState {
    Starting,
    Storing,
    Settled,
}

impl<'a> TileEmitter<'a> {
    /// Tells the rest of the cluster that this block has started, if they share a program.
    pub fn announce_to_cluster(&mut self) {
        if self.program.cluster() > 1 {
            self.emitter.transfer(TRUE, Transfer::ClusterArriveRelaxed, &[]);
            self.cluster = ClusterState::Starting;
        }
    }

    /// Orders an access to a cluster's tensor after those of the other blocks.
    pub(super) fn order_in_cluster(&mut self, statement: &Statement) {
        let is_store = statement.op.writes();
        if self.cluster == ClusterState::Storing && !is_store {
            self.emitter.transfer(TRUE, Transfer::ClusterArrive, &[]);
            self.emitter.transfer(TRUE, Transfer::ClusterWait, &[]);
        } else if self.cluster == ClusterState::Starting {
            self.emitter.transfer(TRUE, Transfer::ClusterWait, &[]);
        }
        self.cluster = if is_store { ClusterState::Storing } else { ClusterState::Settled };
    }

    /// The address of each point of a layout, given its offset in the tensor.
    pub(super) fn shared_addresses(
        &mut self,
        statement: &Statement,
        access: &Access,
        layout: &Rc<Layout>,
        offsets: &[Expr],
    ) -> Vec<(Operand, Memory)> {
        const WORD: Type = Type::Signed(32);
        let storage = &self.program.tensors[access.tensor];
        let start = tensor_places(self.program).nth(access.tensor).map_or(0, |place| place.start);
        let base = self.emitter.special(Special::SharedBase);
        let base = self.emitter.offset(base, start);
        let ranks = (storage.home == Home::Cluster && statement.op.writes())
            .then(|| self.at_points(&access.coordinates[0], layout));
        let address = |(point, offset): (usize, &Expr)| {
            let index = self.index_as(offset, WORD);
            let size = WORD.immediate(storage.dtype.size() as i64);
            let own = self.emitter.compute(Opcode::MulAdd, WORD, &[index, size, base]);
            let Some(ranks) = &ranks else {
                return (own, Memory { space: Space::Shared, offset: 0 });
            };
            let rank = self.index_as(&ranks[point], WORD);
            let mapa = Opcode::Transfer(Transfer::Mapa);
            let remote = self.emitter.compute(mapa, Type::Bits(32), &[own, rank]);
            (remote, Memory { space: Space::SharedCluster, offset: 0 })
        };
        offsets.iter().enumerate().map(address).collect()
    }
}
