//! The operators of `ops`, by name. Those for training are left out.

mod models;
mod shapes;
mod table;

use anyhow::{Context, Result, ensure};
use ninetooth::ops::Quantised;
use ninetooth::{AnyTensor, DType};

use crate::settings::Settings;
pub use shapes::{PAGE, choices, group_length, offsets};
use table::OPERATORS;

pub struct Operator {
    pub name: &'static str,
    /// The names of its inputs. Each has the operator's element type, unless it has a
    /// [`fixed_type`]. A name that ends in `?` may be left out, and a last one that ends in `...`
    /// stands for any number.
    pub inputs: &'static [&'static str],
    pub outputs: usize,
    /// The name and the default value of each setting.
    pub settings: &'static [(&'static str, &'static str)],
    /// The trait that bounds its element type, such as `Float`.
    pub family: &'static str,
    pub shapes: shapes::Shapes,
    run: fn(&mut Invocation<'_>) -> Result<()>,
}

pub struct Invocation<'a> {
    pub inputs: Vec<AnyTensor>,
    /// Made by the first run, and filled again by later ones.
    pub outputs: Vec<AnyTensor>,
    pub settings: &'a Settings,
    /// The input `blocks`, once it has been repacked.
    repacked: Option<Quantised>,
}

impl<'a> Invocation<'a> {
    pub fn new(inputs: Vec<AnyTensor>, settings: &'a Settings) -> Self {
        Invocation { inputs, outputs: Vec::new(), settings, repacked: None }
    }
}

/// The type of an input that does not share the operator's.
pub fn fixed_type(input: &str) -> Option<DType> {
    match input {
        "ids" | "indices" | "targets" | "slots" | "table" | "lengths" | "query_offsets"
        | "key_offsets" | "offsets" | "positions" | "experts" | "seeds" => Some(DType::I64),
        "shares" | "choice_bias?" | "sinks?" | "log_decay" | "state" | "x_scales"
        | "weight_scales" => Some(DType::F32),
        "x_fp8" | "weight_fp8" => Some(DType::F8E4M3),
        "condition" => Some(DType::Bool),
        "packed" | "blocks" => Some(DType::U8),
        _ => None,
    }
}

pub fn find(name: &str) -> Result<&'static Operator> {
    let names = || OPERATORS.iter().map(|operator| operator.name).collect::<Vec<_>>().join(", ");
    OPERATORS
        .iter()
        .find(|operator| operator.name == name)
        .with_context(|| format!("there is no operator {name:?}: there are {}", names()))
}

/// Each operator with its inputs and settings, for `--help`.
pub fn listing() -> String {
    let line = |operator: &Operator| {
        let settings =
            operator.settings.iter().map(|(name, default)| format!(" [{name}={default}]"));
        format!(
            "\n  {:20} {}{}",
            operator.name,
            operator.inputs.join(" "),
            settings.collect::<String>()
        )
    };
    format!(
        "Operators, with their inputs (? is optional) and default settings:{}",
        OPERATORS.iter().map(line).collect::<String>()
    )
}

impl Operator {
    pub fn invoke(&self, call: &mut Invocation<'_>) -> Result<()> {
        // The library's errors start with their kernel's name, which is usually the operator's too.
        (self.run)(call).map_err(|error| {
            match error.to_string().starts_with(&format!("{}: ", self.name)) {
                true => error,
                false => error.context(self.name),
            }
        })
    }

    /// The name of each input that it can take, which never end if it takes any number.
    pub fn input_names(&self) -> impl Iterator<Item = &'static &'static str> {
        let repeated = self.inputs.last().filter(|name| name.ends_with("..."));
        self.inputs.iter().chain(repeated.into_iter().cycle())
    }

    pub fn input_shapes(&self, shape: &[usize], settings: &Settings) -> Result<Vec<Vec<usize>>> {
        let (meaning, shapes) = self.shapes;
        let mut shapes = shapes(shape)
            .with_context(|| format!("the shape of {} is {meaning}, not {shape:?}", self.name))?;
        shapes.truncate(self.inputs.len());
        if matches!(self.name, "conv1d" | "conv2d") {
            // A filter sees only the channels of its group.
            shapes[1][1] /= settings.get::<usize>("groups")?.max(1);
        }
        if let Some(blocks) = self.inputs.iter().position(|&input| input == "blocks") {
            let (weights, bytes) = settings.gguf_type()?.block();
            let k = shapes[blocks].pop().unwrap_or(0);
            ensure!(k.is_multiple_of(weights), "k is {k}, and must be a multiple of {weights}");
            shapes[blocks].push(k / weights * bytes);
        }
        Ok(shapes)
    }
}
