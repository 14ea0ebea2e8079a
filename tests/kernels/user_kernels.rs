//! The kernels of `benches/kernels`, at small and ragged sizes, in configs from all over their spaces.

#[path = "../../benches/kernels/all/mod.rs"]
#[expect(dead_code, reason = "only the benchmark times and explains")]
mod all;

use ninetooth::prelude::*;

use crate::support::{cases, on_devices};
use all::harness::{Bench, Mode};

fn check(filter: &str, targets: &[&str]) {
    on_devices(targets, |device| {
        let mode = Mode::Check(if device.is_cpu() { 1 } else { cases(4) });
        all::run(&Bench {
            device: device.clone(),
            mode,
            filter: filter.to_owned(),
            pinned: Config::new(),
        })
    });
}

#[test]
fn mixtures_of_experts() {
    check("moe", &["sm_80", "sm_90a"]);
}

#[test]
fn paged_prefill() {
    check("prefill", &["sm_90a"]);
}

#[test]
fn fp8_with_block_scales() {
    check("fp8", &["sm_90a"]);
}

#[test]
fn mxfp4_weights() {
    check("mxfp4", &["sm_80", "sm_90a"]);
}

#[test]
fn gradients_of_attention() {
    check("backward", &["sm_90a"]);
}

#[test]
fn numerical_kernels() {
    check("numerical", &["sm_80", "sm_90a"]);
}

#[test]
fn plain_products() {
    check("gemm", &["sm_80", "sm_90a"]);
}

#[test]
fn masked_and_split_attention() {
    check("attention", &["sm_90a"]);
}

#[test]
fn channels_last_convolutions() {
    check("conv", &["sm_90a"]);
}
