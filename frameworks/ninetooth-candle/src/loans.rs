//! Lends the storages of candle's tensors to ninetooth, for one call.
//!
//! Each storage is locked once, however many of the tensors view it. They are locked in the order of their addresses, as
//! candle does, which rules out deadlock.

use std::cell::Cell;
use std::ptr;

#[cfg(feature = "cuda")]
use candle_core::cuda::CudaStorageSlice;
use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Storage, Tensor};
use ninetooth::{AnyTensor, Error, ErrorKind, Scope};

/// A storage whose lock is held.
pub enum Loan<'a> {
    Read(&'a Storage),
    WriteCpu(&'a mut CpuStorage),
    #[cfg(feature = "cuda")]
    WriteCuda(&'a mut candle_core::CudaStorage),
}

/// The distinct storages of some tensors.
pub struct Storages<'a> {
    /// The address of each, a tensor that views it, and whether it is written.
    distinct: Vec<(usize, &'a Tensor, bool)>,
    /// For each tensor, its layout and the place of its storage among those.
    views: Vec<(&'a Layout, usize)>,
}

/// What to do once all locks are held.
type Finish<'f> = Box<dyn FnOnce(Vec<Loan<'_>>) -> Result<()> + 'f>;

/// Matches the variants of a storage whose types ninetooth has.
macro_rules! each_type {
    ($storage:ident, $value:expr, $data:ident => $body:expr, $otherwise:expr) => {
        $crate::loans::each_type!([U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3] $storage, $value, $data => $body, $otherwise)
    };
    ([$($variant:ident)*] $storage:ident, $value:expr, $data:ident => $body:expr, $otherwise:expr) => {
        match $value {
            $($storage::$variant($data) => $body,)*
            _ => $otherwise,
        }
    };
}

pub(crate) use each_type;

impl<'a> Storages<'a> {
    pub fn new(inputs: &[&'a Tensor], targets: &[&'a Tensor]) -> Storages<'a> {
        let tensors = inputs
            .iter()
            .map(|&input| (input, false))
            .chain(targets.iter().map(|&target| (target, true)));
        let address =
            |tensor: &Tensor| ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr();
        let all: Vec<_> =
            tensors.map(|(tensor, writes)| (address(tensor), tensor, writes)).collect();
        let mut distinct = all.clone();
        distinct.sort_unstable_by_key(|&(address, _, writes)| (address, !writes));
        distinct.dedup_by_key(|&mut (address, ..)| address);
        let place = |address: usize| distinct.partition_point(|&(other, ..)| other < address);
        let views =
            all.iter().map(|&(address, tensor, _)| (tensor.layout(), place(address))).collect();
        Storages { distinct, views }
    }

    /// Calls `work` while all are locked.
    pub fn locked(&self, work: impl FnOnce(Vec<Loan<'_>>) -> Result<()>) -> Result<()> {
        lock(&self.distinct, Vec::new(), Box::new(work))
    }

    /// The inputs and then the targets, as tensors of a scope.
    pub fn views<'env>(
        &self,
        scope: &Scope<'env>,
        loans: Vec<Loan<'env>>,
    ) -> ninetooth::Result<Vec<AnyTensor>> {
        let wholes = loans
            .into_iter()
            .map(|loan| loan.whole(scope))
            .collect::<ninetooth::Result<Vec<_>>>()?;
        let view = |&(layout, place): &(&Layout, usize)| {
            wholes[place].as_strided(layout.dims(), layout.stride(), layout.start_offset())
        };
        self.views.iter().map(view).collect()
    }
}

fn lock(rest: &[(usize, &Tensor, bool)], held: Vec<Loan<'_>>, finish: Finish<'_>) -> Result<()> {
    let Some((&(_, tensor, writes), rest)) = rest.split_first() else { return finish(held) };
    if writes {
        return tensor.inplace_op1(&WriteLock { rest, state: Cell::new(Some((held, finish))) });
    }
    let (storage, _) = tensor.storage_and_layout();
    lock(rest, held.into_iter().chain([Loan::Read(&storage)]).collect(), finish)
}

/// candle gives a storage for writing only to an operation in place. This one goes on to the other locks.
struct WriteLock<'a> {
    rest: &'a [(usize, &'a Tensor, bool)],
    state: Cell<Option<(Vec<Loan<'a>>, Finish<'a>)>>,
}

impl WriteLock<'_> {
    fn go_on(&self, loan: Loan<'_>) -> Result<()> {
        let (mut held, finish) = self.state.take().expect("candle runs an operation once");
        held.push(loan);
        lock(self.rest, held, finish)
    }
}

impl InplaceOp1 for WriteLock<'_> {
    fn name(&self) -> &'static str {
        "ninetooth"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.go_on(Loan::WriteCpu(storage))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> Result<()> {
        self.go_on(Loan::WriteCuda(storage))
    }
}

impl<'env> Loan<'env> {
    /// All its elements, in one dimension.
    fn whole(self, scope: &Scope<'env>) -> ninetooth::Result<AnyTensor> {
        let refused = || {
            Err(Error::new(
                ErrorKind::Argument,
                "ninetooth has no tensors of candle's packed types: use `u8`",
            ))
        };
        macro_rules! borrow {
            ($storage:ident, $value:expr, $data:ident => $memory:expr) => {
                each_type!($storage, $value, $data => {
                    let length = $data.len();
                    scope.borrow($memory, [length]).map(AnyTensor::from)
                }, refused())
            };
        }
        match self {
            Loan::Read(Storage::Cpu(cpu)) => borrow!(CpuStorage, cpu, values => values.as_slice()),
            Loan::WriteCpu(cpu) => borrow!(CpuStorage, cpu, values => values.as_mut_slice()),
            #[cfg(feature = "cuda")]
            Loan::Read(Storage::Cuda(cuda)) => {
                borrow!(CudaStorageSlice, &cuda.slice, slice => slice)
            }
            #[cfg(feature = "cuda")]
            Loan::WriteCuda(cuda) => borrow!(CudaStorageSlice, &mut cuda.slice, slice => slice),
            Loan::Read(_) => unreachable!("only the CPU and CUDA devices have streams"),
        }
    }
}
