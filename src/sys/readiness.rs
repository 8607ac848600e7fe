//! One system call that waits for descriptors to be ready. On Windows they must be sockets.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fd::BorrowedFd;
use rustix::io::{Errno, Result};
use smallvec::SmallVec;

/// Some systems take the timeout as an int of milliseconds, which holds 24 days.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 24 * 60 * 60);

/// A descriptor, and whether to wait for it to be readable (`IN`), writable (`OUT`) or either.
pub(crate) type Source<'a> = (BorrowedFd<'a>, PollFlags);
/// For each source, whether it is ready. One that has failed or hung up counts as ready.
pub(crate) type Ready = SmallVec<[bool; 8]>;

/// Waits until a source is ready. It may return before `timeout` with none ready.
pub(crate) fn poll(sources: &[Source<'_>], timeout: Option<Duration>) -> Result<Ready> {
    let timeout = timeout.map(|timeout| Timespec::try_from(timeout.min(LONGEST_TIMEOUT)));
    let timeout = timeout.transpose().map_err(|_| Errno::INVAL)?;
    let mut fds: SmallVec<[PollFd<'_>; 8]> = sources
        .iter()
        .map(|&(fd, interest)| PollFd::from_borrowed_fd(fd, interest))
        .collect();
    rustix::event::poll(&mut fds, timeout.as_ref())?;
    // The descriptors are open, so this is macOS saying that its `poll` cannot wait on a device.
    #[cfg(any(target_vendor = "apple", target_os = "linux"))]
    if fds.iter().any(|fd| fd.revents().contains(PollFlags::NVAL)) {
        return select(sources, timeout.as_ref());
    }
    Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect())
}

#[cfg(any(target_vendor = "apple", target_os = "linux"))]
#[cold]
fn select(sources: &[Source<'_>], timeout: Option<&Timespec>) -> Result<Ready> {
    use std::os::fd::AsRawFd;

    use rustix::event::{FdSetElement, FdSetIter, fd_set_insert, fd_set_num_elements};

    let numbers = sources.iter().map(|(fd, _)| fd.as_raw_fd());
    let bound = numbers.clone().max().map_or(0, |highest| highest + 1);
    let set_for = |direction| {
        let mut set = vec![FdSetElement::default(); fd_set_num_elements(sources.len(), bound)];
        for (fd, interest) in sources {
            if interest.contains(direction) {
                fd_set_insert(&mut set, fd.as_raw_fd());
            }
        }
        set
    };
    let (mut readable, mut writable) = (set_for(PollFlags::IN), set_for(PollFlags::OUT));
    // SAFETY: every descriptor in the sets is borrowed from `sources`, so it is open.
    unsafe {
        rustix::event::select(
            bound,
            Some(&mut readable),
            Some(&mut writable),
            None,
            timeout,
        )
    }?;
    let ready: Vec<_> = FdSetIter::new(&readable)
        .chain(FdSetIter::new(&writable))
        .collect();
    Ok(numbers.map(|number| ready.contains(&number)).collect())
}

#[cfg(all(test, target_os = "linux", not(hardstop_loom)))]
mod tests {
    use std::io::{self, Write};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn select_tells_which_sources_are_ready() {
        let (reader, mut writer) = io::pipe().unwrap();
        let spare = writer.try_clone().unwrap();
        let sources = [
            (reader.as_fd(), PollFlags::IN),
            (spare.as_fd(), PollFlags::OUT),
        ];
        let at_once = Some(&Timespec::default());
        assert_eq!(select(&sources[..1], at_once).unwrap()[..], [false]);
        assert_eq!(select(&sources, None).unwrap()[..], [false, true]);
        writer.write_all(b"x").unwrap();
        assert_eq!(select(&sources, None).unwrap()[..], [true, true]);
    }
}
