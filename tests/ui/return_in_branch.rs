use ninetooth::prelude::*;

#[kernel]
fn double(x: &Tensor<f32>, out: &mut Tensor<f32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        if program_id(0) == 0 {
            return;
        }
        out.store(x.load());
    });
}

fn main() {}
