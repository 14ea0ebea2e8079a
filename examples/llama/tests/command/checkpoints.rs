//! The tiny checkpoints of `tests/checkpoints`, against what transformers gives on them.

use std::path::PathBuf;

use super::*;

const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/checkpoints");

/// A copy of a checkpoint, and its path.
fn copied(name: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let copy = |from: &str, to: &str| {
        fs::copy(Path::new(RECORDED).join(from), folder.path().join(to)).unwrap()
    };
    let path = if name.ends_with(".gguf") {
        copy(name, name);
        folder.path().join(name)
    } else {
        copy("tokenizer.json", "tokenizer.json");
        for file in ["config.json", "model.safetensors"] {
            copy(&format!("{name}/{file}"), file);
        }
        folder.path().to_owned()
    };
    (folder, path)
}

#[test]
fn each_architecture_and_format_gives_the_logits_of_transformers() {
    let expected: Value =
        serde_json::from_str(include_str!("../checkpoints/expected.json")).unwrap();
    let prompts: Vec<String> = serde_json::from_value(expected["prompts"].clone()).unwrap();
    let models = expected["models"].as_object().unwrap();
    assert_eq!(models.len(), 7);
    // Chunks that cut the first prompt, and that hold several.
    for ((name, expected), chunk) in models.iter().zip(["5", "100", "1"].iter().cycle()) {
        let (folder, path) = copied(name);
        let file = folder.path().join("logits.json");
        let mut command = command(Some(&path), &prompts[0], 6);
        command.args(prompts[1..].iter().flat_map(|prompt| ["--prompt", prompt]));
        let texts = text(command.args(["--chunk", chunk, "--logits"]).arg(&file).output().unwrap());
        let got: Vec<Vec<f64>> = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        let logits: Vec<Vec<f64>> = serde_json::from_value(expected["logits"].clone()).unwrap();
        let (got, logits) = (got.concat(), logits.concat());
        let squares = |values: &mut dyn Iterator<Item = f64>| values.map(|it| it * it).sum::<f64>();
        let error = squares(&mut got.iter().zip(&logits).map(|(a, b)| a - b))
            / squares(&mut logits.iter().copied());
        // Products in fp8 round their activations to 4 bits, and those of transformers here do not.
        let is_fp8 = name.ends_with("fp8");
        assert!(
            got.len() == logits.len() && error.sqrt() < if is_fp8 { 0.08 } else { 2e-5 },
            "{name}: {}",
            error.sqrt()
        );
        if !is_fp8 {
            assert_eq!(json!(texts.lines().collect::<Vec<_>>()), expected["texts"], "{name}");
        }
    }
}

#[test]
fn draws_follow_the_seed_and_the_settings() {
    let (_folder, path) = copied("qwen3");
    let drawn =
        |more: &str| text(llama(Some(&path), "the cat", 12, &more.split(' ').collect::<Vec<_>>()));
    let greedy = drawn("--temperature 0");
    let first = drawn("--temperature 3 --seed 1");
    assert_ne!(first, greedy);
    assert_ne!(first, drawn("--temperature 3 --seed 2"));
    let twice = drawn("--temperature 3 --seed 1 --prompt a --prompt a");
    let lines: Vec<_> = twice.lines().collect();
    assert!(twice.starts_with(&first) && lines[1] != lines[2], "{twice}");
    for narrow in ["--top-k 1", "--top-p 1e-6", "--min-p 1"] {
        assert_eq!(drawn(&format!("--temperature 3 {narrow}")), greedy);
    }
    for bad in ["--temperature=-1", "--top-p=1.5", "--min-p=nan", "--chunk=0", "--quantised=q4_0"] {
        assert_eq!(llama(Some(&path), "a", 1, &[bad]).status.code(), Some(2), "{bad}");
    }
}

#[test]
fn random_weights_may_be_quantised_and_routed() {
    let (_folder, path) = copied("qwen3_moe");
    let output = llama(Some(&path), "two words", 3, &["--random-weights", "--quantised", "Q4_0"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("3 tokens, "));
    assert_failed(
        llama(Some(&path), "a", 3, &["--random-weights", "--quantised", "q4_k"]),
        &["Q4_K"],
    );
}

/// Writes a file with some bytes replaced, at a distance from the end of a text in it.
fn patched(path: &Path, whole: &[u8], after: &str, distance: usize, new: &[u8]) {
    let at = whole.windows(after.len()).position(|text| text == after.as_bytes()).unwrap();
    let mut bytes = whole.to_vec();
    bytes[at + after.len() + distance..][..new.len()].copy_from_slice(new);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_gguf_file_is_an_error_that_names_the_tensor_or_the_field() {
    let (_folder, path) = copied("qwen3_moe.gguf");
    let whole = fs::read(&path).unwrap();
    let huge = (1u64 << 40).to_le_bytes();
    // A key is followed by a type of 4 bytes and its value. A tensor's name is followed by a rank of 4, its sizes and its type.
    for (after, distance, new, words) in [
        ("general.architecture", 12, &b"mamba123"[..], &["general.architecture", "mamba123"][..]),
        ("qwen3moe.block_count", 0, &[6], &["qwen3moe.block_count", "type"]),
        ("qwen3moe.block_count", 4, &[3], &["lack", "layers.2"]),
        ("qwen3moe.block_coun", 0, b"x", &["lacks", "qwen3moe.block_count"]),
        ("qwen3moe.expert_used_count", 4, &[9], &["num_experts_per_tok", "9"]),
        ("tokenizer.ggml.pre", 12, b"other", &["tokenizer.ggml.pre", "other"]),
        ("tokenizer.ggml.tokens", 8, &huge, &["damaged", "tokenizer.ggml.tokens"]),
        ("blk.1.attn_q.weight", 12, &huge, &["blk.1.attn_q.weight"]),
        ("blk.1.attn_q.weight", 12, &[32], &["blk.1.attn_q.weight", "[32, 32]", "[64, 32]"]),
        ("blk.1.attn_q.weight", 20, &[20], &["blk.1.attn_q.weight", "IQ4_NL"]),
        ("blk.1.attn_q.weight", 20, &[99], &["blk.1.attn_q.weight", "99"]),
        ("blk.1.attn_q.weight", 4, &[33], &["blk.1.attn_q.weight", "33"]),
        ("blk.0.ffn_up_exps.weight", 28, &[6], &["blk.0.ffn_up_exps.weight", "type"]),
        ("GGUF", 4, &huge, &["damaged"]),
    ] {
        patched(&path, &whole, after, distance, new);
        assert_refused(&path, "a", words);
    }
    for (length, words) in
        [(whole.len() - 100, &["damaged", ".weight`"][..]), (300, &["damaged"]), (0, &["damaged"])]
    {
        fs::write(&path, &whole[..length]).unwrap();
        assert_refused(&path, "a", words);
    }
}

#[test]
fn damaged_fp8_safetensors_are_an_error_that_names_the_tensor() {
    let (_folder, folder) = copied("qwen3_moe_fp8");
    let path = folder.join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    patched(&path, &whole, "self_attn.k_proj.weight_scale_in", 0, b"x");
    assert_refused(&folder, "a", &["lack", "k_proj.weight_scale_inv"]);
    patched(&path, &whole, r#"q_proj.weight_scale_inv":{"dtype":"F32","shape":["#, 0, b"2,1");
    assert_refused(&folder, "a", &["q_proj.weight_scale_inv", "[2, 1]"]);
    patched(&path, &whole, r#"o_proj.weight":{"dtype":""#, 0, b"F8_E5M2");
    assert_refused(&folder, "a", &["o_proj.weight", "F8_E5M2"]);
    fs::write(&path, &whole[..whole.len() - 1]).unwrap();
    assert_refused(&folder, "a", &["damaged", ".weight`"]);
    fs::write(&path, [&u64::MAX.to_le_bytes(), &whole[8..]].concat()).unwrap();
    assert_refused(&folder, "a", &["damaged", "header"]);
}
