//! Spawns the user's command, and changes it as little as std allows.
//!
//! There is no `pre_exec` here: it would stay on the command, and make std `fork` the whole address
//! space where it now uses `posix_spawn`.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, PipeReader};
use std::process::{self, Child, Command, Stdio};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Capture,
    Share,
}

/// Returns the child, and the value of the variable that marks its tree.
pub(super) fn spawn(
    command: &mut Command,
    mode: Mode,
    input: Option<PipeReader>,
) -> io::Result<(Child, Option<String>)> {
    let [stdin, stdout, stderr] = settings(command);
    let has_input = input.is_some();
    if let Some(input) = input {
        command.stdin(input);
    } else if mode == Mode::Capture && stdin == Setting::Unset {
        command.stdin(Stdio::null());
    }
    let (replaced, stand_in): (_, fn() -> Stdio) = match mode {
        Mode::Capture => (Setting::Unset, Stdio::piped),
        Mode::Share => (Setting::Piped, Stdio::inherit),
    };
    let set_outputs = |command: &mut Command, to: fn() -> Stdio| {
        if stdout == replaced {
            command.stdout(to());
        }
        if stderr == replaced {
            command.stderr(to());
        }
    };
    set_outputs(command, stand_in);
    let spawned = spawn_marked(command);
    set_outputs(command, Stdio::piped);
    if has_input {
        command.stdin(Stdio::null());
    }
    spawned
}

/// A name per process, so that a child which uses this crate keeps our mark beside its own.
pub(super) fn mark_name() -> String {
    format!("HARDSTOP_TREE_{}", process::id())
}

fn spawn_marked(command: &mut Command) -> io::Result<(Child, Option<String>)> {
    let name = mark_name();
    // A removal is listed only while the rest of the environment is inherited.
    let inherits = (command.env_remove(&name).get_envs()).any(|(listed, _)| *listed == *name);
    if !inherits || cfg!(not(target_os = "linux")) {
        return Ok((command.spawn()?, None));
    }
    let value = format!("{:016x}", RandomState::new().hash_one(()));
    let child = command.env(&name, &value).spawn();
    command.env_remove(&name);
    Ok((child?, Some(value)))
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Setting {
    Unset,
    Piped,
    Other,
}

/// How stdin, stdout and stderr are configured.
///
/// std has no getter for them, and only its `Debug` tells. Arguments and variables are escaped there,
/// so they cannot pass for a field. Should the format change, every stream reads as unset.
fn settings(command: &Command) -> [Setting; 3] {
    let description = format!("{command:#?}");
    [
        "\n    stdin: Some(",
        "\n    stdout: Some(",
        "\n    stderr: Some(",
    ]
    .map(|field| match description.split_once(field) {
        None => Setting::Unset,
        Some((_, value)) if value.trim_start().starts_with("MakePipe") => Setting::Piped,
        Some(_) => Setting::Other,
    })
}

#[cfg(test)]
mod tests {
    use super::Setting::{Other, Piped, Unset};
    use super::*;

    #[test]
    fn streams_are_read_from_the_command_and_not_from_its_text() {
        let forged = "\n    stdin: Some(\n        MakePipe";
        let mut command = Command::new(forged);
        command.arg(forged).env(forged, forged).current_dir(forged);
        assert_eq!(settings(&command), [Unset; 3]);
        command.stdout(Stdio::piped()).stderr(Stdio::null());
        assert_eq!(settings(&command), [Unset, Piped, Other]);
    }
}
