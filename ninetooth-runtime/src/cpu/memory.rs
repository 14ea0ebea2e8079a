//! Allocates the CPU's tensors, and turns their addresses into slices for the executor.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr;

use bytemuck::Pod;
use ninetooth_core::{Error, Result, error};

/// Tensors and buffers start on a cache line, since a vector that straddles two costs twice as much.
pub const LINE: usize = 64;

/// A tensor or a buffer. Cells let an operand and a result be the same memory.
pub type Bytes<'a> = &'a [Cell<u8>];

/// Zeroed, so that no value is ever uninitialised. Large blocks come from the system that way.
pub fn allocate(bytes: usize) -> Result<u64> {
    let refused = || error!(OutOfMemory, "the host cannot allocate {bytes} bytes");
    // Asking the allocator for the alignment would make it touch every page. So the block has a line
    // to spare, and the byte before the tensor says how much of that was skipped.
    let layout = Layout::array::<u8>(bytes.saturating_add(LINE)).map_err(|_| refused())?;
    // SAFETY: the size is not 0.
    let block = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance();
    if block == 0 {
        return Err(refused());
    }
    let address = (block + 1).next_multiple_of(LINE);
    // SAFETY: this is one of the block's first `LINE` bytes.
    unsafe { *pointer(address as u64 - 1) = (address - block) as u8 };
    #[cfg(target_os = "linux")]
    prefer_huge_pages(address, bytes);
    Ok(address as u64)
}

/// With small pages, a kernel that streams through a large tensor waits on address translation.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(address: usize, bytes: usize) {
    const HUGE: usize = 2 << 20;
    let (start, end) = (address.next_multiple_of(HUGE), (address + bytes) / HUGE * HUGE);
    if start < end {
        // SAFETY: the range is allocated, and the advice changes none of it. It may be ignored.
        unsafe { libc::madvise(pointer(start as u64).cast(), end - start, libc::MADV_HUGEPAGE) };
    }
}

/// # Safety
/// The arguments are those of one `allocate`, and the memory is not used again.
pub unsafe fn free(address: u64, bytes: usize) {
    // SAFETY: this is the block that `allocate` recorded, with the layout that it checked.
    unsafe {
        let block = address - u64::from(*pointer(address - 1));
        alloc::dealloc(pointer(block), Layout::from_size_align_unchecked(bytes + LINE, 1))
    }
}

/// # Safety
/// Both ranges are allocated, and nothing else is using them.
pub unsafe fn copy(destination: u64, source: u64, bytes: usize) {
    // SAFETY: as the caller promises.
    unsafe { ptr::copy(pointer(source), pointer(destination), bytes) }
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// A tensor, from its first element to its last. Every access is checked against this slice,
/// although the compiler has already guarded it.
///
/// # Safety
/// The bytes are allocated for as long as the slice is used, and none is written by one thread
/// while another touches it.
pub unsafe fn tensor<'a>(address: u64, bytes: usize) -> Bytes<'a> {
    match bytes {
        0 => &[],
        // SAFETY: as the caller promises.
        _ => unsafe { std::slice::from_raw_parts(pointer(address).cast(), bytes) },
    }
}

/// The pointer through which the cells may be read and written.
pub fn first_byte(bytes: Bytes<'_>) -> *mut u8 {
    bytes.as_ptr().cast_mut().cast()
}

/// The same memory as whole elements. Tensors and buffers are aligned to theirs.
#[inline]
pub fn typed<T: Pod>(bytes: Bytes<'_>) -> &[Cell<T>] {
    // SAFETY: any bytes are a value of `T`, and cells have the layout of what they hold.
    let (before, elements, _) = unsafe { bytes.align_to() };
    assert!(before.is_empty() || bytes.len() < size_of::<T>(), "memory is aligned to its elements");
    elements
}

/// Copies as many elements as both have.
#[inline]
pub fn copy_cells<T: Pod>(to: &[Cell<T>], from: &[Cell<T>]) {
    let count = to.len().min(from.len());
    let (from, to) = (from.as_ptr().cast::<u8>(), to.as_ptr().cast_mut().cast());
    // SAFETY: both have that many, and cells may be written.
    unsafe {
        // A short copy of a known size needs no call.
        match count * size_of::<T>() {
            32 => ptr::copy(from, to, 32),
            64 => ptr::copy(from, to, 64),
            128 => ptr::copy(from, to, 128),
            bytes => ptr::copy(from, to, bytes),
        }
    }
}

/// The bits of one element of `size` bytes.
#[inline]
pub fn get(bytes: Bytes<'_>, size: usize, index: i64) -> Result<u64> {
    let element = first_byte(element(bytes, size, index)?);
    // SAFETY: the element has `size` bytes.
    Ok(unsafe {
        match size {
            8 => element.cast::<u64>().read_unaligned(),
            4 => element.cast::<u32>().read_unaligned().into(),
            2 => element.cast::<u16>().read_unaligned().into(),
            _ => element.read().into(),
        }
    })
}

/// Fills `words` with consecutive elements of 8 bytes, from the one at `first` on.
#[inline]
pub fn read_words(bytes: Bytes<'_>, first: usize, words: &mut [i64]) -> Result<()> {
    let end = first + words.len();
    let source = bytes
        .get(8 * first..8 * end)
        .ok_or_else(|| outside(bytes.len() / 8, first as i64, end as i64 - 1))?;
    // SAFETY: both have that many bytes, and `words` is borrowed exclusively.
    unsafe {
        ptr::copy_nonoverlapping(first_byte(source), words.as_mut_ptr().cast(), source.len())
    };
    Ok(())
}

#[inline]
pub fn set(bytes: Bytes<'_>, size: usize, index: i64, bits: u64) -> Result<()> {
    let element = first_byte(element(bytes, size, index)?);
    // SAFETY: the element has `size` bytes, which are cells.
    unsafe {
        match size {
            8 => element.cast::<u64>().write_unaligned(bits),
            4 => element.cast::<u32>().write_unaligned(bits as u32),
            2 => element.cast::<u16>().write_unaligned(bits as u16),
            _ => element.write(bits as u8),
        }
    }
    Ok(())
}

#[inline]
fn element(bytes: Bytes<'_>, size: usize, index: i64) -> Result<Bytes<'_>> {
    let start = usize::try_from(index).ok().and_then(|index| index.checked_mul(size));
    start
        .and_then(|start| bytes.get(start..)?.get(..size.max(1)))
        .ok_or_else(|| outside(bytes.len() / size.max(1), index, index))
}

/// The error for an access that a guard should have prevented.
#[cold]
pub fn outside(count: usize, first: i64, last: i64) -> Error {
    error!(Internal, "elements {first} to {last} are outside a tensor or tile of {count}")
}
