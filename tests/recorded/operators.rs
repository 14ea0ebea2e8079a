//! The shipped operators at the benchmarks' shapes, with the cost model's configs.

use expect_test::expect_file;
use ninetooth::Result;
use ninetooth::ops::{
    Attention, Conv, Fp8, GgufType, PagedAttention, PagedCache, Quantised, Scaling, Sequences,
    Weights, alloc,
};
use ninetooth::prelude::*;

use crate::{TARGETS, empty, short_hash};

pub type Launch = Box<dyn Fn(&Device) -> Result<()>>;

fn case<R>(name: String, launch: impl Fn(&Device) -> Result<R> + 'static) -> (String, Launch) {
    (name, Box::new(move |device| launch(device).map(drop)))
}

fn unary<T: Element, U: Element>(
    name: &str,
    shape: [usize; 2],
    operator: fn(&Tensor<T>) -> Result<Tensor<U>>,
) -> (String, Launch) {
    case(format!("{name} {} {shape:?}", T::DTYPE), move |device| operator(&empty(device, &shape)))
}

pub fn without_dots() -> Vec<(String, Launch)> {
    let row_of = |x: &Tensor<bf16>| empty::<bf16>(x.device(), &x.shape()[1..]);
    let mut cases = vec![
        unary::<bf16, _>("silu_and_mul", [1, 2 * 14336], alloc::silu_and_mul),
        unary::<bf16, _>("silu_and_mul", [8192, 2 * 14336], alloc::silu_and_mul),
        unary::<bf16, _>("silu_and_mul", [8192, 2 * 5461], alloc::silu_and_mul),
        unary::<f32, _>("silu_and_mul", [4096, 2 * 11008], alloc::silu_and_mul),
        unary::<bf16, _>("gelu_and_mul", [8192, 2 * 14336], alloc::gelu_and_mul),
        unary::<f16, _>("gelu_new", [8191, 16385], alloc::gelu_new),
        unary::<f16, _>("add", [4096, 4096], |x| alloc::add(x, x)),
        unary::<f16, _>("add", [65536, 65536], |x| alloc::add(x, x)),
        unary::<f16, _>("dropout", [4096, 4096], |x| alloc::dropout(x, 0.1, 1)),
        unary::<f16, _>("softmax", [4096, 4096], alloc::softmax),
        unary::<f16, _>("softmax", [4093, 4099], alloc::softmax),
        unary::<bf16, _>("softmax", [131072, 128], alloc::softmax),
        unary::<f32, _>("softmax", [256, 128256], alloc::softmax),
        unary::<bf16, _>("transpose", [8192, 8192], alloc::transpose),
        unary::<bf16, _>("transpose", [8191, 8195], alloc::transpose),
        unary::<f32, _>("sum of columns", [4096, 4096], |x| alloc::sum(x, Some(0))),
        unary::<f32, _>("argmax", [64, 32000], |x| alloc::argmax(x, Some(1))),
        unary::<f32, _>("cumsum", [512, 4096], |x| alloc::cumsum(x, 1)),
        unary::<f16, _>("embedding", [32000, 4096], |x| {
            alloc::embedding(x, &empty::<i32>(x.device(), &[512]))
        }),
    ];
    for shape in [[32, 4096], [16384, 4096], [16001, 5121]] {
        cases.push(case(format!("rms_norm bf16 {shape:?}"), move |device| {
            let x = empty(device, &shape);
            alloc::rms_norm(&x, &row_of(&x), 1e-5)
        }));
        cases.push(case(format!("layer_norm bf16 {shape:?}"), move |device| {
            let x = empty(device, &shape);
            alloc::layer_norm(&x, Some(&row_of(&x)), Some(&row_of(&x)), 1e-5)
        }));
    }
    cases.push(case("rope bf16 [4, 1024, 48, 64]".to_owned(), |device| {
        let angles = empty::<bf16>(device, &[1024, 32]);
        alloc::rope(&empty::<bf16>(device, &[4, 1024, 48, 64]), &angles, &angles)
    }));
    cases
}

fn mm<T: Number>([m, n, k]: [usize; 3]) -> (String, Launch) {
    case(format!("mm {} {:?}", T::DTYPE, [m, n, k]), move |device| {
        alloc::mm(&empty::<T>(device, &[m, k]), &empty(device, &[k, n]))
    })
}

fn linear<T: Number>([m, n, k]: [usize; 3]) -> (String, Launch) {
    case(format!("linear {} {:?}", T::DTYPE, [m, n, k]), move |device| {
        let bias = empty::<T>(device, &[n]);
        alloc::linear(&empty(device, &[m, k]), &empty(device, &[n, k]), Some(&bias))
    })
}

fn attention(shape: [usize; 4], causal: bool) -> (String, Launch) {
    let name = if causal { "causal attention" } else { "attention" };
    case(format!("{name} f16 {shape:?}"), move |device| {
        let x = empty::<f16>(device, &shape);
        alloc::attention(&x, &x, &x, None, Attention::default().causal(causal))
    })
}

pub fn with_dots() -> Vec<(String, Launch)> {
    vec![
        mm::<bf16>([1024, 1024, 1024]),
        mm::<bf16>([4096, 4096, 4096]),
        mm::<bf16>([4097, 4095, 4099]),
        mm::<bf16>([64, 64, 65536]),
        mm::<bf16>([65536, 65536, 1024]),
        mm::<f32>([1024, 1024, 1024]),
        linear::<bf16>([16, 14336, 4096]),
        linear::<bf16>([3000, 11008, 4104]),
        linear::<F8E4M3>([4096, 4096, 4096]),
        case("gated_mlp bf16 [4096, 14336, 4096]".to_owned(), |device| {
            alloc::gated_mlp(
                &empty::<bf16>(device, &[4096, 4096]),
                &empty(device, &[2 * 14336, 4096]),
            )
        }),
        case("bmm f16 [4, 2048, 2048, 2048]".to_owned(), |device| {
            let x = empty::<f16>(device, &[4, 2048, 2048]);
            alloc::bmm(&x, &x)
        }),
        case("linear_int4 f16 [16, 14336, 4096]".to_owned(), |device| {
            let x = empty::<f16>(device, &[16, 4096]);
            alloc::linear_int4(
                &x,
                &empty(device, &[14336, 2048]),
                &empty(device, &[14336, 32]),
                None,
            )
        }),
        case("conv2d f16 [64, 128, 56, 56, 128, 3, 3]".to_owned(), |device| {
            let x = empty::<f16>(device, &[64, 128, 56, 56]);
            alloc::conv2d(&x, &empty(device, &[128, 128, 3, 3]), None, Conv::default())
        }),
        attention([4, 48, 1024, 64], false),
        attention([2, 32, 3001, 96], false),
        attention([4, 32, 4096, 128], true),
        case("jagged_attention f16 [8192, 32, 128]".to_owned(), |device| {
            let x = empty::<f16>(device, &[8192, 32, 128]);
            let offsets = empty::<i32>(device, &[9]);
            let sequences = Sequences { queries: &offsets, keys: &offsets, most_queries: 2048 };
            alloc::jagged_attention(&x, &x, &x, &sequences, Attention::default().causal(true))
        }),
        case("decode_attention f16 [32, 32, 128]".to_owned(), |device| {
            let pages = empty::<f16>(device, &[2048, 64, 8, 128]);
            let table = empty::<i32>(device, &[32, 64]);
            let lengths = empty(device, &[32]);
            let cache =
                PagedCache { keys: &pages, values: &pages, table: &table, lengths: &lengths };
            alloc::decode_attention(&empty(device, &[32, 32, 128]), &cache, Attention::default())
        }),
    ]
}

pub fn of_models() -> Vec<(String, Launch)> {
    let quantised = |kind: GgufType, tokens: usize| {
        case(format!("linear_quantised {kind:?} [{tokens}, 14336, 4096]"), move |device| {
            let (weights, bytes) = kind.block();
            let weight =
                Quantised::from_gguf(&empty(device, &[14336, 4096 / weights * bytes]), kind)?;
            alloc::linear_quantised(&empty::<bf16>(device, &[tokens, 4096]), &weight)
        })
    };
    let paged = |heads: usize| {
        case(format!("paged_attention bf16 [4096, {heads}, 128]"), move |device| {
            let pages = empty::<bf16>(device, &[2048, 16, 4, 128]);
            let [table, lengths, offsets] =
                [&[32, 256][..], &[32], &[33]].map(|shape| empty::<i32>(device, shape));
            let cache =
                PagedCache { keys: &pages, values: &pages, table: &table, lengths: &lengths };
            let q = empty::<bf16>(device, &[4096, heads, 128]);
            alloc::paged_attention(&q, &offsets, &cache, None, PagedAttention::default())
        })
    };
    vec![
        quantised(GgufType::Q4_K, 1),
        quantised(GgufType::Q8_0, 2048),
        paged(32),
        paged(28),
        case("moe bf16 [4096, 128, 8, 2048, 768]".to_owned(), |device| {
            let [up, down] = [[128, 1536, 2048], [128, 2048, 768]]
                .map(|shape| Weights::Plain(empty(device, &shape)));
            let (ids, weights) = (empty::<i32>(device, &[4096, 8]), empty(device, &[4096, 8]));
            alloc::moe(&empty::<bf16>(device, &[4096, 2048]), &ids, &weights, &up, &down)
        }),
        case("linear_fp8 [4096, 7168, 2048]".to_owned(), |device| {
            let x = alloc::quantise_fp8(&empty::<bf16>(device, &[4096, 2048]), Scaling::Group)?;
            let weight =
                Fp8 { values: empty(device, &[7168, 2048]), scales: empty(device, &[56, 16]) };
            alloc::linear_fp8::<bf16>(&x, &weight)
        }),
        case("mla_decode bf16 [64, 128, 576]".to_owned(), |device| {
            let (q, cache) =
                (empty::<bf16>(device, &[64, 128, 576]), empty(device, &[4096, 64, 576]));
            let (table, lengths) = (empty::<i32>(device, &[64, 64]), empty(device, &[64]));
            alloc::mla_decode(&q, &cache, &table, &lengths, 512, Attention::default())
        }),
    ]
}

/// A line for each case, with a hash of its PTX for each target.
fn hashes(cases: Vec<(String, Launch)>) -> String {
    let line = |(name, launch): (String, Launch)| {
        let hashes = TARGETS.map(|target| {
            let device = Device::offline(target).unwrap();
            launch(&device).unwrap_or_else(|error| panic!("{name} on {target}: {error}"));
            short_hash(&device.take_ptx())
        });
        format!("{} {name}\n", hashes.join(" "))
    };
    let heading = TARGETS.map(|target| format!("{target:10}")).join(" ");
    format!("{heading} operator\n{}", cases.into_iter().map(line).collect::<String>())
}

#[test]
fn operators_without_dots_have_the_recorded_ptx() {
    expect_file!["../data/recorded/operators.txt"].assert_eq(&hashes(without_dots()));
}

#[test]
fn operators_with_dots_have_the_recorded_ptx() {
    expect_file!["../data/recorded/dots.txt"].assert_eq(&hashes(with_dots()));
}

#[test]
fn operators_of_models_have_the_recorded_ptx() {
    expect_file!["../data/recorded/models.txt"].assert_eq(&hashes(of_models()));
}
