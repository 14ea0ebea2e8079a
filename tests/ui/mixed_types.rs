use ninetooth::prelude::*;

#[kernel]
fn add(x: &Tensor<f16>, out: &mut Tensor<f32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        out.store(x.load() + out.load());
    });
}

fn main() {}
