//! The launches that the cost model is fitted to.

use ninetooth::arrange::attention_blocks;
use ninetooth::prelude::*;
use ninetooth::{Call, Result, ops};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    /// M, N and K. With `k_major`, the right operand is stored as [N, K].
    Gemm {
        shape: [usize; 3],
        k_major: bool,
    },
    GatedMlp {
        shape: [usize; 3],
    },
    /// Batch, heads, tokens and the size of a head.
    Attention {
        shape: [usize; 4],
        causal: bool,
    },
}

/// Square, thin, deep and ragged GEMMs, some with rows that TMA cannot load, and attention of each head size.
pub fn all() -> Vec<Workload> {
    let gemms = [
        ([1024, 1024, 1024], false),
        ([2048, 2048, 2048], true),
        ([3072, 3072, 3072], false),
        ([4096, 4096, 4096], false),
        ([8192, 8192, 512], true),
        ([16, 14336, 4096], true),
        ([300, 4096, 11008], true),
        ([1000, 1000, 1000], false),
        ([4000, 3000, 5000], false),
        ([2050, 2052, 2052], true),
    ];
    let attention = [
        ([4, 48, 1024, 64], false),
        ([2, 32, 3001, 96], false),
        ([4, 32, 4096, 128], true),
        ([2, 16, 2048, 256], false),
    ];
    let gemms = gemms.map(|(shape, k_major)| Workload::Gemm { shape, k_major });
    let attention = attention.map(|(shape, causal)| Workload::Attention { shape, causal });
    [&gemms[..], &[Workload::GatedMlp { shape: [2048, 5632, 2048] }], &attention].concat()
}

#[kernel]
fn attention(
    #[shape(batch, heads, tokens, dim)] q: &Tensor<bf16>,
    #[shape(batch, heads, tokens, dim)] k: &Tensor<bf16>,
    #[shape(batch, heads, tokens, dim)] v: &Tensor<bf16>,
    #[constexpr] causal: bool,
    #[shape(batch, heads, tokens, dim)] out: &mut Tensor<bf16>,
) {
    apply(attention_blocks(q, k, v, out), |q, k, v, out| {
        let (bm, bn) = (q.size(0), k.at(0).size(0));
        let top = program_id(2) * bm;
        let end = if causal { (top + bm).div_ceil(bn).min(k.size(0)) } else { k.size(0) };
        let mask = |scores: Tile<f32>, j: Sym| {
            let is_seen = arange(bn).le(arange(bm).unsqueeze(1) + (top - j * bn));
            if causal { scores.keep(is_seen) } else { scores }
        };
        out.store(ops::attend(q.load(), (k, v), (0, end), scalar(0.125f32), mask).0);
    });
}

/// What is done with a call, whichever kernel it is of.
pub trait Use {
    type Output;

    fn call(self, call: Call<'_, impl Fn()>) -> Result<Self::Output>;
}

pub struct Configs;

impl Use for Configs {
    type Output = Vec<Config>;

    fn call(self, call: Call<'_, impl Fn()>) -> Result<Vec<Config>> {
        call.configs()
    }
}

pub struct Launch<'a>(pub &'a Config);

impl Use for Launch<'_> {
    type Output = ();

    fn call(self, call: Call<'_, impl Fn()>) -> Result<()> {
        call.pin(self.0).launch()
    }
}

/// A workload with its tensors.
pub struct Problem {
    workload: Workload,
    inputs: Vec<Tensor<bf16>>,
    out: Tensor<bf16>,
}

impl Problem {
    /// `make` gives a tensor of a shape. On a GPU its values should be random, since zeros draw less power.
    pub fn new(
        workload: Workload,
        make: impl Fn(&[usize]) -> Result<Tensor<bf16>>,
    ) -> Result<Problem> {
        let (inputs, out) = match workload {
            Workload::Gemm { shape: [m, n, k], k_major } => {
                let right = if k_major { make(&[n, k])?.transpose(0, 1)? } else { make(&[k, n])? };
                (vec![make(&[m, k])?, right], vec![m, n])
            }
            Workload::GatedMlp { shape: [m, n, k] } => {
                (vec![make(&[m, k])?, make(&[2 * n, k])?], vec![m, n])
            }
            Workload::Attention { shape, .. } => {
                (vec![make(&shape)?, make(&shape)?, make(&shape)?], shape.to_vec())
            }
        };
        Ok(Problem { workload, out: Tensor::empty(inputs[0].device(), out)?, inputs })
    }

    pub fn run<U: Use>(&self, usage: U) -> Result<U::Output> {
        let (x, out) = (&self.inputs, &mut self.out.slice(0, ..)?);
        match self.workload {
            Workload::Gemm { .. } => usage.call(ops::Bmm::call(&x[0], &x[1], out)),
            Workload::GatedMlp { .. } => usage.call(ops::GatedMlp::call(&x[0], &x[1], out)),
            Workload::Attention { causal, .. } => {
                usage.call(Attention::call(&x[0], &x[1], &x[2], causal, out))
            }
        }
    }

    /// So many of the ranked configs. Most are from the head of the ranking, where the order matters.
    pub fn sample(&self, count: usize) -> Result<Vec<Config>> {
        let mut ranked = self.run(Configs)?;
        // The second step of split-K has no `dot`, and so another model.
        ranked.retain(|config| config.get("splits").is_none());
        let places = (0..count).map(|index| index + ranked.len() * index.pow(2) / count.pow(2));
        Ok(places.filter_map(|place| ranked.get(place).cloned()).collect())
    }
}
