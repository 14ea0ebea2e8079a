//! Allows for the card's power limit, which a race is too short to meet. Multicast saves power.

use ninetooth_core::config::ConfigValues;
use ninetooth_core::tune::{Ranked, is_cut_down, prefer_multicast};

use super::Tuner;
use super::race::Outcome;

/// Where tensor cores bound a launch, it gets a microsecond off its time for so many bytes that L2 need not send, up to
/// a share of that time.
const BYTES_FOR_A_MICROSECOND: f64 = 90e6;
const MOST_CREDIT: f64 = 0.03;

/// Shorter launches leave the tensor cores idle for too much of their time to be throttled.
const THROTTLED_MICROS: f64 = 100.0;

/// Ping-pong loses about this much in a long run that it does not in a race.
const PING_PONG_HANDICAP: f64 = 1.01;

/// The factor on a config's time, by which a race ranks it.
pub(super) fn handicap(config: &ConfigValues) -> f64 {
    if config.settings.overlap > 2 { PING_PONG_HANDICAP } else { 1.0 }
}

impl Tuner<'_, '_> {
    /// A config's time in a race, less what multicast would win back in a long run.
    pub(super) fn time_under_load(&self, config: &ConfigValues, micros: f64) -> f64 {
        let saves_power = config.settings.cluster > 1
            && micros >= THROTTLED_MICROS
            && self.space.is_bound_by_dots(config);
        let predictor = saves_power.then(|| self.space.predictor(config)).flatten();
        let saved = predictor.map_or(0.0, |it| it.bytes_saved_by_multicast());
        micros - (saved / BYTES_FOR_A_MICROSECOND).min(MOST_CREDIT * micros)
    }

    /// A GEMM that will be throttled has multicast in its first race, wherever the credit may pay for that.
    pub(super) fn start_with_multicast(&self, ranked: &[Ranked], configs: &mut [ConfigValues]) {
        if self.is_throttled_gemm(&ranked[0].config, ranked[0].cost) {
            prefer_multicast(ranked, configs, MOST_CREDIT);
        }
    }

    /// Such a GEMM gains nothing by fewer stages or less multicast. Without those rivals it seldom needs a second
    /// race, which would be a third of its tuning.
    pub(super) fn drop_cut_down_rivals(&self, best: &Outcome, rivals: &mut Vec<ConfigValues>) {
        if best.micros.is_some_and(|micros| self.is_throttled_gemm(&best.winner, micros)) {
            rivals.retain(|rival| !is_cut_down(rival, &best.winner));
        }
    }

    fn is_throttled_gemm(&self, config: &ConfigValues, micros: f64) -> bool {
        self.is_on_real_gpu()
            && micros >= THROTTLED_MICROS
            && self.space.is_near_peak(config, micros)
    }
}
