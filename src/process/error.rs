//! Why a program did not run to its end.

use std::error::Error as StdError;
use std::ffi::{OsStr, OsString};
use std::{fmt, io};

/// Why a program did not run to its end, with what it had written by then.
///
/// [`Error::find`](crate::Error::find) gives the stop behind it.
pub struct Error(Box<Details>);

struct Details {
    program: OsString,
    kind: ErrorKind,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

/// What went wrong, from [`Error::kind`].
#[derive(Debug)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The scope stopped.
    Stopped(crate::Error),
    /// The output passed [`max_output`](super::Runner::max_output).
    TooLarge {
        /// That limit, in bytes.
        limit: usize,
    },
    /// The program could not be started, or the system failed while it ran.
    Io(io::Error),
}

impl Error {
    pub(super) fn new(program: &OsStr, kind: ErrorKind) -> Error {
        Error(Box::new(Details {
            program: program.to_owned(),
            kind,
            stdout: Vec::new(),
            stderr: Vec::new(),
        }))
    }

    pub(super) fn with_output(mut self, stdout: Vec<u8>, stderr: Vec<u8>) -> Error {
        self.0.stdout = stdout;
        self.0.stderr = stderr;
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// What had been captured of stdout.
    pub fn stdout(&self) -> &[u8] {
        &self.0.stdout
    }

    /// What had been captured of stderr.
    pub fn stderr(&self) -> &[u8] {
        &self.0.stderr
    }
}

/// An error that carries a stop becomes `Stopped`.
impl From<io::Error> for ErrorKind {
    fn from(error: io::Error) -> ErrorKind {
        error
            .downcast()
            .map_or_else(ErrorKind::Io, ErrorKind::Stopped)
    }
}

/// Keeps the [`io::ErrorKind`] of the cause. Too much output is `FileTooLarge`.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        let kind = match error.kind() {
            ErrorKind::Stopped(cause) => io::Error::from(cause.clone()).kind(),
            ErrorKind::TooLarge { .. } => io::ErrorKind::FileTooLarge,
            ErrorKind::Io(cause) => cause.kind(),
        };
        io::Error::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program = &self.0.program;
        match self.kind() {
            ErrorKind::Stopped(cause) => write!(f, "{program:?} was stopped: {cause}"),
            ErrorKind::TooLarge { limit } => {
                write!(
                    f,
                    "{program:?} wrote too much output (max_output is {limit} bytes)"
                )
            }
            ErrorKind::Io(cause) => write!(f, "could not run {program:?}: {cause}"),
        }
    }
}

/// Gives the output's length only, since it may be huge.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("program", &self.0.program)
            .field("kind", self.kind())
            .field("stdout_bytes", &self.stdout().len())
            .field("stderr_bytes", &self.stderr().len())
            .finish()
    }
}

/// The message already includes the cause's, so the chain goes on from the cause's own source.
impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self.kind() {
            ErrorKind::Stopped(cause) => cause.source(),
            ErrorKind::TooLarge { .. } => None,
            ErrorKind::Io(cause) => cause.source(),
        }
    }
}
