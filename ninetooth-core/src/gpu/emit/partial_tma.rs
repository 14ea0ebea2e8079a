//! Loads that TMA makes where it can, and the producers' threads elsewhere: windows and pages.

use std::rc::Rc;

use super::ptxas::elect;
use super::tile::{SharedTile, TileEmitter};
use super::tma::{NOWHERE, described_map, is_issuer, tensor_map};
use crate::gpu::plan::{Outline, Pages, PartialTma, Windows};
use crate::gpu::thread::Operand::Immediate;
use crate::gpu::thread::*;
use crate::layout::{LANE_BITS, Layout, LinearMap, Points, SwizzledLayout};
use crate::symbolic::{Expr, Var};
use crate::target::Feature;

const WORD: Type = Type::Signed(32);

/// Starts a load to a tile whose stage has an mbarrier. Gives how many rows TMA will deliver, over all panels.
pub fn load<'a>(
    tile: &mut TileEmitter<'a>,
    partial: &PartialTma,
    outline: &Outline,
    (to, mbarrier): (&SharedTile, Operand),
    by_threads: impl FnOnce(&mut TileEmitter<'a>),
) -> Operand {
    let layout = &*to.layout;
    let conditions: Vec<_> = match partial {
        PartialTma::Pages(pages) => pages.is_whole.clone(),
        PartialTma::Windows(windows) => {
            let in_panel = |panel| {
                windows
                    .access
                    .conditions
                    .iter()
                    .map(move |condition| at_panel(condition, layout, panel))
            };
            (0..layout.panels).flat_map(in_panel).collect()
        }
    };
    let mut is_usable = TRUE;
    for condition in &conditions {
        let holds = tile.uniform_test(condition);
        is_usable = tile.emitter.and(is_usable, holds);
    }
    let [by_tma, done] = [(); 2].map(|()| tile.emitter.label());
    if is_usable != TRUE {
        tile.emitter.branch_if(is_usable, by_tma);
        tile.region(by_threads);
        if !partial.needs_consumer_fence() {
            tile.emitter.transfer(TRUE, Transfer::CpAsyncWaitAll, &[]);
            tile.emitter.transfer(TRUE, Transfer::FenceProxyAsync, &[]);
        }
        tile.emitter.branch_if(TRUE, done);
        tile.emitter.mark(Opcode::Label(by_tma));
    }
    tile.region(|tile| match partial {
        PartialTma::Pages(pages) => load_pages(tile, pages, outline, to, mbarrier),
        PartialTma::Windows(windows) => load_windows(tile, windows, outline, to, mbarrier),
    });
    if is_usable != TRUE {
        tile.emitter.mark(Opcode::Label(done));
    }
    tile.emitter.select(
        Class::B32,
        is_usable,
        Immediate((layout.panels * layout.rows()) as u64),
        ZERO,
    )
}

/// An index map at the first column of a panel.
fn at_panel(expr: &Expr, layout: &SwizzledLayout, panel: usize) -> Expr {
    expr.with(Var::Element(layout.inner), &((panel * layout.columns()) as i64).into())
}

fn load_windows(
    tile: &mut TileEmitter<'_>,
    windows: &Windows,
    outline: &Outline,
    to: &SharedTile,
    mbarrier: Operand,
) {
    let layout = &*to.layout;
    let map = described_map(tile, &windows.access, layout, (layout.rows() as i64).into(), false);
    let bounding_box = windows.traversals.each_ref().map(|traversal| PixelRange {
        lower_corner: traversal.lower_corner as i32,
        upper_corner: tile
            .emitter
            .declare(ParameterSource::Index(traversal.upper_corner.clone()), Class::B64),
        step: traversal.step as u32,
    });
    let map = tile.emitter.map(TensorMap { bounding_box: Some(bounding_box), ..map });
    let issuer = is_issuer(tile, outline);
    for panel in 0..layout.panels {
        let mut sources =
            vec![tile.emitter.offset(to.base, panel * layout.panel_bytes), map, mbarrier];
        for dimension in &windows.access.dimensions {
            sources.push(tile.uniform(&at_panel(&dimension.start, layout, panel), WORD));
        }
        for traversal in &windows.traversals {
            sources
                .push(tile.uniform(&at_panel(&traversal.tap, layout, panel), Type::Unsigned(16)));
        }
        tile.emitter.transfer(
            issuer,
            Transfer::TmaLoadIm2col { to_block: tile.arch.has(Feature::TmaToBlock) },
            &sources,
        );
    }
}

/// The producer warps take the pages in turn.
fn load_pages(
    tile: &mut TileEmitter<'_>,
    pages: &Pages,
    outline: &Outline,
    to: &SharedTile,
    mbarrier: Operand,
) {
    let layout = &*to.layout;
    let axis = 1 - layout.inner;
    let mut extents = vec![1; 2];
    extents[axis] = layout.rows();
    let column = Points::new(extents);
    let warp_bits = (layout.rows() / pages.rows)
        .trailing_zeros()
        .min(outline.active_producers.ilog2()) as usize;
    let mut threads = vec![0; LANE_BITS + outline.active_producers.ilog2() as usize];
    for (bit, point) in threads[LANE_BITS..][..warp_bits].iter_mut().enumerate() {
        *point =
            column.point(&[0, 1].map(|other| if other == axis { pages.rows << bit } else { 0 }));
    }
    let in_turn = Rc::new(
        Layout::new(column, LinearMap::new(threads)).expect("warps have no bits of an odd repeat"),
    );
    let within_a_page =
        in_turn.tile.point(&[0, 1].map(|other| if other == axis { pages.rows - 1 } else { 0 }));
    let mut at_pages = |expr: &Expr| tile.at_points_without(within_a_page, expr, &in_turn);
    let first_rows = at_pages(&Expr::index(Var::Element(axis), layout.rows() as i64));
    let starts: Vec<_> =
        pages.access.dimensions.iter().map(|dimension| at_pages(&dimension.start)).collect();
    let conditions: Vec<_> = pages.access.conditions.iter().map(at_pages).collect();

    let map = tensor_map(tile, &pages.access, layout, (pages.rows as i64).into(), false);
    let has_pages = tile.is_first_replica(in_turn.spread.replica_bits() >> LANE_BITS << LANE_BITS);
    let elected = elect(&mut tile.emitter);
    let issuer = tile.emitter.and(elected, has_pages);
    let transfer =
        Transfer::TmaLoad { multicast: false, to_block: tile.arch.has(Feature::TmaToBlock) };
    for (page, first_row) in first_rows.iter().enumerate() {
        let mut start: Vec<_> =
            starts.iter().map(|starts| tile.index_as(&starts[page], WORD)).collect();
        for condition in &conditions {
            let holds = tile.test(&condition[page]);
            start[1] = tile.emitter.select(Class::B32, holds, start[1], WORD.immediate(NOWHERE));
        }
        let first_row = tile.index_as(first_row, WORD);
        let emitter = &mut tile.emitter;
        let in_first_panel = emitter.indexed(to.base, first_row, layout.row_bytes);
        for panel in 0..layout.panels {
            let address = emitter.offset(in_first_panel, panel * layout.panel_bytes);
            let column = emitter.offset(start[0], panel * layout.columns());
            emitter.transfer(
                issuer,
                transfer,
                &[&[address, map, mbarrier, column], &start[1..]].concat(),
            );
        }
    }
}
