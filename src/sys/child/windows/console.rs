//! Puts back the console's input mode, which a killed program had no chance to do. The rules are
//! those for a Unix terminal.

use std::fs::File;
use std::os::windows::io::AsRawHandle;

use windows_sys::Win32::System::Console::{
    ENABLE_ECHO_INPUT, ENABLE_LINE_INPUT, GetConsoleMode, SetConsoleMode,
};

use super::succeeded;
use crate::sys::child::{LineModes, Role};

pub(super) struct Modes {
    saved: u32,
    role: Role,
}

impl Modes {
    /// `None` if this process has no console.
    pub(super) fn save(role: Role) -> Option<Modes> {
        let (_, saved) = open_console()?;
        Some(Modes { saved, role })
    }

    pub(super) fn restore(&self) {
        if let Some((console, current)) = open_console()
            && self
                .role
                .should_restore(line_modes(self.saved), line_modes(current))
        {
            // SAFETY: the handle is open.
            unsafe { SetConsoleMode(console.as_raw_handle(), self.saved) };
        }
    }
}

fn line_modes(mode: u32) -> LineModes {
    LineModes {
        echoes: mode & ENABLE_ECHO_INPUT != 0,
        edits_lines: mode & ENABLE_LINE_INPUT != 0,
    }
}

/// The console's input, and its mode.
fn open_console() -> Option<(File, u32)> {
    let console = File::options().read(true).write(true).open("CONIN$").ok()?;
    let mut mode = 0;
    // SAFETY: the handle is open, and the pointer is to a local.
    succeeded(unsafe { GetConsoleMode(console.as_raw_handle(), &mut mode) }).ok()?;
    Some((console, mode))
}
