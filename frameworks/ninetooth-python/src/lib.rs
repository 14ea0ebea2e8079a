//! Exposes ninetooth's kernels and fusions to Python, where they take any DLPack tensor. It links neither PyTorch nor CUDA.
//!
//! ```ignore
//! #[pyo3::pymodule]
//! fn my_kernels(module: &Bound<'_, PyModule>) -> PyResult<()> {
//!     add_kernel!(module, squared_relu<x: Float>(x, out))?;
//!     add_fusion!(module, add_norm(x, residual, weight, eps: f64))
//! }
//! ```
//!
//! `frameworks/example` in ninetooth's repository is such a package.

mod allocation;
mod arguments;
mod dlpack;
mod failure;
mod fusion;
mod kernel;
mod parameter;
mod streams;
mod symbols;
mod torch;

/// What the macros expand to, and what ninetooth's own package needs. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use ninetooth_frameworks::{WrongType, with_type, with_types_of};

    pub use crate::allocation::empty;
    pub use crate::failure::Failure;
    pub use crate::fusion::Fusion;
    pub use crate::kernel::Kernel;
    pub use crate::parameter::{Kind, Outcome, Parameter, Probe, Slot};
    pub use crate::streams::ensure_not_forked;
}

/// Adds a `#[kernel]`, or any function with such parameters, to a Python module under its own name.
///
/// It is written as a call with the names of the parameters. For each type parameter, name the tensor whose element type
/// decides it, and the family of types to compile it for: `cross_entropy<logits: Float, targets: Index>(logits, targets, out)`.
///
/// | Family | Types |
/// |---|---|
/// | `Float`; `AnyFloat` | `f16`, `bf16`, `f32` and `f64`; those and fp8 |
/// | `Index`; `Integer` | `i32`, `i64` and `u32`; all eight |
/// | `Number`; `Element` | `Integer` and `Float`; all types |
/// | `[f32, i32]` | Those that are listed |
///
/// A parameter may be a `&Tensor`, a `&mut Tensor`, a number, a `bool`, or an `Option` of one of those.
#[macro_export]
macro_rules! add_kernel {
    ($module:expr, $name:ident $(<$($decider:ident: $family:tt),+>)? ($($parameter:ident),* $(,)?)) => {
        $crate::add_kernel!(@with $module, $name [$($($decider: $family),+)?] ($($parameter),*))
    };
    (@with $module:expr, $name:ident [$($decider:ident: $family:tt),*] ($($parameter:ident),*)) => {{
        use $crate::__private as private;
        let parameters = {
            $(#[allow(non_camel_case_types)] type $decider = private::with_types_of!($family, first_type);)*
            $(let $parameter = private::Probe::new();)*
            let _infers_their_types = || $name::<$($decider),*>($($parameter.value()),*);
            vec![$((stringify!($parameter), $parameter.kind())),*]
        };
        let kernel = private::Kernel::new(stringify!($name), parameters, |slots| {
            let [$($parameter),*] = slots else { unreachable!("each parameter has a slot") };
            $crate::add_kernel!(@choose [$($decider: $family)*] {
                private::Outcome::into_result($name::<$($decider),*>($(private::Parameter::from_slot($parameter)?),*)?)
            })
        });
        kernel.add_to($module)
    }};
    (@choose [] $call:block) => { $call };
    (@choose [$decider:ident: $family:tt $($rest:tt)*] $call:block) => {
        $crate::__private::with_type!($family, $decider.dtype()?, $decider => $crate::add_kernel!(@choose [$($rest)*] $call))
    };
}

/// Adds a fusion to a Python module, with its gradients.
///
/// It is written as a call of a function that gives the fusion, with the names of the fusion's inputs. One that is a number is
/// marked with `f64` or `i64`. For another source, add `= expression`.
#[macro_export]
macro_rules! add_fusion {
    ($module:expr, $name:ident($($inputs:tt)*)) => { $crate::add_fusion!($module, $name($($inputs)*) = $name()) };
    ($module:expr, $name:ident($($input:ident $(: $number:ty)?),* $(,)?) = $fusion:expr) => {{
        use $crate::__private as private;
        let inputs = vec![$((stringify!($input), $crate::add_fusion!(@kind $($number)?))),*];
        private::Fusion::new(stringify!($name), inputs, $fusion).add_to($module)
    }};
    (@kind) => { $crate::__private::Kind::TENSOR };
    (@kind $number:ty) => { <$number as $crate::__private::Parameter>::KIND };
}
