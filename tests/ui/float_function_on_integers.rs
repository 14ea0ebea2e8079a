use ninetooth::prelude::*;

#[kernel]
fn halve(x: &Tensor<i32>, out: &mut Tensor<i32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        out.store(x.load() * 0.5);
    });
}

fn main() {}
