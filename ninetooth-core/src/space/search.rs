//! Lists the points of a space, cutting a branch as soon as intervals show that it must fail.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::{Point, Space};
use crate::{Result, error};

/// A space with more choices of block sizes than this, before any cut, is sampled and not listed.
const LISTED: usize = 3000;

/// The choices of block sizes in a sample.
const SAMPLED: u64 = 256;

/// The choices that one search may try.
const EFFORT: usize = 1 << 18;

struct Search<'a> {
    space: &'a Space<'a>,
    points: Vec<Point>,
    /// The inequality that the fullest choice failed, and that choice.
    furthest: Option<(usize, Vec<i64>)>,
    effort: usize,
}

impl Space<'_> {
    /// The points in order.
    pub(super) fn search(&self) -> Result<Vec<Point>> {
        let mut search = Search { space: self, points: Vec::new(), furthest: None, effort: EFFORT };
        let blocks = &self.domains[..self.trace.metas.len()];
        if blocks.iter().fold(1, |size, domain| domain.len().saturating_mul(size)) <= LISTED {
            search.descend(&mut Vec::new(), None);
        } else {
            (0..SAMPLED).for_each(|seed| search.descend(&mut Vec::new(), Some(seed)));
            search.points.sort_unstable();
            search.points.dedup();
        }
        match (search.points.is_empty(), search.furthest) {
            (false, _) => Ok(search.points),
            (true, Some((inequality, chosen))) => Err(self.exhausted(inequality, &chosen)),
            (true, None) => Err(error!(Config, "no config was found")),
        }
    }
}

impl Search<'_> {
    /// With a seed, tries block sizes in a random order, and stops at the first that has points.
    fn descend(&mut self, chosen: &mut Vec<i64>, seed: Option<u64>) {
        let Some(mut values) = self.space.domains.get(chosen.len()).cloned() else {
            return self.points.push(Point::new(chosen, self.space.trace.metas.len()));
        };
        let seed = seed.filter(|_| chosen.len() < self.space.trace.metas.len());
        seed.into_iter()
            .for_each(|seed| shuffle(&mut values, FxBuildHasher.hash_one((seed, &chosen))));
        let before = self.points.len();
        for value in values {
            if self.effort == 0 || seed.is_some() && self.points.len() > before {
                break;
            }
            self.effort -= 1;
            chosen.push(value);
            match self.space.violated(chosen, chosen.len() - 1) {
                None => self.descend(chosen, seed),
                Some(inequality) => {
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
