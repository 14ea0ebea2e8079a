//! Each ready function beside the same maths in candle's own operators, which have gradients.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use candle_nn::rotary_emb as slow;
use ninetooth_candle::{loss, ops, rotary_emb};

pub type Function = Box<dyn Fn(&[Tensor]) -> Result<Tensor>>;

pub struct Case {
    pub name: &'static str,
    pub shapes: Vec<Vec<usize>>,
    pub ours: Function,
    pub unfused: Function,
    /// candle's fused form, which has no gradient.
    #[allow(dead_code, reason = "only the example times it")]
    pub fused: Option<Function>,
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub batch: usize,
    pub heads: usize,
    pub seq: usize,
    pub dim: usize,
    pub width: usize,
}

impl Case {
    fn new(
        name: &'static str,
        shapes: &[&[usize]],
        ours: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
        unfused: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
    ) -> Case {
        let shapes = shapes.iter().map(|shape| shape.to_vec()).collect();
        Case { name, shapes, ours: Box::new(ours), unfused: Box::new(unfused), fused: None }
    }

    fn fused(self, fused: impl Fn(&[Tensor]) -> Result<Tensor> + 'static) -> Case {
        Case { fused: Some(Box::new(fused)), ..self }
    }

    pub fn inputs(&self, dtype: DType, device: &Device) -> Result<Vec<Var>> {
        let input = |(seed, shape): (usize, &Vec<usize>)| {
            Var::from_tensor(&noise(shape, seed, dtype, device)?)
        };
        self.shapes.iter().enumerate().map(input).collect()
    }
}

/// Values from -2 to 2, the same on every run.
pub fn noise(shape: &[usize], seed: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let value = |place: usize| {
        ((place as f64 + 0.37 * seed as f64 + 0.5).sin() * 4375.85).fract() as f32 * 2.0
    };
    let values = (0..shape.iter().product()).map(value);
    Tensor::from_iter(values, device)?.reshape(shape)?.to_dtype(dtype)
}

/// The result, and then the gradient of each variable for some gradient of that.
pub fn with_gradients(y: Tensor, variables: &[Var]) -> Result<Vec<Tensor>> {
    // Every type holds these exactly.
    let weights =
        (noise(y.dims(), 99, DType::F32, y.device())? * 8.0)?.round()?.to_dtype(y.dtype())?;
    let gradients = (&y * weights)?.backward()?;
    let of = |variable: &Var| {
        gradients
            .get(variable)
            .cloned()
            .ok_or_else(|| candle_core::Error::msg("a gradient is missing"))
    };
    [Ok(y.detach())].into_iter().chain(variables.iter().map(of)).collect()
}

/// The largest difference, over the largest magnitude of `expected`. It is NaN if any element is.
pub fn error(got: &Tensor, expected: &Tensor) -> Result<f64> {
    assert_eq!(got.shape(), expected.shape());
    let values = |x: &Tensor| x.flatten_all()?.to_dtype(DType::F64)?.to_vec1::<f64>();
    let largest =
        |values: Vec<f64>| values.into_iter().map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0);
    let differences = values(got)?.iter().zip(values(expected)?).map(|(a, b)| a - b).collect();
    Ok(largest(differences) / largest(values(expected)?).max(1e-30))
}

/// `softmax(scale q k^T + mask) v`.
pub fn attention(
    x: &[Tensor],
    mask: Option<&Tensor>,
    causal: bool,
    scale: f64,
    cap: f64,
) -> Result<Tensor> {
    let (batch, heads, queries, _) = x[0].dims4()?;
    let (_, shared, keys, _) = x[1].dims4()?;
    let repeated = |x: &Tensor| {
        x.unsqueeze(2)?
            .expand((batch, shared, heads / shared, keys, x.dim(3)?))?
            .flatten(1, 2)?
            .contiguous()
    };
    let mut scores = (x[0].contiguous()?.matmul(&repeated(&x[1])?.t()?)? * scale)?;
    if cap != 1.0 {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(mask) = mask {
        scores = scores.broadcast_add(mask)?;
    }
    if causal {
        let places = |length: usize, shift: usize| {
            Tensor::arange(shift as u32, (length + shift) as u32, x[0].device())
        };
        let is_hidden = places(keys, 0)?
            .unsqueeze(0)?
            .broadcast_gt(&places(queries, keys - queries)?.unsqueeze(1)?)?;
        scores = scores.broadcast_add(&(is_hidden.to_dtype(scores.dtype())? * -1e4)?)?;
    }
    candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&repeated(&x[2])?)
}

pub fn cases(Sizes { batch, heads, seq, dim, width }: Sizes) -> Vec<Case> {
    use candle_nn::ops as nn;

    let rows: &[usize] = &[batch, seq, width];
    let by_head: &[usize] = &[batch, heads, seq, dim];
    let keys: &[usize] = &[batch, heads / 2, seq + 16, dim];
    let table: &[usize] = &[seq + 2, dim / 2];
    let unary =
        |name, ours: fn(&Tensor) -> Result<Tensor>, unfused: fn(&Tensor) -> Result<Tensor>| {
            Case::new(name, &[rows], move |x| ours(&x[0]), move |x| unfused(&x[0]))
        };
    type Rotation = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    // Most models do not train their tables. They are made once, so that they are not timed.
    let rope = |name, shape: &[usize], [ours, unfused, fused]: [Rotation; 3]| {
        let with_tables = move |rotate: Rotation| {
            let tables = std::cell::OnceCell::new();
            move |x: &[Tensor]| {
                let make = |seed| {
                    noise(&[seq, dim / 2], seed, DType::BF16, x[0].device())?.to_dtype(x[0].dtype())
                };
                let known = tables
                    .get()
                    .filter(|[cos, _]: &&[Tensor; 2]| cos.dtype() == x[0].dtype())
                    .cloned();
                let [cos, sin] =
                    known.map_or_else(|| Ok::<_, candle_core::Error>([make(7)?, make(8)?]), Ok)?;
                tables.get_or_init(|| [cos.clone(), sin.clone()]);
                rotate(&x[0], &cos, &sin)
            }
        };
        Case::new(name, &[shape], with_tables(ours), with_tables(unfused)).fused(with_tables(fused))
    };
    let sdpa = |name, masks: usize, causal, cap: f32| {
        let shapes = [by_head, keys, keys, &[seq, seq + 16]];
        let ours = move |x: &[Tensor]| ops::sdpa(&x[0], &x[1], &x[2], x.get(3), causal, 0.125, cap);
        Case::new(name, &shapes[..3 + masks], ours, move |x| {
            attention(x, x.get(3), causal, 0.125, cap.into())
        })
    };
    let targets = move |x: &Tensor| {
        Tensor::from_iter((0..batch * seq).map(|row| (row * 7 % width) as u32), x.device())
    };
    vec![
        unary("softmax_last_dim", ops::softmax_last_dim, |x| nn::softmax(x, D::Minus1))
            .fused(|x| nn::softmax_last_dim(&x[0])),
        unary("softmax", |x| ops::softmax(x, 1), |x| nn::softmax(x, 1)),
        unary("log_softmax", |x| ops::log_softmax(x, D::Minus1), |x| nn::log_softmax(x, D::Minus1)),
        unary("silu", ops::silu, nn::silu),
        unary("swiglu", ops::swiglu, nn::swiglu),
        unary("sigmoid", ops::sigmoid, nn::sigmoid),
        unary(
            "hard_sigmoid",
            |x| ops::hard_sigmoid(&(x * 2.0)?),
            |x| nn::hard_sigmoid(&(x * 2.0)?),
        ),
        unary("mish", ops::mish, nn::mish),
        unary("leaky_relu", |x| ops::leaky_relu(x, 0.25), |x| nn::leaky_relu(x, 0.25)),
        unary(
            "selu",
            |x| ops::selu(x, 1.5, 1.25),
            |x| {
                // candle's own takes only `f32`.
                nn::selu(&x.to_dtype(DType::F32)?, 1.5, 1.25)?.to_dtype(x.dtype())
            },
        ),
        unary("gelu", ops::gelu, Tensor::gelu),
        unary("gelu_erf", ops::gelu_erf, Tensor::gelu_erf),
        Case::new(
            "rms_norm",
            &[rows, &[width]],
            |x| ops::rms_norm(&x[0], &x[1], 1e-3),
            |x| nn::rms_norm_slow(&x[0], &x[1], 1e-3),
        )
        .fused(|x| nn::rms_norm(&x[0], &x[1], 1e-3)),
        Case::new(
            "layer_norm",
            &[rows, &[width], &[width]],
            |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-3),
            |x| nn::layer_norm_slow(&x[0], &x[1], &x[2], 1e-3),
        )
        .fused(|x| nn::layer_norm(&x[0], &x[1], &x[2], 1e-3)),
        rope("rope", by_head, [rotary_emb::rope, slow::rope_slow, slow::rope]),
        rope("rope_i", by_head, [rotary_emb::rope_i, slow::rope_i_slow, slow::rope_i]),
        rope(
            "rope_thd",
            &[batch, seq, heads, dim],
            [
                rotary_emb::rope_thd,
                |x, cos, sin| slow::rope_slow(&x.transpose(1, 2)?, cos, sin)?.transpose(1, 2),
                slow::rope_thd,
            ],
        ),
        Case::new(
            "rope, trained tables",
            &[by_head, table, table],
            |x| rotary_emb::rope(&x[0], &x[1], &x[2]),
            |x| slow::rope_slow(&x[0], &x[1], &x[2]),
        ),
        Case::new(
            "rope_i, trained tables",
            &[by_head, table, table],
            |x| rotary_emb::rope_i(&x[0], &x[1], &x[2]),
            |x| slow::rope_i_slow(&x[0], &x[1], &x[2]),
        ),
        Case::new(
            "cross_entropy",
            &[&[batch * seq, width]],
            move |x| loss::cross_entropy(&x[0], &targets(&x[0])?),
            move |x| candle_nn::loss::cross_entropy(&x[0].contiguous()?, &targets(&x[0])?),
        ),
        sdpa("sdpa", 0, false, 1.0),
        sdpa("sdpa, causal", 0, true, 1.0),
        sdpa("sdpa, masked", 1, true, 1.0),
        sdpa("sdpa, capped", 0, true, 2.0),
        sdpa("sdpa, masked and capped", 1, false, 2.0),
    ]
}
