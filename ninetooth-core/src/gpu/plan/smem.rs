//! The one budget of shared memory.
//!
//! A warp-specialised block has these regions, in this order. Any other has the tensors that passes have put in
//! shared memory, and then the last.
//!
//! ```text
//! | stages of each pipeline | operand buffers | mbarriers | producers' temporaries | epilogue buffers | consumers' temporaries |
//! ```
//!
//! Pipelines come first, since the config asks for them, and epilogue buffers get what the rest leaves. A temporary
//! lives for one layout conversion or one computed operand, so they all share a region. An operand that a
//! `wgmma` goes on reading gets buffers of its own instead, where there is room. Only the emitter knows
//! which conversions remain after it has reused earlier ones: it reports their size, and the map is made again.

use std::ops::Range;

use super::epilogue::{Epilogue, SUBTILE_BYTES};
use super::mma::{Dot, Dots, OperandSource};
use super::schedule::Schedule;
use crate::ir::{Home, Program, StatementId, Storage, Value};
use crate::layout::SWIZZLE_PERIOD;
use crate::target::MmaKind;
use crate::{Result, ensure};

pub const MBARRIER_BYTES: usize = 8;

/// At the start of a region of temporaries, small buffers each get a place of their own within this many bytes.
pub const SMALL_TEMPORARY_BYTES: usize = 2048;

/// The most buffers that a warp alternates between for one store.
const MAX_EPILOGUE_BUFFERS: usize = 4;

/// What a second stage outside a loop must leave for mbarriers and epilogue buffers.
const RESERVED_BYTES: usize = 34 << 10;

/// One mbarrier for each of up to four warpgroups.
const PING_PONG_BYTES: usize = 4 * MBARRIER_BYTES;

/// The bytes that a program's tensors have in each block's shared memory, from its start. Most have none.
/// That of a cluster ends with an mbarrier.
pub fn tensor_places(program: &Program) -> impl Iterator<Item = Range<usize>> {
    program.tensors.iter().scan(0, |end, storage| {
        let start = *end;
        let mbarrier = if storage.home == Home::Cluster { MBARRIER_BYTES } else { 0 };
        *end += (tensor_bytes(storage) + mbarrier).next_multiple_of(16);
        Some(start..*end)
    })
}

/// The bytes of a tensor's elements in one block's shared memory.
pub fn tensor_bytes(storage: &Storage) -> usize {
    let shape = match storage.home {
        Home::Argument | Home::Scratch => return 0,
        Home::Block => &storage.shape[..],
        Home::Cluster => &storage.shape[1..],
    };
    shape.iter().map(|size| size.offset() as usize).product::<usize>() * slot_bytes(storage)
}

/// The bytes of an element in shared memory. `st.async` writes no less than a word.
pub fn slot_bytes(storage: &Storage) -> usize {
    storage.dtype.size().max(if storage.home == Home::Cluster { 4 } else { 1 })
}

/// Where the pipelines are. Offsets are in bytes.
pub struct PipelineMemory {
    pub pipelines: Vec<Stages>,
    pub operands: Vec<OperandBuffers>,
    /// The end of all those, and the start of the mbarriers. Those for ping-pong come first.
    pub mbarriers: usize,
    pub end: usize,
}

/// The buffers of a `wgmma`'s computed operands. With two, it needs no barrier before it writes one.
#[derive(Clone, Copy)]
pub struct OperandBuffers {
    pub dot: StatementId,
    pub start: usize,
    pub count: usize,
    /// Of each.
    pub bytes: usize,
}

/// The stages of one pipeline.
#[derive(Clone, Copy)]
pub struct Stages {
    pub count: usize,
    pub start: usize,
    /// Each stage has "full" and then "empty".
    pub mbarriers: usize,
}

impl PipelineMemory {
    pub(super) fn new(
        schedule: &Schedule,
        dots: &Dots,
        stages: usize,
        limit: usize,
    ) -> PipelineMemory {
        let computed = dots.iter().filter(|dot| {
            dot.kind == MmaKind::Wgmma && dot.has_temporary() && schedule.is_warp_specialised()
        });
        let computed: Vec<_> =
            computed.map(|dot| (dot.statement, temporary_operand_bytes(schedule, dot))).collect();
        let one_of_each: usize = computed.iter().map(|(_, bytes)| bytes).sum();
        let outside_loops =
            stages_outside_loops(schedule, stages, limit.saturating_sub(2 * one_of_each));
        let count = |in_loop| if in_loop { stages } else { outside_loops };
        let sizes = schedule
            .pipelines
            .iter()
            .map(|pipeline| count(pipeline.in_loop) * pipeline.stage_bytes());
        let mut start = tensor_places(&schedule.program).last().map_or(0, |place| place.end);
        let mut mbarriers = start + sizes.sum::<usize>();
        let fits = |&count: &usize| {
            mbarriers + count * one_of_each + RESERVED_BYTES / 2 * (count - 1) + 4 * SWIZZLE_PERIOD
                <= limit
        };
        let mut operands = Vec::new();
        if let Some(count) = [2, 1].into_iter().find(fits) {
            for (dot, bytes) in computed {
                operands.push(OperandBuffers { dot, start: mbarriers, count, bytes });
                mbarriers += count * bytes;
            }
        }
        let may_ping_pong = schedule.is_warp_specialised() && !schedule.chains.is_empty();
        let mut memory = PipelineMemory {
            pipelines: Vec::new(),
            operands,
            mbarriers,
            end: mbarriers + if may_ping_pong { PING_PONG_BYTES } else { 0 },
        };
        for pipeline in &schedule.pipelines {
            let count = count(pipeline.in_loop);
            memory.pipelines.push(Stages { count, start, mbarriers: memory.end });
            start += count * pipeline.stage_bytes();
            memory.end += count * 2 * MBARRIER_BYTES;
        }
        memory
    }

    pub fn buffers_of(&self, dot: StatementId) -> Option<OperandBuffers> {
        self.operands.iter().copied().find(|buffers| buffers.dot == dot)
    }
}

/// A pipeline that is filled once for each program, beside one in a loop, has a second stage if there is room.
/// With only one, no load of the next program starts until this program's loop has ended.
fn stages_outside_loops(schedule: &Schedule, stages: usize, limit: usize) -> usize {
    let pipelines = &schedule.pipelines;
    if pipelines.iter().all(|pipeline| !pipeline.in_loop) {
        return stages;
    }
    let with_two = pipelines
        .iter()
        .map(|pipeline| pipeline.stage_bytes() * if pipeline.in_loop { stages } else { 2 });
    if with_two.sum::<usize>() + RESERVED_BYTES <= limit { stages.min(2) } else { 1 }
}

/// The bytes of each role's temporaries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Temporaries {
    pub producer: usize,
    pub consumer: usize,
}

/// What follows the pipelines. Offsets are in bytes.
#[derive(PartialEq)]
pub struct SharedMemoryMap {
    pub producer_temporaries: usize,
    /// For each epilogue, unless there is no room for it.
    pub epilogues: Vec<Option<EpilogueBuffers>>,
    pub consumer_temporaries: usize,
}

/// The buffers of one store. Each warp has `count` in a row.
#[derive(Clone, Copy, PartialEq)]
pub struct EpilogueBuffers {
    pub start: usize,
    pub count: usize,
    /// Of those of all warps.
    pub bytes: usize,
    /// Whether other stores use the same memory, so that each must first wait until TMA has read it all.
    pub is_shared: bool,
}

impl SharedMemoryMap {
    pub(super) fn new(
        pipelines: &PipelineMemory,
        epilogues: &[Epilogue],
        warps: usize,
        temporaries: Temporaries,
        limit: usize,
    ) -> SharedMemoryMap {
        let producer_temporaries = pipelines.end.next_multiple_of(SWIZZLE_PERIOD);
        let start = (producer_temporaries + temporaries.producer).next_multiple_of(SWIZZLE_PERIOD);
        let limit = limit.saturating_sub(temporaries.consumer);
        let mut end = start;
        let one_after_another = |epilogue: &Epilogue| {
            let buffers = EpilogueBuffers::within(end..limit, epilogue, warps)?;
            end += buffers.bytes;
            Some(buffers)
        };
        let mut placed: Vec<_> = epilogues.iter().map(one_after_another).collect();
        if placed.len() > 1 && placed.contains(&None) {
            placed = epilogues
                .iter()
                .map(|epilogue| EpilogueBuffers::within(start..limit, epilogue, warps))
                .collect();
            let bytes = placed.iter().flatten().map(|buffers| buffers.bytes).max().unwrap_or(0);
            placed.iter_mut().flatten().for_each(|buffers| {
                *buffers = EpilogueBuffers { bytes, is_shared: true, ..*buffers }
            });
            end = start + bytes;
        }
        SharedMemoryMap { producer_temporaries, epilogues: placed, consumer_temporaries: end }
    }
}

impl EpilogueBuffers {
    /// As many as fit, at the start of some room.
    fn within(room: Range<usize>, epilogue: &Epilogue, warps: usize) -> Option<EpilogueBuffers> {
        let one_each = warps * epilogue.subtile.bytes;
        let subtiles = epilogue.corners().len();
        // Only TMA reads a buffer while the warp fills the next.
        let most = if epilogue.is_tma() { subtiles.min(MAX_EPILOGUE_BUFFERS) } else { 1 };
        // The rotation lines up from one program to the next only if the buffers divide the subtiles.
        let count = (1..=most)
            .rfind(|count| subtiles.is_multiple_of(*count) && count * one_each <= room.len())?;
        Some(EpilogueBuffers {
            start: room.start,
            count,
            bytes: count * one_each,
            is_shared: false,
        })
    }
}

/// The map as far as an outline foresees it, without layouts. Ranking uses this.
pub struct SharedMemoryEstimate {
    /// The pipelines, and the temporaries of computed operands.
    pub required: usize,
    /// How many epilogue buffers each warp gets from what is left.
    pub epilogue_buffers: usize,
    pub total: usize,
}

impl SharedMemoryEstimate {
    /// `operand_bytes` is the most that [`moved_operand_bytes`] gives for any `dot`. Fails if the config cannot fit.
    pub fn new(
        pipelines: &PipelineMemory,
        operand_bytes: usize,
        warps: usize,
        limit: usize,
    ) -> Result<Self> {
        let temporaries = if operand_bytes > 0 && pipelines.operands.is_empty() {
            SMALL_TEMPORARY_BYTES + operand_bytes
        } else {
            0
        };
        let required = pipelines.end.next_multiple_of(SWIZZLE_PERIOD) + temporaries;
        ensure_fits(required, limit)?;
        let epilogue_buffers =
            ((limit - required) / (SUBTILE_BYTES * warps)).min(MAX_EPILOGUE_BUFFERS);
        let total = required + epilogue_buffers * SUBTILE_BYTES * warps;
        Ok(SharedMemoryEstimate { required, epilogue_buffers, total })
    }
}

/// The bytes of a `dot`'s computed operands that pass through a temporary. One that tensor cores take from
/// registers does so too if it comes from another `dot` and warps divide the columns, since each of them then needs
/// the same rows.
pub fn moved_operand_bytes(schedule: &Schedule, dot: &Dot) -> usize {
    let changes_warps = dot.left.source == OperandSource::Registers
        && dot.divides_columns()
        && !schedule.flow.is_alone(dot.statement);
    temporary_operand_bytes(schedule, dot)
        + if changes_warps { matrix_bytes(schedule, dot.left.value) } else { 0 }
}

fn temporary_operand_bytes(schedule: &Schedule, dot: &Dot) -> usize {
    let temporary =
        dot.operands().into_iter().filter(|operand| operand.source == OperandSource::Temporary);
    temporary.map(|operand| matrix_bytes(schedule, operand.value)).sum()
}

/// In any swizzled layout.
fn matrix_bytes(schedule: &Schedule, value: Value) -> usize {
    let ty = schedule.program.function.ty(value);
    let elements: usize = ty.extents().iter().map(|extent| extent.next_power_of_two()).product();
    (elements * ty.dtype.size()).next_multiple_of(SWIZZLE_PERIOD)
}

pub fn ensure_fits(bytes: usize, limit: usize) -> Result<()> {
    ensure!(
        bytes <= limit,
        Config,
        "the config needs {bytes} bytes of shared memory, and the device has {limit}"
    );
    Ok(())
}
