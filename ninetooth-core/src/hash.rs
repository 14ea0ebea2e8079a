//! Content hashes, for cache keys and symbol names.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hash([u8; 16]);

impl Hash {
    /// The hash of a list, which differs from that of any other split of the same bytes.
    pub fn of<T: AsRef<[u8]>>(parts: &[T]) -> Hash {
        let mut hasher = blake3::Hasher::new();
        for part in parts.iter().map(AsRef::as_ref) {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        let mut bytes = [0; 16];
        hasher.finalize_xof().fill(&mut bytes);
        Hash(bytes)
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}
