use ninetooth::prelude::*;

#[kernel]
fn double(x: &Tensor<f32>, out: &mut Tensor<f32>) -> f32 {
    apply((x.tile(64), out.tile(64)), |x, out| {
        out.store(x.load() * 2.0);
    });
}

fn main() {}
