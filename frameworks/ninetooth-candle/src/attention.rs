//! Attention, with gradients.

use candle_core::{Result, Tensor, bail};
use ninetooth::ops::{self, Attention, AttentionPass, alloc};
use ninetooth::{AnyTensor, Float};
use ninetooth_frameworks::formulas;

use crate::autograd::join;
use crate::call::{launching, window};
use crate::fused::once;
use crate::launch::launch;
use crate::{Argument, Fused, with_type};

/// `softmax(scale q k^T + mask) v`, over `[batch, heads, seq, dim]`. `k` and `v` may have fewer heads.
///
/// With `do_causal`, the last query is at the last key. Unless `softcapping` is 1, the scaled scores become
/// `softcapping tanh(score / softcapping)`. A query that sees no key gives zeros.
///
/// It never stores its scores, except with a soft cap, and in the backward pass with a mask.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let settings = Attention::default().causal(do_causal).scale(scale.into());
    let is_capped = softcapping != 1.0;
    if is_capped && !softcapping.is_normal() {
        bail!("the soft cap of attention is {softcapping}: 1 stands for none");
    }
    let formulas = once!(
        [[Fused; 2]; 2],
        [false, true].map(|causal| {
            [false, true].map(|is_capped| Fused::new(formulas::attention(causal, is_capped)))
        })
    );
    let formula = &formulas[usize::from(do_causal)][usize::from(is_capped)];
    let arguments = |mask| {
        [q, k, v, mask]
            .map(Argument::from)
            .into_iter()
            .chain([scale, softcapping].map(|x| f64::from(x).into()))
    };
    match mask {
        None if !is_capped => without_mask([q, k, v], settings),
        None => formula.call(arguments(&Tensor::zeros((), q.dtype(), q.device())?)).map(|[y]| y),
        Some(mask) if is_capped => formula.call(arguments(mask)).map(|[y]| y),
        Some(mask) => formula.computed_by(arguments(mask), |inputs| forward(inputs, settings)),
    }
}

/// The inputs are `q`, `k`, `v` and perhaps a mask.
fn forward(inputs: &[AnyTensor], settings: Attention) -> ninetooth::Result<AnyTensor> {
    let [q, k, v] = window(inputs, 0);
    with_type!(Float, q.dtype(), T => {
        let mask = inputs.get(3).map(AnyTensor::get).transpose()?;
        alloc::attention::<T>(q.get()?, k.get()?, v.get()?, mask, settings).map(AnyTensor::from)
    })
}

fn without_mask(inputs: [&Tensor; 3], settings: Attention) -> Result<Tensor> {
    let keeps_lse = inputs.iter().any(|input| input.track_op());
    let results = launch(&inputs, &[], |inputs, _| match keeps_lse {
        true => with_type!(Float, inputs[0].dtype(), T => forward_with_lse::<T>(inputs, settings)),
        false => Ok(vec![forward(inputs, settings)?]),
    })?;
    let gradients = || {
        launching(move |all| with_type!(Float, all[0].dtype(), T => backward::<T>(all, settings)))
    };
    Ok(join(&inputs, results, keeps_lse.into(), gradients)?.remove(0))
}

fn forward_with_lse<T: Float>(
    inputs: &[AnyTensor],
    settings: Attention,
) -> ninetooth::Result<Vec<AnyTensor>> {
    let [q, k, v] = window(inputs, 0);
    let queries = q.shape().split_last().map_or(&[][..], |(_, queries)| queries);
    let mut lse = ninetooth::Tensor::empty(q.device(), queries)?;
    let mut out = ninetooth::Tensor::empty(
        q.device(),
        Vec::from_iter(queries.iter().chain(v.shape().last()).copied()),
    )?;
    ops::attention_with_lse::<T>(q.get()?, k.get()?, v.get()?, settings, &mut out, &mut lse)?;
    Ok(vec![out.into(), lse.into()])
}

fn backward<T: Float>(all: &[AnyTensor], settings: Attention) -> ninetooth::Result<Vec<AnyTensor>> {
    let [q, k, v, out, lse, d_out] = window(all, 0);
    let pass = AttentionPass::<T> {
        q: q.get()?,
        k: k.get()?,
        v: v.get()?,
        settings,
        out: out.get()?,
        lse: lse.get()?,
    };
    let like = |x: &AnyTensor| ninetooth::Tensor::empty(x.device(), x.shape());
    let mut gradients = [like(q)?, like(k)?, like(v)?];
    ops::attention_backward(&pass, d_out.get()?, gradients.each_mut())?;
    Ok(gradients.map(AnyTensor::from).into())
}
