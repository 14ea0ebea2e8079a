//! Ready-made operators, written with the public language alone.
//!
//! Each takes its inputs, then its scalars, then the `&mut` tensors that it fills. [`alloc`] has
//! the same operators in a form that allocates and returns the outputs, except for those that work
//! in place and those for training. All take any strides. Floats narrower than `f32` are computed
//! in `f32`, and rounded once.
//!
//! ```
//! use ninetooth::{ops, prelude::*};
//!
//! let device = Device::best()?;
//! let x = Tensor::from_slice(&device, [3], &[-1.0f32, 0.0, 2.0])?;
//! let mut out = Tensor::empty(&device, [3])?;
//! ops::relu(&x, &mut out)?;
//! assert_eq!(ops::alloc::add(&x, &out)?.to_vec()?, [-1.0, 0.0, 4.0]);
//! # Ok::<(), ninetooth::Error>(())
//! ```

mod activation;
mod adaptive_pool;
pub mod alloc;
mod attention;
mod attention_backward;
mod causal_conv;
mod channel_norm;
mod conv;
mod conv_settings;
mod copy;
mod decode;
mod delta_rule;
mod dims;
mod elementwise;
mod experts;
mod extremes;
mod fp8;
mod indexing;
mod key_splits;
mod linear;
mod linear_loss;
mod matmul;
mod moments;
mod norm;
mod online_softmax;
mod paged;
mod pool;
mod quantised;
mod reduction;
mod rope;
mod routing;
mod sampling;
mod softmax;
mod sort;
mod strips;
mod training;

pub use activation::*;
pub use adaptive_pool::{adaptive_avg_pool2d, adaptive_max_pool2d};
pub use attention::*;
pub use attention_backward::{
    AttentionPass, attention_backward, attention_with_lse, jagged_attention_backward,
    jagged_attention_with_lse,
};
pub use causal_conv::{CausalConv1d, causal_conv1d};
pub use channel_norm::{batch_norm, group_norm, instance_norm};
pub use conv::{conv1d, conv2d};
pub use conv_settings::{Conv, Conv1d};
pub use copy::{concat, copy, transpose};
pub use decode::{PagedCache, decode_attention, mla_decode};
pub use delta_rule::{DeltaInputs, gated_delta_rule, gated_delta_step};
pub use elementwise::*;
pub use experts::{GroupedMm, Weights, grouped_mm, moe};
pub use extremes::{argmax, argmin, max, min};
pub use fp8::{Fp8, Scaling, grouped_mm_fp8, linear_fp8, quantise_fp8};
pub use indexing::*;
pub use linear::*;
pub use linear_loss::linear_cross_entropy;
pub use matmul::*;
pub use moments::var;
pub use norm::*;
pub use online_softmax::attend;
pub use paged::{PagedAttention, paged_attention};
pub use pool::{Pool, avg_pool2d, max_pool2d};
pub use quantised::{GgufType, Quantised, dequantise, grouped_mm_quantised, linear_quantised};
pub use reduction::{cumsum, mean, prod, sum};
pub use rope::{
    Rope, RopeAt, RopeInterleaved, RopeInterleavedAt, rope, rope_at, rope_interleaved,
    rope_interleaved_at,
};
pub use routing::{Routing, route};
pub use sampling::{Sampling, sample};
pub use softmax::*;
pub use sort::{argsort, sort, topk};
pub use training::{AdamW, EmbeddingBackward, Trained, adamw, embedding_backward};
