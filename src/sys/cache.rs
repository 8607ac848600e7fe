//! Hints to the processor's cache.

/// Starts fetching the memory at `address`, which need not be valid.
///
/// An atomic operation waits for its cache miss before the next can begin. A loop of them over cold
/// objects is therefore much quicker if the objects have been asked for in advance.
#[inline]
pub(crate) fn prefetch(address: *const ()) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
