//! Tracks which `mut` bindings are visible, since those that a loop or branch mentions are its state.
//!
//! Looking for assignments would miss `bump(&mut sum)`, so every mention counts.

use proc_macro2::{TokenStream, TokenTree};
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, Ident, Pat, PatIdent};

/// Every visible binding, innermost last, and whether it is `mut`.
#[derive(Default)]
pub struct Scopes(Vec<(Ident, bool)>);

impl Scopes {
    pub fn depth(&self) -> usize {
        self.0.len()
    }

    /// Forgets the bindings made since [`depth`](Self::depth) gave this.
    pub fn leave(&mut self, depth: usize) {
        self.0.truncate(depth);
    }

    pub fn bind(&mut self, pattern: &mut Pat) {
        self.visit_pat_mut(pattern);
    }

    /// The visible `mut` bindings that some code mentions.
    pub fn state_of(&self, code: TokenStream) -> Vec<Ident> {
        let mut state = Vec::new();
        for mention in mentions(code) {
            let binding = self.0.iter().rfind(|(name, _)| *name == mention);
            if binding.is_some_and(|(_, mutable)| *mutable) && !state.contains(&mention) {
                state.push(mention);
            }
        }
        state
    }
}

impl VisitMut for Scopes {
    fn visit_pat_ident_mut(&mut self, binding: &mut PatIdent) {
        self.0.push((
            binding.ident.clone(),
            binding.mutability.is_some() && binding.by_ref.is_none(),
        ));
        visit_mut::visit_pat_ident_mut(self, binding);
    }

    /// A guard binds nothing for its arm's siblings.
    fn visit_expr_mut(&mut self, _: &mut Expr) {}
}

/// The identifiers in some code, macros included, less the names of fields and methods.
fn mentions(code: TokenStream) -> Vec<Ident> {
    let (mut found, mut dots) = (Vec::new(), 0);
    for token in code {
        match &token {
            TokenTree::Group(group) => found.extend(mentions(group.stream())),
            TokenTree::Ident(name) if dots != 1 => found.push(name.clone()),
            _ => {}
        }
        dots = if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == '.') {
            dots + 1
        } else {
            0
        };
    }
    found
}
