//! The CUDA backend, where there is no GPU: this binary runs some of its own tests again, with
//! `tests/driver` in place of the driver.

#![cfg(target_os = "linux")]

use std::process::Command;

use ninetooth::Device;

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
fn allocators_and_per_thread_streams() {
    rerun("cuda", &["frameworks::"]);
}

#[test]
fn a_second_gpu_that_has_no_pools() {
    rerun(
        "cuda:1",
        &["streams::", "a_graph_runs_only_when_replayed", "general_variants_multiply_any_operands"],
    );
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
fn properties_and_cached_code() {
    rerun("cuda", &["properties::", "code_cache::"]);
}

#[test]
fn times_in_reports_and_line_information() {
    rerun("cuda", &["reports::a_gpu", "reports::line_information"]);
}

#[test]
fn configs_that_disagree() {
    rerun("cuda", &["warnings::a_disagreement", "warnings::checked_mode"]);
}

#[test]
fn prints_assertions_and_checks() {
    rerun("cuda", &["debugging::delivery::", "a_bad_index_is_reported"]);
}

#[test]
fn clusters_and_tables_in_shared_memory() {
    rerun("cuda", &["spread::a_softmax", "private_tables::a_histogram"]);
}

#[test]
fn tensor_maps_and_exported_launchers() {
    rerun("cuda", &["export::", "general_variants_multiply_any_operands"]);
}

/// It starts itself again, in a process that finds other libraries first and has no `tracing` subscriber.
#[test]
fn a_driver_that_does_not_start_gives_one_warning_with_the_cause() {
    const CHILD: &str = "NINETOOTH_TEST_BROKEN_DRIVER";
    if std::env::var_os(CHILD).is_some() {
        return assert!(Device::best().unwrap().is_cpu() && Device::best().unwrap().is_cpu());
    }
    let (binary, folder) = (std::env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let mock = binary.with_file_name("libmock_driver.so");
    let has_cc = Command::new("cc").arg("--version").output().is_ok();
    if skipped_without(!on_gpu() && mock.exists() && has_cc, "the CPU, cargo's build and cc") {
        return;
    }
    let library = |name: &str, version: i32, [version_status, start_status]: [i32; 2]| {
        let (source, path) = (folder.path().join("driver.c"), folder.path().join(name));
        let text = format!(
            "int cuDriverGetVersion(int *version) {{ return *version = {version}, {version_status}; }}\n\
             int cuInit(unsigned flags) {{ return {start_status}; }}\n"
        );
        std::fs::write(&source, text).unwrap();
        let built =
            Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&path, &source]).status();
        assert!(built.unwrap().success());
        path
    };
    let stub = library("stub", 0, [34, 34]);
    let mismatched = library("mismatched", 12_040, [0, 803]);
    let old = library("old", 11_040, [0, 0]);
    let empty = folder.path().join("empty");
    std::fs::write(&empty, "").unwrap();
    for (files, cause) in [
        ([&stub, &mock], "toolkit's stub"),
        ([&stub, &stub], "toolkit's stub"),
        ([&mismatched, &mismatched], "803"),
        ([&old, &old], "CUDA 11.4"),
        ([&empty, &empty], "libcuda.so.1 cannot be loaded"),
    ] {
        let first = tempfile::tempdir().unwrap();
        for (file, name) in files.into_iter().zip(["libcuda.so", "libcuda.so.1"]) {
            std::os::unix::fs::symlink(file, first.path().join(name)).unwrap();
        }
        let output = Command::new(&binary)
            .arg("a_driver_that_does_not_start")
            .env(CHILD, "1")
            .env("LD_LIBRARY_PATH", first.path())
            .env_remove("NINETOOTH_DEVICE")
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        let warnings = errors.matches("running on the CPU").count();
        assert!(output.status.success() && warnings == 1 && errors.contains(cause), "{output:?}");
    }
}
