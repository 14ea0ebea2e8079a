use ninetooth::prelude::*;

#[kernel]
fn scale(x: &Tensor<f32>, #[shape(n)] by: f32, out: &mut Tensor<f32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        out.store(x.load() * by);
    });
}

fn main() {}
