use ninetooth::prelude::*;

#[kernel]
fn double(x: &Tensor<f32>, out: &mut Tensor<f32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        out.store(x.at(0.5).load());
    });
}

fn main() {}
