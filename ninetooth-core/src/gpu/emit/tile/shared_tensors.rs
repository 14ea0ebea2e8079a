//! Accesses to the tensors that passes put in shared memory: a block's own, and those of a cluster.
//!
//! A cluster's tensors are stored to and then loaded once each, outside all loops and branches. Each has an mbarrier that
//! counts its bytes, since a `barrier.cluster` that orders memory would wait for all of a thread's global accesses too.
//!
//! ```text
//! mbarrier.init; mbarrier.arrive.expect_tx; barrier.cluster.arrive.relaxed       at the start
//! barrier.cluster.wait              a block must be running before another writes to it
//! st.async                          to each block
//! mbarrier.try_wait; ld.shared
//! ```
//!
//! No block reads another's memory, so each may end as soon as all its bytes have come.

use std::ops::Range;
use std::rc::Rc;

use super::{TileEmitter, Vector};
use crate::gpu::plan::smem::{MBARRIER_BYTES, slot_bytes, tensor_bytes, tensor_places};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::ir::{Access, Home, Statement};
use crate::layout::Layout;
use crate::symbolic::Expr;

/// What the blocks of a cluster have yet to wait for.
#[derive(Default)]
pub struct ClusterState {
    is_starting: bool,
    /// The tensors that have been stored to, and not yet waited for.
    arriving: Vec<usize>,
}

impl<'a> TileEmitter<'a> {
    /// Tells the rest of the cluster that this block has started, if they share a program.
    pub fn announce_to_cluster(&mut self) {
        if self.program.cluster() == 1 {
            return;
        }
        let is_first = self.is_first_replica(u32::MAX.into());
        let tensors = self.program.tensors.iter().enumerate();
        for (tensor, storage) in tensors.filter(|(_, storage)| storage.home == Home::Cluster) {
            let bytes = Immediate(tensor_bytes(storage) as u64);
            let mbarrier = self.mbarrier_of(tensor);
            self.emitter.transfer(is_first, Transfer::MbarrierInit, &[mbarrier, Immediate(1)]);
            self.emitter.transfer(is_first, Transfer::MbarrierArriveExpectTx, &[mbarrier, bytes]);
        }
        self.emitter.transfer(TRUE, Transfer::FenceMbarrierInit, &[]);
        self.emitter.transfer(TRUE, Transfer::ClusterArriveRelaxed, &[]);
        self.cluster.is_starting = true;
    }

    /// Waits for what the other blocks have stored so far.
    pub fn wait_for_cluster(&mut self) {
        if std::mem::take(&mut self.cluster.is_starting) {
            self.emitter.transfer(TRUE, Transfer::ClusterWait, &[]);
        }
        for tensor in std::mem::take(&mut self.cluster.arriving) {
            let mbarrier = self.mbarrier_of(tensor);
            self.wait_for_phase(mbarrier, ZERO, false);
        }
    }

    /// Orders an access to a cluster's tensor after those of the other blocks.
    pub(super) fn order_in_cluster(&mut self, statement: &Statement) {
        if self.cluster.is_starting || !statement.op.writes() {
            self.wait_for_cluster();
        }
    }

    /// Stores each element in the block whose rank is its first coordinate.
    pub(super) fn send(
        &mut self,
        access: &Access,
        layout: &Rc<Layout>,
        vectors: &[Vector],
        registers: &[Operand],
    ) {
        let dtype = self.program.tensors[access.tensor].dtype;
        let ranks = self.at_points(&access.coordinates[0], layout);
        let own_mbarrier = self.mbarrier_of(access.tensor);
        for Vector { registers: places, address, whole, .. } in vectors {
            let rank = self.index_as(&ranks[places[0]], Type::Signed(32));
            let [address, mbarrier] = [*address, own_mbarrier].map(|own| {
                self.emitter.compute(Opcode::Transfer(Transfer::Mapa), Type::Bits(32), &[own, rank])
            });
            let bits = self.encoded(dtype, registers[places[0]]);
            let words = match dtype.size() {
                8 => self.emitter.split(bits, 64).to_vec(),
                4 => vec![bits],
                _ => vec![self.emitter.join([bits, ZERO], 32)],
            };
            for (place, word) in words.into_iter().enumerate() {
                let address = self.emitter.offset(address, 4 * place);
                self.emitter.transfer(*whole, Transfer::StoreAsync, &[address, word, mbarrier]);
            }
        }
        self.cluster.arriving.push(access.tensor);
    }

    fn place_of(&self, tensor: usize) -> Range<usize> {
        tensor_places(self.program).nth(tensor).unwrap_or_default()
    }

    fn mbarrier_of(&mut self, tensor: usize) -> Operand {
        let (base, place) = (self.emitter.special(Special::SharedBase), self.place_of(tensor));
        self.emitter.offset(base, place.end - MBARRIER_BYTES)
    }

    /// The address in this block of each of some elements, given their offsets in the tensor.
    pub(super) fn shared_addresses(&mut self, tensor: usize, offsets: &[Expr]) -> Vec<Operand> {
        const WORD: Type = Type::Signed(32);
        let size = WORD.immediate(slot_bytes(&self.program.tensors[tensor]) as i64);
        let (base, place) = (self.emitter.special(Special::SharedBase), self.place_of(tensor));
        let base = self.emitter.offset(base, place.start);
        let address = |offset: &Expr| {
            let index = self.index_as(offset, WORD);
            self.emitter.compute(Opcode::MulAdd, WORD, &[index, size, base])
        };
        offsets.iter().map(address).collect()
    }
}
