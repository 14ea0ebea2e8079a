//! A GPU that the thread IR's simulator stands in for.

use std::sync::{Arc, Mutex};

use ninetooth_core::simulator::{GlobalMemory, simulate};
use ninetooth_core::thread::Kernel;
use ninetooth_core::{Arch, Result};

use crate::backend::{Backend, Build, Built, Description, Executable, Stage};
use crate::{Device, lock};

/// A device that runs the code for a target, such as `"sm_90a"`, and keeps its PTX.
pub fn simulated_device(arch: &str) -> Result<Device> {
    let arch = arch.parse()?;
    let (description, (memory, modules)) =
        (Description::imagined("simulated", arch), Default::default());
    Device::imagined(Box::new(Simulated { arch, description, memory, modules }))
}

struct Simulated {
    arch: Arch,
    description: Description,
    memory: Arc<Mutex<GlobalMemory>>,
    modules: Mutex<Vec<String>>,
}

struct Simulation {
    kernel: Kernel,
    memory: Arc<Mutex<GlobalMemory>>,
}

impl Backend for Simulated {
    fn description(&self) -> &Description {
        &self.description
    }

    fn allocate(&self, bytes: usize, zeroed: bool) -> Result<u64> {
        let address = lock(&self.memory).allocate(bytes);
        self.upload(address, &vec![0; if zeroed { bytes } else { 0 }]).map(|()| address)
    }

    fn free(&self, address: u64, _: usize) {
        lock(&self.memory).free(address);
    }

    fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        lock(&self.memory).upload(address, bytes)
    }

    fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        lock(&self.memory).download(address, bytes)
    }

    fn build(&self, build: &Build<'_>) -> Result<Built> {
        let (kernels, module) = build.for_gpu(self.arch, self.description.shared_limit)?;
        lock(&self.modules).push(module.text.clone());
        let stage = |kernel: Kernel| Stage {
            parameters: kernel.parameters.clone(),
            executable: Arc::new(Simulation { kernel, memory: self.memory.clone() }),
        };
        Ok(Built {
            stages: kernels.into_iter().map(stage).collect(),
            ptx: Some(module.text),
            cached: false,
        })
    }

    fn take_ptx(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.modules))
    }
}

impl Executable for Simulation {
    fn launch(self: Arc<Self>, programs: u32, words: &[u64]) -> Result<()> {
        simulate(&self.kernel, programs, words, &mut lock(&self.memory))
    }
}
