use ninetooth::prelude::*;

#[kernel]
fn double(x: &Tensor<f32>, out: &mut Tensor<f32>) {
    apply((x.tile(0.5), out.tile(64)), |x, out| out.store(x.load()));
}

fn main() {}
