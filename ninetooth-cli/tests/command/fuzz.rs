//! Seeded damage to each kind of file that the command reads, and extreme arguments. It may succeed or
//! refuse, and must not panic. `NINETOOTH_TEST_CASES` sets how many of each.

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};

use super::*;

const EXTREMES: [i64; 12] = [0, 1, 2, 3, 16, -1, -2, -17, 1 << 31, 1 << 48, i64::MAX, i64::MIN];

fn generators() -> impl Iterator<Item = SmallRng> {
    let count = std::env::var("NINETOOTH_TEST_CASES").map_or(150, |count| count.parse().unwrap());
    (0..count).map(SmallRng::seed_from_u64)
}

/// Runs a line, which must end in a result or a message, and says which.
#[track_caller]
fn survives(place: &Place, line: &str, input: &[u8]) -> bool {
    fs::write(place.path("input"), input).unwrap();
    let output = place.command(line).env("NINETOOTH_TUNE", "off").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    let input = String::from_utf8_lossy(input);
    let refused = output.status.code() == Some(1) && message.contains("error: ");
    assert!(output.status.success() || refused, "{line} on {input}: {}: {message}", output.status);
    !refused
}

/// Both outcomes must occur, or the damage tests little.
#[track_caller]
fn assert_mixed(outcomes: impl Iterator<Item = bool>) {
    let outcomes: Vec<_> = outcomes.collect();
    let accepted = outcomes.iter().filter(|&&accepted| accepted).count();
    let least = outcomes.len().div_ceil(20);
    assert!(accepted >= least && outcomes.len() - accepted >= least, "{outcomes:?}");
}

fn damage_bytes(random: &mut SmallRng, bytes: &mut Vec<u8>) {
    let place = random.random_range(0..bytes.len().min(80));
    match random.random_range(0..4) {
        0 => bytes.truncate(random.random_range(0..bytes.len())),
        1 => bytes[place] = random.random(),
        2 => bytes[place] = *b"0139-(),'<>=|fiu ".choose(random).unwrap(),
        _ => {
            // The header's padding makes room.
            let digits = EXTREMES.choose(random).unwrap().to_string();
            let digit = (10..80).filter(|&at| bytes[at].is_ascii_digit()).choose(random).unwrap();
            bytes.drain(100..100 + digits.len() - 1);
            bytes.splice(digit..=digit, digits.bytes());
        }
    }
}

fn damage_json(random: &mut SmallRng, value: &mut Value) {
    let child = match value {
        Value::Array(items) => items.iter_mut().choose(random),
        Value::Object(fields) => fields.values_mut().choose(random),
        _ => None,
    };
    if let Some(child) = child.filter(|_| random.random_ratio(9, 10)) {
        return damage_json(random, child);
    }
    *value = match (value.take(), random.random_range(0..8)) {
        (Value::Array(items), 0..3) => {
            items.iter().cycle().take(random.random_range(0..20)).cloned().collect()
        }
        (_, 0) => [json!(null), json!(0.5), json!("\0"), json!([]), json!({})]
            .choose(random)
            .unwrap()
            .clone(),
        _ => json!(EXTREMES.choose(random)),
    };
}

#[test]
fn damaged_arrays() {
    let place = Place::new();
    let whole = include_bytes!("../data/fortran.npy");
    assert_mixed(generators().map(|mut random| {
        let mut bytes = whole.to_vec();
        damage_bytes(&mut random, &mut bytes);
        survives(&place, "run neg input --out out.npy", &bytes)
    }));
}

#[test]
fn damaged_arrangements() {
    let all: Value =
        serde_json::from_str(include_str!("../../../tests/data/arrangements.json")).unwrap();
    let place = Place::new();
    assert_mixed(generators().map(|mut random| {
        let case = all.as_array().unwrap().choose(&mut random).unwrap();
        let mut case = json!({ "source_shape": case["source_shape"], "steps": case["steps"] });
        (0..random.random_range(1..3)).for_each(|_| damage_json(&mut random, &mut case));
        survives(&place, "arrange input", case.to_string().as_bytes())
    }));
}

#[test]
fn damaged_workloads() {
    let place = Place::new();
    assert_mixed(generators().step_by(8).map(|mut random| {
        let op = ["silu_and_mul", "softmax", "rope", "mm", "attention"].choose(&mut random);
        let shape = &[2; 4][usize::from(op == Some(&"mm"))..];
        let mut workloads = json!([{ "op": op, "dtype": "f32", "shape": shape }]);
        damage_json(&mut random, &mut workloads);
        // Large sizes that fit in memory only make it slow.
        let text = workloads.to_string().replace("2147483648", "17");
        survives(&place, "bench input", text.as_bytes())
    }));
}

#[test]
fn damaged_bundles() {
    let place = Place::new();
    place.succeeds("run neg @c_order --out out.npy");
    place.succeeds("cache export whole.json");
    let whole: Value =
        serde_json::from_slice(&fs::read(place.path("whole.json")).unwrap()).unwrap();
    for mut random in generators() {
        let mut bundle = whole.clone();
        damage_json(&mut random, &mut bundle);
        let imported = survives(&place, "cache import input", bundle.to_string().as_bytes());
        assert_eq!(imported, bundle == whole, "{bundle}");
    }
}

#[test]
fn extreme_shapes_and_settings() {
    let place = Place::new();
    let help = place.succeeds("ptx --help");
    let operators: Vec<_> =
        help.lines().skip_while(|line| !line.starts_with("Operators")).skip(1).collect();
    assert_mixed(generators().map(|mut random| {
        let mut words = operators.choose(&mut random).unwrap().split_whitespace();
        let op = words.next().unwrap();
        let settings = words.filter_map(|word| word.strip_prefix('[')?.split('=').next());
        let setting = settings.choose(&mut random).filter(|_| random.random());
        let setting =
            setting.map(|name| format!(" --set {name}={}", EXTREMES.choose(&mut random).unwrap()));
        let known = PRODUCTS.iter().chain(&MODELS).find(|(name, _)| *name == op);
        let rank = known.map_or(random.random_range(1..5), |(_, shape)| shape.split(',').count());
        let size = |_| {
            [0u64, 1, 2, 16, 16, 33, 64, 1 << 20, 1 << 31, 1 << 48, u64::MAX]
                .choose(&mut random)
                .unwrap()
                .to_string()
        };
        let shape = (0..rank).map(size).collect::<Vec<_>>().join(",");
        survives(&place, &format!("ptx {op} --shape {shape}{}", setting.unwrap_or_default()), b"")
    }));
}
