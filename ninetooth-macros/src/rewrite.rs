//! Turns what Rust cannot overload into calls: `for` over a range, `while`, `if`, comparisons, `&&`
//! and `||`. The calls keep the user's spans, and mean the same as the originals on plain values.
//!
//! `if let`, `while let`, `match`, `loop`, `for` over anything else, and macros are left alone, and so
//! run while tracing.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Arm, BinOp, Block, Expr, ExprBinary, ExprForLoop, ExprIf, ExprWhile, FnArg, Ident, Item,
    ItemFn, Local, RangeLimits, Type,
};

use crate::Errors;
use crate::scopes::Scopes;

/// Rewrites the closures that a kernel's body passes to `apply`.
pub fn applies(body: &mut Block, errors: &mut Errors) {
    struct Applies<'a>(&'a mut Errors);

    impl VisitMut for Applies<'_> {
        fn visit_expr_call_mut(&mut self, call: &mut syn::ExprCall) {
            let is_apply = match &*call.func {
                Expr::Path(path) => {
                    path.path.segments.last().is_some_and(|last| last.ident == "apply")
                }
                _ => false,
            };
            match call.args.last_mut() {
                Some(closure @ Expr::Closure(_)) if is_apply => expression(closure, self.0),
                _ => visit_mut::visit_expr_call_mut(self, call),
            }
        }

        fn visit_item_mut(&mut self, _: &mut Item) {}
    }

    Applies(errors).visit_block_mut(body);
}

pub fn application(function: &mut ItemFn, errors: &mut Errors) {
    let mut rewriter = Rewriter::new(errors);
    for input in &mut function.sig.inputs {
        if let FnArg::Typed(input) = input {
            rewriter.scopes.bind(&mut input.pat);
        }
    }
    rewriter.visit_block_mut(&mut function.block);
}

pub fn expression(expr: &mut Expr, errors: &mut Errors) {
    Rewriter::new(errors).visit_expr_mut(expr);
}

struct Rewriter<'a> {
    errors: &'a mut Errors,
    scopes: Scopes,
    /// Whether `return` and `?` would leave a closure that we made, and whether `break` would.
    traps_return: bool,
    traps_break: bool,
}

impl<'a> Rewriter<'a> {
    fn new(errors: &'a mut Errors) -> Self {
        Rewriter { errors, scopes: Scopes::default(), traps_return: false, traps_break: false }
    }

    /// Visits code whose bindings end with it.
    fn within(&mut self, traps: (bool, bool), visit: impl FnOnce(&mut Self)) {
        let (depth, outer) = (self.scopes.depth(), (self.traps_return, self.traps_break));
        (self.traps_return, self.traps_break) = traps;
        visit(self);
        (self.traps_return, self.traps_break) = outer;
        self.scopes.leave(depth);
    }

    fn scoped(&mut self, visit: impl FnOnce(&mut Self)) {
        self.within((self.traps_return, self.traps_break), visit);
    }

    fn branch(&mut self, branch: &mut ExprIf) -> TokenStream {
        let ExprIf { if_token, cond, then_branch, else_branch, .. } = branch;
        let otherwise = else_branch.as_ref().map(|(_, otherwise)| otherwise);
        let state = State(self.scopes.state_of(quote!(#then_branch #otherwise)));
        self.visit_expr_mut(cond);
        self.within((true, true), |rewriter| {
            rewriter.visit_block_mut(then_branch);
            else_branch.iter_mut().for_each(|(_, otherwise)| rewriter.visit_expr_mut(otherwise));
        });
        let otherwise =
            else_branch.as_ref().map_or(quote!(()), |(_, otherwise)| quote!(#otherwise));
        let [value, outcome] = ["value", "outcome"]
            .map(|name| Ident::new(name, if_token.span.resolved_at(Span::mixed_site())));
        let (tuple, pattern) = (state.tuple(), state.pattern());
        let side = |body: TokenStream| {
            quote_spanned! {if_token.span=> |#pattern| {
                let #value = #body;
                (#tuple, #value)
            }}
        };
        let (then, otherwise) = (side(quote!(#then_branch)), side(otherwise));
        let restore = state.assign(quote!(#outcome.0));
        quote_spanned! {if_token.span=> {
            let #outcome = ::ninetooth::control::if_else(#cond, #tuple, #then, #otherwise);
            #restore
            #outcome.1
        }}
    }

    fn counted_loop(&mut self, counted: &mut ExprForLoop) -> Option<TokenStream> {
        let ExprForLoop { for_token, pat, expr, body, .. } = counted;
        let range = self.range(expr)?;
        let mut state = State(Vec::new());
        self.within((true, true), |rewriter| {
            rewriter.scopes.bind(pat);
            state = State(rewriter.scopes.state_of(body.to_token_stream()));
            rewriter.visit_block_mut(body);
        });
        let (tuple, pattern) = (state.tuple(), state.pattern());
        let call = quote_spanned! {for_token.span=>
            ::ninetooth::control::for_each(#range, #tuple, |#pat, #pattern| {
                let () = #body;
                #tuple
            })
        };
        let assigned = state.assign(call);
        Some(quote!({ #assigned }))
    }

    /// The call for a range with both ends, under any `step_by` and `rev`.
    fn range(&mut self, expr: &mut Expr) -> Option<TokenStream> {
        match expr {
            Expr::Paren(inner) => self.range(&mut inner.expr),
            Expr::Group(inner) => self.range(&mut inner.expr),
            Expr::MethodCall(call) if call.method == "step_by" || call.method == "rev" => {
                let (range, method, arguments) =
                    (self.range(&mut call.receiver)?, &call.method, &call.args);
                Some(quote!(#range.#method(#arguments)))
            }
            Expr::Range(range) => {
                let (span, closed) =
                    (range.limits.span(), matches!(range.limits, RangeLimits::Closed(_)));
                let (start, end) = (range.start.as_mut()?, range.end.as_mut()?);
                [&mut *start, &mut *end].into_iter().for_each(|bound| self.visit_expr_mut(bound));
                let end = if closed {
                    quote_spanned!(span=> ::ninetooth::traits::Index::bound(#end) + 1)
                } else {
                    quote!(#end)
                };
                Some(quote_spanned!(span=> ::ninetooth::control::range(#start, #end)))
            }
            _ => None,
        }
    }

    fn while_loop(&mut self, repeated: &mut ExprWhile) -> TokenStream {
        let ExprWhile { while_token, cond, body, .. } = repeated;
        let state = State(self.scopes.state_of(quote!(#cond #body)));
        self.within((true, true), |rewriter| {
            rewriter.visit_expr_mut(cond);
            rewriter.visit_block_mut(body);
        });
        let (tuple, pattern) = (state.tuple(), state.pattern());
        let assigned = state.assign(quote_spanned! {while_token.span=>
            ::ninetooth::control::while_loop(
                #tuple,
                |#pattern| { let _ = &#tuple; #cond },
                |#pattern| { let () = #body; #tuple },
            )
        });
        quote!({ #assigned })
    }

    fn binary(&mut self, binary: &mut ExprBinary) -> Option<TokenStream> {
        let ExprBinary { left, op, right, .. } = binary;
        let span = op.span();
        let function = match op {
            BinOp::Lt(_) => quote_spanned!(span=> Compare::less),
            BinOp::Le(_) => quote_spanned!(span=> Compare::less_equal),
            BinOp::Gt(_) => quote_spanned!(span=> Compare::greater),
            BinOp::Ge(_) => quote_spanned!(span=> Compare::greater_equal),
            BinOp::Eq(_) => quote_spanned!(span=> Equate::equal),
            BinOp::Ne(_) => quote_spanned!(span=> Equate::not_equal),
            BinOp::And(_) | BinOp::Or(_) if !binds(left) && !binds(right) => {
                self.visit_expr_mut(left);
                self.within((true, true), |rewriter| rewriter.visit_expr_mut(right));
                let (decisive, left, right) = (matches!(op, BinOp::Or(_)), bare(left), bare(right));
                return Some(
                    quote_spanned!(span=> ::ninetooth::traits::Logic::short_circuit(#left, #decisive, || #right)),
                );
            }
            _ => return None,
        };
        [&mut *left, &mut *right].into_iter().for_each(|side| self.visit_expr_mut(side));
        let [left, right] = [left, right].map(|side| match &**side {
            Expr::Binary(_) | Expr::Cast(_) => quote_spanned!(side.span()=> &(#side)),
            _ => quote_spanned!(side.span()=> &#side),
        });
        Some(quote_spanned!(span=> ::ninetooth::traits::#function(#left, #right)))
    }

    /// Reports a jump out of a traced region, and gives what stands in for it.
    fn refuse(&mut self, token: impl ToTokens, stand_in: TokenStream) -> Option<TokenStream> {
        let text = token.to_token_stream().to_string();
        let advice = "use a condition instead, or wrap plain Rust in `host! { ... }`";
        self.errors
            .at(token, format!("`{text}` cannot leave a loop or branch of a kernel: {advice}"));
        Some(stand_in)
    }
}

impl VisitMut for Rewriter<'_> {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let rewritten = match expr {
            Expr::If(branch) if !binds(&branch.cond) => Some(self.branch(branch)),
            Expr::While(repeated) if !binds(&repeated.cond) => Some(self.while_loop(repeated)),
            Expr::ForLoop(counted) => self.counted_loop(counted),
            Expr::Binary(binary) => self.binary(binary),
            Expr::Break(jump) if self.traps_break => self.refuse(jump.break_token, quote!(())),
            Expr::Continue(jump) if self.traps_break => {
                self.refuse(jump.continue_token, quote!(()))
            }
            Expr::Return(jump) if self.traps_return => self.refuse(jump.return_token, quote!(())),
            Expr::Try(attempt) if self.traps_return => {
                let inner = &attempt.expr;
                self.refuse(attempt.question_token, quote!(#inner.unwrap()))
            }
            _ => None,
        };
        let host_loop = (self.traps_return, false);
        match (rewritten, expr) {
            (Some(tokens), expr) => *expr = Expr::Verbatim(tokens),
            (_, Expr::Closure(closure)) => self.within((false, false), |rewriter| {
                closure.inputs.iter_mut().for_each(|input| rewriter.scopes.bind(input));
                rewriter.visit_expr_mut(&mut closure.body);
            }),
            (_, Expr::ForLoop(host)) => self.within(host_loop, |rewriter| {
                rewriter.visit_expr_mut(&mut host.expr);
                rewriter.scopes.bind(&mut host.pat);
                rewriter.visit_block_mut(&mut host.body);
            }),
            (_, Expr::Let(binding)) => {
                self.visit_expr_mut(&mut binding.expr);
                self.scopes.bind(&mut binding.pat);
            }
            (_, Expr::If(host)) => {
                self.scoped(|rewriter| {
                    rewriter.visit_expr_mut(&mut host.cond);
                    rewriter.visit_block_mut(&mut host.then_branch);
                });
                if let Some((_, otherwise)) = &mut host.else_branch {
                    self.visit_expr_mut(otherwise);
                }
            }
            (_, expr @ (Expr::While(_) | Expr::Loop(_))) => {
                self.within(host_loop, |rewriter| visit_mut::visit_expr_mut(rewriter, expr))
            }
            (_, Expr::Const(_)) => {}
            (_, expr) => visit_mut::visit_expr_mut(self, expr),
        }
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        self.scoped(|rewriter| visit_mut::visit_block_mut(rewriter, block));
    }

    fn visit_local_mut(&mut self, local: &mut Local) {
        local.init.iter_mut().for_each(|init| self.visit_local_init_mut(init));
        self.scopes.bind(&mut local.pat);
    }

    fn visit_arm_mut(&mut self, arm: &mut Arm) {
        self.scoped(|rewriter| {
            rewriter.scopes.bind(&mut arm.pat);
            rewriter.visit_expr_mut(&mut arm.body);
        });
    }

    fn visit_item_mut(&mut self, _: &mut Item) {}

    fn visit_type_mut(&mut self, _: &mut Type) {}
}

/// The `mut` bindings that a loop or branch carries.
struct State(Vec<Ident>);

impl State {
    fn tuple(&self) -> TokenStream {
        let names = &self.0;
        quote!((#(#names,)*))
    }

    fn pattern(&self) -> TokenStream {
        let names = &self.0;
        quote!((#(mut #names,)*))
    }

    fn assign(&self, value: TokenStream) -> TokenStream {
        let tuple = self.tuple();
        quote!(#tuple = #value;)
    }
}

/// Whether a condition has a `let` in it.
fn binds(condition: &Expr) -> bool {
    match condition {
        Expr::Binary(binary) => binds(&binary.left) || binds(&binary.right),
        other => matches!(other, Expr::Let(_)),
    }
}

/// Without the parentheses that an argument does not need.
fn bare(expr: &Expr) -> &Expr {
    if let Expr::Paren(inner) = expr { bare(&inner.expr) } else { expr }
}
