//! The plans that `NINETOOTH_DUMP` receives. `UPDATE_EXPECT=1 cargo test` refreshes the texts.

use expect_test::expect_file;

use super::*;

/// The plan of an operator, without the program that follows it.
fn plan(arguments: &str) -> String {
    let place = Place::new();
    let status = Command::new(env!("CARGO_BIN_EXE_ninetooth"))
        .arg("ptx")
        .args(arguments.split(' '))
        .env("NINETOOTH_DUMP", place.path("dump"))
        .output()
        .unwrap()
        .status;
    assert!(status.success());
    let mut files = fs::read_dir(place.path("dump")).unwrap().map(|entry| entry.unwrap().path());
    let file = files.find(|path| path.extension().is_some_and(|extension| extension == "plan"));
    let text = fs::read_to_string(file.unwrap()).unwrap();
    format!("{arguments}\n{}\n", text.split_once("\n\n").unwrap().0)
}

#[test]
fn plans_are_as_recorded() {
    let plans = [
        "mm --shape 4096,4096,4096 --arch sm_90a",
        "mm --shape 4096,4096,4096 --arch sm_80",
        "mm --shape 4096,4096,4096 --arch sm_100a",
        "causal_attention --shape 4,32,4096,128 --arch sm_90a",
        "paged_attention --shape 3,29,1024,4096,28,4,128 --arch sm_90a",
        "softmax --shape 4096,4096 --arch sm_90a",
    ];
    expect_file!["plans.txt"].assert_eq(&plans.map(plan).join("\n"));
}
