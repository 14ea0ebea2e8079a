//! `ninetooth explain` and `ninetooth export`.

use super::*;

#[test]
fn explain_gives_the_space_the_winner_and_the_accesses() {
    let place = Place::new();
    let text = place.succeeds("explain silu_and_mul --shape 8192,5461 --arch sm_90a");
    let phrases = [
        "space: 60 configs",
        "cut by block <=",
        "winner: block",
        "registers",
        "2 does not divide d = 5461",
    ];
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{text}");
    place.fails("explain mm --shape 4,4 --arch sm_80", &["[m, n, k]"]);
    place.fails("explain softmax --shape 4,4 --dtype i32 --arch sm_80", &["softmax", "i32"]);
}

#[test]
fn export_writes_the_same_files_every_time() {
    let place = Place::new();
    let export = |folder: &str| {
        let listing = place
            .succeeds(&format!("export conv2d --shape 2,8,9,7,20,3,2 --arch sm_80 --out {folder}"));
        let (symbol, paths) = listing.split_once('\n').unwrap();
        let texts: Vec<_> =
            paths.lines().map(|path| fs::read_to_string(place.path(path)).unwrap()).collect();
        assert!(
            texts.len() == 4
                && texts[0].contains(&format!("int {symbol}("))
                && texts[2].contains(".target sm_80")
        );
        texts
    };
    assert_eq!(export("first/inner"), export("second"));
    place.fails("export neg --shape 4 --shape 4,4 --out third", &["ranks"]);
    place.fails("export neg --shape 4 --name a/b --out third", &["a/b"]);
    assert!(!place.path("third").exists());
}
