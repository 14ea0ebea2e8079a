//! Picks the ranked configs that are worth a race: the first one, and those that challenge its winner.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::{Ranked, search};
use crate::config::{ConfigValues, LaunchSettings, Setting};

/// A split config, whose cost includes a margin, is near the lead at up to this many times the best.
const NEAR_SPLIT: f64 = 1.4;

/// The model cannot tell configs apart that it expects to take up to this many times the best.
const TIE: f64 = 1.06;

/// At most `count` configs to race: the model's best, and a seeded sample of those that it thinks
/// are not far behind, unless a few more that tie with its favourite need those places. The favourite of each family stands for all of it, but one that prefetches
/// only for those that do too.
pub fn shortlist(ranked: &[Ranked], count: usize) -> Vec<ConfigValues> {
    let mut ranked: Vec<_> = ranked.iter().collect();
    if ranked.len() > count {
        let prefetches = |ranked: &Ranked| ranked.config.settings.prefetch > 1;
        let mut seen = FxHashSet::default();
        ranked.retain(|ranked| seen.insert((family(&ranked.config), prefetches(ranked))));
        // The model favours prefetching even where its instructions cost more than it saves.
        if !ranked.iter().all(|ranked| prefetches(ranked)) {
            let mut places = 0..count.div_ceil(5);
            ranked.retain(|ranked| !prefetches(ranked) || places.next().is_some());
        }
    }
    mix_in_splits(&mut ranked);
    let least = count - count / 4;
    let ties = ranked.iter().take_while(|other| other.cost <= TIE * ranked[0].cost).count();
    // Among hundreds of ties, a sample finds more than the next few do.
    let best = if ties <= 2 * count { ties.clamp(least, count) } else { least };
    let mut rest = ranked.split_off(best.min(ranked.len()));
    if rest.len() > count - best {
        rest.retain(|other| other.cost <= 2.0 * ranked[0].cost);
        search::shuffle(&mut rest, 0);
    }
    ranked.into_iter().chain(rest).take(count).map(|ranked| ranked.config.clone()).collect()
}

/// The model compares configs with and without split-K least well. So if a split one leads, they take turns, and if one
/// is near the lead, they get every fourth place.
fn mix_in_splits(ranked: &mut [&Ranked]) {
    let is_split = |ranked: &Ranked| ranked.config.settings.splits > 1;
    let (mut split, mut whole): (VecDeque<&Ranked>, VecDeque<_>) =
        ranked.iter().partition(|ranked| is_split(ranked));
    let (first, period) = match (ranked.first(), split.front()) {
        (Some(best), _) if is_split(best) => (0, 2),
        (Some(best), Some(rival)) if rival.cost <= NEAR_SPLIT * best.cost => (3, 4),
        _ => return,
    };
    for (place, config) in ranked.iter_mut().enumerate() {
        let [own, other] = match place % period == first {
            true => [&mut split, &mut whole],
            false => [&mut whole, &mut split],
        };
        *config = own.pop_front().or_else(|| other.pop_front()).unwrap_or(config);
    }
}

/// Gives multicast to each config that is then expected to take at most `1 + slack` times as long.
pub fn prefer_multicast(ranked: &[Ranked], configs: &mut [ConfigValues], slack: f64) {
    let cost_of = |config: &ConfigValues| {
        ranked.iter().find(|ranked| ranked.config == *config).map(|ranked| ranked.cost)
    };
    for place in 0..configs.len() {
        let multicast = configs[place].with(Setting::Cluster, 2);
        if let (Some(own), Some(other)) = (cost_of(&configs[place]), cost_of(&multicast))
            && other <= own * (1.0 + slack)
            && !configs.contains(&multicast)
        {
            configs[place] = multicast;
        }
    }
}

/// Whether a config is another with fewer stages, or without its multicast.
pub fn is_cut_down(config: &ConfigValues, from: &ConfigValues) -> bool {
    let (own, other) = (config.settings, from.settings);
    family(config) == family(from) && (own.stages < other.stages || own.cluster < other.cluster)
}

/// The winner, and those of its family that differ from it in one setting. A runner-up may have raced without
/// multicast or, if it is split, with only one number of warps. It comes back with those changed.
pub fn siblings(
    ranked: &[Ranked],
    winner: &ConfigValues,
    runners_up: &[ConfigValues],
) -> Vec<ConfigValues> {
    let is_near = |other: &ConfigValues, own: &ConfigValues| {
        family(other) == family(own) && other.settings_changed(own) <= 1
    };
    let is_sibling = |other: &&ConfigValues| {
        let may_beat = |own: &ConfigValues| {
            other.settings.warps != own.settings.warps
                || other.settings.cluster > own.settings.cluster
        };
        is_near(other, winner) || runners_up.iter().any(|own| is_near(other, own) && may_beat(own))
    };
    ranked.iter().map(|ranked| &ranked.config).filter(is_sibling).cloned().collect()
}

/// A config, and those that differ from it by doubling, or else by halving, one block size, its warps, or both.
pub fn neighbours(ranked: &[Ranked], config: &ConfigValues) -> Vec<ConfigValues> {
    let is_next = |other: &&ConfigValues| {
        let (own, others) = (&config.tunables, &other.tunables);
        let mut changed: Vec<_> =
            own.iter().zip(others).filter(|(a, b)| a != b).map(|(&a, &b)| [a, b]).collect();
        let warps = [config, other].map(|it| it.settings.warps as i64);
        let is_near = changed.len() <= 1
            && other.with(Setting::Warps, config.settings.warps).settings == config.settings;
        changed.extend((warps[0] != warps[1]).then_some(warps));
        is_near
            && (changed.iter().all(|[a, b]| 2 * a == *b)
                || changed.iter().all(|[a, b]| *a == 2 * b))
    };
    ranked.iter().map(|ranked| &ranked.config).filter(is_next).cloned().collect()
}

/// A split program is bound by its loads, so its warps matter too little to take places in the first race.
fn family(config: &ConfigValues) -> (&[i64], [usize; 7], Option<usize>) {
    let LaunchSettings { warps, splits, .. } = config.settings;
    (&config.tunables, config.settings.restructuring(), (splits == 1).then_some(warps))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(config: &ConfigValues) -> Ranked {
        Ranked { config: config.clone(), cost: 1.0, fills_vectors: true }
    }

    #[test]
    fn neighbours_are_one_step_up_or_down() {
        let config = |rows: i64, lanes: i64, warps: usize, prefetch: usize| {
            let settings = LaunchSettings { warps, prefetch, ..LaunchSettings::default() };
            ConfigValues { tunables: vec![rows, lanes], settings }
        };
        let near =
            [config(16, 4, 2, 1), config(32, 4, 2, 1), config(16, 4, 1, 1), config(16, 8, 4, 1)];
        let far =
            [config(32, 8, 2, 1), config(64, 4, 2, 1), config(32, 4, 1, 1), config(32, 4, 2, 2)];
        assert_eq!(
            neighbours(&Vec::from_iter(near.iter().chain(&far).map(ranked)), &near[0]),
            near
        );
    }

    #[test]
    fn runners_up_come_back_only_with_multicast_or_if_split_with_other_warps() {
        let config = |block: i64, splits: usize, warps: usize, stages: usize| {
            let settings = LaunchSettings { splits, warps, stages, ..LaunchSettings::default() };
            ConfigValues { tunables: vec![block], settings }
        };
        let (winner, runners_up) =
            (config(16, 8, 8, 2), [config(32, 8, 8, 4), config(64, 1, 8, 4)]);
        let mut multicast = runners_up[1].clone();
        multicast.settings.cluster = 2;
        let back = [
            winner.clone(),
            config(16, 8, 8, 3),
            config(16, 8, 4, 2),
            config(32, 8, 4, 4),
            multicast,
        ];
        let out =
            [config(16, 8, 4, 3), config(32, 8, 8, 3), config(32, 8, 4, 3), config(64, 1, 4, 4)];
        let all = Vec::from_iter(back.iter().chain(&out).chain(&runners_up).map(ranked));
        assert_eq!(siblings(&all, &winner, &runners_up), back);
    }

    #[test]
    fn multicast_takes_a_place_only_where_it_costs_little() {
        let ranked = |(block, cluster, cost): (i64, usize, f64)| {
            let settings = LaunchSettings { cluster, ..LaunchSettings::default() };
            let config = ConfigValues { tunables: vec![block], settings };
            Ranked { config, cost, fills_vectors: true }
        };
        let all = [(1, 1, 100.0), (2, 1, 100.0), (3, 1, 100.0), (1, 2, 102.0), (2, 2, 104.0)];
        let all = all.map(ranked);
        let raced = |places: &[usize]| {
            let mut configs = Vec::from_iter(places.iter().map(|&place| all[place].config.clone()));
            prefer_multicast(&all, &mut configs, 0.03);
            Vec::from_iter(configs.iter().map(|config| config.settings.cluster))
        };
        assert_eq!(raced(&[0, 1, 2]), [2, 1, 1]);
        assert_eq!(raced(&[0, 3]), [1, 2]);
        let cut_down = all.each_ref().map(|other| is_cut_down(&other.config, &all[3].config));
        assert_eq!(cut_down, [true, false, false, false, false]);
    }

    fn with_costs(costs: impl Iterator<Item = (f64, usize)>) -> Vec<Ranked> {
        let ranked = |((cost, splits), block)| {
            let settings = LaunchSettings { splits, ..LaunchSettings::default() };
            Ranked {
                config: ConfigValues { tunables: vec![block], settings },
                cost,
                fills_vectors: true,
            }
        };
        costs.zip(0..).map(ranked).collect()
    }

    #[test]
    fn a_split_config_near_the_lead_races() {
        let raced = |cost_of_split: f64| {
            let whole = (0..30).map(|place| (1.0 + 0.01 * f64::from(place), 1));
            let all = with_costs(whole.chain([(cost_of_split, 2)]));
            shortlist(&all, 8).iter().position(|config| config.settings.splits > 1)
        };
        assert_eq!([raced(1.35), raced(2.5)], [Some(3), None]);
    }

    #[test]
    fn a_few_ties_take_the_places_of_the_sample() {
        let costs = (0..60).map(|place| (if place < 19 { 1.0 } else { 1.5 }, 1));
        let raced = shortlist(&with_costs(costs), 20);
        assert!(raced[..19].iter().map(|config| config.tunables[0]).eq(0..19));
    }

    #[test]
    fn configs_that_prefetch_do_not_crowd_out_those_that_do_not() {
        let ranked = |block: i64, prefetch: usize| {
            let settings = LaunchSettings { prefetch, ..LaunchSettings::default() };
            let config = ConfigValues { tunables: vec![block], settings };
            Ranked { config, cost: 1.0, fills_vectors: true }
        };
        let all: Vec<_> =
            (0..30).flat_map(|block| [2, 3, 1].map(|ahead| ranked(block, ahead))).collect();
        let raced = shortlist(&all, 10);
        let first = raced[..6].iter().map(|it| (it.tunables[0], it.settings.prefetch));
        assert!(first.eq([(0, 2), (0, 1), (1, 2), (1, 1), (2, 1), (3, 1)]));
        assert_eq!(raced.iter().filter(|it| it.settings.prefetch > 1).count(), 2);

        let pinned: Vec<_> = (0..30).map(|block| ranked(block, 2)).collect();
        assert_eq!(shortlist(&pinned, 10).len(), 10);
    }
}
