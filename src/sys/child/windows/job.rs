//! Starts a child inside a job object, which its descendants inherit and cannot leave.
//!
//! The child is created suspended, and runs only once it is in the job. Until the tree is released,
//! closing the job kills it, so it ends with this process however that ends.

use std::os::windows::io::{AsHandle, AsRawHandle, OwnedHandle};
use std::os::windows::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::{io, ptr};

use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectBasicProcessIdList,
    JobObjectExtendedLimitInformation, QueryInformationJobObject, SetInformationJobObject,
    TerminateJobObject,
};
use windows_sys::Win32::System::Threading::{
    CREATE_SUSPENDED, OpenThread, ResumeThread, THREAD_SUSPEND_RESUME,
};

use super::console::Modes;
use super::settings::creation_flags;
use super::{ExitEvent, PipeReader, PipeWriter, owned, succeeded};
use crate::sys::child::{ProcessTree, Role, Spawned};

/// The exit code of a killed process, as with std's `kill`.
const KILLED: u32 = 1;

pub(crate) fn spawn(command: &mut Command, role: Role) -> io::Result<Spawned> {
    let (modes, flags, job) = (Modes::save(role), creation_flags(command)?, Job::new()?);
    let child = command.creation_flags(flags | CREATE_SUSPENDED).spawn();
    command.creation_flags(flags);
    let mut child = child?;
    let started = job.assign(&child).and_then(|()| {
        let exit = child.as_handle().try_clone_to_owned()?;
        if flags & CREATE_SUSPENDED == 0 {
            resume(child.id())?;
        }
        Ok(Arc::new(exit))
    });
    if started.is_err() {
        let _ = child.kill();
    }
    let exit = started?;
    Ok(Spawned {
        id: child.id(),
        stdin: child.stdin.take().map(PipeWriter::new),
        stdout: child.stdout.take().map(PipeReader::new),
        stderr: child.stderr.take().map(PipeReader::new),
        tree: Box::new(Tree {
            child,
            exit,
            job,
            modes,
        }),
    })
}

/// std keeps the handle of the child's thread to itself, so the thread is looked up.
fn resume(process: u32) -> io::Result<()> {
    // SAFETY: the call returns a new handle.
    let snapshot = unsafe { owned(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0)) }?;
    let mut entry = THREADENTRY32 {
        dwSize: size_of::<THREADENTRY32>() as u32,
        ..Default::default()
    };
    let mut resumed = Err(io::Error::other("the child's thread could not be found"));
    // SAFETY: the handle is open, and the entry states its size.
    let mut has_entry = unsafe { Thread32First(snapshot.as_raw_handle(), &mut entry) };
    while has_entry != 0 {
        // A debugger or a virus scanner may have added a thread, so the first is not enough.
        if entry.th32OwnerProcessID == process {
            resumed = resume_thread(entry.th32ThreadID).or(resumed);
        }
        // SAFETY: as above.
        has_entry = unsafe { Thread32Next(snapshot.as_raw_handle(), &mut entry) };
    }
    resumed
}

fn resume_thread(id: u32) -> io::Result<()> {
    // SAFETY: the call returns a new handle.
    let thread = unsafe { owned(OpenThread(THREAD_SUSPEND_RESUME, 0, id)) }?;
    // SAFETY: the handle is open.
    if unsafe { ResumeThread(thread.as_raw_handle()) } == u32::MAX {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

struct Job(OwnedHandle);

/// `JOBOBJECT_BASIC_PROCESS_ID_LIST`, with room for two.
#[derive(Default)]
#[repr(C)]
struct ProcessList {
    assigned: u32,
    listed: u32,
    ids: [usize; 2],
}

impl Job {
    fn new() -> io::Result<Job> {
        // SAFETY: both pointers may be null, and the call returns a new handle.
        let job = Job(unsafe { owned(CreateJobObjectW(ptr::null(), ptr::null())) }?);
        job.set_limits(JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)?;
        Ok(job)
    }

    fn set_limits(&self, flags: u32) -> io::Result<()> {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        limits.BasicLimitInformation.LimitFlags = flags;
        let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits));
        let limits = ptr::from_ref(&limits).cast();
        // SAFETY: the handle is open, and the structure is the one for that class.
        succeeded(unsafe {
            SetInformationJobObject(self.0.as_raw_handle(), class, limits, size as u32)
        })
    }

    fn assign(&self, child: &Child) -> io::Result<()> {
        // SAFETY: both handles are open.
        succeeded(unsafe {
            AssignProcessToJobObject(self.0.as_raw_handle(), child.as_raw_handle())
        })
    }

    fn kill(&self) -> io::Result<()> {
        // SAFETY: the handle is open.
        succeeded(unsafe { TerminateJobObject(self.0.as_raw_handle(), KILLED) })
    }

    fn has_process_besides(&self, id: u32) -> bool {
        let mut list = ProcessList::default();
        let (class, size) = (JobObjectBasicProcessIdList, size_of_val(&list) as u32);
        let buffer = ptr::from_mut(&mut list).cast();
        // SAFETY: the handle is open, and the buffer has that size.
        let result = unsafe {
            QueryInformationJobObject(self.0.as_raw_handle(), class, buffer, size, ptr::null_mut())
        };
        // The call fails if there are more than fit.
        let mut listed = list.ids.iter().take(list.listed as usize);
        result == 0 || listed.any(|&listed| listed != id as usize)
    }
}

struct Tree {
    child: Child,
    exit: ExitEvent,
    job: Job,
    modes: Option<Modes>,
}

impl ProcessTree for Tree {
    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()
    }

    fn exit_event(&self) -> Option<ExitEvent> {
        Some(self.exit.clone())
    }

    /// Windows has no way to ask, and so no grace.
    fn terminate(&mut self) -> bool {
        self.kill_child().unwrap_or(true)
    }

    fn kill_child(&mut self) -> io::Result<bool> {
        let was_running = self.is_dying();
        self.job.kill()?;
        Ok(was_running)
    }

    fn kill_rest(&mut self) -> bool {
        false
    }

    fn is_dying(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None)) || self.job.has_process_besides(self.child.id())
    }

    fn find_more(&mut self) -> bool {
        false
    }

    fn restore_terminal(&mut self) {
        if let Some(modes) = self.modes.take() {
            modes.restore();
        }
    }

    fn release(&mut self) {
        // It fails only for a bad handle or structure.
        let _ = self.job.set_limits(0);
    }
}
