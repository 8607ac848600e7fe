//! Reads a command's stream settings and creation flags.
//!
//! std has no getter for them, and on Windows `Debug` leaves them out too. Without them, `output`
//! would replace a user's redirection, and suspending the child would drop `CREATE_NO_WINDOW`.
//!
//! So they are read from a copy of the command's bytes. No layout is assumed: the places are found by
//! setting each field of a trial command and seeing what changes, and are then tried on another. If
//! that fails, so does every spawn, with an error that says why. The command is only ever read.

use std::os::windows::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{array, io, ptr};

use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use super::succeeded;
use crate::sys::child::{KNOWN_SETTINGS, Setting, reads_correctly, unreadable_command};

const SIZE: usize = size_of::<Command>();
type Bytes = [u8; SIZE];

static LAYOUT: LazyLock<Option<Layout>> = LazyLock::new(Layout::find);

/// The settings of stdin, stdout and stderr.
pub(crate) fn stream_settings(command: &Command) -> io::Result<[Setting; 3]> {
    let layout = LAYOUT.as_ref().ok_or_else(unreadable_command)?;
    Ok(layout.settings(&bytes_of(command)?))
}

pub(super) fn creation_flags(command: &Command) -> io::Result<u32> {
    let layout = LAYOUT.as_ref().ok_or_else(unreadable_command)?;
    Ok(word_at(&bytes_of(command)?, layout.flags))
}

struct Layout {
    flags: usize,
    streams: [Tag; 3],
}

/// The byte that tells one stream's settings apart.
struct Tag {
    offset: usize,
    meanings: Vec<(u8, Setting)>,
}

impl Layout {
    fn find() -> Option<Layout> {
        let layout = Layout {
            flags: find_flags()?,
            streams: [
                find_tag(|command, to| command.stdin(to))?,
                find_tag(|command, to| command.stdout(to))?,
                find_tag(|command, to| command.stderr(to))?,
            ],
        };
        let read = |command: &Command| layout.settings(&bytes_of(command).unwrap_or([0; SIZE]));
        reads_correctly(read).then_some(layout)
    }

    fn settings(&self, bytes: &Bytes) -> [Setting; 3] {
        array::from_fn(|stream| {
            let tag = &self.streams[stream];
            let meaning = tag.meanings.iter().find(|it| it.0 == bytes[tag.offset]);
            meaning.map_or(Setting::Redirected, |it| it.1)
        })
    }
}

fn find_flags() -> Option<usize> {
    let mut command = Command::new("trial");
    let mut trials = vec![(0, bytes_of(&command).ok()?)];
    for flags in [0x1357_9bdf, 0xeca8_6420] {
        trials.push((flags, bytes_of(command.creation_flags(flags)).ok()?));
    }
    let holds_flags = |&offset: &usize| {
        let mut trials = trials.iter();
        trials.all(|(flags, bytes)| word_at(bytes, offset) == *flags)
    };
    only((0..=SIZE - size_of::<u32>()).filter(holds_flags))
}

fn find_tag(set: fn(&mut Command, Stdio) -> &mut Command) -> Option<Tag> {
    let mut command = Command::new("trial");
    let mut trials = vec![(Setting::Unset, bytes_of(&command).ok()?)];
    // Twice, and in both orders: padding may change too, but not the same way each time.
    for &(stdio, setting) in KNOWN_SETTINGS.iter().chain(KNOWN_SETTINGS.iter().rev()) {
        trials.push((setting, bytes_of(set(&mut command, stdio())).ok()?));
    }
    let follows_setting = |&offset: &usize| {
        trials.iter().all(|(setting, bytes)| {
            let mut others = trials.iter();
            others.all(|other| (other.0 == *setting) == (other.1[offset] == bytes[offset]))
        })
    };
    let offset = only((0..SIZE).filter(follows_setting))?;
    let meanings = trials
        .iter()
        .map(|(setting, bytes)| (bytes[offset], *setting));
    Some(Tag {
        offset,
        meanings: meanings.collect(),
    })
}

fn only(mut offsets: impl Iterator<Item = usize>) -> Option<usize> {
    offsets.next().filter(|_| offsets.next().is_none())
}

fn word_at(bytes: &Bytes, offset: usize) -> u32 {
    u32::from_ne_bytes(array::from_fn(|index| bytes[offset + index]))
}

/// The system makes the copy, because Rust code may not read padding.
fn bytes_of(command: &Command) -> io::Result<Bytes> {
    let mut bytes = [0; SIZE];
    let (from, to) = (ptr::from_ref(command).cast(), bytes.as_mut_ptr().cast());
    // SAFETY: both pointers are to `SIZE` bytes.
    succeeded(unsafe { ReadProcessMemory(GetCurrentProcess(), from, to, SIZE, ptr::null_mut()) })?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spawn_keeps_the_commands_flags() {
        const CREATE_NO_WINDOW: u32 = 0x0800_0000;
        let mut command = Command::new("cmd");
        command
            .args(["/c", "exit"])
            .creation_flags(CREATE_NO_WINDOW);
        assert!(crate::process::status(&mut command).unwrap().success());
        assert_eq!(creation_flags(&command).unwrap(), CREATE_NO_WINDOW);
    }
}
