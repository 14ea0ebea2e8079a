//! The gradients of causal attention, in two kernels and in one.

use ninetooth::Result;
use ninetooth::arrange::{along, head_width, matrices};
use ninetooth::prelude::*;

use super::harness::{Bench, Pairs, inner_product, part, sample};

/// Attention, and the base-2 logarithm of each query's sum of weights.
#[kernel]
fn forward<T: Float<FloatAcc = f32>>(
    #[shape(b, h, s, d)] q: &Tensor<T>,
    #[shape(b, h, s, d)] k: &Tensor<T>,
    #[shape(b, h, s, d)] v: &Tensor<T>,
    scale: f32,
    #[shape(b, h, s, d)] out: &mut Tensor<T>,
    #[shape(b, h, s)] lse: &mut Tensor<f32>,
) {
    let (q, k, v, out) = arrange::attention_blocks(q, k, v, out);
    let lse = matrices(lse.unsqueeze(3), (block_size_in("bm", 16..=256), 1));
    apply((q, k, v, out, lse), |q, k, v, out, lse| {
        let (bm, bn) = (q.size(0), k.at(0).size(0));
        let (q, top) = (q.load().or(0.0), program_id(2) * bm);
        let (mut most, mut total, mut sum) =
            (full((), f64::NEG_INFINITY), zeros::<f32>(()), zeros::<f32>(()));
        for j in 0..(top + bm).div_ceil(bn).min(k.size(0)) {
            let visible = arange(bn) + j * bn <= arange(bm).unsqueeze(1) + top;
            let scores = (dot(q, k.at(j).load().transpose()) * (scale * std::f32::consts::LOG2_E))
                .keep(visible)
                .or(f64::NEG_INFINITY);
            let larger = scores.amax(-1).max(most);
            let (weights, decay) = ((scores - larger).exp2(), (most - larger).exp2());
            total = total * decay + weights.sum(-1);
            sum = sum * decay + dot(weights.to::<T>(), v.at(j).load().or(0.0));
            most = larger;
        }
        out.store(sum / total);
        lse.store(most + total.log2());
    });
}

#[kernel]
fn delta<T: Float>(
    #[shape(..r, d)] o: &Tensor<T>,
    #[shape(..r, d)] go: &Tensor<T>,
    #[shape(..r)] out: &mut Tensor<f32>,
) {
    let rows = block_size_in("rows", 1..=128);
    let [o, go] = [o, go].map(|x| x.flatten(..-1).tile((rows, ..)).squeeze(1));
    apply((o, go, out.flatten(..).tile(rows)), |o, go, out| {
        out.store((o.load().to::<f32>() * go.load().to::<f32>()).sum(1).squeeze(1));
    });
}

/// A program owns `bn` keys, and walks the queries from the diagonal on. With `dq`, it is FlashAttention-2's one pass.
#[kernel]
fn dkdv<T: Float<FloatAcc = f32>>(
    #[shape(b, h, s, d)] q: &Tensor<T>,
    #[shape(b, h, s, d)] k: &Tensor<T>,
    #[shape(b, h, s, d)] v: &Tensor<T>,
    #[shape(b, h, s, d)] go: &Tensor<T>,
    #[shape(b, h, s)] lse: &Tensor<f32>,
    #[shape(b, h, s)] delta: &Tensor<f32>,
    scale: f32,
    #[shape(b, h, s, d)] dk: &mut Tensor<T>,
    #[shape(b, h, s, d)] dv: &mut Tensor<T>,
    #[shape(b, h, s, d)] dq: Option<&mut Tensor<f32>>,
) {
    let (bm, bn, w) = (block_size_in("bm", 16..=256), block_size_in("bn", 16..=256), head_width(d));
    let ([k, v], [dk, dv]) =
        ([k, v].map(|x| matrices(x, (bn, w))), [dk, dv].map(|x| matrices(x, (bn, w))));
    let [q, go] = [q, go].map(|x| along(matrices(x, (bm, w)), 2).expand(dk.shape()));
    let [lse, delta] =
        [lse, delta].map(|x| along(matrices(x.unsqueeze(3), (bm, 1)), 2).expand(dk.shape()));
    let dq = dq.map(|x| matrices(x, (bm, w)));
    apply((q, k, v, go, lse, delta, dk, dv), |q, k, v, go, lse, delta, dk, dv| {
        let (k, v, left) = (k.load(), v.load(), program_id(2) * bn);
        let (mut sk, mut sv) = (zeros::<f32>((bn, w)), zeros::<f32>((bn, w)));
        for i in left / bm..q.size(0) {
            let (q, go) = (q.at(i).load(), go.at(i).load());
            let visible = arange(bn).unsqueeze(1) + left <= arange(bm) + i * bm;
            let p = (dot(k, q.transpose()) * (scale * std::f32::consts::LOG2_E)
                - lse.at(i).load().transpose())
            .exp2();
            let p = select(visible, p, 0.0);
            sv += dot(p.to::<T>(), go);
            let ds = (p * (dot(v, go.transpose()) - delta.at(i).load().transpose())).to::<T>();
            sk += dot(ds, q);
            if let Some(dq) = dq {
                dq.at((program_id(0), program_id(1), i, 0))
                    .atomic_add(dot(ds.transpose(), k) * scale);
            }
        }
        dk.store(sk * scale);
        dv.store(sv);
    });
}

#[kernel]
fn dq<T: Float<FloatAcc = f32>>(
    #[shape(b, h, s, d)] q: &Tensor<T>,
    #[shape(b, h, s, d)] k: &Tensor<T>,
    #[shape(b, h, s, d)] v: &Tensor<T>,
    #[shape(b, h, s, d)] go: &Tensor<T>,
    #[shape(b, h, s)] lse: &Tensor<f32>,
    #[shape(b, h, s)] delta: &Tensor<f32>,
    scale: f32,
    #[shape(b, h, s, d)] dq: &mut Tensor<T>,
) {
    let (bm, bn, w) = (block_size_in("bm", 16..=256), block_size_in("bn", 16..=256), head_width(d));
    let (q, k, v, dq) = arrange::attention_blocks(q, k, v, dq);
    let [lse, delta] = [lse, delta].map(|x| matrices(x.unsqueeze(3), (bm, 1)));
    apply((q, k, v, matrices(go, (bm, w)), lse, delta, dq), |q, k, v, go, lse, delta, dq| {
        let (q, go, lse, delta, top) =
            (q.load(), go.load(), lse.load(), delta.load(), program_id(2) * bm);
        let mut sum = zeros::<f32>((bm, w));
        for j in 0..(top + bm).div_ceil(bn).min(k.size(0)) {
            let k = k.at(j).load();
            let visible = arange(bn) + j * bn <= arange(bm).unsqueeze(1) + top;
            let p = select(
                visible,
                (dot(q, k.transpose()) * (scale * std::f32::consts::LOG2_E) - lse).exp2(),
                0.0,
            );
            sum += dot((p * (dot(go, v.at(j).load().transpose()) - delta)).to::<T>(), k);
        }
        dq.store(sum * scale);
    });
}

/// One head's inputs, on the host.
struct Head {
    q: Vec<f64>,
    k: Vec<f64>,
    v: Vec<f64>,
    go: Vec<f64>,
    dim: usize,
}

impl Head {
    /// For one query, the weight of each key that it sees, and the gradient of that key's unscaled score.
    fn query(&self, i: usize) -> Vec<[f64; 2]> {
        let Head { q, k, v, go, dim } = self;
        let scale = (*dim as f64).sqrt().recip();
        let against = |own: &[f64], others: &[f64]| -> Vec<f64> {
            others
                .chunks(*dim)
                .take(i + 1)
                .map(|other| inner_product(&own[i * dim..], other))
                .collect()
        };
        let mut weights: Vec<_> = against(q, k).iter().map(|score| (score * scale).exp()).collect();
        let total: f64 = weights.iter().sum();
        weights.iter_mut().for_each(|weight| *weight /= total);
        let dp = against(go, v);
        let delta = inner_product(&weights, &dp);
        weights.iter().zip(dp).map(|(&p, dp)| [p, p * (dp - delta) * scale]).collect()
    }

    fn dq(&self, got: &[f64]) -> Pairs {
        let mut pairs = Vec::new();
        for i in sample(got.len() / self.dim, 24) {
            let terms = self.query(i);
            for d in 0..self.dim {
                let products =
                    terms.iter().zip(self.k.chunks(self.dim)).map(|([_, ds], key)| ds * key[d]);
                pairs.push((got[i * self.dim + d], products.sum()));
            }
        }
        pairs
    }

    /// Only the last keys are checked, since few queries see those.
    fn dk_and_dv(&self, dk: &[f64], dv: &[f64]) -> Pairs {
        let length = dk.len() / self.dim;
        let first = length.saturating_sub(200);
        let mut expected = [(); 2].map(|()| vec![0.0; dk.len()]);
        for i in first..length {
            for (j, [p, ds]) in self.query(i).into_iter().enumerate().skip(first) {
                for d in 0..self.dim {
                    expected[0][j * self.dim + d] += ds * self.q[i * self.dim + d];
                    expected[1][j * self.dim + d] += p * self.go[i * self.dim + d];
                }
            }
        }
        let both = [dk, dv].into_iter().zip(expected);
        both.flat_map(|(got, expected)| got.iter().copied().zip(expected).skip(first * self.dim))
            .collect()
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    [128, 64].into_iter().try_for_each(|dim| gradients(bench, dim))
}

fn gradients(bench: &Bench, dim: usize) -> Result<()> {
    let prefix = format!("backward_{dim}");
    if !bench.wants(&prefix) {
        return Ok(());
    }
    let shape @ [b, h, s, _] = bench.size([1, 2, 150, dim / 2], [4, 2048 / dim, 4096, dim]);
    let scale = (shape[3] as f32).sqrt().recip();
    let random = |seed| bench.normal::<bf16>(&shape, seed, 1.0, 0.0);
    let [q, k, v, go] = [random(1)?, random(2)?, random(3)?, random(4)?];
    let mut o = bench.zeros(&shape)?;
    let mut lse = bench.zeros(&[b, h, s])?;
    let mut deltas = bench.zeros(&[b, h, s])?;
    let config = Config::new().with("bm", 64).with("bn", 64).with("warps", 4).with("stages", 2);
    Forward::call(&q, &k, &v, scale, &mut o, &mut lse)
        .pin(&config.with("cluster", 1).with("overlap", 1))
        .launch()?;
    Delta::call(&o, &go, &mut deltas)
        .pin(&Config::new().with("rows", 32).with("warps", 4))
        .launch()?;
    let last = [b - 1, h - 1];
    let head = || -> Result<Head> {
        let [q, k, v, go] = [&q, &k, &v, &go].map(|x| part(x, &last));
        Ok(Head { q: q?, k: k?, v: v?, go: go?, dim: shape[3] })
    };

    bench.run(
        &format!("{prefix}_delta"),
        (&mut bench.zeros(&[b, h, s])?, 1e-5),
        |driver, out| driver.take(Delta::call(&o, &go, out)),
        |out| {
            let pair = |i| {
                let at = [b - 1, h - 1, i];
                Ok((part(out, &at)?[0], inner_product(&part(&o, &at)?, &part(&go, &at)?)))
            };
            sample(s, 8).map(pair).collect()
        },
    )?;
    // Both gradients are halves of one tensor, which is then all that is checked.
    let halves =
        |both: &Tensor<bf16>| Ok::<_, ninetooth::Error>([both.slice(0, ..b)?, both.slice(0, b..)?]);
    let mut both = bench.zeros(&[2 * b, h, s, shape[3]])?;
    let dk_and_dv = |both: &Tensor<bf16>| -> Result<Pairs> {
        let [dk, dv] = halves(both)?;
        Ok(head()?.dk_and_dv(&part(&dk, &last)?, &part(&dv, &last)?))
    };
    let [mut dk, mut dv] = halves(&both)?;
    bench.run(
        &format!("{prefix}_dkdv"),
        (&mut both, 0.015),
        |driver, _| {
            driver.take(Dkdv::call(&q, &k, &v, &go, &lse, &deltas, scale, &mut dk, &mut dv, None))
        },
        dk_and_dv,
    )?;
    bench.run(
        &format!("{prefix}_dq"),
        (&mut bench.zeros(&shape)?, 0.015),
        |driver, out| driver.take(Dq::call(&q, &k, &v, &go, &lse, &deltas, scale, out)),
        |out| Ok(head()?.dq(&part(out, &last)?)),
    )?;
    bench.run(
        &format!("{prefix}_one_pass"),
        (&mut bench.zeros(&shape)?, 0.015),
        |driver, out| {
            driver.take(Dkdv::call(
                &q,
                &k,
                &v,
                &go,
                &lse,
                &deltas,
                scale,
                &mut dk,
                &mut dv,
                Some(out),
            ))
        },
        |out| Ok([head()?.dq(&part(out, &last)?), dk_and_dv(&both)?].concat()),
    )
}
