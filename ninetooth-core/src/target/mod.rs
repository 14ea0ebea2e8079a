//! What code is generated for: a table of PTX targets, with their features, matrix instructions and cards.

mod card;
mod features;
mod mma;

use std::fmt;
use std::str::FromStr;

pub use card::{Card, H100};
pub use features::Feature;
pub use mma::{MMA_K_BYTES, MmaInstruction, MmaKind, WARPGROUP};

use crate::{Error, Result, commas, error};
use card::{A100, B200, RTX_3090, RTX_4090, RTX_5090, T4, V100};
use features::{ADA, AMPERE, BLACKWELL, Features, HOPPER, SM_90, SM_100A, VOLTA};

/// The threads of a warp.
pub const WARP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Gpu(Arch),
}

/// A PTX target, such as `sm_80` or `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arch {
    name: &'static str,
    /// The compute capability, times ten.
    pub capability: u32,
    /// The lowest PTX version that has all we emit for it, since a driver rejects a newer one.
    ptx_version: &'static str,
    features: Features,
}

const fn arch(
    name: &'static str,
    capability: u32,
    ptx_version: &'static str,
    features: Features,
) -> Arch {
    Arch { name, capability, ptx_version, features }
}

const KNOWN: [Arch; 10] = [
    arch("sm_70", 70, "6.3", VOLTA),
    arch("sm_75", 75, "6.3", VOLTA),
    arch("sm_80", 80, "7.1", AMPERE),
    arch("sm_86", 86, "7.1", AMPERE),
    arch("sm_89", 89, "7.8", ADA),
    arch("sm_90", 90, "7.8", SM_90),
    arch("sm_90a", 90, "8.0", HOPPER),
    arch("sm_100", 100, "8.6", BLACKWELL),
    arch("sm_100a", 100, "8.6", SM_100A),
    arch("sm_120", 120, "8.7", BLACKWELL),
];

impl Arch {
    /// The newest target that runs on a GPU of this compute capability.
    pub fn best_for(capability: u32) -> Result<Arch> {
        let found = KNOWN.into_iter().rfind(|arch| arch.runs_on(capability));
        found.ok_or_else(|| {
            error!(Device, "this GPU is sm_{capability}, and ninetooth needs sm_70 or later")
        })
    }

    pub fn runs_on(self, capability: u32) -> bool {
        if self.is_specific() {
            self.capability == capability
        } else {
            self.capability <= capability
        }
    }

    /// Whether its code runs only on its own compute capability, and not on later ones.
    pub fn is_specific(self) -> bool {
        self.name.ends_with('a')
    }

    pub fn has(self, feature: Feature) -> bool {
        self.features.contains(feature)
    }

    /// The target without what a driver for this version of CUDA, such as 12040, cannot compile.
    pub fn for_driver(self, version: u32) -> Arch {
        let too_new = [
            (12040, Feature::Fp8MmaSync),
            (12010, Feature::VectorReduction),
            (12010, Feature::Clusters),
        ];
        let missing = too_new.into_iter().filter(|&(first_version, _)| version < first_version);
        Arch {
            features: missing
                .fold(self.features, |features, (_, feature)| features.without(feature)),
            ..self
        }
    }

    /// The PTX version of a module. Only one that needs to asks for a newer driver than its target does.
    pub fn ptx_version(self, uses_fp8: bool, needs_ptx_8_1: bool) -> &'static str {
        match self.capability {
            89 if uses_fp8 => "8.4",
            90 if needs_ptx_8_1 => "8.1",
            _ => self.ptx_version,
        }
    }

    /// Its name in the keys of tuned configs. Those that users stored for a B200 have "sm_100".
    pub fn name_in_keys(self) -> &'static str {
        if self.name == "sm_100a" { "sm_100" } else { self.name }
    }

    /// A typical GPU of its compute capability.
    pub fn card(self) -> Card {
        match self.capability {
            70 => V100,
            75 => T4,
            80 => A100,
            86 => RTX_3090,
            89 => RTX_4090,
            90 => H100,
            100 => B200,
            _ => RTX_5090,
        }
    }

    /// Bytes of shared memory that one block may have.
    pub fn shared_limit(self) -> usize {
        self.card().shared_limit
    }

    /// The least [`shared_limit`](Self::shared_limit) of the GPUs for which this is the newest of some targets
    /// that runs there. Code for sm_80 also runs on sm_86, which has less.
    pub fn least_shared_limit_among(self, targets: &[Arch]) -> usize {
        let takes_this = |gpu: &Arch| {
            let mut usable = KNOWN.into_iter().filter(|arch| arch.runs_on(gpu.capability));
            usable.rfind(|arch| targets.contains(arch)) == Some(self)
        };
        KNOWN
            .into_iter()
            .filter(takes_this)
            .map(Arch::shared_limit)
            .fold(self.shared_limit(), usize::min)
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(name: &str) -> Result<Arch> {
        let found = KNOWN.into_iter().find(|arch| arch.name == name);
        found.ok_or_else(|| error!(Setting, "the target {name:?} is not one of {}", commas(KNOWN)))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Cpu => f.write_str("cpu"),
            Target::Gpu(arch) => arch.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_gets_the_newest_target_that_runs_on_it() {
        let names =
            [72, 87, 90, 100, 103, 110, 121].map(|gpu| Arch::best_for(gpu).unwrap().to_string());
        assert_eq!(names, ["sm_70", "sm_86", "sm_90a", "sm_100a", "sm_100", "sm_100", "sm_120"]);
    }

    #[test]
    fn configs_of_a_b200_keep_the_name_that_they_were_stored_under() {
        assert_eq!(
            [90, 100].map(|gpu| Arch::best_for(gpu).unwrap().name_in_keys()),
            ["sm_90a", "sm_100"]
        );
    }

    #[test]
    fn ada_multiplies_fp8_only_with_a_driver_that_takes_its_ptx() {
        let ada = Arch::best_for(89).unwrap();
        assert!(ada.for_driver(12040).has(Feature::Fp8MmaSync));
        assert!(!ada.for_driver(12030).has(Feature::Fp8MmaSync));
        assert_eq!([false, true].map(|uses_fp8| ada.ptx_version(uses_fp8, false)), ["7.8", "8.4"]);
    }
}
