//! What the shipped operators get on each target, so that losing a fast path needs no GPU to be seen.

use std::fmt::Write;

use expect_test::expect_file;
use ninetooth::prelude::*;
use ninetooth::report::{Apply, Launch, MmaKind, Route};

use crate::operators::{of_models, with_dots};

const TARGETS: [&str; 5] = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120"];

/// The operators whose operands are all 16 bits wide, with aligned rows and 32-bit indices.
const REGULAR: [&str; 7] = [
    "mm bf16 [1024, 1024, 1024]",
    "mm bf16 [4096, 4096, 4096]",
    "linear bf16 [3000",
    "gated_mlp",
    "bmm",
    "attention",
    "causal attention",
];

fn summary(launch: &Launch, apply: &Apply) -> String {
    let mut lines = vec![launch.config.to_string()];
    lines.extend(apply.dots.iter().map(|dot| dot.instruction.clone()));
    let matrices = apply.accesses.iter().filter(|access| access.shape.len() == 2);
    lines.extend(
        matrices.map(|access| format!("{} {}: {}", access.operation, access.tensor, access.route)),
    );
    lines.extend(
        apply.refusals.iter().map(|refusal| format!("no {} for {}", refusal.path, refusal.subject)),
    );
    lines.dedup();
    lines.join("\n    ")
}

/// What must hold even after the record is refreshed.
fn check_regular(apply: &Apply, target: &str) {
    let kind = if target == "sm_90a" { MmaKind::Wgmma } else { MmaKind::MmaSync };
    assert!(apply.dots.iter().all(|dot| dot.kind == kind), "{apply:?}");
    for operand in
        apply.accesses.iter().filter(|access| access.operation == "load" && access.shape.len() == 2)
    {
        match operand.route {
            Route::Tma { .. } => assert!(!target.starts_with("sm_8")),
            Route::CpAsync { .. } => assert!(target.starts_with("sm_8"), "{operand:?}"),
            _ => panic!("{operand:?} is not pipelined"),
        }
    }
}

#[test]
fn operators_keep_their_fast_paths() {
    let mut record = String::new();
    let mut checked = 0;
    for (name, launch) in with_dots().into_iter().chain(of_models()) {
        writeln!(record, "{name}").unwrap();
        for target in TARGETS {
            println!("{name} on {target}");
            let device = Device::offline(target).unwrap();
            for report in device.report(|| launch(&device)).unwrap() {
                for apply in report.applies.iter().filter(|apply| !apply.dots.is_empty()) {
                    writeln!(record, "  {target}: {}", summary(&report, apply)).unwrap();
                    if REGULAR.iter().any(|regular| name.starts_with(regular)) {
                        check_regular(apply, target);
                        checked += 1;
                    }
                }
            }
        }
    }
    assert_eq!(checked, 8 * TARGETS.len());
    expect_file!["../data/recorded/fast_paths.txt"].assert_eq(&record);
}
