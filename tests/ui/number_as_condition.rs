use ninetooth::prelude::*;

#[kernel]
fn double(x: &Tensor<f32>, out: &mut Tensor<f32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        if x.load() {
            out.store(1.0);
        }
    });
}

fn main() {}
