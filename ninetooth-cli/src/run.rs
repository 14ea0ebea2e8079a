//! `ninetooth run`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ninetooth::{AnyTensor, DType, Device, Tensor, ops};

use crate::array::converted;
use crate::files::Output;
use crate::npy;
use crate::operators::{self, Invocation, Operator, fixed_type};
use crate::settings::Settings;

#[derive(clap::Args)]
#[command(after_help = operators::listing())]
pub struct Options {
    /// The operator
    op: String,
    /// Its inputs, in the order that the list below gives
    #[arg(required = true, value_name = "IN.npy")]
    inputs: Vec<PathBuf>,
    /// Where its output goes. Repeat it for a second output, which is otherwise written beside the
    /// first as OUT.1.npy
    #[arg(long, required = true, value_name = "OUT.npy")]
    out: Vec<PathBuf>,
    /// A value for one of its settings
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// The type to compute in, such as bf16. By default, one that holds all the inputs
    #[arg(long)]
    dtype: Option<DType>,
}

pub fn main(options: &Options, out: &mut dyn Write) -> Result<()> {
    let operator = operators::find(&options.op)?;
    let (name, names) = (operator.name, operator.inputs);
    let least = names.iter().filter(|input| !input.ends_with(['?', '.'])).count();
    let given = options.inputs.len();
    ensure!(
        given >= least && operator.input_names().take(given).count() == given,
        "{name} takes the inputs {}, and got {given}",
        names.join(", ")
    );
    ensure!(
        options.out.len() <= operator.outputs,
        "{name} has {} output(s), and got {} --out",
        operator.outputs,
        options.out.len()
    );
    let settings = Settings::new(operator.settings, &options.set).context(name)?;
    let path = |index: usize| {
        options
            .out
            .get(index)
            .cloned()
            .unwrap_or_else(|| options.out[0].with_extension(format!("{index}.npy")))
    };
    let paths: Vec<_> = (0..operator.outputs).map(path).collect();
    ensure!(
        paths[1..].iter().all(|path| *path != paths[0]),
        "the outputs of {name} need different paths"
    );
    let files = paths.iter().map(|path| Output::new(path)).collect::<Result<Vec<_>>>()?;

    let device = Device::best()?;
    let arrays =
        options.inputs.iter().map(|path| npy::read(path, &device)).collect::<Result<Vec<_>>>()?;
    let dtype = options.dtype.unwrap_or_else(|| working_type(operator, &arrays));
    let convert = |(array, input): (AnyTensor, &&str)| {
        let is_integer = !array.dtype().is_float() && array.dtype() != DType::Bool;
        ensure!(
            is_integer
                || fixed_type(input).is_none_or(|dtype| dtype == DType::Bool || dtype.is_float()),
            "{name}: `{input}` must hold integers, not {}",
            array.dtype()
        );
        if *input == "mask?" && array.dtype() == DType::Bool {
            // As in PyTorch, `true` keeps a key. The logarithm gives 0 for it, and -inf for
            // `false`.
            return converted(
                ops::alloc::log(array.cast(DType::F32)?.get::<f32>()?)?.into(),
                dtype,
            );
        }
        if fixed_type(input) == Some(DType::U8) {
            return packed_bytes(array).with_context(|| format!("{name}: `{input}`"));
        }
        converted(array, fixed_type(input).unwrap_or(dtype))
    };
    let inputs =
        arrays.into_iter().zip(operator.input_names()).map(convert).collect::<Result<_>>()?;
    let mut call = Invocation::new(inputs, &settings);
    operator.invoke(&mut call)?;

    let mut report = String::new();
    for ((array, file), path) in call.outputs.into_iter().zip(files).zip(paths) {
        let array = npy::storable(array)?;
        file.write(|file| npy::write(&array, file))?;
        report += &format!(
            "{}: {}{:?}, from {name} on {device}\n",
            path.display(),
            array.dtype(),
            array.shape()
        );
    }
    // The array itself may be going to the standard output.
    let piped = options.out.iter().any(|path| !path.is_file());
    Ok(if piped { Ok(()) } else { out.write_all(report.as_bytes()) }?)
}

/// Bytes keep their bits, whether they were saved as signed or as unsigned integers.
fn packed_bytes(array: AnyTensor) -> Result<AnyTensor> {
    if array.dtype() == DType::U8 {
        return Ok(array);
    }
    // A value that this cast saturates is outside a byte's range both before and after it.
    let wide = array.cast(DType::I16)?;
    let wide = wide.get::<i16>()?;
    let values = wide.to_vec()?;
    ensure!(
        values.iter().all(|value| (-128..=255).contains(value)),
        "each element must be one byte, from -128 to 255, and this array of {} has others",
        array.dtype()
    );
    let bytes: Vec<_> = values.into_iter().map(|value| value as u8).collect();
    Ok(Tensor::from_slice(wide.device(), wide.shape(), &bytes)?.into())
}

/// As in NumPy: the least type that holds all the inputs and suits the operator, with sums of
/// integers in 64 bits.
fn working_type(operator: &Operator, arrays: &[AnyTensor]) -> DType {
    use DType::*;
    let values =
        arrays.iter().zip(operator.input_names()).filter(|(_, input)| fixed_type(input).is_none());
    let dtypes: Vec<_> = values.map(|(array, _)| array.dtype()).collect();
    let unsigned = |dtype: DType| matches!(dtype, Bool | U8 | U16 | U32 | U64);
    let holds = |wide: DType, narrow: DType| match (wide.is_float(), narrow.is_float()) {
        _ if wide == narrow || wide == F64 || narrow == Bool => true,
        (false, true) => false,
        (false, false) if wide == Bool || unsigned(wide) && !unsigned(narrow) => false,
        _ => wide.size() > narrow.size(),
    };
    let suits = |dtype: DType| match (operator.family, operator.name) {
        ("Float", _) if !dtypes.iter().any(|input| input.is_float()) => dtype == F64,
        ("Float", _) => dtype.is_float(),
        (_, "sum" | "prod" | "cumsum" | "bincount" | "mm" | "mm_split_k" | "bmm" | "linear") => {
            dtype.is_float()
                || dtype == if dtypes.iter().all(|&input| input == U64) { U64 } else { I64 }
        }
        ("Atomic", _) => dtype.size() >= 2,
        (family, _) => dtype != Bool || family != "Number",
    };
    let ladder = [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, F32, F64];
    ladder
        .into_iter()
        .find(|&wide| suits(wide) && dtypes.iter().all(|&narrow| holds(wide, narrow)))
        .unwrap_or(F64)
}
