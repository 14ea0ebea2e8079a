//! The command, as a user runs it. NumPy wrote the files in `data`: most hold -5 to 6 as a 3 by 4
//! matrix.

mod arrange;
mod bench;
mod cache;
mod explain;
mod fuzz;
mod plans;
mod ptx;
mod run;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use npyz::NpyFile;
use serde_json::{Value, json};
use tempfile::TempDir;

/// A folder to work in, with a separate cache.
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
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{line}: {errors}");
        // Between them, the tests launch every operator, and none may look like a mistake.
        assert!(!errors.contains("NINETOOTH_WARNINGS"), "{line}: {errors}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, line: &str, words: &[&str]) {
        assert_fails(&mut self.command(line), words);
    }

    fn array(&self, name: &str) -> (String, Vec<u64>, Vec<f64>) {
        let file = NpyFile::new(fs::File::open(self.path(name)).unwrap()).unwrap();
        let dtype = file.dtype().descr().replace('\'', "");
        let shape = file.shape().to_vec();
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

/// The operators of language models, each with a shape.
const MODELS: [(&str, &str); 17] = [
    ("paged_attention", "1,2,20,40,4,2,32"),
    ("mla_decode", "2,16,576,40,16"),
    ("rope_at", "5,3,16"),
    ("rope_interleaved_at", "5,3,16"),
    ("route", "9,12"),
    ("grouped_mm", "3,70,40,64"),
    ("moe", "9,4,2,64,32"),
    ("quantise_fp8", "5,256"),
    ("linear_fp8", "5,136,256"),
    ("grouped_mm_fp8", "3,70,136,256"),
    ("dequantise", "20,512"),
    ("linear_quantised", "5,40,512"),
    ("grouped_mm_quantised", "3,70,40,256"),
    ("sample", "3,1000"),
    ("gated_delta_rule", "2,70,2,32"),
    ("gated_delta_step", "2,2,32"),
    ("causal_conv1d", "2,9,40,4"),
];
