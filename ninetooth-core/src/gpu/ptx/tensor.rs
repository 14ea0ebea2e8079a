//! Prints the tensor-core instructions, and the asynchronous copies and mbarriers that feed them.

use crate::commas;
use crate::element::DType;
use crate::gpu::thread::{Matrix, Transfer};

pub fn matrix(matrix: Matrix, results: &[String], sources: &[String]) -> String {
    let fragment_opcode = |name: &str, count: usize, transposed: bool| {
        format!(
            "{name}.sync.aligned.m8n8.x{count}{}.shared.b16",
            if transposed { ".trans" } else { "" }
        )
    };
    match matrix {
        Matrix::Ldmatrix { transposed } => {
            format!(
                "{} {}, [{}]",
                fragment_opcode("ldmatrix", results.len(), transposed),
                list(results),
                sources[0]
            )
        }
        Matrix::Stmatrix { transposed } => {
            let address = &sources[0];
            let words = &sources[1..];
            format!(
                "{} [{address}], {}",
                fragment_opcode("stmatrix", words.len(), transposed),
                list(words)
            )
        }
        Matrix::MmaSync(dtype) => {
            let (factors, addend) = sources.split_at(sources.len() - results.len());
            let (a, b) = factors.split_at(2 * factors.len() / 3);
            let operands = commas([results, a, b, addend].map(list));
            let (accumulator, operand) = type_names(dtype);
            let m = 4 * results.len();
            let k = 32 / dtype.size();
            format!(
                "mma.sync.aligned.m{m}n8k{k}.row.col.{accumulator}.{operand}.{operand}.{accumulator} {operands}"
            )
        }
        Matrix::Wgmma { operand_type, transposed, accumulates } => {
            wgmma(operand_type, transposed, accumulates, results, sources)
        }
        Matrix::WgmmaFence => "wgmma.fence.sync.aligned".into(),
        Matrix::WgmmaCommit => "wgmma.commit_group.sync.aligned".into(),
        Matrix::WgmmaWait(groups) => format!("wgmma.wait_group.sync.aligned {groups}"),
    }
}

fn wgmma(
    dtype: DType,
    transposed: [bool; 2],
    accumulates: bool,
    results: &[String],
    sources: &[String],
) -> String {
    let (a, b) = sources.split_at(sources.len() - 1);
    let a_in_registers = a.len() > 1;
    // The immediates are `scale-d`, then the scales of float operands, then the transposes of 16-bit
    // operands that are in shared memory.
    let mut flags = vec![accumulates];
    if dtype.is_float() {
        flags.extend([true, true]);
    }
    if dtype.size() == 2 {
        flags.extend(&transposed[usize::from(a_in_registers)..]);
    }
    let n = 2 * results.len();
    let k = 32 / dtype.size();
    let (accumulator, operand) = type_names(dtype);
    format!(
        "wgmma.mma_async.sync.aligned.m64n{n}k{k}.{accumulator}.{operand}.{operand} {}, {}, {}, {}",
        list(results),
        if a_in_registers { list(a) } else { a.concat() },
        b[0],
        commas(flags.into_iter().map(u8::from))
    )
}

pub fn transfer(transfer: Transfer, result: &str, sources: &[String]) -> String {
    use Transfer::*;
    let [a, b, c] = [0, 1, 2].map(|index| sources.get(index).map_or("", String::as_str));
    match transfer {
        MbarrierInit => format!("mbarrier.init.shared.b64 [{a}], {b}"),
        FenceMbarrierInit => "fence.mbarrier_init.release.cluster".into(),
        MbarrierArrive => format!("mbarrier.arrive.shared.b64 _, [{a}]"),
        MbarrierArriveCluster => format!("mbarrier.arrive.shared::cluster.b64 _, [{a}]"),
        MbarrierArriveExpectTx => format!("mbarrier.arrive.expect_tx.shared.b64 _, [{a}], {b}"),
        CpAsyncMbarrierArrive => format!("cp.async.mbarrier.arrive.shared.b64 [{a}]"),
        MbarrierWait { .. } | MbarrierPeek => {
            let name =
                if transfer == (MbarrierWait { suspend: true }) { "try_wait" } else { "test_wait" };
            format!("mbarrier.{name}.parity.shared.b64 {result}, [{a}], {b}")
        }
        Nanosleep => "nanosleep.u32 20".into(),
        Elect => format!("elect.sync _|{result}, -1"),
        CpAsync(bytes) => {
            let cache = if bytes == 16 { "cg" } else { "ca" };
            format!("cp.async.{cache}.shared.global [{a}], [{b}], {bytes}, {c}")
        }
        CpAsyncWaitAll => "cp.async.wait_all".into(),
        TmaLoad { multicast, to_block } => {
            let scope = if to_block { "cta" } else { "cluster" };
            let (modifier, block_mask) =
                if multicast { (".multicast::cluster", ", 3") } else { ("", "") };
            format!(
                "cp.async.bulk.tensor.{}d.shared::{scope}.global.mbarrier::complete_tx::bytes{modifier} [{a}], [{b}, {}], [{c}]{block_mask}",
                sources.len() - 3,
                list(&sources[3..])
            )
        }
        TmaLoadIm2col { to_block } => format!(
            "cp.async.bulk.tensor.4d.shared::{}.global.im2col.mbarrier::complete_tx::bytes [{a}], [{b}, {}], [{c}], {}",
            if to_block { "cta" } else { "cluster" },
            list(&sources[3..7]),
            list(&sources[7..])
        ),
        TmaPrefetch => format!(
            "cp.async.bulk.prefetch.tensor.{}d.L2.global [{a}, {}]",
            sources.len() - 1,
            list(&sources[1..])
        ),
        TmaStore => format!(
            "cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group [{b}, {}], [{a}]",
            sources.len() - 2,
            list(&sources[2..])
        ),
        TmaReduceAdd => format!(
            "cp.reduce.async.bulk.tensor.{}d.global.shared::cta.add.bulk_group [{b}, {}], [{a}]",
            sources.len() - 2,
            list(&sources[2..])
        ),
        BulkCommitGroup => "cp.async.bulk.commit_group".into(),
        BulkWaitGroupRead(groups) => format!("cp.async.bulk.wait_group.read {groups}"),
        TensorMapParameter(index) => format!("mov.u64 {result}, map{index}"),
        TensorMapGeneric => format!("cvta.param.u64 {result}, {a}"),
        PrefetchTensorMap => format!("prefetch.tensormap [{a}]"),
        FenceProxyAsync => "fence.proxy.async.shared::cta".into(),
        Mapa => format!("mapa.shared::cluster.u32 {result}, {a}, {b}"),
        StoreAsync => format!(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [{a}], {b}, [{c}]"
        ),
        ClusterArrive => "barrier.cluster.arrive".into(),
        ClusterArriveRelaxed => "barrier.cluster.arrive.relaxed".into(),
        ClusterWait => "barrier.cluster.wait".into(),
        SetMaxNRegInc(count) => format!("setmaxnreg.inc.sync.aligned.u32 {count}"),
        SetMaxNRegDec(count) => format!("setmaxnreg.dec.sync.aligned.u32 {count}"),
    }
}

/// PTX's names for the accumulator's type and the operands' type.
fn type_names(operands: DType) -> (&'static str, &'static str) {
    match operands {
        DType::I8 => ("s32", "s8"),
        DType::F8E4M3 => ("f32", "e4m3"),
        DType::F8E5M2 => ("f32", "e5m2"),
        DType::F64 => ("f64", "f64"),
        DType::F16 => ("f32", "f16"),
        DType::BF16 => ("f32", "bf16"),
        _ => ("f32", "tf32"),
    }
}

fn list(parts: &[String]) -> String {
    format!("{{{}}}", commas(parts))
}
