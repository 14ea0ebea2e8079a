//! Exports a kernel's variants as C: a header, and a launcher that needs only the driver.
//!
//! The launcher is `launcher.c`, which is the same for every kernel, then a planner for each variant, and
//! then the one public function. A planner repeats in C what the runtime does for a launch: it binds the
//! sizes, checks the facts, and computes the parameters.

mod arithmetic;
mod header;
mod planner;

use std::cmp::Reverse;

use crate::compile::GpuCode;
use crate::gpu::thread::{Kernel, LaunchInterface, PixelRange, TensorMap};
use crate::target::Feature;
use crate::{Compiled, Hash, Result, commas, ensure};
use header::{Interface, comment};

/// The longest string that every C11 compiler must accept. MSVC takes none of 64 KB.
const LONGEST_STRING: usize = 4095;

/// Code, and the launches that it is meant for.
pub struct Variant {
    pub compiled: Compiled,
    /// Whether it is the fallback for calls that no other variant serves, rather than specialised
    /// for its sample's sizes.
    pub general: bool,
    /// Whether its config was timed.
    pub tuned: bool,
    /// The bits of each of the launch's scalars, by their positions.
    pub scalars: Vec<u64>,
}

impl Variant {
    /// Whether the two serve the same calls, and the other is the fallback for GPUs with too little
    /// shared memory for this one.
    fn is_larger_sibling_of(&self, other: &Variant) -> bool {
        let this = &self.compiled;
        let that = &other.compiled;
        (this.arch, this.trace.hash, self.general) == (that.arch, that.trace.hash, other.general)
            && this.binding.facts == that.binding.facts
            && this.binding.values == that.binding.values
            && this.shared_bytes() > that.shared_bytes()
    }
}

/// The name of the C function, and the name and text of each file.
pub struct Files {
    pub symbol: String,
    pub files: Vec<(String, String)>,
}

pub fn check_name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    ensure!(
        plain && (1..=64).contains(&name.len()),
        Argument,
        "the name {name:?} is not 1 to 64 ASCII letters, digits and underscores"
    );
    Ok(())
}

/// Writes the text of the header, the launcher and the PTX files. `variants` must not be empty.
pub fn files(name: &str, mut variants: Vec<Variant>) -> Result<Files> {
    // The launcher tries them in this order: the newest target first, and in each the smallest sizes.
    // Of those for the same sizes, the one that needs the most shared memory comes first.
    variants.sort_by_cached_key(|Variant { compiled, general, .. }| {
        let Compiled { arch, binding, trace, .. } = compiled;
        (
            Reverse((arch.capability, arch.to_string())),
            *general,
            binding.scale(trace),
            binding.values.clone(),
            Reverse(compiled.shared_bytes()),
        )
    });
    let interface = Interface::of(&variants[0]);
    for variant in &variants {
        let first = &variants[0].compiled.trace.name;
        let other = &variant.compiled.trace.name;
        ensure!(
            Interface::of(variant).is_like(&interface),
            Argument,
            "the samples launch {first:?} and {other:?} with different parameters, types or ranks: export each separately"
        );
    }
    let mut files = Vec::new();
    let mut source = preamble(&variants);
    let mut rows = String::new();
    for (number, variant) in variants.iter().enumerate() {
        let Compiled { arch, code: GpuCode { module, applies }, .. } = &variant.compiled;
        let code = match files.iter().position(|(_, text)| *text == module.text) {
            Some(known) => known,
            None => {
                source += &format!(
                    "\nstatic const char *const ptx{}[] = {{{}\n    NULL\n}};\n",
                    files.len(),
                    literals(&module.text)
                );
                files.push((format!("{name}.{arch}.{}.ptx", files.len()), module.text.clone()));
                files.len() - 1
            }
        };
        let listed: String = applies
            .iter()
            .zip(&module.entries)
            .map(|(apply, entry)| apply_initialiser(&apply.kernel, entry))
            .collect();
        source += &format!("\n/* {} */\n", comment(&header::describe(variant)));
        source += &format!("static const struct stage stages{number}[] = {{\n{listed}}};\n");
        source += &planner::planner(variant, number);
        let only_that_capability = u8::from(arch.is_specific());
        let dependent_launch = u8::from(arch.has(Feature::DependentLaunch));
        let general = u8::from(variant.general);
        let larger =
            variants[..number].iter().position(|other| other.is_larger_sibling_of(variant));
        let larger = larger.map_or(-1, |index| index as isize);
        rows += &format!(
            "    {{{}, {only_that_capability}, {dependent_launch}, {general}, {larger}, ptx{code}, {}, stages{number}, plan{number}}},\n",
            arch.capability,
            applies.len()
        );
    }
    source += &format!("\nstatic const struct variant variants[VARIANTS] = {{\n{rows}}};\n");
    let hash = Hash::of(&[&source, &interface.definition("")]).to_string();
    let symbol = format!("nt_{name}_{}", &hash[..16]);
    let source = format!("#include \"{name}.h\"\n\n{source}\n{}", interface.definition(&symbol));
    files.insert(0, (format!("{name}.c"), source));
    files.insert(0, (format!("{name}.h"), interface.header(name, &symbol, &variants)));
    Ok(Files { symbol, files })
}

fn preamble(variants: &[Variant]) -> String {
    let applies = || variants.iter().map(|variant| &variant.compiled.code.applies);
    let most = |count: fn(&Kernel) -> usize| {
        applies().flatten().map(|apply| count(&apply.kernel)).fold(1, usize::max)
    };
    format!(
        "enum {{ VARIANTS = {}, STAGES = {}, WORDS = {}, MAPS = {} }};\n\n{}",
        variants.len(),
        applies().map(Vec::len).fold(1, usize::max),
        most(|kernel| kernel.interface.parameters.len()),
        most(|kernel| kernel.interface.maps.len()),
        include_str!("launcher.c")
    )
}

/// The initialiser of a `struct stage`, which describes one `apply` to the launcher.
fn apply_initialiser(kernel: &Kernel, entry: &str) -> String {
    let LaunchInterface { threads, shared_bytes, cluster, persistent, parameters, maps, .. } =
        &kernel.interface;
    let list = |values: &[usize]| if values.is_empty() { "0".to_owned() } else { commas(values) };
    let tensor_maps = maps.iter().map(|map| {
        let TensorMap { pointer, columns, rows, l2_promotion, .. } = map;
        let data_type = map.data_type();
        let swizzle = map.swizzle();
        let sizes = list(&map.sizes);
        let strides = list(&map.strides);
        let rank = map.sizes.len();
        let format = format!("{rank}, {data_type}, {swizzle}, {columns}, {rows}, {l2_promotion}");
        let ranges = map.bounding_box.unwrap_or([PixelRange { lower_corner: 0, upper_corner: 0, step: 0 }; 2]);
        let steps = commas(ranges.map(|range| range.step));
        let upper = commas(ranges.map(|range| range.upper_corner));
        let lower = commas(ranges.map(|range| range.lower_corner));
        format!("{{{pointer}, {format}, {{{sizes}}}, {{{strides}}}, {{{steps}}}, {{{upper}}}, {{{lower}}}}}")
    });
    let tensor_maps = if maps.is_empty() { "{0}".to_owned() } else { commas(tensor_maps) };
    format!(
        "    {{\"{entry}\", {threads}, {shared_bytes}, {cluster}, {}, {}, {}, {}, {{{tensor_maps}}}}},\n",
        u8::from(kernel.interface.has_large_cluster()),
        u8::from(*persistent),
        parameters.len(),
        maps.len()
    )
}

/// The text as strings that each end in a comma. PTX is ASCII, with no quote, backslash or question mark.
fn literals(ptx: &str) -> String {
    let mut source = String::new();
    let mut length = 0;
    let lines = ptx.as_bytes().split_inclusive(|&byte| byte == b'\n');
    for line in lines.flat_map(|line| line.chunks(LONGEST_STRING)) {
        if length + line.len() > LONGEST_STRING {
            source += ",";
            length = 0;
        }
        source += &format!("\n    \"{}\"", String::from_utf8_lossy(line).replace('\n', "\\n"));
        length += line.len();
    }
    source + ","
}
