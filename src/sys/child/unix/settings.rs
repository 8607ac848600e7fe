//! Reads how a command's streams are configured.
//!
//! std has no getter for them, and only `Debug` tells. That format is no promise, so it is tried on
//! commands whose settings are known before it is trusted with a user's.

use std::io;
use std::process::Command;
use std::sync::LazyLock;

use crate::sys::child::{Setting, reads_correctly, unreadable_command};

static FORMAT_IS_KNOWN: LazyLock<bool> =
    LazyLock::new(|| reads_correctly(|command| parse(&format!("{command:#?}"))));

/// The settings of stdin, stdout and stderr.
pub(crate) fn stream_settings(command: &Command) -> io::Result<[Setting; 3]> {
    if !*FORMAT_IS_KNOWN {
        return Err(unreadable_command());
    }
    Ok(parse(&format!("{command:#?}")))
}

/// Arguments and variables are escaped in the description, so they cannot pass for a field.
fn parse(description: &str) -> [Setting; 3] {
    ["stdin", "stdout", "stderr"].map(|stream| {
        let Some((_, value)) = description.split_once(&format!("\n    {stream}: Some(")) else {
            return Setting::Unset;
        };
        match value.split_whitespace().next() {
            Some("Inherit,") => Setting::Inherit,
            Some("Null,") => Setting::Null,
            Some("MakePipe,") => Setting::Piped,
            _ => Setting::Redirected,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_format_is_noticed() {
        let changed =
            |old, new| reads_correctly(|command| parse(&format!("{command:#?}").replace(old, new)));
        assert!(changed("probe", "other"));
        assert!(!changed("stderr", "error"));
        assert!(!changed("MakePipe", "Piped"));
        assert!(!changed("    ", "  "));
    }
}
