//! Lists the configs of a space, cutting a branch as soon as intervals show that it must fail.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::Space;
use crate::config::{self, ConfigValues};
use crate::{Result, error};

/// A space with more choices of block sizes than this, before any cut, is sampled and not listed.
const LISTED: usize = 3000;

/// The choices of block sizes in a sample.
const SAMPLED: u64 = 256;

/// The choices that one search may try.
const EFFORT: usize = 1 << 18;

/// What became of the configs of a space.
pub struct Census {
    /// The name and the values of each block size and setting.
    pub domains: Vec<(String, Vec<i64>)>,
    /// Each inequality, and how many it was the first to rule out.
    pub cuts: Vec<(String, u128)>,
    pub left: usize,
    /// Whether the count reached the end of the space.
    pub complete: bool,
}

struct Search<'a> {
    space: &'a Space<'a>,
    configs: Vec<ConfigValues>,
    /// The inequality that the fullest choice failed, and that choice.
    furthest: Option<(usize, Vec<i64>)>,
    /// For each inequality, the configs that it was the first to rule out.
    cuts: Vec<u128>,
    effort: usize,
}

impl Space<'_> {
    /// The configs in order.
    pub(super) fn search(&self) -> Result<Vec<ConfigValues>> {
        let mut search = Search::new(self);
        let blocks = &self.domains[..self.trace.tunables.len()];
        if blocks.iter().fold(1, |size, domain| domain.len().saturating_mul(size)) <= LISTED {
            search.descend(&mut Vec::new(), None);
        } else {
            (0..SAMPLED).for_each(|seed| search.descend(&mut Vec::new(), Some(seed)));
            search.configs.sort_unstable();
            search.configs.dedup();
        }
        match (search.configs.is_empty(), search.furthest) {
            (false, _) => Ok(search.configs),
            (true, Some((inequality, chosen))) => Err(self.exhausted(inequality, &chosen)),
            (true, None) => Err(error!(Config, "no config was found")),
        }
    }

    pub fn census(&self) -> Census {
        let mut search = Search::new(self);
        search.descend(&mut Vec::new(), None);
        let texts = self.inequalities.iter().map(|inequality| inequality.text.clone());
        let is_optional = |index: usize| {
            let place = index.checked_sub(self.trace.tunables.len());
            place.is_some_and(|place| self.settings[place].is_optional())
        };
        Census {
            domains: (config::names(self.trace, &self.settings).into_iter().map(str::to_owned))
                .zip(self.domains.clone())
                .enumerate()
                .filter(|(index, (_, values))| !is_optional(*index) || values != &[1])
                .map(|(_, domain)| domain)
                .collect(),
            cuts: texts.zip(search.cuts).collect(),
            left: search.configs.len(),
            complete: search.effort > 0,
        }
    }
}

impl<'a> Search<'a> {
    fn new(space: &'a Space<'a>) -> Self {
        let cuts = vec![0; space.inequalities.len()];
        Search { space, configs: Vec::new(), furthest: None, cuts, effort: EFFORT }
    }

    /// With a seed, tries block sizes in a random order, and stops at the first that has configs.
    fn descend(&mut self, chosen: &mut Vec<i64>, seed: Option<u64>) {
        let Some(mut values) = self.space.domains.get(chosen.len()).cloned() else {
            return self.configs.push(ConfigValues::from_list(chosen, &self.space.settings));
        };
        let seed = seed.filter(|_| chosen.len() < self.space.trace.tunables.len());
        seed.into_iter()
            .for_each(|seed| shuffle(&mut values, FxBuildHasher.hash_one((seed, &chosen))));
        let before = self.configs.len();
        for value in values {
            if self.effort == 0 || seed.is_some() && self.configs.len() > before {
                break;
            }
            self.effort -= 1;
            chosen.push(value);
            match self.space.violated(chosen, chosen.len() - 1) {
                None => self.descend(chosen, seed),
                Some(inequality) => {
                    let rest = self.space.domains[chosen.len()..].iter();
                    let below = rest
                        .fold(1, |count: u128, domain| count.saturating_mul(domain.len() as u128));
                    self.cuts[inequality] = self.cuts[inequality].saturating_add(below);
                    if self.furthest.as_ref().is_none_or(|(_, known)| known.len() < chosen.len()) {
                        self.furthest = Some((inequality, chosen.clone()));
                    }
                }
            }
            chosen.pop();
        }
    }
}

/// The same order for the same seed, in every build.
pub fn shuffle<T>(items: &mut [T], seed: u64) {
    for last in (1..items.len()).rev() {
        let mixed =
            FxBuildHasher.hash_one((seed, last, FxBuildHasher.hash_one(seed ^ last as u64)));
        items.swap(last, (mixed % (last as u64 + 1)) as usize);
    }
}
