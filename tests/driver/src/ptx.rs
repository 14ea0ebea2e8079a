//! Reads PTX back into the thread IR. It knows just the forms that the printer writes: each instruction
//! must print as the line that it came from.

use ninetooth_core::Arch;
use ninetooth_core::element::DType;
use ninetooth_core::gpu::thread::*;

pub struct Entry {
    pub name: String,
    pub kernel: Kernel,
    pub maps: usize,
}

/// Returns the target and the entries, or the message that a compiler would log.
pub fn read(text: &str) -> Result<(Arch, Vec<Entry>), String> {
    let mut arch = None;
    let mut entries = Vec::new();
    for (index, line) in text.lines().map(str::trim).enumerate() {
        let known = match line.strip_prefix(".target ") {
            Some(target) => target.parse().ok().map(|target| arch = Some(target)),
            None => add_line(line, &mut entries),
        };
        known.ok_or_else(|| format!("line {}: cannot read `{line}`", index + 1))?;
    }
    Ok((arch.ok_or("there is no `.target`")?, entries))
}

fn add_line(line: &str, entries: &mut Vec<Entry>) -> Option<()> {
    let words: Vec<_> = line.split(' ').collect();
    match (&words[..], entries.last_mut()) {
        (["" | ")" | "{" | "}" | "ret;"], _) => {}
        (["//" | ".version" | ".address_size" | ".extern" | ".minnctapersm" | ".reg", ..], _) => {}
        ([".file" | ".loc", ..], _) => {}
        ([".visible", ".entry", name], _) => {
            // The launch gives the number of blocks, so the simulator need not know if they persist.
            let interface = LaunchInterface { cluster: 1, ..LaunchInterface::default() };
            let kernel =
                Kernel { interface, instructions: Vec::new(), relies_on_setmaxnreg: false };
            entries.push(Entry { name: name.strip_suffix('(')?.to_owned(), kernel, maps: 0 });
        }
        ([".param", ".align", "64", ".b8", _], Some(entry)) => entry.maps += 1,
        ([".param", ty, _], Some(Entry { kernel, maps: 0, .. })) => {
            let source = ParameterSource::Scalar(kernel.interface.parameters.len());
            let class = read_type(ty.strip_prefix('.')?)?.class();
            kernel.interface.parameters.push(Parameter { source, class });
        }
        ([".reqntid", count], Some(entry)) => {
            entry.kernel.interface.threads = count.parse().ok()?
        }
        ([".reqnctapercluster", count], Some(entry)) => {
            entry.kernel.interface.cluster = count.parse().ok()?
        }
        (_, entry) => {
            let parsed = instruction(line).filter(|parsed| parsed.to_string().trim() == line)?;
            entry?.kernel.instructions.push(parsed);
        }
    }
    Some(())
}

fn instruction(line: &str) -> Option<Instruction> {
    let (guard, line) = match line.strip_prefix('@').and_then(|line| line.split_once(' ')) {
        Some((guard, rest)) => (Some(register(guard)?), rest),
        None => (None, line),
    };
    let line = line.trim_end_matches([';', ':']);
    let (name, rest) = line.split_once(' ').unwrap_or((line, ""));
    let parts: Vec<_> = name.split('.').collect();
    let words =
        rest.split([',', ' ', '{', '}', '[', ']', '|', '_']).filter(|word| !word.is_empty());
    let mut words: Vec<_> = words.collect();
    // The first operand has the results, unless it is an address or a number.
    let results = match rest.split_once('}') {
        Some((vector, _)) if rest.starts_with('{') => vector.split(',').count(),
        _ => usize::from(rest.starts_with('%') || rest.starts_with("_|")),
    };
    let destinations = words.drain(..results).map(register).collect::<Option<Vec<_>>>()?;
    let mut types = parts.iter().filter_map(|part| read_type(part));
    let ty = types.next().unwrap_or(Type::Bits(32));
    let opcode = match parts[..] {
        ["cvt", rounding, ..] => Opcode::Convert(types.next()?, read_rounding(rounding)),
        ["mov", _] if results > 1 => Opcode::Unpack,
        ["mov", _] if words.len() > 1 => Opcode::Pack,
        _ => matrix(&parts, &mut words)
            .map(Opcode::Matrix)
            .or_else(|| transfer(name, &mut words).map(Opcode::Transfer))
            .or_else(|| plain(&parts, &mut words))?,
    };
    let sources = words.into_iter().map(operand).collect::<Option<_>>()?;
    Some(Instruction { guard, opcode, ty, destinations, sources, site: None })
}

/// Like `matrix` and `transfer`, this removes from `words` the operands that the thread IR keeps in
/// the opcode.
fn plain(parts: &[&str], words: &mut Vec<&str>) -> Option<Opcode> {
    use Opcode::*;
    use ninetooth_core::gpu::thread::Special::*;
    let special = ["%tid.x", "%ctaid.x", "%nctaid.x", "shared"];
    let special = special.iter().position(|name| words.first() == Some(name));
    Some(match *parts {
        ["mov", _] if special.is_some() => words.pop().map(|_| {
            Special([ThreadIndex, BlockIndex, BlockCount, SharedBase][special.unwrap()])
        })?,
        ["mov", _] => Move,
        ["ld", "param", _] => Parameter(numbered("p", words.pop()?)?),
        [access @ ("ld" | "st"), space, ..] => {
            let space = match space {
                "shared" => Space::Shared,
                "relaxed" => Space::GlobalRelaxed,
                _ => Space::Global,
            };
            let memory = Memory { space, offset: take_offset(words)? };
            if access == "ld" { Load(memory) } else { Store(memory) }
        }
        ["prefetch", "global", _] => Prefetch(take_offset(words)?),
        ["red", "shared", "add", _] => SharedAdd,
        ["red", _, "add", ..] => ReduceAdd,
        ["prmt", _] => Permute,
        ["lop3", _] => words.pop().filter(|&table| table == "0xea").map(|_| AndOr)?,
        ["atom", _, "add", ..] => Atomic(AtomicKind::Add),
        ["atom", _, "min", ..] => Atomic(AtomicKind::Min),
        ["atom", _, "max", ..] => Atomic(AtomicKind::Max),
        ["atom", _, "and", ..] => Atomic(AtomicKind::And),
        ["atom", _, "or", ..] => Atomic(AtomicKind::Or),
        ["atom", _, "xor", ..] => Atomic(AtomicKind::Xor),
        ["atom", _, "exch", ..] => Atomic(AtomicKind::Exchange),
        ["atom", _, "cas", ..] => Atomic(AtomicKind::CompareAndSwap),
        ["shfl", _, kind, _] => {
            words.truncate(2);
            if kind == "idx" { ShuffleIndex } else { ShuffleXor }
        }
        ["vote", _, kind, _] => {
            words.truncate(1);
            Vote { all: kind == "all" }
        }
        ["bar", kind, ..] => {
            words.truncate(if words.len() == 1 { 0 } else { 2 });
            if kind == "warp" { WarpBarrier } else { Barrier }
        }
        ["bra"] => Branch(numbered("L", words.pop()?)?),
        [label] => Label(numbered("L", label)?),
        ["griddepcontrol", "wait"] => GridDependencyWait,
        ["griddepcontrol", _] => LaunchDependents,
        ["setp", "lt", _] => Compare(Comparison::Less),
        ["setp", "le", _] => Compare(Comparison::LessEqual),
        ["setp", "eq", _] => Compare(Comparison::Equal),
        ["setp", ..] => Compare(Comparison::NotEqual),
        ["mul", "hi", _] => MulHigh,
        ["mad", "wide", _] => MulAddWide,
        ["min", "NaN", _] => MinNan,
        ["max", "NaN", _] => MaxNan,
        _ => {
            let names = "add sub mul mad fma div rem min max neg abs and or xor not shl shr \
                         selp sqrt rsqrt rcp ex2 lg2";
            let opcodes = [Add, Sub, Mul, MulAdd, MulAdd, Div, Rem, Min, Max, Neg, Abs, And, Or]
                .into_iter()
                .chain([Xor, Not, Shl, Shr, Select, Sqrt])
                .chain([RsqrtApprox, RecipApprox, Exp2Approx, Log2Approx]);
            names.split(' ').zip(opcodes).find(|&(name, _)| name == parts[0])?.1
        }
    })
}

/// Removes the constant offset from the address that is the first word, and returns it.
fn take_offset(words: &mut [&str]) -> Option<i32> {
    let (base, offset) = words.first()?.split_once('+').unwrap_or((words[0], "0"));
    words[0] = base;
    offset.parse().ok()
}

fn matrix(parts: &[&str], words: &mut Vec<&str>) -> Option<Matrix> {
    let transposed = parts.contains(&"trans");
    let operand_type = |name| {
        let names = ["s8", "e4m3", "e5m2", "f16", "bf16", "tf32", "f64"];
        let types = [
            DType::I8,
            DType::F8E4M3,
            DType::F8E5M2,
            DType::F16,
            DType::BF16,
            DType::F32,
            DType::F64,
        ];
        names.iter().position(|known| *known == name).map(|place| types[place])
    };
    Some(match *parts {
        ["ldmatrix", ..] => Matrix::Ldmatrix { transposed },
        ["stmatrix", ..] => Matrix::Stmatrix { transposed },
        ["mma", .., operand, _] => Matrix::MmaSync(operand_type(operand)?),
        ["wgmma", "mma_async", .., operand] => {
            let operand_type = operand_type(operand)?;
            let a_is_descriptor = words.first()?.starts_with("%d");
            let flags = words.split_off(if a_is_descriptor { 2 } else { 5 });
            let is_set = |place: usize| flags.get(place) == Some(&"1");
            let transposed =
                if a_is_descriptor { [is_set(3), is_set(4)] } else { [false, is_set(3)] };
            Matrix::Wgmma { operand_type, transposed, accumulates: is_set(0) }
        }
        ["wgmma", "fence", ..] => Matrix::WgmmaFence,
        ["wgmma", "commit_group", ..] => Matrix::WgmmaCommit,
        ["wgmma", "wait_group", ..] => Matrix::WgmmaWait(words.pop()?.parse().ok()?),
        _ => return None,
    })
}

fn transfer(name: &str, words: &mut Vec<&str>) -> Option<Transfer> {
    use Transfer::*;
    let last_names_map = words.last().is_some_and(|word| word.starts_with("map"));
    let mut number = || words.pop()?.parse().ok();
    Some(match name.split('.').collect::<Vec<_>>()[..] {
        ["mbarrier", "init", ..] => MbarrierInit,
        ["mbarrier", "arrive", "shared", _] => MbarrierArrive,
        ["mbarrier", "arrive", "expect_tx", ..] => MbarrierArriveExpectTx,
        ["mbarrier", "arrive", ..] => MbarrierArriveCluster,
        ["mbarrier", kind, ..] => MbarrierWait { suspend: kind == "try_wait" },
        ["fence", "proxy", ..] => FenceProxyAsync,
        ["fence", ..] => FenceMbarrierInit,
        ["nanosleep", _] => number().map(|_| Nanosleep)?,
        ["elect", _] => words.pop().map(|_| Elect)?,
        ["cp", "reduce", ..] => {
            words.rotate_right(1);
            TmaReduceAdd
        }
        ["cp", _, "mbarrier", ..] => CpAsyncMbarrierArrive,
        ["cp", _, "wait_all"] => CpAsyncWaitAll,
        ["cp", _, "bulk", "commit_group"] => BulkCommitGroup,
        ["cp", _, "bulk", "wait_group", _] => BulkWaitGroupRead(number()?),
        ["cp", _, "bulk", "prefetch", ..] => TmaPrefetch,
        ["cp", _, "bulk", _, _, "global", ..] => {
            words.rotate_right(1);
            TmaStore
        }
        ["cp", _, "bulk", ..] if name.contains("im2col") => {
            words.get_mut(2..7)?.rotate_right(1);
            TmaLoadIm2col { to_block: name.contains("::cta") }
        }
        ["cp", _, "bulk", ..] => {
            let multicast = name.contains("multicast");
            words.truncate(words.len() - usize::from(multicast));
            words.get_mut(2..)?.rotate_right(1);
            TmaLoad { multicast, to_block: name.contains("::cta") }
        }
        ["cp", ..] => CpAsync(words.remove(2).parse().ok()?),
        ["mov", _] if last_names_map => TensorMapParameter(numbered("map", words.pop()?)?),
        ["cvta", ..] => TensorMapGeneric,
        ["prefetch", _] => PrefetchTensorMap,
        ["st", "async", ..] => StoreAsync,
        ["mapa", ..] => Mapa,
        ["barrier", _, "arrive"] => ClusterArrive,
        ["barrier", _, "arrive", "relaxed"] => ClusterArriveRelaxed,
        ["barrier", _, "wait"] => ClusterWait,
        ["setmaxnreg", "inc", ..] => SetMaxNRegInc(number()?),
        ["setmaxnreg", "dec", ..] => SetMaxNRegDec(number()?),
        _ => return None,
    })
}

fn read_type(name: &str) -> Option<Type> {
    use Type::*;
    let integers = [8, 16, 32, 64].map(|bits| [Bits(bits), Unsigned(bits), Signed(bits)]);
    let others = [Predicate, F16, BF16, F32, F64, F16x2, BF16x2, E4M3x2, E5M2x2];
    integers.into_iter().flatten().chain(others).find(|ty| &ty.to_string()[1..] == name)
}

fn read_rounding(name: &str) -> Rounding {
    use Rounding::*;
    let mut all = [Nearest, NearestInteger, Floor, Ceil, Trunc].into_iter();
    all.find(|known| &known.to_string()[1..] == name).unwrap_or(Exact)
}

fn numbered<T: std::str::FromStr>(prefix: &str, word: &str) -> Option<T> {
    word.strip_prefix(prefix)?.parse().ok()
}

fn register(word: &str) -> Option<Register> {
    let classes =
        [("%p", Class::Predicate), ("%h", Class::B16), ("%r", Class::B32), ("%d", Class::B64)];
    let of = |(prefix, class)| Some(Register { class, number: numbered(prefix, word)? });
    classes.into_iter().find_map(of)
}

fn operand(word: &str) -> Option<Operand> {
    let bits = match word.split_at_checked(2) {
        Some(("0x" | "0f" | "0d", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => word.parse::<i32>().ok().map(|number| u64::from(number as u32)),
    };
    bits.map(Operand::Immediate).or_else(|| register(word).map(Operand::from))
}
