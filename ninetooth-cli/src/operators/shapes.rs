//! From the shape of a workload to the shapes of an operator's inputs.

/// What the workload's shape means, and the function.
pub type Shapes = (&'static str, fn(&[usize]) -> Option<Vec<Vec<usize>>>);

pub const SAME: Shapes = ("that of each input", |shape| Some(vec![shape.to_vec(); 2]));

pub const GATED: Shapes = ("[tokens, d]", |shape| {
    shape.split_last().map(|(d, rows)| vec![[rows, &[d.saturating_mul(2)]].concat()])
});

pub const ROWS: Shapes =
    ("[rows, n]", |shape| shape.last().map(|&n| vec![shape.to_vec(), vec![n], vec![n]]));

pub const RESIDUAL: Shapes =
    ("[rows, n]", |shape| shape.last().map(|&n| vec![shape.to_vec(), shape.to_vec(), vec![n]]));

pub const TARGETS: Shapes = ("[rows, classes]", |shape| {
    shape.split_last().map(|(_, rows)| vec![shape.to_vec(), rows.to_vec()])
});

pub const ROPE: Shapes = ("[batch, seq, heads, dim]", |shape| {
    shape
        .last_chunk()
        .map(|&[seq, _, dim]| vec![shape.to_vec(), vec![seq, dim / 2], vec![seq, dim / 2]])
});

pub const EMBEDDING: Shapes = ("[tokens, vocabulary, d]", |shape| {
    shape.split_last_chunk::<2>().map(|(tokens, table)| vec![table.to_vec(), tokens.to_vec()])
});

pub const CACHE: Shapes = ("[tokens, slots, heads, dim]", |shape| {
    let (&[tokens, slots], entry) = shape.split_first_chunk()?;
    let (new, cache) = ([&[tokens], entry].concat(), [&[slots], entry].concat());
    Some(vec![new.clone(), new, vec![tokens], cache.clone(), cache])
});
