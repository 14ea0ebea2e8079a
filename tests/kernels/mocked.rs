//! The CUDA backend, where there is no GPU: this binary runs some of its own tests again, with
//! `tests/driver` in place of the driver.

#![cfg(target_os = "linux")]

use std::process::Command;

use crate::support::{on_gpu, skipped_without};

/// `filters` pick the tests, and each must pick some.
fn rerun(device: &str, filters: &[&str]) {
    let (binary, folder) = (std::env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let mock = binary.with_file_name("libmock_driver.so");
    if skipped_without(!on_gpu() && mock.exists(), "the CPU, and cargo's build") {
        return;
    }
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::os::unix::fs::symlink(&mock, folder.path().join(name)).unwrap();
    }
    let output = Command::new(binary)
        .args(filters)
        .env("NINETOOTH_DEVICE", device)
        .env("RUST_BACKTRACE", "0")
        .envs(["LD_LIBRARY_PATH", "LIBRARY_PATH"].map(|name| (name, folder.path())))
        .env_remove("NINETOOTH_TEST_CASES")
        .output()
        .unwrap();
    let [text, errors] = [&output.stdout, &output.stderr].map(|own| String::from_utf8_lossy(own));
    assert!(output.status.success(), "{text}\n{errors}");
    assert!(filters.iter().all(|filter| text.contains(filter)), "{text}");
}

#[test]
fn streams_graphs_captures_and_borrowed_memory() {
    rerun("cuda", &["borrowing::", "streams::", "runtime::", "raw::"]);
}

#[test]
fn a_second_gpu_that_has_no_pools() {
    rerun("cuda:1", &["streams::", "a_graph_runs_only_when_replayed"]);
}

#[test]
fn tuning_and_plans() {
    let tests = [
        "a_changed_helper_or_device",
        "a_candidate_that_disagrees",
        "candidates_run_on_the_values",
        "a_miss_does_what_the_policy_says",
        "past_the_bound_on_modules",
    ];
    rerun("cuda", &tests);
}

#[test]
fn tensor_maps_and_exported_launchers() {
    rerun("cuda", &["export::", "general_variants_multiply_any_operands"]);
}
