//! `ninetooth run`.

use npyz::WriterBuilder;

use super::*;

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
fn run_multiplies_small_integers_without_overflow() {
    let place = Place::new();
    place.succeeds("run mul @int8 @int8 --out squares.npy");
    let products = [978, 50, 850, 50, 18, 178, 850, 178, 2258];
    place.gives("linear squares.npy squares.npy", "<i8", &[3, 3], products);
}

#[test]
fn run_takes_a_boolean_mask_as_pytorch_does() {
    let inputs = "@sequence @sequence @sequence @diagonal";
    Place::new().gives(&format!("attention {inputs} --dtype f16"), "<f2", &[1, 1, 3, 4], -5..7);
}

/// Saves elements that are given as little-endian bytes.
fn save(place: &Place, name: &str, dtype: &str, shape: &str, bytes: &[u8]) {
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}, }}\n");
    let file = [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), bytes];
    fs::write(place.path(name), file.concat()).unwrap();
}

#[test]
fn run_takes_packed_bytes_of_either_sign() {
    let place = Place::new();
    let packed = [0x00u8, 0x7f, 0x80, 0xff, 0x9a, 0x21, 0xe3, 0x4c];
    let x: Vec<_> = (1..=16u8).flat_map(|x| f32::from(x).to_le_bytes()).collect();
    save(&place, "x.npy", "<f4", "(1, 16)", &x);
    save(&place, "scales.npy", "<f4", "(1, 1)", &2f32.to_le_bytes());
    let weights = packed.iter().flat_map(|byte| [byte & 15, byte >> 4]);
    let sum: i32 = weights.zip(1..).map(|(weight, x)| 2 * (i32::from(weight) - 8) * x).sum();

    let line = "linear_int4 x.npy packed.npy scales.npy";
    let words = |of: fn(u8) -> i32| packed.map(|byte| of(byte).to_le_bytes()).concat();
    for (dtype, bytes) in [
        ("|u1", packed.to_vec()),
        ("|i1", packed.to_vec()),
        ("<i4", words(i32::from)),
        ("<i4", words(|byte| (byte as i8).into())),
    ] {
        save(&place, "packed.npy", dtype, "(1, 8)", &bytes);
        place.gives(line, "<f4", &[1, 1], [sum]);
    }
    save(&place, "packed.npy", "<i4", "(1, 8)", &words(|byte| i32::from(byte) << 16));
    place.fails(&format!("run {line} --out out.npy"), &["`packed`", "one byte", "i32"]);
}

#[test]
fn run_has_log1p_and_expm1() {
    let place = Place::new();
    let inputs = [1e-20, -0.5, 3.0];
    save(&place, "x.npy", "<f8", "(3,)", &inputs.map(f64::to_le_bytes).concat());
    for (name, expected) in [("log1p", inputs.map(libm::log1p)), ("expm1", inputs.map(libm::expm1))]
    {
        place.succeeds(&format!("run {name} x.npy --out out.npy"));
        let got = place.array("out.npy").2;
        assert!((0..3).all(|at| (got[at] / expected[at] - 1.0).abs() < 1e-15), "{name}: {got:?}");
    }
}

#[test]
fn run_reduces_and_sorts() {
    let place = Place::new();
    place.gives("min @int8 --set dim=1", "|i1", &[3], [-5, -1, 3]);
    place.gives("argmin @fortran", "<i8", &[], [0]);
    place.gives("prod @int8 --set dim=1", "<i8", &[3], [120, 0, 360]);
    place.gives("var @c_order", "<f4", &[], [13]);
    place.gives("sort @ids --dtype i32", "<i4", &[3], [-1, 0, 2]);
    place.gives("argsort @ids --set descending=true", "<i8", &[3], [0, 1, 2]);
    place.gives("topk @c_order --set k=2", "<f4", &[3, 2], [-2, -3, 2, 1, 6, 5]);
    assert_eq!(place.array("out.1.npy").2, [3.0, 2.0].repeat(3));
    place.fails("run topk @c_order --set k=5 --out out.npy", &["`k` is 5", "[3, 4]"]);

    place.succeeds("run logsumexp @weight --out out.npy");
    let expected = (1..=4).map(|x| f64::from(x).exp()).sum::<f64>().ln();
    assert!((place.array("out.npy").2[0] - expected).abs() < 1e-5);
}

#[test]
fn run_moves_elements_by_index() {
    let place = Place::new();
    place.gives("gather @weight @ids", "<f4", &[3], [3, 1, 0]);
    place.gives("scatter @ids @ids @weight --dtype i32", "<i4", &[4], [0, 2, 2, 4]);
    place.gives("index_add @ids @ids @weight --dtype i32", "<i4", &[4], [1, 2, 5, 4]);
    place.gives("bincount @ids", "<i8", &[3], [1, 0, 1]);
    place.gives("bincount @int8 @c_order --set bins=3", "<f4", &[3], [0, 1, 2]);
    place.gives("concat @int8", "|i1", &[3, 4], -5..7);
    place.gives("concat @int8 @c_order @int8", "<f4", &[9, 4], (-5..7).cycle().take(36));
    place.fails("run concat @int8 @weight --out out.npy", &["[3, 4]", "[4]"]);
    place.fails("run gather @weight @weight --out out.npy", &["`indices`", "integers"]);
}

#[test]
fn run_clamps_and_selects() {
    let place = Place::new();
    place.gives("clamp @int8 --set min=-1", "|i1", &[3, 4], (-5..7).map(|x| x.max(-1)));
    place.gives("clamp @int8 --set max=1000", "|i1", &[3, 4], -5..7);
    place.fails("run clamp @int8 --set min=0.5 --out out.npy", &["`min`", "--dtype"]);
    place.succeeds("run lt @c_order @scalar --out small.npy");
    place.gives("select small.npy @int8 @scalar", "<f4", &[3, 4], (-5..7).map(|x| x.min(2)));
    place.succeeds("run acosh @c_order --out angles.npy");
    place.succeeds("run is_nan angles.npy --out undefined.npy");
    place.gives("sum undefined.npy", "<i8", &[], [6]);
}

#[test]
fn run_has_the_layers_of_convolutional_networks() {
    let place = Place::new();
    let floats = |values: &[f32]| values.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>();
    save(&place, "x.npy", "<f4", "(1, 2, 2)", &floats(&[1.0, 3.0, 10.0, 2.0]));
    save(&place, "filters.npy", "<f4", "(2, 1, 2)", &floats(&[1.0, 1.0, 1.0, -1.0]));
    save(&place, "ones.npy", "<f4", "(2,)", &floats(&[1.0, 1.0]));
    place.gives("conv1d x.npy filters.npy --set groups=2", "<f4", &[1, 2, 1], [4, 8]);
    for line in ["instance_norm x.npy", "group_norm x.npy --set groups=2", "batch_norm x.npy"] {
        place.gives(&format!("{line} --dtype f16"), "<f2", &[1, 2, 2], [-1, 1, 1, -1]);
    }
    let stored = "batch_norm x.npy ones.npy ones.npy ones.npy";
    place.gives(&format!("{stored} ones.npy --dtype f16"), "<f2", &[1, 2, 2], [1, 3, 10, 2]);
    place.fails(&format!("run {stored} --out out.npy"), &["`variance`"]);
    place.gives("max_pool2d @c_order --set ceil_mode=true", "<f4", &[2, 2], [0, 2, 4, 6]);
    place.gives("max_pool2d @c_order --set dilation=2", "<f4", &[1, 1], [5]);
    place.gives("adaptive_avg_pool2d @c_order --set output_size=1,4", "<f4", &[1, 4], -1..3);
    place.gives("adaptive_max_pool2d @c_order --set output_size=2", "<f4", &[2, 2], [0, 2, 4, 6]);
}

#[test]
fn run_takes_the_operators_of_models() {
    let place = Place::new();
    let save = |name: &str, shape: &[u64], values: &[i32]| {
        let file = fs::File::create(place.path(name)).unwrap();
        let options = npyz::WriteOptions::new().default_dtype().shape(shape);
        let mut writer = options.writer(file).begin_nd().unwrap();
        writer.extend(values.iter().copied()).and_then(|()| writer.finish()).unwrap();
    };
    save("x.npy", &[3, 1], &[7, 14, 28]);
    save("weight.npy", &[2, 1, 1], &[10, 100]);
    save("offsets.npy", &[3], &[0, 1, 3]);
    place.gives("grouped_mm x.npy weight.npy offsets.npy", "<f8", &[3, 1], [70, 1400, 2800]);
    place.gives("route @c_order --set top=2", "<i4", &[3, 2], [3, 2, 3, 2, 3, 2]);
    place.gives("sample @c_order @ids --set top_k=1", "<i8", &[3], [3; 3]);

    place.succeeds("run quantise_fp8 x.npy --set scaling=row --out q.npy --out s.npy");
    let squares = [49, 98, 196, 98, 196, 392, 196, 392, 784];
    place.gives("linear_fp8 q.npy s.npy q.npy s.npy", "<f4", &[3, 3], squares);

    // A scale of 2 in f16, and signed codes.
    save("blocks.npy", &[1, 34], &Vec::from_iter([0, 0x40].into_iter().chain(-16..16)));
    place.gives(
        "dequantise blocks.npy --set type=q8_0",
        "<f4",
        &[1, 32],
        (-16..16).map(|code| 2 * code),
    );

    save("taps.npy", &[1, 2], &[1, 10]);
    save("history.npy", &[2, 1, 1], &[1, 2]);
    place.gives(
        "causal_conv1d x.npy taps.npy history.npy offsets.npy",
        "<f8",
        &[3, 1],
        [71, 142, 294],
    );
    assert_eq!(place.array("out.1.npy").2, [7.0, 28.0]);
}
