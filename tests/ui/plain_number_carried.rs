use ninetooth::prelude::*;

#[kernel]
fn double(x: &Tensor<f32>, out: &mut Tensor<f32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        let mut count = 0;
        for _ in 0..4 {
            count += 1;
        }
        out.store(x.load() + count);
    });
}

fn main() {}
