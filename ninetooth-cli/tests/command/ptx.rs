//! `ninetooth ptx`.

use super::*;

#[test]
fn ptx_of_every_operator_assembles_for_every_target() {
    let place = Place::new();
    // The first of the list takes every target.
    let ptxas = std::env::var_os("NINETOOTH_TEST_PTXAS")
        .and_then(|paths| std::env::split_paths(&paths).next());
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
        let shape = PRODUCTS
            .iter()
            .chain(&MODELS)
            .find(|(operator, _)| *operator == name)
            .map_or("4,100,8,128", |(_, shape)| shape);
        let shape = match name {
            "conv1d" => "2,8,30,20,3",
            "bincount" => "4,100,8,128 --set bins=256",
            _ => shape,
        };
        for arch in ["sm_70", "sm_80", "sm_90a", "sm_100a", "sm_120"] {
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
