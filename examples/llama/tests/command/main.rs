//! Runs the command on a tiny model that the test makes, against the architecture's definition in `f64`.

mod checkpoints;
mod hub;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

const WORDS: usize = 50;
const HIDDEN: usize = 24;
const WIDE: usize = 40;
const HEADS: usize = 4;
const SHARED: usize = 2;
const DIM: usize = 8;
const LAYERS: usize = 2;

/// Each tensor's shape and values, by name.
type Weights = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

fn weights() -> Weights {
    let mut shapes = vec![
        ("model.embed_tokens".to_owned(), vec![WORDS, HIDDEN]),
        ("lm_head".into(), vec![WORDS, HIDDEN]),
        ("model.norm".into(), vec![HIDDEN]),
    ];
    for layer in 0..LAYERS {
        let layer_shapes = [
            ("input_layernorm", vec![HIDDEN]),
            ("post_attention_layernorm", vec![HIDDEN]),
            ("self_attn.q_proj", vec![HEADS * DIM, HIDDEN]),
            ("self_attn.k_proj", vec![SHARED * DIM, HIDDEN]),
            ("self_attn.v_proj", vec![SHARED * DIM, HIDDEN]),
            ("self_attn.o_proj", vec![HIDDEN, HEADS * DIM]),
            ("mlp.gate_proj", vec![WIDE, HIDDEN]),
            ("mlp.up_proj", vec![WIDE, HIDDEN]),
            ("mlp.down_proj", vec![HIDDEN, WIDE]),
        ];
        shapes.extend(
            layer_shapes.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)),
        );
    }
    let mut state = 1u32;
    let tensor = |(name, shape): (String, Vec<usize>)| {
        let value = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 8) as f32 / (1 << 24) as f32 + if shape.len() == 1 { 0.5 } else { -0.5 }
        };
        let values = (0..shape.iter().product()).map(value).collect();
        (name + ".weight", (shape, values))
    };
    shapes.into_iter().map(tensor).collect()
}

fn save<'a>(tensors: impl Iterator<Item = (&'a String, &'a (Vec<usize>, Vec<f32>))>, path: &Path) {
    let bytes: Vec<(_, _, Vec<u8>)> = tensors
        .map(|(name, (shape, values))| {
            (name, shape, values.iter().flat_map(|x| x.to_le_bytes()).collect())
        })
        .collect();
    let views = bytes.iter().map(|(name, shape, data)| {
        (name, TensorView::new(Dtype::F32, shape.to_vec(), data).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}

/// A model whose config has these changes. Token `i` is the word `wi`.
fn folder(changes: Value) -> TempDir {
    let mut config = json!({
        "model_type": "llama", "vocab_size": WORDS, "hidden_size": HIDDEN, "intermediate_size": WIDE,
        "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": SHARED,
        "head_dim": DIM, "max_position_embeddings": 40, "rms_norm_eps": 1e-5, "rope_theta": 100,
        "eos_token_id": null,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let vocab: BTreeMap<_, _> = (0..WORDS).map(|word| (format!("w{word}"), word)).collect();
    let tokenizer = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "w0" },
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), format!("\u{feff}{config}")).unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    save(weights().iter(), &folder.path().join("model.safetensors"));
    folder
}

fn write_json(model: &TempDir, name: &str, contents: Value) {
    fs::write(model.path().join(name), contents.to_string()).unwrap();
}

fn command(model: Option<&Path>, prompt: &str, tokens: usize) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_llama"));
    command.args(["--dtype", "f32", "--prompt", prompt, "--tokens", &tokens.to_string()]);
    command.args(model.into_iter().flat_map(|model| [Path::new("--model"), model]));
    command.env("NINETOOTH_TUNE", "off").env("NINETOOTH_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
    command
}

fn llama(model: Option<&Path>, prompt: &str, tokens: usize, more: &[&str]) -> Output {
    command(model, prompt, tokens).args(more).output().unwrap()
}

#[track_caller]
fn text(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The next token. Each pair of a head rotates by its frequency at each position.
fn next_token(
    weights: &Weights,
    tokens: &[usize],
    head: &str,
    frequencies: [f64; DIM / 2],
) -> usize {
    let of = |name: &str| {
        weights[&format!("{name}.weight")].1.iter().map(|&x| f64::from(x)).collect::<Vec<_>>()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let times =
        |name: &str, x: &[f64]| of(name).chunks(x.len()).map(|row| dot(row, x)).collect::<Vec<_>>();
    let norm = |name: &str, x: &[f64]| {
        let size = (dot(x, x) / HIDDEN as f64 + 1e-5).sqrt();
        x.iter().zip(of(name)).map(|(x, weight)| x / size * weight).collect::<Vec<_>>()
    };
    let rotate = |x: Vec<f64>, position: usize| -> Vec<f64> {
        let turned = |at: usize| {
            let (sin, cos) = (position as f64 * frequencies[at % (DIM / 2)]).sin_cos();
            x[at] * cos + x[at ^ (DIM / 2)] * if at % DIM < DIM / 2 { -sin } else { sin }
        };
        (0..x.len()).map(turned).collect()
    };
    let mut stream: Vec<_> = tokens
        .iter()
        .map(|token| of("model.embed_tokens")[token * HIDDEN..][..HIDDEN].to_vec())
        .collect();
    for layer in 0..LAYERS {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let mut seen = Vec::new();
        for (position, x) in stream.iter_mut().enumerate() {
            let [q, k, v] = ["q", "k", "v"].map(|part| {
                times(&name(&format!("self_attn.{part}_proj")), &norm(&name("input_layernorm"), x))
            });
            seen.push((rotate(k, position), v));
            let q = rotate(q, position);
            let attended = (0..HEADS * DIM).map(|at| {
                let query = &q[at / DIM * DIM..][..DIM];
                let first = at / DIM / (HEADS / SHARED) * DIM;
                let weight = |key: &[f64]| (dot(query, &key[first..]) / (DIM as f64).sqrt()).exp();
                seen.iter().map(|(k, v)| weight(k) * v[first + at % DIM]).sum::<f64>()
                    / seen.iter().map(|(k, _)| weight(k)).sum::<f64>()
            });
            x.iter_mut()
                .zip(times(&name("self_attn.o_proj"), &attended.collect::<Vec<_>>()))
                .for_each(|(x, y)| *x += y);
            let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"]
                .map(|part| times(&name(part), &norm(&name("post_attention_layernorm"), x)));
            let gated: Vec<_> =
                gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            x.iter_mut().zip(times(&name("mlp.down_proj"), &gated)).for_each(|(x, y)| *x += y);
        }
    }
    let logits = times(head, &norm("model.norm", &stream[tokens.len() - 1]));
    (0..WORDS).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap()
}

/// The prompt `w3 w14 w15` and 20 more tokens, with each frequency times its factor.
fn expected(head: &str, factors: [f64; DIM / 2]) -> Vec<usize> {
    let weights = weights();
    let mut tokens = vec![3, 14, 15];
    let frequencies = [0, 1, 2, 3].map(|pair| 100f64.powf(-(pair as f64) / 4.0) * factors[pair]);
    (0..20).for_each(|_| tokens.push(next_token(&weights, &tokens, head, frequencies)));
    tokens
}

fn words(tokens: &[usize]) -> String {
    tokens.iter().map(|token| format!("w{token}")).collect::<Vec<_>>().join(" ") + "\n"
}

/// The tokens up to the first `end` after the prompt.
fn before(tokens: &[usize], end: usize) -> &[usize] {
    &tokens[..3 + tokens[3..].iter().position(|&token| token == end).unwrap()]
}

#[test]
fn continues_a_prompt_as_the_definition_does() {
    let plain = expected("lm_head", [1.0; 4]);
    let continued = |changes| text(llama(Some(folder(changes).path()), "w3 w14 w15", 20, &[]));
    assert_eq!(continued(json!({})), words(&plain));
    let ended = continued(json!({ "eos_token_id": [99, plain[9]] }));
    assert_eq!(ended, words(before(&plain, plain[9])));
    // In 40 positions the pairs make 6.37, 2.013, 0.64 and 0.20 rotations.
    let llama3 = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 40 });
    let slowed = expected("lm_head", [1.0, 0.42051, 0.125, 0.125]);
    assert_ne!(slowed, plain);
    assert_eq!(continued(json!({ "rope_scaling": llama3 })), words(&slowed));
}

#[test]
fn tied_weights_are_stored_under_either_name_or_both() {
    let model = folder(json!({ "tie_word_embeddings": true }));
    let weights = weights();
    let continued = |stored: &Weights| {
        save(stored.iter(), &model.path().join("model.safetensors"));
        text(llama(Some(model.path()), "w3 w14 w15", 20, &[]))
    };
    let [tied, untied] =
        ["model.embed_tokens", "lm_head"].map(|head| words(&expected(head, [1.0; 4])));
    assert_ne!(tied, untied);
    assert_eq!(continued(&weights), untied);
    let mut stored = weights;
    stored.remove("lm_head.weight");
    assert_eq!(continued(&stored), tied);
    let embedding = stored.remove("model.embed_tokens.weight").unwrap();
    stored.insert("lm_head.weight".into(), embedding);
    assert_eq!(continued(&stored), tied);
}

#[test]
fn the_end_tokens_of_the_generation_config_replace_those_of_the_config() {
    let plain = expected("lm_head", [1.0; 4]);
    let early = plain[3];
    let late = *plain[4..].iter().find(|&&token| token != plain[3]).unwrap();
    let model = folder(json!({ "eos_token_id": early }));
    for (generation, end) in [
        (json!({ "eos_token_id": [99, late] }), late),
        (json!({ "eos_token_id": late }), late),
        (json!({ "eos_token_id": null }), early),
        (json!({ "temperature": 0.6 }), early),
    ] {
        write_json(&model, "generation_config.json", generation);
        let output = llama(Some(model.path()), "w3 w14 w15", 20, &[]);
        assert_eq!(text(output), words(before(&plain, end)));
    }
    write_json(&model, "generation_config.json", json!({ "eos_token_id": "last" }));
    assert_refused(model.path(), "w3", &["generation_config.json", "damaged"]);
}

#[test]
fn add_bos_token_overrides_the_tokenizers_template() {
    let model = folder(json!({ "bos_token_id": 3 }));
    let plain = expected("lm_head", [1.0; 4]);
    let check = |settings: Value, prompt: &str| {
        write_json(&model, "tokenizer_config.json", settings);
        assert_eq!(text(llama(Some(model.path()), prompt, 4, &[])), words(&plain[..7]));
    };
    check(json!({ "add_bos_token": true }), "w14 w15");
    check(json!({ "bos_token": "w3" }), "w3 w14 w15");

    let mut tokenizer: Value =
        serde_json::from_slice(&fs::read(model.path().join("tokenizer.json")).unwrap()).unwrap();
    let [first, rest] = [("SpecialToken", "w3"), ("Sequence", "A")]
        .map(|(kind, id)| json!({ kind: { "id": id, "type_id": 0 } }));
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "single": [first, rest], "pair": [first, rest],
        "special_tokens": { "w3": { "id": "w3", "ids": [3], "tokens": ["w3"] } },
    });
    write_json(&model, "tokenizer.json", tokenizer);
    check(json!({}), "w14 w15");
    check(json!({ "add_bos_token": true, "bos_token": "w3" }), "w14 w15");
    check(json!({ "add_bos_token": false, "bos_token": "w3" }), "w3 w14 w15");

    let described = json!({ "add_bos_token": true, "bos_token": { "content": "w7" } });
    write_json(&model, "tokenizer_config.json", described);
    assert_eq!(text(llama(Some(model.path()), "w14", 0, &[])), "w7 w14\n");
}

#[test]
fn reads_shards_and_times_random_weights() {
    let model = folder(json!({}));
    let weights = weights();
    fs::remove_file(model.path().join("model.safetensors")).unwrap();
    let output = llama(Some(model.path()), "two words", 3, &["--random-weights"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("3 tokens, "));
    let shard = |name: &str| format!("part-{}.safetensors", name.len() % 2);
    for file in ["", "1"].map(shard) {
        save(weights.iter().filter(|(name, _)| shard(name) == file), &model.path().join(&file));
    }
    let map: BTreeMap<_, _> = weights.keys().map(|name| (name, shard(name))).collect();
    fs::write(
        model.path().join("model.safetensors.index.json"),
        json!({ "weight_map": map }).to_string(),
    )
    .unwrap();
    assert_eq!(
        text(llama(Some(model.path()), "w3 w14 w15", 20, &[])),
        words(&expected("lm_head", [1.0; 4]))
    );
}

#[track_caller]
fn assert_refused(model: &Path, prompt: &str, words: &[&str]) {
    assert_failed(llama(Some(model), prompt, 30, &[]), words);
}

#[track_caller]
fn assert_failed(output: Output, words: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

#[test]
fn a_model_or_prompt_that_cannot_run_is_a_clear_error() {
    for (changes, words) in [
        (json!({ "model_type": "gpt2" }), &["gpt2", "supported"][..]),
        (json!({ "hidden_act": "gelu" }), &["hidden_act", "gelu"]),
        (json!({ "rope_scaling": { "type": "yarn" } }), &["yarn"]),
        (json!({ "rope_scaling": { "type": "linear" } }), &["rope"]),
        (json!({ "num_key_value_heads": 3 }), &["4 heads", "3"]),
        (json!({ "num_attention_heads": 0 }), &["sizes from 1"]),
        (json!({ "hidden_size": "wide" }), &["config.json", "wide"]),
        (json!({ "intermediate_size": 48 }), &["mlp.", "40", "48"]),
        (json!({ "num_hidden_layers": 3 }), &["lack", "model.layers.2."]),
        (json!({ "vocab_size": 2 }), &["token 3", "only 2"]),
    ] {
        assert_refused(folder(changes).path(), "w3", words);
    }
    let model = folder(json!({}));
    assert_refused(model.path(), &"w1 ".repeat(11), &["11 tokens", "context length of 40"]);
    assert_refused(model.path(), " ", &["no tokens"]);
    assert_refused(&model.path().join("absent"), "w3", &["absent", "not a folder"]);
    for name in ["model.safetensors", "tokenizer.json", "config.json"] {
        let path = model.path().join(name);
        let bytes = fs::read(model.path().join(name)).unwrap();
        fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
        assert_refused(model.path(), "w3", &[name, "damaged"]);
        fs::remove_file(path).unwrap();
        assert_refused(model.path(), "w3", &["cannot read", name]);
    }
}

/// `smollm2.json` has the 32 greedy tokens that transformers 5.27 gives in `f32`.
#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_agrees_with_transformers() {
    let cases: Vec<BTreeMap<String, String>> =
        serde_json::from_str(include_str!("../smollm2.json")).unwrap();
    for case in cases {
        assert_eq!(
            text(llama(None, &case["prompt"], 32, &[])),
            format!("{}{}\n", case["prompt"], case["text"])
        );
    }
}
