//! The GEMMs of a mixture of experts, whose sizes only the device knows.

use ninetooth::Result;
use ninetooth::prelude::*;

use super::harness::{Bench, Pairs, inner_product, part, sample, shuffled};

/// `silu(x[token] g^T) * (x[token] u^T)`, with each block's own expert.
#[kernel]
fn up(
    #[shape(t, hid)] x: &Tensor<bf16>,
    #[shape(e, 2 * n, hid)] w: &Tensor<bf16>,
    #[shape(p)] token: &Tensor<i32>,
    #[shape(blocks)] expert: &Tensor<i32>,
    #[constexpr] bm: usize,
    #[constexpr] guard: bool,
    #[shape(p, n)] out: &mut Tensor<bf16>,
) {
    let (bn, bk) = (block_size_in("bn", 32..=256), block_size_in("bk", 32..=256));
    let out = out.tile((bm, bn));
    let a = arrange::along(x.lookup(0, token).tile((bm, bk)), 1).expand(out.shape());
    let [g, u] = [w.slice(1, ..n), w.slice(1, n..)].map(|w| arrange::matrices(w, (bn, bk)));
    apply((a, out), |a, out| {
        let (own, j) = (expert.at(program_id(0)).load(), program_id(1));
        let live = if guard { own >= 0 } else { scalar(true) };
        if live {
            let (mut gate, mut up) = (zeros::<f32>(out.shape()), zeros::<f32>(out.shape()));
            for i in 0..a.size(0) {
                let a = a.at(i).load();
                gate += dot(a, g.at((own, j, i)).load().transpose());
                up += dot(a, u.at((own, j, i)).load().transpose());
            }
            out.store(gate * gate.sigmoid() * up);
        }
    });
}

/// `out[slot] = weights[slot] * (x w^T)`.
#[kernel]
fn down(
    #[shape(p, n)] x: &Tensor<bf16>,
    #[shape(e, hid, n)] w: &Tensor<bf16>,
    #[shape(p)] slot: &Tensor<i32>,
    #[shape(blocks)] expert: &Tensor<i32>,
    #[shape(tk)] weights: &Tensor<f32>,
    #[constexpr] bm: usize,
    #[constexpr] guard: bool,
    #[shape(tk, hid)] out: &mut Tensor<bf16>,
) {
    let (bn, bk) = (block_size_in("bn", 32..=256), block_size_in("bk", 32..=256));
    let out = out.lookup(0, slot).tile((bm, bn));
    let a = arrange::along(x.tile((bm, bk)), 1).expand(out.shape());
    let (w, weights) = (arrange::matrices(w, (bn, bk)), weights.lookup(0, slot).tile(bm));
    apply((a, out), |a, out| {
        let (own, j) = (expert.at(program_id(0)).load(), program_id(1));
        let live = if guard { own >= 0 } else { scalar(true) };
        if live {
            let mut sum = zeros::<f32>(out.shape());
            for i in 0..a.size(0) {
                sum += dot(a.at(i).load(), w.at((own, j, i)).load().transpose());
            }
            out.store(sum * weights.at(program_id(0)).load().unsqueeze(1));
        }
    });
}

/// `torch._grouped_mm`, with `jagged` over offsets on the device.
#[kernel]
fn grouped(
    #[shape(rows, hid)] x: &Tensor<bf16>,
    #[shape(e, n, hid)] w: &Tensor<bf16>,
    #[shape(e + 1)] offsets: &Tensor<i32>,
    most: usize,
    #[constexpr] guard: bool,
    #[shape(rows, n)] out: &mut Tensor<bf16>,
) {
    let (x, out) = (x.jagged(0, offsets).limit(1, most), out.jagged(0, offsets).limit(1, most));
    apply(arrange::matrix_product(x, w.permute((0, 2, 1)), out), |a, b, c| {
        let rows = offsets.at(program_id(0) + 1).load() - offsets.at(program_id(0)).load();
        if !guard || rows > program_id(1) * c.shape().size(0) {
            let mut sum = zeros::<f32>(c.shape());
            for i in 0..a.size(0) {
                sum += dot(a.at(i).load(), b.at(i).load());
            }
            c.store(sum);
        }
    });
}

/// DeepGEMM's "contiguous" layout, whose rows are sorted and padded to blocks.
#[kernel]
fn contiguous(
    #[shape(p, hid)] x: &Tensor<bf16>,
    #[shape(e, n, hid)] w: &Tensor<bf16>,
    #[shape(blocks)] expert: &Tensor<i32>,
    #[constexpr] bm: usize,
    #[constexpr] loaded: bool,
    #[shape(p, n)] out: &mut Tensor<bf16>,
) {
    let (bn, bk) = (block_size_in("bn", 32..=256), block_size_in("bk", 32..=256));
    let (out, w) = (out.tile((bm, bn)), arrange::matrices(w, (bn, bk)));
    apply((arrange::along(x.tile((bm, bk)), 1).expand(out.shape()), out), |a, out| {
        let own = expert.at(program_id(0)).load();
        // Two ways to skip an unused block: no turns, or a branch.
        let turns = host! { if loaded { select(own.ge(0), a.size(0).to::<i32>(), 0).sym() } else { a.size(0) } };
        if loaded || own >= 0 {
            let mut sum = zeros::<f32>(out.shape());
            for i in 0..turns {
                sum += dot(a.at(i).load(), w.at((own, program_id(1), i)).load().transpose());
            }
            out.store(sum);
        }
    });
}

/// Each token's choices, sorted by expert and padded to blocks as by vLLM's `moe_align_block_size`.
struct Routing {
    /// For each row, `token * choices + choice`, or -1 for padding.
    slots: Vec<i32>,
    /// For each block of rows, its expert or -1.
    experts: Vec<i32>,
    /// Where each expert's rows would start without padding.
    offsets: Vec<i32>,
}

impl Routing {
    fn new(tokens: usize, experts: usize, choices: usize, bm: usize) -> Routing {
        let mut chosen = vec![Vec::new(); experts];
        for token in 0..tokens {
            for (choice, &expert) in shuffled(experts, token as u64)[..choices].iter().enumerate() {
                chosen[expert as usize].push((token * choices + choice) as i32);
            }
        }
        let mut routing = Routing { slots: Vec::new(), experts: Vec::new(), offsets: vec![0] };
        for (expert, slots) in chosen.iter().enumerate() {
            routing.offsets.push(routing.offsets[expert] + slots.len() as i32);
            routing.slots.extend(slots);
            routing.experts.resize(routing.slots.len().div_ceil(bm), expert as i32);
            routing.slots.resize(routing.experts.len() * bm, -1);
        }
        let blocks = (tokens * choices + experts * (bm - 1)) / bm;
        routing.experts.resize(blocks, -1);
        routing.slots.resize(blocks * bm, -1);
        routing
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    if !bench.wants("moe") {
        return Ok(());
    }
    let [tokens, e, choices, hid, n, bm] =
        bench.size([150, 5, 2, 96, 40, 64], [4096, 128, 8, 2048, 768, 128]);
    let Routing { slots, experts, offsets } = Routing::new(tokens, e, choices, bm);
    let rows = slots.len();
    let live: Vec<_> = (0..rows).filter(|&row| slots[row] >= 0).collect();
    let token = bench
        .integers(&Vec::from_iter(slots.iter().map(|slot| slot.div_euclid(choices as i32))))?;
    let slot = bench.integers(&slots)?;
    let expert = bench.integers(&experts)?;
    let w1 = bench.normal::<bf16>(&[e, 2 * n, hid], 1, 0.03, 0.0)?;
    let w2 = bench.normal::<bf16>(&[e, hid, n], 2, 0.03, 0.0)?;
    let x = bench.normal::<bf16>(&[rows, hid], 3, 1.0, 0.0)?;
    let product = |x: &Tensor<bf16>, row: usize, w: &Tensor<bf16>, expert: i32, column: usize| {
        Ok::<_, ninetooth::Error>(inner_product(
            &part(x, &[row])?,
            &part(w, &[expert as usize, column])?,
        ))
    };
    // `expected` gets a row that is no padding and a column, and gives the row of `out` too.
    let compare = |out: &Tensor<bf16>,
                   expected: &dyn Fn(usize, usize) -> Result<(usize, f64)>|
     -> Result<Pairs> {
        let mut pairs = Vec::new();
        for row in sample(live.len(), bench.size(usize::MAX, 8)) {
            for column in sample(out.shape()[1], 4) {
                let (row, value) = expected(row, column)?;
                pairs.push((part(out, &[row, column])?[0], value));
            }
        }
        Ok(pairs)
    };

    let unpadded = x.slice(0, ..tokens * choices)?;
    let bounds = bench.integers(&offsets)?;
    bench.run(
        "moe_grouped",
        (&mut bench.zeros(&[tokens * choices, 2 * n])?, 1e-2),
        |driver, out| driver.take(Grouped::call(&unpadded, &w1, &bounds, tokens, false, out)),
        |out| {
            compare(out, &|row, column| {
                Ok((row, product(&x, row, &w1, experts[live[row] / bm], column)?))
            })
        },
    )?;
    bench.run(
        "moe_contiguous",
        (&mut bench.zeros(&[rows, 2 * n])?, 1e-2),
        |driver, out| driver.take(Contiguous::call(&x, &w1, &expert, bm, true, out)),
        |out| {
            compare(out, &|row, column| {
                Ok((live[row], product(&x, live[row], &w1, experts[live[row] / bm], column)?))
            })
        },
    )?;
    let by_token = x.slice(0, ..tokens)?;
    bench.run(
        "moe_up",
        (&mut bench.zeros(&[rows, n])?, 1e-2),
        |driver, out| driver.take(Up::call(&by_token, &w1, &token, &expert, bm, true, out)),
        |out| {
            compare(out, &|row, column| {
                let row = live[row];
                let half = |first| {
                    product(
                        &x,
                        slots[row] as usize / choices,
                        &w1,
                        experts[row / bm],
                        first + column,
                    )
                };
                Ok((row, half(0)? / (1.0 + (-half(0)?).exp()) * half(n)?))
            })
        },
    )?;
    let hidden = bench.normal::<bf16>(&[rows, n], 4, 1.0, 0.0)?;
    let weights = bench.normal::<f32>(&[tokens * choices], 5, 0.2, 1.0)?;
    bench.run(
        "moe_down",
        (&mut bench.zeros(&[tokens * choices, hid])?, 1e-2),
        |driver, out| {
            driver.take(Down::call(&hidden, &w2, &slot, &expert, &weights, bm, true, out))
        },
        |out| {
            compare(out, &|row, column| {
                let row = live[row];
                let slot = slots[row] as usize;
                Ok((
                    slot,
                    product(&hidden, row, &w2, experts[row / bm], column)?
                        * part(&weights, &[slot])?[0],
                ))
            })
        },
    )
}
