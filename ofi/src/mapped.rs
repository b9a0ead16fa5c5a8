//! Asks the kernel whether touching some addresses would crash this process.

use std::io;

use tautline::Access;

/// Whether every page of the range is mapped with this access.
pub fn allows(start: *mut u8, len: usize, needed: Access) -> bool {
    let page = rustix::param::page_size();
    let Some(end) = start.addr().checked_add(len).filter(|_| len > 0) else {
        return len == 0;
    };
    let (first, writes) = (start.addr() / page * page, needed != Access::Read);
    let advice = match writes {
        true => libc::MADV_POPULATE_WRITE,
        false => libc::MADV_POPULATE_READ,
    };
    // SAFETY: it only faults the pages in, as the operation is about to.
    let status = unsafe { libc::madvise(start.with_addr(first).cast(), end - first, advice) };
    // Linux before 5.14 has no such advice, and refuses it as it does a lack of access.
    status == 0
        || (io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
            && (first..end).step_by(page).all(|at| allows_word(at, writes)))
}

/// A futex call is the one way for any kernel to read a word, or to add zero to it atomically.
fn allows_word(address: usize, writes: bool) -> bool {
    let own = 0_u32;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0x7ff);
    let (operation, words) = match writes {
        true => (libc::FUTEX_WAKE_OP, [(&raw const own).addr(), address]),
        false => (libc::FUTEX_CMP_REQUEUE, [address, (&raw const own).addr()]),
    };
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: no word changes. A waiter that this wakes must expect spurious wake-ups anyway.
    let status = unsafe {
        libc::syscall(
            libc::SYS_futex,
            words[0],
            operation,
            0,
            0_usize,
            words[1],
            add_zero,
        )
    };
    // The read is a comparison, and its failure shows that it was made.
    status >= 0 || io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

    use super::*;

    #[test]
    fn both_ways_of_asking_tell_each_kind_of_page() {
        let page = rustix::param::page_size();
        // SAFETY: the mapping is new, and stays.
        let pages = unsafe {
            let all = ProtFlags::READ | ProtFlags::WRITE;
            let start =
                mmap_anonymous(std::ptr::null_mut(), 3 * page, all, MapFlags::PRIVATE).unwrap();
            start.cast::<u32>().write(7);
            mprotect(start.byte_add(page), page, MprotectFlags::READ).unwrap();
            mprotect(start.byte_add(2 * page), page, MprotectFlags::empty()).unwrap();
            [0, 1, 2].map(|at| start.cast::<u8>().add(at * page))
        };
        let unmapped = std::ptr::null_mut();
        for (start, expected) in [
            (pages[0], [true, true]),
            (pages[1], [true, false]),
            (pages[2], [false, false]),
            (unmapped, [false, false]),
        ] {
            assert_eq!(
                [Access::Read, Access::Write].map(|it| allows(start, 8, it)),
                expected
            );
            assert_eq!(
                [false, true].map(|it| allows_word(start.addr(), it)),
                expected
            );
        }
        assert!(allows(pages[0], 2 * page, Access::Read));
        assert!(!allows(pages[0], 2 * page + 1, Access::Read));
        assert!(!allows(pages[0], usize::MAX, Access::Read));
        // SAFETY: the first page is readable.
        assert_eq!(unsafe { pages[0].cast::<u32>().read() }, 7);
    }
}
