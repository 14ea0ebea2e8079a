//! A stored bundle must go on serving the kernels that it was tuned for. If this fails, a text that
//! names a problem has changed, and with it the format: the tile IR's, the facts' or the config's.

use ninetooth::prelude::*;
use ninetooth::{Export, Result};

use crate::products::Mm;

#[kernel]
fn centre(#[shape(m, n)] x: &Tensor<f32>, scale: f32, #[shape(m, n)] out: &mut Tensor<f32>) {
    let rows = block_size("rows");
    apply((x.tile((rows, n)), out.tile((rows, n))), |x, out| {
        let x = x.load();
        out.store((x - x.amax(-1)).exp() * scale);
    });
}

fn centre_a_slice(device: &Device) -> Result<()> {
    let x = Tensor::zeros(device, [40, 32])?.slice(1, 4..28)?;
    centre(&x, 2.0, &mut Tensor::empty(device, [40, 24])?)
}

fn multiply_with_a_pin(device: &Device) -> Result<()> {
    let (a, b) = (Tensor::<f16>::zeros(device, [48, 32])?, Tensor::zeros(device, [32, 16])?);
    let pinned = Config::new().with("bk", 32);
    Mm::call(&a, &b, &mut Tensor::<f32>::empty(device, [48, 16])?).pin(&pinned).launch()
}

#[test]
fn a_bundle_of_format_1_serves_its_kernels() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::builder().device("cpu").cache_dir(folder.path()).build()?;
    device.cache().import(include_str!("../data/bundle-1.json"))?;
    let configs = device.cache().configs()?;
    for (place, sample) in [centre_a_slice, multiply_with_a_pin].into_iter().enumerate() {
        let expected = format!("{} (tuned)", configs[place].config);
        for (target, serves) in [("sm_90a", true), ("sm_80", false)] {
            let export = Export::new("stored", &[target])?.configs(configs.clone());
            let exported = export.sample(sample)?.finish()?;
            assert_eq!(exported.files().any(|(_, text)| text.contains(&expected)), serves);
        }
    }
    Ok(())
}
