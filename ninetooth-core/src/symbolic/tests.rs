use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;
use crate::seeded;

/// An expression as written, which evaluates without the algebra.
#[derive(Clone, Debug)]
enum Tree {
    Constant(i64),
    Symbol(usize),
    Node(usize, Box<Tree>, Box<Tree>),
}

/// `n` in 1..=12, `m` in -5..=9, `i` in 0..n and `v` in 0..4.
fn symbol(index: usize) -> Expr {
    match index {
        0 => Expr::symbol(Var::Local(0), 1, 12),
        1 => Expr::symbol(Var::Local(1), -5, 9),
        2 => Expr::index(Var::Local(2), symbol(0)),
        _ => Expr::index(Var::Local(3), 4),
    }
}

fn points() -> impl Strategy<Value = Vec<[i64; 4]>> {
    let point = (1..=12i64, -5..=9i64, 0..12i64, 0..4i64).prop_map(|(n, m, i, v)| [n, m, i % n, v]);
    prop::collection::vec(point, 24)
}

fn trees() -> impl Strategy<Value = Tree> {
    let constants = prop::sample::select(vec![-4, -1, 0, 1, 2, 3, 4, 8, 16]);
    let leaf = prop_oneof![constants.prop_map(Tree::Constant), (0..4usize).prop_map(Tree::Symbol)];
    leaf.prop_recursive(4, 24, 2, |inner| {
        (0..8usize, inner.clone(), inner).prop_map(|(op, a, b)| Tree::Node(op, a.into(), b.into()))
    })
}

impl Tree {
    fn value(&self, point: &[i64; 4]) -> i64 {
        match self {
            Tree::Constant(value) => *value,
            Tree::Symbol(index) => point[*index],
            Tree::Node(op, a, b) => {
                let a = a.value(point);
                let b = b.value(point);
                let div = a.div_euclid(b.max(1));
                let rem = a.rem_euclid(b.max(1));
                [a + b, a - b, a * b, div, rem, a.min(b), a.max(b), div + i64::from(rem > 0)][*op]
            }
        }
    }

    fn expr(&self) -> Expr {
        match self {
            Tree::Constant(value) => (*value).into(),
            Tree::Symbol(index) => symbol(*index),
            Tree::Node(op, a, b) => match (op, a.expr(), b.expr()) {
                (0, a, b) => a + b,
                (1, a, b) => a - b,
                (2, a, b) => a * b,
                (3, a, b) => a.floor_div(b.maximum(1)),
                (4, a, b) => a.modulo(b.maximum(1)),
                (5, a, b) => a.minimum(b),
                (6, a, b) => a.maximum(b),
                (_, a, b) => a.ceil_div(b.maximum(1)),
            },
        }
    }
}

fn at(point: [i64; 4]) -> impl Fn(Var) -> i64 {
    move |var| match var {
        Var::Local(index) => point[index],
        _ => unreachable!(),
    }
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn simplifying_keeps_values_and_claims_hold(tree in trees(), points in points()) {
        let expr = tree.expr();
        let range = expr.range();
        let decided = expr.decide();
        let recombined = expr.recombine();
        let without_remainders = expr.without_remainders();
        for point in points {
            let value = tree.value(&point);
            prop_assert_eq!(expr.evaluate(&at(point)), value, "{}", expr);
            prop_assert_eq!(recombined.evaluate(&at(point)), value);
            prop_assert_eq!(without_remainders.evaluate(&at(point)), value);
            prop_assert_eq!(expr.normalise_test().evaluate(&at(point)) >= 0, value >= 0);
            prop_assert!(range.low <= value && value <= range.high);
            prop_assert!(value.abs() <= expr.magnitude(&|_| None));
            prop_assert!(decided.is_none_or(|decided| decided == (value >= 0)));
        }
    }

    #[test]
    fn substituting_commutes_with_evaluating(tree in trees(), points in points()) {
        for point in points.into_iter().take(4) {
            let expr = tree.expr().with(Var::Local(0), &point[0].into());
            prop_assert_eq!(expr.evaluate(&at(point)), tree.value(&point));
        }
    }
}

/// The properties above would also hold if the prover never answered.
#[test]
fn proofs_succeed_often_enough() {
    let mut runner = TestRunner::new(seeded(1));
    let trees = trees();
    let samples = std::iter::repeat_with(|| trees.new_tree(&mut runner).unwrap().current().expr());
    let varying: Vec<_> =
        samples.filter(|expr| expr.range().low < expr.range().high).take(1000).collect();
    let proved = |answer| varying.iter().filter(|expr| expr.decide() == Some(answer)).count();
    assert!(proved(true) >= 500, "only {} were proved to be at least 0", proved(true));
    assert!(proved(false) >= 40, "only {} were proved to be negative", proved(false));
}

fn size(index: usize) -> Expr {
    Expr::symbol(Var::Argument(index), 1, 1 << 40)
}

#[test]
fn neighbours_in_a_flattened_matrix_are_neighbours_in_memory() {
    let t = Expr::index(Var::Thread, 1024);
    let v = Expr::index(Var::Element(0), 8);
    let d = size(0);
    let position = &t * 8 + &v;
    assert_eq!(position.floor_div(&d * 8), t.floor_div(&d));
    assert_eq!(position.modulo(&d * 8), t.modulo(&d) * 8 + v);
}

#[test]
fn unravelling_and_ravelling_cancel() {
    let position = Expr::index(Var::Element(0), 1 << 40);
    let shape = [size(0), size(1) * 4, size(2)];
    assert_eq!(Expr::ravel(&position.unravel(&shape), &shape), position);
}

#[test]
fn proofs_use_symbolic_bounds() {
    let n = size(0);
    let tile = Expr::index(Var::Program(0), n.ceil_div(64));
    assert!((&tile * 64).is_below(&n));
    assert!(!(&tile * 64 + 1).is_below(&n));
    assert_eq!(n.ceil_div(64).minimum(&n), n.ceil_div(64));
}
