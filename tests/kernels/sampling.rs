//! Sampling, against the distribution that its settings define.

use ninetooth::ops::{Sampling, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

/// The temperature, top-k, top-p and min-p.
type Settings = (f32, usize, f32, f32);

/// A token for each of so many consecutive seeds.
fn draws(device: &Device, logits: &[f64], settings: Settings, seeds: usize) -> Result<Vec<i64>> {
    let (temperature, k, p, min_p) = settings;
    let sampling = Sampling::default().temperature(temperature).top_k(k).top_p(p).min_p(min_p);
    let row = tensor::<f32>(device, &[logits.len()], logits.to_vec())?;
    let batch = row.expand([seeds, logits.len()])?;
    alloc::sample(&batch, &counting::<u64>(device, &[seeds])?, sampling)?.to_vec()
}

/// Each token's probability, by sorting.
fn distribution(logits: &[f64], (temperature, k, p, min_p): Settings) -> Vec<f64> {
    let mut order = Vec::from_iter(0..logits.len());
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    order.truncate(if k == 0 { logits.len() } else { k });
    let weight = |token: usize| ((logits[token] - logits[order[0]]) / f64::from(temperature)).exp();
    let total: f64 = order.iter().map(|&token| weight(token)).sum();
    let mut weights = vec![0.0; logits.len()];
    let mut above = 0.0;
    for &token in &order {
        if above < f64::from(p) * total && weight(token) >= f64::from(min_p) {
            weights[token] = weight(token);
        }
        above += weight(token);
    }
    let kept: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / kept).collect()
}

const SETTINGS: [Settings; 7] = [
    (1.0, 0, 1.0, 0.0),
    (0.6, 0, 1.0, 0.0),
    (1.0, 9, 1.0, 0.0),
    (1.5, 0, 0.7, 0.0),
    (3.0, 0, 0.1, 0.0),
    (1.0, 0, 1.0, 0.15),
    (2.0, 20, 0.85, 0.3),
];

#[test]
fn tokens_follow_the_distribution_of_each_setting() -> Result<()> {
    const DRAWS: usize = 40_000;
    let device = hardware();
    let mut logits = values(&normal::<f32>(&device, &[45], 1)?)?;
    logits[7] = f64::NEG_INFINITY;
    for settings in SETTINGS {
        let mut counts = vec![0.0; logits.len()];
        for token in draws(&device, &logits, settings, DRAWS)? {
            counts[token as usize] += 1.0;
        }
        let (mut chi_squared, mut kept) = (0.0, 0.0);
        for (count, share) in counts.iter().zip(distribution(&logits, settings)) {
            let expected = share * DRAWS as f64;
            assert!(expected > 0.0 || *count == 0.0, "{settings:?}: {counts:?}");
            if expected > 0.0 {
                chi_squared += (count - expected).powi(2) / expected;
                kept += 1.0;
            }
        }
        // Five standard deviations above its mean.
        assert!(chi_squared < kept + 5.0 * f64::sqrt(2.0 * kept), "{settings:?}: {chi_squared}");
    }
    Ok(())
}

#[test]
fn a_token_depends_only_on_its_row_and_its_seed() {
    let logits = values(&normal::<f32>(&hardware(), &[9000], 2).unwrap()).unwrap();
    let logits: Vec<_> = logits.iter().map(|logit| 4.0 * logit).collect();
    on_each_device(|device| {
        for settings in [SETTINGS[0], SETTINGS[3], SETTINGS[6]] {
            let tokens = draws(device, &logits, settings, 3)?;
            assert_eq!(tokens, draws(&hardware(), &logits, settings, 20)?[..3]);
            let shares = distribution(&logits, settings);
            assert!(tokens.iter().all(|&token| shares[token as usize] > 0.0));
        }
        Ok(())
    });
}

#[test]
fn extreme_rows_and_settings_give_a_token() {
    on_each_device(|device| {
        let (infinity, nan) = (f64::INFINITY, f64::NAN);
        for settings in [
            (0.0, 0, 1.0, 0.0),
            (1e-9, 0, 0.5, 0.0),
            (1.0, 1, 1.0, 0.0),
            (1.0, 0, 1e-30, 0.0),
            (9.0, 0, 1.0, 1.0),
        ] {
            assert_eq!(draws(device, &[1.0, 3.0, -infinity, 2.9], settings, 8)?, [1; 8]);
        }
        for settings in [SETTINGS[0], SETTINGS[3]] {
            assert_eq!(draws(device, &[-3e38, 3e38, 0.0], settings, 4)?, [1; 4]);
            assert_eq!(draws(device, &[1.0, infinity, 0.0], settings, 4)?, [1; 4]);
            for row in [[-infinity; 3], [1.0, nan, 2.0]] {
                assert!(
                    draws(device, &row, settings, 4)?.iter().all(|token| (0..3).contains(token))
                );
            }
        }
        Ok(())
    });
}

#[test]
fn settings_out_of_range_are_refused() {
    for settings in
        [(-1.0, 0, 1.0, 0.0), (f32::NAN, 0, 1.0, 0.0), (1.0, 0, 1.1, 0.0), (1.0, 0, 1.0, -0.1)]
    {
        assert_refused(draws(&hardware(), &[1.0], settings, 1), ErrorKind::Argument, &["sample"]);
    }
    assert!(draws(&hardware(), &[], SETTINGS[0], 1).is_err());
}
