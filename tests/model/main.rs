//! Random programs against an independent model of the language.
//!
//! The CPU and the simulator share the tracer, and so agree on its mistakes. The model shares
//! nothing with either: it is a plain evaluator, written from `docs/language.md`. Where the manual
//! leaves a result open, the model says so, and the program is not judged.
//!
//! | Variable | Effect |
//! |---|---|
//! | `NINETOOTH_TEST_CASES=N` | Runs N programs |
//! | `NINETOOTH_TEST_SEED=S` | Starts at seed S |
//! | `NINETOOTH_TEST_SHOWN=K` | Shrinks and prints K disagreements, and K refusals |
//! | `NINETOOTH_DEVICE=cuda` | Runs them on the GPU, in place of the CPU and the simulator |

mod compare;
mod evaluate;
mod extent;
mod generate;
mod print;
mod program;
mod shrink;
mod translate;
mod walk;

use std::collections::BTreeMap;
use std::io::Write;

use std::sync::Mutex;

use compare::{Devices, Failure, Run, Verdict, judge, runs};
use generate::generate;

const USUAL_CASES: u64 = 1000;

/// Shrinking is slow, so only the first few failures of each kind are shown as programs.
const USUALLY_SHOWN: u64 = 5;

/// Each must occur in at least one of 500 programs that agree.
const FEATURES: &[&[&str]] = &[
    &["with constant sizes", "with loops unrolled", "with invariant loads hoisted"],
    &["View::tile", "View::windows", "View::pad", "View::slice", "View::permute", "View::flatten"],
    &["View::ravel", "View::jagged", "View::index", "View::lookup", "View::limit"],
    &["load", "gather", "store", "scatter", "atomic"],
    &["arithmetic", "comparison", "keep", "or", "exists", "select", "not", "&", "|", "&&", "||"],
    &["broadcast", "unsqueeze", "squeeze", "reshape", "permute", "flip", "split", "join", "take"],
    &["sum", "count", "amax", "amin", "argmax", "argmin", "reduce_xor", "dot"],
    &["cumsum", "scan_max", "sort", "argsort"],
    &["a line of a constant size of 1", "a line of a symbolic size", "a line of a padded size"],
    &["if", "scalar if", "for", "while", "nested loops", "a loop of no iterations"],
    &["a carried element that goes back", "a carried element that stays missing"],
];

#[derive(Default)]
struct Tally {
    agreed: u64,
    features: BTreeMap<&'static str, u64>,
    open: BTreeMap<&'static str, u64>,
    /// Seeds.
    refused: Vec<u64>,
    disagreed: Vec<u64>,
}

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name)
        .map_or(usual, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Past the test harness's capture, so that a long run shows its findings as it goes.
fn report(text: &str) {
    std::io::stderr().write_all(format!("{text}\n").as_bytes()).unwrap();
}

fn check(seed: u64, devices: &Devices, tally: &Mutex<Tally>) {
    let verdict = judge(&generate(seed), &runs(seed), devices);
    let mut tally = tally.lock().unwrap();
    match verdict {
        Verdict::Agrees(features) => {
            tally.agreed += 1;
            features.into_iter().for_each(|name| *tally.features.entry(name).or_default() += 1);
        }
        Verdict::Open(question) => *tally.open.entry(question).or_default() += 1,
        Verdict::Fails(run, failure) => {
            let seeds = match failure {
                Failure::Refused(_) => &mut tally.refused,
                _ => &mut tally.disagreed,
            };
            seeds.push(seed);
            if seeds.len() <= setting("NINETOOTH_TEST_SHOWN", USUALLY_SHOWN) as usize {
                drop(tally);
                report(&describe(seed, run, &failure, devices));
            }
        }
    }
}

/// The shortest program found that fails in the same way, and how it fails.
fn describe(seed: u64, run: Run, original: &Failure, devices: &Devices) -> String {
    let failure_of = |program: &_| match judge(program, &[run], devices) {
        Verdict::Fails(_, failure) if failure.is_like(original) => Some(failure),
        _ => None,
    };
    let program = shrink::shrink(generate(seed), |program| failure_of(program).is_some());
    let failure = failure_of(&program);
    let config = program.configs[run.config];
    format!(
        "seed {seed}, {}, on {}, warps = {}, 2 of {:?}, [m, n, k, p, q] = {:?}\n{program}\n{}\n",
        run.variant.name(),
        run.simulated.unwrap_or("the hardware"),
        config.warps,
        run.doubled,
        config.sizes,
        failure.as_ref().unwrap_or(original),
    )
}

#[test]
fn random_programs_agree_with_the_model() {
    let first = setting("NINETOOTH_TEST_SEED", 0);
    let cases = setting("NINETOOTH_TEST_CASES", USUAL_CASES);
    let seeds = Mutex::new(first..first + cases);
    let tally = Mutex::new(Tally::default());
    let cache = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                let devices = Devices::open(cache.path());
                let next_seed = || seeds.lock().unwrap().next();
                std::iter::from_fn(next_seed).for_each(|seed| check(seed, &devices, &tally));
            });
        }
    });

    let Tally { agreed, features, open, refused, mut disagreed } = tally.into_inner().unwrap();
    report(&format!(
        "{cases} programs: {agreed} agree, {} disagree, {} are refused and {} are left open",
        disagreed.len(),
        refused.len(),
        open.values().sum::<u64>(),
    ));
    println!("left open: {open:#?}\nexercised: {features:#?}");
    disagreed.sort_unstable();
    assert!(
        disagreed.is_empty(),
        "these seeds disagree: {:?}",
        &disagreed[..disagreed.len().min(100)]
    );
    assert!(agreed >= cases * 9 / 10, "too few programs were judged");
    for feature in FEATURES.concat() {
        let count = features.get(feature).copied().unwrap_or(0);
        assert!(count >= cases / 500, "only {count} programs exercised `{feature}`");
    }
}

/// Each has a mix of rules that takes some ten thousand programs to meet by chance.
#[test]
fn programs_with_rare_mixes_of_rules_agree_with_the_model() {
    let cache = tempfile::tempdir().unwrap();
    let devices = Devices::open(cache.path());
    for seed in [
        13804, 19580, 21402, 31014, 34187, 37780, 56157, 63586, 66639, 80861, 200827, 205446,
        298343, 316292, 327150, 332571, 430142, 435305, 659778, 666173, 675006, 800646, 878611,
        932127, 932948, 1105293, 1167287,
    ] {
        let verdict = judge(&generate(seed), &runs(seed), &devices);
        assert!(matches!(verdict, Verdict::Agrees(_)), "seed {seed}");
    }
}
