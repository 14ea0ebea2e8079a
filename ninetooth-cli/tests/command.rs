//! The command, as a user runs it. NumPy wrote the files in `data`: most hold -5 to 6 as a 3 by 4
//! matrix.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use npyz::NpyFile;
use serde_json::{Value, json};
use tempfile::TempDir;

/// A folder to work in, with a cache of its own.
struct Place(TempDir);

impl Place {
    fn new() -> Place {
        Place(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A word that starts with `@` names a file of `data`.
    fn command(&self, line: &str) -> Command {
        let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
        let word = |word: &str| {
            word.strip_prefix('@').map_or(word.into(), |name| data.join(format!("{name}.npy")))
        };
        let mut command = Command::new(env!("CARGO_BIN_EXE_ninetooth"));
        command
            .args(line.split(' ').map(word))
            .current_dir(&self.0)
            .env("NINETOOTH_CACHE_DIR", self.path("cache"));
        command
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, line: &str, words: &[&str]) {
        assert_fails(&mut self.command(line), words);
    }

    fn array(&self, name: &str) -> (String, Vec<u64>, Vec<f64>) {
        let file = NpyFile::new(fs::File::open(self.path(name)).unwrap()).unwrap();
        let (dtype, shape) = (file.dtype().descr().replace('\'', ""), file.shape().to_vec());
        let values = match &dtype[1..] {
            "f2" => file.into_vec::<ninetooth::f16>().unwrap().into_iter().map(f64::from).collect(),
            "f4" => file.into_vec::<f32>().unwrap().into_iter().map(f64::from).collect(),
            "i1" => file.into_vec::<i8>().unwrap().into_iter().map(f64::from).collect(),
            "i4" => file.into_vec::<i32>().unwrap().into_iter().map(f64::from).collect(),
            "i8" => file.into_vec::<i64>().unwrap().into_iter().map(|value| value as f64).collect(),
            _ => file.into_vec::<f64>().unwrap(),
        };
        (dtype, shape, values)
    }

    #[track_caller]
    fn gives(&self, line: &str, dtype: &str, shape: &[u64], values: impl IntoIterator<Item = i32>) {
        self.succeeds(&format!("run {line} --out out.npy"));
        assert_eq!(
            self.array("out.npy"),
            (dtype.to_owned(), shape.to_vec(), values.into_iter().map(f64::from).collect())
        );
    }
}

#[track_caller]
fn assert_fails(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && words.iter().all(|word| message.contains(word)),
        "{command:?}: {message}"
    );
}

fn negated() -> impl Iterator<Item = i32> {
    (-6..6).rev()
}

#[test]
fn run_reads_what_numpy_writes() {
    let place = Place::new();
    let files = [
        ("c_order", "<f4"),
        ("fortran", "<f4"),
        ("big_endian", "<f8"),
        ("fortran_big_endian_half", "<f2"),
        ("int8", "|i1"),
        ("version_3", "<i4"),
    ];
    for (name, dtype) in files {
        place.gives(&format!("neg @{name}"), dtype, &[3, 4], negated());
    }
    place.gives("neg @scalar", "<f4", &[], [-2]);
    place.gives("softmax @empty", "<f4", &[0, 4], []);
}

#[test]
fn run_takes_settings_and_mixed_types() {
    let place = Place::new();
    place.gives("mul @int8 @scalar", "<f4", &[3, 4], (-5..7).map(|x| 2 * x));
    place.gives("sum @int8", "<i8", &[], [6]);
    place.gives("argmax @fortran --set dim=0", "<i8", &[4], [2; 4]);
    place.gives(
        "embedding @c_order @ids",
        "<f4",
        &[3, 4],
        [3, 4, 5, 6, -5, -4, -3, -2, 0, 0, 0, 0],
    );
    place.gives(
        "max_pool2d @c_order --set kernel_size=2 --set stride=1,2",
        "<f4",
        &[2, 2],
        [0, 2, 4, 6],
    );
    place.gives(
        "fatrelu_and_mul @c_order --set threshold=3.5 --dtype bf16",
        "<f4",
        &[3, 2],
        [0, 0, 0, 0, 0, 24],
    );
    place.gives("cast @big_endian --set dtype=i8", "|i1", &[3, 4], -5..7);

    place.succeeds("run layer_norm @c_order @weight @weight --out out.npy");
    let expected = (1..=4).map(f64::from).map(|w| (w - 2.5) / 1.25001f64.sqrt() * w + w).cycle();
    assert!(
        place
            .array("out.npy")
            .2
            .iter()
            .zip(expected)
            .all(|(got, expected)| (got - expected).abs() < 1e-5)
    );
    place.succeeds("run fused_add_rms_norm @c_order @fortran @weight --out out.npy");
    assert_eq!(place.array("out.1.npy").2, (-5..7).map(|x| f64::from(2 * x)).collect::<Vec<_>>());
}

#[test]
fn run_refuses_bad_input_and_keeps_the_old_output() {
    let place = Place::new();
    place.succeeds("run neg @c_order --out out.npy");
    let whole = fs::read(place.path("out.npy")).unwrap();
    fs::write(place.path("short.npy"), &whole[..whole.len() - 1]).unwrap();
    fs::write(place.path("text.npy"), "1,2,3").unwrap();
    let header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (9999999999, 9999999999), }\n";
    fs::write(
        place.path("vast.npy"),
        [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header].concat(),
    )
    .unwrap();
    for (line, words) in [
        ("neg short.npy", &["short.npy", "48 bytes", "47"][..]),
        ("neg text.npy", &["text.npy", "not a .npy"]),
        ("neg vast.npy", &["2^48"]),
        ("neg absent.npy", &["absent.npy"]),
        ("neg @complex", &["c8"]),
        ("negate @c_order", &["no operator", "neg"]),
        ("rms_norm @c_order", &["x, weight"]),
        ("rms_norm @c_order @ids", &["`weight`", "[3]", "[3, 4]"]),
        ("rms_norm @c_order @weight --set epsilon=1", &["epsilon", "eps"]),
        ("rms_norm @c_order @weight --set eps=tiny", &["eps", "tiny"]),
        ("embedding @c_order @weight", &["`ids`", "integers"]),
        ("silu_and_mul @ids", &["2 * d"]),
    ] {
        place.fails(&format!("run {line} --out out.npy"), words);
    }
    assert_eq!(fs::read(place.path("out.npy")).unwrap(), whole);
    place.fails("run neg @c_order --out nowhere/out.npy", &["nowhere"]);
}

#[test]
fn bad_settings_are_named() {
    let place = Place::new();
    for (name, value) in
        [("NINETOOTH_DEVICE", "tpu"), ("NINETOOTH_TUNE", "maybe"), ("NINETOOTH_ARCH", "sm_1")]
    {
        assert_fails(
            place.command("run neg @c_order --out out.npy").env(name, value),
            &[name, value],
        );
    }
    let hidden = [("NINETOOTH_DEVICE", "cuda"), ("CUDA_VISIBLE_DEVICES", "")];
    assert_fails(place.command("run neg @c_order --out out.npy").envs(hidden), &["NVIDIA driver"]);
}

#[test]
fn arrange_prints_each_listed_case() {
    let place = Place::new();
    for case in
        serde_json::from_str::<Vec<Value>>(include_str!("../../tests/data/arrangements.json"))
            .unwrap()
    {
        fs::write(place.path("case.json"), format!("\u{feff}{case:#}")).unwrap();
        let printed: Value =
            serde_json::from_str(&place.succeeds("arrange case.json --json")).unwrap();
        assert_eq!(
            printed,
            json!({ "levels": case["levels"], "offsets": case["offsets"] }),
            "{}",
            case["name"]
        );
    }
    let write = |case: Value| fs::write(place.path("case.json"), case.to_string()).unwrap();
    write(json!({ "source_shape": [5], "steps": [{ "op": "tile", "tile_shape": [3] }] }));
    assert!(place.succeeds("arrange case.json").ends_with("0 1 2\n3 4 .\n"));
    write(
        json!({ "source_shape": [5], "steps": [{ "op": "ravel" }, { "op": "squeeze", "dims": [0] }] }),
    );
    place.fails("arrange case.json", &["step 2", "[5]"]);
    write(json!({ "source_shape": [100_000, 100_000], "steps": [] }));
    place.fails("arrange case.json", &["16777216"]);
}

#[test]
fn bench_checks_times_and_names_what_it_lacks() {
    let place = Place::new();
    let row = |op: &str, shape: &[usize]| json!({ "op": op, "dtype": "bf16", "shape": shape });
    let ops = "silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul fatrelu_and_mul \
        gelu_new gelu_fast gelu_quick add \
        softmax log_softmax rms_norm layer_norm transpose rope rope_interleaved teleport";
    let workloads: Vec<_> = ops
        .split(' ')
        .map(|op| row(op, if op.starts_with("rope") { &[2, 3, 2, 8] } else { &[3, 40] }))
        .collect();
    fs::write(place.path("workloads.json"), json!(workloads).to_string()).unwrap();
    let output = place
        .command("bench workloads.json --json rows.json")
        .env("NINETOOTH_TUNE", "off")
        .output()
        .unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stderr).contains("teleport"),
        "{output:?}"
    );
    let report: Value =
        serde_json::from_slice(&fs::read(place.path("rows.json")).unwrap()).unwrap();
    let rows = report["rows"].as_array().unwrap();
    assert!(
        rows.len() == 16 && rows.iter().all(|row| row["us"]["ninetooth"].as_f64().unwrap() > 0.0)
    );
    assert_eq!(
        (&rows[0]["op"], &rows[0]["bytes"], &rows[0]["flops"]),
        (&json!("silu_and_mul"), &json!(720), &json!(0))
    );
    place.fails("bench workloads.json --only sofmax", &["sofmax"]);
    fs::write(place.path("workloads.json"), json!([row("rope", &[4])]).to_string()).unwrap();
    place.fails("bench workloads.json", &["[batch, seq, heads, dim]"]);
}

/// The operators that multiply matrices, each with a shape.
const PRODUCTS: [(&str, &str); 11] = [
    ("mm", "70,40,64"),
    ("mm_split_k", "7,40,300"),
    ("addmm", "70,40,64"),
    ("bmm", "3,20,40,24"),
    ("linear", "70,40,64"),
    ("linear_int4", "5,40,256"),
    ("gated_mlp", "70,40,64"),
    ("conv2d", "2,8,9,7,20,3,2"),
    ("attention", "1,2,50,32"),
    ("causal_attention", "1,2,50,32"),
    ("decode_attention", "2,4,2,40,32"),
];

#[test]
fn bench_checks_products_and_takes_turns() {
    let place = Place::new();
    let rows = PRODUCTS
        .map(|(op, shape)| format!(r#"{{"op": "{op}", "dtype": "f16", "shape": [{shape}]}}"#));
    fs::write(place.path("workloads.json"), format!("[{}]", rows.join(","))).unwrap();
    assert!(place.succeeds("bench workloads.json --json rows.json").contains("TFLOP/s"));
    let report: Value =
        serde_json::from_slice(&fs::read(place.path("rows.json")).unwrap()).unwrap();
    let flops = [0, 6, 7, 9].map(|row| report["rows"][row]["flops"].as_u64().unwrap());
    assert_eq!(
        flops,
        [2 * 70 * 40 * 64, 4 * 70 * 40 * 64, 2 * 2 * 20 * 7 * 6 * 8 * 3 * 2, 2 * 2 * 50 * 32 * 50]
    );
    let asked = |numbers: &str| {
        fs::write(place.path("numbers"), numbers).unwrap();
        let mut command = place.command("bench workloads.json --turns");
        command.stdin(fs::File::open(place.path("numbers")).unwrap());
        command
    };
    let answers = String::from_utf8(asked("0\n0\n3\n").output().unwrap().stdout).unwrap();
    assert_eq!(answers.lines().filter(|line| line.parse::<f64>().unwrap() > 0.0).count(), 3);
    assert_fails(&mut asked("11\n"), &["11", "number"]);
}

#[test]
fn run_multiplies_matrices() {
    let place = Place::new();
    place.succeeds("run transpose @c_order --out turned.npy");
    for line in ["mm @c_order turned.npy", "linear @c_order @fortran"] {
        place.gives(
            &format!("{line} --dtype f32"),
            "<f4",
            &[3, 3],
            [54, -2, -58, -2, 6, 14, -58, 14, 86],
        );
    }
    place.fails("run mm @c_order @c_order --out out.npy", &["mm", "3", "4"]);
    place.fails("run conv2d @c_order @c_order --out out.npy", &["[n, c, h, w]"]);
}

#[test]
fn ptx_of_every_operator_assembles_for_every_target() {
    let (place, ptxas) = (Place::new(), std::env::var_os("NINETOOTH_TEST_PTXAS"));
    if ptxas.is_none() {
        let note = b"skipped assembling the operators: NINETOOTH_TEST_PTXAS does not name ptxas\n";
        std::io::Write::write_all(&mut std::io::stderr(), note).unwrap();
    }
    let help = place.succeeds("ptx --help");
    let names: Vec<_> = help
        .lines()
        .skip_while(|line| !line.starts_with("Operators"))
        .skip(1)
        .flat_map(|line| line.split_whitespace().next())
        .collect();
    assert!(names.len() > 60);
    for name in names {
        let dtype = if name.starts_with("bit") { "i32" } else { "bf16" };
        let shape =
            PRODUCTS.iter().find(|(own, _)| *own == name).map_or("4,100,8,128", |(_, shape)| shape);
        for arch in ["sm_70", "sm_80", "sm_90a", "sm_120"] {
            let module = place
                .succeeds(&format!("ptx {name} --dtype {dtype} --shape {shape} --arch {arch}"));
            assert_eq!(module.matches(&format!(".target {arch}\n")).count(), 1);
            fs::write(place.path("module.ptx"), module).unwrap();
            let assemble = |ptxas| {
                Command::new(ptxas)
                    .args(["-Werror", "-arch", arch, "module.ptx"])
                    .current_dir(&place.0)
                    .status()
            };
            assert!(
                ptxas.as_ref().is_none_or(|ptxas| assemble(ptxas).unwrap().success()),
                "{name} for {arch}"
            );
        }
    }
    place.fails("ptx softmax --shape 4,4 --arch sm_60", &["sm_60"]);
    place.fails("ptx softmax --shape 4,4 --dtype i32", &["softmax", "i32"]);
    place.fails("ptx softmax --shape 0,4", &["empty"]);
}

#[test]
fn processes_share_a_cache_that_is_being_deleted_and_survive_kills() {
    let place = Place::new();
    let start = |index: usize| {
        place
            .command(&format!("run neg @c_order --out {index}.npy"))
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    for delay in 0..8 {
        let mut victim = start(99);
        std::thread::sleep(Duration::from_millis(4 * delay));
        victim.kill().and(victim.wait()).unwrap();
    }
    let mut children: Vec<_> = (0..16).map(start).collect();
    while children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
        fs::remove_dir_all(place.path("cache")).ok();
        std::thread::sleep(Duration::from_millis(5));
    }
    for (index, mut child) in children.into_iter().enumerate() {
        assert!(child.wait().unwrap().success());
        assert!(place.array(&format!("{index}.npy")).2.into_iter().eq(negated().map(f64::from)));
    }
}

#[test]
fn a_cache_path_that_is_a_file_gives_one_warning() {
    let place = Place::new();
    fs::write(place.path("cache"), "mine").unwrap();
    let output = place.command("run neg @fortran --out out.npy").output().unwrap();
    assert!(
        output.status.success()
            && String::from_utf8_lossy(&output.stderr).matches("cannot write to the cache").count()
                == 1,
        "{output:?}"
    );
    assert_eq!(fs::read(place.path("cache")).unwrap(), b"mine");
}
