//! Prints the thread IR as PTX. Nothing else writes PTX text, and this decides nothing.

mod lines;
mod tensor;

use std::fmt::{self, Display, Formatter, Write};

pub use lines::has_line_info;

use crate::gpu::thread::*;
use crate::{Arch, Hash, commas};
use lines::Files;

/// Tells whoever loads a module, the runtime included, not to give it to a linker.
const WHOLE_PROGRAM: &str =
    "// Compile this as a whole program: relocatable code is much slower.\n";

/// Whether a module is marked as having a kernel that [must be compiled as a whole
/// program](Kernel::needs_whole_program).
pub fn needs_whole_program(text: &str) -> bool {
    text.contains(WHOLE_PROGRAM)
}

/// One PTX module, with an entry for each `apply`.
pub struct Module {
    pub text: String,
    /// The entries' names. Each ends in a hash of its code, so that two revisions of a kernel can
    /// be loaded side by side.
    pub entries: Vec<String>,
}

/// With `line_info`, the module says which line of the user's source each instruction comes from.
pub fn print(name: &str, kernels: &[&Kernel], arch: Arch, line_info: bool) -> Module {
    // The name comes from the user, so it is reduced to a short identifier.
    let name: String =
        name.chars().take(64).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
    let version = arch.ptx_version(
        kernels.iter().any(|kernel| kernel.uses_fp8()),
        kernels.iter().any(|kernel| kernel.reduces_vectors() || kernel.stores_in_cluster()),
    );
    let mut text = format!(".version {version}\n.target {arch}\n.address_size 64\n");
    if kernels.iter().any(|kernel| kernel.needs_whole_program(arch)) {
        text += WHOLE_PROGRAM;
    }
    if kernels.iter().any(|kernel| kernel.interface.shared_bytes > 0) {
        text += "\n.extern .shared .align 1024 .b8 shared[];\n";
    }
    let files = line_info.then(|| Files::of(kernels));
    text.extend(files.as_ref().map(Files::to_string));
    let mut entries = Vec::new();
    for (index, &kernel) in kernels.iter().enumerate() {
        let mut body = Entry { kernel, files: None }.to_string();
        // The name is the same with line information as without.
        let hash = Hash::of(&[&index.to_string(), &body]).to_string();
        if files.is_some() {
            body = Entry { kernel, files: files.as_ref() }.to_string();
        }
        entries.push(format!("nt_{name}_{}", &hash[..16]));
        text += &format!("\n.visible .entry {}{body}", entries[index]);
    }
    Module { text, entries }
}

/// A kernel's parameters and body.
struct Entry<'a> {
    kernel: &'a Kernel,
    /// `None` for no line information.
    files: Option<&'a Files>,
}

impl Display for Entry<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Entry { kernel, files } = *self;
        let parameters = kernel.interface.parameters.iter().enumerate();
        let parameters =
            parameters.map(|(index, p)| format!("\n    .param {} p{index}", p.class.ty()));
        let maps = (0..kernel.interface.maps.len())
            .map(|index| format!("\n    .param .align 64 .b8 map{index}[128]"));
        writeln!(f, "({}\n)", parameters.chain(maps).collect::<Vec<_>>().join(","))?;
        writeln!(f, ".reqntid {}", kernel.interface.threads)?;
        if kernel.interface.persistent {
            writeln!(f, ".minnctapersm 1")?;
        }
        if kernel.interface.cluster > 1 {
            writeln!(f, ".reqnctapercluster {}", kernel.interface.cluster)?;
        }
        writeln!(f, "{{")?;
        for class in [Class::Predicate, Class::B16, Class::B32, Class::B64] {
            let written =
                kernel.instructions.iter().flat_map(|instruction| &instruction.destinations);
            if let Some(last) = written.filter(|r| r.class == class).map(|r| r.number).max() {
                writeln!(f, "    .reg {} {}<{}>;", class.ty(), prefix(class), last + 1)?;
            }
        }
        let mut current = None;
        for instruction in &kernel.instructions {
            if let Some((files, site)) =
                files.zip(instruction.site).filter(|_| instruction.site != current)
            {
                writeln!(f, "    {}", files.location(site))?;
                current = Some(site);
            }
            writeln!(f, "{instruction}")?;
        }
        writeln!(f, "    ret;\n}}")
    }
}

impl Display for Instruction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Opcode::Label(label) = self.opcode {
            return write!(f, "L{label}:");
        }
        f.write_str("    ")?;
        self.guard.iter().try_for_each(|guard| write!(f, "@{guard} "))?;
        let source = |(index, &source)| operand(source, self.source_type(index));
        let sources: Vec<_> = self.sources.iter().enumerate().map(source).collect();
        let destinations: Vec<_> = self.destinations.iter().map(ToString::to_string).collect();
        let ty = self.ty;
        let results = vector(&destinations);
        match self.opcode {
            Opcode::Pack => write!(f, "mov{ty} {results}, {}", vector(&sources)),
            Opcode::Special(Special::ThreadIndex) => write!(f, "mov.u32 {results}, %tid.x"),
            Opcode::Special(Special::BlockIndex) => write!(f, "mov.u32 {results}, %ctaid.x"),
            Opcode::Special(Special::BlockCount) => write!(f, "mov.u32 {results}, %nctaid.x"),
            Opcode::Special(Special::SharedBase) => write!(f, "mov.u32 {results}, shared"),
            Opcode::Parameter(index) => write!(f, "ld.param{ty} {results}, [p{index}]"),
            Opcode::Convert(from, rounding) => {
                let saturation =
                    if matches!(ty, Type::E4M3x2 | Type::E5M2x2) { ".satfinite" } else { "" };
                write!(f, "cvt{rounding}{saturation}{ty}{from} {results}, {}", commas(sources))
            }
            Opcode::Load(Memory { space, offset }) => {
                write!(
                    f,
                    "ld{space}{}{ty} {results}, {}",
                    vector_suffix(&destinations),
                    address(&sources[0], offset)
                )
            }
            Opcode::Store(Memory { space, offset }) => {
                let values = &sources[1..];
                write!(
                    f,
                    "st{space}{}{ty} {}, {}",
                    vector_suffix(values),
                    address(&sources[0], offset),
                    vector(values)
                )
            }
            Opcode::Atomic(kind) => {
                let no_flush = if matches!(ty, Type::F16 | Type::BF16) { ".noftz" } else { "" };
                write!(
                    f,
                    "atom.global{kind}{no_flush}{ty} {results}, [{}], {}",
                    sources[0],
                    commas(&sources[1..])
                )
            }
            Opcode::ReduceAdd => {
                let no_flush = if ty == Type::F32 { "" } else { ".noftz" };
                let values = &sources[1..];
                write!(
                    f,
                    "red.global.add{no_flush}{}{ty} [{}], {}",
                    vector_suffix(values),
                    sources[0],
                    vector(values)
                )
            }
            Opcode::SharedAdd => write!(f, "red.shared.add{ty} [{}], {}", sources[0], sources[1]),
            Opcode::Prefetch(offset) => {
                write!(f, "prefetch.global.L2 {}", address(&sources[0], offset))
            }
            Opcode::ShuffleIndex => {
                write!(f, "shfl.sync.idx.b32 {results}, {}, 31, -1", commas(sources))
            }
            Opcode::ShuffleXor => {
                write!(f, "shfl.sync.bfly.b32 {results}, {}, 31, -1", commas(sources))
            }
            Opcode::Vote { all } => {
                write!(
                    f,
                    "vote.sync.{}.pred {results}, {}, -1",
                    if all { "all" } else { "any" },
                    sources[0]
                )
            }
            Opcode::AndOr => write!(f, "lop3.b32 {results}, {}, 0xea", commas(sources)),
            Opcode::Barrier if sources.is_empty() => f.write_str("bar.sync 0"),
            Opcode::Barrier => write!(f, "bar.sync {}", commas(sources)),
            Opcode::WarpBarrier => f.write_str("bar.warp.sync -1"),
            Opcode::Matrix(matrix) => f.write_str(&tensor::matrix(matrix, &destinations, &sources)),
            Opcode::Transfer(transfer) => {
                f.write_str(&tensor::transfer(transfer, &results, &sources))
            }
            Opcode::Branch(label) => write!(f, "bra L{label}"),
            Opcode::LaunchDependents => f.write_str("griddepcontrol.launch_dependents"),
            Opcode::GridDependencyWait => f.write_str("griddepcontrol.wait"),
            opcode => {
                write!(f, "{}{ty} {results}, {}", mnemonic(opcode, ty.is_float()), commas(sources))
            }
        }?;
        f.write_char(';')
    }
}

fn mnemonic(opcode: Opcode, float: bool) -> &'static str {
    use Opcode::*;
    match (opcode, float) {
        (Add, true) => "add.rn",
        (Sub, true) => "sub.rn",
        (Mul, true) => "mul.rn",
        (MulAdd, true) => "fma.rn",
        (Div, true) => "div.rn",
        (Compare(Comparison::NotEqual), true) => "setp.neu",
        (Add, _) => "add",
        (Sub, _) => "sub",
        (Mul, _) => "mul.lo",
        (MulHigh, _) => "mul.hi",
        (MulAdd, _) => "mad.lo",
        (MulAddWide, _) => "mad.wide",
        (Div, _) => "div",
        (Rem, _) => "rem",
        (Min, _) => "min",
        (Max, _) => "max",
        (MinNan, _) => "min.NaN",
        (MaxNan, _) => "max.NaN",
        (Neg, _) => "neg",
        (Abs, _) => "abs",
        (And, _) => "and",
        (Or, _) => "or",
        (Xor, _) => "xor",
        (Not, _) => "not",
        (Shl, _) => "shl",
        (Shr, _) => "shr",
        (Permute, _) => "prmt",
        (Compare(Comparison::Less), _) => "setp.lt",
        (Compare(Comparison::LessEqual), _) => "setp.le",
        (Compare(Comparison::Equal), _) => "setp.eq",
        (Compare(Comparison::NotEqual), _) => "setp.ne",
        (Select, _) => "selp",
        (Sqrt, _) => "sqrt.rn",
        (RsqrtApprox, _) => "rsqrt.approx",
        (RecipApprox, _) => "rcp.approx.ftz",
        (Exp2Approx, _) => "ex2.approx.ftz",
        (Log2Approx, _) => "lg2.approx.ftz",
        _ => "mov",
    }
}

fn operand(operand: Operand, ty: Type) -> String {
    match (operand, ty) {
        (Operand::Register(register), _) => register.to_string(),
        (Operand::Immediate(bits), Type::F32) => format!("0f{bits:08X}"),
        (Operand::Immediate(bits), Type::F64) => format!("0d{bits:016X}"),
        (Operand::Immediate(bits), Type::Signed(32)) => (bits as i32).to_string(),
        (Operand::Immediate(bits), _) if bits < 1 << 16 => bits.to_string(),
        (Operand::Immediate(bits), _) => format!("{bits:#x}"),
    }
}

fn vector(parts: &[String]) -> String {
    if parts.len() > 1 { format!("{{{}}}", commas(parts)) } else { parts.concat() }
}

fn vector_suffix(parts: &[String]) -> String {
    if parts.len() > 1 { format!(".v{}", parts.len()) } else { String::new() }
}

fn address(base: &str, offset: i32) -> String {
    if offset == 0 { format!("[{base}]") } else { format!("[{base}+{offset}]") }
}

fn prefix(class: Class) -> &'static str {
    match class {
        Class::Predicate => "%p",
        Class::B16 => "%h",
        Class::B32 => "%r",
        Class::B64 => "%d",
    }
}

impl Display for Register {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", prefix(self.class), self.number)
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Type::Predicate => f.write_str(".pred"),
            Type::Bits(bits) => write!(f, ".b{bits}"),
            Type::Unsigned(bits) => write!(f, ".u{bits}"),
            Type::Signed(bits) => write!(f, ".s{bits}"),
            float => write!(f, ".{}", format!("{float:?}").to_lowercase()),
        }
    }
}

macro_rules! suffixes {
    ($($type:ident { $($variant:ident => $text:literal),* })*) => {$(
        impl Display for $type {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $($type::$variant => $text),*
                })
            }
        }
    )*};
}

suffixes! {
    Space {
        Global => ".global", GlobalRelaxed => ".relaxed.gpu.global", Shared => ".shared"
    }
    AtomicKind {
        Add => ".add", Min => ".min", Max => ".max", And => ".and", Or => ".or", Xor => ".xor",
        Exchange => ".exch", CompareAndSwap => ".cas"
    }
    Rounding {
        Exact => "", Nearest => ".rn", NearestInteger => ".rni",
        Floor => ".rmi", Ceil => ".rpi", Trunc => ".rzi"
    }
}
