//! `ninetooth bench`.

use super::*;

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
    for (launches, status) in [(40, 0), (0, 2), (4097, 2)] {
        let mut bench =
            place.command(&format!("bench workloads.json --only add --launches {launches}"));
        assert_eq!(bench.output().unwrap().status.code(), Some(status));
    }
    fs::write(place.path("workloads.json"), json!([row("rope", &[4])]).to_string()).unwrap();
    place.fails("bench workloads.json", &["[batch, seq, heads, dim]"]);
}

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
fn verbose_reports_winners_and_then_candidates() {
    let place = Place::new();
    let workloads = json!([{ "op": "gelu_quick", "dtype": "f32", "shape": [40, 300] }]);
    fs::write(place.path("workloads.json"), workloads.to_string()).unwrap();
    for (flag, expected) in [("", [false, false]), ("-v ", [true, false]), ("-vv ", [true, true])] {
        let mut command = place.command(&format!("{flag}bench workloads.json --turns"));
        fs::write(place.path("numbers"), "0\n").unwrap();
        command.stdin(fs::File::open(place.path("numbers")).unwrap());
        let output = command.env("NINETOOTH_TUNE", "force").output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            ["tuned", "timed"].map(|event| log.contains(&format!("{event} kernel=\"gelu_quick"))),
            expected,
            "{log}"
        );
    }
}

#[test]
fn bench_and_explain_know_the_operators_of_models() {
    let place = Place::new();
    let rows = MODELS
        .map(|(op, shape)| format!(r#"{{"op": "{op}", "dtype": "f32", "shape": [{shape}]}}"#));
    fs::write(place.path("workloads.json"), format!("[{}]", rows.join(","))).unwrap();
    place.succeeds("bench workloads.json --json rows.json");
    let report: Value =
        serde_json::from_slice(&fs::read(place.path("rows.json")).unwrap()).unwrap();
    for (row, (op, shape)) in MODELS.into_iter().enumerate() {
        assert!(report["rows"][row]["us"]["ninetooth"].as_f64().unwrap() > 0.0, "{op}");
        assert!(
            place
                .succeeds(&format!("explain {op} --shape {shape} --arch sm_90a"))
                .contains("apply at")
        );
    }
    place.fails("explain linear_quantised --shape 1,16,32", &["32", "256"]);
    place.fails("explain dequantise --shape 16,32 --set type=q3_k", &["q3_k", "Q6_K"]);
}
