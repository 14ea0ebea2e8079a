//! The element-wise operators on tiles of one element, for which a vector loop would be mostly overhead.

use std::cell::Cell;

use ninetooth_core::element::arithmetic::{Executor, Lane, dispatch, dispatch_narrow};
use ninetooth_core::element::{DType, Operator};

/// The start of a buffer, with room for an element of any type.
pub type Word = [Cell<u8>; 8];

/// Sets an element from as many of three others as its operator takes.
pub type Function = Box<dyn Fn(&Word, &Word, &Word, &Word) + Send + Sync>;

/// `dtype` is the last operand's.
pub fn for_operator(operator: Operator, dtype: DType) -> Option<Function> {
    dispatch_narrow(operator, dtype, Functions).or_else(|| dispatch(operator, dtype, Functions))
}

#[inline(always)]
fn get<T: Lane>(word: &Word) -> T {
    let mut value = T::zeroed();
    bytemuck::bytes_of_mut(&mut value).iter_mut().zip(word).for_each(|(to, from)| *to = from.get());
    value
}

#[inline(always)]
fn set<T: Lane>(word: &Word, value: T) {
    word.iter().zip(bytemuck::bytes_of(&value)).for_each(|(to, &from)| to.set(from));
}

struct Functions;

impl Executor for Functions {
    type Output = Function;

    fn ternary<A: Lane, B: Lane, C: Lane, R: Lane>(
        self,
        f: impl Fn(A, B, C) -> R + Copy + Send + Sync + 'static,
    ) -> Function {
        Box::new(move |out, a, b, c| set(out, f(get(a), get(b), get(c))))
    }

    fn binary<A: Lane, R: Lane>(
        self,
        f: impl Fn(A, A) -> R + Copy + Send + Sync + 'static,
    ) -> Function {
        Box::new(move |out, a, b, _| set(out, f(get(a), get(b))))
    }

    fn unary<A: Lane, R: Lane>(
        self,
        f: impl Fn(A) -> R + Copy + Send + Sync + 'static,
    ) -> Function {
        Box::new(move |out, a, _, _| set(out, f(get(a))))
    }
}
