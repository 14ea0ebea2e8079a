use ninetooth::prelude::*;

#[kernel]
fn double(x: &Tensor<f32>, out: &mut Tensor<f32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        let x = x.load();
        out.store(if x > 0.0 { x } else { x.to::<f64>() });
    });
}

fn main() {}
