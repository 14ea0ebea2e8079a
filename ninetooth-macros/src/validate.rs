//! Refuses signatures that parse, but cannot be a kernel's.

use syn::{BinOp, Expr, ItemFn, Lit, ReturnType, Safety};

use crate::Errors;
use crate::parse::{Entry, Kind, Parameter, argument_of, kind_of};

pub fn kernel(function: &ItemFn, parameters: &[Parameter], errors: &mut Errors) {
    let signature = &function.sig;
    if let ReturnType::Type(_, ty) = &signature.output {
        let instead = "it writes to `&mut Tensor` parameters, and its launch gives a `Result`";
        errors.at(ty, format!("a kernel returns nothing: {instead}"));
    }
    let plain =
        signature.constness.is_none() && signature.asyncness.is_none() && signature.abi.is_none();
    if !(plain && matches!(signature.safety, Safety::Default)) {
        errors.at(signature.fn_token, "a kernel is a plain `fn`");
    }
    signature
        .generics
        .lifetimes()
        .for_each(|lifetime| errors.at(lifetime, "a kernel has no lifetime parameters"));
    parameters.iter().for_each(|parameter| self::parameter(parameter, parameters, errors));
    let is_tensor = |parameter: &Parameter| matches!(parameter.kind, Kind::Tensor { .. });
    if errors.is_empty() && !parameters.iter().any(is_tensor) {
        errors.at(&signature.ident, "a kernel needs a `&mut Tensor` parameter to write to");
    }
}

fn parameter(parameter: &Parameter, all: &[Parameter], errors: &mut Errors) {
    let Parameter { ty, kind, shape, bounds, .. } = parameter;
    if argument_of(ty, "Tensor").is_some() {
        return errors.at(
            ty,
            "a kernel takes a tensor as `&Tensor<_>`, or as `&mut Tensor<_>` to write to it",
        );
    }
    if let (Some((attribute, _)), false) = (bounds, matches!(kind_of(ty), Kind::Size)) {
        errors.at(attribute.path(), "only a `usize` parameter has bounds");
    }
    if let (Some((attribute, _)), false) = (shape, matches!(kind, Kind::Tensor { .. })) {
        errors.at(attribute.path(), "only a tensor has a shape");
    }
    let mut groups = 0;
    for entry in parameter.entries() {
        let taken = |name: &syn::Ident| all.iter().find(|other| other.binding.ident == *name);
        match entry {
            Entry::Group(dots, _) if groups > 0 => errors.at(dots, "a shape has at most one `..`"),
            Entry::Group(_, name) => {
                groups += 1;
                let sizes: Vec<_> =
                    all.iter().flat_map(Parameter::entries).flat_map(Entry::names).collect();
                let clashes =
                    name.iter().filter(|name| taken(name).is_some() || sizes.contains(name));
                clashes.for_each(|name| {
                    errors.at(name, format!("`{name}` already names a parameter or a single size"))
                });
            }
            Entry::Size(size) => arithmetic(size, errors),
            Entry::Const(_) | Entry::Any => {}
        }
        for name in entry.names() {
            if taken(&name).is_some_and(|other| !matches!(kind_of(&other.ty), Kind::Size)) {
                errors.at(
                    &name,
                    format!(
                        "`{name}` is a parameter that is not a `usize`, so it cannot be a size"
                    ),
                );
            }
        }
    }
}

fn arithmetic(size: &Expr, errors: &mut Errors) {
    match size {
        Expr::Path(_) => {}
        Expr::Lit(literal) if matches!(literal.lit, Lit::Int(_)) => {}
        Expr::Paren(inner) => arithmetic(&inner.expr, errors),
        Expr::Group(inner) => arithmetic(&inner.expr, errors),
        Expr::Binary(binary)
            if matches!(
                binary.op,
                BinOp::Add(_) | BinOp::Sub(_) | BinOp::Mul(_) | BinOp::Div(_)
            ) =>
        {
            [&binary.left, &binary.right].into_iter().for_each(|side| arithmetic(side, errors));
        }
        other => errors.at(other, "a size is made of names, integers, `+`, `-`, `*` and `/`"),
    }
}
