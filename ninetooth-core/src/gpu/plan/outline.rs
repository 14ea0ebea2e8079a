//! What the launch settings make of a schedule. It is cheap, so ranking makes one for each of thousands of configs.

use super::async_mma::{Chain, NotOverlapped, Skew, SkewedMma};
use super::mma::Dots;
use super::pipelines::Pipeline;
use super::registers::{self, RegisterSplit};
use super::require;
use super::schedule::Schedule;
use super::smem::PipelineMemory;
use crate::config::LaunchSettings;
use crate::target::{Feature, WARPGROUP};

/// The warps that a warp-specialised block adds: a warpgroup, since only that can give registers away.
pub const PRODUCER_WARPS: usize = WARPGROUP;

pub struct Outline {
    /// As the config has them. The other fields say what they come to.
    pub settings: LaunchSettings,
    /// The consumers, and any producers.
    pub block_warps: usize,
    /// The producer warps that have work. One is enough to issue TMA loads, and to copy side loads.
    pub active_producers: usize,
    /// Whether neighbouring TMA loads take one branch between them when no tile is ragged. That shortens a producer
    /// that barely keeps up with one or two `dot`s. With more it has time to spare, and attention's gradients
    /// are up to 11% slower that way.
    pub loads_share_a_branch: bool,
    /// The blocks of a cluster: 1, unless they have loads to share, or share a program.
    pub cluster: usize,
    pub overlap: Overlap,
    pub skewed: Vec<SkewedMma>,
    pub register_split: Option<RegisterSplit>,
    pub memory: PipelineMemory,
}

/// How far the `dot`s of a chain overlap the element-wise work between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Overlap {
    None,
    /// The trailing `dot`s run one iteration late.
    Skewed,
    /// Warpgroups also issue their MMAs in rotation, so that one multiplies while the others compute.
    PingPong,
}

impl Outline {
    pub fn new(
        schedule: &Schedule,
        dots: &Dots,
        settings: LaunchSettings,
        shared_limit: usize,
    ) -> Outline {
        let is_specialised = schedule.is_warp_specialised();
        let needs_one_warp = schedule.pipelines.iter().all(Pipeline::needs_one_warp);
        let skews = schedule.chains.iter().filter_map(|it| skew_under(it, dots, settings).ok());
        let skewed: Vec<_> = skews.flat_map(|skew| skew.trailing.iter().copied()).collect();
        let splits_registers = is_specialised && schedule.arch.has(Feature::SetMaxNReg);
        Outline {
            settings,
            block_warps: settings.warps + if is_specialised { PRODUCER_WARPS } else { 0 },
            active_producers: match (is_specialised, needs_one_warp) {
                (false, _) => 0,
                (true, true) => 1,
                (true, false) => PRODUCER_WARPS,
            },
            loads_share_a_branch: dots.iter().count() <= 2,
            cluster: match schedule.scheduler.cluster_axis {
                Some(_) => settings.cluster,
                None => schedule.program.cluster(),
            },
            overlap: match !skewed.is_empty() {
                false => Overlap::None,
                true if settings.overlap > 2 && settings.warps > WARPGROUP => Overlap::PingPong,
                true => Overlap::Skewed,
            },
            skewed,
            register_split: RegisterSplit::new(settings.warps, needs_one_warp)
                .filter(|_| splits_registers),
            memory: PipelineMemory::new(schedule, dots, settings.stages, shared_limit),
        }
    }

    /// Configs with the same block sizes give the same code if these are equal.
    pub fn effective_settings(&self) -> LaunchSettings {
        LaunchSettings {
            stages: if self.active_producers > 0 { self.settings.stages } else { 1 },
            cluster: self.cluster,
            overlap: self.overlap as usize + 1,
            ..self.settings
        }
    }

    /// The registers that a consumer thread may have.
    pub fn register_budget(&self) -> usize {
        registers::budget(self.block_warps, self.register_split)
    }
}

/// The skew of a chain, if the config allows it too.
pub(super) fn skew_under<'a>(
    chain: &'a Chain,
    dots: &Dots,
    settings: LaunchSettings,
) -> Result<&'a Skew, NotOverlapped> {
    let skew = chain.skew.as_ref().map_err(|&reason| reason)?;
    let mut all = skew.leading.iter().chain(skew.trailing.iter().map(|dot| &dot.statement));
    require(all.all(|&dot| dots.is_wgmma(dot)), NotOverlapped::NotWgmma)?;
    require(settings.overlap > 1, NotOverlapped::Setting)?;
    // The producers must be able to get past the stage that is still to be read.
    require(settings.stages > 1, NotOverlapped::OneStage)?;
    Ok(skew)
}
