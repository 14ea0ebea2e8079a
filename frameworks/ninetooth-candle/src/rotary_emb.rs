//! The functions of `candle_nn::rotary_emb`, with gradients and for any strides.
//!
//! `cos` and `sin` are `[positions, dim / 2]` or `[batch, positions, dim / 2]`, and may have more positions than `xs`.

use candle_core::{D, Result, Tensor, bail};
use ninetooth::AnyTensor;
use ninetooth_frameworks::{formulas, rotate};

use crate::fused::once;
use crate::{Fused, differentiable, with_type};

/// Rotates `[batch, heads, seq, dim]`, pairing the halves of a head.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotary(xs, [cos, sin], Order::HeadsFirst, false)
}

/// Rotates `[batch, heads, seq, dim]`, pairing neighbours.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotary(xs, [cos, sin], Order::HeadsFirst, true)
}

/// Rotates `[batch, seq, heads, dim]`, pairing the halves of a head.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotary(xs, [cos, sin], Order::PositionsFirst, false)
}

enum Order {
    HeadsFirst,
    PositionsFirst,
}

fn rotary(xs: &Tensor, tables: [&Tensor; 2], order: Order, interleaved: bool) -> Result<Tensor> {
    let (batch, second, third, dim) = xs.dims4()?;
    // The place of the heads in a table counts from its end.
    let (seq, heads) = match order {
        Order::HeadsFirst => (third, D::Minus(3)),
        Order::PositionsFirst => (second, D::Minus2),
    };
    let [cos, sin] = tables.map(|table| {
        let fits = match *table.dims() {
            [positions, half] => positions >= seq && 2 * half == dim,
            [own, positions, half] => own == batch && positions >= seq && 2 * half == dim,
            _ => false,
        };
        if !fits {
            bail!("a table of {:?} cannot rotate {:?}", table.shape(), xs.shape());
        }
        table.narrow(D::Minus2, 0, seq)?.unsqueeze(heads)
    });
    let inputs = [xs, &cos?, &sin?];
    let [y] = if tables.iter().any(|table| table.track_op()) {
        let formulas = once!([Fused; 2], [false, true].map(formulas::rotation).map(Fused::new));
        formulas[usize::from(interleaved)].call(inputs)?
    } else {
        let backward =
            move |[_, cos, sin]: [&AnyTensor; 3], _: [&AnyTensor; 1], [dy]: [&AnyTensor; 1]| {
                rotated([dy, cos, sin], interleaved, true)
            };
        differentiable(inputs, |inputs| rotated(inputs, interleaved, false), backward)?
    };
    Ok(y)
}

fn rotated(
    [x, cos, sin]: [&AnyTensor; 3],
    interleaved: bool,
    inverse: bool,
) -> ninetooth::Result<AnyTensor> {
    let mut out = AnyTensor::empty(x.device(), x.dtype(), x.shape())?;
    with_type!(Float, x.dtype(), T => with_type!(Float, cos.dtype(), U => {
        rotate::<T, U>(x.get()?, cos.get()?, sin.get()?, interleaved, inverse, out.get_mut()?)
    }))?;
    Ok(out)
}
