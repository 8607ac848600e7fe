//! Puts back the terminal's modes, which a killed program had no chance to do.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{Mode, OFlags, open};
use rustix::process::getpgrp;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{
    LocalModes, OptionalActions, Termios, isatty, tcgetattr, tcgetpgrp, tcsetattr,
};

use crate::sys::child::{LineModes, Role};

pub(super) struct Modes {
    saved: Termios,
    role: Role,
}

impl Modes {
    /// `None` if this process has no terminal.
    pub(super) fn save(role: Role) -> Option<Modes> {
        let saved = with_terminal(|terminal| tcgetattr(terminal).ok())?;
        Some(Modes { saved, role })
    }

    /// For processes whose start we did not see. If the terminal is as a password prompt leaves it,
    /// and one of them has it open for input, gives the modes with echo on.
    #[cfg(target_os = "linux")]
    pub(super) fn before_prompt_by(members: &[crate::sys::processes::Process]) -> Option<Modes> {
        use crate::sys::processes::open_files;

        let mut modes = Modes::save(Role::Background)?;
        let local = &mut modes.saved.local_modes;
        if !local.contains(LocalModes::ICANON) || local.contains(LocalModes::ECHO) {
            return None;
        }
        local.insert(LocalModes::ECHO);
        let own_stdin = std::fs::read_link("/proc/self/fd/0").ok();
        let own_stdin = own_stdin.filter(|_| isatty(stdin()));
        let mut files = members.iter().flat_map(|it| open_files(it.identity.pid));
        let is_prompting = files
            .any(|(fd, path)| path.as_os_str() == "/dev/tty" || fd == 0 && Some(path) == own_stdin);
        is_prompting.then_some(modes)
    }

    pub(super) fn restore(&self) {
        with_terminal(|terminal| {
            // A background job that sets the modes is stopped by `SIGTTOU`, and they are not its own.
            let is_in_background = tcgetpgrp(terminal).is_ok_and(|group| group != getpgrp());
            let (saved, current) = (&self.saved, tcgetattr(terminal).ok()?);
            if is_in_background
                || !self
                    .role
                    .should_restore(line_modes(saved), line_modes(&current))
            {
                return None;
            }
            tcsetattr(terminal, OptionalActions::Now, saved).ok()
        });
    }
}

fn line_modes(modes: &Termios) -> LineModes {
    LineModes {
        echoes: modes.local_modes.contains(LocalModes::ECHO),
        edits_lines: modes.local_modes.contains(LocalModes::ICANON),
    }
}

/// Calls `work` with the controlling terminal, or else with a standard stream that is a terminal.
fn with_terminal<T>(work: impl FnOnce(BorrowedFd<'_>) -> Option<T>) -> Option<T> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    if let Ok(terminal) = open("/dev/tty", flags, Mode::empty()) {
        return work(terminal.as_fd());
    }
    let streams = [stdin(), stdout(), stderr()];
    work(streams.into_iter().find(|stream| isatty(stream))?)
}
