//! The program's own pages.

use nix::libc;

/// Gives back what starting up has read of the binary, such as megabytes of relocations.
/// What is needed again comes back from the page cache.
pub fn release_startup_pages() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let program = std::env::current_exe().unwrap_or_default();
    for line in maps.lines() {
        // Later read-only mappings have been written by relocation, and must stay.
        let fields: Vec<_> = line.splitn(6, ' ').collect();
        let [range, "r--p", "00000000", _, _, path] = fields[..] else {
            continue;
        };
        let address = |text| usize::from_str_radix(text, 16).ok();
        let range = range.split_once('-');
        let range = range.and_then(|(start, end)| address(start).zip(address(end)));
        if let Some((start, end)) = range.filter(|_| program.as_os_str() == path.trim_start()) {
            // SAFETY: the binary's first segment is never written, so its pages are read again unchanged.
            unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_DONTNEED) };
        }
    }
}

/// Has all threads allocate from one heap. Ours are short-lived and seldom at work together,
/// and each would otherwise keep the most that it ever needed. Large buffers, such as a list
/// of pods, stay out of it, so that each goes back to the kernel when it is freed.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this only sets the allocator's limits.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 64 << 10);
    };
}
